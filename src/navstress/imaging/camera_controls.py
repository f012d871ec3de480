"""The real camera's auto-exposure and auto white balance.

The gray-world method and the adaptation speeds are libcamera's defaults. Its exposure target is 16% to 17% gray, and
18% is used here. Steps occur at NoMaD's 4 Hz.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from navstress.core.contracts import ObservationRequest
from navstress.core.illuminance import NOMINAL_KELVIN
from navstress.core.records import Pose
from navstress.imaging.auto_exposure import compute_black_body_color

FRAME_RATE = 30
"""In Hz. A frame's period is also the longest shutter time, which is that of exposure 1."""
_FRAMES_PER_STEP = FRAME_RATE / 4
EXPOSURE_LAG = -1 / (_FRAMES_PER_STEP * math.log(1 - 0.2))
"""The time constant, in steps, of a filter that removes 20% of the error in each frame."""
WHITE_BALANCE_LAG = -1 / (_FRAMES_PER_STEP * math.log(1 - 0.05))
"""The time constant, in steps, of a filter that removes 5% of the error in each frame."""
WHITE_BALANCE_RANGE = (2500, 8000)
"""The color temperatures that auto white balance can neutralize: the IMX219's automatic range."""

_KELVINS = np.geomspace(*WHITE_BALANCE_RANGE, 64)
_BLACK_BODY_COLORS = np.array([compute_black_body_color(kelvin, NOMINAL_KELVIN) for kelvin in _KELVINS])
_BLUE_TO_RED_RATIOS = _BLACK_BODY_COLORS[:, 2] / _BLACK_BODY_COLORS[:, 0]
_BLACK_LUMINANCE = 1e-6
"""Added to each channel, in cd/m², so that a black zone is neutral."""


class CameraState(NamedTuple):
    """A camera's controls at one frame.

    Attributes:
        exposure: A multiple of the sensor's default exposure.
        white_balance_kelvin: The color temperature that is rendered as white.
    """

    exposure: float
    white_balance_kelvin: float


class CameraHistory:
    """The state of one body's forward camera. Observing never changes `state`, so that a lookahead has no effect.

    Attributes:
        previous_pose: The robot's pose at the previous step, or None if it is at rest.
        state: The state at the previous step, or None if the controls have converged, as at the start of an episode.
    """

    def __init__(self, previous_pose: Pose | None = None) -> None:
        self.previous_pose = previous_pose
        self.state: CameraState | None = None
        self._candidates: deque[tuple[tuple, CameraState]] = deque(maxlen=2)

    def add_candidate(self, request: ObservationRequest, state: CameraState) -> None:
        """Stores the `state` of the frame of `request`, so that advancing to it needs no second frame."""
        self._candidates.append(((request.body.pose, *request[1:]), state))

    def commit_candidate(self, request: ObservationRequest) -> bool:
        """Advances to the stored state of `request`, and returns whether there was one."""
        key = (request.body.pose, *request[1:])
        state = next((state for candidate_key, state in self._candidates if candidate_key == key), None)
        self._candidates.clear()
        if state:
            self.state, self.previous_pose = state, request.body.pose
        return state is not None


def estimate_color_temperature(zones: np.ndarray) -> float:
    """Returns the kelvin, within `WHITE_BALANCE_RANGE`, of the light that would make a frame gray on average.

    Args:
        zones: 3 x N linear RGB. The bluest and the reddest quarter are ignored.
    """
    ratios = np.sort((zones[2] + _BLACK_LUMINANCE) / (zones[0] + _BLACK_LUMINANCE))
    quarter = len(ratios) // 4
    ratio = min(max(ratios[quarter : len(ratios) - quarter].mean(), _BLUE_TO_RED_RATIOS[0]), _BLUE_TO_RED_RATIOS[-1])
    index = 1  # Numba takes seconds to compile np.interp.
    while _BLUE_TO_RED_RATIOS[index] < ratio:
        index += 1
    fraction = (ratio - _BLUE_TO_RED_RATIOS[index - 1]) / (_BLUE_TO_RED_RATIOS[index] - _BLUE_TO_RED_RATIOS[index - 1])
    return float(_KELVINS[index - 1] + fraction * (_KELVINS[index] - _KELVINS[index - 1]))
