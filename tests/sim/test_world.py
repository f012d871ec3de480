"""Tests rendering, baked lighting, motion and scene caching in the built-in world."""

import gc
import math
import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from navstress.core.contracts import ObservationRequest
from navstress.core.records import Episode, LampSetting, Pose, RenderRequest
from navstress.core.robot import HABITAT_2022, Resolution
from navstress.imaging.sensor_model import ArrayOps, SensorModel, encode_srgb
from navstress.scenes import mesh
from navstress.scenes.scene import Material, Scene, SceneObject
from navstress.sim.rendering.light_baking import bake_lighting, load_or_bake_lighting
from navstress.sim.rendering.path_tracer import render_path_traced
from navstress.sim.scene_instance import SceneInstance
from navstress.sim.world import SimWorld

GRAY = Material((0.5, 0.5, 0.5))
FRAME_SIZE = Resolution(64, 48)


def invert_faces(shape):
    return replace(shape, normals=-shape.normals, faces=shape.faces[:, ::-1])


@pytest.fixture(scope="module")
def hall_world():
    """Returns a world with a 6 m square room. A wall along z = 0 has a gap at x > 1, and a TV is at (-2, 2)."""
    emissive = Material((0.5, 0.5, 0.5), emission=(300, 300, 300), lamp="only")
    objects = (
        SceneObject.from_meshes("room", (GRAY, [invert_faces(mesh.make_box(6, 2.5, 6))])),
        SceneObject.from_meshes("wall", (GRAY, [mesh.make_box(4, 2.5, 0.1).translate(-1)])),
        SceneObject.from_meshes("tv", (GRAY, [mesh.make_box(0.4, 1, 0.4).translate(-2, 0, 2)])),
        SceneObject.from_meshes("lamp", (emissive, [mesh.make_sphere(0.3).translate(0, 1.8, -2)])),
    )
    return SimWorld(load_scene=lambda name: Scene(name, objects))


def render_frames(stage, *requests, size=FRAME_SIZE, lamps=()):
    return stage.renderer.render(requests, HABITAT_2022, size, SensorModel(), lamps)


def spawn_body(hall_world, start, nudge_seed=None):
    return hall_world.spawn(Episode("e", "hall", "tv", "Find a TV.", start), nudge_seed)


def test_sensor_follows_srgb_and_photon_statistics():
    assert (255 * encode_srgb(np.array([-1, 0.002, 0.18, 0.5, 7]))).round().tolist() == [0, 7, 118, 188, 255]
    camera = SensorModel(white_luminance=100, full_well=10_000, read_noise=30)  # 16 cd/m² is 1600 ± 50 electrons.
    assert camera.capture(np.array(16.0), 1) == pytest.approx(255 * encode_srgb(np.array(0.165)))


def test_sensor_gradient_matches_finite_differences():
    luminance = torch.tensor([0.05, 3, 40, 90], dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x: SensorModel().capture(x, 0.5, ArrayOps(torch.where, torch.sqrt)), luminance
    )


def test_bake_passes_furnace_test():
    # If every surface emits 1 and has albedo 0.5, the luminance is 1 / (1 - 0.5).
    room = SceneObject.from_meshes(
        "room", (Material((0.5, 0.5, 0.5), emission=(1, 1, 1)), [invert_faces(mesh.make_sphere(1, 48))])
    )
    stage = SceneInstance(Scene("furnace", (room,)), HABITAT_2022)
    assert 0.5 * bake_lighting(stage.scene, stage.ray_caster).mean() == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize("level", [1.0, 0.0])
def test_renderer_matches_path_tracer(world, level):
    stage = world.stage("train-0")
    pose = stage.random_pose(np.random.default_rng(1))
    expected = SensorModel().capture(
        render_path_traced(stage.scene, pose, HABITAT_2022, Resolution(32, 24), 256, level), 0
    )
    # Each 4 x 4 block is averaged in linear space, to match one pixel of the path tracer.
    actual = render_frames(stage, RenderRequest(pose, level), size=Resolution(128, 96)).rgb[0]
    linear = np.interp(actual, 255 * encode_srgb(np.linspace(0, 1, 4096)), np.linspace(0, 1, 4096))
    averaged = 255 * encode_srgb(linear.reshape(24, 4, 32, 4, 3).mean(axis=(1, 3)))
    assert 10 * np.log10(255**2 / np.mean((averaged - expected) ** 2)) > 28
    assert averaged.mean() == pytest.approx(expected.mean(), rel=0.05)


