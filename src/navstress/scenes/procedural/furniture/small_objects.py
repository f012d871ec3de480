"""Target objects of the Fetch task. Each is untextured, has its base at the origin and faces +Z."""

import math
from collections.abc import Callable
from functools import lru_cache

from navstress.core.seeding import create_rng
from navstress.scenes.mesh import (
    Mesh,
    make_box,
    make_cylinder,
    make_panel,
    make_sphere,
    make_surface_of_revolution,
    make_tube,
)
from navstress.scenes.procedural.style_sampler import StyleSampler
from navstress.scenes.scene import Material, SceneObject

_MaterialGroups = list[tuple[Material, list[Mesh]]]


def _build_apple(style: StyleSampler) -> _MaterialGroups:
    scale = style.sample_uniform(0.9, 1.15)
    hue = style.choose([(-0.02, 0.02), (-0.02, 0.02), (0.19, 0.26)])
    profile = [(0, 0.005), (0.02, 0), (0.038, 0.02), (0.044, 0.045), (0.036, 0.07), (0.018, 0.079), (0, 0.07)]
    fruit = make_surface_of_revolution([(scale * radius, scale * height) for radius, height in profile], 10)
    return [
        (Material(style.sample_color(hue, (0.75, 0.92), (0.6, 0.8))), [fruit]),
        (Material((0.08, 0.04, 0.01)), [make_tube((0, 0.065 * scale, 0), (0.006, 0.096 * scale, 0), 0.003)]),
    ]


def _build_basketball(style: StyleSampler) -> _MaterialGroups:
    radius = style.sample_uniform(0.11, 0.12)
    seam = make_surface_of_revolution([(radius + 0.001, -0.004), (radius + 0.001, 0.004)], 16)
    vertical_seam = seam.rotate_x(math.pi / 2)
    seams = [
        ring.translate(y=radius)
        for ring in (seam, *(vertical_seam.rotate_y(index * math.pi / 3) for index in range(3)))
    ]
    leather = Material(style.sample_color((0.04, 0.075), (0.75, 0.9), (0.7, 0.88)))
    return [(leather, [make_sphere(radius, 16)]), (style.sample_black(), seams)]


def _build_alarm_clock(style: StyleSampler) -> _MaterialGroups:
    radius, depth = style.sample_uniform(0.055, 0.068), 0.05
    center_y = radius + 0.012

    def make_vertical_disc(disc_radius: float, thickness: float, back_z: float) -> Mesh:
        return make_cylinder(disc_radius, thickness, 12).rotate_x(-math.pi / 2).translate(0, center_y, back_z)

    bells = [make_sphere(0.025, 6).translate(side * 0.65 * radius, center_y + 0.7 * radius) for side in (-1, 1)]
    feet = [make_box(0.012, 0.03, depth - 0.01).translate(side * 0.6 * radius) for side in (-1, 1)]
    hands = [make_panel(0.006, 0.7 * radius), make_panel(0.5 * radius, 0.007).translate(0.25 * radius)]
    return [
        (
            Material(style.sample_color(saturation=(0.5, 0.9), value=(0.45, 0.8))),
            [make_vertical_disc(radius, depth, -depth / 2)],
        ),
        (style.sample_white(), [make_vertical_disc(0.82 * radius, 0.002, depth / 2)]),
        (style.sample_steel(), bells + feet),
        (style.sample_black(), [hand.translate(0, center_y, depth / 2 + 0.004) for hand in hands]),
    ]


def _build_spray_bottle(style: StyleSampler) -> _MaterialGroups:
    neck_height = style.sample_uniform(0.19, 0.22)
    bottle = make_surface_of_revolution(
        [(0.04, 0), (0.046, 0.02), (0.046, 0.11), (0.024, neck_height - 0.04), (0.016, neck_height)], 10
    )
    head = [
        make_box(0.034, 0.04, 0.1).translate(0, neck_height, 0.015),
        make_box(0.012, 0.055, 0.012).translate(0, neck_height - 0.055, 0.048),
    ]
    return [
        (Material(style.sample_color((0.12, 0.65), (0.6, 0.9), (0.65, 0.9))), [bottle]),
        (style.sample_white(), [*head, make_surface_of_revolution([(0.047, 0.04), (0.047, 0.085)], 10)]),
    ]


def _build_laptop(style: StyleSampler) -> _MaterialGroups:
    width, depth, lid_angle = style.sample_uniform(0.27, 0.3), 0.19, style.sample_uniform(0.1, 0.3)

    def align_to_lid(mesh: Mesh) -> Mesh:
        return mesh.rotate_x(lid_angle).translate(0, 0.014, 0.025 - depth / 2)

    housing = [make_box(width, 0.016, depth).translate(z=0.02), align_to_lid(make_box(width, depth, 0.01))]
    keyboard = make_panel(width - 0.04, 0.09).rotate_x(math.pi / 2).translate(0, 0.018, 0.05)
    screen = align_to_lid(make_panel(width - 0.025, depth - 0.03).translate(0, 0.018, 0.007))
    return [
        (style.sample_steel(), housing),
        (style.sample_black(), [keyboard]),
        (Material(style.sample_color((0.55, 0.66), (0.2, 0.7), (0.12, 0.35))), [screen]),
    ]


_BUILDERS_AND_RADII: dict[str, tuple[Callable[[StyleSampler], _MaterialGroups], float]] = {
    "apple": (_build_apple, 0.05),
    "alarm_clock": (_build_alarm_clock, 0.07),
    "spray_bottle": (_build_spray_bottle, 0.05),
    "basketball": (_build_basketball, 0.09),
    "laptop": (_build_laptop, 0.15),
}


def get_footprint_radius(category: str) -> float:
    """Returns the radius in meters of the horizontal surface that an object of `category` needs."""
    _, radius = _BUILDERS_AND_RADII[category]
    return radius


@lru_cache(maxsize=512)
def build_small_object(category: str, variant: int) -> SceneObject:
    """Builds a small object.

    Args:
        category: "apple", "alarm_clock", "spray_bottle", "basketball" or "laptop".
        variant: Seed of the size and colors.
    """
    build, _ = _BUILDERS_AND_RADII[category]
    style = StyleSampler(create_rng("small object", category, variant), "train")
    return SceneObject.from_meshes(category, *build(style))
