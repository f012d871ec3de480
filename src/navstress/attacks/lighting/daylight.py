"""DILA by day, where rooms stay lit with the lamps off, as they do by the ambient light of the paper's simulator."""

import math
from dataclasses import replace
from typing import ClassVar, override

import numpy as np
from pydantic import Field

from navstress.attacks.base import BaseAttack
from navstress.attacks.lighting.dila import search_switching_rules
from navstress.attacks.lighting.search_utils import SearchCoroutine, request_clean_rollout
from navstress.core.contracts import Capability, Proposal, Search
from navstress.core.everyday_records import MAX_OUTDOOR_LUX, Daylight
from navstress.core.records import Conditions
from navstress.core.search_rules import LUX_MARGIN, MIN_LUX, REAL_CAMERA_BASELINE, InapplicableAttackError, SearchRules


class _DaylightAttack(BaseAttack):
    """An attack under the dimmest overcast sky that gives every room on the clean path `min_lux` without lamps.

    Attributes:
        min_lux: The lowest mean illuminance of a room on the clean path, with the lamps off.
        max_sky_lux: The brightest sky. An episode that needs more is not attacked, and its result is an error.
    """

    needs: ClassVar[frozenset[Capability]] = frozenset({"relight", "set daylight", "simulate a real camera"})

    min_lux: float = Field(MIN_LUX, gt=0, le=10_000)
    max_sky_lux: float = Field(30_000, gt=0, le=MAX_OUTDOOR_LUX)

    @property
    @override
    def bounds(self) -> tuple[float, float]:
        return 0, 1

    @property
    @override
    def search_rules(self) -> SearchRules:
        return SearchRules(REAL_CAMERA_BASELINE)

    def _select_daylight(self) -> SearchCoroutine[Conditions]:
        """Returns the baseline with the sky added."""
        survey = (yield from request_clean_rollout(REAL_CAMERA_BASELINE)).light_survey
        if not any(room.window_azimuths_deg for room in survey):
            cause = "the scene has no window" if survey else "the world does not report the rooms' illuminance"
            raise InapplicableAttackError(f"Daylight cannot replace the lamps, because {cause}.")
        darkest_room = min((room for room in survey if room.path_fraction), key=lambda room: room.sky_factor)
        required_lux = LUX_MARGIN * self.min_lux
        if darkest_room.sky_factor * self.max_sky_lux < required_lux:
            raise InapplicableAttackError(
                f"A sky of max_sky_lux ({self.max_sky_lux:g}) leaves {darkest_room.room}, on the clean path, below "
                f"min_lux ({self.min_lux:g})."
            )
        sky_lux = math.ceil(required_lux / darkest_room.sky_factor)
        return replace(REAL_CAMERA_BASELINE, daylight=Daylight(float(sky_lux)))


class DaylightLampsOffAttack(_DaylightAttack):
    """Every lamp off for the whole episode, which is the control for `DaylightDilaAttack`."""

    def search(self, rng: np.random.Generator) -> Search:
        """Proposes level 0 under the sky."""
        yield Proposal([replace((yield from self._select_daylight()), level=0.0)])


class DaylightDilaAttack(_DaylightAttack):
    """DILA's switching at the nominal level. It has no SILA stage, so that every finding is due to switching.

    Attributes:
        max_switches: The limit on switches. None means no limit.
        tries: The number of switching attempts. Each one after the first starts its lookahead at a random step.
    """

    needs: ClassVar[frozenset[Capability]] = _DaylightAttack.needs | {"predict a pose", "fork"}

    max_switches: int | None = Field(None, ge=0)
    tries: int = Field(1, ge=1, le=2000)

    @property
    @override
    def control_attacks(self) -> tuple[str, ...]:
        return ("lamps-off-daylight",)

    def search(self, rng: np.random.Generator) -> Search:
        """Proposes `tries` switching rules under the sky."""
        conditions = yield from self._select_daylight()
        yield from search_switching_rules(conditions, rng, self.max_switches, self.tries)
