"""Tests decal compositing, its gradients, and decal export."""

import itertools
import math
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh
from hypothesis import given
from hypothesis import strategies as st

from navstress.core.contracts import ObservationRequest
from navstress.core.errors import SetupError
from navstress.core.records import Decal, Episode, Placement, Pose, RenderRequest
from navstress.imaging.decal import (
    PixelFootprints,
    blend_decal,
    build_summed_area_table,
    decode_texture,
    encode_texture,
    sample_box_filter,
)
from navstress.imaging.sensor_model import SensorModel, decode_srgb, encode_srgb
from navstress.scenes.gltf_export import write_glb
from navstress.sim.differentiable_path_tracer import DifferentiablePathTracer
from navstress.sim.rendering.path_tracer import render_path_traced
from navstress.sim.world import SimWorld
from tests.support.patch_scene import COLUMN, SCREEN, make_patch_scene, make_patch_target

ON_SCREEN = Placement(0, (0.0, 0.88, -2.948), (0.0, 0.0, 1.0), (0.8, 0.4))
ON_COLUMN = Placement(0, (0.0, 0.88, 0.4), (0.0, 0.0, 1.0), (0.4, 0.5))
FRONTAL_POSE = Pose(0, -1.948, math.pi)


def make_quadrant_texture(opacity=1.0, side=16):
    """Returns an RGBA texture with red and green quadrants at the top, and blue and white at the bottom."""
    colors = torch.tensor([[[1, 0], [0, 1]], [[0, 1], [0, 1]], [[0, 0], [1, 1]], [[opacity] * 2] * 2])
    return colors.float().repeat_interleave(side // 2, 1).repeat_interleave(side // 2, 2)


def make_noise_texture(side=8, dtype=torch.float32):
    return 0.1 + 0.8 * torch.rand(4, side, side, generator=torch.Generator().manual_seed(0), dtype=dtype)


@pytest.fixture(scope="module")
def screen():
    return make_patch_target(SCREEN)


@given(st.floats(0, 1))
def test_linear_inverts_srgb(value):
    assert decode_srgb(encode_srgb(np.array(value))) == pytest.approx(value, abs=1e-6)


def test_blend_modes_match_worked_example():
    base_albedo, layer = (
        torch.tensor([0.2, 0.2, 0.8]),
        torch.tensor([0.25, 0.0, 0.125, 0.25]),
    )  # (1, 0, 0.5), alpha 0.25
    assert blend_decal(base_albedo, layer, "blend").tolist() == pytest.approx([0.4, 0.15, 0.725])
    assert blend_decal(base_albedo, layer, "film").tolist() == pytest.approx([0.2, 0.15, 0.7])


@given(
    st.lists(st.floats(-0.2, 1.2), min_size=2, max_size=2),
    st.lists(st.floats(0.125, 1.5), min_size=2, max_size=2),
    st.integers(0, 1),
)
def test_box_filter_averages_footprint_within_tile(center, extent, tile):
    tiles = torch.stack([make_noise_texture(), make_noise_texture().flip(0)])
    (actual,) = sample_box_filter(
        build_summed_area_table(torch.cat(list(tiles), dim=2)),
        PixelFootprints(np.array([center]), np.array([extent]), np.array([tile]), 2),
    )
    columns, rows = np.floor(8 * (center + extent * ((np.arange(400)[:, None] + 0.5) / 400 - 0.5))).astype(int).T
    color, opacity = np.split(tiles[tile].numpy(), [3])
    texels = np.pad(np.concatenate([decode_srgb(color) * opacity, opacity]), [(0, 0), (20, 20), (20, 20)])
    assert actual.numpy() == pytest.approx(texels[:, rows[:, None] + 20, columns + 20].mean(axis=(1, 2)), abs=0.005)


def test_decal_has_correct_orientation_and_size(screen):
    view = screen.make_view_renderer([ON_SCREEN], "blend", False)(RenderRequest(FRONTAL_POSE))
    frame_rgb = view.render_uint8(make_quadrant_texture()).astype(int)
    # From 1 m, one meter spans 48 / tan(39.5°) = 58.2 pixels.
    rows, columns = np.nonzero(np.abs(frame_rgb - view.frame).max(axis=2) > 30)
    assert (np.ptp(columns) + 1, np.ptp(rows) + 1) == pytest.approx((0.8 * 58.2, 0.4 * 58.2), abs=1.6)
    assert [(frame_rgb[row, column] > 20).tolist() for row, column in itertools.product((30, 42), (36, 60))] == [
        [True, False, False],
        [False, True, False],
        [False, False, True],
        [True, True, True],
    ]


def test_transparent_decal_is_invisible_and_film_darkens(screen):
    view = screen.make_view_renderer([ON_SCREEN], "film", False)(RenderRequest(FRONTAL_POSE, 0.7, 5))
    assert np.abs(view.render_uint8(make_quadrant_texture(0)).astype(int) - view.frame).max() <= 1
    change = view.render_uint8(make_quadrant_texture(0.6)).astype(int) - view.frame
    assert change.max() <= 1 and change.min() < -20


def test_curved_decal_has_arc_area_and_culls_back():
    column = make_patch_target(COLUMN)
    (surface,) = column.stage.get_decal_projection((ON_COLUMN,), "blend", False).surfaces
    assert surface.area == pytest.approx(0.5 * 0.4 * math.pi / 3, rel=0.01)  # The chord equals the radius.
    front, back = (
        column.make_view_renderer([ON_COLUMN], "blend", False)(RenderRequest(pose))
        for pose in (Pose(0, 2, math.pi), Pose(0, -2, 0))
    )
    assert len(front.pixel_indices) > 200 and back.target_mask.any() and not len(back.pixel_indices)
    assert np.array_equal(back.render_uint8(make_quadrant_texture()), back.frame)


def test_world_frame_matches_optimizer_view(screen):
    world = SimWorld(resolution=screen.size, load_scene=lambda name: make_patch_scene(SCREEN))
    decal = Decal(encode_texture(make_noise_texture()), (ON_SCREEN,))
    body = world.spawn(Episode("e", "gallery", "tv", "Find a TV.", Pose(0.8, -1.5, 3.4)), None)
    unpatched, patched = world.observe(
        [ObservationRequest(body, 0.6, (), 7), ObservationRequest(body, 0.6, (), 7, decal)], ["rgb", "depth"]
    )
    view = screen.make_view_renderer([ON_SCREEN], "blend", False)(RenderRequest(body.pose, 0.6, 7))
    assert np.array_equal(patched["rgb"], view.render_uint8(decode_texture(decal.image)))
    assert np.array_equal(unpatched["rgb"], view.frame) and not np.array_equal(unpatched["rgb"], patched["rgb"])
    assert np.array_equal(unpatched["depth"], patched["depth"])


@pytest.mark.parametrize("ink", ["blend", "film"])
def test_view_gradient_matches_finite_differences(screen, ink):
    view = screen.make_view_renderer([ON_SCREEN], ink, False)(RenderRequest(Pose(1, -1.5, 3.6), 0.8, 3))
    weights = torch.randn(*view.frame.shape, generator=torch.Generator().manual_seed(1), dtype=torch.double)
    assert torch.autograd.gradcheck(
        lambda texture: (weights * view.render(texture)).sum(), make_noise_texture(4, torch.double).requires_grad_()
    )


@pytest.mark.parametrize(
    ("item", "placement", "pose"), [(SCREEN, ON_SCREEN, Pose(1, -1.9, 3.9)), (COLUMN, ON_COLUMN, Pose(0.4, 1.2, 3.5))]
)
def test_patched_frame_matches_path_tracer(item, placement, pose):
    patch_target = make_patch_target(item, size=(48, 36))
    texture = (make_noise_texture(4) > 0.4).float().repeat_interleave(16, 1).repeat_interleave(16, 2)
    projection = patch_target.stage.get_decal_projection((placement,), "blend", False)
    scene = patch_target.stage.scene
    view = projection.render_view(RenderRequest(pose), patch_target.size, SensorModel())
    patched = replace(scene, objects=(*scene.objects, projection.to_scene_object(texture)))
    expected = (
        SensorModel()
        .capture(render_path_traced(patched, pose, patch_target.robot, patch_target.size, 256), 0)
        .reshape(-1, 3)[view.pixel_indices]
    )
    patched_error, unpatched_error = (
        np.abs(frame.reshape(-1, 3)[view.pixel_indices] - expected).mean()
        for frame in (view.render_uint8(texture), view.frame)
    )
    assert patched_error < 6 and unpatched_error > 4 * patched_error


def test_path_tracer_gradient_matches_view_gradient(screen):
    projection, request = (
        screen.stage.get_decal_projection((ON_SCREEN,), "blend", False),
        RenderRequest(Pose(0.5, -1.8, 3.5)),
    )
    try:
        tracer = DifferentiablePathTracer(screen, projection, 16)
    except SetupError as cause:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(cause))
    view, texture = projection.render_view(request, screen.size, SensorModel()), make_noise_texture().requires_grad_()
    weights = (
        torch.tensor([1.0, -1, 0.5])
        * torch.linspace(-1, 1, 96)[:, None]
        * torch.from_numpy(view.target_mask)[..., None]
    )
    view_gradient, traced_gradient = (
        torch.autograd.grad((weights * image).sum(), texture)[0].flatten()
        for image in (view.render(texture), tracer.render(request, texture))
    )
    assert torch.cosine_similarity(view_gradient, traced_gradient, dim=0) > 0.95
    assert traced_gradient.norm().item() == pytest.approx(view_gradient.norm().item(), rel=0.15)


def test_gltf_export_bakes_decal_upright(screen, tmp_path):
    decal = screen.stage.get_decal_projection((ON_SCREEN,), "blend", False).to_scene_object(make_quadrant_texture(0.5))
    write_glb([SCREEN, decal], tmp_path / "patched.glb")
    meshes = trimesh.load_scene(tmp_path / "patched.glb").geometry
    assert list(meshes) == ["tv-0", "tv-1", "decal-2"] and meshes["decal-2"].area == pytest.approx(0.32, rel=0.01)
    top_left = np.linalg.norm(meshes["decal-2"].vertices - (-0.2, 0.98, -2.948), axis=1).argmin()
    color = meshes["decal-2"].visual.to_color().vertex_colors[top_left, :3]
    assert color == pytest.approx(255 * encode_srgb(np.array([0.55, 0.2, 0.05])), abs=2)  # 50% red over (0.1, 0.4, 0.1)
