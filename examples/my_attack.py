"""A custom attack. It only proposes conditions: navstress runs the rollouts and confirms each failure.

navstress run --attack examples/my_attack.py:Flicker --set Flicker.longest=4 --episodes 4
"""

from pydantic import Field

from navstress import BaseAttack, Conditions, Proposal, Switching


class Flicker(BaseAttack):
    """Toggles the lamps at a fixed interval, which grows from 1 to `longest` steps until the agent fails."""

    longest: int = Field(8, ge=1)

    def search(self, rng):
        # The clean rollout gives the episode length. `judged=False` excludes it from the attack's results.
        (clean_rollout,) = yield Proposal([Conditions()], judged=False)
        for interval in range(1, self.longest + 1):
            switch_steps = tuple(range(interval, clean_rollout.steps, interval))
            yield Proposal([Conditions(switching=Switching("schedule", steps=switch_steps))])
