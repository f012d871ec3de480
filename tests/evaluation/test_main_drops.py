"""Tests the attribution of a comparison's drop to factor ranges, against planted weaknesses."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.fixtures.planted_envelope import build_results, has_low_sun, is_warm, plant_weakness, simulate_results
from navstress.evaluation.comparison import compare_results
from navstress.evaluation.main_drops import select_main_drops

WARM, LOW_SUN = "lamp color: under 3,000 K", "sun: under 25° high"


def simulate_agents(get_candidate_success, seed=0, episode_count=50, sample_count=8):
    success_functions = [lambda conditions: 0.95, get_candidate_success]
    return simulate_results(success_functions, episode_count, sample_count, np.random.default_rng(seed))


def compare(baseline, candidate):
    return compare_results(build_results(baseline), build_results(candidate), 0.05, int)


def list_ranges(comparison):
    return [drop.difference.factor_range for drop in select_main_drops(comparison)]


@pytest.mark.parametrize("seed", range(4))
def test_only_planted_range_is_listed(seed):
    comparison = compare(*simulate_agents(plant_weakness(is_warm, 0.2, 0.95), seed))
    assert sum(difference.change.high < 0 for difference in comparison.differences) > 5
    (drop,) = select_main_drops(comparison)
    assert drop.difference.factor_range == WARM and drop.outside_success == pytest.approx((0.95, 0.95), abs=0.06)


@pytest.mark.parametrize("seed", range(2))
def test_two_weaknesses_are_both_listed(seed):
    weakness = plant_weakness(lambda conditions: is_warm(conditions) or has_low_sun(conditions), 0.1, 0.95)
    assert set(list_ranges(compare(*simulate_agents(weakness, seed, 80)))) == {WARM, LOW_SUN}


@pytest.mark.parametrize("seed", range(4))
def test_uniform_drop_names_no_range(seed):
    assert list_ranges(compare(*simulate_agents(lambda conditions: 0.5, seed))) == [None]


def test_range_is_listed_with_one_sample_per_episode():
    agents = simulate_agents(plant_weakness(is_warm, 0.05, 0.95), episode_count=120, sample_count=1)
    assert list_ranges(compare(*agents)) == [WARM]


def test_errors_are_not_attributed_to_range():
    baseline, candidate = simulate_agents(lambda conditions: 0.95)
    for error_count in (30, 50):
        errors = [replace(result, error="refused", samples=()) for result in candidate[:error_count]]
        assert list_ranges(compare(baseline, errors + candidate[error_count:])) == [None]


def test_identical_agents_have_no_drop():
    baseline, _ = simulate_agents(lambda conditions: 0.95)
    assert not list_ranges(compare(baseline, baseline))
