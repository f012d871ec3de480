"""Classifies a failed rollout, by comparing it with the successful clean rollout if there is one."""

import math
from typing import Literal

from navstress.core.records import Episode, Rollout

FailureMode = Literal[
    "passed the goal", "stopped at the wrong place", "stuck", "ran out of steps", "raised an exception"
]

# Distances are in meters. Two positions on opposite sides of a wall are further apart than `_ARRIVAL_RADIUS`.
_ARRIVAL_RADIUS = 0.45
_OVERSHOOT_DISTANCE = 1.0
_STUCK_RADIUS = 0.5
_STUCK_STEP_FRACTION = 0.25


def _has_passed_goal(failed: Rollout, clean: Rollout | None, episode: Episode) -> bool:
    if clean is None:
        return bool(failed.metrics.get("oracle_success")) and (
            failed.goal_distances[-1] > min(failed.goal_distances) + _OVERSHOOT_DISTANCE
        )
    has_arrived = bool(clean.poses) and any(
        math.dist(pose.position, clean.poses[-1].position) < _ARRIVAL_RADIUS for pose in failed.poses
    )
    has_fixed_goal = episode.task != "roomvisit"  # RoomVisit's goal moves from room to room.
    return has_arrived and has_fixed_goal and failed.goal_distances[-1] > clean.goal_distances[-1] + _OVERSHOOT_DISTANCE


def classify_failure(failed: Rollout, clean: Rollout | None, episode: Episode) -> FailureMode:
    """Returns the first failure mode that matches.

    The agent passed the goal if it came near the clean rollout's final position, and ended 1 m further from the goal.
    It is stuck if it spent the last quarter of its steps within 0.5 m of its final position.

    Args:
        failed: The rollout to classify.
        clean: The successful clean rollout of the same episode, or None if `failed` is the clean rollout. Only a
            route, whose metrics say whether the agent reached the goal, can then have passed it.
        episode: The episode of both rollouts.
    """
    if failed.error:
        return "raised an exception"
    if _has_passed_goal(failed, clean, episode):
        return "passed the goal"
    if failed.is_stopped_by_agent:
        return "stopped at the wrong place"
    final_poses = failed.poses[-1 - math.ceil(_STUCK_STEP_FRACTION * failed.steps) :]
    is_stuck = all(math.dist(pose[:2], final_poses[-1][:2]) < _STUCK_RADIUS for pose in final_poses)
    return "stuck" if is_stuck else "ran out of steps"
