"""The motion of the base in one world step, and the strings that metric steps are stored as.

A step is a named action, or one of these, with angles positive to the left:

    turn 12.5deg
    forward 0.1m
    turn 12.5deg forward 0.1m
    arc 0.05m 3.75deg
"""

import math
import re
from typing import NamedTuple

from navstress.core.actuation_noise import ActuationNoise
from navstress.core.records import Pose
from navstress.core.robot import Robot

DECIMALS = 4
"""The precision of a stored distance in meters, and of a stored angle in degrees."""

_TURN_AND_FORWARD_PATTERN = re.compile(r"(?:turn (\S+)deg)? ?(?:forward (\S+)m)?")
_ARC_PATTERN = re.compile(r"arc (\S+)m (\S+)deg")


class Motion(NamedTuple):
    """A rotation, a straight translation and a second rotation, in that order.

    Attributes:
        turn: The first rotation to the left, in radians.
        distance: The forward translation, in meters.
        final_turn: The second rotation to the left, in radians.
    """

    turn: float = 0.0
    distance: float = 0.0
    final_turn: float = 0.0


def _format_number(value: float) -> str:
    return f"{value:z.{DECIMALS}f}".rstrip("0").rstrip(".")


def format_step(turn_deg: float, forward_m: float) -> str:
    """Returns the step that rotates by `turn_deg` and then translates by `forward_m`."""
    turn, forward = f"turn {_format_number(turn_deg)}deg", f"forward {_format_number(forward_m)}m"
    if turn_deg and forward_m:
        return f"{turn} {forward}"
    return turn if turn_deg else forward


def format_arc(length_m: float, turn_deg: float) -> str:
    """Returns the step that follows a circular arc of `length_m`, over which the heading changes by `turn_deg`."""
    return f"arc {_format_number(length_m)}m {_format_number(turn_deg)}deg"


def _parse_motion(action: str, robot: Robot) -> Motion:
    """An arc of length s and angle a has the chord s * sin(a / 2) / (a / 2), in the direction a / 2."""
    if action in robot.actions:
        return Motion(robot.swing(action), robot.drive(action))
    arc = _ARC_PATTERN.fullmatch(action)
    if arc:
        half_angle = math.radians(float(arc[2])) / 2
        return Motion(half_angle, float(arc[1]) * (math.sin(half_angle) / half_angle if half_angle else 1), half_angle)
    step = _TURN_AND_FORWARD_PATTERN.fullmatch(action)
    return Motion(math.radians(float(step[1] or 0)), float(step[2] or 0)) if step else Motion()


def compute_motion(action: str, robot: Robot, noise: ActuationNoise | None = None) -> Motion:
    """Returns the motion of the base in one step, before collisions.

    Args:
        action: A named action or a metric step. The motion is zero if it does not move the base.
        robot: Gives the size of the named actions.
        noise: The actuation noise. Its `veer` is per stride, so the drift per meter is independent of the step length.
    """
    motion = _parse_motion(action, robot)
    if noise is None:
        return motion
    turn_scale = noise.left if motion.turn > 0 else noise.right
    veer = noise.veer * (max(motion.distance, 0) / robot.stride)
    return Motion(motion.turn * turn_scale + veer, motion.distance * noise.stride, motion.final_turn * turn_scale)


def apply_motion(pose: Pose, motion: Motion) -> Pose:
    """Returns `pose` after `motion`, without collisions."""
    moved = pose._replace(heading=pose.heading + motion.turn).ahead(motion.distance)
    return moved._replace(heading=moved.heading + motion.final_turn)
