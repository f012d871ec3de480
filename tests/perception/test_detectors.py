import hashlib
import os

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.models import detection

from navstress.attacks.patch.objective import DetectorObjective, compute_crop_box
from navstress.components.detector_loader import load_detector
from navstress.core.errors import InputError
from navstress.core.records import Pose, RenderRequest
from navstress.core.robot import HABITAT_2022, Resolution
from navstress.imaging.sensor_model import SensorModel
from navstress.perception.huggingface import DETR, OWLVIT
from navstress.perception.mask_rcnn import MaskRcnnDetector


@pytest.fixture(scope="module")
def sofa(world):
    """A frame that shows a sofa, and the sofa's mask."""
    stage = world.stage("train-0")
    (instance,) = stage.scene.find_instances("sofa")
    x, z = next(room for room in stage.scene.rooms if room.kind == "living room").floor.center
    shot = RenderRequest(Pose(x, z, Pose(x, z, 0).bearing_of(stage.scene.objects[instance].bounds.mean(axis=0)[::2])))
    frames = stage.renderer.render([shot], HABITAT_2022, Resolution(400, 300), SensorModel())
    return frames.rgb[0], frames.instance[0] == instance


def load_cached_detector(name, input_size=None):
    try:
        return load_detector(name, input_size=input_size)
    except InputError:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{name} cannot be downloaded")


def get_best_detection(detector, frame):
    return max((hit for hit in detector.detect(frame[None])[0] if hit.category == "sofa"), key=lambda hit: hit.score)


def build_small_mask_rcnn():
    torch.manual_seed(0)
    backbone = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 8, 8), torch.nn.Tanh())
    backbone.out_channels = 8
    anchors = detection.rpn.AnchorGenerator(((16, 32),), ((1.0,),))
    return detection.MaskRCNN(
        backbone, 3, min_size=48, rpn_anchor_generator=anchors, box_detections_per_img=300, rpn_post_nms_top_n_test=20
    )


def test_detr_matches_transformers(sofa):
    from transformers import pipeline

    detector = load_cached_detector("detr")
    best = get_best_detection(detector, sofa[0])
    detections = pipeline("object-detection", DETR, device="cpu")(Image.fromarray(sofa[0]))
    expected = max((hit for hit in detections if hit["label"] == "couch"), key=lambda hit: hit["score"])
    assert best.score > 0.9 and best.score == pytest.approx(expected["score"], abs=1e-4)
    assert best.box == pytest.approx(list(expected["box"].values()), abs=1)  # the pipeline truncates to integers


def test_owlvit_matches_transformers(sofa):
    from transformers import OwlViTForObjectDetection, OwlViTProcessor

    best, processor = (
        get_best_detection(load_cached_detector("owlvit"), sofa[0]),
        OwlViTProcessor.from_pretrained(OWLVIT),
    )
    with torch.no_grad():
        outputs = OwlViTForObjectDetection.from_pretrained(OWLVIT)(
            **processor(text=[["a photo of a sofa"]], images=Image.fromarray(sofa[0]), return_tensors="pt")
        )
    (expected_output,) = processor.post_process_grounded_object_detection(outputs, 0.1, [(300, 400)])
    assert best.score == pytest.approx(expected_output["scores"].max().item(), abs=1e-4)
    assert best.box == pytest.approx(expected_output["boxes"][expected_output["scores"].argmax()].tolist(), abs=0.1)


@pytest.mark.parametrize("name", ["segmenter", "detr", "owlvit"])
def test_detector_gradient_matches_finite_difference(sofa, name, monkeypatch):
    monkeypatch.setattr("navstress.perception.huggingface._substitute_value", lambda surrogate, exact: surrogate)
    detector, (frame, mask) = load_cached_detector(name, "320x240" if name == "detr" else None), sofa
    image = torch.tensor(frame).float().requires_grad_()
    loss = DetectorObjective([detector], "sofa", 0.5).compute_loss
    (gradient,) = torch.autograd.grad(loss(detector, image, mask), image)
    with torch.no_grad():
        step = 0.002 * gradient / gradient.square().sum()  # it should move the loss by 0.002
        rise = loss(detector, image + step, mask) - loss(detector, image - step, mask)
    assert rise.item() == pytest.approx(0.004, rel=0.1)


def test_cropped_detr_approximates_full_frame(sofa):
    detector, (frame, mask) = load_cached_detector("detr", "600x450"), sofa
    image, box = (torch.tensor(frame).permute(2, 0, 1) / 255).requires_grad_(), compute_crop_box(mask)
    log_odds, boxes = detector.cropped_candidates(image, "sofa", torch.tensor(box))
    (gradient,) = torch.autograd.grad(log_odds.max(), image)
    assert box != (0, 0, 400, 300) and log_odds.max() > 2
    assert boxes[log_odds.argmax()].tolist() == pytest.approx(get_best_detection(detector, frame).box, abs=6)
    assert gradient[:, mask].any() and not gradient[:, : box[1] - 1].any()


