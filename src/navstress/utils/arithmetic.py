"""Deterministic, full-precision CUDA arithmetic for navstress's own networks.

PyTorch's flags are global to the process, which a user's agent may share. So they are set only while one of our
networks runs, and restored afterwards. Keep users' code outside such a block: PyTorch's legacy `allow_tf32` getters
raise within it, and the legacy setters are avoided because their effect on inheritance cannot be undone.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_lock = threading.Lock()
_original_flags = contextlib.ExitStack()
_active_count = 0


def _restore_precision(backend: Any, precision: str) -> None:
    """Reading `fp32_precision` resolves "none" to the parent's value, so inheritance is restored where it matches."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


def _set_flags() -> None:
    cudnn: Any = torch.backends.cudnn
    for name, value in (("deterministic", True), ("benchmark", False)):
        _original_flags.callback(setattr, cudnn, name, getattr(cudnn, name))
        setattr(cudnn, name, value)
    # The first is the parent of the others, which need a change only if the user has overridden them.
    backends: tuple[Any, ...] = (cudnn, cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul)
    for backend in backends:
        if backend.fp32_precision != "ieee":
            _original_flags.callback(_restore_precision, backend, backend.fp32_precision)
            backend.fp32_precision = "ieee"
    # The fused attention kernels accumulate their gradients in a nondeterministic order.
    _original_flags.enter_context(sdpa_kernel(SDPBackend.MATH))


@contextlib.contextmanager
def pin_cuda_arithmetic(device: str | None = None) -> Iterator[None]:
    """Disables TF32, cuDNN autotuning and nondeterministic cuDNN and attention kernels within a block or function.

    Blocks may nest, and overlap across threads: the last one to exit restores the flags.

    Args:
        device: It has no effect unless this is `cuda`. By default, `cuda` if the process has put a tensor on a GPU.
    """
    global _active_count
    uses_cuda = device == "cuda" if device else torch.cuda.is_initialized()
    if not uses_cuda:
        yield
        return
    with _lock:
        if _active_count == 0:
            _set_flags()
        _active_count += 1
    try:
        yield
    finally:
        with _lock:
            _active_count -= 1
            if _active_count == 0:
                _original_flags.close()
