"""The views that a patch is optimized and evaluated on, at dusk and under everyday conditions."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from navstress.attacks.everyday.random_sample import sample_lit_conditions
from navstress.attacks.everyday.settings import EnvelopeSettings
from navstress.attacks.patch import view_sampling
from navstress.attacks.patch.layout import PatchLayout
from navstress.attacks.patch.target import EverydayTarget, PatchView, TargetNotDetectedError
from navstress.core.everyday_records import RoomLight
from navstress.core.records import Conditions, RenderRequest
from navstress.core.seeding import create_rng
from navstress.imaging.decal import DifferentiableView

_CONDITION_COUNT = 128
_EVERYDAY_FRACTION = 0.5
_MIN_PATCH_PIXELS = 20
_MAX_SAMPLING_ATTEMPTS = 50
_VISIBILITY_VIEW_COUNT = 32
_HEADING_JITTER = 0.04
"""The standard deviation of a repeated view's heading, in radians."""


class ViewSets:
    """Samples and renders views. Held-out views share neither a position nor everyday conditions with the others.

    Args:
        layout: The patch's geometry.
    """

    def __init__(self, layout: PatchLayout) -> None:
        self._layout = layout

    @cached_property
    def _light_survey(self) -> Sequence[RoomLight]:
        """It is empty if `everyday_conditions` is off or the target cannot have them."""
        target = self._layout.target
        if self._layout.settings.everyday_conditions and isinstance(target, EverydayTarget):
            return target.survey_light()
        return ()

    def _sample_conditions(self, label: str) -> list[Conditions]:
        survey, rng = self._light_survey, create_rng(self._layout.seed, label)
        return sample_lit_conditions(EnvelopeSettings(), survey, _CONDITION_COUNT, rng) if survey else []

    @cached_property
    def training_conditions(self) -> list[Conditions]:
        """A sample of the everyday envelope."""
        return self._sample_conditions("training conditions")

    @cached_property
    def held_out_conditions(self) -> list[Conditions]:
        """A second sample, with none of `training_conditions`."""
        samples = self._sample_conditions("held-out conditions")
        return [conditions for conditions in samples if conditions not in self.training_conditions]

    def _render_everyday_view(
        self, request: RenderRequest, conditions: Conditions, rng: np.random.Generator
    ) -> PatchView:
        layout, target = self._layout, self._layout.target
        previous_pose = view_sampling.sample_previous_pose(request.pose, target.robot, rng)
        assert isinstance(target, EverydayTarget)
        render_view = target.make_everyday_renderer(layout.placements, layout.blend_mode, layout.tiled)
        return render_view(request, conditions, previous_pose)

    def render_training_view(self, index: int, jitter_rng: np.random.Generator | None = None) -> PatchView:
        """Returns a view that shows the patch, unless many attempts find none.

        Args:
            index: Determines the pose and the conditions.
            jitter_rng: Perturbs the heading and the sensor noise, so that a repeated view is not overfitted.
        """
        layout, rng = self._layout, create_rng(self._layout.seed, "training view", index)
        is_everyday = bool(self.training_conditions) and rng.random() < _EVERYDAY_FRACTION
        for _ in range(_MAX_SAMPLING_ATTEMPTS):
            request = view_sampling.sample_training_view(layout.target, layout.visibility_samples, rng)
            if jitter_rng:
                pose = request.pose._replace(heading=request.pose.heading + jitter_rng.normal(0, _HEADING_JITTER))
                request = request._replace(pose=pose, noise_seed=int(jitter_rng.integers(2**32)))
            if is_everyday:
                conditions = self.training_conditions[rng.integers(len(self.training_conditions))]
                view = self._render_everyday_view(request, conditions, rng)
            else:
                view = layout.render_view(request)
            if len(view.pixel_indices) >= _MIN_PATCH_PIXELS:
                break
        return view

    def render_visibility_views(self) -> list[DifferentiableView]:
        """Returns views that show the patch, from training positions. If possible, they are like the held-out ones.

        Raises:
            TargetNotDetectedError: If no view shows the patch.
        """
        layout, rng = self._layout, create_rng(self._layout.seed, "visibility")
        unoccluded_requests = view_sampling.sample_unoccluded_views(layout.visibility_samples, rng, held_out=False)
        training_requests = (
            view_sampling.sample_training_view(layout.target, layout.visibility_samples, rng) for _ in itertools.count()
        )
        requests = [*itertools.islice(unoccluded_requests, _MAX_SAMPLING_ATTEMPTS)]
        requests += itertools.islice(training_requests, _MAX_SAMPLING_ATTEMPTS)
        visible_views = (view for view in map(layout.render_view, requests) if len(view.pixel_indices))
        views = list(itertools.islice(visible_views, _VISIBILITY_VIEW_COUNT))
        if not views:
            raise TargetNotDetectedError(
                f"No view shows the patch on the {layout.target.category}. Choose another placement."
            )
        return views

    def generate_held_out_views(self) -> Iterator[tuple[RenderRequest, DifferentiableView]]:
        """Yields views under the scene's own lighting indefinitely, or none if no position is eligible."""
        layout, rng = self._layout, create_rng(self._layout.seed, "held out")
        for request in view_sampling.sample_unoccluded_views(layout.visibility_samples, rng, held_out=True):
            yield request, layout.render_view(request)

    def generate_everyday_views(self) -> Iterator[tuple[RenderRequest, PatchView]]:
        """Like `generate_held_out_views`, but cycles through `held_out_conditions`."""
        layout, rng = self._layout, create_rng(self._layout.seed, "held out everyday")
        requests = view_sampling.sample_unoccluded_views(layout.visibility_samples, rng, held_out=True)
        for conditions, request in zip(itertools.cycle(self.held_out_conditions), requests, strict=False):
            yield request, self._render_everyday_view(request, conditions, rng)
