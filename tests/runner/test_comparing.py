"""`navstress compare SUITE.toml`, on agents with planted regressions."""

import contextlib
import json
import signal
import sqlite3
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import navstress
from navstress.attacks.lighting.baselines import LightSweepAttack
from navstress.core.records import CLEAN, Rollout
from navstress.evaluation.episode_result import ConfirmationSettings
from navstress.evaluation.level_survey import survey_levels
from navstress.evaluation.statistics import ClusteredCounts
from navstress.runner.execution_options import ExecutionOptions
from tests.support.comparison_suites import compare_suite, count_rollouts, write_suite
from tests.support.fake_world import make_episode, run_evaluation
from tests.support.planted_regressions import AGENT, WORLD, ManyScenesWorld, PlantedAgent
from tests.support.polling import wait_until

NOISY_AGENTS = {"baseline": "dim_failure_rate = 0.1", "candidate": "dim_failure_rate = 0.1, salt = 1"}


def get_episode_counts(comparison):
    return {
        (difference.attack.split()[0], difference.level): difference.episodes for difference in comparison.differences
    }


@pytest.mark.usefixtures("skip_html_report")
def test_identical_agents_pass_on_trial_zero_alone(tmp_path, monkeypatch):
    started_agents = []
    start_executor = ExecutionOptions.start_executor

    def record_start(self, plan, *arguments):
        started_agents.append(plan.label)
        return start_executor(self, plan, *arguments)

    monkeypatch.setattr(ExecutionOptions, "start_executor", record_start)
    comparison = compare_suite(tmp_path)
    assert comparison.exit_status == 0 and not comparison.notes
    assert set(get_episode_counts(comparison).values()) == {200}
    assert count_rollouts(tmp_path / "run") == 2 * (3 * 200 + 2)  # The determinism probe adds two.
    assert started_agents == ["old", "new"]


def test_regression_in_dim_light_fails_in_first_block(tmp_path, navstress_command):
    suite, junit_path = write_suite(tmp_path, candidate="failing_level = 0.3, period = 2"), tmp_path / "gates.xml"
    status, output, _ = navstress_command(
        "compare", suite, "--max-drop", 0.05, "--workers", 0, "--out", tmp_path / "run", "--junit", junit_path
    )
    assert status == 1
    assert "at level 0.25 in 50 episodes; 1 of 2 levels failed" in output and "e0, e2, e4" in output
    assert junit_path.read_text() == (tmp_path / "run" / "junit.xml").read_text()
    assert len(ElementTree.parse(junit_path).findall(".//failure")) == 1


@pytest.mark.usefixtures("skip_html_report")
def test_passed_conditions_stop_running(tmp_path):
    comparison = compare_suite(tmp_path, **NOISY_AGENTS, episodes=300, max_drop=0.04)
    counts = get_episode_counts(comparison)
    assert counts["clean", None] == counts["sweep", 0.5] < counts["sweep", 0.25]
    assert count_rollouts(tmp_path / "run") == 2 * (sum(counts.values()) + 2)
    assert "drops by at most 4.0%" in navstress.report(tmp_path / "run", format="html")


@pytest.mark.parametrize("repeat", ["", "study 1"])
def test_survey_never_reruns_agent_exception(repeat):
    def run_trials(specs):
        return [
            Rollout(False, error="planted", is_agent_error=True) if spec.conditions != CLEAN else Rollout(True)
            for spec in specs
        ]

    controls = ConfirmationSettings(trials=0, retests=0, chance=False)
    evaluation = survey_levels(make_episode(), LightSweepAttack(levels=(0.25,)), controls, 0, repeat)
    result, specs = run_evaluation(evaluation, run_trials)
    assert len({spec for spec in specs if spec.conditions != CLEAN}) == 1
    assert result.survey == ((0.25, False), (1.0, True)) and len(result.exceptions) == 1


