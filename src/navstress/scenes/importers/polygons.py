"""Triangulates the polygons of OBJ and PLY files."""

import numpy as np
import shapely

from navstress.scenes.importers.file_reader import check_limit

_MAX_CONCAVE_CORNERS = 10_000
"""The time of a constrained Delaunay triangulation can grow with the square of this."""


def _triangulate_concave(points: np.ndarray, normal: np.ndarray) -> np.ndarray | None:
    """Returns the corner indices of a polygon's triangles, shape (T, 3), or None if its outline crosses itself."""
    check_limit(len(points), _MAX_CONCAVE_CORNERS, "corners in one concave face")
    axis = np.abs(normal).argmax()
    outline = points[:, [(axis + 1) % 3, (axis + 2) % 3]]
    # `make_valid` separates a hole that is joined to the outline by a slit.
    polygon = shapely.make_valid(shapely.Polygon(outline), method="structure", keep_collapsed=False)
    corner_indices = {tuple(point): index for index, point in enumerate(outline.tolist())}
    try:
        triangles = shapely.get_coordinates(shapely.constrained_delaunay_triangles(polygon)).reshape(-1, 4, 2)[:, :3]
        corners = np.array([corner_indices[tuple(point)] for point in triangles.reshape(-1, 2).tolist()], int)
    except KeyError, shapely.GEOSException:
        return None
    corners = corners.reshape(-1, 3)
    is_reversed = _compute_normals(points[corners]) @ normal < 0
    return np.where(is_reversed[:, None], corners[:, ::-1], corners)


def _compute_normals(triangles: np.ndarray) -> np.ndarray:
    return np.cross(triangles[..., 1, :] - triangles[..., 0, :], triangles[..., 2, :] - triangles[..., 0, :])


def triangulate_polygons(vertices: np.ndarray, polygons: np.ndarray) -> np.ndarray:
    """Splits polygons into triangles with the same winding.

    A fan from the first corner covers a polygon exactly if all its triangles face the same way. Other polygons, such as
    the floor of an L-shaped room, get a constrained Delaunay triangulation.

    Args:
        vertices: Finite positions, shape (V, 3).
        polygons: Vertex indices of polygons with N >= 3 corners each, shape (P, N).

    Returns:
        Indices into `polygons.ravel()`, shape (T, 3), so that data of corners or of polygons can be gathered.
    """
    corners = np.arange(polygons.size).reshape(polygons.shape)
    if polygons.shape[1] == 3:
        return corners
    second_corners = np.arange(1, polygons.shape[1] - 1)
    fans = corners[:, np.stack([0 * second_corners, second_corners, second_corners + 1], axis=1)]
    fan_normals = _compute_normals(vertices[polygons.ravel()[fans]])
    normals = fan_normals.sum(axis=1)
    signed_areas = np.einsum("ptc,pc->pt", fan_normals, normals)
    is_fan = signed_areas.min(axis=1) >= -1e-4 * signed_areas.max(axis=1)
    triangles = [fans[is_fan].reshape(-1, 3)]
    for index in np.flatnonzero(~is_fan):
        local_corners = _triangulate_concave(vertices[polygons[index]], normals[index])
        triangles.append(fans[index] if local_corners is None else corners[index][local_corners])
    return np.concatenate(triangles)
