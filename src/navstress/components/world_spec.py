"""The world that `--world` names: the procedural scenes, a scene file, an adapter or a user's class."""

import contextlib
import functools
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, cast, override

from navstress.components import fingerprints
from navstress.components.component_spec import ComponentSpec, RemoteInterpreterPool, get_signature, select_arguments
from navstress.components.registry import WORLDS
from navstress.core.contracts import World
from navstress.core.descriptors import WorldDescriptor
from navstress.core.errors import InputError, format_error
from navstress.core.records import Episode
from navstress.core.robot import Resolution, Robot
from navstress.tasks.episodes import DEFAULT_EPISODES_PER_SCENE
from navstress.utils.importing import import_object
from navstress.utils.validation import validate_model
lazy from navstress.adapters.bridge.world import BridgedWorld
lazy from navstress.components.built_in_world import BuiltInWorld
lazy from navstress.scenes.importers import SceneSettings, list_scene_files, load_scene
lazy from navstress.tasks.datasets.loader import read_episodes

BUILT_IN_WORLD = "homes"
_SCENE_SUFFIXES = (".glb", ".gltf", ".obj", ".ply", ".json")
_REQUIRED_MEMBERS = ("robot", "sensors", "capabilities", "max_lanes", "spawn", "observe")


def is_scene_file(spec: str) -> bool:
    """Returns whether `spec`, a value of `--world`, names a scene file."""
    return Path(spec).suffix.lower() in _SCENE_SUFFIXES or (spec not in WORLDS and Path(spec).is_file())


