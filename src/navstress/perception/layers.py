"""Building blocks, device selection and input helpers for the built-in convolutional networks."""

from functools import cache
from pathlib import Path
from typing import override

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from navstress.core.errors import InputError, UnknownNameError
from navstress.core.robot import Resolution
from navstress.utils.devices import SelfTest, select_device

_PRECISIONS = ("float32", "bfloat16", "auto")


class ConvBnRelu(nn.Sequential):
    """A convolution with "same" padding, followed by batch normalization and ReLU."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1, kernel: int = 3) -> None:
        convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, kernel // 2, bias=False)
        super().__init__(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class DownsampleBlock(nn.Module):
    """A stride-2 convolution, followed by a residual branch of `depth` convolutions."""

    def __init__(self, in_channels: int, out_channels: int, depth: int) -> None:
        super().__init__()
        self.down = ConvBnRelu(in_channels, out_channels, stride=2)
        self.residual = nn.Sequential(*(ConvBnRelu(out_channels, out_channels) for _ in range(depth)))

    @override
    def forward(self, features: torch.Tensor) -> torch.Tensor:
        features = self.down(features)
        return features + self.residual(features)


def describe_self_test() -> SelfTest:
    """Returns the networks' CUDA self-test."""
    versions = (str(torch.__version__), str(torch.version.cuda))
    return SelfTest("networks", "navstress.perception.self_test", versions, torch.cuda.is_available)


@cache
def get_default_device() -> str:
    """Returns the device of the built-in networks, "cuda" or "cpu". It is selected on the first call."""
    return select_device(describe_self_test())


def has_bfloat16() -> bool:
    """Returns whether the default device supports bfloat16 natively."""
    if get_default_device() == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def resolve_precision(precision: str) -> str:
    """Resolves a precision setting to "float32" or "bfloat16".

    Args:
        precision: One of those, or "auto" for bfloat16 where it is native. Native bfloat16 is up to twice as fast
            as float32, and emulated bfloat16 is much slower.

    Raises:
        UnknownName: If `precision` is any other value.
    """
    if precision not in _PRECISIONS:
        raise UnknownNameError("precision", precision, _PRECISIONS)
    if precision != "auto":
        return precision
    return "bfloat16" if has_bfloat16() else "float32"


def resolve_dtype(precision: str) -> torch.dtype:
    """Returns the torch dtype of a precision setting: "float32", "bfloat16" or "auto"."""
    return getattr(torch, resolve_precision(precision))


def load_weights[Network: nn.Module](network: Network, weights: str | Path, model_name: str) -> Network:
    """Loads a checkpoint into a network, and returns the network.

    Args:
        network: The module to modify.
        weights: The path of a safetensors file.
        model_name: Identifies the expected model in an error message.

    Raises:
        InputError: If the file is unreadable, does not match `network`, or has a value that is not finite.
    """
    try:
        network.load_state_dict(load_file(weights))
    except (OSError, SafetensorError, RuntimeError) as cause:
        raise InputError(f"{weights} does not hold a {model_name} from `navstress train`: {cause}") from cause
    if not all(tensor.isfinite().all() for tensor in network.state_dict().values()):
        raise InputError(f"{weights} has weights that are NaN or infinite.")
    return network


def freeze_for_inference(network: nn.Module) -> None:
    """Fuses the batch norms of `network`, moves it to the default device and disables its gradients, in place."""
    for layer in [module for module in network.eval().modules() if isinstance(module, ConvBnRelu)]:
        convolution, norm, _ = layer
        assert isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
        layer[0] = fuse_conv_bn_eval(convolution, norm)
        del layer[1]
    network.to(get_default_device(), memory_format=torch.channels_last).requires_grad_(False)  # type: ignore[call-overload]


def to_input_tensor(images: torch.Tensor) -> torch.Tensor:
    """Converts N x H x W x 3 uint8 images to N x 3 x H x W floats in 0..1."""
    return images.permute(0, 3, 1, 2) / 255


def normalize_images(images: torch.Tensor) -> torch.Tensor:
    """Maps sRGB `images`, either uint8 or floats in 0..1, to floats in -2..2."""
    return (images.float().mul_(4 / 255) if images.dtype == torch.uint8 else 4 * images).sub_(2)


def resize_images(images: torch.Tensor, size: Resolution) -> torch.Tensor:
    """Resizes N x 3 x H x W `images` bilinearly with antialiasing, unless they already have `size`."""
    if images.shape[2:] == size[::-1]:
        return images
    return functional.interpolate(images, size[::-1], mode="bilinear", antialias=True)
