"""Limits the number and the rate of model calls, across the threads and the worker processes of one command."""

import contextlib
import math
import os
import struct
import tempfile
import threading
import time
import weakref
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import IO, Any
lazy import fcntl

from navstress.core.errors import NavstressError
from navstress.core.timeouts import defer_timeouts

CALL_LIMIT_MESSAGE = "limits.model_calls has been reached."
_STATE_FORMAT = struct.Struct("qd")


class CallLimitError(NavstressError):
    """A model call was refused. Its rollout is neither a result nor an error, and stays pending."""

    exit_status = 4


@dataclass
class _State:
    """The calls reserved so far, and the `time.monotonic()` value before which no call may start."""

    call_count: int = 0
    next_start_time: float = 0.0


class CallLimiter:
    """Grants model calls before they are made. With a limit, copies in other processes share a locked file.

    Args:
        max_calls: The most calls to grant, or None.
        calls_per_minute: The highest rate, or None. Calls are spaced evenly.
        retries: How often a call is repeated after an infrastructure error, if the agent allows it.
        backoff: Twice the seconds before the first retry. The delay doubles with each retry.
        timeout: The seconds that one call may take.

    Attributes:
        is_exhausted: Whether a call has been refused and no rollout is running any more. The executor sets it.
    """

    def __init__(
        self,
        max_calls: int | None = None,
        calls_per_minute: float | None = None,
        retries: int = 5,
        backoff: float = 1.0,
        timeout: float = math.inf,
    ) -> None:
        self.max_calls = max_calls
        self.retries = retries
        self.backoff = backoff
        self.timeout = timeout
        self.is_exhausted = False
        self._interval = 60 / calls_per_minute if calls_per_minute else 0.0
        self._state = _State()
        self._thread_lock = threading.Lock()
        self._file: IO[bytes] | None = None
        if max_calls or calls_per_minute:
            descriptor, path = tempfile.mkstemp(prefix="navstress-calls-")
            os.write(descriptor, _STATE_FORMAT.pack(*astuple(self._state)))
            os.close(descriptor)
            self._open_file(path)
            weakref.finalize(self, Path(path).unlink, missing_ok=True)

    def _open_file(self, path: str) -> None:
        self._file = open(path, "r+b", buffering=0)  # noqa: SIM115 (closed by the finalizer)
        weakref.finalize(self, self._file.close)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_thread_lock": None, "_file": self._file and self._file.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _thread_lock=threading.Lock())
        if state["_file"]:
            self._open_file(state["_file"])

    @property
    def has_limits(self) -> bool:
        """Whether the number or the rate of calls is limited."""
        return self._file is not None

    @contextlib.contextmanager
    def _lock_state(self) -> Iterator[_State]:
        """The kernel releases the file lock of a worker that is killed, and its reservations stay counted."""
        with self._thread_lock:
            if self._file is None:
                yield self._state
                return
            descriptor = self._file.fileno()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            try:
                state = _State(*_STATE_FORMAT.unpack(os.pread(descriptor, _STATE_FORMAT.size, 0)))
                yield state
                os.pwrite(descriptor, _STATE_FORMAT.pack(*astuple(state)), 0)
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)

    def get_remaining_count(self) -> float:
        """Returns the number of calls that can still be granted, which is infinite without `max_calls`."""
        if self.max_calls is None:
            return math.inf
        with self._lock_state() as state:
            return self.max_calls - state.call_count

    def reserve_calls(self, count: int) -> None:
        """Waits until `count` calls may start, and counts them.

        Raises:
            CallLimitError: If they would exceed `max_calls`.
        """
        while True:
            with self._lock_state() as state:
                if self.max_calls is not None and state.call_count + count > self.max_calls:
                    raise CallLimitError(CALL_LIMIT_MESSAGE)
                now = time.monotonic()
                delay = state.next_start_time - now
                if delay <= 0:
                    state.call_count += count
                    state.next_start_time = now + count * self._interval
                    return
            sleep_without_timeout(delay)

    def release_calls(self, count: int) -> None:
        """Takes back `count` calls that were reserved and not made."""
        with self._lock_state() as state:
            state.call_count -= count

    def pause_calls(self, seconds: float) -> None:
        """Keeps every call from starting within `seconds`, as a server's `Retry-After` requests."""
        with self._lock_state() as state:
            state.next_start_time = max(state.next_start_time, time.monotonic() + seconds)


def sleep_without_timeout(seconds: float) -> None:
    """Sleeps for `seconds`, which do not count toward `limits.step_timeout`."""
    with defer_timeouts(math.inf):
        time.sleep(seconds)
