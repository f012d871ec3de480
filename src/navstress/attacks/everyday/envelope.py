"""The everyday envelope of one scene: it samples factor values, and converts them to conditions that are lit enough."""

import math
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np
lazy from scipy.stats import qmc

from navstress.attacks.everyday.factors import DAYLIGHT_FACTORS, FACTORS, SUN_FACTORS, FactorKey, FactorValues
from navstress.attacks.everyday.settings import EnvelopeSettings, is_windowless
from navstress.core.everyday_records import ALL_LAMPS, Daylight, RealCamera, RoomLight, Surfaces
from navstress.core.illuminance import estimate_room_lux
from navstress.core.records import Conditions, LampSetting
from navstress.core.search_rules import LUX_MARGIN, InapplicableAttackError

_LAMPS_OFF_PROBABILITY = 0.3
_MIXED_LAMPS_PROBABILITY = 0.5
"""The fraction of samples in which single lamps may differ from the others."""
_SINGLE_LAMP_PROBABILITY = 0.3
"""In such a sample, the probability that a lamp has its own level, and that it has its own color temperature."""
_SWITCH_DIMENSIONS = 2


def compute_clear_sky_lux(elevation_deg: float) -> tuple[float, float]:
    """Returns the illuminances of the sky and of the sun on a clear day, by the IES daylight availability model.

    At the solar elevation h, sky = 800 + 15500 sqrt(sin h) on level ground, and sun = 127500 exp(-0.21 / sin h).
    """
    sine = math.sin(math.radians(elevation_deg))
    return 800 + 15_500 * math.sqrt(sine), 127_500 * math.exp(-0.21 / sine)


def _create_record[T: (Daylight, Surfaces, RealCamera)](record_type: type[T], values: FactorValues) -> T | None:
    """Returns a `record_type` with its fields from `values`, or None if they have none of them."""
    arguments = {
        name: type(default)(values[FactorKey(name)])
        for name, default in vars(record_type()).items()
        if FactorKey(name) in values
    }
    return record_type(**arguments) if arguments else None


