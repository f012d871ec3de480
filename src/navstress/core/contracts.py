"""The interfaces of worlds, agents, detectors and attacks. `core.descriptors` has their optional members."""

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np

from navstress.core.actuation_noise import ACTUATION_NOISE_MODELS
from navstress.core.everyday_records import ALL_LAMPS, Daylight, RealCamera, Surfaces
from navstress.core.records import (
    Conditions,
    Corruption,
    Decal,
    Episode,
    LampSetting,
    Point,
    Pose,
    Rollout,
    WallTexture,
)
from navstress.core.robot import Robot

Observation = Mapping[str, Any]
"""Sensor values by sensor name. Some tasks and robots add sensors to these:

- `rgb`: uint8, H x W x 3, sRGB.
- `depth`: float32, H x W, in meters along the optical axis. It is not clipped. It does not depend on lighting, unless
  an attack simulates stereo depth.
- `gps`: float32, (forward, right) in meters from the start pose.
- `compass`: Radians to the left of the start heading.
- `intrinsics`: float32, 3 x 3: the camera matrix in pixels, with pixel centers at integer coordinates.
- `camera_pose`: float32, 4 x 4: from the camera's axes (right, down, forward) to the start pose's (forward, left, up),
  with the origin on the floor. It omits an attack's mount offsets.
- `goal`: The goal's category. In ObjectNav it is `chair`, `bed`, `plant`, `toilet`, `tv` or `sofa`.
- `point_goal`: In `pointnav`, float32: the goal's distance in meters and its bearing in radians to the left.
- `image_goal`: In `imagenav`, the `rgb` frame at the goal pose. No attack affects it.
- `expert_action`: The shortest-path expert's next action. Reports mark an agent that reads it as privileged.

With `observations = "habitat"`, `depth` is H x W x 1 with 0.5 to 5 m mapped to 0..1, `compass` has shape (1,),
`objectgoal` is the category's ID, and the goal sensors are `pointgoal_with_gps_compass` and `imagegoal`.
"""
Capability = Literal[
    "relight",
    "set one lamp",
    "predict a pose",
    "carry a patch",
    "change walls",
    "vary motion",
    "fork",
    "set daylight",
    "set color temperature",
    "change surfaces",
    "simulate a real camera",
    "simulate stereo depth",
    "move the camera",
    "move any distance",
]
"""Something that an attack or a metric action may require of a world or, for "fork", of an agent.

- "relight", "set one lamp", "carry a patch", "change walls", "set daylight" and "change surfaces": `observe` applies a
  request's `level`, `lamps`, `decal`, `wallpaper`, `daylight` and `surfaces`, respectively. With "set one lamp", a
  body's `lamps_overhead()` also names a lamp for each pose so far.
- "set color temperature": `observe` applies the `kelvin` of a request's `lamps`.
- "simulate a real camera", "simulate stereo depth" and "move the camera": `observe` applies a request's `camera`, its
  `stereo_depth` and its offsets, respectively.
- "predict a pose": Bodies implement `predict`, which DILA needs.
- "vary motion": A body applies the actuation noise in its `motion` attribute (`navstress.core.actuation_noise`).
- "move any distance": A body's `step` and `predict` also receive metric steps, such as "turn 10deg forward 0.25m",
  which `navstress.core.motion.compute_motion(action, robot)` parses.
"""
CorruptionFunction = Callable[[Observation, Sequence[Corruption], int, Robot], Observation]
"""Applies sensor corruptions to an observation, with a seed for their noise."""
Loader = Callable[[str], Any]
"""Imports `package.module:Name`, `file.py:Name` or `package.module:`, in this process or across the bridge."""


def get_required_capabilities(conditions: Conditions) -> set[Capability]:
    """Returns the capabilities that a world needs to apply `conditions`."""
    switching, camera = conditions.switching, conditions.camera
    requirements: dict[Capability, object] = {
        "relight": conditions.level != 1 or switching,
        "set one lamp": any(lamp != LampSetting(ALL_LAMPS, kelvin=lamp.kelvin) for lamp in conditions.lamps)
        or (switching and switching.lamp),
        "carry a patch": conditions.decal,
        "change walls": conditions.wallpaper,
        "vary motion": any(corruption.name in ACTUATION_NOISE_MODELS for corruption in conditions.corruptions),
        "set daylight": conditions.daylight,
        "set color temperature": any(lamp.kelvin for lamp in conditions.lamps),
        "change surfaces": conditions.surfaces,
        "simulate a real camera": camera,
        "simulate stereo depth": camera and camera.stereo_depth,
        "move the camera": camera and (camera.height_offset_m or camera.pitch_offset_deg),
    }
    return {capability for capability, is_required in requirements.items() if is_required}


