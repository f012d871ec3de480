"""Redacts stored attack records without merging those that differ only by a secret."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from navstress.core.redaction import redact_data, redact_record, redact_text, register_secrets
from navstress.core.secret_detection import PLACEHOLDER
from navstress.core.seeding import compute_hash
from navstress.evaluation.stored_records import AttackRecord


class _LabelRedactor:
    """Redacts labels, and numbers those that become equal."""

    def __init__(self) -> None:
        self._originals: dict[Hashable, list[str]] = defaultdict(list)

    def redact_label(self, label: str, scope: Hashable = None) -> str:
        redacted = redact_text(label)
        originals = self._originals[scope, redacted]
        if label not in originals:
            originals.append(label)
        index = originals.index(label)
        return f"{redacted} #{index + 1}" if index else redacted


def _register_hashed_secrets(records: Sequence[AttackRecord]) -> None:
    """Registers the words in errors and notes that match the short hash that formats 1 and 2 store for a secret."""
    hashes = set(re.findall(r"hidden \(([0-9a-f]{6})\)", str([record.agent_task.identity for record in records])))
    if not hashes:
        return
    texts = {result.error for record in records for result in record.episode_results if result.error}
    texts |= {note for record in records for note in record.agent_task.metadata.notes}
    words = {word.rstrip(".") for text in texts for word in re.findall(r"[\w.~+/-]+", text)}
    register_secrets([word for word in words if compute_hash(word)[:6] in hashes], "secret")


def redact_attack_records(records: Sequence[AttackRecord]) -> Iterator[AttackRecord]:
    """Yields `records` without any recognizable secret, which formats 1 and 2 may contain."""
    register_secrets([[record.agent_task.identity, record.settings] for record in records])
    _register_hashed_secrets(records)
    labels = _LabelRedactor()
    for record in records:
        # Only format 3 has inputs, and it redacts them before they are stored.
        agent_task = redact_record(record.agent_task._replace(inputs={}))._replace(
            agent=labels.redact_label(record.agent_task.agent),
            identity=redact_data(record.agent_task.identity),
            inputs=record.agent_task.inputs,
        )
        variant = labels.redact_label(record.variant, scope=(agent_task.agent, agent_task.task, record.attack))
        settings = redact_data(record.settings)
        if variant != record.variant and PLACEHOLDER in variant:  # Rows with equal settings would be merged.
            settings["variant"] = variant
        results = [redact_record(result) if result.error else result for result in record.episode_results]
        yield record._replace(agent_task=agent_task, variant=variant, settings=settings, episode_results=results)
