"""Helpers for the searches for a minimal failure, which request their retests and continue after a finding."""

from collections.abc import Generator, Sequence

from navstress.core.contracts import Proposal
from navstress.core.records import CLEAN, Conditions, Rollout

type SearchCoroutine[T] = Generator[Proposal, Sequence[Rollout], T]

ALL_RETESTS = 1_000_000
"""A retest count above any `controls.retests`, which requests every retest that the run allows."""
MAX_DIFFICULTY_SCORE = 1.0
"""The difficulty score of a failed rollout."""


def request_clean_rollout(baseline: Conditions = CLEAN) -> SearchCoroutine[Rollout]:
    """Returns the episode's rollout under the attack's `baseline`, which never counts as a finding."""
    rollouts = yield Proposal([baseline], judged=False)
    return rollouts[0]


def evaluate_conditions(conditions: Conditions, retests: int = 0) -> SearchCoroutine[Rollout]:
    """Returns a rollout under `conditions`, which is a failure only if the retests fail too.

    Args:
        conditions: The conditions to run.
        retests: The maximum number of further trials to run after a failure.
    """
    rollouts = yield Proposal([conditions], retests=retests)
    return rollouts[0]


def fails_retests(conditions: Conditions, retests: int) -> SearchCoroutine[bool]:
    """Returns whether the episode fails under `conditions`, and again in up to `retests` further trials."""
    rollout = yield from evaluate_conditions(conditions, retests)
    return not rollout.success


def compute_difficulty_score(rollout: Rollout, clean_rollout: Rollout) -> float:
    """Returns how much a perturbation hindered the agent, in [0, 1].

    Args:
        rollout: The perturbed rollout, of T steps.
        clean_rollout: The same episode's clean rollout, of T_clean steps.

    Returns:
        max(0, 1 - T_clean / T) for a success, and `MAX_DIFFICULTY_SCORE` for a failure.
    """
    if not rollout.success:
        return MAX_DIFFICULTY_SCORE
    return max(0.0, 1 - clean_rollout.steps / max(rollout.steps, 1))
