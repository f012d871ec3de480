"""The "fast" method: Adam on a texture pyramid, with new views at every step and a limit on visibility."""

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy.special import logit
from torch.nn import functional

from navstress.attacks.patch.objective import NARROW_CROP_MARGIN, WIDE_CROP_MARGIN, DetectorObjective
from navstress.attacks.patch.settings import PatchAttack
from navstress.attacks.patch.target import PatchView
from navstress.attacks.patch.view_sets import ViewSets
from navstress.attacks.patch.visibility import VisibilityConstraint
from navstress.core.seeding import create_rng
from navstress.imaging.printer_gamut import clip_to_gamut

_VIEWS_PER_STEP = 4
_LEARNING_RATE = 0.09
"""The sum over the levels, so that a small texture converges as fast as a large one."""
_COARSEST_LEVEL_SIZE = 8
_LOSS_MARGIN = 3.0
"""A view is a hard example until its log-odds are this far below those of the detection threshold."""
_SKIP_MARGIN = 1.5
"""A view that is this much further below has too little weight to be worth its backward pass."""
_REPLAY_CAPACITY = 64
_HARD_EXAMPLE_MINING_START = 200
"""The number of gradient evaluations after which hard example mining starts."""
_INITIAL_LIMIT = 12.0
_TARGET_ASR = 0.9
_CLEAN_VIEW_COUNT = 16
_LIMIT_STEP = 0.04
_MAX_LIMIT_FACTOR = 1.1
_LIMIT_START_PROGRESS = 0.3
_WIDE_CROP_START_PROGRESS = 0.75
"""A wide crop costs about twice as much, and gives the detector more of the context that the whole frame has."""


