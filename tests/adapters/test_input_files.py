"""Tests the detection of input files that no setting names."""

import pytest

from navstress.adapters.input_files import find_implicit_inputs
from navstress.core.records import Episode, Pose

EPISODES = [
    Episode("a", "a", "tv", "", Pose(0, 0, 0), details={"scene_file": "a.basis.glb", "scene_dataset": "d.json"})
]
CHECKOUT = ["code/tasks/a.py", "code/utils/deep/b.py"]


@pytest.mark.parametrize(
    ("kind", "name", "settings", "expected"),
    [
        ("agent", "spoc", {"checkout": "code", "checkpoint": "weights/a.ckpt"}, [*CHECKOUT, "weights/config.yaml"]),
        ("agent", "flare", {"checkout": "code"}, CHECKOUT),
        ("world", "chores", {"checkout": "code"}, CHECKOUT),
        ("agent", "habitat", {"source": "nav.mine:Agent"}, ["nav/mine.py", "task.yaml"]),
        (
            "agent",
            "habitat",
            {"folder": "nav", "source": "a.py:A", "parser": "b:read"},
            ["nav/a.py", "nav/b/__init__.py"],
        ),
        ("world", "habitat", {"scenes": "scans"}, ["scans/a.basis.glb", "scans/a.basis.navmesh", "scans/d.json"]),
        ("world", "habitat", {"scenes": "in-a-container"}, []),
    ],
)
def test_find_implicit_inputs_lists_existing_files(tmp_path, monkeypatch, kind, name, settings, expected):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CHALLENGE_CONFIG_FILE", "task.yaml")
    for file in (*expected, "code/.venv/library.py", "scans/b.basis.glb"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    assert [path.as_posix() for path in find_implicit_inputs(kind, name, settings, EPISODES)] == expected
