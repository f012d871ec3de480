"""Runs the conditions that another run found, with no search."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal, Self, override

import numpy as np
from pydantic import Field, PrivateAttr

from navstress.attacks.base import BaseAttack, NameList, PreparationContext
from navstress.core.contracts import Attack, Capability, Proposal, Search, get_required_capabilities
from navstress.core.records import CLEAN, Conditions, Episode
from navstress.core.search_rules import REAL_CAMERA_BASELINE, SearchRules


class RegressionAttack(BaseAttack):
    """Runs each finding of another run on the episode in which it was found. The planner loads the findings.

    Attributes:
        run: The directory of the run with the findings.
        attacks: The attacks whose findings to use, including controls such as `lamps-off`. Empty means all.
        agents: The agents whose findings to use. Empty means all.
        findings: Which findings to use, by the result of their held-out trials. One without any is unrefuted.
    """

    needs: ClassVar[frozenset[Capability]] = frozenset()

    run: str = Field("", coerce_numbers_to_str=True)
    attacks: NameList = ()
    agents: NameList = ()
    findings: Literal["unrefuted", "confirmed", "all"] = "unrefuted"

    _conditions_by_episode: Mapping[str, Sequence[Conditions]] = PrivateAttr({})
    _episode_conditions: Sequence[Conditions] = PrivateAttr(())

    def bind_findings(self, findings: Mapping[str, Sequence[Conditions]]) -> Self:
        """Returns a copy that proposes `findings`, which hold each episode's conditions in order, by its ID."""
        attack = self.model_copy()
        attack._conditions_by_episode = findings
        return attack

    @property
    @override
    def required_capabilities(self) -> frozenset[Capability]:
        return self.needs.union(
            *(
                get_required_capabilities(conditions)
                for group in self._conditions_by_episode.values()
                for conditions in group
            )
        )

    @property
    @override
    def most_tries(self) -> int:
        return max(map(len, self._conditions_by_episode.values()), default=0)

    @property
    @override
    def bounds(self) -> tuple[float, float]:
        return 0, math.inf  # The attack that found a level has already bounded it.

    @property
    @override
    def search_rules(self) -> SearchRules:
        findings = itertools.chain.from_iterable(self._conditions_by_episode.values())
        return SearchRules(REAL_CAMERA_BASELINE if any(conditions.camera for conditions in findings) else CLEAN)

    @override
    def prepare(self, context: PreparationContext, episode: Episode) -> Attack:
        attack = self.model_copy()
        attack._episode_conditions = self._conditions_by_episode.get(episode.id, ())
        return attack

    def search(self, rng: np.random.Generator) -> Search:
        """Proposes the episode's findings one at a time, so that the first reliable failure ends the search."""
        for conditions in self._episode_conditions:
            yield Proposal([conditions])
