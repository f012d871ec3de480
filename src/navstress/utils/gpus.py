"""The NVIDIA GPUs of this machine, listed without creating a CUDA context."""

import os
import subprocess
from typing import NamedTuple

_QUERY = ("nvidia-smi", "--query-gpu=index,uuid,driver_version,memory.free", "--format=csv,noheader,nounits")
_QUERY_TIMEOUT_SECONDS = 60


class Gpu(NamedTuple):
    """One row of `nvidia-smi`.

    Attributes:
        number: Its index in PCI bus order, as text.
        free_bytes: None if the driver does not report it, as for unified memory and MIG.
    """

    number: str
    uuid: str
    driver_version: str
    free_bytes: int | None


def list_gpus() -> list[Gpu]:
    """Returns every GPU, whatever `CUDA_VISIBLE_DEVICES` is. The list is empty if `nvidia-smi` is missing or fails."""
    try:
        listing = subprocess.run(_QUERY, capture_output=True, text=True, check=True, timeout=_QUERY_TIMEOUT_SECONDS)
    except OSError, subprocess.SubprocessError:
        return []
    rows = [line.split(", ") for line in listing.stdout.splitlines()]
    return [
        Gpu(number, uuid, driver_version, int(free_mib) * 2**20 if free_mib.isdigit() else None)
        for number, uuid, driver_version, free_mib in (row for row in rows if len(row) == len(Gpu._fields))
    ]


def find_gpu(identifier: str, gpus: list[Gpu]) -> Gpu | None:
    """Returns the GPU that an entry of `CUDA_VISIBLE_DEVICES` names, by its index or by a prefix of its UUID."""
    is_uuid = identifier.startswith("GPU-")
    return next(
        (gpu for gpu in gpus if (gpu.uuid.startswith(identifier) if is_uuid else gpu.number == identifier)), None
    )


def get_visible_identifiers(gpus: list[Gpu]) -> list[str]:
    """Returns the entries of `CUDA_VISIBLE_DEVICES`, or the indices of all `gpus` if it is unset."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return [gpu.number for gpu in gpus]
    return [identifier.strip() for identifier in visible.split(",")]
