"""Tests each corruption against its documented parameters, and the camera settings."""

import math

import numpy as np
import pytest
from scipy import ndimage
from skimage import color

import navstress
from navstress.core.actuation_noise import sample_actuation_noise
from navstress.core.agent_runner import AgentRunner
from navstress.core.contracts import ObservationRequest
from navstress.core.errors import InputError
from navstress.core.records import Conditions, Corruption, Episode, Pose, RolloutSpec, Switching
from navstress.core.robot import HABITAT_2022
from navstress.core.rollout import BatchedRolloutRunner
from navstress.imaging.auto_exposure import CameraSettings, compute_black_body_color
from navstress.imaging.corruptions import SENSOR_CORRUPTIONS, apply_corruptions
from navstress.imaging.sensor_model import decode_srgb
from tests.support.apartment_scene import APPLE, get_observation, make_apartment_world, spawn_body
from tests.support.fake_agents import TurnInDarkAgent
from tests.support.paths import SUPPORT_DIRECTORY

SUBJECTS = SUPPORT_DIRECTORY / "fake_agents.py"
NOISE_IMAGE = np.random.default_rng(0).integers(256, size=(300, 400, 3), dtype=np.uint8)
GRAY_IMAGE = np.full_like(NOISE_IMAGE, 60)
SEVERITIES = range(1, 6)


def apply_corruption(frame, name, severity=5, lens_seed=0, noise_seed=0):
    sensor = "rgb" if frame.ndim == 3 else "depth"
    return apply_corruptions({sensor: frame}, [Corruption(name, severity, lens_seed)], noise_seed, HABITAT_2022)[sensor]


