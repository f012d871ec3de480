"""The physical parameters of daylight, and room illuminance and color temperature from a `RoomLight`."""

import math

import numpy as np

from navstress.core.everyday_records import ALL_LAMPS, Daylight, RoomLight
from navstress.core.records import LUMINANCE_WEIGHTS, Conditions, Vector

WORK_PLANE_HEIGHT = 0.75
"""The height above the floor at which illuminance is reported, in meters."""
NOMINAL_KELVIN = 4000.0
"""The color temperature of lamps without a `kelvin`, and of linear RGB white."""
GLASS_TRANSMITTANCE = 0.7
"""The visible transmittance of a pane, as for the scenes' own dusk."""
GROUND_ALBEDO = 0.2
"""Within the 0.1 to 0.4 that pvlib's manual gives for land."""
BLIND_TRANSMITTANCE = 0.1
"""The diffuse transmittance of a slat: that of the low-transmittance shades in EnergyPlus's data set."""

_EXTRATERRESTRIAL_KELVIN = 5772.0
_RED_AND_BLUE_MICROMETERS = np.array([0.652, 0.440])
_SECOND_RADIATION_CONSTANT = 14388.0
"""In micrometer kelvins."""
_CLEAR_SKY_TURBIDITY = 2.0


def compute_sun_direction(daylight: Daylight) -> Vector:
    """Returns the unit vector toward the sun."""
    azimuth, elevation = math.radians(daylight.sun_azimuth_deg), math.radians(daylight.sun_elevation_deg)
    return math.sin(azimuth) * math.cos(elevation), math.sin(elevation), -math.cos(azimuth) * math.cos(elevation)


def compute_sun_kelvin(elevation_deg: float) -> float:
    """Returns the color temperature of direct sunlight: about 2,400 K at 5 degrees and 5,000 K at 60 degrees.

    The air mass m and the Rayleigh and aerosol optical depths tau are those of Preetham, Shirley and Smits (1999).
    In Wien's approximation, extinction by exp(-m tau) gives 1 / T = 1 / T0 + m d(tau) / (c2 d(1 / wavelength)).
    """
    elevation_deg = max(elevation_deg, 0.0)
    air_mass = 1 / (math.sin(math.radians(elevation_deg)) + 0.15 * (elevation_deg + 3.885) ** -1.253)
    wavelengths = _RED_AND_BLUE_MICROMETERS
    optical_depths = 0.008735 * wavelengths**-4.08 + (0.04608 * _CLEAR_SKY_TURBIDITY - 0.04586) * wavelengths**-1.3
    shift = air_mass * np.diff(optical_depths) / (_SECOND_RADIATION_CONSTANT * np.diff(1 / wavelengths))
    return 1 / (1 / _EXTRATERRESTRIAL_KELVIN + shift.item())


def _list_contributions(room: RoomLight, conditions: Conditions) -> list[tuple[float, float]]:
    """Returns (lux, kelvin) of each lamp and of the sky."""
    settings = {setting.lamp: setting for setting in conditions.lamps}
    common_setting = settings.get(ALL_LAMPS)
    default_kelvin = (common_setting and common_setting.kelvin) or room.lamp_kelvin or NOMINAL_KELVIN
    contributions = []
    for lamp, lux in room.lamp_lux.items():
        setting = settings.get(lamp)
        gain = setting.level * float(np.dot(setting.colour, LUMINANCE_WEIGHTS)) if setting else 1.0
        contributions.append((conditions.level * gain * lux, (setting and setting.kelvin) or default_kelvin))
    daylight = conditions.daylight
    if daylight is None:
        return [*contributions, (room.dusk_lux, Daylight.sky_kelvin)]
    # A slat diffuses the mean of the sky's and the ground's luminance.
    transmittance = 1 - daylight.blinds + daylight.blinds * BLIND_TRANSMITTANCE * (1 + GROUND_ALBEDO) / 2
    return [*contributions, (room.sky_factor * daylight.sky_lux * transmittance, daylight.sky_kelvin)]


def estimate_room_lux(room: RoomLight, conditions: Conditions) -> float:
    """Returns the mean illuminance of `room` under `conditions`, with the lamps on and without the sun.

    It is a lower bound on the measured value, to within the few percent by which a light's color changes its bounces.
    """
    return sum(lux for lux, _ in _list_contributions(room, conditions))


def get_dominant_kelvin(room: RoomLight, conditions: Conditions, measured_lux: float | None = None) -> float:
    """Returns the color temperature of the light in `room`: the lux-weighted mean of 1 / kelvin, inverted.

    Args:
        room: The room's light terms.
        conditions: The lamp and daylight settings.
        measured_lux: The room's measured illuminance. Its excess over `estimate_room_lux` is attributed to the sun.
    """
    contributions, daylight = _list_contributions(room, conditions), conditions.daylight
    if measured_lux is not None and daylight and daylight.sun_lux:
        sun_lux = max(measured_lux - estimate_room_lux(room, conditions), 0.0)
        contributions.append((sun_lux, compute_sun_kelvin(daylight.sun_elevation_deg)))
    total_lux = sum(lux for lux, _ in contributions)
    return total_lux / sum(lux / kelvin for lux, kelvin in contributions) if total_lux else NOMINAL_KELVIN
