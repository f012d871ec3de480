"""Converts a route's path and landmarks to a sequence of directions, which have no wording yet."""

import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import shapely

from navstress.core.records import Point, Pose
from navstress.tasks.objectnav import NavigableScene, Room
from navstress.tasks.route_landmarks import VIEWING_WINDOW, PassedLandmark, RouteView, Side, get_side
from navstress.tasks.route_paths import DOORWAY_MARGIN, Doorway, RoutePath, get_center, list_doorways

# Lengths are in meters. An offset is a path length from the start.
_SIMPLIFICATION_TOLERANCE = 0.3
_MIN_SEGMENT_LENGTH = 0.5
_MIN_TOWARD_LENGTH = 1.2
_MIN_LANDMARK_SPACING = 1.0
_MAX_PAIR_SPACING = 0.5
_MAX_TURN_CUE_DISTANCE = 1.5
_MAX_LANDMARKS_PER_SECTION = 2
_MIN_TURN = math.radians(30)
_MIN_SIDE_DOORWAY_TURN = math.radians(60)
_MAX_CONFUSABLE_BEARING = math.radians(45)
_MAX_FRONTAL_BEARING = math.radians(35)


class Advance(NamedTuple):
    """A straight segment without a landmark, which ends at a turn."""


class Turn(NamedTuple):
    """A turn by `angle` radians to the left, after which the path heads for a landmark of `category`, if any."""

    angle: float
    category: str | None = None


class Pass(NamedTuple):
    """A landmark of `category` on `side`, and one of `opposite_category` on the other side, if any."""

    category: str
    side: Side
    opposite_category: str | None = None


class RoomChange(NamedTuple):
    """A move between two rooms.

    Attributes:
        source: The kind of the room that is left.
        destination: The kind of the room that is entered.
        has_doorway: Whether a doorway between them is in view.
        side: The side of the wall that has the doorway, or None if it is ahead.
        choice: Which of two doorways ahead it is, or None if there is only one.
    """

    source: str
    destination: str
    has_doorway: bool = False
    side: Side | None = None
    choice: Side | None = None


class Climb(NamedTuple):
    """A move to another storey."""

    direction: Literal["up", "down"]
    structure: Literal["stairs", "ramp"]


class Stop(NamedTuple):
    """The end, at an object of `category` that is on `side` or else ahead, and that may be the nearest of several."""

    category: str
    side: Side | None
    is_one_of_several: bool


Direction = Advance | Turn | Pass | RoomChange | Climb | Stop


class Directions(NamedTuple):
    """The directions of a route.

    Attributes:
        steps: The directions, in order. The last is a `Stop`, unless the path has no target.
        defect_count: The number of turns whose position no landmark or doorway indicates, plus 1 if there is no
            landmark before the `Stop`.
    """

    steps: list[Direction]
    defect_count: int


class _AmbiguousRouteError(Exception):
    """The route has a doorway or a destination that no direction identifies."""


