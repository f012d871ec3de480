"""Detects the storeys of a scene: its floors, their ceilings, and which parts of them are indoors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from navstress.scenes.importers.heightfield import CELL_AREA, CELL_SIZE, Heightfield

_MAX_STOREYS = 16
STANDING_HEADROOM = 1.7
_LOW_HEADROOMS = (1.1, 0.5)
_MAX_FLOOR_OFFSET = 1.5
"""A surface that is within this many meters of a storey's most common height belongs to that storey."""
_HISTOGRAM_BIN = 0.1
_UNCOVERED_WEIGHT = 0.02
_MIN_FLOOR_CELLS = 5
_MAX_OPENING_CELLS = 17
_MIN_AREA, _MAX_FURNITURE_AREA, _LARGE_AREA = 2.0, 5.0, 8.0
_MIN_COVERED_FRACTION = 0.3
_MIN_OBSTACLE_FRACTION = 0.002
_MIN_CAVITY_DEPTH = 0.3
_SUPPORT_TOLERANCE = 0.12


def _close(mask: np.ndarray, size: int) -> np.ndarray:
    """Returns the morphological closing of `mask` by a square of `size` cells, with nothing beyond the grid."""
    return ndimage.grey_closing(np.pad(mask, size), size)[size:-size, size:-size]


