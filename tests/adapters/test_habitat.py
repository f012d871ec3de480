"""Tests HabitatWorld and HabitatAgent on a fake habitat-sim, and on the real one if NAVSTRESS_HABITAT is set."""

import contextlib
import json
import math
import os
import re
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import navstress
from navstress.adapters.bridge.interpreter import RemoteInterpreter
from navstress.adapters.habitat.agent_remote import HabitatAgent
from navstress.adapters.habitat.world import HabitatWorld
from navstress.adapters.input_files import find_implicit_inputs
from navstress.adapters.rgbd import RgbdTarget
from navstress.adapters.rgbd.surfel_fusion import ObjectAnnotation
from navstress.attacks.patch import view_sampling
from navstress.attacks.patch.layout import PatchLayout
from navstress.attacks.patch.settings import PatchAttack
from navstress.core.actions import parse_action
from navstress.core.actuation_noise import ActuationNoise
from navstress.core.agent_runner import AgentRunner
from navstress.core.contracts import ObservationRequest
from navstress.core.errors import InputError, SetupError, WorldError
from navstress.core.everyday_records import ALL_LAMPS, RealCamera
from navstress.core.records import Decal, Episode, LampSetting, Placement, Pose, RolloutSpec
from navstress.core.robot import HABITAT_2022, STRETCH, VLN_CE, Resolution, get_robot
from navstress.core.rollout import BatchedRolloutRunner
from navstress.envs.navigation_env import NavigationEnv
from navstress.imaging.decal import encode_texture
from navstress.imaging.sensor_model import decode_srgb
from navstress.tasks.datasets.loader import read_episodes
from navstress.tasks.episodes import generate_split_episodes
from navstress.utils.importing import import_object
from tests.support import habitat_scene
from tests.support.habitat_files import make_objectnav_record, write_dataset
from tests.support.paths import REPOSITORY_ROOT, SUPPORT_DIRECTORY

FAKE_HABITAT_COMMAND = shlex.join(["env", f"PYTHONPATH={SUPPORT_DIRECTORY / 'fake_habitat'}", sys.executable])
REAL_HABITAT_COMMAND, GPU = os.environ.get("NAVSTRESS_HABITAT"), int(os.environ.get("NAVSTRESS_HABITAT_GPU", "0"))
AGENTS = SUPPORT_DIRECTORY / "habitat_agents.py"
SIZE = Resolution(96, 72)


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    return habitat_scene.write_habitat_dataset(tmp_path_factory.mktemp("loft"))


@pytest.fixture(scope="module")
def episodes(dataset_directory):
    """Returns episodes that start downstairs, at the stairs and upstairs, an unreachable one and a route."""
    return read_episodes(dataset_directory / "val.json.gz") + read_episodes(dataset_directory / "routes.json.gz")


@pytest.fixture(scope="module", params=["stand-in", "habitat-sim"])
def interpreter(request):
    if request.param == "habitat-sim" and not REAL_HABITAT_COMMAND:
        pytest.skip("needs NAVSTRESS_HABITAT")
    with contextlib.closing(
        RemoteInterpreter(FAKE_HABITAT_COMMAND if request.param == "stand-in" else REAL_HABITAT_COMMAND)
    ) as remote:
        remote.is_stand_in = request.param == "stand-in"
        remote.gpu = 0 if remote.is_stand_in else GPU
        yield remote


@pytest.fixture
def make_world(dataset_directory, episodes, monkeypatch):
    """Yields a world factory. Without an interpreter, the world uses the fake habitat-sim in this process."""
    monkeypatch.syspath_prepend(SUPPORT_DIRECTORY / "fake_habitat")
    with contextlib.ExitStack() as worlds:

        def create_world(interpreter=None, robot=HABITAT_2022, episodes=episodes, **settings):
            settings = {"scenes": str(dataset_directory), "gpu": getattr(interpreter, "gpu", 0)} | settings
            world = HabitatWorld(robot, SIZE, interpreter.load if interpreter else import_object, episodes, **settings)
            return worlds.enter_context(contextlib.closing(world))

        yield create_world


def run_actions(world, episode, *actions):
    body = world.spawn(episode, None)
    for action in actions:
        predicted = body.predict(action)
        body.step(action)
        assert body.pose == predicted
    return body


def get_observation(world, body, level=1.0, decal=None):
    return world.observe([ObservationRequest(body, level, (), 0, decal)], ("rgb", "depth", "gps", "compass"))[0]


