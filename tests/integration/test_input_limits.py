"""Tests that oversized or deeply nested input is rejected in bounded memory."""

import gzip
import json
import tracemalloc

import pytest

from navstress.core.errors import InputError
from navstress.scenes.importers.file_reader import parse_json
from navstress.scenes.importers.labels import LabelOverrides
from navstress.tasks.datasets import json_reader
from navstress.tasks.datasets.loader import read_episodes
from navstress.utils.nesting import MAX_NESTING_DEPTH, check_nesting_depth
from tests.support.habitat_files import make_vln_record

EPISODE = {"scene": "test-0", "goal": "tv", "start": [1, 2, 0.5]}
CHORES_EPISODE = {
    "task_type": "RoomVisit",
    "house_index": 0,
    "natural_language_spec": "",
    "agent_starting_position": [0, 0, 0],
    "agent_y_rotation": 0,
}
ROUTE = make_vln_record(1, "a.glb", 0, [(0, 0, 0), (1, 0, 0)])
DEEP_ARRAY = "[" * 2000 + "]" * 2000
DEEP_TOML = {
    "arrays": f"a = {DEEP_ARRAY}",
    "inline tables": "a = " + "{a = " * 2000 + "1" + "}" * 2000,
    "dotted key": "a" + ".a" * 900 + " = 1",
    "longer dotted key": "a" + ".a" * 50_000 + " = 1",
    "table header": "[agent" + ".a" * 900 + "]",
}


def measure_rejection_peak_bytes(path, message):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            read_episodes(path)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("unit", [b"#\n", b"{},", b" ", b"[", b"a"])
def test_gzip_bomb_is_refused_early(tmp_path, unit):
    path = tmp_path / "bomb.json.gz"
    path.write_bytes(gzip.compress(unit * 10**6) * (100 // len(unit)))
    assert measure_rejection_peak_bytes(path, "the limit for an episode file") < 40e6


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#\n" * 10**6, "has no episodes"),
        ("[]" * 10**6, "has no episodes"),
        ("[" + "0," * 500_000 + "0]", "more than 200,000 episodes"),
        (json.dumps({"episodes": [0] * 500_000}), "more than 200,000 entries in episodes"),
        (json.dumps({"episodes": [0] * 150_000}), "episodes.0"),
        (json.dumps({"episodes": [], "goals_by_category": {"a": [0] * 500_000}}), "goals_by_category.a.0"),
        (json.dumps({"episodes": [ROUTE | {"goals": [0] * 500_000}]}), "goals.0"),
        (json.dumps({"episodes": [ROUTE | {"reference_path": [0] * 500_000}]}), "reference_path"),
        (json.dumps({"episodes": [make_vln_record(1, "a.glb", 0, [(0, 0, 0), (9000, 0, 0)])]}), "longer than 1000 m"),
        (json.dumps({"episodes": [ROUTE | {"scene_id": "a" * 2 * 10**6}]}), "at most 1000000 characters"),
        (json.dumps(EPISODE | {"instruction": "a" * 2 * 10**6}), "the limit for one episode"),
        (json.dumps(EPISODE | {"a" * 2 * 10**6: 0}), "the limit for one episode"),
        (json.dumps(CHORES_EPISODE | {"synsets": [0] * 500_000}), "the limit for one episode"),
        (json.dumps(CHORES_EPISODE | {"extra": "@"}).replace('"@"', DEEP_ARRAY), "nested more than 64"),
        (json.dumps(EPISODE | {"details": {"a": "@"}}).replace('"@"', DEEP_ARRAY), "nested more than 64"),
    ],
    ids=lambda value: value[:24],
)
def test_oversized_content_is_refused_in_bounded_memory(tmp_path, content, message):
    path = tmp_path / "episodes.json"
    path.write_text(content)
    assert measure_rejection_peak_bytes(path, message) < 25e6


@pytest.mark.parametrize(("limit", "message"), [("MAX_CONTAINERS", "objects and arrays"), ("MAX_VALUES", "values")])
def test_json_counts_are_limited_before_parsing(tmp_path, monkeypatch, limit, message):
    monkeypatch.setattr(json_reader, limit, 100)
    path = tmp_path / "episodes.json"
    path.write_text("[" + "{}," * 200)
    with pytest.raises(InputError, match=f"more than 100 JSON {message}"):
        read_episodes(path)


def test_nesting_limit_is_exact():
    value = json.loads("[" * MAX_NESTING_DEPTH + "]" * MAX_NESTING_DEPTH)
    check_nesting_depth(value, "value")
    with pytest.raises(InputError, match="value is nested more than 64 levels"):
        check_nesting_depth({"key": value}, "value")


@pytest.mark.parametrize("form", DEEP_TOML)
def test_deep_toml_is_refused(tmp_path, navstress_command, form):
    path = tmp_path / "deep.toml"
    path.write_text(DEEP_TOML[form])
    status, _, error = navstress_command("run", path, "--dry-run")
    assert status == 2 and "nested more than 64 levels" in error
    with pytest.raises(InputError, match="nested more than 64 levels"):
        LabelOverrides(path, [])


def test_deep_scene_json_is_refused():
    with pytest.raises(InputError, match="nested more than 64 levels"):
        parse_json(DEEP_ARRAY.encode())


@pytest.mark.parametrize(
    "assignment",
    ["agent.a=" + "[" * 150 + "]" * 150, "agent.a=" + "-" * 100_000 + "1", "agent" + ".a" * 5000 + "=1"],
    ids=["list", "operators", "key"],
)
def test_deep_setting_is_refused(navstress_command, assignment):
    status, _, error = navstress_command("run", "--dry-run", "--set", assignment)
    assert status == 2 and "nested more than 64 levels" in error


def test_oversized_suite_is_refused(tmp_path, navstress_command):
    path = tmp_path / "large.toml"
    path.write_text("episodes = 1\n" + "#\n" * 500_000)
    status, _, error = navstress_command("run", path, "--dry-run")
    assert status == 2 and "the limit for a suite file" in error
