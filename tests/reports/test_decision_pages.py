"""Tests what a report opens with, the page of a comparison, and the display in a notebook."""

import itertools
import re
from dataclasses import replace

import pytest

import navstress
from benchmarks.fixtures.planted_envelope import build_results
from navstress.core.errors import InputError
from navstress.core.everyday_records import Daylight, RealCamera, Surfaces
from navstress.core.records import Conditions, LampSetting
from navstress.evaluation.gates import GateResult, compute_exit_status
from navstress.reports.abbreviations import LabelAbbreviations
from navstress.reports.condition_descriptions import format_lamp_name
from navstress.reports.decision import make_decision
from navstress.reports.finding_factors import list_factors
from tests.support.paths import REPOSITORY_ROOT
from tests.support.result_builders import make_episode_result, write_run

NAME = "<img src=x onerror=alert(1)> $x$"
SUNLIGHT = Conditions(daylight=Daylight(sky_lux=9000, sun_lux=50_000), camera=RealCamera())
WARM_BULB = Conditions(lamps=(LampSetting("hall", kelvin=2200),), camera=RealCamera())
AGENT_SOURCE = """
import os
from examples.my_agent import Cautious

class Sampling(Cautious):
    def reset(self, instruction, seed):
        self.turns = [("left", "right")[byte % 2] for byte in os.urandom(6)]

    def act(self, observation):
        action = super().act(observation)
        return self.turns.pop() if self.turns else action

class Banded(Cautious):
    def act(self, observation):
        is_clipped = self.darkest and observation["rgb"].mean() > 150
        return "stop" if is_clipped else super().act(observation)
"""


def make_finding(number, conditions, lux, find_wins=0):
    return replace(make_episode_result(number, find_wins=find_wins), find=conditions, illuminance_lux=lux)


def open_html(page, directory, html):
    (directory / "report.html").write_text(html, encoding="utf-8")
    page.goto((directory / "report.html").as_uri())


def assert_fits_widths(page):
    """No table scrolls on a desktop, and the page itself never scrolls sideways."""
    for width in (400, 1280, 1920):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        overflows = page.evaluate("[...document.querySelectorAll('.scroll')].map((e) => e.scrollWidth - e.clientWidth)")
        assert width == 400 or not any(overflows)


@pytest.mark.parametrize("statuses", list(itertools.product(("passed", "failed", "undecided"), repeat=2)))
@pytest.mark.parametrize("is_comparison", [False, True])
def test_decision_agrees_with_exit_status(statuses, is_comparison):
    gate_results = [GateResult("gate", status, "") for status in statuses]
    exit_status = compute_exit_status(gate_results)
    decision = make_decision(gate_results, exit_status, is_comparison)
    assert decision.status == decision.gate_results[0].status == {0: "passed", 1: "failed", 4: "undecided"}[exit_status]
    assert decision.headline.startswith(("May ship", "The candidate may replace")) == (exit_status == 0)


def test_errors_or_missing_gates_give_no_decision():
    assert make_decision([], 0, False).headline.startswith("No decision")
    assert make_decision([GateResult("errors", "failed", "")], 3, True).headline.startswith("No decision")


@pytest.mark.parametrize(
    "conditions, lux, expected",
    [
        (Conditions(level=0.1), 16, ["darkness"]),
        (Conditions(level=0.0), None, ["darkness"]),
        (Conditions(level=0.3), 48, ["dimmed lamps"]),
        (Conditions(level=1.8), 290, ["bright lamps"]),
        (replace(SUNLIGHT, level=0.0), 400, ["sunlight", "dimmed lamps"]),
        (WARM_BULB, 160, ["bulb color"]),
        (Conditions(lamps=(LampSetting("hall", 0.1),)), 22, ["darkness"]),
        (Conditions(lamps=(LampSetting("hall", 0.5),)), 80, ["uneven lamps"]),
        (Conditions(surfaces=Surfaces(), camera=RealCamera(pitch_offset_deg=-3)), 160, ["a shifted camera"]),
    ],
)
def test_factors_name_what_finding_changes(conditions, lux, expected):
    assert [factor.name for factor in list_factors(make_finding(0, conditions, lux))] == expected


