"""Finds the pixels of a frame that a decal covers, and their footprints in its texture."""

from collections.abc import Sequence

import numpy as np

from navstress.imaging.decal import PixelFootprints
from navstress.imaging.decal_projection import ProjectedSurface, to_uv_offsets
from navstress.imaging.pinhole import PinholeCamera


class DecalCoverage:
    """The P pixels of one frame that a decal covers.

    Args:
        surfaces: The decal's projected surfaces. Where two overlap, the earlier one is rendered.
        camera: The frame's camera.
        depth: H x W, in meters along the optical axis.
        instance: H x W instance ids.

    Attributes:
        target_mask: H x W bool, true on the objects that carry the decal.
        pixel_indices: The flat indices of the P covered pixels.
        surface_indices: For each covered pixel, its index into `find_support_surfaces`.
    """

    def __init__(
        self, surfaces: Sequence[ProjectedSurface], camera: PinholeCamera, depth: np.ndarray, instance: np.ndarray
    ) -> None:
        self._surfaces = surfaces
        self._pixel_steps = camera.pixel_steps
        self.target_mask = np.isin(instance, [surface.placement.instance for surface in surfaces])
        rows, columns = np.nonzero(self.target_mask)
        rays = camera.compute_rays(rows, columns)
        target_depths = depth[self.target_mask, None]
        target_instances = instance[self.target_mask]
        points = camera.position + target_depths * rays
        surface_indices: np.ndarray = np.full(len(points), -1)
        uv: np.ndarray = np.zeros((len(points), 2))
        for index, surface in enumerate(surfaces):
            unassigned = np.flatnonzero((surface_indices < 0) & (target_instances == surface.placement.instance))
            surface_uv, on_surface = surface.project_points(points[unassigned])
            surface_indices[unassigned[on_surface]] = index
            uv[unassigned[on_surface]] = surface_uv[on_surface]
        is_covered = surface_indices >= 0
        self.surface_indices = surface_indices[is_covered]
        self.pixel_indices = (rows * camera.size.width + columns)[is_covered]
        self._uv = uv[is_covered]
        self._rays = rays[is_covered]
        self._depths = target_depths[is_covered]

    def get_surface_normals(self) -> np.ndarray:
        """Returns the P x 3 normals of the projected surfaces, for a world that renders no normals."""
        normals = np.zeros_like(self._rays)
        for index, surface in enumerate(self._surfaces):
            on_surface = self.surface_indices == index
            normals[on_surface] = surface.cells.normals[surface.get_cell_indices(self._uv[on_surface])]
        return normals

    def compute_footprints(self, normals: np.ndarray, tile_count: int) -> PixelFootprints:
        """Computes the texture-space box of each covered pixel from ray differentials.

        Args:
            normals: P x 3 unit surface normals.
            tile_count: The number of tiles that lie side by side in the texture.
        """
        # The next pixel's ray d + e hits the tangent plane at an offset of depth * (e - d (n.e) / (n.d)).
        normal_dot_ray = np.minimum(np.einsum("pc,pc->p", normals, self._rays), -1e-3)
        differentials = np.stack(
            [
                self._depths * (step - self._rays * (normals @ step / normal_dot_ray)[:, None])
                for step in self._pixel_steps
            ]
        )
        extents = np.zeros_like(self._uv)
        for index, surface in enumerate(self._surfaces):
            on_surface = self.surface_indices == index
            extents[on_surface] = np.hypot(*to_uv_offsets(surface.placement, differentials[:, on_surface]))
        return PixelFootprints(self._uv, extents, self.surface_indices % tile_count, tile_count)
