"""Floors, walls, doors and windows of a ProcTHOR house.

Each room has separate surfaces, so that per-vertex lighting does not leak between rooms.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from navstress.core.errors import InputError
from navstress.scenes.importers.procthor import schema
from navstress.scenes.importers.procthor.proxy_assets import fit_to_size
from navstress.scenes.importers.remeshing import subdivide_mesh
from navstress.scenes.mesh import Mesh, make_box, make_grid_coordinates, make_plane, make_sphere
from navstress.scenes.procedural import lighting
from navstress.scenes.procedural.style_sampler import StyleSampler
from navstress.scenes.scene import Room, SceneObject

HALF_WALL_THICKNESS = 0.03
_VERTEX_SPACING = 0.16
_LEAF_THICKNESS = 0.035
_MIN_DOOR_GAP = 0.4
"""A door with a narrower gap, in meters, is closed. Otherwise a robot could enter a room by just its doorway."""
_MAX_HOLE_OVERSHOOT = 0.3
"""How far a hole may extend above the ceiling, in meters. Holodeck puts 2.13 m doors in walls as low as 2 m."""


class WallOpening(NamedTuple):
    """Door or window opening.

    Attributes:
        line: Horizontal extent along the center line of the wall, in (x, z).
        bottom: Height of the lower edge, in meters.
        top: Height of the upper edge, in meters.
        angle: Rotation about Y, in radians, that points +Z into the opening's first room.
    """

    line: shapely.LineString
    bottom: float
    top: float
    angle: float

    @property
    def footprint(self) -> BaseGeometry:
        """Floor polygon of the opening, slightly thicker than the wall."""
        return self.line.buffer(1.5 * HALF_WALL_THICKNESS, cap_style="flat")

    def place_object(self, item: SceneObject) -> SceneObject:
        """Returns `item` moved to the bottom center of the opening, facing its first room."""
        center = self.line.centroid
        return item.transform(center.x, self.bottom, center.y, self.angle)


def _split_polygons(shape: BaseGeometry) -> list[shapely.Polygon]:
    return [part for part in shapely.get_parts(shapely.orient_polygons(shape)) if part.area > 1e-6]


def _make_horizontal_meshes(shape: BaseGeometry, height: float, normal_sign: int) -> Iterator[Mesh]:
    for polygon in _split_polygons(shape):
        triangles = shapely.orient_polygons(
            shapely.constrained_delaunay_triangles(polygon), exterior_cw=normal_sign > 0
        )
        corners = shapely.get_coordinates(triangles).reshape(-1, 4, 2)[:, :3]
        points, faces = np.unique(corners.reshape(-1, 2), axis=0, return_inverse=True)
        normals = np.tile((0.0, normal_sign, 0.0), (len(points), 1))
        mesh = Mesh(np.insert(points, 1, height, axis=1), normals, points, faces.reshape(-1, 3))
        yield subdivide_mesh(mesh, _VERTEX_SPACING if normal_sign > 0 else 1.5 * _VERTEX_SPACING)


def _make_vertical_meshes(
    wall_footprint: BaseGeometry, room: shapely.Polygon, bottom: float, top: float
) -> Iterator[Mesh]:
    """Yields the vertical faces of `wall_footprint` that are visible from inside `room`."""
    for polygon in _split_polygons(wall_footprint.intersection(room).simplify(1e-6)):
        for ring in shapely.get_rings(polygon):
            for end, start in itertools.pairwise(np.array(ring.coords)):
                (x, z), (dx, dz) = start, end - start
                if room.boundary.distance(shapely.Point((start + end) / 2)) > 1e-4:
                    face = make_plane(
                        2, 1, 0.0, make_grid_coordinates(0, math.hypot(dx, dz)), make_grid_coordinates(bottom, top)
                    )
                    yield face.rotate_y(math.atan2(-dz, dx)).translate(x, 0, z)


def _compute_gap(door: schema.Opening, wall_opening: WallOpening) -> float:
    """Returns the clear width of a partly open door in meters: between its two leaves, or from its leaf to the jamb."""
    angle = door.swing_fraction * math.pi / 2
    return wall_opening.line.length * (1 - math.cos(angle) if door.is_double else math.sin(angle)) - _LEAF_THICKNESS


def _make_ajar_leaves(door: schema.Opening, wall_opening: WallOpening) -> list[Mesh]:
    """Returns the leaves of a partly open door in scene coordinates. As in ProcTHOR, they swing into `room1`."""
    width, height = wall_opening.line.length, wall_opening.top - wall_opening.bottom
    sides = (1, -1) if door.is_double else (1,)
    leaf_width, center = width / len(sides), wall_opening.line.centroid
    return [
        make_box(leaf_width, height, _LEAF_THICKNESS)
        .translate(side * leaf_width / 2)
        .rotate_y(side * door.swing_fraction * math.pi / 2)
        .translate(-side * width / 2)
        .rotate_y(wall_opening.angle)
        .translate(center.x, wall_opening.bottom, center.y)
        for side in sides
    ]


class HouseStructure:
    """Builder of the structural surfaces of a ProcTHOR house.

    Args:
        house: Parsed house.
        rooms: Rooms by ProcTHOR ID.

    Attributes:
        room_polygons: Floor polygons by room ID.
        ceiling_height: Height of the tallest wall, in meters.
        floor: Floor region that is free of walls at the robot's height.
    """

    def __init__(self, house: schema.House, rooms: dict[str, Room]) -> None:
        self._house, self._rooms = house, rooms
        self.room_polygons = {room_id: shapely.Polygon(room.floor.corners) for room_id, room in rooms.items()}
        self.ceiling_height = max(corner.y for wall in house.walls for corner in wall.polygon)
        wall_segments = [wall.endpoints for wall in house.walls if not wall.empty and "exterior" not in wall.id]
        self._wall_footprint = shapely.union_all(
            [
                shapely.LineString(endpoints).buffer(HALF_WALL_THICKNESS, cap_style="square")
                for endpoints in wall_segments
            ]
        )
        self._open_doors, self._closed_doors = list[WallOpening](), list[WallOpening]()
        self._exterior_doors, self._ajar_leaves = list[WallOpening](), list[list[Mesh]]()
        for door in house.doors:
            wall_opening = self._convert_opening(door)
            is_interior = door.room0 != door.room1 and door.room0 in rooms and door.room1 in rooms
            is_open = is_interior and (door.swing_fraction == 1 or _compute_gap(door, wall_opening) >= _MIN_DOOR_GAP)
            (self._open_doors if is_open else self._closed_doors).append(wall_opening)
            if not is_interior:
                self._exterior_doors.append(wall_opening)
            elif is_open and door.swing_fraction < 1:
                self._ajar_leaves.append(_make_ajar_leaves(door, wall_opening))
        self._wall_footprint_with_doorways = self._wall_footprint.difference(
            shapely.union_all([wall_opening.footprint for wall_opening in self._open_doors])
        )
        self.floor = shapely.union_all(list(self.room_polygons.values())).difference(self._wall_footprint_with_doorways)

    def _convert_opening(self, opening: schema.Opening) -> WallOpening:
        wall = next((wall for wall in self._house.walls if wall.id == opening.wall0), None)
        # Holodeck gives the outdoors as a room named "exterior", on either side.
        room_id = opening.room1 if opening.room0 == "exterior" else opening.room0
        if wall is None or room_id not in self.room_polygons:
            raise InputError(f"{opening.id!r} is in {opening.wall0!r} of {room_id!r}, which it does not have.")
        wall_line, (low, high) = shapely.LineString(wall.endpoints), opening.hole_polygon
        line = shapely.LineString([wall_line.interpolate(max(corner.x, 0)) for corner in (low, high)])
        top = min(high.y, self.ceiling_height - 0.01)
        if line.length < 0.1 or not -0.1 < low.y < top - 0.1 or high.y > top + _MAX_HOLE_OVERSHOOT:
            raise InputError(f"the hole of {opening.id!r} does not lie in its wall.")
        (x0, z0), (x1, z1) = line.coords
        normal = np.array([z0 - z1, x1 - x0]) / line.length
        points_inward = shapely.contains_xy(self.room_polygons[room_id], *(line.centroid.coords[0] + 0.1 * normal))
        return WallOpening(line, low.y, top, math.atan2(*(normal if points_inward else -normal)))

    def build_room(self, room_id: str, style: StyleSampler) -> Iterator[SceneObject]:
        """Yields the floor, ceiling and walls of room `room_id`, with materials sampled from `style`."""
        polygon, kind = self.room_polygons[room_id], self._rooms[room_id].kind
        walls = list(_make_vertical_meshes(self._wall_footprint_with_doorways, polygon, 0, self.ceiling_height))
        for wall_opening in self._open_doors:
            lintel = self._wall_footprint.intersection(wall_opening.footprint)
            walls += [
                *_make_vertical_meshes(lintel, polygon, wall_opening.top, self.ceiling_height),
                *_make_horizontal_meshes(lintel.intersection(polygon), wall_opening.top, -1),
            ]
        wall_material = style.sample_wall_material(kind)
        room_walls = (wall for wall in self._house.walls if wall.room_id == room_id and "exterior" not in wall.id)
        wall_color = next(filter(None, (wall.paint or wall.color for wall in room_walls)), None)
        if wall_color:
            wall_material = style.sample_textured_material(
                "plaster", (wall_color.r**2.2, wall_color.g**2.2, wall_color.b**2.2)
            )
        yield SceneObject.from_meshes(
            "floor",
            (
                style.sample_floor_material(kind),
                _make_horizontal_meshes(polygon.difference(self._wall_footprint_with_doorways), 0, 1),
            ),
        )
        yield SceneObject.from_meshes(
            "ceiling",
            (
                style.sample_white(),
                _make_horizontal_meshes(polygon.difference(self._wall_footprint), self.ceiling_height, -1),
            ),
        )
        yield SceneObject.from_meshes("wall", (wall_material, walls))

    def build_doors_and_windows(self, style: StyleSampler) -> Iterator[SceneObject]:
        """Yields the door frames, closed and ajar doors and windows, with materials sampled from `style`."""
        trim = style.sample_cabinet_material()
        for wall_opening in self._open_doors + self._closed_doors:
            width, height, depth = (
                wall_opening.line.length,
                wall_opening.top - wall_opening.bottom,
                HALF_WALL_THICKNESS + 0.015,
            )
            half_frame = [make_box(0.07, height, depth).translate(side * (width / 2 + 0.03)) for side in (-1, 1)]
            half_frame.append(make_box(width + 0.13, 0.07, depth).translate(y=height - 0.005))
            sides = (1,) if wall_opening in self._exterior_doors else (-1, 1)
            frame = [mesh.translate(z=side * depth / 2) for mesh in half_frame for side in sides]
            yield wall_opening.place_object(SceneObject.from_meshes("door frame", (trim, frame)))
            if wall_opening not in self._open_doors:
                panels = [make_box(width, height, 0.012).translate(z=side * HALF_WALL_THICKNESS) for side in sides]
                knobs = [make_sphere(0.03).translate(0.1 - width / 2, 1, side * 0.065) for side in sides]
                yield wall_opening.place_object(
                    SceneObject.from_meshes("door", (style.sample_wood(), panels), (style.sample_steel(), knobs))
                )
        for leaves in self._ajar_leaves:
            yield SceneObject.from_meshes("door", (style.sample_wood(), leaves))
        for opening in self._house.windows:
            wall_opening = self._convert_opening(opening)
            window = lighting.build_window(style, wall_opening.line.length, has_curtains=False)
            window = fit_to_size(
                window, (wall_opening.line.length, wall_opening.top - wall_opening.bottom, 0.08)
            ).transform(z=HALF_WALL_THICKNESS + 0.04)
            yield replace(wall_opening.place_object(window), name=opening.id)
