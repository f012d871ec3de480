"""Renders one view with `view_shading`: by rasterization in Numba, or with rays in Dr.Jit."""

import drjit as dr
import mitsuba as mi
import numpy as np

from navstress.sim.rendering import compiled_kernels, daylight_shading, kernels, scene_rasterizer, shading, view_shading
from navstress.sim.rendering.compiled_kernels import LAYER_PADDING, get_block_position, load_hit, pad_to_tiles
from navstress.sim.rendering.daylight_shading import WINDOW_ROWS, DaylightBuffers
from navstress.sim.rendering.lane_ops import shared_function
from navstress.sim.rendering.ray_casting import intersect_visible_faces, upload_floats, upload_indices
from navstress.sim.rendering.scene_rasterizer import BLOCK_HEIGHT, LANE_COLUMNS, LANE_ROWS, TILE_SIZE, get_block_offset
from navstress.sim.rendering.scene_tables import LightingTables, SceneTables
from navstress.sim.rendering.simd_intrinsics import LANE_COUNT, load, store_halves
from navstress.sim.rendering.triangle_tree import TriangleTree
from navstress.sim.rendering.view_shading import CLIP_PLANE, COLUMN_STEP, DIRECTION, ORIGIN, ROW_STEP, TAG
from navstress.utils.kernel_cache import compile_cached

ALL_PIXELS = np.zeros((0, 0), np.bool_)
"""The mask that selects every pixel of a view."""
ViewImage = tuple[np.ndarray, np.ndarray]
"""The 3 x H x W luminance of a view, and its other layers, which have a row of padding so that they do not share sets
of the CPU's cache. H and W are padded to whole tiles, and pixels outside the view's mask are undefined."""
_INLINED_MODULES = (*compiled_kernels.INLINED_MODULES, compiled_kernels, daylight_shading, view_shading)


def rasterize_view(
    tree: tuple[np.ndarray, ...],
    tables: SceneTables,
    lighting: LightingTables,
    wall_texels: np.ndarray,
    view: np.ndarray,
    size: tuple[int, int],
    mask: np.ndarray,
) -> ViewImage:
    """Renders one view on the CPU.

    Args:
        tree: The fields of the scene's `TriangleTree`.
        tables: The scene's tables.
        lighting: The tables of its lighting.
        wall_texels: The result of `SceneTables.get_wall_texels`.
        view: The row that `read_view` reads.
        size: The width and height in pixels.
        mask: H x W bool, true for the pixels to render, or `ALL_PIXELS`.
    """
    buffers, tags = tables.get_host_buffers(lighting), tables.reflectors.tags
    return _rasterize_and_shade(tree, buffers, tags, lighting.daylight, wall_texels, view, *size, mask)


@shared_function
def _store_projection(view: np.ndarray, projection: np.ndarray, clip_planes: np.ndarray) -> None:
    """Writes the rasterizer's arguments. Its axes are the inverse of the matrix that maps (x, y, 1) to a ray."""
    basis, determinant = (COLUMN_STEP, ROW_STEP, DIRECTION), 0.0
    for row in range(3):
        a, b = basis[(row + 1) % 3], basis[(row + 2) % 3]
        for axis in range(3):
            i, j = (axis + 1) % 3, (axis + 2) % 3
            projection[1 + row, axis] = view[a + i] * view[b + j] - view[a + j] * view[b + i]
    for axis in range(3):
        determinant += projection[3, axis] * view[DIRECTION + axis]
    for index in range(4):
        clip_planes[0, index], clip_planes[1, index] = view[CLIP_PLANE + index], view[CLIP_PLANE + 3] * (index == 3)
    for axis in range(3):
        projection[0, axis] = view[ORIGIN + axis]
        clip_planes[1, 3] += view[CLIP_PLANE + axis] * view[ORIGIN + axis]
        for row in range(3):
            projection[1 + row, axis] /= determinant
            clip_planes[1, row] += view[CLIP_PLANE + axis] * view[basis[row] + axis]


