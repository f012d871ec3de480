"""Builds the tables that `daylight_shading` reads, including a shadow map for each window that faces the sun."""

import math

import numpy as np

from navstress.core.everyday_records import Daylight
from navstress.core.seeding import create_rng
from navstress.scenes.scene import Scene, Window
from navstress.sim.rendering.daylight_shading import DaylightBuffers
from navstress.sim.rendering.facades import FACADE_ALBEDO
from navstress.sim.rendering.outdoor_backdrop import BACKDROP_DISTANCE, build_backdrop_texels
from navstress.sim.rendering.outdoor_light import OutdoorLight
from navstress.sim.rendering.ray_casting import RayCaster, copy_aligned
from navstress.sim.rendering.window_lighting import MIN_INCIDENCE, cast_sun_rays

_TEXEL_SIZE = 0.0125
"""In meters. The sun's disc blurs a shadow by as much at 1.3 m from the object that casts it."""
_MAX_SHADOW_TEXELS = 250_000
_BEAM_MARGIN = 0.5
"""In meters. Points that are this far beyond the longest ray of a beam skip its shadow map."""

NO_DAYLIGHT = DaylightBuffers(
    outdoors=copy_aligned(np.zeros(24), np.float32),
    windows=copy_aligned(np.zeros(16), np.float32),
    window_count=0,
    facades=copy_aligned(np.zeros(16), np.float32),
    facade_count=0,
    beams=copy_aligned(np.zeros(24), np.float32),
    beam_count=0,
    shadow_maps=copy_aligned(np.zeros(8), np.float32),
    backdrop=copy_aligned(np.zeros(8), np.uint32),
)
"""The tables for a scene's own dusk, in which each window is an emissive pane."""


def _pack_rectangle(rectangle: Window, luminance: np.ndarray) -> list[float]:
    (x, y, z), (normal_x, _, normal_z), half_height = rectangle.center, rectangle.normal, rectangle.height / 2
    extent = rectangle.width / 2, y - half_height, y + half_height
    return [normal_x, normal_z, x, z, *extent, 0, *luminance, 0, 0, 0, 0, 0]


def _compute_facade_luminance(facade: Window, light: OutdoorLight) -> np.ndarray:
    """Returns albedo * illuminance / pi, without the home's own shadow."""
    incidence = max(-light.sun_direction @ facade.normal, 0)
    return FACADE_ALBEDO * ((light.sky + light.ground) / 2 + light.sun * incidence / np.pi)


def _pack_beam(window: Window, sun_direction: np.ndarray, distances: np.ndarray, start: int) -> list[float]:
    """Returns the rows of a beam whose shadow map has `distances`, and starts at the index `start`."""
    row_count, column_count = distances.shape
    column_step = np.multiply(window.tangent, window.width / column_count)
    row_step = np.array([0, window.height / row_count, 0])
    corner = window.center - (column_step * column_count + row_step * row_count) / 2
    # point = corner + column * column_step + row * row_step - distance * sun_direction
    inverse = np.linalg.inv(np.column_stack([column_step, row_step, -sun_direction]))
    to_beam = np.column_stack([inverse, -inverse @ corner]).ravel()
    extent = column_count, row_count, float(distances.max()) + _BEAM_MARGIN, 0
    return [*to_beam, *extent, column_step[0], column_step[2], row_step[1], start, 0, 0, 0, 0]


def _build_beams(scene: Scene, geometry: RayCaster, light: OutdoorLight) -> tuple[list[list[float]], list[np.ndarray]]:
    """Returns the rows and the flat shadow map of each window that the sun shines through."""
    has_sun = light.sun.any() and light.openness > 0
    windows = [window for window in scene.windows if has_sun and light.sun_direction @ window.normal > MIN_INCIDENCE]
    texel_size = max(_TEXEL_SIZE, math.sqrt(sum(window.area for window in windows) / _MAX_SHADOW_TEXELS))
    beams: list[list[float]] = []
    shadow_maps: list[np.ndarray] = []
    for window in windows:
        column_count, row_count = (max(2, round(side / texel_size)) for side in (window.width, window.height))
        _, distances, _ = cast_sun_rays(geometry, window, light.sun_direction, (column_count, row_count))
        beams.append(_pack_beam(window, light.sun_direction, distances, sum(map(len, shadow_maps))))
        shadow_maps.append(distances.ravel())
    return beams, shadow_maps


def pack_outdoors(scene: Scene, light: OutdoorLight) -> list[float]:
    """Returns the rows that `read_outdoors` reads. The backdrop surrounds the windows of `scene`."""
    positions = np.array([window.center for window in scene.windows])[:, ::2]
    center = (positions.min(axis=0) + positions.max(axis=0)) / 2
    half_width = max(BACKDROP_DISTANCE, 2 * np.ptp(positions, axis=0).max())
    offset = create_rng("backdrop", scene.name).uniform()
    sun = [*light.sun_direction, *light.sun, light.openness, 0]
    return [*sun, *light.sky, *light.ground, *center, half_width, offset, 0, 0, 0, 0, 0, 0]


def build_daylight_buffers(
    scene: Scene, geometry: RayCaster, facades: tuple[Window, ...], daylight: Daylight
) -> DaylightBuffers:
    """Returns the tables of `scene`, with its ray caster `geometry` and its `facades`, under `daylight`."""
    light = OutdoorLight.from_daylight(daylight)
    beams, shadow_maps = _build_beams(scene, geometry, light)
    window_rows = [_pack_rectangle(window, light.compute_blind_luminance(window.normal)) for window in scene.windows]
    facade_rows = [_pack_rectangle(facade, _compute_facade_luminance(facade, light)) for facade in facades]
    return DaylightBuffers(
        outdoors=copy_aligned(pack_outdoors(scene, light), np.float32),
        windows=copy_aligned(window_rows, np.float32),
        window_count=len(scene.windows),
        facades=copy_aligned(facade_rows, np.float32) if facades else NO_DAYLIGHT.facades,
        facade_count=len(facades),
        beams=copy_aligned(beams, np.float32) if beams else NO_DAYLIGHT.beams,
        beam_count=len(beams),
        shadow_maps=copy_aligned(np.concatenate(shadow_maps), np.float32) if beams else NO_DAYLIGHT.shadow_maps,
        backdrop=build_backdrop_texels(),
    )
