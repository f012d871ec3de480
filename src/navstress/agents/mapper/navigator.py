"""The mapper's state and action selection for one episode."""

import math
from collections.abc import Sequence

import numpy as np

from navstress.agents.mapper import path_following, planner
from navstress.agents.mapper.semantic_map import CELL_SIZE, EXPLORATION_RANGE, SemanticMap, get_category_label
from navstress.core.contracts import Detection, Observation
from navstress.core.records import Pose
from navstress.core.robot import Robot

_MIN_GOAL_VOTES = 2
_MIN_GOAL_NEIGHBORS = 2
_LOOKAHEAD_CELLS = 9
_NO_GOAL_CELLS = np.empty((0, 2), np.int64)


class Navigator:
    """Explores toward the nearest frontier until the goal is on the map, and then drives to the goal and stops.

    Args:
        robot: The robot that is controlled.

    Attributes:
        goal_radii: Three distances from the goal, in meters: the one that a path is planned to, the one within which
            the robot stops, and a fallback for both if the first is unreachable.
        exploration_range: The maximum distance, in meters, at which visible floor counts as explored.
        map: The episode's map.
        detection_scores: The scores at the last step, by category, of a navigator that runs its own detector.
    """

    goal_radii = (0.7, 0.8, 1.0)
    exploration_range = EXPLORATION_RANGE

    def __init__(self, robot: Robot) -> None:
        self.robot = robot
        self.map = SemanticMap(robot, self.exploration_range)
        self.detection_scores: dict[str, float] = {}
        self._robot_radius_cells = robot.radius / CELL_SIZE + 0.4
        self._pose = Pose(0, 0, 0)
        self._last_action = ""
        self._path = np.empty((0, 2))
        self._path_goal_radius: float | None = None
        self._blocked_headings: list[float] = []

    def act(self, observation: Observation, detections: Sequence[Detection]) -> str:
        """Updates the map and returns the next action.

        Args:
            observation: The current values of the mapper's sensors.
            detections: The detections in the observation's RGB frame that pass the score threshold.
        """
        forward, right = map(float, observation["gps"])
        previous_pose = self._pose
        self._pose = Pose(-right, forward, float(observation["compass"]))
        self._update_map(observation, detections)
        if self._last_action == "forward":
            self._detect_collision(previous_pose)
        self._last_action = self._select_action(observation)
        return self._last_action

    def _update_map(self, observation: Observation, detections: Sequence[Detection]) -> None:
        self.map.add_frame(self._pose, observation["depth"], detections)

    def _detect_collision(self, previous_pose: Pose) -> None:
        """Infers an obstacle below the camera's field of view from a forward step that fell short."""
        pose = self._pose
        displacement = math.dist(pose[:2], previous_pose[:2])
        if displacement > CELL_SIZE:
            self._blocked_headings = []
        if displacement < 0.9 * self.robot.stride:
            self._blocked_headings = [*self._blocked_headings[-8:], pose.heading]
            is_repeated = len(self._blocked_headings) > 1
            squared_clearance = self.map.squared_clearance[self.map.get_cell_index(pose[:2])]
            if is_repeated or squared_clearance > (self._robot_radius_cells + 2) ** 2:
                self.map.add_obstacle(pose.ahead(self.robot.radius + CELL_SIZE)[:2])

    def _select_action(self, observation: Observation) -> str:
        label = get_category_label(observation["goal"])
        goal_cells = planner.find_goal_cells(self.map.votes, label, _MIN_GOAL_VOTES, _MIN_GOAL_NEIGHBORS)
        if not len(goal_cells):
            return self._select_search_action()
        approach_radius, stop_radius, fallback_radius = self.goal_radii
        # While a fallback path remains valid, the failed search for the approach radius is not repeated.
        is_on_fallback_path = self._is_path_valid(goal_cells, fallback_radius)
        radii = (fallback_radius,) if is_on_fallback_path else (approach_radius, fallback_radius)
        robot_cell = self.map.get_cell_index(self._pose[:2])
        for radius in radii:
            if planner.is_near_goal(self.map.flags, goal_cells, *robot_cell, max(radius, stop_radius)):
                return self._select_arrival_action(goal_cells)
            if self._plan_path(goal_cells, radius):
                return self._select_path_action()
        return self._select_search_action()

    def _select_arrival_action(self, goal_cells: np.ndarray) -> str:
        return "stop"

    def _select_exploration_action(self) -> str | None:
        """Returns the next action toward unexplored floor, or None if none is reachable."""
        return self._select_path_action() if self._plan_path(_NO_GOAL_CELLS, 0.0) else None

    def _select_search_action(self) -> str:
        """Returns the next exploration action, and restarts exploration once the whole scene is explored."""
        action = self._select_exploration_action()
        if action:
            return action
        self.map.reset_explored()
        return "left"

    def _is_path_valid(self, goal_cells: np.ndarray, goal_radius: float) -> bool:
        """Returns whether the current path still ends at the goal, or at a frontier, and is still collision-free."""
        if self._path_goal_radius != goal_radius or len(self._path) < 3:
            return False
        end_cell = self.map.get_cell_index(self._path[-1].tolist())
        if len(goal_cells):
            is_end_valid = planner.is_near_goal(self.map.flags, goal_cells, *end_cell, goal_radius)
        else:
            is_end_valid = planner.is_unexplored(self.map.flags, *end_cell)
        return is_end_valid and path_following.is_path_clear(
            self.map.squared_clearance, self.map.origin_cell, self._path[4:], self._robot_radius_cells
        )

    def _plan_path(self, goal_cells: np.ndarray, goal_radius: float) -> bool:
        """Replans unless the current path is valid, and returns whether a path exists. See `planner.find_path`."""
        if not self._is_path_valid(goal_cells, goal_radius):
            path_cells = planner.find_path(
                self.map.flags,
                self.map.squared_clearance,
                self.map.get_cell_index(self._pose[:2]),
                self._pose.heading,
                self._robot_radius_cells,
                goal_cells,
                goal_radius,
            )
            self._path = self.map.get_cell_positions(path_cells)
            self._path_goal_radius = goal_radius
        return len(self._path) > 0

    def _select_path_action(self) -> str:
        """Turns toward the heading with the lowest cost, or moves forward if that is the current heading."""
        x, z, heading = self._pose[:3]
        self._path = self._path[path_following.find_nearest_point(self._path, x, z) :]
        turn_count = path_following.select_turn_count(
            self.map.squared_clearance,
            self.map.origin_cell,
            (x, z, heading),
            self._path[min(_LOOKAHEAD_CELLS, len(self._path) - 1)],
            self.robot.stride,
            self.robot.turn,
            self._robot_radius_cells,
            np.array(self._blocked_headings, float),
        )
        if turn_count == 0:
            return "forward"
        return "left" if turn_count > 0 else "right"
