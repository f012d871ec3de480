import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage import measure
from torch.nn import functional

from navstress.core.robot import GOAL_CATEGORIES
from navstress.perception.connected_components import extract_detections

CLASS_COUNT = 1 + len(GOAL_CATEGORIES)


def unshuffle_logits(logits):
    return functional.pixel_unshuffle(logits, 2).unflatten(0, (CLASS_COUNT, 2, 2)).numpy()


@pytest.mark.parametrize("scale", [1, 2, 3])
@pytest.mark.parametrize("seed", range(8))
def test_detections_match_scikit_image(seed, scale):
    noise = np.random.default_rng(seed).normal(size=(CLASS_COUNT, 24, 34))
    logits = torch.from_numpy(ndimage.gaussian_filter(noise, (0, seed / 4, seed / 4))).float()
    logits *= 3 / logits.std()
    expected = [
        (category, region)
        for category, probabilities in zip(GOAL_CATEGORIES, logits.softmax(dim=0)[1:].numpy(), strict=True)
        for scaled in [probabilities.repeat(scale, axis=0).repeat(scale, axis=1)]
        for region in measure.regionprops(measure.label(scaled > 0.5, connectivity=2), scaled)
        if region.area >= 3 * scale**2
    ]
    detections = extract_detections(unshuffle_logits(logits), 24 * scale, 34 * scale)
    assert len(detections) > 5
    for detection, (category, region) in zip(detections, expected, strict=True):
        top, left, bottom, right = region.bbox
        assert (detection.category, detection.box) == (category, (left, top, right, bottom))
        assert detection.score == pytest.approx(region.intensity_mean, abs=1e-5)
        assert np.array_equal(np.argwhere(detection.mask), region.coords)


@pytest.mark.parametrize("value", [0.0, float("nan")])
def test_uninformative_logits_give_no_detections(value):
    assert extract_detections(unshuffle_logits(torch.full((CLASS_COUNT, 8, 8), value)), 16, 16) == []


def test_one_component_can_fill_image():
    logits = torch.zeros(CLASS_COUNT, 48, 64)
    logits[2] = 1000
    (detection,) = extract_detections(unshuffle_logits(logits), 100, 150)
    assert detection[:3] == (GOAL_CATEGORIES[1], 1, (0, 0, 150, 100))
    assert np.array_equal(detection.mask, np.ones((100, 150), bool))
