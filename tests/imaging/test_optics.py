"""Tests glare and motion blur against their definitions."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from navstress.core.records import Pose, RenderRequest
from navstress.core.robot import HABITAT_2022, Resolution
from navstress.imaging.optics import (
    VEILING_GLARE_INDEX,
    CameraMotion,
    apply_optics,
    average_zones,
    build_glare_matrix,
    compute_glare,
)
from navstress.imaging.pinhole import PinholeCamera

NO_GLARE = np.zeros((3, 12, 16), np.float32)
SIZE = Resolution(640, 480)
FOCAL_LENGTH = HABITAT_2022.compute_focal_length(SIZE.width)
sizes = st.builds(Resolution, st.integers(1, 70), st.integers(1, 50))
motions = st.builds(CameraMotion, *[st.floats(-0.2, 0.2)] * 6)


def make_frame(size, value=0.0):
    return np.full((3, size.height, size.width), value, np.float32)


def get_optical_image(frame, *arguments):
    image = frame.copy()
    apply_optics(image, *arguments)
    return image


def compute_frame_glare(frame, focal_length):
    return compute_glare(average_zones(frame), build_glare_matrix(Resolution(*frame.shape[:0:-1]), focal_length))


def test_zones_are_block_means():
    frame = np.random.default_rng(0).random((3, 48, 80), np.float32)
    assert average_zones(frame) == pytest.approx(frame.reshape(3, 12, 4, 16, 5).mean(axis=(2, 4)), rel=1e-5)


def test_uniform_field_gives_veiling_glare_index():
    """The index is defined for a hemisphere, of which a frame has only a part."""
    frame = make_frame(Resolution(64, 48), 1)
    narrow, wide = (compute_frame_glare(frame, 32 / math.tan(math.radians(fov / 2)))[0, 6, 8] for fov in (60, 140))
    assert 0.5 * VEILING_GLARE_INDEX < narrow < wide < VEILING_GLARE_INDEX
    assert wide > 0.75 * VEILING_GLARE_INDEX


def test_glare_follows_inverse_square_of_angle_and_keeps_color():
    frame = make_frame(SIZE)
    frame[0, 240:280, :40] = 1e4
    glare = compute_frame_glare(frame, FOCAL_LENGTH)
    angles = np.arctan((np.arange(16) - 7.5) * 40 / FOCAL_LENGTH)
    assert glare[0, 6, 7] / glare[0, 6, 15] == pytest.approx((2 * angles[15] / (angles[7] - angles[0])) ** 2, rel=0.05)
    veil = get_optical_image(make_frame(SIZE), frame[0], glare, CameraMotion(), FOCAL_LENGTH)
    assert veil[0, 260, 300] == pytest.approx(glare[0, 6, 7], rel=0.05)
    assert np.all(np.diff(veil[0, 260, 20:]) <= 0) and not veil[1:].any()


@pytest.mark.parametrize(
    "previous",
    [
        Pose(0, 0, 1.5, -0.4),
        Pose(0, 0, 1 - math.tau - 0.5, -0.4),
        Pose(0, 0, 1, 0.1),
        Pose(0, 0, 1, -0.4).ahead(-0.25),
        Pose(0.2, -0.1, 0.6, -0.4),
    ],
)
@pytest.mark.parametrize("pixel", [(240, 320), (60, 580), (420, 80)])
def test_blur_spans_projected_path_of_point(previous, pixel):
    pose, shutter_seconds, depth = Pose(0, 0, 1, -0.4), 0.05, 0.5
    step = np.subtract(pose, previous)
    step[2] = math.remainder(step[2], math.tau)
    step *= shutter_seconds / max(np.hypot(*step[:2]) / 0.2, np.hypot(*step[2:]) / 0.4)
    camera = PinholeCamera.from_request(RenderRequest(pose), HABITAT_2022, SIZE)
    point = camera.position + depth * camera.compute_rays(*map(np.array, pixel))
    ends = []
    for sign in (-0.5, 0.5):
        moved = PinholeCamera.from_request(RenderRequest(Pose(*(pose + sign * step))), HABITAT_2022, SIZE)
        forward, right, up = moved.axes @ (point - moved.position)
        ends.append(FOCAL_LENGTH * np.array([up, right]) / forward)
    expected_height, expected_width = np.maximum(np.abs(ends[1] - ends[0]), 1)

    frame = make_frame(SIZE)
    frame[:, *pixel] = 1
    motion = CameraMotion.from_step(previous, pose, shutter_seconds)
    blurred = get_optical_image(frame, np.full_like(frame[0], depth), NO_GLARE, motion, FOCAL_LENGTH)[1]
    assert blurred.sum() == pytest.approx(1, abs=0.03)
    assert 1 / blurred[pixel[0]].sum() == pytest.approx(expected_height, rel=0.03)
    assert 1 / blurred[:, pixel[1]].sum() == pytest.approx(expected_width, rel=0.03)


@given(sizes, motions, st.sampled_from([0.0, 1e-4, 2.0]))
def test_blur_preserves_uniform_frame_of_any_size(size, motion, depth):
    frame = make_frame(size, 7)
    assert np.allclose(average_zones(frame), 7)
    assert np.allclose(get_optical_image(frame, np.full_like(frame[0], depth), NO_GLARE, motion, 50.0), 7)


def test_camera_at_rest_has_no_blur():
    frame, pose = np.random.default_rng(0).random((3, 9, 11), np.float32), Pose(1, 2, 3)
    assert np.array_equal(
        get_optical_image(frame, frame[0], NO_GLARE, CameraMotion.from_step(pose, pose, 0.03), 9.0), frame
    )