@shared_function
def _select_visible_windows(
    daylight: DaylightBuffers, projection: np.ndarray, width: int, height: int, visible: np.ndarray
) -> int:
    """Copies the rows of the windows that may be in the view frustum to `visible`, and returns their count."""
    row_size, count, windows = 8 * WINDOW_ROWS, 0, daylight.windows
    for start in range(0, row_size * daylight.window_count, row_size):
        normal_x, normal_z, half_width = windows[start], windows[start + 1], windows[start + 4]
        center_x, center_z = windows[start + 2] - projection[0, 0], windows[start + 3] - projection[0, 2]
        shared_sides = 15 if normal_x * center_x + normal_z * center_z > 0 else -1
        for corner in range(4 * (shared_sides > 0)):
            offset = half_width if corner & 2 else -half_width
            x, y, z = (
                center_x - offset * normal_z,
                windows[start + 5 + (corner & 1)] - projection[0, 1],
                center_z + offset * normal_x,
            )
            column = 2 * (projection[1, 0] * x + projection[1, 1] * y + projection[1, 2] * z) / width
            row = 2 * (projection[2, 0] * x + projection[2, 1] * y + projection[2, 2] * z) / height
            depth = projection[3, 0] * x + projection[3, 1] * y + projection[3, 2] * z
            shared_sides &= (column > depth) + 2 * (column < -depth) + 4 * (row > depth) + 8 * (row < -depth)
        if not shared_sides:
            for index in range(row_size):
                visible[count * row_size + index] = windows[start + index]
            count += 1
    return count


