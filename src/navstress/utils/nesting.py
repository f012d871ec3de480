"""The nesting limit for TOML, JSON and settings that users write."""

import tomllib
from collections.abc import Iterator
from itertools import chain
from typing import Any

from navstress.core.errors import InputError

MAX_NESTING_DEPTH = 64
"""Far below the recursion limits of Python and pydantic, so recursive code can process any accepted value."""
_CONTAINER_TYPES = (dict, list, tuple)


def create_nesting_error(source: object) -> InputError:
    """Returns the error for a `source` that exceeds `MAX_NESTING_DEPTH`."""
    return InputError(f"{source} is nested more than {MAX_NESTING_DEPTH} levels deep, which is the limit.")


def check_nesting_depth(value: object, source: object) -> None:
    """Checks the depth of parsed data, breadth first and without recursion.

    Args:
        value: Nested dicts, lists and tuples.
        source: The file or setting that the error message names.

    Raises:
        InputError: If `value` is deeper than `MAX_NESTING_DEPTH`.
    """
    children: Iterator[Any] = iter([value])
    for _ in range(MAX_NESTING_DEPTH + 1):
        containers = [child for child in children if isinstance(child, _CONTAINER_TYPES)]
        if not containers:
            return
        children = chain.from_iterable(item.values() if isinstance(item, dict) else item for item in containers)
    raise create_nesting_error(source)


def parse_toml(text: str, source: object) -> dict[str, Any]:
    """Parses TOML within the nesting limit.

    Args:
        text: The document.
        source: The file that the error message names.

    Raises:
        InputError: If the document is deeper than `MAX_NESTING_DEPTH`.
        ValueError: If `text` is not valid TOML.
    """
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise create_nesting_error(source) from None
    check_nesting_depth(table, source)
    return table
