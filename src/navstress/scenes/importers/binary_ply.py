"""Maps the body of a binary PLY file to NumPy record arrays, without copying it."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from navstress.core.errors import InputError

_TYPE_CODES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4"}
"""NumPy understands the other type names of PLY, such as `double` and `uint8`."""

type PlyElement = dict[str, Any]
"""An element as trimesh parses it: its row count `length`, and `properties` and `data`, both indexed by property."""


def _parse_declarations(lines: Sequence[str], byte_order: Literal["<", ">"]) -> dict[str, PlyElement]:
    """Returns elements without `data`. A property has one dtype or, for a list, those of its length and its items."""
    elements: dict[str, PlyElement] = {}
    properties: dict[str, list[np.dtype]] = {}
    for keyword, *words, last_word in map(str.split, lines):
        if keyword == "element":
            properties = {}
            elements[words[0]] = {"length": int(last_word), "properties": properties}
        else:
            codes = (_TYPE_CODES.get(word, word) for word in words if word != "list")
            properties[last_word] = [np.dtype(code).newbyteorder(byte_order) for code in codes]
    return elements


def _read_rows(name: str, element: PlyElement, body: memoryview) -> np.ndarray:
    """Returns the rows of `element` at the start of `body`. A list has the fields (f0, f1): its length and items."""
    fields: list[tuple[str, np.dtype]] = []
    list_lengths, row_size = {}, 0
    for key, (dtype, *item_dtypes) in element["properties"].items():
        if item_dtypes:
            list_lengths[key] = int(np.frombuffer(body, dtype, 1, row_size)[0])
            dtype = np.dtype([("f0", dtype), ("f1", item_dtypes[0], (list_lengths[key],))])
        fields.append((key, dtype))
        row_size += dtype.itemsize
    rows = np.frombuffer(body, fields, min(element["length"], len(body) // row_size))
    for key, length in list_lengths.items():
        other_lengths = rows[key]["f0"][rows[key]["f0"] != length]
        if len(other_lengths):
            raise InputError(
                f"it is binary, and its {name} lists {key!r} differ in length ({length} and {other_lengths[0]}). "
                "Export it as triangles or as ASCII."
            )
    if len(rows) < element["length"]:
        raise InputError(f"it is truncated: it has {len(rows):,} of its {element['length']:,} {name} elements.")
    return rows


def read_binary_elements(header_lines: Sequence[str], body: bytes) -> dict[str, PlyElement]:
    """Returns the elements by name. Those without rows or properties have no `data`.

    Args:
        header_lines: The valid `format` line, followed by the valid `element` and `property` lines.
        body: The bytes after the header.

    Raises:
        InputError: If `body` has more or fewer rows than declared, or the lists of a property differ in length.
        ValueError: If `body` ends before the first length of a list, or that length is out of range.
    """
    elements = _parse_declarations(header_lines[1:], ">" if "big" in header_lines[0] else "<")
    remainder = memoryview(body)
    for name, element in elements.items():
        if element["length"] and element["properties"]:
            element["data"] = _read_rows(name, element, remainder)
            remainder = remainder[element["data"].nbytes :]
    if remainder not in (b"", b"\n", b"\r\n"):  # Some writers end binary data with a newline.
        raise InputError(f"it has {len(remainder):,} bytes after the elements that its header declares.")
    return elements
