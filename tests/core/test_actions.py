"""Tests the conversion of replies to steps against direct geometry and numerical integration."""

import functools
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from navstress.core.actions import parse_action
from navstress.core.actuation_noise import ActuationNoise
from navstress.core.errors import InputError
from navstress.core.motion import apply_motion, compute_motion
from navstress.core.records import Pose
from navstress.core.robot import HABITAT_2022, STRETCH, VLN_CE, get_robot
from navstress.tasks.odometry import compute_gps

ORIGIN = Pose(0, 0, 0)
robots = st.sampled_from([HABITAT_2022, STRETCH, VLN_CE, get_robot({"step_m": 0.33, "turn_deg": 7})])


def execute_reply(reply, robot, noise=None):
    """Returns the (forward, right) position and the heading in degrees after `reply`, without obstacles."""
    motions = [compute_motion(step, robot, noise) for step in parse_action(reply, robot)]
    if noise is None:
        assert all(abs(motion.distance) <= robot.stride + 1e-4 for motion in motions)
        assert all(abs(motion.turn + motion.final_turn) <= robot.turn + 1e-5 for motion in motions)
    pose = functools.reduce(apply_motion, motions, ORIGIN)
    return compute_gps(ORIGIN, pose), math.degrees(pose.heading)


@pytest.mark.parametrize(
    ("reply", "robot", "expected"),
    [
        ({"forward_m": 0.75}, HABITAT_2022, ("forward",) * 3),
        ({"forward_m": np.float32(0.6), "turn_deg": -30}, STRETCH, ("right", "forward", "forward", "forward")),
        ({"turn_deg": 36, "forward_m": -0.2}, STRETCH, ("left", "left_small", "back")),
        ({"turn_deg": 40, "forward_m": 0.3}, HABITAT_2022, ("left", "turn 10deg forward 0.25m", "forward 0.05m")),
        ({"forward_m": -0.25}, HABITAT_2022, ("forward -0.25m",)),
        ({"waypoints": np.array([[0, 0], [0, 0.25]])}, HABITAT_2022, ("right", "right", "right", "forward")),
        ({"linear_mps": 0.2, "angular_dps": 15, "duration_s": 0.25}, HABITAT_2022, ("arc 0.05m 3.75deg",)),
        (["left", {"forward_m": 0.5}, "stop"], VLN_CE, ("left", "forward", "forward", "stop")),
        (np.array([1, 0]), VLN_CE, ("forward", "stop")),
        ({"action": [1, {"action": "left"}]}, VLN_CE, ("forward", "left")),
        ({"linear_mps": 0, "duration_s": 1}, VLN_CE, ("forward 0m",)),
        ({"waypoints": [[0, 0]]}, VLN_CE, ("forward 0m",)),
    ],
)
def test_reply_converts_to_steps(reply, robot, expected):
    assert parse_action(reply, robot, ("stop", "forward")) == expected


@given(robots, st.floats(-360, 360), st.floats(-20, 20))
def test_displacement_turns_before_translating(robot, turn_deg, forward_m):
    position, heading_deg = execute_reply({"forward_m": forward_m, "turn_deg": turn_deg}, robot)
    angle = math.radians(turn_deg)
    assert position == pytest.approx([forward_m * math.cos(angle), -forward_m * math.sin(angle)], abs=2e-4)
    assert heading_deg == pytest.approx(turn_deg, abs=1e-4)


@given(robots, st.lists(st.tuples(st.floats(-5, 5), st.floats(-5, 5)), min_size=1, max_size=8))
def test_waypoints_end_at_last_point(robot, waypoints):
    assert execute_reply({"waypoints": waypoints}, robot)[0] == pytest.approx(waypoints[-1], abs=1e-3)


