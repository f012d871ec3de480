"""The connection to one remote interpreter process, and the proxies of its objects."""

import contextlib
import dataclasses
import fcntl
import inspect
import io
import itertools
import os
import select
import shlex
import signal
import subprocess
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NoReturn, override

from navstress.adapters.bridge import server_remote
from navstress.adapters.bridge.errors import RemoteDisconnectedError, make_remote_error
from navstress.core import module_loading
from navstress.core.errors import SetupError
from navstress.core.redacted_output import flush_child_output, open_redacted_pipe
from navstress.core.redaction import register_secrets
from navstress.core.timeouts import get_deferred_seconds

# One line without quotes, so that it passes through the shell scripts of wrappers such as `conda run`.
_BOOTSTRAP = "import sys;i=sys.stdin.buffer;exec(i.read(int(i.readline())))"
_PIPE_BYTES = 2**20
_MAX_BUFFERS_PER_WRITE = 64
_SHUTDOWN_TIMEOUT_SECONDS = 5
_FORWARDED_SPECIAL_ATTRIBUTES = ("__file__", "__name__", "__version__")


class _Pipe(io.RawIOBase):
    """One end of a pipe, which raises `TimeoutError` when it would have to wait past its `deadline`."""

    deadline = 0.0

    def __init__(self, file: IO[bytes], event: int) -> None:
        self._file, self._poller = file, select.poll()
        self._poller.register(file, event)
        os.set_blocking(file.fileno(), False)
        with contextlib.suppress(AttributeError, OSError):  # on Linux, a frame then fits in one write
            fcntl.fcntl(file, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    @override
    def readable(self) -> bool:
        return True

    def _transfer_when_ready(self, transfer: Callable[[int, Any], int], buffers: Sequence[Any]) -> int:
        while True:
            remaining_seconds = self.deadline - time.monotonic()
            if remaining_seconds <= 0:
                raise TimeoutError
            if self._poller.poll(1000 * min(remaining_seconds, 3600)):
                with contextlib.suppress(BlockingIOError):
                    return transfer(self._file.fileno(), buffers)

    @override
    def readinto(self, buffer: Any) -> int:
        return self._transfer_when_ready(os.readv, [buffer])

    def write_buffers(self, buffers: Sequence[Any]) -> None:
        """Writes `buffers` in one system call if they fit, so that the server wakes only once."""
        pending = deque(memoryview(buffer) for buffer in buffers)
        while pending:
            written = self._transfer_when_ready(os.writev, list(itertools.islice(pending, _MAX_BUFFERS_PER_WRITE)))
            while pending and written >= len(pending[0]):
                written -= len(pending.popleft())
            if pending:
                pending[0] = pending[0][written:]


def _build_server_source() -> bytes:
    """Returns the server's source, preceded by code that installs the one navstress module that it imports."""
    name, path = module_loading.__name__, module_loading.__file__
    preamble = (
        "import sys, types\n"
        f"sys.modules[{name!r}] = types.ModuleType({name!r})\n"
        f"sys.modules[{name!r}].__file__ = {path!r}\n"
        f"exec({Path(path).read_bytes()!r}, vars(sys.modules[{name!r}]))\n"
    )
    return preamble.encode() + Path(server_remote.__file__).read_bytes()


def _terminate_process(process: subprocess.Popen[bytes]) -> int:
    """Closes the pipes, which stops the server wherever it runs, and then kills the local process group."""
    for pipe in filter(None, (process.stdin, process.stdout)):
        pipe.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_SHUTDOWN_TIMEOUT_SECONDS)
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    flush_child_output()
    return process.wait()


def _describe_exit_status(status: int) -> str:
    signal_number = -status if status < 0 else status - 128  # as the server and shells report a signal
    if 0 < signal_number < signal.NSIG:
        return f"was ended by signal {signal_number} ({signal.strsignal(signal_number)})"
    return f"exited with status {status}"


