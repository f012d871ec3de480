"""Converts the lights of a scene file, and generates default lights for files that have none."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Literal

import numpy as np
from scipy import ndimage

from navstress.core.records import LUMINANCE_WEIGHTS, Vector
from navstress.scenes.importers.heightfield import CELL_AREA, CELL_SIZE
from navstress.scenes.importers.settings import MAX_LIGHTS, SceneSettings
from navstress.scenes.importers.storeys import Storey, find_storey_indices
from navstress.scenes.scene import Color, Light

AMBIENT_FRACTION = 0.01
"""Light at level 0 as a fraction of level 1. It matches the window light of the procedural scenes."""
MAX_SWITCHES = 16
_WARM_WHITE = (1.0, 0.92, 0.82)
_DOWNLIGHT_CONE = (0.1, -0.1)
_LIGHT_RANGE = 3.0
_MIN_CLEARANCE = 0.4
_MAX_CEILING_HEIGHT, _MAX_LINTEL_HEIGHT = 3.2, 2.25
_MAX_PENDANT_LENGTH = 0.45
_MIN_STOREY_SEPARATION = 2.0
_MIN_UNLIT_AREA = 1.0
"""In square meters. A smaller unlit region gets no additional light."""


def to_vector(values: Sequence[float] | np.ndarray) -> Vector:
    """Converts three numbers to a tuple of Python floats."""
    x, y, z = map(float, values)
    return x, y, z


def compute_lumens(light: Light) -> float:
    """Returns the luminous flux of `light`. A cone of half-angle a subtends 2 pi (1 - cos a) steradians."""
    return 2 * math.pi * (1 - max(-1, sum(light.cone) / 2)) * float(np.dot(light.intensity, LUMINANCE_WEIGHTS))


def scale_light(light: Light, gain: float) -> Light:
    """Returns `light` with its intensity multiplied by `gain`."""
    return light._replace(intensity=to_vector(np.multiply(light.intensity, gain)))


def make_point_light(name: str, position: Vector, color: Color, lumens: float) -> Light:
    """Creates an omnidirectional light of the given `color` and flux in `lumens`, on the switch `name`."""
    light = Light(name, position, color)
    return scale_light(light, lumens / compute_lumens(light))


def _find_free_space(storey: Storey) -> tuple[np.ndarray, np.ndarray]:
    """Returns the grid of indoor cells that are neither walls nor doorways, and the height of a light in each cell."""
    headrooms = np.nan_to_num(storey.ceiling_heights - storey.floor_heights).clip(0, _MAX_CEILING_HEIGHT)
    # The opening removes small holes in the ceiling, and the closing removes lintels, beams and hanging objects.
    headrooms = ndimage.grey_opening(headrooms, size=3)
    ceilings = ndimage.grey_closing(headrooms, size=5)
    elevations = np.maximum(ceilings - _MAX_PENDANT_LENGTH, 0.8 * ceilings)
    is_lintel = headrooms < np.minimum(ceilings - 0.15, _MAX_LINTEL_HEIGHT)
    return storey.is_indoor_space & ~is_lintel & (headrooms > elevations + 0.05), storey.floor_heights + elevations


def _place_lights(storey: Storey, max_count: int) -> list[tuple[Vector, float]]:
    """Places lights greedily, each above the unlit cell with the most clearance.

    Returns:
        The position of each light, and the floor area that it covers in square meters.
    """
    free, heights = _find_free_space(storey)
    clearance, unlit = ndimage.distance_transform_edt(free) * CELL_SIZE, free.copy()
    is_candidate = clearance > min(_MIN_CLEARANCE, clearance.max() / 2)
    light_cells: list[tuple[int, ...]] = []
    coverage_masks = np.zeros((0, *free.shape), bool)
    while len(light_cells) < max_count and (is_candidate & unlit).any():
        # Among cells with equal clearance, prefer the center of the unlit region.
        score = unlit * is_candidate * (clearance + ndimage.distance_transform_edt(unlit) * CELL_SIZE)
        light_cells.append(np.unravel_index(score.argmax(), score.shape))
        covered = np.zeros_like(free)
        covered[light_cells[-1]] = True
        for step in range(round(_LIGHT_RANGE / CELL_SIZE)):
            covered = ndimage.binary_dilation(covered, ndimage.generate_binary_structure(2, 1 + step % 2), mask=free)
        coverage_masks = np.concatenate([coverage_masks, covered[None]])
        components, _ = ndimage.label(unlit & ~covered)
        unlit = (components > 0) & (np.bincount(components.ravel())[components] * CELL_AREA > _MIN_UNLIT_AREA)
    areas = (coverage_masks / np.maximum(coverage_masks.sum(axis=0), 1)).sum(axis=(1, 2)) * CELL_AREA
    return [
        (to_vector(np.insert(storey.origin + np.add(cell, 0.5) * CELL_SIZE, 1, heights[cell])), area)
        for cell, area in zip(light_cells, areas, strict=True)
    ]


def _generate_default_lights(storeys: Sequence[Storey], lumens: float) -> list[Light]:
    """Returns lights that give `storeys` a flux of `lumens` per square meter, numbered from the storey at y = 0."""
    total_area = sum(storey.gross_area for storey in storeys)
    lights: list[Light] = []
    for storey in sorted(storeys, key=lambda storey: abs(storey.height)):
        for position, area in _place_lights(storey, max(1, int(MAX_LIGHTS * storey.gross_area / total_area))):
            light = Light(f"lamp {len(lights) + 1}", position, _WARM_WHITE)
            # With no ceiling to reflect it, upward light would be lost.
            light = light._replace(cone=_DOWNLIGHT_CONE) if math.isinf(storey.headroom) else light
            lights.append(scale_light(light, lumens * area / compute_lumens(light)))
    return lights


def build_storey_lights(
    storeys: Sequence[Storey], file_lights: Sequence[Light], lumens: float | Literal["file"]
) -> tuple[list[Light], list[str]]:
    """Scales the lights of a file, and adds default lights to each storey that has none.

    Args:
        storeys: The storeys of the scene.
        file_lights: The file's point and spot lights.
        lumens: The flux per square meter of floor. For `file`, the default is used.

    Returns:
        The lights, and notes on how they differ from `file_lights`.
    """
    lumens = SceneSettings().lumens if lumens == "file" else lumens
    assert not isinstance(lumens, str)
    storey_indices = find_storey_indices(storeys, np.reshape([light.position for light in file_lights], (-1, 3)))
    unlit_storeys = [storey for index, storey in enumerate(storeys) if index not in storey_indices]
    lights, notes = list[Light](), []
    if len(unlit_storeys) < len(storeys):
        lit_area = sum(storey.gross_area for storey in storeys if storey not in unlit_storeys)
        file_lumens = sum(map(compute_lumens, itertools.compress(file_lights, storey_indices >= 0))) / lit_area
        lights += [scale_light(light, lumens / file_lumens) for light in file_lights]
        notes.append(
            f"The scene's lights give {file_lumens:.3g} lumens per square meter, and are scaled to {lumens:g} for the "
            "camera. world.lumens=file keeps the original intensities."
        )
    if unlit_storeys:
        heights = " and ".join(f"{storey.height:z.1f}" for storey in unlit_storeys)
        location = f" on the floor at y = {heights} m" if lights else ""
        lights += _generate_default_lights(unlit_storeys, lumens)
        notes.append(
            f"The scene has no indoor lights{location}, so default lights give {lumens:g} lumens per square meter."
        )
    return lights, notes


def _generate_unique_names(name: str, reserved_names: Collection[str]) -> Iterator[str]:
    yield name
    for number in itertools.count(2):
        numbered = f"{name} ({number})"
        if numbered not in reserved_names:
            yield numbered


def assign_switches(lights: Sequence[Light]) -> tuple[Light, ...]:
    """Gives each light a unique switch name.

    Lighting is baked per switch, so above `MAX_SWITCHES` lights, nearby lights are clustered onto one switch.
    """
    original_names = {light.lamp for light in lights}
    name_generators = {name: _generate_unique_names(name, original_names) for name in original_names}
    names = [next(name_generators[light.lamp]) for light in lights]
    if len(lights) > MAX_SWITCHES:
        positions = np.array([light.position for light in lights])
        offsets, cluster_centers = positions[:, None] - positions, [0]
        # The penalty keeps the lights of different storeys on different switches.
        distances = np.linalg.norm(offsets, axis=-1) + 100 * (np.abs(offsets[..., 1]) > _MIN_STOREY_SEPARATION)
        while len(cluster_centers) < MAX_SWITCHES:
            cluster_centers.append(int(distances[cluster_centers].min(axis=0).argmax()))
        names = [names[cluster_centers[nearest]] for nearest in distances[cluster_centers].argmin(axis=0)]
    return tuple(light._replace(lamp=name) for light, name in zip(lights, names, strict=True))
