"""The Stretch arm's forward kinematics, collision checks and greedy grasp controller.

The arm rises on a mast and extends to the robot's right. Its limits are those of AI2-THOR's Stretch.
Lengths are in meters, and wrist angles in degrees.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from navstress.core.records import Pose, Vector
from navstress.core.robot import STRETCH

LIFT_RANGE = (0.036, 1.137)
EXTENSION_RANGE = (0.144, 0.66)
WRIST_RANGE = (-75, 260)
ARM_REAR_OFFSET = 0.024
"""The distance of the arm's axis behind the center of the base."""
HAND_LENGTH = 0.2
WRIST_HEIGHT_OFFSET = 0.07
"""The height of the wrist's underside above the center of the hand."""
GRASP_RADIUS = 0.06
"""The maximum distance from the center of the hand at which `pick_up` grasps an object."""
GRASP_HEIGHT = 0.06
"""The target height above an object's supporting surface, which keeps the fingers clear of that surface."""
GRASPING_RANGE = (0.4, 0.82)
"""The distances from the base that a straight wrist reaches, with a small margin."""

_FINGER_DROP = 0.03
_LARGE_STEP = 0.1
_SMALL_STEP = 0.02
_WRIST_STEP = 10
_TOLERANCE = 0.51
"""The positioning tolerance, as a fraction of a small step."""
_JOINT_DELTAS = {
    **{f"arm_up{size}": (step, 0, 0) for size, step in (("", _LARGE_STEP), ("_small", _SMALL_STEP))},
    **{f"arm_down{size}": (-step, 0, 0) for size, step in (("", _LARGE_STEP), ("_small", _SMALL_STEP))},
    **{f"arm_out{size}": (0, step, 0) for size, step in (("", _LARGE_STEP), ("_small", _SMALL_STEP))},
    **{f"arm_in{size}": (0, -step, 0) for size, step in (("", _LARGE_STEP), ("_small", _SMALL_STEP))},
    "wrist_left": (0, 0, _WRIST_STEP),
    "wrist_right": (0, 0, -_WRIST_STEP),
}

ScalarOrArray = Any
"""A number, or an array of them."""
HeightFunction = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps arrays of x and z to the obstacle heights at those points."""


class ArmState(NamedTuple):
    """The arm's joint positions. The default is stowed, with the hand turned back over the base.

    Attributes:
        lift: The height of the hand above the floor.
        extension: The wrist's distance to the right of the center of the base.
        wrist: The wrist's yaw in degrees, to the left of the arm's axis.
    """

    lift: float = 0.2
    extension: float = EXTENSION_RANGE[0]
    wrist: float = 180

    def apply_action(self, action: str) -> ArmState:
        """Returns the state after `action` without collisions. Each joint is clamped to its limits."""
        if action not in _JOINT_DELTAS:
            return self
        joints = zip(self, _JOINT_DELTAS[action], (LIFT_RANGE, EXTENSION_RANGE, WRIST_RANGE), strict=True)
        return ArmState(*(round(_clamp(limits, value + step), 3) for value, step, limits in joints))

    def compute_hand_offset(self, distance: float = HAND_LENGTH) -> tuple[float, float]:
        """Returns the (forward, right) offset from the base of the point on the hand at `distance` from the wrist."""
        angle = math.radians(self.wrist)
        return distance * math.sin(angle) - ARM_REAR_OFFSET, self.extension + distance * math.cos(angle)

    def compute_hand_position(self, pose: Pose) -> Vector:
        """Returns the world (x, y, z) of the hand's center, for a base at `pose`."""
        x, z = transform_to_world(pose.x, pose.z, pose.heading, *self.compute_hand_offset())
        return float(x), pose.y + self.lift, float(z)

    @property
    def is_stowed(self) -> bool:
        """Whether the arm is entirely within the base's footprint, where it cannot collide."""
        return not _compute_outline(self).size

    def has_collision(self, pose: Pose, heights: HeightFunction) -> bool:
        """Returns whether the arm of a robot at `pose` is below the obstacle `heights` at any point."""
        if self.is_stowed:
            return False
        outline = _compute_outline(self) + [[0], [0], [pose.y]] if pose.y else _compute_outline(self)
        return bool(_detect_collisions(outline, pose.x, pose.z, pose.heading, heights).any())


def compute_arm_camera_pose(pose: Pose) -> Pose:
    """Returns the pose of the right-facing camera, 5 cm right of and 6 cm behind the forward camera at `pose`."""
    return pose.ahead(-0.059)._replace(heading=pose.heading - math.pi / 2, pitch=math.radians(-33)).ahead(0.054)


def _clamp(limits: tuple[float, float], value: float) -> float:
    return min(max(value, limits[0]), limits[1])


def transform_to_world(
    x: ScalarOrArray, z: ScalarOrArray, heading: ScalarOrArray, forward: ScalarOrArray, right: ScalarOrArray
) -> tuple[ScalarOrArray, ScalarOrArray]:
    """Converts offsets in the robot's frame to world (x, z). The arguments are broadcast together.

    Args:
        x: The robot's x coordinate.
        z: The robot's z coordinate.
        heading: The robot's heading, in radians.
        forward: The offset along the heading.
        right: The offset to the right.
    """
    sin, cos = np.sin(heading), np.cos(heading)
    return x + forward * sin - right * cos, z + forward * cos + right * sin


