"""Tests that glTF materials look as the specification defines them."""

import math

import numpy as np
import pytest
import torch
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from navstress.core.errors import InputError
from navstress.core.records import WHITE_LUMINANCE, Placement, Pose, RenderRequest
from navstress.core.robot import HABITAT_2022, Resolution
from navstress.imaging.sensor_model import SensorModel, decode_srgb
from navstress.scenes.gltf_export import write_glb
from navstress.scenes.importers import SceneSettings, load_scene
from navstress.scenes.importers.gltf.face_conditions import RangePyramid
from navstress.sim.differentiable_path_tracer import DifferentiablePathTracer
from navstress.sim.frame_checks import describe_frame_problems
from navstress.sim.patch_target import SimPatchTarget
from navstress.sim.rendering.light_baking import compute_mean_albedo
from navstress.sim.rendering.path_tracer import render_path_traced
from navstress.sim.rendering.ray_casting import RayCaster
from navstress.sim.scene_instance import SceneInstance
from tests.support.gltf_models import build_furnished_room, build_glazed_room, build_room, encode_image
from tests.support.paths import DATA_DIRECTORY

RED, BLUE = (0.8, 0.05, 0.05, 1), (0.05, 0.05, 0.8, 1)
CLAMP = 33071
LEFT_HALF = np.kron([[255, 0]], np.ones((64, 32)))
"""A channel that is 255 for u < 0.5, which is x > 0 on a panel, and 0 elsewhere."""


def render_scene_file(name):
    """Returns the scene in a test file, and the RGB and depth of its frame from (1.5, 0.5) along +z."""
    scene = load_scene(DATA_DIRECTORY / "scene_files" / f"{name}.gltf")
    stage = SceneInstance(scene, HABITAT_2022)
    assert stage.is_navigable((1.5, 0.5))
    frames = stage.renderer.render(
        [RenderRequest(Pose(1.5, 0.5, 0))], HABITAT_2022, Resolution(160, 120), SensorModel()
    )
    return scene, frames.rgb[0].astype(int), frames.depth[0]


def is_red(rgb):
    return rgb[..., 0] > rgb[..., 1:].max(axis=-1) + 100


@pytest.mark.parametrize("name", ["back_to_back_a", "back_to_back_b"])
def test_back_to_back_faces_show_front(name):
    _, rgb, _ = render_scene_file(name)
    assert is_red(rgb[30:90, 40:120]).all()


@pytest.mark.parametrize(
    "name, expected_depth, category",
    [("transmission_a", 1.7, "chair"), ("transmission_b", 2.4, "tv"), ("emission_a", 2.0, "cabinet")],
)
def test_opaque_red_surface_is_drawn(name, expected_depth, category):
    scene, rgb, depth = render_scene_file(name)
    assert is_red(rgb[60, 80]) and depth[60, 80] == pytest.approx(expected_depth, abs=0.005)
    assert len(scene.find_instances(category)) == 1


def test_emissive_texture_shows_over_base_texture():
    assert render_scene_file("emission_b")[1][60, 80, 2] > 200


def test_sheen_colors_black_base():
    red, green, blue = render_scene_file("black_finish_a")[1][60, 80]
    assert blue > max(60, red, green)


def test_specular_color_shows_over_black_diffuse():
    red, green, blue = render_scene_file("black_finish_b")[1][60, 80]
    assert red > 100 and red > green > blue


@pytest.mark.parametrize("name", ["vertex_alpha_a", "vertex_alpha_b", "hidden_node_a"])
def test_invisible_surface_shows_wall(name):
    scene, rgb, depth = render_scene_file(name)
    assert depth[60, 80] == pytest.approx(2.5, abs=0.005) and not is_red(rgb).any()
    assert not scene.find_instances("chair")


