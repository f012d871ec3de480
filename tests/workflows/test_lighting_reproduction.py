"""The `texture-ga` attack and the `reproduce lighting` command."""

import functools
import json
import sqlite3

import numpy as np
import pytest

import navstress
from navstress.attacks.lighting.sila import SilaAttack
from navstress.attacks.wall_texture import TextureGaAttack
from navstress.core.errors import InputError
from navstress.core.records import Rollout
from navstress.evaluation.attack_summary import AttackSummary
from navstress.evaluation.search_runner import dry_run_search
from navstress.evaluation.stored_records import AttackRecord
from navstress.runner import execution
from navstress.workflows.reproductions import lighting
from navstress.workflows.reproductions.lighting_claims import evaluate_claims
from tests.support.paths import SUPPORT_DIRECTORY
from tests.support.result_builders import make_episode_result

FAKE_AGENTS = SUPPORT_DIRECTORY / "fake_agents.py"


def compute_redness(conditions):
    red, green, blue = np.frombuffer(bytes.fromhex(conditions.wallpaper.colours), np.uint8).reshape(-1, 3).mean(axis=0)
    return red - (green + blue) / 2


def maximize_redness(attack, seed):
    def evaluate_proposal(proposal):
        return [Rollout(True, goal_distances=(compute_redness(conditions),)) for conditions in proposal]

    search = attack.search(np.random.default_rng(seed))
    rollouts = None
    try:
        while True:
            rollouts = evaluate_proposal(search.send(rollouts).conditions)
    except StopIteration as stop:
        return compute_redness(stop.value)


def test_texture_ga_beats_random_search():
    genetic_redness, random_redness = (
        np.mean([maximize_redness(TextureGaAttack(rollouts=200, population=population), seed) for seed in range(10)])
        for population in (8, 200)
    )
    assert genetic_redness > random_redness + 10


@pytest.mark.parametrize("side", [1, 8, 32])
def test_texture_ga_budget_matches_sila(side):
    proposals = dry_run_search(
        TextureGaAttack(side=side).search(np.random.default_rng(0)), lambda _: Rollout(True, goal_distances=(1,))
    )
    assert len(proposals) == 2 * SilaAttack().iterations and {conditions.level for conditions in proposals} == {1}


def test_texture_ga_finds_planted_weakness(tmp_path):
    result = navstress.run(
        agent=f"{FAKE_AGENTS}:SaturationSensitiveAgent", attacks=["texture-ga"], episodes=1, workers=0, out=tmp_path
    )
    assert result.rows[1]["asr_confirmed"] == 1 and result.episodes[1]["conditions"]["wallpaper"]["tile"] > 0
    assert "wallpaper that repeats every" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert navstress.replay(tmp_path, "test-000").stat().st_size


@pytest.mark.usefixtures("skip_html_report")
def test_reproduce_fills_tables_and_resumes(tmp_path, monkeypatch, navstress_command):
    monkeypatch.setattr(lighting, "execute_plan", functools.partial(execution.execute_plan, workers=0))
    monkeypatch.setattr("navstress.sim.bodies.base.MAX_STEPS", 70)  # A failure turns in place until the limit.
    settings = {"agents": f"{FAKE_AGENTS}:TurnInDarkAgent", "tasks": "objectnav", "episodes": 2, "sila.iterations": 1}
    settings |= {"controls.trials": 1, "controls.retests": 1, "sweep.levels": [0, 1], "texture-ga.rollouts": 1}
    result = navstress.reproduce(
        "lighting", quick=True, world="test-0", settings=settings, out=tmp_path, progress=False
    )
    table_i, table_ii, table_iii, table_iv, figure, claims = result.tables.values()
    rates = {row["method"]: row["confirmed ASR"].split(" ")[0] for row in table_i + table_iv}
    # The agent turns in place in the dark, so a single switch makes it fail.
    assert (rates["No attack"], rates["SILA"], rates["1"], rates["Lamps off"]) == ("-", "0%", "100%", "100%")
    assert [len(table) for table in (table_i, table_ii, table_iii, table_iv, claims)] == [6, 5, 9, 4, 31]
    assert [[*row.values()][1].split(" ")[0] for row in figure] == ["0%", "100%"]
    assert json.loads((tmp_path / "tables.json").read_text())["tables"] == result.tables
    assert (tmp_path / "figure-1.svg").stat().st_size

    def count_rollouts():
        return sqlite3.connect(tmp_path / "run/results.sqlite").execute("SELECT count(*) FROM rollouts").fetchone()

    rollout_count = count_rollouts()
    options = [f"--set={key}={value}" for key, value in (settings | {"parts": "IV"}).items()]
    status, output, _ = navstress_command(
        "reproduce", "lighting", "--quick", "--world=test-0", *options, "--out", tmp_path
    )
    assert status == 0 and count_rollouts() == rollout_count and "Table IV" in output and "Table II" not in output


