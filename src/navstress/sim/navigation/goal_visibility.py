"""Goal visibility for the Stretch, as CHORES defines it: by rays to sample points on the object."""

import math

import numpy as np

from navstress.core.records import Point, Pose, RenderRequest
from navstress.core.robot import Robot
from navstress.imaging.pinhole import PinholeCamera
from navstress.scenes.scene import Scene, SceneObject
from navstress.sim.navigation.navigation_grid import NavigationGrid
from navstress.sim.rendering.ray_casting import RayCaster
from navstress.tasks.chores import VISIBILITY_DISTANCE
from navstress.tasks.objectnav import is_on_storey

_SAMPLE_COUNT = 32
# The expert stops with these margins, so that an agent that imitates it approximately also succeeds.
_DISTANCE_MARGIN = 0.4
_ANGLE_MARGIN = math.radians(6)
_MIN_CLEAR_POINTS = 3


def _sample_surface_points(item: SceneObject) -> np.ndarray:
    """Returns face centroids of `item`, distributed uniformly by area."""
    areas = item.mesh.compute_face_areas().cumsum()
    faces = item.mesh.faces[np.searchsorted(areas, (np.arange(_SAMPLE_COUNT) + 0.5) / _SAMPLE_COUNT * areas[-1])]
    return item.mesh.vertices[faces].mean(axis=1)


class GoalVisibility:
    """The visibility of the objects of one category.

    Attributes:
        view_points: For each instance, the mask of cells from which the robot sees it when facing it.
        clear_view_mask: The mask of cells from which an instance is visible with a margin in distance and angle.
    """

    def __init__(self, scene: Scene, geometry: RayCaster, grid: NavigationGrid, robot: Robot, category: str) -> None:
        self._scene, self._ray_caster, self._grid, self._robot = scene, geometry, grid, robot
        self._sample_points = {
            instance: _sample_surface_points(scene.objects[instance]) for instance in scene.find_instances(category)
        }
        self._half_vertical_fov = math.atan(
            robot.resolution.height / 2 / robot.compute_focal_length(robot.resolution.width)
        )
        self.view_points: dict[int, np.ndarray] = {}
        best_scores = np.zeros(grid.walkable.shape)
        self._look_at_points = np.zeros((*grid.walkable.shape, 2), np.float32)
        for instance, points in self._sample_points.items():
            cells = is_on_storey(scene.objects[instance], grid.heights)
            low, high = points.min(axis=0) - VISIBILITY_DISTANCE, points.max(axis=0) + VISIBILITY_DISTANCE
            cells &= ((low[0] < grid.x) & (grid.x < high[0]))[:, None] & (low[2] < grid.z) & (grid.z < high[2])
            visible, clearly_visible = self._compute_visibility(instance, grid.get_cell_points(cells))
            scores = np.zeros_like(best_scores)
            scores[cells] = visible.any(axis=1) * 0.5 + clearly_visible.sum(axis=1)
            weights = np.where(clearly_visible.any(axis=1, keepdims=True), clearly_visible, visible)
            look_at_points = weights @ points[:, ::2] / np.maximum(weights.sum(axis=1, keepdims=True), 1)
            self._look_at_points[cells & (scores > best_scores)] = look_at_points[(scores > best_scores)[cells]]
            self.view_points[instance] = scores > 0
            best_scores = np.maximum(best_scores, scores)
        self.clear_view_mask = (best_scores > 0) & (best_scores >= min(_MIN_CLEAR_POINTS, best_scores.max() / 2))

    def get_look_at_point(self, pose: Pose) -> Point:
        """Returns the (x, z) point to face from `pose`, which must be in `clear_view_mask`."""
        x, z = self._look_at_points[self._grid.get_pose_cell(pose)].tolist()
        return x, z

    def is_visible(self, pose: Pose) -> bool:
        """Returns whether any sample point is in the frame, within range and unoccluded at `pose`."""
        size = self._robot.resolution
        camera = PinholeCamera.from_request(RenderRequest(pose, floor=pose.y), self._robot, size)
        for instance, points in self._sample_points.items():
            if not is_on_storey(self._scene.objects[instance], pose.y):
                continue
            rows, columns, depths = camera.project(points)
            in_frame = (depths > 0) & (rows >= 0) & (rows < size.height) & (columns >= 0) & (columns < size.width)
            in_range = np.hypot(*(points - camera.position).T[::2]) <= VISIBILITY_DISTANCE
            if self._remove_occluded(instance, camera.position[None], (in_frame & in_range)[None]).any():
                return True
        return False

    def _compute_visibility(self, instance: int, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns two masks of shape (positions, points): visible when faced, and visible with a margin."""
        camera_positions = positions + (0, self._robot.camera_height, 0)
        points = self._sample_points[instance]
        distance = np.hypot(points[:, 0] - camera_positions[:, :1], points[:, 2] - camera_positions[:, 2:])
        off_axis = np.abs(np.arctan2(points[:, 1] - camera_positions[:, 1:2], distance) - self._robot.camera_pitch)
        distance_margin, angle_margin = VISIBILITY_DISTANCE - distance, self._half_vertical_fov - off_axis
        visible = self._remove_occluded(instance, camera_positions, (distance_margin >= 0) & (angle_margin >= 0))
        return visible, visible & (distance_margin >= _DISTANCE_MARGIN) & (angle_margin >= _ANGLE_MARGIN)

    def _remove_occluded(self, instance: int, camera_positions: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """Clears the (camera, point) entries of the mask `pairs` whose ray is occluded, and returns the mask."""
        camera_index, point_index = np.nonzero(pairs)
        if len(camera_index):
            faces = self._ray_caster.cast_camera_rays(
                camera_positions[camera_index],
                self._sample_points[instance][point_index] - camera_positions[camera_index],
            ).face
            pairs[camera_index, point_index] = (faces >= 0) & (self._scene.face_instances[faces] == instance)
        return pairs
