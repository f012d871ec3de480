"""The operating envelope, its gates and its comparison, on simulated results with a planted truth."""

from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError

from benchmarks.fixtures.planted_envelope import build_results, has_low_sun, is_warm, plant_weakness, simulate_results
from navstress.evaluation.comparison import compare_results
from navstress.evaluation.envelope_factors import FactorRange
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.gates import Gate, check_gates
from navstress.evaluation.operating_envelope import OperatingEnvelope

WARM, LOW_SUN = FactorRange("lamp color", "under 3,000 K"), FactorRange("sun", "under 25° high")
ROBUST = plant_weakness(is_warm, 0.95, 0.95)
WEAK_WHEN_WARM = plant_weakness(is_warm, 0.6, 0.95)
WEAK_IN_COMBINATION = plant_weakness(lambda conditions: is_warm(conditions) and has_low_sun(conditions), 0.2, 0.95)


def simulate(*success_functions, episode_count=80, sample_count=16, seed=0, **options):
    return simulate_results(success_functions, episode_count, sample_count, np.random.default_rng(seed), **options)


@pytest.fixture(scope="module")
def agents():
    return dict(zip(("robust", "twin", "weak"), simulate(ROBUST, ROBUST, WEAK_WHEN_WARM), strict=True))


def check_gate(episode_results, metric, minimum):
    (gate_result,) = check_gates(build_results(episode_results, [{"metric": metric, "min": minimum}]), int)
    return gate_result


def compare(baseline, candidate, max_drop=0.1):
    return compare_results(build_results(baseline), build_results(candidate), max_drop, int)


def test_table_matches_direct_counts(agents):
    table = {summary.ranges: summary for summary in OperatingEnvelope(agents["weak"]).table}
    samples = [(item, result) for result in agents["weak"] for item in result.samples if is_warm(item.conditions)]
    warm = table[WARM,]
    assert warm.sample_count == len(samples) and warm.success.low < 0.6 < warm.success.high
    assert warm.success.value == pytest.approx(np.mean([item.success for item, _ in samples]))
    assert warm.change.value == pytest.approx(
        np.mean([item.success - result.clean_success for item, result in samples])
    )
    for factor in {ranges[0].factor for ranges in table if ranges}:
        counts = [summary.sample_count for ranges, summary in table.items() if ranges and ranges[0].factor == factor]
        assert sum(counts) == table[()].sample_count == 80 * 16


def test_constant_factors_are_omitted(agents):
    results = [
        replace(
            result,
            samples=tuple(replace(item, conditions=replace(item.conditions, surfaces=None)) for item in result.samples),
        )
        for result in agents["weak"][:4]
    ]
    factors = {factor_range.factor for factor_range in OperatingEnvelope(results).ranges}
    assert "sun" in factors and not factors & {"mirrors", "floor gloss", "screen gloss"}


@pytest.mark.parametrize("scene_count", [None, 1])
def test_planted_combination_is_confirmed(scene_count):
    worst = OperatingEnvelope(*simulate(WEAK_IN_COMBINATION, scene_count=scene_count)).worst_combination
    assert worst.is_confirmed and set(worst.held_out.ranges) == {WARM, LOW_SUN}
    assert worst.held_out.success.low < 0.2 < worst.held_out.success.high


def test_weakness_of_selection_scenes_is_not_confirmed(agents):
    results = [agents["robust" if index // 2 % 2 else "weak"][index] for index in range(80)]
    worst = OperatingEnvelope(results).worst_combination
    assert WARM in worst.held_out.ranges and not worst.is_confirmed and worst.held_out.success.value > 0.85


def test_selection_ignores_held_out_outcomes(agents):
    def invert(result):
        return replace(result, samples=tuple(replace(item, success=not item.success) for item in result.samples))

    inverted = [invert(result) if index // 2 % 2 else result for index, result in enumerate(agents["robust"])]
    before, after = (OperatingEnvelope(results).worst_combination.held_out for results in (agents["robust"], inverted))
    assert before.ranges == after.ranges and after.success.value == pytest.approx(1 - before.success.value)


def test_chance_combinations_are_not_confirmed():
    runs = (
        simulate(plant_weakness(is_warm, 0.7, 0.7), episode_count=16, sample_count=8, seed=seed) for seed in range(8)
    )
    assert not any(OperatingEnvelope(*results).worst_combination.is_confirmed for results in runs)


@pytest.mark.parametrize("sample_count", [1, 2])
def test_single_episode_has_no_worst_combination(sample_count):
    envelope = OperatingEnvelope(*simulate(ROBUST, episode_count=1, sample_count=sample_count))
    assert envelope.worst_combination is None and envelope.table[0].success.low < 0.3


@pytest.mark.parametrize(("metric", "minimum"), [("envelope_success", 0.8), ("worst_combination_success", 0.9)])
def test_gates_detect_one_weak_range(agents, metric, minimum):
    assert OperatingEnvelope(agents["weak"]).table[0].success.value > 0.8
    failure = check_gate(agents["weak"], metric, minimum)
    assert failure.status == "failed" and str(WARM) in failure.reason
    assert check_gate(agents["robust"], metric, 0.5).status == "passed"
    assert check_gate(agents["robust"], metric, 0.94).status == "undecided"


def test_gate_counts_errors_as_failures(agents):
    results = [
        EpisodeResult(result.episode, error="timeout") if index % 2 else result
        for index, result in enumerate(agents["robust"])
    ]
    assert OperatingEnvelope(results).table[0].success.value > 0.9
    assert check_gate(results, "envelope_success", 0.7).status == "failed"


def test_gate_rejects_other_attacks():
    with pytest.raises(ValidationError, match="applies only to everyday-random, not to everyday"):
        Gate(metric="envelope_success", min=0.5, attack="everyday")


def test_comparison_names_regressed_range(agents):
    assert compare(agents["robust"], agents["twin"]).exit_status == 0
    comparison = compare(agents["robust"], agents["weak"], max_drop=0.15)
    changes = {difference.factor_range: difference.change for difference in comparison.differences}
    assert changes[None].value > -0.15 and changes[str(WARM)].low < -0.35 < changes[str(WARM)].high
    assert comparison.exit_status == 1 and f"with {WARM}" in comparison.gate_results[0].reason


def test_comparison_needs_common_conditions(agents):
    comparison = compare(agents["robust"], *simulate(ROBUST, seed=1))
    assert comparison.exit_status == 4 and "sampled conditions differ in 80 of" in comparison.gate_results[0].reason
