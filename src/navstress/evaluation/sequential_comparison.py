"""Replays the stored results of a sequential comparison through its gate.

The state of a comparison is a function of its complete blocks alone. The command that runs it and any later report
therefore agree, whatever the workers did and however often it was interrupted.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import Field

from navstress.evaluation.attack_summary import AttackSummary
from navstress.evaluation.comparability import find_mismatches
from navstress.evaluation.comparison import (
    Comparison,
    ComparisonEntry,
    PairedDifference,
    describe_condition,
    format_gate_name,
    list_regressed_episodes,
)
from navstress.evaluation.envelope_factors import select_gated_ranges
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.gates import GateResult, check_error_rates, has_too_many_errors
from navstress.evaluation.paired_outcomes import ComparedCondition, pair_levels
from navstress.evaluation.results import Results
from navstress.evaluation.sequential_gate import SequentialGate
from navstress.evaluation.stored_records import CLEAN_ATTACK_NAME, AttackRecord
from navstress.utils.settings import Settings
from navstress.utils.validation import validate_model

DESIGN_KEY = "comparison"
"""The key of the `ComparisonDesign` in the stored suite of a sequential comparison."""


class RowDesign(Settings):
    """One row that both agents run. The field names are part of the stored format.

    Attributes:
        task: The task's name.
        attack: With `variant` and `settings`, as in `AttackRecord`.
        levels: The light levels that are compared, or the single value None.
        episodes: The most episodes to run.
    """

    task: str
    attack: str
    variant: str
    settings: dict[str, Any]
    levels: list[float | None]
    episodes: int

    @property
    def label(self) -> str:
        """The attack's name, with its variant in parentheses."""
        return f"{self.attack} ({self.variant})" if self.variant else self.attack

    @property
    def skips_passed_levels(self) -> bool:
        """Whether each level has its own rollouts, which stop once it has passed."""
        return self.attack == "sweep" and None not in self.levels

    @property
    def needs_clean_rollouts(self) -> bool:
        """Whether an episode's outcome depends on its clean rollout, as it does in every row but a sweep."""
        return not self.skips_passed_levels


class ComparisonDesign(Settings):
    """What a sequential comparison fixes before it runs. The field names are part of the stored format.

    Attributes:
        baseline: With `candidate`, the label of an agent.
        max_drop: The largest drop in success that passes, as a fraction.
        block_size: The number of episodes between two looks at the results.
        rows: The rows of all tasks.
    """

    baseline: str
    candidate: str
    max_drop: float
    block_size: int = Field(ge=1)
    rows: list[RowDesign]


class Block(NamedTuple):
    """The work that precedes the next look.

    Attributes:
        end: The number of episodes that have run after it.
        levels_by_row: The undecided levels of each row to run, by its index in the design.
        test_count: The number of levels of all rows, decided or not.
        partial_records: The block's stored results that lack an undecided level, and so must be evaluated again. That
            level had passed for another limit or candidate, or before errors were retried.
    """

    end: int
    levels_by_row: Mapping[int, list[ComparedCondition]]
    test_count: int
    partial_records: list[AttackRecord]


