"""Tests Draco, meshopt and KTX2 on files from the real encoders."""

import json
import shutil
import struct

import DracoPy
import numpy as np
import pytest

from navstress.core.errors import InputError
from navstress.scenes.importers import SceneSettings, list_scene_files, load_scene
from navstress.scenes.importers.gltf import compression
from tests.support.gltf_models import build_room
from tests.support.paths import DATA_DIRECTORY
from tests.support.picture_room import assert_picture_is_upright, build_picture_room, sample_albedo

ENCODED_DIRECTORY = DATA_DIRECTORY / "encoded_scenes"
BAKED = SceneSettings(baked_light=True)


def list_object_bounds(scene):
    return sorted((item.category, *item.bounds.astype(float).round(2).ravel().tolist()) for item in scene.objects)


@pytest.mark.parametrize("name", ["draco.glb", "meshopt_ext.glb", "meshopt_khr.glb", "meshopt_fallback.gltf"])
def test_compressed_file_matches_original(tmp_path, name):
    original = load_scene(build_picture_room().write(tmp_path / "room.glb"), BAKED)
    scene = load_scene(ENCODED_DIRECTORY / name, BAKED)
    assert list_object_bounds(scene) == list_object_bounds(original)
    assert len(scene.mesh.faces) == len(original.mesh.faces)
    assert_picture_is_upright(scene)
    assert sample_albedo(scene, (0.1, 1, 1)) == pytest.approx((0.8, 0.2, 0.1), abs=0.02)


def test_meshopt_fallback_is_not_an_input():
    files = list_scene_files(ENCODED_DIRECTORY / "meshopt_fallback.gltf")
    assert [path.name for path in files] == ["meshopt_fallback.gltf", "meshopt_fallback.bin"]


def test_ktx2_refusal_names_converter():
    with pytest.raises(InputError, match=r"KTX-Software.*`npx @gltf-transform/cli ktxdecompress INPUT\.glb OUTPUT"):
        load_scene(ENCODED_DIRECTORY / "ktx2.glb")


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"count": 10**9}, "bytes of decoded meshopt data, and the limit"),
        ({"count": 10**6}, "meshopt data is truncated or corrupt"),
        ({"byteLength": 5}, "meshopt data is truncated or corrupt"),
        ({"byteStride": 7}, "meshopt data is truncated or corrupt"),
        ({"byteOffset": 10**6}, "is truncated"),
        ({"buffer": 1}, "fallback buffer"),
        ({"mode": "POINTS"}, "not valid glTF"),
    ],
)
def test_invalid_meshopt_view_is_rejected(tmp_path, changes, message):
    shutil.copy(ENCODED_DIRECTORY / "meshopt_fallback.bin", tmp_path)
    gltf = json.loads((ENCODED_DIRECTORY / "meshopt_fallback.gltf").read_text())
    for view in gltf["bufferViews"]:
        view.get("extensions", {}).get("EXT_meshopt_compression", {}).update(changes)
    (tmp_path / "room.gltf").write_text(json.dumps(gltf))
    with pytest.raises(InputError, match=message):
        load_scene(tmp_path / "room.gltf", BAKED)


def write_draco_room(path, stream, attribute_id=0):
    """Writes a room with a primitive whose accessors declare one triangle."""
    model = build_room()
    extension = {"bufferView": model.add_buffer_view(stream), "attributes": {"POSITION": attribute_id}}
    primitive = {
        "attributes": {"POSITION": model.add("accessors", componentType=5126, count=3, type="VEC3")},
        "indices": model.add("accessors", componentType=5125, count=3, type="SCALAR"),
        "extensions": {"KHR_draco_mesh_compression": extension},
    }
    model.add_node("Statue", mesh=model.add("meshes", primitives=[primitive]))
    return model.write(path)


def encode_triangles(count, **options):
    return DracoPy.encode(
        np.random.default_rng(0).random((3 * count, 3)), np.arange(3 * count).reshape(-1, 3), **options
    )


@pytest.mark.parametrize(
    "stream, attribute_id, message",
    [
        (encode_triangles(1)[:20], 0, "Draco data cannot be decoded"),
        (encode_triangles(1), 7, "its Draco data has None"),
        (encode_triangles(50), 0, r"shape \(3, 1\), but its Draco data has \(150, 1\)"),
    ],
    ids=["truncated", "absent attribute", "undeclared triangles"],
)
def test_invalid_draco_stream_is_rejected(tmp_path, stream, attribute_id, message):
    with pytest.raises(InputError, match=message):
        load_scene(write_draco_room(tmp_path / "room.glb", stream, attribute_id), BAKED)


def test_draco_decoder_is_killed_at_memory_limit(tmp_path, monkeypatch):
    """The stream has 27 bytes and declares 30 million points with three floats each."""
    point_cloud_header = b"DRACO\x02\x03\x00\x00\x00\x00" + struct.pack("<I", 30_000_000)
    stream = point_cloud_header + bytes([1, 1, 0, 9, 3, 0, 0, 2, 254, 0, 4, 0])
    monkeypatch.setattr(compression, "MAX_DRACO_MEMORY", 150_000_000)
    with pytest.raises(InputError, match="bytes in memory while its Draco data is decoded"):
        load_scene(write_draco_room(tmp_path / "room.glb", stream), BAKED)


def test_decoded_draco_size_is_limited(tmp_path, monkeypatch):
    stream = encode_triangles(100)
    monkeypatch.setattr(compression, "MAX_BYTES", len(stream))
    with pytest.raises(InputError, match="bytes of decoded Draco data"):
        load_scene(write_draco_room(tmp_path / "room.glb", stream), BAKED)
