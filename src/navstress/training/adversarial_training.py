"""Fine-tunes a reference agent's perception network on frames rendered under a run's findings."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from pydantic import Field

from navstress.agents.policy.agent import get_default_weights_path
from navstress.agents.policy.model import PolicyModel
from navstress.core.errors import InputError
from navstress.core.seeding import compute_hash
from navstress.evaluation.findings import Finding
from navstress.imaging.auto_exposure import CameraSettings
from navstress.perception.layers import get_default_device
from navstress.perception.segmenter import DEFAULT_WEIGHTS_PATH, load_segmenter
from navstress.scenes.procedural.names import SCENE_NAME_PATTERN
from navstress.training import segmenter
from navstress.training.condition_sampler import ConditionSampler, get_perturbed_conditions
from navstress.training.everyday_augmentation import is_everyday
from navstress.training.patch_augmentation import AdversarialPatchAugmentation
from navstress.training.policy import encoder
from navstress.training.policy.encoder_dataset import load_views
from navstress.training.segmentation_dataset import load_frames
from navstress.training.trainer import MAX_TRAINING_SCENES, MAX_VALIDATION_SCENES, DataSplitSettings, fit_network

_ARRANGEMENTS_PER_SCENE = 8
_PATCHED_FRACTION = 0.25
_BRIGHTNESS_RANGE = (0.05, 1.6)


class AdversarialTrainingSettings(DataSplitSettings):
    """Settings of `navstress train --harden`.

    Attributes:
        homes: The number of training scenes.
        steps: The number of optimizer steps.
        batch: The batch size.
        learning_rate: The peak learning rate.
        share: The fraction of frames that are rendered under a finding.
        patch_steps: The gradient steps that adapt each pasted patch to the current network.
        brightness_only: Whether to ignore the findings and multiply the same fraction of frames by 0.05 to 1.6, as a
            control.
        start: The initial weights, by default the shipped ones. Name the model too, as in `train policy --harden RUN`.
        validation_homes: The number of validation scenes. They start at `train-2100`, and are never trained on.
    """

    homes: int = Field(64, ge=1, le=MAX_TRAINING_SCENES)
    steps: int = Field(1500, ge=1)
    batch: int = Field(32, ge=4, le=4096)
    learning_rate: float = Field(1e-3, gt=0)
    share: float = Field(0.5, gt=0, le=1)
    patch_steps: int = Field(2, ge=0, le=100)
    brightness_only: bool = False
    start: str | None = None


class PolicyAdversarialTrainingSettings(AdversarialTrainingSettings):
    """Settings for a policy's encoder.

    The learning rate is lower, because its normalization layers are folded and the actor depends on its features.

    Attributes:
        validation_episodes: The number of validation episodes of each task.
    """

    learning_rate: float = Field(2e-4, gt=0)
    validation_episodes: int = Field(60, ge=1)


def _get_scene_index(finding: Finding) -> int | None:
    """Returns the index of the finding's procedural scene, or None for any other scene."""
    match = SCENE_NAME_PATTERN.fullmatch(finding.rollout_spec.episode.scene)
    return int(match[2]) if match else None


def _needs_own_scene(finding: Finding) -> bool:
    return finding.is_scene_specific and not is_everyday(finding)


def build_condition_sampler(
    findings: Sequence[Finding], probability: float, camera: CameraSettings
) -> ConditionSampler:
    """Builds a sampler of the findings that can be rendered in the procedural scenes.

    Args:
        findings: A run's confirmed findings.
        probability: The probability that a frame is rendered under a finding.
        camera: The run's camera settings.

    Raises:
        InputError: If no finding can be rendered.
    """
    renderable_findings = [
        finding
        for finding in findings
        if get_perturbed_conditions(finding) and not (_needs_own_scene(finding) and _get_scene_index(finding) is None)
    ]
    if not renderable_findings:
        raise InputError(
            "Hardening trains on light, wall textures and patches that it can render in the training scenes, "
            "and the run has no such finding. `navstress export` accepts any finding."
        )
    return ConditionSampler(renderable_findings, probability, camera)


def _select_training_scenes(sampler: ConditionSampler, settings: AdversarialTrainingSettings) -> list[int]:
    """Returns the indices of the training scenes, including those that a scene-specific finding belongs to."""
    finding_indices = {_get_scene_index(finding) for finding in sampler.findings if _needs_own_scene(finding)}
    return sorted({*settings.training_scene_indices, *(index for index in finding_indices if index is not None)})


def _get_training_sampler(sampler: ConditionSampler, settings: AdversarialTrainingSettings) -> ConditionSampler:
    return replace(sampler, findings=()) if settings.brightness_only else sampler


