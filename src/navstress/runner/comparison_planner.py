"""Turns a suite with two agents into the plans and the design of a sequential comparison."""

import math
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, cast

from navstress.attacks.base import BaseAttack
from navstress.config.suite import Suite
from navstress.config.suite_loader import read_suite
from navstress.core.errors import InputError
from navstress.core.records import Conditions, Episode, Pose
from navstress.core.seeding import create_rng
from navstress.evaluation.envelope_factors import SAMPLING_ATTACK
from navstress.evaluation.paired_outcomes import MARGIN_ATTACKS, NOMINAL_LEVEL, compute_margin_levels
from navstress.evaluation.search_runner import dry_run_search
from navstress.evaluation.sequential_bounds import BLOCK_SIZE_KEY
from navstress.evaluation.sequential_comparison import ComparisonDesign, RowDesign
from navstress.evaluation.sham import looks_ahead
from navstress.runner.plan import AgentTaskPlan, AttackPlan
from navstress.runner.planner import plan_suite
from navstress.tasks.episodes import get_default_scenes

DEFAULT_MAX_EPISODES = 1500
_MIN_BLOCK_SIZE = 50
_FIXED_SETTINGS = {"controls.trials": 0, "controls.confirmations": 0, "controls.chance": False, "gates": []}
"""The gate reads only trial 0. A suite's own gates assume a fixed number of episodes."""


class _AgentDependenceError(Exception):
    """An attack has read something that depends on the agent."""


class _UnreadableObject:
    """Stands in for a rollout or a `PreparationContext`, to detect an attack that uses one."""

    def __getattr__(self, name: str) -> NoReturn:
        raise _AgentDependenceError(name)


def _list_fixed_conditions(attack: BaseAttack) -> list[Conditions] | None:
    """Returns what `attack` proposes on a placeholder episode, or None if that depends on the agent."""
    unreadable = cast(Any, _UnreadableObject())
    try:
        prepared_attack = attack.prepare(unreadable, Episode("", "", "", "", Pose(0, 0, 0)))
        proposals = list(dry_run_search(prepared_attack.search(create_rng("compare")), lambda _: unreadable))
    except _AgentDependenceError:
        return None
    return None if any(map(looks_ahead, proposals)) else proposals


def _get_levels(attack_plan: AttackPlan) -> list[float | None]:
    if attack_plan.attack is None or attack_plan.name == SAMPLING_ATTACK:  # Its samples give its factor ranges.
        return [None]
    if attack_plan.name in MARGIN_ATTACKS:
        return [*compute_margin_levels(attack_plan.settings)]
    proposals = _list_fixed_conditions(attack_plan.attack)
    if proposals is None:
        raise InputError(
            f"The conditions of {attack_plan.name} depend on the agent, and a comparison needs common conditions. "
            f"Run {attack_plan.name} once with `navstress run --out DIR`, and compare on its findings with "
            'attacks = ["regression"] and regression.run = "DIR". sweep, margin, everyday-random and the corruptions '
            "also work."
        )
    levels = sorted({conditions.level for conditions in proposals} - {NOMINAL_LEVEL})
    return [*levels] if attack_plan.attack.is_sweep and levels else [None]


def _get_block_size(suite: Suite) -> int:
    """Returns a size with which no procedural scene spans two blocks."""
    if not suite.uses_split_episodes or "regression" in suite.attacks:
        return _MIN_BLOCK_SIZE
    cycle_size = suite.world.episodes_per_home * len(get_default_scenes(suite.world.split))
    return cycle_size * math.ceil(_MIN_BLOCK_SIZE / cycle_size)


def _adapt_plan(plan: AgentTaskPlan, block_size: int) -> AgentTaskPlan:
    suite = plan.suite
    if "episodes" not in suite.model_fields_set and not plan.file_episodes:
        suite = suite.model_copy(update={"episodes": DEFAULT_MAX_EPISODES})
    return replace(plan, suite=suite, identity={**plan.identity, BLOCK_SIZE_KEY: block_size})


def plan_comparison(
    suite: str | Path, max_drop: float, settings: Mapping[str, Any]
) -> tuple[list[AgentTaskPlan], ComparisonDesign]:
    """Plans a sequential comparison of a suite's two agents.

    Args:
        suite: A suite file, or the name of a built-in suite.
        max_drop: The largest drop in success that passes, as a fraction.
        settings: Overrides, under dotted keys.

    Returns:
        The plans, each with the most episodes that it may run, and the design.

    Raises:
        InputError: If the suite is invalid, lacks exactly two agents, or has an attack that depends on the agent.
    """
    table = read_suite(suite)
    if table.get("gates"):
        print("The suite's gates are not evaluated in a comparison. `navstress run` evaluates them.", file=sys.stderr)
    plans = plan_suite(table, {**settings, **_FIXED_SETTINGS})
    labels = list(dict.fromkeys(plan.label for plan in plans))
    if len(labels) != 2:
        raise InputError(
            f"A comparison needs two agents with different names, baseline first, and {suite} has {len(labels)}: "
            f"{', '.join(labels)}. List them as [[agents]], each with a `spec` and a `name`."
        )
    for key in ("world", "camera", "seed"):
        if any(getattr(plan.suite, key) != getattr(plans[0].suite, key) for plan in plans):
            raise InputError(f"Both agents of a comparison need the same {key}, so the matrix must not vary it.")
    block_size = _get_block_size(plans[0].suite)
    plans = [_adapt_plan(plan, block_size) for plan in plans]
    rows = [
        RowDesign(
            task=plan.task,
            attack=attack_plan.name,
            variant=attack_plan.variant,
            settings=dict(attack_plan.settings),
            levels=_get_levels(attack_plan),
            episodes=plan.episode_count,
        )
        for plan in plans
        if plan.label == labels[0]
        for attack_plan in plan.attack_plans
    ]
    design = ComparisonDesign(
        baseline=labels[0], candidate=labels[1], max_drop=max_drop, block_size=block_size, rows=rows
    )
    return plans, design
