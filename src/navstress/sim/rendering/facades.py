"""The outer walls of a home's other wings, which hide the outdoors from some of its windows."""

import itertools

import numpy as np
import shapely

from navstress.scenes.scene import Scene, Window

FACADE_ALBEDO = 0.3
_MAX_HALF_WALL_THICKNESS = 0.2
_TOLERANCE = 0.05


def _is_visible(start: np.ndarray, end: np.ndarray, inward: np.ndarray, window: Window) -> bool:
    center, normal = np.array(window.center[::2]), np.array(window.normal[::2])
    is_in_front = max((start - center) @ normal, (end - center) @ normal) > _TOLERANCE
    return bool(is_in_front and (start - center) @ inward > _TOLERANCE)


def find_facades(scene: Scene) -> tuple[Window, ...]:
    """Returns a rectangle, with its normal pointing indoors, for each side of the outline that a window faces."""
    floors = shapely.make_valid([shapely.Polygon(room.floor.corners) for room in scene.rooms]) if scene.rooms else []
    merged = shapely.union_all(shapely.buffer(floors, _MAX_HALF_WALL_THICKNESS, join_style="mitre"))
    outline = shapely.orient_polygons(merged.buffer(-_MAX_HALF_WALL_THICKNESS, join_style="mitre").simplify(_TOLERANCE))
    height, facades = float(scene.mesh.vertices[:, 1].max()), []
    for ring in shapely.get_rings(shapely.get_parts(outline)):
        for start, end in itertools.pairwise(shapely.get_coordinates(ring)):
            width = float(np.linalg.norm(end - start))
            inward = np.array([start[1] - end[1], end[0] - start[0]]) / width
            if any(_is_visible(start, end, inward, window) for window in scene.windows):
                x, z = ((start + end) / 2).tolist()
                facades.append(Window((x, height / 2, z), (float(inward[0]), 0.0, float(inward[1])), width, height))
    return tuple(facades)
