"""Builds a scene's navigation grid: finds its surfaces, erodes them by the robot's radius, and selects a region."""

import numpy as np

from navstress.core.errors import InputError
from navstress.core.records import STOREY_TOLERANCE
from navstress.core.robot import GOAL_CATEGORIES, Robot
from navstress.scenes.scene import Scene
from navstress.sim.navigation.compact_heightfield import Boundary, CompactHeightfield
from navstress.sim.navigation.navigation_grid import CELL_SIZE, NavigationGrid
from navstress.sim.navigation.view_points import compute_view_mask
from navstress.sim.rendering.ray_casting import RayCaster
lazy from navstress.sim.navigation.heightfield import build_heightfield, locate_boundary
lazy from navstress.sim.navigation.triangle_clipping import TriangleClipper

LEVEL_FLOOR_TOLERANCE = 0.04
"""In a scene with one level floor, the robot drives over objects up to this height in meters, and does not rise."""

_CLIMB_MARGIN = 0.001
_SLOPE_MARGIN = 0.001
"""The margins keep a step or a ramp that is exactly at its limit walkable despite rounding."""
_MAIN_FLOOR_TOLERANCE = 0.3
_MIN_STOREY_HEADROOM = 1.5
"""In meters. A lower space, such as the void under a floor, is not reported as another storey."""
# Areas are in square meters.
_MIN_REGION_AREA = 3.0
_MIN_INDOOR_AREA = 10.0
_INDOOR_WEIGHT = 4
_VIEW_POINT_STRIDE = 7


def compute_level_occupancy(geometry: RayCaster, x: np.ndarray, z: np.ndarray, height: float) -> np.ndarray:
    """Returns an [x, z] mask of the cells that have no floor at y = 0, or an obstacle between it and `height`."""
    origins = np.stack(np.broadcast_arrays(x[:, None], height, z), axis=-1)
    hit_distances = geometry.cast_rays(origins, (0, -1, 0)).distance.copy()
    # A ray that passes exactly through the edge between two faces can miss both.
    missed = hit_distances > height + LEVEL_FLOOR_TOLERANCE
    hit_distances[missed] = geometry.cast_rays(origins[missed] + (1e-5, 0, 3e-5), (0, -1, 0)).distance
    occupied = np.abs(hit_distances - height) > LEVEL_FLOOR_TOLERANCE
    # Horizontal rays detect thin obstacles, such as chair legs, that lie between the vertical rays.
    for step in np.array([(CELL_SIZE, 0, 0), (0, 0, CELL_SIZE)]):
        free = origins[~occupied] - step / 2
        starts = free[:, None] * (1, 0, 1) + np.outer(np.linspace(2 * LEVEL_FLOOR_TOLERANCE, height, 4), (0, 1, 0))
        occupied[~occupied] = (geometry.cast_rays(starts, step).distance <= 1).any(axis=1)
    return occupied


