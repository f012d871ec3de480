"""The bridge's server and wire format. It runs in the remote interpreter, and needs only Python 3.6 and NumPy.

The server's source arrives on standard input, followed by the requests. A message is `MESSAGE_MARKER`, one line of JSON
and the bytes of its arrays. Plain data is copied. Any other object stays in the server, and is referred to by an ID.
"""

import contextlib
import importlib
import itertools
import json
import operator
import os
import re
import select
import signal
import sys
import sysconfig
import traceback
import types
from collections import namedtuple
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, Callable

import numpy as np

from navstress.core.module_loading import add_import_directories, execute_module, get_signature

MESSAGE_MARKER = b"\0navstress\0"
MAX_BYTES = 2**30
_PLAIN_DTYPE = re.compile(r"[<>|][biufcSU]\d+")
_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}
_LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_SHUTDOWN_TIMEOUT_MILLISECONDS = 2000


def pack_message(message: Any, encode_object: Callable[[Any], Any]) -> "list[Any]":
    """Serializes a message.

    Args:
        message: Nested plain data, arrays and other objects.
        encode_object: Returns {tag: body} for a named tuple, or for an object that is not plain data.

    Returns:
        The buffers to write, in order.

    Raises:
        ValueError: If the message exceeds `MAX_BYTES`.
    """
    array_buffers: list[np.ndarray] = []

    def encode_value(value: Any) -> Any:
        if isinstance(value, (np.ndarray, np.generic)) and _PLAIN_DTYPE.fullmatch(value.dtype.str):
            array = np.asarray(value, order="C")
            array_buffers.append(array.reshape(-1).view(np.uint8))
            return {"array" if isinstance(value, np.ndarray) else "scalar": [array.dtype.str, array.shape]}
        if value is None or isinstance(value, (str, int, float)):
            return value
        if isinstance(value, list):
            return [encode_value(item) for item in value]
        if isinstance(value, dict):
            return {"dict": [[encode_value(key), encode_value(item)] for key, item in value.items()]}
        if isinstance(value, (bytes, bytearray)):
            return {"bytes": encode_value(np.frombuffer(value, np.uint8))}
        if isinstance(value, complex):
            return {"complex": [value.real, value.imag]}
        if type(value) in _COLLECTIONS.values():
            return {type(value).__name__: encode_value(list(value))}
        return {tag: encode_value(body) for tag, body in encode_object(value).items()}

    line = json.dumps(encode_value(message), separators=(",", ":")).encode() + b"\n"
    size = len(line) + sum(buffer.size for buffer in array_buffers)
    if size > MAX_BYTES:
        raise ValueError(f"A message of {size:,} bytes is too large for the bridge, whose limit is {MAX_BYTES:,}.")
    return [MESSAGE_MARKER + line, *array_buffers]


def receive_message(stream: BinaryIO, decode_object: Callable[[str, Any], Any]) -> Any:
    """Reads the next message. Any output that precedes it is copied to standard error.

    Args:
        stream: The input stream.
        decode_object: Takes a tag and a body, and inverts the sender's `encode_object`.

    Raises:
        EOFError: If the stream ends first.
        ValueError: If the message is malformed or exceeds `MAX_BYTES`.
    """
    marker = b""
    remaining_bytes = MAX_BYTES
    while not marker:
        line = stream.readline(MAX_BYTES)
        if not line:
            raise EOFError
        stray_output, marker, line = line.partition(MESSAGE_MARKER)
        if stray_output:
            sys.stderr.write(stray_output.decode(errors="replace"))

    def read_array(dtype: str, shape: "list[int]") -> np.ndarray:
        nonlocal remaining_bytes
        if not _PLAIN_DTYPE.fullmatch(dtype):
            raise ValueError("an array with an unsupported dtype")
        array = np.empty(shape, dtype)  # It uses no memory until it is filled.
        remaining_bytes -= array.nbytes
        if remaining_bytes < 0:
            raise ValueError(f"arrays of more than {MAX_BYTES:,} bytes")
        if stream.readinto(array.reshape(-1).view(np.uint8)) < array.nbytes:  # type: ignore[attr-defined]
            raise EOFError
        return array

    def decode_value(value: Any) -> Any:
        if not isinstance(value, dict):
            return [decode_value(item) for item in value] if isinstance(value, list) else value
        ((tag, body),) = value.items()
        body = decode_value(body)
        return decoders[tag](body) if tag in decoders else decode_object(tag, body)

    decoders: dict[str, Callable[[Any], Any]] = {
        "array": lambda body: read_array(*body),
        "scalar": lambda body: read_array(*body)[()],
        "bytes": lambda body: body.tobytes(),
        "complex": lambda body: complex(*body),
        "dict": dict,
        **_COLLECTIONS,
    }
    return decode_value(json.loads(line.decode()))


