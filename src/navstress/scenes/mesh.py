"""Triangle meshes and the primitives that procedural scenes are built from.

Units are meters and Y is up. Lighting is baked per vertex, so flat shapes are subdivided too.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

VERTEX_SPACING = 0.11


@dataclass(frozen=True)
class Mesh:
    """Single-sided triangle mesh with counterclockwise winding, seen from outside.

    Attributes:
        vertices: Positions in meters, shape (V, 3).
        normals: Unit vertex normals, shape (V, 3).
        uv: Texture coordinates, shape (V, 2).
        faces: Integer vertex indices, shape (F, 3).
        colors: Optional vertex colors that multiply the material color, shape (V, 3).
    """

    vertices: np.ndarray
    normals: np.ndarray
    uv: np.ndarray
    faces: np.ndarray
    colors: np.ndarray | None = None

    def translate(self, x: float = 0.0, y: float = 0.0, z: float = 0.0) -> Mesh:
        """Returns a copy translated by (x, y, z) meters."""
        return Mesh(self.vertices + (x, y, z), self.normals, self.uv, self.faces, self.colors)

    def rotate_y(self, angle: float) -> Mesh:
        """Returns a copy rotated about Y by `angle` radians, which maps +Z to (sin angle, 0, cos angle)."""
        cos, sin = math.cos(angle), math.sin(angle)
        return self._rotate(np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]]))

    def rotate_x(self, angle: float) -> Mesh:
        """Returns a copy rotated about X by `angle` radians, which tilts +Y toward -Z."""
        cos, sin = math.cos(angle), math.sin(angle)
        return self._rotate(np.array([[1, 0, 0], [0, cos, -sin], [0, sin, cos]]))

    def scale(self, x: float = 1.0, y: float = 1.0, z: float = 1.0) -> Mesh:
        """Returns a copy scaled about the origin by a factor per axis."""
        return Mesh(self.vertices * (x, y, z), normalize(self.normals / (x, y, z)), self.uv, self.faces, self.colors)

    def select_faces(self, face_mask: np.ndarray) -> Mesh:
        """Returns a mesh of the selected faces and the vertices that they reference.

        Args:
            face_mask: Boolean mask, shape (F,).
        """
        vertex_indices, faces = np.unique(self.faces[face_mask], return_inverse=True)
        colors = None if self.colors is None else self.colors[vertex_indices]
        return Mesh(
            self.vertices[vertex_indices],
            self.normals[vertex_indices],
            self.uv[vertex_indices],
            faces.reshape(-1, 3),
            colors,
        )

    def make_two_sided(self) -> Mesh:
        """Returns a copy with back faces 2 mm behind the front faces, so that each side is lit separately."""
        back = Mesh(self.vertices - 0.002 * self.normals, -self.normals, self.uv, self.faces[:, ::-1], self.colors)
        return merge_meshes([self, back])

    def compute_face_normals(self) -> np.ndarray:
        """Returns face normals whose length is the face area, shape (F, 3)."""
        first, second, third = self.vertices.take(self.faces.T, axis=0)
        return np.cross(second - first, third - first) / 2

    def compute_face_areas(self) -> np.ndarray:
        """Returns face areas in square meters, shape (F,)."""
        return np.linalg.norm(self.compute_face_normals(), axis=1)

    def _rotate(self, basis: np.ndarray) -> Mesh:
        return Mesh(self.vertices @ basis, self.normals @ basis, self.uv, self.faces, self.colors)


def normalize(vectors: np.ndarray) -> np.ndarray:
    """Returns `vectors` scaled to unit length along the last axis. Zero vectors stay zero."""
    return vectors / np.sqrt((vectors * vectors).sum(axis=-1, keepdims=True) + 1e-30)


def merge_meshes(meshes: Sequence[Mesh]) -> Mesh:
    """Concatenates meshes. If any has vertex colors, those without them get white."""
    offsets = np.cumsum([0] + [len(mesh.vertices) for mesh in meshes[:-1]])
    colors = (np.ones_like(mesh.vertices) if mesh.colors is None else mesh.colors for mesh in meshes)
    return Mesh(
        np.concatenate([mesh.vertices for mesh in meshes]),
        np.concatenate([mesh.normals for mesh in meshes]),
        np.concatenate([mesh.uv for mesh in meshes]),
        np.concatenate([mesh.faces + offset for mesh, offset in zip(meshes, offsets, strict=True)]),
        np.concatenate(list(colors)) if any(mesh.colors is not None for mesh in meshes) else None,
    )


def make_grid_coordinates(start: float, stop: float, spacing: float = VERTEX_SPACING) -> np.ndarray:
    """Returns evenly spaced values from `start` to `stop` inclusive, at most `spacing` apart."""
    step_count = max(1, math.ceil(abs(stop - start) / spacing))
    return start + np.arange(step_count + 1) * ((stop - start) / step_count)


@cache
def _make_grid_faces(row_count: int, column_count: int) -> np.ndarray:
    corner = np.arange(row_count * column_count).reshape(row_count, column_count)[:-1, :-1].ravel()
    offsets = np.array([0, column_count, column_count + 1, 0, column_count + 1, 1])
    return (corner[:, None] + offsets).reshape(-1, 3)


def make_grid_surface(points: np.ndarray) -> Mesh:
    """Creates a smooth surface through a grid of points.

    Args:
        points: Positions, shape (rows, columns, 3). Normals point along d/d(row) x d/d(column).
    """
    row_tangents, column_tangents = np.gradient(points, axis=(0, 1))
    normals = normalize(np.cross(row_tangents, column_tangents))
    lengths = [np.linalg.norm(step, axis=-1).cumsum(axis) for axis, step in enumerate((row_tangents, column_tangents))]
    uv = np.stack(lengths, axis=-1)
    return Mesh(points.reshape(-1, 3), normals.reshape(-1, 3), uv.reshape(-1, 2), _make_grid_faces(*points.shape[:2]))


def make_plane(axis: int, sign: int, offset: float, u_coordinates: np.ndarray, v_coordinates: np.ndarray) -> Mesh:
    """Creates an axis-aligned planar grid.

    Args:
        axis: Index of the normal axis: 0, 1 or 2.
        sign: Direction of the normal along `axis`: 1 or -1.
        offset: Coordinate of the plane on `axis`.
        u_coordinates: Grid coordinates on axis `(axis + 1) % 3`, shape (M,).
        v_coordinates: Grid coordinates on axis `(axis + 2) % 3`, shape (N,).
    """
    points = np.empty((len(u_coordinates), len(v_coordinates), 3))
    points[..., axis] = offset
    points[..., (axis + 1) % 3] = u_coordinates[:, None]
    points[..., (axis + 2) % 3] = v_coordinates
    vertices = points.reshape(-1, 3)
    normals = np.zeros_like(vertices)
    normals[:, axis] = sign
    uv = vertices[:, ((2, 1), (0, 2), (0, 1))[axis]]
    return Mesh(vertices, normals, uv, _make_grid_faces(len(u_coordinates), len(v_coordinates))[:, ::sign])


def make_panel(width: float, height: float) -> Mesh:
    """Creates a vertical rectangle that faces +Z, with its bottom center at the origin and an untiled texture."""
    mesh = make_plane(2, 1, 0.0, make_grid_coordinates(-width / 2, width / 2), make_grid_coordinates(0, height))
    return replace(mesh, uv=mesh.uv / (width, -height) * 0.98 + (0.5, 0.99))


def _make_cuboid(grid: Sequence[np.ndarray]) -> Mesh:
    return merge_meshes(
        [
            make_plane(axis, sign, grid[axis][end], grid[(axis + 1) % 3], grid[(axis + 2) % 3])
            for axis in range(3)
            for sign, end in ((-1, 0), (1, -1))
        ]
    )


def make_box(width: float, height: float, depth: float) -> Mesh:
    """Creates a box with its bottom center at the origin."""
    spacing = 1.5 * VERTEX_SPACING
    return _make_cuboid(
        [make_grid_coordinates(-size / 2, size / 2, spacing) for size in (width, height, depth)]
    ).translate(y=height / 2)


def make_rounded_box(width: float, height: float, depth: float, radius: float, bulge: float = 0.0) -> Mesh:
    """Creates a rounded box with its bottom center at the origin.

    Args:
        width: Extent along X.
        height: Extent along Y.
        depth: Extent along Z.
        radius: Edge radius, clamped to fit the box.
        bulge: Outward displacement at the center of each face.
    """
    half_extents = np.array([width, height, depth]) / 2
    radius = min(radius, 0.95 * half_extents.min())
    inner_extents = half_extents - radius
    rim = np.array([0.45 * radius, radius])
    mesh = _make_cuboid(
        [np.concatenate([-end - rim[::-1], make_grid_coordinates(-end, end, 0.15), end + rim]) for end in inner_extents]
    )
    core = np.clip(mesh.vertices, -inner_extents, inner_extents)
    outward = normalize(mesh.vertices - core)
    falloff = 1 - (mesh.vertices / half_extents) ** 2
    displacement = bulge * (falloff * np.roll(falloff, 1, axis=1)).sum(axis=1, keepdims=True)
    normals = normalize(outward + 2 * bulge * core / half_extents**2)
    return Mesh(core + (radius + displacement) * outward, normals, mesh.uv, mesh.faces).translate(y=half_extents[1])


def make_surface_of_revolution(profile: ArrayLike, segment_count: int = 16) -> Mesh:
    """Creates a surface of revolution about Y.

    Args:
        profile: (radius, height) points, shape (N, 2). Normals point to the right of the direction of the curve.
        segment_count: Number of angular segments.
    """
    radius, height = np.asarray(profile, dtype=float).T
    angle = np.linspace(0, 2 * np.pi, segment_count + 1)[:, None]

    def revolve(radial: np.ndarray, vertical: np.ndarray) -> np.ndarray:
        columns = np.broadcast_arrays(radial * np.sin(angle), vertical, radial * np.cos(angle))
        return np.stack(columns, axis=-1).reshape(-1, 3)

    uv = np.stack(np.broadcast_arrays(angle * radius.max(), height + radius), axis=-1).reshape(-1, 2)
    normals = normalize(revolve(np.gradient(height), -np.gradient(radius)))
    return Mesh(
        revolve(np.maximum(radius, 1e-4), height), normals, uv, _make_grid_faces(segment_count + 1, len(radius))
    )


def make_cylinder(radius: float, thickness: float, segment_count: int = 20) -> Mesh:
    """Creates a closed cylinder with its bottom center at the origin."""
    bottom = [(r, 0.0) for r in make_grid_coordinates(0, radius)]
    top = [(r, thickness) for r in make_grid_coordinates(radius, 0)]
    return merge_meshes(
        [
            make_surface_of_revolution(profile, segment_count)
            for profile in (bottom, [(radius, 0), (radius, thickness)], top)
        ]
    )


def make_sphere(radius: float, segment_count: int = 12) -> Mesh:
    """Creates a sphere with its lowest point at the origin."""
    angle = np.linspace(0, np.pi, segment_count // 2 + 2)
    return make_surface_of_revolution(np.stack([np.sin(angle), 1 - np.cos(angle)], axis=1) * radius, segment_count)


def make_tube(start: ArrayLike, end: ArrayLike, radius: float, end_radius: float | None = None) -> Mesh:
    """Creates an open tube from `start` to `end`, tapered from `radius` to `end_radius` if that is given."""
    origin = np.asarray(start, dtype=float)
    direction = np.asarray(end) - origin
    heights = make_grid_coordinates(0, float(np.linalg.norm(direction)), 0.16)
    tube = make_surface_of_revolution(
        np.stack([np.linspace(radius, end_radius or radius, len(heights)), heights], axis=1), segment_count=6
    )
    tilt = math.atan2(math.hypot(direction[0], direction[2]), direction[1])
    return tube.rotate_x(-tilt).rotate_y(math.atan2(direction[0], direction[2])).translate(*origin)
