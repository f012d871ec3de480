"""Bounds the rollouts that run at once in all workers, by `concurrent_rollouts` and by `limits.model_calls`."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import override

from navstress.core.call_limiter import CALL_LIMIT_MESSAGE, CallLimiter, CallLimitError
from navstress.core.records import Rollout, RolloutSpec
from navstress.core.replies import MODEL_CALLS, sum_usage
from navstress.evaluation.executors.base import CompletedRollouts, Executor

_INITIAL_CALLS_PER_ROLLOUT = 100
"""The estimate until a rollout has completed."""


class BoundedExecutor(Executor):
    """Queues the rollouts that `executor` must not start yet, and drops those that the limit on calls has ended.

    Args:
        executor: Runs the rollouts.
        limiter: The command's limits. Its `is_exhausted` is set once nothing more can complete.
    """

    def __init__(self, executor: Executor, limiter: CallLimiter) -> None:
        self.worker_info = executor.worker_info
        self._executor = executor
        self._limiter = limiter
        self._queued: deque[RolloutSpec] = deque()
        self._running_count = 0
        self._completed_count = 0
        self._completed_calls = 0.0
        self._has_refused_call = False
        self._discarded_usage: dict[RolloutSpec, Mapping[str, float]] = {}

    def _can_start_rollout(self) -> bool:
        """Near the limit fewer rollouts run at once, since the calls of those that it ends are wasted."""
        if self._has_refused_call or self._running_count >= (self.worker_info.concurrency or math.inf):
            return False
        mean_calls = self._completed_calls / self._completed_count if self._completed_count else None
        expected_calls = (self._running_count + 1) * (mean_calls or _INITIAL_CALLS_PER_ROLLOUT)
        return not self._running_count or expected_calls <= self._limiter.get_remaining_count()

    def _submit_queued(self) -> None:
        while self._queued and self._can_start_rollout():
            self._running_count += 1
            self._executor.submit(self._queued.popleft())

    @property
    @override
    def has_capacity(self) -> bool:
        return not self._queued and self._can_start_rollout() and self._executor.has_capacity

    @override
    def submit(self, spec: RolloutSpec) -> None:
        self._queued.append(spec)
        self._submit_queued()

    @override
    def collect(self) -> CompletedRollouts:
        if self._limiter.is_exhausted:  # The scheduler stops before this, and the verification of a run cannot.
            raise CallLimitError(
                f"{CALL_LIMIT_MESSAGE} It is too low to verify the stored results, which are unchanged."
            )
        finished = self._executor.collect()
        completed = [(spec, rollout) for spec, rollout in finished if rollout.error != CALL_LIMIT_MESSAGE]
        self._running_count -= len(finished)
        self._has_refused_call |= len(completed) < len(finished)
        self._limiter.is_exhausted = self._has_refused_call and not self._running_count
        for _, rollout in completed:
            self._completed_count += not rollout.error
            self._completed_calls += rollout.usage.get(MODEL_CALLS, rollout.agent_steps)
        self._submit_queued()
        return [(spec, self._add_discarded_usage(spec, rollout)) for spec, rollout in completed]

    def _add_discarded_usage(self, spec: RolloutSpec, rollout: Rollout) -> Rollout:
        """The calls of an attempt that is retried were paid for too."""
        if spec in self._discarded_usage:
            rollout = replace(rollout, usage=sum_usage(rollout.usage, self._discarded_usage.pop(spec)))
        if rollout.error and not rollout.is_agent_error:
            self._discarded_usage[spec] = rollout.usage
        return rollout

    @override
    def call_functions[T](self, functions: Sequence[Callable[[], T]]) -> list[T]:
        return self._executor.call_functions(functions)

    @override
    def close(self) -> None:
        self._executor.close()
