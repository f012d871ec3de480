"""A user's world in another Python environment, which implements the `World` contract with plain data.

These values differ in the remote interpreter:

- `robot`, `resolution`, an episode and an observation request are named tuples with the same fields and no methods.
- The world's `robot` is optional. It is the one passed to its constructor, or a robot's name.
- A body's `pose`, and the result of `predict`, is `(x, z, heading)`, followed by `pitch` if there is one.
- `episodes` returns dicts with `id`, `scene`, `goal`, `instruction` and `start`, and optionally `task` and `details`.
- `survey_light` returns a dict of the fields of each `RoomLight`.

Every optional member except `target` is supported, so patch attacks are rejected.
"""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn, cast

import numpy as np

from navstress.adapters.bridge.connection import RemoteProxy, is_disconnected
from navstress.adapters.bridge.errors import (
    RemoteDisconnectedError,
    RemoteError,
    format_error_with_traceback,
    wrap_world_errors,
)
from navstress.adapters.bridge.interpreter import RemoteInterpreter
from navstress.core.actuation_noise import ActuationNoise
from navstress.core.contracts import ObservationRequest
from navstress.core.errors import InputError
from navstress.core.everyday_records import RoomLight
from navstress.core.records import Conditions, Episode, Point, Pose
from navstress.core.robot import HABITAT_2022, Resolution, get_robot

_OPTIONAL_ARGUMENTS = ("robot", "resolution")
_OPTIONAL_ATTRIBUTES = ("tasks", "notes")


def _to_pose(numbers: Sequence[float]) -> Pose:
    return Pose(*map(float, numbers))


def _read_fields(record: RemoteProxy, record_type: type) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(record_type))
    return {name: getattr(record, name) for name in names if hasattr(record, name)}


def _to_room_light(room: RemoteProxy | Mapping[str, Any]) -> RoomLight:
    fields = _read_fields(room, RoomLight) if isinstance(room, RemoteProxy) else dict(room)
    fields["window_azimuths_deg"] = tuple(fields.get("window_azimuths_deg", ()))
    return RoomLight(**fields)


def _to_remote_request(request: ObservationRequest) -> ObservationRequest:
    return request._replace(body=cast(Any, request.body).remote)


class _BridgedBody:
    """Forwards the `Body` contract, and caches `pose` and `finished` between steps."""

    def __init__(self, remote: RemoteProxy) -> None:
        self.remote = remote
        self._fetch_state()

    def _fetch_state(self) -> None:
        self.pose = _to_pose(self.remote.pose)
        self.finished = bool(self.remote.finished)

    @wrap_world_errors()
    def step(self, action: str) -> None:
        self.remote.step(action)
        self._fetch_state()

    @wrap_world_errors()
    def predict(self, action: str) -> Pose:
        return _to_pose(self.remote.predict(action))

    @wrap_world_errors()
    def goal_point(self) -> Point:
        x, z = map(float, self.remote.goal_point())
        return x, z

    @wrap_world_errors()
    def targets(self) -> list[Point]:
        if not hasattr(self.remote, "targets"):
            return [self.goal_point()]
        return [(float(x), float(z)) for x, z in self.remote.targets()]

    @wrap_world_errors()
    def lamps_overhead(self) -> list[str]:
        return [str(name) for name in self.remote.lamps_overhead()]

    @wrap_world_errors()
    def _set_motion(self, motion: ActuationNoise) -> None:
        cast(Any, self.remote).motion = motion

    motion = property(fset=_set_motion)

    @wrap_world_errors()
    def outcome(self) -> tuple[bool, dict[str, float]]:
        success, metrics = self.remote.outcome()
        return bool(success), dict(metrics)


