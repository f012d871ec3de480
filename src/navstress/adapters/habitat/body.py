"""The robot in one Habitat episode, and the metrics of each task."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import override

import numpy as np

from navstress.adapters.habitat.expert import Position, plan_actions
from navstress.adapters.habitat.scene import HabitatScene
from navstress.core.actuation_noise import ActuationNoise
from navstress.core.errors import InputError, WorldError
from navstress.core.everyday_records import RealCamera
from navstress.core.motion import compute_motion
from navstress.core.records import Episode, Point, Pose, RenderRequest
from navstress.imaging.camera_controls import CameraHistory
from navstress.imaging.camera_mounts import FORWARD_MOUNT, get_height_offset
from navstress.tasks import objectnav, odometry, pointnav
from navstress.tasks.datasets.habitat import ObjectGoal, load_goals
from navstress.tasks.route import Route, compute_path_length

_MAX_NAVMESH_OFFSET = 0.1
_SAME_FLOOR_TOLERANCE = 1.5
_EXPERT_VIEW_POINT_COUNT = 32
"""The expert approaches only the nearest view points, because a path query takes time for each of them."""


def get_floor_height(goal: ObjectGoal) -> float:
    """Returns the median height of the view points of `goal`, in meters."""
    return float(np.median(goal.view_points[:, 1]))


def _move_pose(pose: Pose, position: Position) -> Pose:
    x, y, z = position
    return pose._replace(x=x, y=y, z=z)


def _project_to_floor(scene: HabitatScene, points: Sequence[Sequence[float]], height: float) -> list[Position]:
    """Adds to each (x, z) the floor height nearest to that of the previous point, so that paths follow stairs."""
    positions = []
    for x, z in points:
        snapped = scene.call("snap_point", [x, height, z])[1]
        if math.isfinite(snapped):
            height = snapped
        positions.append([x, height, z])
    return positions


class HabitatBody(ABC):
    """The robot in one Habitat episode.

    Args:
        scene: The episode's scene.
        episode: The episode being run.
        sliding: Whether the robot slides along obstacles.
        nudge_seed: Seed of the start-pose perturbation, or None for no perturbation.

    Attributes:
        path: The (x, y, z) position at the start and after each action, in meters.
        motion: The actuation noise of the next step, if any.
        camera_history: The state of the real camera.
    """

    motion: ActuationNoise | None = None

    def __init__(self, scene: HabitatScene, episode: Episode, sliding: bool, nudge_seed: int | None) -> None:
        self.scene, self.episode, self._sliding = scene, episode, sliding
        self.pose, self._stopped = episode.start, False
        if scene.robot.camera_pitch:
            self.pose = self.pose._replace(pitch=scene.robot.camera_pitch)
        scene.check_up_axis()
        self.path = [self._get_start_position()]
        self._expert_plan: list[str] = []
        self.camera_history = CameraHistory()
        if nudge_seed is not None:
            direction, distance, turn = odometry.nudge(nudge_seed)
            self.path[0] = self._compute_move(self.path[0], direction, distance)
            self.pose = self.pose._replace(heading=self.pose.heading + turn)
        self.start = self.pose = _move_pose(self.pose, self.path[0])

    def _get_start_position(self) -> Position:
        """Returns the start position. As in habitat-lab, starts from its files are not snapped to the navmesh."""
        (x, z), details = self.pose[:2], self.episode.details
        if "scene_file" in details and "start_height" in details:
            return [x, details["start_height"], z]
        snapped = self.scene.call("snap_point", [x, details.get("start_height", 0.0), z])
        if not math.dist(snapped[::2], (x, z)) < _MAX_NAVMESH_OFFSET:
            raise InputError(f"Episode {self.episode.id} starts where the robot cannot stand in {self.scene.name}.")
        return [x, snapped[1], z]

    def _compute_move(self, position: Position, heading: float, distance: float) -> Position:
        x, z = Pose(position[0], position[2], heading).ahead(distance)[:2]
        return self.scene.call("try_step", position, [x, position[1], z], self._sliding)

    def _simulate_actions(self, actions: Sequence[str]) -> tuple[Pose, Position]:
        """Returns the pose and position after `actions`. As in Habitat, camera pitch is unbounded."""
        robot, pose, position = self.scene.robot, self.pose, self.path[-1]
        for action in actions:
            turn, distance, final_turn = compute_motion(action, robot, self.motion)
            pose = pose._replace(heading=pose.heading + turn)
            if distance:
                position = self._compute_move(position, pose.heading, distance)
            pose = pose._replace(heading=pose.heading + final_turn, pitch=pose.pitch + robot.get_pitch_delta(action))
        return _move_pose(pose, position), position

    def _compute_distances(self, starts: list[Position], ends: np.ndarray) -> list[float]:
        """Returns geodesic distances. Raises on an infinite one, which in habitat-lab makes the run's SPL NaN."""
        distances = self.scene.call("compute_geodesic_distances", starts, ends)
        if not all(map(math.isfinite, distances)):
            raise WorldError(f"The navmesh has no path to the goal of episode {self.episode.id} for this robot.")
        return distances

    def make_render_request(self, level: float = 1.0, camera: RealCamera | None = None) -> RenderRequest:
        """Returns the render request for the current pose at light level `level`, with the offsets of `camera`."""
        pose = FORWARD_MOUNT.compute_pose(self.pose, camera)
        return RenderRequest(pose, level, floor=self.path[-1][1] + get_height_offset(camera))

    @property
    def finished(self) -> bool:
        """Whether the agent has stopped or reached the step limit."""
        return self._stopped or len(self.path) > objectnav.MAX_STEPS

    def predict(self, action: str) -> Pose:
        """Returns the pose after `action`, without executing it."""
        return self.predict_chunk([action])

    def predict_chunk(self, actions: Sequence[str]) -> Pose:
        """Returns the pose after `actions`, without executing them."""
        return self._simulate_actions(actions)[0]

    def step(self, action: str) -> None:
        """Executes `action` and appends the new position to `path`."""
        self.pose, position = self._simulate_actions([action])
        self.path.append(position)
        self._stopped = action == "stop"
        is_on_plan = self._expert_plan[:1] == [action] and not self.motion
        self._expert_plan = self._expert_plan[1:] if is_on_plan else []

    @property
    @abstractmethod
    def _expert_goal(self) -> tuple[np.ndarray, float]:
        """The (N, 3) positions that the expert approaches, and the distance from them below which it stops."""

    def get_expert_action(self) -> str:
        """Returns the next action along the shortest path to the goal, replanning after any deviation."""
        if not self._expert_plan:
            ends, arrival_distance = self._expert_goal
            self._expert_plan = plan_actions(
                self.scene.robot,
                (self.path[-1], self.pose.heading),
                lambda start, heading: self._compute_move(start, heading, self.scene.robot.stride),
                lambda starts: self.scene.call("compute_geodesic_distances", starts, ends),
                arrival_distance,
            )
        return self._expert_plan[0]