class Agent(Protocol):
    """A navigation agent. Any class with these members is one, and it need not import navstress.

    These members are optional:

    - `name`: Its name in results. Set it as a class attribute.
    - `resolution`: (width, height). The default is the robot's, and `world.resolution` overrides both.
    - `robot`: A preset's name or a dict of numbers. The default is `habitat-2022`.
    - `actions`: A tuple of action names, for an `act` that returns an index.
    - `observations = "habitat"`: Selects Habitat's format of `Observation`.
    - `notes`: A tuple of sentences that are stored and printed with the results.
    - `observe(observation)`: Receives the frames between the steps of a reply that takes several.
    - `fork()`: Returns an independent copy in the same state. `fork = None` declares that there can be none, which
      disables only DILA and batching. `fork = "replay"` declares that a server holds the state.
    - `act_batch(agents, observations)`: Returns one action for each of several forks. Each must be independent of the
      rest of the batch. Rounding can depend on the batch's shape, so pad it to a fixed size.
    - `max_batch`: The largest batch: 16 by default, and up to 64 in the built-in world. If batching gives no speedup, 1
      balances the workers better.
    - `concurrent_rollouts`: The most rollouts at once, over all workers of a command. It is 1 by default with `fork =
      "replay"`, and `act_batch` takes precedence. Each rollout has its own instance, from `fork()` if defined and
      otherwise from the constructor. It runs in a thread, or across the bridge in its own process.
    - `can_retry_act = True`: `act` may be called again after an infrastructure error. Otherwise the rollout restarts.
    - `max_calls_per_act`: The most model calls in one `act`, 1 by default. Report fewer as `step_usage["model_calls"]`.
    - `step_annotations`: A dict of text and numbers for the report's player. A step keeps 32 values and 4,000
      characters, redacted. It is read and emptied after each call.
    - `step_usage`: A dict of counts, such as tokens, that is also read and emptied after each call. The results total
      it as `usage`, with `model_calls`, `latency_s`, `retried_calls`, `replayed_steps` and `replay_mismatches`
      (replayed steps that got another action). `openai` adds `prompt_tokens`, `completion_tokens` and
      `unparsable_replies`.

    Attributes:
        sensors: The names of the sensors that `act` reads.
    """

    sensors: tuple[str, ...]

    def reset(self, instruction: str, seed: int) -> None:
        """Starts an episode.

        Args:
            instruction: The task in natural language, such as "Find a chair."
            seed: A 32-bit seed for the agent's own random generators.
        """

    def act(self, observation: Observation) -> Any:
        """Returns the next action: a name, a metric action, waypoints, a velocity, or a list of those.

        Args:
            observation: The value of each of `sensors`.
        """


class Body(Protocol):
    """The robot in one episode.

    An optional `targets()` returns every valid goal position, for the report's top-down map.

    Attributes:
        pose: Its current pose.
    """

    pose: Pose

    @property
    def finished(self) -> bool:
        """Whether the episode has ended, by `stop` or by the step limit. `step` must not be called afterwards."""

    def step(self, action: str) -> None:
        """Executes `action`, which is one of the robot's action names.

        In a world with the capability "move any distance", it may also be a metric step of `navstress.core.motion`.
        """

    def predict(self, action: str) -> Pose:
        """Returns the pose that `action` would lead to, without changing any state."""

    def goal_point(self) -> Point:
        """Returns the (x, z) of the nearest valid target in meters, which is G in the lighting paper."""

    def outcome(self) -> tuple[bool, dict[str, float]]:
        """Returns whether the episode succeeded, and the task's other metrics by name.

        Examples are `spl` and `distance_to_goal`. A value that is not finite is dropped.
        """


class ObservationRequest(NamedTuple):
    """A request for a body's observation under given conditions.

    Attributes:
        body: The body whose sensors are read.
        level: The multiplier of every lamp's output.
        lamps: Further settings of individual lamps.
        noise_seed: The seed of the sensor noise.
        decal: A patch to draw, if any.
        wallpaper: A texture for the walls, if any.
        daylight: The light outside the windows, or None for the scene's own.
        surfaces: The specular reflection, or None for matte surfaces.
        camera: A real camera, or None for the world's own.
    """

    body: Body
    level: float
    lamps: tuple[LampSetting, ...]
    noise_seed: int
    decal: Decal | None = None
    wallpaper: WallTexture | None = None
    daylight: Daylight | None = None
    surfaces: Surfaces | None = None
    camera: RealCamera | None = None