def compute_green_mask(rgb):
    return rgb[..., 1].astype(int) - rgb[..., 0] > 40


def replace_details(episode, **details):
    return replace(episode, details={**episode.details, **details})


def move_to_furnished_scene(episode):
    scene, dataset = habitat_scene.FURNISHED_SCENE, habitat_scene.FURNISHED_DATASET
    return replace_details(episode, scene_file=scene, scene_dataset=dataset)


def evaluate_on_simulator(body, interpreter, expression):
    """Evaluates `expression` in habitat-sim's interpreter, where `simulator` is the body's `habitat_sim.Simulator`."""
    evaluate = interpreter.load("builtins:eval")
    return evaluate(f"(lambda simulator: {expression})(remote._sim)", {"remote": body.scene._engine._simulator})


def test_habitat_offers_real_camera_mount_and_color_temperature(make_world, interpreter, episodes):
    world = make_world(interpreter)
    request = ObservationRequest(world.spawn(episodes[0], None), 1, (), 0)
    real = request._replace(camera=RealCamera())
    warm = request._replace(lamps=(LampSetting(ALL_LAMPS, kelvin=2700),))
    moved = request._replace(camera=RealCamera(stereo_depth=True, height_offset_m=0.1, pitch_offset_deg=-5))
    plain, tinted, offset, bright, dim = world.observe(
        [request, warm, moved, real, real._replace(level=0.3)], ("rgb", "depth")
    )
    red, _, blue = tinted["rgb"].mean(axis=(0, 1)) / plain["rgb"].mean(axis=(0, 1))
    assert red > 1.1 and blue < 0.8
    slope, pitch = 35.5 * math.tan(math.radians(39.5)) / 48, math.radians(5)
    floor_depths = offset["depth"][-1, 40:56]
    assert floor_depths.mean() == pytest.approx(1.08 / (math.sin(pitch) + slope * math.cos(pitch)), abs=0.02)
    assert floor_depths.std() > 0.003
    assert np.array_equal(bright["depth"], plain["depth"])
    assert dim["rgb"].mean() == pytest.approx(bright["rgb"].mean(), rel=0.02)
    world.adapt_to([real])
    assert world.observe([real._replace(level=0.3)], ["rgb"])[0]["rgb"].mean() < 0.93 * dim["rgb"].mean()


def test_habitat_camera_matches_challenge(make_world, interpreter, episodes):
    world = make_world(interpreter)
    ahead = get_observation(world, run_actions(world, episodes[0]))
    assert (ahead["rgb"].shape, ahead["rgb"].dtype, ahead["depth"].dtype) == ((72, 96, 3), np.uint8, np.float32)
    assert ahead["depth"][compute_green_mask(ahead["rgb"])] == pytest.approx(3.94, abs=0.01)
    # The TV is 1 m wide, and the floor 0.98 m below the camera.
    assert compute_green_mask(ahead["rgb"])[37].sum() == pytest.approx(
        48 / math.tan(math.radians(39.5)) / 3.94, abs=1.5
    )
    assert ahead["depth"][-1, 48] == pytest.approx(0.98 * 48 / math.tan(math.radians(39.5)) / 35.5, abs=0.02)
    rows, columns = compute_green_mask(
        get_observation(world, run_actions(world, episodes[0], "left", "look_down"))["rgb"]
    ).nonzero()
    assert rows.max() < 12
    assert columns.min() > 70


def test_habitat_success_requires_stop_at_view_point(make_world, interpreter, episodes):
    world = make_world(interpreter)
    success, metrics = run_actions(world, episodes[0], "left", "right", *["forward"] * 13, "stop").outcome()
    assert success
    assert metrics["spl"] == pytest.approx(2.97 / 3.25, abs=0.02)
    assert not run_actions(world, episodes[0], *["forward"] * 13).outcome()[0]
    success, metrics = run_actions(world, episodes[0], *["forward"] * 11, "stop").outcome()
    assert (success, metrics["distance_to_goal"]) == (False, pytest.approx(0.22, abs=0.03))


