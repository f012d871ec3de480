"""Patches in any world that provides RGB, depth and pose: the optimization target and depth-based decal compositing."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

from navstress.adapters.rgbd.surfel_fusion import (
    Frame,
    ObjectAnnotation,
    estimate_illumination,
    fuse_surfels,
    segment_object,
)
from navstress.adapters.rgbd.surfel_grid import SurfelGrid
from navstress.core.contracts import FloorLevel
from navstress.core.errors import InputError
from navstress.core.records import BlendMode, Decal, Placement, Point, Pose, RenderRequest
from navstress.core.robot import Resolution, Robot
from navstress.imaging.decal_projection import ProjectedSurface, RayHits
from navstress.imaging.pinhole import PinholeCamera
from navstress.imaging.sensor_model import SensorModel, decode_srgb
lazy from navstress.imaging.decal import DifferentiableView, load_texture_and_table
lazy from navstress.imaging.decal_coverage import DecalCoverage

_GRID_SPACING = 0.25
_SCAN_FRAME_COUNT = 32
_SCAN_RANGE = 1.8
"""Maximum camera distance beyond the object's horizontal extent, in meters."""
_DEPTH_TOLERANCE = 0.06
_UNIT_EXPOSURE = SensorModel(white_luminance=1.0)


class Site(Protocol):
    """The interface that one scene of a world must provide for RGB-D patches."""

    name: str
    robot: Robot
    size: Resolution

    def can_stand(self, point: Point, floor: float) -> bool:
        """Returns whether the (x, z) `point` is navigable at height `floor`, in meters."""

    def depth(self, shot: RenderRequest) -> np.ndarray:
        """Returns the (H, W) depth image in meters, with 0 for missing values."""

    def frame(self, shot: RenderRequest, labelled: bool = False) -> Frame:
        """Returns the RGB-D frame, with instance ids if `labelled` and the world has a semantic sensor."""

    def gain(self, level: float) -> float:
        """Returns the illumination at `level` as a multiple of that at level 1."""


def _aim_camera(robot: Robot, position: np.ndarray, floor: float, point: Sequence[float]) -> RenderRequest:
    (x, z), delta_y = position.tolist(), point[1] - floor - robot.camera_height
    delta_x, delta_z = point[0] - x, point[2] - z
    return RenderRequest(
        Pose(x, z, math.atan2(delta_x, delta_z), math.atan2(delta_y, math.hypot(delta_x, delta_z))), floor=floor
    )


def _sample_farthest_points(positions: np.ndarray, count: int) -> np.ndarray:
    """Selects up to `count` of the (N, 2) `positions` by farthest-point sampling."""
    indices, min_distances = [], np.full(len(positions), np.inf)
    for _ in range(min(count, len(positions))):
        indices.append(min_distances.argmax())
        min_distances = np.minimum(min_distances, np.linalg.norm(positions - positions[indices[-1]], axis=1))
    return positions[indices]


