"""Which changes prevent the reuse of a run, for inputs that resemble secrets, caches or weights."""

import sys
from pathlib import Path

import pytest

import navstress
from navstress.core import redaction
from navstress.core.input_recorder import InputLog
from navstress.evaluation.reuse import StaleResultsError
from tests.support.paths import SUPPORT_DIRECTORY

pytestmark = pytest.mark.usefixtures("skip_html_report")

AGENT_SOURCE = """
import os
from pathlib import Path

class Agent:
    sensors = ("rgb",)

    def __init__(self, **arguments):
        {construct}

    def reset(self, instruction, seed):
        pass

    def act(self, observation):
        {act}
        return "stop"
"""


@pytest.fixture(autouse=True)
def isolate_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(redaction, "_secrets", set())


def write_agent(construct="pass", act="pass"):
    Path("agent.py").write_text(AGENT_SOURCE.format(construct=construct, act=act))


def run_agent(settings=None):
    world = f"{SUPPORT_DIRECTORY}/leaking_components.py:OneStepWorld"
    options = {"attacks": [], "episodes": 2, "workers": 0, "out": "run", "progress": False}
    return navstress.run(agent="agent.py:Agent", world=world, settings=settings or {}, **options)


@pytest.mark.parametrize("name", ["agent.model_key", "agent.s3_key", "agent.signature"])
def test_changed_ambiguous_argument_is_refused(name):
    write_agent()
    run_agent({name: "first-model", "agent.api_key": "first-key"})
    run_agent({name: "first-model", "agent.api_key": "second-key"})
    with pytest.raises(StaleResultsError, match=f"argument {name}"):
        run_agent({name: "second-model", "agent.api_key": "second-key"})
    assert b"first-model" not in Path("run/results.sqlite").read_bytes()


def test_changed_ambiguous_attack_setting_gets_new_row():
    write_agent()
    components = f"{SUPPORT_DIRECTORY}/leaking_components.py"

    def count_attack_rows(model_key, api_key):
        result = navstress.run(
            agent="agent.py:Agent",
            world=f"{components}:OneStepWorld",
            attacks=[f"{components}:RemoteAttack"],
            settings={"RemoteAttack.model_key": model_key, "RemoteAttack.api_key": api_key},
            episodes=1,
            workers=0,
            out="run",
        )
        return len(result.rows) - 1

    assert count_attack_rows("first-model", "first-key") == 1
    assert count_attack_rows("first-model", "second-key") == 1
    assert count_attack_rows("second-model", "second-key") == 2
    assert b"first-model" not in Path("run/results.sqlite").read_bytes()


def test_changed_ambiguous_variable_is_refused(monkeypatch):
    write_agent(construct="os.environ['MODEL_KEY']")
    monkeypatch.setenv("MODEL_KEY", "first-model")
    run_agent()
    monkeypatch.setenv("MODEL_KEY", "second-model")
    with pytest.raises(StaleResultsError, match="MODEL_KEY"):
        run_agent()


@pytest.mark.parametrize("name", ["added_tokens.json", ".cache/w.pkl", ".cache/config.json"])
def test_changed_project_file_is_refused(name):
    write_agent(construct=f"Path({name!r}).read_text()")
    Path(".cache").mkdir()
    Path(name).write_text("first")
    run_agent()
    Path(name).write_text("second")
    with pytest.raises(StaleResultsError, match=name):
        run_agent()


def test_user_cache_is_ignored_except_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("cache").mkdir()
    paths = [Path("cache", name) for name in ("fonts.json", "w.pkl", "w.pt")]
    for path in paths:
        path.write_text("content")
    log = InputLog()
    with log.record():
        for path in paths:
            path.read_text()
    assert [name for _, name, _ in log.take_new_entries()] == ["cache/w.pkl", "cache/w.pt"]


@pytest.mark.parametrize(("name", "prefix"), [(".env", "LLM_API_KEY="), ("hf_token.txt", "")])
def test_key_from_credentials_file_is_redacted(name, prefix, capfd):
    write_agent(act=f"print('rejected', Path({name!r}).read_text().split('=')[-1])")
    Path(name).write_text(f"{prefix}zq81hhx0plm2\n")
    run_agent()
    printed = "".join(capfd.readouterr())
    assert "rejected [redacted]" in printed and "zq81hhx0plm2" not in printed


def test_file_saved_by_compiled_code_is_an_output():
    # As with torch.save, only the call hook sees the path.
    write_agent(act="os.path.abspath('debug_state.pt'), os.system('echo $$ >> debug_state.pt')")
    assert run_agent().run_directories == run_agent().run_directories
