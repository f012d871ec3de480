"""Hardware checks that do not import PyTorch, which takes seconds that planning a run would otherwise wait for."""

import ctypes
from pathlib import Path

lazy from llvmlite.binding import get_host_cpu_features

from navstress.utils.devices import get_requested_device


def _has_gpu_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Path("/dev/kfd").exists()  # PyTorch's `cuda` device may be AMD's ROCm.
    return True


def may_support_bfloat16() -> bool:
    """Returns False only if `layers.has_bfloat16` would: there is no GPU driver, and the CPU lacks the instructions."""
    if get_requested_device() == "cuda" or _has_gpu_driver():
        return True
    try:
        return bool(get_host_cpu_features().get("avx512bf16"))
    except RuntimeError:  # LLVM cannot list this CPU's features.
        return True
