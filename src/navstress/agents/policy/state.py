"""The policy's episode state: the LSTM state, and statistics of its past actions and observations.

The policy has no pose sensor. It estimates its pose by dead reckoning, weighting each action by the actor's predicted
probability that the action succeeded.
"""

import math
from collections.abc import Sequence
from operator import itemgetter

import numba
import numpy as np

from navstress.agents.policy.actor import HIDDEN_SIZE
from navstress.agents.policy.encoder import ROOM_KINDS
from navstress.agents.policy.frame_features import OBJECT_FEATURE_SIZE, FrameFeatures
from navstress.agents.policy.instruction_encoder import INSTRUCTION_GOALS, MAX_ROOMS
from navstress.agents.policy.visit_history import VisitHistory
from navstress.core.records import Pose, Vector
from navstress.core.robot import SMALL_OBJECTS, STRETCH
from navstress.core.stretch_arm import ARM_REAR_OFFSET, ArmState, transform_to_world

_PROBABILITY_THRESHOLD = 0.5
_GOAL_FEATURE_SIZE = 17
_NO_OBJECT_FEATURES = np.zeros(OBJECT_FEATURE_SIZE)
_ONE_HOT_ACTIONS = dict(zip(STRETCH.actions, np.eye(len(STRETCH.actions)), strict=True))


@numba.njit(cache=True)
def _compute_log_change(values: np.ndarray, last_values: np.ndarray) -> float:
    """Returns the logarithm of the mean absolute difference, shifted to about zero."""
    total = 0.0
    for index in range(len(values)):
        total += abs(values[index] - last_values[index])
    return math.log(total / len(values) + 1e-3) + 3.5


