"""Plans shortest paths in the robot's discrete action space."""

import heapq
import math
from collections.abc import Sequence

import numba
import numpy as np

from navstress.core.records import Point, Pose
from navstress.sim.navigation.navigation_grid import find_cell, trace_motion
from navstress.sim.scene_instance import SceneInstance

_HORIZON = 1.5
_HEURISTIC_WEIGHT = 1.15
_ACTIONS = ("forward", "left", "right", "stop")
_STOP_INDEX = 3
# In meters. Habitat scores only the path length, whereas CHORES counts every action.
_HABITAT_TURN_COST = 0.03
_CHORES_TURN_COST = 0.1


@numba.njit(cache=True)
def _search_actions(
    heights: np.ndarray,
    origin: Point,
    distances: np.ndarray,
    cell_costs: np.ndarray,
    arrival: float,
    start: tuple[float, float, float, float],
    moves: tuple[float, float, float, float],
) -> list[tuple[float, float, float, float, int]]:
    """Returns (x, z, heading, y, action) for each step, in reverse. `moves` is (stride, turn, turn cost, climb)."""
    stride, turn, turn_cost, max_climb = moves
    horizon_distance = distances[find_cell(heights, origin, start[0], start[1], start[3])] - _HORIZON
    nodes = [(*start, 0.0, -1, _STOP_INDEX)]  # x, z, heading, y, cost, parent index, action from the parent
    queue = [(0.0, 0)]
    visited = {-1}  # Numba infers the element type from the placeholder.
    heading_count = round(math.tau / turn)
    while queue:
        index = heapq.heappop(queue)[1]
        x, z, heading, y, cost, parent, action = nodes[index]
        layer, i, j = find_cell(heights, origin, x, z, y)
        distance = distances[layer, i, j]
        if distance < max(arrival, horizon_distance):
            path = [(x, z, heading, y, _STOP_INDEX)][: int(distance < arrival)]
            while parent >= 0:
                x, z, heading, y, _, grandparent, parent_action = nodes[parent]
                path.append((x, z, heading, y, action))
                parent, action = grandparent, parent_action
            return path
        state = (layer * heights.shape[1] + i) * heights.shape[2] + j
        state = state * heading_count + round((heading - start[2]) / turn) % heading_count
        if state in visited:
            continue
        visited.add(state)
        free_distance, next_y = trace_motion(heights, origin, max_climb, (x, z, heading, y), stride)
        next_x, next_z = x + free_distance * math.sin(heading), z + free_distance * math.cos(heading)
        next_cell = find_cell(heights, origin, next_x, next_z, next_y)
        nodes.append((next_x, next_z, heading, next_y, cost + stride + cell_costs[next_cell], index, 0))
        nodes.append((x, z, heading + turn, y, cost + turn_cost, index, 1))
        nodes.append((x, z, heading - turn, y, cost + turn_cost, index, 2))
        for child, remaining in enumerate((distances[next_cell], distance, distance), len(nodes) - 3):
            heapq.heappush(queue, (nodes[child][4] + _HEURISTIC_WEIGHT * remaining, child))
    return [(*start, _STOP_INDEX)]


def plan_actions(stage: SceneInstance, distances: np.ndarray, arrival: float, start: Pose) -> dict[Pose, str]:
    """Plans a path that ends in `stop` or that reduces the distance to the goal by `_HORIZON`.

    The search is weighted A* over actions, with geodesic distance as the heuristic. Greedy descent of that distance
    is insufficient: with fixed turn angles and no sliding, the robot gets stuck at corners.

    Args:
        stage: The scene.
        distances: The geodesic distance of each grid cell from the goal, in meters.
        arrival: The goal is reached at less than this distance.
        start: The first pose of the path.

    Returns:
        The action at each pose of the path.
    """
    grid = stage.navigation_grid
    robot = stage.robot
    if distances[grid.get_pose_cell(start)] == math.inf:
        return {start: "stop"}
    moves = (robot.stride, robot.turn, _CHORES_TURN_COST if robot.has_arm else _HABITAT_TURN_COST, grid.max_climb)
    start_state = (float(start.x), float(start.z), float(start.heading), float(start.y))
    path = _search_actions(grid.heights, grid.origin, distances, stage.clearance_costs, arrival, start_state, moves)
    return {Pose(x, z, heading, start.pitch, y): _ACTIONS[action] for x, z, heading, y, action in path}


class PathPlanner:
    """Follows one plan to a goal, and replans at the first pose of the robot's path that the plan does not contain.

    A plan depends on the pose that it starts from. Every pose from `first_step` on is therefore processed, so that
    the action depends on the path alone and not on the steps at which it was requested.
    """

    def __init__(self, stage: SceneInstance, distances: np.ndarray, arrival: float, first_step: int) -> None:
        self._stage, self._distances, self._arrival = stage, distances, arrival
        self._step = first_step
        self._plan: dict[Pose, str] = {}

    def get_action(self, path: Sequence[Pose]) -> str:
        """Returns the action at the last pose of `path`, which must extend the path of the previous call."""
        for pose in path[self._step :]:
            if pose not in self._plan:
                self._plan = plan_actions(self._stage, self._distances, self._arrival, pose)
        self._step = len(path) - 1
        return self._plan[path[-1]]
