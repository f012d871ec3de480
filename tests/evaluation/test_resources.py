"""Worker counts and memory limits, on a simulated host with 64 cores and 512 GiB."""

import os
from types import SimpleNamespace

import psutil
import pytest

from navstress.evaluation.executors import resources, subprocess_executor
from navstress.evaluation.executors.base import ResourceLimits
from navstress.evaluation.executors.subprocess_executor import (
    SubprocessExecutor,
    build_worker_environments,
    compute_max_workers,
)
from navstress.utils import devices
from tests.support.nvidia_smi_stub import install_nvidia_smi

GIB = 2**30
V1_MEMBERSHIP = "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n1:name=systemd:/other\n"


@pytest.fixture(autouse=True)
def simulate_host(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, free_mib=())
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=512 * GIB, available=500 * GIB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=GIB))
    monkeypatch.setattr(resources, "_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(devices, "_selected_devices", {})
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("membership", "files", "core_count", "total_gib", "worker_count"),
    [
        ("", {}, 64, 512, 64),
        ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, 64, 512, 64),
        ("0::/\n", {"cpu.max": "250000 100000"}, 3, 512, 3),
        ("0::/\n", {"memory.max": 16 * GIB, "memory.stat": f"anon {4 * GIB}\nfile {11 * GIB}"}, 64, 16, 4),
        ("0::/job/step\n", {"job/memory.max": 8 * GIB, "job/step/memory.max": "max"}, 64, 8, 3),
        ("0::/job\n", {"job/memory.high": GIB, "other/memory.max": 1}, 64, 1, 1),
        (V1_MEMBERSHIP, {"memory/memory.limit_in_bytes": 2**63 - 4096, "cpu/cpu.cfs_quota_us": -1}, 64, 512, 64),
        (V1_MEMBERSHIP, {"memory/memory.limit_in_bytes": 10 * GIB}, 64, 10, 4),
        (V1_MEMBERSHIP, {"cpu/docker/abc/cpu.cfs_quota_us": 200, "cpu/docker/abc/cpu.cfs_period_us": 50}, 4, 512, 4),
    ],
)
def test_cgroup_limits_bound_workers(tmp_path, membership, files, core_count, total_gib, worker_count):
    (tmp_path / "membership").write_text(membership)
    for name, contents in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{contents}\n")
    assert resources.get_core_count() == core_count
    assert resources.get_memory().total == total_gib * GIB
    assert compute_max_workers(threads=1) == worker_count


@pytest.mark.parametrize(
    ("variables", "total_gib", "worker_count"),
    [
        ({"CPUS_PER_TASK": 8, "MEM_PER_NODE": 16384}, 16, 6),
        ({"CPUS_PER_TASK": 8, "CPUS_ON_NODE": 32, "MEM_PER_NODE": 24576}, 24, 8),
        ({"CPUS_ON_NODE": 4, "MEM_PER_CPU": 2048}, 8, 2),
        ({"GPUS_ON_NODE": 2, "MEM_PER_GPU": 8192}, 16, 6),
        ({"CPUS_ON_NODE": 10, "MEM_PER_NODE": 0}, 512, 10),
    ],
)
def test_slurm_allocation_bounds_workers(monkeypatch, variables, total_gib, worker_count):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert resources.get_memory().total == total_gib * GIB
    assert compute_max_workers(threads=1) == worker_count


@pytest.mark.parametrize(
    ("free_mib", "variables", "worker_count"),
    [
        ((8192,), {}, 4),
        ((100,), {}, 1),
        ((80000, 4096), {}, 5),
        ((80000, 4096), {"CUDA_VISIBLE_DEVICES": "1"}, 2),
        ((80000, 4096), {"CUDA_VISIBLE_DEVICES": "GPU-1a"}, 2),
        ((4096,), {"CUDA_VISIBLE_DEVICES": ""}, 64),
        ((4096,), {"NAVSTRESS_DEVICE": "cpu"}, 64),
        (("[N/A]",), {}, 64),
    ],
)
def test_gpu_memory_bounds_workers(tmp_path, monkeypatch, free_mib, variables, worker_count):
    install_nvidia_smi(tmp_path, monkeypatch, free_mib)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert compute_max_workers(threads=1) == worker_count


def test_gpu_memory_is_ignored_after_fallback(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, free_mib=(100,))
    for component in devices.COMPONENTS:
        assert compute_max_workers(threads=1) == 1
        devices.select_device(devices.SelfTest(component, "unused", (), has_cuda=lambda: False))
    assert compute_max_workers(threads=1) == 64


def test_default_worker_memory_limit_follows_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "10240")
    monkeypatch.setattr(subprocess_executor, "_Worker", lambda *_: SimpleNamespace(worker_info="ready"))
    assert SubprocessExecutor(None, [{}] * 4, ResourceLimits())._memory_limit == 2 * GIB
    assert SubprocessExecutor(None, [{}] * 4, ResourceLimits(worker_memory_gb=3))._memory_limit == 3 * GIB


def test_workers_get_numeric_gpu_indices(tmp_path, monkeypatch):
    install_nvidia_smi(tmp_path, monkeypatch, free_mib=(8000, 8000))
    environments = build_worker_environments(3, threads=1)
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in environments] == ["0", "1", "0"]
    assert {environment["CUDA_DEVICE_ORDER"] for environment in environments} == {"PCI_BUS_ID"}
    assert {environment["NAVSTRESS_RUN_CUDA_DEVICES"] for environment in environments} == {"0,1"}
