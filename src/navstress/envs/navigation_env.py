"""Exposes a navstress world as a Gymnasium environment."""

import math
import string
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

from navstress.core.actuation_noise import sample_actuation_noise
from navstress.core.agent_runner import HABITAT_SENSOR_NAMES, to_habitat_observation
from navstress.core.contracts import Body, ObservationRequest, World, get_required_capabilities
from navstress.core.descriptors import WorldDescriptor
from navstress.core.errors import InputError, UnknownNameError
from navstress.core.everyday_records import RoomLight
from navstress.core.records import Conditions, Episode, Pose
from navstress.core.robot import GOAL_CATEGORIES, Resolution
from navstress.core.rollout_state import make_observation_request
from navstress.envs.spaces import SharedText
from navstress.imaging.corruptions import apply_corruptions

SUCCESS_REWARD, SLACK_REWARD = 2.5, -0.01
_MAX_DISTANCE = 1e4
"""In meters. Gymnasium spaces need bounds, and this one exceeds any scene."""
_MAX_FOCAL_LENGTH = 1e5
_MAX_CUSTOM_GOAL_ID = 2**16
"""Upper bound of `objectgoal` in a world that defines its goal ids."""


def _build_sensor_spaces(size: Resolution, habitat: bool, max_goal_id: int) -> dict[str, spaces.Space[Any]]:
    image = (size.height, size.width)
    return {
        "rgb": spaces.Box(0, 255, (*image, 3), np.uint8),
        "rgb_arm": spaces.Box(0, 255, (*image, 3), np.uint8),
        "depth": spaces.Box(0, 1, (*image, 1)) if habitat else spaces.Box(0, _MAX_DISTANCE, image),
        "gps": spaces.Box(-_MAX_DISTANCE, _MAX_DISTANCE, (2,)),
        "compass": spaces.Box(-math.pi, math.pi, (1,) if habitat else ()),
        "goal": SharedText(200, min_length=0, charset=string.printable),
        "objectgoal": spaces.Box(0, max_goal_id, (1,), np.int64),
        "intrinsics": spaces.Box(0, _MAX_FOCAL_LENGTH, (3, 3)),
        "camera_pose": spaces.Box(-_MAX_DISTANCE, _MAX_DISTANCE, (4, 4)),
        "point_goal": spaces.Box(np.array([0, -math.pi], np.float32), np.array([_MAX_DISTANCE, math.pi], np.float32)),
        "image_goal": spaces.Box(0, 255, (*image, 3), np.uint8),
        "holding": spaces.Discrete(2),
        "expert_action": SharedText(40, charset=string.ascii_lowercase + "_"),
    }


