"""A stereo depth sensor with the geometry of a RealSense D435.

RealSense users report holes in sun and on glossy floors, but the thresholds for them are assumptions. The noise is
independent between pixels.
"""

import math
from typing import NamedTuple

import numba
import numpy as np

from navstress.core.records import LUMINANCE_WEIGHTS
from navstress.imaging.auto_exposure import MIDDLE_GRAY
from navstress.imaging.noise import sample_normal

BASELINE = 0.05
"""The distance between the two imagers, in meters."""
FOCAL_LENGTH = 848 / 2 / math.tan(math.radians(90 / 2))
"""The imagers' focal length in their own pixels, which does not depend on the resolution of the agent's frames."""
DISPARITY_NOISE = 0.08
"""The RMS error of a match, in the imagers' pixels. Intel recommends assuming this value."""
MAX_DISPARITY = 126
"""The matcher's search range, which sets the minimum depth."""
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D
_LUMINANCE_WEIGHTS = tuple(map(np.float32, LUMINANCE_WEIGHTS))
_NOISE = np.float32(DISPARITY_NOISE) * sample_normal(np.random.default_rng(0), (2**18,))
"""Disparity errors. Slices at random offsets are much faster than new samples for each frame."""


class SurfaceLayers(NamedTuple):
    """What a stereo sensor needs to know of each pixel's surface. All layers are H x W float32.

    Attributes:
        optical_depth: The depth of what is seen: that of the reflected scene in a mirror, and 0 through a window.
        sun_lux: The direct sun's illuminance.
        specular: The specular reflectance at the viewing angle. It is 0 on a mirror.
    """

    optical_depth: np.ndarray
    sun_lux: np.ndarray
    specular: np.ndarray


def measure_stereo_depth(
    luminance: np.ndarray,
    depth: np.ndarray,
    layers: SurfaceLayers | None,
    white_luminance: float,
    focal_length: float,
    seed: int,
) -> np.ndarray:
    """Returns the H x W float32 depth that the sensor reports, in meters, with 0 where it finds no match.

    A depth z has the disparity d = FOCAL_LENGTH * BASELINE / z, so its error is z * DISPARITY_NOISE / d, which grows
    with z². There is no match where a pixel is too near, is hidden from the second imager, is saturated by sun or by a
    reflection, or reflects more light specularly than a middle-gray surface does diffusely.

    Args:
        luminance: 3 x H x W float32 linear RGB, in cd/m².
        depth: H x W float32, the exact depth in meters.
        layers: The surfaces, or None if they are matte and out of the sun.
        white_luminance: The luminance that saturates a pixel at the current exposure.
        focal_length: That of the frame, in pixels.
        seed: Seeds the noise.
    """
    measured = _copy_matched_depth(luminance, *layers, white_luminance) if layers else depth.copy()
    _triangulate(measured, _NOISE, seed & 0xFFFFFFFF, focal_length)
    return measured


@numba.njit(cache=True, nogil=True)
def _copy_matched_depth(
    luminance: np.ndarray,
    optical_depth: np.ndarray,
    sun_lux: np.ndarray,
    specular: np.ndarray,
    white_luminance: float,
) -> np.ndarray:
    red, green, blue = _LUMINANCE_WEIGHTS
    result = np.empty_like(optical_depth)
    for row in range(result.shape[0]):
        reds, greens, blues = luminance[0, row], luminance[1, row], luminance[2, row]
        for column in range(result.shape[1]):
            brightness = red * reds[column] + green * greens[column] + blue * blues[column]
            reflectance, depth = specular[row, column], optical_depth[row, column]
            is_saturated = (brightness > np.float32(white_luminance)) & ((sun_lux[row, column] > 0) | (reflectance > 0))
            result[row, column] = np.float32(0) if is_saturated | (reflectance > MIDDLE_GRAY) else depth
    return result


@numba.njit(inline="always")
def _hash_row(seed: int, row: int) -> int:
    """Returns 31 pseudorandom bits, by a multiply-xorshift hash. Seeding a generator takes as long as a small frame."""
    key = (seed << 16 | row) * _HASH_MULTIPLIER
    return ((key ^ key >> 32) * _HASH_MULTIPLIER) >> 32 & 0x7FFFFFFF


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _triangulate(depth: np.ndarray, noise: np.ndarray, seed: int, focal_length: float) -> None:
    """Replaces `depth` with its measurement. Each row's disparity errors are a slice of `noise`, which `seed` selects.

    The frame is the left imager's. The right one sees column c at c - disparity, unless a nearer point covers it.
    """
    width = depth.shape[1]
    scale, zero = np.float32(FOCAL_LENGTH * BASELINE), np.float32(0)
    second_columns = np.empty(width, np.float32)
    for row in range(len(depth)):
        depths, errors = depth[row], noise[_hash_row(seed, row) % (len(noise) - width) :]
        for column in range(width):
            parallax = np.float32(BASELINE) / depths[column] if depths[column] > 0 else zero
            second_columns[column] = np.float32(np.int32(column)) - np.float32(focal_length) * parallax
            disparity = np.float32(FOCAL_LENGTH) * parallax + errors[column]
            is_in_range = (parallax > 0) & (disparity > 0) & (disparity <= np.float32(MAX_DISPARITY))
            depths[column] = scale / disparity if is_in_range else zero
        leftmost_column = np.float32(math.inf)
        for column in range(width - 1, -1, -1):
            if second_columns[column] < leftmost_column:
                leftmost_column = second_columns[column]
            else:
                depths[column] = 0
