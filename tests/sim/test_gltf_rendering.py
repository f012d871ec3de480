"""Tests lighting and rendering of imported glTF scenes."""

import math

import numpy as np
import pytest

from navstress.core.errors import InputError
from navstress.core.records import LampSetting, Pose, RenderRequest
from navstress.core.robot import HABITAT_2022, Resolution
from navstress.imaging.sensor_model import SensorModel, decode_srgb
from navstress.scenes.importers import SceneSettings, load_scene
from navstress.sim.rendering.path_tracer import render_path_traced
from navstress.sim.scene_instance import SceneInstance
from tests.support.gltf_models import build_furnished_room, build_room, encode_image

SIZE = Resolution(65, 49)
RED, GREEN, BLUE, WHITE = (200, 0, 0), (0, 200, 0), (0, 0, 200), (200, 200, 200)
QUADRANT_IMAGE = np.kron([[RED, GREEN], [BLUE, WHITE]], np.ones((16, 16, 1)))
EDGE_OFFSET = 0.013
"""A ray that runs exactly along the edge between two faces, as at z = 0, can miss both."""
DOWN = (-math.sqrt(0.5), 0, 0, math.sqrt(0.5))


@pytest.fixture(scope="module")
def load_stage(tmp_path_factory):
    path = tmp_path_factory.mktemp("scenes") / "room.glb"
    return lambda model, **options: SceneInstance(load_scene(model.write(path), SceneSettings(**options)), HABITAT_2022)


def render_frame(stage, pose, level=1.0, lamps=()):
    return stage.renderer.render([RenderRequest(pose, level)], HABITAT_2022, SIZE, SensorModel(), lamps)


def render_luminance(stage, pose, **conditions):
    return SensorModel().white_luminance * decode_srgb(render_frame(stage, pose, **conditions).rgb[0] / 255)


def render_quadrant_colors(stage, level=1.0):
    """Returns the color at the center of each quadrant of a panel, seen from 1 m."""
    return render_frame(stage, Pose(0, -1, 0), level).rgb[0][np.ix_([14, 34], [22, 42])].reshape(4, 3)


def make_texture_transform(**transform):
    return {"extensions": {"KHR_texture_transform": transform}}


@pytest.mark.parametrize(
    "use, wrap, expected",
    [
        ({}, 10497, [RED, GREEN, BLUE, WHITE]),
        (make_texture_transform(offset=(1, 0.5)), 10497, [BLUE, WHITE, RED, GREEN]),
        (make_texture_transform(offset=(1, 0)), 33648, [GREEN, RED, WHITE, BLUE]),
        (make_texture_transform(offset=(1, 0)), 33071, [GREEN, GREEN, WHITE, WHITE]),
        (make_texture_transform(scale=(0.5, 1)), 10497, [RED, RED, BLUE, BLUE]),
        (make_texture_transform(rotation=math.pi / 2), 10497, [BLUE, RED, WHITE, GREEN]),  # rotates the image clockwise
        ({"texCoord": 1}, 10497, [WHITE] * 4),
    ],
)
def test_baked_lighting_preserves_texture_colors(load_stage, use, wrap, expected):
    model = build_room()
    sampler = {"sampler": model.add("samplers", wrapS=wrap)}
    material = model.add_material(image=encode_image(QUADRANT_IMAGE), use=use, texture=sampler)
    model.add_panel("Picture", material, TEXCOORD_1=model.add_accessor(np.full((4, 2), 191), "uint8", normalized=True))
    assert render_quadrant_colors(load_stage(model, baked_light=True)) == pytest.approx(np.array(expected), abs=1)


def test_unlit_material_renders_linear_vertex_colors(load_stage):
    model = build_room()
    colors = model.add_accessor([(65535, 0, 13107, 65535), (0, 65535, 13107, 65535)] * 2, "uint16", normalized=True)
    model.add_panel("Picture", model.add_material(color=(0.5, 1, 1, 1)), COLOR_0=colors)
    for material in model["materials"]:
        material["extensions"] = {"KHR_materials_unlit": {}}
    stage = load_stage(model)
    # The center of the second quadrant is halfway between the diagonal, which is red, and a green corner.
    for level, gain in ((1, 1), (0.5, 0.505), (0, 0.01)):
        assert decode_srgb(render_quadrant_colors(stage, level)[1] / 255) == pytest.approx(
            gain * np.array([0.25, 0.5, 0.2]), rel=0.08
        )
    with pytest.raises(InputError, match="baked in"):
        render_path_traced(stage.scene, Pose(0, 0, 0), HABITAT_2022, SIZE, 1)


def test_transparent_surfaces_block_only_motion(load_stage):
    model = build_room()
    opacity = np.kron([[255, 0], [0, 255]], np.ones((16, 16)))
    model.add_panel(
        "Leaves", model.add_material(image=encode_image(np.dstack([QUADRANT_IMAGE, opacity])), alphaMode="MASK")
    )
    model.add_panel("Pane", model.add_material(color=(1, 1, 1, 0.2), alphaMode="BLEND"), z=-0.5, bottom=0)
    stage = load_stage(model, baked_light=True)
    assert render_quadrant_colors(stage) == pytest.approx(np.array([RED, (203,) * 3, (203,) * 3, WHITE]), abs=1)
    assert -0.8 < stage.navigation_grid.advance(Pose(0, -1.5, 0), 1.2).z < -0.65


