"""The public functions `run` and `demo`, which execute a plan in a run directory."""

import contextlib
import datetime
import functools
import importlib.metadata
import platform
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from navstress.components.fingerprints import map_files
from navstress.config.suite import Suite, WorldSettings
from navstress.core.redacted_output import redact_output
from navstress.core.redaction import redact_data, register_secrets
from navstress.evaluation.reuse import StaleResultsError
from navstress.evaluation.scheduler import Budget
from navstress.evaluation.store import ResultStore
from navstress.evaluation.stored_records import PlanSnapshot
from navstress.runner.execution_options import ExecutionOptions
from navstress.runner.gate_inheritance import inherit_gates
from navstress.runner.plan import AgentTaskPlan
from navstress.runner.plan_executor import PlanExecutor
from navstress.runner.plan_usage import PlanUsage
from navstress.runner.planner import plan_run
from navstress.runner.reporting import JUNIT_NAME, RunResult, finalize_run
from navstress.runner.run_directory import (
    check_directory_kind,
    find_default_directories,
    match_stored_agent,
    report_not_reused,
    verify_stored_agent,
)

_RECORDED_LIBRARIES = ("navstress", "numpy", "scipy", "numba", "torch", "mitsuba", "drjit")
_get_library_version = functools.cache(importlib.metadata.version)
_SNAPSHOT_KEY = "before_pilot"
"""The key of the `PlanSnapshot` in a pilot's run record."""


def build_run_record(suite: Suite, shard: str | None) -> dict[str, Any]:
    """Returns the record of a command, without the components' arguments, which each identity holds."""
    settings = suite.model_dump(mode="json", exclude={"agents", "agent", "bridge"})
    settings["world"] = {key: settings["world"][key] for key in WorldSettings.model_fields}
    register_secrets(settings)
    library_versions = {name: _get_library_version(name) for name in _RECORDED_LIBRARIES}
    return {
        "started": datetime.datetime.now(datetime.UTC).isoformat(),
        "suite": redact_data(map_files(settings, lambda text, _: Path(text).name), use_registry=False),
        "shard": shard,
        "versions": {"python": platform.python_version()} | library_versions,
        "machine": f"{platform.system()} {platform.machine()}",
    }


def create_progress_bar(plans: Sequence[AgentTaskPlan], options: ExecutionOptions) -> tqdm:
    """Returns a progress bar that counts the results of `plans`."""
    return tqdm(
        total=sum(map(options.count_results, plans)),
        unit="result",
        smoothing=0,
        miniters=0,
        mininterval=0.2 if sys.stderr.isatty() else 20,
        disable=not options.progress,
    )


class Execution(NamedTuple):
    """The outcome of `compute_missing_results`.

    Attributes:
        plans: The plans, with the identities under which they are stored.
        usages: The work that was done for each of `plans`.
        budget: The steps and the time that all of them used.
        progress_bar: The command's progress bar, which is still open.
    """

    plans: list[AgentTaskPlan]
    usages: list[PlanUsage]
    budget: Budget
    progress_bar: tqdm


def _add_run_record(store: ResultStore, suite: Suite, options: ExecutionOptions) -> PlanSnapshot | None:
    """Stores the command's record. For a run that follows pilots, it returns the store's state before them."""
    records = store.load_runs()
    snapshot = records[-1].get(_SNAPSHOT_KEY) if records else None
    run_records = [record for record in records if _SNAPSHOT_KEY not in record]
    record = inherit_gates(build_run_record(suite, options.shard), suite, run_records)
    if options.pilot_episodes:
        store.add_run(record | {_SNAPSHOT_KEY: list(snapshot or store.take_plan_snapshot())})
        return None
    store.add_run(record)
    return PlanSnapshot(*snapshot) if snapshot else None


@contextlib.contextmanager
def compute_missing_results(
    plans: list[AgentTaskPlan], run_directory: Path, options: ExecutionOptions
) -> Iterator[Execution]:
    """Computes the results that `run_directory` lacks of `plans`, and keeps it locked until the block ends.

    Raises:
        StaleResultsError: If the stored results are another agent's.
    """
    suite = plans[0].suite
    budget = Budget(suite.limits, call_limiter=plans[0].worker_spec.call_limiter)
    with ResultStore.open_for_writing(run_directory) as store, contextlib.ExitStack() as stack:
        executor_stack = stack.enter_context(contextlib.ExitStack())
        check_directory_kind(store, is_comparison=False)
        (run_directory / JUNIT_NAME).unlink(missing_ok=True)  # An earlier pass must not outlive an aborted run.
        plans = [match_stored_agent(store, plan) for plan in plans]
        progress_bar = stack.enter_context(create_progress_bar(plans, options))
        if store.has_results():
            progress_bar.set_description("Verifying the stored results")
        # All agents are verified before anything is added. The first is verified last, and keeps its executor.
        executor = None
        for plan in reversed(plans):
            executor_stack.close()
            executor = verify_stored_agent(store, plan, options)
            if executor:
                executor_stack.callback(executor.close)
        store.delete_empty_plans()
        snapshot = _add_run_record(store, suite, options)
        plan_executors = [PlanExecutor(plan, store, run_directory, options, budget, progress_bar) for plan in plans]
        if snapshot:  # A pilot does not commit the directory to its attacks and episodes.
            store.restore_plans(snapshot, [attack_id for item in plan_executors for attack_id in item.attack_ids])
        for plan, plan_executor in zip(plans, plan_executors, strict=True):
            plan_executor.execute(executor)
            executor_stack.close()
            executor = None
            match_stored_agent(store, plan)  # The rollouts have shown which arguments name outputs.
        yield Execution(plans, [plan_executor.usage for plan_executor in plan_executors], budget, progress_bar)
        progress_bar.set_description("", refresh=False)


