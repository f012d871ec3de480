"""What a lens and a shutter do to linear light: veiling glare and motion blur.

A frame is a C-contiguous 3 x H x W float32 array of linear RGB.
"""

import functools
import math
from typing import NamedTuple

import numba
import numpy as np

from navstress.core.camera_geometry import compute_ray_slopes
from navstress.core.records import Pose
from navstress.core.robot import Resolution

ZONE_GRID = Resolution(16, 12)
"""The zones in which a frame is metered, and between which glare is computed. The Raspberry Pi's ISP has as many."""
VEILING_GLARE_INDEX = 0.02
"""The luminance that a black spot appears to have in a uniform hemisphere, as a fraction of it (ISO 9358).

It is the middle of the 1% to 3% that is commonly quoted for coated lenses. Its falloff with angle is an assumption.
"""
LINEAR_SPEED = 0.2
"""The robot's speed during a step, in m/s. It and `ANGULAR_SPEED` are the limits of NoMaD and ViNT's robot."""
ANGULAR_SPEED = 0.4
"""The robot's rate of turn during a step, in rad/s."""
_MAX_BLUR_RADIUS = 24
"""In pixels. It bounds the cost of a surface that almost touches the lens."""
_compile_kernel = numba.njit(cache=True, nogil=True, error_model="numpy")


class CameraMotion(NamedTuple):
    """A camera's motion while its shutter is open.

    Attributes:
        forward: The translation along the optical axis, in meters.
        right: The translation to the right.
        up: The translation toward the top of the frame.
        yaw: The rotation to the left about the camera's up axis, in radians.
        pitch: The upward rotation.
        roll: The rotation about the optical axis, which a pitched camera has when the robot turns.
    """

    forward: float = 0.0
    right: float = 0.0
    up: float = 0.0
    yaw: float = 0.0
    pitch: float = 0.0
    roll: float = 0.0

    @classmethod
    def from_step(cls, previous: Pose, pose: Pose, shutter_seconds: float) -> CameraMotion:
        """Returns the motion in the last `shutter_seconds` of a step at `LINEAR_SPEED` or `ANGULAR_SPEED`.

        Args:
            previous: The camera's pose before the step.
            pose: Its pose after the step.
            shutter_seconds: The exposure time.
        """
        x, z = pose.x - previous.x, pose.z - previous.z
        turn, tilt = math.remainder(pose.heading - previous.heading, math.tau), pose.pitch - previous.pitch
        step_seconds = max(math.hypot(x, z) / LINEAR_SPEED, math.hypot(turn, tilt) / ANGULAR_SPEED)
        fraction = shutter_seconds / max(step_seconds, shutter_seconds)
        sin_heading, cos_heading = math.sin(pose.heading), math.cos(pose.heading)
        ahead, right = x * sin_heading + z * cos_heading, z * sin_heading - x * cos_heading
        sin_pitch, cos_pitch = math.sin(pose.pitch), math.cos(pose.pitch)
        step = ahead * cos_pitch, right, -ahead * sin_pitch, turn * cos_pitch, tilt, turn * sin_pitch
        return cls(*[fraction * component for component in step])