@pytest.mark.parametrize("name", ["test-0", "test-1"])
def test_walls_block_light(world, name):
    # With the doorways sealed, the other rooms' lamps at level 10 may change a pixel only by a rounding error.
    scene = world.stage(name).scene
    panels = []
    for index in scene.find_instances("door frame"):
        low, high = scene.objects[index].bounds
        size, base = high - low + 0.02, (low + high) / 2 * (1, 0, 1) - (0, 0.01, 0)
        half = np.where(size == size.min(), size / 2, 0)  # One panel per adjacent room.
        panels += [mesh.make_box(*(size - half)).translate(*(base + side * half / 2)) for side in (-1, 1)]
    stage = SceneInstance(
        replace(scene, objects=(*scene.objects, SceneObject.from_meshes("board", (GRAY, panels)))), HABITAT_2022
    )
    for room in scene.rooms:
        room_lamps_off = tuple(LampSetting(lamp, 0) for lamp in scene.lamps if re.match(f"{room.name} [a-z]", lamp))
        dark = [RenderRequest(Pose(*room.floor.center, heading), 0) for heading in np.arange(6)]
        bright = [request._replace(level=10) for request in dark]
        lit = render_frames(stage, *bright, lamps=room_lamps_off)
        leak = (lit.rgb.astype(int) - render_frames(stage, *dark).rgb)[lit.instance != len(scene.objects)]
        assert leak.max() <= 1 and leak.mean() < 0.01
        assert (
            render_frames(world.stage(name), *bright, lamps=room_lamps_off).rgb.mean() > 2 * lit.rgb.mean()
        )  # Control: open doors.


def test_renderer_returns_known_depth_and_instances(hall_world):
    frames = render_frames(
        hall_world.stage("hall"),
        RenderRequest(Pose(-2, 0.8, 0)),
        RenderRequest(Pose(-1.5, 0.8, 0)),
        size=Resolution(65, 49),
    )
    assert frames.depth[0, 24, 32] == pytest.approx(1.0, abs=1e-4)
    assert frames.depth[0, 24, 4] == pytest.approx(2.2, abs=1e-4)  # Depth along the optical axis, not ray length.
    # The face is 0.4 m wide at 1 m, and the focal length is 32.5 / tan(39.5 degrees) = 39.4 pixels.
    assert (frames.instance[0, 24] == 2).sum() == 15
    # Facing +z, the right is -x.
    assert np.flatnonzero(frames.instance[1, 24] == 2).min() > 32


def test_light_is_linear_in_level_and_color(hall_world):
    stage, pose = hall_world.stage("hall"), Pose(0, -1, 3)
    half = render_frames(stage, RenderRequest(pose, 0.5)).rgb.astype(int)
    tinted = render_frames(stage, RenderRequest(pose, 1), lamps=(LampSetting("only", 0.5, (1, 0, 1)),)).rgb
    assert half.mean() > 30 and np.abs(tinted - half * (1, 0, 1)).max() <= 1


def test_level_zero_is_dim_but_not_black(world):
    stage = world.stage("test-0")
    poses = [stage.random_pose(np.random.default_rng(seed)) for seed in range(16)]
    dark, lit = (
        np.median(render_frames(stage, *(RenderRequest(pose, level) for pose in poses)).rgb) for level in (0, 1)
    )
    assert 3 < dark < 0.4 * lit and 90 < lit < 150


def test_noise_has_expected_variance_and_is_seeded(hall_world):
    stage, request = hall_world.stage("hall"), RenderRequest(Pose(0, -1, 0.5), 1, 7)
    single, clean = (
        render_frames(stage, request).rgb[0],
        render_frames(stage, request._replace(noise_seed=None)).rgb[0].astype(float),
    )
    batch = render_frames(stage, RenderRequest(Pose(1, 1, 2), 0.3, 1), request._replace(noise_seed=8), request).rgb
    assert np.array_equal(batch[2], single) and not np.array_equal(batch[1], single)
    luminance = np.interp(clean, SensorModel().capture(np.linspace(0, 55, 4096), 0), np.linspace(0, 55, 4096))
    expected = np.mean((SensorModel().capture(luminance, 1) - clean) ** 2) + 2 / 12  # Plus two quantization errors.
    assert np.mean((single - clean) ** 2) == pytest.approx(expected, rel=0.1)


