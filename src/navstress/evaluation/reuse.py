"""Decides whether stored rollouts belong to the agent that is running now."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from navstress.core.errors import ErrorRateExceededError, InputError
from navstress.core.input_recorder import FILE, WRITTEN
from navstress.core.records import CLEAN, Rollout, RolloutSpec
from navstress.core.seeding import derive_seed
from navstress.evaluation.executors.base import Executor, ResourceLimits

type InputKey = tuple[str, str, str]
"""The process, the kind and the name of a module, a file or an environment variable."""

REFERENCE_COUNT = 4
"""Stored rollouts that are run again. One more run tells a changed agent from a nondeterministic one."""
_REPEATS_ON_RESUME = 60
"""They reveal, with a probability of 95%, an agent that deviates in 5% of its rollouts."""
_MAX_LISTED_INPUTS = 5


@dataclass(frozen=True)
class RolloutWithInputs(Rollout):
    """A rollout that carries what its worker has used since it last reported. The store keeps that apart.

    Attributes:
        inputs: The (process, kind, name, hash) of each module, file and environment variable.
    """

    inputs: tuple[tuple[str, str, str, str], ...] = field(default=(), repr=False)


class StaleResultsError(InputError):
    """The stored results are, or may be, those of another agent, world or configuration."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason} For a new run, choose another directory with --out.")
        self.reason = reason


class NondeterministicAgentError(StaleResultsError):
    """The user has not chosen to reuse results that cannot be verified."""

    def __init__(self, agent_name: str) -> None:
        super().__init__(
            f"{agent_name!r} is nondeterministic, so nothing can show that it is the agent whose results are stored. "
            "If it is unchanged, add --resume to reuse them."
        )


def score_reference_candidate(trial: RolloutSpec, rollout: Rollout, trial_key: str) -> dict[int, float]:
    """Returns the score of a rollout for each reference slot that it can fill. The highest score keeps the slot.

    The first slots hold the rollouts that a change of the agent is most likely to alter: the longest clean success,
    the darkest attacked success, the mildest attacked failure and the brightest attacked success. Pseudo-random clean
    rollouts replace those that the run lacks.
    """
    if trial.conditions == CLEAN:
        spare_slots = range(REFERENCE_COUNT, 3 * REFERENCE_COUNT)
        scores: dict[int, float] = {slot: derive_seed(trial_key, slot) for slot in spare_slots}
        return scores | {0: rollout.steps if rollout.success else -1}
    mean_level = trial.conditions.level * (1 - rollout.dark_fraction)
    return {1: -mean_level, 3: mean_level} if rollout.success else {2: -abs(mean_level - 1)}


def find_changed_inputs(stored: Mapping[InputKey, str], current: Mapping[InputKey, str]) -> list[InputKey]:
    """Returns the inputs in `current` that have another hash in `stored`. Files that a process writes are outputs."""
    return [
        key
        for key, checksum in current.items()
        if stored.get(key, checksum) != checksum and WRITTEN not in (checksum, stored[key])
    ]


def format_inputs(keys: Sequence[InputKey]) -> str:
    """Returns the first few of `keys` as text for an error message."""
    names = [f"{kind} {name}" + (f" (in {process})" if process else "") for process, kind, name in keys]
    unlisted_count = len(names) - _MAX_LISTED_INPUTS
    return ", ".join(names[:_MAX_LISTED_INPUTS]) + (f" and {unlisted_count} more" if unlisted_count > 0 else "")


def collect_inputs(rollouts: Iterable[Rollout]) -> dict[InputKey, str]:
    """Returns the hash of each input that `rollouts` report."""
    entries = [entry for rollout in rollouts if isinstance(rollout, RolloutWithInputs) for entry in rollout.inputs]
    entries.sort(key=lambda entry: entry[3] == WRITTEN)  # a file that is both read and written is an output
    return {(process, kind, name): checksum for process, kind, name, checksum in entries}


