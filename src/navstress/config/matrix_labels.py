"""Labels the combinations of a matrix, with secrets redacted."""

from collections.abc import Mapping, Sequence
from typing import Any

from navstress.core.redaction import redact_data, register_secrets


def format_matrix_label(selected: Mapping[str, Any], matrix: Mapping[str, Sequence[Any]]) -> str:
    """Returns `name=value, ...` for one combination of a matrix. A redacted value is followed by its index from 1.

    Args:
        selected: The value to display for each dotted key.
        matrix: All values of each dotted key.
    """
    register_secrets(matrix)
    assignments = []
    for key, value in selected.items():
        redacted = redact_data(value, key)
        suffix = f" #{matrix[key].index(value) + 1}" if redacted != value and value in matrix[key] else ""
        assignments.append(f"{key.rpartition('.')[2]}={redacted}{suffix}")
    return ", ".join(assignments)
