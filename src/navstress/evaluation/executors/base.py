"""The executor interface that the scheduler uses, and its in-process implementation."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, override

from pydantic import Field

from navstress.core.agent_runner import preserve_global_rng_state
from navstress.core.call_limiter import CallLimiter
from navstress.core.contracts import Capability
from navstress.core.records import Rollout, RolloutSpec
from navstress.core.robot import HABITAT_2022, Robot
from navstress.core.rollout import BatchedRolloutRunner
from navstress.utils.settings import Settings

CompletedRollouts = list[tuple[RolloutSpec, Rollout]]


class ResourceLimits(Settings):
    """The `limits.*` settings. None of them changes a result that is computed.

    Attributes:
        steps: The agent steps after which a command stops. A rollout starts only if those in progress, at an assumed
            1,000 steps each, cannot exhaust it, so a command exceeds it by less than one rollout.
        model_calls: The model calls that a command may make, with retries, forks and replays. It is never exceeded.
        calls_per_minute: The highest rate of model calls, over all workers. Calls are spaced evenly. A `Retry-After`
            header also pauses new calls, except across the bridge.
        call_retries: The number of retries of one model call after an infrastructure error, for `openai` and any agent
            with `can_retry_act`. Ten that follow a `Retry-After` count as one.
        minutes: The wall-clock time after which a command stops.
        start_timeout: The seconds that a worker may take to build the agent and the world.
        step_timeout: The seconds that one step of all of a worker's rollouts may take. In `thor` and `chores`,
            `world.timeout` elapses first.
        worker_memory_gb: The resident memory, in GiB, above which a worker is restarted. By default the workers divide
            80% of the least of the host's, the cgroup's and the SLURM job's memory.
        retries: The number of retries after an infrastructure error. An agent's own exception is not retried.
        backoff: The seconds before the first retry. The delay doubles with each retry.
        error_share: The largest fraction of a row's episodes that may end in an error. Above it, the exit status is 3.
            An agent's own exception under an attack is a failure, and is not counted.
    """

    steps: int | None = Field(None, ge=1)
    model_calls: int | None = Field(None, ge=1)
    calls_per_minute: float | None = Field(None, gt=0)
    call_retries: int = Field(5, ge=0, le=100)
    minutes: float | None = Field(None, gt=0)
    start_timeout: float = Field(900, gt=0)
    step_timeout: float = Field(300, gt=0)
    worker_memory_gb: float | None = Field(None, gt=0)
    retries: int = Field(2, ge=0, le=20)
    backoff: float = Field(1.0, ge=0)
    error_share: float = Field(0.05, ge=0, le=1)

    def create_call_limiter(self) -> CallLimiter:
        """Returns a new limiter, which all agents and workers of one command must share."""
        return CallLimiter(self.model_calls, self.calls_per_minute, self.call_retries, self.backoff, self.step_timeout)


class WorkerInfo(NamedTuple):
    """The properties of an agent and its world that are known only after both are built.

    Attributes:
        capabilities: The changes of conditions that both support.
        batch_size: The number of rollouts that one worker advances together.
        privileged: Whether the agent reads a ground-truth sensor.
        resolution: The camera's size in pixels, as "WIDTHxHEIGHT".
        robot: The robot's embodiment.
        notes: Remarks from the agent and the world, which the report prints.
        concurrency: The most rollouts that may run at once in all workers, or None for no limit.
    """

    capabilities: frozenset[Capability]
    batch_size: int
    privileged: bool
    resolution: str
    robot: Robot = HABITAT_2022
    notes: tuple[str, ...] = ()
    concurrency: int | None = None


RunnerFactory = Callable[[], tuple[BatchedRolloutRunner, WorkerInfo]]
"""Builds the world and the agent. It is called once in each worker, so it must be picklable."""


def get_scene_names(specs: Iterable[RolloutSpec]) -> set[str]:
    """Returns the names of the scenes that `specs` run in."""
    return {spec.episode.scene for spec in specs}


class Executor(Protocol):
    """Runs rollouts asynchronously, in any order."""

    worker_info: WorkerInfo

    @property
    def has_capacity(self) -> bool:
        """Whether a batch slot would be idle without another submission."""

    def submit(self, spec: RolloutSpec) -> None:
        """Queues the rollout that `spec` describes."""

    def collect(self) -> CompletedRollouts:
        """Works or waits briefly, and returns the rollouts that have completed, which may be none."""

    def call_functions[T](self, functions: Sequence[Callable[[], T]]) -> list[T]:
        """Returns the result of each of `functions`, which must be picklable. No rollout may be outstanding."""
        return [function() for function in functions]

    def close(self) -> None:
        """Releases the workers, the agent and the world."""


class SerialExecutor(Executor):
    """Runs rollouts in the calling process, without timeouts. It serves debugging, and agents passed as objects.

    Args:
        build_runner: Builds the world and the agent.
        max_scene_count: The number of scenes in use at which it has no capacity.
    """

    def __init__(self, build_runner: RunnerFactory, max_scene_count: float = math.inf) -> None:
        self._max_scene_count = max_scene_count
        self._outstanding_specs: set[RolloutSpec] = set()
        with preserve_global_rng_state():
            self._runner, self.worker_info = build_runner()

    @property
    @override
    def has_capacity(self) -> bool:
        return self._runner.has_capacity and len(get_scene_names(self._outstanding_specs)) < self._max_scene_count

    @override
    def submit(self, spec: RolloutSpec) -> None:
        self._outstanding_specs.add(spec)
        self._runner.pending.append(spec)

    @override
    def collect(self) -> CompletedRollouts:
        completed: CompletedRollouts = []
        with preserve_global_rng_state(), contextlib.redirect_stdout(sys.stderr):
            while self._runner.is_busy and not completed:
                completed = self._runner.step()
        self._outstanding_specs -= {spec for spec, _ in completed}
        return completed

    @override
    def close(self) -> None:
        self._runner.close()
