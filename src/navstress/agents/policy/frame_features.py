"""Pools the encoder's output maps into the actor's per-frame features."""

import math
from typing import NamedTuple

import numba
import numpy as np

from navstress.agents.policy.cameras import INPUT_SIZE
from navstress.agents.policy.encoder import CELL_PIXELS, CLASSES, GOALS, MAP_SHAPE, EncoderOutput
from navstress.core.records import Pose
from navstress.core.robot import STRETCH
from navstress.core.stretch_arm import compute_arm_camera_pose

CAMERA_POSES = (Pose(0.0, 0.0, 0.0, STRETCH.camera_pitch), compute_arm_camera_pose(Pose(0.0, 0.0, 0.0)))
"""The poses of the navigation camera and the arm camera, in the robot's frame."""

_ARM_CLASS = CLASSES.index("arm")
_OTHER_ROOM_CLASS = CLASSES.index("other room")
_FLOOR_CLASS = CLASSES.index("floor")
_ROW_COUNT, _COLUMN_COUNT = MAP_SHAPE
_FOCAL_LENGTH_CELLS = STRETCH.compute_focal_length(INPUT_SIZE.width) / CELL_PIXELS
_CAMERA_HEIGHT = STRETCH.camera_height
_CAMERA_POSE_ARRAYS = [np.array(pose) for pose in CAMERA_POSES]
_MAX_DOORWAYS = 4
_DETECTION_SIZE = 8
_STRIP_COUNT = _COLUMN_COUNT // 2
OBJECT_FEATURE_SIZE = 2 * _DETECTION_SIZE + (2 + _ROW_COUNT // 2) * _STRIP_COUNT


class FrameFeatures(NamedTuple):
    """The features of one camera frame. Positions are in meters, in the robot's frame.

    Attributes:
        goal: The goal's (probability, forward, right, height).
        doorways: N x 2 (forward, right) positions at which the floor of another room begins.
        object_features: The goal, the gripper and a coarse depth map. The actor gets only these from the arm camera.
        layout_features: The directions of other rooms and their floors, the free distances, and the room kind.
        embedding: The encoder's global embedding. The actor gets only the size of its change between frames, because
            it overfits to the training scenes when it gets the full embedding.
        room_probabilities: One probability for each of `ROOM_KINDS`.
    """

    goal: np.ndarray
    doorways: np.ndarray
    object_features: np.ndarray
    layout_features: np.ndarray
    embedding: np.ndarray
    room_probabilities: np.ndarray


_compile_kernel = numba.njit(cache=True, fastmath=True, error_model="numpy")


@_compile_kernel
def _unproject_keypoints(keypoints: np.ndarray, camera_pose: np.ndarray) -> np.ndarray:
    """Returns 4 x rows x columns (forward, right, height, horizontal distance) in the robot's frame."""
    x, z, heading, pitch = camera_pose
    positions = np.empty((4, _ROW_COUNT, _COLUMN_COUNT), np.float32)
    for row in range(_ROW_COUNT):
        for column in range(_COLUMN_COUNT):
            depth = math.exp(min(keypoints[0, row, column], np.float32(3)))
            right = depth * (column + keypoints[1, row, column] - (_COLUMN_COUNT - 1) / 2) / _FOCAL_LENGTH_CELLS
            up = depth * ((_ROW_COUNT - 1) / 2 - row - keypoints[2, row, column]) / _FOCAL_LENGTH_CELLS
            forward = depth * math.cos(pitch) - up * math.sin(pitch)
            positions[0, row, column] = z + forward * math.cos(heading) + right * math.sin(heading)
            positions[1, row, column] = -x - forward * math.sin(heading) + right * math.cos(heading)
            positions[2, row, column] = _CAMERA_HEIGHT + depth * math.sin(pitch) + up * math.cos(pitch)
            positions[3, row, column] = np.sqrt(positions[0, row, column] ** 2 + positions[1, row, column] ** 2)
    return positions


@_compile_kernel
def _apply_sigmoid(logits: np.ndarray) -> np.ndarray:
    probabilities = np.empty((_ROW_COUNT, _COLUMN_COUNT), np.float32)
    one = np.float32(1)
    for row in range(_ROW_COUNT):
        for column in range(_COLUMN_COUNT):
            probabilities[row, column] = one / (one + math.exp(-max(logits[row, column], np.float32(-30))))
    return probabilities


@_compile_kernel
def _locate_nearest_object(probabilities: np.ndarray, positions: np.ndarray) -> tuple[float, float, float, float]:
    """Returns the maximum probability, and the mean (forward, right, height) weighted toward probable, near cells."""
    max_probability = total_weight = forward = right = height = 0.0
    for row in range(_ROW_COUNT):
        for column in range(_COLUMN_COUNT):
            probability = probabilities[row, column]
            weight = (min(probability, 0.9) / (positions[3, row, column] + 0.3) + 1e-6) ** 4
            max_probability = max(max_probability, probability)
            total_weight += weight
            forward += weight * positions[0, row, column]
            right += weight * positions[1, row, column]
            height += weight * positions[2, row, column]
    return max_probability, forward / total_weight, right / total_weight, height / total_weight


@_compile_kernel
def _encode_object(detection: tuple[float, float, float, float], area: float, features: np.ndarray) -> None:
    """Writes 8 `features` of a (probability, forward, right, height) `detection` that covers `area` cells."""
    probability, forward, right, height = detection
    distance = math.hypot(forward, right) + 1e-3
    values = (1.0, forward / 2, right / 2, height, forward / distance, right / distance, 1 / (distance + 0.5))
    for index, value in enumerate(values):
        features[index] = probability * value
    features[len(values)] = math.log1p(area) / 3


@_compile_kernel
def _update_doorway(doorway: np.ndarray, forward: float, right: float, distance: float) -> None:
    """Moves a (forward, right, inverse distance) `doorway` to 0.2 m past a floor cell, if that cell is nearer."""
    inverse_distance = 1 / distance
    if inverse_distance > doorway[2]:
        scale = 1 + 0.2 * inverse_distance
        doorway[0], doorway[1], doorway[2] = forward * scale, right * scale, inverse_distance


@_compile_kernel
def _pool_maps(
    class_logits: np.ndarray,
    keypoints: np.ndarray,
    goal_index: int,
    camera_pose: np.ndarray,
    goal: np.ndarray,
    doorways: np.ndarray,
    object_features: np.ndarray,
    layout_features: np.ndarray,
) -> int:
    """Writes one frame's features to the last four arrays, which hold zeros, and returns the number of doorways.

    Each quarter of the frame's width that shows the floor of another room has one doorway. Of `layout_features`, only
    the part about other rooms is written.
    """
    positions = _unproject_keypoints(keypoints, camera_pose)
    if goal_index < len(GOALS):
        goal_probs = _apply_sigmoid(class_logits[goal_index])
    else:  # RoomVisit has no goal object.
        goal_probs = np.zeros((_ROW_COUNT, _COLUMN_COUNT), np.float32)
    arm_probs = _apply_sigmoid(class_logits[_ARM_CLASS])
    other_room_probs = _apply_sigmoid(class_logits[_OTHER_ROOM_CLASS])
    floor_probs = _apply_sigmoid(class_logits[_FLOOR_CLASS])
    goal_detection = _locate_nearest_object(goal_probs, positions)
    goal[0], goal[1], goal[2], goal[3] = goal_detection
    _encode_object(goal_detection, goal_probs.sum(), object_features)
    _encode_object(_locate_nearest_object(arm_probs, positions), arm_probs.sum(), object_features[_DETECTION_SIZE:])
    # Maxima over vertical strips of one or two columns, and the mean log depth of each block of 2 x 2 cells.
    goal_maxima = object_features[2 * _DETECTION_SIZE :]
    goal_proximities = goal_maxima[_STRIP_COUNT:]
    depth_features = goal_proximities[_STRIP_COUNT:]
    room_maxima, floor_maxima = layout_features, layout_features[_COLUMN_COUNT:]
    depth_features[:] = 0.6
    candidates = np.zeros((_MAX_DOORWAYS, 3))
    for row in range(_ROW_COUNT):
        for column in range(_COLUMN_COUNT):
            strip, distance = column // 2, positions[3, row, column]
            other_floor_prob = other_room_probs[row, column] * floor_probs[row, column]
            goal_maxima[strip] = max(goal_maxima[strip], goal_probs[row, column])
            goal_proximities[strip] = max(goal_proximities[strip], 2 * goal_probs[row, column] / (distance + 0.5))
            depth_features[row // 2 * _STRIP_COUNT + strip] -= keypoints[0, row, column] / 4
            room_maxima[column] = max(room_maxima[column], other_room_probs[row, column])
            floor_maxima[strip] = max(floor_maxima[strip], other_floor_prob)
            if other_floor_prob > 0.7 and distance < 5:
                candidate = candidates[column * _MAX_DOORWAYS // _COLUMN_COUNT]
                _update_doorway(candidate, positions[0, row, column], positions[1, row, column], distance)
    doorway_count = 0
    for forward, right, inverse_distance in candidates:
        if inverse_distance > 0:
            doorways[doorway_count, 0], doorways[doorway_count, 1] = forward, right
            doorway_count += 1
    return doorway_count


def extract_frame_features(
    encoding: EncoderOutput, goal_indices: list[int], camera_indices: list[int]
) -> list[FrameFeatures]:
    """Returns the features of N frames.

    Args:
        encoding: The encoder's output for N frames.
        goal_indices: N indices into `INSTRUCTION_GOALS`.
        camera_indices: N indices into `CAMERA_POSES`.
    """
    tensors = encoding._replace(room_logits=encoding.room_logits.softmax(dim=1))
    class_logits, keypoints, embeddings, free_distances, room_probs = (tensor.cpu().numpy() for tensor in tensors)
    count = len(goal_indices)
    goals, doorways = np.zeros((count, 4)), np.zeros((count, _MAX_DOORWAYS, 2))
    object_features = np.zeros((count, OBJECT_FEATURE_SIZE))
    layout_features = np.hstack([np.zeros((count, _COLUMN_COUNT + _STRIP_COUNT)), 2 * free_distances - 1, room_probs])
    frame_features = []
    for index, (goal_index, camera_index) in enumerate(zip(goal_indices, camera_indices, strict=True)):
        outputs = goals[index], doorways[index], object_features[index], layout_features[index]
        camera_pose = _CAMERA_POSE_ARRAYS[camera_index]
        doorway_count = _pool_maps(class_logits[index], keypoints[index], goal_index, camera_pose, *outputs)
        frame_features.append(
            FrameFeatures(outputs[0], outputs[1][:doorway_count], *outputs[2:], embeddings[index], room_probs[index])
        )
    return frame_features
