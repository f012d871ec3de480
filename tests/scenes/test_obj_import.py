"""Tests OBJ and MTL import, and the rejection of invalid files."""

import re

import numpy as np
import pytest
import shapely
import trimesh
from hypothesis import given, settings
from hypothesis import strategies as st

from navstress.components.world_spec import WorldSpec
from navstress.core.errors import InputError
from navstress.scenes.importers import SceneSettings, list_scene_files, load_scene, polygons
from navstress.scenes.importers.polygons import triangulate_polygons
from navstress.scenes.importers.wavefront import geometry, importer, statements
from tests.support.gltf_models import encode_image
from tests.support.picture_room import (
    BLUE,
    GREEN,
    PICTURE_PNG,
    RED,
    assert_picture_is_upright,
    build_picture_room,
    sample_albedo,
)

# The floor is an L whose fan from the first corner would cover the missing quarter.
ROOM = """mtllib room.mtl
o Floor
v 3 0 1
v 1 0 1
v 1 0 3
v -3 0 3
v -3 0 -3
v 3 0 -3
usemtl paint
f 1 6 5 4 3 2
o Wall
v -3 2.5 -3
v 3 2.5 -3
f 5 6 8 7
o Picture
v 0.5 1.38 0
v -0.5 1.38 0
v -0.5 0.38 0
v 0.5 0.38 0
vt 0 1
vt 1 1
vt 1 0
vt 0 0
vn 0 0 -1
usemtl picture
f 9/1/1 12/4/1 11/3/1 10/2/1
"""
MATERIALS = "newmtl paint\nKd 0.8 0.2 0.1\n\nnewmtl picture\nKd 0 0 0\nmap_Kd picture.png\n"
BAKED = SceneSettings(baked_light=True)
WALL_POINT = (0, 1, -3)


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "scene").mkdir()
    (tmp_path / "scene" / "picture.png").write_bytes(PICTURE_PNG)
    return tmp_path / "scene"


@pytest.fixture
def load(directory):
    def load_text(text=ROOM, materials=MATERIALS, scene_settings=BAKED):
        (directory / "room.obj").write_bytes(text.encode(errors="surrogateescape"))
        (directory / "room.mtl").write_bytes(materials.encode())
        return load_scene(directory / "room.obj", scene_settings)

    return load_text


def test_trimesh_export_matches_gltf(tmp_path):
    glb_path = build_picture_room().write(tmp_path / "room.glb")
    trimesh.load_scene(glb_path).export(tmp_path / "room.obj")
    actual, expected = (load_scene(path, BAKED).mesh for path in (tmp_path / "room.obj", glb_path))
    for measure in (lambda mesh: mesh.area, lambda mesh: mesh.centroid):
        assert measure(trimesh.Trimesh(actual.vertices, actual.faces)) == pytest.approx(
            measure(trimesh.Trimesh(expected.vertices, expected.faces)), abs=1e-4
        )
    assert_picture_is_upright(load_scene(tmp_path / "room.obj", BAKED))


SPELLINGS = {
    "plain": lambda text: text,
    "crlf with bom": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "tabs and indentation": lambda text: text.replace(" ", "\t ").replace("\n", " \n\n  "),
    "comments": lambda text: "# mtllib absent.mtl\n" + re.sub(r"(?m)^(v|vt|f|Kd) .*", r"\g<0> # note", text),
    "continued lines": lambda text: re.sub(r"(?m)^([vf] \S+) ", "\\1 \\\\\n", text),
    "relative indices": lambda text: text.replace("f 5 6 8 7", "f -4 -3 -1 -2").replace("10/2/1", "-3/-3/-1"),
    "normals without uv": lambda text: text.replace("f 5 6 8 7", "f 5//1 6//1 8//1 7//1"),
    "weights": lambda text: re.sub(r"(?m)^vt? .*", r"\g<0> 1.0", text),
    "groups": lambda text: text.replace("\no ", "\ns off\nl 1 2\ng "),
    "names with spaces": lambda text: text.replace("paint", "red paint"),
}


@pytest.mark.parametrize("respell", SPELLINGS.values(), ids=SPELLINGS)
def test_spellings_give_same_scene(load, respell):
    scene = load(respell(ROOM), respell(MATERIALS))
    assert [item.name for item in scene.objects] == ["Floor", "Wall", "Picture"]
    assert trimesh.Trimesh(scene.mesh.vertices, scene.mesh.faces).area == pytest.approx(32 + 15 + 1)
    assert sample_albedo(scene, (1.3, 0, 1.3)) is None
    assert sample_albedo(scene, WALL_POINT) == pytest.approx((0.8, 0.2, 0.1))
    assert_picture_is_upright(scene)


