"""The results that searches learn from. Which ones a search gets depends only on its episode's index."""

from collections.abc import Iterable, Mapping

from navstress.attacks.base import BaseAttack
from navstress.core.search_rules import SampledEpisode
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.store import ResultStore


class SearchHistory:
    """The results of the attacks that learn across episodes.

    Args:
        attacks: The attacks of one agent on one task, by their ID in `store`.
        store: The run's store.
    """

    def __init__(self, attacks: Mapping[int, BaseAttack | None], store: ResultStore) -> None:
        self._attacks = attacks
        self._store = store
        self._results: dict[int, dict[int, EpisodeResult]] = {attack_id: {} for attack_id in attacks}

    def get_length(self, attack_id: int, episode_index: int) -> int:
        """Returns the number of episodes, from the first, that must have a result before that search starts."""
        attack = self._attacks[attack_id]
        return attack.get_history_length(episode_index) if attack else 0

    def find_missing_results(self, keys: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
        """Loads what the searches of `keys` learn from, and returns the rest. A key is (episode index, attack ID)."""
        lengths = dict.fromkeys(self._attacks, 0)
        for episode_index, attack_id in keys:
            lengths[attack_id] = max(lengths[attack_id], self.get_length(attack_id, episode_index))
        missing_keys = []
        for attack_id, length in lengths.items():
            for result in self._store.load_episode_results(attack_id) if length else ():
                self.add_result(attack_id, result)
            missing_keys += [(index, attack_id) for index in range(length) if index not in self._results[attack_id]]
        return missing_keys

    def add_result(self, attack_id: int, result: EpisodeResult) -> None:
        """Keeps `result` for later searches."""
        self._results[attack_id][result.episode.number] = result

    def select_episodes(self, attack_id: int, episode_index: int) -> tuple[int, ...] | None:
        """Returns the indices of the episodes that a search learns from, or None while one of them is running.

        An error has no samples. A search that is evaluated again keeps its episodes, even if an error has been retried.
        """
        results = self._results[attack_id]
        indices = range(self.get_length(attack_id, episode_index))
        if not all(index in results for index in indices):
            return None
        if indices and episode_index in results:
            return results[episode_index].learned_from
        return tuple(index for index in indices if not results[index].error)

    def get_samples(self, attack_id: int, indices: Iterable[int]) -> list[SampledEpisode]:
        """Returns the samples of the episodes at `indices`."""
        results = self._results[attack_id]
        return [SampledEpisode(results[index].light_survey, results[index].samples) for index in indices]
