"""Drives one attack's search on one episode: it runs the proposals, enforces their bounds and retests failures."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from navstress.core.contracts import Attack, Proposal, Search
from navstress.core.errors import InputError
from navstress.core.records import CLEAN, Conditions, Rollout, RolloutSpec
from navstress.core.search_rules import get_search_rules
from navstress.core.seeding import create_rng
from navstress.evaluation.episode_result import ConfirmationSettings
from navstress.evaluation.path_illuminance import PathLight, measure_path_light
from navstress.evaluation.rollout_cache import EvaluationCoroutine, RolloutCache
from navstress.evaluation.sham import get_control, looks_ahead
from navstress.evaluation.stored_records import format_proposal_label


class SearchOutcome(NamedTuple):
    """How a search ended.

    Attributes:
        final_conditions: The conditions at which it ended.
        selected_finding: The failure that ended it, or the one that it returned if it requests its retests itself.
        attempt_count: The attacked rollouts that it would have scored if no finding had ended it.
    """

    final_conditions: Conditions
    selected_finding: Conditions | None
    attempt_count: int


def dry_run_search(
    search: Search, answer: Callable[[Conditions], Rollout], baseline: Conditions = CLEAN
) -> Counter[Conditions]:
    """Runs a search to its end without an agent.

    Args:
        search: A search that has not been started.
        answer: Returns the rollout to report for proposed conditions.
        baseline: The conditions of the search's clean rollout.

    Returns:
        The number of times that the search scores each set of conditions other than `baseline`.
    """
    scored_counts = Counter[Conditions]()
    proposal, _ = _advance_search(search, None)
    while proposal is not None:
        if proposal.judged:
            scored_counts.update(proposal.conditions)
        proposal, _ = _advance_search(search, [answer(conditions) for conditions in proposal.conditions])
    del scored_counts[baseline]
    return scored_counts


def _advance_search(search: Search, rollouts: list[Rollout] | None) -> tuple[Proposal | None, Conditions | None]:
    """Sends `rollouts` to `search`, or starts it, and returns (its next proposal, None) or (None, its result)."""
    try:
        return (next(search) if rollouts is None else search.send(rollouts)), None
    except StopIteration as stop:
        return None, stop.value


def _check_bounds(attack: Attack, proposal: Proposal) -> None:
    low, high = attack.bounds
    levels = [conditions.level for conditions in proposal.conditions]
    levels += [setting.level for conditions in proposal.conditions for setting in conditions.lamps]
    if not all(low <= level <= high for level in levels):
        raise InputError(
            f"{type(attack).__name__} proposed a level outside its bounds, {low} to {high}. "
            "A BoundedAttack has them as its settings `low` and `high`."
        )


class SearchRunner:
    """Runs a search to its end, to its first reliable failure, or to its step budget.

    Args:
        cache: The evaluation's rollouts, which must include the clean one.
        attack: The attack.
        controls: The number of retests and the step budget.
        seed: The run's seed.

    Attributes:
        search_specs: The trial 0 that represents each of the search's conditions.
        scored_counts: How often it has judged each of its conditions, in the order of their first proposal.
        failure_streaks: The number of consecutive failed retests for each of the conditions that failed trial 0.
        reliable_failures: The conditions that failed every required retest.
        unrepeated_failures: The conditions that failed trial 0 and succeeded in a retest.
        unretested_failure: The search's last failure, if its retests were skipped.
        steps_at_first_finding: The evaluation's agent steps when it first had a reliable failure, or 0.
        has_sham_failed_retest: Whether a sham control failed in a retest.
    """

    def __init__(self, cache: RolloutCache, attack: Attack, controls: ConfirmationSettings, seed: int) -> None:
        self._cache = cache
        self._attack = attack
        self._rules = get_search_rules(attack)
        self._controls = controls
        self._seed = seed
        self._step_budget = controls.get_step_budget(attack.is_sweep) or math.inf
        self.steps_at_first_finding = 0
        self.has_sham_failed_retest = False
        self._proposal_counts = Counter[Conditions]()
        self.search_specs = {cache.baseline: cache.clean_spec}
        self.scored_counts = Counter[Conditions]()
        self.failure_streaks: dict[Conditions, int] = {}
        self.reliable_failures: set[Conditions] = set()
        self.unrepeated_failures: set[Conditions] = set()
        self.unretested_failure: Conditions | None = None

    @property
    def _remaining_steps(self) -> float:
        return self._step_budget + self._cache.clean_rollout.agent_steps - self._cache.agent_steps

    def get_search_rollout(self, conditions: Conditions) -> Rollout:
        """Returns the trial 0 of `conditions`, which the search must have proposed."""
        return self._cache.rollouts[self.search_specs[conditions]]

    def measure_light(self, conditions: Conditions) -> PathLight:
        """Returns the light on the clean path under `conditions`, which the search must have proposed."""
        return measure_path_light(self._cache.clean_rollout, conditions, self.get_search_rollout(conditions))

    def _is_too_dark(self, conditions: Conditions) -> bool:
        lux = self.measure_light(conditions).lux if self._rules.min_lux else None
        return lux is not None and lux < self._rules.min_lux

    def _run_proposal(self, proposal: Proposal) -> EvaluationCoroutine[list[Rollout]]:
        specs = []
        for conditions in proposal.conditions:
            self._proposal_counts[conditions] += 1
            proposal_count = self._proposal_counts[conditions]
            needs_new_rollout = conditions != self._cache.baseline or proposal_count > 1
            label = format_proposal_label(self._cache.repeat_label, proposal_count) if needs_new_rollout else ""
            specs.append(RolloutSpec(self._cache.episode, conditions, 0, label))
        rollouts = yield from self._cache.request_rollouts(specs)
        for spec in specs:
            is_new = spec.conditions not in self.search_specs
            if is_new or (spec.conditions != self._cache.baseline and self.get_search_rollout(spec.conditions).success):
                self.search_specs[spec.conditions] = spec
        return rollouts

    def _start_search(self) -> Search:
        # The seed omits the attack's name, so that DILA takes the same steps as SILA.
        return self._attack.search(create_rng(self._seed, self._cache.episode.id, "search"))

    def _has_failing_sham(self, conditions: Conditions, trial_number: int) -> EvaluationCoroutine[bool]:
        if not looks_ahead(conditions):
            return False
        (sham,) = yield from self._cache.request_trials([(get_control(conditions, self._cache.baseline), trial_number)])
        return not sham.success

    def _retest_failures(
        self, failures: Sequence[Conditions], retest_count: int, required_count: int
    ) -> EvaluationCoroutine[dict[Conditions, Rollout]]:
        """Retests `failures` in parallel, each until a retest succeeds, and returns the successful retests.

        Args:
            failures: Conditions that failed trial 0.
            retest_count: The largest number of retests to run.
            required_count: The number of failed retests that make a failure reliable.
        """
        for conditions in failures:
            self.failure_streaks.setdefault(conditions, 0)
        successes: dict[Conditions, Rollout] = {}
        for number in range(1, min(retest_count, required_count) + 1):
            if self._remaining_steps <= 0:
                break
            remaining = [conditions for conditions in failures if conditions not in successes]
            retests = yield from self._cache.request_trials((conditions, -number) for conditions in remaining)
            for conditions, retest in zip(remaining, retests, strict=True):
                if retest.success:
                    successes[conditions] = retest
                elif (yield from self._has_failing_sham(conditions, -number)):
                    successes[conditions] = self._cache.clean_rollout  # The failure is not due to the attack.
                    self.has_sham_failed_retest = True
                else:
                    self.failure_streaks[conditions] = max(self.failure_streaks[conditions], number)
        self.unrepeated_failures.update(successes)
        self.reliable_failures.update(
            conditions for conditions in failures if self.failure_streaks[conditions] >= required_count
        )
        if self.reliable_failures:
            self.steps_at_first_finding = self.steps_at_first_finding or self._cache.agent_steps
        return successes

    def _find_repeating_failure(
        self, failures: Sequence[Conditions], is_last_proposal: bool
    ) -> EvaluationCoroutine[Conditions | None]:
        """Retests `failures` in order, and returns the first that fails every retest, or None.

        By default the last failure of a search is returned without a retest, since no other could replace it.
        """
        for conditions in failures:
            is_last = is_last_proposal and conditions == failures[-1] and conditions not in self.unrepeated_failures
            if is_last and self._controls.retests is None:
                self.failure_streaks.setdefault(conditions, 0)
                self.unretested_failure = conditions
                return conditions
            retest_count = self._controls.count_required_retests(len(self.unrepeated_failures))
            if not (yield from self._retest_failures([conditions], retest_count, retest_count)):
                return conditions
        return None

    def _count_attempts(self, scored_counts: Counter[Conditions]) -> int:
        """Returns a search's opportunities to observe a failure. A reused rollout is not a new one."""
        counts = [count for conditions, count in scored_counts.items() if conditions != self._cache.baseline]
        return sum(counts) if self._cache.repeat_label else len(counts)

    def _estimate_total_attempts(self) -> int:
        """Counts the attempts of a search that ended early, using the clean rollout for untried conditions."""

        def get_rollout(conditions: Conditions) -> Rollout:
            return self.get_search_rollout(conditions if conditions in self.search_specs else self._cache.baseline)

        unlimited_count = self._count_attempts(dry_run_search(self._start_search(), get_rollout, self._cache.baseline))
        rollouts_in_budget = max(self._remaining_steps, 0) / max(self._cache.clean_rollout.agent_steps, 1)
        return math.ceil(min(unlimited_count, self._count_attempts(self.scored_counts) + rollouts_in_budget))

    def _split_proposal(self, proposal: Proposal) -> list[Proposal]:
        """Splits a proposal that its first reliable failure would end, so that nothing after that failure runs."""
        if self._attack.is_sweep or not proposal.judged or proposal.retests is not None or not proposal.conditions:
            return [proposal]
        return [Proposal([conditions]) for conditions in proposal.conditions]

    def _get_failures(self, proposal: Proposal, rollouts: Sequence[Rollout]) -> list[Conditions]:
        if not (proposal.judged and self._cache.clean_rollout.success):
            return []
        outcomes = zip(proposal.conditions, rollouts, strict=True)
        return [
            conditions
            for conditions, rollout in outcomes
            if not rollout.success and conditions != self._cache.baseline and not self._is_too_dark(conditions)
        ]

    def select_finding(self, outcome: SearchOutcome) -> Conditions | None:
        """Returns the finding of `outcome`, or else the earliest of the failures with the most failed retests."""
        candidates = list(self.failure_streaks)
        if self._rules.selects_finding:  # Only the step budget can have kept it from returning a reliable failure.
            repeating_failures = self.reliable_failures - self.unrepeated_failures
            candidates = [conditions for conditions in candidates if conditions in repeating_failures]
        return outcome.selected_finding or max(candidates, key=self.failure_streaks.__getitem__, default=None)

    def run_search(self) -> EvaluationCoroutine[SearchOutcome]:
        """Runs the search, and returns how it ended."""
        search = self._start_search()
        final_conditions = self._cache.baseline
        requests_retests = False
        proposal, returned = _advance_search(search, None)
        while proposal is not None:
            if self._remaining_steps <= 0:
                return SearchOutcome(final_conditions, None, self._count_attempts(self.scored_counts))
            _check_bounds(self._attack, proposal)
            parts = self._split_proposal(proposal)
            response: list[Rollout] = []
            for part in parts:
                rollouts = yield from self._run_proposal(part)
                failures = self._get_failures(part, rollouts)
                if part.judged and rollouts:
                    self.scored_counts.update(part.conditions)
                    final_conditions = part.conditions[-1]
                if part.retests is not None:
                    requests_retests = True
                    required_count = self._controls.max_retests
                    if self._rules.selects_finding and part.retests:
                        required_count = min(required_count, part.retests)
                    successes = yield from self._retest_failures(failures, part.retests, required_count)
                    # A failure below `min_lux` is no finding, so the search must not end at it.
                    successes |= dict.fromkeys(filter(self._is_too_dark, part.conditions), self._cache.clean_rollout)
                    rollouts = list(map(successes.get, part.conditions, rollouts, strict=True))
                    failures = []
                response += rollouts
                if part is parts[-1]:
                    proposal, returned = _advance_search(search, response)
                finding = yield from self._find_repeating_failure(failures, is_last_proposal=proposal is None)
                if finding:
                    # A finding whose retests the step budget ended is no better than an earlier one.
                    selected = finding if self._remaining_steps > 0 else None
                    return SearchOutcome(finding, selected, self._estimate_total_attempts())
        streaks = self.failure_streaks
        is_selected = requests_retests and returned and streaks.get(returned) == max(streaks.values(), default=0)
        if self._rules.selects_finding:
            is_selected = returned in streaks
        attempt_count = self._count_attempts(self.scored_counts)
        return SearchOutcome(returned or final_conditions, returned if is_selected else None, attempt_count)
