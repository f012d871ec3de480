"""Reconstructs an object's surface from RGB-D frames, for worlds that provide no mesh or bounding box."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from navstress.core.records import Vector
from navstress.imaging.pinhole import PinholeCamera
from navstress.imaging.sensor_model import decode_srgb

VOXEL_SIZE = 0.02
_MAX_EXTENTS = {"chair": (0.6, 0.7), "bed": (1.5, 0.9), "plant": (0.6, 1.1), "toilet": (0.5, 0.6), "tv": (0.9, 0.6)}
"""Maximum horizontal and vertical extent of an object from its center, in meters."""
_DEFAULT_MAX_EXTENT = (1.5, 0.7)
_VERTICAL_MARGIN = 0.4
_FLOOR_CLEARANCE = 0.05


class Frame(NamedTuple):
    """One RGB-D frame.

    Attributes:
        rgb: (H, W, 3) uint8 color.
        depth: (H, W) depth in meters, with 0 for missing values.
        instances: (H, W) instance ids from a semantic sensor, if available.
    """

    rgb: np.ndarray
    depth: np.ndarray
    instances: np.ndarray | None = None


class ObjectAnnotation(NamedTuple):
    """The annotation from which an object is scanned.

    Attributes:
        instance: The instance id.
        category: The goal category.
        middle: The approximate (x, y, z) center, in meters.
        floor: Height of the floor from which the object is visible, in meters.
    """

    instance: int
    category: str
    middle: Vector
    floor: float

    @property
    def max_extent(self) -> tuple[float, float]:
        """The maximum horizontal and vertical extent from the center, in meters."""
        return _MAX_EXTENTS.get(self.category, _DEFAULT_MAX_EXTENT)


class Surfels(NamedTuple):
    """A surface as N surfels (small oriented disks).

    Attributes:
        points: (N, 3) centers, in meters.
        normals: (N, 3) unit normals.
        colours: (N, 3) linear RGB.
        label_fractions: (N,) fraction of each surfel's pixels that have the object's instance id.
    """

    points: np.ndarray
    normals: np.ndarray
    colors: np.ndarray
    label_fractions: np.ndarray

    def select(self, selection: np.ndarray) -> Surfels:
        """Returns the surfels at `selection`, a boolean mask or an index array."""
        return Surfels(*(values[selection] for values in self))


def _compute_tangents(points: np.ndarray, axis: int) -> np.ndarray:
    """Returns the difference to each pixel's nearer neighbor along `axis`. The other may lie across an edge."""
    forward, backward = np.roll(points, -1, axis) - points, points - np.roll(points, 1, axis)
    return np.where(
        (forward**2).sum(axis=-1, keepdims=True) < (backward**2).sum(axis=-1, keepdims=True), forward, backward
    )


def _sample_surfels(annotation: ObjectAnnotation, pinhole: PinholeCamera, frame: Frame) -> np.ndarray:
    """Returns an (N, 10) array with the fields of `Surfels` for each pixel near the annotated center."""
    # Pixels much finer than a voxel add only time.
    stride = max(int(VOXEL_SIZE / 2 * pinhole.focal_length / np.linalg.norm(annotation.middle - pinhole.position)), 1)
    depth = frame.depth[::stride, ::stride]
    rays = pinhole.compute_rays(*np.mgrid[: pinhole.size.height : stride, : pinhole.size.width : stride])
    points, (horizontal_extent, vertical_extent) = pinhole.position + depth[..., None] * rays, annotation.max_extent
    near = (depth > 0) & (
        np.abs(points - annotation.middle) < (horizontal_extent, vertical_extent + _VERTICAL_MARGIN, horizontal_extent)
    ).all(axis=-1)
    normals = np.cross(_compute_tangents(points, 0)[near], _compute_tangents(points, 1)[near])
    normals /= np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), 1e-12)
    is_labeled = near & (frame.instances is not None and frame.instances[::stride, ::stride] == annotation.instance)
    rows = np.column_stack(
        [points[near], normals, decode_srgb(frame.rgb[::stride, ::stride][near] / 255), is_labeled[near]]
    )
    return rows[
        np.einsum("pc,pc->p", normals, rays[near]) < -0.1
    ]  # at a grazing angle, it may be a depth discontinuity