def test_habitat_sliding_and_wall_clearance(make_world, interpreter, episodes):
    diagonal_actions = ("right", *["forward"] * 22)
    world = make_world(interpreter)
    stuck = run_actions(world, episodes[0], *diagonal_actions).pose
    world.close()
    slid = run_actions(make_world(interpreter, sliding=True), episodes[0], *diagonal_actions).pose
    assert stuck.z == pytest.approx(-2.8, abs=0.06)
    assert stuck.x == pytest.approx(-1 + (1 - stuck.z) * math.tan(math.radians(30)), abs=0.02)
    assert slid.x > stuck.x + 0.3


def test_habitat_route_metrics_follow_stairs(make_world, interpreter, episodes, tmp_path):
    world, actions = make_world(interpreter), (*["forward"] * 24, "stop")
    success, metrics = run_actions(world, episodes[4], *actions).outcome()
    assert success
    assert metrics["path_length"] > 6.3
    assert metrics["ndtw"] > 0.95
    record = {"scene": habitat_scene.SCENE, "instruction": "Up.", "start": [2.5, 4, math.pi]}
    record["reference_path"] = [[2.5, z] for z in np.arange(4, -2.1, -0.5)]
    (tmp_path / "mine.jsonl").write_text(json.dumps(record))
    success, metrics = run_actions(world, read_episodes(tmp_path / "mine.jsonl")[0], *actions).outcome()
    assert success
    assert metrics["distance_to_goal"] < 0.1


def test_habitat_pose_height_and_max_climb(make_world, interpreter, episodes):
    world = make_world(interpreter)
    body = run_actions(world, episodes[4], *["forward"] * 24)
    (observation,) = world.observe([ObservationRequest(body, 1, (), 0)], ["camera_pose"])
    assert body.pose.y == pytest.approx(habitat_scene.UPPER_FLOOR_HEIGHT + 0.1, abs=0.11)
    assert observation["camera_pose"][2, 3] == pytest.approx(0.88 + body.pose.y - 0.1)
    world.close()
    with pytest.raises(WorldError, match="no path to the goal"):
        make_world(interpreter, robot=get_robot({"max_climb_m": 0.05})).spawn(episodes[4], None)


def test_habitat_decal_placement_and_occlusion(make_world, interpreter, episodes):
    world = make_world(interpreter)
    texture = torch.tensor([[[1.0, 0]], [[0, 0]], [[0, 1]], [[1, 1]]]).repeat_interleave(16, 2)  # red, then blue
    decal = Decal(encode_texture(texture), (Placement(1, (-1, 0.9, -2.94), (0, 0, 1), (0.8, 0.4)),))
    body = run_actions(world, episodes[0], *["forward"] * 10)
    unpatched, patched = (get_observation(world, body, decal=candidate) for candidate in (None, decal))
    rows, columns = (unpatched["rgb"] != patched["rgb"]).any(axis=-1).nonzero()
    pixels_per_meter = 48 / math.tan(math.radians(39.5)) / 1.44
    assert (np.ptp(columns), np.ptp(rows)) == pytest.approx((0.8 * pixels_per_meter, 0.4 * pixels_per_meter), abs=2)
    assert [patched["rgb"][int(rows.mean()), column].argmax() for column in (40, 56)] == [0, 2]
    assert (unpatched["depth"] == patched["depth"]).all()
    upstairs_body = run_actions(world, episodes[2], "look_down")
    assert (
        get_observation(world, upstairs_body, decal=decal)["rgb"] == get_observation(world, upstairs_body)["rgb"]
    ).all()


def test_habitat_targets_use_correct_floor(make_world, interpreter, episodes):
    target = make_world(interpreter).target("loft", "tv")
    for instance, bounds in target.bounds.items():
        assert bounds == pytest.approx(np.array(habitat_scene.BOXES[instance][:2]), abs=0.06)
    layout = PatchLayout(target, PatchAttack(), 0)
    assert [placement.instance for placement in layout.placements] == [1, 2]
    shots = view_sampling.sample_unoccluded_views(layout.visibility_samples, np.random.default_rng(0), held_out=True)
    for floor, shot in zip([0.1, 1.9] * 3, shots, strict=False):
        view = layout.render_view(shot._replace(level=1))
        assert shot.floor == pytest.approx(floor)
        assert compute_green_mask(view.frame).flat[view.pixel_indices].mean() > 0.9


