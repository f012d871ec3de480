"""Device selection, with planted faults in place of a GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import navstress
from navstress.core.errors import SetupError, UnknownNameError
from navstress.perception import self_test as network_self_test
from navstress.sim.rendering import backend
from navstress.sim.rendering import self_test as renderer_self_test
from navstress.utils import devices
from navstress.utils.devices import SelfTest, select_device
from tests.support.nvidia_smi_stub import install_nvidia_smi

PLANTED_TEST = SelfTest("renderer", "planted_self_test", ("1.0",), has_cuda=lambda: True)


@pytest.fixture
def plant_self_test(tmp_path, monkeypatch):
    """Set the source of PLANTED_TEST's module. The result is a function that counts its executions."""
    install_nvidia_smi(tmp_path, monkeypatch)
    monkeypatch.setenv("NAVSTRESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NAVSTRESS_REPORTED_FALLBACKS", "")
    monkeypatch.setattr(devices, "_selected_devices", {})
    monkeypatch.syspath_prepend(tmp_path)
    log_path = tmp_path / "executions"
    log_path.touch()

    def write_module(source):
        header = f"import os, sys, time\nwith open({str(log_path)!r}, 'a') as log: log.write('x')\n"
        (tmp_path / "planted_self_test.py").write_text(header + source)
        return lambda: len(log_path.read_text())

    return write_module


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("sys.exit('frames differ')", "frames differ"),
        ("raise RuntimeError('no kernel image')", "RuntimeError: no kernel image"),
        ("os.kill(os.getpid(), 9)", "signal 9"),
        ("os._exit(3)", "status 3"),
        ("time.sleep(60)", "timed out"),
    ],
)
def test_failed_self_test_falls_back_and_reports_once(plant_self_test, monkeypatch, capsys, source, reason):
    if "sleep" in source:
        monkeypatch.setattr(devices, "_TIMEOUT_SECONDS", 0.2)
    plant_self_test(source)
    assert [select_device(PLANTED_TEST) for _ in range(2)] == ["cpu", "cpu"]
    (message,) = capsys.readouterr().err.splitlines()
    assert "using the CPU" in message and reason in message


def test_result_is_cached_per_gpu_driver_and_library(plant_self_test, tmp_path, monkeypatch):
    count_executions = plant_self_test("")
    assert [select_device(PLANTED_TEST) for _ in range(2)] == ["cuda", "cuda"]
    assert count_executions() == 1
    select_device(PLANTED_TEST._replace(library_versions=("1.1",)))
    assert count_executions() == 2
    install_nvidia_smi(tmp_path, monkeypatch, free_mib=(10, 10), driver_version="590.0")
    select_device(PLANTED_TEST)
    assert count_executions() == 3
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    select_device(PLANTED_TEST)
    assert count_executions() == 4


def test_source_change_invalidates_result(plant_self_test, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_PACKAGE_DIRECTORY", tmp_path)
    plant_self_test("")
    assert select_device(PLANTED_TEST) == "cuda"
    plant_self_test("sys.exit(1)")
    assert select_device(PLANTED_TEST) == "cpu"


def test_doctor_replaces_cached_failure(plant_self_test, monkeypatch):
    backend.initialize_backend()
    monkeypatch.setattr(backend, "describe_self_test", lambda: PLANTED_TEST)
    plant_self_test("sys.exit('out of memory')")
    (finding,) = [finding for finding in navstress.doctor() if finding.subject == "CUDA renderer"]
    assert not finding.ok and not finding.required and "out of memory" in finding.detail
    plant_self_test("")
    assert select_device(PLANTED_TEST) == "cpu"
    assert next(finding.ok for finding in navstress.doctor() if finding.subject == "CUDA renderer")
    assert select_device(PLANTED_TEST) == "cuda"


def test_requested_device_is_never_replaced(plant_self_test, monkeypatch):
    count_executions = plant_self_test("sys.exit('frames differ')")
    monkeypatch.setenv("NAVSTRESS_DEVICE", "cpu")
    assert select_device(PLANTED_TEST) == "cpu" and count_executions() == 0
    monkeypatch.setenv("NAVSTRESS_DEVICE", "cuda")
    with pytest.raises(SetupError, match="frames differ"):
        select_device(PLANTED_TEST)
    monkeypatch.setenv("NAVSTRESS_DEVICE", "gpu")
    with pytest.raises(UnknownNameError):
        select_device(PLANTED_TEST)


def test_broken_cuda_installation_runs_on_cpu():
    """Both libraries report a GPU that the real self-tests, in their child processes, cannot use."""
    script = """
import drjit, numpy, torch
drjit.has_backend = lambda backend: True
torch.cuda.is_available = lambda: True
from navstress.perception.segmenter import Segmenter
from navstress.sim.rendering import backend, self_test
assert backend.initialize_backend() == "cpu"
assert self_test.find_mismatch(self_test.render_frames()) is None
assert Segmenter(precision="auto").predict_probabilities(numpy.zeros((1, 96, 128, 3), "uint8")).shape[0] == 1
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "NAVSTRESS_DEVICE": "", "NAVSTRESS_REPORTED_FALLBACKS": ""}
    child = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert all(f"using the CPU. The CUDA self-test of the {name} failed" in child.stderr for name in devices.COMPONENTS)


@pytest.fixture(scope="module")
def renders():
    backend.initialize_backend()
    return renderer_self_test.render_frames()


def test_reference_frames_match_renderer(renders):
    assert renderer_self_test.find_mismatch(renders) is None


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("rgb", np.zeros_like),
        ("rgb", lambda rgb: rgb[..., ::-1]),
        ("rgb", lambda rgb: (0.95 * rgb).astype(np.uint8)),
        ("depth", lambda depth: 1.01 * depth),
        ("depth", lambda depth: np.nan * depth),
        ("instance", lambda instance: np.roll(instance, 1, axis=2)),
    ],
)
def test_renderer_self_test_detects_wrong_frames(renders, name, corrupt):
    corrupted = renders[0]._replace(**{name: corrupt(getattr(renders[0], name))})
    assert f"`{name}` values differ" in renderer_self_test.find_mismatch([corrupted] * 3)
    assert f"`{name}` differs between" in renderer_self_test.find_mismatch([renders[0], corrupted])


@pytest.mark.parametrize(
    ("name", "factors", "reason"),
    [
        ("output", (1.001, 1.001), "output has a relative error"),
        ("output", (torch.nan, torch.nan), "output has a relative error"),
        ("gradient", (0, 0), "gradient has a relative error"),
        ("gradient", (1, 1 + 1e-6), "gradient differs between"),
    ],
)
def test_network_self_test_detects_wrong_outputs(monkeypatch, name, factors, reason):
    assert network_self_test.find_mismatch("cpu") is None
    outputs, factor_of_call = network_self_test.compute_outputs("cpu"), iter((1, *factors))
    monkeypatch.setattr(
        network_self_test, "compute_outputs", lambda _: outputs | {name: next(factor_of_call) * outputs[name]}
    )
    assert reason in network_self_test.find_mismatch("cuda")
