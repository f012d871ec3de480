"""The patch paper's method: multi-view projected gradient descent (PGD), on the color and then on the opacity."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from navstress.attacks.patch.objective import DetectorObjective, RenderableView
from navstress.attacks.patch.settings import PgdSettings

COLOR_CHANNELS = slice(0, 3)
OPACITY_CHANNEL = slice(3, 4)


def sample_noise_texture(width: int, height: int, opacity: float, rng: np.random.Generator) -> torch.Tensor:
    """Samples the paper's initialization and random baseline: Gaussian noise, min-max normalized to 0..1.

    Args:
        width: In texels.
        height: In texels.
        opacity: The constant value of the alpha channel.
        rng: The source of the noise.

    Returns:
        4 x `height` x `width` RGBA.
    """
    noise = torch.from_numpy(rng.standard_normal((3, height, width), np.float32))
    return torch.cat([(noise - noise.min()) / (noise.max() - noise.min()), torch.full((1, height, width), opacity)])


def _compute_row_norms(values: torch.Tensor) -> torch.Tensor:
    """Returns one L2 norm per row of texels, as in the authors' code."""
    return values.square().sum(dim=(0, 2), keepdim=True).sqrt().clamp_min(1e-30)


def apply_pgd_step(
    values: torch.Tensor,
    gradient: torch.Tensor,
    initial_values: torch.Tensor,
    norm: str,
    step_size: float,
    radius: float,
) -> torch.Tensor:
    """Applies Eq. 5 as a descent step, since a lower loss is a stronger attack, and projects the result.

        linf: P - step_size * sign(g)
        l2:   P - step_size * g / |g|

    Args:
        values: P, C x H x W in 0..1.
        gradient: g, of the same shape.
        initial_values: The center of the ball to project onto.
        norm: "linf" or "l2".
        step_size: In units of 1/255 for "linf".
        radius: The ball's radius, in the same units.

    Returns:
        The updated values, clipped to 0..1.
    """
    if norm == "linf":
        delta = (values - step_size / 255 * gradient.sign() - initial_values).clamp(-radius / 255, radius / 255)
    else:
        delta = values - step_size * gradient / _compute_row_norms(gradient) - initial_values
        delta *= (radius / _compute_row_norms(delta)).clamp_max(1)
    return (initial_values + delta).clamp(0, 1)


class PgdOptimizer:
    """Optimizes a patch with PGD.

    Args:
        objective: Computes losses and gradients, and counts the gradient evaluations.
        get_view: Returns the training view for the index of a gradient evaluation.
        initial_texture: 4 x H x W RGBA in 0..1.
        settings: The PGD hyperparameters.
        max_evaluations: The budget of gradient evaluations. With an opacity stage, each stage gets half.
    """

    def __init__(
        self,
        objective: DetectorObjective,
        get_view: Callable[[int], RenderableView],
        initial_texture: torch.Tensor,
        settings: PgdSettings,
        max_evaluations: int,
    ) -> None:
        self._objective = objective
        self._get_view = get_view
        self._initial_texture = initial_texture
        self._settings = settings
        self._max_evaluations = max_evaluations
        self.texture = initial_texture.clone()

    def step(self) -> list[float]:
        """Takes one PGD step, and returns the loss of each view in it."""
        settings = self._settings
        evaluation_count = self._objective.gradient_evaluations
        stop_index = min(evaluation_count + settings.views, self._max_evaluations)
        views = [self._get_view(index) for index in range(evaluation_count, stop_index)]
        results = self._objective.compute_gradients(views, self.texture, use_training_loss=True)
        gradient = torch.stack([result.gradient for result in results]).mean(dim=0)
        if settings.opacity_stage and 2 * evaluation_count >= self._max_evaluations:
            channels, radius = OPACITY_CHANNEL, 255.0  # As in the authors' code, this constraint is never active.
        else:
            channels, radius = COLOR_CHANNELS, settings.radius
        initial_values = self._initial_texture[channels]
        self.texture[channels] = apply_pgd_step(
            self.texture[channels], gradient[channels], initial_values, settings.norm, settings.step, radius
        )
        return [loss for loss, _ in results]

    def state_dict(self) -> dict[str, Any]:
        """Returns the current texture, for a checkpoint."""
        return {"texture": self.texture}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the result of `state_dict`."""
        self.texture = state["texture"]
