"""Runs one cell of the lighting paper's study: some of its parts, for one agent and task. Requires Linux.

All cells share --out, so a cell reuses the rollouts of the others, and the same command resumes it. Its cost is what
this command added. A cell that lists several agents or tasks pools them.

Figure 1 needs only the first rollout at each level. On its own, it runs without controls, in the subdirectory figure-1.
"""

import json
import os
from pathlib import Path

import harness

NO_CONTROLS = {"controls.trials": 0, "controls.retests": 0, "controls.chance": "false"}


def count_stored_steps(run_directory):
    """Returns the agent steps in `run_directory`, which need not exist."""
    return harness.count_agent_steps(run_directory) if run_directory.exists() else 0


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument(
        "benchmark", metavar="CELL", help="PARTS_AGENT_TASK, such as I_policy_fetch or II,III_policy_objectnav"
    )
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--out", type=Path, default=Path("runs", "reproduce-lighting"))
    with harness.record_benchmark(parser) as (args, report):
        settings = dict(zip(("parts", "agents", "tasks"), args.benchmark.split("_"), strict=True))
        settings["episodes"], directory = args.episodes, args.out
        if settings["parts"] == "1":
            settings |= NO_CONTROLS
            directory /= "figure-1"
        options = [f"--set={key}={value}" for key, value in settings.items()]
        initial_steps, initial_times = count_stored_steps(directory / "run"), os.times()
        seconds, memory = harness.profile_command("reproduce", "lighting", *options, "--out", directory)
        cost = {
            "steps": count_stored_steps(directory / "run") - initial_steps,
            "minutes": seconds / 60,
            "CPU minutes": (sum(os.times()[2:4]) - sum(initial_times[2:4])) / 60,
            "peak GiB": memory.max(),
        }
        report.add_values("Cost", cost)
        for title, rows in json.loads((directory / "tables.json").read_text())["tables"].items():
            report.add_table(title, rows)


if __name__ == "__main__":
    main()
