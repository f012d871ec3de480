"""Tests the import of ProcTHOR houses."""

import json
import math
import os
from pathlib import Path

import numpy as np
import pytest

from navstress.core.errors import InputError
from navstress.core.records import LampSetting, Pose, RenderRequest
from navstress.core.robot import ROBOTS, Resolution
from navstress.imaging.sensor_model import SensorModel
from navstress.scenes.importers import SceneSettings, load_scene
from navstress.scenes.scene import FloorPolygon, Room
from navstress.sim.scene_instance import SceneInstance

HOUSES = sorted((Path(os.environ.get("NAVSTRESS_EXTERNAL_DATA", "absent")) / "procthor").glob("*.json"))
ROBOT = ROBOTS["habitat-2022"]


def make_position(x, y, z=0):
    return {"x": x, "y": y, "z": z}


def make_object(asset, position, yaw, *children):
    return {
        "id": f"{asset}|2",
        "assetId": asset,
        "position": make_position(*position),
        "rotation": make_position(0, yaw),
        "children": children,
    }


@pytest.fixture
def house():
    """Returns an L-shaped living room, a bathroom in its inner corner and an open kitchen, in Unity coordinates."""
    outlines = {
        "LivingRoom": [(0, 0), (0, 5), (3, 5), (3, 2), (5, 2), (5, 0)],
        "Bathroom": [(3, 2), (3, 5), (5, 5), (5, 2)],
        "Kitchen": [(5, 0), (5, 2), (7, 2), (7, 0)],
    }
    walls = [
        {
            "id": f"wall|{kind}|{index}",
            "roomId": kind,
            "polygon": [make_position(x, y, z) for y in (0, 2.6) for x, z in ends],
            "empty": set(ends) == {(5, 0), (5, 2)},
        }
        for kind, corners in outlines.items()
        for index, ends in enumerate(zip(corners, corners[1:] + corners[:1], strict=True))
    ]

    def make_opening(wall, other, *hole):
        corners = [make_position(*hole[:2]), make_position(*hole[2:])]
        return {
            "id": "gap",
            "wall0": f"wall|LivingRoom|{wall}",
            "room0": "LivingRoom",
            "room1": other,
            "holePolygon": corners,
        }

    lights = [
        {
            "type": "point",
            "position": make_position(x, 2.4, z),
            "intensity": 0.45,
            "rgb": {"r": 1, "g": 0.855, "b": 0.722},
        }
        for x, z in ((1.5, 2), (4, 3.5), (6, 1))
    ]
    return {
        "rooms": [
            {"id": kind, "roomType": kind, "floorPolygon": [make_position(x, 0, z) for x, z in corners]}
            for kind, corners in outlines.items()
        ],
        "walls": walls,
        "doors": [make_opening(2, "Bathroom", 0.3, 0, 1.3, 2.1), make_opening(5, "LivingRoom", 1, 0, 2, 2.1)],
        "windows": [make_opening(0, "LivingRoom", 3, 0.9, 4, 2)],
        "objects": [
            make_object(
                "TV_Stand_201_1",
                (0.3, 0.25, 1.5),
                90,
                make_object("Television_3", (0.3, 0.85, 1.5), 90),
                make_object("Pen_1", (0.3, 0.51, 1.9), 0),
            ),
            make_object("Toilet_1", (4, 0.5, 2.5), 0, make_object("Toilet_Paper", (4, 1.05, 2.2), 0)),
        ],
        "proceduralParameters": {"lights": lights},
    }


@pytest.fixture
def load(tmp_path):
    def load_house(house, **settings):
        (tmp_path / "house.json").write_text(json.dumps(house), encoding="utf-8-sig")
        return load_scene(tmp_path / "house.json", SceneSettings(**settings))

    return load_house


def compute_reachable_fractions(scene, robot=ROBOT):
    floor = SceneInstance(scene, robot).navigation_grid
    return {
        room.name: room.contains(floor.get_cell_positions(floor.walkable)).sum() * 0.04**2 / room.floor.area
        for room in scene.rooms
    }


def test_import_mirrors_unity_coordinates(house, load):
    scene = load(house)
    stage, named = SceneInstance(scene, ROBOT), {item.category: item for item in scene.objects}
    assert [(room.kind, room.floor.area) for room in scene.rooms] == [
        ("living room", 19),
        ("bathroom", 6),
        ("kitchen", 4),
    ]
    assert named["tv"].bounds.mean(axis=0) == pytest.approx([-0.3, 0.85, 1.5], abs=1e-3)
    assert named["tv"].submeshes[1].mesh.normals.mean(axis=0) == pytest.approx([-1, 0, 0], abs=1e-3)  # the screen
    assert named["window"].bounds[:, 1:] == pytest.approx(np.array([(0.9, 3), (2, 4)]))
    assert named["door"].bounds[:, 0] == pytest.approx([-4, -3])
    assert scene.omitted_names == ("Pen", "Toilet_Paper")
    # The doorway is from z = 4.7 to 3.7, and 2.1 m high.
    hit_distances = stage.ray_caster.cast_rays(
        [(-2, 1, 4.2), (-2, 1, 2.9), (-2, 2.3, 4.2), (-2, 1, 1)], (-1, 0, 0)
    ).distance
    assert hit_distances == pytest.approx([2.97, 0.97, 0.97, 4.97], abs=1e-3)
    assert min(compute_reachable_fractions(scene).values()) > 0.3


