"""Trains the network that classifies Fetch's small objects for the mapper."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from pydantic import Field
from safetensors.torch import save_file
from torch import nn
from tqdm import tqdm

from navstress.core.contracts import ObservationRequest
from navstress.core.records import Episode
from navstress.core.robot import SMALL_OBJECTS, STRETCH
from navstress.core.seeding import create_rng, derive_seed
from navstress.core.stretch_arm import transform_to_world
from navstress.perception.layers import get_default_device
from navstress.perception.small_object_detector import (
    FEATURE_SIZE,
    THUMBNAIL_SIZE,
    SmallObjectDetector,
    propose_objects,
)
from navstress.sim.world import SimWorld
from navstress.tasks.fetch import SmallObject, sample_objects
from navstress.training.segmentation_dataset import sample_pose_near
from navstress.training.trainer import (
    MAX_TRAINING_SCENES,
    MAX_VALIDATION_SCENES,
    DataSplitSettings,
    compute_iou,
    fit_network,
)

_HIDDEN_SIZE = 128
_BATCH_SIZE = 256
_BACKGROUND_CLASS = len(SMALL_OBJECTS)
_MATCH_DISTANCE = 0.13
"""The largest distance in meters between a proposal and the object that labels it."""
_MATCH_AXIS_WEIGHTS = (1, 0.6, 1)


class SmallObjectTrainingSettings(DataSplitSettings):
    """Settings of `navstress train spotter`.

    Attributes:
        arrangements: The arrangements of small objects in each scene. Each object of one is viewed once.
        steps: The number of optimizer steps.
        learning_rate: The peak learning rate.
    """

    homes: int = Field(24, ge=1, le=MAX_TRAINING_SCENES)
    validation_homes: int = Field(4, ge=1, le=MAX_VALIDATION_SCENES)
    arrangements: int = Field(50, ge=1)
    steps: int = Field(8000, ge=1)
    learning_rate: float = Field(4e-3, gt=0)


def _label_proposal(center: np.ndarray, objects: Sequence[SmallObject]) -> int:
    for item in objects:
        if np.linalg.norm((center - item.position) * _MATCH_AXIS_WEIGHTS) < _MATCH_DISTANCE:
            return SMALL_OBJECTS.index(item.kind)
    return _BACKGROUND_CLASS


def generate_labeled_proposals(
    world: SimWorld, scene_name: str, arrangement_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Generates object proposals from frames that roughly face a nearby small object.

    Args:
        world: A simulator for the Stretch.
        scene_name: The scene.
        arrangement_count: The number of arrangements of small objects.

    Returns:
        Features of shape (N, FEATURE_SIZE), and classes of shape (N,).
    """
    scene = world.stage(scene_name)
    rng = create_rng("islands", scene_name)
    positions = scene.navigation_grid.get_cell_positions(scene.navigation_grid.walkable)
    features, classes = [], []
    for index in range(arrangement_count):
        objects = sample_objects(scene, SMALL_OBJECTS[index % len(SMALL_OBJECTS)], rng)
        details = {"objects": [item.model_dump() for item in objects]}
        for item in objects:
            start = sample_pose_near(positions, item.position[::2], 8, 0.6, rng)
            body = world.spawn(Episode(scene_name, scene_name, "", "", start, task="roomvisit", details=details), None)
            request = ObservationRequest(body, 1.0, (), int(rng.integers(2**32)))
            (observation,) = world.observe([request], ("rgb", "depth"))
            proposals = propose_objects(observation["rgb"], observation["depth"], STRETCH)
            features.append(proposals.features)
            for forward, height, right in proposals.positions:
                center = np.insert(transform_to_world(*start[:3], forward, right), 1, height)
                classes.append(_label_proposal(center, objects))
    return np.concatenate(features), np.array(classes)


def _augment_features(features: torch.Tensor) -> torch.Tensor:
    """Applies SPOC's gain of 0.6 to 1.4 and a slight tint to the thumbnails, and mirrors every second one."""
    thumbnails = features[:, :-4].unflatten(1, (THUMBNAIL_SIZE, THUMBNAIL_SIZE, 4)).clone()
    gain = 0.6 + 0.8 * torch.rand(len(thumbnails), 1, 1, 1)
    tint = 0.95 + 0.1 * torch.rand(len(thumbnails), 1, 1, 3)
    thumbnails[..., :3] = torch.minimum(thumbnails[..., :3] * (gain * tint), thumbnails[..., 3:])
    thumbnails[::2] = thumbnails[::2].flip(2)
    return torch.cat([thumbnails.flatten(1), features[:, -4:]], dim=1)


def _fit_classifier(
    settings: SmallObjectTrainingSettings, output_directory: Path, features: torch.Tensor, classes: torch.Tensor
) -> nn.Module:
    torch.manual_seed(derive_seed(settings.seed))
    network = nn.Sequential(
        nn.Linear(FEATURE_SIZE, _HIDDEN_SIZE), nn.ReLU(), nn.Linear(_HIDDEN_SIZE, _BACKGROUND_CLASS + 1)
    )

    def compute_batch_losses() -> dict[str, torch.Tensor]:
        indices = torch.randint(len(features), (_BATCH_SIZE,))
        logits = network(_augment_features(features[indices]).to(get_default_device()))
        return {"cross_entropy": nn.functional.cross_entropy(logits, classes[indices].to(logits.device))}

    fit_network(network, compute_batch_losses, settings.model_dump(), output_directory, "spotter")
    return network.cpu()


def train_small_object_detector(settings: SmallObjectTrainingSettings, output_directory: Path) -> dict[str, float]:
    """Trains the classifier of object proposals from random weights.

    Args:
        settings: The training settings.
        output_directory: Receives `spotter.safetensors`. Training resumes from a checkpoint in it.

    Returns:
        Each object kind's IoU over the proposals of the validation scenes.
    """
    world = SimWorld(STRETCH, max_cached_scenes=1)
    validation_count = settings.validation_homes
    datasets = [
        generate_labeled_proposals(world, f"train-{index}", settings.arrangements)
        for index in tqdm(range(validation_count + settings.homes), desc="rendering")
    ]
    validation_features, validation_classes = map(np.concatenate, zip(*datasets[:validation_count], strict=True))
    features, classes = map(np.concatenate, zip(*datasets[validation_count:], strict=True))
    network = _fit_classifier(settings, output_directory, torch.from_numpy(features), torch.from_numpy(classes))
    weights_path = output_directory / "spotter.safetensors"
    save_file(network.state_dict(), weights_path)
    predictions = SmallObjectDetector(weights_path).predict_probabilities(validation_features).argmax(axis=1)
    return {
        kind: compute_iou(predictions == index, validation_classes == index) for index, kind in enumerate(SMALL_OBJECTS)
    }