@pytest.mark.usefixtures("skip_html_report")
def test_stored_comparison_gives_same_result(tmp_path, navstress_command):
    comparison = compare_suite(tmp_path, **NOISY_AGENTS, max_drop=0.15)
    run_directory = tmp_path / "run"
    assert comparison.exit_status == 0 and navstress.compare(run_directory) == comparison
    for command in ("compare", "report"):
        status, output, _ = navstress_command(command, run_directory)
        assert status == 0 and str(comparison) in output
    assert navstress.compare(run_directory, max_drop=0.01).exit_status == 4
    status, _, error = navstress_command("compare", run_directory, run_directory, "--max-drop", 0.15)
    assert status == 2 and "fixed-sample" in error


@pytest.mark.usefixtures("skip_html_report")
def test_report_has_no_fixed_sample_interval(tmp_path, monkeypatch):
    compare_suite(tmp_path, **NOISY_AGENTS, episodes=50)

    def reject_sample(self):
        assert not self.episodes  # The chance rate is estimated from no trials.

    for name in ("estimate_rate", "estimate_difference"):
        monkeypatch.setattr(ClusteredCounts, name, reject_sample)
    assert navstress.report(tmp_path / "run", format="html")
    row = json.loads(navstress.report(tmp_path / "run", format="json"))["rows"][1]
    assert 0.5 < row["success_rate_low"] < row["success_rate"] < row["success_rate_high"]


@pytest.mark.usefixtures("skip_html_report")
def test_result_ignores_limits_and_extension(tmp_path):
    expected = compare_suite(tmp_path, **NOISY_AGENTS, max_drop=0.1, out="expected")
    assert compare_suite(tmp_path, **NOISY_AGENTS, max_drop=0.1, episodes=70).exit_status == 4
    statuses = []
    while not statuses or statuses[-1] == 4:
        comparison = compare_suite(tmp_path, **NOISY_AGENTS, max_drop=0.1, settings={"limits.steps": 1100})
        statuses.append(comparison.exit_status)
        assert len(statuses) < 20
    assert len(statuses) > 1
    assert (comparison.differences, comparison.gate_results) == (expected.differences, expected.gate_results)


@pytest.mark.usefixtures("skip_html_report")
def test_result_ignores_workers_and_kills(tmp_path):
    expected = compare_suite(tmp_path, **NOISY_AGENTS, max_drop=0.1, out="expected")
    run_directory = tmp_path / "run"
    arguments = ["compare", tmp_path / "suite.toml", "--max-drop", "0.1", "--workers", "1", "--out", run_directory]

    def has_second_block():
        with contextlib.suppress(sqlite3.Error):
            return (run_directory / "results.sqlite").exists() and count_rollouts(run_directory) > 350

    with subprocess.Popen([sys.executable, "-m", "navstress", *arguments]) as process:
        try:
            wait_until(lambda: has_second_block() or process.poll() is not None, 120)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    comparison = compare_suite(tmp_path, **NOISY_AGENTS, max_drop=0.1, workers=2)
    assert (comparison.differences, comparison.gate_results) == (expected.differences, expected.gate_results)
    assert count_rollouts(run_directory) == count_rollouts(tmp_path / "expected")


def test_errors_stop_comparison_until_retried(tmp_path, monkeypatch):
    act = PlantedAgent.act

    def time_out(self, observation):
        if self.salt and self.index % 5 == 0:
            raise TimeoutError("planted")
        return act(self, observation)

    options = {"candidate": "salt = 1", "max_drop": 0.2, "settings": {"limits.retries": 0}}
    with monkeypatch.context() as patch:
        patch.setattr(PlantedAgent, "act", time_out)
        comparison = compare_suite(tmp_path, **options)
    assert comparison.exit_status == navstress.load(tmp_path / "run").exit_status == 3
    assert "planted" in str(comparison) and set(get_episode_counts(comparison).values()) == {50}
    assert compare_suite(tmp_path, **options).exit_status == 3
    assert compare_suite(tmp_path, **options, retry_errors=True).exit_status == 0


@pytest.mark.parametrize("scene_count", [1, 5])
def test_few_scenes_pass_with_note(tmp_path, scene_count):
    comparison = compare_suite(tmp_path, attacks=(), settings={"world.scene_count": scene_count})
    assert comparison.exit_status == 0 and "only for the tested scenes" in str(comparison)


