"""The decision with which a report opens."""

from collections.abc import Sequence
from typing import NamedTuple

from navstress.core.errors import ErrorRateExceededError
from navstress.evaluation.gates import GateResult
from navstress.reports.formatting import format_count

_STATUS_ORDER = ("failed", "undecided", "passed")
_COMPARISON_HEADLINES = {
    "failed": "The candidate may not replace the baseline",
    "undecided": "Undecided whether the candidate may replace the baseline",
    "passed": "The candidate may replace the baseline",
}
_RUN_HEADLINES = {
    "failed": "Do not ship: {} of {} failed",
    "undecided": "No decision yet: {} of {} undecided",
    "passed": "May ship: {} of {} passed",
}


class Decision(NamedTuple):
    """What the gates of a run or a comparison say together.

    Attributes:
        status: The worst status of a gate, or "none" without a gate.
        headline: One sentence, without a period.
        gate_results: The gates, worst first.
        is_comparison: Whether every gate is that of a comparison.
    """

    status: str
    headline: str
    gate_results: list[GateResult]
    is_comparison: bool


def make_decision(gate_results: Sequence[GateResult], exit_status: int, is_comparison: bool) -> Decision:
    """Returns the decision that agrees with `exit_status`, which is that of the command with `gate_results`."""
    ordered = sorted(gate_results, key=lambda gate_result: _STATUS_ORDER.index(gate_result.status))
    status = ordered[0].status if ordered else "none"
    if not ordered:
        headline = "No decision: no gate was evaluated"
    elif exit_status == ErrorRateExceededError.exit_status:
        status, headline = "undecided", "No decision: too many episodes ended in an error"
    elif is_comparison:
        headline = _COMPARISON_HEADLINES[status]
    else:
        count = sum(gate_result.status == status for gate_result in ordered)
        headline = _RUN_HEADLINES[status].format(count, format_count(len(ordered), "gate"))
    return Decision(status, headline, ordered, is_comparison)
