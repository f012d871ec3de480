"""Dr.Jit rendering kernels, which cast one ray per pixel and shade it with `shading`."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import drjit as dr
import mitsuba as mi
import numpy as np

from navstress.core.robot import Resolution
from navstress.sim.rendering import shading
from navstress.sim.rendering.compiled_kernels import pad_to_tiles
from navstress.sim.rendering.ray_casting import gather_row, intersect_visible_faces, upload_indices
from navstress.sim.rendering.scene_rasterizer import TILE_SIZE

KernelInputs = tuple["mi.Scene", "mi.Float | None", tuple, "mi.Float", "mi.UInt32 | None", tuple[int, int, float]]
"""The scene, its cull normals, the fields of its `SceneBuffers`, the result of `pack_camera_rows`, the wall texels,
and the intrinsics: width, height and focal length in pixels."""
ExposureBuffers = tuple["mi.Float", "mi.UInt32"]
"""A row of (light level, noise scale, shutter, gain) per frame, and a noise seed per frame."""
_Pixels = tuple["mi.UInt32", "mi.UInt32", "mi.UInt32"]
"""The frame index, column and row of each ray."""
_WALL_TEXEL_COUNT = (4 * shading.WALL_TEXTURE_SIZE**2 - 1) // 3


@lru_cache(maxsize=4)
def get_ray_indices(frame_count: int, size: Resolution) -> mi.UInt32:
    """Returns consecutive ray indices for `frame_count` frames of `size`, each padded to whole tiles.

    A kernel that takes these as an input is recorded only once for any number of frames.
    """
    rays_per_frame = math.prod(map(pad_to_tiles, size))
    return upload_indices(np.arange(frame_count * rays_per_frame, dtype=np.uint32))


def _get_pixel_coordinates(index: mi.UInt32, width: int, height: int) -> _Pixels:
    """Maps ray indices to pixels in square tiles, which keeps BVH traversal coherent."""
    tile_columns, tile_rows_per_frame = math.ceil(width / TILE_SIZE), math.ceil(height / TILE_SIZE)
    tile = index // TILE_SIZE**2
    return (
        tile // (tile_columns * tile_rows_per_frame),
        tile % tile_columns * TILE_SIZE + index % TILE_SIZE,
        tile // tile_columns % tile_rows_per_frame * TILE_SIZE + index // TILE_SIZE % TILE_SIZE,
    )


def convert_intersection(hit: mi.PreliminaryIntersection3f) -> shading.Hit:
    """Returns Mitsuba's `hit` in the form that `shading` reads."""
    fields = (hit.prim_index, hit.t, *hit.prim_uv)
    return shading.Hit(*(dr.select(hit.is_valid(), field, 0) for field in fields))


def _trace_pixels(inputs: KernelInputs, pixels: _Pixels) -> tuple[shading.Surface, mi.Float]:
    """Returns the surface and the depth at each pixel."""
    scene, cull_normals, tables, camera_rows, wall_texels, (width, height, focal_length) = inputs
    frame, column, row = pixels
    camera = tuple(gather_row(camera_rows, frame, 16))
    x, y = mi.Float(column) - (width - 1) / 2, mi.Float(row) - (height - 1) / 2
    direction = shading.compute_ray_direction(camera, x, y, focal_length)
    ray = mi.Ray3f(mi.Point3f(*camera[8:11]), mi.Vector3f(*direction))
    hit = convert_intersection(intersect_visible_faces(scene, cull_normals, ray)[0])
    wall_texture = wall_texels, frame * _WALL_TEXEL_COUNT, wall_texels is not None
    surface = shading.shade_surface(shading.SceneBuffers(*tables), hit, camera, direction, focal_length, *wall_texture)
    return surface, hit.depth


def _compute_level_and_noise(
    exposures: ExposureBuffers, width: int, pixels: _Pixels
) -> tuple[mi.Float, shading.Triple]:
    settings, seeds = exposures
    frame, column, row = pixels
    level, noise_scale, *_ = gather_row(settings, frame, 4)
    return level, shading.sample_noise(dr.gather(mi.UInt32, seeds, frame), row * width + column, noise_scale)


