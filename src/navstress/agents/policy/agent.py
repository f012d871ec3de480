"""The `policy` and `policy-rl` agents."""

import copy
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
lazy import torch

from navstress.agents.policy.cameras import CAMERA_SENSORS, INPUT_SIZE
from navstress.core.contracts import Observation
from navstress.core.errors import InputError
from navstress.core.robot import STRETCH
lazy from navstress.agents.policy.model import PolicyModel, PolicyRunner
lazy from navstress.perception.layers import resolve_dtype


def get_default_weights_path(name: str) -> Path:
    """Returns the path of the bundled weights of the agent `name`, which is `policy` or `policy-rl`."""
    return Path(__file__).with_name(f"{name}.safetensors")


def sample_actions(log_probs: np.ndarray, gumbel_noise: np.ndarray) -> np.ndarray:
    """Samples action indices as argmax(log_probs + gumbel_noise).

    With the same noise, two similar distributions then give the same action with high probability.

    Args:
        log_probs: ... x actions.
        gumbel_noise: Independent samples of the standard Gumbel distribution, with the same shape.
    """
    return (log_probs + gumbel_noise).argmax(axis=-1)


@lru_cache(maxsize=2**14)
def _sample_step_noise(seed: int, step: int) -> np.ndarray:
    """Returns the Gumbel noise for one step. The rollouts of one trial share it in all conditions."""
    return np.random.default_rng([seed, step]).gumbel(size=len(STRETCH.actions))


class PolicyAgent:
    """A recurrent policy whose inputs are RGB frames, the instruction, and whether the gripper holds an object.

    Args:
        weights: A safetensors file from `navstress train`. None selects the bundled weights.
        covered: Replaces every frame with black, as a baseline that measures the contribution of vision.
        batch: The batch size of the networks on a GPU or in bfloat16, where smaller batches are padded.
        precision: The encoder's precision: `float32`, `bfloat16`, or `auto` for whichever is faster. A run records it,
            and does not mix the two.
        task: The task's name. Only `fetch` requests the arm camera and the `holding` sensor.
    """

    name = "policy"
    robot = STRETCH.name
    resolution = INPUT_SIZE
    max_batch = 64
    tasks = ("objectnav", "fetch", "roomvisit")

    def __init__(
        self,
        weights: str | Path | None = None,
        covered: bool = False,
        batch: int = 16,
        precision: str = "auto",
        task: str = "fetch",
    ) -> None:
        if not isinstance(covered, bool):
            raise InputError(f"agent.covered must be true or false, got {covered!r}.")
        if type(batch) is not int or not 1 <= batch <= 1024:
            raise InputError(f"agent.batch must be an integer from 1 to 1024, got {batch!r}.")
        self._model = PolicyModel.load(weights or get_default_weights_path(self.name))
        self._model.encoder.to(resolve_dtype(precision))
        self._is_blind = covered
        self._runner = PolicyRunner(self._model, batch)
        self._task = task
        self.sensors = (*CAMERA_SENSORS, "holding") if task == "fetch" else CAMERA_SENSORS[:1]

    def reset(self, instruction: str, seed: int) -> None:
        """Starts an episode.

        Args:
            instruction: Text that names the goal.
            seed: Seeds the action sampling.

        Raises:
            InputError: If `instruction` names no known goal, or a Fetch goal when the task is not `fetch`.
        """
        self._state = self._model.create_state(instruction)
        self._seed = seed
        if self._state.camera_count > len(self.sensors):
            raise InputError(f"The policy classifies {instruction!r} as a Fetch instruction, but task={self._task!r}.")

    def act(self, observation: Observation) -> str:
        """Returns the next action, given a value for each of `sensors`."""
        return self.act_batch([self], [observation])[0]

    def act_batch(self, agents: Sequence[PolicyAgent], observations: Sequence[Observation]) -> list[str]:
        """Returns the next action of each agent, with batched network calls.

        Args:
            agents: Forks of this agent, one per episode.
            observations: One observation per agent.
        """
        states = [agent._state for agent in agents]
        frames = [
            observation[sensor]
            for state, observation in zip(states, observations, strict=True)
            for sensor in CAMERA_SENSORS[: state.camera_count]
        ]
        pixels = np.zeros_like(frames) if self._is_blind else np.array(frames)
        holding = [bool(observation.get("holding")) for observation in observations]
        outputs = self._runner.forward_step(states, torch.from_numpy(pixels), holding)
        noise = [_sample_step_noise(agent._seed, agent._state.step_count) for agent in agents]
        action_indices = sample_actions(outputs.log_probs, np.array(noise)).tolist()
        for state, probability, lstm_state, action_index in zip(
            states, outputs.action_success_probs.tolist(), outputs.lstm_states, action_indices, strict=True
        ):
            state.update_state(probability, lstm_state, STRETCH.actions[action_index])
        return [state.last_action for state in states]

    def fork(self) -> PolicyAgent:
        """Returns an agent with a copy of the episode state. The networks are shared."""
        forked_agent = copy.copy(self)
        if hasattr(self, "_state"):
            forked_agent._state = copy.copy(self._state)
        return forked_agent


class RlPolicyAgent(PolicyAgent):
    """`PolicyAgent` with weights that were fine-tuned by reinforcement learning on a sparse reward."""

    name = "policy-rl"