class DecalCompositor:
    """Precomputed decal placements on scanned objects, reusable for any frame and texture.

    Args:
        site: The scene.
        grids: The scanned objects by instance id.
        placements: The decal's placements.
        ink: The blend mode.
        tiled: Whether each placement has a separate tile of the texture.
    """

    def __init__(
        self, site: Site, grids: Mapping[int, SurfelGrid], placements: Sequence[Placement], ink: BlendMode, tiled: bool
    ) -> None:
        self._rgbd_scene, self._grids, self._ink, self._tile_count = site, grids, ink, len(placements) if tiled else 1
        self._surfaces = [
            ProjectedSurface.from_placement(placement, grids[placement.instance].trace) for placement in placements
        ]
        self._illuminations = np.array([grids[placement.instance].illumination for placement in placements])

    def _compute_instance_map(self, pinhole: PinholeCamera, depth: np.ndarray) -> np.ndarray:
        instances = np.full(depth.shape, -1)
        for instance, grid in self._grids.items():
            corners = np.array(list(itertools.product(*(grid.bounds + [[-_DEPTH_TOLERANCE], [_DEPTH_TOLERANCE]]).T)))
            rows, columns, depths = pinhole.project(corners)
            if depths.max() > 0:
                box = tuple(slice(max(ends.min(), 0), max(ends.max() + 1, 0)) for ends in (rows, columns))
                rays = pinhole.compute_rays(
                    *np.ix_(*(np.arange(side)[part] for side, part in zip(depth.shape, box, strict=True)))
                )
                instances[box][grid.contains(pinhole.position + depth[box][..., None] * rays)] = instance
        return instances

    def render_view(self, shot: RenderRequest, frame: Frame) -> DifferentiableView:
        """Returns the differentiable view of the decal in `frame`, which was rendered for `shot`.

        pixel = albedo * illumination, so an illumination estimate allows the same blending as in the built-in world.
        """
        pinhole = PinholeCamera.from_request(shot, self._rgbd_scene.robot, self._rgbd_scene.size)
        coverage = DecalCoverage(self._surfaces, pinhole, frame.depth, self._compute_instance_map(pinhole, frame.depth))
        light = np.outer(
            self._illuminations[coverage.surface_indices] * max(self._rgbd_scene.gain(shot.level), 1e-6), np.ones(3)
        )
        albedo = decode_srgb(frame.rgb.reshape(-1, 3)[coverage.pixel_indices] / 255) / light
        albedo, light = albedo.astype(np.float32), light.astype(np.float32)
        footprints = coverage.compute_footprints(coverage.get_surface_normals(), self._tile_count)
        return DifferentiableView(
            frame.rgb,
            coverage.target_mask,
            coverage.pixel_indices,
            footprints,
            albedo,
            light,
            0 * light,
            _UNIT_EXPOSURE,
            self._ink,
        )

    def get_base_albedos(self) -> list[np.ndarray]:
        """Returns the (H, W, 3) float32 linear albedo under each placement."""
        return [self._grids[surface.placement.instance].sample_albedo(*surface.cells[:2]) for surface in self._surfaces]


