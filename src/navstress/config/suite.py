"""The schema of a suite, which lists the agents, tasks, attacks and settings of a run."""

import functools
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from navstress.attacks.base import BaseAttack, NameList
from navstress.attacks.patch.settings import PatchAttack
from navstress.components.registry import ATTACKS, load_attack
from navstress.components.world_spec import BUILT_IN_WORLD, WorldSpec
from navstress.core.errors import UnknownNameError
from navstress.core.module_loading import parse_object_spec
from navstress.core.robot import GOAL_CATEGORIES, SMALL_OBJECTS, get_robot
from navstress.evaluation.determinism import CacheSettings
from navstress.evaluation.episode_result import ConfirmationSettings
from navstress.evaluation.executors.base import ResourceLimits
from navstress.evaluation.gates import Gate
from navstress.imaging.auto_exposure import CameraSettings
from navstress.scenes.procedural.names import SCENE_NAME_PATTERN, get_split
from navstress.tasks.episodes import DEFAULT_EPISODES_PER_SCENE, MAX_EPISODES_PER_SCENE
from navstress.utils.settings import Settings
from navstress.utils.validation import apply_overrides, flatten_dict, parse_resolution, validate_model

MAX_EPISODES = 100_000


class AgentEntry(Settings):
    """One agent of a suite.

    Attributes:
        spec: A built-in name, `file.py:Class` or `module:Class`, as for `--agent`.
        name: Its name in results, or None for the name that it declares.
        arguments: Keyword arguments of its constructor.
    """

    spec: str
    name: str | None = None
    arguments: dict[str, JsonValue] = {}


class BridgeSettings(Settings):
    """The commands that start a separate Python interpreter for the `agent`, the `world` or a patch's `detector`.

    Attributes:
        agent: The command that starts the agent's interpreter, such as `/path/to/env/bin/python`.
        world: The command that starts the simulator's interpreter. If it equals `agent`, the two share one process.
        detector: The command that starts the interpreter of a patch's detector.
    """

    agent: str | None = Field(None, min_length=1)
    world: str | None = Field(None, min_length=1)
    detector: str | None = Field(None, min_length=1)


def _convert_robot_table(value: object) -> object:
    return get_robot(value).name if isinstance(value, dict) else value


class WorldSettings(BaseModel):
    """A suite's `world` table. Any other key is an argument of the world, or a setting of its scene file.

    Attributes:
        name: `homes` for the procedural scenes, a scene file, an adapter's name or `file.py:Class`. A scene's name,
            such as `test-3`, sets `homes`.
        robot: A preset's name or a table of numbers, as in `world.robot.fov_deg=120`. The default is the agent's, the
            task's or the world's.
        split: The split of the procedural scenes, or of iTHOR's rooms. Tune on `train`, and publish on `test`.
        homes: The scenes to use. Empty means all. With `homes` or `goals`, episodes are generated for only these, with
            IDs like `tv-004`, or an episode file is filtered.
        goals: The goal categories to use, such as `tv,sofa`. Empty means all.
        episodes_per_home: The number of episodes in each procedural scene, unless `homes` or `goals` is set. Fewer give
            narrower intervals, and more build fewer scenes.
        resolution: The frame size, such as `640x480`, with sides from 8 to 2048 pixels. The default is the agent's or
            the robot's.
    """

    model_config = ConfigDict(extra="allow", frozen=True)

    name: str = BUILT_IN_WORLD
    robot: Annotated[str | None, BeforeValidator(_convert_robot_table)] = None
    split: Literal["test", "train"] = "test"
    homes: NameList = ()
    goals: NameList = ()
    episodes_per_home: int = Field(DEFAULT_EPISODES_PER_SCENE, ge=1, le=MAX_EPISODES_PER_SCENE, strict=True)
    resolution: Annotated[
        tuple[int, int] | None, BeforeValidator(lambda value: value if value is None else parse_resolution(value))
    ] = None

    @model_validator(mode="before")
    @classmethod
    def _expand_scene_name(cls, table: Any) -> Any:
        """A procedural scene's name, such as `test-3`, stands for the built-in world with only that scene."""
        if not isinstance(table, dict) or not SCENE_NAME_PATTERN.fullmatch(str(table.get("name"))):
            return table
        if table.get("homes"):
            raise ValueError(f"give either the scene {table['name']} or world.homes")
        return table | {"name": BUILT_IN_WORLD, "homes": table["name"]}

    @model_validator(mode="after")
    def _validate_built_in_world(self) -> Self:
        if self.name == BUILT_IN_WORLD:
            if self.model_extra:
                raise UnknownNameError("key in world:", next(iter(self.model_extra)), WorldSettings.model_fields)
            for scene_name in self.homes:
                get_split(scene_name)  # Raises an error for an invalid name.
        return self


def get_custom_attack_specs(attacks: Iterable[object]) -> dict[str, str]:
    """Returns the entries of `attacks` that have the form `file.py:Class` or `module:Class`, by class name."""
    return {parse_object_spec(spec).name: spec for spec in attacks if isinstance(spec, str) and ":" in spec}


