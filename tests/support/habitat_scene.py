"""A two-floor scene of boxes in Habitat's formats, with a green TV on each floor.

Both habitat-sim and its fake read it. Set NAVSTRESS_HABITAT to a command that starts an interpreter with habitat-sim.
"""

import itertools
import json
import math

import numpy as np
import trimesh

from tests.support.habitat_files import (
    CATEGORY_MAPS,
    make_goal_record,
    make_objectnav_record,
    make_vln_record,
    write_dataset,
)

UPPER_FLOOR_HEIGHT = 1.8
SCENE = "homes/loft.basis.glb"
WALL, FLOOR, GREEN, RED = (0.8, 0.8, 0.8), (0.5, 0.45, 0.4), (0.2, 0.6, 0.2), (0.7, 0.2, 0.2)
# A box's index is its semantic id. The stairs run up along the wall at x = 3, towards -Z.
BOXES = [
    ((-3, -0.1, -3), (3, 0, 4.6), FLOOR),
    ((-1.5, 0.6, -3), (-0.5, 1.2, -2.94), GREEN),
    ((-1.0, UPPER_FLOOR_HEIGHT + 0.5, -2.7), (0.0, UPPER_FLOOR_HEIGHT + 1.1, -2.64), GREEN),
    ((-1.2, UPPER_FLOOR_HEIGHT, -3), (0.2, UPPER_FLOOR_HEIGHT + 0.5, -2.5), WALL),
    ((-3, UPPER_FLOOR_HEIGHT - 0.1, -3), (3, UPPER_FLOOR_HEIGHT, 0), FLOOR),
    ((-3, 0, 2), (-2, 0.7, 3), RED),
    ((-3.1, 0, -3), (-3, 4.5, 4.6), WALL),
    ((3, 0, -3), (3.1, 4.5, 4.6), WALL),
    ((-3, 0, -3.1), (3, 4.5, -3), WALL),
    ((-3, 0, 4.6), (3, 4.5, 4.7), WALL),
    *(((2, 0, 3.3 - 0.3 * step), (3, 0.15 * (step + 1), 3.6 - 0.3 * step), FLOOR) for step in range(12)),
]
STAIRS = [
    (2.5, 0.1, 4.0),
    (2.5, 0.1, 3.75),
    (2.5, UPPER_FLOOR_HEIGHT + 0.1, 0.0),
    (2.5, UPPER_FLOOR_HEIGHT + 0.1, -2.0),
]

FURNISHED_SCENE, FURNISHED_DATASET = "102816036", "furnished/furnished.scene_dataset_config.json"
"""The same stage as a scene instance that is named as HSSD's are, with lights and a static crate."""
CRATE_POSITION = (-1, 0.4, -1)
ANNOTATED_DATASETS = {
    "annotated": ("loft.semantic.txt", "loft.semantic.glb"),
    "not downloaded": ("absent.semantic.txt", "absent.semantic.glb"),
    "no semantic mesh": ("loft.semantic.txt", "absent.semantic.glb"),
}
"""The descriptor and the semantic mesh that `NAME.scene_dataset_config.json` refers to, as HM3D's does."""
_Z_UP, _Y_UP = {"up": [0, 0, 1], "front": [0, 1, 0]}, {"up": [0, 1, 0], "front": [0, 0, -1]}


def _write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))


def write_boxes(path, boxes, is_z_up=True, use_vertex_colors=False):
    scene = trimesh.Scene()
    for low, high, color in boxes:
        box = trimesh.creation.box(bounds=[low, high])
        box.unmerge_vertices()
        if is_z_up:
            box.apply_transform(trimesh.transformations.rotation_matrix(math.pi / 2, (1, 0, 0)))
        if use_vertex_colors:
            box.visual.vertex_colors = color
        else:
            material = trimesh.visual.material.PBRMaterial(baseColorFactor=color, metallicFactor=0, roughnessFactor=1)
            box.visual = trimesh.visual.TextureVisuals(material=material)
        scene.add_geometry(box)
    path.parent.mkdir(parents=True, exist_ok=True)
    scene.export(path, include_normals=True)


