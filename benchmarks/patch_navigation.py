"""Evaluates saved patches against `mapper` with DETR as it ships, in the closed loop. Resumes from --out.

In each patch's scene, episodes are added until enough succeed clean. Each of those runs once with the patch, and once
with a random patch of the same opacity. A failing episode takes up to 500 detections.
"""

from pathlib import Path

import harness

import navstress
from navstress.attacks.patch.patch_io import read_patch

SETTINGS = {"agent.perception": "detr", "controls.trials": 0, "controls.retests": 0, "controls.chance": False}


def evaluate_patch(path, min_successes, output_directory):
    """Returns the counts of episodes, of clean successes, and of those that fail with each patch."""
    metadata = read_patch(path)[1]
    settings = SETTINGS | {"patch.image": str(path), "world.homes": metadata.scene, "world.goals": metadata.target}
    run_directory = output_directory / f"{metadata.scene}-{metadata.target}"
    episode_count = success_count = 0
    while success_count < min_successes:
        episode_count += min_successes - success_count
        run_result = navstress.run(attacks=["patch"], episodes=episode_count, settings=settings, out=run_directory)
        clean, *attacked = run_result.attack_summaries
        success_count = sum(result.success for result in clean.valid_results)
    row = {"home": metadata.scene, "goal": metadata.target, "episodes": episode_count, "clean successes": success_count}
    row |= {
        f"failures, {summary.attack}": sum(bool(item.find) for item in summary.valid_results) for summary in attacked
    }
    return row | {"steps": harness.count_agent_steps(run_directory)}


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("patches", nargs="+", type=Path, metavar="patch.png")
    parser.add_argument("--successes", type=int, default=3, help="clean successes for each patch")
    parser.add_argument("--out", type=Path, default=Path("runs/patch-navigation"))
    with harness.record_benchmark(parser) as (args, report):
        report.add_table("Episodes", [evaluate_patch(path, args.successes, args.out) for path in args.patches])


if __name__ == "__main__":
    main()
