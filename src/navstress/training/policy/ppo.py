"""PPO on a sparse reward, following FLaRe: a separate critic, a small learning rate and no entropy bonus."""

from pathlib import Path
from typing import Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import nn

from navstress.agents.policy.actor import FEATURE_SIZE, compute_log_probs
from navstress.agents.policy.model import PolicyModel
from navstress.perception.layers import get_default_device
from navstress.tasks.roomvisit import MAX_STEPS
from navstress.training.policy.dagger import CHECKPOINT_INTERVAL, apply_gradients, compute_action_success_loss
from navstress.training.policy.rollout_collector import PRIVILEGED_STATE_SIZE, RolloutCollector, to_segment_tensors
from navstress.training.trainer import Checkpointer, compute_lr_factor
from navstress.utils.settings import Settings

_CRITIC_LEARNING_RATE = 1e-3
_CLIP_RANGE = 0.15


class PpoSettings(Settings):
    """Settings of the reinforcement learning stage.

    Attributes:
        rounds: The number of rounds. Each collects up to 64 steps in every environment, and then trains.
        critic_rounds: The number of initial rounds in which only the critic learns.
        lanes: The number of environments.
        epochs: The passes over each round's steps.
        batch: The number of segments in a batch.
        learning_rate: The actor's peak learning rate.
        discount: The discount factor, gamma.
        trace_decay: The lambda of generalized advantage estimation.
    """

    rounds: int = Field(140, ge=1)
    critic_rounds: int = Field(10, ge=0)
    lanes: int = Field(96, ge=1, le=4096)
    epochs: int = Field(3, ge=1)
    batch: int = Field(48, ge=1, le=4096)
    learning_rate: float = Field(1e-4, gt=0)
    discount: float = Field(0.995, gt=0, le=1)
    trace_decay: float = Field(0.85, ge=0, le=1)

    @model_validator(mode="after")
    def _check_round_counts(self) -> Self:
        if self.rounds <= self.critic_rounds:
            raise ValueError(f"rounds ({self.rounds}) must be above critic_rounds ({self.critic_rounds})")
        return self


class _Critic(nn.Module):
    """A value function that also reads privileged state, which greatly reduces the variance of a sparse reward."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Linear(FEATURE_SIZE, 128)
        self.truths = nn.Linear(PRIVILEGED_STATE_SIZE, 128)
        self.value = nn.Sequential(nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 1), nn.Sigmoid())

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.value(0.3 * self.features(batch["features"]) + 2 * self.truths(batch["truths"]))[..., 0]


def compute_gae(
    batch: dict[str, torch.Tensor], values: torch.Tensor, discount: float, gae_lambda: float
) -> torch.Tensor:
    """Computes generalized advantage estimates.

    A_t = sum over k of (gamma lambda)^k delta_(t+k), with delta_t = r_t + gamma V_(t+1) - V_t. The only reward is 1,
    at the last step of a success. Where a round truncates an episode, delta is 0.

    Args:
        batch: Segments, as `to_segment_tensors` returns them.
        values: V, of shape (N, T).
        discount: gamma.
        gae_lambda: lambda.

    Returns:
        A, of shape (N, T).
    """
    is_valid = batch["played"]
    has_next_step = torch.cat([is_valid[:, 1:], torch.zeros_like(is_valid[:, :1])], dim=1)
    final_targets = torch.where(batch["ended"][:, None], batch["success"][:, None].float(), values)
    targets = torch.where(has_next_step, discount * values.roll(-1, dims=1), final_targets)
    advantages = (targets - values) * is_valid
    for step in reversed(range(advantages.shape[1] - 1)):
        advantages[:, step] += discount * gae_lambda * advantages[:, step + 1]
    return advantages


def _compute_actor_loss(model: PolicyModel, batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the loss, and an estimate of the KL divergence from the policy that collected `batch`.

    The loss is PPO's clipped surrogate plus the action success loss, on which the policy's odometry depends.
    """
    action_logits, success_logits = model.actor(batch["features"], batch["state"])
    is_valid = batch["played"]
    log_probs = compute_log_probs(action_logits).gather(-1, batch["action"][..., None])[..., 0]
    log_ratios = (log_probs - batch["log_chance"])[is_valid].clamp(-5, 5)
    advantages = batch["advantage"][is_valid]
    clipped_ratios = log_ratios.exp().clamp(1 - _CLIP_RANGE, 1 + _CLIP_RANGE)
    surrogate = torch.minimum(log_ratios.exp() * advantages, clipped_ratios * advantages)
    divergence = (log_ratios.exp() - 1 - log_ratios).mean()
    return compute_action_success_loss(success_logits, batch) - surrogate.mean(), divergence


def _add_advantages(rollouts: dict[str, torch.Tensor], critic: _Critic, settings: PpoSettings) -> None:
    """Adds the normalized "advantage" and the "return" of each step to `rollouts`."""
    with torch.no_grad():
        values = critic(rollouts)
        advantages = compute_gae(rollouts, values, settings.discount, settings.trace_decay)
    std, mean = torch.std_mean(advantages[rollouts["played"]], correction=0)
    rollouts["advantage"] = (advantages - mean) / (std + 1e-6)
    rollouts["return"] = values + advantages


def train_ppo(
    model: PolicyModel, settings: PpoSettings, scene_indices: range, identity: dict[str, object], output_directory: Path
) -> None:
    """Fine-tunes the actor of `model` in place.

    Args:
        model: A policy that was trained by imitation.
        settings: The settings of this stage.
        scene_indices: The training scenes.
        identity: Everything that the training depends on, for the checkpoint.
        output_directory: The directory of the checkpoint.
    """
    actor, critic = model.actor, _Critic().to(get_default_device())
    actor_optimizer = torch.optim.Adam(actor.parameters(), settings.learning_rate, fused=True)
    critic_optimizer = torch.optim.Adam(critic.parameters(), _CRITIC_LEARNING_RATE, fused=True)
    stateful = {"actor": actor, "critic": critic, "optimiser": actor_optimizer, "critic optimiser": critic_optimizer}
    checkpointer = Checkpointer(output_directory, "reinforcement", identity, **stateful)
    collector = RolloutCollector(model, scene_indices, settings.lanes, MAX_STEPS, checkpointer.seed + 1)
    for round_index in checkpointer.iter_steps(settings.rounds, CHECKPOINT_INTERVAL):
        segments, metrics = collector.collect_rollouts(round_index)
        rollouts = to_segment_tensors(segments)
        _add_advantages(rollouts, critic, settings)
        learning_rate = settings.learning_rate * compute_lr_factor(round_index, settings.rounds, warmup_steps=1)
        actor_optimizer.param_groups[0]["lr"] = learning_rate if round_index >= settings.critic_rounds else 0.0
        statistics = []
        for _ in range(settings.epochs):
            for indices in torch.randperm(len(segments)).split(settings.batch):
                batch = {name: tensor[indices] for name, tensor in rollouts.items()}
                critic_loss = (critic(batch) - batch["return"])[batch["played"]].square().mean()
                apply_gradients(critic_loss, critic, critic_optimizer)
                actor_loss, divergence = _compute_actor_loss(model, batch)
                apply_gradients(actor_loss, actor, actor_optimizer)
                statistics.append((critic_loss.item(), divergence.item()))
        mean_critic_loss, mean_divergence = np.mean(statistics, axis=0).tolist()
        checkpointer.history.append({"critic loss": mean_critic_loss, "KL": mean_divergence} | metrics)
