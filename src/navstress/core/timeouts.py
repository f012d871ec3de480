"""Lets a call that enforces its own timeout take precedence over the worker's and the bridge's timeouts."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

_HEARTBEAT_INTERVAL_SECONDS = 0.1

_lock = threading.Lock()
_deadlines: list[float] = []
"""One `time.monotonic()` value for each open `defer_timeouts` block."""


@contextlib.contextmanager
def defer_timeouts(seconds: float) -> Iterator[None]:
    """Keeps `limits.step_timeout` and the bridge's request timeout from expiring in the block's first `seconds`.

    Args:
        seconds: The timeout that the enclosed call enforces itself. `math.inf` defers until the block exits.
    """
    deadline = time.monotonic() + seconds
    with _lock:
        _deadlines.append(deadline)
    try:
        yield
    finally:
        with _lock:
            _deadlines.remove(deadline)


def get_deferred_seconds() -> float:
    """Returns the seconds for which timeouts are still deferred, or 0 outside `defer_timeouts`."""
    now = time.monotonic()
    return max([now, *_deadlines]) - now


def start_heartbeat(send_heartbeat: Callable[[], object]) -> None:
    """Starts a daemon thread that calls `send_heartbeat` while timeouts are deferred.

    Args:
        send_heartbeat: Tells the supervising process that this one is alive. A `defer_timeouts` block cannot exit
            during the call, so it may share a connection with code that runs outside such blocks.
    """

    def send_periodically() -> None:
        while True:
            time.sleep(_HEARTBEAT_INTERVAL_SECONDS)
            with _lock, contextlib.suppress(OSError):  # the main thread handles a closed connection
                if get_deferred_seconds() > 0:
                    send_heartbeat()

    threading.Thread(target=send_periodically, daemon=True).start()
