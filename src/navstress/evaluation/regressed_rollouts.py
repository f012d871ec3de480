"""Finds stored rollouts that show a regression: one that the baseline succeeds in, and one that the candidate fails."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from navstress.core.records import Conditions, LampSetting, RolloutSpec
from navstress.evaluation.attack_summary import AttackSummary
from navstress.evaluation.comparison import PairedDifference
from navstress.evaluation.envelope_factors import classify_samples
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.paired_outcomes import NOMINAL_LEVEL
from navstress.evaluation.store import ResultStore
from navstress.evaluation.stored_records import format_proposal_label, format_repeat_label


class StoredTrial(NamedTuple):
    """A stored trial 0, with the row and the episode result of its agent."""

    row: AttackSummary
    result: EpisodeResult
    spec: RolloutSpec


def _list_suspect_conditions(
    difference: PairedDifference, baseline: EpisodeResult, candidate: EpisodeResult
) -> Iterator[Conditions]:
    """Yields the conditions that belong to `difference` and under which the candidate may have failed."""
    if candidate.samples and baseline.samples:
        # The baseline's clean path defines the ranges.
        for sample, ranges in zip(candidate.samples, classify_samples(baseline), strict=False):
            if not sample.success and difference.factor_range in (None, *map(str, ranges)):
                yield sample.conditions
        return
    if difference.level is None:
        yield from filter(None, [candidate.find, candidate.baseline])
    elif candidate.survey:
        yield Conditions(level=difference.level)
    else:  # A margin fails at a level if a failure lies between it and nominal light.
        darkest, brightest = sorted((difference.level, NOMINAL_LEVEL))
        for lamp, level in candidate.failing_levels:
            if darkest <= level <= brightest:
                yield Conditions(lamps=(LampSetting(lamp, level),)) if lamp else Conditions(level=level)
        yield candidate.baseline


def _find_trial(row: AttackSummary, result: EpisodeResult, conditions: Conditions, success: bool) -> StoredTrial | None:
    """Returns a trial 0 of `row` under `conditions` with the outcome `success`, or None.

    A nondeterministic agent has one for each time that the search proposed `conditions`.
    """
    record = row.agent_task
    with ResultStore.open_for_reading(row.run_directories[result.episode.id]) as store:
        agent_task_id = store.find_agent_task(record.agent, record.task, record.identity)
        if agent_task_id is None:
            return None
        attack_id = store.find_attack_id(agent_task_id, row.attack, row.attack_record.settings)
        labels: Iterable[str] = ()
        if attack_id is not None:
            counts = itertools.count(2 if conditions == result.baseline else 1)  # The clean rollout has no label.
            labels = (format_proposal_label(format_repeat_label(attack_id), count) for count in counts)
        for label in itertools.chain([""], labels):
            spec = RolloutSpec(result.episode, conditions, 0, label)
            rollout = store.load_rollout(agent_task_id, spec)
            if rollout and rollout.success == success:
                return StoredTrial(row, result, spec)
            if label and not rollout:
                break
    return None


def find_regressed_trials(
    difference: PairedDifference, baseline: AttackSummary, candidate: AttackSummary, episode_id: str
) -> tuple[StoredTrial, StoredTrial] | None:
    """Returns a success of the baseline and a failure of the candidate, or None if no trial 0 shows the regression.

    Both have the same conditions if possible. After a search, the baseline may have only its clean rollout.

    Args:
        difference: The compared condition.
        baseline: With `candidate`, the rows of `difference`.
        candidate: The candidate's row.
        episode_id: One of `difference.regressed_episodes`.
    """
    before, after = (
        next(result for result in row.attack_record.episode_results if result.episode.id == episode_id)
        for row in (baseline, candidate)
    )
    unmatched_failure = None
    for conditions in _list_suspect_conditions(difference, before, after):
        failure = _find_trial(candidate, after, conditions, False)
        success = _find_trial(baseline, before, conditions, True)
        if failure and success:
            return success, failure
        unmatched_failure = unmatched_failure or failure
    clean_success = _find_trial(baseline, before, before.baseline, True)
    return (clean_success, unmatched_failure) if clean_success and unmatched_failure else None
