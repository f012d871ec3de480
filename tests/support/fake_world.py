"""A minimal world in which the goal is 1 m straight ahead, and helpers that evaluate attacks in it."""

import numpy as np

from benchmarks.fixtures.fake_body import FakeBody
from navstress.core.agent_runner import AgentRunner
from navstress.core.records import Episode, Pose
from navstress.core.robot import HABITAT_2022
from navstress.core.rollout import BatchedRolloutRunner
from navstress.evaluation.episode_result import ConfirmationSettings
from navstress.evaluation.executors.base import WorkerInfo
from navstress.evaluation.stored_records import AgentTaskRecord, AttackRecord
from tests.support.rollouts import run_trials
lazy from navstress.evaluation.attack_summary import AttackSummary
lazy from navstress.evaluation.evaluator import evaluate_episode


def make_episode(number=0, scene_count=10):
    """Returns an ObjectNav episode. Consecutive numbers cycle through `scene_count` scenes."""
    return Episode(f"e{number}", f"home{number % scene_count}", "tv", "Find a TV.", Pose(0, 0, 0), number)


def make_start_poses(trial):
    """Returns poses that make held-out trials differ. Trial 0 has none, so that it needs no goal distances."""
    return (Pose(0, trial.number / 100, 0),) if trial.number else ()


class FakeWorld:
    """Renders 4x4 frames whose pixel values are 100 times the light level, plus a noise of 0 or 1."""

    robot = HABITAT_2022
    sensors = ("rgb", "expert_action")
    capabilities = frozenset({"relight", "predict a pose"})
    max_lanes = 4

    def spawn(self, episode, perturbation_seed):
        offset = 0 if perturbation_seed is None else np.random.default_rng(perturbation_seed).uniform(-1e-3, 1e-3)
        return FakeBody(episode.start.ahead(offset))

    def observe(self, requests, sensors):
        observations = [self._render_observation(request) for request in requests]
        return [{sensor: observation[sensor] for sensor in sensors} for observation in observations]

    def _render_observation(self, request):
        noise = np.random.default_rng(request.noise_seed).integers(2, size=(4, 4, 3))
        rgb = (round(100 * request.level) + noise).astype(np.uint8)
        return {"rgb": rgb, "expert_action": request.body.expert_action()}


class EpisodeWorld(FakeWorld):
    """A `FakeWorld` that generates its own episodes."""

    def episodes(self, task, indices):
        return [make_episode(index) for index in indices]


def build_runner(agent):
    """Returns a rollout runner for `agent` in `FakeWorld`, and its `WorkerInfo`."""
    agent_runner = AgentRunner(agent, FakeWorld())
    worker_info = WorkerInfo(agent_runner.capabilities, agent_runner.batch_size, True, "8x8")
    return BatchedRolloutRunner(FakeWorld(), agent_runner, seed=0), worker_info


def run_rollouts(agent, trials):
    """Returns the rollout of `agent` in `FakeWorld` for each `RolloutSpec` in `trials`."""
    runner, _ = build_runner(agent)
    return run_trials(runner, trials)


def run_evaluation(evaluation, run_trials):
    """Drives an evaluation coroutine with `run_trials`, and returns its result and every trial that it requested."""
    requested_trials = []
    try:
        trials = next(evaluation)
        while True:
            requested_trials += trials
            trials = evaluation.send(run_trials(trials))
    except StopIteration as stop:
        return stop.value, requested_trials


def evaluate_scripted(attack, run_trial, **controls):
    """Evaluates `attack` on one episode, with `run_trial(trial)` in place of an agent and a world.

    Returns:
        The episode's result, and the requested trials.
    """
    evaluation = evaluate_episode(make_episode(), attack, ConfirmationSettings(**controls), seed=0, confirm=True)
    return run_evaluation(evaluation, lambda trials: [run_trial(trial) for trial in trials])


def evaluate_agent(agent, attack, episode_number=0, repeat=""):
    """Evaluates `attack` on one episode of `FakeWorld`, and returns the result and the requested trials."""
    evaluation = evaluate_episode(make_episode(episode_number), attack, ConfirmationSettings(), 0, repeat, confirm=True)
    return run_evaluation(evaluation, lambda trials: run_rollouts(agent, trials))


def summarize_results(results):
    """Returns the `AttackSummary` of a list of episode results."""
    agent_task = AgentTaskRecord("agent", "objectnav", {}, False, "8x8")
    return AttackSummary("agent", AttackRecord(agent_task, "attack", "", {}, len(results), results), {})


def evaluate_attack(agent, attack, episode_count):
    """Evaluates `attack` on `episode_count` episodes of `FakeWorld`, and returns their summary."""
    return summarize_results([evaluate_agent(agent, attack, number)[0] for number in range(episode_count)])
