"""Stored results are reused only for the agent that produced them."""

import http.server
import json
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import navstress
from navstress.core.errors import InputError
from tests.support.paths import REPOSITORY_ROOT

pytestmark = pytest.mark.usefixtures("skip_html_report")

WORLD = """
from tests.support.fake_world import FakeWorld, make_episode

class World(FakeWorld):
    def episodes(self, task, indices):
        return [make_episode(index) for index in indices]
"""
AGENT = """
import importlib, json, os, random, urllib.request
from pathlib import Path
{imports}

class Agent:
    sensors = ("rgb", "expert_action")

    def __init__(self, path=None):
        self.path = path
        {construct}

    def reset(self, instruction, seed):
        {reset}

    def act(self, observation):
        {act}
        return observation["expert_action"]
"""
SETTINGS = {"sweep.levels": [0.1, 0.5], "controls.trials": 1, "controls.retests": 1}
OLD_PYTHONS = [path for path in os.environ.get("NAVSTRESS_OLD_PYTHONS", "").split(":") if path]


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_file("world/toy_world.py", f"import sys\nsys.path.append({str(REPOSITORY_ROOT)!r})\n{WORLD}")
    yield
    for name in ("sibling_package", "dynamic_module"):
        sys.modules.pop(name, None)


def write_file(name, text):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def write_agent(imports="", construct="pass", reset="pass", act="pass"):
    write_file("agent/agent.py", AGENT.format(imports=imports, construct=construct, reset=reset, act=act))


def run_agent(settings=(), **options):
    options = {"episodes": 2, "attacks": ["sweep"], "workers": 0, "out": "out", "progress": False} | options
    return navstress.run(
        agent="agent/agent.py:Agent", world="world/toy_world.py:World", settings=SETTINGS | dict(settings), **options
    )


def read_rollouts(directory="out"):
    with sqlite3.connect(Path(directory, "results.sqlite")) as database:
        return database.execute("SELECT * FROM rollouts ORDER BY trial").fetchall()


SEARCH_PROJECT = "import sys; sys.path.append(os.getcwd())"
# The agent's behavior does not depend on these files, so only a hash can detect the change.
FILE_CHANGES = {
    "adapter directory": ("lora/adapter_model.safetensors", {}, {"agent.path": "lora"}),
    "nested checkpoint directory": ("checkpoint/step_9/state", {}, {"agent.path": "checkpoint"}),
    "pytorch_model.bin": ("model/pytorch_model.bin", {}, {"agent.path": "model"}),
    "checkpoint in a config file": (
        "weights/a.npy",
        {"construct": "open(json.load(open(path))['checkpoint']).read()"},
        {"agent.path": "config.json"},
    ),
    "checkpoint in the code": ("weights/a.npy", {"imports": "Path('weights', 'a.npy').read_text()"}, {}),
    "checkpoint loaded in act": ("weights/a.npy", {"act": "Path('weights', 'a.npy').read_text()"}, {}),
    "sibling package": ("sibling_package/__init__.py", {"imports": f"{SEARCH_PROJECT}\nimport sibling_package"}, {}),
    "importlib": ("agent/dynamic_module.py", {"construct": "importlib.import_module('dynamic_' + 'module')"}, {}),
}


@pytest.mark.parametrize("case", FILE_CHANGES)
def test_changed_file_is_refused(case):
    path, source, settings = FILE_CHANGES[case]
    write_file("config.json", json.dumps({"checkpoint": path}))
    write_file(path, "# first")
    write_agent(**source)
    expected_rows = run_agent(settings).rows
    assert run_agent(settings).rows == expected_rows
    write_file(path, "# second")
    with pytest.raises(InputError, match=f"agent arguments|{path}"):
        run_agent(settings, episodes=3)
    assert navstress.load("out").rows == expected_rows


