"""Renders one frame in linear light, with daylight, gloss and mirrors."""

from collections.abc import Callable

import numpy as np

from navstress.core.everyday_records import Surfaces
from navstress.core.records import RenderRequest
from navstress.core.robot import Resolution, Robot
from navstress.imaging.pinhole import compute_camera_axes
from navstress.sim.rendering import reflections
from navstress.sim.rendering.daylight_shading import SUN_RADIUS
from navstress.sim.rendering.linear_frame import LinearFrame
from navstress.sim.rendering.view_kernels import ALL_PIXELS, ViewImage
from navstress.sim.rendering.view_shading import FLOOR, TAG

ViewRenderer = Callable[[np.ndarray, tuple[int, int], np.ndarray], ViewImage]
"""Renders a view's row at a size, for the pixels of a mask."""
_MATTE = Surfaces()
_MIN_SUN_DISC_PIXELS = 2


def pack_view(request: RenderRequest, robot: Robot, size: Resolution) -> np.ndarray:
    """Returns the row that `read_view` reads, for the frame of `request`."""
    pose, surfaces, focal_length = request.pose, request.surfaces or _MATTE, robot.compute_focal_length(size.width)
    forward, right, up = compute_camera_axes(pose).tolist()
    row = (
        *forward,
        *[-value / focal_length for value in up],
        focal_length,
        max(SUN_RADIUS, _MIN_SUN_DISC_PIXELS / focal_length),
        *(pose.x, request.floor + robot.camera_height, pose.z),
        request.wallpaper.tile if request.wallpaper else 0,
        *[value / focal_length for value in right],
        request.level,
        *(0, 0, 0, 1),
        *(surfaces.floor_gloss, surfaces.screen_gloss, surfaces.mirrors, 0),
    )
    return np.array(row, np.float32)


def render_linear_frame(
    render_view: ViewRenderer, view: np.ndarray, size: Resolution, planes: np.ndarray | None
) -> LinearFrame:
    """Renders a frame, and the mirrored view of each reflector that it shows.

    Args:
        render_view: Renders a view of the lit scene.
        view: The result of `pack_view`.
        size: The resolution of the frame.
        planes: The scene's `Reflectors.planes`, or None if all surfaces are matte.
    """
    luminance, layers = image = render_view(view, size, ALL_PIXELS)
    if planes is not None:
        for bounds in reflections.find_reflector_bounds(layers, *size, len(planes)).tolist():
            mirrored, mask = reflections.build_mirrored_view(view, planes, layers, tuple(bounds), *size)
            reflected = render_view(mirrored, mask.shape[::-1], mask)
            if bounds[0] & 3 == FLOOR:
                reflections.add_floor_reflection(image, reflected, tuple(bounds), view, mirrored, mask)
            else:
                reflections.add_sharp_reflection(image, reflected, tuple(bounds))
    if luminance.shape[:0:-1] != size:
        luminance, layers = (array[:, : size.height, : size.width].copy() for array in image)
    depth, instance, sun_lux, specular, optical_depth = layers[:TAG, : size.height]
    return LinearFrame(luminance, depth, instance.view(np.int32), sun_lux, specular, optical_depth)
