"""A bounding volume hierarchy whose nodes and leaves each fill one SIMD vector."""

from typing import NamedTuple

import numba
import numpy as np

from navstress.scenes.mesh import Mesh
from navstress.sim.rendering import simd_intrinsics
from navstress.sim.rendering.simd_intrinsics import LANE_COUNT
from navstress.utils.kernel_cache import compile_cached

_NORMAL_WEIGHT = 0.15
"""In meters. Clusters that are smaller than this are split by normal, which separates the two sides of a wall."""


class TriangleTree(NamedTuple):
    """A complete 8-ary tree of a mesh's triangles. The last axis of each array is the SIMD lane.

    Attributes:
        boxes: N x 6 x 8 minimum and maximum corners of each node's children. The root is last. Unused lanes are NaN.
        first_children: The index of each node's first child. Leaf i has index i, and node i has index L + i.
        leaves: L x 10 x 8, with the three corners of each triangle, then the bits of its int32 face index.
        single_sided: L x 8, with 1 for each triangle whose back is culled, or empty if there is none.
    """

    boxes: np.ndarray
    first_children: np.ndarray
    leaves: np.ndarray
    single_sided: np.ndarray

    @classmethod
    def from_mesh(cls, mesh: Mesh, single_sided_faces: np.ndarray | None = None) -> TriangleTree:
        """Builds the tree of `mesh`, which must have at least one face. `single_sided_faces` is a mask of its faces."""
        corners = mesh.vertices.astype(np.float32).take(mesh.faces, axis=0)
        order = _sort_by_median_splits(corners)
        order = np.pad(order, (0, -len(order) % LANE_COUNT), "edge")
        rows = np.hstack([corners.reshape(-1, 9).take(order, axis=0), order.view(np.float32)[:, None]])
        leaves = rows.reshape(-1, LANE_COUNT, 10).swapaxes(1, 2).copy()
        flags = np.zeros(0) if single_sided_faces is None else single_sided_faces[order]
        single_sided = flags.reshape(-1, LANE_COUNT).astype(np.float32)

        points = leaves[:, :9].reshape(-1, 3, 3, LANE_COUNT).transpose(1, 3, 0, 2).reshape(-1, len(leaves), 3)
        bounds = np.hstack([points.min(axis=0), points.max(axis=0)])
        levels: list[np.ndarray] = []
        first_children, level_start = [], 0
        while not levels or len(bounds) > 1:
            first_children.append(level_start + np.arange(0, len(bounds), LANE_COUNT))
            level_start += len(bounds)
            padded = np.pad(bounds, ((0, -len(bounds) % LANE_COUNT), (0, 0)), constant_values=np.nan)
            levels.append(padded.reshape(-1, LANE_COUNT, 6).swapaxes(1, 2))
            bounds = np.hstack([np.nanmin(levels[-1][:, :3], axis=2), np.nanmax(levels[-1][:, 3:], axis=2)])
        return cls(np.ascontiguousarray(np.concatenate(levels)), np.concatenate(first_children), leaves, single_sided)


def _sort_by_median_splits(corners: np.ndarray) -> np.ndarray:
    """Returns an order of the F x 3 x 3 triangles in which each aligned block of 2^k is spatially compact."""
    a, b, c = corners.swapaxes(0, 1)
    normals = np.cross(b - a, c - a)
    normals *= _NORMAL_WEIGHT / np.sqrt(np.einsum("fc,fc->f", normals, normals) + 1e-30)[:, None]
    # The center of the bounding box, unlike the centroid, keeps the two halves of a quad together.
    centers = (np.minimum(np.minimum(a, b), c) + np.maximum(np.maximum(a, b), c)) / 2
    order = np.arange(len(corners), dtype=np.int32)
    _partition_blocks(np.hstack([centers, normals]), order, 1 << (len(corners) - 1).bit_length())
    return order


@compile_cached([simd_intrinsics])
def _partition_blocks(features: np.ndarray, order: np.ndarray, block_size: int) -> None:
    """Splits each block of `order` in half along its widest feature, and recurses down to single leaves."""
    keys = np.empty(len(order), np.float32)
    while block_size > LANE_COUNT:
        for start in range(0, len(order) - block_size // 2, block_size):
            block = order[start : start + block_size]
            widest_axis, widest_extent = 0, -1.0
            for axis in range(features.shape[1]):
                low, high = np.inf, -np.inf
                for index in range(0, len(block), 1 + len(block) // 128):
                    low, high = min(low, features[block[index], axis]), max(high, features[block[index], axis])
                if high - low > widest_extent:
                    widest_axis, widest_extent = axis, high - low
            # Position breaks ties, which are common in a regular grid.
            for index in block:
                position = features[index, 0] + 0.7 * features[index, 1] + 0.4 * features[index, 2]
                keys[index] = features[index, widest_axis] + 1e-3 * position
            _select_smallest(keys, block, block_size // 2)
        block_size //= 2


@numba.njit
def _select_smallest(keys: np.ndarray, indices: np.ndarray, count: int) -> None:
    """Moves the `count` indices with the smallest keys to the front, by Hoare's quickselect."""
    low, high = 0, len(indices) - 1
    while low < high:
        pivot, left, right = keys[indices[count]], low, high
        while left <= right:
            while keys[indices[left]] < pivot:
                left += 1
            while pivot < keys[indices[right]]:
                right -= 1
            if left <= right:
                indices[left], indices[right] = indices[right], indices[left]
                left, right = left + 1, right - 1
        if right < count:
            low = left
        if count < left:
            high = right
