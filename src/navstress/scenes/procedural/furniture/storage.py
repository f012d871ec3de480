"""Cabinets, shelves and tables."""

import numpy as np

from navstress.scenes.mesh import Mesh, make_box, make_cylinder, make_grid_coordinates, make_surface_of_revolution
from navstress.scenes.procedural.furniture.seating import SIDES, build_legs
from navstress.scenes.procedural.style_sampler import StyleSampler
from navstress.scenes.scene import Material, SceneObject


def build_cabinet(
    style: StyleSampler, width: float, height: float, depth: float, rows: int, material: Material | None = None
) -> SceneObject:
    """Builds a cabinet with doors or drawers.

    Args:
        style: Source of random sizes and materials.
        width: Extent along X, in meters.
        height: Extent along Y, in meters.
        depth: Extent along Z, in meters.
        rows: Number of rows of drawers, or 1 for doors.
        material: Material of the body. Sampled if None.
    """
    column_count = max(1, round(width / (0.48 if rows == 1 else 0.7)))
    plinth_height = 0.07
    front_width, front_height = width / column_count, (height - plinth_height - 0.03) / rows
    body = [
        make_box(width - 0.05, plinth_height, depth - 0.08),
        make_box(width - 0.01, height - plinth_height - 0.025, depth - 0.03).translate(0, plinth_height, -0.015),
        make_box(width, 0.025, depth).translate(y=height - 0.025),
    ]
    front = make_box(front_width - 0.018, front_height - 0.018, 0.018)
    handle = make_box(0.014, 0.13, 0.025) if rows == 1 else make_box(0.13, 0.014, 0.025)
    handles = []
    for column in range(column_count):
        x = (column + 0.5) * front_width - width / 2
        for row in range(rows):
            y = plinth_height + row * front_height
            body.append(front.translate(x, y + 0.009, depth / 2 - 0.02))
            handle_offset = (-1) ** column * (front_width / 2 - 0.06) if rows == 1 else 0.0
            handles.append(handle.translate(x + handle_offset, y + front_height * 0.55, depth / 2))
    return SceneObject.from_meshes(
        "cabinet",
        (material or style.sample_cabinet_material(), body),
        (style.choose([style.sample_steel, style.sample_black])(), handles),
    )


def build_bookcase(style: StyleSampler) -> SceneObject:
    """Builds a bookcase that is partly filled with books in five colors."""
    width, height, depth = style.sample_uniform(0.7, 1.0), style.sample_uniform(1.2, 1.9), 0.3
    shelf_heights = make_grid_coordinates(0.05, height - 0.025, 0.4)
    frame = [make_box(0.025, height, depth).translate(side * width / 2) for side in SIDES]
    frame += [make_box(width, 0.024, depth - 0.004).translate(y=y) for y in shelf_heights]
    frame.append(make_box(width, height - 0.004, 0.012).translate(z=0.008 - depth / 2))
    book_groups: list[list[Mesh]] = [[] for _ in range(5)]
    for y in shelf_heights[:-1]:
        x, end = 0.02 - width / 2, width * style.sample_uniform(-0.1, 0.42)
        while x < end:
            thickness = style.sample_uniform(0.03, 0.06)
            book = make_box(thickness - 0.003, 0.16, 0.16).scale(y=style.sample_uniform(1.1, 1.7))
            style.choose(book_groups).append(book.translate(x + thickness / 2, y + 0.024, 0.04))
            x += thickness
    return SceneObject.from_meshes(
        "bookcase",
        (style.sample_cabinet_material(), frame),
        *((style.sample_paint(), book_group) for book_group in book_groups),
    )


def build_table(style: StyleSampler, width: float, depth: float, height: float) -> SceneObject:
    """Builds a four-legged table, or a round pedestal table if `width` equals `depth`. Sizes are in meters."""
    if np.isclose(width, depth):
        pedestal = make_surface_of_revolution(
            [(width * 0.28, 0), (width * 0.26, 0.03), (0.045, 0.08), (0.035, height / 2), (0.05, height - 0.03)]
        )
        meshes = [pedestal, make_cylinder(width / 2, 0.035, 28).translate(y=height - 0.035)]
    else:
        meshes = build_legs(width - 0.12, depth - 0.12, height - 0.03, 0.055, style.choose([None, 0.08]))
        meshes.append(make_box(width, 0.035, depth).translate(y=height - 0.035))
        meshes.append(make_box(width - 0.14, 0.06, depth - 0.14).translate(y=height - 0.095))
    return SceneObject.from_meshes("table", (style.sample_cabinet_material(), meshes))
