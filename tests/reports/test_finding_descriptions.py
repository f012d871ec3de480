"""Tests what a report states about findings: failure modes, level ranges, curves and single lamps."""

from dataclasses import replace

import numpy as np
import pytest

import navstress
from navstress.attacks.lighting.margin import MinimalLightChangeAttack
from navstress.core.records import Conditions, Pose, Rollout, RolloutSpec
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.failure_modes import classify_failure
from tests.support.fake_agents import LightInvariantAgent
from tests.support.fake_world import evaluate_attack, make_episode, summarize_results
from tests.support.paths import SUPPORT_DIRECTORY
from tests.support.result_builders import make_episode_result


def make_failed_rollout(z_positions, last_action):
    """Returns a rollout along the z axis, with the goal at z = 5 m."""
    actions = ("forward",) * (len(z_positions) - 1) + (last_action,)
    poses = tuple(Pose(0, z, 0) for z in [*z_positions, z_positions[-1]])
    return Rollout(False, actions, poses, tuple(abs(5 - z) for z in z_positions))


@pytest.mark.parametrize(
    ("z_positions", "last_action", "task", "expected"),
    [
        ([0, 1, 2], "stop", "objectnav", "stopped at the wrong place"),
        ([0, 4, 7.5], "stop", "objectnav", "passed the goal"),
        ([0, 6, 7.5], "stop", "objectnav", "stopped at the wrong place"),  # Equally near, but on the far side.
        ([0, 4, 7.5], "stop", "roomvisit", "stopped at the wrong place"),
        ([0, 1, 2, 2.1, 2, 2.1, 2], "left", "objectnav", "stuck"),
        ([0, 1, 2, 1, 0, 1, 2], "left", "objectnav", "ran out of steps"),
    ],
)
def test_failure_modes_are_classified(z_positions, last_action, task, expected):
    episode = replace(make_episode(), task=task)
    clean_rollout = make_failed_rollout([0, 2, 4], "stop")
    assert classify_failure(make_failed_rollout(z_positions, last_action), clean_rollout, episode) == expected


def test_finding_records_failure_mode_and_divergence():
    class ThirdStepStopAgent(LightInvariantAgent):
        def select_action(self, rgb):
            return "stop" if self.steps == 3 and rgb.mean() < 40 else None

    (result,) = evaluate_attack(ThirdStepStopAgent(), MinimalLightChangeAttack(), episode_count=1).valid_results
    assert (result.find, result.failure, result.left_path_at) == (Conditions(0.35), "stopped at the wrong place", 3)


@pytest.mark.parametrize(("episode_count", "safe_range", "unsafe_levels"), [(1000, (0.75, 1.5), [0.5]), (6, None, [])])
def test_level_ranges_require_enough_episodes(episode_count, safe_range, unsafe_levels):
    success_rates = {0.25: 1, 0.5: 0.8, 0.75: 0.97, 1.0: 1, 1.5: 1, 2.0: 0.9}
    rng = np.random.default_rng(0)
    results = []
    for number in range(episode_count):
        sweep = tuple((level, rng.random() < rate) for level, rate in success_rates.items())
        results.append(EpisodeResult(make_episode(number, scene_count=50), survey=sweep))
    summary = summarize_results(results)
    assert (summary.safe_levels.find_safe_range(), summary.safe_levels.find_nearest_unsafe_levels()) == (
        safe_range,
        unsafe_levels,
    )


def test_confirmed_asr_curve_is_cumulative():
    results = [make_episode_result(0, find_wins=0), make_episode_result(1, find_wins=3)]
    summary = summarize_results([*results, make_episode_result(2), make_episode_result(3)])
    assert summary.compute_confirmed_asr_curve(lambda result: -result.episode.number) == {-1: 2 / 20, 0: 7 / 20}
    assert summary.to_dict()["asr_confirmed"] == 7 / 20


def test_single_lamp_findings_name_their_lamp(world, tmp_path):
    run_result = navstress.run(
        agent=f"{SUPPORT_DIRECTORY / 'fake_agents.py'}:StopInDarkAgent",
        attacks=["lamp-margin", "lamp-blackout", "sweep"],
        episodes=1,
        settings={"controls": {"trials": 2, "retests": 2, "chance": False}, "sweep.levels": [0, 0.9, 1.1]},
        workers=0,
        out=tmp_path,
    )
    clean_summary, margin_summary, blackout_summary = run_result.attack_summaries[:3]
    (margin_result,) = margin_summary.valid_results
    (blackout_result,) = blackout_summary.valid_results

    clean_rollout = clean_summary.load_rollout(RolloutSpec(margin_result.episode))
    rooms = [world.stage("test-0").find_room(pose[:2]) for pose in clean_rollout.poses]
    ceiling_lamps = {lamp for lamp in clean_rollout.lamps_overhead if "ceiling" in lamp}
    assert ceiling_lamps == {f"{room.name} ceiling" for room in rooms if room}

    (setting,) = margin_result.find.lamps
    (interval,) = blackout_result.find.switching.moments
    assert margin_result.is_confirmed and setting.level < 0.5
    assert blackout_result.is_confirmed and interval.steps == 1
    assert run_result.episodes[1]["lamps"][setting.lamp]["fails_darker"] == setting.level

    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"the {blackout_result.find.switching.lamp} light off" in html and f"the {setting.lamp} light at" in html
    assert "too few to prove that range" in html and "Confirmed ASR against perturbation size" in html
    assert navstress.replay(tmp_path, "test-000", "lamp-blackout").stat().st_size
