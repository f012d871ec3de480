"""Converts a segmenter's logits to detections, one for each connected component of a category."""

import math
from functools import cache

import numba
import numpy as np

from navstress.core.contracts import Detection
from navstress.core.robot import GOAL_CATEGORIES

_MIN_COMPONENT_PIXELS = 3


@numba.njit(cache=True)
def _classify_pixels(logits: np.ndarray, classes: np.ndarray, probabilities: np.ndarray) -> None:
    """Writes each pixel's class and its probability, where a class other than the background exceeds 0.5."""
    class_count, block_size, _, block_rows, block_columns = logits.shape
    for block_row in range(block_rows):
        for block_column in range(block_columns):
            for i in range(block_size):
                for j in range(block_size):
                    pixel_logits = logits[:, i, j, block_row, block_column]
                    max_logit = pixel_logits[0]
                    for index in range(1, class_count):
                        max_logit = max(max_logit, pixel_logits[index])
                    if max_logit == pixel_logits[0]:  # Most pixels are background, and need no softmax.
                        continue
                    best_class, normalizer = 0, np.float32(0)
                    for index in range(class_count):
                        normalizer += math.exp(pixel_logits[index] - max_logit)
                        if pixel_logits[index] == max_logit:
                            best_class = index
                    if normalizer < 2:
                        row, column = block_row * block_size + i, block_column * block_size + j
                        classes[row, column] = best_class
                        probabilities[row, column] = 1 / normalizer


@numba.njit(cache=True)
def _label_components(
    classes: np.ndarray, probabilities: np.ndarray, labels: np.ndarray
) -> list[tuple[int, int, float, int, int, int, int]]:
    """Numbers the 8-connected components of equal, nonzero `classes` in `labels`, from 1 in row-major order.

    Returns:
        (class, label, mean probability, left, top, right, bottom) for each component that is large enough.
    """
    height, width = classes.shape
    stack = np.empty((height * width, 2), np.int64)
    components = []
    label = 0
    for seed_row in range(height):
        for seed_column in range(width):
            class_index = classes[seed_row, seed_column]
            if class_index == 0 or labels[seed_row, seed_column]:
                continue
            label += 1
            labels[seed_row, seed_column] = label
            stack[0, 0], stack[0, 1] = seed_row, seed_column
            stack_size, pixel_count, probability_sum = 1, 0, 0.0
            left, right, bottom = seed_column, seed_column, seed_row
            while stack_size:
                stack_size -= 1
                row, column = stack[stack_size, 0], stack[stack_size, 1]
                pixel_count += 1
                probability_sum += probabilities[row, column]
                left, right, bottom = min(left, column), max(right, column), max(bottom, row)
                for i in range(max(row - 1, 0), min(row + 2, height)):
                    for j in range(max(column - 1, 0), min(column + 2, width)):
                        if classes[i, j] == class_index and not labels[i, j]:
                            labels[i, j] = label
                            stack[stack_size, 0], stack[stack_size, 1] = i, j
                            stack_size += 1
            if pixel_count >= _MIN_COMPONENT_PIXELS:
                score = probability_sum / pixel_count
                components.append((class_index, label, score, left, seed_row, right + 1, bottom + 1))
    return components


@cache
def _compute_source_indices(source_size: int, target_size: int) -> np.ndarray:
    """Returns the indices for a nearest-neighbor resize along one axis."""
    return np.arange(target_size) * source_size // target_size


def extract_detections(logits: np.ndarray, height: int, width: int) -> list[Detection]:
    """Returns a detection for each connected component of pixels in which one category's probability exceeds 0.5.

    Args:
        logits: classes x B x B x rows x columns, the input of a pixel shuffle: `logits[:, i, j, row, column]` belongs
            to pixel (B * row + i, B * column + j). Class 0 is the background, and `GOAL_CATEGORIES` follow.
        height: The height of the image to which the masks and boxes are scaled.
        width: Its width.

    Returns:
        The detections in the order of their categories. A score is the mean probability in the component.
    """
    _, block_size, _, block_rows, block_columns = logits.shape
    row_count, column_count = shape = (block_size * block_rows, block_size * block_columns)
    classes, probabilities, labels = np.zeros(shape, np.uint8), np.empty(shape), np.zeros(shape, np.int32)
    _classify_pixels(logits, classes, probabilities)
    components = _label_components(classes, probabilities, labels)
    if not components:
        return []
    labels = labels.take(_compute_source_indices(column_count, width), axis=1)
    labels = labels.take(_compute_source_indices(row_count, height), axis=0)
    detections = []
    for class_index, label, score, left, top, right, bottom in sorted(components):
        box = (
            left * width / column_count,
            top * height / row_count,
            right * width / column_count,
            bottom * height / row_count,
        )
        detections.append(Detection(GOAL_CATEGORIES[class_index - 1], score, box, labels == label))
    return detections
