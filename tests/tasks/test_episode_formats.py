"""Tests that episode formats that resemble each other are told apart."""

import pytest

from navstress.core.errors import InputError
from navstress.tasks.datasets.habitat import load_goals
from navstress.tasks.datasets.loader import read_episodes
from tests.support.habitat_files import make_goal_record, make_objectnav_record, make_start_record, write_dataset
from tests.support.paths import SCENE_FILES


def write_ovon_dataset(path, object_ids, subcategories=()):
    """Writes one episode whose goal is a table. `object_ids` maps each category to the id of its only object."""
    episode = make_objectnav_record("a.glb", (0, 0, 0), 0, "table") | {"children_object_categories": subcategories}
    goals = {
        f"a.glb_{category}": [make_goal_record(object_id, category, (1, 0, 1), [(1, 0, 2)])]
        for category, object_id in object_ids.items()
    }
    return write_dataset(path, {"episodes": [episode], "goals_by_category": goals})


def test_pickup_episode_has_its_own_task():
    (episode,) = read_episodes(SCENE_FILES / "pickup_a.jsonl")
    assert (episode.id, episode.task, episode.goal) == ("pickup-000", "pickup", "mug")


@pytest.mark.parametrize(("task", "scene"), [("fetch", "house-4"), ("pickup", "house-3")])
def test_fetch_and_pickup_are_not_pooled(task, scene):
    assert [episode.scene for episode in read_episodes(SCENE_FILES / "pickup_b.jsonl", task)] == [scene]


@pytest.mark.parametrize(("name", "instance"), [("text_object_id_a.json", 12), ("text_object_id_b.json", 301)])
def test_ovon_object_id_is_parsed(name, instance):
    assert [goal.instance for goal in load_goals(read_episodes(SCENE_FILES / name)[0])] == [instance]


def test_ovon_subcategories_are_goals(tmp_path):
    object_ids = {"table": "table_1", "side table": "side_table_2", "bed": "3"}
    path = write_ovon_dataset(tmp_path / "a.json.gz", object_ids, ["side table", "absent table", "table"])
    assert [goal.instance for goal in load_goals(read_episodes(path)[0])] == [1, 2]


def test_invalid_object_id_is_rejected_on_read(tmp_path):
    with pytest.raises(InputError, match=r"a\.glb_table: object_id"):
        read_episodes(write_ovon_dataset(tmp_path / "a.json.gz", {"table": "table"}))


@pytest.mark.parametrize(
    ("name", "message"), [("other_kind_a.json", "InstanceImageNav"), ("other_kind_b.json", "SemExp's Gibson ObjectNav")]
)
def test_unsupported_file_is_named(name, message):
    with pytest.raises(InputError, match=message):
        read_episodes(SCENE_FILES / name)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tasks": [["chair", "object", None]]}, "GOAT-Bench"),
        ({"object_category": "chair", "object_instance_id": 3, "instructions": ["a red chair"]}, "LanguageNav"),
        ({"question": {"question_text": "?"}, "goals": [make_goal_record(1, "bed", (0, 0, 0), [])]}, "EQA"),
        ({"rigid_objs": [], "targets": {}}, "rearrangement"),
        ({"object_category": "bed", "object_id": 3, "floor_id": 1}, "SemExp"),
    ],
)
def test_unsupported_content_file_is_named(tmp_path, fields, message):
    write_dataset(tmp_path / "content/a.json.gz", {"episodes": [make_start_record("a.glb", (0, 0, 0), 0) | fields]})
    with pytest.raises(InputError, match=message):
        read_episodes(write_dataset(tmp_path / "val.json.gz", {"episodes": []}))
