"""Tests the G-buffer cache, wall textures and array uploads."""

import subprocess
import sys

import numpy as np
import pytest

from navstress.core.contracts import ObservationRequest
from navstress.core.errors import InputError
from navstress.core.records import LampSetting, Pose, RenderRequest, WallTexture
from navstress.core.robot import STRETCH, Resolution
from navstress.imaging.pinhole import PinholeCamera
from navstress.imaging.sensor_model import SensorModel, decode_srgb
from navstress.scenes import mesh
from navstress.scenes.scene import Scene, SceneObject
from navstress.sim.rendering.gbuffer_cache import FrameRequest, GBufferCache
from navstress.sim.rendering.renderer import Renderer
from navstress.sim.scene_instance import SceneInstance
from tests.support.apartment_scene import make_apartment_world, spawn_body
from tests.support.patch_scene import GRAY

SIZE = Resolution(50, 30)
STRIPES = WallTexture("ff0000" * 2 + "0000ff" * 2, 1.0)


@pytest.fixture(scope="module")
def stage():
    return make_apartment_world().stage("flat")


def test_gbuffer_cache_reuses_casts_with_identical_frames(stage, monkeypatch):
    rng = np.random.default_rng(0)
    original_method = Renderer.render_gbuffers
    batch_sizes = []
    monkeypatch.setattr(
        Renderer,
        "render_gbuffers",
        lambda self, batch, *arguments: batch_sizes.append(len(batch)) or original_method(self, batch, *arguments),
    )
    cached, uncached = (GBufferCache(STRETCH, SIZE, SensorModel(), capacity) for capacity in (1e8, 0))
    poses, lamps = [stage.random_pose(rng) for _ in range(3)], [(), (LampSetting("only", 0.5, (1, 0.5, 0.2)),)]
    unique_requests = set()
    for count in (1, 7, 16, 3, 20):
        choices = rng.integers((3, 2, 3), size=(count, 3)).tolist()
        requests = [
            FrameRequest(
                stage,
                lamps[lamp],
                RenderRequest(
                    poses[pose],
                    2 * rng.random(),
                    seed,
                    wallpaper=(None, STRIPES, WallTexture("00ff00", 1.0))[texture_index],
                ),
            )
            for seed, (pose, lamp, texture_index) in enumerate(choices)
        ]
        np.testing.assert_equal(cached.render_frames(requests), uncached.render_frames(requests))
        np.testing.assert_equal(cached.render_frames(requests)[-1], uncached.render_frames(requests[-1:])[0])
        unique_requests |= set(map(tuple, choices))
        assert sum(batch_sizes) == len(unique_requests)


def test_gbuffer_cache_respects_byte_limit(stage):
    cache = GBufferCache(STRETCH, Resolution(8, 8), SensorModel(), 300 * 64 * 32)
    cache.render_frames([FrameRequest(stage, (), RenderRequest(Pose(0, -1, turn / 100))) for turn in range(400)])
    assert sum(layer.nbytes for gbuffer in cache._cache.values() for layer in gbuffer) == 300 * 64 * 32


def test_gbuffer_cache_evicts_least_recently_used(stage, monkeypatch):
    cache = GBufferCache(STRETCH, Resolution(8, 8), SensorModel(), 300 * 64 * 32)
    requests = [FrameRequest(stage, (), RenderRequest(Pose(0, -1, index / 100))) for index in range(301)]
    for batch in (requests[:300], requests[:1], requests[300:]):
        cache.render_frames(batch)
    monkeypatch.setattr(Renderer, "render_gbuffers", lambda *_: 1 / 0)
    cache.render_frames([requests[0], *requests[2:]])
    with pytest.raises(ZeroDivisionError):
        cache.render_frames([requests[1]])


def test_modifying_observation_does_not_corrupt_cache(stage):
    world = make_apartment_world(size=SIZE)
    glances = [ObservationRequest(spawn_body(world, "roomvisit", Pose(0, -1, 0)), 1.0, (), 0)]
    (first,) = world.observe(glances, ("depth",))
    first["depth"][:] = 0
    assert world.observe(glances, ("depth",))[0]["depth"].min() > 0


def test_wall_texture_replaces_only_wall_albedo(stage):
    request = RenderRequest(Pose(-0.5, -2.5, 0))
    size = Resolution(120, 70)
    original, textured = (
        stage.renderer.render([variant], STRETCH, size, SensorModel(white_luminance=200))
        for variant in (request, request._replace(wallpaper=STRIPES))
    )
    on_wall = np.isin(original.instance[0], stage.scene.find_instances("wall"))
    np.testing.assert_array_equal(textured.rgb[0][~on_wall], original.rgb[0][~on_wall])
    camera = PinholeCamera.from_request(request, STRETCH, size)
    tile_offset = (
        -(camera.position + original.depth[0, ..., None] * camera.compute_rays(*np.indices(on_wall.shape)))[..., 1] % 1
    )
    for band_center, color in ((0.25, (1, 0, 0)), (0.75, (0, 0, 1))):
        band = on_wall & (np.abs(tile_offset - band_center) < 0.15)
        ratio = decode_srgb(textured.rgb[0][band] / 255).sum(axis=0) / decode_srgb(original.rgb[0][band] / 255).sum(
            axis=0
        )
        assert band.sum() > 100 and ratio * GRAY.color == pytest.approx(color, abs=0.03)


def test_wall_texture_requires_walls():
    open_stage = SceneInstance(
        Scene("field", (SceneObject.from_meshes("floor", (GRAY, [mesh.make_box(2, 0.1, 2)])),)), STRETCH
    )
    with pytest.raises(InputError, match="no object labeled `wall`"):
        open_stage.renderer.render([RenderRequest(Pose(0, 0, 0), wallpaper=STRIPES)], STRETCH, SIZE, SensorModel())


@pytest.mark.skipif(sys.platform != "linux", reason="requires mprotect from libc")
def test_upload_does_not_read_past_buffer_end():
    script = """
import ctypes, mmap, numpy as np
from navstress.sim.rendering import backend, ray_casting
backend.initialize_backend()
pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
second = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + mmap.PAGESIZE
assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(second), mmap.PAGESIZE, 0) == 0
for upload, dtype in ((ray_casting.upload_floats, np.float32), (ray_casting.upload_indices, np.uint32)):
    assert (upload(np.frombuffer(pages, dtype, 37, mmap.PAGESIZE - 37 * 4)) + 1).numpy().sum() == 37
"""
    subprocess.run([sys.executable, "-c", script], check=True)
