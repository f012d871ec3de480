"""Decals in the built-in world: their coverage of a frame, and their conversion to scene geometry."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from navstress.core.errors import InputError
from navstress.core.records import LUMINANCE_WEIGHTS, BlendMode, Decal, LampSetting, Placement, RenderRequest
from navstress.core.robot import Resolution, Robot
from navstress.imaging.decal import DecalPixels, DifferentiableView, bake_albedo, load_texture_and_table
from navstress.imaging.decal_coverage import DecalCoverage
from navstress.imaging.decal_projection import ProjectedSurface, RayHits, compute_projector_axes, compute_texel_centers
from navstress.imaging.pinhole import PinholeCamera
from navstress.imaging.sensor_model import SensorModel
from navstress.scenes.mesh import Mesh, normalize
from navstress.scenes.scene import Material, Scene, SceneObject, Submesh, find_single_sided_faces
from navstress.sim.rendering.linear_frame import LinearFrame
from navstress.sim.rendering.outdoor_light import OutdoorLight
from navstress.sim.rendering.ray_casting import RayCaster
from navstress.sim.rendering.renderer import FrameBatch, Renderer, capture_linear_frame, needs_linear_frame

_SURFACE_OFFSET = 0.001


class ObjectRayCaster:
    """Casts camera rays against one object, ignoring the rest of the scene.

    Args:
        item: The object.
        two_sided: Whether to flip each normal to face the ray.
    """

    def __init__(self, item: SceneObject, two_sided: bool = False) -> None:
        self._two_sided = two_sided
        self._ray_caster = RayCaster(item.mesh, find_single_sided_faces(item.submeshes))
        self._normals = normalize(item.mesh.compute_face_normals())
        self._submesh_indices = np.repeat(
            np.arange(len(item.submeshes)), [len(part.mesh.faces) for part in item.submeshes]
        )

    def trace(self, origins: np.ndarray, directions: np.ndarray) -> RayHits:
        """Returns the hit point, normal and submesh index (-1 for a miss) of rays given as (..., 3) arrays."""
        distance, face = self._ray_caster.cast_camera_rays(origins, directions)
        points = origins + np.where(face >= 0, distance, 0)[..., None] * directions
        normals = self._normals[face]
        if self._two_sided:
            normals = np.where((normals * directions).sum(axis=-1, keepdims=True) > 0, -normals, normals)
        return RayHits(points, normals, np.where(face >= 0, self._submesh_indices[face], -1))


def build_decal_mesh(surface: ProjectedSurface) -> Mesh:
    """Builds a mesh with one quad per projected cell, 1 mm above the surface, with the decal's UVs."""
    placement = surface.placement
    is_hit = surface.cells.submesh_indices >= 0
    side = len(surface.cells.submesh_indices)
    points, normals = surface.cells.points[is_hit][:, None], surface.cells.normals[is_hit][:, None]
    corners = np.array([(-1, -1), (-1, 1), (1, 1), (1, -1)]) / (2 * side)
    tangent_offsets = corners * placement.size @ compute_projector_axes(placement.normal)
    depth_offsets = -(tangent_offsets * normals).sum(axis=-1) / (normals @ placement.normal)
    vertices = points + tangent_offsets + depth_offsets[..., None] * placement.normal + _SURFACE_OFFSET * normals
    uv = compute_texel_centers(side, side)[is_hit][:, None] + corners
    faces = 4 * np.arange(len(points))[:, None] + (0, 1, 2, 0, 2, 3)
    return Mesh(
        vertices.reshape(-1, 3), normals.repeat(4, axis=1).reshape(-1, 3), uv.reshape(-1, 2), faces.reshape(-1, 3)
    )


