"""Tests that the imported code of a user's agent is the code that its fingerprint covers."""

import importlib
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import navstress
from navstress.core.errors import InputError
from navstress.runner.planner import plan_suite
from tests.support.paths import SUPPORT_DIRECTORY

pytestmark = pytest.mark.usefixtures("skip_html_report")

WORLD = f"{SUPPORT_DIRECTORY}/fake_world.py:EpisodeWorld"
COMMAND = [sys.executable, "-m", "navstress", "run", f"--world={WORLD}", "--episodes=1"]
AGENT = """
import policy_module

class Agent:
    sensors = ("expert_action",)

    def __init__(self, checkpoint="latest.pt", size=0): pass
    def reset(self, instruction, seed): pass
    def act(self, observation): return policy_module.choose(observation)
"""
GOOD, BAD = "def choose(observation): return observation['expert_action']", "def choose(observation): return 'stop'"


@pytest.fixture(autouse=True)
def write_agent_variants(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for directory, policy in (("good", GOOD), ("bad", BAD), (".", GOOD)):
        Path(directory).mkdir(exist_ok=True)
        Path(directory, "my_robot.py").write_text(AGENT)
        Path(directory, "policy_module.py").write_text(policy)


def edit_file(path, text):
    time.sleep(0.02)  # file times are coarser than the clock
    Path(path).write_text(text)


def get_success_rates(out, workers=0, **options):
    result = navstress.run(world=WORLD, episodes=1, workers=workers, out=out, **options)
    return [row["success_rate"] for row in result.rows]


def plan_agent(agent, **settings):
    return plan_suite({"agents": [agent]}, settings)[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_helpers_with_equal_names_stay_separate(workers):
    agents = [{"spec": f"{directory}/my_robot.py:Agent", "name": directory} for directory in ("good", "bad")]
    assert get_success_rates("out", workers, settings={"agents": agents}) == [1, 0]


@pytest.mark.parametrize("spec", ["my_robot.py:Agent", "my_robot:Agent"])
def test_edited_module_is_reloaded(spec):
    assert get_success_rates("first", agent=spec) == [1]
    edit_file("policy_module.py", BAD)
    assert get_success_rates("second", agent=spec) == [0]


def test_edited_class_gets_in_memory_identity():
    spec_fingerprint = plan_agent("my_robot:Agent").identity["agent code"]
    agent = importlib.import_module("my_robot").Agent
    assert plan_suite({}, {}, agent)[0].identity["agent code"] == spec_fingerprint
    edit_file("policy_module.py", BAD)
    assert "in memory" in plan_suite({}, {}, agent)[0].identity["agent code"]


@pytest.mark.parametrize("changed", ["entry.py", "policy_module.py", "latest.pt"])
def test_fingerprint_covers_imports_and_default_files(changed):
    Path("entry.py").write_text("from my_robot import Agent")
    Path("latest.pt").write_text("weights")
    before = plan_agent("entry.py:Agent").identity
    assert plan_agent("entry.py:Agent").identity == before
    edit_file(changed, Path(changed).read_text() + "\n")
    assert plan_agent("entry.py:Agent").identity != before


def test_settings_and_matrix_override_agent_arguments():
    entry = {"spec": "my_robot.py:Agent", "arguments": {"size": 1}}
    assert plan_agent(entry, **{"agent.size": (np.int64(2), 3)}).worker_spec.agent.arguments == {"size": [2, 3]}
    varied = plan_suite({"agents": [entry], "matrix": {"agent.size": [4, 5]}}, {})
    assert [plan.worker_spec.agent.arguments["size"] for plan in varied] == [4, 5]


def test_matrix_labels_show_paths_without_secrets():
    Path("paid.py").write_text("def agent(checkpoint, api_key): pass")
    matrix = {"agent.checkpoint": ["good/policy_module.py", "bad/policy_module.py"], "agent.api_key": ["s3cret"]}
    first, second = (plan.label for plan in plan_suite({"agents": ["paid.py:agent"], "matrix": matrix}, {}))
    assert "=good/policy_module.py" in first and "=bad/policy_module.py" in second and "s3cret" not in first


@pytest.mark.parametrize(
    ("member", "expected"),
    [
        ("def fork(self): raise KeyError('state')", "cannot be copied"),
        ("def fork(self): pass", "must return a copy"),
        ("def __init__(self): raise SystemExit(0)", "Cannot build.*SystemExit"),
        ("robot = ['tall']", "Unknown robot"),
    ],
)
def test_faulty_agent_is_rejected_before_rollouts(member, expected):
    Path("faulty.py").write_text(f"{AGENT}    {member}")
    with pytest.raises(InputError, match=expected):
        get_success_rates("out", agent="faulty.py:Agent", attacks=["dila"])
    assert not navstress.load("out").episodes


def test_torch_imported_by_constructor_is_seeded():
    constructor = "def __init__(self): import torch; print(torch.rand(3), file=open('sample', 'a'), flush=True)"
    Path("lazy.py").write_text(f"{AGENT}    {constructor}")
    subprocess.run([*COMMAND, "--agent=lazy.py:Agent", "--workers=2"], check=True)
    first, second = Path("sample").read_text().splitlines()
    assert first == second


@pytest.mark.parametrize("settings", [{}, {"bridge.agent": sys.executable}])
def test_annotations_are_never_evaluated(settings):
    """Since Python 3.14 they may name what is imported only for a type checker."""
    annotated = AGENT.replace("size=0)", "size: Size = 0)").replace(
        "self, observation)", "self, observation: Observation)"
    )
    Path("my_robot.py").write_text(annotated)
    assert get_success_rates("out", agent="my_robot.py:Agent", settings=settings) == [1]


def test_torch_imported_in_reset_is_seeded():
    reset_method = "def reset(self, instruction, seed): print(torch.rand(1).item(), seed, file=open('sample', 'a'))"
    Path("late.py").write_text(f"lazy import torch\n{AGENT}    {reset_method}")
    subprocess.run([*COMMAND, "--agent=late.py:Agent"], check=True)
    sample, seed = Path("sample").read_text().split()[:2]
    assert float(sample) == torch.rand(1, generator=torch.Generator().manual_seed(int(seed))).item()


def test_failed_lazy_import_is_reported():
    Path("broken.py").write_text("lazy from nowhere import Agent")
    with pytest.raises(InputError, match=r"Cannot load broken\.py:Agent.*nowhere"):
        get_success_rates("out", agent="broken.py:Agent")
