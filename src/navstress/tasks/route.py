"""Instruction following with the rules of VLN-CE."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from navstress.core.errors import InputError
from navstress.core.records import Episode, Point
from navstress.tasks import objectnav

MAX_STEPS = 500
DEFAULT_SUCCESS_RADIUS = 1.0
"""Success radius in meters for an episode that specifies none. VLN-CE files specify 3 m."""
DEFAULT_GOAL = "destination"
"""The `goal` of an episode that names no object."""
_POINT_SPACING = 0.25

Polyline = Sequence[Sequence[float]]
"""Positions as (x, z), or as (x, y, z) in a world with stairs."""


def compute_path_length(path: Polyline) -> float:
    """Returns the total length of the segments of `path`, in meters."""
    return sum(itertools.starmap(math.dist, itertools.pairwise(path)), 0.0)


def compute_dtw(path: Polyline, reference: Polyline) -> float:
    """Returns the dynamic time warping (DTW) distance between `path` (q) and `reference` (r).

    D(i, j) = ||q_i - r_j|| + min(D(i - 1, j), D(i, j - 1), D(i - 1, j - 1))
    """
    previous_row = [0.0] + [math.inf] * len(reference)
    for position in path:
        row = [math.inf]
        for index, point in enumerate(reference):
            row.append(math.dist(position, point) + min(previous_row[index], previous_row[index + 1], row[-1]))
        previous_row = row
    return previous_row[-1]


def resample_path(waypoints: Polyline) -> list[list[float]]:
    """Interpolates `waypoints` to about one point per 0.25 m.

    nDTW matches discrete points, so it would penalize a perfect path between distant waypoints.
    """
    points = [list(waypoints[0])]
    for start, end in itertools.pairwise(waypoints):
        step_count = round(math.hypot(end[0] - start[0], end[-1] - start[-1]) / _POINT_SPACING)
        points += np.linspace(start, end, max(step_count, 1) + 1)[1:].tolist()
    return points


@dataclass(frozen=True)
class Route:
    """Goal of a route episode.

    Attributes:
        goal_point: Goal position as (x, z).
        radius: `stop` succeeds at a geodesic distance below this, in meters.
        reference_path: Path that the instruction describes. May be empty. If it has no heights, nDTW ignores them.
    """

    goal_point: Point
    radius: float = DEFAULT_SUCCESS_RADIUS
    reference_path: Polyline = ()

    @classmethod
    def from_episode(cls, episode: Episode) -> Route:
        """Reads the route from `episode.details`, or raises `InputError` if it has no `goal_point`."""
        details = episode.details
        if "goal_point" not in details:
            raise InputError(f"Episode {episode.id} is not a route: it has no goal_point.")
        x, z = details["goal_point"]
        return cls((x, z), details.get("radius", DEFAULT_SUCCESS_RADIUS), details.get("reference_path", ()))

    def compute_metrics(
        self, stopped: bool, path: Polyline, distances: Sequence[float]
    ) -> tuple[bool, dict[str, float]]:
        """Computes success and the VLN-CE metrics. nDTW and SDTW require a reference path R.

        nDTW = exp(-DTW(path, R) / (|R| * radius)), where turning in place adds no point to the path

        SDTW = success * nDTW

        Args:
            stopped: Whether the agent called `stop`.
            path: Start position, followed by the position after each action.
            distances: Geodesic distance to the goal point from each position of `path`.
        """
        traveled_distance = compute_path_length(path)
        success, metrics = objectnav.compute_metrics(
            stopped, distances[0], distances[-1], traveled_distance, success_distance=self.radius
        )
        metrics |= {"path_length": traveled_distance, "oracle_success": float(min(distances) < self.radius)}
        if self.reference_path:
            reference = resample_path(self.reference_path)
            positions = path if len(reference[0]) == 3 else [(x, z) for x, *_, z in path]
            distinct_positions = [position for position, _ in itertools.groupby(positions)]
            ndtw = math.exp(-compute_dtw(distinct_positions, reference) / (len(reference) * self.radius))
            metrics |= {"ndtw": ndtw, "sdtw": success * ndtw}
        return success, metrics
