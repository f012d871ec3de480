"""Tests the rasterizer and the compiled shading against ray casting."""

from dataclasses import replace

import drjit as dr
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from navstress.core.everyday_records import Surfaces
from navstress.core.records import LampSetting, Pose, RenderRequest, WallTexture
from navstress.core.robot import STRETCH, Resolution
from navstress.imaging.pinhole import PinholeCamera
from navstress.imaging.sensor_model import SensorModel, encode_srgb
from navstress.scenes import mesh
from navstress.scenes.scene import Material, Scene, SceneObject
from navstress.sim.rendering import backend, lane_ops, rasterizer, renderer
from navstress.sim.rendering.gbuffer_cache import FrameRequest, GBufferCache
from navstress.sim.rendering.light_mixer import LightMixer
from navstress.sim.rendering.light_probes import LightProbes
from navstress.sim.rendering.ray_casting import RayCaster, upload_floats
from navstress.sim.rendering.triangle_tree import TriangleTree
from tests.support.apartment_scene import make_apartment_world
from tests.support.patch_scene import GRAY

SEEDS = st.integers(0, 2**32 - 1)
SIZES = st.builds(Resolution, st.integers(17, 90), st.integers(17, 70))
HEADINGS = st.floats(-4, 4) | st.sampled_from([0, np.pi / 4, np.pi / 2, np.pi])
PITCHES = st.floats(-np.pi / 2, np.pi / 2)
POSES = st.builds(Pose, st.floats(-0.8, 2.8), st.floats(-2.8, -0.2), HEADINGS, PITCHES)
STRIPES = WallTexture("ff0000" * 2 + "0000ff" * 2, 0.7)


def make_random_triangles(seed, count, extent):
    """Returns triangles around the camera that intersect each other. The last of every ten is degenerate."""
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-3, 3, (count, 1, 3)) + rng.normal(0, extent, (count, 3, 3))
    corners[9::10, 2] = corners[9::10, 1]
    vertices = corners.reshape(-1, 3)
    uv, colors = rng.uniform(-2, 2, (3 * count, 2)), rng.random((3 * count, 3))
    return mesh.Mesh(vertices, mesh.normalize(vertices), uv, np.arange(3 * count).reshape(-1, 3), colors)


def make_renderer(scene):
    """Returns a renderer of `scene` with random lighting."""
    light = np.random.default_rng(0).uniform(5, 50, (len(LightProbes.from_scene(scene).points), 1, 3))
    geometry = RayCaster(scene.mesh, scene.single_sided_faces)
    return renderer.Renderer(scene, geometry, LightMixer(scene, geometry, light.astype(np.float32)))


def render_both_ways(scene_renderer, requests, size, lamps=()):
    frames = []
    for limit in (np.inf, 0):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(renderer, "_MAX_FACES_PER_PIXEL", limit)
            frames.append(scene_renderer.render(requests, STRETCH, size, SensorModel(), lamps))
    return frames


def assert_frames_match(actual, expected):
    """Allows 0.5% of the pixels to differ by more than rounding, as those on an edge may."""
    matches = (np.abs(actual.rgb.astype(int) - expected.rgb) <= 1).all(axis=-1)
    matches &= np.isclose(actual.depth, expected.depth, rtol=1e-3) & (actual.instance == expected.instance)
    assert matches.mean() >= 0.995


@pytest.fixture(scope="module")
def stage():
    return make_apartment_world().stage("flat")


@settings(max_examples=30, deadline=None, derandomize=True)
@given(SEEDS, st.integers(1, 700), st.sampled_from([0.03, 0.3, 5.0]), SIZES, HEADINGS, PITCHES)
def test_depth_matches_ray_caster(seed, count, extent, size, heading, pitch):
    scene = Scene("random", (SceneObject.from_meshes("a", (GRAY, [make_random_triangles(seed, count, extent)])),))
    request = RenderRequest(Pose(0.1, 0.2, heading, pitch))
    camera = PinholeCamera.from_request(request, STRETCH, size)
    distance, _ = RayCaster(scene.mesh).cast_rays(camera.position, camera.compute_rays(*np.indices(size[::-1])))
    depth = make_renderer(scene).render([request], STRETCH, size, SensorModel()).depth[0]
    assert np.sum(~np.isclose(depth, np.where(np.isinf(distance), 0, distance), rtol=1e-3)) <= 1


