"""Joins the directions of two storeys into one route, with a direction for the stairs or the ramp between them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from navstress.core.records import STOREY_TOLERANCE, Pose, Vector
from navstress.tasks.objectnav import NavigableScene
from navstress.tasks.route import compute_path_length
from navstress.tasks.route_directions import Advance, Climb, Directions, build_directions
from navstress.tasks.route_paths import RoutePath, build_route_path, plan_route_path

# Lengths are in meters.
_LEVEL_TOLERANCE = 0.1
_MAX_RISE = 4.5
"""More would pass another storey, where "go up the stairs" does not say how far."""
_MIN_STAIR_GRADIENT = 0.3
_MIN_LEG_POINT_COUNT = 4


class DescribedRoute(NamedTuple):
    """The directions of a route, and the (x, y, z) vertices of its reference path."""

    directions: Directions
    waypoints: list[Vector]


def _describe_path(scene: NavigableScene, path: RoutePath | None, start: Pose) -> DescribedRoute | None:
    directions = path and build_directions(scene, path, start)
    if not (path and directions):
        return None
    return DescribedRoute(directions, [(x, scene.get_floor_height((x, z), path.y), z) for x, z in path.waypoints])


def _describe_climb(points: Sequence[Vector]) -> Climb:
    rise = points[-1][1] - points[0][1]
    gradient = abs(rise) / compute_path_length([point[::2] for point in points])
    return Climb("up" if rise > 0 else "down", "stairs" if gradient >= _MIN_STAIR_GRADIENT else "ramp")


def describe_route(scene: NavigableScene, goal: str, start: Pose) -> DescribedRoute | None:
    """Returns the route from `start` to the nearest object of the category `goal`, or None if it has no directions."""
    points = scene.find_shortest_path(goal, start)
    heights = np.array([y for _, y, _ in points])
    if np.abs(heights - start.y).max() <= STOREY_TOLERANCE:
        return _describe_path(scene, plan_route_path(scene, goal, start), start)
    first_index = int(np.flatnonzero(np.abs(heights - heights[0]) > _LEVEL_TOLERANCE)[0]) - 1
    last_index = int(np.flatnonzero(np.abs(heights - heights[-1]) > _LEVEL_TOLERANCE)[-1]) + 1
    flight = points[first_index : last_index + 1]
    is_one_flight = STOREY_TOLERANCE < abs(heights[-1] - heights[0]) <= _MAX_RISE
    if not is_one_flight or min(first_index, len(points) - last_index) < _MIN_LEG_POINT_COUNT:
        return None
    approach = build_route_path(scene, [point[::2] for point in points[: first_index + 1]], start.y)
    (previous_x, _, previous_z), (x, y, z) = flight[-2:]
    landing = Pose(x, z, math.atan2(x - previous_x, z - previous_z), start.pitch, y)
    before = _describe_path(scene, approach, start)
    after = before and _describe_path(scene, plan_route_path(scene, goal, landing), landing)
    if not (before and after):
        return None
    steps = [*before.directions.steps, _describe_climb(flight), *after.directions.steps]
    directions = Directions(steps, sum(isinstance(step, Advance) for step in steps))  # The stairs are a landmark.
    return DescribedRoute(directions, [*before.waypoints, *flight[1:-1], *after.waypoints])
