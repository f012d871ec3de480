"""Seeds and hashes derived from their purpose alone, independent of execution order and process."""

import hashlib
import json

import numpy as np

_JSON_ENCODER = json.JSONEncoder(sort_keys=True)


def compute_hash(*parts: object) -> str:
    """Returns a stable 128-bit hash of the JSON-like `parts`, in hexadecimal."""
    return hashlib.blake2b(_JSON_ENCODER.encode(parts).encode(), digest_size=16).hexdigest()


def derive_seed(*parts: object) -> int:
    """Returns a seed for `parts`. It has 32 bits, the maximum that NumPy's global generator accepts."""
    return int(compute_hash(*parts)[:8], 16)


def create_rng(*parts: object) -> np.random.Generator:
    """Returns an independent random generator seeded by the JSON-like `parts`."""
    return np.random.default_rng(int(compute_hash(*parts), 16))
