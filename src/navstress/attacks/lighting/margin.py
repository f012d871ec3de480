"""Searches for the smallest constant change of light, darker and brighter, under which an episode reliably fails.

Total darkness is assumed to fail, and is run only if no milder level does, since a failure costs as many steps as
several successes.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Annotated, ClassVar, override

import numpy as np
from pydantic import Field

from navstress.attacks.base import MAX_LEVEL, BoundedAttack
from navstress.attacks.lighting.search_utils import (
    ALL_RETESTS,
    SearchCoroutine,
    compute_difficulty_score,
    evaluate_conditions,
    fails_retests,
    request_clean_rollout,
)
from navstress.core.contracts import Capability, Search
from navstress.core.records import Conditions, LampSetting, Rollout

type _ConditionsFactory = Callable[[float], Conditions]

_MAX_LAMPS = 6
# Assumed to fail until it is tested, because a failure runs to the step limit and costs as much as several successes.
_TOTAL_DARKNESS = Conditions(0)


def _select_probe_index(rollouts: dict[int, Rollout], max_index: float) -> int | None:
    """Returns the midpoint of the untested gap in the grid that is most likely to contain a band of failures.

    A gap with the same actions at both ends is assumed to contain none. Any other has

        score = (0.1 + difficulty + earliness / 2) * sqrt(width),

    where difficulty is the larger difficulty score of its ends, and earliness = 1 - divergence step / length.

    Args:
        rollouts: The rollouts so far by grid index. Index 0 is the clean rollout.
        max_index: The largest index that may end a gap.
    """
    scores = {}
    for low, high in itertools.pairwise(sorted(index for index in rollouts if index <= max_index)):
        divergence_step = rollouts[low].find_divergence_step(rollouts[high])
        if high - low > 1 and divergence_step is not None:
            earliness = 1 - divergence_step / max(rollouts[low].steps, 1)
            difficulty = max(compute_difficulty_score(rollouts[index], rollouts[0]) for index in (low, high))
            scores[(low + high) // 2] = (0.1 + difficulty + earliness / 2) * math.sqrt(high - low)
    return max(scores, key=scores.__getitem__, default=None)


def _make_lamp_conditions(lamp: str, level: float) -> Conditions:
    return Conditions(lamps=(LampSetting(lamp, level),))


class MinimalLightChangeAttack(BoundedAttack):
    """Searches a grid of levels on each side of level 1 for the nearest reliable failure.

    It tests the far end of the grid first, unless that is total darkness, and then bisects below the nearest failure.
    Success is not monotonic in the level, so it also probes the gaps between successes. A failure counts only after
    it fails every retest, and those are deferred until the bisection ends. If no other level is known or assumed to
    fail, one retest runs immediately.

    Attributes:
        step: The spacing of the grid.
        probes: The number of gaps to probe on each side of level 1.
    """

    low: Annotated[float, Field(ge=0, le=1)] = 0.0
    high: Annotated[float, Field(ge=1, le=MAX_LEVEL)] = 2.0
    step: float = Field(0.05, ge=0.01)
    probes: int = Field(2, ge=0, le=100)

    @property
    @override
    def most_tries(self) -> int:
        return sum(len(self._make_level_grid(bound)) - 1 for bound in self.bounds)

    def _make_level_grid(self, bound: float) -> list[float]:
        """Returns the levels from 1 to `bound`, both included."""
        level_count = math.ceil(abs(bound - 1) / self.step - 1e-9) + 1
        offsets = (math.copysign(index * self.step, bound - 1) for index in range(level_count))
        return [self.make_constant_conditions(1 + offset).level for offset in offsets]

    def _find_nearest_failure(self, grid: list[Conditions], clean_rollout: Rollout) -> SearchCoroutine[int | None]:
        """Returns the smallest index of `grid` that is found to fail every retest, or None. Index 0 is level 1."""
        rollouts = {0: clean_rollout}
        unconfirmed_indices: set[int] = set()  # Failures, observed or assumed, that await their retests.
        confirmed_index: int | None = None
        remaining_probes = self.probes
        index: int | None = len(grid) - 1
        if index and grid[index] == _TOTAL_DARKNESS:
            unconfirmed_indices.add(index)
            index = (index + 1) // 2
        while index or unconfirmed_indices:
            if index:
                rollouts[index] = yield from evaluate_conditions(grid[index])
                has_failed = not rollouts[index].success
                if has_failed and not (confirmed_index or unconfirmed_indices):
                    has_failed = yield from fails_retests(grid[index], 1)
                if has_failed:
                    unconfirmed_indices.add(index)
            else:
                nearest_index = min(unconfirmed_indices)
                unconfirmed_indices.remove(nearest_index)
                if (yield from fails_retests(grid[nearest_index], ALL_RETESTS)):
                    confirmed_index = nearest_index
                    unconfirmed_indices.clear()

            # Bisect below the nearest failure. Once that ends, retest the failure, and then probe the gaps.
            index = None
            failure_index = min(unconfirmed_indices, default=confirmed_index)
            if failure_index and failure_index - 1 not in rollouts:
                lower_index = max(tested_index for tested_index in rollouts if tested_index < failure_index)
                index = (failure_index + lower_index + 1) // 2
            elif remaining_probes and not unconfirmed_indices:
                index = _select_probe_index(rollouts, confirmed_index or math.inf)
                remaining_probes -= 1
        return confirmed_index

    def _get_conditions_factories(self, clean_rollout: Rollout) -> list[_ConditionsFactory]:
        """Returns one function from a level to conditions for each quantity to search."""
        return [Conditions]

    def search(self, rng: np.random.Generator) -> Search:
        """Searches both sides of level 1, and returns the finding nearest to it, or None."""
        clean_rollout = yield from request_clean_rollout()
        finding_sizes = {}
        for make_conditions in self._get_conditions_factories(clean_rollout):
            for bound in self.bounds:
                levels = self._make_level_grid(bound)
                grid = [make_conditions(level) for level in levels]
                index = yield from self._find_nearest_failure(grid, clean_rollout)
                if index:
                    finding_sizes[grid[index]] = abs(levels[index] - 1)
        return min(finding_sizes, key=finding_sizes.__getitem__, default=None)


class MinimalLampChangeAttack(MinimalLightChangeAttack):
    """Runs the margin search on single lamps, with all other lamps at their nominal output.

    It searches up to six lamps: those that are dominant at the most poses of the clean rollout.
    """

    needs: ClassVar[frozenset[Capability]] = frozenset({"relight", "set one lamp"})

    probes: int = Field(0, ge=0, le=100)

    @property
    @override
    def most_tries(self) -> int:
        return _MAX_LAMPS * super().most_tries

    @override
    def _get_conditions_factories(self, clean_rollout: Rollout) -> list[_ConditionsFactory]:
        lamp_counts = Counter(clean_rollout.lamps_overhead)
        return [partial(_make_lamp_conditions, lamp) for lamp, _ in lamp_counts.most_common(_MAX_LAMPS)]
