"""The entry point of a worker process. It communicates with its parent over a socket pair, and opens no port.

It receives its import path, a `RunnerFactory`, and then lists of rollout specs. It replies with a `WorkerInfo`, and
then with lists of completed rollouts. An empty list is a heartbeat. It answers a function with a tuple of its result.
"""

import gc
import os
import pickle
import queue
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

from navstress.core.errors import InputError, NavstressError, SetupError
from navstress.core.redacted_output import declare_stderr_relayed, redact_output
from navstress.core.redaction import register_secrets
from navstress.core.timeouts import start_heartbeat

_HEARTBEAT_SECONDS = 0.05


def _buffer_messages(parent: Connection, inbox: queue.SimpleQueue[bytes]) -> None:
    """Buffers messages so that the parent never blocks, and kills the process group if the parent dies."""
    try:
        while True:
            inbox.put(parent.recv_bytes())
    except EOFError, OSError:
        os.killpg(0, signal.SIGKILL)


def _serve_requests(parent: Connection, inbox: queue.SimpleQueue[bytes]) -> None:
    def receive_message() -> Any:
        return pickle.loads(inbox.get())

    def send_message(message: object) -> None:
        with send_lock:  # An agent's thread may start the heartbeat at any time.
            parent.send(message)

    send_lock = threading.Lock()
    sys.path[:] = receive_message()
    build_runner = receive_message()
    register_secrets(build_runner)
    runner, worker_info = build_runner()
    gc.collect()
    gc.freeze()  # A full collection would otherwise traverse the objects of PyTorch and Numba, which takes 0.2 s.
    parent.send(worker_info)
    start_heartbeat(lambda: send_message([]))
    last_send_time = time.monotonic()
    while True:
        while not (runner.is_busy and inbox.empty()):
            message = receive_message()
            if callable(message):
                send_message((message(),))
            else:
                runner.pending.extend(message)
        completed = runner.step()
        if completed or time.monotonic() - last_send_time > _HEARTBEAT_SECONDS:
            send_message(completed)
            last_send_time = time.monotonic()


def main() -> None:
    """Serves the parent on the file descriptor that is the last command-line argument."""
    parent = Connection(int(sys.argv.pop()))
    os.set_inheritable(parent.fileno(), False)
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_buffer_messages, args=(parent, inbox), daemon=True).start()
    declare_stderr_relayed()
    try:
        with redact_output():  # Only this process knows the secrets that the agent adds to its environment.
            _serve_requests(parent, inbox)
    except NavstressError as error:
        parent.send((SetupError if isinstance(error, SetupError) else InputError)(str(error)))
    except OSError as error:  # For example a full disk, which is not the agent's error.
        parent.send(SetupError(str(error)))


if __name__ == "__main__":
    main()
