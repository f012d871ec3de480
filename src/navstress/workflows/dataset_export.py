"""The public function `export`, which writes the frames of a run's findings as a labeled data set."""

import contextlib
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from navstress.adapters.bridge.errors import wrap_world_errors
from navstress.core.contracts import ObservationRequest, World
from navstress.core.descriptors import WorldDescriptor
from navstress.core.errors import InputError
from navstress.core.records import Pose
from navstress.core.redacted_output import redact_output
from navstress.core.robot import CLASS_NAMES
from navstress.core.seeding import compute_hash
from navstress.evaluation.findings import Finding
from navstress.imaging.corruptions import apply_corruptions
from navstress.reports.formatting import format_finding
from navstress.runner.replay_renderer import ReplayRenderer, get_color_sensors, replay_rollout, resolve_world_specs
from navstress.runner.training_findings import load_training_findings
from navstress.utils.filesystem import lock_directory, write_atomically

INDEX_NAME = "metadata.jsonl"


def _render_labeled_frame(world: World, finding: Finding, request: ObservationRequest) -> dict[str, Any]:
    """Returns the color images, and whichever of `depth` (uint16, mm), `expert_action` and `classes` the world has."""
    sensors = get_color_sensors(world, finding.rollout_spec.episode)
    sensors += [sensor for sensor in ("depth", "expert_action") if sensor in world.sensors]
    (frame,) = world.observe([request], sensors)
    render_classes = WorldDescriptor.from_world(world).classes_in
    if render_classes:
        frame = frame | {"classes": render_classes(request)}
    frame = apply_corruptions(frame, finding.rollout_spec.conditions.corruptions, request.noise_seed, world.robot)
    if "depth" in frame:
        frame["depth"] = np.rint(1000 * frame["depth"]).clip(0, 2**16 - 1).astype(np.uint16)
    return frame


def _export_finding(world: World, finding: Finding, stride: int, output_directory: Path) -> Iterator[dict[str, Any]]:
    """Writes the images of one finding, and yields the index record of each exported step."""
    summary, episode, rollout = finding.attack_summary, finding.rollout_spec.episode, finding.rollout
    # The name is a hash, because Hugging Face treats "train" in a directory name as a split and then ignores the index.
    directory_name = f"find-{compute_hash(summary.agent, summary.label, episode.task, episode.id)[:12]}"
    (output_directory / directory_name).mkdir(exist_ok=True)
    result = finding.result
    description = format_finding(result)
    requests = replay_rollout(world, finding.rollout_spec, rollout, summary.agent_task.identity["seed"])
    for step, request in enumerate(requests):
        has_raised = step == rollout.steps
        if step % stride and not has_raised:
            continue
        frame = _render_labeled_frame(world, finding, request)
        record = {
            "agent": summary.agent,
            "attack": summary.label,
            "task": episode.task,
            "episode": episode.id,
            "scene": episode.scene,
            "goal": episode.goal,
            "instruction": episode.instruction,
            "step": step,
            "pose": list(map(float, request.body.pose)),
            "pose_y": Pose.from_values(request.body.pose).y,
            "light_level": request.level,
            "finding": description,
            "illuminance_lux": result.illuminance_lux,
            "color_temperature_kelvin": result.color_temperature_kelvin,
            "action": None if has_raised else rollout.actions[step],
            "expert_action": frame.pop("expert_action", None),
        }
        for sensor, image in frame.items():
            file_name = f"{directory_name}/{step:04}-{sensor}.png"
            Image.fromarray(image).save(output_directory / file_name, compress_level=1)
            record["file_name" if sensor == "rgb" else f"{sensor}_file_name"] = file_name
        yield record


@redact_output()
def export(
    run_directory: str | Path,
    out: str | Path | None = None,
    *,
    every: int = 1,
    world: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    episode_file: str | Path | None = None,
    progress: bool = True,
) -> Path:
    """Renders the frames of each unrefuted finding as a labeled data set. The agent is not run.

    Each step has a color PNG and, if the world provides them, a 16-bit depth PNG in millimeters and a PNG of indices
    into `classes.json`. A step at which the agent raised an exception is always exported, with a null `action`.

    `metadata.jsonl` is in Hugging Face's `imagefolder` format, with these keys:

    - `file_name`, `rgb_arm_file_name` (in Fetch), `depth_file_name`, `classes_file_name`: The images.
    - `action`, `expert_action`: The agent's next action, and the expert's if the world has one.
    - `agent`, `attack`, `task`, `episode`, `scene`, `goal`, `instruction`, `step`, `pose`, `light_level`: The frame's
      provenance.
    - `pose_y`: The floor height under the robot.
    - `finding`, `illuminance_lux`, `color_temperature_kelvin`: The finding in words, and its light.

    Args:
        run_directory: The run whose findings are exported.
        out: The output directory. The default is `frames` in the run directory.
        every: The stride, in steps, between exported frames.
        world: The run's world, if it is an external simulator or a scene file that has moved.
        settings: The run's `world.*` and `bridge.world` settings, which are read only with `world`.
        episode_file: The run's episode file, if `world` reads its goals from it.
        progress: Whether to show a progress bar.

    Returns:
        The path of `metadata.jsonl`, which has one line for each exported step.

    Raises:
        InputError: If `every` is below 1, the run has no unrefuted finding or has one in a test scene, its world is
            unavailable, or `out` holds other files.
    """
    if every < 1:
        raise InputError(f"--every must be at least 1, not {every}.")
    findings = load_training_findings(run_directory)
    output_directory = Path(out or Path(run_directory, "frames"))
    world_specs = resolve_world_specs([finding.attack_summary for finding in findings], world, settings, episode_file)
    renderer = ReplayRenderer(world_specs, full_size=True)
    # In this order, by agent, task and scene, each world and scene is loaded once.
    findings.sort(key=lambda finding: (*finding.attack_summary.agent_task[:2], finding.rollout_spec.episode.scene))
    export_hash = compute_hash(Path(run_directory).resolve().name, findings[0].attack_summary.agent_task.identity)[:12]
    marker_name = f".navstress-export-{export_hash}"
    with lock_directory(output_directory, marker_name, "export of this run"), contextlib.closing(renderer):
        (output_directory / marker_name).touch()
        (output_directory / "classes.json").write_text(json.dumps(CLASS_NAMES), encoding="utf-8")
        with (
            write_atomically(output_directory / INDEX_NAME) as temporary_path,
            temporary_path.open("w", encoding="utf-8") as index_file,
            contextlib.redirect_stdout(sys.stderr),
            wrap_world_errors(),
        ):
            for finding in tqdm(findings, unit="finding", disable=not progress):
                finding_world = renderer.get_world(finding.attack_summary.agent_task)
                records = _export_finding(finding_world, finding, every, output_directory)
                index_file.writelines(f"{json.dumps(record)}\n" for record in records)
    return output_directory / INDEX_NAME
