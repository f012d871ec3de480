"""Private temporary copies of the files that are sent to a Dask worker."""

import os
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

# `read` returns when the last writer of the pipe exits. A batch scheduler signals every process of a job.
_CLEANUP_SCRIPT = 'trap "" HUP INT TERM; read -r line; rm -rf -- "$1"'
_cleanup_processes: list[subprocess.Popen[bytes]] = []


def write_private_files(files: Mapping[str, bytes]) -> Path:
    """Writes `files` with mode 0600 to a new directory with mode 0700, which is removed when this process exits.

    Workers are terminated with SIGKILL, which runs no exit handler, so a separate process removes the directory.

    Args:
        files: Contents by absolute path.

    Returns:
        The directory. The copy of `/a/b` is `DIRECTORY/a/b`.
    """
    directory = Path(tempfile.mkdtemp(prefix="navstress-files-"))
    command = ["/bin/sh", "-c", _CLEANUP_SCRIPT, "sh", str(directory)]
    _cleanup_processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
    for name, contents in files.items():
        path = directory / os.path.abspath(name).lstrip("/")
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)
        path.write_bytes(contents)
    return directory
