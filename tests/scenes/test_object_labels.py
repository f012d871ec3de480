"""Tests that objects are labeled from their names and their geometry together."""

from collections import Counter

import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from navstress.core.robot import GOAL_CATEGORIES
from navstress.scenes.importers import SceneSettings, load_scene
from navstress.scenes.importers.gltf.nodes import SceneNode
from navstress.scenes.importers.label_parser import parse_label
from navstress.scenes.importers.labels import LabelOverrides, ObjectNode, assign_object_nodes
from navstress.scenes.importers.object_grouping import label_objects
from navstress.scenes.procedural.generator import generate_scene
from tests.support.paths import DATA_DIRECTORY

CHAIR_PIECES = [
    *(((0.04, 0.42, 0.04), (x, 0, z)) for x in (-0.2, 0.2) for z in (-0.2, 0.2)),
    ((0.45, 0.04, 0.45), (0, 0.42, 0)),
    *(((0.025, 0.42, 0.025), (x, 0.46, -0.21)) for x in (-0.21, 0, 0.21)),
    ((0.45, 0.05, 0.03), (0, 0.88, -0.21)),
]
SOFA_PIECES = [
    *(((0.2, 0.6, 0.9), (x, 0, 0)) for x in (-1, 1)),
    ((1.8, 0.3, 0.9), (0, 0, 0)),
    *(((0.6, 0.15, 0.7), (x, 0.3, 0.1)) for x in (-0.6, 0, 0.6)),
    ((1.8, 0.55, 0.2), (0, 0.3, -0.35)),
]
PLANT_PIECES = [
    ((0.3, 0.3, 0.3), (0, 0, 0)),
    ((0.04, 0.9, 0.04), (0, 0.3, 0)),
    *(((0.4, 0.15, 0.12), (x, y, 0)) for x in (-0.2, 0.2) for y in (0.5, 0.8, 1.1)),
]
BED = ("Bed", (1.6, 0.6, 2.1), (0, 0, 0))


def number_pieces(name, pieces, *x_offsets):
    boxes = [(size, np.add(position, (x, 0, 0))) for x in x_offsets for size, position in pieces]
    return [(f"{name}_{index}", *box) for index, box in enumerate(boxes)]


# Each case has boxes as (name, size, bottom center[, parent index]), and the expected objects.
CASES = {
    "touching chairs in pieces": (number_pieces("chair", CHAIR_PIECES, 0, 0.45, 0.9), {"chair": 3}),
    "touching sofas in pieces": (number_pieces("Couch", SOFA_PIECES, 0, 2.2), {"sofa": 2}),
    "plants in pieces": (number_pieces("Plant", PLANT_PIECES, 0, 0.82), {"plant": 2}),
    "touching whole beds": ([("bed_0", (0.9, 0.5, 2), (0, 0, 0)), ("bed_1", (0.9, 0.5, 2), (0.9, 0, 0))], {"bed": 2}),
    "touching screens": ([(f"TV_{index}", (1, 0.6, 0.05), (index, 1, 0)) for index in range(2)], {"tv": 2}),
    "sofa modules": ([(f"sofa.{index}", (0.9, 0.8, 0.9), (0.9 * index, 0, 0)) for index in range(4)], {"sofa": 1}),
    "armchair named as a sofa": ([("SofaLeather_1", (1.05, 0.85, 0.95), (0, 0, 0))], {"chair": 1}),
    "tables in pieces": (number_pieces("Table", CHAIR_PIECES[:5], 0, 0.45), {"table": 2}),
    "pieces under a plural": (
        [("Chairs", None, None), *((*box, 0) for box in number_pieces("Mesh", CHAIR_PIECES, 0, 1))],
        {"chair": 2},
    ),
    "low wall that touches a bed": ([BED, ("Wall_Bed1", (2, 1.2, 0.1), (0, 0, -1.1))], {"bed": 1, "wall": 1}),
    "surfaces named after rooms": (
        [
            ("floor_bed_2", (3, 0.1, 3.5), (0, -0.1, 0)),
            ("Ceiling_WC", (1, 0.1, 1.4), (5, 2.5, 0)),
            ("door_toilet", (0.8, 2, 0.04), (8, 0, 0)),
            ("wall_tv", (2.5, 2.6, 0.1), (0, 0, 5)),
            ("Toilet_Wall", (1, 2.6, 0.1), (0, 0, 8)),
            ("wall_plant", (2, 2.6, 0.1), (0, 0, 11)),
        ],
        {"floor": 1, "ceiling": 1, "door": 1, "wall": 3},
    ),
    "goals named after surfaces or rooms": (
        [
            ("Wall_TV", (1.1, 0.65, 0.05), (0, 1, 0)),
            ("TV_wall", (1.1, 0.65, 0.05), (3, 1, 0)),
            ("Floor2_Sofa", (2, 0.8, 0.9), (0, 0, 3)),
            ("floor_plant", (0.6, 1.5, 0.6), (3, 0, 3)),
            ("Chair_Bed1", (0.5, 0.9, 0.5), (6, 0, 3)),
        ],
        {"tv": 2, "sofa": 1, "plant": 1, "chair": 1},
    ),
    "room node named WC": (
        [("WC", (1.5, 2.5, 2), (0, 0, 0)), ("Toilet", (0.4, 0.8, 0.7), (0, 0, 0), 0)],
        {"toilet": 1, "unlabelled": 1},
    ),
    "thin or flat impostors": (
        [("Bed_1", (2.8, 2.6, 0.1), (0, 0, 0)), ("chair_shadow", (0.6, 0.001, 0.6), (5, 0, 0))],
        {"unlabelled": 2},
    ),
    "minor part with unnamed children": (
        [("sofa_feet", (2, 0.1, 0.9), (0, 0, 0)), ("Cube.001", (2, 0.7, 0.9), (0, 0.1, 0), 0)],
        {"sofa": 1},
    ),
    "minor parts alone": (
        [("chair_legs", (0.5, 0.4, 0.5), (0, 0, 0)), ("Sofa cushion", (0.5, 0.5, 0.2), (3, 0, 0))],
        {"unlabelled": 2},
    ),
    "parts without the noun": (
        [
            ("Mattress", (1.6, 0.25, 2), (0, 0.3, 0)),
            ("Headboard", (1.6, 1, 0.08), (0, 0, -1.04)),
            ("PlantPot", (0.3, 0.3, 0.3), (3, 0, 0)),
            ("Leaves_01", (0.7, 0.9, 0.7), (3, 0.3, 0)),
        ],
        {"bed": 1, "plant": 1},
    ),
}


