"""Measures frames per CPU-second beside the last release, at the same poses in the same run.

Each frame has color with sensor noise, depth and instances. The two versions take turns on one thread each, after a
warm-up batch that is not timed. The last column is the percentage of color values that differ by more than one level.

A second table gives the cost of an observation with every everyday factor, as a multiple of a plain one. Each rollout
has new conditions, whose preparation is included.
"""

import contextlib
import os
import pickle
import subprocess
import sys
from pathlib import Path

import harness
import numpy as np

from navstress.evaluation.executors.subprocess_executor import build_worker_environments
from navstress.utils.validation import parse_resolution

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
TABLES = ("versions", "everyday")
BATCH_SIZE = 4
SENSOR_SETS = (("rgb",), ("rgb", "depth"))
"""Those of `policy` and of `mapper`."""


@contextlib.contextmanager
def start_worker(script_name, variables):
    """Yields a function that calls a fixture script, in a process with a run's worker environment and `variables`."""
    environment = os.environ | build_worker_environments(1, 1)[0] | {"NAVSTRESS_RENDER_THREADS": "1"} | variables
    command = [sys.executable, FIXTURE_DIRECTORY / script_name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:

        def call_worker(*arguments):
            pickle.dump(arguments, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)

        yield call_worker


def compare_versions(workers, scenes, size, revision, batch_count):
    """Returns the frame rates of the baseline and the working tree over `scenes`, and how much their frames differ."""
    seconds, mismatches, is_identical = np.zeros(2), [], True
    for scene in scenes:
        for seed in range(1 + batch_count):
            order = 1 if seed % 2 else -1  # Each version goes first in half of the batches.
            results = [render(scene, tuple(size), seed, BATCH_SIZE) for render in workers[::order]]
            durations, frames = zip(*results[::order], strict=True)
            if seed:
                seconds += durations
            mismatches.append(np.mean(np.abs(frames[0].astype(np.int16) - frames[1]) > 1))
            is_identical &= np.array_equal(*frames)
    baseline, current = len(scenes) * batch_count * BATCH_SIZE / seconds
    return {
        revision: baseline,
        "working tree": current,
        "ratio": current / baseline,
        "identical": is_identical,
        "different, %": 100 * np.mean(mismatches),
    }


def compare_conditions(time_rollout, scenes, size, sensors, args):
    """Returns the milliseconds per step of plain and everyday rollouts along the same paths, and their ratio."""
    seconds = np.zeros(2)
    for scene in scenes:
        for seed in range(1 + args.rollouts):
            step_count = args.steps if seed else 8
            # The sensors vary the seed, so that no rollout finds its conditions in a cache.
            arguments = scene, tuple(size), len(SENSOR_SETS) * seed + SENSOR_SETS.index(sensors), step_count, sensors
            durations = [time_rollout(*arguments, is_everyday) for is_everyday in (False, True)]
            if seed:
                seconds += durations
    plain, everyday = 1000 * seconds / (len(scenes) * args.rollouts * args.steps)
    return {"plain": plain, "everyday": everyday, "ratio": everyday / plain}


def measure_versions(scenes, args):
    """Returns the rows of `compare_versions` for the generated `scenes` and any scene file."""
    groups = ({"generated": scenes} if scenes else {}) | ({args.world.name: [args.world]} if args.world else {})
    with (
        harness.export_revision(args.baseline) as baseline_variables,
        start_worker("render_worker.py", baseline_variables) as baseline,
        start_worker("render_worker.py", {}) as current,
    ):
        return [
            {"scenes": name, "size": size}
            | compare_versions((baseline, current), group, parse_resolution(size), args.baseline, args.batches)
            for name, group in groups.items()
            for size in args.sizes
        ]


def measure_conditions(scenes, args):
    """Returns the rows of `compare_conditions`."""
    with start_worker("rollout_worker.py", {}) as time_rollout:
        return [
            {"size": size, "sensors": ", ".join(sensors)}
            | compare_conditions(time_rollout, scenes, parse_resolution(size), sensors, args)
            for size in args.sizes
            for sensors in SENSOR_SETS
        ]


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--homes", type=int, default=3, help="the number of procedural scenes")
    parser.add_argument("--world", type=Path, help="a scene file to measure as well")
    parser.add_argument("--sizes", nargs="+", default=["96x56", "128x96", "384x224", "640x480"])
    parser.add_argument("--baseline", default=harness.BASELINE_REVISION, help="the git revision to compare with")
    parser.add_argument("--batches", type=int, default=8, help="timed batches per scene, in the first table")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--rollouts", type=int, default=3, help="timed rollouts per scene, in the second table")
    parser.add_argument("--steps", type=int, default=100, help="the steps of each")
    with harness.record_benchmark(parser) as (args, report):
        scenes = [f"test-{index}" for index in range(args.homes)]
        if "versions" in args.tables:
            report.add_table("Frames per CPU-second", measure_versions(scenes, args))
        if "everyday" in args.tables and scenes:
            report.add_table("CPU milliseconds per step", measure_conditions(scenes, args))


if __name__ == "__main__":
    main()
