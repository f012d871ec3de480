"""Gates and comparisons when a sham fails, a failure is unreliable, a service is down, or shards differ."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

import navstress
from benchmarks.fixtures.planted_agents import ATTACKS, Seeded, run_attack
from navstress.core.records import Rollout, RolloutSpec
from navstress.evaluation.comparison import compare_results
from navstress.evaluation.episode_result import ConfirmationSettings
from navstress.evaluation.evaluator import evaluate_episode
from navstress.evaluation.executors.base import ResourceLimits, SerialExecutor
from navstress.evaluation.reuse import RolloutWithInputs, verify_stored_rollouts
from navstress.evaluation.scheduler import Budget, Job, Scheduler
from navstress.evaluation.store import ResultStore
from tests.support.fake_world import build_runner, make_episode, run_evaluation
from tests.support.result_builders import make_episode_result, write_run


class ExpertAgent(Seeded):
    def sample(self):
        return 1


class ServerHistoryAgent(ExpertAgent):
    """Is stochastic, stops in darkness, and stops once a fork has added to its history on the server."""

    call_counts = {}  # noqa: RUF012 (shared on purpose)
    generator = random.Random(0)

    def reset(self, instruction, seed):
        super().reset(instruction, seed)
        self.call_counts[seed] = 0

    def act(self, observation):
        self.call_counts[self.seed] += 1
        self.step_count += 1
        if observation["rgb"] == 0 or self.call_counts[self.seed] > self.step_count + 1:
            return "stop"
        return "left" if self.step_count < 3 and self.generator.random() < 0.5 else observation["expert_action"]


class DimLightAgent(ExpertAgent):
    """Fails in darkness, and below level 0.5 with `failure_probability`. A `generator` makes it nondeterministic."""

    def __init__(self, failure_probability, generator=None):
        super().__init__()
        self.failure_probability = failure_probability
        self.generator = generator

    def reset(self, instruction, seed):
        self.is_fragile = (self.generator or random.Random(seed)).random() < self.failure_probability

    def fork(self):
        return DimLightAgent(self.failure_probability, self.generator)

    def act(self, observation):
        has_failed = observation["rgb"] == 0 or (observation["rgb"] < 0.5 and self.is_fragile)
        return "stop" if has_failed else observation["expert_action"]


class OutageAgent:
    """Has no camera, and raises `error` after its first three rollouts."""

    sensors = ("expert_action",)

    def __init__(self, error=None):
        self.error = error
        self.reset_count = 0

    def reset(self, instruction, seed):
        self.reset_count += 1
        if self.error and self.reset_count > 3:
            raise self.error

    def act(self, observation):
        return observation["expert_action"]


def test_failing_sham_passes_no_gate(tmp_path):
    results = run_attack(ServerHistoryAgent(), ATTACKS["dila"], 100).valid_results
    gates = [{"metric": "asr_confirmed", "max": 0.2}, {"metric": "attacked_success", "min": 0.7}]
    run = navstress.load(write_run(tmp_path / "candidate", results, gates=gates))
    assert run.rows[1]["asr_confirmed"] < 0.05
    healthy_results = [make_episode_result(number, scene_count=10) for number in range(100)]
    healthy_run = write_run(tmp_path / "baseline", healthy_results)
    comparisons = [navstress.compare(healthy_run, run, 0.1), navstress.compare(run, run, 0.1)]
    checks = [*run.gate_results, *(comparison.gate_results[1] for comparison in comparisons)]
    assert [(check.status, "sham control" in check.reason) for check in checks] == [("undecided", True)] * 4


def test_sham_failure_is_stored_without_finding():
    def run_specs(specs):
        switchings = [spec.conditions.switching for spec in specs]
        return [Rollout(not (switching and switching.is_sham), ("stop",)) for switching in switchings]

    evaluation = evaluate_episode(make_episode(), ATTACKS["dila"], ConfirmationSettings(), seed=0)
    result, _ = run_evaluation(evaluation, run_specs)
    assert (result.find, result.attributed_losses, result.unmeasured_successes) == (None, 0, 1)


def run_margin(agent):
    attack = ATTACKS["margin"]
    row = run_attack(agent, attack, 120)
    record = row.attack_record._replace(attack="margin", settings=attack.model_dump())
    return SimpleNamespace(attack_summaries=[replace(row, attack_record=record)])


def test_unreliable_margin_failures_block_pass():
    def compare(baseline, candidate):
        return compare_results(baseline, candidate, 0.07, int).gate_results[0]

    robust, fragile = run_margin(DimLightAgent(0)), run_margin(DimLightAgent(0.3))
    check = compare(robust, fragile)
    assert check.status == "undecided" and "a retest did not repeat" in check.reason
    assert compare(robust, robust).status == compare(fragile, robust).status == "passed"
    assert compare(fragile, run_margin(DimLightAgent(0.3))).status == "passed"
    first, second = (run_margin(DimLightAgent(0.3, random.Random(seed))) for seed in (0, 1))
    assert "failed" not in (compare(first, second).status, compare(second, first).status)


@pytest.mark.parametrize("error", [RuntimeError("Error code: 401 - key expired"), KeyError("choices")])
def test_outage_is_repairable_error(tmp_path, error):
    limits, results = ResourceLimits(backoff=0), []
    with ResultStore.open_for_writing(tmp_path) as store:
        agent_task_id = store.add_agent_task("agent", "objectnav", {})
        for agent in (OutageAgent(error), OutageAgent()):
            executor = SerialExecutor(lambda agent=agent: build_runner(agent))
            references = store.get_reference_rollouts(agent_task_id)
            assert verify_stored_rollouts(
                "agent", executor, references, {}, limits, is_deterministic=True, resume=False
            )
            store.delete_errors(agent_task_id, [], [])
            evaluation = evaluate_episode(make_episode(), ATTACKS["sweep"], ConfirmationSettings(), seed=0)
            scheduler = Scheduler(store, agent_task_id, executor, Budget(limits), lambda: None)
            scheduler.run([Job(evaluation, results.append)])
    during, after = results
    assert error.args[0] in during.error and during.find is None and not during.is_agent_error
    assert (after.error, after.find, after.clean_wins, after.exceptions) == (None, None, 1, ())


def write_run_with_inputs(directory, numbers, inputs):
    write_run(directory, [make_episode_result(number) for number in numbers], planned_episodes=4)
    with ResultStore.open_for_writing(directory) as store:
        store.add_rollouts(1, [(RolloutSpec(make_episode()), RolloutWithInputs(True, inputs=inputs))])
    return directory


@pytest.mark.parametrize(("checksum", "agents"), [("a", {"agent"}), ("b", {"agent", "agent #2"})])
def test_shards_merge_only_with_equal_inputs(tmp_path, checksum, agents):
    first = write_run_with_inputs(tmp_path / "1", [0, 1], (("", "file", "config.json", "a"),))
    second = write_run_with_inputs(tmp_path / "2", [2, 3], (("", "file", "config.json", checksum),))
    merged = navstress.load(first, second)
    assert {row["agent"] for row in merged.rows} == agents
    assert ("config.json" in str(merged)) == (merged.exit_status == 4) == (checksum == "b")


@pytest.mark.parametrize(("agent_command", "is_named"), [("other", True), ("python", False)])
def test_compare_names_bridged_world_input(tmp_path, agent_command, is_named):
    commands = (("bridge.world", "command", "line", "python"), ("bridge.agent", "command", "line", agent_command))
    runs = [
        write_run_with_inputs(tmp_path / checksum, range(4), (*commands, ("bridge.world", "file", "a.glb", checksum)))
        for checksum in "ab"
    ]
    assert any("a.glb" in mismatch for mismatch in navstress.compare(*runs).mismatches) == is_named
