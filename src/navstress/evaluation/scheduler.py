"""Runs many evaluations concurrently. Each distinct rollout runs once, and is stored when it completes."""

import heapq
import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from navstress.core.call_limiter import CallLimiter
from navstress.core.errors import ErrorRateExceededError
from navstress.core.records import Rollout, RolloutSpec
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.executors.base import CompletedRollouts, Executor, ResourceLimits
from navstress.evaluation.rollout_cache import EvaluationCoroutine
from navstress.evaluation.sham import looks_ahead
from navstress.evaluation.store import ResultStore

MAX_INITIAL_ERRORS = 10
"""A run stops if this many rollouts end in an error before any has completed without one."""
_RESERVED_STEPS = 1000
"""The number of actions that a running rollout is assumed to take, unless a longer one has completed."""
_POLL_SECONDS = 0.05


@dataclass
class Budget:
    """The agent steps and the time that one command has used, with their limits."""

    limits: ResourceLimits
    steps: int = 0
    start_time: float = field(default_factory=time.monotonic)
    call_limiter: CallLimiter = field(default_factory=CallLimiter)

    @property
    def is_exhausted(self) -> bool:
        """Whether `limits.steps`, `limits.minutes` or `limits.model_calls` has been reached."""
        if self.call_limiter.is_exhausted or (self.limits.steps and self.steps >= self.limits.steps):
            return True
        return bool(self.limits.minutes and time.monotonic() - self.start_time >= 60 * self.limits.minutes)


@dataclass(eq=False)
class Job:
    """An evaluation and its progress.

    Attributes:
        evaluation: The coroutine to run.
        on_complete: Receives the value that `evaluation` returns.
        requested_specs: The evaluation's latest request.
        rollouts: The completed part of that request.
        exception_specs: The evaluation's rollouts in which the agent raised.
    """

    evaluation: EvaluationCoroutine[Any]
    on_complete: Callable[[Any], None]
    requested_specs: Sequence[RolloutSpec] = ()
    rollouts: dict[RolloutSpec, Rollout] = field(default_factory=dict)
    exception_specs: list[RolloutSpec] = field(default_factory=list)

    def get_response(self) -> list[Rollout] | None:
        """Returns the rollouts of `requested_specs` in order, or None while any is missing."""
        if len(self.rollouts) < len(self.requested_specs):
            return None
        return [self.rollouts[spec] for spec in self.requested_specs]


