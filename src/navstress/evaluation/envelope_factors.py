"""Divides each everyday factor into ranges, which are fixed so that every run and every agent has the same ones."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from navstress.core.everyday_records import Daylight, RealCamera, RoomLight, Surfaces
from navstress.core.search_rules import EnvelopeSample
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.path_light import compute_lamp_light, find_sunlit_window

SAMPLING_ATTACK = "everyday-random"
"""The attack whose samples depend on no outcome, so that they estimate success without bias."""
_MIN_GATED_FRACTION = 0.1
"""A rarer range would keep a gate undecided long after the others have passed."""

_UPPER_LIMITS: dict[str, dict[str, float]] = {
    "illuminance": {"under 40 lux": 40, "40 to 100 lux": 100, "100 lux or more": math.inf},
    "lamp output": {"under 25%": 0.25, "25% to 60%": 0.6, "60% or more": math.inf},
    "lamp color": {"under 3,000 K": 3000, "3,000 to 4,500 K": 4500, "4,500 K or more": math.inf},
    "sky": {"under 1,000 lux": 1000, "1,000 to 10,000 lux": 10_000, "10,000 lux or more": math.inf},
    "sun": {"none": 0, "under 25° high": 25, "25° or higher": math.inf},
    "sun at a window on the path": {"no": 0.5, "yes": math.inf},
    "blinds": {"open": 0.01, "under half shut": 0.5, "half shut or more": math.inf},
    "floor gloss": {"matte": 0.01, "under 0.5": 0.5, "0.5 or more": math.inf},
    "screen gloss": {"matte": 0.01, "under 0.5": 0.5, "0.5 or more": math.inf},
    "mirrors": {"matte": 0.5, "reflecting": math.inf},
    "depth": {"exact": 0.5, "stereo": math.inf},
    "camera height": {"over 3 cm low": -0.0301, "within 3 cm": 0.0301, "over 3 cm high": math.inf},
    "camera pitch": {"over 1.5° down": -1.501, "within 1.5°": 1.501, "over 1.5° up": math.inf},
}
"""The ranges of each factor in ascending order, each with its exclusive upper limit."""


class FactorRange(NamedTuple):
    """One range of one factor, such as ("lamp color", "under 3,000 K")."""

    factor: str
    label: str

    def __str__(self) -> str:
        return f"{self.factor}: {self.label}"


_ALL_RANGES = [FactorRange(factor, label) for factor, limits in _UPPER_LIMITS.items() for label in limits]


def format_combination(ranges: Sequence[FactorRange]) -> str:
    """Returns a phrase for the samples that are in all of `ranges`."""
    return " and ".join(map(str, ranges)) or "all samples"


def _measure_factors(sample: EnvelopeSample, path_rooms: Sequence[RoomLight]) -> dict[str, float | None]:
    """Returns the value of each factor, or None where it is undefined, such as the color of lamps that are off."""
    conditions = sample.conditions
    daylight, surfaces = conditions.daylight or Daylight(), conditions.surfaces or Surfaces()
    camera = conditions.camera or RealCamera()
    lamp_output, lamp_kelvin = compute_lamp_light(path_rooms, conditions)
    return {
        "illuminance": sample.illuminance_lux,
        "lamp output": lamp_output,
        "lamp color": lamp_kelvin,
        "sky": daylight.sky_lux,
        "sun": daylight.sun_elevation_deg if daylight.sun_lux else -1,
        "sun at a window on the path": find_sunlit_window(path_rooms, daylight) is not None,
        "blinds": daylight.blinds,
        "floor gloss": surfaces.floor_gloss,
        "screen gloss": surfaces.screen_gloss,
        "mirrors": surfaces.mirrors,
        "depth": camera.stereo_depth,
        "camera height": camera.height_offset_m,
        "camera pitch": camera.pitch_offset_deg,
    }


def classify_samples(result: EpisodeResult) -> list[frozenset[FactorRange]]:
    """Returns the ranges that each sample of `result` is in."""
    return [
        frozenset(
            FactorRange(factor, next(label for label, limit in _UPPER_LIMITS[factor].items() if value < limit))
            for factor, value in _measure_factors(sample, result.light_survey).items()
            if value is not None
        )
        for sample in result.samples
    ]


def has_common_samples(first: EpisodeResult, second: EpisodeResult) -> bool:
    """Returns whether two results of one episode ran the same conditions, as far as an error lets one tell."""
    first_conditions, second_conditions = ([item.conditions for item in result.samples] for result in (first, second))
    return bool(first.error or second.error) or first_conditions == second_conditions


def list_varied_ranges(samples: Iterable[frozenset[FactorRange]], min_fraction: float = 0.0) -> list[FactorRange]:
    """Returns the ranges that hold more than `min_fraction` of `samples`, except of a factor that has only one."""
    sample_ranges = list(samples)
    sample_counts = Counter(factor_range for ranges in sample_ranges for factor_range in ranges)
    range_counts = Counter(factor_range.factor for factor_range in sample_counts)
    return [
        factor_range
        for factor_range in _ALL_RANGES
        if range_counts[factor_range.factor] > 1 and sample_counts[factor_range] > min_fraction * len(sample_ranges)
    ]


def select_gated_ranges(attack: str, results: Iterable[EpisodeResult]) -> list[FactorRange]:
    """Returns the ranges with over 10% of the samples in `results`, if `attack` is `everyday-random`."""
    if attack != SAMPLING_ATTACK:
        return []
    return list_varied_ranges((ranges for item in results for ranges in classify_samples(item)), _MIN_GATED_FRACTION)
