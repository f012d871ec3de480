"""Plans the reference path of a generated route: straight segments that cross each doorway at a right angle."""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import shapely

from navstress.core.records import Point, Pose
from navstress.tasks.objectnav import NavigableScene, Room, SceneObject, is_on_storey

DOORWAY_CATEGORY = "door frame"
# Lengths are in meters.
DOORWAY_MARGIN = 0.45
"""The path is perpendicular to a doorway for this distance on both sides of it."""
_TARGET_GAP = 0.7
_MAX_APPROACH_LENGTH = 2.5
_LATTICE_SPACING = 0.12
_COLLISION_CHECK_SPACING = 0.04


class Doorway(NamedTuple):
    """A door frame, with the points on its axis at which a path starts and finishes crossing it."""

    instance: int
    entry: Point
    exit: Point


class RoutePath(NamedTuple):
    """The reference path of a route, or of its part on one storey.

    Attributes:
        sections: The (x, z) vertices from the start to the first doorway's entry, from its exit to the next one's
            entry, and so on. The last section ends at the goal point.
        doorways: The doorway after each section but the last.
        target: The instance that the path ends at, or None if it ends at stairs.
        y: The height of the floor at its start, in meters.
    """

    sections: list[list[Point]]
    doorways: list[Doorway]
    target: int | None
    y: float

    @property
    def waypoints(self) -> list[Point]:
        """The (x, z) vertices of the whole path."""
        return list(itertools.chain.from_iterable(self.sections))


def get_footprint(item: SceneObject) -> shapely.Polygon:
    """Returns the bounding box of `item` in the (x, z) plane."""
    return shapely.box(*item.bounds[:, ::2].ravel())


def get_center(item: SceneObject) -> Point:
    """Returns the (x, z) center of the bounding box of `item`."""
    x, _, z = item.bounds.mean(axis=0).tolist()
    return x, z


def list_doorways(scene: NavigableScene, y: float, room: Room | None = None) -> Iterator[Doorway]:
    """Yields each door frame of the storey at `y` in both directions, or only those that lead out of `room`."""
    for instance, item in enumerate(scene.objects):
        if item.category != DOORWAY_CATEGORY or not is_on_storey(item, y):
            continue
        center = np.array(get_center(item))
        offset = DOORWAY_MARGIN * np.eye(2)[np.ptp(item.bounds[:, ::2], axis=0).argmin()]
        for entry, exit_point in itertools.permutations([(center - offset).tolist(), (center + offset).tolist()]):
            if room is None or scene.find_room((entry[0], entry[1])) == room:
                yield Doorway(instance, (entry[0], entry[1]), (exit_point[0], exit_point[1]))


def _is_segment_navigable(scene: NavigableScene, start: Point, end: Point, y: float) -> bool:
    point_count = math.ceil(math.dist(start, end) / _COLLISION_CHECK_SPACING) + 1
    return all(scene.is_navigable((x, z), y) for x, z in np.linspace(start, end, point_count).tolist())


def _remove_detours(scene: NavigableScene, points: Sequence[Point], y: float) -> list[Point]:
    """Returns the subsequence of `points` in which each is followed by the last one that it can reach directly."""
    indices = [0]
    while indices[-1] < len(points) - 1:
        current = indices[-1]
        later_indices = range(len(points) - 1, current + 1, -1)
        reachable = (
            index for index in later_indices if _is_segment_navigable(scene, points[current], points[index], y)
        )
        indices.append(next(reachable, current + 1))
    return [points[index] for index in indices]


