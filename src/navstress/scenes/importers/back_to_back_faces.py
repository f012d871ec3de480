"""Separates single-sided faces that lie back to back.

Light hits both sides of every face, so each face of such a pair would shadow the other, and a camera ray that skips one
could skip both. Moving each face slightly forward puts the other's back behind it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from navstress.scenes.importers.remeshing import group_equal_rows
from navstress.scenes.mesh import Mesh, normalize

_CLEARANCE = 0.0002
_MAX_DISTANCE = 0.002
"""Mesh compression rounds the two faces differently, and may leave them this far apart, in either order."""
_PLANE_CELL_SIZE = 0.00097
"""For unit normals and for distances in meters. Round values do not fall on the border of a cell."""
_PLANE_MULTIPLIERS = np.array([1, 2**12, 2**24, 2**36])


def _match_coplanar_faces(corners: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Returns a reversed face in the plane of each face, or -1 if it is outside the bounding box of all of those."""
    distances = np.einsum("fc,fc->f", normals, corners[:, 0] - corners[0, 0])
    keys = np.rint(np.column_stack([normals, distances]) / _PLANE_CELL_SIZE).astype(np.int64) @ _PLANE_MULTIPLIERS
    candidates = np.flatnonzero(np.isin(-keys, keys))  # Reversing a face negates its key.
    _, first_faces, planes = np.unique(keys[candidates], return_index=True, return_inverse=True)
    low, high = corners[candidates].min(axis=1), corners[candidates].max(axis=1)
    plane_low, plane_high = low[first_faces], high[first_faces]
    np.minimum.at(plane_low, planes, low)
    np.maximum.at(plane_high, planes, high)
    # The unique keys are sorted and symmetric about 0, so ~planes indexes the reversed plane.
    overlaps = np.minimum(high, plane_high[~planes]) - np.maximum(low, plane_low[~planes])
    has_overlap = (overlaps.min(axis=1) > -_PLANE_CELL_SIZE) & ((overlaps > _CLEARANCE).sum(axis=1) >= 2)
    matches = np.full(len(corners), -1)
    matches[candidates[has_overlap]] = candidates[first_faces[~planes[has_overlap]]]
    return matches


def _match_duplicate_faces(corners: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Returns a face with nearly the same centroid as each face and a roughly opposite normal, or -1."""
    centroids, weighted_normals = corners.mean(axis=1), 2 * _MAX_DISTANCE * normals
    tree = KDTree(np.hstack([centroids, -weighted_normals]), balanced_tree=False, compact_nodes=False)
    matches = tree.query(np.hstack([centroids, weighted_normals]), distance_upper_bound=_MAX_DISTANCE)[1]
    return np.where(matches < len(corners), matches, -1)


def _compute_offsets(meshes: Sequence[Mesh]) -> list[np.ndarray]:
    corners = np.concatenate([mesh.vertices[mesh.faces] for mesh in meshes])
    normals = normalize(np.concatenate([mesh.compute_face_normals() for mesh in meshes]))
    duplicates = _match_duplicate_faces(corners, normals)
    # A floor keeps its height under furniture. A ceiling in its plane moves down.
    matches = np.where((duplicates < 0) & (normals[:, 1] < 0.99), _match_coplanar_faces(corners, normals), duplicates)
    faces = np.flatnonzero(matches >= 0)
    # How far the deepest corner of each face is behind its match.
    depths = np.einsum("fkc,fc->fk", corners[faces] - corners[matches[faces], :1], normals[matches[faces]]).max(axis=1)
    offsets = np.zeros(len(corners), np.float32)
    offsets[faces] = (_CLEARANCE + 1.5 * depths).clip(0, _MAX_DISTANCE)
    return np.split(offsets, np.cumsum([len(mesh.faces) for mesh in meshes[:-1]], dtype=int))


def _is_solid(mesh: Mesh) -> bool:
    """Returns whether `mesh` is closed around a positive volume, so that the backs of its faces are never visible."""
    normals = mesh.compute_face_normals()
    area = np.linalg.norm(normals, axis=1).sum()
    volume = np.einsum("fc,fc->", normals, mesh.vertices[mesh.faces[:, 0]] - mesh.vertices[0]) / 3
    return np.linalg.norm(normals.sum(axis=0)) < 1e-3 * area and volume > _CLEARANCE * area


def _compute_solid_offsets(mesh: Mesh) -> np.ndarray:
    """Tests a solid only against itself, as it may contain a sheet whose sides have different colors."""
    has_colors = mesh.colors is not None or mesh.uv[:, :2].any()
    return _compute_offsets([mesh])[0] if has_colors else np.zeros(len(mesh.faces))


def _offset_faces(mesh: Mesh, face_offsets: np.ndarray) -> Mesh:
    """Moves each face along its vertex normals by `face_offsets` meters, shape (F,).

    Vertices at one position move together unless they are on opposite sides, so that no crack opens at an edge.
    """
    is_selected = np.bincount(mesh.faces[face_offsets > 0].ravel(), minlength=len(mesh.vertices))[:, None] > 0
    positions, offsets = group_equal_rows(mesh.vertices), np.zeros(len(mesh.vertices), np.float32)
    np.maximum.at(offsets, positions[mesh.faces].ravel(), face_offsets.repeat(3))
    sums = np.stack([np.bincount(positions, column) for column in (mesh.normals * is_selected).T], axis=1)[positions]
    shared = normalize(sums) * (np.linalg.norm(sums, axis=1, keepdims=True) > 0.5)
    is_opposite = is_selected & ((shared * mesh.normals).sum(axis=1, keepdims=True) < 0.3)
    directions = np.where(is_opposite, mesh.normals, shared)
    return replace(mesh, vertices=(mesh.vertices + offsets[positions, None] * directions).astype(np.float32))


def separate_back_to_back_faces(
    meshes: Sequence[Mesh], is_double_sided: Sequence[bool], has_cutouts: Sequence[bool]
) -> list[Mesh]:
    """Returns `meshes` with each single-sided face moved in front of any reversed or double-sided face that it lies on.

    Args:
        meshes: Meshes with vertex normals, each with at least one face.
        is_double_sided: Whether each mesh is meant to be seen from behind. Such a mesh is not moved.
        has_cutouts: Whether some faces of each mesh will be removed, so that its inside may be visible.
    """
    results = list(meshes)
    if all(is_double_sided):
        return results
    backs = [replace(mesh, faces=mesh.faces[:, ::-1]) for mesh in itertools.compress(meshes, is_double_sided)]
    for index, (mesh, offsets) in enumerate(zip(meshes, _compute_offsets([*meshes, *backs]), strict=False)):
        if offsets.any() and not is_double_sided[index]:
            is_solid = not has_cutouts[index] and _is_solid(mesh)
            results[index] = _offset_faces(mesh, _compute_solid_offsets(mesh) if is_solid else offsets)
    return results
