"""Gates on fixed conditions under which an agent fails at a planted rate, independently in each trial."""

import pytest

from navstress.attacks.lighting.baselines import BestOfRandomLightAttack, LampsOffAttack, LightSweepAttack
from navstress.core.records import Rollout
from navstress.core.seeding import create_rng
from navstress.evaluation.episode_result import ConfirmationSettings
from navstress.evaluation.evaluator import evaluate_episode
from navstress.evaluation.first_trial_counts import compute_first_trial_counts
from navstress.evaluation.gates import Gate, _check_gate
from tests.support.fake_world import make_episode, run_evaluation, summarize_results

FIXED_ATTACKS = [LampsOffAttack(), LightSweepAttack(levels=(0.25, 0.75, 1))]
GATES = [Gate(metric="attacked_success", min=0.8), Gate(metric="asr_confirmed", max=0.2)]


def evaluate_unreliable_agent(attack, dim_failure_rate, clean_failure_rate=0.0, episode_count=400):
    """Returns the row of an agent whose failure rate is higher below level 0.5."""
    rng = create_rng(0, "trials")

    def run_trials(trials):
        rates = [dim_failure_rate if trial.conditions.level < 0.5 else clean_failure_rate for trial in trials]
        # The actions differ, or the held-out trials would count as identical.
        return [Rollout(bool(rng.random() >= rate), actions=(str(rng.random()),), agent_steps=1) for rate in rates]

    evaluations = (
        evaluate_episode(make_episode(index, episode_count // 2), attack, ConfirmationSettings(chance=False), seed=0)
        for index in range(episode_count)
    )
    return summarize_results([run_evaluation(evaluation, run_trials)[0] for evaluation in evaluations])


@pytest.mark.parametrize("attack", FIXED_ATTACKS)
def test_gates_fail_on_failures_that_do_not_recur(attack):
    row = evaluate_unreliable_agent(attack, dim_failure_rate=0.3)
    assert row.estimate_rate("attacked_success").low > 0.8 and row.estimate_rate("asr_confirmed").high < 0.2
    for gate in GATES:
        result = _check_gate(gate, row, int)
        assert result.status == "failed" and ("at level 0.25" if attack.is_sweep else "under the") in result.reason


@pytest.mark.parametrize("attack", FIXED_ATTACKS)
@pytest.mark.parametrize(("failure_rate", "expected"), [(0.05, "passed"), (0.2, "undecided")])
def test_gates_pass_only_within_limit(attack, failure_rate, expected):
    row = evaluate_unreliable_agent(attack, failure_rate)
    assert [_check_gate(gate, row, int).status for gate in GATES] == [expected] * 2


@pytest.mark.parametrize("attack", FIXED_ATTACKS)
def test_first_trial_asr_excludes_chance_failures(attack):
    row = evaluate_unreliable_agent(attack, dim_failure_rate=0.44, clean_failure_rate=0.2, episode_count=1000)
    dim_counts, *_ = compute_first_trial_counts(row, "asr_confirmed").values()
    assert dim_counts.estimate_rate().value == pytest.approx(1 - 0.56 / 0.8, abs=0.06)


def test_search_has_no_first_trial_counts():
    row = evaluate_unreliable_agent(BestOfRandomLightAttack(), dim_failure_rate=1, episode_count=10)
    assert not compute_first_trial_counts(row, "attacked_success")
