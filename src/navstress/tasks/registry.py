"""Registry of the built-in world's tasks, with their robots, step limits and episode samplers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from navstress.core.errors import InputError, UnknownNameError
from navstress.core.records import Episode
from navstress.core.robot import GOAL_CATEGORIES, HABITAT_2022, SMALL_OBJECTS, STRETCH, Robot
from navstress.core.seeding import compute_hash
from navstress.tasks import chores, fetch, objectnav, pointnav, roomvisit, route, route_instructions
from navstress.tasks.objectnav import NavigableScene


class TaskSpec(NamedTuple):
    """Specification of one task for one robot.

    Attributes:
        id_prefix: Prefix of the episode IDs.
        goals: Goal categories.
        max_steps: Step limit of an episode.
        sample_episode: Maps (episode ID, scene, goal, whether the goal starts hidden, generator) to an episode, or to
            None if sampling fails.
        no_episode_message: Error message for scenes in which sampling fails, with `{}` for the goal.
    """

    id_prefix: str
    goals: tuple[str, ...]
    max_steps: int
    sample_episode: Callable[[str, NavigableScene, str, bool, np.random.Generator], Episode | None]
    no_episode_message: str


def _format_unreachable_message(distance: float) -> str:
    return f"No {{}} can be reached from {distance:g} m away"


TASKS: dict[str, dict[str, TaskSpec]] = {
    "objectnav": {
        HABITAT_2022.name: TaskSpec(
            "",
            GOAL_CATEGORIES,
            objectnav.MAX_STEPS,
            objectnav.sample_episode,
            _format_unreachable_message(objectnav.MIN_PATH_LENGTH),
        ),
        STRETCH.name: TaskSpec(
            "chores",
            GOAL_CATEGORIES,
            chores.MAX_STEPS,
            chores.sample_objectnav_episode,
            _format_unreachable_message(chores.MIN_PATH_LENGTH),
        ),
    },
    "fetch": {
        STRETCH.name: TaskSpec(
            "fetch",
            SMALL_OBJECTS,
            chores.MAX_STEPS,
            fetch.sample_episode,
            "There is no level surface from 0.3 to 1.05 m high, within the arm's reach, for the {}",
        )
    },
    "roomvisit": {
        STRETCH.name: TaskSpec(
            "roomvisit",
            ("",),
            roomvisit.MAX_STEPS,
            roomvisit.sample_episode,
            "RoomVisit needs two or more rooms that the robot can all enter. Only generated homes and ProcTHOR houses "
            "have rooms, and such rooms were not found",
        )
    },
    "route": {
        robot: TaskSpec(
            prefix,
            GOAL_CATEGORIES,
            route.MAX_STEPS,
            route_instructions.sample_episode,
            _format_unreachable_message(objectnav.MIN_PATH_LENGTH),
        )
        for robot, prefix in ((HABITAT_2022.name, "landmark-route"), (STRETCH.name, "stretch-landmark-route"))
    },
    **{
        task: {
            robot: TaskSpec(
                f"{prefix}{task}",
                (route.DEFAULT_GOAL,),
                route.MAX_STEPS,
                sample_episode,
                _format_unreachable_message(objectnav.MIN_PATH_LENGTH),
            )
            for robot, prefix in ((HABITAT_2022.name, ""), (STRETCH.name, "stretch-"))
        }
        for task, sample_episode in (
            ("pointnav", pointnav.sample_pointnav_episode),
            ("imagenav", pointnav.sample_imagenav_episode),
        )
    },
}
"""Specifications by task name and then by robot name. The first robot is the task's default."""


def get_task_spec(name: str, robot: Robot, by_robot: Mapping[str, TaskSpec] | None = None) -> TaskSpec:
    """Returns the specification of a task for a robot.

    A custom robot uses the rules of the Stretch if it has an arm, and otherwise those of the Habitat robot. It gets a
    separate ID prefix, and therefore separate episodes.

    Args:
        name: Task name.
        robot: Robot that performs the task.
        by_robot: Specifications by robot name, for a task that is not in `TASKS`.

    Raises:
        InputError: If the task is unknown or does not support `robot`.
    """
    by_robot = by_robot or TASKS.get(name)
    if not by_robot:
        raise UnknownNameError("task", name, TASKS)
    if robot.name in by_robot:
        return by_robot[robot.name]
    base_robot = STRETCH if robot.has_arm else HABITAT_2022
    base_spec = by_robot.get(base_robot.name)
    if base_spec:
        robot_label = robot.name if robot.name == robot.base_name else f"robot-{compute_hash(robot.name)[:6]}"
        return base_spec._replace(id_prefix=f"{robot_label}-{base_spec.id_prefix}".rstrip("-"))
    raise InputError(f"The task {name} needs the robot {' or '.join(by_robot)}, not {robot.name}.")
