"""Tests the ObjectNav metrics and the fixed test episodes."""

from collections import Counter

import numpy as np
import pytest

from navstress.agents.baselines import RandomAgent
from navstress.tasks.episodes import generate_episode, generate_split_episodes
from navstress.tasks.objectnav import MAX_STEPS, compute_metrics

EPISODES = generate_split_episodes("test", range(200), get_scene=None)


@pytest.mark.parametrize(
    ("stopped", "remaining", "traveled", "expected"),
    [
        (True, 0.0, 8, (True, 0.5, 0.5)),
        (True, 0.08, 3.9, (True, 1, 0.98)),
        (True, 0.1, 4, (False, 0, 0.975)),
        (False, 0.0, 5, (False, 0, 0.8)),
        (True, 6.0, 2, (False, 0, 0)),
    ],
)
def test_metrics_match_habitat_definitions(stopped, remaining, traveled, expected):
    success, metrics = compute_metrics(stopped, 4, remaining, traveled)
    assert (success, metrics["spl"], metrics["soft_spl"]) == pytest.approx(expected)


def test_fixed_episodes_are_balanced_and_solvable(world):
    assert len({episode.scene for episode in EPISODES}) >= 20
    assert set(Counter(episode.goal for episode in EPISODES).values()) == {33, 34}
    goal_visibility, random_successes = [], []
    for number, episode in sorted(enumerate(EPISODES), key=lambda pair: pair[1].scene):
        stage = world.stage(episode.scene)
        assert stage.get_distance_to_goal(episode.goal, episode.start) >= 3
        goal_visibility.append(stage.is_goal_visible(episode.goal, episode.start))
        expert_body, random_body, agent = world.spawn(episode, None), world.spawn(episode, None), RandomAgent()
        agent.reset(episode.instruction, number)
        while not expert_body.finished:
            expert_body.step(expert_body.expert_action())
        while not random_body.finished:
            random_body.step(agent.act({}))
        assert expert_body.outcome()[0], episode.id
        random_successes.append(random_body.outcome()[0])
    assert np.mean(goal_visibility) <= 0.3 and np.mean(random_successes) < 0.05


@pytest.mark.parametrize("number", [0, 101, 200, 649])
def test_fixed_episodes_match_generator(world, number):
    assert generate_episode("test", number, world.stage) == generate_split_episodes("test", [number], None)[0]


def test_training_episodes_use_training_scenes(world):
    assert [episode.scene[:6] for episode in generate_split_episodes("train", [0, 200], world.stage)] == ["train-"] * 2


def test_objectnav_episode_ends_at_step_limit(world):
    body, steps = world.spawn(EPISODES[0], None), 0
    while not body.finished:
        body.step("left")
        steps += 1
    assert (steps, body.outcome()[0]) == (MAX_STEPS, False)
