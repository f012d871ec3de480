"""Whole runs with planted secrets and lone surrogates, and a search of everything that they store or print."""

import base64
import contextlib
import html
import json
import os
import shutil
import sqlite3
import string
import sys
import tempfile
import traceback
import zlib
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import navstress
from navstress.cli.main import main
from navstress.core import redaction
from navstress.core.errors import InputError
from navstress.core.seeding import compute_hash
from navstress.runner.reporting import FORMATS
from tests.support.paths import DATA_DIRECTORY, SUPPORT_DIRECTORY

COMPONENTS = SUPPORT_DIRECTORY / "leaking_components.py"
SETTINGS = {"sweep.levels": [0.1], "limits.retries": 0, "limits.error_share": 1}
# No encoding changes the alphanumeric marker in the middle, so the search does not depend on the redaction code.
MARKER = "Zq7Marker"
AFFIXES = st.text(string.ascii_letters + string.digits + "+/=_-.~!*&%<>é", max_size=6)
SECRET_LISTS = st.lists(st.tuples(AFFIXES, AFFIXES), min_size=7, max_size=7).map(
    lambda pairs: [f"x{prefix}{MARKER}{index}{suffix}" for index, (prefix, suffix) in enumerate(pairs)]
)


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch, tmp_path):
    monkeypatch.setattr(redaction, "_secrets", set())
    monkeypatch.chdir(tmp_path)


def run_agent(settings, agent="LeakingAgent", world="OneStepWorld", **arguments):
    arguments = {"episodes": 2, "workers": 0, "progress": False} | arguments
    return navstress.run(
        agent=f"{COMPONENTS}:{agent}", world=f"{COMPONENTS}:{world}", settings=SETTINGS | settings, **arguments
    )


def read_stored_output(root):
    """Return all paths and file contents under `root`, with the database's blobs decompressed."""
    parts = []
    for path in root.rglob("*"):
        parts += [os.fsencode(path.relative_to(root)), path.read_bytes() if path.is_file() else b""]
        if path.name == "results.sqlite":
            with contextlib.closing(sqlite3.connect(path)) as database:
                parts += [zlib.decompress(blob) for (blob,) in database.execute("SELECT rollout FROM rollouts")]
    return b"\n".join(parts).decode(errors="replace")


def render_reports(run_directory):
    return "\n".join(navstress.report(run_directory, format=name) for name in FORMATS)


def run_with_planted_secrets(secrets, monkeypatch, capfd, *options):
    """Run the command line in a new directory, and return everything that it stored and printed."""
    api_key, password, listed_key, bearer_token, variable, world_token, attack_key = secrets
    redaction._secrets.clear()
    redaction._register_environment.cache_clear()
    monkeypatch.setenv("LLM_API_KEY", variable)
    monkeypatch.chdir(tempfile.mkdtemp(dir="."))
    assignments = SETTINGS | {
        "agent.api_key": api_key,
        "agent.endpoint": f"https://bob:{quote(password, safe='')}@llm.invalid/v1",
        "agent.api_keys": [listed_key],
        "agent.headers": [f"Authorization: Bearer {bearer_token}"],
        "world.token": world_token,
        "RemoteAttack.api_key": attack_key,
        "gates": [{"metric": "clean_success", "min": 0.1}],
    }
    arguments = [f"--agent={COMPONENTS}:LeakingAgent", f"--world={COMPONENTS}:OneStepWorld", "--episodes=2"]
    arguments += ["--attack=sweep", f"--attack={COMPONENTS}:RemoteAttack"]
    main(["run", *arguments, *options, *(f"--set={key}={value!r}" for key, value in assignments.items())])
    printed = "".join(capfd.readouterr())
    assert "stdout: 429" in printed and "RuntimeError: 429" in printed and "attack: [redacted]" in printed
    (run_directory,) = Path("runs").iterdir()
    stored = read_stored_output(Path())
    assert "junit.xml" in stored and "RuntimeError: 429" in stored
    return "\n".join([printed, stored, render_reports(run_directory)])


