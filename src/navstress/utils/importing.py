"""Imports a user's class from `path/file.py:Name` or `package.module:Name`, and finds the source files behind it."""

import ast
import contextlib
import functools
import importlib.util
import os
import sys
import time
import types
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import psutil

from navstress.core.errors import InputError, UnknownNameError, format_error
from navstress.core.input_recorder import InputLog, merge_into_active_logs
from navstress.core.module_loading import (
    add_import_directories,
    execute_module,
    find_package_root,
    parse_object_spec,
    prepend_search_path,
)
from navstress.core.seeding import compute_hash

_PROTECTED_MODULES = {*sys.stdlib_module_names, "navstress", "__main__"}
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_PROCESS_START_TIME = psutil.Process().create_time()
_validation_times: dict[Path, float] = {}
"""When the imported modules of each top-level package were last known to match their source."""
_import_logs: dict[tuple[Path, str], InputLog] = {}
"""What each import used, by working directory and module. Python imports a module once, so a later run needs this."""


def resolve_file_path(text: object) -> Path | None:
    """Returns the existing file that `text` names, as a path or as `file.py:Name`, or None."""
    if isinstance(text, str):
        for path in (text, parse_object_spec(text).module_path):
            with contextlib.suppress(OSError, ValueError):  # a prompt, for example, is too long for a path
                if Path(path).is_file():
                    return Path(path)
    return None


def _is_stale(module: object, package_path: Path) -> bool:
    """Returns whether `module` was edited after its import, or is another agent's module of the same name."""
    file_name = getattr(module, "__file__", None)
    if not file_name:
        return False
    file = Path(file_name)
    if not (file.is_relative_to(package_path) or file.with_suffix("") == package_path):
        return "site-packages" not in file.parts
    validation_time = _validation_times.get(package_path, _PROCESS_START_TIME)
    return not file.exists() or file.stat().st_mtime > validation_time


def _unload_stale_modules(path: Path, directories: Collection[Path]) -> None:
    """Ensures that importing `path` and its dependencies under `directories` runs the code that is fingerprinted."""
    package_paths = {}
    for file in find_source_files(path):
        for directory in filter(file.is_relative_to, directories):
            package_name = file.relative_to(directory).parts[0].removesuffix(".py")
            if package_name not in _PROTECTED_MODULES:
                package_paths[package_name] = directory / package_name
    loaded_names = [name for name in list(sys.modules) if name.partition(".")[0] in package_paths]
    if any(_is_stale(sys.modules[name], package_paths[name.partition(".")[0]]) for name in loaded_names):
        for name in loaded_names:
            del sys.modules[name]
    _validation_times.update(dict.fromkeys(package_paths.values(), time.time()))
    importlib.invalidate_caches()


def _import_file(path: Path) -> types.ModuleType:
    if path.is_relative_to(_PACKAGE_DIRECTORY):  # On sys.path, its sibling modules would shadow the user's.
        return importlib.import_module(".".join(path.relative_to(_PACKAGE_DIRECTORY.parent).with_suffix("").parts))
    _unload_stale_modules(path, add_import_directories(path))
    return execute_module(f"{path.stem}_{compute_hash(str(path))[:8]}", path, path.read_bytes())


def _import_module(module_name: str) -> types.ModuleType:
    if not module_name.startswith("navstress."):
        prepend_search_path(Path.cwd())
        # The working directory comes first, since find_spec would return an imported module of the same name.
        stem = Path.cwd().joinpath(*module_name.split("."))
        local_path = resolve_file_path(f"{stem}.py") or resolve_file_path(f"{stem}/__init__.py")
        path = local_path or find_module_source(module_name)
        if path:
            _unload_stale_modules(path, [find_package_root(path)])
    return importlib.import_module(module_name)


def find_module_source(module_path: str) -> Path | None:
    """Returns the source file of `path/file.py` or `package.module`, or None if the module has none."""
    if module_path.endswith(".py"):
        return Path(module_path).absolute()
    module_spec = importlib.util.find_spec(module_path)
    origin = module_spec.origin if module_spec else None
    return Path(origin) if origin and origin.endswith(".py") else None


def import_object(spec: str) -> Any:
    """Imports a class, a function or a module. Whatever the import prints goes to standard error.

    Args:
        spec: `FILE.py:Name` or `MODULE:Name`. With nothing after the colon, it denotes the module.

    Raises:
        InputError: If the import fails, or the module has no callable of that name.
    """
    module_path, name = parse_object_spec(spec)
    is_file = module_path.endswith(".py")
    if is_file and not Path(module_path).is_file():
        raise InputError(f"Cannot load {spec}: there is no file {module_path}.")
    import_log = _import_logs.setdefault((Path.cwd(), module_path), InputLog())
    if not is_file and not module_path.startswith("navstress."):
        import_log.user_packages.add(module_path.partition(".")[0])
    try:
        with contextlib.redirect_stdout(sys.stderr), import_log.record():
            module = _import_file(Path(module_path).absolute()) if is_file else _import_module(module_path)
            member = getattr(module, name, None)  # This resolves a lazy import.
    except (Exception, SystemExit) as error:
        raise InputError(f"Cannot load {spec}: {format_error(error)}") from error
    merge_into_active_logs(import_log)
    if not name:
        return module
    if not callable(member):
        defined_names = [
            key
            for key, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__ and callable(value)
        ]
        raise UnknownNameError(f"name in {module_path}:", name, defined_names)
    return member


@functools.lru_cache(maxsize=1024)
def _parse_imports(source: bytes) -> list[ast.Import | ast.ImportFrom]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]


def _list_import_candidates(path: Path, root: Path) -> Iterator[str]:
    """Yields the path that each module imported by `path` would have under `root`."""
    for node in _parse_imports(path.read_bytes()):
        level, module_name = (node.level, node.module or "") if isinstance(node, ast.ImportFrom) else (0, "")
        for alias in node.names:
            prefix = str(path.parents[level - 1] if level else root)
            for part in filter(None, f"{module_name}.{alias.name}".split(".")):
                prefix = os.path.join(prefix, part)
                yield from (f"{prefix}.py", f"{prefix}/__init__.py")


def find_source_files(path: Path) -> list[Path]:
    """Returns the Python file `path`, followed by its transitive imports from its own directory or package."""
    root = find_package_root(path)
    source_files = [path]
    for source_file in source_files:
        with contextlib.suppress(SyntaxError):  # It may be imported only by a Python version that can parse it.
            candidates = {
                file for directory in {path.parent, root} for file in _list_import_candidates(source_file, directory)
            }
            imported_files = set(map(Path, filter(os.path.isfile, candidates)))
            if root.name == "site-packages":  # The other packages there are third-party libraries, and may be huge.
                package_name = path.relative_to(root).parts[0]
                imported_files = {file for file in imported_files if file.relative_to(root).parts[0] == package_name}
            source_files += sorted(imported_files - set(source_files))
    return source_files
