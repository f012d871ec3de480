"""The expert that DAgger imitates, restricted to what the policy could know.

The shortest-path expert goes straight to a goal that is out of sight, which no policy can imitate. Until the policy
has seen the goal or is near it, this expert explores unvisited regions instead, while any remain.
"""

import math
from functools import lru_cache

import numpy as np
from scipy.cluster.vq import kmeans

from navstress.core.records import Vector
from navstress.core.stretch_arm import ARM_REAR_OFFSET, select_grasp_action, transform_to_world
from navstress.sim.bodies.base import ARRIVAL_TOLERANCE
from navstress.sim.bodies.chores import ChoresBody, FetchBody, RoomVisitBody
from navstress.sim.navigation.navigation_grid import CELL_SIZE
from navstress.sim.scene_instance import SceneInstance, compute_grasp_point

_GOAL_MEMORY_STEPS = 40
_NEAR_DISTANCE = 0.8
_AREA_PER_VIEWPOINT = 4.0
_MAX_CANDIDATE_REGIONS = 3
_MAX_DETOUR = 2.0
_LIFT_CLEARANCE_RANGE = (0.01, 0.07)
"""The allowed height of the hand above the grasp point, in meters."""
_LATERAL_TOLERANCE = 0.045
_REACH_RANGE = (0.45, 0.68)


@lru_cache(maxsize=8)
def _compute_viewpoint_distances(scene: SceneInstance) -> list[np.ndarray]:
    """Returns a distance field for each of enough viewpoints that every small object is visible from one."""
    grid = scene.navigation_grid
    positions = grid.get_cell_positions(grid.walkable)
    viewpoint_count = math.ceil(len(positions) * CELL_SIZE**2 / _AREA_PER_VIEWPOINT)
    viewpoints, _ = kmeans(positions[::20], viewpoint_count, 2, seed=0)
    distance_fields = []
    for viewpoint in viewpoints:
        source_mask = np.zeros_like(grid.walkable)
        source_mask[grid.get_cell_index(*scene.snap_point(viewpoint))] = True
        distance_fields.append(np.maximum(grid.compute_geodesic_distances(source_mask) - _NEAR_DISTANCE, 0))
    return distance_fields


class DaggerExpert:
    """The expert for one episode.

    Args:
        body: The robot in that episode.
    """

    def __init__(self, body: ChoresBody) -> None:
        self._body = body
        scene = body.stage
        if isinstance(body, FetchBody):
            self._region_distances = _compute_viewpoint_distances(scene)
        else:
            self._region_distances = [scene.get_room_distances((room,)) for room in range(len(scene.scene.rooms))]
        self._unvisited_distances = self._region_distances
        self._goal_known_step = -math.inf

    def select_action(self, goal_offset: Vector | None, last_action: str) -> str:
        """Returns the expert's action. Call it at every step.

        Args:
            goal_offset: Where the policy believes that it sees the goal, relative to the robot in meters, or None.
            last_action: The policy's previous action.
        """
        body = self._body
        if isinstance(body, RoomVisitBody):
            return self._select_room_visit_action(body, last_action)
        cell = body.stage.navigation_grid.get_cell_index(*body.pose[:2])
        self._unvisited_distances = [field for field in self._unvisited_distances if field[cell] >= ARRIVAL_TOLERANCE]
        if (
            body.manipulation.held_object
            or body.compute_distance_to_goal() <= _NEAR_DISTANCE
            or (goal_offset and self._is_true_sighting(goal_offset))
        ):
            self._goal_known_step = body.steps
        if self._unvisited_distances and body.steps - self._goal_known_step > _GOAL_MEMORY_STEPS:
            return self._select_exploration_action(self._unvisited_distances, last_action)
        return _select_fetch_action(body) if isinstance(body, FetchBody) else body.expert_action()

    def _select_room_visit_action(self, body: RoomVisitBody, last_action: str) -> str:
        if not body.unmarked_rooms and last_action == "mark_room":
            return "left"  # The policy registers a mark only at its next observation.
        if body.compute_distance_to_goal() > 0:
            unmarked_distances = [self._region_distances[room] for room in body.unmarked_rooms]
            return self._select_exploration_action(unmarked_distances, last_action)
        return body.expert_action()

    def _select_exploration_action(self, distance_fields: list[np.ndarray], last_action: str) -> str:
        """Prefers, among the nearest regions, the one that the policy is heading for. This prevents oscillation."""
        cell = self._body.stage.navigation_grid.get_cell_index(*self._body.pose[:2])
        nearest = sorted(distance_fields, key=lambda field: field[cell])[:_MAX_CANDIDATE_REGIONS]
        actions = [self._body.towards(field) for field in nearest if field[cell] <= nearest[0][cell] + _MAX_DETOUR]
        action = next(action for action in ("forward", last_action, actions[0]) if action in actions)
        return "left" if action == "stop" else action

    def _is_true_sighting(self, goal_offset: Vector) -> bool:
        position = transform_to_world(*self._body.pose[:3], *goal_offset[:2])
        base_tolerance = 0.3 if isinstance(self._body, FetchBody) else 1.2
        tolerance = base_tolerance + 0.2 * math.hypot(*goal_offset[:2])
        return any(math.dist(position, target) < tolerance for target in self._body.targets())


def _select_fetch_action(body: FetchBody) -> str:
    """Returns the expert's grasp, with tolerance for the policy's position errors of a few centimeters."""
    manipulation, pose, arm = body.manipulation, body.pose, body.manipulation.arm
    if manipulation.held_object:
        return body.expert_action()
    graspable_object = manipulation.find_graspable_object(pose, 0.03)
    if graspable_object and graspable_object.kind == body.goal:
        return "pick_up"
    goal_positions = (item.position for item in manipulation.free_objects if item.kind == body.goal)
    position = next((goal for goal in goal_positions if body.stage.get_distance_to_grasp((goal,), pose) == 0), None)
    if position is None:
        return body.expert_action()

    x, height, z = compute_grasp_point(position)
    distance, bearing = math.dist(pose[:2], (x, z)), pose.bearing_of((x, z))
    forward_pose = body.predict("forward")
    min_reach, max_reach = _REACH_RANGE
    should_approach = distance > max_reach and min_reach < math.dist(forward_pose[:2], (x, z)) < distance - 0.12
    if should_approach and arm.is_stowed and body.stage.get_distance_to_grasp((position,), forward_pose) == 0:
        return "forward"

    is_aligned = bearing < 0 and abs(distance * math.cos(bearing) + ARM_REAR_OFFSET) < _LATERAL_TOLERANCE
    if is_aligned:
        x, z = transform_to_world(*pose[:3], -ARM_REAR_OFFSET, distance)
    min_clearance, max_clearance = _LIFT_CLEARANCE_RANGE
    has_clearance = min_clearance <= arm.lift - height <= max_clearance
    lift = arm.lift if has_clearance else height + sum(_LIFT_CLEARANCE_RANGE) / 2
    action = select_grasp_action(pose, arm, (x, lift, z))
    return action if action and body.has_effect(action) else body.expert_action()
