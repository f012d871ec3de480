"""Meters a linear frame in one compiled call, because on so few zones NumPy's overhead would dominate."""

import numpy as np
from numba.extending import register_jitable

from navstress.core import illuminance, records
from navstress.core.records import LUMINANCE_WEIGHTS
from navstress.imaging import auto_exposure, camera_controls, optics
from navstress.imaging.auto_exposure import compute_metered_luminance
from navstress.imaging.camera_controls import estimate_color_temperature
from navstress.utils.kernel_cache import compile_cached

register_jitable(compute_metered_luminance)
register_jitable(estimate_color_temperature)


@compile_cached([auto_exposure, camera_controls, illuminance, optics, records], nogil=True, error_model="numpy")
def meter_frame(frame: np.ndarray, glare_matrix: np.ndarray) -> tuple[np.ndarray, float, float]:
    """Returns the glare in each zone, and the metered luminance and color temperature of the frame with that glare.

    Args:
        frame: 3 x H x W float32 linear RGB.
        glare_matrix: The result of `build_glare_matrix`.
    """
    zones = optics.average_zones(frame)
    glare = optics.compute_glare(zones, glare_matrix)
    colors, added = zones.reshape(3, -1), glare.reshape(3, -1)
    luminances = np.zeros(colors.shape[1], np.float32)
    for channel in range(3):
        for zone in range(len(luminances)):
            colors[channel, zone] += added[channel, zone]
            luminances[zone] += LUMINANCE_WEIGHTS[channel] * colors[channel, zone]
    return glare, compute_metered_luminance(luminances), estimate_color_temperature(colors)
