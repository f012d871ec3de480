"""Auto-exposure, and the color of a light of a given temperature."""

import functools
import math
from collections.abc import Iterable

import numpy as np
from pydantic import Field

from navstress.core.everyday_records import ALL_LAMPS
from navstress.core.illuminance import NOMINAL_KELVIN
from navstress.core.records import LUMINANCE_WEIGHTS, LampSetting
from navstress.utils.settings import Settings

MIDDLE_GRAY = 0.18
# With these, Planck's law gives CIE illuminant A under a daylight white balance to within 3% in each channel.
_RGB_WAVELENGTHS = np.array([652e-9, 550e-9, 440e-9])
_SECOND_RADIATION_CONSTANT = 1.4388e-2
_CHARACTERISTIC_KELVINS = _SECOND_RADIATION_CONSTANT / _RGB_WAVELENGTHS


@functools.lru_cache(maxsize=16)
def _compute_planck_factor(kelvin: float) -> np.ndarray:
    """Returns the temperature-dependent factor of Planck's law for each RGB channel."""
    return 1 / np.expm1(_CHARACTERISTIC_KELVINS / kelvin)


def compute_black_body_color(kelvin: float, white_balance_kelvin: float) -> np.ndarray:
    """Returns a black body's linear RGB color, normalized to a luminance of 1.

    Args:
        kelvin: The black body's temperature.
        white_balance_kelvin: The temperature that the camera renders as white.
    """
    color = _compute_planck_factor(kelvin) / _compute_planck_factor(white_balance_kelvin)
    return color / (color @ LUMINANCE_WEIGHTS)


def get_common_lamp_color(lamps: Iterable[LampSetting]) -> tuple[float, ...] | None:
    """Returns the linear RGB factor on every lamp, or None unless one of `lamps` gives `ALL_LAMPS` a `kelvin`."""
    kelvin = {setting.lamp: setting.kelvin for setting in lamps}.get(ALL_LAMPS)
    return tuple(compute_black_body_color(kelvin, NOMINAL_KELVIN).tolist()) if kelvin else None


def compute_metered_luminance(luminances: np.ndarray) -> float:
    """Returns the mean of `luminances`, clipped at their 90th percentile so that a visible lamp does not dominate."""
    # np.quantile takes ten times as long.
    ordered, rank = np.sort(luminances), 0.9 * (len(luminances) - 1)
    lower, upper = np.float64(ordered[math.floor(rank)]), np.float64(ordered[math.ceil(rank)])
    percentile = (upper - lower) * (rank % 1) + lower
    return float(np.minimum(luminances, percentile).mean())


def apply_lag(value: float, target: float, lag: float) -> float:
    """Returns a positive `value` one step later: log v' = log v + (1 - exp(-1 / lag)) (log target - log v).

    Args:
        value: The current value v.
        target: The value to converge to.
        lag: The time constant, in steps.
    """
    return float(value * (target / value) ** -np.expm1(-1 / lag))


class CameraSettings(Settings):
    """Exposure and color settings of the built-in world's camera.

    An exposure is a multiple of the default. Below 1 it shortens the shutter time, and above 1 it adds gain.

    Attributes:
        auto_exposure: Whether the exposure adapts to the frame's brightness.
        lag: The time constant in steps: auto-exposure removes 63% of an error, measured in stops, in this time.
        max_gain: The maximum exposure, as a multiple of the default.
        lamp_kelvin: The lights' color temperature. The nominal lights and the fixed white balance are at 4,000 K.
    """

    auto_exposure: bool = False
    lag: float = Field(2, gt=0, le=1000)
    max_gain: float = Field(32, ge=1, le=10_000)
    lamp_kelvin: float = Field(int(NOMINAL_KELVIN), ge=1500, le=20_000)

    @property
    def tint(self) -> np.ndarray | None:
        """The linear RGB factor on the lights' color, or None if `lamp_kelvin` equals the white balance."""
        if self.lamp_kelvin == NOMINAL_KELVIN:
            return None
        return compute_black_body_color(self.lamp_kelvin, NOMINAL_KELVIN)

    def compute_target_exposure(self, brightness: float) -> float:
        """Returns the exposure that maps a frame's mean to middle gray, limited to `max_gain`.

        Args:
            brightness: The frame's mean luminance, as a fraction of the sensor's white luminance.
        """
        return MIDDLE_GRAY / max(brightness, MIDDLE_GRAY / self.max_gain)

    def update_exposure(self, exposure: float, target_exposure: float) -> float:
        """Returns the exposure one step later. See `apply_lag`.

        Args:
            exposure: The current exposure.
            target_exposure: The exposure to converge to.
        """
        return apply_lag(exposure, target_exposure, self.lag)
