"""The formatted tables that follow the results table: operating envelopes, and a sweep's levels in lux."""

from collections.abc import Iterator
from typing import NamedTuple

from navstress.evaluation.attack_summary import AttackSummary
from navstress.evaluation.envelope_factors import format_combination
from navstress.evaluation.operating_envelope import OperatingEnvelope, RangeSummary
from navstress.evaluation.results import Results
from navstress.reports.condition_descriptions import format_kelvin, format_lux
from navstress.reports.formatting import format_change_in_points, format_percent


class DetailTable(NamedTuple):
    """A table about one row of the results.

    Attributes:
        title: What it shows, for which agent, task and attack.
        rows: The formatted cells of each row, by column header.
        note: How to read it.
    """

    title: str
    rows: list[dict[str, str]]
    note: str


def _format_title(subject: str, summary: AttackSummary) -> str:
    return f"{subject}: {summary.agent}, {summary.agent_task.task}, {summary.label}"


def _format_range_cells(factor: str, range_label: str, summary: RangeSummary) -> dict[str, str]:
    return {
        "factor": factor,
        "range": range_label,
        "samples": str(summary.sample_count),
        "scenes": str(summary.scene_count),
        "success": format_percent(summary.success),
        "change from clean": format_change_in_points(summary.change),
    }


def _build_envelope_rows(envelope: OperatingEnvelope) -> Iterator[dict[str, str]]:
    all_samples, *range_summaries = envelope.table
    yield _format_range_cells("all", "all", all_samples)
    for summary in range_summaries:
        yield _format_range_cells(*summary.ranges[0], summary)
    if envelope.worst_combination:
        held_out = envelope.worst_combination.held_out
        yield _format_range_cells("worst, held out", format_combination(held_out.ranges), held_out)


def build_envelope_tables(results: Results) -> list[DetailTable]:
    """Returns the operating envelope of each row of `results` that has one."""
    note = (
        "Each range averages over the other factors. Changes are in percentage points, and parentheses give 95% "
        "intervals, clustered by scene."
    )
    return [
        DetailTable(_format_title("Operating envelope", summary), list(_build_envelope_rows(summary.envelope)), note)
        for summary in results.attack_summaries
        if summary.envelope
    ]


def build_weakest_rows(envelope: OperatingEnvelope) -> list[dict[str, str]]:
    """Returns the rows of all samples and of the five ranges that lose the most success."""
    all_samples, *range_summaries = envelope.table
    range_summaries.sort(key=lambda summary: summary.change.value if summary.change else 0)
    weakest_rows = [_format_range_cells(*summary.ranges[0], summary) for summary in range_summaries[:5]]
    return [_format_range_cells("all", "all", all_samples), *weakest_rows]


def build_level_tables(results: Results) -> list[DetailTable]:
    """Returns the levels of each sweep in `results`, with their light, if the world reports it."""
    note = "The light is that of the dimmest room on an episode's clean path: the median over episodes, and the range."
    tables = []
    for summary in results.attack_summaries:
        rows = []
        for level, success in summary.compute_success_curve().items():
            light = summary.summarize_level_light(level)
            if light:
                lux = f"{format_lux(light.lux)} ({format_lux(light.min_lux)}-{format_lux(light.max_lux)})"
                cells = {"level": f"{level:g}x", "lux": lux, "kelvin": format_kelvin(light.kelvin)}
                rows.append(cells | {"success": format_percent(success)})
        if rows:
            tables.append(DetailTable(_format_title("Light levels", summary), rows, note))
    return tables


def build_detail_tables(results: Results) -> list[DetailTable]:
    """Returns the tables of `build_level_tables`, and then those of `build_envelope_tables`."""
    return build_level_tables(results) + build_envelope_tables(results)
