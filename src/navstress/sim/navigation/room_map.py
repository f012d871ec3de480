"""Maps the cells of the navigation grid to rooms."""

from collections.abc import Sequence

import numpy as np
import shapely

from navstress.core.records import Pose
from navstress.scenes.scene import Light, Room
from navstress.sim.navigation.navigation_grid import NavigationGrid

_INTERIOR_MARGIN = 0.6
_MAX_LAMP_HEIGHT = 4.0


def divide_into_zones(lights: Sequence[Light], grid: NavigationGrid) -> tuple[list[str], np.ndarray]:
    """Divides a scene without rooms into one zone per switch: the cells that are geodesically nearest to its lights.

    Returns:
        The names of the zones, and the zone index of each [layer, x, z] cell, or -1 where it is not navigable.
    """
    cells, points = np.argwhere(grid.walkable), grid.get_cell_points(grid.walkable)
    storeys = grid.get_storey(points[:, 1])
    sources: dict[str, np.ndarray] = {}
    for light in lights:
        storey = int(np.searchsorted(grid.storey_heights[1:], light.position[1]))
        if 0 <= light.position[1] - grid.storey_heights[storey] <= _MAX_LAMP_HEIGHT:
            distances = np.where(storeys == storey, np.hypot(*(points - light.position)[:, ::2].T), np.inf)
            sources.setdefault(f"area near {light.lamp}", np.zeros_like(grid.walkable))[*cells[distances.argmin()]] = (
                True
            )
    if not sources:
        return ["whole scene"], np.where(grid.walkable, 0, -1)
    nearest = np.argmin([grid.compute_geodesic_distances(mask) for mask in sources.values()], axis=0)
    return list(sources), np.where(grid.walkable, nearest, -1)


class RoomMap:
    """The room of each navigable cell.

    Attributes:
        centres: The (x, z) center of each room, in meters.
        unavailable_reason: The reason why the robot cannot visit every room, or an empty string if it can.
    """

    def __init__(self, rooms: Sequence[Room], grid: NavigationGrid) -> None:
        self._grid = grid
        self.centres = [room.floor.center for room in rooms]
        self._room_indices = np.full(grid.walkable.shape, -1)
        self._interior_mask = np.zeros_like(grid.walkable)
        self.unavailable_reason = "" if rooms else "has no rooms, which only procedural scenes and ProcTHOR houses have"
        x, z = grid.x[:, None], grid.z
        for room_index, room in enumerate(rooms):
            polygon = shapely.Polygon(room.floor.corners)
            cells = shapely.intersects_xy(polygon, x, z) & grid.walkable & (self._room_indices < 0)
            interior = cells & shapely.intersects_xy(polygon.buffer(-_INTERIOR_MARGIN), x, z)
            self._room_indices[cells] = room_index
            self._interior_mask |= interior if interior.any() else cells
            if not cells.any():
                self.unavailable_reason = f"has a room that the robot cannot enter: {room.name}"

    def at(self, pose: Pose) -> int | None:
        """Returns the index of the room that contains `pose`, or None if it is in no room."""
        room_index = int(self._room_indices[self._grid.get_pose_cell(pose)])
        return room_index if room_index >= 0 else None

    def well_inside(self, numbers: Sequence[int]) -> np.ndarray:
        """Returns a mask of the interior cells of the rooms with the indices `numbers`.

        Interior cells are navigable and at least 0.6 m from the room's boundary, and therefore past the doorway.
        In a room without such cells, all navigable cells count.
        """
        return self._interior_mask & np.isin(self._room_indices, numbers)
