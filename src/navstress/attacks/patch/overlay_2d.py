"""The 2D baseline: the patch is overlaid on an image, with no perspective, lighting or sensor model."""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from navstress.imaging.decal import DifferentiableView


@dataclass(frozen=True, eq=False)
class Overlay2dView:
    """A view that composites the texture over a rectangle in image space.

    Attributes:
        frame: H x W x 3 float32 in 0..255, without the patch.
        target_mask: H x W bool, true on the target objects.
        box: The rectangle (left, top, right, bottom), in pixels.
    """

    frame: np.ndarray
    target_mask: np.ndarray
    box: tuple[int, int, int, int]

    @classmethod
    def from_view(cls, view: DifferentiableView, rng: np.random.Generator) -> Overlay2dView:
        """Builds an overlay on the bounding box of a view's decal.

        Args:
            view: A view that shows the decal.
            rng: Samples the jitter of position, scale and brightness.
        """
        frame_size = np.array(view.target_mask.shape[::-1])
        rows, columns = np.divmod(view.pixel_indices, frame_size[0])
        coordinates = np.stack([columns, rows], axis=1)
        center = (coordinates.min(axis=0) + coordinates.max(axis=0)) / 2
        size = np.ptp(coordinates, axis=0)
        center = center + size * rng.uniform(-0.05, 0.05, 2)
        size = size * rng.uniform(0.85, 1.1)
        top_left = (center - size / 2).astype(int).clip(0, frame_size - 1)
        left, top = top_left.tolist()
        right, bottom = (center + size / 2).astype(int).clip(top_left + 1, frame_size).tolist()
        frame = (view.frame * rng.uniform(0.8, 1.2)).clip(0, 255).astype(np.float32)
        return cls(frame, view.target_mask, (left, top, right, bottom))

    def render(self, texture: torch.Tensor) -> torch.Tensor:
        """Returns the H x W x 3 frame in 0..255, with the RGBA `texture` alpha-blended over `box`."""
        left, top, right, bottom = self.box
        resized = functional.interpolate(texture[None], (bottom - top, right - left), mode="bilinear", antialias=True)
        color, opacity = resized[0].permute(1, 2, 0).split(3, dim=2)
        image = torch.tensor(self.frame)
        image[top:bottom, left:right] = torch.from_numpy(self.frame[top:bottom, left:right]).lerp(255 * color, opacity)
        return image
