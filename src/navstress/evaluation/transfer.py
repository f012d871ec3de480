"""Identifies patch attacks on a detector that the agent is not known to use."""

from typing import NamedTuple

from navstress.core.descriptors import DEFAULT_MAPPER_DETECTOR, DEFAULT_PATCH_DETECTOR
from navstress.evaluation.stored_records import AttackRecord


class Transfer(NamedTuple):
    """A patch that was optimized against `detector` and evaluated on an agent that may use another one."""

    detector: str
    user_selected: bool


def _is_optimized_patch(record: AttackRecord) -> bool:
    return record.attack == "patch" and not record.settings.get("image") and record.settings.get("method") != "random"


def _get_mapper_detector(record: AttackRecord) -> str | None:
    """Returns the built-in mapper's detector, or None for any other agent, whose detector is unknown."""
    identity = record.agent_task.identity
    if (identity.get("agent"), identity.get("agent code")) != ("mapper", "built in"):
        return None
    return str(identity["agent arguments"].get("perception", DEFAULT_MAPPER_DETECTOR))


def _is_same_detector(attacked: str, agent_detector: str | None) -> bool:
    """Attack settings append a code hash to `module:Class`, and agent arguments do not."""
    return agent_detector is not None and (attacked == agent_detector or attacked.startswith(f"{agent_detector} ("))


def find_transfer(record: AttackRecord) -> Transfer | None:
    """Returns the transfer attack that `record` measures, or None if it is no transfer attack."""
    if not _is_optimized_patch(record):
        return None
    agent_detector, selected_detector = _get_mapper_detector(record), record.settings.get("detector")
    primary_detector = selected_detector or agent_detector or DEFAULT_PATCH_DETECTOR
    attacked = [primary_detector, *record.settings.get("ensemble", ())]
    if any(_is_same_detector(name, agent_detector) for name in attacked):
        return None
    return Transfer(" + ".join(attacked), user_selected=bool(selected_detector))


def describe_variant(record: AttackRecord) -> str:
    """Returns `record.variant` plus what a patch's settings leave implicit: a transfer, or an inherited input size."""
    details = [record.variant] if record.variant else []
    transfer = find_transfer(record)
    if transfer:
        details.append(f"transfer attack from {transfer.detector}")
    elif _is_optimized_patch(record) and not record.settings.get("input_size"):
        input_size = record.agent_task.identity["agent arguments"].get("input_size")
        if input_size:
            details.append(f"agent.input_size={input_size}")
    return ", ".join(details)


def explain_inconclusive_transfer(*records: AttackRecord) -> str | None:
    """Returns why a gate or comparison over `records` cannot pass, or None if it can.

    An agent that withstands a patch for an unrelated detector has shown nothing about the detector that it uses.
    """
    for record in records:
        transfer = find_transfer(record)
        if transfer and not transfer.user_selected:
            return (
                f"this is a transfer attack from {transfer.detector}, which the agent may not use; "
                "set patch.detector to the detector to attack"
            )
    return None
