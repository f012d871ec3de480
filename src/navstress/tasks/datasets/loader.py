"""Reads an episode file in any supported format."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from navstress.core.errors import InputError
from navstress.core.records import Episode
from navstress.tasks.datasets.chores import is_chores_record, parse_chores_episodes
from navstress.tasks.datasets.habitat import is_habitat_dataset, parse_habitat_episodes
from navstress.tasks.datasets.json_reader import read_json_records
from navstress.tasks.datasets.native import parse_native_episodes


def _read_all_episodes(path: Path, task: str | None) -> list[Episode]:
    records = read_json_records(path)
    if not records:
        raise InputError(f"{path} has no episodes.")
    if len(records) == 1 and is_habitat_dataset(records[0].value):
        return parse_habitat_episodes(path, records[0].value, task)
    if is_chores_record(records[0].value):
        return parse_chores_episodes(records)
    return parse_native_episodes(records, task)


def _check_episode_ids(episodes: list[Episode], path: str | Path) -> None:
    id_counts = Counter(episode.id for episode in episodes)
    for episode_id, count in id_counts.items():
        if count > 1:
            raise InputError(f"{path} has more than one episode with the id {episode_id!r}.")
    for episode_id in id_counts:  # An id becomes part of a replay's file name.
        if not episode_id.isprintable() or "/" in episode_id or "\\" in episode_id:
            raise InputError(f"{path} has an episode with id {episode_id!r}. An id must be one line with no slash.")


def read_episodes(path: str | Path, task: str | None = None) -> list[Episode]:
    """Reads an episode file, and detects its format from its content.

    Args:
        path: A JSON or JSON Lines file, optionally gzipped.
        task: The task whose episodes to select, or None for all episodes.

    Returns:
        The selected episodes, numbered from 0.

    Raises:
        InputError: If the file is invalid, an id is duplicated or invalid, or no episode matches `task`.
    """
    episodes = _read_all_episodes(Path(path), task)
    _check_episode_ids(episodes, path)
    selected = [episode for episode in episodes if task in (None, episode.task)]
    if not selected:
        available_tasks = " and ".join(sorted({episode.task for episode in episodes}))
        raise InputError(f"{path} has no episodes of {task}, only of {available_tasks}.")
    return [replace(episode, number=index) for index, episode in enumerate(selected)]