@dataclass(frozen=True, eq=False)
class Storey:
    """One storey, whose floor need not be level. The arrays are grids as in `Heightfield`. Lengths are in meters.

    Attributes:
        origin: (x, z) of the grid's corner, shape (2,).
        floor_heights: The height of the floor, extrapolated under furniture and beyond its edges.
        surface_heights: The bottom of the largest free span above the floor, or NaN where there is none.
        ceiling_heights: The top of that span, which may be infinite, or NaN where there is none.
        is_floor: The cells in which the floor is uncovered by furniture and has headroom.
        is_furniture: The cells with a low horizontal surface above the floor.
        is_indoors: The cells between walls, or all cells if the scene has no walls.
        is_bare: Whether it has neither furniture nor pillars, like the inside of a foundation.
    """

    origin: np.ndarray
    floor_heights: np.ndarray
    surface_heights: np.ndarray
    ceiling_heights: np.ndarray
    is_floor: np.ndarray
    is_furniture: np.ndarray
    is_indoors: np.ndarray
    is_bare: bool = False

    @property
    def is_indoor_floor(self) -> np.ndarray:
        """The intersection of `is_floor` and `is_indoors`."""
        return self.is_floor & self.is_indoors

    @property
    def is_indoor_space(self) -> np.ndarray:
        """The indoor cells with a free span."""
        return self.is_indoors & ~np.isnan(self.ceiling_heights)

    @cached_property
    def is_sheltered(self) -> np.ndarray:
        """The cells under a ceiling or, if the storey has none, the indoor cells. Furniture and inner walls count."""
        is_sheltered = self.is_indoor_space if np.isinf(self.headroom) else np.isfinite(self.ceiling_heights)
        return _close(is_sheltered, 2 * _MIN_FLOOR_CELLS - 1)

    @property
    def area(self) -> float:
        """The area of `is_indoor_floor`, in square meters."""
        return float(self.is_indoor_floor.sum() * CELL_AREA)

    @property
    def gross_area(self) -> float:
        """The indoor area including furniture and walls, in square meters."""
        return float((self.is_indoors & ndimage.maximum_filter(self.is_indoor_space, size=3)).sum() * CELL_AREA)

    @property
    def height(self) -> float:
        """The median height of the indoor floor."""
        return float(np.quantile(self.surface_heights[self.is_indoor_floor], 0.5, method="lower"))

    @property
    def headroom(self) -> float:
        """The median distance from the indoor floor to its ceiling, or infinity if most of it has no ceiling."""
        headrooms = (self.ceiling_heights - self.surface_heights)[self.is_indoor_floor]
        is_covered = np.isfinite(headrooms)
        return float(np.median(headrooms[is_covered])) if is_covered.mean() > _MIN_COVERED_FRACTION else np.inf

    @property
    def furnished_fraction(self) -> float:
        """The fraction of the largest connected indoor space that furniture occupies."""
        spaces, _ = ndimage.label(self.is_indoor_space)
        return float(self.is_furniture[spaces == 1 + np.bincount(spaces.ravel())[1:].argmax()].mean())

    def find_cells(self, points: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Returns the grid indices of `points`, shape (..., 3). A point beyond the grid maps to its empty border."""
        cells = ((np.asarray(points)[..., ::2] - self.origin) // CELL_SIZE).clip(0, np.subtract(self.is_floor.shape, 1))
        return cells[..., 0].astype(int), cells[..., 1].astype(int)

    def compute_elevations(self, points: ArrayLike) -> np.ndarray:
        """Returns the height of `points`, shape (..., 3), above the floor."""
        return np.asarray(points)[..., 1] - self.floor_heights[self.find_cells(points)]

    def is_supporting(self, points: np.ndarray) -> np.ndarray:
        """Returns which of `points`, shape (N, 3), are on the floor."""
        return np.abs(self.compute_elevations(points)) < _SUPPORT_TOLERANCE

    def translate(self, x: float, y: float, z: float) -> Storey:
        """Returns a copy translated by (x, y, z) meters."""
        return replace(
            self,
            origin=self.origin + (x, z),
            floor_heights=self.floor_heights + y,
            surface_heights=self.surface_heights + y,
            ceiling_heights=self.ceiling_heights + y,
        )


def _find_enclosed_cells(is_wall: np.ndarray, is_covered: np.ndarray) -> np.ndarray:
    """Returns the cells that are between two opposite walls, and have a third wall or a ceiling."""
    west, north = (np.logical_or.accumulate(is_wall, axis) for axis in (0, 1))
    east, south = (np.flip(np.logical_or.accumulate(np.flip(is_wall, axis), axis), axis) for axis in (0, 1))
    is_enclosed = (west & east & (north | south | is_covered)) | (north & south & (west | east | is_covered))
    # The closing fills the strip between two openings that face each other.
    return _close(is_enclosed, _MAX_OPENING_CELLS)


def _fill_from_nearest(values: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    return values[*ndimage.distance_transform_edt(~is_known, return_distances=False, return_indices=True)]


def _extrapolate_floor(heights: np.ndarray, is_surface: np.ndarray) -> np.ndarray:
    """Returns the floor's height in every cell. A small raised region of `is_surface` is furniture, not floor."""
    filled_heights = _fill_from_nearest(heights, is_surface)
    steps = ndimage.maximum_filter(filled_heights, 2) - ndimage.minimum_filter(filled_heights, 2)
    regions, _ = ndimage.label(is_surface & (steps < _SUPPORT_TOLERANCE))
    is_large = (regions > 0) & (np.bincount(regions.ravel())[regions] * CELL_AREA > _MAX_FURNITURE_AREA)
    is_low = is_surface & (heights < np.quantile(heights[is_surface], 0.1) + _SUPPORT_TOLERANCE)
    return _fill_from_nearest(heights, is_large | is_low)


def _remove_cavities(storey: Storey) -> Storey:
    """Excludes the closed spaces that have no furniture or pillars and lie below the others, as in a double wall."""
    spaces, _ = ndimage.label(storey.is_indoor_space)
    solids, _ = ndimage.label(spaces == 0, np.ones((3, 3)))
    is_pillar = (solids > 0) & (np.bincount(solids.ravel())[solids] * CELL_AREA < _MIN_AREA)
    is_obstacle = storey.is_furniture | ndimage.maximum_filter(is_pillar, size=3)
    obstacle_fractions = np.bincount(spaces.ravel(), is_obstacle.ravel()) / np.bincount(spaces.ravel())
    is_bare = (spaces > 0) & (obstacle_fractions[spaces] < _MIN_OBSTACLE_FRACTION)
    furnished_storey = replace(storey, is_indoors=storey.is_indoors & ~is_bare)
    if furnished_storey.area < min(_LARGE_AREA, storey.area / 2):
        return replace(storey, is_bare=True)
    is_cavity = is_bare & (storey.floor_heights < furnished_storey.height - _MIN_CAVITY_DEPTH)
    return replace(storey, is_indoors=storey.is_indoors & ~is_cavity)


def _build_storey(field: Heightfield, span_indices: np.ndarray, needs_walls: bool) -> Storey | None:
    """Returns the storey whose floor consists of the grid `span_indices`, or None if it is too small."""
    is_surface = _close(span_indices >= 0, 2)
    is_surface = ndimage.grey_opening(is_surface, size=_MIN_FLOOR_CELLS, mode="constant") & (span_indices >= 0)
    if is_surface.sum() * CELL_AREA < _MIN_AREA:
        return None
    floor_heights = _extrapolate_floor(field.tops[span_indices], is_surface)
    bottoms, tops, ceilings = (
        heights - floor_heights.ravel()[field.cells] for heights in (field.bottoms, field.tops, field.ceilings)
    )
    scale = min(np.median(ceilings[span_indices[is_surface]]) / 2.5, 1)
    is_wall = field.rasterize((tops > 1.2 * scale) & (bottoms < 1.6 * scale))
    free_lengths = np.minimum(ceilings, 2.5 * scale) - tops
    is_free = (tops > -0.3) & (tops < _MAX_FLOOR_OFFSET * scale) & (ceilings > _MAX_FLOOR_OFFSET * scale - 0.1)
    free_spans = field.select_best_spans(is_free & (free_lengths > 0.8 * scale), free_lengths)
    free_spans = np.where(is_surface, span_indices, free_spans)
    # Random sampling and scanning both leave small holes in a floor.
    is_hole = (free_spans < 0) & ~is_wall & _close(free_spans >= 0, _MIN_FLOOR_CELLS)
    free_spans = np.where(is_hole, _fill_from_nearest(span_indices, is_surface), free_spans)
    surface_heights, ceiling_heights = (
        np.where(free_spans >= 0, heights[free_spans], np.nan) for heights in (field.tops, field.ceilings)
    )
    storey = Storey(
        field.origin,
        floor_heights,
        surface_heights,
        ceiling_heights,
        is_floor=is_surface & (surface_heights - floor_heights < _SUPPORT_TOLERANCE),
        is_furniture=field.rasterize(field.is_horizontal & (tops > 0.25) & (tops < 1.1 * scale)),
        is_indoors=_find_enclosed_cells(is_wall, np.isfinite(ceiling_heights)) | (not needs_walls),
    )
    return _remove_cavities(storey) if storey.area >= _MIN_AREA else None


def _extract_storeys(field: Heightfield, min_headroom: float, needs_walls: bool) -> list[Storey]:
    """Groups the surfaces that have `min_headroom` into storeys, starting at the height with the most covered area."""
    headrooms = field.ceilings - field.tops
    # The topmost surface is a roof.
    is_pending = field.is_horizontal & (headrooms >= min_headroom) & (field.tops < field.tops.max() - 0.3)
    weights = np.where(np.isfinite(headrooms), 1, _UNCOVERED_WEIGHT)
    bins = ((field.tops - field.tops.min()) / _HISTOGRAM_BIN).astype(int)
    storeys = []
    for _ in range(_MAX_STOREYS):
        if is_pending.sum() * CELL_AREA < _MIN_AREA:
            break
        histogram = ndimage.convolve1d(np.bincount(bins[is_pending], weights[is_pending]), (1, 2, 1), mode="constant")
        offsets = np.abs(bins - histogram.argmax()) * _HISTOGRAM_BIN
        span_indices = field.select_best_spans(is_pending & (offsets < _MAX_FLOOR_OFFSET), -offsets)
        is_pending[span_indices[span_indices >= 0]] = False
        storeys.append(_build_storey(field, span_indices, needs_walls))
    return sorted(filter(None, storeys), key=lambda storey: storey.height)


def detect_storeys(field: Heightfield) -> list[Storey]:
    """Returns the storeys of `field` from the lowest up, or an empty list if it has no floor.

    A storey has walls and standing headroom, which excludes lawns, roofs and the voids under floors. Only a scene that
    has no such storey is searched for lower rooms, and for a floor without walls.
    """
    min_area = min(_LARGE_AREA, field.rasterize(np.isfinite(field.tops)).sum() * CELL_AREA / 4)
    low, very_low = _LOW_HEADROOMS
    for criteria in ((STANDING_HEADROOM, True), (low, True), (STANDING_HEADROOM, False), (very_low, True)):
        storeys = _extract_storeys(field, *criteria)
        if any(storey.area > min_area for storey in storeys):
            return [storey for storey in storeys if storey.area > min(min_area, _MAX_FURNITURE_AREA)]
    return []


def detect_storey_at(field: Heightfield, height: float) -> Storey | None:
    """Returns the storey whose floor is the horizontal surface at `height`, or None if there is no such surface."""
    offsets = np.abs(field.tops - height)
    span_indices = field.select_best_spans(field.is_horizontal & (offsets < _SUPPORT_TOLERANCE), -offsets)
    return _build_storey(field, span_indices, True) or _build_storey(field, span_indices, False)


def find_storey_indices(storeys: Sequence[Storey], points: np.ndarray) -> np.ndarray:
    """Returns the index of the storey that contains each of `points`, shape (N, 3), or -1 if it is outside all."""
    indices = np.full(len(points), -1)
    for index, storey in enumerate(storeys):
        # A lamp may be recessed into a ceiling and a window is inside a wall, so nearby cells count.
        ceilings = np.where(storey.is_indoor_space, storey.ceiling_heights, -np.inf)
        ceilings = ndimage.maximum_filter(ceilings, size=_MAX_OPENING_CELLS)[storey.find_cells(points)]
        indices[(storey.compute_elevations(points) >= 0) & (points[:, 1] < ceilings + 0.1)] = index
    return indices
