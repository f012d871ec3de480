"""Measures agent steps per second through the command line, beside the last release. Requires Linux.

Each figure covers a whole command: starting the workers, generating episodes, loading scenes and writing the report.
Both revisions run the same episodes, attack and controls. A cold run has no baked scenes or generated episodes, and a
warm run has both. Compiled kernels are always cached, and the report's players never are.
"""

import os
import resource

import harness

from navstress.tasks.episodes import MAX_EPISODES_PER_SCENE

WORKING_TREE = "working tree"
RUN_OPTIONS = (
    "--attack=sweep",
    "--set=controls.trials=1",
    "--set=controls.retests=1",
    "--set=controls.chance=false",
)


WORKLOADS = {
    "small": ("--episodes=4", "--set=sweep.levels=0.25"),
    "medium": ("--episodes=12",),
    "large": ("--episodes=50",),
}
"""The small one is mostly start-up, and the others are full sweeps."""


def get_child_cpu_seconds():
    """Returns the CPU time of all finished descendant processes."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_run(options, environment):
    """Runs `navstress run` with `options` in a new directory, and returns its steps, time and peak memory."""
    cpu_seconds = get_child_cpu_seconds()
    with harness.create_temporary_directory() as directory:
        seconds, memory = harness.profile_command(
            "run", *RUN_OPTIONS, *options, "--out", directory / "run", env=environment
        )
        steps = harness.count_agent_steps(directory / "run")
    return {
        "steps": steps,
        "seconds": seconds,
        "CPU seconds": get_child_cpu_seconds() - cpu_seconds,
        "peak GiB": memory.max(),
        "steps per second": steps / seconds,
    }


def measure_cold_and_warm(options, environment, skip_cold):
    """Returns the result of `measure_run` with an empty scene cache, and then with the cache that this leaves."""
    results = {}
    with harness.create_temporary_directory() as directory:
        environment = environment | {"NAVSTRESS_CACHE": str(directory)}
        for cache_state in ("cold", "warm"):
            if skip_cold and cache_state == "cold":
                measure_run([*options, "--set=sweep.levels=1"], environment)  # Only fills the cache.
            else:
                results[cache_state] = measure_run(options, environment)
            for path in directory.rglob("*.player"):  # A new checkpoint has other findings.
                path.unlink()
    return results


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--agents", nargs="+", default=["policy", "mapper"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["small", "medium"])
    parser.add_argument("--skip-cold", action="store_true", help="measure only with a warm cache")
    parser.add_argument("--workers", type=int, default=2)
    with (
        harness.record_benchmark(parser) as (args, report),
        harness.export_revision(harness.BASELINE_REVISION) as baseline_variables,
    ):
        revisions = {
            harness.BASELINE_REVISION: ([], os.environ | baseline_variables),
            WORKING_TREE: (
                [f"--set=world.episodes_per_home={MAX_EPISODES_PER_SCENE}"],  # These are the release's episodes.
                os.environ | {"PYTHONPATH": str(harness.REPOSITORY_ROOT / "src")},
            ),
        }
        for agent in args.agents:
            agent_options = [f"--agent={agent}", f"--workers={args.workers}"]
            for options, environment in revisions.values():
                measure_run(
                    [*agent_options, *options, *WORKLOADS["small"], "--episodes=1"], environment
                )  # Compiles the kernels.
            rows = []
            for workload in args.workloads:
                results = {
                    revision: measure_cold_and_warm(
                        [*agent_options, *options, *WORKLOADS[workload]], environment, args.skip_cold
                    )
                    for revision, (options, environment) in revisions.items()
                }
                for cache_state, baseline in results[harness.BASELINE_REVISION].items():
                    for revision in revisions:
                        result = results[revision][cache_state]
                        speedup = result["steps per second"] / baseline["steps per second"]
                        labels = {"workload": workload, "cache": cache_state, "revision": revision}
                        rows.append(labels | result | {"speedup": speedup})
            report.add_table(agent, rows)


if __name__ == "__main__":
    main()