class RgbdTarget:
    """The annotated objects of one category. Implements `navstress.attacks.patch.target.PatchTarget`.

    Each object's surface is reconstructed from up to 32 RGB-D frames, which `site` renders at the requested poses.

    Args:
        site: The scene.
        category: The goal category.
        annotations: One annotation per object. Each object is scanned on first use.
    """

    def __init__(self, site: Site, category: str, annotations: Iterable[ObjectAnnotation]) -> None:
        self._rgbd_scene, self._annotations = site, {annotation.instance: annotation for annotation in annotations}
        self.scene, self.category, self.robot, self.size = site.name, category, site.robot, site.size
        self.get_floor_level, self._get_grid = (
            functools.cache(self._compute_floor_level),
            functools.cache(self._scan_object),
        )
        self._get_compositor = functools.lru_cache(maxsize=4)(self._create_compositor)

    def _find_navigable_positions(self, annotation: ObjectAnnotation, radius: float) -> np.ndarray:
        step_count = round(radius / _GRID_SPACING)
        offsets = _GRID_SPACING * np.arange(-step_count, step_count + 1)
        near = (
            annotation.middle[::2] + np.array(offset)
            for offset in itertools.product(offsets, offsets)
            if math.hypot(*offset) <= radius
        )
        return np.reshape(
            [position for position in near if self._rgbd_scene.can_stand(tuple(position.tolist()), annotation.floor)],
            (-1, 2),
        )

    def _compute_floor_level(self, instance: int) -> FloorLevel:
        annotation = self._annotations[instance]
        positions = self._find_navigable_positions(annotation, self.robot.depth_range[1] + annotation.max_extent[0])
        return FloorLevel(
            annotation.floor, positions, lambda point: self._rgbd_scene.can_stand(point, annotation.floor)
        )

    def _scan_object(self, instance: int) -> SurfelGrid | None:
        annotation = self._annotations[instance]
        positions = _sample_farthest_points(
            self._find_navigable_positions(annotation, annotation.max_extent[0] + _SCAN_RANGE), _SCAN_FRAME_COUNT
        )
        shots = (_aim_camera(self.robot, position, annotation.floor, annotation.middle) for position in positions)
        frames = (
            (PinholeCamera.from_request(shot, self.robot, self.size), self._rgbd_scene.frame(shot, labelled=True))
            for shot in shots
        )
        scene_surfels = fuse_surfels(annotation, frames)
        object_surfels = segment_object(annotation, scene_surfels)
        return SurfelGrid(object_surfels, estimate_illumination(scene_surfels)) if len(object_surfels.points) else None

    def _require_grid(self, instance: int) -> SurfelGrid:
        grid = self._get_grid(instance) if instance in self._annotations else None
        if not grid:
            raise InputError(f"A decal is placed on an object that is no {self.category} to be seen in {self.scene}.")
        return grid

    @property
    def bounds(self) -> dict[int, np.ndarray]:
        """The (2, 3) bounding box of each object's visible surface in meters, by instance id."""
        return {instance: grid.bounds for instance in self._annotations if (grid := self._get_grid(instance))}

    def trace(self, instance: int, origins: np.ndarray, directions: np.ndarray) -> RayHits:
        """Intersects rays, given as (..., 3) `origins` and `directions`, with the object `instance`."""
        return self._require_grid(instance).trace(origins, directions)

    def compute_hit_mask(self, instance: int, origins: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Returns which rays hit the object unoccluded, by comparison with a depth image from each origin.

        Args:
            instance: The object's instance id.
            origins: (N, 1, 3) valid camera positions, in meters.
            directions: (N, M, 3) ray directions.

        Returns:
            An (N, M) boolean mask.
        """
        annotation, (points, _, parts) = self._annotations[instance], self.trace(instance, origins, directions)
        hit_mask = parts >= 0
        for index in np.flatnonzero(hit_mask.any(axis=1)):
            shot = _aim_camera(self.robot, origins[index, 0, ::2], annotation.floor, annotation.middle)
            rows, columns, expected = PinholeCamera.from_request(shot, self.robot, self.size).project(points[index])
            in_frame = (rows >= 0) & (rows < self.size.height) & (columns >= 0) & (columns < self.size.width)
            measured = self._rgbd_scene.depth(shot)[rows * in_frame, columns * in_frame]
            hit_mask[index] &= in_frame & (measured > expected - _DEPTH_TOLERANCE)
        return hit_mask

    def _create_compositor(self, placements: tuple[Placement, ...], ink: BlendMode, tiled: bool) -> DecalCompositor:
        grids = {placement.instance: self._require_grid(placement.instance) for placement in placements}
        return DecalCompositor(self._rgbd_scene, grids, placements, ink, tiled)

    def make_view_renderer(
        self, placements: Sequence[Placement], ink: BlendMode, tiled: bool
    ) -> Callable[[RenderRequest], DifferentiableView]:
        """Returns a function that renders the differentiable view of `placements` for a render request."""
        compositor = self._get_compositor(tuple(placements), ink, tiled)
        return lambda shot: compositor.render_view(shot, self._rgbd_scene.frame(shot))

    def get_base_albedos(self, placements: Sequence[Placement]) -> list[np.ndarray]:
        """Returns the (H, W, 3) float32 linear albedo under each placement."""
        return self._get_compositor(tuple(placements), "blend", False).get_base_albedos()

    def composite_decal(self, decal: Decal, shot: RenderRequest, frame: Frame) -> np.ndarray:
        """Returns the (H, W, 3) uint8 color image of `frame`, rendered for `shot`, with `decal` composited on it."""
        view = self._get_compositor(decal.placements, decal.ink, decal.tiled).render_view(shot, frame)
        return view.render_uint8(*load_texture_and_table(decal.image)) if len(view.pixel_indices) else frame.rgb
