"""The records of everyday light, surfaces and cameras. Field names are part of the stored format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real

from navstress.core.errors import InputError

ALL_LAMPS = "*"
"""The `LampSetting.lamp` that sets the color temperature of every lamp, in a world that cannot set one lamp."""
MAX_OUTDOOR_LUX = 200_000


def _check_ranges(record: object, **ranges: tuple[float, float]) -> None:
    """Raises an `InputError` unless each named field of `record` is a number in its inclusive range."""
    for name, (low, high) in ranges.items():
        value = getattr(record, name)
        if not (isinstance(value, Real) and low <= float(value) <= high):
            raise InputError(f"{type(record).__name__}.{name} must be a number from {low} to {high}, got {value!r}.")


@dataclass(frozen=True)
class Daylight:
    """The light outside the windows, which replaces the scene's own dusk.

    Attributes:
        sky_lux: The sky's illuminance on open, level ground, without the sun.
        sky_kelvin: The sky's color temperature.
        sun_lux: The sun's illuminance on a surface that faces it. 0 is an overcast sky.
        sun_azimuth_deg: The direction toward the sun, clockwise from north. North is -z, and east is +x.
        sun_elevation_deg: The sun's angle above the horizon.
        blinds: How far the blinds of every window are closed, from 0 (open) to 1 (shut).
    """

    sky_lux: float = 0.0
    sky_kelvin: float = 6500.0
    sun_lux: float = 0.0
    sun_azimuth_deg: float = 180.0
    sun_elevation_deg: float = 30.0
    blinds: float = 0.0

    def __post_init__(self) -> None:
        _check_ranges(
            self,
            sky_lux=(0, MAX_OUTDOOR_LUX),
            sky_kelvin=(1000, 40_000),
            sun_lux=(0, MAX_OUTDOOR_LUX),
            sun_azimuth_deg=(-720, 720),
            sun_elevation_deg=(0, 90),
            blinds=(0, 1),
        )


@dataclass(frozen=True)
class Surfaces:
    """Specular reflection, which the scene's matte surfaces otherwise lack.

    Attributes:
        floor_gloss: The gloss of hard floors, from 0 (matte) to 1 (polished).
        screen_gloss: The gloss of screens, from 0 to 1.
        mirrors: Whether the scene's mirrors reflect.
    """

    floor_gloss: float = 0.0
    screen_gloss: float = 0.0
    mirrors: bool = False

    def __post_init__(self) -> None:
        _check_ranges(self, floor_gloss=(0, 1), screen_gloss=(0, 1))


@dataclass(frozen=True)
class RealCamera:
    """A camera with auto-exposure, auto white balance, veiling glare and motion blur.

    Attributes:
        stereo_depth: Whether depth comes from a stereo sensor, which light affects, instead of being exact.
        height_offset_m: The mount's height above its nominal height.
        pitch_offset_deg: The mount's upward pitch from its nominal pitch.
    """

    stereo_depth: bool = False
    height_offset_m: float = 0.0
    pitch_offset_deg: float = 0.0

    def __post_init__(self) -> None:
        _check_ranges(self, height_offset_m=(-0.75, 0.75), pitch_offset_deg=(-90, 90))


@dataclass(frozen=True)
class RoomLight:
    """The terms of a room's mean illuminance, 0.75 m above the floor. Light is linear, so they add.

    Attributes:
        room: The room's name, which is unique in its scene.
        lamp_lux: The contribution of each lamp at its nominal output, by lamp name.
        dusk_lux: The contribution of the scene's own sky, which `Daylight` replaces.
        sky_factor: The contribution of each lux of `Daylight.sky_lux`, with open blinds.
        window_azimuths_deg: The direction that each of its windows faces, as in `Daylight.sun_azimuth_deg`.
        path_fraction: The fraction of the surveyed path's poses that lie in it, which is 0 off the path.
        lamp_kelvin: The color temperature of a lamp that the conditions give none, or None for the nominal one.
    """

    room: str
    lamp_lux: Mapping[str, float] = field(default_factory=dict, hash=False)
    dusk_lux: float = 0.0
    sky_factor: float = 0.0
    window_azimuths_deg: tuple[float, ...] = ()
    path_fraction: float = 1.0
    lamp_kelvin: float | None = None
