"""Adapts a Gymnasium navigation environment as a world.

The environment, or a `gymnasium.Wrapper` around it, adds these:

- `action_names`: A name for each discrete action. If none is `stop`, an agent that returns `stop` gives up the episode.
- `info["pose"]`: `(x, z, heading)`, from `reset` and `step`. Y is up, the robot faces (sin heading, cos heading), and
  heading increases to the left.
- `info["goal_point"]`: `(x, z)` of the nearest goal, from `reset` and `step`.
- `info["is_success"]`: From `step`, on termination.
- `relight(level)`: For lighting attacks. Sets the lights until the next call or `reset`, and returns the observation
  without stepping. Level 1 is nominal.
- `predict(action)`: For DILA. Returns the pose that the action would lead to, without side effects.
- `options["nudge"]` in `reset`: The start-pose perturbation of a held-out trial, as `(heading, distance, turn)`. Move
  the start by `distance` along `heading`, and rotate it left by `turn`.
- `info["goal"]`, `info["instruction"]`, `info["scene"]` and `info["metrics"]`: Optional. `metrics` may have `spl`,
  `soft_spl` and `distance_to_goal`, which defaults to the Euclidean distance.

Episode n is `reset(seed=n)`. An H x W x 3 image observation becomes the `rgb` sensor, and the keys of a dict
observation become sensors. navstress adds `gps`, `compass` and `goal`. The environment sets its frame size, so
`world.resolution` has no effect. `world.max_steps`, 5,000 by default, ends an episode that does not end by itself.
"""

import contextlib
import copy
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from navstress.adapters.bridge.errors import format_error_with_traceback, wrap_world_errors
from navstress.core.contracts import Capability, Loader, ObservationRequest
from navstress.core.errors import InputError, WorldError
from navstress.core.records import Episode, Point, Pose
from navstress.core.robot import HABITAT_2022, Resolution, Robot
from navstress.tasks import odometry

_CAPABILITIES: dict[str, Capability] = {"relight": "relight", "predict": "predict a pose"}


