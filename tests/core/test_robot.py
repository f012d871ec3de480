"""Tests the presets, and robots that are given by numbers."""

import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from navstress.core.errors import InputError
from navstress.core.robot import HABITAT_2022, ROBOTS, VLN_CE, get_robot
from navstress.tasks.registry import get_task_spec


@pytest.mark.parametrize(
    ("name", "resolution", "fov_deg", "turn_deg"),
    [
        ("navid", (640, 480), 90, 30),
        ("uni-navid", (640, 480), 120, 30),
        ("navila", (512, 512), 90, 15),
        ("streamvln", (640, 480), 79, 15),
    ],
)
def test_preset_matches_published_configuration(name, resolution, fov_deg, turn_deg):
    robot = get_robot(name)
    assert (robot.height, robot.radius, robot.camera_height, robot.stride) == (1.5, 0.1, 1.25, 0.25)
    assert robot.resolution == resolution
    assert (math.degrees(robot.horizontal_fov), math.degrees(robot.turn)) == pytest.approx((fov_deg, turn_deg))


def test_numbers_override_base_robot():
    robot = get_robot({"height_m": 1.5, "fov_deg": 131, "pitch_deg": -26, "radius_m": 0.17, "step_m": 0.5})
    assert (robot.height, robot.camera_height, robot.radius, robot.stride) == (1.5, 1.5, 0.17, 0.5)
    assert (robot.horizontal_fov, robot.camera_pitch) == (math.radians(131), math.radians(-26))
    assert robot.turn == HABITAT_2022.turn
    assert get_robot({"base": "vln-ce", "fov_deg": 120}).name == "vln-ce(fov_deg=120)"
    assert get_robot({"base": "vln-ce", "fov_deg": 90}) is VLN_CE
    assert get_robot({"camera_height_m": 1.25}).height == 1.25


@given(
    st.fixed_dictionaries(
        {"base": st.sampled_from(list(ROBOTS))},
        optional={
            "height_m": st.floats(0.1, 2),
            "fov_deg": st.floats(20, 150),
            "pitch_deg": st.floats(-60, 60),
            "turn_deg": st.floats(1, 90),
        },
    )
)
def test_robot_name_round_trips(table):
    robot = get_robot(table)
    assert get_robot(robot.name) == robot
    assert re.fullmatch(r"[\w-]+", get_task_spec("pointnav", robot).id_prefix)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"fov": 90}, "'fov'. Did you mean 'fov_deg'?"),
        ({"fov_deg": 1.57}, "robot.fov_deg must be a number from 20 to 150, not 1.57"),
        ({"step_m": math.nan}, "not nan"),
        ({"height_m": "tall"}, "not 'tall'"),
        ({"height_m": 1, "camera_height_m": 1.5}, "camera_height_m = 1.5 is above robot.height_m = 1"),
        ({"min_depth_m": 6}, "min_depth_m = 6 must be below max_depth_m = 5"),
        ({"base": "navidd"}, "Did you mean 'navid'?"),
        ("navid(fov_deg=wide)", "Unknown robot"),
    ],
)
def test_invalid_robot_error_names_value(spec, message):
    with pytest.raises(InputError, match=re.escape(message)):
        get_robot(spec)
