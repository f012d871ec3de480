"""Annotations, usage, concurrency, replay forks and the limits on model calls."""

import contextlib
import inspect
import itertools
import pickle
import sys
import threading
import time
from dataclasses import replace
from email.utils import formatdate
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import navstress
from benchmarks.fixtures.mock_endpoint import MockEndpoint
from examples.streamvln_client import StreamVlnClient
from navstress.core.agent_runner import AgentRunner
from navstress.core.call_limiter import CALL_LIMIT_MESSAGE, CallLimiter
from navstress.core.errors import InputError
from navstress.core.records import Conditions, RolloutSpec, Switching
from navstress.core.replies import MAX_CHARACTERS_PER_STEP, MAX_VALUES_PER_STEP, sanitize_annotations
from navstress.core.rollout import BatchedRolloutRunner
from navstress.core.transient import get_retry_after
from navstress.runner.execution_options import ExecutionOptions
from navstress.runner.planner import plan_run
from tests.support.fake_world import FakeWorld, make_episode, run_rollouts
from tests.support.io_agents import GlobalGeneratorAgent, WaitingAgent, build_concurrent_runner
from tests.support.rollouts import run_trials

WORLD = "tests.support.fake_world:EpisodeWorld"
SPECS = [RolloutSpec(make_episode(number)) for number in range(6)]
LOOKAHEAD = RolloutSpec(make_episode(), Conditions(switching=Switching("heading")))


class HistoryAgent:
    """Its action depends on every frame since `reset`, and it erases each frame that it receives."""

    sensors = ("rgb",)

    def __init__(self, **members):
        vars(self).update(members)
        self.call_count = 0

    def reset(self, instruction, seed):
        self.total = seed

    def observe(self, observation):
        self.total = self.total * 31 + int(observation["rgb"].sum()) + int(observation["rgb"].mean() > 50)
        observation["rgb"][:] = 0

    def act(self, observation):
        self.call_count += 1
        self.step_annotations = {"brightness": observation["rgb"].mean()}
        self.observe(observation)
        return ["left", "right", "forward", ["forward", "left"], "forward"][self.total % 5]


def remove_reports(rollouts):
    return [replace(rollout, usage={}, annotations={}) for rollout in rollouts]


def test_observe_receives_every_frame_of_chunk():
    (rollout,) = run_rollouts(WaitingAgent(1), SPECS[:1])
    assert list(rollout.annotations) == list(range(rollout.steps))
    assert rollout.usage["frames"] == rollout.steps > rollout.usage["model_calls"] == rollout.agent_steps


def test_exception_in_observe_is_agent_error():
    agent = HistoryAgent(act=lambda _: ["left", "left"], observe=lambda _: 1 / 0)
    (rollout,) = run_rollouts(agent, SPECS[:1])
    assert (rollout.actions, rollout.is_agent_error) == (("left",), True)


def test_lookahead_keeps_annotations_of_selected_branch():
    (rollout,) = run_rollouts(HistoryAgent(), [LOOKAHEAD])
    assert {True, False} == set(rollout.lamps_on)
    assert all((values["brightness"] > 50) == rollout.lamps_on[step] for step, values in rollout.annotations.items())
    assert not rollout.usage


def test_members_with_common_names_are_private():
    def act(observation):
        agent.usage["tokens"] += 1
        agent.annotations[len(agent.annotations)] = "a screen"
        return "stop" if agent.usage["tokens"] == 3 else "left"

    members = {"annotations": {}, "usage": {"tokens": 0}, "concurrency": "high", "calls_per_step": 0, "can_retry": True}
    agent = HistoryAgent(act=act, observe=lambda first, second: None, **members)
    (rollout,) = run_rollouts(agent, SPECS[:1])
    assert (rollout.actions, len(agent.annotations)) == (("left", "left", "stop"), 3)
    assert not (rollout.annotations or rollout.usage)


def test_reports_become_storable_values():
    def act(observation):
        agent.step_annotations = {
            1: np.float32(0.5),
            "nan": float("nan"),
            "list": [1],
            "none": None,
            "key": "\ud800" * 3,
        }
        agent.step_usage = {"tokens": np.int64(2), "unknown": None, "infinite": float("inf")}
        return "stop"

    agent = HistoryAgent(act=act)
    (rollout,) = run_rollouts(agent, SPECS[:1])
    assert rollout.annotations == {0: {"1": 0.5, "nan": "nan", "list": "[1]", "key": "[redacted]"}}
    assert rollout.usage.keys() == {"tokens", "model_calls", "latency_s"}


def test_secrets_in_names_are_redacted(monkeypatch):
    monkeypatch.setenv("MODEL_API_KEY", "value-of-the-test")

    def act(observation):
        agent.step_annotations, agent.step_usage = {"a value-of-the-test": 1}, {"b value-of-the-test": 2}
        return "stop"

    agent = HistoryAgent(act=act)
    (rollout,) = run_rollouts(agent, SPECS[:1])
    assert (rollout.annotations, rollout.usage["b [redacted]"]) == ({0: {"a [redacted]": 1}}, 2)


