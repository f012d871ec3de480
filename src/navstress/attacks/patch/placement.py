"""Selects the position, orientation and size of a patch on its target objects."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from navstress.attacks.patch.settings import ManualPlacement, PatchAttack
from navstress.attacks.patch.target import PatchTarget, VisibilitySamples
from navstress.core.errors import InputError
from navstress.core.records import Placement
from navstress.imaging.decal_projection import (
    MIN_FACING_COSINE,
    ProjectedSurface,
    TraceFunction,
    compute_projector_axes,
)

_WIDTH_MARGIN_FACTOR = 1.08
_MAX_ASPECT_RATIO = 3.2
_LATERAL_AREA_FRACTION = 0.15
_LATERAL_MIN_COSINE = 0.7
_LATERAL_MIN_POINTS = 20


def _make_placement(instance: int, center: np.ndarray, normal: np.ndarray, size: np.ndarray) -> Placement:
    """Rounds all values, so that the placement is identical across machines."""
    x, y, z, width, height = np.concatenate([center, size]).round(4).tolist()
    nx, ny, nz = (normal / np.linalg.norm(normal)).round(6).tolist()
    return Placement(instance, (x, y, z), (nx, ny, nz), (width, height))


def _fit_placement(instance: int, points: np.ndarray, normal: np.ndarray) -> Placement:
    """Returns the smallest placement with `normal` whose projection contains all `points`."""
    axes = np.vstack([compute_projector_axes(normal), normal])
    low, high = np.quantile(points @ axes.T, [0, 1], axis=0)
    return _make_placement(instance, (low + high) / 2 @ axes, normal, np.maximum(high - low, 0.01)[:2])


def _find_dominant_normal(normals: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """Runs mean shift from `direction`: each iteration averages the normals that face the current estimate."""
    for _ in range(5):
        facing_normals = normals[normals @ direction > MIN_FACING_COSINE]
        if not facing_normals.size:
            break
        mean_normal = facing_normals.mean(axis=0)
        direction = mean_normal / np.linalg.norm(mean_normal)
    return direction


def _shrink_placement(placement: Placement, trace: TraceFunction, max_area: float) -> Placement:
    """Bisects for the largest centered horizontal band that covers at most `max_area`, in m².

    The band extends just past both sides, since breaking an object's outline suppresses detection better than an
    interior patch does. It is then also visible whenever the frame's edge crops the object from the side.
    """

    def scale_placement(scale: float) -> Placement:
        full_width = _WIDTH_MARGIN_FACTOR * placement.size[0]
        height = scale * placement.size[1]
        width = min(full_width, max(scale * full_width, _MAX_ASPECT_RATIO * height))
        return replace(placement, size=(max(round(width, 4), 1e-4), max(round(height, 4), 1e-4)))

    low, high = 0.0, 1.0
    for _ in range(10):
        middle = (low + high) / 2
        if ProjectedSurface.from_placement(scale_placement(middle), trace).area <= max_area:
            low = middle
        else:
            high = middle
    return scale_placement(low)


def _find_lateral_placements(
    samples: VisibilitySamples, trace: TraceFunction, front_normal: np.ndarray, min_area: float
) -> list[Placement]:
    """Returns the object's left and right faces, if large and visible, for views that do not show its front."""
    points, normals, _ = samples.visible_surface
    right = compute_projector_axes(front_normal)[0]
    placements = []
    for direction in (right, -right):
        facing_points = points[normals @ direction > _LATERAL_MIN_COSINE]
        if len(facing_points) > _LATERAL_MIN_POINTS:
            placements.append(_fit_placement(samples.instance, facing_points, direction))
    return [placement for placement in placements if ProjectedSurface.from_placement(placement, trace).area > min_area]


