"""Registers the Gymnasium environment on import.

Create it with `gymnasium.make("navstress.api.gym:navstress/Navigation-v0")`.
"""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium

from navstress.components.component_spec import RemoteInterpreterPool
from navstress.core.agent_runner import preserve_global_rng_state
from navstress.core.records import Episode
from navstress.envs.navigation_env import NavigationEnv
from navstress.envs.wrappers import FoundConditions
from navstress.runner.planner import plan_run
from navstress.utils.validation import flatten_dict

__all__ = ["FoundConditions", "make"]


def make(
    world: str | Path | None = None,
    task: str | None = None,
    episodes: int | None = None,
    episode_file: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    **options: Any,
) -> NavigationEnv:
    """Builds a Gymnasium environment with the same episodes and observations as a run.

    Args:
        world: The world, as for `navstress.run`.
        task: The task, as for `navstress.run`.
        episodes: The number of episodes to sample from.
        episode_file: A file of episodes, as for `navstress.run`.
        settings: A suite's keys in dotted form. Unlike in a run, `world.split` defaults to "train", so that training
            does not contaminate the test scenes.
        **options: The keyword arguments of `NavigationEnv`: `sensors`, `observations`, `level` and `render_mode`.

    Returns:
        The environment. Closing it stops its world.

    Raises:
        InputError: If an argument or a setting is invalid.
    """
    settings = dict(settings or {})
    if "world.split" not in flatten_dict(settings):
        settings["world.split"] = "train"
    plan = plan_run(None, "random", settings, world=world, tasks=task, episodes=episodes, episode_file=episode_file)[0]
    with RemoteInterpreterPool() as interpreters, preserve_global_rng_state():
        built_world, _, resolution = plan.worker_spec.build(interpreters)

        @functools.cache
        def get_episode(index: int) -> Episode:
            return plan.get_episodes([index], {}, built_world.robot, resolution, built_world)[0]

        # The environment takes ownership of the interpreters only if its constructor succeeds.
        env_interpreters = RemoteInterpreterPool()
        env = NavigationEnv(built_world, resolution, get_episode, plan.episode_count, env_interpreters.close, **options)
        env_interpreters.push(interpreters.pop_all())
        return env


make.metadata = NavigationEnv.metadata  # type: ignore[attr-defined]
gymnasium.register("navstress/Navigation-v0", entry_point=f"{__name__}:make")
