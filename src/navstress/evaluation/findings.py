"""A run's findings, in a form that needs neither the attack nor the agent."""

from typing import NamedTuple

from navstress.core.errors import InputError
from navstress.core.everyday_records import ALL_LAMPS
from navstress.core.records import Conditions, Rollout, RolloutSpec
from navstress.evaluation.attack_summary import AttackSummary
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.results import Results
from navstress.evaluation.sham import convert_to_schedule


class Finding(NamedTuple):
    """A failure of an agent that recurred in its held-out trials.

    Attributes:
        attack_summary: The row that contains it.
        rollout_spec: Trial 0 under the finding's conditions.
        rollout: The failed rollout of `rollout_spec`.
    """

    attack_summary: AttackSummary
    rollout_spec: RolloutSpec
    rollout: Rollout

    @property
    def result(self) -> EpisodeResult:
        """The episode result that it belongs to."""
        return next(item for item in self.attack_summary.valid_results if item.episode == self.rollout_spec.episode)

    @property
    def conditions(self) -> Conditions:
        """The finding's conditions, with a fixed schedule instead of any switching rule."""
        return convert_to_schedule(self.rollout_spec.conditions, self.rollout)

    @property
    def constant_conditions(self) -> list[Conditions]:
        """The distinct conditions, without switching, that hold at some step of the rollout."""
        lamp_states = sorted(set(self.rollout.lamps_on))
        return [self.rollout_spec.conditions.resolve_switching(lamps_on) for lamps_on in lamp_states]

    @property
    def is_scene_specific(self) -> bool:
        """Whether it uses a decal or a single lamp, which exist in only one scene."""
        return any(
            conditions.decal or any(setting.lamp != ALL_LAMPS for setting in conditions.lamps)
            for conditions in self.constant_conditions
        )

    def is_applicable_to(self, scene: str) -> bool:
        """Returns whether the finding's conditions can be applied in `scene`."""
        return scene == self.rollout_spec.episode.scene or not self.is_scene_specific


def collect_findings(results: Results) -> list[Finding]:
    """Returns the findings of `results` that are confirmed or await confirmation. A shared one appears once.

    Raises:
        InputError: If there is none.
    """
    findings: dict[tuple[str, RolloutSpec], Finding] = {}
    for row in results.attack_summaries:
        for result in row.valid_results:
            if not (result.has_unrefuted_finding and result.find):
                continue
            spec = RolloutSpec(result.episode, result.find, 0, result.repeat)
            rollout = None if (row.agent, spec) in findings else row.load_rollout(spec)
            if rollout:
                findings[row.agent, spec] = Finding(row, spec, rollout)
    if not findings:
        raise InputError(
            f"{' and '.join(map(str, results.run_directories))} holds no confirmed finding, and none that awaits it. "
            "Run more episodes or other attacks, with controls.trials above 0."
        )
    return list(findings.values())
