"""Initializes Mitsuba on CUDA or on the CPU, and reports what is missing if neither works.

Dr.Jit aborts the process when LLVM cannot compile a kernel, so each LLVM version is first tested in a subprocess.
"""

import os
import subprocess
import sys

import drjit as dr
import mitsuba as mi

from navstress.core.errors import SetupError
from navstress.core.seeding import compute_hash
from navstress.utils.cache import read_entry, write_entry
from navstress.utils.devices import SelfTest, get_requested_device, select_device

VARIANTS = {"cuda": "cuda_ad_rgb", "cpu": "llvm_ad_rgb"}

_PROBE = """
import sys, drjit as dr, mitsuba as mi
mi.set_variant(sys.argv[1])
scene = mi.load_dict({"type": "scene", "cube": {"type": "cube"}})
rays = mi.Ray3f(mi.Point3f(0, 0, -3 - dr.arange(mi.Float, 2)), mi.Vector3f(0, 0, 1))
assert abs(dr.fmin(scene.ray_intersect_preliminary(rays).t, 9)[1] - 3) < 1e-3
"""

_NO_LLVM = """Rendering on the CPU needs LLVM 18 or newer, and none that works was found.
  Debian 12:     sudo apt-get install libllvm19
  Ubuntu 24.04:  sudo apt-get install libllvm18
  macOS:         brew install llvm
  without root:  conda install -c conda-forge libllvm19
If it is installed in a non-standard directory, set DRJIT_LIBLLVM_PATH to the library file."""


_active_device: str | None = None


def _check_llvm() -> bool:
    if not dr.has_backend(dr.JitBackend.LLVM):
        return False
    key = f"llvm-probe-{compute_hash(mi.__version__, dr.__version__, get_llvm_version(), _PROBE)}"
    if read_entry(key) is not None:
        return True
    probe = subprocess.run([sys.executable, "-c", _PROBE, VARIANTS["cpu"]], capture_output=True, check=False)
    if probe.returncode == 0:
        write_entry(key, b"")
    return probe.returncode == 0


def get_llvm_version() -> str:
    """Returns the dotted version of the LLVM library that Dr.Jit loaded."""
    return ".".join(map(str, dr.detail.llvm_version()))


def describe_self_test() -> SelfTest:
    """Returns the renderer's CUDA self-test."""
    versions = (mi.__version__, dr.__version__)
    return SelfTest(
        "renderer", "navstress.sim.rendering.self_test", versions, lambda: dr.has_backend(dr.JitBackend.CUDA)
    )


def activate_device(device: str) -> None:
    """Selects `device`, `cuda` or `cpu`, for rendering without testing it."""
    global _active_device
    mi.set_variant(VARIANTS[device])
    thread_count = os.environ.get("NAVSTRESS_RENDER_THREADS")
    if thread_count:
        dr.set_thread_count(int(thread_count))
    _active_device = device


def initialize_backend() -> str:
    """Selects the renderer's device on the first call, and returns it: `cuda` or `cpu`.

    Raises:
        SetupError: If the device that `NAVSTRESS_DEVICE` names does not work, or if neither device does.
    """
    if _active_device:
        return _active_device
    device = select_device(describe_self_test())
    if device == "cpu" and get_requested_device() == "cuda":
        raise SetupError("NAVSTRESS_DEVICE is cuda, but no NVIDIA GPU with a working OptiX driver was found.")
    if device == "cpu" and not _check_llvm():
        raise SetupError(_NO_LLVM)
    activate_device(device)
    return device
