"""Base classes of attacks. An attack is a table of validated settings with a `search` method."""

import re
from collections.abc import Collection, Sequence
from typing import Annotated, Any, ClassVar, Protocol, Self, cast

from pydantic import BeforeValidator, Field, model_validator

from navstress.core.contracts import Attack, Capability
from navstress.core.errors import InputError
from navstress.core.records import Conditions, Decal, Episode, Rollout
from navstress.core.search_rules import SampledEpisode, SearchRules
from navstress.utils.settings import Settings

MAX_LEVEL = 100
LightLevel = Annotated[float, Field(ge=0, le=MAX_LEVEL)]
"""A multiplier of the lamps' nominal output."""
NameList = Annotated[
    tuple[str, ...], BeforeValidator(lambda value: re.split(r"\s*,\s*", value) if isinstance(value, str) else value)
]
"""A list of names, or one string of comma-separated names."""


class PreparationError(InputError):
    """An attack cannot be prepared for an episode. That episode's result is an error, and the run continues."""


class PreparationContext(Protocol):
    """The services that a run offers to `BaseAttack.prepare`."""

    @property
    def capabilities(self) -> frozenset[Capability]:
        """The changes of conditions that the world and the agent support."""

    def create_decal(self, settings: Any, episode: Episode, is_control: bool) -> Decal:
        """Returns the patch for an episode's scene and goal, which is optimized once and stored with the run.

        Args:
            settings: A `PatchAttack`.
            episode: The episode.
            is_control: Whether to return random noise with the patch's placement and opacity instead.

        Raises:
            PreparationError: If the detector never detects the goal.
        """


class BaseAttack(Settings):
    """Base class of attacks. The fields of a subclass are its settings, and each needs a default.

    Attributes:
        needs: The capabilities that the world and the agent must have.
        is_sweep: Whether its proposals also run on episodes that fail clean, to give a curve.
    """

    needs: ClassVar[frozenset[Capability]] = frozenset({"relight"})
    is_sweep: ClassVar[bool] = False

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest light level that it may propose. Switching the lamps off is always allowed."""
        return 1, 1

    @property
    def required_capabilities(self) -> frozenset[Capability]:
        """`needs`, and any capabilities that its settings add."""
        return self.needs

    @property
    def search_rules(self) -> SearchRules:
        """Its baseline conditions, and how its finding is selected."""
        return SearchRules()

    @property
    def most_tries(self) -> int:
        """An upper bound on its proposals, for a search that proposes more after a failure. Otherwise 0."""
        return 0

    @property
    def control_attacks(self) -> tuple[str, ...]:
        """The names of the attacks that run alongside it as controls."""
        return ()

    @property
    def network_precision(self) -> str | None:
        """The precision setting of a network that it runs, or None. A run stores the resolved value."""
        return None

    def check_goals(self, goals: Collection[str]) -> None:
        """Raises `InputError` before the run if the attack cannot apply to `goals`. An empty collection means all."""

    def check_capabilities(self, capabilities: Collection[Capability]) -> None:
        """Raises `InputError` before the run if a setting needs more than `capabilities`."""

    def describe_limits(self, clean_rollout: Rollout) -> str | None:
        """Returns a note for the report on what it cannot vary in the episode of `clean_rollout`, or None."""
        return None

    def get_history_length(self, episode_index: int) -> int:
        """Returns the number of episodes, from the first, that its search on `episode_index` learns from."""
        return 0

    def learn_from(self, history: Sequence[SampledEpisode]) -> Self:
        """Returns the prepared attack with what it learns from the episodes that `get_history_length` selects."""
        return self

    def prepare(self, context: PreparationContext, episode: Episode) -> Attack:
        """Does any work that precedes the rollouts, and returns the attack to run on `episode`.

        Args:
            context: The services of the run.
            episode: The episode that the returned attack will search.

        Raises:
            PreparationError: If the attack cannot apply to `episode`.
        """
        return cast(Attack, self)


class BoundedAttack(BaseAttack):
    """An attack with a constant light level, as in Eq. 7 of the lighting paper: l_t = l* for all t.

    Attributes:
        low: The lowest level that it may propose.
        high: The highest level that it may propose.
    """

    low: LightLevel = 0.0
    high: LightLevel = 1.5

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"low ({self.low}) must not be above high ({self.high})")
        return self

    @property
    def bounds(self) -> tuple[float, float]:
        """The settings `low` and `high`."""
        return self.low, self.high

    def make_constant_conditions(self, level: float) -> Conditions:
        """Returns conditions at `level`, clipped to the bounds and rounded so that equal levels share a rollout."""
        rounded_level = round(level, 9) + 0.0  # Adding 0.0 turns -0.0 into 0.0.
        return Conditions(min(max(rounded_level, self.low), self.high))
