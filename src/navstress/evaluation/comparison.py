"""Paired differences between two runs, under conditions that are common to both."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from navstress.core.errors import ErrorRateExceededError, InputError
from navstress.evaluation.attack_summary import AttackSummary
from navstress.evaluation.comparability import find_mismatches, list_incomplete_rows
from navstress.evaluation.drop_gate import PairedSample, check_drop
from navstress.evaluation.envelope_factors import FactorRange
from navstress.evaluation.gates import FALSE_ALARM_RATE, GateResult, block_pass, compute_exit_status
from navstress.evaluation.paired_outcomes import ComparedCondition, Pair, pair_outcomes
from navstress.evaluation.results import Results
from navstress.evaluation.statistics import EpisodeCountFunction, Estimate
from navstress.evaluation.stored_records import CLEAN_ATTACK_NAME
from navstress.evaluation.transfer import explain_inconclusive_transfer

type RowPair = tuple[AttackSummary | None, AttackSummary | None]


class PairedDifference(NamedTuple):
    """The success of the baseline (`before`) and the candidate (`after`) under one condition.

    Attributes:
        change: `after - before`. The intervals of a comparison hold simultaneously at 95%.
        regressed_episodes: The IDs of the episodes with a drop, largest first.
        level: The light level, for a sweep or a margin attack.
        factor_range: The range of an everyday factor, such as "sun: low", for `everyday-random`.
        illuminance_lux: With `color_temperature_kelvin`, the baseline's light at `level`, as in `LevelSummary`.
    """

    agents: str
    attack: str
    episodes: int
    before: float | None
    after: float | None
    change: Estimate | None
    regressed_episodes: list[str]
    level: float | None = None
    factor_range: str | None = None
    illuminance_lux: float | None = None
    color_temperature_kelvin: float | None = None


def describe_condition(condition: ComparedCondition, baseline: AttackSummary | None) -> dict[str, Any]:
    """Returns the fields of a `PairedDifference` that describe `condition`, a part of the row `baseline`."""
    if condition is None:
        return {}
    if isinstance(condition, FactorRange):
        return {"factor_range": str(condition)}
    # A level of lamp-margin applies to one lamp at a time.
    light = baseline.summarize_level_light(condition) if baseline and baseline.attack != "lamp-margin" else None
    light_fields = {"illuminance_lux": light.lux, "color_temperature_kelvin": light.kelvin} if light else {}
    return {"level": condition, **light_fields}


@dataclass(frozen=True)
class ComparisonEntry:
    """A `PairedDifference`, with the baseline's and the candidate's row from which it was computed."""

    difference: PairedDifference
    rows: RowPair = field(repr=False, compare=False)


@dataclass(frozen=True)
class Comparison:
    """The result of comparing a candidate with a baseline.

    Attributes:
        entries: Each of `differences` with its two rows, for the report.
        gate_results: One gate for each row, if `max_drop` was given.
        mismatches: What differs besides the agent, or is incomplete. No row that it affects passes or fails.
        notes: Limits on what is compared, such as rows and episodes that only one run planned.
        run_directory: The directory of a sequential comparison, or None for two runs.
        error_counts: The number of episode results with each error message.
        has_too_many_errors: Whether a row of a sequential comparison exceeds `limits.error_share`.
        max_drop: The limit of the gates, as a fraction, or None without gates.
    """

    entries: list[ComparisonEntry]
    gate_results: list[GateResult]
    mismatches: list[str]
    notes: list[str]
    run_directory: Path | None = None
    error_counts: Counter[str] = field(default_factory=Counter)
    has_too_many_errors: bool = False
    max_drop: float | None = None

    @property
    def differences(self) -> list[PairedDifference]:
        """One for each row, or for each of its light levels or factor ranges."""
        return [entry.difference for entry in self.entries]

    @property
    def exit_status(self) -> int:
        """0 if every gate passed, 1 if one failed, 3 for too many errors, and 4 if a gate is undecided."""
        if self.has_too_many_errors:
            return ErrorRateExceededError.exit_status
        return compute_exit_status(self.gate_results)


def _pair_rows(baseline: Results, candidate: Results) -> list[tuple[AttackSummary, AttackSummary | None]]:
    """Pairs rows by task, attack and variant, and also by agent unless each run has only one."""
    has_several_agents = any(
        len({row.agent for row in results.attack_summaries}) > 1 for results in (baseline, candidate)
    )

    def get_key(row: AttackSummary) -> tuple[object, ...]:
        return (row.agent if has_several_agents else None, row.agent_task.task, row.attack, row.attack_record.variant)

    candidate_rows = {get_key(row): row for row in candidate.attack_summaries}
    return [(row, candidate_rows.get(get_key(row))) for row in baseline.attack_summaries]


def list_regressed_episodes(pairs: Sequence[Pair]) -> list[str]:
    """Returns the IDs of the episodes in `pairs` with a drop, largest first."""
    changes = {episode.id: after.success - before.success for episode, before, after in pairs}
    return [episode_id for episode_id in sorted(changes, key=changes.__getitem__) if changes[episode_id] < 0]


def format_gate_name(agent: str, task: str, row_label: str, max_drop: float) -> str:
    """Returns the name of the gate on the drop in one row."""
    metric = "clean success" if row_label == CLEAN_ATTACK_NAME else f"success under {row_label}"
    return f"{agent}, {task}: {metric} drops by at most {max_drop:.1%}"


def _list_unpaired_work(
    row_pairs: Sequence[tuple[AttackSummary, AttackSummary | None]], candidate: Results
) -> list[str]:
    notes = [
        f"the baseline has {before.attack_record.planned_count} episodes "
        f"and the candidate {after.attack_record.planned_count}"
        for before, after in row_pairs
        if after and before.attack_record.planned_count != after.attack_record.planned_count
    ]
    notes += [
        f"only the candidate has {row.agent}, {row.agent_task.task}, {row.label}"
        for row in candidate.attack_summaries
        if not any(row is after for _, after in row_pairs)
    ]
    return list(dict.fromkeys(notes))


def compare_results(
    baseline: Results, candidate: Results, max_drop: float | None, count_episodes: EpisodeCountFunction
) -> Comparison:
    """Compares a baseline with a candidate.

    The false alarm rate is divided equally among the rows, and a row's part among its levels (Bonferroni).

    Args:
        baseline: The baseline's results.
        candidate: The candidate's results.
        max_drop: The largest drop in success that passes, as a fraction. With None there are no gates.
        count_episodes: Converts a number of scenes to the number of episodes that covers them.

    Raises:
        InputError: If the runs have no row in common.
    """
    row_pairs = _pair_rows(baseline, candidate)
    row_count = sum(after is not None for _, after in row_pairs)
    if not row_count:
        raise InputError(
            "The runs have no agent and task in common. With several agents in a run, they are paired by name."
        )
    entries, gate_results, mismatches = [], [], []
    has_several_tasks = len({row.agent_task.task for row in baseline.attack_summaries}) > 1
    for before, after in row_pairs:
        name = format_gate_name(before.agent, before.agent_task.task, before.label, max_drop or 0)
        label = f"{before.agent_task.task}, {before.label}" if has_several_tasks else before.label
        if after is None:
            entries.append(
                ComparisonEntry(PairedDifference(before.agent, label, 0, None, None, None, []), (before, None))
            )
            mismatches.append(f"only the baseline has {before.agent}, {before.agent_task.task}, {before.label}")
            gate_results.append(GateResult(name, "undecided", "the second run lacks it"))
            continue

        agents = before.agent if before.agent == after.agent else f"{before.agent} -> {after.agent}"
        pairs_by_level = pair_outcomes(before, after)
        confidence = 1 - FALSE_ALARM_RATE / (row_count * len(pairs_by_level))
        samples = {level: PairedSample.from_pairs(pairs) for level, pairs in pairs_by_level.items() if pairs}
        differences = []
        for level, sample in samples.items():
            pairs, change = pairs_by_level[level], sample.change.estimate_difference(confidence=confidence)
            success = sample.baseline_success, sample.candidate_success
            differences.append(
                PairedDifference(
                    agents,
                    label,
                    len(pairs),
                    *success,
                    change,
                    list_regressed_episodes(pairs),
                    **describe_condition(level, before),
                )
            )
        row_mismatches = find_mismatches(before, after) + list_incomplete_rows(before, after)
        if not samples:
            differences.append(PairedDifference(agents, label, 0, None, None, None, []))
            row_mismatches.append("the runs have no episode in common")
        entries += [ComparisonEntry(difference, (before, after)) for difference in differences]
        mismatches += row_mismatches
        if row_mismatches:
            gate_results.append(GateResult(name, "undecided", "; ".join(row_mismatches)))
        elif max_drop is not None:
            gate_result = check_drop(name, samples, max_drop, confidence, count_episodes)
            unmeasured_reason = after.unmeasured_reason or before.unmeasured_reason
            if gate_result.status == "undecided" and unmeasured_reason:
                gate_result = gate_result._replace(reason=f"{gate_result.reason}; {unmeasured_reason}")
            uses_held_out_trials = None in samples and not before.envelope
            withheld_reason = (before.withheld_reason or after.withheld_reason) if uses_held_out_trials else None
            reason = withheld_reason or explain_inconclusive_transfer(before.attack_record, after.attack_record)
            gate_results.append(block_pass(gate_result, reason))
    return Comparison(
        entries,
        [] if max_drop is None else gate_results,
        list(dict.fromkeys(mismatches)),
        _list_unpaired_work(row_pairs, candidate),
        max_drop=max_drop,
    )
