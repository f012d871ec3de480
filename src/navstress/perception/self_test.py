"""The networks' self-test: compares the segmenter's output and gradient on a device with those on the CPU.

Run it as `python -m navstress.perception.self_test DEVICE`.
"""

import sys

import torch

from navstress.perception.segmenter import DEFAULT_WEIGHTS_PATH, INPUT_SIZE, load_segmenter
from navstress.utils.arithmetic import pin_cuda_arithmetic

_TOLERANCES = {"output": 1e-4, "gradient": 5e-2}
"""Relative L2 errors. A gradient jumps wherever rounding changes the sign of a ReLU's input."""


def compute_outputs(device: str) -> dict[str, torch.Tensor]:
    """Returns the logits of four seeded noise images, and the gradient of their mean square, as CPU tensors."""
    network = load_segmenter(DEFAULT_WEIGHTS_PATH).eval().requires_grad_(False).to(device)
    images = torch.rand(4, 3, *INPUT_SIZE[::-1], generator=torch.Generator().manual_seed(0), requires_grad=True)
    with pin_cuda_arithmetic(device):
        logits = network(images.to(device, memory_format=torch.channels_last))
        (gradient,) = torch.autograd.grad(logits.square().mean(), images)
    return {"output": logits.detach().cpu(), "gradient": gradient}


def find_mismatch(device: str) -> str | None:
    """Describes the first mismatch between `device` and the CPU, or between two calls. Returns None on a pass."""
    expected, actual, repeated = map(compute_outputs, ("cpu", device, device))
    for name, tolerance in _TOLERANCES.items():
        error = float((actual[name] - expected[name]).norm() / expected[name].norm())
        if not error <= tolerance:  # NaN is a mismatch
            return f"the segmenter's {name} has a relative error of {error:.2g}, above the tolerance of {tolerance:g}"
        if not torch.equal(actual[name], repeated[name]):
            return f"the segmenter's {name} differs between two calls with the same input"
    return None


if __name__ == "__main__":
    sys.exit(find_mismatch(sys.argv[1]))
