"""Collects the inputs of a worker and of its remote interpreters, and sends them to the store with the rollouts."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, override

from navstress.components.component_spec import RemoteInterpreterPool
from navstress.core.concurrent_rollout import ConcurrentRolloutRunner
from navstress.core.input_recorder import FILE, VARIABLE, InputLog
from navstress.core.records import Rollout, RolloutSpec
from navstress.core.redaction import redact_data, redact_text, register_secrets, remove_credentials
from navstress.core.rollout import BatchedRolloutRunner
from navstress.core.secret_detection import is_credential_name
from navstress.core.seeding import compute_hash
from navstress.evaluation.reuse import InputKey, RolloutWithInputs
from navstress.utils.cache import get_cache_directory
from navstress.utils.importing import resolve_file_path
from navstress.utils.validation import map_strings

WORKER_PROCESS = ""
_COMMAND, _ARGUMENT = "command", "argument"
_CREDENTIAL_FILE_SUFFIXES = ("", ".txt", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".env", ".pem", ".key")
_MAX_CREDENTIAL_FILE_LENGTH = 2**16


def _hash_without_credentials(value: Any, name: str = "") -> str:
    return compute_hash(remove_credentials(value, name))[:16]


def _is_credential(kind: str, name: str) -> bool:
    """A rotated key does not make another agent, and the hash of a weak one would reveal it."""
    if kind == FILE:
        path = Path(name)
        return path.suffix in _CREDENTIAL_FILE_SUFFIXES and is_credential_name(path.stem)
    return kind == VARIABLE and is_credential_name(name)


def _register_file_secrets(path: str) -> None:
    """Registers the secrets in `path` if it is a dotenv or credentials file that this process can read."""
    is_credential_file = _is_credential(FILE, path)
    is_dotenv_file = "env" in Path(path).name.split(".")[1:]
    if not ((is_credential_file or is_dotenv_file) and os.path.isfile(path)):
        return
    with contextlib.suppress(OSError, UnicodeError), open(path, encoding="utf-8") as file:
        text = file.read(_MAX_CREDENTIAL_FILE_LENGTH).strip()
        is_bare_token = is_credential_file and len(text.split()) == 1
        register_secrets(text, "token" if is_bare_token else "")


class _SecretRegisteringLog(InputLog):
    """Registers the secrets of a file when it is opened, before the agent can print them."""

    def __init__(self, known_inputs: Iterable[tuple[str, str]], ignored_directory: str) -> None:
        super().__init__(known_inputs, ignored_directory)
        self._inspected_paths: set[str] = set()

    @override
    def add_input(self, kind: str, name: str) -> None:
        super().add_input(kind, name)
        if kind == FILE and name not in self._inspected_paths:
            self._inspected_paths.add(name)  # first, because reading the file calls this method again
            _register_file_secrets(name)


class InputTracker:
    """Starts recording in each remote interpreter. The worker itself records inside `log.record()` blocks.

    Args:
        known_inputs: Inputs to hash even if they are not used again.
        interpreters: The remote interpreters, none of which has been started.
        commands: The command of each remote interpreter, by the name of its setting.
    """

    def __init__(
        self, known_inputs: Iterable[InputKey], interpreters: RemoteInterpreterPool, commands: Mapping[str, str]
    ) -> None:
        hashable_inputs = [key for key in known_inputs if key[1] not in (_COMMAND, _ARGUMENT)]

        def select_inputs(process: str) -> list[tuple[str, str]]:
            return [(kind, name) for owner, kind, name in hashable_inputs if owner == process]

        self.log = _SecretRegisteringLog(select_inputs(WORKER_PROCESS), str(get_cache_directory()))
        self._entries = [
            (setting, _COMMAND, "line", _hash_without_credentials(command)) for setting, command in commands.items()
        ]
        # An agent and a world with the same command share one process.
        processes = {command: setting for setting, command in commands.items()}
        self._interpreters = {process: interpreters[command] for command, process in processes.items()}
        for process, interpreter in self._interpreters.items():
            interpreter.record_inputs(select_inputs(process))

    def add_arguments(self, component: str, arguments: Mapping[str, Any]) -> None:
        """Reports a hash of each redacted argument, so that a change of one such as `model_key` is detected.

        Args:
            component: `agent` or `world`.
            arguments: The component's arguments. Credentials do not affect the hashes.
        """
        for name, value in arguments.items():
            if redact_data(value, name, use_registry=False) != value:
                # A file has another directory on another machine, and its content is an input of its own.
                portable_value = map_strings(value, lambda text: Path(text).name if resolve_file_path(text) else text)
                checksum = _hash_without_credentials(portable_value, name)
                self._entries.append((WORKER_PROCESS, _ARGUMENT, f"{component}.{name}", checksum))

    def hash_inputs(self) -> None:
        """Hashes the inputs that have been used since the last call."""
        by_process = {process: interpreter.take_inputs() for process, interpreter in self._interpreters.items()}
        by_process[WORKER_PROCESS] = self.log.take_new_entries()
        for process, entries in by_process.items():
            for kind, name, content in entries:
                if kind == FILE and process != WORKER_PROCESS:
                    _register_file_secrets(name)
                if not _is_credential(kind, name):
                    checksum = _hash_without_credentials(content) if kind == VARIABLE else content
                    self._entries.append((process, kind, redact_text(name), checksum))

    def attach_inputs(self, rollout: Rollout) -> Rollout:
        """Returns `rollout` with the unreported inputs. An error may be retried and never stored, so they are kept."""
        self.hash_inputs()
        entries = tuple(self._entries)
        if not rollout.error:
            self._entries.clear()
        return RolloutWithInputs(**vars(rollout), inputs=entries) if entries else rollout


class RecordingRolloutRunner(BatchedRolloutRunner):
    """The rollout loop, with the inputs that it uses attached to the rollouts that it returns."""

    def __init__(self, tracker: InputTracker, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._tracker = tracker

    @override
    def step(self) -> list[tuple[RolloutSpec, Rollout]]:
        with self._tracker.log.record():
            finished = super().step()
        return [(trial, self._tracker.attach_inputs(rollout)) for trial, rollout in finished]


class RecordingConcurrentRunner(RecordingRolloutRunner, ConcurrentRolloutRunner):
    """The same for the concurrent loop."""
