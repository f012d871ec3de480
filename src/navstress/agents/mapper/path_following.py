"""The local controller, which selects the heading that follows a planned path."""

import math

import numba
import numpy as np

from navstress.agents.mapper.semantic_map import CELL_SIZE

_SAMPLES_PER_STEP = 5


@numba.njit(inline="always")
def _get_squared_clearance(squared_clearance: np.ndarray, origin_cell: tuple[int, int], x: float, z: float) -> float:
    return float(squared_clearance[round(x / CELL_SIZE) + origin_cell[0], round(z / CELL_SIZE) + origin_cell[1]])


@numba.njit(cache=True)
def is_path_clear(
    squared_clearance: np.ndarray, origin_cell: tuple[int, int], points: np.ndarray, robot_radius: float
) -> bool:
    """Returns whether the robot fits at every point of a path.

    Args:
        squared_clearance: `SemanticMap.squared_clearance`.
        origin_cell: `SemanticMap.origin_cell`.
        points: N x 2 (x, z), in meters.
        robot_radius: In cells.
    """
    for index in range(len(points)):
        if _get_squared_clearance(squared_clearance, origin_cell, points[index, 0], points[index, 1]) < robot_radius**2:
            return False
    return True


@numba.njit(cache=True)
def find_nearest_point(points: np.ndarray, x: float, z: float) -> int:
    """Returns the index of the first of N x 2 `points` that is nearest to (`x`, `z`)."""
    nearest_index, min_distance = 0, math.inf
    for index in range(len(points)):
        distance = math.sqrt((points[index, 0] - x) ** 2 + (points[index, 1] - z) ** 2)
        if distance < min_distance:
            nearest_index, min_distance = index, distance
    return nearest_index


@numba.njit(cache=True)
def select_turn_count(
    squared_clearance: np.ndarray,
    origin_cell: tuple[int, int],
    pose: tuple[float, float, float],
    waypoint: np.ndarray,
    stride: float,
    turn: float,
    robot_radius: float,
    blocked_headings: np.ndarray,
) -> int:
    """Returns the number of left turns, or minus that of right turns, to the heading with the lowest cost.

    A heading's cost sums the distance to `waypoint` after one step, the number of turns, the missing clearance along
    the step, and a penalty for each recent collision at that heading.

    Args:
        squared_clearance: `SemanticMap.squared_clearance`.
        origin_cell: `SemanticMap.origin_cell`.
        pose: The robot's (x, z, heading), in meters and radians.
        waypoint: The (x, z) to approach, in meters.
        stride: The length of a step, in meters.
        turn: The angle of a turn, in radians.
        robot_radius: In cells.
        blocked_headings: The headings of recent collisions, in radians.
    """
    max_turn_count = round(math.pi / turn)
    best_turn_count, min_cost = 0, math.inf
    for turn_count in range(1 - max_turn_count, max_turn_count + 1):
        heading = pose[2] + turn_count * turn
        direction_x, direction_z = math.sin(heading), math.cos(heading)
        x = z = missing_clearance = 0.0
        for sample in range(1, _SAMPLES_PER_STEP + 1):
            distance = stride * sample / _SAMPLES_PER_STEP
            x, z = pose[0] + direction_x * distance, pose[1] + direction_z * distance
            clearance = math.sqrt(_get_squared_clearance(squared_clearance, origin_cell, x, z))
            missing_clearance += max(robot_radius + 0.5 - clearance, 0.0)
        cost = math.sqrt((x - waypoint[0]) ** 2 + (z - waypoint[1]) ** 2) + 0.025 * abs(turn_count)
        cost += 0.1 * missing_clearance
        for blocked_heading in blocked_headings:
            cost += math.cos(heading - blocked_heading) > math.cos(turn / 2)
        if cost < min_cost:
            best_turn_count, min_cost = turn_count, cost
    return best_turn_count
