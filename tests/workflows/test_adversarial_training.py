"""Uses of a run's findings: export, the Gymnasium wrapper, and adversarial training."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from PIL import Image
from safetensors.torch import load_file

import navstress
from navstress.agents.policy.agent import get_default_weights_path
from navstress.api.gym import FoundConditions, make
from navstress.core.records import (
    CLEAN,
    Conditions,
    Corruption,
    Decal,
    Episode,
    LampSetting,
    Pose,
    Rollout,
    RolloutSpec,
)
from navstress.core.robot import CLASS_NAMES, STRETCH
from navstress.evaluation.findings import Finding, collect_findings
from navstress.imaging.auto_exposure import CameraSettings
from navstress.imaging.decal import encode_texture
from navstress.perception.segmenter import DEFAULT_WEIGHTS_PATH, Segmenter, load_segmenter
from navstress.sim.world import ObservationRequest, SimWorld
from navstress.tasks.episodes import task_episodes
from navstress.training import adversarial_training, segmenter
from navstress.training.condition_sampler import ConditionSampler
from navstress.training.patch_augmentation import AdversarialPatchAugmentation
from navstress.training.segmentation_dataset import render_labeled_frames
from navstress.utils.importing import import_object
from tests.support.paths import REPOSITORY_ROOT, SUPPORT_DIRECTORY

pytestmark = pytest.mark.usefixtures("skip_html_report")

SCENE_SETTINGS = {"world.homes": "train-1", "world.resolution": "32x24"}
TINY_TRAINING = {"homes": 1, "validation_homes": 1, "batch": 8}
CRASH_IN_DARK_AGENT = """
class Agent:
    sensors = ("rgb", "expert_action")

    def reset(self, instruction, seed):
        pass

    def act(self, observation):
        if observation["rgb"].mean() < 70:
            raise ValueError("The frame is too dark.")
        return observation["expert_action"]
