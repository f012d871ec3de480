"""Selects `cuda` or `cpu`. CUDA is used only after a self-test has reproduced the CPU's results on it.

The renderer and the networks are tested separately, since either can work without the other: a container often has CUDA
without OptiX, and PyTorch may be a CPU build. A self-test runs in a child process, because Dr.Jit and the driver abort
the process on some failures.
"""

import hashlib
import os
import subprocess
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from navstress.core.errors import SetupError, UnknownNameError
from navstress.core.seeding import compute_hash
from navstress.utils.cache import get_or_compute, read_entry, write_entry
from navstress.utils.gpus import get_visible_identifiers, list_gpus

DEVICES = ("cuda", "cpu")
COMPONENTS = ("renderer", "networks")

_TIMEOUT_SECONDS = 240
_MAX_FAILURE_LENGTH = 400
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_GENERATION_KEY = "cuda-self-test-generation"
# These decide which driver and cuDNN libraries are loaded.
_DRIVER_VARIABLES = ("DRJIT_LIBOPTIX_PATH", "LD_LIBRARY_PATH", "NVIDIA_DRIVER_CAPABILITIES")
# Workers inherit it, so that a run reports each fallback once.
_REPORTED_VARIABLE = "NAVSTRESS_REPORTED_FALLBACKS"

_selected_devices: dict[str, str] = {}


class SelfTest(NamedTuple):
    """The CUDA self-test of one component.

    Attributes:
        component: One of `COMPONENTS`.
        module: Run as `python -m MODULE cuda`. On failure it exits with a nonzero status, and the reason is the last
            line of its standard error.
        library_versions: The versions of the libraries that the result depends on.
        has_cuda: Returns whether those libraries find a CUDA device. It loads the driver.
    """

    component: str
    module: str
    library_versions: tuple[str, ...]
    has_cuda: Callable[[], bool]


def get_requested_device() -> str | None:
    """Returns `NAVSTRESS_DEVICE`, or None if it is unset.

    Raises:
        UnknownNameError: If it is not one of `DEVICES`.
    """
    requested = os.environ.get("NAVSTRESS_DEVICE") or None
    if requested and requested not in DEVICES:
        raise UnknownNameError("NAVSTRESS_DEVICE", requested, DEVICES)
    return requested


def run_self_test(module: str, device: str) -> str:
    """Runs `module` on `device` in a child process. Returns the reason for its failure, or "" if it passes."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", module, device],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"it timed out after {_TIMEOUT_SECONDS} s"
    if child.returncode == 0:
        return ""
    last_line = child.stderr.strip().rpartition("\n")[2].strip()[:_MAX_FAILURE_LENGTH]
    if child.returncode < 0:
        return f"it was terminated by signal {-child.returncode}. {last_line}".strip()
    return last_line or f"it exited with status {child.returncode}"


def _compute_cache_key(test: SelfTest) -> str | None:
    """Hashes the GPUs, driver, libraries and source code. Returns None if the GPUs cannot be identified."""
    gpus = list_gpus()
    if not gpus:
        return None
    source_hash = hashlib.sha256()
    for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py")):
        source_hash.update(path.read_bytes())
    hardware = [(gpu.uuid, gpu.driver_version) for gpu in gpus]
    first_gpu = (get_visible_identifiers(gpus)[0], os.environ.get("CUDA_DEVICE_ORDER") if len(gpus) > 1 else None)
    variables = [os.environ.get(name) for name in _DRIVER_VARIABLES]
    generation = (read_entry(_GENERATION_KEY) or b"").hex()
    software = (test.module, test.library_versions, source_hash.hexdigest())
    return f"cuda-self-test-{compute_hash(software, hardware, first_gpu, variables, generation)}"


def invalidate_self_test_results() -> None:
    """Makes every self-test run again when it is next needed, on each GPU."""
    write_entry(_GENERATION_KEY, uuid.uuid4().bytes)


def get_self_test_failure(test: SelfTest) -> str:
    """Returns why `test` fails on CUDA, or "" if it passes.

    Failures are cached too, so that a replaced worker or a resumed run selects the same device as before.
    """
    key = _compute_cache_key(test)
    if key is None:
        return run_self_test(test.module, "cuda")
    return get_or_compute(key, lambda: run_self_test(test.module, "cuda").encode()).decode()


def _report_fallback(component: str, message: str) -> None:
    reported = os.environ.get(_REPORTED_VARIABLE, "").split()
    if component not in reported:
        os.environ[_REPORTED_VARIABLE] = " ".join([*reported, component])
        print(f"navstress: using the CPU. {message}", file=sys.stderr)


def select_device(test: SelfTest) -> str:
    """Returns `cuda` if the component finds a GPU and passes `test` on it, and otherwise `cpu`.

    A fallback after a failed test is reported on standard error.

    Raises:
        SetupError: If `NAVSTRESS_DEVICE` is `cuda` and the test fails.
    """
    requested = get_requested_device()
    device = "cuda" if requested != "cpu" and test.has_cuda() else "cpu"
    failure = get_self_test_failure(test) if device == "cuda" else ""
    if failure:
        message = (
            f"The CUDA self-test of the {test.component} failed: {failure.rstrip('.')}. "
            "`navstress doctor` runs it again."
        )
        if requested == "cuda":
            raise SetupError(f"NAVSTRESS_DEVICE is cuda. {message}")
        _report_fallback(test.component, message)
        device = "cpu"
    _selected_devices[test.component] = device
    return device


def may_use_cuda() -> bool:
    """Returns False if every component is known to run on the CPU."""
    return get_requested_device() != "cpu" and any(_selected_devices.get(name) != "cpu" for name in COMPONENTS)
