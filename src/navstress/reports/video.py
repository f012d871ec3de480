"""Writes an episode replay as an MP4 file: each rollout's frames and light timeline, beside the top-down paths."""

import math
import textwrap
from collections.abc import Mapping
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from navstress.core.errors import InputError
from navstress.reports.episode_replay import ROLLOUT_COLORS, EpisodeReplay, RolloutFrames, project_to_pixel
from navstress.reports.tables import strip_control_characters

_STEPS_PER_SECOND = 8
# The layout, in pixels. From the top, a panel has a frame, a timeline and a caption.
_MARGIN = 16
_FRAME_WIDTH, _FRAME_HEIGHT = 448, 336
_TIMELINE_HEIGHT = 28
_CAPTION_TOP = _FRAME_HEIGHT + _TIMELINE_HEIGHT
_PANEL_WIDTH = _FRAME_WIDTH + _MARGIN
_PANEL_HEIGHT = _CAPTION_TOP + 112
_LINE_HEIGHT = 20
_CHARACTERS_PER_LINE = 58
_MAX_ANNOTATION_LINES = 6
_MAX_TITLE_LINES = 4
# The vertices of the robot's arrow, as (radius in pixels, angle from the heading in radians).
_ARROW_VERTICES = ((12, 0), (8, 2.4), (8, -2.4))
_FONT = ImageFont.load_default(15)


def _format_annotations(values: Mapping[str, str | float]) -> str:
    """Returns the numbers and then the texts of one step, wrapped to the width of a panel."""
    numbers = [f"{name}: {value:g}" for name, value in values.items() if not isinstance(value, str)]
    texts = [f"{name}: {strip_control_characters(value)}" for name, value in values.items() if isinstance(value, str)]
    return textwrap.fill("; ".join(numbers + texts), _CHARACTERS_PER_LINE, max_lines=_MAX_ANNOTATION_LINES)


class _RolloutPanel:
    """Draws one rollout's frame, light timeline, caption and annotations. The static background is drawn once.

    Args:
        rollout_frames: The rollout, with a frame for every step.
        color: The color of the text that describes its conditions.
        max_step_count: The length of the longest rollout, which spans the full timeline.
        max_level: The light level at the top of the timeline.
        height: The panel's height, in pixels.
    """

    def __init__(
        self, rollout_frames: RolloutFrames, color: str, max_step_count: int, max_level: float, height: int
    ) -> None:
        self._frames, self._rollout = rollout_frames.frames, rollout_frames.rollout
        self._lights, self._height_labels = rollout_frames.list_lights(), rollout_frames.list_height_labels()
        self._texts: dict[str, str] = {}
        self._step_width = _FRAME_WIDTH / max_step_count
        self._background = Image.new("RGB", (_PANEL_WIDTH, height), "white")
        draw = ImageDraw.Draw(self._background)
        self._draw_timeline(draw, [light.level for light in self._lights], max_level)
        description = textwrap.fill(rollout_frames.description, _CHARACTERS_PER_LINE, max_lines=3)
        draw.text((0, _CAPTION_TOP + 46), description, color, _FONT)
        draw.text((0, _CAPTION_TOP + 26), rollout_frames.outcome, "black", _FONT)

    def _draw_timeline(self, draw: ImageDraw.ImageDraw, levels: list[float], max_level: float) -> None:
        draw.rectangle((0, _FRAME_HEIGHT, _FRAME_WIDTH - 1, _CAPTION_TOP), "#2b3038")
        pixels_per_level = _TIMELINE_HEIGHT / max_level
        outline: list[tuple[float, float]] = [(0, _CAPTION_TOP)]
        for step, level in enumerate(levels):
            y = _CAPTION_TOP - pixels_per_level * level
            outline += [(step * self._step_width, y), ((step + 1) * self._step_width, y)]
        outline.append((len(levels) * self._step_width, _CAPTION_TOP))
        draw.polygon(outline, "#ffd76a")

    def render_step(self, step: int) -> Image.Image:
        """Returns the panel at the zero-based `step`. Call it for each step in order."""
        image = self._background.copy()
        frame = Image.fromarray(self._frames[step])
        image.paste(ImageOps.pad(frame, (_FRAME_WIDTH, _FRAME_HEIGHT), Image.Resampling.BILINEAR))
        draw = ImageDraw.Draw(image)
        cursor_x = (step + 0.5) * self._step_width
        draw.line([(cursor_x, _FRAME_HEIGHT), (cursor_x, _CAPTION_TOP)], "white", 2)
        caption = f"step {step + 1}: {self._lights[step].label}, {self._rollout.actions[step]}"
        draw.text((0, _CAPTION_TOP + 6), caption + self._height_labels[step], "black", _FONT)
        annotations = self._rollout.annotations.get(step, {})
        # A text stays until the next one, because the steps of a chunk have no reply of their own.
        if any(isinstance(value, str) for value in annotations.values()):
            self._texts = {name: value for name, value in annotations.items() if isinstance(value, str)}
        draw.text((0, _PANEL_HEIGHT), _format_annotations({**self._texts, **annotations}), "#56606b", _FONT)
        return image


