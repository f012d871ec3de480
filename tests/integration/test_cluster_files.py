"""Tests the files and secrets that are sent to a real Dask worker on loopback."""

import stat
import subprocess
import sys
from pathlib import Path

import pytest

import navstress
from tests.support.paths import SUPPORT_DIRECTORY
from tests.support.polling import wait_until

COMPONENTS = SUPPORT_DIRECTORY / "leaking_components.py"
AGENT, WORLD = f"{COMPONENTS}:FileReportingAgent", f"{COMPONENTS}:OneStepWorld"


@pytest.fixture
def scheduler_address():
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=0, host="127.0.0.1", dashboard_address=None, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}
    ) as cluster:
        yield cluster.scheduler_address


@pytest.fixture
def worker(scheduler_address, tmp_path, monkeypatch):
    """A Dask worker process that has `tmp_path/scratch` as its temporary directory and its cache."""
    (tmp_path / "scratch").mkdir()
    command = [sys.executable, "-m", "distributed.cli.dask_worker", scheduler_address, "--host=127.0.0.1"]
    command += ["--nthreads=1", "--no-nanny", "--no-dashboard"]
    with monkeypatch.context() as patched, (tmp_path / "worker.log").open("w") as log:
        for name in ("TMPDIR", "NAVSTRESS_CACHE"):
            patched.setenv(name, str(tmp_path / "scratch"))
        process = subprocess.Popen(command, stdout=log, stderr=log)
    yield process
    process.kill()
    process.wait()


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "weights.bin").write_text("private")
    (tmp_path / "logs").mkdir()
    return {
        "agent.weights": str(tmp_path / "weights.bin"),
        "agent.log_directory": str(tmp_path / "logs"),
        "agent.api_key": "Zq7Marker",
    }


def find_copies(tmp_path):
    return list((tmp_path / "scratch").rglob("weights.bin"))


def test_worker_files_are_private_and_removed(scheduler_address, worker, settings, tmp_path):
    navstress.run(
        agent=AGENT, world=WORLD, episodes=1, settings=settings, cluster=scheduler_address, out=tmp_path / "out"
    )
    copy_path, mode = (tmp_path / "logs" / "log").read_text().split()
    assert Path(copy_path).is_relative_to(tmp_path / "scratch") and stat.S_IMODE(int(mode, 8)) == 0o600
    wait_until(lambda: not find_copies(tmp_path))
    worker_log = (tmp_path / "worker.log").read_text()
    assert "subprocess: 429" in worker_log and "Zq7Marker" not in worker_log


@pytest.mark.parametrize("killed", ["client", "worker"])
def test_worker_files_are_removed_after_sigkill(killed, scheduler_address, worker, settings, tmp_path):
    command = [sys.executable, "-m", "navstress", "run", f"--agent={AGENT}", f"--world={WORLD}", "--episodes=1"]
    command += [f"--cluster={scheduler_address}", f"--out={tmp_path / 'out'}", "--set=agent.hang=true"]
    with subprocess.Popen([*command, *(f"--set={key}={value}" for key, value in settings.items())]) as client:
        try:
            wait_until((tmp_path / "logs" / "log").exists)
            (directory,) = (tmp_path / "scratch").glob("navstress-files-*")
            assert find_copies(tmp_path) and stat.S_IMODE(directory.stat().st_mode) == 0o700
            {"client": client, "worker": worker}[killed].kill()
            wait_until(lambda: not directory.exists(), timeout=30)
        finally:
            client.kill()
