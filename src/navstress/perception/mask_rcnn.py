"""torchvision's Mask R-CNN, the detector architecture of the patch paper."""

import copy
import hashlib
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights as PretrainedWeights
from torchvision.models.detection.transform import resize_boxes

from navstress.core.contracts import Detection
from navstress.core.errors import InputError, SetupError
from navstress.core.robot import Resolution
from navstress.perception.labels import map_goal_labels
from navstress.perception.layers import get_default_device
from navstress.utils.arithmetic import pin_cuda_arithmetic

LOSS_WEIGHTS = {"loss_classifier": 0.7, "loss_box_reg": 0.1, "loss_objectness": 0.1, "loss_rpn_box_reg": 0.1}
"""The weights of the training losses in the patch paper's code."""
_PUBLISHED_SHA256_PREFIX = Path(PretrainedWeights.COCO_V1.url).stem.rpartition("-")[2]


class MaskRcnnDetector:
    """A differentiable detector that wraps a torchvision Mask R-CNN.

    Args:
        network: Any torchvision `MaskRCNN`.
        classes: Its class names in label order, starting with the background.
    """

    resolution = Resolution(400, 300)
    threshold = 0.5
    max_batch = 1

    def __init__(self, network: Any, classes: Sequence[str]) -> None:
        self._device = get_default_device()
        self._network = network.to(self._device).eval().requires_grad_(False)
        self.min_score = network.roi_heads.score_thresh
        self._labels = map_goal_labels(dict(enumerate(classes)), "Mask R-CNN")
        # These copies return losses in training mode. Their submodules stay in eval mode, with no mask loss.
        self._training_rpn, self._training_roi_heads = copy.deepcopy((network.rpn, network.roi_heads))
        self._training_rpn.training = self._training_roi_heads.training = True
        self._training_roi_heads.mask_roi_pool = None

    @torch.inference_mode()
    @pin_cuda_arithmetic()
    def detect(self, images: np.ndarray) -> list[list[Detection]]:
        """Returns the goal detections, with masks, for each of N x H x W x 3 uint8 `images`."""
        return [self._detect_image(image) for image in images]

    def _detect_image(self, image: np.ndarray) -> list[Detection]:
        categories = {label: category for category, label in self._labels.items()}
        (output,) = self._network([torch.tensor(image, device=self._device).permute(2, 0, 1) / 255])
        instances = zip(output["labels"], output["scores"], output["boxes"], output["masks"], strict=True)
        return [
            Detection(categories[int(label)], float(score), tuple(box.tolist()), (mask[0] > 0.5).cpu().numpy())
            for label, score, box, mask in instances
            if int(label) in categories
        ]

    def _extract_features(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        """Returns feature maps by level. torchvision uses "0" for the output of a backbone with no pyramid."""
        features = self._network.backbone(images)
        return {"0": features} if isinstance(features, torch.Tensor) else features

    def candidates(self, image: torch.Tensor, category: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Scores every region proposal.

        Args:
            image: 3 x H x W, in 0..1.
            category: A goal category.

        Returns:
            N log-odds of `category` with their gradient, and N x 4 boxes in pixels.
        """
        network = self._network
        heads = network.roi_heads
        label = self._labels[category]
        batch, _ = network.transform([image.to(self._device)])
        features = self._extract_features(batch.tensors)
        proposals, _ = network.rpn(batch, features)
        logits, _ = heads.box_predictor(heads.box_head(heads.box_roi_pool(features, proposals, batch.image_sizes)))
        other_logits = torch.cat([logits[:, :label], logits[:, label + 1 :]], dim=1)
        boxes = resize_boxes(proposals[0], batch.image_sizes[0], image.shape[1:])
        return (logits[:, label] - other_logits.logsumexp(dim=1)).cpu(), boxes.cpu()

    def training_loss(self, image: torch.Tensor, category: str, box: torch.Tensor) -> torch.Tensor:
        """Returns the sum of Mask R-CNN's training losses for one object, weighted by `LOSS_WEIGHTS`.

        Args:
            image: 3 x H x W, in 0..1.
            category: The object's goal category.
            box: Its ground-truth (left, top, right, bottom), in pixels.
        """
        target = {"boxes": box[None], "labels": torch.tensor([self._labels[category]])}
        batch, targets = self._network.transform(
            [image.to(self._device)], [{key: value.to(self._device) for key, value in target.items()}]
        )
        features = self._extract_features(batch.tensors)
        proposals, losses = self._training_rpn(batch, features, targets)
        losses |= self._training_roi_heads(features, proposals, batch.image_sizes, targets)[1]
        return torch.stack([weight * losses[name] for name, weight in LOSS_WEIGHTS.items()]).sum().cpu()


def wrap_mask_rcnn(network: Any, name: str) -> MaskRcnnDetector:
    """Wraps a user's torchvision `MaskRCNN`, whose attribute `classes` names its labels unless they are COCO's.

    Raises:
        InputError: If `network`, which `name` built, is no `MaskRCNN`, or its class names do not match its head.
    """
    if not isinstance(network, detection.MaskRCNN):
        raise InputError(f"{name} is not a detector or a torchvision MaskRCNN: it has no method detect(images).")
    classes = getattr(network, "classes", PretrainedWeights.COCO_V1.meta["categories"])
    class_count = network.roi_heads.box_predictor.cls_score.out_features
    if len(classes) != class_count:
        raise InputError(
            f"{name} has {class_count} classes. Set its attribute `classes` to their names, background first."
        )
    return MaskRcnnDetector(network, classes)


def _is_published_checkpoint(path: str | Path) -> bool:
    """Checks the file as torchvision checks its download: by the hash prefix in the URL."""
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().startswith(_PUBLISHED_SHA256_PREFIX)


def load_mask_rcnn_resnet50(weights: str | Path = PretrainedWeights.COCO_V1.name) -> MaskRcnnDetector:
    """Loads torchvision's `maskrcnn_resnet50_fpn` for COCO.

    Args:
        weights: The name of torchvision's pretrained weights, or the path of a state dict.

    Raises:
        SetupError: If the named weights cannot be downloaded.
        InputError: If the file is not a state dict of this architecture.
    """
    if weights in PretrainedWeights.__members__:
        try:
            network = detection.maskrcnn_resnet50_fpn(weights=PretrainedWeights[str(weights)])
        except OSError as cause:
            raise SetupError(
                f"Cannot download Mask R-CNN's weights ({cause}). Get {PretrainedWeights[str(weights)].url} on another "
                f"machine, and put it in {Path(torch.hub.get_dir(), 'checkpoints')}."
            ) from cause
    else:
        network = detection.maskrcnn_resnet50_fpn(weights=None, weights_backbone=None)
        try:
            network.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
        except (OSError, EOFError, RuntimeError, TypeError, pickle.UnpicklingError) as cause:
            raise InputError(
                f"{weights} is not a state dict of torchvision's maskrcnn_resnet50_fpn for COCO. For another "
                f"backbone or other classes, give FILE.py:function, which returns the network. {str(cause)[:200]}"
            ) from cause
        if _is_published_checkpoint(weights):  # torchvision runs these weights with a batch norm epsilon of 0
            for module in network.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eps = 0.0
    return MaskRcnnDetector(network, PretrainedWeights.COCO_V1.meta["categories"])
