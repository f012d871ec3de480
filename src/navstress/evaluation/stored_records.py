"""The records that a run's store returns: an agent on a task, and an attack on it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from navstress.core.robot import HABITAT_2022
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.reuse import InputKey

CLEAN_ATTACK_NAME = "clean"


class RuntimeMetadata(NamedTuple):
    """The properties of an agent and its world that are known only after both are built. Its fields are stored by name.

    Attributes:
        robot: The robot's name.
        notes: Remarks from the agent and the world, which the report prints.
        scene_file: The path and the import settings of a user's scene file.
    """

    robot: str = HABITAT_2022.name
    notes: tuple[str, ...] = ()
    scene_file: tuple[str, Mapping[str, Any]] | None = None


class AgentTaskRecord(NamedTuple):
    """An agent on a task.

    Attributes:
        agent: The agent's label.
        task: The task's name.
        identity: The other settings and hashes that its results depend on.
        privileged: Whether the agent reads a ground-truth sensor.
        resolution: The camera's size as "WIDTHxHEIGHT", or "" if the agent has not been built.
        inputs: The hash of each module, file and environment variable that its rollouts used.
        usage: The totals of `Rollout.usage`, with each rollout counted once, even if it was deleted as an error.
    """

    agent: str
    task: str
    identity: Mapping[str, Any]
    privileged: bool
    resolution: str
    metadata: RuntimeMetadata = RuntimeMetadata()
    inputs: Mapping[InputKey, str] = {}
    usage: Mapping[str, float] = {}


class AttackRecord(NamedTuple):
    """One attack on one agent and task, with the number of planned episodes and the results so far.

    Attributes:
        attack: The attack's name, or `CLEAN_ATTACK_NAME`.
        variant: The settings that differ from the attack's defaults, as text.
        settings: All of the attack's settings.
    """

    agent_task: AgentTaskRecord
    attack: str
    variant: str
    settings: Mapping[str, Any]
    planned_count: int
    episode_results: list[EpisodeResult]


class PlanSnapshot(NamedTuple):
    """The plans and the results of a store at one time. A pilot's run record holds it as a list.

    Attributes:
        planned_counts: The ID and the planned episodes of each attack record.
        last_result_id: The highest row ID of the episode results, or 0.
    """

    planned_counts: list[tuple[int, int]]
    last_result_id: int


def find_changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Returns the keys whose values differ between `before` and `after`. A missing key counts as None."""
    return [key for key in {**before, **after} if before.get(key) != after.get(key)]


def format_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """Returns "key: old -> new" for each value that differs between `before` and `after`."""
    return "; ".join(f"{key}: {before.get(key)} -> {after.get(key)}" for key in find_changed_keys(before, after))


def format_repeat_label(attack_id: int) -> str:
    """Returns the prefix of `RolloutSpec.repeat` for an attack that shares no rollouts. It is part of stored keys."""
    return f"study {attack_id}"


def format_proposal_label(repeat_label: str, proposal_count: int) -> str:
    """Returns the `RolloutSpec.repeat` of trial 0 when a search proposes conditions for the `proposal_count`th time."""
    return f"{repeat_label}.{proposal_count}" if repeat_label else ""


def parse_repeat_label(proposal_label: str) -> str:
    """Returns the `repeat_label` from which `format_proposal_label` made `proposal_label`."""
    return proposal_label.rpartition(".")[0]
