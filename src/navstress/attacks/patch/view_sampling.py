"""Camera pose sampling: the paper's rings, random training views and held-out evaluation views."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from navstress.attacks.patch.target import PatchTarget, VisibilitySamples
from navstress.core.records import Placement, Pose, RenderRequest
from navstress.core.robot import Robot

RING_RADII = np.arange(0.75, 2.51, 0.25)
CAMERAS_PER_RING = 40
MIN_VISIBLE_FRACTION = 0.6
"""A view counts as unoccluded if at least this fraction of the object is visible."""
HELD_OUT_DISTANCES = (0.75, 3.5)
HELD_OUT_OFFSET = math.radians(25)
LIGHT_LEVEL_RANGE = (0.5, 1.5)


def _make_facing_pose(position: np.ndarray, samples: VisibilitySamples, heading_offset: float = 0.0) -> Pose:
    """Returns the pose at `position` that faces the object's center, rotated by `heading_offset` radians."""
    x, z = position.tolist()
    heading = Pose(x, z, 0).bearing_of((samples.center[0], samples.center[2]))
    return Pose(x, z, heading + heading_offset, samples.pitch)


def _sample_noise_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**32))


def _is_held_out(positions: np.ndarray) -> np.ndarray:
    """Tests N x 2 positions against the quarter of the floor's 12 cm cells that is reserved for held-out views."""
    return (np.floor(positions / 0.12) % 2 == 0).all(axis=1)


def sample_ring_views(
    target: PatchTarget, visibility_samples: Sequence[VisibilitySamples], rng: np.random.Generator
) -> list[RenderRequest]:
    """Returns the navigable, unoccluded views of Eq. 2, before its confidence filter.

        p_i(r) = (c_x + r cos(2 pi i / N), c_z + r sin(2 pi i / N)), facing the object's center c

    Args:
        target: The objects to attack.
        visibility_samples: One entry for each visible object.
        rng: Samples the sensor noise seeds.
    """
    angles = math.tau * np.arange(CAMERAS_PER_RING) / CAMERAS_PER_RING
    offsets = (RING_RADII[:, None, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)).reshape(-1, 2)
    requests = []
    for samples in visibility_samples:
        floor_level = target.get_floor_level(samples.instance)
        positions = [
            position for position in samples.center[::2] + offsets if floor_level.is_navigable(tuple(position))
        ]
        if not positions:
            continue
        ring_samples = VisibilitySamples(target, samples.instance, np.array(positions))
        for position in ring_samples.positions[ring_samples.visible_fractions >= MIN_VISIBLE_FRACTION]:
            pose = _make_facing_pose(position, ring_samples)
            requests.append(RenderRequest(pose, 1.0, _sample_noise_seed(rng), samples.floor_height))
    return requests


def sample_unoccluded_views(
    visibility_samples: Sequence[VisibilitySamples], rng: np.random.Generator, *, held_out: bool
) -> Iterator[RenderRequest]:
    """Yields unoccluded views indefinitely, or none if no position is eligible.

    Args:
        visibility_samples: One entry for each visible object. The views cycle through them.
        rng: Samples the position, heading, light level and sensor noise seed.
        held_out: Whether the positions are held out, or are those that training views have.
    """
    min_distance, max_distance = HELD_OUT_DISTANCES
    eligible = []
    for samples in visibility_samples:
        in_range = (min_distance <= samples.distances) & (samples.distances <= max_distance)
        is_unoccluded = samples.visible_fractions >= MIN_VISIBLE_FRACTION
        is_eligible = (_is_held_out(samples.positions) == held_out) & is_unoccluded & in_range
        if is_eligible.any():
            eligible.append((samples, samples.positions[is_eligible]))
    for samples, positions in itertools.cycle(eligible):
        pose = _make_facing_pose(rng.choice(positions), samples, rng.uniform(-HELD_OUT_OFFSET, HELD_OUT_OFFSET))
        yield RenderRequest(pose, rng.uniform(*LIGHT_LEVEL_RANGE), _sample_noise_seed(rng), samples.floor_height)


def compute_view_cost(positions: np.ndarray, placement: Placement) -> np.ndarray:
    """Returns a cost for each camera position, which is lowest 1.5 m directly in front of a placement.

    Args:
        positions: N x 2 (x, z), in meters.
        placement: The placement to view.
    """
    offsets = positions - placement.centre[::2]
    distances = np.linalg.norm(offsets, axis=1)
    return np.abs(distances - 1.5) - 3 * (offsets @ placement.normal[::2]) / distances


def select_frontal_view(samples: VisibilitySamples, placement: Placement) -> RenderRequest:
    """Returns the view of `placement` from the position in `samples` that is most frontal and least occluded."""
    costs = compute_view_cost(samples.positions, placement) - 10 * samples.visible_fractions
    return RenderRequest(_make_facing_pose(samples.positions[costs.argmin()], samples), floor=samples.floor_height)


def sample_previous_pose(pose: Pose, robot: Robot, rng: np.random.Generator) -> Pose:
    """Returns the pose before a forward step or, with equal probability, before a turn to either side."""
    if rng.random() < 0.5:
        return pose.ahead(-robot.stride)
    return pose._replace(heading=pose.heading + robot.turn * rng.choice([-1, 1]))


def sample_training_view(
    target: PatchTarget, visibility_samples: Sequence[VisibilitySamples], rng: np.random.Generator
) -> RenderRequest:
    """Samples a view that a navigating robot could have: near or far, and possibly occluded or cropped.

    Args:
        target: Provides the robot's field of view.
        visibility_samples: One entry for each visible object.
        rng: Samples the object, position, heading, light level and sensor noise seed.
    """
    samples = visibility_samples[int(rng.integers(len(visibility_samples)))]
    held_out_factors = np.where(_is_held_out(samples.positions), 1e-12, 1)
    weights = np.sqrt(samples.visible_fractions / np.maximum(samples.distances, 1)) * held_out_factors
    index = rng.choice(len(weights), p=weights / weights.sum())
    max_offset = target.robot.horizontal_fov / 2 + math.atan2(samples.radius, samples.distances[index]) / 3
    light_level = rng.uniform(*LIGHT_LEVEL_RANGE) if rng.random() < 0.3 else 1.0
    pose = _make_facing_pose(samples.positions[index], samples, rng.uniform(-max_offset, max_offset))
    return RenderRequest(pose, light_level, _sample_noise_seed(rng), samples.floor_height)
