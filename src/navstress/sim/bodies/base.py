"""The robot's state in one episode of the built-in world, and ObjectNav under Habitat's rules."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import override

import numpy as np

from navstress.core.actuation_noise import ActuationNoise
from navstress.core.errors import InputError
from navstress.core.motion import compute_motion
from navstress.core.records import STOREY_TOLERANCE, Episode, Point, Pose
from navstress.core.stretch_arm import select_stow_action
from navstress.imaging.camera_controls import CameraHistory
from navstress.sim.bodies.manipulation import ManipulationState
from navstress.sim.bodies.shortest_path import PathPlanner
from navstress.sim.scene_instance import SceneInstance
from navstress.tasks import odometry
from navstress.tasks.fetch import parse_small_objects
from navstress.tasks.objectnav import MAX_STEPS, SUCCESS_DISTANCE, compute_metrics, format_with_article

ARRIVAL_TOLERANCE = 1e-6
"""A geodesic distance below this, in meters, means that the robot is in a goal cell."""


def locate_start_pose(stage: SceneInstance, episode: Episode) -> Pose:
    """Returns the start pose of `episode`, on the navigable surface that is nearest to its height.

    Raises:
        InputError: If there is no such surface within 1 m of that height.
    """
    start, file_height = episode.start, episode.details.get("start_height")
    if file_height is not None:
        start = start._replace(y=file_height - stage.floor_height)
    located = stage.navigation_grid.project_pose(start)
    if located is not None:
        return located
    message = f"Episode {episode.id} starts at {start[:2]}, where the robot cannot stand in {episode.scene}"
    if abs(start.y) > STOREY_TOLERANCE or len(stage.navigation_grid.storey_heights) > 1:
        raise InputError(f"{message} at a height of {start.y + stage.floor_height:zg} m. {stage.format_storey_hint()}.")
    raise InputError(" ".join([f"{message}.", *stage.navigation_grid.notes]))


def perturb_start_pose(stage: SceneInstance, start: Pose, seed: int) -> Pose:
    """Returns `start` with the small random offset and rotation that `seed` gives a held-out trial."""
    heading, distance, turn = odometry.nudge(seed)
    return stage.navigation_grid.advance(start._replace(heading=heading), distance)._replace(
        heading=start.heading + turn
    )


class SimBody(ABC):
    """The robot in one rollout. Each task is a subclass that defines success and the expert's actions.

    Args:
        stage: The episode's scene.
        episode: The episode to run.
        start: The initial pose, which may be perturbed from `episode.start`.

    Attributes:
        pose: The current pose.
        path: The initial pose, followed by the pose after each step.
        travelled: The path length so far, in meters.
        stopped: Whether the last action was `stop`.
        camera_history: The state of the real camera.
    """

    max_steps: int
    motion: ActuationNoise | None = None
    exposure: float | None = None
    """The current state of auto-exposure. None means converged, as at the start of an episode."""

    def __init__(self, stage: SceneInstance, episode: Episode, start: Pose) -> None:
        self.stage, self.episode, self.goal = stage, episode, episode.goal
        self.start = self.pose = start
        self.path = [start]
        self.manipulation = ManipulationState(stage, parse_small_objects(episode))
        self.travelled = 0.0
        self.stopped = False
        self.camera_history = CameraHistory()
        self._planners: dict[tuple[int, float, int], PathPlanner] = {}
        """Keyed by `id(distances)`, `arrival` and `first_step`. A planner references `distances`, so ids are unique."""

    @property
    def steps(self) -> int:
        """The number of actions taken."""
        return len(self.path) - 1

    @property
    def finished(self) -> bool:
        """Whether the agent has stopped or reached `max_steps`."""
        return self.stopped or self.steps >= self.max_steps

    def predict(self, action: str) -> Pose:
        """Returns the pose that `action` would lead to, without changing the state."""
        return self._predict_from(self.pose, action)

    def predict_chunk(self, actions: Sequence[str]) -> Pose:
        """Returns the pose that `actions` would lead to, with the current step's actuation noise and arm state."""
        return functools.reduce(self._predict_from, actions, self.pose)

    def _predict_from(self, pose: Pose, action: str) -> Pose:
        robot = self.stage.robot
        turn, distance, final_turn = compute_motion(action, robot, self.motion)
        pitch = min(max(pose.pitch + robot.get_pitch_delta(action), -math.pi / 2), math.pi / 2)
        moved = Pose(pose.x, pose.z, pose.heading + turn, pitch, pose.y)
        if distance:
            moved = self.stage.navigation_grid.advance(moved, distance)
        if final_turn:
            moved = moved._replace(heading=moved.heading + final_turn)
        return self.manipulation.clamp_base_motion(pose, moved)

    def step(self, action: str) -> None:
        """Applies `action` to the base and the arm."""
        previous_pose = self.pose
        self.pose = self.predict(action)
        self.manipulation.step(self.pose, action)
        self.path.append(self.pose)
        self.travelled += math.dist(previous_pose.position, self.pose.position)
        self.stopped = action == "stop"

    def goal_point(self) -> Point:
        """Returns the (x, z) goal position that is nearest in a straight line."""
        return min(self.targets(), key=lambda target: math.dist(target, self.pose[:2]))

    def lamps_overhead(self) -> list[str]:
        """Returns the name of the dominant lamp at each pose of `path`."""
        return self.stage.light_lookup.find_dominant_lights(np.array([pose.position for pose in self.path]))

    @abstractmethod
    def targets(self) -> list[Point]:
        """Returns the current (x, z) goal positions. There is at least one."""

    @abstractmethod
    def outcome(self) -> tuple[bool, dict[str, float]]:
        """Returns whether the episode succeeded, and its metrics by name."""

    @abstractmethod
    def expert_action(self) -> str:
        """Returns the expert's action in any state, including states that the expert would not reach.

        It is a pure function of the body's state, including `path`: earlier calls do not affect it.
        """

    def _get_distance_at(self, distances: np.ndarray, pose: Pose) -> float:
        return float(distances[self.stage.navigation_grid.get_pose_cell(pose)])

    def towards(self, distances: np.ndarray, arrival: float = ARRIVAL_TOLERANCE, first_step: int = 0) -> str:
        """Returns the next action on a shortest path through a distance field, or `stop` at the goal.

        Args:
            distances: Geodesic distance of each grid cell from the goal, in meters.
            arrival: The goal is reached at less than this distance.
            first_step: Index into `path` at which this goal became the current one.
        """
        action = self._get_planner(distances, arrival, first_step).get_action(self.path)
        return action if action == "stop" or self.manipulation.arm.is_stowed else self._select_stow_action()

    def _get_planner(self, distances: np.ndarray, arrival: float, first_step: int) -> PathPlanner:
        key = id(distances), arrival, first_step
        if key not in self._planners:
            self._planners[key] = PathPlanner(self.stage, distances, arrival, first_step)
        return self._planners[key]

    def _select_stow_action(self) -> str:
        """Returns an action that stows the arm, as the expert must before driving, or that clears a blocked arm."""
        candidate_actions = (select_stow_action(self.manipulation.arm), "arm_up", "back", "right", "forward")
        return next(filter(self.has_effect, candidate_actions), "left")

    def has_effect(self, action: str) -> bool:
        """Returns whether `action` would move the base or the arm."""
        return (
            self.manipulation.predict_arm_state(self.pose, action) != self.manipulation.arm
            or self.predict(action) != self.pose
        )


class ObjectNavBody(SimBody):
    """ObjectNav under Habitat's rules: success is `stop` within `SUCCESS_DISTANCE` of a view point."""

    def __init__(self, stage: SceneInstance, episode: Episode, start: Pose) -> None:
        super().__init__(stage, episode, start)
        self.max_steps = MAX_STEPS
        if not self.targets():
            raise InputError(
                f"Episode {episode.id} asks for {format_with_article(self.goal)}, but {stage.name} has none in reach."
            )

    @override
    def targets(self) -> list[Point]:
        return self.stage.get_goal_positions(self.goal)

    @override
    def goal_point(self) -> Point:
        x, _, z = min(self.stage.get_goal_points(self.goal), key=functools.partial(math.dist, self.pose.position))
        return x, z

    @override
    def outcome(self) -> tuple[bool, dict[str, float]]:
        shortest, remaining = (self.stage.get_distance_to_goal(self.goal, pose) for pose in (self.start, self.pose))
        return compute_metrics(self.stopped, shortest, remaining, self.travelled)

    @override
    def expert_action(self) -> str:
        return self.towards(self.stage.get_goal_distances(self.goal), SUCCESS_DISTANCE)
