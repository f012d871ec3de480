"""Measures `--agent openai` against servers on loopback.

throughput  Steps a second with 1 and with 16 concurrent rollouts, against a mock server with 200 ms of latency.
faults      Whether injected 429s, 500s and dropped connections change any result.
smolvlm     SmolVLM-256M behind `transformers serve`, from the command line, clean and at a low light level. It needs
            `pip install "transformers[serving]"`.

With --out, a rerun resumes the stored runs of `faults` and `smolvlm`.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
import zlib
from collections import Counter
from pathlib import Path
from sqlite3 import connect

import harness
import psutil
from fixtures.mock_endpoint import FAULTS

import navstress
from navstress.core.records import Conditions, RolloutSpec
from navstress.core.robot import Resolution
from navstress.runner.execution_options import ExecutionOptions
from navstress.runner.planner import plan_run

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@contextlib.contextmanager
def start_process(*command, **options):
    with subprocess.Popen([sys.executable, *map(str, command)], text=True, process_group=0, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # transformers' server runs its model in a child process.


@contextlib.contextmanager
def start_mock_server(*options):
    """Yields the URL of a mock server. It has its own process, so that it does not share the client's GIL."""
    with start_process(
        Path(__file__).parent / "fixtures/mock_endpoint.py", *options, stdout=subprocess.PIPE
    ) as process:
        yield process.stdout.readline().strip()


def get_cpu_seconds(process):
    return sum(sum(member.cpu_times()[:2]) for member in (process, *process.children(recursive=True)))


def get_request_counts(url):
    with urllib.request.urlopen(url) as response:
        return Counter(json.load(response))


def load_rollouts(run_directory):
    """Returns each stored rollout as JSON data, by its key."""
    with contextlib.closing(connect(run_directory / "results.sqlite")) as database:
        rows = database.execute("SELECT trial, rollout FROM rollouts")
        return {key: json.loads(zlib.decompress(blob)) for key, blob in rows}


def measure_step_rate(concurrency, args):
    """Keeps a worker supplied with distinct rollouts, and counts the requests once all of them have started."""
    with start_mock_server("--latency", args.latency) as url:
        settings = {"agent.base_url": f"{url}/v1", "agent.model": "mock", "agent.concurrency": concurrency}
        settings["world.resolution"] = args.resolution
        plan = plan_run(None, "openai", settings, world="test-0", episodes=4)[0]
        with contextlib.closing(ExecutionOptions().start_executor(plan, 1)) as executor:
            episodes = plan.get_episodes(range(4), {}, executor.worker_info.robot, Resolution(64, 48))
            for number in range(1, 100):
                for episode in episodes:
                    executor.submit(RolloutSpec(episode, number=number))
            while get_request_counts(url)["requests"] < 5 * concurrency:
                executor.collect()
            start_count = get_request_counts(url)["requests"]
            (worker,) = [child for child in psutil.Process().children() if "worker" in " ".join(child.cmdline()[1:])]
            start_cpu_seconds = get_cpu_seconds(worker)
            with harness.Timer() as timer:
                while timer.seconds < args.seconds:
                    assert not any(rollout.error for _, rollout in executor.collect())
                counts = get_request_counts(url)
            cpu_seconds = get_cpu_seconds(worker) - start_cpu_seconds
    step_count = counts["requests"] - start_count  # Each reply is one step.
    return {
        "concurrency": concurrency,
        "peak requests": counts["peak_concurrency"],
        "steps/s": step_count / timer.seconds,
        "worker CPU ms/step": 1000 * cpu_seconds / step_count,
    }


def run_throughput(args, report):
    rows = [measure_step_rate(concurrency, args) for concurrency in (1, 16)]
    for row in rows:
        row["speedup"] = row["steps/s"] / rows[0]["steps/s"]
    report.add_table(
        f"{args.latency:g} s of latency, {args.resolution} frames, two earlier frames in each request, one worker", rows
    )


