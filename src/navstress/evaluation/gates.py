"""Limits that decide a release. A gate passes or fails only if its whole confidence interval is on one side."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, Self, cast

from pydantic import Field, model_validator

from navstress.evaluation.attack_summary import HELD_OUT_RATES, AttackSummary, RateName
from navstress.evaluation.envelope_factors import SAMPLING_ATTACK, format_combination, select_gated_ranges
from navstress.evaluation.first_trial_counts import compute_first_trial_counts
from navstress.evaluation.results import Results
from navstress.evaluation.statistics import ClusteredCounts, EpisodeCountFunction, Estimate
from navstress.evaluation.stored_records import CLEAN_ATTACK_NAME
from navstress.evaluation.transfer import explain_inconclusive_transfer
from navstress.utils.settings import Settings

GateStatus = Literal["passed", "failed", "undecided"]
ENVELOPE_METRICS = ("envelope_success", "worst_combination_success")
"""The metrics that only `everyday-random` has."""
FALSE_ALARM_RATE = 0.05


class Gate(Settings):
    """A limit on one metric.

    Attributes:
        metric: The figure to limit. `envelope_success` is the success in each range of each everyday factor, and
            `worst_combination_success` that of the worst combination of ranges, in held-out scenes.
        min: The lowest acceptable value of a metric that ends in `success`, as a fraction.
        max: The highest acceptable value of any other metric, as a fraction.
        agent: The only agent that it applies to. By default it applies to all.
        attack: The only attack that it applies to. By default it applies to all.
    """

    metric: Literal[
        "clean_success",
        "attacked_success",
        "envelope_success",
        "worst_combination_success",
        "asr_confirmed",
        "asr",
        "error_share",
    ]
    min: float | None = Field(None, ge=0, le=1)
    max: float | None = Field(None, ge=0, le=1)
    agent: str | None = None
    attack: str | None = None

    @model_validator(mode="after")
    def _check_limit(self) -> Self:
        required, forbidden = ("min", "max") if self.metric.endswith("success") else ("max", "min")
        if getattr(self, required) is None or getattr(self, forbidden) is not None:
            raise ValueError(f"a gate on {self.metric} takes `{required}`, and no `{forbidden}`")
        if self.metric == "clean_success" and self.attack:
            raise ValueError("a gate on clean_success takes no attack")
        if self.metric in ENVELOPE_METRICS and self.attack not in (None, SAMPLING_ATTACK):
            raise ValueError(f"a gate on {self.metric} applies only to {SAMPLING_ATTACK}, not to {self.attack}")
        return self

    def format_limit(self) -> str:
        """Returns the metric and its limit, such as "asr at most 30.0%"."""
        return f"{self.metric} " + (f"at least {self.min:.1%}" if self.max is None else f"at most {self.max:.1%}")

    def matches(self, agent: str, attack: str) -> bool:
        """Returns whether the gate applies to the row of `agent` and `attack`."""
        if self.metric in ENVELOPE_METRICS and attack != SAMPLING_ATTACK:
            return False
        has_metric = self.metric == "error_share" or (attack == CLEAN_ATTACK_NAME) == (self.metric == "clean_success")
        return has_metric and self.agent in (None, agent) and self.attack in (None, attack)


class GateResult(NamedTuple):
    """The result of one gate on one row.

    Attributes:
        name: The row and the limit.
        status: `passed`, `failed` or `undecided`.
        reason: The figures, or what would decide the gate.
    """

    name: str
    status: GateStatus
    reason: str


def _get_status(gate: Gate, estimate: Estimate | None) -> GateStatus:
    if estimate is None:
        return "undecided"
    lower_limit = gate.min or 0.0
    upper_limit = math.inf if gate.max is None else gate.max
    if lower_limit <= estimate.low and estimate.high <= upper_limit:
        return "passed"
    return "failed" if estimate.high < lower_limit or estimate.low > upper_limit else "undecided"


def _format_estimate(estimate: Estimate) -> str:
    return f"{estimate.value:.1%} ({estimate.low:.1%} to {estimate.high:.1%})"


def format_episodes_needed(episode_count: int | None) -> str:
    """Describes `episode_count`, which is a result of `ClusteredCounts.estimate_required_episodes`."""
    if episode_count is None:
        return "it lies too near the limit for any run to decide"
    return f"it may take about {episode_count} episodes to decide"


def block_pass(gate_result: GateResult, reason: str | None) -> GateResult:
    """Returns `gate_result`, made undecided if it has not failed and there is a `reason` why it cannot pass."""
    if reason and gate_result.status != "failed":
        return GateResult(gate_result.name, "undecided", reason)
    return gate_result


def _format_row_name(row: AttackSummary) -> str:
    return f"{row.agent}, {row.agent_task.task}, {row.label}"


def _format_error_count(row: AttackSummary) -> str:
    return f"errors in {row.error_count} of {len(row.attack_record.episode_results)} episodes"


def has_too_many_errors(error_count: int, episode_count: int, max_fraction: float) -> bool:
    """Returns whether `error_count` is more than `max_fraction` of `episode_count`."""
    # Multiplying instead would round wrongly: 0.29 * 100 is below 29.
    return error_count / max(episode_count, 1) > max_fraction


def _check_rate(
    name: str, gate: Gate, rate: RateName, row: AttackSummary, count_episodes: EpisodeCountFunction
) -> GateResult:
    counts = row.compute_counts(rate, count_errors_as_failures=True)
    estimate = counts.estimate_rate()
    if estimate is None:
        return GateResult(name, "undecided", "too few episodes have this figure")
    status = _get_status(gate, estimate)
    reason = _format_estimate(estimate)
    if status == "failed":
        return GateResult(name, status, reason)

    worst_counts = row.compute_counts(rate, count_errors_as_failures=True, count_unmeasured_as_failures=True)
    worst_case = worst_counts.estimate_rate() or estimate
    if worst_case != estimate and _get_status(gate, worst_case) != "passed":
        reason = f"{_format_estimate(worst_case)} in the worst case, because {row.unmeasured_reason}"
        return GateResult(name, "undecided", reason)
    if status == "undecided":
        # The required number counts every episode, and not only those that contribute to the rate.
        required_count = replace(counts, episodes=len(row.attack_record.episode_results)).estimate_required_episodes(
            lambda sample_scale: _get_status(gate, counts.estimate_rate(sample_scale)) != "undecided", count_episodes
        )
        reason += f"; {format_episodes_needed(required_count)}"
    return GateResult(name, status, reason)


def _check_first_trial(held_out: GateResult, gate: Gate, rate: RateName, row: AttackSummary) -> GateResult:
    """Returns the worse of `held_out` and the result on trial 0 of the worst set of fixed conditions."""
    counts_by_description = compute_first_trial_counts(row, rate)
    # Only failing is corrected for the number of conditions (Bonferroni), since a pass needs all of them.
    joint_confidence = 1 - FALSE_ALARM_RATE / max(len(counts_by_description), 1)
    estimates = {
        description: estimate
        for description, counts in counts_by_description.items()
        if (estimate := counts.estimate_rate()) and _get_status(gate, estimate) != "passed"
    }
    if not estimates:
        return held_out
    select_worst = max if gate.min is None else min
    description = select_worst(estimates, key=estimates.__getitem__)
    has_failed = _get_status(gate, counts_by_description[description].estimate_rate(1, joint_confidence)) == "failed"
    if not has_failed and held_out.status == "undecided":
        return held_out
    reason = f"{_format_estimate(estimates[description])} {description}, counting failures that do not recur"
    return GateResult(held_out.name, "failed" if has_failed else "undecided", reason)


def _select_envelope_counts(gate: Gate, row: AttackSummary) -> dict[str, ClusteredCounts]:
    """Returns the counts that `gate` limits, by the description of their conditions. An error counts as a failure."""
    envelope = row.envelope
    if envelope is None:
        return {}
    if gate.metric == "envelope_success":
        combinations = [(), *((factor_range,) for factor_range in select_gated_ranges(row.attack, row.valid_results))]
        return {
            format_combination(combination): envelope.compute_counts(combination, count_errors_as_failures=True)
            for combination in combinations
        }
    if envelope.worst_combination is None:
        return {}
    combination = envelope.worst_combination.held_out.ranges
    counts = envelope.compute_counts(combination, held_out_only=True, count_errors_as_failures=True)
    return {format_combination(combination): counts} if counts.episodes else {}


def _check_envelope(name: str, gate: Gate, row: AttackSummary, count_episodes: EpisodeCountFunction) -> GateResult:
    """A pass needs every range to pass, so only failing is corrected for their number (Bonferroni)."""
    counts_by_label = _select_envelope_counts(gate, row)
    if not counts_by_label:
        return GateResult(name, "undecided", "too few episodes have this figure")
    joint_confidence = 1 - FALSE_ALARM_RATE / len(counts_by_label)

    def find_estimates(status: GateStatus, sample_scale: float) -> dict[str, Estimate]:
        confidence = joint_confidence if status == "failed" else 1 - FALSE_ALARM_RATE
        estimates = {label: counts.estimate_rate(sample_scale, confidence) for label, counts in counts_by_label.items()}
        return {label: rate for label, rate in estimates.items() if rate and _get_status(gate, rate) == status}

    def is_decided(sample_scale: float) -> bool:
        has_passed = len(find_estimates("passed", sample_scale)) == len(counts_by_label)
        return has_passed or bool(find_estimates("failed", sample_scale))

    status: GateStatus = "failed" if find_estimates("failed", 1) else "passed" if is_decided(1) else "undecided"
    estimates = find_estimates(status, 1)
    if status == "undecided":  # A range may be below the limit at 95% and not at the joint confidence.
        estimates = {label: rate for label, counts in counts_by_label.items() if (rate := counts.estimate_rate())}
    label = min(estimates, key=lambda key: estimates[key].high if status == "failed" else estimates[key].low)
    reason = f"{_format_estimate(estimates[label])} with {label}"
    if len(counts_by_label) > 1:
        extent = f"{len(estimates)} of {len(counts_by_label)} ranges fail"
        reason += f"; {extent}" if status == "failed" else f", the lowest bound of {len(counts_by_label)} ranges"
    if status == "undecided":
        row_counts = row.compute_counts("success_rate", count_errors_as_failures=True)
        reason += f"; {format_episodes_needed(row_counts.estimate_required_episodes(is_decided, count_episodes))}"
    return GateResult(name, status, reason)


def _check_gate(gate: Gate, row: AttackSummary, count_episodes: EpisodeCountFunction) -> GateResult:
    name = f"{_format_row_name(row)}: {gate.format_limit()}"
    if gate.metric == "error_share":  # This is an exact count, so it has no interval.
        episode_count = len(row.attack_record.episode_results) + row.pending_count
        if has_too_many_errors(row.error_count, episode_count, gate.max or 0.0):
            return GateResult(name, "failed", _format_error_count(row))
        return GateResult(name, "undecided" if row.pending_count else "passed", _format_error_count(row))
    if row.pending_count:  # Short episodes finish first, so a partial run is a biased sample.
        return GateResult(name, "undecided", f"{row.pending_count} planned episodes have not been run")
    if gate.metric in ENVELOPE_METRICS:
        return _check_envelope(name, gate, row, count_episodes)
    rate = cast(RateName, "success_rate" if gate.metric == "clean_success" else gate.metric)
    withheld_reason = row.withheld_reason if rate in HELD_OUT_RATES else None
    gate_result = _check_rate(name, gate, rate, row, count_episodes)
    # Trial 0 has no sham control, so it would attribute the sham's losses to the attack.
    if rate in HELD_OUT_RATES and gate_result.status != "failed" and not (withheld_reason or row.unmeasured_reason):
        gate_result = _check_first_trial(gate_result, gate, rate, row)
    return block_pass(gate_result, withheld_reason or explain_inconclusive_transfer(row.attack_record))


def check_gates(results: Results, count_episodes: EpisodeCountFunction) -> Iterator[GateResult]:
    """Yields the result of each gate on each row that it applies to.

    Args:
        results: The rows, and the gates of each run directory's latest command.
        count_episodes: Converts a number of scenes to the number of episodes that covers them.
    """
    for gate in dict.fromkeys(Gate.model_validate(gate) for suite in results.suites for gate in suite["gates"]):
        rows = [
            row for row in results.attack_summaries if gate.matches(row.agent_task.identity["agent name"], row.attack)
        ]
        for row in rows:
            yield _check_gate(gate, row, count_episodes)
        if not rows:
            yield GateResult(f"{gate.agent or 'any agent'}: {gate.metric}", "undecided", "nothing has been run for it")


def check_error_rates(results: Results) -> list[GateResult]:
    """Returns a failed gate for each row of `results` with more errors than `limits.error_share` allows."""
    max_fraction = min((suite["limits"]["error_share"] for suite in results.suites), default=0.0)
    limit = f"limits.error_share of {max_fraction:.1%}"
    return [
        GateResult(f"{_format_row_name(row)}: {limit}", "failed", _format_error_count(row))
        for row in results.attack_summaries
        if has_too_many_errors(row.error_count, len(row.attack_record.episode_results), max_fraction)
    ]


def check_completeness(results: Results) -> list[GateResult]:
    """Returns an undecided gate for each row of `results` with pending episodes, such as those of a missing shard."""
    if not results.attack_summaries:
        return [GateResult("the run is complete", "undecided", "it has no results")]
    return [
        GateResult(
            f"{_format_row_name(row)}: the run is complete",
            "undecided",
            f"{row.pending_count} of {row.attack_record.planned_count} planned episodes have not been run",
        )
        for row in results.attack_summaries
        if row.pending_count
    ]


def compute_exit_status(gate_results: Sequence[GateResult]) -> int:
    """Returns 1 if any of `gate_results` failed, 4 if any is undecided, and otherwise 0."""
    statuses = {gate_result.status for gate_result in gate_results}
    if "failed" in statuses:
        return 1
    return 4 if "undecided" in statuses else 0
