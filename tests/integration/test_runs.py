"""Tests complete runs in the built-in world: reports, resuming, merging, errors and stored formats."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys

import pytest

import navstress
from navstress.core.contracts import ObservationRequest
from navstress.core.errors import InputError
from navstress.evaluation.store import ResultStore
from navstress.tasks.episodes import generate_split_episodes
from tests.support.fake_agents import BrightnessBandAgent, LightInvariantAgent
from tests.support.paths import DATA_DIRECTORY, SUPPORT_DIRECTORY

FAKE_AGENTS = SUPPORT_DIRECTORY / "fake_agents.py"
QUICK_SETTINGS = {"sila.iterations": 2, "sweep.levels": [0.0, 0.8], "controls.trials": 2, "controls.retests": 1}


def run_evaluation(run_directory, agent=f"{FAKE_AGENTS}:BrightnessBandAgent", settings=(), **options):
    options = {"episodes": 2, "attacks": ["sweep"], "workers": 0} | options
    return navstress.run(
        agent=agent, settings=QUICK_SETTINGS | dict(settings), out=run_directory, progress=False, **options
    )


def read_rollout_rows(run_directory):
    with sqlite3.connect(run_directory / "results.sqlite") as database:
        return database.execute("SELECT rowid, * FROM rollouts ORDER BY rowid").fetchall()


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    return run_evaluation(tmp_path_factory.mktemp("finished"))


@pytest.fixture
def copied_run(finished_run, tmp_path):
    return shutil.copytree(finished_run.run_directories[0], tmp_path / "copy")


@pytest.mark.usefixtures("skip_html_report")
def test_sweep_finds_planted_brightness_band(world, tmp_path):
    (episode,) = generate_split_episodes("test", [0], None)
    requests = [ObservationRequest(world.spawn(episode, None), level, (), 0) for level in (0.25, 0.55)]
    low, high = (observation["rgb"].mean() for observation in world.observe(requests, ["rgb"]))
    result = navstress.run(agent=BrightnessBandAgent(low, high), attacks=["sweep"], episodes=1, out=tmp_path)
    _, attacked = result.episodes
    assert attacked["confirmed"] and attacked["light_level"] == 0.5


def test_json_report_has_documented_fields(finished_run, navstress_command):
    status, output, _ = navstress_command("report", finished_run.run_directories[0], "--format", "json")
    report = json.loads(output)
    clean, sweep = report["rows"]
    assert status == 0
    assert [clean[key] for key in ("agent", "task", "attack", "asr", "privileged")] == [
        "BrightnessBandAgent",
        "objectnav",
        "clean",
        None,
        True,
    ]
    assert [sweep[key] for key in ("episodes", "errors", "success_rate", "spl", "episode_length")] == [2, 0, 0, 0, 1]
    assert [sweep[key] for key in ("asr", "asr_confirmed", "asr_chance")] == [1, 1, 0]
    assert 0 < sweep["search_steps"] < sweep["total_steps"]
    expected = {
        "episode": "test-001",
        "attack": "sweep",
        "success": False,
        "steps": 1,
        "error": None,
        "confirmed": True,
        "light_level": 0,
    }
    assert report["episodes"][-1].items() >= expected.items()
    assert report["runs"][0]["versions"]["mitsuba"] and report["subjects"][0]["identity"]["seed"] == 0


@pytest.mark.usefixtures("skip_html_report")
def test_extended_run_reuses_rollouts(copied_run, tmp_path):
    before = read_rollout_rows(copied_run)
    run_evaluation(copied_run)
    assert read_rollout_rows(copied_run) == before
    extended = run_evaluation(copied_run, episodes=3, attacks=["sweep", "dila"])
    assert read_rollout_rows(copied_run)[: len(before)] == before
    assert (
        extended.episodes == run_evaluation(tmp_path / "uninterrupted", episodes=3, attacks=["sweep", "dila"]).episodes
    )


@pytest.mark.usefixtures("skip_html_report")
def test_changed_attack_settings_add_row(copied_run):
    result = run_evaluation(copied_run, settings={"sweep.levels": [0.9]})
    assert [(row["variant"], row["asr"]) for row in result.rows[1:]] == [("levels=[0.0, 0.8]", 1), ("levels=[0.9]", 0)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed: 0 -> 1"),
        ({"agent.high": 5}, "agent arguments"),
        ({"world.resolution": "40x30"}, "world.resolution"),
        ({"controls.trials": 3}, "controls"),
    ],
)
def test_resume_rejects_changed_settings(copied_run, finished_run, change, message):
    with pytest.raises(InputError, match=message):
        run_evaluation(copied_run, settings=change)
    assert navstress.load(copied_run).episodes == finished_run.episodes


def test_resume_rejects_changed_agent_code(copied_run, tmp_path):
    (tmp_path / "fake_agents.py").write_text(FAKE_AGENTS.read_text().replace("high=60", "high=61"))
    with pytest.raises(InputError, match="agent code"):
        run_evaluation(copied_run, f"{tmp_path}/fake_agents.py:BrightnessBandAgent")


def test_secret_arguments_are_not_stored(tmp_path):
    (tmp_path / "remote.py").write_text(
        FAKE_AGENTS.read_text() + "\ndef build_agent(api_key, headers, max_tokens):\n    return LightInvariantAgent()\n"
    )
    settings = {"agent.api_key": "s3cret", "agent.headers.Authorization": "Bearer s3cret", "agent.max_tokens": 77}
    run_evaluation(tmp_path / "out", f"{tmp_path}/remote.py:build_agent", settings, episodes=1, attacks=[])
    stored = b"".join(path.read_bytes() for path in (tmp_path / "out").iterdir())
    assert b"s3cret" not in stored and b'"max_tokens": 77' in stored
    with pytest.raises(InputError, match="agent arguments"):
        run_evaluation(
            tmp_path / "out", f"{tmp_path}/remote.py:build_agent", settings | {"agent.max_tokens": 78}, attacks=[]
        )


def test_resume_rejects_in_memory_agent(tmp_path):
    run_evaluation(tmp_path, LightInvariantAgent(), episodes=1, attacks=[])
    with pytest.raises(InputError, match="an object in memory"):
        run_evaluation(tmp_path, LightInvariantAgent(), episodes=1, attacks=[])


@pytest.mark.usefixtures("skip_html_report")
def test_merged_shards_match_full_run(finished_run, tmp_path):
    first, second = (run_evaluation(tmp_path / str(index), shard=f"{index}/2") for index in (1, 2))
    assert (first.exit_status, first.rows[0]["episodes"], first.rows[0]["pending"]) == (0, 1, 1)
    assert (
        navstress.load(*first.run_directories, *second.run_directories, *first.run_directories).rows
        == finished_run.rows
    )


def test_merge_separates_agents_with_same_name(finished_run, tmp_path):
    other = run_evaluation(tmp_path, settings={"agent.high": 1}, attacks=[])
    assert [row["agent"] for row in navstress.load(*finished_run.run_directories, *other.run_directories).rows] == [
        "BrightnessBandAgent",
        "BrightnessBandAgent",
        "BrightnessBandAgent #2",
    ]


@pytest.mark.parametrize("limit_settings", [{"limits.steps": 30}, {"limits.minutes": 1e-6}])
@pytest.mark.usefixtures("skip_html_report")
def test_limited_run_is_resumable(finished_run, tmp_path, limit_settings):
    limited_run = run_evaluation(tmp_path, settings=limit_settings)
    assert limited_run.exit_status == 4 and "not complete" in str(limited_run)
    assert run_evaluation(tmp_path).rows == finished_run.rows


def test_run_directory_allows_one_writer(copied_run):
    with ResultStore.open_for_writing(copied_run), pytest.raises(InputError, match="Another run is writing"):
        run_evaluation(copied_run)


@pytest.mark.parametrize(
    ("name", "expected"), [("report.html", "other than a navstress run"), ("results.sqlite", "not a database")]
)
def test_foreign_files_are_not_overwritten(tmp_path, name, expected):
    (tmp_path / name).write_text("user data")
    with pytest.raises(navstress.NavstressError, match=expected):
        run_evaluation(tmp_path)
    assert (tmp_path / name).read_text() == "user data"


@pytest.mark.parametrize(
    ("pragma", "expected"), [("user_version = 99", "Upgrade"), ("application_id = 7", "not a navstress")]
)
def test_newer_or_foreign_database_is_rejected(copied_run, pragma, expected):
    sqlite3.connect(copied_run / "results.sqlite").execute(f"PRAGMA {pragma}").connection.close()
    with pytest.raises(InputError, match=expected):
        navstress.load(copied_run)


@pytest.mark.parametrize("version", range(1, navstress.evaluation.database.FORMAT_VERSION + 1))
def test_stored_formats_open_completely(tmp_path, captured_replays, version):
    with sqlite3.connect(tmp_path / "results.sqlite") as database:
        database.executescript((DATA_DIRECTORY / f"{version}.sql").read_text())
    result = navstress.load(tmp_path)
    expected = json.loads((DATA_DIRECTORY / f"{version}.json").read_text())
    report = json.loads(navstress.report(tmp_path, format="json"))
    for section, entries in expected.items():
        for actual_entry, expected_entry in zip(report[section], entries, strict=True):
            # An interval is not stored. It is computed when the run is read, by the current method.
            bound_keys = {
                key for key, value in expected_entry.items() if key.endswith(("_low", "_high")) and value is not None
            }
            assert (
                actual_entry.items() >= {key: expected_entry[key] for key in expected_entry.keys() - bound_keys}.items()
            )
            assert all(0 <= actual_entry[key] <= 1 for key in bound_keys)
    assert [gate.status for gate in result.gate_results] == ["undecided"]
    navstress.replay(tmp_path, "test-000", "dila")
    lengths = [(len(item.frames), len(item.list_lights())) for item in captured_replays[0].rollouts]
    assert lengths == [(34, 34), (500, 500)]


@pytest.mark.usefixtures("skip_html_report")
def test_full_disk_preserves_results(copied_run, finished_run):
    # RLIMIT_FSIZE interrupts a write partway, as a full disk does.
    limit = (copied_run / "results.sqlite").stat().st_size + 8192
    script = (
        f"import resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}));"
        "from navstress.cli.main import main; sys.exit(main())"
    )
    settings = [f"--set={key}={value}" for key, value in QUICK_SETTINGS.items()]
    arguments = [
        "run",
        "--agent",
        f"{FAKE_AGENTS}:BrightnessBandAgent",
        "--episodes=2",
        "--attack=random-light-best",
        "--workers=0",
        "--out",
        copied_run,
    ]
    process = subprocess.run(
        [sys.executable, "-c", script, *arguments, *settings], capture_output=True, text=True, env=os.environ
    )
    assert process.returncode == 2 and "Cannot use" in process.stderr and "Traceback" not in process.stderr
    assert navstress.load(copied_run).rows[:2] == finished_run.rows
    assert run_evaluation(copied_run, attacks=["random-light-best"]).rows[2]["pending"] == 0


def test_errors_are_stored_and_retried_on_request(tmp_path, navstress_command):
    flag = tmp_path / "flag"
    flag.mkdir()
    arguments = [
        "run",
        "--agent",
        f"{FAKE_AGENTS}:FaultInjectingAgent",
        "--episodes=2",
        "--workers=0",
        "--out",
        tmp_path / "out",
    ]
    arguments += [
        f"--set={setting}"
        for setting in ("agent.fault=jump", "agent.word=bed", f"agent.flag={flag}", "limits.backoff=0")
    ]
    status, output, _ = navstress_command(*arguments)
    assert status == 3 and "Unknown action 'jump'. Choose from: stop, forward" in output and "chatter" not in output
    assert [(row["errors"], row["success_rate"]) for row in navstress.load(tmp_path / "out").rows] == [(1, 0.5)]
    flag.rmdir()
    assert navstress_command(*arguments)[0] == 3
    assert navstress_command(*arguments, "--retry-errors")[0] == 0


def test_failing_run_aborts_and_can_restart(tmp_path):
    class CrashingAgent(LightInvariantAgent):
        name = "custom"

        def reset(self, instruction, seed):
            raise KeyError("weights")

    with pytest.raises(navstress.NavstressError, match=r"all ended in an error.*KeyError") as error_info:
        run_evaluation(tmp_path, CrashingAgent, {"limits.retries": 0}, episodes=200, attacks=[])
    assert error_info.value.exit_status == 3 and len(read_rollout_rows(tmp_path)) == 10
    CrashingAgent.reset = LightInvariantAgent.reset
    assert run_evaluation(tmp_path, CrashingAgent, attacks=[]).exit_status == 0


@pytest.mark.usefixtures("skip_html_report")
def test_gates_set_status_and_write_junit(copied_run):
    gates = [{"metric": "clean_success", "min": 0.01}, {"metric": "asr_confirmed", "max": 0.01}]
    assert run_evaluation(copied_run, settings={"gates": gates}).exit_status == 1
    assert 'tests="2" failures="1" errors="0"' in (copied_run / "junit.xml").read_text()


def test_unretried_errors_are_preserved(tmp_path):
    agent = f"{FAKE_AGENTS}:FaultInjectingAgent"
    settings = {"agent.fault": "jump", "agent.word": "bed", "limits.retries": 0}
    run_evaluation(tmp_path, agent, settings, attacks=[])
    assert run_evaluation(tmp_path, agent, settings, attacks=[], episodes=1, retry_errors=True).rows[0]["errors"] == 1


def test_unbuilt_agent_leaves_gates_undecided(tmp_path):
    agents = [{"spec": "expert"}, {"spec": "mapper", "arguments": {"threshold": 7}}]
    gates = [{"metric": "error_share", "max": 0.5}]
    assert run_evaluation(tmp_path, "expert", {"gates": gates}, attacks=[]).exit_status == 0
    with pytest.raises(InputError, match="threshold"):
        run_evaluation(tmp_path, None, {"agents": agents, "gates": gates}, attacks=[])
    assert navstress.load(tmp_path).exit_status == 4 and not (tmp_path / "junit.xml").exists()
    assert run_evaluation(tmp_path, "expert", {"gates": gates}, attacks=[]).exit_status == 0


def test_old_format_is_upgraded_only_by_run(tmp_path):
    path = tmp_path / "results.sqlite"
    with sqlite3.connect(path) as database:
        database.executescript((DATA_DIRECTORY / "1.sql").read_text())
    stored, before = path.read_bytes(), navstress.load(tmp_path).rows
    assert path.read_bytes() == stored
    after = navstress.run(agent="expert", episodes=1, workers=0, out=tmp_path, progress=False).rows
    assert after[:-1] == before and after[-1]["success_rate"] == 1
    assert sqlite3.connect(path).execute("PRAGMA user_version").fetchone() == (3,)
