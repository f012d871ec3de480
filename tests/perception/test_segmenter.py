import numpy as np
import pytest
import torch
from torch.nn import functional

from navstress.core.records import RenderRequest
from navstress.core.robot import GOAL_CATEGORIES, Resolution
from navstress.perception.layers import has_bfloat16, resize_images, to_input_tensor
from navstress.perception.segmenter import DEFAULT_WEIGHTS_PATH, INPUT_SIZE, Segmenter, load_segmenter


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_segmenter_output_is_independent_of_batch_size(world, precision):
    if precision == "bfloat16" and not has_bfloat16():
        pytest.skip("this processor has no bfloat16")
    stage, rng, segmenter = world.stage("test-0"), np.random.default_rng(0), Segmenter(precision=precision)
    requests = [RenderRequest(stage.random_pose(rng), rng.uniform(0, 2), seed) for seed in range(24)]
    frames = stage.renderer.render(requests, world.robot, INPUT_SIZE, world.camera).rgb
    expected = segmenter.predict_probabilities(frames)
    for size in (1, 2, 3, 5, 9):
        batch_outputs = [segmenter.predict_probabilities(frames[start : start + size]) for start in range(0, 24, size)]
        assert np.array_equal(np.concatenate(batch_outputs), expected)


@pytest.mark.parametrize("size", [INPUT_SIZE, Resolution(200, 150)])
def test_segmenter_matches_torch_module(world, size):
    stage, rng, segmenter = world.stage("test-0"), np.random.default_rng(0), Segmenter()
    requests = [RenderRequest(stage.random_pose(rng), level, 0) for level in np.geomspace(0.05, 2, 13)]
    frames = stage.renderer.render(requests, world.robot, size, world.camera).rgb
    with torch.no_grad():
        inputs = resize_images(to_input_tensor(torch.from_numpy(frames)), INPUT_SIZE)
        expected = load_segmenter(DEFAULT_WEIGHTS_PATH).eval()(inputs).softmax(dim=1).numpy()
    np.testing.assert_allclose(segmenter.predict_probabilities(frames), expected, atol=1e-4)

    batch_detections = segmenter.detect(frames)
    assert any(batch_detections)
    for frame, detections, probabilities in zip(frames, batch_detections, expected, strict=True):
        scaled = functional.interpolate(torch.from_numpy(probabilities)[None], size[::-1])[0].numpy()
        assert [detection[:3] for detection in segmenter.detect(frame[None])[0]] == [
            detection[:3] for detection in detections
        ]
        for detection in detections:
            assert scaled[1 + GOAL_CATEGORIES.index(detection.category)][detection.mask].min() > 0.499
