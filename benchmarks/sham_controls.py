"""Measures the false-positive rate and the power of the confirmed ASR, for planted agents in a toy world.

Each agent runs unmodified, when light cannot affect it, and with each of two planted weaknesses: in a dim frame it
stops, or it turns right, which is recoverable. A cell counts the runs whose 95% interval excludes 0, in that order.
"""

import harness
from fixtures.planted_agents import AGENTS, ATTACKS, run_attack


def count_detections(agent_class, attack, dim_action, seed_count, episode_count):
    """Returns the number of seeds at which the confirmed ASR's interval excludes 0."""
    rows = (run_attack(agent_class(dim_action), attack, episode_count, seed) for seed in range(seed_count))
    rates = (row.estimate_rate("asr_confirmed") for row in rows)
    return sum(rate is not None and rate.low > 0 for rate in rates)


def evaluate_attack(name, args):
    """Returns the table row of the attack `name`, with one cell per agent."""
    row = {"attack": name}
    for agent_class in AGENTS:
        counts = (
            count_detections(agent_class, ATTACKS[name], dim_action, args.seeds, args.episodes)
            for dim_action in (None, "stop", "right")
        )
        row[agent_class.__name__] = ", ".join(map(str, counts))
    return row


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--attack", action="append", choices=ATTACKS)
    with harness.record_benchmark(parser) as (args, report):
        rows = [evaluate_attack(name, args) for name in args.attack or ATTACKS]
        report.add_table(f"Runs of {args.seeds} whose interval excludes 0", rows, tablefmt="pipe")


if __name__ == "__main__":
    main()
