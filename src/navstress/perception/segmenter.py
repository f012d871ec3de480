"""A compact semantic segmenter for the goal categories, small enough for a search on a CPU."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import override

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from navstress.core.contracts import Detection
from navstress.core.robot import GOAL_CATEGORIES, HABITAT_2022, Resolution
from navstress.perception.connected_components import extract_detections
from navstress.perception.inference import InferenceNetwork
from navstress.perception.layers import (
    ConvBnRelu,
    DownsampleBlock,
    freeze_for_inference,
    get_default_device,
    load_weights,
    normalize_images,
    resize_images,
    resolve_dtype,
    to_input_tensor,
)
from navstress.utils.arithmetic import pin_cuda_arithmetic

DEFAULT_WEIGHTS_PATH = Path(__file__).with_name("segmenter.safetensors")
INPUT_SIZE = Resolution(128, 96)
OUTPUT_STRIDE = 2
"""Output pixel (i, j) is the label of input pixel (STRIDE * i, STRIDE * j)."""

_PADDED_BATCH_SIZES = {torch.float32: 4, torch.bfloat16: 8}
_UNPADDED_BATCH_SIZE = 16
_UPSCALE_FACTOR = 2


class SegmenterNet(nn.Module):
    """A small U-Net, from N x 3 x H x W sRGB (uint8, or floats in 0..1) to logits. Class 0 is the background."""

    def __init__(self) -> None:
        super().__init__()
        widths, depths = (16, 32, 64, 96, 128), (1, 2, 2, 2)
        self.stem = ConvBnRelu(3, widths[0], stride=2)
        self.encoder = nn.ModuleList(
            DownsampleBlock(*pair, depth) for pair, depth in zip(itertools.pairwise(widths), depths, strict=True)
        )
        self.narrow = nn.ModuleList(ConvBnRelu(*pair, kernel=1) for pair in itertools.pairwise(widths[:0:-1]))
        self.decoder = nn.ModuleList(ConvBnRelu(width, width) for width in widths[-2:0:-1])
        self.head = nn.Sequential(
            nn.Conv2d(widths[1], _UPSCALE_FACTOR**2 * (1 + len(GOAL_CATEGORIES)), 1), nn.PixelShuffle(_UPSCALE_FACTOR)
        )

    @override
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.stem(normalize_images(images))
        skips = []
        for stage in self.encoder:
            features = stage(features)
            skips.append(features)
        for narrow, layer, skip in zip(self.narrow, self.decoder, skips[-2::-1], strict=True):
            features = layer(functional.interpolate(narrow(features), scale_factor=2).add_(skip))
        return self.head(features)


def load_segmenter(weights: str | Path) -> SegmenterNet:
    """Loads the network from the safetensors file `weights`."""
    return load_weights(SegmenterNet(), weights, "segmenter")


class Segmenter:
    """A `Detector` whose detections are the connected components of each category.

    Args:
        weights: A safetensors file from `navstress train`.
        precision: `float32`, `bfloat16` or `auto`.
    """

    resolution = INPUT_SIZE
    viewpoint = HABITAT_2022  # the only camera in its training data
    thread_safe = True
    max_batch = 32

    def __init__(self, weights: str | Path = DEFAULT_WEIGHTS_PATH, precision: str = "float32") -> None:
        self._dtype = resolve_dtype(precision)
        network = load_segmenter(weights)
        freeze_for_inference(network)
        # The pixel shuffle only reorders the logits, which `extract_detections` can read without it.
        self._pixel_shuffle = network.head.pop(-1)
        self._network = network.to(self._dtype)
        self._device = get_default_device()
        self._inference_network = InferenceNetwork(network, _PADDED_BATCH_SIZES[self._dtype], _UNPADDED_BATCH_SIZE)

    def candidates(self, image: torch.Tensor, category: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Scores every output pixel as a candidate.

        Args:
            image: 3 x H x W, in 0..1.
            category: A goal category.

        Returns:
            N log-odds of `category` with their gradient, and N x 4 boxes in pixels of `image`.
        """
        # The resize runs first, because it has no deterministic gradient on CUDA.
        inputs = resize_images(image[None], INPUT_SIZE).to(self._device)
        with pin_cuda_arithmetic():
            logits = self._pixel_shuffle(self._network(inputs.to(self._dtype)))[0].contiguous().float().cpu()
        label = 1 + GOAL_CATEGORIES.index(category)
        log_odds = logits[label] - torch.cat([logits[:label], logits[label + 1 :]]).logsumexp(dim=0)
        corners = torch.cartesian_prod(*map(torch.arange, log_odds.shape)).flip(1)
        scale = torch.tensor(image.shape[:0:-1]) / torch.tensor(log_odds.shape[::-1])
        return log_odds.flatten(), torch.cat([corners * scale, (corners + 1) * scale], dim=1)

    def _predict_unshuffled_logits(self, images: np.ndarray) -> Iterator[torch.Tensor]:
        """Yields the input of the pixel shuffle for each image, in float32 on the CPU."""
        frames = torch.from_numpy(np.array(images, order="C"))
        if frames.shape[1:3] != INPUT_SIZE[::-1]:  # one at a time, since a batch's shape can affect rounding
            resized = [resize_images(to_input_tensor(frame), INPUT_SIZE) for frame in frames.to(self._device).split(1)]
            inputs = torch.cat(resized).to(self._dtype)
        elif self._dtype == torch.float32 and frames.dtype == torch.uint8:
            inputs = frames.permute(0, 3, 1, 2)
        else:
            inputs = to_input_tensor(frames).to(self._dtype)
        for batch_logits in self._inference_network.iterate_batches(inputs):
            yield from batch_logits.float().cpu()

    def predict_probabilities(self, images: np.ndarray) -> np.ndarray:
        """Returns N x classes x 48 x 64 class probabilities for N x H x W x 3 uint8 `images` of any size."""
        batch_logits = self._predict_unshuffled_logits(images)
        return np.stack([self._pixel_shuffle(logits).softmax(dim=0).numpy() for logits in batch_logits])

    def detect(self, images: np.ndarray) -> list[list[Detection]]:
        """Returns the goal detections, with masks, for each of N x H x W x 3 uint8 `images`."""
        block_shape = (-1, _UPSCALE_FACTOR, _UPSCALE_FACTOR)
        return [
            extract_detections(logits.unflatten(0, block_shape).numpy(), *images.shape[1:3])
            for logits in self._predict_unshuffled_logits(images)
        ]