@given(robots, st.floats(-1, 1), st.floats(-90, 90), st.floats(0.01, 4))
def test_velocity_matches_numerical_integration(robot, linear_mps, angular_dps, duration_s):
    reply = {"linear_mps": linear_mps, "angular_dps": angular_dps, "duration_s": duration_s}
    times = np.linspace(0, duration_s, 2001)
    angles = np.radians(angular_dps * times)
    expected = np.trapezoid(linear_mps * np.array([np.cos(angles), -np.sin(angles)]), times)
    position, heading_deg = execute_reply(reply, robot)
    assert position == pytest.approx(expected, abs=3e-3)
    assert heading_deg == pytest.approx(angular_dps * duration_s, abs=3e-3)


def test_actuation_noise_applies_to_metric_steps():
    arc = {"linear_mps": 0.1, "angular_dps": 10, "duration_s": 1}
    position, heading_deg = execute_reply(arc, HABITAT_2022, ActuationNoise(stride=2, left=0))
    assert (*position, heading_deg) == pytest.approx((0.2, 0, 0), abs=1e-3)
    drift = ActuationNoise(veer=math.radians(10))
    assert execute_reply(5 * [{"forward_m": 0.05}], HABITAT_2022, drift)[1] == pytest.approx(10)
    assert execute_reply("forward", HABITAT_2022, drift)[1] == pytest.approx(10)


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"forward_m": math.nan}, "forward_m = nan"),
        ({"forward_m": 75}, "forward_m = 75. It must be a number from -20 to 20"),
        ({"forward_m": 10**400}, "forward_m = 1000"),
        ({"forward_m": 10**5000}, "too large to print"),
        ({"forward_m": "0.5"}, "forward_m = '0.5'"),
        ({"forward_m": True}, "forward_m = True"),
        ({"forward_m": None}, "forward_m = None"),
        ({"turn_deg": np.float32("inf")}, "turn_deg = inf"),
        ({"forward_cm": 75}, "{'forward_cm': 75}"),
        ({"forward_m": 1, "waypoints": [[1, 0]]}, "A metric action has the keys"),
        ({}, "returned {}"),
        ({"waypoints": []}, "waypoints = []"),
        ({"waypoints": [0.5, 0]}, "waypoints[0] = 0.5"),
        ({"waypoints": [[1, 0, 0]]}, "waypoints[0] = [1, 0, 0]"),
        ({"waypoints": np.array([[1, 0], [2, np.nan]])}, "waypoints[1][1] = nan"),
        ({"waypoints": [[20, 0], [-20, 0]] * 100}, "over 10000 steps"),
        ({"linear_mps": 0.2}, "duration_s with linear_mps"),
        ({"linear_mps": 0.2, "duration_s": -1}, "duration_s = -1"),
        ({"linear_mps": 5, "duration_s": 10}, "linear_mps * duration_s = 50"),
        ([], "returned []"),
        (["left"] * 1001, "not 1001"),
        (["left", ["right"]], "returned ['right']"),
        (["stop", "foward"], "'foward'. Did you mean 'forward'?"),
        ([0.5, 0.1], "returned 0.5"),
        ("x" * 5000, "Unknown action 'xxx"),
        (None, "returned None"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_invalid_reply_error_names_value(reply, message):
    with pytest.raises(InputError, match=re.escape(message)) as error:
        parse_action(reply, HABITAT_2022)
    assert len(str(error.value)) < 500


@given(
    st.recursive(
        st.none() | st.floats() | st.integers() | st.sampled_from(["left", "stop", ""]),
        lambda values: (
            st.lists(values, max_size=3)
            | st.dictionaries(st.sampled_from(["action", "forward_m", "waypoints", "duration_s", "linear_mps"]), values)
        ),
    )
)
def test_arbitrary_reply_gives_steps_or_input_error(reply):
    try:
        steps = parse_action(reply, HABITAT_2022)
    except InputError:
        return
    assert steps
    assert np.isfinite([compute_motion(step, HABITAT_2022) for step in steps]).all()


def test_discrete_world_accepts_only_whole_steps():
    assert parse_action({"turn_deg": 60}, HABITAT_2022, allows_metric=False) == ("left", "left")
    with pytest.raises(InputError, match=r"0\.3.*whole steps of 0\.25 m and 30 degrees"):
        parse_action({"forward_m": 0.3}, HABITAT_2022, allows_metric=False)
