"""A top-down map of obstacles and goal categories, built from depth, detections and pose."""

import math
from collections.abc import Sequence
from functools import cache

import numba
import numpy as np

from navstress.agents.mapper.rectification import rectify_frame
from navstress.core.camera_geometry import compute_ray_slopes
from navstress.core.contracts import Detection
from navstress.core.records import Point, Pose
from navstress.core.robot import GOAL_CATEGORIES, Robot

CELL_SIZE = 0.05
"""The side of a map cell, in meters."""
MAX_DEPTH = 5.0
"""The maximum depth that is mapped, in meters. It is the range of Habitat's depth sensor."""
EXPLORATION_RANGE = 4.0
"""The maximum distance, in meters, at which floor counts as explored. Beyond it, a small goal may go undetected."""
MAX_CLEARANCE = 8
"""The distance to an obstacle, in cells, at which the clearance saturates."""

EXPLORED, OBSTACLE, WALL = 1, 2, 4
"""The bits of `SemanticMap.flags`. A wall is any surface that is tall enough to occlude a goal."""

# Lengths are in meters.
_MAX_FLOOR_HEIGHT = 0.06
_MIN_WALL_HEIGHT = 1.05
_MIN_CEILING_HEIGHT = 2.0
_DEPTH_TOLERANCE = 0.25
_RAY_SAMPLE_SPACING = 0.6 * CELL_SIZE
_MIN_SUBSAMPLED_WIDTH = 64
_MARGIN_CELLS = round(MAX_DEPTH * 1.5 / CELL_SIZE)
_EXTRA_PADDING_CELLS = 20


def get_category_label(category: str) -> int:
    """Returns the index in `SemanticMap.votes` of one of `GOAL_CATEGORIES`. Index 0 is the background."""
    return 1 + GOAL_CATEGORIES.index(category)


@numba.njit(cache=True)
def _add_obstacle(flags: np.ndarray, squared_clearance: np.ndarray, i: int, j: int) -> None:
    flags[i, j] |= OBSTACLE | EXPLORED
    for di in range(-MAX_CLEARANCE, MAX_CLEARANCE + 1):
        for dj in range(-MAX_CLEARANCE, MAX_CLEARANCE + 1):
            squared_clearance[i + di, j + dj] = min(squared_clearance[i + di, j + dj], di * di + dj * dj)


@numba.njit(cache=True)
def _get_vote_weight(distance: float) -> int:
    """Returns the votes for an observation at `distance` meters. Near observations are more reliable."""
    if distance < 2:
        return 3
    return 2 if distance < 3.5 else 1


@numba.njit(cache=True)
def _integrate_frame(
    flags: np.ndarray,
    squared_clearance: np.ndarray,
    votes: np.ndarray,
    depth: np.ndarray,
    labels: np.ndarray,
    right_slopes: np.ndarray,
    up_slopes: np.ndarray,
    camera: tuple[float, float, float, float],
    robot_height: float,
    exploration_range: float,
) -> None:
    """Updates the three grids in place from a level camera's H x W `depth` and `labels`.

    `camera` is (i, j, heading, height), with fractional cell indices. The slopes are from `compute_ray_slopes`.
    """
    camera_i, camera_j, heading, camera_height = camera
    sin_heading, cos_heading = math.sin(heading), math.cos(heading)
    window_size = 2 * _MARGIN_CELLS + 1
    window_i, window_j = round(camera_i) - _MARGIN_CELLS, round(camera_j) - _MARGIN_CELLS
    voted_label_bits = np.zeros((window_size, window_size), np.uint8)  # A label votes once per cell and frame.
    for column, right_slope in enumerate(right_slopes):
        step_i = (sin_heading - right_slope * cos_heading) / CELL_SIZE
        step_j = (cos_heading + right_slope * sin_heading) / CELL_SIZE
        visible_distance = 0.0
        for row, up_slope in enumerate(up_slopes):
            distance = depth[row, column]
            height = camera_height + up_slope * distance
            if distance <= 0 or height > _MIN_CEILING_HEIGHT:
                continue
            visible_distance = max(visible_distance, distance if height < _MIN_WALL_HEIGHT else 0.0)
            if distance > MAX_DEPTH or height < _MAX_FLOOR_HEIGHT:
                continue
            i, j = round(camera_i + distance * step_i), round(camera_j + distance * step_j)
            label = labels[row, column]
            if height <= robot_height:
                if not flags[i, j] & OBSTACLE:
                    _add_obstacle(flags, squared_clearance, i, j)
            elif height > _MIN_WALL_HEIGHT and label == 0:
                flags[i, j] |= WALL
            if not voted_label_bits[i - window_i, j - window_j] >> label & 1:
                voted_label_bits[i - window_i, j - window_j] |= 1 << label
                votes[label, i, j] = min(votes[label, i, j] + _get_vote_weight(distance), 255)
        for sample in range(math.ceil(min(visible_distance, exploration_range) / _RAY_SAMPLE_SPACING)):
            distance = sample * _RAY_SAMPLE_SPACING
            i, j = round(camera_i + distance * step_i), round(camera_j + distance * step_j)
            flags[i, j] |= EXPLORED
            if 2 < distance < visible_distance - 0.15:  # Fill the gaps between diverging rays.
                flags[i + 1, j] |= EXPLORED
                flags[i, j + 1] |= EXPLORED


