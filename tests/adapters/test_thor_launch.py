"""Tests Unity's GPU selection and timeouts, with the real ai2thor client and a fake Unity process."""

# ruff: noqa: F811
import contextlib
import os
import sys
import time

import pytest
from ai2thor.build import ExternalBuild

import navstress
from navstress.adapters.bridge.interpreter import RemoteInterpreter
from navstress.adapters.thor.unity_remote import select_gpu_index
from navstress.adapters.thor.world import ThorWorld
from navstress.core.errors import SetupError
from navstress.core.records import Episode, Pose
from navstress.core.robot import Resolution
from navstress.core.timeouts import defer_timeouts, get_deferred_seconds
from navstress.evaluation.executors.subprocess_executor import build_worker_environments
from navstress.utils.importing import import_object
from tests.support.fake_unity import make_house
from tests.support.thor_fixtures import unity  # noqa: F401

EPISODE = Episode("sofa", "house-0", "sofa", "Find a sofa.", Pose(-1, 1, 0))
UUIDS = ("aaaa-0", "bbbb-1", "cccc-2")
VULKAN_INDICES = (5, 7, 6)
AGENT_SOURCE = """
import time
import ai2thor.build

ai2thor.build.ExternalBuild.download = lambda build: time.sleep({download_seconds})

class Agent:
    sensors = ("rgb",)
    def reset(self, instruction, seed): self.actions = ["stop", "forward"]
    def act(self, observation): return self.actions.pop()
"""


@pytest.fixture
def three_gpus(unity, tmp_path, monkeypatch):
    """Installs fakes of the two programs from which the client maps a CUDA index to a Vulkan index."""
    outputs = {
        "nvidia-smi": [f"GPU {index}: Model (UUID: GPU-{uuid})" for index, uuid in enumerate(UUIDS)],
        "vulkaninfo": [f"GPU{index}:\n deviceUUID = {uuid}" for index, uuid in zip(VULKAN_INDICES, UUIDS, strict=True)],
    }
    for program, lines in outputs.items():
        (tmp_path / program).write_text("#!/bin/sh\necho '" + "\n".join(lines) + "'\n")
        (tmp_path / program).chmod(0o755)
    (tmp_path / ".ai2thor").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")


def spawn_once(unity, load=import_object, **controller):
    houses = unity.write_houses(make_house(("Sofa|1", 1, 5)))
    world = ThorWorld(load, houses=houses, resolution=Resolution(32, 24), controller=unity.controller | controller)
    with contextlib.closing(world):
        return world.spawn(EPISODE, None)


@pytest.mark.parametrize("run_devices", ["2,1", "GPU-cccc-2,GPU-bbbb"], ids=["numeric", "uuid"])
@pytest.mark.parametrize(("controller", "expected_gpus"), [({}, [2, 1]), ({"gpu_device": 1}, [1, 1])])
def test_worker_starts_unity_on_assigned_gpu(unity, three_gpus, monkeypatch, run_devices, controller, expected_gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", run_devices)
    for environment, expected_gpu in zip(build_worker_environments(2, 1), expected_gpus, strict=True):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        spawn_once(unity, **controller)
        assert unity.get_commands()[-1]["argv"][-2:] == ["-force-device-index", str(VULKAN_INDICES[expected_gpu])]


@pytest.mark.parametrize(
    ("devices", "gpu_device", "message"),
    [("0,1", 2, "has 2 visible GPUs"), ("0", "first", "must be an integer"), ("GPU-dddd", 0, "does not list")],
)
def test_unknown_gpu_is_rejected(unity, three_gpus, monkeypatch, devices, gpu_device, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", devices)
    with pytest.raises(SetupError, match=message):
        spawn_once(unity, gpu_device=gpu_device)


def test_only_cloud_rendering_gets_default_gpu(three_gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert select_gpu_index({"platform": "CloudRendering"}) == 1
    assert select_gpu_index({"x_display": "unused:0"}) is None


def test_timeout_deferral_expires():
    with defer_timeouts(0.05):
        assert 0 < get_deferred_seconds() <= 0.051
        time.sleep(0.06)
        assert get_deferred_seconds() == 0


def test_step_timeout_does_not_preempt_download_or_world_timeout(unity, tmp_path, monkeypatch):
    """The download exceeds both timeouts, and the move exceeds `limits.step_timeout` only."""
    # The agent's module replaces `download` in this process too, so it is restored afterwards.
    monkeypatch.setattr(ExternalBuild, "download", ExternalBuild.download)
    unity.set_faults(delays={"MoveAhead": 3})
    (tmp_path / "agent.py").write_text(AGENT_SOURCE.format(download_seconds=9))
    (tmp_path / "episodes.jsonl").write_text('{"id": "one", "scene": "house-0", "goal": "sofa", "start": [-1, 1, 0]}')
    settings = {"world.houses": unity.write_houses(make_house(("Sofa|1", 1, 2))), "world.controller": unity.controller}
    settings |= {"world.resolution": "32x24", "world.timeout": 8, "limits.step_timeout": 2, "limits.retries": 0}
    result = navstress.run(
        agent=f"{tmp_path}/agent.py:Agent",
        world="thor",
        episode_file=tmp_path / "episodes.jsonl",
        settings=settings,
        workers=1,
        out=tmp_path / "run",
        progress=False,
    )
    assert [(row["success_rate"], row["errors"]) for row in result.rows] == [(1, 0)]


def test_bridge_timeout_does_not_preempt_world_timeout(unity):
    unity.set_faults(delays={"SetObjectFilter": 3})
    with contextlib.closing(RemoteInterpreter(sys.executable)) as interpreter:
        assert interpreter.versions
        interpreter.timeout = 2
        assert spawn_once(unity, interpreter.load).pose == EPISODE.start
