"""Poses, tasks and episode files in scenes with several storeys."""

import copy
import json
import math
import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from pydantic import TypeAdapter

from navstress.core.errors import InputError
from navstress.core.records import Episode, Pose, Rollout
from navstress.core.redaction import redact_record
from navstress.core.robot import HABITAT_2022, STRETCH, Resolution, get_robot
from navstress.imaging.sensor_model import SensorModel
from navstress.runner.episode_source import _normalize_episode
from navstress.scenes.importers import SceneSettings, load_scene
from navstress.sim.patch_target import SimPatchTarget
from navstress.sim.world import SimWorld
from navstress.tasks.datasets.loader import read_episodes
from navstress.tasks.episodes import task_episodes
from navstress.tasks.route_directions import Climb
from navstress.tasks.route_stairs import describe_route
from tests.support.apartment_scene import get_observation, run_expert, spawn_body
from tests.support.paths import SCENE_FILES
from tests.support.two_storey_house import STAIR_RUN, STOREY_HEIGHT, add_block, build_two_storey_house

BELOW_THE_BED = Pose(8, 2.8, math.pi)
CLIMBING_STRETCH = get_robot({"base": "stretch", "max_climb_m": 0.2})


@cache
def make_world(path, robot=HABITAT_2022, **scene_settings):
    scene = load_scene(path, SceneSettings(baked_light=True, **scene_settings))
    return SimWorld(robot, Resolution(64, 48), load_scene=lambda name: scene)


@pytest.fixture(scope="module")
def house_file(tmp_path_factory):
    return build_two_storey_house().write(tmp_path_factory.mktemp("house") / "house.glb")


@pytest.fixture(scope="module")
def house(house_file):
    return make_world(house_file, HABITAT_2022)


def test_pose_keeps_its_height_and_unpacks_to_four_values():
    pose = Pose(1.0, 2.0, 0.5, y=2.8)
    x, z, heading, pitch = pose
    assert pose != Pose(x, z, heading, pitch) == (1, 2, 0.5, 0)
    copies = [pose.ahead(0), pose._replace(x=1), copy.replace(pose), pickle.loads(pickle.dumps(pose))]
    assert [*copies, Pose.from_values(pose)] == [pose] * 5 and repr(pose).endswith("pitch=0.0, y=2.8)")


def test_only_nonzero_heights_are_stored():
    rollout, adapter = Rollout(True, poses=(Pose(1.0, 2.0, 0.5), Pose(1.0, 2.0, 0.5, y=2.8))), TypeAdapter(Rollout)
    text = adapter.dump_json(redact_record(rollout))
    assert json.loads(text)["poses"] == [[1, 2, 0.5, 0], [1, 2, 0.5, 0, 2.8]]
    assert adapter.validate_json(text) == rollout


def test_runner_keeps_the_start_height():
    episode = Episode("0", "flat", "bed", "", Pose(1.0, 2.0, 0.5, y=2.8))
    assert _normalize_episode(episode, "world") == episode


def test_geodesic_distance_follows_the_stairs(house):
    stage = house.stage("flat")
    assert stage.navigation_grid.storey_heights == (0, STOREY_HEIGHT)
    expected = 0.6 + math.hypot(STAIR_RUN + 0.25, STOREY_HEIGHT) + 0.3
    assert stage.get_distance_to_point((5.375, 0.5), Pose(0.475, 0.5, 0), 2.8) == pytest.approx(expected, rel=0.02)


def test_goal_on_another_storey_needs_the_stairs(house):
    body = spawn_body(house, "objectnav", BELOW_THE_BED, "bed")
    body.step("stop")
    success, metrics = body.outcome()
    assert not success and metrics["distance_to_goal"] > 15
    body = spawn_body(house, "objectnav", BELOW_THE_BED, "bed")
    success, metrics = run_expert(body)
    assert success and metrics["spl"] > 0.85 and body.pose.y == STOREY_HEIGHT
    assert np.abs(np.diff([pose.y for pose in body.path])).max() == pytest.approx(0.175)


