"""The sensor model: exposure, shot and read noise, clipping and sRGB encoding.

It uses only arithmetic operators and the functions in `ArrayOps`, so the same code runs on Dr.Jit,
NumPy and torch arrays, and is differentiable if the array library is.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from navstress.core.records import WHITE_LUMINANCE

Array = Any


class ArrayOps(NamedTuple):
    """The elementwise functions of an array library. `apply_gamma(x)` is x^(1 / 2.4), for x from 0.0031308 to 1."""

    where: Callable[[Array, Array, Array], Array]
    sqrt: Callable[[Array], Array]
    apply_gamma: Callable[[Array], Array] = lambda values: values ** (1 / 2.4)


NUMPY_OPS = ArrayOps(np.where, np.sqrt)


@dataclass(frozen=True)
class SensorModel:
    """A small image sensor, whose default exposure suits an indoor scene at nominal lighting.

    Attributes:
        white_luminance: The luminance that saturates a pixel, in cd/m².
        full_well: The number of electrons in a saturated pixel.
        read_noise: The RMS read noise, in electrons.
        shutter: The exposure time, as a multiple of the default.
        gain: The amplification of both signal and noise, as a multiple of the default.
    """

    white_luminance: float = WHITE_LUMINANCE
    full_well: float = 6000.0
    read_noise: float = 4.0
    shutter: Array = 1.0
    gain: Array = 1.0

    def apply_exposure(self, exposure: float) -> SensorModel:
        """Returns this sensor at a different exposure.

        Args:
            exposure: A multiple of the default exposure. It sets `shutter` below 1 and `gain` above 1.
        """
        if exposure == 1:
            return self
        return replace(self, shutter=min(exposure, 1.0), gain=max(exposure, 1.0))

    def capture(self, luminance: Array, noise: Array, ops: ArrayOps = NUMPY_OPS) -> Array:
        """Converts luminance to noisy pixel values.

        With e = full_well * luminance / white_luminance electrons, a pixel reads e + noise * sqrt(e + read_noise²).

        Args:
            luminance: Linear RGB in cd/m², of any shape.
            noise: Unit-variance samples of the same shape, or 0 for no noise.
            ops: The functions of the array library.

        Returns:
            Unrounded sRGB values in 0..255.
        """
        electrons = luminance * (self.full_well / self.white_luminance * self.shutter)
        signal = (electrons + noise * ops.sqrt(electrons + self.read_noise**2)) / self.full_well
        return 255 * encode_srgb(signal * self.gain, ops)


def encode_srgb(values: Array, ops: ArrayOps = NUMPY_OPS) -> Array:
    """Applies the sRGB transfer function of IEC 61966-2-1.

    Args:
        values: Linear values, which are clipped to 0..1.
        ops: The functions of the array library.
    """
    clipped = ops.where(values < 0, 0.0, ops.where(values > 1, 1.0, values))
    in_linear_segment = clipped <= 0.0031308
    # The power's gradient is infinite at 0, so mask its input where the linear segment applies.
    power_base = ops.where(in_linear_segment, 1.0, clipped)
    return ops.where(in_linear_segment, 12.92 * clipped, 1.055 * ops.apply_gamma(power_base) - 0.055)


def decode_srgb(encoded: Array, ops: ArrayOps = NUMPY_OPS) -> Array:
    """Applies the inverse of the sRGB transfer function.

    Args:
        encoded: sRGB values in 0..1.
        ops: The functions of the array library.
    """
    return ops.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
