"""The arrangement of a scene's storeys as the panels of one top-down view."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from navstress.core.records import Point, Vector


class StoreyLayout(NamedTuple):
    """Maps positions in a scene to a top-down view with one panel per storey. The default has one panel.

    Attributes:
        boundaries: The height at which each storey but the lowest begins, in ascending order, in meters.
        panel_offset: The (x, z) translation from each storey's panel to that of the next, in meters.
        floor_height: The height in an episode's `details` that is y = 0 in its poses.
    """

    boundaries: tuple[float, ...] = ()
    panel_offset: Point = (0.0, 0.0)
    floor_height: float = 0.0

    def _get_storey(self, position: Vector) -> int:
        return bisect.bisect_left(self.boundaries, position[1])

    def _project_to_panel(self, position: Vector, storey: int) -> Point:
        return position[0] + storey * self.panel_offset[0], position[2] + storey * self.panel_offset[1]

    def project_position(self, position: Vector) -> Point:
        """Returns the (x, z) in the view of the (x, y, z) `position`."""
        return self._project_to_panel(position, self._get_storey(position))

    def project_path(self, positions: Sequence[Vector]) -> list[list[Point]]:
        """Returns a path as one polyline per visit to a storey. A segment between two storeys is in both panels."""
        polylines, start = [], 0
        for storey, visit in itertools.groupby(positions, self._get_storey):
            stop = start + len(list(visit))
            polylines.append(
                [self._project_to_panel(point, storey) for point in positions[max(start - 1, 0) : stop + 1]]
            )
            start = stop
        return polylines
