"""Applies `redact_text` to the standard streams of this process and to the output of its child processes."""

import atexit
import codecs
import contextlib
import os
import select
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from navstress.core.redaction import get_secrets, redact_text

_MAX_PENDING_LENGTH = 2**20
_IDLE_MILLISECONDS = 100
_relays: set[_OutputRelay] = set()
_stderr_is_relayed = False


class _RedactionBuffer:
    """Accumulates text, so that a secret which spans several writes is still redacted."""

    def __init__(self) -> None:
        self._pending = ""
        self._lock = threading.RLock()

    def _pop(self, length: int) -> str:
        text, self._pending = self._pending[:length], self._pending[length:]
        return redact_text(text) if text else ""

    def push(self, text: str) -> str:
        """Appends `text`, and returns the complete lines."""
        with self._lock:
            self._pending += text
            lines = self._pop(self._pending.rfind("\n") + 1)
            return lines + self.pop_partial_line() if len(self._pending) > _MAX_PENDING_LENGTH else lines

    def pop_partial_line(self) -> str:
        """Returns the pending text, except for a suffix that a secret starts with."""
        with self._lock:
            secrets = get_secrets() if self._pending else ()
            prefixes = (secret[:length] for secret in secrets for length in range(1, len(secret) + 1))
            retained_length = max((len(prefix) for prefix in prefixes if self._pending.endswith(prefix)), default=0)
            return self._pop(len(self._pending) - retained_length)

    def pop_all(self) -> str:
        with self._lock:
            return self._pop(len(self._pending))


class _RedactingStream:
    """A proxy of a text stream that redacts what is written to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._buffer = _RedactionBuffer()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __deepcopy__(self, memo: object) -> _RedactingStream:
        return self

    def write(self, text: str) -> int:
        self._stream.write(self._buffer.push(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        self._stream.write(self._buffer.pop_partial_line())
        self._stream.flush()

    def write_pending(self) -> None:
        pending = self._buffer.pop_all()
        if pending:
            self._stream.write(pending)


def _redact_exception(error: BaseException) -> None:
    """Redacts `error` in place, because the caller may print its traceback after the streams are restored."""
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    cause_text = "".join(traceback.format_exception(cause)) if cause else ""
    if redact_text(cause_text) != cause_text:
        error.__cause__ = error.__context__ = None
        error.add_note(f"Caused by:\n{cause_text.rstrip()}")
    error.args = tuple(redact_text(argument) if isinstance(argument, str) else argument for argument in error.args)
    if hasattr(error, "__notes__"):
        error.__notes__ = [redact_text(note) for note in error.__notes__]


@contextlib.contextmanager
def redact_output() -> Iterator[None]:
    """Redacts `sys.stdout`, `sys.stderr` and any exception that leaves the block. Also usable as a decorator."""
    with contextlib.ExitStack() as stack:
        for stream, redirect in ((sys.stdout, contextlib.redirect_stdout), (sys.stderr, contextlib.redirect_stderr)):
            if stream is not None and not isinstance(stream, _RedactingStream):
                proxy: Any = _RedactingStream(stream)
                stack.callback(proxy.write_pending)
                stack.enter_context(redirect(proxy))
        try:
            yield
        except BaseException as error:
            _redact_exception(error)
            raise
        finally:
            flush_child_output()


class _OutputRelay:
    """Copies a pipe to file descriptor 2, redacted, until every writer has closed the pipe."""

    def __init__(self, read_descriptor: int) -> None:
        os.set_blocking(read_descriptor, False)
        self._descriptor = read_descriptor
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._buffer = _RedactionBuffer()
        self._lock = threading.Lock()
        self._at_end = False

    def _write(self, text: str) -> None:
        data = text.encode()
        with contextlib.suppress(OSError):  # the child must not block because standard error is closed
            while data:
                data = data[os.write(2, data) :]

    def copy_available(self) -> None:
        """Copies what the pipe holds now. One read empties it, and a second one detects its end."""
        with self._lock, contextlib.suppress(BlockingIOError):
            for _ in range(2):
                data = b"" if self._at_end else os.read(self._descriptor, _MAX_PENDING_LENGTH)
                self._at_end = not data
                self._write(self._buffer.push(self._decoder.decode(data)) if data else self._buffer.pop_all())

    def run(self) -> None:
        poller = select.poll()
        poller.register(self._descriptor, select.POLLIN)
        while not self._at_end:
            if poller.poll(_IDLE_MILLISECONDS):
                self.copy_available()
            else:  # a progress bar does not end its line
                with self._lock:
                    self._write(self._buffer.pop_partial_line())
        _relays.discard(self)
        os.close(self._descriptor)


def declare_stderr_relayed() -> None:
    """Declares that the parent process redacts this process's standard error, so that children can inherit it."""
    global _stderr_is_relayed
    _stderr_is_relayed = True


@contextlib.contextmanager
def open_redacted_pipe() -> Iterator[int]:
    """Yields a file descriptor for a child's `stdout` and `stderr`, whose output reaches standard error redacted.

    Start the child inside the block. The copying continues after the block, until the child exits.
    """
    if _stderr_is_relayed:
        yield 2
        return
    read_descriptor, write_descriptor = os.pipe()
    relay = _OutputRelay(read_descriptor)
    _relays.add(relay)
    threading.Thread(target=relay.run, name="navstress-output-relay", daemon=True).start()
    try:
        yield write_descriptor
    finally:
        os.close(write_descriptor)


@atexit.register
def flush_child_output() -> None:
    """Copies the lines that child processes have written so far to standard error, before returning."""
    for relay in _relays.copy():
        relay.copy_available()


os.register_at_fork(after_in_child=_relays.clear)
