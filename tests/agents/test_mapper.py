import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import navstress
from navstress.agents.mapper import planner
from navstress.agents.mapper.agent import MapperAgent
from navstress.agents.mapper.semantic_map import OBSTACLE, WALL, SemanticMap
from navstress.components.detector_loader import load_detector
from navstress.core.contracts import Detection
from navstress.core.errors import InputError
from navstress.core.everyday_records import RealCamera
from navstress.core.records import Conditions, Pose, RolloutSpec, Switching
from navstress.core.robot import GOAL_CATEGORIES, HABITAT_2022
from navstress.core.rollout_state import make_observation_request
from navstress.perception.segmenter import DEFAULT_WEIGHTS_PATH, INPUT_SIZE, Segmenter
from navstress.sim.world import SimWorld
from navstress.tasks.episodes import generate_split_episodes
from navstress.training import segmenter as segmenter_training
from navstress.training import trainer
from navstress.training.segmentation_dataset import render_labeled_frames
from tests.support.rollouts import run_rollouts


class BlindDetector:
    def detect(self, images):
        return [[] for _ in images]


@pytest.fixture(scope="module")
def labeled_frames():
    return render_labeled_frames("test-0")


@pytest.fixture(scope="module")
def world():
    return SimWorld(resolution=INPUT_SIZE)


def test_bundled_segmenter_is_small_and_generalizes(labeled_frames):
    assert DEFAULT_WEIGHTS_PATH.stat().st_size <= 5_000_000
    category_ious = segmenter_training.compute_category_ious(Segmenter(), labeled_frames)
    assert np.mean(list(category_ious.values())) > 0.7


def test_segmenter_is_independent_of_batch_and_threads(labeled_frames):
    segmenter = Segmenter()
    images = labeled_frames[:11, ..., :3]
    batched_output = segmenter.predict_probabilities(images)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    single_outputs = np.concatenate([segmenter.predict_probabilities(image[None]) for image in images])
    torch.set_num_threads(thread_count)
    assert np.array_equal(batched_output, single_outputs)


@pytest.mark.parametrize("has_mask", [True, False])
def test_semantic_map_projects_detection(has_mask):
    # The robot faces +x from (1, 2). A wall 2 m ahead has a TV left of center, and 1 m on it spans 77.6 / 2 pixels.
    mask = np.zeros((96, 128), bool)
    mask[40:56, 25:45] = True
    detection = Detection("tv", 1, (25, 40, 45, 56), mask if has_mask else None)
    semantic_map = SemanticMap(HABITAT_2022)
    semantic_map.add_frame(Pose(1, 2, np.pi / 2), np.full((96, 128), 2, np.float32), [detection])
    x, z = semantic_map.get_cell_positions(np.argwhere(semantic_map.votes[1 + GOAL_CATEGORIES.index("tv")])).T
    assert (x.min(), x.max(), z.min(), z.max()) == pytest.approx((3, 3, 1, 1.5), abs=0.08)
    assert semantic_map.flags[semantic_map.get_cell_index((3, 2.5))] & OBSTACLE
    assert not semantic_map.flags[semantic_map.get_cell_index((2.5, 2))] & OBSTACLE


def test_semantic_map_ignores_mask_pixels_on_occluder():
    depth = np.full((96, 128), 3, np.float32)
    depth[:, :44] = 1.5
    mask = np.zeros((96, 128), bool)
    mask[40:56, 40:80] = True
    semantic_map = SemanticMap(HABITAT_2022)
    semantic_map.add_frame(Pose(0, 0, 0), depth, [Detection("chair", 1, (40, 40, 80, 56), mask)])
    assert semantic_map.get_cell_positions(np.argwhere(semantic_map.votes[1]))[:, 1] == pytest.approx(3)


def test_is_near_goal_requires_line_of_sight():
    flags = np.zeros((40, 40), np.uint8)
    goal_cells = np.array([[20, 26]])
    assert planner.is_near_goal(flags, goal_cells, 20, 15, 0.8)
    assert not planner.is_near_goal(flags, goal_cells, 20, 5, 0.8)
    flags[:, 22] = WALL
    assert not planner.is_near_goal(flags, goal_cells, 20, 15, 0.8)


def test_mapper_succeeds_only_with_detections(world):
    specs = [RolloutSpec(episode) for episode in generate_split_episodes("test", [0, 1, 25, 26, 50, 51], None)]
    rollouts = run_rollouts(world, MapperAgent(Segmenter(), 0.7), specs)
    assert sum(rollout.success for rollout in rollouts) >= 5
    (blind_rollout,) = run_rollouts(world, MapperAgent(BlindDetector(), 0.7), specs[:1])
    assert (blind_rollout.success, blind_rollout.steps, blind_rollout.error) == (False, 500, None)


