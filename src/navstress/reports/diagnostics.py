"""The sentences of a report that qualify its rates: exceptions, retries, withheld figures and the darkness baseline."""

from collections import Counter
from collections.abc import Iterator, Sequence

from navstress.evaluation.attack_summary import AttackSummary

LAMPS_OFF_ROW = "lamps-off"
_MAX_LISTED_CONDITIONS = 5


def _format_counts(counts: Counter[str]) -> str:
    parts = [f"{count} {name[0].lower()}{name[1:]}" for name, count in counts.most_common(_MAX_LISTED_CONDITIONS)]
    omitted_count = len(counts) - len(parts)
    return "; ".join(parts) + (f"; others under {omitted_count} more conditions" if omitted_count else "")


def describe_exceptions(rows: Sequence[AttackSummary]) -> Iterator[str]:
    """Yields the agent's exceptions by conditions, for each row separately, because rows share rollouts."""
    for row in rows:
        if not row.exceptions:
            continue
        by_conditions = Counter[str]()
        for (conditions, _), count in row.exceptions.items():
            by_conditions[conditions] += count
        (_, message), _ = row.exceptions.most_common(1)[0]
        yield (
            f"{row.agent} crashed in {by_conditions.total()} of the rollouts of {row.label} "
            f"({_format_counts(by_conditions)}), and each counts as a failure. Most often: {message.rstrip('.')}."
        )


def describe_retries(rows: Sequence[AttackSummary]) -> Iterator[str]:
    """Yields each row's retries by conditions."""
    for row in rows:
        if row.retries:
            yield f"Retries in {row.label}: {_format_counts(row.retries)}."


def describe_withheld(rows: Sequence[AttackSummary]) -> Iterator[str]:
    """Yields the reason for each withheld figure."""
    for row in rows:
        if row.withheld_reason:
            yield f"The confirmed ASR of {row.label} is withheld: {row.withheld_reason}."


def describe_shams(rows: Sequence[AttackSummary]) -> Iterator[str]:
    """Yields the success that forking alone removes, which the attack therefore cannot measure."""
    for row in rows:
        results = [result for result in row.valid_results if result.sham_wins is not None]
        clean_count = sum(result.clean_wins for result in results)
        sham_count = sum(result.control_successes for result in results)
        if sham_count < clean_count:
            yield (
                f"Forking and choosing under unchanged light cuts its held-out successes from {clean_count} to "
                f"{sham_count}, and {row.label} is not credited with that. The agent samples without its seed, or its "
                "forks share state, so that row may miss a weakness that an attack with constant light would find."
            )


def describe_switching_baseline(rows: Sequence[AttackSummary]) -> Iterator[str]:
    """Yields, for each row with switching findings, how many of their episodes fail in constant darkness."""
    baseline = next((row for row in rows if row.attack == LAMPS_OFF_ROW), None)
    baseline_rate = baseline.estimate_rate("asr_confirmed") if baseline else None
    for row in rows:
        episode_ids = {
            result.episode.id
            for result in row.valid_results
            if result.has_unrefuted_finding and result.find and result.find.switching
        }
        if not episode_ids:
            continue
        if baseline is None or baseline_rate is None:
            yield f"Darkness alone may explain the findings of {row.label}: --attack {LAMPS_OFF_ROW} measures that."
            continue
        shared_count = sum(
            result.has_unrefuted_finding for result in baseline.valid_results if result.episode.id in episode_ids
        )
        yield (
            f"Lamps off throughout removes {baseline_rate.value:.0%} with no switching, and also fails {shared_count} "
            f"of the {len(episode_ids)} episodes that {row.label} fails by switching."
        )
