"""File names, exclusive output directories and atomic writes."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from navstress.core.errors import InputError
from navstress.core.redaction import redact_text

_LOCK_NAME = ".lock"


def sanitize_file_name(text: str, allowed_characters: str = "") -> str:
    """Redacts `text`, and replaces each run of other than word characters and `allowed_characters` by a dash."""
    return re.sub(rf"[^\w{re.escape(allowed_characters)}]+", "-", redact_text(text)).strip("-")


@contextlib.contextmanager
def lock_directory(directory: Path, marker_name: str, description: str) -> Iterator[None]:
    """Creates an output directory, and locks it until the block or the process exits.

    Args:
        directory: The output directory.
        marker_name: The file that identifies an earlier output of this kind. Without it, `directory` must be empty.
        description: The kind of output, such as `run`, for error messages.

    Raises:
        InputError: If `directory` has other contents, or another process holds the lock.
    """
    has_marker = (directory / marker_name).exists()
    if directory.is_file() or (not has_marker and any(path.name != _LOCK_NAME for path in directory.glob("*"))):
        raise InputError(
            f"{directory} holds something other than a navstress {description}. Choose a new or empty directory."
        )
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / _LOCK_NAME).acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is writing to {directory}. Wait for it, or choose another directory.") from None
    with lock:
        yield


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which is renamed to `path` if the block succeeds."""
    temporary_path = path.with_name(f"unfinished-{path.name}")
    yield temporary_path
    temporary_path.replace(path)
