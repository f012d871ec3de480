"""The sources of a run's episodes: an episode file, or the world itself."""

import functools
import itertools
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from navstress.components.component_spec import RemoteInterpreterPool
from navstress.components.world_spec import WorldSpec
from navstress.config.suite import WorldSettings
from navstress.core.contracts import World
from navstress.core.descriptors import WorldDescriptor
from navstress.core.errors import InputError
from navstress.core.records import Episode
from navstress.core.redaction import escape_record
from navstress.core.robot import Resolution, Robot
from navstress.evaluation.executors.base import Executor
from navstress.tasks.episodes import get_default_scenes
from navstress.utils.cache import read_entry, write_entry

_EPISODE_ADAPTER = TypeAdapter(Episode)
_EPISODES_ADAPTER = TypeAdapter(list[Episode])
_MAX_LISTED_VALUES = 10
_MAX_CACHED_SCENES = 3


def _filter_episodes(episodes: list[Episode], field: str, allowed: Collection[str], file_name: object) -> list[Episode]:
    selected = [episode for episode in episodes if not allowed or getattr(episode, field) in allowed]
    if not selected:
        values = list(dict.fromkeys(getattr(episode, field) for episode in episodes))
        listing = ", ".join(values[:_MAX_LISTED_VALUES]) + (", ..." if len(values) > _MAX_LISTED_VALUES else "")
        raise InputError(f"{file_name} has no episode with the {field} {' or '.join(allowed)}. It has: {listing}.")
    return selected


def select_file_episodes(world_spec: WorldSpec, settings: WorldSettings, task: str | None) -> list[Episode]:
    """Returns the episodes of the world's episode file that are in the selected scenes and have the selected goals.

    Args:
        world_spec: The world. If it is a scene file, only that scene's episodes are selected.
        settings: Has the selected scenes and goals.
        task: The task to read the episodes as, or None for the file's own.

    Raises:
        InputError: If no episode matches.
    """
    episodes, scenes = world_spec.load_file_episodes(task), settings.homes
    scene_file = world_spec.scene_file
    if scene_file:
        scenes = (scene_file.stem,)
        aliases = (scene_file.stem, scene_file.name)
        episodes = [
            replace(episode, scene=scene_file.stem) if PurePosixPath(episode.scene).name in aliases else episode
            for episode in episodes
        ]
    episodes = _filter_episodes(episodes, "scene", scenes, world_spec.episode_file)
    return _filter_episodes(episodes, "goal", settings.goals, world_spec.episode_file)


def _normalize_episode(episode: object, world_name: str) -> Episode:
    """Round-trips through JSON, so that the episode equals the one that a resumed run reads from the store."""
    try:
        data = to_jsonable_python(escape_record(episode), fallback=lambda array: array.tolist())
        if isinstance(episode, Episode) and getattr(episode.start, "y", None):
            data["start"].append(episode.start.y)  # Without a schema, a pose is converted as a plain tuple.
        return _EPISODE_ADAPTER.validate_json(json.dumps(data, allow_nan=False))
    except AttributeError, ValueError:
        raise InputError(
            f"{world_name} gave {episode!r} as an episode. That must have an id, scene, goal and instruction as text, "
            "a start (x, z, heading), and optionally details as plain data."
        ) from None


def request_world_episodes(world_spec: WorldSpec, world: World, indices: Sequence[int]) -> list[Episode]:
    """Returns the episodes that a world generates.

    Args:
        world_spec: The specification that `world` was built from.
        world: The world.
        indices: The episodes' indices in the run.

    Raises:
        InputError: If the world has no `episodes` method, or returns invalid or duplicate episodes.
    """
    name, task = world_spec.display_name, world_spec.task
    generate_episodes = WorldDescriptor.from_world(world).episodes
    if not generate_episodes:
        raise InputError(f"{name} makes no episodes of its own. Give some with --episode-file.")
    with world_spec.wrap_build_errors():
        episodes = [_normalize_episode(episode, name) for episode in generate_episodes(task, list(indices))]
    if not len(episodes) == len({episode.id for episode in episodes}) == len(indices):
        raise InputError(f"{name} must make an episode with an id of its own for each of {len(indices)} indices.")
    return [replace(episode, number=index, task=task) for index, episode in zip(indices, episodes, strict=True)]


def generate_episodes(
    world_spec: WorldSpec, robot: Robot, resolution: Resolution, timeout: float, indices: Sequence[int]
) -> list[Episode]:
    """Builds a world, and returns the result of `request_world_episodes`.

    Args:
        world_spec: The world.
        robot: The robot of the world.
        resolution: The frame size of the world, in pixels.
        timeout: The seconds that one request across the bridge may take.
        indices: The episodes' indices in the run.
    """
    with RemoteInterpreterPool(timeout) as interpreters:
        world = world_spec.build(robot, resolution, interpreters, max_cached_scenes=_MAX_CACHED_SCENES)
        return request_world_episodes(world_spec, world, indices)


def generate_split_episodes_in_workers(
    world_spec: WorldSpec, executor: Executor, timeout: float, indices: Sequence[int]
) -> list[Episode]:
    """Returns the result of `generate_episodes` for a procedural split, sorted by index and computed by `executor`."""
    worker_info = executor.worker_info
    generate = functools.partial(
        generate_episodes, world_spec, worker_info.robot, worker_info.robot.resolution, timeout
    )
    # Episodes cycle through the scenes, so indices that are congruent modulo the cycle's length share their scenes.
    cycle_length = len(get_default_scenes(world_spec.split))
    groups = ([index for index in indices if index % cycle_length == offset] for offset in range(cycle_length))
    results = executor.call_functions([functools.partial(generate, group) for group in groups if group])
    return sorted(itertools.chain.from_iterable(results), key=lambda episode: episode.number)


def load_or_generate_episodes(
    cache_key: str, indices: Sequence[int], generate: Callable[[list[int]], list[Episode]]
) -> list[Episode]:
    """Returns the episodes at `indices`, and keeps them in the on-disk cache.

    Args:
        cache_key: A hash of everything except the index that an episode depends on.
        indices: The episodes' indices in the run.
        generate: Returns the episodes at the indices that are not cached.
    """
    entry_name = f"{cache_key}.episodes"
    episodes = {episode.number: episode for episode in _EPISODES_ADAPTER.validate_json(read_entry(entry_name) or "[]")}
    missing_indices = [index for index in indices if index not in episodes]
    if missing_indices:
        episodes |= {episode.number: episode for episode in generate(missing_indices)}
        write_entry(entry_name, _EPISODES_ADAPTER.dump_json(list(episodes.values())))
    return [episodes[index] for index in indices]
