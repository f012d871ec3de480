"""Tests NavigationEnv, GymWorld and the Miniworld adapter."""

import contextlib
import json
import math
import subprocess
import sys
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import navstress
from navstress.adapters.bridge.interpreter import RemoteInterpreter
from navstress.adapters.gym_world import GymWorld
from navstress.adapters.miniworld import MiniworldWorld
from navstress.agents.baselines import RandomAgent
from navstress.core.agent_runner import AgentRunner
from navstress.core.contracts import ObservationRequest
from navstress.core.errors import InputError, WorldError
from navstress.core.records import Conditions, LampSetting, RolloutSpec
from navstress.core.rollout import BatchedRolloutRunner
from navstress.envs.navigation_env import NavigationEnv
from navstress.tasks import odometry
from navstress.tasks.objectnav import MAX_STEPS
from navstress.utils.importing import import_object
from tests.support.paths import REPOSITORY_ROOT

EXAMPLES = REPOSITORY_ROOT / "examples"
PLAIN = f"{EXAMPLES}/my_environment.py:Plain"
SEEKER = f"{EXAMPLES}/miniworld_agent.py:RedSeeker"


def load_results(run_directory):
    return json.loads(navstress.report(run_directory, format="json"))


def make_env(**options):
    settings = {"world.resolution": "32x24"}
    return gymnasium.make("navstress.api.gym:navstress/Navigation-v0", episodes=1, settings=settings, **options)


@pytest.mark.parametrize("style", ["navstress", "habitat"])
def test_navigation_env_passes_check_env(style):
    with warnings.catch_warnings(action="error"):
        check_env(make_env(observations=style, render_mode="rgb_array").unwrapped)


@pytest.mark.parametrize("task", ["fetch", "roomvisit"])
def test_stretch_tasks_pass_check_env(task):
    with warnings.catch_warnings(action="error"):
        check_env(make_env(task=task, sensors=("rgb", "rgb_arm", "holding", "goal")).unwrapped, skip_render_check=True)


def test_navigation_env_matches_run(tmp_path):
    env = make_env(sensors=("expert_action",))
    names = env.get_wrapper_attr("action_names")
    (observation, first), rewards, terminated = env.reset(), [], False
    while not terminated:
        observation, reward, terminated, truncated, info = env.step(names.index(observation["expert_action"]))
        rewards.append(reward)
    navstress.run(
        agent="expert", episodes=1, settings={"world.split": "train"}, workers=0, out=tmp_path, progress=False
    )
    (row,) = load_results(tmp_path)["episodes"]
    assert info["is_success"] and not truncated and (len(rewards), info["metrics"]["spl"]) == (row["steps"], row["spl"])
    progress = first["metrics"]["distance_to_goal"] - row["distance_to_goal"]
    assert sum(rewards) == pytest.approx(progress - 0.01 * len(rewards) + 2.5)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)

    env.reset()
    ends = [env.step(names.index("look_up"))[2:4] for _ in range(MAX_STEPS)]
    assert ends == [(False, False)] * (MAX_STEPS - 1) + [(False, True)]


def test_navigation_env_relights_and_validates_input():
    env = make_env(level=0.5).unwrapped
    dark, half, full = (env.reset(seed=0, options=options)[0]["rgb"] for options in ({"level": 0}, None, {"level": 1}))
    assert dark.mean() < half.mean() < full.mean()
    assert np.array_equal(env.relight(0)["rgb"], dark)
    for call in (lambda: env.step(-1), lambda: env.relight(math.nan), lambda: env.reset(options={"episode": 1})):
        with pytest.raises(InputError):
            call()
    with pytest.raises(InputError, match="Did you mean 'rgb'"):
        make_env(sensors=("rbg",))


