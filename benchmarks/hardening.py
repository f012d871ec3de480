"""Measures how adversarial training of `mapper`, or auto-exposure, changes the attacks' success. Resumes from --out.

The `train` stage fine-tunes the segmenter on the findings of a sweep and of TV patches. The `clean`, `light` and
`patch` stages evaluate its weights, so they need the same --out. The sweep runs from 0 to 2 in steps of 0.2.
"""

import time
from pathlib import Path

import harness

import navstress

LIGHT_SETTINGS = {"sweep.step": 0.2, "controls.chance": False}
CONTROL_NAME = "brightness"


def build_patch_settings(args, split, first_scene, scene_count):
    """Returns the settings of a TV patch attack on consecutive scenes."""
    settings = {"patch.control": False, "patch.threshold": 0.5, "controls.chance": False}
    if args.passes:
        settings["patch.passes"] = args.passes
    scenes = [f"{split}-{index}" for index in range(first_scene, first_scene + scene_count)]
    return settings | {"world.split": split, "world.homes": scenes, "world.goals": "tv"}


def run_attacks(args, report, name, attacks, episode_count, settings, **options):
    """Runs and reports `attacks`, and returns the run directory."""
    run_directory = args.out / name
    run_result = navstress.run(
        attacks=attacks, episodes=episode_count, settings=settings, workers=args.workers, out=run_directory, **options
    )
    report.add_run(name, run_result)
    return run_directory


def train_segmenters(args, report):
    """Fine-tunes on findings in training scenes and, as a control, with brightness augmentation for the same time."""
    attack_settings = LIGHT_SETTINGS | build_patch_settings(args, "train", 8, args.training_homes)
    findings_run = run_attacks(args, report, "finds", ["sweep", "patch"], 2 * args.training_homes, attack_settings)
    training_settings = {
        "hardened": {"steps": args.steps} if args.steps else {},
        CONTROL_NAME: {"brightness_only": True, "steps": args.control_steps},
    }
    for name, settings in training_settings.items():
        with harness.Timer(time.process_time) as timer:
            scores = navstress.train(out=args.out / name, settings=settings, harden=findings_run)
        report.add_values(f"Training time: {name}", {"CPU seconds": timer.seconds})
        report.add_text(f"Validation scores: {name}", scores)


def compare_segmenters(args, report, prefix, attacks, episode_count, settings):
    """Attacks the shipped, hardened and control weights separately, and compares the last two with the first."""
    baseline = run_attacks(args, report, f"{prefix}-shipped", attacks, episode_count, settings)
    for name in ("hardened", CONTROL_NAME):
        weights = {"agent.perception": str(args.out / name / "segmenter.safetensors")}
        candidate = run_attacks(args, report, f"{prefix}-{name}", attacks, episode_count, settings | weights)
        report.add_text(f"{prefix}: shipped against {name}", navstress.compare(baseline, candidate))


def compare_clean(args, report):
    """Compares the weights without an attack."""
    compare_segmenters(args, report, "clean", [], args.clean_episodes, {})


def compare_under_sweep(args, report):
    """Compares the weights under a light sweep."""
    compare_segmenters(args, report, "light", ["sweep"], args.episodes, LIGHT_SETTINGS)


def compare_under_patch(args, report):
    """Compares the weights under newly optimized patches."""
    settings = build_patch_settings(args, "test", 10, args.patched_homes)
    compare_segmenters(args, report, "patch", ["patch"], 4 * args.patched_homes, settings)


def compare_auto_exposure(args, report):
    """Runs SILA and DILA with and without auto-exposure."""
    settings = {"matrix.camera.auto_exposure": [False, True], "controls.chance": False}
    for agent in args.agents:
        run_attacks(args, report, f"exposure-{agent}", ["sila", "dila"], args.episodes, settings, agent=agent)


STAGES = {
    "train": train_segmenters,
    "clean": compare_clean,
    "light": compare_under_sweep,
    "patch": compare_under_patch,
    "exposure": compare_auto_exposure,
}


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--episodes", type=int, default=25, help="episodes under the lighting attacks")
    parser.add_argument("--clean-episodes", type=int, default=200)
    parser.add_argument("--passes", type=int, help="overrides patch.passes")
    parser.add_argument("--steps", type=int, help="overrides the number of adversarial training steps")
    parser.add_argument("--training-homes", type=int, default=6)
    parser.add_argument("--patched-homes", type=int, default=4)
    parser.add_argument("--control-steps", type=int, default=2400, help="chosen to match adversarial training's time")
    parser.add_argument("--agents", nargs="+", default=["policy"], help="the agents of the exposure stage")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path)
    with harness.record_benchmark(parser) as (args, report):
        args.out = harness.create_output_directory(args.out)
        for name in args.stages:
            STAGES[name](args, report)


if __name__ == "__main__":
    main()
