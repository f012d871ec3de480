"""Transfers everyday findings to other scenes, so that training on them generalizes beyond their own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from navstress.core.records import Conditions, LampSetting
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.findings import Finding

_ELEVATION_FACTORS = (0.6, 1.3)


class EverydayFailure(NamedTuple):
    """Everyday conditions under which an agent failed.

    Attributes:
        conditions: Constant conditions with a real camera.
        lamp_names: The lamps of the scene in which it failed.
    """

    conditions: Conditions
    lamp_names: tuple[str, ...]

    @classmethod
    def from_result(cls, result: EpisodeResult, conditions: Conditions) -> EverydayFailure:
        """Returns the failure under `conditions` in the episode of `result`."""
        lamp_names = {lamp for room in result.light_survey for lamp in room.lamp_lux}
        return cls(conditions, tuple(sorted(lamp_names.union(setting.lamp for setting in conditions.lamps))))

    def transfer_conditions(self, lamp_names: Sequence[str], rng: np.random.Generator) -> Conditions:
        """Returns `conditions` for another scene, with the sun at a random azimuth and a nearby elevation.

        Args:
            lamp_names: That scene's lamps. Each takes the setting of the lamp with its name, or else of a random one.
            rng: The random generator.
        """
        conditions = self.conditions
        settings = {setting.lamp: setting for setting in conditions.lamps}
        lamps = []
        for name in lamp_names if settings else ():
            source_name = name if name in self.lamp_names else self.lamp_names[rng.integers(len(self.lamp_names))]
            lamps.append(replace(settings.get(source_name, LampSetting(name)), lamp=name))
        daylight = conditions.daylight
        if daylight and daylight.sun_lux:
            elevation_deg = min(daylight.sun_elevation_deg * rng.uniform(*_ELEVATION_FACTORS), 90)
            daylight = replace(daylight, sun_azimuth_deg=rng.uniform(0, 360), sun_elevation_deg=elevation_deg)
        return replace(conditions, lamps=tuple(lamps), daylight=daylight)


def is_everyday(finding: Finding) -> bool:
    """Returns whether `finding` was made with the real camera."""
    return finding.rollout_spec.conditions.camera is not None


def list_everyday_failures(finding: Finding) -> list[EverydayFailure]:
    """Returns the conditions of an everyday `finding`, and the others that failed in its episode.

    A finding is shrunk to its fewest factors. The other failures keep the combinations that a new search would try.
    """
    result = finding.result
    failed_conditions = [sample.conditions for sample in result.samples if not sample.success]
    return [
        EverydayFailure.from_result(result, conditions)
        for conditions in dict.fromkeys([*finding.constant_conditions, *failed_conditions])
    ]
