"""The navigation grid: navigable cells in layers, collision checks and geodesic distances."""

import math
from dataclasses import replace
from functools import cached_property, lru_cache

import numba
import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage, sparse
from scipy.sparse.csgraph import dijkstra

from navstress.core.records import STOREY_TOLERANCE, Point, Pose
from navstress.sim.navigation.compact_heightfield import CompactHeightfield

CELL_SIZE = 0.04
CellIndex = tuple[int, int, int]
"""(layer, i, j), where i is along x and j is along z."""

# With these moves and their opposites, a path on the grid is at most 1.4% longer than a straight line.
_NEIGHBOR_OFFSETS = [(i, j) for i in range(4) for j in range(-3, 4) if math.gcd(i, j) == 1 and (i, j) > (0, 0)]
_SMOOTHING_PASS_COUNT = 12
"""Turns stairs into a ramp, so that a path's length follows their pitch and not each riser and tread."""
_MIN_STOREY_SPACING = 1.8
_MIN_STOREY_AREA = 2.0
_STOREY_BIN_SIZE = 0.1
MAX_SUNKEN_DEPTH = 0.7
"""A surface up to this far below a storey's main height belongs to that storey."""


@numba.njit(cache=True)
def find_cell(heights: np.ndarray, origin: Point, x: float, z: float, y: float) -> CellIndex:
    """Returns the cell that contains (x, z), in the layer of `heights` that is nearest to `y`."""
    i, j = round((x - origin[0]) / CELL_SIZE), round((z - origin[1]) / CELL_SIZE)
    nearest = 0
    for layer in range(1, len(heights)):
        if abs(heights[layer, i, j] - y) < abs(heights[nearest, i, j] - y):
            nearest = layer
    return nearest, i, j


@numba.njit(cache=True)
def trace_motion(
    heights: np.ndarray, origin: Point, max_climb: float, start: tuple[float, float, float, float], distance: float
) -> tuple[float, float]:
    """Follows the surface along a straight line, up to the first collision.

    Args:
        heights: The height of each navigable cell, and infinity elsewhere, indexed [layer, x, z].
        origin: The (x, z) position of cell [0, 0], in meters.
        max_climb: The largest step, in meters.
        start: The (x, z, heading, y) of the start.
        distance: The requested horizontal distance in meters, negative for reverse.

    Returns:
        The signed horizontal distance that the robot moves, and its final height.
    """
    x, z, heading, y = start
    step_count = math.ceil(abs(distance) / 0.0125)
    sin, cos = math.sin(heading), math.cos(heading)
    free_distance = 0.0
    for step in range(1, step_count + 1):
        offset = distance * step / step_count
        next_y = heights[find_cell(heights, origin, x + offset * sin, z + offset * cos, y)]
        if abs(next_y - y) > max_climb:
            break
        free_distance, y = offset, next_y
    return free_distance, y