@pytest.mark.parametrize("name, column, expected", [("clamp_a", 72, (0, 0, 255)), ("clamp_b", 88, (255, 0, 0))])
def test_clamped_texture_is_not_stretched(name, column, expected):
    assert render_scene_file(name)[1][60, column] == pytest.approx(expected, abs=1)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("materials") / "room.glb"
    return lambda model, **options: load_scene(model.write(path), SceneSettings(**options))


def add_texture(model, pixels, **fields):
    """Adds a texture and returns a reference to it. `pixels` is one channel, or a list of RGB or RGBA channels."""
    pixels = np.dstack(np.broadcast_arrays(*pixels)) if isinstance(pixels, list) else pixels
    image = model.add("images", bufferView=model.add_buffer_view(encode_image(pixels)))
    return {"index": model.add("textures", source=image), **fields}


def add_dielectric(model, color=(1, 1, 1, 1), pbr=(), **fields):
    pbr = {"baseColorFactor": color, "metallicFactor": 0, **dict(pbr)}
    return model.add("materials", pbrMetallicRoughness=pbr, **fields)


def sample_panel(scene, x, y=0.9):
    """Returns the albedo and the emission, relative to white, at (x, y) on the panel at z = 0."""
    hit = RayCaster(scene.mesh).intersect(np.array([[x, y + 0.0013, -1]]), np.array([[0, 0, 1.0]]))
    assert hit.t[0] == pytest.approx(1)
    face_index, (second, third) = hit.prim_index[0], np.ravel(hit.prim_uv)
    mesh, material = [part for part in scene.submeshes for _ in part.mesh.faces][face_index]
    weights = np.array([1 - second - third, second, third])
    corners = np.concatenate([part.mesh.faces for part in scene.submeshes])[face_index]
    color = np.ones(3) if mesh.colors is None else weights @ mesh.colors[corners]
    if material.texture is not None:
        column, row = (weights @ mesh.uv[corners] % 1 * len(material.texture)).astype(int)
        color = color * material.texture[row, column]
    return color * material.color, color * (material.emission or 0) / WHITE_LUMINANCE


def measure_panel(scene):
    """Returns the drawn area of the panel and its mean x, then the same for the scene's glass."""
    drawn = next((item.mesh for item in scene.objects if item.name == "Panel"), None)
    measurements = []
    for mesh in (drawn, scene.glass):
        areas = mesh.compute_face_areas() if mesh else [0]
        mean_x = np.average(mesh.vertices[mesh.faces, 0].mean(axis=1), weights=areas) if mesh else 0
        measurements += [sum(areas), mean_x]
    return measurements


def make_transmission(**fields):
    return {"extensions": {"KHR_materials_transmission": {"transmissionFactor": 1, **fields}}}


FLIPPED_U = {"KHR_texture_transform": {"scale": (-1, 1)}}
TRANSPARENCY_CASES = {
    "transmission": (lambda model: make_transmission(), [0, 0, 1, 0]),
    "weak transmission": (lambda model: make_transmission(transmissionFactor=0.3), [1, 0, 0, 0]),
    "black glass": (lambda model: make_transmission() | {"color": (0.02, 0.02, 0.02, 1)}, [1, 0, 0, 0]),
    "metal": (lambda model: make_transmission() | {"pbr": {"metallicFactor": 0.9}}, [1, 0, 0, 0]),
    "transmission texture": (
        lambda model: make_transmission(transmissionTexture=add_texture(model, [LEFT_HALF, 255, 255])),
        [0.5, -0.25, 0.5, 0.25],
    ),
    "transformed transmission texture": (
        lambda model: (
            make_transmission(transmissionTexture=add_texture(model, LEFT_HALF, extensions=FLIPPED_U))
            | {"pbr": {"baseColorTexture": add_texture(model, np.full((4, 4), 200))}}
        ),
        [0.5, 0.25, 0.5, -0.25],
    ),
    "metallic texture": (
        lambda model: (
            make_transmission()
            | {"pbr": {"metallicFactor": 1, "metallicRoughnessTexture": add_texture(model, [0, 0, LEFT_HALF])}}
        ),
        [0.5, 0.25, 0.5, -0.25],
    ),
    "blended pane in a frame": (
        lambda model: {
            "alphaMode": "BLEND",
            "pbr": {"baseColorTexture": add_texture(model, [99, 99, 99, np.maximum(LEFT_HALF, 40)])},
        },
        [0.5, 0.25, 0.5, -0.25],
    ),
    "blended cutout": (
        lambda model: {"alphaMode": "BLEND", "pbr": {"baseColorTexture": add_texture(model, [99, 99, 99, LEFT_HALF])}},
        [0.5, 0.25, 0, 0],
    ),
    "ignored alpha": (
        lambda model: {"pbr": {"baseColorTexture": add_texture(model, [9, 9, 9, LEFT_HALF])}},
        [1, 0, 0, 0],
    ),
}


