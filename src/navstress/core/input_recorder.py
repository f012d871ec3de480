"""Records the modules, files and environment variables that an agent or a world really uses.

The bridge sends this file to its remote interpreter, so it uses only the standard library of Python 3.6.
"""

import atexit
import builtins
import contextlib
import functools
import hashlib
import io
import os
import re
import sys
import sysconfig
from typing import Any, Iterable, Iterator

MODULE, FILE, VARIABLE = "module", "file", "environment variable"
WRITTEN = "written"
"""Replaces the hash of a file that the process writes. Such a file is an output, such as a log."""

_MAX_WRITTEN_FILES = 1000
_WEIGHT_SUFFIXES = (".safetensors", ".onnx", ".pt", ".pth", ".bin", ".ckpt", ".gguf", ".engine", ".h5", ".tflite")
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".joblib", ".npy", ".npz")
_WRITE_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_TRUNC
_MONITORING_TOOL_ID = 4
_STDLIB_DIRECTORY = os.path.dirname(os.__file__) + os.sep
_PACKAGE_DIRECTORY = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_LIBRARY_PATH = re.compile("/(site|dist)-packages/|^" + re.escape(sysconfig.get_path("purelib")))
_SYSTEM_PATH = re.compile(r"^/(proc|sys|dev|etc|usr/lib|usr/share)/|/(__pycache__|[^/]+\.egg-info)/")
# These describe the machine or the job, and differ between the workers and the resumed commands of one run.
_MACHINE_VARIABLE = re.compile(
    r"(CUDA|SLURM|PBS|OMP|MKL|OPENBLAS|MALLOC|NAVSTRESS|PYTEST|XDG|SSH|DASK)_"
    r"|(HOME|HOSTNAME|USER|PWD|PATH|PYTHONPATH|LD_LIBRARY_PATH|TMPDIR|DISPLAY|TERM|COLUMNS|(LOCAL_)?RANK)$"
)

_active_logs: "list[InputLog]" = []


def hash_file(path: str) -> str:
    """Returns the SHA-256 of a file. The file is read again only after its metadata changes."""
    return _hash_file_version(path, _get_file_version(path))


def _get_file_version(path: str) -> "tuple[float, ...]":
    """Returns the metadata that changes when a file is written, or an empty tuple if the file does not exist."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime, status.st_ctime


@functools.lru_cache(maxsize=2**16)
def _hash_file_version(path: str, version: "tuple[float, ...]") -> str:
    checksum = hashlib.sha256()
    with open(path, "rb") as file:
        for block in iter(lambda: file.read(2**20), b""):
            checksum.update(block)
    return checksum.hexdigest()


def _is_builtin_path(path: str) -> bool:
    """Whether `path` belongs to the standard library or to navstress, which has a fingerprint of its own."""
    is_stdlib = path.startswith(_STDLIB_DIRECTORY) and not _LIBRARY_PATH.search(path)
    return is_stdlib or path.startswith((_PACKAGE_DIRECTORY, "<"))


def _get_user_cache_directories(working_directory: str) -> "tuple[str, ...]":
    """Returns the user's cache directories, with trailing separators, except one that contains the project."""
    candidates = (os.environ.get("XDG_CACHE_HOME"), "~/.cache", "~/Library/Caches")
    directories = (os.path.join(os.path.expanduser(path), "") for path in candidates if path)
    return tuple(directory for directory in directories if not working_directory.startswith(directory))


