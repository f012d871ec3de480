"""Voxelizes a scene into vertical spans of solid geometry, from points sampled on its surfaces."""

import math
from typing import NamedTuple

import numpy as np

from navstress.core.errors import InputError
from navstress.scenes.mesh import Mesh

CELL_SIZE = 0.15
CELL_AREA = CELL_SIZE**2
_SAMPLES_PER_SQUARE_METER, _MAX_SAMPLES = 300, 3_000_000
_MIN_GAP = 0.4
"""In meters. Samples of one cell that are closer than this belong to one span."""
_MIN_HORIZONTAL_COSINE = 0.85
_HEIGHT_STEPS_PER_METER = 1e6


class SurfaceSamples(NamedTuple):
    """The N x 3 `points` that are distributed uniformly over a mesh, and the N x 3 unit `normals` of their faces."""

    points: np.ndarray
    normals: np.ndarray

    @classmethod
    def from_mesh(cls, mesh: Mesh) -> SurfaceSamples:
        """Samples `mesh` with a fixed seed.

        Raises:
            InputError: If `mesh` has no area.
        """
        normals = mesh.compute_face_normals()
        areas = np.linalg.norm(normals, axis=1)
        count = min(math.ceil(areas.sum() * _SAMPLES_PER_SQUARE_METER), _MAX_SAMPLES)
        if not count:
            raise InputError("its triangles have no area.")
        faces = np.searchsorted(areas.cumsum(), (np.arange(count) + 0.5) / count * areas.sum())
        weights = np.random.default_rng(0).dirichlet((1, 1, 1), count)
        points = sum(weights[:, [corner]] * mesh.vertices[mesh.faces[faces, corner]] for corner in range(3))
        assert isinstance(points, np.ndarray)
        return cls(points, (normals[faces] / areas[faces, None]).astype(np.float32))

    def rotate(self, rotation: np.ndarray) -> SurfaceSamples:
        """Returns the samples multiplied by the matrix `rotation`, shape (3, 3)."""
        return SurfaceSamples(self.points @ rotation.T, self.normals @ rotation.T.astype(np.float32))


class Heightfield:
    """The S solid spans of a top-down grid, which is indexed [x, z] and has an empty border. Lengths are in meters.

    Args:
        samples: Surface samples of a scene with +Y up, less than 1 km high.

    Attributes:
        origin: (x, z) of the grid's corner, shape (2,).
        shape: The number of cells along X and Z.
        cells: The flat cell index of each span, shape (S,).
        bottoms: The height of each span's lowest point, shape (S,).
        tops: The height of each span's highest point, shape (S,).
        ceilings: The bottom of the next span above each span, or infinity, shape (S,).
        is_horizontal: Whether each span's top is a near-horizontal face, shape (S,).
    """

    def __init__(self, samples: SurfaceSamples) -> None:
        x, y, z = samples.points.T
        self.origin = np.array([x.min(), z.min()]) - 1.01 * CELL_SIZE
        i, j = ((values - start) / CELL_SIZE for values, start in zip((x, z), self.origin, strict=True))
        self.shape = int(i.max()) + 2, int(j.max()) + 2
        # Sorting one packed key of (cell, height, is_horizontal) is ten times faster than an indirect sort.
        steps = np.rint(y * _HEIGHT_STEPS_PER_METER).astype(np.int64)
        is_horizontal = np.abs(samples.normals[:, 1]) > _MIN_HORIZONTAL_COSINE
        cells = i.astype(np.int64) * self.shape[1] + j.astype(np.int64)
        keys = np.sort(cells << 32 | (steps - steps.min()) << 1 | is_horizontal)
        cells, heights = keys >> 32, (((keys & 0xFFFFFFFF) >> 1) + steps.min()) / _HEIGHT_STEPS_PER_METER
        next_heights = np.append(np.where(np.diff(cells), np.inf, heights[1:]), np.inf)
        ends = np.flatnonzero(next_heights - heights > _MIN_GAP)
        self.cells, self.tops, self.ceilings = cells[ends], heights[ends], next_heights[ends]
        self.bottoms = heights[np.append(0, ends[:-1] + 1)]
        self.is_horizontal = (keys[ends] & 1).astype(bool)

    def rasterize(self, span_mask: np.ndarray) -> np.ndarray:
        """Returns a boolean grid of the cells that contain a span selected by `span_mask`, shape (S,)."""
        grid = np.zeros(self.shape, bool)
        grid.ravel()[self.cells[span_mask]] = True
        return grid

    def select_best_spans(self, span_mask: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Returns a grid of the index of each cell's highest-scoring span in `span_mask`, or -1 if it has none."""
        indices = np.flatnonzero(span_mask)
        indices = indices[np.argsort(-scores[indices], kind="stable")]
        cells, first = np.unique(self.cells[indices], return_index=True)
        grid = np.full(self.shape, -1)
        grid.ravel()[cells] = indices[first]
        return grid
