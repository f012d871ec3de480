from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from navstress.core.camera_geometry import compute_ray_slopes, project_to_pixels, unproject_depth
from navstress.core.robot import STRETCH


@given(st.integers(1, 24), st.integers(1, 24), st.floats(-1, 1), st.floats(0.5, 2), st.integers(0, 2**16))
def test_projection_inverts_unprojection(width, height, pitch, horizontal_fov, seed):
    robot = replace(STRETCH, camera_pitch=pitch, horizontal_fov=horizontal_fov)
    depth = np.random.default_rng(seed).uniform(0.2, 10, (height, width)).astype(np.float32)
    points = unproject_depth(depth, robot)
    assert points.dtype == np.float32

    forward, world_height, right = points.astype(float)
    relative_height = world_height - robot.camera_height
    camera_depth = forward * np.cos(pitch) + relative_height * np.sin(pitch)
    camera_up = relative_height * np.cos(pitch) - forward * np.sin(pitch)
    pixels = project_to_pixels(camera_depth, right, camera_up, robot.compute_focal_length(width), width, height)
    np.testing.assert_allclose(camera_depth, depth, rtol=1e-4)
    np.testing.assert_allclose(pixels, np.indices(depth.shape), atol=1e-2)


def test_ray_slopes_pass_through_pixel_centers():
    right_slopes, up_slopes = compute_ray_slopes(width=4, height=3, focal_length=2)
    assert right_slopes == pytest.approx([-0.75, -0.25, 0.25, 0.75])
    assert up_slopes == pytest.approx([0.5, 0, -0.5])
