"""The rollout loop for an agent that waits on I/O. Each rollout advances as soon as its own reply arrives.

Only the agent's methods run in other threads. The world is used from the calling thread, while those wait.
"""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, override

from navstress.core.records import Rollout, RolloutSpec
from navstress.core.rollout import BatchedRolloutRunner, capture_world_errors
from navstress.core.rollout_state import RolloutState
from navstress.core.timeouts import get_deferred_seconds

_POLL_SECONDS = 0.02

type _RolloutCoroutine = Generator[Callable[[], Any], Any]
"""Yields each function that may block, and is sent its result."""


@dataclass(eq=False)
class _Task:
    """A rollout, its coroutine, and the time at which the call that it waits for started."""

    state: RolloutState
    coroutine: _RolloutCoroutine
    start_time: float = 0.0


class ConcurrentRolloutRunner(BatchedRolloutRunner):
    """Runs up to `batch_size` rollouts at once, each with an agent of its own and at most one call in progress."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self._agent_runner.batch_size > 1 and not self._agent_runner.build_agent:
            self._idle_agents.clear()  # The original stays idle, so that it is never forked during a call.
        self._tasks: dict[RolloutState, _Task] = {}
        self._abandoned_rollouts: set[RolloutState] = set()
        self._completed_calls: queue.SimpleQueue[tuple[_Task, Any, BaseException | None]] = queue.SimpleQueue()

    @override
    def step(self) -> list[tuple[RolloutSpec, Rollout]]:
        """Advances the rollouts whose calls have returned, after a brief wait if none has, and returns the finished."""
        can_start = bool(self.pending) and len(self._active_rollouts) < self._agent_runner.batch_size
        if can_start:  # One at a time, since loading a scene delays the others.
            state = self._add_rollout(self.pending.popleft())
            self._tasks[state] = _Task(state, self._run_rollout(state))
            self._resume_task(self._tasks[state], None, None)
        with contextlib.suppress(queue.Empty):
            for index in range(max(1, self._completed_calls.qsize())):
                self._resume_task(*self._completed_calls.get(not (can_start or index), _POLL_SECONDS))
        self._abandon_overdue_calls()
        finished = [state for state in self._active_rollouts if state not in self._tasks]
        self._remove_rollouts(finished)
        self._idle_agents += [state.initial_agent for state in finished if state not in self._abandoned_rollouts]
        self._abandoned_rollouts.clear()
        return [(state.trial, self._create_rollout(state)) for state in finished]

    def _run_rollout(self, state: RolloutState) -> _RolloutCoroutine:
        self._spawn_body(state)
        yield functools.partial(self._reset_agent, state)
        while not state.is_finished:
            # A fork may call the agent's server.
            branches = (yield state.create_branches) if state.trial.conditions.switching else state.create_branches()
            steps = self._observe_branches([state], [branches])
            replies = yield functools.partial(self._call_agents, steps)
            self._apply_replies(steps, replies)

    def _resume_task(self, task: _Task, result: Any, error: BaseException | None) -> None:
        if self._tasks.pop(task.state, None) is None:  # It was abandoned.
            return
        with capture_world_errors([task.state]), contextlib.suppress(StopIteration):
            function = task.coroutine.throw(error) if error else task.coroutine.send(result)
            task.start_time = time.monotonic()
            self._tasks[task.state] = task
            # A call that hangs must not keep the process alive, as it would in a `ThreadPoolExecutor`.
            threading.Thread(target=self._call_function, args=(task, function), daemon=True).start()

    def _call_function(self, task: _Task, function: Callable[[], Any]) -> None:
        try:
            self._completed_calls.put((task, function(), None))
        except BaseException as error:
            self._completed_calls.put((task, None, error))

    def _abandon_overdue_calls(self) -> None:
        """Ends a rollout whose call hangs. A thread cannot be stopped, so its agent is never used again."""
        now, timeout = time.monotonic(), self._agent_runner.limiter.timeout
        is_deferred = get_deferred_seconds() > 0
        for task in list(self._tasks.values()):
            if is_deferred:
                task.start_time = now
            elif now - task.start_time > timeout and self._completed_calls.empty():
                self._abandoned_rollouts.add(task.state)
                self._resume_task(task, None, TimeoutError(f"No answer for {timeout:g} s (limits.step_timeout)"))
