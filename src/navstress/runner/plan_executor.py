"""Computes and stores the missing results of one agent on one task."""

import contextlib
import functools
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

from tqdm import tqdm

from navstress.attacks.base import BaseAttack, PreparationError
from navstress.components.fingerprints import map_files
from navstress.core.contracts import Attack
from navstress.core.records import Episode
from navstress.core.seeding import derive_seed
from navstress.evaluation.confirmation import merge_confirmation, select_findings_to_confirm
from navstress.evaluation.determinism import DETERMINISM_PROBE_EPISODES, NONDETERMINISM_NOTE, probe_determinism
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.evaluator import evaluate_episode, make_error_result
from navstress.evaluation.executors.base import Executor, WorkerInfo
from navstress.evaluation.scheduler import Budget, Job, Scheduler
from navstress.evaluation.store import ResultStore
from navstress.evaluation.stored_records import RuntimeMetadata, format_repeat_label, parse_repeat_label
from navstress.reports.formatting import format_count
from navstress.reports.tables import strip_control_characters
from navstress.runner.attack_preparation import PreparationInterruptedError, RunPreparationContext
from navstress.runner.execution_options import ExecutionOptions, get_shard_indices
from navstress.runner.plan import AgentTaskPlan
from navstress.runner.plan_usage import PlanUsage
from navstress.runner.search_history import SearchHistory
from navstress.utils.validation import parse_resolution

type _PreparedAttack = Attack | PreparationError | None
"""An attack that is ready for its episode, the reason why it cannot be, or None for the clean row."""
type _Evaluation = tuple[int, Episode, _PreparedAttack]
"""The attack ID, the episode and the attack of one result."""


class _ResultKey(NamedTuple):
    """Identifies the result of one attack on one episode."""

    episode_index: int
    attack_id: int


