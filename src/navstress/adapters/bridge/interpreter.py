"""Starts another Python environment on demand, and loads objects in it."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from navstress.adapters.bridge.connection import Connection
from navstress.adapters.bridge.errors import RemoteDisconnectedError, RemoteError, format_error_with_traceback
from navstress.core import input_recorder
from navstress.core.errors import InputError, UnknownNameError
from navstress.core.module_loading import parse_object_spec

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[2]


def _split_command(command: str) -> list[str]:
    if os.path.isfile(command):  # a path may have spaces
        return [command]
    try:
        arguments = [os.path.expanduser(word) for word in shlex.split(command)]
    except ValueError as cause:
        raise InputError(f"Cannot read the bridge's command {command!r}: {cause}.") from cause
    if not arguments:
        raise InputError("The bridge's command is empty. Give one that starts Python, such as .venv/bin/python.")
    # By default, `conda run` closes its program's input, and buffers its output until it exits.
    if (Path(arguments[0]).name, *arguments[1:2]) == ("conda", "run"):
        arguments.insert(2, "--no-capture-output")
    return arguments


class RemoteInterpreter:
    """A remote Python process. The first `load` starts it, and a `load` after a disconnection restarts it.

    Args:
        command: The shell-style command that starts Python, or the path of its executable.
        timeout: The seconds that one request may take before the process is terminated.
    """

    def __init__(self, command: str, timeout: float = 900) -> None:
        self._command = _split_command(command)
        self._timeout = timeout
        self._connection: Connection | None = None
        self._known_inputs: list[tuple[str, str]] | None = None
        self._recorder: Any = None
        self._input_log: Any = None

    def _ensure_connection(self) -> Connection:
        if not self._connection or self._connection.exit_reason:
            self._connection = Connection(self._command, self._timeout)
            if self._known_inputs is not None:
                self._recorder = self.load(f"{input_recorder.__file__}:")
                self._input_log = self._recorder.InputLog(self._known_inputs)
                self._input_log.start()
                self._recorder.profile_weight_loading(True)
        return self._connection

    def record_inputs(self, known_inputs: Sequence[tuple[str, str]]) -> None:
        """Records inputs in each process that is started from now on. `known_inputs` are those of `InputLog`."""
        self._known_inputs = list(known_inputs)

    def take_inputs(self) -> list[tuple[str, str, str]]:
        """Returns the new entries of the remote `InputLog`, or none if the process is busy or not running."""
        connection = self._connection
        if self._input_log is None or not (connection and connection.lock.acquire(blocking=False)):
            return []
        try:
            self._recorder.profile_weight_loading(False)
            return self._input_log.take_new_entries()
        except RemoteDisconnectedError:
            return []
        finally:
            connection.lock.release()

    @property
    def timeout(self) -> float:
        """The seconds that one request may take."""
        return self._timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._timeout = seconds
        if self._connection:
            self._connection.timeout = seconds

    @property
    def versions(self) -> str:
        """The remote Python and NumPy versions, as text."""
        return self._ensure_connection().versions

    def load(self, spec: str) -> Any:
        """Implements `Loader`. Plain data is copied, and any other object is returned as a proxy.

        Args:
            spec: `FILE.py:Name` or `MODULE:Name`. With nothing after the colon, it denotes the module.

        Raises:
            SetupError: If the command does not start a suitable Python.
            InputError: If the remote interpreter cannot load `spec`.
        """
        module_path, name = parse_object_spec(spec)
        path = Path(module_path).absolute()
        source = path.read_bytes() if module_path.endswith(".py") and path.is_file() else None
        # The sibling modules of navstress's own files need this Python version, so they stay off the remote sys.path.
        is_standalone = path.resolve().is_relative_to(_PACKAGE_DIRECTORY)
        remote_path = module_path if source is None else str(path)
        try:
            module = self._ensure_connection().request("module", remote_path, source, is_standalone)
        except RemoteError as error:
            raise InputError(f"Cannot load {spec}: {format_error_with_traceback(error)}") from error
        try:
            return getattr(module, name) if name else module
        except AttributeError:
            public_names = [key for key in dir(module) if not key.startswith("_")]
            raise UnknownNameError(f"name in {module_path}:", name, public_names) from None

    def close(self) -> None:
        """Stops the process, if it is running."""
        if self._connection:
            self._connection.close()
