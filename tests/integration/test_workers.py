"""Tests runs with real worker processes, and with a real Dask scheduler on loopback."""

import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import navstress
from navstress.evaluation.executors.subprocess_executor import build_worker_environments
from tests.support.paths import SUPPORT_DIRECTORY
from tests.support.planted_regressions import WORLD
from tests.support.polling import wait_until

pytestmark = pytest.mark.usefixtures("skip_html_report")

FAKE_AGENTS = SUPPORT_DIRECTORY / "fake_agents.py"
RUN_OPTIONS = {"attacks": ["sila", "dila"], "episodes": 2, "settings": {"sila.iterations": 3, "sila.step": 0.3}}
COMMAND = [sys.executable, "-m", "navstress", "run"]


def run_with_fault(directory, fault, agent="FaultInjectingAgent", **settings):
    """Runs three episodes with `fault` injected in the second, and returns their errors and the agent's log."""
    (directory / "flag").mkdir()
    arguments = {"agent.fault": fault, "agent.word": "1", "agent.flag": directory / "flag", "agent.log": directory}
    limits = {f"limits.{key}": value for key, value in settings.items()}
    result = navstress.run(
        agent=f"{FAKE_AGENTS}:{agent}", world=WORLD, episodes=3, settings=arguments | limits, out=directory / "out"
    )
    return [episode["error"] for episode in result.episodes], read_agent_log(directory)


def read_agent_log(directory):
    """Returns the values in the agent's log, grouped by event name."""
    path = directory / "log"
    entries = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
    return {event: [float(value) for name, value in entries if name == event] for event in ("built", "fault")}


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def expected_results(tmp_path_factory):
    result = navstress.run(
        agent=f"{FAKE_AGENTS}:BatchedAgent", workers=0, out=tmp_path_factory.mktemp("serial"), **RUN_OPTIONS
    )
    assert any(episode["light_level"] not in (None, 1) for episode in result.episodes)
    return result.rows, result.episodes


def test_two_workers_match_serial_run(expected_results, tmp_path):
    result = navstress.run(agent=f"{FAKE_AGENTS}:BatchedAgent", workers=2, out=tmp_path, **RUN_OPTIONS)
    assert (result.rows, result.episodes) == expected_results


def test_dask_needs_no_shared_filesystem(expected_results, tmp_path, monkeypatch):
    from distributed import LocalCluster

    from navstress.runner import execution_options

    agent, executor_class = shutil.copy(FAKE_AGENTS, tmp_path), execution_options.DaskExecutor

    def delete_agent_and_create_executor(*arguments):
        Path(agent).unlink()
        return executor_class(*arguments)

    monkeypatch.setattr(execution_options, "DaskExecutor", delete_agent_and_create_executor)
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    ) as cluster:
        result = navstress.run(
            agent=f"{agent}:BatchedAgent", cluster=cluster.scheduler_address, out=tmp_path / "out", **RUN_OPTIONS
        )
        assert not [
            child
            for child in psutil.Process().children(recursive=True)
            if is_alive(child.pid) and "executors.worker" in str(child.cmdline())
        ]
    assert (result.rows, result.episodes) == expected_results


def test_run_resumes_after_random_kills(expected_results, tmp_path):
    arguments = [
        "--agent",
        f"{FAKE_AGENTS}:BatchedAgent",
        "--attack=sila",
        "--attack=dila",
        "--episodes=2",
        "--out",
        tmp_path,
    ]
    command = [*COMMAND, *arguments, "--set=sila.iterations=3", "--set=sila.step=0.3"]
    database, rng = tmp_path / "results.sqlite", random.Random(0)
    for _ in range(2):
        size = database.stat().st_size if database.exists() else 45_000
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_until(lambda: process.poll() is not None or (database.exists() and database.stat().st_size > size))  # noqa: B023
        time.sleep(rng.uniform(0, 0.1))
        process.kill()
        process.wait()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    assert (navstress.load(tmp_path).rows, navstress.load(tmp_path).episodes) == expected_results


def test_crash_is_retried_then_attributed(tmp_path):
    errors, log = run_with_fault(tmp_path, "segfault", "BatchedFaultInjectingAgent", retries=1, backoff=0.1)
    assert errors == [None, "The worker was ended by signal 11 (Segmentation fault).", None]
    assert len(log["built"]) > 2


def test_retry_backoff_doubles(tmp_path):
    errors, log = run_with_fault(tmp_path, "timeout", retries=2, backoff=0.5)
    first, second = np.diff(log["fault"])
    assert "planted" in errors[1] and first >= 0.5 and second >= 1 and len(log["built"]) == 1


def test_transient_crash_leaves_no_error(tmp_path):
    assert run_with_fault(tmp_path, "once", backoff=0)[0] == [None] * 3


def test_hung_worker_tree_is_replaced(tmp_path):
    errors, log = run_with_fault(tmp_path, "hang", retries=0, step_timeout=3)
    assert errors == [None, "The worker gave no answer for 3 s (limits.step_timeout).", None]
    wait_until(lambda: not any(map(is_alive, log["built"])))


def test_leaking_worker_is_replaced(tmp_path):
    errors, log = run_with_fault(tmp_path, "leak", worker_memory_gb=0.8)
    assert errors == [None] * 3 and len(log["built"]) == 2


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_ends_all_processes_without_sockets(tmp_path, signal_number):
    settings = [f"--world={WORLD}", "--episodes=3", "--set=agent.fault=hang", f"--set=agent.log={tmp_path}"]
    process = subprocess.Popen(
        [*COMMAND, "--agent", f"{FAKE_AGENTS}:FaultInjectingAgent", *settings, "--out", tmp_path / "out"]
    )
    wait_until(lambda: len(read_agent_log(tmp_path)["built"]) == 2)
    process_tree = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    assert not [connection for tree_process in process_tree for connection in tree_process.net_connections("inet")]
    process.send_signal(signal_number)
    assert process.wait(60) == (-signal_number if signal_number == signal.SIGKILL else 128 + signal_number)
    wait_until(lambda: not any(is_alive(tree_process.pid) for tree_process in process_tree))


@pytest.mark.parametrize(
    ("visible", "workers", "expected_devices"),
    [("2,5", 3, ["2", "5", "2"]), ("0,1,2,3", 2, ["0,2", "1,3"]), ("0,1", 1, ["0,1"]), ("", 1, [""])],
)
def test_gpus_are_distributed_across_workers(monkeypatch, visible, workers, expected_devices):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    environments = build_worker_environments(workers, threads=1)
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in environments] == expected_devices
    assert {environment["OMP_NUM_THREADS"] for environment in environments} == {"1"}


@pytest.mark.parametrize(("setting", "expected"), [("", "4"), ("3", "3")])
def test_workers_divide_render_threads_unless_set(monkeypatch, setting, expected):
    monkeypatch.setattr("navstress.evaluation.executors.subprocess_executor.get_core_count", lambda: 8)
    monkeypatch.setenv("NAVSTRESS_RENDER_THREADS", setting)
    environments = build_worker_environments(2, threads=1)
    assert [environment["NAVSTRESS_RENDER_THREADS"] for environment in environments] == [expected] * 2
