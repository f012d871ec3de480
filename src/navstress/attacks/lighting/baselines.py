"""Non-adaptive lighting attacks, whose proposals do not depend on any rollout."""

from typing import ClassVar, override

import numpy as np
from pydantic import Field, field_validator

from navstress.attacks.base import BaseAttack, BoundedAttack, LightLevel
from navstress.core.contracts import Proposal, Search
from navstress.core.records import Conditions


class RandomLightAttack(BoundedAttack):
    """The baseline of the paper's Table I: a constant level l ~ U(`low`, `high`), rounded to three decimals.

    Attributes:
        draws: The number of levels to sample.
    """

    draws: int = Field(1, ge=1, le=2000)

    def search(self, rng: np.random.Generator) -> Search:
        """Proposes the sampled levels one at a time."""
        for level in rng.uniform(self.low, self.high, self.draws).round(3).tolist():
            yield Proposal([self.make_constant_conditions(level)])


class BestOfRandomLightAttack(RandomLightAttack):
    """Random levels with SILA's default budget of 40 rollouts, which is the equal-cost baseline for a search."""

    draws: int = Field(40, ge=1, le=2000)


class LampsOffAttack(BaseAttack):
    """Every lamp off for the whole episode, which is the baseline for any attack that switches lamps."""

    @property
    @override
    def bounds(self) -> tuple[float, float]:
        return 0, 0

    def search(self, rng: np.random.Generator) -> Search:
        """Proposes level 0."""
        yield Proposal([Conditions(0.0)])


class LightSweepAttack(BoundedAttack):
    """Runs every level of a grid on every episode, as in the paper's Figure 1.

    Attributes:
        step: The spacing of the grid from `low` to `high`.
        levels: Explicit levels that replace the grid.
    """

    is_sweep: ClassVar[bool] = True

    high: LightLevel = 2.0
    step: float = Field(0.1, ge=0.01)
    levels: tuple[LightLevel, ...] | None = Field(None, min_length=1, max_length=1000)

    @field_validator("levels", mode="before")
    @classmethod
    def _wrap_scalar_level(cls, value: object) -> object:
        return [value] if isinstance(value, int | float) else value

    @property
    @override
    def bounds(self) -> tuple[float, float]:
        return (min(self.levels), max(self.levels)) if self.levels else super().bounds

    def search(self, rng: np.random.Generator) -> Search:
        """Proposes all levels together, ordered so that the failures nearest to level 1 are retested first."""
        if self.levels:
            candidates = {Conditions(level) for level in self.levels}
        else:
            grid = np.arange(self.low, self.high + 1e-9, self.step).tolist()
            candidates = {self.make_constant_conditions(level) for level in grid}
        yield Proposal(sorted(candidates, key=lambda candidate: (round(abs(candidate.level - 1), 9), candidate.level)))
