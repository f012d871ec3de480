"""Tests PLY import, and the rejection of invalid files."""

import numpy as np
import pytest
import trimesh

from navstress.core.errors import InputError
from navstress.scenes.importers import SceneSettings, list_scene_files, load_scene, ply
from navstress.scenes.importers.binary_ply import read_binary_elements
from tests.support.gltf_models import encode_image
from tests.support.picture_room import PICTURE_PNG, assert_picture_is_upright, build_picture_room, sample_albedo

ORANGE, LINEAR_ORANGE = (255, 128, 0), (1, 0.216, 0)
# An L-shaped floor, a wall and a picture, as in tests/scenes/test_obj_import.py.
VERTICES = [(3, 0, 1), (1, 0, 1), (1, 0, 3), (-3, 0, 3), (-3, 0, -3), (3, 0, -3), (-3, 2.5, -3), (3, 2.5, -3)]
VERTICES += [(0.5, 1.38, 0), (-0.5, 1.38, 0), (-0.5, 0.38, 0), (0.5, 0.38, 0)]
FACES = ["6 0 5 4 3 2 1", "4 4 5 7 6", "4 8 11 10 9"]
WALL_POINT = (0, 1, -3)


def format_room(vertex_properties=(), vertex_values=("",) * 12, face_properties=(), face_values=("",) * 3, textures=()):
    header = ["ply", "format ascii 1.0", *(f"comment TextureFile {name}" for name in textures), "element vertex 12"]
    header += [f"property {text}" for text in ("float x", "float y", "float z", *vertex_properties)]
    header += ["element face 3", *(f"property {text}" for text in ("list uchar int vertex_indices", *face_properties))]
    rows = [f"{x} {y} {z} {values}" for (x, y, z), values in zip(VERTICES, vertex_values, strict=True)]
    rows += [f"{face} {values}" for face, values in zip(FACES, face_values, strict=True)]
    return "\n".join([*header, "end_header", *map(str.strip, rows), ""])


ROOM = format_room(["uchar red", "uchar green", "uchar blue"], ["255 128 0"] * 12)


@pytest.fixture
def load(tmp_path):
    def load_content(content, **options):
        (tmp_path / "room.ply").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_scene(tmp_path / "room.ply", SceneSettings(**options))

    return load_content


@pytest.fixture
def room_mesh(tmp_path):
    mesh = trimesh.load_scene(build_picture_room().write(tmp_path / "room.glb")).to_mesh()
    return trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)


@pytest.mark.parametrize("encoding", ["binary", "ascii"])
@pytest.mark.parametrize("attribute", ["vertex_colors", "face_colors"])
def test_trimesh_export_keeps_geometry_and_colors(load, room_mesh, encoding, attribute):
    setattr(room_mesh.visual, attribute, ORANGE)
    scene = load(room_mesh.export(file_type="ply", encoding=encoding))
    mesh = trimesh.Trimesh(scene.mesh.vertices, scene.mesh.faces)
    assert (mesh.area, *mesh.centroid) == pytest.approx((room_mesh.area, *room_mesh.centroid), abs=1e-4)
    assert sample_albedo(scene, (0, 1, -2)) == pytest.approx(LINEAR_ORANGE, abs=0.002)
    assert not scene.lights


def test_uncolored_mesh_is_lit(load):
    assert load(format_room()).lights


def test_big_endian_quads_with_double_coordinates(load):
    header = "ply\nformat binary_big_endian 1.0\nelement vertex 12\n"
    header += "".join(f"property double {axis}\n" for axis in "xyz")
    header += "element face 3\nproperty list uint8 uint32 vertex_index\nproperty int segment_id\nend_header\n"
    quads = [(0, 5, 4, 3), (4, 5, 7, 6), (8, 11, 10, 9)]
    faces = np.array([(4, quad, 7) for quad in quads], "u1, (4,)>u4, >i4")
    mesh = load(header.encode() + np.array(VERTICES, ">f8").tobytes() + faces.tobytes(), baked_light=True).mesh
    assert trimesh.Trimesh(mesh.vertices, mesh.faces).area == pytest.approx(30 + 15 + 1)


