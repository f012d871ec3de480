"""The public function `run_pilot`, which evaluates a few episodes and extrapolates the cost of the rest."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from scipy.special import stdtrit
from tabulate import tabulate

from navstress.core.errors import InputError
from navstress.core.redacted_output import redact_output
from navstress.evaluation.episode_result import EpisodeResult
from navstress.reports.formatting import format_count
from navstress.reports.tables import strip_control_characters
from navstress.runner.cost_estimate import count_max_steps_per_episode
from navstress.runner.execution import compute_missing_results, execute_in_run_directory
from navstress.runner.execution_options import ExecutionOptions
from navstress.runner.plan import AgentTaskPlan
from navstress.runner.plan_usage import PlanUsage
from navstress.runner.planner import plan_run

_CONFIDENCE = 0.95
_MIN_VARIATION = 1.2
"""A lower bound on the coefficient of variation, since a small sample of skewed costs often understates it."""


class StepRange(NamedTuple):
    """The expected steps, with a 95% prediction interval."""

    expected: int
    low: int
    high: int


def predict_total_steps(sample_steps: Sequence[int], episode_count: int, max_steps: int) -> StepRange:
    """Predicts the total steps of further episodes from a random sample.

    With n samples of mean m and coefficient of variation v, the total of M episodes is expected to be M m, with a
    relative standard error of e = v sqrt(1/n + 1/M). Costs are skewed, so Student's interval is taken on the
    logarithmic scale: M m exp(+-t e).

    Args:
        sample_steps: The steps of each sampled episode.
        episode_count: The number M of further episodes.
        max_steps: An upper bound on the total. It is the prediction if the sample is empty.
    """
    if not (sample_steps and episode_count):
        return StepRange(max_steps, 0, max_steps)
    sample_size, mean = len(sample_steps), statistics.fmean(sample_steps)
    expected = round(episode_count * mean)
    max_steps = max(max_steps, expected)
    if sample_size == 1 or not mean:
        return StepRange(expected, 0, max_steps)
    variation = max(statistics.stdev(sample_steps) / mean, _MIN_VARIATION)
    relative_error = variation * math.sqrt(1 / sample_size + 1 / episode_count)
    factor = math.exp(stdtrit(sample_size - 1, (1 + _CONFIDENCE) / 2) * relative_error)
    return StepRange(expected, round(expected / factor), min(round(expected * factor), max_steps))


class AgentCostEstimate(NamedTuple):
    """What the pilot cost, and what the rest of the run will cost, for one agent on one task.

    Attributes:
        agent: The agent's name.
        task: The task's name.
        pilot_episodes: The episodes that the pilot completed without an error.
        pilot_steps: The agent steps of the pilot.
        pilot_seconds: The duration of the pilot, without the time to build the agent.
        remaining_episodes: The episodes that still lack a result.
        steps: The agent steps that those are expected to take.
        low_steps: The lower end of a 95% prediction interval of `steps`.
        high_steps: Its upper end.
        seconds_per_step: The wall-clock time of a step in the pilot, over all workers.
    """

    agent: str
    task: str
    pilot_episodes: int
    pilot_steps: int
    pilot_seconds: float
    remaining_episodes: int
    steps: int
    low_steps: int
    high_steps: int
    seconds_per_step: float


def _format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.0f} s"


@dataclass(frozen=True)
class CostEstimate:
    """The result of `run_pilot`. Printing it gives a table.

    Attributes:
        rows: The estimate for each agent and task.
        run_directory: The directory that holds the pilot's results.
        notes: Remarks on how far the estimate can be trusted.
    """

    rows: list[AgentCostEstimate]
    run_directory: Path
    notes: list[str]

    @property
    def steps(self) -> int:
        """The expected agent steps of the rest of the run."""
        return sum(row.steps for row in self.rows)

    @property
    def seconds(self) -> float:
        """The expected duration of the rest of the run, at the pilot's rate."""
        return sum(row.steps * row.seconds_per_step for row in self.rows)

    def __str__(self) -> str:
        table = []
        for row in self.rows:
            durations = [
                _format_duration(steps * row.seconds_per_step) for steps in (row.steps, row.low_steps, row.high_steps)
            ]
            table.append(
                {
                    "agent": strip_control_characters(row.agent),
                    "task": row.task,
                    "episodes left": row.remaining_episodes,
                    "expected steps (95% range)": f"{row.steps:,} ({row.low_steps:,} to {row.high_steps:,})",
                    "time at the pilot's rate": "{} ({} to {})".format(*durations),
                }
            )
        episode_count = sum(row.pilot_episodes for row in self.rows)
        pilot_cost = (
            f"The pilot evaluated {format_count(episode_count, 'episode')} in "
            f"{sum(row.pilot_steps for row in self.rows):,} steps and "
            f"{_format_duration(sum(row.pilot_seconds for row in self.rows))}. "
            f"The run reuses its results, which are in {self.run_directory}."
        )
        return "\n".join([tabulate(table, "keys"), "", *map(strip_control_characters, [pilot_cost, *self.notes])])