class SceneEnvelope:
    """The conditions that `settings` allow in one scene.

    Args:
        settings: A prepared everyday attack.
        survey: Every room of the scene, or none if the world does not survey light.
        lit_rooms: The rooms that must have `settings.min_lux`.

    Raises:
        InapplicableAttackError: If `settings` have a range of daylight, and the scene has no window.

    Attributes:
        lamps: The names of the lamps that can be set individually.
    """

    def __init__(self, settings: EnvelopeSettings, survey: Sequence[RoomLight], lit_rooms: Sequence[RoomLight]) -> None:
        self.settings = settings
        self._factor_names = settings.varied_factors
        if is_windowless(survey):
            if settings.requests_daylight:
                raise InapplicableAttackError("A range of daylight is set, but the scene has no window.")
            self._factor_names = [name for name in self._factor_names if name not in DAYLIGHT_FACTORS]
        # A survey's order depends on the path, which must not affect the conditions.
        self._lit_rooms = sorted(lit_rooms, key=lambda room: room.room)
        self._min_lux = settings.search_rules.min_lux
        self._allows_lamps_off = settings.lamps_off and bool(survey or not self._min_lux)
        lamps = {lamp for room in survey for lamp in room.lamp_lux}
        self.lamps = sorted(lamps) if settings.has_capability("set one lamp") else []
        if settings.has_capability("set one lamp") and not lamps:  # Such a world sets a color by the lamp's name.
            self._factor_names = [name for name in self._factor_names if name != "lamp_kelvin"]

    def sample_points(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Returns the first `count` points of a scrambled Sobol sequence in the unit cube that `decode_point` maps."""
        sampler = qmc.Sobol(len(FACTORS) + _SWITCH_DIMENSIONS + 2 * len(self.lamps), rng=rng)
        return sampler.random_base2(math.ceil(math.log2(count)))[:count]

    def snap_to_corners(self, points: np.ndarray) -> np.ndarray:
        """Returns `points` with each factor that is not nominal at the nearer end of its range."""
        corners = points.copy()
        for quantiles, (name, factor) in zip(corners.T, FACTORS.items(), strict=False):
            low = factor.nominal_probability * self.settings.allows_nominal(name)
            if factor.nominal is not None:  # The ends of the sun's direction are not extremes.
                quantiles[:] = np.select([quantiles < low, quantiles < (low + 1) / 2], [quantiles, low], 1.0)
        return corners

    def _decode_factor(self, name: str, quantile: float, low: float = -math.inf, high: float = math.inf) -> float:
        """Returns a value in the range of the factor `name`, narrowed to `low` and `high` as far as it can be."""
        factor = FACTORS[name]
        if factor.nominal is not None and self.settings.allows_nominal(name):
            if quantile < factor.nominal_probability:
                return factor.nominal
            quantile = (quantile - factor.nominal_probability) / (1 - factor.nominal_probability)
        range_low, range_high = getattr(self.settings, name)
        low, high = (min(max(end, range_low), range_high) for end in (low, high))
        return factor.interpolate(low, high, quantile)

    def _decode_daylight(self, quantiles: dict[str, float]) -> dict[str, float]:
        """The sun and the sky around it are limited to what one day can have."""
        values = {name: self._decode_factor(name, quantiles[name]) for name in DAYLIGHT_FACTORS}
        if not values["sun_lux"]:
            is_dusk = values["sky_lux"] == FACTORS["sky_lux"].nominal and not values["blinds"]
            return {} if is_dusk else {"sky_lux": values["sky_lux"], "blinds": values["blinds"]}
        sky_lux, sun_lux = (float(f"{lux:.2g}") for lux in compute_clear_sky_lux(values["sun_elevation_deg"]))
        sky_low, sky_high = self.settings.sky_lux
        sky_low = min(max(sky_lux / 2, sky_low), sky_high)
        return values | {
            "sun_lux": self._decode_factor("sun_lux", quantiles["sun_lux"], sun_lux / 10, sun_lux),
            "sky_lux": FACTORS["sky_lux"].interpolate(sky_low, sky_high, quantiles["sky_lux"]),
            "sun_azimuth_deg": values["sun_azimuth_deg"] % 360,
        }

    def _decode_single_lamps(self, quantiles: np.ndarray) -> FactorValues:
        values: FactorValues = {}
        for lamp, lamp_quantiles in zip(self.lamps, quantiles.reshape(-1, 2) / _SINGLE_LAMP_PROBABILITY, strict=True):
            level_quantile, kelvin_quantile = lamp_quantiles.tolist()
            if level_quantile < 1 and "lamp_level" in self._factor_names:
                is_off = self._allows_lamps_off and level_quantile < 0.5
                level = self._decode_factor("lamp_level", 2 * level_quantile % 1)
                values[FactorKey("lamp_level", lamp)] = 0.0 if is_off else level
            if kelvin_quantile < 1 and "lamp_kelvin" in self._factor_names:
                values[FactorKey("lamp_kelvin", lamp)] = self._decode_factor("lamp_kelvin", kelvin_quantile)
        return values

    def decode_point(self, point: np.ndarray) -> FactorValues:
        """Returns the factor values of a `point` of the unit cube."""
        factor_quantiles, switches, lamp_quantiles = np.split(point, [len(FACTORS), len(FACTORS) + _SWITCH_DIMENSIONS])
        quantiles = dict(zip(FACTORS, factor_quantiles.tolist(), strict=True))
        scene_values = {name: self._decode_factor(name, quantiles[name]) for name in self._factor_names}
        if scene_values.keys() & DAYLIGHT_FACTORS:
            scene_values = {name: value for name, value in scene_values.items() if name not in DAYLIGHT_FACTORS}
            scene_values |= self._decode_daylight(quantiles)
        if "lamp_level" in self._factor_names and self._allows_lamps_off and switches[0] < _LAMPS_OFF_PROBABILITY:
            scene_values["lamp_level"] = 0.0
        values = {
            FactorKey(name): value
            for name, value in scene_values.items()
            if value != FACTORS[name].nominal or name == "sky_lux"
        }
        return values | (self._decode_single_lamps(lamp_quantiles) if switches[1] < _MIXED_LAMPS_PROBABILITY else {})

    def _raise_levels(self, levels: dict[str, float], values: FactorValues, daylight: Daylight | None) -> None:
        """Turns up lamps until each lit room has `min_lux`, as far as they can.

        As an occupant would, it turns up the room's strongest lamp. One with a level of its own is the last choice.
        """
        low, high = self.settings.lamp_level
        for room in self._lit_rooms:
            lamp_lux = room.lamp_lux if self.lamps else {ALL_LAMPS: sum(room.lamp_lux.values())}
            deficit = LUX_MARGIN * self._min_lux - estimate_room_lux(room, Conditions(0.0, daylight=daylight))
            deficit -= sum(levels[lamp] * lux for lamp, lux in lamp_lux.items())
            if deficit <= 0:
                continue
            # A lamp in a distant room cannot make up the deficit, and would change that room instead.
            lamps = [lamp for lamp, lux in lamp_lux.items() if lux > max(lamp_lux.values()) / 10]
            for lamp in sorted(lamps, key=lambda lamp: (FactorKey("lamp_level", lamp) in values, -lamp_lux[lamp])):
                if deficit > 0:
                    level = min(max(math.ceil(100 * (levels[lamp] + deficit / lamp_lux[lamp])) / 100, low), high)
                    deficit -= (level - levels[lamp]) * lamp_lux[lamp]
                    levels[lamp] = level

    def create_conditions(self, values: FactorValues) -> Conditions:
        """Returns the conditions with `values`, in which lamps are turned up where a room would be too dark."""
        daylight = _create_record(Daylight, values)
        common_level = values.get(FactorKey("lamp_level"), 1.0)
        levels = {lamp: values.get(FactorKey("lamp_level", lamp), common_level) for lamp in self.lamps or [ALL_LAMPS]}
        if "lamp_level" in self._factor_names:
            self._raise_levels(levels, values, daylight)
        distinct_levels = set(levels.values()) - {0.0} or {0.0}
        level = distinct_levels.pop() if len(distinct_levels) == 1 else 1.0
        lamp_settings = []
        for lamp in levels if level else ():
            kelvin = values.get(FactorKey("lamp_kelvin", lamp), values.get(FactorKey("lamp_kelvin")))
            lamp_settings.append(LampSetting(lamp, levels[lamp] / level, kelvin=kelvin if levels[lamp] else None))
        baseline = self.settings.search_rules.baseline
        return replace(
            baseline,
            level=level,
            lamps=tuple(setting for setting in lamp_settings if setting != LampSetting(setting.lamp)),
            daylight=daylight,
            surfaces=_create_record(Surfaces, values),
            camera=_create_record(RealCamera, values) or baseline.camera,
        )

    def is_lit(self, conditions: Conditions, exempt_rooms: Container[RoomLight] = ()) -> bool:
        """Returns whether each lit room other than `exempt_rooms` has `min_lux` under `conditions`, without the sun."""
        rooms = (room for room in self._lit_rooms if room not in exempt_rooms)
        return all(estimate_room_lux(room, conditions) >= self._min_lux for room in rooms)

    def get_extreme_values(self, values: FactorValues, key: FactorKey) -> FactorValues:
        """Returns `values` with the factor `key` at the end of its range that lies on its side of nominal."""
        if key.name == "sun_lux":
            elevation_deg = values[FactorKey("sun_elevation_deg")]
            sun_lux = self._decode_factor("sun_lux", 1, high=float(f"{compute_clear_sky_lux(elevation_deg)[1]:.2g}"))
            return self.get_extreme_values(values | {key: sun_lux}, FactorKey("sky_lux"))
        is_above_nominal = values[key] >= (FACTORS[key.name].nominal or 0)
        if key.name == "lamp_level" and self._allows_lamps_off and not is_above_nominal:
            return values | {key: 0.0}
        return values | {key: float(getattr(self.settings, key.name)[is_above_nominal])}

    def get_removable_factors(self, values: FactorValues) -> dict[FactorKey, set[FactorKey]]:
        """Returns each factor in `values` that may be made nominal, with the keys to delete. The sun needs its sky."""
        factors = {}
        for key in values:
            names = {"sky_lux": DAYLIGHT_FACTORS, "sun_lux": SUN_FACTORS}.get(key.name, (key.name,))
            if FACTORS[key.name].nominal is not None and (key.lamp or all(map(self.settings.allows_nominal, names))):
                factors[key] = {FactorKey(name, key.lamp) for name in names} & values.keys()
        return factors
