"""Runs a sequential comparison block by block, with both agents kept running."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, override

from navstress.core.errors import InputError
from navstress.core.records import Episode
from navstress.evaluation.executors.base import Executor
from navstress.evaluation.level_survey import survey_levels
from navstress.evaluation.paired_outcomes import MARGIN_ATTACKS, ComparedCondition
from navstress.evaluation.results import Results
from navstress.evaluation.scheduler import MAX_INITIAL_ERRORS, Budget, Job
from navstress.evaluation.sequential_comparison import DESIGN_KEY, Block, ComparisonDesign, ComparisonState, RowDesign
from navstress.evaluation.store import ResultStore
from navstress.evaluation.stored_records import CLEAN_ATTACK_NAME
from navstress.runner.execution import build_run_record, create_progress_bar
from navstress.runner.execution_options import ExecutionOptions
from navstress.runner.gate_inheritance import inherit_gates
from navstress.runner.plan import AgentTaskPlan, AttackPlan
from navstress.runner.plan_executor import PlanExecutor
from navstress.runner.reporting import JUNIT_NAME, RunResult, finalize_run
from navstress.runner.run_directory import check_directory_kind, match_stored_agent, verify_stored_agent


def _restrict_levels(attack_plan: AttackPlan, row: RowDesign, levels: Sequence[ComparedCondition]) -> AttackPlan:
    """Drops the levels of a sweep that have passed. The stored settings, and so the row, stay the same."""
    if not (attack_plan.attack and row.skips_passed_levels):
        return attack_plan
    return attack_plan._replace(attack=attack_plan.attack.model_copy(update={"levels": tuple(levels)}))


def _plan_block(plan: AgentTaskPlan, design: ComparisonDesign, block: Block) -> list[AgentTaskPlan]:
    """Returns one agent's part of `block` for one task. Only a margin attack, which needs them, gets retests."""
    row_indices = [index for index, row in enumerate(design.rows) if row.task == plan.task]
    attack_plans = [
        _restrict_levels(attack_plan, design.rows[index], block.levels_by_row[index])
        for index, attack_plan in zip(row_indices, plan.attack_plans, strict=True)
        if index in block.levels_by_row
    ]
    block_plans = []
    for is_margin, overrides in ((False, {"retests": 0, "search_steps": None}), (True, {})):
        group = [attack_plan for attack_plan in attack_plans if (attack_plan.name in MARGIN_ATTACKS) == is_margin]
        controls = plan.suite.controls.model_copy(update=overrides)
        suite = plan.suite.model_copy(update={"episodes": min(block.end, plan.episode_count), "controls": controls})
        if group:
            block_plans.append(replace(plan, suite=suite, attack_plans=group))
    return block_plans


class _SurveyExecutor(PlanExecutor):
    """Executes a plan that has only sweeps, without clean rollouts."""

    @override
    def _create_job(self, attack_id: int, episode: Episode, attack: Any) -> Job:
        job = super()._create_job(attack_id, episode, attack)
        suite = self._plan.suite
        repeat_label = self._get_repeat_label(attack_id)
        return replace(job, evaluation=survey_levels(episode, attack, suite.controls, suite.seed, repeat_label))


