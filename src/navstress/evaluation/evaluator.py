"""Runs one attack on one episode, with the controls that distinguish a finding from a chance failure."""

import itertools
from dataclasses import replace

from navstress.core.contracts import Attack
from navstress.core.records import CLEAN, Conditions, Episode
from navstress.core.search_rules import EnvelopeSample, InapplicableAttackError, get_search_rules
from navstress.evaluation.audits import audit_lookahead, check_agent_health, has_identical_trials
from navstress.evaluation.confirmation import run_confirmation_trials, run_held_out_trials
from navstress.evaluation.episode_result import FULL_TRIAL_COUNT, ChanceTrials, ConfirmationSettings, EpisodeResult
from navstress.evaluation.failure_modes import classify_failure
from navstress.evaluation.path_illuminance import get_path_rooms
from navstress.evaluation.rollout_cache import EvaluationCoroutine, EvaluationError, RolloutCache
from navstress.evaluation.search_runner import SearchRunner
from navstress.evaluation.sham import get_control, looks_ahead

_CHANCE_BATCH_SIZE = 5


def _get_constant_level(conditions: Conditions) -> tuple[str, float] | None:
    """Returns (lamp, level) if `conditions` change nothing else. An empty lamp name means all lamps."""
    if conditions == Conditions(conditions.level):
        return "", conditions.level
    if len(conditions.lamps) == 1 and conditions == Conditions(lamps=conditions.lamps):
        return conditions.lamps[0].lamp, conditions.lamps[0].level
    return None


class _AttackEvaluation:
    """The search of one attack on one episode, and the confirmation of its finding."""

    def __init__(self, cache: RolloutCache, attack: Attack, controls: ConfirmationSettings, seed: int) -> None:
        self._cache = cache
        self._attack = attack
        self._controls = controls
        self._search = SearchRunner(cache, attack, controls, seed)

    def _add_chance_trials(self, result: EpisodeResult, attempt_count: int) -> EvaluationCoroutine[EpisodeResult]:
        """Runs clean trials until one fails: `attempt_count` in a sample of episodes, or else the held-out ones."""
        runs_all = self._controls.runs_all_chance_trials(result.episode)
        trial_numbers = range(1, (attempt_count if runs_all else min(attempt_count, max(result.trials, 1))) + 1)
        outcomes: list[bool] = []
        for batch in itertools.batched(trial_numbers, _CHANCE_BATCH_SIZE, strict=False):
            rollouts = yield from self._cache.request_trials((self._cache.baseline, number) for number in batch)
            outcomes += [rollout.success for rollout in rollouts]
            if not all(outcomes):
                return replace(
                    result, fails_by_chance=True, chance_trials=ChanceTrials(attempt_count, outcomes.index(False))
                )
        fails_by_chance = False if len(outcomes) == attempt_count else None
        return replace(
            result, fails_by_chance=fails_by_chance, chance_trials=ChanceTrials(attempt_count, len(outcomes))
        )

    def _add_search_outcomes(self, result: EpisodeResult, final_conditions: Conditions) -> EpisodeResult:
        """Adds the first failure, or else the final rollout, and the outcome of each constant level."""
        reported_rollout = self._search.get_search_rollout(next(iter(self._search.failure_streaks), final_conditions))
        level_outcomes, failing_levels = [], []
        for conditions in self._search.search_specs:
            level = _get_constant_level(conditions)
            if level is None or conditions == CLEAN:
                continue
            level_outcomes.append((*level, self._search.get_search_rollout(conditions).success))
            if conditions in self._search.reliable_failures:
                failing_levels.append(level)
        return replace(
            result,
            success=reported_rollout.success,
            steps=reported_rollout.steps,
            metrics=reported_rollout.metrics,
            level_outcomes=tuple(sorted(level_outcomes)),
            failing_levels=tuple(sorted(failing_levels)),
        )

    def _add_confirmation(
        self, result: EpisodeResult, finding: Conditions, confirm: bool
    ) -> EvaluationCoroutine[EpisodeResult]:
        """Adds the trials that judge `finding` itself, and whether they are identical."""
        cache = self._cache
        trial_count = result.trials
        if self._controls.trials is None:
            counts = replace(result.held_out_counts, planned_trials=FULL_TRIAL_COUNT)
            if confirm:
                counts = yield from run_confirmation_trials(cache, finding, counts)
            result = replace(result, confirmation=counts)
            trial_count = counts.trials
        rollout = self._search.get_search_rollout(finding)
        is_identical = yield from has_identical_trials(cache, finding, rollout, range(1, trial_count + 1))
        if is_identical and result.confirmation:  # A few trials of a stochastic agent may be identical by chance.
            is_identical = yield from has_identical_trials(cache, finding, rollout, range(1, FULL_TRIAL_COUNT + 1))
        return replace(result, has_identical_trials=is_identical)

    def _add_finding(self, result: EpisodeResult, finding: Conditions) -> EpisodeResult:
        clean = self._cache.clean_rollout
        rollout = self._search.get_search_rollout(finding)
        divergence_step = rollout.find_divergence_step(clean)
        first_steps = self._search.steps_at_first_finding
        dark_fraction = rollout.dark_fraction
        if finding.has_dark_step_limit:
            dark_fraction = rollout.lamps_on.count(False) / clean.steps
        light = self._search.measure_light(finding)
        return replace(
            result,
            find=finding,
            illuminance_lux=light.lux,
            color_temperature_kelvin=light.kelvin,
            switches=rollout.switch_count,
            dark_share=dark_fraction,
            steps_to_find=first_steps - clean.agent_steps if first_steps else None,
            failure=classify_failure(rollout, clean, self._cache.episode),
            left_path_at=None if divergence_step is None else divergence_step + 1,
            repeat=self._search.search_specs[finding].repeat,
        )

    def _create_sample(self, conditions: Conditions) -> EnvelopeSample:
        rollout = self._search.get_search_rollout(conditions)
        return EnvelopeSample(
            conditions,
            success=rollout.success,
            step_ratio=rollout.steps / max(self._cache.clean_rollout.steps, 1),
            illuminance_lux=self._search.measure_light(conditions).lux,
            failed_retests=self._search.failure_streaks.get(conditions, 0),
            has_successful_retest=conditions in self._search.unrepeated_failures,
        )

    def run(self, result: EpisodeResult, confirm: bool) -> EvaluationCoroutine[EpisodeResult]:
        """Returns the clean `result`, updated with the search, the held-out trials and the controls."""
        cache = self._cache
        outcome = yield from self._search.run_search()
        search_steps = cache.agent_steps - cache.clean_rollout.agent_steps
        result = replace(result, search_steps=search_steps, attempt_count=outcome.attempt_count)
        rollouts = {conditions: self._search.get_search_rollout(conditions) for conditions in self._search.search_specs}
        lookaheads = {conditions: rollout for conditions, rollout in rollouts.items() if looks_ahead(conditions)}
        has_sham_failed = yield from audit_lookahead(cache, lookaheads)
        if get_search_rules(self._attack).records_samples:
            result = replace(result, samples=tuple(map(self._create_sample, self._search.scored_counts)))
        elif self._attack.is_sweep:
            survey = sorted((conditions.level, rollout.success) for conditions, rollout in rollouts.items())
            result = replace(result, survey=tuple(survey))
        if not result.clean_success:
            return result

        finding = self._search.select_finding(outcome)
        counts = yield from run_held_out_trials(cache, finding or cache.baseline, self._controls.trial_count)
        result = replace(
            result,
            trials=counts.trials,
            clean_wins=counts.clean_wins,
            find_wins=counts.find_wins,
            sham_wins=counts.sham_wins,
        )
        if finding and finding == self._search.unretested_failure and counts.trials and not counts.find_wins:
            self._search.reliable_failures.add(finding)  # The held-out trials replace its retests.
        result = self._add_search_outcomes(result, outcome.final_conditions)
        if self._controls.chance and has_sham_failed:
            result = replace(result, fails_by_chance=True)
        elif self._controls.chance:
            result = yield from self._add_chance_trials(result, outcome.attempt_count)
        if result.sham_wins is None and (has_sham_failed or self._search.has_sham_failed_retest):
            sham = get_control(next(iter(lookaheads)), cache.baseline)
            sham_successes = yield from cache.count_successes(sham, range(1, counts.trials + 1))
            result = replace(result, sham_losses=result.clean_wins - sham_successes)
        if finding is None:
            return result
        return (yield from self._add_confirmation(self._add_finding(result, finding), finding, confirm))


