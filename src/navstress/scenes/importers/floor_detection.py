"""Selects the main floor of a scene, and validates its units and size."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from navstress.core.errors import InputError
from navstress.core.robot import FLOOR_STANDING_CATEGORIES
from navstress.scenes.importers.heightfield import Heightfield, SurfaceSamples
from navstress.scenes.importers.labels import TYPICAL_SIZES
from navstress.scenes.importers.settings import MAX_FLOOR_AREA, MAX_LENGTH, METERS_PER_UNIT
from navstress.scenes.importers.storeys import Storey, detect_storey_at, detect_storeys
from navstress.scenes.mesh import Mesh

GoalBounds = tuple[str, np.ndarray]
"""Category and bounding box, shape (2, 3), of a goal object."""

TYPICAL_STOREY_HEIGHT = 2.7
_MIN_HEADROOM, _MAX_HEADROOM = 2.0, 4.6
_UNIT_NAMES = {"cm": "centimeters", "mm": "millimeters", "in": "inches", "ft": "feet"}


def format_dimensions(bounds: np.ndarray) -> str:
    """Formats the width, depth and height of `bounds`, shape (2, 3), for an error message."""
    width, height, depth = (f"{side:.4g}" for side in bounds[1] - bounds[0])
    return f"{width} x {depth} m, and {height} m high"


def _estimate_headroom(mesh: Mesh, bounds: np.ndarray, meters_per_unit: float) -> float:
    """Returns the headroom of the largest storey of `mesh` scaled by `meters_per_unit`, or else its shortest side."""
    height, width, length = np.sort(bounds[1] - bounds[0]) * meters_per_unit
    if height > 1 and width * length < MAX_FLOOR_AREA and length < MAX_LENGTH:
        samples = SurfaceSamples.from_mesh(replace(mesh, vertices=(mesh.vertices - bounds[0]) * meters_per_unit))
        for rotation in (np.eye(3), np.array([(1, 0, 0), (0, 0, 1), (0, -1, 0)])):  # Y or Z is usually up.
            storeys = detect_storeys(Heightfield(samples.rotate(rotation)))
            headroom = max(storeys, key=lambda storey: storey.area).headroom if storeys else math.inf
            if headroom < height:
                return headroom
    return float(height)


def _suggest_unit(mesh: Mesh, bounds: np.ndarray, size_ratios: Sequence[float]) -> str:
    """Returns the named unit that gives the most typical sizes, or a length in meters if no name gives plausible ones.

    Args:
        mesh: All triangles of the scene.
        bounds: Its bounding box, shape (2, 3).
        size_ratios: The ratio of each goal object's size to its typical size. If empty, the headroom is used.
    """
    units = {name: METERS_PER_UNIT[name] for name in _UNIT_NAMES} | {"0.1": 0.1}
    scales = {
        name: meters * float(np.median(size_ratios))
        if size_ratios
        else _estimate_headroom(mesh, bounds, meters) / TYPICAL_STOREY_HEIGHT
        for name, meters in units.items()
    }
    name = min(scales, key=lambda name: abs(math.log(scales[name])))
    is_plausible = _MIN_HEADROOM < scales[name] * TYPICAL_STOREY_HEIGHT < _MAX_HEADROOM
    return name if is_plausible else f"{units[name] / scales[name]:.2g}"


def check_units(mesh: Mesh, bounds: np.ndarray, goals: Sequence[GoalBounds]) -> None:
    """Checks that the scene is plausibly in meters.

    Without `goals`, it can miss a scale error under sevenfold.

    Args:
        mesh: All triangles of the scene.
        bounds: Its bounding box, shape (2, 3).
        goals: Goal objects, whose sizes are compared with typical sizes.

    Raises:
        InputError: If the scene is too large or too small. The message suggests a value for `world.units`.
    """
    shortest_side, _, longest_side = np.sort(bounds[1] - bounds[0])
    size_ratios = [np.ptp(box, axis=0).max() / TYPICAL_SIZES[category] for category, box in goals]
    scale_estimate = float(np.median(size_ratios)) if size_ratios else shortest_side / TYPICAL_STOREY_HEIGHT
    if shortest_side > 6 and scale_estimate > (2.5 if size_ratios else 7):
        unit = _suggest_unit(mesh, bounds, size_ratios)
        unit_name = _UNIT_NAMES.get(unit, f"units of {unit} m")
        raise InputError(
            f"it measures {format_dimensions(bounds)}, so it seems to be in {unit_name}. "
            f"Set world.units={unit}, or world.units=m if that is its size."
        )
    if longest_side < 2:
        raise InputError(
            f"it measures {format_dimensions(bounds)}, which is too small for a room. "
            "If it is not in meters, set world.units to the length of its unit, such as world.units=100."
        )


def list_base_centers(goals: Sequence[GoalBounds], rotation: np.ndarray) -> np.ndarray:
    """Returns the bottom centers, shape (N, 3), of the `goals` that stand on a floor, after the axis `rotation`."""
    boxes = np.reshape([box for category, box in goals if category in FLOOR_STANDING_CATEGORIES], (-1, 2, 3))
    boxes = boxes @ rotation.T
    return np.where([False, True, False], boxes.min(axis=1), boxes.mean(axis=1))


def check_extent(bounds: np.ndarray, largest_node_name: str) -> None:
    """Raises `InputError`, naming `largest_node_name`, if `bounds` exceeds `MAX_FLOOR_AREA` or `MAX_LENGTH`."""
    width, _, depth = sides = bounds[1] - bounds[0]
    if width * depth > MAX_FLOOR_AREA or sides.max() > MAX_LENGTH:
        raise InputError(
            f"it measures {format_dimensions(bounds)}, and the limit is a floor area of {MAX_FLOOR_AREA:,} square "
            "meters and "
            f"{MAX_LENGTH} m a side. Its largest node is {largest_node_name!r}. "
            "A labels file can mark a sky or a lawn `ignore`."
        )


def _select_floor_height(storeys: Sequence[Storey], goals: Sequence[GoalBounds]) -> float:
    """Returns the height of the storey that supports the most `goals`, or else of the lowest large, non-bare one."""
    base_centers, largest_area = list_base_centers(goals, np.eye(3)), max(storey.area for storey in storeys)
    storey = max(
        storeys,
        key=lambda storey: (
            storey.is_supporting(base_centers).sum(),
            storey.area > largest_area / 2,
            not storey.is_bare,
        ),
    )
    base_heights = base_centers[storey.is_supporting(base_centers), 1]
    if not len(base_heights):
        return storey.height
    # A storey may have several levels, a few steps apart.
    heights = storey.surface_heights[storey.is_indoor_floor]
    offsets = np.abs(heights - np.quantile(base_heights, 0.5, method="lower"))
    return float(np.quantile(heights[offsets < offsets.min() + 0.1], 0.5, method="lower"))


def find_floor(
    samples: SurfaceSamples, goals: Sequence[GoalBounds], floor_height: float | None
) -> tuple[float, list[Storey]]:
    """Returns the height of the main floor, and all storeys from the lowest up.

    Args:
        samples: Surface samples of the scene.
        goals: Goal objects.
        floor_height: The value of `world.floor`, or None to detect the main floor.

    Raises:
        InputError: If the scene has no floor, or none at `floor_height`.
    """
    field = Heightfield(samples)
    storeys = detect_storeys(field)
    if floor_height is None:
        if not storeys:
            raise InputError(
                "it has no floor: no horizontal surface has enough free area. Add one. "
                "If it has one, set world.up to the axis that points up, or world.floor to its height."
            )
        return _select_floor_height(storeys, goals), storeys
    selected_storey = detect_storey_at(field, floor_height)
    if selected_storey is None:
        hint = "".join(f" It has one at {storey.height:.2f} m." for storey in storeys)
        raise InputError(f"it has no floor at a height of {floor_height:g} m (world.floor).{hint}")
    if all(abs(storey.height - floor_height) > 1 for storey in storeys):
        storeys = sorted([*storeys, selected_storey], key=lambda storey: storey.height)
    return floor_height, storeys
