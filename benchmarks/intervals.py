"""Simulates the coverage of the confidence intervals, and the false-positive rate of `compare`.

Runs have either a few scenes with unequal episode counts and five held-out trials, or the default layout. Each
scene's attack success rate is sampled from a beta distribution around the true rate.
Simulated episode results go through the same summaries and the same comparison as stored ones.
"""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import harness
import numpy as np

from navstress.core.records import Episode, Pose
from navstress.evaluation.attack_summary import AttackSummary
from navstress.evaluation.comparison import compare_results
from navstress.evaluation.episode_result import EpisodeResult
from navstress.evaluation.statistics import ClusteredCounts
from navstress.evaluation.stored_records import AgentTaskRecord, AttackRecord

SUBJECT = AgentTaskRecord("agent", "objectnav", dict.fromkeys(("world", "world.split", "controls")), False, "8x8")
CLEAN_SUCCESS_RATE = 0.9
LAYOUTS = (
    SimpleNamespace(scenes=10, sizes=range(4, 13), trials=5),
    SimpleNamespace(scenes=25, sizes=range(4, 13), trials=5),
    SimpleNamespace(scenes=100, sizes=[2], trials=1),
)
COLUMNS = ("asr covered %", "confirmed covered %", "change covered %", "false alarms %")


def sample_episodes(rng, layout, true_rate, concentration):
    """Returns (episode, rate) pairs. The rate is the scene's probability of a finding that always causes failure."""
    rates = rng.beta(concentration * true_rate, concentration * (1 - true_rate), layout.scenes)
    scene_indices = np.repeat(np.arange(layout.scenes), rng.choice(layout.sizes, layout.scenes))
    return [
        (Episode(str(index), str(scene_index), "tv", "", Pose(0, 0, 0)), rates[scene_index])
        for index, scene_index in enumerate(scene_indices)
    ]


def simulate_run(rng, episodes, attack_count, trials):
    """Returns results with a clean row and one row per attack."""
    clean_successes = (rng.random(len(episodes)) < CLEAN_SUCCESS_RATE).tolist()
    success_counts = rng.binomial(trials, CLEAN_SUCCESS_RATE, len(episodes)).tolist()
    clean_results = [
        EpisodeResult(episode, None, success, success)
        for (episode, _), success in zip(episodes, clean_successes, strict=True)
    ]
    results_by_attack = {"clean": clean_results}
    for attack_index in range(attack_count):
        attacked_successes = (rng.random(len(episodes)) >= [rate for _, rate in episodes]).tolist()
        results_by_attack[str(attack_index)] = [
            EpisodeResult(
                clean.episode, None, True, success, trials=trials, clean_wins=count, find_wins=count if success else 0
            )
            if clean.success
            else clean
            for clean, success, count in zip(clean_results, attacked_successes, success_counts, strict=True)
        ]
    rows = [
        AttackSummary("agent", AttackRecord(SUBJECT, name, "", {}, 0, results), {})
        for name, results in results_by_attack.items()
    ]
    return SimpleNamespace(attack_summaries=rows)


def remove_findings(run):
    """Returns the first two rows of `run` as if no finding affected the held-out trials."""
    rows = []
    for row in run.attack_summaries[:2]:
        results = [replace(result, find_wins=result.clean_wins) for result in row.attack_record.episode_results]
        rows.append(replace(row, attack_record=row.attack_record._replace(episode_results=results)))
    return SimpleNamespace(attack_summaries=rows)


def measure_coverage(repeat_count):
    """Yields a row for each combination of layout, true rate and concentration."""
    rng = np.random.default_rng(0)
    for layout, true_rate, concentration in itertools.product(LAYOUTS, (0.02, 0.2, 0.5, 0.95), (2, 50)):
        counts = np.zeros(len(COLUMNS))
        for _ in range(repeat_count):
            episodes = sample_episodes(rng, layout, true_rate, concentration)
            first, second = (simulate_run(rng, episodes, 3, layout.trials) for _ in range(2))
            asr, confirmed_asr = (
                first.attack_summaries[1].estimate_rate(metric) for metric in ("asr", "asr_confirmed")
            )
            # The same agent without its findings and with no other noise is the hardest case for a difference.
            change = compare_results(remove_findings(first), first, None, int).differences[1].change
            counts += [
                asr.low <= true_rate <= asr.high,
                confirmed_asr.low <= true_rate <= confirmed_asr.high,
                change.low <= -true_rate * CLEAN_SUCCESS_RATE**2 <= change.high,
                compare_results(first, second, 0, int).exit_status == 1,
            ]
        percentages = dict(zip(COLUMNS, 100 * counts / repeat_count, strict=True))
        yield {"scenes": layout.scenes, "true rate": true_rate, "concentration": concentration} | percentages


def measure_widths(repeat_count):
    """Yields the interval widths, in points, of runs with 180 successes in 200 episodes."""
    rng = np.random.default_rng(0)
    for scene_count, correlation in itertools.product((25, 100), (0.001, 0.2)):
        size, concentration, widths = 200 // scene_count, 1 / correlation - 1, []
        while len(widths) < repeat_count:
            successes = rng.binomial(size, rng.beta(0.9 * concentration, 0.1 * concentration, scene_count))
            if successes.sum() == 180:
                sizes = np.full(scene_count, size)
                _, low, high = ClusteredCounts(np.c_[successes, sizes], sizes, 200).estimate_rate()
                widths.append(100 * (high - low))
        yield {"scenes": scene_count, "correlation": correlation, "median": np.median(widths), "maximum": max(widths)}


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=1000)
    with harness.record_benchmark(parser) as (args, report):
        report.add_table("Interval coverage and false alarms", measure_coverage(args.repeats), floatfmt="g")
        report.add_table("Interval width for 180 of 200", measure_widths(args.repeats), floatfmt=".3g")


if __name__ == "__main__":
    main()
