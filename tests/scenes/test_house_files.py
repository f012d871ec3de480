"""Tests the import of Holodeck houses, and true sizes from ProcTHOR's asset database."""

import json
from collections import Counter

import numpy as np
import pytest

from navstress.components.world_spec import WorldSpec
from navstress.core.errors import InputError
from navstress.core.robot import HABITAT_2022
from navstress.scenes.importers import SceneSettings, list_scene_files, load_scene
from navstress.sim.navigation.navigation_grid import CELL_SIZE
from navstress.sim.scene_instance import SceneInstance
from tests.support.gltf_models import build_room
from tests.support.paths import DATA_DIRECTORY

OBJAVERSE_ID = "0123456789abcdef0123456789abcdef"


def read_house(name):
    return json.loads((DATA_DIRECTORY / f"scene_files/{name}.json").read_bytes())


def make_object(object_id, position, yaw=0, asset_id=OBJAVERSE_ID, **fields):
    pose = {"position": dict(zip("xyz", position, strict=True)), "rotation": {"x": 0, "y": yaw, "z": 0}}
    return {"id": object_id, "assetId": asset_id, **pose, **fields}


def write_database(path, **sizes):
    assets = [{"assetId": name, "boundingBox": dict(zip("xyz", size, strict=True))} for name, size in sizes.items()]
    path.write_text(json.dumps({"Furniture": assets}))
    return path


def get_bounds(scene, category):
    (index,) = scene.find_instances(category)
    return scene.objects[index].bounds


def get_walkable_positions(scene):
    grid = SceneInstance(scene, HABITAT_2022).navigation_grid
    return grid.get_cell_positions(grid.walkable)


def are_all_rooms_reachable(scene):
    positions = get_walkable_positions(scene)
    return all(room.contains(positions).any() for room in scene.rooms)


@pytest.fixture
def load(tmp_path):
    def load_house(house, **settings):
        (tmp_path / "house.json").write_text(json.dumps(house))
        return load_scene(tmp_path / "house.json", SceneSettings(**settings))

    return load_house


def test_room_in_id_does_not_hide_object(load):
    scene = load(read_house("room_in_name_a"))
    assert Counter(item.category for item in scene.objects if item.name) == {"bed": 1, "chair": 1, "cabinet": 1}


def test_door_frame_is_open(load):
    scene = load(read_house("house_door_a"))
    assert are_all_rooms_reachable(scene) and not scene.find_instances("door")
    assert len(get_walkable_positions(scene)) * CELL_SIZE**2 == pytest.approx(26.75, rel=0.02)


@pytest.mark.parametrize(
    ("asset_id", "openness", "is_reachable"),
    [
        ("Doorway_1", 0.1, False),
        ("Doorway_1", 0.25, False),
        ("Doorway_1", 0.6, True),
        ("Doorway_Double_1", 0.5, False),
        ("Doorway_Double_1", 0.8, True),
    ],
)
def test_ajar_door_passes_robot_only_if_wide_enough(load, asset_id, openness, is_reachable):
    house = read_house("house_door_b")
    house["doors"][0] |= {"assetId": asset_id, "openness": openness}
    scene = load(house)
    assert are_all_rooms_reachable(scene) == is_reachable
    wall_x = max(corner[0] for corner in scene.rooms[1].floor.corners)
    assert (get_bounds(scene, "door")[0, 0] < wall_x - 0.3) == is_reachable  # An open leaf is in the study.


def test_front_door_loads_from_either_side(load):
    house = read_house("front_door_a")
    scene = load(house)
    assert len(scene.find_instances("door")) == 1 and are_all_rooms_reachable(scene)
    house["doors"][1] |= {"room0": "living room", "room1": "exterior"}
    assert get_bounds(load(house), "door") == pytest.approx(get_bounds(scene, "door"))


def test_door_is_clipped_to_low_ceiling(load):
    house = read_house("house_door_a")
    house["doors"][0]["holePolygon"][1]["y"] = 2.13
    for corner in (corner for wall in house["walls"] for corner in wall["polygon"]):
        corner["y"] = min(corner["y"], 2.0)
    assert are_all_rooms_reachable(load(house))


