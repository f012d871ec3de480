"""Matches planned agents with those stored in a run directory, and chooses the default directory."""

import contextlib
import itertools
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from navstress.components import fingerprints
from navstress.core.redaction import redact_text
from navstress.core.seeding import compute_hash
from navstress.evaluation.determinism import NONDETERMINISM_NOTE
from navstress.evaluation.executors.base import Executor
from navstress.evaluation.reuse import NondeterministicAgentError, StaleResultsError, verify_stored_rollouts
from navstress.evaluation.sequential_comparison import DESIGN_KEY
from navstress.evaluation.store import DATABASE_FILE_NAME, ResultStore, StoredAgentTask
from navstress.runner.execution_options import ExecutionOptions
from navstress.runner.plan import AgentTaskPlan
from navstress.utils.filesystem import sanitize_file_name


def check_directory_kind(store: ResultStore, is_comparison: bool) -> None:
    """Keeps runs and sequential comparisons apart, since only the latest command's gates or design are evaluated.

    Raises:
        StaleResultsError: If `store` has results of the other kind.
    """
    records = store.load_runs()
    if not (records and store.has_results()) or is_comparison == (DESIGN_KEY in records[-1]["suite"]):
        return
    stored_kind, command = ("run", "compare") if is_comparison else ("comparison", "run")
    raise StaleResultsError(f"The directory holds a {stored_kind}, to which `navstress {command}` cannot add.")


def _mask_outputs(identity: Any, plan: AgentTaskPlan, stored: StoredAgentTask) -> dict[str, Any]:
    """Returns `identity` without the hashes of the files that the agent or the world writes."""
    masked_arguments = {
        key: fingerprints.mask_outputs(identity[key], arguments, stored.output_paths)
        for key, arguments in plan.arguments.items()
        if key in identity
    }
    return {**identity, **masked_arguments}


def match_stored_agent(store: ResultStore, plan: AgentTaskPlan) -> AgentTaskPlan:
    """Returns `plan` under the identity that it has in `store`, which is updated if it is writable.

    Raises:
        StaleResultsError: If `store` has results of a different agent under the same name.
    """
    stored = store.get_agent_task(plan.label, plan.task)
    if stored is None or not store.has_results(stored.id):
        return plan
    stored_identity = _mask_outputs(stored.identity, plan, stored)
    planned_identity = _mask_outputs(plan.identity, plan, stored)
    stored._replace(identity=stored_identity).check_identity(plan.label, planned_identity)
    if store.is_writable and stored_identity != stored.identity:
        store.set_identity(stored.id, stored_identity)
    return replace(plan, identity=planned_identity)


def verify_stored_agent(store: ResultStore, plan: AgentTaskPlan, options: ExecutionOptions) -> Executor | None:
    """Verifies that the stored results of `plan` have the current agent's inputs and behavior.

    Args:
        store: The run's store, open for writing.
        plan: The result of `match_stored_agent`.
        options: Where to run the agent, and whether the user chose to resume a nondeterministic one.

    Returns:
        The running executor, which the caller must close, or None if there are no stored results.

    Raises:
        StaleResultsError: If the agent has changed, or if it is nondeterministic and `options.resume` is false.
    """
    agent_task_id = store.find_agent_task(plan.label, plan.task, plan.identity)
    if agent_task_id is None or not store.has_results(agent_task_id):
        return None
    is_deterministic = NONDETERMINISM_NOTE not in store.load_notes(agent_task_id)
    if not (is_deterministic or options.resume):
        raise NondeterministicAgentError(plan.label)
    inputs = store.get_inputs(agent_task_id)
    references = store.get_reference_rollouts(agent_task_id)
    plan = replace(plan, worker_spec=replace(plan.worker_spec, known_inputs=tuple(inputs)))
    with contextlib.ExitStack() as stack:
        executor = options.start_executor(plan, options.count_results(plan))
        stack.callback(executor.close)
        is_verified = verify_stored_rollouts(
            plan.label,
            executor,
            references,
            inputs,
            plan.suite.limits,
            is_deterministic=is_deterministic,
            resume=options.resume,
        )
        if not is_verified:
            store.add_note(agent_task_id, NONDETERMINISM_NOTE)
            if not options.resume:
                raise NondeterministicAgentError(plan.label)
        stack.pop_all()
    return executor


def _get_directory_stem(plans: Sequence[AgentTaskPlan], shard: str | None) -> str:
    """Arguments count by their text, because a file that one names may be a log, which changes in every run."""
    identities = []
    for plan in plans:
        identity = {key: value for key, value in plan.identity.items() if key not in plan.arguments}
        arguments = [plan.worker_spec.agent.get_identity_arguments(), dict(plan.worker_spec.world.arguments)]
        identities.append((identity, fingerprints.get_argument_names(arguments)))
    return sanitize_file_name(" ".join([plans[0].label[:60], compute_hash(identities)[:8], shard or ""]))


def find_default_directories(plans: Sequence[AgentTaskPlan], shard: str | None) -> tuple[Path | None, Path]:
    """Returns the latest directory under `runs/` whose results `plans` may extend, if any, and one with no results."""
    stem = _get_directory_stem(plans, shard)
    existing_directories = []
    for number in itertools.count(1):
        new_directory = Path("runs", f"{stem}.{number}" if number > 1 else stem)
        if not (new_directory / DATABASE_FILE_NAME).exists():
            break
        existing_directories.append(new_directory)
    empty_directory = None
    for directory in reversed(existing_directories):
        with ResultStore.open_for_reading(directory) as store:
            try:
                for plan in plans:
                    match_stored_agent(store, plan)
            except StaleResultsError as error:
                if directory == existing_directories[-1]:
                    report_not_reused(directory, error)
                continue
            if store.has_results():
                return directory, empty_directory or new_directory
        empty_directory = empty_directory or directory
    return None, empty_directory or new_directory


def report_not_reused(directory: Path, error: StaleResultsError) -> None:
    """Prints to standard error why the results in `directory` are not reused."""
    print(redact_text(f"{directory} is not reused. {error.reason}"), file=sys.stderr)
