"""Converts a PLY mesh to a scene.

Vertex colors, face colors and `TextureFile` textures are read, and count as baked lighting. The faces of a binary file
must have equal corner counts.
"""

import io
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from trimesh.exchange.ply import load_ply

from navstress.core.errors import InputError
from navstress.scenes.importers.binary_ply import PlyElement, read_binary_elements
from navstress.scenes.importers.file_reader import check_file, check_limit, check_total_size, resolve_texture_path
from navstress.scenes.importers.gltf.builder import (
    POINT_CLOUD_REFUSAL,
    DocumentBuilder,
    check_coordinates,
)
from navstress.scenes.importers.gltf.importer import build_double_sided_scene
from navstress.scenes.importers.polygons import triangulate_polygons
from navstress.scenes.importers.settings import MAX_BYTES, MAX_TRIANGLES, SceneSettings
from navstress.scenes.scene import Scene

_MAX_HEADER_BYTES = 100_000
_MAX_ASCII_VALUES = 150_000_000
_HEADER = re.compile(rb"(?:\xef\xbb\xbf)?\s*(ply\s.*?[\r\n])[ \t]*end_header[ \t]*(?:\r\n|\n|\r|\Z)", re.DOTALL)
_FORMAT = r"format\s+(ascii|binary_(little|big)_endian)\s+\S+"
_TYPE = r"(u?(char|short|int(8|16|32|64)?)|float(32|64)?|double)"
_DECLARATION = rf"element\s+\S+\s+\d{{1,18}}|property\s+(list\s+{_TYPE}\s+)?{_TYPE}\s+\S+"
_COLOR_PROPERTIES = (("red", "green", "blue"), ("diffuse_red", "diffuse_green", "diffuse_blue"), ("r", "g", "b"))
_UV_PROPERTIES = (("texture_u", "texture_v"), ("u", "v"), ("s", "t"))


class _Triangles(NamedTuple):
    """Arrays for `DocumentBuilder.add_primitive`, and the index of each triangle's texture."""

    vertices: np.ndarray
    faces: np.ndarray
    colors: np.ndarray | None
    uv: np.ndarray | None
    texture_indices: np.ndarray


def _get_property(element: PlyElement, *names: str) -> np.ndarray | None:
    """Returns the first of the properties `names` that exists, as (N, K), or as N arrays if their lengths differ."""
    for name in filter(element["properties"].__contains__, names):
        values = element["data"][name]
        values = values["f1"] if values.dtype.names else values  # A binary list has the fields (length, items).
        return values if values.dtype == object else values.reshape(element["length"], -1)
    return None


def _stack_properties(element: PlyElement, alternatives: tuple[tuple[str, ...], ...]) -> np.ndarray | None:
    """Returns the columns of the first tuple of scalar properties that `element` has."""
    for names in alternatives:
        if element["properties"].keys() >= set(names):
            return np.column_stack([element["data"][name].reshape(element["length"]) for name in names])
    return None


def _read_colors(element: PlyElement) -> np.ndarray | None:
    """Returns colors in 0..1. Integers and floats alike come in 0..255, but 16-bit integers can use their range."""
    colors = _stack_properties(element, _COLOR_PROPERTIES)
    if colors is None:
        return None
    if colors.dtype.kind == "f" and colors.max() <= 2:
        return colors
    return colors / np.float32(255 if colors.max() <= 255 else 65535)


