"""The gate on a drop in success between two agents.

A row passes only if every level does. That is an intersection-union test, so passing needs no correction for
multiplicity. One level suffices to fail, so failing uses a Bonferroni-corrected confidence.

A regression that breaks a fraction p of the scenes entirely, and nothing else, is absent from G scenes with
probability (1 - p)^G. The gate then passes as it would for two copies of one agent. For a limit d, that probability is
under 2.5% with G >= 3.7 / d.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from navstress.evaluation.envelope_factors import FactorRange
from navstress.evaluation.gates import GateResult, format_episodes_needed
from navstress.evaluation.paired_outcomes import ComparedCondition, Pair, PairChanges
from navstress.evaluation.statistics import ClusteredCounts, EpisodeCountFunction, Estimate


@dataclass(frozen=True)
class PairedSample:
    """The paired outcomes under one condition.

    Attributes:
        baseline_success: With `candidate_success`, the mean over the episodes.
        change: With the three cases, the fields of `PairChanges`.
    """

    baseline_success: float
    candidate_success: float
    change: ClusteredCounts
    worst_case: ClusteredCounts
    best_case: ClusteredCounts
    first_trial_case: ClusteredCounts

    @classmethod
    def from_pairs(cls, pairs: Sequence[Pair]) -> PairedSample:
        """Aggregates one or more pairs by scene."""
        scenes = [pair.episode.scene for pair in pairs]
        counts = (
            ClusteredCounts.from_episodes((scene, change, 1) for scene, change in zip(scenes, changes, strict=True))
            for changes in zip(*map(PairChanges.from_pair, pairs), strict=True)
        )
        return cls(
            fmean(pair.baseline.success for pair in pairs), fmean(pair.candidate.success for pair in pairs), *counts
        )

    def is_at_floor(self, max_drop: float) -> bool:
        """Returns whether both agents succeed so rarely that no drop could exceed `max_drop`."""
        return max(self.baseline_success, self.candidate_success) <= max_drop


def _estimate_change(counts: ClusteredCounts, sample_scale: float = 1.0, confidence: float = 0.95) -> Estimate:
    return counts.estimate_difference(sample_scale, confidence) or Estimate(0.0, -float("inf"), float("inf"))


def format_location(level: ComparedCondition) -> str:
    """Returns " at level 0.5" or " with sun: low" for `level`, or an empty string for a whole row."""
    if level is None:
        return ""
    return f" with {level}" if isinstance(level, FactorRange) else f" at level {level:g}"


def get_condition_noun(levels: Iterable[ComparedCondition]) -> str:
    """Returns the plural noun for `levels`, which are the compared parts of one row."""
    return "ranges" if any(isinstance(level, FactorRange) for level in levels) else "levels"


def format_change(estimate: Estimate, level: ComparedCondition) -> str:
    """Returns a change in success with its interval, and with `level` if there is one."""
    return f"{estimate.value:+.1%} ({estimate.low:+.1%} to {estimate.high:+.1%}){format_location(level)}"


def format_floor_reason(max_drop: float) -> str:
    """Returns why a row is undecided if neither agent's success exceeds `max_drop`."""
    return (
        f"both agents are at the floor, with at most {max_drop:.1%} success, so no drop could be detected; "
        "compare them under milder conditions, or with sweep or margin"
    )


def check_drop(
    name: str,
    samples: Mapping[ComparedCondition, PairedSample],
    max_drop: float,
    confidence: float,
    count_episodes: EpisodeCountFunction,
) -> GateResult:
    """Decides whether the candidate's success is at most `max_drop` below the baseline's under every condition.

    Args:
        name: The gate's name.
        samples: A row's samples by light level or factor range, or under the single key None.
        max_drop: The limit, as a fraction of all episodes.
        confidence: The confidence of the intervals that can fail the gate.
        count_episodes: Converts a number of scenes to the number of episodes that covers them.
    """

    def find_failures(sample_scale: float) -> dict[ComparedCondition, Estimate]:
        estimates = {
            level: _estimate_change(sample.best_case, sample_scale, confidence) for level, sample in samples.items()
        }
        return {level: estimate for level, estimate in estimates.items() if estimate.high < -max_drop}

    def find_lowest_bound(sample_scale: float) -> tuple[Estimate, ComparedCondition]:
        estimates = (
            (_estimate_change(counts, sample_scale), level)
            for level, sample in samples.items()
            for counts in (sample.worst_case, sample.first_trial_case)
        )
        return min(estimates, key=lambda entry: entry[0].low)

    def is_decided(sample_scale: float) -> bool:
        return bool(find_failures(sample_scale)) or find_lowest_bound(sample_scale)[0].low >= -max_drop

    if any(sample.change.estimate_difference() is None for sample in samples.values()):
        return GateResult(name, "undecided", "the runs have too few episodes in common")
    failures = find_failures(1.0)
    if failures:
        worst_level = min(failures, key=lambda level: failures[level].value)
        extent = f"; {len(failures)} of {len(samples)} {get_condition_noun(samples)} fail" if len(samples) > 1 else ""
        return GateResult(name, "failed", format_change(failures[worst_level], worst_level) + extent)

    floor_count = sum(sample.is_at_floor(max_drop) for sample in samples.values())
    if floor_count == len(samples):
        return GateResult(name, "undecided", format_floor_reason(max_drop))

    estimate, level = find_lowest_bound(1.0)
    reason = format_change(estimate, level)
    if level is not None:
        reason += f", the lowest bound of {len(samples)} tested, with {floor_count} at the floor"
    if estimate.low >= -max_drop:
        return GateResult(name, "passed", reason)
    if estimate != _estimate_change(samples[level].worst_case):
        reason += ", counting failures that a retest did not repeat (sweep and `compare SUITE.toml` measure their rate)"
    elif estimate.value < _estimate_change(samples[level].change).value:
        reason += (
            " in the worst case, because of episodes without a common measurement: the agents have different "
            "findings (sweep and margin avoid that), the baseline has an error, or a figure is missing or unmeasured"
        )
    episodes_needed = samples[level].change.estimate_required_episodes(is_decided, count_episodes)
    if episodes_needed is None and estimate.value < -max_drop <= _estimate_change(samples[level].best_case).value:
        return GateResult(name, "undecided", f"{reason}; more episodes would not decide it")
    return GateResult(name, "undecided", f"{reason}; {format_episodes_needed(episodes_needed)}")
