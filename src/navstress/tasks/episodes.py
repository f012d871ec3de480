"""Generates episodes of any task, in procedural or imported scenes."""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from navstress.core.errors import InputError, UnknownNameError
from navstress.core.records import Episode, Pose
from navstress.core.robot import GOAL_CATEGORIES, HABITAT_2022, Robot
from navstress.core.seeding import create_rng
from navstress.tasks.objectnav import NavigableScene
from navstress.tasks.registry import TaskSpec, get_task_spec

FIXED_TEST_EPISODES = Path(__file__).with_name("objectnav-test.jsonl")
"""The first block of the test split."""
_OTHER_DEFAULT_EPISODES = Path(__file__).with_name("objectnav-test-default.jsonl")
"""The rest of the default 200 episodes, which would take a minute to generate."""
MAX_EPISODES_PER_SCENE = 8
DEFAULT_EPISODES_PER_SCENE = 2
"""Episodes in one scene are correlated, so a run uses few of them and spans more scenes."""
_SCENES_PER_BLOCK = 25
_EPISODES_PER_BLOCK = MAX_EPISODES_PER_SCENE * _SCENES_PER_BLOCK
"""A split consists of blocks. The episodes of a block cycle through its own scenes."""
_OBJECTNAV = get_task_spec("objectnav", HABITAT_2022)


def _format_episode_id(task: TaskSpec, group: str, index: int) -> str:
    return "-".join(filter(None, (task.id_prefix, group, f"{index:03}")))


def _get_scene_index(index: int, attempt: int = 0) -> int:
    return index // _EPISODES_PER_BLOCK * _SCENES_PER_BLOCK + (index + 7 * attempt) % _SCENES_PER_BLOCK


def to_split_index(run_index: int, episodes_per_scene: int) -> int:
    """Returns the index in the split, and so the ID, of a run's episode.

    Args:
        run_index: The episode's index in the run.
        episodes_per_scene: The run takes this many cycles from each block, up to `MAX_EPISODES_PER_SCENE`.
    """
    block_index, offset = divmod(run_index, episodes_per_scene * _SCENES_PER_BLOCK)
    return block_index * _EPISODES_PER_BLOCK + offset


def count_episodes_for_scenes(scene_count: int) -> int:
    """Returns the smallest number of episodes that covers `scene_count` scenes, at the default episodes per scene."""
    block_count, remainder = divmod(scene_count - 1, _SCENES_PER_BLOCK)
    return block_count * DEFAULT_EPISODES_PER_SCENE * _SCENES_PER_BLOCK + remainder + 1


def generate_episode(
    split: str, index: int, get_scene: Callable[[str], NavigableScene], task: TaskSpec = _OBJECTNAV
) -> Episode:
    """Generates one episode. Goals and scenes cycle, so that the first N episodes are balanced for any N.

    Args:
        split: "train" or "test".
        index: Index of the episode in the split.
        get_scene: Maps a scene name to a navigable scene.
        task: Task specification.

    Raises:
        InputError: If no scene of the block yields an episode.
    """
    shift = index // _SCENES_PER_BLOCK * (_SCENES_PER_BLOCK % len(task.goals) == 0)  # avoids one fixed goal per scene
    episode_id = _format_episode_id(task, split, index)
    goal = task.goals[(index + shift) % len(task.goals)]
    rng = create_rng("episode", episode_id)
    scenes = (get_scene(f"{split}-{_get_scene_index(index, attempt)}") for attempt in range(4 * _SCENES_PER_BLOCK))
    # The goal starts out of view in four episodes out of five. The fifth is unconstrained.
    hide_goal = index // 6 % 5 != 4
    sampled = (task.sample_episode(episode_id, scene, goal, hide_goal, rng) for scene in scenes)
    episode = next(filter(None, sampled), None)
    if episode is None:
        raise InputError(f"{task.no_episode_message.format(goal)} in the {split} homes.")
    return replace(episode, number=index)


def get_default_scenes(split: str) -> list[str]:
    """Returns the names of the scenes of the first block of `split`."""
    return [f"{split}-{index}" for index in range(_SCENES_PER_BLOCK)]


