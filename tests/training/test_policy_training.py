"""Training of the policy by imitation and by PPO."""

import csv

import numpy as np
import pytest
import torch

import navstress
from navstress.agents.policy.agent import get_default_weights_path
from navstress.agents.policy.model import PolicyModel
from navstress.core.errors import InputError
from navstress.core.robot import STRETCH
from navstress.sim.bodies.base import SimBody
from navstress.sim.world import SimWorld
from navstress.tasks.episodes import task_episodes
from navstress.training.policy import dagger, ppo, rollout_collector
from navstress.training.policy.dagger_expert import DaggerExpert
from navstress.training.policy.pipelines import RlTrainingSettings, train_rl_policy
from navstress.workflows import training

TINY_SETTINGS = {
    "homes": 1,
    "validation_homes": 1,
    "validation_episodes": 1,
    "encoder": {"arrangements": 2, "steps": 40, "batch": 8},
    "imitation": {"rounds": 4, "lanes": 3, "updates": 8, "batch": 4},
}


def read_column(path, name):
    with path.open() as file:
        return np.array([float(row[name]) for row in csv.DictReader(file)])


@pytest.mark.parametrize("task", ["objectnav", "fetch", "roomvisit"])
def test_dagger_expert_succeeds_by_exploring(task):
    world, inefficient_count = SimWorld(STRETCH), 0
    for episode in task_episodes(task, STRETCH, range(10), world.stage, homes=["train-1", "train-2"]):
        expert, action = DaggerExpert(body := world.spawn(episode, None)), "stop"
        while not body.finished:
            body.step(action := expert.select_action(None, action))
        success, metrics = body.outcome()
        assert success
        inefficient_count += metrics["sel"] < 0.7
    assert inefficient_count or task == "roomvisit"  # It explores, unlike the shortest-path expert.


def test_gae_matches_worked_example():
    # Environment 0 succeeds at its second step, environment 1 fails at its first, and environment 2 is truncated.
    played = torch.tensor([[1, 1, 0], [1, 0, 0], [1, 1, 1]]).bool()
    batch = {
        "played": played,
        "ended": torch.tensor([True, True, False]),
        "success": torch.tensor([True, False, False]),
    }
    values = torch.tensor([[0.2, 0.6, 9], [0.3, 9, 9], [0.1, 0.4, 0.6]])
    expected = [[(0.3 - 0.2) + 0.25 * 0.4, 0.4, 0], [-0.3, 0, 0], [(0.2 - 0.1) + 0.25 * -0.1, 0.3 - 0.4, 0]]
    torch.testing.assert_close(ppo.compute_gae(batch, values, 0.5, 0.5), torch.tensor(expected))


@pytest.mark.usefixtures("skip_html_report")
def test_policy_training_resumes_and_validates(tmp_path, monkeypatch):
    collect_rollouts, rounds = rollout_collector.RolloutCollector.collect_rollouts, []

    def interrupt_once(self, round_index, *probabilities):
        rounds.append(round_index)
        if rounds == [0, 1, 2, 3]:
            raise KeyboardInterrupt
        return collect_rollouts(self, round_index, *probabilities)

    def run_short_episodes(**options):
        """The barely trained policy would otherwise wander for up to 1,000 steps."""
        monkeypatch.setattr(SimBody, "finished", property(lambda body: body.stopped or body.steps >= 30))
        return navstress.run(workers=0, **options)

    monkeypatch.setattr(dagger, "CHECKPOINT_INTERVAL", 2)
    monkeypatch.setattr(rollout_collector.RolloutCollector, "collect_rollouts", interrupt_once)
    monkeypatch.setattr(training, "run", run_short_episodes)
    with pytest.raises(KeyboardInterrupt):
        navstress.train("policy", tmp_path, TINY_SETTINGS)
    assert [*navstress.train("policy", tmp_path, TINY_SETTINGS)] == ["objectnav", "fetch", "roomvisit"]
    assert rounds == [0, 1, 2, 3, 2, 3]
    for stage, loss in (("reader", "aim"), ("encoder", "depth"), ("imitation", "action loss")):
        losses = read_column(tmp_path / f"{stage}.csv", loss)
        assert losses[-1] < 0.9 * losses[0] and (tmp_path / f"{stage}.png").stat().st_size
    with pytest.raises(InputError, match="other settings"):
        navstress.train("policy", tmp_path, TINY_SETTINGS | {"imitation.rounds": 5})


def test_ppo_follows_planted_reward_with_frozen_encoder(tmp_path, monkeypatch):
    left, collect_rollouts, segments = (
        STRETCH.actions.index("left"),
        rollout_collector.RolloutCollector.collect_rollouts,
        [],
    )

    def repeat_first_round(self, round_index):
        segments.append(segments[0] if segments else collect_rollouts(self, round_index)[0])
        return segments[0], {}

    monkeypatch.setattr(rollout_collector.RolloutCollector, "collect_rollouts", repeat_first_round)
    monkeypatch.setattr(ppo, "compute_gae", lambda batch, *_: (batch["action"] == left).float())
    settings = {"rounds": 3, "critic_rounds": 1, "lanes": 3}
    weights = train_rl_policy(RlTrainingSettings(homes=1, validation_homes=1, reinforcement=settings), tmp_path)
    before, after = map(PolicyModel.load, (get_default_weights_path("policy"), weights))
    batch = rollout_collector.to_segment_tensors(segments[0])
    old, new = (
        model.actor(batch["features"], batch["state"])[0].softmax(-1)[batch["played"]] for model in (before, after)
    )
    assert new[:, left].mean() > 1.05 * old[:, left].mean()
    torch.testing.assert_close(after.encoder.state_dict(), before.encoder.state_dict())
    assert read_column(tmp_path / "reinforcement.csv", "KL")[0] < 1e-4  # The collecting policy is the trained one.
