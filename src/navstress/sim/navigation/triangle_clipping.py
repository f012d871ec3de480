"""Clips triangles to the cells of a horizontal grid, which is the conservative rasterization that Recast uses."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numba
import numpy as np

from navstress.core.errors import InputError
from navstress.core.records import Point
from navstress.scenes.mesh import Mesh

_MAX_CORNERS = 12
"""Seven suffice for a convex polygon. Rounding can add a few to a degenerate one."""
_BATCH_SIZE = 2**15
"""It must exceed the number of cells in one row of the grid."""
MAX_FRAGMENTS = 200_000_000


class Fragments(NamedTuple):
    """F polygons, each the part of one triangle in one cell.

    Attributes:
        corners: (i, y, j) vertices, with y in meters and cell centers at integer (i, j), shape (F, 12, 3).
        corner_counts: The number of valid rows in each polygon's `corners`, shape (F,).
        columns: The cell's index, `i * shape[1] + j`, shape (F,).
        slopes: The triangle's angle to the horizontal in radians, whichever its winding, shape (F,).
    """

    corners: np.ndarray
    corner_counts: np.ndarray
    columns: np.ndarray
    slopes: np.ndarray


@numba.njit(cache=True)
def _clip_polygon(polygons: np.ndarray, source: int, target: int, count: int, plane: tuple[int, float, float]) -> int:
    """Sutherland-Hodgman: keeps the part with `sign * (coordinate - offset) >= 0`, and returns its corner count."""
    axis, offset, sign = plane
    target_count = 0
    for current in range(count):
        previous = (current or count) - 1
        previous_gap = sign * (polygons[source, previous, axis] - offset)
        gap = sign * (polygons[source, current, axis] - offset)
        if previous_gap * gap < 0 and target_count < _MAX_CORNERS:
            fraction = previous_gap / (previous_gap - gap)
            for component in range(3):
                start = polygons[source, previous, component]
                end = polygons[source, current, component]
                polygons[target, target_count, component] = start + fraction * (end - start)
            target_count += 1
        if gap >= 0 and target_count < _MAX_CORNERS:
            for component in range(3):
                polygons[target, target_count, component] = polygons[source, current, component]
            target_count += 1
    return target_count


@numba.njit(cache=True)
def compute_extent(polygons: np.ndarray, index: int, count: int, axis: int) -> tuple[float, float]:
    """Returns the minimum and maximum coordinate on `axis` of the first `count` corners of `polygons[index]`."""
    low, high = np.inf, -np.inf
    for corner in range(count):
        low, high = min(low, polygons[index, corner, axis]), max(high, polygons[index, corner, axis])
    return low, high


@numba.njit(cache=True)
def _fill_batch(
    vertices: np.ndarray, faces: np.ndarray, slopes: np.ndarray, row_length: int, cursor: np.ndarray, batch: tuple
) -> int:
    """Resumes at the (face, row) `cursor` and updates it. Returns the number of fragments written to `batch`."""
    polygons, corner_counts, columns, fragment_slopes = batch
    triangle, row, scratch = _BATCH_SIZE, _BATCH_SIZE + 1, _BATCH_SIZE + 2
    count = 0
    for face in range(cursor[0], len(faces)):
        for corner in range(3):
            for axis in range(3):
                polygons[triangle, corner, axis] = vertices[faces[face, corner], axis]
        low, high = compute_extent(polygons, triangle, 3, 0)
        for i in range(max(math.floor(low + 0.5), cursor[1]), math.floor(high + 0.5) + 1):
            if count + row_length > _BATCH_SIZE:
                cursor[0], cursor[1] = face, i
                return count
            row_count = _clip_polygon(polygons, triangle, scratch, 3, (0, i - 0.5, 1.0))
            row_count = _clip_polygon(polygons, scratch, row, row_count, (0, i + 0.5, -1.0))
            if not row_count:
                continue
            row_low, row_high = compute_extent(polygons, row, row_count, 2)
            for j in range(math.floor(row_low + 0.5), math.floor(row_high + 0.5) + 1):
                corner_count = _clip_polygon(polygons, row, scratch, row_count, (2, j - 0.5, 1.0))
                corner_counts[count] = _clip_polygon(polygons, scratch, count, corner_count, (2, j + 0.5, -1.0))
                columns[count], fragment_slopes[count] = i * row_length + j, slopes[face]
                count += corner_counts[count] >= 3
        cursor[1] = 0
    cursor[0] = len(faces)
    return count


class TriangleClipper:
    """Iterates over the fragments of `meshes` in batches. Each batch overwrites the arrays of the previous one.

    Args:
        meshes: Meshes that lie within the grid.
        origin: The (x, z) center of cell (0, 0), in meters.
        cell_size: The side of a cell, in meters.
        shape: The number of cells along x and along z.
    """

    def __init__(self, meshes: Sequence[Mesh], origin: Point, cell_size: float, shape: tuple[int, int]) -> None:
        self.shape = shape
        self._meshes = []
        for mesh in meshes:
            normals = mesh.compute_face_normals()
            horizontal, vertical = np.hypot(normals[:, 0], normals[:, 2]), np.abs(normals[:, 1])
            slopes = np.where(vertical > 0, np.arctan2(horizontal, vertical, dtype=float), math.pi / 2)
            vertices = (mesh.vertices - np.insert(origin, 1, 0)) / (cell_size, 1, cell_size)
            self._meshes.append((np.ascontiguousarray(vertices), np.ascontiguousarray(mesh.faces, np.int32), slopes))

    def __iter__(self) -> Iterator[Fragments]:
        """Yields the batches, or raises `InputError` after `MAX_FRAGMENTS` fragments."""
        polygons = np.empty((_BATCH_SIZE + 3, _MAX_CORNERS, 3))  # The last three are working memory.
        batch = polygons, np.empty(_BATCH_SIZE, np.int64), np.empty(_BATCH_SIZE, np.int64), np.empty(_BATCH_SIZE)
        total_count = 0
        for vertices, faces, slopes in self._meshes:
            cursor = np.zeros(2, np.int64)
            while cursor[0] < len(faces):
                count = _fill_batch(vertices, faces, slopes, self.shape[1], cursor, batch)
                total_count += count
                if total_count > MAX_FRAGMENTS:
                    raise InputError(
                        f"The scene's triangles overlap more than {MAX_FRAGMENTS:,} cells of the navigation grid in "
                        "total, which is the limit."
                    )
                yield Fragments(*(array[:count] for array in batch))
