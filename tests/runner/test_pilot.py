"""Tests the pilot's estimate against complete runs, and its interval against simulated costs."""

import numpy as np
import pytest

import navstress
from benchmarks.harness import count_agent_steps
from navstress.core.errors import InputError
from navstress.runner.pilot import predict_total_steps, run_pilot
from tests.support.paths import SUPPORT_DIRECTORY

pytestmark = pytest.mark.usefixtures("skip_html_report")

OPTIONS = {
    "agent": f"{SUPPORT_DIRECTORY}/fake_agents.py:FlakyAgent",
    "world": "tests.support.fake_world:EpisodeWorld",
    "attacks": ["sila", "dila"],
    "episodes": 24,
    "workers": 0,
    "progress": False,
}
SETTINGS = {"sila.iterations": 3, "sila.step": 0.3}


def test_range_contains_steps_of_real_run(tmp_path):
    estimate = run_pilot(**OPTIONS, settings=SETTINGS, out=tmp_path / "piloted")
    (row,) = estimate.rows
    assert (row.pilot_episodes, row.remaining_episodes) == (8, 16)
    assert row.pilot_steps == count_agent_steps(tmp_path / "piloted")
    assert f"8 episodes in {row.pilot_steps:,} steps" in str(estimate)
    assert navstress.load(tmp_path / "piloted").exit_status == 4  # A pilot is an incomplete run.

    piloted = navstress.run(**OPTIONS, settings=SETTINGS, out=tmp_path / "piloted")
    direct = navstress.run(**OPTIONS, settings=SETTINGS, out=tmp_path / "direct")
    assert (piloted.rows, piloted.episodes) == (direct.rows, direct.episodes)
    total_steps = count_agent_steps(tmp_path / "direct")
    assert count_agent_steps(tmp_path / "piloted") == total_steps
    assert row.low_steps <= total_steps - row.pilot_steps <= row.high_steps
    worst_case = sum(work["most_steps"] for work in navstress.count_work(**get_plan_options(), settings=SETTINGS))
    assert row.high_steps < min(worst_case / 10, 4 * total_steps)


def get_plan_options():
    return {key: value for key, value in OPTIONS.items() if key not in ("workers", "progress")}


def test_second_pilot_samples_other_episodes(tmp_path):
    rows = [run_pilot(**OPTIONS, settings=SETTINGS, pilot_episodes=2, out=tmp_path).rows[0] for _ in range(2)]
    assert [row.remaining_episodes for row in rows] == [22, 20]


def test_interrupted_pilot_reports_worst_case(tmp_path):
    estimate = run_pilot(**OPTIONS, settings=SETTINGS | {"limits.steps": 10}, out=tmp_path)
    worst_case = sum(work["most_steps"] for work in navstress.count_work(**get_plan_options(), settings=SETTINGS))
    assert estimate.rows[0].high_steps == worst_case
    assert estimate.seconds > 0 and "a limit stopped the pilot" in str(estimate)


def test_pilot_rejects_empty_sample():
    with pytest.raises(InputError, match="--pilot must be a positive"):
        run_pilot(**OPTIONS, pilot_episodes=0)


@pytest.mark.parametrize("success_rate", [0.3, 0.5, 0.7, 0.95])
def test_interval_covers_skewed_costs(success_rate):
    """An episode that fails clean costs one rollout, and any other costs a search of log-normal length."""
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(1000):
        steps = np.where(rng.random(200) < success_rate, rng.lognormal(8, 0.8, 200), 600).astype(int)
        interval = predict_total_steps(steps[:8].tolist(), 192, 10**9)
        covered.append(interval.low <= steps[8:].sum() <= interval.high)
    assert np.mean(covered) >= 0.93


def test_progress_bar_names_startup_phases(tmp_path, capsys):
    navstress.run(**OPTIONS | {"episodes": 2, "progress": True}, settings=SETTINGS, out=tmp_path)
    output = capsys.readouterr().err
    phases = ["building the agent", "Generating episodes", "probing determinism", "Evaluating", "Writing the report"]
    offsets = [output.index(phase) for phase in phases]
    assert offsets == sorted(offsets)


def test_run_omits_what_only_pilot_planned(tmp_path):
    gates = [{"metric": "attacked_success", "attack": "dila", "min": 0.1}]
    run_pilot(**OPTIONS, settings=SETTINGS | {"gates": gates}, pilot_episodes=4, out=tmp_path / "piloted")
    piloted, direct = (
        navstress.run(**OPTIONS | {"attacks": ["sila"], "episodes": 4}, settings=SETTINGS, out=tmp_path / name)
        for name in ("piloted", "direct")
    )
    assert (piloted.exit_status, piloted.rows) == (0, direct.rows)


def test_pilot_keeps_results_of_earlier_run(tmp_path):
    options = OPTIONS | {"attacks": ["sila"], "episodes": 4, "settings": SETTINGS, "out": tmp_path}
    expected = navstress.run(**options).episodes
    for _ in range(2):
        run_pilot(**options | {"attacks": ["sila", "dila"], "episodes": 24}, pilot_episodes=2)
    result = navstress.run(**options | {"attacks": []})
    assert (result.exit_status, result.episodes) == (0, expected)


def test_repeated_pilot_does_not_resample_interrupted_episodes(tmp_path):
    options = OPTIONS | {"attacks": ["sweep"], "episodes": 200, "pilot_episodes": 1}
    settings = {"agent.rate": 0, "controls.chance": False}
    expected = run_pilot(**options, settings=settings, out=tmp_path / "direct").steps
    run_pilot(**options, settings=settings | {"limits.steps": 80}, out=tmp_path / "repeated")
    assert run_pilot(**options, settings=settings, out=tmp_path / "repeated").steps == pytest.approx(expected, rel=0.1)
