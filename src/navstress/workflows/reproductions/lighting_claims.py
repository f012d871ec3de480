"""Tests the lighting paper's claims on a run, each by the 95% interval of a paired difference."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from navstress.evaluation.attack_summary import RATES, AttackSummary
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.statistics import ClusteredCounts, Estimate
from navstress.evaluation.stored_records import CLEAN_ATTACK_NAME
from navstress.reports.tables import strip_control_characters
from navstress.tasks.roomvisit import MAX_STEPS
from navstress.workflows.reproductions import lighting_published as paper

AgentTask = tuple[str, str]
"""An agent's label and a task."""
SummariesByAgentTask = Mapping[AgentTask, AttackSummary]
_Metric = Callable[[EpisodeResult], tuple[float, float] | None]
"""Maps an episode's result to its numerator and denominator, or to None if it does not count."""
_CLAIM_METRICS = {"ASR": RATES["asr"], "confirmed ASR": RATES["asr_confirmed"]}


def _estimate_paired_difference(
    pairs: Iterable[tuple[AttackSummary, AttackSummary]], metric: _Metric
) -> Estimate | None:
    """Estimates the first summary's metric minus the second's, paired by episode and clustered by scene."""
    differences = []
    for first, second in pairs:
        second_counts_by_episode = {result.episode.id: metric(result) for result in second.valid_results}
        for result in first.valid_results:
            first_counts = metric(result)
            second_counts = second_counts_by_episode.get(result.episode.id)
            # An episode whose clean trial fails has a denominator of 0, but can still lower a numerator.
            if first_counts and second_counts:
                differences.append((result.episode.scene, first_counts[0] - second_counts[0], first_counts[1]))
    counts = ClusteredCounts.from_episodes(differences)
    return counts.estimate_difference() if counts.sizes.any() else None


def _classify_difference(difference: Estimate | None) -> str:
    if difference is None:
        return "not measured"
    if difference.low > 0:
        return "holds"
    return "fails" if difference.high < 0 else "within noise"


def _format_agent_task(agent_task: AgentTask) -> str:
    return strip_control_characters(" in ".join(agent_task))


def _format_claim_row(
    claim: str, metric_name: str, difference: Estimate | None, scale: float = 100, exceptions: str = ""
) -> dict[str, str]:
    interval = "{:+.0f} ({:+.0f} to {:+.0f})".format(*(scale * value for value in difference)) if difference else "-"
    return {
        "claim": claim,
        "by": metric_name,
        "verdict": _classify_difference(difference),
        "difference": interval,
        "except that it": exceptions or "-",
    }


def _compare_methods(
    claim: str,
    metric_name: str,
    first: SummariesByAgentTask,
    second: SummariesByAgentTask,
    metric: _Metric,
    scale: float = 100,
) -> dict[str, str]:
    """Pools all agents and tasks, and lists those whose separate verdict is significant and differs."""
    pairs = {key: (summary, second[key]) for key, summary in first.items() if key in second}
    pooled_difference = _estimate_paired_difference(pairs.values(), metric)
    names_by_verdict = defaultdict(list)
    for agent_task, pair in pairs.items():
        verdict = _classify_difference(_estimate_paired_difference([pair], metric))
        names_by_verdict[verdict].append(_format_agent_task(agent_task))
    exceptions = [
        f"{verdict} for {', '.join(names_by_verdict[verdict])}"
        for verdict in ("holds", "fails")
        if verdict != _classify_difference(pooled_difference) and verdict in names_by_verdict
    ]
    return _format_claim_row(claim, metric_name, pooled_difference, scale, "; ".join(exceptions))


def _estimate_success_range(sweep: AttackSummary) -> Estimate | None:
    """Estimates the success at the best normal light level minus that at the worst.

    The two levels are selected from many pairs, so the interval has a Bonferroni correction.
    """
    low, high = paper.NORMAL_LEVELS
    curve = {level: rate.value for level, rate in sweep.compute_success_curve().items() if low <= level <= high}
    pair_count = math.comb(len(curve), 2)
    if not pair_count:
        return None
    best_level = max(curve, key=curve.__getitem__)
    worst_level = min(curve, key=curve.__getitem__)
    return sweep.compare_levels(best_level, worst_level).estimate_difference(confidence=1 - 0.05 / pair_count)


def _get_normalized_length(result: EpisodeResult) -> tuple[float, float]:
    return result.steps / MAX_STEPS, 1


def evaluate_claims(get_summaries: Callable[[paper.Method], SummariesByAgentTask]) -> Iterator[dict[str, str]]:
    """Tests each claim of the paper whose methods have been run.

    Args:
        get_summaries: Returns a method's stored results, which are empty if it has not been run.

    Yields:
        A table row for each claim and metric.
    """
    for agent_task, sweep in get_summaries(paper.SWEEP).items():
        claim = f"Success swings within normal light: {_format_agent_task(agent_task)}"
        yield _format_claim_row(claim, "success", _estimate_success_range(sweep))
    table_iii_pair = paper.AGENT_TASK_PAIRS[0]  # Table III covers only this agent and task.
    for claim, (stronger_method, weaker_method) in paper.CLAIMS.items():
        stronger, weaker = get_summaries(stronger_method), get_summaries(weaker_method)
        if "step" in weaker_method.overrides and table_iii_pair in weaker:
            weaker = {table_iii_pair: weaker[table_iii_pair]}
        if stronger.keys() & weaker.keys():
            for metric_name, metric in _CLAIM_METRICS.items():
                yield _compare_methods(claim, metric_name, stronger, weaker, metric)
    for name, method in (("SILA", paper.SILA), ("DILA", paper.DILA)):
        attacked = get_summaries(method)
        if attacked:
            clean = get_summaries(paper.Method(CLEAN_ATTACK_NAME))
            claim = f"{name} lengthens episodes"
            yield _compare_methods(claim, "steps", attacked, clean, _get_normalized_length, MAX_STEPS)
