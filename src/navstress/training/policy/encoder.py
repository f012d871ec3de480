"""Trains the policy's image encoder to predict classes, depth, free distances and the room type."""

from pathlib import Path

import numpy as np
import torch
from pydantic import Field
from torch.nn import functional

from navstress.agents.policy.encoder import CLASSES, ImageEncoder
from navstress.core.robot import SMALL_OBJECTS
from navstress.core.seeding import derive_seed
from navstress.perception.layers import get_default_device
from navstress.training.augmentation import augment_frames
from navstress.training.policy.encoder_dataset import load_views
from navstress.training.trainer import compute_dice_loss, fit_network, make_autocast_context, to_tensors
from navstress.utils.settings import Settings

_AUGMENTATION_GROUP_SIZE = 16
_SMALL_OBJECT_CLASSES = [CLASSES.index(kind) for kind in SMALL_OBJECTS]


class EncoderSettings(Settings):
    """Settings of the image encoder's stage.

    Attributes:
        arrangements: The arrangements of small objects that are rendered in each scene.
        steps: The number of optimizer steps.
        batch: The batch size.
        learning_rate: The peak learning rate.
    """

    arrangements: int = Field(30, ge=1, le=1000)
    steps: int = Field(18000, ge=1)
    batch: int = Field(64, ge=2, le=4096)
    learning_rate: float = Field(5e-3, gt=0)


def _to_batch(views: np.ndarray) -> dict[str, torch.Tensor]:
    """Converts to tensors, and expands each cell's class bits to masks of shape (N, classes, rows, columns)."""
    batch = to_tensors(views)
    class_bits = 1 << torch.arange(len(CLASSES), device=get_default_device())
    batch["classes"] = (batch["classes"].int()[:, None] & class_bits[:, None, None]) > 0
    return batch


def _mirror_views(views: np.ndarray) -> None:
    views["rgb"] = views["rgb"][:, :, ::-1]
    views["runs"] = views["runs"][:, ::-1]
    views["classes"] = views["classes"][..., ::-1]
    views["points"] = views["points"][..., ::-1]
    views["points"][:, 1] *= -1


def compute_losses(encoder: ImageEncoder, views: np.ndarray) -> dict[str, torch.Tensor]:
    """Returns the weighted loss terms by name.

    Args:
        encoder: The image encoder.
        views: Samples of `SAMPLE_DTYPE`. Every second one is mirrored in place.
    """
    _mirror_views(views[::2])
    batch = _to_batch(views)
    images = augment_frames(batch["rgb"], _AUGMENTATION_GROUP_SIZE)
    with make_autocast_context():
        outputs = encoder(images, batch["camera"].long())
    class_targets = batch["classes"].float()
    point_errors = (outputs.points - batch["points"]).abs()
    # A grasp needs a small object's position to a few centimeters, and the object covers few cells.
    object_weights = class_targets[:, _SMALL_OBJECT_CLASSES].amax(dim=1) + 0.1 * class_targets[:, CLASSES.index("arm")]
    object_errors = 4 * point_errors[:, 0] + 0.4 * point_errors[:, 1:].sum(dim=1)
    return {
        "classes": 5 * functional.binary_cross_entropy_with_logits(outputs.class_logits, class_targets),
        "dice": 1.5 * compute_dice_loss(outputs.class_logits.sigmoid(), class_targets),
        "depth": 3 * point_errors[:, 0].mean(),
        "props": (object_errors * object_weights).sum() / (object_weights.sum() + 1),
        "runs": functional.l1_loss(outputs.free_distances, batch["runs"].float()),
        "rooms": 0.2 * functional.cross_entropy(outputs.room_logits, batch["room"].long(), ignore_index=-1),
    }


def train_encoder(settings: EncoderSettings, scene_indices: range, seed: int, output_directory: Path) -> ImageEncoder:
    """Trains an image encoder from random weights.

    Args:
        settings: The settings of this stage.
        scene_indices: The training scenes.
        seed: The seed of the initial weights and of the batches.
        output_directory: The directory of the checkpoint and the rendered views.

    Returns:
        The encoder, in evaluation mode.
    """
    views = load_views(scene_indices, settings.arrangements, output_directory / "views")
    torch.manual_seed(derive_seed(seed))
    encoder = ImageEncoder()

    def compute_batch_losses() -> dict[str, torch.Tensor]:
        return compute_losses(encoder, views[torch.randint(len(views), (settings.batch,)).numpy()])

    identity = settings.model_dump() | {"seed": seed, "homes": [scene_indices.start, scene_indices.stop]}
    fit_network(encoder, compute_batch_losses, identity, output_directory, "encoder")
    return encoder.eval()
