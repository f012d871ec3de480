"""What a search and the evaluator exchange besides proposals: its rules, and the samples that it learns from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from navstress.core.errors import InputError
from navstress.core.everyday_records import RealCamera, RoomLight
from navstress.core.records import CLEAN, Conditions

MIN_LUX = 30.0
"""The least illuminance that counts as everyday light. Measured homes have means of 35 to 121 lux."""
LUX_MARGIN = 1.03
"""An attack aims this much above its limit, since a light's color changes the measured illuminance slightly."""
REAL_CAMERA_BASELINE = Conditions(camera=RealCamera())
"""The real camera under nominal light."""


class InapplicableAttackError(InputError):
    """An attack cannot apply to an episode. That episode's result is an error, and the run continues."""


@dataclass(frozen=True)
class EnvelopeSample:
    """The outcome of one set of everyday conditions on one episode. The field names are part of the stored format.

    Attributes:
        conditions: The conditions.
        success: Whether trial 0 succeeded.
        step_ratio: The number of actions in trial 0, divided by that of the clean rollout.
        illuminance_lux: The lowest mean illuminance of the rooms on the clean path, if the world reports it.
        failed_retests: The number of consecutive retests that failed.
        has_successful_retest: Whether a retest succeeded.
    """

    conditions: Conditions
    success: bool
    step_ratio: float = 1.0
    illuminance_lux: float | None = None
    failed_retests: int = 0
    has_successful_retest: bool = False


class SampledEpisode(NamedTuple):
    """What a search can learn from an earlier episode: the rooms on its clean path, and its samples."""

    rooms: Sequence[RoomLight]
    samples: Sequence[EnvelopeSample]


class SearchRules(NamedTuple):
    """The value of an attack's optional member `search_rules`.

    Attributes:
        baseline: The conditions that replace `CLEAN` in its clean success, its chance trials and its controls.
        min_lux: A failure is a finding only if every room on the baseline's path has this mean illuminance.
        records_samples: Whether the result lists the outcome of every judged proposal.
        selects_finding: Whether the finding is what the search returns, which must have failed the retests that it
            requested. Otherwise it is the failure with the most failed retests.
    """

    baseline: Conditions = CLEAN
    min_lux: float = 0.0
    records_samples: bool = False
    selects_finding: bool = False


def get_search_rules(attack: object) -> SearchRules:
    """Returns `attack.search_rules`, or the defaults if it has no such member."""
    return getattr(attack, "search_rules", SearchRules())
