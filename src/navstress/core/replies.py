"""What one step's calls to an agent produced, and the limits on what of it is stored."""

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from navstress.core.actions import Chunk
from navstress.core.redaction import redact_data, redact_text

MODEL_CALLS = "model_calls"
LATENCY = "latency_s"
MAX_VALUES_PER_STEP = 32
MAX_CHARACTERS_PER_STEP = 4000
_MAX_NAME_LENGTH = 64
_OMISSION = " [...] "


@dataclass
class Reply:
    """An agent's reply at one step.

    Attributes:
        result: The steps to execute, or the agent's exception. It is empty after `observe`.
        annotations: The text and numbers that the agent attached, not yet redacted or truncated.
        usage: Counts by name, over all calls for this step, with retries and replays.
    """

    result: Chunk | BaseException = ()
    annotations: dict[str, str | float] = field(default_factory=dict)
    usage: dict[str, float] = field(default_factory=dict)

    def add_usage(self, usage: Mapping[str, Any]) -> None:
        """Adds the counts of `usage`. A value that is not a finite number, such as None, is skipped."""
        self.usage = sum_usage(self.usage, {name: count for name, count in usage.items() if is_count(count)})


def is_count(value: object) -> bool:
    """Returns whether `value` is a finite number that is not negative."""
    return isinstance(value, numbers.Real) and 0 <= float(value) < math.inf


def sum_usage(*usages: Mapping[str, float]) -> dict[str, float]:
    """Returns the total of each count in `usages`."""
    totals: dict[str, float] = {}
    for usage in usages:
        for name, count in usage.items():
            totals[name] = totals.get(name, 0.0) + float(count)
    return totals


def _truncate_text(text: str, max_length: int) -> str:
    """Keeps both ends, since a model's action usually follows its reasoning."""
    if len(text) <= max_length:
        return text
    half_length = (max_length - len(_OMISSION)) // 2
    return text[:half_length] + _OMISSION + text[-half_length:]


def _truncate_texts(texts: Mapping[str, str]) -> dict[str, str]:
    """Shares `MAX_CHARACTERS_PER_STEP` among `texts`. What a short one does not need goes to the longer ones."""
    truncated: dict[str, str] = {}
    remaining_length = MAX_CHARACTERS_PER_STEP
    for name, text in sorted(texts.items(), key=lambda item: len(item[1])):
        truncated[name] = _truncate_text(text, remaining_length // (len(texts) - len(truncated)))
        remaining_length -= len(truncated[name])
    return truncated


def _redact_names(names: Iterable[str]) -> dict[str, str]:
    """Returns the stored form of each distinct name. An agent may take its names from a model's reply."""
    return {name: redact_text(name)[:_MAX_NAME_LENGTH] for name in set(names)}


def sanitize_annotations(annotations: Mapping[int, Mapping[str, str | float]]) -> dict[int, dict[str, str | float]]:
    """Returns each step's `annotations`, redacted and then truncated, since a truncated secret is not recognized."""
    kept_items = {step: list(values.items())[:MAX_VALUES_PER_STEP] for step, values in annotations.items()}
    names = _redact_names(name for items in kept_items.values() for name, _ in items)
    sanitized = {}
    for step, items in kept_items.items():
        texts = _truncate_texts({name: redact_data(value, name) for name, value in items if isinstance(value, str)})
        sanitized[step] = {names[name]: texts.get(name, value) for name, value in items}
    return sanitized


def sanitize_usage(usage: Mapping[str, float]) -> dict[str, float]:
    """Returns `usage` with its names redacted."""
    names = _redact_names(usage)
    return sum_usage(*({names[name]: count} for name, count in usage.items()))