def test_closed_door_blocks_robot_and_light(house, load):
    house["doors"][0]["openness"] = 0
    stage = SceneInstance(load(house), ROBOT)
    assert compute_reachable_fractions(stage.scene)["bathroom"] == 0
    shots = [RenderRequest(Pose(-4, 3.5, turn * math.pi / 2)) for turn in range(4)]
    lit, dark = (
        stage.renderer.render(shots, ROBOT, Resolution(32, 24), SensorModel(), lamps).rgb
        for lamps in ((), (LampSetting("bathroom ceiling", 0),))
    )
    assert 80 < np.median(lit) < 180 and dark.mean() < 1


def test_proxy_asset_never_disconnects_room(house, load):
    house["objects"].append(make_object("Sofa_1", (5, 0.45, 1), 90))
    scene = load(house)
    assert "Sofa" in scene.omitted_names and min(compute_reachable_fractions(scene).values()) > 0.3


def test_concave_room_contains_its_center():
    room = Room("hall", "hall", FloorPolygon(((0, 0), (0, 9), (1, 9), (1, 1), (9, 1), (9, 0))))
    assert room.contains([room.floor.center, (3, 3), (0.5, 8)]).tolist() == [True, False, True]


def make_object_tree(depth):
    return make_object("Box_1", (1, 0.2, 1), 0, *([make_object_tree(depth - 1)] * 10 if depth else ()))


ZIGZAG_POLYGON = [
    make_position(5, 0, 2),
    make_position(3, 0, 2),
    *(make_position(3 + tooth / 300, 0, 5 - 2 * (tooth % 2)) for tooth in range(601)),
]


@pytest.mark.parametrize(
    "corrupt, message",
    [
        (lambda house: house.pop("rooms"), "not a ProcTHOR house: rooms: Field required"),
        (lambda house: house["doors"][0].update(wall0="wall|9"), "'wall|9' .* does not have"),
        (lambda house: house["doors"][0].update(boundingBox={}), "older than 1.0.0"),
        (
            lambda house: house["doors"][0].update(holePolygon=[make_position(7, 0), make_position(8, 2)]),
            "does not lie in its wall",
        ),
        (lambda house: house["rooms"][1]["floorPolygon"][0].update(x=9, z=4), "'Bathroom' has no floor"),
        (lambda house: house["rooms"][1]["floorPolygon"][0].update(x=400), "square meters"),
        (lambda house: house["walls"][0]["polygon"][2].update(y=260), "260 m high"),
        (lambda house: house["objects"][0]["position"].update(x=math.nan), "objects.0.position.x"),
        (lambda house: house["objects"].append(make_object_tree(3)), r"1,1\d\d objects"),
        (lambda house: house["rooms"].append(house["rooms"][0] | {"id": "Attic"}), "rooms overlap"),
        (lambda house: house["rooms"][1].update(floorPolygon=ZIGZAG_POLYGON), "meters of room outline"),
        (
            lambda house: house["windows"][0].update(holePolygon=[make_position(-500, 1), make_position(500, 2)]),
            "meters of doors",
        ),
        (
            lambda house: house["doors"][0].update(holePolygon=[make_position(0, 400), make_position(1, 402)]),
            "does not lie in its wall",
        ),
    ],
)
def test_import_rejects_invalid_house(house, load, corrupt, message):
    corrupt(house)
    with pytest.raises(InputError, match=message):
        load(house)


def test_import_rejects_gltf_settings(house, load):
    with pytest.raises(InputError, match=r"world\.up is a setting for glTF"):
        load(house, up="z")


@pytest.mark.parametrize("path", HOUSES, ids=lambda path: path.stem)
def test_real_houses_have_reachable_rooms(path):
    scene = load_scene(path)
    assert len(scene.rooms) == len(json.loads(path.read_bytes())["rooms"])
    for robot in ROBOTS.values():
        assert min(compute_reachable_fractions(scene, robot).values()) > 0.25


def test_windows_have_room_and_azimuth(house, load):
    (window,) = load(house).windows
    assert (window.room, window.azimuth_deg) == ("living room", 90)  # Unity's -x wall, with x mirrored.
    assert window.center == pytest.approx((0, 1.45, 3.5), abs=0.05)
    with pytest.raises(InputError, match="scene house has no window"):
        load(house | {"windows": []}).check_daylight()
