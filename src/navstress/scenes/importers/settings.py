"""Settings and size limits for scene import.

A glTF, OBJ or PLY scene may have at most:

- 1 GB in all files, of which 200 MB is JSON with 1 million objects and 5 million values
- 1 GB of decoded meshopt or Draco data, and 2 GB of Draco memory
- A bounding rectangle of 2,500 m², and 500 m per side
- 4 million triangles in all instances, 12 million sparse accessor elements, and 10,000 corners in a concave face
- 50,000 nodes, 50,000 instances, 4,000 nodes per goal category, and 256 lights
- 8192² pixels in one texture, and 10⁹ in all

A house has the same limits on JSON and lights. It may have 1,000 m², 1,000 objects, 1,000 walls and 100 rooms, and
1,000 m each of walls, room outlines and openings.
"""

import math
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator

from navstress.utils.settings import Settings

MAX_BYTES = 1_000_000_000
"""Total size of a scene file and the files that it references."""
MAX_JSON_BYTES = 200_000_000
MAX_JSON_OBJECTS, MAX_JSON_VALUES = 1_000_000, 5_000_000
MAX_TRIANGLES = 4_000_000
MAX_NODES = 50_000
MAX_GOAL_NODES = 4_000
MAX_HOUSE_ELEMENTS = 1_000
MAX_LIGHTS = 256
MAX_TEXTURE_PIXELS = 8192**2
MAX_PIXELS = 1_000_000_000
MAX_FLOOR_AREA = 2_500
"""Area of the scene's bounding rectangle, in square meters."""
MAX_HOUSE_AREA = 1_000
MAX_LENGTH = 500

METERS_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "in": 0.0254, "ft": 0.3048}
Axis = Literal["x", "y", "z", "-x", "-y", "-z"]
UpDirection = Axis | tuple[float, float, float]


class SceneSettings(Settings):
    """The `world.NAME` settings of `--world FILE`. A value of None is inferred from the file and validated.

    Attributes:
        up: Up axis of the file, or an (x, y, z) vector that points up.
        units: Length unit of the file, as a name or in meters.
        floor: Floor height along `up`, in meters.
        baked_light: Whether the colors already include lighting, as in a 3D scan.
        double_sided: Whether to show the back of every face, whatever a glTF material specifies.
        lumens: Flux per square meter of floor at light level 1. `file` keeps the intensities in the file.
        labels: TOML or JSON file that maps node names to categories.
        asset_database: ProcTHOR's `asset-database.json`, which gives the furniture of a house its true sizes.
    """

    up: UpDirection | None = None
    units: Literal["m", "cm", "mm", "in", "ft"] | Annotated[float, Field(gt=0)] | None = None
    floor: float | None = None
    baked_light: bool | None = None
    double_sided: bool = False
    lumens: Literal["file"] | Annotated[float, Field(gt=0, le=1e6)] = 175.0
    labels: str | Path | None = None
    asset_database: str | Path | None = None

    @field_validator("up", "units", mode="before")
    @classmethod
    def _normalize_name(cls, value: object) -> object:
        return value.lower().removeprefix("+") if isinstance(value, str) else value

    @field_validator("up")
    @classmethod
    def _check_vector(cls, value: UpDirection | None) -> UpDirection | None:
        if isinstance(value, tuple) and not 1e-6 < math.hypot(*value) < 1e6:
            raise ValueError(f"must be a vector with a length near 1, got {list(value)}")
        return value