@given(st.lists(st.integers(0, 6000), max_size=40))
def test_annotations_respect_size_limits(lengths):
    values = {f"name{index}": "x " * (length // 2) for index, length in enumerate(lengths)}
    limited = sanitize_annotations({0: values})[0]
    assert len(limited) == min(len(values), MAX_VALUES_PER_STEP)
    assert sum(map(len, limited.values())) <= MAX_CHARACTERS_PER_STEP
    if len(values) <= MAX_VALUES_PER_STEP and sum(map(len, values.values())) <= MAX_CHARACTERS_PER_STEP:
        assert limited == values


def test_concurrent_rollouts_equal_sequential_ones():
    actual = run_trials(build_concurrent_runner(WaitingAgent(), WaitingAgent), SPECS)
    assert remove_reports(actual) == remove_reports(run_rollouts(WaitingAgent(1), SPECS))
    assert len({rollout.actions for rollout in actual}) == len(SPECS)


def build_blocked_runner(release, **limits):
    """The first call waits for the event `release`."""
    call_indices = itertools.count()

    def act(observation):
        if next(call_indices) == 0:
            release.wait(60)
        return "left"

    def build_agent():
        return HistoryAgent(concurrent_rollouts=2, act=act)

    runner = build_concurrent_runner(build_agent(), build_agent, **limits)
    runner.pending.extend(SPECS)
    return runner


def test_slow_reply_does_not_stall_other_rollouts():
    release, finished = threading.Event(), []
    runner = build_blocked_runner(release)
    while len(finished) < len(SPECS) - 1:
        finished += runner.step()
    assert runner.is_busy
    release.set()
    while runner.is_busy:
        finished += runner.step()
    assert [rollout.steps for _, rollout in finished] == [20] * len(SPECS)


def test_hung_call_ends_only_its_rollout():
    release, finished = threading.Event(), []
    runner = build_blocked_runner(release, timeout=1)
    while runner.is_busy:
        finished += runner.step()
    release.set()
    (failed,) = [rollout for _, rollout in finished if rollout.error]
    assert "limits.step_timeout" in failed.error
    assert not failed.is_agent_error


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"concurrent_rollouts": 0}, "concurrent_rollouts must be a whole number"),
        ({"concurrent_rollouts": 2, "fork": None}, "pass its class"),
    ],
)
def test_invalid_concurrency_is_rejected(members, message):
    with pytest.raises(InputError, match=message):
        AgentRunner(HistoryAgent(**members), FakeWorld())


def test_replay_forks_equal_copies():
    agent = HistoryAgent(fork="replay")
    (actual,), (expected,) = run_rollouts(agent, [LOOKAHEAD]), run_rollouts(HistoryAgent(), [LOOKAHEAD])
    assert replace(actual, usage={}) == expected
    assert actual.usage["model_calls"] == agent.call_count == actual.agent_steps + actual.usage["replayed_steps"]
    assert actual.usage["replay_mismatches"] == 0


def test_replay_counts_changed_replies():
    actions = itertools.cycle(["left", "right", "forward"])
    (rollout,) = run_rollouts(HistoryAgent(fork="replay", act=lambda _: next(actions)), [LOOKAHEAD])
    assert 0 < rollout.usage["replay_mismatches"] < rollout.usage["replayed_steps"]


@pytest.mark.parametrize("max_calls", [1, 7, 50])
def test_limit_includes_forks_and_replays(max_calls):
    agent = HistoryAgent(fork="replay")
    (rollout,) = run_trials(build_concurrent_runner(agent, max_calls=max_calls), [LOOKAHEAD])
    assert (agent.call_count, rollout.error, rollout.is_agent_error) == (max_calls, CALL_LIMIT_MESSAGE, False)


def test_limit_includes_batches():
    batch_sizes = []

    def act_batch(agents, observations):
        batch_sizes.append(len(agents))
        return ["left"] * len(agents)

    agent_runner = AgentRunner(HistoryAgent(act_batch=act_batch), FakeWorld(), limiter=CallLimiter(10))
    run_trials(BatchedRolloutRunner(FakeWorld(), agent_runner, 0), SPECS)
    assert (max(batch_sizes), sum(batch_sizes)) == (4, 10)


def test_limit_reserves_declared_max_calls_per_act():
    def act(observation):
        agent.step_usage = {"model_calls": 2}
        return "left"

    agent = HistoryAgent(act=act)
    with pytest.raises(InputError, match="max_calls_per_act"):
        run_trials(build_concurrent_runner(agent, max_calls=10), SPECS[:1])
    agent = HistoryAgent(act=act, max_calls_per_act=3)
    (rollout,) = run_trials(build_concurrent_runner(agent, max_calls=10), SPECS[:1])
    assert rollout.usage["model_calls"] == 8


