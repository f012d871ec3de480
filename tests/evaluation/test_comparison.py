"""Paired comparisons of two agents under common conditions."""

import functools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import navstress
from navstress.attacks.lighting.baselines import LightSweepAttack
from navstress.attacks.lighting.margin import MinimalLightChangeAttack
from navstress.core.records import Conditions
from navstress.evaluation.attack_summary import AttackSummary
from navstress.evaluation.comparison import compare_results
from navstress.evaluation.episode_result import ConfirmationSettings, EpisodeResult
from navstress.evaluation.evaluator import evaluate_episode
from navstress.evaluation.paired_outcomes import compute_margin_levels
from navstress.evaluation.stored_records import AgentTaskRecord, AttackRecord, RuntimeMetadata
from navstress.reports.comparison import format_comparison
from tests.support.fake_world import make_episode, run_evaluation, run_rollouts
from tests.support.result_builders import make_episode_result, write_run

EPISODE_COUNT = 100
SCENE_COUNT = 25
AGENT_TASK = AgentTaskRecord("agent", "objectnav", {"agent code": "a", "world": "homes", "seed": 0}, False, "8x8")
MARGIN_SETTINGS = MinimalLightChangeAttack().model_dump()


class ThresholdAgent:
    """Fails at `failing_level` and below."""

    sensors = ("rgb", "expert_action")

    def __init__(self, failing_level):
        self.failing_level = failing_level

    def reset(self, instruction, seed):
        pass

    def act(self, observation):
        is_dark = observation["rgb"].mean() < 100 * self.failing_level + 2
        return "stop" if is_dark else observation["expert_action"]


def build_results(attack, episode_results, settings=None, agent_task=AGENT_TASK, planned_count=None):
    record = AttackRecord(
        agent_task, attack, "", settings or {}, planned_count or len(episode_results), episode_results
    )
    return SimpleNamespace(attack_summaries=[AttackSummary("agent", record, {})])


def repeat_result(template, count=EPISODE_COUNT):
    return [replace(template, episode=make_episode(number, SCENE_COUNT)) for number in range(count)]


@functools.cache
def run_attack(name, attack, failing_level):
    """Every corridor episode has the same outcome, so one evaluation represents all."""
    evaluation = evaluate_episode(make_episode(), attack, ConfirmationSettings(), seed=0)
    template, _ = run_evaluation(evaluation, lambda trials: run_rollouts(ThresholdAgent(failing_level), trials))
    return build_results(name, repeat_result(template), attack.model_dump())


def compare_runs(baseline, candidate, max_drop=0.05):
    return compare_results(baseline, candidate, max_drop, int)


@pytest.mark.parametrize(
    ("name", "attack", "regressed_levels"),
    [
        ("sweep", LightSweepAttack(), [0.1, 0.2, 0.3]),
        ("sweep", LightSweepAttack(levels=(0, 0.1)), [0.1]),
        ("margin", MinimalLightChangeAttack(), [0.1, 0.15, 0.2, 0.25, 0.3]),
    ],
)
def test_compare_detects_moved_failure_threshold(name, attack, regressed_levels):
    robust, fragile = run_attack(name, attack, 0.05), run_attack(name, attack, 0.3)
    regression = compare_runs(robust, fragile)
    assert regression.exit_status == 1
    assert [
        difference.level for difference in regression.differences if difference.regressed_episodes
    ] == regressed_levels
    assert "at level 0.1" in format_comparison(regression)
    assert compare_runs(robust, robust).exit_status == 0
    assert compare_runs(fragile, robust).exit_status == 0


@pytest.mark.parametrize("levels", [(0,), (0, 1)])
def test_sweep_at_floor_is_undecided(levels):
    attack = LightSweepAttack(levels=levels)
    (gate_result,) = compare_runs(run_attack("sweep", attack, 0.05), run_attack("sweep", attack, 0.3)).gate_results
    assert gate_result.status == "undecided" and "both agents are at the floor" in gate_result.reason


