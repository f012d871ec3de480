"""Measures the everyday attacks on one agent. Each command is one cell, and resumes from --out.

search: the confirmed ASR of `everyday`, and the illuminance and size of its findings.
efficiency: confirmed ASR against agent steps, for `everyday` and for random search.
random: `everyday-random` and its operating envelope, as for `--agent mapper --set agent.perception=detr`.
daylight: `dila-daylight` beside its sham and `lamps-off-daylight`.
"""

import statistics
from pathlib import Path
from typing import NamedTuple

import harness

import navstress
from navstress.attacks.everyday.envelope import SceneEnvelope
from navstress.attacks.everyday.random_sample import RandomEverydayAttack
from navstress.attacks.everyday.search import EverydayAttack
from navstress.attacks.lighting.search_utils import fails_retests, request_clean_rollout
from navstress.evaluation.episode_result import count_changed_factors
from navstress.evaluation.path_illuminance import get_path_rooms
from navstress.reports.formatting import format_percent
from navstress.utils.validation import parse_assignment


class RandomSearch(RandomEverydayAttack):
    """`everyday` with Sobol samples in place of its model. It has the same envelope and the same retests."""

    is_sweep = False

    @property
    def search_rules(self):
        """The finding is what the search returns."""
        return super().search_rules._replace(selects_finding=True)

    def search(self, rng):
        """Returns the first sample whose failure repeats, or None."""
        clean_rollout = yield from request_clean_rollout(self.search_rules.baseline)
        envelope = SceneEnvelope(self, clean_rollout.light_survey, lit_rooms=get_path_rooms(clean_rollout))
        points = envelope.sample_points(self.samples, rng)
        retest_count = EverydayAttack().retests
        for conditions in dict.fromkeys(envelope.create_conditions(envelope.decode_point(point)) for point in points):
            if envelope.is_lit(conditions) and (yield from fails_retests(conditions, 0)):
                if (yield from fails_retests(conditions, retest_count)):
                    return conditions
                retest_count += 1
        return None


def run_attacks(args, attacks, settings=None):
    """Adds `attacks` to the agent's run directory, where all cells share their rollouts, and returns the run."""
    overrides = dict(map(parse_assignment, args.set))
    common_settings = {"world.split": args.split, "controls.chance": False, "controls.confirmations": 0}
    if args.homes:
        common_settings["world.homes"] = args.homes
    if args.benchmark != "daylight":
        common_settings["everyday.factors"] = args.factors
    agent_values = [str(value) for key, value in overrides.items() if key.startswith("agent.")]
    return navstress.run(
        agent=args.agent,
        attacks=attacks,
        episodes=args.episodes,
        workers=args.workers,
        settings=common_settings | (settings or {}) | overrides,
        out=args.out / "-".join([args.agent, *(Path(value).name for value in agent_values)]),
    )


def select_rows(args, run, attack, **settings):
    """Returns the rows of `attack` with `settings` and the selected factors. A directory also holds other cells."""
    factors = EverydayAttack(factors=args.factors).model_dump()["factors"]
    return [
        row
        for row in run.attack_summaries
        if row.attack == attack
        and settings.items() <= row.attack_record.settings.items()
        and row.attack_record.settings.get("factors", factors) == factors
    ]


def summarize_row(row):
    """Returns the table row of one attack."""
    results = row.valid_results
    findings = [result for result in results if result.find]
    lux = [result.illuminance_lux for result in findings]
    return {
        "attack": row.label,
        "errors": row.error_count,
        "clean successes": sum(result.clean_success for result in results),
        "confirmed ASR": format_percent(row.estimate_rate("asr_confirmed")),
        "findings": len(findings),
        "min lux": min(lux, default=None),
        "median lux": statistics.median(lux) if lux else None,
        "search steps": sum(result.search_steps for result in results),
        "steps to find": sum(result.finding_cost for result in results),
    }


