"""Tests the policy's components against ground truth, and the bundled weights end to end."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import navstress
from navstress.agents.policy.actor import FEATURE_SIZE, HIDDEN_SIZE, STOP_INDEX, Actor, ActorStep, compute_log_probs
from navstress.agents.policy.agent import (
    PolicyAgent,
    RlPolicyAgent,
    get_default_weights_path,
    sample_actions,
)
from navstress.agents.policy.cameras import CAMERA_SENSORS, INPUT_SIZE
from navstress.agents.policy.encoder import CLASSES, EMBEDDING_SIZE, EncoderOutput
from navstress.agents.policy.frame_features import FrameFeatures, extract_frame_features
from navstress.agents.policy.instruction_encoder import INSTRUCTION_GOALS
from navstress.agents.policy.model import PolicyModel, PolicyRunner
from navstress.agents.policy.state import PolicyState
from navstress.core.contracts import ObservationRequest
from navstress.core.errors import InputError
from navstress.core.records import Conditions, Pose, RolloutSpec
from navstress.core.robot import STRETCH
from navstress.core.stretch_arm import ArmState, transform_to_world
from navstress.perception.inference import InferenceNetwork
from navstress.perception.layers import get_default_device, to_input_tensor
from navstress.runner.planner import plan_run
from navstress.sim.scene_instance import compute_grasp_point
from navstress.sim.world import SimWorld
from navstress.tasks.episodes import task_episodes
from navstress.tasks.fetch import sample_objects
from navstress.training.policy.encoder_dataset import EncoderDatasetRenderer
from navstress.utils.arithmetic import pin_cuda_arithmetic
from tests.support.apartment_scene import APPLE, make_apartment_world, spawn_body
from tests.support.rollouts import run_rollouts


@pytest.fixture(scope="module")
def world():
    return SimWorld(STRETCH, INPUT_SIZE)


@pytest.fixture(scope="module")
def apartment():
    return make_apartment_world()


def make_rollout_specs(world, task, count):
    episodes = task_episodes(task, STRETCH, range(count), world.stage, homes=["test-0", "test-1"])
    return [RolloutSpec(episode) for episode in episodes]


def count_successes(world, agent, task, episode_count):
    rollouts = run_rollouts(world, agent, make_rollout_specs(world, task, episode_count))
    return sum(rollout.success for rollout in rollouts)


def make_frame_features(goal):
    return FrameFeatures(
        np.array(goal), np.zeros((0, 2)), np.zeros(124), np.zeros(47), np.zeros(EMBEDDING_SIZE), np.zeros(4)
    )


def test_frame_features_localize_goal_from_ground_truth(world):
    scene = world.stage("train-1")
    basketball = sample_objects(scene, "basketball", np.random.default_rng(0))[0]
    goal_index = INSTRUCTION_GOALS.index("basketball")
    x, z = scene.get_grasp_positions(basketball.position).tolist()[0]
    bearing = Pose(x, z, 0).bearing_of(basketball.position[::2])
    for camera_index, heading in ((0, bearing + 0.3), (1, bearing + 1.3)):
        pose = Pose(x, z, heading, STRETCH.camera_pitch)
        (sample,) = EncoderDatasetRenderer(scene).render_labeled_samples(
            [basketball], [(pose, ArmState(), camera_index)]
        )
        class_logits = 20.0 * (sample["classes"] >> np.arange(len(CLASSES))[:, None, None] & 1) - 10
        arrays = (class_logits, sample["points"], np.zeros(EMBEDDING_SIZE), sample["runs"], np.zeros(4))
        encoding = EncoderOutput(*(torch.tensor(array, dtype=torch.float32)[None] for array in arrays))
        (features,) = extract_frame_features(encoding, [goal_index], [camera_index])
        probability, forward, right, height = features.goal
        assert probability > 0.99
        position = np.insert(transform_to_world(*pose[:3], forward, right), 1, height)
        assert position == pytest.approx(compute_grasp_point(basketball.position), abs=0.01)


def test_actor_step_matches_forward():
    torch.manual_seed(0)
    actor = Actor()
    features = torch.randn(3, 5, FEATURE_SIZE)
    lstm_states = torch.randn(3, 2, HIDDEN_SIZE)
    action_logits, success_logits = actor(features, lstm_states)
    for step in range(5):
        *outputs, lstm_states = ActorStep(actor)(features[:, step], lstm_states)
        expected = [compute_log_probs(action_logits[:, step]), success_logits[:, step].sigmoid()]
        torch.testing.assert_close(outputs, expected)


@pytest.fixture(scope="module")
def fetch_frames(world):
    """The frames of both cameras at 12 start poses, at light levels from 0.05 to 2."""
    bodies = [world.spawn(spec.episode, None) for spec in make_rollout_specs(world, "fetch", 12)]
    requests = [ObservationRequest(body, (0.05, 0.2, 1, 2)[index % 4], (), index) for index, body in enumerate(bodies)]
    observations = world.observe(requests, CAMERA_SENSORS)
    return torch.from_numpy(np.array([[observation[name] for name in CAMERA_SENSORS] for observation in observations]))


@pytest.mark.parametrize("name", ["policy", "policy-rl"])
def test_inference_encoder_matches_torch(fetch_frames, name):
    encoder = PolicyModel.load(get_default_weights_path(name)).encoder
    images = to_input_tensor(fetch_frames.flatten(0, 1)).to(get_default_device())
    camera_indices = torch.arange(len(images), device=images.device) % 2
    with pin_cuda_arithmetic():
        expected = encoder(images, camera_indices)
    network = InferenceNetwork(encoder, 16)
    for inputs in (images, fetch_frames.flatten(0, 1).permute(0, 3, 1, 2)):
        torch.testing.assert_close(network(inputs, camera_indices), expected, rtol=0, atol=3e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_policy_outputs_are_independent_of_batch(fetch_frames, dtype):
    model = PolicyModel.load(get_default_weights_path("policy"))
    model.encoder.to(dtype)
    runner = PolicyRunner(model, 4)
    instructions = ["Find an apple and pick it up.", "Find a bed.", "Go to all 4 rooms in the house."] * 4

    def run_steps(indices):
        states = [model.create_state(instructions[index]) for index in indices]
        for frames in (fetch_frames[indices], fetch_frames.flip(0)[indices]):
            images = torch.cat([pair[: state.camera_count] for pair, state in zip(frames, states, strict=True)])
            outputs = runner.forward_step(states, images, [False] * len(states))
            for state, probability, lstm_state in zip(states, *outputs[2:], strict=True):
                state.update_state(float(probability), lstm_state, "forward")
        return outputs

    expected = run_steps(list(range(12)))
    for indices in (*([index] for index in range(12)), [7, 3], [11, 0, 5, 4, 9, 2, 6], list(range(12))[::-1] * 5):
        for actual_array, expected_array in zip(run_steps(indices), expected, strict=True):
            np.testing.assert_array_equal(actual_array, expected_array[indices])


@pytest.mark.parametrize(("stop_probability", "expected_stop_rate"), [(0.4, 0), (0.9, 0.9)])
def test_action_sampling_masks_improbable_stop(stop_probability, expected_stop_rate):
    def make_distribution(stop_mass):
        return [stop_mass, 0.75 * (1 - stop_mass), 0.25 * (1 - stop_mass)]

    action_indices = [STOP_INDEX, 0, 1]
    probabilities = torch.full((20,), 1e-9)
    probabilities[action_indices] = torch.tensor(make_distribution(stop_probability))
    log_probs = compute_log_probs(probabilities.log()).numpy()
    rng = np.random.default_rng(0)
    frequencies = np.bincount(sample_actions(log_probs, rng.gumbel(size=(4000, 20))), minlength=20) / 4000
    assert frequencies[action_indices] == pytest.approx(make_distribution(expected_stop_rate), abs=0.02)


@given(actions=st.lists(st.sampled_from(["forward", "back", "left", "right_small"]), max_size=6))
def test_policy_state_tracks_goal_out_of_view(apartment, actions):
    goal_point = (-1.1, -1.5)
    body = spawn_body(apartment, "fetch", Pose(1, -1.5, -math.pi / 2), "apple", objects=[APPLE])
    state = PolicyState(INSTRUCTION_GOALS.index("apple"), 0)
    features = state.build_features([make_frame_features([1, 2.1, 0, 0.7])], holding=False)
    for action in ["left", *actions]:
        state.update_state(1, state.lstm_state, action)
        body.step(action)
        features = state.build_features([make_frame_features([0, 0, 0, 0])], holding=False)
    bearing = body.pose.bearing_of(goal_point)
    distance = math.dist(body.pose[:2], goal_point)
    expected_features = [math.cos(bearing), -math.sin(bearing), math.tanh(distance / 3), 0.7]
    assert features[-14:-10] == pytest.approx(expected_features, abs=2e-3)


@pytest.mark.parametrize(
    ("instruction", "expected_goal"),
    [
        ("Please find me the COUCH!", "sofa"),
        ("navigate to a television", "tv"),
        ("locate an atomizer and grasp that atomizer", "spray_bottle"),
        ("Go to all 4 rooms in the house. Indicate when you have seen a new room and when you are done", ""),
    ],
)
def test_instruction_encoder_classifies_paraphrases(instruction, expected_goal):
    state = PolicyModel.load(get_default_weights_path("policy")).create_state(instruction)
    assert INSTRUCTION_GOALS[state.goal_index] == expected_goal


def test_policy_rejects_invalid_input(tmp_path):
    with pytest.raises(InputError, match="recognizes no goal in the instruction 'Find a mug"):
        PolicyAgent().reset("Find a mug.", 0)
    with pytest.raises(InputError, match="Fetch instruction, but task='objectnav'"):
        PolicyAgent(task="objectnav").reset("Find an apple and pick it up.", 0)
    torch.save({"code": print}, tmp_path / "pickle.safetensors")
    with pytest.raises(InputError, match="does not hold a policy"):
        PolicyAgent(tmp_path / "pickle.safetensors")
    weights = load_file(get_default_weights_path("policy"))
    weights["encoder.places"][0, 0, 0, 0] = torch.nan
    save_file(weights, tmp_path / "nan.safetensors")
    with pytest.raises(InputError, match="NaN or infinite"):
        PolicyAgent(tmp_path / "nan.safetensors")
    with pytest.raises(InputError, match="task for policy"):
        navstress.run(agent="policy", task="route", episodes=1, workers=0, out=tmp_path / "run")


@pytest.mark.parametrize("agent_class", [PolicyAgent, RlPolicyAgent])
def test_bundled_policy_solves_objectnav_from_rgb(world, agent_class):
    assert get_default_weights_path(agent_class.name).stat().st_size < 10e6
    assert set(agent_class().sensors) == {"rgb", "rgb_arm", "holding"}
    agent = agent_class(task="objectnav")
    assert agent.sensors == ("rgb",)
    assert count_successes(world, agent, "objectnav", episode_count=8) >= 5


@pytest.mark.parametrize("task", ["fetch", "roomvisit"])
def test_policy_solves_fetch_and_roomvisit(world, task):
    assert count_successes(world, PolicyAgent(task=task), task, episode_count=6) >= 2


def test_policy_rollout_is_independent_of_batch(world):
    (spec,) = make_rollout_specs(world, "objectnav", 1)
    other_specs = [RolloutSpec(spec.episode, Conditions(level), 1) for level in (0.9, 1.1, 1.2)]
    (single_rollout,) = run_rollouts(world, PolicyAgent(task="objectnav", batch=2), [spec])
    assert run_rollouts(world, PolicyAgent(task="objectnav", batch=2), [*other_specs, spec])[-1] == single_rollout


def test_covered_policy_ignores_frames():
    agent = PolicyAgent(task="objectnav", covered=True)
    agent.reset("Find a bed.", 0)
    forked_agent = agent.fork()
    rng = np.random.default_rng(0)
    for _ in range(20):
        first_frame, second_frame = rng.integers(256, size=(2, 224, 384, 3), dtype=np.uint8)
        assert agent.act({"rgb": first_frame}) == forked_agent.act({"rgb": second_frame})


def test_agent_module_does_not_import_torch():
    program = "import sys, navstress.agents.policy.agent; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_policy_passes_agent_check(tmp_path):
    assert navstress.check("policy", out=tmp_path).exit_status == 0


@pytest.mark.parametrize(("has_bfloat16", "expected_precision"), [(True, "bfloat16"), (False, "float32")])
def test_plan_records_resolved_precision(monkeypatch, has_bfloat16, expected_precision):
    monkeypatch.setattr("navstress.perception.layers.has_bfloat16", lambda: has_bfloat16)
    monkeypatch.setattr("navstress.perception.hardware._has_gpu_driver", lambda: True)
    (plan,) = plan_run(None, "policy", None, world=None)
    assert plan.identity["agent arguments"]["precision"] == expected_precision
    assert plan.worker_spec.agent.arguments["precision"] == expected_precision
