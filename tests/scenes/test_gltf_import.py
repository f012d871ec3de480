"""Tests glTF import and the rejection of invalid files."""

import base64
import codecs
import copy
import json
import math
import os
import re
import runpy
import socket
import struct
import tracemalloc
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st

import navstress
from navstress.core.errors import InputError
from navstress.core.robot import GOAL_CATEGORIES
from navstress.scenes.gltf_export import write_glb
from navstress.scenes.importers import SceneSettings, list_scene_files, load_scene
from navstress.scenes.importers.label_parser import parse_label
from navstress.scenes.importers.remeshing import compute_smooth_normals, sort_by_morton_code, subdivide_mesh
from navstress.scenes.mesh import Mesh
from navstress.scenes.procedural.generator import generate_scene
from tests.support.gltf_models import GltfBuilder, build_furnished_room, build_room, encode_image
from tests.support.paths import REPOSITORY_ROOT

APARTMENT_PATH = Path(os.environ.get("NAVSTRESS_EXTERNAL_DATA", "absent")) / "scenes" / "flat.glb"
GRAY_PNG = encode_image([[(128, 128, 128)]])
SQRT_HALF = math.sqrt(0.5)


@pytest.fixture
def load(tmp_path):
    """Returns a loader that defaults to baked lighting, which skips mesh subdivision."""
    return lambda model, name="room.glb", **options: load_scene(
        model.write(tmp_path / name), SceneSettings(**{"baked_light": True} | options)
    )


def count_goals(scene):
    return Counter(item.category for item in scene.objects if item.category in GOAL_CATEGORIES)


def called(scene, name):
    (item,) = (item for item in scene.objects if item.name == name)
    return item


def compute_area(mesh):
    return np.linalg.norm(mesh.compute_face_normals(), axis=1).sum()


NAMES_BY_CATEGORY = {
    "chair": "Chair.001|SM_OfficeChair_02|armchair|diningchair3|chair_dining_oak|Stuhl|kitchen/CHAIRS|deskChair (2)"
    "|gamingchair|Chair_Ground_Floor",
    "sofa": "Couch|sofa-bed|L-shaped sectional|Canapé|Love Seat|Sofa_Leather_0|sofa with pillows|Sofa_Light_Grey",
    "tv": "TV|tv1|Television_3|smartTV|TVset|TV wall-mounted|LED_TV_55in|flatscreen",
    "plant": "Potted plant.001|houseplant|Plant in pot|ficus_benjamina|PottedTree",
    "bed": "Bed|DoubleBed|bunkbed|bedroom_bed_LOD0|RoboTHOR_hemnes_day_bed|Bed 1st floor",
    "toilet": "Toilet|WC|bathroom:toilet_mesh|Toilet_Wall_Hung",
    None: "TV stand|tvstand|TVStand|TV_Cabinet|tv remote|Toilet paper|ToiletBrush|Bedside table|bedside|Bedroom"
    "|Bed room|dog_bed|Flowerbed|wheelchair|embedded|planter|Sofa table|table with chairs|Cube.004|3bed45a0c1f24e77"
    "|41bed503-9c1d-4e77-8a20-3f2a19c07d11|Bed light|Toilet floor|Ground floor",
}


@pytest.mark.parametrize("category", NAMES_BY_CATEGORY)
def test_label_parser_recognizes_goal_names(category):
    labels = {name: parse_label(name) for name in NAMES_BY_CATEGORY[category].split("|")}
    categories = {
        name: label.category if label and label.category in GOAL_CATEGORIES else None for name, label in labels.items()
    }
    assert categories == dict.fromkeys(labels, category)


