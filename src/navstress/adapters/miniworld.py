"""Adapts Farama's Miniworld as a world whose light source can be dimmed."""

from pathlib import Path
from typing import Any

from navstress.adapters.gym_world import GymWorld
from navstress.core.contracts import Loader

_WRAPPER = Path(__file__).with_name("miniworld_remote.py")


class MiniworldWorld(GymWorld):
    """A Miniworld environment as a world.

    Args:
        load: Imports objects in the world's interpreter.
        env: The Gymnasium id of the environment.
        **arguments: Keyword arguments of the environment, such as `obs_width` and `domain_rand`.
    """

    notes = (
        "The level scales the diffuse and ambient parts of Miniworld's light, which act on pixel values and not on "
        "linear light. OpenGL's own ambient 0.2 and the sky stay as they are.",
        "Miniworld judges success. Distances to the goal are straight lines, and there is no SPL.",
    )

    def __init__(self, load: Loader, env: str = "MiniWorld-OneRoom-v0", **arguments: Any) -> None:
        super().__init__(load, f"{_WRAPPER}:MiniworldWrapper", name=env, **arguments)
