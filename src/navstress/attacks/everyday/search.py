"""`everyday`: a Bayesian search of the envelope, which learns across episodes and shrinks each finding.

It was tuned on training scenes. Unlike other searches, it returns no finding if no failure repeats.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self, override

import numpy as np
from pydantic import Field, PrivateAttr

from navstress.attacks.everyday.envelope import SceneEnvelope
from navstress.attacks.everyday.factors import FactorValues
from navstress.attacks.everyday.settings import EnvelopeSettings
from navstress.attacks.everyday.shrinking import Shrinker
from navstress.attacks.everyday.surrogate import EpisodeModel, PriorModel
from navstress.attacks.lighting.search_utils import SearchCoroutine, evaluate_conditions, request_clean_rollout
from navstress.core.contracts import Search
from navstress.core.records import Conditions, Rollout
from navstress.core.search_rules import EnvelopeSample, InapplicableAttackError, SampledEpisode, SearchRules

_POOL_SIZE = 16
_REFINEMENT_COUNT = 3
"""The generations in which a (1 + `_POOL_SIZE`) evolution strategy maximizes the acquisition function."""
_FACTOR_PENALTY = 0.005
"""Subtracted from the acquisition function for each factor, since removing a needless one costs rollouts."""
_EXPLORATION_PERIOD = 4
_EXPLORATION_WEIGHTS = (0.3, 3.0)
"""The weight of the model's deviation in most tries, and in every `_EXPLORATION_PERIOD`th."""
_MUTATION_RATE = 0.3
_SHRINKING_RETESTS = 1
"""The further retests of a subset, since selecting among many subsets favors one that fails only sometimes."""
_FIRST_BLOCK_SIZE = 4
_MAX_SHRINKING_TRIES = 40
_fit_prior = functools.lru_cache(4)(PriorModel)
"""The episodes of a block share one history."""


class _Candidate(NamedTuple):
    """A point of the unit cube, and what it decodes to."""

    point: np.ndarray
    values: FactorValues
    conditions: Conditions


