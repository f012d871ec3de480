"""Bakes the terms from which any `Daylight` is mixed.

The sky, the scenery and the blinds are baked at every probe, like lamps. The sun moves, so the bake holds only the
transfer of its light: probes are clustered into receivers, at which the shadows of the first bounce are sampled, and
into larger patches, between which later bounces propagate.
"""

from typing import NamedTuple

import numba
import numpy as np
from scipy import sparse

from navstress.scenes.scene import Scene
from navstress.sim.rendering.array_cache import load_or_compute_arrays
from navstress.sim.rendering.light_baking import (
    SHADOW_RAYS,
    VISIBILITY_TEST_RAYS,
    RadiositySolver,
    compute_cache_key,
    normalize_rows,
    sum_remaining_bounces,
)
from navstress.sim.rendering.light_probes import LightProbes
from navstress.sim.rendering.ray_casting import RayCaster
from navstress.sim.rendering.sun_disks import SunDisks
from navstress.sim.rendering.sun_photons import SunPhotons
from navstress.sim.rendering.window_lighting import (
    compute_window_irradiance,
    compute_window_light,
    find_frame_probes,
    list_source_columns,
)

_MAX_GAP, _MIN_COVERED_FRACTION = 0.04, 0.8
_RECEIVER_SIZES = (0.4, 0.55, 0.75, 1.0, 1.5, 2.5)
_MAX_RECEIVERS = 6000
_RECEIVERS_PER_PATCH_SIDE = 3
_BRIGHTNESS_RATIO = 4
"""Probes whose indirect light differs by more than this factor are in different clusters."""
_MIN_RELATIVE_BRIGHTNESS = 1e-3
_MIN_LIT_FRACTION = 0.005
_INTERPOLATION_PASSES = 4
_MIN_INTERPOLATION_WEIGHT = 0.02
_MAX_DETAIL_GAIN = 3.0
_PATCH_BOUNCES = 4


@numba.njit(cache=True, nogil=True)
def _sum_rows(row_starts: np.ndarray, columns: np.ndarray, weights: np.ndarray, colors: np.ndarray) -> np.ndarray:
    product = np.empty((len(row_starts) - 1, 3), np.float32)
    for row in range(len(product)):
        red = green = blue = np.float32(0)
        for entry in range(np.uint64(row_starts[row]), np.uint64(row_starts[row + 1])):
            weight, column = weights[entry], np.uint64(columns[entry])
            red += weight * colors[column, 0]
            green += weight * colors[column, 1]
            blue += weight * colors[column, 2]
        product[row, 0], product[row, 1], product[row, 2] = red, green, blue
    return product


def _multiply_colors(matrix: sparse.csr_array, colors: np.ndarray) -> np.ndarray:
    """Returns `matrix @ colors` for N x 3 float32 `colors`, for which SciPy's general loop is slower."""
    return _sum_rows(matrix.indptr, matrix.indices, matrix.data, colors)


class DaylightBake(NamedTuple):
    """The daylight terms of a scene with P probes, Q receivers and C patches.

    Attributes:
        basis: 3 x sources x P luminances at albedo 1, per unit of `OutdoorLight.compute_source_luminances`.
        probe_rows: P x 8 rows of (position, 0, normal, 0).
        receiver_rows: Q such rows.
        face_receivers: Sides x faces indices of the nearest receiver, or -1.
        patch_albedo: C x 3 mean albedos.
        patch_areas: In square meters.
        pairs: 2 x M indices of a receiver and of a window that lights a surface in its view.
        gathering: Q x C form factors.
        patch_form_factors: C x C form factors.
        interpolation: P x Q weights from the receivers to the probes.
    """

    basis: np.ndarray
    probe_rows: np.ndarray
    receiver_rows: np.ndarray
    face_receivers: np.ndarray
    patch_albedo: np.ndarray
    patch_areas: np.ndarray
    pairs: np.ndarray
    gathering: sparse.csr_array
    patch_form_factors: sparse.csr_array
    interpolation: sparse.csr_array

    def compute_sun_bounces(self, geometry: RayCaster, photons: SunPhotons, sun_lux: np.ndarray) -> np.ndarray:
        """Returns the P x 3 luminances at albedo 1 from all bounces of `photons`, for the RGB illuminance `sun_lux`."""
        receivers, windows = self.pairs[:, np.isin(self.pairs[1], photons.window_indices)]
        pairs = np.stack([receivers, np.searchsorted(photons.window_indices, windows)])
        disks = SunDisks.from_photons(photons, sun_lux / np.pi)
        light = disks.compute_irradiance(geometry, self.probe_rows, self.receiver_rows, pairs, self.interpolation)
        total = bounce = self.patch_albedo * self._distribute_flux(geometry, photons, sun_lux / np.pi)
        for _ in range(_PATCH_BOUNCES):
            previous, bounce = bounce, self.patch_albedo * _multiply_colors(self.patch_form_factors, bounce)
            total = total + bounce
        total += sum_remaining_bounces(previous, bounce)
        light += _multiply_colors(self.interpolation, _multiply_colors(self.gathering, total))
        return light

    def _distribute_flux(self, geometry: RayCaster, photons: SunPhotons, sun_lux: np.ndarray) -> np.ndarray:
        """Returns the C x 3 irradiances from the first bounce. Unlike the disks, form factors conserve its energy."""
        first, second, third = geometry.mesh.vertices[geometry.mesh.faces[photons.faces].T]
        is_back_face = (np.cross(second - first, third - first) * photons.rows[:, 3:6]).sum(axis=1) < 0
        receivers = self.face_receivers[-is_back_face.astype(int), photons.faces]
        fluxes = photons.rows[:, 6:9] * (sun_lux * len(photons.window_indices) / len(receivers))
        is_valid = receivers >= 0
        return (self.gathering[receivers[is_valid]].T @ fluxes[is_valid] / self.patch_areas[:, None]).astype(np.float32)


