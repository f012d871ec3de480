"""`--attack regression`, which runs the findings of another run."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

import navstress
from navstress.core.records import Conditions, Corruption, Decal, LampSetting, Switching, WallTexture
from navstress.evaluation.database import FORMAT_VERSION
from navstress.runner.planner import plan_run
from tests.support.planted_regressions import AGENT, WORLD
from tests.support.result_builders import make_episode_result, write_run

pytestmark = pytest.mark.usefixtures("skip_html_report")

FRAGILE_AGENT = {"agent.failing_level": 0.3, "agent.period": 2}
CONTROLS = {"controls.trials": 2, "controls.retests": 2}


def run_agent(out, attacks, settings, **options):
    options = {"world": WORLD, "workers": 0} | options
    return navstress.run(agent=AGENT, attacks=attacks, settings=CONTROLS | settings, out=out, **options)


def run_regression(source, out, settings=None, **options):
    return run_agent(out, ["regression"], {"regression.run": str(source)} | (settings or {}), **options)


def plan_regression(source, settings=None, agent="expert"):
    settings = {"regression.run": str(source)} | (settings or {})
    (plan,) = plan_run(None, agent, settings, world=None, attacks=["regression"])
    return plan


def list_proposals(plan, episode):
    search = plan.attack_plans[1].attack.prepare(None, episode).search(None)
    return [conditions for proposal in search for conditions in proposal.conditions]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The even episodes fail at level 0.25 and with the lamps off."""
    run_directory = tmp_path_factory.mktemp("source")
    settings = FRAGILE_AGENT | {"sweep.levels": [0.25, 0.5]}
    run_agent(run_directory, ["lamps-off", "sweep"], settings, episodes=6)
    return run_directory


def test_same_agent_reproduces_findings_without_search(source, tmp_path):
    result = run_regression(source, tmp_path, FRAGILE_AGENT | {"regression.attacks": "sweep"})
    sweep_row, row = navstress.load(source).rows[2], result.rows[1]
    assert (row["episodes"], row["asr_confirmed"], row["confirmed_finds"]) == (6, sweep_row["asr_confirmed"], 3)
    assert row["search_steps"] == 3 * (1 + CONTROLS["controls.retests"])  # A failure takes one step.
    assert [episode["light_level"] for episode in result.episodes[6:]] == [0.25, None] * 3
    assert str(source) not in navstress.report(tmp_path, format="json")
    assert result.suites[0]["seed"] == 1  # The findings were selected with seed 0.


def test_fixed_agent_has_no_finding(source, tmp_path):
    row = run_regression(source, tmp_path, {"regression.attacks": "sweep"}).rows[1]
    assert row["asr_confirmed"] == 0 and row["search_steps"] > 0


def test_mildest_finding_runs_first(source, tmp_path):
    result = run_regression(source, tmp_path / "fragile", FRAGILE_AGENT, episodes=1)
    assert result.episodes[-1]["light_level"] == 0.25
    assert run_regression(source, tmp_path / "fixed", episodes=1).episodes[-1]["light_level"] == 0


def test_row_follows_findings_and_not_path(source, tmp_path):
    moved = shutil.copytree(source, tmp_path / "moved")
    expected = run_regression(source, tmp_path / "run").rows
    assert run_regression(moved, tmp_path / "run").rows == expected
    run_agent(moved, ["sweep"], FRAGILE_AGENT | {"sweep.levels": [0.2]}, episodes=6)
    assert [row["attack"] for row in run_regression(moved, tmp_path / "run").rows] == ["clean", *["regression"] * 2]
    run_agent(moved, ["lamps-off"], FRAGILE_AGENT, episodes=7)
    with pytest.raises(navstress.InputError, match="regression episodes"):
        run_regression(moved, tmp_path / "run")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"regression.run": ""}, "needs the run with the findings"),
        ({"regression.run": 404}, "404 is not a navstress run"),
        ({"regression.attacks": "swep"}, "sweep"),
        ({"regression.agents": "other"}, "PlantedAgent"),
        ({"tasks": "fetch"}, "task in regression.run"),
        ({"world.name": "homes"}, "the same --world"),
    ],
)
def test_invalid_settings_are_rejected(source, tmp_path, settings, message):
    with pytest.raises(navstress.InputError, match=message):
        run_regression(source, tmp_path, settings)


def test_refuted_finding_is_used_only_on_request(tmp_path):
    source = write_run(tmp_path, [make_episode_result(0, find_wins=4), make_episode_result(1)])
    assert plan_regression(source, {"regression.findings": "all"}).attack_plans[1].variant.startswith("run=1 findings")
    with pytest.raises(navstress.InputError, match="no unrefuted finding"):
        plan_regression(source)
    with pytest.raises(navstress.InputError, match="no confirmed finding"):
        plan_regression(source, {"regression.findings": "confirmed"})


@pytest.mark.parametrize(
    ("finding", "capabilities"),
    [
        (Conditions(3.0), {"relight"}),
        (Conditions(switching=Switching("places", lamp="hall")), {"relight", "set one lamp"}),
        (Conditions(lamps=(LampSetting("hall", 0.0),)), {"set one lamp"}),
        (Conditions(wallpaper=WallTexture("ff0000", 1.0)), {"change walls"}),
        (Conditions(decal=Decal("aW1hZ2U=", ())), {"carry a patch"}),
        (Conditions(corruptions=(Corruption("motor-failure", 5, 7),)), {"vary motion"}),
    ],
)
def test_every_kind_of_finding_is_proposed_unchanged(tmp_path, finding, capabilities):
    results = [make_episode_result(3), replace(make_episode_result(5, find_wins=0), find=finding)]
    plan = plan_regression(write_run(tmp_path, results))
    assert [(episode.id, episode.number) for episode in plan.file_episodes] == [("e3", 0), ("e5", 1)]
    assert [list_proposals(plan, episode) for episode in plan.file_episodes] == [[], [finding]]
    assert plan.attack_plans[1].attack.required_capabilities == capabilities


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_stored_formats_give_fixed_schedules(tmp_path, version):
    data_directory = Path(__file__).parents[1] / "data"
    with closing(sqlite3.connect(tmp_path / "results.sqlite")) as database:
        database.executescript((data_directory / f"{version}.sql").read_text())
    stored_episodes = json.loads((data_directory / f"{version}.json").read_text())["episodes"]
    plan = plan_regression(tmp_path, {"regression.findings": "all"})
    assert {episode.id for episode in plan.file_episodes} == {
        episode["episode"] for episode in stored_episodes if episode["attack"] != "clean"
    }
    proposals = [conditions for episode in plan.file_episodes for conditions in list_proposals(plan, episode)]
    (switched,) = (conditions for conditions in proposals if conditions.switching)
    assert (switched.level, switched.switching.rule, len(switched.switching.steps)) == (0.95, "schedule", 1)
    assert any(conditions.decal for conditions in proposals) == any(
        episode["attack"] == "patch" for episode in stored_episodes
    )


def test_chained_regression_avoids_original_seed(source, tmp_path):
    run_regression(source, tmp_path / "first", FRAGILE_AGENT)
    assert run_regression(tmp_path / "first", tmp_path / "second").suites[0]["seed"] == 2


def test_dry_run_counts_findings_of_each_episode(source):
    settings = {"regression.run": str(source), "regression.attacks": "sweep", "controls.chance": False}
    work = navstress.count_work(agent=AGENT, world=WORLD, attacks=["regression"], settings=settings)
    assert work[1]["rollouts"] == 3 + 6  # Three episodes have a finding, and each has a held-out clean trial.
