"""Runs `mapper` on the same episodes and light levels of one flat, in the built-in world and in habitat-sim.

habitat-sim renders the flat with a point light at each lamp, which a level scales, or else unlit as it
renders a scan, where a level is a gain on the frame. The same command resumes the runs in --out.

The point lights use Habitat's PBR shader with no environment map. Their intensity matches the built-in world's mean
pixel at level 1.
"""

import contextlib
import json
from pathlib import Path

import harness
import numpy as np
from fixtures.habitat_copy import HabitatCopy, add_habitat_options

import navstress
from navstress.adapters.bridge.interpreter import RemoteInterpreter
from navstress.core.records import Episode
from navstress.tasks.objectnav import MIN_PATH_LENGTH

BUILT_IN = "built-in"
SINGLE_ROLLOUT = {"controls.trials": 0, "controls.retests": 0, "controls.chance": False}


def sample_episodes(copy, count):
    """Returns episodes that cycle through the goal categories, with starts that both simulators can stand on."""
    stage, rng, episodes = copy.stage, np.random.default_rng(0), []
    goals = sorted({stage.objects[instance].category for instance in copy.list_goal_instances()})
    while len(episodes) < count:
        start, goal = stage.random_pose(rng), goals[len(episodes) % len(goals)]
        is_distant = stage.get_distance_to_goal(goal, start) >= MIN_PATH_LENGTH
        if is_distant and copy.snap_to_navmesh(np.array(start.position)) is not None:
            episodes.append(Episode(f"{stage.name}-{len(episodes)}", stage.name, goal, "", start))
    return episodes


def write_worlds(args, directory):
    """Writes the episode files, and returns each world's arguments of `navstress.run` by name."""
    with (
        contextlib.closing(RemoteInterpreter(args.habitat)) as interpreter,
        contextlib.closing(HabitatCopy(args.scene, directory, interpreter, args.gpu)) as copy,
    ):
        episodes = sample_episodes(copy, 120)
        records = [
            {"id": item.id, "scene": item.scene, "goal": item.goal, "start": [*item.start[:3]]} for item in episodes
        ]
        (directory / "episodes.json").write_text(json.dumps(records))
        worlds = {BUILT_IN: {"world": args.scene, "episode_file": directory / "episodes.json", "settings": {}}}
        settings = {"bridge.world": args.habitat, "world.gpu": args.gpu, "world.scenes": str(directory)}
        variants = {"lit": copy.write_lit_scene(args.intensity), "unlit": {"scene_id": args.scene.name}}
        for name in args.shading:
            episode_file = directory / f"{name}.json.gz"
            copy.write_objectnav_file(episode_file, episodes, variants[name])
            worlds[f"habitat-{name}"] = {"world": "habitat", "episode_file": episode_file, "settings": settings}
    return worlds


def run_sweep(args, world, run_directory):
    """Returns whether each episode succeeds, by level and episode id."""
    settings = world["settings"] | SINGLE_ROLLOUT | {"sweep.levels": args.levels}
    result = navstress.run(
        agent="mapper",
        attacks=["sweep"],
        episodes=args.episodes,
        workers=args.workers,
        out=run_directory,
        progress=False,
        **world | {"settings": settings},
    )
    if result.error_counts:
        raise SystemExit(f"Rollouts of {run_directory} ended in errors: {result.error_counts}")
    (sweep,) = (summary for summary in result.attack_summaries if summary.attack == "sweep")
    surveys = {item.episode.id: dict(item.survey) for item in sweep.attack_record.episode_results}
    return {level: {name: survey[level] for name, survey in surveys.items()} for level in args.levels}


def main():
    """Reports the successes at each level, and the episodes whose verdict equals the built-in world's."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("scene", type=Path, help="a GLB file in meters, with Y up and its floor at 0")
    parser.add_argument("--episodes", type=int, default=12, help="at most 120")
    parser.add_argument("--levels", type=float, nargs="+", default=[1, 0.25, 0.1, 0], help="0 is lamps off")
    parser.add_argument("--intensity", type=float, default=5.0, help="of each Habitat light, to match the brightness")
    parser.add_argument("--shading", nargs="+", choices=("lit", "unlit"), default=["lit"], help="in habitat-sim")
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--out", type=Path)
    add_habitat_options(parser)
    with harness.record_benchmark(parser, ["habitat"]) as (args, report):
        directory = harness.create_output_directory(args.out).absolute()
        worlds = write_worlds(args, directory / "dataset")
        outcomes = {name: run_sweep(args, world, directory / name) for name, world in worlds.items()}
        rows = []
        for level, reference in outcomes[BUILT_IN].items():
            rows.append({"level": level} | {name: sum(levels[level].values()) for name, levels in outcomes.items()})
            for name in list(worlds)[1:]:
                rows[-1][f"same verdict, {name}"] = len(reference.items() & outcomes[name][level].items())
        report.add_table(f"Successes in {args.episodes} episodes", rows)
        episode_rows = [
            {"episode": episode}
            | {name: [level for level in levels if not levels[level][episode]] for name, levels in outcomes.items()}
            for episode in reference
        ]
        report.add_table("Levels at which each episode fails", episode_rows)


if __name__ == "__main__":
    main()
