"""Mixes a scene's baked lighting for given lamp settings and daylight. Light is linear, so nothing is baked again."""

from functools import cached_property

import numba
import numpy as np
from cachetools import LRUCache

from navstress.core.errors import UnknownNameError
from navstress.core.everyday_records import Daylight
from navstress.core.illuminance import NOMINAL_KELVIN
from navstress.core.records import LUMINANCE_WEIGHTS, LampSetting
from navstress.imaging.auto_exposure import compute_black_body_color
from navstress.scenes.scene import Scene
from navstress.sim.rendering.daylight_baking import DaylightBake, load_or_bake_daylight
from navstress.sim.rendering.outdoor_light import OutdoorLight
from navstress.sim.rendering.ray_casting import RayCaster
from navstress.sim.rendering.sun_photons import SunPhotons
from navstress.sim.rendering.surface_tracer import SurfaceTracer
from navstress.sim.rendering.window_lighting import find_sunlit_windows, group_blinds

_AMBIENT_CACHE_BYTES = 20_000_000
_MAX_CACHED_GAINS = 128
_PHOTONS_PER_WINDOW = 256


@numba.njit(cache=True)
def _sum_lamps(baked_light: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Returns `np.einsum("vlc,lc->vc", baked_light[:, 1:], gains)`, which is several times slower."""
    light = np.empty((len(baked_light), 3), np.float32)
    for probe in range(len(light)):
        red = green = blue = np.float32(0)
        for lamp in range(len(gains)):
            red += baked_light[probe, 1 + lamp, 0] * gains[lamp, 0]
            green += baked_light[probe, 1 + lamp, 1] * gains[lamp, 1]
            blue += baked_light[probe, 1 + lamp, 2] * gains[lamp, 2]
        light[probe, 0], light[probe, 1], light[probe, 2] = red, green, blue
    return light


def _compute_lamp_color(scene: Scene, lamp: str) -> np.ndarray:
    """Returns the mean RGB of the sources on the switch `lamp`, at any scale."""
    colors = [material.emission for _, material in scene.submeshes if material.lamp == lamp and material.casts_light]
    colors += [light.intensity for light in scene.lights if light.lamp == lamp]
    return np.array(colors).sum(axis=0) if colors else np.ones(3)


def compute_lamp_gains(scene: Scene, settings: tuple[LampSetting, ...], tint: np.ndarray | None = None) -> np.ndarray:
    """Returns the lamps x 3 RGB factors on each lamp's output.

    A setting's `kelvin` replaces the lamp's color with a black body's, at the same luminous flux.

    Args:
        scene: The scene that has the lamps.
        settings: Per-lamp settings, of which the last for each lamp applies.
        tint: The RGB factor that the lamps' output already includes.

    Raises:
        UnknownNameError: If `settings` names a lamp that the scene does not have.
    """
    gains = np.ones((len(scene.lamps), 3))
    for setting in settings:
        if setting.lamp not in scene.lamps:
            raise UnknownNameError("lamp", setting.lamp, scene.lamps)
        gain = np.multiply(setting.colour, setting.level)
        if setting.kelvin:
            color = _compute_lamp_color(scene, setting.lamp) * (1 if tint is None else tint)
            black_body = compute_black_body_color(setting.kelvin, NOMINAL_KELVIN) * (color @ LUMINANCE_WEIGHTS)
            gain = gain * np.divide(black_body, color, out=np.zeros(3), where=color > 0)
        gains[scene.lamps.index(setting.lamp)] = gain
    return gains


class LightMixer:
    """Gives the light at each probe, as the RGB luminance of a surface of albedo 1 in cd/m².

    The daylight terms are baked on first use.

    Args:
        scene: The baked scene.
        geometry: The ray caster for `scene.mesh`.
        baked_light: The baked lighting, of shape (probes, 1 + lamps, 3).
        tint: The RGB factor on every lamp that `baked_light` includes.
    """

    def __init__(
        self, scene: Scene, geometry: RayCaster, baked_light: np.ndarray, tint: np.ndarray | None = None
    ) -> None:
        self.scene, self.geometry, self.baked_light, self._tint = scene, geometry, baked_light, tint
        self._ambient_cache: LRUCache[Daylight, np.ndarray] = LRUCache(_AMBIENT_CACHE_BYTES, lambda light: light.nbytes)
        self._gain_cache: LRUCache[tuple[LampSetting, ...], np.ndarray] = LRUCache(_MAX_CACHED_GAINS)

    @cached_property
    def _daylight_bake(self) -> DaylightBake:
        self.scene.check_daylight()
        return load_or_bake_daylight(self.scene, self.geometry)

    @cached_property
    def _tracer(self) -> SurfaceTracer:
        return SurfaceTracer(self.scene, self.geometry)

    def get_gains(self, settings: tuple[LampSetting, ...]) -> np.ndarray:
        """Returns the lamps x 3 factors on the lamp columns of `baked_light`. See `compute_lamp_gains`."""
        if settings not in self._gain_cache:
            self._gain_cache[settings] = compute_lamp_gains(self.scene, settings, self._tint)
        return self._gain_cache[settings]

    def mix_lamps(self, settings: tuple[LampSetting, ...]) -> np.ndarray:
        """Returns the probes x 3 light of all lamps under `settings`, at light level 1."""
        return _sum_lamps(self.baked_light, self.get_gains(settings).astype(np.float32))

    def mix_ambient(self, daylight: Daylight | None) -> np.ndarray:
        """Returns the probes x 3 light of `daylight` without the direct sun, or of the scene's own dusk for None.

        Raises:
            InputError: If `daylight` is given and the scene does not support it.
        """
        if daylight is None:
            return self.baked_light[:, 0]
        if daylight not in self._ambient_cache:
            self._ambient_cache[daylight] = self._mix_daylight(OutdoorLight.from_daylight(daylight))
        return self._ambient_cache[daylight]

    def _mix_daylight(self, outdoors: OutdoorLight) -> np.ndarray:
        bake, windows = self._daylight_bake, self.scene.windows
        luminances = outdoors.compute_source_luminances(group_blinds(windows)[0]).astype(np.float32)
        light = np.stack([weights @ basis for weights, basis in zip(luminances.T, bake.basis, strict=True)], axis=1)
        sun_lux = outdoors.openness * outdoors.sun
        if sun_lux.any() and find_sunlit_windows(windows, outdoors.sun_direction).any():
            photons = SunPhotons(self._tracer, windows, outdoors.sun_direction, _PHOTONS_PER_WINDOW)
            light += bake.compute_sun_bounces(self.geometry, photons, sun_lux)
        return light
