"""The results table, formatted for a terminal, Markdown or LaTeX."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate

from navstress.evaluation.attack_summary import AttackSummary, ReportedRateName
from navstress.evaluation.gates import GateResult
from navstress.evaluation.results import Results
from navstress.reports.detail_tables import DetailTable, build_detail_tables, build_envelope_tables
from navstress.reports.formatting import format_count, format_percent, format_summaries

MAX_LISTED_ERRORS = 10
"""The number of distinct error messages that a report lists, in order of frequency."""
_RATE_COLUMNS: dict[str, ReportedRateName] = {
    "success": "success_rate",
    "confirmed ASR": "asr_confirmed",
    "ASR": "asr",
    "chance ASR": "asr_chance",
}
_METRIC_COLUMNS = {
    "SPL": "spl",
    "SEL": "sel",
    "nDTW": "ndtw",
    "rooms visited": "rooms_visited",
    "to goal": "distance_to_goal",
}
_LEFT_ALIGNED_COLUMNS = ("agent", "task", "attack", "factor", "range")
_LINE_WIDTH = 110


def strip_control_characters(text: str) -> str:
    """Replaces unprintable characters with spaces, because a terminal interprets them and XML forbids them."""
    return "".join(character if character.isprintable() else " " for character in text)


def wrap_paragraph(paragraph: str) -> str:
    """Returns `paragraph` without control characters, wrapped for a terminal."""
    return textwrap.fill(strip_control_characters(paragraph), _LINE_WIDTH, break_on_hyphens=False)


def _format_cells(summary: AttackSummary) -> dict[str, str]:
    values: Mapping[str, Any] = summary.to_dict()
    episode_count, pending_count = values["episodes"], summary.pending_count
    cells = {
        "agent": strip_control_characters(summary.agent) + (" (privileged)" if summary.agent_task.privileged else ""),
        "task": strip_control_characters(summary.agent_task.task),
        "attack": summary.label,
        "episodes": f"{episode_count} of {episode_count + pending_count}" if pending_count else str(episode_count),
        "errors": str(summary.error_count),
    }
    for header, rate_name in _RATE_COLUMNS.items():
        cells[header] = format_percent(summary.estimate_rate(rate_name))
    if summary.withheld_reason:
        cells["confirmed ASR"] = "withheld"
    for header, key in _METRIC_COLUMNS.items():
        cells[header] = "-" if values[key] is None else f"{values[key]:.2f}"
    cells["length"] = f"{values['episode_length']:.0f}" if summary.valid_results else "-"
    cells["search steps"] = str(values["search_steps"])
    return cells


def build_table_rows(results: Results) -> list[dict[str, str]]:
    """Returns the formatted cells of each attack summary in `results`, by column header.

    A metric that no row has is omitted, and so is the task if there is only one.
    """
    rows = [_format_cells(summary) for summary in results.attack_summaries]
    omitted_headers = {header for header in _METRIC_COLUMNS if all(row[header] == "-" for row in rows)}
    if len({row["task"] for row in rows}) == 1:
        omitted_headers.add("task")
    return [{header: cell for header, cell in row.items() if header not in omitted_headers} for row in rows]


def _format_table(rows: list[dict[str, str]], table_format: str) -> str:
    alignment = ["left" if header in _LEFT_ALIGNED_COLUMNS else "right" for header in rows[0]] if rows else None
    return tabulate(rows, "keys", table_format, disable_numparse=True, colalign=alignment)


def _format_detail_table(table: DetailTable) -> str:
    return "\n".join([wrap_paragraph(table.title), _format_table(table.rows, "simple"), wrap_paragraph(table.note)])


def format_gates(gate_results: Sequence[GateResult]) -> str:
    """Returns one line for each of `gate_results`, with its status, name and reason."""
    lines = (f"{status.upper():9} {name}: {reason}" for name, status, reason in gate_results)
    return "\n".join(map(strip_control_characters, lines))


def format_terminal(results: Results, gate_results: Sequence[GateResult]) -> str:
    """Returns the tables, the summary paragraphs, the most frequent errors and the gates, as plain text.

    Args:
        results: The results of one or more runs.
        gate_results: The evaluated gates.
    """
    error_lines = [
        f"{format_count(count, 'error')}: {strip_control_characters(message)}"
        for message, count in results.error_counts.most_common(MAX_LISTED_ERRORS)
    ]
    sections = [
        _format_table(build_table_rows(results), "simple"),
        *map(_format_detail_table, build_detail_tables(results)),
        *map(wrap_paragraph, format_summaries(results)),
        "\n".join(error_lines),
        format_gates(gate_results),
    ]
    return "\n\n".join(filter(None, sections))


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|~&$]", r"\\\g<0>", strip_control_characters(text))


def _format_markdown_table(rows: list[dict[str, str]]) -> str:
    return _format_table([{header: _escape_markdown(cell) for header, cell in row.items()} for row in rows], "pipe")


def format_markdown(results: Results) -> str:
    """Returns the table of `results` and any operating envelopes in Markdown, with markup characters escaped."""
    sections = [_format_markdown_table(build_table_rows(results))]
    for table in build_envelope_tables(results):
        sections += [_escape_markdown(table.title), _format_markdown_table(table.rows)]
    return "\n\n".join(sections)


def _format_latex_table(rows: list[dict[str, str]]) -> str:
    # The \\ that ends the previous line would parse a leading [ or * as its argument.
    return re.sub(r"(?m)^ (?=[\[*])", " {}", _format_table(rows, "latex_booktabs"))


def format_latex(results: Results) -> str:
    """Returns the table of `results` and any operating envelopes in LaTeX. It requires the `booktabs` package."""
    sections = [_format_latex_table(build_table_rows(results))]
    for table in build_envelope_tables(results):
        sections.append(f"% {strip_control_characters(table.title)}\n{_format_latex_table(table.rows)}")
    return "\n\n".join(sections)