def _select_rows(lists: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return np.stack(list(lists[indices])) if lists.ndim == 1 else lists[indices]


def _triangulate_faces(
    vertices: np.ndarray, polygons: np.ndarray, uv_lists: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Returns vertex indices (T, 3), the face of each triangle (T,), and the corners' texture coordinates (3 T, 2)."""
    counts = np.fromiter(map(len, polygons), int) if polygons.ndim == 1 else np.full(len(polygons), polygons.shape[1])
    check_limit((counts - 2).clip(0).sum(), MAX_TRIANGLES, "triangles")
    if counts.max() < 3:
        raise InputError("none of its faces has 3 or more corners.")
    faces, face_indices, corner_uv = [], [], []
    for count in np.unique(counts[counts >= 3]):
        indices = np.flatnonzero(counts == count)
        group = _select_rows(polygons, indices).astype(np.int64)
        invalid_indices = group[(group < 0) | (group >= len(vertices))]
        if len(invalid_indices):
            raise InputError(f"a face uses vertex {invalid_indices[0]}, but it has {len(vertices):,} vertices.")
        corners = triangulate_polygons(vertices, group)
        faces.append(group.ravel()[corners])
        face_indices.append(indices[corners[:, 0] // count])
        if uv_lists is not None:
            corner_uv.append(_select_rows(uv_lists, indices).reshape(group.size, 2)[corners.ravel()])
    return np.concatenate(faces), np.concatenate(face_indices), np.concatenate(corner_uv) if corner_uv else None


class PlyImporter:
    """Importer for .ply meshes. Colors and textures count as baked lighting, because such files are scans.

    The constructor reads only the header.

    Args:
        path: Scene file.
        settings: Import settings.

    Attributes:
        files: The scene file and its textures.
    """

    def __init__(self, path: Path, settings: SceneSettings) -> None:
        self._path, self._settings = path, settings
        check_file(path, MAX_BYTES)
        with path.open("rb") as file:
            header = _HEADER.match(file.read(_MAX_HEADER_BYTES))
        if not header:
            raise InputError("it is not PLY: it does not start with a header from 'ply' to 'end_header'.")
        self._body_offset = header.end()
        lines = [line.strip() for line in header[1].decode(errors="replace").splitlines()]
        self._header_lines = [line for line in lines if line.startswith(("format", "element", "property"))]
        for index, line in enumerate(self._header_lines):
            if not re.fullmatch(_DECLARATION if index else _FORMAT, line):
                raise InputError(f"its header line {line[:80]!r} is not valid PLY.")
        text = "\n".join(lines)
        counts = {name: int(count) for name, count in re.findall(r"(?m)^element\s+(\S+)\s+(\d+)$", text)}
        if "tristrips" in counts:
            raise InputError("its faces are triangle strips. Save it again with MeshLab, which writes a face list.")
        if not counts.get("face") or not counts.get("vertex"):
            is_point_cloud = counts.get("vertex")
            raise InputError(POINT_CLOUD_REFUSAL.format(counts["vertex"]) if is_point_cloud else "it has no vertices.")
        check_limit(counts["face"], MAX_TRIANGLES, "faces")
        self._row_count = sum(counts.values())
        check_limit(self._row_count, 4 * MAX_TRIANGLES, "vertices, faces and other elements")
        texture_names = re.findall(r"(?im)^comment\s+TextureFile\s+(.+)$", text)
        self._textures = [resolve_texture_path(name, path.parent, path.parent) for name in texture_names]
        self.files = list(dict.fromkeys([path, *self._textures]))
        check_total_size(self.files, MAX_BYTES, "with its textures")

    def _normalize_ascii(self, body: bytes) -> bytes:
        """Returns one line per element. trimesh ignores missing lines, and its memory grows with the line count."""
        body = body.replace(b"\r\n", b"\n").replace(b"\r", b"\n").replace(b"\t", b" ").strip()
        if body.translate(None, b"0123456789+-.eEnNaAiIfF \n"):
            raise InputError("its ASCII data holds characters that are not part of a decimal number.")
        check_limit(body.count(b" ") + body.count(b"\n"), _MAX_ASCII_VALUES, "ASCII values")
        if body.count(b"\n") <= 3 * self._row_count:
            body = re.sub(rb"\n\s*\n", b"\n", body)
        line_count = body.count(b"\n") + 1
        if line_count != self._row_count:
            raise InputError(f"it has {line_count:,} lines of data, but its header declares {self._row_count:,}.")
        return body

    def _read_elements(self) -> dict[str, PlyElement]:
        with self._path.open("rb") as file:
            file.seek(self._body_offset)
            body = file.read()
        if "binary" in self._header_lines[0]:
            return read_binary_elements(self._header_lines, body)
        # Without an element named `vertex`, trimesh only parses. Its triangulation is wrong for concave faces.
        header = re.sub(r"(?m)^element\s+vertex\b", "element _vertex", "\n".join(self._header_lines))
        content = io.BytesIO(f"ply\n{header}\nend_header\n".encode() + self._normalize_ascii(body))
        del body
        elements = load_ply(content, skip_materials=True)["metadata"]["_ply_raw"]
        return elements | {"vertex": elements["_vertex"]}

    def _read_triangles(self) -> _Triangles:
        """Reads the elements. Vertices are unshared if faces have their own colors or texture coordinates."""
        elements = self._read_elements()
        vertex, face = elements["vertex"], elements["face"]
        vertices = _stack_properties(vertex, (("x", "y", "z"),))
        polygons = _get_property(face, "vertex_indices", "vertex_index")
        if vertices is None or polygons is None:
            raise InputError(
                "its vertices lack x, y and z, or its faces lack vertex_indices. Their properties are "
                f"{list(vertex['properties'])} and {list(face['properties'])}."
            )
        check_coordinates(vertices)
        uv = _stack_properties(vertex, _UV_PROPERTIES) if self._textures else None
        uv_lists = _get_property(face, "texcoord") if self._textures else None
        faces, face_indices, corner_uv = _triangulate_faces(vertices, polygons, uv_lists)
        numbers = _get_property(face, "texnumber")
        texture_indices = np.zeros(len(faces), int) if numbers is None else numbers[face_indices, 0]
        unshared_faces = np.arange(faces.size).reshape(-1, 3)
        if corner_uv is not None:
            return _Triangles(vertices[faces.ravel()], unshared_faces, None, corner_uv, texture_indices)
        if uv is not None:
            return _Triangles(vertices, faces, None, uv, texture_indices)
        colors, face_colors = _read_colors(vertex), _read_colors(face)
        if face_colors is not None and (colors is None or (colors == colors[0]).all()):
            corner_colors = face_colors[face_indices.repeat(3)]
            return _Triangles(vertices[faces.ravel()], unshared_faces, corner_colors, None, texture_indices)
        return _Triangles(vertices, faces, colors, None, texture_indices)

    def _convert_geometry(self, builder: DocumentBuilder) -> None:
        try:
            vertices, faces, colors, uv, texture_indices = self._read_triangles()
        except (ValueError, IndexError, KeyError, TypeError, OverflowError) as error:
            raise InputError(
                f"its PLY data is truncated or does not match its header ({type(error).__name__}: {error})."
            ) from None
        if uv is None:
            material = builder.add_untextured_material(has_colors=colors is not None)
            builder.add_mesh_node(None, [builder.add_primitive(vertices, faces, material, None, colors)])
            return
        primitives = []
        for index in np.unique(texture_indices):
            if not 0 <= index < len(self._textures):
                raise InputError(f"a face has texnumber {index}, but its header names {len(self._textures)} textures.")
            texture = builder.add_entry("textures", source=builder.add_image(self._textures[int(index)]))
            material = builder.add_material({"baseColorTexture": {"index": texture}}, is_unlit=True)
            used, local_faces = np.unique(faces[texture_indices == index], return_inverse=True)
            primitives.append(builder.add_primitive(vertices[used], local_faces, material, uv[used], None))
        builder.add_mesh_node(None, primitives)

    def build_scene(self) -> Scene:
        """Reads the geometry and textures and returns the scene, as `GltfImporter.build_scene` does."""
        builder = DocumentBuilder(self._path)
        self._convert_geometry(builder)
        return build_double_sided_scene(builder.build_document(), self._settings)
