"""The `openai` agent, with the real client library and a server on loopback."""

import itertools
import threading
from dataclasses import replace

import pytest

import navstress
from benchmarks.fixtures.mock_endpoint import MockEndpoint, decode_image, list_images
from navstress.agents.endpoint.agent import OpenAIAgent
from navstress.agents.endpoint.prompts import select_uniform_frames
from navstress.core.errors import InputError
from navstress.core.records import Conditions, RolloutSpec, Switching
from navstress.evaluation.failure_modes import classify_failure
from navstress.evaluation.store import ResultStore
from navstress.reports.formatting import format_outcome
from tests.support.fake_world import make_episode, run_rollouts
from tests.support.io_agents import build_concurrent_runner
from tests.support.polling import wait_until
from tests.support.rollouts import run_trials

WORLD = "tests.support.fake_world:EpisodeWorld"
SPECS = [RolloutSpec(make_episode(number)) for number in range(4)]
LOOKAHEAD = RolloutSpec(make_episode(), Conditions(switching=Switching("heading")))


def run_agent(server, specs=SPECS[:1], limits=(), **settings):
    agent = OpenAIAgent(base_url=f"{server.url}/v1", model="mock", **settings)
    return run_trials(build_concurrent_runner(agent, backoff=0.001, **dict(limits)), specs)


def script_replies(requests, *replies):
    """Returns a reply function that appends each request to `requests`, and repeats the last of `replies`."""

    def reply(request):
        requests.append(request)
        return replies[min(len(requests), len(replies)) - 1]

    return reply