class _EpisodeSearch:
    """The search of one episode, which has the successful `clean_rollout`."""

    def __init__(self, attack: EverydayAttack, prior: PriorModel, clean_rollout: Rollout) -> None:
        self._attack = attack
        self._clean_steps = max(clean_rollout.steps, 1)
        self._baseline = attack.search_rules.baseline
        rooms = [room for room in clean_rollout.light_survey if room.path_fraction]
        self._envelope = SceneEnvelope(attack, clean_rollout.light_survey, lit_rooms=rooms)
        self._model = EpisodeModel(prior, rooms, self._baseline)
        self._tried = {self._baseline}
        self._has_lit_candidate = False
        self._unrepeated_count = 0
        self._subset_outcomes: dict[tuple[Conditions, bool], bool] = {}

    def _test_conditions(self, conditions: Conditions, retest_count: int) -> SearchCoroutine[bool]:
        """Returns whether trial 0 fails, and so do at least `retest_count` retests."""
        rollout = yield from evaluate_conditions(conditions)
        sample = EnvelopeSample(conditions, rollout.success, rollout.steps / self._clean_steps)
        has_failed = not rollout.success
        if has_failed and retest_count:
            # Each failure that did not repeat shows that the agent is unreliable here, so this needs more evidence.
            retest_count += self._unrepeated_count
            has_failed = not (yield from evaluate_conditions(conditions, retest_count)).success
            self._unrepeated_count += not has_failed
            sample = replace(sample, has_successful_retest=not has_failed)
        self._model.add_sample(sample)
        return has_failed

    def _test_subset(self, values: FactorValues, is_retested: bool) -> SearchCoroutine[bool]:
        conditions = self._envelope.create_conditions(values)
        outcomes = self._subset_outcomes
        is_testable = conditions != self._baseline and self._envelope.is_lit(conditions)
        if is_testable and (conditions, is_retested) not in outcomes and len(outcomes) < _MAX_SHRINKING_TRIES:
            retest_count = self._attack.retests + _SHRINKING_RETESTS if is_retested else 0
            outcomes[conditions, is_retested] = yield from self._test_conditions(conditions, retest_count)
        return outcomes.get((conditions, is_retested), False)

    def _select_candidate(self, points: Iterable[np.ndarray], exploration: float) -> _Candidate | None:
        """Returns the best of the `points` that are lit enough and untried, or None."""
        candidates = []
        for point in points:
            values = self._envelope.decode_point(point)
            conditions = self._envelope.create_conditions(values)
            if self._envelope.is_lit(conditions):
                self._has_lit_candidate = True
                if conditions not in self._tried:
                    candidates.append(_Candidate(point, values, conditions))
        if not candidates:
            return None
        encodings = self._model.encode_conditions([candidate.conditions for candidate in candidates])
        penalties = _FACTOR_PENALTY * np.array([len(candidate.values) for candidate in candidates])
        return candidates[int((self._model.predict_scores(encodings, exploration) - penalties).argmax())]

    def _refine_candidate(self, candidate: _Candidate, rng: np.random.Generator) -> _Candidate:
        """Returns the best of `candidate` and its mutants, of which half move to the ends of the ranges."""
        for _ in range(_REFINEMENT_COUNT):
            points = rng.random((_POOL_SIZE, len(candidate.point)))
            points[::2] = self._envelope.snap_to_corners(points[::2])
            mutants = np.where(rng.random(points.shape) < _MUTATION_RATE, points, candidate.point)
            candidate = self._select_candidate([candidate.point, *mutants], _EXPLORATION_WEIGHTS[0]) or candidate
        return candidate

    def run(self, rng: np.random.Generator) -> SearchCoroutine[Conditions | None]:
        """Returns the finding, or None."""
        attack = self._attack
        pools = np.split(self._envelope.sample_points(attack.rollouts * _POOL_SIZE, rng), attack.rollouts)
        for index, points in enumerate(pools, start=1):
            is_exploring = index % _EXPLORATION_PERIOD == 0
            if is_exploring:  # A fault may lie in a narrow band at the end of a range, such as below 2,500 K.
                points = self._envelope.snap_to_corners(points)
            candidate = self._select_candidate(points, _EXPLORATION_WEIGHTS[is_exploring])
            if candidate is None:
                continue
            if not is_exploring:
                candidate = self._refine_candidate(candidate, rng)
            self._tried.add(candidate.conditions)
            if (yield from self._test_conditions(candidate.conditions, attack.retests)):
                values = candidate.values
                if attack.shrink:
                    values = yield from Shrinker(self._envelope, self._model, self._test_subset).shrink(values)
                return self._envelope.create_conditions(values)
        if not self._has_lit_candidate:
            raise InapplicableAttackError(
                f"No conditions within the ranges give every room on the path min_lux ({attack.min_lux:g})."
            )
        return None


class EverydayAttack(EnvelopeSettings):
    """Tries the conditions with the highest upper confidence bound, until a failure repeats.

    Episodes form blocks by index: 0 to 3, 4 to 7, 8 to 15, and so on. Each learns from all earlier blocks, so that the
    results depend on neither scheduling nor resumption.

    Attributes:
        rollouts: The largest number of conditions to try on an episode, without retests and shrinking.
        retests: The retests that a failure must also fail. Each failure in the episode that does not repeat adds one.
        shrink: Whether to reduce each finding to the fewest factors that still fail.
        learning_episodes: The number of episodes, from the first, that later ones learn from. 0 turns that off.
    """

    rollouts: int = Field(16, ge=1, le=2000)
    retests: int = Field(2, ge=1, le=1000)
    shrink: bool = True
    learning_episodes: int = Field(32, ge=0, le=256)

    _prior: PriorModel = PrivateAttr(PriorModel())

    @property
    @override
    def search_rules(self) -> SearchRules:
        return super().search_rules._replace(selects_finding=True)

    @property
    @override
    def most_tries(self) -> int:
        return 2 * (self.rollouts + self.shrink * _MAX_SHRINKING_TRIES)  # A failure is proposed again for its retests.

    @override
    def get_history_length(self, episode_index: int) -> int:
        block_start = 1 << episode_index.bit_length() >> 1
        if episode_index >= self.learning_episodes:
            return self.learning_episodes
        return block_start if block_start >= _FIRST_BLOCK_SIZE else 0

    @override
    def learn_from(self, history: Sequence[SampledEpisode]) -> Self:
        attack = self.model_copy()
        attack._prior = _fit_prior(tuple(history))
        return attack

    def search(self, rng: np.random.Generator) -> Search:
        """Returns the shrunk conditions of the first failure that repeats, or None."""
        clean_rollout = yield from request_clean_rollout(self.search_rules.baseline)
        return (yield from _EpisodeSearch(self, self._prior, clean_rollout).run(rng))