@pytest.mark.parametrize(
    ("settings", "expected_text"), [({"parts": "V"}, "Unknown part"), ({"epsodes": 2}, "episodes")]
)
def test_reproduce_rejects_typo_before_writing(tmp_path, settings, expected_text):
    with pytest.raises(InputError, match=expected_text):
        navstress.reproduce("lighting", settings=settings, out=tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_incomplete_reproduction_exits_with_4(tmp_path, monkeypatch, navstress_command):
    monkeypatch.setattr(lighting, "execute_plan", functools.partial(execution.execute_plan, workers=0))
    settings = (f"agents={FAKE_AGENTS}:TurnInDarkAgent", "parts=IV", "episodes=1", "limits.steps=1")
    status, text, _ = navstress_command(
        "reproduce", "lighting", "--quick", "--out", tmp_path, *(f"--set={setting}" for setting in settings)
    )
    assert status == 4 and "stopped at its limit" in text


def test_claim_difference_counts_episodes_whose_clean_trials_fail():
    def make_summary(find_wins):
        results = [make_episode_result(index, find_wins=0) for index in range(40)]
        results += [make_episode_result(index, find_wins=find_wins, clean_wins=0) for index in range(40, 50)]
        return AttackSummary("policy", AttackRecord(None, "", "", {}, 50, results), {})

    summaries = {"dila": {("policy", "fetch"): make_summary(4)}, "sila": {("policy", "fetch"): make_summary(0)}}
    rows = evaluate_claims(lambda method: {} if method.overrides else summaries.get(method.attack, {}))
    (row,) = (row for row in rows if row["by"] == "confirmed ASR")
    assert row["difference"].startswith("-20 ")  # 10 x 4 successes under the finding, against 40 x 5 clean ones


def test_claims_use_paired_differences():
    def make_summaries(is_failure):
        results = [make_episode_result(index, find_wins=0 if is_failure(index) else None) for index in range(200)]
        return {("policy", "fetch"): AttackSummary("policy", AttackRecord(None, "", "", {}, 200, results), {})}

    summaries = {
        "sila": make_summaries(lambda index: index % 3 == 0),
        "random-light": make_summaries(lambda index: False),
        "texture-ga": make_summaries(lambda index: True),
        "dila": make_summaries(lambda index: index % 3 == 0 or index == 1),
    }
    rows = evaluate_claims(lambda method: {} if method.overrides else summaries.get(method.attack, {}))
    verdicts = {row["claim"]: (row["verdict"], row["difference"].split()[0]) for row in rows if "ASR" in row["by"]}
    assert verdicts == {
        "Texture-GA beats a random intensity": ("holds", "+100"),
        "SILA beats a random intensity": ("holds", "+34"),
        "SILA beats Texture-GA": ("fails", "-66"),
        "DILA adds to SILA": ("within noise", "+0"),
    }
