"""Attributes an error that ended a whole batch, by running each of its rollouts again alone."""

from dataclasses import replace

from navstress.core.records import Rollout, RolloutSpec
from navstress.core.seeding import derive_seed


class FailedBatch:
    """The rollouts that one error ended, and their reruns so far.

    Args:
        rollouts: Each spec of the batch, with the rollout that the error ended.
    """

    def __init__(self, rollouts: list[tuple[RolloutSpec, Rollout]]) -> None:
        self._originals = rollouts
        self._reruns: list[Rollout] = []

    @property
    def is_complete(self) -> bool:
        """Whether every rollout has been rerun."""
        return len(self._reruns) == len(self._originals)

    @property
    def next_spec(self) -> RolloutSpec:
        """The spec to rerun next."""
        return self._originals[len(self._reruns)][0]

    def add_rerun(self, rollout: Rollout) -> None:
        """Records `rollout` as the rerun of `next_spec`."""
        self._reruns.append(rollout)

    def get_results(self) -> list[tuple[RolloutSpec, Rollout]]:
        """Returns the reruns, each counted as a retry.

        An agent's exception that no rerun raised is stochastic, and must still count once. One rollout keeps it,
        selected independently of its conditions, so that the selection cannot create a finding.
        """
        specs = [spec for spec, _ in self._originals]
        results = [replace(rerun, retry_count=1) for rerun in self._reruns]
        index = derive_seed([(spec.episode.id, spec.number) for spec in specs]) % len(specs)
        original = self._originals[index][1]
        if original.is_agent_error and not any(rerun.is_agent_error for rerun in self._reruns):
            results[index] = replace(original, error=f"In a batch, and not again alone: {original.error}")
        return list(zip(specs, results, strict=True))