@pytest.mark.parametrize(("attack", "exit_status"), [("margin", 1), ("random-light-best", 1), ("defocus-blur", 0)])
@pytest.mark.usefixtures("skip_html_report")
def test_attacks_with_common_conditions(tmp_path, attack, exit_status):
    settings = {"random-light-best.draws": 5, "margin.step": 0.25}
    comparison = compare_suite(tmp_path, "", "failing_level = 0.6", [attack], max_drop=0.2, settings=settings)
    assert comparison.exit_status == exit_status


def test_floor_is_undecided(tmp_path):
    comparison = compare_suite(tmp_path, attacks=["lamps-off"], max_drop=0.2)
    assert [gate_result.status for gate_result in comparison.gate_results] == ["passed", "undecided"]
    assert "at the floor" in comparison.gate_results[1].reason
    assert get_episode_counts(comparison)["lamps-off", None] <= 100


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            (["--set", f"attacks={attack}"], f"{attack} depend on the agent")
            for attack in ("sila", "dila", "blackout", "random-blackout", "texture-ga", "patch")
        ),
        (["--set", f"agents={AGENT}"], "two agents with different names"),
        (["--max-drop", "5"], "a fraction from 0 to 1"),
        (["--episodes", "0"], "episodes"),
    ],
)
def test_invalid_suite_is_rejected_before_running(tmp_path, navstress_command, arguments, message):
    suite = write_suite(tmp_path)
    status, _, error = navstress_command("compare", suite, "--max-drop", 0.05, "--out", tmp_path / "run", *arguments)
    assert status == 2 and message in error
    assert not (tmp_path / "run").exists()


def test_arguments_must_match_mode(tmp_path, navstress_command):
    run_directory = tmp_path / "run"
    navstress.run(agent=AGENT, world=WORLD, episodes=2, workers=0, out=run_directory)
    assert "needs --max-drop" in navstress_command("compare", write_suite(tmp_path))[2]
    assert "was not made by" in navstress_command("compare", run_directory)[2]
    assert "need a suite" in navstress_command("compare", run_directory, run_directory, "--episodes", 5)[2]


@pytest.mark.usefixtures("skip_html_report")
def test_regression_gives_common_conditions_with_new_seed(tmp_path):
    source = tmp_path / "source"
    options = {"world": WORLD, "attacks": ["margin"], "episodes": 50, "workers": 0}
    navstress.run(agent=AGENT, **options, settings={"agent.failing_level": 0.3, "margin.step": 0.25}, out=source)
    settings = {"regression.run": str(source)}
    comparison = compare_suite(tmp_path, "", "failing_level = 0.3", ["regression"], settings=settings)
    assert [gate_result.status for gate_result in comparison.gate_results] == ["undecided", "failed"]
    assert navstress.load(tmp_path / "run").suites[0]["seed"] == 1
    with pytest.raises(navstress.InputError, match="biased"):
        compare_suite(tmp_path, attacks=["regression"], settings=settings | {"seed": 0})


@pytest.fixture
def small_blocks(monkeypatch, skip_html_report):
    monkeypatch.setattr("navstress.runner.comparison_planner._MIN_BLOCK_SIZE", 10)


def compare_small_suite(directory, candidate="dim_failure_rate = 0.4", max_drop=0.4, name="new", **options):
    """Level 0.25 stays undecided for all 40 episodes. By default, level 0.5 passes in 20."""
    suite = write_suite(directory, candidate=candidate)
    suite.write_text(suite.read_text().replace('"new"', f'"{name}"'))
    settings = {"limits.retries": 0, "limits.error_share": 0.2}
    options = {"out": directory / "run", "workers": 0, "episodes": 40, "settings": settings} | options
    comparison = navstress.compare(suite, max_drop=max_drop, **options)
    return comparison.differences, comparison.gate_results


