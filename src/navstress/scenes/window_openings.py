"""Cuts the windows out of a scene's geometry, for a renderer that lights it from outdoors."""

from dataclasses import replace

import numpy as np
import shapely

from navstress.scenes.mesh import Mesh, merge_meshes, normalize
from navstress.scenes.scene import Scene, Submesh, Window
from navstress.scenes.windows import compute_pane_axes

_TOLERANCE = 1e-5
_RIM_WIDTH, _RIM_DEPTH = 0.06, 1e-4


def _interpolate_triangles(mesh: Mesh, face: np.ndarray, corners: np.ndarray, triangles: np.ndarray) -> Mesh:
    """Returns the N x 3 x 2 `triangles` as a mesh on `face`, whose own 3 x 2 plane coordinates are `corners`."""
    weights = np.insert(triangles.reshape(-1, 2), 2, 1, axis=1) @ np.linalg.inv(np.insert(corners, 2, 1, axis=1))
    faces = np.arange(len(weights)).reshape(-1, 3)
    faces = np.where(np.linalg.det(weights.reshape(-1, 3, 3))[:, None] < 0, faces[:, ::-1], faces)
    colors = None if mesh.colors is None else weights @ mesh.colors[face]
    return Mesh(
        weights @ mesh.vertices[face], normalize(weights @ mesh.normals[face]), weights @ mesh.uv[face], faces, colors
    )


def _cut_opening(mesh: Mesh, window: Window) -> Mesh:
    """Returns `mesh` without the parts of its faces that lie behind `window`, within its `wall_depth`."""
    coordinates = (mesh.vertices - window.center) @ compute_pane_axes(np.array(window.normal))
    is_behind = (coordinates[:, 2] > 0) & (coordinates[:, 2] < window.wall_depth + _TOLERANCE)
    if not is_behind.any():
        return mesh
    opening = shapely.box(-window.width / 2, -window.height / 2, window.width / 2, window.height / 2)
    is_kept, pieces = np.ones(len(mesh.faces), bool), []
    for index in np.flatnonzero(is_behind[mesh.faces].all(axis=1)):
        corners = coordinates[mesh.faces[index], :2]
        polygon = shapely.Polygon(corners)
        if polygon.area > _TOLERANCE**2 and polygon.intersects(opening):
            is_kept[index] = False
            parts = shapely.get_parts(shapely.constrained_delaunay_triangles(polygon - opening))
            triangles = shapely.get_coordinates(parts[shapely.area(parts) > _TOLERANCE**2]).reshape(-1, 4, 2)[:, :3]
            pieces.append(_interpolate_triangles(mesh, mesh.faces[index], corners, triangles))
    return merge_meshes([mesh.select_faces(is_kept), *pieces])


def _flatten_rim(mesh: Mesh, window: Window) -> Mesh:
    """Moves the vertices within the `wall_depth` of `window` onto its plane, so that they cast no shadow through it."""
    across, up, depth = ((mesh.vertices - window.center) @ compute_pane_axes(np.array(window.normal))).T
    is_near = (np.abs(across) < window.width / 2 + _RIM_WIDTH) & (np.abs(up) < window.height / 2 + _RIM_WIDTH)
    is_near &= (depth > 0) & (depth < window.wall_depth + _TOLERANCE)
    return replace(mesh, vertices=mesh.vertices - np.outer(is_near * (depth - _RIM_DEPTH), window.normal))


def cut_window_openings(scene: Scene) -> Scene:
    """Returns `scene` without its panes, and with a hole in the wall behind each window. Empty objects are dropped."""
    objects = []
    for item in scene.objects:
        submeshes = []
        for mesh, material in item.submeshes:
            for window in scene.windows:
                mesh = _flatten_rim(_cut_opening(mesh, window), window)
            if len(mesh.faces) and material.surface != "pane":
                submeshes.append(Submesh(mesh, material))
        if submeshes:
            objects.append(replace(item, submeshes=tuple(submeshes)))
    return replace(scene, objects=tuple(objects))
