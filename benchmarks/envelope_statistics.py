"""Simulates the operating envelope with a planted truth: coverage, false alarms and power. It runs no agent."""

import harness
import numpy as np
from fixtures.planted_envelope import build_results, has_low_sun, is_warm, plant_weakness, simulate_results

from navstress.evaluation.comparison import compare_results
from navstress.evaluation.envelope_factors import FactorRange, select_gated_ranges
from navstress.evaluation.gates import check_gates
from navstress.evaluation.paired_outcomes import pair_levels
from navstress.evaluation.sequential_gate import SequentialGate

SUCCESS = 0.9
WEAK_SUCCESS = 0.5
MAX_DROP = 0.05
BLOCK_SIZE = 50
WARM, LOW_SUN = FactorRange("lamp color", "under 3,000 K"), FactorRange("sun", "under 25° high")
NO_WEAKNESS = plant_weakness(is_warm, SUCCESS)
WEAKNESSES = {
    "none": (NO_WEAKNESS, set()),
    "warm bulbs": (plant_weakness(is_warm, WEAK_SUCCESS), {WARM}),
    "warm bulbs and low sun": (
        plant_weakness(lambda conditions: is_warm(conditions) and has_low_sun(conditions), WEAK_SUCCESS),
        {WARM, LOW_SUN},
    ),
}


def compute_true_success(ranges, planted_ranges):
    """Returns the success in the combination `ranges`, or None if it depends on the windows."""
    if LOW_SUN in planted_ranges and any(item.factor == "sun at a window on the path" for item in ranges):
        return None
    selected = {item.factor: item for item in ranges}
    fractions = [selected[item.factor] == item if item.factor in selected else 1 / 3 for item in planted_ranges]
    return SUCCESS - (SUCCESS - WEAK_SUCCESS) * np.prod(fractions) if planted_ranges else SUCCESS


def measure_run(weakness, episode_count, sample_count, rng):
    """Returns the outcomes of one simulated run, each from 0 to 1, or NaN if it does not apply."""
    success_function, planted_ranges = WEAKNESSES[weakness]
    (episode_results,) = simulate_results([success_function], episode_count, sample_count, rng)
    true_minimum = min(compute_true_success([item], planted_ranges) for item in (WARM, LOW_SUN))
    results = build_results(episode_results, [{"metric": "envelope_success", "min": float(true_minimum)}])
    envelope = results.attack_summaries[0].envelope
    worst = envelope.worst_combination

    def is_covered(summary):
        truth = compute_true_success(summary.ranges, planted_ranges)
        if truth is None or summary.success is None:
            return np.nan
        return summary.success.low <= truth <= summary.success.high

    (gate_result,) = check_gates(results, int)
    return {
        "range coverage": np.nanmean([is_covered(summary) for summary in envelope.table]),
        "worst coverage": is_covered(worst.held_out),
        "confirmed": worst.is_confirmed,
        "confirmed, exact": worst.is_confirmed and set(worst.held_out.ranges) == planted_ranges,
        "gate at the truth fails": gate_result.status == "failed",
        "passes": gate_result.status == "passed",
    }


def compare_sequentially(baseline, candidate):
    """Returns the status of the gate that stops early, after the block that decides it or the last one."""
    ranges = [None, *select_gated_ranges("everyday-random", baseline[:BLOCK_SIZE])]
    gate = SequentialGate([ranges], MAX_DROP)
    for start in range(0, len(baseline), BLOCK_SIZE):
        rows = (build_results(item[start : start + BLOCK_SIZE]).attack_summaries[0] for item in (baseline, candidate))
        for factor_range, pairs in pair_levels(*rows, ranges).items():
            gate.tests[0][factor_range].add_block(pairs)
        if not gate.get_open_levels():
            break
    return gate.check_row(0, "", "").status


def measure_comparison(candidate_function, episode_count, sample_count, rng):
    """Returns whether each kind of comparison of one simulated pair of agents passes, and whether it fails."""
    baseline, candidate = simulate_results([NO_WEAKNESS, candidate_function], episode_count, sample_count, rng)
    (gate_result,) = compare_results(build_results(baseline), build_results(candidate), MAX_DROP, int).gate_results
    statuses = {"two runs": gate_result.status, "sequential": compare_sequentially(baseline, candidate)}
    return {f"{kind}: {status}": value == status for kind, value in statuses.items() for status in ("passed", "failed")}


def average_runs(measure, run_count, *arguments):
    """Returns the mean of each outcome of `measure` over `run_count` seeds, in percent."""
    runs = [measure(*arguments, np.random.default_rng(seed)) for seed in range(run_count)]
    return {name: 100 * np.nanmean([run[name] for run in runs]) for name in runs[0]}


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--episodes", type=int, nargs="+", default=[24, 100])
    parser.add_argument("--samples", type=int, default=16, help="samples in each episode")
    parser.add_argument("--comparison-runs", type=int, default=100)
    parser.add_argument("--comparison-episodes", type=int, default=300)
    with harness.record_benchmark(parser) as (args, report):
        rows = (
            {"weakness": weakness, "episodes": count}
            | average_runs(measure_run, args.runs, weakness, count, args.samples)
            for weakness in WEAKNESSES
            for count in args.episodes
        )
        report.add_table("The envelope, in percent of runs", rows, floatfmt=".1f")
        candidates = {
            "equal": NO_WEAKNESS,
            "5 points worse with warm bulbs": plant_weakness(is_warm, SUCCESS - MAX_DROP),
            "5 points worse everywhere": plant_weakness(bool, SUCCESS - MAX_DROP),
            "15 points worse with warm bulbs": plant_weakness(is_warm, SUCCESS - 0.15),
        }
        sizes = args.comparison_episodes, args.samples
        rows = (
            {"candidate": name} | average_runs(measure_comparison, args.comparison_runs, function, *sizes)
            for name, function in candidates.items()
        )
        report.add_table("Comparisons at a limit of 5 points, in percent of runs", rows, floatfmt=".1f")


if __name__ == "__main__":
    main()
