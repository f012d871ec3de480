import numpy as np
import pytest
import torch
from torch import nn

from navstress.perception.inference import InferenceNetwork
from navstress.perception.layers import ConvBnRelu, freeze_for_inference, get_default_device
from navstress.perception.segmenter import DEFAULT_WEIGHTS_PATH, load_segmenter

pytestmark = pytest.mark.skipif(get_default_device() != "cpu", reason="compares the CPU kernels with PyTorch")


def sample_inputs(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def segmenter():
    network = load_segmenter(DEFAULT_WEIGHTS_PATH)
    freeze_for_inference(network)
    return network


@pytest.mark.parametrize("size", [(1, 1), (3, 5), (4, 6), (7, 13), (21, 18)])
@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2), (5, 1)])
@pytest.mark.parametrize(("input_count", "output_count"), [(3, 16), (16, 5), (32, 40)])
def test_convolution_matches_float64(input_count, output_count, kernel, stride, size):
    torch.manual_seed(0)
    layer = nn.Conv2d(input_count, output_count, kernel, stride, kernel // 2)
    images = 2 * sample_inputs(3, input_count, *size) - 1
    actual = InferenceNetwork(layer, 2)(images)
    torch.testing.assert_close(actual.double(), layer.double()(images.double()), rtol=0, atol=5e-6)


@pytest.mark.parametrize("row_count", [1, 6, 11])
def test_linear_layer_matches_float64(row_count):
    layer = nn.Linear(37, 21)
    features = sample_inputs(row_count, 37)
    actual = InferenceNetwork(layer, 16)(features)
    torch.testing.assert_close(actual.double(), layer.double()(features.double()), rtol=0, atol=2e-6)


def test_segmenter_matches_torch(segmenter):
    images = sample_inputs(3, 3, 96, 128)
    torch.testing.assert_close(InferenceNetwork(segmenter, 4)(images), segmenter(images), rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_output_is_independent_of_batch(segmenter, dtype):
    layers = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(16, 16, 3, 1, 1)).to(dtype)
    network = InferenceNetwork(segmenter if dtype == torch.float32 else layers, 4)
    images = sample_inputs(7, 3, 96, 128).to(dtype)
    expected = network(images)
    for indices in ([0], [6], [5, 2], [3, 1, 4, 0, 6]):
        assert torch.equal(network(images[indices]), expected[indices])


class BatchSizeProbe(nn.Module):
    """Records each batch size. Its output differs for batches of fewer than 4 samples."""

    def __init__(self, record_size):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
        self.record_size = record_size

    def forward(self, samples):
        self.record_size(len(samples))
        return self.scale * samples + (len(samples) < 4)


@pytest.mark.parametrize(("sample_count", "expected_sizes"), [(1, [4]), (5, [8]), (9, [12]), (14, [12, 4])])
def test_padding_uses_smallest_bit_identical_size(sample_count, expected_sizes):
    sizes = []
    network = InferenceNetwork(BatchSizeProbe(lambda size: sizes.append(size)), 12)
    samples = sample_inputs(sample_count, 3)
    network(samples)
    sizes.clear()
    assert torch.equal(network(samples), samples)
    assert sizes == expected_sizes


def test_relu_preserves_nan():
    layer = ConvBnRelu(16, 16)
    freeze_for_inference(layer)
    assert InferenceNetwork(layer, 1)(torch.full((1, 16, 8, 8), np.nan)).isnan().all()


def test_source_network_is_unchanged():
    network = nn.Sequential(nn.Linear(4, 4))
    InferenceNetwork(network, 1)
    assert isinstance(network[0], nn.Linear) and network[0].weight.requires_grad


@pytest.mark.parametrize(
    "layer", [ConvBnRelu(4, 4), nn.Conv2d(4, 4, 3), nn.Conv2d(4, 4, 2), nn.Conv2d(4, 4, 1, groups=2)]
)
def test_unsupported_convolution_is_rejected(layer):
    with pytest.raises(ValueError, match="dense, square convolution"):
        InferenceNetwork(layer, 1)


@pytest.mark.parametrize("features", [torch.zeros(1, 3), torch.zeros(1, 4, dtype=torch.float64)])
def test_mismatched_input_is_rejected(features):
    with pytest.raises(ValueError, match="Expected 4 float32 channels"):
        InferenceNetwork(nn.Linear(4, 4), 1)(features)