def _bake_window_light(scene: Scene, geometry: RayCaster, solver: RadiositySolver) -> tuple[np.ndarray, np.ndarray]:
    """Returns the P x sources direct irradiances, and the P x windows mask of the probes that each window lights."""
    rows = solver.probe_rows
    source_columns = list_source_columns(scene.windows)
    direct = np.zeros((len(rows), source_columns.max() + 1), np.float32)
    is_lit = np.zeros((len(rows), len(scene.windows)), bool)
    for window_index, window in enumerate(scene.windows):
        indices = solver.find_lit_probes(compute_window_irradiance(geometry, rows, window, VISIBILITY_TEST_RAYS)[:, -1])
        irradiance = np.zeros((len(rows), source_columns.shape[1]), np.float32)
        indices = np.union1d(indices, find_frame_probes(rows, window))
        irradiance[indices] = compute_window_light(geometry, rows[indices], window, SHADOW_RAYS)
        direct[:, source_columns[window_index]] += irradiance
        is_lit[:, window_index] = irradiance[:, 0] > 0
    return direct, is_lit


def _find_covered_probes(solver: RadiositySolver) -> np.ndarray:
    """Returns a mask of the probes in a narrow gap, as behind a mirror, which would darken their visible neighbors."""
    points, normals, hits = solver.probe_rows[:, :3], solver.probe_rows[:, 4:7], solver.hit_probes[:, ::4]
    heights = np.einsum("prc,pc->pr", points[hits] - points[:, None], normals)
    return np.where(hits >= 0, heights < _MAX_GAP, hits == -2).mean(axis=1) > _MIN_COVERED_FRACTION


def _assign_clusters(rows: np.ndarray, signatures: np.ndarray, cell_size: float) -> np.ndarray:
    """Returns cluster indices. A cluster's `rows` share a grid cell, a dominant normal axis and a signature."""
    cells = ((rows[:, :3] - rows[:, :3].min(axis=0, initial=0)) / cell_size + 0.37).astype(int)
    axes = np.hstack([rows[:, 4:7], -rows[:, 4:7]]).argmax(axis=1)
    columns = [*cells.T, axes, signatures]
    keys = np.ravel_multi_index(columns, [int(column.max(initial=0)) + 1 for column in columns])
    return np.unique(keys, return_inverse=True)[1]


