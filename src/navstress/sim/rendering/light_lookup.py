"""Looks up a scene's baked lighting by position."""

from collections.abc import Callable

import numpy as np
from cachetools import LRUCache

from navstress.core.everyday_records import Daylight
from navstress.core.records import LampSetting, Vector
from navstress.sim.rendering.light_mixer import LightMixer
from navstress.sim.rendering.light_probes import LightProbes
from navstress.sim.rendering.outdoor_light import OutdoorLight
from navstress.sim.rendering.window_lighting import find_sunlit_points

MIN_LIGHT_SINE = 0.6
"""The minimum sine of a light's elevation, by which light on a horizontal surface converts to normal incidence."""
_SUN_TEST_HEIGHT = 0.04


class BakedLightLookup:
    """Reads the baked lighting on the top surface at a horizontal position.

    Args:
        mixer: The scene's baked lighting.
        get_top_faces: Maps arrays of x, z and y, in meters, to the index of the storey's top face at each position.
    """

    def __init__(self, mixer: LightMixer, get_top_faces: Callable[..., np.ndarray]) -> None:
        self._mixer, scene = mixer, mixer.scene
        self._scene, self._get_top_faces, self._baked_light = scene, get_top_faces, mixer.baked_light
        self._vertex_probes = LightProbes.from_scene(scene).vertex_probe_indices
        lamp_positions = {
            material.lamp: mesh.vertices.mean(axis=0) for mesh, material in scene.submeshes if material.lamp
        }
        lamp_positions |= {source.lamp: np.array(source.position) for source in scene.lights}
        self._lamp_positions = np.reshape([lamp_positions[lamp] for lamp in scene.lamps], (-1, 3))
        self._cache: LRUCache[tuple[Vector, tuple[LampSetting, ...], Daylight | None], np.ndarray] = LRUCache(1024)

    def get_light_at(
        self, position: Vector, settings: tuple[LampSetting, ...], daylight: Daylight | None = None
    ) -> np.ndarray:
        """Returns the light on the horizontal surface under a position.

        Args:
            position: (x, y, z) in meters.
            settings: Per-lamp settings.
            daylight: The light outside the windows, or None for the scene's own.

        Returns:
            A 3 x 3 array with rows of ambient and sun RGB, lamp RGB, and the mean unit direction to the light.
        """
        key = position, settings, daylight
        if key not in self._cache:
            self._cache[key] = self._compute_light(*key)
        return self._cache[key]

    def find_dominant_lights(self, points: np.ndarray) -> list[str]:
        """Returns the name of the lamp that contributes most at each of N x 3 `points`, or [] if there are no lamps."""
        x, y, z = points.T
        corners = self._scene.mesh.faces[self._get_top_faces(x, z, y)]
        contributions = self._baked_light[self._vertex_probes[:, corners], 1:].sum(axis=(0, 2, 4))
        return [self._scene.lamps[lamp] for lamp in contributions.argmax(axis=1)] if self._scene.lamps else []

    def _compute_light(
        self, position: Vector, settings: tuple[LampSetting, ...], daylight: Daylight | None
    ) -> np.ndarray:
        face = self._get_top_faces(*np.array(position[::2]), position[1])
        corners = self._scene.mesh.faces[face]
        side = -1 if self._scene.mesh.normals[corners, 1].sum() < 0 else 0  # An imported face may point down.
        probes = self._vertex_probes[side, corners]
        ambient = self._mixer.mix_ambient(daylight)[probes].mean(axis=0, dtype=float)
        lamps = self._baked_light[probes, 1:].mean(axis=0, dtype=float) * self._mixer.get_gains(settings)
        to_lamps = self._lamp_positions - position
        direction = lamps.sum(axis=1) / np.linalg.norm(to_lamps, axis=1) @ to_lamps + (0, 1e-6, 0)
        if daylight and daylight.sun_lux:
            outdoors = OutdoorLight.from_daylight(daylight)
            center = np.add([position], (0, _SUN_TEST_HEIGHT, 0))
            if find_sunlit_points(self._mixer.geometry, self._scene.windows, center, outdoors.sun_direction)[0]:
                sun = outdoors.openness * outdoors.sun * max(outdoors.sun_direction[1], MIN_LIGHT_SINE) / np.pi
                ambient, direction = ambient + sun, direction + sun.sum() * outdoors.sun_direction
        return np.array([ambient, lamps.sum(axis=0), direction / np.linalg.norm(direction)])
