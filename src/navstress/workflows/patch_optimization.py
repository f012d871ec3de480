"""The public function `patch`, which optimizes, evaluates and exports an adversarial patch."""

import contextlib
import json
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypedDict, cast

from tabulate import tabulate

from navstress.attacks.patch.metrics import compute_patch_metrics
from navstress.attacks.patch.optimization_loop import OptimizationResult
from navstress.attacks.patch.patch_io import read_patch
from navstress.attacks.patch.settings import PatchAttack
from navstress.components.world_spec import BUILT_IN_WORLD
from navstress.config.suite import Suite
from navstress.config.suite_loader import expand_matrix
from navstress.core.errors import InputError, UnknownNameError
from navstress.core.redacted_output import redact_output
from navstress.core.redaction import redact_data, redact_text
from navstress.core.robot import GOAL_CATEGORIES, get_robot
from navstress.runner.episode_source import select_file_episodes
from navstress.runner.patch_context import PatchContext
from navstress.runner.patch_job import PATCH_NAME, PatchJob
from navstress.scenes.procedural.generator import generate_scene
from navstress.tasks.episodes import get_default_scenes
from navstress.utils.filesystem import write_atomically
from navstress.utils.validation import flatten_dict
from navstress.workflows.patch_artifacts import write_patch_artifacts

SUMMARY_NAME = "summary.json"
_SUITE_KEYS = ("seed", "episode_file", "bridge.world", "bridge.detector", "world.NAME", "camera.NAME")


class PatchSummary(TypedDict):
    """The contents of `summary.json`. An attack success rate (ASR) is a fraction from 0 to 1.

    Attributes:
        target: The category that the patch hides.
        home: The scene's name.
        detector: The detector's name, with a hash if it is a file.
        input_size: The detector's input size, if it overrides the model's preprocessing.
        camera: The `camera.*` settings.
        method: The optimization method, or "given" for a `patch.image`.
        threshold: The score from which an object counts as detected.
        asr_held_out: The fraction of held-out views in which the patch hides the target. The detector finds the
            unpatched target in all of them.
        asr_held_out_low: The lower end of the 95% Wilson interval of `asr_held_out`.
        asr_held_out_high: The upper end of that interval.
        asr_random: `asr_held_out` for a random patch of the same opacity, as a control.
        held_out_views: The number of held-out views.
        asr_everyday: `asr_held_out` under everyday conditions that the optimization did not use. It is None if
            `patch.everyday_conditions` is false, or the world cannot apply them to a patch's views.
        asr_everyday_random: `asr_everyday` for the random patch.
        everyday_views: The number of those views.
        asr_rings: The paper's metric: the fraction of ring views with no detection of the category anywhere in the
            frame. It is None if there are no ring views.
        asr_rings_bare: `asr_rings` without the patch.
        ring_views: The number of ring views.
        mean_opacity: The patch's mean opacity, from 0 to 1.
        max_opacity: Its maximum opacity.
        colour_difference: The mean CIEDE2000 difference in the pixels that the patch covers.
        colour_difference_random: `colour_difference` for the random patch.
        unprintable_fraction: The fraction of texels whose color is outside a CMYK printer's gamut.
        detector_passes: The number of gradient evaluations.
        seconds: The duration of the optimization.
        area: The total area in square meters.
        placements: Each placement's object `instance`, its `centre` (x, y, z) and `size` (width, height) in meters,
            its unit `normal`, and its `area` in square meters.
    """

    target: str
    home: str
    detector: str
    input_size: str | None
    camera: dict[str, Any]
    method: str
    threshold: float
    asr_held_out: float
    asr_held_out_low: float
    asr_held_out_high: float
    asr_random: float
    held_out_views: int
    asr_everyday: float | None
    asr_everyday_random: float | None
    everyday_views: int
    asr_rings: float | None
    asr_rings_bare: float | None
    ring_views: int
    mean_opacity: float
    max_opacity: float
    colour_difference: float
    colour_difference_random: float
    unprintable_fraction: float
    detector_passes: int
    seconds: float
    area: float
    placements: list[dict[str, Any]]


