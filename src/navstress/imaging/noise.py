"""Gaussian noise for whole frames."""

import functools

import numpy as np
lazy from scipy import special

_QUANTILE_COUNT = 2**16


@functools.cache
def _get_normal_quantiles() -> np.ndarray:
    return special.ndtri((np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT).astype(np.float32)


def sample_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Samples a standard normal from a quantile table, which is three times as fast as `standard_normal`."""
    return _get_normal_quantiles().take(rng.integers(_QUANTILE_COUNT, size=shape, dtype=np.uint16))
