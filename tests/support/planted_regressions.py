"""A fast world with many scenes, and an agent with planted failures, for comparisons and regression runs."""

import numpy as np

from navstress.core.records import Episode, Pose
from tests.support.fake_world import FakeWorld

WORLD = "tests.support.planted_regressions:ManyScenesWorld"
AGENT = "tests.support.planted_regressions:PlantedAgent"


class ManyScenesWorld(FakeWorld):
    """Has the default layout of two episodes in each scene, or else cycles through `scene_count` scenes."""

    def __init__(self, robot, resolution, scene_count=None):
        self.scene_count = scene_count

    def episodes(self, task, indices):
        scenes = [index % self.scene_count if self.scene_count else index // 50 * 25 + index % 25 for index in indices]
        return [
            Episode(f"e{index}", f"home{scene}", "tv", str(index), Pose(0, 0, 0))
            for index, scene in zip(indices, scenes, strict=True)
        ]


class PlantedAgent:
    """Follows the expert, except for the planted failures.

    Args:
        failing_level: It stops on a frame that is darker than this light level.
        period: `failing_level` applies only to the episodes whose index is a multiple of this.
        failure_rate: The probability, drawn from the seed and `salt`, that it stops at once in a rollout.
        dim_failure_rate: The same for a rollout below level 0.3, if it is larger.
        salt: Makes two agents' random failures independent.
    """

    sensors = ("rgb", "expert_action")
    resolution = (8, 8)

    def __init__(self, failing_level=0.05, period=1, failure_rate=0.0, dim_failure_rate=0.0, salt=0):
        self.failing_level, self.period = failing_level, period
        self.failure_rate, self.dim_failure_rate, self.salt = failure_rate, dim_failure_rate, salt

    def reset(self, instruction, seed):
        self.index = int(instruction)
        self.draw = np.random.default_rng([seed, self.salt]).random()

    def act(self, observation):
        level = observation["rgb"].mean() / 100
        if self.draw < max(self.failure_rate, self.dim_failure_rate * (level < 0.3)):
            return "stop"
        if level < self.failing_level and self.index % self.period == 0:
            return "stop"
        return observation["expert_action"]
