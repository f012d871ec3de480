"""A detector in another Python environment, whose gradients flow back into this process."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from navstress.adapters.bridge.connection import is_disconnected
from navstress.adapters.bridge.errors import RemoteDisconnectedError, RemoteError, format_error_with_traceback
from navstress.adapters.bridge.interpreter import RemoteInterpreter
from navstress.core import agent_runtime
from navstress.core.contracts import Detection
from navstress.core.errors import InputError

_RUNTIME_PATH = Path(__file__).with_name("detector_remote.py")


class _RemoteFunction(torch.autograd.Function):
    """Connects a remote `output` to the local `image` that it was computed from."""

    @staticmethod
    def forward(context: Any, image: torch.Tensor, output: torch.Tensor, run_backward_pass: Any) -> torch.Tensor:
        context.run_backward_pass = run_backward_pass
        return output.clone()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return torch.from_numpy(context.run_backward_pass(gradients[0].numpy())), None, None


class BridgedDetector:
    """Forwards the `DifferentiableDetector` contract to a remote detector, which is rebuilt if its process has ended.

    A gradient takes two requests. The remote graph lives between them, until the local one is freed.

    Views are evaluated one at a time, and every request has the default `limits.start_timeout`. A detector that samples
    gets other random numbers than in this process, which still repeat.

    Args:
        interpreter: The interpreter that runs the detector.
        spec: The detector's factory, as `FILE.py:Name`.

    Raises:
        InputError: If the detector cannot be built, or lacks `detect`.
    """

    def __init__(self, interpreter: RemoteInterpreter, spec: str) -> None:
        self._interpreter, self._spec = interpreter, spec
        self._build_detector()
        members = self._runtime.describe_detector(self._detector)
        if not members.pop("detect"):
            raise InputError(
                f"{spec} has no method detect(images). A bare network, such as a MaskRCNN, cannot be bridged."
            )
        self.candidates = self._compute_candidates if members.pop("candidates") else None
        self.cropped_candidates = self._compute_cropped_candidates if members.pop("cropped_candidates") else None
        self.training_loss = self._compute_training_loss if members.pop("training_loss") else None
        vars(self).update(members)

    def _build_detector(self) -> None:
        try:
            self._seed_generators = self._interpreter.load(f"{agent_runtime.__file__}:seed_global_generators")
            self._runtime = self._interpreter.load(f"{_RUNTIME_PATH}:")
            self._seed_generators(0)
            self._detector = self._interpreter.load(self._spec)()
        except (RemoteError, RemoteDisconnectedError) as error:
            raise InputError(f"Cannot build {self._spec}: {format_error_with_traceback(error)}") from error

    def _prepare_call(self) -> None:
        """Seeds the remote generators from the local one, so that a resumed optimization repeats."""
        if is_disconnected(self._runtime):
            self._build_detector()
        self._seed_generators(int(torch.randint(2**31, ())))

    def detect(self, images: np.ndarray) -> list[list[Detection]]:
        """Returns the goal objects in each of N x H x W x 3 uint8 `images`."""
        self._prepare_call()
        results = self._runtime.detect_objects(self._detector, images)
        return [[Detection(*fields) for fields in detections] for detections in results]

    def _call_method(self, name: str, image: torch.Tensor, category: str, box: np.ndarray | None) -> list[torch.Tensor]:
        self._prepare_call()
        needs_gradient = torch.is_grad_enabled() and image.requires_grad
        arrays, run_backward_pass = self._runtime.run_forward_pass(
            getattr(self._detector, name), image.detach().numpy(), needs_gradient, category, box
        )
        outputs = list(map(torch.from_numpy, arrays))
        if run_backward_pass is not None:
            outputs[0] = _RemoteFunction.apply(image, outputs[0], run_backward_pass)
        return outputs

    def _compute_candidates(self, image: torch.Tensor, category: str) -> tuple[torch.Tensor, ...]:
        return tuple(self._call_method("candidates", image, category, None))

    def _compute_cropped_candidates(
        self, image: torch.Tensor, category: str, box: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        return tuple(self._call_method("cropped_candidates", image, category, box.numpy()))

    def _compute_training_loss(self, image: torch.Tensor, category: str, box: torch.Tensor) -> torch.Tensor:
        return self._call_method("training_loss", image, category, box.numpy())[0]
