"""The public functions that read a run directory: `load`, `report` and `replay`."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from navstress.core.errors import ErrorRateExceededError, InputError, UnknownNameError
from navstress.core.redacted_output import redact_output
from navstress.core.redaction import escape_surrogates
from navstress.evaluation.attack_summary import AttackSummary
from navstress.evaluation.comparison import Comparison
from navstress.evaluation.gates import Gate, check_completeness, check_error_rates, check_gates, compute_exit_status
from navstress.evaluation.results import Results
from navstress.evaluation.sequential_comparison import DESIGN_KEY, add_error_results, summarize_comparison
from navstress.reports import exports, tables
from navstress.reports.comparison import format_comparison
from navstress.reports.decision import Decision, make_decision
from navstress.runner.replay_renderer import ReplayRenderer, WorldSpecs, resolve_world_specs
from navstress.tasks.episodes import count_episodes_for_scenes
from navstress.utils.filesystem import sanitize_file_name
lazy from navstress.reports.comparison_section import build_comparison_context
lazy from navstress.reports.episode_replay import list_replay_sources
lazy from navstress.reports.formatting import get_severity_sort_key
lazy from navstress.reports.html import render_comparison_html, render_html, render_notebook_html
lazy from navstress.reports.video import write_video

REPORT_NAME = "report.html"
JUNIT_NAME = "junit.xml"
_MAX_VIDEO_NAME_LENGTH = 200


class RunResult(Results):
    """The results of one or more run directories, with their gates. Printing it gives the results table.

    A notebook displays it as the decision, the summary, the operating envelope and that table.

    Args:
        run_directories: The directories to merge.
        budget_exhausted: Whether the command stopped at `limits.steps` or `limits.minutes`.
        apply_gates: Whether to evaluate the gates, which a single shard does not.

    Attributes:
        gate_results: The result of each gate on each row that it covers.
        comparisons: The result of each directory that holds a sequential comparison. Its gates are in `gate_results`.
        stopped_at_limit: Whether a limit left results pending.
        exit_status: 0 if all gates passed, 1 if one failed, 3 for too many errors, and 4 if a gate is undecided or
            the run is incomplete.
    """

    def __init__(
        self, run_directories: Sequence[str | Path], budget_exhausted: bool = False, apply_gates: bool = True
    ) -> None:
        super().__init__(run_directories)
        error_rate_failures = check_error_rates(self)
        self.gate_results = list(error_rate_failures)
        if apply_gates:
            self.gate_results += check_gates(self, count_episodes_for_scenes)
        self.comparisons = self._summarize_comparisons()
        self.gate_results += [gate_result for item in self.comparisons for gate_result in item.gate_results]
        self.stopped_at_limit = budget_exhausted and any(row.pending_count for row in self.attack_summaries)
        # A finished shard leaves the other shards' episodes pending. A comparison's gates report what it lacks.
        if (apply_gates or self.stopped_at_limit) and len(self.comparisons) < len(self.run_directories):
            self.gate_results += check_completeness(self)
        self.exit_status = compute_exit_status(self.gate_results)
        if error_rate_failures:
            self.exit_status = ErrorRateExceededError.exit_status

    def _summarize_comparisons(self) -> list[Comparison]:
        if not any(DESIGN_KEY in suite for suite in self.suites):
            return []
        # Merging may rename the agents, so each directory is read alone.
        runs = [self] if len(self.run_directories) == 1 else [Results([path]) for path in self.run_directories]
        return [comparison for comparison in map(summarize_comparison, runs) if comparison]

    def __str__(self) -> str:
        compared_gates = [gate_result for item in self.comparisons for gate_result in item.gate_results]
        other_gates = [gate_result for gate_result in self.gate_results if gate_result not in compared_gates]
        sections = [tables.format_terminal(self, other_gates), *map(format_comparison, self.comparisons)]
        lines = ["\n\n".join(sections)]
        removed_gates = self.runs[-1].get("removed_gates", ()) if self.runs else ()
        for gate in map(Gate.model_validate, removed_gates):
            description = ", ".join(filter(None, [gate.agent, gate.attack, gate.format_limit()]))
            lines.append(tables.strip_control_characters(f"The latest command removed a gate: {description}"))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return escape_surrogates(render_notebook_html(self, _make_run_decision(self), self.comparisons))


def _make_run_decision(result: RunResult) -> Decision:
    is_comparison = len(result.comparisons) == len(result.run_directories)
    return make_decision(result.gate_results, result.exit_status, is_comparison)


def load(*run_directories: str | Path) -> RunResult:
    """Loads a run, or merges several, such as the shards of a job array.

    Shards whose agent recorded different inputs are not merged: the second appears as `NAME #2`.

    Args:
        *run_directories: One or more run directories.

    Raises:
        NavstressError: If a directory is not a run, or its file is damaged.
    """
    if not run_directories or not all(isinstance(directory, str | Path) for directory in run_directories):
        raise InputError("Give one or more run directories, each as an argument of its own.")
    return RunResult(run_directories)


def write_comparison_page(context: dict[str, Any], path: Path) -> None:
    """Writes the page of one comparison. `context` is the result of `build_comparison_context`."""
    path.write_text(escape_surrogates(render_comparison_html(context)), encoding="utf-8")


def _render_html_report(
    result: RunResult, world_specs: WorldSpecs | None = None, comparison_page: Path | None = None
) -> str:
    """Returns the report. With `comparison_page`, it also writes the comparison there, with the same players."""
    with contextlib.closing(ReplayRenderer(world_specs or {})) as renderer:
        contexts = [build_comparison_context(comparison, renderer.render_replay) for comparison in result.comparisons]
        if comparison_page:
            comparison = add_error_results(result.comparisons[0], result)
            write_comparison_page(contexts[0] | {"comparison": comparison}, comparison_page)
        return render_html(
            result, _make_run_decision(result), contexts, renderer.render_replay, renderer.find_room_kind
        )


FORMATS: dict[str, Callable[[RunResult], str]] = {
    "table": str,
    "json": exports.format_json,
    "csv": exports.format_csv,
    "episodes-csv": functools.partial(exports.format_csv, table="episodes"),
    "levels-csv": functools.partial(exports.format_csv, table="levels"),
    "envelope-csv": functools.partial(exports.format_csv, table="envelope"),
    "markdown": tables.format_markdown,
    "latex": tables.format_latex,
    "html": _render_html_report,
    "junit": lambda result: exports.format_junit(result.gate_results),
}


def render_report(result: RunResult, format: str) -> str:
    """Returns `result` in `format`, which is a key of `FORMATS`."""
    if format not in FORMATS:
        raise UnknownNameError("format", format, FORMATS)
    return escape_surrogates(FORMATS[format](result))


def report(*run_directories: str | Path, format: str = "table") -> str:
    """Formats the results of a run, or of several merged.

    Args:
        *run_directories: One or more run directories.
        format: `table`, `json`, `csv`, `episodes-csv`, `levels-csv`, `envelope-csv`, `markdown`, `latex`, `html` or
            `junit`.
    """
    return render_report(load(*run_directories), format)


def finalize_run(
    run_directory: Path,
    budget_exhausted: bool,
    apply_gates: bool,
    world_specs: WorldSpecs,
    comparison_page: Path | None = None,
) -> RunResult:
    """Writes a run's HTML report and, if it has gates, its JUnit file.

    Args:
        run_directory: The run directory.
        budget_exhausted: As for `RunResult`.
        apply_gates: As for `RunResult`.
        world_specs: The worlds in which to render the findings.
        comparison_page: A file for the page of the directory's sequential comparison alone.
    """
    result = RunResult([run_directory], budget_exhausted, apply_gates)
    if result.gate_results:
        (run_directory / JUNIT_NAME).write_text(render_report(result, "junit"), encoding="utf-8")
    html = escape_surrogates(_render_html_report(result, world_specs, comparison_page))
    (run_directory / REPORT_NAME).write_text(html, encoding="utf-8")
    return result


def _filter_rows(
    rows: list[AttackSummary], kind: str, name: str | None, get_names: Callable[[AttackSummary], Sequence[str]]
) -> list[AttackSummary]:
    """Returns the rows called `name`. `get_names` returns a row's full name first, and that takes precedence."""
    if name is None:
        return rows
    matches = [row for row in rows if get_names(row)[0] == name] or [row for row in rows if name in get_names(row)]
    if not matches:
        raise UnknownNameError(kind, name, dict.fromkeys(get_names(row)[0] for row in rows))
    return matches


