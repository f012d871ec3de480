"""Tests the light, the warnings and the top-down views of imported scenes with unusual floors and several storeys."""

import json
import math
import warnings

import gymnasium
import numpy as np
import pytest

import navstress
from navstress.core.records import CLEAN, Pose, RenderRequest
from navstress.core.robot import HABITAT_2022, Resolution
from navstress.imaging.sensor_model import SensorModel
from navstress.reports.episode_replay import project_to_pixel
from navstress.scenes.importers import SceneSettings, load_scene
from navstress.sim.frame_checks import describe_frame_problems
from navstress.sim.scene_instance import SceneInstance
from navstress.sim.top_down_view import compute_storey_layout, render_top_down_view
from tests.support.gltf_models import build_furnished_room
from tests.support.paths import SCENE_FILES
from tests.support.two_storey_house import STOREY_HEIGHT, build_two_storey_house


def load_stage(path, **options):
    return SceneInstance(load_scene(path, SceneSettings(**options)), HABITAT_2022)


@pytest.mark.parametrize("name, z", [("under_floor_a", 2.5), ("black_frames_a", 1.5)])
def test_hall_over_void_and_low_room_are_lit(name, z):
    stage = load_stage(SCENE_FILES / f"{name}.gltf")
    frames = stage.renderer.render(
        [RenderRequest(Pose(1, z, math.pi / 2))], HABITAT_2022, Resolution(32, 24), SensorModel()
    )
    assert frames.rgb.mean() > 80 and not describe_frame_problems(stage)
    assert stage.scene.floor_height == 0 and "origin" not in str(stage.scene.notes)


def test_z_up_scan_loads_with_suggested_setting():
    stage = load_stage(SCENE_FILES / "z_up_a.gltf", up="z")
    assert np.ptp(stage.scene.mesh.vertices, axis=0) == pytest.approx([10, 5.4, 8])
    assert stage.navigation_grid.area == pytest.approx(73.65, rel=0.03)


def test_room_with_low_ceiling_is_summarized(tmp_path):
    summary = navstress.scene(SCENE_FILES / "low_ceiling_a.gltf", out=tmp_path)
    assert summary.walkable_area == pytest.approx(8.9, rel=0.05) and summary.objects["chair"] == 1
    assert summary.storeys == [0] and min(summary.room_lux.values()) > 50


@pytest.mark.parametrize("name", ["plan_glyphs_a", "plan_glyphs_b"])
def test_plan_with_cjk_names_emits_no_warning(navstress_command, tmp_path, name):
    with warnings.catch_warnings(action="error"):
        status, stdout, stderr = navstress_command(
            "scene", SCENE_FILES / f"{name}.gltf", "--format=json", "--set=baked_light=true", "--out", tmp_path
        )
    assert (status, stderr) == (0, "") and not "".join(json.loads(stdout)["unlabelled"]).isascii()


def test_black_frames_are_reported_by_every_entry_point(tmp_path):
    model = build_furnished_room()
    model.add_light((0, 2, 0), intensity=0.01)
    path, settings = model.write(tmp_path / "dim.glb"), {"world.lumens": "file"}
    expected = "100% of the frames at light level 1 are nearly black"
    assert expected in str(navstress.scene(path, settings=settings, out=tmp_path).notes)
    with pytest.warns(UserWarning, match=expected):
        gymnasium.make("navstress.api.gym:navstress/Navigation-v0", world=str(path), settings=settings).close()


def test_run_reports_black_frames(navstress_command, tmp_path):
    model = build_furnished_room()
    model["materials"][0]["pbrMetallicRoughness"]["baseColorFactor"] = (0, 0, 0, 1)
    (tmp_path / "idle.py").write_text(
        "class Agent:\n    sensors = ('rgb',)\n    def reset(self, *args): pass\n    def act(self, _): return 'stop'\n"
    )
    world = ["--world", model.write(tmp_path / "black.glb"), "--set=world.baked_light=true"]
    _, stdout, _ = navstress_command(
        "run", "--agent", f"{tmp_path}/idle.py:Agent", *world, "--episodes=1", "--workers=1", "--out", tmp_path / "run"
    )
    assert "nearly black" in " ".join(stdout.split()) and "world.baked_light=false" in stdout


def test_illuminance_is_measured_above_each_storey(tmp_path):
    """The expected values are those of one storey alone, with the origin moved to its floor."""
    model = build_two_storey_house()
    model.add_light((3, 2.2, 4), "Downstairs", intensity=100)
    model.add_light((3, STOREY_HEIGHT + 2.2, 4), "Upstairs", intensity=400)
    stage = load_stage(model.write(tmp_path / "house.glb"), lumens="file")
    lux = stage.measure_room_lux(CLEAN)
    model["nodes"][:] = [{} if node.get("name") == "Stairs" else node for node in model["nodes"]]
    upper_lux = load_stage(model.write(tmp_path / "upper.glb"), lumens="file", floor=STOREY_HEIGHT).measure_room_lux(
        CLEAN
    )
    assert lux["area near Upstairs"] == pytest.approx(upper_lux["area near Upstairs"], rel=0.15)
    assert lux["area near Upstairs"] > 3 * lux["area near Downstairs"]
    for y, expected in [(0, "area near Downstairs"), (STOREY_HEIGHT, "area near Upstairs")]:
        assert stage.survey_light([Pose(3, 3, 0, y=y)])[-1].room == expected


@pytest.mark.parametrize("rotation", [(0, 0, 0, 1), (0, math.sqrt(0.5), 0, math.sqrt(0.5))], ids=["wide", "deep"])
def test_top_down_view_shows_each_goal_on_its_storey(tmp_path, rotation):
    model = build_two_storey_house()
    model.root["rotation"] = rotation
    stage = load_stage(model.write(tmp_path / "house.glb"), baked_light=True)
    (image, bounds), layout = render_top_down_view(stage, "bed", "sofa"), compute_storey_layout(stage)
    for category, goal_y in [("sofa", 0), ("bed", STOREY_HEIGHT)]:
        x, _, z = stage.objects[stage.scene.find_instances(category)[0]].bounds.mean(axis=0)
        for y in (0, STOREY_HEIGHT):
            column, row = map(int, project_to_pixel(layout.project_position((x, y, z)), bounds, image.shape[1]))
            assert (image[row, column].tolist() == [255, 199, 26, 255]) == (y == goal_y)
    polylines = layout.project_path([(0, 0, 0), (1, 1, 0), (2, STOREY_HEIGHT, 0), (1, 1, 0)])
    assert [*map(len, polylines)] == [3, 3, 2]


def test_suggested_climb_setting_reaches_the_gallery(tmp_path):
    world, settings = str(SCENE_FILES / "other_storey_a.gltf"), {"world.robot.max_climb_m": 0.2}
    assert navstress.scene(world, settings=settings, out=tmp_path).storeys == pytest.approx([0, 2.8], abs=0.05)
    options = {"settings": settings | {"world.goals": ["bed"]}, "episodes": 2, "workers": 0, "progress": False}
    assert navstress.run(agent="expert", world=world, out=tmp_path / "run", **options).rows[0]["success_rate"] == 1