def select_validation_scenes(sampler: ConditionSampler, settings: AdversarialTrainingSettings) -> list[int]:
    """Returns the indices of `settings.validation_homes` training-split scenes that the weights are not trained on.

    Runs make their findings in `train-0` onwards, and a patch or a single lamp is trained on in its own scene. These
    indices lie past every `training_scene_indices`, so the initial weights have not seen them either.
    """
    training_indices = _select_training_scenes(sampler, settings)
    candidates = itertools.count(MAX_VALIDATION_SCENES + MAX_TRAINING_SCENES)
    unused_indices = (index for index in candidates if index not in training_indices)
    return list(itertools.islice(unused_indices, settings.validation_homes))


def _scale_brightness(rgb: torch.Tensor, probability: float) -> torch.Tensor:
    """Multiplies each of (N, H, W, 3) uint8 frames by its own random factor, with `probability`."""
    factors = torch.empty(len(rgb), 1, 1, 1).uniform_(*_BRIGHTNESS_RANGE)
    factors = factors.where(torch.rand_like(factors) < probability, 1.0)
    return (rgb * factors).round().clamp(max=255).byte()


def _build_identity(
    settings: AdversarialTrainingSettings, sampler: ConditionSampler, initial_weights: Path
) -> dict[str, object]:
    sources = {"start": compute_hash(initial_weights.read_bytes().hex()), "finds": sampler.cache_suffix}
    return settings.model_dump(exclude={"validation_episodes"}) | sources


def train_segmenter_adversarially(
    sampler: ConditionSampler, settings: AdversarialTrainingSettings, output_directory: Path
) -> dict[str, float]:
    """Fine-tunes the segmenter.

    Args:
        sampler: The findings to train on.
        settings: The training settings.
        output_directory: Receives the weights, the frames and the checkpoint.

    Returns:
        Each category's IoU under the findings, in the validation scenes.
    """
    initial_weights = Path(settings.start or DEFAULT_WEIGHTS_PATH)
    network = load_segmenter(initial_weights)
    frame_directory = output_directory / "frames"
    validation_sampler = replace(sampler, finding_probability=1)
    validation_frames = load_frames(select_validation_scenes(sampler, settings), frame_directory, validation_sampler)
    training_sampler = _get_training_sampler(sampler, settings)
    frames = torch.from_numpy(
        load_frames(_select_training_scenes(sampler, settings), frame_directory, training_sampler)
    )
    patch_augmentation = AdversarialPatchAugmentation(training_sampler.decals, settings.patch_steps)
    patched_count = round(_PATCHED_FRACTION * settings.batch) if training_sampler.decals else 0

    def compute_batch_losses() -> dict[str, torch.Tensor]:
        batch = frames[torch.randint(len(frames), (settings.batch,))]
        if settings.brightness_only:
            batch[..., :3] = _scale_brightness(batch[..., :3], settings.share)
        images, classes = segmenter.prepare_batch(batch.to(get_default_device()))
        if patched_count:
            images[:patched_count] = patch_augmentation.apply(network, images[:patched_count], classes[:patched_count])
        return segmenter.compute_losses(network, images, classes)

    identity = _build_identity(settings, sampler, initial_weights)
    fit_network(network, compute_batch_losses, identity, output_directory, "hardening")
    return segmenter.save_and_evaluate(network, output_directory, validation_frames)


def train_policy_adversarially(
    name: str, sampler: ConditionSampler, settings: PolicyAdversarialTrainingSettings, output_directory: Path
) -> Path:
    """Fine-tunes a policy's image encoder, and leaves its actor unchanged.

    Args:
        name: "policy" or "policy-rl".
        sampler: The findings to train on.
        settings: The training settings.
        output_directory: Receives the weights, the views and the checkpoint.

    Returns:
        The path of the weights.
    """
    initial_weights = Path(settings.start or get_default_weights_path(name))
    model = PolicyModel.load(initial_weights)
    scene_indices = _select_training_scenes(sampler, settings)
    training_sampler = _get_training_sampler(sampler, settings)
    views = load_views(scene_indices, _ARRANGEMENTS_PER_SCENE, output_directory / "views", training_sampler)

    def compute_batch_losses() -> dict[str, torch.Tensor]:
        batch = views[torch.randint(len(views), (settings.batch,)).numpy()]
        if settings.brightness_only:
            batch["rgb"] = _scale_brightness(torch.from_numpy(batch["rgb"].copy()), settings.share).numpy()
        return encoder.compute_losses(model.encoder, batch)

    identity = _build_identity(settings, sampler, initial_weights)
    fit_network(model.encoder.requires_grad_(), compute_batch_losses, identity, output_directory, "hardening")
    weights_path = output_directory / get_default_weights_path(name).name
    model.save(weights_path)
    return weights_path