@redact_output()
def replay(
    run_directory: str | Path,
    episode: str,
    attack: str | None = None,
    agent: str | None = None,
    out: str | Path | None = None,
    *,
    world: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    episode_file: str | Path | None = None,
) -> Path:
    """Writes an MP4 of an episode, with the clean rollout beside the attacked one. The agent is not run.

    Args:
        run_directory: The run directory.
        episode: The episode's ID.
        attack: The attack to show. The default is the one with the mildest confirmed finding.
        agent: The agent's name, if the run has several.
        out: The video file. The default is in the run directory.
        world: The run's world, if it is not built in or if its scene file has moved. Stored results never start a
            program by themselves.
        settings: The run's `world.*` and `bridge.world` settings, for `world`.
        episode_file: The run's episode file, if `world` reads its goals from it.

    Returns:
        The path of the video.
    """
    rows = _filter_rows(Results([run_directory]).attack_summaries, "agent", agent, lambda row: [row.agent])
    rows = _filter_rows(rows, "attack", attack, lambda row: [row.label, row.attack])
    results = [(row, result) for row in rows for result in row.attack_record.episode_results]
    matches = [(row, result) for row, result in results if result.episode.id == episode]
    if not matches:
        raise UnknownNameError("episode", episode, dict.fromkeys(result.episode.id for _, result in results))
    row, result = min(matches, key=lambda match: get_severity_sort_key(match[1]))
    file_stem = sanitize_file_name(f"{episode} {row.agent} {row.label}", allowed_characters=".=")
    path = Path(out or Path(run_directory, f"{file_stem[:_MAX_VIDEO_NAME_LENGTH]}.mp4"))
    with contextlib.closing(ReplayRenderer(resolve_world_specs([row], world, settings, episode_file))) as renderer:
        write_video(renderer.render_replay(list_replay_sources(row, result)), path)
    return path