def _run_trials(executor: Executor, trials: Sequence[RolloutSpec], limits: ResourceLimits) -> list[Rollout]:
    """Retries errors that are not the agent's own, which say nothing about its behavior."""
    rollouts: dict[RolloutSpec, Rollout] = {}
    for attempt in range(limits.retries + 1):
        pending = [trial for trial in trials if trial not in rollouts]
        for trial in pending:
            executor.submit(trial)
        finished: dict[RolloutSpec, Rollout] = {}
        while len(finished) < len(pending):
            finished.update(executor.collect())
        errors = [rollout.error for rollout in finished.values() if rollout.error and not rollout.is_agent_error]
        rollouts |= {trial: rollout for trial, rollout in finished.items() if rollout.error not in errors}
        if not errors:
            return [rollouts[trial] for trial in trials]
        if attempt < limits.retries:
            time.sleep(limits.backoff * 2**attempt)
    raise ErrorRateExceededError(
        f"Cannot verify the stored results, because a rollout failed with an error: {errors[0]}\n"
        "Nothing has changed. Once the cause is gone, run the same command again."
    )


def _get_behavior(rollout: Rollout) -> tuple[tuple[str, ...], bool]:
    return rollout.actions, rollout.success


def _check_inputs(agent_name: str, stored: Mapping[InputKey, str], rollouts: Sequence[Rollout]) -> None:
    """Stored trials of an unchanged agent read no new content, so a file with an unknown hash is a change too."""
    current = collect_inputs(rollouts)
    known_checksums = {WRITTEN, *stored.values()}
    new_files = [key for key in current if key[1] == FILE and key not in stored and current[key] not in known_checksums]
    changed = find_changed_inputs(stored, current) + new_files
    if changed:
        raise StaleResultsError(f"The results of {agent_name!r} were stored with another {format_inputs(changed)}.")


def _describe_change(agent_name: str, trial: RolloutSpec, stored: Rollout, current: Rollout) -> str:
    divergence_step = current.find_divergence_step(stored)
    if current.error:
        difference = f"ends in an error ({current.error})"
    elif divergence_step is None:
        difference = "has another outcome"
    else:
        difference = f"diverges at step {divergence_step + 1}"
    conditions = "clean" if trial.conditions == CLEAN else "attacked"
    return (
        f"The behavior of {agent_name!r} has changed since its results were stored: "
        f"the {conditions} rollout of episode {trial.episode.id} now {difference}."
    )


def verify_stored_rollouts(
    agent_name: str,
    executor: Executor,
    references: Sequence[tuple[RolloutSpec, Rollout]],
    stored_inputs: Mapping[InputKey, str],
    limits: ResourceLimits,
    *,
    is_deterministic: bool,
    resume: bool,
) -> bool:
    """Runs the reference trials again, and compares the agent's inputs and actions with the stored ones.

    Args:
        agent_name: The name to use in errors.
        executor: Runs the current agent, and reports the current hashes of `stored_inputs`.
        references: At most `REFERENCE_COUNT` stored rollouts.
        stored_inputs: The hashes when the stored rollouts ran.
        limits: Has the number of retries and their back-off.
        is_deterministic: If false, actions cannot be compared, and one rollout is run for its inputs.
        resume: Whether the user has said that the agent may be nondeterministic. A rollout that differs is then
            repeated many times, so that an agent which is random only rarely is not taken for a changed one.

    Returns:
        Whether the behavior was verified. It is not for a nondeterministic agent.

    Raises:
        StaleResultsError: If an input or the behavior has changed.
        ErrorRateExceededError: If a reference trial cannot be run.
    """
    references = references if is_deterministic else references[:1]
    rollouts = _run_trials(executor, [trial for trial, _ in references], limits)
    _check_inputs(agent_name, stored_inputs, rollouts)
    if not is_deterministic:
        return False
    for (trial, stored), current in zip(references, rollouts, strict=True):
        if _get_behavior(current) == _get_behavior(stored):
            continue
        for _ in range(_REPEATS_ON_RESUME if resume else 1):
            (repeated,) = _run_trials(executor, [trial], limits)
            if _get_behavior(repeated) != _get_behavior(current):
                return False
        hint = "" if resume else " If the agent is unchanged but nondeterministic, add --resume."
        raise StaleResultsError(_describe_change(agent_name, trial, stored, current) + hint)
    return True