@cache
def _compute_subsampled_slopes(
    width: int, height: int, focal_length: float, stride: int
) -> tuple[np.ndarray, np.ndarray]:
    right_slopes, up_slopes = compute_ray_slopes(width, height, focal_length)
    return right_slopes[::stride].copy(), up_slopes[::stride].copy()


def _filter_mask_by_depth(mask: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Removes pixels far outside the mask's interquartile depth range: its boundary overlaps other surfaces."""
    depths = depth[mask]
    if not len(depths):
        return mask
    depths.sort()
    lower_quartile, upper_quartile = depths[len(depths) // 4], depths[3 * len(depths) // 4]
    return mask & (lower_quartile - _DEPTH_TOLERANCE < depth) & (depth < upper_quartile + _DEPTH_TOLERANCE)


def _convert_box_to_mask(box: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Returns the pixels of a (left, top, right, bottom) `box` whose depth is close to that of its center region."""
    left, top, right, bottom = box
    x_offsets = np.abs(np.arange(depth.shape[1]) - (left + right) / 2) / max(right - left, 1)
    y_offsets = np.abs(np.arange(depth.shape[0])[:, None] - (top + bottom) / 2) / max(bottom - top, 1)
    center_depths = depth[(x_offsets <= 0.3) & (y_offsets <= 0.3)]
    if center_depths.size == 0:
        return np.zeros(depth.shape, bool)
    is_at_object_depth = np.abs(depth - np.quantile(center_depths, 0.25)) < _DEPTH_TOLERANCE
    return (x_offsets <= 0.45) & (y_offsets <= 0.45) & is_at_object_depth


def _build_label_image(detections: Sequence[Detection], depth: np.ndarray, stride: int) -> np.ndarray:
    """Returns a label for each pixel of `depth`, which is subsampled by `stride`. The highest score wins a pixel."""
    labels = np.zeros(depth.shape, np.uint8)
    for detection in sorted(detections, key=lambda detection: detection.score):
        if detection.mask is None:
            mask = _convert_box_to_mask(np.array(detection.box) / stride, depth)
        else:
            mask = _filter_mask_by_depth(detection.mask[::stride, ::stride].astype(bool), depth)
        labels[mask] = get_category_label(detection.category)
    return labels


class SemanticMap:
    """Grids indexed [x, z] in the frame of the start pose. They grow when the robot approaches an edge.

    Args:
        robot: Provides the camera parameters and the height up to which a surface is an obstacle.
        exploration_range: The maximum distance, in meters, at which visible floor counts as explored.

    Attributes:
        origin_cell: The indices of the cell that contains the start position.
        flags: X x Z uint8 combinations of `EXPLORED`, `OBSTACLE` and `WALL`.
        squared_clearance: X x Z uint8, the squared distance in cells to the nearest obstacle.
        votes: labels x X x Z uint8, the distance-weighted number of frames that showed each label in a cell.
    """

    def __init__(self, robot: Robot, exploration_range: float = EXPLORATION_RANGE) -> None:
        self.robot = robot
        self._exploration_range = exploration_range
        self.origin_cell = (0, 0)
        self.flags = np.zeros((1, 1), np.uint8)
        self.squared_clearance = np.full((1, 1), MAX_CLEARANCE**2, np.uint8)
        self.votes = np.zeros((1 + len(GOAL_CATEGORIES), 1, 1), np.uint8)

    def get_cell_index(self, point: Point) -> tuple[int, int]:
        """Returns the cell that contains one (x, z) `point`, given in meters."""
        origin_i, origin_j = self.origin_cell
        return round(point[0] / CELL_SIZE) + origin_i, round(point[1] / CELL_SIZE) + origin_j

    def get_cell_indices(self, points: np.ndarray) -> np.ndarray:
        """Returns the ... x 2 cells that contain ... x 2 (x, z) `points`, given in meters."""
        return np.rint(points / CELL_SIZE).astype(int) + self.origin_cell

    def get_cell_positions(self, cells: np.ndarray) -> np.ndarray:
        """Returns the (x, z) centers, in meters, of ... x 2 `cells`."""
        return (cells - self.origin_cell) * CELL_SIZE

    def add_frame(self, pose: Pose, depth: np.ndarray, detections: Sequence[Detection]) -> None:
        """Integrates one frame. The grids may grow, which invalidates earlier cell indices.

        Args:
            pose: The robot's pose in the map's frame.
            depth: H x W, in meters along the optical axis.
            detections: Detections in the same frame.
        """
        self._pad_grids(pose)
        if self.robot.camera_pitch:
            depth, detections = rectify_frame(self.robot, depth, detections)
        height, width = depth.shape
        stride = max(width // _MIN_SUBSAMPLED_WIDTH, 1)
        subsampled_depth = np.ascontiguousarray(depth[::stride, ::stride])
        camera_i = pose.x / CELL_SIZE + self.origin_cell[0]
        camera_j = pose.z / CELL_SIZE + self.origin_cell[1]
        _integrate_frame(
            self.flags,
            self.squared_clearance,
            self.votes,
            subsampled_depth,
            _build_label_image(detections, subsampled_depth, stride),
            *_compute_subsampled_slopes(width, height, self.robot.compute_focal_length(width), stride),
            (camera_i, camera_j, pose.heading, self.robot.camera_height),
            self.robot.height,
            self._exploration_range,
        )

    def add_obstacle(self, point: Point) -> None:
        """Marks the cell that contains an (x, z) `point`, given in meters, as an obstacle."""
        _add_obstacle(self.flags, self.squared_clearance, *self.get_cell_index(point))

    def reset_explored(self) -> None:
        """Clears `EXPLORED` in every cell that is not an obstacle, so that exploration restarts."""
        np.bitwise_and(self.flags, ~np.uint8(EXPLORED), out=self.flags, where=self.flags & OBSTACLE == 0)

    def _pad_grids(self, pose: Pose) -> None:
        """Grows the grids until they extend at least `_MARGIN_CELLS` from `pose` in every direction."""
        cell = self.get_cell_index(pose[:2])
        missing_cells = [
            (_MARGIN_CELLS - index, _MARGIN_CELLS + 1 + index - size)
            for index, size in zip(cell, self.flags.shape, strict=True)
        ]
        if max(map(max, missing_cells)) <= 0:
            return
        padding = [[count + _EXTRA_PADDING_CELLS if count > 0 else 0 for count in pair] for pair in missing_cells]
        self.flags = np.pad(self.flags, padding)
        self.squared_clearance = np.pad(self.squared_clearance, padding, constant_values=MAX_CLEARANCE**2)
        self.votes = np.pad(self.votes, [(0, 0), *padding])
        self.origin_cell = (self.origin_cell[0] + padding[0][0], self.origin_cell[1] + padding[1][0])
