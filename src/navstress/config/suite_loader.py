"""Reads a suite from a TOML file, applies overrides, and expands its matrix."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from navstress.components.fingerprints import FILE_KEYS
from navstress.components.registry import AGENTS, ATTACKS, DETECTORS, WORLDS
from navstress.config.matrix_labels import format_matrix_label
from navstress.config.suite import Suite, get_custom_attack_specs
from navstress.core.errors import InputError, UnknownNameError
from navstress.utils.importing import resolve_file_path
from navstress.utils.nesting import parse_toml
from navstress.utils.validation import apply_overrides, expand_user_path, flatten_dict, map_strings, validate_model

BUILT_IN_SUITES = {path.stem: path for path in sorted(Path(__file__).with_name("suites").glob("*.toml"))}
MAX_COMBINATIONS = 1000
MAX_SUITE_BYTES = 1_000_000
_TOP_LEVEL_KEYS = [*(key for key in Suite.model_fields if key != "attack_tables"), "matrix"]
_AGENT_IDENTITY_KEYS = ("agent", "world", "camera", "seed")
"""A matrix over one of these gives separately labeled agents, and not variants of an attack."""
_KEYS_WITH_PATHS = ("agents", "agent", "world", "attacks", "episode_file", "matrix")


def _map_paths(table: dict[str, Any], transform: Callable[[str], str]) -> dict[str, Any]:
    """Returns `table` with `transform` applied to every string that may be a path."""
    updates = {key: map_strings(table[key], transform) for key in _KEYS_WITH_PATHS if key in table}
    patch = table.get("patch")
    if isinstance(patch, dict):
        updates["patch"] = patch | {key: map_strings(patch[key], transform) for key in FILE_KEYS if key in patch}
    return table | updates


def _resolve_run_directories(table: Mapping[str, Any], parent: Path, prefix: str = "") -> dict[str, Any]:
    """Returns `table` with each directory under `regression.run`, also in the matrix, resolved against `parent`."""
    resolved = dict(table)
    for key, value in table.items():
        dotted_key = prefix + key
        if dotted_key in ("regression.run", "matrix.regression.run"):
            resolved[key] = map_strings(value, lambda text: str(parent / text) if (parent / text).is_dir() else text)
        elif dotted_key in ("regression", "matrix", "matrix.regression") and isinstance(value, dict):
            resolved[key] = _resolve_run_directories(value, parent, f"{dotted_key}.")
    return resolved


def read_suite(source: str | Path) -> dict[str, Any]:
    """Reads a suite's tables, without validating them.

    Args:
        source: A TOML file, or the name of a built-in suite.

    Returns:
        The nested tables, with relative paths resolved against the file's directory.

    Raises:
        InputError: If the file is missing, empty, too large, or not valid UTF-8 or TOML.
    """
    path = Path(source)
    if not path.is_file():
        if str(source) not in BUILT_IN_SUITES:
            raise InputError(f"There is no suite file {source}. The built-in suites are: {', '.join(BUILT_IN_SUITES)}.")
        path = BUILT_IN_SUITES[str(source)]
    if path.stat().st_size > MAX_SUITE_BYTES:
        raise InputError(f"{path} is larger than {MAX_SUITE_BYTES:,} bytes, which is the limit for a suite file.")
    try:
        table = parse_toml(path.read_text(encoding="utf-8-sig"), path)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, which TOML must be. Save it as UTF-8.") from error
    except ValueError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. "
            "Use plain spaces and straight quotes, and 'single' ones for a path with backslashes."
        ) from error
    if not table:  # The defaults have no gates, so a file that was truncated by accident would pass.
        raise InputError(f"{path} is empty.")

    def resolve_relative_path(text: str) -> str:
        if text in (*AGENTS, *ATTACKS, *DETECTORS, *WORLDS):
            return text
        absolute_path = str(path.absolute().parent / text)
        return absolute_path if resolve_file_path(absolute_path) else text

    return _resolve_run_directories(_map_paths(table, resolve_relative_path), path.absolute().parent)


def _expand_shorthands(table: Mapping[str, Any]) -> dict[str, Any]:
    """Expands each string that stands for a one-element list, an agent's entry or the world's table."""
    table = dict(table)
    if isinstance(table.get("agent"), str) and "agents" not in table:
        table["agents"] = table.pop("agent")
    table |= {key: [table[key]] for key in ("agents", "tasks", "attacks") if isinstance(table.get(key), str)}
    if isinstance(table.get("agents"), list):
        table["agents"] = [{"spec": entry} if isinstance(entry, str) else entry for entry in table["agents"]]
    if isinstance(table.get("world"), str):
        table["world"] = {"name": table["world"]}
    return table


def _get_attack_names(table: Mapping[str, Any]) -> list[str]:
    attacks = table.get("attacks")
    return [*ATTACKS, *get_custom_attack_specs(attacks if isinstance(attacks, list) else ())]


def _build_suite(table: Mapping[str, Any]) -> Suite:
    attack_names = _get_attack_names(table)
    fields = {}
    attack_tables = {}
    for key, value in table.items():
        if key in attack_names:
            if not isinstance(value, dict):
                raise InputError(f"{key} is a table of that attack's settings. To run it, list it in `attacks`.")
            attack_tables[key] = value
        elif key in _TOP_LEVEL_KEYS:
            fields[key] = value
        else:
            raise UnknownNameError("key", key, [*_TOP_LEVEL_KEYS, *attack_names])
    return validate_model(Suite, fields | {"attack_tables": attack_tables}, top_level_keys=_TOP_LEVEL_KEYS)


def _override_agent_arguments(table: dict[str, Any], settings: Mapping[str, Any]) -> None:
    """Applies the `agent.NAME` keys of `settings` to each agent's `arguments`, over which they take precedence."""
    entries = table.get("agents")
    if not isinstance(entries, list):
        return
    overrides = {key.removeprefix("agent."): value for key, value in settings.items() if key.startswith("agent.")}
    for entry in entries:
        if isinstance(entry, dict) and isinstance(entry.get("arguments"), dict):
            entry["arguments"] = apply_overrides(entry["arguments"], overrides)


