"""Checks that an evaluation's rollouts are valid evidence: independent forks, distinct trials and a working agent."""

from collections.abc import Mapping
from dataclasses import replace

from navstress.core.records import Conditions, Rollout, RolloutSpec
from navstress.core.seeding import compute_hash
from navstress.evaluation.rollout_cache import EvaluationCoroutine, EvaluationError, RolloutCache
from navstress.evaluation.sham import convert_to_schedule, get_control

# A stochastic agent reproduces two different rollouts 7 times each with a probability of at most 2 / 4^8.
# The sizes vary because an agent that samples from a global generator in `act_batch` depends on its batch.
_AUDIT_BATCH_SIZES = (1, 2, 4)
_CLEAN_RERUN_COUNT = 10
_HEALTH_CHECK_ATTEMPTS = 3
_SHARED_STATE_MESSAGE = (
    "Looking ahead changes the agent's actions, so its forks share state, such as a global, a closure or "
    "a hook. Give it a fork() method that copies that state too."
)


def _is_reproducible(cache: RolloutCache, rollouts: Mapping[Conditions, Rollout]) -> EvaluationCoroutine[bool]:
    """Returns whether trial 0 under each of the conditions takes the same actions in every rerun."""
    for batch_size in _AUDIT_BATCH_SIZES:
        for conditions, expected in rollouts.items():
            labels = [f"{cache.repeat_label}audit {batch_size}.{index}" for index in range(batch_size)]
            specs = [RolloutSpec(cache.episode, conditions, 0, label) for label in labels]
            reruns = yield from cache.request_rollouts(specs)
            if any(rerun.actions != expected.actions for rerun in reruns):
                return False
    return True


def _can_succeed_clean(cache: RolloutCache) -> EvaluationCoroutine[bool]:
    for index in range(_CLEAN_RERUN_COUNT):
        (rerun,) = yield from cache.request_rollouts([replace(cache.clean_spec, repeat=f"after lookahead {index}")])
        if rerun.success:
            return True
    return False


def audit_lookahead(cache: RolloutCache, rollouts: Mapping[Conditions, Rollout]) -> EvaluationCoroutine[bool]:
    """Runs the controls of each lookahead, and returns whether a sham control fails trial 0.

    Args:
        cache: The evaluation's rollouts.
        rollouts: Trial 0 of each of the search's conditions that look ahead.

    Raises:
        EvaluationError: If the agent's forks provably share state.
    """
    has_sham_failed = False
    for conditions, guided in rollouts.items():
        schedule = convert_to_schedule(conditions, guided)
        replayed, sham = yield from cache.request_trials([(schedule, 0), (get_control(conditions, cache.baseline), 0)])
        has_sham_failed |= not sham.success
        # The same switches without forks must give the same rollout, unless a discarded branch raised.
        has_diverged = replayed.actions != guided.actions and not guided.error
        if has_diverged and (yield from _is_reproducible(cache, {schedule: replayed, conditions: guided})):
            raise EvaluationError(_SHARED_STATE_MESSAGE)
    # A deterministic agent that now fails its clean rollout has been corrupted for all later rollouts.
    may_be_corrupted = has_sham_failed and not cache.repeat_label and cache.clean_rollout.success
    if may_be_corrupted and not (yield from _can_succeed_clean(cache)):
        raise EvaluationError(_SHARED_STATE_MESSAGE)
    return has_sham_failed


def has_identical_trials(
    cache: RolloutCache, finding: Conditions, finding_rollout: Rollout, trial_numbers: range
) -> EvaluationCoroutine[bool]:
    """Returns whether neither the seeds nor the start poses changed a rollout, both clean and under `finding`.

    Args:
        cache: The evaluation's rollouts.
        finding: The conditions to confirm.
        finding_rollout: Trial 0 under `finding`.
        trial_numbers: The held-out trials. If there is only one, it is compared with trial 0.
    """
    for conditions, first_rollout in ((cache.baseline, cache.clean_rollout), (finding, finding_rollout)):
        rollouts = yield from cache.request_trials((conditions, number) for number in trial_numbers)
        if len(trial_numbers) == 1:
            rollouts.append(first_rollout)
        if len({(rollout.success, rollout.actions, rollout.poses) for rollout in rollouts}) != 1:
            return False
    return True


def check_agent_health(cache: RolloutCache) -> EvaluationCoroutine[None]:
    """Runs a new clean rollout if the agent raised in any rollout of `cache`, to detect an outage of its service.

    Raises:
        EvaluationError: If the agent raises in every attempt at that rollout.
    """
    failed_specs = sorted(repr(spec) for spec, rollout in cache.rollouts.items() if rollout.is_agent_error)
    if not failed_specs:
        return
    # The label depends on the failed rollouts, so a check that was stored before them is never reused.
    label = f"health check {compute_hash(failed_specs)}"
    for attempt in range(_HEALTH_CHECK_ATTEMPTS):
        (rollout,) = yield from cache.request_rollouts([replace(cache.clean_spec, repeat=f"{label}.{attempt}")])
        if not rollout.error:
            return
    raise EvaluationError(f"The agent now raises under clean conditions too: {rollout.error}")
