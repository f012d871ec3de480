"""ObjectNav with the rules of the 2022 Habitat challenge."""

import math
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from navstress.core.records import STOREY_TOLERANCE, Episode, Point, Pose, Vector
from navstress.core.robot import FLOOR_STANDING_CATEGORIES

MAX_STEPS = 500
VIEWING_DISTANCE = 1.0
"""A viewpoint is a navigable position within this distance of a goal object, from which the object is visible."""
SUCCESS_DISTANCE = 0.1
"""`stop` succeeds at less than this distance from a viewpoint. The robot need not face the object."""
MIN_PATH_LENGTH = 3.0
_MAX_MOUNTING_HEIGHT = 2.0

GOAL_SYNONYMS = {
    "chair": ("chair",),
    "bed": ("bed",),
    "plant": ("plant", "houseplant", "potted plant"),
    "toilet": ("toilet",),
    "tv": ("TV", "television"),
    "sofa": ("sofa", "couch"),
}
_INSTRUCTION_TEMPLATES = (
    "Find a {}.",
    "Go to a {}.",
    "Navigate to a {}.",
    "Search for a {}.",
    "Locate a {} and stop next to it.",
)


class Room(Protocol):
    """Room of a scene."""

    @property
    def kind(self) -> str:
        """Room type, such as "kitchen"."""


class SceneObject(Protocol):
    """Object of a scene."""

    @property
    def category(self) -> str:
        """Semantic category, such as "chair"."""

    @property
    def bounds(self) -> np.ndarray:
        """Minimum and maximum (x, y, z) of the axis-aligned bounding box, shape (2, 3)."""


class NavigableScene(Protocol):
    """Scene queries that the tasks need, for one robot. Distances are in meters."""

    name: str

    @property
    def floor_height(self) -> float:
        """The height of y = 0 in the scene's file. The heights in an episode's `details` are those of the file."""

    @property
    def objects(self) -> Sequence[SceneObject]:
        """The objects, indexed by instance."""

    def is_navigable(self, point: Point, y: float = 0.0) -> bool:
        """Returns whether the robot can stand at the (x, z) `point`, within 1 m of the height `y`."""

    def get_floor_height(self, point: Point, y: float) -> float:
        """Returns the height of the navigable surface at the (x, z) `point` within 1 m of `y`, or else `y`."""

    def cast_instance_frames(self, poses: Sequence[Pose], width: int) -> np.ndarray:
        """Returns the N x H x `width` instances that the camera sees at `poses`, with -1 for no object."""

    def get_goal_positions(self, category: str) -> Sequence[Point]:
        """Returns the (x, z) centers of the objects of `category` that have a viewpoint."""

    def get_distance_to_goal(self, category: str, pose: Pose) -> float:
        """Returns the geodesic distance from `pose` to the nearest viewpoint of an object of `category`."""

    def get_distance_to_point(self, point: Point, pose: Pose, y: float = 0.0) -> float:
        """Returns the geodesic distance from `pose` to the (x, z) position `point` at the height `y`."""

    def is_goal_visible(self, category: str, pose: Pose) -> bool:
        """Returns whether an object of `category` is visible from `pose`."""

    def random_pose(self, rng: np.random.Generator) -> Pose:
        """Samples a navigable pose."""

    def get_support_surfaces(self, kind: str) -> Sequence[np.ndarray]:
        """Returns the positions that can support a small object of `kind`: one (N, 3) array per furniture item."""

    def get_grasp_positions(self, position: Vector) -> np.ndarray:
        """Returns the (x, z) positions from which the robot can pick up an object at `position`, shape (N, 2)."""

    def get_distance_to_grasp(self, positions: tuple[Vector, ...], pose: Pose) -> float:
        """Returns the geodesic distance from `pose` to the nearest grasp position of the objects at `positions`."""

    def count_visitable_rooms(self) -> int:
        """Returns the number of rooms, or 0 if any room is unreachable."""

    def find_room(self, point: Point) -> Room | None:
        """Returns the room that contains the (x, z) `point`, or None."""

    def find_shortest_path(self, category: str, start: Pose) -> Sequence[Vector]:
        """Returns the shortest path from `start` to a viewpoint of `category`, with about one point per step."""