class _GridBuilder:
    def __init__(self, scene: Scene, geometry: RayCaster, robot: Robot) -> None:
        self._scene, self._geometry, self._robot = scene, geometry, robot
        self._meshes = [mesh for mesh in (geometry.mesh, scene.glass) if mesh is not None and len(mesh.faces)]
        low = np.min([mesh.vertices.min(axis=0) for mesh in self._meshes], axis=0) - 4.3 * CELL_SIZE
        high = np.max([mesh.vertices.max(axis=0) for mesh in self._meshes], axis=0) + 4 * CELL_SIZE
        self._x, self._z = np.arange(low[0], high[0], CELL_SIZE), np.arange(low[2], high[2], CELL_SIZE)
        self._shape = len(self._x), len(self._z)

    def _erode_surfaces(self, surfaces: CompactHeightfield, boundary: Boundary, radius: float) -> CompactHeightfield:
        is_clear = surfaces.compute_clearances(boundary, radius / CELL_SIZE) * CELL_SIZE > radius
        # Some passages fit the robot, but are too narrow to navigate with fixed turn angles.
        eroded = surfaces.select_surfaces(surfaces.remove_narrow_passages(is_clear))
        if not (np.abs(eroded.floors) < _MAIN_FLOOR_TOLERANCE).any():
            raise InputError(
                f"The scene has no floor area that fits a robot of radius {self._robot.radius} m and height "
                f"{self._robot.height} m."
            )
        return eroded

    def build_level_grid(self) -> NavigationGrid:
        """Samples one floor at y = 0 with rays, and keeps the largest region."""
        columns = np.flatnonzero(~compute_level_occupancy(self._geometry, self._x, self._z, self._robot.height))
        floors, ceilings = np.zeros(len(columns)), np.full(len(columns), np.inf)
        surfaces = CompactHeightfield(self._shape, columns, floors, ceilings, LEVEL_FLOOR_TOLERANCE, self._robot.height)
        surfaces = self._erode_surfaces(surfaces, surfaces.find_boundary(), self._robot.radius + CELL_SIZE / 2)
        regions = surfaces.label_regions()
        return NavigationGrid(self._x, self._z, surfaces.select_surfaces(regions == np.bincount(regions).argmax()))

    def _find_layered_surfaces(self) -> CompactHeightfield:
        robot = self._robot
        clipper = TriangleClipper(self._meshes, (self._x[0], self._z[0]), CELL_SIZE, self._shape)
        # With a larger step, two surfaces of one column could both be linked to the same neighbor.
        max_climb = min(robot.max_climb, robot.height / 2) + _CLIMB_MARGIN
        surfaces = build_heightfield(clipper, float(robot.height), max_climb, robot.max_slope + _SLOPE_MARGIN)
        return self._erode_surfaces(surfaces, locate_boundary(clipper, surfaces), robot.radius)

    def _get_positions(self, columns: np.ndarray) -> np.ndarray:
        i, j = np.divmod(columns, len(self._z))
        return np.column_stack([self._x[i], self._z[j]])

    def _compute_indoor_mask(self, surfaces: CompactHeightfield) -> np.ndarray:
        """Returns which surfaces are under a ceiling, or between the walls of a main storey that has none."""
        is_indoor, walled_area = np.isfinite(surfaces.ceilings), self._scene.walled_area
        if walled_area is not None:
            is_indoor |= (surfaces.floors < STOREY_TOLERANCE) & walled_area.contains(
                self._get_positions(surfaces.columns)
            )
        return is_indoor

    def _count_goal_categories(
        self, surfaces: CompactHeightfield, regions: np.ndarray, is_candidate: np.ndarray
    ) -> np.ndarray:
        """Returns the number of goal categories that have a view point in each candidate region."""
        samples = np.flatnonzero(is_candidate[regions])[::_VIEW_POINT_STRIDE]
        points = np.insert(self._get_positions(surfaces.columns[samples]), 1, surfaces.floors[samples], axis=1)
        has_category = np.zeros((len(GOAL_CATEGORIES), len(is_candidate)), bool)
        for has_goal, category in zip(has_category, GOAL_CATEGORIES, strict=True):
            for instance in self._scene.find_instances(category):
                mask = compute_view_mask(self._scene, self._geometry, self._robot, instance, points)
                has_goal[regions[samples[mask]]] = True
        return has_category.sum(axis=0)

    def build_layered_grid(self) -> NavigationGrid:
        """Rasterizes the scene, and keeps the region of the main floor that has the best score, or else area.

        score = (goal categories in reach + 1/2) * (4 if most of the region is indoors, else 1)
        """
        surfaces = self._find_layered_surfaces()
        regions, indoor_mask = surfaces.label_regions(), self._compute_indoor_mask(surfaces)
        areas = np.bincount(regions) * CELL_SIZE**2
        is_indoor = np.bincount(regions, indoor_mask) > np.bincount(regions) / 2
        is_candidate = np.bincount(regions, np.abs(surfaces.floors) < _MAIN_FLOOR_TOLERANCE) > 0
        is_candidate &= areas >= min(_MIN_REGION_AREA, float(areas[is_candidate].max()))
        scores = is_candidate.astype(float)
        if is_candidate.sum() > 1:
            goal_counts = self._count_goal_categories(surfaces, regions, is_candidate)
            scores *= (goal_counts + 0.5) * np.where(is_indoor, _INDOOR_WEIGHT, 1)
        selected = np.lexsort((-areas, -scores))[0]  # As on a level floor, the first of equal regions wins.
        is_omitted = (is_candidate | is_indoor) & (areas >= _MIN_REGION_AREA) & (np.arange(len(areas)) != selected)
        notes = self._describe_omitted_floors(surfaces.select_surfaces(is_omitted[regions]))

        surfaces = surfaces.select_surfaces(regions == selected)
        # An open door joins a house to its lawn. An upper storey without a ceiling is not outdoors.
        is_outdoor = ~indoor_mask[regions == selected] & (surfaces.floors < STOREY_TOLERANCE)
        outdoor_area, indoor_area = (mask.sum() * CELL_SIZE**2 for mask in (is_outdoor, ~is_outdoor))
        if min(outdoor_area, indoor_area) < _MIN_INDOOR_AREA:
            return NavigationGrid(self._x, self._z, surfaces, notes=tuple(notes))
        notes.append(f"{outdoor_area:.0f} square meters in reach are outdoors, and generated episodes start indoors.")
        return NavigationGrid(self._x, self._z, surfaces, ~is_outdoor, tuple(notes))

    def _describe_omitted_floors(self, surfaces: CompactHeightfield) -> list[str]:
        floors = surfaces.floors
        is_main_floor = np.abs(floors) < _MAIN_FLOOR_TOLERANCE
        is_other_floor = ~is_main_floor & (surfaces.ceilings - floors >= _MIN_STOREY_HEADROOM)
        main_area, other_area = (mask.sum() * CELL_SIZE**2 for mask in (is_main_floor, is_other_floor))
        notes = []
        if main_area >= _MIN_REGION_AREA:
            notes.append(
                f"Walls, doors or narrow passages separate the robot from {main_area:.0f} square meters of its floor."
            )
        if other_area >= _MIN_REGION_AREA:
            height = np.quantile(floors[is_other_floor], 0.5, method="lower") + self._scene.floor_height
            notes.append(
                f"The robot cannot reach {other_area:.0f} square meters of floor at other heights, such as "
                f"{height:z.2f} m. It climbs steps of up to {self._robot.max_climb:g} m. Set world.robot.max_climb_m "
                "for higher stairs, or world.floor for another storey."
            )
        return notes


def build_navigation_grid(scene: Scene, geometry: RayCaster, robot: Robot) -> NavigationGrid:
    """Returns the region of `scene` that `robot` navigates.

    An imported mesh may have any surfaces. Procedural scenes and ProcTHOR houses have one level floor by construction,
    and the episodes of the benchmark depend on the exact cells that rays find in them.

    Args:
        scene: The scene. Its glass is an obstacle too.
        geometry: The scene's ray caster.
        robot: Gives the height, radius, step height and slope limit.

    Raises:
        InputError: If no cell of the main floor is navigable, or the scene exceeds a limit.
    """
    builder = _GridBuilder(scene, geometry, robot)
    return builder.build_layered_grid() if scene.is_imported_mesh else builder.build_level_grid()
