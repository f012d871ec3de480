"""Tests the route task's success criterion, SPL and dynamic time warping (DTW) metrics."""

import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from navstress.core.errors import InputError
from navstress.core.records import Episode, Pose
from navstress.tasks.route import Route, compute_dtw

PATHS = st.lists(st.tuples(st.floats(-5, 5), st.floats(-5, 5)), min_size=1, max_size=5)
STRAIGHT_PATH = [(0.25 * step, 0.0) for step in range(9)]


def evaluate_path(route, path, stopped=True):
    return route.compute_metrics(stopped, path, [math.dist(point, route.goal_point) for point in path])


def enumerate_warping_paths(i, j):
    """Yields every monotonic alignment of index pairs from (0, 0) to (i, j)."""
    if i == j == 0:
        yield [(0, 0)]
    elif i >= 0 and j >= 0:
        for prefix in itertools.chain(
            enumerate_warping_paths(i - 1, j), enumerate_warping_paths(i, j - 1), enumerate_warping_paths(i - 1, j - 1)
        ):
            yield [*prefix, (i, j)]


@given(PATHS, PATHS)
def test_dtw_matches_brute_force(path, reference):
    costs = (
        sum(math.dist(path[i], reference[j]) for i, j in pairs)
        for pairs in enumerate_warping_paths(len(path) - 1, len(reference) - 1)
    )
    assert compute_dtw(path, reference) == pytest.approx(min(costs))


def test_exact_path_scores_one_on_sparse_reference():
    success, metrics = evaluate_path(Route((2, 0), 0.5, [(0, 0), (2, 0)]), STRAIGHT_PATH)
    assert success
    assert [metrics[name] for name in ("spl", "ndtw", "sdtw", "path_length")] == pytest.approx([1, 1, 1, 2])


def test_ndtw_measures_offset_and_ignores_turns():
    offset_path = [(x, 0.3) for x, _ in STRAIGHT_PATH]
    route = Route((2, 0), 0.5, STRAIGHT_PATH)
    assert evaluate_path(route, offset_path)[1]["ndtw"] == pytest.approx(math.exp(-0.3 / 0.5))
    assert evaluate_path(route, offset_path[:1] * 6 + offset_path) == evaluate_path(route, offset_path)


def test_success_requires_stop_inside_radius():
    route = Route((2, 0), 0.5, STRAIGHT_PATH)
    assert evaluate_path(route, STRAIGHT_PATH[:8])[0]
    assert not evaluate_path(route, STRAIGHT_PATH[:7])[0]
    success, metrics = evaluate_path(route, STRAIGHT_PATH, stopped=False)
    assert (success, metrics["spl"], metrics["sdtw"], metrics["oracle_success"]) == (False, 0, 0, 1)


def test_detour_lowers_spl_without_ndtw():
    _, metrics = evaluate_path(Route((2, 0)), [(0, 0), (0, 1), (2, 1), (2, 0)])
    assert metrics["spl"] == 0.5
    assert "ndtw" not in metrics


def test_route_requires_goal_point():
    with pytest.raises(InputError, match="no goal_point"):
        Route.from_episode(Episode("a", "test-0", "tv", "Find a TV.", Pose(0, 0, 0)))