@settings(max_examples=15, deadline=None, derandomize=True)
@given(SEEDS, st.integers(1, 300), st.sampled_from([0.3, 5.0]), HEADINGS, PITCHES, st.sampled_from([None, Surfaces()]))
def test_culling_equals_deleting_back_faces(seed, count, extent, heading, pitch, surfaces):
    double_sided, single_sided = (make_random_triangles(seed // k + k, count // k + 1, extent) for k in (9, 1))
    materials = GRAY, replace(GRAY, is_single_sided=True)
    parts = zip(materials, [double_sided, single_sided], strict=True)
    objects = tuple(SceneObject.from_meshes("a", (material, [part])) for material, part in parts)
    scene, size = Scene("random", objects, is_imported_mesh=True), Resolution(61, 47)
    request = RenderRequest(Pose(0.1, 0.2, heading, pitch), surfaces=surfaces)
    camera = PinholeCamera.from_request(request, STRETCH, size)
    rays = camera.compute_rays(*np.indices(size[::-1]))

    a, b, c = single_sided.vertices[single_sided.faces].swapaxes(0, 1)
    is_front = np.einsum("fc,fc->f", np.cross(b - a, c - a), camera.position - a) >= 0
    kept_faces = np.flatnonzero(np.concatenate([np.ones(len(double_sided.faces), bool), is_front]))
    distance, face = RayCaster(replace(scene.mesh, faces=scene.mesh.faces[kept_faces])).cast_rays(camera.position, rays)

    for frames in render_both_ways(make_renderer(scene), [request], size):
        assert np.sum(~np.isclose(frames.depth[0], np.where(face < 0, 0, distance), rtol=1e-3)) <= 3
    visible_faces = RayCaster(scene.mesh, scene.single_sided_faces).cast_camera_rays(camera.position, rays).face
    assert np.sum(visible_faces != np.where(face < 0, -1, kept_faces[face])) <= 3


def test_mirror_shows_only_front_of_single_sided_face():
    """A red and a blue panel stand behind the camera, and only the red one faces the mirror."""
    mirror = SceneObject.from_meshes("mirror", (Material((0, 0, 0), surface="mirror"), [mesh.make_panel(4, 3)]))
    red, blue = (
        SceneObject.from_meshes("panel", (Material(color, is_single_sided=True), [mesh.make_panel(9, 9)]))
        for color in ((1, 0, 0), (0, 0, 1))
    )
    objects = mirror.transform(z=1, angle=np.pi), red.transform(z=-2), blue.transform(z=-1, angle=np.pi)
    request = RenderRequest(Pose(0, 0, 0, 0), surfaces=Surfaces(mirrors=True))
    scene_renderer = make_renderer(Scene("mirror", objects, is_imported_mesh=True))
    for frames in render_both_ways(scene_renderer, [request], Resolution(32, 24)):
        red_value, _, blue_value = frames.rgb[0, 12, 16]
        assert red_value > 80 and blue_value < 30


@settings(max_examples=100, deadline=None, derandomize=True)
@given(POSES, SIZES)
def test_closed_room_has_no_cracks(stage, pose, size):
    frames = stage.renderer.render(
        [RenderRequest(pose)], STRETCH, Resolution(2 * size.width, 2 * size.height), SensorModel()
    )
    assert frames.depth.min() > 0 and frames.instance.min() >= 0


@settings(max_examples=25, deadline=None, derandomize=True)
@given(POSES, st.floats(0, 3), st.none() | SEEDS, st.sampled_from([None, STRIPES]), st.sampled_from([0.3, 1.0, 4.0]))
def test_frames_match_ray_cast_frames(stage, pose, level, seed, wallpaper, exposure):
    requests = [RenderRequest(pose, level, seed, 0.0, wallpaper, exposure)] * 2
    lamps = (LampSetting("only", 0.5, (1, 0.5, 0.2)),)
    assert_frames_match(*render_both_ways(stage.renderer, requests, Resolution(62, 38), lamps))


def test_textures_vertex_colors_and_back_faces_match_ray_cast_frames():
    material = Material((0.9, 0.8, 0.7), np.random.default_rng(0).random((16, 16, 3), np.float32))
    objects = [SceneObject.from_meshes("a", (material, [make_random_triangles(seed, 60, 0.6)])) for seed in range(3)]
    requests = [RenderRequest(Pose(0, 0, heading), 1.0, heading) for heading in range(6)]
    actual, expected = render_both_ways(
        make_renderer(Scene("random", tuple(objects), is_imported_mesh=True)), requests, Resolution(61, 47)
    )
    assert set(np.unique(expected.instance)) == {-1, 0, 1, 2}
    assert_frames_match(actual, expected)


@pytest.mark.parametrize("face_limit", [np.inf, 0], ids=["rasterized", "ray cast"])
def test_frames_ignore_batch_cache_and_thread_count(stage, face_limit, monkeypatch):
    monkeypatch.setattr(renderer, "_MAX_FACES_PER_PIXEL", face_limit)
    rng = np.random.default_rng(0)
    poses = [stage.random_pose(rng) for _ in range(3)]
    requests = [FrameRequest(stage, (), RenderRequest(poses[index % 3], index / 4, index)) for index in range(7)]
    cached, uncached = (GBufferCache(STRETCH, Resolution(50, 30), SensorModel(), capacity) for capacity in (1e8, 0))
    monkeypatch.setattr(dr, "thread_count", lambda: 1)
    expected = [uncached.render_frames([request])[0] for request in requests]
    monkeypatch.setattr(dr, "thread_count", lambda: 3)
    for cache in (uncached, cached, cached):
        np.testing.assert_equal(cache.render_frames(requests), expected)


@settings(max_examples=30, deadline=None)
@given(SEEDS, st.integers(1, 600))
def test_tree_contains_each_face_within_its_boxes(seed, count):
    boxes, first_children, leaves, _ = TriangleTree.from_mesh(make_random_triangles(seed, count, 0.3))

    def collect_faces(node, low, high):
        if node < len(leaves):
            points = leaves[node, :9].T.reshape(-1, 3)
            assert (low <= points).all() and (points <= high).all()
            return set(leaves[node, 9].view(np.int32).tolist())
        faces = set()
        for child, box in enumerate(boxes[node - len(leaves)].T, first_children[node - len(leaves)]):
            if not np.isnan(box[0]):
                faces |= collect_faces(child, np.maximum(low, box[:3]), np.minimum(high, box[3:]))
        return faces

    assert collect_faces(len(leaves) + len(boxes) - 1, -np.inf, np.inf) == set(range(count))


def test_gamma_polynomial_matches_srgb_curve():
    backend.initialize_backend()
    values = np.geomspace(1e-5, 1.2, 10_000)
    assert 255 * np.abs(encode_srgb(upload_floats(values), lane_ops).numpy() - encode_srgb(values)).max() < 0.002


@settings(max_examples=40, deadline=None)
@given(SEEDS, POSES)
def test_culling_dynamic_objects_preserves_frame(stage, seed, pose):
    rng = np.random.default_rng(seed)
    box = rasterizer.RasterMesh.from_scene_object(
        SceneObject.from_meshes("box", (GRAY, [mesh.make_box(0.3, 0.2, 0.1)]))
    )
    request = RenderRequest(pose, 1.0, seed)
    static = stage.renderer.render([request], STRETCH, Resolution(50, 30), SensorModel())
    positions = rng.uniform((-2.5, 0, -2.5), (2.5, 2, 2.5), (30, 3)).tolist()
    frames = []
    for raster_mesh in (box, box._replace(radius=100.0)):
        objects = [rasterizer.DynamicObject(raster_mesh, tuple(position), position[0]) for position in positions]
        frames.append((static.rgb[0].copy(), static.depth[0].copy()))
        rasterizer.rasterize_objects(objects, stage.light_lookup, request, STRETCH, SensorModel(), (), *frames[-1])
    np.testing.assert_equal(*frames)
