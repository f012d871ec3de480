"""A height map of a scene, for arm collisions, object placement and light lookup."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from navstress.core.records import Vector
from navstress.core.stretch_arm import compute_graspable_mask
from navstress.scenes.scene import Scene
from navstress.sim.navigation.navigation_grid import CELL_SIZE, NavigationGrid
from navstress.sim.rendering.ray_casting import RayCaster

_MAX_ARM_HEIGHT = 1.3
_MAX_FLOOR_DIFFERENCE = 0.05
_FIRST_STOREY = np.array(0)
_SUPPORT_HEIGHT_RANGE = (0.3, 1.05)
_NON_SUPPORT_CATEGORIES = ("bed", "sofa", "chair", "toilet", "bathtub", "sink", "oven", "box", "bin")


def _measure_obstacles(geometry: RayCaster, origins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the height above the floor of the surface below each of `origins`, and its face, which is -1 if none."""
    hit_distances, faces = geometry.cast_rays(origins, (0, -1, 0))
    heights = _MAX_ARM_HEIGHT - hit_distances
    # Horizontal rays detect the sides of tall objects.
    for step in np.array([(CELL_SIZE, 0, 0), (0, 0, CELL_SIZE)]):
        heights[geometry.cast_rays(origins - step / 2, step).distance <= 1] = np.inf
    return heights, faces


class HeightMap:
    """The height of the top surface in each column of each storey of the navigation grid.

    The space under a surface counts as solid, so the arm cannot reach below a table. Arrays are indexed [storey, x, z].

    Attributes:
        heights: The y coordinates in meters. Infinite for walls and other objects taller than the arm's range.
        faces: The index of the top opaque face in each cell.
    """

    def __init__(self, scene: Scene, geometry: RayCaster, grid: NavigationGrid) -> None:
        self._scene, self._grid = scene, grid
        floors = grid.stack_floor_heights()
        origins = np.stack(np.broadcast_arrays(grid.x[:, None], floors + _MAX_ARM_HEIGHT, grid.z), axis=-1)
        heights, self.faces = _measure_obstacles(geometry, origins)
        if scene.glass is not None:
            heights = np.maximum(heights, _measure_obstacles(RayCaster(scene.glass), origins)[0])
        self._floors = floors.astype(np.float32)
        self.heights = np.where(np.isinf(heights), np.inf, heights + self._floors)

    def get_cell_indices(self, x: np.ndarray, z: np.ndarray, y: ArrayLike = 0.0) -> tuple[np.ndarray, ...]:
        """Returns the indices of the cells nearest to (x, z) in the storey of the height `y`, clamped to the grid."""
        i, j = (
            np.minimum(np.maximum(np.rint((values - coordinates[0]) / CELL_SIZE).astype(int), 0), len(coordinates) - 1)
            for values, coordinates in ((x, self._grid.x), (z, self._grid.z))
        )
        return self._grid.get_storey(y) if len(self.heights) > 1 else _FIRST_STOREY, i, j

    def get_top_faces(self, x: np.ndarray, z: np.ndarray, y: ArrayLike = 0.0) -> np.ndarray:
        """Returns the index of the mesh face at the top of each (x, z), in the storey of the height `y`."""
        return self.faces[self.get_cell_indices(x, z, y)]

    def get_heights(self, x: np.ndarray, z: np.ndarray, y: ArrayLike = 0.0) -> np.ndarray:
        """Returns the heights in meters at the positions (x, z), in the storey of the height `y`."""
        return self.heights[self.get_cell_indices(x, z, y)]

    @cached_property
    def _dilated_heights(self) -> np.ndarray:
        """The heights, dilated because the robot stops anywhere in a cell and aims only to within 3 degrees."""
        return ndimage.maximum_filter(self.heights, 5, axes=(1, 2))

    def compute_grasp_mask(self, target: Vector) -> np.ndarray:
        """Returns a mask of the navigable cells from which the gripper can reach the (x, y, z) point `target`."""
        grid, (target_x, target_y, target_z) = self._grid, target
        floor = float(self._floors[self.get_cell_indices(np.array(target_x), np.array(target_z), target_y)])
        cells = np.abs(grid.heights - floor) <= _MAX_FLOOR_DIFFERENCE
        cells &= (np.abs(grid.x - target_x) < 1)[:, None] & (np.abs(grid.z - target_z) < 1)
        cells[cells] = compute_graspable_mask(
            grid.get_cell_positions(cells),
            (target_x, target_y - floor, target_z),
            lambda x, z: self._dilated_heights[self.get_cell_indices(x, z, target_y)] - floor,
        )
        return cells

    def find_support_surfaces(self, radius: float) -> list[np.ndarray]:
        """Returns N x 3 positions for an object of `radius` meters, for each piece of furniture that can support it."""
        window_size = 2 * round(radius / CELL_SIZE) + 1
        heights = np.minimum(self.heights, self._floors + _MAX_ARM_HEIGHT)
        # The footprint must be flat, with no higher surface next to it.
        highest = ndimage.maximum_filter(heights, window_size + 4, axes=(1, 2))
        free = highest - ndimage.minimum_filter(heights, window_size, axes=(1, 2)) < 0.004
        elevations = heights - self._floors
        free &= (_SUPPORT_HEIGHT_RANGE[0] <= elevations) & (elevations <= _SUPPORT_HEIGHT_RANGE[1])
        positions = np.insert(self._grid.get_cell_positions(free), 1, heights[free], axis=1)
        instances = self._scene.face_instances[self.faces[free]]
        return [
            positions[instances == instance]
            for instance in np.unique(instances)
            if self._scene.objects[instance].category not in _NON_SUPPORT_CATEGORIES
        ]
