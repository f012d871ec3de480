"""Plots of training logs."""

import csv
import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

_MAX_POINTS = 40
_SUBPLOT_COLUMNS = 3


def plot_learning_curves(csv_path: Path) -> None:
    """Plots each column of a CSV file against its first column, and writes a PNG file with the same stem.

    Args:
        csv_path: A log with a header and numeric cells. A plotted point is the mean of a bin of consecutive rows,
            ignoring empty cells.
    """
    with csv_path.open(newline="") as file:
        (x_name, *metric_names), *rows = csv.reader(file)
    values = np.array([[float(cell or "nan") for cell in row] for row in rows])
    bins = np.array_split(values, min(_MAX_POINTS, len(rows)))
    x_means, *metric_means = np.ma.array([np.ma.masked_invalid(bin_values).mean(axis=0) for bin_values in bins]).T
    subplot_rows = math.ceil(len(metric_names) / _SUBPLOT_COLUMNS)
    figure = Figure(figsize=(10, 2.2 * subplot_rows), layout="constrained")
    for subplot_index, (name, means) in enumerate(zip(metric_names, metric_means, strict=True), start=1):
        axes = figure.add_subplot(subplot_rows, _SUBPLOT_COLUMNS, subplot_index, title=name, xlabel=x_name)
        axes.plot(x_means, means, marker=".")
    figure.savefig(csv_path.with_suffix(".png"), dpi=90)
