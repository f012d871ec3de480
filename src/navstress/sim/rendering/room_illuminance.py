"""The mean illuminance of each room, on a horizontal work plane.

Paths are traced from the plane, and each source's direct light is summed over their vertices:

    E = sum over vertices v of throughput(v) * direct irradiance(v)

This does not use the bake, so a run without daylight reports the sky's share without baking it.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from navstress.core.everyday_records import Daylight, RoomLight
from navstress.core.records import LUMINANCE_WEIGHTS, Conditions, Pose
from navstress.scenes.mesh import normalize
from navstress.scenes.scene import Scene
from navstress.sim.rendering.array_cache import load_or_compute_arrays
from navstress.sim.rendering.light_baking import apply_ambient_fraction, compute_cache_key, list_light_sources
from navstress.sim.rendering.light_mixer import compute_lamp_gains
from navstress.sim.rendering.outdoor_light import OutdoorLight
from navstress.sim.rendering.sun_photons import SunPhotons
from navstress.sim.rendering.surface_tracer import SurfaceTracer
from navstress.sim.rendering.window_lighting import (
    compute_window_light,
    find_sunlit_windows,
    group_blinds,
    list_source_columns,
)
from navstress.sim.rendering.work_plane import WorkPlane

_PATHS_PER_ROOM = 6144
_MAX_PATHS = 100_000
_MAX_SURVIVAL_PROBABILITY = 0.9
_MIN_LIVE_PATHS = 16
_VERTICES_PER_SOURCE, _SHADOW_RAYS = 12_000, 4
_VERTICES_PER_SUN_PATCH, _SUN_BOUNCE_RAYS = 10_000, 2
_NEAR_FIELD_RADIUS = 0.7
_TYPICAL_WINDOW_HEIGHT = 1.4


class _PathVertices(NamedTuple):
    """V path vertices: their V x 8 probe rows, V x 3 RGB throughputs, and the room in which each path starts."""

    rows: np.ndarray
    throughputs: np.ndarray
    room_indices: np.ndarray
    room_count: int

    def sample_near(self, position: ArrayLike, count: int) -> _PathVertices:
        """Returns at most about `count` reweighted vertices, with a density that falls with the squared distance."""
        offsets = self.rows[:, :3] - np.asarray(position, np.float32)
        weights = 1 / (np.einsum("vc,vc->v", offsets, offsets) + _NEAR_FIELD_RADIUS**2)
        probabilities = np.minimum(weights * (count / weights.sum()), 1)
        # Systematic sampling: a vertex is selected if the cumulative probability passes an integer at it.
        indices = np.flatnonzero(np.diff((probabilities.cumsum(dtype=float) + 0.5).astype(int), prepend=0))
        throughputs = self.throughputs[indices] / probabilities[indices, None]
        return _PathVertices(self.rows[indices], throughputs, self.room_indices[indices], self.room_count)

    def sum_by_room(self, irradiance: np.ndarray) -> np.ndarray:
        """Returns the rooms x 3 illuminances, given the V x 3 or V x 1 direct `irradiance`."""
        channels = (self.throughputs * irradiance).T
        return np.stack([np.bincount(self.room_indices, values, self.room_count) for values in channels], axis=1)


def _trace_paths(tracer: SurfaceTracer, plane: WorkPlane) -> _PathVertices:
    """Traces cosine-weighted paths from `plane`, with Russian roulette."""
    rng, path_count = np.random.default_rng(0), min(_PATHS_PER_ROOM, _MAX_PATHS // len(plane.names))
    points = np.concatenate([plane.sample_points(index, path_count) for index in range(len(plane.names))])
    normals, throughputs = np.tile((0.0, 1.0, 0.0), (len(points), 1)), np.ones((len(points), 3))
    room_indices = np.arange(len(points)) // path_count
    vertices = []
    while True:
        rows = np.insert(np.hstack([points, normals]), [3, 6], 0, axis=1)
        vertices.append((rows.astype(np.float32), (throughputs / path_count).astype(np.float32), room_indices))
        survival = np.minimum(throughputs.mean(axis=1), _MAX_SURVIVAL_PROBABILITY if len(vertices) > 1 else 1)
        is_live = rng.random(len(points)) < survival
        if is_live.sum() < _MIN_LIVE_PATHS:
            rows, throughputs, room_indices = map(np.concatenate, zip(*vertices, strict=True))
            return _PathVertices(rows, throughputs, room_indices, len(plane.names))
        directions = normals[is_live] + normalize(rng.standard_normal((is_live.sum(), 3)))
        points, normals, albedo = tracer.trace_rays(points[is_live], directions)
        throughputs, room_indices = albedo * throughputs[is_live] / survival[is_live, None], room_indices[is_live]


def _compute_terms(scene: Scene, tracer: SurfaceTracer, paths: _PathVertices) -> tuple[np.ndarray, np.ndarray]:
    """Returns rooms x (1 + lamps) x 3 illuminances as in the bake, and rooms x sources x 3 as in the daylight bake."""
    room_count = paths.room_count
    light = np.zeros((room_count, 1 + len(scene.lamps), 3))
    for column, strength, position, irradiance in list_light_sources(scene, tracer.geometry):
        vertices = paths.sample_near(position, _VERTICES_PER_SOURCE)
        light[:, column] += vertices.sum_by_room(irradiance(vertices.rows, ray_count=_SHADOW_RAYS)[:, None]) * strength
    apply_ambient_fraction(scene, light)
    sources = OutdoorLight.from_daylight(Daylight()).compute_source_luminances(group_blinds(scene.windows)[0])
    daylight = np.zeros((room_count, *sources.shape))
    for window, columns in zip(scene.windows, list_source_columns(scene.windows), strict=True):
        vertices = paths.sample_near(window.center, _VERTICES_PER_SOURCE)
        direct = compute_window_light(tracer.geometry, vertices.rows, window, _SHADOW_RAYS)
        for column, values in zip(columns, direct.T, strict=True):
            daylight[:, column] += vertices.sum_by_room(values[:, None])
    return light, daylight


class RoomIlluminance:
    """Measures the rooms of a scene that has light sources.

    Args:
        scene: The scene.
        tracer: The scene's surfaces.
        plane: The measured area of each room.
        tint: A linear RGB factor for the color of every lamp.
    """

    def __init__(self, scene: Scene, tracer: SurfaceTracer, plane: WorkPlane, tint: np.ndarray | None = None) -> None:
        self._scene, self._tracer, self.plane, self._tint = scene, tracer, plane, tint
        definitions = RoomIlluminance, SurfaceTracer, WorkPlane, compute_window_light
        self._light, self._daylight = load_or_compute_arrays(
            f"{compute_cache_key(scene, *definitions)}-{plane.compute_hash()}.lux",
            lambda: _compute_terms(scene, tracer, _trace_paths(tracer, plane)),
        )
        if tint is not None:
            self._light[:, 1:] *= tint

    @cached_property
    def _paths(self) -> _PathVertices:
        return _trace_paths(self._tracer, self.plane)

    def survey_light(self, poses: Sequence[Pose]) -> tuple[RoomLight, ...]:
        """Returns the terms of every room: first those that `poses` do not visit, then the others by last visit."""
        scene, plane = self._scene, self.plane
        visits = plane.find_nearest_rooms(np.reshape([pose.position for pose in poses], (-1, 3))).tolist()
        last_visits = {room_index: step for step, room_index in enumerate(visits)}
        window_centers = np.reshape([window.center for window in scene.windows], (-1, 3))
        window_rooms = plane.find_nearest_rooms(window_centers - (0, _TYPICAL_WINDOW_HEIGHT, 0))
        sky_factors = self._mix_sky(OutdoorLight.from_daylight(Daylight(sky_lux=1.0))) @ LUMINANCE_WEIGHTS
        survey = []
        for index in sorted(range(len(plane.names)), key=lambda index: last_visits.get(index, -1)):
            name, (dusk_lux, *lamp_lux) = plane.names[index], (self._light[index] @ LUMINANCE_WEIGHTS).tolist()
            azimuths = tuple(
                window.azimuth_deg
                for window, nearest_room in zip(scene.windows, window_rooms, strict=True)
                if (window.room or plane.names[nearest_room]) == name
            )
            survey.append(
                RoomLight(
                    name,
                    {lamp: round(lux, 3) for lamp, lux in zip(scene.lamps, lamp_lux, strict=True)},
                    round(dusk_lux, 3),
                    round(float(sky_factors[index]), 7),
                    azimuths,
                    path_fraction=visits.count(index) / max(len(visits), 1),
                )
            )
        return tuple(survey)

    def measure_lux(self, conditions: Conditions) -> dict[str, float]:
        """Returns each room's mean illuminance in lux under `conditions`, with the lamps on and with the direct sun."""
        gains = conditions.level * compute_lamp_gains(self._scene, conditions.lamps, self._tint)
        light = (self._light[:, 1:] * gains).sum(axis=1)
        if conditions.daylight is None:
            light += self._light[:, 0]
        else:
            outdoors = OutdoorLight.from_daylight(conditions.daylight)
            light += self._mix_sky(outdoors) + self._measure_sun(outdoors)
        return dict(zip(self.plane.names, (light @ LUMINANCE_WEIGHTS).round(3).tolist(), strict=True))

    def _mix_sky(self, outdoors: OutdoorLight) -> np.ndarray:
        """Returns the rooms x 3 illuminances from the sky, the ground and the blinds."""
        return (self._daylight * outdoors.compute_source_luminances(group_blinds(self._scene.windows)[0])).sum(axis=1)

    def _measure_sun(self, outdoors: OutdoorLight) -> np.ndarray | float:
        """Returns the rooms x 3 illuminances from the sunlight that passes the blinds, direct and indirect."""
        windows, direction, sun_lux = self._scene.windows, outdoors.sun_direction, outdoors.openness * outdoors.sun
        window_indices = np.flatnonzero(find_sunlit_windows(windows, direction))
        if not (sun_lux.any() and len(window_indices)):
            return 0.0
        photons = SunPhotons(self._tracer, windows, direction)
        light = self.plane.measure_beam(photons.origins, -direction, photons.distances, photons.flux)[:, None]
        for window_index, patch_center in zip(window_indices, photons.patch_centers, strict=True):
            vertices = self._paths.sample_near(patch_center, _VERTICES_PER_SUN_PATCH)
            pairs = np.stack(np.broadcast_arrays(np.arange(len(vertices.rows)), window_index))
            light = light + vertices.sum_by_room(
                photons.compute_bounce_irradiance(vertices.rows, pairs, _SUN_BOUNCE_RAYS)
            )
        return sun_lux * light
