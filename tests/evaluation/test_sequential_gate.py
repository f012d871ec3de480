"""The sequential bounds and the gate that is built on them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

from navstress.core.records import Episode, Pose
from navstress.evaluation.paired_outcomes import Pair, SuccessBounds
from navstress.evaluation.sequential_bounds import (
    LOWER_BOUND_SPENDING,
    UPPER_BOUND_SPENDING,
    SequentialCounts,
    compute_likelihood_root,
    get_critical_value,
)
from navstress.evaluation.sequential_gate import ConditionTest, SequentialGate

CLUSTERS = st.lists(st.lists(st.sampled_from([-1, 0, 0, 0, 1]), min_size=1, max_size=8), min_size=1, max_size=60)


def make_counts(clusters, look):
    sums = np.array([(sum(cluster), len(cluster)) for cluster in clusters], float)
    return SequentialCounts(sums, sums[:, 1], sum(map(len, clusters)), look=look)


def make_block(block_index, baseline, candidate):
    """Returns 50 pairs in 25 new scenes. An outcome of None is unmeasured."""

    def to_bounds(outcome):
        return SuccessBounds(0, 0, 1) if outcome is None else SuccessBounds.from_measurement(outcome)

    outcomes = zip(np.broadcast_to(baseline, 50), np.broadcast_to(candidate, 50), strict=True)
    return [
        Pair(Episode(str(index), f"{block_index}-{index % 25}", "", "", Pose(0, 0, 0)), *map(to_bounds, pair))
        for index, pair in enumerate(outcomes)
    ]


@pytest.mark.parametrize("spending", [LOWER_BOUND_SPENDING, UPPER_BOUND_SPENDING])
def test_random_walks_cross_at_spent_rate(spending):
    looks = np.arange(1, 21)
    walks = np.random.default_rng(0).standard_normal((200_000, len(looks))).cumsum(axis=1) / np.sqrt(looks)
    has_crossed = np.logical_or.accumulate(
        walks >= [get_critical_value(spending, 0.05, look) for look in looks], axis=1
    )
    expected = [0.05 * spending.compute_fraction(look) for look in looks]
    assert has_crossed.mean(axis=0) == pytest.approx(expected, abs=0.0012)
    assert get_critical_value(spending, 0.05, 1) == pytest.approx(norm.isf(expected[0]))


def test_likelihood_root_equals_binomial_deviance():
    sums = np.array([(1, 1)] * 30 + [(0, 1)] * 10, float)
    deviance = 2 * (30 * np.log(0.75 / 0.6) + 10 * np.log(0.25 / 0.4))
    assert compute_likelihood_root(sums, 0.6, minimum=0) == pytest.approx(np.sqrt(deviance))


@given(CLUSTERS, st.integers(1, 30), st.floats(-1, 0))
def test_interval_agrees_with_tests(clusters, look, limit):
    counts = make_counts(clusters, look)
    value, low, high = counts.estimate_difference(confidence=0.95)
    assert -1 <= low <= value <= high <= 1
    if abs(low - limit) > 1e-6:
        assert counts.is_difference_above(limit, 0.025) == (low > limit)
    if abs(high - limit) > 1e-6:
        assert counts.is_difference_below(limit, 0.025) == (high < limit)


@given(CLUSTERS, st.integers(1, 30))
def test_repeating_episodes_within_scenes_adds_no_evidence(clusters, look):
    repeated = make_counts([cluster * 3 for cluster in clusters], look)
    assert repeated.estimate_difference() == pytest.approx(make_counts(clusters, look).estimate_difference(), abs=1e-6)


@given(CLUSTERS, st.integers(1, 30))
def test_worse_outcome_never_raises_lower_bound(clusters, look):
    worse = [[-1, *clusters[0][1:]], *clusters[1:]]
    assert (
        make_counts(worse, look).estimate_difference().low
        <= make_counts(clusters, look).estimate_difference().low + 1e-6
    )


def test_whole_scene_regression_rarely_passes():
    rng = np.random.default_rng(0)
    pass_count = 0
    for _ in range(200):
        test = ConditionTest(max_drop=0.1, confidence=0.95)
        for block_index in range(8):
            test.add_block(make_block(block_index, 1, np.tile(rng.random(25) >= 0.101, 2)))
        pass_count += test.status == "passed"
    assert pass_count <= 10


@pytest.mark.parametrize(("baseline", "candidate"), [(None, 0), (1, None)])
def test_unmeasured_outcomes_decide_nothing(baseline, candidate):
    gate = SequentialGate([[None]], max_drop=0.05)
    for block_index in range(10):
        gate.tests[0][None].add_block(make_block(block_index, [baseline, 1] * 25, [candidate, 1] * 25))
    gate_result = gate.check_row(0, "gate", "ended")
    assert gate_result.status == "undecided"
    assert gate.get_open_levels() == {0: [None]}


def test_later_failure_overrides_pass():
    test = ConditionTest(max_drop=0.2, confidence=0.95)
    statuses = []
    for block_index, candidate in enumerate([1, 1, 0, 0]):
        test.add_block(make_block(block_index, 1, candidate))
        statuses.append(test.status)
    assert statuses[1] == "passed" and statuses[3] == "failed"