@pytest.mark.parametrize("block_length", [1, 23, 10_000])
@pytest.mark.parametrize("seed", range(4))
def test_interleaved_statements_match_generated_faces(tmp_path, monkeypatch, block_length, seed):
    rng = np.random.default_rng(seed)
    lines, expected, material_name = [], {}, ""
    for face_index, corners in enumerate(rng.random((20, 3, 5)).tolist()):
        if rng.random() < 0.4:
            material_name = f"material {rng.integers(3)}"
            lines.append(f"usemtl {material_name}")
        lines += [f"v {x} \\\n{y} {z}\nvn 0 0 1\nVT {u} {v} # comment" for x, y, z, u, v in corners]
        template = rng.choice(["{0}", "{0}//1", "{0}/{0}", "{0}/{0}/1"])
        indices = np.arange(3) + rng.choice([-3, 3 * face_index + 1])
        lines.append("f " + " ".join(map(template.format, indices)))
        has_uv = template.count("{0}") == 2
        expected.setdefault((material_name, has_uv), []).append([row[: 3 + 2 * has_uv] for row in corners])
    (tmp_path / "faces.obj").write_text("\n".join(lines))
    monkeypatch.setattr(statements, "_BLOCK_LENGTH", block_length)
    actual = {
        (group.material_name, group.has_uv): np.hstack([vertices, uv] if group.has_uv else [vertices])[faces].tolist()
        for group, (vertices, faces, uv, _) in geometry.read_meshes(tmp_path / "faces.obj").items()
    }
    assert list(actual.items()) == list(expected.items())


def test_material_names_in_legacy_code_page_stay_distinct(directory):
    for name, text in (("room.obj", ROOM.replace("o Wall", "o Wall Юг")), ("room.mtl", MATERIALS)):
        (directory / name).write_text(text.replace("paint", "Стена").replace("l picture", "l Холст"), "cp1251")
    scene = load_scene(directory / "room.obj", BAKED)
    assert_picture_is_upright(scene)
    assert (scene.objects[1].name, scene.objects[1].category) == ("Wall \ufffd\ufffd", "wall")


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(4, 12), st.integers(0, 2**32 - 1))
def test_triangles_cover_polygon_with_its_winding(corner_count, seed):
    rng = np.random.default_rng(seed)
    angles = (np.arange(corner_count) + rng.uniform(0, 0.9, corner_count)) * 2 * np.pi / corner_count
    outline = rng.uniform(0.1, 3, (corner_count, 1)) * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    axes = np.linalg.qr(rng.normal(size=(3, 3)))[0][:2]
    triangles = shapely.polygons(outline[triangulate_polygons(outline @ axes, np.arange(corner_count)[None])])
    assert shapely.is_ccw(shapely.get_exterior_ring(triangles)).all()
    assert shapely.area(triangles).sum() == pytest.approx(shapely.Polygon(outline).area, rel=1e-3)


def test_polygon_with_slit_keeps_its_hole():
    outline = np.array([(0, 0), (4, 0), (4, 4), (0, 4), (0, 0), (1, 1), (1, 3), (3, 3), (3, 1), (1, 1)], float)
    corners = triangulate_polygons(np.pad(outline, ((0, 0), (0, 1))), np.arange(10)[None])
    assert shapely.area(shapely.polygons(outline[corners])).sum() == pytest.approx(12)


def format_box(size, bottom_center):
    box = trimesh.creation.box(size).apply_translation(np.add(bottom_center, (0, size[1] / 2, 0)))
    lines = [f"v {x} {y} {z}" for x, y, z in box.vertices] + [f"f {a} {b} {c}" for a, b, c in box.faces - 8]
    return "\n".join([*lines, ""])


def test_objects_and_groups_are_labeled(load):
    chairs = "".join(
        f"o Chair\ng seat\n{format_box((0.5, 0.45, 0.5), (x, 0, -2))}"
        f"g back\n{format_box((0.5, 0.45, 0.1), (x, 0.45, -2))}"
        for x in (-2, 0)
    )
    scene = load(f"{ROOM}usemtl paint\n{chairs}o Scan\ng sofa_1\n{format_box((2, 0.8, 0.9), (-1.5, 0, 2))}")
    heights = sorted((item.category, round(item.bounds[1, 1].item(), 2)) for item in scene.objects)
    assert [pair for pair in heights if pair[0] in ("chair", "sofa")] == [("chair", 0.9), ("chair", 0.9), ("sofa", 0.8)]


