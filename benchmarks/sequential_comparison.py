"""Simulates the error rates and the cost of `navstress compare SUITE.toml`.

Simulated outcomes go through the gate that the command uses. A rollout succeeds if a standard normal variable is
below a threshold. That variable is the sum of a home's, an episode's and the rollout's own term, so homes differ and
two agents agree more often than by chance.

The parameters are those of `policy` on 87 test episodes in 11 homes. The correlations between seeds are from sweeps of
100 training episodes with `--seed 0` and `--seed 1`.

The last release has only a fixed-sample gate, which `compare BASELINE CANDIDATE` still uses. It is simulated on that
release's 8 episodes per home.
"""

import bisect
import functools
import itertools
from typing import NamedTuple

import harness
import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtr, ndtri, owens_t

from navstress.core.records import Episode, Pose
from navstress.evaluation.drop_gate import PairedSample, check_drop
from navstress.evaluation.paired_outcomes import Pair, SuccessBounds
from navstress.evaluation.sequential_gate import SequentialGate
from navstress.runner.comparison_planner import DEFAULT_MAX_EPISODES

BLOCK_SIZE = 50
HOMES_PER_CYCLE = 25
MOVED_EPISODE_FRACTION = 0.06
"""The episodes that move to another home, because their own lacks the goal."""
HOME_CORRELATION = 0.2
"""Between the outcomes of two episodes in one home."""
AGENT_CORRELATIONS = {"same random numbers": 0.8, "own random numbers": None, "independent": 0}
"""Between two agents' outcomes in one episode. The first is measured between light levels 1 and 0.9 or 1.1. None
stands for each condition's `seed_correlation`. Independent agents share neither hard episodes nor hard homes."""
SHARED_NOISE_FRACTION = 0.6
"""The part of a rollout's own term that one agent has at every level, because its seed is the same. It gives the
measured correlation of 0.56 between the outcomes at level 1 and at level 0.2 or 0.3."""
STEP_TARGET = 350_000
RELEASED_TRIAL_COUNT = 5


class Condition(NamedTuple):
    """The success rate under one condition, and the mean steps of a success and of a failure.

    Attributes:
        seed_correlation: The correlation between two rollouts of one episode that have different seeds.
    """

    success_rate: float
    success_steps: int
    failure_steps: int
    seed_correlation: float

    def count_steps(self, successes):
        """Returns the steps of rollouts whose probabilities of success, or outcomes, are `successes`."""
        return successes * self.success_steps + (1 - successes) * self.failure_steps


CLEAN = Condition(0.9, 90, 550, 0.3)
DIM_LEVELS = {0.25: Condition(0.86, 96, 525, 0.27), 0.1: Condition(0.63, 99, 441, 0.78)}


class Scenario(NamedTuple):
    """Two agents. The candidate's true drop under each condition is in `drops`.

    Attributes:
        whole_homes: "lost" if the candidate fails every episode in some homes and equals the baseline elsewhere.
            "gained" if the baseline does so in 5% of homes, and the candidate is worse everywhere else.
    """

    conditions: tuple[Condition, ...]
    drops: tuple[float, ...]
    agent_correlation: float | None
    whole_homes: str = ""
    max_drop: float = 0.05


@functools.cache
def compute_latent_correlation(correlation, rate):
    """Returns the correlation of two normal variables whose outcomes have `correlation` and the success `rate`."""
    if correlation == 1:
        return correlation

    def compute_error(latent):  # Owen's T gives the bivariate normal distribution function on its diagonal.
        both = rate - 2 * owens_t(ndtri(rate), np.sqrt((1 - latent) / (1 + latent)))
        return (both - rate**2) / (rate * (1 - rate)) - correlation

    return brentq(compute_error, 0, 1)


def compute_variances(condition, agent_correlation):
    """Returns the variance of the home's term, and that of the home's and the episode's together."""
    if not agent_correlation:  # An independent agent has its own terms.
        agent_correlation = condition.seed_correlation
    return [
        compute_latent_correlation(value, condition.success_rate) for value in (HOME_CORRELATION, agent_correlation)
    ]


@functools.cache
def get_pair(home, baseline_success, candidate_success):
    """Returns the outcomes of an episode in `home`. The gates read nothing else of the episode."""
    outcomes = map(SuccessBounds.from_measurement, (baseline_success, candidate_success))
    return Pair(Episode("", str(home), "", "", Pose(0, 0, 0)), *outcomes)


