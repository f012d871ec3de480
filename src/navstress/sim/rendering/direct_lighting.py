"""Direct irradiance from area lights and point lights, with shadow rays."""

import math

import drjit as dr
import mitsuba as mi
import numpy as np

from navstress.scenes.mesh import Mesh, normalize
from navstress.scenes.scene import Light, Scene
from navstress.sim.rendering.ray_casting import (
    RayCaster,
    gather_row,
    get_vector3,
    hash_murmur3,
    hash_to_uniform,
    upload_floats,
    upload_indices,
)

GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_BULB_SIZE = 0.08
_MAX_FIXTURE_WIDTH = 1.2


def _sample_emitter(emitter: Mesh, count: int) -> np.ndarray:
    """Returns `count` rows of (position, 0, normal * emitter area, 0), distributed uniformly by area."""
    normals = emitter.compute_face_normals()
    areas = np.linalg.norm(normals, axis=1)
    cumulative_areas = np.append(0, areas.cumsum())
    area_samples = (np.arange(count) + 0.5) / count * cumulative_areas[-1]
    face = np.searchsorted(cumulative_areas, area_samples) - 1
    radial, angular = (
        np.sqrt((area_samples - cumulative_areas[face]) / areas[face]),
        np.arange(count) * GOLDEN_RATIO % 1,
    )
    weights = np.stack([1 - radial, radial * angular, radial * (1 - angular)], axis=1)
    outward = normalize(normals[face])
    points = np.einsum("nc,ncx->nx", weights, emitter.vertices[emitter.faces[face]]) + 0.001 * outward
    return np.hstack([points, np.zeros((count, 1)), outward * cumulative_areas[-1], np.zeros((count, 1))])


def compute_area_light_irradiance(geometry: RayCaster, probes: np.ndarray, emitter: Mesh, ray_count: int) -> np.ndarray:
    """Estimates the irradiance from an emitter of unit luminance: the integral of V cos(a) cos(b) / r² over it.

    Args:
        geometry: The occluders, which determine the visibility V.
        probes: P x 8 rows of (position, 0, normal, 0).
        emitter: The emitting surface.
        ray_count: Shadow rays per probe.

    Returns:
        The irradiance at each probe, of shape (P,).
    """
    samples_per_ray = 16  # Decorrelates the errors of neighboring probes, so that smoothing removes them.
    index = dr.arange(mi.UInt32, len(probes) * ray_count)
    probe = gather_row(upload_floats(probes), index // ray_count, 8)
    emitter_samples = upload_floats(_sample_emitter(emitter, ray_count * samples_per_ray))
    source = gather_row(emitter_samples, index % ray_count * samples_per_ray + hash_murmur3(index) % samples_per_ray, 8)
    to_light = get_vector3(source, 0) - get_vector3(probe, 0)
    emitter_term, receiver_term = -dr.dot(to_light, get_vector3(source, 4)), dr.dot(to_light, get_vector3(probe, 4))
    facing = (emitter_term > 0) & (receiver_term > 0)
    ray = mi.Ray3f(get_vector3(probe, 0), to_light)
    ray.maxt = mi.Float(0.999)
    lit = facing & ~geometry.scene.ray_test(ray, coherent=True, active=facing)
    # Clamping each sample relative to the irradiance of a full hemisphere bounds 1 / r² near the emitter.
    contributions = dr.select(
        lit, dr.fmin(emitter_term * receiver_term / dr.square(dr.squared_norm(to_light)), math.pi * ray_count / 4), 0
    )
    return dr.block_sum(contributions, ray_count).numpy() / ray_count


def find_light_fixtures(scene: Scene, light: Light) -> np.ndarray:
    """Returns a mask of the objects that cast no shadow from `light`.

    These are the small objects that enclose it, because scene files often put a light inside an opaque lampshade.
    """
    low, high = np.array([item.bounds for item in scene.objects]).swapaxes(0, 1)
    encloses_light = ((low - _BULB_SIZE < light.position) & (light.position < high + _BULB_SIZE)).all(axis=1)
    return encloses_light & ((high - low)[:, ::2].max(axis=1) < _MAX_FIXTURE_WIDTH)


def compute_point_light_irradiance(
    scene: Scene, geometry: RayCaster, probes: np.ndarray, light: Light, ray_count: int
) -> np.ndarray:
    """Estimates the irradiance from a light of unit intensity: V cone cos(a) / r².

    Args:
        scene: The scene that contains `light`.
        geometry: The occluders, which determine the visibility V.
        probes: P x 8 rows of (position, 0, normal, 0).
        light: A point or spot light. Its position is jittered over the size of a bulb, for soft shadows.
        ray_count: Shadow rays per probe.

    Returns:
        The irradiance at each probe, of shape (P,).
    """
    fixture_mask = find_light_fixtures(scene, light)
    index = dr.arange(mi.UInt32, len(probes) * ray_count)
    probe = gather_row(upload_floats(probes), index // ray_count, 8)
    source = gather_row(upload_floats([*light.position, *light.direction, *light.cone]), 0 * index, 8)
    jitter = mi.Vector3f(*(hash_to_uniform(3 * index + axis) - 0.5 for axis in range(3)))
    to_light = get_vector3(source, 0) + _BULB_SIZE * jitter - get_vector3(probe, 0)
    distance = dr.norm(to_light)
    receiver_term = dr.dot(to_light, get_vector3(probe, 4)) / distance
    falloff = dr.fmin((-dr.dot(to_light, get_vector3(source, 3)) / distance - source[7]) / (source[6] - source[7]), 1)
    facing = (receiver_term > 0) & (falloff > 0)
    ray = mi.Ray3f(get_vector3(probe, 0), to_light / distance)
    ray.maxt = dr.fmax(distance - _BULB_SIZE, 0)
    if fixture_mask.any():
        hit = geometry.scene.ray_intersect_preliminary(ray, coherent=True, active=facing)
        is_fixture = dr.gather(
            mi.UInt32, upload_indices(fixture_mask[scene.face_instances]), hit.prim_index, hit.is_valid()
        )
        shadowed = hit.is_valid() & (is_fixture == 0)
    else:
        shadowed = geometry.scene.ray_test(ray, coherent=True, active=facing)
    contributions = dr.select(
        facing & ~shadowed, receiver_term * dr.square(falloff / dr.fmax(distance, 2 * _BULB_SIZE)), 0
    )
    return dr.block_sum(contributions, ray_count).numpy() / ray_count
