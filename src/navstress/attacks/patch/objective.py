"""The patch objective: runs detectors on views in parallel, and counts gradient evaluations."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from scipy.special import logit
from torchvision.ops import masks_to_boxes

from navstress.attacks.patch.target import PatchView, render_patched_frames
from navstress.core.agent_runner import preserve_global_rng_state
from navstress.core.agent_runtime import seed_global_generators
from navstress.core.contracts import Detection, DifferentiableDetector
from navstress.core.descriptors import DetectorDescriptor
from navstress.core.errors import InputError
from navstress.utils.arithmetic import pin_cuda_arithmetic
from navstress.utils.heap import HeapTrimmer

_MIN_LOG_ODDS = -20.0
"""The loss of a view in which no candidate overlaps the target."""
NARROW_CROP_MARGIN, WIDE_CROP_MARGIN = 0.08, 0.2
"""The context on each side of the target in a cropped view, as a fraction of the frame's height."""


class RenderableView(Protocol):
    """A differentiable function from a texture to an image, such as a `DifferentiableView`."""

    @property
    def target_mask(self) -> np.ndarray:
        """H x W bool, true on the target objects."""

    def render(self, texture: torch.Tensor) -> torch.Tensor:
        """Returns the H x W x 3 frame in 0..255, with the RGBA `texture` applied."""


class LossAndGradient(NamedTuple):
    """The objective at one view.

    Attributes:
        loss: Decreases with the detector's confidence in the target.
        gradient: The gradient of `loss` with respect to the texture, or zeros if it was not needed.
    """

    loss: float
    gradient: torch.Tensor


def compute_overlap_mask(boxes: torch.Tensor, target_mask: np.ndarray) -> torch.Tensor:
    """Tests which boxes contain a target pixel. Other boxes are false positives, which a patch cannot remove.

    Args:
        boxes: N x 4 (left, top, right, bottom), in pixels.
        target_mask: H x W bool.

    Returns:
        N bools.
    """
    table = torch.from_numpy(np.pad(target_mask.cumsum(0, np.int32).cumsum(1, np.int32), (1, 0)))
    frame_size = torch.tensor(target_mask.shape[::-1])
    origin = torch.zeros_like(frame_size)
    left, top = boxes[:, :2].floor().long().clamp(origin, frame_size).T
    right, bottom = boxes[:, 2:].ceil().long().clamp(origin, frame_size).T
    return table[bottom, right] + table[top, left] > table[top, right] + table[bottom, left]


def filter_target_detections(detections: Sequence[Detection], target_mask: np.ndarray) -> list[Detection]:
    """Returns the `detections` whose boxes contain a pixel of the H x W `target_mask`."""
    boxes = torch.tensor([detection.box for detection in detections], dtype=torch.float32).reshape(-1, 4)
    overlap_mask = compute_overlap_mask(boxes, target_mask)
    return [detection for detection, overlaps in zip(detections, overlap_mask, strict=True) if overlaps]


def _compute_mask_box(mask: np.ndarray) -> torch.Tensor:
    """Returns the (left, top, right, bottom) edges of the true pixels of an H x W `mask`."""
    return masks_to_boxes(torch.from_numpy(mask)[None])[0] + torch.tensor([0, 0, 1, 1])


def compute_crop_box(target_mask: np.ndarray, margin_fraction: float = NARROW_CROP_MARGIN) -> tuple[int, int, int, int]:
    """Returns the (left, top, right, bottom) pixels around the target in the H x W `target_mask`, or of the frame."""
    height, width = target_mask.shape
    if not target_mask.any():
        return 0, 0, width, height
    left, top, right, bottom = _compute_mask_box(target_mask).int().tolist()
    margin = math.ceil(margin_fraction * height)
    return max(left - margin, 0), max(top - margin, 0), min(right + margin, width), min(bottom + margin, height)


@contextlib.contextmanager
def _disable_intra_op_parallelism() -> Iterator[None]:
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


