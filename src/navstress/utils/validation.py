"""Parses and validates settings, and formats pydantic's validation errors for the user."""

import ast
import copy
import os
import re
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails, to_jsonable_python

from navstress.core.errors import InputError, UnknownNameError
from navstress.core.redaction import redact_data, register_secrets
from navstress.core.robot import Resolution
from navstress.utils.importing import resolve_file_path
from navstress.utils.nesting import check_nesting_depth, create_nesting_error

MAX_IMAGE_SIDE = 2048
_PYTHON_KEYWORDS = {"true": "True", "false": "False", "none": "None"}


def parse_assignment(text: str) -> tuple[str, Any]:
    """Parses the argument of `--set`.

    Args:
        text: `KEY=VALUE`.

    Returns:
        The key and the value. The value is a string unless it parses as a Python literal, `true`, `false` or `none`.

    Raises:
        InputError: If `text` has no key or no `=`, or the value is nested too deeply.
    """
    key, separator, value = (part.strip() for part in text.partition("="))
    if not (key and separator):
        raise InputError(f"--set takes KEY=VALUE, such as sila.step=0.1, not {text!r}.")
    try:
        literal = ast.literal_eval(_PYTHON_KEYWORDS.get(value.lower(), value))
    except ValueError, SyntaxError, TypeError:
        return key, value
    except RecursionError, MemoryError:
        raise create_nesting_error(f"The value of {key}") from None
    return key, literal


def apply_overrides(table: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of nested tables with overrides applied, and registers the secrets in it.

    Args:
        table: The nested tables.
        settings: Values by dotted key, such as `sila.step`.

    Raises:
        InputError: If a key passes through a value that is not a table, or a value is not JSON-like data.
    """
    merged = copy.deepcopy(dict(table))
    for key, value in settings.items():
        check_nesting_depth(value, key)
        *parent_names, leaf_name = key.split(".")
        parent = merged
        for name in parent_names:
            parent = parent.setdefault(name, {})
            if not isinstance(parent, dict):
                raise InputError(f"Cannot set {key}, because {name} is not a table.")
        try:
            parent[leaf_name] = to_jsonable_python(value, fallback=lambda array: array.tolist())
        except AttributeError, ValueError:
            raise InputError(f"{key} must be plain data, such as a number, text or a list, not {value!r}.") from None
    check_nesting_depth(merged, "A setting")
    register_secrets(merged)
    return merged


def flatten_dict(table: Mapping[str, Any], prefix: str = "", *, keep_empty: bool = False) -> dict[str, Any]:
    """Returns the values of nested tables by dotted key.

    Args:
        table: The nested tables.
        prefix: Prepended to every key.
        keep_empty: Whether an empty table counts as a value. By default it is dropped.
    """
    flattened: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict) and (value or not keep_empty):
            flattened |= flatten_dict(value, f"{prefix}{key}.", keep_empty=keep_empty)
        else:
            flattened[prefix + key] = value
    return flattened


def map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    """Returns a copy of the JSON-like `value` with `transform` applied to every string except the keys."""
    if isinstance(value, list):
        return [map_strings(item, transform) for item in value]
    if isinstance(value, dict):
        return {key: map_strings(item, transform) for key, item in value.items()}
    return transform(value) if isinstance(value, str) else value


def expand_user_path(text: str) -> str:
    """Expands a leading `~/` in `text`, which no shell does in a suite or after `--set KEY=`.

    A path that does not exist on this machine is returned unchanged, since it may be meant for a remote interpreter.
    """
    if not text.startswith("~/"):
        return text
    expanded = os.path.expanduser(text)
    return expanded if os.path.exists(expanded) or resolve_file_path(expanded) else text


def parse_resolution(value: object) -> Resolution:
    """Parses a frame size.

    Args:
        value: `WIDTHxHEIGHT`, or a (width, height) pair, in pixels.

    Raises:
        InputError: If `value` is malformed, or a side is outside 8 to `MAX_IMAGE_SIDE`.
    """
    sides = re.split(r"\s*x\s*", value.strip().lower()) if isinstance(value, str) else value
    if (
        isinstance(sides, list | tuple | np.ndarray)
        and len(sides) == 2
        and all(str(side).isdecimal() and 8 <= int(side) <= MAX_IMAGE_SIDE for side in sides)
    ):
        return Resolution(*map(int, sides))
    raise InputError(
        f"A resolution is WIDTHxHEIGHT, such as 640x480, with each side from 8 to {MAX_IMAGE_SIDE}, not {value!r}."
    )


def format_error_location(details: ErrorDetails, prefix: str = "") -> str:
    """Returns `prefix` and the location in one pydantic error's `details` as a dotted path, such as `nodes.3.mesh`."""
    parts = [prefix, *map(str, details["loc"])]
    return ".".join(filter(None, parts))


def format_validation_error(details: ErrorDetails, prefix: str = "") -> str:
    """Formats one pydantic error as `LOCATION = VALUE. MESSAGE.`, or as `LOCATION: MESSAGE.` without a value.

    The value is redacted and truncated. It is omitted if it is missing or the whole document, and for a custom
    validator, whose message describes it.

    Args:
        details: An item of `ValidationError.errors()`.
        prefix: The dotted path of the validated data.
    """
    location = format_error_location(details, prefix)
    message = details["msg"].removeprefix("Value error, ")
    if not location:
        return f"{message}."
    if details["type"] in ("missing", "value_error"):
        return f"{location}: {message}."
    return f"{location} = {redact_data(details['input'], location)!r:.80}. {message}."


def _get_nested_model(model: type[BaseModel], field_names: tuple[str, ...]) -> type[BaseModel]:
    for name in field_names:
        annotation = model.model_fields[name].annotation
        model = (typing.get_args(annotation) or (annotation,))[0]
    return model


def validate_model[Model: BaseModel](
    model: type[Model], table: object, prefix: str = "", top_level_keys: Collection[str] = ()
) -> Model:
    """Validates settings, and registers the secrets in them.

    Args:
        model: The settings class.
        table: The user's settings.
        prefix: The dotted key of `table`, for error messages.
        top_level_keys: The keys that belong outside any table. TOML puts one that follows a header in that table.

    Raises:
        InputError: If a key is unknown or a value is invalid.
    """
    register_secrets(table)
    try:
        return model.model_validate(table)
    except ValidationError as error:
        # A mistyped key often explains the other errors.
        details = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    # The dotted key of a setting has no list indices.
    field_names = tuple(name for name in details["loc"] if isinstance(name, str))
    details["loc"] = field_names
    if details["type"] == "extra_forbidden":
        table_name = ".".join(filter(None, [prefix, *field_names[:-1]]))
        if table_name and field_names[-1] in top_level_keys:
            raise InputError(
                f"Unknown key in {table_name}: {field_names[-1]!r}. It is a top-level key, so in a suite it goes "
                "above the first [table] header."
            )
        valid_keys = _get_nested_model(model, field_names[:-1]).model_fields
        raise UnknownNameError(f"key in {table_name}:" if table_name else "key", field_names[-1], valid_keys)
    heading = "Bad setting" if format_error_location(details, prefix) else "Bad settings:"
    raise InputError(f"{heading} {format_validation_error(details, prefix)}")
