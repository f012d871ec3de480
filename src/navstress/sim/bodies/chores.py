"""Success criteria, metrics and experts for the Stretch in the three CHORES tasks."""

import math
from abc import abstractmethod
from typing import override
from weakref import WeakKeyDictionary

import numpy as np

from navstress.core.errors import InputError
from navstress.core.records import Episode, Point, Pose, Vector
from navstress.core.stretch_arm import select_grasp_action
from navstress.sim.bodies.base import ObjectNavBody, SimBody
from navstress.sim.scene_instance import SceneInstance, compute_grasp_point
from navstress.tasks import chores, roomvisit
from navstress.tasks.objectnav import compute_path_efficiency

_MAX_GOAL_BEARING = math.radians(16)
_expert_step_counts: WeakKeyDictionary[SceneInstance, dict[tuple[type, Pose, Episode], int]] = WeakKeyDictionary()
"""The rollouts of one trial have the same expert length in all conditions."""


class ChoresBody(SimBody):
    """A CHORES task: success is `stop` while the goal condition holds."""

    @abstractmethod
    def is_goal_satisfied(self) -> bool:
        """Returns whether the goal condition holds in the current state."""

    @abstractmethod
    def compute_distance_to_goal(self) -> float:
        """Returns the geodesic distance, in meters, to where the next subgoal can be completed."""

    @abstractmethod
    def _compute_task_metrics(self, success: bool) -> dict[str, float]: ...

    @override
    def outcome(self) -> tuple[bool, dict[str, float]]:
        success = self.stopped and self.is_goal_satisfied()
        metrics = {"sel": chores.compute_sel(success, self._count_expert_steps() if success else 0, self.steps)}
        rooms = self.stage.scene.rooms
        if rooms:
            metrics["rooms_visited"] = len({self.stage.rooms.at(pose) for pose in self.path} - {None}) / len(rooms)
        return success, metrics | self._compute_task_metrics(success) | {
            "distance_to_goal": self.compute_distance_to_goal()
        }

    def _count_expert_steps(self) -> int:
        """Returns the expert's episode length from this rollout's start pose, which may be perturbed."""
        step_counts = _expert_step_counts.setdefault(self.stage, {})
        key = (type(self), self.start, self.episode)
        if key not in step_counts:
            expert = type(self)(self.stage, self.episode, self.start)
            while not expert.finished:
                expert.step(expert.expert_action())
            step_counts[key] = expert.steps
        return step_counts[key]


class ChoresObjectNavBody(ChoresBody, ObjectNavBody):
    """CHORES ObjectNav: an object of the goal category must be visible and within range."""

    def __init__(self, stage: SceneInstance, episode: Episode, start: Pose) -> None:
        super().__init__(stage, episode, start)
        self.max_steps = chores.MAX_STEPS
        self._goal_visibility = stage.get_goal_visibility(self.goal)

    @override
    def is_goal_satisfied(self) -> bool:
        return self._goal_visibility.is_visible(self.pose)

    @override
    def compute_distance_to_goal(self) -> float:
        return self.stage.get_distance_to_goal(self.goal, self.pose)

    @override
    def _compute_task_metrics(self, success: bool) -> dict[str, float]:
        return {
            "spl": success
            * compute_path_efficiency(self.stage.get_distance_to_goal(self.goal, self.start), self.travelled)
        }

    @override
    def expert_action(self) -> str:
        action = self.towards(
            self.stage.distances(("good views", self.goal), lambda: self._goal_visibility.clear_view_mask)
        )
        if action != "stop":
            return action
        bearing = self.pose.bearing_of(self._goal_visibility.get_look_at_point(self.pose))
        if abs(bearing) <= _MAX_GOAL_BEARING:
            return "stop"
        if not self.manipulation.arm.is_stowed:
            return self._select_stow_action()
        return "left" if bearing > 0 else "right"