class NavigationGrid:
    """The connected region that the robot's center can reach. Lengths are in meters.

    Masks and distance fields are indexed [layer, x, z]. Layer n holds the nth navigable surface of each column from
    the bottom, so a layer is not a storey: a scene has one layer wherever no navigable surface is above another.

    Args:
        x: The X coordinates of the cell centers.
        z: The Z coordinates of the cell centers.
        surfaces: The navigable surfaces.
        is_indoor: Whether an episode may start on each of `surfaces`. By default, it may on all.
        notes: Messages for the user about the floor that the region omits.

    Attributes:
        origin: The (x, z) position of cell [0, 0].
        heights: The height of each navigable cell, and infinity elsewhere.
        walkable: The mask of navigable cells.
        indoor_mask: The mask of the cells in which an episode may start.
        area: The navigable area, in square meters.
        max_climb: The largest step between adjacent cells.
    """

    def __init__(
        self,
        x: np.ndarray,
        z: np.ndarray,
        surfaces: CompactHeightfield,
        is_indoor: np.ndarray | None = None,
        notes: tuple[str, ...] = (),
    ) -> None:
        self.x, self.z, self.notes = x, z, notes
        self.origin = (float(x[0]), float(z[0]))
        self.area, self.max_climb = len(surfaces.columns) * CELL_SIZE**2, surfaces.max_climb
        layers = np.arange(len(surfaces.columns)) - surfaces.column_starts[surfaces.columns]
        self._surfaces = replace(surfaces)  # The copy has no cached links, which are rarely needed again.
        self._surface_cells = layers * len(x) * len(z) + surfaces.columns
        self._shape = (int(layers.max()) + 1, len(x), len(z))
        self.heights = self._scatter_values(surfaces.floors, np.inf)
        self.walkable = np.isfinite(self.heights)
        self.indoor_mask = self.walkable if is_indoor is None else self._scatter_values(is_indoor, False)

    def _scatter_values(self, values: np.ndarray, fill: float) -> np.ndarray:
        """Converts one value per surface to an array over the grid."""
        array = np.full(self._shape, fill, values.dtype)
        np.put(array, self._surface_cells, values)
        return array

    @cached_property
    def storey_heights(self) -> tuple[float, ...]:
        """The main height of each storey, in ascending order. Storeys are at least 1.8 m apart."""
        floors = remaining = self._surfaces.floors
        heights: list[float] = []
        while len(remaining):
            bins = np.rint((remaining - floors.min()) / _STOREY_BIN_SIZE).astype(int)
            peak = remaining[np.abs(bins - np.bincount(bins).argmax()) <= 1]
            if heights and len(peak) * CELL_SIZE**2 < _MIN_STOREY_AREA:
                break
            heights.append(float(np.median(peak)))
            remaining = remaining[np.abs(remaining - heights[-1]) >= _MIN_STOREY_SPACING]
        return tuple(sorted(heights))

    def get_storey(self, y: ArrayLike) -> np.ndarray:
        """Returns the index into `storey_heights` of the storey that contains each height of `y`."""
        return np.asarray(np.searchsorted(self.storey_heights[1:], np.add(y, MAX_SUNKEN_DEPTH)))

    def flatten_storey(self, values: np.ndarray, storey: int, fill: float) -> np.ndarray:
        """Returns the [x, z] array of `values` in the lowest navigable cell of `storey`, or `fill` if it has none."""
        masks = self.walkable & (self.get_storey(self.heights) == storey)
        return np.select(list(masks), list(values), fill)

    def compute_floor_heights(self, storey: int) -> np.ndarray:
        """Returns the height of the navigable cell of `storey` that is nearest to each column, indexed [x, z]."""
        heights = self.flatten_storey(self.heights, storey, np.inf)
        return heights[*ndimage.distance_transform_edt(np.isinf(heights), return_distances=False, return_indices=True)]

    def stack_floor_heights(self) -> np.ndarray:
        """Returns `compute_floor_heights` of every storey, indexed [storey, x, z]."""
        return np.stack([self.compute_floor_heights(storey) for storey in range(len(self.storey_heights))])

    def get_cell_index(self, x: float, z: float, y: float = 0.0) -> CellIndex:
        """Returns the cell that contains (x, z) and is nearest to the height `y`, without a bounds check."""
        i, j = round((x - self.origin[0]) / CELL_SIZE), round((z - self.origin[1]) / CELL_SIZE)
        if self._shape[0] > 1 and self._contains_column(i, j):
            return find_cell(self.heights, self.origin, float(x), float(z), float(y))
        return 0, i, j

    def _contains_column(self, i: int, j: int) -> bool:
        return 0 <= i < len(self.x) and 0 <= j < len(self.z)

    def get_pose_cell(self, pose: Pose) -> CellIndex:
        """Returns the cell under `pose`, without a bounds check."""
        return self.get_cell_index(pose.x, pose.z, pose.y)

    def get_cell_positions(self, cells: np.ndarray) -> np.ndarray:
        """Returns the N x 2 (x, z) positions of the cells in the mask `cells`, whose last axes are [x, z]."""
        *_, i, j = np.nonzero(cells)
        return np.stack([self.x[i], self.z[j]], axis=1)

    def get_cell_points(self, cells: np.ndarray) -> np.ndarray:
        """Returns the N x 3 (x, y, z) positions of the navigable cells in the mask `cells`."""
        return np.insert(self.get_cell_positions(cells), 1, self.heights[cells], axis=1)

    def find_floor_height(self, point: Point, y: float = 0.0) -> float | None:
        """Returns the height of the navigable surface at the (x, z) `point` within 1 m of `y`, or None."""
        cell = self.get_cell_index(*point, y)
        height = float(self.heights[cell]) if self._contains_column(*cell[1:]) else math.inf
        return height if abs(height - y) <= STOREY_TOLERANCE else None

    def is_navigable(self, point: Point, y: float = 0.0) -> bool:
        """Returns whether the (x, z) position `point` has a navigable surface within 1 m of the height `y`."""
        return self.find_floor_height(point, y) is not None

    def project_pose(self, pose: Pose) -> Pose | None:
        """Returns `pose` at the height of the navigable surface within 1 m of `pose.y`, or None if there is none."""
        height = self.find_floor_height(pose[:2], pose.y)
        return None if height is None else pose._replace(y=height)

    def measure_free_distance(self, pose: Pose, distance: float) -> tuple[float, float]:
        """Returns how much of the signed `distance` the robot can move forward from `pose`, and its final height."""
        start = float(pose.x), float(pose.z), float(pose.heading), float(pose.y)
        return trace_motion(self.heights, self.origin, self.max_climb, start, distance)

    def advance(self, pose: Pose, distance: float) -> Pose:
        """Returns `pose` moved `distance` meters forward, or up to the first obstacle, without sliding."""
        free_distance, y = self.measure_free_distance(pose, distance)
        moved = pose.ahead(free_distance)
        return moved if y == pose.y else moved._replace(y=y)

    def compute_clearances(self, max_distance: float) -> np.ndarray:
        """Returns each cell's distance to the nearest cell that is not navigable, up to `max_distance`."""
        surfaces = replace(self._surfaces)
        clearances = surfaces.compute_clearances(surfaces.find_boundary(), max_distance / CELL_SIZE) * CELL_SIZE
        return self._scatter_values(np.minimum(clearances, max_distance), 0)

    def compute_geodesic_distances(self, sources: np.ndarray) -> np.ndarray:
        """Returns each cell's geodesic distance in meters to the mask `sources`, or infinity if not navigable."""
        indices = np.flatnonzero(np.broadcast_to(sources, self._shape).take(self._surface_cells))
        distances = dijkstra(_build_graph(self._surfaces), directed=False, indices=indices, min_only=True)
        return self._scatter_values(distances, np.inf)


@lru_cache(maxsize=4)  # A graph takes 7 MB, and is rarely needed after a scene's first rollouts.
def _build_graph(surfaces: CompactHeightfield) -> sparse.csr_array:
    surfaces = replace(surfaces)
    floors = surfaces.smooth_floors(_SMOOTHING_PASS_COUNT) if np.ptp(surfaces.floors) else None
    targets = np.empty((len(surfaces.columns), len(_NEIGHBOR_OFFSETS)), np.int32)
    lengths = np.empty(targets.shape)
    for index, (di, dj) in enumerate(_NEIGHBOR_OFFSETS):
        midpoints = surfaces.find_linked_surfaces(di // 2, int(dj / 2))
        targets[:, index] = surfaces.find_linked_surfaces(di - di // 2, dj - int(dj / 2), midpoints)
        rises = 0.0 if floors is None else floors[targets[:, index]] - floors
        lengths[:, index] = np.hypot(CELL_SIZE * math.hypot(di, dj), rises)
    is_edge = targets >= 0
    row_starts = np.append(0, is_edge.sum(axis=1).cumsum()).astype(np.int32)
    return sparse.csr_array((lengths[is_edge], targets[is_edge], row_starts), shape=(len(targets),) * 2)