def _approach_target(scene: NavigableScene, goal: str, viewpoint: Point, y: float) -> tuple[int, list[Point]] | None:
    """Returns the nearest object of `goal`, and a path from `viewpoint` that ends beside it in the same room.

    A viewpoint may be 2 m from its object, which is too far for "stop at the object" to describe. This is Dijkstra's
    algorithm on a lattice around `viewpoint`.
    """
    targets = {
        instance: item for instance, item in enumerate(scene.objects) if item.category == goal and is_on_storey(item, y)
    }
    footprints = [*map(get_footprint, targets.values())]
    queue: list[tuple[float, tuple[int, int], list[Point]]] = [(0.0, (0, 0), [viewpoint])]
    visited_cells = set()
    while queue:
        length, (i, j), points = heapq.heappop(queue)
        if (i, j) in visited_cells or length > _MAX_APPROACH_LENGTH:
            continue
        visited_cells.add((i, j))
        gaps = shapely.distance(footprints, shapely.Point(points[-1]))
        for (instance, item), gap in zip(targets.items(), gaps, strict=True):
            if gap <= _TARGET_GAP and scene.find_room(points[-1]) == scene.find_room(get_center(item)):
                return instance, points
        for di, dj in itertools.product((-1, 0, 1), repeat=2):
            point = (viewpoint[0] + (i + di) * _LATTICE_SPACING, viewpoint[1] + (j + dj) * _LATTICE_SPACING)
            if (i + di, j + dj) not in visited_cells and scene.is_navigable(point, y):
                heapq.heappush(queue, (length + math.dist(point, points[-1]), (i + di, j + dj), [*points, point]))
    return None


def _find_crossings(scene: NavigableScene, points: Sequence[Point], y: float) -> Iterator[tuple[int, int, Doorway]]:
    """Yields the doorways that `points` cross and can be rerouted through, with the slice of `points` to replace."""
    line, positions = shapely.LineString(points), np.array(points)
    for doorway in list_doorways(scene, y):
        item = scene.objects[doorway.instance]
        if not line.intersects(get_footprint(item)):
            continue
        offsets = positions - get_center(item)
        depths = offsets @ np.subtract(doorway.exit, doorway.entry) / (2 * DOORWAY_MARGIN)
        nearest_index = int(np.linalg.norm(offsets, axis=1).argmin())
        is_outside = np.linalg.norm(offsets, axis=1) > 2 * DOORWAY_MARGIN
        is_outside[[0, -1]] = True
        before = np.flatnonzero(is_outside[:nearest_index])[-1:]
        after = nearest_index + 1 + np.flatnonzero(is_outside[nearest_index + 1 :])[:1]
        if not (len(before) and len(after) and depths[before[0]] < 0 < depths[after[0]]):
            continue
        rerouted = (points[before[0]], doorway.entry, doorway.exit, points[after[0]])
        if all(_is_segment_navigable(scene, *segment, y) for segment in itertools.pairwise(rerouted)):
            yield int(before[0]) + 1, int(after[0]), doorway


def plan_route_path(scene: NavigableScene, goal: str, start: Pose) -> RoutePath | None:
    """Returns a path from `start` to the nearest object of the category `goal`, or None if it cannot end beside it.

    The shortest path to that object must stay on the storey of `start`.
    """
    points = [(x, z) for x, _, z in scene.find_shortest_path(goal, start)]
    approach = _approach_target(scene, goal, points[-1], start.y)
    if approach is None:
        return None
    target, approach_points = approach
    return build_route_path(scene, points + approach_points[1:], start.y, target)


def build_route_path(
    scene: NavigableScene, points: list[Point], y: float, target: int | None = None
) -> RoutePath | None:
    """Simplifies the shortest path `points` at the height `y`, or returns None if the result would be obstructed.

    The path is rerouted through the center of each doorway. A follower faces along a doorway's axis after crossing it,
    whatever the angle of approach, so the next turn is relative to that axis.
    """
    sections, doorways = [], []
    section_start: list[Point] = []
    next_index = 0
    for first_index, stop_index, doorway in sorted(_find_crossings(scene, points, y)):
        section = [*section_start, *points[next_index:first_index], doorway.entry]
        if len(section) == 2 and not _is_segment_navigable(scene, section[0], section[1], y):
            return None
        sections.append(section)
        doorways.append(doorway)
        section_start, next_index = [doorway.exit], stop_index
    sections.append([*section_start, *points[next_index:]])
    return RoutePath([_remove_detours(scene, section, y) for section in sections], doorways, target, y)
