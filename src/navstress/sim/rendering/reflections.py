"""Planar reflections: the view that a reflector shows, and its addition to the frame.

A mirrored view covers only the pixels of its reflector. A floor's is subsampled, and blurred by the coat's roughness a:
a point at the distance d2 behind a plane that is d1 away spreads by sqrt(2) a d2 / (d1 + d2) radians in the plane of
incidence, and by the cosine of the angle of incidence times that across it.
"""

import math

import numpy as np
from numba.extending import register_jitable

from navstress.sim.rendering import view_shading
from navstress.sim.rendering.view_shading import (
    CLIP_PLANE,
    COATS,
    COLUMN_STEP,
    DEPTH,
    DIRECTION,
    FLOOR,
    FLOOR_ROUGHNESS,
    FOCAL_LENGTH,
    MIRROR_REFLECTANCE,
    OPTICAL_DEPTH,
    ORIGIN,
    ROW_STEP,
    SPECULAR,
    SUN_DISC_RADIUS,
    SUN_LUX,
    TAG,
)
from navstress.utils.kernel_cache import compile_cached

_CLIP_MARGIN = 0.003
"""In meters. It excludes the reflector itself from its view."""
_FLOOR_SPREAD = math.sqrt(2) * FLOOR_ROUGHNESS
_MIN_BLUR_RADIUS = 1.05
"""In texels. It extends a floor's view by one texel, for the pixels at the floor's outline."""
_Bounds = tuple[int, int, int, int, int]
"""A reflector's tag, and the left, top, right and bottom of its pixels."""
_Image = tuple[np.ndarray, np.ndarray]
"""A `ViewImage`."""
_compile_kernel = compile_cached([view_shading], nogil=True, error_model="numpy", fastmath={"contract", "arcp"})


@_compile_kernel
def find_reflector_bounds(layers: np.ndarray, width: int, height: int, plane_count: int) -> np.ndarray:
    """Returns a row of (tag, left, top, right, bottom) for each plane that the `layers` of a frame show."""
    bounds, tags = np.zeros((plane_count, 5), np.int64), layers[TAG]
    for row in range(height):
        union = np.int32(0)
        for column in range(width):
            union |= np.int32(tags[row, column])
        column = 0 if union else width
        while column < width:
            start, tag = column, int(tags[row, column])
            while column < width and tags[row, column] == tags[row, start]:
                column += 1
            if tag:
                plane = tag >> 2
                if not bounds[plane, 0]:
                    bounds[plane, 0], bounds[plane, 1], bounds[plane, 2] = tag, start, row
                bounds[plane, 1], bounds[plane, 3] = min(bounds[plane, 1], start), max(bounds[plane, 3], column)
                bounds[plane, 4] = row + 1
    count = 0
    for plane in range(plane_count):
        for field in range(5):
            bounds[count, field] = bounds[plane, field]
        count += bounds[plane, 0] > 0
    return bounds[:count]


@register_jitable
def _get_texel_size(view: np.ndarray, tag: int) -> int:
    """Returns the pixels per texel of a mirrored view. A floor's is half of its largest blur."""
    return max(2, round(_FLOOR_SPREAD * view[FOCAL_LENGTH] / 2)) if tag & 3 == FLOOR else 1


@register_jitable
def _project(plane: np.ndarray, view: np.ndarray, field: int) -> float:
    return plane[0] * view[field] + plane[1] * view[field + 1] + plane[2] * view[field + 2]