def test_import_groups_parts_into_objects(load):
    model = build_room(8, 6)
    bed = model.add_node("Bed", translation=(-3, 0, 0))
    for name, size, position in [(None, (1.4, 0.5, 2), (0, 0, 0)), ("Pillow", (0.5, 0.1, 0.3), (0, 0.5, 0))]:
        model.add_box(name, size, position, bed)
    model.add_box("Laptop", (0.3, 0.1, 0.2), (0, 0.5, 0.5), bed)
    model.add_box("TV", (1, 0.6, 0.1), (0, 0.5, -2.5), model.add_node("TV stand"))
    row = model.add_node("Chairs")
    for x in (0, 0.5, 1):  # adjacent chairs touch
        model.add_box(f"Mesh.{x}", (0.5, 0.9, 0.5), (x, 0, 0), row)
    model.add_box("Chair_Seat", (0.5, 0.05, 0.5), (3, 0.4, 2))
    model.add_box("Chair_Leg", (0.05, 0.4, 0.05), (3, 0, 2))
    model.add_box("Chair_Back", (0.5, 0.45, 0.05), (3, 0.45, 2.2))
    model.add_box("sofa_1", (2, 0.8, 0.9), (0, 0, 2))
    model.add_box("sofa_2", (1.8, 0.2, 0.7), (0, 0.4, 2))
    model.add_box("Plant pot", (0.3, 0.3, 0.3), (3, 0, -2))
    model.add_box("toilet_icon", (0.1, 0.1, 0.01), (3, 1.5, -2.9))
    scene = load(model)
    assert count_goals(scene) == {"bed": 1, "tv": 1, "chair": 4, "sofa": 1}
    assert len(called(scene, "Bed").submeshes) == 2 and called(scene, "Laptop").category == "laptop"
    assert [scene.objects[index].name for index in scene.find_instances("unlabelled")] == ["Plant pot", "toilet_icon"]
    assert "only a part of a plant" in str(scene.notes) and "too small for a toilet" in str(scene.notes)


def test_import_ignores_exporter_generated_names(load):
    model = build_room(8, 6)
    storey = model.add_node("Ground floor")
    model.add_box("Box001", (2, 0.8, 0.9), (0, 0, 2), model.add_node("Sofa", storey))
    model.add_box("Gizmo", (0.3, 0.3, 0.3), (3, 0, 2), storey)
    for x, (parent, material) in enumerate([("Chair", "Mat"), ("Table", "Chair_wood")]):
        node_index = model.add_box(name := f"{parent}_{material}_0", (0.5, 0.9, 0.5), (x, 0, 0), model.add_node(parent))
        model["nodes"][node_index]["mesh"] = model.add("meshes", name=name, **model["meshes"][model.cube])
    actual = [(item.name, item.category) for item in load(model).objects[6:]]
    assert actual == [("Sofa", "sofa"), ("Gizmo", "unlabelled"), ("Chair", "chair"), ("Table", "table")]


def test_export_round_trip_preserves_goals(tmp_path):
    scene = generate_scene("train-0")
    write_glb(scene.objects, tmp_path / "home.glb")  # a node for each material of each object
    assert count_goals(load_scene(tmp_path / "home.glb", SceneSettings(baked_light=True))) == count_goals(scene)


@pytest.mark.parametrize(
    "name, content",
    [
        ("labels.toml", b'Cube.004 = "Couch"\n"Cube.*" = "bed"\nSky = "ignore"\n"#9" = "TV"\nChair = "stool"'),
        (
            "labels.toml",
            codecs.BOM_UTF8 + b'"Cube.*"="bed"\r\n"Cube.004"="sofa"\r\nSky="Ignore "\r\n"#9"="tv"\r\nChair=""',
        ),
        ("labels.json", '{"Cube.*":"bed","Cube.004":"sofa","Sky":"ignore","#9":"tv","Chair":"box"}'.encode("utf-16")),
    ],
)
def test_labels_file_overrides_node_names(load, tmp_path, name, content):
    model = build_room()
    for index, node in enumerate(["Cube.004", "Cube.005", None, "Chair"]):
        model.add_box(node, (0.5, 0.9, 0.5), (index - 1.5, 0, 0))
    model.add_box("Sky", (400, 400, 400), (0, -200, 0))
    with pytest.raises(InputError, match=r"limit is a floor area.*'Sky'"):
        load(model)
    labels = tmp_path / name
    labels.write_bytes(content)
    assert count_goals(load(model, labels=labels)) == {"sofa": 1, "bed": 1, "tv": 1}
    assert list_scene_files(tmp_path / "room.glb", SceneSettings(labels=labels)) == [tmp_path / "room.glb", labels]