def sample_run(rng, scenario, episode_count, episodes_per_home=2):
    """Returns each episode's home, and its outcomes and probabilities of success as (condition, agent, episode)."""
    indices = np.arange(episode_count)
    offsets = indices + 7 * (rng.random(episode_count) < MOVED_EPISODE_FRACTION)
    homes = indices // (episodes_per_home * HOMES_PER_CYCLE) * HOMES_PER_CYCLE + offsets % HOMES_PER_CYCLE
    variances = [compute_variances(condition, scenario.agent_correlation) for condition in scenario.conditions]
    home_variance, shared_variance = np.array(variances).T[..., None, None]
    draw_count = 2 if scenario.agent_correlation == 0 else 1
    difficulty = np.sqrt(home_variance) * rng.standard_normal((draw_count, homes.max() + 1))[:, homes]
    difficulty += np.sqrt(shared_variance - home_variance) * rng.standard_normal((draw_count, episode_count))

    rates = np.array([condition.success_rate for condition in scenario.conditions])
    drops = np.array(scenario.drops)
    candidate_rates, is_working = rates - drops, np.ones((len(rates), 2, episode_count))
    home_draws = rng.random(homes.max() + 1)[homes]
    if scenario.whole_homes == "lost":
        candidate_rates, is_working[:, 1] = rates, home_draws >= (drops / rates)[:, None]
    elif scenario.whole_homes == "gained":
        candidate_rates, is_working[:, 0] = 0.95 * rates - drops, home_draws >= 0.05
    thresholds = ndtri(np.stack([rates, candidate_rates], axis=1))[..., None]
    probabilities = is_working * ndtr((thresholds - difficulty) / np.sqrt(np.maximum(1 - shared_variance, 1e-12)))
    noise = np.sqrt(SHARED_NOISE_FRACTION) * rng.standard_normal(probabilities.shape[1:])
    noise = noise + np.sqrt(1 - SHARED_NOISE_FRACTION) * rng.standard_normal(probabilities.shape)
    return homes, (ndtr(noise) < probabilities).astype(int), probabilities


def make_pairs(homes, outcomes):
    """Returns the pairs of one condition, whose `outcomes` are (agent, episode)."""
    return list(map(get_pair, homes.tolist(), *outcomes.tolist(), strict=True))


def run_comparison(rng, scenario):
    """Returns the status, the episodes and the steps of one sequential comparison, and its tests."""
    homes, outcomes, _ = sample_run(rng, scenario, DEFAULT_MAX_EPISODES)
    gate = SequentialGate([[None]] * len(scenario.conditions), scenario.max_drop)
    tests = [row_tests[None] for row_tests in gate.tests]
    episode_count = step_count = 0
    while episode_count < DEFAULT_MAX_EPISODES and (open_rows := gate.get_open_levels()):
        block = slice(episode_count, episode_count + BLOCK_SIZE)
        for index in open_rows:
            tests[index].add_block(make_pairs(homes[block], outcomes[index, :, block]))
            step_count += scenario.conditions[index].count_steps(outcomes[index, :, block]).sum()
        episode_count += BLOCK_SIZE
    statuses = {test.status for test in tests}
    status = next(status for status in ("failed", "undecided", "passed") if status in statuses)
    return status, episode_count, step_count, tests


def run_released_comparison(rng, scenario, episode_count):
    """Returns the status of one fixed-sample comparison, and its steps without and with the default controls."""
    homes, outcomes, probabilities = sample_run(rng, scenario, episode_count, episodes_per_home=8)
    confidence = 1 - 0.05 / len(outcomes)
    statuses = {
        check_drop(
            "", {None: PairedSample.from_pairs(make_pairs(homes, row))}, scenario.max_drop, confidence, int
        ).status
        for row in outcomes
    }
    clean, dim = scenario.conditions
    first_trial_steps = clean.count_steps(outcomes[0]).sum() + dim.count_steps(outcomes[1]).sum()
    # A clean success gets 5 held-out trials. A finding is retested until it succeeds, and gets 5 of its own.
    retest_count = sum((1 - probabilities[1]) ** number for number in range(RELEASED_TRIAL_COUNT))
    finding_steps = (1 - outcomes[1]) * (retest_count + RELEASED_TRIAL_COUNT) * dim.count_steps(probabilities[1])
    control_steps = outcomes[0] * (RELEASED_TRIAL_COUNT * clean.count_steps(probabilities[0]) + finding_steps)
    status = next(status for status in ("failed", "undecided", "passed") if status in statuses)
    return status, first_trial_steps, first_trial_steps + control_steps.sum()


def find_released_cost(rng, scenario, expected_status, probability, episode_counts, repeat_count):
    """Returns the cost of the first of `episode_counts` that gives `expected_status` with `probability`."""

    @functools.cache
    def simulate(episode_count):
        runs = [run_released_comparison(rng, scenario, episode_count) for _ in range(repeat_count)]
        statuses, first_trial_steps, all_steps = zip(*runs, strict=True)
        return statuses.count(expected_status) / repeat_count, np.mean(all_steps), np.mean(first_trial_steps)

    index = bisect.bisect_left(episode_counts, True, key=lambda count: simulate(count)[0] >= probability)
    if index == len(episode_counts):
        return {}
    _, all_steps, first_trial_steps = simulate(episode_counts[index])
    return {
        "released: episodes": episode_counts[index],
        "released: steps": round(all_steps),
        "released, no controls: steps": round(first_trial_steps),
    }