def test_records_replies_and_usage_with_one_call_per_chunk(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key-of-the-test")
    requests = []
    with MockEndpoint(script_replies(requests, "move forward 75 cm", "Action: stop"), latency=0.02) as server:
        (rollout,) = run_agent(server, history=5, system="Be brief.", request={"seed": False, "top_k": 1})
    assert rollout.success
    assert rollout.actions == ("forward", "forward", "forward", "stop")
    assert rollout.annotations == {0: {"reply": "move forward 75 cm"}, 3: {"reply": "Action: stop"}}
    assert rollout.usage.pop("latency_s") >= 0.04
    assert rollout.usage == {"model_calls": 2, "prompt_tokens": 200, "completion_tokens": 6, "unparsable_replies": 0}
    assert [len(list_images(request)) for request in requests] == [1, 4]
    assert decode_image(list_images(requests[0])[0]).mean() == pytest.approx(100, abs=2)
    assert requests[0]["messages"][0] == {"role": "system", "content": "Be brief."}
    assert "Find a TV." in str(requests[0]["messages"][1])
    assert requests[0].keys() == {"model", "messages", "temperature", "max_tokens", "top_k"}
    assert {authorization for *_, authorization in server.request_log} == {"Bearer key-of-the-test"}


def test_prompt_history_and_parser_are_replaceable(tmp_path):
    (tmp_path / "prompt.txt").write_text("A{{ frame }}B{{ history }}{{ previous_replies | join }}")
    (tmp_path / "custom.py").write_text(
        "def parse(reply): return {'1': 'left', '0': 'stop'}.get(reply.strip('\\0'))\n"
        "def select(frame_count, max_count): return [0] if frame_count else []\n"
        "def build(context): return [{'role': 'user', 'content': context['instruction']}]\n"
    )
    custom, requests = tmp_path / "custom.py", []
    with MockEndpoint(script_replies(requests, "1", "\0001\0", "0")) as server:
        settings = {"parser": f"{custom}:parse", "history_selector": f"{custom}:select", "image_format": "png"}
        (rollout,) = run_agent(server, prompt=str(tmp_path / "prompt.txt"), **settings)
        run_agent(server, prompt=f"{custom}:build", **settings)
    assert rollout.actions == ("left", "left", "stop")
    assert [part.get("text") for part in requests[2]["messages"][0]["content"]] == ["A", None, "B", None, "11"]
    assert list_images(requests[2])[1] == list_images(requests[0])[0] != list_images(requests[1])[0]
    assert requests[3]["messages"] == [{"role": "user", "content": "Find a TV."}]


def test_template_iterates_history_and_computes_with_numbers(tmp_path):
    source = (
        "{% for image in history %}#{{ loop.index }}{{ image }}{% endfor %}"
        "{{ history | length }} {{ 2 * turn_deg }}{{ history[-1:] }}{{ frame }}"
    )
    (tmp_path / "prompt.txt").write_text(source, encoding="utf-8-sig")
    requests = []
    with MockEndpoint(script_replies(requests, "left", "left", "stop")) as server:
        run_agent(server, prompt=str(tmp_path / "prompt.txt"))
    texts = [part.get("text") for part in requests[2]["messages"][0]["content"]]
    assert texts == ["#1", None, "#2", None, "2 60", None, None]


def test_unusable_prompt_file_and_key_are_named(tmp_path, monkeypatch):
    (tmp_path / "prompt.txt").write_text("{{ instruction }}", encoding="utf-16")
    with MockEndpoint() as server:
        with pytest.raises(InputError, match=r"prompt\.txt must be saved as UTF-8"):
            run_agent(server, prompt=str(tmp_path / "prompt.txt"))
        monkeypatch.setenv("OPENAI_API_KEY", "\u201ckey-in-quotes\u201d")
        with pytest.raises(InputError, match="OPENAI_API_KEY must be one line of ASCII"):
            run_agent(server)


def test_query_of_base_url_follows_path():
    with MockEndpoint(lambda _: "stop") as server:
        run_rollouts(OpenAIAgent(base_url=f"{server.url}/v1?api-version=2", model="mock"), SPECS[:1])
    assert server.last_path == "/v1/chat/completions?api-version=2"


def test_reads_content_parts_and_lone_surrogates():
    parts = [{"type": "thinking", "thinking": "right"}, {"type": "text", "text": "\ud800\nAction: left"}]
    response = {"choices": [{"message": {"content": parts}}]}
    with MockEndpoint(script_replies([], response, "stop")) as server:
        (rollout,) = run_agent(server, prompt="{{ previous_replies | join }}")
    assert (rollout.actions, rollout.error) == (("left", "stop"), None)


def test_max_steps_stops_without_request():
    with MockEndpoint(lambda _: "left left") as server:
        (rollout,) = run_agent(server, max_steps=3, history=0)
    assert rollout.actions == (*["left"] * 4, "stop")
    assert rollout.usage["model_calls"] == server.counts["requests"] == 2
    assert classify_failure(rollout, None, make_episode()) == "stuck"
    assert format_outcome(rollout).startswith("ran out of steps")


def test_uniform_history_starts_with_first_frame():
    assert [select_uniform_frames(count, 3) for count in (0, 2, 9)] == [[], [0, 1], [0, 3, 6]]


def test_unparsable_reply_is_counted_and_not_retried():
    with MockEndpoint(script_replies([], "A nice room.", "forward 900 m", "stop")) as server:
        (rollout,) = run_agent(server, fallback="right")
    assert (rollout.actions, rollout.error) == (("right", "right", "stop"), None)
    assert (rollout.usage["unparsable_replies"], rollout.usage["model_calls"], server.counts["requests"]) == (2, 3, 3)
    assert "900" in rollout.annotations[1]["unparsable"]


def test_consecutive_unparsable_replies_end_rollout():
    with MockEndpoint(lambda _: "Error code: 429") as server:
        (rollout,) = run_agent(server, max_unparsable=3)
    assert rollout.is_agent_error
    assert "3 replies in a row were unparsable" in rollout.error
    assert rollout.annotations[2]["reply"] == "Error code: 429"
    assert rollout.usage["unparsable_replies"] == server.counts["requests"] == 3


def test_results_depend_on_neither_faults_nor_concurrency():
    specs = [*SPECS, LOOKAHEAD]
    with MockEndpoint() as server:
        expected = run_agent(server, specs, concurrency=1)
    with MockEndpoint(fault_rate=0.3) as server:
        actual = run_agent(server, specs, {"retries": 20}, concurrency=4)
    assert len({rollout.actions for rollout in expected}) == len(specs)
    assert [replace(rollout, usage={}) for rollout in actual] == [replace(rollout, usage={}) for rollout in expected]
    fault_counts = [server.counts[fault] for fault in server.faults]
    assert min(fault_counts) > 0
    assert sum(rollout.usage.get("retried_calls", 0) for rollout in actual) == sum(fault_counts)
    assert sum(rollout.usage["model_calls"] for rollout in actual) == server.counts["requests"]


def test_retry_after_delays_retry():
    with MockEndpoint(fault_rate=1, faults=["429"], retry_after=0.3) as server:

        def stop_faults():
            wait_until(lambda: server.request_log)
            server.fault_rate = 0

        threading.Thread(target=stop_faults).start()
        server.reply = lambda _: "stop"
        (rollout,) = run_agent(server)
    assert rollout.actions == ("stop",)
    assert all(later[0] - earlier[0] >= 0.3 for earlier, later in itertools.pairwise(server.request_log))
    assert len(server.request_log) >= 2


@pytest.mark.parametrize("response", [{"error": "overloaded"}, {"choices": []}, ["text"]])
def test_malformed_response_is_infrastructure_error(response):
    with MockEndpoint(lambda _: response) as server:
        (rollout,) = run_agent(server, limits={"retries": 1})
    assert f"{server.url}/v1 did not return a chat completion" in rollout.error
    assert (rollout.is_agent_error, server.counts["requests"]) == (False, 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"base_url": None}, "agent.base_url"),
        ({"base_url": ""}, "agent.base_url.*http:// or https://"),
        ({"base_url": "http://127.0.0.1/v1/chat/completions"}, "must end before"),
        ({"histroy": 1}, "Did you mean 'history'"),
        ({"prompt": "Do {instruction}"}, "neither a file nor a template"),
        ({"prompt": "{{ instructions }}"}, "Did you mean 'instruction'"),
        ({"prompt": "{{ frame }} Do {instruction}"}, "Write {{ instruction }}"),
        ({"prompt": "{% if %}"}, "not a Jinja template"),
        ({"fallback": "wait"}, "agent.fallback 'wait'"),
        ({"request": {"stream": True}}, "cannot set model, messages or stream"),
    ],
)
def test_invalid_setting_is_named(settings, message):
    with MockEndpoint() as server, pytest.raises(InputError, match=message):
        arguments = {"base_url": server.url, "model": "mock"} | settings
        OpenAIAgent(**{name: value for name, value in arguments.items() if value is not None})


