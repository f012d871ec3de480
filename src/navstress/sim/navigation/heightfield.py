"""Finds the surfaces of any triangle mesh that a robot can stand on, with the rules of Recast.

1. Each fragment of a triangle adds a solid span to its column. Spans with less than the robot's height between them
   merge, so every span has headroom.
2. A span is walkable if a triangle within the slope limit ends at most one step below its top.
3. A span is a ledge, and not walkable, if it is beside a drop of more than one step, or if its neighbors differ by
   more than one step.

Unlike in Recast, heights are not quantized, and the result does not depend on the order of the triangles.
"""

import numba
import numpy as np

from navstress.core.errors import InputError
from navstress.sim.navigation.compact_heightfield import Boundary, CompactHeightfield, find_column_starts
from navstress.sim.navigation.triangle_clipping import TriangleClipper, compute_extent

MAX_SPANS = 16_000_000
_BOTTOM, _TOP, _WALKABLE_TOP = range(3)
_HEIGHT_DECIMALS = 4


@numba.njit(cache=True)
def _add_spans(
    fragments: tuple, limits: tuple[float, float], spans: np.ndarray, links: np.ndarray, span_count: int
) -> int:
    """Merges `fragments` into the columns' ascending linked lists, and returns the new number of rows of `spans`.

    `links[n]` is the span after span n, or -1. The list of column c starts at `links[len(spans) + c]`.
    """
    corners, corner_counts, columns, slopes = fragments
    headroom, max_slope = limits
    for index in range(len(columns)):
        bottom, top = compute_extent(corners, index, corner_counts[index], 1)
        walkable_top = top if slopes[index] <= max_slope else -np.inf
        previous, slot = len(spans) + columns[index], span_count
        current = links[previous]
        while current >= 0 and spans[current, _TOP] + headroom <= bottom:
            previous, current = current, links[current]
        while current >= 0 and spans[current, _BOTTOM] < top + headroom:
            bottom, top = min(bottom, spans[current, _BOTTOM]), max(top, spans[current, _TOP])
            walkable_top = max(walkable_top, spans[current, _WALKABLE_TOP])
            slot, current = current, links[current]
        spans[slot, _BOTTOM], spans[slot, _TOP], spans[slot, _WALKABLE_TOP] = bottom, top, walkable_top
        links[previous], links[slot] = slot, current
        span_count += slot == span_count
    return span_count


@numba.njit(cache=True)
def _collect_surfaces(
    spans: np.ndarray, links: np.ndarray, span_count: int, row_length: int, limits: tuple[float, float]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the column, floor and ceiling of the walkable spans that are not ledges."""
    headroom, max_climb = limits
    columns, floors, ceilings = np.empty(span_count, np.int64), np.empty(span_count), np.empty(span_count)
    count = 0
    for column in range(len(links) - len(spans)):
        span = links[len(spans) + column]
        while span >= 0:
            floor, is_walkable = spans[span, _TOP], spans[span, _TOP] - spans[span, _WALKABLE_TOP] <= max_climb
            span = links[span]
            ceiling = spans[span, _BOTTOM] if span >= 0 else np.inf
            lowest = highest = floor
            for column_offset in (row_length, -row_length, 1, -1):
                other_floor, other = -np.inf, links[len(spans) + column + column_offset]
                while other_floor <= floor + max_climb:
                    other_ceiling = spans[other, _BOTTOM] if other >= 0 else np.inf
                    if min(ceiling, other_ceiling) - max(floor, other_floor) >= headroom:
                        lowest, highest = min(lowest, other_floor), max(highest, other_floor)
                    if other < 0:
                        break
                    other_floor, other = spans[other, _TOP], links[other]
            if is_walkable and highest - lowest <= max_climb:
                columns[count], floors[count], ceilings[count] = column, floor, ceiling
                count += 1
    return columns[:count], floors[:count], ceilings[:count]


def build_heightfield(
    clipper: TriangleClipper, headroom: float, max_climb: float, max_slope: float
) -> CompactHeightfield:
    """Returns the walkable surfaces of the meshes of `clipper`.

    Args:
        clipper: The triangles and the grid.
        headroom: The robot's height, in meters.
        max_climb: The largest step, in meters.
        max_slope: The steepest walkable triangle, in radians.

    Raises:
        InputError: If the meshes have more than `MAX_SPANS` spans.
    """
    # The operating system allocates only the pages that are written.
    spans, links = np.empty((MAX_SPANS, 3), np.float32), np.empty(MAX_SPANS + np.prod(clipper.shape), np.int32)
    links[MAX_SPANS:], span_count = -1, 0
    for fragments in clipper:
        if span_count + len(fragments.columns) > MAX_SPANS:
            raise InputError(
                f"The scene has more than {MAX_SPANS:,} surfaces in the cells of the navigation grid, which is the "
                "limit. Remove some of its storeys."
            )
        span_count = _add_spans(tuple(fragments), (headroom, max_slope), spans, links, span_count)
    columns, floors, ceilings = _collect_surfaces(spans, links, span_count, clipper.shape[1], (headroom, max_climb))
    floors, ceilings = (heights.round(_HEIGHT_DECIMALS) + 0.0 for heights in (floors, ceilings))
    return CompactHeightfield(clipper.shape, columns, floors, ceilings, max_climb, headroom)


@numba.njit(cache=True)
def _move_to_obstacles(
    fragments: tuple,
    column_starts: np.ndarray,
    centers: np.ndarray,
    limits: tuple[float, float],
    offsets: np.ndarray,
    squared_distances: np.ndarray,
) -> None:
    """Moves each boundary point to the nearest corner of a fragment in its cell that would touch the robot's body."""
    corners, corner_counts, columns, _ = fragments
    max_climb, headroom = limits
    for index, column in enumerate(columns):
        for point in range(column_starts[column], column_starts[column + 1]):
            bottom, top = compute_extent(corners, index, corner_counts[index], 1)
            if top <= centers[point, 1] + max_climb or bottom >= centers[point, 1] + headroom:
                continue
            for corner in range(corner_counts[index]):
                di, dj = corners[index, corner, 0] - centers[point, 0], corners[index, corner, 2] - centers[point, 2]
                if di * di + dj * dj < squared_distances[point]:
                    squared_distances[point], offsets[point, 0], offsets[point, 1] = di * di + dj * dj, di, dj


def locate_boundary(clipper: TriangleClipper, heightfield: CompactHeightfield) -> Boundary:
    """Returns the boundary of `heightfield`, with its points on the obstacles themselves.

    Measured to cell centers, as in Recast, clearance would be up to 4 cm less at a diagonal wall than at one along an
    axis, and the navigable area would depend on the scene's rotation.
    """
    surfaces, offsets = heightfield.find_boundary()
    row_length = heightfield.shape[1]
    columns = heightfield.columns[surfaces] + offsets.astype(int) @ (row_length, 1)
    order = columns.argsort(kind="stable")
    surfaces, offsets = surfaces[order], offsets[order]
    column_starts = find_column_starts(columns[order], heightfield.shape[0] * row_length)
    i, j = np.divmod(heightfield.columns[surfaces], row_length)
    centers = np.column_stack([i, heightfield.floors[surfaces], j])
    limits, squared_distances = (heightfield.max_climb, heightfield.headroom), np.full(len(surfaces), np.inf)
    for fragments in clipper:
        _move_to_obstacles(tuple(fragments), column_starts, centers, limits, offsets, squared_distances)
    return Boundary(surfaces, offsets)
