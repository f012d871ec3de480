"""The controls for conditions that fork the agent and choose between its actions."""

from dataclasses import replace

from navstress.core.records import CLEAN, Conditions, Rollout, Switching


def looks_ahead(conditions: Conditions) -> bool:
    """Returns whether `conditions` fork the agent at each step."""
    return conditions.switching is not None and conditions.switching.rule == "heading"


def convert_to_schedule(conditions: Conditions, rollout: Rollout) -> Conditions:
    """Returns `conditions` with their switching rule replaced by the fixed schedule of switches in `rollout`."""
    if conditions.switching is None:
        return conditions
    schedule = Switching("schedule", steps=rollout.switch_steps, lamp=conditions.switching.lamp)
    return replace(conditions, switching=schedule)


def get_control(conditions: Conditions, baseline: Conditions = CLEAN) -> Conditions:
    """Returns the same procedure with the manipulation disabled: a sham for a lookahead, and otherwise `baseline`.

    A sham keeps the daylight of `conditions`, so that a lookahead is not credited with the daylight's effect.
    """
    if conditions.switching is None or not looks_ahead(conditions):
        return baseline
    sham = replace(conditions.switching, lamp=None, is_sham=True)
    return replace(baseline, switching=sham, daylight=conditions.daylight)
