"""Caches Numba kernels that inline code or constants from other files."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numba

from navstress.core.seeding import compute_hash


def compile_cached(dependencies: Iterable[Any], **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Returns the decorator `numba.njit(cache=True, **options)`, with a cache that also tracks `dependencies`.

    Numba checks only the file that defines a kernel. It names the cache files after the kernel's `__qualname__`, so the
    decorator appends a hash of the other files to that.

    Args:
        dependencies: The modules, or functions of them, that the kernel or its callees use, except the kernel's own.
        **options: Numba's options.
    """
    source_hash = compute_hash([Path(inspect.getfile(item)).read_text("utf-8") for item in dependencies])[:12]

    def decorate(function: Callable[..., Any]) -> Any:
        function.__qualname__ += f"_{source_hash}"
        return numba.njit(cache=True, **options)(function)

    return decorate
