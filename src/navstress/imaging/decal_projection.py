"""Orthographic projection of a decal onto an object's surface."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from navstress.core.records import Placement

MIN_FACING_COSINE = 0.15
"""The minimum cosine between a surface normal and the placement's. Below it, the decal would be overstretched."""
_SURFACE_TOLERANCE = 0.012  # meters
_PROJECTOR_DISTANCE = 4.0  # meters


class RayHits(NamedTuple):
    """The intersections of rays with one object.

    Attributes:
        points: ... x 3 hit positions, in meters.
        normals: ... x 3 unit normals.
        submesh_indices: The index of the object's material at each hit, or -1 where the ray missed.
    """

    points: np.ndarray
    normals: np.ndarray
    submesh_indices: np.ndarray


TraceFunction = Callable[[np.ndarray, np.ndarray], RayHits]
"""Maps ray origins and directions to their first hits on one object."""


def compute_projector_axes(normal: np.ndarray | tuple[float, ...]) -> np.ndarray:
    """Returns the texture's u and v axes as the rows of a 2 x 3 matrix, for a viewer who faces the surface.

    Args:
        normal: The placement's outward unit normal.
    """
    reference_axis = (0, 1, 0) if abs(normal[1]) < 0.999 else (0, 0, -1)
    right = np.cross(reference_axis, normal)
    right = right / np.linalg.norm(right)
    return np.stack([right, np.cross(right, normal)])


def to_uv_offsets(placement: Placement, offsets: np.ndarray) -> np.ndarray:
    """Converts scene offsets to ... x 2 UV offsets, in which the decal's width and height are 1.

    Args:
        placement: The decal's orientation and size.
        offsets: ... x 3, in meters.
    """
    return offsets @ compute_projector_axes(placement.normal).T / placement.size


def compute_texel_centers(width: int, height: int) -> np.ndarray:
    """Returns the `height` x `width` x 2 UV coordinates of a texture's texel centers, in 0..1."""
    return np.stack(np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height), axis=-1)


@dataclass(frozen=True, eq=False)
class ProjectedSurface:
    """The surface that receives a decal, sampled on a square grid over its placement.

    Attributes:
        placement: The projector's rectangle.
        cells: The frontmost hit in each grid cell. A hit at a grazing angle counts as a miss.
    """

    placement: Placement
    cells: RayHits

    @classmethod
    def from_placement(cls, placement: Placement, trace: TraceFunction, grid_size: int = 128) -> ProjectedSurface:
        """Casts a grid of parallel rays at an object.

        Args:
            placement: The projector's rectangle.
            trace: Intersects rays with the object.
            grid_size: The number of cells along each side.
        """
        normal = np.array(placement.normal)
        offsets = (compute_texel_centers(grid_size, grid_size) - 0.5) * placement.size @ compute_projector_axes(normal)
        points, normals, submesh_indices = trace(placement.centre + offsets + _PROJECTOR_DISTANCE * normal, -normal)
        return cls(
            placement, RayHits(points, normals, np.where(normals @ normal > MIN_FACING_COSINE, submesh_indices, -1))
        )

    @property
    def cell_areas(self) -> np.ndarray:
        """The surface area under each grid cell, in m²."""
        cosines = np.maximum(self.cells.normals @ self.placement.normal, MIN_FACING_COSINE)
        return (self.cells.submesh_indices >= 0) / cosines * np.prod(self.placement.size) / cosines.size

    @property
    def area(self) -> float:
        """The total covered surface area, in m²."""
        return float(self.cell_areas.sum())

    def get_cell_indices(self, uv: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the row and column indices of the grid cells nearest to P x 2 coordinates `uv`."""
        grid_size = len(self.cells.submesh_indices)
        columns, rows = (uv * grid_size).astype(int).clip(0, grid_size - 1).T
        return rows, columns

    def project_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Projects points of the object into the texture.

        Args:
            points: P x 3, in meters.

        Returns:
            P x 2 UV coordinates, and a mask of the points that lie on this surface. The mask includes a margin
            outside the decal's edge, where a pixel's footprint can still overlap the decal.
        """
        uv = to_uv_offsets(self.placement, points - self.placement.centre) + 0.5
        cell = self.get_cell_indices(uv)
        plane_distances = np.einsum("pc,pc->p", points - self.cells.points[cell], self.cells.normals[cell])
        in_bounds = np.maximum(*np.abs(uv - 0.5).T) < 0.55
        return uv, in_bounds & (self.cells.submesh_indices[cell] >= 0) & (np.abs(plane_distances) < _SURFACE_TOLERANCE)
