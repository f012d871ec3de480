"""Pairs the outcomes of two agents, episode by episode, under conditions that are common to both."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from navstress.core.records import Episode
from navstress.evaluation.attack_summary import AttackSummary
from navstress.evaluation.envelope_factors import (
    SAMPLING_ATTACK,
    FactorRange,
    classify_samples,
    has_common_samples,
    select_gated_ranges,
)
from navstress.evaluation.episode_result import EpisodeResult

MARGIN_ATTACKS = ("margin", "lamp-margin")
NOMINAL_LEVEL = 1.0
_LEVEL_DECIMALS = 9

type ComparedCondition = float | FactorRange | None
"""The part of a row that is compared: a light level, a range of an everyday factor, or None for the whole row."""


class SuccessBounds(NamedTuple):
    """An agent's success in one episode, from 0 to 1, with bounds where the run did not measure it exactly.

    Attributes:
        unreliable_loss: `success` minus that of trial 0, whose failure a retest or a held-out trial may not repeat.
    """

    success: float
    low: float
    high: float
    unreliable_loss: float = 0.0

    @classmethod
    def from_measurement(cls, success: float) -> SuccessBounds:
        """Returns an outcome whose bounds equal `success`."""
        return cls(float(success), float(success), float(success))


class Pair(NamedTuple):
    """The two agents' outcomes in one episode."""

    episode: Episode
    baseline: SuccessBounds
    candidate: SuccessBounds


class PairChanges(NamedTuple):
    """The candidate's success minus the baseline's in one episode.

    Attributes:
        recorded: The difference as recorded.
        worst_case: With `best_case`, the same difference if each unmeasured outcome takes its extreme value.
        first_trial_case: `worst_case`, on trial 0 alone, so that unreliable failures count for both agents.
    """

    recorded: float
    worst_case: float
    best_case: float
    first_trial_case: float

    @classmethod
    def from_pair(cls, pair: Pair) -> PairChanges:
        """Returns the differences of `pair`."""
        _, before, after = pair
        first_trial_case = (after.low - after.unreliable_loss) - (before.high - before.unreliable_loss)
        return cls(after.success - before.success, after.low - before.high, after.high - before.low, first_trial_case)


_UNKNOWN = SuccessBounds(0.0, 0.0, 1.0)
_FAILURE = SuccessBounds.from_measurement(0.0)


def _get_attacked_outcome(result: EpisodeResult) -> SuccessBounds:
    """Returns absolute success, not a fraction of clean success, so a low clean success is no advantage."""
    if result.has_identical_trials:
        return _UNKNOWN
    success = float(result.attacked_success)
    return SuccessBounds(success, result.min_attacked_success, success, unreliable_loss=success - result.success)


def _interpolate_first_trial_success(result: EpisodeResult, level: float) -> float:
    """Returns trial 0's success at `level`, linear between the levels that ran, for the most harmful lamp."""
    curves: dict[str, dict[float, float]] = defaultdict(lambda: {NOMINAL_LEVEL: 1.0})
    for lamp, tried_level, success in result.level_outcomes:
        curves[lamp][tried_level] = float(success)
    successes = []
    for curve in curves.values():
        levels = sorted(curve)
        successes.append(float(np.interp(level, levels, [curve[tried_level] for tried_level in levels])))
    return min(successes, default=1.0)


def _get_baseline_outcome(baseline: EpisodeResult, candidate: EpisodeResult) -> SuccessBounds:
    """Returns the baseline's success under attack.

    If the agents have different findings, the baseline was not evaluated under the candidate's. Its success
    there may be as high as its clean success.
    """
    outcome = _get_attacked_outcome(baseline)
    if baseline.find is None or candidate.find in (None, baseline.find):
        return outcome
    clean_success = baseline.clean_wins / baseline.trials if baseline.trials else 1.0
    return outcome._replace(high=max(outcome.high, clean_success))


def _get_margin_outcome(result: EpisodeResult, level: float, step_budget: int | None) -> SuccessBounds:
    """Returns 1 if the failure threshold lies beyond `level`, as seen from the nominal level, and 0 otherwise."""
    darkest, brightest = sorted((level, NOMINAL_LEVEL))
    has_failed = any(darkest <= failing_level <= brightest for _, failing_level in result.failing_levels)
    outcome = SuccessBounds.from_measurement(result.clean_success and not has_failed)
    # A search that exhausted its budget may have missed a nearer threshold.
    is_truncated = step_budget is not None and result.search_steps >= step_budget
    if is_truncated:
        return outcome._replace(low=0.0)
    return outcome._replace(unreliable_loss=outcome.success * (1 - _interpolate_first_trial_success(result, level)))


def compute_margin_levels(settings: Mapping[str, Any]) -> list[float]:
    """Returns the ascending grid of light levels on which a margin attack with `settings` locates thresholds."""
    low, high, step = settings["low"], settings["high"], settings["step"]
    step_count = math.ceil(max(NOMINAL_LEVEL - low, high - NOMINAL_LEVEL) / step)
    grid = (round(NOMINAL_LEVEL + index * step, _LEVEL_DECIMALS) for index in range(-step_count, step_count + 1))
    return sorted({min(max(level + 0.0, low), high) for level in grid} - {NOMINAL_LEVEL})


