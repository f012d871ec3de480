"""Runs the policy in many training environments, in rounds of up to `SEGMENT_LENGTH` steps."""

import math
from collections import defaultdict
from statistics import fmean
from typing import cast

import numpy as np
import torch

from navstress.agents.policy.actor import FEATURE_SIZE, HIDDEN_SIZE, STOP_INDEX
from navstress.agents.policy.agent import sample_actions
from navstress.agents.policy.cameras import CAMERA_SENSORS, INPUT_SIZE
from navstress.agents.policy.model import PolicyModel, PolicyRunner
from navstress.core.contracts import ObservationRequest
from navstress.core.robot import STRETCH
from navstress.core.seeding import create_rng, derive_seed
from navstress.perception.layers import get_default_device, to_input_tensor
from navstress.sim.bodies.chores import ChoresBody, RoomVisitBody
from navstress.sim.world import SimWorld
from navstress.tasks.registry import get_task_spec
from navstress.training.augmentation import augment_frames
from navstress.training.policy.dagger_expert import DaggerExpert
from navstress.training.trainer import to_tensors

SEGMENT_LENGTH = 64
PRIVILEGED_STATE_SIZE = 7
SEGMENT_DTYPE = np.dtype(
    [
        ("state", np.float16, (2, HIDDEN_SIZE)),  # the LSTM state before the first step
        ("features", np.float16, (SEGMENT_LENGTH, FEATURE_SIZE)),
        ("played", bool, SEGMENT_LENGTH),  # whether the step is valid
        ("advice", np.int64, SEGMENT_LENGTH),  # the expert's action
        ("effect", np.float32, SEGMENT_LENGTH),  # the fraction of the previous action that took effect
        ("action", np.int64, SEGMENT_LENGTH),
        ("log_chance", np.float32, SEGMENT_LENGTH),  # the log probability of the action
        ("truths", np.float32, (SEGMENT_LENGTH, PRIVILEGED_STATE_SIZE)),  # the critic's privileged state
        ("ended", bool),
        ("success", bool),
    ]
)
"""One environment's steps in one round. An environment whose episode ends waits for the next round.

The field names are stored in the replay buffer.
"""

_TASK_CYCLE = ("objectnav", "fetch", "roomvisit", "fetch", "roomvisit", "objectnav", "fetch")
_ACTIVE_SCENE_COUNT = 6
_ROUNDS_PER_SCENE = 8
_INFERENCE_BATCH_SIZE = 32
_MAX_SAMPLING_ATTEMPTS = 1000
_ATTEMPTS_PER_SCENE = 20


class _Environment:
    """One episode in progress, with its expert and the policy's state."""

    def __init__(self, body: ChoresBody, model: PolicyModel, max_steps: int) -> None:
        self.body = body
        self.expert = DaggerExpert(body)
        self.policy_state = model.create_state(body.episode.instruction)
        self.action_effect = 1.0
        self._max_steps = max_steps

    @property
    def is_done(self) -> bool:
        return self.body.finished or self.body.steps >= self._max_steps

    @property
    def _unmarked_room_count(self) -> int:
        return len(self.body.unmarked_rooms) if isinstance(self.body, RoomVisitBody) else 0

    def get_privileged_state(self) -> tuple[float, ...]:
        """Returns the features that the critic reads and the actor does not."""
        body = self.body
        hand_x, _, hand_z = body.manipulation.arm.compute_hand_position(body.pose)
        goal_distance = min(body.compute_distance_to_goal(), 15)
        hand_distance = math.dist((hand_x, hand_z), body.goal_point())
        return (
            goal_distance / 5,
            math.exp(-2 * goal_distance),
            math.exp(-4 * hand_distance),
            body.is_goal_satisfied(),
            self._unmarked_room_count / 2,
            len(body.stage.scene.rooms) / 4,
            body.steps / body.max_steps,
        )

    def step(self, action: str) -> None:
        body = self.body
        previous_pose = body.pose
        previous_state = (body.manipulation.arm, self._unmarked_room_count)
        body.step(action)
        translation, rotation = STRETCH.drive(action), STRETCH.swing(action)
        if translation:
            self.action_effect = min(math.dist(previous_pose[:2], body.pose[:2]) / abs(translation), 1)
        elif rotation:
            self.action_effect = min((body.pose.heading - previous_pose.heading) / rotation, 1)
        else:
            self.action_effect = previous_state != (body.manipulation.arm, self._unmarked_room_count)