@compile_cached(_INLINED_MODULES, nogil=True, error_model="numpy")
def _rasterize_and_shade(
    tree: tuple[np.ndarray, ...],
    buffers: tuple,
    tags: np.ndarray,
    daylight_fields: tuple,
    wall_texels: np.ndarray,
    view: np.ndarray,
    width: int,
    height: int,
    mask: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    stride, padded_height = pad_to_tiles(width), pad_to_tiles(height)
    ray_count = stride * padded_height
    hits = np.empty((4, ray_count + LAYER_PADDING), np.float32)
    depths, is_block_selected = hits[1], np.empty(ray_count // LANE_COUNT, np.bool_)
    initial_depth = np.float32(np.inf if len(mask) else 0)
    for offset in range(len(depths)):
        depths[offset] = initial_depth
    for block in range(len(is_block_selected)):
        is_block_selected[block] = not len(mask)
    for row in range(len(mask)):
        for column in range(width):
            if mask[row, column]:
                offset = get_block_offset(column // TILE_SIZE, row // BLOCK_HEIGHT, width)
                depths[offset + row % BLOCK_HEIGHT * TILE_SIZE + column % TILE_SIZE] = 0
                is_block_selected[offset // LANE_COUNT] = True

    projection, clip_planes = np.empty((4, 3), np.float32), np.empty((2, 4), np.float32)
    _store_projection(view, projection, clip_planes)
    scene_rasterizer.rasterize_frame(
        TriangleTree(*tree), projection, width, height, hits[0], depths, hits[2], hits[3], clip_planes
    )

    daylight = DaylightBuffers(*daylight_fields)
    windows = np.empty(len(daylight.windows), np.float32)
    window_count = _select_visible_windows(daylight, projection, width, height, windows)
    daylight = DaylightBuffers(daylight.outdoors, windows, window_count, *daylight_fields[3:])
    luminance = np.empty((3, padded_height, stride), np.float32)
    layers = np.empty((TAG + 1, padded_height + 1, stride), np.float32)
    inputs = shading.SceneBuffers(*buffers), tags, daylight, wall_texels
    _shade_blocks(hits, is_block_selected, inputs, view, width, height, luminance, layers)
    return luminance, layers


@shared_function
def _shade_blocks(
    hits: np.ndarray,
    is_block_selected: np.ndarray,
    inputs: tuple,
    view_row: np.ndarray,
    width: int,
    height: int,
    luminance: np.ndarray,
    layers: np.ndarray,
) -> None:
    buffers, tags, daylight, wall_texels = inputs
    stride, ray_count, layer_size = luminance.shape[2], luminance[0].size, layers[0].size
    faces, depths, second_weights, third_weights = hits[0], hits[1], hits[2], hits[3]
    view = view_shading.read_view(view_row)
    lane_x, lane_y = load(LANE_COLUMNS, 0) - (width - 1) / 2, load(LANE_ROWS, 0) - (height - 1) / 2
    for offset in range(0, ray_count, LANE_COUNT):
        if not is_block_selected[offset // LANE_COUNT]:
            continue
        row, column = get_block_position(offset, stride)
        hit = load_hit(faces, depths, second_weights, third_weights, offset)
        ray = view_shading.compute_view_ray(view, lane_x + column, lane_y + row)
        sample = view_shading.shade_sample(buffers, tags, daylight, view, hit, ray, wall_texels, len(wall_texels) > 0)
        pixel = row * stride + column
        for channel, values in enumerate(sample.luminance):
            store_halves(luminance, channel * ray_count + pixel, stride, values)
        store_halves(layers, pixel, stride, sample.depth)
        store_halves(layers, layer_size + pixel, stride, sample.instance)
        store_halves(layers, 2 * layer_size + pixel, stride, sample.sun_lux)
        store_halves(layers, 3 * layer_size + pixel, stride, sample.specular)
        store_halves(layers, 4 * layer_size + pixel, stride, sample.optical_depth)
        store_halves(layers, 5 * layer_size + pixel, stride, sample.tag)


def _trace_and_shade(scene: mi.Scene, inputs: tuple, view_row: mi.Float, x: mi.Float, y: mi.Float) -> list[mi.Float]:
    """Returns the bits of each field of `Sample`, for the pixels at (`x`, `y`) from the center."""
    cull_normals, buffers, tags, daylight, wall_texels = inputs
    view = view_shading.read_view(view_row)
    ray = view_shading.compute_view_ray(view, x, y)
    direction, near = mi.Vector3f(*ray[0]), ray[1]
    intersection, _ = intersect_visible_faces(
        scene, cull_normals, mi.Ray3f(mi.Point3f(*view.origin) + near * direction, direction)
    )
    hit = kernels.convert_intersection(intersection)
    hit = hit._replace(depth=dr.select(intersection.is_valid(), hit.depth + near, 0))
    sample = view_shading.shade_sample(
        shading.SceneBuffers(*buffers),
        tags,
        DaylightBuffers(*daylight),
        view,
        hit,
        ray,
        wall_texels,
        wall_texels is not None,
    )
    return [dr.reinterpret_array(mi.Float, values) for values in (*sample.luminance, *sample[1:])]


class ViewRayCaster:
    """Renders views of one scene with one ray per pixel, on the rendering device."""

    def __init__(self) -> None:
        self._kernel = kernels.freeze_kernel(_trace_and_shade)

    def cast_view(
        self,
        tables: SceneTables,
        lighting: LightingTables,
        wall_texels: np.ndarray,
        view: np.ndarray,
        size: tuple[int, int],
        mask: np.ndarray,
    ) -> ViewImage:
        """Returns the same image as `rasterize_view`."""
        width, height = size
        pixels = np.flatnonzero(mask) if len(mask) else np.arange(width * height)
        # Two padding elements avoid the separate kernels that Dr.Jit compiles for arrays of length 0 or 1.
        rows, columns = np.divmod(np.append(pixels, (0, 0)), width)
        wall_texels_on_device = upload_indices(wall_texels) if len(wall_texels) else None
        inputs = (
            tables.geometry.cull_normals,
            tables.get_device_buffers(lighting),
            tables.device_tags,
            lighting.device_daylight,
            wall_texels_on_device,
        )
        coordinates = upload_floats(columns - (width - 1) / 2), upload_floats(rows - (height - 1) / 2)
        outputs = self._kernel(tables.geometry.scene, inputs, upload_floats(view), *coordinates)
        layers = np.zeros((len(outputs), pad_to_tiles(height) + 1, pad_to_tiles(width)), np.float32)
        offsets = (rows * layers.shape[2] + columns)[:-2]
        for layer, output in zip(layers, outputs, strict=True):
            layer.put(offsets, output.numpy()[:-2])
        return layers[:3, :-1].copy(), layers[3:]