class BridgedWorld:
    """Forwards the `World` contract to a remote world. After a disconnection, the next `spawn` rebuilds it.

    Args:
        interpreter: The interpreter that runs the world.
        spec: The world's factory, as `FILE.py:Name` or `MODULE:Name`.
        arguments: Its keyword arguments. `robot` and `resolution` are passed only if it has such parameters.
        read_episodes: Returns the episodes of `--episode-file`. It is called only for an `episodes` parameter.

    Raises:
        InputError: If the world cannot be built.
    """

    def __init__(
        self,
        interpreter: RemoteInterpreter,
        spec: str,
        arguments: Mapping[str, Any],
        read_episodes: Callable[[], list[Episode]] = list,
    ) -> None:
        self._read_episodes = read_episodes
        self._interpreter = interpreter
        self._spec = spec
        self._arguments = arguments
        try:
            remote = self._remote = self._build_world()
            self.sensors = tuple(remote.sensors)
            self.capabilities = frozenset(remote.capabilities)
            self.max_lanes = int(remote.max_lanes)
        except (RemoteError, RemoteDisconnectedError) as error:
            raise InputError(f"Cannot build {spec}: {format_error_with_traceback(error)}") from error
        robot = getattr(remote, "robot", arguments.get("robot", HABITAT_2022))
        name = robot[0] if isinstance(robot, tuple) else getattr(robot, "name", robot)  # a record returns as a tuple
        self.robot = get_robot(name)
        vars(self).update(
            {member: getattr(remote, member) for member in _OPTIONAL_ATTRIBUTES if hasattr(remote, member)}
        )
        resolution = getattr(remote, "resolution", None)
        if resolution:
            self.resolution = Resolution(*resolution)
        optional_methods = {
            "episodes": self._forward_episodes,
            "adapt_to": self._forward_adapt_to,
            "classes_in": self._forward_classes_in,
            "survey_light": self._forward_survey_light,
            "measure_room_lux": self._forward_measure_room_lux,
            "target": self._refuse_patch_target,
        }
        vars(self).update({name: method for name, method in optional_methods.items() if hasattr(remote, name)})

    def _build_world(self) -> Any:
        factory = self._interpreter.load(self._spec)
        parameters = inspect.signature(factory).parameters
        arguments = {
            key: value for key, value in self._arguments.items() if key in parameters or key not in _OPTIONAL_ARGUMENTS
        }
        if "episodes" in parameters and "episodes" not in arguments:
            arguments["episodes"] = self._read_episodes()
        return factory(**arguments)

    def _forward_episodes(self, task: str, indices: Sequence[int]) -> list[Any]:
        return [
            _read_fields(episode, Episode) if isinstance(episode, RemoteProxy) else episode
            for episode in self._remote.episodes(task, list(indices))
        ]

    @wrap_world_errors()
    def spawn(self, episode: Episode, nudge_seed: int | None) -> _BridgedBody:
        """Returns a body at the start of `episode`. See `World.spawn`."""
        if is_disconnected(self._remote):
            self._remote = self._build_world()
        return _BridgedBody(self._remote.spawn(episode, nudge_seed))

    @wrap_world_errors()
    def observe(self, requests: Sequence[ObservationRequest], sensors: Collection[str]) -> list[dict[str, Any]]:
        """Returns the readings of `sensors` for each request. See `World.observe`."""
        return list(self._remote.observe([_to_remote_request(request) for request in requests], tuple(sensors)))

    @wrap_world_errors()
    def _forward_adapt_to(self, requests: Sequence[ObservationRequest]) -> None:
        self._remote.adapt_to([_to_remote_request(request) for request in requests])

    @wrap_world_errors()
    def _forward_classes_in(self, request: ObservationRequest) -> np.ndarray:
        return np.asarray(self._remote.classes_in(_to_remote_request(request)))

    @wrap_world_errors()
    def _forward_survey_light(self, episode: Episode, poses: Sequence[Pose]) -> tuple[RoomLight, ...]:
        return tuple(map(_to_room_light, self._remote.survey_light(episode, list(poses))))

    @wrap_world_errors()
    def _forward_measure_room_lux(self, episode: Episode, conditions: Conditions) -> dict[str, float]:
        return {str(room): float(lux) for room, lux in self._remote.measure_room_lux(episode, conditions).items()}

    def _refuse_patch_target(self, scene: str, category: str) -> NoReturn:
        raise InputError(
            f"{self._spec}.target({scene!r}, {category!r}) cannot cross the bridge, since a patch is optimized "
            "through its gradients. Run this world without bridge.world."
        )

    def close(self) -> None:
        """Closes the remote world, if it is running and has a `close` method."""
        if not is_disconnected(self._remote) and hasattr(self._remote, "close"):
            self._remote.close()
