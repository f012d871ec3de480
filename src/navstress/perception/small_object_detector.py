"""Detects the Fetch task's small objects in an RGB-D frame.

Proposals come from depth: after horizontal surfaces are removed, an object that rests on one is a small connected
component of points. A two-layer network then classifies each proposal from its size and an 8 x 8 thumbnail.
"""

from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
from safetensors.numpy import load_file

from navstress.core.camera_geometry import unproject_depth
from navstress.core.robot import SMALL_OBJECTS, Robot

DEFAULT_WEIGHTS_PATH = Path(__file__).with_name("spotter.safetensors")
THUMBNAIL_SIZE = 8
FEATURE_SIZE = 4 * THUMBNAIL_SIZE**2 + 4
MAX_DEPTH = 4.0

_HEIGHT_RANGE = (0.25, 1.4)
_MAX_OBJECT_SIZE = 0.45
_MIN_COMPONENT_PIXELS = 8


class ObjectProposals(NamedTuple):
    """N object proposals.

    Attributes:
        positions: N x 3 (forward, height, right) in meters from the robot: the visible centroid, at its minimum height.
        widths: N horizontal extents, in meters.
        features: N x `FEATURE_SIZE` float32: the thumbnail's RGB and mask, pixel by pixel, and then four size features.
    """

    positions: np.ndarray
    widths: np.ndarray
    features: np.ndarray


class SmallObjectDetection(NamedTuple):
    """One classified proposal.

    Attributes:
        position: (forward, height, right), in meters from the robot.
        width: The horizontal extent, in meters.
        probabilities: One for each of `SMALL_OBJECTS`. The remainder to 1 is the background's probability.
    """

    position: np.ndarray
    width: float
    probabilities: np.ndarray


@numba.njit(cache=True)
def _label_components(
    points: np.ndarray, depth: np.ndarray, focal_length: float
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Returns each pixel's component label, and (label, top, left, bottom, right) for each small component."""
    height, width = depth.shape
    labels = np.zeros((height, width), np.int32)  # 0 is the background, and -1 is unvisited foreground
    for row in range(height):
        for column in range(width):
            y = points[1, row, column]
            if 0 < depth[row, column] < MAX_DEPTH and _HEIGHT_RANGE[0] < y < _HEIGHT_RANGE[1]:
                height_step = np.inf
                for neighbor_row in (row - 1, row + 1):
                    if 0 <= neighbor_row < height:
                        height_step = min(height_step, abs(points[1, neighbor_row, column] - y))
                labels[row, column] = -1 if height_step > 0.05 * depth[row, column] / focal_length else 0
    small_components = []
    queue = np.empty(height * width, np.int32)
    label = 0
    for seed in np.flatnonzero(labels):
        if labels[seed // width, seed % width] > 0:
            continue
        label += 1
        labels[seed // width, seed % width] = label
        queue[0] = seed
        head, tail = 0, 1
        top, left, bottom, right = height, width, 0, 0
        while head < tail:
            row, column = divmod(queue[head], width)
            head += 1
            top, left, bottom, right = min(top, row), min(left, column), max(bottom, row), max(right, column)
            max_depth_step = 0.02 + 2.5 * depth[row, column] / focal_length
            for i, j in ((row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)):
                if (
                    0 <= i < height
                    and 0 <= j < width
                    and labels[i, j] < 0
                    and abs(depth[i, j] - depth[row, column]) < max_depth_step
                ):
                    labels[i, j] = label
                    queue[tail] = i * width + j
                    tail += 1
        size = max(bottom - top, right - left) * depth[seed // width, seed % width] / focal_length
        is_inside_frame = top > 0 and left > 0 and bottom < height - 1 and right < width - 1
        has_enough_pixels = tail >= _MIN_COMPONENT_PIXELS and min(bottom - top, right - left) > 1
        if is_inside_frame and has_enough_pixels and size < _MAX_OBJECT_SIZE:
            small_components.append(np.array([label, top, left, bottom + 1, right + 1]))
    return labels, small_components


def propose_objects(rgb: np.ndarray, depth: np.ndarray, robot: Robot) -> ObjectProposals:
    """Returns a proposal for each small depth component that lies entirely inside the frame.

    Args:
        rgb: H x W x 3 uint8.
        depth: H x W, in meters along the optical axis.
        robot: Provides the camera's height, pitch and field of view.
    """
    points = unproject_depth(depth, robot)
    focal_length = robot.compute_focal_length(depth.shape[1])
    labels, components = _label_components(points, np.ascontiguousarray(depth), focal_length)
    positions = np.empty((len(components), 3))
    widths = np.empty(len(components))
    features = np.empty((len(components), FEATURE_SIZE), np.float32)
    sample_offsets = (np.arange(2 * THUMBNAIL_SIZE) + 0.5) / (2 * THUMBNAIL_SIZE)
    for index, (label, top, left, bottom, right) in enumerate(components):
        box = np.s_[top:bottom, left:right]
        mask = labels[box] == label
        forward, height, rightward = points[:, top:bottom, left:right][:, mask]
        distance = float(depth[box][mask].mean())
        positions[index] = forward.mean(), height.min(), rightward.mean()
        widths[index] = np.hypot(np.ptp(forward), np.ptp(rightward))
        grid = np.ix_((sample_offsets * (bottom - top)).astype(int), (sample_offsets * (right - left)).astype(int))
        crop = np.dstack([rgb[box][grid] / 255, np.ones((2 * THUMBNAIL_SIZE,) * 2)]) * mask[grid][..., None]
        sizes = (widths[index], np.ptp(height), (right - left) * distance / focal_length, distance / 20)
        features[index, :-4] = crop.reshape(THUMBNAIL_SIZE, 2, THUMBNAIL_SIZE, 2, 4).mean(axis=(1, 3)).ravel()
        features[index, -4:] = 20 * np.array(sizes)
    return ObjectProposals(positions, widths, features)


class SmallObjectDetector:
    """A detector for the objects in `SMALL_OBJECTS`.

    Args:
        weights: A safetensors file from "navstress train spotter".
    """

    def __init__(self, weights: str | Path = DEFAULT_WEIGHTS_PATH) -> None:
        self._weights = load_file(weights)

    def predict_probabilities(self, features: np.ndarray) -> np.ndarray:
        """Returns, for each row of `features`, the probabilities of `SMALL_OBJECTS` and then of the background."""
        hidden = np.maximum(features @ self._weights["0.weight"].T + self._weights["0.bias"], 0)
        logits = hidden @ self._weights["2.weight"].T + self._weights["2.bias"]
        return np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))

    def detect_objects(self, rgb: np.ndarray, depth: np.ndarray, robot: Robot) -> list[SmallObjectDetection]:
        """Returns every proposal in a frame, with its class probabilities.

        Args:
            rgb: H x W x 3 uint8.
            depth: H x W, in meters along the optical axis.
            robot: Provides the camera's height, pitch and field of view.
        """
        positions, widths, features = propose_objects(rgb, depth, robot)
        probabilities = self.predict_probabilities(features)[:, : len(SMALL_OBJECTS)]
        return list(map(SmallObjectDetection, positions, widths.tolist(), probabilities, strict=True))
