"""Compares the built-in world's geodesic distances and reachable goals with those of habitat-sim's navmesh.

Each simulator reads the same Y-up GLB for itself, for the robot of the 2022 ObjectNav challenge. Pairs are drawn
uniformly from the built-in world's navigable cells that are also on the navmesh. Habitat's view points are a 0.1 m
lattice on the navmesh, under the built-in line-of-sight test. `python -m tests.support.two_storey_house FILE` writes a
house with stairs.
"""

import contextlib
import math
from pathlib import Path

import harness
import numpy as np
from fixtures.habitat_copy import HabitatCopy, add_habitat_options

from navstress.adapters.bridge.interpreter import RemoteInterpreter
from navstress.core.records import Pose

MIN_DISTANCE = 1.0
STARTS_PER_END = 20


def summarize_errors(distances):
    """Returns percentiles of the relative error of (built-in, Habitat) distance pairs that are both finite."""
    finite_pairs = [pair for pair in distances if MIN_DISTANCE < pair[1] < math.inf]
    ours, theirs = np.array(finite_pairs or [(math.nan, math.nan)]).T
    errors = 100 * (ours / theirs - 1)
    return {
        "pairs": len(distances),
        "disconnected in Habitat": sum(pair[1] == math.inf for pair in distances),
        "median length, m": np.median(theirs),
        "median |error|, %": np.median(np.abs(errors)),
        "95th percentile, %": np.percentile(np.abs(errors), 95),
        "median error, %": np.median(errors),
    }


def compare_scene(copy, end_count):
    """Returns rows of distance errors, and a row for each goal object."""
    stage, grid, rng = copy.stage, copy.stage.navigation_grid, np.random.default_rng(0)
    samples = rng.choice(grid.get_cell_points(grid.walkable), end_count * STARTS_PER_END)
    snapped = [(Pose(x, z, 0, y=y), copy.snap_to_navmesh(np.array([x, y, z]))) for x, y, z in samples.tolist()]
    points = [(pose, position) for pose, position in snapped if position is not None]
    distances = {"same storey": [], "between storeys": [], "to a goal": []}
    for end, habitat_end in points[:end_count]:
        for index in rng.choice(len(points), STARTS_PER_END):
            start, habitat_start = points[index]
            kind = "same storey" if grid.get_storey(start.y) == grid.get_storey(end.y) else "between storeys"
            distance = stage.get_distance_to_point(end[:2], start, end.y)
            distances[kind].append((distance, copy.compute_habitat_distance(habitat_start, [habitat_end])))
    goal_rows = []
    for instance in copy.list_goal_instances():
        field = grid.compute_geodesic_distances(stage.compute_view_points(instance))
        view_points = copy.find_habitat_view_points(instance)
        pairs = [
            (float(field[grid.get_pose_cell(start)]), copy.compute_habitat_distance(habitat_start, view_points))
            for start, habitat_start in points[:STARTS_PER_END]
        ]
        distances["to a goal"] += [pair for pair in pairs if math.isfinite(pair[0])]
        ours, theirs = np.isfinite(pairs).sum(axis=0).tolist()
        item = stage.objects[instance]
        goal_rows.append({"object": item.name, "category": item.category, "built-in": ours, "Habitat": theirs})
    coverage = {"cells on the navmesh, %": 100 * len(points) / len(samples)}
    return [
        {"paths": kind} | summarize_errors(pairs) | coverage for kind, pairs in distances.items() if pairs
    ], goal_rows


def main():
    """Reports both tables for all scenes."""
    parser = harness.create_parser(__doc__)
    parser.add_argument("scenes", nargs="+", type=Path, help="GLB files in meters, with Y up")
    parser.add_argument("--ends", type=int, default=25, help=f"end points, each with {STARTS_PER_END} starts")
    add_habitat_options(parser)
    with (
        harness.record_benchmark(parser, ["habitat"]) as (args, report),
        harness.create_temporary_directory() as directory,
        contextlib.closing(RemoteInterpreter(args.habitat)) as interpreter,
    ):
        distance_rows, goal_rows = [], []
        for path in args.scenes:
            with contextlib.closing(HabitatCopy(path, directory, interpreter, args.gpu)) as copy:
                for table, rows in zip((distance_rows, goal_rows), compare_scene(copy, args.ends), strict=True):
                    table += [{"scene": path.stem} | row for row in rows]
        report.add_values("Versions", {"habitat-sim": interpreter.load("habitat_sim:__version__")})
        report.add_table(f"Geodesic distances of over {MIN_DISTANCE:g} m, relative to Habitat's", distance_rows)
        report.add_table(f"Starts, of {STARTS_PER_END}, from which each goal object is reachable", goal_rows)


if __name__ == "__main__":
    main()
