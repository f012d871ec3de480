"""Ray casting against the surfels of a scanned object."""

import numba
import numpy as np
from scipy import ndimage

from navstress.adapters.rgbd.surfel_fusion import VOXEL_SIZE, Surfels
from navstress.imaging.decal_projection import RayHits

_MARGIN = 3
_STEP = 0.7
_RADIUS = 1.1
"""In voxels. Surfels overlap, so that no ray passes between them."""


@numba.njit(cache=True)
def _intersect_surfels(
    position: np.ndarray, ray: np.ndarray, surfels: np.ndarray, voxel_offsets: np.ndarray
) -> tuple[int, float]:
    """Returns the index (or -1) and distance of the surfel that the ray hits most centrally within its next step."""
    best_index, best_distance, min_offset_squared = -1, 0.0, _RADIUS**2
    for i in range(int(position[0]) - 1, int(position[0]) + 2):
        for j in range(int(position[1]) - 1, int(position[1]) + 2):
            for surfel in range(voxel_offsets[i, j, int(position[2]) - 1], voxel_offsets[i, j, int(position[2]) + 2]):
                x, y, z = (
                    surfels[surfel, 0] - position[0],
                    surfels[surfel, 1] - position[1],
                    surfels[surfel, 2] - position[2],
                )
                cosine = surfels[surfel, 3] * ray[0] + surfels[surfel, 4] * ray[1] + surfels[surfel, 5] * ray[2]
                if cosine < 0:
                    distance = (surfels[surfel, 3] * x + surfels[surfel, 4] * y + surfels[surfel, 5] * z) / cosine
                    offset_squared = (
                        (distance * ray[0] - x) ** 2 + (distance * ray[1] - y) ** 2 + (distance * ray[2] - z) ** 2
                    )
                    if distance < _STEP and offset_squared < min_offset_squared:
                        best_index, best_distance, min_offset_squared = surfel, distance, offset_squared
    return best_index, best_distance


@numba.njit(cache=True)
def _march_rays(
    origins: np.ndarray, rays: np.ndarray, surfels: np.ndarray, voxel_offsets: np.ndarray, occupancy: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distance in voxels to each unit ray's first front-facing surfel, and that surfel's index or -1."""
    distances, hits, position = np.zeros(len(origins)), np.full(len(origins), -1), np.zeros(3)
    for ray in range(len(origins)):
        distance, end = 0.0, np.inf
        for axis in range(3):
            component = rays[ray, axis] if rays[ray, axis] != 0 else 1e-12
            low, high = (
                (0.5 - origins[ray, axis]) / component,
                (occupancy.shape[axis] - 0.5 - origins[ray, axis]) / component,
            )
            distance, end = max(distance, min(low, high)), min(end, max(low, high))
        while distance < end and hits[ray] < 0:
            for axis in range(3):
                position[axis] = origins[ray, axis] + distance * rays[ray, axis]
            if occupancy[int(position[0]), int(position[1]), int(position[2])]:
                hits[ray], hit_offset = _intersect_surfels(position, rays[ray], surfels, voxel_offsets)
                distances[ray] = distance + hit_offset
            distance += _STEP
    return distances, hits


class SurfelGrid:
    """The surfels of one object, indexed by a voxel grid.

    Args:
        surfels: The object's surface.
        light: The linear pixel value of a white surface on the object.
    """

    def __init__(self, surfels: Surfels, light: float) -> None:
        self.illumination, self.bounds = light, np.quantile(surfels.points, [0, 1], axis=0)
        self._origin = self.bounds[0] - (_MARGIN + 0.5) * VOXEL_SIZE
        voxels = self._to_voxel_coordinates(surfels.points).astype(int)
        self._shape = voxels.max(axis=0) + 1 + _MARGIN
        flat_indices = np.ravel_multi_index(tuple(voxels.T), self._shape)
        self._surfels = surfels.select(np.argsort(flat_indices, kind="stable"))
        counts = np.bincount(flat_indices, minlength=self._shape.prod()).reshape(self._shape)
        self._voxel_offsets = (counts.cumsum().reshape(self._shape) - counts).astype(np.int32)
        self._occupancy = ndimage.maximum_filter(counts > 0, 3)

    def _to_voxel_coordinates(self, points: np.ndarray) -> np.ndarray:
        return (points - self._origin) / VOXEL_SIZE

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Returns a mask of the (..., 3) `points` that lie within one or two voxels of the surface."""
        voxels = self._to_voxel_coordinates(points).clip(0, self._shape - 1).astype(int)
        return self._occupancy[tuple(np.moveaxis(voxels, -1, 0))]

    def _find_first_hits(self, origins: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        origins, unit_directions = np.broadcast_arrays(
            origins, directions / np.linalg.norm(directions, axis=-1, keepdims=True)
        )
        rays = (
            np.array(values, float).reshape(-1, 3) for values in (self._to_voxel_coordinates(origins), unit_directions)
        )
        surfels = np.hstack([self._to_voxel_coordinates(self._surfels.points), self._surfels.normals])
        distances, hits = _march_rays(*rays, surfels, self._voxel_offsets, self._occupancy)
        return origins + VOXEL_SIZE * distances.reshape(*unit_directions.shape[:-1], 1) * unit_directions, hits.reshape(
            unit_directions.shape[:-1]
        )

    def trace(self, origins: np.ndarray, directions: np.ndarray) -> RayHits:
        """Intersects rays, given as (..., 3) `origins` and `directions`, with the surface.

        A scan has no material information, so every hit has part index 0, and a miss has -1.
        """
        points, hits = self._find_first_hits(origins, directions)
        return RayHits(points, self._surfels.normals[hits], np.minimum(hits, 0))

    def sample_albedo(self, points: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """Returns the (..., 3) float32 linear albedo at surface `points` with the given `normals`."""
        hits = self._find_first_hits(points + 2 * VOXEL_SIZE * normals, -normals)[1]
        return np.minimum(self._surfels.colors[hits] / self.illumination, 1).astype(np.float32)
