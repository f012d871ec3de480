"""The picklable specification from which any process builds an agent in its world."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, override

from navstress.components import fingerprints
from navstress.components.builtin_components import REFERENCE_AGENTS
from navstress.components.component_spec import ComponentSpec, RemoteInterpreterPool, select_arguments
from navstress.components.input_tracking import (
    WORKER_PROCESS,
    InputTracker,
    RecordingConcurrentRunner,
    RecordingRolloutRunner,
)
from navstress.components.registry import AGENTS
from navstress.components.world_spec import WorldSpec
from navstress.core import agent_runtime
from navstress.core.agent_forking import fork_agent
from navstress.core.agent_runner import AgentRunner
from navstress.core.call_limiter import CallLimiter
from navstress.core.contracts import Agent, World
from navstress.core.descriptors import AgentDescriptor, WorldDescriptor
from navstress.core.errors import InputError, UnknownNameError
from navstress.core.input_recorder import FILE
from navstress.core.module_loading import parse_object_spec
from navstress.core.robot import Resolution, Robot, get_robot
from navstress.core.rollout import BatchedRolloutRunner
from navstress.core.seeding import derive_seed
from navstress.evaluation.determinism import CacheSettings
from navstress.evaluation.executors.base import ResourceLimits, WorkerInfo
from navstress.evaluation.reuse import InputKey
from navstress.imaging.auto_exposure import CameraSettings
from navstress.imaging.corruptions import apply_corruptions
from navstress.utils.importing import find_module_source
from navstress.utils.private_files import write_private_files
from navstress.utils.validation import map_strings, parse_resolution
lazy from navstress.adapters.bridge.agent import build_bridged_agent
lazy from navstress.adapters.bridge.interpreter import RemoteInterpreter
lazy from navstress.sim.rendering import backend


@dataclass(frozen=True)
class AgentSpec(ComponentSpec):
    """Builds an agent in any process."""

    registry: ClassVar = AGENTS

    @property
    def is_reference(self) -> bool:
        """Whether it is one of navstress's own agents, and not an adapter or a user's."""
        return isinstance(self.spec, str) and self.spec in REFERENCE_AGENTS

    @property
    def is_native(self) -> bool:
        """Whether it imports navstress, which passes it the robot and the task."""
        return self.is_built_in and not self.is_adapter

    @override
    def get_identity_arguments(self) -> dict[str, Any]:
        """Omits those that change only how an agent is called, so that a run resumes with other values."""
        omitted_names = ("concurrency", "timeout") if self.is_native else ("concurrent_rollouts",)
        return {name: value for name, value in self.arguments.items() if name not in omitted_names}

    @override
    def load_factory(self) -> Any:
        if self.bridge and (self.is_native or not isinstance(self.spec, str)):
            raise InputError(
                f"bridge.agent cannot host {self.display_name}. Name your agent as FILE.py:Class or MODULE:Class."
            )
        return super().load_factory()

    def build(self, factory: Any, seed: int, get_interpreter: Callable[[str], RemoteInterpreter]) -> Agent:
        """Builds the agent.

        Args:
            factory: The result of `load_factory`.
            seed: The run's seed.
            get_interpreter: Returns the interpreter for the bridge's command.
        """
        with self.wrap_build_errors():
            if not self.bridge:
                return agent_runtime.build_agent(factory, self.arguments, derive_seed(seed, "build"))
            import_path = self.import_path
            if self.is_built_in:  # The remote interpreter cannot import navstress, so it is sent the file.
                module, name = parse_object_spec(import_path)
                import_path = f"{find_module_source(module)}:{name}"
            return build_bridged_agent(get_interpreter(self.bridge), import_path, self.arguments, seed)


@dataclass(frozen=True)
class WorkerSpec:
    """An agent and a world. Calling the spec builds both, and returns their rollout runner.

    Attributes:
        agent: The agent.
        world: The world.
        robot: The robot that the user or the task requires. If None, it is the agent's, or else the world's.
        resolution: The frame size that the user requires. If None, it is the agent's, or else the robot's.
        seed: The run's seed.
        expected_fingerprint: The fingerprint when the run began. A worker that computes another one fails.
        requires_fork: Whether an attack will fork the agent, which is then tested at once.
        timeout: The seconds that one request across the bridge may take.
        camera: The built-in world's camera settings.
        cache_settings: The limits on batching and on shared ray casts.
        known_inputs: The inputs of the stored rollouts. A worker reports their current hashes.
        files: File contents by absolute path, for a worker on another machine.
        call_limiter: The limits on model calls, which all plans of a command share.
    """

    agent: AgentSpec
    world: WorldSpec = field(default_factory=WorldSpec)
    robot: str | None = None
    resolution: tuple[int, int] | None = None
    seed: int = 0
    expected_fingerprint: Mapping[str, Any] | None = None
    requires_fork: bool = False
    timeout: float = ResourceLimits().start_timeout
    camera: CameraSettings = field(default_factory=CameraSettings)
    cache_settings: CacheSettings = field(default_factory=CacheSettings)
    known_inputs: tuple[InputKey, ...] = field(default=(), repr=False)
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    call_limiter: CallLimiter = field(default_factory=CallLimiter, repr=False, compare=False)

    @property
    def task(self) -> str:
        """The name of the task."""
        return self.world.task

    def compute_fingerprint(self, factory: Any, interpreters: RemoteInterpreterPool) -> dict[str, Any]:
        """Returns the fingerprints of the agent, whose factory is `factory`, of navstress and of the world."""
        return (
            self.agent.compute_fingerprint(factory, interpreters)
            | {"navstress code": fingerprints.hash_package()}
            | self.world.compute_fingerprint(self.world.load_factory(), interpreters)
        )

    @property
    def _path_fields(self) -> list[Any]:
        """The fields that may name a file, in the order that `_replace_path_fields` takes."""
        return [self.agent.spec, dict(self.agent.arguments), self.world.spec, dict(self.world.arguments)]

    def _replace_path_fields(self, path_fields: list[Any], files: Mapping[str, bytes]) -> WorkerSpec:
        agent_spec, agent_arguments, world_spec, world_arguments = path_fields
        return replace(
            self,
            agent=replace(self.agent, spec=agent_spec, arguments=agent_arguments),
            world=replace(self.world, spec=world_spec, arguments=world_arguments),
            files=files,
        )

    def pack_files(self) -> WorkerSpec:
        """Returns a copy that carries the components' source files, their local imports and their argument files."""
        implicit_paths = (*self.world.list_scene_files(), *self.agent.find_implicit_inputs())
        files = {os.path.abspath(path): path.read_bytes() for path in implicit_paths}

        def pack_file(text: str, path: Path) -> str:
            absolute_path = Path(os.path.abspath(path))
            for dependency in fingerprints.find_file_dependencies(absolute_path):
                files[str(dependency)] = dependency.read_bytes()
            return str(absolute_path.with_name(Path(text).name))

        packed = self._replace_path_fields(fingerprints.map_files(self._path_fields, pack_file), files)
        # Trials carry their episodes. A world that reads the episode file itself needs it on the worker's disk.
        episode_file = self.world.episode_file and os.path.abspath(self.world.episode_file)
        return replace(packed, world=replace(packed.world, episode_file=episode_file))

    def _unpack_files(self) -> WorkerSpec:
        directory = write_private_files(self.files)

        def relocate_path(text: str) -> str:
            is_packed = text in self.files or parse_object_spec(text).module_path in self.files
            return f"{directory}{text}" if is_packed else text

        return self._replace_path_fields(map_strings(self._path_fields, relocate_path), {})

    def _check_fingerprint(self, factory: Any, interpreters: RemoteInterpreterPool) -> None:
        actual, expected = self.compute_fingerprint(factory, interpreters), self.expected_fingerprint or {}
        # An argument may name a log, so the files that arguments name are checked as recorded inputs instead.
        changed_keys = [key for key in expected if actual.get(key) != expected[key] and not key.endswith(" arguments")]
        if changed_keys:
            raise InputError(
                f"A worker found other {' and '.join(changed_keys)} than the run began with, "
                "and results must not be mixed."
            )

    def _load_agent(self, interpreters: RemoteInterpreterPool) -> tuple[AgentSpec, Any]:
        """Returns the agent's spec, with the arguments that navstress passes, and its factory."""
        if self.world.is_simulated:
            backend.initialize_backend()
        agent_runtime.seed_global_generators(derive_seed(self.seed, "import"))
        factory = self.agent.load_factory()
        self._check_fingerprint(factory, interpreters)
        agent_spec = self.agent
        if agent_spec.is_native:
            available = {"robot": self._resolve_robot(None, interpreters).name, "task": self.task}
            agent_spec = replace(agent_spec, arguments=select_arguments(factory, available) | {**agent_spec.arguments})
        return agent_spec, factory

    def _resolve_robot(self, agent_robot: str | None, interpreters: RemoteInterpreterPool) -> Robot:
        if agent_robot and self.robot and get_robot(agent_robot) != get_robot(self.robot):
            raise InputError(
                f"{self.agent.display_name} drives the robot {agent_robot}, and this run needs {self.robot}."
            )
        return get_robot(self.robot or agent_robot or self.world.get_default_robot(interpreters))

    def _build_world(self, agent: AgentDescriptor, interpreters: RemoteInterpreterPool) -> tuple[World, Resolution]:
        robot = self._resolve_robot(agent.robot, interpreters)
        candidates = (self.resolution, agent.resolution, robot.resolution)
        resolution = parse_resolution(next(candidate for candidate in candidates if candidate is not None))
        world = self.world.build(
            robot, resolution, interpreters, casts_mb=self.cache_settings.casts_mb, settings=self.camera
        )
        descriptor = WorldDescriptor.from_world(world)
        if self.task not in descriptor.tasks:
            raise UnknownNameError(f"task in {self.world.display_name}:", self.task, descriptor.tasks)
        with contextlib.suppress(InputError):  # It may declare no resolution, or use the name for something else.
            resolution = parse_resolution(descriptor.resolution)
        return world, resolution

    def build(self, interpreters: RemoteInterpreterPool) -> tuple[World, AgentRunner, Resolution]:
        """Builds the agent and the world.

        Args:
            interpreters: Starts the remote interpreters. Closing it closes the world.

        Returns:
            The world, the agent's runner, and the frame size in pixels.

        Raises:
            InputError: If either cannot be built, has changed since the run began, or does not support the task.
        """
        agent_spec, factory = self._load_agent(interpreters)
        agent = agent_spec.build(factory, self.seed, interpreters.__getitem__)
        descriptor = AgentDescriptor.from_agent(agent)
        if self.agent.is_built_in and descriptor.tasks and self.task not in descriptor.tasks:
            raise UnknownNameError(f"task for {self.agent.display_name}:", self.task, descriptor.tasks)
        world, resolution = self._build_world(descriptor, interpreters)
        # An HTTP client rarely survives a deep copy, and a bridged interpreter serves one call at a time.
        has_local_fork = not agent_spec.bridge and callable(getattr(agent, "fork", None))
        build_agent = None
        if not (has_local_fork or (factory is not None and agent_runtime.is_agent_instance(factory))):
            build_agent = functools.partial(agent_spec.build, factory, self.seed, interpreters.create_interpreter)
        agent_runner = AgentRunner(agent, world, descriptor, self.call_limiter, build_agent)
        agent_runner.batch_size = min(agent_runner.batch_size, self.cache_settings.lanes or agent_runner.batch_size)
        return world, agent_runner, resolution

    def _start_input_tracker(self, interpreters: RemoteInterpreterPool) -> InputTracker:
        known_inputs = list(self.known_inputs)

        def add_known_file(text: str, path: Path) -> str:
            known_inputs.append((WORKER_PROCESS, FILE, str(path)))
            return text

        fingerprints.map_files([dict(self.agent.arguments), dict(self.world.arguments)], add_known_file)
        commands = {f"bridge.{spec.registry.kind}": spec.bridge for spec in (self.agent, self.world) if spec.bridge}
        tracker = InputTracker(known_inputs, interpreters, commands)
        for spec in (self.agent, self.world):
            tracker.add_arguments(spec.registry.kind, spec.arguments)
        return tracker

    def __call__(self) -> tuple[BatchedRolloutRunner, WorkerInfo]:
        """Builds the agent and the world, and returns their rollout runner and a description of them."""
        if self.files:
            return self._unpack_files()()
        with contextlib.ExitStack() as stack:
            interpreters = stack.enter_context(RemoteInterpreterPool(self.timeout))
            tracker = self._start_input_tracker(interpreters)
            with tracker.log.record():
                world, agent_runner, resolution = self.build(interpreters)
                descriptor = agent_runner.descriptor
                # A replay fork cannot fail, and `reset` would erase the server's state of another worker's rollout.
                if self.requires_fork and descriptor.is_forkable and not descriptor.forks_by_replay:
                    with self.agent.wrap_build_errors():
                        agent_runner.reset(agent_runner.agent, "Find a chair.", 0)
                        fork_agent(agent_runner.agent)
            tracker.hash_inputs()
            world_descriptor = WorldDescriptor.from_world(world)
            frame_warnings = world_descriptor.list_frame_warnings(agent_runner.sensors)
            worker_info = WorkerInfo(
                agent_runner.capabilities,
                agent_runner.batch_size,
                privileged="expert_action" in agent_runner.sensors,
                resolution=f"{resolution.width}x{resolution.height}",
                robot=world.robot,
                notes=(*descriptor.notes, *world_descriptor.notes, *frame_warnings),
                concurrency=descriptor.concurrent_rollouts,
            )
            is_concurrent = worker_info.concurrency and agent_runner.batch_size > 1
            runner_class = RecordingConcurrentRunner if is_concurrent else RecordingRolloutRunner
            runner = runner_class(tracker, world, agent_runner, self.seed, stack.pop_all().close, apply_corruptions)
            return runner, worker_info
