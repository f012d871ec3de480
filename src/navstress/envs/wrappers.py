"""A Gymnasium wrapper for training under the conditions of a run's findings."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, SupportsFloat, override

import gymnasium
import numpy as np

from navstress.attacks.everyday.settings import is_windowless
from navstress.core.errors import InputError
from navstress.core.records import CLEAN, Conditions
from navstress.core.seeding import create_rng
from navstress.envs.navigation_env import NavigationEnv
from navstress.runner.training_findings import load_training_findings
from navstress.training.everyday_augmentation import EverydayFailure, is_everyday


def _has_only_light_level(conditions: Conditions) -> bool:
    return conditions == Conditions(conditions.level)


class FoundConditions(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Runs a fraction of the episodes under the conditions of a run's unrefuted findings.

    At each reset, a finding is sampled uniformly from those that apply to the scene. An everyday finding is transferred
    to any scene. The lamps switch at the same steps as in the finding. `info["conditions"]` holds the conditions.

    Args:
        env: A navstress environment, which supports every kind of finding, or any environment with a method
            `relight(level)`, which supports light levels and switches.
        run: The run directory.
        share: The probability that an episode is attacked.

    Raises:
        InputError: If `share` is outside [0, 1], `env` supports none of the findings or is inside a wrapper that
            changes its observations, or the run has no unrefuted finding or has one in a test scene.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], run: str | Path, share: float = 0.5) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, run=run, share=share)
        gymnasium.Wrapper.__init__(self, env)
        if not 0 <= share <= 1:
            raise InputError(f"share must be from 0 to 1, not {share}.")
        if not env.has_wrapper_attr("relight"):
            raise InputError(f"{env.unwrapped} has no method relight(level), so no finding can be applied to it.")
        relightable_env = env.get_wrapper_attr("relight").__self__
        if relightable_env.observation_space != env.observation_space:
            raise InputError("Put FoundConditions inside any wrapper that changes the observations.")
        self._navigation_env = relightable_env if isinstance(relightable_env, NavigationEnv) else None
        is_supported = self._navigation_env.supports_conditions if self._navigation_env else _has_only_light_level
        self._findings = [
            finding for finding in load_training_findings(run) if all(map(is_supported, finding.constant_conditions))
        ]
        if not self._findings:
            raise InputError(f"{env.unwrapped} supports none of the findings in {run}.")
        self._attack_probability = share
        self._rng = np.random.default_rng()
        self._conditions = CLEAN
        self._step_count = 0

    @property
    def _switch_steps(self) -> tuple[int, ...]:
        return self._conditions.switching.steps if self._conditions.switching else ()

    def _apply_conditions(self) -> Any:
        """Applies the current step's conditions, and returns the new observation."""
        switch_count = sum(step <= self._step_count for step in self._switch_steps)
        conditions = self._conditions.resolve_switching(switch_count % 2 == 0)
        if self._navigation_env:
            return self._navigation_env.set_conditions(conditions)
        return self.env.get_wrapper_attr("relight")(conditions.level)

    def _iterate_candidates(self, scene: str) -> Iterator[Conditions]:
        """Yields the conditions of each finding that applies to `scene`, or that can be transferred to it."""
        needs_survey = any(map(is_everyday, self._findings))
        rooms = self._navigation_env.survey_light() if self._navigation_env and needs_survey else ()
        lamp_names = sorted({lamp for room in rooms for lamp in room.lamp_lux})
        for finding in self._findings:
            if finding.conditions.daylight and is_windowless(rooms):
                continue
            if finding.is_applicable_to(scene):
                yield finding.conditions
            elif is_everyday(finding) and lamp_names:
                yield EverydayFailure.from_result(finding.result, finding.conditions).transfer_conditions(
                    lamp_names, self._rng
                )

    @override
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        if seed is not None:  # The generator is separate, so that the wrapper does not change the episode sequence.
            self._rng = create_rng(int(seed), "finds")
        self._conditions = CLEAN
        self._step_count = 0
        candidates = list(self._iterate_candidates(info.get("scene", "")))
        if candidates and self._rng.random() < self._attack_probability:
            self._conditions = candidates[self._rng.integers(len(candidates))]
            observation = self._apply_conditions()
        return observation, info | {"conditions": self._conditions}

    @override
    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._step_count += 1
        if self._step_count in self._switch_steps:
            observation = self._apply_conditions()
        return observation, reward, terminated, truncated, info | {"conditions": self._conditions}
