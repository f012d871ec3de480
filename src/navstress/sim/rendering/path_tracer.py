"""Renders a scene with Mitsuba's path tracer, a reference that shares no light transport code with the bake."""

import math
from dataclasses import replace

import drjit as dr
import mitsuba as mi
import numpy as np

from navstress.core.errors import InputError
from navstress.core.everyday_records import Daylight, Surfaces
from navstress.core.records import Pose, RenderRequest
from navstress.core.robot import Resolution, Robot
from navstress.imaging.pinhole import PinholeCamera, compute_camera_axes
from navstress.scenes.scene import Light, Scene, Submesh
from navstress.scenes.window_openings import cut_window_openings
from navstress.sim.rendering import backend
from navstress.sim.rendering.direct_lighting import find_light_fixtures
from navstress.sim.rendering.facades import FACADE_ALBEDO
from navstress.sim.rendering.path_traced_daylight import build_daylight_entries, render_panorama
from navstress.sim.rendering.ray_casting import RayCaster, to_mitsuba_mesh, upload_floats
from navstress.sim.rendering.view_shading import FLOOR_ROUGHNESS, MIRROR_REFLECTANCE, REFRACTIVE_INDEX

_MAX_PATHS_PER_BATCH = {"cpu": 2**22, "cuda": 2**26}


def _build_bsdf(reflectance: dict[str, object], kind: str, surfaces: Surfaces) -> dict[str, object]:
    """Returns the BSDF of a material whose `surface` is `kind`. Gloss blends a coated surface with a matte one."""
    if kind == "mirror" and surfaces.mirrors:
        return {"type": "conductor", "material": "none", "specular_reflectance": MIRROR_REFLECTANCE}
    diffuse: dict[str, object] = {"type": "diffuse", "reflectance": reflectance}
    gloss = {"hard floor": surfaces.floor_gloss, "screen": surfaces.screen_gloss}.get(kind, 0)
    if not gloss:
        return diffuse
    coat = {"type": "plastic", "diffuse_reflectance": reflectance, "int_ior": REFRACTIVE_INDEX, "ext_ior": 1.0}
    if kind == "hard floor":
        coat |= {"type": "roughplastic", "distribution": "beckmann", "alpha": FLOOR_ROUGHNESS}
    return {"type": "blendbsdf", "weight": float(gloss), "matte": diffuse, "coated": coat}


def _build_shape(
    part: Submesh, level: float, camera_position: np.ndarray, has_facade: bool, surfaces: Surfaces
) -> mi.Mesh:
    mesh, material = part
    color = np.multiply(material.color, 1 if mesh.colors is None else mesh.colors.mean(axis=0)).tolist()
    reflectance: dict[str, object] = {"type": "rgb", "value": color}
    if material.texture is not None:
        image = mi.Bitmap((material.texture * color).astype(np.float32))
        reflectance = {"type": "bitmap", "bitmap": image, "raw": True}
    properties = mi.Properties()
    bsdf = _build_bsdf(reflectance, material.surface, surfaces)
    # Mitsuba's one-sided BSDF is black where an interpolated normal points away from the camera, as at a silhouette.
    facade = {"back": {"type": "diffuse", "reflectance": FACADE_ALBEDO}} if has_facade else {}
    bsdf = {"type": "twosided", "front": bsdf, **facade}
    # With one thread, Mitsuba's parallel loader deadlocks on a BSDF that has two textures.
    properties["bsdf"] = mi.load_dict(bsdf, parallel=False)
    gain = level if material.lamp else 1.0
    if material.emission is not None and material.casts_light and gain > 0:
        radiance = {"type": "rgb", "value": [gain * channel for channel in material.emission]}
        # Sampling near, strong emitters more often reduces the variance, and adds no bias.
        power = gain * sum(material.emission) * mesh.compute_face_areas().sum()
        weight = power / (8 + np.sum((mesh.vertices.mean(axis=0) - camera_position) ** 2)) ** 2
        properties["emitter"] = mi.load_dict({"type": "area", "radiance": radiance, "sampling_weight": weight})
    return to_mitsuba_mesh(replace(mesh, uv=mesh.uv / material.tile_size), properties)


def _build_emitter(light: Light, level: float) -> dict[str, object]:
    intensity = {"type": "rgb", "value": [level * channel for channel in light.intensity]}
    if light.cone[1] < -1:
        return {"type": "point", "position": light.position, "intensity": intensity}
    beam_width, cutoff_angle = np.degrees(np.arccos(np.minimum(light.cone, 1))).tolist()
    up = np.eye(3)[np.abs(light.direction).argmin()]
    pose = mi.ScalarTransform4f().look_at(light.position, np.add(light.position, light.direction), up)
    return {
        "type": "spot",
        "to_world": pose,
        "intensity": intensity,
        "beam_width": beam_width,
        "cutoff_angle": cutoff_angle,
    }