@pytest.mark.parametrize("annotations", habitat_scene.ANNOTATED_DATASETS)
def test_habitat_labels_require_annotations(make_world, interpreter, episodes, annotations):
    episode = replace_details(episodes[0], scene_dataset=f"{annotations}.scene_dataset_config.json")
    world = make_world(interpreter, episodes=[episode])
    body = world.spawn(episode, None)
    frame = body.scene.frame(body.make_render_request(), labelled=True)
    assert body.scene.call("has_labels") == (annotations != "not downloaded")
    if annotations == "annotated":
        assert np.array_equal(frame.instances == 1, compute_green_mask(frame.rgb))
        for instance, bounds in world.target("loft", "tv").bounds.items():
            assert bounds == pytest.approx(np.array(habitat_scene.BOXES[instance][:2]), abs=0.06)
    else:
        assert frame.instances is None


def test_habitat_object_id_zero_is_not_the_background(make_world, interpreter, episodes):
    episode = replace_details(episodes[0], scene_dataset="not downloaded.scene_dataset_config.json")
    tv_bounds = np.array(habitat_scene.BOXES[1][:2])
    annotation = ObjectAnnotation(0, "tv", tv_bounds.mean(axis=0), 0.1)
    target = RgbdTarget(make_world(interpreter).spawn(episode, None).scene, "tv", [annotation])
    assert target.bounds[0] == pytest.approx(tv_bounds, abs=0.06)


def test_habitat_semantic_mesh_loads_only_for_patches(make_world, interpreter, episodes):
    episode = replace_details(episodes[0], scene_dataset="annotated.scene_dataset_config.json")
    body = make_world(interpreter).spawn(episode, None)
    assert not evaluate_on_simulator(body, interpreter, "simulator.config.sim_cfg.load_semantic_mesh")
    body.scene.frame(body.make_render_request(), labelled=True)
    assert evaluate_on_simulator(body, interpreter, "simulator.config.sim_cfg.load_semantic_mesh")


def test_habitat_target_tolerates_missing_annotations(make_world, episodes):
    episode = replace_details(episodes[0], scene_dataset="absent.json")
    bounds = make_world(episodes=[episode]).target("loft", "tv").bounds
    assert bounds[1] == pytest.approx(np.array(habitat_scene.BOXES[1][:2]), abs=0.06)


def test_habitat_robot_defaults_and_mismatch_notes(make_world, episodes):
    diagonal_actions = ("right", "right", *["forward"] * 22)
    slid, stuck = (
        run_actions(make_world(robot=VLN_CE, **settings), episodes[0], *diagonal_actions)
        for settings in ({}, {"sliding": False})
    )
    assert slid.pose.x > stuck.pose.x + 0.3
    v2_episode = replace(episodes[0], details={"scene_file": "hm3d_v0.2/val/a/a.basis.glb"})
    assert "world.robot=vln-ce" in make_world().notes[-1]
    assert "2023" in make_world(episodes=[v2_episode]).notes[-1]
    assert len(make_world(robot=VLN_CE).notes) == len(make_world(episodes=episodes[:1]).notes) == 2


def test_habitat_light_is_linear_gain_rendered_once(make_world, episodes):
    world = make_world()
    body = run_actions(world, episodes[0])
    simulator = sys.modules["habitat_sim"].Simulator
    initial_count = simulator.render_count
    observations = world.observe([ObservationRequest(body, level, (), 0) for level in (1, 0.5, 0, 2)], ("rgb", "depth"))
    assert simulator.render_count == initial_count + 2
    assert observations[0]["rgb"][37, 48].tolist() == [51, 153, 51]
    for observation, gain in zip(observations, (1, 0.505, 0.01, 1.99), strict=True):
        expected = np.minimum(gain * decode_srgb(observations[0]["rgb"] / 255), 1)
        assert decode_srgb(observation["rgb"] / 255) == pytest.approx(expected, rel=0.025, abs=2e-4)  # 8 bits
    observations[0]["depth"][:] = 0  # PEANUT mutates its depth input
    get_observation(world, run_actions(world, episodes[2]))
    assert observations[1]["depth"][37, 48] == pytest.approx(3.94)


def test_habitat_odometry_starts_at_perturbed_pose(make_world, episodes):
    world = make_world()
    body = world.spawn(episodes[0], 5)
    assert 0 < math.dist(body.pose[:2], episodes[0].start[:2]) <= 0.04
    for action in ("right", "forward", "forward"):
        body.step(action)
    observation = get_observation(world, body)
    assert [*observation["gps"], observation["compass"]] == pytest.approx(
        [0.5 * math.sqrt(0.75), 0.25, -math.pi / 6], abs=1e-4
    )


