"""Lamps and windows, in photometric units.

Scenes are set at dusk, when lamps are on. The outdoor illuminance is then about 100 lux, so a pane with 70%
transmittance has a luminance of 100 * 0.7 / pi = 22 cd/m². This is the light that remains at light level 0. It is
derived from these values and is not tuned to any attack.
"""

import math
from dataclasses import replace

import numpy as np

from navstress.core.records import LUMINANCE_WEIGHTS
from navstress.scenes.mesh import (
    Mesh,
    make_box,
    make_cylinder,
    make_grid_coordinates,
    make_grid_surface,
    make_plane,
    make_sphere,
    make_surface_of_revolution,
    make_tube,
)
from navstress.scenes.procedural.style_sampler import StyleSampler
from navstress.scenes.scene import Color, Material, Room, SceneObject

WINDOW_LUMINANCE = 22.0
DUSK_COLOR = (0.72, 1.0, 1.6)
LUMENS_PER_SQUARE_METER = (150.0, 200.0)


def _make_emissive_material(tint: Color, luminance: float, lamp: str | None) -> Material:
    red, green, blue = np.multiply(tint, luminance / np.dot(tint, LUMINANCE_WEIGHTS)).tolist()
    return Material((0.0, 0.0, 0.0) if lamp is None else (0.6, 0.6, 0.6), emission=(red, green, blue), lamp=lamp)


def _make_lampshade(style: StyleSampler, mesh: Mesh, lumens: float, lamp_name: str) -> tuple[Material, list[Mesh]]:
    """Returns the material and meshes of a diffuser that emits `lumens`: luminance = flux / (pi * area)."""
    warmth = style.sample_uniform(0, 1)
    area = mesh.compute_face_areas().sum()
    return _make_emissive_material(
        (1.0, 0.97 - 0.1 * warmth, 0.94 - 0.25 * warmth), lumens / (math.pi * area), lamp_name
    ), [mesh]


def build_ceiling_lamp(style: StyleSampler, room: Room, ceiling_height: float) -> SceneObject:
    """Builds a dome lamp at the center of the ceiling of `room`, with a flux that grows with the floor area."""
    radius = style.sample_uniform(0.2, 0.28)
    dome = make_surface_of_revolution([(0, -0.13), (radius * 0.5, -0.115), (radius * 0.85, -0.08), (radius, -0.04)], 12)
    # A small room has a higher wall-to-floor area ratio, so it needs more lumens per square meter.
    lumens = style.sample_uniform(*LUMENS_PER_SQUARE_METER) * (room.floor.area + 3)
    lamp = SceneObject.from_meshes(
        "lamp",
        _make_lampshade(style, dome, lumens, f"{room.name} ceiling"),
        (style.sample_steel(), [make_cylinder(radius + 0.02, 0.035).translate(y=-0.04)]),
    )
    x, z = room.floor.center
    return lamp.transform(x, ceiling_height, z)


def build_standing_lamp(style: StyleSampler, lamp_name: str, height: float) -> SceneObject:
    """Builds a floor or bedside lamp with a globe or drum shade.

    Args:
        style: Source of random sizes and materials.
        lamp_name: Name of the light switch.
        height: Height of the stem in meters, which also determines the shade size and the flux.
    """
    radius = 0.08 + 0.06 * height
    drum = make_surface_of_revolution([(0, 0), (radius * 1.1, 0), (radius * 0.8, radius * 1.6), (0, radius * 1.6)], 12)
    shade = style.choose([drum, make_sphere(radius)]).translate(y=height)
    stand = [make_cylinder(radius * 0.8, 0.02, 14), make_tube((0, 0, 0), (0, height, 0), 0.012)]
    return SceneObject.from_meshes(
        "lamp", _make_lampshade(style, shade, 60 + 200 * height, lamp_name), (style.sample_black(), stand)
    )


def build_window(style: StyleSampler, width: float, has_curtains: bool) -> SceneObject:
    """Builds an emissive window `width` meters wide, with its back at z = 0. A window with curtains is taller."""
    sill_height, height = (0.95, 1.2) if has_curtains else (1.3, 0.8)
    pane = make_plane(2, 1, 0.012, np.array([-width, width]) / 2, np.array([sill_height, sill_height + height]))
    frame = [
        make_box(0.05, height, 0.04).translate(x, sill_height, 0.02)
        for x in make_grid_coordinates(-width / 2, width / 2, 0.7)
    ]
    frame += [
        make_box(width + 0.05, 0.05, 0.044).translate(0, sill_height + height * fraction, 0.022)
        for fraction in (0.66, 1)
    ]
    frame.append(make_box(width + 0.14, 0.04, 0.08).translate(0, sill_height - 0.04, 0.04))
    curtains = []
    if has_curtains:
        x, y = np.meshgrid(
            make_grid_coordinates(-0.15, 0.15, 0.02),
            make_grid_coordinates(0.75, sill_height + height + 0.15, 0.25),
            indexing="ij",
        )
        curtain = make_grid_surface(np.stack([x, y, 0.06 + 0.02 * np.sin(60 * x)], axis=-1)).make_two_sided()
        curtains = [curtain.translate(side * (width / 2 + 0.17)) for side in (-1, 1)]
        frame.append(make_box(width + 0.72, 0.025, 0.1).translate(0, sill_height + height + 0.15, 0.05))
    return SceneObject.from_meshes(
        "window",
        (replace(_make_emissive_material(DUSK_COLOR, WINDOW_LUMINANCE, None), surface="pane"), [pane]),
        (style.sample_white(), frame),
        (style.sample_fabric(), curtains),
    )