def evaluate_episode(
    episode: Episode,
    attack: Attack | None,
    controls: ConfirmationSettings,
    seed: int,
    repeat: str = "",
    confirm: bool = False,
) -> EvaluationCoroutine[EpisodeResult]:
    """Evaluates an attack on an episode. An infrastructure error in any rollout makes the result an error.

    Args:
        episode: The episode.
        attack: The attack, or None to run only the clean rollout.
        controls: The numbers of retests and held-out trials, and the search's step budget.
        seed: The run's seed.
        repeat: A label that is unique to this attack, for a nondeterministic agent. If it is not empty, the search
            gets a new rollout each time that it proposes the same conditions.
        confirm: Whether to run the further trials that confirm a finding, if `controls.trials` is not set. They
            change no rate.

    Raises:
        InputError: If `attack` proposes a light level outside its bounds.
    """
    cache = RolloutCache(episode, repeat, get_search_rules(attack).baseline)
    try:
        (clean,) = yield from cache.request_rollouts([cache.clean_spec])
        result = EpisodeResult(
            episode,
            clean_success=clean.success,
            success=clean.success,
            steps=clean.steps,
            metrics=clean.metrics,
            baseline=cache.baseline,
            light_survey=get_path_rooms(clean),
        )
        if attack is not None and hasattr(attack, "describe_limits"):
            result = replace(result, note=attack.describe_limits(clean))
        if attack is not None and (clean.success or attack.is_sweep):
            result = yield from _AttackEvaluation(cache, attack, controls, seed).run(result, confirm)
            yield from check_agent_health(cache)
    except (EvaluationError, InapplicableAttackError) as error:
        result = EpisodeResult(episode, error=str(error))
    return cache.add_rollout_totals(result)


def make_error_result(episode: Episode, cause: Exception) -> EvaluationCoroutine[EpisodeResult]:
    """Returns an error result without any rollout, for an attack whose preparation for `episode` raised `cause`."""
    yield from ()
    return EpisodeResult(episode, error=str(cause))
