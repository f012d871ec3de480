"""Tests the readers of native, Habitat ObjectNav and VLN-CE episode files."""

import gzip
import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from navstress.core.contracts import ObservationRequest
from navstress.core.errors import InputError
from navstress.core.records import Pose
from navstress.tasks.datasets import json_reader
from navstress.tasks.datasets.habitat import load_goals, parse_habitat_episodes
from navstress.tasks.datasets.loader import read_episodes
from navstress.tasks.episodes import FIXED_TEST_EPISODES, generate_split_episodes
from tests.support.habitat_files import (
    CATEGORY_MAPS,
    make_goal_record,
    make_objectnav_record,
    make_vln_record,
    write_dataset,
)
from tests.support.paths import REPOSITORY_ROOT

OBJECTNAV_RECORD = {"scene": "test-0", "goal": "tv", "start": [1, 2, 0.5]}
ROUTE_RECORD = {
    "scene": "test-0",
    "instruction": "Go past the café table.",
    "start": {"x": 1, "z": 2, "degrees": 90},
    "reference_path": [[3, 2], [3, 4]],
}
JSON_LINES = "\n".join(json.dumps(line, ensure_ascii=False) for line in (OBJECTNAV_RECORD, ROUTE_RECORD)) + "\n"
TV_GOAL = make_goal_record(3, "tv_monitor", (1, 2, 3), [(0, 0.1, 3), (0.5, 0.1, 3)])


@pytest.fixture
def read_content(tmp_path):
    """Returns a function that writes a dict, text or bytes to a file, and reads its episodes."""

    def write_and_read(content, task=None):
        content = json.dumps(content) if isinstance(content, dict) else content
        (tmp_path / "episodes.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_episodes(tmp_path / "episodes.jsonl", task)

    return write_and_read


def make_scene_dataset(name, count):
    scene_id = f"data/scene_datasets/hm3d/val/00800-{name}/{name}.basis.glb"
    dataset = {"scene_dataset_config": "./data/scene_datasets/hm3d/annotated.scene_dataset_config.json"}
    episodes = [make_objectnav_record(scene_id, (index, 3.1, 5), 0, "tv_monitor") | dataset for index in range(count)]
    return CATEGORY_MAPS | {"episodes": episodes, "goals_by_category": {f"{name}.basis.glb_tv_monitor": [TV_GOAL]}}


def test_fixed_episodes_load_as_episode_file():
    assert read_episodes(FIXED_TEST_EPISODES, "objectnav") == generate_split_episodes("test", range(200), None)


def test_example_episodes_are_solvable(world):
    for episode in read_episodes(REPOSITORY_ROOT / "examples/episodes.jsonl"):
        body = world.spawn(episode, None)
        while not body.finished:
            body.step(world.observe([ObservationRequest(body, 1, (), 0)], ["expert_action"])[0]["expert_action"])
        success, metrics = body.outcome()
        assert success
        assert episode.task != "route" or metrics["ndtw"] > 0.8


def test_default_instruction_uses_correct_article(read_content):
    (episode,) = read_content(json.dumps(OBJECTNAV_RECORD | {"task": "fetch", "goal": "alarm_clock"}))
    assert episode.instruction == "Fetch an alarm clock."


def test_native_records_get_defaults(read_content):
    objectnav, route = read_content(JSON_LINES)
    assert (objectnav.id, objectnav.task, objectnav.instruction, objectnav.start) == (
        "0",
        "objectnav",
        "Find a tv.",
        Pose(1, 2, 0.5),
    )
    assert (route.id, route.number, route.task, route.start) == ("1", 1, "route", Pose(1, 2, math.pi / 2))
    assert route.details == {"goal_point": [3, 4], "radius": 1.0, "reference_path": [[1, 2], [3, 2], [3, 4]]}


@pytest.mark.parametrize(
    "content",
    [
        JSON_LINES.encode("utf-8-sig"),
        JSON_LINES.encode("utf-16"),
        JSON_LINES.replace("\n", "\r\n\r\n"),
        "# two episodes\n" + JSON_LINES.rstrip(),
        JSON_LINES.replace("\n", ",\n"),
        json.dumps([OBJECTNAV_RECORD, ROUTE_RECORD], indent=2),
        json.dumps(OBJECTNAV_RECORD | {"id": 0, "radius": None}, indent=2) + json.dumps(ROUTE_RECORD, indent=2),
        gzip.compress(JSON_LINES.encode(), mtime=0),
    ],
    ids=["bom", "utf-16", "crlf", "comment", "commas", "array", "indented", "zipped"],
)
def test_reader_accepts_encodings_and_layouts(read_content, content):
    assert read_content(content) == read_content(JSON_LINES)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no episodes"),
        (JSON_LINES + '{"scene": "a",\n', "line 3, is not valid JSON"),
        (JSON_LINES.encode("cp1252"), "not UTF-8"),
        pytest.param(gzip.compress(JSON_LINES.encode())[:-20], "cut short", id="truncated"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ("7", "Expected an object"),
        (OBJECTNAV_RECORD | {"instuction": "x"}, "Did you mean 'instruction'"),
        (OBJECTNAV_RECORD | {"start": [1, 2, 90]}, "in radians"),
        (OBJECTNAV_RECORD | {"start": [1, 2]}, r"\[x, z, heading\]"),
        (OBJECTNAV_RECORD | {"start": [1, math.nan, 0]}, "start.z"),
        (OBJECTNAV_RECORD | {"start": {"x": 1, "z": 1, "heading": 1, "degrees": 1}}, "not both"),
        (OBJECTNAV_RECORD | {"goal": None}, "needs a goal"),
        (OBJECTNAV_RECORD | {"id": "../up"}, "no slash"),
        (json.dumps(OBJECTNAV_RECORD | {"id": "a"}) * 2, "more than one episode with the id 'a'"),
        (ROUTE_RECORD | {"instruction": ""}, "needs an instruction"),
        (ROUTE_RECORD | {"radius": 0}, "radius"),
        (ROUTE_RECORD | {"task": "fetch"}, "are for routes"),
        (ROUTE_RECORD | {"reference_path": [[3000, 2000]]}, "Is it in metres"),
        ({"episodes": []}, "directory named content"),
        ({"episodes": [make_objectnav_record("a.glb", (0, 0, 0), 0, "bed")]}, "lacks a.glb_bed"),
        ({"episodes": [make_objectnav_record("a.glb", (0, 0, 0), 0, None)]}, "not ObjectNav or VLN-CE"),
        ({"episodes": [make_vln_record(1, "a.glb", 0, [(0, 0, 0)]) | {"goals": None}]}, "test splits"),
    ],
)
def test_invalid_file_reports_cause(read_content, content, message):
    with pytest.raises(InputError, match=message):
        read_content(content)


