"""The specification of an agent or a world: how the user names it, and in which interpreter it runs."""

import contextlib
import inspect
import sys
from annotationlib import Format
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from navstress.components import fingerprints
from navstress.components.plugins import Registry
from navstress.core.agent_runtime import is_agent_instance
from navstress.core.errors import InputError, NavstressError, UnknownNameError, format_error
from navstress.core.records import Episode
from navstress.evaluation.executors.base import ResourceLimits
from navstress.utils.importing import import_object, resolve_file_path
lazy from navstress.adapters.bridge.interpreter import RemoteInterpreter
lazy from navstress.adapters.input_files import find_implicit_inputs


class RemoteInterpreterPool(contextlib.ExitStack):
    """Maps each bridge command to one interpreter, so that an agent and a world can share a process.

    Closing the pool stops the interpreters and runs any other registered callbacks.

    Args:
        timeout: The seconds that one request may take.
    """

    def __init__(self, timeout: float = ResourceLimits().start_timeout) -> None:
        super().__init__()
        self._timeout = timeout
        self._interpreters: dict[str, RemoteInterpreter] = {}

    def __getitem__(self, command: str) -> RemoteInterpreter:
        if command not in self._interpreters:
            self._interpreters[command] = self.create_interpreter(command)
        return self._interpreters[command]

    def create_interpreter(self, command: str) -> RemoteInterpreter:
        """Returns a new interpreter for `command` that is not shared, and is closed with the pool."""
        return self.enter_context(contextlib.closing(RemoteInterpreter(command, self._timeout)))


def get_signature(factory: Any) -> inspect.Signature:
    """Returns the signature of a class or a function, with annotations as text. Anything else has an empty one."""
    with contextlib.suppress(ValueError):  # A class written in C may have no signature.
        if factory is not None and not is_agent_instance(factory):
            return inspect.signature(factory, annotation_format=Format.STRING)
    return inspect.Signature()


