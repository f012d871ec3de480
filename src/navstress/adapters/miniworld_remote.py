"""Adds the world interface to a Miniworld environment. It does not import navstress, so it can be bridged."""

import contextlib
import importlib
import math
import os
import sys
from typing import Any

import gymnasium
import numpy as np
import pyglet

if sys.platform == "linux" and not os.environ.get("DISPLAY"):
    pyglet.options["headless"] = True  # through EGL. It must be set before Miniworld is imported.

# Mesa makes its LLVM's symbols global. Triton, which torchvision imports, has its own LLVM, and crashes if it is later.
with contextlib.suppress(ImportError):
    importlib.import_module("triton")


class MiniworldWrapper(gymnasium.Wrapper):
    """Wraps a Miniworld environment whose task is to reach its `box`.

    Args:
        name: The Gymnasium id of the environment.
        **arguments: Keyword arguments of the environment.
    """

    action_names = ("left", "right", "forward")

    def __init__(self, name: str, **arguments: Any) -> None:
        super().__init__(gymnasium.make(f"miniworld:{name}", **arguments))
        self._sim: Any = self.unwrapped
        if not hasattr(self._sim, "box") or self.action_space != gymnasium.spaces.Discrete(len(self.action_names)):
            raise ValueError(f"The task of {name} is not to walk to a box")

    def _get_pose(self) -> "tuple[float, float, float]":
        """Returns (x, z, heading). Miniworld has the same axes as navstress, but measures its angle from +X."""
        x, _, z = self._sim.agent.pos
        return x, z, self._sim.agent.dir + math.pi / 2

    def _get_info(self) -> "dict[str, Any]":
        return {"pose": self._get_pose(), "goal_point": self._sim.box.pos[::2], "goal": "red box", "scene": "miniworld"}

    def reset(self, *, seed: "int | None" = None, options: "dict[str, Any] | None" = None) -> "tuple[Any, Any]":
        """Resets the environment, and applies the (heading, distance, turn) in `options["nudge"]`, if any."""
        observation, _ = self.env.reset(seed=seed)
        self._nominal_light = self._sim.light_color, self._sim.light_ambient
        if options and "nudge" in options:
            heading, distance, turn = options["nudge"]
            relative_heading = heading - self._get_pose()[2]
            self._sim.move_agent(distance * math.cos(relative_heading), -distance * math.sin(relative_heading))
            self._sim.turn_agent(math.degrees(turn))
            observation = self._sim.render_obs()
        return observation, self._get_info()

    def step(self, action: int) -> "tuple[Any, Any, bool, bool, Any]":
        """Steps the environment, and adds the pose, goal and success flag to the info."""
        observation, reward, terminated, truncated, _ = self.env.step(action)
        return observation, reward, terminated, truncated, {**self._get_info(), "is_success": float(reward) > 0}

    def relight(self, level: float) -> np.ndarray:
        """Scales the diffuse and ambient light by `level`, and returns the new (H, W, 3) uint8 frame.

        The light is compiled into Miniworld's display list, which is therefore rebuilt.
        """
        self._sim.light_color, self._sim.light_ambient = (
            level * np.asarray(component) for component in self._nominal_light
        )
        self._sim.shadow_window.switch_to()
        self._sim._render_static()
        return self._sim.render_obs()

    def predict(self, action: int) -> "tuple[float, float, float]":
        """Returns the pose after `action`, using the mean step and turn sizes if they are randomized."""

        def get_mean(name: str) -> Any:
            return self._sim.params.sample(None, name)

        agent = self._sim.agent
        saved_pose = agent.pos, agent.dir
        if self.action_names[action] == "forward":
            self._sim.move_agent(get_mean("forward_step"), get_mean("forward_drift"))
        else:
            self._sim.turn_agent(get_mean("turn_step") * (1 if self.action_names[action] == "left" else -1))
        pose = self._get_pose()
        agent.pos, agent.dir = saved_pose
        return pose
