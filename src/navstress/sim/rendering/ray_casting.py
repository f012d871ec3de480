"""Ray queries on triangle meshes, and transfer of arrays to the rendering device."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import drjit as dr
import mitsuba as mi
import numpy as np
from numpy.typing import ArrayLike

from navstress.scenes.mesh import Mesh
from navstress.sim.rendering import backend

_MAX_SIMD_WIDTH = 16
_CULL_STEP = 5e-5
"""How far behind a culled face a ray resumes, in meters. Back-to-back faces are farther apart than this."""
_MAX_CULLED_HITS = 256


def allocate_aligned(size: int, dtype: type[np.number]) -> np.ndarray:
    """Allocates an array that is aligned to a SIMD vector and followed by padding.

    On a CPU, Dr.Jit uses NumPy's memory without copying and reads whole vectors, also past the end of the array.
    Without alignment, a kernel would be recorded again for each combination of aligned and unaligned inputs.
    """
    buffer = np.empty(size + 2 * _MAX_SIMD_WIDTH, dtype)
    return buffer[-buffer.ctypes.data // buffer.itemsize % _MAX_SIMD_WIDTH :][:size]


def copy_aligned(table: ArrayLike, dtype: type[np.number]) -> np.ndarray:
    """Returns a flat copy of `table`, allocated by `allocate_aligned`."""
    values = np.asarray(table)
    flat = allocate_aligned(values.size, dtype)
    flat.reshape(values.shape)[...] = values
    return flat


def upload_concatenated(rows: Sequence[np.ndarray]) -> mi.Float:
    """Concatenates 1-D arrays into one float32 device array, with a single copy."""
    return mi.Float(np.concatenate(rows, out=allocate_aligned(sum(map(len, rows)), np.float32)))


def upload_floats(table: ArrayLike) -> mi.Float:
    """Flattens an array of any shape into a float32 device array."""
    return mi.Float(copy_aligned(table, np.float32))


def upload_indices(table: ArrayLike) -> mi.UInt32:
    """Flattens an array of any shape into a uint32 device array."""
    return mi.UInt32(copy_aligned(table, np.uint32))


def gather_row(table: mi.Float, index: mi.UInt32, width: int) -> mi.ArrayXf:
    """Gathers one row of a flattened table for each index.

    Args:
        table: A row-major device array.
        index: The row indices.
        width: The column count. If it is a power of two, each row is read with one packet load.
    """
    return dr.gather(mi.ArrayXf, table, index, shape=(width, dr.width(index)))


def get_vector3(values: mi.ArrayXf, first: int) -> mi.Vector3f:
    """Returns the three consecutive `values` that start at index `first`."""
    return mi.Vector3f(values[first], values[first + 1], values[first + 2])


def hash_murmur3(key: mi.UInt32) -> mi.UInt32:
    """Returns pseudorandom bits that depend only on `key`, using the MurmurHash3 finalizer."""
    key = (key ^ (key >> 16)) * 0x85EBCA6B
    key = (key ^ (key >> 13)) * 0xC2B2AE35
    return key ^ (key >> 16)


def hash_to_uniform(key: mi.UInt32) -> mi.Float:
    """Returns a pseudorandom number in [0, 1) that depends only on `key`."""
    return mi.Float(hash_murmur3(key) >> 8) * 2.0**-24


def to_mitsuba_mesh(mesh: Mesh, properties: mi.Properties | None = None) -> mi.Mesh:
    """Converts a mesh to a Mitsuba shape.

    Args:
        mesh: The triangle mesh.
        properties: Shading properties, such as a BSDF. If given, the shape also has vertex normals and UVs.
    """
    shape = mi.Mesh("mesh", face_normals=True) if properties is None else mi.Mesh(properties)
    fields = (mesh.vertices,) if properties is None else (mesh.vertices, mesh.normals, mesh.uv)
    shape.from_fields(
        mi.TensorXu(copy_aligned(mesh.faces, np.uint32), mesh.faces.shape),
        *(mi.TensorXf(copy_aligned(field, np.float32), field.shape) for field in fields),
    )
    return shape


def intersect_visible_faces(
    scene: mi.Scene, cull_normals: mi.Float | None, ray: mi.Ray3f
) -> tuple[mi.PreliminaryIntersection3f, mi.Float]:
    """Finds the first intersection of each camera ray that is not the back of a single-sided face.

    Mitsuba has no back-face culling, so a ray is cast again from just behind each culled face.

    Args:
        scene: `RayCaster.scene`.
        cull_normals: `RayCaster.cull_normals`.
        ray: The rays.

    Returns:
        The intersections, and a distance along each ray that is past its culled faces and before its intersection.
    """
    hit = scene.ray_intersect_preliminary(ray, coherent=True)
    if cull_normals is None:
        return hit, mi.Float(0)

    def is_culled(hit: mi.PreliminaryIntersection3f, start: mi.Float, count: mi.UInt32) -> mi.Bool:
        normal = dr.gather(mi.Vector3f, cull_normals, hit.prim_index, hit.is_valid())
        return (dr.dot(normal, ray.d) > 0) & (count < _MAX_CULLED_HITS)

    def skip_face(hit: mi.PreliminaryIntersection3f, start: mi.Float, count: mi.UInt32) -> tuple:
        start = hit.t * (1 + 2**-20) + _CULL_STEP / dr.norm(ray.d)
        hit = scene.ray_intersect_preliminary(mi.Ray3f(ray(start), ray.d), coherent=True)
        hit.t += start
        return hit, start, count + 1

    return dr.while_loop((hit, mi.Float(0), mi.UInt32(0)), is_culled, skip_face)[:2]


def _upload_rays(origins: np.ndarray, directions: np.ndarray) -> mi.Ray3f:
    return mi.Ray3f(dr.unravel(mi.Point3f, upload_floats(origins)), dr.unravel(mi.Vector3f, upload_floats(directions)))


class RayIntersections(NamedTuple):
    """The first intersection of each ray.

    Attributes:
        distance: In multiples of the length of the ray's direction. Infinite for a miss.
        face: The index of the intersected face, or -1 for a miss.
    """

    distance: np.ndarray
    face: np.ndarray


def _download_intersections(hit: mi.PreliminaryIntersection3f, shape: tuple[int, ...]) -> RayIntersections:
    distance, face = hit.t, dr.select(hit.is_valid(), mi.Int32(hit.prim_index), -1)
    dr.eval(distance, face)
    return RayIntersections(distance.numpy().reshape(shape), face.numpy().reshape(shape))


class RayCaster:
    """Casts rays against `mesh`, using Mitsuba's acceleration structure.

    Args:
        mesh: The triangles.
        single_sided_faces: A mask of the faces whose back the camera sees through, or None. Other rays hit both sides.
    """

    def __init__(self, mesh: Mesh, single_sided_faces: np.ndarray | None = None) -> None:
        backend.initialize_backend()
        self.mesh, self.single_sided_faces = mesh, single_sided_faces
        self.scene = mi.load_dict({"type": "scene", "mesh": to_mitsuba_mesh(mesh)})

    @cached_property
    def cull_normals(self) -> mi.Float | None:
        """The flat table of face normals, with zeros for double-sided faces, or None if all faces are double-sided."""
        mask = self.single_sided_faces
        return None if mask is None else upload_floats(self.mesh.compute_face_normals() * mask[:, None])

    def intersect(self, origins: np.ndarray, directions: np.ndarray) -> mi.PreliminaryIntersection3f:
        """Returns the first intersections on the device. Both arguments have the same shape, (..., 3)."""
        return self.scene.ray_intersect_preliminary(_upload_rays(origins, directions))

    def cast_rays(self, origins: ArrayLike, directions: ArrayLike) -> RayIntersections:
        """Returns the first intersections as NumPy arrays.

        Args:
            origins: Ray origins of shape (..., 3), in meters.
            directions: Ray directions that broadcast with `origins`. They need not be normalized.
        """
        origins, directions = np.broadcast_arrays(origins, directions)
        return _download_intersections(self.intersect(origins, directions), origins.shape[:-1])

    def cast_camera_rays(self, origins: ArrayLike, directions: ArrayLike) -> RayIntersections:
        """Returns the first intersections that are not culled, as for `cast_rays`."""
        origins, directions = np.broadcast_arrays(origins, directions)
        hit, _ = intersect_visible_faces(self.scene, self.cull_normals, _upload_rays(origins, directions))
        return _download_intersections(hit, origins.shape[:-1])

    def skip_culled_faces(self, ray: mi.Ray3f) -> mi.Ray3f:
        """Returns camera rays that start behind the faces that they would pass through, for a path tracer."""
        start = intersect_visible_faces(self.scene, self.cull_normals, ray)[1]
        advanced = mi.Ray3f(ray)
        advanced.o = ray(start)
        return advanced