"""


def run_attack(run_directory, agent, attack, settings, agent_file=SUPPORT_DIRECTORY / "fake_agents.py"):
    navstress.run(
        agent=f"{agent_file}:{agent}", attacks=[attack], episodes=1,
        workers=0, out=run_directory, progress=False,
        settings=SCENE_SETTINGS | {"controls.chance": False} | settings,
    )  # fmt: skip
    return run_directory


@pytest.fixture(scope="module")
def dark_run(tmp_path_factory):
    return run_attack(tmp_path_factory.mktemp("dark"), "StopInDarkAgent", "sweep", {"sweep.levels": 0})


@pytest.fixture(scope="module")
def blackout_run(tmp_path_factory):
    return run_attack(tmp_path_factory.mktemp("switched"), "StopInDarkAgent", "random-blackout", {})


def make_finding(conditions, scene="train-1"):
    episode = Episode("one", scene, "tv", "", Pose(0, 0, 0))
    return Finding(None, RolloutSpec(episode, conditions), Rollout(False, ("stop",), lamps_on=(True,)))


def test_export_writes_frames_and_labels(blackout_run, navstress_command):
    status, output, _ = navstress_command("export", blackout_run)
    index = Path(output.strip())
    *lit_records, last = map(json.loads, index.read_text().splitlines())
    assert status == 0 and lit_records and [record["step"] for record in lit_records] == list(range(len(lit_records)))
    assert all(record["action"] == record["expert_action"] and record["light_level"] == 1 for record in lit_records)
    assert (last["action"], last["light_level"]) == ("stop", 0) and last["expert_action"] != "stop"
    frames = [np.array(Image.open(index.parent / record["file_name"])) for record in (lit_records[-1], last)]
    assert frames[0].mean() >= 70 > frames[1].mean()  # The agent stops below 70.
    depth, classes = (np.array(Image.open(index.parent / last[f"{key}_file_name"])) for key in ("depth", "classes"))
    assert depth.shape == classes.shape == (24, 32) and 200 < np.median(depth) < 10_000
    assert classes.max() < len(json.loads((index.parent / "classes.json").read_text()))
    assert len(navstress.export(blackout_run, every=2).read_text().splitlines()) == len(lit_records) // 2 + 1


def test_export_includes_frame_of_agent_exception(tmp_path):
    agent_file = tmp_path / "agent.py"
    agent_file.write_text(CRASH_IN_DARK_AGENT)
    run_directory = run_attack(tmp_path / "run", "Agent", "sweep", {"sweep.levels": 0}, agent_file)
    index = navstress.export(run_directory, progress=False)
    (record,) = map(json.loads, index.read_text().splitlines())
    assert (record["step"], record["action"], record["light_level"]) == (0, None, 0) and record["expert_action"]
    assert np.array(Image.open(index.parent / record["file_name"])).mean() < 70


def test_export_rejects_invalid_output_and_stride(dark_run, tmp_path, navstress_command):
    (tmp_path / "classes.json").touch()
    assert navstress_command("export", dark_run, "--out", tmp_path)[0] == 2
    assert navstress_command("export", dark_run, "--every", 0)[0] == 2
    assert [path.name for path in tmp_path.iterdir()] == ["classes.json"]


def test_class_labels_cover_small_object_pixels():
    world = SimWorld(STRETCH, segmenter.Segmenter.resolution)
    (episode,) = task_episodes("fetch", STRETCH, [0], world.stage, homes=["train-1"])
    body = world.spawn(episode, None)
    visible_pixel_count = 0
    while (action := body.expert_action()) != "pick_up":
        request = ObservationRequest(body, 1.0, (), 0)
        free_objects = body.manipulation.free_objects
        classes = world.classes_in(request)
        (observation,) = world.observe([request], ["depth"])
        body.manipulation.free_objects = [item for item in free_objects if item.kind != episode.goal]
        changed = world.observe([request], ["depth"])[0]["depth"] != observation["depth"]
        assert np.array_equal(classes == CLASS_NAMES.index(episode.goal), changed)
        body.manipulation.free_objects = free_objects
        visible_pixel_count += changed.sum()
        body.step(action)
    assert visible_pixel_count


def test_wrapper_replays_switch_steps(blackout_run):
    (finding,) = collect_findings(navstress.load(blackout_run))
    env = FoundConditions(
        make(episodes=1, settings=SCENE_SETTINGS, sensors=("rgb", "expert_action")), blackout_run, share=1
    )
    observation, info = env.reset(seed=0)
    lamps_on = [observation["rgb"].mean() >= 70]
    for action in finding.rollout.actions[:-1]:
        lamps_on.append(env.step(env.unwrapped.action_names.index(action))[0]["rgb"].mean() >= 70)
    assert tuple(lamps_on) == finding.rollout.lamps_on and info["conditions"] == finding.conditions


def test_wrapper_attacks_fraction_of_episodes(dark_run):
    env = FoundConditions(import_object(f"{REPOSITORY_ROOT}/examples/my_environment.py:Plain")(), dark_run, share=0.25)
    with pytest.warns(UserWarning, match="wrapper"):
        check_env(env, skip_render_check=True)
    env.reset(seed=1)
    resets = [env.reset() for _ in range(400)]
    assert all((frame.max() == 0) == (info["conditions"] != CLEAN) for frame, info in resets)
    assert np.mean([frame.max() == 0 for frame, _ in resets]) == pytest.approx(0.25, abs=0.06)
    with pytest.raises(navstress.NavstressError, match="inside any wrapper"):
        FoundConditions(gymnasium.wrappers.FlattenObservation(env.env), dark_run)
    with pytest.raises(navstress.NavstressError, match="relight"):
        FoundConditions(gymnasium.make("CartPole-v1"), dark_run)


def test_sampler_restricts_lamps_to_their_scene():
    lamp, level = Conditions(lamps=(LampSetting("hall", 0),)), Conditions(0.1)
    sampler = ConditionSampler([make_finding(lamp), make_finding(level)], 0.5)
    rng = np.random.default_rng(0)
    assert set(sampler.sample_conditions("train-1", 100, rng)) == {CLEAN, lamp, level}
    other_scene_samples = sampler.sample_conditions("train-2", 400, rng)
    assert set(other_scene_samples) == {CLEAN, level} and other_scene_samples.count(CLEAN) == pytest.approx(200, abs=30)


@pytest.mark.parametrize(
    "finding",
    [
        make_finding(Conditions(corruptions=(Corruption("spatter", 5, 0),))),
        make_finding(Conditions(lamps=(LampSetting("hall", 0),)), "flat.glb"),
    ],
)
def test_sampler_rejects_unrenderable_findings(finding):
    with pytest.raises(navstress.NavstressError, match="no such find"):
        adversarial_training.build_condition_sampler([finding], 0.5, CameraSettings())


def test_training_rejects_test_scene_findings(tmp_path):
    run = run_attack(tmp_path, "StopInDarkAgent", "sweep", {"sweep.levels": 0, "world.homes": "test-1"})
    consumers = (navstress.export, lambda run: navstress.train(harden=run), lambda run: FoundConditions(make(), run))
    for consume in consumers:
        with pytest.raises(navstress.NavstressError, match=r"world\.split=train"):
            consume(run)


def test_training_frames_use_run_camera():
    findings = [make_finding(Conditions(0.1))]
    fixed, adapted = (
        render_labeled_frames("train-1", ConditionSampler(findings, 1, CameraSettings(auto_exposure=auto)))[..., :3]
        for auto in (False, True)
    )
    assert adapted.mean() > 1.5 * fixed.mean()


def test_patch_hardening_validates_in_another_scene(tmp_path, monkeypatch, navstress_command):
    monkeypatch.setattr("navstress.sim.bodies.base.MAX_STEPS", 150)  # A failure wanders until the limit.
    settings = {"world.homes": "train-0", "world.goals": "tv", "controls": {"trials": 1, "retests": 0, "chance": False}}
    settings |= {"patch": {"passes": 60, "screened": 0, "opacity": 1, "control": False}}
    navstress.run(attacks=["patch"], episodes=1, settings=settings, workers=0, out=tmp_path / "run", progress=False)
    options = [f"--set={key}={value}" for key, value in (TINY_TRAINING | {"steps": 2}).items()]
    status, output, errors = navstress_command(
        "train", "--harden", tmp_path / "run", "--out", tmp_path / "new", *options
    )
    assert status == 0, errors
    assert output.endswith("segmenter.safetensors\n")
    scene_indices = sorted(int(path.name.split("-")[1]) for path in tmp_path.glob("new/frames/train-*"))
    assert scene_indices == [0, 1, 2100], "the patch's scene, the training scene and the validation scene, once each"


def test_hardening_requires_findings_and_model(dark_run, tmp_path, navstress_command):
    assert "Name the model" in navstress_command("train", "--harden", dark_run)[2]
    robust_run = run_attack(tmp_path, "LightInvariantAgent", "sweep", {"sweep.levels": 0, "controls.trials": 1})
    assert "no confirmed find" in navstress_command("train", "--harden", robust_run)[2]


def test_patch_augmentation_raises_loss_on_goals():
    frames = torch.from_numpy(render_labeled_frames("train-0")[1:32:2])
    network = load_segmenter(DEFAULT_WEIGHTS_PATH)
    images, classes = frames[..., :3].permute(0, 3, 1, 2) / 255, frames[..., 3]
    decal = Decal(encode_texture(torch.full((4, 8, 8), 0.3)), ())
    losses = []
    for steps in (0, 2):
        torch.manual_seed(0)
        augmented = AdversarialPatchAugmentation([decal], steps).apply(network, images, classes)
        changed = (augmented - images).abs().amax(dim=1) > 1e-4
        assert changed.any() and not changed[classes == 0].any()
        losses.append(segmenter.compute_losses(network.eval(), augmented, classes)["classes"].item())
    assert losses[1] > 1.5 * losses[0]


def test_hardened_segmenter_improves_dark_iou(dark_run, tmp_path):
    scores = navstress.train(
        "segmenter", tmp_path, TINY_TRAINING | {"steps": 60, "learning_rate": 3e-4}, harden=dark_run
    )
    frames = render_labeled_frames("train-1", ConditionSampler([make_finding(Conditions(0))], 1))
    before, after = (
        np.mean([*segmenter.compute_category_ious(Segmenter(weights), frames).values()])
        for weights in (DEFAULT_WEIGHTS_PATH, scores.weights)
    )
    assert after > before + 0.1


@pytest.mark.parametrize("brightness_only", [False, True])
def test_policy_hardening_changes_only_encoder(brightness_only, tmp_path):
    settings = adversarial_training.PolicyAdversarialTrainingSettings(
        **TINY_TRAINING, steps=3, learning_rate=0.1, brightness_only=brightness_only
    )
    weights = adversarial_training.train_policy_adversarially(
        "policy", ConditionSampler([make_finding(Conditions(0))], 0.5), settings, tmp_path
    )
    before, after = load_file(get_default_weights_path("policy")), load_file(weights)
    assert {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])} == {"encoder"}


@pytest.mark.parametrize("scene_index", [0, 7, 2100, 2103])
def test_validation_scenes_exclude_training_scenes(scene_index):
    lamp_finding = make_finding(Conditions(lamps=(LampSetting("hall", 0),)), f"train-{scene_index}")
    sampler = ConditionSampler([lamp_finding], 0.5)
    settings = adversarial_training.AdversarialTrainingSettings(homes=2000)
    validation_scenes = set(adversarial_training.select_validation_scenes(sampler, settings))
    assert len(validation_scenes) == settings.validation_homes
    assert not validation_scenes & {scene_index, *settings.training_scene_indices}
