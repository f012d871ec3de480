"""Converts a ProcTHOR or Holodeck house to a scene."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import shapely

from navstress.core.errors import InputError
from navstress.core.seeding import create_rng
from navstress.scenes.importers.file_reader import check_limit, parse_json, read_bytes, validate_schema
from navstress.scenes.importers.lights import AMBIENT_FRACTION, assign_switches, make_point_light
from navstress.scenes.importers.procthor import schema
from navstress.scenes.importers.procthor.asset_sizes import read_asset_sizes
from navstress.scenes.importers.procthor.placement import ProxyPlacer
from navstress.scenes.importers.procthor.structure import HouseStructure
from navstress.scenes.importers.settings import MAX_HOUSE_AREA, MAX_HOUSE_ELEMENTS, MAX_JSON_BYTES, SceneSettings
from navstress.scenes.procedural.style_sampler import StyleSampler
from navstress.scenes.scene import FloorPolygon, Light, Room, Scene, SceneObject
from navstress.scenes.windows import find_pane_windows

_HOUSE_SETTINGS = ("lumens", "asset_database")
_CEILING_HEIGHT_RANGE = (2.0, 10.0)
_ABSORPTION_PER_FLOOR_AREA = 1.7
"""Surface area times (1 - albedo), per square meter of floor, in a room of a procedural scene."""


def _count_objects(items: list[schema.HouseObject] | None) -> int:
    return sum(1 + _count_objects(item.children) for item in items or ())


def _read_house(path: Path) -> schema.House:
    content = parse_json(read_bytes(path, MAX_JSON_BYTES))
    if isinstance(content, list):
        raise InputError("it is a list. Save one ProcTHOR house to a file of its own.")
    doors = content.get("doors") if isinstance(content, dict) else None
    if isinstance(doors, list) and any(isinstance(door, dict) and "boundingBox" in door for door in doors):
        raise InputError("its schema is older than 1.0.0. ProcTHOR's HouseUpgradeManager can upgrade it.")
    house = validate_schema(schema.House, content, "a ProcTHOR house")
    room_corners = [corner.floor_point for room in house.rooms for corner in room.floor_polygon]
    area = np.ptp([*room_corners, *(end for wall in house.walls for end in wall.endpoints)], axis=0).prod()
    check_limit(area, MAX_HOUSE_AREA, "square meters of floor area")
    check_limit(sum(math.dist(*wall.endpoints) for wall in house.walls), MAX_HOUSE_AREA, "meters of wall")
    check_limit(_count_objects(house.objects), MAX_HOUSE_ELEMENTS, "objects")
    widths = (np.ptp([corner.x for corner in opening.hole_polygon]) for opening in house.doors + house.windows)
    check_limit(sum(widths), MAX_HOUSE_AREA, "meters of doors and windows")
    wall_height = max(corner.y for wall in house.walls for corner in wall.polygon)
    if not _CEILING_HEIGHT_RANGE[0] <= wall_height <= _CEILING_HEIGHT_RANGE[1]:
        raise InputError(
            "its walls are {:g} m high, and must be from {:g} to {:g} m.".format(wall_height, *_CEILING_HEIGHT_RANGE)
        )
    return house


def _convert_rooms(house: schema.House) -> dict[str, Room]:
    rooms: dict[str, Room] = {}
    for room in house.rooms:
        floor_polygon = FloorPolygon(tuple(corner.floor_point for corner in room.floor_polygon))
        if not shapely.Polygon(floor_polygon.corners).is_valid or floor_polygon.area < 0.1:
            raise InputError(f"{room.id!r} has no floor: its polygon crosses itself or has no area.")
        # Holodeck appends an index to a repeated room type.
        kind = re.sub(r"(?<=[a-z])(?=[A-Z])|-\d+$", " ", room.room_type).lower().strip()
        number = 1 + sum(other.kind == kind for other in rooms.values())
        rooms[room.id] = Room(kind if number == 1 else f"{kind} {number}", kind, floor_polygon)
    polygons = [shapely.Polygon(room.floor.corners) for room in rooms.values()]
    check_limit(shapely.length(polygons).sum(), MAX_HOUSE_AREA, "meters of room outline")
    if shapely.area(polygons).sum() > 1.1 * shapely.union_all(polygons).area:
        raise InputError("its rooms overlap. A house must have one storey.")
    return rooms


class ProcthorImporter:
    """Importer for ProcTHOR house files.

    Args:
        path: JSON file with one house in schema 1.0.0.
        settings: Import settings. Only a numeric `lumens` and `asset_database` apply.

    Raises:
        InputError: If the house is invalid or over a limit, or a glTF-only setting is set.
    """

    def __init__(self, path: Path, settings: SceneSettings) -> None:
        gltf_settings = [name for name in settings.model_dump(exclude_defaults=True) if name not in _HOUSE_SETTINGS]
        if gltf_settings:
            raise InputError(f"world.{gltf_settings[0]} is a setting for glTF, and this is a ProcTHOR house.")
        if settings.lumens == "file":
            raise InputError("its lights have no physical unit, so world.lumens must be a number.")
        self._name = path.stem
        self._lumens = settings.lumens
        self._house = _read_house(path)
        database_files = [] if settings.asset_database is None else [Path(settings.asset_database)]
        self._asset_sizes = read_asset_sizes(*database_files) if database_files else {}
        self.files = [path, *database_files]

    def _build_lights(self, room: Room, surfaces: list[SceneObject], ceiling_height: float) -> Iterator[Light]:
        """Yields a room's lights, with flux proportional to the absorption of its surfaces.

        This approximates Unity, where a room's brightness does not depend on its size or color.
        """
        indoor_lights = [light for light in self._house.lights if light.type != "directional" and light.intensity]
        room_lights = [
            light
            for light in indoor_lights
            if room.contains(light.position.floor_point) and max(dict(light.rgb).values())
        ]
        absorption = sum(
            mesh.compute_face_areas().sum() * (1 - np.mean(np.multiply(material.color, material.mean_texel)))
            for item in surfaces
            for mesh, material in item.submeshes
        )
        lumens = self._lumens * absorption / _ABSORPTION_PER_FLOOR_AREA
        name = f"{room.name} ceiling"
        if not indoor_lights:
            yield make_point_light(
                name, (room.floor.center[0], ceiling_height - 0.3, room.floor.center[1]), (1, 1, 1), lumens
            )
        for light in room_lights:
            fraction = light.intensity / np.mean([other.intensity for other in indoor_lights]) / len(room_lights)
            (x, z), color = light.position.floor_point, (light.rgb.r, light.rgb.g, light.rgb.b)
            yield make_point_light(name, (x, light.position.y, z), color, lumens * fraction)

    def build_scene(self) -> Scene:
        """Builds the scene, with proxy assets for the furniture."""
        house, rooms = self._house, _convert_rooms(self._house)
        structure = HouseStructure(house, rooms)
        placer = ProxyPlacer(house, structure, self._asset_sizes)
        style = StyleSampler(create_rng("house", [wall.id for wall in house.walls]), "test")
        objects, lights = list[SceneObject](), list[Light]()
        for room_id, room in rooms.items():
            surfaces = [item for item in structure.build_room(room_id, style) if item.submeshes]
            objects += surfaces
            lights += self._build_lights(room, surfaces, structure.ceiling_height)
        objects += structure.build_doors_and_windows(style)
        proxies = list(placer.place_objects())
        objects += proxies
        notes = ["Proxy furniture and materials replace ProcTHOR's, and the house is lit at dusk by default."]
        if placer.true_size_count or self._asset_sizes:
            notes.append(f"{placer.true_size_count} of {len(proxies)} proxies have their true size.")
        elif proxies:
            notes.append("Proxies have typical sizes. For true ones, set world.asset_database to ProcTHOR's file.")
        if placer.omitted_names:
            notes.append(f"{len(placer.omitted_names)} small, unknown or obstructing objects are omitted.")
        return Scene(
            self._name,
            tuple(objects),
            tuple(rooms.values()),
            assign_switches(lights),
            ambient_fraction=0.0 if house.windows else AMBIENT_FRACTION,
            notes=tuple(notes),
            omitted_names=tuple(placer.omitted_names),
            windows=find_pane_windows(objects, tuple(rooms.values())),
        )