class InputLog:
    """The inputs and outputs that were seen inside `record` blocks.

    Args:
        known_inputs: (kind, name) pairs to hash even if they are not seen again.
        ignored_directory: A cache whose files are neither inputs nor outputs.

    Attributes:
        user_packages: Installed top-level packages whose reads of environment variables count as the user's.
    """

    def __init__(self, known_inputs: "Iterable[Any]" = (), ignored_directory: str = os.devnull) -> None:
        self.user_packages: set[str] = set()
        self._working_directory = os.path.join(os.getcwd(), "")
        self._ignored_directory = os.path.join(ignored_directory, "")
        self._cache_directories = _get_user_cache_directories(self._working_directory)
        self._watched_versions: dict[str, tuple[float, ...]] = {}
        self._inputs = {(kind, self._resolve(kind, name)) for kind, name in known_inputs}
        self._unhashed = set(self._inputs)
        self._written: set[str] = set()
        self._unreported: dict[tuple[str, str], str] = {}
        self._module_names: set[str] = set()

    def _resolve(self, kind: str, name: str) -> str:
        return name if kind == VARIABLE else os.path.normpath(os.path.join(self._working_directory, name))

    def add_input(self, kind: str, name: str) -> None:
        """Records the module, file or environment variable `name`. A path must be absolute."""
        if (kind, name) not in self._inputs:
            self._inputs.add((kind, name))
            self._unhashed.add((kind, name))

    def add_opened_file(self, path: str, is_written: bool) -> None:
        """Records the absolute `path` as an output if `is_written`, and otherwise as an input."""
        self._finish_watching(path)
        self._add_file(path, is_written)

    def add_path_argument(self, path: str) -> None:
        """Records an absolute `path` that was passed to a function, which may either load or save it.

        It is an input unless it is created or modified before the recorded block ends.
        """
        if path not in self._watched_versions and path not in self._written:
            self._watched_versions[path] = _get_file_version(path)
            self._add_file(path, is_written=False)

    def _finish_watching(self, path: str) -> None:
        version = self._watched_versions.pop(path, None)
        if version is not None and _get_file_version(path) != version:
            self._add_file(path, is_written=True)

    def _detect_saved_files(self) -> None:
        for path in list(self._watched_versions):
            self._finish_watching(path)

    def _add_file(self, path: str, is_written: bool) -> None:
        if path.startswith(self._ignored_directory) or _is_builtin_path(path):
            return
        is_installed = not path.endswith(_WEIGHT_SUFFIXES) and (_SYSTEM_PATH.search(path) or _LIBRARY_PATH.search(path))
        is_cached = path.startswith(self._cache_directories) and not path.endswith(_WEIGHT_SUFFIXES + _PICKLE_SUFFIXES)
        if path.endswith(".pyc"):  # a module that is loaded from its file need not be in sys.modules
            directory, name = os.path.split(path)
            self.add_input(MODULE, os.path.join(os.path.dirname(directory), name.partition(".")[0] + ".py"))
        elif is_installed or is_cached:
            return
        elif not is_written:
            self.add_input(MODULE if path.endswith(".py") else FILE, path)
        elif path not in self._written and (len(self._written) < _MAX_WRITTEN_FILES or (FILE, path) in self._inputs):
            self._written.add(path)
            self._unreported[FILE, path] = WRITTEN

    def merge(self, other: "InputLog") -> None:
        """Adds the inputs and outputs of `other`."""
        self.user_packages |= other.user_packages
        for kind, name in other._inputs:
            self.add_input(kind, name)
        for path in other._written:
            self.add_opened_file(path, is_written=True)

    def start(self) -> None:
        """Records until `stop`."""
        _install_hooks()
        if len(sys.modules) != len(self._module_names):
            self._module_names = set(sys.modules)
        _active_logs.append(self)

    def stop(self) -> None:
        """Stops recording."""
        _active_logs.remove(self)
        self._detect_saved_files()
        self._add_new_modules()

    @contextlib.contextmanager
    def record(self) -> "Iterator[None]":
        """Records inside a `with` block."""
        self.start()
        try:
            yield
        finally:
            self.stop()

    def _add_new_modules(self) -> None:
        if len(sys.modules) == len(self._module_names):
            return
        previous_names, self._module_names = self._module_names, set(sys.modules)
        for name in self._module_names - previous_names:
            path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            if isinstance(path, str) and not _is_builtin_path(path):
                self.add_input(MODULE, os.path.abspath(path))

    def hash_inputs(self) -> None:
        """Hashes each input once, at the first call after it was seen. A file that no longer exists is skipped."""
        if self in _active_logs:
            self._add_new_modules()
            self._detect_saved_files()
        while self._unhashed:
            kind, name = self._unhashed.pop()
            if kind == VARIABLE:
                self._unreported[kind, name] = repr(os.environ.get(name))
            elif name not in self._written and os.path.isfile(name):
                with contextlib.suppress(OSError):
                    self._unreported[kind, name] = hash_file(name)[:16]
        self._watched_versions.clear()  # The call hook also sees the calls above.

    def take_new_entries(self) -> "list[tuple[str, str, str]]":
        """Returns each (kind, name, hash) once. Paths under the working directory are relative, so a run can move.

        For a variable, the third item is the `repr` of its value, which the caller redacts before it hashes it.
        """
        self.hash_inputs()
        entries, self._unreported = self._unreported, {}
        prefix = self._working_directory
        return [
            (kind, name[len(prefix) :] if name.startswith(prefix) else name, checksum)
            for (kind, name), checksum in sorted(entries.items())
        ]


def merge_into_active_logs(log: InputLog) -> None:
    """Adds the inputs and outputs of `log` to every log that is recording."""
    for active_log in _active_logs:
        active_log.merge(log)


