"""Compares patches built from RGB, depth and pose with those that the built-in world builds from its meshes."""

import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.fixtures.rgbd_scene import FakeRgbdScene, build_rgbd_target
from navstress.adapters.rgbd import RgbdTarget
from navstress.adapters.rgbd.surfel_fusion import ObjectAnnotation
from navstress.attacks.patch.layout import PatchLayout
from navstress.attacks.patch.objective import DetectorObjective
from navstress.attacks.patch.problem import PatchProblem
from navstress.attacks.patch.settings import PatchAttack
from navstress.attacks.patch.target import VisibilitySamples, sample_visibility
from navstress.core.errors import InputError
from navstress.core.records import Placement, Pose, RenderRequest
from navstress.core.robot import HABITAT_2022, Resolution
from navstress.imaging.pinhole import PinholeCamera
from navstress.scenes import mesh
from navstress.scenes.scene import SceneObject
from tests.support import patch_scene

POST = SceneObject.from_meshes("post", (patch_scene.GRAY, [mesh.make_box(0.3, 2.4, 0.3).translate(0.3, 0, -1.8)]))
STAND = SceneObject.from_meshes("stand", (patch_scene.GRAY, [mesh.make_box(1.6, 0.48, 0.4).translate(0, 0, -2.8)]))
BARREL = SceneObject.from_meshes(
    "tv",
    (
        patch_scene.GREEN,
        [mesh.make_surface_of_revolution([(0.4, height) for height in mesh.make_grid_coordinates(0, 1.1)], 96)],
    ),
)
TEXTURE = torch.cat([torch.rand(3, 6, 6, generator=torch.Generator().manual_seed(0)), torch.full((1, 6, 6), 0.8)])
CASES = {
    "screen": ((patch_scene.SCREEN, POST, STAND), Placement(0, (0.1, 0.9, -2.948), (0, 0, 1), (0.7, 0.4)), -2.9),
    "barrel": ((BARREL,), Placement(0, (0, 0.6, 0.4), (0, 0, 1), (0.6, 0.5)), 0.0),
}


@functools.cache
def make_target_pair(case, labels=False):
    mesh_target = patch_scene.make_patch_target(*CASES[case][0], size=(240, 180))
    return mesh_target, build_rgbd_target(mesh_target, labels)


@given(st.floats(-4, 4), st.floats(-1.5, 1.5), st.integers(0, 47), st.integers(0, 63), st.floats(0.1, 9))
def test_pinhole_projection_inverts_rays(heading, pitch, row, column, depth):
    pinhole = PinholeCamera.from_request(
        RenderRequest(Pose(1, 2, heading, pitch), floor=3), HABITAT_2022, Resolution(64, 48)
    )
    point = pinhole.position + depth * pinhole.compute_rays(np.array(row), np.array(column))
    assert pinhole.project(point) == pytest.approx((row, column, depth))


@pytest.mark.parametrize(("case", "labels"), [("screen", True), ("screen", False), ("barrel", False)])
def test_segmentation_excludes_wall_floor_and_stand(case, labels):
    mesh_target, rgbd_target = make_target_pair(case, labels)
    assert rgbd_target.bounds[0] == pytest.approx(mesh_target.bounds[0], abs=0.07)


def test_segmentation_labels_override_inaccurate_center():
    mesh_target = make_target_pair("screen")[0]
    rgbd_scene = FakeRgbdScene(mesh_target, has_labels=True)
    bounds = RgbdTarget(rgbd_scene, "sofa", [ObjectAnnotation(0, "sofa", (0.3, 0.3, -2.6), 0.0)]).bounds[0]
    assert bounds == pytest.approx(mesh_target.bounds[0], abs=0.07)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("x", "distance", "pitch", "level"), [(0, 1.0, 0, 1), (0.6, 2.2, 0, 0.4), (-1.2, 0.9, -0.3, 1)]
)
def test_rgbd_decal_matches_mesh_decal(case, x, distance, pitch, level):
    """The `render_replay` blend mode needs no illumination estimate, so the frames must match to one gray level."""
    (mesh_target, rgbd_target), (_, placement, z) = make_target_pair(case), CASES[case]
    shot = RenderRequest(Pose(x, z + distance, Pose(x, z + distance, 0).bearing_of((0, z)), pitch), level)
    actual, expected = (
        target.make_view_renderer([placement], "film", False)(shot) for target in (rgbd_target, mesh_target)
    )
    assert len(np.setxor1d(actual.pixel_indices, expected.pixel_indices)) < 0.01 * len(expected.pixel_indices)
    errors = np.abs(actual.render_uint8(TEXTURE).astype(int) - expected.render_uint8(TEXTURE)).reshape(-1, 3)[
        expected.pixel_indices
    ]
    assert np.quantile(errors, 0.99) <= 1
    assert 0.5 < actual.light.mean() / (expected.light.mean() / mesh_target.camera.white_luminance) < 2
    assert (actual.target_mask != expected.target_mask).sum() < 0.15 * expected.target_mask.sum()


def test_rgbd_visibility_accounts_for_occlusion():
    positions = np.array([(x, -0.8) for x in np.arange(-1.5, 2, 0.25)])
    expected, actual = (
        VisibilitySamples(target, 0, positions).visible_fractions for target in make_target_pair("screen")
    )
    assert expected.min() < 0.6
    assert actual == pytest.approx(expected, abs=0.15)


def test_rgbd_base_albedo_preserves_hue():
    (albedo,) = make_target_pair("screen")[1].get_base_albedos([CASES["screen"][1]])
    assert albedo[64, 64] / albedo[64, 64, 1] == pytest.approx((0.25, 1, 0.25), abs=0.03)


def test_rgbd_patch_transfers_to_meshes():
    mesh_target = patch_scene.make_patch_target(patch_scene.SCREEN, size=(96, 72))
    settings, objective = (
        PatchAttack(coverage=1, opacity=0.9, passes=40, held_out=12),
        DetectorObjective([patch_scene.GreenPixelDetector()], "tv", 0.5),
    )
    layout = PatchLayout(build_rgbd_target(mesh_target), settings, 0)
    optimizer = PatchProblem(layout, objective).build_optimizer()
    while objective.gradient_evaluations < settings.passes:
        optimizer.step()
    views = list(
        PatchProblem(PatchLayout(mesh_target, settings, 0, layout.placements), objective).held_out_views.values()
    )
    green = torch.tensor([0.3, 0.7, 0.3, 0.9])[:, None, None].expand(4, 8, 8)
    assert (
        len(views),
        sum(objective.detect_target(views, optimizer.texture)),
        sum(objective.detect_target(views, green)),
    ) == (
        12,
        0,
        12,
    )


def test_rgbd_target_rejects_invisible_object():
    rgbd_scene = FakeRgbdScene(make_target_pair("screen")[0], has_labels=False)
    for center in ((0.0, 1.0, 1.0), (40.0, 1.0, math.pi)):
        with pytest.raises(InputError, match="never visible"):
            sample_visibility(RgbdTarget(rgbd_scene, "toilet", [ObjectAnnotation(0, "toilet", center, 0.0)]))
