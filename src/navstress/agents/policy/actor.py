"""The policy's recurrent actor network."""

from typing import NamedTuple

import torch
from torch import nn

from navstress.core.robot import STRETCH

FEATURE_SIZE = 488
HIDDEN_SIZE = 192
STOP_INDEX = STRETCH.actions.index("stop")
_MIN_STOP_PROBABILITY = 0.6


class Actor(nn.Module):
    """An LSTM that predicts the next action, and whether the previous action succeeded."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(FEATURE_SIZE, HIDDEN_SIZE), nn.LayerNorm(HIDDEN_SIZE), nn.SiLU())
        self.mix = nn.Sequential(nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE), nn.LayerNorm(HIDDEN_SIZE), nn.SiLU())
        self.lstm = nn.LSTM(HIDDEN_SIZE, HIDDEN_SIZE, batch_first=True)
        self.head = nn.Sequential(
            nn.Linear(2 * HIDDEN_SIZE, HIDDEN_SIZE), nn.SiLU(), nn.Linear(HIDDEN_SIZE, len(STRETCH.actions) + 1)
        )

    def embed_features(self, features: torch.Tensor) -> torch.Tensor:
        """Returns the LSTM's input for ... x `FEATURE_SIZE` `features`."""
        embedding = self.embed(features)
        return embedding + self.mix(embedding)

    def compute_logits(self, embedding: torch.Tensor, lstm_output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the logits of the next action and of the previous action's success."""
        logits = self.head(torch.cat([embedding, lstm_output], dim=-1)).float()
        return logits[..., :-1], logits[..., -1]

    def forward(self, features: torch.Tensor, lstm_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Runs N sequences of T steps.

        Args:
            features: N x T x `FEATURE_SIZE`.
            lstm_states: N x 2 x `HIDDEN_SIZE`, the initial hidden and cell states.

        Returns:
            The N x T x actions logits of the next action, and the N x T logits of the previous action's success.
        """
        embedding = self.embed_features(features)
        hidden, cell = lstm_states.transpose(0, 1)[:, None].contiguous()
        lstm_output, _ = self.lstm(embedding, (hidden, cell))
        return self.compute_logits(embedding, lstm_output)


class ActorOutput(NamedTuple):
    """The actor's outputs for one step of N episodes.

    Attributes:
        log_probs: N x actions, the distribution of the next action.
        action_success_probs: N probabilities that the previous action succeeded.
        lstm_states: N x 2 x `HIDDEN_SIZE`, the new hidden and cell states.
    """

    log_probs: torch.Tensor
    action_success_probs: torch.Tensor
    lstm_states: torch.Tensor


class ActorStep(nn.Module):
    """One step of `actor`, with a copy of its LSTM's weights as a linear layer that `InferenceNetwork` can pack."""

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.actor = actor
        input_weight, hidden_weight, input_bias, hidden_bias = actor.lstm.parameters()
        with torch.random.fork_rng(devices=[]):  # The discarded initial weights must not advance the generator.
            self.gates = nn.Linear(2 * HIDDEN_SIZE, 4 * HIDDEN_SIZE)
        self.gates.weight = nn.Parameter(torch.cat([input_weight, hidden_weight], dim=1))
        self.gates.bias = nn.Parameter(input_bias + hidden_bias)

    def forward(self, features: torch.Tensor, lstm_states: torch.Tensor) -> ActorOutput:
        """Runs one step of N episodes.

        Args:
            features: N x `FEATURE_SIZE`.
            lstm_states: N x 2 x `HIDDEN_SIZE`, the hidden and cell states.
        """
        embedding = self.actor.embed_features(features)
        hidden, cell = lstm_states.unbind(1)
        input_gate, forget_gate, candidate, output_gate = self.gates(torch.cat([embedding, hidden], dim=1)).chunk(4, 1)
        cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
        hidden = output_gate.sigmoid() * cell.tanh()
        action_logits, success_logits = self.actor.compute_logits(embedding, hidden)
        return ActorOutput(compute_log_probs(action_logits), success_logits.sigmoid(), torch.stack([hidden, cell], 1))


def compute_log_probs(logits: torch.Tensor) -> torch.Tensor:
    """Returns the log-probabilities that actions are sampled from.

    As in SPOC, `stop` is masked unless it is probable, because small probabilities accumulate over an episode.

    Args:
        logits: ... x actions.
    """
    is_stop_masked = logits.softmax(dim=-1)[..., STOP_INDEX] < _MIN_STOP_PROBABILITY
    logit_mask = torch.zeros_like(logits)
    logit_mask[..., STOP_INDEX] = -1e4 * is_stop_masked
    return (logits + logit_mask).log_softmax(dim=-1)
