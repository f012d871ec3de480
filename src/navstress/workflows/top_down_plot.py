"""Plots a scene from above, with its goal objects, its lights and its navigable area."""

import bisect
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from navstress.core.errors import InputError
from navstress.core.robot import GOAL_CATEGORIES
from navstress.reports.tables import strip_control_characters
from navstress.scenes.importers.labels import UNLABELED
from navstress.sim.scene_instance import SceneInstance
from navstress.sim.top_down_view import render_storey_view

_MAX_UNLABELED_NAMES = 40
_MAX_NAME_LENGTH = 24
_MAX_DEPTH, _MAX_GOAL_ELEVATION, _MAX_ELEVATION = 0.7, 2.5, 3.3
_CJK_FONT_PATTERN = re.compile("Sans CJK|WenQuanYi|YaHei|Malgun Gothic|Yu Gothic|PingFang|Hiragino Sans|AppleGothic")
_REACHABLE_COLOR = "#b35c00"
_UNREACHABLE_COLOR = "#d1381f"
_WINDOW_COLOR = "#1f8fe0"
_WALKABLE_RGBA = (0.1, 0.6, 0.35, 0.16)


@dataclass(frozen=True)
class GoalObject:
    """An object of a goal category.

    Attributes:
        category: Its goal category.
        name: Its name in the scene file.
        position: The (x, y, z) of its bounding box's center, in meters.
        reachable: Whether an ObjectNav episode can succeed at it.
    """

    category: str
    name: str
    position: list[float]
    reachable: bool


def _shorten_name(name: str) -> str:
    return strip_control_characters(name)[:_MAX_NAME_LENGTH]


def _list_font_families() -> list[str]:
    """Returns Matplotlib's default font, and the installed fallbacks for Chinese, Japanese and Korean names."""
    return ["DejaVu Sans", *sorted(filter(_CJK_FONT_PATTERN.search, font_manager.get_font_names()))]


def _find_panel(stage: SceneInstance, y: float) -> tuple[int, bool]:
    """Returns the storey on whose panel a thing at the height `y` is drawn, and whether it is inside that storey."""
    heights = stage.navigation_grid.storey_heights
    storey = bisect.bisect(heights[1:], y)
    return storey, -_MAX_DEPTH < y - heights[storey] < _MAX_ELEVATION


def _draw_labels(panels: Sequence[Axes], stage: SceneInstance, goals: Sequence[GoalObject]) -> None:
    style: dict[str, Any] = {"ha": "center", "path_effects": [withStroke(linewidth=2.5, foreground="white")]}
    for goal in goals:
        x, y, z = goal.position
        storey, _ = _find_panel(stage, y)
        text = goal.category if goal.reachable else f"{goal.category}\nunreachable"
        if abs(y - stage.navigation_grid.storey_heights[storey]) > _MAX_GOAL_ELEVATION:
            text += f"\nat y = {y:.1f} m"
        color = _REACHABLE_COLOR if goal.reachable else _UNREACHABLE_COLOR
        panels[storey].text(x, z, text, color=color, weight="bold", va="center", **style)
    for index in stage.scene.find_instances(UNLABELED)[:_MAX_UNLABELED_NAMES]:
        scene_object = stage.scene.objects[index]
        x, y, z = scene_object.bounds.mean(axis=0)
        storey, is_inside = _find_panel(stage, y)
        if is_inside:
            text = f"{_shorten_name(scene_object.name)}?"
            panels[storey].text(x, z, text, color="#555", size=7, clip_on=True, **style)
    for room in stage.scene.rooms:
        x, z = room.floor.center
        panels[0].text(x, z + 0.4, _shorten_name(room.name), color="#333", style="italic", **style)


def _draw_light_sources(panels: Sequence[Axes], stage: SceneInstance) -> None:
    for light in stage.scene.lights:
        x, y, z = light.position
        storey, is_inside = _find_panel(stage, y)
        if is_inside:
            panels[storey].plot(x, z, "*", color="#ffe14d", markeredgecolor="#555", markersize=13)
    for window in stage.scene.windows:
        ends = window.center + np.outer([-0.5, 0.5], window.tangent) * window.width
        storey, is_inside = _find_panel(stage, window.center[1] - window.height / 2)
        if is_inside:
            panels[storey].plot(ends[:, 0], ends[:, 2], color=_WINDOW_COLOR, linewidth=4, solid_capstyle="butt")


def _draw_figure(stage: SceneInstance, goals: Sequence[GoalObject]) -> Figure:
    grid = stage.navigation_grid
    storey_count = len(grid.storey_heights)
    panel_height = 0.6 + 8 * np.clip(np.ptp(grid.z) / np.ptp(grid.x), 0.3, 1.3)
    figure = Figure(figsize=(9, 0.4 + storey_count * panel_height), layout="constrained")
    panels = list(figure.subplots(storey_count, squeeze=False)[::-1, 0])  # The top storey is at the top.
    for storey, axes in enumerate(panels):
        image, (x0, z0, x1, z1) = render_storey_view(stage, storey, *GOAL_CATEGORIES)
        for layer in (image, grid.flatten_storey(grid.walkable, storey, False).T[..., None] * _WALKABLE_RGBA):
            axes.imshow(layer, extent=(x0, x1, z1, z0))
        axes.set(xlabel="x (m)", ylabel="z (m)", xlim=(x0, x1), ylim=(z1, z0))
        if storey_count > 1:
            axes.set_title(f"Storey at y = {grid.storey_heights[storey]:z.1f} m")
    _draw_labels(panels, stage, goals)
    _draw_light_sources(panels, stage)
    legend = "goal objects in gold, navigable area in green"
    if stage.scene.lights:
        legend += ", point lights as stars"
    if stage.scene.windows:
        legend += ", windows in blue (north is up)"
    figure.suptitle(f"{strip_control_characters(stage.scene.name)}: {legend}", wrap=True)
    return figure


def draw_top_down_plot(stage: SceneInstance, goals: Sequence[GoalObject], path: Path) -> None:
    """Writes a labeled top-down view of a scene, with one panel per storey.

    Args:
        stage: The scene, with its navigation grid.
        goals: The objects to label with their categories.
        path: The image file. Its suffix selects the format.

    Raises:
        InputError: If `path` cannot be written, or its format is unknown.
    """
    style = rc_context({"text.parse_math": False, "font.size": 9, "font.family": _list_font_families()})
    with style, warnings.catch_warnings():
        # A character that no installed font has is drawn as a box. The summary's text has the name.
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        figure = _draw_figure(stage, goals)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=110)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot write the top-down plot to {path}: {error}") from None