@pytest.mark.parametrize(
    "name, expected", [("lamp 1", "lamp 1"), ("floor lamp", "the floor lamp"), ("bedroom 2", "the bedroom 2 light")]
)
def test_numbered_lamp_has_no_article(name, expected):
    assert format_lamp_name(name) == expected


def test_label_is_shortened_only_if_attack_name_is_unambiguous():
    (row,) = build_results([]).attack_summaries
    first, second = (
        replace(row, attack_record=row.attack_record._replace(variant=f"factors=light, samples={count}"))
        for count in (4, 8)
    )
    assert LabelAbbreviations([first, first, None]).shorten_labels(f"in {first.label}.") == "in everyday-random."
    ambiguous = LabelAbbreviations([first, second])
    assert ambiguous.shorten_labels(first.label) == first.label and not ambiguous.describe_settings()


def test_key_findings_prefer_common_lit_factors_and_omit_refuted(page, tmp_path):
    findings = [(Conditions(level=0.05), 8, 0)] * 5 + [(WARM_BULB, 160, 0)] + [(SUNLIGHT, 600, 0)] * 2
    findings += [(Conditions(level=1.8), 290, 5)] * 9
    write_run(tmp_path, [make_finding(number, *finding) for number, finding in enumerate(findings)])
    open_html(page, tmp_path, navstress.report(tmp_path, format="html"))
    titles = [" ".join(text.split()) for text in page.locator(".key-finding h3").all_inner_texts()]
    assert titles == ["1. Sunlight confirmed", "2. Bulb color confirmed", "3. Darkness confirmed"]
    assert "2 episodes have a finding" in page.inner_text(".key-finding") and "sun" in page.inner_text(".suggestion")
    assert page.inner_text(page.get_attribute(".key-finding a", "href") + " h3").startswith("e6")


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    settings = {"sweep.levels": [0.1, 0.9], "controls": {"trials": 0, "retests": 0, "chance": False}}
    options = {"agent": f"{REPOSITORY_ROOT}/examples/my_agent.py:Cautious", "attacks": ["sweep"], "episodes": 6}
    return [
        navstress.run(
            **options, world="test-0", settings=settings | {"agent.darkest": darkest}, out=directory / name, workers=0
        )
        for name, darkest in (("old", 0), ("new $x$ <b>", 45))
    ]


def test_report_leads_with_decision_and_pictures(two_runs, page):
    page.goto((two_runs[1].run_directories[0] / "report.html").as_uri())
    selectors = ("#decision", "#levels", ".key-finding", "#findings", "#results")
    offsets = [page.locator(selector).first.bounding_box()["y"] for selector in selectors]
    assert offsets == sorted(offsets)
    sources = page.locator(".stills").first.locator("img").evaluate_all("(images) => images.map((image) => image.src)")
    assert len(sources) == 3 and sources[0] != sources[1]
    assert_fits_widths(page)


def test_comparison_page_plays_both_agents_under_failing_light(two_runs, page, tmp_path, navstress_command):
    directories = [run.run_directories[0] for run in two_runs]
    status, output, _ = navstress_command(
        "compare", *directories, "--max-drop=0.05", "--html", tmp_path / "report.html"
    )
    page.goto((tmp_path / "report.html").as_uri())
    assert status == 1 and page.inner_text("h1") == "The candidate may not replace the baseline"
    assert "new $x$ <b>" in page.inner_text("#decision")
    assert "cautious (darkest=45) in " in page.inner_text("#decision")
    (drop,) = page.locator("#decision .drops li").all_inner_texts()
    assert output.endswith(f"- {drop}\n\nThe candidate may not replace the baseline.\n")
    assert drop.startswith("Light level 0.1 (") and " lux at " in drop and drop.endswith("from 100% to 0%.")
    assert page.locator(".changes tr.failed").count() == 1 and page.locator(".regression").count() == 6
    baseline, candidate = page.locator(".regression").first.locator(".rollout figcaption").all_inner_texts()
    assert baseline.startswith("Baseline reached the goal") and candidate.startswith("Candidate stopped")
    assert "lamps at 0.1x" in baseline and "lamps at 0.1x" in candidate
    assert_fits_widths(page)