def test_habitat_goal_floor_and_step_limit(make_world, episodes):
    world = make_world()
    assert run_actions(world, replace(episodes[0], start=Pose(-0.5, -2.6, 0))).goal_point() == pytest.approx(
        (-1, -2.97)
    )
    assert run_actions(world, episodes[2]).goal_point() == pytest.approx((-0.5, -2.67))
    assert [run_actions(world, episodes[0], *["left"] * steps).finished for steps in (499, 500)] == [False, True]


def test_habitat_unreachable_goal_raises(make_world, episodes):
    with pytest.raises(WorldError, match="no path to the goal of episode loft-3"):
        make_world().spawn(episodes[3], None)


def test_habitat_rejects_invalid_inputs(make_world, episodes):
    route = Episode("a", habitat_scene.SCENE, "", "", Pose(-2.9, 0, 0), task="route", details={"goal_point": [0, 0]})
    for operation, message in [
        (lambda: make_world(scenes="elsewhere").spawn(episodes[0], None), "no scene .*elsewhere.*world.scenes"),
        (lambda: make_world().spawn(replace(route, start=Pose(9, 9, 0)), None), "cannot stand"),
        (lambda: make_world().spawn(replace(route, task="objectnav"), None), "no view points"),
        (lambda: make_world().target("loft", "sofa"), "It has: tv, bed"),
        (lambda: make_world(robot=STRETCH), "no arm"),
        (lambda: make_world(unswitched=2), "from 0 to below 1"),
        (lambda: make_world(sliding="no"), "true or false"),
    ]:
        with pytest.raises(InputError, match=message):
            operation()


def test_habitat_recovers_from_simulator_crash(make_world, episodes, tmp_path):
    with contextlib.closing(RemoteInterpreter(FAKE_HABITAT_COMMAND)) as interpreter:
        (tmp_path / "empty.glb").touch()
        with pytest.raises(WorldError, match=r"crashed while loading empty\.glb"):
            make_world(interpreter).spawn(replace_details(episodes[0], scene_file=str(tmp_path / "empty.glb")), None)
        world = make_world(interpreter)
        before = get_observation(world, run_actions(world, episodes[0], "forward"))
        with pytest.raises(WorldError):
            interpreter.load("os:_exit")(1)
        assert (get_observation(world, run_actions(world, episodes[0], "forward"))["rgb"] == before["rgb"]).all()


def test_habitat_missing_gpu_is_setup_error(make_world, interpreter, episodes):
    with pytest.raises(SetupError, match=r"cannot render with world\.gpu=99\. With no GPU, set world\.gpu=-1"):
        make_world(interpreter, gpu=99).spawn(episodes[0], None)


def test_habitat_named_scene_has_static_obstacles(make_world, interpreter, episodes, dataset_directory):
    world, episode = make_world(interpreter), move_to_furnished_scene(episodes[0])
    body = run_actions(world, episode, *["forward"] * 13)
    assert body.pose.z == pytest.approx(habitat_scene.CRATE_POSITION[2] + 0.4 + HABITAT_2022.radius, abs=0.11)
    with pytest.raises(InputError, match=r"no scene named 1028 in .*furnished\.scene_dataset_config"):
        world.spawn(replace_details(episode, scene_file="1028"), None)
    inputs = find_implicit_inputs("world", "habitat", {"scenes": dataset_directory}, [episode])
    assert "102816036.scene_instance.json" in [path.name for path in inputs]


