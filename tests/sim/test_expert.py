"""`expert_action` is a pure function of the body's state, in every task."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from navstress.core.records import Pose
from navstress.core.robot import HABITAT_2022, STRETCH
from navstress.utils.importing import import_object
from tests.support.apartment_scene import APPLE, make_apartment_world, spawn_body
from tests.support.paths import REPOSITORY_ROOT

START = Pose(0.5, -2, 0.3)
ROUTE = {"goal_point": [-1, 2], "reference_path": [[0.5, -2], [2.5, -1.5], [2.5, 1.5], [-1, 2]]}
CASES = {
    "objectnav": (HABITAT_2022, "objectnav", "tv", {}),
    "objectnav-stretch": (STRETCH, "objectnav", "tv", {}),
    "fetch": (STRETCH, "fetch", "apple", {"objects": [APPLE]}),
    "roomvisit": (STRETCH, "roomvisit", "", {}),
    "route": (HABITAT_2022, "route", "", ROUTE),
    "route-stretch": (STRETCH, "route", "", ROUTE),
    "plug-in": (HABITAT_2022, "leave", "", {"rooms": [1]}),
}
STEP_COUNT = 70


@pytest.fixture(scope="module")
def worlds():
    own_tasks = {"leave": import_object(f"{REPOSITORY_ROOT}/examples/my_task.py:LeaveTheRoom")}
    return {robot: make_apartment_world(robot=robot, own_tasks=own_tasks) for robot in (HABITAT_2022, STRETCH)}


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=15)
@example(deviations={}, interval=5, offset=0)
@given(
    deviations=st.dictionaries(st.integers(0, STEP_COUNT), st.integers(0, 18), max_size=12),
    interval=st.integers(1, 20),
    offset=st.integers(0, 19),
)
def test_expert_action_is_independent_of_earlier_calls(worlds, case, deviations, interval, offset):
    robot, task, goal, details = CASES[case]
    every_step, some_steps = (spawn_body(worlds[robot], task, START, goal, **details) for _ in range(2))
    moves = [action for action in robot.actions if action != "stop"]
    for step in range(STEP_COUNT):
        expected = every_step.expert_action()
        if (step + offset) % interval == 0 or expected == "stop":
            assert [some_steps.expert_action(), some_steps.expert_action()] == [expected, expected], step
        if expected == "stop":
            break
        action = moves[deviations[step] % len(moves)] if step in deviations else expected
        every_step.step(action)
        some_steps.step(action)
