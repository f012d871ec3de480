"""Runs `navstress patch` on TVs, and judges its saved views with the stock `transformers` pipeline. Requires Linux.

The pipeline has its default threshold. A view counts if it has a `tv` box on the unpatched TV, and the patch hides the
TV if no such box remains. Each patch resumes from --out, and keeps the cost of the command that finished it.
"""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import harness
import numpy as np
import torch
from PIL import Image
from transformers import pipeline

from navstress.perception.huggingface import DETR

SUMMARY_KEYS = ("colour_difference", "colour_difference_random", "mean_opacity", "area", "unprintable_fraction")
SUMMARY_KEYS += ("asr_held_out", "asr_everyday", "asr_everyday_random")


def detect_tv(detector, path):
    """Returns whether a `tv` box of the image NNN-KIND.png at `path` contains a pixel of NNN-mask.png."""
    mask = np.array(Image.open(path.with_name(f"{path.name[:3]}-mask.png")))
    boxes = [np.maximum(list(item["box"].values()), 0) for item in detector(str(path)) if item["label"] == "tv"]
    return any(mask[top : bottom + 1, left : right + 1].any() for left, top, right, bottom in boxes)


def judge_views(detector, directory, kinds, results):
    """Returns the number of views in `directory` that count, and in how many each of `kinds` hides the TV.

    `results` caches the detections by file content, since patches of one scene share their unpatched views.
    """

    def detect_cached(path):
        key = hashlib.sha256(path.read_bytes()).hexdigest()
        if key not in results:
            results[key] = detect_tv(detector, path)
        return results[key]

    with ThreadPoolExecutor(os.process_cpu_count()) as executor:
        detected = {
            kind: np.array(list(executor.map(detect_cached, sorted(directory.glob(f"*-{kind}.png")))), bool)
            for kind in ("clean", *kinds)
        }
    return {"views": detected["clean"].sum()} | {kind: (detected["clean"] & ~detected[kind]).sum() for kind in kinds}


def create_patch(home, limit, directory, settings):
    """Returns the cost and the summary of the patch for `home`, at the color difference `limit` or the default."""
    cost_path = directory / "cost.json"
    if not cost_path.exists():
        settings = [*settings, *([f"color_difference={limit}"] if limit else [])]
        options = [f"--set={setting}" for setting in settings]
        seconds, memory = harness.profile_command("patch", "--target=tv", "--world", home, *options, "--out", directory)
        cost_path.write_text(json.dumps({"minutes": seconds / 60, "peak GiB": memory.max()}))
    summary = json.loads((directory / "summary.json").read_text())
    return json.loads(cost_path.read_text()) | {key: summary[key] for key in SUMMARY_KEYS}


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--homes", nargs="+", default=["test-2", "test-3", "test-4", "test-6"])
    parser.add_argument("--limit", type=float, help="patch.color_difference")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="further patch settings")
    parser.add_argument("--out", type=Path, default=Path("runs/patch-detr"))
    with harness.record_benchmark(parser) as (args, report):
        torch.set_num_threads(1)
        detector, rows = pipeline("object-detection", DETR), []
        results_path = harness.create_output_directory(args.out) / "detections.json"
        results = json.loads(results_path.read_text()) if results_path.exists() else {}
        for home in args.homes:
            directory = args.out / "-".join([home, f"{args.limit or 'default'}", *args.set])
            row = {"home": home} | create_patch(home, args.limit, directory, ["held_out=30", *args.set])
            row |= judge_views(detector, directory / "held_out", ("patched", "random"), results)
            everyday = judge_views(detector, directory / "held_out_everyday", ("patched",), results)
            rows.append(row | {f"everyday {key}": count for key, count in everyday.items()})
            results_path.write_text(json.dumps(results))
        report.add_table("Views in which the pipeline misses the TV", rows)


if __name__ == "__main__":
    main()