@pytest.mark.parametrize("color", ["1 0.502 0", "255 128 0"])
def test_vertex_colors_are_baked_srgb(load, color):
    text = re.sub(r"(?m)^(mtllib|usemtl) .*", "", ROOM).replace("v 3 0 1", "v 3 0 1 # stays without a color")
    scene = load(re.sub(r"(?m)^v [^#\n]*$", rf"\g<0> {color}", text), scene_settings=None)
    assert sample_albedo(scene, WALL_POINT) == pytest.approx((1, 0.216, 0), abs=0.002)
    assert not scene.lights


@pytest.mark.parametrize(
    "old, new, is_baked",
    [("", "", True), ("vt 1 1", "vt 4 4", False), ("# Wall", "o Wall", False), ("7/1", "7", False)],
)
def test_only_one_object_in_atlas_is_baked(load, old, new, is_baked):
    text = re.sub(r"(?m)^o ", "# ", ROOM).replace("usemtl paint", "vt 0 0\nusemtl picture")
    text = re.sub(r"(?m)^f [\d ]+$", lambda face: re.sub(r"\d+", r"\g<0>/1", face[0]), text)
    assert bool(load(text.replace(old, new), scene_settings=None).lights) != is_baked


def test_georeferenced_coordinates_keep_precision(load):
    text = re.sub(r"(?m)^v (\S+)", lambda match: f"v {float(match[1]) * 1.01 + 5_400_000}", ROOM)
    assert np.ptp(load(text).objects[2].bounds[:, 0]) == pytest.approx(1.01, abs=1e-3)


@pytest.mark.parametrize(
    "statements, is_visible",
    [("d 1", True), ("d 0.1", False), ("Tr 0.9", False), ("Tr 1", True), ("d 1\nTr 0.9", True)],
)
def test_opacity_statements(load, statements, is_visible):
    scene = load(materials=f"{MATERIALS}{statements}\n")
    assert (sample_albedo(scene, (0.25, 1.13, 0)) is not None) == is_visible


def test_opacity_map_cuts_holes(load, directory):
    (directory / "mask.tga").write_bytes(encode_image(np.tile(np.repeat([255, 0], 8), (16, 1)), "TGA"))
    scene = load(materials=f"{MATERIALS}map_d mask.tga\n")
    assert sample_albedo(scene, (0.25, 1.13, 0)) == pytest.approx(RED, abs=0.03)
    assert sample_albedo(scene, (-0.25, 1.13, 0)) is None


@pytest.mark.parametrize(
    "options, color",
    [("-bm 1 -blendu on", RED), ("-o 0.5", GREEN), ("-s 1 0.4 1", BLUE), ("-o 0.5 0.5 -s 1 0.4", GREEN)],
)
def test_texture_options(load, options, color):
    scene = load(materials=MATERIALS.replace("map_Kd", f"map_Kd {options}"))
    assert sample_albedo(scene, (0.25, 1.13, 0)) == pytest.approx(color, abs=0.03)


def test_back_of_face_lies_behind_its_front(load):
    scene = load(f"{ROOM}o Back\nusemtl paint\nf 10 11 12 9\n")
    depths = {item.name: item.bounds[:, 2].mean() for item in scene.objects}
    assert depths["Picture"] < 0 < depths["Back"]


def test_undefined_material_gets_note(load):
    assert any("'paint'" in note for note in load(materials=MATERIALS.replace("paint", "other")).notes)


@pytest.mark.parametrize("name", ["maps\\100%25 é.png", '"maps/100%25 é.png"', "C:\\Users\\me\\picture.png"])
def test_texture_names_are_resolved(load, directory, name):
    (directory / "maps").mkdir()
    (directory / "maps" / "100%25 é.png").write_bytes(PICTURE_PNG)
    assert_picture_is_upright(load(materials=MATERIALS.replace("picture.png", name)))