@pytest.mark.parametrize(("severity", "radius"), [*zip(SEVERITIES, (3, 4, 6, 8, 10), strict=True)])
@pytest.mark.parametrize("width", [400, 800])
def test_defocus_blur_matches_scaled_disk_kernel(severity, radius, width):
    edge = np.zeros((60, width, 3), np.uint8)
    edge[:, width // 2 :] = 255
    offsets = ((np.arange(width) + 0.5 - width / 2) / (radius * width / 400)).clip(-1, 1)
    disk_fraction = 0.5 + (offsets * np.sqrt(1 - offsets**2) + np.arcsin(offsets)) / math.pi
    assert apply_corruption(edge, "defocus-blur", severity)[30, :, 0] == pytest.approx(255 * disk_fraction, abs=6)


@pytest.mark.parametrize(
    ("severity", "length", "sigma"), [*zip(SEVERITIES, (20, 30, 30, 30, 40), (3, 5, 8, 12, 15), strict=True)]
)
def test_motion_blur_offset_and_angle_range(severity, length, sigma):
    square, distances = np.zeros_like(NOISE_IMAGE), np.linspace(0, length, 1000)
    square[140:161, 190:211] = 255
    centers = [
        ndimage.center_of_mass(apply_corruption(square, "motion-blur", severity, noise_seed=seed)[..., 0])
        for seed in range(20)
    ]
    row_offsets, column_offsets = (np.array(centers) - (150, 200)).T
    assert np.hypot(row_offsets, column_offsets) == pytest.approx(
        np.average(distances, weights=np.exp(-((distances / sigma) ** 2) / 2)), abs=0.3
    )
    angles = np.degrees(np.arctan2(row_offsets, column_offsets))
    assert np.abs(angles).max() < 47 and np.ptp(angles) > 50


@pytest.mark.parametrize("severity", SEVERITIES)
def test_low_lighting_subtracts_from_hsv_value(severity):
    hsv = color.rgb2hsv(NOISE_IMAGE[:50])
    hsv[..., 2] = (hsv[..., 2] - severity / 10).clip(0)
    assert np.abs(apply_corruption(NOISE_IMAGE[:50], "low-lighting", severity) - 255 * color.hsv2rgb(hsv)).max() < 0.51


@pytest.mark.parametrize(
    ("severity", "speckle", "depth_noise", "dropout"),
    [
        *zip(
            SEVERITIES,
            (0.15, 0.2, 0.35, 0.45, 0.6),
            (0.01, 0.02, 0.04, 0.07, 0.1),
            (0.05, 0.1, 0.2, 0.35, 0.5),
            strict=True,
        )
    ],
)
def test_noise_magnitudes_match_severity(severity, speckle, depth_noise, dropout):
    low, high = np.quantile(apply_corruption(GRAY_IMAGE, "speckle-noise", severity), (0.1587, 0.8413))
    assert (high - low) / 2 == pytest.approx(60 * speckle, abs=0.6)
    depth = np.full((300, 400), 3, np.float32)
    assert apply_corruption(depth, "depth-noise", severity).std() == pytest.approx(3 * depth_noise, rel=0.02)
    corrupted_depth = apply_corruption(depth, "depth-dropout", severity)
    assert {*np.unique(corrupted_depth)} == {0, 3} and (corrupted_depth == 0).mean() == pytest.approx(dropout, abs=0.03)


@pytest.mark.parametrize(("severity", "sigma", "threshold"), [(1, 4, 0.69), (2, 3, 0.68), (3, 2, 0.68)])
def test_water_spatter_coverage_and_color(severity, sigma, threshold):
    wet_fraction = np.mean(
        [apply_corruption(GRAY_IMAGE, "spatter", severity, lens_seed) != GRAY_IMAGE for lens_seed in range(4)],
        axis=(0, 1, 2),
    )[1]
    blurred_std = 0.3 / (2 * math.sqrt(math.pi) * sigma)  # of white noise under a Gaussian blur
    assert wet_fraction == pytest.approx(math.erfc((threshold - 0.65) / blurred_std / math.sqrt(2)) / 2, rel=0.2)
    brightest = apply_corruption(GRAY_IMAGE, "spatter", severity).max(axis=(0, 1)) - 60
    assert brightest == pytest.approx(np.multiply((175, 238, 238), (0.6, 0.6, 0.5)[severity - 1]), abs=1)


def test_mud_spatter_coverage_and_color():
    moderate, severe = (apply_corruption(np.full_like(NOISE_IMAGE, 255), "spatter", severity) for severity in (4, 5))
    assert 0.05 < (moderate != 255).mean() < (severe != 255).mean() and severe.min(axis=(0, 1)).tolist() == [63, 42, 20]


@pytest.mark.parametrize("lens_seed", range(3))
def test_camera_crack_lines_are_thin_and_connected(lens_seed):
    image = apply_corruption(GRAY_IMAGE, "camera-crack", lens_seed=lens_seed)[..., 0]
    crack_mask = image != 60
    assert image[crack_mask].min() > 150 and 0.02 < crack_mask.mean() < 0.1
    assert np.bincount(ndimage.label(crack_mask, np.ones((3, 3)))[0][crack_mask]).max() > 0.95 * crack_mask.sum()
    assert ndimage.binary_erosion(crack_mask, np.ones((5, 5))).sum() < 0.05 * crack_mask.sum()


def test_lower_fov_halves_horizontal_angle():
    degrees = np.degrees(np.arctan((np.arange(400) - 199.5) / HABITAT_2022.compute_focal_length(400)))
    image = apply_corruption(
        np.broadcast_to(np.rint(128 + 3 * degrees)[:, None], NOISE_IMAGE.shape).astype(np.uint8), "lower-fov"
    )
    assert (image[0, [0, -1], 0] - 128.0) / 3 == pytest.approx([-39.5 / 2, 39.5 / 2], abs=0.4)


@pytest.mark.parametrize("name", SENSOR_CORRUPTIONS)
def test_corruption_depends_only_on_its_seed_type(name):
    frame = (
        NOISE_IMAGE[:56, :96] if SENSOR_CORRUPTIONS[name][0] == "rgb" else NOISE_IMAGE[:56, :96, 0].astype(np.float32)
    )
    original, first = frame.copy(), apply_corruption(frame, name)
    assert (
        (first.shape, first.dtype) == (frame.shape, frame.dtype)
        and (first != frame).any()
        and (frame == original).all()
    )
    assert (apply_corruption(frame, name) == first).all()
    assert (apply_corruption(frame, name, noise_seed=1) != first).any() == name.endswith(
        ("motion-blur", "noise", "dropout")
    )
    assert (apply_corruption(frame, name, lens_seed=1) != first).any() == (name in ("spatter", "camera-crack"))


@pytest.fixture(scope="module")
def room():
    return make_apartment_world(robot=HABITAT_2022)


def measure_motion(room, name, episode_seed, step=0):
    """Returns the forward distance in meters, and the yaw in degrees after left, right and forward."""
    body = spawn_body(room, "objectnav", Pose(1, -2, 0), "tv")
    body.motion = sample_actuation_noise([Corruption(name, 5, episode_seed)], step)
    turns = (round(math.degrees(body.predict(action).heading), 6) for action in ("left", "right", "forward"))
    return round(math.dist(body.predict("forward")[:2], (1, -2)), 6), *turns


def test_actuation_faults_match_specified_values(room):
    def collect_motions(name):
        assert measure_motion(room, name, 0, step=1) == measure_motion(room, name, 0)
        return {measure_motion(room, name, seed) for seed in range(200)}

    assert collect_motions("motor-failure") == {(0.25, 0, -30, 0), (0.25, 30, 0, 0)}
    assert collect_motions("motion-drift") == {(0.25, 30, -30, 10), (0.25, 30, -30, -10)}
    assert collect_motions("motion-bias-constant") == {
        (round(0.25 + sign * meters, 6), 30 + sign * degrees, -30 - sign * degrees, 0)
        for sign in (-1, 1)
        for meters in (0.05, 0.1, 0.15)
        for degrees in (5, 10, 15)
    }
    samples = np.array([measure_motion(room, "motion-bias-stochastic", 0, step)[:2] for step in range(1000)])
    assert [*samples.mean(axis=0), *samples.std(axis=0)] == pytest.approx([0.25, 30, 0.1, 10], rel=0.07)


def test_combined_corruptions_are_confirmed_and_replayed(tmp_path):
    settings = {"low-lighting.also": "motion-drift, speckle-noise:1", "camera.auto_exposure": True}
    result = navstress.run(
        agent=f"{SUBJECTS}:StopInDarkAgent",
        attacks=["low-lighting", "motion-bias-stochastic"],
        episodes=1,
        settings=settings,
        workers=0,
        out=tmp_path,
    )
    assert result.rows[1]["asr_confirmed"] == 1 and result.rows[2]["spl"] != result.rows[0]["spl"]
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "low-lighting and motion-drift and speckle-noise at severity 1" in page and "No frames" not in page


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"spatter.severity": 6}, "less than or equal to 5"),
        ({"spatter.also": "spater"}, "'spater' is not one of"),
        ({"spatter.also": "motor-failure:2"}, "has no severity"),
        ({"spatter.also": "spatter:2"}, "twice"),
        ({"camera.lag": 3, "world.name": "miniworld"}, "camera is for the built-in world"),
    ],
)
def test_invalid_settings_raise_input_error(settings, message):
    with pytest.raises(InputError, match=message):
        navstress.count_work(attacks=["spatter"], settings=settings)


