"""Plans the expert's actions along the shortest path on Habitat's navmesh."""

import heapq
import math
from collections.abc import Callable
from typing import NamedTuple

from navstress.core.robot import Robot

Position = list[float]
_HEURISTIC_WEIGHT = 1.3
_TURN_COST = 0.01
"""In meters. Habitat scores only the path length."""
_CELL_SIZES = (0.05, 0.5, 0.05)
"""Positions in one cell of this (x, y, z) size, in meters, are expanded once."""
_MAX_EXPANSIONS = 2000


class _Node(NamedTuple):
    priority: float
    remaining_distance: float
    cost: float
    position: Position
    heading: float
    actions: tuple[str, ...]


def plan_actions(
    robot: Robot,
    start: tuple[Position, float],
    move_forward: Callable[[Position, float], Position],
    compute_distances: Callable[[list[Position]], list[float]],
    arrival_distance: float,
) -> list[str]:
    """Returns actions that end with `stop` at the goal, or at the nearest position that the search reached.

    The search is weighted A* over strides, with geodesic distance as the heuristic. Greedy descent of that distance
    is insufficient: with fixed turn angles and no sliding, the robot gets stuck at corners.

    Args:
        robot: Provides the turn angle and the stride.
        start: The robot's position and heading.
        move_forward: Returns the position after one stride from a position along a heading.
        compute_distances: Returns the geodesic distance of each position from the goal, in meters.
        arrival_distance: The goal is reached at less than this distance.
    """
    heading_count = round(math.tau / robot.turn)
    turn_counts = range(-((heading_count - 1) // 2), heading_count // 2 + 1)
    best = _Node(0.0, compute_distances([start[0]])[0], 0.0, *start, ())
    queue, expanded_cells = [best], set[tuple[int, ...]]()
    while queue and len(expanded_cells) < _MAX_EXPANSIONS:
        node = heapq.heappop(queue)
        best = min(best, node, key=lambda candidate: candidate.remaining_distance)
        if node.remaining_distance < arrival_distance:
            break
        cell = tuple(round(value / size) for value, size in zip(node.position, _CELL_SIZES, strict=True))
        if cell in expanded_cells:
            continue
        expanded_cells.add(cell)
        headings = [node.heading + turn_count * robot.turn for turn_count in turn_counts]
        positions = [move_forward(node.position, heading) for heading in headings]
        successors = zip(turn_counts, headings, positions, compute_distances(positions), strict=True)
        for turn_count, heading, position, distance in successors:
            cost = node.cost + robot.stride + abs(turn_count) * _TURN_COST
            actions = (*node.actions, *["left" if turn_count > 0 else "right"] * abs(turn_count), "forward")
            heapq.heappush(
                queue, _Node(cost + _HEURISTIC_WEIGHT * distance, distance, cost, position, heading, actions)
            )
    return [*best.actions, "stop"]
