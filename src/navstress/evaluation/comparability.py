"""The differences between two runs, other than the agent, that invalidate a paired comparison."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from navstress.evaluation.attack_summary import AttackSummary
from navstress.evaluation.envelope_factors import SAMPLING_ATTACK, has_common_samples
from navstress.evaluation.reuse import InputKey, find_changed_inputs, format_inputs
from navstress.evaluation.stored_records import find_changed_keys

_IGNORED_KEYS = (
    # These belong to the agent, as does every key that begins with "agent".
    "threads",
    "savings.rollouts",
    "code that arguments name",
    # The resolved values replace these, because the agent selects them by default.
    "world.resolution",
    "world.robot",
)
_MAX_LISTED_EPISODES = 3


def _get_environment(row: AttackSummary) -> dict[str, Any]:
    """Returns everything but the agent that a row depends on. An unknown identity key counts as environment."""
    agent_task = row.agent_task
    identity = {
        key: value
        for key, value in agent_task.identity.items()
        if not key.startswith("agent") and key not in _IGNORED_KEYS
    }
    return identity | {row.attack: dict(row.attack_record.settings)}


def _get_world_inputs(row: AttackSummary) -> dict[InputKey, str]:
    """Returns the recorded inputs of a bridged world, unless it shares its process with the agent."""
    inputs = row.agent_task.inputs
    if inputs.get(("bridge.world", "command", "line")) == inputs.get(("bridge.agent", "command", "line")):
        return {}
    return {key: checksum for key, checksum in inputs.items() if key[0] == "bridge.world" and key[1] != "command"}


def _format_changes(baseline: Mapping[str, Any], candidate: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key in find_changed_keys(baseline, candidate):
        values = (baseline.get(key), candidate.get(key))
        if all(isinstance(value, dict | None) for value in values):
            yield from _format_changes(values[0] or {}, values[1] or {}, f"{prefix}{key}.")
        else:
            before, after = ("not set" if value is None else value for value in values)
            yield f"{prefix}{key} is {before} in the baseline and {after} in the candidate"


def find_mismatches(baseline: AttackSummary, candidate: AttackSummary) -> list[str]:
    """Returns one message for each difference of world, episodes or protocol, in the results so far."""
    mismatches = list(_format_changes(_get_environment(baseline), _get_environment(candidate)))
    if baseline.agent_task.resolution and candidate.agent_task.resolution:  # Both agents have been built.
        baseline_hardware, candidate_hardware = (
            {"resolution": row.agent_task.resolution, "robot": row.agent_task.metadata.robot}
            for row in (baseline, candidate)
        )
        mismatches += _format_changes(baseline_hardware, candidate_hardware)

    changed_inputs = find_changed_inputs(_get_world_inputs(baseline), _get_world_inputs(candidate))
    if changed_inputs:
        mismatches.append(f"the candidate's world ran with another {format_inputs(changed_inputs)}")

    candidate_results = {result.episode.id: result for result in candidate.attack_record.episode_results}
    changed_ids = defaultdict(list)
    for before in baseline.attack_record.episode_results:
        after = candidate_results.get(before.episode.id, before)
        if before.episode != after.episode:
            changed_ids["the scene, start or goal differs"].append(before.episode.id)
        elif baseline.attack == SAMPLING_ATTACK and not has_common_samples(before, after):
            changed_ids["the sampled conditions differ"].append(before.episode.id)
    for change, episode_ids in changed_ids.items():
        examples = ", ".join(episode_ids[:_MAX_LISTED_EPISODES])
        mismatches.append(f"{change} in {len(episode_ids)} of the episodes, such as {examples}")
    return mismatches


def list_incomplete_rows(baseline: AttackSummary, candidate: AttackSummary) -> list[str]:
    """Returns one message for each of the two rows that has pending episodes."""
    return [
        f"the {role} is incomplete: {row.pending_count} of {row.attack_record.planned_count} episodes are pending"
        for role, row in (("baseline", baseline), ("candidate", candidate))
        if row.pending_count
    ]
