"""The work that a command has done for one agent on one task."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from navstress.evaluation.episode_result import EpisodeResult


@dataclass
class PlanUsage:
    """The work that one `PlanExecutor` has done, from which a pilot extrapolates.

    Attributes:
        pending_count: The number of episodes in the shard that lacked a result at the start.
        missing_counts: The number of results that it set out to compute, by episode index.
        results: The results that it has computed, by episode index and attack ID.
        steps_by_episode: The agent steps of its rollouts, by episode ID.
        seconds: Its duration, without the time to start the executor.
        batch_size: The number of rollouts that one worker advances together.
        is_deterministic: Whether the agent repeats itself, as far as is known.
    """

    pending_count: int = 0
    missing_counts: Counter[int] = field(default_factory=Counter)
    results: dict[int, dict[int, EpisodeResult]] = field(default_factory=lambda: defaultdict(dict))
    steps_by_episode: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    batch_size: int = 1
    is_deterministic: bool = True

    @property
    def complete_results(self) -> list[dict[int, EpisodeResult]]:
        """The values of `results` for the episodes that lack no result any more."""
        return [results for index, results in self.results.items() if len(results) == self.missing_counts[index]]

    @property
    def is_interrupted(self) -> bool:
        """Whether a limit left some of the results in `missing_counts` pending."""
        return len(self.complete_results) < len(self.missing_counts)
