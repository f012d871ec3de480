"""Tests the HTML report in Chromium, the video, and the escaping in every export."""

import csv
import io
import re
import shlex
from dataclasses import replace
from xml.etree import ElementTree

import av
import numpy as np
import pytest

import navstress
from navstress.reports.episode_replay import list_replay_sources
from navstress.runner.replay_renderer import ReplayRenderer
from tests.support.fake_agents import StopInDarkAgent, TurnInDarkAgent
from tests.support.result_builders import make_episode_result, write_run

INJECTION_TEXT = '=1+1 </script><img src=x onerror="document.title=1"> $x^$ \\input{a} 5% & _b_ | \x1b[2J'


class FrameRecordingAgent(TurnInDarkAgent):
    name = INJECTION_TEXT
    first_frames: list = []  # noqa: RUF012 (deliberately shared by every fork)

    def select_action(self, rgb):
        if self.steps == 1:
            self.first_frames.append(rgb)
        return "stop" if self.steps == 60 else super().select_action(rgb)


@pytest.fixture(scope="module")
def run_result(tmp_path_factory):
    settings = {"sweep.levels": [0, 0.7], "sila.iterations": 1, "gates": [{"metric": "clean_success", "min": 0.01}]}
    run_directory = tmp_path_factory.mktemp("report") / "it's a run"
    return navstress.run(
        agent=FrameRecordingAgent, attacks=["sweep", "dila"], episodes=2, settings=settings, out=run_directory
    )


def open_report(page, run_directory):
    page.goto((run_directory / "report.html").as_uri())


def test_report_shows_summary_with_escaped_names(run_result, page):
    open_report(page, run_result.run_directories[0])
    assert page.inner_text("#summary p").startswith(f"Under normal light, {INJECTION_TEXT} succeeds in 2 of 2 episodes")
    assert page.title() == "navstress report"
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    assert page.locator(".charts img, #levels img").count() == 4


@pytest.mark.parametrize("width", [360, 1400])
def test_report_fits_viewport_width(run_result, page, width):
    page.set_viewport_size({"width": width, "height": 800})
    open_report(page, run_result.run_directories[0])
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def count_scrolling_tables(page):
    return page.evaluate(
        "[...document.querySelectorAll('.scroll')].filter((box) => box.scrollWidth > box.clientWidth).length"
    )


def test_tables_fit_1280_pixels(run_result, page, tmp_path):
    page.set_viewport_size({"width": 1280, "height": 800})
    open_report(page, run_result.run_directories[0])
    assert count_scrolling_tables(page) == 0
    metrics = dict.fromkeys(("spl", "sel", "ndtw", "rooms_visited", "distance_to_goal"), 10.25)
    results = [replace(make_episode_result(number, number > 2, number % 5), metrics=metrics) for number in range(9)]
    write_run(tmp_path, results, name="organization/" + 6 * "checkpoint_0123")
    (tmp_path / "report.html").write_text(navstress.report(tmp_path, format="html"), encoding="utf-8")
    open_report(page, tmp_path)
    page.click("#findings summary")
    assert page.locator("#results th").count() == 15 and page.locator(".scroll").count() == 3
    assert count_scrolling_tables(page) == 0


def test_player_seeks_and_plays(run_result, page):
    open_report(page, run_result.run_directories[0])
    player = page.locator(".player").first
    player.locator("input").fill("0")
    start_transform = player.locator(".map path").last.get_attribute("transform")
    assert player.locator("output").first.inner_text().startswith("Step 1: light 1x")
    player.get_by_role("button", name="Play").click()
    player.locator("output").first.filter(has_not_text=re.compile("Step [1-4]:")).wait_for()
    assert player.locator(".map path").last.get_attribute("transform") != start_transform
    assert player.locator("img").first.evaluate("(image) => parseFloat(image.style.objectPosition.split(' ')[1])") > 0