def test_base_url_is_not_read_from_environment(monkeypatch):
    with MockEndpoint() as server, pytest.raises(InputError, match=r"agent\.base_url"):
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        OpenAIAgent(model="mock")


def test_limits_hold_across_workers_and_run_resumes(tmp_path, monkeypatch):
    secret = "0123456789-of-the-test"
    monkeypatch.setenv("OPENAI_API_KEY", secret)

    def reply(request):
        # The secret straddles the point at which the stored text is truncated.
        return f"{'x' * 1985} {secret} {'x' * 9000}\nAction: {'stop' if len(list_images(request)) > 2 else 'forward'}"

    def run(workers, **settings):
        server.counts.clear()
        settings |= {"agent.base_url": server.url, "agent.model": "mock", "limits.backoff": 0.001}
        options = {"world": WORLD, "episodes": 200, "out": tmp_path, "progress": False}
        return navstress.run(agent="openai", workers=workers, settings=settings, **options)

    with MockEndpoint(reply, latency=0.005, fault_rate=0.1) as server:
        result = run(2, **{"limits.model_calls": 350, "agent.concurrency": 3})
        assert (server.counts["requests"], server.counts["peak_concurrency"]) == (350, 3)
        assert (result.exit_status, result.stopped_at_limit, result.rows[0]["errors"]) == (4, True, 0)
        completed_count = result.rows[0]["episodes"]
        with pytest.raises(navstress.NavstressError, match="too low to verify"):
            run(0, **{"limits.model_calls": 2})
        assert server.counts["requests"] == 2
        assert run(0, **{"limits.model_calls": 40}).rows[0]["episodes"] > completed_count > 80
    with ResultStore.open_for_reading(tmp_path) as store:
        (record,) = store.load_attack_records()
        rollout = store.load_rollout(1, SPECS[0])
    assert record.agent_task.usage["model_calls"] == sum(item.usage["model_calls"] for item in record.episode_results)
    text = rollout.annotations[0]["reply"]
    assert len(text) <= 4000
    assert text.endswith("Action: forward")
    assert "[redacted]" in text
    assert secret[:6] not in text
