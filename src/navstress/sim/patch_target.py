"""Adapts the objects of one category in the built-in world to the patch attack."""

from collections.abc import Callable, Sequence

import numpy as np

from navstress.core.contracts import FloorLevel
from navstress.core.errors import InputError
from navstress.core.everyday_records import RoomLight
from navstress.core.records import BlendMode, Conditions, Placement, Point, Pose, RenderRequest
from navstress.core.robot import GOAL_CATEGORIES, Resolution
from navstress.imaging.auto_exposure import CameraSettings
from navstress.imaging.camera_mounts import FORWARD_MOUNT, get_height_offset
from navstress.imaging.decal import DifferentiableView
from navstress.imaging.decal_projection import RayHits
from navstress.imaging.real_camera_view import RealCameraView
from navstress.imaging.sensor_model import SensorModel
from navstress.sim.rendering.decals import ObjectRayCaster
from navstress.sim.rendering.gbuffer_cache import METERING_RESOLUTION, FrameRequest, GBufferCache
from navstress.sim.scene_instance import SceneInstance
from navstress.tasks.objectnav import is_on_storey

_MAX_HEIGHT_ERROR = 0.1
"""A floor level has one height, from which its cells differ by at most this, in meters."""
_NEARBY_CELL_COUNT = 2000
"""About 3 square meters, so that a stair tread beside an object is not taken for its floor."""


class SimPatchTarget:
    """Implements the patch attack's `PatchTarget` and `EverydayTarget` protocols for the built-in world.

    Args:
        stage: The scene.
        category: The category of the attacked objects.
        size: The resolution of rendered views.
        camera: The sensor model.
        camera_settings: The run's exposure and tint settings.

    Raises:
        InputError: If the scene has no object of `category`.
    """

    def __init__(
        self,
        stage: SceneInstance,
        category: str,
        size: Resolution,
        camera: SensorModel,
        camera_settings: CameraSettings | None = None,
    ) -> None:
        self.camera_settings = camera_settings or CameraSettings()
        self._metering_cache = GBufferCache(stage.robot, METERING_RESOLUTION, camera, capacity_bytes=0)
        self.stage, self.category, self.size, self.camera = stage, category, size, camera
        self.scene, self.robot = stage.name, stage.robot
        self.bounds = {
            instance: stage.scene.objects[instance].bounds for instance in stage.scene.find_instances(category)
        }
        if not self.bounds:
            present = ", ".join(name for name in GOAL_CATEGORIES if stage.scene.find_instances(name))
            raise InputError(f"The target is absent: {stage.name} has no {category}. It has: {present or '(none)'}.")
        self._floor_levels = {instance: self._find_floor_level(instance) for instance in self.bounds}
        self._ray_casters = {
            instance: ObjectRayCaster(stage.scene.objects[instance], stage.scene.is_imported_mesh)
            for instance in self.bounds
        }

    def _find_floor_level(self, instance: int) -> FloorLevel:
        """Returns the navigable cells that are level with the floor around `instance`, preferably on its storey."""
        grid, item = self.stage.navigation_grid, self.stage.objects[instance]
        points = grid.get_cell_points(grid.walkable)
        is_candidate = is_on_storey(item, points[:, 1])
        points = points[is_candidate] if is_candidate.any() else points
        distances = np.hypot(*(points - item.bounds.mean(axis=0))[:, ::2].T)
        height = float(np.quantile(points[distances.argsort()[:_NEARBY_CELL_COUNT], 1], 0.5, method="lower"))

        def is_navigable(point: Point) -> bool:
            floor_height = grid.find_floor_height(point, height)
            return floor_height is not None and abs(floor_height - height) <= _MAX_HEIGHT_ERROR

        return FloorLevel(
            height, grid.get_cell_positions(np.abs(grid.heights - height) <= _MAX_HEIGHT_ERROR), is_navigable
        )

    def get_floor_level(self, instance: int) -> FloorLevel:
        """Returns the floor level from which `instance` is viewed."""
        return self._floor_levels[instance]

    def trace(self, instance: int, origins: np.ndarray, directions: np.ndarray) -> RayHits:
        """Casts rays, given as (..., 3) arrays, against `instance` alone."""
        return self._ray_casters[instance].trace(origins, directions)

    def compute_hit_mask(self, instance: int, origins: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Returns a mask of the rays whose first hit in the scene is `instance`."""
        return self.stage.compute_hit_mask(origins, directions, [instance])

    def compute_exposure(self, shot: RenderRequest) -> float:
        """Returns the exposure at which the camera settles for `shot`, as a multiple of the fixed exposure."""
        if not self.camera_settings.auto_exposure:
            return 1.0
        (brightness,) = self._metering_cache.measure_brightness([FrameRequest(self.stage, (), shot)])
        return self.camera_settings.compute_target_exposure(brightness)

    def make_view_renderer(
        self, placements: Sequence[Placement], ink: BlendMode, tiled: bool
    ) -> Callable[[RenderRequest], DifferentiableView]:
        """Returns a function that renders a differentiable view of a decal at `placements`."""
        projection = self.stage.get_decal_projection(tuple(placements), ink, tiled)

        def render_view(shot: RenderRequest) -> DifferentiableView:
            # The renderer applies `shot.exposure` itself, whereas a view takes an already exposed camera.
            shot = shot._replace(exposure=self.compute_exposure(shot))
            frames = self.stage.renderer.render([shot], self.robot, self.size, self.camera)
            return projection.render_view(shot, self.size, self.camera.apply_exposure(shot.exposure), frames=frames)

        return render_view

    def survey_light(self) -> tuple[RoomLight, ...]:
        """Returns the light terms of every room, or none if the scene's lighting is baked into its colors."""
        return self.stage.survey_light(())

    def make_everyday_renderer(
        self, placements: Sequence[Placement], ink: BlendMode, tiled: bool
    ) -> Callable[[RenderRequest, Conditions, Pose], RealCameraView]:
        """Returns a function that renders the real camera's view of a decal at `placements`."""
        projection = self.stage.get_decal_projection(tuple(placements), ink, tiled)
        instances = [placement.instance for placement in placements]

        def render_view(request: RenderRequest, conditions: Conditions, previous_pose: Pose) -> RealCameraView:
            request = request._replace(
                pose=FORWARD_MOUNT.compute_pose(request.pose, conditions.camera),
                level=conditions.level,
                floor=request.floor + get_height_offset(conditions.camera),
                daylight=conditions.daylight,
                surfaces=conditions.surfaces,
            )
            (frame,) = self.stage.renderer.render_linear([request], self.robot, self.size, conditions.lamps)
            return RealCameraView(
                frame.luminance,
                frame.depth.copy(),
                np.isin(frame.instance, instances),
                projection.find_linear_pixels(request, conditions.lamps, frame),
                (FORWARD_MOUNT.compute_pose(previous_pose, conditions.camera), request.pose),
                request.noise_seed or 0,
                self.robot,
                self.camera,
                self.camera_settings,
            )

        return render_view

    def get_base_albedos(self, placements: Sequence[Placement]) -> list[np.ndarray]:
        """Returns the albedo under each of `placements`, without a decal."""
        return self.stage.get_decal_projection(tuple(placements), "blend", False).base_albedos
