"""The HTML pages, which are each one self-contained file that makes no network requests."""

import operator
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from navstress.core.replies import LATENCY
from navstress.evaluation.attack_summary import AttackSummary
from navstress.evaluation.comparison import Comparison
from navstress.evaluation.results import Results
from navstress.reports import charts, detail_tables, formatting, tables
from navstress.reports.abbreviations import LabelAbbreviations
from navstress.reports.comparison_section import build_comparison_context
from navstress.reports.decision import Decision, make_decision
from navstress.reports.episode_replay import ROLLOUT_COLORS, list_replay_sources
from navstress.reports.failure_selection import select_key_findings, select_played_failures
from navstress.reports.failures import RoomFunction, build_breakdowns, list_failures
from navstress.reports.finding_factors import FAILURE_SUGGESTIONS
from navstress.reports.players import ReplayFunction, build_players, make_data_url

_MAX_CURVES = 10


def _render_attack_charts(summaries: Sequence[AttackSummary]) -> dict[str, bytes]:
    """Returns the SVG charts of the attack success rates, by caption."""
    attacked = [summary for summary in summaries if summary.estimate_rate("asr")]
    if not attacked:
        return {}
    svg_by_caption = {"Attack success rates": charts.plot_attack_rates(attacked)}
    compute_size = operator.attrgetter("perturbation_size")
    with_findings = [summary for summary in attacked if summary.compute_confirmed_asr_curve(compute_size)]
    if with_findings:
        plotted = with_findings[:_MAX_CURVES]
        suffix = ""
        if len(plotted) < len(with_findings):
            suffix = f", for the first {len(plotted)} of {len(with_findings)} rows with a finding"
        svg_by_caption[f"Confirmed ASR against perturbation size{suffix}"] = charts.plot_confirmed_asr(
            plotted, compute_size, "maximum perturbation size (1 is all lamps off throughout)"
        )
        svg_by_caption[f"Confirmed ASR against search cost{suffix}"] = charts.plot_confirmed_asr(
            plotted, lambda result: result.finding_cost, "maximum search steps until an episode's finding"
        )
    return svg_by_caption


def _build_usage_rows(results: Results) -> list[dict[str, str]]:
    """Returns the formatted usage of each attack summary, and then that of its agent and task, by column header."""
    headers = {name: name.replace("_", " ") for usage in results.usage.values() for name in usage}
    if LATENCY in headers:
        headers[LATENCY] = "latency (s)"
    rows = []
    for (agent, task), total_usage in results.usage.items():
        summaries = [row for row in results.attack_summaries if (row.agent, row.agent_task.task) == (agent, task)]
        for label, usage in [*((summary.label, summary.usage) for summary in summaries), ("whole run", total_usage)]:
            cells = {header: f"{round(usage.get(name, 0), 1):,.12g}" for name, header in headers.items()}
            rows.append({"agent": agent, "task": task, "attack": label, **cells})
    return rows


def _render_template(name: str, abbreviations: LabelAbbreviations, **variables: Any) -> str:
    """Renders the template `name`, and shortens the labels in every string that it prints."""
    environment = Environment(
        loader=PackageLoader("navstress.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # A macro's output is a subclass of str, and is already shortened and escaped.
        finalize=lambda value: abbreviations.shorten_labels(value) if type(value) is str else value,
    )
    environment.globals |= {"tables": tables, "formatting": formatting, "rollout_colors": ROLLOUT_COLORS}
    return environment.get_template(name).render(variables, abbreviations=abbreviations)


def _build_envelope_context(results: Results) -> dict[str, Any]:
    """Returns the variables of `envelope.html`."""
    sampled = [summary for summary in results.attack_summaries if summary.envelope]
    sweeps = [summary for summary in results.attack_summaries if summary.compute_success_curve()]
    envelopes = [
        (
            table,
            make_data_url("svg+xml", charts.plot_envelope(summary)),
            detail_tables.build_weakest_rows(summary.envelope),
        )
        for table, summary in zip(detail_tables.build_envelope_tables(results), sampled, strict=True)
        if summary.envelope
    ]
    return {
        "envelopes": envelopes,
        "sweep_url": sweeps and make_data_url("svg+xml", charts.plot_success_by_level(sweeps)),
        "level_tables": detail_tables.build_level_tables(results),
    }


def render_html(
    results: Results,
    decision: Decision,
    comparison_contexts: Sequence[dict[str, Any]],
    render_replay: ReplayFunction,
    find_room: RoomFunction,
) -> str:
    """Returns the HTML report, with its images, styles and scripts inline.

    Args:
        results: The results of one or more runs.
        decision: What their gates say.
        comparison_contexts: The result of `build_comparison_context` for each sequential comparison among the runs.
        render_replay: Renders the frames of a failure. If it raises `NavstressError`, the player shows the message.
        find_room: Locates the end of a failed rollout.
    """
    summaries = results.attack_summaries
    failures = [failure for summary in summaries for failure in list_failures(summary, find_room)]
    findings = [failure for failure in failures if failure.result.find]
    findings.sort(key=lambda finding: formatting.get_severity_sort_key(finding.result))
    clean_failures = [failure for failure in failures if not failure.result.find]
    # A comparison runs no held-out trials, and plays its regressions in place of the findings.
    key_findings = [] if decision.is_comparison else select_key_findings(findings)
    played = select_played_failures(key_findings, [] if decision.is_comparison else findings, clean_failures)
    replays = [list_replay_sources(failure.summary, failure.result) for failure in played]
    players = [
        player | {"failure": failure, "anchor": f"player-{index + 1}"}
        for index, (failure, player) in enumerate(zip(played, build_players(replays, render_replay), strict=True))
    ]
    return _render_template(
        "page.html",
        LabelAbbreviations(summaries),
        results=results,
        decision=decision,
        comparisons=comparison_contexts,
        key_findings=list(zip(key_findings, players, strict=False)),
        failure_suggestions=FAILURE_SUGGESTIONS,
        chart_urls={
            caption: make_data_url("svg+xml", svg) for caption, svg in _render_attack_charts(summaries).items()
        },
        usage_rows=_build_usage_rows(results),
        breakdowns=list(build_breakdowns(summaries, failures)),
        findings=findings,
        clean_failures=clean_failures,
        players=players,
        **_build_envelope_context(results),
    )


def render_comparison_html(context: dict[str, Any]) -> str:
    """Returns the page of one comparison alone. `context` is the result of `build_comparison_context`."""
    comparison = context["comparison"]
    decision = make_decision(comparison.gate_results, comparison.exit_status, is_comparison=True)
    abbreviations = LabelAbbreviations.from_comparison(comparison)
    return _render_template(
        "comparison_page.html", abbreviations, results=None, decision=decision, comparisons=[context]
    )


def render_notebook_html(results: Results | None, decision: Decision, comparisons: Sequence[Comparison]) -> str:
    """Returns an HTML fragment with the decision, the tables and the charts. It has no script and renders no frame."""
    return _render_template(
        "notebook.html",
        LabelAbbreviations(results.attack_summaries) if results else LabelAbbreviations.from_comparison(comparisons[0]),
        results=results,
        decision=decision,
        comparisons=[build_comparison_context(comparison, None) for comparison in comparisons],
        **(_build_envelope_context(results) if results else {}),
    )
