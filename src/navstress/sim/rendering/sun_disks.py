"""The sun's first bounce at every probe, from a few disk lights that stand for each window's sunlit surfaces.

    E(probe) = sum over disks of V flux cos(a) cos(b) / (pi r² + A)

The geometric term is evaluated at each probe. The visibility V varies more slowly and needs rays, so it is sampled at
the receivers and interpolated.
"""

import math
from typing import NamedTuple

import drjit as dr
import mitsuba as mi
import numpy as np
from scipy import sparse

from navstress.sim.rendering.ray_casting import (
    RayCaster,
    gather_row,
    get_vector3,
    hash_murmur3,
    upload_floats,
    upload_indices,
)
from navstress.sim.rendering.sun_photons import SunPhotons
from navstress.utils import simd
from navstress.utils.kernel_cache import compile_cached

DISK_COUNT = 16
"""Per window. Each disk is one lane of a vector."""
_TARGETS_PER_DISK = 8
_NORMAL_SCALE = 0.5
"""In meters. It weights the normal against the position when photons are clustered."""
_CLUSTERING_ITERATIONS = 4
_OCCLUDED, _VISIBLE = 1, 2
"""The results of a shadow ray. It is 0 if the receiver and the disk do not face each other."""
_load_lanes = simd.define_load(DISK_COUNT)
_broadcast = simd.define_broadcast(DISK_COUNT)