class FetchBody(ChoresBody):
    """CHORES Fetch: the gripper must hold an object of the goal category."""

    max_steps = chores.MAX_STEPS

    def __init__(self, stage: SceneInstance, episode: Episode, start: Pose) -> None:
        super().__init__(stage, episode, start)
        self._initial_positions = self._get_object_positions()
        if not self._initial_positions:
            raise InputError(f"Episode {episode.id} asks for {episode.goal!r}, but its details.objects has none.")
        if stage.get_distance_to_grasp(self._initial_positions, start) == math.inf:
            raise InputError(f"In episode {episode.id}, the arm cannot reach any {episode.goal}.")

    @override
    def targets(self) -> list[Point]:
        objects = self.manipulation.free_objects + self.manipulation.get_held_objects(self.pose)
        return [item.position[::2] for item in objects if item.kind == self.goal]

    def _get_object_positions(self) -> tuple[Vector, ...]:
        return tuple(item.position for item in self.manipulation.free_objects if item.kind == self.goal)

    @override
    def is_goal_satisfied(self) -> bool:
        return self.manipulation.held_object is not None and self.manipulation.held_object.kind == self.goal

    @override
    def compute_distance_to_goal(self) -> float:
        remaining = (
            0.0
            if self.is_goal_satisfied()
            else self.stage.get_distance_to_grasp(self._get_object_positions(), self.pose)
        )
        dropped_out_of_reach = remaining == math.inf
        return math.dist(self.pose[:2], self.goal_point()) if dropped_out_of_reach else remaining

    @override
    def _compute_task_metrics(self, success: bool) -> dict[str, float]:
        shortest = self.stage.get_distance_to_grasp(self._initial_positions, self.start)
        return {"spl": success * compute_path_efficiency(shortest, self.travelled)}

    @override
    def expert_action(self) -> str:
        if self.manipulation.held_object:
            return "stop" if self.is_goal_satisfied() else "release"
        # Grasp only when the gripper is inside the object's bounding box, which leaves `GRASP_RADIUS` as a margin.
        touched = self.manipulation.find_graspable_object(self.pose, 0.0)
        if touched and touched.kind == self.goal:
            return "pick_up"
        positions = self._get_object_positions()
        action = self.towards(self.stage.get_grasp_distances(positions))
        if action != "stop":
            return action
        cell = self.stage.navigation_grid.get_pose_cell(self.pose)
        for position in positions:
            if self.stage.get_grasp_mask(position)[cell]:
                arm_action = select_grasp_action(self.pose, self.manipulation.arm, compute_grasp_point(position))
                if arm_action is None:
                    return "pick_up"
                return arm_action if self.has_effect(arm_action) else self._select_stow_action()
        return "stop"


class RoomVisitBody(ChoresBody):
    """CHORES RoomVisit: the agent must call `mark_room` in every room."""

    max_steps = roomvisit.MAX_STEPS

    def __init__(self, stage: SceneInstance, episode: Episode, start: Pose) -> None:
        super().__init__(stage, episode, start)
        if not stage.count_visitable_rooms():
            raise InputError(
                f"Episode {episode.id} is RoomVisit, but {episode.scene} {stage.rooms.unavailable_reason}."
            )
        self.unmarked_rooms = list(range(len(stage.scene.rooms)))
        self._current_room = stage.rooms.at(start)
        self._last_mark_step = 0

    @override
    def step(self, action: str) -> None:
        super().step(action)
        room = self.stage.rooms.at(self.pose)
        if room is not None:  # A doorway counts as the previous room.
            self._current_room = room
        if action == "mark_room" and self._current_room in self.unmarked_rooms:
            self.unmarked_rooms.remove(self._current_room)
            self._last_mark_step = self.steps

    @override
    def targets(self) -> list[Point]:
        centers = self.stage.rooms.centres
        return [centers[room] for room in self.unmarked_rooms] or centers

    @override
    def is_goal_satisfied(self) -> bool:
        return not self.unmarked_rooms

    @override
    def compute_distance_to_goal(self) -> float:
        return self._get_distance_at(self._get_unmarked_room_distances(), self.pose) if self.unmarked_rooms else 0.0

    @override
    def _compute_task_metrics(self, success: bool) -> dict[str, float]:
        return {"rooms_marked": 1 - len(self.unmarked_rooms) / len(self.stage.scene.rooms)}

    @override
    def expert_action(self) -> str:
        if not self.unmarked_rooms:
            return "stop"
        action = self.towards(self._get_unmarked_room_distances(), first_step=self._last_mark_step)
        return "mark_room" if action == "stop" else action

    def _get_unmarked_room_distances(self) -> np.ndarray:
        """Returns the distance field to the interior of the nearest unmarked room."""
        return self.stage.get_room_distances(tuple(self.unmarked_rooms))