@pytest.mark.parametrize("case", TRANSPARENCY_CASES)
def test_transparency_divides_surface(load, case):
    model, (make_fields, expected) = build_room(), TRANSPARENCY_CASES[case]
    model.add_panel("Panel", add_dielectric(model, **make_fields(model)))
    assert measure_panel(load(model, baked_light=True)) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    "mode, opacity, expected",
    [
        ("OPAQUE", 1, [1, 0, 0, 0]),
        ("MASK", 1, [0.7, 0.15, 0, 0]),
        ("MASK", 0.5, [0.4, 0.3, 0, 0]),
        ("BLEND", 1, [0.5, 0.25, 0.48, -0.24]),
    ],
)
def test_vertex_alpha_is_interpolated(load, mode, opacity, expected):
    model = build_room()
    colors = model.add_accessor([(255, 255, 255, alpha) for alpha in (255, 0, 0, 255)], "uint8", normalized=True)
    material = add_dielectric(model, (1, 1, 1, opacity), alphaMode=mode, alphaCutoff=0.3)
    model.add_panel("Panel", material, COLOR_0=colors)
    assert measure_panel(load(model, baked_light=True)) == pytest.approx(expected, abs=0.025)


def test_glass_keeps_its_position_and_is_a_window(load):
    model = build_glazed_room()
    model.root["translation"] = (0, 3, 0)
    scene = load(model)
    bounds = scene.glass.vertices.min(axis=0), scene.glass.vertices.max(axis=0)
    assert np.array(bounds) == pytest.approx(np.array([(2.045, 0.9, -0.8), (2.055, 2.1, 0.8)]), abs=1e-3)
    assert [window.area for window in scene.windows] == pytest.approx([1.2 * 1.6], abs=0.01)


def test_emission_is_limited_to_its_texels(load):
    model = build_room()
    emissive_texture = add_texture(model, [0, LEFT_HALF, LEFT_HALF], texCoord=1)
    strength = {"KHR_materials_emissive_strength": {"emissiveStrength": 4}}
    material = add_dielectric(
        model, RED, emissiveFactor=(1, 0.5, 1), emissiveTexture=emissive_texture, extensions=strength
    )
    model.add_panel("Panel", material, TEXCOORD_1=model.add_accessor([(1, 0), (0, 0), (0, 1), (1, 1)]))
    scene = load(model)
    assert np.array(sample_panel(scene, 0.03)) == pytest.approx(np.array([RED[:3], (0, 0, 0)]), abs=1e-3)
    assert np.array(sample_panel(scene, -0.03)) == pytest.approx(np.array([RED[:3], (0, 2, 4)]), abs=1e-3)


