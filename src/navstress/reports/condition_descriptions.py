"""Describes constant conditions in English, such as "low sun through the west window, lamps off"."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from navstress.core.everyday_records import ALL_LAMPS, Daylight, RealCamera, RoomLight, Surfaces
from navstress.core.illuminance import NOMINAL_KELVIN
from navstress.core.records import Conditions, LampSetting
from navstress.evaluation.path_light import Light, find_sunlit_window

_COMPASS_POINTS = ("north", "northeast", "east", "southeast", "south", "southwest", "west", "northwest")
_LOW_SUN_DEG = 25
_TWILIGHT_LUX = 1000
_MAX_LISTED_EXCEPTIONS = 3


def format_lux(lux: float) -> str:
    """Returns `lux` to two significant digits, and to at most one decimal."""
    return f"{round(float(f'{lux:.2g}'), 1):,g}"


def format_kelvin(kelvin: float | None) -> str:
    """Returns `kelvin` to the nearest 100, or "-" for None."""
    return "-" if kelvin is None else f"{round(kelvin, -2):,.0f}"


def format_light(light: Light) -> str:
    """Returns a phrase such as "140 lux at 2,700 K"."""
    return f"{format_lux(light.lux)} lux" + (f" at {format_kelvin(light.kelvin)} K" if light.kelvin else "")


def format_lamp_name(name: str) -> str:
    """Returns the lamp `name` as a noun phrase."""
    if "lamp" not in name.lower() and "light" not in name.lower():
        return f"the {name} light"
    return name if re.fullmatch(r"\w+ \d+", name) else f"the {name}"


def _get_compass_point(azimuth_deg: float) -> str:
    return _COMPASS_POINTS[round(azimuth_deg / 45) % len(_COMPASS_POINTS)]


def _describe_daylight(daylight: Daylight, path_rooms: Sequence[RoomLight]) -> Iterator[str]:
    if daylight.sun_lux:
        height = "low" if daylight.sun_elevation_deg < _LOW_SUN_DEG else "high"
        window_azimuth = find_sunlit_window(path_rooms, daylight)
        if window_azimuth is None:
            yield f"{height} sun in the {_get_compass_point(daylight.sun_azimuth_deg)}"
        else:
            yield f"{height} sun through the {_get_compass_point(window_azimuth)} window"
    else:
        sky = "twilight" if daylight.sky_lux < _TWILIGHT_LUX else "overcast"
        yield f"{sky} ({format_lux(daylight.sky_lux)} lux outdoors)"
    if daylight.blinds:
        yield "blinds shut" if daylight.blinds == 1 else f"blinds {daylight.blinds:.0%} shut"


def _format_level(level: float) -> str:
    return f"at {level:.6g}x" if level else "off"


def _format_lamp_group(lamps: Sequence[str]) -> str:
    return " and ".join(map(format_lamp_name, lamps)) if len(lamps) <= 2 else f"{len(lamps)} lamps"


def _format_bulb(kelvin: float | None) -> str:
    return f"at {format_kelvin(kelvin or NOMINAL_KELVIN)} K"


def _describe_lamp_values(
    noun: str, values: dict[str, str], unlisted_value: str, unlisted_count: int, nominal_value: str
) -> Iterator[str]:
    """Yields the lamps' most common value, unless it is `nominal_value`, and the exceptions to it.

    Args:
        noun: The word for all lamps.
        values: The formatted value of each known lamp, by name.
        unlisted_value: The value of any other lamp.
        unlisted_count: The assumed number of other lamps.
        nominal_value: The value that needs no phrase.
    """
    counts = Counter({unlisted_value: unlisted_count}) + Counter(values.values())
    ((common_value, _),) = counts.most_common(1)
    lamps_by_value = defaultdict(list)
    for lamp, value in values.items():
        if value != common_value:
            lamps_by_value[value].append(lamp)
    exceptions = [f"{_format_lamp_group(lamps)} {value}" for value, lamps in lamps_by_value.items()]
    if len(exceptions) > _MAX_LISTED_EXCEPTIONS:
        other_count = sum(map(len, list(lamps_by_value.values())[_MAX_LISTED_EXCEPTIONS - 1 :]))
        exceptions[_MAX_LISTED_EXCEPTIONS - 1 :] = [f"{other_count} more with other settings"]
    if common_value == nominal_value:
        yield from exceptions
    else:
        yield f"{noun} {common_value}" + (f" except {' and '.join(exceptions)}" if exceptions else "")


def _describe_lamps(conditions: Conditions, path_rooms: Sequence[RoomLight]) -> Iterator[str]:
    settings = {lamp: LampSetting(lamp) for room in path_rooms for lamp in room.lamp_lux}
    has_survey = bool(settings)
    settings |= {setting.lamp: setting for setting in conditions.lamps}
    shared_kelvin = settings.pop(ALL_LAMPS, LampSetting(ALL_LAMPS)).kelvin
    levels = {lamp: _format_level(conditions.level * setting.level) for lamp, setting in settings.items()}
    # Without a survey, the lamps that `conditions` do not list are taken to be the majority.
    unlisted_count = 1 if has_survey else len(levels) + 1
    yield from _describe_lamp_values("lamps", levels, _format_level(conditions.level), unlisted_count, _format_level(1))
    kelvins = {
        lamp: _format_bulb(setting.kelvin or shared_kelvin)
        for lamp, setting in settings.items()
        if conditions.level * setting.level
    }
    yield from _describe_lamp_values("bulbs", kelvins, _format_bulb(shared_kelvin), 1, _format_bulb(None))


def _describe_surfaces(surfaces: Surfaces) -> Iterator[str]:
    for name, gloss in (("floor", surfaces.floor_gloss), ("screen", surfaces.screen_gloss)):
        if gloss:
            yield f"{name} gloss {gloss:g}"
    if surfaces.mirrors:
        yield "reflecting mirrors"


def _describe_camera(camera: RealCamera) -> Iterator[str]:
    if camera.stereo_depth:
        yield "stereo depth"
    if camera.height_offset_m:
        yield f"camera {100 * abs(camera.height_offset_m):.3g} cm {'higher' if camera.height_offset_m > 0 else 'lower'}"
    if camera.pitch_offset_deg:
        yield f"camera tilted {abs(camera.pitch_offset_deg):g}° {'up' if camera.pitch_offset_deg > 0 else 'down'}"


def describe_constant_conditions(conditions: Conditions, path_rooms: Sequence[RoomLight] = ()) -> str:
    """Returns a phrase for the light, the surfaces and the camera of `conditions`.

    Args:
        conditions: The conditions. Any switching, patch, wall texture or corruption is ignored.
        path_rooms: The rooms on the clean path, whose windows and lamps it names.
    """
    phrases = [
        *(_describe_daylight(conditions.daylight, path_rooms) if conditions.daylight else ()),
        *_describe_lamps(conditions, path_rooms),
        *_describe_surfaces(conditions.surfaces or Surfaces()),
        *_describe_camera(conditions.camera or RealCamera()),
    ]
    return ", ".join(phrases) or ("normal light, real camera" if conditions.camera else "normal light")