class Connection:
    """A server process and the pipes to it.

    Args:
        command: The command line that starts the remote interpreter.
        timeout: The seconds that one request may take.

    Attributes:
        versions: The remote Python and NumPy versions, as text.
        exit_reason: Why the process ended, or None while it runs.
        lock: Held during a request, since the thread of a concurrent agent may share the connection.
        released_ids: The IDs of the remote objects to free with the next request.

    Raises:
        SetupError: If `command` does not start a suitable Python.
    """

    def __init__(self, command: Sequence[str], timeout: float) -> None:
        self.timeout = timeout
        self.exit_reason: str | None = None
        self.lock = threading.RLock()
        self.released_ids: deque[int] = deque()
        register_secrets(list(command))
        try:
            # In a separate session, the server outlives a killed worker for long enough to clean up.
            with open_redacted_pipe() as stderr:
                process = subprocess.Popen(
                    [*command, "-c", _BOOTSTRAP],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=stderr,
                    start_new_session=True,
                )
        except OSError as cause:
            raise SetupError(f"Cannot run `{shlex.join(command)}` for the bridge: {cause.strerror}.") from cause
        assert process.stdin and process.stdout
        self._finalizer = weakref.finalize(self, _terminate_process, process)
        self._request_pipe = _Pipe(process.stdin, select.POLLOUT)
        self._reply_pipe = _Pipe(process.stdout, select.POLLIN)
        self._replies = io.BufferedReader(self._reply_pipe)
        source = _build_server_source()
        try:
            self.versions = str(self._exchange_messages([b"%d\n" % len(source), source]))
        except RemoteDisconnectedError:
            raise SetupError(
                f"`{shlex.join(command)}` {self.exit_reason} before the bridge was up. The command must start "
                "Python 3.6 or newer with NumPy, accept Python's arguments, and forward standard input and output "
                "(`docker run` does so with -i and without -t)."
            ) from None

    def request(self, operation: str, *arguments: Any) -> Any:
        """Runs one operation in the server, and returns its result as plain data or a proxy.

        Args:
            operation: The name of a server operation, such as `call` or `getattr`.
            *arguments: Plain data, arrays, records and proxies of this connection.

        Raises:
            RemoteError: If the operation raises an exception.
            RemoteDisconnectedError: If the server has exited, times out or sends a malformed reply.
        """
        with self.lock:
            if self.exit_reason:
                raise RemoteDisconnectedError(self.exit_reason)
            released = list(self.released_ids)
            buffers = server_remote.pack_message([operation, list(arguments), released], self._encode_object)
            for _ in released:
                self.released_ids.popleft()
            return self._exchange_messages(buffers)

    def close(self, reason: str | None = "was closed") -> None:
        """Stops the server, and sets `exit_reason` to `reason` or, if that is None, to the exit status."""
        if self._finalizer.alive:
            status = self._finalizer() or 0
            self.exit_reason = reason or _describe_exit_status(status)

    def _exchange_messages(self, buffers: Sequence[Any]) -> Any:
        self._request_pipe.deadline = self._reply_pipe.deadline = (
            time.monotonic() + get_deferred_seconds() + self.timeout
        )
        try:
            with contextlib.suppress(BrokenPipeError):  # the server's last output is still to be read
                self._request_pipe.write_buffers(buffers)
            succeeded, value = server_remote.receive_message(self._replies, self._decode_object)
            if succeeded:
                return value
            error = make_remote_error(*value)
        except EOFError:
            self._raise_disconnected(None)
        except TimeoutError:
            self._raise_disconnected(f"gave no answer for {self.timeout:g} s")
        except Exception as cause:
            self._raise_disconnected(f"sent something that is not a reply ({cause})")
        except BaseException:  # a partial message would corrupt the next one
            self.close("was interrupted")
            raise
        raise error

    def _raise_disconnected(self, reason: str | None) -> NoReturn:
        self.close(reason)
        raise RemoteDisconnectedError(str(self.exit_reason)) from None

    def _encode_object(self, value: Any) -> dict[str, Any]:
        """Encodes a proxy as its ID. A record arrives as a named tuple with the same fields."""
        if isinstance(value, RemoteProxy):
            if value._connection is not self:
                raise RemoteDisconnectedError(
                    value._connection.exit_reason or "that owns an argument is a different process"
                )
            return {"object": value._object_id}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {"record": [type(value).__name__, dict(zip(value._fields, value, strict=True))]}
        if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return {"record": [type(value).__name__, fields]}
        if isinstance(value, Mapping):
            return {"dict": [list(pair) for pair in value.items()]}
        raise TypeError(f"A {type(value).__name__} cannot cross the bridge. Only plain data and arrays can.")

    def _decode_object(self, tag: str, object_id: Any) -> RemoteProxy:
        if tag != "object" or not isinstance(object_id, int):
            raise ValueError(f"unknown tag {tag[:20]!r}")
        return RemoteProxy(self, object_id)


def _make_forwarding_method(operation: str) -> Callable[..., Any]:
    return lambda proxy, *arguments: proxy._connection.request(operation, proxy, *arguments)


class RemoteProxy:
    """A proxy of a remote object, which is freed when the proxy is. Each operation on it is one request."""

    _connection: Connection
    _object_id: int

    def __init__(self, connection: Connection, object_id: int) -> None:
        vars(self).update(_connection=connection, _object_id=object_id)

    def __del__(self) -> None:
        self._connection.released_ids.append(self._object_id)  # not sent now, as a request may be in progress

    def __getattr__(self, name: str) -> Any:
        # Libraries act on special members. NumPy would take a local memory address from `__array_interface__`.
        if name.startswith("__") and name not in _FORWARDED_SPECIAL_ATTRIBUTES:
            raise AttributeError(name)
        return self._connection.request("getattr", self, name)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        """Calls the remote object."""
        return self._connection.request("call", self, list(arguments), keywords)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._connection.request("list", self))

    def __repr__(self) -> str:
        return "<disconnected remote object>" if is_disconnected(self) else self._connection.request("repr", self)

    def __reduce__(self) -> NoReturn:
        raise TypeError("An object in a bridged Python cannot be copied or pickled from here.")

    @property
    def __signature__(self) -> inspect.Signature:
        """The remote signature, with None in place of every default value."""
        parameters = self._connection.request("parameters", self)
        if parameters is None:
            raise ValueError("The remote object has no signature.")
        empty = inspect.Parameter.empty
        return inspect.Signature(
            [
                inspect.Parameter(name, kind, default=None if has_default else empty)
                for name, kind, has_default in parameters
            ]
        )

    __setattr__, __dir__, __str__ = map(_make_forwarding_method, ("setattr", "dir", "str"))
    __getitem__, __setitem__, __contains__, __len__ = map(
        _make_forwarding_method, ("getitem", "setitem", "contains", "len")
    )
    __bool__, __int__, __float__, __index__ = map(_make_forwarding_method, ("bool", "int", "float", "index"))
    __eq__, __hash__ = map(_make_forwarding_method, ("eq", "hash"))


def get_remote_class_name(proxy: RemoteProxy) -> str:
    """Returns the class name of the object behind `proxy`."""
    return str(proxy._connection.request("type", proxy))


def is_disconnected(proxy: RemoteProxy) -> bool:
    """Returns whether the process that owned the object behind `proxy` has ended."""
    return proxy._connection.exit_reason is not None
