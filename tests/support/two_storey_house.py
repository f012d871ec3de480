"""Builds a furnished two-storey glTF house with a straight staircase.

Each storey is 10 x 7 m, from the origin along +x and +z, and has a wall at x = 6 with a doorway at z = 4.5 to 5.5.
The stairs rise along +x, beside the wall at z = 0. Run this module to write the house to a file.
"""

import sys
from pathlib import Path

from tests.support.gltf_models import GltfBuilder

STOREY_HEIGHT = 2.8
STAIR_START, STAIR_RUN, STAIR_WIDTH = 1.2, 3.75, 1.1
_SLAB_THICKNESS = 0.2
_CUBE_VERTICES = [(x, y, z) for x in (0, 1) for y in (0, 1) for z in (0, 1)]
_CUBE_QUADS = [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]
_CUBE_FACES = [face for a, b, c, d in _CUBE_QUADS for face in ((a, b, c), (a, c, d))]
_WHITE, _WOOD, _LIGHT_WOOD = (0.8, 0.78, 0.72), (0.35, 0.2, 0.1), (0.6, 0.42, 0.22)


def add_block(model, name, low, high, color=_WHITE):
    """Adds an axis-aligned box between the corners `low` and `high`."""
    mesh = model.add_mesh(_CUBE_VERTICES, _CUBE_FACES, model.add_material(color=(*color, 1)))
    return model.add_node(name, mesh=mesh, translation=low, scale=[b - a for a, b in zip(low, high, strict=True)])


def _add_walls(model, bottom, color):
    top = bottom + STOREY_HEIGHT - _SLAB_THICKNESS
    outer_walls = [(-0.1, -0.1, 10.1, 0), (-0.1, 7, 10.1, 7.1), (-0.1, 0, 0, 7), (10, 0, 10.1, 7)]
    for x0, z0, x1, z1 in [*outer_walls, (6, 0, 6.1, 4.5), (6, 5.5, 6.1, 7)]:
        add_block(model, "Wall", (x0, bottom, z0), (x1, top, z1), color)
    add_block(model, "Wall", (6, bottom + 2.05, 4.5), (6.1, top, 5.5), color)


def build_two_storey_house(riser_count=16):
    """Builds the house. Downstairs are a sofa, a TV and a chair, and upstairs a bed, a toilet and a plant.

    Args:
        riser_count: The number of risers, which is 0 for a house without stairs.
    """
    model, upper = GltfBuilder(), STOREY_HEIGHT
    stair_end = STAIR_START + STAIR_RUN
    add_block(model, "Floor", (-0.1, -_SLAB_THICKNESS, -0.1), (10.1, 0, 7.1), _WOOD)
    upper_slabs = [(-0.1, STAIR_WIDTH, 10.1, 7.1), (-0.1, -0.1, STAIR_START, STAIR_WIDTH)]
    for x0, z0, x1, z1 in [*upper_slabs, (stair_end, -0.1, 10.1, STAIR_WIDTH), (STAIR_START, -0.1, stair_end, 0)]:
        add_block(model, "Floor", (x0, upper - _SLAB_THICKNESS, z0), (x1, upper, z1), (0.55, 0.55, 0.5))
    add_block(model, "Ceiling", (-0.1, 2 * upper - _SLAB_THICKNESS, -0.1), (10.1, 2 * upper, 7.1))
    _add_walls(model, 0, _WHITE)
    _add_walls(model, upper, (0.6, 0.72, 0.8))
    for index in range(riser_count - 1):
        x, top = STAIR_START + index * STAIR_RUN / (riser_count - 1), (index + 1) * upper / riser_count
        high = (x + STAIR_RUN / (riser_count - 1), top, STAIR_WIDTH)
        add_block(model, "Stairs", (x, top - upper / riser_count, 0), high, (_LIGHT_WOOD, _WOOD)[index % 2])
    add_block(model, "Railing", (STAIR_START, upper, STAIR_WIDTH), (stair_end, upper + 0.9, STAIR_WIDTH + 0.05), _WOOD)
    add_block(model, "Rug", (2, 0, 3.5), (4.5, 0.02, 5.5), (0.5, 0.1, 0.1))
    add_block(model, "Sofa", (2, 0, 6), (4.2, 0.8, 6.9), (0.1, 0.2, 0.5))
    add_block(model, "TV stand", (0.05, 0, 3.8), (0.45, 0.5, 5.2), _LIGHT_WOOD)
    add_block(model, "TV", (0.2, 0.5, 4), (0.28, 1.1, 5), (0.02, 0.02, 0.02))
    add_block(model, "Table", (7.5, 0, 1.5), (8.7, 0.75, 2.3), _LIGHT_WOOD)
    add_block(model, "Chair", (9, 0, 1.6), (9.5, 0.9, 2.1), (0.6, 0.3, 0.05))
    add_block(model, "Bed", (7.9, upper, 0.5), (9.95, upper + 0.55, 2.1), (0.7, 0.2, 0.3))
    add_block(model, "Toilet", (9.3, upper, 6.2), (9.95, upper + 0.75, 6.6), (0.9, 0.9, 0.9))
    add_block(model, "Plant", (0.2, upper, 6.3), (0.7, upper + 1.2, 6.8), (0.1, 0.5, 0.1))
    add_block(model, "Desk", (2.5, upper, 6.2), (4, upper + 0.75, 6.95), _LIGHT_WOOD)
    return model


if __name__ == "__main__":
    build_two_storey_house().write(Path(sys.argv[1]))
