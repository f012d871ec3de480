"""The robot's body, camera and actions."""

import math
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from navstress.core.errors import InputError, UnknownNameError

GOAL_CATEGORIES = ("chair", "bed", "plant", "toilet", "tv", "sofa")
"""The goal categories, in the order of Habitat's `objectgoal` ids."""
FLOOR_STANDING_CATEGORIES = ("chair", "bed", "toilet", "sofa")
"""The goal categories whose objects are never on a wall or on other furniture."""
SMALL_OBJECTS = ("apple", "alarm_clock", "spray_bottle", "basketball", "laptop")
"""The goals of Fetch in the built-in world."""
CLASS_NAMES = ("other", *GOAL_CATEGORIES, *SMALL_OBJECTS)
"""The semantic class names, indexed by a pixel's class ID."""

_STRIDE_FACTORS = {"forward": 1, "back": -1}
_TURN_FACTORS = {"left": 1, "right": -1, "left_small": 0.2, "right_small": -0.2}
_TILT_FACTORS = {"look_up": 1, "look_down": -1}


class Resolution(NamedTuple):
    """The size of a frame, in pixels."""

    width: int
    height: int


@dataclass(frozen=True)
class Robot:
    """A robot's geometry, camera and action space. Lengths are in meters, and angles in radians.

    Attributes:
        actions: The action names, in the order of their integer IDs.
        depth_range: The minimum and maximum of the depth sensor.
        stride: The length of a forward step.
        turn: The angle of a turn.
        tilt: The angle of `look_up` and `look_down`.
        camera_pitch: The camera's pitch at the start of an episode, and throughout if it cannot tilt.
        max_climb: The highest step that it climbs in an imported mesh. The default, 7.75 inches, is the highest
            riser that the International Residential Code allows (R311.7.5.1).
        max_slope: The steepest surface that it drives on there. The default is that of habitat-sim's navmesh.
    """

    name: str
    actions: tuple[str, ...]
    height: float
    radius: float
    camera_height: float
    horizontal_fov: float
    resolution: Resolution
    depth_range: tuple[float, float]
    stride: float
    turn: float
    tilt: float
    camera_pitch: float = 0.0
    max_climb: float = 0.197
    max_slope: float = math.radians(45)

    @property
    def has_arm(self) -> bool:
        """Whether the robot can pick up objects."""
        return "pick_up" in self.actions

    @property
    def base_name(self) -> str:
        """The name of the preset that a robot given by numbers is based on, and otherwise `name`."""
        return self.name.partition("(")[0]

    def drive(self, action: str) -> float:
        """Returns the forward translation of `action` without collisions, in meters."""
        return self.stride * _STRIDE_FACTORS.get(action, 0)

    def swing(self, action: str) -> float:
        """Returns the left rotation of `action`, in radians."""
        return self.turn * _TURN_FACTORS.get(action, 0)

    def get_pitch_delta(self, action: str) -> float:
        """Returns the upward camera tilt of `action`, in radians."""
        return self.tilt * _TILT_FACTORS.get(action, 0)

    def compute_focal_length(self, image_width: int) -> float:
        """Returns the focal length in pixels, for frames that are `image_width` pixels wide."""
        return image_width / 2 / math.tan(self.horizontal_fov / 2)


HABITAT_2022 = Robot(
    name="habitat-2022",
    actions=("stop", "forward", "left", "right", "look_up", "look_down"),
    height=0.88,
    radius=0.18,
    camera_height=0.88,
    horizontal_fov=math.radians(79),
    resolution=Resolution(640, 480),
    depth_range=(0.5, 5.0),
    stride=0.25,
    turn=math.radians(30),
    tilt=math.radians(30),
)