def measure_errors(rng, repeat_count):
    """Yields the outcomes at a true drop that equals the limit, where both kinds of error are most likely."""
    dim = DIM_LEVELS[0.1]
    scenarios = {
        "clean, same random numbers": Scenario((CLEAN,), (0.05,), 0.8),
        "level 0.1, independent": Scenario((dim,), (0.05,), 0),
        "clean and level 0.1, own random numbers": Scenario((CLEAN, dim), (0.05, 0.05), None),
        "only added failures": Scenario((CLEAN,), (0.05,), 1),
        "whole homes lost, otherwise identical": Scenario((CLEAN,), (0.05,), 1, "lost"),
        "whole homes lost, same random numbers": Scenario((CLEAN,), (0.05,), 0.8, "lost"),
        "whole homes lost, limit of 10 points": Scenario((CLEAN,), (0.1,), 1, "lost", max_drop=0.1),
        "whole homes gained, others worse": Scenario((CLEAN,), (0.05,), 1, "gained"),
        "equal agents, limit of 0": Scenario((CLEAN,), (0,), None, max_drop=0),
    }
    for name, scenario in scenarios.items():
        yield {"scenario": name} | summarize_runs(
            [run_comparison(rng, scenario) for _ in range(repeat_count)], scenario
        )


def summarize_runs(runs, scenario):
    """Returns the percentages of `runs` that passed, that failed, and whose intervals all cover the true change."""
    statuses = [status for status, *_ in runs]
    covered_count = 0
    for *_, tests in runs:
        changes = zip((test.estimate_change() for test in tests), scenario.drops, strict=True)
        covered_count += all(change.low <= -drop <= change.high for change, drop in changes)
    counts = {"passed %": statuses.count("passed"), "failed %": statuses.count("failed"), "covered %": covered_count}
    return {name: 100 * count / len(runs) for name, count in counts.items()}


def measure_passing(rng, repeat_count):
    """Yields the cost of passing two equally good agents."""
    for (level, dim), (name, correlation) in itertools.product(DIM_LEVELS.items(), AGENT_CORRELATIONS.items()):
        scenario = Scenario((CLEAN, dim), (0, 0), correlation)
        runs = [run_comparison(rng, scenario) for _ in range(repeat_count)]
        steps = np.array([step_count if status == "passed" else np.inf for status, _, step_count, _ in runs])
        quantile = np.quantile(steps, 0.8, method="higher")
        yield (
            {"level": f"{level}x", "agents": name}
            | summarize_runs(runs, scenario)
            | {
                f"passed in {STEP_TARGET:,} steps %": 100 * np.mean(steps <= STEP_TARGET),
                "steps for 80%": int(quantile) if np.isfinite(quantile) else None,
            }
            | find_released_cost(rng, scenario, "passed", 0.8, range(100, 3101, 100), repeat_count // 10)
        )


def measure_failing(rng, repeat_count):
    """Yields the cost of failing a candidate that is 30 points worse."""
    drops_by_name = {"both": (0.3, 0.3), "level only": (0, 0.3)}
    cases = itertools.product(DIM_LEVELS.items(), AGENT_CORRELATIONS.items(), drops_by_name.items())
    for (level, dim), (name, correlation), (rows, drops) in cases:
        scenario = Scenario((CLEAN, dim), drops, correlation)
        runs = [run_comparison(rng, scenario) for _ in range(repeat_count)]
        episodes = np.array([count if status == "failed" else np.inf for status, count, *_ in runs])
        yield (
            {"level": f"{level}x", "agents": name, "worse in": rows}
            | summarize_runs(runs, scenario)
            | {
                "failed in 60 episodes %": 100 * np.mean(episodes <= 60),
                "median episodes": round(np.median(episodes)),
                "median steps": round(np.median([step_count for _, _, step_count, _ in runs])),
            }
            | find_released_cost(rng, scenario, "failed", 0.5, range(25, 376, 25), repeat_count // 10)
        )


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=1000, help="the simulated comparisons for each error rate")
    with harness.record_benchmark(parser) as (args, report):
        tables = {
            "Equally good agents": (measure_passing, args.repeats // 2),
            "A candidate 30 points worse": (measure_failing, args.repeats // 2),
            "A true drop at the limit": (measure_errors, args.repeats),
        }
        for seed, (title, (measure, repeat_count)) in enumerate(tables.items()):
            report.add_table(title, measure(np.random.default_rng(seed), repeat_count), floatfmt=".1f")


if __name__ == "__main__":
    main()
