"""Tests the cost of a search: step budgets, batched retests and the reuse of rollouts."""

import math
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import navstress
from navstress.attacks.lighting.baselines import BestOfRandomLightAttack, LightSweepAttack
from navstress.attacks.lighting.dila import DilaAttack
from navstress.attacks.lighting.margin import MinimalLightChangeAttack
from navstress.attacks.lighting.search_utils import ALL_RETESTS
from navstress.attacks.lighting.sila import SilaAttack
from navstress.core.contracts import Proposal
from navstress.core.records import CLEAN, Conditions, Rollout
from navstress.evaluation.episode_result import ConfirmationSettings
from navstress.evaluation.evaluator import evaluate_episode
from tests.support.fake_agents import TurnInDarkAgent
from tests.support.fake_world import (
    evaluate_agent,
    evaluate_scripted,
    make_episode,
    make_start_poses,
    run_evaluation,
    summarize_results,
)
from tests.support.paths import SUPPORT_DIRECTORY

pytestmark = pytest.mark.usefixtures("skip_html_report")

FAKE_AGENTS_PATH = SUPPORT_DIRECTORY / "fake_agents.py"


def load_stored_rollouts(run_directory):
    with closing(sqlite3.connect(run_directory / "results.sqlite")) as database:
        return database.execute("SELECT * FROM rollouts").fetchall()


@given(st.integers(1, 400))
def test_budget_stops_search_and_confirms_finding(step_budget):
    def run_trial(trial):
        return Rollout(trial.conditions.level > 0.3, ("forward",) * 10, make_start_poses(trial), agent_steps=10)

    attack = MinimalLightChangeAttack(low=0.05)
    limited, _ = evaluate_scripted(attack, run_trial, search_steps=step_budget)
    unlimited, _ = evaluate_scripted(attack, run_trial, search_steps=None)
    assert limited.search_steps == min(10 * math.ceil(step_budget / 10), unlimited.search_steps)
    assert limited.is_confirmed and limited.find.level <= unlimited.find.level == 0.3


def test_budget_does_not_truncate_sweep():
    def run_trial(trial):
        level = trial.conditions.level
        success = level > 0.3 and (level, trial.number) != (0.9, 0)
        return Rollout(success, poses=make_start_poses(trial), agent_steps=10)

    result, _ = evaluate_scripted(LightSweepAttack(), run_trial, search_steps=1)
    assert result.is_confirmed and result.find == Conditions(0.3)


def test_exhausted_budget_ignores_unjudged_failure():
    def run_trial(trial):
        return Rollout(not trial.conditions.switching, ("stop",), agent_steps=10)

    attack = DilaAttack(sila=SilaAttack(iterations=0), trigger="random")
    result, _ = evaluate_scripted(attack, run_trial, search_steps=1)
    assert result.success


def test_budget_limits_chance_trials():
    def run_trial(trial):
        return Rollout(trial.conditions == CLEAN, ("forward",) * 10, agent_steps=10)

    _, trials = evaluate_scripted(BestOfRandomLightAttack(), run_trial, trials=0, retests=5, search_steps=100)
    # One proposal and its five retests leave enough steps for four more proposals.
    assert [trial.number for trial in trials if trial.number > 0] == [1, 2, 3, 4, 5]


def test_new_budget_adds_row_without_rollouts(tmp_path):
    def run_with_budget(step_budget):
        settings = {"sila.iterations": 4, "controls": {"trials": 0, "chance": False, "search_steps": step_budget}}
        agent = f"{FAKE_AGENTS_PATH}:LightInvariantAgent"
        return navstress.run(agent=agent, attacks=["sila"], episodes=1, settings=settings, workers=0, out=tmp_path)

    run_with_budget(None)
    initial_rollouts = load_stored_rollouts(tmp_path)
    _, unlimited, limited = run_with_budget(1).attack_summaries
    assert load_stored_rollouts(tmp_path) == initial_rollouts
    assert limited.label == "sila (iterations=4, search_steps=1)"
    assert 0 < limited.to_dict()["search_steps"] < unlimited.to_dict()["search_steps"]


def test_retests_of_one_proposal_are_batched():
    class BatchProposalAttack(LightSweepAttack):
        def search(self, rng):
            yield Proposal([Conditions(0.1), Conditions(0.2), Conditions(0.3)], retests=ALL_RETESTS)

    batches = []

    def run_trials(trials):
        batches.append([(trial.conditions.level, trial.number) for trial in trials])
        return [Rollout(level == 1 or (level, number) == (0.2, -2), ("stop",)) for level, number in batches[-1]]

    evaluation = evaluate_episode(make_episode(), BatchProposalAttack(), ConfirmationSettings(chance=False), 0)
    result, _ = run_evaluation(evaluation, run_trials)
    assert batches[3:5] == [[(0.1, -2), (0.2, -2), (0.3, -2)], [(0.1, -3), (0.3, -3)]]
    assert result.failing_levels == (("", 0.1), ("", 0.3))


def test_chance_matches_search_without_reuse():
    rng = np.random.default_rng(0)

    def run_trials(trials):
        return [Rollout(rng.random() > 0.03, ("stop",), goal_distances=(rng.random(),)) for _ in trials]

    evaluations = (
        evaluate_episode(make_episode(number), SilaAttack(), ConfirmationSettings(), 0, "again")
        for number in range(150)
    )
    row = summarize_results([run_evaluation(evaluation, run_trials)[0] for evaluation in evaluations]).to_dict()
    assert 0.5 < row["asr"] < row["asr_chance"] + 0.1 < 0.9


def test_reuse_preserves_result_and_saves_steps():
    def evaluate_with_and_without_reuse(attack):
        return [evaluate_agent(TurnInDarkAgent(), attack, repeat=repeat)[0] for repeat in ("", "again")]

    for attack in (SilaAttack(), SilaAttack(step=0.3), DilaAttack(), LightSweepAttack()):
        cached, uncached = evaluate_with_and_without_reuse(attack)
        assert (cached.find, cached.success, cached.find_wins) == (uncached.find, uncached.success, uncached.find_wins)
    cached, uncached = evaluate_with_and_without_reuse(SilaAttack(low=0.5))
    assert uncached.search_steps == 40 * uncached.steps > 2 * cached.search_steps


@pytest.mark.parametrize(
    ("agent_name", "is_deterministic"), [("LightInvariantAgent", True), ("LeakyResetAgent", False)]
)
def test_only_deterministic_agent_reuses_rollouts(tmp_path, agent_name, is_deterministic):
    settings = {"sila.iterations": 4, "sila.high": 1.05, "sila.low": 0.95, "controls": {"trials": 0, "chance": False}}
    options = {"agent": f"{FAKE_AGENTS_PATH}:{agent_name}", "settings": settings, "workers": 0, "out": tmp_path}
    navstress.run(attacks=["sila"], episodes=1, **options)
    assert len(load_stored_rollouts(tmp_path)) == 2 + (2 if is_deterministic else 8)
    run_result = navstress.run(episodes=2, resume=not is_deterministic, **options)
    assert ("did not repeat itself" in " ".join(str(run_result).split())) != is_deterministic