class _StoredRow:
    """One agent's results for a `RowDesign`, grouped by block."""

    def __init__(self, results: Results, agent: str, row: RowDesign, block_size: int) -> None:
        key = (agent, row.task, row.attack, row.settings)
        matches = (
            summary
            for summary in results.attack_summaries
            if (summary.agent, summary.agent_task.task, summary.attack, summary.attack_record.settings) == key
        )
        self.summary = next(matches, None)
        self.blocks: dict[int, list[EpisodeResult]] = defaultdict(list)
        for result in self.summary.attack_record.episode_results if self.summary else ():
            if result.episode.number < row.episodes:
                self.blocks[result.episode.number // block_size].append(result)

    def get_block_summary(self, block_index: int) -> AttackSummary:
        assert self.summary, "a complete block has a stored row"
        record = self.summary.attack_record._replace(episode_results=self.blocks[block_index])
        return replace(self.summary, attack_record=record)


class ComparisonState:
    """A sequential comparison after its complete blocks.

    Args:
        results: The results of one run directory.
        design: The comparison's design.

    Attributes:
        next_block: The block to run next, or None if the comparison has ended.
    """

    def __init__(self, results: Results, design: ComparisonDesign) -> None:
        self._design = design
        self._run_directory = results.run_directories[0]
        self._max_error_fraction = results.suites[-1]["limits"]["error_share"]
        self._stored_rows = [
            [_StoredRow(results, agent, row, design.block_size) for agent in (design.baseline, design.candidate)]
            for row in design.rows
        ]
        # The baseline's first block fixes the factor ranges. They depend on its conditions, and on no sample's outcome.
        levels_by_row = [
            [*row.levels, *select_gated_ranges(row.attack, before.blocks[0])]
            for row, (before, _) in zip(design.rows, self._stored_rows, strict=True)
        ]
        self._gate = SequentialGate(levels_by_row, design.max_drop)
        self._mismatches = list(
            dict.fromkeys(
                mismatch
                for before, after in self._stored_rows
                if before.summary and after.summary
                for mismatch in find_mismatches(before.summary, after.summary)
            )
        )
        self.next_block: Block | None = None
        self._stop_reason = "; ".join(self._mismatches) or self._replay_blocks()

    def _select_rows(self, start: int) -> dict[int, list[ComparedCondition]]:
        """Returns the rows to run from episode `start`. A clean row that has passed stays while an attack needs it."""
        rows = self._design.rows
        open_levels = {
            index: levels for index, levels in self._gate.get_open_levels().items() if rows[index].episodes > start
        }
        clean_tasks = {rows[index].task for index in open_levels if rows[index].needs_clean_rollouts}
        return {
            index: open_levels.get(index, [])
            for index, row in enumerate(rows)
            if index in open_levels or (row.attack == CLEAN_ATTACK_NAME and row.task in clean_tasks)
        }

    def _find_partial_records(
        self, levels_by_row: Mapping[int, list[ComparedCondition]], block_index: int
    ) -> Iterator[AttackRecord]:
        for row_index, levels in levels_by_row.items():
            if not self._design.rows[row_index].skips_passed_levels:
                continue
            for stored in self._stored_rows[row_index]:
                results = [
                    result
                    for result in stored.blocks[block_index]
                    if not (result.error or dict(result.survey).keys() >= set(levels))
                ]
                if stored.summary and results:
                    yield stored.summary.attack_record._replace(episode_results=results)

    def _add_block(self, row_index: int, block_index: int) -> None:
        before, after = (stored.get_block_summary(block_index) for stored in self._stored_rows[row_index])
        tests = self._gate.tests[row_index]
        for level, pairs in pair_levels(before, after, list(tests), has_fixed_conditions=True).items():
            test = tests[level]
            if self._design.rows[row_index].skips_passed_levels and test.status != "undecided":
                continue
            if pairs:  # A block may have no sample in a factor range.
                test.add_block(pairs)

    def _replay_blocks(self) -> str:
        """Feeds each complete block to the gate, and returns why there is no further one."""
        rows, block_size = self._design.rows, self._design.block_size
        error_counts: dict[_StoredRow, int] = defaultdict(int)
        block_index = 0
        while levels_by_row := self._select_rows(block_index * block_size):
            start, end = block_index * block_size, (block_index + 1) * block_size
            episode_counts = {
                stored: min(end, rows[index].episodes) for index in levels_by_row for stored in self._stored_rows[index]
            }
            partial_records = list(self._find_partial_records(levels_by_row, block_index))
            if partial_records or any(
                len(stored.blocks[block_index]) < count - start for stored, count in episode_counts.items()
            ):
                self.next_block = Block(end, levels_by_row, sum(map(len, self._gate.tests)), partial_records)
                return f"the comparison is incomplete after {start} episodes, and its command resumes it"
            for row_index in levels_by_row:
                self._add_block(row_index, block_index)
            for stored in episode_counts:
                error_counts[stored] += sum(bool(result.error) for result in stored.blocks[block_index])
            if any(
                has_too_many_errors(error_counts[stored], count, self._max_error_fraction)
                for stored, count in episode_counts.items()
            ):
                return "the comparison stopped because of its errors"
            block_index += 1
        if self._gate.get_open_levels():
            return "there are no more episodes (a larger `episodes` resumes the comparison, if the world has more)"
        return "the comparison stopped at the first failure"

    def summarize(self) -> Comparison:
        """Returns the paired differences and the gates."""
        design = self._design
        agents = f"{design.baseline} -> {design.candidate}"
        has_several_tasks = len({row.task for row in design.rows}) > 1
        entries, notes = [], []
        gate_results: list[GateResult] = []
        for row_index, row in enumerate(design.rows):
            label = f"{row.task}, {row.label}" if has_several_tasks else row.label
            baseline_row, candidate_row = (stored.summary for stored in self._stored_rows[row_index])
            for level, test in self._gate.tests[row_index].items():
                before, after = test.success_rates if test.pairs else (None, None)
                change, regressed_episodes = test.estimate_change(), list_regressed_episodes(test.pairs)
                difference = PairedDifference(
                    agents,
                    label,
                    len(test.pairs),
                    before,
                    after,
                    change,
                    regressed_episodes,
                    **describe_condition(level, baseline_row),
                )
                entries.append(ComparisonEntry(difference, (baseline_row, candidate_row)))
                if test.has_episode_clusters:
                    notes.append("the episodes repeat their scenes, so the result holds only for the tested scenes")
            name = format_gate_name(agents, row.task, row.label, design.max_drop)
            gate_results.append(self._gate.check_row(row_index, name, self._stop_reason))
        return Comparison(
            entries,
            gate_results,
            self._mismatches,
            list(dict.fromkeys(notes)),
            self._run_directory,
            max_drop=design.max_drop,
        )


def add_error_results(comparison: Comparison, results: Results) -> Comparison:
    """Returns `comparison` with the errors in `results`, and a failed gate for each row that has too many."""
    error_rate_failures = check_error_rates(results)
    return replace(
        comparison,
        gate_results=error_rate_failures + comparison.gate_results,
        error_counts=results.error_counts,
        has_too_many_errors=bool(error_rate_failures),
    )


def summarize_comparison(results: Results, max_drop: float | None = None) -> Comparison | None:
    """Returns the sequential comparison in a run directory, or None if it holds none.

    Args:
        results: The results of one run directory.
        max_drop: Replaces the stored limit. The critical values do not depend on it.
    """
    stored_design = results.suites[-1].get(DESIGN_KEY) if results.suites else None
    if not stored_design:
        return None
    overrides = {} if max_drop is None else {"max_drop": max_drop}
    design = validate_model(ComparisonDesign, stored_design | overrides, DESIGN_KEY)
    return ComparisonState(results, design).summarize()
