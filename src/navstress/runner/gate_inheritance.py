"""Keeps a run directory's gates when a later command does not set any."""

from collections.abc import Mapping, Sequence
from typing import Any

from navstress.config.suite import Suite


def inherit_gates(
    record: Mapping[str, Any], suite: Suite, previous_records: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """Adds the previous command's `gates` and `limits.error_share` to a run record, unless `suite` sets them.

    Args:
        record: The run record of the current command.
        suite: The suite of the current command.
        previous_records: The directory's run records, oldest first.

    Returns:
        The record to store. Its `removed_gates` lists the previous gates that `suite` replaces, if there are any.
    """
    if not previous_records:
        return dict(record)
    previous_suite, stored_suite = previous_records[-1]["suite"], dict(record["suite"])
    if "gates" not in suite.model_fields_set:
        stored_suite["gates"] = previous_suite["gates"]
    if "error_share" not in suite.limits.model_fields_set:
        stored_suite["limits"] = stored_suite["limits"] | {"error_share": previous_suite["limits"]["error_share"]}
    removed_gates = [gate for gate in previous_suite["gates"] if gate not in stored_suite["gates"]]
    return {**record, "suite": stored_suite} | ({"removed_gates": removed_gates} if removed_gates else {})
