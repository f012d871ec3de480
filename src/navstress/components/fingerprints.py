"""Hashes of the code and the files that results depend on, so that results of different agents are never mixed."""

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from navstress.core.contracts import Loader
from navstress.core.input_recorder import hash_file
from navstress.core.module_loading import parse_object_spec
from navstress.core.redaction import redact_data, register_secrets
from navstress.core.seeding import compute_hash
from navstress.evaluation.store import DATABASE_FILE_NAME
from navstress.utils.importing import find_module_source, find_source_files, import_object, resolve_file_path
from navstress.utils.validation import map_strings

FILE_KEYS = ("image", "detector", "ensemble")
"""The settings of an attack that may name a file."""
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_HASHED_PACKAGES = ("core", "tasks", "scenes", "imaging", "sim", "perception", "agents", "attacks", "adapters")
_HASHED_MODULES = (
    "components/built_in_world.py",
    "components/detector_loader.py",
    "evaluation/audits.py",
    "evaluation/confirmation.py",
    "evaluation/episode_result.py",
    "evaluation/evaluator.py",
    "evaluation/failure_modes.py",
    "evaluation/level_survey.py",
    "evaluation/path_illuminance.py",
    "evaluation/rollout_cache.py",
    "evaluation/search_runner.py",
    "evaluation/sham.py",
    "runner/search_history.py",
    "utils/arithmetic.py",
    "utils/kernel_cache.py",
    "utils/simd.py",
)
_HASHED_SUFFIXES = (".py", ".safetensors", ".jsonl")
_MAX_DIRECTORY_FILES = 10_000
_MAX_DIRECTORY_BYTES = 2**36
_OUTPUT_MARKER = "an output file"
_initial_class_hashes: dict[type, str] = {}


def hash_files(paths: Iterable[Path]) -> str:
    """Returns a short hash of the contents of `paths`, regardless of their names and order."""
    return compute_hash(sorted(hash_file(str(path)) for path in paths))[:12]


def hash_directory(directory: str) -> str | None:
    """Returns a hash of the names and contents of the files under `directory`, except hidden ones and stored runs.

    It is None if there are no files, or too many for a checkpoint. Of such a data set, the files that the agent opens
    are hashed when it opens them.
    """
    paths, byte_count = [], 0
    for parent, directory_names, file_names in os.walk(directory):
        if DATABASE_FILE_NAME in file_names:
            directory_names.clear()
            continue
        directory_names[:] = [name for name in directory_names if not name.startswith((".", "__pycache__"))]
        visible_paths = [os.path.join(parent, name) for name in file_names if not name.startswith(".")]
        readable_paths = [path for path in visible_paths if os.path.isfile(path) and os.access(path, os.R_OK)]
        paths += readable_paths
        byte_count += sum(map(os.path.getsize, readable_paths))
        if len(paths) > _MAX_DIRECTORY_FILES or byte_count > _MAX_DIRECTORY_BYTES:
            return None
    return compute_hash({os.path.relpath(path, directory): hash_file(path) for path in paths})[:12] if paths else None


def hash_remote_source(load: Loader, spec: str) -> str | None:
    """Hashes the source of a factory in a remote interpreter.

    Args:
        load: The remote interpreter's loader.
        spec: `file.py:Name` or `module:Name`.

    Returns:
        The hash, or None if there is no source file. It covers local imports only if this process can read the file.
    """
    location = parse_object_spec(spec).module_path
    if not location.endswith(".py"):
        module_spec = load("importlib.util:find_spec")(location)
        location = (module_spec and module_spec.origin) or ""
    if not load("os.path:isfile")(location):
        return None
    local_path = resolve_file_path(location)
    if local_path:
        return hash_files(find_file_dependencies(local_path))
    return compute_hash(load("pathlib:Path")(location).read_bytes().hex())[:12]


def find_file_dependencies(path: Path) -> list[Path]:
    """Returns the absolute `path` and, for a Python file, every file that it imports locally."""
    return find_source_files(path.absolute()) if path.suffix == ".py" else [path.absolute()]


def map_files(value: Any, transform: Callable[[str, Path], str]) -> Any:
    """Returns a copy of JSON-like data in which each string that names a file is `transform(string, path)`."""

    def transform_if_file(text: str) -> str:
        path = resolve_file_path(text)
        return transform(text, path) if path else text

    return map_strings(value, transform_if_file)


def hash_source(factory: object) -> str | None:
    """Hashes the source file of a factory and its local imports.

    Args:
        factory: `file.py:Name`, `module:Name` or a class.

    Returns:
        The hash, or None if no file shows the factory's state: for an instance, a function, a local class, or a class
        whose file was edited after it was first hashed.
    """
    if isinstance(factory, str):
        source = find_module_source(parse_object_spec(factory).module_path)
        return hash_files(find_source_files(source)) if source else None
    if not inspect.isclass(factory) or "<locals>" in factory.__qualname__:
        return None
    source = resolve_file_path(getattr(sys.modules.get(factory.__module__), "__file__", None))
    if not source:
        return None
    source_hash = hash_files(find_file_dependencies(source))
    return source_hash if _initial_class_hashes.setdefault(factory, source_hash) == source_hash else None


