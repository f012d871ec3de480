"""Calls a detector in the remote interpreter, and exchanges its tensors as NumPy arrays. It needs PyTorch there."""

from typing import Any, Callable

import numpy as np
import torch

_PLAIN_MEMBERS = ("threshold", "min_score", "resolution", "max_batch")


def describe_detector(detector: Any) -> "dict[str, Any]":
    """Returns the optional members of `detector` that are plain data, and whether it has each method."""
    members = {name: getattr(detector, name, None) for name in _PLAIN_MEMBERS}
    for name in ("detect", "candidates", "cropped_candidates", "training_loss"):
        members[name] = callable(getattr(detector, name, None))
    return members


def _to_array(values: Any) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    return (values.float() if values.is_floating_point() else values).detach().cpu().numpy()


def detect_objects(detector: Any, images: np.ndarray) -> "list[list[tuple]]":
    """Returns the fields of each `Detection` in each of `images`."""

    def get_fields(item: Any) -> tuple:
        mask = getattr(item, "mask", None)
        return item.category, float(item.score), tuple(map(float, item.box)), None if mask is None else _to_array(mask)

    return [[get_fields(item) for item in detections] for detections in detector.detect(images)]


def run_forward_pass(
    method: Callable[..., Any], image: np.ndarray, needs_gradient: bool, category: str, box: "np.ndarray | None"
) -> "tuple[list[np.ndarray], Callable[[np.ndarray], np.ndarray] | None]":
    """Calls a detector's `candidates`, or a method that also takes a `box`.

    Returns:
        The outputs, and a function that maps a gradient of the first to the gradient of `image`. That function holds
        the graph, and is None if the first output has no gradient.
    """
    leaf = torch.from_numpy(image).requires_grad_(needs_gradient)
    with torch.set_grad_enabled(needs_gradient):
        outputs = method(leaf, category) if box is None else method(leaf, category, torch.from_numpy(box))
    if isinstance(outputs, torch.Tensor):
        outputs = [outputs]
    first_output = outputs[0]

    def run_backward_pass(gradient: np.ndarray) -> np.ndarray:
        output_gradient = torch.from_numpy(gradient).to(first_output)
        (result,) = torch.autograd.grad(first_output, leaf, output_gradient, allow_unused=True)
        return np.zeros_like(image) if result is None else result.numpy()

    has_gradient = getattr(first_output, "requires_grad", False)
    return [_to_array(output) for output in outputs], run_backward_pass if has_gradient else None
