"""Measures how saved patches transfer to other detectors and to Mitsuba's path tracer.

Each ASR is over the held-out views in which that detector, with that renderer, detects the unpatched object.
"""

import itertools
from pathlib import Path

import harness
import numpy as np
import torch
from PIL import Image

from navstress.attacks.patch.objective import filter_target_detections
from navstress.attacks.patch.patch_io import read_patch
from navstress.attacks.patch.settings import PatchAttack
from navstress.runner.patch_context import PatchContext
from navstress.runner.patch_job import PatchJob
from navstress.sim.differentiable_path_tracer import DifferentiablePathTracer

DETECTOR_SETTINGS = {"segmenter": {"threshold": 0.5}}


def load_patch_job(context, path, view_count, detector="detr", **settings):
    """Returns the job and the texture of the patch saved at `path`."""
    texture, metadata = read_patch(path)
    settings |= {"detector": detector} | DETECTOR_SETTINGS.get(detector, {})
    patch_settings = PatchAttack(image=str(path), held_out=view_count, **settings)
    return PatchJob(context, metadata.scene, metadata.target, patch_settings), texture


def evaluate_detector(context, path, view_count, detector):
    """Returns a (views, 2) bool array: whether the patch, and random noise, hide the object from `detector`."""
    name, _, precision = detector.partition("@")
    job, texture = load_patch_job(context, path, view_count, detector=name, precision=precision or "auto")
    views = list(job.problem.held_out_views.values())
    return np.logical_not(
        [job.problem.objective.detect_target(views, candidate) for candidate in (texture, job.make_random_texture())]
    ).T


@torch.no_grad()
def evaluate_path_traced(context, path, view_count, sample_count, strips):
    """Yields whether the patch hides the object in the built-in and the path-traced frame, at light level 1.

    Appends each view's four frames to `strips` as one image.
    """
    job, texture = load_patch_job(context, path, view_count)
    tracer = DifferentiablePathTracer(job.target, job.decal_projection, sample_count)
    for held_out_request in job.problem.held_out_views:
        request = held_out_request._replace(level=1.0)
        view = job.layout.render_view(request)
        frames = [view.frame, view.render_uint8(texture)]
        frames += [(tracer.render(request, candidate) + 0.5).byte().numpy() for candidate in (0 * texture, texture)]
        strips.append(np.hstack(frames))
        unpatched, patched, traced_unpatched, traced_patched = (
            filter_target_detections(detections, view.target_mask)
            for detections in job.problem.objective.detect(frames)
        )
        if unpatched and traced_unpatched:
            yield not patched, not traced_patched


def summarize_asr(hidden, labels):
    """Returns the ASR in percent for each labeled column of `hidden`, and the view count."""
    return dict(zip(labels, 100 * hidden.mean(axis=0), strict=True)) | {"views": len(hidden)}


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("patches", nargs="+", type=Path, metavar="patch.png")
    parser.add_argument("--detectors", nargs="*", default=["segmenter", "owlvit"], metavar="NAME[@PRECISION]")
    parser.add_argument("--views", type=int, default=10, help="views per patch")
    parser.add_argument("--traced-views", type=int, default=5, help="path-traced views per patch")
    parser.add_argument("--samples", type=int, default=32, help="path tracer samples per pixel")
    parser.add_argument("--picture", type=Path, help="save frames from both renderers, unpatched and patched")
    with harness.record_benchmark(parser) as (args, report):
        context, strips = PatchContext(), []
        for detector in args.detectors:
            hidden = np.concatenate([evaluate_detector(context, path, args.views, detector) for path in args.patches])
            report.add_values(f"ASR % against {detector}", summarize_asr(hidden, ("patch", "noise")))
        if args.traced_views:
            results = (
                evaluate_path_traced(context, path, args.traced_views, args.samples, strips) for path in args.patches
            )
            hidden = np.array(list(itertools.chain.from_iterable(results)))
            report.add_values("ASR % by renderer", summarize_asr(hidden, ("built-in", "path-traced")))
        if args.picture:
            Image.fromarray(np.vstack(strips[:: args.traced_views])).save(args.picture)


if __name__ == "__main__":
    main()
