"""Selects the failures that the HTML report leads with, and those that it plays."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from navstress.core.records import Conditions
from navstress.reports.failures import Failure
from navstress.reports.finding_factors import DARKNESS, SWITCHING, Factor, list_factors

_KEY_FINDING_COUNT = 3
_MAX_PLAYERS = 20
"""Loading each player's scene takes most of the time of writing a report."""
_MAX_CLEAN_PLAYERS = 5


class KeyFinding(NamedTuple):
    """A finding that represents those of its agent and task with the same factors.

    Attributes:
        failure: The finding.
        factors: What it changes.
        episode_count: The number of episodes with such a finding that the held-out trials do not refute.
    """

    failure: Failure
    factors: tuple[Factor, ...]
    episode_count: int


def select_key_findings(findings: Sequence[Failure]) -> list[KeyFinding]:
    """Returns up to three of `findings`, which are in order of severity, leaving out any that are refuted.

    Each set of factors gets one before any gets two. Confirmed findings come first, then those that do not rely on
    darkness, and then those whose factors fail the most episodes.
    """
    groups: dict[tuple[str, str, tuple[Factor, ...]], dict[str, Failure]] = defaultdict(dict)
    for finding in findings:
        if finding.is_counted:
            key = finding.summary.agent, finding.summary.agent_task.task, list_factors(finding.result)
            groups[key].setdefault(finding.result.episode.id, finding)
    ranked = []
    for (_, _, factors), group in groups.items():
        is_dark = DARKNESS in factors or SWITCHING in factors
        for index, finding in enumerate(group.values()):
            rank = not finding.result.is_confirmed, index, is_dark, -len(group)
            ranked.append((rank, KeyFinding(finding, factors, len(group))))
    ranked.sort(key=lambda pair: pair[0])
    return [key_finding for _, key_finding in ranked[:_KEY_FINDING_COUNT]]


def _rank_findings(findings: Sequence[Failure]) -> list[Failure]:
    """Returns the findings in the order of their priority for a player, from `findings` in order of severity.

    Confirmed findings come first. Within them, every episode gets one player before any gets two, and the agents and
    tasks alternate. Repeated conditions for one agent and episode are dropped.
    """
    conditions_by_episode: dict[tuple[str, str], list[Conditions | None]] = defaultdict(list)
    group_counts: Counter[tuple[object, ...]] = Counter()
    ranked_findings = []
    for finding in findings:
        summary, result = finding.summary, finding.result
        previous_conditions = conditions_by_episode[summary.agent, result.episode.id]
        if result.find in previous_conditions:
            continue
        tier = (not result.is_confirmed, len(previous_conditions))
        group = (tier, summary.agent, summary.agent_task.task)
        group_counts[group] += 1
        ranked_findings.append(((tier, group_counts[group]), finding))
        previous_conditions.append(result.find)
    ranked_findings.sort(key=lambda pair: pair[0])
    return [finding for _, finding in ranked_findings]


def _rank_clean_failures(failures: Sequence[Failure]) -> list[Failure]:
    """Returns clean `failures` with one of each agent, task and kind before a second of any."""
    group_counts: Counter[tuple[object, ...]] = Counter()
    ranked_failures = []
    for failure in failures:
        row_group = (failure.summary.agent, failure.summary.agent_task.task)
        kind_group = (*row_group, failure.kind)
        group_counts[kind_group] += 1
        tier_group = (row_group, group_counts[kind_group])
        group_counts[tier_group] += 1
        ranked_failures.append(((group_counts[kind_group], group_counts[tier_group]), failure))
    ranked_failures.sort(key=lambda pair: pair[0])
    return [failure for _, failure in ranked_failures]


def select_played_failures(
    key_findings: Sequence[KeyFinding], findings: Sequence[Failure], clean_failures: Sequence[Failure]
) -> list[Failure]:
    """Returns up to 20 failures: `key_findings`, then other findings, and then up to 5 clean failures.

    Args:
        key_findings: The result of `select_key_findings`.
        findings: The findings, in order of severity.
        clean_failures: The episodes that fail without an attack.
    """
    selected = [key_finding.failure for key_finding in key_findings]
    selected += [finding for finding in _rank_findings(findings) if not any(finding is other for other in selected)]
    selected_clean_failures = _rank_clean_failures(clean_failures)[:_MAX_CLEAN_PLAYERS]
    return selected[: _MAX_PLAYERS - len(selected_clean_failures)] + selected_clean_failures
