"""Each invalid agent has one planted defect, which `check` must attribute to the right subject."""

import os
import sys
import threading
import time

import numpy as np
import pytest
from PIL import Image

import navstress
from tests.support.fake_world import FakeWorld, make_episode
from tests.support.paths import REPOSITORY_ROOT, SUPPORT_DIRECTORY

WORLD = f"{__file__}:EndlessWorld"
ACTIONS = ("forward", "left", "right")
PYTHON = os.environ.get("NAVSTRESS_OLD_PYTHONS", "").split(os.pathsep)[0] or sys.executable
REMOTE_FAKES = SUPPORT_DIRECTORY / "remote_fakes.py"


class EndlessWorld(FakeWorld):
    def episodes(self, task, indices):
        return [make_episode(index) for index in indices]


class ValidAgent:
    """Accumulates its observations, modifies them in place, and samples from a global generator."""

    sensors = ("rgb",)

    def reset(self, instruction, seed):
        self.memory = [0]

    def act(self, observation):
        self.memory[0] += int(observation["rgb"].sum()) + 1
        observation["rgb"][:] = 0
        return ACTIONS[(self.memory[0] + self.sample_offset()) % 3]

    def sample_offset(self):
        return np.random.randint(3)


class ValidBatchAgent(ValidAgent):
    def sample_offset(self):
        return 0

    def act_batch(self, agents, observations):
        return list(map(ValidAgent.act, agents, observations, strict=True))


class UnknownSensorAgent(ValidAgent):
    sensors = ("rbg",)


class UnknownActionAgent(ValidAgent):
    def act(self, observation):
        return "jump"


