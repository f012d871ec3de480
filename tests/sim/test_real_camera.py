"""Tests the real camera in the built-in world."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from navstress.core.everyday_records import Daylight, RealCamera, Surfaces
from navstress.core.records import CLEAN, Conditions, Decal, Episode, Placement, RolloutSpec, Switching
from navstress.core.robot import HABITAT_2022, Resolution
from navstress.core.rollout_state import make_observation_request
from navstress.envs.navigation_env import NavigationEnv
from navstress.imaging.camera_mounts import select_mounts
from navstress.imaging.decal import encode_texture
from navstress.imaging.real_camera import capture_with_numpy
from navstress.imaging.sensor_model import SensorModel
from navstress.runner.replay_renderer import replay_rollout
from navstress.sim.rendering.linear_capture import capture_linear
from navstress.sim.still_frames import capture_still
from navstress.sim.world import SimWorld
from tests.support.apartment_scene import APPLE, BESIDE_THE_APPLE, GRAB, apply_actions, make_apartment_world, spawn_body
from tests.support.rollouts import run_rollouts

SIZE = Resolution(64, 48)
SENSORS = ("rgb", "depth")
REAL_CAMERA = Conditions(camera=RealCamera())
ALL_FACTORS = Conditions(
    daylight=Daylight(sky_lux=8000, sun_lux=60_000),
    surfaces=Surfaces(1, 1, mirrors=True),
    camera=RealCamera(stereo_depth=True, height_offset_m=0.05, pitch_offset_deg=-3),
)


class FrameDrivenAgent:
    """Turns in a direction that depends on every pixel, so that its actions differ if any frame does."""

    sensors = SENSORS

    def reset(self, instruction, seed):
        self.step_count = 0

    def act(self, observation):
        self.step_count += 1
        return "stop" if self.step_count > 16 else self.select_action(observation)

    @staticmethod
    def select_action(observation):
        checksum = int(observation["rgb"].sum()) + int(observation["depth"].view(np.uint32).sum())
        return ("left", "right", "forward")[checksum % 3]


@pytest.fixture(scope="module")
def small_world(world):
    small_world = SimWorld(resolution=SIZE)
    small_world.stage = world.stage
    return small_world


@pytest.fixture(scope="module")
def episode(small_world):
    return Episode("e", "test-0", "tv", "Find a TV.", small_world.stage("test-0").random_pose(np.random.default_rng(0)))


def observe(world, body, conditions, sensors=SENSORS, seed=1):
    return world.observe([make_observation_request(conditions, body, True, seed)], sensors)[0]


def is_same_observation(first, second):
    return all(np.array_equal(first[name], second[name]) for name in first)


@pytest.mark.usefixtures("world")
@given(st.integers(1, 20), st.integers(1, 20), st.floats(0.01, 30))
def test_compiled_sensor_matches_numpy(width, height, exposure):
    luminance = np.random.default_rng(0).uniform(0, 70 / exposure, (3, height, width)).astype(np.float32)
    sensor = SensorModel(full_well=1e12).apply_exposure(exposure)
    sensor = replace(sensor, gain=sensor.gain * np.array([0.7, 1, 2]))
    assert (
        np.abs(capture_linear(luminance, sensor, 1).astype(int) - capture_with_numpy(luminance, sensor, 1)).max() <= 1
    )


def test_frames_do_not_depend_on_batch_or_lookahead(small_world, episode):
    all_conditions = (ALL_FACTORS, CLEAN, replace(REAL_CAMERA, level=0.1))
    batch = [make_observation_request(item, small_world.spawn(episode, None), True, 1) for item in all_conditions]
    alone = [request._replace(body=small_world.spawn(episode, None)) for request in batch]
    for action in ("left", "forward", "right"):
        observations = small_world.observe([*batch, *(request._replace(level=0) for request in batch)], SENSORS)
        small_world.adapt_to(batch)
        for request, observation in zip(alone, observations, strict=False):
            assert is_same_observation(observation, small_world.observe([request], SENSORS)[0])
            small_world.adapt_to([request])
        for request in batch + alone:
            request.body.step(action)


def test_replay_reproduces_frames_even_if_it_skips_some(small_world, episode):
    trial = RolloutSpec(episode, replace(ALL_FACTORS, switching=Switching("heading")))
    (rollout,) = run_rollouts(small_world, FrameDrivenAgent(), [trial])
    assert rollout.steps == 17 and rollout.switch_count
    for step, request in enumerate(replay_rollout(small_world, trial, rollout, 0)):
        if step % 2:
            assert FrameDrivenAgent.select_action(small_world.observe([request], SENSORS)[0]) == rollout.actions[step]


def test_gymnasium_env_gives_frames_of_world(small_world, episode):
    env = NavigationEnv(small_world, SIZE, lambda _: episode, 1, sensors=["rgb"], render_mode="rgb_array")
    env.reset(seed=0)
    observation, body = env.set_conditions(ALL_FACTORS), small_world.spawn(episode, None)
    for action in ("left", "left", "forward"):
        request = make_observation_request(ALL_FACTORS, body, True, env._noise_seed)
        assert is_same_observation(observation, small_world.observe([request], ["rgb"])[0])
        assert np.array_equal(env.render(), observation["rgb"])
        small_world.adapt_to([request])
        body.step(action)
        observation = env.step(env.action_names.index(action))[0]


def test_mount_offsets_move_camera_and_labels_but_not_pose(small_world, episode):
    body = small_world.spawn(episode, None)
    body.step("look_down")
    pose, conditions = body.pose, Conditions(camera=RealCamera(height_offset_m=0.1, pitch_offset_deg=-5))
    floor_depth = observe(small_world, body, conditions)["depth"][-1, 32]
    slope = 23.5 / HABITAT_2022.compute_focal_length(64)
    assert floor_depth == pytest.approx(0.98 / (math.sin(math.radians(35)) + slope * math.cos(math.radians(35))), 0.02)
    assert body.pose == pose

    body.step("look_up")
    request = make_observation_request(conditions, body, True, 1)
    _, still = capture_still(body.stage, body.pose, conditions, 1, SIZE)
    assert np.array_equal(small_world.classes_in(request), body.stage.instance_classes[still.instance[0]])
    assert np.array_equal(observe(small_world, body, conditions)["rgb"], still.rgb[0])


def test_decal_passes_through_camera(small_world, episode):
    stage = small_world.stage(episode.scene)
    body = small_world.spawn(episode, None)
    _, still = capture_still(stage, body.pose, REAL_CAMERA, 1, SIZE)
    depth, heading = float(still.depth[0, 20, 32]), body.pose.heading
    x, z = body.pose.ahead(depth)[:2]
    placement = Placement(
        int(still.instance[0, 20, 32]), (x, 0.88 + depth / 11, z), (-math.sin(heading), 0, -math.cos(heading)), (1, 1)
    )
    decal = Decal(encode_texture(torch.tensor([0.0, 0.8, 0, 1]).reshape(4, 1, 1).expand(4, 16, 16)), (placement,))
    bright, dim = (
        observe(small_world, body, replace(REAL_CAMERA, decal=decal, level=level))["rgb"][20, 32] for level in (50, 1)
    )
    assert bright[1] > 100 and bright[0] < 40
    assert dim[1] == pytest.approx(bright[1], abs=12)


def test_arm_passes_through_camera():
    world = make_apartment_world()
    body = apply_actions(spawn_body(world, "fetch", BESIDE_THE_APPLE, "apple", objects=[APPLE]), *GRAB)
    sensors = ("rgb_arm", "depth_arm")
    plain = observe(world, body, CLEAN, sensors)
    bright, dim = (observe(world, body, replace(REAL_CAMERA, level=level), sensors) for level in (50, 1))
    _, static = capture_still(body.stage, body.pose, REAL_CAMERA, 1, world.resolution, mount=select_mounts(sensors)[0])
    is_arm = plain["depth_arm"] < static.depth[0] - 0.01
    assert is_arm.sum() > 20
    assert bright["depth_arm"] == pytest.approx(plain["depth_arm"], abs=1e-4)
    assert bright["rgb_arm"][is_arm].mean() == pytest.approx(dim["rgb_arm"][is_arm].mean(), rel=0.05)
