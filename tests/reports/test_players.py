"""Tests the report's annotations, clean failures, breakdown and usage, for an agent that replies with chunks."""

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import navstress
from navstress.reports.episode_replay import list_replay_sources
from navstress.reports.players import limit_annotations, select_frame_steps
from navstress.runner.replay_renderer import ReplayRenderer
from tests.support.fake_agents import LightInvariantAgent

SECRET = "n0t-a-real-key-8d41c7"
MARKUP = "</script><img src=x onerror=\"document.title=1\"><!-- {{ 7*7 }} 'a' &amp;\n\u2028second line"


class ReplyingAgent(LightInvariantAgent):
    """Splits each left turn into a chunk. It gives up at its fourth call in the dark, and always for a bed or plant."""

    def __init__(self):
        self.step_annotations, self.step_usage = {}, {}

    def act(self, observation):
        self.steps += 1
        brightness = float(observation["rgb"].mean())
        self.step_annotations = {
            f"<b>reply</b> {SECRET}": f"call {self.steps} {SECRET} {MARKUP}",
            "brightness": brightness,
        }
        self.step_usage = {"prompt_tokens": 1000}
        if self.steps == 4 and "plant" in self.instruction:
            raise RuntimeError(f"<i>no plants</i> {SECRET}")
        if self.steps == 4 and (brightness < 40 or "bed" in self.instruction):
            return [{"turn_deg": 12.5}, {"linear_mps": 0.1, "angular_dps": 15, "duration_s": 0.5}, "stop"]
        if observation["expert_action"] == "left":
            return [{"turn_deg": 10}, {"turn_deg": 20}]
        return observation["expert_action"]


@pytest.fixture(scope="module")
def run_result(tmp_path_factory):
    settings = {"controls": {"trials": 1, "retests": 1, "chance": False}, "limits.error_share": 1}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("REPLYING_API_KEY", SECRET)
        run_directory = tmp_path_factory.mktemp("players")
        return navstress.run(
            agent=ReplyingAgent, attacks=["lamps-off"], episodes=3, workers=0, settings=settings, out=run_directory
        )


@pytest.fixture
def report_page(run_result, page):
    page.goto((run_result.run_directories[0] / "report.html").as_uri())
    return page


def test_player_opens_at_divergence_with_both_replies(run_result, report_page):
    divergence_step = run_result.attack_summaries[1].valid_results[0].left_path_at
    player = report_page.locator(".player").first
    for _ in range(2):
        clean, attacked = player.locator("output").all_text_contents()
        assert attacked == f"Step {divergence_step}: light 0x, turn 12.5deg"
        assert clean.startswith(f"Step {divergence_step}: light 1x") and "12.5" not in clean
        assert [text[:6] for text in player.locator(".string dd").all_text_contents()] == ["call 4", "call 4"]
        clean_brightness, attacked_brightness = map(float, player.locator(".number dd").all_text_contents())
        assert attacked_brightness < 40 < clean_brightness
        player.locator("input").fill("0")
        assert player.locator(".string dd").first.text_content().startswith("call 1")
        player.get_by_role("button", name=f"First difference: step {divergence_step}").click()


def test_chunk_keeps_its_reply_but_not_its_numbers(run_result, report_page):
    divergence_step = run_result.attack_summaries[1].valid_results[0].left_path_at
    player = report_page.locator(".player").first
    player.locator("input").fill(str(divergence_step))
    panel = player.locator(".step").last
    assert panel.locator("output").text_content().endswith("arc 0.05m 7.5deg")
    assert panel.locator("dt").text_content().endswith(f", from step {divergence_step}")
    assert panel.locator(".series path").get_attribute("d").count("M") == 4


def test_reply_stays_text_without_its_secret(run_result, report_page):
    assert SECRET not in (run_result.run_directories[0] / "report.html").read_text(encoding="utf-8")
    reply = report_page.locator(".player .string").first
    assert reply.locator("dd").text_content().endswith(MARKUP)
    assert reply.locator("dt").text_content().startswith("<b>reply</b>")
    assert report_page.locator(".step img, .step b, i").count() == 0
    assert report_page.title() == "navstress report"


def test_clean_failures_have_rows_and_players(report_page):
    rows = [row.locator("td").all_text_contents() for row in report_page.locator("#clean-failures tbody tr").all()]
    assert [tuple(row[:3]) for row in rows] == [
        ("test-001", "bed", "stopped at the wrong place"),
        ("test-002", "plant", "raised an exception"),
    ]
    anchors = [link.get_attribute("href") for link in report_page.locator("#clean-failures a").all()]
    stopped, raised = map(report_page.locator, anchors)
    assert stopped.locator("output").text_content().endswith("stop")
    assert raised.locator("output").text_content().endswith("(exception)")
    assert "<i>no plants</i>" in raised.locator(".string dd").last.text_content()


def test_breakdown_counts_goals_rooms_and_kinds(run_result, report_page, world):
    clean_row, attacked_row = report_page.locator("#breakdown tbody tr").all()

    def read_entries(row, column):
        return [" ".join(text.split()) for text in row.locator(f"[data-column={column}] li").all_text_contents()]

    assert clean_row.locator("b").first.text_content() == "2 of 3"
    assert read_entries(clean_row, "goal") == ["bed 1 of 1", "plant 1 of 1"]
    assert read_entries(attacked_row, "kind") == ["stopped at the wrong place 1"]
    summary = run_result.attack_summaries[1]
    replay = ReplayRenderer({}).render_replay(
        list_replay_sources(summary, summary.valid_results[0]), lambda step_count: [0]
    )
    room = world.stage(replay.episode.scene).find_room(replay.rollouts[1].rollout.poses[-1][:2])
    assert read_entries(attacked_row, "room") == [f"{room.kind} 1"]


def test_usage_table_has_totals(run_result, report_page):
    clean_summary = run_result.attack_summaries[0]
    call_count = sum(result.total_steps for result in clean_summary.attack_record.episode_results)
    clean_tokens, _, all_tokens = report_page.locator('#usage td[data-column="prompt tokens"]').all_text_contents()
    assert clean_tokens == f"{1000 * call_count:,}"
    assert int(all_tokens.replace(",", "")) > 1000 * call_count


def test_video_of_chunks_has_annotations(run_result):
    with av.open(navstress.replay(run_result.run_directories[0], "test-001")) as video:
        frames = [frame.to_ndarray(format="gray") for frame in video.decode(video=0)]
    assert len(frames) == run_result.attack_summaries[0].valid_results[1].steps + 8
    assert frames[0][-120:, :460].min() < 150


@given(st.integers(1, 1000), st.integers(0, 1000))
def test_frames_cover_the_ends_and_the_focus(step_count, focus_step):
    steps = select_frame_steps(step_count, focus_step)
    required_steps = {0, step_count - 1, *np.clip(range(focus_step - 4, focus_step + 12), 0, step_count - 1)}
    assert steps == sorted(set(steps)) and len(steps) <= 64
    assert required_steps <= set(steps) <= set(range(step_count))


def test_long_replies_are_whole_only_near_the_focus():
    annotations = {step: {"reply": 3995 * "x" + " left", "score": 0.5} for step in range(500)}
    limited = {step: dict(pairs) for step, pairs in limit_annotations(annotations, 300).items()}
    assert all(limited[step] == annotations[step] for step in range(280, 320))
    assert limited[0]["reply"].startswith("[shortened]") and limited[0]["reply"].endswith(" left")
    assert limited[0]["score"] == 0.5 and len(str(limited)) < 300_000
