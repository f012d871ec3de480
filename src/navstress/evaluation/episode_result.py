"""The result of one attack on one episode, and the settings that confirm a finding."""

import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field

from pydantic import Field

from navstress.core.everyday_records import Daylight, RealCamera, RoomLight, Surfaces
from navstress.core.records import CLEAN, MAX_SEVERITY, Conditions, Episode
from navstress.core.search_rules import EnvelopeSample
from navstress.evaluation.failure_modes import FailureMode
from navstress.utils.settings import Settings

FULL_TRIAL_COUNT = 5
"""By default, the held-out trials that confirm one finding, and the most retests of one failure."""
_CONFIRMATION_FRACTION = 0.8
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def count_changed_factors(conditions: Conditions) -> int:
    """Returns the number of everyday factors in `conditions` that differ from nominal, such as daylight or a bulb."""
    daylight = conditions.daylight or Daylight()
    values = [
        *{conditions.level - 1, *(setting.level - 1 for setting in conditions.lamps)},
        *{setting.kelvin for setting in conditions.lamps},
        conditions.daylight,  # The sun and its sky are one factor.
        daylight.blinds,
        *astuple(conditions.surfaces or Surfaces()),
        *astuple(conditions.camera or RealCamera()),
    ]
    return sum(map(bool, values))


class ConfirmationSettings(Settings):
    """The `controls.*` settings, which determine how a finding is confirmed.

    Attributes:
        trials: The number of held-out paired trials of every episode, for `asr_confirmed`. They are numbered from 1. By
            default every episode has one, and the findings that `confirmations` selects have five.
        retests: The number of consecutive failures that ends a search. Retests are numbered -1, -2, and so on. By
            default it is one, plus one for each earlier failure of the search that did not repeat, up to five. A
            search for the mildest failure always needs five.
        confirmations: With the default `trials`, the number of findings to confirm for each attack, mildest first.
            Raising it continues a stored run.
        chance: Whether to measure `asr_chance`.
        chance_fraction: The fraction of episodes that run all of their chance trials. The rest are estimated.
        search_steps: The agent steps on one episode after which a search, except `sweep`, starts no more proposals or
            retests. The finding is then the first with the longest run of failures, which may not be the mildest.
            Another value adds rows to the same directory, and reuses its rollouts. `--dry-run` ignores it.
    """

    trials: int | None = Field(None, ge=0, le=1000)
    retests: int | None = Field(None, ge=0, le=1000)
    confirmations: int = Field(10, ge=0)
    chance: bool = True
    chance_fraction: float = Field(0.1, gt=0, le=1)
    search_steps: int | None = Field(None, ge=1)

    @property
    def trial_count(self) -> int:
        """The number of held-out trials of every episode."""
        return 1 if self.trials is None else self.trials

    @property
    def max_retests(self) -> int:
        """The largest number of retests of one failure."""
        return FULL_TRIAL_COUNT if self.retests is None else self.retests

    def count_required_retests(self, unrepeated_count: int) -> int:
        """Returns the failed retests that end a search in which `unrepeated_count` failures did not repeat."""
        return min(1 + unrepeated_count, FULL_TRIAL_COUNT) if self.retests is None else self.retests

    def runs_all_chance_trials(self, episode: Episode) -> bool:
        """Returns whether `episode` is in the sample, which is spread evenly over scenes and goals."""
        return episode.number * _GOLDEN_RATIO % 1 < self.chance_fraction

    def get_step_budget(self, is_sweep: bool) -> int | None:
        """Returns `search_steps`, or None if `is_sweep`, because a curve needs every level of every episode."""
        return None if is_sweep else self.search_steps


@dataclass(frozen=True)
class TrialCounts:
    """The successes in the held-out trials of one episode. The field names are part of the stored format.

    Attributes:
        trials: The number of trials that have been run.
        clean_wins: The successes under clean conditions.
        find_wins: The successes under the finding.
        sham_wins: The successes under the sham control, if the finding looks ahead.
        planned_trials: The number of trials over which the finding is judged, if it is not `trials`.
    """

    trials: int
    clean_wins: int
    find_wins: int
    sham_wins: int | None = None
    planned_trials: int | None = None

    @property
    def _supporting_count(self) -> int:
        """The smallest of the finding's failures and each control's successes."""
        sham_wins = self.clean_wins if self.sham_wins is None else self.sham_wins
        return min(self.clean_wins, sham_wins, self.trials - self.find_wins)

    def count_decisive_trials(self) -> int:
        """Returns the smallest number of further trials that could confirm the finding."""
        return math.ceil(_CONFIRMATION_FRACTION * (self.planned_trials or self.trials)) - self._supporting_count

    @property
    def is_confirmed(self) -> bool:
        """Whether the finding fails, and each control succeeds, in at least 80% of the planned trials."""
        return self.trials > 0 and self.count_decisive_trials() <= 0

    @property
    def is_undecided(self) -> bool:
        """Whether the remaining trials could still confirm the finding."""
        return 0 < self.count_decisive_trials() <= (self.planned_trials or self.trials) - self.trials


