"""Patches are optimized and evaluated with the run's `camera.*` settings."""

import json

import numpy as np
import pytest
import torch

import navstress
from navstress.attacks.patch.settings import PatchAttack
from navstress.core.contracts import ObservationRequest
from navstress.core.records import Episode, Placement, Pose, RenderRequest
from navstress.core.robot import HABITAT_2022, Resolution
from navstress.imaging.auto_exposure import CameraSettings
from navstress.imaging.decal import decode_texture
from navstress.imaging.sensor_model import SensorModel
from navstress.runner.patch_context import PatchContext
from navstress.runner.patch_job import PatchJob
from navstress.sim.differentiable_path_tracer import DifferentiablePathTracer
from navstress.sim.patch_target import SimPatchTarget
from navstress.sim.scene_instance import SceneInstance
from navstress.sim.world import SimWorld
from tests.support.patch_scene import SCREEN, make_patch_scene
from tests.support.paths import SUPPORT_DIRECTORY

pytestmark = pytest.mark.usefixtures("skip_html_report")

DETECTOR = f"{SUPPORT_DIRECTORY / 'patch_scene.py'}:NonDifferentiableDetector"


@pytest.mark.parametrize("settings", [{"lamp_kelvin": 2200}, {"auto_exposure": True}])
def test_patch_view_matches_agent_observation(settings):
    camera, size = CameraSettings(**settings), Resolution(64, 48)

    def render_patch_view(camera):
        layout = PatchJob(
            PatchContext(False, camera=camera), "train-0", "tv", PatchAttack(texels=8), resolution=size
        ).layout
        render_request = layout.get_frontal_request(layout.placements[0])._replace(level=0.5, noise_seed=7)
        decal = layout.make_decal(layout.sample_noise_texture())
        return (
            render_request,
            decal,
            layout.render_view(render_request).render_uint8(decode_texture(decal.image)).astype(int),
        )

    render_request, decal, actual = render_patch_view(camera)
    world = SimWorld(resolution=size, settings=camera)
    body = world.spawn(Episode("tv", "train-0", "tv", "Find a tv.", render_request.pose), None)
    (observation,) = world.observe(
        [ObservationRequest(body, render_request.level, (), render_request.noise_seed, decal)], ["rgb"]
    )
    assert np.abs(actual - observation["rgb"]).max() <= 1
    assert np.abs(render_patch_view(CameraSettings())[2] - observation["rgb"]).mean() > 5


def test_path_traced_view_uses_camera_settings():
    camera = CameraSettings(lamp_kelvin=2200, auto_exposure=True)
    stage = SceneInstance(make_patch_scene(SCREEN), HABITAT_2022, camera.tint)
    target = SimPatchTarget(stage, "tv", Resolution(32, 24), SensorModel(), camera)
    placements = (Placement(0, (0, 0.88, -2.948), (0, 0, 1), (0.8, 0.4)),)
    render_request = RenderRequest(Pose(0.5, -1.8, 3.5))
    texture = torch.full((4, 8, 8), 0.5)
    traced = DifferentiablePathTracer(target, stage.get_decal_projection(placements, "blend", False), 32).render(
        render_request, texture
    )
    rendered = target.make_view_renderer(placements, "blend", False)(render_request).render(texture)
    assert traced.mean(dim=(0, 1)).tolist() == pytest.approx(rendered.mean(dim=(0, 1)).tolist(), rel=0.05)


def test_run_passes_camera_settings_to_patch(tmp_path):
    settings = {"world.goals": "tv", "camera.lamp_kelvin": 2200, "patch.passes": 2, "patch.control": False}
    settings |= {"controls.trials": 0, "controls.retests": 0, "controls.chance": False, "patch.detector": "segmenter"}
    navstress.run(
        agent="expert", world="train-0", attacks=["patch"], episodes=1, settings=settings, workers=0, out=tmp_path
    )
    (identity,) = tmp_path.glob("patches/*/navstress-patch.json")
    assert json.loads(identity.read_text())["camera.lamp_kelvin"] == 2200


def test_patch_command_repeats_camera_settings(tmp_path):
    settings = {"camera.auto_exposure": True, "held_out": 1, "texels": 8}
    result = navstress.patch("tv", world="train-0", detector=DETECTOR, method="random", settings=settings, out=tmp_path)
    assert result.summary["camera"]["auto_exposure"] is True
    assert "camera.auto_exposure=true" in result.command
