"""The factors of the everyday envelope: their groups, their nominal values and how they are sampled."""

import math
from typing import Literal, NamedTuple

from navstress.core.contracts import Capability

FactorGroup = Literal["light", "surfaces", "depth", "mount"]
DUSK_SKY_LUX = 100.0
"""The outdoor illuminance at which scenes are set without `Daylight`."""


class Factor(NamedTuple):
    """One quantity that the envelope varies.

    Attributes:
        group: The entry of `factors` that selects it.
        capability: What the world needs in order to vary it.
        nominal: Its value under the baseline, or None if it only qualifies another factor.
        nominal_probability: The probability that a sample leaves it nominal, if its range includes that value.
        step: The resolution of sampled values, which keeps them readable. 0 means two significant digits.
        is_logarithmic: Whether samples are uniform in its logarithm.
    """

    group: FactorGroup
    capability: Capability
    nominal: float | None
    nominal_probability: float
    step: float
    is_logarithmic: bool = False

    def interpolate(self, low: float, high: float, quantile: float) -> float:
        """Returns the rounded value at `quantile` of the range from `low` to `high`."""
        value = low * (high / low) ** quantile if self.is_logarithmic else low + (high - low) * quantile
        value = round(math.floor(value / self.step + 0.5) * self.step, 6) if self.step else float(f"{value:.2g}")
        return float(min(max(value, low), high))


FACTORS = {
    "lamp_level": Factor("light", "relight", 1.0, 0.25, 0.01, is_logarithmic=True),
    "lamp_kelvin": Factor("light", "set color temperature", 4000.0, 0.2, 100, is_logarithmic=True),
    "sky_lux": Factor("light", "set daylight", DUSK_SKY_LUX, 0.2, 0, is_logarithmic=True),
    "sun_lux": Factor("light", "set daylight", 0.0, 0.45, 0),
    "sun_elevation_deg": Factor("light", "set daylight", None, 0, 1),
    "sun_azimuth_deg": Factor("light", "set daylight", None, 0, 1),
    "blinds": Factor("light", "set daylight", 0.0, 0.5, 0.05),
    "floor_gloss": Factor("surfaces", "change surfaces", 0.0, 0.3, 0.05),
    "screen_gloss": Factor("surfaces", "change surfaces", 0.0, 0.3, 0.05),
    "mirrors": Factor("surfaces", "change surfaces", 0.0, 0, 1),
    "stereo_depth": Factor("depth", "simulate stereo depth", 0.0, 0, 1),
    "height_offset_m": Factor("mount", "move the camera", 0.0, 0.2, 0.01),
    "pitch_offset_deg": Factor("mount", "move the camera", 0.0, 0.2, 0.5),
}
"""The factors, by the name of the setting that holds their range."""
SUN_FACTORS = ("sun_lux", "sun_elevation_deg", "sun_azimuth_deg")
DAYLIGHT_FACTORS = ("sky_lux", *SUN_FACTORS, "blinds")


class FactorKey(NamedTuple):
    """A name in `FACTORS`, and the lamp that it applies to. An empty `lamp` means the whole scene."""

    name: str
    lamp: str = ""


type FactorValues = dict[FactorKey, float]
"""A point of the envelope. A factor without an entry is nominal, and a lamp without one follows the other lamps."""
