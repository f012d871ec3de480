"""Bakes diffuse lighting at a scene's light probes, separately for each lamp and for ambient light.

Irradiance satisfies E = D + F (albedo * E). D is the direct irradiance, sampled on each emitter with shadow rays.
F[i, j] is the form factor: the fraction of probe i's cosine-weighted hemisphere that probe j covers.
F is independent of the light sources, so one set of rays serves every lamp and every bounce.
"""

import hashlib
import inspect
import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import drjit as dr
import mitsuba as mi
import numba
import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from navstress.scenes.scene import Color, Material, Scene, Submesh
from navstress.sim.rendering import backend
from navstress.sim.rendering.array_cache import load_or_compute_arrays
from navstress.sim.rendering.direct_lighting import (
    GOLDEN_RATIO,
    compute_area_light_irradiance,
    compute_point_light_irradiance,
)
from navstress.sim.rendering.light_probes import LightProbes
from navstress.sim.rendering.ray_casting import (
    RayCaster,
    gather_row,
    get_vector3,
    hash_to_uniform,
    upload_floats,
    upload_indices,
)

HEMISPHERE_RAYS = 48
VISIBILITY_TEST_RAYS = 2
SHADOW_RAYS = 24
BOUNCES = 6
SMOOTHING_PASSES = 6
MIN_ALBEDO = 0.004


def get_base_color(material: Material) -> np.ndarray:
    """Returns the linear RGB color, clamped above zero so that emission can be stored as incident light."""
    return np.maximum(material.color, MIN_ALBEDO)


def normalize_rows(weights: sparse.csr_array) -> sparse.csr_array:
    """Returns `weights` scaled so that each nonzero row sums to 1."""
    return sparse.diags_array(1 / np.maximum(weights.sum(axis=1), 1e-9)).astype(np.float32) @ weights


def _pack_probe_rows(probes: LightProbes, adjacency: sparse.csr_array) -> np.ndarray:
    """Returns P x 8 rows of (position, 0, normal, 0), offset from the surface and away from concave corners."""
    inward = 0.1 * (normalize_rows(adjacency) @ probes.points - probes.points)
    inward -= probes.normals * np.minimum((inward * probes.normals).sum(axis=1, keepdims=True), 0)
    padding = np.zeros((len(probes.points), 1))
    return np.hstack([probes.points + inward + 0.0008 * probes.normals, padding, probes.normals, padding]).astype(
        np.float32
    )


def _cast_hemisphere_rays(geometry: RayCaster, probes: LightProbes, probe_rows: np.ndarray) -> np.ndarray:
    """Returns the probe that each ray hits, P x rays: -1 for a miss, -2 for the back of a one-sided face."""
    index = dr.arange(mi.UInt32, len(probe_rows) * HEMISPHERE_RAYS)
    probe_index, sample = index // HEMISPHERE_RAYS, mi.Float(index % HEMISPHERE_RAYS)
    probe = gather_row(upload_floats(probe_rows), probe_index, 8)
    # A Fibonacci spiral on the unit disk, with a random offset per probe, projected onto the hemisphere.
    area = (sample + hash_to_uniform(2 * probe_index)) / HEMISPHERE_RAYS
    sin, cos = dr.sincos(2 * math.pi * (sample * GOLDEN_RATIO + hash_to_uniform(2 * probe_index + 1)))
    local = mi.Vector3f(dr.sqrt(area) * cos, dr.sqrt(area) * sin, dr.sqrt(1 - area))
    direction = mi.Frame3f(get_vector3(probe, 4)).to_world(local)
    hit = geometry.scene.ray_intersect_preliminary(mi.Ray3f(get_vector3(probe, 0), direction))

    face = dr.select(hit.is_valid(), hit.prim_index, 0)
    corner_sample = hash_to_uniform(index ^ 0x9E3779B9)
    # Each corner of the face is chosen with a probability equal to its barycentric weight.
    other_corner = dr.select(corner_sample < hit.prim_uv.x + hit.prim_uv.y, 2, mi.UInt32(0))
    corner = dr.select(corner_sample < hit.prim_uv.x, mi.UInt32(1), other_corner)
    corner_probes = upload_indices(probes.vertex_probe_indices[0][geometry.mesh.faces])
    front_probe = mi.Int32(dr.gather(mi.UInt32, corner_probes, 3 * face + corner))
    is_back_face = (
        dr.dot(dr.gather(mi.Vector3f, upload_floats(geometry.mesh.compute_face_normals()), face), direction) > 0
    )
    back_probe = front_probe + len(probe_rows) // 2 if len(probes.vertex_probe_indices) == 2 else -2
    return (
        dr.select(hit.is_valid(), dr.select(is_back_face, back_probe, front_probe), -1)
        .numpy()
        .reshape(-1, HEMISPHERE_RAYS)
    )