class NavigationEnv(gymnasium.Env[dict[str, Any], Any]):
    """A navigation environment with the same observations as a run. An action is an index into `action_names`.

    The reward is the decrease in distance to the goal, minus 0.01 per step, plus 2.5 for success. `stop` terminates,
    and the step limit truncates. `info` has `episode_id`, `scene`, `goal`, `instruction`, `pose`, `goal_point`,
    `is_success` and `metrics`.

    Args:
        world: The world to expose.
        size: Camera size in pixels.
        episode_at: Returns the episode at an index below `episodes`.
        episodes: The number of episodes.
        close: Called when the environment is closed.
        sensors: The keys of each observation.
        observations: The observation format, `navstress` or `habitat`, as for an agent.
        level: The default light level, which `reset` can override.
        render_mode: `rgb_array` or None.
    """

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 4}  # type: ignore[misc]
    _body: Body

    def __init__(
        self,
        world: World,
        size: Resolution,
        episode_at: Callable[[int], Episode],
        episodes: int,
        close: Callable[[], None] = lambda: None,
        *,
        sensors: Sequence[str] = ("rgb", "depth", "gps", "compass", "goal"),
        observations: str = "navstress",
        level: float = 1.0,
        render_mode: str | None = None,
    ) -> None:
        if observations not in ("navstress", "habitat"):
            raise UnknownNameError("style of observations", observations, ("navstress", "habitat"))
        self._uses_habitat_format = observations == "habitat"
        world_has_goal_ids = "objectgoal" in world.sensors  # the world's ids take precedence, as in a run
        sensor_spaces = _build_sensor_spaces(
            size, self._uses_habitat_format, _MAX_CUSTOM_GOAL_ID if world_has_goal_ids else len(GOAL_CATEGORIES) - 1
        )
        available = sensor_spaces.keys() & world.sensors
        unknown = set(sensors) - available
        if unknown:
            raise UnknownNameError("sensor", min(unknown), sorted(available))
        keys = ["objectgoal" if self._uses_habitat_format and sensor == "goal" else sensor for sensor in sensors]
        aliases = HABITAT_SENSOR_NAMES if self._uses_habitat_format else {}
        self._dict_space = spaces.Dict({aliases.get(key, key): sensor_spaces[key] for key in keys})
        self.observation_space = self._dict_space
        self.action_names = world.robot.actions
        descriptor = WorldDescriptor.from_world(world)
        for message in descriptor.list_frame_warnings(sensors):
            warnings.warn(message, stacklevel=2)
        self._update_exposure = descriptor.adapt_to
        self.action_space = spaces.Discrete(len(self.action_names))
        self.render_mode = render_mode
        self._world, self._sensors, self._close = world, tuple(keys if world_has_goal_ids else sensors), close
        self._episode_at, self._episode_count = episode_at, episodes
        self._default_level = self._validate_level(level)
        self._conditions = Conditions(level)
        self._finished = True

    def _validate_level(self, level: float) -> float:
        if not 0 <= level < math.inf or (level != 1 and "relight" not in self._world.capabilities):
            raise InputError(f"The level is 0 or more, and 1 in a world that cannot relight. It cannot be {level}.")
        return level

    @property
    def _observation_request(self) -> ObservationRequest:
        return make_observation_request(self._conditions, self._body, True, self._noise_seed)

    def _read_sensors(self, sensors: Sequence[str]) -> dict[str, Any]:
        (readings,) = self._world.observe([self._observation_request], sensors)
        return apply_corruptions(readings, self._conditions.corruptions, self._noise_seed, self._world.robot)

    def _get_observation(self) -> dict[str, Any]:
        readings = self._read_sensors(self._sensors)
        readings = dict(to_habitat_observation(readings, self._world.robot)) if self._uses_habitat_format else readings
        for key, space in self._dict_space.items():
            if isinstance(space, spaces.Box):
                readings[key] = np.asarray(
                    np.minimum(readings[key], _MAX_DISTANCE) if key == "depth" else readings[key], space.dtype
                )
        return readings | ({"holding": int(readings["holding"])} if "holding" in readings else {})

    def _observe_state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        self._noise_seed = int(self.np_random.integers(2**32))
        self._finished = self._body.finished
        success, metrics = self._body.outcome()
        goal_point, episode = self._body.goal_point(), self._episode
        self._distance = metrics.get("distance_to_goal", math.dist(self._body.pose[:2], goal_point))
        info = {"episode_id": episode.id, "scene": episode.scene, "goal": episode.goal}
        return self._get_observation(), info | {
            "instruction": episode.instruction,
            "pose": self._body.pose,
            "goal_point": goal_point,
            "is_success": bool(success),
            # A vector environment takes each key's dtype from its first sub-environment, so an int would truncate.
            "metrics": {name: float(value) for name, value in metrics.items()},
        }

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Starts an episode and returns its first observation and info.

        Args:
            seed: Seed of episode sampling and sensor noise.
            options: May set `episode`, an index that is otherwise sampled, and `level`, the light level.
        """
        super().reset(seed=seed)
        options = options or {}
        number = options.get("episode", self.np_random.integers(self._episode_count))
        if number not in range(self._episode_count):
            raise InputError(
                f"The episodes are numbered from 0 to {self._episode_count - 1}, so there is no {number!r}."
            )
        self._conditions = Conditions(self._validate_level(options.get("level", self._default_level)))
        self._episode = self._episode_at(int(number))
        self._body = self._world.spawn(self._episode, None)
        return self._observe_state()

    def step(self, action: int) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        """Executes `action` and returns the observation, reward, terminated flag, truncated flag and info."""
        if self._finished:
            raise gymnasium.error.ResetNeeded("No episode is under way. Call reset first.")
        if not self.action_space.contains(action):
            raise InputError(f"An action is an integer from 0 to {len(self.action_names) - 1}, not {action!r}.")
        previous_distance, name = self._distance, self.action_names[action]
        if self._update_exposure:
            self._update_exposure([self._observation_request])
        motion = sample_actuation_noise(self._conditions.corruptions, self._noise_seed)
        if motion:
            self._body.motion = motion  # type: ignore[attr-defined]
        self._body.step(name)
        observation, info = self._observe_state()
        progress = previous_distance - self._distance if math.isfinite(previous_distance - self._distance) else 0.0
        terminated = self._finished and (name == "stop" or info["is_success"])
        reward = progress + SLACK_REWARD + SUCCESS_REWARD * info["is_success"]
        return observation, float(reward), terminated, self._finished and not terminated, info

    def relight(self, level: float) -> dict[str, Any]:
        """Sets the light level for the rest of the episode, and returns the new observation."""
        return self.set_conditions(replace(self._conditions, level=level))

    def supports_conditions(self, conditions: Conditions) -> bool:
        """Returns whether the world has every capability that `conditions` requires."""
        return get_required_capabilities(conditions) <= self._world.capabilities

    def survey_light(self) -> Sequence[RoomLight]:
        """Returns the light of each room in the episode's scene, or nothing if the world does not report it."""
        survey_light = WorldDescriptor.from_world(self._world).survey_light
        return survey_light(self._episode, [self._body.pose]) if survey_light else ()

    def set_conditions(self, conditions: Conditions) -> dict[str, Any]:
        """Applies constant `conditions` for the rest of the episode, and returns the new observation.

        Raises:
            InputError: If the world does not support `conditions`.
        """
        self._validate_level(conditions.level)
        missing = get_required_capabilities(conditions) - self._world.capabilities
        if missing:
            raise InputError(f"This world cannot {' or '.join(sorted(missing))}.")
        self._conditions = conditions
        return self._get_observation()

    def predict(self, action: int) -> Pose:
        """Returns the pose after `action`, without executing it."""
        return self._body.predict(self.action_names[action])

    def render(self) -> Any:
        """Returns the (H, W, 3) uint8 camera frame, or None if `render_mode` is None."""
        return self._read_sensors(("rgb",))["rgb"] if self.render_mode else None

    def close(self) -> None:
        """Releases the world's resources."""
        self._close()