@lru_cache(maxsize=None)
def _load_module(module_path: str, source: "bytes | None", is_standalone: bool) -> types.ModuleType:
    """A file that exists here can import its sibling modules. `source` is used if it does not, or `is_standalone`."""
    if not module_path.endswith(".py"):
        return importlib.import_module(module_path)
    path = Path(os.path.abspath(module_path))
    if source is None or (not is_standalone and os.path.isfile(module_path)):
        with open(module_path, "rb") as file:
            source = file.read()
        add_import_directories(path)
    return execute_module(f"{path.stem}_{len(sys.modules)}", path, source)


def _describe_parameters(function: Any) -> "list[tuple[str, int, bool]] | None":
    """Returns each parameter's name, its kind, and whether it has a default."""
    with contextlib.suppress(ValueError):  # a compiled function may have no signature
        parameters = get_signature(function).parameters.values()
        return [(item.name, int(item.kind), item.default is not item.empty) for item in parameters]
    return None


_BUILTIN_OPERATIONS = (getattr, setattr, len, list, bool, int, float, str, repr, dir, hash)
_OPERATIONS: "dict[str, Callable[..., Any]]" = {
    "module": _load_module,
    "parameters": _describe_parameters,
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    "type": lambda value: type(value).__name__,
    **{function.__name__: function for function in _BUILTIN_OPERATIONS},
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "contains", "index", "eq")},
}


def _serialize_error(error: BaseException) -> "list[Any]":
    """Returns the names of the class and its bases, the message with its location in user code, and the traceback."""
    # The file name of the server's own frames is "<string>".
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith("<")]
    user_frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_DIRECTORIES)] or frames
    text = str(error)
    if user_frames and not isinstance(error, (SyntaxError, ModuleNotFoundError)):  # their messages include the location
        text += f" ({os.path.basename(user_frames[-1].filename)}, line {user_frames[-1].lineno})"
    trace = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    return [[base.__name__ for base in type(error).__mro__], text, trace]


def _serve_requests(requests: BinaryIO, replies: BinaryIO) -> None:
    objects: dict[int, Any] = {}
    object_ids = itertools.count()
    get_record_class = lru_cache(maxsize=None)(namedtuple)

    def register_object(value: Any) -> "dict[str, Any]":
        if isinstance(value, tuple):
            return {"tuple": list(value)}
        object_id = next(object_ids)
        objects[object_id] = value
        return {"object": object_id}

    def decode_object(tag: str, body: Any) -> Any:
        return objects[body] if tag == "object" else get_record_class(body[0], tuple(body[1]))(**body[1])

    def handle_request(operation: str, arguments: "list[Any]", released_ids: "list[int]") -> "list[Any]":
        for object_id in released_ids:
            del objects[object_id]
        try:
            return pack_message([True, _OPERATIONS[operation](*arguments)], register_object)
        except (Exception, SystemExit) as error:
            return pack_message([False, _serialize_error(error)], register_object)

    def send_reply(buffers: "list[Any]") -> None:
        replies.writelines(buffers)
        replies.flush()

    send_reply(pack_message([True, f"Python {sys.version.split()[0]}, NumPy {np.__version__}"], register_object))
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            send_reply(handle_request(*receive_message(requests, decode_object)))


def _supervise_server(server_pid: int, requests: int) -> int:
    """Waits until the server exits or the client disconnects, kills its process group, and returns its exit status.

    It runs in a separate process, because a thread could not run while the server hangs inside compiled code.
    """
    wakeup_reader, wakeup_writer = os.pipe()
    os.set_blocking(wakeup_writer, False)
    signal.set_wakeup_fd(wakeup_writer)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    poller = select.poll()
    poller.register(wakeup_reader, select.POLLIN)
    poller.register(requests, select.POLLHUP | getattr(select, "POLLRDHUP", 0))
    timeout = None
    while True:
        exited_pid, status = os.waitpid(server_pid, os.WNOHANG)
        ready = [] if exited_pid else [descriptor for descriptor, _ in poller.poll(timeout)]
        if not ready:
            break
        if wakeup_reader in ready:
            os.read(wakeup_reader, 1)
        if requests in ready:  # an idle server exits by itself, and runs its exit handlers
            poller.unregister(requests)
            timeout = _SHUTDOWN_TIMEOUT_MILLISECONDS
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(server_pid, signal.SIGKILL)
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def main() -> None:
    """Serves requests on standard input and output, under a supervising parent process."""
    # From here on, standard output goes to standard error, and standard input is empty.
    requests, replies = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout.flush()
    sys.stdout = sys.stderr
    server_pid = os.fork()
    if server_pid:
        os._exit(_supervise_server(server_pid, requests))
    os.setpgid(0, 0)
    # Once it has freed a large block, glibc keeps the memory of frames, and need not fault it in at every step.
    np.empty(2**23, np.uint8)
    _serve_requests(os.fdopen(requests, "rb"), os.fdopen(replies, "wb"))


if __name__ == "__main__":
    main()