def _write_annotations(directory):
    """Each instance has a color whose channels are 0, 188 or 255 in sRGB. glTF's vertex colors are linear."""
    linear_colors = list(itertools.product((0, 128, 255), repeat=3))
    boxes = [(low, high, color) for (low, high, _), color in zip(BOXES, linear_colors, strict=False)]
    write_boxes(directory / "homes/loft.semantic.glb", boxes, use_vertex_colors=True)
    hex_colors = [bytes(188 if value == 128 else value for value in color).hex().upper() for color in linear_colors]
    lines = [f'{index},{hex_colors[index]},"box",0' for index in range(1, len(BOXES))]
    (directory / "homes/loft.semantic.txt").write_text("\n".join(["HM3D Semantic Annotations", *lines, ""]))
    for name, (descriptor, mesh) in ANNOTATED_DATASETS.items():
        defaults = _Z_UP | {"shader_type": "flat", "semantic_descriptor_filename": descriptor, "semantic_asset": mesh}
        stages = {"paths": {".glb": ["homes/*.basis.glb"]}, "default_attributes": defaults}
        _write_json(directory / f"{name}.scene_dataset_config.json", {"stages": stages})


def _write_furnished_dataset(directory):
    root = (directory / FURNISHED_DATASET).parent
    subdirectories = {"stages": "stages", "objects": "objects", "light_setups": "lights", "scene_instances": "scenes"}
    _write_json(
        directory / FURNISHED_DATASET, {key: {"paths": {".json": [name]}} for key, name in subdirectories.items()}
    )
    write_boxes(root / "stages/loft.glb", BOXES)
    _write_json(root / "stages/loft.stage_config.json", _Z_UP | {"render_asset": "loft.glb", "shader_type": "phong"})
    write_boxes(root / "objects/crate.glb", [((-0.4, -0.4, -0.4), (0.4, 0.4, 0.4), RED)], is_z_up=False)
    _write_json(
        root / "objects/crate.object_config.json", _Y_UP | {"render_asset": "crate.glb", "shader_type": "phong"}
    )
    light = {"type": "directional", "direction": [0, -0.6, -0.8], "color": [1, 1, 1], "intensity": 0.5}
    _write_json(root / "lights/sun.lighting_config.json", {"lights": {"0": light}})
    instance = {
        "stage_instance": {"template_name": "loft"},
        "default_lighting": "sun",
        "object_instances": [{"template_name": "crate", "translation": CRATE_POSITION, "motion_type": "STATIC"}],
    }
    _write_json(root / f"scenes/{FURNISHED_SCENE}.scene_instance.json", instance)


def _make_tv_goal(index, floor):
    center = np.mean(BOXES[index][:2], axis=0).tolist()
    offsets = itertools.product(np.arange(-0.5, 0.51, 0.1), np.arange(0.5, 1.01, 0.1))
    return make_goal_record(
        index, "tv_monitor", center, [(center[0] + x, floor + 0.1, center[2] + z) for x, z in offsets]
    )


def write_habitat_dataset(directory):
    """Writes the scenes, `val.json.gz` of ObjectNav and `routes.json.gz` of VLN-CE."""
    write_boxes(directory / SCENE, BOXES)
    _write_annotations(directory)
    _write_furnished_dataset(directory)
    episodes = [
        make_objectnav_record(SCENE, (-1, 0.1, 1), 0, "tv_monitor"),
        make_objectnav_record(SCENE, STAIRS[0], 0, "tv_monitor"),
        make_objectnav_record(SCENE, (-0.5, UPPER_FLOOR_HEIGHT + 0.1, -1), 0.3, "tv_monitor"),
        make_objectnav_record(SCENE, (0, 0.1, 0), 1, "bed"),
    ]
    goals = {
        "loft.basis.glb_tv_monitor": [_make_tv_goal(1, 0), _make_tv_goal(2, UPPER_FLOOR_HEIGHT)],
        # Its only view point is on top of it, which is not navigable.
        "loft.basis.glb_bed": [make_goal_record(5, "bed", (-2.5, 0.35, 2.5), [(-2.5, 0.8, 2.5)])],
    }
    write_dataset(
        directory / "content/loft.json.gz", CATEGORY_MAPS | {"episodes": episodes, "goals_by_category": goals}
    )
    write_dataset(directory / "val.json.gz", CATEGORY_MAPS | {"episodes": []})
    routes = {
        "episodes": [make_vln_record(1, SCENE, 0, STAIRS, "Go up the stairs.")],
        "instruction_vocab": {"word_list": ["go"]},
    }
    write_dataset(directory / "routes.json.gz", routes)
    ground_truth_path = [
        (2.5, np.interp(z, (0, 3.75), (UPPER_FLOOR_HEIGHT + 0.1, 0.1)), z) for z in np.arange(4, -2.1, -0.25)
    ]
    write_dataset(directory / "routes_gt.json.gz", {"1": {"locations": ground_truth_path}})
    return directory