class World(Protocol):
    """A simulator that runs episodes.

    Coordinates are right-handed, in meters, with Y up. A pose faces (sin heading, cos heading) in (x, z).

    The constructor receives each `world.NAME` setting, and those of these arguments that it declares:

    - `robot`, `resolution`: The run's `Robot`, and (width, height).
    - `episodes`: The episodes of `--episode-file`.
    - `load`: A function that imports `package.module:Name`. In a plug-in, it imports through `bridge.world`.

    `WorldDescriptor` lists the optional members. Without `episodes(task, indices)`, which must be deterministic, a run
    needs `--episode-file`. `survey_light` returns every room in order of last visit, with those that the path misses
    first and at `path_fraction=0`. `navstress.adapters.rgbd` builds a `target` from RGB, depth and pose. `close` is not
    called when a worker is killed, which also kills its child processes.

    An exception aborts only the current rollout, which is retried, so the next `spawn` must recover. Raise `WorldError`
    for a message without a traceback, and `InputError` to end the run. An `OSError` also ends the run, unless it is a
    `ConnectionError` or a `TimeoutError`.

    Attributes:
        robot: The robot that it simulates.
        sensors: The names of the sensors that it offers.
        capabilities: What attacks may change or query.
        max_lanes: The largest number of bodies that may exist at once.
    """

    robot: Robot
    sensors: tuple[str, ...]
    capabilities: frozenset[Capability]
    max_lanes: int

    def spawn(self, episode: Episode, nudge_seed: int | None, /) -> Body:
        """Starts an episode.

        Args:
            episode: The episode.
            nudge_seed: If not None, it seeds a perturbation of the start pose by a few centimeters and degrees.
        """

    def observe(self, requests: Sequence[ObservationRequest], sensors: Collection[str], /) -> list[dict[str, Any]]:
        """Returns one observation for each request. None may depend on the other requests.

        Args:
            requests: The bodies and their conditions.
            sensors: The names of the sensors to read.
        """


class FloorLevel(NamedTuple):
    """One floor of a scene.

    Attributes:
        height: Its y coordinate, in meters.
        positions: Navigable (x, z) positions in meters, evenly spread. Shape (N, 2).
        is_navigable: Tests whether the robot can stand at a position.
    """

    height: float
    positions: np.ndarray
    is_navigable: Callable[[Point], bool]


class Detection(NamedTuple):
    """One detected object.

    Attributes:
        category: A goal category, such as "tv".
        score: The confidence, from 0 to 1.
        box: (left, top, right, bottom), in pixels.
        mask: Its pixels, of shape (H, W), if the detector predicts masks.
    """

    category: str
    score: float
    box: tuple[float, float, float, float]
    mask: np.ndarray | None = None


class Detector(Protocol):
    """An object detector.

    An optional `resolution` sets the frame size, and an optional `threshold` the score at which an object counts as
    detected. To pass constructor arguments, specify a factory function instead of the class.
    """

    def detect(self, images: np.ndarray) -> list[list[Detection]]:
        """Returns the goal objects in each image.

        Args:
            images: sRGB frames, uint8, of shape (N, H, W, 3).
        """


class DifferentiableDetector(Detector, Protocol):
    """A detector that a patch can be optimized against."""

    def candidates(self, image: Any, category: str) -> tuple[Any, Any]:
        """Returns every candidate for a category, before any threshold.

        Args:
            image: A tensor of shape (3, H, W), with values in [0, 1].
            category: A goal category.

        Returns:
            Logits of shape (N,), which keep their gradient, and boxes in pixels of shape (N, 4).
        """


class Proposal(NamedTuple):
    """Conditions that an attack asks to have run.

    Attributes:
        conditions: The conditions, in order of preference.
        judged: Whether a failure under them counts as a finding.
        retests: If None, the evaluator retests a failure and ends the search when it is reliable. Otherwise the search
            continues and returns its own finding, and is sent a failure only if up to this many retests fail too.
    """

    conditions: Sequence[Conditions]
    judged: bool = True
    retests: int | None = None


Search = Generator[Proposal, Sequence[Rollout], Any]
"""Yields proposals, and is sent one rollout for each of a proposal's conditions."""


class Attack(Protocol):
    """A search over conditions. It only proposes: the evaluator runs, retests and ends the search.

    Attributes:
        needs: The capabilities that the world and the agent must have.
        is_sweep: Whether its proposals also run on episodes that fail clean, to give a curve.
    """

    needs: ClassVar[frozenset[Capability]]
    is_sweep: ClassVar[bool]

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest light level that it may propose."""

    def search(self, rng: np.random.Generator) -> Search:
        """Yields proposals and receives their rollouts. It continues after a failure until it is closed.

        Args:
            rng: A generator that is seeded for the episode.
        """