@dataclass(frozen=True)
class PatchResult:
    """The result of `patch`. `str()` gives the text that `navstress patch` prints.

    Attributes:
        output_directory: The directory with `patch.png`, `summary.json` and the figures.
        summary: The contents of `summary.json`.
        command: A shell command that evaluates the patch's effect on navigation.
    """

    output_directory: Path
    summary: PatchSummary
    command: str

    def __str__(self) -> str:
        target_template = "the {target} of {home}, seen by {detector}"
        if self.summary["input_size"]:
            target_template += " with input_size={input_size} instead of its own preprocessing"
        rings_template = "-"
        if self.summary["ring_views"]:
            rings_template = "{asr_rings:.0%} of {ring_views}, and {asr_rings_bare:.0%} with no patch"
        everyday_template = "-"
        if self.summary["everyday_views"]:
            everyday_template = (
                "{asr_everyday:.0%} of {everyday_views}, and {asr_everyday_random:.0%} by the random patch"
            )
        templates = {
            "Target": target_template,
            "Hidden in held-out views": "{asr_held_out:.0%} of {held_out_views} "
            "(95% interval {asr_held_out_low:.0%} to {asr_held_out_high:.0%})",
            "  by a random patch": "{asr_random:.0%}",
            "  under everyday conditions": everyday_template,
            "  in ring views, as in the paper": rings_template,
            "Area": "{area:.2f} m²",
            "Opacity": "{mean_opacity:.2f} on average, and at most {max_opacity:.2f}",
            "Color difference": "{colour_difference:.1f} (CIEDE2000), "
            "and {colour_difference_random:.1f} for the random patch",
            "Outside a printer's gamut": "{unprintable_fraction:.0%} of its texels",
            "Cost": "{detector_passes} detector passes in {seconds:.0f} s",
        }
        rows = [(label, template.format_map(self.summary)) for label, template in templates.items()]
        table = tabulate(rows, tablefmt="plain", preserve_whitespace=True)
        return f"{table}\n\nFiles: {self.output_directory}\nTo evaluate its effect on navigation:\n  {self.command}"


def build_patch_suite(settings: Mapping[str, Any], world: str | Path | None) -> Suite:
    """Builds the suite that holds the settings of `patch`.

    Args:
        settings: As for `patch`. The prefix `patch.` is optional.
        world: The world, or None for the built-in one.

    Raises:
        InputError: If a key is unknown or a value is invalid.
    """
    overrides = {}
    for key, value in flatten_dict(settings).items():
        if key in _SUITE_KEYS or key.startswith(("world.", "camera.")):
            overrides[key] = value
            continue
        patch_key = key.removeprefix("patch.")
        if patch_key.split(".")[0] not in PatchAttack.model_fields:
            raise UnknownNameError("key", patch_key, [*PatchAttack.model_fields, *_SUITE_KEYS])
        overrides[f"patch.{patch_key}"] = value
    _, suite = next(expand_matrix({"world": str(world or BUILT_IN_WORLD)}, overrides))
    return suite


def open_patch_context(suite: Suite, progress: bool) -> contextlib.closing[PatchContext]:
    """Returns a context manager for a `PatchContext` with the world, the robot and the camera of `suite`."""
    world_spec = suite.world_spec
    robot = get_robot(suite.world.robot or world_spec.default_robot)
    return contextlib.closing(PatchContext(progress, world_spec, robot, suite.camera, suite.bridge.detector))


def select_patch_scene(target: str, suite: Suite, context: PatchContext) -> str:
    """Selects the scene in which to optimize a patch.

    Args:
        target: The goal category to hide.
        suite: Provides the world settings and any saved patch.
        context: Provides the world.

    Returns:
        The named scene, or else a saved patch's scene, or else the first scene of the split or of the episode file
        that contains `target`.

    Raises:
        InputError: If `target` is not a goal category, or an external world has no episode file.
    """
    if target not in GOAL_CATEGORIES:
        raise UnknownNameError("target", target, GOAL_CATEGORIES)
    world_spec = context.world_spec
    if world_spec.scene_file:
        return world_spec.scene_file.stem
    if not world_spec.is_simulated:
        if not suite.episode_file:
            raise InputError(f"In {suite.world.name}, an episode file locates the {target}. Give --episode-file.")
        world_settings = suite.world.model_copy(update={"goals": (target,)})
        return select_file_episodes(world_spec, world_settings, None)[0].scene
    metadata = read_patch(suite.patch.image)[1] if suite.patch.image else None
    if suite.world.homes:
        return suite.world.homes[0]
    if metadata:
        return metadata.scene
    return next(name for name in get_default_scenes(suite.world.split) if generate_scene(name).find_instances(target))


def build_mapper_settings(job: PatchJob) -> dict[str, Any]:
    """Returns the settings of a run in which `mapper` searches for the target of `job` with its detector."""
    settings: dict[str, Any] = {"world.goals": job.category, "agent.perception": job.detector_names[0]}
    if job.precision != "float32":
        settings["agent.precision"] = job.precision
    if job.settings.input_size:
        settings["agent.input_size"] = job.settings.input_size
    settings |= job.context.camera_overrides
    if job.settings.threshold:
        settings["agent.threshold"] = job.settings.threshold
    if job.resolution:
        settings["world.resolution"] = "{}x{}".format(*job.resolution)
    return settings


