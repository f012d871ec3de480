"""Evaluates thresholds on textures and vertex attributes over the faces of a mesh.

`corner_uv` has shape (F, 3, K), and holds the columns of `MaterialConverter.read_uv` at the corners of each face.
"""

from typing import NamedTuple

import numpy as np


class RangePyramid:
    """The minimum and maximum of a repeating texture over blocks of every power-of-two size.

    Args:
        texels: One uint8 channel, shape (S, S), where S is a power of two.
    """

    def __init__(self, texels: np.ndarray) -> None:
        self.size = len(texels)
        levels = [np.stack([texels, texels], axis=-1)]
        while len(levels[-1]) > 1:
            blocks = [levels[-1][row::2, column::2] for row in (0, 1) for column in (0, 1)]
            levels.append(np.dstack([np.minimum.reduce(blocks)[..., 0], np.maximum.reduce(blocks)[..., 1]]))
        self._ranges = np.concatenate([level.reshape(-1, 2) for level in levels])
        self._level_starts = np.cumsum([0, *(len(level) ** 2 for level in levels[:-1])])

    def compute_range(self, low_uv: np.ndarray, high_uv: np.ndarray) -> np.ndarray:
        """Returns bounds on the texels in each rectangle from `low_uv` to `high_uv`. All shapes are (N, 2)."""
        low = (low_uv % 1 * self.size).astype(np.int64)
        high = ((low_uv % 1 + np.minimum(high_uv - low_uv, 1)) * self.size).astype(np.int64)
        # At this level, the rectangle overlaps at most 2 x 2 blocks.
        level = np.ceil(np.log2((high - low).max(axis=1).clip(1, self.size))).astype(np.int64)
        side = self.size >> level
        ranges = [
            self._ranges[self._level_starts[level] + (row >> level) % side * side + (column >> level) % side]
            for row in (low[:, 1], high[:, 1])
            for column in (low[:, 0], high[:, 0])
        ]
        return np.stack([np.minimum.reduce(ranges)[:, 0], np.maximum.reduce(ranges)[:, 1]], axis=1)


class TextureTerm(NamedTuple):
    """A function of one texture channel.

    Attributes:
        pyramid: The channel.
        values: The value for each texel, which must be monotonic, shape (256,).
        column: The column of u in `corner_uv`. That of v follows it.
        clamped: Whether u and v are clamped to the texture's edge, shape (2,).
    """

    pyramid: RangePyramid
    values: np.ndarray
    column: int
    clamped: np.ndarray

    def compute_range(self, corner_uv: np.ndarray) -> np.ndarray:
        """Returns a lower and an upper bound on each face, shape (F, 2)."""
        uv = clamp_uv(corner_uv[..., self.column : self.column + 2], self.clamped, self.pyramid.size)
        return np.sort(self.values[self.pyramid.compute_range(uv.min(axis=1), uv.max(axis=1))], axis=1)


class VertexTerm(NamedTuple):
    """The vertex attribute in `column` of `corner_uv`."""

    column: int

    def compute_range(self, corner_uv: np.ndarray) -> np.ndarray:
        """Returns the minimum and the maximum on each face, shape (F, 2)."""
        return np.sort(corner_uv[..., self.column], axis=1)[:, [0, -1]]


class FaceCondition(NamedTuple):
    """The condition `factor` * product(`terms`) >= `threshold`, where nothing is negative."""

    factor: float
    terms: tuple[TextureTerm | VertexTerm, ...]
    threshold: float

    def _evaluate_bounds(self, corner_uv: np.ndarray) -> np.ndarray:
        bounds = np.full((len(corner_uv), 2), self.factor, float)
        for term in self.terms:
            bounds *= term.compute_range(corner_uv)
        return bounds >= self.threshold

    def evaluate(self, corner_uv: np.ndarray) -> np.ndarray:
        """Returns whether the condition holds at each face's centroid, shape (F,)."""
        return self._evaluate_bounds(corner_uv.mean(axis=1, keepdims=True) if self.terms else corner_uv)[:, 0]

    def find_mixed_faces(self, corner_uv: np.ndarray) -> np.ndarray:
        """Returns whether the condition may hold on only a part of each face, shape (F,)."""
        return np.not_equal(*self._evaluate_bounds(corner_uv).T)


def clamp_uv(uv: np.ndarray, clamped: np.ndarray, texture_size: int) -> np.ndarray:
    """Clamps `uv`, shape (..., 2), to the centers of the outermost texels along the `clamped` axes, shape (2,)."""
    return np.where(clamped, uv.clip(0.5 / texture_size, 1 - 0.5 / texture_size), uv)
