"""Tests the windows and surface kinds of procedural and glTF scenes."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from navstress.core.errors import InputError
from navstress.scenes.importers import SceneSettings, load_scene
from navstress.scenes.procedural.generator import generate_scene
from navstress.scenes.window_openings import cut_window_openings
from tests.support.gltf_models import add_glass, build_furnished_room, build_glazed_room, build_room


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("scenes") / "room.glb"
    return lambda model, **options: load_scene(model.write(path), SceneSettings(**options))


@pytest.fixture(scope="module")
def home():
    return generate_scene("train-2")


def compute_category_area(scene, category):
    return sum(scene.objects[index].mesh.compute_face_areas().sum() for index in scene.find_instances(category))


def list_surface_kinds(scene):
    return {
        (item.category, material.surface)
        for item in scene.objects
        for _, material in item.submeshes
        if material.surface != "matte"
    }


def test_procedural_windows_face_outdoors(home):
    assert len(home.windows) == len(home.find_instances("window")) == 4
    for window in home.windows:
        azimuth = math.radians(window.azimuth_deg)
        step = 0.15 * np.array([math.sin(azimuth), -math.cos(azimuth)])
        assert [room.name for room in home.rooms if room.contains(window.center[::2] - step)] == [window.room]
        assert not any(room.contains(window.center[::2] + step) for room in home.rooms)


def test_procedural_surface_kinds(home):
    assert list_surface_kinds(home) == {
        ("floor", "hard floor"),
        ("tv", "screen"),
        ("mirror", "mirror"),
        ("window", "pane"),
    }


def test_openings_remove_window_area_from_walls(home):
    removed_area = compute_category_area(home, "wall") - compute_category_area(cut_window_openings(home), "wall")
    assert removed_area == pytest.approx(sum(window.area for window in home.windows), rel=0.01)


@settings(max_examples=5)
@given(st.floats(0, 360))
def test_glass_window_follows_scene_rotation(load, angle_deg):
    model = build_glazed_room()
    model.root["rotation"] = (0, math.sin(math.radians(angle_deg) / 2), 0, math.cos(math.radians(angle_deg) / 2))
    (window,) = load(model).windows
    assert math.remainder(window.azimuth_deg - (90 - angle_deg), 360) == pytest.approx(0, abs=0.1)
    assert (window.width, window.height, window.center[1]) == pytest.approx((1.6, 1.2, 1.5), abs=0.001)
    assert np.dot(window.center, window.normal) == pytest.approx(2.045, abs=0.003)


def test_double_glazing_and_frame_are_one_window(load):
    model = build_glazed_room()
    for side in (-1, 1):
        add_glass(model, (0.01, 1.2, 0.78), (2.08, 0.9, 0.41 * side))
    model.add_box("Window frame", (0.06, 1.2, 0.04), (2.05, 0.9, 0))
    (window,) = load(model).windows
    assert window.area == pytest.approx(1.92, abs=0.001)


def test_pleated_sheer_curtain_is_not_a_window(load):
    model = build_glazed_room()
    vertices = np.array([(1.85 + 0.03 * math.sin(30 * z), y, z) for z in np.linspace(-1.2, 1.2, 97) for y in (0, 2.3)])
    faces = np.arange(len(vertices) - 2)[:, None] + np.arange(3)
    fabric = model.add_material(color=(1, 1, 1, 0.3), alphaMode="BLEND", doubleSided=True)
    model.add_node("Curtain", mesh=model.add_mesh(vertices, faces, fabric))
    (window,) = load(model).windows
    assert (window.azimuth_deg, window.width, window.height) == pytest.approx((90, 1.6, 1.2), abs=0.01)


@pytest.mark.parametrize(
    "size, bottom_center",
    [((0.01, 2, 1), (1.1, 0, 0)), ((0.004, 0.6, 0.5), (1.99, 1.2, 0)), ((1, 0.01, 1), (1.4, 0.7, 0))],
    ids=["shower screen", "picture glass", "table top"],
)
def test_indoor_glass_is_not_a_window(load, size, bottom_center):
    model = build_room()
    add_glass(model, size, bottom_center)
    with pytest.raises(InputError, match=r"scene room has no window\. In glTF"):
        load(model).check_daylight()


def test_labeled_opaque_window_needs_no_hole(load):
    model = build_room()
    model.add_box("Window", (1, 1.2, 0.02), (0.5, 0.9, -1.99))
    (window,) = load(model).windows
    assert (window.azimuth_deg, window.area) == pytest.approx((0, 1.2))
    assert window.center == pytest.approx((0.5, 1.5, -1.98), abs=0.003)


def test_baked_scene_rejects_daylight(load):
    with pytest.raises(InputError, match=r"baked into its colors \(world.baked_light\)"):
        load(build_glazed_room(), baked_light=True).check_daylight()


def test_gltf_surface_kinds_follow_labels(load):
    model = build_furnished_room()
    mirror = model.add_node("Mirror")
    model.add_box(None, (0.7, 1, 0.04), (-1, 1, 1.98), mirror)
    model.add_box(None, (0.6, 0.9, 0.004), (-1, 1.05, 1.958), mirror)
    scene = load(model)
    assert list_surface_kinds(scene) == {("floor", "hard floor"), ("tv", "screen"), ("mirror", "mirror")}
    (index,) = scene.find_instances("mirror")
    assert [material.surface for _, material in scene.objects[index].submeshes] == ["matte", "mirror"]
