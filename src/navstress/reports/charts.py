"""SVG charts for the HTML report."""

import io
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from navstress.evaluation.attack_summary import AttackSummary, ReportedRateName
from navstress.evaluation.envelope_factors import format_combination
from navstress.evaluation.episode_result import EpisodeResult
from navstress.reports.condition_descriptions import format_kelvin, format_lux
from navstress.reports.tables import strip_control_characters

# Labels are not parsed as TeX, and remain SVG text elements that the browser renders with its fonts.
_RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "navstress",
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_BAR_LABELS_AND_COLORS: dict[ReportedRateName, tuple[str, str]] = {
    "asr_confirmed": ("confirmed ASR", "#d1381f"),
    "asr": ("ASR", "#e9a58f"),
    "asr_chance": ("chance ASR", "#9aa3ad"),
}
_BAR_HEIGHT = 0.26
_WORST_COLOR = "#d1381f"


def _create_axes(height_inches: float) -> Axes:
    return Figure(figsize=(5.6, height_inches), layout="constrained").add_subplot()


def _encode_svg(axes: Axes) -> bytes:
    buffer = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def _format_labels(summaries: Sequence[AttackSummary]) -> list[str]:
    """Returns each summary's attack label, prefixed with its agent and its task if those vary."""
    has_multiple_agents = len({summary.agent for summary in summaries}) > 1
    has_multiple_tasks = len({summary.agent_task.task for summary in summaries}) > 1
    labels = []
    for summary in summaries:
        prefix = f"{summary.agent}: " if has_multiple_agents else ""
        prefix += f"{summary.agent_task.task}: " if has_multiple_tasks else ""
        labels.append(textwrap.fill(strip_control_characters(prefix + summary.label), 26, max_lines=3))
    return labels


def _add_lux_axis(axes: Axes, summary: AttackSummary) -> None:
    """Labels the level ticks at the top with the median light of the episodes of `summary`, if it is known."""
    low, high = axes.get_xlim()
    lights = {
        level: summary.summarize_level_light(level) for level in axes.get_xticks() if max(low, 0) <= level <= high
    }
    labels = {
        level: f"{format_lux(light.lux)}\n{format_kelvin(light.kelvin)}" for level, light in lights.items() if light
    }
    if labels:
        top_axis = axes.secondary_xaxis(1.03)
        top_axis.set_xticks(list(labels), list(labels.values()), fontsize=9)
        top_axis.set_xlabel("median lux and kelvin in the dimmest room on the path")


