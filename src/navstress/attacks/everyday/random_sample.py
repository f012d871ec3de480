"""`everyday-random`: a space-filling sample of the envelope that is the same for every agent."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from pydantic import Field, model_validator

from navstress.attacks.everyday.envelope import SceneEnvelope
from navstress.attacks.everyday.settings import EnvelopeSettings
from navstress.attacks.lighting.search_utils import request_clean_rollout
from navstress.core.contracts import Proposal, Search
from navstress.core.everyday_records import RoomLight
from navstress.core.illuminance import estimate_room_lux
from navstress.core.records import CLEAN, Conditions
from navstress.core.search_rules import MIN_LUX, InapplicableAttackError

_MAX_POINTS_PER_SAMPLE = 16


def sample_lit_conditions(
    settings: EnvelopeSettings, survey: Sequence[RoomLight], count: int, rng: np.random.Generator
) -> list[Conditions]:
    """Returns up to `count` distinct conditions of the envelope `settings` that light every room of `survey`."""
    envelope = SceneEnvelope(settings, survey, lit_rooms=survey)
    exempt_rooms = [room for room in survey if estimate_room_lux(room, CLEAN) < min(settings.min_lux, MIN_LUX)]
    points = envelope.sample_points(count * _MAX_POINTS_PER_SAMPLE, rng)
    candidates = (envelope.create_conditions(envelope.decode_point(point)) for point in points)
    lit_candidates = (conditions for conditions in candidates if envelope.is_lit(conditions, exempt_rooms))
    return list(dict.fromkeys(itertools.islice(lit_candidates, count)))


class RandomEverydayAttack(EnvelopeSettings):
    """Runs a scrambled Sobol sample of the envelope, which is seeded by the episode, on every episode.

    Every room of the scene has `min_lux`, so that the conditions do not depend on the agent's path. A point that is too
    dark is skipped. A room that is too dark even under nominal light, such as a closet without a lamp, is exempt.

    Attributes:
        samples: The number of samples per episode. A larger number extends the same sequence.
        everyday: The settings of `everyday`, whose envelope is the default for this attack's.
    """

    is_sweep: ClassVar[bool] = True

    samples: int = Field(32, ge=1, le=2048)
    everyday: None = Field(None, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _inherit_envelope(cls, table: dict[str, Any]) -> dict[str, Any]:
        inherited = table.get("everyday")
        if not isinstance(inherited, dict):
            return table
        envelope = {name: value for name, value in inherited.items() if name in EnvelopeSettings.model_fields}
        return envelope | table | {"everyday": None}

    def search(self, rng: np.random.Generator) -> Search:
        """Proposes all samples together."""
        survey = (yield from request_clean_rollout(self.search_rules.baseline)).light_survey
        samples = sample_lit_conditions(self, survey, self.samples, rng)
        if not samples:
            raise InapplicableAttackError(
                f"No conditions within the ranges give every room of the scene min_lux ({self.min_lux:g})."
            )
        yield Proposal(samples)
