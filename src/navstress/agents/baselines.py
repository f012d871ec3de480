"""Baseline agents that give an upper and a lower bound on task performance."""

import random

from navstress.core.contracts import Observation


class ExpertAgent:
    """Follows shortest paths, using the world's privileged `expert_action` sensor."""

    name = "expert"
    sensors = ("expert_action",)

    def reset(self, instruction: str, seed: int) -> None:
        """Does nothing, because the agent is stateless."""

    def act(self, observation: Observation) -> str:
        """Returns the value of the `expert_action` sensor."""
        return observation["expert_action"]


class RandomAgent:
    """Takes random actions, and stops after 100 steps on average."""

    name = "random"
    sensors = ()

    def reset(self, instruction: str, seed: int) -> None:
        """Seeds the action sequence with `seed`."""
        self._rng = random.Random(seed)

    def act(self, observation: Observation) -> str:
        """Samples an action, independently of `observation`."""
        return self._rng.choices(("forward", "left", "right", "stop"), weights=(59, 20, 20, 1))[0]
