"""Tests ThorWorld through the real ai2thor client. NAVSTRESS_THOR=1 adds tests that download Unity builds."""

# ruff: noqa: F811
import contextlib
import gzip
import json
import math
import os
import sys
import time

import numpy as np
import psutil
import pytest

import navstress
from navstress.adapters.bridge.interpreter import RemoteInterpreter
from navstress.adapters.thor.houses import HouseDataset, apply_wall_materials, parse_wall_materials
from navstress.adapters.thor.unity_remote import build_launch_arguments
from navstress.adapters.thor.world import ThorWorld
from navstress.api.gym import make as make_environment
from navstress.core.contracts import ObservationRequest
from navstress.core.errors import InputError, SetupError, WorldError
from navstress.core.everyday_records import ALL_LAMPS, RealCamera
from navstress.core.records import Conditions, Episode, LampSetting, Pose, RolloutSpec, Switching
from navstress.core.robot import HABITAT_2022, STRETCH, VLN_CE, Resolution
from navstress.utils.importing import import_object
from tests.support.fake_unity import make_house
from tests.support.paths import REPOSITORY_ROOT
from tests.support.rollouts import run_rollouts
from tests.support.thor_fixtures import (
    get_observations,
    unity,  # noqa: F401
)

EXAMPLE = REPOSITORY_ROOT / "examples" / "thor.toml"
RESOLUTION = Resolution(64, 48)
HOUSE = make_house(("Sofa|1", 1, 5), ("Bed|1", 5, 1))
# In Unity the robot is at (1, 1) and faces +z, with the sofa 4 m ahead and the bed 4 m to its right.
SOFA_EPISODE = Episode("sofa", "house-0", "sofa", "Find a sofa.", Pose(-1, 1, 0))


class RedTargetAgent:
    """Approaches the nearest red object above a brightness threshold, and stops after a full turn without one."""

    sensors = ("rgb", "depth")

    def reset(self, instruction, seed):
        self.turns = 0

    def act(self, observation):
        row = observation["rgb"][-1].astype(int)
        red = np.flatnonzero(row[:, 0] - row[:, 1] > 120)
        if not red.size:
            self.turns += 1
            return "left" if self.turns < 14 else "stop"
        offset = red.mean() / len(row) - 0.5
        if observation["depth"][-1, red].min() < 0.9:
            return "stop"
        return "forward" if abs(offset) < 0.22 else "right" if offset > 0 else "left"


@pytest.fixture
def make_world(unity):
    with contextlib.ExitStack() as worlds:

        def create_world(load=import_object, **settings):
            defaults = {
                "houses": unity.write_houses(HOUSE, HOUSE),
                "resolution": RESOLUTION,
                "controller": unity.controller,
            }
            return worlds.enter_context(contextlib.closing(ThorWorld(load, **defaults | settings)))

        yield create_world
    assert not any(psutil.pid_exists(pid) for pid in {command["pid"] for command in unity.get_commands()})


def run_trials(world, *trials):
    return run_rollouts(world, RedTargetAgent(), trials)


def test_thor_body_moves_as_predicted(make_world):
    world = make_world()
    body = world.spawn(SOFA_EPISODE, None)
    assert body.goal_point() == (-1, 5)
    for action in ("forward", "right", "right", "right", "forward", "look_down", "look_down", "look_down", "look_up"):
        predicted = body.predict(action)
        body.step(action)
        assert body.pose == pytest.approx(predicted)
    (observation,) = get_observations(world, body, 1, sensors=world.sensors)
    assert observation["gps"] == pytest.approx([0.25, 0.25]) and observation["compass"] == pytest.approx(-math.pi / 2)
    assert body.pose.pitch == pytest.approx(math.radians(-30)) and observation["goal"] == "sofa"
    assert (
        observation["rgb"].shape == (48, 64, 3)
        and (observation["rgb"][0] == 255).all()
        and observation["rgb"].flags.writeable
    )
    assert observation["depth"].dtype == np.float32 and observation["depth"].min() == pytest.approx(
        math.hypot(3.75, 0.25)
    )


def test_thor_body_remembers_blocked_moves(make_world):
    body = make_world().spawn(Episode("wall", "house-0", "sofa", "", Pose(-1, 0.3, math.pi)), None)
    assert body.predict("forward").z == pytest.approx(0.05)
    body.step("forward")
    assert body.predict("forward") == body.pose == body.start


