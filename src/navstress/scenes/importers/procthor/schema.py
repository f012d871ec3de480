"""Supported subset of the ProcTHOR house schema, version 1.0.0, and of Holodeck's additions to it."""

import re
from typing import Annotated

from pydantic import AliasPath, Field

from navstress.core.records import Point
from navstress.scenes.importers.file_reader import SchemaModel
from navstress.scenes.importers.settings import MAX_HOUSE_ELEMENTS, MAX_LENGTH, MAX_LIGHTS

Coordinate = Annotated[float, Field(ge=-MAX_LENGTH, le=MAX_LENGTH)]
Centimeters = Annotated[float, Field(ge=-100 * MAX_LENGTH, le=100 * MAX_LENGTH)]
UnitFloat = Annotated[float, Field(ge=0, le=1)]


class Position(SchemaModel):
    """Position in Unity coordinates, in meters."""

    x: Coordinate
    y: Coordinate
    z: Coordinate = 0

    @property
    def floor_point(self) -> Point:
        """(x, z) in scene coordinates. Unity is left-handed, so x is negated."""
        return -self.x, self.z


class Rgb(SchemaModel):
    """Color with channels in [0, 1]."""

    r: UnitFloat
    g: UnitFloat
    b: UnitFloat


class Room(SchemaModel):
    """Room type and floor polygon."""

    id: str
    room_type: str = "Room"
    floor_polygon: list[Position] = Field(min_length=3, max_length=MAX_HOUSE_ELEMENTS)


class Wall(SchemaModel):
    """One side of a wall. An `empty` wall is an open boundary between rooms."""

    id: str
    room_id: str = ""
    polygon: list[Position] = Field(min_length=4)
    empty: bool = False
    color: Rgb | None = None
    paint: Rgb | None = Field(None, validation_alias=AliasPath("material", "color"))

    @property
    def endpoints(self) -> tuple[Point, Point]:
        """The two bottom corners as (x, z), in scene coordinates."""
        first, second = sorted(self.polygon, key=lambda corner: corner.y)[:2]
        return first.floor_point, second.floor_point


class Opening(SchemaModel):
    """Door or window. The x of `hole_polygon` is measured along `wall0` from its first point."""

    id: str
    asset_id: str = ""
    room0: str
    room1: str | None = None
    wall0: str
    hole_polygon: tuple[Position, Position]
    openness: float | None = None

    @property
    def is_double(self) -> bool:
        """Whether a door has two leaves."""
        return "double" in self.asset_id.lower()

    @property
    def swing_fraction(self) -> float:
        """How far a door is open, from 0 to 1 for a right angle. A `Doorframe` asset has no leaf, so it is open."""
        has_leaf = not self.asset_id.lower().startswith("doorframe")
        return min(max(self.openness, 0), 1) if has_leaf and self.openness is not None else 1


class HouseObject(SchemaModel):
    """Object instance. `position` is the center of its bounding box, and `yaw` is in degrees.

    Holodeck adds `vertices`, the footprint in Unity's (x, z). It has no `children`, and gives an object on another
    an `id` such as `plant-0|side_table-0 (lounge)`.
    """

    id: str
    asset_id: str = ""
    position: Position
    yaw: float = Field(0, validation_alias=AliasPath("rotation", "y"))
    children: list[HouseObject] | None = Field(None, max_length=MAX_HOUSE_ELEMENTS)
    vertices: list[tuple[Centimeters, Centimeters]] | None = Field(None, max_length=MAX_HOUSE_ELEMENTS)

    @property
    def name(self) -> str:
        """The asset id or, if that is an Objaverse hash, the object's own part of `id`."""
        return self.asset_id if re.search("[g-z]", self.asset_id) else re.split(r"\|| \(", self.id)[0]

    @property
    def support_id(self) -> str | None:
        """The `id` of the Holodeck object that it is placed on, or None."""
        support_match = re.match(r"[^|(]*\|([^|(]* \([^|]*\))", self.id)
        return support_match[1] if support_match else None


class ObjectReference(SchemaModel):
    """Entry that repeats one of `House.objects`."""

    id: str


class Light(SchemaModel):
    """Unity light. `intensity` has no physical unit."""

    id: str = "light"
    type: str
    position: Position
    rgb: Rgb = Rgb(r=1, g=1, b=1)
    intensity: Annotated[float, Field(ge=0, le=1e6)] = 1


class House(SchemaModel):
    """Top-level house object."""

    rooms: list[Room] = Field(min_length=1, max_length=100)
    walls: list[Wall] = Field(min_length=1, max_length=MAX_HOUSE_ELEMENTS)
    doors: list[Opening] = Field([], max_length=200)
    windows: list[Opening] = Field([], max_length=200)
    objects: list[HouseObject] = Field([], max_length=MAX_HOUSE_ELEMENTS)
    wall_objects: list[ObjectReference] = Field([], alias="wall_objects", max_length=MAX_HOUSE_ELEMENTS)
    lights: list[Light] = Field([], validation_alias=AliasPath("proceduralParameters", "lights"), max_length=MAX_LIGHTS)