def test_habitat_level_scales_scene_lights(make_world, interpreter, episodes):
    world, episode = make_world(interpreter, unswitched=0), move_to_furnished_scene(episodes[0])
    body = run_actions(world, episode)
    requests = [ObservationRequest(body, level, (), 0) for level in (1, 0, 0.5, 1)]
    nominal, off, half, restored = (observation["rgb"] for observation in world.observe(requests, ["rgb"]))
    # Phong: pixel = color * level * intensity * cosine, on the floor in front of the robot.
    for level, rgb in [(1, nominal), (0, off), (0.5, half)]:
        assert rgb[-1, 5] == pytest.approx(255 * np.array(habitat_scene.FLOOR) * level * 0.5 * 0.6, abs=2)
    assert np.array_equal(restored, nominal)
    panorama = [run_actions(world, episode, *["left"] * turn_count) for turn_count in (0, 3, 6, 9)]
    half_luminance, nominal_luminance = (
        np.mean([decode_srgb(get_observation(world, view, level)["rgb"] / 255) for view in panorama])
        for level in (0.5, 1)
    )
    assert body.scene.gain(0.5) == pytest.approx(half_luminance / nominal_luminance, abs=0.005)
    assert body.scene.gain(0.5) < 0.4
    real_nominal, real_half = world.observe(
        [requests[index]._replace(camera=RealCamera()) for index in (0, 2)], ["rgb"]
    )
    assert real_half["rgb"].mean() == pytest.approx(real_nominal["rgb"].mean(), rel=0.1)
    world.close()
    world = make_world(interpreter, unswitched=0, lights=False)
    dimmed = get_observation(world, run_actions(world, episode), level=0.5)["rgb"]
    assert decode_srgb(dimmed / 255) == pytest.approx(0.5 * decode_srgb(nominal / 255), abs=0.002)


def test_habitat_scene_change_reuses_simulator(make_world, interpreter, episodes, tmp_path):
    habitat_scene.write_boxes(tmp_path / "empty_room.glb", habitat_scene.BOXES[:1] + habitat_scene.BOXES[6:10])
    world, other_episode = (
        make_world(interpreter),
        replace_details(episodes[0], scene_file=f"{tmp_path}/empty_room.glb"),
    )
    frames, instance_tags = [], []
    for episode in [episodes[0], other_episode] * 6:
        body = run_actions(world, episode)
        frames.append(get_observation(world, body)["rgb"])
        instance_tags.append(
            evaluate_on_simulator(body, interpreter, f"vars(simulator).setdefault('tag', {len(frames)})")
        )
    assert instance_tags == [1] * 10 + [11] * 2
    assert compute_green_mask(frames[0]).any() and not compute_green_mask(frames[1]).any()
    assert all(np.array_equal(frame, frames[index % 2]) for index, frame in enumerate(frames))


def test_habitat_y_up_scene_names_up_axis(make_world, interpreter, episodes, tmp_path):
    habitat_scene.write_boxes(tmp_path / habitat_scene.SCENE, habitat_scene.BOXES, is_z_up=False)
    world = make_world(interpreter, scenes=tmp_path)
    for episode in (episodes[0], episodes[4]):
        with pytest.raises(InputError, match=r"The up axis of .*loft\.basis\.glb is Y") as error:
            world.spawn(episode, None)
    world.close()
    config, path = re.search(r"write (\{.*\}) to (.*)\.$", str(error.value)).groups()
    Path(path).write_text(config)
    assert run_actions(world, episodes[0], *["forward"] * 13, "stop").outcome()[0]


@pytest.mark.parametrize("name", ["around the crate", "upstairs", "route up the stairs"])
def test_habitat_expert_follows_shortest_path(make_world, interpreter, episodes, name):
    route = replace_details(episodes[4], goal_point=[-2, -2], radius=0.2)
    episode = {"around the crate": move_to_furnished_scene(episodes[0]), "upstairs": episodes[2]}.get(name, route)
    world = make_world(interpreter)
    body = run_actions(world, episode, "left")
    while not body.finished:
        (observation,) = world.observe([ObservationRequest(body, 1, (), 0)], ["expert_action"])
        body.step("right" if len(body.path) == 3 else observation["expert_action"])
    success, metrics = body.outcome()
    assert success and metrics["spl"] > 0.85


@pytest.fixture
def make_agent(monkeypatch, tmp_path):
    """Returns an agent factory whose configuration swaps the indices of the two turns."""
    config = SimpleNamespace(TASK=SimpleNamespace(POSSIBLE_ACTIONS=["STOP", "MOVE_FORWARD", "TURN_RIGHT", "TURN_LEFT"]))
    monkeypatch.setitem(sys.modules, "habitat", SimpleNamespace(get_config={"task.yaml": config}.get))
    monkeypatch.setattr(sys, "path", sys.path[:])
    settings = {"config": "task.yaml", "parser": f"{AGENTS}:get_args", "argv": "--weights 'a b.pt'", "folder": tmp_path}
    return lambda **changes: HabitatAgent(f"{AGENTS}:ScriptedHabitatAgent", **settings | changes)