def _execute_in_directory(plans: list[AgentTaskPlan], run_directory: Path, options: ExecutionOptions) -> RunResult:
    with compute_missing_results(plans, run_directory, options) as execution:
        execution.progress_bar.set_description("Writing the report")
        world_specs = {(plan.label, plan.task): plan.worker_spec.world for plan in execution.plans}
        return finalize_run(
            run_directory, execution.budget.is_exhausted, apply_gates=not options.shard, world_specs=world_specs
        )


def execute_in_run_directory[T](
    plans: list[AgentTaskPlan], out: str | Path | None, shard: str | None, execute: Callable[[Path], T]
) -> T:
    """Selects the run directory of `plans`, and returns the result of `execute` on it.

    Args:
        plans: The result of `plan_run`.
        out: The run directory. The default is the latest one with the same agents' results, or else a new one.
        shard: `I/N`, or None.
        execute: Runs in a directory. It raises `StaleResultsError` if the stored results are another agent's.
    """
    if out:
        return execute(Path(out))
    latest_directory, new_directory = find_default_directories(plans, shard)
    if latest_directory:
        try:
            return execute(latest_directory)
        except StaleResultsError as error:
            report_not_reused(latest_directory, error)
    return execute(new_directory)


@redact_output()
def execute_plan(plans: list[AgentTaskPlan], out: str | Path | None, **option_values: Any) -> RunResult:
    """Runs whatever a run directory lacks of a plan.

    Args:
        plans: The result of `plan_run`.
        out: The run directory. The default is the latest one with the same agents' results, or else a new one.
        **option_values: The fields of `ExecutionOptions`.
    """
    options = ExecutionOptions(**option_values)
    options.validate(plans[0])
    return execute_in_run_directory(
        plans, out, options.shard, lambda run_directory: _execute_in_directory(plans, run_directory, options)
    )


@redact_output()
def run(
    suite: str | Path | None = None,
    *,
    agent: object = None,
    world: str | Path | None = None,
    task: str | None = None,
    attacks: Sequence[str] | None = None,
    episodes: int | None = None,
    episode_file: str | Path | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    shard: str | None = None,
    cluster: str | None = None,
    retry_errors: bool = False,
    resume: bool = False,
    out: str | Path | None = None,
    progress: bool = True,
) -> RunResult:
    """Evaluates an agent, clean and under attacks, and writes `report.html`. The same call resumes the run.

    Args:
        suite: A TOML file, or the name of a built-in suite. The other arguments override it.
        agent: A built-in name, `file.py:Class` or `module:Class`. A class, a factory or an instance runs in this
            process.
        world: `homes`, a procedural scene such as `test-3`, a scene file, an adapter's name, or `file.py:Class`.
        task: `objectnav`, `pointnav`, `imagenav`, `fetch`, `roomvisit`, `route` or a plug-in's name.
        attacks: Attack names, or `file.py:Class`.
        episodes: The number of episodes. The default is 200, or all of an episode file.
        episode_file: A file of episodes in navstress's, CHORES's, Habitat's or VLN-CE's format.
        seed: The seed from which every other seed is derived.
        settings: The suite's keys in dotted form, such as `{"sila.step": 0.1}`.
        workers: The number of worker processes. With 0 the agent runs in this process.
        shard: `I/N`, to run every Nth episode.
        cluster: The address of a Dask scheduler.
        retry_errors: Whether to run stored errors again.
        resume: Whether to reuse the stored rollouts of a nondeterministic agent, which cannot be verified.
        out: The run directory. The default is under `runs/`, and is named for the agent and its settings.
        progress: Whether to show a progress bar.

    Returns:
        Everything that the run directory holds, with the results of its gates.

    Raises:
        NavstressError: If the input is invalid, the stored results are another agent's, or every rollout fails with
            an error.

    Examples:
        >>> import navstress
        >>> result = navstress.run(agent="examples/my_agent.py:Cautious", attacks=["margin"], episodes=2)
        >>> for row in result.rows:
        ...     print(row["attack"], row["success_rate"], row["asr_confirmed"])
    """
    plans = plan_run(
        suite,
        agent,
        settings,
        world=world,
        tasks=task,
        attacks=attacks,
        episodes=episodes,
        episode_file=episode_file,
        seed=seed,
    )
    return execute_plan(
        plans,
        out,
        workers=workers,
        shard=shard,
        cluster=cluster,
        retry_errors=retry_errors,
        resume=resume,
        progress=progress,
    )


def demo(out: str | Path | None = None, progress: bool = True) -> RunResult:
    """Runs the `demo` suite, which searches a few scenes for everyday light in which `mapper` fails.

    Args:
        out: The run directory. The default is under `runs/`.
        progress: Whether to show a progress bar.
    """
    return run("demo", out=out, progress=progress)
