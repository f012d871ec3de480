"""The navigable space of imported meshes: steps, slopes, headroom, glass, and the choice of a region."""

import math

import numpy as np
import pytest
import shapely
import trimesh
from hypothesis import example, given, settings
from hypothesis import strategies as st

from navstress.core.errors import InputError
from navstress.core.records import Pose
from navstress.core.robot import GOAL_CATEGORIES, HABITAT_2022, STRETCH, get_robot
from navstress.scenes.importers import SceneSettings, load_scene
from navstress.scenes.mesh import Mesh, make_box
from navstress.scenes.scene import Material, Scene, SceneObject
from navstress.sim.navigation import heightfield, triangle_clipping
from navstress.sim.scene_instance import SceneInstance
from tests.support.gltf_models import build_furnished_room
from tests.support.paths import DATA_DIRECTORY
from tests.support.two_storey_house import add_block, build_two_storey_house


def load_stage(path, **scene_settings):
    scene = load_scene(DATA_DIRECTORY / "scene_files" / path, SceneSettings(**scene_settings))
    return SceneInstance(scene, HABITAT_2022)


def list_reachable_goals(stage):
    return sorted(category for category in GOAL_CATEGORIES for _ in stage.get_goal_positions(category))


def make_mesh(vertices, faces):
    vertices = np.array(vertices, float)
    return Mesh(vertices, np.zeros_like(vertices), np.zeros((len(vertices), 2)), np.array(faces))


def make_block(low, high):
    box = trimesh.creation.box(bounds=[low, high])
    return make_mesh(box.vertices, box.faces)


def make_walls(width=6, depth=4, height=5):
    return make_box(width, height, depth).translate(width / 2, 0, depth / 2)


def make_stage(*meshes, robot=HABITAT_2022, glass=None, **labeled_meshes):
    parts = [*(("object", mesh) for mesh in meshes), *labeled_meshes.items()]
    objects = tuple(SceneObject.from_meshes(category, (Material((1, 1, 1)), [mesh])) for category, mesh in parts)
    return SceneInstance(Scene("test", objects, is_imported_mesh=True, glass=glass), robot)


def make_ramp(degrees, rise=1.5):
    """Returns a ramp across the room that starts at x = 1, and the platform that it leads to."""
    end = 1 + rise / math.tan(math.radians(degrees))
    vertices = [(x, y, z) for x, y in ((1, 0), (end, rise), (6, rise)) for z in (0, 4)]
    return make_mesh(vertices, [(0, 1, 2), (1, 3, 2), (2, 3, 4), (3, 5, 4)])


@pytest.mark.parametrize(
    ("file_name", "area", "goals"),
    [
        ("floor_layers_a.gltf", 31.6, ["bed", "chair"]),
        ("uneven_floor_a.gltf", 65.65, []),
        ("floor_gaps_a.gltf", 31.6, ["bed", "chair"]),
        ("outdoors_a.gltf", 31.5, ["bed", "chair"]),
        ("glass_passable_a.gltf", 16.5, ["chair"]),
        ("other_storey_a.gltf", 28.7, ["chair", "sofa"]),
    ],
)
def test_scene_file_area_and_goals(file_name, area, goals):
    stage = load_stage(file_name)
    assert stage.navigation_grid.area == pytest.approx(area, rel=0.02)
    assert list_reachable_goals(stage) == goals


def test_glass_table_top_is_an_obstacle():
    stage = load_stage("glass_passable_b.gltf")
    assert not stage.is_navigable((3.8, 2.5)) and stage.is_navigable((1.5, 2.5))


def test_glass_blocks_only_at_body_height():
    pane = make_mesh([(3, 0.95, 0), (3, 0.95, 4), (3, 2, 4), (3, 2, 0)], [(0, 1, 2), (0, 2, 3)])
    start = Pose(4, 2, -math.pi / 2)
    walls = make_walls(8)
    assert make_stage(walls, glass=pane).navigation_grid.advance(start, 2).x == pytest.approx(2)
    stage = make_stage(walls, glass=pane, robot=STRETCH)
    assert stage.navigation_grid.advance(start, 2).x == pytest.approx(3 + STRETCH.radius, abs=0.04)


