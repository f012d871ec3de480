"""A Gymnasium environment that implements the whole world interface. It imports nothing from navstress.

navstress run --world gymnasium --set world.env=examples/my_environment.py:Plain \
    --agent examples/miniworld_agent.py:RedSeeker --attack sweep --attack dila --episodes 10
"""

import math

import gymnasium
import numpy as np


class Plain(gymnasium.Env):
    """A red beacon stands at the origin of an empty plain, and the robot starts 2 m from it."""

    action_names = ("left", "right", "forward")
    action_space = gymnasium.spaces.Discrete(3)
    observation_space = gymnasium.spaces.Box(0, 255, (24, 32, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        start_angle, heading = self.np_random.uniform(0, 2 * math.pi, 2)
        # Held-out trials perturb the start pose: a direction and a turn in radians, and a distance in meters.
        direction, distance, turn = (options or {}).get("nudge", (0, 0, 0))
        x = 2 * math.sin(start_angle) + distance * math.sin(direction)
        z = 2 * math.cos(start_angle) + distance * math.cos(direction)
        self.pose = (x, z, heading + turn)
        self.steps = 0
        return self.relight(1.0), self.get_info()

    def step(self, action):
        self.pose = self.predict(action)
        self.steps += 1
        info = self.get_info()
        terminated = info["is_success"]
        truncated = self.steps >= 50
        return self.relight(self.level), float(terminated), terminated, truncated, info

    def get_info(self):
        is_success = math.hypot(*self.pose[:2]) < 0.4
        return {"pose": self.pose, "goal_point": (0, 0), "goal": "beacon", "is_success": is_success}

    def predict(self, action):
        """Returns the (x, z, heading) after `action`, without taking it."""
        x, z, heading = self.pose
        if self.action_names[action] == "forward":
            return x + 0.25 * math.sin(heading), z + 0.25 * math.cos(heading), heading
        return x, z, heading + math.radians(15 if self.action_names[action] == "left" else -15)

    def relight(self, level):
        """Sets the light level, and returns the frame without taking a step."""
        self.level = level
        x, z, heading = self.pose
        frame = np.full((24, 32, 3), min(80 * level, 255), np.uint8)
        bearing = (math.atan2(-x, -z) - heading + math.pi) % (2 * math.pi) - math.pi
        if abs(bearing) < 0.75:
            frame[8:16, int(16 - 20 * bearing)] = min(200 * level, 255), 0, 0
        return frame
