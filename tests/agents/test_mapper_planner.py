import heapq
import itertools
import math

import numpy as np
import pytest
from scipy import ndimage

from navstress.agents.mapper import path_following, planner
from navstress.agents.mapper.semantic_map import CELL_SIZE, EXPLORED, MAX_CLEARANCE, OBSTACLE, WALL

SHAPE = (70, 83)
ROBOT_RADIUS = 4.0
MOVES = [move for move in itertools.product((-1, 0, 1), repeat=2) if any(move)]
SEEDS = range(40)


def create_random_map(rng):
    """Returns the flags and squared clearance of a map with straight walls and an unexplored corner."""
    flags = np.full(SHAPE, EXPLORED, np.uint8)
    flags[rng.integers(35, 60) :, rng.integers(40, 70) :] = 0
    for _ in range(rng.integers(1, 7)):
        i, j = rng.integers(SHAPE)
        height, width = rng.permutation([1, rng.integers(1, 60)])
        flags[i : i + height, j : j + width] = EXPLORED | OBSTACLE | rng.choice([0, WALL])
    distances = ndimage.distance_transform_edt(flags & OBSTACLE == 0)
    return flags, np.rint(np.minimum(distances, MAX_CLEARANCE) ** 2).astype(np.uint8)


def find_reference_path(squared_clearance, start, heading, is_end):
    """Runs Dijkstra's algorithm with a binary heap, and returns the path as a list of cells."""
    clearance = squared_clearance.tolist()
    costs, paths, queue = {start: 0.0}, {start: [list(start)]}, [(0.0, start)]
    while queue:
        cost, (i, j) = heapq.heappop(queue)
        if cost > costs[i, j] or min(i, j, SHAPE[0] - 1 - i, SHAPE[1] - 1 - j) <= MAX_CLEARANCE:
            continue
        if is_end(i, j):
            return paths[i, j]
        for di, dj in MOVES:
            neighbor, next_clearance = (i + di, j + dj), clearance[i + di][j + dj]
            is_colliding = next_clearance < ROBOT_RADIUS**2
            if is_colliding and next_clearance < max(clearance[i][j], 2):
                continue
            unit_cost = 1 + 0.3 * (MAX_CLEARANCE - math.sqrt(next_clearance)) + 6 * is_colliding
            if cost < 15:
                unit_cost += 1.5 * (1 - (di * math.sin(heading) + dj * math.cos(heading)) / math.hypot(di, dj))
            next_cost = float(np.float32(cost + unit_cost * math.hypot(di, dj)))
            if next_cost < costs.get(neighbor, math.inf):
                costs[neighbor], paths[neighbor] = next_cost, [*paths[i, j], list(neighbor)]
                heapq.heappush(queue, (next_cost, neighbor))
    return []


def test_find_path_matches_heap_dijkstra():
    path_lengths = []
    for seed, goal_count in itertools.product(SEEDS, [0, 1, 5]):
        rng = np.random.default_rng(seed)
        flags, squared_clearance = create_random_map(rng)
        start = tuple(rng.integers(10, 40, 2).tolist())
        heading = rng.integers(12) * math.pi / 6  # Symmetric headings cause ties.
        goal_cells, goal_radius = rng.integers(SHAPE, size=(goal_count, 2)), rng.choice([0.03, 0.1, 0.7])

        def is_end(i, j, flags=flags, goal_cells=goal_cells, goal_radius=goal_radius):
            if len(goal_cells):
                return planner.is_near_goal(flags, goal_cells, i, j, goal_radius)
            return planner.is_unexplored(flags, i, j)

        path = planner.find_path(flags, squared_clearance, start, heading, ROBOT_RADIUS, goal_cells, goal_radius)
        assert path.tolist() == find_reference_path(squared_clearance, start, heading, is_end), seed
        path_lengths.append(len(path))
    assert min(path_lengths) == 0 and max(path_lengths) > 30


@pytest.mark.parametrize("seed", SEEDS[:10])
def test_find_goal_cells_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    votes = rng.choice(np.uint8([1, 2, 3, 100, 200, 255]), (7, *SHAPE)) * (rng.random((7, *SHAPE)) < 0.1)
    label = 1 + seed % 6
    goal_votes = votes[label].astype(int)
    is_candidate = (goal_votes >= 2) & (goal_votes == votes[1:].max(axis=0)) & (2 * goal_votes >= votes[0])
    neighbor_counts = ndimage.convolve(is_candidate.astype(int), np.ones((7, 7), int), mode="constant") - 1
    expected = np.argwhere(is_candidate & (neighbor_counts >= 2))
    assert 0 < len(expected) < is_candidate.sum()
    assert np.array_equal(planner.find_goal_cells(votes, label, 2, 2), expected)


def test_find_nearest_point_returns_first_minimum():
    points = np.array([[3.0, 0.0], [1.0, 2.0], [2.0, 1.0], [0.0, 4.0]])
    assert path_following.find_nearest_point(points, 1.0, 1.0) == 1
    assert path_following.find_nearest_point(points, 0.0, 5.0) == 3


def test_is_path_clear_checks_every_point():
    squared_clearance = np.full((20, 30), 16, np.uint8)
    points = CELL_SIZE * np.array([[-2.0, 0.0], [0.4, 3.0], [1.6, 6.0]])
    assert path_following.is_path_clear(squared_clearance, (5, 10), points, ROBOT_RADIUS)
    squared_clearance[7, 16] = 15
    assert not path_following.is_path_clear(squared_clearance, (5, 10), points, ROBOT_RADIUS)
    assert path_following.is_path_clear(squared_clearance, (5, 10), points[:2], ROBOT_RADIUS)


def test_select_turn_count_minimizes_cost():
    stride, turn, origin_cell = 0.25, math.pi / 6, (35, 41)
    turn_counts = np.arange(-5, 7)
    for seed in range(200):
        rng = np.random.default_rng(seed)
        _, squared_clearance = create_random_map(rng)
        position, waypoint = rng.uniform(-1, 1, (2, 2))
        headings = rng.uniform(-math.pi, math.pi) + turn_counts * turn
        blocked_indices = rng.integers(12, size=rng.integers(4))
        directions = np.stack([np.sin(headings), np.cos(headings)], axis=1)
        points = position + directions[:, None] * np.linspace(stride / 5, stride, 5)[:, None]
        cells = np.rint(points / CELL_SIZE).astype(int) + origin_cell
        clearances = np.sqrt(squared_clearance[cells[..., 0], cells[..., 1]], dtype=float)
        costs = np.linalg.norm(points[:, -1] - waypoint, axis=1) + 0.025 * np.abs(turn_counts)
        costs += 0.1 * (ROBOT_RADIUS + 0.5 - clearances).clip(0).sum(axis=1) + np.bincount(
            blocked_indices, minlength=12
        )
        pose = (*position, headings[5])
        turn_count = path_following.select_turn_count(
            squared_clearance, origin_cell, pose, waypoint, stride, turn, ROBOT_RADIUS, headings[blocked_indices]
        )
        assert turn_count == turn_counts[costs.argmin()], seed
