"""The rendered frames and the top-down view of one episode, which are the input of the HTML player and the video."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from navstress.core.records import Conditions, Episode, Point, Rollout, RolloutSpec
from navstress.core.storey_layout import StoreyLayout
from navstress.evaluation.attack_summary import AttackSummary
from navstress.evaluation.episode_result import EpisodeResult
from navstress.reports import formatting

Bounds = tuple[float, float, float, float]
"""A rectangle of the floor plane as (x_min, z_min, x_max, z_max), in meters."""

ROLLOUT_COLORS = ("#1766c4", "#d1381f")
"""The colors of the clean and the attacked rollout."""
_GOAL_COLOR = "#ffc71a"
_MARKED_ACTIONS = ("pick_up", "mark_room")
_GRID_RESOLUTION = 512
_MIN_LABELED_CLIMB = 0.3


class ReplaySource(NamedTuple):
    """A stored rollout to show: the `row` of its agent, its `spec`, and a `description` of its conditions."""

    row: AttackSummary
    spec: RolloutSpec
    description: str


def get_replay_spec(result: EpisodeResult) -> RolloutSpec:
    """Returns trial 0 under the finding of `result`, or under its baseline if it has none."""
    if result.find:
        return RolloutSpec(result.episode, result.find, 0, result.repeat)
    return RolloutSpec(result.episode, result.baseline)


def list_replay_sources(row: AttackSummary, result: EpisodeResult) -> list[ReplaySource]:
    """Returns trial 0 under the baseline of `result`, followed by trial 0 under its finding if it has one."""
    sources = [ReplaySource(row, RolloutSpec(result.episode, result.baseline), formatting.format_baseline(result))]
    if result.find:
        sources.append(ReplaySource(row, get_replay_spec(result), formatting.format_finding(result)))
    return sources


class StepLight(NamedTuple):
    """The light at one step: its `level`, in lux or as a multiple of nominal, and a `label` with the unit."""

    level: float
    label: str


class RolloutFrames(NamedTuple):
    """A rollout with the frames of some of its steps.

    Attributes:
        conditions: The conditions of the rollout.
        rollout: The rollout.
        frames: (H, W, 3) uint8 RGB images by step index, in ascending order.
        description: A phrase for the conditions.
        outcome: A phrase for how the rollout ended.
        room_names: The room that the robot is in at each step, or nothing if that is unknown.
    """

    conditions: Conditions
    rollout: Rollout
    frames: dict[int, np.ndarray]
    description: str
    outcome: str
    room_names: Sequence[str] = ()

    def list_height_labels(self) -> list[str]:
        """Returns a caption suffix with the robot's height at each pose, which is empty if the path is level."""
        heights = [pose.y for pose in self.rollout.poses]
        is_level = np.ptp(heights) < _MIN_LABELED_CLIMB
        return ["" if is_level else f", y = {height:z.1f} m" for height in heights]

    def list_lights(self) -> list[StepLight]:
        """Returns the light at each step.

        With a real camera and constant light, it is the illuminance of the robot's room, since auto-exposure hides
        that in the frames. Otherwise it is the level of the single lamp that the conditions set, or of all lamps.
        """
        conditions, room_lux = self.conditions, self.rollout.room_lux
        if conditions.camera and not conditions.switching and self.room_names and room_lux.keys() >= {*self.room_names}:
            return [StepLight(round(room_lux[name]), f"{name} {room_lux[name]:,.0f} lux") for name in self.room_names]
        name, level = conditions.switching and conditions.switching.lamp, conditions.level
        if conditions.lamps:
            name = conditions.lamps[0].lamp if len(conditions.lamps) == 1 else "mean lamp"
            level *= fmean(setting.level for setting in conditions.lamps)
        return [StepLight(level * is_on, f"{name or 'light'} {level * is_on:g}x") for is_on in self.rollout.lamps_on]


class EpisodeReplay(NamedTuple):
    """The images that show one episode.

    Attributes:
        episode: The episode.
        top_down_view: An (H, W, 4) uint8 RGBA image of the scene from above.
        bounds: The area that `top_down_view` covers.
        rollouts: The clean rollout, followed by the attacked one if there is one.
        layout: Maps positions to the panel of their storey in `top_down_view`.
    """

    episode: Episode
    top_down_view: np.ndarray
    bounds: Bounds
    rollouts: tuple[RolloutFrames, ...]
    layout: StoreyLayout = StoreyLayout()