class SunDisks(NamedTuple):
    """The disks of W sunlit windows.

    Attributes:
        fields: W x 10 x `DISK_COUNT` centers, mean normals, RGB fluxes and areas. An unused disk has zeros.
        targets: W x `DISK_COUNT` x targets x 8 rows that start with the position and normal of a photon to aim at.
    """

    fields: np.ndarray
    targets: np.ndarray

    @classmethod
    def from_photons(cls, photons: SunPhotons, sun_lux: np.ndarray) -> SunDisks:
        """Clusters each window's photons by position and normal, for a sun of the RGB illuminance `sun_lux`."""
        window_count = len(photons.window_indices)
        fields = np.zeros((window_count, 10, DISK_COUNT), np.float32)
        targets = np.zeros((window_count, DISK_COUNT, _TARGETS_PER_DISK, 8), np.float32)
        for index, rows in enumerate(photons.rows.reshape(window_count, -1, photons.rows.shape[1])):
            reflecting = rows[rows[:, 6:9].any(axis=1)]
            if len(reflecting):
                fields[index], targets[index] = _fit_disks(reflecting, len(rows))
        fields[:, 6:9] *= sun_lux[:, None]
        return cls(fields, targets)

    def compute_irradiance(
        self,
        geometry: RayCaster,
        probes: np.ndarray,
        receivers: np.ndarray,
        pairs: np.ndarray,
        interpolation: sparse.csr_array,
    ) -> np.ndarray:
        """Returns the P x 3 RGB irradiances.

        Args:
            geometry: The occluders.
            probes: P x 8 rows of (position, 0, normal, 0).
            receivers: Q such rows, at which the visibility is sampled.
            pairs: 2 x M indices of a receiver and of a sunlit window whose disks it may see.
            interpolation: P x Q weights from the receivers to the probes, at any scale.
        """
        irradiance = np.zeros((len(probes), 3), np.float32)
        if pairs.size:
            results = self._cast_shadow_rays(geometry, receivers, pairs)
            matrix = interpolation.indptr, interpolation.indices, interpolation.data
            _add_disk_light(self.fields, probes, *matrix, len(receivers), pairs[0], pairs[1], results, irradiance)
        return irradiance

    def _cast_shadow_rays(self, geometry: RayCaster, receivers: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """Returns the flat M x `DISK_COUNT` results of a ray from each pair's receiver to each of its disks."""
        index = dr.arange(mi.UInt32, pairs.shape[1] * DISK_COUNT)
        receiver_index, window_index = (dr.gather(mi.UInt32, upload_indices(row), index // DISK_COUNT) for row in pairs)
        disk_index = window_index * DISK_COUNT + index % DISK_COUNT
        target_index = disk_index * _TARGETS_PER_DISK + hash_murmur3(index) % _TARGETS_PER_DISK
        receiver = gather_row(upload_floats(receivers), receiver_index, 8)
        target = gather_row(upload_floats(self.targets), target_index, 8)
        offset = get_vector3(target, 0) - get_vector3(receiver, 0)
        is_facing = (dr.dot(offset, get_vector3(receiver, 4)) > 0) & (dr.dot(offset, get_vector3(target, 3)) < 0)
        ray = mi.Ray3f(get_vector3(receiver, 0), offset)
        ray.maxt = mi.Float(0.999)
        is_occluded = geometry.scene.ray_test(ray, coherent=False, active=is_facing)
        return dr.select(is_facing, dr.select(is_occluded, mi.Float(_OCCLUDED), _VISIBLE), 0).numpy()


def _fit_disks(rows: np.ndarray, photon_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns one window's `fields` and `targets`, given some of the `SunPhotons.rows` of its `photon_count`."""
    features = rows[:, :6] * np.repeat([1, _NORMAL_SCALE], 3)
    # The first photons are spread evenly, so they are the initial centers.
    centers = features[:DISK_COUNT]
    for _ in range(_CLUSTERING_ITERATIONS):
        distances = np.square(centers).sum(axis=1) - 2 * np.einsum("pc,dc->pd", features, centers)
        is_member = distances.argmin(axis=1) == np.arange(DISK_COUNT)[:, None]
        counts = is_member.sum(axis=1)
        centers = np.einsum("dp,pc->dc", is_member[counts > 0] / counts[counts > 0, None], features)
    membership = is_member.astype(float)
    weights = membership * rows[:, 6:9].sum(axis=1)
    weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-12)
    means = np.einsum("dp,pc->dc", weights, rows[:, :6])
    fluxes = np.einsum("dp,pc->dc", membership, rows[:, 6:9]) / photon_count
    # A disk of radius R has the variance R² / 2, so its area is 2 pi times the variance.
    variances = (weights * np.square(rows[:, :3] - means[:, None, :3]).sum(axis=2)).sum(axis=1)
    areas = np.maximum(math.tau * variances, rows[:, 9].min() / photon_count)
    ranks = np.arange(_TARGETS_PER_DISK) % np.maximum(counts, 1)[:, None]
    members = np.take_along_axis(np.argsort(~is_member, axis=1, kind="stable"), ranks, axis=1)
    targets = rows[members, :8] * (counts > 0)[:, None, None]
    return np.column_stack([means, fluxes, areas]).T, targets


@compile_cached([simd], nogil=True, error_model="numpy")
def _add_disk_light(
    fields: np.ndarray,
    probes: np.ndarray,
    row_starts: np.ndarray,
    columns: np.ndarray,
    weights: np.ndarray,
    receiver_count: int,
    pair_receivers: np.ndarray,
    pair_windows: np.ndarray,
    results: np.ndarray,
    irradiance: np.ndarray,
) -> None:
    """Adds each window's light to `irradiance`. V is the visible fraction of the rays of a probe's receivers."""
    receiver_results = np.empty((receiver_count, DISK_COUNT), np.float32)
    is_lit, terms = np.empty(receiver_count, np.uint8), np.empty((3, DISK_COUNT), np.float32)
    for window in range(len(fields)):
        receiver_results[:], is_lit[:] = _OCCLUDED, 0
        for pair in range(len(pair_windows)):
            if pair_windows[pair] == window:
                result = _load_lanes(results, pair * DISK_COUNT)
                simd.store(receiver_results, pair_receivers[pair] * DISK_COUNT, result)
                is_lit[pair_receivers[pair]] = simd.pack_bits(result > _OCCLUDED) != 0
        start = 10 * DISK_COUNT * window
        for probe in range(len(probes)):
            entries, has_light = range(np.uint64(row_starts[probe]), np.uint64(row_starts[probe + 1])), 0
            for entry in entries:
                has_light |= is_lit[np.uint64(columns[entry])]
            if not has_light:
                continue
            visible, tested = _broadcast(0.0), _broadcast(1e-20)
            for entry in entries:
                result = _load_lanes(receiver_results, columns[entry] * DISK_COUNT)
                visible = visible + simd.where(result > _OCCLUDED, weights[entry], 0)
                tested = tested + simd.where(result > 0, weights[entry], 0)
            squared_distance = disk_term = probe_term = _broadcast(0.0)
            for axis in range(3):
                offset = _load_lanes(fields, start + axis * DISK_COUNT) - probes[probe, axis]
                squared_distance = squared_distance + offset * offset
                disk_term = disk_term - offset * _load_lanes(fields, start + (3 + axis) * DISK_COUNT)
                probe_term = probe_term + offset * probes[probe, 4 + axis]
            divisor = squared_distance * (math.pi * squared_distance + _load_lanes(fields, start + 9 * DISK_COUNT))
            form_factor = simd.maximum(disk_term, 0) * simd.maximum(probe_term, 0) / (divisor + 1e-12)
            transfer = form_factor * (visible / tested)
            for channel in range(3):
                flux = _load_lanes(fields, start + (6 + channel) * DISK_COUNT)
                simd.store(terms, channel * DISK_COUNT, transfer * flux)
            red = green = blue = np.float32(0)
            for disk in range(DISK_COUNT):
                red, green, blue = red + terms[0, disk], green + terms[1, disk], blue + terms[2, disk]
            irradiance[probe, 0] += red
            irradiance[probe, 1] += green
            irradiance[probe, 2] += blue
