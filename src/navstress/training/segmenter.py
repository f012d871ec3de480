"""Trains the segmenter."""

from pathlib import Path

import numpy as np
import torch
from pydantic import Field
from safetensors.torch import save_file
from torch.nn import functional

from navstress.core.robot import GOAL_CATEGORIES
from navstress.core.seeding import derive_seed
from navstress.perception.layers import get_default_device
from navstress.perception.segmenter import DEFAULT_WEIGHTS_PATH, OUTPUT_STRIDE, Segmenter, SegmenterNet
from navstress.training.augmentation import augment_frames
from navstress.training.segmentation_dataset import load_frames
from navstress.training.trainer import (
    DataSplitSettings,
    compute_dice_loss,
    compute_iou,
    fit_network,
    make_autocast_context,
)

_AUGMENTATION_GROUP_SIZE = 8


class SegmenterTrainingSettings(DataSplitSettings):
    """Settings of `navstress train segmenter`.

    Attributes:
        steps: The number of optimizer steps.
        batch: The batch size.
        learning_rate: The peak learning rate.
    """

    steps: int = Field(10000, ge=1)
    batch: int = Field(32, ge=2, le=4096)
    learning_rate: float = Field(4e-3, gt=0)


def prepare_batch(frames: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Mirrors every second frame in place, and augments the colors.

    Args:
        frames: RGB and class, uint8, of shape (N, H, W, 4).

    Returns:
        Images of shape (N, 3, H, W), and classes of shape (N, H, W).
    """
    frames[::2] = frames[::2].flip(2)
    return augment_frames(frames[..., :3], _AUGMENTATION_GROUP_SIZE), frames[..., 3]


def compute_losses(network: SegmenterNet, images: torch.Tensor, classes: torch.Tensor) -> dict[str, torch.Tensor]:
    """Returns the cross-entropy and the weighted Dice loss of `network` on the output of `prepare_batch`."""
    labels = classes[:, ::OUTPUT_STRIDE, ::OUTPUT_STRIDE].long()
    with make_autocast_context():
        logits = network(images)
    log_probs = logits.float().contiguous().log_softmax(dim=1)
    one_hot = torch.zeros_like(log_probs).scatter_(1, labels[:, None], 1)
    return {
        "classes": functional.nll_loss(log_probs, labels),
        "dice": 0.5 * compute_dice_loss(log_probs[:, 1:].exp(), one_hot[:, 1:]),
    }


def compute_category_ious(segmenter: Segmenter, frames: np.ndarray) -> dict[str, float]:
    """Returns the IoU of each goal category on labeled `frames` of shape (N, H, W, 4)."""
    predictions = segmenter.predict_probabilities(frames[..., :3]).argmax(axis=1)
    labels = frames[:, ::OUTPUT_STRIDE, ::OUTPUT_STRIDE, 3]
    return {
        category: compute_iou(predictions == index, labels == index)
        for index, category in enumerate(GOAL_CATEGORIES, start=1)
    }


def save_and_evaluate(network: SegmenterNet, output_directory: Path, validation_frames: np.ndarray) -> dict[str, float]:
    """Saves the weights in `output_directory`, and returns each category's IoU with the saved weights."""
    weights_path = output_directory / DEFAULT_WEIGHTS_PATH.name
    save_file({name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}, weights_path)
    return compute_category_ious(Segmenter(weights_path), validation_frames)


def train_segmenter(settings: SegmenterTrainingSettings, output_directory: Path) -> dict[str, float]:
    """Trains the segmenter from random weights.

    Args:
        settings: The training settings.
        output_directory: Receives `segmenter.safetensors`. Training resumes from a checkpoint in it.

    Returns:
        Each category's IoU in the validation scenes.
    """
    validation_frames = load_frames(range(settings.validation_homes), output_directory / "frames")
    frames = torch.from_numpy(load_frames(settings.training_scene_indices, output_directory / "frames"))
    torch.manual_seed(derive_seed(settings.seed))
    network = SegmenterNet()

    def compute_batch_losses() -> dict[str, torch.Tensor]:
        batch = frames[torch.randint(len(frames), (settings.batch,))].to(get_default_device())
        return compute_losses(network, *prepare_batch(batch))

    fit_network(network, compute_batch_losses, settings.model_dump(), output_directory, "segmenter")
    return save_and_evaluate(network, output_directory, validation_frames)
