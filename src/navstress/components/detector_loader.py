"""Builds a detector from its name or path, and the `mapper` agent with its detector."""

from pathlib import Path
from typing import Any

from navstress.components.component_spec import get_signature
from navstress.components.registry import DETECTORS
from navstress.core.contracts import Agent, Detector
from navstress.core.descriptors import DEFAULT_MAPPER_DETECTOR
from navstress.core.errors import InputError, UnknownNameError
from navstress.core.robot import HABITAT_2022
from navstress.utils.importing import import_object
from navstress.utils.validation import parse_resolution
lazy from navstress.agents.mapper.agent import MapperAgent
lazy from navstress.perception.mask_rcnn import wrap_mask_rcnn

_DETECTOR_BY_SUFFIX = {".safetensors": "segmenter", ".pth": "maskrcnn", ".pt": "maskrcnn"}


def reject_input_size(name: str, input_size: str | None) -> None:
    """Raises an `InputError` if `input_size` is set, for a detector `name` that has no such parameter."""
    if input_size is not None:
        raise InputError(f"input_size={input_size} cannot be applied: the detector {name} sets its own input size.")


def load_detector(name: str, precision: str = "float32", input_size: str | None = None) -> Detector:
    """Builds a detector.

    Args:
        name: A built-in name, a file of weights, `file.py:Name`, or a Hugging Face name or directory. `Name` builds a
            detector or a torchvision `MaskRCNN`.
        precision: For the built-in detectors that have a choice.
        input_size: `WIDTHxHEIGHT` in pixels, which overrides a Hugging Face detector's own resize rule.

    Raises:
        InputError: If `name` is no detector, or if `input_size` is set and the detector has no such parameter.
    """
    arguments = [name]
    if name in DETECTORS or (":" in name and Path(name).suffix not in _DETECTOR_BY_SUFFIX):
        kind, arguments = name, []
    elif Path(name).suffix in _DETECTOR_BY_SUFFIX:
        kind = _DETECTOR_BY_SUFFIX[Path(name).suffix]
    elif "/" in name or Path(name).is_dir():
        kind = "owlvit" if "owlvit" in Path(name).name else "detr"
    else:
        other_forms = ["FILE.safetensors", "FILE.pth", "FILE.py:Class", "OWNER/HUGGING-FACE-MODEL"]
        raise UnknownNameError("detector", name, [*DETECTORS, *other_forms])
    factory = import_object(DETECTORS.get(kind, kind))
    parameters = get_signature(factory).parameters if kind in DETECTORS else {}
    options: dict[str, Any] = {"precision": precision} if "precision" in parameters else {}
    if "input_size" not in parameters:
        reject_input_size(name, input_size)
    elif input_size is not None:
        options["input_size"] = parse_resolution(input_size)
    detector = factory(*arguments, **options)
    if hasattr(detector, "roi_heads") and not hasattr(detector, "detect"):
        return wrap_mask_rcnn(detector, name)
    if not callable(getattr(detector, "detect", None)):
        raise InputError(f"{name} is not a detector: it has no method detect(images).")
    return detector


def build_mapper(
    perception: str = DEFAULT_MAPPER_DETECTOR,
    threshold: float | None = None,
    precision: str = "auto",
    robot: str = HABITAT_2022.name,
    input_size: str | None = None,
) -> Agent:
    """Builds the `mapper` agent. Its parameters are the `agent.*` settings.

    Args:
        perception: The detector: a built-in name, a file of weights, `file.py:Name`, or a Hugging Face name or
            directory.
        threshold: The score from which a detection is added to the map. The default is the detector's.
        precision: For the segmenter or a Hugging Face detector: `float32`, `bfloat16`, or `auto` for `bfloat16` if the
            processor supports it.
        robot: The name of the robot.
        input_size: The size, such as `400x300`, to which frames are resized for a Hugging Face detector. The default is
            the model's own.
    """
    return MapperAgent(load_detector(str(perception), precision, input_size), threshold, robot)