def select_arguments(factory: Any, available: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the items of `available` that `factory` has a parameter for."""
    parameters = get_signature(factory).parameters
    return {name: value for name, value in available.items() if name in parameters}


@dataclass(frozen=True)
class ComponentSpec:
    """A factory, which is a class or a function, and its arguments.

    Attributes:
        spec: A registered name, `file.py:Name` or `module:Name`. In a single process it may be the object itself.
        arguments: The user's keyword arguments for the factory.
        bridge: The command that starts the interpreter that it runs in, if not this one.
    """

    registry: ClassVar[Registry[str]]
    other_forms: ClassVar[tuple[str, ...]] = ("FILE.py:Class", "PACKAGE.MODULE:Class")
    """The forms of `spec` that an error lists after the registered names."""
    injected_arguments: ClassVar[tuple[str, ...]] = ()
    """The arguments that navstress passes if the factory has parameters for them."""

    spec: Any
    arguments: Mapping[str, Any] = field(default_factory=dict)
    bridge: str | None = None

    @property
    def display_name(self) -> str:
        """The name to use in messages."""
        if isinstance(self.spec, str):
            return self.spec
        return getattr(self.spec, "__name__", type(self.spec).__name__)

    @property
    def is_built_in(self) -> bool:
        """Whether `spec` is a name that navstress itself registers."""
        return isinstance(self.spec, str) and self.spec in self.registry.built_in

    @property
    def is_adapter(self) -> bool:
        """Whether it is a built-in adapter for a third-party simulator or agent."""
        return self.is_built_in and self.import_path.startswith("navstress.adapters.")

    @property
    def is_remote(self) -> bool:
        """Whether the factory is in a remote interpreter, where its signature is not inspected."""
        return bool(self.bridge)

    @property
    def import_path(self) -> Any:
        """`spec`, with a registered name resolved to `module:Name`."""
        is_registered_name = isinstance(self.spec, str) and ":" not in self.spec
        return self.registry.require(self.spec, *self.other_forms) if is_registered_name else self.spec

    def load_factory(self) -> Any:
        """Imports the factory and validates `arguments` against it, without calling it.

        Returns:
            The factory, or None if it is remote.

        Raises:
            InputError: If the import fails, or an argument is unknown or missing.
        """
        import_path = self.import_path
        if self.is_remote:
            return None
        factory = import_object(import_path) if isinstance(import_path, str) else import_path
        signature = get_signature(factory)
        user_parameters = [name for name in signature.parameters if name not in self.injected_arguments]
        takes_any_keyword = any(parameter.kind == parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        unknown_names = [name for name in self.arguments if name not in user_parameters]
        if unknown_names and not takes_any_keyword:
            raise UnknownNameError(f"argument of {self.display_name}:", unknown_names[0], user_parameters)
        injected = dict.fromkeys(signature.parameters.keys() & self.injected_arguments)
        try:
            signature.bind(**injected | dict(self.arguments))
        except TypeError as cause:
            hint = f"--set {self.registry.kind}.NAME=VALUE"
            raise InputError(f"Cannot build {self.display_name}: {cause}. Give it with {hint}.") from cause
        return factory

    def load_file_episodes(self) -> list[Episode]:
        """Returns the episodes of the component's episode file. Only a world has one."""
        return []

    def get_identity_arguments(self) -> dict[str, Any]:
        """Returns the arguments that results may depend on."""
        return dict(self.arguments)

    def get_path_arguments(self, factory: Any) -> dict[str, Any]:
        """Returns the identity's arguments, with the defaults of `factory` that name a file or a directory."""
        return fingerprints.get_default_paths(get_signature(factory)) | self.get_identity_arguments()

    def find_implicit_inputs(self) -> list[Path]:
        """Returns the files that an adapter reads although no argument names them."""
        if not self.is_adapter:
            return []
        paths = find_implicit_inputs(self.registry.kind, self.spec, self.arguments, self.load_file_episodes())
        if "checkout" in self.arguments:  # A checkout is listed whole, and following its imports takes seconds.
            return paths
        return sorted({dependency for path in paths for dependency in fingerprints.find_file_dependencies(path)})

    def _hash_source(self, interpreters: RemoteInterpreterPool) -> str | None:
        if self.is_built_in:
            return "built in"
        if self.bridge and self.is_remote and not resolve_file_path(self.import_path):
            return fingerprints.hash_remote_source(interpreters[self.bridge].load, self.import_path)
        return fingerprints.hash_source(self.import_path)

    def compute_fingerprint(self, factory: Any, interpreters: RemoteInterpreterPool) -> dict[str, Any]:
        """Returns the component's part of a run's identity.

        Args:
            factory: The result of `load_factory`.
            interpreters: Used to read source that only the remote interpreter has.

        Returns:
            Its name, and hashes of its code, arguments and implicit inputs. The code's hash is None if there is no
            source file, so such a component cannot be told from a changed one.
        """
        kind = self.registry.kind
        implicit_inputs = self.find_implicit_inputs()
        # An adapter's directories are whole datasets, and it lists the files in them that it reads.
        arguments = fingerprints.hash_file_values(
            self.get_path_arguments(factory), hash_directories=not self.is_adapter
        )
        fingerprint = {
            kind: Path(self.display_name).name,
            f"{kind} code": self._hash_source(interpreters),
            f"{kind} arguments": arguments,
        }
        if implicit_inputs:
            fingerprint[f"{kind} files"] = fingerprints.hash_files(implicit_inputs)
        return fingerprint

    @contextlib.contextmanager
    def wrap_build_errors(self) -> Iterator[None]:
        """Converts an exception in the block to a one-line `InputError`, and sends its output to standard error."""
        try:
            with contextlib.redirect_stdout(sys.stderr):
                yield
        except NavstressError:
            raise
        except (Exception, SystemExit) as cause:
            raise InputError(f"Cannot build {self.display_name}: {format_error(cause)}") from cause
