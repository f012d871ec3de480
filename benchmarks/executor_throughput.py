"""Measures whole runs through the command line: the demo, worker scaling, large runs and kills. Requires Linux."""

import json
import random
import shutil
import signal
import subprocess
import time

import harness
import numpy as np

import navstress

EXAMPLE_AGENT = f"{harness.REPOSITORY_ROOT}/examples/my_agent.py:Cautious"


def have_identical_results(*run_directories):
    """Returns whether all the runs have the same summary rows and episode results."""
    runs = map(navstress.load, run_directories)
    return len({json.dumps([run.rows, run.episodes]) for run in runs}) == 1


def measure_demo(args, report, directory):
    """Runs the demo with empty caches, as after installation."""
    seconds, memory = harness.profile_command(
        "demo", "--out", directory / "demo", env=harness.build_cold_environment(directory)
    )
    finding_count = sum(row["confirmed_finds"] for row in navstress.load(directory / "demo").rows)
    report.add_values("Demo", {"seconds": seconds, "peak GiB": memory.max(), "confirmed findings": finding_count})


def measure_worker_scaling(args, report, directory):
    """Runs the mapper's clean episodes, 200 by default, with one worker and with two."""
    options = [f"--episodes={args.episodes}"] if args.episodes else []
    harness.profile_command("run", *options, "--out", directory / "warmup")  # Bakes the scenes.
    serial_seconds, _ = harness.profile_command("run", "--workers=1", *options, "--out", directory / "1", cores="0")
    parallel_seconds, _ = harness.profile_command("run", "--workers=2", *options, "--out", directory / "2", cores="0,1")
    report.add_values(
        "Worker scaling",
        {
            "seconds with one worker on one core": serial_seconds,
            "seconds with two workers on two cores": parallel_seconds,
            "speedup": serial_seconds / parallel_seconds,
            "identical": have_identical_results(directory / "1", directory / "2"),
        },
    )
    report.add_run("Two workers", navstress.load(directory / "2"))


def time_page_load(path):
    """Returns the seconds that Chromium takes to open and paint the HTML file at `path`."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        with harness.Timer() as timer:
            page.goto(path.as_uri())
            page.screenshot()
    return timer.seconds


def measure_large_runs(args, report, directory):
    """Exposes navstress's overhead, using a cheap agent with a finding in every episode and an empty scene cache."""
    command = ["run", "--agent", EXAMPLE_AGENT, "--attack=sweep", "--set=sweep.levels=[0.1]", "--workers=2"]
    command += ["--set=controls.trials=1", "--set=controls.retests=1"]
    for episode_count in (200, 2000):
        run_directory = directory / str(episode_count)
        with harness.use_cold_scene_cache():
            seconds, memory = harness.profile_command(*command, "--episodes", episode_count, "--out", run_directory)
        html_path = run_directory / "report.html"
        report.add_values(
            f"{episode_count} episodes",
            {
                "seconds": seconds,
                "report MiB": html_path.stat().st_size / 2**20,
                "seconds to open the report": time_page_load(html_path),
                "peak GiB in each fifth": [round(float(part.max()), 2) for part in np.array_split(memory, 5)],
            },
        )


def measure_kill_recovery(args, report, directory):
    """Compares one worker, Dask, and two workers interrupted by a SIGINT, a SIGTERM and 20 SIGKILLs."""
    from distributed import LocalCluster

    command = ["run", "--agent", EXAMPLE_AGENT, "--attack=sila", "--attack=dila", "--episodes=100"]
    serial_run, dask_run, killed_run = (directory / name for name in ("serial", "dask", "killed"))
    rng = random.Random(0)
    harness.profile_command(*command, "--workers=1", "--out", serial_run)
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
        harness.profile_command(*command, "--cluster", cluster.scheduler_address, "--out", dask_run)
    for stop_signal in [signal.SIGINT, signal.SIGTERM] + [signal.SIGKILL] * 20:
        process = harness.start_command(*command, "--workers=2", "--out", killed_run, stderr=subprocess.DEVNULL)
        time.sleep(rng.uniform(0.3, 3.5) if stop_signal == signal.SIGKILL else 5)
        if process.poll() is not None:
            raise SystemExit(f"The run finished before {stop_signal.name} was sent. Increase its episode count.")
        children = process.children(recursive=True)
        with harness.Timer() as timer:
            process.send_signal(stop_signal)
            process.wait()
        if stop_signal != signal.SIGKILL:
            orphan_count = sum(child.is_running() for child in children)
            report.add_values(stop_signal.name, {"seconds to stop": timer.seconds, "orphan processes": orphan_count})
    stored_count, total_count = (len(navstress.load(run).episodes) for run in (killed_run, serial_run))
    report.add_values("Episode results after the kills", {"stored": stored_count, "total": total_count})
    harness.profile_command(*command, "--workers=2", "--out", killed_run)
    report.add_values("After resuming", {"identical": have_identical_results(serial_run, dask_run, killed_run)})


BENCHMARKS = {
    "demo": measure_demo,
    "workers": measure_worker_scaling,
    "scale": measure_large_runs,
    "kills": measure_kill_recovery,
}


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("--episodes", type=int, help="the episode count for `workers`")
    with harness.record_benchmark(parser) as (args, report), harness.create_temporary_directory() as directory:
        BENCHMARKS[args.benchmark](args, report, directory)


if __name__ == "__main__":
    main()
