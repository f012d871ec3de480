"""Reads ProcTHOR houses in Unity's JSON format and replaces their wall materials."""

import gzip
import itertools
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from navstress.core.errors import InputError, UnknownNameError
from navstress.tasks.datasets.chores import format_house_name
from navstress.tasks.datasets.json_reader import JsonRecord, validate_record
from navstress.utils.nesting import check_nesting_depth

House = dict[str, Any]
WallMaterials = str | Mapping[str, str]
"""A material name or a color such as `#a0b0c0`: for all walls, or by `all`, room type, room id or wall id."""

_ROOM_TYPES = ("Bathroom", "Bedroom", "Kitchen", "LivingRoom")


class _Room(BaseModel):
    id: str
    roomType: str


class _Wall(BaseModel):
    id: str
    roomId: str


class _House(BaseModel):
    """Schema of the house fields that navstress reads."""

    metadata: dict[str, Any]
    rooms: list[_Room]
    walls: list[_Wall]


class HouseDataset:
    """A file of ProcTHOR houses, read lazily because it may hold gigabytes.

    Args:
        path: A .json file with one house, or a .jsonl or .jsonl.gz file with one house per line.
    """

    def __init__(self, path: str | Path) -> None:
        self._path = Path(path)
        if not self._path.is_file():
            raise InputError(f"world.houses must name a .json, .jsonl or .jsonl.gz file, and there is no file {path}.")
        self._get_record = lru_cache(maxsize=64)(
            lambda index: next(itertools.islice(self._iter_records(), index, None), None)
        )

    def _iter_records(self) -> Iterator[bytes]:
        try:
            with (gzip.open if self._path.suffix == ".gz" else open)(self._path, "rb") as file:
                yield from [file.read()] if ".json" in self._path.suffixes else filter(bytes.strip, file)
        except (OSError, EOFError, zlib.error) as cause:
            raise InputError(f"Cannot read {self._path}: {cause}") from cause

    @cached_property
    def names(self) -> list[str]:
        """The house names, in file order."""
        return [format_house_name(index) for index, _ in enumerate(self._iter_records())]

    def read(self, name: str) -> House:
        """Returns a new copy of the house `name`, because SPOC mutates the house that it receives.

        Raises:
            InputError: If the house is missing or malformed.
        """
        index = name.rpartition("-")[2]
        record = self._get_record(int(index)) if index.isdecimal() and name == format_house_name(int(index)) else None
        if record is None:
            raise InputError(f"{self._path} has no {name}: it holds {len(self.names)}, from {format_house_name(0)} on.")
        try:
            house = json.loads(record)
        except (ValueError, RecursionError) as cause:
            raise InputError(f"{name} of {self._path} is not JSON: {cause}") from cause
        check_nesting_depth(house, f"{name} of {self._path}")
        validate_record(_House, JsonRecord(f"{name} of {self._path} is not a ProcTHOR house", house))
        return house


def _parse_material(text: str) -> dict[str, Any]:
    if not text.startswith("#"):
        return {"name": text}
    if not re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        raise InputError(f"A color in world.walls must have six hexadecimal digits, as in #a0b0c0, got {text!r}.")
    return {
        "name": "PureWhite",
        "color": dict(zip("rgb", (byte / 255 for byte in bytes.fromhex(text[1:])), strict=True)),
    }


def parse_wall_materials(walls: WallMaterials | None) -> dict[str, dict[str, Any]]:
    """Validates `walls` and returns ProcTHOR material records by wall selector.

    Raises:
        InputError: If `walls` is not a material name, a hexadecimal color or a mapping of them.
    """
    if walls is None:
        return {}
    table = {"all": walls} if isinstance(walls, str) else walls
    if not (isinstance(table, Mapping) and all(isinstance(text, str) for text in table.values())):
        raise InputError(f"world.walls must be a material, a color such as #a0b0c0 or a table of them, got {walls!r}.")
    return {selector: _parse_material(text) for selector, text in table.items()}


def apply_wall_materials(house: House, materials: Mapping[str, Mapping[str, Any]]) -> House:
    """Replaces wall materials in place and returns `house`.

    Args:
        house: The house to modify.
        materials: Material records by selector. The most specific selector applies: wall id, room id, room type, then
            `all`.

    Raises:
        UnknownName: If a selector is not a room type, an id in the house or `all`.
    """
    room_types = {room["id"]: room["roomType"] for room in house["rooms"]}
    suggestions = ["all", *_ROOM_TYPES, *room_types]
    unknown = materials.keys() - {*suggestions, *room_types.values(), *(wall["id"] for wall in house["walls"])}
    if unknown:
        raise UnknownNameError("selector in world.walls:", min(unknown), suggestions)
    for wall in house["walls"]:
        selectors = (wall["id"], wall["roomId"], room_types.get(wall["roomId"], "all"), "all")
        material = next((materials[selector] for selector in selectors if selector in materials), None)
        if material:
            wall["material"] = dict(material)
            wall.pop("color", None)  # it would tint the new material
    return house
