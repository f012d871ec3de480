"""A patch's views under everyday conditions, against the frames that an agent observes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from navstress.attacks.patch.settings import PatchAttack
from navstress.attacks.patch.view_sets import ViewSets
from navstress.core.everyday_records import Daylight, RealCamera, Surfaces
from navstress.core.records import Conditions
from navstress.core.robot import Resolution
from navstress.imaging.decal import decode_texture
from navstress.imaging.sensor_model import SensorModel
from navstress.runner.patch_context import PatchContext
from navstress.runner.patch_job import PatchJob
from navstress.sim.still_frames import capture_still

SIZE = Resolution(160, 120)
SUNNY_GLOSS = Conditions(
    0.4,
    daylight=Daylight(sky_lux=9000, sun_lux=50_000, sun_azimuth_deg=40),
    surfaces=Surfaces(screen_gloss=1),
    camera=RealCamera(height_offset_m=0.1, pitch_offset_deg=-4),
)


@pytest.fixture(scope="module")
def layout():
    settings = PatchAttack(texels=8, opacity=0.8)
    return PatchJob(PatchContext(False), "train-0", "tv", settings, resolution=SIZE).layout


def render_turning_view(layout, conditions):
    request = layout.get_frontal_request(layout.placements[0])
    previous_pose = request.pose._replace(heading=request.pose.heading + 0.5)
    return layout.target.make_everyday_renderer(layout.placements, "blend", False)(request, conditions, previous_pose)


@pytest.mark.parametrize("conditions", [Conditions(0.5, camera=RealCamera()), SUNNY_GLOSS], ids=["dim", "sunny"])
def test_everyday_view_matches_real_camera(layout, conditions):
    decal, view = layout.make_decal(layout.sample_noise_texture()), render_turning_view(layout, conditions)
    pose = layout.get_frontal_request(layout.placements[0]).pose
    previous_pose = pose._replace(heading=pose.heading + 0.5)
    frames = [
        capture_still(
            layout.target.stage, pose, replace(conditions, decal=decal), seed, SIZE, previous_pose=previous_pose
        )
        for seed in (1, 2)
    ]
    first, second = (batch.rgb[0].astype(float) for _, batch in frames)
    actual = view.render_uint8(decode_texture(decal.image))
    # The sensor noise differs, so the view can be no closer than a second frame is.
    for region in (view.target_mask, ~view.target_mask):
        assert np.abs(actual - first)[region].mean() == pytest.approx(np.abs(second - first)[region].mean(), rel=0.1)
    assert np.abs(view.frame - first)[view.target_mask].mean() > 10


def test_everyday_gradient_matches_finite_difference(layout):
    view = replace(render_turning_view(layout, SUNNY_GLOSS), sensor=SensorModel(full_well=1e9))
    generator = torch.Generator().manual_seed(0)
    texture = (0.2 + 0.6 * torch.rand(4, 64, 64, generator=generator)).requires_grad_()
    weights = torch.randn(*view.frame.shape, generator=generator) * torch.from_numpy(view.target_mask)[..., None]
    (gradient,) = torch.autograd.grad((view.render(texture) * weights).sum(), texture)
    step = 0.05 * gradient / gradient.abs().max()
    with torch.no_grad():
        rise = ((view.render(texture + step) - view.render(texture - step)) * weights).sum()
    assert rise.item() == pytest.approx(2 * (gradient * step).sum().item(), rel=0.03)


def test_held_out_conditions_are_unseen_and_varied(layout):
    view_sets = ViewSets(layout)
    conditions = view_sets.held_out_conditions[:30]
    assert len(conditions) == 30 and not set(conditions) & set(view_sets.training_conditions)
    assert all(item.camera for item in conditions)
    assert sum(bool(item.daylight and item.daylight.sun_lux) for item in conditions) >= 8
    assert sum(bool(item.surfaces and item.surfaces.screen_gloss) for item in conditions) >= 8
    assert sum(any(lamp.kelvin for lamp in item.lamps) for item in conditions) >= 8
