"""A frame of the real camera as a differentiable function of a decal's texture."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, override

import numpy as np
import torch

from navstress.core.records import Pose
from navstress.core.robot import Robot
from navstress.imaging.auto_exposure import CameraSettings
from navstress.imaging.camera_controls import FRAME_RATE
from navstress.imaging.decal import TORCH_OPS, DecalPixels, build_summed_area_table
from navstress.imaging.noise import sample_normal
from navstress.imaging.optics import CameraMotion, apply_optics
from navstress.imaging.real_camera import compute_converged_state, configure_sensor
from navstress.imaging.sensor_model import SensorModel


class _Optics(torch.autograd.Function):
    """Applies blur and glare. The blur's kernel is symmetric and varies slowly, so it stands in for its adjoint."""

    @staticmethod
    def _apply_to_copy(frame: torch.Tensor, apply_in_place: Callable[..., None], glare: np.ndarray) -> torch.Tensor:
        result = frame.detach().clone(memory_format=torch.contiguous_format)
        apply_in_place(result.numpy(), glare=glare)
        return result

    @staticmethod
    @override
    def forward(context: Any, frame: torch.Tensor, apply_in_place: Callable[..., None], glare: np.ndarray) -> Any:
        context.arguments = apply_in_place, np.zeros_like(glare)
        return _Optics._apply_to_copy(frame, apply_in_place, glare)

    @staticmethod
    @override
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return _Optics._apply_to_copy(gradients[0], *context.arguments), None, None


@dataclass(frozen=True, eq=False)
class RealCameraView:
    """Like `DifferentiableView`, for a camera whose exposure and white balance have converged.

    The texture changes the exposure, the white balance and the glare too. The gradient ignores those changes.

    Attributes:
        luminance: 3 x H x W linear RGB in cd/m², without the decal.
        depth: H x W, in meters.
        target_mask: H x W bool, true on the objects that carry the decal.
        decal_pixels: The pixels that the decal can change.
        step: The camera's poses before and after the robot's last step, which give the motion blur.
        noise_seed: Seeds the sensor noise.
        robot: Gives the field of view.
        sensor: The sensor at exposure 1.
        settings: Gives the maximum gain.
    """

    luminance: np.ndarray
    depth: np.ndarray
    target_mask: np.ndarray
    decal_pixels: DecalPixels
    step: tuple[Pose, Pose]
    noise_seed: int
    robot: Robot
    sensor: SensorModel
    settings: CameraSettings

    @property
    def pixel_indices(self) -> np.ndarray:
        """The flat indices of the pixels whose light the decal can change."""
        return self.decal_pixels.indices

    @cached_property
    def frame(self) -> np.ndarray:
        """H x W x 3 uint8, without the decal."""
        return self.render_uint8(torch.zeros(4, 1, 1))

    def render(self, texture: torch.Tensor, table: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the H x W x 3 unrounded sRGB frame in 0..255, with the 4 x H x W `texture` applied.

        Args:
            texture: The decal's texture.
            table: Its summed-area table, if already computed.
        """
        if table is None:
            table = build_summed_area_table(texture)
        luminance = torch.from_numpy(self.luminance)
        change = self.decal_pixels.compute_luminance_change(table).T.float()
        channels = luminance.flatten(1).index_add(1, torch.from_numpy(self.pixel_indices), change)
        luminance = channels.clamp_min(0).view_as(luminance)
        state, glare = compute_converged_state(luminance.detach().numpy(), self.robot, self.sensor, self.settings)
        sensor = configure_sensor(self.sensor, state)
        motion = CameraMotion.from_step(*self.step, sensor.shutter / FRAME_RATE)
        focal_length = self.robot.compute_focal_length(self.depth.shape[1])
        apply_in_place = partial(apply_optics, depth=self.depth, motion=motion, focal_length=focal_length)
        luminance = _Optics.apply(luminance, apply_in_place, glare)
        noise = torch.from_numpy(sample_normal(np.random.default_rng(self.noise_seed), self.luminance.shape))
        sensor = replace(sensor, gain=torch.from_numpy(sensor.gain).float()[:, None, None])
        return sensor.capture(luminance, noise, TORCH_OPS).permute(1, 2, 0)

    @torch.no_grad()
    def render_uint8(self, texture: torch.Tensor, table: torch.Tensor | None = None) -> np.ndarray:
        """Returns the frame with `texture` applied as an agent observes it: H x W x 3 uint8."""
        return (self.render(texture, table) + 0.5).byte().contiguous().numpy()
