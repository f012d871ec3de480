"""Measures a PointNav agent with exact depth, with the stereo sensor, and with that sensor in everyday conditions.

python benchmarks/pointnav.py AGENT.py:Name --python OTHER/bin/python --out runs/pointnav

The agent runs across the bridge. Each row has one rollout per episode, and an interrupted run resumes.
"""

import sys
from pathlib import Path

import harness
import numpy as np

import navstress
from navstress.core.records import RolloutSpec

ENVELOPES = {
    "stereo depth, nominal light": {"factors": ["depth"]},
    "stereo depth, random light and surfaces": {"factors": ["light", "surfaces", "depth"]},
}


def summarize_rollouts(conditions, rollouts):
    """Returns the table row of `rollouts`."""
    return {
        "conditions": conditions,
        "episodes": len(rollouts),
        "successes": sum(rollout.success for rollout in rollouts),
        "SPL": np.mean([rollout.metrics.get("spl", 0) for rollout in rollouts]),
        "steps": np.mean([rollout.steps for rollout in rollouts]),
    }


def evaluate_envelope(args, envelope):
    """Returns the clean rollouts, and those under one sample of `envelope` for each episode."""
    attack_settings = envelope | {"samples": 1, "stereo_depth": True}
    result = navstress.run(
        agent=args.agent,
        task="pointnav",
        attacks=["everyday-random"],
        episodes=args.episodes,
        settings={
            "bridge.agent": args.python,
            "controls": {"trials": 0, "retests": 0, "chance": False},
            "everyday-random": attack_settings,
        },
        workers=args.workers,
        out=args.out,
        progress=False,
    )
    (summary,) = (
        summary
        for summary in result.attack_summaries
        if summary.attack_record.settings.get("factors") == ",".join(envelope["factors"])
    )
    results = summary.valid_results
    return (
        [summary.load_rollout(RolloutSpec(item.episode, item.baseline)) for item in results],
        [summary.load_rollout(RolloutSpec(item.episode, item.samples[0].conditions)) for item in results],
    )


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("agent", help="FILE.py:Name or MODULE:Name")
    parser.add_argument("--python", default=sys.executable, help="the command that starts the agent's interpreter")
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--out", type=Path)
    with harness.record_benchmark(parser) as (args, report):
        args.out = harness.create_output_directory(args.out)
        rows = {}
        for conditions, envelope in ENVELOPES.items():
            clean_rollouts, sampled_rollouts = evaluate_envelope(args, envelope)
            rows |= {"exact depth": clean_rollouts, conditions: sampled_rollouts}
        report.add_table("PointNav", [summarize_rollouts(*row) for row in rows.items()])


if __name__ == "__main__":
    main()
