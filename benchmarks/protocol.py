"""Simulates the cost, the interval width, the coverage and the false alarms of each candidate protocol.

The standard suite runs through the real evaluator, on simulated rollouts of an agent that resembles `policy`. Homes
differ in how often it fails by chance and in the light level below which it fails. Each protocol evaluates one pool of
homes, and runs of 200 episodes are resampled from that pool. False alarms use an agent that light does not affect.
"""

import math
import random
from collections import Counter

import harness
import numpy as np
from fixtures.planted_agents import run_evaluation
from scipy.special import expit

from navstress.config.suite import Suite
from navstress.config.suite_loader import read_suite
from navstress.core.records import Episode, Pose, Rollout
from navstress.evaluation.attack_summary import RATES
from navstress.evaluation.episode_result import ConfirmationSettings
from navstress.evaluation.evaluator import evaluate_episode
from navstress.evaluation.statistics import ClusteredCounts

EPISODE_COUNT = 200
SUCCESS_STEPS, FAILURE_STEPS = 75, 600
PROTOCOLS = {
    "5 trials, 5 retests, every chance trial": (8, {"trials": 5, "retests": 5, "chance_fraction": 1}),
    "1 trial, sequential retests, 25 homes": (8, {}),
    "1 trial, no retests": (2, {"retests": 0}),
    "1 trial, 1 retest": (2, {"retests": 1}),
    "1 trial, 2 retests": (2, {"retests": 2}),
    "2 trials, sequential retests": (2, {"trials": 2}),
    "1 trial, sequential retests (default)": (2, {}),
}
"""The episodes per home and the `controls` of each protocol."""


class SimulatedEpisode:
    """One episode's rollouts. `is_sensitive` is whether dim light causes failures."""

    def __init__(self, home_index, number, is_sensitive):
        home_rng, rng = np.random.default_rng([0, home_index]), np.random.default_rng([1, number])
        home_rate = np.clip(home_rng.beta(0.4, 3.6), 1e-3, 0.99)
        self.episode = Episode(str(number), str(home_index), "tv", "", Pose(0, 0, 0), number)
        self.rollouts = {}
        self._chance_rate = rng.beta(home_rate, 1 - home_rate)
        log_threshold = home_rng.normal(math.log(0.075), 0.6) + rng.normal(0, 0.3)
        self._log_threshold = log_threshold if is_sensitive else -math.inf
        self._rng = random.Random(number)

    def _simulate_rollout(self, spec):
        switching = spec.conditions.switching
        level = 0 if switching and not switching.is_sham else spec.conditions.level
        dark_rate = expit((self._log_threshold - math.log(level + 1e-3)) / 0.25)
        success = self._rng.random() < (1 - self._chance_rate) * (1 - dark_rate)
        steps = (SUCCESS_STEPS if success else FAILURE_STEPS) * (2 if switching and switching.rule == "heading" else 1)
        return Rollout(success, ("stop",), (Pose(spec.number, 0, 0),), (self._rng.random(),), agent_steps=steps)

    def run_trials(self, specs):
        """Returns the rollouts of `specs`, which all attacks share."""
        self.rollouts |= {spec: self._simulate_rollout(spec) for spec in specs if spec not in self.rollouts}
        return [self.rollouts[spec] for spec in specs]


def evaluate_pool(attacks, controls, episodes_per_home, pool_size, is_sensitive):
    """Returns each attack's (losses, clean successes) by home and episode, and the mean steps."""
    counts = {name: np.zeros((pool_size, 2)) for name in attacks}
    step_count = 0
    for number in range(pool_size):
        simulated = SimulatedEpisode(number // episodes_per_home, number, is_sensitive)
        for name, attack in attacks.items():
            result = run_evaluation(evaluate_episode(simulated.episode, attack, controls, 0), simulated.run_trials)
            counts[name][number] = RATES["asr_confirmed"](result) or (0, 0)
        step_count += sum(rollout.agent_steps for rollout in simulated.rollouts.values())
    return {name: value.reshape(-1, episodes_per_home, 2) for name, value in counts.items()}, step_count / pool_size


def resample_estimates(counts, repeat_count):
    """Returns the (value, low, high) of `repeat_count` runs whose homes are drawn from `counts`."""
    samples = np.random.default_rng(0).choice(counts, (repeat_count, EPISODE_COUNT // counts.shape[1]))
    sizes = (samples[..., 1] > 0).sum(axis=2)
    return np.array(
        [
            ClusteredCounts(sample.sum(axis=1), size, size.sum(), is_signed=True).estimate_rate()
            for sample, size in zip(samples, sizes, strict=True)
        ]
    )


def measure_protocol(attacks, episodes_per_home, controls, args):
    """Returns a protocol's figures. Coverage is the lowest over the attacks, and false alarms are the highest."""
    counts, steps = evaluate_pool(attacks, controls, episodes_per_home, args.pool, is_sensitive=True)
    null_counts, _ = evaluate_pool(attacks, controls, episodes_per_home, args.pool // 2, is_sensitive=False)
    row, coverage, false_alarms = Counter({"steps per episode": round(steps)}), [], []
    for name in attacks:
        truth = max(np.divide(*counts[name].sum(axis=(0, 1))), 0)
        _, low, high = resample_estimates(counts[name], args.repeats).T
        row["mean width"] += 100 * (high - low).mean() / len(attacks)
        if name in ("sweep", "random-light-best"):
            row[f"{name} %"] = 100 * truth
        coverage.append(100 * ((low <= truth) & (truth <= high)).mean())
        # Without an effect, clean and attacked trials are exchangeable, so the pool is centered by swapping them.
        losses, successes = np.moveaxis(null_counts[name], -1, 0)
        centered = np.concatenate([null_counts[name], np.stack([-losses, successes - losses], axis=-1)])
        false_alarms.append(100 * (resample_estimates(centered, args.repeats)[:, 1] > 0).mean())
    return dict(row) | {"coverage %": min(coverage), "false alarms %": max(false_alarms)}


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--pool", type=int, default=800, help="the episodes in the pool, a multiple of 16")
    parser.add_argument("--repeats", type=int, default=1000)
    with harness.record_benchmark(parser) as (args, report):
        attacks = {name: Suite().build_attack(name) for name in read_suite("standard")["attacks"]}
        rows = (
            {"protocol": name} | measure_protocol(attacks, episodes_per_home, ConfirmationSettings(**controls), args)
            for name, (episodes_per_home, controls) in PROTOCOLS.items()
        )
        report.add_table("Protocols on the standard suite", rows, floatfmt=".1f")


if __name__ == "__main__":
    main()
