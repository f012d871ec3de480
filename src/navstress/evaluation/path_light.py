"""Derives the light under any conditions from the stored survey of the rooms on a clean path."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from navstress.core.everyday_records import Daylight, RoomLight
from navstress.core.illuminance import estimate_room_lux, get_dominant_kelvin
from navstress.core.records import Conditions
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.path_illuminance import find_darkest_light

_MAX_SUN_INCIDENCE_DEG = 70
"""At a larger horizontal angle from a window's normal, little sun passes its frame."""


class Light(NamedTuple):
    """A room's mean illuminance 0.75 m above the floor, and its color temperature, which is None in the dark."""

    lux: float
    kelvin: float | None


class LightSummary(NamedTuple):
    """The median `Light` of several episodes, with the range of their illuminances."""

    lux: float
    kelvin: float | None
    min_lux: float
    max_lux: float


def estimate_path_light(path_rooms: Sequence[RoomLight], conditions: Conditions) -> Light | None:
    """Returns the light of the dimmest of `path_rooms` under `conditions`, without sun, or None without a room."""
    lux, kelvin = find_darkest_light(path_rooms, conditions)
    return None if lux is None else Light(lux, kelvin if lux else None)


def summarize_light(results: Iterable[EpisodeResult], conditions: Conditions) -> LightSummary | None:
    """Returns the light on the clean paths of `results` under `conditions`, or None if none has a survey."""
    lights = list(filter(None, (estimate_path_light(result.light_survey, conditions) for result in results)))
    if not lights:
        return None
    lux_values, kelvins = [light.lux for light in lights], [light.kelvin for light in lights if light.kelvin]
    return LightSummary(median(lux_values), median(kelvins) if kelvins else None, min(lux_values), max(lux_values))


def compute_lamp_light(path_rooms: Sequence[RoomLight], conditions: Conditions) -> tuple[float, float | None]:
    """Returns the lamps' light in `path_rooms` as a fraction of nominal, and its kelvin, which is None if they are off.

    Each lamp is weighted by its illuminance. Without a survey, the lamps that `conditions` list count equally.
    """
    lamp_lux: dict[str, float] = {}
    for room in path_rooms:
        lamp_lux |= {lamp: lamp_lux.get(lamp, 0) + lux for lamp, lux in room.lamp_lux.items()}
    if not any(lamp_lux.values()):
        lamp_lux = {setting.lamp: 1.0 for setting in conditions.lamps} or {"": 1.0}
    lamps = RoomLight("", lamp_lux, lamp_kelvin=path_rooms[0].lamp_kelvin if path_rooms else None)
    lamp_conditions = replace(conditions, daylight=None)
    output = estimate_room_lux(lamps, lamp_conditions) / sum(lamp_lux.values())
    return round(output, 6), round(get_dominant_kelvin(lamps, lamp_conditions), 3) if output else None


def find_sunlit_window(path_rooms: Sequence[RoomLight], daylight: Daylight) -> float | None:
    """Returns the azimuth of the window of `path_rooms` that faces the sun most directly, or None if none does."""
    angles = {
        azimuth: abs(math.remainder(azimuth - daylight.sun_azimuth_deg, 360))
        for room in path_rooms
        for azimuth in room.window_azimuths_deg
    }
    sunlit_azimuths = [azimuth for azimuth, angle in angles.items() if angle <= _MAX_SUN_INCIDENCE_DEG]
    return min(sunlit_azimuths, key=angles.__getitem__, default=None) if daylight.sun_lux else None
