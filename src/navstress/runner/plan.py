"""The work that a run will do: each agent on each task, with its attacks."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from navstress.attacks.base import BaseAttack
from navstress.components.registry import ATTACKS
from navstress.components.worker_spec import WorkerSpec
from navstress.config.suite import Suite
from navstress.core.contracts import Capability, World
from navstress.core.errors import InputError
from navstress.core.records import Episode
from navstress.core.robot import Resolution, Robot
from navstress.core.seeding import compute_hash
from navstress.evaluation.executors.base import Executor
from navstress.evaluation.stored_records import CLEAN_ATTACK_NAME
from navstress.runner.episode_source import (
    generate_episodes,
    generate_split_episodes_in_workers,
    load_or_generate_episodes,
    request_world_episodes,
)
from navstress.tasks.registry import TASKS

_INDEX_SETTING = "#"
REDACTED_HASH_SETTING = "redacted_hash"
"""Distinguishes rows that differ only in a redacted setting that is not certainly a credential."""
_WORLD_IDENTITY_KEYS = ("navstress code", "world", "world arguments")


class AttackPlan(NamedTuple):
    """One row of a run.

    Attributes:
        name: The attack's name.
        variant: The settings that differ from the attack's defaults, as text.
        settings: All its settings, redacted, as they are stored.
        attack: The attack, or None for the clean row.
    """

    name: str
    variant: str
    settings: Mapping[str, Any]
    attack: BaseAttack | None


def _get_redacted_key(plan: AttackPlan) -> tuple[str, dict[str, Any]]:
    ignored_keys = (_INDEX_SETTING, REDACTED_HASH_SETTING)
    return plan.name, {key: value for key, value in plan.settings.items() if key not in ignored_keys}


def _get_unredacted_settings(plan: AttackPlan) -> dict[str, Any]:
    return plan.attack.model_dump() if plan.attack else {}


@dataclass
class AgentTaskPlan:
    """An agent on a task, with the attacks to run.

    Attributes:
        label: The agent's name in results, with its values in the matrix.
        task: The name of the task.
        suite: The suite of its combination in the matrix.
        worker_spec: Builds the agent and the world.
        identity: Everything that its results depend on and that is known before it is built.
        file_episodes: Its episodes, if they come from a file.
        arguments: Of the agent and of the world, under their keys in `identity`, with the defaults that name paths.
        attack_plans: Its rows, of which the first is the clean one.
    """

    label: str
    task: str
    suite: Suite
    worker_spec: WorkerSpec
    identity: Mapping[str, Any]
    file_episodes: list[Episode]
    arguments: Mapping[str, Mapping[str, Any]]
    attack_plans: list[AttackPlan] = field(default_factory=lambda: [AttackPlan(CLEAN_ATTACK_NAME, "", {}, None)])

    @property
    def episode_count(self) -> int:
        """The number of planned episodes. For an episode file it is all of them, unless the suite sets fewer."""
        if not self.file_episodes:
            return self.suite.episodes
        if "episodes" in self.suite.model_fields_set:
            return min(len(self.file_episodes), self.suite.episodes)
        return len(self.file_episodes)

    def add_attack_plans(self, additions: Sequence[AttackPlan]) -> None:
        """Appends those of `additions` that are new. Rows that differ only by a secret are numbered."""
        for addition in additions:
            matches = [plan for plan in self.attack_plans if _get_redacted_key(plan) == _get_redacted_key(addition)]
            if not matches:
                self.attack_plans.append(addition)
            elif all(_get_unredacted_settings(plan) != _get_unredacted_settings(addition) for plan in matches):
                index = len(matches) + 1
                variant = f"{addition.variant} #{index}".strip()
                settings = {**addition.settings, _INDEX_SETTING: index}
                self.attack_plans.append(addition._replace(variant=variant, settings=settings))

    def get_episodes(
        self,
        indices: Sequence[int],
        stored_episodes: Mapping[str, Episode],
        robot: Robot,
        resolution: Resolution,
        world: World | None = None,
        executor: Executor | None = None,
    ) -> list[Episode]:
        """Returns the episodes at `indices`.

        Args:
            indices: The episodes' indices in the run.
            stored_episodes: Episodes by ID that need not be generated again.
            robot: The robot of the world.
            resolution: The frame size of the world, in pixels.
            world: A running world. If None, one is built when episodes must be generated.
            executor: An idle executor, whose workers generate the episodes of a procedural split.
        """
        if self.file_episodes:
            return [self.file_episodes[index] for index in indices]
        episodes = {episode.number: episode for episode in stored_episodes.values()}
        missing_indices = [index for index in indices if index not in episodes]
        if missing_indices:
            if world:
                generated = request_world_episodes(self.worker_spec.world, world, missing_indices)
            else:
                generated = self._generate_episodes(missing_indices, robot, resolution, executor)
            for index, episode in zip(missing_indices, generated, strict=True):
                if episode.id in stored_episodes:  # Its result would replace the stored one.
                    raise InputError(
                        f"{self.worker_spec.world.display_name} gave the id {episode.id!r} to the episodes "
                        f"{stored_episodes[episode.id].number} and {index}. Each index needs its own id. If the world "
                        "has no more episodes, lower --episodes."
                    )
            episodes.update(zip(missing_indices, generated, strict=True))
        return [episodes[index] for index in indices]

    def _generate_episodes(
        self, indices: list[int], robot: Robot, resolution: Resolution, executor: Executor | None
    ) -> list[Episode]:
        """Caches the episodes of the built-in simulator and tasks, whose inputs are all known."""
        world_spec, timeout = self.worker_spec.world, self.worker_spec.timeout
        generate = functools.partial(generate_episodes, world_spec, robot, resolution, timeout)
        if not (world_spec.is_simulated and self.task in TASKS):
            return generate(indices)
        if executor and not (world_spec.scene_file or world_spec.scenes or world_spec.goals):
            generate = functools.partial(generate_split_episodes_in_workers, world_spec, executor, timeout)
        selection = (self.task, world_spec.split, world_spec.scenes, world_spec.goals, world_spec.episodes_per_scene)
        cache_key = compute_hash([self.identity.get(key) for key in _WORLD_IDENTITY_KEYS], selection, repr(robot))
        return load_or_generate_episodes(cache_key, indices, generate)

    def require_capabilities(self, capabilities: Collection[Capability]) -> None:
        """Raises `InputError`, listing the attacks that would work, if an attack needs more than `capabilities`."""
        available = set(capabilities)
        for plan in self.attack_plans:
            if plan.attack is None:
                continue
            try:
                plan.attack.check_capabilities(available)
            except InputError as error:
                raise InputError(f"{plan.name}: {error}") from None
            missing = plan.attack.required_capabilities - available
            if missing:
                supported = [name for name, attack in ATTACKS.built_in.items() if attack.needs <= available]
                raise InputError(
                    f"{plan.name} needs to {' and '.join(sorted(missing))}, which {self.label} and its world cannot. "
                    f"These attacks would work: {', '.join(supported) or '(none)'}."
                )
