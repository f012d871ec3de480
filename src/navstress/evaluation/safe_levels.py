"""The light levels of a sweep at which an agent keeps 90% of its clean success."""

import itertools
from collections.abc import Callable, Mapping

from navstress.evaluation.statistics import ClusteredCounts, Estimate

_SAFE_SUCCESS_FRACTION = 0.9


class SafeLevels:
    """Classifies the levels of one sweep.

    Args:
        curve: The success rate at each level, in ascending order of level.
        compare_levels: The sweep's `AttackSummary.compare_levels`.
    """

    def __init__(
        self, curve: Mapping[float, Estimate], compare_levels: Callable[[float, float, float], ClusteredCounts]
    ) -> None:
        self._rates = {level: rate.value for level, rate in curve.items()}
        self._margins = {
            level: compare_levels(level, 1, _SAFE_SUCCESS_FRACTION).estimate_difference() for level in curve
        }
        """The success at each level, minus 90% of the success at level 1."""

    def _get_range_around_one(self, accepted_levels: set[float]) -> tuple[float, float] | None:
        """Returns the contiguous range of `accepted_levels` around level 1."""
        is_accepted = accepted_levels.__contains__
        darker = itertools.takewhile(is_accepted, (level for level in reversed(self._rates) if level < 1))
        brighter = itertools.takewhile(is_accepted, (level for level in self._rates if level > 1))
        low, high = min(darker, default=1.0), max(brighter, default=1.0)
        return (low, high) if low < high else None

    def find_safe_range(self) -> tuple[float, float] | None:
        """Returns the contiguous levels around 1 that each keep 90% of the clean success, at 95% confidence."""
        return self._get_range_around_one(
            {level for level, margin in self._margins.items() if margin and margin.low >= 0}
        )

    def find_observed_range(self) -> tuple[float, float] | None:
        """Returns the same range as `find_safe_range`, from the point estimates alone."""
        if not self._rates.get(1):
            return None
        min_rate = _SAFE_SUCCESS_FRACTION * self._rates[1]
        return self._get_range_around_one({level for level, rate in self._rates.items() if rate >= min_rate})

    def find_nearest_unsafe_levels(self) -> list[float]:
        """Returns the nearest level on each side of 1 that loses over 10% of the clean success, at 95% confidence."""
        levels = [level for level, margin in self._margins.items() if margin and margin.high < 0]
        return [level for level in levels if level < 1][-1:] + [level for level in levels if level > 1][:1]
