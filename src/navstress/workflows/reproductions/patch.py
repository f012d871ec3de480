"""Reproduces the patch paper's Tables I to IV in the built-in world."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, JsonValue

from navstress.components.fingerprints import hash_attack_files
from navstress.core.descriptors import DEFAULT_PATCH_DETECTOR
from navstress.core.errors import InputError
from navstress.reports.formatting import format_percent
from navstress.reports.reproduction import MARKER_FILE_NAME, ReproductionResult
from navstress.runner.execution import run
from navstress.runner.patch_context import PatchContext
from navstress.runner.patch_job import PATCH_NAME, PatchJob
from navstress.utils.filesystem import lock_directory
from navstress.utils.settings import Settings
from navstress.utils.validation import apply_overrides, validate_model
from navstress.workflows.patch_optimization import (
    PatchSummary,
    build_mapper_settings,
    build_patch_suite,
    run_patch_job,
    select_patch_scene,
)

# Each row has the name of a patch, or None for no patch, and the published values: the attack success rate (ASR) in
# percent or, in Table II, success (%), success weighted by path length (SPL, %) and distance to the goal (m).
_TABLE_I = {
    "No attack": (None, 19.01),
    "Camouflage": ("camouflage", 85.12),
    "Random texture": ("random-0.8", 29.75),
    "2D-optimised texture": ("2d", 74.38),
    "Multi-view texture": ("texture-0.6", 89.26),
    "Multi-view texture and opacity": ("paper", 98.35),
    "`fast`": ("fast", None),
}
_TABLE_II = {
    "No attack": (None, (100, 63.03, 0.04)),
    "Camouflage": ("camouflage", (100, 56.37, 0.04)),
    "The paper's patch": ("paper", (60, 14.81, 1.68)),
    "`fast`": ("fast", (None, None, None)),
}
_TABLE_III = {
    "Neither": ("random-0.6", 28.93),
    "Texture, one view": ("single-view", 73.55),
    "Texture, all views": ("texture-0.6", 89.26),
    "Texture and opacity, all views": ("paper", 99.17),
}
_OPACITIES = (0.2, 0.4, 0.6, 0.8)
_TABLE_IV = {
    f"{label}, opacity {opacity}": (f"{prefix}-{opacity}", published_rate)
    for label, prefix, published_rates in (
        ("Random", "random", (24.79, 21.49, 15.70, 29.75)),
        ("Optimised", "texture", (22.31, 71.90, 90.91, 87.60)),
    )
    for opacity, published_rate in zip(_OPACITIES, published_rates, strict=True)
}
_QUICK_SETTINGS = {"passes": 100, "held_out": 30, "episodes": 5}


class PatchReproductionSettings(Settings):
    """The settings of `reproduce patch`. The defaults are the full study.

    Attributes:
        passes: The number of gradient evaluations in each stage of each patch.
        held_out: The number of held-out views.
        ring_views: The most ring views, on which the paper's method trains and every row is evaluated.
        episodes: The number of navigation episodes in each row of Table II.
        target: The category to hide.
        detector: The detector to attack.
        input_size: The detector's input size as `WIDTHxHEIGHT`, or None for the model's preprocessing.
        seed: The seed of every patch, and of the navigation run.
        pgd: Overrides of the `patch.pgd` table.
    """

    passes: int = Field(500, ge=1)
    held_out: int = 50
    ring_views: int = Field(160, ge=1)
    episodes: int = Field(20, ge=1)
    target: str = "tv"
    detector: str = DEFAULT_PATCH_DETECTOR
    input_size: str | None = None
    seed: int = 0
    pgd: dict[str, JsonValue] = {}

    def build_patch_settings(self) -> dict[str, dict[str, Any]]:
        """Returns the overrides of each patch in the tables, by name.

        Only the methods that support the path tracer follow the user's `pgd.renderer`. `fast` has the same
        placement and number of passes as `paper`.
        """
        texture_only = {"method": "paper", "pgd.opacity_stage": False}
        cached_renderer = {"pgd.renderer": "kept"}
        return {
            "fast": cached_renderer | {"passes": 2 * self.passes, "coverage": 2 / 3},
            "paper": {"method": "paper", "passes": 2 * self.passes},
            "single-view": {"method": "single-view"},
            **{method: cached_renderer | {"method": method} for method in ("camouflage", "2d")},
            **{
                f"random-{opacity}": cached_renderer | {"method": "random", "opacity": opacity}
                for opacity in _OPACITIES
            },
            **{f"texture-{opacity}": texture_only | {"opacity": opacity} for opacity in _OPACITIES},
        }


def _format_percentage_points(fraction: float | None) -> str | None:
    return None if fraction is None else f"{100 * fraction:.0f}"


def _build_view_table(
    table: Mapping[str, tuple[str | None, float | None]], summaries: Mapping[str, PatchSummary]
) -> list[dict[str, Any]]:
    unpatched_metrics = {
        "asr_rings": summaries["fast"]["asr_rings_bare"],
        "asr_held_out": 0,
        "mean_opacity": 0,
        "colour_difference": 0,
    }
    rows = []
    for label, (patch_name, published_rate) in table.items():
        metrics: Mapping[str, Any] = summaries[patch_name] if patch_name else unpatched_metrics
        rows.append(
            {
                "": label,
                "paper, ASR %": published_rate,
                "ring views, ASR %": _format_percentage_points(metrics["asr_rings"]),
                "held-out views, ASR %": _format_percentage_points(metrics["asr_held_out"]),
                "mean opacity": f"{metrics['mean_opacity']:.2f}",
                "CIEDE2000": f"{metrics['colour_difference']:.0f}",
            }
        )
    return rows


def _run_navigation_study(
    study: PatchReproductionSettings, job: PatchJob, output_directory: Path, progress: bool
) -> list[dict[str, Any]]:
    """Returns the rows of Table II. As in the paper, each episode has one rollout for each row."""
    image_paths = {name: str(output_directory / name / PATCH_NAME) for name, _ in _TABLE_II.values() if name}
    no_controls = {"controls": {"trials": 0, "retests": 0, "chance": False}, "patch.control": False}
    run_result = run(
        world=job.context.world_spec.scene_file or job.scene_name,
        attacks=["patch"],
        episodes=study.episodes,
        seed=study.seed,
        settings=build_mapper_settings(job) | no_controls | {"matrix.patch.image": list(image_paths.values())},
        out=output_directory / "navigation",
        progress=progress,
    )
    summaries = {summary.attack_record.settings.get("image"): summary for summary in run_result.attack_summaries}
    rows = []
    for label, (patch_name, (published_success, published_spl, published_distance)) in _TABLE_II.items():
        image_path = image_paths[patch_name] if patch_name else None
        summary = summaries[hash_attack_files({"image": image_path})["image"]]
        metrics = summary.to_dict()
        rows.append(
            {
                "": label,
                "episodes": len(summary.valid_results),
                "paper, success %": published_success,
                "success %": format_percent(summary.estimate_rate("success_rate")),
                "paper, SPL %": published_spl,
                "SPL %": _format_percentage_points(metrics["spl"]),
                "paper, to goal, m": published_distance,
                "to goal, m": f"{metrics['distance_to_goal']:.2f}" if summary.valid_results else None,
            }
        )
    return rows


def reproduce_patch(
    quick: bool, world: str | None, settings: Mapping[str, Any], out: str | Path | None, progress: bool
) -> ReproductionResult:
    """Implements `reproduce("patch")`. Each patch is optimized in a subdirectory of `out`."""
    study = validate_model(PatchReproductionSettings, apply_overrides(_QUICK_SETTINGS if quick else {}, settings))
    common_settings = study.model_dump(include={"passes", "held_out", "ring_views", "detector", "input_size", "pgd"})
    common_settings["everyday_conditions"] = False  # The paper has no such conditions.
    suites = {
        name: build_patch_suite(common_settings | overrides, world)
        for name, overrides in study.build_patch_settings().items()
    }
    world_spec = suites["fast"].world_spec
    if not world_spec.is_simulated:
        raise InputError(f"`world` must be a procedural scene or a scene file, not {world_spec.display_name}.")
    context = PatchContext(progress, world_spec)
    scene_name = select_patch_scene(study.target, suites["fast"], context)
    jobs = {
        name: PatchJob(context, scene_name, study.target, suite.patch, study.seed) for name, suite in suites.items()
    }
    output_directory = Path(out or Path("runs", f"reproduce-patch-{jobs['paper'].name}"))
    with lock_directory(output_directory, MARKER_FILE_NAME, "reproduction"):
        (output_directory / MARKER_FILE_NAME).touch()
        summaries = {name: run_patch_job(job, output_directory / name).summary for name, job in jobs.items()}
        tables = {
            "Table I: views": _build_view_table(_TABLE_I, summaries),
            "Table II: navigation": _run_navigation_study(study, jobs["fast"], output_directory, progress),
            "Table III: the method's parts": _build_view_table(_TABLE_III, summaries),
            "Table IV: opacity": _build_view_table(_TABLE_IV, summaries),
        }
        detector = f"{study.detector} with input_size={study.input_size}" if study.input_size else study.detector
        note = (
            f"The {study.target} of {scene_name} and the detector {detector}, where the paper uses a scanned scene and "
            f"Mask R-CNN. There are {summaries['fast']['ring_views']} ring views, "
            f"{summaries['fast']['held_out_views']} held-out views and {study.passes} detector passes per stage."
        )
        reproduction = ReproductionResult(note, tables)
        reproduction.save(output_directory)
    return reproduction
