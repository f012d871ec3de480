"""The tasks with a goal position (route, PointNav and ImageNav) in the built-in world."""

import math
from dataclasses import replace
from typing import override

import numpy as np

from navstress.core.errors import InputError
from navstress.core.records import STOREY_TOLERANCE, Episode, Point, Pose, Vector
from navstress.sim.bodies.base import ARRIVAL_TOLERANCE, SimBody
from navstress.sim.navigation.navigation_grid import CELL_SIZE
from navstress.sim.scene_instance import SceneInstance
from navstress.tasks import route

_WAYPOINT_SPACING = 1.0
_WAYPOINT_RADIUS = 0.3
_MAX_GRID_ERROR = 2 * CELL_SIZE


class RouteBody(SimBody):
    """The robot on a route that an instruction describes. Success is `stop` within the goal radius.

    A point that the episode gives no height for is on the start's storey.

    Attributes:
        goal_height: The height of the navigable surface at the goal, in meters.
    """

    max_steps = route.MAX_STEPS

    def __init__(self, stage: SceneInstance, episode: Episode, start: Pose) -> None:
        super().__init__(stage, episode, start)
        self._route = route.Route.from_episode(episode)
        default_height = episode.details.get("start_height", episode.start.y + stage.floor_height)
        self._locate_goal(episode.details.get("goal_height", default_height))
        if "reference_heights" in episode.details:
            pairs = zip(self._route.reference_path, episode.details["reference_heights"], strict=True)
            points = [(x, y - stage.floor_height, z) for (x, z), y in pairs]
            self._route = replace(self._route, reference_path=points)
        self._checked_step_count = self._last_arrival_step = 0
        self._waypoints: list[Vector] = [start.position]
        for x, *heights, z in route.resample_path(self._route.reference_path) if self._route.reference_path else ():
            self._add_waypoint((x, heights[0] if heights else default_height - stage.floor_height, z))
        if not self._route.reference_path:
            self._add_waypoint((self._route.goal_point[0], self.goal_height, self._route.goal_point[1]))

    def _locate_goal(self, file_height: float) -> None:
        stage, episode, end = self.stage, self.episode, self._route.goal_point
        y = file_height - stage.floor_height
        floor_height = stage.navigation_grid.find_floor_height(end, y)
        if floor_height is not None:
            self.goal_height, self._goal_offset = floor_height, 0.0
            return
        # If the goal is on furniture, the straight-line distance from the nearest navigable cell is added.
        x, self.goal_height, z = stage.find_nearest_point(end, y)
        self._goal_offset = math.dist(end, (x, z))
        if abs(self.goal_height - y) > STOREY_TOLERANCE:
            raise InputError(
                f"Episode {episode.id} ends at a height of {file_height:zg} m, which the robot cannot reach in "
                f"{episode.scene}. {stage.format_storey_hint()}."
            )
        if self._goal_offset >= self._route.radius:
            raise InputError(
                f"Episode {episode.id} ends {self._goal_offset:.1f} m from the nearest navigable position in "
                f"{episode.scene}, which is beyond its radius."
            )

    def _add_waypoint(self, point: Vector) -> None:
        if math.dist(point[::2], self._waypoints[-1][::2]) >= _WAYPOINT_SPACING:
            self._waypoints.append(point)

    def _get_goal_distances(self) -> np.ndarray:
        return self.stage.get_point_distances(self._route.goal_point, self.goal_height)

    def _get_waypoint_distances(self) -> np.ndarray:
        x, y, z = self._waypoints[0]
        return self.stage.get_point_distances((x, z), y)

    @override
    def targets(self) -> list[Point]:
        return [self._route.goal_point]

    @override
    def outcome(self) -> tuple[bool, dict[str, float]]:
        remaining = [self._compute_remaining_distance(pose) for pose in self.path]
        return self._route.compute_metrics(self.stopped, [pose.position for pose in self.path], remaining)

    @override
    def expert_action(self) -> str:
        # The expert follows the reference path, which need not be the shortest path.
        self._drop_reached_waypoints()
        if self._waypoints:
            return self.towards(self._get_waypoint_distances(), _WAYPOINT_RADIUS, self._last_arrival_step)
        arrival = min(_WAYPOINT_RADIUS, self._route.radius - self._goal_offset)
        return self.towards(self._get_goal_distances(), arrival, self._last_arrival_step)

    def _compute_remaining_distance(self, pose: Pose) -> float:
        return self._goal_offset + self._get_distance_at(self._get_goal_distances(), pose)

    def _drop_reached_waypoints(self) -> None:
        """Checks every pose of `path` in order, including the steps at which `expert_action` was not called."""
        for step in range(self._checked_step_count, len(self.path)):
            while self._waypoints:
                distances = self._get_waypoint_distances()
                planner = self._get_planner(distances, _WAYPOINT_RADIUS, self._last_arrival_step)
                if planner.get_action(self.path[: step + 1]) != "stop":
                    break
                del self._waypoints[0]
                self._last_arrival_step = step
        self._checked_step_count = len(self.path)


class PointNavBody(RouteBody):
    """PointNav and ImageNav, which are routes without a reference path."""

    goal_image: np.ndarray | None = None
    """Rendered by the world on first use."""

    @override
    def _compute_remaining_distance(self, pose: Pose) -> float:
        """Is exact near the goal, so that stopping as soon as `point_goal` is within the radius succeeds."""
        goal = self._route.goal_point
        straight_distance = math.dist(pose[:2], goal)
        grid_distance = super()._compute_remaining_distance(pose)
        is_direct = grid_distance < min(straight_distance, self._route.radius) + _MAX_GRID_ERROR
        return straight_distance if is_direct else grid_distance

    @override
    def expert_action(self) -> str:
        arrival = max(self._route.radius - self._goal_offset - CELL_SIZE, ARRIVAL_TOLERANCE)
        return self.towards(self._get_goal_distances(), min(arrival, _WAYPOINT_RADIUS))