def _build_matrix(
    values: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> sparse.csr_array:
    indices = rows.astype(np.int32), columns.astype(np.int32)
    return sparse.csr_array((values.astype(np.float32), indices), shape=shape)


def _compute_probe_areas(scene: Scene, probes: LightProbes) -> np.ndarray:
    corners = probes.vertex_probe_indices[:, scene.mesh.faces]
    areas = np.broadcast_to(scene.mesh.compute_face_areas()[:, None] / 3, corners.shape)
    return np.bincount(corners.ravel(), areas.ravel(), len(probes.points)) + 1e-9


def _build_interpolation(
    blur: sparse.csr_array, membership: sparse.csr_array, brightness: np.ndarray, receiver_brightness: np.ndarray
) -> sparse.csr_array:
    """Returns P x Q weights that blend neighboring receivers, scaled so that they reproduce `brightness`.

    The scale restores the contact shadows that are smaller than a receiver.
    """
    weights = membership
    for _ in range(_INTERPOLATION_PASSES):
        weights = blur @ weights
    weights.data[weights.data < _MIN_INTERPOLATION_WEIGHT] = 0
    weights.eliminate_zeros()
    detail = np.minimum(brightness / np.maximum(weights @ receiver_brightness, 1e-12), _MAX_DETAIL_GAIN)
    return sparse.csr_array(sparse.diags_array(detail.astype(np.float32)) @ weights)


def _build_form_factors(solver: RadiositySolver) -> sparse.csr_array:
    """Returns the P x P form factors. Rays that hit a back face are excluded, as in the solver."""
    hits = solver.hit_probes
    weights = (hits >= 0) / np.maximum((hits != -2).sum(axis=1, keepdims=True), 1).astype(np.float32)
    row_starts = np.arange(0, hits.size + 1, hits.shape[1], dtype=np.int32)
    return sparse.csr_array((weights.ravel(), np.maximum(hits, 0).ravel(), row_starts), shape=(len(hits),) * 2)


def bake_daylight(scene: Scene, geometry: RayCaster) -> DaylightBake:
    """Computes the daylight terms of `scene`, which has windows. `geometry` is the ray caster for `scene.mesh`."""
    probes = LightProbes.from_scene(scene)
    solver, probe_count = RadiositySolver(scene, geometry, probes), len(probes.points)
    direct, is_lit = _bake_window_light(scene, geometry, solver)
    blind_columns = np.unique(list_source_columns(scene.windows)[:, -1])
    exposed = solver.find_exposed_probes(direct[:, blind_columns]) & ~_find_covered_probes(solver)
    direct, indirect = (light.reshape(probe_count, -1, 3) for light in solver.solve(direct.repeat(3, axis=1), exposed))

    # Clusters are split by their brightness and their dominant windows, so that light does not leak through walls.
    blind_light = indirect[:, blind_columns, 1]
    brightness = blind_light.sum(axis=1)
    min_brightness = max(_MIN_RELATIVE_BRIGHTNESS * np.quantile(brightness, 0.99), 1e-12)
    members = np.flatnonzero((exposed & (brightness > min_brightness)) | (np.arange(probe_count) == 0))
    levels = np.log(np.maximum(brightness[members] / min_brightness, 1)) // np.log(_BRIGHTNESS_RATIO)
    signatures = levels.astype(int) * blind_light.shape[1] + blind_light[members].argmax(axis=1)
    rows, areas = solver.probe_rows[members], _compute_probe_areas(scene, probes)[members]
    for cell_size in _RECEIVER_SIZES:
        receivers = _assign_clusters(rows, signatures, cell_size)
        if receivers.max() < _MAX_RECEIVERS:
            break
    receiver_count = receivers.max() + 1
    probe_averaging = normalize_rows(_build_matrix(areas, receivers, members, (receiver_count, probe_count)))
    membership = _build_matrix(np.ones(len(members)), members, receivers, (probe_count, receiver_count))

    # Each receiver is sampled at the member that is nearest to its mean position and normal.
    deviations = np.linalg.norm(rows - (probe_averaging @ solver.probe_rows)[receivers], axis=1)
    order = np.lexsort((deviations, receivers))
    central = order[np.searchsorted(receivers[order], np.arange(receiver_count))]
    patches = _assign_clusters(rows[central], signatures[central], _RECEIVERS_PER_PATCH_SIDE * cell_size)
    patch_areas = _build_matrix(
        np.bincount(receivers, areas), patches, np.arange(receiver_count), (patches.max() + 1, receiver_count)
    )
    averaging, form_factors = normalize_rows(patch_areas), probe_averaging @ _build_form_factors(solver)
    interpolation = _build_interpolation(
        solver.build_blur(exposed), membership, brightness, probe_averaging @ brightness
    )
    # A hidden probe belongs to no receiver, but the visible part of its faces reflects light like the nearest one.
    probe_receivers = np.where(np.diff(interpolation.indptr) > 0, interpolation.argmax(axis=1), -1)
    probe_receivers[members] = receivers
    assigned = np.flatnonzero(probe_receivers >= 0)
    probe_patches = patches[probe_receivers[assigned]]
    gathering = form_factors @ _build_matrix(
        np.ones(len(assigned)), assigned, probe_patches, (probe_count, patch_areas.shape[0])
    )
    return DaylightBake(
        np.ascontiguousarray(((direct + indirect) / np.pi).T, np.float32),
        solver.probe_rows,
        rows[central],
        probe_receivers[probes.vertex_probe_indices[:, scene.mesh.faces]].max(axis=2).astype(np.int32),
        averaging @ (probe_averaging @ solver.albedo),
        patch_areas.sum(axis=1),
        np.argwhere(form_factors @ is_lit.astype(np.float32) > _MIN_LIT_FRACTION).T,
        gathering,
        averaging @ gathering,
        interpolation,
    )


def load_or_bake_daylight(scene: Scene, geometry: RayCaster) -> DaylightBake:
    """Returns the result of `bake_daylight`, cached on disk."""
    key = compute_cache_key(scene, bake_daylight, compute_window_irradiance)
    return DaylightBake(*load_or_compute_arrays(f"{key}.daylight", lambda: bake_daylight(scene, geometry)))
