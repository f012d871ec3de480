"""The horizontal area of each room over which illuminance is averaged."""

import hashlib
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import shapely
from scipy import ndimage

from navstress.core.illuminance import WORK_PLANE_HEIGHT
from navstress.scenes.scene import Scene
from navstress.sim.rendering.surface_tracer import SurfaceTracer

_CELL_SIZE = 0.1
_MIN_HEADROOM = 1.0
_WALL_MARGIN = 0.1
_GRID_OFFSET = np.array([0.0137, 0.0291])
"""Keeps vertical rays off the edges of axis-aligned meshes."""
SENSOR_HEIGHT = WORK_PLANE_HEIGHT + 0.005
"""Slightly above the work plane, which may coincide with a table top."""


class WorkPlane:
    """A grid of cells at `WORK_PLANE_HEIGHT` above the floor of each storey, each of which belongs to at most one room.

    Args:
        names: The names of the rooms. Those without cells are omitted.
        room_indices: The index into `names` of each cell, or -1, indexed [storey, x, z].
        floor_heights: The height of the floor in each cell, in meters.
        origin: The (x, z) center of the first cell, in meters.
        cell_size: The side of a cell, in meters.
    """

    def __init__(
        self,
        names: Sequence[str],
        room_indices: np.ndarray,
        floor_heights: np.ndarray,
        origin: np.ndarray,
        cell_size: float,
    ) -> None:
        used_indices = np.unique(room_indices[room_indices >= 0])
        self.names = tuple(names[index] for index in used_indices)
        self._room_indices = np.where(room_indices >= 0, np.searchsorted(used_indices, room_indices), -1)
        self._floor_heights, self._origin, self._cell_size = floor_heights, origin, cell_size

    @classmethod
    def from_rooms(cls, scene: Scene, tracer: SurfaceTracer) -> WorkPlane:
        """Returns the cells of `scene.rooms` that are neither inside an object nor closely under one."""
        corners = np.concatenate([room.floor.corners for room in scene.rooms])
        origin = corners.min(axis=0) + _GRID_OFFSET
        shape = (np.ptp(corners, axis=0) / _CELL_SIZE).astype(int) + 1
        points = origin + _CELL_SIZE * np.indices(shape).reshape(2, -1).T
        hits = tracer.trace_rays(np.insert(points, 1, SENSOR_HEIGHT, axis=1), np.array([0.0, 1.0, 0.0]))
        is_free = hits.albedo.any(axis=1) & (hits.points[:, 1] > WORK_PLANE_HEIGHT + _MIN_HEADROOM)
        interiors = (shapely.Polygon(room.floor.corners).buffer(-_WALL_MARGIN) for room in scene.rooms)
        masks = [is_free & shapely.contains_xy(interior, *points.T) for interior in interiors]
        room_indices = np.select(masks, range(len(scene.rooms)), -1)
        return cls(
            [room.name for room in scene.rooms],
            room_indices.reshape(1, *shape),
            np.zeros((1, *shape)),
            origin,
            _CELL_SIZE,
        )

    @cached_property
    def _nearest_room_indices(self) -> np.ndarray:
        find_nearest = partial(ndimage.distance_transform_edt, return_distances=False, return_indices=True)
        return np.stack([indices[*find_nearest(indices < 0)] for indices in self._room_indices])

    def compute_hash(self) -> str:
        """Returns a short hash of the cells."""
        arrays = self._room_indices, self._floor_heights, self._origin
        return hashlib.sha256(b"".join(map(np.ndarray.tobytes, arrays))).hexdigest()[:12]

    def sample_points(self, room_index: int, count: int) -> np.ndarray:
        """Returns `count` x 3 positions, stratified over the cells of the room with the index `room_index`."""
        cells, rng = np.argwhere(self._room_indices == room_index), np.random.default_rng(0)
        selected = cells[((np.arange(count) + rng.random(count)) / count * len(cells)).astype(int)]
        positions = self._origin + self._cell_size * (selected[:, 1:] + rng.uniform(-0.5, 0.5, (count, 2)))
        return np.insert(positions, 1, self._floor_heights[*selected.T] + SENSOR_HEIGHT, axis=1)

    def _get_cells(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the 2 x N indices of the cells nearest to the (x, z) `points`, and which points are in the grid."""
        cells = np.rint((points - self._origin) / self._cell_size).astype(int)
        clipped = cells.clip(0, np.subtract(self._room_indices.shape[1:], 1))
        return clipped.T, (cells == clipped).all(axis=1)

    def find_nearest_rooms(self, points: np.ndarray) -> np.ndarray:
        """Returns the nearest room to each of the N x 3 `points`, on the storey whose floor is nearest to it."""
        cells, _ = self._get_cells(points[:, ::2])
        storeys = np.abs(self._floor_heights[:, *cells] - points[:, 1]).argmin(axis=0)
        return self._nearest_room_indices[storeys, *cells]

    def measure_beam(
        self, origins: np.ndarray, direction: np.ndarray, distances: np.ndarray, flux: np.ndarray
    ) -> np.ndarray:
        """Returns each room's mean illuminance from parallel rays.

        Args:
            origins: The N x 3 origins of the rays.
            direction: Their unit direction, which points downward.
            distances: The length of each ray.
            flux: The flux of each ray.
        """
        origin_cells, _ = self._get_cells(origins[:, ::2])
        room_flux = np.zeros(len(self.names))
        for storey_rooms, floor_heights in zip(self._room_indices, self._floor_heights, strict=True):
            plane_distances = (floor_heights[*origin_cells] + SENSOR_HEIGHT - origins[:, 1]) / direction[1]
            cells, is_in_grid = self._get_cells((origins + plane_distances[:, None] * direction)[:, ::2])
            room_indices = storey_rooms[*cells]
            crosses = is_in_grid & (room_indices >= 0) & (plane_distances > 0) & (plane_distances < distances)
            room_flux += np.bincount(room_indices[crosses], flux[crosses], len(self.names))
        return room_flux / (self._cell_size**2 * np.bincount(self._room_indices[self._room_indices >= 0]))