@pytest.mark.parametrize(
    "attack",
    [
        MinimalLightChangeAttack(),
        MinimalLightChangeAttack(low=0.33, high=1.5, step=0.07),
        MinimalLightChangeAttack(low=1, step=0.3),
    ],
)
def test_margin_levels_equal_search_grid(attack):
    search_grid = {level for bound in attack.bounds for level in attack._make_level_grid(bound)} - {1}
    assert compute_margin_levels(attack.model_dump()) == sorted(search_grid)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("margin", (("", 0.3), ("", 2.0)), (("", 0.3), ("", 1.8))),
        ("lamp-margin", (("hall", 0.05),), (("hall", 0.05), ("kitchen", 0.3))),
    ],
)
def test_margin_compares_both_sides_and_all_lamps(name, before, after):
    baseline, candidate = (
        build_results(
            name, repeat_result(replace(make_episode_result(0, find_wins=0), failing_levels=levels)), MARGIN_SETTINGS
        )
        for levels in (before, after)
    )
    assert [compare_runs(baseline, other).exit_status for other in (baseline, candidate)] == [0, 1]


def test_truncated_margin_search_does_not_pass():
    settings = MARGIN_SETTINGS | {"search_steps": 50}
    complete, truncated = (
        build_results("margin", repeat_result(replace(make_episode_result(0), search_steps=steps)), settings)
        for steps in (49, 50)
    )
    assert [compare_runs(complete, other).exit_status for other in (complete, truncated)] == [0, 4]


def build_search_results(finding_level, period):
    """Every `period`th episode fails at `finding_level`."""
    episode_results = [
        make_episode_result(number, scene_count=SCENE_COUNT)
        if number % period
        else replace(make_episode_result(number, find_wins=0, scene_count=SCENE_COUNT), find=Conditions(finding_level))
        for number in range(EPISODE_COUNT)
    ]
    return build_results("sila", episode_results)


@pytest.mark.parametrize(
    ("candidate_level", "period", "status", "reason"),
    [
        (0.05, 1, "undecided", "at the floor"),
        (0.3, 1, "undecided", "at the floor"),
        (0.3, 3, "undecided", "different findings"),
        (0.05, 3, "passed", "+0.0%"),
    ],
)
def test_search_passes_only_on_common_findings(candidate_level, period, status, reason):
    (gate_result,) = compare_runs(
        build_search_results(0.05, period), build_search_results(candidate_level, period)
    ).gate_results
    assert gate_result.status == status and reason in gate_result.reason


def test_baseline_errors_do_not_hide_candidate_failures():
    numbers = range(2 * EPISODE_COUNT)
    baseline = [
        make_episode_result(number) if number % 4 else EpisodeResult(make_episode(number, 20), "crash")
        for number in numbers
    ]
    candidate = [make_episode_result(number, clean=number % 4 > 0) for number in numbers]
    assert compare_runs(build_results("sila", baseline), build_results("sila", candidate)).exit_status == 4


def test_false_alarm_rate_holds_over_many_levels():
    rng, levels = np.random.default_rng(0), [index / 20 for index in range(20)]

    def sample_results():
        successes = (rng.random((50, len(levels))) < 0.7).tolist()
        episode_results = [
            EpisodeResult(make_episode(number, SCENE_COUNT), survey=tuple(zip(levels, row, strict=True)))
            for number, row in enumerate(successes)
        ]
        return build_results("sweep", episode_results)

    # The true drop equals the limit at every level, which is the worst case for a false alarm.
    comparisons = [compare_runs(sample_results(), sample_results(), None) for _ in range(40)]
    false_alarms = [any(item.change.high < 0 for item in comparison.differences) for comparison in comparisons]
    assert np.mean(false_alarms) <= 0.05