class HabitatObjectNavBody(HabitatBody):
    """ObjectNav: the agent must stop near a view point of any object of the goal category."""

    def __init__(self, scene: HabitatScene, episode: Episode, sliding: bool, nudge_seed: int | None) -> None:
        self._goals = load_goals(episode)
        super().__init__(scene, episode, sliding, nudge_seed)
        self._view_points = np.concatenate([goal.view_points for goal in self._goals])
        self._floor_heights = [get_floor_height(goal) for goal in self._goals]
        (self._shortest_distance,) = self._compute_distances(self.path, self._view_points)

    @functools.cached_property
    @override
    def _expert_goal(self) -> tuple[np.ndarray, float]:
        distances = self.scene.call("compute_geodesic_distances", self._view_points.tolist(), np.array(self.path[:1]))
        nearest = np.argsort(distances, kind="stable")[:_EXPERT_VIEW_POINT_COUNT]
        return self._view_points[nearest], objectnav.SUCCESS_DISTANCE

    def goal_point(self) -> Point:
        """Returns the (x, z) of the nearest goal, preferring this floor because another may be directly overhead."""
        position = self.path[-1]
        x, _, z = min(
            (abs(floor - position[1]) > _SAME_FLOOR_TOLERANCE, math.dist(goal.position, position), goal.position)
            for goal, floor in zip(self._goals, self._floor_heights, strict=True)
        )[-1]
        return x, z

    def outcome(self) -> tuple[bool, dict[str, float]]:
        """Returns the success flag and the ObjectNav metrics."""
        (remaining,) = self._compute_distances(self.path[-1:], self._view_points)
        return objectnav.compute_metrics(
            self._stopped, self._shortest_distance, remaining, compute_path_length(self.path)
        )


class HabitatVlnBody(HabitatBody):
    """A route, PointNav or ImageNav, with distances measured in three dimensions as in VLN-CE."""

    def __init__(self, scene: HabitatScene, episode: Episode, sliding: bool, nudge_seed: int | None) -> None:
        super().__init__(scene, episode, sliding, nudge_seed)
        route, details = Route.from_episode(episode), episode.details
        if "goal_height" in details:
            heights = (*details.get("reference_heights", ()), details["goal_height"])
            points = [[x, y, z] for (x, z), y in zip((*route.reference_path, route.goal_point), heights, strict=True)]
        else:
            points = _project_to_floor(scene, (*route.reference_path, route.goal_point), self.path[0][1])
        self._route, self._goal_position = replace(route, reference_path=points[:-1]), np.array(points[-1:])
        self._compute_distances(self.path, self._goal_position)

    @property
    @override
    def _expert_goal(self) -> tuple[np.ndarray, float]:
        return self._goal_position, min(self._route.radius, self.scene.robot.stride)

    @functools.cached_property
    def goal_image(self) -> np.ndarray:
        """The unmodified (H, W, 3) uint8 frame at the goal pose of an ImageNav episode."""
        goal_pose = pointnav.get_goal_pose(self.episode, self.scene.robot)
        return self.scene.render_sensors(RenderRequest(goal_pose, floor=float(self._goal_position[0, 1])), "rgb")[0]

    def goal_point(self) -> Point:
        """Returns the (x, z) of the end of the route."""
        return self._route.goal_point

    def outcome(self) -> tuple[bool, dict[str, float]]:
        """Returns the success flag and the VLN-CE metrics."""
        return self._route.compute_metrics(
            self._stopped, self.path, self._compute_distances(self.path, self._goal_position)
        )
