"""Remeshes imported triangles for per-vertex baked lighting."""

from collections.abc import Callable, Sequence

import numpy as np

from navstress.scenes.mesh import Mesh, normalize

_CREASE_COSINE = np.cos(np.radians(35))
_HASH_MULTIPLIERS = np.random.default_rng(0).integers(2**63, size=32, dtype=np.uint64) * np.uint64(2) + np.uint64(1)


def group_equal_rows(rows: np.ndarray) -> np.ndarray:
    """Returns an index for each row, shared by rows that are equal to five decimals. Hashes sort faster than rows."""
    keys = (
        np.rint(np.clip(rows, -1e13, 1e13) * 1e5).astype(np.int64).view(np.uint64) @ _HASH_MULTIPLIERS[: rows.shape[1]]
    )
    return np.unique(keys, return_inverse=True)[1]


def _find_first_occurrences(indices: np.ndarray, index_count: int) -> np.ndarray:
    """Returns where each value below `index_count` first occurs in `indices`, or `len(indices)` if it never does.

    This takes linear time, unlike the stable sort behind `np.unique(return_index=True)`.
    """
    positions = np.full(index_count, len(indices))
    np.minimum.at(positions, indices, np.arange(len(indices)))
    return positions


def compute_smooth_normals(mesh: Mesh) -> Mesh:
    """Returns `mesh` with vertex normals that are smooth where faces meet at less than 35 degrees.

    Normals in the file are ignored, because they are often missing or wrong. Degenerate faces are removed.
    """
    weighted_normals = mesh.compute_face_normals()
    areas = np.linalg.norm(weighted_normals, axis=1)
    order = np.argsort(-areas)[: np.count_nonzero(areas > 1e-12)]
    corners, weighted_normals = mesh.faces[order].ravel(), weighted_normals[order].astype(np.float32)
    unit_normals, position_ids = normalize(weighted_normals), group_equal_rows(mesh.vertices)[corners]

    # At each position, the largest ungrouped face groups those with similar normals. The last pass groups all.
    group, ungrouped = np.zeros(len(corners), np.int64), np.arange(len(corners))
    seed_corner = np.zeros(len(mesh.vertices), np.int64)
    for iteration in range(8):
        seed_corner[position_ids[ungrouped[::-1]]] = ungrouped[::-1]
        group[ungrouped] = seed_corner[position_ids[ungrouped]]
        normals, seed_normals = (unit_normals.take(indices // 3, axis=0) for indices in (ungrouped, group[ungrouped]))
        ungrouped = ungrouped[np.einsum("nc,nc->n", normals, seed_normals) < (_CREASE_COSINE if iteration < 7 else -2)]
    normal_sums = [np.bincount(group, np.repeat(column, 3)).astype(np.float32) for column in weighted_normals.T]

    attribute_ids = group_equal_rows(mesh.uv if mesh.colors is None else np.hstack([mesh.uv, mesh.colors]))
    keys, faces = np.unique(group * len(attribute_ids) + attribute_ids[corners], return_inverse=True)
    first = _find_first_occurrences(faces, len(keys))
    vertex_indices = corners[first]
    return Mesh(
        mesh.vertices[vertex_indices].astype(np.float32),
        normalize(np.stack([column[group[first]] for column in normal_sums], axis=1)),
        mesh.uv[vertex_indices].astype(np.float32),
        faces.reshape(-1, 3).astype(np.int32),
        None if mesh.colors is None else mesh.colors[vertex_indices].astype(np.float32),
    )


def _compute_edge_lengths(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Returns edge lengths, shape (F, 3). Edge i connects corners i and i + 1."""
    corners = np.ascontiguousarray(vertices[:, :3]).take(faces.T, axis=0)
    edges = (corners[(corner + 1) % 3] - corners[corner] for corner in range(3))
    return np.stack([np.linalg.norm(edge, axis=1) for edge in edges], axis=1)


def _compute_face_extents(mesh: Mesh) -> np.ndarray:
    """Returns the longest edge length and the area of each face, shape (2, F)."""
    return np.stack([_compute_edge_lengths(mesh.vertices, mesh.faces).max(axis=1), mesh.compute_face_areas()])


def _compute_edge_limits(extents: np.ndarray, spacing: float) -> np.ndarray:
    """Returns each face's maximum edge length.

    Slivers, such as bevels, get a higher limit, because they are barely visible and costly to split.
    """
    longest, areas = extents
    return np.where(2 * areas < longest * spacing / 8, 3 * spacing, spacing)


def select_subdivision_spacing(meshes: Sequence[Mesh], min_spacing: float, max_added_faces: int) -> float:
    """Returns the smallest spacing at which subdivision adds at most about `max_added_faces` faces.

    Args:
        meshes: Meshes to be subdivided.
        min_spacing: Lower bound of the result, in meters.
        max_added_faces: Limit on the estimated total over all meshes.
    """
    longest, areas = extents = np.hstack([np.zeros((2, 0)), *map(_compute_face_extents, meshes)])
    spacing = min_spacing
    while True:
        # Halving a sliver's length takes three faces, hence log2(3).
        face_counts = np.maximum(
            6 * areas / spacing**2, (1.4 * longest / _compute_edge_limits(extents, spacing)) ** np.log2(3)
        )
        if face_counts[longest > spacing].sum() <= max_added_faces:
            return spacing
        spacing *= 1.2


def subdivide_mesh(mesh: Mesh, spacing: float, needs_detail: Callable[[np.ndarray], np.ndarray] | None = None) -> Mesh:
    """Bisects each face's longest edge until none exceeds `spacing` meters. The surface is unchanged.

    Args:
        mesh: Mesh whose `uv` may have any number of columns, K.
        spacing: Maximum edge length.
        needs_detail: Maps the `uv` of face corners, shape (F, 3, K), to a mask of the faces that may be split.
    """
    extents = _compute_face_extents(mesh)
    limits = _compute_edge_limits(extents, spacing)
    if (extents[0] <= limits).all():
        return mesh
    uv_end = 6 + mesh.uv.shape[1]
    attributes = np.hstack([mesh.vertices, mesh.normals, mesh.uv, *([] if mesh.colors is None else [mesh.colors])])
    faces = mesh.faces.astype(np.int64)
    final_faces = []
    split_edges = np.zeros(0, np.int64)  # edge key of each added vertex, in vertex order
    while len(faces):
        lengths = _compute_edge_lengths(attributes, faces)
        needs_split = lengths.max(axis=1) > limits
        if needs_detail:
            needs_split[needs_split] = needs_detail(attributes[faces[needs_split], 6:uv_end])
        final_faces.append(faces[~needs_split])
        a, b, c = np.take_along_axis(
            faces[needs_split], (lengths[needs_split].argmax(axis=1)[:, None] + (0, 1, 2)) % 3, axis=1
        ).T
        edges = np.minimum(a, b) << 32 | np.maximum(a, b)
        new_edges = np.setdiff1d(edges, split_edges)
        attributes = np.vstack([attributes, (attributes[new_edges >> 32] + attributes[new_edges & 0xFFFFFFFF]) / 2])
        split_edges = np.append(split_edges, new_edges)
        order = np.argsort(split_edges)
        midpoints = len(mesh.vertices) + order[np.searchsorted(split_edges, edges, sorter=order)]
        faces = np.vstack([np.stack([a, midpoints, c], axis=1), np.stack([midpoints, b, c], axis=1)])
        limits = np.tile(limits[needs_split], 2)
    if not len(split_edges):
        return mesh
    colors = None if mesh.colors is None else attributes[:, uv_end:]
    return Mesh(
        attributes[:, :3],
        normalize(attributes[:, 3:6]),
        attributes[:, 6:uv_end],
        np.vstack(final_faces).astype(np.int32),
        colors,
    )


def sort_by_morton_code(mesh: Mesh) -> Mesh:
    """Sorts faces along a Z-order curve and vertices by first use, for memory locality during rendering."""
    centroids = mesh.vertices.take(mesh.faces.T, axis=0).mean(axis=0)
    cells = ((centroids - centroids.min(axis=0)) * (1023 / (np.ptp(centroids, axis=0).max() + 1e-9))).astype(int)
    interleaved_bits = sum((np.arange(1024) >> bit & 1) << 3 * bit for bit in range(10))
    faces = mesh.faces[np.argsort(np.take(interleaved_bits, cells) @ (1, 2, 4), kind="stable")]
    corners = faces.ravel()
    is_first = _find_first_occurrences(corners, len(mesh.vertices))[corners] == np.arange(len(corners))
    vertex_order, new_indices = corners[is_first], np.zeros(len(mesh.vertices), np.int32)
    new_indices[vertex_order] = np.arange(len(vertex_order))
    colors = None if mesh.colors is None else mesh.colors[vertex_order]
    return Mesh(
        mesh.vertices[vertex_order], mesh.normals[vertex_order], mesh.uv[vertex_order], new_indices[faces], colors
    )
