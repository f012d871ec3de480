"""True sizes of a house's objects, from ProcTHOR's asset database or from the footprints that Holodeck records."""

import math
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, RootModel

from navstress.core.errors import InputError
from navstress.core.records import Vector
from navstress.scenes.importers.file_reader import SchemaModel, parse_json, read_bytes, validate_schema
from navstress.scenes.importers.procthor.schema import HouseObject
from navstress.scenes.importers.settings import MAX_JSON_BYTES

_MIN_SIZE, _MAX_SIZE = 0.01, 20.0
_HOLODECK_FLOOR_PADDING = 0.1
"""Holodeck adds this to the width and depth in a floor object's `vertices`, in meters."""
_Extent = Annotated[float, Field(ge=0, le=_MAX_SIZE)]


class _BoundingBox(SchemaModel):
    x: _Extent
    y: _Extent
    z: _Extent


class _Asset(SchemaModel):
    asset_id: str
    bounding_box: _BoundingBox


def read_asset_sizes(path: Path) -> dict[str, Vector]:
    """Returns each asset's (width, height, depth) in meters by its id.

    Args:
        path: ProcTHOR's `procthor/databases/asset-database.json`, which lists the assets of each object type.

    Raises:
        InputError: If the file is missing, over a limit or in another format.
    """
    schema = RootModel[Annotated[dict[str, list[_Asset]], Field(min_length=1)]]
    try:
        database = validate_schema(schema, parse_json(read_bytes(path, MAX_JSON_BYTES)), "ProcTHOR's asset database")
    except InputError as error:
        raise InputError(f"world.asset_database={str(path)!r} is invalid: {error}") from None
    boxes = {asset.asset_id: asset.bounding_box for assets in database.root.values() for asset in assets}
    return {
        asset_id: (max(box.x, _MIN_SIZE), max(box.y, _MIN_SIZE), max(box.z, _MIN_SIZE))
        for asset_id, box in boxes.items()
    }


def measure_holodeck_object(item: HouseObject, wall_object_height: float | None) -> Vector | None:
    """Returns (width, height, depth) from `item.vertices`, or None if they are absent or do not fit its pose.

    Args:
        item: The object.
        wall_object_height: The height to assume for an object on a wall, or None for one on the floor.
    """
    if not item.vertices or abs(math.remainder(item.yaw, 90)) > 1:
        return None
    corners = np.array(item.vertices) / 100
    center = (corners.min(axis=0) + corners.max(axis=0)) / 2
    if math.dist(center, (item.position.x, item.position.z)) > 0.05:  # The object was moved after generation.
        return None
    extents = np.ptp(corners, axis=0) - (0 if wall_object_height else _HOLODECK_FLOOR_PADDING)
    width, depth = extents[::-1] if round(item.yaw / 90) % 2 else extents
    size = (float(width), wall_object_height or 2 * item.position.y, float(depth))
    return size if min(size) >= _MIN_SIZE and max(size) <= _MAX_SIZE else None