def run_faults(args, report):
    directory = harness.create_output_directory(args.out)
    variants = {"undisturbed": (0, 1, 1), "faults": (0.2, 16, 2)}
    rollouts, result_rows, table = {}, {}, []
    for name, (fault_rate, concurrency, worker_count) in variants.items():
        with start_mock_server("--fault-rate", fault_rate, "--port", args.port) as url:
            settings = {"agent.base_url": f"{url}/v1", "agent.model": "mock", "agent.concurrency": concurrency}
            settings |= {"world.resolution": "128x96", "sweep.levels": [0.1], "limits.backoff": 0.01}
            options = {"world": "test-0", "attacks": ["sweep"], "episodes": 8, "progress": False}
            result = navstress.run(
                agent="openai", settings=settings, workers=worker_count, out=directory / name, **options
            )
            counts = get_request_counts(url)
        rollouts[name] = load_rollouts(directory / name)
        result_rows[name] = [remove_costs(row) for row in result.rows]
        expected = rollouts["undisturbed"]
        table.append(
            {
                "run": name,
                "concurrency": concurrency,
                "workers": worker_count,
                **{key: counts[key] for key in ("requests", *FAULTS, "peak_concurrency")},
                "stored calls": round(sum(item["usage"]["model_calls"] for item in rollouts[name].values())),
                "rollouts": len(rollouts[name]),
                "equal": sum(remove_costs(item) == remove_costs(expected[key]) for key, item in rollouts[name].items()),
                "equal rows": result_rows[name] == result_rows["undisturbed"],
            }
        )
    report.add_table("Rollouts whose actions, poses, replies and metrics equal the undisturbed run's", table)


def remove_costs(record):
    return {key: value for key, value in record.items() if key not in ("usage", "retries", "retry_count")}


def download_smolvlm(directory):
    """Links the published files into `directory`, and turns off the tiling of a frame into 13 images of 512 pixels."""
    from huggingface_hub import snapshot_download

    snapshot = Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    directory.mkdir(exist_ok=True)
    for path in snapshot.iterdir():
        (directory / path.name).unlink(missing_ok=True)
        if path.name == "preprocessor_config.json":
            (directory / path.name).write_text(json.dumps(json.loads(path.read_text()) | {"do_image_splitting": False}))
        else:
            (directory / path.name).symlink_to(path)


def wait_for_port(port, process):
    while process.poll() is None:
        with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(1)
    raise SystemExit(f"The server exited with status {process.returncode}.")


def run_smolvlm(args, report):
    directory = harness.create_output_directory(args.out).absolute()
    download_smolvlm(directory / "SmolVLM-256M-Instruct")
    server_command = ["-m", "transformers.cli.transformers", "serve", "SmolVLM-256M-Instruct", "--dtype", "float32"]
    settings = [f"agent.base_url=http://127.0.0.1:{args.port}/v1", "agent.model=SmolVLM-256M-Instruct"]
    settings += ["agent.concurrency=1", "agent.history=0", "agent.max_steps=8", "agent.request.max_tokens=12"]
    settings += ["sweep.levels=0.02", "limits.model_calls=120"]
    arguments = ["run", "--agent", "openai", "--world", "test-0", "--attack", "sweep", "--episodes", "3", "--resume"]
    arguments += [word for setting in settings for word in ("--set", setting)]
    with start_process(*server_command, "--host", "127.0.0.1", "--port", args.port, cwd=directory) as server:
        wait_for_port(args.port, server)
        seconds, _ = harness.profile_command(*arguments, "--out", directory / "run")
        server_cpu_seconds = get_cpu_seconds(psutil.Process(server.pid))
    result = navstress.load(directory / "run")
    report.add_values(
        "Command",
        {"command": " ".join(["navstress", *arguments]), "seconds": seconds, "server CPU seconds": server_cpu_seconds},
    )
    report.add_run("Results", result)
    summary = result.attack_summaries[-1]
    rows = []
    for episode in sorted((item.episode for item in summary.attack_record.episode_results), key=lambda item: item.id):
        for level in (1.0, 0.02):
            rollout = summary.load_rollout(RolloutSpec(episode, Conditions(level)))
            replies = Counter(values["reply"] for values in rollout.annotations.values() if "reply" in values)
            rows.append({"episode": episode.id, "level": level, "steps": rollout.steps, "replies": dict(replies)})
    report.add_table("Replies", rows)


if __name__ == "__main__":
    benchmarks = {"throughput": run_throughput, "faults": run_faults, "smolvlm": run_smolvlm}
    parser = harness.create_parser(__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--resolution", default="320x240", help="of the frames in `throughput`")
    parser.add_argument("--latency", type=float, default=0.2, help="in seconds, of the server in `throughput`")
    parser.add_argument("--seconds", type=float, default=10, help="of each measurement in `throughput`")
    parser.add_argument("--port", type=int, default=58021, help="of the server, which a resumed run needs unchanged")
    parser.add_argument("--out", type=Path)
    with harness.record_benchmark(parser) as (args, report):
        benchmarks[args.benchmark](args, report)