@pytest.mark.parametrize("python", [None, sys.executable, *OLD_PYTHONS])
@pytest.mark.parametrize("changed_input", ["weights.txt", "model.onnx", "MODEL_VARIANT", "dynamic_module.py"])
def test_inputs_are_recorded_in_workers_and_remote_interpreters(python, changed_input, monkeypatch):
    """`load_natively` opens nothing in Python, like a compiled loader."""
    for name in ("weights.txt", "model.onnx", "agent/dynamic_module.py"):
        write_file(name, "# first")
    write_agent(
        imports="def load_natively(path): pass",
        construct="load_natively('model' + '.onnx'); os.getenv('MODEL_VARIANT')",
        act="Path('weights.txt').read_text(); importlib.import_module('dynamic_' + 'module')",
    )
    options = {"settings": {"bridge.agent": python}, "workers": 0 if python else 1, "attacks": [], "episodes": 1}
    run_agent(**options)
    if changed_input == "MODEL_VARIANT":
        monkeypatch.setenv(changed_input, "large")
    else:
        write_file(next(Path().rglob(changed_input)), "# second")
    with pytest.raises(InputError, match=f"another [a-z /]*{changed_input}[^,]* For a new run"):
        run_agent(**options)


def test_weights_read_by_safetensors_are_recorded():
    write_agent("from safetensors import safe_open", "safe_open(os.path.join(os.getcwd(), 'a.safetensors'), 'numpy')")
    save_file({"weight": np.zeros(2)}, "a.safetensors")
    run_agent()
    save_file({"weight": np.ones(2)}, "a.safetensors")
    with pytest.raises(InputError, match=r"file a\.safetensors"):
        run_agent()


def test_newer_checkpoint_found_by_glob_is_refused():
    write_agent(construct="max(Path().glob('step_*')).read_text()")
    write_file("step_1", "first")
    run_agent()
    write_file("step_2", "second")
    with pytest.raises(InputError, match="file step_2"):
        run_agent()


def test_changed_bridge_command_is_refused():
    write_agent()
    run_agent({"bridge.agent": f"env MODEL=a {sys.executable}"})
    with pytest.raises(InputError, match=r"command line \(in bridge\.agent\)"):
        run_agent({"bridge.agent": f"env MODEL=b {sys.executable}"})


def test_unrelated_variables_and_rotated_keys_do_not_prevent_reuse(monkeypatch):
    write_agent(construct="dict(os.environ), os.environ.copy(), os.getenv('LLM_API_KEY'), os.getenv('SLURM_JOB_ID')")
    for suffix in ("first-value", "second-value"):
        for name in ("UNRELATED", "LLM_API_KEY", "SLURM_JOB_ID"):
            monkeypatch.setenv(name, f"{name}-{suffix}")
        assert run_agent().exit_status == 0


