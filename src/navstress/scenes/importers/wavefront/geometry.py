"""Reads the geometry of an OBJ file, converting a block of statements at a time with NumPy.

trimesh's OBJ reader is not used because it misreads relative indices, tabs, indented statements and concave polygons
without an error, and its time grows with the product of the object count and the vertex count.
"""

import itertools
import re
from collections import defaultdict
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from navstress.core.errors import InputError
from navstress.scenes.importers.file_reader import check_limit
from navstress.scenes.importers.gltf.builder import POINT_CLOUD_REFUSAL, check_coordinates
from navstress.scenes.importers.polygons import triangulate_polygons
from navstress.scenes.importers.settings import MAX_BYTES, MAX_NODES, MAX_TRIANGLES
from navstress.scenes.importers.wavefront.statements import read_statement_blocks

_DECIMAL_NUMBER = re.compile(r"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?", re.ASCII)

type _Context = tuple[int, str, str, str]
"""The first four fields of a `FaceGroup`."""


class FaceGroup(NamedTuple):
    """Faces that become one primitive.

    Attributes:
        object_index: Number of `o` statements before the faces.
        object_name: Argument of the last `o` statement.
        group_name: Argument of the last `g` statement in the object.
        material_name: Argument of the last `usemtl` statement.
        corner_count: Corners of each face.
        has_uv: Whether the corners have texture coordinates.
    """

    object_index: int
    object_name: str
    group_name: str
    material_name: str
    corner_count: int
    has_uv: bool


class ObjMesh(NamedTuple):
    """Triangles of a face group, in the shapes that `DocumentBuilder.add_primitive` takes."""

    vertices: np.ndarray
    faces: np.ndarray
    uv: np.ndarray | None
    colors: np.ndarray | None


def _remove_comments(lines: list[str]) -> list[str]:
    return [line.partition("#")[0] for line in lines] if "#" in "".join(lines) else lines


def _count_words(lines: list[str]) -> np.ndarray:
    return np.fromiter(map(len, map(str.split, lines)), int, len(lines))


def _check_numbers(keyword: str, lines: list[str], column_count: int) -> None:
    for words in (line.split()[:column_count] for line in lines):
        if not all(map(_DECIMAL_NUMBER.fullmatch, words)):
            statement = " ".join([keyword, *words])
            raise InputError(f"its statement {statement[:80]!r} holds a value that is not a decimal number.")


def _parse_numbers(keyword: str, lines: list[str], column_count: int) -> np.ndarray:
    """Returns the first `column_count` values of each of `lines`, the arguments of `keyword` statements."""
    if not lines:
        return np.zeros((0, column_count))
    try:
        values = np.loadtxt(lines, usecols=range(column_count), ndmin=2)
    except ValueError:
        _check_numbers(keyword, lines, column_count)
        raise
    if not np.isfinite(values).all():
        _check_numbers(keyword, lines, column_count)
    return values


def _resolve_indices(words: np.ndarray, defined_counts: np.ndarray) -> np.ndarray:
    """Converts one-based and relative indices to zero-based ones.

    Raises:
        ValueError: If an index is not an integer, or is not among the `defined_counts` elements before its face.
        OverflowError: If an index exceeds 64 bits.
    """
    indices = words.astype(np.int64)
    indices += np.where(indices > 0, -1, defined_counts)
    if ((indices < 0) | (indices >= defined_counts)).any():
        raise ValueError("index out of range")
    return indices


