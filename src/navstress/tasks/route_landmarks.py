"""Finds the objects that the robot's camera sees along a route, and where they are relative to it."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import shapely

from navstress.core.records import Point, Pose
from navstress.tasks.objectnav import GOAL_SYNONYMS, NavigableScene, SceneObject, is_on_storey
from navstress.tasks.route_paths import get_center, get_footprint

Side = Literal["left", "right"]

LANDMARK_NOUNS = GOAL_SYNONYMS | {
    "bathtub": ("bathtub", "tub"),
    "bookcase": ("bookcase", "bookshelf"),
    "counter": ("counter", "countertop"),
    "fridge": ("fridge", "refrigerator"),
    "oven": ("stove", "oven"),
    "lamp": ("floor lamp", "standing lamp"),
    "bin": ("bin", "trash can"),
    "picture": ("picture", "painting"),
    **{
        category: (category,)
        for category in ("table", "desk", "sink", "cabinet", "window", "mirror", "box", "fireplace", "piano")
    },
}
"""The nouns for each category that can be a landmark."""
_SALIENCE_FACTORS = {"cabinet": 0.2, "box": 0.3, "picture": 0.4, "window": 0.4, "chair": 0.5}
"""Scale the image area of the categories that most rooms have, so that a distinctive object is preferred."""

_FRAME_WIDTH = 64
_MIN_IMAGE_FRACTION = 0.01
_MIN_NOTICEABLE_FRACTION = 0.003
_MIN_FRAME_COUNT = 2
# Lengths are in meters.
_FRAME_SPACING = 0.25
_MAX_LAMP_BASE_HEIGHT = 0.1
_MAX_PASSING_GAP = 1.1
_SIDE_WINDOW = 0.5
VIEWING_WINDOW = 2.5
"""A landmark must be seen within this path length before the robot reaches it."""
_MIN_SIDE_BEARING = math.radians(25)
_MAX_HEADING_DIFFERENCE = math.radians(35)
_MAX_AHEAD_BEARING = math.radians(15)


def get_side(angle: float) -> Side:
    """Returns the side of a bearing or a turn, where `angle` is positive to the left."""
    return "left" if angle > 0 else "right"


def _is_landmark(item: SceneObject, floor_height: float) -> bool:
    is_raised_lamp = item.category == "lamp" and item.bounds[0, 1] - floor_height > _MAX_LAMP_BASE_HEIGHT
    return item.category in LANDMARK_NOUNS and not is_raised_lamp and bool(is_on_storey(item, floor_height))


class PassedLandmark(NamedTuple):
    """An object that the robot sees and then passes.

    Attributes:
        category: The object's category.
        offset: The path length at which the object's center is beside the robot, in meters.
        side: The side on which the robot passes it.
        salience: The largest fraction of a frame that it covers, scaled down for a common category.
    """

    category: str
    offset: float
    side: Side
    salience: float


class RouteView:
    """What the camera sees while it faces along a path. An offset is a path length from the start, in meters.

    Args:
        scene: The scene.
        waypoints: The (x, z) vertices of the path.
        pitch: The camera's pitch, in radians.
        y: The height of the path's storey, in meters.

    Attributes:
        line: The path.
        offsets: The offset of each frame.
        poses: The pose of each frame.
    """

    def __init__(self, scene: NavigableScene, waypoints: list[Point], pitch: float, y: float = 0.0) -> None:
        self._scene = scene
        self.line = shapely.LineString(waypoints)
        self.offsets = np.linspace(0, self.line.length, math.ceil(self.line.length / _FRAME_SPACING) + 1)
        behind, positions, ahead = (
            shapely.get_coordinates(shapely.line_interpolate_point(self.line, np.maximum(self.offsets + shift, 0)))
            for shift in (-0.01, 0, 0.01)
        )
        headings = np.arctan2(*(ahead - behind).T)
        self.poses = [
            Pose(x, z, heading, pitch, scene.get_floor_height((x, z), y))
            for x, z, heading in np.column_stack([positions, headings]).tolist()
        ]
        frames = scene.cast_instance_frames(self.poses, _FRAME_WIDTH) + 1
        bin_count = len(scene.objects) + 1
        left_weights = np.broadcast_to(np.linspace(1, -1, _FRAME_WIDTH), frames.shape[1:]).ravel()
        # Both are frames x instances. A moment is positive if the object's centroid is in the left half of the frame.
        self._fractions = np.array([np.bincount(frame.ravel(), None, bin_count)[1:] / frame.size for frame in frames])
        self._moments = np.array([np.bincount(frame.ravel(), left_weights, bin_count)[1:] for frame in frames])
        self._landmarks = {
            instance: item
            for instance, item in enumerate(scene.objects)
            if self._fractions[:, instance].max() >= _MIN_NOTICEABLE_FRACTION and _is_landmark(item, y)
        }

    def get_offset(self, point: Point) -> float:
        """Returns the offset at which the path is nearest to the (x, z) `point`."""
        return self.line.project(shapely.Point(point))

    def get_pose(self, offset: float) -> Pose:
        """Returns the pose of the first frame after `offset`, or of the last frame."""
        return self.poses[min(int(np.searchsorted(self.offsets, offset, "right")), len(self.poses) - 1)]

    def find_frames(self, instance: int, start: float, end: float, is_faint: bool = False) -> np.ndarray:
        """Returns the indices of the frames from offset `start` to `end` that show `instance`.

        It must cover 1% of a frame, or 0.3% if `is_faint`.
        """
        min_fraction = _MIN_NOTICEABLE_FRACTION if is_faint else _MIN_IMAGE_FRACTION
        is_in_range = (start <= self.offsets) & (self.offsets <= end)
        return np.flatnonzero(is_in_range & (self._fractions[:, instance] >= min_fraction))

    def select_facing_frames(self, frame_indices: np.ndarray, heading: float) -> np.ndarray:
        """Returns those of `frame_indices` that face within 35 degrees of `heading`. A side holds only for those."""
        headings = np.array([self.poses[index].heading for index in frame_indices])
        return frame_indices[np.cos(headings - heading) > math.cos(_MAX_HEADING_DIFFERENCE)]

    def get_image_side(self, instance: int, frame_index: int) -> Side:
        """Returns the half of a frame that contains the centroid of `instance`."""
        return get_side(self._moments[frame_index, instance])

    def is_ambiguous(self, instance: int, start: float, end: float) -> bool:
        """Returns whether a frame from offset `start` to `end` shows another landmark of the same category."""
        category = self._scene.objects[instance].category
        return any(
            other != instance and item.category == category and len(self.find_frames(other, start, end, is_faint=True))
            for other, item in self._landmarks.items()
        )

    def _is_in_room(self, item: SceneObject, offset: float) -> bool:
        return self._scene.find_room(get_center(item)) == self._scene.find_room(self.get_pose(offset)[:2])

    def _compute_salience(self, instance: int, frame_indices: np.ndarray) -> float:
        factor = _SALIENCE_FACTORS.get(self._scene.objects[instance].category, 1)
        return factor * float(self._fractions[frame_indices, instance].max())

    def find_passed_landmarks(self) -> Iterator[PassedLandmark]:
        """Yields the unambiguous landmarks that are seen on one side and then passed on that side, in any order."""
        for instance, item in self._landmarks.items():
            center = get_center(item)
            offset = self.get_offset(center)
            if offset >= self.line.length:
                continue
            frame_indices = self.find_frames(instance, offset - VIEWING_WINDOW, offset)
            frame_indices = self.select_facing_frames(frame_indices, self.get_pose(offset).heading)
            if len(frame_indices) < _MIN_FRAME_COUNT or self.line.distance(get_footprint(item)) > _MAX_PASSING_GAP:
                continue
            side = self.get_image_side(instance, frame_indices[-1])
            nearby_indices = np.flatnonzero(np.abs(self.offsets - offset) <= _SIDE_WINDOW)
            bearings = [self.poses[index].bearing_of(center) for index in nearby_indices]
            if (
                all(get_side(bearing) == side and abs(bearing) > _MIN_SIDE_BEARING for bearing in bearings)
                and self._is_in_room(item, offset)
                and not self.is_ambiguous(instance, offset - VIEWING_WINDOW, offset)
            ):
                yield PassedLandmark(item.category, offset, side, self._compute_salience(instance, frame_indices))

    def find_landmark_ahead(self, start: float, end: float) -> str | None:
        """Returns the category of the most salient unambiguous landmark that the path heads for between two offsets."""
        candidates = []
        for instance, item in self._landmarks.items():
            frame_indices = self.find_frames(instance, start + 0.01, start + 2 * _FRAME_SPACING + 0.01)
            if (
                len(frame_indices) >= _MIN_FRAME_COUNT
                and all(
                    abs(self.poses[index].bearing_of(get_center(item))) < _MAX_AHEAD_BEARING for index in frame_indices
                )
                and self.get_offset(get_center(item)) >= end - _FRAME_SPACING
                and self._is_in_room(item, start)
                and not self.is_ambiguous(instance, start, end)
            ):
                candidates.append((self._compute_salience(instance, frame_indices), item.category))
        return max(candidates)[1] if candidates else None