def project_to_pixel(position: Sequence[float], bounds: Bounds, image_width: int) -> Point:
    """Returns the (column, row) coordinates of a position in a top-down view.

    Args:
        position: A point or a pose that starts with (x, z), in meters.
        bounds: The area that the view covers.
        image_width: The width of the view, in pixels.
    """
    x_min, z_min, x_max, _ = bounds
    pixels_per_meter = image_width / (x_max - x_min)
    return pixels_per_meter * (position[0] - x_min), pixels_per_meter * (position[1] - z_min)


def make_grid_background(
    rollouts: Sequence[RolloutFrames], goal_positions: Sequence[Point]
) -> tuple[np.ndarray, Bounds]:
    """Draws a 1 m grid, for a world that cannot render a top-down view.

    Args:
        rollouts: The rollouts whose paths the grid must cover.
        goal_positions: The (x, z) positions of the goals, in meters, which it must also cover.

    Returns:
        A (512, 512, 4) uint8 RGBA image, and the area that it covers.
    """
    path_positions = [pose[:2] for rollout_frames in rollouts for pose in rollout_frames.rollout.poses]
    positions = np.array([*goal_positions, *path_positions])
    center = (positions.min(axis=0) + positions.max(axis=0)) / 2
    half_extent = np.ptp(positions, axis=0).max() / 2 + 1
    x, z = np.meshgrid(*np.linspace(center - half_extent, center + half_extent, _GRID_RESOLUTION).T)
    pixel_size = 2 * half_extent / _GRID_RESOLUTION
    image = np.full((_GRID_RESOLUTION, _GRID_RESOLUTION, 4), (240, 240, 238, 255), np.uint8)
    image[np.minimum(x % 1, z % 1) < pixel_size] = (215, 215, 212, 255)
    return image, (float(x.min()), float(z.min()), float(x.max()), float(z.max()))


def draw_markers(replay: EpisodeReplay, goal_positions: Sequence[Point]) -> EpisodeReplay:
    """Returns `replay` with markers on its top-down view.

    The goals and any reference path are gold. A ring in the rollout's color marks each `pick_up` or `mark_room`.

    Args:
        replay: The replay, which is not modified.
        goal_positions: The (x, z) positions of the goals, in meters.
    """
    image = Image.fromarray(replay.top_down_view)
    draw = ImageDraw.Draw(image)
    x_min, _, x_max, _ = replay.bounds
    pixels_per_meter = image.width / (x_max - x_min)
    details, layout = replay.episode.details, replay.layout
    reference_path = details.get("reference_path") or ()
    # Without heights, the goal and the path are drawn on the storey of the start.
    start_height = replay.rollouts[0].rollout.poses[0].y + layout.floor_height
    heights = details.get("reference_heights") or [start_height] * len(reference_path)
    positions = [(x, y - layout.floor_height, z) for (x, z), y in zip(reference_path, heights, strict=True)]
    for polyline in layout.project_path(positions):
        pixels = [project_to_pixel(position, replay.bounds, image.width) for position in polyline]
        draw.line(pixels, _GOAL_COLOR, round(0.1 * pixels_per_meter))
    goal_height = details.get("goal_height", start_height) - layout.floor_height
    for x, z in goal_positions:
        center = project_to_pixel(layout.project_position((x, goal_height, z)), replay.bounds, image.width)
        draw.circle(center, 0.17 * pixels_per_meter, _GOAL_COLOR, "black")
    for rollout_frames, color in zip(replay.rollouts, ROLLOUT_COLORS, strict=False):
        for action, pose in zip(rollout_frames.rollout.actions, rollout_frames.rollout.poses, strict=False):
            if action in _MARKED_ACTIONS:
                center = project_to_pixel(layout.project_position(pose.position), replay.bounds, image.width)
                draw.circle(center, 0.25 * pixels_per_meter, outline=color, width=2)
    return replay._replace(top_down_view=np.asarray(image))