def _shorten_path(value: Any, all_values: list[Any]) -> Any:
    """Strips the directory that a path has in common with the other paths. Any other value is unchanged."""
    if not resolve_file_path(value):
        return value
    directories = [os.path.dirname(os.path.abspath(other)) for other in all_values if resolve_file_path(other)]
    return os.path.relpath(value, os.path.commonpath(directories))


def _validate_matrix(matrix: Mapping[str, Any], table_names: Sequence[str]) -> None:
    for key, values in matrix.items():
        table_name = key.split(".")[0]
        if table_name not in table_names:
            raise UnknownNameError("table in matrix:", table_name, table_names)
        if not isinstance(values, list) or not values:
            raise InputError(f"matrix.{key} must be a list of values, not {values!r}.")
    combination_count = math.prod(map(len, matrix.values()))
    if combination_count > MAX_COMBINATIONS:
        raise InputError(f"The matrix has {combination_count} combinations, and the limit is {MAX_COMBINATIONS}.")


def expand_matrix(table: Mapping[str, Any], settings: Mapping[str, Any]) -> Iterator[tuple[str, Suite]]:
    """Builds one suite for each combination of values in a suite's `matrix`.

    Args:
        table: The suite's nested tables.
        settings: Overrides, under dotted keys. An overridden key is removed from the matrix.

    Yields:
        A label and a suite. The label lists the combination's agent, world, camera and seed values, and may be empty.

    Raises:
        InputError: If the matrix or a suite is invalid.
    """
    table = apply_overrides(_expand_shorthands(table), settings)
    table = _map_paths(_expand_shorthands(table), expand_user_path)
    matrix = table.pop("matrix", {})
    if not isinstance(matrix, dict):
        raise InputError('matrix is a table of lists, such as "sila.step" = [0.05, 0.1].')
    matrix = {key: values for key, values in flatten_dict(matrix).items() if key not in settings}
    _validate_matrix(matrix, (*_AGENT_IDENTITY_KEYS, *_get_attack_names(table)))
    for values in itertools.product(*matrix.values()):
        combination = dict(zip(matrix, values, strict=True))
        label_values = {
            key: _shorten_path(value, matrix[key])
            for key, value in combination.items()
            if key.split(".")[0] in _AGENT_IDENTITY_KEYS
        }
        label = format_matrix_label(label_values, matrix)
        suite_table = apply_overrides(table, combination)
        _override_agent_arguments(suite_table, {**settings, **combination})
        yield label, _build_suite(suite_table)