@lru_cache(maxsize=4096)
def _compute_outline(arm: ArmState) -> np.ndarray:
    """Returns (forward, right, height) samples of the arm's underside outside the base, shape (3, N)."""
    boom = [(-ARM_REAR_OFFSET, right, arm.lift + WRIST_HEIGHT_OFFSET) for right in np.arange(arm.extension, 0, -0.03)]
    hand = [(*arm.compute_hand_offset(along), arm.lift - _FINGER_DROP) for along in np.linspace(0.02, HAND_LENGTH, 7)]
    points = np.array(boom + hand).T
    return points[:, np.hypot(*points[:2]) > STRETCH.radius]


def _detect_collisions(
    outline: np.ndarray, x: ScalarOrArray, z: ScalarOrArray, heading: ScalarOrArray, heights: HeightFunction
) -> np.ndarray:
    return heights(*transform_to_world(x, z, heading, outline[0], outline[1])) > outline[2]


def _compute_grasp_bearing(distance: ScalarOrArray) -> ScalarOrArray:
    """Returns the bearing of a point on the arm's axis at `distance` from the base, in radians."""
    return -math.pi / 2 - np.arcsin(ARM_REAR_OFFSET / np.maximum(distance, ARM_REAR_OFFSET))


def compute_graspable_mask(positions: np.ndarray, target: Vector, heights: HeightFunction) -> np.ndarray:
    """Returns from which base positions `select_grasp_action` reaches `target` without a collision.

    Args:
        positions: Candidate (x, z) positions of the base, shape (N, 2).
        target: The (x, y, z) to bring the hand to, with y measured from the floor.
        heights: The obstacle heights above the floor.

    Returns:
        A boolean mask, shape (N,).
    """
    target_offsets = np.subtract(target[::2], positions)
    distances = np.hypot(*target_offsets.T)
    is_graspable = (GRASPING_RANGE[0] <= distances) & (distances <= GRASPING_RANGE[1])
    is_graspable &= abs(target[1] - _clamp(LIFT_RANGE, target[1])) <= GRASP_RADIUS
    x, z = positions[is_graspable].T[..., None]
    distances = distances[is_graspable, None]
    headings = np.arctan2(*target_offsets[is_graspable].T)[:, None] - _compute_grasp_bearing(distances)
    lift = _clamp(LIFT_RANGE, target[1]) - _TOLERANCE * _SMALL_STEP
    unfolding = np.hstack([_compute_outline(ArmState(lift, wrist=wrist)) for wrist in range(0, 180, 20)])
    right_offsets = np.linspace(STRETCH.radius, distances[:, 0], 22, axis=1)
    reaching = np.stack(np.broadcast_arrays(-ARM_REAR_OFFSET, right_offsets, lift - _FINGER_DROP))
    collisions = [_detect_collisions(outline, x, z, headings, heights) for outline in (unfolding, reaching)]
    is_graspable[is_graspable] = ~np.hstack(collisions).any(axis=1)
    return is_graspable


def select_grasp_action(pose: Pose, arm: ArmState, target: Vector) -> str | None:
    """Returns the next action of a grasp: turn the right side to the target, lift, unfold the wrist, then extend.

    Args:
        pose: The pose of the base.
        arm: The joint positions.
        target: The (x, y, z) to bring the hand to.

    Returns:
        The action's name, or None if the hand is at the target.
    """
    distance = math.dist(pose[:2], target[::2])
    turn = math.remainder(pose.bearing_of(target[::2]) - _compute_grasp_bearing(distance), math.tau)
    action = _select_correction(turn, "left", "right", STRETCH.swing("left"), STRETCH.swing("left_small"))
    action = action or _select_correction(
        _clamp(LIFT_RANGE, target[1] - pose.y) - arm.lift, "arm_up", "arm_down", _LARGE_STEP, _SMALL_STEP
    )
    action = action or _select_correction(-arm.wrist, "wrist_left", "wrist_right", _WRIST_STEP, _WRIST_STEP)
    target_extension = _clamp(EXTENSION_RANGE, distance - HAND_LENGTH)
    return action or _select_correction(target_extension - arm.extension, "arm_out", "arm_in", _LARGE_STEP, _SMALL_STEP)


def select_stow_action(arm: ArmState) -> str:
    """Returns the next action that moves `arm` toward the stowed state."""
    if arm.extension > EXTENSION_RANGE[0]:
        return "arm_in"
    return "wrist_left" if arm.wrist < 180 else "wrist_right"


def _select_correction(
    error: float, positive_action: str, negative_action: str, large_step: float, small_step: float
) -> str | None:
    """Returns the action that reduces `error` with little overshoot, or None if it is within the tolerance."""
    if abs(error) <= _TOLERANCE * small_step:
        return None
    action = positive_action if error > 0 else negative_action
    needs_small_step = small_step < large_step and abs(error) < large_step - small_step / 2
    return f"{action}_small" if needs_small_step else action
