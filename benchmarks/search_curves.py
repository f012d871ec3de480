"""Plots confirmed ASR against search steps, from the --out directory of `searches.py margin` and `blackout`.

A curve counts a finding once it has failed every retest, and a weaker finding only at the end of its search. A dot is
a run with a step budget, whose findings count even if their retests were cut short.
"""

import statistics
from collections import defaultdict
from pathlib import Path

import harness
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from navstress.evaluation.results import Results

LABELS = {"FullSweep": "full sweep", "sweep": "the two ends"}
COLORS = {"margin": "C0", "blackout": "C0", "sila": "C1", "dila": "C1", "FullSweep": "C2"}


def format_limits(row):
    """Returns the perturbation limits of the row's attack, for a subplot title."""
    settings = row.attack_record.settings
    if "dark_share" in settings:
        return f"dark for {settings['dark_share']:.0%} of the steps"
    return f"{settings['low']:g}x to {settings['high']:g}x light"


def compute_mean_steps(row, cap=None):
    """Returns the mean search steps of clean successes: in total, or up to the finding and at most `cap`."""
    results = (result for result in row.valid_results if result.clean_success)
    return statistics.fmean(result.search_steps if cap is None else min(result.finding_cost, cap) for result in results)


def plot_curves(axes, rows):
    """Plots one curve per attack, and yields the plotted points.

    A curve varies a cap on every episode's steps, and counts a finding once it has failed every confirmation trial.
    """
    episode_count = max(len(row.valid_results) for row in rows)
    complete_rows = [row for row in rows if len(row.valid_results) == episode_count]
    budgeted_rows = [
        row for row in complete_rows if row.attack == "margin" and "search_steps" in row.attack_record.settings
    ]
    # The last row of each attack is used. For SILA, it has the most iterations.
    for name, row in {row.attack: row for row in complete_rows if row not in budgeted_rows}.items():
        curve = row.compute_confirmed_asr_curve(lambda result: result.finding_cost)
        steps = [0, *(compute_mean_steps(row, cap) for cap in curve), compute_mean_steps(row)]
        rates = [0, *curve.values()]
        rates.append(rates[-1])
        label = LABELS.get(name, name)
        axes.step(steps, rates, where="post", label=label, color=COLORS.get(name, "C7"))
        yield label, steps, rates
    if budgeted_rows:
        steps = [compute_mean_steps(row) for row in budgeted_rows]
        rates = [row.to_dict()["asr_confirmed"] for row in budgeted_rows]
        label = "margin, on a budget"
        axes.plot(steps, rates, "o", color="C0", label=label)
        yield label, steps, rates


def format_axes(axes):
    """Sets the limits, ticks and legend of a subplot."""
    axes.set(xlim=(0, None), ylim=(0, max(axes.get_ylim()[1], 0.2)))
    axes.locator_params(nbins=4)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(frameon=False, fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))


def main():
    """Saves the plot, and records the last point of each curve."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("plot", type=Path)
    with harness.record_benchmark(parser) as (args, report):
        panels = defaultdict(lambda: defaultdict(list))
        for run_directory in (*args.directory.glob("*/margin"), *args.directory.glob("*/blackout")):
            for row in Results([run_directory]).attack_summaries[1:]:
                panels[format_limits(row)][row.agent].append(row)
        agents = sorted({agent for rows_by_agent in panels.values() for agent in rows_by_agent})
        figure = Figure((5.6 * len(agents), 2.3 * len(panels)), layout="constrained")
        for row_index, (limits, rows_by_agent) in enumerate(panels.items()):
            for agent, rows in rows_by_agent.items():
                title = f"{agent}, {limits}"
                subplot_index = row_index * len(agents) + agents.index(agent) + 1
                axes = figure.add_subplot(len(panels), len(agents), subplot_index, title=title)
                endpoints = [
                    {"attack": label, "mean search steps": steps[-1], "confirmed ASR": rates[-1]}
                    for label, steps, rates in plot_curves(axes, rows)
                ]
                format_axes(axes)
                report.add_table(title, endpoints)
        figure.supxlabel("mean search steps per episode")
        figure.supylabel("confirmed ASR")
        figure.savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