@pytest.fixture
def model_server():
    """Replies with the brightness below which the served model stops."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(str(server.threshold).encode())

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.threshold = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("threshold", "conditions"), [(200, "clean"), (30, "attacked")])
@pytest.mark.parametrize("resume", [False, True])
def test_another_model_behind_the_endpoint_is_refused(model_server, threshold, conditions, resume):
    write_agent(
        imports="opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))",
        reset="self.threshold = int(opener.open(self.path).read())",
        act="if observation['rgb'].mean() < self.threshold: return 'stop'",
    )
    settings = {"agent.path": f"http://127.0.0.1:{model_server.server_port}"}
    run_agent(settings)
    model_server.threshold = threshold
    with pytest.raises(InputError, match=f"behavior of 'Agent' has changed.*the {conditions} rollout"):
        run_agent(settings, resume=resume)


@pytest.mark.parametrize("argument", ["agent.log", "logs"])
@pytest.mark.parametrize("out", ["out", None])
def test_argument_that_names_a_log_resumes(argument, out):
    Path("logs").mkdir()
    write_agent(reset="with open('logs/a' if self.path == 'logs' else self.path, 'a') as log: log.write('reset')")
    first, second, third = (run_agent({"agent.path": argument}, out=out, episodes=count) for count in (1, 2, 2))
    assert first.run_directories == second.run_directories == third.run_directories
    assert third.rows[0]["episodes"] == 2


def test_default_directory_is_new_for_changed_weights(capsys):
    write_agent(act="if Path('weights').read_text() != 'good': return 'stop'")
    write_file("weights", "good")
    first = run_agent(out=None)
    write_file("weights", "broken")
    second = run_agent(out=None)
    assert [outcome.rows[0]["success_rate"] for outcome in (first, second)] == [1, 0]
    assert first.run_directories != second.run_directories == run_agent(out=None).run_directories
    assert "is not reused" in capsys.readouterr().err


@pytest.mark.parametrize("attacks", [[], ["sweep"]])
def test_nondeterministic_agent_is_reused_only_on_request(attacks):
    """Each rollout begins with more pitch changes than any earlier one."""
    write_agent(
        reset="open('counter', 'a').write('.'); self.remaining = os.path.getsize('counter') % 14",
        act="self.remaining -= 1\n        if self.remaining >= 0: return 'look_up'",
    )
    first = run_agent(attacks=attacks, out=None)
    stored_rollouts = read_rollouts(first.run_directories[0])
    with pytest.raises(InputError, match=r"nondeterministic.*--resume"):
        run_agent(attacks=attacks, out=first.run_directories[0])
    assert run_agent(attacks=attacks, out=None, resume=True).run_directories == first.run_directories
    assert read_rollouts(first.run_directories[0]) == stored_rollouts
    assert run_agent(attacks=attacks, out=None).run_directories != first.run_directories


def test_input_that_changes_during_a_run_is_never_mixed_in():
    write_file("weights", "first")
    write_agent(
        construct="self.is_first = Path('weights').read_text() == 'first'; self.count = 0",
        reset="self.count += 1",
        act="if self.is_first and self.count == 2: os.system('echo second > weights'); os._exit(9)",
    )
    with pytest.raises(InputError, match=r"another file weights.*must not be mixed"):
        run_agent({"limits.backoff": 0}, attacks=[], workers=1)
    assert len(read_rollouts()) == 1


def test_resume_after_sigkill_costs_at_most_five_rollouts():
    write_agent(
        imports="import time",
        reset="with open(self.path, 'a') as log: log.write('.')",
        act="while os.path.exists('pause') and os.path.getsize(self.path) == 15: time.sleep(0.01)",
    )
    expected_rows = run_agent({"agent.path": "whole.log"}, episodes=6, out="whole").rows
    Path("pause").touch()
    settings = SETTINGS | {"agent.path": "killed.log"}
    command = [sys.executable, "-m", "navstress", "run", "--agent=agent/agent.py:Agent", "--attack=sweep", "--out=out"]
    command += ["--world=world/toy_world.py:World", "--episodes=6", *(f"--set={k}={v}" for k, v in settings.items())]
    with subprocess.Popen([*command, "--workers=0"]) as process:
        while process.poll() is None and not (Path("killed.log").exists() and Path("killed.log").stat().st_size == 15):
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL
    Path("pause").unlink()
    assert run_agent(settings, episodes=6).rows == expected_rows
    assert 1 < Path("killed.log").stat().st_size - Path("whole.log").stat().st_size <= 5


def test_zeroed_sector_gives_the_same_results_or_a_clear_error():
    write_agent()
    expected_report = navstress.report(run_agent(episodes=6).run_directories[0], format="json")
    path = Path("out/results.sqlite")
    contents, error_count = path.read_bytes(), 0
    for offset in random.Random(0).sample(range(0, len(contents), 512), 80):
        path.write_bytes(contents[:offset] + bytes(512) + contents[offset + 512 :])
        try:
            assert navstress.report("out", format="json") == expected_report
        except navstress.NavstressError as error:
            assert "results.sqlite" in str(error)
            error_count += 1
    assert error_count > 10


def test_outage_during_verification_is_retried_and_changes_nothing():
    write_agent(
        reset="if os.listdir('outages'): os.rmdir('outages/' + os.listdir('outages')[0]); raise ConnectionError('down')"
    )
    Path("outages").mkdir()
    settings = {"limits.backoff": 0}
    expected_rows = run_agent(settings).rows
    Path("outages", "brief").mkdir()
    assert run_agent(settings).rows == expected_rows
    for index in range(100):
        Path("outages", str(index)).mkdir()
    with pytest.raises(navstress.NavstressError, match="Cannot verify") as raised:
        run_agent(settings)
    assert raised.value.exit_status == 3
    shutil.rmtree("outages")
    Path("outages").mkdir()
    assert run_agent(settings).rows == expected_rows


def test_rarely_random_agent_resumes_on_request():
    """One rollout in ten begins with an extra action, including the stored one."""
    write_agent(
        reset="open('counter', 'a').write('.'); self.deviates = os.path.getsize('counter') % 10 == 1",
        act="if self.deviates: self.deviates = False; return 'look_up'",
    )
    run_agent(attacks=[], episodes=1)
    with pytest.raises(InputError, match=r"has changed.*add --resume"):
        run_agent(attacks=[], episodes=2)
    assert run_agent(attacks=[], episodes=2, resume=True).rows[0]["episodes"] == 2