def test_thor_success_requires_stop_near_visible_goal(make_world):
    world = make_world()

    def run_episode(*actions):
        body = world.spawn(SOFA_EPISODE, None)
        for action in actions:
            body.step(action)
        return body.outcome()

    approach = ["forward"] * 13
    detour = ["forward", *["left"] * 6, "forward", *["left"] * 6] * 2
    assert run_episode(*detour, *approach, "stop") == (True, pytest.approx({"spl": 3 / 4.25, "distance_to_goal": 0.75}))
    assert not run_episode(*approach)[0] and not run_episode(*approach[2:], "stop")[0]
    assert not run_episode(*approach, "left", "left", "stop")[0]
    assert not run_episode(*["right"] * 3, *approach, "stop")[0], "that is the bed"


def test_thor_omits_spl_without_path(make_world, unity):
    unity.set_faults(no_paths=True)
    (rollout,) = run_trials(make_world(), RolloutSpec(SOFA_EPISODE))
    assert rollout.success and "spl" not in rollout.metrics


def test_thor_light_level_is_absolute_across_loads(make_world, unity):
    world = make_world()
    body = world.spawn(SOFA_EPISODE, None)
    assert [
        observation["rgb"][0, 0, 0]
        for level in (0.5, 0, 0.5, 1)
        for observation in get_observations(world, body, level)
    ] == [
        140,
        25,
        140,
        255,
    ]
    for level in (1, 0.5):
        get_observations(world, body, level)
        body = world.spawn(Episode("other", f"house-{int(level)}", "sofa", "", SOFA_EPISODE.start), None)
        get_observations(world, body, level)
        assert unity.get_commands()[-1]["brightness"] == [level, level]


def test_thor_lookahead_relights_once(make_world, unity):
    world = make_world()
    body = world.spawn(SOFA_EPISODE, None)
    before = len(unity.get_commands())
    dark, lit = get_observations(world, body, 0, 1)
    body.predict("forward")
    assert dark["rgb"].mean() < lit["rgb"].mean()
    assert [command["action"] for command in unity.get_commands()[before:]] == ["RandomizeLighting"]


def test_thor_sets_and_restores_color_temperature(make_world):
    world = make_world()
    body = world.spawn(SOFA_EPISODE, None)
    requests = [
        ObservationRequest(body, 1, (LampSetting(ALL_LAMPS, kelvin=kelvin),), 0) for kelvin in (None, 2700, 6500, None)
    ]
    nominal, warm, cool, restored = (observation["rgb"][0, 0] for observation in world.observe(requests, ["rgb"]))
    assert warm.tolist() == sorted(warm, reverse=True) and warm[2] < 200
    assert cool.tolist() == sorted(cool) and cool[0] < 200
    assert nominal.tolist() == restored.tolist() == [255] * 3


def test_thor_real_camera_adapts_with_or_without_observation(make_world):
    world, frames = make_world(), []
    assert {"simulate a real camera", "simulate stereo depth"} <= world.capabilities
    for is_observed in (True, False):
        bright = ObservationRequest(world.spawn(SOFA_EPISODE, None), 1, (), 0, camera=RealCamera(stereo_depth=True))
        if is_observed:
            world.observe([bright], ["rgb"])
        world.adapt_to([bright])
        bright.body.step("forward")
        frames += world.observe([bright._replace(level=0.2)], ["rgb", "depth"])
    (converged,) = world.observe([bright._replace(body=world.spawn(SOFA_EPISODE, None), level=0.2)], ["rgb"])
    assert all(np.array_equal(frames[0][name], frames[1][name]) for name in ("rgb", "depth"))
    assert frames[0]["rgb"].mean() < converged["rgb"].mean() - 10
    assert frames[0]["depth"][:, :16].std() == pytest.approx(8**2 * 0.08 / 21.2, rel=0.15)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"ignores_light": True}, "does not change the rgb frame"),
        ({"lags": True}, "lags behind a change of light. Set world.redraws=1"),
        ({"compounds": True}, "do not come back"),
        ({"lacks": "RandomizeLighting"}, "cannot be relit"),
        ({"dies": "launch"}, "Cannot start AI2-THOR: Unity exited with status -9"),
    ],
)
def test_thor_rejects_faulty_build(make_world, unity, fault, message):
    unity.set_faults(**fault)
    with pytest.raises(SetupError, match=message):
        make_world().spawn(SOFA_EPISODE, None)


