"""A small differentiable detector that imports nothing from navstress."""

import os
from collections import namedtuple

import torch

Detection = namedtuple("Detection", "category score box mask")


class DarkTvDetector:
    """Scores each quadrant of a frame by a random convolution, and by how dark it is."""

    resolution = (48, 36)
    threshold = 0.2

    def __init__(self):
        self.weights = torch.randn(4, 3, 3, 3, generator=torch.Generator().manual_seed(0))
        self.call_count = 0

    def candidates(self, image, category):
        self.call_count += image.requires_grad
        if self.call_count == int(os.environ.get("EXIT_AT_GRADIENT", -1)):
            os._exit(3)
        features = torch.nn.functional.conv2d(image[None], self.weights).tanh().mean(dim=1)
        log_odds = torch.nn.functional.adaptive_avg_pool2d(features - image[:, 1:-1, 1:-1].mean(dim=0), 2).flatten() + 1
        boxes = torch.tensor([[x, y, x + 24, y + 18] for y in (0, 18) for x in (0, 24)], dtype=torch.float32)
        return log_odds, boxes

    def training_loss(self, image, category, box):
        return -self.candidates(image, category)[0].sum() * box[2]

    def detect(self, images):
        results = []
        for image in images:
            log_odds, boxes = self.candidates(torch.tensor(image).permute(2, 0, 1) / 255, "tv")
            scores = log_odds.sigmoid().tolist()
            mask = image[..., 0] < 99
            results.append([Detection("tv", scores[index], tuple(boxes[index].tolist()), mask) for index in range(4)])
        return results


class DetachedDetector(DarkTvDetector):
    def candidates(self, image, category):
        return super().candidates(image.detach(), category)


class CroppingDetector(DarkTvDetector):
    def cropped_candidates(self, image, category, box):
        left, top, right, bottom = box.tolist()
        log_odds, boxes = self.candidates(image[:, top:bottom, left:right], category)
        return log_odds, boxes + box[:2].repeat(2)