def test_findings_sort_hidden_rows_and_escape_instructions(tmp_path, page):
    results = [make_episode_result(number, find_wins=number % 5) for number in range(230)]
    results = [replace(result, episode=replace(result.episode, instruction=INJECTION_TEXT)) for result in results]
    write_run(tmp_path, results)
    (tmp_path / "report.html").write_text(navstress.report(tmp_path, format="html"), encoding="utf-8")
    open_report(page, tmp_path)
    assert page.locator("article").count() == 20 and INJECTION_TEXT in page.inner_text("article h3")
    for expected_first_id in ("e0", "e229"):
        page.get_by_role("button", name="episode").click()
        assert page.inner_text("#findings tbody tr:visible td") == expected_first_id
    page.click(".show-all")
    assert page.locator("#findings tbody tr:visible").count() == 230


def test_player_names_dimmed_lamp(page, tmp_path):
    settings = {"controls": {"trials": 1, "retests": 1, "chance": False}}
    run_result = navstress.run(
        agent=StopInDarkAgent, attacks=["lamp-margin"], episodes=1, settings=settings, out=tmp_path
    )
    (setting,) = run_result.attack_summaries[1].valid_results[0].find.lamps
    open_report(page, tmp_path)
    clean, attacked = page.locator("article .step output").all_text_contents()
    assert ": light 1x" in clean and f": {setting.lamp} {setting.level:g}x" in attacked


def test_replay_command_writes_video(run_result, page, navstress_command):
    open_report(page, run_result.run_directories[0])
    status, path, _ = navstress_command(*shlex.split(page.text_content("article > code"))[1:])
    with av.open(path.strip()) as video:
        frames = [frame.to_ndarray(format="gray") for frame in video.decode(video=0)]
    assert status == 0 and len(frames) == 60 + 8
    clean, attacked = (frames[0][60:370, left : left + 400].mean() for left in (30, 500))
    assert attacked < clean / 2


def test_replay_frames_match_agent_observations(run_result):
    summary = run_result.attack_summaries[1]
    replay = ReplayRenderer({}).render_replay(
        list_replay_sources(summary, summary.valid_results[0]), lambda step_count: [0]
    )
    for rollout_frames in replay.rollouts:
        assert any(np.array_equal(rollout_frames.frames[0], frame) for frame in FrameRecordingAgent.first_frames)


def test_every_export_escapes_names(run_result):
    def export_report(format):
        return navstress.report(*run_result.run_directories, format=format)

    assert next(csv.DictReader(io.StringIO(export_report("csv"))))["agent"] == f"'{INJECTION_TEXT}"
    assert r"\$x\^{}\$ \textbackslash{}input\{a\} 5\% \& \_b\_" in export_report("latex")
    assert r"\</script\>" in export_report("markdown") and r"\_b\_ \|" in export_report("markdown")
    assert INJECTION_TEXT[:-5] in ElementTree.fromstring(export_report("junit")).find("*/testcase").get("name")
    assert "\x1b" not in export_report("table")
    assert run_result.dataframe()["agent"].tolist() == [INJECTION_TEXT] * 3
    assert len(run_result.dataframe("episodes")) == 6


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("report {} --format pdf", "Choose from: table"), ("replay {} test-9", "Choose from: test-000, test-001"),
     ("replay {} test-000 --attack sila", "Choose from: clean"), ("report {}/nowhere", "not a navstress run")],
)  # fmt: skip
def test_unknown_names_list_valid_choices(run_result, navstress_command, arguments, expected):
    status, _, message = navstress_command(
        *(token.format(run_result.run_directories[0]) for token in arguments.split())
    )
    assert status == 2 and expected in message


def test_later_report_reuses_cached_players(run_result, monkeypatch):
    def fail_to_render(*arguments):
        raise AssertionError("The player was rendered again.")

    monkeypatch.setattr(ReplayRenderer, "render_replay", fail_to_render)
    (run_directory,) = run_result.run_directories
    sprites = re.findall(r"data:image/webp[^\"]+", navstress.report(run_directory, format="html"))
    assert sprites and sprites == re.findall(r"data:image/webp[^\"]+", (run_directory / "report.html").read_text())
