"""The surfaces that a robot can stand on, and the links between them, as in Recast's `rcCompactHeightfield`.

Horizontal lengths are in cells, and heights in meters. The column of cell (i, j) has the index `i * shape[1] + j`.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numba
import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

DIRECTIONS = np.array([(1, 0), (-1, 0), (0, 1), (0, -1)])
"""The (i, j) offset of each of a surface's four links."""


class Boundary(NamedTuple):
    """One point on an obstacle or a ledge for each missing link.

    Attributes:
        surfaces: The index of the surface that lacks the link, shape (B,).
        offsets: The point's offset from the center of that surface's cell, shape (B, 2).
    """

    surfaces: np.ndarray
    offsets: np.ndarray


def find_column_starts(columns: np.ndarray, column_count: int) -> np.ndarray:
    """Returns the `column_count` + 1 indices at which the runs of equal values in the sorted `columns` start."""
    return np.append(0, np.bincount(columns, minlength=column_count).cumsum())


@numba.njit(cache=True)
def _find_linked_surfaces(
    column_starts: np.ndarray,
    columns: np.ndarray,
    floors: np.ndarray,
    ceilings: np.ndarray,
    limits: tuple[float, float],
    sources: np.ndarray,
    column_offset: int,
) -> np.ndarray:
    max_climb, headroom = limits
    targets = np.full(len(sources), -1, np.int32)
    for index, source in enumerate(sources):
        if source < 0:
            continue
        column = columns[source] + column_offset
        for target in range(column_starts[column], column_starts[column + 1]):
            opening = min(ceilings[source], ceilings[target]) - max(floors[source], floors[target])
            if abs(floors[target] - floors[source]) <= max_climb and opening >= headroom:
                targets[index] = target
    return targets


@numba.njit(cache=True)
def _compute_squared_clearances(
    neighbors: np.ndarray, surfaces: np.ndarray, offsets: np.ndarray, step_count: int
) -> np.ndarray:
    """Follows the links from each boundary point along i and then along j, so that other layers are unaffected."""
    clearances = np.full(neighbors.shape[1], np.inf)
    for index in range(len(surfaces)):
        for quadrant in range(4):
            i_direction, j_direction = quadrant // 2, 2 + quadrant % 2
            row_surface = surfaces[index]
            for i in range(step_count + 1):
                surface = row_surface
                for j in range(step_count + 1):
                    i_gap = i * DIRECTIONS[i_direction, 0] - offsets[index, 0]
                    j_gap = j * DIRECTIONS[j_direction, 1] - offsets[index, 1]
                    clearances[surface] = min(clearances[surface], i_gap * i_gap + j_gap * j_gap)
                    surface = neighbors[j_direction, surface]
                    if surface < 0:
                        break
                row_surface = neighbors[i_direction, row_surface]
                if row_surface < 0:
                    break
    return clearances


@dataclass(frozen=True, eq=False)
class CompactHeightfield:
    """N surfaces, sorted by column and then by height. None is within three cells of the grid's edge.

    Two surfaces are linked if their floors differ by at most `max_climb`, and they share `headroom` of free height.

    Attributes:
        shape: The number of cells along x and along z.
        columns: The column of each surface, shape (N,).
        floors: The height of each surface, shape (N,).
        ceilings: The height of the next obstacle above each surface, or infinity, shape (N,).
        max_climb: The largest step, up or down.
        headroom: The robot's height.
    """

    shape: tuple[int, int]
    columns: np.ndarray
    floors: np.ndarray
    ceilings: np.ndarray
    max_climb: float
    headroom: float

    @cached_property
    def column_starts(self) -> np.ndarray:
        """The index of each column's lowest surface, followed by N."""
        return find_column_starts(self.columns, self.shape[0] * self.shape[1])

    @cached_property
    def neighbors(self) -> np.ndarray:
        """The index of the linked surface in each of `DIRECTIONS`, or -1, shape (4, N)."""
        return np.stack([self.find_linked_surfaces(di, dj) for di, dj in DIRECTIONS.tolist()])

    def find_linked_surfaces(self, di: int, dj: int, sources: np.ndarray | None = None) -> np.ndarray:
        """Returns the index of the surface that is (di, dj) cells from each of `sources` and linked to it, or -1.

        Args:
            di: The offset along x.
            dj: The offset along z.
            sources: Surface indices as int32, in which -1 gives -1. The default is all surfaces.
        """
        if sources is None:
            sources = np.arange(len(self.columns), dtype=np.int32)
        arrays = self.column_starts, self.columns, self.floors, self.ceilings
        limits = float(self.max_climb), float(self.headroom)
        return _find_linked_surfaces(*arrays, limits, sources, di * self.shape[1] + dj)

    def select_surfaces(self, mask: np.ndarray) -> CompactHeightfield:
        """Returns a heightfield of the surfaces in `mask`."""
        return replace(self, columns=self.columns[mask], floors=self.floors[mask], ceilings=self.ceilings[mask])

    def find_boundary(self) -> Boundary:
        """Returns the center of the cell that each missing link would lead to."""
        directions, surfaces = np.nonzero(self.neighbors < 0)
        return Boundary(surfaces.astype(np.int32), DIRECTIONS[directions].astype(float))

    def compute_clearances(self, boundary: Boundary, max_distance: float) -> np.ndarray:
        """Returns each surface's distance to `boundary`. Beyond `max_distance`, it may be too large or infinite."""
        return np.sqrt(_compute_squared_clearances(self.neighbors, *boundary, int(max_distance) + 1))

    def remove_narrow_passages(self, mask: np.ndarray) -> np.ndarray:
        """Returns the morphological opening of the surface mask `mask` by 3 x 3 cells."""
        opened = mask
        for combine in (np.logical_and, np.logical_or):
            for axis_neighbors in (self.neighbors[:2], self.neighbors[2:]):
                opened = combine(opened, combine.reduce(np.append(opened, False)[axis_neighbors]))
        return opened & mask

    def label_regions(self) -> np.ndarray:
        """Returns the index of each surface's connected component."""
        targets = self.neighbors[::2]
        links = np.nonzero(targets >= 0)[1].astype(np.int32), targets[targets >= 0]
        graph = sparse.coo_array((np.ones(len(links[0]), bool), links), shape=(len(self.columns),) * 2)
        return connected_components(graph, directed=False)[1]

    def smooth_floors(self, pass_count: int) -> np.ndarray:
        """Returns `floors`, averaged `pass_count` times with the linked surfaces along each axis."""
        floors = self.floors
        neighbors = np.where(self.neighbors < 0, np.arange(len(floors), dtype=np.int32), self.neighbors)
        for _ in range(pass_count):
            for axis_neighbors in (neighbors[:2], neighbors[2:]):
                floors = (floors + floors[axis_neighbors].sum(axis=0)) / 3
        return floors
