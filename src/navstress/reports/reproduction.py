"""The result of reproducing a paper: its tables, with the measured figures beside the published ones."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

MARKER_FILE_NAME = "reproduce.json"
"""The file that identifies a directory as the output of a reproduction."""


@dataclass(frozen=True)
class ReproductionResult:
    """The tables of a reproduction. `str()` formats them as Markdown.

    Attributes:
        note: The text that precedes the tables.
        tables: The rows of each table by title. A row maps column headers to cells.
        exit_status: The process exit status, with the same meaning as a run's.
    """

    note: str
    tables: dict[str, list[dict[str, Any]]]
    exit_status: int = 0

    def __str__(self) -> str:
        sections = (
            f"### {title}\n\n{tabulate(rows, 'keys', 'pipe', missingval='-', disable_numparse=True)}"
            for title, rows in self.tables.items()
        )
        return "\n\n".join([self.note, *sections])

    def save(self, output_directory: Path) -> None:
        """Writes `tables.md` and `tables.json` to `output_directory`, which must exist."""
        (output_directory / "tables.md").write_text(f"{self}\n", encoding="utf-8")
        (output_directory / "tables.json").write_text(json.dumps(asdict(self), indent=1), encoding="utf-8")
