"""A pinhole camera posed in a scene. `navstress.core.camera_geometry` defines the pixel conventions."""

import math
from typing import NamedTuple

import numpy as np

from navstress.core.camera_geometry import compute_image_x, compute_image_y
from navstress.core.records import Pose, RenderRequest
from navstress.core.robot import Resolution, Robot


def compute_camera_axes(pose: Pose) -> np.ndarray:
    """Returns a 3 x 3 matrix whose rows are the camera's forward, right and up unit vectors at `pose`."""
    sin_heading, cos_heading = math.sin(pose.heading), math.cos(pose.heading)
    sin_pitch, cos_pitch = math.sin(pose.pitch), math.cos(pose.pitch)
    forward = [sin_heading * cos_pitch, sin_pitch, cos_heading * cos_pitch]
    right = [-cos_heading, 0, sin_heading]
    up = [-sin_heading * sin_pitch, cos_pitch, -cos_heading * sin_pitch]
    return np.array([forward, right, up])


class PinholeCamera(NamedTuple):
    """A posed pinhole camera. Depth is in meters along the optical axis.

    Attributes:
        position: The optical center (x, y, z), in meters.
        axes: 3 x 3, with the forward, right and up unit vectors as rows.
        focal_length: In pixels.
        size: The image resolution.
    """

    position: np.ndarray
    axes: np.ndarray
    focal_length: float
    size: Resolution

    @classmethod
    def from_request(cls, request: RenderRequest, robot: Robot, size: Resolution) -> PinholeCamera:
        """Builds the camera of a render request.

        Args:
            request: Provides the pose and the floor height.
            robot: Provides the camera height and the field of view.
            size: The image resolution.
        """
        position = np.array([request.pose.x, request.floor + robot.camera_height, request.pose.z])
        return cls(position, compute_camera_axes(request.pose), robot.compute_focal_length(size.width), size)

    @property
    def pixel_steps(self) -> np.ndarray:
        """The 2 x 3 changes in a ray's direction for one pixel to the right and for one pixel up."""
        return self.axes[1:] / self.focal_length

    def compute_rays(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Computes the ray directions through pixel centers.

        Args:
            rows: Pixel row indices.
            columns: Pixel column indices, broadcastable with `rows`.

        Returns:
            ... x 3 directions, scaled so that a pixel's scene point is position + depth * direction.
        """
        right_step, up_step = self.pixel_steps
        width, height = self.size
        x = compute_image_x(columns, width)
        y = compute_image_y(rows, height)
        return self.axes[0] + x[..., None] * right_step + y[..., None] * up_step

    def project(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Projects scene points to pixels.

        Args:
            points: ... x 3, in meters.

        Returns:
            The row, column and depth of each point. A point behind the camera maps far outside the frame.
        """
        depth, right, up = np.moveaxis((points - self.position) @ self.axes.T, -1, 0)
        scale = self.focal_length / np.maximum(depth, 1e-6)
        width, height = self.size
        rows = np.floor(height / 2 - up * scale).astype(int)
        columns = np.floor(width / 2 + right * scale).astype(int)
        return rows, columns, depth
