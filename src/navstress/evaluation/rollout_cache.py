"""The rollouts of one evaluation, and the coroutine protocol through which it requests them.

An evaluation is a generator that yields rollout specs and is sent their rollouts. Many evaluations can therefore share
a batch, and none depends on the order in which rollouts complete.
"""

from collections import Counter
from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace

from navstress.core.records import CLEAN, Conditions, Episode, Rollout, RolloutSpec
from navstress.core.replies import sum_usage
from navstress.core.search_rules import REAL_CAMERA_BASELINE
from navstress.evaluation.episode_result import EpisodeResult

type EvaluationCoroutine[T] = Generator[Sequence[RolloutSpec], Sequence[Rollout], T]


class EvaluationError(Exception):
    """An evaluation cannot give a result. The message is stored as `EpisodeResult.error`."""


def _describe_conditions(conditions: Conditions) -> str:
    """Returns the label under which exceptions and retries are stored."""
    if conditions.switching and conditions.switching.is_sham:
        return "In the sham control"
    if conditions.corruptions:
        return f"With {' and '.join(corruption.name for corruption in conditions.corruptions)}"
    if conditions.decal:
        return "With the patch"
    if conditions.wallpaper:
        return "With wallpaper"
    if conditions.camera or conditions.daylight or conditions.surfaces:
        return "With the real camera" if conditions == REAL_CAMERA_BASELINE else "Under everyday conditions"
    description = f"At light level {conditions.level:g}{', switched' if conditions.switching else ''}"
    return description + "".join(f", {setting.lamp} at {setting.level:g}" for setting in conditions.lamps)


class RolloutCache:
    """Requests each rollout of one episode once, and keeps it.

    Args:
        episode: The episode of every rollout.
        repeat_label: The `RolloutSpec.repeat` of attacked rollouts. It is empty if attacks may share them.
        baseline: The conditions of the clean rollouts.

    Attributes:
        rollouts: The rollouts that have been received.
    """

    def __init__(self, episode: Episode, repeat_label: str, baseline: Conditions = CLEAN) -> None:
        self.episode = episode
        self.repeat_label = repeat_label
        self.baseline = baseline
        self.clean_spec = RolloutSpec(episode, baseline)
        self.rollouts: dict[RolloutSpec, Rollout] = {}

    @property
    def clean_rollout(self) -> Rollout:
        """Trial 0 under clean conditions, which must have been requested."""
        return self.rollouts[self.clean_spec]

    @property
    def agent_steps(self) -> int:
        """The agent steps of all rollouts so far."""
        return sum(rollout.agent_steps for rollout in self.rollouts.values())

    def request_rollouts(self, specs: Sequence[RolloutSpec]) -> EvaluationCoroutine[list[Rollout]]:
        """Yields the `specs` that are not cached, and returns the rollouts of all of them.

        Raises:
            EvaluationError: If a rollout has an infrastructure error, or the agent raised in `clean_rollout`.
        """
        missing_specs = [spec for spec in dict.fromkeys(specs) if spec not in self.rollouts]
        if missing_specs:
            self.rollouts.update(zip(missing_specs, (yield missing_specs), strict=True))
        for spec in specs:
            rollout = self.rollouts[spec]
            # An exception of the agent is a failed rollout, but no search can start from one.
            if rollout.error and (not rollout.is_agent_error or spec == self.clean_spec):
                prefix = "" if spec.conditions == self.baseline else f"{_describe_conditions(spec.conditions)}: "
                raise EvaluationError(prefix + rollout.error)
        return [self.rollouts[spec] for spec in specs]

    def request_trials(self, trials: Iterable[tuple[Conditions, int]]) -> EvaluationCoroutine[list[Rollout]]:
        """Requests (conditions, trial number) pairs. Clean trials have no repeat label, so all attacks share them."""
        specs = [
            RolloutSpec(self.episode, conditions, number, "" if conditions == self.baseline else self.repeat_label)
            for conditions, number in trials
        ]
        return self.request_rollouts(specs)

    def count_successes(self, conditions: Conditions, trial_numbers: range) -> EvaluationCoroutine[int]:
        """Requests `trial_numbers` under `conditions`, and returns how many succeed."""
        rollouts = yield from self.request_trials((conditions, number) for number in trial_numbers)
        return sum(rollout.success for rollout in rollouts)

    def add_rollout_totals(self, result: EpisodeResult) -> EpisodeResult:
        """Returns `result` with the usage of every cached rollout, and their exceptions and retries by conditions."""
        exceptions = Counter[tuple[str, str]]()
        retries = Counter[str]()
        for spec, rollout in self.rollouts.items():
            label = _describe_conditions(spec.conditions)
            retries[label] += rollout.retry_count
            if rollout.error and rollout.is_agent_error:
                exceptions[label, rollout.error] += 1
        return replace(
            result,
            total_steps=self.agent_steps,
            usage=sum_usage(*(rollout.usage for rollout in self.rollouts.values())),
            exceptions=tuple((*key, count) for key, count in sorted(exceptions.items())),
            retries=tuple(sorted((+retries).items())),
            is_agent_error=self.clean_rollout.is_agent_error,
        )
