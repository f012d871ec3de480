"""Reads scene files with size limits, and restricts URIs to the scene's directory."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from navstress.core.errors import InputError
from navstress.scenes.importers.settings import MAX_JSON_BYTES, MAX_JSON_OBJECTS, MAX_JSON_VALUES
from navstress.utils.nesting import check_nesting_depth
from navstress.utils.validation import format_error_location, format_validation_error

_LFS_SIGNATURE = b"version https://git-lfs"
_ABSOLUTE_NAME = re.compile(r"[a-zA-Z][\w+.-]*:|/")


class SchemaModel(BaseModel):
    """Immutable model of a JSON object with camelCase keys. Unknown keys are ignored."""

    model_config = ConfigDict(alias_generator=to_camel, allow_inf_nan=False, frozen=True)


def check_limit(amount: float, limit: int, unit_name: str) -> None:
    """Raises `InputError` if `amount` exceeds `limit` or is NaN. `unit_name` follows the amount in the message."""
    if not amount <= limit:
        raise InputError(f"it has {amount:,.0f} {unit_name}, and the limit is {limit:,}.")


def check_file(path: Path, limit: int) -> None:
    """Raises `InputError` if `path` is not a file, exceeds `limit` bytes or is a Git LFS pointer."""
    if not path.is_file():
        raise InputError(f"there is no file at {str(path)!r}.")
    check_limit(path.stat().st_size, limit, "bytes")
    with path.open("rb") as file:
        if file.read(len(_LFS_SIGNATURE)) == _LFS_SIGNATURE:
            raise InputError(f"{path.name!r} is a Git LFS pointer. Fetch the file itself with `git lfs pull`.")


def check_total_size(paths: Iterable[Path], limit: int, description: str) -> None:
    """Raises `InputError` if `paths` exceed `limit` bytes in all. `description` follows "bytes" in the message."""
    check_limit(sum(path.stat().st_size for path in paths), limit, f"bytes {description}")


def read_bytes(path: Path, limit: int) -> bytes:
    """Returns the content of `path`, after `check_file`."""
    check_file(path, limit)
    return path.read_bytes()


def parse_json(text: bytes) -> Any:
    """Parses JSON, or raises `InputError` if `text` is invalid or exceeds a size or depth limit."""
    check_limit(len(text), MAX_JSON_BYTES, "bytes of JSON")
    # A few bytes of input, such as `{},`, take hundreds of bytes of memory once parsed.
    check_limit(text.count(b"{"), MAX_JSON_OBJECTS, "JSON objects")
    check_limit(text.count(b",") + text.count(b"["), MAX_JSON_VALUES, "JSON values")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"its JSON is truncated or corrupt ({error}).") from None
    check_nesting_depth(value, "its JSON")
    return value


def validate_schema[Model: BaseModel](model: type[Model], content: object, description: str) -> Model:
    """Validates parsed JSON against a schema.

    Args:
        model: Schema class.
        content: Parsed JSON.
        description: Expected format for the error message, such as "a ProcTHOR house".

    Raises:
        InputError: If validation fails. The message gives the location of the first error.
    """
    try:
        return model.model_validate(content)
    except ValidationError as validation_error:
        details = validation_error.errors()[0]
        if details["type"] == "too_long":
            location = format_error_location(details) or "the top level"
            check_limit(len(details["input"]), details["ctx"]["max_length"], f"entries in {location!r}")
        raise InputError(f"it is not {description}: {format_validation_error(details)}") from None


def resolve_relative_path(name: str, directory: Path, kind: str, base_directory: Path | None = None) -> Path:
    """Resolves the name of a referenced file. Symbolic links are resolved before the path is checked.

    Args:
        name: Relative path, with slashes or backslashes.
        directory: Directory of the scene file.
        kind: "buffer", "texture" or "material library", for error messages.
        base_directory: Directory that `name` is relative to, if not `directory`.

    Raises:
        InputError: If `name` is a URL or an absolute path, is outside `directory`, or is not an existing file.
    """
    posix_name, base_directory = name.replace("\\", "/"), base_directory or directory
    if _ABSOLUTE_NAME.match(posix_name):
        raise InputError(f"its {kind} {name!r} is a URL or an absolute path. Only files in its directory are read.")
    try:
        path = (base_directory / posix_name).resolve()
    except ValueError:  # a null byte
        raise InputError(f"its {kind} {name!r} is not the name of a file.") from None
    if not path.is_relative_to(directory.resolve()):
        raise InputError(f"its {kind} {name!r} is outside its directory. Only files in that directory are read.")
    if not path.is_file():
        raise InputError(f"its {kind} {name!r} is missing from {str(base_directory)!r}.")
    return path


def resolve_texture_path(name: str, base_directory: Path, directory: Path) -> Path:
    """Resolves a texture of an MTL or PLY file in `base_directory`, as `resolve_relative_path` does.

    Exporters often write an absolute path of the author's machine. Its file name is tried in `base_directory`.
    """
    posix_name = name.replace("\\", "/")
    file_name = posix_name.rpartition("/")[2]
    is_relocated = _ABSOLUTE_NAME.match(posix_name) and os.path.isfile(base_directory / file_name)
    return resolve_relative_path(file_name if is_relocated else name, directory, "texture", base_directory)
