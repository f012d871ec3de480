"""The camera of `Conditions.camera`, for any world that can give a linear frame.

Light passes the lens (`optics`), is metered, and reaches the sensor (`sensor_model`) at the exposure and the white
balance that the camera has adapted to (`camera_controls`).
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from navstress.core.contracts import ObservationRequest
from navstress.core.illuminance import NOMINAL_KELVIN
from navstress.core.records import WHITE_LUMINANCE
from navstress.core.robot import Resolution, Robot
from navstress.imaging.auto_exposure import (
    CameraSettings,
    apply_lag,
    compute_black_body_color,
)
from navstress.imaging.camera_controls import (
    EXPOSURE_LAG,
    FRAME_RATE,
    WHITE_BALANCE_LAG,
    CameraHistory,
    CameraState,
)
from navstress.imaging.camera_mounts import FORWARD_MOUNT, CameraMount
from navstress.imaging.metering import meter_frame
from navstress.imaging.noise import sample_normal
from navstress.imaging.optics import CameraMotion, apply_optics, build_glare_matrix
from navstress.imaging.sensor_model import SensorModel, decode_srgb
from navstress.imaging.stereo_depth import SurfaceLayers, measure_stereo_depth

_ROWS_PER_BLOCK = 12
"""NumPy is several times as fast when its temporary arrays fit in the cache."""
_SRGB_TO_LUMINANCE = (WHITE_LUMINANCE * decode_srgb(np.arange(256) / 255)).astype(np.float32)

CaptureFunction = Callable[[np.ndarray, SensorModel, int], np.ndarray]
"""Maps a 3 x H x W linear frame, a sensor with one gain per channel, and a seed to H x W x 3 uint8 sRGB."""


class IncidentLight(NamedTuple):
    """What one camera faces. All arrays are C-contiguous float32.

    Attributes:
        luminance: 3 x H x W linear RGB in cd/m², in which `NOMINAL_KELVIN` is white.
        depth: H x W, the exact depth in meters, or 0 where it is unknown.
        layers: The surfaces, or None if they are matte and out of the sun.
    """

    luminance: np.ndarray
    depth: np.ndarray
    layers: SurfaceLayers | None = None

    @classmethod
    def from_srgb(cls, rgb: np.ndarray, depth: np.ndarray | None, gains: Iterable[float] = (1, 1, 1)) -> IncidentLight:
        """Converts another renderer's frame, whose white becomes `WHITE_LUMINANCE`. What it clipped is lost.

        Args:
            rgb: H x W x 3 uint8 sRGB.
            depth: H x W in meters, or None if the world has no depth.
            gains: A factor on each channel, in linear light.
        """
        tables = [_SRGB_TO_LUMINANCE * np.float32(gain) for gain in gains]
        luminance = np.stack([table.take(rgb[..., channel]) for channel, table in enumerate(tables)])
        return cls(luminance, np.array(np.zeros(rgb.shape[:2]) if depth is None else depth, np.float32, order="C"))


def capture_with_numpy(luminance: np.ndarray, sensor: SensorModel, seed: int) -> np.ndarray:
    """Implements `CaptureFunction` for worlds that do not load the renderer's compiled sensor."""
    rng, rgb = np.random.default_rng(seed), np.empty((*luminance.shape[1:], 3), np.uint8)
    sensor = replace(sensor, gain=np.array(sensor.gain, np.float32)[:, None, None])
    for row in range(0, len(rgb), _ROWS_PER_BLOCK):
        block = luminance[:, row : row + _ROWS_PER_BLOCK]
        values = sensor.capture(block, sample_normal(rng, block.shape)) + 0.5
        rgb[row : row + _ROWS_PER_BLOCK] = values.transpose(1, 2, 0)
    return rgb


def compute_converged_state(
    luminance: np.ndarray, robot: Robot, sensor: SensorModel, settings: CameraSettings
) -> tuple[CameraState, np.ndarray]:
    """Returns the controls at which a camera settles, and the glare in each zone.

    Args:
        luminance: 3 x H x W linear RGB in cd/m².
        robot: Gives the field of view.
        sensor: The sensor at exposure 1.
        settings: Gives the maximum gain.
    """
    size = Resolution(*luminance.shape[:0:-1])
    glare, brightness, kelvin = meter_frame(luminance, build_glare_matrix(size, robot.compute_focal_length(size.width)))
    return CameraState(settings.compute_target_exposure(brightness / sensor.white_luminance), kelvin), glare