def test_auto_exposure_converges_and_amplifies_noise():
    world = make_apartment_world(settings=CameraSettings(auto_exposure=True, lag=2))
    body = spawn_body(world, "fetch", Pose(0, -1.5, -1.5), "apple", objects=[APPLE])

    def measure_frame(level):
        image = get_observation(world, body, "rgb", level=level)["rgb"]
        noise = (image.astype(float) - get_observation(world, body, "rgb", level=level, seed=2)["rgb"]).std()
        world.adapt_to([ObservationRequest(body, level, (), 1)])
        return decode_srgb(image / 255).mean(), noise

    (nominal_mean, nominal_noise), *dimmed = (measure_frame(level) for level in [1] + [1 / 8] * 20)
    stops = np.log2([mean / nominal_mean for mean, _ in dimmed])
    assert nominal_mean == pytest.approx(0.18, rel=0.15)
    assert stops[[0, 2, -1]] == pytest.approx([-3, -3 / math.e, 0], abs=0.1) and dimmed[-1][1] > 2 * nominal_noise


def test_lookahead_does_not_change_exposure():
    world = make_apartment_world(robot=HABITAT_2022, size=(32, 24), settings=CameraSettings(auto_exposure=True))

    def run_with_schedule(switching):
        runner = BatchedRolloutRunner(world, AgentRunner(agent := TurnInDarkAgent(), world), 0)
        runner.pending.append(
            RolloutSpec(Episode("e", "flat", "tv", "", Pose(0, -2, 1)), Conditions(switching=switching))
        )
        for _ in range(12):
            runner.step()
        return (
            runner._active_rollouts[0].agent.brightness_history,
            runner._active_rollouts[0].to_rollout().switch_steps,
            agent,
        )

    guided, switches, _ = run_with_schedule(Switching("heading"))
    assert switches and guided == run_with_schedule(Switching("schedule", steps=switches))[0]


def test_light_color_matches_black_body():
    red, green, blue = compute_black_body_color(2856, 6504)
    illuminant_a = np.linalg.solve(color.colorconv.xyz_from_rgb, (1.0985, 1, 0.35585))
    assert (red, green, blue) == pytest.approx(illuminant_a, rel=0.03)
    nominal, warm = (
        decode_srgb(
            get_observation(world, spawn_body(world, "roomvisit", Pose(0, -1.5, 0)), "rgb", level=0.3)["rgb"] / 255
        ).mean(axis=(0, 1))
        for world in (make_apartment_world(), make_apartment_world(settings=CameraSettings(lamp_kelvin=2700)))
    )
    assert warm / nominal == pytest.approx(compute_black_body_color(2700, 4000), rel=0.02)


def test_lower_fov_keeps_color_depth_and_labels_aligned():
    labels = np.random.default_rng(0).integers(4, size=(15, 20), dtype=np.uint8).repeat(20, 0).repeat(20, 1)
    rgb, depth = np.dstack([60 * labels] * 3), 1 + labels.astype(np.float32)
    observation = {"rgb": rgb, "rgb_arm": rgb, "depth": depth, "depth_arm": depth, "classes": labels}
    zoomed = apply_corruptions(observation, [Corruption("lower-fov", 5, 0)], 0, HABITAT_2022)
    assert (zoomed["classes"] != labels).mean() > 0.5
    for color_sensor, depth_sensor in (("rgb", "depth"), ("rgb_arm", "depth_arm")):
        assert np.array_equal(zoomed[depth_sensor], 1 + zoomed["classes"].astype(np.float32))
        is_interior = zoomed[color_sensor][..., 0] % 60 == 0  # color is interpolated across edges
        assert (zoomed[color_sensor][..., 0] == 60 * zoomed["classes"])[is_interior].mean() > 0.995