def test_spot_light_follows_falloff_and_cone(load_stage):
    model = build_room()
    model["materials"][0]["pbrMetallicRoughness"]["baseColorFactor"] = (
        0.02,
        0.02,
        0.02,
        1,
    )  # negligible indirect light
    model.add_light(
        (0, 2, 0),
        rotation=DOWN,
        type="spot",
        intensity=20_000,
        color=(1, 0.5, 1),
        spot={"innerConeAngle": 0.4, "outerConeAngle": 0.5},
    )
    stage = load_stage(model, lumens="file")
    expected = 0.02 / math.pi * 20_000 / 2**2 * np.array([1, 0.5, 1])
    assert render_luminance(stage, Pose(0.021, EDGE_OFFSET, 0, -math.pi / 2))[24, 32] == pytest.approx(
        expected, rel=0.04
    )
    assert render_luminance(stage, Pose(1.5, EDGE_OFFSET, 0, -math.pi / 2))[24, 32].max() < 0.01 * expected.max()


@pytest.fixture(scope="module")
def lit_stage(load_stage):
    """Returns a scene with a texture, vertex colors, a light inside a shade, a mirrored box and a wall opening."""
    model = build_furnished_room()
    model.add_panel(
        "Picture",
        model.add_material(image=encode_image(QUADRANT_IMAGE), use=make_texture_transform(scale=(9, 9))),
        z=1.9,
    )
    model.add_panel("Screen", model.add_material(), z=-0.5, bottom=0, COLOR_0=model.add_accessor([(0.5, 0.6, 0.7)] * 4))
    model.add_box("Lampshade", (0.3, 0.2, 0.3), (1, 1.9, 0.5))
    model.add_box("Crate", (-0.6, 0.6, 0.6), (-1.5, 0, -1))
    model["nodes"][3]["scale"] = (0.1, 1.5, 4)
    model.add_light((1, 2, 0.5))
    return load_stage(model)


@pytest.mark.parametrize("pose", [Pose(-1, -1.7, 0.5), Pose(0.3, 1.2, 3.3)])
def test_renderer_matches_path_tracer(lit_stage, pose):
    expected = render_path_traced(lit_stage.scene, pose, HABITAT_2022, Resolution(16, 12), 256)
    actual = lit_stage.renderer.render(
        [RenderRequest(pose)], HABITAT_2022, Resolution(128, 96), SensorModel(white_luminance=400)
    ).rgb[0]
    actual = 400 * decode_srgb(actual / 255).reshape(12, 8, 16, 8, 3).mean(axis=(1, 3))
    assert np.median(np.abs(actual - expected) / (expected + 0.5)) < 0.08
    assert np.median(actual) == pytest.approx(np.median(expected), rel=0.1) and np.median(actual) > 2


def test_default_lights_cover_rooms_without_leaking(load_stage):
    model = build_room(6, 3)
    model.add_box("Wall", (0.2, 2.5, 3), (0.5, 0, 0))
    stage = load_stage(model)
    assert sorted(light.position[0] > 0.5 for light in stage.scene.lights) == [False, True]
    for light in stage.scene.lights:
        pose = Pose(light.position[0], EDGE_OFFSET, math.copysign(math.pi / 2, 0.5 - light.position[0]), -0.5)
        lit, dark = render_luminance(stage, pose), render_luminance(stage, pose, level=0)
        assert 8 < np.median(lit) < 35 and np.median(dark / lit) == pytest.approx(0.01, rel=0.2)
        assert lit.min() > 0.4 * np.median(lit)  # vertices under the wall do not darken the floor
        # The floor mesh continues under the wall, so some light from the next room leaks at its base.
        leak = (render_luminance(stage, pose, lamps=(LampSetting(light.lamp, 0),)) - dark) / np.median(lit)
        assert leak.mean() < 0.005 and leak.max() < 0.15


def test_duplicate_light_names_get_unique_switches(load_stage):
    model = build_room()
    for index, name in enumerate(("Light", "Light", "Light (2)")):
        model.add_light((index - 1, 2, 0), name)
    assert load_stage(model).scene.lamps == ("Light", "Light (3)", "Light (2)")


def test_lights_are_scaled_and_clustered(load_stage):
    model = build_room()
    for index in range(20):
        model.add_light((index / 6 - 1.5, 2, 0), intensity=54_351 * (1 + index % 2))
    model.add_light((0, 9, 0), "Sun", DOWN, type="directional", intensity=100_000)
    scene = load_stage(model).scene
    *bulbs, sun = scene.lights
    candelas = np.array([light.intensity[0] for light in bulbs])
    assert 4 * math.pi * candelas.sum() == pytest.approx(175 * 4.2**2, rel=0.1)
    assert candelas[1] == pytest.approx(2 * candelas[0]) and len(scene.lamps) == 16
    assert sun.intensity[0] / sun.position[1] ** 2 == pytest.approx(100)
