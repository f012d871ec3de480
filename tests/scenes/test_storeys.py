"""Tests the detection of a scene file's up direction, unit, main floor and storeys, and its default lights."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from navstress.core.errors import InputError
from navstress.scenes.importers import SceneSettings, load_scene
from navstress.scenes.importers.lights import assign_switches, compute_lumens
from navstress.scenes.scene import Light
from tests.support.gltf_models import add_glass, build_furnished_room, build_glazed_room, build_room
from tests.support.paths import SCENE_FILES
from tests.support.two_storey_house import STOREY_HEIGHT, add_block, build_two_storey_house


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("scenes") / "house.glb"
    return lambda model, **options: load_scene(model.write(path), SceneSettings(**options))


def remove_names(model):
    for node in model["nodes"]:
        node.pop("name", None)
    return model


def rotate_model(model, axes, degrees):
    model.root["rotation"] = Rotation.from_euler(axes, degrees, degrees=True).as_quat().tolist()
    return model


def list_light_heights(scene):
    return sorted({round(light.position[1], 2) for light in scene.lights})


def test_z_up_scan_of_two_storeys_is_rejected():
    with pytest.raises(InputError, match=r"Set world\.up=z,"):
        load_scene(SCENE_FILES / "z_up_a.gltf")


@pytest.mark.parametrize("axes, degrees, up", [("x", 90, "z"), ("x", -90, "-z"), ("x", 180, "-y"), ("z", -90, "x")])
def test_up_axis_of_unlabeled_house_is_detected(load, axes, degrees, up):
    model = rotate_model(remove_names(build_two_storey_house()), axes, degrees)
    with pytest.raises(InputError, match=rf"Set world\.up={up},"):
        load(model, baked_light=True)


def test_scan_in_camera_coordinates_is_leveled_by_suggested_vector(load):
    model = rotate_model(build_furnished_room(names=False), "yxz", (25, 150, 6))
    with pytest.raises(InputError, match="tilted by 149 degrees") as error:
        load(model, baked_light=True)
    up = json.loads(re.search(r"'world\.up=(.*)'", str(error.value))[1])
    heights = load(model, baked_light=True, up=up).mesh.vertices[:, 1]
    assert (heights.min(), heights.max()) == pytest.approx((-0.1, 2.6), abs=0.01)


def test_zero_up_vector_is_rejected():
    with pytest.raises(ValueError, match="length near 1"):
        SceneSettings(up=(0, 0, 0))


@settings(max_examples=10)
@given(st.floats(2.2, 7), st.floats(2.8, 7), st.floats(0, 360), st.floats(-1, 1), st.floats(-3, 3), st.integers(0, 99))
def test_upright_room_is_accepted_with_origin_on_floor(load, width, depth, yaw_deg, tilt_deg, y, seed):
    model, rng = build_room(width, depth, names=False), np.random.default_rng(seed)
    for side in (-1, 1):
        size = rng.uniform((0.4, 0.4, 0.4), (1, 2, 1))
        model.add_box(None, list(size), (side * (width - size[0]) / 2, 0, side * (depth - size[2]) / 2))
    rotate_model(model, "yx", (yaw_deg, tilt_deg)).root["translation"] = (0, y, 0)
    assert load(model, baked_light=True).floor_height == pytest.approx(y, abs=0.015)


@pytest.mark.parametrize("scale, unit", [(100, "cm"), (1 / 0.0254, "in"), (10, "0.1"), (520, "0.002")])
def test_unit_of_unlabeled_house_follows_headroom(load, scale, unit):
    model = remove_names(build_two_storey_house())
    model.root["scale"] = (scale,) * 3
    with pytest.raises(InputError, match=rf"Set world\.units={unit},"):
        load(model, baked_light=True)


def test_implausible_ceiling_height_is_noted(load):
    model = build_furnished_room(names=False)
    model.root["scale"] = (1 / 0.3048,) * 3
    assert "8.2 m high. If that is wrong, set world.units" in str(load(model, baked_light=True).notes)


def add_foundation(model):
    add_block(model, None, (-2.6, -3, -2.1), (2.6, -0.1, 2.1))


def add_outer_shell(model):
    add_block(model, None, (-6, -1.2, -6), (6, 4, 6))


def add_lawn(model):
    add_block(model, None, (-12, -0.3, -12), (12, -0.2, 12))
    add_block(model, None, (-3.6, 2.6, -3.1), (3.6, 2.7, 3.1))  # eaves


def add_hidden_slab(model):
    add_block(model, None, (-2.7, -0.3, -2.2), (2.7, -0.02, 2.2))


@pytest.mark.parametrize("add_lower_surface", [add_foundation, add_outer_shell, add_lawn, add_hidden_slab])
def test_origin_is_on_indoor_floor(load, add_lower_surface):
    model = build_furnished_room(names=False)
    add_lower_surface(model)
    assert load(model, baked_light=True).floor_height == pytest.approx(0, abs=1e-4)


def test_default_lights_stay_indoors(load):
    model = build_furnished_room(names=False)
    add_block(model, None, (-7, -0.02, -7), (7, -0.01, 7))
    positions = np.array([light.position for light in load(model).lights])
    assert len(positions) and (np.abs(positions[:, ::2]) < (2.5, 2)).all()


def test_low_room_beside_high_room_is_lit(load):
    model = build_room(8, 3)
    add_block(model, "Wall", (0, 0, -1.5), (0.1, 2.5, 0.6))
    add_block(model, "Ceiling", (0, 1.5, -1.5), (4, 1.6, 1.5))
    heights = {light.position[0] > 0: light.position[1] for light in load(model, up="y").lights}
    assert heights == pytest.approx({False: 2.05, True: 1.2})


def test_storey_without_lights_gets_default_lights(load):
    model = build_two_storey_house()
    model.add_light((3, 2, 3))
    scene = load(model)
    assert list_light_heights(scene)[0] == 2 and f"no indoor lights on the floor at y = {STOREY_HEIGHT}" in str(
        scene.notes
    )
    lumens = np.bincount([light.position[1] > 2.1 for light in scene.lights], [*map(compute_lumens, scene.lights)])
    assert lumens == pytest.approx([175 * 70] * 2, rel=0.15)


def test_open_top_room_gets_downlights(load):
    model = build_furnished_room()
    model["nodes"][2].pop("mesh")
    (light,) = load(model).lights
    assert light.cone == (0.1, -0.1) and compute_lumens(light) == pytest.approx(175 * 20, rel=0.15)


def test_switches_do_not_span_storeys():
    positions = [(4.0 * x, y, 4.0 * z) for x in range(4) for y in (2.0, 4.8) for z in range(4)]
    lights = assign_switches([Light("lamp", position, (1, 1, 1)) for position in positions])
    assert len({(light.lamp, light.position[1]) for light in lights}) == len({light.lamp for light in lights}) == 16


def test_windows_of_every_storey_are_detected(load):
    model = build_glazed_room()
    upper_storey = model.add_node("Upstairs", translation=(0, 2.7, 0))
    for node in model["nodes"][1:upper_storey]:
        model.add_node(node["name"], upper_storey, **{key: node[key] for key in ("mesh", "scale", "translation")})
    windows = load(model).windows
    assert sorted((round(window.center[1], 2), window.azimuth_deg) for window in windows) == [(1.5, 90), (4.2, 90)]


def test_leaning_glass_does_not_break_window_detection(load):
    model = build_glazed_room()
    pane = add_glass(model, (0.01, 1, 1), (0, 0.5, 0))
    model["nodes"][pane]["rotation"] = Rotation.from_euler("z", 11, degrees=True).as_quat().tolist()
    assert len(load(model).windows) == 1


@pytest.mark.parametrize(
    "name, low, high",
    [("Toilet", (0, 0.15, -1.5), (0.42, 0.5, -0.9)), ("Bed", (-0.8, 0.3, -1.5), (0.8, 0.9, 0.5))],
    ids=["wall-hung", "on a platform"],
)
def test_raised_goal_against_wall_does_not_change_up_axis(load, name, low, high):
    model = build_room(4, 3)
    add_block(model, name, low, high)
    assert load(model, baked_light=True).find_instances(name.lower())