@rc_context(_RC_PARAMS)
def plot_success_by_level(summaries: Sequence[AttackSummary]) -> bytes:
    """Returns an SVG of success rate against light level with 95% intervals, like the lighting paper's Figure 1.

    Args:
        summaries: Summaries of sweeps, each of which gives one curve.
    """
    axes = _create_axes(3.6)
    lines = []
    for summary in summaries:
        curve = summary.compute_success_curve()
        rates, lower_bounds, upper_bounds = np.array(list(curve.values())).T
        lines += axes.plot(list(curve), rates, marker="o", markersize=4, clip_on=False)
        axes.fill_between(list(curve), lower_bounds, upper_bounds, alpha=0.15, linewidth=0)
    axes.axvline(1, color="gray", linestyle=":")
    axes.set(xlabel="light level (1 is nominal)", ylabel="success rate", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _add_lux_axis(axes, summaries[0])
    if len(summaries) > 1:
        axes.legend(lines, _format_labels(summaries), frameon=False)
    return _encode_svg(axes)


@rc_context(_RC_PARAMS)
def plot_confirmed_asr(
    summaries: Sequence[AttackSummary], measure: Callable[[EpisodeResult], float], x_label: str
) -> bytes:
    """Returns an SVG of the confirmed attack success rate (ASR) against an upper limit on a measure of the findings.

    Args:
        summaries: Summaries with at least one finding, each of which gives one step curve.
        measure: Returns the size or the cost of a result's finding.
        x_label: The name of the measure.
    """
    axes = _create_axes(3.6 + 0.12 * len(summaries))
    curves = [summary.compute_confirmed_asr_curve(measure) for summary in summaries]
    x_max = 1.05 * max(max(curve) for curve in curves) or 1
    for curve in curves:
        axes.step([0, *curve, x_max], [0, *curve.values(), curve[max(curve)]], where="post")
    axes.set(xlabel=x_label, ylabel="confirmed ASR", xlim=(0, x_max), ylim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    labels = _format_labels(summaries)
    axes.figure.legend(axes.lines, labels, loc="outside upper center", ncols=2, frameon=False, fontsize=9)
    return _encode_svg(axes)


@rc_context(_RC_PARAMS)
def plot_attack_rates(summaries: Sequence[AttackSummary]) -> bytes:
    """Returns an SVG bar chart of the confirmed, unconfirmed and chance attack success rates, with 95% intervals.

    Args:
        summaries: Summaries of attacks, each of which gives one group of bars.
    """
    axes = _create_axes(max(3.6, 1.2 + 0.6 * len(summaries)))
    for bar_index, (rate_name, (label, color)) in enumerate(_BAR_LABELS_AND_COLORS.items()):
        estimates = [summary.estimate_rate(rate_name) or (np.nan,) * 3 for summary in summaries]
        rates, lower_bounds, upper_bounds = np.array(estimates).T
        error_bars: dict[str, Any] = {
            "xerr": [rates - lower_bounds, upper_bounds - rates],
            "error_kw": {"linewidth": 0.8, "ecolor": "#444"},
        }
        y_positions = np.arange(len(summaries)) + _BAR_HEIGHT * (bar_index - 1)
        axes.barh(y_positions, rates, _BAR_HEIGHT, color=color, label=label, **error_bars)
    axes.set_yticks(range(len(summaries)), _format_labels(summaries))
    axes.set(xlabel="attack success rate", xlim=(0, 1), ylim=(len(summaries) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return _encode_svg(axes)


@rc_context(_RC_PARAMS)
def plot_envelope(summary: AttackSummary) -> bytes:
    """Returns an SVG of the success in each range of each factor, with 95% intervals.

    Args:
        summary: A summary with an `envelope`. Its worst combination comes last, as measured in the held-out scenes.
    """
    envelope = summary.envelope
    assert envelope, "the summary has samples"
    all_samples, *rows = envelope.table
    factors = list(dict.fromkeys(row.ranges[0].factor for row in rows))
    y_positions = [index + 0.6 * factors.index(row.ranges[0].factor) for index, row in enumerate(rows)]
    labels = [format_combination(row.ranges) for row in rows]
    colors = ["C0"] * len(rows)
    if envelope.worst_combination and envelope.worst_combination.held_out.success:
        rows.append(envelope.worst_combination.held_out)
        labels.append("\n".join(["worst, in held-out scenes", *map(str, rows[-1].ranges)]))
        y_positions.append(y_positions[-1] + 1.6 + len(rows[-1].ranges) / 2)
        colors.append(_WORST_COLOR)
    y_max = max(y_positions, default=0) + 2
    axes = _create_axes(1.1 + 0.19 * y_max)
    rates, lower_bounds, upper_bounds = np.array([row.success for row in rows]).reshape(-1, 3).T
    axes.hlines(y_positions, lower_bounds, upper_bounds, colors, linewidth=1.2)
    axes.scatter(rates, y_positions, 18, colors, zorder=3, clip_on=False)
    axes.axvline(
        np.mean([result.clean_success for result in summary.valid_results]),
        color="black",
        linestyle="--",
        linewidth=0.9,
        label="clean",
    )
    if all_samples.success:
        axes.axvline(all_samples.success.value, color="gray", linestyle=":", label="all samples")
    axes.set_yticks(y_positions, labels, fontsize=9)
    axes.set(xlabel="success rate", xlim=(0, 1.01), ylim=(y_max, -1))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.figure.legend(loc="outside upper right", ncols=2, frameon=False, fontsize=9)
    return _encode_svg(axes)