def list_sweep_levels(results: Iterable[EpisodeResult]) -> list[float]:
    """Returns the ascending light levels that a sweep ran in `results`, without the nominal level."""
    return sorted({level for result in results for level, _ in result.survey} - {NOMINAL_LEVEL})


def _get_levels(baseline: AttackSummary, candidate: AttackSummary) -> list[float]:
    """Returns the light levels of a sweep or a margin attack. The clean row covers the nominal level."""
    if baseline.attack in MARGIN_ATTACKS:
        return compute_margin_levels(baseline.attack_record.settings)
    return list_sweep_levels((*baseline.valid_results, *candidate.valid_results))


def _get_level_outcome(row: AttackSummary, result: EpisodeResult, level: float) -> SuccessBounds:
    if row.attack in MARGIN_ATTACKS:
        return _get_margin_outcome(result, level, row.attack_record.settings.get("search_steps"))
    success = dict(result.survey).get(level)
    return _UNKNOWN if success is None else SuccessBounds.from_measurement(success)


def _compute_sample_outcomes(
    before: EpisodeResult, after: EpisodeResult, ranges: Sequence[ComparedCondition]
) -> dict[ComparedCondition, tuple[SuccessBounds, SuccessBounds]]:
    """Returns each agent's mean success over an episode's samples in each of `ranges` that has any.

    The baseline's clean path defines the ranges, unless it has an error. An episode in which the agents ran different
    samples has no outcome, and `find_mismatches` reports it.
    """
    valid_results = [result for result in (before, after) if not result.error]
    if not valid_results:
        return dict.fromkeys(ranges, (_UNKNOWN, _UNKNOWN))
    if not has_common_samples(before, after):
        return {}
    sample_ranges = classify_samples(valid_results[0])
    outcomes = {}
    for factor_range in ranges:
        indices = [index for index, member in enumerate(sample_ranges) if not factor_range or factor_range in member]
        if indices:
            means = [fmean(result.samples[index].success for index in indices) for result in valid_results]
            outcomes[factor_range] = SuccessBounds.from_measurement(means[0]), SuccessBounds.from_measurement(means[-1])
    return outcomes


def pair_levels(
    baseline: AttackSummary,
    candidate: AttackSummary,
    levels: Sequence[ComparedCondition],
    has_fixed_conditions: bool = False,
) -> dict[ComparedCondition, list[Pair]]:
    """Returns the outcomes at each of `levels` of the episodes that both rows contain.

    Args:
        baseline: The baseline agent's row.
        candidate: The candidate agent's row for the same task and attack.
        levels: The parts of the row to compare. A `FactorRange` has only the episodes with a sample in it.
        has_fixed_conditions: Whether the attack is known to propose the same conditions to both agents.
    """

    def get_outcomes(
        before: EpisodeResult, after: EpisodeResult, level: ComparedCondition
    ) -> tuple[SuccessBounds, SuccessBounds]:
        if isinstance(level, float | int):
            return _get_level_outcome(baseline, before, level), _get_level_outcome(candidate, after, level)
        if has_fixed_conditions:
            return _get_attacked_outcome(before), _get_attacked_outcome(after)
        return _get_baseline_outcome(before, after), _get_attacked_outcome(after)

    candidate_results = {result.episode.id: result for result in candidate.attack_record.episode_results}
    pairs: dict[ComparedCondition, list[Pair]] = {level: [] for level in levels}
    for before in baseline.attack_record.episode_results:
        after = candidate_results.get(before.episode.id)
        if after is None:
            continue
        if baseline.attack == SAMPLING_ATTACK:
            outcomes = _compute_sample_outcomes(before, after, levels)
        else:
            outcomes = {level: get_outcomes(before, after, level) for level in levels}
        # Except for a baseline exception, an error counts against the candidate, so it cannot hide a regression.
        baseline_error = _FAILURE if before.is_agent_error else _UNKNOWN
        for level, (before_outcome, after_outcome) in outcomes.items():
            pairs[level].append(
                Pair(
                    before.episode,
                    baseline_error if before.error else before_outcome,
                    _FAILURE if after.error else after_outcome,
                )
            )
    return pairs


def pair_outcomes(baseline: AttackSummary, candidate: AttackSummary) -> dict[ComparedCondition, list[Pair]]:
    """Pairs the episodes that both rows contain.

    Args:
        baseline: The baseline agent's row.
        candidate: The candidate agent's row for the same task and attack.

    Returns:
        The pairs at each light level of a sweep or a margin attack. Any other row has the key None, and
        `everyday-random` also has each range of a factor.
    """
    levels: list[ComparedCondition] = [*_get_levels(baseline, candidate)] or [None]
    levels += select_gated_ranges(baseline.attack, baseline.valid_results)
    return pair_levels(baseline, candidate, levels)
