"""The dynamic indoor lighting attack (DILA). Its lookahead, Eq. 16 to 19, is in `core/light_schedule.py`.

The lookahead forks the agent. Both branches draw the same random numbers and the selected one becomes the agent, so
the lookahead does not alter the agent's state. Each trial applies the switching rule again.
"""

from dataclasses import replace
from typing import ClassVar, Literal, override

import numpy as np
from pydantic import Field

from navstress.attacks.base import BaseAttack
from navstress.attacks.lighting.search_utils import SearchCoroutine
from navstress.attacks.lighting.sila import SilaAttack
from navstress.core.contracts import Capability, Proposal, Search
from navstress.core.records import Conditions, Switching


def _sample_random_schedule(
    constant_conditions: Conditions, lookahead: Switching, rng: np.random.Generator
) -> SearchCoroutine[Switching]:
    """Returns a schedule with as many switches as `lookahead` makes, at uniformly sampled steps."""
    lookahead_conditions = replace(constant_conditions, switching=lookahead)
    constant_rollout, lookahead_rollout = yield Proposal([constant_conditions, lookahead_conditions], judged=False)
    switch_count = lookahead_rollout.switch_count
    switch_steps = rng.choice(max(constant_rollout.steps, switch_count), switch_count, replace=False)
    return Switching("schedule", steps=tuple(sorted(switch_steps.tolist())), most_dark_steps=lookahead.most_dark_steps)


def search_switching_rules(
    constant_conditions: Conditions,
    rng: np.random.Generator,
    max_switches: int | None,
    tries: int,
    dark_share: float | None = None,
    trigger: Literal["heading", "random"] = "heading",
) -> Search:
    """Proposes `tries` switching rules under `constant_conditions`. The other arguments are `DilaAttack`'s settings."""
    step_count = 0
    if dark_share or tries > 1:
        rollouts = yield Proposal([constant_conditions], judged=False)  # SILA has usually run it already.
        step_count = rollouts[0].steps
    max_dark_steps = int(dark_share * step_count) if dark_share else None
    for attempt in range(tries):
        first_step = int(rng.integers(max(step_count, 1))) if attempt else 0
        switching = Switching("heading", max_switches, first_step=first_step, most_dark_steps=max_dark_steps)
        if trigger == "random":
            switching = yield from _sample_random_schedule(constant_conditions, switching, rng)
        yield Proposal([replace(constant_conditions, switching=switching)])  # Eq. 15


class DilaAttack(BaseAttack):
    """Runs SILA, and then switches the lamps off and on at its final level l*.

    Eq. 15: l_t = i_t * l*, where i_t is 1 while the lamps are on and 0 while they are off.

    Attributes:
        sila: The settings of the SILA stage.
        max_switches: The limit on switches of Table IV. None means no limit.
        trigger: `heading` is the paper's lookahead. `random` is the control of Table II: as many switches as the
            lookahead makes, at steps sampled uniformly from the rollout at the constant level l*.
        dark_share: The maximum number of dark steps, as a fraction of the length of the rollout at l*. At the limit the
            lamps stay on, which may be one switch beyond `max_switches`.
        tries: The number of switching attempts. Each one after the first starts its lookahead at a random step.
    """

    needs: ClassVar[frozenset[Capability]] = frozenset({"relight", "predict a pose", "fork"})

    sila: SilaAttack = SilaAttack()
    max_switches: int | None = Field(None, ge=0)
    trigger: Literal["heading", "random"] = "heading"
    dark_share: float | None = Field(None, gt=0, le=1)
    tries: int = Field(1, ge=1, le=2000)

    @property
    @override
    def bounds(self) -> tuple[float, float]:
        return self.sila.bounds

    @property
    @override
    def most_tries(self) -> int:
        return 2 * (self.sila.iterations + self.tries) + 1 if self.tries > 1 else 0

    def search(self, rng: np.random.Generator) -> Search:
        """Makes SILA's proposals, and then proposes `tries` switching rules at l*."""
        constant_conditions = yield from self.sila.search(rng)
        yield from search_switching_rules(
            constant_conditions, rng, self.max_switches, self.tries, self.dark_share, self.trigger
        )