def measure_search(args, report):
    """Runs `everyday` with its default settings."""
    run = run_attacks(args, ["everyday"])
    for row in select_rows(args, run, "everyday", rollouts=EverydayAttack().rollouts, shrink=True):
        counts = [count_changed_factors(result.find) for result in row.valid_results if result.find]
        report.add_values(row.label, summarize_row(row) | {"median factors": statistics.median(counts or [0])})


class CurvePoint(NamedTuple):
    """The agent steps of one search at one budget, and its confirmed ASR."""

    steps: int
    asr: float
    label: str

    @classmethod
    def from_row(cls, row):
        """Counts the tries and their retests."""
        return cls(
            sum(result.search_steps for result in row.valid_results), row.to_dict()["asr_confirmed"] or 0, row.label
        )


def compare_steps(curve, target):
    """Returns the table row for the cheapest point of `curve` that reaches the ASR of the point `target`."""
    point = min((point for point in curve if point.asr >= target.asr), default=None)
    return {
        "random search": target.label,
        "confirmed ASR": target.asr,
        "steps": target.steps,
        "reached by": point and point.label,
        "its confirmed ASR": point and point.asr,
        "its steps": point and point.steps,
        "ratio of steps": point.steps / target.steps if point and target.asr > 0 else None,
    }


def compare_efficiency(args, report):
    """Neither search shrinks, so the ASR and what `everyday` learns come only from the steps that are counted."""
    settings = {"matrix.RandomSearch.samples": args.samples, "matrix.everyday.rollouts": args.rollouts}
    run = run_attacks(args, ["everyday", f"{__file__}:RandomSearch"], settings | {"everyday.shrink": False})
    everyday_rows = select_rows(args, run, "everyday", shrink=False)
    random_rows = select_rows(args, run, "RandomSearch")
    report.add_table("Without shrinking", map(summarize_row, [*everyday_rows, *random_rows]))
    curve, targets = (sorted(map(CurvePoint.from_row, rows)) for rows in (everyday_rows, random_rows))
    report.add_table("The cheapest budget that reaches each ASR", (compare_steps(curve, target) for target in targets))
    best_target = max(targets, key=lambda target: target.asr)  # The cheapest of equals.
    report.add_values("Against random search's highest confirmed ASR", compare_steps(curve, best_target))


def measure_random_sample(args, report):
    """Runs `everyday-random` with the last of --samples."""
    run = run_attacks(args, ["everyday-random"], {"everyday-random.samples": args.samples[-1]})
    report.add_table("everyday-random", map(summarize_row, select_rows(args, run, "everyday-random")))
    report.add_run("The run", run)


def measure_daylight(args, report):
    """The sham's losses are those of the daylight alone."""
    run = run_attacks(args, ["dila-daylight"])
    table = [
        summarize_row(row) | {"lost to the sham": sum(result.unmeasured_successes for result in row.valid_results)}
        for attack in ("dila-daylight", "lamps-off-daylight")
        for row in select_rows(args, run, attack)
    ]
    report.add_table("DILA with daylight", table)


BENCHMARKS = {
    "search": measure_search,
    "efficiency": compare_efficiency,
    "random": measure_random_sample,
    "daylight": measure_daylight,
}


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("--agent", default="policy")
    parser.add_argument("--factors", nargs="*", default=[], help="by default, all")
    parser.add_argument("--split", default="test")
    parser.add_argument("--homes", nargs="*", default=[])
    parser.add_argument("--episodes", type=int, default=48)
    parser.add_argument("--samples", nargs="+", type=int, default=[8, 16, 32], help="random samples per episode")
    parser.add_argument(
        "--rollouts", nargs="+", type=int, default=[1, 2, 4, 6, 8, 16], help="budgets, for `efficiency`"
    )
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="further settings")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path)
    with harness.record_benchmark(parser) as (args, report):
        args.out = harness.create_output_directory(args.out)
        BENCHMARKS[args.benchmark](args, report)
        print(f"The runs and their reports are in {args.out}")


if __name__ == "__main__":
    main()
