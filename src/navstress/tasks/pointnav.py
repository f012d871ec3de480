"""PointNav and ImageNav, in which the goal is a position that is given by its offset or by a frame taken there."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from navstress.core.errors import InputError
from navstress.core.records import Episode, Point, Pose
from navstress.core.robot import GOAL_CATEGORIES, Robot
from navstress.tasks.objectnav import MIN_PATH_LENGTH, NavigableScene, sample_start_poses

SUCCESS_RADII = {"pointnav": 0.2, "imagenav": 1.0}
"""In meters, by task. PointNav's is habitat-lab's default."""
INSTRUCTIONS = {"pointnav": "Go to the goal position.", "imagenav": "Go to where the goal image was taken."}

_MAX_GOAL_ATTEMPTS = 8
_MIN_DETOUR_RATIO = 1.1
"""The ratio of geodesic to Euclidean distance from which a goal counts as hidden."""
_OBJECT_DISTANCE_RANGE = (1.5, 4.0)
"""The distance of the object at the center of a goal image, in meters."""


def build_details(task: str, point: Point, heading: float | None = None, radius: float | None = None) -> dict[str, Any]:
    """Returns the `details` of an episode.

    Args:
        task: "pointnav" or "imagenav".
        point: The goal's (x, z) position, in meters.
        heading: The heading of the goal image in radians, or None for PointNav.
        radius: The success radius in meters, or None for the task's default.
    """
    details = {"goal_point": list(point), "radius": radius or SUCCESS_RADII[task]}
    return details if heading is None else details | {"goal_heading": heading}


def require_task(episode: Episode, task: str, sensor: str) -> None:
    """Raises `InputError` unless `episode` belongs to `task`, since `sensor` would reveal another task's goal."""
    if episode.task != task:
        raise InputError(f"The agent reads {sensor}, which the task {episode.task} does not have. Use --task {task}.")


def compute_point_goal(episode: Episode, pose: Pose) -> np.ndarray:
    """Returns the goal's distance from `pose` in meters and its bearing to the left in radians, as float32."""
    require_task(episode, "pointnav", "point_goal")
    x, z = episode.details["goal_point"]
    return np.array([math.dist(pose[:2], (x, z)), pose.bearing_of((x, z))], np.float32)


def get_goal_pose(episode: Episode, robot: Robot) -> Pose:
    """Returns the pose from which `robot` takes the goal image of the ImageNav `episode`."""
    x, z = episode.details["goal_point"]
    return Pose(x, z, episode.details["goal_heading"], robot.camera_pitch)


def _sample_goal_views(scene: NavigableScene, rng: np.random.Generator) -> Iterator[Pose]:
    """Yields poses that face a goal object, since a frame of a bare wall would not identify its position."""
    objects = [(category, center) for category in GOAL_CATEGORIES for center in scene.get_goal_positions(category)]
    min_distance, max_distance = _OBJECT_DISTANCE_RANGE
    for pose in sample_start_poses(scene, rng):
        for index in rng.permutation(len(objects)):
            category, center = objects[index]
            view = pose._replace(heading=round(Pose(pose.x, pose.z, 0).bearing_of(center), 4))
            if min_distance <= math.dist(pose[:2], center) <= max_distance and scene.is_goal_visible(category, view):
                yield view
    if not objects:  # An imported scene may have no labels.
        yield from sample_start_poses(scene, rng)


def _sample_episode(
    task: str, episode_id: str, scene: NavigableScene, goal: str, hide_goal: bool, rng: np.random.Generator
) -> Episode | None:
    """Samples a goal and a start. With `hide_goal`, an obstacle lies between them."""
    has_image = task == "imagenav"
    goal_poses = _sample_goal_views(scene, rng) if has_image else sample_start_poses(scene, rng)
    for goal_pose in itertools.islice(goal_poses, _MAX_GOAL_ATTEMPTS):
        point = goal_pose[:2]
        for start in sample_start_poses(scene, rng):
            min_distance = max(MIN_PATH_LENGTH, hide_goal * _MIN_DETOUR_RATIO * math.dist(start[:2], point))
            if min_distance <= scene.get_distance_to_point(point, start, goal_pose.y) < math.inf:
                details = build_details(task, point, goal_pose.heading if has_image else None)
                if start.y or goal_pose.y:
                    details["goal_height"] = round(goal_pose.y + scene.floor_height, 4)
                return Episode(episode_id, scene.name, goal, INSTRUCTIONS[task], start, task=task, details=details)
    return None


sample_pointnav_episode = functools.partial(_sample_episode, "pointnav")
sample_imagenav_episode = functools.partial(_sample_episode, "imagenav")