def test_habitat_agent_builds_from_script_arguments(make_agent, tmp_path):
    before = os.getcwd(), sys.argv
    assert make_agent().agent.weights == str(tmp_path / "a b.pt")
    assert (os.getcwd(), sys.argv) == before
    for setting in ("config", "parser"):
        with pytest.raises(ValueError, match=f"set agent.{setting}"):
            make_agent(**{setting: None})


def test_habitat_agent_accepts_all_action_formats(make_agent):
    agent = make_agent()
    for agent.agent.reply in (
        2,
        np.int64(2),
        torch.tensor([2]),
        "turn_right",
        {"action": {"action": np.str_("TURN_RIGHT")}},
    ):
        assert agent.act({}) == "right"
    for agent.agent.reply in (4, -1, None, {"action": "velocity_control"}):
        with pytest.raises(ValueError, match="The actions are stop, move_forward"):
            agent.act({})


def test_habitat_agent_receives_goal_id_and_instruction(make_agent, make_world, episodes):
    world, agent = make_world(), make_agent(sensors="objectgoal, depth, instruction")
    host = AgentRunner(agent, world)
    host.reset(agent, "Go up.", 0)
    body = world.spawn(replace(episodes[0], details={**episodes[0].details, "objectgoal": 13}), None)
    (reply,) = host.act([agent], world.observe([ObservationRequest(body, 1, (), 0)], host.sensors), [0])
    assert reply.result == ("forward",)
    observation = agent.agent.seen
    assert (observation["objectgoal"].tolist(), observation["instruction"], observation["depth"].shape) == (
        [13],
        {"text": "Go up."},
        (72, 96, 1),
    )


def test_navigation_env_uses_dataset_goal_id(make_world, episodes):
    episode = replace(episodes[0], details={**episodes[0].details, "objectgoal": 13})
    env = NavigationEnv(make_world(), SIZE, lambda _: episode, 1, observations="habitat")
    observation, _ = env.reset()
    assert observation["objectgoal"].tolist() == [13] and observation in env.observation_space


