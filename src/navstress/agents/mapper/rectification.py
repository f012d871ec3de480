"""Warps the frames of a pitched camera to those of a level camera at the same position, which the map requires."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from navstress.core.camera_geometry import compute_image_x, compute_image_y, project_to_pixels
from navstress.core.contracts import Detection
from navstress.core.robot import Robot

_RECTIFIED_WIDTH = 96
_OFF_IMAGE_BOX = (-9, -9, -9, -9)


@cache
def _compute_remap_tables(robot: Robot, height: int, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each rectified pixel's source row, source column and depth scale. All are 0 outside the source frame."""
    focal_length = robot.compute_focal_length(width)
    rectified_focal_length = robot.compute_focal_length(_RECTIFIED_WIDTH)
    max_depression_angle = math.atan(height / 2 / focal_length) - robot.camera_pitch
    rectified_height = 2 * math.ceil(rectified_focal_length * math.tan(max_depression_angle))
    x, y = np.meshgrid(
        compute_image_x(np.arange(_RECTIFIED_WIDTH), _RECTIFIED_WIDTH),
        compute_image_y(np.arange(rectified_height), rectified_height),
    )

    # Rotate the rectified rays into the pitched camera's frame.
    sin_pitch, cos_pitch = math.sin(robot.camera_pitch), math.cos(robot.camera_pitch)
    ray_depth = np.maximum(rectified_focal_length * cos_pitch + y * sin_pitch, 1e-3)
    ray_up = y * cos_pitch - rectified_focal_length * sin_pitch
    rows, columns = np.rint(project_to_pixels(ray_depth, x, ray_up, focal_length, width, height)).astype(int)

    is_visible = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    depth_scale = cos_pitch - sin_pitch * compute_image_y(rows, height) / focal_length
    return rows * is_visible, columns * is_visible, (depth_scale * is_visible).astype(np.float32)


def remap_box(detection: Detection, rows: np.ndarray, columns: np.ndarray, is_visible: np.ndarray) -> Detection:
    """Transfers a detection's box to an H x W output frame.

    Args:
        detection: A detection in the input frame.
        rows: H x W, the input row of each output pixel.
        columns: H x W, the input column of each output pixel.
        is_visible: H x W booleans, true where `rows` and `columns` are valid.

    Returns:
        The detection with the bounding box of its output pixels, or with a box outside the frame if it has none.
    """
    left, top, right, bottom = detection.box
    box_mask = (top <= rows) & (rows < bottom) & (left <= columns) & (columns < right) & is_visible
    box_rows, box_columns = np.nonzero(box_mask)
    if not len(box_rows):
        return detection._replace(box=_OFF_IMAGE_BOX)
    return detection._replace(box=(box_columns.min(), box_rows.min(), box_columns.max(), box_rows.max()))


def rectify_frame(
    robot: Robot, depth: np.ndarray, detections: Sequence[Detection]
) -> tuple[np.ndarray, list[Detection]]:
    """Warps a depth image and its detections to a level camera.

    Args:
        robot: Provides the camera's pitch and field of view.
        depth: H x W, in meters along the pitched optical axis.
        detections: Detections in the same frame.

    Returns:
        The depth along the level optical axis, which is 0 outside the source frame, and the detections. A detection's
        mask is warped if it has one, and its box otherwise.
    """
    rows, columns, depth_scale = _compute_remap_tables(robot, *depth.shape)

    def rectify_detection(detection: Detection) -> Detection:
        is_visible = depth_scale > 0
        if detection.mask is None:
            return remap_box(detection, rows, columns, is_visible)
        return detection._replace(mask=detection.mask[rows, columns].astype(bool) & is_visible)

    return depth[rows, columns] * depth_scale, [rectify_detection(detection) for detection in detections]