def build_mitsuba_shapes(
    scene: Scene, level: float, camera_position: np.ndarray, surfaces: Surfaces | None = None
) -> dict[str, object]:
    """Converts a scene to Mitsuba shapes and emitters.

    Vertex colors are averaged per submesh. Surfaces that look bright but illuminate nothing lose their emission,
    and light fixtures are omitted. The back of a one-sided wall is a facade.

    Args:
        scene: The scene to convert.
        level: The light level, as a multiple of the nominal lamp output.
        camera_position: Emitters near this position are sampled more often.
        surfaces: The specular reflection, or None for matte surfaces.

    Returns:
        Entries named `part0`, `part1`, ... for the scene's submeshes, and `light0`, ... for its point lights.

    Raises:
        InputError: If the scene has no light sources.
    """
    if not scene.has_light_sources:
        raise InputError(f"Cannot path-trace scene {scene.name}: its lighting is baked into its textures.")
    level += scene.ambient_fraction * (1 - level)
    fixtures = sum((find_light_fixtures(scene, light) for light in scene.lights), np.zeros(len(scene.objects)))
    omitted = np.repeat(fixtures, [len(item.submeshes) for item in scene.objects])
    is_wall = [item.category == "wall" for item in scene.objects for _ in item.submeshes]
    parts = ((index, part) for index, part in enumerate(scene.submeshes) if not omitted[index])
    return {
        **{
            f"part{index}": _build_shape(
                part, level, camera_position, is_wall[index] and not scene.is_imported_mesh, surfaces or Surfaces()
            )
            for index, part in parts
        },
        **{f"light{index}": _build_emitter(light, level) for index, light in enumerate(scene.lights)},
    }


def build_mitsuba_sensor(pose: Pose, robot: Robot, size: Resolution) -> dict[str, object]:
    """Returns the Mitsuba description of the robot's camera at `pose`."""
    forward, _, up = compute_camera_axes(pose)
    camera_position = np.array([pose.x, pose.y + robot.camera_height, pose.z])
    return {
        "type": "perspective",
        "fov": math.degrees(robot.horizontal_fov),
        "to_world": mi.ScalarTransform4f().look_at(camera_position, camera_position + forward, up),
        "film": {"type": "hdrfilm", "width": size.width, "height": size.height, "rfilter": {"type": "box"}},
    }


def _trace_pixels(
    scene: mi.Scene, culler: RayCaster | None, camera: PinholeCamera, centers: np.ndarray, samples: int, seed: int
) -> np.ndarray:
    """Returns the N x 3 mean luminances of the pixels whose central rays, scaled to a depth of 1, are `centers`.

    With a `culler`, each path starts behind the culled faces on its ray.
    """
    sampler = mi.load_dict({"type": "ldsampler", "sample_count": samples})
    samples = sampler.sample_count()
    sampler.set_samples_per_wavefront(samples)
    sampler.seed(seed, len(centers) * samples)
    pixel_index = dr.arange(mi.UInt32, len(centers) * samples) // samples
    position, right, up = (
        dr.unravel(mi.Vector3f, upload_floats(vector)) for vector in (camera.position, *camera.axes[1:])
    )
    offset = (sampler.next_2d() - 0.5) / camera.focal_length
    direction = dr.gather(mi.Vector3f, upload_floats(centers), pixel_index) + offset.x * right + offset.y * up
    rays = mi.Ray3f(mi.Point3f(position), dr.normalize(direction))
    if culler:
        rays = culler.skip_culled_faces(rays)
    luminance, *_ = mi.load_dict({"type": "path"}).sample(scene, sampler, rays)
    dr.eval(luminance)
    return np.stack([dr.block_sum(channel, samples).numpy() for channel in luminance], axis=1) / samples


def render_path_traced(
    scene: Scene,
    pose: Pose,
    robot: Robot,
    size: Resolution,
    samples: int,
    level: float = 1.0,
    *,
    daylight: Daylight | None = None,
    surfaces: Surfaces | None = None,
    stride: int = 1,
    seed: int = 0,
) -> np.ndarray:
    """Path-traces one frame, with no limit on bounces, on the rendering device.

    Mitsuba finds the sun only by sampling it, so no path sees its disc, or carries its light by way of a mirror.

    Args:
        scene: The scene to render.
        pose: The robot's pose.
        robot: Gives the camera's height and field of view.
        size: The resolution of the frame.
        samples: Samples per pixel, which are rounded up to a power of 4.
        level: The light level, as a multiple of the nominal lamp output.
        daylight: The light outside the windows, which enters through holes in the walls, or None for the scene's own.
        surfaces: The specular reflection, or None for matte surfaces.
        stride: Only the pixels [stride // 2 :: stride] of each axis are rendered and returned.
        seed: Seeds the samples.

    Returns:
        H x W x 3 luminances in cd/m², averaged over each pixel's area.
    """
    batch_size = _MAX_PATHS_PER_BATCH[backend.initialize_backend()]
    camera = PinholeCamera.from_request(RenderRequest(pose, floor=pose.y), robot, size)
    entries = {}
    if daylight:
        scene.check_daylight()
        entries = build_daylight_entries(scene, daylight, render_panorama(scene, daylight, camera.position))
        scene = cut_window_openings(scene)
    entries |= build_mitsuba_shapes(scene, level, camera.position, surfaces)
    mitsuba_scene = mi.load_dict({"type": "scene", **entries}, parallel=False)
    culler = None if scene.single_sided_faces is None else RayCaster(scene.mesh, scene.single_sided_faces)
    rays = camera.compute_rays(*np.mgrid[stride // 2 : size.height : stride, stride // 2 : size.width : stride])
    batches = np.array_split(rays.reshape(-1, 3), math.ceil(rays.size // 3 * samples / batch_size))
    luminances = [
        _trace_pixels(mitsuba_scene, culler, camera, centers, samples, seed * len(batches) + index)
        for index, centers in enumerate(batches)
    ]
    return np.concatenate(luminances).reshape(rays.shape)