class Scheduler:
    """Answers the requests of jobs from the store, and submits the missing rollouts to an executor.

    Args:
        store: The run's store, open for writing.
        agent_task_id: The ID in `store` of the agent and task that `executor` runs.
        executor: Runs the rollouts.
        budget: The command's budget, which the scheduler updates.
        on_progress: Called whenever `budget` may have changed.

    Attributes:
        steps_by_episode: The agent steps of the rollouts that it has run, by episode ID.
    """

    def __init__(
        self,
        store: ResultStore,
        agent_task_id: int,
        executor: Executor,
        budget: Budget,
        on_progress: Callable[[], None],
    ) -> None:
        self.steps_by_episode = Counter[str]()
        self._store = store
        self._agent_task_id = agent_task_id
        self._executor = executor
        self._budget = budget
        self._on_progress = on_progress
        self._waiting_jobs: dict[RolloutSpec, list[Job]] = {}
        self._retry_counts: dict[RolloutSpec, int] = {}
        self._retry_heap: list[tuple[float, int, RolloutSpec]] = []
        self._retry_sequence = itertools.count()
        self._error_count = 0
        self._queued: deque[RolloutSpec] = deque()
        self._running: set[RolloutSpec] = set()
        self._max_rollout_steps = _RESERVED_STEPS
        self._has_valid_rollout = store.has_results(agent_task_id)

    def run(self, jobs: Iterable[Job | None]) -> None:
        """Runs `jobs` until all are complete or the budget is exhausted. A job starts only when a batch slot is free.

        Args:
            jobs: The jobs, in the order in which to start them. None means that the next one depends on a running job.

        Raises:
            ErrorRateExceededError: If the first `MAX_INITIAL_ERRORS` rollouts all end in an error.
        """
        pending_jobs = iter(jobs)
        while not self._budget.is_exhausted:
            while self._retry_heap and self._retry_heap[0][0] <= time.monotonic():
                self._queued.append(heapq.heappop(self._retry_heap)[2])
            self._submit_queued()
            while self._can_start_job() and (job := next(pending_jobs, None)):
                self._advance_job(job, None)
            if not self._waiting_jobs:
                return
            if len(self._retry_heap) == len(self._waiting_jobs):
                time.sleep(_POLL_SECONDS)
            else:
                self._process_rollouts(self._executor.collect())

    def _is_within_step_limit(self) -> bool:
        """Returns whether `limits.steps` is not reached even if every running rollout takes its reserved steps.

        A run therefore exceeds the limit by less than one rollout and discards none, for any batch size and workers.
        """
        limit = self._budget.limits.steps
        if limit is None:
            return True
        branch_count = sum(2 if looks_ahead(spec.conditions) else 1 for spec in self._running)
        return self._budget.steps + branch_count * self._max_rollout_steps < limit

    def _submit_queued(self) -> None:
        while self._queued and self._is_within_step_limit():
            spec = self._queued.popleft()
            self._running.add(spec)
            self._executor.submit(spec)

    def _can_start_job(self) -> bool:
        if self._queued:
            return False
        # While many rollouts await a retry, new jobs would only add load to a failing service.
        return not self._waiting_jobs or (self._executor.has_capacity and len(self._retry_counts) < MAX_INITIAL_ERRORS)

    def _advance_job(self, job: Job, response: Sequence[Rollout] | None) -> None:
        """Runs the job's evaluation until it returns or requests a rollout that is not stored."""
        while True:
            job.exception_specs += [spec for spec, rollout in job.rollouts.items() if rollout.is_agent_error]
            try:
                job.requested_specs = next(job.evaluation) if response is None else job.evaluation.send(response)
            except StopIteration as stop:
                if isinstance(stop.value, EpisodeResult) and stop.value.error:
                    # An outage may have caused these exceptions, so `--retry-errors` must not reuse them.
                    self._store.mark_as_errors(self._agent_task_id, job.exception_specs)
                job.on_complete(stop.value)
                return
            job.rollouts = {}
            for spec in job.requested_specs:
                stored_rollout = self._store.load_rollout(self._agent_task_id, spec)
                if stored_rollout:
                    job.rollouts[spec] = stored_rollout
                    continue
                if spec not in self._waiting_jobs:
                    self._queued.append(spec)
                    self._submit_queued()
                self._waiting_jobs.setdefault(spec, []).append(job)
            response = job.get_response()
            if response is None:
                return

    def _schedule_retry(self, spec: RolloutSpec, rollout: Rollout) -> bool:
        """Schedules a retry with exponential backoff after an infrastructure error, and returns whether it did."""
        retry_count = self._retry_counts.get(spec, 0)
        limits = self._budget.limits
        if not rollout.error or rollout.is_agent_error or retry_count >= limits.retries:
            return False
        self._retry_counts[spec] = retry_count + 1
        retry_time = time.monotonic() + limits.backoff * 2**retry_count
        heapq.heappush(self._retry_heap, (retry_time, next(self._retry_sequence), spec))
        return True

    def _process_rollouts(self, completed: CompletedRollouts) -> None:
        final_rollouts = []
        for spec, rollout in completed:
            self._budget.steps += rollout.agent_steps
            self.steps_by_episode[spec.episode.id] += rollout.agent_steps
            self._running.discard(spec)
            self._max_rollout_steps = max(self._max_rollout_steps, rollout.steps)
            if not self._schedule_retry(spec, rollout):
                retry_count = rollout.retry_count + self._retry_counts.pop(spec, 0)
                final_rollouts.append((spec, replace(rollout, retry_count=retry_count)))
        self._on_progress()
        if not final_rollouts:
            return
        self._store.add_rollouts(self._agent_task_id, final_rollouts)
        for spec, rollout in final_rollouts:
            for job in self._waiting_jobs.pop(spec):
                job.rollouts[spec] = rollout
                response = job.get_response()
                if response is not None:
                    self._advance_job(job, response)
        self._error_count += sum(bool(rollout.error) for _, rollout in final_rollouts)
        self._has_valid_rollout |= any(not rollout.error for _, rollout in final_rollouts)
        if self._error_count >= MAX_INITIAL_ERRORS and not self._has_valid_rollout:
            raise ErrorRateExceededError(
                f"Stopped, because the first {self._error_count} rollouts all ended in an error. "
                f"The last: {final_rollouts[-1][1].error}\n"
                "Once the cause is gone, add --retry-errors to the same command."
            )