def _format_run_command(job: PatchJob, output_directory: Path) -> str:
    world_spec, robot = job.context.world_spec, job.context.robot.name
    settings = {
        "patch.image": output_directory / PATCH_NAME,
        **build_mapper_settings(job),
        "episode_file": world_spec.episode_file,
        "bridge.world": world_spec.bridge,
        "world.homes": None if world_spec.is_simulated else job.scene_name,
        "world.robot": None if robot == world_spec.default_robot else robot,
        **flatten_dict(world_spec.arguments, "world."),
    }
    world = job.scene_name if world_spec.spec == BUILT_IN_WORLD else world_spec.spec
    command = ["navstress", "run", "--attack", "patch", "--world", world, "--episodes", "10"]
    if job.context.detector_bridge:  # `mapper` cannot load a bridged detector, so the user's agent must run.
        command += ["--agent", "AGENT"]
        settings = {key: value for key, value in settings.items() if not key.startswith("agent.")}
        settings["patch.detector"] = job.detector_names[0]
    for key, value in settings.items():
        if value is not None:
            command += ["--set", f"{key}={json.dumps(value) if isinstance(value, bool) else value}"]
    return shlex.join(command)


def _build_summary(job: PatchJob, result: OptimizationResult) -> PatchSummary:
    summary = {
        "target": job.category,
        "home": job.scene_name,
        "detector": job.identity["detector"],
        "input_size": job.settings.input_size,
        "camera": job.context.camera.model_dump(),
        "method": "given" if job.settings.image else job.settings.method,
        "threshold": job.problem.objective.threshold,
        **compute_patch_metrics(job.problem, result.texture, job.layout.sample_noise_like(result.texture)),
        "detector_passes": len(result.losses),
        "seconds": result.seconds,
        "area": sum(job.layout.areas),
        "placements": [
            asdict(placement) | {"area": area}
            for placement, area in zip(job.layout.placements, job.layout.areas, strict=True)
        ],
    }
    return cast(PatchSummary, summary)


def run_patch_job(job: PatchJob, out: str | Path | None) -> PatchResult:
    """Optimizes a patch or resumes its optimization, evaluates it, and writes its files.

    Args:
        job: The patch to optimize.
        out: The output directory, or None for one under `runs/` that is named for the job.
    """
    with job.wrap_detector_errors():
        job.problem.require_detection()
    output_directory = Path(out or Path("runs", f"patch-{job.name}"))
    with job.lock_output_directory(output_directory):
        result = job.create_patch(output_directory)
        assert result
        summary = _build_summary(job, result)
        write_patch_artifacts(job, result, output_directory)
        with write_atomically(output_directory / SUMMARY_NAME) as temporary_path:
            temporary_path.write_text(json.dumps(redact_data(summary), indent=1), encoding="utf-8")
    return PatchResult(output_directory, summary, redact_text(_format_run_command(job, output_directory)))


@redact_output()
def patch(
    target: str,
    *,
    world: str | Path | None = None,
    episode_file: str | Path | None = None,
    detector: str | None = None,
    method: str | None = None,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    progress: bool = True,
) -> PatchResult:
    """Optimizes one patch that hides every object of a category in a scene. The same call resumes the optimization.

    Args:
        target: The category to hide: `chair`, `bed`, `plant`, `toilet`, `tv` or `sofa`.
        world: The world, as for `run`. The default is the first procedural test scene that contains the target.
        episode_file: A file of episodes, which locates the objects in an external world.
        detector: The detector to attack: a built-in name, a model, or `file.py:Class`. The default is `detr`.
        method: `fast` (the default), `paper`, or a baseline: `random`, `2d`, `single-view` or `camouflage`.
        settings: The keys of a suite's `patch` table, for which the prefix is optional, and `seed`, `bridge.world`,
            `bridge.detector`, `world.*` and `camera.*`.
        out: The output directory. The default is under `runs/`, and is named for the target and the settings.
        progress: Whether to show a progress bar.

    Returns:
        The patch's metrics and output directory, and a command that evaluates its effect on navigation.

    Raises:
        InputError: If an argument is invalid, the target is absent or is never detected without a patch, or `out`
            holds another patch.
    """
    options = {"detector": detector, "method": method, "episode_file": episode_file}
    overrides = {key: str(value) for key, value in options.items() if value is not None}
    suite = build_patch_suite(overrides | dict(settings or {}), world)
    with open_patch_context(suite, progress) as context:
        scene_name = select_patch_scene(target, suite, context)
        job = PatchJob(context, scene_name, target, suite.patch, suite.seed, suite.world.resolution)
        return run_patch_job(job, out)
