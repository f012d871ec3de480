"""Uses of everyday findings: the training frames, export and the Gymnasium wrapper."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import navstress
from navstress.api.gym import FoundConditions, make
from navstress.core.everyday_records import Daylight, RealCamera
from navstress.core.records import CLEAN, Conditions, LampSetting
from navstress.core.robot import HABITAT_2022, Resolution
from navstress.core.search_rules import REAL_CAMERA_BASELINE
from navstress.evaluation.findings import collect_findings
from navstress.imaging.auto_exposure import CameraSettings
from navstress.training.adversarial_training import build_condition_sampler
from navstress.training.everyday_augmentation import EverydayFailure

SCENE_SETTINGS = {"world.homes": "train-1", "world.resolution": "32x24"}
MAX_RED_TO_BLUE = 1.15


def is_reddish(rgb):
    red, _, blue = rgb.reshape(-1, 3).mean(axis=0)
    return red > MAX_RED_TO_BLUE * blue


class RedAverseAgent:
    sensors = ("rgb", "expert_action")

    def reset(self, instruction, seed):
        pass

    def act(self, observation):
        return "stop" if is_reddish(observation["rgb"]) else observation["expert_action"]


@pytest.fixture(scope="module")
def warm_run(tmp_path_factory):
    """The bulbs are warmer than white balance can neutralize."""
    envelope = {"factors": "light", "lamp_kelvin": 1500, "lamps_off": False, "sun_lux": 0, "sky_lux": 100, "blinds": 0}
    settings = {"everyday": envelope | {"shrink": False}, "controls": {"chance": False, "confirmations": 0}}
    return navstress.run(
        agent=f"{__name__}:RedAverseAgent", attacks=["everyday"], episodes=1, workers=0, progress=False,
        settings=SCENE_SETTINGS | settings, out=tmp_path_factory.mktemp("warm"),
    )  # fmt: skip


def test_transfer_maps_lamps_and_moves_sun():
    daylight = Daylight(5000, sun_lux=30_000, sun_azimuth_deg=90)
    conditions = Conditions(
        0.5, (LampSetting("hall", 0), LampSetting("den", kelvin=2200)), daylight=daylight, camera=RealCamera()
    )
    failure, rng = EverydayFailure(conditions, ("attic", "den", "hall")), np.random.default_rng(0)
    variants = [failure.transfer_conditions(("hall", "porch"), rng) for _ in range(30)]
    assert {variant.lamps[0] for variant in variants} == {LampSetting("hall", 0)}
    assert {variant.lamps[1] for variant in variants} == {
        LampSetting("porch", 0),
        LampSetting("porch", kelvin=2200),
        LampSetting("porch"),
    }
    assert len({variant.daylight.sun_azimuth_deg for variant in variants}) > 20
    assert {replace(variant.daylight, sun_azimuth_deg=90, sun_elevation_deg=30) for variant in variants} == {daylight}


def test_training_frames_show_finding_in_another_scene(warm_run):
    sampler = build_condition_sampler(collect_findings(warm_run), 0.5, CameraSettings())
    scene = sampler.build_scene_instance("train-0", HABITAT_2022)
    poses = [scene.random_pose(np.random.default_rng(0))] * 24
    conditions = sampler.sample_conditions(scene.name, len(poses), np.random.default_rng(1), scene.scene.lamps)
    _, frames = sampler.render_frames(scene, poses, Resolution(32, 24), np.random.default_rng(1))
    assert {CLEAN, REAL_CAMERA_BASELINE} < set(conditions)
    blue_fractions = frames.rgb[..., 2].sum(axis=(1, 2)) / frames.rgb.sum(axis=(1, 2, 3))
    is_warm = [bool(item.lamps) for item in conditions]
    is_baseline = [item == REAL_CAMERA_BASELINE for item in conditions]
    assert blue_fractions[is_warm].max() < 0.9 * blue_fractions[is_baseline].min()


def test_export_has_frames_and_light_of_finding(warm_run):
    index = navstress.export(warm_run.run_directories[0], progress=False)
    record = json.loads(index.read_text().splitlines()[-1])
    assert record["action"] == "stop" and is_reddish(np.array(Image.open(index.parent / record["file_name"])))
    assert record["illuminance_lux"] == warm_run.episodes[-1]["illuminance_lux"] >= 30
    assert "bulbs at 1,500 K" in record["finding"]


def test_wrapper_applies_finding(warm_run):
    env = make(episodes=1, settings=SCENE_SETTINGS, sensors=("rgb",))
    observation, info = FoundConditions(env, warm_run.run_directories[0], share=1).reset(seed=0)
    assert info["conditions"].camera and is_reddish(observation["rgb"])
    env.reset(seed=0)
    assert not is_reddish(env.unwrapped.set_conditions(REAL_CAMERA_BASELINE)["rgb"])


def test_wrapper_transfers_finding_to_another_scene(warm_run):
    env = make(episodes=1, settings=SCENE_SETTINGS | {"world.homes": "train-0"}, sensors=("rgb",))
    observation, info = FoundConditions(env, warm_run.run_directories[0], share=1).reset(seed=0)
    (room, *_) = env.unwrapped.survey_light()
    assert {setting.lamp: setting.kelvin for setting in info["conditions"].lamps} == dict.fromkeys(room.lamp_lux, 1500)
    red, _, blue = observation["rgb"].mean(axis=(0, 1))
    nominal_red, _, nominal_blue = env.unwrapped.set_conditions(REAL_CAMERA_BASELINE)["rgb"].mean(axis=(0, 1))
    assert red / blue > 1.1 * nominal_red / nominal_blue