SPELLINGS = {
    "plain": ROOM,
    "crlf with bom": "\ufeff" + ROOM.replace("\n", "\r\n"),
    "cr": ROOM.replace("\n", "\r"),
    "tabs and blank lines": ROOM.replace(" ", "\t").replace("\n", " \n\n"),
    "comments": ROOM.replace("ply\n", "ply\ncomment é ends at end_header\nobj_info element\n"),
    "float colors": ROOM.replace("255 128 0", "1 0.502 0").replace("property uchar", "property float"),
    "16-bit colors": ROOM.replace("255 128 0", "65535 32896 0").replace("property uchar", "property ushort"),
    "diffuse colors": ROOM.replace("property uchar ", "property uchar diffuse_"),
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_spellings_give_same_scene(load, text):
    scene = load(text)
    assert trimesh.Trimesh(scene.mesh.vertices, scene.mesh.faces).area == pytest.approx(32 + 15 + 1)
    assert sample_albedo(scene, WALL_POINT) == pytest.approx(LINEAR_ORANGE, abs=0.002)


def test_face_colors_follow_their_polygons(load):
    scene = load(
        format_room(
            face_properties=["uchar red", "uchar green", "uchar blue"], face_values=["255 0 0", "0 255 0", "0 0 255"]
        )
    )
    albedos = [sample_albedo(scene, point) for point in [(0, 0, 2), WALL_POINT, (0, 1, 0)]]
    assert albedos == pytest.approx(np.eye(3), abs=1e-3)


def test_vertex_texture_coordinates(load, tmp_path):
    (tmp_path / "a picture.png").write_bytes(PICTURE_PNG)
    uv = ["0 0"] * 8 + ["0 1", "1 1", "1 0", "0 0"]
    assert_picture_is_upright(load(format_room(["float s", "float t"], uv, textures=["a picture.png"])))


def test_meshlab_textures(load, tmp_path):
    (tmp_path / "orange.png").write_bytes(encode_image([[ORANGE]]))
    (tmp_path / "picture.png").write_bytes(PICTURE_PNG)
    text = format_room(
        face_properties=["list uchar float texcoord", "int texnumber"],
        face_values=["12" + " 0" * 13, "8" + " 0" * 9, "8 0 1 0 0 1 0 1 1 1"],
        textures=["orange.png", "picture.png"],
    )
    scene = load(text)
    assert_picture_is_upright(scene)
    assert sample_albedo(scene, WALL_POINT) == pytest.approx(LINEAR_ORANGE, abs=0.002)
    assert [path.name for path in list_scene_files(tmp_path / "room.ply")] == ["room.ply", "orange.png", "picture.png"]


def test_point_cloud_is_rejected(load, room_mesh):
    with pytest.raises(InputError, match=f"point cloud: it has {len(room_mesh.vertices)} vertices and no faces"):
        load(trimesh.PointCloud(room_mesh.vertices).export(file_type="ply"))


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_binary_may_end_with_newline(load, room_mesh, ending):
    content = room_mesh.export(file_type="ply")
    np.testing.assert_equal(load(content + ending).mesh.vertices, load(content).mesh.vertices)


def format_binary_room(polygons):
    header = format_room().partition("end_header")[0].replace("ascii", "binary_little_endian")
    header += "element edge 0\nproperty list uchar int vertex_indices\nend_header\n"
    faces = b"".join(bytes([len(polygon)]) + np.array(polygon, "<i4").tobytes() for polygon in polygons)
    return header.encode() + np.array(VERTICES, "<f4").tobytes() + faces


def test_binary_with_mixed_corner_counts_is_rejected(load):
    # The file is as long as one with three quadrilaterals.
    with pytest.raises(InputError, match=r"face lists 'vertex_indices' differ in length \(4 and 3\)"):
        load(format_binary_room([(4, 5, 7, 6), (8, 11, 10), (0, 5, 4, 3, 2)]))


def test_binary_with_surplus_rows_is_rejected(load):
    with pytest.raises(InputError, match="17 bytes after the elements"):
        load(format_binary_room([(4, 5, 7, 6)] * 4))


def test_final_data_byte_may_equal_newline():
    header_lines = ["format binary_big_endian 1.0", "element face 1", "property list uchar ushort vertex_indices"]
    for ending in (b"", b"\n"):
        elements = read_binary_elements(header_lines, bytes([3, 0, 8, 0, 9, 0, 10]) + ending)
        assert elements["face"]["data"]["vertex_indices"]["f1"].tolist() == [[8, 9, 10]]


def test_truncated_binary_is_rejected(load, room_mesh):
    with pytest.raises(InputError, match="truncated"):
        load(room_mesh.export(file_type="ply")[:-20])


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("end_header", "", "not PLY"),
        ("ascii", "zip", "'format zip 1.0'"),
        ("face 3", "face 0", "point cloud"),
        ("face 3", "face 5000000", "5,000,000 faces, and the limit"),
        ("vertex 12", "vertex 2000000000", "other elements, and the limit"),
        ("element face", "element tristrips", "triangle strips"),
        ("4 8 11 10 9\n", "", "14 lines of data, but its header declares 15"),
        ("4 4 5 7 6", "4 4 5 7 60", "uses vertex 60"),
        ("4 4 5 7 6", "4 4 5 7 -1", "uses vertex -1"),
        ("2.5", "2,5", "not part of a decimal number"),
        ("2.5", "nan", "not finite"),
        ("float x", "float u", "lack x, y and z"),
        ("float x", "complex x", "header line 'property complex x'"),
        ("element vertex", "comment TextureFile ../outside.png\nelement vertex", "outside its directory"),
        ("element vertex", "comment TextureFile /outside.png\nelement vertex", "absolute path"),
    ],
)
def test_invalid_text_is_rejected(load, old, new, message):
    with pytest.raises(InputError, match=message):
        load(ROOM.replace(old, new))


def test_triangle_limit_counts_polygon_corners(load, monkeypatch):
    monkeypatch.setattr(ply, "MAX_TRIANGLES", 7)
    with pytest.raises(InputError, match="8 triangles"):
        load(ROOM)
