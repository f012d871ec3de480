"""Object detectors from the Hugging Face hub: those trained on COCO, such as DETR, and OWL-ViT."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torchvision.ops import box_convert

from navstress.core.contracts import Detection
from navstress.core.errors import InputError, SetupError, UnknownNameError
from navstress.core.robot import GOAL_CATEGORIES, HABITAT_2022, Resolution
from navstress.perception.labels import map_goal_labels
from navstress.perception.layers import get_default_device, resolve_dtype
from navstress.utils.arithmetic import pin_cuda_arithmetic

DETR = "facebook/detr-resnet-50"
OWLVIT = "google/owlvit-base-patch32"

_PROMPTS = {"plant": "potted plant", "tv": "television"}
_MAX_CROP_PIXELS = 320_000
"""It bounds the time and the memory of a close view. DETR's whole input has 853,000."""
_MAX_CACHE_BYTES = 50_000_000
_CACHE_ENTRY_OVERHEAD_BYTES = 300


@contextlib.contextmanager
def _import_transformers(model: str) -> Iterator[Any]:
    """Yields the `transformers` module with its warnings silenced, and converts loading errors."""
    try:
        import transformers
    except ImportError as cause:
        raise SetupError('Hugging Face detectors need the `detr` extra: pip install ".[detr]"') from cause
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield transformers
    except (OSError, ValueError) as cause:
        raise InputError(f"Cannot load the detector {model!r}: {cause}") from cause
    finally:
        transformers.logging.set_verbosity(verbosity)


def _fold_frozen_norms(network: nn.Module) -> None:
    """Fuses each frozen batch norm into the convolution that directly precedes it in DETR's ResNet."""
    for parent in list(network.modules()):
        for (_, layer), (name, norm) in itertools.pairwise(list(parent.named_children())):
            if isinstance(layer, nn.Conv2d) and type(norm).__name__ == "DetrFrozenBatchNorm2d":
                mean, variance, scale, shift = map(norm.get_buffer, ("running_mean", "running_var", "weight", "bias"))
                layer.weight, layer.bias = fuse_conv_bn_weights(
                    layer.weight, layer.bias, mean, variance, 1e-5, scale, shift
                )
                setattr(parent, name, nn.Identity())


