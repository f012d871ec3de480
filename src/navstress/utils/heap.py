"""Bounds the resident memory of a process that allocates large arrays of many different sizes."""

import ctypes

import psutil

_MAX_GROWTH_BYTES = 2**30


class HeapTrimmer:
    """Returns free memory to the system under glibc, whose heap can otherwise fragment by gigabytes."""

    def __init__(self) -> None:
        self._malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self._trimmed_bytes = 0

    def trim_if_grown(self) -> None:
        """Trims the heap if the process has grown by `_MAX_GROWTH_BYTES` since the last time."""
        process = psutil.Process()
        if self._malloc_trim and process.memory_info().rss > self._trimmed_bytes + _MAX_GROWTH_BYTES:
            self._malloc_trim(0)
            self._trimmed_bytes = process.memory_info().rss
