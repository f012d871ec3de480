"""The data split, checkpointing, learning rate schedule and supervised loop that every training shares."""

import csv
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import nn
from tqdm import tqdm

from navstress.core.errors import InputError
from navstress.core.seeding import derive_seed
from navstress.perception.layers import get_default_device, has_bfloat16
from navstress.utils.filesystem import write_atomically
from navstress.utils.settings import Settings

CHECKPOINT_INTERVAL = 250
MAX_TRAINING_SCENES = 2000
MAX_VALIDATION_SCENES = 100
_DEFAULT_WARMUP_STEPS = 100


class DataSplitSettings(Settings):
    """The scenes of the training split that a training uses.

    Attributes:
        homes: The number of training scenes, which follow the validation scenes.
        validation_homes: The number of validation scenes, which come first.
        seed: The seed of the initial weights and of the batches.
    """

    homes: int = Field(200, ge=1, le=MAX_TRAINING_SCENES)
    validation_homes: int = Field(8, ge=1, le=MAX_VALIDATION_SCENES)
    seed: int = 0

    @property
    def training_scene_indices(self) -> range:
        """The indices of the training scenes."""
        return range(self.validation_homes, self.validation_homes + self.homes)


class Checkpointer:
    """Saves a training's state in `<name>.pt`, and restores it on construction if that file exists.

    Args:
        output_directory: The directory of the checkpoint.
        name: The name of the training stage.
        settings: Everything that the training depends on, including its `seed`.
        **stateful: Objects with `state_dict`, such as a network and its optimizer. Their names are stored.

    Attributes:
        history: The metrics of each completed step. They are also saved as `<name>.csv`.

    Raises:
        InputError: If the checkpoint has other settings.
    """

    def __init__(self, output_directory: Path, name: str, settings: dict[str, Any], **stateful: Any) -> None:
        output_directory.mkdir(parents=True, exist_ok=True)
        self._path = output_directory / f"{name}.pt"
        self._settings = settings
        self._stateful = stateful
        self.seed: int = settings["seed"]
        self.history: list[dict[str, float]] = []
        if self._path.exists():
            checkpoint = torch.load(self._path, map_location=get_default_device(), weights_only=True)
            if checkpoint["settings"] != settings:
                raise InputError(
                    f"{output_directory} holds a training with other settings: {checkpoint['settings']}. "
                    "Choose another directory."
                )
            for key, component in stateful.items():
                component.load_state_dict(checkpoint[key])
            self.history = checkpoint["curve"]

    def iter_steps(self, step_count: int, save_interval: int) -> Iterator[int]:
        """Yields the remaining steps, with PyTorch seeded for each. The caller appends each step's row to `history`.

        Args:
            step_count: The total number of steps.
            save_interval: The number of steps between checkpoints.
        """
        first_step = len(self.history)
        for step in tqdm(range(first_step, step_count), desc=self._path.stem, initial=first_step, total=step_count):
            torch.manual_seed(derive_seed(self.seed, step))
            yield step
            if (step + 1) % save_interval == 0 or step + 1 == step_count:
                self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        states = {key: component.state_dict() for key, component in self._stateful.items()}
        with write_atomically(self._path) as temporary_path:
            torch.save({"settings": self._settings, "curve": self.history, **states}, temporary_path)
        with self._path.with_suffix(".csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, ["step", *dict.fromkeys(name for row in self.history for name in row)])
            writer.writeheader()
            writer.writerows({"step": step, **row} for step, row in enumerate(self.history))


def compute_lr_factor(step: int, step_count: int, warmup_steps: int = _DEFAULT_WARMUP_STEPS) -> float:
    """Returns the learning rate multiplier: min(1, (t + 1) / warmup) * (1 + cos(pi t / T)) / 2."""
    return min(1, (step + 1) / warmup_steps) * (1 + math.cos(math.pi * step / step_count)) / 2


def make_autocast_context() -> torch.autocast:
    """Returns a context that uses bfloat16 if the device has instructions for it."""
    return torch.autocast(get_default_device(), torch.bfloat16, enabled=has_bfloat16())


def to_tensors(records: np.ndarray) -> dict[str, torch.Tensor]:
    """Returns each field of the structured array `records` as a tensor on the default device."""
    return {name: torch.from_numpy(records[name].copy()).to(get_default_device()) for name in records.dtype.names or ()}


def fit_network(
    network: nn.Module,
    compute_batch_losses: Callable[[], dict[str, torch.Tensor]],
    settings: dict[str, Any],
    output_directory: Path,
    name: str,
) -> None:
    """Minimizes a sum of losses with AdamW, resuming from any checkpoint.

    Args:
        network: The network to train in place.
        compute_batch_losses: Samples a batch, and returns its loss terms by name.
        settings: As for `Checkpointer`, with `steps` and `learning_rate`.
        output_directory: The directory of the checkpoint.
        name: The name of the training stage.
    """
    network.to(get_default_device(), memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    checkpointer = Checkpointer(output_directory, name, settings, network=network, optimiser=optimizer)
    for step in checkpointer.iter_steps(settings["steps"], CHECKPOINT_INTERVAL):
        optimizer.param_groups[0]["lr"] = settings["learning_rate"] * compute_lr_factor(step, settings["steps"])
        losses = compute_batch_losses()
        optimizer.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        optimizer.step()
        checkpointer.history.append({term: loss.item() for term, loss in losses.items()})


def compute_dice_loss(probabilities: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Returns 1 - mean over classes of (2 sum(p y) + 1) / (sum(p + y) + 1), which weights rare classes equally.

    Args:
        probabilities: p, of shape (N, classes, H, W).
        targets: y, which is 0 or 1, of the same shape.
    """
    intersections = (probabilities * targets).sum((0, 2, 3))
    totals = (probabilities + targets).sum((0, 2, 3))
    return 1 - ((2 * intersections + 1) / (totals + 1)).mean()


def compute_iou(predicted_mask: Any, true_mask: Any) -> float:
    """Returns the intersection over union of two boolean arrays, or 0 if both are empty."""
    return float((predicted_mask & true_mask).sum() / max((predicted_mask | true_mask).sum(), 1))
