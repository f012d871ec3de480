"""Searches for the fewest and shortest blackouts under which an episode reliably fails, and their random control.

The search begins at the start of the path, where the agent has no earlier observations that could outweigh a false
detection. `dark_share` is a fraction of the clean rollout's steps, so at 0.1 an episode of fewer than ten steps allows
no blackout.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar, NamedTuple, override

import numpy as np
from pydantic import Field

from navstress.attacks.base import BaseAttack
from navstress.attacks.lighting.search_utils import (
    ALL_RETESTS,
    MAX_DIFFICULTY_SCORE,
    SearchCoroutine,
    compute_difficulty_score,
    evaluate_conditions,
    fails_retests,
    request_clean_rollout,
)
from navstress.core.contracts import Capability, Proposal, Search
from navstress.core.records import BlackoutInterval, Conditions, Rollout, Switching

_MAX_CRITICAL_STEPS = 6
_MIN_START_COUNT = 5
_MAX_REDUCTIONS = 60
# The fraction of a blackout that precedes a divergence step, because the cause is observed before the agent diverges.
_LEAD_FRACTION = 0.25


def _make_interval(span: range, clean_rollout: Rollout) -> BlackoutInterval:
    """Anchors `span` to a pose, so that it transfers to a trial that reaches the pose at a different step."""
    x, z, heading = (round(value, 3) for value in clean_rollout.poses[span.start][:3])
    interval = BlackoutInterval(x, z, heading, delay=0, steps=len(span))
    arrival_step = next(step for step, pose in enumerate(clean_rollout.poses) if interval.is_reached(pose))
    return replace(interval, delay=span.start - arrival_step)


class _BlackoutSchedule(NamedTuple):
    """A candidate set of blackouts.

    Attributes:
        spans: The dark steps, counted along the clean rollout.
        lamp: The only lamp to switch off, or None for all lamps.
    """

    spans: frozenset[range]
    lamp: str | None

    @property
    def sorted_spans(self) -> list[range]:
        return sorted(self.spans, key=lambda span: (span.start, span.stop))

    def make_conditions(self, clean_rollout: Rollout) -> Conditions:
        intervals = tuple(_make_interval(span, clean_rollout) for span in self.sorted_spans)
        return Conditions(switching=Switching("places", moments=intervals, lamp=self.lamp))

    def starts_within(self, clean_rollout: Rollout) -> bool:
        return all(span.start < clean_rollout.steps for span in self.spans)

    def generate_reductions(self, cut_length: int, max_spans: int) -> Iterator[_BlackoutSchedule]:
        """Yields the schedules with up to `cut_length` fewer dark steps.

        A reduction removes a whole span, either end of one, or its middle if that is at least a third of it.
        """
        for span in self.sorted_spans:
            other_spans = self.spans - {span}
            remaining_length = len(span) - cut_length
            replacements: list[set[range]] = []
            if remaining_length > 0:
                replacements += [{span[:remaining_length]}, {span[cut_length:]}]
            elif other_spans:
                replacements.append(set())
            if 2 <= remaining_length <= 2 * cut_length and len(self.spans) < max_spans:
                cut_start = remaining_length // 2
                replacements.append({span[:cut_start], span[cut_start + cut_length :]})
            for replacement in replacements:
                yield self._replace(spans=other_spans | replacement)


def _select_critical_steps(difficulty_by_step: dict[int, float], min_difficulty: float = 0) -> list[int]:
    """Returns the divergence steps with the highest difficulty scores, in descending order of score."""
    steps = (step for step, difficulty in difficulty_by_step.items() if difficulty >= min_difficulty)
    return sorted(steps, key=lambda step: (-difficulty_by_step[step], step))[:_MAX_CRITICAL_STEPS]


def _interleave_combinations(steps: list[int], max_size: int) -> Iterator[tuple[int, ...]]:
    """Returns the combinations of 2 to `max_size` steps, in round-robin order of size."""
    combinations_by_size = [itertools.combinations(steps, size) for size in range(2, max_size + 1)]
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*combinations_by_size)))


class _BlackoutBase(BaseAttack):
    """Base class of the attacks that add a limited number of dark steps to nominal light.

    Attributes:
        moments: The maximum number of blackouts in a rollout.
        dark_share: The maximum total number of dark steps, as a fraction of the clean rollout's length.
        rollouts: The maximum number of schedules to evaluate before the first finding. Minimizing a finding takes up to
            60 more.
    """

    moments: int = Field(3, ge=1, le=20)
    dark_share: float = Field(0.1, gt=0, le=1)
    rollouts: int = Field(40, ge=1, le=2000)

    @property
    @override
    def most_tries(self) -> int:
        return self.rollouts


class BlackoutAttack(_BlackoutBase):
    """Slides one long blackout along the clean path, and then combines blackouts at the critical steps.

    A critical step is one at which a blackout made the agent's actions diverge from the clean rollout. The first
    schedule that fails every retest is reduced to as few dark steps as possible.
    """

    @property
    @override
    def most_tries(self) -> int:
        return self.rollouts + _MAX_REDUCTIONS

    def _select_lamp(self, step: int, clean_rollout: Rollout) -> str | None:
        """Returns the lamp to switch off in a schedule whose most critical blackout starts at `step`. None is all."""
        return None

    def _generate_schedules(
        self, clean_rollout: Rollout, dark_steps: int, difficulty_by_step: dict[int, float]
    ) -> Iterator[_BlackoutSchedule]:
        """Yields candidate schedules, possibly with duplicates.

        Args:
            clean_rollout: The episode's clean rollout.
            dark_steps: The number of dark steps, which a schedule divides equally among its blackouts.
            difficulty_by_step: The highest difficulty score that followed a divergence at each step. The caller
                updates it between schedules.
        """

        def make_schedule(*start_steps: int) -> _BlackoutSchedule:
            span_length = dark_steps // len(start_steps)
            spans = frozenset(range(start, start + span_length) for start in start_steps)
            return _BlackoutSchedule(spans, self._select_lamp(start_steps[0], clean_rollout))

        def make_schedule_around(*divergence_steps: int, lead_fraction: float = _LEAD_FRACTION) -> _BlackoutSchedule:
            lead_steps = math.ceil(lead_fraction * (dark_steps // len(divergence_steps) - 1))
            return make_schedule(*(max(step - lead_steps, 0) for step in divergence_steps))

        def combine_critical_steps(min_difficulty: float) -> Iterator[_BlackoutSchedule]:
            critical_steps = _select_critical_steps(difficulty_by_step, min_difficulty)
            for steps in _interleave_combinations(critical_steps, min(self.moments, dark_steps)):
                yield make_schedule_around(*steps)

        step_count = clean_rollout.steps
        stride = max(min(dark_steps, math.ceil(step_count / _MIN_START_COUNT)), math.ceil(step_count / self.rollouts))
        # Begin at step 0, where the agent has no earlier observations that could outweigh a false detection.
        for start in range(0, step_count, stride):
            yield make_schedule(start)
            for step in _select_critical_steps(difficulty_by_step, MAX_DIFFICULTY_SCORE):
                yield make_schedule_around(step)
                yield make_schedule_around(step, lead_fraction=0)
        yield from combine_critical_steps(MAX_DIFFICULTY_SCORE)
        yield from map(make_schedule_around, _select_critical_steps(difficulty_by_step))
        yield from map(make_schedule, range(stride // 2, step_count, stride))
        yield from combine_critical_steps(0)

    def _minimize_schedule(
        self, confirmed_schedule: _BlackoutSchedule, clean_rollout: Rollout
    ) -> SearchCoroutine[_BlackoutSchedule]:
        """Applies ever shorter cuts that still fail one retest, and returns the smallest schedule that fails all."""
        failing_schedules = [confirmed_schedule]  # In descending order of size.
        evaluated_schedules: set[_BlackoutSchedule] = set()
        longest_span_length = max(map(len, confirmed_schedule.spans))
        cut_length = 2 ** (longest_span_length.bit_length() - 1)
        while cut_length and len(evaluated_schedules) < _MAX_REDUCTIONS:
            candidates = (
                reduction
                for reduction in failing_schedules[-1].generate_reductions(cut_length, self.moments)
                if reduction not in evaluated_schedules and reduction.starts_within(clean_rollout)
            )
            schedule = next(candidates, None)
            if schedule is None:
                cut_length //= 2
                continue
            evaluated_schedules.add(schedule)
            if (yield from fails_retests(schedule.make_conditions(clean_rollout), 1)):
                failing_schedules.append(schedule)
        for schedule in reversed(failing_schedules[1:]):
            if (yield from fails_retests(schedule.make_conditions(clean_rollout), ALL_RETESTS)):
                return schedule
        return confirmed_schedule

    def search(self, rng: np.random.Generator) -> Search:
        """Returns the conditions of the first reliable failure after minimizing it, or None."""
        clean_rollout = yield from request_clean_rollout()
        dark_steps = int(self.dark_share * clean_rollout.steps)
        if not dark_steps:
            return None
        difficulty_by_step: dict[int, float] = {}
        evaluated_schedules: set[_BlackoutSchedule] = set()
        for schedule in self._generate_schedules(clean_rollout, dark_steps, difficulty_by_step):
            if len(evaluated_schedules) == self.rollouts:
                break
            if schedule in evaluated_schedules:
                continue
            evaluated_schedules.add(schedule)
            conditions = schedule.make_conditions(clean_rollout)
            rollout = yield from evaluate_conditions(conditions)
            if not rollout.success and (yield from fails_retests(conditions, ALL_RETESTS)):
                minimal_schedule = yield from self._minimize_schedule(schedule, clean_rollout)
                return minimal_schedule.make_conditions(clean_rollout)
            divergence_step = rollout.find_divergence_step(clean_rollout)
            if divergence_step is not None and divergence_step < clean_rollout.steps:
                difficulty = compute_difficulty_score(rollout, clean_rollout)
                difficulty_by_step[divergence_step] = max(difficulty_by_step.get(divergence_step, 0), difficulty)
        return None


class LampBlackoutAttack(BlackoutAttack):
    """Runs the blackout search on one lamp: the dominant lamp at a schedule's most critical blackout."""

    needs: ClassVar[frozenset[Capability]] = frozenset({"relight", "set one lamp"})

    @override
    def _select_lamp(self, step: int, clean_rollout: Rollout) -> str | None:
        return clean_rollout.lamps_overhead[step]

    @override
    def _generate_schedules(
        self, clean_rollout: Rollout, dark_steps: int, difficulty_by_step: dict[int, float]
    ) -> Iterator[_BlackoutSchedule]:
        if clean_rollout.lamps_overhead:
            yield from super()._generate_schedules(clean_rollout, dark_steps, difficulty_by_step)