def test_segmenter_candidates_match_detections(sofa):
    detector, (frame, _) = load_detector("segmenter"), sofa
    log_odds, boxes = detector.candidates(torch.tensor(frame).permute(2, 0, 1) / 255, "sofa")
    likely = boxes[log_odds > 0]
    assert [*likely[:, :2].amin(0), *likely[:, 2:].amax(0)] == pytest.approx(
        get_best_detection(detector, frame).box, abs=7
    )


def test_mask_rcnn_loss_and_scores_match_torchvision(sofa):
    detector, frame = MaskRcnnDetector(build_small_mask_rcnn(), ["background", "couch", "tv"]), sofa[0]
    image, box = (torch.tensor(frame).permute(2, 0, 1) / 255).requires_grad_(), torch.tensor([50.0, 100, 300, 280])
    torch.manual_seed(1)
    actual = detector.training_loss(image, "sofa", box)
    network, truth = build_small_mask_rcnn().train(), {"boxes": box[None], "labels": torch.tensor([1])}
    torch.manual_seed(1)
    losses = network([image], [truth | {"masks": torch.ones(1, 300, 400, dtype=torch.uint8)}])
    others = losses["loss_box_reg"] + losses["loss_objectness"] + losses["loss_rpn_box_reg"]
    assert actual.item() == pytest.approx((0.7 * losses["loss_classifier"] + 0.1 * others).item(), rel=1e-5)
    assert torch.autograd.grad(actual, image)[0].any()
    best = get_best_detection(detector, frame)
    assert detector.candidates(image, "sofa")[0].sigmoid().max().item() == pytest.approx(best.score, abs=1e-5)
    assert best.mask.shape == (300, 400) and best.mask.dtype == np.bool_


def test_function_may_return_any_mask_rcnn(sofa, tmp_path):
    source = "from tests.perception.test_detectors import build_small_mask_rcnn\n"
    source += (
        "def build():\n    network = build_small_mask_rcnn()\n    network.classes = ['-', 'couch', 'tv_monitor']\n"
    )
    (tmp_path / "networks.py").write_text(source + "    return network\n")
    detector = load_detector(f"{tmp_path}/networks.py:build")
    (expected,) = build_small_mask_rcnn().eval()([torch.tensor(sofa[0]).permute(2, 0, 1) / 255])
    (detections,) = detector.detect(sofa[0][None])
    assert [item.score for item in detections] == pytest.approx(expected["scores"].tolist()) and detections
    assert [item.category for item in detections] == [("sofa", "tv")[label - 1] for label in expected["labels"]]
    with pytest.raises(InputError, match="has 3 classes"):
        load_detector(f"{tmp_path}/networks.py:build_small_mask_rcnn")


def test_mask_rcnn_published_checkpoint_file_matches_named_weights(tmp_path, monkeypatch):
    weights = detection.maskrcnn_resnet50_fpn(weights=None, weights_backbone=None).state_dict()
    weights = {name: value for name, value in weights.items() if not name.endswith("num_batches_tracked")}
    weights["backbone.body.bn1.running_var"].fill_(1e-5)  # makes epsilon matter
    torch.save(weights, tmp_path / "coco.pth")
    monkeypatch.setattr(detection.MaskRCNN_ResNet50_FPN_Weights, "get_state_dict", lambda *_, **__: weights)
    image = torch.rand(1, 3, 32, 32)

    def compute_features(name):
        return load_detector(name)._network.backbone(image)["0"]

    def compute_relative_error():
        return (compute_features(str(tmp_path / "coco.pth")) - expected).norm() / expected.norm()

    expected = compute_features("maskrcnn")
    assert compute_relative_error() > 0.1
    file_hash = hashlib.sha256((tmp_path / "coco.pth").read_bytes()).hexdigest()
    monkeypatch.setattr("navstress.perception.mask_rcnn._PUBLISHED_SHA256_PREFIX", file_hash[:8])
    assert compute_relative_error() < 1e-4


def test_mask_rcnn_loads_only_state_dicts(tmp_path):
    weights = detection.maskrcnn_resnet50_fpn(weights=None, weights_backbone=None).state_dict()
    weights["roi_heads.box_predictor.cls_score.bias"][72] = 7  # COCO's tv
    torch.save(weights, tmp_path / "coco.pth")
    loaded = load_detector(str(tmp_path / "coco.pth"))
    assert loaded._network.roi_heads.box_predictor.cls_score.bias[loaded._labels["tv"]] == 7
    torch.save({"code": print}, tmp_path / "program.pth")
    with pytest.raises(InputError, match="is not a state dict"):
        load_detector(str(tmp_path / "program.pth"))
