"""Aggregates the episode results of one attack into rates, curves and a row of the results table."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, cast, get_args

from navstress.core.records import Conditions, Rollout, RolloutSpec
from navstress.core.replies import sum_usage
from navstress.evaluation.chance import estimate_chance_rate
from navstress.evaluation.envelope_factors import SAMPLING_ATTACK
from navstress.evaluation.episode_details import make_episode_details
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.operating_envelope import OperatingEnvelope
from navstress.evaluation.path_light import LightSummary, summarize_light
from navstress.evaluation.result_types import EpisodeDetails, RowKey, RowSummary
from navstress.evaluation.safe_levels import SafeLevels
from navstress.evaluation.sequential_bounds import BLOCK_SIZE_KEY, SequentialCounts
from navstress.evaluation.statistics import ClusteredCounts, Estimate, flatten_estimate
from navstress.evaluation.store import ResultStore
from navstress.evaluation.stored_records import CLEAN_ATTACK_NAME, AgentTaskRecord, AttackRecord
from navstress.evaluation.transfer import describe_variant

RateName = Literal["success_rate", "asr", "asr_confirmed", "attacked_success"]
"""The rates that are ratios of counts."""
ReportedRateName = Literal["success_rate", "asr", "asr_chance", "asr_confirmed", "attacked_success"]

RATES: dict[RateName, Callable[[EpisodeResult], tuple[float, float] | None]] = {
    "success_rate": lambda result: (result.success, 1),
    # Eq. 20 and 21: the fraction of clean successes that fail under attack.
    "asr": lambda result: (not result.success, 1) if result.clean_success else None,
    "asr_confirmed": lambda result: (
        (result.attributed_losses, result.clean_wins) if result.trials and not result.has_identical_trials else None
    ),
    # An episode that fails clean is never attacked. It counts as a failure, or flakiness would raise the rate.
    "attacked_success": lambda result: None if result.has_identical_trials else (result.attacked_success, 1),
}
"""Returns an episode's contribution to each rate as (numerator, denominator), or None if it does not contribute."""

HELD_OUT_RATES = ("asr_confirmed", "attacked_success")

METRICS = ("spl", "soft_spl", "distance_to_goal", "sel", "rooms_visited", "ndtw", "sdtw", "oracle_success")
"""A row has the mean of each, over the episodes whose task and world measure it."""


def _get_worst_case_counts(rate: RateName, result: EpisodeResult) -> tuple[float, float] | None:
    """Returns `RATES[rate](result)` with the unmeasured successes counted as failures."""
    counts = RATES[rate](result)
    if counts is None or rate not in HELD_OUT_RATES:
        return counts
    numerator, denominator = counts
    if rate == "asr_confirmed":
        return numerator + result.unmeasured_successes, denominator
    return result.min_attacked_success, denominator


def _compute_mean(values: list[float]) -> float | None:
    return fmean(values) if values else None