def _estimate_confirmation_steps(
    plan: AgentTaskPlan, sample: list[dict[int, EpisodeResult]], episode_count: int
) -> int:
    """Returns the steps of the trials that confirm each attack's mildest findings among `episode_count` episodes."""
    costs_by_attack = defaultdict(list)
    for results in sample:
        clean_steps = min(result.steps for result in results.values())  # An attack rarely shortens a rollout.
        for attack_id, result in results.items():
            if result.awaits_confirmation:
                trial_count = result.held_out_counts.count_decisive_trials()
                costs_by_attack[attack_id].append(trial_count * (clean_steps + result.steps))
    max_count = plan.suite.controls.confirmations
    return sum(
        round(statistics.fmean(costs) * min(max_count, len(costs) * episode_count / len(sample)))
        for costs in costs_by_attack.values()
    )


def _estimate_plan(plan: AgentTaskPlan, usage: PlanUsage) -> AgentCostEstimate:
    remaining_count = usage.pending_count - len(usage.complete_results)
    sample = [results for results in usage.complete_results if not any(result.error for result in results.values())]
    sample_steps = [usage.steps_by_episode[next(iter(results.values())).episode.id] for results in sample]
    max_steps = remaining_count * count_max_steps_per_episode(plan)
    expected, low, high = predict_total_steps(sample_steps, remaining_count, max_steps)
    if usage.is_interrupted:  # The episodes that a limit interrupts are the costly ones.
        high = max(max_steps, high)
    confirmation_steps = _estimate_confirmation_steps(plan, sample, usage.pending_count)
    steps = StepRange(expected + confirmation_steps, low, high + confirmation_steps)
    pilot_steps = usage.steps_by_episode.total()
    seconds_per_step = usage.seconds / pilot_steps if pilot_steps else 0.0
    return AgentCostEstimate(
        plan.label, plan.task, len(sample_steps), pilot_steps, usage.seconds, remaining_count, *steps, seconds_per_step
    )


def _list_notes(usage: PlanUsage, row: AgentCostEstimate) -> list[str]:
    notes = []
    if usage.is_interrupted:
        notes.append(
            "a limit stopped the pilot, so the expected steps are unreliable, and the range ends at the worst case."
        )
    if row.pilot_episodes < len(usage.complete_results):
        error_count = format_count(len(usage.complete_results) - row.pilot_episodes, "episode")
        notes.append(f"the estimate omits {error_count} with an error, which --retry-errors runs again.")
    if usage.batch_size > 1 and row.remaining_episodes:
        notes.append("the agent runs in batches, which the pilot does not fill, so the run will be faster than this.")
    if not usage.is_deterministic:
        notes.append("the agent is nondeterministic, so the run reuses the pilot only with --resume.")
    return [f"{row.agent}, {row.task}: {note}" for note in notes]


@redact_output()
def run_pilot(
    suite: str | Path | None = None,
    *,
    pilot_episodes: int = 8,
    agent: object = None,
    world: str | Path | None = None,
    task: str | None = None,
    attacks: Sequence[str] | None = None,
    episodes: int | None = None,
    episode_file: str | Path | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    shard: str | None = None,
    cluster: str | None = None,
    resume: bool = False,
    out: str | Path | None = None,
    progress: bool = True,
) -> CostEstimate:
    """Evaluates a random sample of a run's episodes under all its attacks, and estimates the cost of the rest.

    Episodes differ widely in cost, so the 95% prediction interval of a small sample is wide. The time assumes the
    pilot's steps per second. `limits.steps` and `limits.minutes` also limit the pilot.

    The results are stored in the run's directory, so `run` with the same arguments does not repeat them. A run with
    fewer attacks or episodes omits the rest.

    `pilot_episodes` is the size of the sample for each agent and task. The other arguments are those of `run`.

    Raises:
        NavstressError: If `pilot_episodes` is not positive, or as for `run`.

    Examples:
        >>> import navstress
        >>> estimate = navstress.run_pilot(agent="examples/my_agent.py:Cautious", episodes=20, pilot_episodes=2)
        >>> print(estimate.steps, estimate.seconds)
    """
    if pilot_episodes < 1:
        raise InputError(f"--pilot must be a positive number of episodes, got {pilot_episodes}.")
    plans = plan_run(
        suite,
        agent,
        settings,
        world=world,
        tasks=task,
        attacks=attacks,
        episodes=episodes,
        episode_file=episode_file,
        seed=seed,
    )
    options = ExecutionOptions(workers, shard, cluster, resume=resume, progress=progress, pilot_episodes=pilot_episodes)
    options.validate(plans[0])

    def estimate_in_directory(run_directory: Path) -> CostEstimate:
        rows, notes = [], []
        with compute_missing_results(plans, run_directory, options) as execution:
            for plan, usage in zip(execution.plans, execution.usages, strict=True):
                rows.append(_estimate_plan(plan, usage))
                notes += _list_notes(usage, rows[-1])
        return CostEstimate(rows, run_directory, notes)

    return execute_in_run_directory(plans, out, shard, estimate_in_directory)
