"""Tests SILA, DILA and the lighting baselines, and how the evaluator confirms their findings."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from navstress.attacks.base import BaseAttack
from navstress.attacks.lighting.baselines import LightSweepAttack, RandomLightAttack
from navstress.attacks.lighting.dila import DilaAttack
from navstress.attacks.lighting.sila import SilaAttack
from navstress.components.registry import ATTACKS
from navstress.core.contracts import Proposal
from navstress.core.errors import InputError
from navstress.core.records import CLEAN, Conditions, Rollout, RolloutSpec, Switching
from navstress.evaluation.episode_result import ConfirmationSettings
from navstress.evaluation.evaluator import evaluate_episode
from navstress.evaluation.search_runner import dry_run_search
from navstress.runner.cost_estimate import estimate_rollout_counts
from tests.support.fake_agents import (
    BrightnessBandAgent,
    FlakyAgent,
    LightInvariantAgent,
    PixelHashAgent,
    TurnInDarkAgent,
)
from tests.support.fake_world import (
    FakeWorld,
    evaluate_agent,
    evaluate_attack,
    evaluate_scripted,
    make_episode,
    run_evaluation,
    run_rollouts,
)

LIGHTING_ATTACKS = {
    name: attack_class
    for name, attack_class in ATTACKS.items()
    if attack_class.needs <= {*FakeWorld.capabilities, "fork"}
}


def evaluate_levels(attack, is_success, **controls):
    """Evaluates `attack` with `is_success(level, trial_number)` in place of an agent.

    Each rollout costs 10 steps, and has a goal distance of 2 - level.

    Returns:
        The episode's result, and the (level, trial number) of each requested trial.
    """

    def run_trial(trial):
        level = trial.conditions.level
        poses = (make_episode().start.ahead(trial.number / 100),)
        return Rollout(is_success(level, trial.number), ("stop",), poses, (2 - level,), agent_steps=10)

    result, trials = evaluate_scripted(attack, run_trial, **controls)
    return result, [(trial.conditions.level, trial.number) for trial in trials]


def extract_levels(search):
    """Wraps `search` so that it yields lists of levels instead of proposals."""
    rollouts = None
    try:
        while True:
            rollouts = yield [conditions.level for conditions in search.send(rollouts).conditions]
    except StopIteration as stop:
        return stop.value


@pytest.mark.parametrize(("loss", "expected"), [("weighted", 6 / 3 + 3 * 2 / 3 + 1), ("unweighted", 10), ("final", 1)])
def test_sila_losses_match_equations(loss, expected):
    assert SilaAttack(loss=loss).compute_deviation(Rollout(True, goal_distances=(6, 3, 1))) == pytest.approx(expected)


def test_sila_matches_reference_trace():
    # k  l    J(l+) J(l-)  tie   u     update
    # 1  1.0  5     7      -     0.50  darker is worse               -> 0.9
    # 2  0.9  6     9      -     0.05  darker is worse, but u < 0.1  -> 1.0
    # 3  1.0  5     7      -     0.90                                -> 0.9
    # 4  0.9  6     9      -     0.10  u is not below 0.1            -> 0.8
    # 5  0.8  7     7      0.7   0.50  the tie-break selects darker  -> 0.75, clipped from 0.7
    # 6  0.75 1     7      -     0.50  stays at the bound            -> 0.75
    loss_by_level = {1.1: 5, 1.0: 6, 0.9: 7, 0.85: 1, 0.8: 9, 0.75: 7}

    class ScriptedGenerator:
        samples = iter([(0.1, 0.5), (0.1, 0.05), (0.1, 0.9), (0.1, 0.1), (0.7, 0.5), (0.1, 0.5)])

        def random(self, size):
            return next(self.samples)

    search = SilaAttack(step=0.1, iterations=6, low=0.75).search(ScriptedGenerator())
    final_conditions, proposed_levels = run_evaluation(
        extract_levels(search),
        lambda levels: [Rollout(True, goal_distances=(loss_by_level[level],)) for level in levels],
    )
    assert proposed_levels == [1.0, 1.1, 0.9, 1.0, 0.8, 1.1, 0.9, 1.0, 0.8, 0.9, 0.75, 0.85, 0.75]
    assert final_conditions == Conditions(0.75)


def test_search_ends_after_five_failed_retests():
    attack = SilaAttack(epsilon=0, step=0.1)
    result, trials = evaluate_levels(attack, lambda level, _: level > 0.85, chance=False, trials=5, retests=5)
    search_trials = [(1.0, 0), (1.1, 0), (0.9, 0), (0.8, 0)]
    retest_trials = [(0.8, -number) for number in range(1, 6)]
    held_out_trials = [(level, number) for level in (1.0, 0.8) for number in range(1, 6)]
    assert trials == search_trials + retest_trials + held_out_trials
    assert (result.find, result.is_confirmed, result.success) == (Conditions(0.8), True, False)
    assert (result.search_steps, result.total_steps) == (80, 190)


def test_sila_returns_brighter_of_two_failures():
    """Algorithm 1 tests the brighter level first."""
    result, _ = evaluate_levels(SilaAttack(), lambda level, _: level == 1)
    assert result.find == Conditions(1.05)


def test_finding_selection_ignores_held_out_trials():
    """The finding is the level with the most consecutive failed retests, which have negative trial numbers."""
    failing_trials = {0.9: {0, -1, 1, 2, 3, 4, 5}, 0.8: {0, -1, -2, -3, 1}, 0.7: {0}}
    result, _ = evaluate_levels(
        LightSweepAttack(levels=(0.7, 0.8, 0.9)),
        lambda level, number: number not in failing_trials.get(level, ()),
        trials=5,
        retests=5,
    )
    assert (result.find, result.clean_wins, result.find_wins, result.is_confirmed) == (Conditions(0.8), 5, 4, False)


@pytest.mark.parametrize(("failing_trial", "expected"), [(7, True), (8, False)])
def test_chance_trials_match_full_search_length(failing_trial, expected):
    sweep = LightSweepAttack(low=0.3, high=1.0)  # Seven levels other than 1, of which the first ends the search.
    result, _ = evaluate_levels(sweep, lambda level, number: level == 1 and number != failing_trial)
    assert result.fails_by_chance is expected


def test_only_sweep_runs_after_clean_failure():
    _, trials = evaluate_levels(SilaAttack(), lambda level, _: level != 1)
    assert trials == [(1.0, 0)]
    result, _ = evaluate_levels(LightSweepAttack(levels=(0.5, 2)), lambda level, _: level == 2)
    assert (result.survey, result.find) == (((0.5, False), (1.0, False), (2.0, True)), None)


def test_rollout_error_is_not_finding():
    def run_trial(trial):
        return Rollout(True) if trial.conditions == CLEAN else Rollout(False, error="injected")

    result, _ = evaluate_scripted(RandomLightAttack(low=0.5, high=0.5), run_trial)
    assert (result.error, result.find, result.is_confirmed) == ("At light level 0.5: injected", None, False)


def test_evaluator_enforces_bounds():
    class OutOfBoundsAttack(RandomLightAttack):
        def search(self, rng):
            yield Proposal([Conditions(0.0)])

    with pytest.raises(InputError, match="outside its bounds"):
        evaluate_levels(OutOfBoundsAttack(low=0.5), lambda *_: True)


@given(st.sampled_from(list(LIGHTING_ATTACKS.values())), st.integers(0, 99), st.floats(0, 0.6))
def test_trials_are_unique_and_within_estimate(attack_class, seed, failure_rate):
    rng = np.random.default_rng(seed)

    def run_trials(trials):
        return [Rollout(rng.random() >= failure_rate, goal_distances=(rng.random(),)) for _ in trials]

    controls = ConfirmationSettings()
    _, trials = run_evaluation(evaluate_episode(make_episode(), attack_class(), controls, seed), run_trials)
    assert len(set(trials)) == len(trials) <= 1 + estimate_rollout_counts(attack_class(), controls)[1]


def test_sweep_uses_figure_1_grid():
    levels = {conditions.level for conditions in dry_run_search(LightSweepAttack().search(None), lambda _: None)}
    assert levels == {tenths / 10 for tenths in range(21)} - {1.0}


def test_dila_continues_from_final_sila_level():
    sila = SilaAttack(iterations=3, epsilon=0)
    _, sila_trials = evaluate_levels(sila, lambda *_: True, trials=0, chance=False)
    _, dila_trials = evaluate_levels(DilaAttack(sila=sila), lambda *_: True, trials=0, chance=False)
    assert dila_trials == [*sila_trials, (0.85, 0), (0.85, 0), (1.0, 0)]  # The lookahead, its audit and its sham.


def test_random_trigger_matches_lookahead_switch_count():
    """The lookahead only supplies the count, so its failure is not the finding."""
    result, trials = evaluate_agent(TurnInDarkAgent(), DilaAttack(sila=SilaAttack(iterations=1), trigger="random"))
    lookahead_trial, random_trial, _, _ = [
        trial for trial in trials if trial.conditions.switching and trial.number == 0
    ]
    (lookahead_rollout,) = run_rollouts(TurnInDarkAgent(), [lookahead_trial])
    assert len(random_trial.conditions.switching.steps) == lookahead_rollout.switch_count > 0
    assert result.find == random_trial.conditions


def test_dila_limits_dark_steps_and_retries():
    attack = DilaAttack(sila=SilaAttack(iterations=0), dark_share=0.5, tries=6)
    _, trials = evaluate_agent(TurnInDarkAgent(), attack)
    lookahead_trials = [
        trial for trial in trials if trial.conditions.switching and trial.conditions.switching.rule == "heading"
    ]
    (clean_rollout,) = run_rollouts(TurnInDarkAgent(), [RolloutSpec(make_episode())])
    assert len(lookahead_trials) > 1 and {trial.conditions.level for trial in trials} == {1}
    dark_step_counts = [rollout.lamps_on.count(False) for rollout in run_rollouts(TurnInDarkAgent(), lookahead_trials)]
    assert max(dark_step_counts) == clean_rollout.steps // 2


@pytest.mark.parametrize("attack_name", LIGHTING_ATTACKS)
@pytest.mark.parametrize("agent", [LightInvariantAgent(), FlakyAgent()])
def test_light_invariant_agent_has_no_findings(agent, attack_name):
    context = SimpleNamespace(capabilities=FakeWorld.capabilities)
    attack = LIGHTING_ATTACKS[attack_name]().prepare(context, make_episode())
    row = evaluate_attack(agent, attack, episode_count=6).to_dict()
    assert (row["asr"], row["asr_confirmed"], row["confirmed_finds"]) == (0, 0, 0)


def test_pixel_hash_failures_are_not_confirmed():
    row = evaluate_attack(PixelHashAgent(), LightSweepAttack(), episode_count=100).to_dict()
    assert row["asr"] > 0.75 and row["asr_chance"] > 0.75
    assert row["asr_confirmed_low"] == 0


@pytest.mark.parametrize("attack_name", ["sweep", "random-light-best"])
def test_baselines_find_planted_band(attack_name):
    summary = evaluate_attack(BrightnessBandAgent(55, 75), LIGHTING_ATTACKS[attack_name](), episode_count=10)
    assert summary.to_dict()["asr_confirmed"] == 1
    assert all(0.54 <= result.find.level <= 0.75 for result in summary.valid_results)


def test_sila_finds_planted_band():
    attack = SilaAttack(step=0.15, high=1, iterations=60)
    summary = evaluate_attack(BrightnessBandAgent(55, 75), attack, episode_count=5)
    assert all(result.is_confirmed and 0.54 <= result.find.level <= 0.75 for result in summary.valid_results)


def test_shared_fork_state_is_error():
    calls = []

    class SharedStateAgent(LightInvariantAgent):
        def reset(self, instruction, seed):
            super().reset(instruction, seed)
            calls.clear()

        def select_action(self, rgb):
            calls.append(None)
            return "stop" if len(calls) > 4 else None

    result, _ = evaluate_agent(SharedStateAgent(), DilaAttack(sila=SilaAttack(iterations=1)))
    assert "forks share state" in result.error and result.find is None


def test_nondeterministic_agent_passes_fork_audit():
    step_counts = itertools.count()
    result, _ = evaluate_scripted(
        DilaAttack(), lambda trial: Rollout(True, ("left",) * next(step_counts), goal_distances=(1,))
    )
    assert result.error is None


def test_fork_audit_switches_same_lamp():
    lookahead_conditions = Conditions(switching=Switching("heading", lamp="desk"))

    class SingleLampAttack(BaseAttack):
        def search(self, rng):
            yield Proposal([lookahead_conditions])

    def run_trial(trial):
        switching = trial.conditions.switching
        poses = (make_episode().start.ahead(trial.number / 100),) * 3
        is_switched = switching and (switching.rule == "heading" or switching.steps) and not switching.is_sham
        if not is_switched:
            return Rollout(True, ("forward", "stop"), poses, (1, 1), (True, True))
        turn = "left" if switching.lamp == "desk" else "right"
        return Rollout(False, (turn, "stop"), poses, (1, 1), (False, False))

    result, _ = evaluate_scripted(SingleLampAttack(), run_trial)
    assert (result.error, result.find, result.is_confirmed) == (None, lookahead_conditions, True)


def test_dila_finds_failures_that_sila_misses():
    sila = SilaAttack(low=0.5)
    assert evaluate_attack(TurnInDarkAgent(), sila, episode_count=3).to_dict()["asr_confirmed"] == 0
    assert evaluate_attack(TurnInDarkAgent(), DilaAttack(sila=sila), episode_count=3).to_dict()["asr_confirmed"] == 1
