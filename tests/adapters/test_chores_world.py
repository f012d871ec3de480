"""Tests ChoresWorld with a fake Unity process behind the real client.

To also test the real samplers, set NAVSTRESS_CHORES_PYTHON to an interpreter that has their dependencies, and
NAVSTRESS_CHORES_CHECKOUTS to a colon-separated list of SPOC and FLaRe checkouts.
"""

# ruff: noqa: F811
import contextlib
import math
import os
import random
from pathlib import Path

import numpy as np
import pytest

from navstress.adapters.bridge.interpreter import RemoteInterpreter
from navstress.adapters.thor import robots
from navstress.adapters.thor.chores import ChoresWorld
from navstress.core.errors import InputError, SetupError, WorldError
from navstress.core.records import Episode, Pose
from navstress.core.robot import HABITAT_2022, STRETCH
from navstress.tasks.datasets.chores import parse_chores_episodes
from navstress.tasks.datasets.json_reader import JsonRecord
from navstress.tasks.datasets.loader import read_episodes
from navstress.utils.importing import import_object
from tests.support.chores_records import CHORES_RECORD
from tests.support.fake_unity import make_house
from tests.support.paths import REPOSITORY_ROOT
from tests.support.thor_fixtures import (
    checkout,  # noqa: F401
    get_observations,
    unity,  # noqa: F401
)

REAL_CHECKOUTS = list(filter(None, os.environ.get("NAVSTRESS_CHORES_CHECKOUTS", "").split(":")))
HOUSE = make_house(("Television|2|0", 3.5, 2), ("Sofa|1", 5, 5))


def make_episode(**changes):
    """Returns an episode that starts at Unity's (1, 2), facing the television."""
    return parse_chores_episodes([JsonRecord("a", CHORES_RECORD | changes)])[0]


@pytest.fixture(scope="module", params=[None, *REAL_CHECKOUTS], ids=lambda path: Path(path or "fake").name)
def real_checkout(request):
    """Yields a real checkout with its remote interpreter, or None for the fake checkout."""
    if not request.param:
        yield None
        return
    command = f"{os.environ['NAVSTRESS_CHORES_PYTHON']} {REPOSITORY_ROOT / 'benchmarks/fixtures/offline_python.py'}"
    with contextlib.closing(RemoteInterpreter(command)) as interpreter:
        yield request.param, interpreter


@pytest.fixture
def make_world(real_checkout, unity, checkout):
    with contextlib.ExitStack() as worlds:

        def create_world():
            path, load = (real_checkout[0], real_checkout[1].load) if real_checkout else (checkout, import_object)
            if real_checkout:  # the remote interpreter outlives this test
                load("os:environ").update({"STAND_IN_FAULTS": "{}", **os.environ})
            controller = unity.controller | {"action_hook_runner": None}
            world = ChoresWorld(load, path, unity.write_houses(make_house(), HOUSE), controller=controller)
            return worlds.enter_context(contextlib.closing(world))

        yield create_world


def run_episode(world, episode, *actions):
    body = world.spawn(episode, None)
    for action in actions:
        assert not body.finished
        body.step(action)
    assert body.finished
    return body.outcome()


def test_chores_sampler_evaluates_each_task(make_world):
    world, fetch, approach = make_world(), make_episode(task_type="FetchType"), ["forward"] * 8
    success, metrics = run_episode(world, make_episode(), *approach[:4], "stop")
    assert success is True and metrics["sel"] == 4 / 5
    assert run_episode(world, make_episode(), "stop")[0] is False
    assert (
        run_episode(world, fetch, *approach, "pick_up", "stop")[0]
        and not run_episode(world, fetch, *approach, "stop")[0]
    )
    pickup = make_episode(task_type="PickupType")
    assert pickup.task in world.tasks and run_episode(world, pickup, *approach, "pick_up", "stop")[0]
    visit, next_room = make_episode(task_type="SimpleExploreHouse"), ["left"] * 3 + approach
    assert run_episode(world, visit, "mark_room", *next_room, "mark_room", "stop")[0]
    assert run_episode(world, visit, "mark_room", *next_room, "stop") == (
        False,
        {"rooms_marked": 0.5, "rooms_visited": 1, "sel": 0},
    )


def test_chores_goal_is_nearest_target_or_room(make_world):
    world, object_ids = make_world(), {"television_receiver.n.01": ["Sofa|1", "Television|2|0"]}
    body = world.spawn(make_episode(broad_synset_to_object_ids=object_ids), None)
    assert body.pose == pytest.approx(make_episode().start) and body.goal_point() == (-3.5, 2)
    body = world.spawn(make_episode(task_type="RoomVisit"), None)
    assert body.goal_point() == (-3, 1.5)
    body.step("mark_room")
    assert body.goal_point() == (-3, 4.5)


