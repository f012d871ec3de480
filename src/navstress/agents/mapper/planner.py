"""Goal localization, frontier detection and path planning on the grids of a `SemanticMap`."""

import math

import numba
import numpy as np

from navstress.agents.mapper.semantic_map import CELL_SIZE, EXPLORED, MAX_CLEARANCE, OBSTACLE, WALL

_NEIGHBOR_OFFSETS = ((1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (1, -1), (-1, 1), (-1, -1))
_FRONTIER_RADIUS_CELLS = 6
_NEIGHBORHOOD_RADIUS_CELLS = 3
_BLOCK_SIZE = 8  # cells
_MAX_TURN_PENALTY_COST = 15  # Up to this path cost, a move against the heading requires turns.
_UNREACHED_COST = 2.0**30
_BUCKET_COUNT = 32  # It exceeds the cost of any move.


@numba.njit(cache=True)
def find_goal_cells(votes: np.ndarray, label: int, min_votes: int, min_neighbors: int) -> np.ndarray:
    """Finds the cells in which a class has enough votes and wins against the other classes.

    Args:
        votes: `SemanticMap.votes`.
        label: The class's index in `votes`.
        min_votes: The minimum number of votes for the class in a cell.
        min_neighbors: The minimum number of other such cells in a cell's 7 x 7 window, which rejects isolated noise.

    Returns:
        N x 2 int64 cell indices.
    """
    label_count, row_count, column_count = votes.shape
    candidates = np.empty((row_count * column_count, 2), np.int64)
    candidate_count = 0
    for i in range(row_count):
        row_maximum = np.uint8(0)
        for j in range(column_count):
            row_maximum = max(row_maximum, votes[label, i, j])
        if row_maximum < min_votes:
            continue
        for j in range(column_count):
            vote_count = votes[label, i, j]
            # Background votes count half, because a TV occupies the same cells as its stand.
            if vote_count < min_votes or 2 * vote_count < votes[0, i, j]:
                continue
            for other_label in range(1, label_count):
                if votes[other_label, i, j] > vote_count:
                    break
            else:
                candidates[candidate_count, 0], candidates[candidate_count, 1] = i, j
                candidate_count += 1
    cells = np.empty((candidate_count, 2), np.int64)
    if not candidate_count:
        return cells
    candidate_mask = np.zeros((row_count, column_count), np.bool_)
    for index in range(candidate_count):
        candidate_mask[candidates[index, 0], candidates[index, 1]] = True
    cell_count = 0
    radius = _NEIGHBORHOOD_RADIUS_CELLS
    for index in range(candidate_count):
        i, j = candidates[index, 0], candidates[index, 1]
        neighbor_count = -1
        for window_i in range(max(i - radius, 0), min(i + radius + 1, row_count)):
            for window_j in range(max(j - radius, 0), min(j + radius + 1, column_count)):
                neighbor_count += candidate_mask[window_i, window_j]
        if neighbor_count >= min_neighbors:
            cells[cell_count, 0], cells[cell_count, 1] = i, j  # Assigning a whole row adds seconds of compile time.
            cell_count += 1
    return cells[:cell_count]


@numba.njit(cache=True)
def is_near_goal(flags: np.ndarray, goal_cells: np.ndarray, i: int, j: int, goal_radius: float) -> bool:
    """Returns whether a goal cell is within `goal_radius` of cell (i, j), with no wall in the line of sight.

    Args:
        flags: `SemanticMap.flags`.
        goal_cells: N x 2 cell indices.
        i: The cell's index along x.
        j: The cell's index along z.
        goal_radius: In meters.
    """
    for index in range(len(goal_cells)):
        di, dj = goal_cells[index, 0] - i, goal_cells[index, 1] - j
        if (di * di + dj * dj) * CELL_SIZE**2 > goal_radius**2:
            continue
        step_count = 2 * max(abs(di), abs(dj))
        for step in range(step_count - 2):
            if flags[i + round(di * step / step_count), j + round(dj * step / step_count)] & WALL:
                break
        else:
            return True
    return False


@numba.njit(cache=True, forceinline=True)
def is_unexplored(flags: np.ndarray, i: int, j: int) -> bool:
    """Returns whether cell (i, j) of `flags` lies in an unexplored region that is large enough to contain a goal."""
    if flags[i, j] & EXPLORED:
        return False
    for di, dj in _NEIGHBOR_OFFSETS:
        for radius in range(1, _FRONTIER_RADIUS_CELLS if di and dj else _FRONTIER_RADIUS_CELLS + 2):
            if flags[i + radius * di, j + radius * dj] & (EXPLORED | OBSTACLE):
                return False
    return True


@numba.njit(cache=True)
def _mark_goal_blocks(shape: tuple[int, int], goal_cells: np.ndarray, goal_radius: float) -> np.ndarray:
    """Returns a mask of square blocks of cells that covers every cell within `goal_radius` meters of a goal cell."""
    row_count, column_count = shape[0] // _BLOCK_SIZE + 1, shape[1] // _BLOCK_SIZE + 1
    block_mask = np.zeros((row_count, column_count), np.bool_)
    radius = int(goal_radius / CELL_SIZE) + 1
    for index in range(len(goal_cells)):
        i, j = goal_cells[index, 0], goal_cells[index, 1]
        for row in range(max(i - radius, 0) // _BLOCK_SIZE, min((i + radius) // _BLOCK_SIZE + 1, row_count)):
            for column in range(max(j - radius, 0) // _BLOCK_SIZE, min((j + radius) // _BLOCK_SIZE + 1, column_count)):
                block_mask[row, column] = True
    return block_mask


@numba.njit(inline="always")
def _precedes(costs: np.ndarray, cell: int, other_cell: int) -> bool:
    return costs[cell] < costs[other_cell] or (costs[cell] == costs[other_cell] and cell < other_cell)


@numba.njit(cache=True)
def _trace_path(predecessors: np.ndarray, start: int, end: int, column_count: int) -> np.ndarray:
    """Returns the M x 2 cells from the flat index `start` to `end`, given the flat index of each one's predecessor."""
    length, cell = 1, end
    while cell != start:
        length, cell = length + 1, predecessors[cell]
    path = np.empty((length, 2), np.int64)
    cell = end
    for index in range(length - 1, -1, -1):
        path[index, 0], path[index, 1] = divmod(cell, column_count)
        cell = predecessors[cell]
    return path


@numba.njit(cache=True, error_model="numpy")
def find_path(
    flags: np.ndarray,
    squared_clearance: np.ndarray,
    start: tuple[int, int],
    heading: float,
    robot_radius: float,
    goal_cells: np.ndarray,
    goal_radius: float,
) -> np.ndarray:
    """Finds the minimum-cost path to the goal with Dijkstra's algorithm.

    Unexplored cells count as free, and cells near obstacles cost more. A robot that is closer to an obstacle than
    `robot_radius` may move away from it.

    The priority queue is Dial's: bucket b lists the cells with a cost in [b, b + 1). Every move costs at least 1, so
    the cells of a bucket cannot improve one another, and need no sorting. Among equally good ends or predecessors,
    the one with the lowest (cost, flat index) is selected.

    Args:
        flags: `SemanticMap.flags`.
        squared_clearance: `SemanticMap.squared_clearance`.
        start: The robot's cell.
        heading: The robot's heading, in radians.
        robot_radius: In cells.
        goal_cells: N x 2 cell indices. If N is 0, the path ends in an unexplored region.
        goal_radius: The maximum distance from the path's end to a goal cell, in meters.

    Returns:
        M x 2 cell indices that begin with `start`. M is 0 if there is no path.
    """
    row_count, column_count = flags.shape
    border = MAX_CLEARANCE
    start_cell = start[0] * column_count + start[1]
    goal_blocks = _mark_goal_blocks(flags.shape, goal_cells, goal_radius)
    flat_clearance = squared_clearance.reshape(-1)
    unit_costs = np.empty(MAX_CLEARANCE**2 + 1)
    for value in range(len(unit_costs)):
        unit_costs[value] = 1 + 0.3 * (MAX_CLEARANCE - math.sqrt(value)) + 6 * (value < robot_radius**2)
    costs = np.full(flags.size, _UNREACHED_COST, np.float32)
    predecessors = np.empty(flags.size, np.int32)
    # Each bucket is a linked list of entries. A cell gets at most one entry from each of its neighbors.
    bucket_heads = np.full(_BUCKET_COUNT, -1, np.int32)
    entries = np.empty((len(_NEIGHBOR_OFFSETS) * flags.size, 2), np.int32)  # (cell, next entry)
    costs[start_cell] = 0
    entries[0, 0], entries[0, 1], bucket_heads[0] = start_cell, -1, 0
    entry_count, visited_count, bucket = 1, 0, 0
    while visited_count < entry_count:
        entry, bucket_heads[bucket % _BUCKET_COUNT] = bucket_heads[bucket % _BUCKET_COUNT], -1
        end_cell = -1
        while entry >= 0:
            cell, entry = entries[entry, 0], entries[entry, 1]
            visited_count += 1
            cost = costs[cell]
            i, j = divmod(cell, column_count)
            if cost < bucket or not (border < i < row_count - border - 1 and border < j < column_count - border - 1):
                continue
            if len(goal_cells):
                is_end = goal_blocks[i // _BLOCK_SIZE, j // _BLOCK_SIZE] and is_near_goal(
                    flags, goal_cells, i, j, goal_radius
                )
            else:
                is_end = is_unexplored(flags, i, j)
            if is_end and (end_cell < 0 or _precedes(costs, cell, end_cell)):
                end_cell = cell
            for move in range(len(_NEIGHBOR_OFFSETS)):
                di, dj = _NEIGHBOR_OFFSETS[move]
                neighbor = np.uint64(cell + di * column_count + dj)  # An unsigned index needs no wraparound check.
                previous_cost = costs[neighbor]
                if previous_cost <= cost:
                    continue
                next_squared_clearance = flat_clearance[neighbor]
                is_colliding = next_squared_clearance < robot_radius**2
                if is_colliding and (next_squared_clearance < flat_clearance[cell] or next_squared_clearance <= 1):
                    continue
                unit_cost = unit_costs[next_squared_clearance]
                move_length = math.sqrt(2) if di and dj else 1.0
                if cost < _MAX_TURN_PENALTY_COST:
                    heading_alignment = (di * math.sin(heading) + dj * math.cos(heading)) / move_length
                    unit_cost += 1.5 * (1 - heading_alignment)
                next_cost = np.float32(cost + unit_cost * move_length)
                if next_cost < previous_cost:
                    costs[neighbor], predecessors[neighbor] = next_cost, cell
                    if int(next_cost) < int(previous_cost):
                        head = int(next_cost) % _BUCKET_COUNT
                        entries[entry_count, 0], entries[entry_count, 1] = neighbor, bucket_heads[head]
                        bucket_heads[head] = entry_count
                        entry_count += 1
                elif next_cost == previous_cost and _precedes(costs, cell, predecessors[neighbor]):
                    predecessors[neighbor] = cell
        if end_cell >= 0:
            return _trace_path(predecessors, start_cell, end_cell, column_count)
        bucket += 1
    return np.empty((0, 2), np.int64)
