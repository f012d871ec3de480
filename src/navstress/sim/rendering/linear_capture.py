"""The compiled sensor for a linear frame, with a separate gain for each channel."""

from collections.abc import Callable
from typing import Any

import numpy as np

from navstress.imaging.sensor_model import SensorModel
from navstress.sim.rendering import compiled_kernels, lane_ops, shading
from navstress.sim.rendering.simd_intrinsics import LANE_COUNT, load
from navstress.utils import simd
from navstress.utils.kernel_cache import compile_cached

_INLINED_MODULES = (*compiled_kernels.INLINED_MODULES, compiled_kernels)
_LANE_INDICES = np.arange(LANE_COUNT, dtype=np.float32)
_apply_sensor: Callable[..., Any] = SensorModel.capture


def capture_linear(luminance: np.ndarray, sensor: SensorModel, seed: int | None) -> np.ndarray:
    """Returns a frame as H x W x 3 uint8 sRGB.

    Args:
        luminance: 3 x H x W float32 linear RGB, in cd/m².
        sensor: The exposed sensor. Its `gain` may have one value for each channel.
        seed: Seeds the noise. None gives a noise-free frame.
    """
    constants = (
        float(sensor.white_luminance),
        float(sensor.full_well),
        float(sensor.read_noise),
        float(sensor.shutter),
    )
    gains = np.full(3, sensor.gain, float)
    channels = luminance.reshape(3, -1)
    pixel_count = channels.shape[1]
    if pixel_count % LANE_COUNT:
        channels = np.pad(channels, [(0, 0), (0, -pixel_count % LANE_COUNT)])
    rgb = _capture_pixels(channels, constants, gains, (seed or 0) & 0xFFFFFFFF, float(seed is not None))
    return rgb[: 3 * pixel_count].reshape(*luminance.shape[1:], 3)


@compile_cached(_INLINED_MODULES, nogil=True, error_model="numpy")
def _capture_pixels(
    channels: np.ndarray, constants: tuple[float, float, float, float], gains: np.ndarray, seed: int, noise_scale: float
) -> np.ndarray:
    pixel_count = channels.shape[1]
    pixels, rgb = np.empty(pixel_count, np.uint32), np.empty(3 * pixel_count, np.uint8)
    red, green, blue = (
        shading.Sensor(*constants, gains[0]),
        shading.Sensor(*constants, gains[1]),
        shading.Sensor(*constants, gains[2]),
    )
    lane_indices = simd.to_integer(load(_LANE_INDICES, 0))
    for offset in range(0, pixel_count, LANE_COUNT):
        noise = shading.sample_noise(seed, lane_indices + offset, noise_scale)
        red_values = _apply_sensor(red, load(channels, offset), noise[0], lane_ops)
        green_values = _apply_sensor(green, load(channels, pixel_count + offset), noise[1], lane_ops)
        blue_values = _apply_sensor(blue, load(channels, 2 * pixel_count + offset), noise[2], lane_ops)
        packed = simd.to_integer(red_values + 0.5) | simd.to_integer(green_values + 0.5) << 8
        simd.store(pixels, offset, packed | simd.to_integer(blue_values + 0.5) << 16)
    compiled_kernels.unpack_rgb(pixels, rgb)
    return rgb
