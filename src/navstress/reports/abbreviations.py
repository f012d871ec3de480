"""Shortens a row's label to its attack's name, where a report would repeat a long list of settings."""

from collections import defaultdict
from collections.abc import Iterable

from navstress.evaluation.attack_summary import AttackSummary
from navstress.evaluation.comparison import Comparison

_MAX_VARIANT_LENGTH = 20


class LabelAbbreviations:
    """The long labels of `rows` that the attack's name alone identifies. A None among `rows` is ignored."""

    def __init__(self, rows: Iterable[AttackSummary | None]) -> None:
        rows_by_attack: dict[str, dict[str, AttackSummary]] = defaultdict(dict)
        for row in filter(None, rows):
            rows_by_attack[row.attack][row.label] = row
        unique_rows = [row for by_label in rows_by_attack.values() if len(by_label) == 1 for row in by_label.values()]
        # A label that says more than the settings, such as that of a transfer attack, stays whole.
        self._rows = [
            row
            for row in unique_rows
            if len(row.attack_record.variant) > _MAX_VARIANT_LENGTH
            and row.label == f"{row.attack} ({row.attack_record.variant})"
        ]

    @classmethod
    def from_comparison(cls, comparison: Comparison) -> LabelAbbreviations:
        """Returns the abbreviations for the rows of both agents."""
        return cls(row for entry in comparison.entries for row in entry.rows)

    def shorten_labels(self, text: str) -> str:
        """Returns `text` with each long label replaced by its attack's name."""
        for row in self._rows:
            text = text.replace(row.label, row.attack)
        return text

    def describe_settings(self) -> list[str]:
        """Returns one sentence for each shortened label, with the settings that it omits."""
        return [f"{row.attack} ran with {row.attack_record.variant}." for row in self._rows]
