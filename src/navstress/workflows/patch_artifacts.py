"""Writes an optimized patch's loss curve, example views, printable PDF and mesh."""

import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from navstress.attacks.patch.objective import filter_target_detections
from navstress.attacks.patch.optimization_loop import OptimizationResult
from navstress.attacks.patch.target import PatchView
from navstress.core.records import Placement
from navstress.imaging.decal import to_pil_image
from navstress.reports import patch_figures
from navstress.reports.patch_figures import AnnotatedFrame, PrintablePatch
from navstress.runner.patch_job import PatchJob
from navstress.scenes.gltf_export import write_glb

_MAX_PLOTTED_VIEWS = 8


def _render_view_pairs(job: PatchJob, texture: torch.Tensor) -> list[tuple[AnnotatedFrame, AnnotatedFrame]]:
    """Returns the first held-out views, unpatched and patched. They are not selected by their results."""
    views = list(job.problem.held_out_views.values())[:_MAX_PLOTTED_VIEWS]

    def annotate_frames(frames: list[np.ndarray]) -> list[AnnotatedFrame]:
        detections_by_frame = job.problem.objective.detect(frames)
        return [
            AnnotatedFrame(frame, filter_target_detections(detections, view.target_mask))
            for frame, detections, view in zip(frames, detections_by_frame, views, strict=True)
        ]

    unpatched_frames = annotate_frames([view.frame for view in views])
    patched_frames = annotate_frames([view.render_uint8(texture) for view in views])
    return list(zip(unpatched_frames, patched_frames, strict=True))


def _write_views(views: Iterable[PatchView], textures: Mapping[str, torch.Tensor], directory: Path) -> None:
    """Writes the frames that the metrics are computed on, and deletes those of an earlier evaluation."""
    for kind in ("clean", "mask", *textures):
        for path in directory.glob(f"[0-9][0-9][0-9]-{kind}.png"):
            path.unlink()
    for index, view in enumerate(views):
        directory.mkdir(exist_ok=True)
        frames = {kind: view.render_uint8(texture) for kind, texture in textures.items()}
        for kind, pixels in (frames | {"clean": view.frame, "mask": view.target_mask}).items():
            Image.fromarray(pixels).save(directory / f"{index:03}-{kind}.png")


def _format_print_instructions(job: PatchJob, placement: Placement) -> str:
    width, height = placement.size
    x, y, z = placement.centre
    elevation = y - job.target.get_floor_level(placement.instance).height
    material = "clear film" if job.layout.blend_mode == "film" else "clear film, with white ink under the colors"
    return textwrap.fill(
        f"Print the next page at 100% on {material}, and cut along the frame. The patch is {100 * width:.1f} cm wide "
        f"and {100 * height:.1f} cm high. Its center is {100 * elevation:.0f} cm above the floor, at x = {x:.2f} m and "
        f"z = {z:.2f} m. On a curved surface, it must look like the print from straight ahead.",
        88,
    )


def _build_printable_patches(job: PatchJob, texture: torch.Tensor) -> list[PrintablePatch]:
    layout = job.layout
    tiles = texture.chunk(len(layout.placements), dim=2) if layout.tiled else [texture] * len(layout.placements)
    return [
        PrintablePatch(
            to_pil_image(tile),
            placement.size,
            layout.render_view(layout.get_frontal_request(placement)).render_uint8(texture),
            _format_print_instructions(job, placement),
        )
        for tile, placement in zip(tiles, layout.placements, strict=True)
    ]


def write_patch_artifacts(job: PatchJob, result: OptimizationResult, output_directory: Path) -> None:
    """Writes `views.png`, the held-out views, `patch.pdf` and, where they apply, `loss.png` and `patched.glb`.

    Args:
        job: The job that produced the patch.
        result: The patch's texture and losses.
        output_directory: An existing directory.
    """
    if result.losses:
        patch_figures.write_loss_curve(result.losses, output_directory / "loss.png")
    patch_figures.write_views(_render_view_pairs(job, result.texture), output_directory / "views.png")
    textures = {"patched": result.texture, "random": job.layout.sample_noise_like(result.texture)}
    _write_views(job.problem.held_out_views.values(), textures, output_directory / "held_out")
    _write_views(job.problem.everyday_views.values(), textures, output_directory / "held_out_everyday")
    title = f"A patch for the {job.category} of {job.scene_name}"
    patch_figures.write_pdf(_build_printable_patches(job, result.texture), title, output_directory / "patch.pdf")
    if not job.has_meshes:
        return
    instances = dict.fromkeys(placement.instance for placement in job.layout.placements)
    objects = [job.target.stage.scene.objects[instance] for instance in instances]
    write_glb([*objects, job.decal_projection.to_scene_object(result.texture)], output_directory / "patched.glb")
