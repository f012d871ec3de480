"""Tests the parser of CHORES episode files."""

import json
import math
import os
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from navstress.core.errors import InputError
from navstress.tasks.datasets.chores import from_unity_pose, is_chores_record
from navstress.tasks.datasets.loader import read_episodes
from tests.support.chores_records import CHORES_RECORD


def read_records(directory, *records):
    (directory / "val.jsonl").write_text("\n\n".join(map(json.dumps, records)))
    return read_episodes(directory / "val.jsonl")


def test_chores_record_is_parsed_and_preserved(tmp_path):
    first, second = read_records(tmp_path, CHORES_RECORD, CHORES_RECORD | {"task_type": "SimpleExploreHouse"})
    assert (first.id, first.scene, first.goal, first.task) == ("objectnav-000", "house-1", "tv", "objectnav")
    assert first.start == pytest.approx((-1, 2, -math.pi / 2, math.radians(-27)))
    assert first.details == {"chores": CHORES_RECORD}
    assert (second.number, second.task) == (1, "roomvisit")
    assert is_chores_record(CHORES_RECORD) and not is_chores_record({"id": "a"}) and not is_chores_record([])


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.floats(-720, 720))
def test_unity_conversion_preserves_forward_motion(yaw):
    expected = from_unity_pose(3 + math.sin(math.radians(yaw)), 4 + math.cos(math.radians(yaw)), yaw)
    assert from_unity_pose(3, 4, yaw).ahead(1) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"agent_starting_position": [1, 2]}, "val.jsonl, line 3: agent_starting_position"),
        ({"agent_y_rotation": math.nan}, "agent_y_rotation"),
        ({"house_index": -1}, "house_index"),
        ({"task_type": "RoomNav"}, "Unknown task_type in .*line 3"),
        ({"broad_synset_to_object_ids": {}}, "lists no target"),
    ],
)
def test_invalid_chores_record_is_rejected(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        read_records(tmp_path, CHORES_RECORD, CHORES_RECORD | change)


@pytest.mark.skipif("NAVSTRESS_EXTERNAL_DATA" not in os.environ, reason="needs the CHORES files")
@pytest.mark.parametrize(("task", "episode_count", "goal_count"), [("objectnav", 200, 15), ("fetch", 172, 10)])
def test_published_chores_files_load_completely(task, episode_count, goal_count):
    episodes = read_episodes(Path(os.environ["NAVSTRESS_EXTERNAL_DATA"], f"chores/chores_{task}type_val.jsonl.gz"))
    assert Counter(episode.task for episode in episodes) == {task: episode_count}
    assert len({episode.id for episode in episodes}) == episode_count
    assert len({episode.goal for episode in episodes}) == goal_count
