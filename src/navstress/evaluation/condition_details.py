"""Converts a row's results under each condition to the dictionaries of `Results.levels` and `Results.envelope`."""

from collections.abc import Iterator
from typing import cast

from navstress.evaluation.attack_summary import AttackSummary
from navstress.evaluation.operating_envelope import RangeSummary, WorstCombination
from navstress.evaluation.result_types import EnvelopeRow, LevelSummary
from navstress.evaluation.statistics import flatten_estimate


def make_level_rows(row: AttackSummary) -> Iterator[LevelSummary]:
    """Yields each level of `row`, if it is a sweep."""
    for level, success in row.compute_success_curve().items():
        light = row.summarize_level_light(level)
        values = {
            "level": level,
            "illuminance_lux": light.lux if light else None,
            "color_temperature_kelvin": light.kelvin if light else None,
        }
        yield cast(LevelSummary, {**row.row_key, **values, **flatten_estimate("success", success)})


def _make_envelope_row(
    row: AttackSummary, kind: str, summary: RangeSummary, worst: WorstCombination | None = None
) -> EnvelopeRow:
    values = {
        **row.row_key,
        "kind": kind,
        "ranges": dict(summary.ranges),
        "samples": summary.sample_count,
        "homes": summary.scene_count,
        **flatten_estimate("success", summary.success),
        **flatten_estimate("change", summary.change),
        **flatten_estimate("contrast", worst.contrast if worst else None),
        "confirmed": worst.is_confirmed if worst else None,
    }
    return cast(EnvelopeRow, values)


def make_envelope_rows(row: AttackSummary) -> Iterator[EnvelopeRow]:
    """Yields the operating envelope of `row`, if it has one."""
    if row.envelope is None:
        return
    for summary in row.envelope.table:
        yield _make_envelope_row(row, "range" if summary.ranges else "all", summary)
    worst = row.envelope.worst_combination
    if worst:
        yield _make_envelope_row(row, "worst", worst.held_out, worst)