def test_suite_report_finds_rollouts_of_nondeterministic_agents(page, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT)
    (tmp_path / "sampling.py").write_text(AGENT_SOURCE)
    agents = "".join(
        f'[[agents]]\nspec = "sampling.py:Sampling"\nname = "{name}"\narguments = {{ darkest = {darkest} }}\n'
        for name, darkest in (("old", 0), (NAME, 255))
    )
    (tmp_path / "suite.toml").write_text(f'attacks = ["sweep", "everyday-random"]\nworld = "test-0"\n{agents}')
    settings = {"sweep.levels": [0.5], "everyday-random.samples": 1, "everyday.factors": ["mount"]}
    comparison = navstress.compare(
        tmp_path / "suite.toml", max_drop=0.05, episodes=3, settings=settings, workers=0, out=tmp_path / "run"
    )
    page.goto((comparison.run_directory / "report.html").as_uri())
    assert NAME in page.inner_text("#decision") and not page.locator(".key-finding").count()
    text = page.inner_text("body")
    assert text.count("factors=mount") == 1 and "everyday-random ran with factors=mount, samples=1." in text
    assert "no held-out trials were run" not in text and "not confirmed" not in text
    assert str(comparison).count("factors=mount") == 1
    rows = [text.split()[0].rstrip(",") for text in page.locator(".regression > .note").all_inner_texts()]
    assert rows == ["clean", "sweep", "everyday-random"]
    for regression in page.locator(".regression").all():
        baseline, candidate = (
            text.partition(": ")[2] for text in regression.locator(".rollout figcaption").all_inner_texts()
        )
        assert baseline == candidate


def test_comparison_page_names_errors_and_creates_directory(tmp_path):
    results = [make_episode_result(number) for number in range(8)]
    write_run(tmp_path / "old", results)
    write_run(tmp_path / "new", [replace(result, error="ConnectionError: refused") for result in results])
    with pytest.raises(InputError, match="--html must name a file"):
        navstress.compare(tmp_path / "old", tmp_path / "new", html=tmp_path)
    navstress.compare(tmp_path / "old", tmp_path / "new", html=tmp_path / "pages/page.html")
    assert "refused (in the candidate" in (tmp_path / "pages/page.html").read_text(encoding="utf-8")


def test_margin_players_stay_on_their_side_of_nominal(page, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY_ROOT)
    (tmp_path / "agents.py").write_text(AGENT_SOURCE)
    settings = {"margin.step": 0.5, "controls": {"trials": 0, "retests": 1, "chance": False}}
    options = {
        "agent": f"{tmp_path}/agents.py:Banded",
        "attacks": ["margin"],
        "world": "test-0",
        "episodes": 4,
        "workers": 0,
    }
    runs = [
        navstress.run(**options, settings=settings | {"agent.darkest": darkest}, out=tmp_path / str(darkest))
        for darkest in (0, 30)
    ]
    navstress.compare(*runs, html=tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    sides = [
        tuple(float(re.search(pattern, text)[1]) < 1 for pattern in (r"level ([\d.]+)", r"light ([\d.]+)x, stop"))
        for text in page.locator(".regression").all_inner_texts()
    ]
    assert set(sides) == {(True, True), (False, False)}


def test_notebook_shows_tables_without_scripts_or_global_styles(two_runs, page, tmp_path):
    fragments = [two_runs[1]._repr_html_(), navstress.compare(*two_runs, max_drop=0.05)._repr_html_()]
    open_html(page, tmp_path, '<meta charset="utf-8"><table><tr><td id="other">a</table>' + "".join(fragments))
    run_text, comparison_text = page.locator(".navstress.tex2jax_ignore").all_inner_texts()
    assert "succeeds in 6 of 6 episodes" in run_text and "may not replace" in comparison_text
    assert "new $x$ <b>" in comparison_text and not page.locator("script").count()
    assert page.evaluate("getComputedStyle(other).borderBottomWidth") == "0px"
