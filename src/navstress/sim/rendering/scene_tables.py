"""The tables that the kernels read for one scene, on the host and on the rendering device."""

import threading
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import mitsuba as mi
import numba
import numpy as np
from cachetools import LRUCache

from navstress.core.errors import InputError
from navstress.core.everyday_records import Daylight
from navstress.core.records import LampSetting, WallTexture
from navstress.scenes.scene import Scene, Window
from navstress.sim.rendering.daylight_tables import NO_DAYLIGHT, build_daylight_buffers
from navstress.sim.rendering.facades import find_facades
from navstress.sim.rendering.light_mixer import LightMixer
from navstress.sim.rendering.light_probes import LightProbes
from navstress.sim.rendering.material_buffers import MaterialBuffers, build_wall_texels
from navstress.sim.rendering.ray_casting import RayCaster, allocate_aligned
from navstress.sim.rendering.reflectors import Reflectors
from navstress.sim.rendering.triangle_tree import TriangleTree

NO_TEXELS = np.zeros(0, np.uint32)
_MAX_CACHED_BYTES = 400_000_000
_MAX_CACHED_LIGHTINGS = 72
"""More than the rollouts that a world runs at once, each of which may have its own lighting."""


def _upload_tables(tables: tuple) -> tuple:
    """Returns `tables` with each array on the device. On a CPU, it shares the memory of the NumPy array."""
    types = {np.dtype(np.float32): mi.Float, np.dtype(np.uint32): mi.UInt32}
    return tuple(types[table.dtype](table) if isinstance(table, np.ndarray) else table for table in tables)


class LightingTables:
    """The tables of one scene that depend on its lamp settings and daylight.

    Attributes:
        vertices: Rows of (ambient RGB, summed lamp RGB, u, v) for all vertex fronts, then for any vertex backs.
        daylight: The fields of `DaylightBuffers`.
    """

    def __init__(self, vertices: np.ndarray, daylight: tuple) -> None:
        self.vertices, self.daylight = vertices, daylight

    @cached_property
    def device_vertices(self) -> mi.Float:
        """`vertices` on the device."""
        return mi.Float(self.vertices)

    @cached_property
    def device_daylight(self) -> tuple:
        """`daylight` on the device."""
        return _upload_tables(self.daylight)


def _get_cached_size(tables: LightingTables) -> int:
    return min(max(tables.vertices.nbytes, _MAX_CACHED_BYTES // _MAX_CACHED_LIGHTINGS), _MAX_CACHED_BYTES)


# All scenes share one cache, so that its memory does not grow with the number of loaded scenes.
_lighting_cache: LRUCache[Hashable, LightingTables] = LRUCache(_MAX_CACHED_BYTES, _get_cached_size)
_lighting_cache_lock = threading.Lock()


@numba.njit(cache=True)
def _fill_vertex_table(
    ambient: np.ndarray, lamps: np.ndarray, vertex_probes: np.ndarray, uv: np.ndarray, table: np.ndarray
) -> None:
    for side in range(len(vertex_probes)):
        for vertex in range(len(uv)):
            probe = vertex_probes[side, vertex]
            for channel in range(3):
                table[side, vertex, channel], table[side, vertex, 3 + channel] = (
                    ambient[probe, channel],
                    lamps[probe, channel],
                )
            table[side, vertex, 6], table[side, vertex, 7] = uv[vertex, 0], uv[vertex, 1]


class SceneTables:
    """Builds the tables of a scene on first use.

    Args:
        scene: The scene.
        geometry: The ray caster for `scene.mesh`.
        mixer: Mixes the scene's baked lighting.
    """

    def __init__(self, scene: Scene, geometry: RayCaster, mixer: LightMixer) -> None:
        self.scene, self.geometry, self._mixer = scene, geometry, mixer
        self._materials = MaterialBuffers(scene)
        self._has_walls = bool(scene.find_instances("wall"))
        self._vertex_probes = LightProbes.from_scene(scene).vertex_probe_indices
        self._cache_token = object()

    @cached_property
    def tree(self) -> tuple[np.ndarray, ...]:
        """The fields of the scene's `TriangleTree`."""
        return tuple(TriangleTree.from_mesh(self.geometry.mesh, self.geometry.single_sided_faces))

    @cached_property
    def reflectors(self) -> Reflectors:
        """The scene's reflecting planes."""
        return Reflectors.from_scene(self.scene)

    @cached_property
    def device_tags(self) -> mi.UInt32:
        """`reflectors.tags` on the device."""
        return mi.UInt32(self.reflectors.tags)

    @cached_property
    def _device_materials(self) -> tuple:
        return _upload_tables((self._materials.faces, self._materials.texels, self._materials.colors))

    @cached_property
    def _facades(self) -> tuple[Window, ...]:
        return find_facades(self.scene)

    @cached_property
    def _nominal_lighting(self) -> LightingTables:
        return self._build_lighting((), None)

    def get_lighting(self, lamps: tuple[LampSetting, ...], daylight: Daylight | None) -> LightingTables:
        """Returns the cached tables for `lamps` and `daylight`.

        Raises:
            InputError: If `daylight` is given, and the scene does not support it.
            UnknownNameError: If `lamps` names a lamp that the scene does not have.
        """
        if not lamps and daylight is None:
            return self._nominal_lighting
        key = self._cache_token, lamps, daylight
        with _lighting_cache_lock:
            lighting = _lighting_cache.get(key)
            if lighting is None:
                lighting = _lighting_cache[key] = self._build_lighting(lamps, daylight)
        return lighting

    def get_host_buffers(self, lighting: LightingTables) -> tuple[Any, ...]:
        """Returns the fields of `SceneBuffers` as NumPy arrays."""
        materials, has_colors = self._materials, self._materials.colors is not None
        colors = materials.colors if has_colors else NO_TEXELS
        return materials.faces, materials.texels, lighting.vertices, colors, has_colors

    def get_device_buffers(self, lighting: LightingTables) -> tuple[Any, ...]:
        """Returns the fields of `SceneBuffers` on the device."""
        faces, texels, colors = self._device_materials
        return faces, texels, lighting.device_vertices, colors, colors is not None

    def get_wall_texels(self, wallpaper: WallTexture | None) -> np.ndarray:
        """Returns the result of `build_wall_texels`, or an empty array if `wallpaper` is None.

        Raises:
            InputError: If a wall texture is requested in a scene without walls.
        """
        if wallpaper and not self._has_walls:
            raise InputError(f"Cannot apply a wall texture: scene {self.scene.name} has no object labeled `wall`.")
        return build_wall_texels(wallpaper) if wallpaper else NO_TEXELS

    def _build_lighting(self, lamps: tuple[LampSetting, ...], daylight: Daylight | None) -> LightingTables:
        vertices = allocate_aligned(8 * self._vertex_probes.size, np.float32)
        ambient, lamp_light = self._mixer.mix_ambient(daylight), self._mixer.mix_lamps(lamps)
        table = vertices.reshape(*self._vertex_probes.shape, 8)
        _fill_vertex_table(ambient, lamp_light, self._vertex_probes, self._materials.uv, table)
        buffers = (
            build_daylight_buffers(self.scene, self.geometry, self._facades, daylight) if daylight else NO_DAYLIGHT
        )
        return LightingTables(vertices, tuple(buffers))
