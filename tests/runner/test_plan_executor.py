"""Tests the phase that confirms each attack's mildest findings."""

import numpy as np
import pytest

import navstress
from benchmarks.harness import count_agent_steps
from navstress.attacks.lighting.baselines import LightSweepAttack
from navstress.core.rollout_state import RolloutState
from navstress.evaluation.determinism import NONDETERMINISM_NOTE
from navstress.evaluation.store import ResultStore
from tests.support.paths import SUPPORT_DIRECTORY
from tests.support.planted_regressions import AGENT, WORLD, PlantedAgent

pytestmark = pytest.mark.usefixtures("skip_html_report")

SETTINGS = {"sweep.levels": [0.3], "controls.confirmations": 3}


def run_sweep(out, workers=0, **settings):
    return navstress.run(
        agent=f"{SUPPORT_DIRECTORY}/fake_agents.py:BatchedAgent",
        world="tests.support.fake_world:EpisodeWorld",
        attacks=["sweep"],
        episodes=10,
        settings=SETTINGS | settings,
        workers=workers,
        out=out,
        progress=False,
    )


def test_confirmation_changes_no_rate(tmp_path):
    confirmed = run_sweep(tmp_path / "confirmed").rows[1]
    unconfirmed = run_sweep(tmp_path / "unconfirmed", **{"controls.confirmations": 0}).rows[1]
    assert (confirmed["confirmed_finds"], unconfirmed["confirmed_finds"]) == (3, 0)
    for key in confirmed:
        if key.startswith(("asr", "success_rate", "attacked_success")):
            assert confirmed[key] == unconfirmed[key]


def test_confirmation_is_independent_of_workers_and_kills(tmp_path, monkeypatch):
    expected = run_sweep(tmp_path / "serial")
    parallel = run_sweep(tmp_path / "parallel", workers=2)
    assert (parallel.rows, parallel.episodes) == (expected.rows, expected.episodes)

    add_episode_result = ResultStore.add_episode_result

    def interrupt_after_confirmation(store, attack_id, result):
        add_episode_result(store, attack_id, result)
        if result.is_confirmed:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ResultStore, "add_episode_result", interrupt_after_confirmation)
        run_sweep(tmp_path / "killed")
    assert navstress.load(tmp_path / "killed").rows[1]["confirmed_finds"] == 1
    resumed = run_sweep(tmp_path / "killed")
    assert (resumed.rows, resumed.episodes) == (expected.rows, expected.episodes)
    assert count_agent_steps(tmp_path / "killed") == count_agent_steps(tmp_path / "serial")


def test_error_in_confirmation_keeps_stored_result(tmp_path, monkeypatch, capsys):
    expected = run_sweep(tmp_path, **{"controls.confirmations": 0, "controls.chance": False})

    spawn_body = RolloutState.spawn_body

    def spawn_or_raise(state, world):
        if state.trial.number > 1:
            raise ConnectionError("The service is down.")
        spawn_body(state, world)

    with monkeypatch.context() as patch:
        patch.setattr(RolloutState, "spawn_body", spawn_or_raise)
        interrupted = run_sweep(tmp_path, **{"limits.retries": 0, "controls.chance": False})
    assert interrupted.rows == expected.rows and "left unconfirmed" in capsys.readouterr().err


def test_confirmation_changes_no_rate_once_agent_proves_nondeterministic(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)

    def fail_randomly_in_dim_light(self, observation):
        is_dim = observation["rgb"].mean() < 50
        return "stop" if is_dim and rng.random() < 0.15 else observation["expert_action"]

    def run_agent(confirmations):
        settings = SETTINGS | {"controls.confirmations": confirmations}
        options = {"attacks": ["sweep"], "episodes": 60, "workers": 0, "resume": True, "out": tmp_path}
        return navstress.run(agent=AGENT, world=WORLD, settings=settings, **options)

    monkeypatch.setattr(PlantedAgent, "act", fail_randomly_in_dim_light)
    expected = run_agent(0).rows[1]
    result = run_agent(10)
    assert NONDETERMINISM_NOTE in result.attack_summaries[1].agent_task.metadata.notes
    assert result.rows[1]["asr_confirmed"] == expected["asr_confirmed"] > 0.1
    assert not any(item.awaits_confirmation for item in result.attack_summaries[1].valid_results[:10])


def test_confirmation_changes_no_rate_if_search_does_not_repeat(tmp_path, monkeypatch, capsys):
    expected = run_sweep(tmp_path, **{"controls.confirmations": 0})
    monkeypatch.setattr(LightSweepAttack, "search", lambda self, rng: (yield from ()))
    assert run_sweep(tmp_path).rows == expected.rows
    assert "did not repeat" in capsys.readouterr().err