@pytest.mark.parametrize("bridge", [{}, {"bridge.world": sys.executable}], ids=["here", "bridged"])
def test_gym_world_finds_analytic_threshold(bridge, tmp_path):
    """The beacon's pixel value is 200 * level and the agent's threshold is 100, so it fails below level 0.5."""
    navstress.run(
        agent=SEEKER,
        world="gymnasium",
        attacks=["sweep", "dila"],
        episodes=2,
        settings={"world.env": PLAIN, "sweep.high": 0.7, "sweep.low": 0.3, "sila.iterations": 1, "controls.trials": 1}
        | bridge,
        workers=0,
        out=tmp_path,
        progress=False,
    )
    episodes = load_results(tmp_path)["episodes"]
    assert [row["success"] for row in episodes if row["attack"] == "clean"] == [True, True]
    assert [row["light_level"] for row in episodes if row["attack"] == "sweep"] == [0.4, 0.4]
    assert all(row["switches"] and not row["success"] for row in episodes if row["attack"] == "dila")


class FaultyEnv(gymnasium.Wrapper):
    def __init__(self, fault):
        super().__init__(import_object(PLAIN)())
        self.fault = fault
        self.action_names = () if fault == "names" else self.env.action_names
        self.relight = None if fault == "named" else self.env.relight

    def reset(self, *, seed=None, options=None):
        observation, info = self.env.reset(seed=None if self.fault == "seed" else seed)
        observation = {"flat": observation.ravel(), "named": {"view": observation}}.get(self.fault, observation)
        return observation, {} if self.fault == "info" else info

    def step(self, action):
        self.unwrapped.relight = None  # makes this instance unusable
        raise RuntimeError("planted")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("names", "needs `action_names`"),
        ("info", "must put pose and goal_point"),
        ("seed", "from that seed alone"),
        ("flat", "must be H x W x 3"),
    ],
)
def test_gym_world_reports_contract_violations(fault, message):
    world = GymWorld(lambda _: FaultyEnv, "here:FaultyEnv", fault=fault)
    with pytest.raises(InputError, match=message):
        world.spawn(*world.episodes("objectnav", [0]), None)


class StopAgent:
    sensors = ("view",)

    def reset(self, instruction, seed):
        pass

    def act(self, observation):
        return "stop"


def test_gym_world_runs_without_camera(tmp_path):
    settings = {"world.env": f"{__file__}:FaultyEnv", "world.fault": "named"}
    result = navstress.run(agent=StopAgent, world="gymnasium", episodes=1, settings=settings, out=tmp_path)
    assert (result.rows[0]["episode_length"], result.rows[0]["errors"]) == (1, 0)


def test_gym_world_rejects_per_light_control():
    world = GymWorld(import_object, PLAIN)
    (episode,), one_lamp = world.episodes("objectnav", [0]), Conditions(lamps=(LampSetting("hall", 0),))
    lockstep = BatchedRolloutRunner(world, AgentRunner(RandomAgent(), world), seed=0)
    lockstep.pending.append(RolloutSpec(episode, one_lamp))
    with pytest.raises(InputError, match="set one lamp"):
        lockstep.step()
    env = NavigationEnv(world, world.resolution, lambda _: episode, 1, sensors=("rgb",))
    env.reset()
    with pytest.raises(InputError, match="cannot set one lamp"):
        env.set_conditions(one_lamp)


def test_navigation_env_creates_custom_world_once(tmp_path):
    (tmp_path / "counted.py").write_text(
        (EXAMPLES / "my_world.py").read_text().replace('"distance_to_goal"', '"reach"')
        + f"class Counted(Field):\n    def close(self): open({str(tmp_path / 'closed')!r}, 'a').write('x')\n"
    )
    world = f"{tmp_path}/counted.py:Counted"
    with gymnasium.make("navstress.api.gym:navstress/Navigation-v0", world=world, sensors=("rgb",)) as env:
        for number in (1, 0):
            env.reset(options={"episode": number})
        assert env.step(env.unwrapped.action_names.index("forward"))[1] == pytest.approx(-0.25 - 0.01)  # facing away
    assert (tmp_path / "closed").read_text() == "x"


