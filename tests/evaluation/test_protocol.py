"""The default protocol: sequential retests, one held-out trial, selective confirmation and the pooled chance rate."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from navstress.attacks.lighting.baselines import BestOfRandomLightAttack, LampsOffAttack, LightSweepAttack
from navstress.attacks.lighting.sila import SilaAttack
from navstress.attacks.wall_texture import TextureGaAttack
from navstress.core.records import CLEAN, Conditions, Pose, Rollout
from navstress.core.seeding import create_rng
from navstress.evaluation.chance import estimate_chance_rate
from navstress.evaluation.confirmation import select_findings_to_confirm
from navstress.evaluation.episode_result import ChanceTrials, ConfirmationSettings, EpisodeResult, TrialCounts
from navstress.evaluation.evaluator import evaluate_episode
from navstress.tasks.episodes import MAX_EPISODES_PER_SCENE, count_episodes_for_scenes, to_split_index
from tests.support.fake_world import (
    evaluate_scripted,
    make_episode,
    make_start_poses,
    run_evaluation,
    summarize_results,
)


def evaluate(attack, is_success, confirm=False, **controls):
    def run_trials(specs):
        return [Rollout(is_success(spec), ("stop",), make_start_poses(spec), (1.0,), agent_steps=1) for spec in specs]

    evaluation = evaluate_episode(make_episode(), attack, ConfirmationSettings(**controls), 0, confirm=confirm)
    return run_evaluation(evaluation, run_trials)


def get_trial_numbers(specs, level):
    return [spec.number for spec in specs if spec.conditions == Conditions(level)]


def test_each_unrepeated_failure_adds_a_retest():
    def is_success(spec):
        return spec.conditions.level > 0.55 and (spec.number or spec.conditions.level not in (0.9, 0.8))

    result, specs = evaluate(LightSweepAttack(), lambda spec: bool(is_success(spec)))
    assert result.find == Conditions(0.5) and result.failing_levels == (("", 0.5),)
    assert get_trial_numbers(specs, 0.5) == [0, -1, -2, -3, 1]


@pytest.mark.parametrize(("controls", "expected"), [({}, [0, 1]), ({"retests": 2, "trials": 2}, [0, -1, -2, 1, 2])])
def test_last_failure_is_retested_only_on_request(controls, expected):
    result, specs = evaluate(LampsOffAttack(), lambda spec: spec.conditions == CLEAN, **controls)
    assert get_trial_numbers(specs, 0) == expected
    assert result.failing_levels == (("", 0),) and result.is_confirmed == bool(controls)


def test_nothing_runs_after_a_reliable_failure():
    result, specs = evaluate(TextureGaAttack(), lambda spec: spec.conditions == CLEAN)
    assert [spec.number for spec in specs if spec.conditions != CLEAN] == [0, -1, 1]
    assert result.chance_trials.attempts == TextureGaAttack().rollouts


@pytest.mark.parametrize("attack", [BestOfRandomLightAttack(), LightSweepAttack(), SilaAttack()])
@given(seed=st.integers(0, 1000))
def test_paper_figures_do_not_depend_on_controls(attack, seed):
    def is_success(spec):
        is_clean_rollout = spec.conditions == CLEAN and not spec.number
        return is_clean_rollout or create_rng(seed, spec.conditions.level, spec.number).random() > 0.2

    default, fixed = (evaluate(attack, is_success, **controls)[0] for controls in ({}, {"trials": 5, "retests": 5}))
    assert (default.success, default.steps, default.survey) == (fixed.success, fixed.steps, fixed.survey)


def test_confirmation_matches_five_trials_and_changes_no_rate():
    for clean_failures, finding_successes in itertools.product(
        [(), (2,), (5,), (2, 4)], [(), (3,), (5,), (2, 3), (4, 5)]
    ):

        def is_success(spec, clean_failures=clean_failures, finding_successes=finding_successes):
            return spec.number not in clean_failures if spec.conditions == CLEAN else spec.number in finding_successes

        initial, confirmed = (evaluate(LampsOffAttack(), is_success, confirm)[0] for confirm in (False, True))
        assert initial.awaits_confirmation and not initial.is_confirmed and not confirmed.awaits_confirmation
        assert confirmed.is_confirmed == evaluate(LampsOffAttack(), is_success, trials=5)[0].is_confirmed
        assert confirmed.is_confirmed == (len(clean_failures) < 2 and len(finding_successes) < 2)
        assert (confirmed.trials, confirmed.clean_wins, confirmed.find_wins) == (1, 1, 0)


def test_one_identical_trial_does_not_withhold_a_row():
    def evaluate_with_poses(varying_trial):
        def run_trial(spec):
            return Rollout(
                spec.conditions == CLEAN, ("stop",), (Pose(float(spec.number == varying_trial), 0, 0),), (1.0,)
            )

        return evaluate_scripted(LampsOffAttack(), run_trial)[0]

    assert not evaluate_with_poses(5).has_identical_trials
    assert evaluate_with_poses(None).has_identical_trials


def test_mildest_unrefuted_findings_are_selected():
    def make_result(number, level, trials, find_wins):
        counts = TrialCounts(trials, trials, find_wins, planned_trials=5)
        return EpisodeResult(make_episode(number), find=Conditions(level), trials=1, clean_wins=1, confirmation=counts)

    results = [make_result(*values) for values in [(0, 0.1, 1, 0), (1, 0.9, 4, 2), (2, 0.8, 4, 0), (3, 0.5, 1, 0)]]
    assert [select_findings_to_confirm(results, count) for count in (1, 2, 9)] == [[], results[3:], results[::-3]]


def simulate_chance_results(rng, failure_probabilities, attempts, controls):
    results = []
    for number, probability in enumerate(failure_probabilities):
        episode = make_episode(number, 100)
        trial_count = attempts if controls.runs_all_chance_trials(episode) else 1
        successes = min(int(rng.geometric(max(probability, 1e-9))) - 1, trial_count)
        outcome = True if successes < trial_count else (False if trial_count == attempts else None)
        results.append(EpisodeResult(episode, fails_by_chance=outcome, chance_trials=ChanceTrials(attempts, successes)))
    return results


@pytest.mark.parametrize(
    "probabilities", [[0.05], [0, 0, 0, 0.3], [0.002] * 9 + [0.9]], ids=["uniform", "mixed", "rare"]
)
def test_pooled_chance_rate_covers_truth(probabilities):
    rng = np.random.default_rng(0)
    truth = np.mean(1 - (1 - np.array(probabilities)) ** 20)
    estimates = np.array(
        [
            estimate_chance_rate(
                simulate_chance_results(rng, rng.choice(probabilities, 200), 20, ConfirmationSettings())
            )
            for _ in range(30)
        ]
    )
    assert estimates[:, 0].mean() == pytest.approx(truth, abs=0.06)
    assert ((estimates[:, 1] <= truth) & (truth <= estimates[:, 2])).sum() >= 27


def test_chance_rate_is_exact_where_measured():
    rng = np.random.default_rng(0)
    results = simulate_chance_results(rng, [0.05] * 50, 20, ConfirmationSettings(chance_fraction=1))
    assert estimate_chance_rate(results).value == np.mean([result.fails_by_chance for result in results])
    assert estimate_chance_rate(simulate_chance_results(rng, [0] * 50, 20, ConfirmationSettings())).value == 0


def test_run_episodes_are_a_subset_of_the_split():
    assert [to_split_index(index, 2) for index in (0, 49, 50, 199)] == [0, 49, 200, 649]
    assert [to_split_index(index, MAX_EPISODES_PER_SCENE) for index in range(500)] == list(range(500))
    assert [count_episodes_for_scenes(count) for count in (1, 25, 26, 100)] == [1, 25, 51, 175]


@pytest.mark.parametrize("success_rate", [0.0, 0.8])
def test_noise_in_a_harmless_sham_cancels(success_rate):
    outcomes = np.random.default_rng(0).random((4000, 3)) < (0.8, 0.8, success_rate)
    row = summarize_results(
        [
            EpisodeResult(make_episode(number), None, True, trials=1, clean_wins=clean, sham_wins=sham, find_wins=found)
            for number, (clean, sham, found) in enumerate(outcomes.astype(int).tolist())
        ]
    )
    for is_worst_case in (False, True):
        counts = row.compute_counts("attacked_success", count_unmeasured_as_failures=is_worst_case)
        assert counts.estimate_rate().value == pytest.approx(success_rate, abs=0.03)


@pytest.mark.parametrize("scene_count", [10, 100])
def test_chance_losses_rarely_exclude_zero(scene_count):
    """One held-out pair of an unreliable agent loses a success as often as it gains one."""
    rng, lower_bounds = np.random.default_rng(0), []
    for _ in range(400):
        outcomes = (rng.random((2 * scene_count, 2)) > 0.3 * (rng.random((2 * scene_count, 1)) < 0.5)).astype(int)
        results = [
            EpisodeResult(make_episode(number, scene_count), None, True, trials=1, clean_wins=clean, find_wins=found)
            for number, (clean, found) in enumerate(outcomes.tolist())
        ]
        lower_bounds.append(summarize_results(results).estimate_rate("asr_confirmed").low)
    assert np.count_nonzero(lower_bounds) <= 20
