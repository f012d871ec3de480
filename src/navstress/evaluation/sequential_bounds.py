"""Confidence bounds that remain valid when a run stops because of its own results.

They are repeated confidence intervals (Jennison and Turnbull, 1989): at look k, the set of means that a test does not
reject at the critical value c_k. The test is the empirical likelihood ratio over clusters (Owen, 1988), and the
critical values come from an alpha-spending function (Lan and DeMets, 1983).

A pass has a nominal one-sided error rate of 3.5%, of which k⁴ / (k⁴ + 9⁴) is spent by look k. A failure has 2.5%,
divided among the rows and then among a row's levels, of which k / (k + 1) is spent by look k. The reported intervals
hold jointly at 95%, so one may extend past the limit in a row that has passed.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple, override

import numpy as np
from scipy.special import ndtr
lazy from scipy.optimize import brentq

from navstress.evaluation.statistics import ClusteredCounts, Estimate

BLOCK_SIZE_KEY = "comparison block size"
"""The identity key of an agent in a sequential comparison. Its value is the number of episodes between looks."""
_GRID_STEP = 0.05
_GRID_RADIUS = 8
"""The standard deviations beyond which a normal density is treated as 0."""


class SpendingFunction(NamedTuple):
    """The fraction of the error rate that is spent by look k: k^p / (k^p + h^p).

    It has no last look, so a comparison may be extended to any number of episodes.

    Attributes:
        midpoint: h, the look by which half is spent.
        power: p. A larger one spends less on the first looks.
    """

    midpoint: float
    power: float

    def compute_fraction(self, look: int) -> float:
        """Returns the fraction that is spent by `look`, which is counted from 1."""
        return look**self.power / (look**self.power + self.midpoint**self.power)


LOWER_BOUND_SPENDING = SpendingFunction(midpoint=9, power=4)
"""Ruling out a drop of a few points takes hundreds of episodes, so the first looks get little."""
UPPER_BOUND_SPENDING = SpendingFunction(midpoint=1, power=1)
"""A large drop is evident at once, so the first look gets half."""


class _Boundary:
    """The critical values c_k of a one-sided test with equally spaced looks.

    For a standard normal random walk S, c_k solves
    P(S_j < c_j sqrt(j) for all j < k, and S_k >= c_k sqrt(k)) = error_rate * (f(k) - f(k - 1)).
    The distribution of the walks that have not crossed is propagated on a grid, one convolution per look.
    """

    def __init__(self, spending: SpendingFunction, error_rate: float) -> None:
        self._spending = spending
        self._error_rate = error_rate
        self._critical_values: list[float] = []
        self._positions, self._masses = np.zeros(1), np.ones(1)

    def get_critical_value(self, look: int) -> float:
        while len(self._critical_values) < look:
            self._add_look()
        return self._critical_values[look - 1]

    def _add_look(self) -> None:
        look = len(self._critical_values) + 1
        fraction = self._spending.compute_fraction(look) - self._spending.compute_fraction(look - 1)
        limit = _GRID_RADIUS * math.sqrt(look)
        threshold = brentq(
            lambda value: self._masses @ ndtr(self._positions - value) - self._error_rate * fraction, -limit, 2 * limit
        )
        self._critical_values.append(threshold / math.sqrt(look))

        offsets = np.arange(-_GRID_RADIUS, _GRID_RADIUS + _GRID_STEP / 2, _GRID_STEP)
        masses = np.convolve(self._masses, np.exp(-(offsets**2) / 2) * _GRID_STEP / math.sqrt(math.tau))
        positions = self._positions[0] - _GRID_RADIUS + _GRID_STEP * np.arange(len(masses))
        masses *= np.clip((threshold - positions) / _GRID_STEP + 0.5, 0, 1)  # The part of each cell below it.
        is_kept = (positions > -limit) & (positions < threshold + _GRID_STEP)
        self._positions, self._masses = positions[is_kept], masses[is_kept]


_get_boundary = functools.cache(_Boundary)


def get_critical_value(spending: SpendingFunction, error_rate: float, look: int) -> float:
    """Returns the standard normal critical value at `look`, for a one-sided `error_rate` over all looks."""
    return _get_boundary(spending, error_rate).get_critical_value(look)


def compute_likelihood_root(sums: np.ndarray, mean: float, minimum: float) -> float:
    """Returns the evidence that the true mean exceeds `mean`, on the scale of a standard normal variable.

    z = sqrt(2 max_w sum_g log(1 + w (y_g - mean n_g))), for 0 <= w <= 1 / ((mean - minimum) avg(n)).

    The limit on w lets the null distribution put mass on a cluster whose episodes all have the value `minimum`, even
    if the sample has none. A regression that is confined to a few whole scenes is therefore never assumed away.

    Args:
        sums: The sum y and the count n of each cluster, of shape (cluster count, 2).
        mean: The mean per episode under the null hypothesis.
        minimum: The lowest value that an episode can have.
    """
    if mean <= minimum:
        return math.inf
    totals, counts = sums.T
    residuals = totals - mean * counts
    if residuals.sum() <= 0:
        return 0.0

    def compute_slope(weight: float) -> float:
        return (residuals / (1 + weight * residuals)).sum()

    weight = (1 - 1e-9) / max((mean - minimum) * counts.mean(), -residuals.min())
    if compute_slope(weight) < 0:
        weight = brentq(compute_slope, 0, weight)
    return math.sqrt(max(2 * np.log1p(weight * residuals).sum(), 0))


def _compute_lower_bound(sums: np.ndarray, minimum: float, critical_value: float) -> float:
    totals, counts = sums.T
    low, high = minimum + 1e-9, totals.sum() / counts.sum()
    if high <= low or compute_likelihood_root(sums, low, minimum) <= critical_value:
        return minimum
    return brentq(lambda mean: compute_likelihood_root(sums, mean, minimum) - critical_value, low, high, xtol=1e-9)


@dataclass(frozen=True)
class SequentialCounts(ClusteredCounts):
    """Counts from a run that may have stopped because of them.

    Attributes:
        look: The number of blocks of episodes that they cover.
    """

    look: int = 1

    @classmethod
    def from_counts(cls, counts: ClusteredCounts, block_size: int) -> SequentialCounts:
        """Returns `counts`, whose episodes ran in blocks of `block_size`."""
        return cls(**vars(counts), look=max(math.ceil(counts.episodes / block_size), 1))

    @property
    def _negated_sums(self) -> np.ndarray:
        return self.sums * (-1, 1)

    def is_difference_above(self, limit: float, error_rate: float) -> bool:
        """Returns whether the mean difference exceeds `limit`, with a one-sided `error_rate` over all looks."""
        critical_value = get_critical_value(LOWER_BOUND_SPENDING, error_rate, self.look)
        return compute_likelihood_root(self.sums, limit, -1) >= critical_value

    def is_difference_below(self, limit: float, error_rate: float) -> bool:
        """Returns whether the mean difference is under `limit`, with a one-sided `error_rate` over all looks."""
        critical_value = get_critical_value(UPPER_BOUND_SPENDING, error_rate, self.look)
        return limit > -1 and compute_likelihood_root(self._negated_sums, -limit, -1) >= critical_value

    def _estimate_mean(self, minimum: float, confidence: float) -> Estimate | None:
        total, count = self.sums.sum(axis=0)
        if count == 0:
            return None
        error_rate = (1 - confidence) / 2
        low = _compute_lower_bound(self.sums, minimum, get_critical_value(LOWER_BOUND_SPENDING, error_rate, self.look))
        high = -_compute_lower_bound(
            self._negated_sums, -1, get_critical_value(UPPER_BOUND_SPENDING, error_rate, self.look)
        )
        return Estimate(float(total / count), float(low), float(high))

    @override
    def estimate_rate(self, sample_scale: float = 1.0, confidence: float = 0.95) -> Estimate | None:
        """Returns the pooled rate with its repeated confidence interval. `sample_scale` has no effect."""
        return self._estimate_mean(0, confidence)

    @override
    def estimate_difference(self, sample_scale: float = 1.0, confidence: float = 0.95) -> Estimate | None:
        """Returns the mean difference with its repeated confidence interval. `sample_scale` has no effect."""
        return self._estimate_mean(-1, confidence)
