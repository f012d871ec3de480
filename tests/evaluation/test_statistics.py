"""Cluster-robust confidence intervals."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from navstress.evaluation.statistics import ClusteredCounts


def make_counts(successes, sizes):
    return ClusteredCounts.from_episodes(
        (f"scene{scene}", *counts) for scene, counts in enumerate(zip(successes, sizes, strict=True))
    )


@pytest.mark.parametrize(("successes", "count"), [(0, 10), (3, 10), (180, 200)])
def test_rate_of_independent_episodes_is_agresti_coull(successes, count):
    z = 1.959964
    center = (successes + z**2 / 2) / (count + z**2)
    margin = z * np.sqrt(center * (1 - center) / (count + z**2))
    _, low, high = make_counts([1] * successes + [0] * (count - successes), [1] * count).estimate_rate()
    # The sample variance exceeds the binomial one by a factor of count / (count - 1).
    assert (low, high) == pytest.approx((max(center - margin, 0), center + margin), abs=0.25 / count)


def test_rate_interval_widens_with_clustering():
    def get_width(successes):
        _, low, high = ClusteredCounts.from_episodes(
            (str(scene), index < count, 1) for scene, count in enumerate(successes) for index in range(8)
        ).estimate_rate()
        return high - low

    assert get_width([7] * 20 + [8] * 5) < 0.11 < 0.2 < get_width([0, 0, 4] + [8] * 22)


def test_difference_combines_t_and_rule_of_three():
    differences = np.array([-3, 1, 0, -2, -1, 2, -4])
    low, high = stats.ttest_1samp(differences / 8, 0).confidence_interval()
    margin = np.hypot((high - low) / 2, 2.9957 / 7)  # Each entry is a whole scene.
    assert make_counts(differences, [8] * 7).estimate_difference() == pytest.approx(
        (-1 / 8, -1 / 8 - margin, margin - 1 / 8), rel=1e-4
    )


@pytest.mark.parametrize(("scenes", "size"), [(25, 1), (25, 8)])
def test_difference_covers_rare_loss(scenes, size):
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        losses = rng.random((scenes, size)) < rng.beta(0.25, 4.75, (scenes, 1))
        _, low, high = ClusteredCounts.from_episodes(
            (str(scene), -float(loss), 1) for scene in range(scenes) for loss in losses[scene]
        ).estimate_difference()
        covered.append(low <= -0.05 <= high)
    assert np.mean(covered) >= 0.93


def test_single_scene_clusters_by_episode():
    assert (
        ClusteredCounts.from_episodes(("scene", hit, 1) for hit in (1, 0, 1)).estimate_rate()
        == make_counts([1, 0, 1], [1, 1, 1]).estimate_rate()
    )


@given(st.lists(st.tuples(st.integers(-5, 9), st.integers(0, 9)), min_size=1, max_size=30))
def test_rate_interval_contains_estimate(scenes):
    rate = make_counts(
        [min(successes, size) for successes, size in scenes], [size for _, size in scenes]
    ).estimate_rate()
    assert rate is None or 0 <= rate.low <= rate.value <= rate.high <= 1


@pytest.mark.parametrize("true_rate", [0.02, 0.3, 0.9])
def test_rate_coverage_with_unequal_scenes(true_rate):
    rng, covered = np.random.default_rng(0), []
    for _ in range(500):
        sizes = rng.integers(3, 14, 25)
        _, low, high = make_counts(
            rng.binomial(sizes, rng.beta(4 * true_rate, 4 * (1 - true_rate), 25)), sizes
        ).estimate_rate()
        covered.append(low <= true_rate <= high)
    assert np.mean(covered) >= 0.93


def test_episodes_without_a_denominator_do_not_narrow_a_rate():
    successes = [(str(index), 0, 1) for index in range(30)]
    failures = [(str(index), 0, 0) for index in range(30, 100)]
    expected = ClusteredCounts.from_episodes(successes).estimate_rate()
    assert ClusteredCounts.from_episodes(successes + failures).estimate_rate() == pytest.approx(expected)