class PlanExecutor:
    """Executes one `AgentTaskPlan`. Construction stores the plan, so that work which never starts shows as pending.

    Args:
        plan: The agent, the task and the attacks.
        store: The run's store, open for writing.
        run_directory: The directory of `store`.
        options: Where and how to run.
        budget: The steps and the time that the command has used, which all its plans share.
        progress_bar: Counts the command's results.

    Attributes:
        usage: The work that `execute` has done.
    """

    def __init__(
        self,
        plan: AgentTaskPlan,
        store: ResultStore,
        run_directory: Path,
        options: ExecutionOptions,
        budget: Budget,
        progress_bar: tqdm,
    ) -> None:
        self.usage = PlanUsage()
        self._plan = plan
        self._store = store
        self._run_directory = run_directory
        self._options = options
        self._budget = budget
        self._progress_bar = progress_bar
        self._indices = get_shard_indices(plan.episode_count, options.shard)
        self._agent_task_id = store.add_agent_task(plan.label, plan.task, plan.identity)
        self._attacks = {
            store.add_attack_record(self._agent_task_id, name, variant, settings, plan.episode_count): attack
            for name, variant, settings, attack in plan.attack_plans
        }
        self._history = SearchHistory(self._attacks, store)
        self._unconfirmed_results: dict[_ResultKey, EpisodeResult] = {}

    @property
    def attack_ids(self) -> list[int]:
        """The IDs of the plan's rows in the store."""
        return list(self._attacks)

    def execute(self, executor: Executor | None) -> None:
        """Computes the missing results and then confirms their mildest findings, until the budget is exhausted.

        Args:
            executor: An executor that already runs the agent. If None, one is started if there is any work.
        """
        with contextlib.ExitStack() as stack:
            for result_keys, confirm in self._iterate_phases():
                if self._budget.is_exhausted:
                    return
                if executor is None:
                    self._progress_bar.set_description("Starting workers and building the agent")
                    executor = self._options.start_executor(self._plan, len(result_keys))
                    stack.callback(executor.close)
                start_time = time.monotonic()
                self._evaluate_results(executor, result_keys, confirm)
                self.usage.seconds += time.monotonic() - start_time

    def _iterate_phases(self) -> Iterator[tuple[list[_ResultKey], bool]]:
        """Yields the results to evaluate next, and whether they are stored ones whose findings are to be confirmed."""
        missing_keys = self._find_missing_results()
        self._report_stored_results(self._options.count_results(self._plan) - len(missing_keys))
        if missing_keys:
            yield missing_keys, False
        # A finding may stay unconfirmed, so no result is evaluated again more than once.
        attempted_keys: set[_ResultKey] = set()
        while not self._options.pilot_episodes:
            self._unconfirmed_results = dict(self._select_unconfirmed_results())
            selected_keys = [key for key in self._unconfirmed_results if key not in attempted_keys]
            if not selected_keys:
                return
            attempted_keys.update(selected_keys)
            yield selected_keys, True

    def _find_missing_results(self) -> list[_ResultKey]:
        """Returns the results that the shard lacks. For a pilot they are those of a random sample of episodes."""
        stored_episodes = self._store.load_episodes(self._agent_task_id).values()
        ids_by_index = {episode.number: episode.id for episode in stored_episodes if episode.number in self._indices}
        if self._options.retry_errors:
            self._store.delete_errors(self._agent_task_id, self._attacks, ids_by_index.values())
        evaluated_ids = {attack_id: self._store.load_evaluated_episode_ids(attack_id) for attack_id in self._attacks}
        missing_keys = [
            _ResultKey(index, attack_id)
            for index in self._indices
            for attack_id in self._attacks
            if ids_by_index.get(index) not in evaluated_ids[attack_id]
        ]
        self.usage.pending_count = len({key.episode_index for key in missing_keys})
        if self._options.pilot_episodes:
            missing_keys = self._sample_pilot_results(missing_keys)
        self.usage.missing_counts = Counter(key.episode_index for key in missing_keys)
        return missing_keys

    def _sample_pilot_results(self, missing_keys: list[_ResultKey]) -> list[_ResultKey]:
        """Each command draws its own sample, since the episodes of an interrupted pilot have fewer steps left."""
        indices = sorted({key.episode_index for key in missing_keys})
        # A search that learns across episodes needs the results of the earlier ones.
        if not any(self._history.get_length(attack_id, index) for index, attack_id in missing_keys):
            command_count = len(self._store.load_runs())
            purpose = "pilot" if command_count == 1 else f"pilot {command_count}"
            indices.sort(key=lambda index: derive_seed(self._plan.suite.seed, purpose, index))
        sampled_indices = set(indices[: self._options.pilot_episodes])
        return [key for key in missing_keys if key.episode_index in sampled_indices]

    def _select_unconfirmed_results(self) -> Iterator[tuple[_ResultKey, EpisodeResult]]:
        for attack_id in self._attacks:
            results = self._store.load_episode_results(attack_id)
            shard_results = (result for result in results if result.episode.number in self._indices)
            for result in select_findings_to_confirm(shard_results, self._plan.suite.controls.confirmations):
                yield _ResultKey(result.episode.number, attack_id), result

    def _evaluate_results(self, executor: Executor, result_keys: Sequence[_ResultKey], confirm: bool) -> None:
        plan, worker_info = self._plan, executor.worker_info
        plan.require_capabilities(worker_info.capabilities)
        # Every shard probes the same episodes, so all shards reach the same conclusion.
        needs_probe = plan.suite.savings.rollouts and any(self._attacks.values()) and not confirm
        probe_indices = range(min(DETERMINISM_PROBE_EPISODES, plan.episode_count) if needs_probe else 0)
        # A shard evaluates the episodes that its searches learn from, even if they belong to another shard.
        history_keys = set(map(_ResultKey._make, self._history.find_missing_results(result_keys)))
        result_keys = [*history_keys.union(result_keys)]
        indices = sorted({*probe_indices, *(key.episode_index for key in result_keys)})
        resolution = parse_resolution(worker_info.resolution)
        stored_episodes = self._store.load_episodes(self._agent_task_id)
        self._progress_bar.set_description("Confirming findings" if confirm else "Generating episodes")
        episodes = plan.get_episodes(indices, stored_episodes, worker_info.robot, resolution, executor=executor)
        episodes_by_index = dict(zip(indices, episodes, strict=True))

        self._store_metadata(worker_info, is_deterministic=True)
        sorted_keys = sorted(
            result_keys,
            key=lambda key: (
                self._history.get_length(key.attack_id, key.episode_index),
                episodes_by_index[key.episode_index].scene,
                key.episode_index,
                list(self._attacks).index(key.attack_id),
            ),
        )
        targets = [(attack_id, episodes_by_index[index]) for index, attack_id in sorted_keys]
        try:
            attacks = self._prepare_attacks(targets, worker_info)
        except PreparationInterruptedError:
            return
        evaluations = [(*target, attack) for target, attack in zip(targets, attacks, strict=True)]
        scheduler = Scheduler(self._store, self._agent_task_id, executor, self._budget, self._update_progress)
        if confirm:
            scheduler.run(self._iterate_ready_jobs(evaluations))
        else:
            probe_episodes = [episodes_by_index[index] for index in probe_indices]
            scheduler.run(self._iterate_jobs(evaluations, probe_episodes, worker_info))
        self.usage.steps_by_episode += scheduler.steps_by_episode

    def _iterate_jobs(
        self, evaluations: list[_Evaluation], probe_episodes: list[Episode], worker_info: WorkerInfo
    ) -> Iterator[Job | None]:
        """Yields the determinism probe, clean evaluations that fill its batch, and the rest once it has completed."""
        early_indices: list[int] = []
        if probe_episodes:
            self._progress_bar.set_description("Loading scenes and probing determinism")
            probe_results: list[bool] = []

            def store_probe_result(is_deterministic: bool) -> None:
                self._store_metadata(worker_info, is_deterministic)
                probe_results.append(is_deterministic)

            yield Job(probe_determinism(probe_episodes), store_probe_result)
            clean_indices = [index for index, (*_, attack) in enumerate(evaluations) if attack is None]
            for index in clean_indices[: worker_info.batch_size]:
                if probe_results:
                    break
                early_indices.append(index)
                yield self._create_job(*evaluations[index])
            while not probe_results:
                yield None
        self._progress_bar.set_description(f"Evaluating {strip_control_characters(self._plan.label)}")
        yield from self._iterate_ready_jobs(
            evaluation for index, evaluation in enumerate(evaluations) if index not in early_indices
        )

    def _iterate_ready_jobs(self, evaluations: Iterable[_Evaluation]) -> Iterator[Job | None]:
        """Yields each job once the results that it learns from are complete, and None until then."""
        for attack_id, episode, attack in evaluations:
            while self._history.select_episodes(attack_id, episode.number) is None:
                yield None
            yield self._create_job(attack_id, episode, attack)

    def _prepare_attacks(
        self, missing: Sequence[tuple[int, Episode]], worker_info: WorkerInfo
    ) -> list[_PreparedAttack]:
        context = RunPreparationContext(
            self._plan,
            worker_info,
            self._run_directory / "patches",
            should_stop=lambda: self._budget.is_exhausted,
            progress=self._options.progress,
        )
        prepared_attacks: list[_PreparedAttack] = []
        with contextlib.closing(context):
            for attack_id, episode in missing:
                attack = self._attacks[attack_id]
                try:
                    prepared_attacks.append(attack.prepare(context, episode) if attack else None)
                except PreparationError as error:
                    prepared_attacks.append(error)
        self._progress_bar.unpause()
        return prepared_attacks

    def _get_repeat_label(self, attack_id: int) -> str:
        """Returns the label in the stored keys of an attack's rollouts, which is empty if attacks share them."""
        reuses_rollouts = self._plan.suite.savings.rollouts and self.usage.is_deterministic
        return "" if reuses_rollouts else format_repeat_label(attack_id)

    def _create_job(self, attack_id: int, episode: Episode, attack: _PreparedAttack) -> Job:
        """Returns the job that computes a missing result, or confirms one of `_unconfirmed_results`."""
        suite = self._plan.suite
        history_indices = self._history.select_episodes(attack_id, episode.number) or ()
        stored_result = self._unconfirmed_results.get(_ResultKey(episode.number, attack_id))
        if isinstance(attack, PreparationError):
            evaluation = make_error_result(episode, attack)
        else:
            if history_indices and isinstance(attack, BaseAttack):
                attack = cast(Attack, attack.learn_from(self._history.get_samples(attack_id, history_indices)))
            # A stored search keeps its rollouts, even if the agent has since proved nondeterministic.
            repeat_label = (
                parse_repeat_label(stored_result.repeat) if stored_result else self._get_repeat_label(attack_id)
            )
            evaluation = evaluate_episode(
                episode, attack, suite.controls, suite.seed, repeat_label, bool(stored_result)
            )
        if stored_result:
            return Job(evaluation, functools.partial(self._store_confirmation, attack_id, stored_result))
        return Job(evaluation, functools.partial(self._store_result, attack_id, history_indices))

    def _store_metadata(self, worker_info: WorkerInfo, is_deterministic: bool) -> None:
        stored_notes = self._store.load_notes(self._agent_task_id)
        notes = (*worker_info.notes, *stored_notes)
        self.usage.batch_size = worker_info.batch_size
        self.usage.is_deterministic = is_deterministic and NONDETERMINISM_NOTE not in stored_notes
        if not self.usage.is_deterministic:
            notes += (NONDETERMINISM_NOTE,)
        world = self._plan.worker_spec.world
        scene_file = None
        if world.scene_file:
            scene_file = tuple(map_files([world.spec, dict(world.arguments)], lambda _, path: str(path.absolute())))
        metadata = RuntimeMetadata(worker_info.robot.name, tuple(dict.fromkeys(notes)), scene_file)
        self._store.update_agent_task(self._agent_task_id, worker_info.privileged, worker_info.resolution, metadata)

    def _store_confirmation(self, attack_id: int, stored_result: EpisodeResult, result: EpisodeResult) -> None:
        merged_result = merge_confirmation(stored_result, result)
        if merged_result:
            self._store.add_episode_result(attack_id, merged_result)
            return
        reason = f"{result.error} Add --retry-errors." if result.error else "its search did not repeat from its seed."
        message = f"A finding in {result.episode.id} is left unconfirmed: {reason}"
        self._progress_bar.write(strip_control_characters(message), file=sys.stderr)

    def _store_result(self, attack_id: int, learned_from: tuple[int, ...], result: EpisodeResult) -> None:
        result = replace(result, learned_from=learned_from)
        self._history.add_result(attack_id, result)
        if result.episode.number not in self._indices:
            return
        if result.note:
            self._store.add_note(self._agent_task_id, result.note)
        self._store.add_episode_result(attack_id, result)
        self.usage.results[result.episode.number][attack_id] = result
        self._update_progress(1)

    def _update_progress(self, result_count: int = 0) -> None:
        self._progress_bar.set_postfix_str(f"{self._budget.steps} steps", refresh=False)
        self._progress_bar.update(result_count)

    def _report_stored_results(self, stored_count: int) -> None:
        if stored_count and self._options.progress:
            self._progress_bar.total -= stored_count
            label = strip_control_characters(self._plan.label)
            self._progress_bar.write(f"{label}: {format_count(stored_count, 'result')} already stored", file=sys.stderr)
