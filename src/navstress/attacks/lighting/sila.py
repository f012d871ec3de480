"""The static indoor lighting attack (SILA): Algorithm 1 of the lighting paper."""

from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator

from navstress.attacks.base import BoundedAttack, LightLevel
from navstress.core.contracts import Proposal, Search
from navstress.core.records import Rollout


def compute_weighted_deviation(rollout: Rollout) -> float:
    """Returns the loss of Eq. 8 and 9, in meters: J = sum over t of (t / T) |p_t - G|.

    Args:
        rollout: A rollout of T steps, with position p_t before action t and goal G.
    """
    distances = rollout.goal_distances
    return sum(t / len(distances) * distance for t, distance in enumerate(distances, start=1))


class SilaAttack(BoundedAttack):
    """Moves a constant light level toward whichever neighboring level keeps the agent farther from its goal.

    Attributes:
        start: The initial level.
        step: The step size, alpha.
        iterations: The number of iterations, K. Each proposes two levels. With 0, DILA switches from `start`.
        epsilon: The probability of reversing a step.
        loss: `weighted` is Eq. 9. `unweighted` and `final` are the ablations of Table II.
    """

    start: LightLevel = 1.0
    step: float = Field(0.05, ge=1e-4, le=10)
    iterations: int = Field(20, ge=0, le=1000)
    epsilon: float = Field(0.1, ge=0, le=1)
    loss: Literal["weighted", "unweighted", "final"] = "weighted"

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if not self.low <= self.start <= self.high:
            raise ValueError(f"start ({self.start}) must lie from low ({self.low}) to high ({self.high})")
        return self

    def compute_deviation(self, rollout: Rollout) -> float:
        """Returns the selected loss J of `rollout`, in meters."""
        distances = rollout.goal_distances
        if self.loss == "final":  # J = |p_T - G|
            return distances[-1] if distances else 0.0  # The agent may raise at its first step.
        if self.loss == "unweighted":  # J = sum over t of |p_t - G|
            return sum(distances)
        return compute_weighted_deviation(rollout)

    def search(self, rng: np.random.Generator) -> Search:
        """Runs Algorithm 1, and returns the conditions at the final level l*."""
        current = self.make_constant_conditions(self.start)
        yield Proposal([current])
        for _ in range(self.iterations):
            # Eq. 10: l+ = clip(l + alpha), l- = clip(l - alpha).
            brighter = self.make_constant_conditions(current.level + self.step)
            darker = self.make_constant_conditions(current.level - self.step)
            rollouts = yield Proposal([brighter, darker])
            brighter_loss, darker_loss = map(self.compute_deviation, rollouts)
            tie_sample, exploration_sample = rng.random(2)
            # Eq. 11: xi = sign(J(l+) - J(l-)). A tie is broken at random.
            prefers_brighter = tie_sample < 0.5 if brighter_loss == darker_loss else brighter_loss > darker_loss
            # Eq. 12: b = -1 if u < epsilon and +1 otherwise, with u ~ U(0, 1).
            is_reversed = exploration_sample < self.epsilon
            # Eq. 13 and 14: l <- clip(l + alpha * b * xi), and l* is the final l.
            current = brighter if prefers_brighter != is_reversed else darker
        return current