def test_task_filters_episodes(read_content):
    fetch_episodes = read_content(json.dumps(OBJECTNAV_RECORD | {"task": "fetch"}) + JSON_LINES, "fetch")
    assert [(episode.id, episode.number) for episode in fetch_episodes] == [("0", 0), ("1", 1)]
    assert [(episode.id, episode.number) for episode in read_content(JSON_LINES, "route")] == [("1", 0)]
    with pytest.raises(InputError, match="no episodes of objectnav, only of route"):
        read_content(ROUTE_RECORD, "objectnav")


def test_limits_apply_after_decompression(read_content, monkeypatch):
    monkeypatch.setattr(json_reader, "MAX_EPISODES", 1)
    with pytest.raises(InputError, match="more than 1 episodes"):
        read_content(JSON_LINES)
    monkeypatch.setattr(json_reader, "MAX_BYTES", 10**6)
    with pytest.raises(InputError, match="more than 1 MB"):
        read_content(gzip.compress(b" " * 10**7))


def test_habitat_split_interleaves_content_files(tmp_path):
    write_dataset(tmp_path / "content/aaa.json.gz", make_scene_dataset("aaa", 3))
    content_file = write_dataset(tmp_path / "content/bbb.json.gz", make_scene_dataset("bbb", 1))
    episodes = read_episodes(write_dataset(tmp_path / "val.json.gz", CATEGORY_MAPS | {"episodes": []}))
    assert [episode.id for episode in episodes] == ["aaa-0", "bbb-0", "aaa-1", "aaa-2"]
    assert read_episodes(content_file)[0].details == episodes[1].details
    last = episodes[-1]
    assert (last.scene, last.goal, last.start[:2], last.number) == ("aaa", "tv", (2, 5), 3)
    assert {key: value for key, value in last.details.items() if key != "goals"} == {
        "scene_file": "hm3d/val/00800-aaa/aaa.basis.glb",
        "scene_dataset": "hm3d/annotated.scene_dataset_config.json",
        "start_height": 3.1,
        "objectgoal": 4,
    }
    (goal,) = load_goals(last)
    assert (goal.instance, goal.position, goal.view_points.tolist()) == (3, (1, 2, 3), [[0, 0.1, 3], [0.5, 0.1, 3]])