def apply_sensor_model(
    luminances: list[mi.Float],
    exposures: ExposureBuffers,
    size: tuple[int, int],
    rays: mi.UInt32,
    camera: tuple[float, float, float],
) -> mi.UInt32:
    """Applies the light level, exposure, noise and sensor response, without casting rays.

    Args:
        luminances: Six channels in cd/m²: ambient RGB, then lamp RGB.
        exposures: The settings of each frame.
        size: The frame's width and height.
        rays: The result of `get_ray_indices`.
        camera: The first three fields of the sensor model.

    Returns:
        8-bit sRGB pixels, packed as 0xBBGGRR.
    """
    pixels = _get_pixel_coordinates(rays, *size)
    level, noise = _compute_level_and_noise(exposures, size[0], pixels)
    _, _, shutter, gain = gather_row(exposures[0], pixels[0], 4)
    return shading.capture_pixel(tuple(luminances), level, noise, shading.Sensor(*camera, shutter, gain))


def render(
    inputs: KernelInputs,
    exposures: ExposureBuffers,
    rays: mi.UInt32,
    camera: tuple[float, float, float],
    keep_luminances: bool,
) -> tuple[mi.UInt32, mi.Float, mi.Int32, list[mi.Float]]:
    """Shades each pixel and applies the sensor model, in one kernel.

    Returns:
        The packed colors, depths and instance indices, and the six luminance channels if `keep_luminances`.
    """
    surface, depth = _trace_pixels(inputs, _get_pixel_coordinates(rays, *inputs[-1][:2]))
    luminances, instance = list(shading.compute_luminances(surface)), mi.Int32(surface.instance)
    rgb = apply_sensor_model(luminances, exposures, inputs[-1][:2], rays, camera)
    return rgb, depth, instance, luminances if keep_luminances else []


def shade_pixels(inputs: KernelInputs, exposures: ExposureBuffers, pixel_indices: mi.UInt32) -> tuple[mi.Vector3f, ...]:
    """Returns the albedo, light, noise and normal at `pixel_indices`, which are row-major indices into one frame."""
    width, height, _ = inputs[-1]
    pixels = (pixel_indices // (width * height), pixel_indices % width, pixel_indices // width)
    surface, depth = _trace_pixels(inputs, pixels)
    level, noise = _compute_level_and_noise(exposures, width, pixels)
    light = dr.select(depth > 0, mi.Vector3f(*surface.ambient) + level * mi.Vector3f(*surface.lamps), 0)
    return mi.Vector3f(*surface.albedo), light, mi.Vector3f(*noise), mi.Vector3f(*surface.normal)


def _get_ray_of_pixel(pixel: mi.UInt32, size: Resolution) -> mi.UInt32:
    """Maps row-major indices into N x H x W frames to ray indices. It inverts `_get_pixel_coordinates`."""
    frame, row, column = pixel // math.prod(size), pixel // size.width % size.height, pixel % size.width
    row += frame * pad_to_tiles(size.height)
    first_row, first_column = row // TILE_SIZE * TILE_SIZE, column // TILE_SIZE * TILE_SIZE
    tile_start = first_row * pad_to_tiles(size.width) + first_column * TILE_SIZE
    return tile_start + (row - first_row) * TILE_SIZE + column - first_column


def download_frames(size: Resolution, colors: mi.UInt32, *layers: dr.ArrayBase) -> list[np.ndarray]:
    """Converts per-ray values to frames. The device reorders them, since a GPU renders faster than its host could.

    Args:
        size: The resolution of the frames.
        colors: The result of `apply_sensor_model`.
        *layers: Other values of the same rays.

    Returns:
        The N x H x W x 3 uint8 colors, and then each layer as N x H x W.
    """
    shape = len(colors) // math.prod(map(pad_to_tiles, size)), size.height, size.width
    rays = _get_ray_of_pixel(dr.arange(mi.UInt32, math.prod(shape)), size)
    packed = dr.gather(mi.UInt32, colors, rays)
    rgb = dr.ravel(mi.Array3u8(*(mi.UInt8(packed >> shift) for shift in (0, 8, 16))))
    frames = [dr.gather(type(layer), layer, rays) for layer in layers]
    dr.eval(rgb, frames)
    return [rgb.numpy().reshape(*shape, 3), *(layer.numpy().reshape(shape) for layer in frames)]


@contextlib.contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Disables garbage collection: Dr.Jit aborts the process if a scene is freed while it records a kernel."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def freeze_kernel(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `kernel` wrapped to be traced once and then replayed, since tracing takes longer than a small frame."""
    return _disable_garbage_collection()(dr.freeze(kernel, warn_after=1000, auto_opaque=False))
