"""The CPU's kernels, which rasterize and shade one frame at a time. They release the GIL."""

import numba
import numpy as np

from navstress.imaging import sensor_model
from navstress.sim.rendering import lane_ops, ray_casting, scene_rasterizer, shading, simd_intrinsics, triangle_tree
from navstress.sim.rendering.lane_ops import shared_function
from navstress.sim.rendering.scene_rasterizer import BLOCK_HEIGHT, LANE_COLUMNS, LANE_ROWS, TILE_SIZE, get_block_offset
from navstress.sim.rendering.simd_intrinsics import LANE_COUNT, load
from navstress.sim.rendering.triangle_tree import TriangleTree
from navstress.utils import simd
from navstress.utils.kernel_cache import compile_cached

INLINED_MODULES = (
    lane_ops,
    ray_casting,
    scene_rasterizer,
    sensor_model,
    shading,
    simd,
    simd_intrinsics,
    triangle_tree,
)
LAYER_PADDING = 272
"""Offsets the layers of hits from each other, so that a pixel's values do not share a set of the CPU's cache."""
_compile_kernel = compile_cached(INLINED_MODULES, nogil=True, error_model="numpy")


@shared_function
def pad_to_tiles(side: int) -> int:
    """Rounds `side`, in pixels, up to whole tiles."""
    return (side + TILE_SIZE - 1) // TILE_SIZE * TILE_SIZE


