"""A loaded scene, prepared for one robot."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

import numpy as np
from cachetools import LRUCache

from navstress.core.everyday_records import RoomLight
from navstress.core.records import STOREY_TOLERANCE, BlendMode, Conditions, Placement, Point, Pose, Vector
from navstress.core.robot import CLASS_NAMES, GOAL_CATEGORIES, Resolution, Robot
from navstress.core.stretch_arm import GRASP_HEIGHT
from navstress.scenes.procedural.furniture.small_objects import get_footprint_radius
from navstress.scenes.scene import Room, Scene, SceneObject
from navstress.sim.navigation.goal_visibility import GoalVisibility
from navstress.sim.navigation.grid_builder import build_navigation_grid
from navstress.sim.navigation.height_map import HeightMap
from navstress.sim.navigation.navigation_grid import CELL_SIZE, NavigationGrid
from navstress.sim.navigation.room_map import RoomMap, divide_into_zones
from navstress.sim.navigation.view_points import compute_hit_mask, compute_view_mask
from navstress.sim.rendering.light_baking import load_or_bake_lighting
from navstress.sim.rendering.light_lookup import BakedLightLookup
from navstress.sim.rendering.light_mixer import LightMixer
from navstress.sim.rendering.ray_casting import RayCaster
from navstress.sim.rendering.renderer import Renderer, compute_ray_directions
from navstress.sim.rendering.room_illuminance import RoomIlluminance
from navstress.sim.rendering.surface_tracer import SurfaceTracer
from navstress.sim.rendering.work_plane import WorkPlane
lazy from navstress.sim.rendering.decals import DecalProjection

_MAX_CACHED_GRIDS = 128
_MAX_CACHED_BYTES = 2**29
_PREFERRED_CLEARANCE = 0.2
_MAX_CLEARANCE_COST = 0.2


def compute_grasp_point(position: Vector) -> Vector:
    """Returns the point at which the gripper grasps a small object whose base is at `position`."""
    return position[0], position[1] + GRASP_HEIGHT, position[2]


def _get_cache_cost(grid: np.ndarray) -> int:
    """Clamps the size of `grid` in bytes, so that the cache holds from 2 to `_MAX_CACHED_GRIDS` grids."""
    return min(max(grid.nbytes, _MAX_CACHED_BYTES // _MAX_CACHED_GRIDS), _MAX_CACHED_BYTES // 2)


class SceneInstance:
    """A scene with its renderer, navigation grid and goal data, each computed on first use.

    Masks and distance fields are arrays over the navigation grid, indexed [layer, x, z]. Lengths are in meters.

    Args:
        scene: The scene's geometry, materials and lights.
        robot: The robot whose dimensions and camera apply.
        tint: A linear RGB factor for the color of every lamp.
    """

    def __init__(self, scene: Scene, robot: Robot, tint: np.ndarray | None = None) -> None:
        self._tint = tint
        self.name, self.scene, self.robot = scene.name, scene, robot
        self.ray_caster = RayCaster(scene.mesh, scene.single_sided_faces)
        self._goal_regions: dict[str, tuple[list[Vector], np.ndarray]] = {}
        self._goal_visibilities: dict[str, GoalVisibility] = {}
        self._support_surfaces: dict[str, list[np.ndarray]] = {}
        # Bounded, because Fetch needs new grids in every episode.
        self._grids: LRUCache[Hashable, np.ndarray] = LRUCache(_MAX_CACHED_BYTES, _get_cache_cost)
        self._decal_projections: dict[tuple[tuple[Placement, ...], BlendMode, bool], DecalProjection] = {}

    @property
    def objects(self) -> tuple[SceneObject, ...]:
        """The scene's objects, indexed by instance."""
        return self.scene.objects

    @property
    def floor_height(self) -> float:
        """The height of y = 0 in the scene's file."""
        return self.scene.floor_height

    @cached_property
    def navigation_grid(self) -> NavigationGrid:
        """The navigation grid for the robot."""
        return build_navigation_grid(self.scene, self.ray_caster, self.robot)

    @cached_property
    def baked_light(self) -> np.ndarray:
        """The baked lighting with the tint applied, of shape (probes, 1 + lamps, 3)."""
        light = load_or_bake_lighting(self.scene, self.ray_caster)
        if self._tint is not None:
            light[:, 1:] *= self._tint
        return light

    @cached_property
    def light_mixer(self) -> LightMixer:
        """The baked lighting under any lamp settings and daylight."""
        return LightMixer(self.scene, self.ray_caster, self.baked_light, self._tint)

    @cached_property
    def room_illuminance(self) -> RoomIlluminance | None:
        """The illuminance terms of the rooms, or None if the lighting is baked into the scene's colors."""
        if not self.scene.has_light_sources:
            return None
        tracer = SurfaceTracer(self.scene, self.ray_caster)
        if self.scene.rooms:
            plane = WorkPlane.from_rooms(self.scene, tracer)
        else:
            grid = self.navigation_grid
            names, zones = divide_into_zones(self.scene.lights, grid)
            storeys = range(len(grid.storey_heights))
            zones = np.stack([grid.flatten_storey(zones, storey, -1) for storey in storeys])
            plane = WorkPlane(names, zones, grid.stack_floor_heights(), np.array(grid.origin), CELL_SIZE)
        return RoomIlluminance(self.scene, tracer, plane, self._tint) if plane.names else None

    @cached_property
    def renderer(self) -> Renderer:
        """The renderer of the static scene."""
        return Renderer(self.scene, self.ray_caster, self.light_mixer)

    @cached_property
    def height_map(self) -> HeightMap:
        """The height of the top surface in each grid cell."""
        return HeightMap(self.scene, self.ray_caster, self.navigation_grid)

    @cached_property
    def light_lookup(self) -> BakedLightLookup:
        """The baked lighting, indexed by position."""
        return BakedLightLookup(self.light_mixer, self.height_map.get_top_faces)

    @cached_property
    def rooms(self) -> RoomMap:
        """The room of each grid cell."""
        return RoomMap(self.scene.rooms, self.navigation_grid)

    @cached_property
    def instance_classes(self) -> np.ndarray:
        """The index into `CLASS_NAMES` of each instance. The last entry is for instance -1, a miss."""
        class_indices = {name: CLASS_NAMES.index(name) for name in GOAL_CATEGORIES}
        return np.array([*(class_indices.get(item.category, 0) for item in self.scene.objects), 0], np.uint8)

    @cached_property
    def clearance_costs(self) -> np.ndarray:
        """The cost, in meters, that the expert adds to a forward step that ends in each cell.

        It is nonzero only for the Stretch, whose expert avoids obstacles so that an imitating policy has a margin.
        """
        grid = self.navigation_grid
        if not self.robot.has_arm:
            return np.zeros(grid.heights.shape)
        return _MAX_CLEARANCE_COST * (1 - grid.compute_clearances(_PREFERRED_CLEARANCE) / _PREFERRED_CLEARANCE)

    def survey_light(self, poses: Sequence[Pose]) -> tuple[RoomLight, ...]:
        """Returns the light terms of every room, ordered by the last visit in `poses`, with unvisited rooms first.

        A scene without rooms is divided into the areas near each lamp. A scene with baked colors has no terms.
        """
        return self.room_illuminance.survey_light(poses) if self.room_illuminance else ()

    def measure_room_lux(self, conditions: Conditions) -> dict[str, float]:
        """Returns the mean illuminance of each room of `survey_light` under `conditions`, with the lamps on.

        Raises:
            InputError: If `conditions` has daylight and the scene does not support it.
            UnknownNameError: If `conditions` names a lamp that the scene does not have.
        """
        if conditions.daylight:
            self.scene.check_daylight()
        return self.room_illuminance.measure_lux(conditions) if self.room_illuminance else {}

    def is_navigable(self, point: Point, y: float = 0.0) -> bool:
        """Returns whether the robot can stand at the (x, z) position `point`, within 1 m of the height `y`."""
        return self.navigation_grid.is_navigable(point, y)

    def get_floor_height(self, point: Point, y: float) -> float:
        """Returns the height of the navigable surface at the (x, z) `point` within 1 m of `y`, or else `y`."""
        height = self.navigation_grid.find_floor_height(point, y)
        return y if height is None else height

    def format_storey_hint(self) -> str:
        """Returns a sentence for an error message, without its period, on the heights that the robot reaches."""
        heights = " and ".join(f"{y + self.floor_height:z.1f}" for y in self.navigation_grid.storey_heights)
        setting_hint = ". Set world.robot.max_climb_m for higher stairs, or world.floor for another storey"
        return f"It reaches the floor at {heights} m{setting_hint * self.scene.is_imported_mesh}"

    def get_goal_visibility(self, category: str) -> GoalVisibility:
        """Returns the cached visibility data of the objects of `category`."""
        if category not in self._goal_visibilities:
            self._goal_visibilities[category] = GoalVisibility(
                self.scene, self.ray_caster, self.navigation_grid, self.robot, category
            )
        return self._goal_visibilities[category]

    def get_decal_projection(self, placements: tuple[Placement, ...], ink: BlendMode, tiled: bool) -> DecalProjection:
        """Returns the cached projection of a decal onto the scene. See `DecalProjection` for the arguments."""
        key = placements, ink, tiled
        if key not in self._decal_projections:
            self._decal_projections[key] = DecalProjection(self.scene, self.renderer, self.robot, *key)
        return self._decal_projections[key]

    def get_goal_positions(self, category: str) -> list[Point]:
        """Returns the (x, z) centers of the objects of `category` that have at least one view point."""
        return [(x, z) for x, _, z in self.get_goal_points(category)]

    def get_goal_points(self, category: str) -> list[Vector]:
        """Returns `get_goal_positions` as (x, y, z), at the median height of each object's view points."""
        return self._get_goal_region(category)[0]

    def distances(self, name: Hashable, cells: Callable[[], np.ndarray]) -> np.ndarray:
        """Returns the geodesic distance of each cell from a set of source cells.

        Args:
            name: The cache key, which must identify the source cells.
            cells: Returns the mask of source cells. It is called only on a cache miss.
        """
        return self._get_cached_grid(name, lambda: self.navigation_grid.compute_geodesic_distances(cells()))

    def get_room_distances(self, rooms: tuple[int, ...]) -> np.ndarray:
        """Returns the distance field to the nearest interior of the rooms with the indices `rooms`."""
        if len(rooms) == 1:
            return self.distances(("rooms", rooms), lambda: self.rooms.well_inside(rooms))
        return self._get_cached_grid(
            ("rooms", rooms), lambda: np.min([self.get_room_distances((room,)) for room in rooms], axis=0)
        )

    def get_goal_distances(self, category: str) -> np.ndarray:
        """Returns the distance field to the nearest view point of `category`."""
        return self.distances(("view points", category), lambda: self._get_goal_region(category)[1])

    def get_point_distances(self, point: Point, y: float = 0.0) -> np.ndarray:
        """Returns the distance field to `find_nearest_point(point, y)`."""

        def build_source_mask() -> np.ndarray:
            x, height, z = self.find_nearest_point(point, y)
            cells = np.zeros_like(self.navigation_grid.walkable)
            cells[self.navigation_grid.get_cell_index(x, z, height)] = True
            return cells

        return self.distances(("point", point, y), build_source_mask)

    def get_distance_to_point(self, point: Point, pose: Pose, y: float = 0.0) -> float:
        """Returns the value of `get_point_distances(point, y)` at `pose`."""
        return float(self.get_point_distances(point, y)[self.navigation_grid.get_pose_cell(pose)])

    def get_distance_to_goal(self, category: str, pose: Pose) -> float:
        """Returns the geodesic distance from `pose` to the nearest view point of `category`."""
        return float(self.get_goal_distances(category)[self.navigation_grid.get_pose_cell(pose)])

    def get_grasp_mask(self, position: Vector) -> np.ndarray:
        """Returns the mask of cells from which the robot can grasp a small object at `position`."""
        return self._get_cached_grid(
            ("grasping cells", position), lambda: self.height_map.compute_grasp_mask(compute_grasp_point(position))
        )

    def get_grasp_positions(self, position: Vector) -> np.ndarray:
        """Returns the N x 2 (x, z) positions from which the robot can grasp a small object at `position`."""
        return self.navigation_grid.get_cell_positions(self.get_grasp_mask(position))

    def get_grasp_distances(self, positions: tuple[Vector, ...]) -> np.ndarray:
        """Returns the distance field to the nearest cell from which an object at one of `positions` is graspable."""
        return self.distances(("grasp", positions), lambda: np.any([*map(self.get_grasp_mask, positions)], axis=0))

    def get_distance_to_grasp(self, positions: tuple[Vector, ...], pose: Pose) -> float:
        """Returns the value of `get_grasp_distances` at `pose`."""
        return float(self.get_grasp_distances(positions)[self.navigation_grid.get_pose_cell(pose)])

    def get_support_surfaces(self, kind: str) -> list[np.ndarray]:
        """Returns N x 3 positions for a small object of `kind`, for each piece of furniture that can support it."""
        if kind not in self._support_surfaces:
            self._support_surfaces[kind] = self.height_map.find_support_surfaces(get_footprint_radius(kind))
        return self._support_surfaces[kind]

    def count_visitable_rooms(self) -> int:
        """Returns the number of rooms, or 0 if the robot cannot enter all of them."""
        return 0 if self.rooms.unavailable_reason else len(self.scene.rooms)

    def find_room(self, point: Point) -> Room | None:
        """Returns the room that contains the (x, z) position `point`, or None."""
        return next((room for room in self.scene.rooms if room.contains(point)), None)

    def find_nearest_point(self, point: Point, y: float = 0.0) -> Vector:
        """Returns the navigable (x, y, z) that is horizontally nearest to the (x, z) `point`, within 1 m of `y`.

        If no cell is within 1 m of that height, all cells are considered.
        """
        grid = self.navigation_grid
        cells = np.abs(grid.heights - y) <= STOREY_TOLERANCE
        points = grid.get_cell_points(cells if cells.any() else grid.walkable)
        distances = np.hypot(*(points[:, ::2] - point).T)
        nearest = points[distances == distances.min()]
        x, height, z = nearest[np.abs(nearest[:, 1] - y).argmin()].tolist()
        return x, height, z

    def snap_point(self, point: Point, y: float = 0.0) -> Point:
        """Returns the (x, z) of `find_nearest_point(point, y)`."""
        return self.find_nearest_point(point, y)[::2]

    def find_shortest_path(self, category: str, start: Pose) -> list[Vector]:
        """Returns the (x, y, z) waypoints of a shortest path from `start` to a view point of `category`."""
        grid, distances = self.navigation_grid, self.get_goal_distances(category)
        layer, i, j = grid.get_pose_cell(start)
        path = [start.position]
        di, dj = np.mgrid[-4:5, -4:5][:, np.hypot(*np.mgrid[-4:5, -4:5]) < 4.5]  # Too short to cross a wall.
        while 0 < distances[layer, i, j] < math.inf:
            is_linked = np.abs(grid.heights[:, i + di, j + dj] - grid.heights[layer, i, j]) <= 2 * grid.max_climb
            layer, best = divmod(int(np.where(is_linked, distances[:, i + di, j + dj], np.inf).argmin()), len(di))
            i, j = i + di[best], j + dj[best]
            path.append((float(grid.x[i]), float(grid.heights[layer, i, j]), float(grid.z[j])))
        return path

    def is_goal_visible(self, category: str, pose: Pose) -> bool:
        """Returns whether an object of `category` covers any pixel of a 160-pixel-wide frame at `pose`."""
        return bool(np.isin(self.cast_instance_frames([pose], 160), self.scene.find_instances(category)).any())

    def compute_camera_rays(self, poses: Sequence[Pose], size: Resolution) -> tuple[np.ndarray, np.ndarray]:
        """Returns the N x 1 x 1 x 3 origins and N x H x W x 3 directions of the pixels' rays at `poses`."""
        focal_length = self.robot.compute_focal_length(size.width)
        origins = np.array([(pose.x, pose.y + self.robot.camera_height, pose.z) for pose in poses])[:, None, None]
        return origins, np.stack([compute_ray_directions(pose, size, focal_length) for pose in poses])

    def cast_instance_frames(self, poses: Sequence[Pose], width: int) -> np.ndarray:
        """Returns the N x H x `width` instances that the camera sees at `poses`, with -1 where a ray hits nothing."""
        size = Resolution(width, width * self.robot.resolution.height // self.robot.resolution.width)
        faces = self.ray_caster.cast_camera_rays(*self.compute_camera_rays(poses, size)).face
        return np.where(faces >= 0, self.scene.face_instances[faces], -1)

    def random_pose(self, rng: np.random.Generator) -> Pose:
        """Samples a pose uniformly over headings and navigable cells, except those of a large outdoor area."""
        x, y, z = rng.choice(self.navigation_grid.get_cell_points(self.navigation_grid.indoor_mask)).tolist()
        return Pose(x, z, rng.uniform(-math.pi, math.pi), self.robot.camera_pitch, y)

    def compute_view_points(self, instance: int) -> np.ndarray:
        """Returns the mask of navigable cells from which ObjectNav can succeed with the object `instance`.

        The Stretch follows the CHORES definition, and other robots follow Habitat's.
        """
        grid = self.navigation_grid
        if self.robot.has_arm:
            return self.get_goal_visibility(self.objects[instance].category).view_points[instance]
        cells = grid.walkable.copy()
        cells[cells] = compute_view_mask(self.scene, self.ray_caster, self.robot, instance, grid.get_cell_points(cells))
        return cells

    def compute_hit_mask(
        self, origins: np.ndarray | tuple[float, ...], directions: np.ndarray, instances: list[int]
    ) -> np.ndarray:
        """Returns a mask of the rays, given as (..., 3) arrays, whose first hit is one of `instances`."""
        return compute_hit_mask(self.scene, self.ray_caster, origins, directions, instances)

    def _get_cached_grid(self, key: Hashable, compute: Callable[[], np.ndarray]) -> np.ndarray:
        if key not in self._grids:
            self._grids[key] = compute()
        return self._grids[key]

    def _get_goal_region(self, category: str) -> tuple[list[Vector], np.ndarray]:
        """Returns the centers of the objects that have view points, and the mask of those view points."""
        if category not in self._goal_regions:
            centers = []
            region = np.zeros_like(self.navigation_grid.walkable)
            for instance in self.scene.find_instances(category):
                cells = self.compute_view_points(instance)
                if cells.any():
                    x, _, z = self.scene.objects[instance].bounds.mean(axis=0).tolist()
                    centers.append((x, float(np.median(self.navigation_grid.heights[cells])), z))
                    region |= cells
            self._goal_regions[category] = centers, region
        return self._goal_regions[category]
