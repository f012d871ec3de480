"""Figures for an optimized patch: its loss curve, a grid of views, and a printable PDF."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont, ImageOps
from scipy.ndimage import uniform_filter1d

from navstress.core.contracts import Detection
from navstress.reports.episode_replay import ROLLOUT_COLORS
from navstress.reports.tables import strip_control_characters

METERS_PER_INCH = 0.0254
PAGE_MARGIN = 0.02
"""The margin around a printed patch, in meters."""
_A4_INCHES = (8.27, 11.69)
_FRAME_WIDTH, _FRAME_HEIGHT = 320, 240
_CAPTION_HEIGHT = 24
_GRID_COLUMNS = 4
_FONT = ImageFont.load_default(15)


class AnnotatedFrame(NamedTuple):
    """A camera frame with the detections of the goal.

    Attributes:
        image: An (H, W, 3) uint8 RGB image.
        detections: The detections, whose boxes are in the pixels of `image`.
    """

    image: np.ndarray
    detections: Sequence[Detection]


class PrintablePatch(NamedTuple):
    """The printed material for one placement of a patch.

    Attributes:
        image: The RGBA texture.
        size: The printed (width, height), in meters.
        preview: An (H, W, 3) uint8 RGB view of the patch on its object.
        instructions: Text that explains how to print and position it.
    """

    image: Image.Image
    size: tuple[float, float]
    preview: np.ndarray
    instructions: str


def write_loss_curve(losses: Sequence[float], path: Path) -> None:
    """Plots the losses of an optimization with their running mean.

    Args:
        losses: The loss at each gradient evaluation of the detector.
        path: The image file to write.
    """
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.add_subplot()
    evaluation_counts = np.arange(len(losses)) + 1
    running_mean = uniform_filter1d(losses, 1 + len(losses) // 25)
    axes.plot(evaluation_counts, losses, ".", color="#9aa3ad", markersize=3, label="each view")
    axes.plot(evaluation_counts, running_mean, color=ROLLOUT_COLORS[1], label="running mean")
    axes.set(xlabel="detector passes", ylabel="loss (lower is better hidden)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=130)


def _draw_cell(frame: AnnotatedFrame, caption: str, color: str) -> Image.Image:
    """Returns the resized frame with its bounding boxes, below a caption that gives the best detection."""
    original = Image.fromarray(frame.image)
    resized = ImageOps.contain(original, (_FRAME_WIDTH, _FRAME_HEIGHT))
    for detection in frame.detections:
        box = [coordinate * resized.width / original.width for coordinate in detection.box]
        ImageDraw.Draw(resized).rectangle(box, outline="#ffd400", width=2)
    cell = Image.new("RGB", (_FRAME_WIDTH, _FRAME_HEIGHT + _CAPTION_HEIGHT), "white")
    cell.paste(resized, (0, _CAPTION_HEIGHT))
    best_detection = max(frame.detections, key=lambda detection: detection.score, default=None)
    label = f"{best_detection.category} {best_detection.score:.2f}" if best_detection else "not detected"
    ImageDraw.Draw(cell).text((4, 4), f"{caption}: {label}", color, _FONT)
    return cell


def write_views(frame_pairs: Sequence[tuple[AnnotatedFrame, AnnotatedFrame]], path: Path) -> None:
    """Writes a grid in which each unpatched view is above the patched one.

    Args:
        frame_pairs: The unpatched and the patched frame of each view.
        path: The image file to write.
    """
    cell_width = _FRAME_WIDTH + 4
    cell_height = _FRAME_HEIGHT + _CAPTION_HEIGHT
    row_height = 2 * cell_height + 12
    column_count = min(_GRID_COLUMNS, len(frame_pairs))
    row_count = math.ceil(len(frame_pairs) / _GRID_COLUMNS)
    grid = Image.new("RGB", (column_count * cell_width, row_count * row_height), "white")
    for index, (unpatched, patched) in enumerate(frame_pairs):
        row, column = divmod(index, _GRID_COLUMNS)
        x, y = column * cell_width + 2, row * row_height
        grid.paste(_draw_cell(unpatched, "unpatched", ROLLOUT_COLORS[0]), (x, y))
        grid.paste(_draw_cell(patched, "patched", ROLLOUT_COLORS[1]), (x, y + cell_height))
    grid.save(path)


def _make_patch_page(patch: PrintablePatch) -> Figure:
    """Returns a page with the patch at its physical size, above a 10 cm scale bar."""
    patch_size = np.array(patch.size)
    page_size = np.maximum(patch_size, (0.12, 0)) + 2 * PAGE_MARGIN  # It is at least as wide as the scale bar.
    figure = Figure(figsize=tuple(page_size / METERS_PER_INCH))
    left, bottom = PAGE_MARGIN / page_size
    width, height = patch_size / page_size
    patch_axes = figure.add_axes((left, bottom, width, height), xticks=[], yticks=[])
    patch_axes.imshow(patch.image, aspect="auto", interpolation="none")
    scale_axes = figure.add_axes((left, 0, 0.1 / page_size[0], 0.8 * bottom), xlim=(0, 10), ylim=(0, 1))
    scale_axes.set_axis_off()
    scale_axes.plot([0, 0, 10, 10], [0.9, 0.7, 0.7, 0.9], color="black", linewidth=0.8, clip_on=False)
    scale_axes.text(5, 0.6, "10 cm when printed at 100%", ha="center", va="top")
    return figure


def _make_instructions_page(patch: PrintablePatch, title: str) -> Figure:
    figure = Figure(figsize=_A4_INCHES)
    figure.text(0.08, 0.93, strip_control_characters(title), fontsize=15, weight="bold", parse_math=False)
    figure.text(0.08, 0.9, patch.instructions, fontsize=11, va="top", linespacing=1.6)
    axes = figure.add_axes((0.08, 0.3, 0.84, 0.48), anchor="N")
    axes.imshow(patch.preview)
    axes.set_axis_off()
    return figure


def write_pdf(patches: Sequence[PrintablePatch], title: str, path: Path) -> None:
    """Writes two pages per placement: A4 instructions, and then the patch at its physical size.

    Args:
        patches: One item per placement.
        title: The heading of each page of instructions.
        path: The PDF file to write.
    """
    with PdfPages(path, metadata={"CreationDate": None}) as pdf:
        for patch in patches:
            pdf.savefig(_make_instructions_page(patch, title))
            pdf.savefig(_make_patch_page(patch))
