from dataclasses import replace

import numpy as np
import pytest

import navstress
from navstress.agents.mapper.reprojection import ReprojectedView
from navstress.agents.mapper.semantic_map import OBSTACLE, SemanticMap
from navstress.components.detector_loader import build_mapper
from navstress.core.contracts import Detection
from navstress.core.records import Conditions, Episode, Pose, RolloutSpec, Switching
from navstress.core.robot import HABITAT_2022, SMALL_OBJECTS, STRETCH, Resolution
from navstress.core.stretch_arm import transform_to_world
from navstress.perception.small_object_detector import SmallObjectDetector
from navstress.sim.world import SimWorld
from navstress.tasks.episodes import task_episodes
from tests.support.apartment_scene import APPLE, LAPTOP, get_observation, make_apartment_world, spawn_body
from tests.support.rollouts import run_rollouts

TABLE_VIEW_POSE = Pose(0.4, -1.7, -np.pi / 2)


@pytest.fixture(scope="module")
def apartment():
    return make_apartment_world(size=STRETCH.resolution)


def test_small_object_detector_classifies_and_localizes(apartment):
    body = spawn_body(apartment, "roomvisit", TABLE_VIEW_POSE, objects=[APPLE, LAPTOP])
    observation = get_observation(apartment, body, "rgb", "depth")
    detections = {
        SMALL_OBJECTS[detection.probabilities.argmax()]: detection
        for detection in SmallObjectDetector().detect_objects(**observation, robot=STRETCH)
        if detection.probabilities.max() > 0.5
    }
    assert set(detections) == {"apple", "laptop"}
    forward, height, right = detections["apple"].position
    x, z = transform_to_world(*TABLE_VIEW_POSE[:3], forward, right)
    assert (x, z, height) == pytest.approx((-1.1, -1.5, 0.7), abs=0.04)


def test_semantic_map_rectifies_pitched_camera(apartment):
    depth = get_observation(apartment, spawn_body(apartment, "roomvisit", TABLE_VIEW_POSE), "depth")["depth"]
    semantic_map = SemanticMap(STRETCH)
    semantic_map.add_frame(TABLE_VIEW_POSE, depth, [])
    x, z = semantic_map.get_cell_positions(np.argwhere(semantic_map.flags & OBSTACLE)).T
    is_table = (x > -2.8) & (z > -2.8) & (z < -0.3)
    assert (x[is_table].max(), z[is_table].min(), z[is_table].max()) == pytest.approx((-1, -2.5, -1.1), abs=0.06)


def test_reprojected_view_matches_target_camera(apartment):
    source = get_observation(apartment, spawn_body(apartment, "roomvisit", TABLE_VIEW_POSE), "rgb", "depth")
    target_world = make_apartment_world(robot=HABITAT_2022, size=(128, 96))
    target_body = spawn_body(target_world, "objectnav", TABLE_VIEW_POSE, "tv")
    expected_rgb = get_observation(target_world, target_body, "rgb")["rgb"]
    view = ReprojectedView(source["rgb"], source["depth"], STRETCH, HABITAT_2022, Resolution(128, 96))
    assert (np.abs(view.rgb.astype(int) - expected_rgb)[44:] < 8).mean() > 0.95


def test_reprojected_view_maps_box_to_source_frame():
    size = Resolution(128, 96)
    source_robot = replace(STRETCH, camera_pitch=0.0)
    # This offset moves a wall at 3 m up by 20 rows in the target camera's frame.
    height_offset = 20 * 3 / source_robot.compute_focal_length(size.width)
    target_robot = replace(source_robot, camera_height=source_robot.camera_height - height_offset)
    rgb, depth = np.zeros((96, 128, 3), np.uint8), np.full((96, 128), 3, np.float32)
    view = ReprojectedView(rgb, depth, source_robot, target_robot, size)
    assert view.to_source_frame(Detection("tv", 1, (40, 10, 80, 30))).box == (40, 30, 79, 49)


def test_mapper_fetch_uses_vision_and_forks_exactly(apartment):
    episode = Episode("mine", "flat", "apple", "", TABLE_VIEW_POSE, task="fetch", details={"objects": [APPLE, LAPTOP]})
    agent = build_mapper(robot="stretch")
    dila_without_switches = Conditions(switching=Switching("heading", limit=0))
    specs = [RolloutSpec(episode), RolloutSpec(episode, dila_without_switches)]
    clean_rollout, dila_rollout = run_rollouts(apartment, agent, specs)
    assert clean_rollout.success
    assert replace(clean_rollout, lamps_overhead=(), light_survey=()) == dila_rollout

    body = apartment.spawn(episode, None)
    agent.reset("", 0)
    forked_agent = None
    for step in range(20):
        observation = get_observation(apartment, body, *agent.sensors)
        if step == 3:
            forked_agent = agent.fork()
        action = agent.act(observation)
        body.step(action)
        assert forked_agent is None or forked_agent.act(observation) == action

    body = apartment.spawn(episode, None)
    agent.reset("", 0)
    for _ in range(clean_rollout.steps):
        action = agent.act(get_observation(apartment, body, *agent.sensors, level=0.0))
        body.step(action)
        assert not action.startswith("arm")


@pytest.mark.parametrize("task", ["objectnav", "fetch", "roomvisit"])
def test_mapper_solves_task_in_procedural_scene(task):
    world = SimWorld(STRETCH)
    (episode,) = task_episodes(task, STRETCH, [0], world.stage, homes=["train-8"])
    assert run_rollouts(world, build_mapper(robot="stretch"), [RolloutSpec(episode)])[0].success


def test_small_object_training_generalizes_to_validation_scene(tmp_path):
    settings = {"homes": 1, "validation_homes": 1, "arrangements": 10, "steps": 300}
    assert max(navstress.train("spotter", out=tmp_path, settings=settings).values()) > 0.3
    SmallObjectDetector(tmp_path / "spotter.safetensors")
    assert len((tmp_path / "spotter.csv").read_text().splitlines()) == 1 + 300
