"""The checkpointed loop that runs any patch optimizer."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from navstress.attacks.patch.problem import PatchOptimizer
from navstress.utils.filesystem import write_atomically

_CHECKPOINT_SECONDS = 5


class OptimizationResult(NamedTuple):
    """A finished patch.

    Attributes:
        texture: RGBA values in [0, 1], of shape (4, H, W).
        losses: The loss at each gradient evaluation.
        seconds: The total optimization time.
    """

    texture: torch.Tensor
    losses: list[float]
    seconds: float


def run_optimization(
    build_optimizer: Callable[[int], PatchOptimizer],
    evaluation_count: int,
    checkpoint_path: Path,
    should_stop: Callable[[], bool],
    progress_label: str | None,
) -> OptimizationResult | None:
    """Runs or resumes an optimization, and saves a checkpoint every few seconds.

    Args:
        build_optimizer: Maps the number of completed gradient evaluations to an optimizer. It is not called if the
            checkpoint is finished.
        evaluation_count: The total number of gradient evaluations.
        checkpoint_path: The checkpoint, which need not exist.
        should_stop: Interrupts the optimization at the next checkpoint when it returns true.
        progress_label: The label of the progress bar, or None for no bar.

    Returns:
        The result, or None if the optimization was interrupted.
    """
    checkpoint: dict[str, Any] = {"losses": [], "seconds": 0.0}
    if checkpoint_path.exists():
        checkpoint |= torch.load(checkpoint_path, weights_only=True)
    losses = checkpoint["losses"]
    if len(losses) >= evaluation_count:
        return OptimizationResult(checkpoint["texture"], losses, checkpoint["seconds"])
    optimizer = build_optimizer(len(losses))
    if losses:
        optimizer.load_state_dict(checkpoint["optimiser"])
    refresh_seconds = 0.2 if sys.stderr.isatty() else 20
    with tqdm(
        desc=progress_label,
        total=evaluation_count,
        initial=len(losses),
        unit="pass",
        mininterval=refresh_seconds,
        maxinterval=refresh_seconds,
        disable=progress_label is None,
    ) as progress_bar:
        while len(losses) < evaluation_count and not should_stop():
            start_time = time.monotonic()
            while len(losses) < evaluation_count and time.monotonic() - start_time < _CHECKPOINT_SECONDS:
                losses += optimizer.step()
                progress_bar.update(len(losses) - progress_bar.n)
            checkpoint["seconds"] += time.monotonic() - start_time
            with write_atomically(checkpoint_path) as temporary_path:
                state = {"optimiser": optimizer.state_dict(), "texture": optimizer.texture}
                torch.save(checkpoint | state, temporary_path)
    if len(losses) < evaluation_count:
        return None
    return OptimizationResult(optimizer.texture, losses, checkpoint["seconds"])
