"""The first bounce of sunlight, from virtual point lights (instant radiosity; Keller, 1997)."""

import math
from collections.abc import Sequence

import drjit as dr
import mitsuba as mi
import numpy as np

from navstress.scenes.scene import Window
from navstress.sim.rendering.ray_casting import (
    RayIntersections,
    gather_row,
    get_vector3,
    hash_murmur3,
    upload_floats,
    upload_indices,
)
from navstress.sim.rendering.surface_tracer import SurfaceTracer
from navstress.sim.rendering.window_lighting import compute_window_points, find_sunlit_windows, trace_sunlight

_MAX_PHOTONS_PER_WINDOW = 1024
_DISKS_PER_PATCH = 64
_PLASTIC_NUMBER = 1.324717957244746
_PHOTON_COORDINATES = (0.5 + np.arange(_MAX_PHOTONS_PER_WINDOW)[:, None] / _PLASTIC_NUMBER ** np.array([1, 2])) % 1
"""The R2 low-discrepancy sequence, in which any run of consecutive points covers the unit square evenly."""


class SunPhotons:
    """Photons of a sun of unit illuminance, from the windows that face it to the first surface that they hit.

    Args:
        tracer: The scene's surfaces.
        windows: The scene's windows, of which at least one faces the sun.
        sun_direction: The unit vector toward the sun.
        photon_count: The number of photons per window, at most the default.

    Attributes:
        origins: N x 3 positions on the windows.
        distances: The length of each photon's path, or 0 if it is blocked outdoors.
        faces: The face that each photon hits, or -1.
        flux: The flux of each photon, in lumens per lux of the sun.
        window_indices: The indices of the sunlit windows.
        rows: N x 16 rows of (position, normal, albedo times the beam's area, the sunlit area, zeros) at the hits.
        patch_centers: The mean position that each sunlit window's photons hit.
    """

    def __init__(
        self,
        tracer: SurfaceTracer,
        windows: Sequence[Window],
        sun_direction: np.ndarray,
        photon_count: int = _MAX_PHOTONS_PER_WINDOW,
    ) -> None:
        self._geometry, self._photon_count = tracer.geometry, photon_count
        self._is_lit = find_sunlit_windows(windows, sun_direction)
        self.window_indices = np.flatnonzero(self._is_lit)
        windows = [windows[index] for index in self.window_indices.tolist()]
        origins = np.array([compute_window_points(window, _PHOTON_COORDINATES[:photon_count]) for window in windows])
        hits = RayIntersections(*map(np.ravel, trace_sunlight(tracer.geometry, windows, origins, sun_direction)))
        self.origins, self.distances, self.faces = origins.reshape(-1, 3), hits.distance, hits.face
        beam_areas = np.repeat([window.area * sun_direction @ window.normal for window in windows], photon_count)
        self.flux = beam_areas / photon_count
        points, normals, albedo = tracer.get_surfaces(self.origins, -sun_direction, hits)
        self.patch_centers = points.reshape(len(windows), -1, 3).mean(axis=1)
        patch_areas = beam_areas / np.maximum(normals @ sun_direction, 0.2)
        self.rows = np.column_stack(
            [points, normals, albedo * beam_areas[:, None], patch_areas, np.zeros((len(points), 6))]
        )

    def compute_bounce_irradiance(self, probes: np.ndarray, pairs: np.ndarray, ray_count: int) -> np.ndarray:
        """Estimates the irradiance after one bounce: the sum of V albedo flux cos(a) cos(b) / (pi r² + A).

        A is a fixed fraction of the sunlit area. It makes each photon a disk, which bounds the term at r = 0.

        Args:
            probes: P x 8 rows of (position, 0, normal, 0).
            pairs: 2 x M indices of a probe and of a window whose sunlight can reach it in one bounce.
            ray_count: Shadow rays per pair.

        Returns:
            P x 3 RGB irradiances per lux of the sun.
        """
        probe_indices, window_indices = pairs[:, self._is_lit[pairs[1]]]
        if not len(probe_indices):
            return np.zeros((len(probes), 3), np.float32)
        first_photons = (np.cumsum(self._is_lit) - 1)[window_indices] * self._photon_count
        index = dr.arange(mi.UInt32, len(probe_indices) * ray_count)
        pair_index = index // ray_count
        probe_index = dr.gather(mi.UInt32, upload_indices(probe_indices), pair_index)
        probe = gather_row(upload_floats(probes), probe_index, 8)
        photon_index = (hash_murmur3(probe_index) + index % ray_count) % self._photon_count
        photon_index += dr.gather(mi.UInt32, upload_indices(first_photons), pair_index)
        photon = gather_row(upload_floats(self.rows), photon_index, 16)
        to_photon = get_vector3(photon, 0) - get_vector3(probe, 0)
        photon_term = -dr.dot(to_photon, get_vector3(photon, 3))
        receiver_term = dr.dot(to_photon, get_vector3(probe, 4))
        facing = (photon_term > 0) & (receiver_term > 0) & (photon[6] > 0)
        ray = mi.Ray3f(get_vector3(probe, 0), to_photon)
        ray.maxt = mi.Float(0.999)
        is_visible = facing & ~self._geometry.scene.ray_test(ray, coherent=True, active=facing)
        squared_distance = dr.squared_norm(to_photon)
        disk_term = math.pi * squared_distance + photon[9] / _DISKS_PER_PATCH
        weight = dr.select(is_visible, photon_term * receiver_term / (squared_distance * disk_term), 0)
        contributions = [weight * photon[6 + channel] for channel in range(3)]
        dr.eval(contributions)
        sums = (dr.block_sum(values, ray_count).numpy() for values in contributions)
        return np.stack([np.bincount(probe_indices, values, len(probes)) for values in sums], 1) / ray_count