def test_limit_counts_calls_after_step_without_any():
    def act(observation):
        agent.call_count += 1
        if agent.call_count == 1:
            agent.step_usage["model_calls"] = 0
        return "left"

    agent = HistoryAgent(act=act, step_usage={})
    (rollout,) = run_trials(build_concurrent_runner(agent, max_calls=5), SPECS[:1])
    assert (agent.call_count, rollout.error) == (1 + 5, CALL_LIMIT_MESSAGE)


def test_worker_start_does_not_reset_server_state():
    instructions = []
    agent = HistoryAgent(fork="replay", reset=lambda instruction, seed: instructions.append(instruction))
    runner, worker_info = plan_run(None, agent, {}, world=WORLD, attacks=["dila"])[0].worker_spec()
    runner.close()
    assert "fork" in worker_info.capabilities
    assert not instructions


def test_copies_of_limiter_share_count_rate_and_pause():
    limiter = CallLimiter(10, calls_per_minute=1200)
    copy = pickle.loads(pickle.dumps(limiter))
    start_time = time.monotonic()
    for item in (limiter, copy, limiter):
        item.reserve_calls(1)
    assert time.monotonic() - start_time >= 0.1
    limiter.pause_calls(0.2)
    copy.reserve_calls(1)
    assert time.monotonic() - start_time >= 0.3
    assert limiter.get_remaining_count() == 6


def test_limit_is_rejected_on_cluster():
    plan = plan_run(None, "expert", {"limits.model_calls": 5}, world=WORLD)[0]
    with pytest.raises(InputError, match="cannot go with --cluster"):
        ExecutionOptions(cluster="unused").validate(plan)


@pytest.mark.parametrize(
    ("value", "expected"), [("7", 7), ("date", 60), ("soon", 0), ("nan", 0), ("-1", 0), ("1e99", 86400), (None, 0)]
)
def test_retry_after_formats(value, expected):
    cause, error = OSError(), RuntimeError()
    headers = {"Retry-After": formatdate(time.time() + 60, usegmt=True) if value == "date" else value}
    cause.response, error.__cause__ = SimpleNamespace(headers=headers), cause
    assert get_retry_after(error) == pytest.approx(expected, abs=5 * (value == "date"))


def test_bridged_agent_runs_concurrently_in_separate_processes(tmp_path):
    path = tmp_path / "agent.py"
    source = inspect.getsource(WaitingAgent)
    path.write_text(f"import os, random, threading, time\n{source}")
    settings = {"bridge.agent": sys.executable, "agent.concurrent_rollouts": 2}
    runner, _ = plan_run(None, f"{path}:WaitingAgent", settings, world=WORLD)[0].worker_spec()
    with contextlib.closing(runner):
        actual = run_trials(runner, SPECS)
    expected = run_rollouts(WaitingAgent(1), SPECS)
    assert [(item.actions, item.usage["frames"]) for item in actual] == [(item.actions, 20) for item in expected]
    assert len({rollout.annotations[19]["process"] for rollout in actual}) == 2


def test_multipart_example_survives_faults_and_lookahead(tmp_path):
    def run(server, name):
        settings = {"agent.url": f"{server.url}/eval_vln", "limits.backoff": 0, "limits.retries": 20}
        settings |= {"controls.trials": 1, "controls.retests": 1, "controls.chance": False}
        options = {"world": WORLD, "attacks": ["dila"], "episodes": 1, "progress": False}
        return navstress.run(agent=StreamVlnClient, settings=settings, out=tmp_path / name, **options).rows

    with MockEndpoint() as server:
        expected = run(server, "expected")
    with MockEndpoint(fault_rate=0.1) as server:
        actual = run(server, "actual")
    assert [row["success_rate"] for row in expected] == [1, 0]
    assert expected[1]["usage"]["replayed_steps"] > expected[1]["usage"]["replay_mismatches"] == 0
    assert actual[1]["usage"]["model_calls"] > expected[1]["usage"]["model_calls"]
    for row in (*expected, *actual):
        del row["usage"]
        row.pop("retries", None)
    assert actual == expected


@pytest.mark.parametrize(("agent_class", "expected"), [(WaitingAgent, "ok"), (GlobalGeneratorAgent, "FAILED")])
def test_check_replays_concurrently(agent_class, expected, tmp_path):
    findings = {
        finding.subject: finding for finding in navstress.check(agent_class, world=WORLD, out=tmp_path).findings
    }
    assert (findings["reset"].state, findings["concurrency"].state) == ("ok", expected)
    assert "model_calls" in findings["replies"].detail
    assert ("chunks of up to 3" in findings["contract"].detail) == (agent_class is WaitingAgent)


def test_check_limits_calls_of_replay_forks(tmp_path):
    with MockEndpoint() as server:
        settings = {"agent.url": f"{server.url}/eval_vln"}
        assert navstress.check(StreamVlnClient, world=WORLD, settings=settings, out=tmp_path).exit_status == 0
        server.counts.clear()
        with pytest.raises(navstress.NavstressError, match=CALL_LIMIT_MESSAGE):
            navstress.check(StreamVlnClient, world=WORLD, settings=settings | {"limits.model_calls": 50}, out=tmp_path)
        assert server.counts["requests"] == 50
