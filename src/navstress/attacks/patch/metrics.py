"""Attack success and perceptibility metrics of an optimized patch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.stats import binomtest

from navstress.attacks.patch.problem import PatchProblem
from navstress.attacks.patch.target import PatchView, render_patched_frames
from navstress.attacks.patch.visibility import compute_color_difference
from navstress.imaging.printer_gamut import compute_printable_mask


def compute_patch_metrics(problem: PatchProblem, texture: torch.Tensor, noise_texture: torch.Tensor) -> dict[str, Any]:
    """Computes a patch's attack success rate (ASR), opacity and color difference.

    Args:
        problem: Provides the views and the detector.
        texture: The patch, 4 x H x W RGBA in 0..1.
        noise_texture: The random control patch, of the same shape.

    Returns:
        The metrics by name. "asr_rings" is the paper's metric: the fraction of ring views with no detection of the
        category anywhere in the frame. It includes views that have none without the patch ("asr_rings_bare").
    """
    objective = problem.objective
    views = list(problem.held_out_views.values())
    ring_views = list(problem.ring_views.values())
    everyday_views = list(problem.everyday_views.values())
    miss_count = objective.detect_target(views, texture).count(False)
    interval = binomtest(miss_count, len(views)).proportion_ci(method="wilson")

    def compute_asr(selected_views: Sequence[PatchView], candidate: torch.Tensor) -> float | None:
        detections = objective.detect_target(selected_views, candidate)
        return detections.count(False) / len(detections) if detections else None

    def compute_miss_rate(frames: list[np.ndarray]) -> float | None:
        return objective.detect(frames).count([]) / len(frames) if frames else None

    return {
        "asr_held_out": miss_count / len(views),
        "asr_held_out_low": float(interval.low),
        "asr_held_out_high": float(interval.high),
        "asr_random": compute_asr(views, noise_texture),
        "held_out_views": len(views),
        "asr_everyday": compute_asr(everyday_views, texture),
        "asr_everyday_random": compute_asr(everyday_views, noise_texture),
        "everyday_views": len(everyday_views),
        "asr_rings": compute_miss_rate(list(render_patched_frames(ring_views, texture))),
        "asr_rings_bare": compute_miss_rate([view.frame for view in ring_views]),
        "ring_views": len(ring_views),
        "mean_opacity": texture[3].mean().item(),
        "max_opacity": texture[3].max().item(),
        "colour_difference": compute_color_difference(views, texture),
        "colour_difference_random": compute_color_difference(views, noise_texture),
        "unprintable_fraction": (~compute_printable_mask(texture[:3]) & (texture[3] > 0)).float().mean().item(),
    }