def _select_object_placements(
    samples: VisibilitySamples, trace: TraceFunction, settings: PatchAttack, rng: np.random.Generator
) -> list[Placement]:
    """Selects the most visible side and, by default, its largest submesh, such as a TV's screen without its frame.

    On a deep object, a fraction of that patch's area goes to a small copy on each lateral face.
    """
    points, normals, submesh_indices = samples.visible_surface
    directions = normals[:: max(len(normals) // 200, 1)]
    visibility_scores = np.maximum(normals[::7] @ directions.T, 0).sum(axis=0)
    side_normal = _find_dominant_normal(normals, directions[visibility_scores.argmax()])
    if settings.surface == "side":
        submeshes = np.unique(submesh_indices)
    else:
        submeshes = np.array([np.bincount(submesh_indices[normals @ side_normal > MIN_FACING_COSINE]).argmax()])
    is_selected = np.isin(submesh_indices, submeshes)
    normal = _find_dominant_normal(normals[is_selected], side_normal)
    facing_points = points[is_selected & (normals @ normal > MIN_FACING_COSINE)]

    full_placement = _fit_placement(samples.instance, facing_points, normal)
    surface = ProjectedSurface.from_placement(full_placement, trace)
    selected_area = surface.cell_areas[np.isin(surface.cells.submesh_indices, submeshes)].sum()
    area = min(settings.surface_coverage * selected_area, settings.max_area or math.inf)
    if settings.placement == "random":
        placement = _make_placement(samples.instance, rng.choice(facing_points), normal, np.array(full_placement.size))
        return [_shrink_placement(placement, trace, area)]
    laterals = [] if settings.surface == "side" else _find_lateral_placements(samples, trace, normal, area / 2)
    front = _shrink_placement(full_placement, trace, area * (1 - _LATERAL_AREA_FRACTION * len(laterals)))
    return [front, *(_shrink_placement(lateral, trace, area * _LATERAL_AREA_FRACTION) for lateral in laterals)]


def _resolve_manual_placement(target: PatchTarget, manual: ManualPlacement) -> Placement:
    """Attaches a user's placement to the target object with the nearest bounding box."""
    center = np.array(manual.centre)
    instance = min(target.bounds, key=lambda key: float(np.linalg.norm(center - center.clip(*target.bounds[key]))))
    placement = _make_placement(instance, center, np.array(manual.normal), np.array(manual.size))
    if not ProjectedSurface.from_placement(placement, partial(target.trace, instance)).area:
        low, high = target.bounds[instance].round(2).tolist()
        raise InputError(
            f"patch.spot misses the {target.category}. The nearest instance's bounding box is {low} to {high}."
        )
    return placement


def _make_camouflage_placements(instance: int, bounds: np.ndarray, front_normal: np.ndarray) -> list[Placement]:
    """Covers four sides and the top. The front comes first, since the earlier placement wins where two overlap."""
    corners = np.stack(np.meshgrid(*bounds.T), axis=-1).reshape(-1, 3)
    headings = math.atan2(front_normal[0], front_normal[2]) + np.arange(4) * math.pi / 2
    side_normals = [np.array([math.sin(heading), 0, math.cos(heading)]) for heading in headings]
    return [_fit_placement(instance, corners, normal) for normal in (*side_normals, np.array([0.0, 1.0, 0.0]))]


def select_placements(
    target: PatchTarget,
    visibility_samples: Sequence[VisibilitySamples],
    settings: PatchAttack,
    rng: np.random.Generator,
) -> tuple[Placement, ...]:
    """Selects a patch's placements.

    Args:
        target: The objects to attack.
        visibility_samples: One entry for each visible object.
        settings: The placement mode and the area limits.
        rng: Samples the center of a random placement.

    Returns:
        The placements of each visible object, its front first. Camouflage has five per object. If the settings
        have a manual placement, it is the only one.

    Raises:
        InputError: If a manual placement does not intersect the target.
    """
    if settings.spot:
        return (_resolve_manual_placement(target, settings.spot),)
    placements_by_object = [
        _select_object_placements(samples, partial(target.trace, samples.instance), settings, rng)
        for samples in visibility_samples
    ]
    if settings.method == "camouflage":
        placements_by_object = [
            _make_camouflage_placements(front.instance, target.bounds[front.instance], np.array(front.normal))
            for front, *_ in placements_by_object
        ]
    return tuple(itertools.chain.from_iterable(placements_by_object))