STRETCH = Robot(
    name="stretch",
    actions=(
        *("forward", "right", "left", "back", "stop", "mark_room", "left_small", "right_small", "pick_up"),
        *("arm_in", "arm_out", "arm_up", "arm_down", "wrist_left", "wrist_right"),
        *("arm_down_small", "arm_in_small", "arm_out_small", "arm_up_small", "release"),
    ),
    height=1.44,
    radius=0.185,
    camera_height=1.446,
    # The vertical field of view is 59 degrees, over 224 rows.
    horizontal_fov=2 * math.atan(384 / 224 * math.tan(math.radians(59 / 2))),
    resolution=Resolution(384, 224),
    depth_range=(0.1, 5.0),
    stride=0.2,
    turn=math.radians(30),
    tilt=0.0,
    camera_pitch=math.radians(-27),
    max_climb=0.04,  # Its wheels cross rugs and thresholds, but not stairs.
)
"""Hello Robot's Stretch as configured in the CHORES benchmark, with its actions in SPOC's order."""

VLN_CE = Robot(
    name="vln-ce",
    actions=("stop", "forward", "left", "right"),
    height=1.5,
    radius=0.1,
    camera_height=1.25,
    horizontal_fov=math.radians(90),
    resolution=Resolution(256, 256),
    depth_range=(0.0, 10.0),
    stride=0.25,
    turn=math.radians(15),
    tilt=0.0,
)
"""The robot of VLN-CE's Room-to-Room."""

# The task configurations that these models are evaluated with. Each keeps habitat-lab's default body, as VLN-CE does.
# jzhzhang/NaVid-VLN-CE at ce2f804, vlnce_task_navid_r2r.yaml and vlnce_task_uninavid_r2r.yaml
NAVID = replace(VLN_CE, name="navid", resolution=Resolution(640, 480), turn=math.radians(30))
UNI_NAVID = replace(NAVID, name="uni-navid", horizontal_fov=math.radians(120))
# AnjieCheng/NaVILA at 76b98f2, vlnce_task.yaml
NAVILA = replace(VLN_CE, name="navila", resolution=Resolution(512, 512))
# InternRobotics/StreamVLN at e48f6ff, vln_r2r.yaml
STREAMVLN = replace(VLN_CE, name="streamvln", resolution=Resolution(640, 480), horizontal_fov=math.radians(79))

VLN_ROBOTS = {robot.name: robot for robot in (VLN_CE, NAVID, UNI_NAVID, NAVILA, STREAMVLN)}
ROBOTS = {HABITAT_2022.name: HABITAT_2022, STRETCH.name: STRETCH, **VLN_ROBOTS}


class _Parameter(NamedTuple):
    """A number that a custom robot may set, and its range."""

    minimum: float
    maximum: float
    read: Callable[[Robot], float]


_PARAMETERS = {
    "height_m": _Parameter(0.1, 2, lambda robot: robot.height),
    "radius_m": _Parameter(0.05, 0.5, lambda robot: robot.radius),
    "camera_height_m": _Parameter(0.05, 2, lambda robot: robot.camera_height),
    "fov_deg": _Parameter(20, 150, lambda robot: math.degrees(robot.horizontal_fov)),
    "pitch_deg": _Parameter(-60, 60, lambda robot: math.degrees(robot.camera_pitch)),
    "step_m": _Parameter(0.05, 1, lambda robot: robot.stride),
    "turn_deg": _Parameter(1, 90, lambda robot: math.degrees(robot.turn)),
    "min_depth_m": _Parameter(0, 10, lambda robot: robot.depth_range[0]),
    "max_depth_m": _Parameter(0.5, 100, lambda robot: robot.depth_range[1]),
    "max_climb_m": _Parameter(0, 0.5, lambda robot: robot.max_climb),
    "max_slope_deg": _Parameter(1, 60, lambda robot: math.degrees(robot.max_slope)),
}
_PARAMETER_DECIMALS = 4
_MAX_CAMERA_PROTRUSION = 0.02
"""In meters. A camera that is higher above the body would pass through furniture."""
_CUSTOM_NAME_PATTERN = re.compile(r"([\w-]+)\((\w+=-?\d+(?:\.\d+)?(?:,\w+=-?\d+(?:\.\d+)?)*)\)")


