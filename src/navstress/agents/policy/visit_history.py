"""The policy's estimated trajectory, and the doorways that it has detected but not yet traversed."""

import math
from typing import NamedTuple

import numba
import numpy as np

from navstress.core.records import Pose
from navstress.core.stretch_arm import transform_to_world

_SECTOR_COUNT = 12
# Lengths are in meters.
_RING_RADII = (1.0, 2.2, 4.5)
_DOORWAY_TRAVERSAL_RADIUS = 0.65
_DOORWAY_MERGE_RADIUS = 0.3
_MAX_DETECTION_COUNT = 3
_HISTOGRAM_SIZE = 3 * len(_RING_RADII) * _SECTOR_COUNT
_NO_POINTS = np.zeros((0, 3))


@numba.njit(cache=True, fastmath=True)
def _compute_polar_features(
    positions: np.ndarray, doorways: np.ndarray, x: float, z: float, heading: float
) -> np.ndarray:
    features = np.zeros(_HISTOGRAM_SIZE + 4)
    histograms = features[:_HISTOGRAM_SIZE].reshape(3, len(_RING_RADII), _SECTOR_COUNT)  # positions, marks, doorways
    nearest_doorway = features[_HISTOGRAM_SIZE:]
    for is_doorway, points in enumerate((positions, doorways)):
        for index in range(len(points)):
            point_x, point_z, weight = points[index, 0], points[index, 1], points[index, 2]
            distance = math.hypot(point_x - x, point_z - z)
            if not is_doorway and distance >= _RING_RADII[2]:
                continue
            bearing = math.atan2(point_x - x, point_z - z) - heading
            ring = (distance > _RING_RADII[0]) + (distance > _RING_RADII[1])
            sector = round(bearing / math.tau * _SECTOR_COUNT) % _SECTOR_COUNT
            if is_doorway:
                histograms[2, ring, sector] += weight
                # A doorway with a single detection may be a false positive.
                if weight > 1 and 2 / (distance + 1) > nearest_doorway[3]:
                    nearest_doorway[0], nearest_doorway[3] = 1.0, 2 / (distance + 1)
                    nearest_doorway[1], nearest_doorway[2] = math.cos(bearing), math.sin(bearing)
            else:
                histograms[0, ring, sector] += 1
                histograms[1, ring, sector] += 4 * weight
    for index in range(_HISTOGRAM_SIZE):
        if features[index]:
            features[index] = math.log1p(features[index]) / 2
    return features


@numba.njit(cache=True, fastmath=True)
def _find_point_within_radius(points: np.ndarray, x: float, z: float, radius: float) -> int:
    """Returns the index of the first of `points` within `radius` of (x, z), or -1."""
    for index in range(len(points)):
        if (points[index, 0] - x) ** 2 + (points[index, 1] - z) ** 2 < radius**2:
            return index
    return -1


@numba.njit(cache=True, fastmath=True)
def _append_point(points: np.ndarray, x: float, z: float, weight: float) -> np.ndarray:
    extended = np.empty((len(points) + 1, 3))
    for index in range(points.size):
        extended.flat[index] = points.flat[index]
    extended[-1, 0], extended[-1, 1], extended[-1, 2] = x, z, weight
    return extended


@numba.njit(cache=True, fastmath=True)
def _remove_traversed_doorways(doorways: np.ndarray, x: float, z: float) -> np.ndarray:
    if _find_point_within_radius(doorways, x, z, _DOORWAY_TRAVERSAL_RADIUS) < 0:
        return doorways
    return doorways[(doorways[:, 0] - x) ** 2 + (doorways[:, 1] - z) ** 2 >= _DOORWAY_TRAVERSAL_RADIUS**2]


@numba.njit(cache=True, fastmath=True)
def _merge_doorway(positions: np.ndarray, doorways: np.ndarray, x: float, z: float) -> np.ndarray:
    """Returns `doorways` with a detection added, unless it is new and near a visited position. No input changes."""
    match = _find_point_within_radius(doorways, x, z, _DOORWAY_MERGE_RADIUS)
    if match >= 0:
        doorways = doorways.copy()
        doorways[match, 2] = min(doorways[match, 2] + 1, _MAX_DETECTION_COUNT)
    elif _find_point_within_radius(positions, x, z, _DOORWAY_TRAVERSAL_RADIUS) < 0:
        return _append_point(doorways, x, z, 1.0)
    return doorways


class VisitHistory(NamedTuple):
    """An immutable record of visited positions and untraversed doorways, in meters from the start pose.

    Attributes:
        positions: N x 3 (x, z, the probability that a room was marked there).
        doorways: M x 3 (x, z, the number of detections).
    """

    positions: np.ndarray = _NO_POINTS
    doorways: np.ndarray = _NO_POINTS

    def add_position(self, x: float, z: float, mark_probability: float) -> VisitHistory:
        """Returns the history with a row appended to `positions`, and without the doorways near (x, z)."""
        positions = _append_point(self.positions, x, z, float(mark_probability))
        return VisitHistory(positions, _remove_traversed_doorways(self.doorways, x, z))

    def add_doorways(self, pose: Pose, detections: np.ndarray) -> VisitHistory:
        """Returns the history with one frame's doorway detections merged in.

        Args:
            pose: The robot's estimated pose.
            detections: N x 2 (forward, right), in meters from the robot.
        """
        doorways = self.doorways
        for forward, right in detections.tolist():
            doorways = _merge_doorway(self.positions, doorways, *transform_to_world(*pose[:3], forward, right))
        return VisitHistory(self.positions, doorways)

    def compute_polar_features(self, pose: Pose) -> np.ndarray:
        """Encodes the history relative to the robot.

        Args:
            pose: The robot's estimated pose.

        Returns:
            Three flattened rings x sectors log histograms (positions, room marks and doorways), followed by the nearest
            doorway's (1, cos bearing, sin bearing, 2 / (distance + 1)), or by four zeros if there is none.
        """
        return _compute_polar_features(self.positions, self.doorways, *pose[:3])