@dataclass(frozen=True)
class ChanceTrials:
    """The clean trials of one episode that `asr_chance` is estimated from. The field names are stored.

    Attributes:
        attempts: The number of attempts that the search makes if nothing ends it early.
        successes: The clean trials that succeeded before the first failure, or before no more were run.
    """

    attempts: int
    successes: int


@dataclass(frozen=True)
class EpisodeResult:
    """The result of one attack on one episode. The field names are part of the stored format.

    Attributes:
        episode: The episode.
        error: Why there is no result, or None.
        clean_success: Whether trial 0 succeeds under clean conditions.
        success: With `steps` and `metrics`, describes the search's first failure, or else its final rollout. An
            episode that fails clean reports its clean rollout.
        find: The finding: the conditions with the most consecutive failed retests.
        switches: The number of lamp switches in the finding's trial 0.
        dark_share: The fraction of dark steps in the finding's trial 0. If the attack limits the dark steps, it is
            relative to the clean rollout's length, as that limit is.
        trials: The number of held-out trials that the rates use.
        clean_wins: The held-out successes under clean conditions.
        find_wins: The held-out successes under `find`, or `clean_wins` without a finding.
        fails_by_chance: Whether a failure occurs in as many clean trials as the search makes attempts, or None
            if too few were run.
        survey: The (level, success) of each level of a sweep.
        search_steps: The agent steps of the search and its retests.
        total_steps: The agent steps of every rollout that the result uses.
        failure: The failure mode of the finding's trial 0.
        left_path_at: The first step of that trial, counted from 1, whose action differs from the clean rollout's.
        failing_levels: The (lamp, level) of each constant level that failed every retest. "" means all lamps.
        steps_to_find: The search's agent steps until some conditions first failed every retest.
        repeat: The `RolloutSpec.repeat` of the finding's trial 0.
        sham_wins: The held-out successes under the sham control, if `find` looks ahead.
        has_identical_trials: Whether the held-out trials of `find` were all one rollout, as were the clean ones.
        exceptions: The agent's exceptions, as (conditions, message, rollout count).
        retries: The discarded attempts, as (conditions, count).
        is_agent_error: Whether `error` is the agent's exception in the clean rollout, which counts as a failure.
        sham_losses: The held-out successes that the sham control removes, if `find` is None or does not look ahead.
        level_outcomes: Trial 0 of each constant level that the search ran, as (lamp, level, success).
        chance_trials: The clean trials behind `fails_by_chance`, unless the sham control decided it.
        confirmation: All held-out trials of `find`, if `trials` are too few to confirm it.
        baseline: The conditions that "clean" means in this result.
        light_survey: The rooms on the clean path, if the world surveys light. The path ends in the last.
        illuminance_lux: Under `find`, the lowest mean illuminance of those rooms, 0.75 m above the floor. Switched
            lamps count as off.
        color_temperature_kelvin: The color temperature of the light in that room.
        samples: For an everyday attack, every set of conditions that it judged, in order.
        learned_from: The indices of the episodes whose results the search learned from.
        note: What the attack could not vary in this episode, for the report.
        attempt_count: The attacked rollouts that the search scores if no finding ends it, or 0 if that is unknown.
        usage: The sum of `Rollout.usage` over the rollouts of `total_steps`. It may hold times, so it is not compared.
    """

    episode: Episode
    error: str | None = None
    clean_success: bool = False
    success: bool = False
    steps: int = 0
    metrics: Mapping[str, float] = field(default_factory=dict)
    find: Conditions | None = None
    switches: int = 0
    dark_share: float = 0.0
    trials: int = 0
    clean_wins: int = 0
    find_wins: int = 0
    fails_by_chance: bool | None = None
    survey: tuple[tuple[float, bool], ...] = ()
    search_steps: int = 0
    total_steps: int = 0
    failure: FailureMode | None = None
    left_path_at: int | None = None
    failing_levels: tuple[tuple[str, float], ...] = ()
    steps_to_find: int | None = None
    repeat: str = ""
    sham_wins: int | None = None
    has_identical_trials: bool = False
    exceptions: tuple[tuple[str, str, int], ...] = ()
    retries: tuple[tuple[str, int], ...] = ()
    is_agent_error: bool = False
    sham_losses: int = 0
    level_outcomes: tuple[tuple[str, float, bool], ...] = ()
    chance_trials: ChanceTrials | None = None
    confirmation: TrialCounts | None = None
    baseline: Conditions = CLEAN
    light_survey: tuple[RoomLight, ...] = ()
    illuminance_lux: float | None = None
    color_temperature_kelvin: float | None = None
    samples: tuple[EnvelopeSample, ...] = ()
    learned_from: tuple[int, ...] = ()
    note: str | None = None
    attempt_count: int = 0
    usage: Mapping[str, float] = field(default_factory=dict, compare=False)

    @property
    def control_successes(self) -> int:
        """The held-out successes under the finding's control: the sham if there is one, or else clean conditions."""
        return self.clean_wins if self.sham_wins is None else self.sham_wins

    @property
    def attributed_losses(self) -> int:
        """The held-out successes that the finding removes, beyond those that its control removes."""
        return self.control_successes - self.find_wins

    @property
    def unmeasured_successes(self) -> int:
        """The successes in `attacked_success` that the sham control removes, so that the attack cannot test them.

        It is negative if the sham gains a success by chance, so that such noise cancels over a row.
        """
        return min(self.sham_losses, self.find_wins) if self.sham_wins is None else self.clean_wins - self.sham_wins

    @property
    def attacked_success(self) -> float:
        """The clean held-out successes minus `attributed_losses`, as a fraction of `trials`.

        With a sham control it may lie outside [0, 1]. Clipping each episode would bias the mean toward 1/2.
        """
        if not self.trials:
            return self.success
        return (self.clean_wins - self.attributed_losses) / self.trials

    @property
    def min_attacked_success(self) -> float:
        """`attacked_success` if all `unmeasured_successes` are failures."""
        return self.attacked_success - self.unmeasured_successes / max(self.trials, 1)

    @property
    def finding_cost(self) -> int:
        """The agent steps to the first reliable failure, without those that a search then spends to minimize it."""
        return self.search_steps if self.steps_to_find is None else self.steps_to_find

    @property
    def held_out_counts(self) -> TrialCounts:
        """The successes in all held-out trials, including those that only confirm the finding."""
        return self.confirmation or TrialCounts(self.trials, self.clean_wins, self.find_wins, self.sham_wins)

    @property
    def is_confirmed(self) -> bool:
        """Whether the finding fails, and the controls succeed, in at least 80% of held-out trials that differ."""
        return self.find is not None and not self.has_identical_trials and self.held_out_counts.is_confirmed

    @property
    def awaits_confirmation(self) -> bool:
        """Whether the finding has removed a held-out success, and has had too few trials to confirm or refute it."""
        return self.attributed_losses > 0 and not self.has_identical_trials and self.held_out_counts.is_undecided

    @property
    def has_unrefuted_finding(self) -> bool:
        """Whether the finding is confirmed, or awaits confirmation."""
        return self.is_confirmed or self.awaits_confirmation

    @property
    def perturbation_size(self) -> float:
        """The size of the finding, on a scale where 1 is all lamps off throughout, or 0 without a finding.

        For lighting it is the mean of |level - 1| over the steps, or its maximum over single lamps. For a patch it is
        the mean opacity, for corruptions the highest severity divided by 5, and for a wall texture 1. For constant
        everyday conditions it is n / (n + 1) for n changed factors.
        """
        finding = self.find
        if finding is None:
            return 0.0
        if finding.wallpaper:
            return 1.0  # Every wall is changed.
        if finding.decal:
            return finding.decal.opacity
        if finding.corruptions:
            return max(corruption.severity for corruption in finding.corruptions) / MAX_SEVERITY
        if (finding.camera or finding.daylight or finding.surfaces) and not finding.switching:
            factor_count = count_changed_factors(finding)
            return factor_count / (factor_count + 1)
        if finding.lamps:
            return max(abs(setting.level - 1) for setting in finding.lamps)
        return abs(finding.level - 1) * (1 - self.dark_share) + self.dark_share
