"""The on-disk cache. Entries are checksummed, readable only by their owner, and evicted least recently used first.

The cache is only an optimization: if it is read-only, full or damaged, values are computed again.
"""

import contextlib
import hashlib
import math
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from navstress.core.errors import InputError

DEFAULT_LIMIT_GB = 4.0
_CHECKSUM_LENGTH = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    """Returns the directory of the entries, and creates it with mode 0700 if that is possible.

    It is a subdirectory of `NAVSTRESS_CACHE`, so that eviction never removes other files that the user keeps there.
    """
    root = Path(os.environ.get("NAVSTRESS_CACHE") or user_cache_path("navstress"))
    directory = root / "navstress-entries"
    with contextlib.suppress(OSError):
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.mkdir(mode=0o700, exist_ok=True)
    return directory


def get_size_limit() -> int:
    """Returns the limit on the total size of the entries, in bytes.

    Raises:
        InputError: If `NAVSTRESS_CACHE_GB` is not a finite, non-negative number.
    """
    setting = os.environ.get("NAVSTRESS_CACHE_GB") or DEFAULT_LIMIT_GB
    with contextlib.suppress(ValueError):
        limit = float(setting) * 2**30
        if 0 <= limit < math.inf:
            return int(limit)
    raise InputError(f"NAVSTRESS_CACHE_GB must be a non-negative number of gigabytes, got {setting!r}.")


def _compute_checksum(key: str, payload: bytes) -> bytes:
    checksum = hashlib.sha256(f"{key}\0".encode())
    checksum.update(payload)
    return checksum.digest()


def _record_use(path: Path) -> None:
    """Sets the modification time, which orders eviction. The file system's own timestamps are too coarse."""
    now = time.time_ns()
    with contextlib.suppress(OSError):
        os.utime(path, ns=(now, now))


def read_entry(key: str) -> bytes | None:
    """Returns the payload stored under the file name `key`, or None if it is missing or fails its checksum."""
    path = get_cache_directory() / key
    try:
        contents = path.read_bytes()
    except OSError:
        return None
    checksum, payload = contents[:_CHECKSUM_LENGTH], contents[_CHECKSUM_LENGTH:]
    if checksum != _compute_checksum(key, payload):
        return None
    _record_use(path)
    return payload


def _evict_entries(directory: Path, size_limit: int) -> None:
    """Removes the least recently used files until at most `size_limit` bytes remain.

    No lock is needed: a reader keeps the file that it has opened, and a later reader computes the value again.
    """
    files = []
    for path in directory.iterdir():
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            files.append((status.st_mtime_ns, status.st_size, path))
    total_size = 0
    for _, size, path in sorted(files, reverse=True):
        total_size += size
        if size and total_size > size_limit:  # lock files are empty
            path.unlink(missing_ok=True)


def write_entry(key: str, payload: bytes) -> None:
    """Stores `payload` atomically under the file name `key`, if the cache is writable and the payload fits."""
    directory, size_limit = get_cache_directory(), get_size_limit()
    with contextlib.suppress(OSError):
        if _CHECKSUM_LENGTH + len(payload) <= size_limit:
            with tempfile.NamedTemporaryFile(dir=directory, suffix=".partial", delete_on_close=False) as file:
                file.writelines([_compute_checksum(key, payload), payload])
                file.close()
                os.replace(file.name, directory / key)
            _record_use(directory / key)
        _evict_entries(directory, size_limit)


def get_or_compute(key: str, compute: Callable[[], bytes]) -> bytes:
    """Returns the payload stored under `key`, or else computes and stores it.

    Processes that request the same key wait for the first one. The lock only saves work, since writes are atomic.
    """
    payload = read_entry(key)
    if payload is not None:
        return payload
    lock_path = get_cache_directory() / f"{key}.lock"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # read-only, full, or without support for locks
            stack.enter_context(FileLock(lock_path, mode=0o600))
            stack.callback(_remove_lock_file, lock_path)
        payload = read_entry(key)
        if payload is None:
            payload = compute()
            write_entry(key, payload)
    return payload


def _remove_lock_file(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
