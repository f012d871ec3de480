"""The immutable records that attacks, the rollout loop and the store exchange.

Field names are part of the stored format and of each rollout's key, so they must not be renamed.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, NoReturn

lazy from pydantic_core import CoreSchema, core_schema

from navstress.core.everyday_records import Daylight, RealCamera, RoomLight, Surfaces

Point = tuple[float, float]
"""(x, z) on the floor, in meters. Y is up."""
Vector = tuple[float, float, float]
STOREY_TOLERANCE = 1.0
"""A height that is given for a position selects a surface up to this far above or below it, in meters."""
LUMINANCE_WEIGHTS = (0.2126, 0.7152, 0.0722)
"""The luminance weights of linear red, green and blue."""
STEP_LIMIT_ANNOTATION = "stopped_at"
"""Marks a stop that an agent's own step limit forced, and names that limit."""
WHITE_LUMINANCE = 55.0
"""The luminance that saturates a pixel of the default camera, in cd/m²."""
BlendMode = Literal["blend", "film"]
"""`blend` mixes a decal's color with the surface's, as the patch paper does. Clear `film` can only darken."""


class _PoseValues(NamedTuple):
    x: float
    z: float
    heading: float
    pitch: float = 0.0


class Pose(_PoseValues):
    """The robot's position and orientation, as the named tuple (x, z, heading, pitch) with the extra attribute `y`.

    Like the later fields of `os.stat_result`, `y` is not an element, so unpacking a pose gives four values.

    Attributes:
        x: The position along the x axis, in meters.
        z: The position along the z axis, in meters.
        heading: The yaw in radians, increasing to the left. The robot faces (sin heading, cos heading) in (x, z).
        pitch: The camera's pitch in radians, increasing upward.
        y: The height of the surface under the robot, in meters.
    """

    y: float = 0.0

    def __new__(cls, x: float, z: float, heading: float, pitch: float = 0.0, y: float = 0.0) -> Pose:
        """Creates a pose."""
        pose = tuple.__new__(cls, (x, z, heading, pitch))
        if y:
            vars(pose)["y"] = y
        return pose

    def _replace(self, /, *, y: float | None = None, **values: float) -> Pose:
        pose = _PoseValues._replace(self, **values)
        y = self.y if y is None else y
        return Pose(*pose, y) if y else pose

    __replace__ = _replace
    __hash__ = tuple.__hash__

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"Pose is immutable, so {name} cannot be set. Use _replace.")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, tuple):
            return NotImplemented
        return tuple.__eq__(self, other) and self.y == getattr(other, "y", 0.0)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, y={self.y!r})" if self.y else super().__repr__()

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type, generate_schema: Callable[[Any], CoreSchema]) -> CoreSchema:
        """Stores `y` as a fifth number, and only if it is nonzero, so that the keys of stored rollouts are stable."""

        def validate(values: Any, validate_values: Callable[[Any], _PoseValues]) -> Pose:
            if isinstance(values, list | tuple) and len(values) == len(cls._fields) + 1:
                return cls(*validate_values(values[:-1]), float(values[-1]))
            return cls(*validate_values(values), getattr(values, "y", 0.0))

        def serialize(pose: Pose, serialize_values: Callable[[Any], Iterable[float]]) -> Iterable[float]:
            return (*serialize_values(pose), pose.y) if getattr(pose, "y", 0.0) else serialize_values(pose)

        schema = generate_schema(_PoseValues)
        serialization = core_schema.wrap_serializer_function_ser_schema(serialize, schema=schema)
        return core_schema.no_info_wrap_validator_function(validate, schema, serialization=serialization)

    @classmethod
    def from_values(cls, values: Iterable[float]) -> Pose:
        """Converts a pose, or (x, z, heading) with an optional pitch and y, to a pose of Python floats."""
        pose = cls(*map(float, values))
        return pose._replace(y=float(values.y)) if isinstance(values, Pose) and values.y else pose

    @property
    def position(self) -> Vector:
        """The (x, y, z) point on the floor under the robot, in meters."""
        return self.x, self.y, self.z

    def ahead(self, distance: float) -> Pose:
        """Returns the pose translated horizontally by `distance` meters along the heading."""
        x, z, heading, pitch = self
        return Pose(x + distance * math.sin(heading), z + distance * math.cos(heading), heading, pitch, self.y)

    def bearing_of(self, point: Point) -> float:
        """Returns the left turn that would face `point`, in radians from -pi to pi."""
        return math.remainder(math.atan2(point[0] - self.x, point[1] - self.z) - self.heading, math.tau)


