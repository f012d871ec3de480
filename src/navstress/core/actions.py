"""Converts what an agent's `act` returns to a chunk: the world steps that it stands for, in order.

No step is longer than the robot's stride or turn. The step limit, light switching and actuation noise therefore mean
the same for every form of action, and "forward 0.75 m" is exactly three `forward` steps of 0.25 m.

Results, replays and exports list those steps, to 0.1 mm and 0.0001 degrees. Of a dict with the key "action", as Habitat
agents return, only that value is read.

A distance or a waypoint's coordinate may be up to 20 m, a turn 360 degrees, `linear_mps` 10, `angular_dps` 720 and
`duration_s` 60. A chunk may have up to 1,000 actions, and `waypoints` as many points.
"""

import contextlib
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from navstress.core.errors import InputError, UnknownNameError
from navstress.core.motion import DECIMALS, format_arc, format_step
from navstress.core.redaction import redact_text
from navstress.core.robot import Robot

Chunk = tuple[str, ...]
"""One or more steps, each a named action or a metric step of `core.motion`."""

MAX_DISTANCE_M = 20
MAX_TURN_DEG = 360
MAX_DURATION_S = 60
MAX_CHUNK_LENGTH = 1000
"""The most actions in a chunk, and the most points in `waypoints`."""

_LIMITS = {
    "forward_m": MAX_DISTANCE_M,
    "turn_deg": MAX_TURN_DEG,
    "linear_mps": 10,
    "angular_dps": 720,
    "duration_s": MAX_DURATION_S,
}
_DISPLACEMENT_KEYS = {"forward_m", "turn_deg"}
_VELOCITY_KEYS = {"linear_mps", "angular_dps", "duration_s"}
_MAX_STEP_COUNT = 10_000
_MAX_VALUE_LENGTH = 200


def _format_value(value: object) -> str:
    """Redacts before it truncates, since a truncated secret would not be recognized."""
    try:
        text = redact_text(repr(value))
    except ValueError, RecursionError:  # an integer of more than 4,300 digits, or deep nesting
        return f"a {type(value).__name__} that is too large to print"
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}..."


