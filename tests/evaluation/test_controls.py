"""The sham control, identical trials, the agent's exceptions and the step limit."""

import urllib.error
from dataclasses import replace

import pytest

from benchmarks.fixtures.fake_body import FakeBody
from benchmarks.fixtures.planted_agents import (
    AGENTS,
    ATTACKS,
    BatchedGlobal,
    ExternalState,
    LampCorridor,
    Seeded,
    run_attack,
)
from navstress.adapters.bridge.errors import make_remote_error
from navstress.core.records import RolloutSpec
from navstress.core.transient import is_transient
from navstress.evaluation.executors.base import ResourceLimits, SerialExecutor
from navstress.evaluation.results import Results
from navstress.evaluation.scheduler import Budget, Job, Scheduler
from navstress.evaluation.store import ResultStore
from navstress.reports.diagnostics import describe_exceptions, describe_shams, describe_withheld
from navstress.reports.formatting import format_summaries
from tests.support.fake_world import build_runner, make_episode, run_rollouts


class ExpertAgent(Seeded):
    def sample(self):
        return 1


class BatchedExpertAgent(ExpertAgent):
    act_batch = BatchedGlobal.act_batch

    def act(self, observation):
        return observation["expert_action"]


class RaisingOnceAgent(BatchedExpertAgent):
    def __init__(self, error):
        self.errors = [error]

    def act(self, observation):
        if self.errors:
            raise self.errors.pop()
        return super().act(observation)


def run_scheduler(directory, agent, trials, **limits):
    def request_trials():
        return (yield trials)

    rollouts, budget = [], Budget(ResourceLimits(backoff=0, **limits))
    with ResultStore.open_for_writing(directory) as store:
        agent_task_id = store.add_agent_task("agent", "objectnav", {})
        scheduler = Scheduler(store, agent_task_id, SerialExecutor(lambda: build_runner(agent)), budget, lambda: None)
        scheduler.run([Job(request_trials(), rollouts.extend)])
    return rollouts, budget


@pytest.mark.parametrize("agent_class", AGENTS)
def test_dila_asr_excludes_sham_losses(agent_class):
    row = run_attack(agent_class(), ATTACKS["dila"], 30)
    assert row.error_count == 0
    assert row.estimate_rate("asr_confirmed").low == 0
    assert row.estimate_rate("asr_confirmed").value < 0.15
    assert row.estimate_rate("attacked_success").value > 0.5
    weak_row = run_attack(agent_class(dim_action="right"), ATTACKS["sweep"], 10)
    assert weak_row.estimate_rate("asr_confirmed").low > 0.5


@pytest.mark.parametrize("attack", ["blackout", "lamp-blackout", "random-blackout"])
@pytest.mark.parametrize("agent_class", AGENTS)
def test_blackouts_find_planted_stop(agent_class, attack):
    row = run_attack(agent_class(dim_action="stop"), ATTACKS[attack], 10)
    assert row.estimate_rate("asr_confirmed").low > 0


def test_sham_spares_seeded_agent():
    def count_sham_losses(agent):
        results = run_attack(agent, ATTACKS["dila"], 20).valid_results
        return [result.clean_wins - result.sham_wins for result in results if result.sham_wins is not None]

    assert set(count_sham_losses(Seeded(dim_action="right"))) == {0}
    assert sum(count_sham_losses(ExternalState())) > 3
    assert "forks share state" in next(describe_shams([run_attack(ExternalState(), ATTACKS["dila"], 20)]))


def test_summary_names_camera_range_and_baseline():
    def rename_row(row, attack):
        agent_task = row.agent_task._replace(identity={"camera": {"lamp_kelvin": 2200}})
        return replace(row, attack_record=row.attack_record._replace(attack=attack, agent_task=agent_task))

    results = Results([])
    results.attack_summaries = [
        rename_row(run_attack(ExpertAgent(dim_action="right"), ATTACKS.get(name), 3), name)
        for name in ("clean", "sweep", "dila", "lamps-off")
    ]
    (paragraph,) = format_summaries(results)
    assert paragraph.startswith("With camera.lamp_kelvin=2200, agent succeeds in 3 of 3 episodes")
    assert "from 1x to 2x light, but they are too few" in paragraph
    assert "Lamps off throughout removes 100% with no switching, and also fails 3 of the 3 episodes" in paragraph