class _DirectionBuilder:
    """Collects the directions of one route, each with its offset."""

    def __init__(self, scene: NavigableScene, path: RoutePath, start: Pose) -> None:
        self._scene, self._path = scene, path
        self._view = RouteView(scene, path.waypoints, start.pitch, path.y)
        self._passed_landmarks = sorted(self._view.find_passed_landmarks(), key=lambda landmark: -landmark.salience)
        self._heading = start.heading
        """The heading of a follower who has made every turn so far."""

    def _select_passes(self, start: float, end: float) -> list[tuple[float, Pass]]:
        """Returns the most salient landmarks between two offsets, so far apart that their order is evident."""
        groups: list[list[PassedLandmark]] = []
        for landmark in self._passed_landmarks:
            is_repeated = any(landmark.category == other.category for group in groups for other in group)
            if is_repeated or not start < landmark.offset < end:
                continue
            match [group for group in groups if abs(group[0].offset - landmark.offset) < _MIN_LANDMARK_SPACING]:
                case [] if len(groups) < _MAX_LANDMARKS_PER_SECTION:
                    groups.append([landmark])
                case [[other] as group] if (
                    other.side != landmark.side and abs(other.offset - landmark.offset) < _MAX_PAIR_SPACING
                ):
                    group.append(landmark)
        return [
            (first.offset, Pass(first.category, first.side, *(other.category for other in others)))
            for first, *others in groups
        ]

    def _list_turns(self, section: list[Point], mentioned_categories: list[str | None]) -> Iterator[tuple[float, Turn]]:
        """Yields the turns of `section`. Small ones accumulate until their sum is worth a direction."""
        vertices = list(shapely.LineString(section).simplify(_SIMPLIFICATION_TOLERANCE).coords)
        for start, end in itertools.pairwise(vertices):
            angle = Pose(start[0], start[1], self._heading).bearing_of(end)
            length = math.dist(start, end)
            if length < _MIN_SEGMENT_LENGTH or abs(angle) < _MIN_TURN:
                continue
            self._heading += angle
            offset = self._view.get_offset(start)
            category = self._view.find_landmark_ahead(offset, offset + length) if length >= _MIN_TOWARD_LENGTH else None
            yield offset, Turn(angle, None if category in mentioned_categories else category)

    def _find_other_doorway_sides(self, doorway: Doorway, frame_index: int) -> set[Side]:
        """Returns the sides of `doorway` on which one frame shows a nearby doorway of the same room."""
        view, objects = self._view, self._scene.objects
        pose, offset = view.poses[frame_index], view.offsets[frame_index]
        bearing = pose.bearing_of(get_center(objects[doorway.instance]))
        differences = [
            pose.bearing_of(get_center(objects[other.instance])) - bearing
            for other in list_doorways(self._scene, self._path.y, self._scene.find_room(doorway.entry))
            if other.instance != doorway.instance
            and len(view.find_frames(other.instance, offset, offset, is_faint=True))
        ]
        return {get_side(difference) for difference in differences if abs(difference) < _MAX_CONFUSABLE_BEARING}

    def _cross_doorway(self, doorway: Doorway, approach_offset: float) -> RoomChange:
        """Returns the direction for `doorway`, which the follower looks for from `approach_offset` on."""
        view = self._view
        source, destination = map(self._scene.find_room, (doorway.entry, doorway.exit))
        frame_indices = view.find_frames(
            doorway.instance, approach_offset, view.get_offset(doorway.entry), is_faint=True
        )
        frame_indices = view.select_facing_frames(frame_indices, self._heading)
        if not (source and destination and len(frame_indices)):
            raise _AmbiguousRouteError
        angle = Pose(*doorway.entry, self._heading).bearing_of(doorway.exit)
        self._heading += angle
        side = get_side(angle) if abs(angle) >= _MIN_SIDE_DOORWAY_TURN else None
        other_sides = self._find_other_doorway_sides(doorway, frame_indices[0])
        is_seen_on_side = view.get_image_side(doorway.instance, frame_indices[-1]) == side
        if len(other_sides) > 1 or (side and (other_sides or not is_seen_on_side)):
            raise _AmbiguousRouteError
        choice: Side | None = None
        if other_sides:
            choice = "right" if "left" in other_sides else "left"
        return RoomChange(source.kind, destination.kind, True, side, choice)

    def _list_open_room_changes(self, start: float, end: float) -> Iterator[tuple[float, RoomChange]]:
        """Yields the room changes between two offsets, which have no doorway."""
        visited_rooms: list[Room] = []
        for offset, pose in zip(self._view.offsets, self._view.poses, strict=True):
            room = self._scene.find_room(pose[:2]) if start <= offset <= end else None
            if room is None or visited_rooms[-1:] == [room]:
                continue
            if room in visited_rooms:
                raise _AmbiguousRouteError
            if visited_rooms:
                yield offset, RoomChange(visited_rooms[-1].kind, room.kind)
            visited_rooms.append(room)

    def _build_stop(self, target: int, approach_offset: float) -> Stop:
        view = self._view
        item, length = self._scene.objects[target], view.line.length
        start = max(length - VIEWING_WINDOW, approach_offset)
        frame_indices = view.find_frames(target, start, length)
        facing_indices = view.select_facing_frames(frame_indices, self._heading)
        bearing = view.poses[-1]._replace(heading=self._heading).bearing_of(get_center(item))
        side = get_side(bearing) if abs(bearing) > _MAX_FRONTAL_BEARING else None
        if not len(facing_indices):
            raise _AmbiguousRouteError
        # The path may end with a turn that is too short to be a direction. The side must hold with and without it.
        if side and any(
            view.get_image_side(target, indices[-1]) != side for indices in (frame_indices, facing_indices)
        ):
            raise _AmbiguousRouteError
        return Stop(item.category, side, view.is_ambiguous(target, start, length))

    def build_directions(self) -> Directions:
        path, view = self._path, self._view
        goal = None if path.target is None else self._scene.objects[path.target].category
        steps: list[Direction] = []
        for section, doorway in itertools.zip_longest(path.sections, path.doorways):
            start, end = view.get_offset(section[0]), view.get_offset(section[-1])
            passes = self._select_passes(start + _MIN_SEGMENT_LENGTH, end - (0 if doorway else 2 * DOORWAY_MARGIN))
            passed_categories = [name for _, step in passes for name in (step.category, step.opposite_category)]
            turns = list(self._list_turns(section, [goal, *passed_categories]))
            room_changes = list(self._list_open_room_changes(start, end))
            located_steps: list[tuple[float, Direction]] = [*passes, *room_changes, *turns]
            located_steps.sort(key=lambda pair: pair[0])
            for index, (offset, step) in enumerate(located_steps):
                previous_offset, previous = located_steps[index - 1] if index else (start, None)
                max_distance = _MIN_SEGMENT_LENGTH if isinstance(previous, Turn | None) else _MAX_TURN_CUE_DISTANCE
                if isinstance(step, Turn) and offset - previous_offset >= max_distance:
                    steps.append(Advance())
                steps.append(step)
            approach_offset = turns[-1][0] if turns else start
            if doorway:
                steps.append(self._cross_doorway(doorway, approach_offset))
            elif path.target is not None:
                steps.append(self._build_stop(path.target, approach_offset))
        has_landmark = any(isinstance(step, Pass | Turn) and step.category for step in steps)
        return Directions(steps, sum(isinstance(step, Advance) for step in steps) + (not has_landmark))


def build_directions(scene: NavigableScene, path: RoutePath, start: Pose) -> Directions | None:
    """Returns the directions from `start` along `path`, or None if they would not identify a doorway or the target."""
    try:
        return _DirectionBuilder(scene, path, start).build_directions()
    except _AmbiguousRouteError:
        return None
