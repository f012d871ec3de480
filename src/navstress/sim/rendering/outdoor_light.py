"""The light that reaches a scene's windows under a `Daylight`."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from navstress.core.everyday_records import Daylight
from navstress.core.illuminance import (
    BLIND_TRANSMITTANCE,
    GLASS_TRANSMITTANCE,
    GROUND_ALBEDO,
    NOMINAL_KELVIN,
    compute_sun_direction,
    compute_sun_kelvin,
)
from navstress.imaging.auto_exposure import compute_black_body_color

LAWN_ALBEDO = (0.14, 0.2, 0.035)
_SCENERY_ALBEDO, _SCENERY_INCIDENCE = (0.125, 0.15, 0.09), 0.85
"""The means over the houses and trees of `outdoor_backdrop`: the albedo, and the cosine of a sun that faces them."""


class OutdoorLight(NamedTuple):
    """Daylight after the glass and before the blinds, in linear RGB.

    Attributes:
        sky: The mean luminance of the sky, in cd/m².
        ground: The luminance of the paved ground, in cd/m².
        sun: The sun's illuminance at normal incidence, in lux.
        sun_direction: The unit vector toward the sun.
        openness: The fraction of each window that the blinds leave uncovered.
    """

    sky: np.ndarray
    ground: np.ndarray
    sun: np.ndarray
    sun_direction: np.ndarray
    openness: float

    @classmethod
    def from_daylight(cls, daylight: Daylight) -> OutdoorLight:
        """Converts `daylight`: sky = E_sky / pi, and ground = albedo (E_sky + E_sun sin(elevation)) / pi."""
        direction = np.array(compute_sun_direction(daylight))
        sun_color = compute_black_body_color(compute_sun_kelvin(daylight.sun_elevation_deg), NOMINAL_KELVIN)
        sky_color = compute_black_body_color(daylight.sky_kelvin, NOMINAL_KELVIN)
        sun = GLASS_TRANSMITTANCE * daylight.sun_lux * (direction[1] > 0) * sun_color
        sky = GLASS_TRANSMITTANCE * daylight.sky_lux / np.pi * sky_color
        return cls(sky, GROUND_ALBEDO * (sky + sun * direction[1] / np.pi), sun, direction, 1 - daylight.blinds)

    def compute_blind_luminance(self, window_normal: ArrayLike) -> np.ndarray:
        """Returns the RGB luminance of the slats from indoors: transmittance * illuminance / pi.

        Args:
            window_normal: Horizontal unit vectors that point outdoors, of shape (..., 3).
        """
        incidence = np.maximum(np.dot(window_normal, self.sun_direction), 0)[..., None]
        return BLIND_TRANSMITTANCE * ((self.sky + self.ground) / 2 + self.sun * incidence / np.pi)

    def compute_source_luminances(self, window_normals: np.ndarray) -> np.ndarray:
        """Returns the (3 + 2 N) x 3 luminances of the sources, averaged over the slats and their gaps.

        They are the sky, the ground and the lawn, and then, for each of the N x 3 `window_normals`, the houses and
        trees in front of that window, and its blinds.
        """
        # Foliage is round, so the sun lights some of it from any direction.
        incidence = _SCENERY_INCIDENCE * ((1 - window_normals @ self.sun_direction)[:, None] / 2) ** 2
        scenery = np.multiply(_SCENERY_ALBEDO, (self.sky + self.ground) / 2 + self.sun * incidence / np.pi)
        blinds = (1 - self.openness) * self.compute_blind_luminance(window_normals)
        shared = np.array([self.sky, self.ground, self.ground * LAWN_ALBEDO / GROUND_ALBEDO])
        return np.vstack([self.openness * shared, np.hstack([self.openness * scenery, blinds]).reshape(-1, 3)])
