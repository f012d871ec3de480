"""A minimal custom agent. It imports nothing from navstress.

navstress run --agent examples/my_agent.py:Cautious --attack sweep --episodes 4
"""


class Cautious:
    """Follows the expert, but stops when the mean pixel value (0 to 255) is below `darkest`."""

    name = "cautious"
    sensors = ("rgb", "expert_action")
    resolution = (64, 48)

    def __init__(self, darkest=60):
        self.darkest = darkest

    def reset(self, instruction, seed):
        pass

    def act(self, observation):
        return "stop" if observation["rgb"].mean() < self.darkest else observation["expert_action"]
