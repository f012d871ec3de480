"""Tests route instructions on a scene with known geometry, and generated ones against rendered frames."""

import math
import re
import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from navstress.core.records import Pose
from navstress.core.robot import HABITAT_2022, STRETCH
from navstress.scenes import mesh
from navstress.scenes.scene import SceneObject
from navstress.sim.navigation.grid_builder import compute_level_occupancy
from navstress.tasks.episodes import task_episodes
from navstress.tasks.route_directions import Pass, RoomChange, Stop, Turn, build_directions
from navstress.tasks.route_landmarks import RouteView
from navstress.tasks.route_paths import plan_route_path
from tests.support.apartment_scene import make_apartment_world
from tests.support.patch_scene import GRAY

CHECKER_PATH = Path(__file__).parents[2] / "benchmarks" / "fixtures" / "instruction_checker.py"
checker = SimpleNamespace(**runpy.run_path(str(CHECKER_PATH)))
START = Pose(-0.3, -0.8, 0)
"""In the kitchen, facing the dividing wall. The opening at x > 2 is to the left."""


def make_box(category, x, z, size=0.5):
    return SceneObject.from_meshes(category, (GRAY, [mesh.make_box(size, 1, size).translate(x, 0, z)]))


def make_door_frame(x, z):
    jambs = [mesh.make_box(0.08, 2, 0.14).translate(x + offset, 0, z) for offset in (-0.48, 0.48)]
    return SceneObject.from_meshes("door frame", (GRAY, jambs))


def make_scene(*objects, robot=HABITAT_2022):
    return make_apartment_world(*objects, robot=robot).stage("flat")


def find_passes(scene, waypoints):
    return sorted((item.category, item.side) for item in RouteView(scene, waypoints, 0).find_passed_landmarks())


def test_directions_name_turns_sides_and_rooms():
    scene = make_scene(make_door_frame(2.5, 0), make_box("fridge", 1.5, -1.4), make_box("sofa", 0, 1.5))
    path = plan_route_path(scene, "tv", START)
    first_turn, fridge, room_change, second_turn, sofa, stop = build_directions(scene, path, START).steps
    assert isinstance(first_turn, Turn) and first_turn.angle == pytest.approx(math.pi / 2, abs=0.2)
    assert isinstance(second_turn, Turn) and second_turn.angle == pytest.approx(-math.pi / 2, abs=0.2)
    assert (fridge, sofa) == (Pass("fridge", "left"), Pass("sofa", "left"))
    assert room_change == RoomChange("kitchen", "bedroom", has_doorway=True, side="right")
    assert stop == Stop("tv", None, is_one_of_several=False)
    assert path.doorways[0][1:] == (pytest.approx((2.5, -0.45)), pytest.approx((2.5, 0.45)))


def test_opening_without_frame_is_not_called_doorway():
    scene = make_scene()
    steps = build_directions(scene, plan_route_path(scene, "tv", START), START).steps
    assert [step for step in steps if isinstance(step, RoomChange)] == [RoomChange("kitchen", "bedroom")]


def test_side_follows_direction_of_travel():
    scene = make_scene(make_box("sofa", 0.5, 2.3))
    assert find_passes(scene, [(-1.5, 1.5), (2.5, 1.5)]) == [("sofa", "right")]
    assert find_passes(scene, [(2.5, 1.5), (-1, 1.5)]) == [("sofa", "left")]


@pytest.mark.parametrize(
    "objects",
    [
        pytest.param([make_box("sofa", 0.5, -0.35)], id="behind the wall"),
        pytest.param([make_box("sofa", -1.1, 1.3)], id="never in front of the camera"),
        pytest.param([make_box("sofa", 0.5, 1.3), make_box("sofa", 1.5, 1.3)], id="ambiguous"),
    ],
)
def test_unusable_objects_are_not_landmarks(objects):
    assert find_passes(make_scene(*objects), [(-1.2, 0.5), (2.5, 0.5)]) == []


def test_object_seen_only_before_a_turn_is_not_passed():
    scene = make_scene(make_box("sofa", 0.4, 2.6, size=0.3))
    assert find_passes(scene, [(-2, 1.6), (0, 1.6), (2.5, 1.6)]) == [("sofa", "right")]
    assert find_passes(scene, [(-0.2, 0.4), (-0.2, 1.6), (2.5, 1.6)]) == []


def test_doorway_behind_the_start_gets_no_side():
    scene, start = make_scene(make_door_frame(2.5, 0)), Pose(2.05, -0.45, math.pi)
    assert build_directions(scene, plan_route_path(scene, "tv", start), start) is None


def test_stretch_route_ends_beside_its_target():
    scene = make_scene(robot=STRETCH)
    start = START._replace(pitch=STRETCH.camera_pitch)
    tv_edge = (-1.8, 0.6)
    assert math.dist(scene.find_shortest_path("tv", start)[-1][::2], tv_edge) > 1.5
    assert math.dist(plan_route_path(scene, "tv", start).waypoints[-1], tv_edge) < 0.8


@pytest.fixture(scope="module")
def episodes(world):
    return task_episodes("route", world.robot, range(0, 200, 25), world.stage)


def test_generated_instructions_match_rendered_frames(world, episodes):
    assert len({episode.instruction for episode in episodes}) == len(episodes)
    for episode in episodes:
        mentions = checker.parse_instruction(episode.instruction)
        assert not re.search(r"\d|meter|step", episode.instruction)
        assert mentions[-1][:2] == ("stop", episode.goal) and {"pass", "toward"} & {item.relation for item in mentions}
        assert checker.RenderedRoute(world, episode).find_violation(mentions) is None, episode.instruction


def test_generated_paths_are_navigable(world, episodes):
    for episode in episodes:
        stage = world.stage(episode.scene)
        grid = stage.navigation_grid
        occupied = compute_level_occupancy(stage.ray_caster, grid.x, grid.z, stage.robot.height)
        waypoints = np.array(episode.details["reference_path"])
        points = np.linspace(waypoints[:-1], waypoints[1:], 100).reshape(-1, 2)
        assert not any(occupied[grid.get_cell_index(*point)[1:]] for point in points)


def test_released_route_ids_are_not_reused(episodes):
    assert episodes[0].id == "landmark-route-test-000"


@pytest.mark.parametrize(
    ("instruction", "violation"),
    [
        ("Pass the sofa on your right, pass the bed on your left. Stop by the plant.", None),
        ("Pass the sofa on your left, pass the bed on your left. Stop by the plant.", "sofa"),
        ("Pass the bed on your left, pass the sofa on your right. Stop by the plant.", "sofa"),
        ("Pass the table on your left. Stop by the plant.", "table"),
        ("Pass the sofa on your right. Stop by the bed.", "bed"),
        ("Walk into the kitchen. Stop by the plant.", "kitchen"),
    ],
)
def test_checker_finds_planted_errors(checked_route, instruction, violation):
    mention = checked_route.find_violation(checker.parse_instruction(instruction))
    assert (mention and mention.name) == violation


@pytest.fixture(scope="module")
def checked_route(episodes):
    objects = make_box("sofa", -1, 2.3), make_box("bed", 0.5, 0.7), make_box("plant", 2.7, 1.5)
    details = {"reference_path": [[-2.6, 1.5], [2, 1.5]]}
    episode = replace(episodes[0], scene="flat", start=Pose(-2.6, 1.5, math.pi / 2), details=details)
    return checker.RenderedRoute(make_apartment_world(*objects, robot=HABITAT_2022), episode)
