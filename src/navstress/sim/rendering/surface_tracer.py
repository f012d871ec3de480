"""Ray queries that return the surface at each hit."""

from typing import NamedTuple

import numpy as np

from navstress.scenes.mesh import normalize
from navstress.scenes.scene import Scene
from navstress.sim.rendering.light_baking import compute_mean_albedo
from navstress.sim.rendering.ray_casting import RayCaster, RayIntersections

_SURFACE_OFFSET = 0.001


class SurfaceHits(NamedTuple):
    """The surfaces that N rays hit.

    Attributes:
        points: N x 3 positions, slightly in front of the surface.
        normals: N x 3 unit normals on the side of the ray's origin.
        albedo: N x 3 mean albedo of the submesh. It is 0 for a miss and for the back of a one-sided face.
    """

    points: np.ndarray
    normals: np.ndarray
    albedo: np.ndarray


class SurfaceTracer:
    """Looks up the surfaces of `scene` that rays hit.

    Attributes:
        geometry: The ray caster for `scene.mesh`.
    """

    def __init__(self, scene: Scene, geometry: RayCaster) -> None:
        self.geometry, self._is_two_sided = geometry, scene.is_imported_mesh
        self._face_ends = np.cumsum([len(part.mesh.faces) for part in scene.submeshes])
        self._albedos = np.array([compute_mean_albedo(part) for part in scene.submeshes])

    def get_surfaces(self, origins: np.ndarray, directions: np.ndarray, hits: RayIntersections) -> SurfaceHits:
        """Returns the surfaces at `hits`, the intersections of the rays with N x 3 `origins` and `directions`."""
        mesh, is_hit = self.geometry.mesh, hits.face >= 0
        first, second, third = mesh.vertices[mesh.faces[hits.face].T]
        normals = normalize(np.cross(second - first, third - first))
        is_back_face = (normals * directions).sum(axis=1) > 0
        normals[is_back_face] *= -1
        points = origins + np.where(is_hit, hits.distance, 0)[:, None] * directions + _SURFACE_OFFSET * normals
        albedo = self._albedos[np.searchsorted(self._face_ends, hits.face, side="right")]
        return SurfaceHits(points, normals, albedo * (is_hit & (self._is_two_sided | ~is_back_face))[:, None])

    def trace_rays(self, origins: np.ndarray, directions: np.ndarray) -> SurfaceHits:
        """Returns the first surface that each ray hits. Both arguments are N x 3."""
        return self.get_surfaces(origins, directions, self.geometry.cast_rays(origins, directions))
