"""Selects the few conditions that account for a candidate's drop in success.

Every sample of `everyday-random` is in one range of each factor, so a weakness under warm bulbs also lowers the success
in every range of the blinds. Ranges are therefore selected one at a time, each on the samples that the earlier ones
leave. The selection describes a comparison, and decides no gate.
"""

import itertools
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from navstress.core.records import Episode
from navstress.evaluation.comparison import Comparison, PairedDifference, RowPair
from navstress.evaluation.envelope_factors import classify_samples, has_common_samples
from navstress.evaluation.gates import FALSE_ALARM_RATE
from navstress.evaluation.statistics import ClusteredCounts
from navstress.evaluation.stored_records import CLEAN_ATTACK_NAME

MAX_DROPS = 3
_MIN_CONTRAST_FRACTION = 0.5


class Drop(NamedTuple):
    """A condition under which the candidate succeeded less often than the baseline.

    Attributes:
        difference: The condition and its figures.
        rows: The baseline's and the candidate's row.
        outside_success: For a factor range, the success of both agents in the row's other samples.
    """

    difference: PairedDifference
    rows: RowPair
    outside_success: tuple[float, float] | None = None


class _PairedSample(NamedTuple):
    episode: Episode
    ranges: set[str]
    before: bool
    after: bool


def _get_change(difference: PairedDifference) -> float:
    return difference.change.value if difference.change else 0.0


def _get_upper_bound(difference: PairedDifference) -> float:
    return difference.change.high if difference.change else 1.0


def _pair_samples(rows: RowPair) -> Iterator[_PairedSample]:
    """Yields the samples that both agents ran without an error, by episode."""
    baseline, candidate = rows
    assert baseline and candidate, "a row has factor ranges only if both agents ran it"
    candidate_results = {result.episode.id: result for result in candidate.valid_results}
    for before in baseline.valid_results:
        after = candidate_results.get(before.episode.id)
        if after and has_common_samples(before, after):
            for ranges, first, second in zip(classify_samples(before), before.samples, after.samples, strict=True):
                yield _PairedSample(before.episode, set(map(str, ranges)), first.success, second.success)


def _split_samples(
    samples: Sequence[_PairedSample], difference: PairedDifference
) -> tuple[list[_PairedSample], list[_PairedSample]]:
    """Returns the samples inside and outside the range of `difference`."""
    inside = [sample for sample in samples if difference.factor_range in sample.ranges]
    return inside, [sample for sample in samples if difference.factor_range not in sample.ranges]


def _group_by_episode(samples: Sequence[_PairedSample]) -> dict[Episode, tuple[float, float]]:
    """Returns the mean success of both agents in each episode of `samples`."""
    groups = ((episode, list(group)) for episode, group in itertools.groupby(samples, lambda sample: sample.episode))
    return {
        episode: (fmean(sample.before for sample in group), fmean(sample.after for sample in group))
        for episode, group in groups
    }


def _compute_success(samples: Sequence[_PairedSample]) -> tuple[float, float] | None:
    """Returns the success of both agents as a mean over episodes, or None without samples."""
    if not samples:
        return None
    before, after = map(fmean, zip(*_group_by_episode(samples).values(), strict=True))
    return before, after


def _compute_contrast_bound(samples: Sequence[_PairedSample], difference: PairedDifference, confidence: float) -> float:
    """Returns an upper bound on (change inside the range - change outside it) / 2, paired within each episode."""
    inside, outside = (
        {episode: after - before for episode, (before, after) in _group_by_episode(part).items()}
        for part in _split_samples(samples, difference)
    )
    contrasts = (
        (episode.scene, (inside[episode] - outside[episode]) / 2, 1) for episode in inside if episode in outside
    )
    estimate = ClusteredCounts.from_episodes(contrasts).estimate_difference(confidence=confidence)
    return estimate.high if estimate else 1.0


def _is_concentrated(samples: Sequence[_PairedSample], difference: PairedDifference) -> bool:
    """Returns whether most of the drop in the range of `difference` is absent outside it, and is not from errors."""
    inside, outside = map(_compute_success, _split_samples(samples, difference))
    if not (inside and outside):
        return False
    contrast = (inside[1] - inside[0]) - (outside[1] - outside[0])
    return contrast <= _MIN_CONTRAST_FRACTION * _get_change(difference)


def _select_ranges(overall: PairedDifference, ranges: Sequence[PairedDifference], rows: RowPair) -> list[Drop]:
    """Returns the ranges that account for the drop of one row, or `overall` if it is spread over all of them."""
    all_samples = list(_pair_samples(rows))
    confidence = 1 - FALSE_ALARM_RATE / len(ranges)

    def make_drop(difference: PairedDifference) -> Drop:
        return Drop(difference, rows, _compute_success(_split_samples(all_samples, difference)[1]))

    selected: list[PairedDifference] = []
    samples = all_samples
    while len(selected) < MAX_DROPS:
        bounds = [_compute_contrast_bound(samples, difference, confidence) for difference in ranges]
        if min(bounds) >= 0:
            break
        selected.append(ranges[bounds.index(min(bounds))])
        _, samples = _split_samples(samples, selected[-1])
    if not selected:  # No contrast is significant, as with few episodes or one sample in each.
        worst = min(ranges, key=_get_upper_bound)
        if _is_concentrated(all_samples, worst) or _get_upper_bound(worst) < 0 <= _get_upper_bound(overall):
            selected.append(worst)
    drops = list(map(make_drop, selected))
    return drops if any(_get_upper_bound(item) < 0 for item in selected) else [*drops, Drop(overall, rows)]


def _select_row_drops(entries: Sequence[Drop]) -> list[Drop]:
    """Returns the drops among the conditions of one row, largest first."""
    overall, *ranges = (entry.difference for entry in entries)
    if ranges and ranges[0].factor_range:
        entries = _select_ranges(overall, ranges, entries[0].rows)
    drops = [entry for entry in entries if _get_change(entry.difference) < 0]
    return sorted(drops, key=lambda drop: _get_change(drop.difference))


def select_main_drops(comparison: Comparison) -> list[Drop]:
    """Returns up to `MAX_DROPS` drops that the intervals show or, if they show none, that were observed.

    A drop in clean success comes first, since it lowers every other row. Each row has one before any has a second.
    """
    entries = (Drop(entry.difference, entry.rows) for entry in comparison.entries)
    groups = itertools.groupby(entries, lambda entry: (entry.difference.agents, entry.difference.attack))
    observed = [_select_row_drops(list(group)) for _, group in groups]
    significant = [[drop for drop in drops if _get_upper_bound(drop.difference) < 0] for drops in observed]

    def get_sort_key(drops: list[Drop]) -> tuple[bool, float]:
        baseline, _ = drops[0].rows
        return not (baseline and baseline.attack == CLEAN_ATTACK_NAME), _get_change(drops[0].difference)

    drops_by_row = sorted(filter(None, significant if any(significant) else observed), key=get_sort_key)
    return list(filter(None, itertools.chain.from_iterable(itertools.zip_longest(*drops_by_row))))[:MAX_DROPS]
