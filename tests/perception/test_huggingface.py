"""Hugging Face detectors against the stock `transformers` processor and model, with small random networks."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from navstress.attacks.patch.objective import DetectorObjective
from navstress.components.detector_loader import build_mapper, load_detector
from navstress.core.errors import InputError

LABELS = {0: "tv", 1: "couch", 2: "person"}
CATEGORIES = {0: "tv", 1: "sofa"}
FRAME = np.random.default_rng(0).integers(0, 256, (30, 44, 3), dtype=np.uint8)
SHORTEST_EDGE = {"size": {"shortest_edge": 64, "longest_edge": 90}}
PADDED = {"size": {"max_height": 96, "max_width": 96}, "do_pad": True, "pad_size": {"height": 96, "width": 96}}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
TRANSFORMER = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}


def build_detr_config(config_class):
    backbone = transformers.ResNetConfig(**RESNET, out_features=["stage4"])
    return config_class(backbone_config=backbone, num_queries=12, id2label=LABELS, init_std=0.2, **TRANSFORMER)


def build_rt_detr_config(config_class):
    backbone = transformers.RTDetrResNetConfig(**RESNET, out_indices=[2, 3, 4])
    channels = {"encoder_in_channels": [8, 16, 16], "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}
    return config_class(
        backbone_config=backbone, num_queries=12, id2label=LABELS, initializer_range=0.2, **channels, **TRANSFORMER
    )


def build_yolos_config(config_class):
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 24, "image_size": [64, 96]}
    return config_class(num_detection_tokens=12, id2label=LABELS, initializer_range=0.2, **sizes)


MODELS = {
    "detr": ("Detr", build_detr_config, SHORTEST_EDGE),
    "padded-detr": ("Detr", build_detr_config, PADDED),
    "conditional-detr": ("ConditionalDetr", build_detr_config, SHORTEST_EDGE),
    "rt-detr": ("RTDetr", build_rt_detr_config, {"size": {"height": 64, "width": 64}}),
    "yolos": ("Yolos", build_yolos_config, SHORTEST_EDGE),
}


def save_model(name, directory):
    prefix, build_config, processor_options = MODELS[name]
    torch.manual_seed(1)
    config = build_config(getattr(transformers, f"{prefix}Config"))
    transformers.AutoModelForObjectDetection.from_config(config).save_pretrained(directory)
    getattr(transformers, f"{prefix}ImageProcessor")(**processor_options).save_pretrained(directory)
    return str(directory)


@torch.no_grad()
def detect_with_transformers(directory, **processor_options):
    processor = transformers.AutoImageProcessor.from_pretrained(directory)
    model = transformers.AutoModelForObjectDetection.from_pretrained(directory)
    outputs = model(**processor(images=Image.fromarray(FRAME), return_tensors="pt", **processor_options))
    (result,) = processor.post_process_object_detection(outputs, 0.0, [FRAME.shape[:2]])
    rows = zip(result["labels"].tolist(), result["scores"].tolist(), result["boxes"].tolist(), strict=True)
    return [(CATEGORIES[label], score, box) for label, score, box in rows if label in CATEGORIES]


def assert_same_detections(actual, expected):
    assert expected
    assert [hit.category for hit in actual] == [category for category, _, _ in expected]
    for hit, (_, score, box) in zip(actual, expected, strict=True):
        assert hit.score == pytest.approx(score, abs=1e-4)
        assert hit.box == pytest.approx(box, abs=0.01)


@pytest.mark.parametrize("name", MODELS)
def test_detections_and_candidates_match_transformers(name, tmp_path):
    directory = save_model(name, tmp_path)
    detector, expected = load_detector(directory), detect_with_transformers(directory)
    assert_same_detections(detector.detect(FRAME[None])[0], expected)

    image = (torch.tensor(FRAME).permute(2, 0, 1) / 255).requires_grad_()
    candidates = {category: detector.candidates(image, category) for category in CATEGORIES.values()}
    for category, score, box in expected:
        log_odds, boxes = candidates[category]
        same_score = (log_odds.sigmoid() - score).abs() < 1e-4
        same_box = (boxes - torch.tensor(box)).abs().amax(dim=1) < 0.01
        assert (same_score & same_box).any()
    (gradient,) = torch.autograd.grad(candidates["tv"][0].sum(), image)
    assert gradient.isfinite().all() and gradient.any()


def test_input_size_overrides_resize_and_is_reported(tmp_path):
    directory = save_model("detr", tmp_path)
    agent = build_mapper(directory, precision="float32", input_size="44x30")
    (actual,) = agent.perception.detect(FRAME[None])
    assert_same_detections(actual, detect_with_transformers(directory, do_resize=False))
    assert actual[0].score != pytest.approx(detect_with_transformers(directory)[0][1], abs=1e-4)
    assert "agent.input_size=44x30" in agent.notes[0]
    assert build_mapper(directory).notes == ()


def test_unsupported_input_size_raises_input_error(tmp_path):
    detector = load_detector(save_model("rt-detr", tmp_path), input_size="100x75")
    with pytest.raises(InputError, match="does not accept input_size=100x75"):
        detector.detect(FRAME[None])
    with pytest.raises(InputError, match="segmenter sets its own input size"):
        load_detector("segmenter", input_size="64x48")


def test_low_threshold_is_not_overridden(tmp_path):
    directory = save_model("conditional-detr", tmp_path)
    model = transformers.AutoModelForObjectDetection.from_pretrained(directory)
    model.class_labels_classifier.weight.data.zero_()
    model.class_labels_classifier.bias.data.fill_(torch.tensor(0.03).logit())
    model.save_pretrained(directory)
    detector = build_mapper(directory, threshold=0.02).perception
    counts = [len(DetectorObjective([detector], "tv", threshold).detect([FRAME])[0]) for threshold in (0.02, 0.04)]
    assert counts == [12, 0]
