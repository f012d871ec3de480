"""Loads every glTF, OBJ and PLY file under a directory as a new user would, and draws its plan and some frames.

A file is loaded with no setting. If it is refused, the first setting that the message suggests is added, and it is
loaded again. Finished scenes are kept in `--out` and skipped by a rerun. Look at the contact sheets there: a scene
that loads can still be misread.
"""

import itertools
import json
import re
import time
from pathlib import Path

import harness
import numpy as np
from PIL import Image, ImageDraw

import navstress
from navstress.core.errors import InputError
from navstress.core.records import RenderRequest
from navstress.core.robot import HABITAT_2022 as ROBOT
from navstress.imaging.sensor_model import SensorModel
from navstress.scenes.importers import SceneSettings, load_scene
from navstress.sim.scene_instance import SceneInstance

SCENE_SUFFIXES = (".glb", ".gltf", ".obj", ".ply")
FRAME_COUNT, SCENES_PER_SHEET = 4, 4
ROW_HEIGHT, PLAN_WIDTH, FRAME_WIDTH = 360, 560, 320
SUGGESTED_SETTING = re.compile(r"world\.(\w+)=(\[[^]]*\]|-?\w+(?:\.\d+)?)")


def load_with_suggested_settings(path):
    """Returns the scene or None, the settings, the refusals, and the CPU timer of the last attempt."""
    settings, refusals = {}, []
    while True:
        try:
            with harness.Timer(time.process_time) as timer:
                return load_scene(path, SceneSettings(**settings)), settings, refusals, timer
        except InputError as error:
            refusals.append(str(error).removeprefix(f"Cannot use {path}: "))
        suggestion = SUGGESTED_SETTING.search(refusals[-1])
        if not suggestion or suggestion[1] in settings:
            return None, settings, refusals, timer
        name, value = suggestion.groups()
        settings[name] = json.loads(value) if value.startswith("[") else value


def measure_scene(path, output_directory):
    """Returns the scene's record, and writes its plan and frames as NAME.png if it loads."""
    scene, settings, refusals, timer = load_with_suggested_settings(path)
    record = {
        "scene": path.name,
        "settings": " ".join(f"{key}={value}".replace(" ", "") for key, value in settings.items()),
    }
    if scene is None:
        return record | {"refusals": refusals}
    plan_path = output_directory / f"{path.name}-plan.png"
    try:
        summary = navstress.scene(path, settings=settings, out=plan_path)
        stage = SceneInstance(scene, ROBOT)
        poses = [stage.random_pose(np.random.default_rng(seed)) for seed in range(FRAME_COUNT)]
    except InputError as error:
        return record | {"refusals": [*refusals, str(error)]}
    requests = [RenderRequest(pose, 1, seed, floor=pose.y) for seed, pose in enumerate(poses)]
    frames = np.asarray(stage.renderer.render(requests, ROBOT, ROBOT.resolution, SensorModel()).rgb)
    draw_row(f"{path.name} {record['settings']}", plan_path, frames).save(output_directory / f"{path.name}.png")
    return record | {
        "size m": " x ".join(f"{length:.1f}" for length in summary.size),
        "walkable m2": summary.walkable_area,
        "goals": len(summary.goals),
        "goals in reach": sum(goal.reachable for goal in summary.goals),
        "load CPU seconds": round(timer.seconds, 1),
        "frame means": frames.mean(axis=(1, 2, 3)).round().astype(int).tolist(),
        "refusals": refusals,
        "notes": summary.notes,
    }


def draw_row(title, plan_path, frames):
    """Returns one row of a contact sheet: the plan, then the frames."""
    row = Image.new("RGB", (PLAN_WIDTH + FRAME_COUNT * FRAME_WIDTH, ROW_HEIGHT), "white")
    images = [Image.open(plan_path), *map(Image.fromarray, frames)]
    for index, image in enumerate(images):
        image.thumbnail((FRAME_WIDTH - 4 if index else PLAN_WIDTH, ROW_HEIGHT))
        row.paste(image, (PLAN_WIDTH + (index - 1) * FRAME_WIDTH, 60) if index else (0, 0))
    ImageDraw.Draw(row).text((PLAN_WIDTH, 20), title, "black", font_size=24)
    return row


def write_contact_sheets(row_paths, output_directory):
    """Stacks the rows as sheet-N.png."""
    for index, paths in enumerate(itertools.batched(row_paths, SCENES_PER_SHEET, strict=False)):
        Image.fromarray(np.vstack([Image.open(path) for path in paths])).save(output_directory / f"sheet-{index}.png")


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("directory", type=Path, help="searched recursively; file names must be unique")
    parser.add_argument("--out", type=Path, help="directory for records and pictures (default: a new temporary one)")
    with harness.record_benchmark(parser) as (args, report):
        output_directory = harness.create_output_directory(args.out)
        paths = sorted(path for path in args.directory.rglob("*") if path.suffix.lower() in SCENE_SUFFIXES)
        records = []
        for path in paths:
            record_path = output_directory / f"{path.name}.json"
            if not record_path.exists():
                record_path.write_text(json.dumps(measure_scene(path, output_directory)))
            records.append(json.loads(record_path.read_text()))
        row_paths = [output_directory / f"{record['scene']}.png" for record in records if "frame means" in record]
        write_contact_sheets(row_paths, output_directory)
        messages = [
            {"scene": record["scene"], "kind": kind, "text": text}
            for record in records
            for kind in ("refusals", "notes")
            for text in record.pop(kind, ())
        ]
        report.add_table("Scenes", records)
        report.add_table("Messages", messages, maxcolwidths=[None, None, 100] if messages else None)
        print(f"Contact sheets are in {output_directory}")


if __name__ == "__main__":
    main()
