"""Loads the results of one or more run directories, and merges them into rows."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast, get_args

from navstress.core.errors import SetupError, UnknownNameError
from navstress.core.replies import sum_usage
from navstress.evaluation.attack_summary import AttackSummary
from navstress.evaluation.condition_details import make_envelope_rows, make_level_rows
from navstress.evaluation.result_types import EnvelopeRow, EpisodeDetails, LevelSummary, RowSummary
from navstress.evaluation.reuse import InputKey, find_changed_inputs, format_inputs
from navstress.evaluation.store import ResultStore
from navstress.evaluation.stored_records import CLEAN_ATTACK_NAME, AgentTaskRecord, AttackRecord

if TYPE_CHECKING:
    import pandas

TableName = Literal["rows", "episodes", "levels", "envelope"]
"""The attributes of `Results` that are lists of plain dictionaries."""


class _AgentVersion(NamedTuple):
    name: str
    identity: Mapping[str, Any]
    inputs: dict[InputKey, str]
    notes: tuple[str, ...]


class _AgentVersions:
    """Numbers the agents that share a label and a task but differ in their identity or in a recorded input."""

    def __init__(self) -> None:
        self._versions: dict[tuple[str, str], list[_AgentVersion]] = defaultdict(list)

    def _get_or_add_version(self, record: AgentTaskRecord) -> _AgentVersion:
        versions = self._versions[record.agent, record.task]
        notes: tuple[str, ...] = ()
        for version in versions:
            if version.identity != record.identity:
                continue
            changed_inputs = find_changed_inputs(version.inputs, record.inputs)
            if not changed_inputs:
                return version
            notes += (f"It is not merged with {version.name}, which ran with another {format_inputs(changed_inputs)}.",)
        name = f"{record.agent} #{len(versions) + 1}" if versions else record.agent
        versions.append(_AgentVersion(name, record.identity, {}, notes))
        return versions[-1]

    def register(self, record: AgentTaskRecord) -> tuple[str, AgentTaskRecord]:
        """Returns the display name of `record`, and `record` with the inputs and the notes of its version."""
        version = self._get_or_add_version(record)
        version.inputs.update(record.inputs)
        metadata = record.metadata._replace(notes=record.metadata.notes + version.notes)
        return version.name, record._replace(inputs=version.inputs, metadata=metadata)


def _merge_record(row: AttackSummary, record: AttackRecord, run_directory: Path) -> AttackSummary:
    """Adds `record` to `row`. An episode that both contain counts once, and a result replaces an error."""
    results_by_id = {result.episode.id: result for result in row.attack_record.episode_results}
    run_directories = dict(row.run_directories)
    for result in record.episode_results:
        episode_id = result.episode.id
        if episode_id not in results_by_id or results_by_id[episode_id].error:
            results_by_id[episode_id] = result
            run_directories[episode_id] = run_directory
    results = sorted(results_by_id.values(), key=lambda result: result.episode.number)
    agent_task = record.agent_task if record.agent_task.resolution else row.agent_task  # Only a built agent has one.
    planned_count = max(record.planned_count, row.attack_record.planned_count)
    merged_record = record._replace(agent_task=agent_task, episode_results=results, planned_count=planned_count)
    return AttackSummary(row.agent, merged_record, run_directories)


class Results:
    """The merged results of one or more run directories, such as the shards of a run.

    Args:
        run_directories: The directories to merge.

    Attributes:
        attack_summaries: One row for each agent, task and attack.
        runs: The record of each command: its suite, versions and start time.
        suites: The suite of each directory's latest command.
        usage: The totals of what each agent's model used, by agent and task. Unlike a sum of rows, which share
            rollouts, they count each rollout once.
    """

    def __init__(self, run_directories: Sequence[str | Path]) -> None:
        self.run_directories = [Path(run_directory) for run_directory in run_directories]
        self.runs: list[dict[str, Any]] = []
        self.suites: list[dict[str, Any]] = []
        self.usage: dict[tuple[str, str], dict[str, float]] = {}
        versions = _AgentVersions()
        rows_by_agent_task: dict[tuple[str, str], dict[tuple[str, str], AttackSummary]] = defaultdict(dict)
        for run_directory in self.run_directories:
            with ResultStore.open_for_reading(run_directory) as store:
                runs = store.load_runs()
                records = store.load_attack_records()
            self.runs += runs
            self.suites += [run["suite"] for run in runs[-1:]]
            directory_usage = {}
            for stored_record in records:
                agent, agent_task = versions.register(stored_record.agent_task)
                record = stored_record._replace(agent_task=agent_task)
                rows = rows_by_agent_task[agent, agent_task.task]
                key = (record.attack, str(record.settings))
                row = rows.get(key) or AttackSummary(agent, record._replace(episode_results=[]), {})
                rows[key] = _merge_record(row, record, run_directory)
                directory_usage[agent, agent_task.task] = agent_task.usage
            self.usage |= {
                subject: sum_usage(self.usage.get(subject, {}), usage)
                for subject, usage in directory_usage.items()
                if usage
            }
        self.attack_summaries = [row for rows in rows_by_agent_task.values() for row in rows.values()]

    @property
    def rows(self) -> list[RowSummary]:
        """One dictionary for each agent, task and attack. All have the same keys, in the same order."""
        summaries = [row.to_dict() for row in self.attack_summaries]
        empty_row = dict.fromkeys(key for summary in summaries for key in summary)
        return [cast(RowSummary, {**empty_row, **summary}) for summary in summaries]

    @property
    def episodes(self) -> list[EpisodeDetails]:
        """One dictionary for each episode of each row."""
        return [
            row.to_episode_dict(result) for row in self.attack_summaries for result in row.attack_record.episode_results
        ]

    @property
    def levels(self) -> list[LevelSummary]:
        """One dictionary for each light level of each sweep."""
        return [level for row in self.attack_summaries for level in make_level_rows(row)]

    @property
    def envelope(self) -> list[EnvelopeRow]:
        """The operating envelope of each row of `everyday-random`, with one dictionary for each range of a factor."""
        return [entry for row in self.attack_summaries for entry in make_envelope_rows(row)]

    @property
    def error_counts(self) -> Counter[str]:
        """The number of episode results with each error message."""
        return Counter(
            result.error
            for row in self.attack_summaries
            for result in row.attack_record.episode_results
            if result.error
        )

    def get_clean_summary(self, row: AttackSummary) -> AttackSummary:
        """Returns the clean row with the same agent and task as `row`."""
        return next(
            other
            for other in self.attack_summaries
            if (other.agent, other.agent_task.task, other.attack) == (row.agent, row.agent_task.task, CLEAN_ATTACK_NAME)
        )

    def dataframe(self, of: TableName = "rows") -> "pandas.DataFrame":  # noqa: UP037 (pandas is optional)
        """Returns the results as a pandas DataFrame.

        Args:
            of: The list to convert: `rows`, `episodes`, `levels` or `envelope`.

        Raises:
            InputError: If `of` is none of those.
            SetupError: If pandas is not installed.
        """
        if of not in get_args(TableName):
            raise UnknownNameError("table", of, get_args(TableName))
        try:
            import pandas
        except ImportError as error:
            raise SetupError("A DataFrame needs pandas: pip install pandas") from error
        return pandas.DataFrame(getattr(self, of))