@pytest.mark.parametrize("source", ["texture", "vertices"])
def test_emission_is_independent_of_base_color(load, source):
    model = build_room()
    pbr = {"baseColorTexture": add_texture(model, np.zeros((4, 4)))} if source == "texture" else {}
    colors = {"COLOR_0": model.add_accessor(np.zeros((4, 3)))} if source == "vertices" else {}
    model.add_panel("Panel", add_dielectric(model, pbr=pbr, emissiveFactor=(0.1, 0.2, 0.9)), **colors)
    assert sum(sample_panel(load(model), 0.1)) == pytest.approx((0.1, 0.2, 0.9), abs=1e-3)


def test_baked_emissive_texture_keeps_its_colors(load):
    model = build_room()
    model["materials"][0]["extensions"] = {"KHR_materials_unlit": {}}
    texture = add_texture(model, [LEFT_HALF, 128, 0])
    model.add_panel("Panel", add_dielectric(model, (0, 0, 0, 1), emissiveFactor=(1, 1, 1), emissiveTexture=texture))
    scene = load(model)
    assert not scene.lights and sample_panel(scene, 0.2)[1] == pytest.approx((1, 0.216, 0), abs=1e-3)


def estimate_sheen_albedo(roughness):
    """Integrates the BRDF of KHR_materials_sheen over cosine-weighted light and view directions, by Monte Carlo."""
    directions = np.random.default_rng(0).normal(size=(2, 100_000, 3))
    directions = directions / np.linalg.norm(directions, axis=-1, keepdims=True) + (0, 0, 1)
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
    half, cosines, alpha = directions.sum(axis=0), directions[..., 2], roughness**2
    distribution = (2 + 1 / alpha) * (1 - half[:, 2] ** 2 / (half**2).sum(axis=1)) ** (0.5 / alpha) / (2 * math.pi)
    smooth, rough = (25.3245, 3.32435, 0.16801, -1.27393, -4.85967), (21.5473, 3.82987, 0.19823, -1.97760, -4.32054)
    a, b, c, d, e = np.average([smooth, rough], axis=0, weights=[(1 - alpha) ** 2, 1 - (1 - alpha) ** 2])
    middle, near, far = (a / (1 + b * x**c) + d * x + e for x in (0.5, cosines, 1 - cosines))
    shadowing = np.exp(np.where(cosines < 0.5, near, 2 * middle - far)).sum(axis=0)
    return math.pi * np.mean(distribution / ((1 + shadowing) * 4 * cosines.prod(axis=0)))


@pytest.mark.parametrize("roughness", [0.35, 0.7, 1])
def test_sheen_albedo_matches_brdf(load, roughness):
    model = build_room()
    texture = add_texture(model, [0, 0, LEFT_HALF])
    sheen = {"sheenColorFactor": (1, 1, 0.9), "sheenColorTexture": texture, "sheenRoughnessFactor": roughness}
    model.add_panel("Panel", add_dielectric(model, (0.5, 0, 0, 1), extensions={"KHR_materials_sheen": sheen}))
    scene, reflectance = load(model, baked_light=True), 0.9 * estimate_sheen_albedo(roughness)
    assert sample_panel(scene, 0.2)[0] == pytest.approx((0.5 * (1 - reflectance), 0, reflectance), rel=0.04)
    assert sample_panel(scene, -0.2)[0] == pytest.approx((0.5, 0, 0))


def test_specular_glossiness_matches_metallic_roughness(load):
    """The left half is gold, and the right half is blue plastic, whose 4% reflectance is 56 in sRGB."""
    model, is_metal = build_room(), LEFT_HALF > 0
    glossy = {
        "diffuseTexture": add_texture(model, [0, 0, 255 * ~is_metal[::2, ::2]]),
        "specularGlossinessTexture": add_texture(model, [np.where(is_metal, value, 56) for value in (255, 188, 56)]),
    }
    model.add_panel("Panel", model.add("materials", extensions={"KHR_materials_pbrSpecularGlossiness": glossy}))
    scene = load(model, baked_light=True)
    assert sample_panel(scene, 0.2)[0] == pytest.approx((1, 0.5, 0.04), abs=0.045)
    assert sample_panel(scene, -0.2)[0] == pytest.approx((0, 0, 1), abs=0.005)


