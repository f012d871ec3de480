"""Renders decals with Mitsuba's differentiable path tracer, `prb`, as in the patch paper."""

from dataclasses import dataclass, replace

import drjit as dr
import mitsuba as mi
import numpy as np
import torch

from navstress.core.errors import SetupError
from navstress.core.records import RenderRequest
from navstress.imaging.decal import TORCH_OPS
from navstress.scenes.scene import Scene, Submesh
from navstress.sim.patch_target import SimPatchTarget
from navstress.sim.rendering import backend, path_tracer
from navstress.sim.rendering.decals import DecalProjection
from navstress.sim.rendering.ray_casting import RayCaster

MAX_DEPTH = 6
_TEXTURE_KEY = "part{}.bsdf.brdf_0.reflectance.data"
"""The front of a submesh's two-sided BSDF."""


def _tint_lamps(scene: Scene, tint: np.ndarray | None) -> Scene:
    """Returns `scene` with the emission of every switchable lamp multiplied by `tint`, in linear RGB."""
    if tint is None:
        return scene

    def tint_part(part: Submesh) -> Submesh:
        material = part.material
        if not material.lamp or material.emission is None:
            return part
        return Submesh(part.mesh, replace(material, emission=tuple(tint * material.emission)))

    objects = [replace(item, submeshes=tuple(map(tint_part, item.submeshes))) for item in scene.objects]
    lights = [
        light._replace(intensity=tuple(tint * light.intensity)) if light.lamp else light for light in scene.lights
    ]
    return replace(scene, objects=tuple(objects), lights=tuple(lights))


def _create_integrator(geometry: RayCaster) -> mi.Integrator:
    """Returns `prb`, with paths that start behind the faces of `geometry` that the camera sees through."""

    class CullingIntegrator(type(mi.load_dict({"type": "prb"}))):  # type: ignore[misc]
        def sample_rays(self, *arguments: object) -> tuple:
            rays, *others = super().sample_rays(*arguments)
            return rays if geometry.cull_normals is None else geometry.skip_culled_faces(rays), *others

    properties = mi.Properties()
    properties["max_depth"] = MAX_DEPTH
    return CullingIntegrator(properties)


class DifferentiablePathTracer:
    """Path-traces the target's scene at light level 1, differentiably with respect to the decal's texture.

    Args:
        target: The attacked objects and their scene.
        projection: The decal's projection onto them.
        samples: Samples per pixel.

    Raises:
        SetupError: If the renderer uses CUDA and PyTorch cannot.
    """

    def __init__(self, target: SimPatchTarget, projection: DecalProjection, samples: int) -> None:
        if backend.initialize_backend() == "cuda" and not torch.cuda.is_available():
            raise SetupError("The path tracer is on the GPU, which this PyTorch cannot use. Set NAVSTRESS_DEVICE=cpu.")
        self._target, self._projection, self._samples_per_pixel = target, projection, samples
        scene = _tint_lamps(target.stage.scene, target.camera_settings.tint)
        decal_object = projection.to_scene_object(torch.zeros(4, 2, 2 * len(projection.surfaces)))
        center = np.mean(list(target.bounds.values()), axis=(0, 1))
        shapes = path_tracer.build_mitsuba_shapes(replace(scene, objects=(decal_object, *scene.objects)), 1.0, center)
        integrator = _create_integrator(target.stage.ray_caster)
        self._scene = mi.load_dict(
            {"type": "scene", "integrator": integrator, **shapes}, parallel=False, optimize=False
        )
        self._texture_keys = [_TEXTURE_KEY.format(index) for index in range(len(decal_object.submeshes))]
        self._parameters = mi.traverse(self._scene)
        self._parameters.keep(self._texture_keys)

    def render(self, request: RenderRequest, texture: torch.Tensor) -> torch.Tensor:
        """Returns the H x W x 3 sRGB frame for `request`, with the 4 x H x W RGBA `texture` on the decal."""
        target = self._target
        sensor = mi.load_dict(
            path_tracer.build_mitsuba_sensor(request.pose, target.robot, target.size)
            | {"sampler": {"type": "independent"}},
            parallel=False,
        )

        @dr.wrap(source="torch", target="drjit")
        def render(*albedos: mi.TensorXf) -> mi.TensorXf:
            self._parameters.update(dict(zip(self._texture_keys, albedos, strict=True)))
            return mi.render(
                self._scene, self._parameters, sensor, seed=request.noise_seed or 0, spp=self._samples_per_pixel
            )

        device = backend.initialize_backend()
        luminance = render(*(albedo.contiguous().to(device) for albedo in self._projection.bake_albedos(texture)))
        return target.camera.apply_exposure(target.compute_exposure(request)).capture(luminance.cpu(), 0, TORCH_OPS)


@dataclass(frozen=True, eq=False)
class PathTracedView:
    """A path-traced substitute for a `DifferentiableView` in a patch optimizer."""

    tracer: DifferentiablePathTracer
    render_request: RenderRequest
    target_mask: np.ndarray
    thread_safe = False

    def render(self, texture: torch.Tensor) -> torch.Tensor:
        """Returns the H x W x 3 sRGB frame with `texture` on the decal."""
        return self.tracer.render(self.render_request, texture)
