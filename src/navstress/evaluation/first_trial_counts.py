"""The held-out rates of fixed conditions, measured again on trial 0 so that failures that do not recur count.

A held-out trial uses an attack's conditions only if trial 0 failed under them. If they fail each trial independently
with probability f, the held-out rates therefore lose f² and not f. Where nothing selects among conditions, trial 0 is
itself an unbiased sample of f.
"""

from navstress.evaluation.attack_summary import AttackSummary, RateName
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.paired_outcomes import list_sweep_levels
from navstress.evaluation.statistics import ClusteredCounts


def _get_counts(rate: RateName, result: EpisodeResult, level: float | None) -> tuple[float, float]:
    """Returns the numerator and the denominator of one episode. An error is the worst outcome."""
    clean_success: float
    if result.error:
        clean_success, success = 1, False
    elif level is None:
        # An episode that fails clean is not attacked, so only the held-out trials show how often the rest fail clean.
        clean_success, success = result.clean_wins / max(result.trials, 1), result.success
    else:
        clean_success, success = result.clean_success, dict(result.survey).get(level, False)
    return (success, 1) if rate == "attacked_success" else (clean_success - success, clean_success)


def compute_first_trial_counts(row: AttackSummary, rate: RateName) -> dict[str, ClusteredCounts]:
    """Returns the counts of `rate` on trial 0, by a description of each set of fixed conditions.

    Args:
        row: A sweep has counts at each level, an attack with one proposal has one set, and a search has none.
        rate: One of `HELD_OUT_RATES`.
    """
    levels = list_sweep_levels(row.valid_results)
    levels_by_description: dict[str, float | None] = {f"at level {level:g}": level for level in levels}
    if not levels and max((result.attempt_count for result in row.valid_results), default=0) == 1:
        levels_by_description["under the attack"] = None
    results = row.attack_record.episode_results
    return {
        description: row.aggregate_counts(
            ((result.episode.scene, *_get_counts(rate, result, level)) for result in results),
            is_signed=rate == "asr_confirmed",
        )
        for description, level in levels_by_description.items()
    }