def test_specular_extension_colors_black_base(load):
    model = build_room()
    extensions = {"KHR_materials_specular": {"specularColorFactor": (0.9, 0.6, 0.04)}, "KHR_materials_ior": {"ior": 0}}
    model.add_panel("Panel", add_dielectric(model, (0, 0, 0, 1), extensions=extensions))
    assert sample_panel(load(model, baked_light=True), 0.2)[0] == pytest.approx((0.9, 0.6, 0.04), abs=0.045)


@pytest.mark.parametrize("is_baked", [True, False])
def test_clamping_applies_to_one_axis(load, is_baked):
    model, ramp = build_room(), np.tile(np.arange(256), (256, 1))
    texture = add_texture(
        model, [ramp, ramp.T, 0], extensions={"KHR_texture_transform": {"scale": (5, 5), "offset": (-2, 0)}}
    )
    model["textures"][0]["sampler"] = model.add("samplers", wrapS=CLAMP)
    model.add_panel("Panel", add_dielectric(model, pbr={"baseColorTexture": texture}))
    scene = load(model, baked_light=is_baked)
    for x in (0.3, 0.12, 0.08, 0.01, -0.08, -0.12, -0.4):
        expected = decode_srgb(np.array([np.clip(0.5 - 5 * x, 0, 1), 0.4, 0]))
        assert sample_panel(scene, x)[0] == pytest.approx(expected, abs=0.015)


def test_hidden_node_hides_descendants_and_lights(load):
    model = build_room()
    model.gltf["extensionsRequired"] = ["KHR_node_visibility"]
    group = model.add_node("Variant", extensions={"KHR_node_visibility": {"visible": False}})
    chair = model.add_box("Chair", (0.5, 0.9, 0.5), (1, 0, 1), group)
    model["nodes"][chair]["extensions"] = {"KHR_node_visibility": {"visible": True}}
    model["nodes"][model.add_light((0, 2, 0), "Spare")]["extensions"]["KHR_node_visibility"] = {"visible": False}
    model.add_light((1, 2, 0), "Bulb")
    model.add_box("Sofa", (2, 0.8, 0.9), (0, 0, -1.5))
    scene = load(model)
    assert scene.lamps == ("Bulb",) and scene.glass is None
    assert (len(scene.find_instances("chair")), len(scene.find_instances("sofa"))) == (0, 1)


@settings(max_examples=24)
@given(st.integers(0, 999), st.booleans(), st.booleans(), st.sampled_from(["sheet", "shell", "quantized shell"]))
def test_back_to_back_faces_match_culling(load, seed, is_mirrored, is_one_primitive, kind):
    """A ray from either side of a red and blue surface hits a front face, whatever its transform and tessellation."""
    rng, model = np.random.default_rng(seed), build_room()
    front = trimesh.creation.icosphere(1, 0.4)
    if kind == "sheet":
        front = trimesh.Trimesh(
            [(-0.4, -0.4, 0), (0.4, -0.4, 0), (0.4, 0.4, 0), (-0.4, 0.4, 0)], [(0, 1, 2), (0, 2, 3)]
        )
    back = front.subdivide() if kind == "sheet" else front.copy()
    if kind == "quantized shell":
        back.vertices = np.round(back.vertices / 0.0009) * 0.0009
    sides = [(front.vertices, front.faces, RED), (back.vertices, back.faces[:, ::-1], BLUE)]
    if is_one_primitive:
        faces = np.vstack([front.faces, len(front.vertices) + back.faces[:, ::-1]])
        colors = model.add_accessor([color for vertices, _, color in sides for _ in vertices])
        meshes = [model.add_mesh(np.vstack([front.vertices, back.vertices]), faces, 0, COLOR_0=colors)]
    else:
        meshes = [model.add_mesh(vertices, faces, add_dielectric(model, color)) for vertices, faces, color in sides]
    rotation, center = Rotation.random(rng=rng), np.array([0.3, 1.2, -0.2])
    transform = {"rotation": rotation.as_quat().tolist(), "translation": center.tolist()}
    for mesh in meshes:
        model.add_node("Panel", mesh=mesh, scale=(-1 if is_mirrored else 1, 1, 1), **transform)
    scene = load(model, baked_light=True, up="y")
    face_colors = np.concatenate(
        [
            material.color * (np.ones((len(mesh.faces), 3)) if mesh.colors is None else mesh.colors[mesh.faces[:, 0]])
            for mesh, material in scene.submeshes
        ]
    )
    targets = center + rotation.apply(rng.uniform(-0.2, 0.2, (200, 3)) * (1, 1, 0))
    for distance, expected_channel in ((0.9, 0), (-0.3, 2)):
        origin = center + rotation.apply((0, 0, distance))
        faces = RayCaster(scene.mesh).cast_rays(origin, targets - origin).face
        assert (face_colors[faces].argmax(axis=1) == expected_channel).all()


