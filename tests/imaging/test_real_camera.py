"""Tests the real camera's controls, sensor and stereo depth on synthetic light."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from navstress.core.contracts import ObservationRequest, get_required_capabilities
from navstress.core.errors import InputError
from navstress.core.everyday_records import ALL_LAMPS, Daylight, RealCamera, Surfaces
from navstress.core.records import Conditions, LampSetting, Pose
from navstress.core.robot import HABITAT_2022
from navstress.imaging.auto_exposure import CameraSettings, compute_black_body_color
from navstress.imaging.camera_controls import CameraHistory
from navstress.imaging.camera_mounts import FORWARD_MOUNT
from navstress.imaging.real_camera import CameraPipeline, IncidentLight
from navstress.imaging.sensor_model import decode_srgb
from navstress.imaging.stereo_depth import SurfaceLayers

SHAPE = (96, 128)
PIPELINE = CameraPipeline(HABITAT_2022)


def make_light(luminance=10.0, kelvin=4000, depth=2.0):
    color = compute_black_body_color(kelvin, 4000)[:, None, None]
    return IncidentLight((color * np.full(SHAPE, luminance)).astype(np.float32), np.full(SHAPE, depth, np.float32))


def make_request(seed=0):
    body = SimpleNamespace(pose=Pose(0, 0, 0), camera_history=CameraHistory())
    return ObservationRequest(body, 1, (), seed, camera=RealCamera(stereo_depth=True))


def read_sensor(light, sensor="rgb", request=None, pipeline=PIPELINE):
    return pipeline.read_sensors(request or make_request(), FORWARD_MOUNT, light, [sensor])[sensor]


def run_steps(lights, pipeline=PIPELINE):
    """Returns the camera's state after each of `lights`."""
    request, states = make_request(), []
    for light in lights:
        pipeline.advance_controls([request], lambda _, light=light: [light])
        states.append(request.body.camera_history.state)
    return states


@given(st.floats(0.5, 1e5), st.floats(2500, 8000))
def test_converged_camera_renders_gray_wall_as_middle_gray(luminance, kelvin):
    linear = decode_srgb(read_sensor(make_light(luminance, kelvin)) / 255)
    assert linear.mean(axis=(0, 1)) == pytest.approx([0.18] * 3, rel=0.02)


def test_light_beyond_control_limits_stays_warm_or_dark():
    red, _, blue = read_sensor(make_light(kelvin=2200)).mean(axis=(0, 1))
    assert red > blue + 20
    assert decode_srgb(read_sensor(make_light(0.1)) / 255).mean() == pytest.approx(32 * 0.1 / 55, rel=0.05)
    assert read_sensor(make_light(0.0)).mean() < 25


def test_controls_lag_like_per_frame_filters():
    """Two steps are 15 frames, each of which removes 20% of the exposure's error and 5% of the white balance's."""
    first, _, third = run_steps([make_light(10, 3000), *[make_light(1000, 6000)] * 2])
    assert math.log(third.exposure / first.exposure, 1 / 100) == pytest.approx(1 - 0.8**15, abs=1e-3)
    assert math.log2(third.white_balance_kelvin / 3000) == pytest.approx(1 - 0.95**15, abs=1e-3)


def test_auto_exposure_settings_apply():
    pipeline = CameraPipeline(HABITAT_2022, settings=CameraSettings(auto_exposure=True, lag=5, max_gain=4))
    first, second = run_steps([make_light(0.1), make_light(1000)], pipeline)
    (converged,) = run_steps([make_light(1000)])
    assert first.exposure == 4
    assert math.log(second.exposure / 4, converged.exposure / 4) == pytest.approx(1 - math.exp(-1 / 5))


def test_noise_rises_with_gain_and_white_balance():
    def measure_noise(light):
        return decode_srgb(read_sensor(light)[40:56, 40:88] / 255).std(axis=(0, 1))

    assert measure_noise(make_light(1.25)) / measure_noise(make_light(5)) == pytest.approx([2.1] * 3, rel=0.1)
    red, _, blue = measure_noise(make_light(2, 2500))
    assert blue > 1.5 * red


def test_bright_window_shortens_shutter_and_motion_blur():
    def count_edge_pixels(luminance):
        light, request = make_light(luminance), make_request()
        light.luminance[:, :, :120] *= 0.25
        request.body.camera_history.previous_pose = Pose(0, 0, 0.5)
        profile = read_sensor(light, request=request).mean(axis=(0, 2))
        return np.sum((profile > profile[110] + 8) & (profile < profile[-1] - 8))

    assert (count_edge_pixels(20), count_edge_pixels(2000)) == (2, 0)


@pytest.mark.parametrize("depth", [0.5, 1, 2, 4])
def test_stereo_error_follows_intel_formula(depth):
    measured = read_sensor(make_light(depth=depth), "depth")
    assert measured.dtype == np.float32 and measured.mean() == pytest.approx(depth, rel=1e-3)
    assert measured.std() == pytest.approx(depth**2 * 0.08 / (424 * 0.05), rel=0.03)


def test_stereo_has_no_depth_when_too_near_or_occluded():
    light = make_light(depth=5)
    light.depth[:, 60:80], light.depth[:10] = 0.5, 0.15
    measured = read_sensor(light, "depth")
    shadow_width = int(HABITAT_2022.compute_focal_length(128) * 0.05 * (1 / 0.5 - 1 / 5))
    assert not measured[:10].any()
    assert np.flatnonzero(measured[50] == 0).tolist() == list(range(60 - shadow_width, 60))


def test_stereo_has_holes_in_sun_and_on_gloss_and_sees_into_mirrors():
    light = make_light()
    layers = SurfaceLayers(light.depth.copy(), np.zeros(SHAPE, np.float32), np.zeros(SHAPE, np.float32))
    light.luminance[:, :3] *= 100
    layers.sun_lux[[0, 20]] = 50_000  # Row 20 is too dark to saturate.
    layers.specular[[1, 21]], layers.specular[30] = 0.04, 0.4
    layers.optical_depth[40] = 4
    measured = read_sensor(light._replace(layers=layers), "depth")
    assert np.flatnonzero((measured == 0).any(axis=1)).tolist() == [0, 1, 30]
    assert measured[40].mean() == pytest.approx(4, abs=0.05)


@pytest.mark.parametrize(
    ("record", "field", "value"),
    [
        (Daylight, "blinds", 1.5),
        (Daylight, "sun_lux", -1),
        (Daylight, "sky_kelvin", 0),
        (Surfaces, "floor_gloss", "high"),
        (RealCamera, "height_offset_m", 10),
        (RealCamera, "pitch_offset_deg", math.nan),
    ],
)
def test_out_of_range_field_is_named(record, field, value):
    with pytest.raises(InputError, match=f"{record.__name__}.{field} must be a number from .* got {value!r}"):
        record(**{field: value})


def test_common_color_temperature_needs_no_control_of_one_lamp():
    def get_capabilities(*arguments, **keywords):
        return get_required_capabilities(Conditions(lamps=(LampSetting(*arguments, **keywords),)))

    assert get_capabilities(ALL_LAMPS, kelvin=2700) == {"set color temperature"}
    assert "set one lamp" in get_capabilities("hall", kelvin=2700) & get_capabilities(ALL_LAMPS, 0.5, kelvin=2700)