def is_on_storey(item: SceneObject, floor_heights: np.ndarray | float) -> np.ndarray:
    """Returns whether `item` is on the same storey as each of `floor_heights`.

    Its base must be within 1 m of the floor. That of an object that may be on a wall or a shelf can be 2 m above it.
    """
    elevations = item.bounds[0, 1] - np.asarray(floor_heights)
    max_elevation = STOREY_TOLERANCE if item.category in FLOOR_STANDING_CATEGORIES else _MAX_MOUNTING_HEIGHT
    return (elevations >= -STOREY_TOLERANCE) & (elevations <= max_elevation)


def format_with_article(goal: str) -> str:
    """Formats a goal category with its indefinite article, such as "an alarm clock"."""
    return f"{'an' if goal.lower().startswith(tuple('aeiou')) else 'a'} {goal.replace('_', ' ')}"


def compute_path_efficiency(shortest_distance: float, traveled_distance: float) -> float:
    """Returns `shortest_distance / traveled_distance`, capped at 1."""
    return shortest_distance / traveled_distance if traveled_distance > shortest_distance else 1.0


def compute_metrics(
    stopped: bool,
    shortest_distance: float,
    remaining_distance: float,
    traveled_distance: float,
    success_distance: float = SUCCESS_DISTANCE,
) -> tuple[bool, dict[str, float]]:
    """Computes success and the Habitat metrics. Distances are in meters.

    SPL = success * shortest / max(shortest, traveled)

    SoftSPL = max(0, 1 - remaining / shortest) * shortest / max(shortest, traveled)

    Args:
        stopped: Whether the agent called `stop`.
        shortest_distance: Geodesic distance to the goal at the start.
        remaining_distance: Geodesic distance to the goal at the end.
        traveled_distance: Length of the agent's path.
        success_distance: Exclusive upper bound on `remaining_distance` for success.

    Returns:
        Success, and the metrics `spl`, `soft_spl` and `distance_to_goal`.
    """
    success = stopped and remaining_distance < success_distance
    efficiency = compute_path_efficiency(shortest_distance, traveled_distance)
    progress = (
        max(0.0, 1 - remaining_distance / shortest_distance) if shortest_distance else float(remaining_distance == 0)
    )
    return success, {
        "spl": success * efficiency,
        "soft_spl": progress * efficiency,
        "distance_to_goal": remaining_distance,
    }


def sample_start_poses(scene: NavigableScene, rng: np.random.Generator) -> Iterator[Pose]:
    """Yields 30 candidate start poses, rounded to four decimals."""
    for _ in range(30):
        pose = scene.random_pose(rng)
        yield Pose(*(round(value, 4) for value in (*pose, pose.y)))


def sample_episode(
    episode_id: str,
    scene: NavigableScene,
    goal: str,
    hide_goal: bool,
    rng: np.random.Generator,
    min_path: float = MIN_PATH_LENGTH,
) -> Episode | None:
    """Samples an ObjectNav episode by rejection sampling of the start pose.

    Args:
        episode_id: ID of the episode.
        scene: Scene to sample in.
        goal: Goal category.
        hide_goal: Whether the goal must be out of view at the start.
        rng: Generator for the start pose and the instruction.
        min_path: Minimum geodesic distance from the start to the goal, in meters.

    Returns:
        The episode, or None if the scene has no such goal or no candidate start is valid.
    """
    if not scene.get_goal_positions(goal):
        return None
    for start in sample_start_poses(scene, rng):
        if min_path <= scene.get_distance_to_goal(goal, start) < math.inf and not (
            hide_goal and scene.is_goal_visible(goal, start)
        ):
            instruction = str(rng.choice(_INSTRUCTION_TEMPLATES)).format(rng.choice(GOAL_SYNONYMS[goal]))
            return Episode(episode_id, scene.name, goal, instruction, start)
    return None