def test_side_files_are_run_inputs(load, directory):
    (directory / "more").mkdir()
    (directory / "more" / "extra.mtl").write_text("newmtl paint\nmap_Kd wall.png\nnewmtl unused\nmap_Kd absent.png")
    (directory / "more" / "wall.png").write_bytes(PICTURE_PNG)
    load(ROOM.replace("room.mtl", "more/extra.mtl room.mtl"))
    files = list_scene_files(directory / "room.obj")
    assert [path.name for path in files] == ["room.obj", "extra.mtl", "room.mtl", "wall.png", "picture.png"]
    world, fingerprints = WorldSpec(str(files[0])), set()
    for path in files:
        path.write_bytes(path.read_bytes() + b"\n")
        fingerprints.add(world.compute_fingerprint(None, None)["world"])
    assert len(fingerprints) == len(files)


@pytest.mark.parametrize("replaced_name", ["room.mtl", "picture.png"])
@pytest.mark.parametrize(
    "name, message",
    [
        ("absent", "'absent' is missing"),
        ("../outside", "outside its directory"),
        ("..\\outside", "outside its directory"),
        ("link", "outside its directory"),
        ("{}/outside", "absolute path"),
        ("file://{}/outside", "URL"),
        ("a\0", "not the name of a file"),
    ],
)
def test_paths_outside_directory_are_rejected(load, directory, tmp_path, replaced_name, name, message):
    (tmp_path / "outside").write_bytes(PICTURE_PNG)
    (directory / "link").symlink_to(tmp_path / "outside")
    with pytest.raises(InputError, match=message):
        load(*(text.replace(replaced_name, name.format(tmp_path)) for text in (ROOM, MATERIALS)))


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("f 5 6 8 7", "f 5 6 80", "face '5 6 80' has an invalid index"),
        ("map_Kd ", "map_Kd -s 1e300 1 ", "exceed the range of float32"),
        ("f 5 6 8 7", "f 5 6 9", "face '5 6 9' has an invalid index. The file has 8 vertices and 0 texture"),
        ("f 5 6 8 7", "f 5 6 7.5", "face '5 6 7.5' has an invalid index"),
        ("f 5 6 8 7", "f 5 6 " + "9" * 30, "invalid index"),
        ("f 5 6 8 7", "f 5 6 \udce9", "invalid index"),
        ("vt 1 1", "vt 1 \udce9", "not a decimal number"),
        ("f 5 6 8 7", "f 0 1 2", "invalid index"),
        ("f 5 6 8 7", "f 5/9 6/9 7/9", "invalid index"),
        ("f 5 6 8 7", "f 5 6 -9", "invalid index"),
        ("v 3 2.5 -3", "v 3 2,5 -3", "'v 3 2,5 -3' holds a value that is not a decimal number"),
        ("v 3 2.5 -3", "v 3 nan -3", "not a decimal number"),
        ("v 3 2.5 -3", "v 3 1e999 -3", "not finite"),
        ("v 3 2.5 -3", "v 3 2.5", "fewer than 3 coordinates"),
        ("\nf ", "\np ", "point cloud: it has 12 vertices and no faces"),
        ("o Wall", "o " + "x" * 2_000_000, "characters in one statement"),
        ("Kd 0.8", "Kd 0,8", "material 'paint' has '0,8 0.2 0.1'"),
        ("mtllib", "version https://git-lfs", "Git LFS"),
    ],
    ids=lambda value: value[:16],
)
def test_invalid_text_is_rejected(load, old, new, message):
    with pytest.raises(InputError, match=message):
        load(ROOM.replace(old, new), MATERIALS.replace(old, new))


@pytest.mark.parametrize(
    "module, name, limit, message",
    [
        (geometry, "MAX_TRIANGLES", 7, "8 or more triangles"),
        (polygons, "_MAX_CONCAVE_CORNERS", 5, "6 corners in one concave face"),
        (geometry, "MAX_NODES", 2, "groups of faces"),
        (importer, "MAX_BYTES", len(ROOM) + len(MATERIALS), "with its materials and textures"),
        (importer, "MAX_LIBRARY_BYTES", 10, "bytes of MTL files"),
    ],
)
def test_size_limits(load, monkeypatch, module, name, limit, message):
    monkeypatch.setattr(module, name, limit)
    with pytest.raises(InputError, match=message):
        load()


@pytest.mark.parametrize("keyword", ["map_Kd", "map_d"])
def test_oversized_texture_is_not_decoded(load, directory, keyword):
    header = bytearray(encode_image([[0]], "TGA"))
    header[12:16] = (9000).to_bytes(2, "little") * 2
    (directory / "large.tga").write_bytes(header)
    with pytest.raises(InputError, match="81,000,000 pixels"):
        load(materials=f"{MATERIALS}{keyword} large.tga\n")
