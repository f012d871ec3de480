"""Derives a scene's windows from its panes."""

from collections.abc import Iterable, Sequence

import numpy as np

from navstress.scenes.scene import Room, SceneObject, Window

PANE_OFFSET = 0.002
"""The distance from a pane to its window's rectangle, in meters."""
_WALL_DEPTH = 0.03
_ROOM_TEST_DISTANCE = 0.15


def compute_pane_axes(normal: np.ndarray) -> np.ndarray:
    """Returns the 3 x 3 matrix that maps row vectors to (along `Window.tangent`, up, along the horizontal `normal`)."""
    return np.array([(-normal[2], 0, normal[0]), (0, 1, 0), normal]).T


def fit_window(points: np.ndarray, normal: np.ndarray, wall_depth: float) -> Window:
    """Returns the smallest window that covers `points`, on their indoor side.

    Args:
        points: Positions on a pane, shape (N, 3).
        normal: Horizontal unit vector that points outdoors.
        wall_depth: The distance beyond the outermost of `points` within which geometry casts no shadow, in meters.
    """
    axes = compute_pane_axes(normal)
    coordinates = points @ axes
    low, (width, height, thickness) = coordinates.min(axis=0), np.ptp(coordinates, axis=0).tolist()
    x, y, z = ((low + (width / 2, height / 2, -PANE_OFFSET)) @ axes.T).tolist()
    normal_x, _, normal_z = (normal.round(9) + 0.0).tolist()
    return Window((x, y, z), (normal_x, 0.0, normal_z), width, height, PANE_OFFSET + thickness + wall_depth)


def _find_room_name(rooms: Sequence[Room], point: np.ndarray) -> str:
    return next((room.name for room in rooms if room.contains(point[::2])), "")


def find_pane_windows(objects: Iterable[SceneObject], rooms: Sequence[Room]) -> tuple[Window, ...]:
    """Returns a window for each one-sided pane in `objects`, except those between two of `rooms`."""
    windows = []
    for mesh in (mesh for item in objects for mesh, material in item.submeshes if material.surface == "pane"):
        window = fit_window(mesh.vertices, -mesh.normals[0], _WALL_DEPTH)
        step = _ROOM_TEST_DISTANCE * np.array(window.normal)
        if not _find_room_name(rooms, window.center + step):
            windows.append(window._replace(room=_find_room_name(rooms, window.center - step)))
    return tuple(windows)
