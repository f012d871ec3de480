"""The `mapper` agent."""

import copy
from collections.abc import Sequence
from itertools import chain

import numpy as np

from navstress.agents.mapper.chores_navigators import ChoresObjectNavNavigator, RoomVisitNavigator
from navstress.agents.mapper.fetch_navigator import FetchNavigator
from navstress.agents.mapper.navigator import Navigator
from navstress.agents.mapper.reprojection import ReprojectedView
from navstress.core.contracts import Detection, Detector, Observation
from navstress.core.descriptors import DetectorDescriptor
from navstress.core.errors import InputError, UnknownNameError
from navstress.core.robot import GOAL_CATEGORIES, HABITAT_2022, SMALL_OBJECTS, get_robot
from navstress.perception.small_object_detector import SmallObjectDetector

_MIN_ANNOTATED_SCORE = 0.2
"""Some detectors return a hundred boxes per frame, most with a score near 0."""


def _validate_detections(batch_detections: list[list[Detection]], images: np.ndarray) -> None:
    """Validates what a user's detector returned for N x H x W x 3 `images`."""
    image_count, image_shape = len(images), images.shape[1:3]
    if len(batch_detections) != image_count or not all(
        isinstance(detection, Detection) for detection in chain.from_iterable(batch_detections)
    ):
        raise InputError(f"detect() must return a list of navstress.Detection for each of its {image_count} images.")
    for detection in chain.from_iterable(batch_detections):
        if detection.category not in GOAL_CATEGORIES:
            raise UnknownNameError("category of a detection:", detection.category, GOAL_CATEGORIES)
        if detection.mask is not None and detection.mask.shape != image_shape:
            raise InputError(f"Detection.mask must have the image's shape, {image_shape}, got {detection.mask.shape}.")


def _summarize_detections(detections: Sequence[Detection], threshold: float) -> dict[str, float]:
    """Returns each category's highest score, and `threshold` if it rejects one of them."""
    scores: dict[str, float] = {}
    for category, score, *_ in detections:
        if score >= min(_MIN_ANNOTATED_SCORE, threshold):
            scores[category] = max(float(score), scores.get(category, 0.0))
    annotations = {category: round(score, 2) for category, score in scores.items()}
    if scores and min(scores.values()) < threshold:
        annotations["threshold"] = threshold
    return annotations


class MapperAgent:
    """Navigates with a semantic map built from RGB, depth and odometry. It infers the task from the `goal` sensor.

    Args:
        perception: Detects the goal categories in RGB frames.
        threshold: The minimum score of a detection that is added to the map. None selects the detector's default.
        robot: A name in `ROBOTS`. Fetch and RoomVisit require the Stretch.

    Attributes:
        step_annotations: The highest score of each category that was detected at the last step.
    """

    name = "mapper"
    sensors: tuple[str, ...] = ("rgb", "depth", "gps", "compass", "goal")
    tasks = ("objectnav", "fetch", "pickup", "roomvisit")

    def __init__(self, perception: Detector, threshold: float | None = None, robot: str = HABITAT_2022.name) -> None:
        self.perception = perception
        self._descriptor = DetectorDescriptor.from_detector(perception)
        self.threshold = self._descriptor.resolve_threshold(threshold, "agent.threshold")
        self._robot = get_robot(robot)
        self.robot = self._robot.name
        self.resolution = self._descriptor.resolution
        self.max_batch = self._descriptor.max_batch
        self.notes: tuple[str, ...] = ()
        if self._descriptor.input_size_override:
            width, height = self._descriptor.input_size_override
            self.notes = (
                f"The detector runs with agent.input_size={width}x{height} instead of its own preprocessing, "
                "so these results may not hold for the model as it ships.",
            )
        if self._robot.has_arm:
            self.sensors += ("holding",)
            self.resolution = self._robot.resolution  # Even at this resolution, an apple is 5 pixels wide at 3 m.
        self._small_object_detector = SmallObjectDetector()
        self.navigator: Navigator | None = None
        self.step_annotations: dict[str, float] = {}

    def reset(self, instruction: str, seed: int) -> None:
        """Discards the map. Both arguments are unused: the agent is deterministic and reads the `goal` sensor."""
        self.navigator = None

    def act(self, observation: Observation) -> str:
        """Returns the next action, given a value for each of `sensors`."""
        return self.act_batch([self], [observation])[0]

    def act_batch(self, agents: Sequence[MapperAgent], observations: Sequence[Observation]) -> list[str]:
        """Returns the next action of each agent, with at most one call to the detector.

        Args:
            agents: Forks of this agent, one per episode.
            observations: One observation per agent.

        Raises:
            InputError: If the detector's output is invalid, or the robot does not support an observation's goal.
        """
        objectnav_observations = {
            index: observation
            for index, observation in enumerate(observations)
            if observation["goal"] in GOAL_CATEGORIES
        }
        batch_detections = self._detect_goals(list(objectnav_observations.values()))
        detections_by_index = dict(zip(objectnav_observations, batch_detections, strict=True))
        actions = []
        for index, (agent, observation) in enumerate(zip(agents, observations, strict=True)):
            if agent.navigator is None:
                agent.navigator = self._create_navigator(observation["goal"])
            detections = detections_by_index.get(index, ())
            accepted_detections = [detection for detection in detections if detection.score >= self.threshold]
            actions.append(agent.navigator.act(observation, accepted_detections))
            agent.step_annotations = (
                _summarize_detections(detections, self.threshold) | agent.navigator.detection_scores
            )
        return actions

    def fork(self) -> MapperAgent:
        """Returns an agent with a copy of the episode state. The detectors are shared."""
        forked_agent = copy.copy(self)
        shared_objects = {id(shared): shared for shared in (self._small_object_detector, self._robot)}
        forked_agent.navigator = copy.deepcopy(self.navigator, memo=shared_objects)
        return forked_agent

    def _run_detector(self, frames: list[np.ndarray]) -> list[list[Detection]]:
        if not frames:
            return []
        images = np.stack(frames)
        batch_detections = self.perception.detect(images)
        _validate_detections(batch_detections, images)
        return batch_detections

    def _detect_goals(self, observations: Sequence[Observation]) -> list[list[Detection]]:
        """Returns each observation's detections. A detector trained for another camera gets reprojected frames."""
        viewpoint = self._descriptor.viewpoint or self._robot
        if viewpoint == self._robot:
            return self._run_detector([observation["rgb"] for observation in observations])
        views = [
            ReprojectedView(
                observation["rgb"], observation["depth"], self._robot, viewpoint, self._descriptor.resolution
            )
            for observation in observations
        ]
        batch_detections = self._run_detector([view.rgb for view in views])
        return [
            [view.to_source_frame(detection) for detection in detections]
            for view, detections in zip(views, batch_detections, strict=True)
        ]

    def _create_navigator(self, goal: str) -> Navigator:
        robot = self._robot
        if goal in GOAL_CATEGORIES:
            return ChoresObjectNavNavigator(robot) if robot.has_arm else Navigator(robot)
        if robot.has_arm and goal in SMALL_OBJECTS:
            return FetchNavigator(robot, self._small_object_detector)
        if robot.has_arm and not goal:
            return RoomVisitNavigator(robot)
        supported_goals = GOAL_CATEGORIES + SMALL_OBJECTS if robot.has_arm else GOAL_CATEGORIES
        raise UnknownNameError("goal for the mapper:", goal, supported_goals)
