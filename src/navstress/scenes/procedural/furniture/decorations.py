"""Rugs, pictures and clutter objects."""

from navstress.scenes.mesh import (
    make_box,
    make_grid_coordinates,
    make_panel,
    make_plane,
    make_sphere,
    make_surface_of_revolution,
)
from navstress.scenes.procedural.style_sampler import StyleSampler
from navstress.scenes.scene import SceneObject


def build_rug(style: StyleSampler, width: float, depth: float) -> SceneObject:
    """Builds a rug of `width` by `depth` meters, centered at the origin."""
    surface = make_plane(
        1, 1, 0.008, make_grid_coordinates(-depth / 2, depth / 2), make_grid_coordinates(-width / 2, width / 2)
    )
    color = style.sample_color(saturation=(0.05, 0.5), value=(0.5, 0.9))
    return SceneObject.from_meshes(
        "rug", (style.sample_textured_material(style.choose(["rug", "rug", "lattice", "weave"]), color), [surface])
    )


def build_picture(style: StyleSampler) -> SceneObject:
    """Builds a framed painting at eye level, with its back at z = 0."""
    width, height = style.sample_uniform(0.4, 0.9), style.sample_uniform(0.45, 0.7)
    return SceneObject.from_meshes(
        "picture",
        (
            style.choose([style.sample_wood, style.sample_black, style.sample_white])(),
            [make_box(width, height, 0.024).translate(z=0.012)],
        ),
        (style.sample_white(), [make_panel(width - 0.05, height - 0.05).translate(0, 0.025, 0.027)]),
        (
            style.sample_textured_material("painting", (0.9, 0.9, 0.9)),
            [make_panel(width - 0.16, height - 0.16).translate(0, 0.08, 0.03)],
        ),
    ).transform(y=1.65 - height / 2)


def build_tabletop_object(style: StyleSampler) -> SceneObject:
    """Builds a vase, bowl, stack of books, bottle or mug."""
    category = style.choose(["vase", "bowl", "books", "bottle", "mug"])
    if category == "books":
        books = [
            make_box(0.16, 0.03, 0.22).rotate_y(style.sample_uniform(-0.4, 0.4)).translate(y=0.031 * index)
            for index in range(3)
        ]
        return SceneObject.from_meshes(category, *((style.sample_paint(), [book]) for book in books))
    profile = {
        "vase": [(0.04, 0), (0.075, 0.07), (0.065, 0.15), (0.028, 0.22), (0.04, 0.27), (0, 0.24)],
        "bowl": [(0.05, 0), (0.11, 0.04), (0.13, 0.08), (0.12, 0.08), (0.09, 0.035), (0, 0.02)],
        "bottle": [(0.035, 0), (0.036, 0.14), (0.03, 0.17), (0.013, 0.2), (0.013, 0.26), (0, 0.26)],
        "mug": [(0.038, 0), (0.042, 0.095), (0.036, 0.095), (0.034, 0.02), (0, 0.02)],
    }[category]
    return SceneObject.from_meshes(category, (style.sample_paint(), [make_surface_of_revolution(profile, 12)]))


def build_floor_clutter(style: StyleSampler) -> SceneObject:
    """Builds a bin, box or ball."""
    category = style.choose(["bin", "box", "ball"])
    size = style.sample_uniform(0.28, 0.42)
    if category == "bin":
        mesh = make_surface_of_revolution(
            [(0.11, 0), (0.125, size / 2), (0.14, size), (0.13, size), (0.1, 0.03), (0, 0.03)]
        )
    else:
        mesh = make_box(size, size * 0.8, 0.3) if category == "box" else make_sphere(size / 2.6, 16)
    return SceneObject.from_meshes(category, (style.sample_paint(), [mesh]))
