"""Builds an in-memory glTF document from the meshes of another format, so that one importer serves all formats."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from trimesh.visual.color import srgb_to_linear

from navstress.core.errors import InputError
from navstress.scenes.importers.file_reader import check_limit
from navstress.scenes.importers.gltf.buffers import GltfDocument
from navstress.scenes.importers.images import merge_opacity
from navstress.scenes.importers.settings import MAX_BYTES

POINT_CLOUD_REFUSAL = (
    "it is a point cloud: it has {:,} vertices and no faces. Reconstruct a surface first, for example with MeshLab's "
    "Screened Poisson filter."
)
DEFAULT_COLOR = 0.6
"""Linear albedo of a surface that has no color."""
_COMPONENT_TYPES = {"<f4": 5126, "<u4": 5125}
_MAX_COORDINATE = 1e12


def check_coordinates(vertices: np.ndarray) -> None:
    """Raises `InputError` unless every value of `vertices` is finite and of plausible magnitude."""
    if not np.abs(vertices).max() < _MAX_COORDINATE:
        raise InputError(f"it has a vertex coordinate that is not finite or exceeds {_MAX_COORDINATE:g}.")


class DocumentBuilder:
    """Accumulates the tables and the binary chunk of a glTF document.

    Args:
        path: The source file. Textures are read from its directory.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._tables: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._binary_chunk = bytearray()
        self._image_indices: dict[tuple[Path | None, Path | None], int] = {}
        self._origin: np.ndarray | None = None

    def add_entry(self, table: str, **fields: Any) -> int:
        """Appends an object with the glTF keys `fields` to `table`, and returns its index."""
        self._tables[table].append(fields)
        return len(self._tables[table]) - 1

    def _add_buffer_view(self, content: bytes) -> int:
        offset = len(self._binary_chunk)
        check_limit(offset + len(content), MAX_BYTES, "or more bytes of decoded data")
        self._binary_chunk += content + bytes(-len(content) % 4)
        return self.add_entry("bufferViews", buffer=0, byteOffset=offset, byteLength=len(content))

    def _add_accessor(self, values: np.ndarray, dtype: str = "<f4") -> int:
        with np.errstate(over="ignore"):  # The document rejects values that are not finite.
            view = self._add_buffer_view(values.astype(dtype).tobytes())
        shape = "SCALAR" if values.ndim == 1 else f"VEC{values.shape[1]}"
        return self.add_entry(
            "accessors", bufferView=view, componentType=_COMPONENT_TYPES[dtype], count=len(values), type=shape
        )

    def add_image(self, path: Path | None, opacity_path: Path | None = None) -> int:
        """Adds an image once, and returns its index.

        Args:
            path: Resolved path of the colors, or None for white.
            opacity_path: Resolved path of an image whose alpha channel, or else its gray level, is the opacity.
        """
        if (path, opacity_path) not in self._image_indices:
            if path and opacity_path in (None, path):
                name = path.relative_to(self._path.parent.resolve()).as_posix()
                index = self.add_entry("images", uri="./" + name.replace("%", "%25"))
            else:
                assert opacity_path
                index = self.add_entry("images", bufferView=self._add_buffer_view(merge_opacity(path, opacity_path)))
            self._image_indices[path, opacity_path] = index
        return self._image_indices[path, opacity_path]

    def add_material(self, base: dict[str, Any], is_unlit: bool, **fields: Any) -> int:
        """Adds a dielectric with `base` as its `pbrMetallicRoughness`, and returns its index.

        A lit material is single-sided, because modelers such as SketchUp write the back of a face as a second face.
        """
        extensions: dict[str, dict] = {"KHR_materials_unlit": {}} if is_unlit else {}
        base = base | {"metallicFactor": 0}
        return self.add_entry(
            "materials", pbrMetallicRoughness=base, doubleSided=is_unlit, extensions=extensions, **fields
        )

    def add_untextured_material(self, has_colors: bool) -> int:
        """Adds a gray material, or an unlit white one for vertex colors, which are how scans store their lighting."""
        return self.add_material({"baseColorFactor": [1 if has_colors else DEFAULT_COLOR] * 3 + [1]}, has_colors)

    def add_primitive(
        self, vertices: np.ndarray, faces: np.ndarray, material: int, uv: np.ndarray | None, colors: np.ndarray | None
    ) -> dict[str, Any]:
        """Stores a triangle mesh, and returns its entry for `add_mesh_node`.

        Args:
            vertices: Positions, shape (V, 3).
            faces: Vertex indices, shape (F, 3).
            material: Material index.
            uv: Texture coordinates with v pointing up, shape (V, 2).
            colors: sRGB colors in 0..1, shape (V, 3).
        """
        if self._origin is None:
            # Georeferenced coordinates are too large for float32, so their offset goes into the node's translation.
            self._origin = np.trunc(vertices[0].astype(float) / 1000) * 1000
        attributes = {"POSITION": self._add_accessor(vertices - self._origin)}
        if uv is not None:
            attributes["TEXCOORD_0"] = self._add_accessor(uv * (1, -1) + (0, 1))
        if colors is not None:
            attributes["COLOR_0"] = self._add_accessor(srgb_to_linear(colors.clip(0, 1)))
        return {"attributes": attributes, "indices": self._add_accessor(faces.ravel(), "<u4"), "material": material}

    def add_mesh_node(self, name: str | None, primitives: list[dict[str, Any]]) -> int:
        """Adds a node that draws `primitives`, and returns its index. Its ancestors must have no transform."""
        assert self._origin is not None
        mesh = self.add_entry("meshes", primitives=primitives)
        return self.add_entry("nodes", name=name, mesh=mesh, translation=self._origin.tolist())

    def build_document(self) -> GltfDocument:
        """Returns the document. Every node without a parent is a root."""
        content = {"asset": {"version": "2.0"}, "buffers": [{"byteLength": len(self._binary_chunk)}], **self._tables}
        return GltfDocument(self._path, content, memoryview(self._binary_chunk))
