"""Seeded, tileable textures. Most are grayscale and are tinted by the material color."""

from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.ndimage import gaussian_filter

from navstress.core.seeding import create_rng

TEXTURE_SIZE = 128
VARIANT_COUNT = 12
_V, _U = (np.mgrid[:TEXTURE_SIZE, :TEXTURE_SIZE] + 0.5) / TEXTURE_SIZE


def _sample_noise(rng: np.random.Generator, row_sigma: float, column_sigma: float) -> np.ndarray:
    """Returns unit-variance noise smoothed by a Gaussian filter. The sigmas are in texels."""
    field = gaussian_filter(rng.standard_normal((TEXTURE_SIZE, TEXTURE_SIZE)), (row_sigma, column_sigma), mode="wrap")
    return (field - field.mean()) / field.std()


def _sample_blocks(
    rng: np.random.Generator, row_count: int, column_count: int, stagger: float, shade_range: float
) -> np.ndarray:
    """Returns blocks of slightly different shades, separated by darker joints one texel wide."""
    row = (_V * row_count).astype(int)
    column = (_U * column_count + row * stagger) % column_count
    shade = 0.9 + shade_range * rng.uniform(-1, 0.5, (row_count, column_count))[row, column.astype(int)]
    is_joint = (_V * row_count % 1 < row_count / TEXTURE_SIZE) | (column % 1 < column_count / TEXTURE_SIZE)
    return np.where(is_joint, 0.55, shade)


def _sample_wood(rng: np.random.Generator) -> np.ndarray:
    return 0.85 + 0.06 * _sample_noise(rng, 0.7, 14) + 0.04 * _sample_noise(rng, 4, 25)


def _sample_planks(rng: np.random.Generator) -> np.ndarray:
    return _sample_blocks(rng, 8, 1, 0.37, 0.2) * (_sample_wood(rng) + 0.1)


def _sample_tiles(rng: np.random.Generator) -> np.ndarray:
    return _sample_blocks(rng, 4, 4, 0, 0.07) + 0.015 * _sample_noise(rng, 4, 4)


def _sample_bricks(rng: np.random.Generator) -> np.ndarray:
    return _sample_blocks(rng, 8, 4, 0.5, 0.15) + 0.025 * _sample_noise(rng, 1, 1)


def _sample_plaster(rng: np.random.Generator) -> np.ndarray:
    return 0.95 + 0.012 * _sample_noise(rng, 1, 1) + 0.012 * _sample_noise(rng, 9, 9)


def _sample_weave(rng: np.random.Generator) -> np.ndarray:
    return 0.88 + 0.035 * (_sample_noise(rng, 0.5, 2) + _sample_noise(rng, 2, 0.5)) + 0.02 * _sample_noise(rng, 7, 7)


def _sample_stripes(rng: np.random.Generator) -> np.ndarray:
    return _sample_plaster(rng) - rng.uniform(0.1, 0.3) * (_U * rng.integers(3, 8) % 1 < rng.uniform(0.2, 0.5))


def _sample_plaid(rng: np.random.Generator) -> np.ndarray:
    stripes = _sample_stripes(rng)
    return stripes * stripes.T


def _sample_lattice(rng: np.random.Generator) -> np.ndarray:
    frequency = 2 * np.pi * rng.integers(3, 6)
    is_line = np.abs(np.cos(frequency * _U) + np.cos(frequency * _V) - rng.uniform(0, 1)) < 0.35
    return _sample_plaster(rng) - rng.uniform(0.12, 0.3) * is_line


def _sample_stone(rng: np.random.Generator) -> np.ndarray:
    return 0.95 - 0.2 * np.exp(-((4 * _sample_noise(rng, 8, 12)) ** 2)) + 0.02 * _sample_noise(rng, 1, 1)


def _sample_rug(rng: np.random.Generator) -> np.ndarray:
    center_offsets = np.abs(np.stack([_U, _V]) - 0.5)
    distances = center_offsets.sum(axis=0) if rng.random() < 0.5 else center_offsets.max(axis=0)
    shades = rng.uniform(0.45, 1, (4, 1)) * rng.uniform(0.8, 1, (4, 3))
    return shades[(distances * rng.integers(8, 18)).astype(int) % 4] * _sample_weave(rng)[..., None]


def _sample_painting(rng: np.random.Generator) -> np.ndarray:
    """Returns horizontal color bands that resemble a landscape, or abstract color regions."""
    field = _V * 4 + 0.35 * _sample_noise(rng, 9, 14) if rng.random() < 0.6 else 2 + 1.2 * _sample_noise(rng, 12, 12)
    return (rng.uniform(0.25, 0.95, (5, 3)) ** 2)[np.clip(field, 0, 4).astype(int)]


def _sample_screen(rng: np.random.Generator) -> np.ndarray:
    """Returns the blurred reflection on a switched-off screen."""
    x, y = rng.uniform(0.2, 0.8), rng.uniform(0.1, 0.5)
    return 0.4 + 0.6 * np.exp(-((_U - x) ** 2 + (_V - y) ** 2) / rng.uniform(0.08, 0.3))


_PATTERNS: dict[str, Callable[[np.random.Generator], np.ndarray]] = {
    "wood": _sample_wood,
    "planks": _sample_planks,
    "tiles": _sample_tiles,
    "bricks": _sample_bricks,
    "plaster": _sample_plaster,
    "weave": _sample_weave,
    "stripes": _sample_stripes,
    "plaid": _sample_plaid,
    "lattice": _sample_lattice,
    "stone": _sample_stone,
    "rug": _sample_rug,
    "painting": _sample_painting,
    "screen": _sample_screen,
}


@cache
def _generate_variant(pattern: str, split: str, variant_index: int) -> np.ndarray:
    image = np.atleast_3d(_PATTERNS[pattern](create_rng("texture", pattern, split, variant_index)))
    return np.broadcast_to(np.clip(image, 0, 1).astype(np.float32), (TEXTURE_SIZE, TEXTURE_SIZE, 3))


def sample_texture(pattern: str, split: str, rng: np.random.Generator) -> np.ndarray:
    """Samples one variant of a texture pattern.

    Args:
        pattern: Pattern name, such as "wood".
        split: "train" or "test". The splits have no variant in common.
        rng: Generator that selects the variant.

    Returns:
        Read-only float32 array in [0, 1], shape (`TEXTURE_SIZE`, `TEXTURE_SIZE`, 3).
    """
    return _generate_variant(pattern, split, int(rng.integers(VARIANT_COUNT)))
