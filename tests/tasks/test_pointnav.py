"""Tests PointNav, ImageNav and the geometry sensors, in a scene of known dimensions."""

import json
import math

import numpy as np
import pytest

from navstress.core.errors import InputError
from navstress.core.records import Pose
from navstress.core.robot import HABITAT_2022, get_robot
from navstress.envs.navigation_env import NavigationEnv
from navstress.tasks.datasets.loader import read_episodes
from navstress.tasks.episodes import task_episodes
from tests.support.apartment_scene import apply_actions, get_observation, make_apartment_world, run_expert, spawn_body

START = Pose(0.5, -2, 0)
CUSTOM_ROBOT = get_robot({"height_m": 1.4, "fov_deg": 110, "pitch_deg": -20, "step_m": 0.4, "turn_deg": 10})


@pytest.fixture(scope="module")
def world():
    return make_apartment_world(robot=HABITAT_2022, size=(64, 48))


@pytest.fixture(scope="module")
def custom_world():
    return make_apartment_world(robot=CUSTOM_ROBOT, size=(64, 48))


def test_point_goal_is_distance_and_left_bearing(world):
    body = spawn_body(world, "pointnav", START, goal_point=[1.5, -1], radius=0.2)
    assert get_observation(world, body, "point_goal")["point_goal"] == pytest.approx([math.sqrt(2), math.pi / 4])
    apply_actions(body, "left")
    assert get_observation(world, body, "point_goal")["point_goal"][1] == pytest.approx(math.radians(15))


@pytest.mark.parametrize("heading", np.linspace(-3, 3, 7))
@pytest.mark.parametrize("distance", [0.198, 0.202])
def test_success_agrees_with_point_goal_sensor(world, heading, distance):
    goal = START._replace(heading=heading).ahead(distance)[:2]
    body = apply_actions(spawn_body(world, "pointnav", START, goal_point=goal, radius=0.2), "stop")
    assert body.outcome()[0] == (distance < 0.2)


def test_goal_behind_wall_is_not_reached(world):
    body = spawn_body(world, "imagenav", Pose(0, -0.35, 0), goal_point=[0, 0.35], radius=1, goal_heading=0)
    success, metrics = apply_actions(body, "stop").outcome()
    assert not success
    assert metrics["distance_to_goal"] > 4


def test_image_goal_is_nominal_frame_at_goal_pose(custom_world):
    details = {"goal_point": [1, -2.5], "radius": 1, "goal_heading": -1.0}
    body = spawn_body(custom_world, "imagenav", START, **details)
    at_goal = spawn_body(custom_world, "imagenav", Pose(1, -2.5, -1.0), **details)
    dark = get_observation(custom_world, body, "rgb", "image_goal", level=0)
    np.testing.assert_array_equal(dark["image_goal"], get_observation(custom_world, at_goal, "rgb", seed=0)["rgb"])
    assert dark["image_goal"].mean() > 5 * dark["rgb"].mean()


@pytest.mark.parametrize(("sensor", "task"), [("point_goal", "pointnav"), ("image_goal", "imagenav")])
def test_goal_sensor_requires_its_task(world, sensor, task):
    with pytest.raises(InputError, match=f"reads {sensor}.*--task {task}"):
        get_observation(world, spawn_body(world, "route", START, goal_point=[1, -1]), sensor)


def test_intrinsics_and_camera_pose_unproject_depth_onto_room(custom_world):
    body = spawn_body(custom_world, "pointnav", Pose(1, -2, math.pi / 2), goal_point=[1, -1])
    apply_actions(body, *["right"] * 3, "forward", "right")
    observation = get_observation(custom_world, body, "depth", "intrinsics", "camera_pose")
    rows, columns = np.indices(observation["depth"].shape).reshape(2, -1)
    rays = np.linalg.solve(observation["intrinsics"], [columns, rows, np.ones_like(rows)])
    points = observation["camera_pose"] @ np.vstack([rays * observation["depth"].ravel(), np.ones_like(rows)])
    x, y, z = 1 + points[0], points[2], -2 - points[1]  # The start faces +x, so its left is -z.
    plane_distances = np.abs([y, y - 2.5, x - 3, z + 3, z - 3, z + 0.05, x - 2])
    assert plane_distances.min(axis=0).max() < 0.01
    assert (plane_distances[[0, 2, 5]] < 0.01).sum(axis=1).min() > 100


@pytest.mark.parametrize("task", ["pointnav", "imagenav"])
def test_expert_solves_generated_episodes(world, custom_world, task):
    for simulator in (world, custom_world):
        for episode in task_episodes(task, simulator.robot, range(4), simulator.stage, homes=["flat"]):
            body = simulator.spawn(episode, None)
            assert body.outcome()[1]["distance_to_goal"] >= 3
            success, metrics = run_expert(body)
            assert success
            assert metrics["spl"] > 0.8


def test_native_file_holds_point_and_image_goals(tmp_path):
    path = tmp_path / "episodes.jsonl"
    record = {"scene": "flat", "start": [0, -2, 0], "goal_point": [1, 2]}
    path.write_text(json.dumps(record) + "\n" + json.dumps(record | {"goal_heading": 0}))
    assert [episode.details for episode in read_episodes(path, "pointnav")] == [{"goal_point": [1, 2], "radius": 0.2}]
    path.write_text(json.dumps(record | {"goal_heading": 0}))
    assert read_episodes(path, "imagenav")[0].details == {"goal_point": [1, 2], "radius": 1, "goal_heading": 0}
    path.write_text(json.dumps(record | {"task": "imagenav"}))
    with pytest.raises(InputError, match="needs a goal_heading"):
        read_episodes(path)


@pytest.mark.parametrize(("task", "sensor"), [("pointnav", "point_goal"), ("imagenav", "image_goal")])
@pytest.mark.parametrize("observations", ["navstress", "habitat"])
def test_environment_spaces_contain_goal_sensors(world, task, sensor, observations):
    (episode,) = task_episodes(task, world.robot, [0], world.stage, homes=["flat"])
    sensors = (sensor, "intrinsics", "camera_pose")
    env = NavigationEnv(world, world.resolution, lambda _: episode, 1, sensors=sensors, observations=observations)
    observation, _ = env.reset(seed=0)
    assert env.observation_space.contains(observation)
    assert (sensor in observation) == (observations == "navstress")