class _ComparisonExecutor:
    """The state of one command. `exit_stack` closes its executors and its progress bar."""

    def __init__(
        self,
        plans: Sequence[AgentTaskPlan],
        design: ComparisonDesign,
        store: ResultStore,
        run_directory: Path,
        options: ExecutionOptions,
        exit_stack: contextlib.ExitStack,
    ) -> None:
        self._plans = [match_stored_agent(store, plan) for plan in plans]
        self._design = design
        self._store = store
        self._run_directory = run_directory
        self._options = options
        self._exit_stack = exit_stack
        self._executors: dict[tuple[str, str], Executor] = {}
        self._progress_bar = exit_stack.enter_context(create_progress_bar(plans, options))
        self.budget = Budget(plans[0].suite.limits, call_limiter=plans[0].worker_spec.call_limiter)

    def _add_executor(self, plan: AgentTaskPlan, executor: Executor) -> None:
        self._exit_stack.callback(executor.close)
        self._executors[plan.label, plan.task] = executor

    def verify_agents(self) -> None:
        """Verifies each agent that has stored results, before anything is added."""
        if self._store.has_results():
            self._progress_bar.set_description("Verifying the stored results")
        for plan in self._plans:
            executor = verify_stored_agent(self._store, plan, self._options)
            if executor:
                self._add_executor(plan, executor)

    def _start_agents(self) -> None:
        """Builds the agents that are not running, and rejects a pair that no rollout could make comparable."""
        self._progress_bar.set_description("Starting workers and building the agents")
        for plan in self._plans:
            if (plan.label, plan.task) not in self._executors:
                self._add_executor(plan, self._options.start_executor(plan, self._design.block_size))
            plan.require_capabilities(self._executors[plan.label, plan.task].worker_info.capabilities)
        for task in dict.fromkeys(plan.task for plan in self._plans):
            baseline, candidate = (
                self._executors[label, task].worker_info for label in (self._design.baseline, self._design.candidate)
            )
            for key, values in {
                "robot": (baseline.robot.name, candidate.robot.name),
                "resolution": (baseline.resolution, candidate.resolution),
            }.items():
                if values[0] != values[1]:
                    raise InputError(
                        f"The {key} is {values[0]} for the baseline and {values[1]} for the candidate. "
                        f"Set world.{key} to give both the same."
                    )

    def _delete_errors(self) -> None:
        """Deletes the errors once, so that their blocks are incomplete and run again in order."""
        for plan in self._plans:
            agent_task_id = self._store.find_agent_task(plan.label, plan.task, plan.identity)
            if agent_task_id is not None:
                episode_ids = self._store.load_episodes(agent_task_id)
                attack_ids = [
                    self._store.find_attack_id(agent_task_id, row.name, row.settings) for row in plan.attack_plans
                ]
                self._store.delete_errors(agent_task_id, filter(None, attack_ids), episode_ids)

    def _find_next_block(self) -> Block | None:
        return ComparisonState(Results([self._run_directory]), self._design).next_block

    def _run_block(self, block: Block) -> None:
        for record in block.partial_records:
            self._store.delete_results(record)
        options = self._options._replace(retry_errors=False, progress=False)
        rows = [self._design.rows[index] for index in block.levels_by_row]
        clean_tasks = {row.task for row in rows if row.needs_clean_rollouts}
        for index, plan in enumerate(self._plans):
            executor_class = PlanExecutor if plan.task in clean_tasks else _SurveyExecutor
            for block_plan in _plan_block(plan, self._design, block):
                plan_executor = executor_class(
                    block_plan, self._store, self._run_directory, options, self.budget, self._progress_bar
                )
                plan_executor.execute(self._executors[plan.label, plan.task])
            self._plans[index] = match_stored_agent(self._store, plan)  # The rollouts show which arguments are outputs.

    def _run_initial_episodes(self, block: Block) -> None:
        """Runs the first clean episodes of both agents, so that a broken candidate does not wait for a whole block."""
        rows = self._design.rows
        clean_rows = {
            index: levels for index, levels in block.levels_by_row.items() if rows[index].attack == CLEAN_ATTACK_NAME
        }
        end = min(MAX_INITIAL_ERRORS, block.end)
        self._run_block(block._replace(end=end, levels_by_row=clean_rows, partial_records=[]))

    def _report_progress(self, block: Block) -> None:
        """Sets the progress bar's total to the results that remain if no further test is decided."""
        design, start = self._design, block.end - self._design.block_size
        remaining_count = 2 * sum(design.rows[index].episodes - start for index in block.levels_by_row)
        self._progress_bar.total = self._progress_bar.n + remaining_count
        if start and self._options.progress:
            open_count = sum(map(len, block.levels_by_row.values()))
            message = f"Undecided after {start} episodes: {open_count} of {block.test_count} conditions"
            self._progress_bar.write(message, file=sys.stderr)

    def run_blocks(self) -> None:
        """Runs blocks until the comparison ends or the budget is exhausted."""
        if self._options.retry_errors:
            self._delete_errors()
        previous_block, block = None, self._find_next_block()
        if block:
            self._start_agents()
        while block and block != previous_block:  # A block remains incomplete if the budget is exhausted.
            self._report_progress(block)
            if block.end == self._design.block_size:
                self._run_initial_episodes(block)
            self._run_block(block)
            previous_block, block = block, self._find_next_block()
        self._progress_bar.total = self._progress_bar.n
        self._progress_bar.set_description("", refresh=False)


def execute_comparison(
    plans: Sequence[AgentTaskPlan],
    design: ComparisonDesign,
    options: ExecutionOptions,
    page_path: Path | None,
    run_directory: Path,
) -> RunResult:
    """Runs whatever `run_directory` lacks of a sequential comparison, and writes its report.

    Args:
        plans: With `design`, the result of `plan_comparison`.
        design: The comparison's design, which is stored with the run.
        options: Where to run the agents.
        page_path: A file for the comparison's own page, or None.
        run_directory: The run directory.
    """
    suite = plans[0].suite
    with ResultStore.open_for_writing(run_directory) as store:
        check_directory_kind(store, is_comparison=True)
        (run_directory / JUNIT_NAME).unlink(missing_ok=True)  # An earlier pass must not outlive an aborted run.
        with contextlib.ExitStack() as exit_stack:
            executor = _ComparisonExecutor(plans, design, store, run_directory, options, exit_stack)
            executor.verify_agents()
            store.delete_empty_plans()
            record = inherit_gates(build_run_record(suite, None), suite, store.load_runs())
            store.add_run(record | {"suite": record["suite"] | {DESIGN_KEY: design.model_dump(mode="json")}})
            executor.run_blocks()
        world_specs = {(plan.label, plan.task): plan.worker_spec.world for plan in plans}
        return finalize_run(
            run_directory,
            executor.budget.is_exhausted,
            apply_gates=True,
            world_specs=world_specs,
            comparison_page=page_path,
        )
