"""Cluster-robust confidence intervals, which allow for correlation between the episodes of one scene."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

type EpisodeCountFunction = Callable[[int], int]
"""Converts a number of scenes to the number of episodes that a run needs to cover them."""

# `benchmarks/intervals.py` measures the coverage that these three constants give.
_PRIOR_CORRELATION = 0.35
"""The intraclass correlation that a rate's interval assumes until the sample shows otherwise."""
_PRIOR_WEIGHT = 2
"""The weight of that assumption, in episodes with the rarer outcome."""
_MAX_INFORMATIVE_SIZE = 8
"""Further episodes in one cluster add little information about the correlation."""
_MAX_SAMPLE_SCALE = 1000
_ASSUMED_CORRELATION = 0.1
"""The intraclass correlation that the rule of three assumes, since a sample without events cannot estimate it."""


class Estimate(NamedTuple):
    """A point estimate with the bounds of its confidence interval."""

    value: float
    low: float
    high: float


def flatten_estimate(name: str, estimate: Estimate | None) -> dict[str, float | None]:
    """Returns `estimate` under the keys `name`, `name_low` and `name_high`, whose values are None without one."""
    return dict(zip((name, f"{name}_low", f"{name}_high"), estimate or (None,) * 3, strict=True))


@dataclass(frozen=True)
class ClusteredCounts:
    """A numerator and a denominator for each cluster. A cluster is a scene or, with only one scene, an episode.

    Attributes:
        sums: The (numerator, denominator) of each cluster, as float64 of shape (cluster count, 2).
        sizes: The number of episodes in each cluster whose denominator is not 0.
        episodes: The number of episodes in all clusters.
        has_episode_clusters: Whether the clusters are the episodes of one scene.
        is_signed: Whether a numerator is a difference of successes, which chance can make positive or negative.
    """

    sums: np.ndarray
    sizes: np.ndarray
    episodes: int
    has_episode_clusters: bool = False
    is_signed: bool = False

    @classmethod
    def from_episodes(cls, entries: Iterable[tuple[str, float, float]]) -> ClusteredCounts:
        """Aggregates `entries`, which hold one (scene, numerator, denominator) for each episode."""
        counts_by_scene = defaultdict(list)
        for scene, *counts in entries:
            counts_by_scene[scene].append(counts)
        groups = [counts_by_scene[scene] for scene in sorted(counts_by_scene)]
        clusters = [[counts] for counts in groups[0]] if len(groups) == 1 else groups
        sums = np.array([np.sum(cluster, axis=0) for cluster in clusters], float).reshape(-1, 2)
        sizes = np.array([sum(denominator > 0 for _, denominator in cluster) for cluster in clusters], int)
        return cls(sums, sizes, sum(map(len, groups)), len(clusters) > len(groups))

    def estimate_rate(self, sample_scale: float = 1.0, confidence: float = 0.95) -> Estimate | None:
        """Returns the pooled rate p with its interval, or None if the denominator is 0.

        It is Agresti and Coull's interval for N episodes with a design effect D, and E for any further variance:

            c = (z² + t² (D - 1)) / N,   center = (p + c / 2) / (1 + c),
            margin² = center (1 - center) c / (1 + c) + t² E,   E = max(V - D p (1 - p) / N, 0),

        where V is the cluster-robust variance, and t has one degree of freedom fewer than there are clusters. Near a
        rate of 0 or 1 the sample says little about D, so D is shrunk toward that of `_PRIOR_CORRELATION`.

        If `is_signed`, the variance does not vanish at a true rate of 0, so the lower bound is at most p - t sqrt(V).

        Args:
            sample_scale: Predicts the interval for this many times the clusters.
            confidence: The two-sided confidence level.
        """
        if not self.sums[:, 1].any():
            return None
        cluster_count = np.count_nonzero(self.sizes) * sample_scale
        episode_count = self.sizes.sum() * sample_scale
        ratio, variance = _estimate_ratio(self.sums, sample_scale)
        rate = min(max(ratio, 0.0), 1.0)
        binomial_variance = rate * (1 - rate) / episode_count
        cluster_size = self.sizes @ self.sizes / self.sizes.sum()
        observed_effect = min(max(variance / binomial_variance, 1), cluster_size) if binomial_variance else 1
        observed_weight = min(episode_count, _MAX_INFORMATIVE_SIZE * cluster_count) * rate * (1 - rate)
        prior_effect = 1 + _PRIOR_CORRELATION * (cluster_size - 1)
        design_effect = np.average([observed_effect, prior_effect], weights=[observed_weight, _PRIOR_WEIGHT])
        extra_variance = max(variance - design_effect * binomial_variance, 0)
        quantile = (1 + confidence) / 2
        t_squared = stdtrit(max(cluster_count - 1, 1), quantile) ** 2
        c = (ndtri(quantile) ** 2 + t_squared * (design_effect - 1)) / episode_count
        center = (rate + c / 2) / (1 + c)
        margin = math.sqrt(center * (1 - center) * c / (1 + c) + t_squared * extra_variance)
        low = min(center - margin, rate - math.sqrt(t_squared * variance)) if self.is_signed else center - margin
        return Estimate(rate, float(max(low, 0.0)), float(min(center + margin, 1.0)))

    def estimate_difference(self, sample_scale: float = 1.0, confidence: float = 0.95) -> Estimate | None:
        """Returns the mean paired difference with its interval, or None with fewer than two clusters.

        Args:
            sample_scale: Predicts the interval for this many times the clusters.
            confidence: The two-sided confidence level.
        """
        if len(self.sums) < 2:
            return None
        value, variance = _estimate_ratio(self.sums, sample_scale)
        t_margin = stdtrit(len(self.sums) * sample_scale - 1, (1 + confidence) / 2) * math.sqrt(variance)
        # A rare change may be absent from the sample, and so from its variance. The rule of three allows for it.
        design_effect = 1 + _ASSUMED_CORRELATION * (self.episodes / len(self.sums) - 1)
        effective_count = self.episodes / design_effect
        margin = math.hypot(t_margin, math.log(1 - confidence) / (effective_count * sample_scale))
        return Estimate(value, max(value - margin, -1.0), min(value + margin, 1.0))

    def estimate_required_episodes(
        self, is_decided: Callable[[float], bool], count_episodes: EpisodeCountFunction
    ) -> int | None:
        """Returns the number of episodes that would decide a gate at the observed rates.

        Args:
            is_decided: Returns whether the gate is decided at a given `sample_scale`.
            count_episodes: Gives the episodes that cover a number of scenes, which grows in proportion.

        Returns:
            The number of episodes, or None if 1,000 times the sample would not suffice.
        """
        sample_scale = 1.0
        while sample_scale < _MAX_SAMPLE_SCALE:
            sample_scale *= 1.1
            if is_decided(sample_scale):
                scene_count = 1 if self.has_episode_clusters else math.ceil(len(self.sums) * sample_scale)
                return max(math.ceil(self.episodes * sample_scale), count_episodes(scene_count))
        return None


def _estimate_ratio(sums: np.ndarray, sample_scale: float) -> tuple[float, float]:
    """Returns R = sum(y) / sum(n) and its variance over G clusters, G / (G - 1) * sum((y - R n)²) / sum(n)²."""
    numerators, denominators = sums.T
    cluster_count = len(sums) * sample_scale
    ratio = numerators.sum() / denominators.sum()
    squared_residuals = sample_scale * ((numerators - ratio * denominators) ** 2).sum()
    total = sample_scale * denominators.sum()
    return float(ratio), float(cluster_count / max(cluster_count - 1, 1) * squared_residuals / total**2)
