"""Held-out trials: those of every episode, and the further ones that confirm a row's mildest findings."""

import operator
from collections.abc import Iterable
from dataclasses import replace

from navstress.core.records import Conditions
from navstress.evaluation.episode_result import EpisodeResult, TrialCounts
from navstress.evaluation.rollout_cache import EvaluationCoroutine, RolloutCache
from navstress.evaluation.sham import get_control

_CONFIRMATION_FIELDS = ("confirmation", "has_identical_trials", "total_steps", "usage", "exceptions", "retries")


def run_held_out_trials(cache: RolloutCache, finding: Conditions, trial_count: int) -> EvaluationCoroutine[TrialCounts]:
    """Runs trials 1 to `trial_count` under clean conditions, `finding` and its control.

    Args:
        cache: The evaluation's rollouts.
        finding: The conditions to test, or the baseline for an episode without a finding.
        trial_count: The number of trials.
    """
    trial_numbers = range(1, trial_count + 1)
    control = get_control(finding, cache.baseline)
    # One request lets all the trials share a batch.
    yield from cache.request_trials(
        (conditions, number) for conditions in (cache.baseline, control, finding) for number in trial_numbers
    )
    return TrialCounts(
        trials=trial_count,
        clean_wins=(yield from cache.count_successes(cache.baseline, trial_numbers)),
        find_wins=(yield from cache.count_successes(finding, trial_numbers)),
        sham_wins=None if control == cache.baseline else (yield from cache.count_successes(control, trial_numbers)),
    )


def select_findings_to_confirm(results: Iterable[EpisodeResult], max_confirmed: int) -> list[EpisodeResult]:
    """Returns the results to evaluate again with `confirm`. Call it again after those, until it returns none.

    Args:
        results: All results of one attack.
        max_confirmed: The number of findings to confirm. Those with the smallest perturbations are selected.
    """
    candidates = [result for result in results if result.has_unrefuted_finding]
    candidates.sort(key=lambda result: (result.perturbation_size, result.episode.number))
    return [result for result in candidates[:max_confirmed] if not result.is_confirmed]


def merge_confirmation(stored: EpisodeResult, repeated: EpisodeResult) -> EpisodeResult | None:
    """Returns `stored` with the confirmation trials of `repeated`, which is the same episode evaluated with `confirm`.

    Only findings that removed a success are evaluated again, so replacing their outcomes would bias the rates downward.

    Returns:
        None if `repeated` has another finding or other held-out successes.
    """
    get_outcome = operator.attrgetter("find", "clean_wins", "find_wins", "sham_wins")
    if get_outcome(stored) != get_outcome(repeated):
        return None
    return replace(stored, **{name: getattr(repeated, name) for name in _CONFIRMATION_FIELDS})


def run_confirmation_trials(
    cache: RolloutCache, finding: Conditions, counts: TrialCounts
) -> EvaluationCoroutine[TrialCounts]:
    """Runs further held-out trials of `finding`, until they confirm it or no longer can.

    Args:
        cache: The evaluation's rollouts.
        finding: The conditions to confirm.
        counts: The successes so far, with `planned_trials`.
    """
    while counts.is_undecided:
        updated_counts = yield from run_held_out_trials(cache, finding, counts.trials + counts.count_decisive_trials())
        counts = replace(updated_counts, planned_trials=counts.planned_trials)
    return counts
