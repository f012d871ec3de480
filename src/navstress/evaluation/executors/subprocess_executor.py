"""Runs rollouts in worker processes, which are restarted when they crash, hang or leak memory."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Pipe, wait
from typing import Any, override

import psutil
from cachetools.func import ttl_cache

from navstress.core.errors import InputError, NavstressError
from navstress.core.records import Rollout, RolloutSpec
from navstress.core.redacted_output import flush_child_output, open_redacted_pipe
from navstress.evaluation.executors.base import (
    CompletedRollouts,
    Executor,
    ResourceLimits,
    RunnerFactory,
    WorkerInfo,
    get_scene_names,
)
from navstress.evaluation.executors.resources import get_core_count, get_memory
from navstress.utils.devices import may_use_cuda
from navstress.utils.gpus import find_gpu, get_visible_identifiers, list_gpus

_PREFETCH_COUNT = 2
_GIB = 2**30
_WORKER_MEMORY_GIB = 2.5
_WORKER_GPU_MEMORY_GIB = 2.0
# Otherwise glibc returns each batch's arrays to the kernel, and the next batch incurs page faults.
_MALLOC_VARIABLES = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20)}


def compute_max_workers(threads: int) -> int:
    """Returns how many workers with `threads` threads each fit in the cores, the memory and the free GPU memory."""
    limits = [get_core_count() // threads, int(get_memory().available / _GIB / _WORKER_MEMORY_GIB)]
    gpus = list_gpus() if may_use_cuda() else []
    identifiers = get_visible_identifiers(gpus)
    for position, identifier in enumerate(identifiers):
        gpu = find_gpu(identifier, gpus)
        if gpu and gpu.free_bytes is not None:
            # Workers are assigned round robin, so this is the index of the first one that this GPU has no memory for.
            limits.append(int(gpu.free_bytes / _GIB / _WORKER_GPU_MEMORY_GIB) * len(identifiers) + position)
    return max(1, min(limits))


def build_worker_environments(workers: int, threads: int) -> list[dict[str, str]]:
    """Returns the environment variables that divide the cores and the GPUs among the workers.

    Args:
        workers: The number of workers.
        threads: The number of threads for each agent. It is fixed, because it can change floating-point results.
    """
    common = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
    render_threads = os.environ.get("NAVSTRESS_RENDER_THREADS") or str(max(1, get_core_count() // workers))
    common |= {"NAVSTRESS_RENDER_THREADS": render_threads} | _MALLOC_VARIABLES
    gpus = get_visible_identifiers(list_gpus())
    if not gpus:
        return [common] * workers
    common["NAVSTRESS_RUN_CUDA_DEVICES"] = ",".join(gpus)
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        # The indices are nvidia-smi's, since ai2thor ignores UUIDs. By default CUDA numbers the fastest GPU first.
        common["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    return [common | {"CUDA_VISIBLE_DEVICES": ",".join(gpus[index % len(gpus) :: workers])} for index in range(workers)]


def _describe_exit(exit_status: int) -> str:
    if exit_status < 0:
        return f"was ended by signal {-exit_status} ({signal.strsignal(-exit_status)})"
    return f"exited with status {exit_status}"


@ttl_cache(maxsize=None, ttl=1)
def _list_process_tree(pid: int) -> list[psutil.Process]:
    """Cached for a second, because it reads the entry of every process on the machine."""
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


class _Worker:
    """The parent's handle on one worker process."""

    def __init__(self, build_runner: RunnerFactory, environment: dict[str, str]) -> None:
        self.environment = environment
        self.connection, child_connection = Pipe()
        with child_connection, open_redacted_pipe() as output:
            descriptor = child_connection.fileno()
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "navstress.evaluation.executors.worker", str(descriptor)],
                pass_fds=[descriptor],
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=output,  # The parent's standard output is reserved for results.
                stderr=output,
                start_new_session=True,  # The agent's child processes are then killed with the worker.
            )
        self.worker_info: WorkerInfo | None = None
        self.assigned_specs: set[RolloutSpec] = set()
        self.function_index: int | None = None
        self.is_exclusive = False
        self.is_draining = False
        self.last_message_time = time.monotonic()
        self.send(sys.path)
        self.send(build_runner)

    @property
    def free_slot_count(self) -> int:
        if self.worker_info is None or self.is_draining or (self.is_exclusive and self.assigned_specs):
            return 0
        prefetch_count = _PREFETCH_COUNT if self.worker_info.batch_size > 1 else 0
        return self.worker_info.batch_size + prefetch_count - len(self.assigned_specs)

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # The next read detects a dead worker.
            self.connection.send(message)

    def assign_specs(self, specs: list[RolloutSpec], is_exclusive: bool = False) -> None:
        if not self.assigned_specs:
            self.last_message_time = time.monotonic()
        self.assigned_specs.update(specs)
        self.is_exclusive = is_exclusive
        self.send(specs)

    def assign_function(self, function_index: int, function: Callable[[], object]) -> None:
        self.last_message_time = time.monotonic()
        self.function_index = function_index
        self.send(function)

    def get_resident_bytes(self) -> int:
        with contextlib.suppress(psutil.Error):
            return sum(process.memory_info().rss for process in _list_process_tree(self.process.pid))
        return 0

    def kill(self) -> int:
        """Kills the worker's process group, and returns the worker's exit status."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.connection.close()
        exit_status = self.process.wait()
        flush_child_output()
        return exit_status


class SubprocessExecutor(Executor):
    """A pool of worker processes. Loading a scene is slow, so a scene stays with one worker unless another is idle.

    Args:
        build_runner: Builds the world and the agent.
        environments: The additional environment variables of each worker.
        limits: The timeouts and the memory limit of each worker.
        max_scene_count: The most scenes in which one worker runs rollouts at once, which bounds its memory.
    """

    def __init__(
        self,
        build_runner: RunnerFactory,
        environments: list[dict[str, str]],
        limits: ResourceLimits,
        max_scene_count: float = math.inf,
    ) -> None:
        self._max_scene_count = max_scene_count
        self._function_results: dict[int | None, Any] = {}
        self._build_runner = build_runner
        self._limits = limits
        self._memory_limit = (limits.worker_memory_gb or 0) * _GIB or 0.8 * get_memory().total / len(environments)
        self._queues: list[deque[RolloutSpec]] = [deque() for _ in environments]
        self._worker_index_by_scene: dict[str, int] = {}
        self._specs_to_isolate: deque[RolloutSpec] = deque()
        self._workers: list[_Worker] = []
        try:
            self._workers.extend(_Worker(build_runner, environment) for environment in environments)
            self.worker_info = self._wait_for_workers()
        except BaseException:
            self.close()
            raise

    def _wait_for_workers(self) -> WorkerInfo:
        while True:
            worker_infos = [worker.worker_info for worker in self._workers if worker.worker_info]
            if len(worker_infos) == len(self._workers):
                return worker_infos[0]
            self.collect()

    def _count_unreserved_slots(self, index: int) -> int:
        """Returns the number of rollouts in another scene that the worker at `index` could start after its queue."""
        worker, queue = self._workers[index], self._queues[index]
        slot_count = worker.free_slot_count - len(queue)
        has_scene_capacity = len(get_scene_names([*worker.assigned_specs, *queue])) < self._max_scene_count
        return slot_count if has_scene_capacity else min(slot_count, 0)

    @property
    @override
    def has_capacity(self) -> bool:
        if self._specs_to_isolate:
            return False
        return any(self._count_unreserved_slots(index) > 0 for index in range(len(self._workers)))

    @override
    def submit(self, spec: RolloutSpec) -> None:
        scene = spec.episode.scene
        if scene not in self._worker_index_by_scene:
            self._worker_index_by_scene[scene] = max(range(len(self._workers)), key=self._count_unreserved_slots)
        self._queues[self._worker_index_by_scene[scene]].append(spec)

    @override
    def call_functions[T](self, functions: Sequence[Callable[[], T]]) -> list[T]:
        """Calls `functions` in the workers. One whose worker dies is called in this process, to raise its error."""
        results: dict[int | None, T] = {}
        self._function_results = results
        pending = deque(enumerate(functions))
        while pending or any(worker.function_index is not None for worker in self._workers):
            for worker in self._workers:
                if pending and worker.worker_info and worker.function_index is None:
                    worker.assign_function(*pending.popleft())
            self.collect()
        return [results[index] if index in results else function() for index, function in enumerate(functions)]

    @override
    def collect(self) -> CompletedRollouts:
        self._dispatch_specs()
        readable = wait([worker.connection for worker in self._workers], timeout=0.1)
        completed: CompletedRollouts = []
        for index, worker in enumerate(self._workers):
            is_starting = not worker.worker_info or worker.function_index is not None
            timeout = self._limits.start_timeout if is_starting else self._limits.step_timeout
            is_busy = worker.assigned_specs or is_starting
            if worker.connection in readable:
                completed += self._read_message(index)
            elif worker.process.poll() is not None:
                completed += self._restart_worker(index)
            elif is_busy and time.monotonic() - worker.last_message_time > timeout:
                setting = "start_timeout" if is_starting else "step_timeout"
                completed += self._restart_worker(index, f"gave no answer for {timeout:g} s (limits.{setting})")
        return completed

    @override
    def close(self) -> None:
        while self._workers:
            self._workers.pop().kill()

    def _dispatch_specs(self) -> None:
        """Fills each worker from its own queue, and then from the queues of the others."""
        if self._specs_to_isolate:
            for worker in self._workers:
                if self._specs_to_isolate and worker.free_slot_count and not worker.assigned_specs:
                    worker.assign_specs([self._specs_to_isolate.popleft()], is_exclusive=True)
            return
        if not any(self._queues):
            return
        # A worker takes no more than its share while another is much less loaded, so that a single scene uses all.
        loads = [
            len(worker.assigned_specs) + len(queue) for worker, queue in zip(self._workers, self._queues, strict=True)
        ]
        is_balanced = 2 * min(loads) >= max(loads)
        max_load = math.inf if is_balanced else math.ceil(sum(loads) / len(loads))
        for worker, queue in zip(self._workers, self._queues, strict=True):
            self._fill_worker(worker, queue, max_load)
        for worker in sorted(self._workers, key=lambda worker: len(worker.assigned_specs)):
            for queue in sorted(filter(None, self._queues), key=len, reverse=True):
                self._fill_worker(worker, queue, max_load)

    def _fill_worker(self, worker: _Worker, queue: deque[RolloutSpec], max_load: float) -> None:
        """Moves specs from `queue` to `worker`, within its free slots, `max_load` specs and the limit on scenes."""
        slot_count = min(worker.free_slot_count, max_load - len(worker.assigned_specs))
        scenes = get_scene_names(worker.assigned_specs)
        specs: list[RolloutSpec] = []
        skipped_specs = []
        while queue and len(specs) < slot_count:
            spec = queue.popleft()
            if spec.episode.scene in scenes or len(scenes) < self._max_scene_count:
                scenes.add(spec.episode.scene)
                specs.append(spec)
            else:
                skipped_specs.append(spec)
        queue.extendleft(reversed(skipped_specs))
        if specs:
            worker.assign_specs(specs)

    def _read_message(self, index: int) -> CompletedRollouts:
        worker = self._workers[index]
        try:
            message = worker.connection.recv()
        except EOFError, OSError:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(1)  # Killing it at once would hide its exit status.
            return self._restart_worker(index)
        worker.last_message_time = time.monotonic()
        if isinstance(message, NavstressError):
            raise message
        if isinstance(message, WorkerInfo):
            worker.worker_info = message
            return []
        if isinstance(message, tuple):
            (self._function_results[worker.function_index],) = message
            worker.function_index = None
            return []
        worker.assigned_specs -= {spec for spec, _ in message}
        if message and worker.get_resident_bytes() > self._memory_limit:
            worker.is_draining = True
        if worker.is_draining and not worker.assigned_specs:
            self._restart_worker(index)
        return message

    def _restart_worker(self, index: int, reason: str | None = None) -> CompletedRollouts:
        """Replaces a worker. A rollout that ran alone gets the error, and those of a batch are each rerun alone."""
        worker = self._workers.pop(index)
        exit_status = worker.kill()
        reason = reason or _describe_exit(exit_status)
        if worker.worker_info is None:
            raise InputError(f"The worker {reason} while it was building the agent.")
        self._workers.insert(index, _Worker(self._build_runner, worker.environment))
        if len(worker.assigned_specs) == 1:
            return [(worker.assigned_specs.pop(), Rollout(False, error=f"The worker {reason}."))]
        self._specs_to_isolate.extend(worker.assigned_specs)
        return []