@_compile_kernel
def average_zones(frame: np.ndarray) -> np.ndarray:
    """Returns the mean of `frame` in each zone of `ZONE_GRID`, with shape (3, rows, columns)."""
    _, height, width = frame.shape
    column_count, row_count = ZONE_GRID
    zones, sums = np.empty((3, row_count, column_count), np.float32), np.empty(width, np.float32)
    for channel in range(3):
        for zone_row in range(row_count):
            top = zone_row * height // row_count
            bottom = max((zone_row + 1) * height // row_count, top + 1)
            sums[:] = 0
            for row in range(top, bottom):
                _add_scaled(sums, np.float32(1 / (bottom - top)), frame[channel, row])
            for zone_column in range(column_count):
                left = zone_column * width // column_count
                right = max((zone_column + 1) * width // column_count, left + 1)
                total = np.float32(0)
                for column in range(left, right):
                    total += sums[column]
                zones[channel, zone_row, zone_column] = total / np.float32(right - left)
    return zones


@functools.lru_cache(maxsize=8)
def build_glare_matrix(size: Resolution, focal_length: float) -> np.ndarray:
    """Returns G, in which G[j, i] is the fraction of zone j's luminance that is added to zone i.

    G[j, i] = VEILING_GLARE_INDEX * g(a) * (solid angle of j) / (integral of g over a hemisphere), where a is the
    angle between the zones, g(a) = 1 / (a² + w²) is the glare spread function, and w is the width of a zone.
    """
    zone_width, zone_height = np.divide(size, ZONE_GRID) / focal_length
    right, up = compute_ray_slopes(*ZONE_GRID, focal_length=1)
    rays = np.stack(np.broadcast_arrays(1.0, right * zone_width, up[:, None] * zone_height), axis=-1).reshape(-1, 3)
    lengths = np.linalg.norm(rays, axis=1, keepdims=True)
    solid_angles = zone_width * zone_height / lengths**3
    angles = np.arccos(np.clip((rays / lengths) @ (rays / lengths).T, -1, 1))
    polar_angles = np.linspace(0, math.pi / 2, 1000)
    integral = np.trapezoid(math.tau * np.sin(polar_angles) / (polar_angles**2 + zone_width**2), polar_angles)
    return (VEILING_GLARE_INDEX * solid_angles / (angles**2 + zone_width**2) / integral).astype(np.float32)


@_compile_kernel
def compute_glare(zones: np.ndarray, glare_matrix: np.ndarray) -> np.ndarray:
    """Returns the luminance that the lens scatters into each zone. Light from outside the frame is ignored.

    Args:
        zones: The result of `average_zones`.
        glare_matrix: The result of `build_glare_matrix`.
    """
    return _multiply_matrices(zones.reshape(3, -1), glare_matrix).reshape(zones.shape)


@functools.lru_cache(maxsize=16)
def _build_spline_weights(zone_count: int, pixel_count: int) -> np.ndarray:
    """Returns the zones x pixels weights of a cubic B-spline, which upsamples without visible edges."""
    positions = (np.arange(pixel_count) + 0.5) * zone_count / pixel_count - 0.5
    distances = np.abs(positions - np.arange(zone_count)[:, None])
    weights = np.maximum(2 - distances, 0) ** 3 - 4 * np.maximum(1 - distances, 0) ** 3
    return (weights / weights.sum(axis=0)).astype(np.float32)


def apply_optics(
    frame: np.ndarray, depth: np.ndarray, glare: np.ndarray, motion: CameraMotion, focal_length: float
) -> None:
    """Adds motion blur and glare to `frame`, in place.

    Each pixel is the mean over the bounding box of its path during the exposure.

    Args:
        frame: The linear frame.
        depth: H x W float32, in meters. 0 counts as infinitely far.
        glare: The result of `compute_glare`.
        motion: The camera's motion while the shutter is open.
        focal_length: In pixels.
    """
    height, width = depth.shape
    weights = _build_spline_weights(ZONE_GRID.width, width), _build_spline_weights(ZONE_GRID.height, height)
    _blur_and_add_glare(frame, depth, np.array(motion, np.float32), focal_length, glare, *weights)


@numba.njit(inline="always")
def _add_scaled(total: np.ndarray, factor: np.float32, values: np.ndarray) -> None:
    for index in range(len(total)):
        total[index] += factor * values[index]


@_compile_kernel
def _multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Returns `left @ right`. Unlike BLAS, it rounds the same way with any processor and thread count."""
    product = np.zeros((left.shape[0], right.shape[1]), np.float32)
    for row in range(left.shape[0]):
        for index in range(left.shape[1]):
            _add_scaled(product[row], left[row, index], right[index])
    return product


@_compile_kernel
def _compute_blur_radii(
    depth: np.ndarray, up_slope: np.float32, motion: np.ndarray, focal_length: np.float32, radii: np.ndarray
) -> None:
    """Writes half of the horizontal and vertical path lengths of one row's pixels, at least 0.5, to `radii` (2 x W).

    A point at depth z on the ray (1, x, y) moves by z (dF, dR, dU), and its image by f (dR - x dF, dU - y dF):

        dF = pitch y - yaw x - forward / z,  dR = yaw - roll y - right / z,  dU = roll x - pitch - up / z
    """
    forward, right, up, yaw, pitch, roll = motion[0], motion[1], motion[2], motion[3], motion[4], motion[5]
    half, limit = np.float32(0.5), np.float32(_MAX_BLUR_RADIUS)
    center = np.float32((len(depth) - 1) / 2)
    for column in range(len(depth)):
        right_slope = (np.float32(np.int32(column)) - center) / focal_length
        inverse_depth = np.float32(1) / depth[column] if depth[column] > 0 else np.float32(0)
        approach = pitch * up_slope - yaw * right_slope - forward * inverse_depth
        horizontal = yaw - roll * up_slope - right * inverse_depth - right_slope * approach
        vertical = roll * right_slope - pitch - up * inverse_depth - up_slope * approach
        radii[0, column] = min(max(half * focal_length * abs(horizontal), half), limit)
        radii[1, column] = min(max(half * focal_length * abs(vertical), half), limit)


@numba.njit(inline="always")
def _count_taps(radii: np.ndarray) -> int:
    """Returns the largest offset that a box of one of `radii` overlaps. Positive floats are ordered like their bits."""
    return int(np.ceil(np.int32(radii.view(np.int32).max()).view(np.float32) - 0.5))


@numba.njit(inline="always")
def _add_taps(total: np.ndarray, radii: np.ndarray, offset: int, before: np.ndarray, after: np.ndarray) -> None:
    """Adds the pixels at +-`offset`, weighted by their overlap with each pixel's box."""
    inner_edge = np.float32(offset - 0.5)
    for column in range(len(total)):
        overlap = min(max(radii[column] - inner_edge, np.float32(0)), np.float32(1))
        total[column] += overlap * (before[column] + after[column])


@numba.njit(inline="always")
def _copy_row(target: np.ndarray, source: np.ndarray) -> None:
    for column in range(len(target)):
        target[column] = source[column]


@numba.njit(inline="always")
def _divide_by_box_width(total: np.ndarray, radii: np.ndarray) -> None:
    for column in range(len(total)):
        total[column] /= radii[column] + radii[column]


@_compile_kernel
def _blur_and_add_glare(
    frame: np.ndarray,
    depth: np.ndarray,
    motion: np.ndarray,
    focal_length: float,
    glare: np.ndarray,
    column_weights: np.ndarray,
    row_weights: np.ndarray,
) -> None:
    glare_rows = _multiply_matrices(glare.reshape(-1, len(column_weights)), column_weights)
    _, height, width = frame.shape
    margin, zone_row_count = _MAX_BLUR_RADIUS, len(row_weights)
    radii = np.empty((2, width), np.float32)
    original_rows = np.empty((3, margin + 1, width), np.float32)  # A ring buffer of the rows that were overwritten.
    padded_row = np.empty(width + 2 * margin, np.float32)
    blurred_row, horizontal_radii, vertical_radii = padded_row[margin:-margin], radii[0], radii[1]
    for row in range(height):
        up_slope = np.float32(((height - 1) / 2 - row) / focal_length)
        _compute_blur_radii(depth[row], up_slope, motion, np.float32(focal_length), radii)
        horizontal_taps, vertical_taps = _count_taps(horizontal_radii), _count_taps(vertical_radii)
        for channel in range(3):
            total = frame[channel, row]
            _copy_row(original_rows[channel, row % (margin + 1)], total)
            _copy_row(blurred_row, total)
            for offset in range(1, vertical_taps + 1):
                above = original_rows[channel, max(row - offset, 0) % (margin + 1)]
                below = frame[channel, min(row + offset, height - 1)]
                _add_taps(blurred_row, vertical_radii, offset, above, below)
            if vertical_taps:
                _divide_by_box_width(blurred_row, vertical_radii)
            _copy_row(total, blurred_row)
            for offset in range(1, horizontal_taps + 1):
                padded_row[margin - offset], padded_row[margin + width - 1 + offset] = blurred_row[0], blurred_row[-1]
                _add_taps(total, horizontal_radii, offset, padded_row[margin - offset :], padded_row[margin + offset :])
            if horizontal_taps:
                _divide_by_box_width(total, horizontal_radii)
            for zone_row in range(zone_row_count):
                if row_weights[zone_row, row] > 0:
                    _add_scaled(total, row_weights[zone_row, row], glare_rows[channel * zone_row_count + zone_row])
