"""Hardens an agent on its everyday findings in training scenes, and attacks it again with a new search.

It reports the confirmed ASR of `everyday` and the clean success, before and after. Resumes from --out. The runs before
and after use separate directories, so a second process with --shipped-only and the same --out may run concurrently.
No search shrinks its findings, since that would only lower their ASR.
"""

import time
from pathlib import Path

import harness

import navstress
from navstress.utils.validation import parse_assignment

WEIGHT_SETTINGS = {"policy": "agent.weights", "mapper": "agent.perception"}
TRAINING_SETTINGS = {"homes": 24, "steps": 1200, "validation_homes": 1}
"""These are the scenes of the search for findings, whose light is already baked."""
FIRST_VALIDATION_SCENE = 2100
"""No shipped or hardened weights are trained on the training split from this index on."""


def run_agent(args, name, attacks, episode_count, settings):
    """Runs `attacks` on the agent in the directory `name` under --out, and returns the result."""
    if attacks:
        settings = {
            "everyday.factors": args.factors,
            "everyday.shrink": False,
            "everyday.learning_episodes": args.learning_episodes,
            "controls": {"chance": False, "confirmations": 0},
        } | settings
    return navstress.run(
        agent=args.agent,
        attacks=attacks,
        episodes=episode_count,
        settings=settings,
        workers=args.workers,
        out=args.out / name,
    )


def harden_agent(args, report):
    """Searches training scenes, trains on the findings, and returns the path of the weights."""
    search_settings = {"world.split": "train", "everyday.learning_episodes": 0}  # All episodes then run concurrently.
    findings = run_agent(args, "findings", ["everyday"], args.training_episodes, search_settings)
    report.add_run("The search of the training scenes", findings)
    settings = TRAINING_SETTINGS | dict(map(parse_assignment, args.set))
    if args.agent == "policy":  # The evaluation below replaces the training's own.
        settings = {"validation_episodes": 1} | settings
    with harness.Timer(time.process_time) as timer:
        result = navstress.train(out=args.out / "weights", settings=settings, harden=findings.run_directories[0])
    report.add_values("Training, in this invocation", {"CPU seconds": timer.seconds})
    return result.weights


def select_scenes(args, episode_count):
    """Returns the settings of the evaluation scenes: the test split, or unseen training scenes for tuning."""
    if not args.validation:
        return {}
    indices = range(FIRST_VALIDATION_SCENE, FIRST_VALIDATION_SCENE + max(episode_count // 2, 1))
    return {"world.split": "train", "world.homes": [f"train-{index}" for index in indices]}


def evaluate_weights(args, report, name, settings):
    """Returns the figures of one set of weights, and the run of its clean episodes."""
    attacked = run_agent(
        args, f"everyday-{name}", ["everyday"], args.episodes, settings | select_scenes(args, args.episodes)
    )
    report.add_run(f"A new search of the {name} weights", attacked)
    clean = run_agent(
        args, f"clean-{name}", [], args.clean_episodes, settings | select_scenes(args, args.clean_episodes)
    )
    row = attacked.rows[-1]
    figures = {key: row[key] for key in ("asr_confirmed", "asr_confirmed_low", "asr_confirmed_high")}
    real_camera_successes = [entry["clean_success"] for entry in attacked.episodes if entry["attack"] == "everyday"]
    figures["real_camera_success"] = sum(map(bool, real_camera_successes)) / len(real_camera_successes)
    return {"weights": name, **figures, "clean_success": clean.rows[0]["success_rate"]}, clean


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--agent", choices=WEIGHT_SETTINGS, default="policy")
    parser.add_argument("--factors", nargs="+", default=["light"], help="everyday.factors of every search")
    parser.add_argument("--training-episodes", type=int, default=32, help="episodes of the search for findings")
    parser.add_argument("--episodes", type=int, default=50, help="episodes of each new search")
    parser.add_argument("--clean-episodes", type=int, default=200)
    parser.add_argument("--learning-episodes", type=int, default=32, help="of each new search")
    parser.add_argument("--shipped-only", action="store_true", help="only evaluate the shipped weights")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting of train --harden")
    parser.add_argument("--validation", action="store_true", help="evaluate on unseen training scenes, for tuning")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path)
    with harness.record_benchmark(parser) as (args, report):
        args.out = harness.create_output_directory(args.out)
        if args.shipped_only:
            evaluate_weights(args, report, "shipped", {})
            return
        weights = harden_agent(args, report)
        after, clean_after = evaluate_weights(args, report, "hardened", {WEIGHT_SETTINGS[args.agent]: str(weights)})
        before, clean_before = evaluate_weights(args, report, "shipped", {})
        report.add_text("Clean success, paired", navstress.compare(clean_before, clean_after))
        report.add_table("Before and after hardening", [before, after], floatfmt=".3f")
        shipped_asr, hardened_asr = before["asr_confirmed"], after["asr_confirmed"]
        has_ratio = shipped_asr and hardened_asr is not None
        changes = {
            "confirmed ASR, hardened / shipped": hardened_asr / shipped_asr if has_ratio else None,
            "change in clean success, in points": 100 * (after["clean_success"] - before["clean_success"]),
        }
        report.add_values("The effect of hardening", changes)


if __name__ == "__main__":
    main()