def _draw_paths(top_down_view: Image.Image, replay: EpisodeReplay, step: int) -> Image.Image:
    """Returns a copy of `top_down_view` with each rollout's path up to `step`. The clean path is on top."""
    image = top_down_view.copy()
    draw = ImageDraw.Draw(image)
    for rollout_frames, color in reversed(list(zip(replay.rollouts, ROLLOUT_COLORS, strict=False))):
        poses = rollout_frames.rollout.poses[: step + 1]
        for polyline in replay.layout.project_path([pose.position for pose in poses]):
            pixels = [project_to_pixel(position, replay.bounds, image.width) for position in polyline]
            draw.line(pixels, color, 3, "curve")
        x, y = pixels[-1]
        heading = poses[-1].heading
        arrow = [
            (x + radius * math.sin(heading + angle), y + radius * math.cos(heading + angle))
            for radius, angle in _ARROW_VERTICES
        ]
        draw.polygon(arrow, color, "white")
    return image


def write_video(replay: EpisodeReplay, path: Path) -> None:
    """Writes an H.264 video with one frame per step, at 8 steps per second.

    Args:
        replay: The replay, whose rollouts have a frame for every step.
        path: The file to write.

    Raises:
        InputError: If `path` does not end in `.mp4`.
    """
    if path.suffix.lower() != ".mp4":
        raise InputError(f"The video's file name must end in .mp4, got {path.name!r}.")
    top_down_x = _MARGIN + len(replay.rollouts) * _PANEL_WIDTH
    title = strip_control_characters(f"{replay.episode.id}: {replay.episode.instruction}")
    title_lines = textwrap.wrap(title, _CHARACTERS_PER_LINE * (len(replay.rollouts) + 1), max_lines=_MAX_TITLE_LINES)
    title_height = 28 + _LINE_HEIGHT * len(title_lines)
    has_annotations = any(rollout_frames.rollout.annotations for rollout_frames in replay.rollouts)
    panel_height = _PANEL_HEIGHT + has_annotations * _MAX_ANNOTATION_LINES * _LINE_HEIGHT
    canvas = Image.new("RGB", (top_down_x + _PANEL_WIDTH, title_height + panel_height), "white")
    ImageDraw.Draw(canvas).text((_MARGIN, 14), "\n".join(title_lines), "black", font_size=16)
    rgba_view = ImageOps.contain(Image.fromarray(replay.top_down_view), (_FRAME_WIDTH, _PANEL_HEIGHT - _MARGIN))
    top_down_view = Image.alpha_composite(Image.new("RGBA", rgba_view.size, "white"), rgba_view).convert("RGB")
    step_counts = [rollout_frames.rollout.steps for rollout_frames in replay.rollouts]
    max_level = max(1.25, *(light.level for frames in replay.rollouts for light in frames.list_lights()))
    panels = [
        _RolloutPanel(rollout_frames, color, max(step_counts), max_level, panel_height)
        for rollout_frames, color in zip(replay.rollouts, ROLLOUT_COLORS, strict=False)
    ]
    with path.open("wb") as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", _STEPS_PER_SECOND, {"preset": "veryfast"})
        stream.cctx.width, stream.cctx.height = canvas.size
        stream.cctx.pix_fmt = "yuv420p"
        stream.cctx.thread_type = "FRAME"  # Encoding then overlaps with drawing the next frame.
        for step in range(max(step_counts) + _STEPS_PER_SECOND):  # The last frame is held for one second.
            for index, panel in enumerate(panels):
                if step < step_counts[index]:
                    canvas.paste(panel.render_step(step), (_MARGIN + index * _PANEL_WIDTH, title_height))
            canvas.paste(_draw_paths(top_down_view, replay, step), (top_down_x, title_height))
            container.mux(stream.encode(av.VideoFrame.from_numpy_buffer(np.asarray(canvas), "rgb24")))
        container.mux(stream.encode())