@pytest.mark.parametrize(
    ("robot", "height", "is_climbed"),
    [
        (HABITAT_2022, 0.197, True),
        (HABITAT_2022, 0.2, False),
        (get_robot({"max_climb_m": 0.25}), 0.25, True),
        (STRETCH, 0.04, True),
        (STRETCH, 0.05, False),
    ],
)
def test_step_height_limit(robot, height, is_climbed):
    grid = make_stage(make_walls(), make_block((4, 0, 0), (6, height, 4)), robot=robot).navigation_grid
    pose = grid.advance(Pose(3, 2, math.pi / 2), 2)
    expected = (5, height) if is_climbed else (4 - robot.radius, 0)
    assert pose.x == pytest.approx(expected[0], abs=0.04) and pose.y == expected[1]


@pytest.mark.parametrize(("degrees", "limit", "is_climbed"), [(45, 45, True), (48, 45, False), (30, 25, False)])
def test_slope_limit(degrees, limit, is_climbed):
    stage = make_stage(make_walls(), make_ramp(degrees), robot=get_robot({"max_slope_deg": limit}))
    assert stage.is_navigable((5.5, 2), 1.5) == is_climbed


def test_geodesic_distance_follows_the_slope():
    stage = make_stage(make_walls(), make_ramp(30))
    run = 1.5 / math.tan(math.radians(30))
    distance = stage.get_distance_to_point((5.5, 2), Pose(0.5, 2, 0), 1.5)
    assert distance == pytest.approx(5 - run + math.hypot(run, 1.5), rel=0.01)


@pytest.mark.parametrize(("clearance", "is_open"), [(0.89, True), (0.87, False)])
def test_headroom_is_measured_from_the_surface(clearance, is_open):
    rug, overhang = make_block((1, 0, 1), (5, 0.1, 3)), make_block((2, 0.1 + clearance, 1.2), (4, 1.2, 2.8))
    assert make_stage(make_walls(), rug, overhang).is_navigable((3, 2)) == is_open


@pytest.mark.parametrize(("gap", "is_crossed"), [(0.03, True), (0.1, False)])
def test_gap_in_the_floor(gap, is_crossed):
    stage = make_stage(make_block((0, -0.1, 0), (4, 0, 3)), make_block((4 + gap, -0.1, 0), (6, 0, 3)))
    assert stage.is_navigable((5, 1.5)) == is_crossed
    assert stage.navigation_grid.advance(Pose(2, 1.5, 0), 5).z < 3 - HABITAT_2022.radius + 0.02


@pytest.mark.parametrize("degrees", [7, 30, 45])
def test_area_matches_polygon_erosion(degrees):
    meshes = make_walls(), make_block((2, 0, 1), (3.5, 0.7, 2.5))
    free_space = shapely.box(0, 0, 6, 4).difference(shapely.box(2, 1, 3.5, 2.5)).buffer(-HABITAT_2022.radius)
    stage = make_stage(*(mesh.rotate_y(math.radians(degrees)) for mesh in meshes))
    assert stage.navigation_grid.area == pytest.approx(free_space.area, rel=0.01)


def test_region_with_goals_is_preferred_to_a_larger_one():
    partition, bed = make_block((3, 0, 0), (3.1, 5, 4)), make_block((0, 0, 0), (1, 0.5, 2))
    stage = make_stage(make_walls(9), partition, bed=bed)
    assert stage.is_navigable((2, 3)) and not stage.is_navigable((6, 2))
    assert "separate the robot from 20 square meters" in stage.navigation_grid.notes[0]


def test_house_is_preferred_to_a_lawn_with_a_plant():
    lawn, plant = make_block((-5, -0.1, -5), (11, 0, 9)), make_block((-3, 0, -3), (-2.5, 1, -2.5))
    stage = make_stage(make_walls(), lawn, plant=plant)
    assert stage.is_navigable((3, 2)) and not stage.is_navigable((-1, -1))


def test_episodes_start_indoors_when_the_door_is_open():
    stage = make_stage(make_block((-5, -0.1, -5), (11, 0, 9)), make_block((0, 2.5, 0), (6, 2.6, 4)))
    starts = np.array([stage.random_pose(np.random.default_rng(seed))[:2] for seed in range(20)])
    assert stage.is_navigable((-1, -1)) and shapely.contains_xy(shapely.box(-0.1, -0.1, 6.1, 4.1), *starts.T).all()