class DecalProjection:
    """The projection of a decal's placements onto a scene, independent of the texture.

    Args:
        scene: The scene.
        renderer: Its renderer.
        robot: The robot whose camera sees the decal.
        placements: The rectangles to project.
        ink: How the texture is combined with the underlying albedo.
        tiled: Whether each placement has a separate tile of the texture.

    Raises:
        InputError: If a placement refers to an object that the scene does not have.
    """

    def __init__(
        self,
        scene: Scene,
        renderer: Renderer,
        robot: Robot,
        placements: Sequence[Placement],
        ink: BlendMode,
        tiled: bool,
    ) -> None:
        if not all(0 <= placement.instance < len(scene.objects) for placement in placements):
            raise InputError(
                f"A decal placement has an `instance` outside 0..{len(scene.objects) - 1} in {scene.name}."
            )
        self._renderer, self._robot, self._blend_mode = renderer, robot, ink
        instances = dict.fromkeys(placement.instance for placement in placements)
        ray_casters = {
            instance: ObjectRayCaster(scene.objects[instance], scene.is_imported_mesh) for instance in instances
        }
        self.surfaces = [
            ProjectedSurface.from_placement(placement, ray_casters[placement.instance].trace)
            for placement in placements
        ]
        self._tile_count = len(placements) if tiled else 1
        self._instances = list(ray_casters)

    def render_view(
        self,
        request: RenderRequest,
        size: Resolution,
        camera: SensorModel,
        lamps: tuple[LampSetting, ...] = (),
        frames: FrameBatch | None = None,
    ) -> DifferentiableView:
        """Returns a view of the decal that is differentiable with respect to its texture.

        Args:
            request: The camera pose, light level and noise seed. It has neither daylight nor surfaces.
            size: The resolution of the frame.
            camera: The sensor model.
            lamps: Per-lamp settings.
            frames: The frame without the decal, if it is already rendered.
        """
        frames = frames or self._renderer.render([request], self._robot, size, camera, lamps)
        coverage = DecalCoverage(
            self.surfaces, PinholeCamera.from_request(request, self._robot, size), frames.depth[0], frames.instance[0]
        )
        albedo, light, noise, normals = self._renderer.shade_pixels(
            request, self._robot, size, coverage.pixel_indices, lamps
        )
        footprints = coverage.compute_footprints(normals, self._tile_count)
        return DifferentiableView(
            frames.rgb[0],
            coverage.target_mask,
            coverage.pixel_indices,
            footprints,
            albedo,
            light,
            noise,
            camera,
            self._blend_mode,
        )

    def composite_decal(
        self,
        decal: Decal,
        request: RenderRequest,
        camera: SensorModel,
        lamps: tuple[LampSetting, ...],
        frames: FrameBatch,
    ) -> np.ndarray:
        """Returns a copy of the single frame in `frames` with `decal` composited, as H x W x 3 uint8."""
        if not np.isin(frames.instance, self._instances).any():
            return frames.rgb[0].copy()
        size = Resolution(*frames.depth.shape[:0:-1])
        if needs_linear_frame(request):
            (frame,) = self._renderer.render_linear([request], self._robot, size, lamps)
            self.composite_decal_linear(decal, request, lamps, frame)
            return capture_linear_frame(frame, request, camera)
        return self.render_view(request, size, camera, lamps, frames).render_uint8(*load_texture_and_table(decal.image))

    def composite_decal_linear(
        self, decal: Decal, request: RenderRequest, lamps: tuple[LampSetting, ...], frame: LinearFrame
    ) -> None:
        """Composites `decal` into `frame`, the frame of `request`, in place. It lies under any gloss or mirror."""
        if not np.isin(frame.instance, self._instances).any():
            return
        pixels = self.find_linear_pixels(request, lamps, frame)
        change = pixels.compute_luminance_change(load_texture_and_table(decal.image)[1]).numpy().T
        channels = frame.luminance.reshape(3, -1)
        channels[:, pixels.indices] = np.maximum(channels[:, pixels.indices] + change, 0)

    def find_linear_pixels(
        self, request: RenderRequest, lamps: tuple[LampSetting, ...], frame: LinearFrame
    ) -> DecalPixels:
        """Returns the pixels that the decal covers in `frame`, the frame of `request` under `lamps`."""
        size = Resolution(*frame.depth.shape[::-1])
        camera = PinholeCamera.from_request(request, self._robot, size)
        coverage = DecalCoverage(self.surfaces, camera, frame.depth, frame.instance)
        pixels = coverage.pixel_indices
        albedo, light, _, normals = self._renderer.shade_pixels(request, self._robot, size, pixels, lamps)
        if frame.sun_lux.take(pixels).any() and request.daylight:
            sun = OutdoorLight.from_daylight(request.daylight).sun
            light += np.outer(frame.sun_lux.take(pixels), sun / (np.pi * sun @ LUMINANCE_WEIGHTS))
        is_diffuse = frame.optical_depth.take(pixels) == frame.depth.take(pixels)
        light *= (is_diffuse * (1 - frame.specular.take(pixels)))[:, None]
        footprints = coverage.compute_footprints(normals, self._tile_count)
        return DecalPixels(pixels, footprints, albedo, light, self._blend_mode)

    @functools.cached_property
    def base_albedos(self) -> list[np.ndarray]:
        """The albedo under each projected surface, without the decal."""
        return [self._renderer.sample_albedo(surface.cells.points, surface.cells.normals) for surface in self.surfaces]

    def bake_albedos(self, texture: torch.Tensor) -> list[torch.Tensor]:
        """Returns the albedo of each projected surface with `texture`, a 4 x H x W RGBA tensor, applied."""
        return [
            bake_albedo(texture, base_albedo, self._blend_mode, index % self._tile_count, self._tile_count)
            for index, base_albedo in enumerate(self.base_albedos)
        ]

    def to_scene_object(self, texture: torch.Tensor) -> SceneObject:
        """Returns the projected surfaces as an opaque object, for renderers without alpha blending."""
        materials = (Material((1.0, 1.0, 1.0), albedo.detach().numpy()) for albedo in self.bake_albedos(texture))
        return SceneObject("decal", tuple(map(Submesh, map(build_decal_mesh, self.surfaces), materials, strict=True)))