class RandomBlackoutAttack(_BlackoutBase):
    """The control for `BlackoutAttack`: blackouts at random steps, which always use all the allowed dark steps."""

    def _sample_switch_steps(self, step_count: int, dark_steps: int, rng: np.random.Generator) -> tuple[int, ...]:
        """Returns alternating off and on steps that total `dark_steps`, for a rollout of `step_count` steps."""
        # Blackouts that are long relative to the rollout may extend past its end, or the sample space would vanish.
        offset_count = max(step_count - dark_steps + 1, dark_steps)
        blackout_count = int(rng.integers(min(self.moments, dark_steps))) + 1
        # Blackout i is preceded by dark_offsets[i] dark steps and lit_offsets[i] lit steps.
        split_offsets = 1 + rng.choice(dark_steps - 1, blackout_count - 1, replace=False)
        dark_offsets = [0, *sorted(split_offsets), dark_steps]
        lit_offsets = sorted(rng.choice(offset_count, blackout_count, replace=False))
        switch_steps: list[int] = []
        for lit_offset, (dark_start, dark_stop) in zip(lit_offsets, itertools.pairwise(dark_offsets), strict=True):
            switch_steps += [int(lit_offset + dark_start), int(lit_offset + dark_stop)]
        return tuple(switch_steps)

    def search(self, rng: np.random.Generator) -> Search:
        """Proposes `rollouts` random schedules, one at a time."""
        clean_rollout = yield from request_clean_rollout()
        dark_steps = int(self.dark_share * clean_rollout.steps)
        if not dark_steps:
            return
        for _ in range(self.rollouts):
            switch_steps = self._sample_switch_steps(clean_rollout.steps, dark_steps, rng)
            switching = Switching("schedule", steps=switch_steps, most_dark_steps=dark_steps)
            yield Proposal([Conditions(switching=switching)])
