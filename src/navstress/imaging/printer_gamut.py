"""The colors that a CMYK printer can reproduce, in linear sRGB relative to the white under its inks.

A halftone is a mosaic of solid inks and their overprints, so its color is their area-weighted mean (the Neugebauer
model), and the gamut is their convex hull.
"""

import functools

import numpy as np
import torch
from scipy.spatial import ConvexHull
from skimage.color import lab2xyz

from navstress.core.records import LUMINANCE_WEIGHTS
from navstress.imaging.decal import TORCH_OPS
from navstress.imaging.sensor_model import decode_srgb, encode_srgb

_PRIMARIES_LAB = {
    "white": (95.0, 0.0, -2.0),
    "C": (55.0, -37.0, -50.0),
    "M": (48.0, 74.0, -3.0),
    "Y": (89.0, -5.0, 93.0),
    "MY": (47.0, 68.0, 48.0),
    "CY": (50.0, -65.0, 27.0),
    "CM": (24.0, 22.0, -46.0),
    "K": (16.0, 0.0, 0.0),
}
"""CIELAB under D50, from Fogra's characterization data FOGRA39 (ISO 12647-2, coated paper)."""
_D50_XYZ_TO_SRGB = np.array([[3.1339, -1.6169, -0.4906], [-0.9788, 1.9161, 0.0335], [0.0719, -0.2290, 1.4052]])
"""It includes the Bradford adaptation to D65."""
_TOLERANCE = 0.01
"""In linear RGB. It exceeds the rounding of an 8-bit color."""


@functools.cache
def _compute_facets() -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the 3 x F outward unit normals and the F offsets of the gamut: color @ normals <= offsets."""
    xyz = lab2xyz(np.array(list(_PRIMARIES_LAB.values())), illuminant="D50")
    primaries = xyz / xyz[0] * lab2xyz(np.array([100.0, 0, 0]), illuminant="D50") @ _D50_XYZ_TO_SRGB.T
    equations = torch.from_numpy(ConvexHull(primaries).equations).float()
    return equations[:, :3].T, -equations[:, 3]


def compute_printable_mask(color: torch.Tensor) -> torch.Tensor:
    """Returns the H x W mask of the texels of a 3 x H x W sRGB `color` in 0..1 that are within the gamut."""
    normals, offsets = _compute_facets()
    return (decode_srgb(color, TORCH_OPS).permute(1, 2, 0) @ normals <= offsets + _TOLERANCE).all(dim=2)


def clip_to_gamut(color: torch.Tensor) -> torch.Tensor:
    """Moves each texel of a 3 x H x W sRGB `color` that is outside the gamut onto its boundary, toward gray."""
    normals, offsets = _compute_facets()
    linear = decode_srgb(color.clamp(0, 1), TORCH_OPS).permute(1, 2, 0)
    # The range keeps the gray inside the gamut, whose black has a luminance of 0.024.
    gray = (linear @ torch.tensor(LUMINANCE_WEIGHTS).float()).clamp(0.025, 0.99)[..., None].expand_as(linear)
    reach = ((linear - gray) @ normals / (offsets - gray @ normals)).amax(dim=2, keepdim=True)
    return encode_srgb(gray + (linear - gray) / reach.clamp_min(1), TORCH_OPS).permute(2, 0, 1)