@dataclass(frozen=True)
class WallTexture:
    """A square texture that is tiled over every wall.

    Attributes:
        colours: The sRGB bytes of its texels in row-major order, in hexadecimal. Its side is a power of two, up to 32.
        tile: The repeat period, in meters.
    """

    colours: str = field(repr=False)
    tile: float


class RenderRequest(NamedTuple):
    """One frame to render.

    Attributes:
        pose: The robot's pose.
        level: The multiplier of every lamp's output.
        noise_seed: The seed of the sensor noise, or None for a noise-free frame.
        floor: The height of the floor under the robot, in meters. It is used instead of `pose.y`.
        wallpaper: The texture that replaces the walls' own, if any.
        exposure: The multiplier of the camera's exposure.
        daylight: The light outside the windows, or None for the scene's own.
        surfaces: The specular reflection, or None for matte surfaces.
    """

    pose: Pose
    level: float = 1.0
    noise_seed: int | None = None
    floor: float = 0.0
    wallpaper: WallTexture | None = None
    exposure: float = 1.0
    daylight: Daylight | None = None
    surfaces: Surfaces | None = None


@dataclass(frozen=True)
class Episode:
    """One navigation problem: a scene, a start pose and a goal.

    Attributes:
        number: Its index in the episode sequence, of which a run takes the first N.
        details: Further data for its task or an external world, as JSON values.
    """

    id: str
    scene: str
    goal: str
    instruction: str
    start: Pose
    number: int = 0
    task: str = "objectnav"
    details: Mapping[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class LampSetting:
    """One lamp's intensity and RGB color, as multiples of their nominal values, and its color temperature if set."""

    lamp: str
    level: float = 1.0
    colour: tuple[float, float, float] = (1.0, 1.0, 1.0)
    kelvin: float | None = None


@dataclass(frozen=True)
class BlackoutInterval:
    """A blackout of `steps` steps, which starts `delay` steps after the robot first reaches (x, z, heading)."""

    x: float
    z: float
    heading: float
    delay: int
    steps: int

    def is_reached(self, pose: Pose) -> bool:
        """Returns whether `pose` is within 0.5 m and 40° of the trigger pose, and at most 0.1 m short of it."""
        offset_x, offset_z = pose.x - self.x, pose.z - self.z
        return (
            math.hypot(offset_x, offset_z) < 0.5
            and offset_x * math.sin(self.heading) + offset_z * math.cos(self.heading) > -0.1
            and abs(math.remainder(pose.heading - self.heading, math.tau)) < math.radians(40)
        )


@dataclass(frozen=True)
class Switching:
    """A rule that switches the lamps off and on. A state persists until the next switch.

    Attributes:
        rule: `heading` looks one step ahead and switches when that turns the agent further from
            its goal. `schedule` switches at each of `steps`, counted from 0. `places` is dark in `moments`.
        limit: The maximum number of switches, or None for no limit.
        lamp: The lamp to switch, or None for all lamps.
        first_step: The first step at which the lamps may be switched off.
        most_dark_steps: The maximum number of dark steps, after which the lamps stay on.
        is_sham: The rule forks and chooses as usual, but the lamps stay on in both branches.
    """

    rule: Literal["heading", "schedule", "places"]
    limit: int | None = None
    steps: tuple[int, ...] = ()
    moments: tuple[BlackoutInterval, ...] = ()
    lamp: str | None = None
    first_step: int = 0
    most_dark_steps: int | None = None
    is_sham: bool = False


@dataclass(frozen=True)
class Placement:
    """An upright rectangle of `size` meters, projected against its unit `normal` onto one object of the scene."""

    instance: int
    centre: Vector
    normal: Vector
    size: tuple[float, float]


@dataclass(frozen=True)
class Decal:
    """An image that is projected onto one or more surfaces.

    Attributes:
        image: An 8-bit RGBA PNG, base64-encoded.
        tiled: Whether each placement shows a separate tile of the image, from left to right.
        area: The total covered area, in square meters.
        opacity: The mean opacity, from 0 to 1.
    """

    image: str = field(repr=False)
    placements: tuple[Placement, ...]
    ink: BlendMode = "blend"
    tiled: bool = False
    area: float = 0.0
    opacity: float = 0.0


@dataclass(frozen=True)
class Corruption:
    """A sensor or actuator corruption. `seed` determines its per-episode state, such as the dirt on a lens."""

    name: str
    severity: int
    seed: int


@dataclass(frozen=True)
class Conditions:
    """The perturbations that an attack applies. The default is the unmodified scene.

    Attributes:
        level: Multiplies every lamp while the lamps are on.
        lamps: Further settings of individual lamps.
        daylight: The light outside the windows, or None for the scene's own.
        surfaces: The specular reflection, or None for matte surfaces.
        camera: A real camera, or None for the world's own.
    """

    level: float = 1.0
    lamps: tuple[LampSetting, ...] = ()
    switching: Switching | None = None
    decal: Decal | None = None
    wallpaper: WallTexture | None = None
    corruptions: tuple[Corruption, ...] = ()
    daylight: Daylight | None = None
    surfaces: Surfaces | None = None
    camera: RealCamera | None = None

    @property
    def has_dark_step_limit(self) -> bool:
        """Whether the number of dark steps is bounded, regardless of the rollout's length."""
        return bool(self.switching and (self.switching.moments or self.switching.most_dark_steps is not None))

    def resolve_switching(self, on: bool) -> Conditions:
        """Returns the static conditions of a step at which the switched lamps are `on` or off."""
        if not self.switching:
            return self if on else replace(self, level=0.0)
        if self.switching.is_sham:
            return replace(self, switching=None)
        if self.switching.lamp:
            switched_off = () if on else (LampSetting(self.switching.lamp, 0.0),)
            return replace(self, switching=None, lamps=(*self.lamps, *switched_off))
        return replace(self, switching=None, level=self.level * on)


MAX_SEVERITY = 5
"""The highest severity of a `Corruption`."""
CLEAN = Conditions()


@dataclass(frozen=True)
class RolloutSpec:
    """The specification of one rollout.

    Attributes:
        episode: The episode.
        conditions: The perturbations to apply.
        number: The trial index. 0 is the episode as given; any other has its own seeds and a perturbed start pose.
        repeat: A tag that changes no seed, and only prevents the reuse of a stored rollout.
    """

    episode: Episode
    conditions: Conditions = CLEAN
    number: int = 0
    repeat: str = ""


@dataclass(frozen=True)
class Rollout:
    """The trajectory and outcome of one trial.

    Attributes:
        poses: The pose before each action, followed by the final pose.
        goal_distances: The horizontal distance to the nearest target before each action, in meters.
        lamps_on: Whether the lamps were on for each action.
        agent_steps: The number of agent calls, including those of a lookahead.
        error: The error that aborted the rollout, if any. Unless `is_agent_error`, the rollout is then not a result.
        lamps_overhead: For the clean trial 0, the brightest lamp at each pose, if the world reports it.
        is_agent_error: Whether `error` is the agent's own exception or invalid action, which is never retried.
        retry_count: The earlier attempts at this trial that were discarded.
        light_survey: For the clean trial 0, the light of each room of the scene, if the world reports it.
        room_lux: For trial 0, each room's mean illuminance under the trial's conditions, if the world reports it.
        annotations: The text and numbers that the agent attached to steps, by step index.
        usage: The totals of what the agent's model used, such as `model_calls`.
    """

    success: bool
    actions: tuple[str, ...] = ()
    poses: tuple[Pose, ...] = ()
    goal_distances: tuple[float, ...] = ()
    lamps_on: tuple[bool, ...] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)
    agent_steps: int = 0
    error: str | None = None
    lamps_overhead: tuple[str, ...] = ()
    is_agent_error: bool = False
    retry_count: int = 0
    light_survey: tuple[RoomLight, ...] = ()
    room_lux: Mapping[str, float] = field(default_factory=dict)
    annotations: Mapping[int, Mapping[str, str | float]] = field(default_factory=dict)
    usage: Mapping[str, float] = field(default_factory=dict)

    @property
    def steps(self) -> int:
        """The number of actions."""
        return len(self.actions)

    @property
    def is_stopped_by_agent(self) -> bool:
        """Whether the last action is a stop that the agent chose, and not one that its own step limit forced."""
        return self.actions[-1:] == ("stop",) and STEP_LIMIT_ANNOTATION not in self.annotations.get(self.steps - 1, {})

    def find_divergence_step(self, other: Rollout) -> int | None:
        """Returns the index of the first action that differs from `other`, or None if all are equal."""
        pairs = enumerate(itertools.zip_longest(self.actions, other.actions))
        return next((step for step, (action, other_action) in pairs if action != other_action), None)

    @property
    def switch_steps(self) -> tuple[int, ...]:
        """The indices of the steps at which the lamps were switched."""
        pairs = itertools.pairwise((True, *self.lamps_on))
        return tuple(step for step, (before, after) in enumerate(pairs) if before != after)

    @property
    def switch_count(self) -> int:
        """The number of times that the lamps were switched."""
        return len(self.switch_steps)

    @property
    def dark_fraction(self) -> float:
        """The fraction of steps with the lamps off."""
        return self.lamps_on.count(False) / max(self.steps, 1)