def test_gym_world_recreates_crashed_environment():
    world = GymWorld(lambda _: FaultyEnv, "here:FaultyEnv", fault="step")
    (episode,) = world.episodes("objectnav", [0])
    first = world.env_state.env
    with pytest.raises(WorldError, match=r"RuntimeError: planted \(test_gymnasium\.py"):
        world.spawn(episode, None).step("left")
    body = world.spawn(episode, None)
    body.step("stop")  # which the environment lacks
    assert world.env_state.env is not first and body.finished and not body.outcome()[0]


@pytest.fixture(scope="module")
def miniworld():
    """Bridged, so that OpenGL stays out of this process."""
    with contextlib.closing(RemoteInterpreter(sys.executable)) as interpreter:
        yield MiniworldWorld(interpreter.load)


def test_miniworld_lighting_matches_opengl_model(miniworld):
    """A face of the box reads 255 (0.2 + level (0.45 + 0.7 cos)), so it is 51 at level 0 and linear from there."""
    body = miniworld.spawn(*miniworld.episodes("objectnav", [0]), None)
    while abs(body.pose.bearing_of(body.goal_point())) > 0.2:
        body.step("left")
    frames = [
        observation["rgb"]
        for observation in miniworld.observe(
            [ObservationRequest(body, level, (), 0) for level in (0, 0.2, 0.4, 0)], ["rgb"]
        )
    ]
    rows, columns = np.nonzero((frames[2][..., 0] > 60) & (frames[2][..., 1] == 0))
    assert abs(columns.mean() - 40) < 12  # the two heading conventions agree
    dark, low, high, _ = (float(frame[int(rows.mean()), int(columns.mean()), 0]) for frame in frames)
    assert dark == 51 and high - dark >= 255 * 0.4 * 0.45 - 1 and high - low == pytest.approx(low - dark, abs=2)
    assert np.array_equal(frames[0], frames[3])


def test_miniworld_prediction_and_start_perturbation(miniworld):
    (episode,) = miniworld.episodes("objectnav", [1])
    body, (heading, distance, turn) = miniworld.spawn(episode, 7), odometry.nudge(7)
    moved = episode.start._replace(heading=heading).ahead(distance)._replace(heading=episode.start.heading + turn)
    assert body.pose == pytest.approx(moved)
    assert body.predict("left").heading == pytest.approx(body.pose.heading + math.radians(15))
    strides = []
    for action in ["right", "left", *["forward"] * 80]:  # as far as a wall
        before, predicted = body.pose, body.predict(action)
        body.step(action)
        assert body.pose == predicted
        strides.append(body.pose == pytest.approx(before.ahead(0.15)))
    assert strides[2] and not strides[-1]


def test_sila_runs_in_miniworld(navstress_command, tmp_path):
    """At level 0.1 the box's pixel values are at most 81, below the agent's threshold of 100."""
    settings = ["--set", "sila.start=0.1", "--set", "sila.iterations=1", "--set", "controls.trials=1"]
    arguments = ["--world", "miniworld", "--agent", SEEKER, "--attack", "sila", "--episodes", 1, "--out", tmp_path]
    status, out, _ = navstress_command("run", *arguments, *settings)
    clean, sila = load_results(tmp_path)["rows"]
    assert (status, clean["success_rate"], sila["asr_confirmed"], sila["errors"]) == (0, 1, 1, 0)
    assert "Miniworld judges success" in out


def test_torchvision_imports_after_miniworld_renders(miniworld):
    render_script = (
        "from navstress.adapters.miniworld_remote import MiniworldWrapper; "
        "MiniworldWrapper('MiniWorld-OneRoom-v0').reset()"
    )
    assert (
        subprocess.run([sys.executable, "-c", f"{render_script}; import torchvision"], capture_output=True).returncode
        == 0
    )
