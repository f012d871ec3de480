"""The scenery outside the windows: a lawn, a hedge, houses, trees and clouds, on four vertical sides around the scene.

The textures hold reflectance and normals, and `daylight_shading` lights them, so their luminance follows from the
daylight. The scenery casts no shadow on the windows.
"""

import functools
import math

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from navstress.core.illuminance import GROUND_ALBEDO
from navstress.sim.rendering.daylight_shading import BACKDROP_HORIZON, BACKDROP_SIZE
from navstress.sim.rendering.material_buffers import build_mip_chain
from navstress.sim.rendering.outdoor_light import LAWN_ALBEDO
from navstress.sim.rendering.ray_casting import copy_aligned

BACKDROP_DISTANCE = 40.0
"""From the center of the scene to each side, in meters. A side is twice as wide."""

_CANVAS_SIZE = 2 * BACKDROP_SIZE
_PIXELS_PER_METER = _CANVAS_SIZE / (2 * BACKDROP_DISTANCE)
_CLOUD_CONTRAST = 0.25
# Luminous reflectances, as in daylighting practice: about 0.2 for the ground, 0.1 for foliage and 0.3 for facades.
_FOLIAGE, _BARK = (0.07, 0.115, 0.035), (0.08, 0.06, 0.04)
_PAVING = (GROUND_ALBEDO,) * 3
_LAWN_DEPTH = 3.8
"""In meters below ground level on a side. The steeper rays, which light the ceilings, meet neutral paving."""
_FACADES = ((0.34, 0.16, 0.11), (0.5, 0.46, 0.38), (0.27, 0.31, 0.35))
_ROOFS = ((0.09, 0.09, 0.1), (0.2, 0.09, 0.06), (0.12, 0.1, 0.09))
_GLASS, _TRIM = (0.03, 0.04, 0.05), (0.6, 0.6, 0.6)
_HOUSE_POSITIONS = (5.0, 33.0, 57.0)
_TREE_POSITIONS = (3.5, 20.0, 27.0, 47.5, 53.0, 73.0)

type _Triple = tuple[float, float, float]


class _Canvas:
    """Draws into both textures. Coordinates are meters along a side and above the ground.

    A normal is given by its components along the side and upward. The third component points at the scene.
    """

    def __init__(self, sky_weights: np.ndarray) -> None:
        geometry = np.dstack([np.full_like(sky_weights, 0.5), np.full_like(sky_weights, 0.5), sky_weights / 2])
        self.albedo = Image.new("RGB", (_CANVAS_SIZE, _CANVAS_SIZE))
        self.geometry = Image.fromarray(np.rint(255 * geometry).astype(np.uint8))
        self._drawers = ImageDraw.Draw(self.albedo), ImageDraw.Draw(self.geometry)

    def draw_polygon(
        self, corners: list[tuple[float, float]], albedo: _Triple, normal: tuple[float, float] = (0, 0)
    ) -> None:
        points = [(x * _PIXELS_PER_METER, BACKDROP_HORIZON * _CANVAS_SIZE - y * _PIXELS_PER_METER) for x, y in corners]
        geometry = (1 + normal[0]) / 2, (1 + normal[1]) / 2, 0
        for drawer, color in zip(self._drawers, (albedo, geometry), strict=True):
            drawer.polygon(points, tuple(round(255 * channel) for channel in color))

    def draw_rectangle(self, x: float, y: float, width: float, height: float, albedo: _Triple, tilt: float = 0) -> None:
        self.draw_polygon([(x, y), (x + width, y), (x + width, y + height), (x, y + height)], albedo, (0, tilt))