@pytest.mark.parametrize(("pitch_deg", "height_m"), [(-3, 0), (0, -0.08)])
def test_mount_offset_blocks_the_floor_only_with_nominal_calibration(world, pitch_deg, height_m):
    (episode,) = generate_split_episodes("test", [0], None)
    body = world.spawn(episode, None)
    conditions = Conditions(camera=RealCamera(height_offset_m=height_m, pitch_offset_deg=pitch_deg))

    def count_blocked_floor_cells(robot):
        semantic_map = SemanticMap(robot)
        for _ in range(12):
            (observation,) = world.observe([make_observation_request(conditions, body, True, 0)], ["depth"])
            semantic_map.add_frame(body.pose, observation["depth"], [])
            body.step("left")
        points = semantic_map.get_cell_positions(np.argwhere(semantic_map.flags & OBSTACLE))
        return sum(map(body.stage.is_navigable, points.tolist()))

    camera_height = HABITAT_2022.camera_height + height_m
    calibrated_robot = replace(HABITAT_2022, camera_pitch=math.radians(pitch_deg), camera_height=camera_height)
    assert count_blocked_floor_cells(calibrated_robot) == 0
    assert count_blocked_floor_cells(HABITAT_2022) > 100


def test_mapper_annotates_highest_score_of_each_category():
    box = (0, 0, 10, 10)
    batch_detections = [
        [Detection("bed", 0.814, box), Detection("bed", 0.926, box), Detection("tv", 0.01, box)],
        [Detection("sofa", np.float32(0.41), box)],
        [],
    ]
    agent = MapperAgent(SimpleNamespace(detect=lambda images: batch_detections), threshold=0.7)
    forks = [agent.fork() for _ in batch_detections]
    images = {"rgb": np.zeros((24, 32, 3), np.uint8), "depth": np.ones((24, 32), np.float32)}
    agent.act_batch(forks, 3 * [images | {"gps": (0, 0), "compass": 0, "goal": "bed"}])
    assert [fork.step_annotations for fork in forks] == [{"bed": 0.93}, {"sofa": 0.41, "threshold": 0.7}, {}]


def test_mapper_is_independent_of_batching_and_lookahead(world):
    agent = MapperAgent(Segmenter(), 0.7)
    first_episode, second_episode = generate_split_episodes("test", [0, 1], None)
    dila_without_switches = Conditions(0.7, switching=Switching("heading", limit=0))
    specs = [
        RolloutSpec(second_episode, number=1),
        RolloutSpec(first_episode, dila_without_switches),
        RolloutSpec(first_episode, Conditions(0.7)),
        RolloutSpec(second_episode),
    ]
    batched_rollouts = run_rollouts(world, agent, specs)
    assert batched_rollouts[1] == batched_rollouts[2]
    assert batched_rollouts[0] != batched_rollouts[3]
    assert batched_rollouts == [run_rollouts(world, agent, [spec])[0] for spec in specs]


@pytest.mark.parametrize(
    ("detections", "expected_message"),
    [
        ([[Detection("couch", 1, (0, 0, 1, 1))]], "Choose from: chair"),
        ([[("sofa", 1, (0, 0, 1, 1))]], "list of navstress.Detection"),
        ([], "each of its 1 images"),
        ([[Detection("sofa", 1, (0, 0, 1, 1), np.ones((2, 2)))]], "the image's shape"),
    ],
)
def test_mapper_rejects_invalid_detections(detections, expected_message):
    agent = MapperAgent(SimpleNamespace(detect=lambda images: detections), 0.5)
    with pytest.raises(InputError, match=expected_message):
        agent.act({"rgb": np.zeros((8, 8, 3), np.uint8), "goal": "sofa"})


def test_mapper_rejects_threshold_below_min_score():
    with pytest.raises(InputError, match=r"from 0\.05 to 1, not 0\.02"):
        MapperAgent(SimpleNamespace(min_score=0.05), 0.02)


def test_load_detector_rejects_invalid_name_and_weights(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'detr'"):
        load_detector("detrr")
    torch.save({"code": print}, tmp_path / "pickle.safetensors")
    with pytest.raises(InputError, match="does not hold a segmenter"):
        load_detector(str(tmp_path / "pickle.safetensors"))


def test_segmenter_training_converges_and_resumes_exactly(tmp_path, monkeypatch):
    settings = {"homes": 1, "validation_homes": 1, "steps": 40, "batch": 4}
    weights_path = tmp_path / "segmenter.safetensors"
    navstress.train(out=tmp_path, settings=settings)
    expected_weights = weights_path.read_bytes()
    losses = np.loadtxt(tmp_path / "segmenter.csv", delimiter=",", skiprows=1)[:, 1]
    assert losses[-5:].mean() < 0.9 * losses[:5].mean()

    compute_losses = segmenter_training.compute_losses
    call_count = 0

    def compute_losses_with_interrupt(*arguments):
        nonlocal call_count
        call_count += 1
        if call_count == 35:
            raise KeyboardInterrupt
        return compute_losses(*arguments)

    (tmp_path / "segmenter.pt").unlink()
    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL", 30)
    monkeypatch.setattr(segmenter_training, "compute_losses", compute_losses_with_interrupt)
    with pytest.raises(KeyboardInterrupt):
        navstress.train(out=tmp_path, settings=settings)
    navstress.train(out=tmp_path, settings=settings)
    assert call_count == 45
    assert weights_path.read_bytes() == expected_weights
