"""Converts a glTF file to a labeled, lit scene with its floor at y = 0."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from navstress.core.errors import InputError
from navstress.scenes.importers.file_reader import check_limit
from navstress.scenes.importers.floor_detection import (
    TYPICAL_STOREY_HEIGHT,
    check_extent,
    check_units,
    find_floor,
)
from navstress.scenes.importers.gltf.buffers import GltfDocument
from navstress.scenes.importers.gltf.materials import MaterialConverter
from navstress.scenes.importers.gltf.nodes import flatten_nodes
from navstress.scenes.importers.gltf.objects import build_objects, compute_bounds, compute_node_bounds, list_goal_bounds
from navstress.scenes.importers.gltf.primitives import MeshPrimitive, instantiate_primitives
from navstress.scenes.importers.gltf.punctual_lights import convert_punctual_light
from navstress.scenes.importers.gltf.schema import get_table_entry
from navstress.scenes.importers.gltf.submeshes import build_submeshes
from navstress.scenes.importers.heightfield import CELL_SIZE, SurfaceSamples
from navstress.scenes.importers.labels import (
    IGNORE,
    LabelOverrides,
    ObjectNode,
    assign_object_nodes,
)
from navstress.scenes.importers.lights import (
    AMBIENT_FRACTION,
    assign_switches,
    build_storey_lights,
    compute_lumens,
)
from navstress.scenes.importers.settings import MAX_LIGHTS, METERS_PER_UNIT, SceneSettings
from navstress.scenes.importers.storeys import STANDING_HEADROOM, Storey
from navstress.scenes.importers.up_axis import check_upright, compute_up_rotation
from navstress.scenes.importers.window_detection import MAX_WINDOWS, detect_windows
from navstress.scenes.mesh import merge_meshes
from navstress.scenes.scene import FloorMask, Light, Scene

_MAX_ORIGIN_DISTANCE = 200.0
_MAX_HEADROOM = 6.0


def _find_main_storey(storeys: Sequence[Storey]) -> Storey:
    return min(storeys, key=lambda storey: abs(storey.height))


def _find_walled_area(storey: Storey) -> FloorMask | None:
    """Returns the indoor cells of a storey without a ceiling, whose headroom cannot distinguish them from a lawn."""
    return FloorMask(storey.origin, CELL_SIZE, storey.is_sheltered) if np.isinf(storey.headroom) else None


class GltfImporter:
    """Importer for .glb and .gltf files.

    The constructor reads only the JSON tables and checks the limits that they determine.

    Args:
        document: Parsed scene file.
        settings: Import settings.

    Attributes:
        files: The scene file and the buffer and texture files that it uses.
    """

    def __init__(self, document: GltfDocument, settings: SceneSettings) -> None:
        if settings.asset_database is not None:
            raise InputError("world.asset_database is a setting for ProcTHOR and Holodeck houses.")
        self._name = document.path.stem
        self._settings = settings
        self._document = document
        nodes = flatten_nodes(self._document)
        object_nodes = assign_object_nodes(
            nodes, LabelOverrides(settings.labels, [name for node in nodes for name in node.names if name])
        )
        self._nodes = [pair for pair in zip(nodes, object_nodes, strict=True) if pair[1].label.category != IGNORE]
        check_limit(sum(node.light is not None for node, _ in self._nodes), MAX_LIGHTS, "lights")
        self._materials = MaterialConverter(
            self._document, {p.material for node, _ in self._nodes for p in node.primitives}
        )
        self.files = self._document.files
        self._notes: list[str] = []

    def _align_to_floor(
        self, primitives: Sequence[MeshPrimitive], node_bounds: dict[ObjectNode, np.ndarray]
    ) -> tuple[list[Storey], np.ndarray]:
        """Checks scale and orientation, and returns the translated storeys and the translation."""
        settings, bounds = self._settings, compute_bounds(node_bounds.values())
        if not np.abs(bounds).max() < 1e12:
            raise InputError("its node transforms give coordinates that are not finite or exceed 1e12 m.")
        goals = list_goal_bounds(primitives)
        mesh = merge_meshes([replace(primitive.mesh, colors=None) for primitive in primitives])
        if settings.units is None:
            check_units(mesh, bounds, goals)
        check_extent(
            bounds, max(node_bounds, key=lambda object_node: np.ptp(node_bounds[object_node], axis=0).max()).name
        )
        self._materials.measure_textures()

        samples = SurfaceSamples.from_mesh(mesh)
        if settings.up is None:
            check_upright(samples, bounds, goals)
        floor_height, storeys = find_floor(samples, goals, settings.floor)
        # Far from the origin, float32 coordinates are too imprecise for ray casting.
        x, _, z = np.where(np.abs(bounds.mean(axis=0)) > _MAX_ORIGIN_DISTANCE, bounds.mean(axis=0).round(), 0)
        if x or z or abs(floor_height) > 0.005:
            self._notes.append(f"The point ({x:g}, {floor_height:.2f}, {z:g}) on its floor is taken as the origin.")
        translation = -np.array([x, floor_height, z])
        storeys = [storey.translate(*translation) for storey in storeys]
        headroom = _find_main_storey(storeys).headroom
        if headroom < STANDING_HEADROOM or _MAX_HEADROOM < headroom < np.inf:
            self._notes.append(
                f"The ceiling is {headroom:.1f} m high. If that is wrong, set world.units: "
                f"a unit {TYPICAL_STOREY_HEIGHT / headroom:.2g} times as long gives {TYPICAL_STOREY_HEIGHT} m."
            )
        return storeys, translation

    def _build_lights(self, file_to_scene: np.ndarray, translation: np.ndarray, storeys: list[Storey]) -> list[Light]:
        lumens, indoor_lights, directional_lights = self._settings.lumens, list[Light](), list[Light]()
        for node, _ in self._nodes:
            if node.light is not None:
                source = get_table_entry(self._document.gltf.lights, node.light, "light")
                matrix = file_to_scene @ node.matrix[:3] + np.outer(translation, (0, 0, 0, 1))
                light = convert_punctual_light(node.names[0], source, matrix, limit_sun_intensity=lumens != "file")
                if compute_lumens(light) > 0:
                    (directional_lights if source.type == "directional" else indoor_lights).append(light)
        if lumens != "file" or not (indoor_lights or directional_lights):
            indoor_lights, notes = build_storey_lights(storeys, indoor_lights, lumens)
            self._notes += notes
        return indoor_lights + directional_lights

    def build_scene(self) -> Scene:
        """Reads the meshes, textures and lights and returns the scene.

        Raises:
            InputError: If the data is invalid or over a limit, or the scale, up axis or floor is implausible.
        """
        units = self._settings.units or "m"
        file_to_scene = compute_up_rotation(self._settings.up or "y") * (
            METERS_PER_UNIT[units] if isinstance(units, str) else units
        )
        primitives = instantiate_primitives(self._document, self._materials, self._nodes, file_to_scene)
        node_bounds = compute_node_bounds(primitives)
        storeys, translation = self._align_to_floor(primitives, node_bounds)

        is_baked = self._settings.baked_light
        if is_baked is None:
            is_baked = all(self._materials.is_unlit(primitive.material) for primitive in primitives)
        if is_baked:
            self._notes.append("Lighting is baked into the colors, so the light level is a gain in linear light.")
        lights = () if is_baked else assign_switches(self._build_lights(file_to_scene, translation, storeys))

        node_submeshes, glass = build_submeshes(
            self._materials, primitives, translation, is_baked, self._settings.double_sided
        )
        objects, label_notes = build_objects(primitives, node_submeshes)
        self._notes += label_notes
        scene = Scene(
            self._name, objects, lights=lights, is_imported_mesh=True, ambient_fraction=AMBIENT_FRACTION, glass=glass
        )
        windows = () if is_baked else detect_windows(scene, glass, storeys)
        if len(windows) > MAX_WINDOWS:
            self._notes.append(f"Daylight enters through only the largest {MAX_WINDOWS} of its {len(windows)} windows.")
        return replace(
            scene,
            notes=tuple(self._notes),
            windows=windows[:MAX_WINDOWS],
            floor_height=-float(translation[1]),
            walled_area=_find_walled_area(_find_main_storey(storeys)),
        )


def build_double_sided_scene(document: GltfDocument, settings: SceneSettings) -> Scene:
    """Returns the scene of a `document` that was converted from a format without back-face culling, such as OBJ."""
    return GltfImporter(document, settings.model_copy(update={"double_sided": True})).build_scene()
