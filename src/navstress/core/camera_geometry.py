"""Pinhole camera geometry, which converts between pixels and points.

Pixel centers have integer (row, column) coordinates, and the principal point is the center of the W x H image.
Image-plane coordinates are in pixels from the principal point, with x to the right and y up:

    x = column + 1/2 - W/2
    y = H/2 - 1/2 - row

With the focal length f in pixels, a point at (depth, right, up) in the camera frame projects to

    x = f * right / depth
    y = f * up / depth
"""

import numpy as np

from navstress.core.robot import Robot


def compute_image_x(columns: np.ndarray, width: int) -> np.ndarray:
    """Returns the image-plane x, in pixels, of `columns` of an image that is `width` pixels wide."""
    return columns + 0.5 - width / 2


def compute_image_y(rows: np.ndarray, height: int) -> np.ndarray:
    """Returns the image-plane y, in pixels, of `rows` of an image that is `height` pixels high."""
    return height / 2 - 0.5 - rows


def compute_ray_slopes(width: int, height: int, focal_length: float) -> tuple[np.ndarray, np.ndarray]:
    """Computes the slopes of the rays through the pixel centers.

    Args:
        width: The image width W, in pixels.
        height: The image height H, in pixels.
        focal_length: In pixels.

    Returns:
        The W values of right / depth, one per column, and the H values of up / depth, one per row.
    """
    right_slopes = compute_image_x(np.arange(width), width) / focal_length
    up_slopes = compute_image_y(np.arange(height), height) / focal_length
    return right_slopes, up_slopes


def project_to_pixels(
    depth: np.ndarray, right: np.ndarray, up: np.ndarray, focal_length: float, width: int, height: int
) -> tuple[np.ndarray, np.ndarray]:
    """Projects points from the camera frame. It also accepts scalars, and Numba can compile it.

    Args:
        depth: Positive distances along the optical axis.
        right: Offsets to the right of the optical axis, in the unit of `depth`.
        up: Offsets above the optical axis, in the unit of `depth`.
        focal_length: In pixels.
        width: The image width, in pixels.
        height: The image height, in pixels.

    Returns:
        The fractional rows and columns, which may lie outside the image. Rounding gives the pixel indices.
    """
    rows = height / 2 - 0.5 - focal_length * up / depth
    columns = width / 2 - 0.5 + focal_length * right / depth
    return rows, columns


def unproject_depth(depth: np.ndarray, robot: Robot) -> np.ndarray:
    """Unprojects a depth image into the robot's frame.

    For a camera with pitch p at height h:

        forward = depth * (cos p - y / f * sin p)
        height  = depth * (sin p + y / f * cos p) + h
        right   = depth * x / f

    Args:
        depth: H x W, in meters along the optical axis.
        robot: Provides the camera's height, pitch and field of view.

    Returns:
        3 x H x W (forward, height, right), in meters. The dtype is float32 if that of `depth` is.
    """
    height, width = depth.shape
    right_slopes, up_slopes = compute_ray_slopes(width, height, robot.compute_focal_length(width))
    sin_pitch, cos_pitch = np.sin(robot.camera_pitch), np.cos(robot.camera_pitch)
    forward_slopes = cos_pitch - up_slopes[:, None] * sin_pitch
    height_slopes = sin_pitch + up_slopes[:, None] * cos_pitch
    points = np.stack([depth * slopes.astype(np.float32) for slopes in (forward_slopes, height_slopes, right_slopes)])
    points[1] += robot.camera_height
    return points
