"""Habitat's view points: the navigable positions near an object from which it is visible."""

import numpy as np
from numpy.typing import ArrayLike

from navstress.core.robot import Robot
from navstress.scenes.scene import Scene
from navstress.sim.rendering.ray_casting import RayCaster
from navstress.tasks.objectnav import VIEWING_DISTANCE, is_on_storey

_VISIBILITY_RAY_COUNT = 32


def compute_hit_mask(
    scene: Scene, geometry: RayCaster, origins: ArrayLike, directions: ArrayLike, instances: list[int]
) -> np.ndarray:
    """Returns a mask of the rays, given as (..., 3) arrays, whose first hit in `scene` is one of `instances`."""
    faces = geometry.cast_camera_rays(origins, directions).face
    return (faces >= 0) & np.isin(scene.face_instances[faces], instances)


def compute_view_mask(scene: Scene, geometry: RayCaster, robot: Robot, instance: int, points: np.ndarray) -> np.ndarray:
    """Returns which of the N x 3 floor positions `points` are view points of the object `instance`.

    A view point is on the object's storey, within `VIEWING_DISTANCE` of its bounding box horizontally, and has a line
    of sight to it.
    """
    item = scene.objects[instance]
    low, high = item.bounds
    gaps = (np.maximum(np.maximum(low[axis] - points[:, axis], points[:, axis] - high[axis]), 0) for axis in (0, 2))
    mask = (np.hypot(*gaps) <= VIEWING_DISTANCE) & is_on_storey(item, points[:, 1])
    if mask.any():
        camera_positions = points[mask, None] + (0, robot.camera_height, 0)
        faces = item.mesh.faces[np.linspace(0, len(item.mesh.faces) - 1, _VISIBILITY_RAY_COUNT).astype(int)]
        directions = item.mesh.vertices[faces].mean(axis=1) - camera_positions
        mask[mask] = compute_hit_mask(scene, geometry, camera_positions, directions, [instance]).any(axis=1)
    return mask