def test_thor_redraws_compensate_frame_lag(make_world, unity):
    unity.set_faults(lags=True)
    world = make_world(redraws=1)
    assert get_observations(world, world.spawn(SOFA_EPISODE, None), 0)[0]["rgb"][0, 0, 0] == 25


@pytest.mark.parametrize("fault", [{"dies": "MoveAhead"}, {"dies": "CreateHouse"}, {"hangs": "MoveAhead"}])
def test_thor_restarts_unity_after_failure(make_world, unity, fault):
    trial = RolloutSpec(SOFA_EPISODE, Conditions(0.8))
    expected = run_trials(make_world(), trial)
    unity.set_faults(**fault)
    started = time.monotonic()
    world = make_world(timeout=2 if "hangs" in fault else 300)
    assert ("did not answer in 2 s" if "hangs" in fault else "exited with status -9") in run_trials(world, trial)[
        0
    ].error
    assert run_trials(world, trial) == expected and expected[0].success
    assert len({command["pid"] for command in unity.get_commands()}) == 3
    assert time.monotonic() - started < 50, "the client alone notices only at its timeout"


def test_thor_results_ignore_bridge_and_order(make_world):
    trials = [
        RolloutSpec(SOFA_EPISODE, number=2),
        RolloutSpec(SOFA_EPISODE, Conditions(switching=Switching("heading", 2))),
        RolloutSpec(SOFA_EPISODE),
    ]
    local_rollouts = run_trials(make_world(), *trials)
    with (
        contextlib.closing(RemoteInterpreter(sys.executable)) as guest,
        contextlib.closing(make_world(guest.load)) as world,
    ):
        assert run_trials(world, *trials[::-1])[::-1] == local_rollouts
    assert (
        0 < math.dist(local_rollouts[0].poses[0][:2], SOFA_EPISODE.start[:2]) <= 0.04
        and local_rollouts[1].switch_count == 2
    )


def test_thor_spawn_handles_invalid_starts(make_world):
    world, near_wall = make_world(), Episode("tight", "house-0", "sofa", "", Pose(-0.1801, 0.1801, 0))
    starts = {world.spawn(near_wall, seed).pose for seed in range(12)}
    assert near_wall.start in starts and len(starts) > 1
    with pytest.raises(WorldError, match="cannot stand"):
        world.spawn(Episode("wall", "house-0", "sofa", "", Pose(0, 0, 0)), None)
    with pytest.raises(InputError, match="has none"):
        world.spawn(Episode("none", "house-0", "toilet", "", SOFA_EPISODE.start), None)


def test_thor_wall_materials_apply_at_spawn(make_world):
    world = make_world(walls="#ff8000")
    for walls, color in (("#ff8000", [200, 100, 0]), ("RedBrick", [90] * 3), (None, [200] * 3)):
        world.set_walls(walls)
        assert get_observations(world, world.spawn(SOFA_EPISODE, None), 1)[0]["rgb"][-1, 0].tolist() == color
    world.set_walls("Marble")
    with pytest.raises(WorldError, match="could not build the house: Invalid materials: Marble"):
        world.spawn(SOFA_EPISODE, None)


def test_wall_materials_prefer_specific_selector():
    def get_material_names(**walls):
        return [
            wall["material"]["name"]
            for wall in apply_wall_materials(make_house(), parse_wall_materials(walls))["walls"]
        ]

    assert get_material_names(all="A", Bedroom="B", Bathroom="C") == ["A", "B"]
    assert get_material_names(**{"Kitchen": "A", "room|0": "B", "room|1": "C", "wall|1|0.00": "D"}) == ["B", "D"]
    with pytest.raises(InputError, match="Did you mean 'Kitchen'"):
        get_material_names(kitchen="A")


