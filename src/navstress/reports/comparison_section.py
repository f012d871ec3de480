"""The part of an HTML page that shows a comparison: where the candidate is worse, and both agents side by side."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from navstress.evaluation.comparison import Comparison, PairedDifference, RowPair
from navstress.evaluation.main_drops import MAX_DROPS, Drop, select_main_drops
from navstress.evaluation.paired_outcomes import MARGIN_ATTACKS
from navstress.evaluation.path_light import Light
from navstress.evaluation.regressed_rollouts import StoredTrial, find_regressed_trials
from navstress.evaluation.stored_records import find_changed_keys
from navstress.reports import formatting
from navstress.reports.comparison import describe_drop, format_condition, format_row_name
from navstress.reports.episode_replay import ReplaySource
from navstress.reports.players import ReplayFunction, build_players

_MAX_ARGUMENT_LENGTH = 60
_MAX_PLAYERS = 6
_MAX_SEARCHED_EPISODES = 20


class _Regression(NamedTuple):
    difference: PairedDifference
    sources: list[ReplaySource]


def _make_source(trial: StoredTrial) -> ReplaySource:
    row, result, spec = trial
    if spec.conditions == result.find:
        return ReplaySource(row, spec, formatting.format_finding(result))
    lux = next((sample.illuminance_lux for sample in result.samples if sample.conditions == spec.conditions), None)
    light = None if lux is None else Light(lux, None)
    description = formatting.format_conditions(spec.conditions, path_rooms=result.light_survey, measured_light=light)
    return ReplaySource(row, spec, description)


def _find_regressions(
    difference: PairedDifference, rows: RowPair, shown: set[tuple[str, str]]
) -> Iterator[_Regression]:
    """Yields the regressions of `difference` whose agents and episode are not in `shown`, and adds them to it."""
    baseline, candidate = rows
    assert baseline and candidate, "an episode can regress only if both agents ran it"
    for episode_id in difference.regressed_episodes[:_MAX_SEARCHED_EPISODES]:
        key = difference.agents, episode_id
        trials = None if key in shown else find_regressed_trials(difference, baseline, candidate, episode_id)
        if trials:
            shown.add(key)
            success, failure = map(_make_source, trials)
            if success.spec.conditions == failure.spec.conditions:  # The light is that of the baseline's clean path.
                failure = failure._replace(description=success.description)
            yield _Regression(difference, [success, failure])


def _select_regressions(comparison: Comparison, drops: Sequence[Drop]) -> list[_Regression]:
    """Returns regressions in different episodes, alternating among `drops` or, without any, among other conditions."""
    entries = drops or [
        Drop(entry.difference, entry.rows) for entry in comparison.entries if entry.difference.regressed_episodes
    ]
    shown: set[tuple[str, str]] = set()
    rounds = itertools.zip_longest(
        *(_find_regressions(entry.difference, entry.rows, shown) for entry in entries[:MAX_DROPS])
    )
    return list(itertools.islice(filter(None, itertools.chain.from_iterable(rounds)), _MAX_PLAYERS))


def _describe_agent(rows: RowPair, side: int) -> str:
    """Returns the name of one agent of `rows`, with the arguments in which it differs from the other."""
    arguments: list[dict[str, Any]] = [
        row.agent_task.identity.get("agent arguments", {}) if row else {} for row in rows
    ]
    own_arguments, row = arguments[side], rows[side]
    assert row, "only an agent with a row is described"
    changes = [
        f"{key}={own_arguments[key]!s:.{_MAX_ARGUMENT_LENGTH}}"
        for key in find_changed_keys(*arguments)
        if key in own_arguments and all(rows)
    ]
    return f"{row.agent} ({', '.join(changes)})" if changes else row.agent


def _list_agents(comparison: Comparison, side: int) -> list[str]:
    """Returns the baselines (`side` 0) or the candidates (1), with their runs if there are two."""
    descriptions: dict[tuple[str, str], str] = {}
    for entry in comparison.entries:
        row = entry.rows[side]
        if row:
            paths = dict.fromkeys(row.run_directories.values())
            for suffix in [""] if comparison.run_directory else [f" in {path}" for path in paths]:
                descriptions.setdefault((row.agent, suffix), _describe_agent(entry.rows, side) + suffix)
    return list(descriptions.values())


def build_comparison_context(comparison: Comparison, render_replay: ReplayFunction | None) -> dict[str, Any]:
    """Returns the variables of `comparison.html`. Without `render_replay`, it has no players."""
    drops = select_main_drops(comparison)
    regressions = _select_regressions(comparison, drops) if render_replay else []
    players = build_players([item.sources for item in regressions], render_replay) if render_replay else []
    groups = itertools.groupby(comparison.differences, lambda difference: (difference.agents, difference.attack))
    return {
        "comparison": comparison,
        "baselines": _list_agents(comparison, 0),
        "candidates": _list_agents(comparison, 1),
        "has_margin": any(row and row.attack in MARGIN_ATTACKS for entry in comparison.entries for row in entry.rows),
        "drops": [describe_drop(drop, comparison) for drop in drops],
        "groups": [list(group) for _, group in groups],
        "format_condition": format_condition,
        "format_row_name": format_row_name,
        "regressions": list(zip(regressions, players, strict=True)),
    }