def test_more_levels_do_not_make_passing_harder():
    # 80 identical episodes bound the drop by 4.6% at 95%, and by 10% with a correction for 20 levels.
    template = run_attack("sweep", LightSweepAttack(), 0.05).attack_summaries[0].attack_record.episode_results[0]
    results = build_results("sweep", repeat_result(template, 80))
    assert compare_runs(results, results).exit_status == 0


def change_identity(changes):
    return {"agent_task": AGENT_TASK._replace(identity=AGENT_TASK.identity | changes)}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (change_identity({"seed": 1}), "seed is 0 in the baseline and 1 in the candidate"),
        (change_identity({"camera": {"lamp_kelvin": 2200}}), "camera.lamp_kelvin is not set in the baseline and 2200"),
        (change_identity({"world": "flat.glb (abc)"}), "world is homes in the baseline and flat.glb"),
        (change_identity({"world arguments": {"env": "B"}}), "world arguments.env is"),
        (change_identity({"world code": "abc"}), "world code is"),
        (change_identity({"navstress code": "abc"}), "navstress code is"),
        (change_identity({"episode file": "abc"}), "episode file is"),
        (change_identity({"controls": {"trials": 1}}), "controls.trials is"),
        ({"agent_task": AGENT_TASK._replace(resolution="64x48")}, "resolution is 8x8 in the baseline and 64x48"),
        ({"agent_task": AGENT_TASK._replace(metadata=RuntimeMetadata("stretch"))}, "and stretch in the candidate"),
        ({"settings": {"code": "abc"}}, "sila.code is"),
        ({"planned_count": 120}, "the candidate is incomplete: 20 of 120 episodes are pending"),
        (
            {"episode_results": [make_episode_result(number, scene_count=24) for number in range(100)]},
            "differs in 76 of the episodes",
        ),
    ],
)
def test_mismatch_is_named_and_blocks_pass(changes, expected):
    arguments = {"attack": "sila", "episode_results": repeat_result(make_episode_result(0))}
    baseline, candidate = build_results(**arguments), build_results(**arguments | changes)
    assert expected in format_comparison(compare_runs(baseline, candidate, None))
    (gate_result,) = compare_runs(baseline, candidate).gate_results
    assert gate_result.status == "undecided" and expected in gate_result.reason


def test_agent_changes_are_not_mismatches():
    episode_results = repeat_result(make_episode_result(0))
    changes = change_identity({"agent code": "b", "agent arguments": {"checkpoint": "b.pt"}, "threads": 4})
    comparison = compare_runs(build_results("sila", episode_results), build_results("sila", episode_results, **changes))
    assert (comparison.mismatches, comparison.exit_status) == ([], 0)


def test_compare_accepts_results_objects(tmp_path):
    episode_results = repeat_result(make_episode_result(0))
    shards = [
        write_run(tmp_path / str(index), episode_results[index::2], planned_episodes=EPISODE_COUNT) for index in (0, 1)
    ]
    merged = navstress.load(*shards)
    assert navstress.compare(merged, merged, 0.05).exit_status == 0
    assert navstress.compare(merged, shards[0], 0.05).exit_status == 4


def test_withheld_figure_passes_no_gate(tmp_path):
    episode_results = [make_episode_result(number) for number in range(200)]
    episode_results[0] = replace(make_episode_result(0, find_wins=0), has_identical_trials=True)
    gates = [{"metric": "asr_confirmed", "max": 0.5}, {"metric": "attacked_success", "min": 0.5}]
    results = navstress.load(write_run(tmp_path, episode_results, gates=gates))
    gate_results = [*results.gate_results, navstress.compare(results, results, 0.2).gate_results[1]]
    assert [(gate_result.status, "identical" in gate_result.reason) for gate_result in gate_results] == [
        ("undecided", True)
    ] * 3


def test_shared_agent_errors_are_paired_failures():
    crash = EpisodeResult(make_episode(), "crash", is_agent_error=True)
    episode_results = repeat_result(crash, 20) + repeat_result(make_episode_result(0))[20:]
    results = build_results("sila", episode_results)
    assert compare_runs(results, results).exit_status == 0
