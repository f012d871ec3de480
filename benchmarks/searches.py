"""Compares the caches (`savings`), `margin` and `blackout` with their baselines. The last two resume from --out.

savings   The baseline turns off every `savings.*` setting. For `policy` it also sets `agent.batch=1`, so that it does
          not pay for padding. A batch of 1 rounds differently, which can change an episode.
margin    The full sweep tries every level in steps of 0.05, and retests each that fails. The endpoints are the lowest
          and the highest level. Steps are summed over the episodes that succeed clean.
blackout  Each attack starts at level 1, has at most six switches, and may retry until it has spent --steps.
"""

import math
import statistics
import tempfile
from pathlib import Path

import harness

import navstress
from navstress.attacks.lighting.baselines import LightSweepAttack
from navstress.attacks.lighting.search_utils import ALL_RETESTS
from navstress.core.contracts import Proposal
from navstress.reports.formatting import format_percent


class FullSweep(LightSweepAttack):
    """Runs confirmation trials at every failing light level, and returns the smallest change that fails them all."""

    is_sweep = False

    def search(self, rng):
        """Proposes every level of the sweep at once."""
        candidates = next(super().search(rng)).conditions
        rollouts = yield Proposal(candidates, retests=ALL_RETESTS)
        pairs = zip(candidates, rollouts, strict=True)
        return next((conditions for conditions, rollout in pairs if not rollout.success), None)


def run_attacks(args, name, attacks, settings):
    """Runs `attacks` with the command line's agent and episodes, in the run directory `name`."""
    settings = settings | {"world.split": args.split, "world.goals": args.goals, "controls.chance": False}
    settings = {"controls.trials": 5, "controls.retests": 5} | settings  # The tables count every confirmed finding.
    options = {"agent": args.agent, "episodes": args.episodes, "workers": args.workers}
    return navstress.run(attacks=attacks, settings=settings, out=args.out / args.agent / name, **options)


def measure_savings(args, report):
    """Times the paper's searches, without confirmation trials, with caching and batching on and off."""
    common_settings = {
        # Eight episodes per scene.
        "world.homes": [f"{args.split}-{index}" for index in range(math.ceil(args.episodes / 8))],
        "controls": {"trials": 0, "retests": 0},
    }
    uncached_settings = common_settings | {"savings": {"rollouts": False, "casts_mb": 0, "lanes": 1}}
    if args.agent.startswith("policy"):
        uncached_settings["agent.batch"] = 1  # Avoids padding the baseline's batches.
    # Always use a new directory, because a resumed run's time is meaningless.
    directory = Path(tempfile.mkdtemp(prefix="savings-", dir=args.out)).absolute()
    run_attacks(args, directory / "warmup", [], common_settings)  # Bakes the scenes and compiles the kernels.
    for attack in ("sila", "dila"):
        cached_run, cached_seconds = harness.time_call(
            run_attacks, args, directory / f"{attack}-on", [attack], common_settings
        )
        uncached_run, uncached_seconds = harness.time_call(
            run_attacks, args, directory / f"{attack}-off", [attack], uncached_settings
        )
        pairs = list(
            zip(
                cached_run.attack_summaries[1].valid_results,
                uncached_run.attack_summaries[1].valid_results,
                strict=True,
            )
        )
        values = {
            "episodes": len(pairs),
            "identical episodes": sum((on.success, on.find) == (off.success, off.find) for on, off in pairs),
            "seconds with savings": cached_seconds,
            "seconds without": uncached_seconds,
            "speedup": uncached_seconds / cached_seconds,
            "steps with savings": harness.count_agent_steps(cached_run.run_directories[0]),
            "steps without": harness.count_agent_steps(uncached_run.run_directories[0]),
        }
        step_fractions = [on.search_steps / off.search_steps for on, off in pairs if on.success]
        if step_fractions:
            values["mean step fraction where the attack fails"] = statistics.fmean(step_fractions)
            values["max step fraction where the attack fails"] = max(step_fractions)
        report.add_values(attack, values)


def compute_median_changes(row, reference_row):
    """Returns the median light change of each row's findings, over the episodes that both rows confirm."""
    reference_findings = {result.episode: result.find for result in reference_row.valid_results if result.is_confirmed}
    pairs = [
        (result.find, reference_findings[result.episode])
        for result in row.valid_results
        if result.is_confirmed and result.episode in reference_findings
    ]
    return [
        round(statistics.median(abs(finding.level - 1) for finding in findings), 3)
        for findings in zip(*pairs, strict=True)
    ]