def _record_file(path: Any, is_written: bool) -> None:
    if isinstance(path, (str, bytes, os.PathLike)):
        with contextlib.suppress(OSError, ValueError, TypeError):  # a hook must not raise in the agent's call
            for log in _active_logs:
                log.add_opened_file(os.path.abspath(os.fsdecode(path)), is_written)


def _handle_audit_event(event: str, arguments: "tuple[Any, ...]") -> None:
    if event == "open":
        _record_file(arguments[0], bool(arguments[2] & _WRITE_FLAGS))
    elif event == "os.rename":
        _record_file(arguments[1], is_written=True)
    elif event == "sqlite3.connect":
        _record_file(arguments[0], is_written=True)


def _record_weights(argument: Any) -> bool:
    """Compiled loaders, such as safetensors and ONNX Runtime, raise no audit event. Their arguments show the path."""
    if not (type(argument) is str or type(argument).__module__ in ("pathlib", "pathlib._local")):
        return False
    # A hook must not raise, and `str` does for a pathlib object that is still under construction.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        path = str(argument)
        if path.endswith(_WEIGHT_SUFFIXES):
            for log in _active_logs:
                log.add_path_argument(os.path.abspath(path))
            return True
    return False


def _install_file_hooks() -> None:
    if hasattr(sys, "addaudithook"):
        sys.addaudithook(_handle_audit_event)
        return
    builtin_open = builtins.open

    def open_and_record(file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
        _record_file(file, "r" not in mode)
        return builtin_open(file, mode, *arguments, **keywords)

    builtins.open = io.open = open_and_record


def _install_call_hook() -> None:
    """Each call site is inspected once, and again only if its first argument was a path of weights."""
    if not hasattr(sys, "monitoring") or sys.monitoring.get_tool(_MONITORING_TOOL_ID):
        return
    monitoring = sys.monitoring

    def inspect_call(code: Any, offset: int, function: Any, first_argument: Any) -> Any:
        return None if _record_weights(first_argument) else monitoring.DISABLE

    monitoring.use_tool_id(_MONITORING_TOOL_ID, "navstress")
    monitoring.register_callback(_MONITORING_TOOL_ID, monitoring.events.CALL, inspect_call)
    monitoring.set_events(_MONITORING_TOOL_ID, monitoring.events.CALL)
    atexit.register(monitoring.set_events, _MONITORING_TOOL_ID, 0)  # finalizers run after module globals are cleared


def profile_weight_loading(enabled: bool) -> None:
    """Replaces the call hook before Python 3.12. It slows every call, so it is for construction only."""

    def inspect_frame(frame: Any, event: str, argument: Any) -> None:
        if event == "call" and ("load" in frame.f_code.co_name or frame.f_code.co_name == "__init__"):
            for value in list(frame.f_locals.values()):
                _record_weights(value)

    if not hasattr(sys, "monitoring"):
        sys.setprofile(inspect_frame if enabled else None)


def _get_calling_frame() -> Any:
    """Returns the nearest frame outside the implementation of `os.environ`."""
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc", "_collections_abc"):
        frame = frame.f_back
    return frame


def _install_environment_hooks() -> None:
    environ_class: Any = type(os.environ)
    get_variable, iterate_variables = environ_class.__getitem__, environ_class.__iter__
    copying_instruction = [None]

    def iterate_and_record(environ: Any) -> Any:
        """A copy of the whole environment reads every variable from one instruction, and depends on none."""
        frame = _get_calling_frame()
        copying_instruction[0] = (frame.f_code, frame.f_lasti)  # type: ignore[call-overload]
        return iterate_variables(environ)

    def get_and_record(environ: Any, name: Any) -> Any:
        if _active_logs and isinstance(name, str) and not _MACHINE_VARIABLE.match(name):
            frame = _get_calling_frame()
            source, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__")).partition(".")[0]
            is_library = _is_builtin_path(source) or _LIBRARY_PATH.search(source)
            for log in _active_logs if (frame.f_code, frame.f_lasti) != copying_instruction[0] else ():
                if not is_library or package in log.user_packages:
                    log.add_input(VARIABLE, name)
        return get_variable(environ, name)

    environ_class.__getitem__, environ_class.__iter__ = get_and_record, iterate_and_record


@functools.lru_cache(maxsize=None)
def _install_hooks() -> None:
    """An audit hook cannot be removed, so the hooks are installed once and do nothing while no log is active."""
    _install_file_hooks()
    _install_call_hook()
    _install_environment_hooks()
