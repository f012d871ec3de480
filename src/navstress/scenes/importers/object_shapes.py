"""Measures objects independently of their position, heading and tessellation, and compares them with goal objects."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

_ANGLES = np.radians(np.arange(0, 180, 0.5))
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)])
_FOOTPRINT_MARGIN = 0.002
"""Gives a vertical plane a footprint with an area, in meters."""
_FOOTPRINT_TOLERANCE = 0.0005


class Dimensions(NamedTuple):
    """Size in meters. `width` is the least horizontal extent, and `length` is the extent at a right angle to it."""

    length: float
    width: float
    height: float


class DimensionRange(NamedTuple):
    """Inclusive lower and upper bounds on `Dimensions`."""

    minimum: Dimensions
    maximum: Dimensions


def _make_range(*bounds: tuple[float, float]) -> DimensionRange:
    return DimensionRange(*(Dimensions(*side) for side in zip(*bounds, strict=True)))


_TYPICAL_RANGES = {
    "chair": _make_range((0.3, 1.7), (0.28, 1.3), (0.55, 1.6)),
    "bed": _make_range((1.2, 2.9), (0.6, 2.6), (0.22, 2.3)),
    "plant": _make_range((0.08, 2.2), (0.08, 2.2), (0.12, 3.0)),
    "toilet": _make_range((0.4, 1.1), (0.28, 0.8), (0.28, 1.3)),
    "tv": _make_range((0.4, 1.95), (0.0, 0.6), (0.25, 1.25)),
    "sofa": _make_range((1.15, 4.6), (0.55, 3.3), (0.45, 1.4)),
}
"""Dimensions of an ordinary whole object. An ambiguous name or a part's name needs these to denote a goal."""
_PLAUSIBLE_RANGES = {
    "chair": _make_range((0.2, 2.35), (0.17, 2.35), (0.2, 2.2)),
    "bed": _make_range((0.63, 5.5), (0.45, 5.5), (0.08, 3.0)),
    "plant": _make_range((0.0, 4.0), (0.0, 4.0), (0.03, 4.0)),
    "toilet": _make_range((0.24, 2.1), (0.17, 2.1), (0.15, 1.9)),
    "tv": _make_range((0.3, 2.9), (0.0, 1.5), (0.15, 2.2)),
    "sofa": _make_range((0.66, 5.8), (0.4, 5.8), (0.2, 2.0)),
}
"""Dimensions outside which an unambiguous name is taken to be wrong."""
_FURNITURE_RANGE = _make_range((0.25, 6.0), (0.25, 6.0), (0.25, 3.0))
"""Dimensions of a whole piece of furniture of any other category."""
_MIN_SIZE = 0.1
_MAX_PLANT_ELONGATION = 4.0


@dataclass(frozen=True)
class ObjectShape:
    """Smallest vertical convex prism that contains an object.

    Attributes:
        footprint: Convex hull in (x, z).
        bottom: Least y, in meters.
        top: Greatest y, in meters.
    """

    footprint: BaseGeometry
    bottom: float
    top: float

    @classmethod
    def from_vertices(cls, vertex_arrays: Sequence[np.ndarray]) -> ObjectShape:
        """Creates the shape of arrays of shape (N, 3)."""
        vertices = np.concatenate(vertex_arrays)
        # A line string holds its points in one buffer, whereas a multipoint allocates a geometry for each.
        hull = shapely.linestrings(vertices[:, ::2]).convex_hull.simplify(_FOOTPRINT_TOLERANCE)
        return cls(hull.buffer(_FOOTPRINT_MARGIN, quad_segs=1), vertices[:, 1].min(), vertices[:, 1].max())

    @classmethod
    def from_shapes(cls, shapes: Iterable[ObjectShape]) -> ObjectShape:
        """Creates the shape that contains all of `shapes`."""
        footprints, bottoms, tops = zip(*((shape.footprint, shape.bottom, shape.top) for shape in shapes), strict=True)
        return cls(shapely.geometrycollections(footprints).convex_hull, min(bottoms), max(tops))

    @cached_property
    def dimensions(self) -> Dimensions:
        """Length, width and height."""
        points = shapely.get_coordinates(self.footprint)
        extents = np.ptp(points @ _DIRECTIONS, axis=0) - 2 * _FOOTPRINT_MARGIN if len(points) else 0 * _ANGLES
        index = int(extents.argmin())
        return Dimensions(extents[index - len(extents) // 2], max(extents[index], 0), self.top - self.bottom)

    def has_whole_size(self, category: str) -> bool:
        """Returns whether it is large enough in every dimension to be an ordinary whole object of `category`."""
        return bool(np.greater_equal(self.dimensions, _TYPICAL_RANGES.get(category, _FURNITURE_RANGE).minimum).all())

    def is_typical(self, category: str) -> bool:
        """Returns whether it has the dimensions of an ordinary whole object of `category`."""
        if category == "plant" and self.dimensions.length > _MAX_PLANT_ELONGATION * self.dimensions.width:
            return False
        is_small_enough = np.less_equal(self.dimensions, _TYPICAL_RANGES[category].maximum).all()
        return bool(is_small_enough) and self.has_whole_size(category)

    def is_oversized(self, category: str) -> bool:
        """Returns whether it is too large to be an object of `category`, or a piece of one."""
        return bool(np.greater(self.dimensions, _PLAUSIBLE_RANGES.get(category, _FURNITURE_RANGE).maximum).any())

    def find_size_problem(self, category: str, is_part: bool, is_plural: bool) -> str | None:
        """Returns an adjective for how its dimensions rule out `category`, or None if they do not.

        Args:
            category: Goal category.
            is_part: Whether it is named as a part, which may be thin or flat.
            is_plural: Whether it is named as several objects, which may be large.
        """
        minimum, (length, width, height) = _PLAUSIBLE_RANGES[category].minimum, self.dimensions
        problems = {
            "large": not is_plural and self.is_oversized(category),
            "small": max(length, height) < max(minimum.length, _MIN_SIZE),
            "thin": not is_part and (width < minimum.width or length < minimum.length),
            "flat": not is_part and height < minimum.height,
        }
        return next((adjective for adjective, is_present in problems.items() if is_present), None)