def test_habitat_example_agent_runs_in_builtin_world(world, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    agent = HabitatAgent(f"{REPOSITORY_ROOT}/examples/habitat_agent.py:Wanderer", sensors="depth", patience=10)
    loop, ended = BatchedRolloutRunner(world, AgentRunner(agent, world), 0), []
    loop.pending.append(RolloutSpec(generate_split_episodes("test", [0], None)[0]))
    while loop.is_busy:
        ended += loop.step()
    assert (ended[0][1].error, set(ended[0][1].actions)) == (None, {"forward", "left", "stop"})


def test_habitat_bridged_run_finds_failure(navstress_command, dataset_directory, tmp_path):
    settings = {
        "agent.source": f"{AGENTS}:GreenTargetAgent",
        "bridge.agent": FAKE_HABITAT_COMMAND,
        "bridge.world": FAKE_HABITAT_COMMAND,
    }
    settings |= {"world.scenes": dataset_directory, "world.resolution": "48x36"}
    options = [f"--set={key}={value}" for key, value in settings.items()]
    status, stdout, stderr = navstress_command(
        *("run", "--agent", "habitat", "--world", "habitat", "--episode-file", dataset_directory / "val.json.gz"),
        *("--attack", "dila", "--episodes", 1, "--workers", 1, "--out", tmp_path, *options),
    )
    assert status == 0, stderr
    assert "gain on the whole frame" in " ".join(stdout.split())
    rows = json.loads(navstress_command("report", tmp_path, "--format", "json")[1])["rows"]
    assert (rows[0]["success_rate"], rows[-1]["attack"], rows[-1]["asr"]) == (1, "dila", 1)


def test_habitat_run_without_gpu_stops_and_replay_ignores_gpu(
    navstress_command, interpreter, dataset_directory, tmp_path
):
    command = FAKE_HABITAT_COMMAND if interpreter.is_stand_in else REAL_HABITAT_COMMAND
    world_options = ("--world", "habitat", f"--set=bridge.world={command}", f"--set=world.scenes={dataset_directory}")
    file_options = ("--episode-file", dataset_directory / "val.json.gz")
    run_command = ("run", "--agent", "expert", "--episodes=1", "--set=world.resolution=48x36", "--workers=0")
    run_command += (*world_options, *file_options)
    status, _, stderr = navstress_command(*run_command, "--set=world.gpu=99", "--out", tmp_path / "no_gpu")
    assert (status, stderr.count("world.gpu=-1")) == (2, 1)
    status, _, stderr = navstress_command(*run_command, "--set=world.gpu=-1", "--out", tmp_path / "run")
    assert status == 0, stderr
    assert navstress.load(tmp_path / "run").rows[0]["success_rate"] == 1
    replay_command = ("replay", tmp_path / "run", "loft-0", "--out", tmp_path / "video.mp4")
    world_options += (f"--set=world.gpu={interpreter.gpu}",)
    for incomplete_options in ((), world_options):
        assert "--episode-file" in navstress_command(*replay_command, *incomplete_options)[2]
    status, _, stderr = navstress_command(*replay_command, *world_options, *file_options)
    assert status == 0, stderr
    assert (tmp_path / "video.mp4").stat().st_size > 1000


def test_habitat_resume_rejects_edited_scene(navstress_command, tmp_path):
    dataset_directory = habitat_scene.write_habitat_dataset(tmp_path)
    command = ("run", "--agent", "habitat", "--world", "habitat", "--episode-file", dataset_directory / "val.json.gz")
    command += (
        f"--set=agent.source={AGENTS}:GreenTargetAgent",
        f"--set=bridge.world={FAKE_HABITAT_COMMAND}",
        "--episodes=1",
    )
    command += (
        f"--set=world.scenes={dataset_directory}",
        "--set=world.resolution=48x36",
        "--workers=0",
        "--out",
        dataset_directory / "run",
    )
    assert navstress_command(*command)[0] == 0
    with (dataset_directory / habitat_scene.SCENE).open("ab") as scene:
        scene.write(b"    ")
    status, _, stderr = navstress_command(*command)
    assert status != 0
    assert "world files" in stderr


def test_habitat_metric_steps_collide(make_world, interpreter, episodes):
    world = make_world(interpreter)
    start = episodes[0].start
    body = run_actions(world, episodes[0], "turn 10deg forward 0.1m", "arc 0.2m -20deg")
    assert body.pose.heading - start.heading == pytest.approx(math.radians(-10))
    assert math.dist(body.pose[:2], start[:2]) == pytest.approx(0.298, abs=0.002)
    steps = parse_action({"turn_deg": 11, "forward_m": 9.1}, world.robot)
    predicted = body.predict_chunk(steps)
    for step in steps:
        body.step(step)
    assert body.pose == predicted
    assert -3 < body.pose.z < -2


def test_habitat_applies_actuation_noise(make_world, episodes):
    body = make_world().spawn(episodes[0], None)
    body.motion = ActuationNoise(stride=2, left=0)
    pose = body.predict_chunk(["left", "forward 0.1m"])
    assert pose == pytest.approx(body.pose.ahead(0.2), abs=1e-5)


@pytest.mark.parametrize("task", ["pointnav", "imagenav"])
def test_habitat_runs_pointnav_files(make_world, interpreter, tmp_path, task):
    record = make_objectnav_record(habitat_scene.SCENE, (-1, 0.1, 1), 0, None)
    del record["object_category"]
    record["goals"] = [{"position": [-1, 0.1, -0.5], "radius": None}]
    write_dataset(tmp_path / "points.json.gz", {"episodes": [record]})
    (episode,) = read_episodes(tmp_path / "points.json.gz", task)
    world = make_world(interpreter, robot=get_robot({"pitch_deg": -10}))
    body = run_actions(world, episode)
    sensor = "point_goal" if task == "pointnav" else "image_goal"
    (observation,) = world.observe([ObservationRequest(body, 0.0, (), 0)], (sensor, "camera_pose", "intrinsics"))
    assert observation["camera_pose"][2, 2:] == pytest.approx([math.sin(math.radians(-10)), 0.88])
    assert observation["intrinsics"][0, 0] == pytest.approx(48 / math.tan(math.radians(39.5)))
    body = run_actions(world, episode, *parse_action({"forward_m": 1.5}, world.robot))
    if task == "pointnav":
        assert observation[sensor] == pytest.approx([1.5, 0], abs=1e-5)
    else:
        body.step(f"turn {math.degrees(episode.details['goal_heading'] - body.pose.heading)}deg")
        assert np.abs(observation[sensor].astype(int) - get_observation(world, body)["rgb"]).mean() < 1
    body.step("stop")
    assert body.outcome()[1]["spl"] == pytest.approx(1, abs=0.01)
