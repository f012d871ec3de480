"""The policy's three networks, with serialization and batched inference."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn

from navstress.agents.policy.actor import Actor, ActorStep
from navstress.agents.policy.cameras import INPUT_SIZE
from navstress.agents.policy.encoder import ImageEncoder
from navstress.agents.policy.frame_features import FrameFeatures, extract_frame_features
from navstress.agents.policy.instruction_encoder import InstructionEncoder
from navstress.agents.policy.state import PolicyState
from navstress.core.errors import InputError
from navstress.perception.inference import InferenceNetwork
from navstress.perception.layers import (
    freeze_for_inference,
    get_default_device,
    load_weights,
    resize_images,
    to_input_tensor,
)

_MIN_GOAL_PROBABILITY = 0.5
_UNPADDED_BATCH_SIZE = 64


class PolicyOutputs(NamedTuple):
    """Policy outputs for a batch of N episodes at one step.

    Attributes:
        features: N x `FEATURE_SIZE` float32, the actor's input.
        log_probs: N x actions, the distribution of the next action.
        action_success_probs: N probabilities that the previous action succeeded.
        lstm_states: N x 2 x `HIDDEN_SIZE`, the new hidden and cell states.
    """

    features: np.ndarray
    log_probs: np.ndarray
    action_success_probs: np.ndarray
    lstm_states: np.ndarray


class PolicyModel(nn.Module):
    """The networks of a policy, on the default device.

    Attributes:
        reader: The instruction encoder.
        encoder: The image encoder, which is frozen.
        actor: The recurrent actor.
    """

    def __init__(self) -> None:
        super().__init__()
        self.reader = InstructionEncoder()
        self.encoder = ImageEncoder()
        self.actor = Actor()
        freeze_for_inference(self.encoder)
        self.to(get_default_device())

    @classmethod
    def load(cls, weights_path: str | Path) -> PolicyModel:
        """Loads a model from a safetensors file.

        Raises:
            InputError: If `weights_path` does not contain a policy's weights.
        """
        return load_weights(cls(), weights_path, "policy")

    def save(self, weights_path: Path) -> None:
        """Writes the weights to a safetensors file, in float16."""
        save_file({name: tensor.cpu().half().contiguous() for name, tensor in self.state_dict().items()}, weights_path)

    @torch.inference_mode()
    def create_state(self, instruction: str) -> PolicyState:
        """Returns the initial state of an episode.

        Raises:
            InputError: If `instruction` names no known goal.
        """
        goal_logits, room_count_logits = self.reader([instruction])
        if goal_logits.softmax(dim=1).max() < _MIN_GOAL_PROBABILITY:
            raise InputError(f"The policy recognizes no goal in the instruction {instruction!r}.")
        return PolicyState(int(goal_logits.argmax()), int(room_count_logits.argmax()))


class PolicyRunner:
    """Runs a snapshot of a model's weights. An episode's outputs are independent of the other episodes in a call.

    Args:
        model: The policy.
        batch_size: The batch size of the networks that need padding. See `InferenceNetwork`.
    """

    def __init__(self, model: PolicyModel, batch_size: int) -> None:
        self._encoder = InferenceNetwork(model.encoder, batch_size, _UNPADDED_BATCH_SIZE)
        self._actor = InferenceNetwork(ActorStep(model.actor), batch_size, _UNPADDED_BATCH_SIZE)

    def forward_step(
        self, states: Sequence[PolicyState], images: torch.Tensor, holding: Sequence[bool]
    ) -> PolicyOutputs:
        """Runs one step of N episodes. The caller must then call `update_state` on each state.

        Args:
            states: The N episode states.
            images: `camera_count` frames for each state, in order and on any device: either M x H x W x 3 uint8, or
                M x 3 x H x W floats in [0, 1].
            holding: For each episode, whether the gripper holds an object.
        """
        frame_features = self._encode_frames(states, images)
        features = np.stack(
            [
                state.build_features(list(islice(frame_features, state.camera_count)), is_holding)
                for state, is_holding in zip(states, holding, strict=True)
            ]
        )
        lstm_states = np.array([state.lstm_state for state in states])
        outputs = self._actor(torch.from_numpy(features), torch.from_numpy(lstm_states))
        return PolicyOutputs(features, *(tensor.cpu().numpy() for tensor in outputs))

    def _encode_frames(self, states: Sequence[PolicyState], images: torch.Tensor) -> Iterator[FrameFeatures]:
        goal_indices = [state.goal_index for state in states for _ in range(state.camera_count)]
        camera_indices = [camera_index for state in states for camera_index in range(state.camera_count)]
        if images.dtype == torch.uint8:
            has_input_size = images.shape[1:3] == INPUT_SIZE[::-1]
            images = images.permute(0, 3, 1, 2) if has_input_size else to_input_tensor(images)
        batches = self._encoder.iterate_batches(resize_images(images, INPUT_SIZE), torch.tensor(camera_indices))
        frame_features: list[FrameFeatures] = []
        for encoding in batches:
            batch = slice(len(frame_features), len(frame_features) + len(encoding.embedding))
            frame_features += extract_frame_features(encoding, goal_indices[batch], camera_indices[batch])
        return iter(frame_features)