class DetectorObjective:
    """Computes detections, losses and gradients for a patch.

    Args:
        detectors: The first decides whether the target is detected. Gradient steps use all of them, round-robin.
        category: The target's goal category.
        threshold: The minimum score of a detection by the first detector.
        crops_views: Whether losses and gradients use a detector's `cropped_candidates`. Detections never do.

    Attributes:
        gradient_evaluations: The number of views passed to `compute_gradients`.
        crop_margin: The `margin_fraction` of cropped views.
    """

    def __init__(
        self, detectors: Sequence[DifferentiableDetector], category: str, threshold: float, crops_views: bool = False
    ) -> None:
        self._crops_views, self._heap_trimmer = crops_views, HeapTrimmer()
        self.detectors = detectors
        self.category = category
        self.threshold = threshold
        self._descriptors = [DetectorDescriptor.from_detector(detector) for detector in detectors]
        self.gradient_evaluations = 0
        self.crop_margin = NARROW_CROP_MARGIN

    def _pin_arithmetic(self) -> contextlib.AbstractContextManager[None]:
        """Pins only for built-in detectors: it makes torch's legacy TF32 getters raise, and user code may call them."""
        all_built_in = all(type(detector).__module__.startswith("navstress.") for detector in self.detectors)
        return pin_cuda_arithmetic() if all_built_in else contextlib.nullcontext()

    def _map_items[T, R](self, function: Callable[[T], R], items: Sequence[T], thread_safe: bool = True) -> list[R]:
        """Runs one item per thread, which is faster than intra-op parallelism and independent of the core count."""
        self._heap_trimmer.trim_if_grown()
        thread_count = torch.get_num_threads()
        if not (thread_safe and all(descriptor.thread_safe for descriptor in self._descriptors)):
            with self._pin_arithmetic(), preserve_global_rng_state():
                seed_global_generators(self.gradient_evaluations)
                return list(map(function, items))
        with self._pin_arithmetic(), _disable_intra_op_parallelism():
            pool = ThreadPoolExecutor(thread_count)
            try:
                return list(pool.map(function, items))
            finally:
                pool.shutdown(cancel_futures=True)

    def detect(self, frames: Sequence[np.ndarray]) -> list[list[Detection]]:
        """Returns each frame's detections of `category` with a score of at least `threshold`, at any position.

        Args:
            frames: H x W x 3 uint8 images.
        """

        def detect_category(frame: np.ndarray) -> list[Detection]:
            return [
                detection
                for detection in self.detectors[0].detect(frame[None])[0]
                if detection.category == self.category and detection.score >= self.threshold
            ]

        return self._map_items(detect_category, frames)

    def detect_target(self, views: Sequence[PatchView], texture: torch.Tensor | None = None) -> list[bool]:
        """Returns, for each view, whether a detection overlaps the target.

        Args:
            views: The views to render.
            texture: The patch, or None for the unpatched frames.
        """
        frames = [view.frame for view in views] if texture is None else list(render_patched_frames(views, texture))
        return [
            bool(filter_target_detections(frame_detections, view.target_mask))
            for frame_detections, view in zip(self.detect(frames), views, strict=True)
        ]

    def compute_loss(
        self, detector: Any, image: torch.Tensor, target_mask: np.ndarray, use_training_loss: bool = False
    ) -> torch.Tensor:
        """Computes Eq. 1's -L_attack for one view: the logsumexp of the log-odds of all candidates on the target.

        Args:
            detector: A differentiable detector.
            image: H x W x 3, in 0..255.
            target_mask: H x W bool.
            use_training_loss: Whether to return the negated `training_loss`, as in the paper, if `detector` has one.

        Raises:
            InputError: If the detector's `candidates` returns the wrong types or shapes.
        """
        image = image.permute(2, 0, 1) / 255
        descriptor = DetectorDescriptor.from_detector(detector)
        if use_training_loss and descriptor.training_loss:
            return -descriptor.training_loss(image, self.category, _compute_mask_box(target_mask))
        if self._crops_views and descriptor.cropped_candidates:
            box = torch.tensor(compute_crop_box(target_mask, self.crop_margin))
            candidates = descriptor.cropped_candidates(image, self.category, box)
        else:
            candidates = detector.candidates(image, self.category)
        match candidates:
            case (torch.Tensor(ndim=1) as log_odds, torch.Tensor() as boxes) if boxes.shape == (len(log_odds), 4):
                target_log_odds = log_odds.cpu()[compute_overlap_mask(boxes.detach().cpu(), target_mask)]
                return torch.cat([target_log_odds, target_log_odds.new_tensor([_MIN_LOG_ODDS])]).logsumexp(dim=0)
        raise InputError(f"{type(detector).__name__}.candidates() must return N log-odds and N x 4 boxes, as tensors.")

    def compute_losses(self, views: Sequence[PatchView], texture: torch.Tensor) -> list[float]:
        """Returns the first detector's loss for each view, without a gradient and at no cost to the budget.

        Args:
            views: The views to render.
            texture: The patch, 4 x H x W RGBA in 0..1.
        """

        @torch.no_grad()
        def evaluate_view(view: PatchView) -> float:
            return self.compute_loss(self.detectors[0], view.render(texture), view.target_mask).item()

        return self._map_items(evaluate_view, views)

    def compute_gradients(
        self,
        views: Sequence[RenderableView],
        texture: torch.Tensor,
        use_training_loss: bool = False,
        min_loss: float = -math.inf,
    ) -> list[LossAndGradient]:
        """Computes each view's loss and gradient with the next detector in the round-robin order.

        The losses are shifted so that this detector's threshold corresponds to `threshold`.

        Args:
            views: The views to render. Each counts as one gradient evaluation.
            texture: The patch, 4 x H x W RGBA in 0..1.
            use_training_loss: Whether to use the detector's `training_loss`, if it has one.
            min_loss: The loss below which a view's backward pass is skipped.

        Raises:
            InputError: If a loss is not finite or has no gradient.
        """
        detector_index = self.gradient_evaluations // len(views) % len(self.detectors)
        detector = self.detectors[detector_index]
        loss_offset = 0.0
        if detector_index > 0:
            loss_offset = float(logit(self.threshold) - logit(self._descriptors[detector_index].threshold))

        def differentiate_view(view: RenderableView) -> LossAndGradient:
            leaf = texture.detach().requires_grad_()
            loss = self.compute_loss(detector, view.render(leaf), view.target_mask, use_training_loss)
            if not (loss.requires_grad and loss.isfinite()):
                raise InputError(
                    f"{type(detector).__name__}.candidates() must return finite log-odds that keep their gradient."
                )
            if loss.item() + loss_offset < min_loss:
                return LossAndGradient(loss.item() + loss_offset, torch.zeros_like(leaf))
            (gradient,) = torch.autograd.grad(loss, leaf, materialize_grads=True)
            return LossAndGradient(loss.item() + loss_offset, gradient.nan_to_num(0, 0, 0))

        thread_safe = all(getattr(view, "thread_safe", True) for view in views)
        results = self._map_items(differentiate_view, views, thread_safe)
        self.gradient_evaluations += len(views)
        return results