def fuse_surfels(annotation: ObjectAnnotation, frames: Iterable[tuple[PinholeCamera, Frame]]) -> Surfels:
    """Fuses the pixels of `frames` near the annotated object into surfels.

    There is one surfel per voxel and dominant normal direction, so that both faces of a thin object are preserved.
    """
    rows = np.concatenate([np.zeros((0, 10)), *(_sample_surfels(annotation, *view) for view in frames)])
    voxels = np.floor((rows[:, :3] - annotation.middle) / VOXEL_SIZE).astype(int) + 512
    sides = np.column_stack([rows[:, 3:6], -rows[:, 3:6]]).argmax(axis=1)
    _, surfel_indices, counts = np.unique(
        voxels @ (2**33, 2**23, 2**13) + sides, return_inverse=True, return_counts=True
    )
    means = np.column_stack([np.bincount(surfel_indices, values) / counts for values in rows.T])
    normals = means[:, 3:6] / np.linalg.norm(means[:, 3:6], axis=1, keepdims=True)
    return Surfels(means[:, :3], normals, means[:, 6:9], means[:, 9])


def _estimate_floor_height(annotation: ObjectAnnotation, surfels: Surfels) -> float:
    """Returns the observed floor height. A navigation mesh may lie 20 cm above it."""
    heights = surfels.points[surfels.normals[:, 1] > 0.9, 1]
    heights = heights[(heights > annotation.floor - 0.3) & (heights < annotation.floor + 0.1)]
    return float(np.median(heights)) if len(heights) else annotation.floor


def _compute_wall_mask(surfels: Surfels, top: float) -> np.ndarray:
    """Returns a mask of vertical surfaces that extend above `top`, the object's maximum height."""
    features = np.column_stack([surfels.points[:, ::2], 2 * VOXEL_SIZE * surfels.normals])
    high = (surfels.points[:, 1] > top + 0.1) & (np.abs(surfels.normals[:, 1]) < 0.2)
    return np.isfinite(KDTree(features[high]).query(features, distance_upper_bound=1.2 * VOXEL_SIZE)[0])


def _select_component(center: Vector, surfels: Surfels) -> Surfels:
    """Returns the connected component with the most surface area near `center`."""
    if not len(surfels.points):
        return surfels
    voxels = tuple(((surfels.points - surfels.points.min(axis=0)) / (1.5 * VOXEL_SIZE)).astype(int).T)
    occupied = np.zeros(np.max(voxels, axis=1) + 1, bool)
    occupied[voxels] = True
    component_ids = ndimage.label(occupied, np.ones((3, 3, 3)))[0][voxels]
    weights = np.exp(-np.linalg.norm(surfels.points - center, axis=1) / 0.1)
    return surfels.select(component_ids == np.bincount(component_ids, weights).argmax())


def segment_object(annotation: ObjectAnnotation, surfels: Surfels) -> Surfels:
    """Returns the annotated object's surfels.

    Uses instance ids if the frames had them. Otherwise it removes the floor and walls, and selects the connected
    component at the annotated center.
    """
    if (surfels.label_fractions > 0.5).any():
        return surfels.select(surfels.label_fractions > 0.5)
    center_height, heights, floor = (
        annotation.middle[1],
        surfels.points[:, 1],
        _estimate_floor_height(annotation, surfels),
    )
    top = center_height + min(annotation.max_extent[1], center_height - floor) + _FLOOR_CLEARANCE
    component = _select_component(
        annotation.middle,
        surfels.select((heights > floor + _FLOOR_CLEARANCE) & (heights < top) & ~_compute_wall_mask(surfels, top)),
    )
    # Assume vertical symmetry about the center, which separates a TV from its stand or a plant from its shelf.
    bottom = 2 * center_height - component.points[:, 1].max(initial=center_height)
    return _select_component(annotation.middle, component.select(component.points[:, 1] > bottom + VOXEL_SIZE / 2))


def estimate_illumination(surfels: Surfels) -> float:
    """Estimates the linear pixel value of a white surface among `surfels`.

    An image cannot separate albedo from illumination, so the 90th brightness percentile is assumed to have albedo 0.7.
    """
    return max(float(np.quantile(surfels.colors.mean(axis=1), 0.9)) / 0.7, 1e-3)