@pytest.mark.parametrize(
    ("name", "category", "heights"), [("house_on_top_a", "plant", (0.66, 0.96)), ("house_on_top_b", "tv", (0.6, 1.3))]
)
@pytest.mark.parametrize("order", [1, -1])
def test_object_stands_on_support_named_in_id(load, name, category, heights, order):
    house = read_house(name)
    assert get_bounds(load(house | {"objects": house["objects"][::order]}), category)[:, 1] == pytest.approx(heights)


def test_unsupported_objects_are_omitted(load):
    house = read_house("house_on_top_a")
    shelf = make_object("wall_shelf-0 (lounge)", (2, 1.2, 0.2))
    house["wall_objects"] = [shelf]
    house["objects"] += [
        shelf,
        make_object("fern-0|wall_shelf-0 (lounge)", (2, 1.4, 0.2)),
        make_object("cactus-0|side_table-0 (lounge)", (1, 0.81, 3.5)),
        make_object("television-0|absent_stand-0 (lounge)", (1, 0.9, 1)),
    ]
    assert load(house).omitted_names == ("cactus", "wall_shelf", "fern", "television")


def test_holodeck_footprint_gives_true_size(load):
    footprint = [[45, 100], [155, 100], [155, 260], [45, 260]]  # It is padded by 10 cm.
    objects = [
        make_object("sofa-0 (lounge)", (1, 0.4, 1.8), 90, vertices=footprint),
        make_object("piano-0 (lounge)", (3, 0.6, 1), vertices=[[225, 65], [375, 135]]),
        make_object("sculpture-0 (lounge)", (3, 0.6, 3), vertices=footprint),
    ]
    scene = load(read_house("house_on_top_a") | {"objects": objects})
    assert get_bounds(scene, "sofa") == pytest.approx(np.array([(-1.5, 0, 1.05), (-0.5, 0.8, 2.55)]))
    assert np.ptp(get_bounds(scene, "piano"), axis=0) == pytest.approx((1.4, 1.2, 0.6))
    assert scene.omitted_names == ("sculpture",)


def test_asset_database_gives_true_sizes(load, tmp_path):
    database = write_database(tmp_path / "assets.json", TV_Stand_1=(1.9, 0.4, 0.7), Television_1=(0.7, 0.5, 0.1))
    television = make_object("Television|1", (2, 0.65, 2), 90, "Television_1")
    objects = [
        make_object("TVStand|1", (2, 0.2, 2), 90, "TV_Stand_1", children=[television]),
        make_object("Chair|1", (4, 0.45, 1), 0, "Chair_1"),
    ]
    scene = load(read_house("house_on_top_a") | {"objects": objects}, asset_database=database)
    assert get_bounds(scene, "stand") == pytest.approx(np.array([(-2.35, 0, 1.05), (-1.65, 0.4, 2.95)]))
    assert get_bounds(scene, "tv") == pytest.approx(np.array([(-2.05, 0.4, 1.65), (-1.95, 0.9, 2.35)]))
    assert "2 of 3 proxies have their true size." in scene.notes


def test_asset_database_is_tracked_input(tmp_path):
    house, database = DATA_DIRECTORY / "scene_files/house_on_top_a.json", tmp_path / "assets.json"
    fingerprints = []
    for height in (0.5, 0.5, 0.75):
        write_database(database, Bed_1=(1, height, 2))
        spec = WorldSpec(str(house), {"asset_database": str(database)})
        fingerprints.append(spec.compute_fingerprint(None, None))
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]
    assert list_scene_files(house, SceneSettings(asset_database=database)) == [house, database]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "there is no file"),
        ("{", "truncated"),
        ("{}", "not ProcTHOR's asset database"),
        ('{"Bed": [{"assetId": "Bed_1"}]}', "Bed.0.boundingBox"),
        ('{"Bed": [{"assetId": "Bed_1", "boundingBox": {"x": 140, "y": 90, "z": 200}}]}', "Bed.0.boundingBox.x"),
    ],
)
def test_invalid_asset_database_is_rejected(load, tmp_path, content, message):
    if content:
        (tmp_path / "assets.json").write_text(content)
    with pytest.raises(InputError, match=f"world.asset_database=.*{message}"):
        load(read_house("house_on_top_a"), asset_database=tmp_path / "assets.json")


def test_gltf_rejects_asset_database(tmp_path):
    with pytest.raises(InputError, match="asset_database is a setting for ProcTHOR"):
        load_scene(build_room().write(tmp_path / "room.glb"), SceneSettings(asset_database="assets.json"))