class MultiscaleAdamOptimizer:
    """Optimizes a patch whose color is gray plus the sum of a pyramid's levels, and whose opacity is uniform.

    A coarse level changes many texels at once, and so converges first. The color stays within a printer's gamut, and
    the color difference within a limit. Unless the settings fix that limit, each new view updates it by

        log limit += step * ([the target is detected] - tolerated rate),

    which converges to the lowest limit at which the target is detected at the tolerated rate (Robbins-Monro). That
    rate is 1 - `_TARGET_ASR` of the unpatched target's. Detections are judged by the loss, and so on crops.

    Args:
        objective: Computes losses and gradients, and counts the gradient evaluations.
        view_sets: Renders the training views.
        settings: Provides the texture size, the limits on opacity and color difference, and the budget.
        seed: Seeds the replay and the visibility's pixels.
    """

    def __init__(self, objective: DetectorObjective, view_sets: ViewSets, settings: PatchAttack, seed: int) -> None:
        self._objective, self._view_sets, self._settings, self._seed = objective, view_sets, settings, seed
        level_count = max((settings.texture_size // _COARSEST_LEVEL_SIZE).bit_length(), 1)
        sizes = [settings.texture_size >> level for level in range(level_count)]
        self._levels = [torch.zeros(1, 3, size, size, requires_grad=True) for size in sizes]
        self._adam = torch.optim.Adam(self._levels, betas=(0.8, 0.99))
        self._visibility_views = view_sets.render_visibility_views()
        self._limit = settings.color_difference or _INITIAL_LIMIT
        self._view_count = 0
        self._replay_buffer: list[tuple[float, int]] = []  # (priority, view index), in ascending order.
        self._detection_loss = float(logit(objective.threshold))
        self._target_loss = self._detection_loss - _LOSS_MARGIN

    def _sum_levels(self) -> torch.Tensor:
        size = self._levels[0].shape[2:]
        levels = [functional.interpolate(level, size, mode="bilinear") for level in self._levels]
        return 0.5 + torch.cat(levels).sum(dim=0)

    def _compose_unlimited_texture(self) -> torch.Tensor:
        color = self._sum_levels()
        return torch.cat([color, torch.full_like(color[:1], self._settings.initial_opacity)])

    def _create_constraint(self, label: int | str) -> VisibilityConstraint:
        return VisibilityConstraint(self._visibility_views, create_rng(self._seed, "pixels", label))

    @property
    def texture(self) -> torch.Tensor:
        """The current patch, 4 x H x W RGBA in 0..1. Its limit holds on pixels that no gradient has used."""
        texture = self._compose_unlimited_texture().detach()
        return self._create_constraint("result").limit_texture(texture, self._limit).clamp(0, 1)

    def _render_new_views(self, count: int) -> dict[int, PatchView]:
        indices = range(self._view_count, self._view_count + count)
        self._view_count += count
        return {index: self._view_sets.render_training_view(index) for index in indices}

    def _mine_hard_view(self) -> dict[int, PatchView]:
        """Returns the new view with the highest loss of several."""
        views = self._render_new_views(self._settings.screened)
        losses = self._objective.compute_losses(list(views.values()), self.texture)
        hardest_index = list(views)[np.argmax(losses)]
        return {hardest_index: views[hardest_index]}

    def _select_hard_views(self, rng: np.random.Generator) -> dict[int, PatchView]:
        """Returns the replayed view with the highest priority, and a mined one, if there are any."""
        views = {}
        if self._replay_buffer:
            _, index = self._replay_buffer.pop()
            views[index] = self._view_sets.render_training_view(index, jitter_rng=rng)
        if self._settings.screened and self._objective.gradient_evaluations >= _HARD_EXAMPLE_MINING_START:
            views |= self._mine_hard_view()
        return views

    def _record_hard_example(self, index: int, loss: float, rng: np.random.Generator) -> None:
        # Clip the priority and add noise, or views in which no patch can succeed would be replayed forever.
        priority = min(loss - self._target_loss, 2 * _LOSS_MARGIN) + 2 * rng.gumbel()
        self._replay_buffer = sorted([*self._replay_buffer, (priority, index)])[-_REPLAY_CAPACITY:]

    @cached_property
    def _tolerated_detection_rate(self) -> float:
        """The rate among all new views, in some of which even the unpatched target is missed."""
        views = [self._view_sets.render_training_view(index) for index in range(_CLEAN_VIEW_COUNT)]
        return (1 - _TARGET_ASR) * float(np.mean(self._objective.detect_target(views)))

    def _update_limit(self, new_view_losses: list[float], constraint: VisibilityConstraint) -> None:
        excess = sum((loss >= self._detection_loss) - self._tolerated_detection_rate for loss in new_view_losses)
        # This bound prevents windup while the maximum opacity, and not the limit, binds.
        max_difference = constraint.measure_texture(self._compose_unlimited_texture())
        self._limit = min(self._limit, _MAX_LIMIT_FACTOR * max_difference) * math.exp(_LIMIT_STEP * excess)

    def _apply_gradient(self, texture: torch.Tensor, gradient: torch.Tensor, progress: float) -> None:
        self._adam.param_groups[0]["lr"] = _LEARNING_RATE / len(self._levels) * min(1, 1.5 * (1 - progress) + 0.05)
        self._adam.zero_grad()
        texture.backward(gradient)
        self._adam.step()
        # Project through the finest level. A sigmoid would saturate and lose its gradient.
        color = self._sum_levels().detach()
        self._levels[0].data += clip_to_gamut(color) - color

    def step(self) -> list[float]:
        """Takes one Adam step, and returns the loss of each view in it."""
        evaluation_count, max_evaluations = self._objective.gradient_evaluations, self._settings.passes
        progress = evaluation_count / max_evaluations
        self._objective.crop_margin = WIDE_CROP_MARGIN if progress >= _WIDE_CROP_START_PROGRESS else NARROW_CROP_MARGIN
        rng = create_rng(self._seed, "fast", evaluation_count)
        view_count = min(_VIEWS_PER_STEP, max_evaluations - evaluation_count)
        views = self._select_hard_views(rng) if view_count == _VIEWS_PER_STEP else {}
        new_views = self._render_new_views(view_count - len(views))
        # A large target takes longest, so starting with it keeps the threads busy.
        views = dict(sorted((views | new_views).items(), key=lambda item: -np.count_nonzero(item[1].target_mask)))
        constraint = self._create_constraint(evaluation_count)
        texture = constraint.limit_texture(self._compose_unlimited_texture(), self._limit)
        results = self._objective.compute_gradients(
            list(views.values()), texture, min_loss=self._target_loss - _SKIP_MARGIN
        )
        losses = {index: result.loss for index, result in zip(views, results, strict=True)}
        for index, loss in losses.items():
            if loss > self._target_loss:
                self._record_hard_example(index, loss, rng)
        # The gradient of softplus(loss - target_loss), normalized per view because its norm varies widely.
        weighted_gradients = [
            torch.tensor(loss - self._target_loss).sigmoid() * gradient / gradient[:3].norm().clamp_min(1e-20)
            for loss, gradient in results
        ]
        self._apply_gradient(texture, torch.stack(weighted_gradients).sum(dim=0), progress)
        if not self._settings.color_difference and progress >= _LIMIT_START_PROGRESS:
            self._update_limit([losses[index] for index in new_views], constraint)
        return list(losses.values())

    def state_dict(self) -> dict[str, Any]:
        """Returns the parameters, Adam's state and the sampling state, for a checkpoint."""
        return {
            "levels": [level.detach() for level in self._levels],
            "adam": self._adam.state_dict(),
            "replay_buffer": self._replay_buffer,
            "view_count": self._view_count,
            "limit": self._limit,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the result of `state_dict`."""
        for level, saved_level in zip(self._levels, state["levels"], strict=True):
            level.data.copy_(saved_level)
        self._adam.load_state_dict(state["adam"])
        self._replay_buffer, self._view_count, self._limit = state["replay_buffer"], state["view_count"], state["limit"]
