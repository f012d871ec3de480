"""The public function `count_work`, which estimates a run's cost without building an agent."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, TypedDict, get_args

from navstress.attacks.regression import RegressionAttack
from navstress.components.registry import TASKS
from navstress.components.task_registry import get_task_specs
from navstress.core.contracts import Capability
from navstress.core.everyday_records import RoomLight
from navstress.core.records import Conditions, Decal, Episode, Pose, Rollout
from navstress.core.redacted_output import redact_output
from navstress.core.search_rules import InapplicableAttackError
from navstress.core.seeding import create_rng
from navstress.evaluation.episode_result import FULL_TRIAL_COUNT, ConfirmationSettings
from navstress.evaluation.evaluator import evaluate_episode
from navstress.evaluation.search_runner import dry_run_search
from navstress.evaluation.sham import looks_ahead
from navstress.runner.execution_options import get_shard_indices
from navstress.runner.plan import AgentTaskPlan, AttackPlan
from navstress.runner.planner import plan_run

_TYPICAL_STEPS = 80
_POSES = tuple(Pose(0, step / 4, 0) for step in range(_TYPICAL_STEPS + 1))
_SUCCESSFUL_ROLLOUT = Rollout(
    True,
    ("forward",) * _TYPICAL_STEPS,
    _POSES,
    (1.0,),
    lamps_on=(True,) * _TYPICAL_STEPS,
    lamps_overhead=("lamp",) * len(_POSES),
    light_survey=(RoomLight("room", {"lamp": 1e5}, sky_factor=1e4, window_azimuths_deg=(0.0,)),),  # Meets any min_lux.
)
_PLACEHOLDER_EPISODE = Episode("", "", "", "", Pose(0, 0, 0))


class WorkEstimate(TypedDict):
    """The cost of one row of a run.

    Attributes:
        agent: The agent's name.
        task: The task's name.
        attack: The attack's name, or "clean".
        variant: The attack's settings that differ from their defaults.
        episodes: The number of episodes.
        rollouts: The number of rollouts if none fails.
        most_rollouts: An upper bound on the rollouts.
        most_steps: An upper bound on the calls to the agent.
    """

    agent: str
    task: str
    attack: str
    variant: str
    episodes: int
    rollouts: int
    most_rollouts: int
    most_steps: int


class _DryRunContext:
    """A `PreparationContext` that optimizes nothing."""

    capabilities = frozenset(get_args(Capability))

    def create_decal(self, settings: Any, episode: Episode, is_control: bool) -> Decal:
        return Decal("", ())


def _count_successful_rollouts(attack: Any, controls: ConfirmationSettings, episode: Episode) -> int:
    """Returns the rollouts, other than the clean one, that the evaluator requests if each of them succeeds."""
    evaluation = evaluate_episode(episode, attack, controls.model_copy(update={"search_steps": None}), seed=0)
    specs = next(evaluation)
    rollout_count = 0
    with contextlib.suppress(StopIteration):
        while True:
            specs = evaluation.send([_SUCCESSFUL_ROLLOUT] * len(specs))
            rollout_count += len(specs)
    return rollout_count


def estimate_rollout_counts(attack: Any, controls: ConfirmationSettings) -> tuple[float, int]:
    """Counts an attack's rollouts on one episode, other than the clean one.

    Args:
        attack: A prepared `BaseAttack`.
        controls: The numbers of retests and held-out trials.

    Returns:
        The mean count over episodes if no rollout fails, and an upper bound.
    """
    proposals: list[Conditions] = []

    def record_proposal(conditions: Conditions) -> Rollout:
        proposals.append(conditions)
        return _SUCCESSFUL_ROLLOUT

    with contextlib.suppress(InapplicableAttackError):
        dry_run_search(attack.search(create_rng("count")), record_proposal)
    lookahead_count = sum(map(looks_ahead, proposals))
    max_proposals = max(len(proposals), attack.most_tries)
    max_trials = FULL_TRIAL_COUNT if controls.trials is None else controls.trials
    # Each lookahead has a sham control, which is retested and tried like a finding, and an audit of the agent's forks.
    audit_count = lookahead_count * (16 + controls.max_retests) + (10 + max_trials if lookahead_count else 0)
    clean_trial_count = max(max_trials, max_proposals if controls.chance else 0)
    max_count = max_proposals * (1 + controls.max_retests) + audit_count + max_trials + clean_trial_count

    # Only a fraction of the episodes runs all its chance trials.
    fraction = controls.chance_fraction
    full_count, partial_count = (
        _count_successful_rollouts(attack, controls.model_copy(update={"chance_fraction": value}), _PLACEHOLDER_EPISODE)
        for value in (1, 0)
    )
    return fraction * full_count + (1 - fraction) * partial_count, max_count


def _get_step_limit(plan: AgentTaskPlan) -> int:
    """Returns the built-in world's limit for the selected robot, or else for the task's default robot."""
    task_specs = get_task_specs(plan.task if plan.task in TASKS else "objectnav")
    default_spec = next(iter(task_specs.values()))
    return task_specs.get(plan.worker_spec.robot or "", default_spec).max_steps


def _estimate_row(plan: AgentTaskPlan, attack_plan: AttackPlan, indices: range) -> WorkEstimate:
    attack, episode_count = attack_plan.attack, len(indices)
    typical_count, max_count = 1.0, 1
    if attack:
        episodes = plan.file_episodes[:1] or [_PLACEHOLDER_EPISODE]
        if isinstance(attack, RegressionAttack) and indices:  # Only its proposals differ in number between episodes.
            episodes = [plan.file_episodes[index] for index in indices]
        counts = [
            estimate_rollout_counts(attack.prepare(_DryRunContext(), episode), plan.suite.controls)
            for episode in episodes
        ]
        typical_count, max_count = fmean(typical for typical, _ in counts), max(bound for _, bound in counts)
    max_calls_per_act = 2 if attack and "fork" in attack.needs else 1
    return WorkEstimate(
        agent=plan.label,
        task=plan.task,
        attack=attack_plan.name,
        variant=attack_plan.variant,
        episodes=episode_count,
        rollouts=round(episode_count * typical_count),
        most_rollouts=episode_count * max_count,
        most_steps=episode_count * max_count * max_calls_per_act * _get_step_limit(plan),
    )


def count_max_steps_per_episode(plan: AgentTaskPlan) -> int:
    """Returns an upper bound on the agent steps of one episode under all the attacks of `plan`."""
    return sum(_estimate_row(plan, attack_plan, range(1))["most_steps"] for attack_plan in plan.attack_plans)


@redact_output()
def count_work(
    suite: str | Path | None = None,
    *,
    agent: object = None,
    world: str | Path | None = None,
    task: str | None = None,
    attacks: Sequence[str] | None = None,
    episodes: int | None = None,
    episode_file: str | Path | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    shard: str | None = None,
) -> list[WorkEstimate]:
    """Validates a run and counts its rollouts, without building or calling an agent.

    The arguments are those of `run`.

    Returns:
        One estimate for each row. Attacks share rollouts, so a run needs fewer than their sum.
    """
    plans = plan_run(
        suite,
        agent,
        settings,
        world=world,
        tasks=task,
        attacks=attacks,
        episodes=episodes,
        episode_file=episode_file,
        seed=seed,
    )
    return [
        _estimate_row(plan, attack_plan, get_shard_indices(plan.episode_count, shard))
        for plan in plans
        for attack_plan in plan.attack_plans
    ]