# Not parallel: Numba's threads would reset the OpenMP thread count that the agent's PyTorch also uses.
@numba.njit(cache=True, fastmath=True)
def _propagate_bounce(hit_probes: np.ndarray, outgoing: np.ndarray) -> np.ndarray:
    """Returns F @ `outgoing`. Rays that hit a back face start inside other geometry, and are excluded."""
    incoming = np.zeros_like(outgoing)
    for probe in range(len(hit_probes)):
        total = incoming[probe]
        ray_count = 0
        for hit_probe in hit_probes[probe]:
            ray_count += hit_probe != -2
            if hit_probe >= 0:
                for channel in range(len(total)):
                    total[channel] += outgoing[hit_probe, channel]
        total /= max(ray_count, 1)
    return incoming


def compute_mean_albedo(part: Submesh) -> np.ndarray:
    """Returns the linear RGB albedo of `part`, averaged over its texture and vertex colors."""
    albedo = get_base_color(part.material) * part.material.mean_texel
    return albedo if part.mesh.colors is None else albedo * part.mesh.colors.mean(axis=0)


class LightSource(NamedTuple):
    """An area light or a point light.

    Attributes:
        column: Its column in the baked lighting.
        strength: Its RGB luminance or intensity.
        position: Its center, in meters.
        compute_irradiance: Maps probe rows and `ray_count` to the irradiance per unit of `strength`.
    """

    column: int
    strength: Color
    position: ArrayLike
    compute_irradiance: Callable[..., np.ndarray]


def list_light_sources(scene: Scene, geometry: RayCaster) -> Iterator[LightSource]:
    """Yields the sources of `scene`, whose shadows `geometry` casts."""
    for mesh, material in scene.submeshes:
        if material.emission is not None and material.casts_light:
            irradiance = partial(compute_area_light_irradiance, geometry, emitter=mesh)
            yield LightSource(
                _get_lamp_column(scene, material.lamp), material.emission, mesh.vertices.mean(axis=0), irradiance
            )
    for light in scene.lights:
        irradiance = partial(compute_point_light_irradiance, scene, geometry, light=light)
        yield LightSource(_get_lamp_column(scene, light.lamp), light.intensity, light.position, irradiance)


def _get_lamp_column(scene: Scene, lamp: str | None) -> int:
    return scene.lamps.index(lamp) + 1 if lamp else 0


def sum_remaining_bounces(previous: np.ndarray, bounce: np.ndarray) -> np.ndarray:
    """Returns the sum of the bounces after `previous` and `bounce`, which are two consecutive ones.

    Later bounces keep their distribution and decay by a constant ratio, so their sum is a geometric series.
    """
    ratio = np.minimum(bounce.sum(axis=0) / np.maximum(previous.sum(axis=0), 1e-9), 0.9)
    return bounce * ratio / (1 - ratio)


