"""Runs a frozen network so that each sample's output is independent of the rest of its batch.

In float32 on the CPU, convolutions and linear layers run on the kernels of `convolution_kernels`, without padding.
Otherwise PyTorch runs them, on batches that are padded to one size, since a batch's shape can affect its rounding.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, override

import torch
from torch import nn

from navstress.perception import convolution_kernels as kernels
from navstress.perception.layers import ConvBnRelu, get_default_device
from navstress.utils.arithmetic import pin_cuda_arithmetic

_PROBE_SAMPLE_COUNT = 32
_MIN_WINOGRAD_PIXELS = 24  # A smaller image has too few tiles to make up for reading four times the weights.


class _PackedConvolution(nn.Module):
    """A convolution with an odd, square kernel and "same" padding, and optionally a ReLU."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor, stride: int = 1, has_relu: bool = False) -> None:
        super().__init__()
        self._output_count, self._input_count, self._kernel_size, _ = weight.shape
        self._stride = stride
        self._minimum = 0.0 if has_relu else -math.inf
        self._bias = kernels.pad_channels(bias).numpy()
        self._direct_weights = kernels.pack_direct_weights(weight)
        supports_winograd = self._kernel_size == 3 and stride == 1 and self._input_count % kernels.LANE_COUNT == 0
        self._winograd_weights = kernels.pack_winograd_weights(weight) if supports_winograd else None

    def _convolve(self, images: torch.Tensor) -> torch.Tensor:
        """Maps N x H x W x inputs to N x rows x columns x outputs."""
        count, height, width, input_count = images.shape
        if input_count != self._input_count or images.dtype != torch.float32:  # The kernels do not check bounds.
            raise ValueError(f"Expected {self._input_count} float32 channels, got {input_count} of {images.dtype}.")
        shape = (count, -(-height // self._stride), -(-width // self._stride), len(self._bias))
        output = torch.empty(shape, dtype=torch.float32, device="cpu")
        source, target = images.contiguous().numpy(), output.numpy()
        if self._winograd_weights is not None and height * width >= _MIN_WINOGRAD_PIXELS:
            kernels.convolve_winograd(source, self._winograd_weights, self._bias, self._minimum, target)
        else:
            kernels.convolve_direct(
                source, self._direct_weights, self._bias, self._minimum, self._kernel_size, self._stride, target
            )
        return output if len(self._bias) == self._output_count else output[..., : self._output_count]

    @override
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self._convolve(images.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class _PackedLinear(_PackedConvolution):
    """A linear layer, as a 1 x 1 convolution of an image with one pixel for each of N x inputs."""

    @override
    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self._convolve(features[None, None])[0, 0]


def _pack_layers(module: nn.Module) -> nn.Module:
    """Returns `module` with its convolutions and linear layers replaced. It is modified in place."""
    if isinstance(module, nn.Linear):
        return _PackedLinear(module.weight[..., None, None], module.bias)
    has_relu = isinstance(module, ConvBnRelu)
    convolution, *other_layers = module.children() if has_relu else [module]
    if isinstance(convolution, nn.Conv2d):
        size, stride = convolution.kernel_size[0], convolution.stride[0]
        geometry = (convolution.kernel_size, convolution.stride, convolution.padding, convolution.dilation)
        is_supported = geometry == ((size, size), (stride, stride), ((size - 1) / 2,) * 2, (1, 1))
        if not is_supported or convolution.groups > 1 or convolution.bias is None or len(other_layers) > 1:
            raise ValueError(f"Expected a dense, square convolution with a bias and no batch norm, got {module}.")
        return _PackedConvolution(convolution.weight, convolution.bias, stride, has_relu)
    for name, child in module.named_children():
        setattr(module, name, _pack_layers(child))
    return module


def _map_outputs(function: Callable[..., torch.Tensor], *outputs: Any) -> Any:
    """Applies `function` to `outputs` if they are tensors, and field by field if they are named tuples."""
    if isinstance(outputs[0], torch.Tensor):
        return function(*outputs)
    return outputs[0]._make(map(function, *outputs, strict=True))


def _pad_batch(samples: torch.Tensor, size: int) -> torch.Tensor:
    """Returns `samples` on the default device, padded to `size` with copies of the first."""
    samples = samples.to(get_default_device())
    padded = torch.cat([samples, samples[:1].expand(size - len(samples), *samples.shape[1:])])
    # A clone has the same strides whatever the size, and they select PyTorch's kernel.
    return padded.clone(memory_format=torch.channels_last) if padded.ndim == 4 else padded


def _sample_noise(samples: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Returns `_PROBE_SAMPLE_COUNT` samples of the shape and dtype of `samples`. Indices are zero."""
    noise = torch.rand((_PROBE_SAMPLE_COUNT, *samples.shape[1:]), generator=generator)
    return (255 * noise if samples.dtype == torch.uint8 else noise).to(samples.dtype)


class InferenceNetwork:
    """A copy of a network, without gradients. Calls are thread-safe.

    Args:
        network: A module after `freeze_for_inference`, in the dtype to compute in. It returns a tensor or a named
            tuple of tensors. Later changes to its weights have no effect on the copy.
        batch_size: The most samples that the network processes at once. Where padding is needed, a smaller batch is
            padded to this size, or to a smaller power of two whose outputs are bit-identical.
        unpadded_batch_size: Replaces `batch_size` where no padding is needed.
    """

    def __init__(self, network: nn.Module, batch_size: int, unpadded_batch_size: int | None = None) -> None:
        self._network = copy.deepcopy(network).requires_grad_(False)
        self._batch_size = batch_size
        self._needs_padding = get_default_device() != "cpu" or next(network.parameters()).dtype != torch.float32
        self._is_bit_identical: dict[int, bool] = {}
        if not self._needs_padding:
            self._network = _pack_layers(self._network)
            self._batch_size = unpadded_batch_size or batch_size

    def __call__(self, *inputs: torch.Tensor) -> Any:
        """Returns the network's output on the default device, for `inputs` of N >= 1 samples each on any device."""
        outputs = list(self.iterate_batches(*inputs))
        return _map_outputs(lambda *tensors: torch.cat(tensors), *outputs) if len(outputs) > 1 else outputs[0]

    def iterate_batches(self, *inputs: torch.Tensor) -> Iterator[Any]:
        """Yields the output for each consecutive batch of `inputs`, which saves the copy that joins them."""
        for batch in zip(*(samples.split(self._batch_size) for samples in inputs), strict=True):
            yield self._run_batch(batch, self._select_padded_size(batch) if self._needs_padding else len(batch[0]))

    @torch.inference_mode()
    @pin_cuda_arithmetic()
    def _run_batch(self, batch: Sequence[torch.Tensor], padded_size: int) -> Any:
        if not self._needs_padding:
            return self._network(*(samples.cpu() for samples in batch))
        output = self._network(*(_pad_batch(samples, padded_size) for samples in batch))
        return _map_outputs(lambda tensor: tensor[: len(batch[0])], output)

    def _select_padded_size(self, batch: Sequence[torch.Tensor]) -> int:
        size = 1 << (len(batch[0]) - 1).bit_length()
        while size < self._batch_size:
            if size not in self._is_bit_identical:
                self._is_bit_identical[size] = self._matches_full_batch(batch, size)
            if self._is_bit_identical[size]:
                return size
            size *= 2
        return self._batch_size

    def _matches_full_batch(self, batch: Sequence[torch.Tensor], size: int) -> bool:
        """Returns whether batches of `size` give the outputs of full batches, on noise that is shaped like `batch`."""
        generator = torch.Generator().manual_seed(0)
        noise = [_sample_noise(samples, generator) for samples in batch]

        def compute_outputs(padded_size: int) -> torch.Tensor:
            outputs = [
                self._run_batch(noise_batch, padded_size)
                for noise_batch in zip(*(samples.split(padded_size) for samples in noise), strict=True)
            ]
            output = _map_outputs(lambda *tensors: torch.cat(tensors).flatten(), *outputs)
            return output if isinstance(output, torch.Tensor) else torch.cat(output)

        return torch.equal(compute_outputs(size), compute_outputs(self._batch_size))
