"""The mapper's navigator for the Fetch task."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import override

import numpy as np
from scipy import ndimage

from navstress.agents.mapper.navigator import Navigator
from navstress.core.camera_geometry import unproject_depth
from navstress.core.contracts import Detection, Observation
from navstress.core.records import Point, Vector
from navstress.core.robot import SMALL_OBJECTS, Robot
from navstress.core.stretch_arm import (
    GRASP_HEIGHT,
    ArmState,
    compute_graspable_mask,
    select_grasp_action,
    transform_to_world,
)
from navstress.perception.small_object_detector import SmallObjectDetector

# Lengths are in meters.
_ASSOCIATION_RADIUS = 0.22
_HEIGHT_MAP_CELL_SIZE = 0.04
_HEIGHT_MAP_RADIUS_CELLS = 30
_ARM_OBSTACLE_HEIGHT_RANGE = (0.25, 1.3)
_PREFERRED_GRASP_DISTANCE_RANGE = (0.5, 0.72)
_GRASP_SEARCH_RADIUS_CELLS = 16
_MIN_EVIDENCE = 1.0
_MAX_GRASP_ATTEMPTS = 2
# The arm has no joint sensors, so after a failed grasp it is driven to its joint limits to restore a known state.
_ARM_HOMING_ACTIONS = 6 * ("arm_in",) + 11 * ("arm_up",) + 26 * ("wrist_left",) + 8 * ("wrist_right",)


def _get_distance_weight(distance: float) -> float:
    """Returns the weight of a detection at `distance` meters. Near detections are more reliable."""
    if distance < 1.5:
        return 3
    return 2 if distance < 2.5 else 1.3


@dataclass
class _ObjectTrack:
    """An object that has been classified as the goal at least once. Lengths are in meters.

    Attributes:
        position: The (x, y, z) of the object's base, from the nearest detection.
        width: The horizontal extent in the nearest detection.
        detection_distance: The distance of the nearest detection.
        height_map_center: The (x, z) of the first detection.
        evidence: The weighted sum of 2 p - 1 over the detections, where p is the goal class's probability.
        height_map: The maximum observed height in each surrounding cell, which the arm must clear.
        failed_grasp_positions: The robot's (x, z) at each failed grasp.
    """

    position: Vector
    width: float
    detection_distance: float
    height_map_center: Point
    evidence: float = 0.0
    height_map: np.ndarray = field(default_factory=lambda: np.zeros((2 * _HEIGHT_MAP_RADIUS_CELLS + 1,) * 2))
    failed_grasp_positions: list[Point] = field(default_factory=list)

    @property
    def grasp_point(self) -> Vector:
        x, y, z = self.position
        return x, y + GRASP_HEIGHT, z

    def add_detection(self, position: Vector, width: float, distance: float, probability: float) -> None:
        """Accumulates a detection's evidence, and adopts its geometry if it is the nearest unoccluded one."""
        visible_fraction = min(width / self.width, 1)  # A partly occluded object is weak evidence.
        weight = _get_distance_weight(distance) * visible_fraction**2
        self.evidence += weight * (2 * probability - 1)
        if probability > 0.5 and distance < self.detection_distance and width > 0.7 * self.width:
            x, y, z = position
            self.position = (x, min(y, self.position[1]), z)
            self.width = width
            self.detection_distance = distance

    def get_cell_indices(self, x: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices of points in `height_map`, clamped to its border."""
        center_x, center_z = self.height_map_center
        radius = _HEIGHT_MAP_RADIUS_CELLS
        i = np.rint((x - center_x) / _HEIGHT_MAP_CELL_SIZE).astype(int)
        j = np.rint((z - center_z) / _HEIGHT_MAP_CELL_SIZE).astype(int)
        return i.clip(-radius, radius) + radius, j.clip(-radius, radius) + radius

    def is_graspable_from(self, robot_positions: np.ndarray) -> np.ndarray:
        """Returns N booleans for N x 2 `robot_positions`. Positions near a failed grasp are excluded."""
        offsets = _HEIGHT_MAP_CELL_SIZE * np.arange(-_HEIGHT_MAP_RADIUS_CELLS, _HEIGHT_MAP_RADIUS_CELLS + 1)
        cell_x = self.height_map_center[0] + offsets[:, None]
        cell_z = self.height_map_center[1] + offsets
        object_mask = np.hypot(cell_x - self.position[0], cell_z - self.position[2]) < self.width / 2 + 0.07
        obstacle_heights = ndimage.maximum_filter(np.where(object_mask, 0, self.height_map), 3)
        is_graspable = compute_graspable_mask(
            robot_positions, self.grasp_point, lambda x, z: obstacle_heights[self.get_cell_indices(x, z)]
        )
        for failed_position in self.failed_grasp_positions:
            is_graspable &= np.linalg.norm(robot_positions - failed_position, axis=1) > 0.25
        return is_graspable


class FetchNavigator(Navigator):
    """Explores until it detects the goal object, drives to a position within the arm's reach, and grasps it.

    Args:
        robot: A robot with an arm.
        detector: Detects the small objects.
    """

    exploration_range = 2.6

    def __init__(self, robot: Robot, detector: SmallObjectDetector) -> None:
        super().__init__(robot)
        self._detector = detector
        self._tracks: list[_ObjectTrack] = []
        self._grasp_target: _ObjectTrack | None = None
        self._arm = ArmState()
        self._queued_actions: deque[str] = deque()

    @override
    def _update_map(self, observation: Observation, detections: Sequence[Detection]) -> None:
        self.detection_scores = {}
        if self._grasp_target or self._queued_actions:  # The extended arm would be mapped as an obstacle.
            return
        super()._update_map(observation, ())
        self._update_tracks(observation)
        self._update_height_maps(observation["depth"])

    def _update_tracks(self, observation: Observation) -> None:
        goal = observation["goal"]
        goal_index = SMALL_OBJECTS.index(goal)
        for detection in self._detector.detect_objects(observation["rgb"], observation["depth"], self.robot):
            forward, height, right = detection.position
            x, z = transform_to_world(*self._pose[:3], forward, right)
            position = (x, height, z)
            distance = math.hypot(forward, right)
            probability = detection.probabilities[goal_index]
            track = self._find_track(position)
            if track is None and probability > 0.5:
                track = _ObjectTrack(position, detection.width, distance, height_map_center=(x, z))
                self._tracks.append(track)
            if track:
                track.add_detection(position, detection.width, distance, probability)
                self.detection_scores[goal] = max(round(float(probability), 2), self.detection_scores.get(goal, 0.0))

    def _find_track(self, position: Vector) -> _ObjectTrack | None:
        return next(
            (track for track in self._tracks if math.dist(track.position, position) < _ASSOCIATION_RADIUS), None
        )

    def _update_height_maps(self, depth: np.ndarray) -> None:
        nearby_tracks = [
            track
            for track in self._tracks
            if track.evidence > 0 and math.dist(track.height_map_center, self._pose[:2]) < 3
        ]
        if not nearby_tracks:
            return
        forward, height, right = unproject_depth(depth, self.robot)[:, ::2, ::2].reshape(3, -1)
        min_height, max_height = _ARM_OBSTACLE_HEIGHT_RANGE
        is_obstacle = (height > min_height) & (height < max_height) & (forward > 0)
        x, z = transform_to_world(*self._pose[:3], forward[is_obstacle], right[is_obstacle])
        for track in nearby_tracks:
            np.maximum.at(track.height_map, track.get_cell_indices(x, z), height[is_obstacle].astype(float))

    @override
    def _select_action(self, observation: Observation) -> str:
        if observation["holding"]:
            return "stop"
        if self._last_action == "pick_up" and self._grasp_target:
            self._grasp_target.failed_grasp_positions.append(self._pose[:2])
            self._grasp_target = None
            self._queued_actions = deque(_ARM_HOMING_ACTIONS)
        if self._queued_actions:
            action = self._queued_actions.popleft()
        else:
            action = self._select_grasp_action() or self._select_approach_action() or self._select_search_action()
        self._arm = self._arm.apply_action(action)
        return action

    def _select_grasp_action(self) -> str | None:
        if self._grasp_target is None:
            return None
        return select_grasp_action(self._pose, self._arm, self._grasp_target.grasp_point) or "pick_up"

    def _select_approach_action(self) -> str | None:
        """Returns the action that approaches or starts to grasp a confirmed track, or None if none is reachable."""
        confirmed_tracks = [
            track
            for track in self._tracks
            if track.evidence >= _MIN_EVIDENCE and len(track.failed_grasp_positions) < _MAX_GRASP_ATTEMPTS
        ]
        for track in confirmed_tracks:
            if track.is_graspable_from(np.array([self._pose[:2]]))[0]:
                self._grasp_target = track
                return self._select_grasp_action()
        grasp_cells = [self._find_grasp_cells(track) for track in confirmed_tracks]
        if any(map(len, grasp_cells)) and self._plan_path(np.concatenate(grasp_cells), 0.03):
            return self._select_path_action()
        return None

    def _find_grasp_cells(self, track: _ObjectTrack) -> np.ndarray:
        """Returns the N x 2 map cells from which `track` is graspable, at the preferred distance if there are any."""
        object_point = track.position[::2]
        window = np.ones((2 * _GRASP_SEARCH_RADIUS_CELLS + 1,) * 2)
        cells = self.map.get_cell_indices(np.array(object_point)) + np.argwhere(window) - _GRASP_SEARCH_RADIUS_CELLS
        positions = self.map.get_cell_positions(cells)
        is_collision_free = self.map.squared_clearance[cells[:, 0], cells[:, 1]] >= self._robot_radius_cells**2
        is_valid = is_collision_free & track.is_graspable_from(positions)
        distances = np.linalg.norm(positions - object_point, axis=1)
        min_distance, max_distance = _PREFERRED_GRASP_DISTANCE_RANGE
        is_preferred = is_valid & (min_distance <= distances) & (distances <= max_distance)
        return cells[is_preferred if is_preferred.any() else is_valid]
