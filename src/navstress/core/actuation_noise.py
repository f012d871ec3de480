"""RobustNav's four motion corruptions. Its parameters are defined for a step of 0.25 m and a turn of 30°."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from navstress.core.records import Corruption
from navstress.core.seeding import create_rng

_REFERENCE_STEP_METERS = 0.25
_REFERENCE_TURN_DEGREES = 30


class ActuationNoise(NamedTuple):
    """The deviation of one step's motion from the nominal one.

    Attributes:
        stride: The scale factor of the translation.
        left: The scale factor of a left turn.
        right: The scale factor of a right turn.
        veer: The rotation to the left before a forward step, in radians.
    """

    stride: float = 1.0
    left: float = 1.0
    right: float = 1.0
    veer: float = 0.0


def _create_bias(meters: float, degrees: float) -> ActuationNoise:
    turn_scale = 1 + degrees / _REFERENCE_TURN_DEGREES
    return ActuationNoise(1 + meters / _REFERENCE_STEP_METERS, turn_scale, turn_scale)


def _sample_constant_bias(episode_rng: np.random.Generator, step_rng: np.random.Generator) -> ActuationNoise:
    sign = episode_rng.choice((-1.0, 1.0))
    return _create_bias(sign * episode_rng.choice((0.05, 0.1, 0.15)), sign * episode_rng.choice((5.0, 10.0, 15.0)))


def _sample_stochastic_bias(episode_rng: np.random.Generator, step_rng: np.random.Generator) -> ActuationNoise:
    return _create_bias(step_rng.normal(0, 0.1), step_rng.normal(0, 10))


def _sample_drift(episode_rng: np.random.Generator, step_rng: np.random.Generator) -> ActuationNoise:
    return ActuationNoise(veer=math.radians(10) * episode_rng.choice((-1, 1)))


def _sample_motor_failure(episode_rng: np.random.Generator, step_rng: np.random.Generator) -> ActuationNoise:
    return ActuationNoise(left=0) if episode_rng.random() < 0.5 else ActuationNoise(right=0)


ACTUATION_NOISE_MODELS: dict[str, Callable[[np.random.Generator, np.random.Generator], ActuationNoise]] = {
    "motion-bias-constant": _sample_constant_bias,
    "motion-bias-stochastic": _sample_stochastic_bias,
    "motion-drift": _sample_drift,
    "motor-failure": _sample_motor_failure,
}
"""Samplers by corruption name. The first generator has the same seed at every step, and the second a new one."""


def sample_actuation_noise(corruptions: Sequence[Corruption], seed: int) -> ActuationNoise | None:
    """Samples the combined actuation noise of one step.

    Args:
        corruptions: The trial's corruptions. Sensor corruptions are ignored.
        seed: The step's seed.

    Returns:
        The product of the scale factors and the sum of the rotations, or None if no corruption affects motion.
    """
    samples = [
        ACTUATION_NOISE_MODELS[corruption.name](create_rng(corruption.seed), create_rng(seed, corruption.name))
        for corruption in corruptions
        if corruption.name in ACTUATION_NOISE_MODELS
    ]
    if not samples:
        return None
    return ActuationNoise(
        stride=float(math.prod(sample.stride for sample in samples)),
        left=float(math.prod(sample.left for sample in samples)),
        right=float(math.prod(sample.right for sample in samples)),
        veer=float(sum(sample.veer for sample in samples)),
    )