def test_chores_cameras_are_cropped_and_relit(make_world):
    world = make_world()
    body = world.spawn(make_episode(), None)
    body.step("forward")
    lit, dark = get_observations(world, body, 1, 0, sensors=world.sensors)
    for camera in ("rgb", "rgb_arm"):
        assert lit[camera].shape == (224, 384, 3) and dark[camera].mean() < lit[camera].mean() / 2
    assert lit["holding"] is False and lit["gps"] == pytest.approx([0.2, 0], abs=1e-6)
    assert (get_observations(world, world.spawn(make_episode(), None), 0)[0]["rgb"][0] == dark["rgb"][0]).all()


def test_chores_randomization_follows_trial_seed(make_world, unity):
    world, random_state = make_world(), random.getstate()
    poses = [world.spawn(make_episode(), seed).pose for seed in (None, 1, 1, None)]
    tilts = np.reshape([command["degrees"] for command in unity.get_commands("RotateCameraMount")], (4, -1)).tolist()
    assert tilts[0] == tilts[3] != tilts[1] == tilts[2] and random.getstate() == random_state
    assert poses[1] == poses[2] and 0 < math.dist(poses[0][:2], poses[1][:2]) <= 0.04


def test_chores_spawn_handles_invalid_starts(make_world):
    world, near_wall = make_world(), make_episode(agent_starting_position=[0.1801, 0.901, 0.1801])
    assert any(world.spawn(near_wall, seed).pose == pytest.approx(near_wall.start) for seed in range(3))
    with pytest.raises(WorldError, match="cannot stand in house-1"):
        world.spawn(make_episode(agent_starting_position=[0, 0.901, 0]), None)


@pytest.mark.parametrize("action", ["CreateHouse", "PickupObject"])
def test_chores_restarts_unity_after_crash(make_world, unity, action):
    unity.set_faults(dies=action)
    world, actions = make_world(), [*["forward"] * 8, "pick_up", "stop"]
    with pytest.raises(WorldError, match="Unity exited"):
        run_episode(world, make_episode(task_type="FetchType"), *actions)
    assert run_episode(world, make_episode(task_type="FetchType"), *actions)[0]


def test_stretch_commands_match_real_controller(make_world, unity, real_checkout):
    if not real_checkout:
        pytest.skip("needs a real checkout")
    body = make_world().spawn(make_episode(), None)
    for action in [*(set(STRETCH.actions) - {"stop"}), *["wrist_left"] * 9]:
        previous_count = len(unity.get_commands())
        predicted = body.predict(action)
        commands = robots.build_action_commands(STRETCH, action, body.state)
        body.step(action)
        expected_commands = [
            command for command in unity.get_commands()[previous_count:] if command["action"] != "GetObjectMetadata"
        ]
        assert body.pose == pytest.approx(predicted)
        # FLaRe's build moves the base with different, faster commands.
        if not any("Quick" in command["action"] for command in expected_commands):
            ignored_keys = ("pid", "sequenceId", "renderImageSynthesis")
            assert [
                {key: command[key] for key in command if key not in ignored_keys} for command in expected_commands
            ] == commands


def test_chores_rejects_invalid_inputs(unity, checkout, tmp_path):
    houses = unity.write_houses(HOUSE, HOUSE)
    with pytest.raises(InputError, match="only the Stretch"):
        ChoresWorld(import_object, checkout, houses, HABITAT_2022)
    with pytest.raises(InputError, match="not one of CHORES"):
        ChoresWorld(import_object, checkout, houses).spawn(Episode("a", "house-0", "tv", "", Pose(0, 0, 0)), None)
    with pytest.raises(SetupError, match="not a checkout"):
        ChoresWorld(import_object, tmp_path, houses, controller=unity.controller).spawn(make_episode(), None)
    constants = Path(checkout, "utils", "constants", "stretch_initialization_utils.py")
    constants.write_text("ALL_STRETCH_ACTIONS = ['move_ahead'] * 20")
    with pytest.raises(SetupError, match="Unset LONG_ACTION_NAME"):
        ChoresWorld(import_object, checkout, houses, controller=unity.controller).spawn(make_episode(), None)


@pytest.mark.skipif("NAVSTRESS_CHORES_EPISODES" not in os.environ, reason="needs CHORES's build, houses and assets")
def test_real_unity_relights_published_episode():
    episode = read_episodes(os.environ["NAVSTRESS_CHORES_EPISODES"])[0]
    houses = str(Path(os.environ["OBJAVERSE_HOUSES_DIR"], "val.jsonl.gz"))
    with contextlib.closing(RemoteInterpreter(os.environ["NAVSTRESS_CHORES_PYTHON"])) as interpreter:
        world = ChoresWorld(interpreter.load, REAL_CHECKOUTS[0], houses)
        body = world.spawn(episode, None)
        assert body.pose[:2] == pytest.approx(episode.start[:2], abs=0.01)
        lit, dark = get_observations(world, body, 1, 0)
        assert lit["rgb"].mean() > dark["rgb"].mean()
        assert not run_episode(world, episode, "left", "right", "stop")[0]