def summarize_attack(row):
    """Returns the table row of one attack."""
    confirmed = [result for result in row.valid_results if result.is_confirmed]
    return {
        "attack": row.label,
        "confirmed ASR": format_percent(row.estimate_rate("asr_confirmed")),
        "confirmed episodes": len(confirmed),
        # A sweep also runs on episodes that fail clean. Those steps are excluded, since no search runs there.
        "search steps": sum(result.search_steps for result in row.valid_results if result.clean_success),
        "median dark share": statistics.median([result.dark_share for result in confirmed] or [0]),
    }


def run_within_bounds(args, bounds, attacks, settings):
    """Adds `attacks` to the margin run, and returns all of its rows that have the light level `bounds`."""
    rows = run_attacks(args, "margin", attacks, {"margin": bounds} | settings).attack_summaries
    return [row for row in rows if bounds.items() <= row.attack_record.settings.items()]


def compare_margin(args, report):
    """Equalizes search steps in both directions: SILA gets more iterations, and `margin` gets SILA's budget."""
    attacks = ["margin", "sila", f"{__file__}:FullSweep", "sweep"]
    for low, high in zip(args.levels[::2], args.levels[1::2], strict=True):
        bounds = {"low": low, "high": high}
        settings = {
            "FullSweep": bounds | {"step": 0.05},
            "sweep": bounds | {"levels": [low, high]},
            "sila": bounds,
            "matrix.sila.iterations": args.iterations,
        }
        rows = run_within_bounds(args, bounds, attacks, settings)
        margin_row, sila_row = rows[:2]
        budget = statistics.fmean(result.search_steps for result in sila_row.valid_results if result.clean_success)
        # The last rollout can overrun the budget, so lower it until the actual steps are at most SILA's.
        budgeted_row = margin_row
        while budgeted_row.to_dict()["search_steps"] > sila_row.to_dict()["search_steps"] and budget >= 2:
            budget = int(0.8 * budget)
            rows = run_within_bounds(args, bounds, ["margin"], {"controls.search_steps": budget})
            (budgeted_row,) = (row for row in rows if row.attack_record.settings.get("search_steps") == budget)
        table = [
            summarize_attack(row) | {"median change, and margin's": compute_median_changes(row, margin_row)}
            for row in rows
        ]
        report.add_table(f"Light levels from {low:g} to {high:g}", table, floatfmt="g")


def compare_blackout(args, report):
    """Lets every method search until it reaches the step budget."""
    for dark_fraction in args.dark_share:
        limits = {"dark_share": dark_fraction, "rollouts": 200}
        dila = {"dark_share": dark_fraction, "sila": {"iterations": 0}, "max_switches": 6, "tries": 200}
        settings = {"blackout": limits, "random-blackout": limits, "dila": dila, "controls.search_steps": args.steps}
        rows = run_attacks(args, "blackout", ["blackout", "dila", "random-blackout"], settings).attack_summaries
        table = [summarize_attack(row) for row in rows if row.attack_record.settings.get("dark_share") == dark_fraction]
        report.add_table(f"dark_share={dark_fraction:g}", table)


BENCHMARKS = {"savings": measure_savings, "margin": compare_margin, "blackout": compare_blackout}


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("--agent", default="policy")
    parser.add_argument("--split", default="test")
    parser.add_argument("--goals", nargs="*", default=[])
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--levels", nargs="+", type=float, default=[0.5, 1.5, 0, 2], help="(low, high) pairs")
    parser.add_argument(
        "--iterations", nargs="+", type=int, default=[20, 200, 1000], help="SILA iterations; the first sets the budget"
    )
    parser.add_argument("--dark-share", nargs="+", type=float, default=[0.1, 1])
    parser.add_argument("--steps", type=int, default=1500, help="the step budget per episode, for `blackout`")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path)
    with harness.record_benchmark(parser) as (args, report):
        args.out = harness.create_output_directory(args.out)
        BENCHMARKS[args.benchmark](args, report)
        print(f"The runs and their reports are in {args.out}")


if __name__ == "__main__":
    main()