def _parse_faces(lines: list[str], corner_counts: np.ndarray, defined_counts: np.ndarray) -> np.ndarray:
    """Parses the arguments of `f` statements.

    Args:
        lines: Arguments of F faces, without comments.
        corner_counts: Corners of each face, shape (F,), with the sum C.
        defined_counts: Vertices and texture coordinates before each face, shape (F, 2).

    Returns:
        The vertex and texture indices of each corner, shape (C, 2). If a corner lacks the latter, it is -1 for all the
        corners of that face.

    Raises:
        InputError: If an index is invalid. The message quotes the first such face.
    """
    slash = np.array("/", np.dtypes.StringDType())
    text = " ".join(lines).encode(errors="replace").decode()  # NumPy's strings cannot hold surrogates.
    vertex_words, _, suffixes = np.strings.partition(np.array(text.split(), slash.dtype), slash)
    uv_words = np.strings.partition(suffixes, slash)[0]
    has_uv = np.logical_and.reduceat(uv_words != "", corner_counts.cumsum() - corner_counts).repeat(corner_counts)
    vertex_counts, uv_counts = defined_counts.repeat(corner_counts, axis=0).T
    corners = np.full((len(vertex_words), 2), -1, np.int32)
    try:
        corners[:, 0] = _resolve_indices(vertex_words, vertex_counts)
        corners[has_uv, 1] = _resolve_indices(uv_words[has_uv], uv_counts[has_uv])
    except ValueError, OverflowError:
        if len(lines) > 1:  # Bisect to find the face.
            for half in (slice(len(lines) // 2), slice(len(lines) // 2, None)):
                _parse_faces(lines[half], corner_counts[half], defined_counts[half])
        raise InputError(
            f"its face {lines[0].strip()[:80]!r} has an invalid index. The file has {vertex_counts[0]:,} vertices and "
            f"{uv_counts[0]:,} texture coordinates before it."
        ) from None
    return corners


class _GeometryParser:
    """Accumulates the arrays of an OBJ file. Each list has one array per block of statements.

    Attributes:
        vertices: Positions, shape (V, 3).
        colors: Vertex colors, shape (V, 3), which are white by default.
        has_colors: Whether any vertex has a color.
        uv: Texture coordinates, shape (T, 2).
        polygons: Vertex and texture indices of each group, shape (F, corner_count, 2), in the order of the file.
    """

    def __init__(self) -> None:
        self.vertices, self.colors, self.uv = [np.zeros((0, 3))], [np.zeros((0, 3))], [np.zeros((0, 2))]
        self.has_colors = False
        self.polygons: dict[FaceGroup, list[np.ndarray]] = defaultdict(list)
        self._context: _Context = 0, "", "", ""
        self._defined_counts = np.zeros(2, int)
        self._triangle_count = 0

    def add_block(self, statements: list[tuple[str, str]]) -> None:
        """Parses a block from `read_statement_blocks`."""
        keywords = np.array([keyword.lower() for keyword, _ in statements], "U6")
        lines = np.array([arguments for _, arguments in statements], object)
        is_vertex, is_uv, is_face = (keywords == keyword for keyword in ("v", "vt", "f"))
        is_context = ~(is_vertex | is_uv | is_face)

        self._add_vertices(_remove_comments(lines[is_vertex].tolist()))
        self.uv.append(_parse_numbers("vt", [f"{line} 0 0" for line in _remove_comments(lines[is_uv].tolist())], 2))
        defined_counts = self._defined_counts + np.stack([is_vertex.cumsum(), is_uv.cumsum()], axis=1)
        self._defined_counts = defined_counts[-1]
        check_limit(self._defined_counts.max(), 3 * MAX_TRIANGLES, "or more vertices or texture coordinates")

        contexts, context_indices = self._update_context(keywords[is_context].tolist(), lines[is_context].tolist())
        face_contexts = context_indices[is_context.cumsum()[is_face]]
        self._add_faces(_remove_comments(lines[is_face].tolist()), defined_counts[is_face], contexts, face_contexts)

    def _add_vertices(self, lines: list[str]) -> None:
        value_counts = _count_words(lines)
        if (value_counts < 3).any():
            raise InputError(f"its vertex {lines[value_counts.argmin()].strip()[:80]!r} has fewer than 3 coordinates.")
        colored_indices = np.flatnonzero(value_counts >= 6)
        colors = np.broadcast_to(1.0, (len(lines), 3))
        if len(colored_indices):
            self.has_colors, colors = True, colors.copy()
            colors[colored_indices] = _parse_numbers("v", [lines[index] for index in colored_indices], 6)[:, 3:]
        self.vertices.append(_parse_numbers("v", lines, 3))
        self.colors.append(colors)

    def _update_context(self, keywords: list[str], lines: list[str]) -> tuple[list[_Context], np.ndarray]:
        """Applies N `o`, `g` and `usemtl` statements.

        Returns:
            The unique contexts, and the index of the context after 0 to N statements, shape (N + 1,).
        """
        contexts, indices = {self._context: 0}, [0]
        object_index, object_name, group_name, material_name = self._context
        for keyword, name in zip(keywords, map(str.rstrip, lines), strict=True):
            match keyword:
                case "o":
                    object_index, object_name, group_name = object_index + 1, name, ""
                case "g":
                    group_name = name
                case "usemtl":
                    material_name = name
            self._context = object_index, object_name, group_name, material_name
            indices.append(contexts.setdefault(self._context, len(contexts)))
        return list(contexts), np.array(indices)

    def _add_faces(
        self, lines: list[str], defined_counts: np.ndarray, contexts: list[_Context], context_indices: np.ndarray
    ) -> None:
        """Appends the faces with 3 or more corners to their groups. The arrays have one row for each of `lines`."""
        corner_counts = _count_words(lines)
        is_polygon = corner_counts >= 3
        if not is_polygon.any():
            return
        corner_counts, context_indices = corner_counts[is_polygon], context_indices[is_polygon]
        corners = _parse_faces(list(itertools.compress(lines, is_polygon)), corner_counts, defined_counts[is_polygon])
        self._triangle_count += (corner_counts - 2).sum()
        check_limit(self._triangle_count, MAX_TRIANGLES, "or more triangles")

        starts = corner_counts.cumsum() - corner_counts
        has_uv = corners[starts, 1] >= 0
        keys = (corner_counts * len(contexts) + context_indices) * 2 + has_uv
        order = np.argsort(keys, kind="stable")
        for faces in sorted(np.split(order, np.flatnonzero(np.diff(keys[order])) + 1), key=itemgetter(0)):
            first = faces[0]
            context = contexts[int(context_indices[first])]
            group = FaceGroup(*context, int(corner_counts[first]), bool(has_uv[first]))
            self.polygons[group].append(corners[starts[faces, None] + np.arange(group.corner_count)])
        check_limit(len(self.polygons), MAX_NODES, "or more groups of faces")


def read_meshes(path: Path) -> dict[FaceGroup, ObjMesh]:
    """Returns the triangles of each face group, in the order of the file.

    Raises:
        InputError: If the file is invalid, has no faces or exceeds a limit.
    """
    parser = _GeometryParser()
    for statements in read_statement_blocks(path, MAX_BYTES, ("v", "vt", "f", "o", "g", "usemtl")):
        parser.add_block(statements)
    vertices, uv = np.concatenate(parser.vertices), np.concatenate(parser.uv)
    colors, group_polygons = np.concatenate(parser.colors) if parser.has_colors else None, parser.polygons
    del parser
    if not group_polygons:
        if len(vertices):
            raise InputError(POINT_CLOUD_REFUSAL.format(len(vertices)))
        raise InputError("it has no OBJ vertices or faces, or is not UTF-8 text.")
    meshes = {}
    for group, blocks in group_polygons.items():
        corners = np.concatenate(blocks, dtype=np.int64)
        # Each distinct pair of a vertex index and a texture index becomes a vertex.
        pairs, polygons = np.unique(corners[..., 0] << 32 | corners[..., 1] + 1, return_inverse=True)
        vertex_indices, uv_indices = pairs >> 32, (pairs & 0xFFFFFFFF) - 1
        group_vertices = vertices[vertex_indices]
        check_coordinates(group_vertices)
        meshes[group] = ObjMesh(
            group_vertices,
            polygons.ravel()[triangulate_polygons(group_vertices, polygons)],
            uv[uv_indices] if group.has_uv else None,
            None if colors is None else colors[vertex_indices],
        )
    return meshes