def _to_builtin(value: Any) -> Any:
    """Converts an array, a tensor or a NumPy scalar to lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _read_number(value: object, name: str, limit: float) -> float:
    number = _to_builtin(value)
    if isinstance(number, bool) or not isinstance(number, int | float) or not abs(number) <= limit:
        raise InputError(
            f"The agent returned {name} = {_format_value(number)}. It must be a number from {-limit} to {limit}."
        )
    return float(number)


def _split_amount(amount: float, step_size: float) -> list[float]:
    """Splits `amount` into whole steps and a remainder, each with its sign. Integer division avoids rounding errors."""
    scale = 10**DECIMALS
    step_units = round(step_size * scale)
    step_count, remainder = divmod(round(abs(amount) * scale), step_units)
    return [math.copysign(units / scale, amount) for units in [step_units] * step_count + [remainder] if units]


def _get_step(robot: Robot, turn_deg: float, forward_m: float) -> str:
    """Returns the named action with this motion if the robot has one, and otherwise the metric step."""
    for name in robot.actions:
        named_motion = round(math.degrees(robot.swing(name)), DECIMALS), round(robot.drive(name), DECIMALS)
        if any(named_motion) and named_motion == (turn_deg, forward_m):
            return name
    return format_step(turn_deg, forward_m)


def _split_displacement(robot: Robot, turn_deg: float, forward_m: float) -> list[str]:
    """A partial turn shares a step with the first translation, so that dense waypoints take one step each."""
    turns = _split_amount(turn_deg, math.degrees(robot.turn))
    distances = _split_amount(forward_m, robot.stride)
    motions = [(turn, 0.0) for turn in turns] + [(0.0, distance) for distance in distances]
    if turns and distances and _get_step(robot, turns[-1], 0.0) not in robot.actions:
        motions[len(turns) - 1 : len(turns) + 1] = [(turns[-1], distances[0])]
    return [_get_step(robot, *motion) for motion in motions]


def _split_waypoints(robot: Robot, waypoints: object) -> list[str]:
    """Turns toward each waypoint and drives to it. The steps are planned once, from the pose of the reply."""
    points = _to_builtin(waypoints)
    if not (isinstance(points, list | tuple) and 1 <= len(points) <= MAX_CHUNK_LENGTH):
        raise InputError(
            f"The agent returned waypoints = {_format_value(points)}. "
            f"It must be a list of 1 to {MAX_CHUNK_LENGTH} [forward, right] points in meters."
        )
    steps = []
    position, heading_deg = (0.0, 0.0), 0.0
    for index, point in enumerate(map(_to_builtin, points)):
        if not (isinstance(point, list | tuple) and len(point) == 2):
            raise InputError(
                f"The agent returned waypoints[{index}] = {_format_value(point)}. "
                "It must be [forward, right] in meters."
            )
        forward, right = (_read_number(point[axis], f"waypoints[{index}][{axis}]", MAX_DISTANCE_M) for axis in (0, 1))
        distance = math.dist(position, (forward, right))
        if round(distance, DECIMALS):
            bearing_deg = math.degrees(math.atan2(position[1] - right, forward - position[0]))
            steps += _split_displacement(robot, math.remainder(bearing_deg - heading_deg, 360), distance)
            position, heading_deg = (forward, right), bearing_deg
    return steps


def _split_velocity(robot: Robot, linear_mps: float, angular_dps: float, duration_s: float) -> list[str]:
    """A constant velocity traces a circular arc, which is split into equal steps."""
    if duration_s <= 0:
        raise InputError(f"The agent returned duration_s = {duration_s!r}. It must be above 0.")
    length_m = _read_number(linear_mps * duration_s, "linear_mps * duration_s", MAX_DISTANCE_M)
    turn_deg = _read_number(angular_dps * duration_s, "angular_dps * duration_s", MAX_TURN_DEG)
    distances, turns = _split_amount(length_m, robot.stride), _split_amount(turn_deg, math.degrees(robot.turn))
    if not (distances and turns):
        return _split_displacement(robot, turn_deg, length_m)
    step_count = max(len(distances), len(turns))
    return [format_arc(length_m / step_count, turn_deg / step_count)] * step_count


def _parse_metric_action(action: Mapping[Any, object], robot: Robot) -> list[str]:
    def read(key: str) -> float:
        return _read_number(action.get(key, 0), key, _LIMITS[key])

    keys = set(action)
    if keys == {"waypoints"}:
        steps = _split_waypoints(robot, action["waypoints"])
    elif keys and keys <= _DISPLACEMENT_KEYS:
        steps = _split_displacement(robot, read("turn_deg"), read("forward_m"))
    elif {"duration_s"} < keys <= _VELOCITY_KEYS:
        steps = _split_velocity(robot, read("linear_mps"), read("angular_dps"), read("duration_s"))
    else:
        raise InputError(
            f"The agent returned {_format_value(action)}. A metric action has the keys forward_m and/or turn_deg; "
            "or waypoints; or duration_s with linear_mps and/or angular_dps."
        )
    return steps or [format_step(0, 0)]  # Standing still takes a step, so that the step limit ends the episode.


def _unwrap_reply(reply: Any) -> Any:
    if isinstance(reply, Mapping):  # Habitat agents return {"action": ...}.
        reply = reply.get("action", reply)
    if isinstance(reply, np.ndarray) and reply.size == 1:
        return reply.item()
    return _to_builtin(reply) if getattr(reply, "ndim", 0) == 1 else reply


def _parse_single_action(action: Any, robot: Robot, action_names: Sequence[str], allows_metric: bool) -> list[str]:
    if isinstance(action, str):
        if action not in robot.actions:
            raise UnknownNameError("action", redact_text(action)[:_MAX_VALUE_LENGTH], robot.actions)
        return [str(action)]
    if isinstance(action, Mapping):
        steps = _parse_metric_action(action, robot)
        if not (allows_metric or set(steps) <= set(robot.actions)):
            raise InputError(
                f"The agent returned {_format_value(action)}, but this world moves only in whole steps of "
                f"{robot.stride:g} m and {math.degrees(robot.turn):g} degrees."
            )
        return steps
    with contextlib.suppress(TypeError):
        index = operator.index(action)
        if 0 <= index < len(action_names):
            return [action_names[index]]
    if action_names:
        integer_form = f"an integer from 0 to {len(action_names) - 1}"
    else:
        integer_form = "an index into the agent's `actions`, which it lacks"
    raise InputError(
        f"The agent returned {_format_value(action)}. An action is one of {', '.join(robot.actions)}, or "
        f"{integer_form}. It may also be a metric action such as {{'forward_m': 0.5}}, or a flat list of actions."
    )


def parse_action(reply: object, robot: Robot, action_names: Sequence[str] = (), allows_metric: bool = True) -> Chunk:
    """Converts a reply of `act` to world steps.

    Args:
        reply: An action's name or index, a metric action, waypoints, a velocity, or a list of those.
        robot: The robot.
        action_names: The agent's `actions`, which an integer indexes.
        allows_metric: Whether the world has the capability "move any distance". If not, only named steps are valid.

    Returns:
        At least one step. Steps after a `stop` are never executed.

    Raises:
        InputError: If `reply` is malformed, or a number is not finite or out of range. The message names the value.
    """
    if type(reply) is str and reply in robot.actions:
        return (reply,)
    reply = _unwrap_reply(reply)
    actions = list(map(_unwrap_reply, reply)) if isinstance(reply, list | tuple) else [reply]
    if not 1 <= len(actions) <= MAX_CHUNK_LENGTH:
        raise InputError(
            f"The agent returned {_format_value(reply)}. A chunk has 1 to {MAX_CHUNK_LENGTH} actions, "
            f"not {len(actions)}."
        )
    steps: list[str] = []
    for action in actions:
        steps += _parse_single_action(action, robot, action_names, allows_metric)
        if len(steps) > _MAX_STEP_COUNT:
            raise InputError(f"The agent returned {_format_value(reply)}, which takes over {_MAX_STEP_COUNT} steps.")
    return tuple(steps)
