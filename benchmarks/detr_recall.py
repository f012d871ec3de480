"""Measures DETR's recall for every goal category, in clear views from 1 to 3 m.

A view is clear when at least 90% of the object's silhouette is inside the frame and unoccluded. It is taken from any
side by the robot's level camera, up to 20 degrees off center. A true positive has the correct class, a score of at
least 0.5, and an IoU of at least 0.5 with the ground-truth box. DETR runs at input_size=400x300 instead of its default
preprocessing.
"""

import math
from collections import defaultdict
from pathlib import Path

import harness
import numpy as np
import torch
from PIL import Image
from torchvision.ops import box_iou, masks_to_boxes

from navstress.core.records import Pose, RenderRequest
from navstress.core.robot import GOAL_CATEGORIES, HABITAT_2022, Resolution
from navstress.core.seeding import create_rng
from navstress.imaging.sensor_model import SensorModel
from navstress.perception.huggingface import HuggingFaceDetector
from navstress.scenes.procedural.generator import generate_scene
from navstress.sim.rendering.ray_casting import RayCaster
from navstress.sim.rendering.renderer import compute_ray_directions
from navstress.sim.scene_instance import SceneInstance


def sample_clear_pose(stage, instance, rng):
    """Returns a pose with a clear view of `instance`, or None if 60 candidates have none."""
    scene_object = stage.scene.objects[instance]
    low, high = scene_object.bounds[:, ::2]
    positions = stage.navigation_grid.get_cell_positions(stage.navigation_grid.walkable)
    distances = np.linalg.norm(positions - positions.clip(low, high), axis=1)
    object_geometry = RayCaster(scene_object.mesh)
    for x, z in rng.permutation(positions[(distances >= 1) & (distances <= 3)])[:60]:
        pose = Pose(x, z, Pose(x, z, 0).bearing_of((low + high) / 2) + math.radians(rng.uniform(-20, 20)))
        camera_position = (x, stage.robot.camera_height, z)
        # Cast over twice the frame's width and height, so that the silhouette includes pixels outside the frame.
        rays = compute_ray_directions(pose, Resolution(256, 192), stage.robot.compute_focal_length(128))
        silhouette_area = (object_geometry.cast_rays(camera_position, rays).face >= 0).sum()
        faces = stage.ray_caster.cast_rays(camera_position, rays[48:144, 64:192]).face
        if (stage.scene.face_instances[faces] == instance).sum() >= 0.9 * silhouette_area > 0:
            return pose
    return None


def is_detected(detector, frames, instance, category):
    """Returns whether the single frame in `frames` has a true positive for `instance`."""
    true_box = masks_to_boxes(torch.from_numpy(frames.instance == instance))
    detections = detector.detect(frames.rgb)[0]
    boxes = [detection.box for detection in detections if detection.category == category and detection.score >= 0.5]
    return bool(boxes) and box_iou(torch.tensor(boxes), true_box).max().item() >= 0.5


def measure_recall(args):
    """Yields a row for each category."""
    detector = HuggingFaceDetector(input_size=Resolution(400, 300))
    detected = defaultdict(list)
    for scene_index in range(args.homes):
        stage = SceneInstance(generate_scene(f"{args.split}-{scene_index}"), HABITAT_2022)
        for category in args.categories:
            instances = stage.scene.find_instances(category)
            rng = create_rng("views", stage.name, category)
            for view_index, instance in enumerate(rng.choice(instances, args.views) if instances else []):
                pose = sample_clear_pose(stage, instance, rng)
                if pose is None:
                    continue
                frames = stage.renderer.render(
                    [RenderRequest(pose, 1, view_index)], stage.robot, detector.input_size_override, SensorModel()
                )
                detected[category].append(is_detected(detector, frames, instance, category))
                if args.misses and not detected[category][-1]:
                    Image.fromarray(frames.rgb[0]).save(args.misses / f"{category}-{scene_index}-{view_index}.png")
    for category in args.categories:
        yield {"category": category, "recall": np.mean(detected[category]), "views": len(detected[category])}


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--split", default="test")
    parser.add_argument("--homes", type=int, default=25, help="the number of scenes")
    parser.add_argument("--views", type=int, default=4, help="views per category per scene")
    parser.add_argument("--misses", type=Path, help="a directory for the frames with a false negative")
    parser.add_argument("--categories", nargs="+", default=GOAL_CATEGORIES)
    with harness.record_benchmark(parser) as (args, report):
        report.add_table("Recall in clear views", measure_recall(args), floatfmt=".1%")


if __name__ == "__main__":
    main()