def _format_with_hash(text: str, hash_directories: bool = True) -> str:
    """Returns "name (hash)" if `text` names a file or a directory, and otherwise `text`."""
    path = resolve_file_path(text)
    if path:
        return f"{Path(text).name} ({hash_files(find_file_dependencies(path))})"
    # ".", ".." and "/" are rarely paths, and never a checkpoint's.
    is_directory = hash_directories and Path(text).name not in ("", "..") and os.path.isdir(text)
    checksum = hash_directory(text) if is_directory else None
    return f"{Path(text).name} ({checksum})" if checksum else text


def hash_attack_files(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of an attack's flattened `settings` that may name an image or a detector, with their hashes."""

    def format_setting(text: str) -> str:
        if re.fullmatch(r"[\w.]+:\w+", text) and not resolve_file_path(text):
            import_object(text)
            return f"{text} ({hash_source(text)})"
        return _format_with_hash(text)

    return {key: map_strings(value, format_setting) for key, value in settings.items() if key.endswith(FILE_KEYS)}


def hash_referenced_modules(values: Any, plugins: Mapping[str, str]) -> str | None:
    """Hashes the modules that strings in JSON-like data name.

    Args:
        values: Arguments. A string counts if it is a key of `plugins`, or `module:Name` in the working directory.
        plugins: Import paths by plug-in name.

    Returns:
        The hash, or None if no string names a module.
    """
    paths: list[Path] = []

    def collect_module(text: str) -> str:
        source = find_module_source(plugins[text].partition(":")[0]) if text in plugins else None
        match = re.fullmatch(r"(\w[\w.]*):\w+", text)
        if match and not source:
            stem = match[1].replace(".", "/")
            source = resolve_file_path(f"{stem}.py") or resolve_file_path(f"{stem}/__init__.py")
        if source:
            paths.extend(find_file_dependencies(source))
        return text

    map_strings(values, collect_module)
    return hash_files(paths) if paths else None


def hash_file_values(values: Mapping[str, Any], hash_directories: bool = True) -> dict[str, Any]:
    """Returns redacted arguments in which each path is replaced by its name and a hash, so that a run can move."""
    hashed_values = map_strings(dict(values), lambda text: _format_with_hash(text, hash_directories))
    register_secrets(hashed_values)
    return redact_data(hashed_values, use_registry=False)


def get_argument_names(arguments: Any) -> Any:
    """Returns `arguments` without secrets, and with each absolute path reduced to its last component."""
    names = map_strings(arguments, lambda text: Path(text).name if os.path.isabs(text) else text)
    return redact_data(names, use_registry=False)


def mask_outputs(fingerprint: Any, arguments: Any, output_paths: Collection[str]) -> Any:
    """Returns the `fingerprint` of `arguments`, with a marker for each that names one of `output_paths` or a parent."""
    if isinstance(fingerprint, dict) and isinstance(arguments, dict):
        keys = dict.fromkeys([*fingerprint, *arguments])
        masked = {key: mask_outputs(fingerprint.get(key), arguments.get(key), output_paths) for key in keys}
        return {key: value for key, value in masked.items() if key in fingerprint or value is not None}
    if isinstance(fingerprint, list) and isinstance(arguments, list) and len(fingerprint) == len(arguments):
        return [mask_outputs(*pair, output_paths) for pair in zip(fingerprint, arguments, strict=True)]
    if not isinstance(arguments, str) or Path(arguments).name in ("", ".."):
        return fingerprint
    named_path = os.path.abspath(arguments)
    is_output = any(os.path.join(os.path.abspath(path), "").startswith(named_path + os.sep) for path in output_paths)
    return _OUTPUT_MARKER if is_output else fingerprint


def get_default_paths(signature: inspect.Signature) -> dict[str, str]:
    """Returns the default arguments that name an existing file or directory."""
    defaults = {
        name: str(item.default) for name, item in signature.parameters.items() if isinstance(item.default, str | Path)
    }
    return {
        name: text
        for name, text in defaults.items()
        if resolve_file_path(text) or (Path(text).name and os.path.isdir(text))
    }


@functools.cache
def _list_package_files(package: str) -> set[Path]:
    directory = _PACKAGE_DIRECTORY / package
    return {directory / "__init__.py", *(path for path in directory.rglob("*") if path.suffix in _HASHED_SUFFIXES)}


def hash_package() -> str:
    """Returns a hash of the code and data of navstress that results depend on.

    Raises:
        FileNotFoundError: If a listed package or file is missing, since it would silently drop out of the hash.
    """
    paths = {_PACKAGE_DIRECTORY / module for module in _HASHED_MODULES}
    return hash_files(paths.union(*map(_list_package_files, _HASHED_PACKAGES)))