def _get_preset(name: object) -> Robot:
    if name not in list(ROBOTS):
        raise UnknownNameError("robot", name, ROBOTS)
    return ROBOTS[str(name)]


def _validate_parameter(key: str, value: Any) -> float:
    if key not in _PARAMETERS:
        raise UnknownNameError("key in robot:", key, ("base", *_PARAMETERS))
    minimum, maximum, _ = _PARAMETERS[key]
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and minimum <= value <= maximum):
        raise InputError(f"robot.{key} must be a number from {minimum} to {maximum}, not {value!r}.")
    return float(value)


def _build_custom_robot(table: Mapping[str, object]) -> Robot:
    """The name lists the numbers that differ from the base robot's, so equal robots of one base have equal names."""
    base = _get_preset(table.get("base", HABITAT_2022.name))
    base_values = {key: round(parameter.read(base), _PARAMETER_DECIMALS) for key, parameter in _PARAMETERS.items()}
    given = {key: _validate_parameter(key, value) for key, value in table.items() if key != "base"}
    if "height_m" in given:
        given.setdefault("camera_height_m", min(given["height_m"] * base.camera_height / base.height, 2))
    elif given.get("camera_height_m", 0) > base.height + _MAX_CAMERA_PROTRUSION:
        given["height_m"] = given["camera_height_m"]
    values = base_values | {key: round(value, _PARAMETER_DECIMALS) for key, value in given.items()}
    if values["camera_height_m"] > values["height_m"] + _MAX_CAMERA_PROTRUSION:
        raise InputError(
            f"robot.camera_height_m = {values['camera_height_m']:g} is above robot.height_m = {values['height_m']:g}."
        )
    if values["min_depth_m"] >= values["max_depth_m"]:
        raise InputError(
            f"robot.min_depth_m = {values['min_depth_m']:g} must be below max_depth_m = {values['max_depth_m']:g}."
        )
    changed_keys = {key for key in values if values[key] != base_values[key]}
    if not changed_keys:
        return base
    if "height_m" in changed_keys:  # It would otherwise be scaled when the name is parsed.
        changed_keys.add("camera_height_m")
    overrides = ",".join(f"{key}={value:z.8g}" for key, value in values.items() if key in changed_keys)
    return replace(
        base,
        name=f"{base.name}({overrides})",
        height=values["height_m"],
        radius=values["radius_m"],
        camera_height=values["camera_height_m"],
        horizontal_fov=math.radians(values["fov_deg"]),
        camera_pitch=math.radians(values["pitch_deg"]),
        stride=values["step_m"],
        turn=math.radians(values["turn_deg"]),
        depth_range=(values["min_depth_m"], values["max_depth_m"]),
        max_climb=values["max_climb_m"],
        max_slope=math.radians(values["max_slope_deg"]),
    )


def get_robot(spec: object) -> Robot:
    """Returns a preset, or a robot that is given by numbers. `get_robot(robot.name)` returns an equal robot.

    Args:
        spec: A preset's name; a table of numbers such as `{"base": "vln-ce", "fov_deg": 120}`; or the name of such a
            robot, `vln-ce(fov_deg=120)`.

    Raises:
        InputError: If a name or a key is unknown, or a number is out of range.
    """
    if isinstance(spec, Mapping):
        return _build_custom_robot(spec)
    custom_name = _CUSTOM_NAME_PATTERN.fullmatch(spec.replace(" ", "")) if isinstance(spec, str) else None
    if not custom_name:
        return _get_preset(spec)
    assignments = (assignment.split("=") for assignment in custom_name[2].split(","))
    return _build_custom_robot({key: float(value) for key, value in assignments} | {"base": custom_name[1]})
