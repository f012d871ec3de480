"""Potted plants."""

import math

import numpy as np

from navstress.scenes.mesh import Mesh, make_grid_surface, make_surface_of_revolution, make_tube
from navstress.scenes.procedural.style_sampler import StyleSampler
from navstress.scenes.scene import Material, SceneObject

GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


def _make_leaf(length: float, width: float, elevation: float, droop: float, segment_count: int = 5) -> Mesh:
    """Creates a pointed leaf that starts at the origin along +Z at `elevation` radians and bends down by `droop`."""
    fractions = np.linspace(0, 1, segment_count + 1)
    slope = elevation - droop * fractions[:-1]
    y, z = (np.append(0, np.cumsum(component(slope))) * length / segment_count for component in (np.sin, np.cos))
    half_width = width / 2 * (0.06 + np.sin(np.pi * fractions**0.8))
    x = np.array([-1, 0, 1]) * half_width[:, None]
    points = np.broadcast_arrays(x, y[:, None] + 0.3 * np.abs(x), z[:, None])
    return make_grid_surface(np.stack(points, axis=-1)).make_two_sided()


def _sample_foliage(style: StyleSampler, variant: str) -> tuple[list[Mesh], list[Mesh]]:
    """Returns leaf meshes and stem meshes rooted at the origin."""
    leaves, stems = [], []
    if variant == "blades":
        for index in range(26):
            blade = _make_leaf(
                style.sample_uniform(0.45, 0.8),
                0.065,
                style.sample_uniform(1.15, 1.5),
                style.sample_uniform(0.1, 1.3),
                6,
            )
            leaves.append(blade.translate(z=0.03).rotate_y(index * GOLDEN_ANGLE))
    elif variant == "broad":
        for index in range(22):
            tip = (0.0, style.sample_uniform(0.12, 0.62), style.sample_uniform(0.04, 0.16))
            leaf = _make_leaf(style.sample_uniform(0.22, 0.3), 0.14, style.sample_uniform(0.4, 1.2), 1.3)
            stems.append(make_tube((0, 0, 0.02), tip, 0.006).rotate_y(index * GOLDEN_ANGLE))
            leaves.append(leaf.translate(*tip).rotate_y(index * GOLDEN_ANGLE))
    else:
        height = style.sample_uniform(0.55, 0.85)
        stems.append(make_tube((0, 0, 0), (0, height, 0), 0.016, 0.008))
        leaf = _make_leaf(0.15, 0.075, 0.5, 1.2, 3)
        for index in range(14):
            branch_origin = np.array([0, height * (0.3 + 0.05 * index), 0])
            branch_vector = np.array([0, style.sample_uniform(0.12, 0.25), style.sample_uniform(0.1, 0.24)])
            stems.append(make_tube(branch_origin, branch_origin + branch_vector, 0.005).rotate_y(index * GOLDEN_ANGLE))
            for fraction in np.linspace(0.3, 1, 6):
                rotated_leaf = leaf.rotate_x(style.sample_uniform(-0.7, 0.5)).rotate_y(style.sample_uniform(-2, 2))
                leaves.append(
                    rotated_leaf.translate(*(branch_origin + fraction * branch_vector)).rotate_y(index * GOLDEN_ANGLE)
                )
    return leaves, stems


def build_plant(style: StyleSampler) -> SceneObject:
    """Builds a floor plant with blades, broad leaves or a small crown, in a tapered or round pot."""
    radius, height = style.sample_uniform(0.14, 0.19), style.sample_uniform(0.26, 0.38)
    radius_fractions = style.choose([(0.68, 0.8, 0.9, 0.98), (0.6, 0.98, 1.1, 0.95)])
    profile = [
        (radius * fraction, height * height_fraction)
        for fraction, height_fraction in zip(radius_fractions, (0, 0.3, 0.6, 0.86), strict=True)
    ]
    profile += [(radius * 1.06, height * 0.87), (radius * 1.06, height), (radius * 0.92, height)]
    profile += [(radius * 0.9, height - 0.04)]
    soil = make_surface_of_revolution([(radius * 0.92, height - 0.03), (0, height - 0.02)])
    leaves, stems = (
        [mesh.translate(y=height - 0.03) for mesh in meshes]
        for meshes in _sample_foliage(style, style.choose(["blades", "broad", "tree"]))
    )
    terracotta = Material(style.sample_color((0.03, 0.06), (0.55, 0.7), (0.6, 0.78)))
    leaf_materials = [Material(style.sample_color((0.23, 0.36), (0.5, 0.8), (0.33, 0.62))) for _ in range(2)]
    return SceneObject.from_meshes(
        "plant",
        (
            style.choose([terracotta, terracotta, style.sample_white(), style.sample_paint()]),
            [make_surface_of_revolution(profile)],
        ),
        (Material((0.04, 0.025, 0.015)), [soil]),
        (Material((0.1, 0.1, 0.03)), stems),
        (leaf_materials[0], leaves[::2]),
        (leaf_materials[1], leaves[1::2]),
    )
