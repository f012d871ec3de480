"""Checks generated route instructions against rendered frames: each landmark's visibility, order and side.

To show that the check can fail, it also runs on instructions with one planted error. An interrupted command resumes
from the episodes that are in --out.
"""

import itertools
import json
import re
from collections import Counter
from pathlib import Path
from statistics import fmean

import harness
from fixtures.instruction_checker import RenderedRoute, parse_instruction

from navstress.core.robot import ROBOTS
from navstress.core.seeding import create_rng
from navstress.sim.world import SimWorld
from navstress.tasks.episodes import task_episodes
from navstress.tasks.route import compute_path_length

SCENES_PER_BLOCK = 25
OPPOSITE_SIDES = {"left": "right", "right": "left"}
LANDMARK_RELATIONS = ("toward", "pass", "cross", "stop")
SUBSTITUTES = ("sofa", "bed", "fridge", "table", "bookcase", "plant", "toilet", "tv")


def plant_errors(mentions, rng):
    """Yields (kind of error, mentions with that error) for each landmark of `mentions` that it applies to."""
    for index, mention in enumerate(mentions):
        before, after = mentions[:index], mentions[index + 1 :]
        if mention.side and mention.relation != "turn":
            yield "opposite side", [*before, mention._replace(side=OPPOSITE_SIDES[mention.side]), *after]
        if mention.relation in ("toward", "pass", "stop"):
            name = str(rng.choice([name for name in SUBSTITUTES if name != mention.name]))
            yield "another object", [*before, mention._replace(name=name), *after]
    landmarks = [mention for mention in mentions if mention.relation in ("pass", "enter")]
    for first, second in itertools.pairwise(landmarks):
        is_simultaneous = first.relation == second.relation == "pass" and first.side != second.side
        if first.name != second.name and not is_simultaneous:
            yield "swapped order", [{first: second, second: first}.get(mention, mention) for mention in mentions]


def check_episode(world, episode):
    """Returns the JSON record of one episode."""
    route, mentions = RenderedRoute(world, episode), parse_instruction(episode.instruction)
    body = world.spawn(episode, None)
    while not body.finished:
        body.step(body.expert_action())
    planted_errors = plant_errors(mentions, create_rng("planted errors", episode.id))
    return {
        "id": episode.id,
        "instruction": episode.instruction,
        "relations": [mention.relation for mention in mentions],
        "side_count": sum(bool(mention.side or mention.choice) for mention in mentions if mention.relation != "turn"),
        "violation": route.find_violation(mentions),
        "planted": [(kind, route.find_violation(wrong) is not None) for kind, wrong in planted_errors],
        "path_length": compute_path_length(episode.details["reference_path"]),
        "expert_success": body.outcome()[0],
    }


def load_or_check_episodes(args):
    """Returns the record of each episode, and stores each new one in the output directory."""
    directory = harness.create_output_directory(args.out)
    world = SimWorld(ROBOTS[args.robot])
    records = {}
    for index in sorted(range(args.episodes), key=lambda index: index % SCENES_PER_BLOCK):
        path = directory / f"{args.robot}-{args.split}-{index}.json"
        if not path.exists():
            (episode,) = task_episodes("route", world.robot, [index], world.stage, split=args.split)
            path.write_text(json.dumps(check_episode(world, episode)))
        records[index] = json.loads(path.read_text())
    return [records[index] for index in sorted(records)]


def main():
    """Runs the benchmark."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--robot", choices=ROBOTS, default="habitat-2022")
    parser.add_argument("--split", choices=("train", "test"), default="test")
    parser.add_argument("--out", type=Path)
    with harness.record_benchmark(parser) as (args, report):
        records = load_or_check_episodes(args)
        instructions = [record["instruction"] for record in records]
        relations = Counter(relation for record in records for relation in record["relations"])
        values = {
            "instructions": len(records),
            "valid": sum(record["violation"] is None for record in records),
            "distinct": len(set(instructions)),
            "with a number": sum(bool(re.search(r"\d", text)) for text in instructions),
            "with a landmark other than a doorway and the goal": sum(
                bool({"pass", "toward"} & set(record["relations"])) for record in records
            ),
            "landmarks": sum(relations[relation] for relation in LANDMARK_RELATIONS),
            "landmarks with a side": sum(record["side_count"] for record in records),
            "turns": relations["turn"],
            "rooms": relations["enter"] + relations["leave"],
            "mean words": fmean(len(text.split()) for text in instructions),
            "mean path length (m)": fmean(record["path_length"] for record in records),
            "expert successes": sum(record["expert_success"] for record in records),
        }
        report.add_values("Instructions", values)
        planted = Counter(tuple(outcome) for record in records for outcome in record["planted"])
        rows = [
            {"error": kind, "planted": planted[kind, True] + planted[kind, False], "detected": planted[kind, True]}
            for kind in sorted({kind for kind, _ in planted})
        ]
        report.add_table("Planted errors", rows)
        violations = [record for record in records if record["violation"]]
        report.add_table("Violations", ({key: record[key] for key in ("id", "violation")} for record in violations))


if __name__ == "__main__":
    main()