def test_corrupting_fork_is_error():
    class ForkCorruptedAgent(ExpertAgent):
        is_corrupt = False

        def fork(self):
            ForkCorruptedAgent.is_corrupt = True
            return super().fork()

        def act(self, observation):
            return "stop" if self.is_corrupt else super().act(observation)

    assert (
        "forks share state"
        in run_attack(ForkCorruptedAgent(), ATTACKS["dila"], 1).attack_record.episode_results[0].error
    )


def test_identical_trials_withhold_rates():
    class FixedStartWorld(LampCorridor):
        capabilities = frozenset({"relight"})

        def spawn(self, episode, nudge_seed):
            return FakeBody(episode.start)

    row = run_attack(ExpertAgent(dim_action="right"), ATTACKS["lamps-off"], 4, world=FixedStartWorld())
    summary = row.to_dict()
    assert (summary["asr_confirmed"], summary["attacked_success"], summary["confirmed_finds"]) == (None, None, 0)
    assert "identical in 4" in summary["withheld"] and "withheld" in next(describe_withheld([row]))
    assert row.compute_counts("attacked_success", count_errors_as_failures=True).estimate_rate() is None
    assert run_attack(ExpertAgent(dim_action="right"), ATTACKS["lamps-off"], 4).to_dict()["asr_confirmed"] == 1


def test_exception_is_failure_at_its_level():
    class DarkCrashingAgent(ExpertAgent):
        def act(self, observation):
            if observation["rgb"] == 0:
                raise ValueError("unparsable reply")
            return super().act(observation)

    row = run_attack(DarkCrashingAgent(), ATTACKS["sweep"], 2)
    assert (
        row.compute_success_curve()[0].value,
        row.compute_success_curve()[0.5].value,
        row.to_dict()["asr_confirmed"],
    ) == (0, 1, 1)
    assert "4 at light level 0)" in next(describe_exceptions([row]))


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ConnectionResetError(), True),
        (urllib.error.HTTPError("url", 503, "Unavailable", {}, None), True),
        (urllib.error.HTTPError("url", 400, "Bad Request", {}, None), False),
        (RuntimeError("429 Client Error: Too Many Requests"), True),
        (RuntimeError("Error code: 401 - key expired"), True),
        (RuntimeError("Error code: 404 - model not found"), True),
        (urllib.error.HTTPError("url", 402, "Payment Required", {}, None), True),
        (urllib.error.HTTPError("url", 403, "Forbidden", {}, None), True),
        (MemoryError(), True),
        (make_remote_error(["OutOfMemoryError", "RuntimeError"], "Tried to allocate 2 GiB", ""), True),
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), True),
        (ValueError("No action in: CUDA out of memory"), False),
        (ValueError("No action in: HTTP 503"), False),
        (make_remote_error(["APITimeoutError", "Exception"], "Request timed out.", ""), True),
        (make_remote_error(["APIStatusError", "Exception"], "Error code: 529", ""), True),
        (make_remote_error(["ValueError", "Exception"], "unparsable reply", ""), False),
    ],
)
def test_is_transient_classifies_errors(error, expected):
    assert is_transient(error) == expected


def test_scheduler_retries_only_transient_errors(tmp_path):
    (retried,), _ = run_scheduler(tmp_path / "a", RaisingOnceAgent(TimeoutError()), [RolloutSpec(make_episode())])
    (crashed,), _ = run_scheduler(tmp_path / "b", RaisingOnceAgent(ValueError()), [RolloutSpec(make_episode())])
    assert (retried.success, retried.retry_count) == (True, 1)
    assert (crashed.success, crashed.retry_count, crashed.is_agent_error) == (False, 0, True)


def test_stochastic_batch_exception_counts_once():
    rollouts = run_rollouts(RaisingOnceAgent(ValueError()), [RolloutSpec(make_episode(index)) for index in range(4)])
    assert sorted(rollout.is_agent_error for rollout in rollouts) == [False, False, False, True]


def test_step_limit_bounds_batched_agent(tmp_path):
    calls = []

    class CallCountingAgent(BatchedExpertAgent):
        def act(self, observation):
            calls.append(None)
            return super().act(observation)

    _, budget = run_scheduler(
        tmp_path, CallCountingAgent(), [RolloutSpec(make_episode(index)) for index in range(20)], steps=6
    )
    assert len(calls) == budget.steps == 8  # two rollouts of 4 steps
