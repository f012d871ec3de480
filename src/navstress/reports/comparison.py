"""The text of a comparison between two agents."""

import itertools
from collections.abc import Iterator, Sequence

from tabulate import tabulate

from navstress.evaluation.comparison import Comparison, PairedDifference
from navstress.evaluation.main_drops import Drop, select_main_drops
from navstress.evaluation.path_light import Light
from navstress.reports.abbreviations import LabelAbbreviations
from navstress.reports.condition_descriptions import format_light
from navstress.reports.formatting import format_count
from navstress.reports.tables import MAX_LISTED_ERRORS, format_gates, strip_control_characters, wrap_paragraph


def _format_level(difference: PairedDifference) -> str:
    lux, kelvin = difference.illuminance_lux, difference.color_temperature_kelvin
    return f"{difference.level:g}" + ("" if lux is None else f" ({format_light(Light(lux, kelvin))})")


def format_condition(difference: PairedDifference) -> str:
    """Returns the part of its row that `difference` covers, such as "light level 0.25 (40 lux at 4,100 K)"."""
    if difference.level is not None:
        return f"light level {_format_level(difference)}"
    return difference.factor_range or "overall"


def format_row_name(difference: PairedDifference, comparison: Comparison) -> str:
    """Returns the label of the row of `difference`, with its agents if `comparison` has several pairs."""
    has_several_pairs = len({item.agents for item in comparison.differences}) > 1
    return f"{difference.agents}, {difference.attack}" if has_several_pairs else difference.attack


def describe_drop(drop: Drop, comparison: Comparison) -> tuple[str, str]:
    """Returns the condition of `drop`, such as "Lamp color: under 3,000 K", and the rest of its sentences."""
    difference = drop.difference
    row_name, condition = format_row_name(difference, comparison), format_condition(difference)
    text = f": success falls from {difference.before:.0%} to {difference.after:.0%}."
    if drop.outside_success:
        text += " In the other samples it goes from {:.0%} to {:.0%}.".format(*drop.outside_success)
    if difference.change and difference.change.high >= 0:
        text += " That may be chance."
    return condition[0].upper() + condition[1:], f", in {row_name}{text}"


def _format_table_row(group: Sequence[PairedDifference], row_name: str) -> dict[str, str]:
    """Formats consecutive levels that have identical figures as one row."""
    first = group[0]
    condition = format_condition(first) + (f" to {_format_level(group[-1])}" if len(group) > 1 else "")
    change = "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * bound for bound in first.change)) if first.change else "-"
    return {
        "attack": strip_control_characters(row_name),
        "condition": condition,
        "episodes": str(first.episodes),
        "baseline": "-" if first.before is None else f"{first.before:.1%}",
        "candidate": "-" if first.after is None else f"{first.after:.1%}",
        "change in points": change,
    }


def _format_table(comparison: Comparison, abbreviations: LabelAbbreviations) -> str:
    groups = itertools.groupby(
        comparison.differences,
        lambda difference: difference._replace(level=None, illuminance_lux=None, color_temperature_kelvin=None),
    )
    rows = [
        _format_table_row(list(group), abbreviations.shorten_labels(format_row_name(key, comparison)))
        for key, group in groups
    ]
    agents = "; ".join(dict.fromkeys(difference.agents for difference in comparison.differences))
    title = f"Success of {agents} on the same episodes. The intervals hold jointly at 95%."
    table = tabulate(rows, "keys", "simple", disable_numparse=True, colalign=["left"] * 2 + ["right"] * 4)
    return "\n".join([wrap_paragraph(title), table, *map(wrap_paragraph, abbreviations.describe_settings())])


def _format_regressions(comparison: Comparison, abbreviations: LabelAbbreviations) -> Iterator[str]:
    for row_name, group in itertools.groupby(comparison.differences, lambda item: format_row_name(item, comparison)):
        episode_ids = dict.fromkeys(episode_id for difference in group for episode_id in difference.regressed_episodes)
        if episode_ids:
            text = f"Episodes that got worse in {row_name}: {', '.join(episode_ids)}"
            yield wrap_paragraph(abbreviations.shorten_labels(text))


def _format_list(title: str, items: Sequence[str]) -> str:
    return "\n".join([title, *(f"- {strip_control_characters(item)}" for item in items)]) if items else ""


def format_comparison(comparison: Comparison) -> str:
    """Returns the mismatches, the table, the episodes that regressed, the gates and the main drops, as plain text."""
    abbreviations = LabelAbbreviations.from_comparison(comparison)
    drops = ["".join(describe_drop(drop, comparison)) for drop in select_main_drops(comparison)]
    blocks = [
        _format_list("The runs are not comparable:", comparison.mismatches),
        _format_table(comparison, abbreviations),
        _format_list(
            "Only what both runs have is compared:" if comparison.run_directory is None else "Limits:", comparison.notes
        ),
        "\n".join(_format_regressions(comparison, abbreviations)),
        "\n".join(
            f"{format_count(count, 'error')}: {strip_control_characters(message)}"
            for message, count in comparison.error_counts.most_common(MAX_LISTED_ERRORS)
        ),
        abbreviations.shorten_labels(format_gates(comparison.gate_results)),
        abbreviations.shorten_labels(_format_list("Where the candidate is worse:", drops)),
    ]
    return "\n\n".join(filter(None, blocks))