@pytest.mark.parametrize(
    "scale, material_fields, options, is_visible",
    [
        ((1, 1, 1), {}, {}, True),
        ((-1, 1, 1), {}, {}, True),
        ((1, 1, -1), {}, {}, False),
        ((-1, 1, -1), {}, {}, False),
        ((1, 1, -1), {"doubleSided": True}, {}, True),
        ((1, 1, -1), {}, {"double_sided": True}, True),
    ],
)
def test_back_of_single_sided_face_is_culled(load, scale, material_fields, options, is_visible):
    """A negative scale reverses the winding, so only a reflection in z turns the panel's back to the camera."""
    model = build_room()
    model["nodes"][model.add_panel("TV", add_dielectric(model, RED, **material_fields))]["scale"] = scale
    stage, pose = SceneInstance(load(model, baked_light=True, **options), HABITAT_2022), Pose(0, -1, 0)
    frames = stage.renderer.render([RenderRequest(pose)], HABITAT_2022, Resolution(32, 24), SensorModel())
    assert frames.depth[0, 12, 16] == pytest.approx(1 if is_visible else 3, abs=0.005)
    assert stage.is_goal_visible("tv", pose) == is_visible
    assert not stage.is_navigable((0, 0))


def test_path_tracer_culls_same_faces(load):
    model = build_room()
    model["nodes"][model.add_panel("Panel", add_dielectric(model, RED))]["scale"] = (1, 1, -1)
    scene, size = load(model), Resolution(8, 6)
    behind, in_front = (
        render_path_traced(scene, pose, HABITAT_2022, size, 64)[3, 4] for pose in (Pose(0, -1, 0), Pose(0, 1, math.pi))
    )
    assert behind[0] < 2 * behind[2] and in_front[0] > 8 * in_front[2]


def add_cutout_crate(model):
    alpha = np.pad(np.zeros((32, 32)), 16, constant_values=255)
    material = add_dielectric(
        model, pbr={"baseColorTexture": add_texture(model, [255, 255, 255, alpha])}, alphaMode="MASK"
    )
    box = trimesh.creation.box(bounds=[(-0.4, 0, -0.4), (0.4, 0.4, 0.4)])
    uv = model.add_accessor((box.vertices[:, ::2] / 0.8 + 0.5) * (box.vertices[:, 1:2] > 0))  # The bottom has no hole.
    model.add_node("Crate", mesh=model.add_mesh(box.vertices, box.faces, material, TEXCOORD_0=uv))


def add_reversed_rug_and_floor(model):
    corners, faces = np.array([(-1, 0.01, -1), (1, 0.01, -1), (1, 0.01, 1), (-1, 0.01, 1)]), [(0, 1, 2), (0, 2, 3)]
    model.add_node("Floor", mesh=model.add_mesh(corners * (2, 1, 2), faces, add_dielectric(model, doubleSided=True)))
    model.add_node("Rug", mesh=model.add_mesh(corners + (0, 2e-5, 0), faces, 0))  # It wins the tie.


