"""Compares patches projected from RGB, depth and pose alone with the built-in world's, which uses the meshes."""

import itertools

import harness
import numpy as np
import torch
from fixtures.rgbd_scene import build_rgbd_target

from navstress.attacks.patch import view_sampling
from navstress.attacks.patch.layout import PatchLayout
from navstress.attacks.patch.settings import PatchAttack
from navstress.core.robot import GOAL_CATEGORIES, Resolution
from navstress.sim.patch_target import SimPatchTarget
from navstress.sim.world import SimWorld

METRICS = ("object IoU", "decal IoU", "film error (of 255)", "blend error")


def compute_iou(first_mask, second_mask):
    """Returns the intersection over union of two boolean masks, or 0 if both are empty."""
    return (first_mask & second_mask).sum() / max((first_mask | second_mask).sum(), 1)


def compare_projections(sim_target, has_labels, texture, view_count):
    """Yields `METRICS` for each held-out view. The decal's metrics are NaN if the reference does not show it."""
    layout = PatchLayout(sim_target, PatchAttack(), 0)
    requests = list(
        itertools.islice(
            view_sampling.sample_unoccluded_views(layout.visibility_samples, np.random.default_rng(0), held_out=True),
            view_count,
        )
    )
    rgbd_target = build_rgbd_target(sim_target, has_labels)
    placements = [placement for placement in layout.placements if placement.instance in rgbd_target.bounds]
    for request in requests:
        color_errors = []
        for blend_mode in ("film", "blend"):
            estimate = rgbd_target.make_view_renderer(placements, blend_mode, False)(request)
            reference = sim_target.make_view_renderer(layout.placements, blend_mode, False)(request)
            errors = np.abs(estimate.render_uint8(texture).astype(int) - reference.render_uint8(texture)).reshape(-1, 3)
            decal_pixels = np.union1d(estimate.pixel_indices, reference.pixel_indices)
            color_errors.append(errors[decal_pixels].mean() if len(reference.pixel_indices) else np.nan)
        decal_masks = ((view.render_uint8(texture) != view.frame).any(axis=-1) for view in (estimate, reference))
        decal_iou = compute_iou(*decal_masks) if len(reference.pixel_indices) else np.nan
        yield compute_iou(estimate.target_mask, reference.target_mask), decal_iou, *color_errors


def measure_errors(args):
    """Yields a row of mean metrics for each category, with and without instance labels."""
    world = SimWorld()
    texture = torch.cat([torch.rand(3, 16, 16, generator=torch.manual_seed(0)), torch.full((1, 16, 16), 0.6)])
    stages = [world.stage(f"{args.split}-{index}") for index in range(args.homes)]
    for category, has_labels in itertools.product(GOAL_CATEGORIES, (True, False)):
        samples = []
        for stage in stages:
            if stage.get_goal_positions(category):
                sim_target = SimPatchTarget(stage, category, Resolution(320, 240), world.camera)
                samples.extend(compare_projections(sim_target, has_labels, texture, args.views))
        row = {"category": category, "segmented by": "labels" if has_labels else "depth", "views": len(samples)}
        if samples:
            row |= dict(zip(METRICS, np.nanmean(samples, axis=0), strict=True))
        yield row


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--split", default="test")
    parser.add_argument("--homes", type=int, default=3, help="the number of scenes")
    parser.add_argument("--views", type=int, default=8, help="views per category per scene")
    with harness.record_benchmark(parser) as (args, report):
        report.add_table("RGB-D projection against mesh projection", measure_errors(args))


if __name__ == "__main__":
    main()