def test_thor_stretch_has_cameras_and_arm(make_world, unity):
    world = make_world(robot=STRETCH, resolution=Resolution(96, 56))
    body = world.spawn(Episode("near", "house-0", "sofa", "", Pose(-1, 4, 0, STRETCH.camera_pitch)), None)
    for action in (
        "forward",
        "left_small",
        "back",
        "forward",
        "arm_up",
        "arm_up_small",
        "arm_out",
        "wrist_left",
        "pick_up",
    ):
        predicted = body.predict(action)
        body.step(action)
        assert body.pose == pytest.approx(predicted)
    assert [body.state[joint] for joint in ("lift", "reach", "wrist")] == pytest.approx([0.12, 0.1, 170])
    (observation,) = get_observations(world, body, 1, sensors=("rgb_arm", "holding"))
    assert observation["holding"] and observation["rgb_arm"].shape == (56, 96, 3)
    assert unity.get_commands("Initialize")[-1]["fieldOfView"] == pytest.approx(59)
    assert body.state["horizon"] == pytest.approx(27), "teleporting to the start must not level the camera"
    assert not world.spawn(SOFA_EPISODE, None).state["holding"]


def test_thor_episodes_depend_only_on_index(make_world):
    scenes = {"houses": None, "scenes": "FloorPlan226, FloorPlan1, FloorPlan326"}
    episodes = make_world(**scenes).episodes("objectnav", range(6))
    assert [(episode.scene[-3:], episode.goal) for episode in episodes[:4]] == [
        *(("226", "tv"), ("326", "bed"), ("326", "bed"), ("226", "sofa"))
    ]
    world = make_world(**scenes)
    world.spawn(episodes[0], 1).step("forward")
    assert world.episodes("objectnav", [3, 4]) == episodes[3:5]
    for episode in episodes:
        body = world.spawn(episode, None)
        assert body._shortest_distance >= 0.5 and math.dist(episode.start[:2], body.goal_point()) > 1
    with pytest.raises(InputError, match="can be reached"):
        make_world(houses=None, scenes="FloorPlan1").episodes("objectnav", [0])


def test_thor_episodes_handle_small_scenes(make_world, unity, capsys):
    episodes = make_world(houses=None, scenes="FloorPlan426, FloorPlan226, FloorPlan1").episodes("objectnav", range(3))
    assert [episode.scene for episode in episodes] == ["FloorPlan426", "FloorPlan226", "FloorPlan426"]
    assert "thor-002 skips FloorPlan1:" in capsys.readouterr().err
    world = make_world()
    unity.write_houses(make_house(("Sofa|1", 1.5, 1.5), rooms=((0, 0, 3, 3),)), HOUSE)
    assert [episode.scene for episode in world.episodes("objectnav", range(2))] == ["house-0", "house-1"]


def test_gymnasium_environment_defaults_to_ithor_training_scenes(unity):
    settings = {"world.controller": unity.controller, "world.resolution": "64x48"}
    for split_settings, expected_scene in (({}, "FloorPlan201"), ({"world.split": "test"}, "FloorPlan226")):
        with contextlib.closing(make_environment("thor", episodes=1, settings=settings | split_settings)) as env:
            assert env.reset(seed=0)[1]["scene"] == expected_scene


def test_locobot_pitch_limits_are_predicted(make_world):
    body = make_world().spawn(SOFA_EPISODE, None)
    for action, expected_degrees in [("look_up", 30)] * 2 + [("look_down", degrees) for degrees in (0, -30, -60, -60)]:
        predicted = body.predict(action)
        body.step(action)
        assert [predicted.pitch, body.pose.pitch] == pytest.approx([math.radians(expected_degrees)] * 2)


def test_thor_run_finds_failing_light_level(unity, tmp_path):
    unity.set_faults(dies="MoveAhead")
    settings = {
        "world.houses": unity.write_houses(make_house(("Sofa|1", 3, 4))),
        "world.resolution": "64x48",
        "sila.step": 0.5,
    }
    settings |= {"controls.trials": 2, "controls.retests": 1}
    settings |= {f"world.controller.{name}": value for name, value in unity.controller.items()}
    result = navstress.run(
        EXAMPLE, agent=RedTargetAgent, episodes=1, settings=settings, workers=0, out=tmp_path / "run"
    )
    rows = {row["attack"]: row for row in result.rows}
    assert (rows["clean"]["success_rate"], rows["sila"]["asr_confirmed"], rows["sila"]["errors"]) == (1, 1, 0)
    levels = [row["light_level"] for row in result.episodes if row["attack"] == "sila"]
    assert levels and all(200 * (0.1 + 0.9 * level) <= 120 for level in levels)
    assert "level 0 is not black" in str(result)