@pytest.mark.parametrize("add_faces", [add_cutout_crate, add_reversed_rug_and_floor])
def test_ray_through_culled_face_hits_coplanar_floor(load, add_faces):
    model = build_room()
    add_faces(model)
    scene = load(model, baked_light=True, up="y")
    origins = np.random.default_rng(0).uniform((-0.15, 1, -0.15), (0.15, 1, 0.15), (200, 3))
    distance, _ = RayCaster(scene.mesh, scene.single_sided_faces).cast_camera_rays(origins, (0, -1, 0))
    assert distance == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize("is_path_traced", [False, True])
def test_patch_is_visible_through_inverted_hull(load, is_path_traced):
    model, hull = build_room(), trimesh.creation.box(bounds=[(-0.6, 0.3, 0.8), (0.6, 1.4, 1.2)])
    tv = model.add_node("TV", mesh=model.add_mesh(hull.vertices, hull.faces[:, ::-1], 0))
    model.add_box(None, (1, 0.9, 0.1), (0, 0.4, 1), tv)
    model.add_light((0, 2, -1))
    model.add_light((0, 0.9, 0.85), "Inner")
    stage = SceneInstance(load(model), HABITAT_2022)
    target = SimPatchTarget(stage, "tv", Resolution(32, 24), SensorModel())
    placements = (Placement(stage.scene.find_instances("tv")[0], (0, 0.85, 0.95), (0, 0, -1), (0.5, 0.5)),)
    request, texture = RenderRequest(Pose(0, -1, 0)), torch.tensor([1.0, 0, 0, 1])[:, None, None].repeat(1, 8, 8)
    if is_path_traced:
        tracer = DifferentiablePathTracer(target, stage.get_decal_projection(placements, "blend", False), 16)
        frame = tracer.render(request, texture)
    else:
        frame = target.make_view_renderer(placements, "blend", False)(request).render(texture)
    red, green, _ = frame[12, 16].tolist()
    assert red > 2 * green


@pytest.mark.parametrize("is_double_sided", [False, True])
def test_export_preserves_sidedness(load, tmp_path, is_double_sided):
    model = build_room()
    model.add_panel("TV", add_dielectric(model, RED, doubleSided=is_double_sided))
    write_glb(load(model, baked_light=True).objects, tmp_path / "exported.glb")
    scene = load_scene(tmp_path / "exported.glb", SceneSettings(baked_light=True))
    assert scene.objects[scene.find_instances("tv")[0]].submeshes[0].material.is_single_sided != is_double_sided


def test_inside_out_room_gets_warning_that_names_setting(load):
    model, box = build_furnished_room(), trimesh.creation.box((4.9, 2.4, 3.9))
    model.add_node("Wall", mesh=model.add_mesh(box.vertices + (0, 1.15, 0), box.faces, 0))
    (warning,) = describe_frame_problems(SceneInstance(load(model, baked_light=True), HABITAT_2022))
    assert "world.double_sided=true" in warning
    assert not describe_frame_problems(SceneInstance(load(model, baked_light=True, double_sided=True), HABITAT_2022))


def test_obj_faces_are_double_sided(tmp_path):
    trimesh.creation.box((4, 2.5, 4)).export(tmp_path / "room.obj")
    assert load_scene(tmp_path / "room.obj", SceneSettings(up="y", floor=-1.25)).single_sided_faces is None


def test_touching_solids_are_not_moved(load):
    model = build_room()
    model.add_box("Crate", (1, 1, 1), (1.5, 0, 1.5))
    assert load(model, baked_light=True).objects[-1].bounds.tolist() == [[1, 0, 1], [2, 1, 2]]