@settings(max_examples=6, phases=[Phase.generate], suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(SECRET_LISTS)
def test_no_output_contains_a_planted_secret(monkeypatch, capfd, secrets):
    output = run_with_planted_secrets(secrets, monkeypatch, capfd, "--workers=0")
    basic_auth = base64.b64encode(f"bob:{secrets[1]}".encode()).decode()
    assert [line for line in output.splitlines() if MARKER in line or basic_auth[8:-4] in line] == []


@pytest.mark.parametrize(
    "options", [[], [f"--set=bridge.agent={sys.executable}", "--workers=0"]], ids=["worker", "bridge"]
)
def test_child_process_output_contains_no_secret(options, monkeypatch, capfd):
    secrets = [f"{MARKER}/{index}" for index in range(7)]
    output = run_with_planted_secrets(secrets, monkeypatch, capfd, "--set=agent.native_output=true", *options)
    assert "subprocess: 429" in output
    assert [line for line in output.splitlines() if MARKER in line] == []


def test_python_api_redacts_prints_and_chained_exceptions(capfd):
    run_agent({"agent.api_key": MARKER})
    with pytest.raises(InputError, match=r"Rejected \[redacted\]") as raised:
        run_agent({"agent.api_key": MARKER}, agent="UnbuildableAgent")
    assert MARKER not in "".join([*capfd.readouterr(), *traceback.format_exception(raised.value)])


def test_check_output_contains_no_secret(capfd, tmp_path):
    arguments = [f"{COMPONENTS}:UnbuildableAgent", f"--world={COMPONENTS}:OneStepWorld"]
    main(["check", *arguments, f"--set=agent.api_key={MARKER}"])
    output = "".join(capfd.readouterr()) + read_stored_output(tmp_path)
    assert "Rejected [redacted]" in " ".join(output.split()) and MARKER not in output


def test_check_redacts_a_secret_that_line_wrapping_would_split(capfd, tmp_path):
    passphrase = " ".join([MARKER] * 12)
    arguments = [f"{COMPONENTS}:UnbuildableAgent", f"--world={COMPONENTS}:OneStepWorld"]
    main(["check", *arguments, f"--set=agent.api_key={passphrase}"])
    output = "".join(capfd.readouterr()) + read_stored_output(tmp_path)
    assert "Rejected [redacted]" in " ".join(output.split()) and MARKER not in output


def test_rotated_key_resumes_in_the_same_directory(monkeypatch):
    directories = []
    for key in ("first-key", "second-key"):
        monkeypatch.setenv("LLM_API_KEY", f"{key}-variable")
        endpoint = f"https://bob:{key}-password@llm.invalid"
        directories += run_agent({"agent.api_key": key, "agent.endpoint": endpoint}).run_directories
    assert directories[0] == directories[1]
    with pytest.raises(InputError, match="max_tokens"):
        run_agent({"agent.api_key": "second-key", "agent.max_tokens": 6}, out=directories[0])


def test_matrix_rows_that_differ_only_by_a_secret_stay_separate(tmp_path):
    keys = [f"{MARKER}{index}" for index in range(4)]
    matrix = {"matrix.agent.api_key": keys[:2], "matrix.RemoteAttack.api_key": keys[2:]}
    outcome = run_agent(matrix, attacks=[f"{COMPONENTS}:RemoteAttack"])
    assert len({(row.agent, row.label) for row in outcome.attack_summaries}) == 2 * 3
    assert all(len(row.attack_record.episode_results) == 2 for row in outcome.attack_summaries)
    assert MARKER not in read_stored_output(tmp_path)


def test_secrets_stored_in_format_2_are_not_reported(tmp_path):
    short_hash = compute_hash(f"{MARKER}5")[:6]
    arguments = {
        "endpoint": f"https://bob:{MARKER}1@llm.invalid",
        "api_keys": [f"{MARKER}2"],
        "key": f"hidden ({short_hash})",
    }
    error = f"RuntimeError: {MARKER}1 {MARKER}2 {MARKER}3 {MARKER}5. https://llm.invalid?key={MARKER}4"
    with contextlib.closing(sqlite3.connect(tmp_path / "results.sqlite")) as database:
        database.executescript((DATA_DIRECTORY / "2.sql").read_text())
        row_count = len(navstress.load(tmp_path).attack_summaries)
        database.execute(
            f"UPDATE subjects SET agent = agent || ' (key=hidden ({short_hash}))', "
            """identity = json_set(identity, '$."agent arguments"', json(?))""",
            [json.dumps(arguments)],
        )
        database.execute(
            "UPDATE studies SET variant = 'api_key=' || ?1, settings = json_set(settings, '$.api_key', ?1) "
            "WHERE attack != 'clean'",
            [f"{MARKER}3"],
        )
        database.execute("UPDATE verdicts SET verdict = json_set(verdict, '$.error', ?) WHERE rowid = 1", [error])
        database.commit()
    reports = render_reports(tmp_path)
    assert "RuntimeError: [redacted]" in reports and MARKER not in reports and short_hash not in reports
    assert len(navstress.load(tmp_path).attack_summaries) == row_count


def test_lone_surrogates_are_stored_printed_and_reported(tmp_path, capfd):
    undecodable = os.fsdecode(b"caf\xe9")
    agent_file = shutil.copy(COMPONENTS, tmp_path / f"{undecodable}.py")
    arguments = [f"--agent={agent_file}:LeakingAgent", f"--world={COMPONENTS}:SurrogateWorld", f"--out={undecodable}"]
    arguments += ["--attack=sweep", "--episodes=2", "--workers=0", f"--set=agent.endpoint={undecodable}"]
    arguments += [f"--set={key}={value}" for key, value in SETTINGS.items()]
    statuses = [main(["run", *arguments]) for _ in range(2)]  # the second run resumes
    statuses += [main(["report", undecodable, f"--format={name}"]) for name in FORMATS]
    assert set(statuses) == {0}, capfd.readouterr().err
    assert r"Stop \ud83d" in html.unescape(Path(undecodable, "report.html").read_text())
