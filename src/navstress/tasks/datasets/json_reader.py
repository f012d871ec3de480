"""Reads JSON and JSON Lines episode files within size limits. Errors name the file and the line.

- A file has at most 200,000 episodes and 500 MB. Above 10 MB, it may expand to at most 200 times its compressed size.
- Its JSON has at most 10 million objects and arrays, 40 million values and 64 levels of nesting.
- One episode, or one string in a Habitat file, has at most 1 million characters.
- A reference path has at most 2,000 points and 1,000 m.
"""

import gzip
import io
import json
import re
import zlib
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from navstress.core.errors import InputError
from navstress.utils.nesting import check_nesting_depth
from navstress.utils.validation import format_validation_error

MAX_BYTES = 500_000_000
"""The maximum decompressed size of one file."""
MAX_EPISODES = 200_000
MAX_COMPRESSION_RATIO = 200
"""Applies beyond `_RATIO_EXEMPT_BYTES`. Habitat and CHORES files have about 10, and gzip reaches 1,030."""
MAX_CONTAINERS = 10_000_000
"""JSON objects and arrays in one file. With `MAX_VALUES` it bounds memory, since 3 bytes can parse to 200."""
MAX_VALUES = 40_000_000
MAX_RECORD_CHARACTERS = 1_000_000
"""The maximum size of one episode in the navstress or CHORES format, and of one string in the Habitat format."""
MAX_PATH_POINTS = 2000
MAX_PATH_METERS = 1000.0
_RATIO_EXEMPT_BYTES = 10_000_000
_CHUNK_BYTES = 2**20

Meters = Annotated[float, Field(ge=-10_000, le=10_000)]
_BLANKS_AND_COMMENTS = re.compile(r"(?:[\s,\ufeff]++|(?:#|//)[^\n]*+)*+")
"""The quantifiers are possessive, or the engine would store a backtracking point for every line."""


class JsonRecord(NamedTuple):
    """One JSON value. `source_location` names its file and line."""

    source_location: str
    value: Any


def _read_within_limits(stream: io.BufferedIOBase, path: Path) -> bytearray:
    """Reads `stream` in chunks, and raises `InputError` at the first chunk that exceeds a limit."""
    data, container_count, value_count = bytearray(), 0, 0
    max_expanded_bytes = max(MAX_COMPRESSION_RATIO * path.stat().st_size, _RATIO_EXEMPT_BYTES)
    for chunk in iter(lambda: stream.read(_CHUNK_BYTES), b""):
        data += chunk
        container_count += chunk.count(b"{") + chunk.count(b"[")
        value_count += chunk.count(b",")
        limits = (
            (len(data), MAX_BYTES, f"{MAX_BYTES // 10**6} MB"),
            (len(data), max_expanded_bytes, f"{MAX_COMPRESSION_RATIO} times its zipped size"),
            (container_count, MAX_CONTAINERS, f"{MAX_CONTAINERS:,} JSON objects and arrays"),
            (value_count, MAX_VALUES, f"{MAX_VALUES:,} JSON values"),
        )
        for amount, limit, description in limits:
            if amount > limit:
                raise InputError(f"{path} holds more than {description}, which is the limit for an episode file.")
    return data


def _read_text(path: Path) -> str:
    """Returns the text of `path`, which may be gzip-compressed."""
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek().startswith(b"\x1f\x8b") else file
            data = _read_within_limits(stream, path)
        return data.decode(json.detect_encoding(data))
    except (EOFError, zlib.error, gzip.BadGzipFile) as cause:
        raise InputError(f"{path} is cut short or damaged: {cause}.") from None
    except UnicodeDecodeError as cause:
        raise InputError(f"{path} is not UTF-8 text (see byte {cause.start}). Save it as UTF-8.") from None
    except OSError as cause:
        raise InputError(f"Cannot read {path}: {cause.strerror}.") from None


def check_episode_count(count: int, path: Path) -> None:
    """Raises `InputError` if `count` exceeds `MAX_EPISODES`."""
    if count > MAX_EPISODES:
        raise InputError(f"{path} has more than {MAX_EPISODES:,} episodes, which is the limit. Give a part of it.")


def read_json_records(path: Path) -> list[JsonRecord]:
    """Returns the values of a JSON or JSON Lines file, which may be compressed. A top-level list is flattened."""
    text, decoder = _read_text(path), json.JSONDecoder()
    rows: list[JsonRecord] = []
    line, start, end = 1, 0, 0
    while (following := _BLANKS_AND_COMMENTS.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, following), following
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as cause:
            raise InputError(f"{path}, line {line}, is not valid JSON: {cause}.") from None
        check_episode_count(len(rows) + (len(value) if isinstance(value, list) else 1), path)
        check_nesting_depth(value, f"{path}, line {line},")
        if value == []:  # It adds no row, so no count would bound a file of them.
            raise InputError(f"{path}, line {line}, has no episodes: it is an empty list.")
        if isinstance(value, list):
            rows += [JsonRecord(f"{path}, item {number}", item) for number, item in enumerate(value, 1)]
        else:
            rows.append(JsonRecord(f"{path}, line {line}", value))
    return rows


def check_record_size(row: JsonRecord) -> None:
    """Raises `InputError` if `row`, as JSON, is longer than `MAX_RECORD_CHARACTERS`."""
    if len(json.dumps(row.value, ensure_ascii=False)) > MAX_RECORD_CHARACTERS:
        raise InputError(
            f"{row.source_location} has more than {MAX_RECORD_CHARACTERS:,} characters, the limit for one episode."
        )


def check_path_length(length: float, source: str) -> None:
    """Raises `InputError` if a reference path's `length`, in meters, exceeds `MAX_PATH_METERS`."""
    if length > MAX_PATH_METERS:
        raise InputError(f"{source}: the reference_path is longer than {MAX_PATH_METERS:g} m. Is it in metres?")


def validate_record[Model: BaseModel](model: type[Model], row: JsonRecord) -> Model:
    """Returns the value of `row` as a `model`, or raises `InputError` with the location of the first invalid field."""
    try:
        return model.model_validate(row.value)
    except ValidationError as error:
        raise InputError(f"{row.source_location}: {format_validation_error(error.errors()[0])}") from None