def _substitute_value(surrogate: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Returns the value of `exact` with the gradient of `surrogate` (a straight-through estimator)."""
    return exact + (surrogate - surrogate.detach())


def _crop_input(pixel_values: torch.Tensor, box: torch.Tensor) -> torch.Tensor:
    """Crops a 1 x 3 x H x W input to `box`, in fractions of its size. Only a large crop is then scaled down."""
    height, width = pixel_values.shape[2:]
    left, top, right, bottom = (box * torch.tensor([width, height] * 2)).round().int().tolist()
    crop = pixel_values[..., top:bottom, left:right]
    scale = (_MAX_CROP_PIXELS / crop[0, 0].numel()) ** 0.5
    return nn.functional.interpolate(crop, scale_factor=scale, mode="bilinear") if scale < 1 else crop


class HuggingFaceDetector:
    """A Hugging Face detector, whose image processor does all preprocessing and post-processing.

    Args:
        model: A name on the hub, or a directory. Only safetensors weights are read.
        precision: `float32`, `bfloat16` or `auto`.
        input_size: The size in pixels to which frames are resized, instead of the processor's resize and padding.
    """

    resolution = HABITAT_2022.resolution
    threshold = 0.5
    """The default of the `transformers` object-detection pipeline."""
    thread_safe = True
    max_batch = 1

    def __init__(self, model: str = DETR, precision: str = "float32", input_size: Resolution | None = None) -> None:
        self.input_size_override = input_size
        self._dtype = resolve_dtype(precision)
        self._model_name = model
        self._device = get_default_device()
        with _import_transformers(model) as transformers:
            # The torchvision backend, the library's default, is differentiable. The PIL backend is not.
            self._processor = transformers.AutoImageProcessor.from_pretrained(model, backend="torchvision")
            network = self._load_network(transformers, model)
        self._network = network.to(self._device, self._dtype, memory_format=torch.channels_last).requires_grad_(False)
        self._processor_options: dict[str, Any] = {"return_tensors": "pt", "input_data_format": "channels_first"}
        if input_size:
            self._processor_options |= {"do_resize": True, "size": input_size._asdict(), "do_pad": False}
        self._cache: dict[bytes, np.ndarray] = {}
        self._cache_bytes = 0
        # DETR takes any input size, and its processor does not pad a single image.
        self.cropped_candidates = self._score_queries if network.config.model_type == "detr" else None

    def _load_network(self, transformers: Any, model: str) -> Any:
        network = transformers.AutoModelForObjectDetection.from_pretrained(model, use_safetensors=True)
        self._labels = map_goal_labels(network.config.id2label, model)
        _fold_frozen_norms(network)
        return network

    def _preprocess(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        """Returns the network's inputs for a 3 x H x W image in 0..255."""
        return dict(self._processor(images=[image], **self._processor_options))

    @pin_cuda_arithmetic()
    def _run_network(self, inputs: dict[str, torch.Tensor]) -> SimpleNamespace:
        """Returns `logits` (1 x queries x classes) and `pred_boxes` (1 x queries x 4), in float32 on the CPU."""
        inputs = {name: tensor.to(self._device) for name, tensor in inputs.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._dtype, memory_format=torch.channels_last)
        try:
            outputs = self._network(**inputs)
        except (RuntimeError, ValueError) as cause:
            if self.input_size_override is None or isinstance(cause, torch.OutOfMemoryError):
                raise
            width, height = self.input_size_override
            raise InputError(
                f"{self._model_name} does not accept input_size={width}x{height}: {cause}. "
                "Leave input_size unset, or try sides that are multiples of 32."
            ) from cause
        return SimpleNamespace(logits=outputs.logits.float().cpu(), pred_boxes=outputs.pred_boxes.float().cpu())

    def _compute_log_odds(self, logits: torch.Tensor, label: int) -> torch.Tensor:
        """Returns each query's log-odds of `label`, from queries x classes logits.

        A model with an extra no-object class has a softmax: log(p / (1 - p)) = logit - logsumexp(other logits).
        Any other model has a sigmoid for each class, whose logit is the log-odds.
        """
        if logits.shape[1] == self._network.config.num_labels:
            return logits[:, label]
        other_logits = torch.cat([logits[:, :label], logits[:, label + 1 :]], dim=1)
        return logits[:, label] - other_logits.logsumexp(dim=1)

    def candidates(self, image: torch.Tensor, category: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Scores every query, before the post-processor's selection.

        The processor resizes in 8 bits, which has no gradient and which some models are sensitive to. The network
        therefore receives the result for the 8-bit image, with the gradient of the same processor in floating point.

        Args:
            image: 3 x H x W, in 0..1.
            category: A goal category.

        Returns:
            N log-odds of `category` with their gradient, and N x 4 boxes in pixels.

        Raises:
            UnknownName: If the model has no label for `category`.
        """
        return self._score_queries(image, category, None)

    def _score_queries(
        self, image: torch.Tensor, category: str, box: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Implements `candidates`, and `cropped_candidates` if there is a `box`."""
        if category not in self._labels:
            raise UnknownNameError("category for this detector:", category, self._labels)
        inputs = self._preprocess((255 * image.detach()).round().clamp(0, 255).byte())
        surrogate = self._preprocess(255 * image)["pixel_values"]
        inputs["pixel_values"] = _substitute_value(surrogate, inputs["pixel_values"])
        _, height, width = image.shape
        origin, size = torch.zeros(2), torch.tensor([width, height])
        if box is not None:
            inputs = {"pixel_values": _crop_input(inputs["pixel_values"], box / size.repeat(2))}
            origin, size = box[:2], box[2:] - box[:2]
        outputs = self._run_network(inputs)
        corners = box_convert(outputs.pred_boxes[0].detach(), "cxcywh", "xyxy")
        log_odds = self._compute_log_odds(outputs.logits[0], self._labels[category])
        return log_odds, corners * size.repeat(2) + origin.repeat(2)

    def detect(self, images: np.ndarray) -> list[list[Detection]]:
        """Returns the post-processor's goal detections, at any score, for each of N x H x W x 3 uint8 images."""
        categories = {label: category for category, label in self._labels.items()}
        # One at a time, so that a result does not depend on the size of its batch.
        tables = [self._detect_cached(image).tolist() for image in images]
        return [
            [Detection(categories[int(label)], score, tuple(box)) for label, score, *box in rows] for rows in tables
        ]

    def _detect_cached(self, image: np.ndarray) -> np.ndarray:
        """Caches by content, since paired rollouts observe identical frames until a patch is visible."""
        key = hashlib.sha256(repr(image.shape).encode() + image.tobytes()).digest()
        rows = self._cache.get(key)
        if rows is None:
            if self._cache_bytes > _MAX_CACHE_BYTES:
                self._cache, self._cache_bytes = {}, 0
            rows = self._cache[key] = self._detect_image(image)
            self._cache_bytes += rows.nbytes + _CACHE_ENTRY_OVERHEAD_BYTES
        return rows

    @torch.no_grad()  # inference_mode would leave tensors in the library's caches that `candidates` cannot use
    def _detect_image(self, image: np.ndarray) -> np.ndarray:
        """Returns one row of (label, score, left, top, right, bottom) for each goal detection."""
        outputs = self._run_network(self._preprocess(torch.tensor(image).permute(2, 0, 1)))
        (result,) = self._processor.post_process_object_detection(outputs, 0.0, [image.shape[:2]])
        rows = torch.column_stack([result["labels"], result["scores"], result["boxes"]]).numpy()
        return rows[np.isin(rows[:, 0], list(self._labels.values()))]


class OwlVitDetector(HuggingFaceDetector):
    """OWL-ViT, an open-vocabulary detector with a fixed input size, prompted with the goal categories."""

    threshold = 0.1
    """The threshold in the model card, which accounts for the model's low scores."""

    def __init__(self, model: str = OWLVIT, precision: str = "float32") -> None:
        super().__init__(model, precision)

    def _load_network(self, transformers: Any, model: str) -> Any:
        self._labels = {category: label for label, category in enumerate(GOAL_CATEGORIES)}
        prompts = [f"a photo of a {_PROMPTS.get(category, category)}" for category in GOAL_CATEGORIES]
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self._text_inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        return transformers.OwlViTForObjectDetection.from_pretrained(model, use_safetensors=True)

    def _preprocess(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        return super()._preprocess(image) | dict(self._text_inputs)

    def _compute_log_odds(self, logits: torch.Tensor, label: int) -> torch.Tensor:
        return logits[:, label]
