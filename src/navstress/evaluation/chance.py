"""Estimates `asr_chance` from clean trials that are pooled over episodes, most of which run only a few of them.

Each episode's clean failure probability is p ~ Beta(a, b), with mean a / (a + b) and concentration a + b. The number of
successes before its first failure is then beta-geometric: the first k trials all succeed with probability

    S(k) = product over j < k of (b + j) / (a + b + j).

The parameters are fitted by maximum likelihood. They only fill in the trials that were not run.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import betaln, expit

from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.statistics import ClusteredCounts, Estimate

_MEANS = expit(np.linspace(-18, 6, 241))
_CONCENTRATIONS = np.geomspace(1000, 0.1, 33)
_A, _B = (np.outer(fractions, _CONCENTRATIONS).ravel() for fractions in (_MEANS, 1 - _MEANS))
"""The grid of parameters."""
_MAX_LOG_LIKELIHOOD_LOSS = 3.84 / 2
"""Bounds the 95% profile likelihood interval."""
_DECIMALS = 4


def _compute_log_survival(trial_count: int) -> np.ndarray:
    """Returns log S(`trial_count`) at each grid point."""
    return betaln(_A, _B + trial_count) - betaln(_A, _B)


def estimate_chance_rate(results: Sequence[EpisodeResult]) -> Estimate | None:
    """Returns the fraction of episodes that would fail in as many clean trials as their search makes attempts.

    Args:
        results: One attack's results. If each has `fails_by_chance`, the estimate is their plain rate.

    Returns:
        The rate with a 95% interval that includes the uncertainty of the fit, or None without chance trials.
    """
    entries = [
        (result.episode.scene, result.fails_by_chance, 1) for result in results if result.fails_by_chance is not None
    ]
    sampled = [(result, result.chance_trials) for result in results if result.chance_trials]
    censored = [(result.episode.scene, trials) for result, trials in sampled if result.fails_by_chance is None]
    if not censored:
        return ClusteredCounts.from_episodes(entries).estimate_rate()

    counts = {count for _, trials in sampled for count in (trials.successes, trials.attempts)}
    log_survival = {count: _compute_log_survival(count) for count in counts}
    log_likelihood = np.zeros(len(_A))
    for result, trials in sampled:
        log_likelihood += log_survival[trials.successes]
        if result.fails_by_chance:  # The hazard after k successes is a / (a + b + k).
            log_likelihood += np.log(_A / (_A + _B + trials.successes))
    best_index = log_likelihood.argmax()
    is_plausible = log_likelihood >= log_likelihood[best_index] - _MAX_LOG_LIKELIHOOD_LOSS

    expected_failures = np.zeros(len(_A))
    for scene, trials in censored:
        # P(a failure within n attempts | k successes) = 1 - S(n) / S(k).
        probabilities = -np.expm1(log_survival[trials.attempts] - log_survival[trials.successes])
        expected_failures += probabilities
        entries.append((scene, round(probabilities[best_index], _DECIMALS), 1))
    estimate = ClusteredCounts.from_episodes(entries).estimate_rate()
    assert estimate is not None
    fit_errors = (expected_failures[is_plausible] - expected_failures[best_index]) / len(entries)
    low = estimate.value - math.hypot(estimate.value - estimate.low, fit_errors.min())
    high = estimate.value + math.hypot(estimate.high - estimate.value, fit_errors.max())
    return Estimate(estimate.value, max(low, 0.0), min(high, 1.0))
