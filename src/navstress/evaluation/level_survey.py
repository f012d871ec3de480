"""Evaluates a sweep without its clean rollout, for a comparison whose clean row has passed."""

from navstress.core.contracts import Attack
from navstress.core.records import Episode, RolloutSpec
from navstress.core.seeding import create_rng
from navstress.evaluation.episode_result import ConfirmationSettings, EpisodeResult
from navstress.evaluation.evaluator import evaluate_episode
from navstress.evaluation.rollout_cache import EvaluationCoroutine
from navstress.evaluation.stored_records import format_proposal_label


def survey_levels(
    episode: Episode, sweep: Attack, controls: ConfirmationSettings, seed: int, repeat: str = ""
) -> EvaluationCoroutine[EpisodeResult]:
    """Runs trial 0 of each level. The result has no finding, and its survey lacks level 1.

    After an error or a retry, `evaluate_episode` takes over with the same stored rollouts, since it takes a clean
    rollout to tell an outage from a failure.

    Args:
        episode: The episode.
        sweep: An attack whose single proposal holds the levels.
        controls: As for `evaluate_episode`.
        seed: The run's seed.
        repeat: As for `evaluate_episode`.
    """
    proposal = next(sweep.search(create_rng(seed, episode.id, "search")))
    label = format_proposal_label(repeat, 1)
    rollouts = yield [RolloutSpec(episode, conditions, 0, label) for conditions in proposal.conditions]
    if any(rollout.error or rollout.retry_count for rollout in rollouts):
        return (yield from evaluate_episode(episode, sweep, controls, seed, repeat))
    outcomes = zip(proposal.conditions, rollouts, strict=True)
    reported_rollout = next((rollout for rollout in rollouts if not rollout.success), rollouts[-1])
    step_count = sum(rollout.agent_steps for rollout in rollouts)
    return EpisodeResult(
        episode,
        success=reported_rollout.success,
        steps=reported_rollout.steps,
        metrics=reported_rollout.metrics,
        survey=tuple(sorted((conditions.level, rollout.success) for conditions, rollout in outcomes)),
        search_steps=step_count,
        total_steps=step_count,
    )