def _draw_house(canvas: _Canvas, x: float, facade: _Triple, roof: _Triple, rng: np.random.Generator) -> None:
    width, height = rng.uniform(9, 11), rng.uniform(5, 5.6)
    canvas.draw_rectangle(x, 0, width, height, facade)
    eaves = [(x - 0.4, height), (x + width + 0.4, height)]
    canvas.draw_polygon([*eaves, (x + width - 2, height + 2.3), (x + 2, height + 2.3)], roof, (0, 0.8))
    for left in np.linspace(x + 1, x + width - 2.3, 3).tolist():
        for bottom in (0.9, 3.3):
            canvas.draw_rectangle(left, bottom, 1.3, 1.4, _TRIM)
            for pane_left in (left + 0.12, left + 0.72):
                canvas.draw_rectangle(pane_left, bottom + 0.12, 0.42, 1.12, _GLASS)


def _draw_foliage(
    canvas: _Canvas, center: tuple[float, float], radii: tuple[float, float], rng: np.random.Generator
) -> None:
    """Draws an ellipsoid of leaf clusters, which are darker toward its underside."""
    hue = np.multiply(_FOLIAGE, rng.uniform(0.8, 1.25, 3))
    lobe_phase = rng.uniform(0, math.tau)
    for _ in range(round(70 * radii[0] * radii[1])):
        angle = rng.uniform(0, math.tau)
        distance = math.sqrt(rng.uniform()) * (0.88 + 0.12 * math.sin(5 * angle + lobe_phase))
        offset = distance * np.array([math.cos(angle), math.sin(angle)])
        corners = center + offset * radii + rng.uniform(-0.4, 0.4, (4, 2))
        normal = np.clip(0.7 * offset + rng.uniform(-0.35, 0.35, 2), -0.7, 0.7)
        albedo = hue * rng.uniform(0.6, 1.4) * (1 + 0.35 * offset[1])
        canvas.draw_polygon(corners.tolist(), albedo.tolist(), normal.tolist())


def _sample_sky_weights(rng: np.random.Generator) -> np.ndarray:
    """Returns the sky's luminance relative to its mean: noise that wraps around, stretched along the horizon."""
    octaves = (
        ndimage.zoom(
            rng.standard_normal((2 * side, side)), (128 / side, 256 / side), mode="grid-wrap", grid_mode=True, order=2
        )
        / side
        for side in (4, 8, 16, 32)
    )
    noise = np.sum(list(octaves), axis=0)
    clouds = np.tanh(noise / noise.std())
    return (
        (1 + _CLOUD_CONTRAST * (clouds - clouds.mean())).repeat(_CANVAS_SIZE // 256, 0).repeat(_CANVAS_SIZE // 256, 1)
    )


@functools.cache
def build_backdrop_texels() -> np.ndarray:
    """Returns two packed mip chains: the albedo, and ((1 + normal) / 2 along the side and upward, sky weight / 2)."""
    rng = np.random.default_rng(0)
    canvas = _Canvas(_sample_sky_weights(rng))
    for x, facade, roof in zip(_HOUSE_POSITIONS, _FACADES, _ROOFS, strict=True):
        _draw_house(canvas, x, facade, roof, rng)
    for x in _TREE_POSITIONS:
        height, radius = rng.uniform(4.5, 7.5), rng.uniform(2.3, 3.2)
        canvas.draw_rectangle(x - 0.2, 0, 0.4, height, _BARK)
        _draw_foliage(canvas, (x, height), (radius, 1.2 * radius), rng)
    canvas.draw_rectangle(0, 0, 2 * BACKDROP_DISTANCE, 1.3, _FOLIAGE)
    for x in np.arange(0, 2 * BACKDROP_DISTANCE + 1, 2.5).tolist():
        _draw_foliage(canvas, (x, 1.0), (1.6, rng.uniform(0.7, 1.5)), rng)
    side = 2 * BACKDROP_DISTANCE
    canvas.draw_rectangle(0, -side, side, side, _PAVING, tilt=1)
    canvas.draw_rectangle(0, -_LAWN_DEPTH, side, _LAWN_DEPTH, LAWN_ALBEDO, tilt=1)
    images = (np.asarray(image.reduce(2), np.float32) / 255 for image in (canvas.albedo, canvas.geometry))
    return copy_aligned(np.concatenate([build_mip_chain(image) for image in images]), np.uint32)
