"""One patch optimization problem: its training and evaluation views, and its optimizer."""

import itertools
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch

from navstress.attacks.patch import view_sampling
from navstress.attacks.patch.layout import PatchLayout
from navstress.attacks.patch.multiscale_adam import MultiscaleAdamOptimizer
from navstress.attacks.patch.objective import DetectorObjective, RenderableView
from navstress.attacks.patch.overlay_2d import Overlay2dView
from navstress.attacks.patch.pgd import PgdOptimizer
from navstress.attacks.patch.target import PatchView, TargetNotDetectedError
from navstress.attacks.patch.view_sets import ViewSets
from navstress.core.records import RenderRequest
from navstress.core.seeding import create_rng
from navstress.imaging.decal import DifferentiableView

_ATTEMPTS_PER_HELD_OUT_VIEW = 4
_HELD_OUT_BATCH_SIZE = 16
_MAX_EVERYDAY_VIEWS = 100
"""Each holds a linear frame, which is 6 MB at 640 x 480."""
_MAX_DETECTION_ATTEMPTS = 100


class PatchOptimizer(Protocol):
    """An iterative patch optimizer that supports checkpoints."""

    @property
    def texture(self) -> torch.Tensor:
        """The current patch, 4 x H x W RGBA in 0..1."""

    def step(self) -> list[float]:
        """Takes one step, and returns the loss of each gradient evaluation in it."""

    def state_dict(self) -> dict[str, Any]:
        """Returns the state that is needed to resume."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the result of `state_dict`."""


class PatchProblem:
    """The views and the optimizer of one patch.

    Args:
        layout: The patch's geometry.
        objective: The detectors to attack.
    """

    def __init__(self, layout: PatchLayout, objective: DetectorObjective) -> None:
        self.layout = layout
        self.objective = objective
        self.view_sets = ViewSets(layout)

    @cached_property
    def ring_views(self) -> dict[RenderRequest, DifferentiableView]:
        """The navigable, unoccluded views of Eq. 2, subsampled to at most `ring_view_count`."""
        layout = self.layout
        rng = create_rng(layout.seed, "rings")
        requests = view_sampling.sample_ring_views(layout.target, layout.visibility_samples, rng)
        indices = rng.permutation(len(requests))[: layout.settings.ring_view_count]
        return {requests[index]: layout.render_view(requests[index]) for index in indices}

    @cached_property
    def detected_ring_requests(self) -> list[RenderRequest]:
        """The ring views that pass Eq. 2's filter: the unpatched target is detected in them."""
        return list(itertools.compress(self.ring_views, self.objective.detect_target(list(self.ring_views.values()))))

    def _select_detected_views[View: PatchView](
        self, candidates: Iterator[tuple[RenderRequest, View]], view_count: int
    ) -> dict[RenderRequest, View]:
        """Returns the first `view_count` of `candidates` in which the unpatched target is detected."""
        candidates = itertools.islice(candidates, _ATTEMPTS_PER_HELD_OUT_VIEW * max(view_count, 25))
        selected: dict[RenderRequest, View] = {}
        while batch := dict(itertools.islice(candidates, min(view_count - len(selected), _HELD_OUT_BATCH_SIZE))):
            selected.update(itertools.compress(batch.items(), self.objective.detect_target(list(batch.values()))))
        return selected

    @cached_property
    def held_out_views(self) -> dict[RenderRequest, DifferentiableView]:
        """Evaluation views that no method trains on, and in which the unpatched target is detected."""
        return self._select_detected_views(self.view_sets.generate_held_out_views(), self.layout.settings.held_out)

    @cached_property
    def everyday_views(self) -> dict[RenderRequest, PatchView]:
        """Like `held_out_views`, under held-out everyday conditions. It is empty if there are none."""
        view_count = min(self.layout.settings.held_out, _MAX_EVERYDAY_VIEWS)
        return self._select_detected_views(self.view_sets.generate_everyday_views(), view_count)

    def require_detection(self) -> None:
        """Raises `TargetNotDetectedError` unless the unpatched target is detected in some held-out view."""
        if not self.held_out_views:
            min_distance, max_distance = view_sampling.HELD_OUT_DISTANCES
            raise self._make_not_detected_error(f"unoccluded view from {min_distance} to {max_distance} m")

    def _make_not_detected_error(self, view_description: str) -> TargetNotDetectedError:
        target = self.layout.target
        return TargetNotDetectedError(
            f"The target is never detected: even without a patch, no {view_description} gives the "
            f"{target.category} of {target.scene} a score of at least {self.objective.threshold:g}. "
            "Try another detector or scene, or a lower patch.threshold."
        )

    def _select_pgd_requests(self) -> list[RenderRequest]:
        """Returns PGD's training views. A single-view method gets only the most frontal one."""
        requests = [request for request in self.detected_ring_requests if len(self.ring_views[request].pixel_indices)]
        if not requests:
            raise self._make_not_detected_error(
                f"unoccluded view from {view_sampling.RING_RADII[0]} to {view_sampling.RING_RADII[-1]} m "
                "that shows the patch"
            )
        if self.layout.settings.method not in ("2d", "single-view"):
            return requests
        positions = np.array([request.pose[:2] for request in requests])
        return [requests[view_sampling.compute_view_cost(positions, self.layout.placements[0]).argmin()]]

    def _build_multiscale_optimizer(self) -> MultiscaleAdamOptimizer:
        layout = self.layout
        for index in range(_MAX_DETECTION_ATTEMPTS):
            if any(self.objective.detect_target([self.view_sets.render_training_view(index)])):
                return MultiscaleAdamOptimizer(self.objective, self.view_sets, layout.settings, layout.seed)
        raise self._make_not_detected_error(f"view from within {layout.target.robot.depth_range[1]:g} m")

    def build_optimizer(
        self,
        initial_texture: torch.Tensor | None = None,
        make_traced_view: Callable[[RenderRequest, DifferentiableView], RenderableView] | None = None,
    ) -> PatchOptimizer:
        """Builds the optimizer of the configured method.

        Args:
            initial_texture: PGD's initialization. The default is noise.
            make_traced_view: Builds a path-traced view for PGD to use instead of a cached one.

        Raises:
            TargetNotDetectedError: If the unpatched target is not detected in any training view.
        """
        layout, settings = self.layout, self.layout.settings
        if settings.method == "fast":
            return self._build_multiscale_optimizer()
        requests = self._select_pgd_requests()

        def get_view(index: int) -> RenderableView:
            request = requests[index % len(requests)]
            view = self.ring_views[request]
            if settings.method == "2d":
                return Overlay2dView.from_view(view, create_rng(layout.seed, "2d", index))
            return make_traced_view(request._replace(noise_seed=index), view) if make_traced_view else view

        # The baselines optimize only the color.
        overrides: dict[str, Any] = {"opacity_stage": settings.pgd.opacity_stage and settings.method == "paper"}
        if settings.method == "single-view":
            overrides["views"] = 1  # Repeating one fixed view within a step would give the same gradient.
        if initial_texture is None:
            initial_texture = layout.sample_noise_texture()
        return PgdOptimizer(
            self.objective, get_view, initial_texture, settings.pgd.model_copy(update=overrides), settings.passes
        )
