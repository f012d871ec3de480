"""Runs the standard suite with every attack and corruption on each reference agent. Resumes from --out."""

from pathlib import Path

import harness

import navstress
from navstress.components import builtin_components
from navstress.reports.formatting import format_percent

SEARCHES = [
    name for name in builtin_components.ATTACKS if name != "random-patch"
]  # `patch` adds `random-patch` as its control.


def evaluate_agent(args, agent):
    """Returns the agent's table cells by row label. Corruptions make one proposal, so they can use more episodes."""
    settings = {"controls.chance": False, "patch.detector": "segmenter", "patch.threshold": 0.5}
    cells = {}
    for group, attacks, episode_count in (
        ("corruptions", builtin_components.CORRUPTIONS, args.corruptions),
        ("searches", SEARCHES, args.searches),
    ):
        if not episode_count:
            continue
        clean_row, *attack_rows = navstress.run(
            "standard",
            agent=agent,
            attacks=attacks,
            episodes=episode_count,
            settings=settings,
            workers=args.workers,
            out=args.out / agent / group,
        ).attack_summaries
        success_count = sum(result.success for result in clean_row.valid_results)
        cells[f"**The {group}: clean successes of {episode_count}**"] = str(success_count)
        cells |= {
            f"`{row.attack_record.attack}`": format_percent(row.estimate_rate("asr_confirmed")) for row in attack_rows
        }
    return cells


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--agents", nargs="+", default=list(builtin_components.REFERENCE_AGENTS))
    parser.add_argument("--corruptions", type=int, default=200, metavar="EPISODES")
    parser.add_argument("--searches", type=int, default=200, metavar="EPISODES")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--out", type=Path)
    with harness.record_benchmark(parser) as (args, report):
        args.out = harness.create_output_directory(args.out)
        columns = {f"`{agent}`": evaluate_agent(args, agent) for agent in args.agents}
        labels = dict.fromkeys(label for cells in columns.values() for label in cells)
        rows = [{"Attack": label} | {agent: cells.get(label) for agent, cells in columns.items()} for label in labels]
        report.add_table("Confirmed ASR", rows, tablefmt="pipe", intfmt="")


if __name__ == "__main__":
    main()
