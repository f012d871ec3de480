"""An agent's operating envelope: its success against each factor of a random sample of everyday conditions."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from navstress.core.records import Episode
from navstress.evaluation.envelope_factors import FactorRange, classify_samples, list_varied_ranges
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.sequential_bounds import SequentialCounts
from navstress.evaluation.statistics import ClusteredCounts, Estimate

_MAX_COMBINED_FACTORS = 3
_SELECTION_ERROR_RATE = 0.05

type Combination = tuple[FactorRange, ...]
"""Ranges of different factors. A sample is in it if it is in all of them, so the empty one holds every sample."""


class RangeSummary(NamedTuple):
    """The samples in one combination of ranges.

    Attributes:
        ranges: The combination.
        sample_count: The number of samples in it.
        scene_count: The number of scenes that they are in.
        success: Their success rate.
        change: Their success minus that of their episodes' clean rollouts.
    """

    ranges: Combination
    sample_count: int
    scene_count: int
    success: Estimate | None
    change: Estimate | None


class WorstCombination(NamedTuple):
    """The combination with the lowest success in the selection scenes, measured in the held-out scenes.

    Attributes:
        held_out: Its samples in the held-out scenes.
        contrast: Their success minus that of the other samples of the same episodes.
    """

    held_out: RangeSummary
    contrast: Estimate | None

    @property
    def is_confirmed(self) -> bool:
        """Whether the held-out scenes show that it is worse than the rest of the envelope."""
        return bool(self.contrast and self.contrast.high < 0)


class _EpisodeSamples(NamedTuple):
    result: EpisodeResult
    ranges: list[frozenset[FactorRange]]

    def split_outcomes(self, combination: Combination) -> tuple[list[bool], list[bool]]:
        """Returns the outcomes of the samples in `combination`, and those of the others."""
        inside: list[bool] = []
        outside: list[bool] = []
        for sample, ranges in zip(self.result.samples, self.ranges, strict=True):
            (inside if ranges.issuperset(combination) else outside).append(sample.success)
        return inside, outside


def _sum_combinations(
    membership: np.ndarray, values: np.ndarray, factor_count: int
) -> Iterator[tuple[tuple[int, ...], float, int]]:
    """Yields the range indices, the sum of `values` and the sample count of each combination that has samples.

    Args:
        membership: Whether each sample is in each range, of shape (range count, sample count).
        values: One value for each sample.
        factor_count: The number of ranges in a combination.
    """
    for prefix in itertools.combinations(range(len(membership)), factor_count - 1):
        is_selected = membership[list(prefix)].all(axis=0)
        start = max(prefix, default=-1) + 1
        extensions = membership[start:, is_selected]
        sums = zip((extensions @ values[is_selected]).tolist(), extensions.sum(axis=1).tolist(), strict=True)
        for index, (total, count) in enumerate(sums, start):
            if count:
                yield (*prefix, index), total, count


def _select_worst_combination(episodes: Sequence[_EpisodeSamples], ranges: Sequence[FactorRange]) -> Combination:
    """Returns the combination with the lowest upper confidence bound on its success, or () without a candidate.

    An outcome y of episode e counts as y - mean_e(y) + mean(y), so that a hard episode does not implicate the ranges
    that it happens to sample. With k such successes in n samples, the bound is Clopper and Pearson's,
    Beta⁻¹(1 - a / m; k + 1, n - k), where m is the number of combinations of as many factors. A further factor is
    therefore added only if the data support it.
    """
    outcomes = [np.array([sample.success for sample in episode.result.samples], float) for episode in episodes]
    adjusted = np.concatenate([values - values.mean() for values in outcomes]) + np.concatenate(outcomes).mean()
    sample_ranges = [member for episode in episodes for member in episode.ranges]
    membership = np.array([[factor_range in member for member in sample_ranges] for factor_range in ranges])
    best_bound, best_combination = math.inf, ()
    for factor_count in range(1, _MAX_COMBINED_FACTORS + 1):
        candidates = list(_sum_combinations(membership, adjusted, factor_count))
        if not candidates:
            break
        combinations, totals, counts = zip(*candidates, strict=True)
        successes = np.clip(totals, 0, np.subtract(counts, 1e-6))
        bounds = betaincinv(successes + 1, counts - successes, 1 - _SELECTION_ERROR_RATE / len(candidates))
        if bounds.min() < best_bound:
            best_bound, best_combination = bounds.min(), tuple(ranges[index] for index in combinations[bounds.argmin()])
    return best_combination


class OperatingEnvelope:
    """The samples of one row of `everyday-random`.

    Scenes alternate between selection and held-out, in order of their first episode, so extending a run moves none.
    With one scene, its episodes alternate.

    Args:
        results: The row's results, including errors, in order of episode.
        block_size: The block size of a sequential comparison, whose intervals allow for early stopping.

    Attributes:
        has_one_scene: Whether all episodes are in one scene.
        ranges: The ranges that have a sample, of the factors that vary.
    """

    def __init__(self, results: Sequence[EpisodeResult], block_size: int | None = None) -> None:
        self._results = results
        self._block_size = block_size
        self._episodes = [_EpisodeSamples(result, classify_samples(result)) for result in results if result.samples]
        self.has_one_scene = len({result.episode.scene for result in results}) == 1
        groups = list(dict.fromkeys(self._get_group(result.episode) for result in results))
        self._held_out_groups = set(groups[1::2])
        self.ranges = list_varied_ranges(ranges for episode in self._episodes for ranges in episode.ranges)

    def _get_group(self, episode: Episode) -> str:
        return episode.id if self.has_one_scene else episode.scene

    def _is_held_out(self, episode: Episode) -> bool:
        return self._get_group(episode) in self._held_out_groups

    def _aggregate(self, episode_values: Iterable[tuple[Episode, Sequence[float]]]) -> ClusteredCounts:
        """Clusters the value of each sample by scene or, with only one scene, by episode."""
        entries = [(episode, value) for episode, values in episode_values for value in values]
        if len({episode.scene for episode, _ in entries}) > 1:
            counts = ClusteredCounts.from_episodes((episode.scene, value, 1) for episode, value in entries)
        else:
            values_by_episode = defaultdict(list)
            for episode, value in entries:
                values_by_episode[episode.id].append(value)
            counts = ClusteredCounts.from_episodes(("", sum(item), len(item)) for item in values_by_episode.values())
        if self._block_size:
            return SequentialCounts.from_counts(replace(counts, episodes=len(self._results)), self._block_size)
        return counts

    def _select_episodes(self, held_out_only: bool) -> list[_EpisodeSamples]:
        return [item for item in self._episodes if not held_out_only or self._is_held_out(item.result.episode)]

    def compute_counts(
        self, combination: Combination, held_out_only: bool = False, count_errors_as_failures: bool = False
    ) -> ClusteredCounts:
        """Returns the successes and the samples in `combination`, for each scene.

        Args:
            combination: The ranges.
            held_out_only: Whether to leave out the selection scenes.
            count_errors_as_failures: Whether an episode with an error fails as many samples as the others have on
                average. Otherwise only one in whose clean rollout the agent raised does.
        """
        episodes = self._select_episodes(held_out_only)
        outcomes = [(episode.result.episode, episode.split_outcomes(combination)[0]) for episode in episodes]
        failures = [False] * math.ceil(sum(len(values) for _, values in outcomes) / max(len(episodes), 1))
        outcomes += [
            (result.episode, failures)
            for result in self._results
            if (result.is_agent_error or (count_errors_as_failures and result.error))
            and (not held_out_only or self._is_held_out(result.episode))
        ]
        return self._aggregate(outcomes)

    def summarize(self, combination: Combination, held_out_only: bool = False) -> RangeSummary:
        """Returns the success in `combination`, in every scene or, if `held_out_only`, in the held-out ones."""
        changes = [
            (
                item.result.episode,
                [success - item.result.clean_success for success in item.split_outcomes(combination)[0]],
            )
            for item in self._select_episodes(held_out_only)
        ]
        return RangeSummary(
            combination,
            sum(len(values) for _, values in changes),
            len({episode.scene for episode, values in changes if values}),
            self.compute_counts(combination, held_out_only).estimate_rate(),
            self._aggregate(changes).estimate_difference(),
        )

    @cached_property
    def table(self) -> list[RangeSummary]:
        """The summary of all samples, followed by that of each of `ranges`."""
        return [self.summarize(()), *(self.summarize((factor_range,)) for factor_range in self.ranges)]

    @cached_property
    def worst_combination(self) -> WorstCombination | None:
        """The worst combination of up to three ranges, or None without both selection and held-out episodes."""
        held_out_episodes = self._select_episodes(held_out_only=True)
        selection_episodes = [item for item in self._episodes if not self._is_held_out(item.result.episode)]
        if not (held_out_episodes and selection_episodes and self.ranges):
            return None
        combination = _select_worst_combination(selection_episodes, self.ranges)
        if not combination:
            return None
        contrasts = []
        for episode in held_out_episodes:
            inside, outside = episode.split_outcomes(combination)
            if outside:
                contrasts.append((episode.result.episode, np.subtract(inside, np.mean(outside)).tolist()))
        held_out = self.summarize(combination, held_out_only=True)
        return WorstCombination(held_out, self._aggregate(contrasts).estimate_difference())
