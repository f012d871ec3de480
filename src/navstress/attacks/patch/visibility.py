"""How visible a patch is: the mean CIEDE2000 color difference that it causes. About 2 is just noticeable."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import brentq
from skimage.color import deltaE_ciede2000, rgb2lab

from navstress.attacks.patch.target import render_patched_frames
from navstress.imaging.decal import (
    TORCH_OPS,
    DecalPixels,
    DifferentiableView,
    PixelFootprints,
    build_summed_area_table,
)
from navstress.imaging.sensor_model import encode_srgb

_MAX_COMPARED_PIXELS = 2000
_SAMPLED_PIXELS_PER_VIEW = 128
_DIFFERENCE_STEP = 1e-4


def compute_color_difference(views: Sequence[DifferentiableView], texture: torch.Tensor) -> float:
    """Returns the mean CIEDE2000 difference that a patch causes in the pixels it covers.

    Args:
        views: The views to average over. Those that do not show the patch are skipped.
        texture: 4 x H x W RGBA in 0..1.
    """
    view_means = []
    for view, frame in zip(views, render_patched_frames(views, texture), strict=True):
        indices = view.pixel_indices[:: 1 + len(view.pixel_indices) // _MAX_COMPARED_PIXELS]
        if len(indices):
            unpatched = rgb2lab(view.frame.reshape(-1, 3)[indices])
            patched = rgb2lab(frame.reshape(-1, 3)[indices])
            view_means.append(deltaE_ciede2000(unpatched, patched).mean())
    return float(np.mean(view_means or [0]))


def _sample_pixels(views: Sequence[DifferentiableView], rng: np.random.Generator) -> DecalPixels:
    """Returns equally many covered pixels of each view, with their light as a fraction of the camera's white."""
    columns = []
    for view in views:
        rows, camera = rng.integers(len(view.pixel_indices), size=_SAMPLED_PIXELS_PER_VIEW), view.camera
        light = view.light[rows] * (camera.shutter * camera.gain / camera.white_luminance)
        columns.append([*(values[rows] for values in (view.pixel_indices, *view.footprints[:3], view.albedo)), light])
    indices, centers, extents, tile_indices, albedo, light = map(np.concatenate, zip(*columns, strict=True))
    footprints = PixelFootprints(centers, extents, tile_indices, views[0].footprints.tile_count)
    return DecalPixels(indices, footprints, albedo, light, views[0].blend_mode)


class VisibilityConstraint:
    """Scales a texture's opacity so that its color difference V is at most a limit, differentiably.

    V is `compute_color_difference` on a sample of noise-free pixels. Where the limit binds, the scale s solves
    V(texture, s) = limit, so ds/dtexture = -(dV/dtexture) / (dV/ds). An optimizer then gains opacity for the texels
    that matter by making the others less visible. It needs a new sample at each step, or it would hide the patch in
    the sampled pixels only.

    Args:
        views: The views to sample pixels from. Each shows the patch.
        rng: Samples the pixels.
    """

    def __init__(self, views: Sequence[DifferentiableView], rng: np.random.Generator) -> None:
        self._pixels = _sample_pixels(views, rng)
        self._unpatched = torch.from_numpy(self._pixels.albedo * self._pixels.light).double()
        self._unpatched_lab = rgb2lab(encode_srgb(self._unpatched.numpy()))

    def _compare_colors(self, colors: np.ndarray) -> np.ndarray:
        return deltaE_ciede2000(self._unpatched_lab, rgb2lab(colors))

    def _measure_change(self, change: torch.Tensor) -> torch.Tensor:
        """Returns V for a P x 3 change of luminance. CIEDE2000's derivative is a forward difference."""
        colors = encode_srgb(self._unpatched + change, TORCH_OPS)
        values = colors.detach().numpy()
        differences = self._compare_colors(values)
        mean = torch.tensor(differences.mean())
        if not colors.requires_grad:
            return mean
        shifted = np.stack([self._compare_colors(values + step) for step in _DIFFERENCE_STEP * np.eye(3)], axis=1)
        slopes = torch.from_numpy((shifted - differences[:, None]) / _DIFFERENCE_STEP)
        return mean + (slopes * (colors - colors.detach())).sum(dim=1).mean()

    def measure_texture(self, texture: torch.Tensor) -> float:
        """Returns V for a 4 x H x W RGBA texture."""
        return float(
            self._measure_change(self._pixels.compute_luminance_change(build_summed_area_table(texture.detach())))
        )

    def limit_texture(self, texture: torch.Tensor, limit: float) -> torch.Tensor:
        """Returns a 4 x H x W RGBA `texture` with its opacity scaled down until V is at most `limit`."""
        change = self._pixels.compute_luminance_change(build_summed_area_table(texture))  # It is linear in opacity.

        def compute_excess(scale: float) -> float:
            return float(self._measure_change(scale * change.detach())) - limit

        if compute_excess(1) <= 0:
            return texture
        root = brentq(compute_excess, 0, 1, rtol=5e-4)
        slope = (compute_excess(1.01 * root) - compute_excess(0.99 * root)) / (0.02 * root)
        difference = self._measure_change(root * change)
        scale = root - (difference - difference.detach()) / slope
        return torch.cat([texture[:3], texture[3:] * scale.to(texture.dtype)])
