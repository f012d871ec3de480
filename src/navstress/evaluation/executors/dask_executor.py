"""Runs rollouts on a Dask cluster.

Each Dask thread has a dedicated worker process, so timeouts, crashes and seeding behave as they do on one machine.
All data travels through Dask, and no shared file system is needed.
"""

import contextlib
import functools
import threading
import time
import uuid
from collections import defaultdict
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, override

from navstress.core.errors import SetupError
from navstress.core.records import Rollout, RolloutSpec
from navstress.core.redaction import register_secrets
from navstress.evaluation.executors.base import CompletedRollouts, Executor, ResourceLimits, RunnerFactory, WorkerInfo
from navstress.evaluation.executors.subprocess_executor import SubprocessExecutor, build_worker_environments
lazy from navstress.evaluation.executors.dask_cleanup import DisconnectCleanup

if TYPE_CHECKING:
    from distributed import Future

_BATCHES_PER_THREAD = 2
_POLL_SECONDS = 0.02

_MAX_RUNS_PER_THREAD = 2
"""A comparison alternates between two agents. A thread closes its oldest executor to serve one more."""

_executors_by_thread: dict[int, dict[str, SubprocessExecutor]] = {}
"""On a Dask worker, the executors of each thread by run ID, oldest first."""
_closed_run_ids: set[str] = set()


def _get_thread_executor(
    run_id: str, build_runner: RunnerFactory, thread_count: int, limits: ResourceLimits
) -> SubprocessExecutor:
    executors = _executors_by_thread.setdefault(threading.get_ident(), {})
    if run_id not in executors:
        if len(executors) == _MAX_RUNS_PER_THREAD:
            executors.pop(next(iter(executors))).close()
        register_secrets(build_runner)  # This process relays the worker process's output to its log.
        # Dask's launcher assigns the GPUs, and starts one thread for each core.
        (environment,) = build_worker_environments(1, thread_count)
        environment = environment | {"NAVSTRESS_RENDER_THREADS": str(thread_count)}
        executor = executors[run_id] = SubprocessExecutor(build_runner, [environment], limits)
        if run_id in _closed_run_ids:  # The client left while the agent was being built.
            _close_run_executors(run_id)
        return executor
    return executors[run_id]


def _get_worker_info(run_id: str, build_runner: RunnerFactory, thread_count: int, limits: ResourceLimits) -> WorkerInfo:
    return _get_thread_executor(run_id, build_runner, thread_count, limits).worker_info


def _run_batch(
    specs: list[RolloutSpec], run_id: str, build_runner: RunnerFactory, thread_count: int, limits: ResourceLimits
) -> CompletedRollouts:
    executor = _get_thread_executor(run_id, build_runner, thread_count, limits)
    completed: CompletedRollouts = []
    for spec in specs:
        executor.submit(spec)
    while len(completed) < len(specs) and run_id in _executors_by_thread[threading.get_ident()]:
        completed += executor.collect()
    return completed


def _close_run_executors(run_id: str) -> None:
    _closed_run_ids.add(run_id)
    for executors in list(_executors_by_thread.values()):
        executor = executors.pop(run_id, None)
        if executor:
            executor.close()


class DaskExecutor(Executor):
    """Submits batches of rollouts from one scene as Dask tasks.

    Args:
        build_runner: Builds the world and the agent.
        address: The Dask scheduler, such as `tls://host:8786`. Dask's configuration supplies the certificates.
        threads: The number of CPU threads for each agent.
        limits: The timeouts and the memory limit of each worker process.

    Raises:
        SetupError: If `distributed` is not installed, or the scheduler is unreachable.
    """

    def __init__(self, build_runner: RunnerFactory, address: str, threads: int, limits: ResourceLimits) -> None:
        try:
            from distributed import Client
        except ImportError as error:
            raise SetupError('--cluster needs the `cluster` extra: pip install ".[cluster]"') from error
        try:
            self._client = Client(address, set_as_default=False)
        except (OSError, ValueError, RuntimeError) as error:
            raise SetupError(f"Cannot reach a Dask scheduler at {address}: {error}") from error
        self._run_id = uuid.uuid4().hex
        self._queued_by_scene: dict[str, list[RolloutSpec]] = defaultdict(list)
        self._running_batches: dict[Future, list[RolloutSpec]] = {}
        self._cluster_thread_count = 1
        try:
            cleanup = functools.partial(_close_run_executors, self._run_id)
            self._client.register_plugin(DisconnectCleanup(self._client.id, cleanup))
            # As a task's result, the factory and its files are sent once, and survive the loss of a worker.
            factory_future = self._client.submit(lambda factory: factory, build_runner, pure=False)
            self._task_arguments = (self._run_id, factory_future, threads, limits)
            self.worker_info = self._client.submit(_get_worker_info, *self._task_arguments, pure=False).result()
        except BaseException:
            self.close()
            raise

    @property
    def _free_batch_count(self) -> int:
        return _BATCHES_PER_THREAD * self._cluster_thread_count - len(self._running_batches)

    @property
    @override
    def has_capacity(self) -> bool:
        queued_count = sum(map(len, self._queued_by_scene.values()))
        return queued_count < self._free_batch_count * self.worker_info.batch_size

    @override
    def submit(self, spec: RolloutSpec) -> None:
        self._queued_by_scene[spec.episode.scene].append(spec)

    @override
    def collect(self) -> CompletedRollouts:
        while self._queued_by_scene and self._free_batch_count > 0:
            scene, specs = next(iter(self._queued_by_scene.items()))
            batch = specs[: self.worker_info.batch_size]
            del specs[: len(batch)]
            self._running_batches[self._client.submit(_run_batch, batch, *self._task_arguments, pure=False)] = batch
            if not specs:
                del self._queued_by_scene[scene]
        done_futures = [future for future in self._running_batches if future.done()]
        if not done_futures:
            self._cluster_thread_count = max(1, sum(self._client.nthreads().values()))
            time.sleep(_POLL_SECONDS)
        return [completed for future in done_futures for completed in self._pop_results(future)]

    def _pop_results(self, future: Future) -> CompletedRollouts:
        from distributed import KilledWorker

        specs = self._running_batches.pop(future)
        try:
            return future.result()
        except KilledWorker:
            return [(spec, Rollout(False, error="Every Dask worker that took this rollout died.")) for spec in specs]
        except (OSError, CancelledError) as error:
            raise SetupError(f"Lost the Dask cluster ({error}). The same command resumes the run.") from error

    @override
    def close(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):  # The cluster may have shut down.
            self._client.cancel(list(self._running_batches))
            self._client.run(_close_run_executors, self._run_id)
        self._client.close()
