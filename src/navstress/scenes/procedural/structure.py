"""Floors, ceilings, walls and door frames.

Each room has separate wall faces and a separate half of each door frame, so that per-vertex lighting does not leak
between rooms.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from navstress.scenes.mesh import VERTEX_SPACING, Mesh, make_box, make_grid_coordinates, make_plane
from navstress.scenes.procedural.floor_plan import DOOR_HEIGHT, WALL_THICKNESS, Doorway, FloorPlan
from navstress.scenes.procedural.style_sampler import StyleSampler
from navstress.scenes.scene import Material, Rect, Room, SceneObject


def _make_horizontal_plane(rect: Rect, height: float, normal_sign: int, spacing: float = VERTEX_SPACING) -> Mesh:
    return make_plane(
        1,
        normal_sign,
        height,
        make_grid_coordinates(rect.z0, rect.z1, spacing),
        make_grid_coordinates(rect.x0, rect.x1, spacing),
    )


def _make_piecewise_coordinates(breakpoints: list[float]) -> np.ndarray:
    segments = [make_grid_coordinates(start, stop)[:-1] for start, stop in itertools.pairwise(breakpoints)]
    return np.append(np.concatenate(segments), breakpoints[-1])


def _build_walls(room: Room, floor_plan: FloorPlan) -> Iterator[tuple[Mesh, list[Mesh]]]:
    """Yields each of the four walls, with its doorways cut out, and its baseboards."""
    heights = _make_piecewise_coordinates([0, DOOR_HEIGHT, floor_plan.ceiling_height])
    for normal_axis, normal_sign in itertools.product((0, 1), (1, -1)):  # 0 is x and 1 is z, as in a Rect
        tangent_axis = 1 - normal_axis
        offset = room.floor[normal_axis if normal_sign == 1 else normal_axis + 2]
        gaps = sorted(
            (door.gap[tangent_axis], door.gap[tangent_axis + 2])
            for door in floor_plan.doorways
            if room in door.rooms
            and math.isclose(door.gap[normal_axis + 2 if normal_sign == 1 else normal_axis], offset, abs_tol=1e-6)
        )
        breakpoints = [room.floor[tangent_axis], *itertools.chain(*gaps), room.floor[tangent_axis + 2]]
        coordinates = _make_piecewise_coordinates(breakpoints)
        wall = (
            make_plane(2, normal_sign, offset, coordinates, heights)
            if normal_axis
            else make_plane(0, normal_sign, offset, heights, coordinates)
        )
        centroids = wall.vertices[wall.faces].mean(axis=1)
        in_doorway = (np.searchsorted(breakpoints, centroids[:, 2 * tangent_axis]) % 2 == 0) & (
            centroids[:, 1] < DOOR_HEIGHT
        )
        baseboards = []
        for start, stop in zip(breakpoints[::2], breakpoints[1::2], strict=True):
            board, center, board_offset = (
                make_box(stop - start, 0.09, 0.012),
                (start + stop) / 2,
                offset + normal_sign * 0.006,
            )
            baseboards.append(
                board.translate(center, 0, board_offset)
                if normal_axis
                else board.rotate_y(math.pi / 2).translate(board_offset, 0, center)
            )
        yield wall.select_faces(~in_doorway), baseboards


def _build_door_frame(door: Doorway, trim: Material) -> SceneObject:
    width = max(door.gap.x1 - door.gap.x0, door.gap.z1 - door.gap.z0)
    depth = WALL_THICKNESS / 2 + 0.02
    half_frame = [make_box(0.08, DOOR_HEIGHT - 0.02, depth).translate(side * (width / 2 + 0.02)) for side in (-1, 1)]
    half_frame.append(make_box(width + 0.12, 0.08, depth).translate(y=DOOR_HEIGHT - 0.02))
    frame = [mesh.translate(z=side * depth / 2) for mesh in half_frame for side in (-1, 1)]
    x, z = door.gap.center
    return SceneObject.from_meshes("door frame", (trim, frame)).transform(
        x, 0, z, math.pi / 2 * door.is_crossed_along_x
    )


def build_structure(style: StyleSampler, floor_plan: FloorPlan) -> Iterator[SceneObject]:
    """Yields the floors, ceilings, walls, baseboards and door frames of `floor_plan`."""
    trim = style.choose([style.sample_white, style.sample_white, style.sample_wood])()
    for room in floor_plan.rooms:
        walls, baseboards = zip(*_build_walls(room, floor_plan), strict=True)
        yield SceneObject.from_meshes(
            "floor", (style.sample_floor_material(room.kind), [_make_horizontal_plane(room.floor, 0, 1, 0.08)])
        )
        yield SceneObject.from_meshes(
            "ceiling", (style.sample_white(), [_make_horizontal_plane(room.floor, floor_plan.ceiling_height, -1, 0.16)])
        )
        yield SceneObject.from_meshes("wall", (style.sample_wall_material(room.kind), walls))
        yield SceneObject.from_meshes("skirting", (trim, itertools.chain(*baseboards)))
    for door in floor_plan.doorways:
        yield _build_door_frame(door, trim)
        threshold = replace(style.sample_wood(), surface="hard floor")
        yield SceneObject.from_meshes("floor", (threshold, [_make_horizontal_plane(door.gap, 0, 1)]))
