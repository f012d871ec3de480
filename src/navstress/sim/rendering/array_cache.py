"""Stores dense and sparse arrays in the on-disk cache."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from navstress.utils.cache import get_or_compute


def _serialize_arrays(arrays: Sequence[Any]) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, [sparse.issparse(array) for array in arrays])
    for array in arrays:
        matrix = array.tocsr() if sparse.issparse(array) else None
        for field in (array,) if matrix is None else (matrix.data, matrix.indices, matrix.indptr, matrix.shape):
            np.save(buffer, field)
    return buffer.getvalue()


def load_or_compute_arrays(key: str, compute: Callable[[], Sequence[Any]]) -> list[Any]:
    """Returns the NumPy and CSR arrays that are cached under `key`, or else those that `compute` returns.

    Concurrent processes wait for the one that computes them.
    """
    buffer = io.BytesIO(get_or_compute(key, lambda: _serialize_arrays(compute())))
    return [
        sparse.csr_array(tuple(np.load(buffer) for _ in range(3)), shape=np.load(buffer))
        if is_sparse
        else np.load(buffer)
        for is_sparse in np.load(buffer)
    ]