@_compile_kernel
def shade_frame(
    tree: tuple[np.ndarray, ...],
    tables: tuple,
    camera_row: np.ndarray,
    wall_texels: np.ndarray,
    width: int,
    height: int,
    focal_length: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the fields of a `GBuffer`, with the depth and instance layers padded to whole tiles.

    Args:
        tree: The fields of a `TriangleTree`. Numba dispatches faster on plain tuples.
        tables: The fields of `SceneBuffers`.
        camera_row: A row of `pack_camera_rows`.
        wall_texels: The result of `build_wall_texels`, or an empty array.
        width: In pixels.
        height: In pixels.
        focal_length: In pixels.
    """
    ray_count, stride = pad_to_tiles(width) * pad_to_tiles(height), pad_to_tiles(width)
    hits = np.empty((4, ray_count + LAYER_PADDING), np.float32)
    view = np.empty((4, 3), np.float32)
    for axis in range(3):
        view[0, axis], view[3, axis] = camera_row[8 + axis], camera_row[axis]
        view[2, axis] = -focal_length * camera_row[3 + axis]
    view[1, 0], view[1, 1], view[1, 2] = focal_length * camera_row[6], 0, focal_length * camera_row[7]
    scene_rasterizer.rasterize_frame(TriangleTree(*tree), view, width, height, hits[0], hits[1], hits[2], hits[3], None)

    luminances = np.empty((6, ray_count), np.float32)
    depth, instance = (
        np.empty((ray_count // stride, stride), np.float32),
        np.empty((ray_count // stride, stride), np.int32),
    )
    intrinsics = width, height, focal_length
    _shade_hits(hits, shading.SceneBuffers(*tables), camera_row, wall_texels, intrinsics, luminances, depth, instance)
    return luminances, depth, instance


@shared_function
def load_hit(
    faces: np.ndarray, depths: np.ndarray, second_weights: np.ndarray, third_weights: np.ndarray, offset: int
) -> shading.Hit:
    """Returns the hits of the block of pixels at `offset` in the rasterizer's four layers."""
    return shading.Hit(
        simd.get_bits(load(faces, offset)),
        load(depths, offset),
        load(second_weights, offset),
        load(third_weights, offset),
    )


@shared_function
def _shade_hits(
    hits: np.ndarray,
    buffers: shading.SceneBuffers,
    camera_row: np.ndarray,
    wall_texels: np.ndarray,
    intrinsics: tuple[int, int, float],
    luminances: np.ndarray,
    depth: np.ndarray,
    instance: np.ndarray,
) -> None:
    width, height, focal_length = intrinsics
    ray_count, stride = depth.size, depth.shape[1]
    faces, depths, second_weights, third_weights = hits[0], hits[1], hits[2], hits[3]
    camera = lane_ops.read_row(camera_row, 0) + lane_ops.read_row(camera_row, 1)
    lane_x, lane_y = load(LANE_COLUMNS, 0) - (width - 1) / 2, load(LANE_ROWS, 0) - (height - 1) / 2
    for offset in range(0, ray_count, LANE_COUNT):
        row, column = get_block_position(offset, stride)
        hit = load_hit(faces, depths, second_weights, third_weights, offset)
        direction = shading.compute_ray_direction(camera, lane_x + column, lane_y + row, focal_length)
        surface = shading.shade_surface(
            buffers, hit, camera, direction, focal_length, wall_texels, 0, len(wall_texels) > 0
        )
        for channel, values in enumerate(shading.compute_luminances(surface)):
            simd.store(luminances, channel * ray_count + offset, values)
        simd_intrinsics.store_halves(depth, row * stride + column, stride, hit.depth)
        simd_intrinsics.store_halves(instance, row * stride + column, stride, surface.instance)


@shared_function
def get_block_position(offset: int, stride: int) -> tuple[np.int64, np.int64]:
    """Returns the first row and column of the block at `offset` in tile order, for frames `stride` pixels wide."""
    tile, tile_count = np.uint32(offset // TILE_SIZE**2), np.uint32(stride // TILE_SIZE)
    first_row = np.int64(tile // tile_count) * TILE_SIZE + offset // LANE_COUNT % 2 * BLOCK_HEIGHT
    return first_row, np.int64(tile % tile_count) * TILE_SIZE


@_compile_kernel
def capture_frame(
    luminances: np.ndarray, exposure: tuple[float, ...], seed: int, camera: tuple[float, ...], width: int, height: int
) -> np.ndarray:
    """Returns the H x W x 3 uint8 frame of a G-buffer's `luminances`, for a row of `get_exposure_row`."""
    level, noise_scale, shutter, gain = exposure
    sensor = shading.Sensor(camera[0], camera[1], camera[2], shutter, gain)
    ray_count, stride = luminances.shape[1], pad_to_tiles(width)
    rgb, pixels = np.empty((height, width, 3), np.uint8), np.empty((BLOCK_HEIGHT, stride), np.uint32)
    lane_indices = simd.to_integer(load(LANE_ROWS, 0) * width + load(LANE_COLUMNS, 0))
    for row in range(0, height, BLOCK_HEIGHT):
        for column in range(0, width, TILE_SIZE):
            offset = get_block_offset(column // TILE_SIZE, row // BLOCK_HEIGHT, width)
            channels = (
                load(luminances, offset),
                load(luminances, ray_count + offset),
                load(luminances, 2 * ray_count + offset),
                load(luminances, 3 * ray_count + offset),
                load(luminances, 4 * ray_count + offset),
                load(luminances, 5 * ray_count + offset),
            )
            noise = shading.sample_noise(seed, lane_indices + (row * width + column), noise_scale)
            simd_intrinsics.store_halves(pixels, column, stride, shading.capture_pixel(channels, level, noise, sensor))
        for block_row in range(min(BLOCK_HEIGHT, height - row)):
            unpack_rgb(pixels[block_row, :width], rgb[row + block_row].reshape(-1))
    return rgb


@numba.njit(cache=True)
def unpack_rgb(pixels: np.ndarray, channels: np.ndarray) -> None:
    """Unpacks 0xBBGGRR `pixels` into the bytes `channels`, ten times as fast as NumPy's strided copy."""
    for index in range(len(pixels)):
        for channel in range(3):
            channels[3 * index + channel] = pixels[index] >> 8 * channel