class Suite(Settings):
    """A validated suite, for one combination of its matrix.

    Attributes:
        agents: The agents to evaluate. Each is an `--agent` value, or a table of `spec`, `name` and `arguments`.
        agent: Constructor arguments for every agent, as `agent.NAME`. An agent's own `arguments` override the file's
            `agent` table, and `--set` and `matrix` override both.
        tasks: Any of `objectnav`, `pointnav`, `imagenav`, `fetch`, `roomvisit` and `route`. An episode file sets its
            own default.
        episode_file: A file of episodes, or None for the world's episodes.
        bridge: The interpreters of a bridged agent, world or detector.
        attacks: Attack names, `file.py:Class` or `module:Class`. The clean baseline always runs.
        episodes: The number of episodes for each task, from the first. With an episode file, the default is all of it.
            Generated episodes are balanced over categories and scenes for any number.
        seed: The seed of agents, sensor noise, held-out trials and searches. It does not change the episodes.
        threads: The PyTorch and BLAS threads of each worker. The count can change an agent's rounding, so a run
            directory allows only one value.
        world: The world, its scenes and its robot.
        camera: The built-in world's camera settings.
        controls: The held-out trials that confirm a finding.
        savings: The cache settings.
        limits: Time, step and memory limits.
        gates: The pass criteria.
        attack_tables: Each attack's settings, by attack name. In a suite file these are top-level tables.
    """

    agents: list[AgentEntry] = Field([AgentEntry(spec="mapper")], min_length=1)
    agent: dict[str, JsonValue] = {}
    tasks: list[str] = Field(["objectnav"], min_length=1)
    episode_file: str | None = None
    bridge: BridgeSettings = BridgeSettings()
    attacks: list[str] = []
    episodes: int = Field(200, ge=1, le=MAX_EPISODES, strict=True)
    seed: int = Field(0, strict=True)
    threads: int = Field(1, ge=1, le=1024)
    world: WorldSettings = WorldSettings()
    camera: CameraSettings = CameraSettings()
    controls: ConfirmationSettings = ConfirmationSettings()
    savings: CacheSettings = CacheSettings()
    limits: ResourceLimits = ResourceLimits()
    gates: list[Gate] = []
    attack_tables: dict[str, dict[str, Any]] = {}

    @model_validator(mode="after")
    def _validate_suite(self) -> Self:
        if len(self.custom_attacks) < len({attack for attack in self.attacks if ":" in attack}):
            raise ValueError("two custom attacks have the same class name")
        for attack in self.attacks:
            self._get_attack_class(parse_object_spec(attack).name)
        self._validate_episode_selection()
        if self.camera != CameraSettings() and not self.world_spec.is_simulated:
            raise ValueError(f"camera is for the built-in world, and not for {self.world.name}")
        for name in self.attack_tables:
            self.build_attack(name)
        return self

    def _validate_episode_selection(self) -> None:
        world = self.world
        if world.episodes_per_home != DEFAULT_EPISODES_PER_SCENE and not self.uses_split_episodes:
            raise ValueError(
                "world.episodes_per_home applies to the procedural scenes, without world.homes, world.goals or an "
                "episode file"
            )
        if self.episode_file:
            return
        if world.homes and world.name != BUILT_IN_WORLD:
            raise ValueError(f"world.homes chooses among procedural scenes or an episode file's, not in {world.name}")
        if world.goals and not self.world_spec.is_simulated:
            raise ValueError(f"in {world.name}, world.goals needs an episode file to choose from")
        valid_goals = (*GOAL_CATEGORIES, *SMALL_OBJECTS)
        for goal in world.goals:
            if goal not in valid_goals:
                raise UnknownNameError("goal", goal, valid_goals)

    @property
    def uses_split_episodes(self) -> bool:
        """Whether the episodes are those of a procedural split, without any filter."""
        world = self.world
        return world.name == BUILT_IN_WORLD and not (self.episode_file or world.homes or world.goals)

    @property
    def world_spec(self) -> WorldSpec:
        """The specification from which the world is built."""
        return WorldSpec(
            self.world.name,
            self.world.model_extra or {},
            self.bridge.world,
            self.episode_file,
            split=self.world.split,
            scenes=self.world.homes,
            goals=self.world.goals,
            episodes_per_scene=self.world.episodes_per_home,
        )

    @property
    def all_attacks(self) -> list[str]:
        """The attacks' names, each followed by its control attacks, without duplicates."""
        names: list[str] = []
        for attack in self.attacks:
            name = parse_object_spec(attack).name
            names += [name, *self.build_attack(name).control_attacks]
        return list(dict.fromkeys(names))

    @property
    def custom_attacks(self) -> dict[str, str]:
        """The import paths of user-defined attacks, by class name."""
        return get_custom_attack_specs(self.attacks)

    @functools.cached_property
    def _custom_attack_classes(self) -> dict[str, type[BaseAttack]]:
        return {name: load_attack(spec) for name, spec in self.custom_attacks.items()}

    def _get_attack_class(self, name: str) -> type[BaseAttack]:
        return self._custom_attack_classes.get(name) or ATTACKS.require(name, "FILE.py:Class")

    @property
    def patch(self) -> PatchAttack:
        """The patch attack with this suite's settings, whether or not it is in `attacks`."""
        return cast(PatchAttack, self.build_attack("patch"))

    def build_attack(self, name: str) -> BaseAttack:
        """Builds an attack from its table. One that contains another, as DILA contains SILA, inherits its table.

        Args:
            name: A registered attack's name, or a custom attack's class name.

        Raises:
            InputError: If `name` is unknown, or its settings are invalid.
        """
        attack_class = self._get_attack_class(name)
        inherited_tables = {
            field: self.build_attack(field).model_dump() for field in attack_class.model_fields if field in ATTACKS
        }
        table = self.attack_tables.get(name, {})
        if inherited_tables:
            table = apply_overrides(inherited_tables, flatten_dict(table))
        return validate_model(attack_class, table, name, top_level_keys=Suite.model_fields)
