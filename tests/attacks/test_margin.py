"""Tests the search for the smallest constant change of light."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from navstress.attacks.lighting.margin import MinimalLightChangeAttack
from navstress.core.records import Conditions, Rollout
from tests.support.fake_world import evaluate_scripted, make_start_poses


def run_margin(is_failure, get_extra_steps=lambda level: 0, **settings):
    """Runs the attack with `is_failure(level, trial_number)` and `get_extra_steps(level)` in place of an agent.

    Returns:
        The episode's result, and the levels of the search's trials.
    """

    def run_trial(trial):
        level = trial.conditions.level
        has_failed = is_failure(level, trial.number)
        step_count = (11 if has_failed else 10) + get_extra_steps(level)
        return Rollout(not has_failed, ("forward",) * step_count, make_start_poses(trial))

    result, trials = evaluate_scripted(MinimalLightChangeAttack(**settings), run_trial, chance=False)
    return result, [trial.conditions.level for trial in trials if trial.number == 0]


@given(st.integers(0, 19), st.integers(21, 40))
def test_margin_bisects_to_both_edges(dark_index, bright_index):
    result, levels = run_margin(lambda level, _: not dark_index < round(20 * level) < bright_index)
    assert max(level for _, level in result.failing_levels if level < 1) == dark_index / 20
    assert min(level for _, level in result.failing_levels if level > 1) == bright_index / 20
    assert abs(result.find.level - 1) == pytest.approx(min(20 - dark_index, bright_index - 20) / 20)
    assert result.is_confirmed
    assert len(levels) <= 1 + 2 * (1 + math.ceil(math.log2(20)))


def test_probes_find_band_missed_by_bisection():
    def is_failure(level, trial_number):
        return level <= 0.1 or 0.7 <= level <= 0.8

    def get_extra_steps(level):
        return 5 if level < 0.7 else 0

    assert run_margin(is_failure, get_extra_steps)[0].find == Conditions(0.8)
    assert run_margin(is_failure, get_extra_steps, probes=0)[0].find == Conditions(0.1)


def test_margin_rejects_unreproducible_failure():
    result, _ = run_margin(lambda level, trial_number: level <= 0.2 or (level == 0.5 and trial_number in (0, -1)))
    assert result.find == Conditions(0.2) and result.failing_levels[-1] == ("", 0.2)


def test_margin_stops_if_bounds_change_nothing():
    result, levels = run_margin(lambda *_: False, low=0.5)
    assert result.find is None and levels == [1, 0.5, 2]


@pytest.mark.parametrize(
    ("threshold", "expected_levels"), [(0.1, [0.1, 0.15]), (0, [0.1, 0.05, 0]), (-1, [0.1, 0.05, 0])]
)
def test_margin_tests_total_darkness_last(threshold, expected_levels):
    result, levels = run_margin(lambda level, _: level <= threshold, high=1)
    assert levels == [1, 0.5, 0.25, *expected_levels]
    assert result.find == (Conditions(threshold) if threshold >= 0 else None)
