"""Trains a small torchvision Mask R-CNN on training scenes, for use when the published weights are unavailable.

Its backbone is three frozen stages of an ImageNet ResNet-18, and its input is 200 x 150 pixels. After training:

    navstress patch --target tv --method paper --detector benchmarks/small_mask_rcnn.py:load
"""

from pathlib import Path

import harness
import timm
import torch
from safetensors.torch import load_file, save_file
from torchvision.models.detection import MaskRCNN, faster_rcnn, mask_rcnn, rpn
from torchvision.ops import masks_to_boxes

from navstress.core.records import RenderRequest
from navstress.core.robot import GOAL_CATEGORIES, Resolution
from navstress.core.seeding import create_rng
from navstress.perception.mask_rcnn import MaskRcnnDetector
from navstress.sim.world import SimWorld
from navstress.training.segmentation_dataset import sample_training_poses

WEIGHTS_PATH = Path("runs/small-mask-rcnn.safetensors")
CLASSES = ("background", *GOAL_CATEGORIES)
RESOLUTION = Resolution(200, 150)
SCENE_COUNT = 12
FRAMES_PER_SCENE = 100
STEP_COUNT = 700
BATCH_SIZE = 4


def build_network(pretrained):
    """Returns the network, with ImageNet backbone weights if `pretrained`."""
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=pretrained)
    backbone = torch.nn.Sequential(*list(resnet.children())[:7])
    backbone.out_channels = 256
    return MaskRCNN(
        backbone,
        min_size=RESOLUTION.height,
        rpn_anchor_generator=rpn.AnchorGenerator(((16, 32, 64, 128),), ((0.5, 1.0, 2.0),)),
        rpn_pre_nms_top_n_train=200,
        rpn_post_nms_top_n_train=60,
        rpn_post_nms_top_n_test=50,
        box_roi_pool=faster_rcnn.MultiScaleRoIAlign(["0"], 4, 1),
        box_head=faster_rcnn.TwoMLPHead(256 * 16, 256),
        box_predictor=faster_rcnn.FastRCNNPredictor(256, len(CLASSES)),
        box_batch_size_per_image=32,
        mask_roi_pool=faster_rcnn.MultiScaleRoIAlign(["0"], 6, 1),
        mask_head=mask_rcnn.MaskRCNNHeads(256, (16,), 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(16, 16, len(CLASSES)),
    )


def load(weights=WEIGHTS_PATH):
    """Returns the detector with the trained `weights`."""
    network = build_network(pretrained=False)
    network.load_state_dict(load_file(weights))
    detector = MaskRcnnDetector(network, CLASSES)
    detector.resolution = RESOLUTION
    return detector


def generate_examples(network):
    """Yields each frame's backbone features and targets. The backbone is frozen, so features are computed once."""
    world = SimWorld(max_cached_scenes=1)
    for stage in (world.stage(f"train-{index}") for index in range(SCENE_COUNT)):
        poses = sample_training_poses(stage, create_rng("mask r-cnn", stage.name))[:FRAMES_PER_SCENE]
        frames = stage.renderer.render(
            [RenderRequest(pose, 1, 0) for pose in poses], stage.robot, RESOLUTION, world.camera
        )
        goals = [
            (index, CLASSES.index(item.category))
            for index, item in enumerate(stage.scene.objects)
            if item.category in CLASSES
        ]
        instances, labels = torch.tensor(goals).T
        for rgb, instance_ids in zip(frames.rgb, frames.instance, strict=True):
            masks = torch.tensor(instance_ids) == instances[:, None, None]
            is_visible = masks.sum(dim=(1, 2)) > 60
            if is_visible.any():
                batch, _ = network.transform([torch.tensor(rgb).permute(2, 0, 1) / 255])
                boxes = masks_to_boxes(masks[is_visible]) + torch.tensor([0, 0, 1, 1])
                with torch.no_grad():
                    features = network.backbone(batch.tensors)
                yield features, {"boxes": boxes, "labels": labels[is_visible], "masks": masks[is_visible].byte()}


def train_network(report):
    """Trains the region proposal network and the heads, and saves the weights."""
    torch.manual_seed(0)
    network = build_network(pretrained=True).eval()
    dataset = list(generate_examples(network))
    blank_images, _ = network.transform([torch.zeros(3, *RESOLUTION[::-1])] * BATCH_SIZE)
    heads = torch.nn.ModuleList([network.rpn, network.roi_heads]).train()
    optimizer = torch.optim.AdamW(heads.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=STEP_COUNT, pct_start=0.1)
    for step in range(STEP_COUNT):
        features, targets = zip(*(dataset[index] for index in torch.randint(len(dataset), (BATCH_SIZE,))), strict=True)
        feature_maps = {"0": torch.cat(features)}
        proposals, losses = network.rpn(blank_images, feature_maps, targets)
        loss = sum((losses | network.roi_heads(feature_maps, proposals, blank_images.image_sizes, targets)[1]).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        if step % 100 == 0:
            report.add_values(f"Step {step}", {"loss": loss.item()})
    WEIGHTS_PATH.parent.mkdir(exist_ok=True)
    save_file(network.state_dict(), WEIGHTS_PATH)


def main():
    """Trains the network, and records its losses."""
    with harness.record_benchmark(harness.create_parser(__doc__)) as (_, report):
        train_network(report)


if __name__ == "__main__":
    main()
