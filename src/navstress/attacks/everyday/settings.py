"""The settings that define the everyday envelope, and their validation."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Self, get_args, override

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    field_serializer,
    field_validator,
    model_validator,
)

from navstress.attacks.base import MAX_LEVEL, BaseAttack, NameList, PreparationContext
from navstress.attacks.everyday.factors import DAYLIGHT_FACTORS, FACTORS, FactorGroup
from navstress.core.contracts import Attack, Capability
from navstress.core.errors import InputError
from navstress.core.everyday_records import RoomLight
from navstress.core.records import CLEAN, Episode, Rollout
from navstress.core.search_rules import MIN_LUX, REAL_CAMERA_BASELINE, SearchRules

_GROUPS: tuple[FactorGroup, ...] = get_args(FactorGroup)
_LIMITS = {
    "lamp_level": (0.01, MAX_LEVEL),
    "lamp_kelvin": (1500, 20_000),
    "sky_lux": (1, 50_000),
    "sun_lux": (0, 130_000),
    "sun_elevation_deg": (1, 90),
    "sun_azimuth_deg": (-360, 360),
    "height_offset_m": (-0.5, 0.5),
    "pitch_offset_deg": (-30, 30),
}
"""How far a range may be widened. The others lie within 0 to 1."""


def _parse_range(value: Any) -> Any:
    ends = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    if len(ends) not in (1, 2):
        raise ValueError(f"must be one value or a range [low, high], got {value!r}")
    return ends[0], ends[-1]


def _check_order(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] > ends[1]:
        raise ValueError(f"low ({ends[0]:g}) must not be above high ({ends[1]:g})")
    return ends


Range = Annotated[tuple[float, float], BeforeValidator(_parse_range), AfterValidator(_check_order)]
"""[low, high], "low,high", or one value that fixes a factor."""
BooleanRange = Annotated[tuple[bool, bool], BeforeValidator(_parse_range), AfterValidator(_check_order)]


class EnvelopeSettings(BaseAttack):
    """The envelope that an everyday attack stays within. Each range is [low, high], or one value to fix the factor.

    Attributes:
        factors: The groups to vary, from `light`, `surfaces`, `depth` and `mount`. Empty means all that the world
            supports.
        min_lux: The lowest mean illuminance, 0.75 m above the floor, of any room on the clean path.
        lamps_off: Whether a lamp may be off.
        daylight: Whether to vary the sky, the sun and the blinds.
        lamp_level: The output of a lamp that is on, as a multiple of its nominal output.
        lamp_kelvin: A lamp's color temperature.
        sky_lux: The sky's illuminance outdoors, from dusk to bright overcast.
        sun_lux: The sun's illuminance. Above the low end, it is limited to that of a clear sky at its elevation.
        sun_elevation_deg: The sun's angle above the horizon.
        sun_azimuth_deg: The direction toward the sun, clockwise from north.
        blinds: How far the blinds are closed.
        floor_gloss: The gloss of hard floors.
        screen_gloss: The gloss of screens.
        mirrors: Whether mirrors reflect.
        stereo_depth: Whether depth comes from a stereo sensor.
        height_offset_m: The camera's height above its nominal height.
        pitch_offset_deg: The camera's upward pitch from its nominal pitch.
    """

    needs: ClassVar[frozenset[Capability]] = frozenset({"relight"})

    factors: NameList = ()
    min_lux: float = Field(MIN_LUX, ge=0, le=10_000)
    lamps_off: bool = True
    daylight: bool = True
    lamp_level: Range = (0.1, 1.0)
    lamp_kelvin: Range = (2200.0, 6500.0)
    sky_lux: Range = (100.0, 30_000.0)
    sun_lux: Range = (0.0, 100_000.0)
    sun_elevation_deg: Range = (5.0, 60.0)
    sun_azimuth_deg: Range = (0.0, 360.0)
    blinds: Range = (0.0, 1.0)
    floor_gloss: Range = (0.0, 1.0)
    screen_gloss: Range = (0.0, 1.0)
    mirrors: BooleanRange = (False, True)
    stereo_depth: BooleanRange = (False, True)
    height_offset_m: Range = (-0.1, 0.1)
    pitch_offset_deg: Range = (-5.0, 5.0)

    _capabilities: frozenset[Capability] = PrivateAttr(frozenset(get_args(Capability)))

    @field_validator("factors")
    @classmethod
    def _normalize_groups(cls, groups: tuple[str, ...]) -> tuple[str, ...]:
        for group in filter(None, groups):
            if group not in _GROUPS:
                raise ValueError(f"{group!r} is not one of {', '.join(_GROUPS)}")
        return tuple(group for group in _GROUPS if group in groups)

    @field_serializer("factors")
    def _format_groups(self, groups: tuple[str, ...]) -> str:
        """Returns `groups` as they are given to `--set`, which is how a row's label shows them."""
        return ",".join(groups)

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        for name in FACTORS:
            low, high = getattr(self, name)
            lower_limit, upper_limit = _LIMITS.get(name, (0, 1))
            if low < lower_limit or high > upper_limit:
                raise ValueError(f"{name} must lie from {lower_limit:g} to {upper_limit:g}, got {low:g} to {high:g}")
        for name in self._requested_factors:
            if self.factors and FACTORS[name].group not in self.factors:
                raise ValueError(
                    f"{name} is set, but belongs to `{FACTORS[name].group}`, and factors has only "
                    f"{', '.join(self.factors)}"
                )
            if name in DAYLIGHT_FACTORS and not self.daylight:
                raise ValueError(f"{name} is set, but daylight is false")
            if name in ("sun_elevation_deg", "sun_azimuth_deg") and not self.sun_lux[1]:
                raise ValueError(f"{name} is set, but sun_lux is 0")
        if self.min_lux not in (self.search_rules.min_lux, MIN_LUX):
            raise ValueError(f"min_lux is set, but belongs to `light`, and factors has only {', '.join(self.factors)}")
        if not self.varied_factors:
            raise ValueError(f"every range of {', '.join(self.factors or _GROUPS)} is fixed at its nominal value")
        return self

    def _is_disabled(self, name: str) -> bool:
        if name == "lamp_level" and self.lamps_off:
            return False
        return set(getattr(self, name)) == {FACTORS[name].nominal}

    @property
    def _requested_factors(self) -> list[str]:
        """The factors whose range the user has changed, other than to disable them."""
        fields = type(self).model_fields
        return [name for name in FACTORS if getattr(self, name) != fields[name].default and not self._is_disabled(name)]

    @property
    def varied_factors(self) -> list[str]:
        """The names of the factors that are selected, and that the world supports."""
        return [
            name
            for name, factor in FACTORS.items()
            if factor.group in (self.factors or _GROUPS)
            and self.has_capability(factor.capability)
            and (self.daylight or name not in DAYLIGHT_FACTORS)
            and not self._is_disabled(name if factor.nominal is not None else "sun_lux")
        ]

    @property
    def requests_daylight(self) -> bool:
        """Whether the user has set a range that only a scene with a window can apply."""
        return any(name in DAYLIGHT_FACTORS for name in self._requested_factors)

    def has_capability(self, capability: Capability) -> bool:
        """Returns whether the world has `capability`. Before `prepare`, it is assumed to."""
        return capability in self._capabilities

    def allows_nominal(self, name: str) -> bool:
        """Returns whether the range of the factor `name` includes its nominal value."""
        low, high = getattr(self, name)
        nominal = FACTORS[name].nominal
        return nominal is None or low <= nominal <= high

    @property
    @override
    def bounds(self) -> tuple[float, float]:
        return 0, max(self.lamp_level[1], 1)

    @property
    @override
    def required_capabilities(self) -> frozenset[Capability]:
        return frozenset()  # `check_capabilities` names the setting that a world cannot apply.

    @property
    @override
    def search_rules(self) -> SearchRules:
        return SearchRules(
            REAL_CAMERA_BASELINE if self.has_capability("simulate a real camera") else CLEAN,
            min_lux=self.min_lux if "light" in (self.factors or _GROUPS) else 0,
            records_samples=True,
        )

    def _bind_capabilities(self, capabilities: Collection[Capability]) -> Self:
        attack = self.model_copy()
        attack._capabilities = frozenset(capabilities)
        return attack

    @override
    def check_capabilities(self, capabilities: Collection[Capability]) -> None:
        groups = {FACTORS[name].group for name in self._bind_capabilities(capabilities).varied_factors}
        requests = {name: name for name in self._requested_factors}
        for name in self.varied_factors:
            group = FACTORS[name].group
            if group not in groups and (self.factors or not groups):
                requests[name] = f"the factor `{group}`"
        for name, request in requests.items():
            if FACTORS[name].capability not in capabilities:
                supported = [group for group in _GROUPS if group in _list_supported_groups(capabilities)]
                raise InputError(
                    f"{request} needs to {FACTORS[name].capability}, which this world cannot. "
                    f"It supports these factors: {', '.join(supported) or '(none)'}."
                )

    @override
    def describe_limits(self, clean_rollout: Rollout) -> str | None:
        if is_windowless(clean_rollout.light_survey) and set(DAYLIGHT_FACTORS).intersection(self.varied_factors):
            return "Everyday attacks do not vary daylight in a scene that has no window."
        if self.search_rules.min_lux and not clean_rollout.light_survey:
            return "This world reports no illuminance, so everyday attacks keep its lamps on and cannot apply min_lux."
        return None

    @override
    def prepare(self, context: PreparationContext, episode: Episode) -> Attack:
        return self._bind_capabilities(context.capabilities)  # type: ignore[return-value]


def _list_supported_groups(capabilities: Collection[Capability]) -> set[FactorGroup]:
    return {factor.group for factor in FACTORS.values() if factor.capability in capabilities}


def is_windowless(rooms: Collection[RoomLight]) -> bool:
    """Returns whether the survey `rooms` of a whole scene shows that daylight cannot enter it."""
    return bool(rooms) and not any(room.window_azimuths_deg for room in rooms)
