"""DAgger: the policy takes a growing fraction of the actions, and learns the expert's action at each step."""

from pathlib import Path

import numpy as np
import torch
from pydantic import Field
from torch import nn
from torch.nn import functional

from navstress.agents.policy.model import PolicyModel
from navstress.training.policy.rollout_collector import SEGMENT_DTYPE, RolloutCollector, to_segment_tensors
from navstress.training.trainer import Checkpointer, compute_lr_factor, make_autocast_context
from navstress.utils.settings import Settings

CHECKPOINT_INTERVAL = 10
_BETA_DECAY_FRACTION = 0.15
"""The fraction of the rounds over which the expert's share of the actions falls from 1 to 0."""
_STOP_SUPPRESSION_PROBABILITY = 0.6
_MAX_EPISODE_STEPS = 350
"""Episodes are truncated here, because a stuck policy learns little from further steps."""


class DaggerSettings(Settings):
    """Settings of the imitation stage.

    Attributes:
        rounds: The number of rounds. Each collects up to 64 steps in every environment, and then trains.
        lanes: The number of environments.
        kept_rounds: The number of recent rounds in the replay buffer.
        updates: The optimizer steps in each round.
        batch: The number of segments in a batch.
        learning_rate: The peak learning rate.
    """

    rounds: int = Field(140, ge=1)
    lanes: int = Field(96, ge=1, le=4096)
    kept_rounds: int = Field(140, ge=1)
    updates: int = Field(36, ge=1)
    batch: int = Field(32, ge=1, le=4096)
    learning_rate: float = Field(2e-3, gt=0)


def compute_action_success_loss(logits: torch.Tensor, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """Returns the loss on predicting whether the previous action took effect, from `logits` of shape (N, T)."""
    is_valid = batch["played"]
    return functional.binary_cross_entropy_with_logits(logits[is_valid], batch["effect"][is_valid])


def apply_gradients(loss: torch.Tensor, network: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Takes one optimizer step on `loss`, with the gradient norm of `network` clipped to 1."""
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    optimizer.step()


def _update_actor(actor: nn.Module, optimizer: torch.optim.Optimizer, segments: np.ndarray) -> tuple[float, float]:
    """Takes one step on `segments`, and returns the action loss and the action success loss."""
    batch = to_segment_tensors(segments)
    with make_autocast_context():
        action_logits, success_logits = actor(batch["features"], batch["state"])
    is_valid = batch["played"]
    action_loss = functional.cross_entropy(action_logits[is_valid], batch["advice"][is_valid])
    success_loss = compute_action_success_loss(success_logits, batch)
    apply_gradients(action_loss + success_loss, actor, optimizer)
    return action_loss.item(), success_loss.item()


def train_dagger(
    model: PolicyModel,
    settings: DaggerSettings,
    scene_indices: range,
    identity: dict[str, object],
    output_directory: Path,
) -> None:
    """Trains the actor of `model` in place.

    Args:
        model: A policy whose encoders are trained.
        settings: The settings of this stage.
        scene_indices: The training scenes.
        identity: Everything that the training depends on, for the checkpoint.
        output_directory: The directory of the checkpoint and the replay buffer.
    """
    optimizer = torch.optim.AdamW(model.actor.parameters(), weight_decay=0.3, fused=True)
    checkpointer = Checkpointer(output_directory, "imitation", identity, actor=model.actor, optimiser=optimizer)
    if len(checkpointer.history) == settings.rounds:
        return
    buffer_path = output_directory / "experience.npy"
    buffer_shape = (min(settings.kept_rounds, settings.rounds), settings.lanes)
    mode = "r+" if checkpointer.history else "w+"
    replay_buffer = np.lib.format.open_memmap(buffer_path, mode, SEGMENT_DTYPE, buffer_shape)
    collector = RolloutCollector(model, scene_indices, settings.lanes, _MAX_EPISODE_STEPS, checkpointer.seed)
    for round_index in checkpointer.iter_steps(settings.rounds, CHECKPOINT_INTERVAL):
        beta = max(0, 1 - round_index / settings.rounds / _BETA_DECAY_FRACTION)
        segments, metrics = collector.collect_rollouts(round_index, beta, _STOP_SUPPRESSION_PROBABILITY)
        replay_buffer[round_index % len(replay_buffer)] = segments
        lr_factor = compute_lr_factor(round_index, settings.rounds, warmup_steps=3)
        optimizer.param_groups[0]["lr"] = settings.learning_rate * lr_factor
        stored_segments = replay_buffer[: round_index + 1].reshape(-1)
        update_count = min(settings.updates, 4 * (round_index + 1))  # More would overfit the first rounds.
        losses = []
        for _ in range(update_count):
            indices = torch.randint(len(stored_segments), (settings.batch,)).numpy()
            losses.append(_update_actor(model.actor, optimizer, stored_segments[indices]))
        action_loss, success_loss = np.mean(losses, axis=0).tolist()
        checkpointer.history.append(
            {"action loss": action_loss, "effect loss": success_loss, "guidance": beta} | metrics
        )
    buffer_path.unlink()
