"""Direct light through windows: from the sky, the scenery, the blinds and the sun.

A ray is tested for occlusion indoors up to the window's rectangle, and outdoors from `Window.wall_depth` beyond it.
"""

import itertools
import math
from collections.abc import Sequence

import drjit as dr
import mitsuba as mi
import numpy as np
from numpy.typing import ArrayLike

from navstress.scenes.mesh import normalize
from navstress.scenes.scene import Window
from navstress.scenes.windows import compute_pane_axes
from navstress.sim.rendering.direct_lighting import GOLDEN_RATIO
from navstress.sim.rendering.ray_casting import (
    RayCaster,
    RayIntersections,
    gather_row,
    get_vector3,
    hash_to_uniform,
    upload_floats,
)

MIN_INCIDENCE = 0.01
"""The cosine of the angle of incidence below which the sun does not enter a window."""
_BLIND_GROUP_COUNT = 8
_FRAME_MARGIN, _MIN_FRAME_DEPTH = 0.15, 0.02
_FRAME_SHADOW_RAYS = 256
_LAWN_SLOPES = (-0.125, -0.03)
"""The tangents of the elevations between which a window sees the lawn of `outdoor_backdrop`."""
_SKYLINE_SLOPE = 0.22
"""That at which its houses and trees end. The fraction of the sky that they hide falls about linearly up to it."""


def group_blinds(windows: Sequence[Window]) -> tuple[np.ndarray, np.ndarray]:
    """Groups windows by compass point, since the sun lights the blinds of parallel windows equally.

    Returns:
        The G x 3 mean normal of each group, and the index of each window's group.
    """
    compass_points = [round(window.azimuth_deg / 360 * _BLIND_GROUP_COUNT) % _BLIND_GROUP_COUNT for window in windows]
    unique_points, group_indices = np.unique(np.array(compass_points, int), return_inverse=True)
    normals = np.zeros((len(unique_points), 3))
    for window, group_index in zip(windows, group_indices, strict=True):
        normals[group_index] += np.multiply(window.normal, window.area)
    return normalize(normals), group_indices


def list_source_columns(windows: Sequence[Window]) -> np.ndarray:
    """Returns, for each window, the row of `compute_source_luminances` that each term of its irradiance multiplies."""
    return np.array([(0, 1, 2, 3 + 2 * group, 4 + 2 * group) for group in group_blinds(windows)[1]], int)


def find_sunlit_windows(windows: Sequence[Window], sun_direction: np.ndarray) -> np.ndarray:
    """Returns a mask of the `windows` that face the sun."""
    return np.array([sun_direction @ window.normal > MIN_INCIDENCE for window in windows], bool)


def compute_window_irradiance(geometry: RayCaster, probes: np.ndarray, window: Window, ray_count: int) -> np.ndarray:
    """Estimates the irradiance through a window: the integral of V cos(a) cos(b) / r² over its rectangle.

    Args:
        geometry: The occluders, which determine the visibility V.
        probes: P x 8 rows of (position, 0, normal, 0).
        window: The window.
        ray_count: Shadow rays per probe.

    Returns:
        P x 5 irradiances per unit luminance of the sky, the paved ground, the lawn, the houses and trees, and a
        diffuser that covers the window. An obstruction outdoors counts as ground.
    """
    index = dr.arange(mi.UInt32, len(probes) * ray_count)
    probe_index, sample = index // ray_count, mi.Float(index % ray_count)
    probe = gather_row(upload_floats(probes), probe_index, 8)
    fields = [*window.center, *window.normal, *window.tangent, window.width, window.height, window.wall_depth]
    source = gather_row(upload_floats([*fields, 0, 0, 0, 0]), 0 * index, 16)
    width, height, wall_depth = source[9], source[10], source[11]
    # A Fibonacci lattice, with a random offset per probe.
    vertical = (sample + hash_to_uniform(2 * probe_index)) / ray_count
    horizontal = sample * GOLDEN_RATIO + hash_to_uniform(2 * probe_index + 1)
    point = get_vector3(source, 0) + (horizontal - dr.floor(horizontal) - 0.5) * width * get_vector3(source, 6)
    point.y += (vertical - 0.5) * height
    to_window = point - get_vector3(probe, 0)
    window_term, receiver_term = dr.dot(to_window, get_vector3(source, 3)), dr.dot(to_window, get_vector3(probe, 4))
    facing = (window_term > 0) & (receiver_term > 0)
    ray = mi.Ray3f(get_vector3(probe, 0), to_window)
    ray.maxt = mi.Float(1)
    sees_window = facing & ~geometry.scene.ray_test(ray, coherent=True, active=facing)
    outdoor_ray = mi.Ray3f(point + to_window * (wall_depth / window_term), to_window)
    sees_outdoors = sees_window & ~geometry.scene.ray_test(outdoor_ray, coherent=True, active=sees_window)
    weight = width * height * window_term * receiver_term / dr.square(dr.squared_norm(to_window))
    weight = dr.fmin(weight, math.pi * max(ray_count / 4, 1))
    slope = to_window.y / dr.norm(to_window.xz)
    sky = dr.select(sees_outdoors, dr.clip(slope / _SKYLINE_SLOPE, 0, 1), 0)
    is_above_paving, is_above_lawn = (sees_outdoors & (slope > limit) for limit in _LAWN_SLOPES)
    ground, lawn = (dr.select(mask, mi.Float(1), 0) for mask in (~is_above_paving, is_above_paving & ~is_above_lawn))
    fractions = sky, ground, lawn, dr.select(is_above_lawn, 1 - sky, 0), 1
    contributions = [dr.select(sees_window, weight * fraction, 0) for fraction in fractions]
    dr.eval(contributions)
    return np.stack([dr.block_sum(values, ray_count).numpy() for values in contributions], axis=1) / ray_count


