"""Detects which direction of a scene file is up."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, get_args

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from navstress.core.errors import InputError
from navstress.core.robot import FLOOR_STANDING_CATEGORIES
from navstress.scenes.importers.floor_detection import GoalBounds, format_dimensions, list_base_centers
from navstress.scenes.importers.heightfield import CELL_AREA, Heightfield, SurfaceSamples
from navstress.scenes.importers.object_shapes import ObjectShape
from navstress.scenes.importers.settings import MAX_FLOOR_AREA, Axis, UpDirection
from navstress.scenes.importers.storeys import Storey, detect_storeys
from navstress.scenes.mesh import normalize

_AXIS_VECTORS = dict(zip(get_args(Axis), np.vstack([np.eye(3), -np.eye(3)]), strict=True))
_AXIS_PRIORS = np.array([0.5, 1.0, 0.7])
_INVERSION_PRIOR = 0.4
_MAX_TILT_COSINE = math.cos(math.radians(3))
_PLANE_COSINE = math.cos(math.radians(7))
_MAX_NORMALS = 2000
_MIN_TYPICAL_HEADROOM, _MAX_TYPICAL_HEADROOM = 2.1, 3.2
_MAX_BARE_AREA = 60.0
_TYPICAL_ROOM_WEIGHT, _MAX_ROOM_HEIGHT = 2.5, 3.8
_MIN_FURNISHED_FRACTION = 0.03
_MAX_ELEVATION = 0.4


class _Evidence(NamedTuple):
    """Scores for one up direction, which are 0 if the scene then has no floor.

    Attributes:
        axis: Compares axes. Doorways join a floor into one large region, whereas a wall ends with its room, and goal
            objects stand on the floor.
        sign: Compares the two ends of an axis. Furniture is nearer to the floor than to the ceiling, and lintels
            divide only the ceiling.
    """

    axis: float
    sign: float


def _find_nearest_axis(direction: np.ndarray) -> Axis:
    return max(_AXIS_VECTORS, key=lambda axis: _AXIS_VECTORS[axis] @ direction)


def compute_up_rotation(up: UpDirection) -> np.ndarray:
    """Returns the rotation matrix that maps the axis or vector `up` to +Y, shape (3, 3)."""
    if not isinstance(up, str):
        axis = _find_nearest_axis(np.array(up))
        return compute_up_rotation(axis) @ Rotation.align_vectors(_AXIS_VECTORS[axis], up)[0].as_matrix()
    x_axis = np.array([0, -1, 0] if up[-1] == "x" else [1, 0, 0])
    return np.array([x_axis, _AXIS_VECTORS[up], np.cross(x_axis, _AXIS_VECTORS[up])]) + 0.0


def _find_dominant_normals(samples: SurfaceSamples) -> list[np.ndarray]:
    """Returns up to three distinct directions that the most surface area faces, such as those of walls and floors."""
    normals = samples.normals[:: math.ceil(len(samples.normals) / _MAX_NORMALS)].astype(float)
    directions: list[np.ndarray] = []
    while len(normals) and len(directions) < 3:
        direction = normals[(np.abs(normals @ normals.T) > _PLANE_COSINE).sum(axis=1).argmax()]
        for _ in range(3):  # mean shift
            cosines = normals @ direction
            direction = normalize((np.sign(cosines) * (np.abs(cosines) > _PLANE_COSINE)) @ normals)
        directions.append(direction * np.sign(direction[np.abs(direction).argmax()]))
        normals = normals[np.abs(normals @ direction) < 0.5]
    return directions


def _count_component_cells(mask: np.ndarray) -> np.ndarray:
    return np.bincount(ndimage.label(mask)[0].ravel())[1:]


def _score_storey(storey: Storey, scene_top: float) -> float:
    """Returns the connected floor area of `storey`, weighted by how typical its headroom and its contents are."""
    # Closed doors divide a floor, so its total area counts too.
    cell_counts = _count_component_cells(storey.is_indoor_space & (storey.is_floor | storey.is_furniture))
    area = math.sqrt(cell_counts.max() * cell_counts.sum()) * CELL_AREA
    if storey.is_bare:  # It may be the inside of a double wall.
        area = min(area, (area + _MAX_BARE_AREA) / 2)
    headroom = min(storey.headroom, scene_top - storey.height)
    headroom_weight = min(1, max(0.35, (headroom / _MIN_TYPICAL_HEADROOM) ** 4), _MAX_TYPICAL_HEADROOM / headroom)
    return area * headroom_weight


def _find_supported_goals(storeys: Sequence[Storey], goals: Sequence[GoalBounds], rotation: np.ndarray) -> np.ndarray:
    """Returns which of the floor-standing `goals` are on a floor after `rotation`.

    A wall-hung toilet or a bed on a platform touches only a wall, so a raised goal of typical size counts too.
    """
    base_centers = list_base_centers(goals, rotation)
    is_typical = [
        ObjectShape.from_vertices([np.array([*itertools.product(*box.T)]) @ rotation.T]).is_typical(category)
        for category, box in goals
        if category in FLOOR_STANDING_CATEGORIES
    ]
    is_supported = np.any([storey.is_supporting(base_centers) for storey in storeys], axis=0)
    elevations = np.array([storey.compute_elevations(base_centers) for storey in storeys])
    is_raised = ((elevations > 0) & (elevations < _MAX_ELEVATION)).any(axis=0)
    return is_supported | (is_raised & np.array(is_typical, bool))


def _score_direction(samples: SurfaceSamples, goals: Sequence[GoalBounds], up: UpDirection) -> _Evidence:
    """Returns the evidence that `up` is the up direction."""
    rotation = compute_up_rotation(up)
    samples = samples.rotate(rotation)
    # The limit bounds the grid's size. It is lenient, so that the up axis of an oversized scene is still detected.
    is_too_large = np.ptp(samples.points[:, 0]) * np.ptp(samples.points[:, 2]) > 4 * MAX_FLOOR_AREA
    storeys = [] if is_too_large else detect_storeys(Heightfield(samples))
    if not storeys:
        return _Evidence(0.0, 0.0)
    is_supported = _find_supported_goals(storeys, goals, rotation)
    score_storey = partial(_score_storey, scene_top=samples.points[:, 1].max())
    storey = max(storeys, key=score_storey)
    score = score_storey(storey) * ((0.25 + is_supported.mean()) ** 2 if len(is_supported) else 1)
    floor_counts = _count_component_cells(storey.is_indoor_floor)
    sign_weight = max(_MIN_FURNISHED_FRACTION, storey.furnished_fraction) * floor_counts.max() / floor_counts.sum()
    # A small room fits every axis about equally, so an upright one of typical height is presumed.
    is_presumed = up == "y" and np.ptp(samples.points[:, 1]) < _MAX_ROOM_HEIGHT
    return _Evidence(
        score * (_TYPICAL_ROOM_WEIGHT if is_presumed else 1),
        score * sign_weight,
    )


def score_up_directions(samples: SurfaceSamples, goals: Sequence[GoalBounds]) -> dict[UpDirection, float]:
    """Returns the score of the better end of each candidate axis, weighted by how common that axis is in files."""
    candidates: list[tuple[UpDirection, UpDirection, float]] = [
        ("y", "-y", _AXIS_PRIORS[1]),
        ("z", "-z", _AXIS_PRIORS[2]),
        ("x", "-x", _AXIS_PRIORS[0]),
    ]
    normals = _find_dominant_normals(samples)
    if all(np.abs(normal[1:]).max() < _MAX_TILT_COSINE for normal in normals):
        # A scan is often in the coordinates of its first camera pose. Bounding boxes do not fit its objects.
        goals, candidates = [], [(up, down, prior / 5) for up, down, prior in candidates]
        for normal in normals:
            x, y, z = normal.round(3).tolist()
            candidates.append(((x, y, z), (-x, -y, -z), _AXIS_PRIORS[normal.argmax()]))
    scores = {}
    for up, down, prior in candidates:
        up_score, down_score = (_score_direction(samples, goals, direction) for direction in (up, down))
        inversion_prior = _INVERSION_PRIOR if isinstance(up, str) else 1
        is_inverted = inversion_prior * down_score.sign > up_score.sign
        scores[down if is_inverted else up] = prior * (
            math.sqrt(inversion_prior) * down_score.axis if is_inverted else up_score.axis
        )
    return scores


def check_upright(samples: SurfaceSamples, bounds: np.ndarray, goals: Sequence[GoalBounds]) -> None:
    """Checks that +Y is up.

    It can miss an empty scene that is upside down, and a room under 3.8 m wide that lies on its side.

    Args:
        samples: Surface samples of the scene.
        bounds: Bounding box of the scene, shape (2, 3).
        goals: Goal objects.

    Raises:
        InputError: If another direction fits better. The message suggests a value for `world.up`.
    """
    scores = score_up_directions(samples, goals)
    up = max(scores, key=scores.__getitem__)
    if up == "y":
        return
    if isinstance(up, str):
        orientation, setting = "be upside down" if up == "-y" else "lie on its side", f"world.up={up}"
    else:
        orientation = f"be tilted by {math.degrees(math.acos(up[1])):.0f} degrees"
        setting = "'world.up=[{:zg},{:zg},{:zg}]'".format(*up)
    problem, alternative = (
        (f"it measures {format_dimensions(bounds)}", "world.up=y if it is upright")
        if _score_direction(samples, goals, "y").axis
        else ("it has no floor", "add a floor if it is upright")
    )
    raise InputError(f"{problem}, and seems to {orientation}. Set {setting}, or {alternative}.")