@pytest.mark.parametrize("door_width", [0, 1])
def test_episodes_start_between_the_walls_of_a_roofless_house(tmp_path, door_width):
    model = build_furnished_room(names=False)
    ceiling, west_wall = model["nodes"][2:4]
    del ceiling["mesh"]
    west_wall |= {"scale": (0.1, 2.5, 4 - door_width), "translation": (-2.55, 0, door_width / 2)}
    add_block(model, None, (-7, -0.2, -7), (7, -0.05, 7))
    stage = load_stage(model.write(tmp_path / "house.glb"), baked_light=True)
    starts = np.array([stage.random_pose(np.random.default_rng(seed))[:2] for seed in range(20)])
    assert stage.is_navigable((-5, 0)) == bool(door_width) and (np.abs(starts) < (2.7, 2.2)).all()


def test_void_under_the_floor_is_not_reported_as_a_storey():
    assert load_stage("under_floor_a.gltf", baked_light=True).navigation_grid.notes == ()


def test_roof_is_not_used_when_the_room_is_too_low():
    with pytest.raises(InputError, match=r"no floor area that fits a robot of radius 0\.185 m and height 1\.44 m"):
        make_stage(make_walls(height=1.3), robot=STRETCH).is_navigable((3, 2))


@pytest.mark.parametrize(("module", "limit"), [(heightfield, "MAX_SPANS"), (triangle_clipping, "MAX_FRAGMENTS")])
def test_rasterization_limits(monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 1000)
    with pytest.raises(InputError, match=r"more than 1,000 .* which is the limit"):
        make_stage(make_walls()).is_navigable((3, 2))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.floats(1, 300), min_size=6, max_size=6))
def test_fragments_partition_the_triangle(coordinates):
    corners = np.reshape(coordinates, (3, 2))
    mesh = make_mesh(np.insert(corners, 1, 0, axis=1), [(0, 1, 2)])
    area = 0.0
    for fragments in triangle_clipping.TriangleClipper([mesh], (0, 0), 1, (302, 302)):
        indices = np.minimum(np.arange(7), fragments.corner_counts[:, None] - 1)
        polygons = np.take_along_axis(fragments.corners[..., ::2], indices[..., None], axis=1)
        centers = np.column_stack(np.divmod(fragments.columns, 302))
        assert (np.abs(polygons - centers[:, None]) <= 0.5 + 1e-9).all()
        area += shapely.area(shapely.polygons(polygons)).sum()
    assert area == pytest.approx(shapely.Polygon(corners).area, abs=1e-6)


@pytest.fixture(scope="module")
def house_file(tmp_path_factory):
    return build_two_storey_house().write(tmp_path_factory.mktemp("house") / "house.glb")


@pytest.fixture(scope="module")
def house(house_file):
    return load_stage(house_file, baked_light=True)


@settings(max_examples=4, deadline=None, derandomize=True)
@given(
    offset=st.tuples(*[st.floats(-500, 500)] * 3),
    yaw=st.floats(0, math.tau),
    tilt_direction=st.none() | st.floats(0, math.tau),
    subdivision_count=st.integers(0, 2),
)
@example(offset=(3.21, -7.5, 400), yaw=math.pi / 4, tilt_direction=1.0, subdivision_count=1)
def test_area_and_goals_are_invariant(house_file, house, offset, yaw, tilt_direction, subdivision_count):
    source = trimesh.load_scene(house_file)
    for name, mesh in source.geometry.items():
        for _ in range(subdivision_count):
            source.geometry[name] = mesh = mesh.subdivide()
    source.apply_transform(trimesh.transformations.rotation_matrix(yaw, (0, 1, 0)))
    if tilt_direction is not None:
        axis = (math.cos(tilt_direction), 0, math.sin(tilt_direction))
        source.apply_transform(trimesh.transformations.rotation_matrix(math.radians(1), axis))
    source.apply_translation(offset)
    source.export(house_file.with_name("transformed.glb"))
    stage = load_stage(house_file.with_name("transformed.glb"), baked_light=True)
    assert stage.navigation_grid.area == pytest.approx(house.navigation_grid.area, rel=0.05)
    assert list_reachable_goals(stage) == list_reachable_goals(house) == sorted(GOAL_CATEGORIES)
