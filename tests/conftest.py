"""Shared fixtures and the deterministic Hypothesis profile."""

import functools
import os
import sqlite3

import pytest
from hypothesis import settings

from navstress.scenes.procedural.generator import generate_scene
from navstress.sim.world import SimWorld, _load_scene_instance

# The test processes occupy every core. A second render thread would only busy-wait, which doubles the CPU time.
os.environ.setdefault("NAVSTRESS_RENDER_THREADS", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def share_procedural_scenes():
    """Lets the worlds of this process share each procedural scene, which takes a second to load."""
    load_cached = functools.lru_cache(maxsize=12)(_load_scene_instance)

    def load_instance(load_scene, *arguments):
        return (load_cached if load_scene is generate_scene else _load_scene_instance)(load_scene, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("navstress.sim.world._load_scene_instance", load_instance)
        yield


@pytest.fixture(scope="session", autouse=True)
def disable_sqlite_fsync():
    """A commit otherwise waits 10 ms or more for the disk, which matters only after a power failure."""
    connect = sqlite3.connect

    def connect_without_fsync(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA synchronous = OFF")
        return connection

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sqlite3, "connect", connect_without_fsync)
        yield


@pytest.fixture
def skip_html_report(monkeypatch):
    """Leaves a run's `report.html` empty, which saves a second. `navstress.report` still renders the page."""
    monkeypatch.setattr("navstress.runner.reporting._render_html_report", lambda *arguments: "")


@pytest.fixture
def captured_replays(monkeypatch):
    """Receives each `EpisodeReplay` of `navstress.replay`, which is then not encoded. 500 steps would take 10 s."""
    replays = []
    monkeypatch.setattr("navstress.runner.reporting.write_video", lambda replay, _: replays.append(replay))
    return replays


@pytest.fixture(scope="session")
def world():
    return SimWorld()


@pytest.fixture
def navstress_command(capsys):
    """Returns a function that runs the CLI in this process and returns (exit status, stdout, stderr)."""
    from navstress.cli.main import main

    def run_command(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run_command