class CrashInDarkAgent(ValidAgent):
    def act(self, observation):
        return ACTIONS[1 // int(observation["rgb"].min())]


class UnseededAgent(ValidAgent):
    def sample_offset(self):
        return np.random.default_rng().integers(3)


class NoResetAgent(ValidAgent):
    def __init__(self):
        self.memory = [0]

    def reset(self, instruction, seed):
        pass


class UnresetGeneratorAgent(ValidAgent):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def sample_offset(self):
        return self.rng.integers(3)


class ClosureStateAgent(ValidAgent):
    def reset(self, instruction, seed):
        super().reset(instruction, seed)
        steps = iter(range(1000))
        self.sample_offset = lambda: next(steps)


class StateLosingForkAgent(ValidAgent):
    def fork(self):
        clone = StateLosingForkAgent()
        clone.reset("", 0)
        return clone


class UncopyableAgent(ValidAgent):
    def __init__(self):
        self.lock = threading.Lock()


class ReversedBatchAgent(ValidBatchAgent):
    def act_batch(self, agents, observations):
        return super().act_batch(agents, observations[::-1])


class UnforkableAgent(ValidAgent):
    fork = None


class SlowForkAgent(ValidAgent):
    def __deepcopy__(self, memo):
        time.sleep(0.006)
        clone = SlowForkAgent()
        clone.memory = list(self.memory)
        return clone


@pytest.fixture
def skip_observation_dump(monkeypatch):
    """Plotting the frames takes far longer than the checks."""
    monkeypatch.setattr("navstress.workflows.agent_checker.checks.save_observations", lambda *_: None)


def run_check(agent, out, **settings):
    report = navstress.check(agent, world=WORLD, out=out, settings=settings)
    return report, {finding.subject: finding.state for finding in report.findings}


@pytest.mark.parametrize("agent", [ValidAgent, ValidBatchAgent])
def test_valid_agent_passes_and_saves_observations(agent, tmp_path):
    report, states = run_check(agent, tmp_path)
    assert report.exit_status == 0 and states["batch"] == ("ok" if agent is ValidBatchAgent else "skipped")
    assert {states[subject] for subject in ("contract", "determinism", "reset", "fork")} == {"ok"}
    arrays = np.load(tmp_path / "seen.npz")
    assert arrays["rgb"].shape == (20, 4, 4, 3) and arrays["rgb"].min() == 100 and set(arrays["action"]) == set(ACTIONS)
    assert Image.open(tmp_path / "seen.png").width > 1000
    assert (tmp_path / "check.txt").read_text() == f"{report}\n"


@pytest.mark.parametrize(
    ("agent", "subject", "expected_text"),
    [
        (UnknownSensorAgent, "contract", "Did you mean 'rgb'"),
        (UnknownActionAgent, "contract", "Unknown action 'jump'"),
        (CrashInDarkAgent, "contract", "ZeroDivisionError"),
        (UnseededAgent, "determinism", "Rebuilt"),
        (NoResetAgent, "reset", "after other rollouts"),
        (UnresetGeneratorAgent, "reset", "after other rollouts"),
        (ClosureStateAgent, "fork", "After its fork had acted"),
        (StateLosingForkAgent, "fork", "Continuing as a fork"),
        (UncopyableAgent, "fork", "cannot be copied"),
        (ReversedBatchAgent, "batch", "In a batch of 4"),
    ],
)
@pytest.mark.usefixtures("skip_observation_dump")
def test_check_attributes_planted_defect(agent, subject, expected_text, tmp_path):
    report, _ = run_check(agent, tmp_path)
    (failed,) = (finding for finding in report.findings if finding.state == "FAILED")
    assert (report.exit_status, failed.subject) == (1, subject) and expected_text in failed.detail
    assert "To fix" in str(report)


@pytest.mark.parametrize(("agent", "subject"), [(UnforkableAgent, "fork"), (SlowForkAgent, "speed")])
@pytest.mark.usefixtures("skip_observation_dump")
def test_limitation_is_note_not_failure(agent, subject, tmp_path):
    report, states = run_check(agent, tmp_path)
    assert (report.exit_status, states[subject]) == (0, "note")


@pytest.mark.parametrize(
    ("statement", "expected_text"),
    [
        ("return ('left', 'right')[hash(str(random.random())) % 2]", "FAILED   determinism"),
        ("os.abort()", "In act, the agent's process was ended by signal 6"),
        ("time.sleep(600)", "In act, the agent's process gave no answer for 2 s"),
    ],
    ids=["hash order", "crash", "hang"],
)
def test_named_agent_runs_in_subprocess(statement, expected_text, navstress_command, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    (tmp_path / "agent.py").write_text(
        "import os, random, time\nclass Agent:\n sensors = ()\n def reset(self, *_): print('agent output')\n"
        f" def act(self, observation): {statement}\n"
    )
    world = ["--world", "gymnasium", "--set", f"world.env={REPOSITORY_ROOT}/examples/my_environment.py:Plain"]
    limit = ["--set", f"limits.step_timeout={2 if 'sleep' in statement else 60}"]
    status, out, _ = navstress_command("check", f"{tmp_path}/agent.py:Agent", *world, *limit, "--out", tmp_path / "out")
    assert status == 1 and expected_text in out and "agent output" not in out


def test_check_supports_bridged_agent(tmp_path):
    settings = {"bridge.agent": PYTHON, "bridge.world": PYTHON}
    report = navstress.check(
        f"{REMOTE_FAKES}:LightDependentAgent", world=f"{REMOTE_FAKES}:PlainDataWorld", settings=settings, out=tmp_path
    )
    assert [finding.state for finding in report.findings[:4]] == ["ok"] * 4
    with pytest.raises(navstress.NavstressError, match="Cannot run `/no/python`"):
        navstress.check(
            f"{REMOTE_FAKES}:LightDependentAgent", world=WORLD, settings={"bridge.agent": "/no/python"}, out=tmp_path
        )


class RouteWorld(EndlessWorld):
    tasks = ("route",)


def test_check_accepts_task(tmp_path, navstress_command):
    arguments = ["check", f"{__file__}:ValidAgent", "--world", f"{__file__}:RouteWorld", "--out", tmp_path]
    assert navstress_command(*arguments, "--task", "route")[0] == 0
