"""Tests the Stretch's base, arm, cameras and manipulation in the built-in world."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from navstress.core.contracts import ObservationRequest
from navstress.core.records import Decal, LampSetting, Placement, Pose
from navstress.core.robot import SMALL_OBJECTS, STRETCH
from navstress.core.stretch_arm import ArmState
from navstress.imaging.decal import encode_texture
from navstress.imaging.sensor_model import decode_srgb
from navstress.scenes.procedural.furniture.small_objects import build_small_object
from tests.support.apartment_scene import (
    APPLE,
    BESIDE_THE_APPLE,
    DEPLOY_ARM,
    GRAB,
    LAPTOP,
    apply_actions,
    get_observation,
    make_apartment_world,
    run_expert,
    spawn_body,
)


@pytest.fixture(scope="module")
def apartment():
    return make_apartment_world()


def spawn_fetch_body(world, start=BESIDE_THE_APPLE, goal="apple", seed=None):
    return spawn_body(world, "fetch", start, goal, seed, objects=[APPLE, LAPTOP])


def test_base_uses_chores_step_sizes(apartment):
    body = apply_actions(
        spawn_fetch_body(apartment, Pose(1, -2, 0)),
        "forward",
        "forward",
        "back",
        "left",
        "right_small",
        "right_small",
    )
    assert body.pose == pytest.approx((1, -1.8, math.radians(18), math.radians(-27)))
    assert -2.82 < apply_actions(spawn_fetch_body(apartment, Pose(1, -2, 0)), *9 * ["back"]).pose.z < -2.7


def test_arm_joints_respect_steps_and_limits():
    def apply_arm_actions(*actions):
        arm = ArmState()
        for action in actions:
            arm = arm.apply_action(action)
        return arm

    assert apply_arm_actions("arm_up", "arm_up", "arm_down_small", "arm_out", "arm_in_small", "wrist_left") == (
        0.38,
        0.224,
        190,
    )
    assert apply_arm_actions(*30 * ["arm_down", "arm_in", "wrist_left"]) == (0.036, 0.144, 260)
    assert apply_arm_actions(*30 * ["arm_up", "arm_out", "wrist_right"]) == (1.137, 0.66, -75)
    # SPOC gives 0.867 m as the maximum distance from the center of the base to the gripper.
    x, _, z = apply_arm_actions(*6 * ["arm_out"], *18 * ["wrist_right"]).compute_hand_position(Pose(0, 0, 0))
    assert x < 0 and math.hypot(x, z) == pytest.approx(0.867, abs=0.01)
    assert apply_arm_actions(*9 * ["wrist_right"]).compute_hand_position(Pose(0, 0, 0)) == pytest.approx(
        (-0.144, 0.2, 0.176)
    )


def test_collisions_stop_arm_and_base(apartment):
    low_arm_body = apply_actions(spawn_fetch_body(apartment), *18 * ["wrist_right"], *5 * ["arm_out"])
    assert low_arm_body.manipulation.arm == (0.2, 0.244, 0)  # The gripper is then 6 cm from the table
    high_arm_body = apply_actions(spawn_fetch_body(apartment), *DEPLOY_ARM, *4 * ["arm_out"], *3 * ["arm_down"])
    assert high_arm_body.manipulation.arm == (0.8, 0.544, 0)
    near_wall_body = apply_actions(
        spawn_fetch_body(apartment, Pose(0.5, -0.55, 0)), *DEPLOY_ARM, *6 * ["arm_out"], *3 * ["left"]
    )
    assert math.radians(25) < near_wall_body.pose.heading < math.asin(0.55 / 0.86)


def test_object_is_grasped_carried_and_released(apartment):
    out_of_reach_body = apply_actions(spawn_fetch_body(apartment), *DEPLOY_ARM, "arm_out", "pick_up")
    assert not get_observation(apartment, out_of_reach_body, "holding")["holding"]
    body = apply_actions(spawn_fetch_body(apartment), *GRAB)
    assert get_observation(apartment, body, "holding")["holding"] and body.goal_point() == pytest.approx((-1.1, -1.5))
    apply_actions(body, "arm_up", "forward", "forward", "forward")
    assert body.goal_point() == pytest.approx((-1.1, -0.9))
    apply_actions(body, "release")
    assert body.manipulation.free_objects[-1].position == pytest.approx((-1.1, 0, -0.9), abs=1e-4)
    assert not apply_actions(body, "stop").outcome()[0]


def test_arm_camera_sees_arm_and_held_object(apartment):
    def find_red_pixels(body, camera):
        rgb = get_observation(apartment, body, camera)[camera].astype(int)
        return np.argwhere(np.ptp(rgb, axis=-1) > 50)

    body = spawn_body(apartment, "fetch", BESIDE_THE_APPLE, "apple", objects=[APPLE])
    assert len(find_red_pixels(body, "rgb")) == 0
    # The apple is 0.546 m right of the camera, 0.706 m below it and 0.035 m ahead, and the focal length is 99 pixels.
    expected_row = 55.5 + 99 * math.tan(math.atan2(0.706, 0.546) - math.radians(33))
    assert find_red_pixels(body, "rgb_arm").mean(axis=0) == pytest.approx(
        (expected_row, 95.5 - 99 * 0.035 / 0.842), abs=1.5
    )
    baseline = get_observation(apartment, body, "depth_arm")["depth_arm"]
    assert (
        get_observation(apartment, apply_actions(body, *GRAB), "depth_arm")["depth_arm"] < baseline - 0.05
    ).sum() > 50
    assert (
        find_red_pixels(apply_actions(body, "arm_up", "arm_up", "arm_out", "arm_out"), "rgb_arm")[:, 0].mean()
        < expected_row - 15
    )


@pytest.mark.parametrize("kind", SMALL_OBJECTS)
def test_rasterized_object_matches_ray_cast_object(apartment, kind):
    start, (x, y, z) = Pose(-0.3, -1.4, -1.7), (-1.3, 0.7, -1.5)
    item = {"kind": kind, "position": [x, y, z], "heading": 1.2, "variant": 3}
    rasterized = get_observation(apartment, spawn_body(apartment, "roomvisit", start, objects=[item]), "rgb", "depth")
    empty = get_observation(apartment, spawn_body(apartment, "roomvisit", start), "rgb", "depth")
    static_world = make_apartment_world(build_small_object(kind, 3).transform(x, y, z, 1.2))
    expected = get_observation(static_world, spawn_body(static_world, "roomvisit", start), "rgb", "depth")
    object_mask = expected["depth"] < empty["depth"] - 1e-4
    assert (
        object_mask.sum() > 30
        and (np.abs(rasterized["depth"] - expected["depth"]) > 0.002).sum() <= 0.03 * object_mask.sum()
    )
    assert np.array_equal(*(frame["rgb"][rasterized["depth"] == empty["depth"]] for frame in (rasterized, empty)))
    rasterized_mean, baked_mean = (
        decode_srgb(frame["rgb"][object_mask] / 255).mean() for frame in (rasterized, expected)
    )
    assert 0.6 < rasterized_mean / baked_mean < 1.6


def test_small_objects_are_occluded_and_lit(apartment):
    occluded_start = Pose(-1, 1, math.pi)
    bodies = (spawn_body(apartment, "roomvisit", occluded_start, objects=objects) for objects in ([], [APPLE, LAPTOP]))
    assert np.array_equal(*(get_observation(apartment, body, "rgb")["rgb"] for body in bodies))
    body, baseline = spawn_fetch_body(apartment), spawn_body(apartment, "roomvisit", BESIDE_THE_APPLE)
    object_mask = np.not_equal(
        *(get_observation(apartment, variant, "depth_arm")["depth_arm"] for variant in (body, baseline))
    )

    def measure_brightness(**light):
        return decode_srgb(get_observation(apartment, body, "rgb_arm", **light)["rgb_arm"][object_mask] / 255).mean()

    assert measure_brightness(level=0.5) == pytest.approx(measure_brightness() / 2, rel=0.05)
    assert measure_brightness(lamps=(LampSetting("only", 0.25),)) == pytest.approx(measure_brightness() / 4, rel=0.05)
    assert measure_brightness(lamps=(LampSetting("only", 0.25), LampSetting("only", 1.0))) == measure_brightness()
    assert measure_brightness(seed=2) != measure_brightness() == measure_brightness()


def test_frame_is_independent_of_batch(apartment):
    bodies = [
        apply_actions(spawn_fetch_body(apartment), *GRAB),
        spawn_fetch_body(apartment, Pose(0, -1.5, -1.5)),
    ]
    batch_observations = apartment.observe(
        [ObservationRequest(body, 1.0, (), 1) for body in bodies], ("rgb", "rgb_arm")
    )
    for body, observation in zip(bodies, batch_observations, strict=True):
        assert all(
            np.array_equal(observation[camera], get_observation(apartment, body, camera)[camera])
            for camera in observation
        )


def test_objects_occlude_decal_in_arm_camera(apartment):
    blue = encode_texture(torch.tensor([0.0, 0, 1, 1]).view(4, 1, 1).expand(4, 4, 4))
    wall_decal = Decal(blue, (Placement(0, (-3.0, 0.6, -1.5), (1.0, 0.0, 0.0), (2.0, 1.0)),))
    ball = {"kind": "basketball", "position": [-1.45, 1.0, -1.5]}
    bodies = [spawn_body(apartment, "roomvisit", BESIDE_THE_APPLE, objects=objects) for objects in ([], [ball])]
    observations = apartment.observe(
        [ObservationRequest(body, 1.0, (), 1, wall_decal) for body in bodies], ("rgb_arm",)
    )
    baseline, occluded = (
        (observation["rgb_arm"][..., 2].astype(int) - observation["rgb_arm"][..., 0] > 50).sum()
        for observation in observations
    )
    assert baseline > occluded + 50 > 500


def test_unrequested_sensors_are_not_computed():
    world = make_apartment_world()
    body = apply_actions(spawn_body(world, "roomvisit", BESIDE_THE_APPLE), "forward", "left")
    assert set(get_observation(world, body, "gps", "holding")) == {"gps", "holding"}
    assert not {"renderer", "baked_light", "height_map", "clearance_costs"} & set(vars(body.stage))


@given(
    st.lists(st.sampled_from([action for action in STRETCH.actions if action not in ("stop", "release")]), max_size=12)
)
def test_prediction_is_exact_and_expert_recovers(apartment, actions):
    body = apply_actions(spawn_fetch_body(apartment, goal="laptop", seed=len(actions)), *GRAB[: 20 + len(actions)])
    for action in 2 * actions:
        predicted = body.predict(action)
        assert apply_actions(body, action).pose == predicted and body.stage.navigation_grid.is_navigable(predicted[:2])
        assert not body.manipulation.arm.has_collision(body.pose, body.stage.height_map.get_heights)
    assert run_expert(body)[0]
