"""Saves the observations that an agent received during `check`, as arrays and as a figure."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from navstress.core.contracts import Observation
from navstress.workflows.agent_checker.trajectories import RecordedStep

_MAX_COLUMNS = 6


def _plot_observations(steps: Sequence[RecordedStep], path: Path) -> None:
    """Draws one row for each image sensor, and another for each that changes when the lamps are switched."""
    first_step = steps[0]
    sensors = [name for name, value in first_step.observation.items() if np.ndim(value) >= 2]
    if not sensors:
        return
    images_by_row = {sensor: [step.observation[sensor] for step in steps] for sensor in sensors}
    for sensor in sensors:
        if not np.array_equal(first_step.observation[sensor], first_step.switched_observation[sensor]):
            images_by_row[f"{sensor}, lamps off"] = [step.switched_observation[sensor] for step in steps]
    step_indices = np.unique(np.linspace(0, len(steps) - 1, _MAX_COLUMNS).round().astype(int))
    figure = Figure((2.4 * len(step_indices) + 0.4, 1.9 * len(images_by_row) + 0.3), layout="constrained")
    axes_grid = figure.subplots(len(images_by_row), len(step_indices), squeeze=False)
    for (label, images), axes_row in zip(images_by_row.items(), axes_grid, strict=True):
        axes_row[0].set_ylabel(label)
        for step_index, axes in zip(step_indices, axes_row, strict=True):
            axes.imshow(images[step_index], interpolation="nearest")
            axes.set(xticks=[], yticks=[])
    for step_index, axes in zip(step_indices, axes_grid[0], strict=True):
        axes.set_title(f"{step_index}: {steps[step_index].action}")
    figure.savefig(path)


def save_observations(
    steps: Sequence[RecordedStep], agent_observations: Sequence[Observation], output_directory: Path
) -> None:
    """Writes every step to `seen.npz`, and draws a few steps with the lamps on and off in `seen.png`.

    Args:
        steps: The steps of one trajectory.
        agent_observations: Their observations, in the format that the agent received.
        output_directory: An existing directory.
    """
    arrays: dict[str, Any] = {
        sensor: np.array([observation[sensor] for observation in agent_observations])
        for sensor in agent_observations[0]
    }
    np.savez_compressed(output_directory / "seen.npz", **arrays, action=np.array([step.action for step in steps]))
    _plot_observations(steps, output_directory / "seen.png")
