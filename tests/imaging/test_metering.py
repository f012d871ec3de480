"""Tests the compiled metering against NumPy's own functions and black bodies."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from navstress.core.illuminance import NOMINAL_KELVIN
from navstress.core.records import LUMINANCE_WEIGHTS
from navstress.imaging.auto_exposure import compute_black_body_color
from navstress.imaging.camera_controls import WHITE_BALANCE_RANGE
from navstress.imaging.metering import meter_frame


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.floats(1500, 12_000))
def test_gray_scene_meters_clipped_mean_and_kelvin_of_its_light(seed, kelvin):
    color = compute_black_body_color(kelvin, NOMINAL_KELVIN)
    frame = (color[:, None, None] * np.random.default_rng(seed).lognormal(3, 2, (12, 16))).astype(np.float32)
    glare, luminance, measured_kelvin = meter_frame(frame, np.eye(192, dtype=np.float32) / 2)
    luminances = 1.5 * np.tensordot(LUMINANCE_WEIGHTS, frame, 1)
    assert glare == pytest.approx(frame / 2)
    assert luminance == pytest.approx(np.minimum(luminances, np.quantile(luminances, 0.9)).mean(), rel=1e-4)
    assert measured_kelvin == pytest.approx(np.clip(kelvin, *WHITE_BALANCE_RANGE), rel=0.005)