def test_everyday_varies_only_what_thor_supports(unity, tmp_path):
    settings = {"world.houses": unity.write_houses(make_house(("Sofa|1", 3, 4))), "world.resolution": "64x48"}
    settings |= {f"world.controller.{name}": value for name, value in unity.controller.items()}
    settings |= {"everyday-random.samples": 3, "controls.trials": 1, "controls.retests": 0}
    result = navstress.run(
        world="thor",
        agent=RedTargetAgent,
        attacks=["everyday-random"],
        episodes=1,
        settings=settings,
        workers=0,
        out=tmp_path / "run",
    )
    assert [row["errors"] for row in result.rows] == [0] * len(result.rows)
    assert any(command["randomizeColor"] for command in unity.get_commands("RandomizeLighting"))


def test_house_dataset_reads_and_validates_files(tmp_path):
    lines = "\ufeff" + "\r\n\r\n".join(json.dumps(make_house(("Bed|1", number, 1))) for number in range(3))
    (tmp_path / "val.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    houses = HouseDataset(tmp_path / "val.jsonl.gz")
    houses.read("house-2")["objects"].clear()
    assert [houses.read(name)["objects"][0]["position"]["x"] for name in houses.names] == [0, 1, 2]
    (tmp_path / "one.json").write_text(json.dumps(HOUSE, indent=2), encoding="utf-16")
    assert HouseDataset(tmp_path / "one.json").read("house-0") == HOUSE
    with pytest.raises(InputError, match="has no house-3: it holds 3"):
        houses.read("house-3")
    for contents, message in (
        (gzip.compress(lines.encode())[:40], "Cannot read"),
        (gzip.compress(b"[]"), "not a ProcTHOR"),
        (gzip.compress(json.dumps(HOUSE | {"walls": [{"id": "a"}]}).encode()), "walls.0.roomId"),
        (gzip.compress(b"[" * 100_000), "not JSON"),
    ):
        (tmp_path / "val.jsonl.gz").write_bytes(contents)
        with pytest.raises(InputError, match=message):
            HouseDataset(tmp_path / "val.jsonl.gz").read("house-0")


@pytest.mark.parametrize(
    "setting",
    [
        *({"timeout": 0}, {"redraws": 1.5}, {"success_distance": "far"}, {"controller": "gpu"}, {"scenes": 3}),
        *({"houses": "absent.jsonl"}, {"walls": "#12"}, {"walls": 3}, {"houses": None, "walls": "RedBrick"}),
        {"robot": VLN_CE},
    ],
)
def test_thor_rejects_invalid_settings_before_launch(make_world, unity, setting):
    with pytest.raises(InputError, match=next(iter(setting)).removesuffix("s")):
        make_world(**setting)
    assert not unity.get_commands()


@pytest.mark.parametrize(("display", "platform"), [("", "CloudRendering"), ("unused:0", None)])
def test_launch_arguments_default_to_cloud_rendering(monkeypatch, display, platform):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setenv("DISPLAY", display)
    assert build_launch_arguments({}).get("platform") == platform
    assert build_launch_arguments({"platform": "Linux64"}) == {"platform": "Linux64"}


@pytest.mark.skipif(not os.environ.get("NAVSTRESS_THOR"), reason="needs AI2-THOR's builds and a GPU")
@pytest.mark.parametrize("robot", [HABITAT_2022, STRETCH], ids=lambda robot: robot.name)
def test_real_unity_relights_and_is_deterministic(robot):
    with contextlib.closing(ThorWorld(import_object, robot, scenes="FloorPlan226")) as world:
        (episode,) = world.episodes("objectnav", [0])

        def run_actions():
            body = world.spawn(episode, None)
            for action in ("left", "forward", "right", "forward"):
                body.step(action)
            return body

        first, body = run_actions().pose, run_actions()
        lit, dim, dark = (observation["rgb"].mean() for observation in get_observations(world, body, 1, 0.5, 0))
        assert lit > dim > dark
        assert body.pose == pytest.approx(first, abs=1e-3)
        assert math.cos(body.pose.heading - episode.start.heading) > 0.99
        assert body.outcome()[1]["spl"] == 0
