"""Shared rules of the CHORES benchmark, and its ObjectNav task, for the Stretch robot."""

import functools

from navstress.tasks import objectnav

MAX_STEPS = 600
"""Step limit of ObjectNav and Fetch."""
VISIBILITY_DISTANCE = 2.0
"""`stop` succeeds in ObjectNav if the forward camera sees a goal object within this horizontal distance, in meters."""
MIN_PATH_LENGTH = 2.0


def compute_sel(success: bool, expert_steps: int, steps: int) -> float:
    """Returns success weighted by episode length (SEL): success * expert_steps / max(expert_steps, steps)."""
    return success * expert_steps / max(expert_steps, steps, 1)


sample_objectnav_episode = functools.partial(objectnav.sample_episode, min_path=MIN_PATH_LENGTH)
