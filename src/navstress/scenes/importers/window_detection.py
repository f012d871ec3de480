"""Detects the windows of an imported scene: vertical glass in outer walls, and opaque objects labeled `window`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from navstress.scenes.importers.storeys import Storey, find_storey_indices
from navstress.scenes.mesh import Mesh, normalize
from navstress.scenes.scene import Scene, Window
from navstress.scenes.windows import compute_pane_axes, fit_window

MAX_WINDOWS = 32
_MAX_PANES = 512
_MAX_PLANES_PER_PART = 8
_MIN_PANE_SIDE = 0.15
_MAX_PANE_SLOPE = 0.2
_MIN_PANE_COVERAGE = 0.4
"""Of its bounding rectangle. The parallel faces of a transparent frame or of a pleated curtain cover less."""
_PARALLEL_COSINE = np.cos(np.radians(10))
_MERGE_DISTANCE = 0.15
_OUTDOOR_CLEARANCE = 2.0
_MIN_COVER_DIFFERENCE = 0.3
_OPAQUE_WALL_DEPTH = 0.5


class _Pane(NamedTuple):
    """The N x 3 `points` of a vertical pane, and its horizontal unit `normal`, which may point to either side."""

    points: np.ndarray
    normal: np.ndarray


def _compute_weighted_normals(corners: np.ndarray) -> np.ndarray:
    """Returns the normals of F x 3 x 3 `corners`, each as long as twice its triangle's area."""
    return np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])


def _find_planes(corners: np.ndarray) -> Iterator[_Pane]:
    """Groups the vertical faces among F x 3 x 3 `corners` by direction, starting with that of the largest face."""
    weighted_normals = _compute_weighted_normals(corners)
    normals, areas = normalize(weighted_normals), np.linalg.norm(weighted_normals, axis=1)
    is_left = (np.abs(normals[:, 1]) < 0.2) & (areas > 0)
    for _ in range(_MAX_PLANES_PER_PART):
        if not is_left.any():
            return
        normal = normalize(normals[(areas * is_left).argmax()].astype(float) * (1, 0, 1))
        is_parallel = is_left & (np.abs(normalize(normals * (1, 0, 1)) @ normal) > _PARALLEL_COSINE)
        is_left &= ~is_parallel
        yield _Pane(corners[is_parallel].reshape(-1, 3), normal)