class RadiositySolver:
    """Solves for the irradiance at the light probes of `scene`, whose ray caster is `geometry`.

    Attributes:
        adjacency: The P x P matrix of `LightProbes.build_adjacency`.
        probe_rows: P x 8 rows of (position, 0, normal, 0).
        hit_probes: The probe that each ray hits, P x rays: -1 for a miss, -2 for the back of a one-sided face.
        albedo: The P x 3 mean albedo of each probe's submesh.
    """

    def __init__(self, scene: Scene, geometry: RayCaster, probes: LightProbes) -> None:
        self._scene = scene
        self.adjacency = probes.build_adjacency(scene.mesh.faces)
        self.probe_rows = _pack_probe_rows(probes, self.adjacency)
        self.hit_probes = _cast_hemisphere_rays(geometry, probes, self.probe_rows)
        albedos = np.array([compute_mean_albedo(part) for part in scene.submeshes], np.float32)
        self.albedo = albedos[probes.submesh_indices]

    def find_lit_probes(self, test_irradiance: np.ndarray) -> np.ndarray:
        """Returns the indices of the probes within two edges of one whose `test_irradiance` is nonzero.

        Most probes are in other rooms, so this cheap visibility test selects those that get the full ray count.
        """
        return np.flatnonzero(self.adjacency @ (self.adjacency @ test_irradiance))

    def find_exposed_probes(self, direct: np.ndarray) -> np.ndarray:
        """Returns a mask of the probes outside other geometry. With two-sided faces, `direct` is the only evidence."""
        if not self._scene.is_imported_mesh:
            return (self.hit_probes == -2).mean(axis=1) < 0.5
        brightness = direct_brightness = direct.sum(axis=1, keepdims=True)
        for _ in range(3):
            brightness = direct_brightness + 0.6 * _propagate_bounce(self.hit_probes, brightness)
        return (brightness >= 0.1 * (normalize_rows(self.adjacency) @ brightness))[:, 0]

    def build_blur(self, exposed: np.ndarray) -> sparse.csr_array:
        """Returns the P x P matrix that averages each probe's neighbors, nearly ignoring those not in `exposed`."""
        return normalize_rows(self.adjacency @ sparse.diags_array(np.where(exposed, 1, 1e-4).astype(np.float32)))

    def solve(self, direct: np.ndarray, exposed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the smoothed direct irradiance and the indirect irradiance, in the shape of `direct`.

        Args:
            direct: The direct RGB irradiance from each source, of shape (P, 3 * sources).
            exposed: The result of `find_exposed_probes`.
        """
        # A probe inside other geometry would darken visible faces, so it takes the mean light of its neighbors.
        blur = self.build_blur(exposed)
        direct = direct + np.where(exposed, 0.5, 1).astype(np.float32)[:, None] * (blur @ direct - direct)
        albedo = np.tile(self.albedo, direct.shape[1] // 3)
        indirect, bounce = np.zeros_like(direct), direct
        for _ in range(BOUNCES):
            previous, bounce = bounce, blur @ _propagate_bounce(self.hit_probes, albedo * bounce)
            indirect += bounce
        indirect += sum_remaining_bounces(previous, bounce)
        for _ in range(SMOOTHING_PASSES):
            indirect = blur @ indirect
        return direct, indirect


def _compute_irradiance(scene: Scene, geometry: RayCaster, probes: LightProbes) -> np.ndarray:
    solver = RadiositySolver(scene, geometry, probes)
    rows = solver.probe_rows
    direct = np.zeros((len(rows), 1 + len(scene.lamps), 3), np.float32)
    for column, strength, _, irradiance in list_light_sources(scene, geometry):
        lit_indices = solver.find_lit_probes(irradiance(rows, ray_count=VISIBILITY_TEST_RAYS))
        if len(lit_indices):
            direct[lit_indices, column] += np.outer(irradiance(rows[lit_indices], ray_count=SHADOW_RAYS), strength)
    channels = direct.reshape(len(rows), -1)
    smoothed, indirect = solver.solve(channels, solver.find_exposed_probes(channels))
    return (smoothed + indirect).reshape(len(rows), -1, 3)


def apply_ambient_fraction(scene: Scene, light: np.ndarray) -> None:
    """Moves `scene.ambient_fraction` of the lamps' columns of `light` to its ambient column, in place."""
    light[:, 0] += scene.ambient_fraction * light[:, 1:].sum(axis=1)
    light[:, 1:] *= 1 - scene.ambient_fraction


def bake_lighting(scene: Scene, geometry: RayCaster) -> np.ndarray:
    """Computes direct, indirect and emitted light at every light probe.

    Args:
        scene: The scene to bake.
        geometry: The ray caster for `scene.mesh`.

    Returns:
        A float32 array of shape (probes, 1 + lamps, 3): the RGB luminance of a surface of albedo 1, in cd/m², under
        ambient light and then under each lamp.
    """
    probes = LightProbes.from_scene(scene)
    emitted = np.zeros((len(scene.submeshes), 1 + len(scene.lamps), 3), np.float32)
    for part_emission, (_, material) in zip(emitted, scene.submeshes, strict=True):
        if material.emission is not None:
            part_emission[_get_lamp_column(scene, material.lamp)] = material.emission / get_base_color(material)
    light = emitted[probes.submesh_indices]
    if scene.has_light_sources:
        light = (_compute_irradiance(scene, geometry, probes) / np.pi + light).astype(np.float32)
    apply_ambient_fraction(scene, light)
    return light


def compute_cache_key(scene: Scene, *definitions: Callable[..., object]) -> str:
    """Returns a hash of all inputs of the bake, including its source code and the files of `definitions`."""
    # The source files are located through their definitions, so a renamed file is followed and a missing one raises.
    own_definitions: list[Callable[..., object]] = [
        bake_lighting,
        compute_point_light_irradiance,
        LightProbes,
        RayCaster,
    ]
    code = b"".join(Path(inspect.getfile(item)).read_bytes() for item in [*own_definitions, *definitions])
    settings = backend.initialize_backend(), scene.lights, scene.windows, scene.is_imported_mesh, scene.ambient_fraction
    key = hashlib.sha256(code + repr(settings).encode())
    for array in (scene.mesh.vertices, scene.mesh.normals, scene.mesh.faces, scene.face_instances):
        key.update(array.tobytes())
    for part in scene.submeshes:
        material = part.material
        appearance = (
            compute_mean_albedo(part).tolist(),
            material.color,
            material.emission,
            material.lamp,
            material.casts_light,
        )
        key.update(repr((len(part.mesh.vertices), appearance)).encode())
    return key.hexdigest()[:32]


def load_or_bake_lighting(scene: Scene, geometry: RayCaster) -> np.ndarray:
    """Returns the result of `bake_lighting`, cached on disk. Concurrent processes wait for the one that computes it."""
    return load_or_compute_arrays(f"{compute_cache_key(scene)}.bake", lambda: [bake_lighting(scene, geometry)])[0]
