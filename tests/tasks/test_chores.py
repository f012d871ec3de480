"""Tests the success criteria and episode generation of the built-in tasks."""

import json
import math
import runpy
from collections import Counter
from dataclasses import replace

import pytest

from navstress.core.errors import InputError
from navstress.core.records import Pose, RenderRequest
from navstress.core.robot import HABITAT_2022, SMALL_OBJECTS, STRETCH, VLN_CE
from navstress.scenes import mesh
from navstress.scenes.scene import SceneObject
from navstress.sim.world import SimWorld
from navstress.tasks.episodes import generate_episode, task_episodes
from navstress.tasks.registry import get_task_spec
from tests.support.apartment_scene import (
    APPLE,
    BESIDE_THE_APPLE,
    GRAB,
    LAPTOP,
    apply_actions,
    make_apartment_world,
    run_expert,
    spawn_body,
)
from tests.support.patch_scene import GRAY, make_patch_scene
from tests.support.paths import REPOSITORY_ROOT


@pytest.fixture(scope="module")
def apartment_world():
    return make_apartment_world()


@pytest.fixture(scope="module")
def procedural_world():
    return SimWorld(STRETCH)


@pytest.mark.parametrize(
    ("start", "in_frame", "success"),
    [
        (Pose(-0.1, 0.6, -math.pi / 2), True, True),
        (Pose(-0.1, 0.6, -math.pi / 2 + 0.6), True, True),
        (Pose(0.3, 0.6, -math.pi / 2), True, False),  # 2.1 m from the goal
        (Pose(-1, 0.6, math.pi / 2), False, False),  # facing away from the goal
        (Pose(-2, -0.6, 0), False, False),  # behind the wall
    ],
)
def test_objectnav_requires_visible_nearby_goal(apartment_world, start, in_frame, success):
    body = spawn_body(apartment_world, "objectnav", start, "tv")
    frames = body.stage.renderer.render(
        [RenderRequest(body.pose)], STRETCH, apartment_world.resolution, apartment_world.camera
    )
    assert (frames.instance == 3).any() == in_frame
    assert not body.outcome()[0] and apply_actions(body, "stop").outcome()[0] == success


def test_fetch_requires_holding_goal_at_stop(apartment_world):
    def run_episode(goal, *actions):
        return apply_actions(
            spawn_body(apartment_world, "fetch", BESIDE_THE_APPLE, goal, objects=[APPLE, LAPTOP]), *actions
        ).outcome()

    assert not run_episode("apple", *GRAB)[0] and not run_episode("laptop", *GRAB, "stop")[0]
    assert not run_episode("apple", *GRAB, "release", "stop")[0]
    # The expert lifts in 5 + 3 steps, unfolds in 18, extends in 2 + 1, picks up and stops.
    success, metrics = run_episode("apple", *34 * ["mark_room"], *GRAB, "stop")
    assert (success, metrics["sel"], metrics["rooms_visited"], metrics["spl"]) == (True, 31 / 62, 0.5, 1)


def test_roomvisit_counts_marked_rooms(apartment_world):
    def run_episode(*actions):
        return apply_actions(spawn_body(apartment_world, "roomvisit", Pose(2.5, -0.4, 0)), *actions)

    success, metrics = run_episode("mark_room", "forward", "forward", "mark_room", "forward", "stop").outcome()
    assert (success, metrics["rooms_marked"], metrics["rooms_visited"], metrics["sel"]) == (False, 0.5, 1, 0)
    assert run_episode("mark_room", "mark_room", *3 * ["forward"], "mark_room", "stop").outcome()[0]
    assert run_episode().goal_point() == pytest.approx((0, -1.525))
    assert run_episode("mark_room").goal_point() == pytest.approx((0, 1.525))


@pytest.mark.parametrize(
    ("task", "goal", "limit"), [("objectnav", "tv", 600), ("fetch", "apple", 600), ("roomvisit", "", 1000)]
)
def test_stretch_episode_ends_at_step_limit(apartment_world, task, goal, limit):
    body = apply_actions(
        spawn_body(apartment_world, task, Pose(1, -2, 0), goal, objects=[APPLE]), *(limit - 1) * ["left"]
    )
    assert (
        not body.finished and apply_actions(body, "left").finished and get_task_spec(task, STRETCH).max_steps == limit
    )


