"""The settings that a patch shares with its saved file."""

from typing import Literal

from pydantic import Field

from navstress.core.records import BlendMode
from navstress.utils.settings import Settings


class PatchGeometrySettings(Settings):
    """The settings that a saved patch retains in another scene. None means the saved value, or else the default.

    Attributes:
        ink: The blend mode. The default is `blend`.
        surface: `part`, the default, for the largest submesh of the most visible side, or `side` for all of that side.
        coverage: The fraction of that surface's area to cover. The default is 1 for a patch that `fast` optimizes, and
            otherwise 2/3.
        max_area: The maximum area per object, in m².
    """

    ink: BlendMode | None = None
    surface: Literal["part", "side"] | None = None
    coverage: float | None = Field(None, ge=0.001, le=1)
    max_area: float | None = Field(None, ge=1e-4)