@dataclass(frozen=True)
class AttackSummary:
    """One row of the results: one attack on one agent and task.

    Attributes:
        agent: The agent's display name, which is numbered if several agents share a label.
        attack_record: The attack, with its results merged over all run directories.
        run_directories: The directory that stores each episode, by episode ID.
    """

    agent: str
    attack_record: AttackRecord
    run_directories: dict[str, Path]

    @property
    def attack(self) -> str:
        """The attack's name, or `CLEAN_ATTACK_NAME`."""
        return self.attack_record.attack

    @property
    def agent_task(self) -> AgentTaskRecord:
        """The agent and the task."""
        return self.attack_record.agent_task

    @property
    def label(self) -> str:
        """The attack's name, with its variant in parentheses."""
        variant = describe_variant(self.attack_record)
        return f"{self.attack} ({variant})" if variant else self.attack

    @cached_property
    def valid_results(self) -> list[EpisodeResult]:
        """The episode results that are not errors."""
        return [result for result in self.attack_record.episode_results if not result.error]

    @property
    def error_count(self) -> int:
        """The number of episodes that ended in an error."""
        return len(self.attack_record.episode_results) - len(self.valid_results)

    @property
    def pending_count(self) -> int:
        """The number of planned episodes that have neither a result nor an error."""
        planned_count = self.attack_record.planned_count
        return planned_count - sum(
            result.episode.number < planned_count for result in self.attack_record.episode_results
        )

    @cached_property
    def withheld_reason(self) -> str | None:
        """Why `asr_confirmed` and `attacked_success` have no value, if they are withheld."""
        episode_count = sum(result.has_identical_trials for result in self.valid_results)
        if not episode_count:
            return None
        return (
            f"the held-out trials were identical in {episode_count} of the episodes with a finding, so they confirm "
            "nothing; the world must vary the start pose between trials (nudge_seed, or Gymnasium's nudge option)"
        )

    @property
    def unmeasured_reason(self) -> str | None:
        """Why part of the success under attack is unmeasured, or None if the sham control removes none."""
        unmeasured_count = sum(result.unmeasured_successes for result in self.valid_results)
        if unmeasured_count <= 0:
            return None
        clean_count = sum(result.clean_wins for result in self.valid_results)
        return (
            f"the sham control alone removes {unmeasured_count} of {clean_count} held-out successes, so the attack "
            "cannot measure them; use an attack without lookahead, such as lamps-off or blackout, or give the agent "
            "a fork() that copies all of its state"
        )

    @property
    def exceptions(self) -> Counter[tuple[str, str]]:
        """The number of rollouts in which the agent raised, by conditions and message."""
        counts = Counter[tuple[str, str]]()
        for result in self.attack_record.episode_results:
            counts.update({(conditions, message): count for conditions, message, count in result.exceptions})
        return counts

    @property
    def retries(self) -> Counter[str]:
        """The number of discarded attempts, by conditions."""
        return sum((Counter(dict(result.retries)) for result in self.attack_record.episode_results), Counter())

    @property
    def usage(self) -> dict[str, float]:
        """The totals of what the agent's model used in the rollouts of `total_steps`, such as `model_calls`."""
        return sum_usage(*(result.usage for result in self.attack_record.episode_results))

    @cached_property
    def envelope(self) -> OperatingEnvelope | None:
        """The success against each everyday factor, or None unless it is a row of `everyday-random` with results."""
        if self.attack != SAMPLING_ATTACK or not any(result.samples for result in self.valid_results):
            return None
        return OperatingEnvelope(self.attack_record.episode_results, self.agent_task.identity.get(BLOCK_SIZE_KEY))

    def aggregate_counts(self, entries: Iterable[tuple[str, float, float]], is_signed: bool = False) -> ClusteredCounts:
        """Returns `entries` by scene, with intervals that allow for early stopping in a sequential comparison."""
        counts = ClusteredCounts.from_episodes(entries)
        block_size = self.agent_task.identity.get(BLOCK_SIZE_KEY)
        return replace(SequentialCounts.from_counts(counts, block_size) if block_size else counts, is_signed=is_signed)

    def compute_counts(
        self, rate: RateName, count_errors_as_failures: bool = False, count_unmeasured_as_failures: bool = False
    ) -> ClusteredCounts:
        """Returns the numerator and the denominator of a rate in each scene.

        Args:
            rate: The rate. The clean row has only `success_rate`.
            count_errors_as_failures: Whether an error counts as the worst outcome. Otherwise only an exception of
                the agent in the clean rollout counts, as a clean failure.
            count_unmeasured_as_failures: Whether the successes that the sham control removes count against the agent.
        """
        if self.withheld_reason and rate in HELD_OUT_RATES:
            return self.aggregate_counts([])
        has_rate = rate == "success_rate" or self.attack != CLEAN_ATTACK_NAME
        results = list(self.valid_results) if has_rate else []
        if count_errors_as_failures:
            # The worst outcome succeeds in every clean trial and in no attacked one.
            trial_count = max((result.trials for result in results), default=1)
            results += [
                EpisodeResult(result.episode, clean_success=True, trials=trial_count, clean_wins=trial_count)
                for result in self.attack_record.episode_results
                if result.error
            ]
        elif has_rate:
            results += [result for result in self.attack_record.episode_results if result.is_agent_error]
        uses_worst_case = count_unmeasured_as_failures and self.unmeasured_reason
        entries = []
        for result in results:
            counts = _get_worst_case_counts(rate, result) if uses_worst_case else RATES[rate](result)
            if counts:
                entries.append((result.episode.scene, *counts))
        return self.aggregate_counts(entries, is_signed=rate == "asr_confirmed")

    @cached_property
    def _chance_rate(self) -> Estimate | None:
        return estimate_chance_rate(self.valid_results)

    def estimate_rate(self, rate: ReportedRateName) -> Estimate | None:
        """Returns `rate` with its 95% interval, or None if the row does not have it."""
        return self._chance_rate if rate == "asr_chance" else self.compute_counts(rate).estimate_rate()

    def compute_success_curve(self) -> dict[float, Estimate]:
        """Returns the success rate at each level of a sweep, in ascending order of level."""
        entries = defaultdict(list)
        for result in self.valid_results:
            for level, success in result.survey:
                entries[level].append((result.episode.scene, success, 1))
        rates = {level: self.aggregate_counts(entries[level]).estimate_rate() for level in sorted(entries)}
        return {level: rate for level, rate in rates.items() if rate}

    def summarize_level_light(self, level: float) -> LightSummary | None:
        """Returns the light of the episodes with all lamps at `level`, or None if the world does not report it."""
        return summarize_light(self.valid_results, Conditions(level))

    def compare_levels(self, level: float, reference_level: float, fraction: float = 1.0) -> ClusteredCounts:
        """Returns a sweep's paired differences: success at `level` minus `fraction` of that at `reference_level`."""
        surveys = [(result.episode.scene, dict(result.survey)) for result in self.valid_results if result.survey]
        return self.aggregate_counts(
            (scene, survey[level] - fraction * survey[reference_level], 1)
            for scene, survey in surveys
            if level in survey and reference_level in survey
        )

    @cached_property
    def safe_levels(self) -> SafeLevels:
        """The levels of a sweep that keep 90% of the clean success."""
        return SafeLevels(self.compute_success_curve(), self.compare_levels)

    def compute_confirmed_asr_curve(self, measure: Callable[[EpisodeResult], float]) -> dict[float, float]:
        """Returns the cumulative `asr_confirmed` at each value of `measure`, which gives a finding's size or cost."""
        results = [result for result in self.valid_results if result.trials]
        clean_count = sum(result.clean_wins for result in results)
        if self.withheld_reason or not clean_count:
            return {}
        loss_count = 0
        curve = {}
        for result in sorted((result for result in results if result.find), key=measure):
            loss_count += result.attributed_losses
            curve[measure(result)] = max(loss_count / clean_count, 0.0)
        return curve

    def load_rollouts(self, specs: Sequence[RolloutSpec]) -> list[Rollout | None]:
        """Returns the stored rollout of each of `specs`, or None. Each run directory is opened once."""
        agent_task = self.agent_task
        indices_by_directory = defaultdict(list)
        for index, spec in enumerate(specs):
            indices_by_directory[self.run_directories[spec.episode.id]].append(index)
        rollouts: dict[int, Rollout | None] = {}
        for run_directory, indices in indices_by_directory.items():
            with ResultStore.open_for_reading(run_directory) as store:
                agent_task_id = store.find_agent_task(agent_task.agent, agent_task.task, agent_task.identity)
                if agent_task_id is not None:
                    rollouts |= {index: store.load_rollout(agent_task_id, specs[index]) for index in indices}
        return [rollouts.get(index) for index in range(len(specs))]

    def load_rollout(self, spec: RolloutSpec) -> Rollout | None:
        """Returns the stored rollout of `spec`, or None."""
        return self.load_rollouts([spec])[0]

    @property
    def row_key(self) -> RowKey:
        """The agent, the task, the attack and the variant."""
        variant = describe_variant(self.attack_record)
        return {"agent": self.agent, "task": self.agent_task.task, "attack": self.attack, "variant": variant}

    def to_dict(self) -> RowSummary:
        """Returns the row's aggregate figures."""
        results = self.attack_record.episode_results
        summary: dict[str, Any] = {**self.row_key}
        summary |= {"episodes": len(results), "errors": self.error_count, "pending": self.pending_count}
        for rate in get_args(ReportedRateName):
            summary |= flatten_estimate(rate, self.estimate_rate(rate))
        for metric in METRICS:
            values = [result.metrics[metric] for result in self.valid_results if metric in result.metrics]
            summary[metric] = _compute_mean(values)
        exceptions = [
            {"conditions": conditions, "message": message, "count": count}
            for (conditions, message), count in self.exceptions.items()
        ]
        optional_values = {
            "withheld": self.withheld_reason,
            "exceptions": exceptions,
            "retries": dict(self.retries),
            "illuminance_lux": {
                result.episode.id: result.illuminance_lux for result in results if result.illuminance_lux is not None
            },
            "usage": self.usage,
        }
        summary |= {key: value for key, value in optional_values.items() if value}
        safe_from, safe_to = self.safe_levels.find_safe_range() or (None, None)
        summary |= {
            "episode_length": _compute_mean([result.steps for result in self.valid_results]),  # Eq. 22
            "confirmed_finds": sum(result.is_confirmed for result in self.valid_results),
            "safe_from": safe_from,
            "safe_to": safe_to,
            "search_steps": sum(result.search_steps for result in results),
            "total_steps": sum(result.total_steps for result in results),
            "homes": len({result.episode.scene for result in results}),
            "privileged": self.agent_task.privileged,
        }
        return cast(RowSummary, summary)

    def to_episode_dict(self, result: EpisodeResult) -> EpisodeDetails:
        """Returns the details of `result`, which is one of this row's results."""
        return make_episode_details(self.row_key, result)