@dataclass(frozen=True)
class WorldSpec(ComponentSpec):
    """Builds a world in any process.

    Attributes:
        episode_file: The path of the run's episode file, if it has one.
        task: The task that the world must be ready for.
        split: The split that the built-in world and the adapters generate episodes in.
        scenes: The procedural scenes to generate episodes in. Empty means those of `split`.
        goals: The goal categories of the built-in world's episodes. Empty means all.
        episodes_per_scene: The number of episodes in each scene of `split`.
    """

    registry: ClassVar = WORLDS
    other_forms: ClassVar = (
        "SCENE.glb",
        "SCENE.gltf",
        "SCENE.obj",
        "SCENE.ply",
        "HOUSE.json",
        *ComponentSpec.other_forms,
    )
    injected_arguments: ClassVar = ("robot", "resolution", "load", "episodes")

    spec: str = BUILT_IN_WORLD
    episode_file: str | None = None
    task: str = "objectnav"
    split: str = "test"
    scenes: tuple[str, ...] = ()
    goals: tuple[str, ...] = ()
    episodes_per_scene: int = DEFAULT_EPISODES_PER_SCENE

    @property
    def scene_file(self) -> Path | None:
        """The path of the scene file that `spec` names, if it names one."""
        return Path(self.spec) if is_scene_file(self.spec) else None

    @property
    def is_simulated(self) -> bool:
        """Whether navstress's own simulator runs it."""
        return self.spec == BUILT_IN_WORLD or bool(self.scene_file)

    @property
    @override
    def is_remote(self) -> bool:
        # An adapter runs in this process, and reaches its simulator through `load`.
        return bool(self.bridge) and self.spec not in WORLDS

    @functools.cached_property
    def _scene_settings(self) -> SceneSettings:
        return validate_model(SceneSettings, self.arguments, "world")

    @property
    def default_robot(self) -> str:
        """The result of `get_default_robot`, for which a remote interpreter may be started and stopped."""
        with RemoteInterpreterPool() as interpreters:
            return self.get_default_robot(interpreters)

    def get_default_robot(self, interpreters: RemoteInterpreterPool) -> str:
        """Returns the name of the robot for an agent that names none, from the world's class in either process."""
        if self.bridge and self.is_remote:
            factory = interpreters[self.bridge].load(self.import_path)
        else:
            factory = self.load_factory()
        return WorldDescriptor.from_world(factory).default_robot

    def list_scene_files(self) -> list[Path]:
        """Returns the scene file and every file that it references, or nothing for another kind of world."""
        return list_scene_files(self.scene_file, self._scene_settings) if self.scene_file else []

    @override
    def load_factory(self) -> Any:
        if not self.is_simulated:
            return super().load_factory()
        if self.bridge:
            raise InputError("bridge.world is for another simulator. The built-in world runs in navstress itself.")
        return None

    @override
    def compute_fingerprint(self, factory: Any, interpreters: RemoteInterpreterPool) -> dict[str, Any]:
        if self.scene_file:
            name = f"{self.scene_file.name} ({fingerprints.hash_files(self.list_scene_files())})"
            return {"world": name, "world arguments": fingerprints.hash_file_values(self.arguments)}
        if self.spec == BUILT_IN_WORLD:
            return {"world": BUILT_IN_WORLD}
        return super().compute_fingerprint(factory, interpreters)

    @override
    def load_file_episodes(self, task: str | None = None) -> list[Episode]:
        return read_episodes(Path(self.episode_file), task) if self.episode_file else []

    def build_built_in_world(self, robot: Robot, resolution: Resolution | None = None, **options: Any) -> BuiltInWorld:
        """Builds the world of a spec for which `is_simulated` is true. The arguments are those of `build`."""
        path = self.scene_file
        return BuiltInWorld(
            robot,
            resolution or robot.resolution,
            task=self.task,
            split=self.split,
            scenes=(path.stem,) if path else self.scenes,
            goals=self.goals,
            episodes_per_scene=self.episodes_per_scene,
            load_scene=(lambda _: load_scene(path, self._scene_settings)) if path else None,
            **options,
        )

    def build(self, robot: Robot, resolution: Resolution, interpreters: RemoteInterpreterPool, **options: Any) -> World:
        """Builds the world.

        Args:
            robot: The robot to simulate.
            resolution: The requested frame size, in pixels.
            interpreters: Starts the bridge's interpreter. Closing it closes the world.
            **options: Arguments of `SimWorld`, which other worlds ignore.

        Raises:
            InputError: If the factory fails, or does not return a world.
        """
        if self.is_simulated:
            return cast(World, self.build_built_in_world(robot, resolution, **options))  # Its members are read-only.
        with self.wrap_build_errors():
            world = self._call_factory(robot, resolution, interpreters)
            interpreters.callback(self._close_world, world)
            self._check_members(world)
        return world

    def _call_factory(self, robot: Robot, resolution: Resolution, interpreters: RemoteInterpreterPool) -> Any:
        available: dict[str, Any] = {"robot": robot, "resolution": resolution}
        if self.bridge and self.is_remote:
            arguments = available | dict(self.arguments)
            return BridgedWorld(interpreters[self.bridge], self.import_path, arguments, self.load_file_episodes)
        factory = self.load_factory()
        available["load"] = interpreters[self.bridge].load if self.bridge else import_object
        if "episodes" in get_signature(factory).parameters:
            available["episodes"] = self.load_file_episodes()
        if self.is_built_in:  # A user's world may have its own argument of this name.
            available["split"] = self.split
        return factory(**select_arguments(factory, available), **self.arguments)

    def _check_members(self, world: Any) -> None:
        name = self.display_name
        missing_members = [member for member in _REQUIRED_MEMBERS if not hasattr(world, member)]
        if missing_members:
            raise InputError(f"{name} is not a world: it has no {' or '.join(missing_members)}.")
        if not isinstance(world.robot, Robot):
            raise InputError(f"The robot of {name} must be the one that it was given, not {world.robot!r}.")
        if not isinstance(world.max_lanes, int) or world.max_lanes < 1:
            raise InputError(f"max_lanes of {name} must be a whole number above 0, not {world.max_lanes!r}.")

    def _close_world(self, world: Any) -> None:
        """A simulator that has crashed may also fail to close, which must not prevent the report."""
        try:
            with contextlib.redirect_stdout(sys.stderr):
                close = WorldDescriptor.from_world(world).close
                if close:
                    close()
        except Exception as error:
            print(f"Could not close {self.display_name}: {format_error(error)}", file=sys.stderr)
