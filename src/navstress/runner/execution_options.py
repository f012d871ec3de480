"""The options that say where a plan is executed, and the executors that they select."""

import math
import re
from typing import NamedTuple

from navstress.core.errors import InputError
from navstress.evaluation.executors.base import Executor, SerialExecutor
from navstress.evaluation.executors.bounded_executor import BoundedExecutor
from navstress.evaluation.executors.dask_executor import DaskExecutor
from navstress.evaluation.executors.subprocess_executor import (
    SubprocessExecutor,
    build_worker_environments,
    compute_max_workers,
)
from navstress.runner.plan import AgentTaskPlan

MAX_WORKERS = 1024
_MAX_SCENES_PER_WORKER = 16
"""Bounds the memory of the built-in world. At two episodes each, these scenes still fill the networks' batches."""


def get_shard_indices(episode_count: int, shard: str | None) -> range:
    """Returns the indices of the episodes in a shard.

    Args:
        episode_count: The number of episodes in the whole run.
        shard: `I/N`, or None for all episodes. I may run from 0 to N-1 or from 1 to N, because N/N is 0/N.

    Raises:
        InputError: If `shard` is malformed.
    """
    match = re.fullmatch(r"(\d+)/([1-9]\d*)", shard or "0/1")
    if not match or int(match[1]) > int(match[2]):
        raise InputError(f"--shard takes I/N with I from 1 to N (or from 0 to N-1), such as 2/8, not {shard!r}.")
    shard_index, shard_count = int(match[1]), int(match[2])
    return range(shard_index % shard_count, episode_count, shard_count)


class ExecutionOptions(NamedTuple):
    """The arguments of `navstress.run` that do not affect results. `run` documents them.

    With `pilot_episodes`, only a random sample of that many episodes is evaluated.
    """

    workers: int | None = None
    shard: str | None = None
    cluster: str | None = None
    retry_errors: bool = False
    resume: bool = False
    progress: bool = True
    pilot_episodes: int | None = None

    def validate(self, plan: AgentTaskPlan) -> None:
        """Raises `InputError` if the options are invalid, or cannot run the agent of `plan`."""
        if self.workers is not None and not 0 <= self.workers <= MAX_WORKERS:
            raise InputError(f"--workers must be from 0 (in this process) to {MAX_WORKERS}, not {self.workers}.")
        if self.cluster and self.workers is not None:
            raise InputError("--workers and --cluster exclude each other: a cluster brings its own workers.")
        if self.cluster and plan.worker_spec.call_limiter.has_limits:
            raise InputError(
                "limits.model_calls and limits.calls_per_minute hold on one machine, so they cannot go with --cluster. "
                "Give each --shard a part of the limit instead."
            )
        if (self.workers or self.cluster) and not isinstance(plan.worker_spec.agent.spec, str):
            raise InputError("Workers need the agent by name, as 'file.py:Class' or 'package.module:Class'.")
        get_shard_indices(plan.episode_count, self.shard)

    def count_results(self, plan: AgentTaskPlan) -> int:
        """Returns the number of episode results that `plan` has in this shard, or in its pilot."""
        return len(get_shard_indices(plan.episode_count, self.shard)[: self.pilot_episodes]) * len(plan.attack_plans)

    def start_executor(self, plan: AgentTaskPlan, job_count: int) -> Executor:
        """Builds the agent and the world of `plan` in this process, in worker processes or on a cluster.

        Args:
            plan: The agent and the task.
            job_count: The number of results to compute, which limits the default number of workers.
        """
        executor, limiter = self._start_workers(plan, job_count), plan.worker_spec.call_limiter
        return BoundedExecutor(executor, limiter) if executor.worker_info.concurrency or limiter.max_calls else executor

    def _start_workers(self, plan: AgentTaskPlan, job_count: int) -> Executor:
        worker_spec, suite = plan.worker_spec, plan.suite
        max_scene_count = _MAX_SCENES_PER_WORKER if worker_spec.world.is_simulated else math.inf
        if self.workers == 0 or not isinstance(worker_spec.agent.spec, str):
            return SerialExecutor(worker_spec, max_scene_count)
        if self.cluster:
            return DaskExecutor(worker_spec.pack_files(), self.cluster, suite.threads, suite.limits)
        worker_count = self.workers or 1
        # Only navstress's own agents and simulator have a known memory footprint.
        if self.workers is None and worker_spec.agent.is_reference and worker_spec.world.is_simulated:
            worker_count = min(compute_max_workers(suite.threads), job_count)
        environments = build_worker_environments(worker_count, suite.threads)
        return SubprocessExecutor(worker_spec, environments, suite.limits, max_scene_count)
