"""The errors that the bridge raises in the local process."""

import contextlib
import traceback
from collections.abc import Iterator
from functools import cache

from navstress.core.errors import NavstressError, WorldError, format_error
from navstress.core.redaction import redact_text

# Subclasses come first. The server only selects among these, and never names a class to instantiate.
_MIRRORED_EXCEPTIONS = (
    *(AttributeError, TypeError, KeyError, IndexError, ValueError, AssertionError, NotImplementedError, RuntimeError),
    *(ModuleNotFoundError, ImportError, EOFError),
    *(TimeoutError, FileNotFoundError, BrokenPipeError, ConnectionError, OSError),
)


class RemoteError(NavstressError):
    """An exception in the remote interpreter. Its note is the remote traceback.

    It is also a `ValueError`, an `OSError` and so on if the original was, so the same `except` clause catches it.
    """

    class_names: tuple[str, ...] = ()
    """The names of the original exception class and its bases."""

    def __str__(self) -> str:
        return self.args[0]


class RemoteDisconnectedError(WorldError):
    """The server exited, timed out or sent a malformed reply. Its objects are lost; the next `load` restarts it."""

    def __init__(self, exit_reason: str) -> None:
        super().__init__(f"The bridged Python {exit_reason}.")
        self.exit_reason = exit_reason


@cache
def _get_error_subclass(builtin_class: type[Exception]) -> type[RemoteError]:
    return type(RemoteError.__name__, (RemoteError, builtin_class), {})


def make_remote_error(class_names: list[str], text: str, trace: str) -> RemoteError:
    """Returns the local counterpart of a remote exception.

    Args:
        class_names: The names of its class and that class's bases.
        text: Its message.
        trace: Its formatted traceback.
    """
    builtin_class = next((base for base in _MIRRORED_EXCEPTIONS if base.__name__ in class_names), None)
    error_class = _get_error_subclass(builtin_class) if builtin_class else RemoteError
    error = error_class(f"{class_names[0]}: {text}")
    error.class_names = tuple(class_names)
    error.add_note(redact_text(f"In the bridged environment:\n{trace.rstrip()}"))
    return error


def format_error_with_traceback(error: Exception) -> str:
    """Returns the message of `error`, followed by its notes, which hold the remote traceback."""
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


@contextlib.contextmanager
def wrap_world_errors() -> Iterator[None]:
    """Converts an exception in a local or remote simulator to a `WorldError`, with the traceback as its note."""
    try:
        yield
    except Exception as cause:
        if isinstance(cause, NavstressError) and not isinstance(cause, RemoteError):
            raise
        error = WorldError(format_error(cause))
        error.__notes__ = getattr(cause, "__notes__", None) or ["".join(traceback.format_exception(cause)).rstrip()]
        raise error from None