@given(st.floats(-7, 7))
def test_habitat_rotation_converts_to_heading(yaw):
    (episode,) = parse_habitat_episodes(Path("a.json"), {"episodes": [make_vln_record(1, "a.glb", yaw, [(0, 0, 0)])]})
    assert episode.start.ahead(1)[:2] == pytest.approx((-math.sin(yaw), -math.cos(yaw)), abs=1e-9)


def test_legacy_objectnav_reads_inline_goals(tmp_path):
    legacy_dataset = {"episodes": [make_objectnav_record("mp3d/a/a.glb", (0, 0, 0), 0, None) | {"goals": [TV_GOAL]}]}
    (episode,) = read_episodes(write_dataset(tmp_path / "old.json.gz", legacy_dataset))
    assert (episode.goal, load_goals(episode)[0].instance) == ("tv", 3)


def test_goals_survive_move_but_not_edit(tmp_path):
    (episode,) = read_episodes(write_dataset(tmp_path / "moved.json.gz", make_scene_dataset("a", 1)))
    path = write_dataset(tmp_path / "a.json.gz", make_scene_dataset("a", 1))
    assert read_episodes(path) == [episode]
    write_dataset(
        path, make_scene_dataset("a", 1) | {"goals_by_category": {"a.basis.glb_tv_monitor": [TV_GOAL, TV_GOAL]}}
    )
    with pytest.raises(InputError, match="have changed"):
        load_goals(episode)


def test_vln_prefers_ground_truth_path(tmp_path):
    waypoints = [(0, 0.1, 0), (0, 1.1, -4)]
    path = write_dataset(
        tmp_path / "val_seen.json.gz", {"episodes": [make_vln_record(12, "mp3d/a/a.glb", 0, waypoints)]}
    )
    (episode,) = read_episodes(path, "route")
    assert (episode.id, episode.scene, episode.instruction) == ("12", "a", "Walk ahead and stop.")
    assert [episode.details[key] for key in ("goal_point", "goal_height", "radius")] == [[0, -4], 1.1, 3]
    assert episode.details["reference_path"] == [[0, 0], [0, -4]]
    write_dataset(
        tmp_path / "val_seen_gt.json.gz", {"12": {"locations": [[0, 0.1, 0], [0, 0.2, -0.25]], "actions": [1, 0]}}
    )
    details = read_episodes(path)[0].details
    assert (details["reference_path"], details["reference_heights"]) == ([[0, 0], [0, -0.25]], [0.1, 0.2])


def test_partly_decompressed_dataset_reads_identically(tmp_path):
    def decompress_file(path):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        return path.with_suffix("")

    content_files = [write_dataset(tmp_path / f"content/{name}.json.gz", make_scene_dataset(name, 1)) for name in "abc"]
    split_file = write_dataset(tmp_path / "val.json.gz", {"episodes": []})
    vln_file = write_dataset(
        tmp_path / "seen.json.gz", {"episodes": [make_vln_record(1, "a.glb", 0, [(0, 0, 0), (0, 0, -4)])]}
    )
    ground_truth_file = write_dataset(
        tmp_path / "seen_gt.json.gz", {"1": {"locations": [[0, 0, 0], [1, 0, -2], [0, 0, -4]]}}
    )
    objectnav_episodes, route_episodes = read_episodes(split_file), read_episodes(vln_file)
    assert read_episodes(decompress_file(vln_file)) == route_episodes
    for path in (*content_files[:2], ground_truth_file):
        decompress_file(path)
    for path in (content_files[0], ground_truth_file):
        path.unlink()
    assert (read_episodes(split_file), read_episodes(vln_file)) == (objectnav_episodes, route_episodes)


def test_incomplete_ground_truth_is_rejected(tmp_path):
    write_dataset(tmp_path / "seen_gt.json.gz", {"1": {"locations": [[0, 0, 0]]}})
    with pytest.raises(InputError, match=r"seen_gt\.json\.gz lacks episode 2"):
        read_episodes(
            write_dataset(tmp_path / "seen.json.gz", {"episodes": [make_vln_record(2, "a.glb", 0, [(0, 0, 0)])]})
        )
