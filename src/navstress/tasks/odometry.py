"""Sensors of the pose and of the camera's geometry, and start-pose perturbation, shared by all worlds."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from navstress.core.records import Pose
from navstress.core.robot import Resolution, Robot

MAX_PERTURBATION_DISTANCE = 0.04
MAX_PERTURBATION_ANGLE = math.radians(4)


def compute_gps(start: Pose, pose: Pose) -> np.ndarray:
    """Returns the (forward, right) offset of `pose` from `start` in meters, as float32 of shape (2,)."""
    distance, bearing = math.dist(start[:2], pose[:2]), start.bearing_of(pose[:2])
    return np.array([distance * math.cos(bearing), -distance * math.sin(bearing)], np.float32)


def compute_compass(start: Pose, pose: Pose) -> float:
    """Returns the heading of `pose` relative to `start`, in radians in [-pi, pi], positive to the left."""
    return math.remainder(pose.heading - start.heading, math.tau)


def compute_intrinsics(robot: Robot, resolution: Resolution) -> np.ndarray:
    """Returns the camera matrix K in pixels, as float32 of shape (3, 3). Pixel centers have integer coordinates."""
    focal_length = robot.compute_focal_length(resolution.width)
    center_x, center_y = (resolution.width - 1) / 2, (resolution.height - 1) / 2
    return np.array([[focal_length, 0, center_x], [0, focal_length, center_y], [0, 0, 1]], np.float32)


def compute_camera_pose(start: Pose, pose: Pose, camera_height: float) -> np.ndarray:
    """Returns the transform from the camera's axes (right, down, forward) to the start's (forward, left, up).

    Args:
        start: The start pose. The origin is on the floor below it.
        pose: The current pose.
        camera_height: The camera's height above the floor under it, in meters.

    Returns:
        A homogeneous float32 matrix of shape (4, 4), in meters.
    """
    forward, right = compute_gps(start, pose)
    yaw = compute_compass(start, pose)
    sin_yaw, cos_yaw, sin_pitch, cos_pitch = math.sin(yaw), math.cos(yaw), math.sin(pose.pitch), math.cos(pose.pitch)
    return np.array(
        [
            [sin_yaw, cos_yaw * sin_pitch, cos_yaw * cos_pitch, forward],
            [-cos_yaw, sin_yaw * sin_pitch, sin_yaw * cos_pitch, -right],
            [0, -cos_pitch, sin_pitch, camera_height + (pose.y - start.y)],
            [0, 0, 0, 1],
        ],
        np.float32,
    )


class HasPose(Protocol):
    """Body with a start pose and a current pose."""

    start: Pose
    pose: Pose


SENSORS: dict[str, Callable[[HasPose], Any]] = {
    "gps": lambda body: compute_gps(body.start, body.pose),
    "compass": lambda body: compute_compass(body.start, body.pose),
}


def nudge(seed: int) -> tuple[float, float, float]:
    """Samples the start-pose perturbation of a held-out trial from `seed`.

    Returns:
        The heading of the displacement in radians, its length in meters, and the rotation to the left in radians.
    """
    rng = np.random.default_rng(seed)
    return (
        rng.uniform(0, math.tau),
        MAX_PERTURBATION_DISTANCE * math.sqrt(rng.random()),
        rng.uniform(-MAX_PERTURBATION_ANGLE, MAX_PERTURBATION_ANGLE),
    )
