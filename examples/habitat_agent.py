"""An agent written for Habitat, with habitat-lab's observations and actions. It needs only NumPy.

navstress run --agent habitat --set agent.source=examples/habitat_agent.py:Wanderer --episodes 4 --attack random-light
"""

import numpy as np


class Wanderer:
    """Moves toward open space, and stops at random. A real agent would subclass `habitat.Agent`.

    Args:
        patience: Mean episode length in steps. The stop probability at each step is its reciprocal.
    """

    def __init__(self, patience=60):
        self.stop_probability = 1 / patience

    def reset(self):
        pass

    def act(self, observations):
        depth = observations["depth"][..., 0]  # normalized: 0 is 0.5 m and 1 is 5 m
        center_depths = np.array_split(depth[len(depth) // 2], 3)[1]
        if np.random.random() < self.stop_probability:
            return {"action": "STOP"}
        return {"action": "MOVE_FORWARD" if center_depths.min() > 0.05 else "TURN_LEFT"}