def label_boxes(boxes, transform=lambda mesh: mesh.vertices):
    nodes = [SceneNode((name,), parent[0] if parent else None, np.eye(4), [], None) for name, _, _, *parent in boxes]
    node_vertices = {}
    for node, (_, size, position, *_) in zip(assign_object_nodes(nodes, LabelOverrides(None, [])), boxes, strict=True):
        if size:
            mesh = trimesh.creation.box(size).apply_translation(np.add(position, (0, size[1] / 2, 0)))
            node_vertices.setdefault(node, []).append(transform(mesh))
    return label_objects(node_vertices)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("false_goal_a", {"chair": 1}), ("split_goal_a", {"chair": 2}), ("part_names_a", {"chair": 1})],
)
def test_scene_file_has_expected_goals(name, expected):
    scene = load_scene(DATA_DIRECTORY / f"scene_files/{name}.gltf", SceneSettings(baked_light=True))
    assert Counter(item.category for item in scene.objects if item.category in GOAL_CATEGORIES) == expected
    assert not scene.find_instances("unlabelled")


@pytest.mark.parametrize("case", CASES)
def test_names_and_shapes_give_expected_objects(case):
    boxes, expected = CASES[case]
    assert Counter(item.category for item in label_boxes(boxes)) == expected


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=6, derandomize=True, deadline=None)
@given(st.integers(0, 2**32))
def test_objects_are_invariant_to_pose_and_tessellation(case, seed):
    rng = np.random.default_rng(seed)
    rotation = Rotation.from_euler("YXY", (rng.uniform(0, 360), rng.choice((0, 1)), rng.uniform(0, 360)), degrees=True)
    translation = rng.uniform(-300, 300, 3)

    def transform(mesh):
        return rotation.apply(np.array((mesh.subdivide() if rng.random() < 0.5 else mesh).vertices)) + translation

    boxes, expected = CASES[case]
    assert Counter(item.category for item in label_boxes(boxes, transform)) == expected


@pytest.mark.parametrize("name", ["test-13", "test-18"])
def test_procedural_goals_are_reassembled_from_pieces(name):
    """Splits each goal object into its connected components, and keeps only a numbered name for each."""
    goals = [item for item in generate_scene(name).objects if item.category in GOAL_CATEGORIES]
    rotation, node_vertices = Rotation.from_euler("YX", (37, 1), degrees=True), {}
    for item in goals:
        mesh = trimesh.Trimesh(item.mesh.vertices, item.mesh.faces)
        for indices in trimesh.graph.connected_components(mesh.edges):
            index = len(node_vertices)
            node = ObjectNode(index, f"{item.category}_{index}", parse_label(item.category), False, index)
            node_vertices[node] = [rotation.apply(np.array(mesh.vertices[indices]))]
    assert len(node_vertices) > 5 * len(goals)
    assert Counter(item.category for item in label_objects(node_vertices)) == Counter(item.category for item in goals)


def test_piece_order_does_not_change_chairs():
    boxes, _ = CASES["touching chairs in pieces"]
    shuffled = [boxes[index] for index in np.random.default_rng(0).permutation(len(boxes))]
    assert [len(item.nodes) for item in label_boxes(shuffled)] == [len(CHAIR_PIECES)] * 3


@pytest.mark.parametrize(
    ("name", "category"),
    [
        ("bed-0 (bedroom)", "bed"),
        ("Armchair_Bedroom", "chair"),
        ("sofa TV room", "sofa"),
        ("plant-1 (guest toilet)", "plant"),
        ("wardrobe [walk-in closet area]", "cabinet"),
        ("Chair_Room1", "chair"),
        ("Wall_Bedrooms_02", "wall"),
        ("Cube (chair)", "chair"),
        ("NightStand_Bedroom", "cabinet"),
        ("DeskPortraitA_01", "picture"),
    ],
)
def test_room_name_does_not_hide_category(name, category):
    assert parse_label(name).categories == (category,)
