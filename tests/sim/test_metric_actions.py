"""Tests metric actions and chunks in the rollout loop, in a scene of known dimensions."""

import math

import numpy as np
import pytest

from navstress.core.records import Conditions, Corruption, Episode, Pose, RolloutSpec, Switching
from navstress.core.robot import HABITAT_2022
from navstress.runner.replay_renderer import replay_rollout
from tests.support.apartment_scene import make_apartment_world
from tests.support.rollouts import run_rollouts

# The robot faces the dividing wall at z = -0.05, and the goal is to its left.
EPISODE = Episode(
    "e", "flat", "", "", Pose(0.5, -2, 0), task="pointnav", details={"goal_point": [2.5, -1.5], "radius": 0.2}
)
MIXED_REPLIES = [
    {"turn_deg": 50, "forward_m": 0.4},
    {"waypoints": [[0.3, 0.1], [0.5, -0.2]]},
    {"linear_mps": 0.4, "angular_dps": -40, "duration_s": 1},
    ["left", "stop"],
]


class ScriptedAgent:
    """Returns `replies` in order, or `dark_reply` for a dark frame."""

    sensors = ("rgb",)

    def __init__(self, replies, dark_reply=None):
        self.replies, self.dark_reply = replies, dark_reply

    def reset(self, instruction, seed):
        self.index = -1

    def act(self, observation):
        self.index += 1
        if self.dark_reply and observation["rgb"].mean() < 10:
            return self.dark_reply
        return self.replies[self.index]


@pytest.fixture(scope="module")
def world():
    return make_apartment_world(robot=HABITAT_2022, size=(32, 24))


def run_script(world, replies, dark_reply=None, **conditions):
    spec = RolloutSpec(EPISODE, Conditions(**conditions))
    return run_rollouts(world, ScriptedAgent(replies, dark_reply), [spec])[0]


@pytest.mark.parametrize(
    "reply",
    [{"forward_m": 4.1}, {"waypoints": [[4, 0.1]]}, {"linear_mps": 1, "angular_dps": 1, "duration_s": 4}],
    ids=("metric", "waypoints", "velocity"),
)
def test_wall_stops_metric_motion(world, reply):
    rollout = run_script(world, [reply, "stop"])
    assert rollout.poses[-1].z == pytest.approx(-0.05 - HABITAT_2022.radius - 0.03, abs=0.03)
    assert rollout.agent_steps == 2


def test_chunk_is_one_call_and_ends_at_stop(world):
    rollout = run_script(world, [[{"waypoints": [[0.5, -2]]}, "stop", "forward"]])
    assert (rollout.success, rollout.agent_steps, rollout.actions[-1]) == (True, 1, "stop")
    assert rollout.poses[-1][:2] == pytest.approx((2.5, -1.5), abs=1e-3)


def test_step_limit_ends_chunk(world):
    rollout = run_script(world, [600 * [{"forward_m": 0}]])
    assert (rollout.steps, rollout.success, rollout.error) == (500, False, None)


def test_invalid_reply_is_agent_error(world):
    rollout = run_script(world, ["left", {"forward_m": math.nan}])
    assert (rollout.is_agent_error, rollout.steps) == (True, 1)
    assert "forward_m = nan" in rollout.error


def test_schedule_switches_within_chunk(world):
    rollout = run_script(world, [["left"] * 4 + ["stop"]], switching=Switching("schedule", steps=(1, 3)))
    assert rollout.lamps_on == (True, False, False, True, True)


@pytest.mark.parametrize(("final_turn_deg", "is_switched"), [(-90, True), (45, False)])
def test_lookahead_compares_ends_of_chunks(world, final_turn_deg, is_switched):
    """Both chunks begin with the same step, and the steps after `stop` do not count."""
    dark_reply = ["left", {"turn_deg": final_turn_deg}, "stop", {"turn_deg": 150}]
    rollout = run_script(world, [["left", "stop"]], dark_reply, switching=Switching("heading"))
    assert set(rollout.lamps_on) == {not is_switched}
    assert rollout.agent_steps == 2


def test_chunk_prediction_includes_collisions(world):
    body = world.spawn(EPISODE, None)
    steps = ["turn 5deg forward 0.25m", *["forward"] * 12]
    predicted = body.predict_chunk(steps)
    for step in steps:
        body.step(step)
    assert predicted == body.pose
    assert predicted.z < 0


def test_actuation_noise_is_independent_of_chunking(world):
    noise = (Corruption("motion-bias-stochastic", 5, 1), Corruption("motion-drift", 5, 1))
    names = ["left", "forward", "forward", "stop"]
    rollouts = [run_script(world, replies, corruptions=noise) for replies in (names, [names])]
    assert rollouts[0].poses == rollouts[1].poses != run_script(world, names).poses


def test_replay_reproduces_metric_rollout(world):
    noise = (Corruption("motion-bias-stochastic", 5, 1),)
    rollout = run_script(world, MIXED_REPLIES, corruptions=noise)
    requests = replay_rollout(world, RolloutSpec(EPISODE, Conditions(corruptions=noise)), rollout, 0)
    np.testing.assert_array_equal([request.body.pose for request in requests], rollout.poses[:-1])
    assert rollout.agent_steps == len(MIXED_REPLIES) < rollout.steps