class PolicyState:
    """The state of one episode. Attributes are rebound and never mutated in place, so a shallow copy is a fork.

    Args:
        goal_index: An index into `INSTRUCTION_GOALS`.
        room_count: The number of rooms in the instruction, or 0 if it gives none.

    Attributes:
        camera_count: The number of cameras in use: 2 for a Fetch goal, which needs the arm camera, and otherwise 1.
        lstm_state: 2 x `HIDDEN_SIZE` float32, the actor's hidden and cell states.
        goal_offset: The goal's (forward, right, height) in meters, or None if the latest frames do not show it.
    """

    def __init__(self, goal_index: int, room_count: int) -> None:
        self.goal_index = goal_index
        self.camera_count = 2 if INSTRUCTION_GOALS[goal_index] in SMALL_OBJECTS else 1
        self.step_count = 0
        self.last_action = "stop"
        self.lstm_state = np.zeros((2, HIDDEN_SIZE), np.float32)
        self.goal_offset: Vector | None = None
        self._room_count = room_count
        self._instruction_features = np.append(
            np.eye(len(INSTRUCTION_GOALS))[goal_index], np.eye(MAX_ROOMS + 1)[room_count]
        )
        self._pose = Pose(0.0, 0.0, 0.0)
        self._arm = ArmState()
        self._visit_history = VisitHistory()
        self._visited_cells = frozenset[tuple[int, int]]()  # of a 1 m grid
        self._last_new_cell_step = 0
        self._marked_room_count = 0.0  # weighted by the success probability of each `mark_room`
        self._visited_room_kinds = np.zeros(len(ROOM_KINDS))
        self._last_goal_detection: tuple[float, float, float, int] | None = None  # (x, z, height, step)
        self._last_frames: Sequence[FrameFeatures] = ()

    def build_features(self, frames: Sequence[FrameFeatures], holding: bool) -> np.ndarray:
        """Builds the actor's input, assuming that the last action succeeded. A call to `update_state` must follow.

        Args:
            frames: The features of the navigation camera and, if it is in use, of the arm camera.
            holding: Whether the gripper holds an object.

        Returns:
            `FEATURE_SIZE` float32 values.
        """
        navigation_frame = frames[0]
        pose, arm = self._apply_last_action(1.0)
        goal_probability, *goal_offset = max([frame.goal.tolist() for frame in frames], key=itemgetter(0))
        self.goal_offset = tuple(goal_offset) if goal_probability > _PROBABILITY_THRESHOLD else None
        change_features = self._compute_change_features(frames)
        self._last_frames = frames
        self._visited_room_kinds = np.maximum(self._visited_room_kinds, navigation_frame.room_probabilities**4)
        has_arm_frame = len(frames) > 1
        feature_groups = (
            navigation_frame.object_features,
            navigation_frame.layout_features,
            frames[1].object_features if has_arm_frame else _NO_OBJECT_FEATURES,
            self._instruction_features,
            _ONE_HOT_ACTIONS[self.last_action],
            self._visited_room_kinds,
            self._visit_history.compute_polar_features(pose),
            change_features
            + _compute_arm_features(arm, holding)
            + self._compute_progress_features()
            + self._compute_goal_features(pose, arm),
        )
        return np.concatenate(feature_groups, dtype=np.float32)

    def update_state(self, success_probability: float, lstm_state: np.ndarray, action: str) -> None:
        """Advances the state by one step.

        Args:
            success_probability: The predicted probability that `last_action` succeeded.
            lstm_state: The actor's new 2 x `HIDDEN_SIZE` state.
            action: The next action.
        """
        # Rescale and clip, because a sigmoid never reaches 0 or 1.
        success_weight = min(max(1.2 * success_probability - 0.1, 0), 1)
        self._pose, self._arm = self._apply_last_action(success_weight)
        x, z, heading, _ = self._pose
        mark_weight = success_weight if self.last_action == "mark_room" else 0.0
        has_moved = success_weight > _PROBABILITY_THRESHOLD and STRETCH.drive(self.last_action) != 0
        if mark_weight or has_moved:
            self._visit_history = self._visit_history.add_position(x, z, mark_weight)
            self._marked_room_count += mark_weight
        self._visit_history = self._visit_history.add_doorways(self._pose, self._last_frames[0].doorways)
        cell = (round(x), round(z))
        if cell not in self._visited_cells:
            self._visited_cells |= {cell}
            self._last_new_cell_step = self.step_count
        if self.goal_offset:
            forward, right, height = self.goal_offset
            goal_x, goal_z = transform_to_world(x, z, heading, forward, right)
            self._last_goal_detection = (goal_x, goal_z, height, self.step_count)
        self.lstm_state = lstm_state
        self.last_action = action
        self.step_count += 1

    def _apply_last_action(self, success_weight: float) -> tuple[Pose, ArmState]:
        """Returns the next pose and arm state. A translation is scaled, and any other action is all or nothing."""
        distance = STRETCH.drive(self.last_action)
        x, z, heading, _ = self._pose.ahead(success_weight * distance) if distance else self._pose
        if success_weight > _PROBABILITY_THRESHOLD:
            return Pose(x, z, heading + STRETCH.swing(self.last_action)), self._arm.apply_action(self.last_action)
        return Pose(x, z, heading), self._arm

    def _compute_change_features(self, frames: Sequence[FrameFeatures]) -> list[float]:
        """Returns, for both cameras, the log mean change in the embedding and in the object features, or zeros."""
        features = [0.0] * 4
        for camera_index, (frame, last_frame) in enumerate(zip(frames, self._last_frames, strict=False)):
            features[2 * camera_index] = _compute_log_change(frame.embedding, last_frame.embedding)
            features[2 * camera_index + 1] = _compute_log_change(frame.object_features, last_frame.object_features)
        return features

    def _compute_progress_features(self) -> list[float]:
        """Returns features of the marked rooms, the explored area and the elapsed steps."""
        remaining_rooms = self._room_count - self._marked_room_count
        return [
            self._marked_room_count / 3,
            math.tanh(self._marked_room_count - self._room_count),
            len(self._visited_cells) / 20,
            math.tanh(self.step_count / 20),
            math.tanh(self.step_count / 200),
            math.tanh((self.step_count - self._last_new_cell_step) / 50),
            *(self._room_count > 0 and remaining_rooms < threshold for threshold in (0.25, 0.6, 1.4, 2.4)),
        ]

    def _compute_goal_features(self, pose: Pose, arm: ArmState) -> list[float]:
        """Returns the latest goal detection relative to the robot and its gripper, or zeros if there has been none."""
        if self.goal_offset:
            forward, right, height = self.goal_offset
            age = 0
        elif self._last_goal_detection:
            x, z, height, detection_step = self._last_goal_detection
            age = self.step_count - detection_step
            distance = math.dist(pose[:2], (x, z))
            bearing = pose.bearing_of((x, z))
            forward, right = distance * math.cos(bearing), -distance * math.sin(bearing)
        else:
            return [0.0] * _GOAL_FEATURE_SIZE
        distance = math.hypot(forward, right) + 1e-3
        hand_forward, hand_right = arm.compute_hand_offset()
        alignment_errors = (
            forward + ARM_REAR_OFFSET,
            right - hand_right,
            height - arm.lift,
            distance - 0.7,
            forward - hand_forward,
        )
        recency_features = [1, age == 0, math.exp(-age / 25)]
        position_features = [forward / distance, right / distance, math.tanh(distance / 3), height]
        alignment_features = [math.tanh(error * gain) for error in alignment_errors for gain in (2, 12)]
        return recency_features + position_features + alignment_features


def _compute_arm_features(arm: ArmState, holding: bool) -> list[float]:
    return [holding, 2 * arm.lift - 1, 4 * arm.extension - 1, arm.wrist / 90 - 1, arm.wrist <= 0, arm.is_stowed]
