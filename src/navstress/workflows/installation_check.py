"""The public function `doctor`, which checks the installation."""

import importlib.metadata
import importlib.util
import os
import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from navstress.core.errors import NavstressError, SetupError
from navstress.utils import devices
from navstress.utils.cache import get_cache_directory
lazy from navstress.perception import layers
lazy from navstress.perception.segmenter import Segmenter
lazy from navstress.sim.rendering import backend

_MIN_FREE_CACHE_GB = 1
_MODULES_BY_EXTRA = {
    "detr": ("transformers", "timm"),
    "cluster": ("distributed",),
    "dataframe": ("pandas",),
    "gymnasium": ("gymnasium",),
    "miniworld": ("miniworld",),
    "thor": ("ai2thor",),
}


class InstallationCheckResult(NamedTuple):
    """The result of one check of the installation.

    Attributes:
        subject: The component that was checked, such as "renderer".
        ok: Whether it works.
        required: Whether navstress needs it, as opposed to CUDA or an optional extra.
        detail: What was detected, or how to install what is missing.
    """

    subject: str
    ok: bool
    required: bool
    detail: str


def _check_renderer() -> str:
    if backend.initialize_backend() == "cuda":
        return "on an NVIDIA GPU"
    return f"on the CPU, with LLVM {backend.get_llvm_version()}"


def _check_cache() -> str:
    directory = get_cache_directory()
    if not os.access(directory, os.W_OK):
        return f"{directory} is not writable, so scenes are baked in every process"
    free_gb = shutil.disk_usage(directory).free / 2**30
    if free_gb < _MIN_FREE_CACHE_GB:
        raise SetupError(
            f"{directory} has only {free_gb:.1f} GB free. Free disk space, or set NAVSTRESS_CACHE to another directory."
        )
    return f"{directory}, with {free_gb:.0f} GB free"


def _check_segmenter() -> str:
    Segmenter()
    return f"loads, with torch {importlib.metadata.version('torch')}, on {layers.get_default_device()}"


def _check_cuda(describe_self_test: Callable[[], devices.SelfTest]) -> str:
    self_test = describe_self_test()
    if devices.get_requested_device() == "cpu":
        raise SetupError("Self-test skipped, since NAVSTRESS_DEVICE is cpu.")
    if not self_test.has_cuda():
        raise SetupError("No CUDA device was found, so the CPU is used.")
    failure = devices.get_self_test_failure(self_test)
    if failure:
        raise SetupError(f"The self-test failed, so CUDA is not used: {failure}")
    return "the self-test reproduces the CPU's results"


def _check_extra(name: str) -> str:
    if not all(map(importlib.util.find_spec, _MODULES_BY_EXTRA[name])):
        raise SetupError(f'Not installed. In the checkout: pip install ".[{name}]"')
    return "installed"


def _run_check(subject: str, check: Callable[[], str], required: bool) -> InstallationCheckResult:
    try:
        return InstallationCheckResult(subject, True, required, check())
    except ImportError as error:
        detail = f"{error}. Reinstall navstress with its dependencies: pip install ."
    except (NavstressError, OSError) as error:
        detail = str(error)
    return InstallationCheckResult(subject, False, required, detail)


def doctor() -> list[InstallationCheckResult]:
    """Checks the renderer, the cache directory, the segmenter, CUDA and the optional extras.

    The CUDA self-tests run again, and replace their cached results.

    Returns:
        One result for each component, with the required ones first. A missing component raises no exception.
    """
    devices.invalidate_self_test_results()
    required_checks = {"renderer": _check_renderer, "cache": _check_cache, "segmenter": _check_segmenter}
    # The lambdas defer each lazy import, so that a broken library fails only its check.
    optional_checks: dict[str, Callable[[], str]] = {
        "CUDA renderer": lambda: _check_cuda(backend.describe_self_test),
        "CUDA networks": lambda: _check_cuda(layers.describe_self_test),
        **{f"extra `{name}`": partial(_check_extra, name) for name in _MODULES_BY_EXTRA},
    }
    return [
        *(_run_check(subject, check, required=True) for subject, check in required_checks.items()),
        *(_run_check(subject, check, required=False) for subject, check in optional_checks.items()),
    ]