@_compile_kernel
def build_mirrored_view(
    view: np.ndarray, planes: np.ndarray, layers: np.ndarray, bounds: _Bounds, width: int, height: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the row and the mask of a reflector's view. All surfaces in it are matte.

    Args:
        view: The frame's view.
        planes: The scene's `Reflectors.planes`.
        layers: The frame's layers.
        bounds: The reflector's row of `find_reflector_bounds`.
        width: The frame's width in pixels.
        height: Its height.
    """
    tag, left, top, right, bottom = bounds
    step, plane, tags = _get_texel_size(view, tag), planes[tag >> 2], layers[TAG]
    mask = np.empty(((bottom - top + step - 2) // step + 1, (right - left + step - 2) // step + 1), np.bool_)
    for row in range(mask.shape[0]):
        for column in range(mask.shape[1]):
            mask[row, column] = tags[min(top + step * row, bottom - 1), min(left + step * column, right - 1)] == tag

    mirrored = view.copy()
    x = left + step * (mask.shape[1] - 1) / 2 - (width - 1) / 2
    y = top + step * (mask.shape[0] - 1) / 2 - (height - 1) / 2
    for axis in range(3):
        mirrored[DIRECTION + axis] += x * view[COLUMN_STEP + axis] + y * view[ROW_STEP + axis]
        mirrored[COLUMN_STEP + axis] *= step
        mirrored[ROW_STEP + axis] *= step
        mirrored[COATS + axis] = 0
    for field in (DIRECTION, COLUMN_STEP, ROW_STEP, ORIGIN):
        distance = _project(plane, mirrored, field) + (plane[3] if field == ORIGIN else 0)
        for axis in range(3):
            mirrored[field + axis] -= 2 * distance * plane[axis]
    side = 1 if _project(plane, view, ORIGIN) + plane[3] > 0 else -1
    for index in range(4):
        mirrored[CLIP_PLANE + index] = side * plane[index] - (_CLIP_MARGIN if index == 3 else 0)
    mirrored[FOCAL_LENGTH] /= step
    if tag & 3 == FLOOR:
        mirrored[SUN_DISC_RADIUS] = 0  # The floor's shading has the sun's highlight.
    return mirrored, mask


@_compile_kernel
def add_sharp_reflection(frame: _Image, reflected: _Image, bounds: _Bounds) -> None:
    """Adds `reflected`, the view of the screen or mirror with `bounds`, to `frame`."""
    (luminance, layers), (source, source_layers) = frame, reflected
    tag, left, top, right, bottom = bounds
    is_mirror = tag & 3 == view_shading.MIRROR
    for row in range(top, bottom):
        for column in range(left, right):
            if layers[TAG, row, column] == tag:
                weight = np.float32(MIRROR_REFLECTANCE) if is_mirror else layers[SPECULAR, row, column]
                for channel in range(3):
                    luminance[channel, row, column] += weight * source[channel, row - top, column - left]
                if is_mirror:
                    for layer in (OPTICAL_DEPTH, SUN_LUX):
                        layers[layer, row, column] = source_layers[layer, row - top, column - left]


@register_jitable(error_model="numpy", fastmath={"contract", "arcp"})
def _scatter_along_axis(texels: np.ndarray, radii: np.ndarray, stride: int) -> np.ndarray:
    """Spreads each of the N x 4 `texels` over its neighbors at multiples of `stride`, with weights that sum to 1.

    The kernel is (1 - x² / r²)², whose standard deviation is r / sqrt(7).
    """
    result, weights = np.zeros(texels.shape, np.float32), np.empty(int(radii.max()) + 1, np.float32)
    for index in range(len(texels)):
        red, green, blue, coverage = texels[index, 0], texels[index, 1], texels[index, 2], texels[index, 3]
        if coverage > 0:
            reach, total, inverse_radius = int(radii[index]), np.float32(-1), np.float32(1) / radii[index]
            for offset in range(reach + 1):
                weights[offset] = (np.float32(1) - (np.float32(offset) * inverse_radius) ** 2) ** 2
                total += np.float32(2) * weights[offset]
            for offset in range(-reach, reach + 1):
                target, weight = np.uint64(index + stride * offset), weights[abs(offset)] / total
                result[target, 0] += weight * red
                result[target, 1] += weight * green
                result[target, 2] += weight * blue
                result[target, 3] += weight * coverage
    return result


@register_jitable(error_model="numpy", fastmath={"contract", "arcp"})
def _blur_floor_view(luminance: np.ndarray, depth: np.ndarray, mask: np.ndarray, view: np.ndarray) -> np.ndarray:
    """Returns the 3 x H x W blurred `luminance` of the mirrored `view`, averaged over the texels of `mask` only."""
    height, width = mask.shape
    max_radius = math.sqrt(7) * _FLOOR_SPREAD * view[FOCAL_LENGTH]
    margin = int(max(max_radius, _MIN_BLUR_RADIUS))
    stride = width + 2 * margin
    texels = np.zeros(((height + 2 * margin) * stride, 4), np.float32)
    radii = np.full((2, len(texels)), _MIN_BLUR_RADIUS, np.float32)
    plane = view[CLIP_PLANE : CLIP_PLANE + 4]
    camera_height = -_project(plane, view, ORIGIN) - plane[3]
    column_slope, row_slope = _project(plane, view, COLUMN_STEP), _project(plane, view, ROW_STEP)
    for row in range(height):
        row_rise = _project(plane, view, DIRECTION) + row_slope * (row - (height - 1) / 2)
        for column in range(width):
            if mask[row, column]:
                index, rise = (
                    (row + margin) * stride + column + margin,
                    row_rise + column_slope * (column - (width - 1) / 2),
                )
                for channel in range(3):
                    texels[index, channel] = luminance[channel, row, column]
                texels[index, 3] = 1
                # The ray meets the plane at the depth camera_height / rise, and a miss is infinitely far.
                fraction = 1 - camera_height / (rise * depth[row, column]) if depth[row, column] * rise > 0 else 1
                radius = max_radius * min(fraction, 1)
                radii[0, index] = max(radius * min(max(rise, 0), 1), _MIN_BLUR_RADIUS)
                radii[1, index] = max(radius, _MIN_BLUR_RADIUS)
    texels = _scatter_along_axis(_scatter_along_axis(texels, radii[0], 1), radii[1], stride)
    blurred = np.empty((3, height + 1, width + 1), np.float32)
    for row in range(height + 1):
        for column in range(width + 1):
            index = (row + margin) * stride + column + margin
            normalization = np.float32(1) / max(texels[index, 3], np.float32(1e-12))
            for channel in range(3):
                blurred[channel, row, column] = texels[index, channel] * normalization
    return blurred


@_compile_kernel
def add_floor_reflection(
    frame: _Image,
    reflected: _Image,
    bounds: _Bounds,
    view: np.ndarray,
    mirrored: np.ndarray,
    mask: np.ndarray,
) -> None:
    """Blurs the view of a floor, and adds it to a frame with bilinear interpolation.

    Args:
        frame: The frame's image.
        reflected: That of the mirrored view.
        bounds: The floor's row of `find_reflector_bounds`.
        view: The frame's view.
        mirrored: The row that `build_mirrored_view` returned.
        mask: The mask that it returned.
    """
    luminance, specular, tags = frame[0], frame[1][SPECULAR], frame[1][TAG]
    tag, left, top, right, bottom = bounds
    step = _get_texel_size(view, tag)
    blurred = _blur_floor_view(reflected[0], reflected[1][DEPTH], mask, mirrored)
    widened = np.empty((blurred.shape[1], step * mask.shape[1]), np.float32)
    for channel in range(3):
        for row in range(len(widened)):
            for phase in range(step):
                fraction = np.float32(phase / step)
                for column in range(mask.shape[1]):
                    first, second = blurred[channel, row, column], blurred[channel, row, column + 1]
                    widened[row, np.uint64(step * column + phase)] = first + fraction * (second - first)
        for row in range(top, bottom):
            upper, lower = widened[(row - top) // step], widened[(row - top) // step + 1]
            fraction = np.float32((row - top) % step / step)
            target, row_tags, weights = (
                luminance[channel, row, left:right],
                tags[row, left:right],
                specular[row, left:right],
            )
            for column in range(right - left):
                value = weights[column] * (upper[column] + fraction * (lower[column] - upper[column]))
                target[column] += value if row_tags[column] == np.float32(tag) else np.float32(0)
