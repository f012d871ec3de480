"""A Detectron2 Mask R-CNN as the detector of a patch. It runs in Detectron2's own environment, without navstress.

For PEANUT, copy this file to the root of its checkout, download its weights, and run there:

navstress patch --target tv --detector detectron2_detector.py:Peanut --set "bridge.detector=conda run -n habitat python"
"""

from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

Detection = namedtuple("Detection", "category score box mask")


class Detectron2Detector:
    """Wraps the `DefaultPredictor` of a model with standard ROI heads. `categories` has each goal's class index."""

    def __init__(self, predictor, categories):
        self.predictor, self.categories = predictor, categories
        self.min_score = predictor.cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST
        self.channels = [2, 1, 0] if predictor.input_format == "BGR" else [0, 1, 2]
        predictor.model.requires_grad_(False)

    def detect(self, images):
        names = {index: category for category, index in self.categories.items()}
        results = []
        for image in images:
            found = self.predictor(image[:, :, ::-1])["instances"].to("cpu")  # The predictor always takes BGR.
            rows = zip(found.pred_classes.tolist(), found.scores.tolist(), found.pred_boxes, found.pred_masks.numpy())
            results.append(
                [
                    Detection(names[index], score, box.tolist(), mask)
                    for index, score, box, mask in rows
                    if index in names
                ]
            )
        return results

    def resize_image(self, image):
        """Returns the predictor's own 8-bit resize of `image`, with the gradient of a bilinear one."""
        image = 255 * image[self.channels]
        pixels = image.detach().round().clamp(0, 255).byte().permute(1, 2, 0).numpy()
        resized = self.predictor.aug.get_transform(pixels).apply_image(pixels)
        exact = torch.from_numpy(resized.astype(np.float32)).permute(2, 0, 1)
        surrogate = functional.interpolate(image[None], exact.shape[1:], mode="bilinear", align_corners=False)[0]
        return exact + (surrogate - surrogate.detach())

    def candidates(self, image, category):
        """Returns the log-odds of `category` and the box of every region proposal."""
        model, heads, index = self.predictor.model, self.predictor.model.roi_heads, self.categories[category]
        resized = self.resize_image(image)
        batch = model.preprocess_image([{"image": resized}])
        features = model.backbone(batch.tensor)
        with torch.no_grad():
            (proposals,), _ = model.proposal_generator(batch, features)
        pooled = heads.box_pooler([features[name] for name in heads.box_in_features], [proposals.proposal_boxes])
        logits, _ = heads.box_predictor(heads.box_head(pooled))
        other_logits = torch.cat([logits[:, :index], logits[:, index + 1 :]], dim=1)
        scale = torch.tensor([image.shape[2] / resized.shape[2], image.shape[1] / resized.shape[1]] * 2)
        return logits[:, index] - other_logits.logsumexp(dim=1), proposals.proposal_boxes.tensor.cpu() * scale


class Peanut(Detectron2Detector):
    """PEANUT's own predictor, with its frame size and its default threshold for the goal."""

    resolution = (640, 480)
    threshold = 0.985

    def __init__(self):
        from nav.agent.utils.segmentation import SemanticPredMaskRCNN

        arguments = SimpleNamespace(
            sem_pred_prob_thr=0.05,
            seg_model_wts="nav/agent/utils/mask_rcnn_R_101_cat9.pth",
            sem_gpu_id="cuda" if torch.cuda.is_available() else "cpu",
        )
        categories = {"chair": 0, "sofa": 1, "plant": 2, "bed": 3, "toilet": 4, "tv": 5}
        super().__init__(SemanticPredMaskRCNN(arguments).predictor, categories)
