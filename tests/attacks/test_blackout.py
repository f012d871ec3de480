"""Tests the blackout search and its random control, on a scripted straight path."""

import math
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from navstress.attacks.lighting.blackout import BlackoutAttack, RandomBlackoutAttack
from navstress.core.light_schedule import LightScheduleState
from navstress.core.records import CLEAN, BlackoutInterval, Pose, Rollout, Switching
from tests.support.fake_world import evaluate_scripted


class Trajectory(NamedTuple):
    """A simulated path. `dark_positions` are the positions with the lamps off, in units of 0.25 m."""

    poses: tuple[Pose, ...]
    lamps_on: tuple[bool, ...]
    dark_positions: set[int]


def simulate_path(conditions, delay=0):
    """Waits for `delay` steps, and then moves along a line for 100 steps of 0.25 m."""
    schedule = LightScheduleState(conditions.switching)
    poses = tuple(Pose(0, max(step - delay, 0) / 4, 0) for step in range(100 + delay + 1))
    for pose in poses[:-1]:
        schedule.record_state(*schedule.get_candidate_states(pose))
    dark_positions = {round(4 * pose.z) for pose, is_on in zip(poses, schedule.history, strict=False) if not is_on}
    return Trajectory(poses, tuple(schedule.history), dark_positions)


def run_blackout(attack, critical_positions):
    """Runs `attack` on an agent that diverges at each dark critical position, and fails if all of them are dark.

    Retests and held-out trials start moving later than trial 0.
    """

    def run_trial(trial):
        poses, lamps_on, dark_positions = simulate_path(trial.conditions, delay=7 * abs(trial.number))
        divergence_steps = dark_positions & critical_positions
        actions = tuple("left" if step in divergence_steps else "forward" for step in range(len(lamps_on)))
        return Rollout(not critical_positions <= dark_positions, actions, poses, (1.0,), lamps_on, agent_steps=100)

    return evaluate_scripted(attack, run_trial, chance=False)


@given(st.integers(1, 97), st.integers(1, 3))
def test_minimized_blackout_transfers_to_delayed_trials(first_position, position_count):
    critical_positions = set(range(first_position, first_position + position_count))
    result, trials = run_blackout(BlackoutAttack(), critical_positions)
    assert result.is_confirmed and result.switches <= 2
    assert simulate_path(result.find).dark_positions == critical_positions
    assert result.dark_share == position_count / 100 and result.finding_cost <= result.search_steps
    assert all(len(simulate_path(trial.conditions).dark_positions) <= 10 for trial in trials)


def test_blackout_combines_individually_harmless_intervals():
    result, _ = run_blackout(BlackoutAttack(), {20, 70})
    assert result.is_confirmed and simulate_path(result.find).dark_positions == {20, 70}


@pytest.mark.parametrize(
    ("settings", "critical_positions"),
    [
        ({}, {21, 28}),
        ({"dark_share": 1}, {20, 70}),
        ({"dark_share": 1}, set(range(45, 56))),
        ({"dark_share": 0.02}, {90}),  # There are more start steps than rollouts.
    ],
)
def test_blackout_removes_unnecessary_dark_steps(settings, critical_positions):
    result, _ = run_blackout(BlackoutAttack(**settings), critical_positions)
    assert result.is_confirmed and result.switches <= 4
    assert simulate_path(result.find).dark_positions == critical_positions


def test_blackout_revisits_unreproduced_failure_immediately():
    # The first interval covers position 8 only in a trial with no delay.
    result, trials = run_blackout(BlackoutAttack(), {8})
    assert result.is_confirmed and simulate_path(result.find).dark_positions == {8}
    assert max(max(simulate_path(trial.conditions).dark_positions, default=0) for trial in trials) < 20


def test_random_blackout_varies_at_full_dark_fraction():
    _, trials = run_blackout(RandomBlackoutAttack(dark_share=1), {200})
    assert len({trial.conditions for trial in trials}) > 30


def test_random_blackout_respects_limits_without_transfer():
    result, trials = run_blackout(RandomBlackoutAttack(), {50})
    histories = [simulate_path(trial.conditions).lamps_on for trial in trials if trial.conditions != CLEAN]
    assert {history.count(False) for history in histories} == {10}
    assert {Rollout(True, lamps_on=(*history, True)).switch_count for history in histories} == {2, 4, 6}
    assert not result.success and not result.is_confirmed


def test_interval_triggers_once_at_matching_pose():
    schedule = LightScheduleState(Switching("places", moments=(BlackoutInterval(0, 1, 0, delay=1, steps=2),)))
    poses = [(0, 0.75, 0), (0, 1, 1), (0.6, 1, 0), (0.2, 1, math.tau), *[(0, 1, 0)] * 5]
    for pose in poses:
        schedule.record_state(*schedule.get_candidate_states(Pose(*pose)))
    assert schedule.history == [True] * 4 + [False] * 2 + [True] * 3