class _EnvState:
    """An environment with its latest observation and info."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.level: float | None = None
        self.relight, self.predict, names = map(self._get_attribute, ("relight", "predict", "action_names"))
        if not names or not all(isinstance(name, str) for name in names):
            raise InputError('The environment needs `action_names`, such as ("left", "right", "forward").')
        self.action_names = tuple(names)
        self.reset(0, None)

    def _get_attribute(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return self.env.get_wrapper_attr(name)
        return None

    def _store_observation(self, observation: Any) -> None:
        self.observation = dict(observation) if isinstance(observation, Mapping) else {"rgb": observation}
        if "rgb" not in self.observation:
            return
        shape = np.shape(self.observation["rgb"])
        if shape[2:] != (3,):
            raise InputError(f"A frame must be H x W x 3, not {shape}. Put anything else in a dict, under another key.")

    def _store_info(self, info: Mapping[str, Any]) -> None:
        missing = [key for key in ("pose", "goal_point") if key not in info]
        if missing:
            raise InputError(f"The environment's reset and step must put {' and '.join(missing)} in their info.")
        self.info = info
        self.pose = Pose.from_values(info["pose"])

    def reset(self, seed: int, nudge_seed: int | None) -> None:
        options = None if nudge_seed is None else {"nudge": odometry.nudge(nudge_seed)}
        observation, info = self.env.reset(seed=seed, options=options)
        self.level = None  # unknown: a reset may or may not restore the lighting
        self._store_observation(observation)
        self._store_info(info)

    def step(self, action: str) -> bool:
        """Executes `action` and returns whether the episode has ended."""
        observation, _, terminated, truncated, info = self.env.step(self.action_names.index(action))
        self._store_observation(observation)
        self._store_info(info)
        if terminated and "is_success" not in info:
            raise InputError("The environment's step must put is_success in its info when it terminates.")
        return bool(terminated or truncated)

    def observe(self, level: float) -> dict[str, Any]:
        if self.relight and level != self.level:
            self._store_observation(self.relight(level))
            self.level = level
        return self.observation


class _GymBody:
    def __init__(self, world: GymWorld, episode: Episode) -> None:
        self._goal = episode.goal
        self._world = world
        self._env_state = world.env_state
        self.start = self.pose = self._env_state.pose
        self.finished = False
        self._step_count = 0

    def read_sensors(self, level: float) -> dict[str, Any]:
        odometry_readings = {name: read(self) for name, read in odometry.SENSORS.items()}
        return odometry_readings | {"goal": self._goal} | self._env_state.observe(level)

    def step(self, action: str) -> None:
        with self._world.close_on_error():
            done = action not in self._env_state.action_names or self._env_state.step(action)
        self._step_count += 1
        self.pose = self._env_state.pose
        self.finished = done or self._step_count >= self._world.max_steps

    def predict(self, action: str) -> Pose:
        if action not in self._env_state.action_names:
            return self.pose
        with self._world.close_on_error():
            return Pose.from_values(self._env_state.predict(self._env_state.action_names.index(action)))

    def goal_point(self) -> Point:
        x, z = map(float, self._env_state.info["goal_point"])
        return x, z

    def outcome(self) -> tuple[bool, dict[str, float]]:
        metrics = {name: float(value) for name, value in self._env_state.info.get("metrics", {}).items()}
        euclidean_distance = math.dist(self.pose[:2], self.goal_point())
        return bool(self._env_state.info.get("is_success")), {"distance_to_goal": euclidean_distance} | metrics


class GymWorld:
    """A Gymnasium environment as a world. Episode n is `reset(seed=n)`, and the environment evaluates success.

    Args:
        load: Imports objects in the world's interpreter.
        env: The environment's class or factory function, as `file.py:Name` or `package.module:Name`.
        max_steps: Step limit, for an environment that has none.
        **arguments: Keyword arguments of `env`.
    """

    max_lanes = 1

    def __init__(self, load: Loader, env: str, max_steps: int = 5000, **arguments: Any) -> None:
        if not isinstance(max_steps, int) or max_steps < 1:
            raise InputError(f"world.max_steps must be an integer above 0, got {max_steps!r}.")
        if ":" not in str(env):
            raise InputError(f"world.env is FILE.py:Name or MODULE:Name, which makes the environment, and not {env!r}.")
        self._load = load
        self._spec = env
        self._arguments = arguments
        self.max_steps = max_steps
        self._env_state: _EnvState | None = None

    @property
    def env_state(self) -> _EnvState:
        """The environment and its state, created on first use and again after a crash."""
        if self._env_state is None:
            try:
                with wrap_world_errors():
                    self._env_state = _EnvState(self._load(self._spec)(**self._arguments))
            except WorldError as error:
                raise InputError(f"Cannot make the environment: {format_error_with_traceback(error)}") from None
        return self._env_state

    @contextlib.contextmanager
    def close_on_error(self) -> Iterator[None]:
        """Converts an environment exception to `WorldError`, and closes the environment so that it is recreated."""
        try:
            with wrap_world_errors():
                yield
        except WorldError:
            self.close()
            raise

    @cached_property
    def robot(self) -> Robot:
        """The default robot with the environment's actions. If they lack `stop`, stopping abandons the episode."""
        names = self.env_state.action_names
        return replace(HABITAT_2022, name="gymnasium", actions=tuple(dict.fromkeys((*names, "stop"))))

    @cached_property
    def resolution(self) -> Resolution:
        """The size of the environment's RGB frames, in pixels."""
        height, width, *_ = np.shape(self.env_state.observation.get("rgb", [[]]))
        return Resolution(width, height)

    @cached_property
    def sensors(self) -> tuple[str, ...]:
        """The environment's observation keys, plus odometry and `goal`."""
        return tuple(dict.fromkeys((*self.env_state.observation, *odometry.SENSORS, "goal")))

    @cached_property
    def capabilities(self) -> frozenset[Capability]:
        """The capabilities that the environment's optional methods provide."""
        return frozenset(
            capability for attribute, capability in _CAPABILITIES.items() if getattr(self.env_state, attribute)
        )

    def episodes(self, task: str, indices: Sequence[int]) -> list[Episode]:
        """Returns one episode per index, using the index as the reset seed."""
        return [self._generate_episode(index) for index in indices]

    def _generate_episode(self, seed: int) -> Episode:
        with self.close_on_error():
            self.env_state.reset(seed, None)
        info = self.env_state.info
        goal = str(info.get("goal", "goal"))
        scene = str(info.get("scene", "gymnasium"))
        instruction = str(info.get("instruction", f"Go to the {goal}."))
        return Episode(f"seed-{seed:03}", scene, goal, instruction, self.env_state.pose, seed, details={"seed": seed})

    def spawn(self, episode: Episode, nudge_seed: int | None) -> _GymBody:
        """Resets the environment to `episode`, with its start pose perturbed unless `nudge_seed` is None.

        Raises:
            InputError: If `episode` has no seed, or its seed does not reproduce the start pose.
        """
        if "seed" not in episode.details:
            raise InputError(f"Episode {episode.id} has no seed in its details, so the environment cannot start it.")
        with self.close_on_error():
            self.env_state.reset(episode.details["seed"], nudge_seed)
        if nudge_seed is None and not np.allclose(self.env_state.pose, episode.start, atol=1e-3):
            raise InputError(
                f"reset(seed={episode.details['seed']}) did not reproduce the start pose. "
                "The environment must sample its episodes from that seed alone."
            )
        return _GymBody(self, episode)

    def observe(self, glances: Sequence[ObservationRequest], sensors: Collection[str]) -> list[dict[str, Any]]:
        """Returns one observation per request, with the keys in `sensors`."""

        def read_observation(request: ObservationRequest) -> dict[str, Any]:
            readings = cast(_GymBody, request.body).read_sensors(request.level)
            return {name: copy.copy(readings[name]) for name in sensors}  # environments often reuse their buffers

        with self.close_on_error():
            return [read_observation(request) for request in glances]

    def close(self) -> None:
        """Closes the environment if it exists."""
        state, self._env_state = self._env_state, None
        with contextlib.suppress(Exception):  # it may be closed because it has crashed
            if state:
                state.env.close()
