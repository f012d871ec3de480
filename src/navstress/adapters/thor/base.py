"""Base classes of the two AI2-THOR worlds: settings, pose conversion, sensors and lighting."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

import numpy as np

from navstress.adapters.thor.houses import (
    House,
    HouseDataset,
    WallMaterials,
    apply_wall_materials,
    parse_wall_materials,
)
from navstress.adapters.thor.session import UnitySession, UnityState
from navstress.core.contracts import Capability, Loader, ObservationRequest
from navstress.core.errors import InputError
from navstress.core.records import Episode, Point, Pose
from navstress.core.robot import Robot
from navstress.imaging.auto_exposure import get_common_lamp_color
from navstress.imaging.camera_controls import CameraHistory
from navstress.imaging.camera_mounts import FORWARD_MOUNT, CameraMount, select_mounts
from navstress.imaging.real_camera import CameraPipeline, IncidentLight
from navstress.tasks import odometry
from navstress.tasks.datasets.chores import from_unity_pose

MAX_LOOK_UP_DEGREES, MAX_LOOK_DOWN_DEGREES = 30, 60
"""The LoCoBot's limits, which are fixed in the build that ai2thor 5.0.0 downloads."""
LIGHT_NOTE = (
    "A light level multiplies the intensity and the range of every Unity light, the sun too, but not ambient light. "
    "So dimming is uneven across a room, and level 0 is not black."
)


def to_unity_pose(pose: Pose) -> tuple[float, float, float]:
    """Converts a navstress pose to Unity's (x, z, yaw), in meters and degrees."""
    return -pose.x, pose.z, -math.degrees(pose.heading) % 360


def get_candidate_start_poses(episode: Episode, nudge_seed: int | None) -> list[Pose]:
    """Returns the start poses to try, in order.

    Args:
        episode: Supplies the nominal start, which comes last because a perturbed pose may intersect furniture.
        nudge_seed: Seed of the start-pose perturbation, or None for no perturbation.
    """
    if nudge_seed is None:
        return [episode.start]
    direction, distance, turn = odometry.nudge(nudge_seed)
    perturbed = episode.start._replace(heading=direction).ahead(distance)
    return [perturbed._replace(heading=episode.start.heading + turn), episode.start]


def require_positive(name: str, value: object) -> float:
    """Returns `value`, the setting `world.<name>`, after validating it.

    Raises:
        InputError: If `value` is not a finite number above 0.
    """
    if isinstance(value, bool) or not (isinstance(value, int | float) and 0 < value < math.inf):
        raise InputError(f"world.{name} must be a number above 0, not {value!r}.")
    return value


class UnityBody:
    """The robot in one Unity episode. Subclasses execute actions and extract the goals from the state.

    Args:
        session: The Unity session in which the scene is loaded.
        robot: The embodiment.
        episode: The episode being run.
        state: Unity's state at the start pose.
    """

    def __init__(self, session: UnitySession, robot: Robot, episode: Episode, state: UnityState) -> None:
        self._session, self._robot, self.episode, self.state = session, robot, episode, state
        self.start = self.pose = self._read_pose()
        self.camera_history = CameraHistory()
        self._step_count = 0
        self._blocked_actions: set[tuple[Pose, str]] = set()

    def _read_pose(self) -> Pose:
        horizon = math.radians(math.remainder(self.state["horizon"], 360))
        pitch = -horizon if self._robot.tilt else self._robot.camera_pitch
        return from_unity_pose(self.state["position"]["x"], self.state["position"]["z"], self.state["yaw"], pitch)

    def _execute_action(self, action: str) -> UnityState:
        raise NotImplementedError

    def _get_goal_positions(self) -> Sequence[Point]:
        """Returns the goal positions as Unity's (x, z), in meters."""
        raise NotImplementedError

    def step(self, action: str) -> None:
        """Executes `action`, and records it as blocked if the pose did not change."""
        self.state = self._execute_action(action)
        previous_pose, self.pose = self.pose, self._read_pose()
        self._step_count += 1
        if math.dist(previous_pose, self.pose) < 1e-3:
            self._blocked_actions.add((self.pose, action))

    def predict(self, action: str) -> Pose:
        """Returns the expected pose after `action`, without executing it.

        Unity cannot undo a move, so the path is assumed free unless `action` already failed from this pose.
        """
        if (self.pose, action) in self._blocked_actions:
            return self.pose
        pitch = self.pose.pitch + self._robot.get_pitch_delta(action)
        return self.pose.ahead(self._robot.drive(action))._replace(
            heading=math.remainder(self.pose.heading + self._robot.swing(action), math.tau),
            pitch=min(max(pitch, -math.radians(MAX_LOOK_DOWN_DEGREES)), math.radians(MAX_LOOK_UP_DEGREES)),
        )

    def targets(self) -> list[Point]:
        """Returns all goal positions as navstress (x, z), in meters."""
        return [(-x, z) for x, z in self._get_goal_positions()]

    def goal_point(self) -> Point:
        """Returns the (x, z) of the goal that is nearest by Euclidean distance."""
        return min(self.targets(), key=lambda goal: math.dist(goal, self.pose[:2]))


