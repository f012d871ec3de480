"""The CHORES RoomVisit task: call `mark_room` in every room, and then `stop`."""

import numpy as np

from navstress.core.records import Episode
from navstress.tasks.objectnav import NavigableScene, sample_start_poses

MAX_STEPS = 1000

_NAVIGATION_PHRASES = (
    "Go to all {} rooms in the house.",
    "Visit all {} rooms of this home.",
    "Explore the house, which has {} rooms.",
    "There are {} rooms here. Enter each of them.",
)
_MARKING_PHRASES = (
    "Indicate when you have seen a new room and when you are done.",
    "Mark each new room, and stop when you have marked them all.",
    "Signal in every room, then stop.",
)


def sample_episode(
    episode_id: str, scene: NavigableScene, goal: str, hide_goal: bool, rng: np.random.Generator
) -> Episode | None:
    """Samples an episode with a random start, or returns None unless `scene` has at least two visitable rooms.

    The task has no goal object, so `hide_goal` is ignored.
    """
    room_count = scene.count_visitable_rooms()
    if room_count < 2:
        return None
    instruction = f"{str(rng.choice(_NAVIGATION_PHRASES)).format(room_count)} {rng.choice(_MARKING_PHRASES)}"
    return Episode(episode_id, scene.name, goal, instruction, next(sample_start_poses(scene, rng)), task="roomvisit")