def _compute_projected_areas(corners: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Returns the areas of F x 3 x 3 `corners` as seen along `normal`."""
    return np.abs(_compute_weighted_normals(corners) @ normal) / 2


def _split_into_panes(glass: Mesh) -> Iterator[_Pane]:
    """Yields the flat, vertical pieces of the connected parts of `glass`."""
    faces = np.unique(glass.vertices.round(4), axis=0, return_inverse=True)[1].ravel()[glass.faces]
    edges = faces.ravel(), np.roll(faces, 1, axis=1).ravel()
    graph = sparse.coo_array((np.ones(faces.size), edges), shape=(faces.max() + 1,) * 2)
    parts = connected_components(graph, directed=False)[1][faces[:, 0]]
    part_areas = np.bincount(parts, glass.compute_face_areas())
    for part in np.argsort(-part_areas)[: min(_MAX_PANES, (part_areas > _MIN_PANE_SIDE**2).sum())]:
        for pane in _find_planes(glass.vertices[glass.faces[parts == part]]):
            width, height, thickness = np.ptp(pane.points @ compute_pane_axes(pane.normal), axis=0)
            area = _compute_projected_areas(pane.points.reshape(-1, 3, 3), pane.normal).sum()
            is_flat = thickness < _MERGE_DISTANCE + _MAX_PANE_SLOPE * max(width, height)
            is_filled = area > _MIN_PANE_COVERAGE * width * height
            if min(width, height) > max(_MIN_PANE_SIDE, thickness) and is_flat and is_filled:
                yield pane


def _compute_box_corners(pane: _Pane) -> np.ndarray:
    """Returns two opposite corners of the bounding box of `pane` in its own axes, which stand for all of its points."""
    axes = compute_pane_axes(pane.normal)
    coordinates = pane.points @ axes
    return np.array([coordinates.min(axis=0), coordinates.max(axis=0)]) @ axes.T


def _merge_panes(panes: Sequence[_Pane]) -> list[_Pane]:
    """Merges parallel panes that nearly touch, such as double glazing and the lights of one sash."""
    merged = np.zeros((0, 3, 3))  # Two opposite corners and the normal of each pane.
    for pane in panes:
        corners, axes = _compute_box_corners(pane), compute_pane_axes(pane.normal)
        while True:
            (low, high), others = corners @ axes, merged[:, :2] @ axes
            gaps = np.maximum(others.min(axis=1) - high, low - others.max(axis=1)).max(axis=1)
            is_near = (gaps < _MERGE_DISTANCE) & (np.abs(merged[:, 2] @ pane.normal) > _PARALLEL_COSINE)
            if not is_near.any():
                break
            corners = _compute_box_corners(_Pane(np.vstack([corners, *merged[is_near, :2]]), pane.normal))
            merged = merged[~is_near]
        merged = np.concatenate([merged, [[*corners, pane.normal]]])
    return [_Pane(rows[:2], rows[2]) for rows in merged]


class _OutdoorTest:
    """Determines which side of a pane is outdoors, from the extent of the ceiling or, without one, of the walls."""

    def __init__(self, scene: Scene, storeys: Sequence[Storey]) -> None:
        self._storeys = storeys
        self._centroids = scene.mesh.vertices[scene.mesh.faces.T].mean(axis=0)
        self._weighted_normals = scene.mesh.compute_face_normals()

    def select_outer_panes(self, panes: Sequence[_Pane]) -> list[_Pane]:
        """Returns those of `panes` that are in an outer wall, with normals that point outdoors."""
        centers = np.reshape([_compute_box_corners(pane).mean(axis=0) for pane in panes], (-1, 3))
        distances = np.outer([1, -1], np.linspace(0.4, _OUTDOOR_CLEARANCE, 9))
        outer_panes = []
        for pane, center, index in zip(panes, centers, find_storey_indices(self._storeys, centers), strict=True):
            if index >= 0:
                storey = self._storeys[index]
                cells = storey.find_cells(center + distances[..., None] * pane.normal)
                front_cover, back_cover = storey.is_sheltered[cells].mean(axis=1)
                if abs(front_cover - back_cover) >= _MIN_COVER_DIFFERENCE:
                    outer_panes.append(_Pane(pane.points, pane.normal if front_cover < back_cover else -pane.normal))
        return outer_panes

    def is_obstructed(self, window: Window) -> bool:
        """Returns whether opaque faces cover most of `window` from outside, as behind a picture or a shower screen."""
        axes = compute_pane_axes(np.array(window.normal)).astype(np.float32)
        across, up, depth = (self._centroids @ axes - window.center @ axes).T
        is_behind = (depth > window.wall_depth - 0.001) & (depth < _OUTDOOR_CLEARANCE)
        is_behind &= (np.abs(across) < 0.4 * window.width) & (np.abs(up) < 0.4 * window.height)
        return np.abs(self._weighted_normals[is_behind] @ window.normal).sum() > 0.5 * window.area


def _fit_opaque_window(points: np.ndarray, normal: np.ndarray) -> Window:
    """Returns a window on the innermost plane that covers most of `points`, or in the middle of an empty frame."""
    corners, outline = points.reshape(-1, 3, 3), fit_window(points, normal, 0)
    depths = corners.mean(axis=1) @ normal
    areas = _compute_projected_areas(corners, normal)
    planes = np.rint((depths - depths.min()) / 0.005).astype(int)
    covering_planes = np.flatnonzero(np.bincount(planes, areas) > 0.5 * outline.area)
    if len(covering_planes):
        return fit_window(corners[planes == covering_planes[0]].reshape(-1, 3), normal, _OPAQUE_WALL_DEPTH)
    offsets = (depths.min() + depths.max()) / 2 - points @ normal
    return fit_window(points + offsets[:, None] * normal, normal, 0)


def _has_overlap(window: Window, other: Window) -> bool:
    across, up, depth = np.abs(np.subtract(window.center, other.center) @ compute_pane_axes(np.array(other.normal)))
    is_near = 2 * across < window.width + other.width and 2 * up < window.height + other.height
    return is_near and depth < _OPAQUE_WALL_DEPTH and np.dot(window.normal, other.normal) > 0


def detect_windows(scene: Scene, glass: Mesh | None, storeys: Sequence[Storey]) -> tuple[Window, ...]:
    """Returns all windows of `scene`, largest first.

    Args:
        scene: The scene's opaque geometry.
        glass: The transparent faces that were removed from it, if any.
        storeys: Its storeys.
    """
    glass_panes = _merge_panes(list(_split_into_panes(glass))[:_MAX_PANES]) if glass else []
    meshes = (scene.objects[index].mesh for index in scene.find_instances("window")[:_MAX_PANES])
    opaque_panes = list(filter(None, (next(_find_planes(mesh.vertices[mesh.faces]), None) for mesh in meshes)))
    if not (glass_panes or opaque_panes):
        return ()
    test, windows = _OutdoorTest(scene, storeys), list[Window]()
    glass_windows = [fit_window(*pane, 0) for pane in test.select_outer_panes(glass_panes)]
    opaque_windows = [_fit_opaque_window(*pane) for pane in test.select_outer_panes(opaque_panes)]
    # Where parts of one window overlap, glass takes precedence over an opaque pane, and that over a frame.
    for window in glass_windows + sorted(opaque_windows, key=lambda window: window.wall_depth < _OPAQUE_WALL_DEPTH):
        is_new = not any(_has_overlap(window, other) for other in windows)
        if is_new and min(window.width, window.height) > _MIN_PANE_SIDE and not test.is_obstructed(window):
            windows.append(window)
    return tuple(sorted(windows, key=lambda window: -window.area))
