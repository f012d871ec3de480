"""Tests the SPOC and FLaRe adapters on a fake checkout. `benchmarks/chores_agents.py` tests the real agents."""

# ruff: noqa: F811
import argparse
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import navstress
from navstress.adapters.thor.agents_remote import Flare, Spoc, read_weights
from navstress.core.agent_runtime import call_seeded
from navstress.core.errors import InputError
from navstress.core.robot import STRETCH
from tests.support import fake_checkout
from tests.support.chores_records import CHORES_RECORD
from tests.support.fake_unity import make_house
from tests.support.paths import REPOSITORY_ROOT
from tests.support.thor_fixtures import (
    checkout,  # noqa: F401
    unity,  # noqa: F401
)

CONFIG = """
model: {value: FakeModel}
model_version: small
loss: {desc: null, value: action}
input_sensors: {value: [raw_navigation_camera, raw_manipulation_camera, last_actions, an_object_is_in_hand%s]}
"""
WEIGHTS = {"weight": torch.linspace(-1, 1, 40).reshape(20, 2), "bias": torch.zeros(20)}


def save_checkpoint(path, weights=WEIGHTS, extra_sensors=""):
    path.with_name("config.yaml").write_text(CONFIG % extra_sensors)
    spoc_state_dict = {f"model.0.{name}": value for name, value in weights.items()}
    torch.save(
        {"state_dict": spoc_state_dict, "model_state_dict": weights, "arguments": argparse.Namespace(rate=0.1)}, path
    )
    return str(path)


@pytest.fixture(params=[Spoc, Flare])
def make_agent(request, checkout, tmp_path):
    return lambda weights=WEIGHTS, **options: request.param(
        checkout, save_checkpoint(tmp_path / "a.ckpt", weights), **options
    )


def step_agent(agent, gray, seed=0):
    frame = np.full((2, 2, 3), gray, np.uint8)
    action = call_seeded(seed, agent, "act", {"rgb": frame, "rgb_arm": frame // 2, "holding": False})
    return action, agent.probabilities.tolist()


def run_episode(agent, gray_levels, seed=0):
    agent.reset("find a mug", seed)
    return [step_agent(agent, gray, seed + index) for index, gray in enumerate(gray_levels)]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 255), st.booleans()), min_size=1, max_size=6))
def test_chores_agent_forks_and_resets_exactly(make_agent, steps):
    agent = make_agent()
    expected = run_episode(agent, [gray for gray, _ in steps])
    agent.reset("find a mug", 0)
    for index, (gray, continue_with_fork) in enumerate(steps):
        agent, probe = (agent.fork(), agent) if continue_with_fork else (agent, agent.fork())
        step_agent(probe, 7, 99)
        assert step_agent(agent, gray, index) == expected[index]
        step_agent(probe, 250, 98)


def test_chores_agent_reports_sampling_and_jitter(make_agent):
    def measure_variation(**options):
        agent = make_agent(**options)
        actions, probabilities = zip(*(run_episode(agent, [100], seed)[0] for seed in range(12)), strict=True)
        return len(set(actions)) > 1, probabilities[0] != probabilities[1], " ".join(agent.notes)

    sampled, jittered, notes = measure_variation()
    assert sampled and jittered and "jitter was on" in notes
    sampled, jittered, other_notes = measure_variation(sampling="greedy", jitter=False)
    assert not sampled and not jittered and "was off" in other_notes and notes[:50] != other_notes[:50]
    with pytest.raises(ValueError, match="sampling must be one of sample, greedy"):
        make_agent(sampling="argmax")
    with pytest.raises(ValueError, match="jitter must be true or false"):
        make_agent(jitter="off")


def test_chores_agent_action_order_matches_stretch(make_agent):
    biases = 100 * torch.eye(20)
    assert tuple(run_episode(make_agent(WEIGHTS | {"bias": bias}), [0])[0][0] for bias in biases) == STRETCH.actions


def test_chores_agent_rejects_incompatible_checkpoint(checkout, tmp_path):
    with pytest.raises(ValueError, match=r"lacks 1 of the model's weights, such as 0\.bias"):
        Spoc(checkout, save_checkpoint(tmp_path / "a.ckpt", {"weight": WEIGHTS["weight"]}))
    with pytest.raises(ValueError, match="also reads nav_accurate_object_bbox"):
        Spoc(checkout, save_checkpoint(tmp_path / "a.ckpt", extra_sensors=", nav_accurate_object_bbox"))
    with pytest.raises(ValueError, match="holds no weights"):
        read_weights(tmp_path / "a.ckpt", "weights")


def test_chores_agent_rejects_conflicting_environment(checkout, tmp_path, monkeypatch):
    Spoc(checkout, save_checkpoint(tmp_path / "a.ckpt"))
    with pytest.raises(ImportError, match="a Python of its own"):
        Flare(fake_checkout.write_checkout(tmp_path / "other"), str(tmp_path / "a.ckpt"))
    monkeypatch.setenv("LONG_ACTION_NAME", "1")
    with pytest.raises(ValueError, match="Unset them"):
        Flare(checkout, str(tmp_path / "a.ckpt"))


def test_read_weights_executes_no_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    path = tmp_path / "a.ckpt"
    saved = {
        "state_dict": torch.nn.Linear(2, 2).state_dict(keep_vars=True),
        "others": [DirectoryCreator(), Path("a"), np.ones(2), {1}],
    }
    torch.save(saved, path)
    assert torch.equal(read_weights(path, "state_dict")["weight"], saved["state_dict"]["weight"])
    zip_contents = path.read_bytes()
    torch.save(saved, path, _use_new_zipfile_serialization=False)
    for contents in (path.read_bytes(), zip_contents[:-30], b""):
        (tmp_path / "b.ckpt").write_bytes(contents)
        with pytest.raises(ValueError, match="not a whole checkpoint"):
            read_weights(tmp_path / "b.ckpt", "state_dict")
    assert not (tmp_path / "marker").exists()
    torch.load(path, weights_only=False)
    assert (tmp_path / "marker").exists(), "torch.load executes the payload"


def test_chores_example_reports_agent_settings(checkout, unity, tmp_path):
    (tmp_path / "episodes.jsonl").write_text(json.dumps(CHORES_RECORD | {"house_index": 0}))
    stop_weights = WEIGHTS | {"bias": 100 * torch.eye(20)[STRETCH.actions.index("stop")]}
    run_settings = {f"world.controller.{name}": value for name, value in unity.controller.items()} | {
        "agent.checkout": checkout,
        "agent.checkpoint": save_checkpoint(tmp_path / "a.ckpt", stop_weights),
        "agent.jitter": False,
        "world.checkout": checkout,
        "world.houses": unity.write_houses(make_house(("Television|2|0", 2, 2))),
        "bridge.agent": None,
        "bridge.world": None,
        "sila.iterations": 1,
    }
    example = REPOSITORY_ROOT / "examples" / "chores.toml"
    result = navstress.run(
        example, episode_file=tmp_path / "episodes.jsonl", settings=run_settings, workers=0, out=tmp_path / "run"
    )
    assert [(row["success_rate"], row["errors"]) for row in result.rows] == [(1, 0)] * 3
    assert "sampling=sample" in str(result) and "jitter of brightness, blur and crop was off" in str(result)
    (tmp_path / "config.yaml").write_text(CONFIG.replace("small", "large") % "")
    with pytest.raises(InputError, match="agent files"):
        navstress.run(
            example, episode_file=tmp_path / "episodes.jsonl", settings=run_settings, workers=0, out=tmp_path / "run"
        )