def find_frame_probes(probes: np.ndarray, window: Window) -> np.ndarray:
    """Returns the indices of the P x 8 `probes` on the sill and the frame of `window` that do not face indoors."""
    across, up, depth = ((probes[:, :3] - window.center) @ compute_pane_axes(np.array(window.normal))).T
    is_near = (np.abs(across) < window.width / 2 + _FRAME_MARGIN) & (np.abs(up) < window.height / 2 + _FRAME_MARGIN)
    is_near &= (depth > -_FRAME_MARGIN) & (depth < _MIN_FRAME_DEPTH)
    return np.flatnonzero(is_near & (probes[:, 4:7] @ window.normal > -0.9))


def compute_window_light(geometry: RayCaster, probes: np.ndarray, window: Window, ray_count: int) -> np.ndarray:
    """Returns the result of `compute_window_irradiance`, refined on the frame of `window`.

    The sill and the frame reflect about a tenth of the light. They need many rays, and their outer vertices are
    behind the pane, so those are moved in front of it.
    """
    if not len(probes):
        return np.zeros((0, 5), np.float32)
    irradiance = compute_window_irradiance(geometry, probes, window, ray_count)
    frame_indices = find_frame_probes(probes, window)
    if len(frame_indices):
        frame_probes = probes[frame_indices]
        depths = (frame_probes[:, :3] - window.center) @ window.normal
        frame_probes[:, :3] -= np.outer(np.maximum(depths + _MIN_FRAME_DEPTH, 0), window.normal)
        irradiance[frame_indices] = compute_window_irradiance(geometry, frame_probes, window, _FRAME_SHADOW_RAYS)
    return irradiance


def compute_window_points(window: Window, coordinates: np.ndarray) -> np.ndarray:
    """Returns the positions on `window` at `coordinates`, of shape (..., 2): along its tangent and up, from 0 to 1."""
    axes = np.array([np.multiply(window.tangent, window.width), (0, window.height, 0)])
    return window.center + (coordinates - 0.5) @ axes


def trace_sunlight(
    geometry: RayCaster, windows: Sequence[Window], origins: np.ndarray, sun_direction: ArrayLike
) -> RayIntersections:
    """Casts rays indoors from points on windows that face the sun.

    Args:
        geometry: The occluders.
        windows: W windows.
        origins: Points on each window's rectangle, of shape (W, ..., 3).
        sun_direction: The unit vector toward the sun.

    Returns:
        The first hit of each ray, with distance 0 and face -1 where geometry outdoors blocks the sun.
    """
    direction = np.asarray(sun_direction)
    depths = [window.wall_depth / max(direction @ window.normal, MIN_INCIDENCE) for window in windows]
    origin = dr.unravel(mi.Point3f, upload_floats(origins))
    index = dr.arange(mi.UInt32, dr.width(origin))
    # Every value that varies is read from a table, so that all calls share one kernel.
    table = upload_floats([(*direction, depth) for depth in depths])
    row = gather_row(table, index // dr.opaque(mi.UInt32, origins[0].size // 3), 4)
    to_sun = get_vector3(row, 0)
    is_open = ~geometry.scene.ray_test(mi.Ray3f(origin + row[3] * to_sun, to_sun), coherent=True)
    hit = geometry.scene.ray_intersect_preliminary(mi.Ray3f(origin, -to_sun), coherent=True, active=is_open)
    results = dr.select(is_open, hit.t, 0), dr.select(is_open & hit.is_valid(), mi.Int32(hit.prim_index), -1)
    dr.eval(results)
    return RayIntersections(*(values.numpy().reshape(origins.shape[:-1]) for values in results))


def cast_sun_rays(
    geometry: RayCaster, window: Window, sun_direction: ArrayLike, size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Computes a shadow map of the sunlight through `window`, with `size` (columns, rows) cells.

    Returns:
        The rows x columns x 3 cell centers, and the distances and faces of `trace_sunlight`. Columns advance along
        `window.tangent`, and rows advance upward.
    """
    across, up = (((np.arange(count) + 0.5) / count - 0.5)[:, None] for count in size)
    origins = (window.center + up * (0, window.height, 0))[:, None] + across * window.width * window.tangent
    distance, face = trace_sunlight(geometry, [window], origins[None], sun_direction)
    return origins, distance[0], face[0]


def find_sunlit_points(
    geometry: RayCaster, windows: Sequence[Window], points: np.ndarray, sun_direction: np.ndarray
) -> np.ndarray:
    """Returns a mask of the N x 3 `points` that the sun reaches through one of `windows`, with open blinds."""
    is_sunlit = np.zeros(len(points), bool)
    for window in itertools.compress(windows, find_sunlit_windows(windows, sun_direction)):
        distances = (window.center - points) @ window.normal / (sun_direction @ window.normal)
        crossings = points + distances[:, None] * sun_direction
        offsets = crossings - window.center
        is_inside = (np.abs(offsets @ window.tangent) < window.width / 2) & (np.abs(offsets[:, 1]) < window.height / 2)
        is_inside &= distances > 0
        if is_inside.any():
            hits = trace_sunlight(geometry, [window], crossings[None, is_inside], sun_direction)
            is_sunlit[is_inside] |= hits.distance[0] >= distances[is_inside]
    return is_sunlit
