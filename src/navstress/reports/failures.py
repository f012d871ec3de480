"""The failures that the HTML report lists, and their counts by goal, room and kind."""

import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from navstress.core.records import Point, Rollout
from navstress.evaluation.attack_summary import AttackSummary
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.failure_modes import classify_failure
from navstress.evaluation.stored_records import CLEAN_ATTACK_NAME, AgentTaskRecord
from navstress.reports import formatting
from navstress.reports.episode_replay import get_replay_spec

RoomFunction = Callable[[AgentTaskRecord, str, Point], str | None]
"""Returns the kind of room at an (x, z) position in a named scene, or None if that is unknown."""

_MAX_BREAKDOWN_ENTRIES = 6
_UNKNOWN = "unknown"


class Failure(NamedTuple):
    """A finding, or an episode that fails without an attack.

    Attributes:
        summary: The row that contains `result`.
        result: The episode's result.
        kind: The failure mode of trial 0, or None if that rollout is not stored.
        room: The kind of room in which that rollout ended, or None if that is unknown.
        outcome: A phrase for how it ended.
    """

    summary: AttackSummary
    result: EpisodeResult
    kind: str | None
    room: str | None
    outcome: str

    @property
    def is_counted(self) -> bool:
        """Whether it counts in a breakdown. A finding does not if its held-out trials fail to support it."""
        return not (self.result.find and self.result.trials) or self.result.has_unrefuted_finding

    @property
    def replay_command(self) -> str:
        """The shell command that writes the failure's video."""
        episode_id = self.result.episode.id
        run_directory = str(self.summary.run_directories[episode_id])
        if run_directory.startswith("-"):
            run_directory = f"./{run_directory}"
        agent_task = self.summary.agent_task
        options = [f"--attack={self.summary.label}", f"--agent={agent_task.agent}"]
        command = shlex.join(["navstress", "replay", run_directory, episode_id, *options])
        if "world code" not in agent_task.identity:
            return command
        # Results never store a command that starts an external world, so the user must provide it again.
        episode_option = " --episode-file FILE" if "episode file" in agent_task.identity else ""
        return f"{command} --world WORLD{episode_option} --set KEY=VALUE"


class BreakdownEntry(NamedTuple):
    """The number of failures with one value, and the number of episodes with it, if that is defined."""

    value: str
    failure_count: int
    episode_count: int | None = None


class Breakdown(NamedTuple):
    """The failures of one row.

    Attributes:
        summary: The row.
        failure_count: The number of episodes that fail.
        episode_count: The number that could: all for the clean row, and otherwise those that succeed clean.
        entries: The most frequent values of "goal", "room" and "kind", followed by the sum of any others.
    """

    summary: AttackSummary
    failure_count: int
    episode_count: int
    entries: dict[str, list[BreakdownEntry]]


def _list_eligible_results(summary: AttackSummary) -> list[EpisodeResult]:
    """Returns the results that are not errors, or that are the agent's own; for an attack, if they succeed clean."""
    if summary.attack != CLEAN_ATTACK_NAME:
        return [result for result in summary.valid_results if result.clean_success]
    return [result for result in summary.attack_record.episode_results if result.is_agent_error or not result.error]


def _make_failure(
    summary: AttackSummary, result: EpisodeResult, rollout: Rollout | None, find_room: RoomFunction
) -> Failure:
    if rollout is None:
        return Failure(summary, result, result.failure, None, result.error or "")
    kind = result.failure or classify_failure(rollout, None, result.episode)
    room = find_room(summary.agent_task, result.episode.scene, rollout.poses[-1][:2]) if rollout.poses else None
    return Failure(summary, result, kind, room, result.error or formatting.format_outcome(rollout))


def list_failures(summary: AttackSummary, find_room: RoomFunction) -> list[Failure]:
    """Returns the findings of `summary`, or its failed episodes if it is a clean row."""
    is_clean = summary.attack == CLEAN_ATTACK_NAME
    results = [
        result for result in _list_eligible_results(summary) if (not result.success if is_clean else result.find)
    ]
    rollouts = summary.load_rollouts([get_replay_spec(result) for result in results])
    return [_make_failure(summary, *pair, find_room) for pair in zip(results, rollouts, strict=True)]


def _count_values(values: Sequence[str | None], episode_counts: Counter[str] | None = None) -> list[BreakdownEntry]:
    if not any(values):
        return []
    counts = Counter(value or _UNKNOWN for value in values).most_common()
    entries = [
        BreakdownEntry(value, count, episode_counts[value] if episode_counts else None) for value, count in counts
    ]
    if len(entries) <= _MAX_BREAKDOWN_ENTRIES:
        return entries
    listed, others = entries[: _MAX_BREAKDOWN_ENTRIES - 1], entries[_MAX_BREAKDOWN_ENTRIES - 1 :]
    return [*listed, BreakdownEntry(f"{len(others)} others", sum(entry.failure_count for entry in others))]


def build_breakdowns(summaries: Sequence[AttackSummary], failures: Sequence[Failure]) -> Iterator[Breakdown]:
    """Yields the breakdown of each of `summaries` that has a counted one of `failures`."""
    for summary in summaries:
        counted = [failure for failure in failures if failure.summary is summary and failure.is_counted]
        if not counted:
            continue
        goal_counts = Counter(result.episode.goal for result in _list_eligible_results(summary))
        entries = {
            "goal": _count_values([failure.result.episode.goal for failure in counted], goal_counts),
            "room": _count_values([failure.room for failure in counted]),
            "kind": _count_values([failure.kind for failure in counted]),
        }
        yield Breakdown(summary, len(counted), goal_counts.total(), entries)