_BODY_SENSORS: dict[str, Callable[[UnityBody], Any]] = {
    **odometry.SENSORS,
    "goal": lambda body: body.episode.goal,
    "holding": lambda body: body.state["holding"],
}


def _to_incident_light(frames: Mapping[str, np.ndarray], mount: CameraMount = FORWARD_MOUNT) -> IncidentLight:
    return IncidentLight.from_srgb(frames[mount.rgb], frames.get(mount.depth))


class UnityWorld:
    """Base class of worlds that run in a Unity process.

    Args:
        houses: Path of a ProcTHOR house file, or None for the iTHOR scenes.
        walls: Wall materials, or None for the original ones.
    """

    robot: Robot
    capabilities: frozenset[Capability] = frozenset(
        {"relight", "predict a pose", "set color temperature", "simulate a real camera"}
    )
    max_lanes = 1

    def __init__(self, houses: str | None, walls: WallMaterials | None) -> None:
        self._houses = None if houses is None else HouseDataset(str(houses))
        self.set_walls(walls)

    def _connect(
        self,
        load: Loader,
        class_name: str,
        default_arguments: Mapping[str, Any],
        controller_arguments: object,
        redraws: object,
        *extra_arguments: Any,
    ) -> None:
        if not isinstance(controller_arguments, Mapping | None):
            raise InputError("world.controller is a table of ai2thor's arguments, as in world.controller.gpu_device=1.")
        if type(redraws) is not int or not 0 <= redraws <= 10:
            raise InputError(f"world.redraws must be an integer from 0 to 10, got {redraws!r}.")
        self._session = UnitySession(
            load, class_name, {**default_arguments, **(controller_arguments or {})}, redraws, *extra_arguments
        )

    def set_walls(self, walls: WallMaterials | None) -> None:
        """Sets the wall materials of subsequent episodes.

        Args:
            walls: The new materials, or None for the original ones.

        Raises:
            InputError: If `walls` is invalid, or the scenes are not ProcTHOR houses.
        """
        if walls and not self._houses:
            raise InputError("Only the walls of ProcTHOR houses can be changed. Set world.houses.")
        self._materials = parse_wall_materials(walls)

    def _load_house(self, name: str) -> House:
        assert self._houses
        house = self._houses.read(name)
        return apply_wall_materials(house, self._materials) if self._materials else house

    def observe(self, glances: Sequence[ObservationRequest], sensors: Collection[str]) -> list[dict[str, Any]]:
        """Returns one observation per request, with the keys in `sensors`."""
        observations: list[dict[str, Any]] = [
            {name: read(cast(UnityBody, glance.body)) for name, read in _BODY_SENSORS.items() if name in sensors}
            for glance in glances
        ]
        cameras = [name for name in sensors if name not in _BODY_SENSORS]
        if cameras:
            # Render the current light level first, which saves one of a lookahead's two lighting changes.
            for index in sorted(
                range(len(glances)), key=lambda index: not self._session.is_lit_at(glances[index].level)
            ):
                observations[index] |= self._read_cameras(glances[index], cameras)
        return observations

    @functools.cached_property
    def _real_camera(self) -> CameraPipeline:
        return CameraPipeline(self.robot)

    def _render_frames(self, request: ObservationRequest) -> dict[str, np.ndarray]:
        return self._session.render_frames(request.level, get_common_lamp_color(request.lamps))

    def _read_cameras(self, request: ObservationRequest, sensors: Collection[str]) -> dict[str, np.ndarray]:
        frames = self._render_frames(request)
        if not request.camera:
            # The client's frames are read-only views, stored bottom row first.
            return {name: frames[name].copy() for name in sensors}
        images: dict[str, np.ndarray] = {}
        for mount in select_mounts(sensors):
            images |= self._real_camera.read_sensors(request, mount, _to_incident_light(frames, mount), sensors)
        return images

    def adapt_to(self, requests: Sequence[ObservationRequest]) -> None:
        """Advances the real camera of each request's body by one step."""
        self._real_camera.advance_controls(
            requests,
            lambda unobserved: map(_to_incident_light, map(self._render_frames, unobserved)),
        )

    def close(self) -> None:
        """Stops the Unity process."""
        self._session.close()
