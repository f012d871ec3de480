"""Renders a top-down view of a scene, as a background for trajectory plots."""

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from navstress.core.storey_layout import StoreyLayout
from navstress.sim.navigation.navigation_grid import CELL_SIZE, MAX_SUNKEN_DEPTH, NavigationGrid
from navstress.sim.rendering.light_baking import compute_mean_albedo
from navstress.sim.scene_instance import SceneInstance

_PIXEL_SIZE = 0.025
_CUT_HEIGHT = 1.38
_WALL_COLOR = (0.25, 0.27, 0.3)
_GOAL_COLOR = (1.0, 0.78, 0.1)
_VOID_COLOR = (0.8, 0.84, 0.88)
_MAX_DEPTH = 1.0
"""A surface that is farther below the floor than this many meters is drawn as a void."""
_TITLE_PIXELS = 40

Extent = tuple[float, float, float, float]
"""A rectangle as (x0, z0, x1, z1), in meters."""


def _compute_pixel_centers(grid: NavigationGrid) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(grid.x[0] + 1e-4, grid.x[-1], _PIXEL_SIZE), np.arange(grid.z[0], grid.z[-1], _PIXEL_SIZE)


def _find_cut_height(stage: SceneInstance, storey: int) -> float:
    """Returns the height above the floor at which the view starts, which is below the ceiling of a low room."""
    grid = stage.navigation_grid
    points = grid.get_cell_points(grid.walkable & (grid.get_storey(grid.heights) == storey))[::50]
    clearances = stage.ray_caster.cast_rays(points + (0, stage.robot.height, 0), (0, 1, 0)).distance
    return min(_CUT_HEIGHT, stage.robot.height + 0.9 * float(np.median(clearances)))


def render_storey_view(stage: SceneInstance, storey: int, *goals: str) -> tuple[np.ndarray, Extent]:
    """Renders an orthographic view of one storey from above, in pale colors.

    Args:
        stage: The scene to render.
        storey: An index into the `storey_heights` of its navigation grid.
        *goals: The object categories to highlight in gold.

    Returns:
        An H x W x 4 uint8 RGBA image, with x to the right and z down, and its extent.
    """
    scene, grid = stage.scene, stage.navigation_grid
    x, z = _compute_pixel_centers(grid)
    cut_height = _find_cut_height(stage, storey)
    cells = np.ix_(*(((values - values[0]) / CELL_SIZE).astype(int) for values in (x, z)))
    floor_heights = grid.compute_floor_heights(storey)[cells].T
    origins = np.stack(np.broadcast_arrays(x, floor_heights + cut_height, z[:, None]), axis=-1)
    hits = stage.ray_caster.cast_rays(origins, (0, -1, 0))
    face_counts = [len(part.mesh.faces) for part in scene.submeshes]
    face_colors = np.repeat([compute_mean_albedo(part) for part in scene.submeshes], face_counts, axis=0)
    strength = np.where(hits.distance < cut_height - 0.05, 0.7, 0.2)[..., None]
    image = 1 - strength * (1 - 0.85 * face_colors[hits.face] ** (1 / 2.2))
    goal_instances = [instance for goal in goals for instance in scene.find_instances(goal)]
    image[np.isin(scene.face_instances[hits.face], goal_instances)] = _GOAL_COLOR
    image[hits.distance > cut_height + _MAX_DEPTH] = _VOID_COLOR
    image[hits.face < 0] = _WALL_COLOR
    if scene.is_imported_mesh:  # An imported floor continues under the walls, so horizontal rays detect them.
        steps = np.array([(_PIXEL_SIZE, 0, 0), (0, 0, _PIXEL_SIZE)])
        wall_mask = (stage.ray_caster.cast_rays(origins[..., None, :] - steps / 2, steps).distance <= 1).any(axis=-1)
        image[ndimage.grey_closing(wall_mask, size=round(0.2 / _PIXEL_SIZE)) & (image != _GOAL_COLOR).any(axis=-1)] = (
            _WALL_COLOR
        )
    indoors = ndimage.maximum_filter(hits.face >= 0, size=round(0.24 / _PIXEL_SIZE))
    rgba = np.rint(255 * np.dstack([image, indoors])).astype(np.uint8)
    return rgba, (float(x[0]), float(z[0]), float(x[-1]), float(z[-1]))


def compute_storey_layout(stage: SceneInstance) -> StoreyLayout:
    """Returns the panels of `render_top_down_view`: from the bottom up if they are wide, or else from left to right."""
    grid = stage.navigation_grid
    width, depth = ((len(values) + _TITLE_PIXELS) * _PIXEL_SIZE for values in _compute_pixel_centers(grid))
    offset = (0.0, -depth) if width > depth else (width, 0.0)
    boundaries = tuple(height - MAX_SUNKEN_DEPTH for height in grid.storey_heights[1:])
    return StoreyLayout(boundaries, offset, stage.scene.floor_height)


def render_top_down_view(stage: SceneInstance, *goals: str) -> tuple[np.ndarray, Extent]:
    """Returns the `render_storey_view` of every storey in one image, arranged by `compute_storey_layout`."""
    heights = stage.navigation_grid.storey_heights
    views = [render_storey_view(stage, storey, *goals) for storey in range(len(heights))]
    if len(views) == 1:
        return views[0]
    panels = []
    for (view, _), height in zip(views, heights, strict=True):
        panel = Image.fromarray(np.pad(view, ((_TITLE_PIXELS, 0), (0, _TITLE_PIXELS), (0, 0))))
        ImageDraw.Draw(panel).text((6, 4), f"y = {height:z.1f} m", "#777", font_size=0.8 * _TITLE_PIXELS)
        panels.append(np.asarray(panel))
    dx, dz = compute_storey_layout(stage).panel_offset
    image = np.hstack(panels) if dx else np.vstack(panels[::-1])
    x0, z0, _, _ = views[0][1]
    z0 += (len(panels) - 1) * dz - _TITLE_PIXELS * _PIXEL_SIZE
    return image, (x0, z0, x0 + image.shape[1] * _PIXEL_SIZE, z0 + image.shape[0] * _PIXEL_SIZE)
