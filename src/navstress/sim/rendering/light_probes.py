"""Light probes: the surface points at which lighting is baked."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from navstress.scenes.scene import Scene

_CLUSTER_SIZES = (0.015, 0.025, 0.04, 0.06, 0.1, 0.16)
_MAX_PROBES_PER_SIDE = 200_000


class LightProbes(NamedTuple):
    """The light probes of a scene.

    A one-sided scene has a probe at each vertex. A two-sided scene has a probe on each side of each vertex cluster.

    Attributes:
        points: P x 3 positions, in meters.
        normals: P x 3 unit normals.
        submesh_indices: The index of each probe's submesh in the scene.
        vertex_probe_indices: The probe that lights each vertex, of shape (sides, vertices).
    """

    points: np.ndarray
    normals: np.ndarray
    submesh_indices: np.ndarray
    vertex_probe_indices: np.ndarray

    @classmethod
    def from_scene(cls, scene: Scene) -> LightProbes:
        """Places probes in `scene`, clustering two-sided vertices by submesh, normal and position."""
        points, normals = scene.mesh.vertices, scene.mesh.normals
        parts = np.repeat(np.arange(len(scene.submeshes)), [len(part.mesh.vertices) for part in scene.submeshes])
        if not scene.is_imported_mesh:
            return cls(points, normals, parts, np.arange(len(points))[None])
        quantized_normals = np.rint(2 * normals).astype(np.int8)
        for cluster_size in _CLUSTER_SIZES:
            columns = [
                parts,
                *(quantized_normals.T + 2),
                *((points - points.min(axis=0)) / cluster_size + 0.37).astype(np.int32).T,
            ]
            keys = np.ravel_multi_index(columns, [int(column.max()) + 1 for column in columns])
            _, cluster, vertex_counts = np.unique(keys, return_inverse=True, return_counts=True)
            if len(vertex_counts) <= _MAX_PROBES_PER_SIDE:
                break
        # Each side's probe is at its outermost vertex, which the rest of the cluster cannot occlude.
        order = np.lexsort(((points * quantized_normals).sum(axis=1), cluster))
        front, back = order[vertex_counts.cumsum() - 1], order[vertex_counts.cumsum() - vertex_counts]
        probe_vertices = np.append(front, back)
        of_vertex = np.stack([cluster, cluster + len(vertex_counts)]).astype(np.int32)
        return cls(
            points[probe_vertices], np.vstack([normals[front], -normals[back]]), parts[probe_vertices], of_vertex
        )

    def build_adjacency(self, faces: np.ndarray) -> sparse.csr_array:
        """Returns a P x P matrix that is 1 for probes on the same side of one of `faces`, including the diagonal."""
        side_count, corners = len(self.vertex_probe_indices), self.vertex_probe_indices[0][faces]
        rows, columns = np.repeat(corners, 3, axis=1).ravel(), np.tile(corners, 3).ravel()
        count = len(self.points) // side_count
        adjacency = sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape=(count, count))
        return sparse.block_diag([adjacency.sign()] * side_count, format="csr")