@pytest.mark.parametrize(
    "changes", [{"max_drop": 0.15}, {"name": "newer", "candidate": "failing_level = 0.6, period = 3"}], ids=str
)
def test_level_that_had_passed_runs_again(tmp_path, small_blocks, changes):
    differences, _ = compare_small_suite(tmp_path)
    expected = compare_small_suite(tmp_path, **changes, out=tmp_path / "expected")
    assert differences[2].episodes < min(differences[1].episodes, expected[0][2].episodes)
    assert compare_small_suite(tmp_path, **changes) == expected


def test_retried_errors_give_result_without_errors(tmp_path, small_blocks, monkeypatch):
    act = PlantedAgent.act

    def time_out(self, observation):
        if self.dim_failure_rate and self.index % 10 == 9:
            raise TimeoutError("planted")
        return act(self, observation)

    expected = compare_small_suite(tmp_path, out=tmp_path / "expected")
    with monkeypatch.context() as patch:
        patch.setattr(PlantedAgent, "act", time_out)
        differences, _ = compare_small_suite(tmp_path)
    assert differences[2].episodes > expected[0][2].episodes
    assert compare_small_suite(tmp_path, retry_errors=True) == expected


def test_run_and_comparison_do_not_share_directory(tmp_path, small_blocks):
    options = {"agent": AGENT, "world": WORLD, "episodes": 2, "workers": 0}
    assert compare_suite(tmp_path, candidate="failure_rate = 1", attacks=()).exit_status == 1
    for run_command in (navstress.run, navstress.run_pilot):
        with pytest.raises(navstress.InputError, match="holds a comparison"):
            run_command(**options, out=tmp_path / "run")
    assert navstress.load(tmp_path / "run").exit_status == 1
    navstress.run(**options, out=tmp_path / "plain")
    with pytest.raises(navstress.InputError, match="holds a run"):
        compare_suite(tmp_path, attacks=(), episodes=2, out="plain")


def test_repeated_episode_id_is_rejected(tmp_path, small_blocks, monkeypatch):
    generate_episodes, calls = ManyScenesWorld.episodes, []

    def cycle_episodes(self, task, indices):
        calls.append(indices)
        assert len(calls) < 20, "The comparison does not terminate."
        return generate_episodes(self, task, [index % 10 for index in indices])

    monkeypatch.setattr(ManyScenesWorld, "episodes", cycle_episodes)
    with pytest.raises(navstress.InputError, match="'e0' to the episodes 0 and 10"):
        compare_suite(tmp_path, attacks=())
    assert get_episode_counts(navstress.compare(tmp_path / "run")) == {("clean", None): 10}


def test_two_runs_do_not_pass_on_unreliable_failures(tmp_path, small_blocks):
    """The candidate loses 30 points at a fixed level. Only 30% of those failures repeat in a held-out trial."""
    settings = {"random-light.low": 0.25, "random-light.high": 0.25, "controls.confirmations": 0}
    options = {"agent": AGENT, "world": WORLD, "attacks": ["random-light"], "episodes": 50, "workers": 0}
    baseline, candidate = (
        navstress.run(**options, settings=settings | {"agent.dim_failure_rate": rate}, out=tmp_path / str(rate))
        for rate in (0, 0.3)
    )
    assert candidate.rows[1]["success_rate"] < baseline.rows[1]["success_rate"] - 0.25
    assert navstress.compare(baseline, candidate, max_drop=0.25).gate_results[1].status == "undecided"
    assert navstress.compare(candidate, candidate, max_drop=0.25).exit_status == 0


def test_suite_page_shares_players_with_report(tmp_path, monkeypatch):
    rendered_episodes = []

    def build_player(sources, render_replay):
        rendered_episodes.append(sources[0].spec.episode.id)
        return {"error": "planted player"}

    monkeypatch.setattr("navstress.reports.players._build_player", build_player)
    compare_suite(tmp_path, candidate="failing_level = 0.3", episodes=2, html=tmp_path / "page.html")
    assert sorted(rendered_episodes) == ["e0", "e1"]
    for path in (tmp_path / "page.html", tmp_path / "run" / "report.html"):
        assert path.read_text().count("planted player") == 2