@pytest.mark.parametrize(
    "text, message",
    [('Sofaa = "bed"', "Did you mean 'Sofa'"), ("Sofa = bed", "not TOML"), ("Sofa = 3", "Sofa = 3")],
)
def test_labels_file_rejects_invalid_content(load, tmp_path, text, message):
    (tmp_path / "labels.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load(build_furnished_room(), labels=tmp_path / "labels.toml")


def test_node_transforms_match_trimesh(load, tmp_path):
    model, rng = build_room(), np.random.default_rng(0)
    parent = model.add_node(
        "Statue", matrix=trimesh.transformations.rotation_matrix(0.3, (0, 1, 0), (1, 0, 0)).T.ravel().tolist()
    )
    for _ in range(4):
        quaternion = rng.normal(size=4)
        transform = {
            "rotation": list(quaternion / np.linalg.norm(quaternion)),
            "scale": list(rng.uniform(0.6, 1, 3) * (1, -1, 1)),
        }
        parent = model.add_node(None, parent, mesh=model.cube, translation=list(rng.uniform(0, 0.4, 3)), **transform)
    actual, expected = load(model, floor=0).mesh, trimesh.load_scene(tmp_path / "room.glb").to_mesh()
    assert compute_area(actual) == pytest.approx(expected.area)
    assert np.allclose(*(np.sort(np.ravel(mesh.vertices[mesh.faces])) for mesh in (actual, expected)), atol=1e-5)


def test_import_reads_all_primitive_encodings(load):
    model = build_room()
    corners = np.array([(0, 1, 0), (1, 1, 0), (1, 0, 0), (0, 0, 0)])
    interleaved = model.add_buffer_view(np.hstack([np.ones((4, 2)), corners]).astype("<f4").tobytes(), byteStride=20)
    sparse = {
        "count": 3,
        "indices": {"bufferView": model.add_buffer_view(bytes([0, 1, 2])), "componentType": 5121},
        "values": {"bufferView": model.add_buffer_view(corners[:3].astype("<f4").tobytes())},
    }
    layout = {"componentType": 5126, "count": 4, "type": "VEC3"}
    encodings = {
        "fan": (6, model.add_accessor(corners)),
        "strip": (5, model.add_accessor(corners[[0, 1, 3, 2]])),
        "plain": (4, model.add_accessor(corners[[0, 1, 2, 0, 2, 3]])),
        "woven": (6, model.add("accessors", bufferView=interleaved, byteOffset=8, **layout)),
        "sparse": (6, model.add("accessors", sparse=sparse, **layout)),
        "quantised": (6, model.add_accessor(32767 * corners, "int16", normalized=True)),
        "lines": (1, model.add_accessor(corners)),
    }
    for name, (mode, accessor) in encodings.items():
        model.add_node(
            name, mesh=model.add("meshes", primitives=[{"attributes": {"POSITION": accessor}, "mode": mode}])
        )
    scene = load(model)
    for name in encodings.keys() - {"lines"}:
        assert compute_area(called(scene, name).mesh) == 1 and called(scene, name).bounds.tolist() == [
            [0, 0, 0],
            [1, 1, 0],
        ]
        assert np.allclose(called(scene, name).mesh.normals, (0, 0, -1))
    assert "lines" not in [item.name for item in scene.objects]


def add_instanced_node(model, name, translations):
    extensions = {"EXT_mesh_gpu_instancing": {"attributes": {"TRANSLATION": model.add_accessor(translations)}}}
    return model.add_node(name, mesh=model.cube, scale=(0.5, 0.9, 0.5), extensions=extensions)


def test_gpu_instances_become_separate_objects(load):
    model = build_room()
    add_instanced_node(model, "Chair", [(-2, 0, 0), (0, 0, 0), (2, 0, 2)])
    scene = load(model)
    centers = [scene.objects[index].bounds.mean(axis=0) for index in scene.find_instances("chair")]
    assert np.allclose(centers, [(-1, 0.45, 0), (0, 0.45, 0), (1, 0.45, 1)])


@pytest.mark.parametrize("names", [True, False])
@pytest.mark.parametrize(
    "transform, message, correction",
    [
        ({"scale": (100, 100, 100)}, "centimeters. Set world.units=cm", {"units": "cm"}),
        ({"scale": (1000, 1000, 1000)}, "world.units=mm", {"units": "MM"}),
        ({"scale": (1 / 0.0254,) * 3}, "world.units=in", {"units": 0.0254}),
        ({"scale": (0.01, 0.01, 0.01)}, "too small for a room", {"units": 100}),
        ({"rotation": (SQRT_HALF, 0, 0, SQRT_HALF)}, "on its side. Set world.up=z", {"up": "Z"}),
        ({"rotation": (0, 0, -SQRT_HALF, SQRT_HALF)}, "on its side. Set world.up=x", {"up": "x"}),
        ({"translation": (5e5, 41.3, -2e6)}, None, {}),
    ],
)
def test_import_validates_units_axis_and_origin(load, names, transform, message, correction):
    model = build_furnished_room(names=names)
    expected = load(model)
    model.root |= transform
    if message:
        with pytest.raises(InputError, match=message):
            load(model)
    assert np.allclose(
        [item.bounds for item in load(model, **correction).objects], [i.bounds for i in expected.objects], atol=1e-4
    )


def test_import_detects_inverted_scene(load):
    model = build_furnished_room()
    model.root["rotation"] = (1, 0, 0, 0)
    with pytest.raises(InputError, match=r"upside down. Set world.up=-y"):
        load(model)
    assert called(load(model, up="-y"), "Sofa").bounds[:, 1] == pytest.approx([0, 0.8], abs=1e-5)


def test_up_axis_ignores_wall_contact(load):
    model = build_room()
    model.add_box("Bed", (1.4, 0.5, 2), (0, 0, 1))
    model.root["rotation"] = (SQRT_HALF, 0, 0, SQRT_HALF)
    with pytest.raises(InputError, match=r"Set world.up=z"):
        load(model)


def test_up_axis_accepts_narrow_corridor(load):
    assert load(build_room(1.5, 9)).mesh.vertices[:, 1].max() == pytest.approx(2.6)


@pytest.mark.parametrize("names", [True, False])
def test_import_rejects_missing_floor(load, names):
    with pytest.raises(InputError, match="it has no floor"):
        load(build_furnished_room(floor=False, names=names))


def test_floor_height_follows_furniture_or_setting(load):
    model = build_furnished_room()
    model.add_box("Lawn", (20, 0.01, 20), (0, -0.4, 0))
    assert called(load(model), "Sofa").bounds[0, 1] == pytest.approx(0, abs=1e-5)
    assert called(load(model, floor=-0.39), "Sofa").bounds[0, 1] == pytest.approx(0.39)
    with pytest.raises(InputError, match=r"no floor at a height of 1\.5"):
        load(model, floor=1.5)


def build_textured_room(image):
    model = build_room()
    model.add_panel("Picture", model.add_material(image=image))
    return model


@pytest.mark.parametrize("width, sampler", [(16, {}), (16, {"wrapS": 33648}), (5, {"magFilter": 9728})])
def test_palette_texture_preserves_colors(load, width, sampler):
    model, stripes = build_room(), np.arange(width) % 2
    image = encode_image(255 * np.tile(stripes[:, None], (1, 1, 3)))
    model.add_panel("Picture", model.add_material(image=image, texture={"sampler": model.add("samplers", **sampler)}))
    mesh, material = called(load(model), "Picture").submeshes[0]
    centers = (np.arange(width) + 0.5) / width * mesh.uv[:, 0].max()
    assert material.texture[0, (centers * len(material.texture)).astype(int), 0] == pytest.approx(stripes)


def test_materials_share_texture_memory(load):
    model = build_textured_room(encode_image(np.zeros((1024, 1024, 3))))
    for _ in range(150):
        model.add_panel("Picture", model.add("materials", **model["materials"][-1]))
    tracemalloc.start()
    load(model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6  # one byte per texel per material would be 150 MB


def test_import_reads_relative_and_data_uris(load, tmp_path):
    (tmp_path / "maps").mkdir()
    (tmp_path / "maps" / "grey é.png").write_bytes(GRAY_PNG)
    for uri in (
        "maps/grey%20%C3%A9.png",
        "./maps\\grey é.png",
        f"data:image/png;base64,{base64.b64encode(GRAY_PNG).decode()}",
    ):
        texture = called(load(build_textured_room(uri), "room.gltf"), "Picture").submeshes[0].material.texture
        assert texture == pytest.approx(0.2159, abs=1e-4)
    path = build_textured_room("maps/grey é.png").write(tmp_path / "room.gltf")
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert [file.name for file in list_scene_files(path)] == ["room.gltf", "the data.bin", "grey é.png"]


@pytest.mark.parametrize("table", ["images", "buffers"])
@pytest.mark.parametrize(
    "uri, message",
    [
        ("absent.png", "'absent.png' is missing"),
        ("pipe", "missing"),
        ("../outside.png", "outside its directory"),
        ("%2e%2e%2Foutside.png", "outside its directory"),
        ("..\\outside.png", "outside its directory"),
        ("../scene-2/outside.png", "outside its directory"),
        ("link.png", "outside its directory"),
        ("up/outside.png", "outside its directory"),
        ("loop", "not the name of a file|missing"),
        ("a%00.png", "not the name of a file"),
        ("{}/outside.png", "absolute path"),
        ("file://{}/outside.png", "URL"),
        ("C:\\outside.png", "absolute path"),
    ],
)
def test_import_rejects_paths_outside_directory(tmp_path, table, uri, message):
    directory = tmp_path / "scene"
    for path in (directory, tmp_path / "scene-2"):
        path.mkdir()
    for path in (tmp_path, tmp_path / "scene-2"):
        (path / "outside.png").write_bytes(GRAY_PNG)
    for link, target in {"link.png": "../outside.png", "up": "..", "loop": "loop"}.items():
        (directory / link).symlink_to(target)
    os.mkfifo(directory / "pipe")
    model = build_textured_room(GRAY_PNG)
    model.gltf[table] = [{"uri": uri.format(tmp_path)}]
    for read in (load_scene, list_scene_files):
        with pytest.raises(InputError, match=message):
            read(model.write(directory / "room.gltf"))


def test_import_does_not_fetch_urls(load):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(InputError, match="URL"):
            load(build_textured_room(f"http://127.0.0.1:{server.getsockname()[1]}/a.png"))
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("name, cut", [("a.glb", "a.glb"), ("a.gltf", "a.gltf"), ("a.gltf", "the data.bin")])
def test_import_rejects_truncated_files(tmp_path, name, cut):
    content = (build_textured_room(GRAY_PNG).write(tmp_path / name).with_name(cut)).read_bytes()
    for length in (0, 3, 4, 11, 19, 40, len(content) // 2, len(content) - 4):
        (tmp_path / cut).write_bytes(content[:length])
        with pytest.raises(InputError, match=rf"{name}: .*truncated"):
            load_scene(tmp_path / name)


def make_png_with_header_size(side):
    """Returns a 1 x 1 PNG whose header declares `side` x `side` pixels."""
    header = b"IHDR" + struct.pack(">II", side, side) + GRAY_PNG[24:29]
    return GRAY_PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + GRAY_PNG[33:]


@pytest.mark.parametrize(
    "image, message",
    [
        (b"\xabKTX 20\xbb\r\n\x1a\n" + bytes(80), "KTX2"),
        (encode_image(np.zeros((4, 4, 3)), "TIFF"), "not PNG, JPEG or WebP"),
        (encode_image(np.random.default_rng(0).integers(256, size=(64, 64, 3)))[:2000], "truncated"),
        (make_png_with_header_size(10_000), "100,000,000 pixels"),
        (make_png_with_header_size(60_000), "over 67,108,864 pixels"),
    ],
    ids=["ktx2", "tiff", "cut", "large", "huge"],
)
def test_import_rejects_unreadable_textures(load, image, message):
    with pytest.raises(InputError, match=message):
        load(build_textured_room(image))


@pytest.mark.parametrize(
    "extension, message",
    [
        ("KHR_texture_basisu", "KTX2.*gltf-transform/cli ktxdecompress"),
        ("ACME_holograms", "ACME_holograms"),
    ],
)
def test_unsupported_extension_fails_only_if_required(load, extension, message):
    model = build_furnished_room()
    model.gltf["extensionsUsed"] = [extension]
    assert count_goals(load(model))
    model.gltf["extensionsRequired"] = [extension]
    with pytest.raises(InputError, match=message):
        load(model)


def test_limits_are_checked_before_reading_meshes(load, tmp_path):
    model = build_room()
    add_instanced_node(model, "Chair", np.zeros((50, 3)))
    model["accessors"][1]["count"] = 3 * 100_000  # far past the end of its buffer
    with pytest.raises(InputError, match="triangles, with every instance counted, and the limit is 4,000,000"):
        load(model)
    model["accessors"][1]["count"], model["accessors"][-1]["count"] = 3, 10**6
    with pytest.raises(InputError, match="meshes, with every instance counted, and the limit is 50,000"):
        load(model)
    os.truncate(tmp_path / "room.glb", 2 * 10**9)
    with pytest.raises(InputError, match="2,000,000,000 bytes"):
        load_scene(tmp_path / "room.glb")
    os.truncate(build_room().write(tmp_path / "room.gltf").with_name("the data.bin"), 2 * 10**9)
    with pytest.raises(InputError, match="bytes with its buffers"):
        load_scene(tmp_path / "room.gltf")


@pytest.mark.parametrize(
    "image, use_count, message",
    [
        (make_png_with_header_size(8192), 15, "pixels in its textures"),
        (GRAY_PNG + bytes(2 * 10**6), 501, "bytes of textures"),
    ],
    ids=["pixels", "bytes"],
)
def test_texture_limits_count_every_use(load, image, use_count, message):
    model = build_textured_room(image)
    for wrap in range(use_count):
        texture = model.add("textures", source=0, sampler=model.add("samplers", wrapS=wrap))
        model.add_panel(
            "Picture", model.add("materials", pbrMetallicRoughness={"baseColorTexture": {"index": texture}})
        )
    with pytest.raises(InputError, match=message):
        load(model)


def test_sparse_accessor_limit_is_cumulative(load):
    model = build_room()
    zeros = {"bufferView": model.add_buffer_view(bytes(4))}
    sparse = {"count": 1, "indices": zeros, "values": zeros}
    for _ in range(2):
        points = model.add("accessors", componentType=5121, count=7 * 10**6, type="VEC3", sparse=sparse)
        model.add_node(None, mesh=model.add_mesh([(0, 0, 0)], [(0, 1, 2)], 0, POSITION=points))
    with pytest.raises(InputError, match="14,000,000 or more elements in sparse accessors"):
        load(model)


@pytest.mark.parametrize(
    "item, count, message",
    [("{}", 60_000, "60,000 entries in 'nodes'"), ("{}", 10**6, "JSON objects"), ("0", 5 * 10**6, "JSON values")],
)
def test_import_rejects_oversized_json(tmp_path, item, count, message):
    (tmp_path / "a.gltf").write_text(f'{{"asset": {{"version": "2.0"}}, "nodes": [{",".join([item] * count)}]}}')
    with pytest.raises(InputError, match=message):
        load_scene(tmp_path / "a.gltf")


def test_import_rejects_non_scene_files(load, tmp_path):
    model = build_room()
    model["nodes"][1]["children"] = [0]
    with pytest.raises(InputError, match="its own ancestor"):
        load(model)
    with pytest.raises(InputError, match="no triangles"):
        load(GltfBuilder())
    for name, text, message in [("a.glb", "version https://git-lfs.", "LFS"), ("a.stl", "solid", "not glTF")]:
        (tmp_path / name).write_text(text)
        with pytest.raises(InputError, match=message):
            load_scene(tmp_path / name)


def iterate_fields(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from iterate_fields(item)


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.sampled_from([None, -1, 0, 1, 7, 10**30, 1e300, 0.5, "", "x", [], {}, [0], math.nan]))
def test_corrupt_field_loads_or_raises_input_error(tmp_path_factory, field_index, value):
    model = build_textured_room(GRAY_PNG)
    model.add_light((0, 2, 0), type="spot")
    add_instanced_node(model, "Chair", [(2, 0, 2)])
    model.gltf = json.loads(json.dumps(model.gltf))
    fields = list(iterate_fields(model.gltf))
    table, key = fields[field_index % len(fields)]
    table[key] = copy.copy(value)
    try:
        scene = load_scene(model.write(tmp_path_factory.getbasetemp() / "damaged.glb"), SceneSettings(baked_light=True))
    except InputError as error:
        assert "damaged.glb" in str(error)
    else:
        assert np.isfinite(scene.mesh.vertices).all() and np.isfinite(scene.mesh.uv).all()


@given(st.integers(0, 999))
def test_subdivision_preserves_area_and_volume(seed):
    solid = trimesh.convex.convex_hull(np.random.default_rng(seed).uniform(0, 1, (9, 3)))
    mesh = compute_smooth_normals(Mesh(solid.vertices, solid.vertices, solid.vertices[:, :2], solid.faces))
    refined = sort_by_morton_code(subdivide_mesh(mesh, 0.2))
    actual = trimesh.Trimesh(refined.vertices, refined.faces)
    assert (actual.area, actual.volume) == pytest.approx((solid.area, solid.volume), rel=1e-4)
    assert np.median(actual.edges_unique_length) <= 0.2 and actual.edges_unique_length.max() <= 0.6
    assert np.allclose(refined.uv, refined.vertices[:, :2], atol=1e-5)


def test_smooth_normals_preserve_sharp_edges():
    ball, box = (
        compute_smooth_normals(
            Mesh(
                points := shape.triangles.reshape(-1, 3),
                points,
                0 * points[:, :2],
                np.arange(len(points)).reshape(-1, 3),
            )
        )
        for shape in (trimesh.creation.icosphere(2), trimesh.creation.box((1, 1, 0.4)))
    )
    assert len(ball.vertices) == 162 and np.allclose(ball.normals, ball.vertices, atol=0.03)
    assert len(box.vertices) == 24 and np.allclose(np.abs(box.normals).max(axis=1), 1)


def test_scene_command_summarizes_gltf_file(navstress_command, tmp_path):
    model = build_furnished_room()
    model.add_box("Gizmo $x^\x1b[31m", (0.3, 0.3, 0.3), (0, 0, 0))
    model.add_box("Bed", (1.4, 0.5, 2), (4, 0, 0))
    path, plan = model.write(tmp_path / "den.glb"), tmp_path / "plan.png"
    status, stdout, _ = navstress_command("scene", path, "--format=json", "--set=world.up=y", "--out", plan)
    summary = json.loads(stdout)
    assert status == 0 and plan.read_bytes().startswith(b"\x89PNG") and summary["unlabelled"] == ["Gizmo $x^\x1b[31m"]
    assert summary["objects"] == {
        "bed": 1,
        "ceiling": 1,
        "chair": 1,
        "floor": 1,
        "sofa": 1,
        "stand": 1,
        "tv": 1,
        "wall": 4,
    }
    assert [goal["name"] for goal in summary["goals"] if not goal["reachable"]] == ["Bed"]
    _, stdout, _ = navstress_command("scene", path, "--out", tmp_path)
    assert "Not labelled: Gizmo" in stdout and "\x1b" not in stdout and (tmp_path / "den-plan.png").exists()
    status, _, error = navstress_command("scene", path, "--set=unit=cm")
    assert status == 2 and "units" in error


def test_scene_command_accepts_procedural_scene(tmp_path):
    summary = navstress.scene("test-3", out=tmp_path)
    assert summary.objects == Counter(item.category for item in generate_scene("test-3").objects)
    assert all(summary.rooms.values())


@pytest.mark.skipif(not APARTMENT_PATH.exists(), reason="NAVSTRESS_EXTERNAL_DATA has no flat.glb")
def test_real_apartment_has_expected_goals(tmp_path):
    summary = navstress.scene(APARTMENT_PATH, out=tmp_path)
    expected = {"sofa": 1, "tv": 1, "bed": 1, "toilet": 1, "plant": 2, "chair": 4}
    assert Counter(goal.category for goal in summary.goals if goal.reachable) == expected
    assert {category: summary.objects[category] for category in GOAL_CATEGORIES} == expected


def test_scene_example_lists_goals(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(REPOSITORY_ROOT / "examples" / "my_scene.py"), run_name="__main__")
    assert re.search(r"chair +1 +1 +SM_DiningChair_01.*sofa +1 +1 +Cube\.004", capsys.readouterr().out, re.DOTALL)
