"""Tests a detector across the bridge against the same detector in process."""

import contextlib
import shlex
import sys

import numpy as np
import pytest
import torch

import navstress
from navstress.adapters.bridge.detector import BridgedDetector
from navstress.adapters.bridge.errors import RemoteDisconnectedError
from navstress.adapters.bridge.interpreter import RemoteInterpreter
from navstress.attacks.patch.objective import DetectorObjective
from navstress.core.descriptors import DetectorDescriptor
from navstress.core.errors import InputError
from tests.support.paths import SUPPORT_DIRECTORY
from tests.support.torch_detector_remote import CroppingDetector, DarkTvDetector

MODULE_PATH = SUPPORT_DIRECTORY / "torch_detector_remote.py"
SPEC = f"{MODULE_PATH}:DarkTvDetector"


@pytest.fixture(scope="module")
def interpreter():
    with contextlib.closing(RemoteInterpreter(sys.executable)) as interpreter:
        yield interpreter


def test_outputs_and_gradients_equal_local_ones(interpreter):
    image = torch.rand(3, 36, 48, generator=torch.Generator().manual_seed(0))
    frames = (255 * image).byte().permute(1, 2, 0).numpy()[None]
    results = []
    for detector in (DarkTvDetector(), BridgedDetector(interpreter, SPEC)):
        leaf, descriptor = image.clone().requires_grad_(), DetectorDescriptor.from_detector(detector)
        log_odds, boxes = detector.candidates(leaf**2, "tv")
        loss = detector.training_loss(leaf, "tv", torch.tensor([0.0, 0, 7, 9]))  # Two graphs are alive at once.
        gradients = [torch.autograd.grad(value, leaf)[0] for value in (log_odds[1:].logsumexp(0), loss)]
        assert all(gradient.any() for gradient in gradients)
        arrays = [tensor.detach().numpy() for tensor in (log_odds, boxes, loss, *gradients)]
        results.append([arrays, detector.detect(frames), descriptor.threshold, descriptor.resolution])
    np.testing.assert_equal(*results)


def test_cropped_gradient_equals_local_one(interpreter):
    image = (255 * torch.rand(36, 48, 3, generator=torch.Generator().manual_seed(0))).requires_grad_()
    mask, gradients = np.pad(np.ones((8, 8), bool), [(14, 14), (20, 20)]), []
    for detector in (CroppingDetector(), BridgedDetector(interpreter, f"{MODULE_PATH}:CroppingDetector")):
        loss = DetectorObjective([detector], "tv", 0.2, crops_views=True).compute_loss(detector, image, mask)
        gradients += torch.autograd.grad(loss, image)
    assert torch.equal(*gradients) and gradients[0][mask].any() and not gradients[0][:10].any()


def test_remote_detector_without_gradient_gives_none(interpreter):
    image = torch.rand(3, 36, 48).requires_grad_()
    log_odds, _ = BridgedDetector(interpreter, f"{MODULE_PATH}:DetachedDetector").candidates(image, "tv")
    assert not log_odds.requires_grad


@pytest.mark.parametrize("name, expected", [("Missing", "Choose from|Did you mean"), ("Detection", "Cannot build")])
def test_invalid_factory_is_reported(interpreter, name, expected):
    with pytest.raises(InputError, match=expected):
        BridgedDetector(interpreter, f"{MODULE_PATH}:{name}")


def optimize_patch(output_directory, detector=SPEC, **settings):
    settings = {"passes": 12, "texels": 16, "held_out": 2, "everyday_conditions": False} | settings
    return navstress.patch("tv", world="train-0", detector=detector, settings=settings, out=output_directory)


def test_patch_resumes_after_crash_and_equals_local_patch(tmp_path, monkeypatch):
    monkeypatch.setattr("navstress.attacks.patch.optimization_loop._CHECKPOINT_SECONDS", 1e-3)
    python = shlex.quote(sys.executable)
    with pytest.raises(RemoteDisconnectedError, match="exited with status 3"):
        optimize_patch(tmp_path / "bridged", **{"bridge.detector": f"env EXIT_AT_GRADIENT=9 {python}"})
    # This interpreter would crash too, if the optimization started again from its first pass.
    optimize_patch(tmp_path / "bridged", **{"bridge.detector": f"env EXIT_AT_GRADIENT=8 {python}"})
    optimize_patch(tmp_path / "local")
    assert (tmp_path / "bridged/patch.png").read_bytes() == (tmp_path / "local/patch.png").read_bytes()


def test_bridge_needs_custom_detector(tmp_path):
    with pytest.raises(InputError, match=r"bridge\.detector needs a detector that is a FILE\.py:Class"):
        optimize_patch(tmp_path, "segmenter", **{"bridge.detector": sys.executable})