def configure_sensor(sensor: SensorModel, state: CameraState) -> SensorModel:
    """Returns `sensor` at the exposure of `state`, with its white balance as one gain for each channel."""
    sensor = sensor.apply_exposure(state.exposure)
    # White balance follows the sensor, so it amplifies the noise too.
    gains = sensor.gain / compute_black_body_color(state.white_balance_kelvin, NOMINAL_KELVIN)
    return SensorModel(sensor.white_luminance, sensor.full_well, sensor.read_noise, sensor.shutter, gains)


def _get_history(request: ObservationRequest) -> CameraHistory:
    return cast(Any, request.body).camera_history


class CameraPipeline:
    """Turns light into a real camera's images. Its state is each body's `camera_history`, a `CameraHistory`.

    Args:
        robot: Gives the field of view.
        sensor: The sensor at exposure 1.
        settings: Gives the maximum gain and, if `auto_exposure` is set, the lag of the exposure.
        capture: Applies the sensor.
    """

    def __init__(
        self,
        robot: Robot,
        sensor: SensorModel | None = None,
        settings: CameraSettings | None = None,
        capture: CaptureFunction = capture_with_numpy,
    ) -> None:
        self._robot, self._capture = robot, capture
        self._sensor, self._settings = sensor or SensorModel(), settings or CameraSettings()
        self._exposure_lag = self._settings.lag if self._settings.auto_exposure else EXPOSURE_LAG

    def read_sensors(
        self, request: ObservationRequest, mount: CameraMount, light: IncidentLight, sensors: Collection[str]
    ) -> dict[str, np.ndarray]:
        """Returns the color and depth images of one camera, by sensor name.

        Args:
            request: The body, its `RealCamera` and the seed of the noise.
            mount: The camera.
            light: What it faces. Its luminance is overwritten, and its depth may be returned without a copy.
            sensors: The names of the sensors to read.
        """
        state, glare = self._meter_light(request, mount, light)
        focal_length = self._robot.compute_focal_length(light.depth.shape[1])
        seed, images = request.noise_seed ^ mount.salt, {}
        if mount.depth in sensors and request.camera and request.camera.stereo_depth:
            white_luminance = self._sensor.white_luminance / state.exposure
            images[mount.depth] = measure_stereo_depth(*light, white_luminance, focal_length, seed)
        elif mount.depth in sensors:
            images[mount.depth] = light.depth
        if mount.rgb in sensors:
            sensor = configure_sensor(self._sensor, state)
            previous_pose = mount.compute_pose(_get_history(request).previous_pose or request.body.pose, request.camera)
            pose = mount.compute_pose(request.body.pose, request.camera)
            motion = CameraMotion.from_step(previous_pose, pose, sensor.shutter / FRAME_RATE)
            apply_optics(light.luminance, light.depth, glare, motion, focal_length)
            images[mount.rgb] = self._capture(light.luminance, sensor, seed)
        return images

    def advance_controls(
        self,
        requests: Sequence[ObservationRequest],
        render: Callable[[Sequence[ObservationRequest]], Iterable[IncidentLight]],
    ) -> None:
        """Advances each body's camera by one step. The result is the same whether or not the step was observed.

        Args:
            requests: The conditions of each body's step. Those without a `RealCamera` are ignored.
            render: Yields what the forward camera faces for each of some requests.
        """
        real_requests = [request for request in requests if request.camera]
        unobserved = [request for request in real_requests if not _get_history(request).commit_candidate(request)]
        if not unobserved:
            return
        for request, light in zip(unobserved, render(unobserved), strict=True):
            self._meter_light(request, FORWARD_MOUNT, light)
            _get_history(request).commit_candidate(request)

    def _meter_light(
        self, request: ObservationRequest, mount: CameraMount, light: IncidentLight
    ) -> tuple[CameraState, np.ndarray]:
        """Returns the controls after one step of adaptation to `light`, and the glare in each zone.

        Only the forward camera lags. The others have converged, so that advancing a step never renders them.
        """
        (exposure, kelvin), glare = compute_converged_state(light.luminance, self._robot, self._sensor, self._settings)
        history = _get_history(request)
        if mount is not FORWARD_MOUNT:
            return CameraState(exposure, kelvin), glare
        if history.state:
            exposure = apply_lag(history.state.exposure, exposure, self._exposure_lag)
            kelvin = apply_lag(history.state.white_balance_kelvin, kelvin, WHITE_BALANCE_LAG)
        state = CameraState(exposure, kelvin)
        history.add_candidate(request, state)
        return state, glare
