"""Parses `FILE.py:Name` and `MODULE:Name`, executes source files as modules, and reads their signatures.

The bridge installs this module in its remote interpreter under the same name, so files that run there can use
`from navstress.core.module_loading import ...`. It uses only the standard library of Python 3.6.
"""

import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

# From Python 3.14, a signature evaluates its annotations unless they are requested as strings.
_SIGNATURE_OPTIONS: "dict[str, Any]" = {"annotation_format": 4} if sys.version_info >= (3, 14) else {}


class ObjectSpec(NamedTuple):
    """The two parts of `FILE.py:Name` or `MODULE:Name`.

    Attributes:
        module_path: The file path or the module name. It is empty if the spec has no colon.
        name: The object's name. It is empty if the spec denotes the module itself.
    """

    module_path: str
    name: str


def parse_object_spec(spec: str) -> ObjectSpec:
    """Splits `spec` at its last colon, since a file path may contain colons."""
    module_path, _, name = spec.rpartition(":")
    return ObjectSpec(module_path, name)


def find_package_root(path: Path) -> Path:
    """Returns the nearest ancestor directory of the absolute `path` that is not a package."""
    directories = (directory for directory in path.parents if not (directory / "__init__.py").is_file())
    return next(directories, Path(path.anchor))


def prepend_search_path(directory: Path) -> None:
    """Moves or adds `directory` to the front of `sys.path`."""
    other_entries = [entry for entry in sys.path if entry != str(directory)]
    sys.path[:] = [str(directory), *other_entries]


def add_import_directories(path: Path) -> "tuple[Path, Path]":
    """Lets a source file import its sibling modules and its own package.

    Args:
        path: The absolute path of the file.

    Returns:
        The package root and the file's directory, which are now at the front of `sys.path`.
    """
    directories = (find_package_root(path), path.parent)
    for directory in directories:
        prepend_search_path(directory)
    return directories


def execute_module(name: str, path: Path, source: bytes) -> ModuleType:
    """Executes source code as a new module. Cached bytecode is not used, since it misses an edit within one second.

    Args:
        name: The module's key in `sys.modules`.
        path: The `.py` path for `__file__` and tracebacks. It need not exist.
        source: The source code.
    """
    module_spec: Any = importlib.util.spec_from_file_location(name, str(path))
    module = importlib.util.module_from_spec(module_spec)
    sys.modules[name] = module
    exec(compile(source, str(path), "exec"), vars(module))
    return module


def get_signature(function: Any) -> inspect.Signature:
    """Returns the signature of `function` without evaluating its annotations, which may name undefined types."""
    return inspect.signature(function, **_SIGNATURE_OPTIONS)
