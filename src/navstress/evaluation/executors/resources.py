"""The CPU cores and memory that this process may use: the least of the host's, its cgroups' and its SLURM job's."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


class Memory(NamedTuple):
    """Memory in bytes. `available` is the part of `total` that is unused or reclaimable."""

    total: int
    available: int


def _read_text(path: Path) -> str:
    """Returns "" for a file that this kernel or cgroup version does not provide."""
    try:
        return path.read_text()
    except OSError:
        return ""


def _parse_positive_integer(text: str) -> int | None:
    """Returns None for the values that mean no limit: "", "max", -1 and 0."""
    return int(text) or None if text.strip().isdecimal() else None


def _iterate_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yields this process's cgroup and its ancestors, whose limits all apply.

    In a container without a cgroup namespace only the last exists, since its cgroup is mounted as the root.
    """
    for line in _read_text(_MEMBERSHIP_PATH).splitlines():
        _, controllers, cgroup = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # v2 lists none
            mount = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
            relative_path = Path(cgroup.lstrip("/"))
            yield from (mount / path for path in (relative_path, *relative_path.parents))


def _iterate_cpu_quotas() -> Iterator[int]:
    for directory in _iterate_cgroup_directories("cpu"):
        v1_fields = [_read_text(directory / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = map(_parse_positive_integer, _read_text(directory / "cpu.max").split() or v1_fields)
        if quota and period:
            yield math.ceil(quota / period)


def _iterate_cgroup_memory() -> Iterator[Memory]:
    for directory in _iterate_cgroup_directories("memory"):
        statistics = dict(line.split() for line in _read_text(directory / "memory.stat").splitlines())
        anonymous_bytes = int(statistics.get("anon") or statistics.get("total_rss") or 0)  # page cache is reclaimable
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limit = _parse_positive_integer(_read_text(directory / name))
            if limit:
                yield Memory(limit, max(0, limit - anonymous_bytes))


def _get_slurm_value(name: str) -> int | None:
    return _parse_positive_integer(os.environ.get(f"SLURM_{name}", ""))


def _get_slurm_core_count() -> int | None:
    return _get_slurm_value("CPUS_PER_TASK") or _get_slurm_value("CPUS_ON_NODE")


def _iterate_slurm_memory() -> Iterator[Memory]:
    """Yields SLURM's allocation, which it may enforce by polling instead of a cgroup. Its variables are in MiB."""
    unit_counts = {"NODE": 1, "CPU": _get_slurm_core_count(), "GPU": _get_slurm_value("GPUS_ON_NODE")}
    for unit, unit_count in unit_counts.items():
        mib_per_unit = _get_slurm_value(f"MEM_PER_{unit}")
        if mib_per_unit and unit_count:
            limit = mib_per_unit * unit_count * 2**20
            yield Memory(limit, max(0, limit - psutil.Process().memory_info().rss))


def get_core_count() -> int:
    """Returns the number of cores that the affinity mask, the cgroup CPU quota and SLURM all allow."""
    counts = [os.process_cpu_count(), _get_slurm_core_count(), *_iterate_cpu_quotas()]
    return min(filter(None, counts), default=1)


def get_memory() -> Memory:
    """Returns the memory that the host, the cgroup limits and SLURM all allow."""
    host = psutil.virtual_memory()
    limits = [Memory(host.total, host.available), *_iterate_cgroup_memory(), *_iterate_slurm_memory()]
    return Memory(min(limit.total for limit in limits), min(limit.available for limit in limits))