class RolloutCollector:
    """Collects segments. Every second environment sees augmented frames, with one sample of parameters each round.

    Args:
        model: The policy.
        scene_indices: The training scenes.
        num_envs: The number of environments.
        max_steps: The step at which an episode is truncated.
        seed: The seed of the scene order, the episodes and the actions.
    """

    def __init__(self, model: PolicyModel, scene_indices: range, num_envs: int, max_steps: int, seed: int) -> None:
        self._model = model
        self._max_steps = max_steps
        self._seed = seed
        self._world = SimWorld(STRETCH, INPUT_SIZE, max_cached_scenes=_ACTIVE_SCENE_COUNT)
        self._scene_order = create_rng(seed, "homes").permutation(scene_indices)
        self._environments: list[_Environment | None] = [None] * num_envs

    def _start_episode(self, env_index: int, round_index: int, rng: np.random.Generator) -> _Environment:
        task = get_task_spec(_TASK_CYCLE[env_index % len(_TASK_CYCLE)], STRETCH)
        # Loading a scene is slow, so each serves for several rounds, and the active scenes change one at a time.
        scene_slot = env_index * _ACTIVE_SCENE_COUNT // len(self._environments)
        round_offset = scene_slot * _ROUNDS_PER_SCENE // _ACTIVE_SCENE_COUNT
        position = (round_index + round_offset) // _ROUNDS_PER_SCENE * _ACTIVE_SCENE_COUNT + scene_slot
        for attempt in range(_MAX_SAMPLING_ATTEMPTS):
            scene_index = self._scene_order[(position + attempt // _ATTEMPTS_PER_SCENE) % len(self._scene_order)]
            scene = self._world.stage(f"train-{scene_index}")
            episode = task.sample_episode("", scene, task.goals[rng.integers(len(task.goals))], False, rng)
            if episode:
                break
        assert episode
        return _Environment(cast(ChoresBody, self._world.spawn(episode, None)), self._model, self._max_steps)

    def _render_images(
        self, environments: dict[int, _Environment], round_index: int, rng: np.random.Generator
    ) -> torch.Tensor:
        """Returns the frames of every environment's cameras in order, with shape (frames, 3, H, W)."""
        observations: dict[int, dict[str, np.ndarray]] = {}
        for camera_count in (1, 2):
            indices = [index for index, env in environments.items() if env.policy_state.camera_count == camera_count]
            requests = [
                ObservationRequest(environments[index].body, 1.0, (), int(rng.integers(2**32))) for index in indices
            ]
            observations.update(zip(indices, self._world.observe(requests, CAMERA_SENSORS[:camera_count]), strict=True))
        env_indices = [index for index in environments for _ in observations[index]]
        arrays = [frame for index in environments for frame in observations[index].values()]
        frames = torch.from_numpy(np.stack(arrays)).to(get_default_device())
        images = to_input_tensor(frames)
        is_augmented = torch.tensor(env_indices) % 2 == 1
        if is_augmented.any():
            torch.manual_seed(derive_seed(self._seed, round_index, "augmentation"))
            images[is_augmented] = augment_frames(frames[is_augmented], len(frames))
        return images

    def collect_rollouts(
        self, round_index: int, dagger_beta: float = 0.0, stop_suppression_probability: float = 0.0
    ) -> tuple[np.ndarray, dict[str, float]]:
        """Runs one round.

        Args:
            round_index: The index of the round.
            dagger_beta: The probability that the expert's action is taken.
            stop_suppression_probability: The probability that `stop` is replaced by a turn, so that an episode gives
                more than one example of stopping.

        Returns:
            One segment of `SEGMENT_DTYPE` for each environment, and the round's metrics by name.
        """
        rng = create_rng(self._seed, "round", round_index)
        active = {
            index: env or self._start_episode(index, round_index, rng) for index, env in enumerate(self._environments)
        }
        segments = np.zeros(len(active), SEGMENT_DTYPE)
        segments["state"] = [env.policy_state.lstm_state for env in active.values()]
        metrics: dict[str, list[float]] = defaultdict(list)
        runner = PolicyRunner(self._model, _INFERENCE_BATCH_SIZE)  # The weights change between rounds.
        for step in range(SEGMENT_LENGTH):
            policy_states = [env.policy_state for env in active.values()]
            is_holding = [env.body.manipulation.held_object is not None for env in active.values()]
            images = self._render_images(active, round_index, rng)
            outputs = runner.forward_step(policy_states, images, is_holding)
            for (index, env), features, log_probs, predicted_effect, lstm_state in zip(
                active.items(), *outputs, strict=True
            ):
                state = env.policy_state
                expert_action = STRETCH.actions.index(env.expert.select_action(state.goal_offset, state.last_action))
                if rng.random() < dagger_beta:
                    action = expert_action
                else:
                    action = int(sample_actions(log_probs, rng.gumbel(size=len(log_probs))))
                if action == STOP_INDEX and rng.random() < stop_suppression_probability:
                    action = STRETCH.actions.index("right")
                metrics["loss on new play"].append(min(-float(log_probs[expert_action]), 10))
                transition = {
                    "features": features,
                    "played": True,
                    "advice": expert_action,
                    "effect": env.action_effect,
                    "action": action,
                    "log_chance": log_probs[action],
                    "truths": env.get_privileged_state(),
                }
                for name, value in transition.items():
                    segments[name][index, step] = value
                state.update_state(float(predicted_effect), lstm_state, STRETCH.actions[action])
                env.step(STRETCH.actions[action])
            for index in [index for index, env in active.items() if env.is_done]:
                body = active.pop(index).body
                is_success = bool(body.stopped and body.is_goal_satisfied())
                segments["ended"][index] = True
                segments["success"][index] = is_success
                metrics[body.episode.task].append(is_success)
                metrics[f"{body.episode.task} steps"].append(body.steps)
            if not active:
                break
        self._environments = [active.get(index) for index in range(len(segments))]
        mean_metrics = {name: fmean(values) for name, values in metrics.items()}
        return segments, {"played": int(segments["played"].sum())} | mean_metrics


def to_segment_tensors(segments: np.ndarray) -> dict[str, torch.Tensor]:
    """Returns each field of `segments`, which has `SEGMENT_DTYPE`, as a tensor with float16 converted to float32."""
    batch = to_tensors(segments)
    return batch | {name: batch[name].float() for name in ("state", "features")}