def generate_filtered_episodes(
    scene_names: Sequence[str],
    goals: Sequence[str],
    indices: Sequence[int],
    get_scene: Callable[[str], NavigableScene],
    cached_episodes: Mapping[str, Episode],
    task: TaskSpec = _OBJECTNAV,
) -> list[Episode]:
    """Generates episodes that cycle through the given goals and scenes, skipping scenes without the goal.

    Args:
        scene_names: Scenes to use.
        goals: Goal categories to use.
        indices: Episode indices.
        get_scene: Maps a scene name to a navigable scene.
        cached_episodes: Episodes by ID that need not be generated again.
        task: Task specification.

    Returns:
        The episodes, sorted by index.

    Raises:
        InputError: If no scene yields an episode for a goal.
    """

    def get_episode(index: int) -> Episode:
        cycle = index // len(goals)
        goal = goals[index % len(goals)]
        episode_id = _format_episode_id(task, goal, cycle)
        rng = create_rng("episode", goal, cycle)
        if episode_id in cached_episodes:
            return cached_episodes[episode_id]
        for hide_goal, offset in itertools.product((True, *[False] * 8), range(len(scene_names))):
            scene = get_scene(scene_names[(cycle + offset) % len(scene_names)])
            sampled = task.sample_episode(episode_id, scene, goal, hide_goal, rng)
            if sampled:
                return replace(sampled, number=index)
        raise InputError(f"{task.no_episode_message.format(goal)} in {', '.join(scene_names)}.")

    indices_by_scene = sorted(indices, key=lambda index: index // len(goals) % len(scene_names))
    return sorted(map(get_episode, indices_by_scene), key=lambda result: result.number)


def generate_split_episodes(
    split: str,
    indices: Sequence[int],
    get_scene: Callable[[str], NavigableScene],
    cached_episodes: Mapping[str, Episode] | None = None,
    task: TaskSpec = _OBJECTNAV,
) -> list[Episode]:
    """Returns episodes of a procedural split. The first test block and the default 200 are read from files.

    Args:
        split: "train" or "test".
        indices: Episode indices, in the order of the result.
        get_scene: Maps a scene name to a navigable scene.
        cached_episodes: Episodes by ID that need not be generated again.
        task: Task specification.
    """
    lines = "".join(path.read_text("utf-8") for path in (FIXED_TEST_EPISODES, _OTHER_DEFAULT_EPISODES)).splitlines()
    episodes = {
        fields["id"]: Episode(
            **fields | {"start": Pose(*fields["start"]), "number": int(fields["id"].removeprefix("test-"))}
        )
        for fields in map(json.loads, lines)
    }
    episodes |= cached_episodes or {}
    for index in sorted(indices, key=_get_scene_index):
        if _format_episode_id(task, split, index) not in episodes:
            episodes[_format_episode_id(task, split, index)] = generate_episode(split, index, get_scene, task)
    return [episodes[_format_episode_id(task, split, index)] for index in indices]


def task_episodes(
    name: str,
    robot: Robot,
    indices: Sequence[int],
    get_scene: Callable[[str], NavigableScene],
    cached_episodes: Mapping[str, Episode] | None = None,
    *,
    split: str = "test",
    homes: Sequence[str] = (),
    goals: Sequence[str] = (),
    by_robot: Mapping[str, TaskSpec] | None = None,
) -> list[Episode]:
    """Returns the episodes of a task at the given indices of a split, or of the sequence for `homes` and `goals`.

    Args:
        name: Task name.
        robot: Robot that performs the task.
        indices: Episode indices.
        get_scene: Maps a scene name to a scene that is prepared for `robot`.
        cached_episodes: Episodes by ID that need not be generated again.
        split: "train" or "test".
        homes: Scene names that `get_scene` accepts. Defaults to the scenes of `split`.
        goals: Goal categories. Defaults to all of the task's goals that the scenes contain.
        by_robot: Specifications by robot name, for a task that is not built in.

    Raises:
        InputError: If a goal is unknown, or the scenes yield no episode.
    """
    task = get_task_spec(name, robot, by_robot)
    if not (homes or goals):
        return generate_split_episodes(split, indices, get_scene, cached_episodes, task)
    for goal in goals:
        if goal not in task.goals:
            raise UnknownNameError(f"goal for {name}:", goal, filter(None, task.goals))

    def has_goal(goal: str, scene: NavigableScene) -> bool:
        if task.goals == GOAL_CATEGORIES:
            return bool(scene.get_goal_positions(goal))
        return task.sample_episode("", scene, goal, False, create_rng("present", goal)) is not None

    goals = goals or [goal for goal in task.goals if any(has_goal(goal, get_scene(scene_name)) for scene_name in homes)]
    if not goals:
        raise InputError(
            f"{task.no_episode_message.format('goal object')} in {', '.join(homes)}. `navstress scene` lists it all."
        )
    return generate_filtered_episodes(
        homes or get_default_scenes(split), [*dict.fromkeys(goals)], indices, get_scene, cached_episodes or {}, task
    )
