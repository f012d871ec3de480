"""The settings that let a run skip redundant work, and the probe for whether an agent is deterministic."""

from collections.abc import Sequence

from pydantic import Field

from navstress.core.records import Episode, RolloutSpec
from navstress.evaluation.rollout_cache import EvaluationCoroutine
from navstress.utils.settings import Settings

DETERMINISM_PROBE_EPISODES = 2
NONDETERMINISM_NOTE = (
    "It did not repeat itself from the same seed, so no search reused a rollout. `navstress check` may find the cause."
)
"""Stored runs mark a nondeterministic agent with this exact text."""


class CacheSettings(Settings):
    """The `savings.*` settings, all of which are enabled by default.

    Attributes:
        rollouts: Whether a search reuses the stored rollout of conditions that have already run.
        casts_mb: The size in MB of each worker's cache of ray casts, which rollouts in the built-in world share.
        lanes: An upper limit on the batch size, in addition to those of the world and the agent.
    """

    rollouts: bool = True
    casts_mb: float = Field(400, ge=0)
    lanes: int | None = Field(None, ge=1)


def probe_determinism(episodes: Sequence[Episode]) -> EvaluationCoroutine[bool]:
    """Returns whether two rollouts of each of `episodes` from one seed take the same actions, ignoring errors."""
    rollouts = yield [RolloutSpec(episode, repeat=label) for episode in episodes for label in ("", "probe")]
    pairs = zip(rollouts[::2], rollouts[1::2], strict=True)
    return all(first.error or second.error or first.actions == second.actions for first, second in pairs)