@given(st.integers(0, 999))
def test_range_pyramid_bounds_texels(seed):
    rng = np.random.default_rng(seed)
    texels = rng.integers(256, size=(16, 16), dtype=np.uint8)
    low = rng.uniform(-3, 3, (20, 2))
    high = low + rng.uniform(0, 1.1, (20, 2)) ** 4
    for start, end, (minimum, maximum) in zip(low, high, RangePyramid(texels).compute_range(low, high), strict=True):
        columns, rows = (
            np.arange(a * 16 // 1, b * 16 // 1 + 1).astype(int) % 16 for a, b in zip(start, end, strict=True)
        )
        covered = texels[np.ix_(rows, columns)]
        assert minimum <= covered.min() and covered.max() <= maximum
        assert covered.size > 1 or minimum == maximum


def test_computed_textures_share_memory_budget(load, monkeypatch):
    monkeypatch.setattr("navstress.scenes.importers.gltf.textures._MAX_TOTAL_TEXELS", 20_000)
    model = build_room()
    pbr = {"baseColorTexture": add_texture(model, np.kron(LEFT_HALF, np.ones((2, 2))))}
    for index in range(12):
        model.add_panel("Panel", add_dielectric(model, pbr=pbr, emissiveFactor=(0.1, 0.1, index / 12)), z=index / 10)
    textures = {id(part.material.texture): part.material.texture for part in load(model).submeshes}
    assert 10_000 < sum(len(texture) ** 2 for texture in textures.values() if texture is not None) <= 20_000


def test_texture_is_required_only_if_it_affects_color(load):
    model = build_room()
    missing = {"index": model.add("textures", source=model.add("images", uri="missing.png"))}
    pbr = {"metallicRoughnessTexture": missing}
    model.add_panel("Panel", add_dielectric(model, RED, pbr, normalTexture=missing, emissiveTexture=missing))
    assert sample_panel(load(model, baked_light=True), 0.2)[0] == pytest.approx(RED[:3])
    model["materials"][-1]["emissiveFactor"] = (1, 1, 1)
    with pytest.raises(InputError, match=r"missing\.png"):
        load(model)


def test_palette_colors_become_plain_materials(load):
    """Each surface must reflect light in its own color, and not in the mean of the palette."""
    model = build_room()
    material = add_dielectric(model, (0.8, 0.8, 0.8, 1), {"baseColorTexture": add_texture(model, [LEFT_HALF, 0, 255])})
    uv = model.add_accessor([(0.25, 0.5)] * 3 + [(0.75, 0.5)] * 3)
    vertices = [(0, 0.1, 0), (1, 0.1, 0), (0, 2, 0), (0, 0.1, 0), (-1, 0.1, 0), (0, 2, 0)]
    model.add_node("Panel", mesh=model.add_mesh(vertices, [(0, 1, 2), (3, 4, 5)], material, TEXCOORD_0=uv))
    submeshes = load(model).objects[-1].submeshes
    assert [np.sign(part.mesh.vertices[:, 0].mean()) for part in submeshes] == [1, -1]
    assert np.array(list(map(compute_mean_albedo, submeshes))) == pytest.approx(
        np.array([(0.8, 0, 0.8), (0, 0, 0.8)]), abs=0.005
    )


def test_pure_white_room_does_not_saturate(load):
    model = build_room(3, 3)
    model["materials"][0]["pbrMetallicRoughness"]["baseColorFactor"] = (1, 1, 1, 1)
    scene = load(model)
    assert scene.submeshes[0].material.color == pytest.approx((0.85,) * 3)
    assert load(model, baked_light=True).submeshes[0].material.color == (1, 1, 1)
    renderer = SceneInstance(scene, HABITAT_2022).renderer
    assert (
        np.median(renderer.render([RenderRequest(Pose(0, 0, 1))], HABITAT_2022, Resolution(16, 12), SensorModel()).rgb)
        < 250
    )
