"""The Gymnasium environment's default split, and its observations in vector environments."""

import contextlib

import gymnasium
import pytest
from gymnasium.utils.env_checker import data_equivalence

from navstress.api.gym import make
from navstress.core.robot import GOAL_CATEGORIES


@pytest.mark.parametrize(
    ("settings", "expected_scene"),
    [
        (None, "train-0"),
        ({"world": {"resolution": "32x24"}}, "train-0"),
        ({"world.split": "test"}, "test-0"),
        ({"world": {"split": "test"}}, "test-0"),
        ({"world.homes": "test-0"}, "test-0"),
    ],
)
def test_environment_defaults_to_training_split(settings, expected_scene):
    with contextlib.closing(make(episodes=1, settings=settings, sensors=("goal",))) as env:
        assert env.reset(seed=0)[1]["scene"] == expected_scene


def collect_transitions(mode):
    envs = gymnasium.make_vec(
        "navstress.api.gym:navstress/Navigation-v0",
        num_envs=2,
        vectorization_mode=mode,
        episodes=6,
        settings={"world.resolution": "32x24", "world.homes": "train-1", "world.robot": "stretch"},
        sensors=("rgb", "rgb_arm", "depth", "gps", "compass", "goal", "holding", "expert_action"),
    )
    with contextlib.closing(envs):
        transitions = [envs.reset(seed=0)]
        for action in (0, 1, 4, 0, 4, 0):  # 4 is `stop`, so the next step starts another episode
            observation, *_, info = envs.step([action, action])
            assert observation in envs.observation_space
            transitions.append((observation, info))
    return transitions


def test_async_shared_memory_observations_match_sync():
    transitions = collect_transitions("async")
    for (observation, info), (expected, _) in zip(transitions, collect_transitions("sync"), strict=True):
        assert data_equivalence(observation, expected, exact=True)
        assert observation["goal"] == tuple(info["goal"])
    goals = {goal for observation, _ in transitions for goal in observation["goal"]}
    assert len(goals) > 1 and goals <= set(GOAL_CATEGORIES)
