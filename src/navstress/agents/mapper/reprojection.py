"""Reprojects an RGB-D frame to another robot's camera, for a detector that was trained on that viewpoint only."""

import numba
import numpy as np
from scipy import ndimage

from navstress.agents.mapper.rectification import remap_box
from navstress.core.camera_geometry import project_to_pixels, unproject_depth
from navstress.core.contracts import Detection
from navstress.core.robot import Resolution, Robot
from navstress.utils.kernel_cache import compile_cached

_OCCLUSION_TOLERANCE = 0.15  # meters

_project_point = numba.njit(project_to_pixels)


@compile_cached([project_to_pixels])
def _splat_points(
    points: np.ndarray, camera_height: float, focal_length: float, width: int, height: int
) -> tuple[np.ndarray, np.ndarray]:
    """Projects 3 x N (forward, height, right) `points` into a level camera, with a depth test.

    Returns:
        The index of the nearest point in each of the `height` x `width` pixels, or -1 if there is none, and the flat
        pixel index of each point, or -1 if it is occluded or outside the frame.
    """
    point_indices = np.full(height * width, -1)
    pixel_indices = np.full(points.shape[1], -1)
    for index in range(points.shape[1]):
        forward, up, right = points[0, index], points[1, index] - camera_height, points[2, index]
        if forward > 0:
            fractional_row, fractional_column = _project_point(forward, right, up, focal_length, width, height)
            row, column = round(fractional_row), round(fractional_column)
            if 0 <= row < height and 0 <= column < width:
                pixel = row * width + column
                pixel_indices[index] = pixel
                if point_indices[pixel] < 0 or forward < points[0, point_indices[pixel]]:
                    point_indices[pixel] = index
    for index, pixel in enumerate(pixel_indices):
        if pixel >= 0 and points[0, index] > points[0, point_indices[pixel]] + _OCCLUSION_TOLERANCE:
            pixel_indices[index] = -1
    return point_indices.reshape(height, width), pixel_indices


class ReprojectedView:
    """An RGB-D frame reprojected to a level camera. Holes are filled from the nearest valid pixel.

    Args:
        rgb: The source frame, H x W x 3 uint8.
        depth: H x W, in meters along the optical axis.
        source_robot: The robot that captured the frame.
        target_robot: Provides the target camera's height and field of view.
        size: The target resolution.

    Attributes:
        rgb: The reprojected frame, `size.height` x `size.width` x 3 uint8.
    """

    def __init__(
        self, rgb: np.ndarray, depth: np.ndarray, source_robot: Robot, target_robot: Robot, size: Resolution
    ) -> None:
        points = unproject_depth(depth, source_robot).reshape(3, -1)
        focal_length = target_robot.compute_focal_length(size.width)
        source_pixels, target_pixels = _splat_points(points, target_robot.camera_height, focal_length, *size)
        nearest_valid = ndimage.distance_transform_edt(source_pixels < 0, return_distances=False, return_indices=True)
        self.rgb = rgb.reshape(-1, 3)[source_pixels[tuple(nearest_valid)]]
        self._target_pixels = target_pixels.reshape(depth.shape)

    def to_source_frame(self, detection: Detection) -> Detection:
        """Transfers a detection in `rgb` to the source frame: its mask if it has one, and its box otherwise."""
        if detection.mask is None:
            rows, columns = np.divmod(self._target_pixels, self.rgb.shape[1])
            return remap_box(detection, rows, columns, self._target_pixels >= 0)
        padded_mask = np.append(detection.mask, False)  # The pixel index -1 reads the appended element.
        return detection._replace(mask=padded_mask[self._target_pixels])
