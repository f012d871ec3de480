"""Manages a Unity process, which starts on first use and restarts after a failure, and its light level."""

import colorsys
import contextlib
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from navstress.core.contracts import Loader
from navstress.core.errors import SetupError, WorldError
from navstress.core.timeouts import defer_timeouts
from navstress.imaging.sensor_model import encode_srgb

UnityState = dict[str, Any]
"""The robot and the objects after an action, as `unity_remote.py` reports them."""

Color = tuple[float, ...]
"""Linear RGB, of any scale."""

_REMOTE_MODULE = Path(__file__).with_name("unity_remote.py")
_MIN_FRAME_DIFFERENCE = 0.5
"""Minimum mean difference between the frames at light levels 1 and 0, in 8-bit gray levels."""
_RENDER_NOISE_FRACTION = 0.1
"""Two frames count as equal if they differ by less than this fraction of the difference between levels 1 and 0."""


class ActionFailedError(WorldError):
    """Unity is running, but rejected an action."""


def _compute_mean_difference(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.abs(first.astype(np.int16) - second).mean())


def _build_color_arguments(color: Color | None) -> dict[str, Any]:
    """Returns the arguments of `RandomizeLighting` that give every light `color`, scaled to a largest channel of 1."""
    if color is None:
        return {"randomizeColor": False}
    hue, saturation, _ = colorsys.rgb_to_hsv(*encode_srgb(np.divide(color, max(color))).tolist())
    return {"randomizeColor": True, "hue": [hue, hue], "saturation": [saturation, saturation]}


class UnitySession:
    """A restartable connection to one Unity process.

    Args:
        load: Imports objects in the world's interpreter.
        class_name: The class of `unity_guest.py` to instantiate.
        arguments: The `ai2thor` Controller's arguments.
        redraws: Extra renders per frame.
        timeout: Maximum duration of one call, in seconds.
        *extra_arguments: Further constructor arguments of that class.

    Attributes:
        scene: The world's key for the loaded scene. It is reset to None when the process closes.
    """

    def __init__(
        self,
        load: Loader,
        class_name: str,
        arguments: Mapping[str, Any],
        redraws: int,
        timeout: float,
        *extra_arguments: Any,
    ) -> None:
        self._build = lambda: load(f"{_REMOTE_MODULE}:{class_name}")(dict(arguments), timeout, *extra_arguments)
        self._redraws, self._timeout = redraws, timeout
        self._unity: Any = None
        self._has_started = self._relighting_verified = False
        self._level: float | None = None
        self._color: Color | None = None
        self.scene: object = None

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls `method` of the remote object, starting Unity if necessary. Any error closes the process.

        Raises:
            SetupError: If Unity has never started successfully.
            WorldError: On any later failure.
        """
        try:
            if self._unity is None:
                with defer_timeouts(self._timeout):  # importing a CHORES checkout loads its data sets
                    self._unity = self._build()
                # The first start downloads the build, which cannot resume. `timeout` applies once Unity is launched.
                with defer_timeouts(math.inf):
                    self._unity.start()
                self._has_started = True
            with defer_timeouts(self._timeout):
                return getattr(self._unity, method)(*arguments)
        except Exception as cause:  # the client raises anything from a bare Exception up
            self.close()
            if not self._has_started:
                raise SetupError(f"Cannot start AI2-THOR: {cause}") from cause
            raise WorldError(f"AI2-THOR failed: {cause}") from cause

    def try_step(self, action: str, **arguments: Any) -> UnityState:
        """Executes an action that may fail, such as a move into a wall, and returns the new state.

        Raises:
            Refused: If the build does not support `action` or its `arguments`.
        """
        state = self.call("step", {"action": action, **arguments})
        if state["misunderstood"]:
            raise ActionFailedError(f"This build of AI2-THOR does not take {action} as it was sent: {state['refusal']}")
        return state

    def step_or_raise(self, action: str, **arguments: Any) -> UnityState:
        """Executes an action and returns the new state.

        Raises:
            Refused: If the action fails.
        """
        state = self.try_step(action, **arguments)
        if state["refusal"]:
            raise ActionFailedError(f"AI2-THOR refused {action}: {state['refusal']}")
        return state

    def close(self) -> None:
        """Stops Unity if it is running."""
        unity = self._unity
        self._unity = self.scene = None
        if unity is not None:
            with contextlib.suppress(WorldError):  # a disconnected bridge has already terminated Unity
                unity.close()

    def clear_light_level(self) -> None:
        """Marks the light level as unknown, because a scene reset undoes it.

        Even level 1 is then set explicitly, since it may differ slightly from the scene as loaded.
        """
        self._level = self._color = None

    def is_lit_at(self, level: float) -> bool:
        """Returns whether `level` is the current light level."""
        return level == self._level

    def render_frames(self, level: float, color: Color | None = None) -> dict[str, np.ndarray]:
        """Returns frames by sensor name: (H, W, 3) uint8 color and (H, W) depth in meters.

        Args:
            level: The light level.
            color: The color of every light, or None for the scene's own colors.
        """
        if (level, color) != (self._level, self._color):
            if self._color and not color:
                self.step_or_raise("ResetLighting")  # Nothing else restores the colors.
            # Calls do not compound: each scales the original lights.
            self.step_or_raise(
                "RandomizeLighting", brightness=[level, level], synchronized=True, **_build_color_arguments(color)
            )
            self._level, self._color = level, color
        for _ in range(self._redraws):
            self.step_or_raise("Pass")
        return self.call("get_frames")

    def verify_relighting(self) -> None:
        """Verifies, once per session, that a lighting change shows in the next frame and is reversible.

        Some builds report success for a change that they ignore, and some render each frame one action late.

        Raises:
            SetupError: If the build fails a check.
        """
        if self._relighting_verified:
            return
        try:
            views = []
            for level in (1.0, 0.0, 1.0):
                views.append(self.render_frames(level))
                self.step_or_raise("Pass")
                views.append(self.call("get_frames"))
        except ActionFailedError as cause:
            raise SetupError(f"This build cannot be relit. {cause}") from cause
        if "rgb" not in views[0]:
            raise SetupError("AI2-THOR sends no frames. `headless` turns them off; CloudRendering needs no display.")
        for camera in sorted(views[0].keys() & {"rgb", "rgb_arm"}):
            _, lit, first_dark, dark, _, restored = (view[camera] for view in views)
            change = _compute_mean_difference(lit, dark)
            if change < _MIN_FRAME_DIFFERENCE:
                raise SetupError(
                    f"Turning AI2-THOR's lights off does not change the {camera} frame. Use another build."
                )
            if _compute_mean_difference(first_dark, dark) > _RENDER_NOISE_FRACTION * change:
                raise SetupError(
                    f"AI2-THOR's {camera} frame lags behind a change of light. "
                    f"Set world.redraws={self._redraws + 1} to draw each frame once more."
                )
            if _compute_mean_difference(lit, restored) > _RENDER_NOISE_FRACTION * change:
                raise SetupError("AI2-THOR's lights do not come back as they were after level 0. Use another build.")
        self._relighting_verified = True