def test_corrupt_cached_bake_is_recomputed(hall_world, tmp_path, monkeypatch):
    monkeypatch.setenv("NAVSTRESS_CACHE", str(tmp_path))
    stage = hall_world.stage("hall")
    light = load_or_bake_lighting(stage.scene, stage.ray_caster)
    (path,) = tmp_path.rglob("*.bake")
    for length in (path.stat().st_size // 2, 20, 0):
        path.write_bytes(path.read_bytes()[:length])
        assert np.array_equal(load_or_bake_lighting(stage.scene, stage.ray_caster), light)
    contents = path.read_bytes()
    path.write_bytes(contents[:4096].ljust(len(contents), b"\0"))
    assert path.read_bytes() != contents
    assert np.array_equal(load_or_bake_lighting(stage.scene, stage.ray_caster), light)


def test_concurrent_bakes_agree_across_thread_counts(tmp_path):
    script = (
        "import zlib; from navstress.sim.world import SimWorld; from navstress.sim.rendering.light_baking import "
        "load_or_bake_lighting;"
        "stage = SimWorld().stage('train-7'); print(zlib.crc32(load_or_bake_lighting(stage.scene, stage.ray_caster)))"
    )
    environments = [
        {"NAVSTRESS_CACHE": str(tmp_path / cache), "NAVSTRESS_RENDER_THREADS": threads}
        for cache, threads in ("a1", "a1", "b2")
    ]
    processes = [
        subprocess.Popen([sys.executable, "-c", script], env=os.environ | overrides, stdout=subprocess.PIPE)
        for overrides in environments
    ]
    (checksum,) = {process.communicate()[0] for process in processes}
    assert checksum and len(list(tmp_path.glob("a/*/*.bake"))) == 1


def test_geodesic_distance_avoids_wall(hall_world):
    # The wall's end is grown by 0.22 m: the robot's radius and a cell. A tangent of 3.14 m leads to it, 0.63 m
    # round it, and a tangent of 3.29 m to the TV's corner, of which the last metre is not needed.
    assert hall_world.stage("hall").get_distance_to_goal("tv", Pose(-2, -1, 0)) == pytest.approx(6.06, abs=0.12)
    assert hall_world.stage("hall").get_distance_to_goal("tv", Pose(2, 2, 0)) == pytest.approx(2.8, abs=0.05)


def test_wall_stops_robot_without_sliding(hall_world):
    body = spawn_body(hall_world, Pose(-1, -0.6, 0.5))
    for _ in range(4):
        body.step("forward")
    assert -0.29 < body.pose.z < -0.23
    assert body.start.bearing_of(body.pose[:2]) == pytest.approx(0, abs=1e-9)


def test_odometry_follows_habitat_axis_conventions(hall_world):
    body = spawn_body(hall_world, Pose(0, -2, 1))
    for action in ("forward", "right", "right", "right", "forward", "forward"):
        body.step(action)
    (observation,) = hall_world.observe([ObservationRequest(body, 1.0, (), 0)], ("gps", "compass"))
    assert [*observation["gps"], observation["compass"]] == pytest.approx([0.25, 0.5, -math.pi / 2])


@given(st.lists(st.sampled_from(["forward"] * 4 + ["left", "right", "look_down"]), max_size=60), st.integers(0, 99))
def test_expert_recovers_and_predictions_are_exact(hall_world, actions, seed):
    body = spawn_body(hall_world, Pose(-1, -1, 0), seed)
    assert 0 < math.dist(body.pose[:2], (-1, -1)) <= 0.04 and abs(body.pose.heading) <= math.radians(4)
    for action in actions:
        predicted = body.predict(action)
        body.step(action)
        assert body.pose == predicted and body.stage.navigation_grid.is_navigable(predicted[:2])
    while not body.finished:
        body.step(body.expert_action())
    assert body.outcome()[0]


def test_missing_llvm_reports_one_error(tmp_path):
    command = [sys.executable, "-m", "navstress", "demo", "--out", tmp_path / "out"]
    environment = os.environ | {"DRJIT_LIBLLVM_PATH": str(tmp_path / "missing.so"), "NAVSTRESS_DEVICE": "cpu"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.count("navstress: Rendering on the CPU needs LLVM") == 1 and "Traceback" not in result.stderr


def test_bake_preserves_torch_thread_count(tmp_path):
    script = (
        "import torch; from navstress.sim.world import SimWorld; torch.get_num_threads();"
        "SimWorld().stage('train-7').renderer; assert torch.get_num_threads() == 1"
    )
    environment = os.environ | {"NAVSTRESS_CACHE": str(tmp_path), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_kernel_recording_disables_garbage_collection():
    script = """
import gc
from navstress.sim.rendering import renderer, shading
from navstress.sim.world import SimWorld

def render():
    world = SimWorld()
    shot = renderer.RenderRequest(renderer.Pose(0, 0, 0))
    world.stage("test-0").renderer.render([shot], world.robot, renderer.Resolution(8, 8), world.camera)

def albedo_as_a_collection_falls_due(*arguments):
    if gc.isenabled():
        gc.collect()
    return sample_texture(*arguments)

render()
gc.set_threshold(10**9)
sample_texture, shading.sample_texture = shading.sample_texture, albedo_as_a_collection_falls_due
render()
assert gc.isenabled()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_scene_cache_retains_concurrently_used_scenes(hall_world):
    loads = []

    def load_and_record(name):
        loads.append(name)
        return replace(hall_world.stage("hall").scene, name=name)

    world, names = SimWorld(load_scene=load_and_record, max_cached_scenes=1), ["a", "b", "c"]
    for _ in range(2):
        bodies = [world.spawn(Episode("e", name, "tv", "Find a TV.", Pose(0, -2, 0)), None) for name in names]
        world.observe([ObservationRequest(body, 1.0, (), 0) for body in bodies], ["goal"])
        del bodies
        gc.collect()
    assert loads == names
    for name in "defa":
        world.stage(name)
        gc.collect()
    assert loads == [*"abcdefa"]
