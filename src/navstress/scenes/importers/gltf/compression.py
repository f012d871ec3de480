"""Decodes meshopt and Draco geometry within the size limits."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import meshopt
import numpy as np
import psutil

from navstress.core.errors import InputError
from navstress.scenes.importers.file_reader import check_limit
from navstress.scenes.importers.gltf.schema import MeshoptRange
from navstress.scenes.importers.settings import MAX_BYTES

MAX_DRACO_MEMORY = 2_000_000_000
"""Resident memory of the Draco decoder's process, in bytes."""
_POLL_INTERVAL = 0.02

type DracoArrays = dict[int | None, np.ndarray]
"""Decoded attributes by their ID, and the vertex indices under None."""


def decode_meshopt_view(content: memoryview, layout: MeshoptRange) -> memoryview:
    """Returns the `layout.count * layout.byte_stride` bytes that `content` encodes."""
    try:
        rows = meshopt.decode_gltf_buffer(content, layout.count, layout.byte_stride, layout.mode, layout.filter)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"its meshopt data is truncated or corrupt ({error}).") from None
    return memoryview(rows.reshape(-1).view(np.uint8))


def _run_draco_decoder(input_file: IO[bytes], output_file: IO[bytes]) -> None:
    """Runs draco_decoder.py, and kills it once its memory or its output exceeds the limit."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("draco_decoder.py"))]
    with subprocess.Popen(command, stdin=input_file, stdout=output_file, stderr=subprocess.PIPE) as process:
        error_output = None
        try:
            while error_output is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    memory = psutil.Process(process.pid).memory_info().rss
                    check_limit(memory, MAX_DRACO_MEMORY, "or more bytes in memory while its Draco data is decoded")
                with contextlib.suppress(subprocess.TimeoutExpired):
                    _, error_output = process.communicate(timeout=_POLL_INTERVAL)
                check_limit(os.fstat(output_file.fileno()).st_size, MAX_BYTES, "or more bytes of decoded Draco data")
        finally:
            process.kill()
    if process.returncode:
        cause = error_output.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {process.returncode}"
        raise InputError(f"its Draco data cannot be decoded ({cause}).")


def decode_draco_streams(streams: Sequence[memoryview]) -> list[DracoArrays]:
    """Decodes Draco streams in a child process.

    The decoder allocates what a stream declares, regardless of the file's accessors, and a few kilobytes can
    declare gigabytes. So the child is killed at `MAX_DRACO_MEMORY`.

    Raises:
        InputError: If a stream is corrupt, or the streams or the decoded arrays exceed `MAX_BYTES`.
    """
    check_limit(sum(map(len, streams)), MAX_BYTES, "bytes of Draco data")
    with tempfile.TemporaryFile() as input_file, tempfile.TemporaryFile() as output_file:
        pickle.dump([bytes(stream) for stream in streams], input_file)
        input_file.seek(0)
        _run_draco_decoder(input_file, output_file)
        output_file.seek(0)
        return [pickle.load(output_file) for _ in streams]
