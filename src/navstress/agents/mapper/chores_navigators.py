"""The mapper's navigators for the CHORES tasks ObjectNav and RoomVisit, on the Stretch."""

import math
from typing import override

import numpy as np
from scipy import ndimage

from navstress.agents.mapper.navigator import Navigator
from navstress.agents.mapper.semantic_map import CELL_SIZE, EXPLORED, OBSTACLE, WALL
from navstress.core.contracts import Observation
from navstress.core.records import Point
from navstress.core.robot import Robot

_MAX_GOAL_BEARING = math.radians(16)
_MAX_DOORWAY_HALF_WIDTH = 0.8  # meters
_MIN_INTERIOR_CELLS = 20
_TARGET_UPDATE_INTERVAL = 4  # steps
_MAX_STEPS = 1000


class ChoresObjectNavNavigator(Navigator):
    """Stops at a distance from the goal, facing it.

    CHORES requires the goal to be visible at the end, and the Stretch's camera does not cover the floor near its base.
    """

    goal_radii = (1.3, 1.4, 1.7)

    @override
    def _select_arrival_action(self, goal_cells: np.ndarray) -> str:
        goal_points = self.map.get_cell_positions(goal_cells)
        distances = np.linalg.norm(goal_points - self._pose[:2], axis=1)
        nearest_points = goal_points[distances < distances.min() + 0.3]
        bearing = self._pose.bearing_of(nearest_points.mean(axis=0))
        if abs(bearing) <= _MAX_GOAL_BEARING:
            return "stop"
        return "left" if bearing > 0 else "right"


class RoomVisitNavigator(Navigator):
    """Explores the whole scene, and marks each room from its interior.

    Dilating the walls until the doorways close leaves one connected component of floor, the interior, in each room.
    Tall furniture may split an interior in two, which only causes a redundant `mark_room` action.
    """

    def __init__(self, robot: Robot) -> None:
        super().__init__(robot)
        self._marked_positions: list[Point] = []
        self._step_count = 0
        self._room_targets = np.empty((0, 2))

    @override
    def _select_action(self, observation: Observation) -> str:
        self._step_count += 1
        if self._step_count == _MAX_STEPS:
            return "stop"
        if self._step_count % _TARGET_UPDATE_INTERVAL == 0:
            self._update_room_targets()
        action = self._select_visit_action() or self._select_exploration_action()
        if action:
            return action
        self._update_room_targets()
        return self._select_visit_action() or "stop"

    def _select_visit_action(self) -> str | None:
        """Returns the action that marks or approaches an unmarked room, or None if none is reachable."""
        if not len(self._room_targets):
            return None
        if np.linalg.norm(self._room_targets - self._pose[:2], axis=1).min() < 0.15:
            self._marked_positions.append(self._pose[:2])
            self._update_room_targets()
            return "mark_room"
        if self._plan_path(self.map.get_cell_indices(self._room_targets), 0.1):
            return self._select_path_action()
        return None

    def _update_room_targets(self) -> None:
        """Sets `_room_targets` to the (x, z) of every third row and column of free cells in the unmarked interiors."""
        mapped_cells = np.argwhere(self.map.flags)
        start, end = mapped_cells.min(axis=0), mapped_cells.max(axis=0) + 1
        flags = self.map.flags[start[0] : end[0], start[1] : end[1]]
        wall_distances = ndimage.distance_transform_edt(flags & WALL == 0) * CELL_SIZE
        interior_labels, _ = ndimage.label((wall_distances > _MAX_DOORWAY_HALF_WIDTH) & (flags & EXPLORED > 0))
        is_target_label = np.bincount(interior_labels.ravel()) >= _MIN_INTERIOR_CELLS
        is_target_label[0] = False
        for i, j in self.map.get_cell_indices(np.reshape(self._marked_positions, (-1, 2))) - start:
            is_target_label[interior_labels[max(i - 4, 0) : i + 5, max(j - 4, 0) : j + 5]] = False
        target_mask = is_target_label[interior_labels] & (flags & OBSTACLE == 0)
        self._room_targets = self.map.get_cell_positions(3 * np.argwhere(target_mask[::3, ::3]) + start)