@pytest.mark.parametrize("robot", [HABITAT_2022, STRETCH, VLN_CE])
def test_route_uses_reference_path_and_geodesic_distance(robot):
    world, path = make_apartment_world(robot=robot), [[1, -2.4], [2.5, -2.4], [2.5, 2.4], [0, 2.4], [0, 0.4]]
    details = {"goal_point": path[-1], "radius": 1.0, "reference_path": path}
    success, metrics = run_expert(spawn_body(world, "route", Pose(1, -2.4, 0), **details))
    assert success and metrics["ndtw"] > 0.75 and metrics["spl"] < 0.7
    success, metrics = apply_actions(spawn_body(world, "route", Pose(0, -0.4, 0), **details), "stop").outcome()
    assert not success and metrics["distance_to_goal"] > 4


@pytest.mark.parametrize("task", ["objectnav", "fetch", "roomvisit", "route"])
def test_generated_episodes_are_deterministic_and_solvable(procedural_world, task):
    indices = [0, 1, 25, 26, 50, 51, 75, 100]
    episodes = task_episodes(task, STRETCH, indices, procedural_world.stage)
    assert [(episode.number, episode.task) for episode in episodes] == [(index, task) for index in indices]
    assert len({episode.id for episode in episodes}) == 8 and len({episode.instruction for episode in episodes}) > 4
    assert episodes[3:4] == task_episodes(task, STRETCH, [26], procedural_world.stage)
    for episode in episodes:
        stored = replace(episode, details=json.loads(json.dumps(episode.details)))
        assert stored == episode and all(run_expert(procedural_world.spawn(stored, seed))[0] for seed in (None, 1))


def test_fetch_places_objects_on_furniture(procedural_world):
    episodes = [
        generate_episode("test", index, procedural_world.stage, get_task_spec("fetch", STRETCH))
        for index in range(0, 125, 25)
    ]
    assert Counter(episode.goal for episode in episodes) == Counter(SMALL_OBJECTS)
    for episode in episodes:
        ray_caster = procedural_world.stage(episode.scene).ray_caster
        for x, y, z in (item["position"] for item in episode.details["objects"]):
            assert y > 0.29 and ray_caster.cast_rays([(x, y + 0.2, z)], (0, -1, 0)).distance == pytest.approx(
                0.2, abs=0.005
            )


@pytest.mark.parametrize(
    ("task", "goal", "details", "expected"),
    [
        ("fetch", "apple", {}, "details.objects has none"),
        ("fetch", "apple", {"objects": [APPLE | {"kind": "aple"}]}, "Did you mean 'apple'"),
        ("fetch", "apple", {"objects": [APPLE | {"position": [0, math.nan, 0]}]}, r"bad details.objects.0.position.1"),
        ("fetch", "apple", {"objects": [APPLE | {"position": [50, 0.7, 0]}]}, "cannot reach"),
        ("fetch", "apple", {"objects": [APPLE | {"position": [-1.1, 1.6, -1.5]}]}, "cannot reach"),
        ("fetch", "apple", {"objects": 101 * [APPLE]}, "at most 100"),
        ("objectnav", "bed", {}, "none in reach"),
        ("route", "", {"goal_point": [9, 0]}, "beyond its radius"),
        ("fech", "", {}, "Did you mean 'fetch'"),
    ],
)
def test_spawn_rejects_invalid_episode(apartment_world, task, goal, details, expected):
    with pytest.raises(InputError, match=expected):
        spawn_body(apartment_world, task, Pose(1, -2, 0), goal, **details)


def test_task_rejects_unsupported_scene_or_robot():
    single_room_world = SimWorld(STRETCH, load_scene=lambda name: make_patch_scene())
    for task, expected in (("fetch", "no level surface"), ("roomvisit", "two or more rooms")):
        with pytest.raises(InputError, match=expected):
            task_episodes(task, STRETCH, [0], single_room_world.stage, homes=["gallery"])
    with pytest.raises(InputError, match="needs the robot stretch"):
        task_episodes("fetch", HABITAT_2022, [0], single_room_world.stage)
    disconnected_world = make_apartment_world(
        SceneObject.from_meshes("wall", (GRAY, [mesh.make_box(1, 2.5, 0.1).translate(2.5)]))
    )
    with pytest.raises(InputError, match="cannot enter: south"):
        spawn_body(disconnected_world, "roomvisit", Pose(1, 2, 0))


def test_custom_task_is_sampled_and_evaluated():
    task_class = runpy.run_path(str(REPOSITORY_ROOT / "examples/my_task.py"))["LeaveTheRoom"]
    world = SimWorld(own_tasks={"leave": task_class})
    (episode,) = task_episodes("leave", world.robot, [0], world.stage, by_robot=task_class.by_robot("leave"))
    assert (
        run_expert(world.spawn(episode, None))[0] and not apply_actions(world.spawn(episode, None), "stop").outcome()[0]
    )
    assert "leave" in world.tasks and "leave" not in SimWorld().tasks