def test_camera_rises_with_the_robot(house):
    downstairs, upstairs = (spawn_body(house, "objectnav", Pose(8.1, 3.3, math.pi, y=y), "bed") for y in (0, 2.8))
    depths = [get_observation(house, body, "depth")["depth"][32, 32] for body in (downstairs, upstairs)]
    assert depths == pytest.approx([1, 1.5], abs=0.03)  # The table's side, and the top of the bed above it
    downstairs.pose = upstairs.pose
    assert get_observation(house, downstairs, "camera_pose")["camera_pose"][2, 3] == pytest.approx(2.8 + 0.88)


@pytest.mark.parametrize(
    ("task", "robot"),
    [
        ("pointnav", HABITAT_2022),
        ("imagenav", HABITAT_2022),
        ("objectnav", CLIMBING_STRETCH),
        ("fetch", CLIMBING_STRETCH),
    ],
)
def test_expert_solves_generated_episodes_across_storeys(house_file, task, robot):
    world = make_world(house_file, robot)
    bodies = [world.spawn(episode, 1) for episode in task_episodes(task, robot, range(6), world.stage, homes=["flat"])]
    assert all(run_expert(body)[0] for body in bodies)
    assert any(body.pose.y - body.start.y > 2 for body in bodies)


def test_goal_image_is_taken_on_the_goal_storey(house):
    details = {"goal_point": [8.1, 3.3], "goal_height": 2.8, "goal_heading": math.pi}
    body = spawn_body(house, "imagenav", BELOW_THE_BED, **details)
    goal_image = get_observation(house, body, "image_goal")["image_goal"]
    body.pose = Pose(8.1, 3.3, math.pi, y=2.8)
    assert np.abs(goal_image.astype(int) - get_observation(house, body, "rgb")["rgb"]).mean() < 4


def test_route_directions_name_the_stairs(house):
    directions, waypoints = describe_route(house.stage("flat"), "plant", Pose(3, 3, math.pi))
    assert [step for step in directions.steps if isinstance(step, Climb)] == [("up", "stairs")]
    assert (waypoints[0][1], waypoints[-1][1]) == (0, STOREY_HEIGHT)


def test_stretch_stays_on_its_storey(house_file):
    stage = make_world(house_file, STRETCH).stage("flat")
    assert stage.get_goal_positions("sofa") and not stage.get_goal_positions("bed")
    assert "such as 2.80 m" in stage.navigation_grid.notes[0]


def test_patch_views_are_on_the_target_storey(house):
    stage = house.stage("flat")
    level = SimPatchTarget(stage, "bed", Resolution(64, 48), SensorModel()).get_floor_level(
        *stage.scene.find_instances("bed")
    )
    assert level.height == STOREY_HEIGHT and level.is_navigable((8, 3)) and not level.is_navigable((3, 0.5))


def test_episode_file_heights_are_those_of_the_scene_file(house_file, tmp_path):
    path = [[5.5, 2.8, 0.5], [4.95, 2.8, 0.5], [0.9, 0, 0.5], [0.7, 0, 2.5], [5, 0, 2.5]]
    record = {"scene": "flat", "start": {"x": 5.5, "y": 2.8, "z": 2}, "instruction": "Go down.", "reference_path": path}
    (tmp_path / "episodes.jsonl").write_text(json.dumps(record))
    (episode,) = read_episodes(tmp_path / "episodes.jsonl")
    body = make_world(house_file, floor=2.8).spawn(episode, None)
    success, metrics = run_expert(body)
    assert success and metrics["ndtw"] > 0.8
    assert (body.start.y, body.pose.y) == pytest.approx((0, -2.8), abs=0.01)


