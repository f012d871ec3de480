"""Measures the agent steps and the confirmed-ASR intervals of the standard suite, beside the last release's protocol.

The release takes hours on this suite, so its protocol runs in the working tree: its attacks, its episodes and its
controls. The release's own code computes those intervals, and runs the first --check-episodes itself, to show that
both take the same steps. The same command resumes a run.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import harness

import navstress

RELEASE_ATTACKS = ["random-light", "random-light-best", "sweep", "sila", "dila"]
RELEASE_SETTINGS = {
    "world.episodes_per_home": 8,
    "controls": {"trials": 5, "retests": 5, "chance_fraction": 1},
}
RELEASE_INTERVAL_SCRIPT = """
import json, sys
import numpy as np
from navstress.evaluation.statistics import Tally
print(json.dumps(Tally(np.array(json.load(sys.stdin)), 0).rate()))
"""


def estimate_release_interval(row, environment):
    """Returns the (value, low, high) that the release reports for the confirmed ASR of `row`."""
    sums = json.dumps(row.compute_counts("asr_confirmed").sums.tolist())
    command = [sys.executable, "-c", RELEASE_INTERVAL_SCRIPT]
    return json.loads(subprocess.check_output(command, input=sums, env=environment, text=True))


def describe_interval(name, estimate):
    """Returns the table cells of a (value, low, high) `estimate`."""
    value, low, high = (100 * number for number in estimate)
    return {name: f"{value:.0f} ({low:.0f}-{high:.0f})", f"{name} width": high - low}


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("benchmark", metavar="AGENT")
    parser.add_argument("--episodes", type=int, default=200, help="the episodes of the release's protocol")
    parser.add_argument("--default-episodes", type=int, help="overrides the episodes of the standard suite")
    parser.add_argument("--check-episodes", type=int, default=2)
    parser.add_argument("--out", type=Path)
    with (
        harness.record_benchmark(parser) as (args, report),
        harness.export_revision(harness.BASELINE_REVISION) as variables,
    ):
        agent, environment = args.benchmark, os.environ | variables
        directory = harness.create_output_directory(args.out) / agent

        def run_release_protocol(name, episode_count):
            options = {"attacks": RELEASE_ATTACKS, "settings": RELEASE_SETTINGS, "out": directory / name}
            return navstress.run(agent=agent, episodes=episode_count, **options)

        default_run = navstress.run("standard", agent=agent, episodes=args.default_episodes, out=directory / "default")
        run_release_protocol("check", args.check_episodes)
        options = [f"--agent={agent}", f"--episodes={args.check_episodes}", "--out", directory / "release"]
        harness.profile_command("run", "standard", *options, env=environment)
        former_run = run_release_protocol("former", args.episodes)

        steps = {
            name: harness.count_agent_steps(directory / name) for name in ("default", "former", "check", "release")
        }
        step_values = {
            "default protocol": steps["default"],
            "release's protocol": steps["former"],
            "ratio": steps["default"] / steps["former"],
            "check: release's protocol": steps["check"],
            "check: the release itself": steps["release"],
        }
        report.add_values("Agent steps", step_values)
        former_rows = {row.attack: row for row in former_run.attack_summaries}
        rows = []
        for row in default_run.attack_summaries[1:]:
            cells = {"attack": row.attack} | describe_interval("default", row.estimate_rate("asr_confirmed"))
            if row.attack in former_rows:
                former_row = former_rows[row.attack]
                cells |= describe_interval("release", estimate_release_interval(former_row, environment))
            rows.append(cells)
        report.add_table("Confirmed ASR, %", rows, floatfmt=".1f")
        report.add_run("The default protocol", default_run)


if __name__ == "__main__":
    main()