def test_episode_file_rejects_mixed_positions(tmp_path):
    record = {
        "scene": "a",
        "start": [0, 0, 0],
        "instruction": "Go.",
        "goal_point": [1, 2, 3],
        "reference_path": [[1, 3]],
    }
    (tmp_path / "episodes.jsonl").write_text(json.dumps(record))
    with pytest.raises(InputError, match=r"must be all \[x, z\], or all \[x, y, z\]"):
        read_episodes(tmp_path / "episodes.jsonl")


def test_gallery_above_the_step_limit_is_refused():
    world = make_world(SCENE_FILES / "other_storey_a.gltf")
    with pytest.raises(InputError, match="No bed can be reached"):
        task_episodes("objectnav", world.robot, range(3), world.stage, homes=["flat"], goals=["bed"])
    assert "Set world.robot.max_climb_m" in world.stage("flat").navigation_grid.notes[0]


def test_gallery_is_reached_only_by_its_stairs():
    world = make_world(SCENE_FILES / "other_storey_a.gltf", get_robot({"max_climb_m": 0.2}))
    stage = world.stage("flat")
    assert (stage.navigation_grid.heights[stage.get_goal_distances("bed") == 0] == 2.8).all()
    assert run_expert(spawn_body(world, "objectnav", Pose(4.5, 2, 0), "bed"))[0]


@pytest.mark.parametrize(
    ("file_name", "verb"), [("episode_storey_a.jsonl", "starts"), ("episode_storey_b.json", "ends")]
)
def test_episode_on_an_unconnected_storey_is_refused(file_name, verb):
    (episode,) = read_episodes(SCENE_FILES / file_name)
    with pytest.raises(InputError, match=rf"{verb} at .*a height of 2\.8 m.*world\.floor"):
        make_world(SCENE_FILES / "two_storeys.gltf").spawn(episode, None)


def test_floor_setting_selects_an_unconnected_storey():
    (episode,) = read_episodes(SCENE_FILES / "episode_storey_a.jsonl")
    world = make_world(SCENE_FILES / "two_storeys.gltf", floor=2.8)
    assert run_expert(world.spawn(replace(episode, goal="bed"), None))[0]


def test_start_without_a_height_is_not_moved_upstairs(house):
    with pytest.raises(InputError, match="cannot stand in flat at a height of 0 m"):
        house.spawn(Episode("0", "flat", "bed", "", Pose(3, 5.9, 0)), None)


def test_start_without_a_height_is_on_the_storey_of_its_reference_path(house, tmp_path):
    path = [[8, 2.8, 3.5], [8, 2.8, 5]]
    record = {"scene": "flat", "start": [8, 3, 0], "instruction": "Go forward.", "reference_path": path}
    (tmp_path / "episodes.jsonl").write_text(json.dumps(record))
    (episode,) = read_episodes(tmp_path / "episodes.jsonl")
    assert house.spawn(episode, None).start.y == STOREY_HEIGHT


def test_patch_views_are_on_the_target_split_level(tmp_path):
    model = build_two_storey_house(riser_count=0)
    model["nodes"][1:] = [{} if node["translation"][1] > 2 else node for node in model["nodes"][1:]]
    for index in range(7):
        add_block(model, "Stairs", (1 + 0.3 * index, 0, 0), (6, 0.18 * (index + 1), 3))
    add_block(model, "Bed", (4.4, 1.26, 0), (6, 1.8, 2))
    stage = make_world(model.write(tmp_path / "split.glb")).stage("flat")
    target = SimPatchTarget(stage, "bed", Resolution(64, 48), SensorModel())
    assert target.get_floor_level(*stage.scene.find_instances("bed")).height == pytest.approx(1.26)


def test_start_in_a_separate_region_is_refused_with_the_cause():
    world = make_world(SCENE_FILES / "back_to_back_a.gltf")
    with pytest.raises(InputError, match=r"cannot stand in flat\. Walls, doors or narrow passages separate"):
        world.spawn(Episode("0", "flat", "bed", "", Pose(1.5, 4.5, 0)), None)
