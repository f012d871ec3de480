"""Reads the JSON document, buffers and accessors of a glTF or GLB file."""

import base64
import struct
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from navstress.core.errors import InputError
from navstress.scenes.importers.file_reader import (
    check_limit,
    check_total_size,
    parse_json,
    read_bytes,
    resolve_relative_path,
    validate_schema,
)
from navstress.scenes.importers.gltf.compression import (
    DracoArrays,
    decode_draco_streams,
    decode_meshopt_view,
)
from navstress.scenes.importers.gltf.schema import BufferRange, Gltf, get_table_entry
from navstress.scenes.importers.images import KTX2_REFUSAL
from navstress.scenes.importers.settings import MAX_BYTES, MAX_TRIANGLES

_COMPONENT_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4}
_SUPPORTED_EXTENSION_PREFIXES = (
    "EXT_mesh_gpu_instancing",
    "EXT_meshopt_compression",
    "EXT_texture_webp",
    "KHR_draco_mesh_compression",
    "KHR_lights_punctual",
    "KHR_materials_",
    "KHR_mesh_quantization",
    "KHR_meshopt_compression",
    "KHR_node_visibility",
    "KHR_texture_transform",
)


def _split_chunks(content: bytes) -> tuple[bytes, memoryview]:
    """Returns the JSON chunk and the binary chunk. The binary chunk of a .gltf file is empty."""
    if not content.startswith(b"glTF"):
        return content, memoryview(b"")
    _, version, length, json_length, _ = struct.unpack_from("<5I", content[:20].ljust(20, b"\0"))
    if len(content) < max(length, 20 + json_length):
        raise InputError(f"it is truncated: it has {len(content):,} of its {max(length, 20 + json_length):,} bytes.")
    if version != 2:
        raise InputError(f"it is glTF {version}, and only glTF 2 is read.")
    return content[20 : 20 + json_length].rstrip(b"\0"), memoryview(content)[28 + json_length : length]


def _find_draco_accessors(gltf: Gltf) -> dict[int, tuple[int, int | None]]:
    """Maps each Draco-compressed accessor to the buffer view of its stream and its key in `DracoArrays`."""
    sources: dict[int, tuple[int, int | None]] = {}
    for primitive in (primitive for mesh in gltf.meshes for primitive in mesh.primitives):
        if primitive.draco is None:
            continue
        for name in primitive.draco.attributes.keys() & primitive.attributes.keys():
            sources[primitive.attributes[name]] = primitive.draco.buffer_view, primitive.draco.attributes[name]
        if primitive.indices is not None:
            sources[primitive.indices] = primitive.draco.buffer_view, None
    return sources


class GltfDocument:
    """Parsed glTF file. Buffers are read lazily, so that a file over a limit is rejected before they are loaded.

    Args:
        path: The scene file. URIs are relative to its directory.
        content: The parsed JSON.
        binary_chunk: The buffer that has no URI.

    Raises:
        InputError: If the file is not valid glTF 2 or requires an unsupported extension.
    """

    def __init__(self, path: Path, content: object, binary_chunk: memoryview) -> None:
        self.path = path
        self.gltf = validate_schema(Gltf, content, "valid glTF 2")
        for name in self.gltf.extensions_required:
            if name == "KHR_texture_basisu":
                raise InputError(KTX2_REFUSAL)
            if not name.startswith(_SUPPORTED_EXTENSION_PREFIXES):
                raise InputError(f"it needs an extension that navstress cannot read. Export it again without {name!r}.")
        meshopt_layouts = [view.meshopt for view in self.gltf.buffer_views if view.meshopt]
        check_limit(
            sum(layout.count * layout.byte_stride for layout in meshopt_layouts),
            MAX_BYTES,
            "bytes of decoded meshopt data",
        )
        self._binary_chunk = binary_chunk
        self._meshopt_views: dict[int, memoryview] = {}
        self._draco_sources = _find_draco_accessors(self.gltf)
        self._files: dict[str, Path] = {}
        self._buffers: dict[str | Path, memoryview] = {}
        self._densified: dict[int, np.ndarray] = {}
        self._densified_element_count = 0
        for buffer in self.gltf.buffers:
            if not buffer.is_fallback:
                self.register_uri(buffer.uri, "buffer")

    @property
    def files(self) -> list[Path]:
        """The scene file and all registered external files, without duplicates."""
        return list(dict.fromkeys([self.path, *self._files.values()]))

    def register_uri(self, uri: str | None, kind: str) -> None:
        """Validates a URI and adds its file to `files`.

        Args:
            uri: Relative URI. None and data URIs are skipped.
            kind: "buffer" or "texture", for error messages.
        """
        if uri is not None and not uri.startswith("data:"):
            self._files[uri] = resolve_relative_path(unquote(uri), self.path.parent, kind)

    def check_size(self) -> None:
        """Raises `InputError` if the total size of `files` exceeds `MAX_BYTES`."""
        check_total_size(self.files, MAX_BYTES, "with its buffers and textures")

    def read_uri(self, uri: str) -> memoryview:
        """Returns the cached bytes of a data URI or a registered URI."""
        source = self._files.get(uri, uri)
        if source not in self._buffers:
            try:
                content = source.read_bytes() if isinstance(source, Path) else base64.b64decode(uri.partition(",")[2])
            except ValueError:
                raise InputError("the base64 of a data URI is truncated or corrupt.") from None
            self._buffers[source] = memoryview(content)
        return self._buffers[source]

    def read_buffer_view(self, index: int) -> memoryview:
        """Returns the decoded bytes of buffer view `index`, or raises `InputError` if its buffer is truncated."""
        view = get_table_entry(self.gltf.buffer_views, index, "buffer view")
        if view.meshopt is None:
            return self._read_buffer_range(view)
        if index not in self._meshopt_views:
            self._meshopt_views[index] = decode_meshopt_view(self._read_buffer_range(view.meshopt), view.meshopt)
        return self._meshopt_views[index]

    def _read_buffer_range(self, view: BufferRange) -> memoryview:
        buffer = get_table_entry(self.gltf.buffers, view.buffer, "buffer")
        if buffer.is_fallback:
            raise InputError(f"a buffer view without meshopt data refers to the fallback buffer {view.buffer}.")
        uri = buffer.uri
        content = self._binary_chunk if uri is None else self.read_uri(uri)
        end = view.byte_offset + view.byte_length
        if len(content) < end:
            name = repr(uri) if uri in self._files else view.buffer
            raise InputError(f"its buffer {name} is truncated: it has {len(content):,} bytes, and {end:,} are needed.")
        return content[view.byte_offset : end]

    def count_elements(self, accessor: int) -> int:
        """Returns the element count of the accessor with index `accessor`."""
        return get_table_entry(self.gltf.accessors, accessor, "accessor").count

    def _read_strided_array(
        self, view_index: int, offset: int, component_type: int, shape: tuple[int, int]
    ) -> np.ndarray:
        content, dtype = self.read_buffer_view(view_index), np.dtype(_COMPONENT_DTYPES[component_type])
        stride = self.gltf.buffer_views[view_index].byte_stride or shape[1] * dtype.itemsize
        if offset + (shape[0] - 1) * stride + shape[1] * dtype.itemsize > len(content) or offset > len(content):
            raise InputError(f"an accessor runs past the end of buffer view {view_index}.")
        return np.ndarray(shape, dtype, content, offset, (stride, dtype.itemsize))

    @cached_property
    def _draco_arrays(self) -> dict[int, DracoArrays]:
        views = sorted({view for view, _ in self._draco_sources.values()})
        return dict(zip(views, decode_draco_streams([self.read_buffer_view(view) for view in views]), strict=True))

    def _read_draco_accessor(self, index: int, shape: tuple[int, int]) -> np.ndarray:
        """Returns the decoded rows. Encoders split or merge vertices, so `shape` bounds only the index count."""
        view, attribute_id = self._draco_sources[index]
        rows = self._draco_arrays[view].get(attribute_id)
        if rows is None or rows.shape[1] != shape[1] or (attribute_id is None and len(rows) > shape[0]):
            found_shape = None if rows is None else rows.shape
            raise InputError(f"accessor {index} has the shape {shape}, but its Draco data has {found_shape}.")
        return rows

    def _read_raw_accessor(self, index: int) -> np.ndarray:
        if index in self._densified:
            return self._densified[index]
        accessor = self.gltf.accessors[index]
        check_limit(accessor.count, 3 * MAX_TRIANGLES, f"elements in accessor {index}")
        shape = (accessor.count, _COMPONENT_COUNTS[accessor.type])
        if accessor.buffer_view is None and index in self._draco_sources:
            rows = self._read_draco_accessor(index, shape)
        elif accessor.buffer_view is None:
            rows = np.broadcast_to(np.zeros(1, _COMPONENT_DTYPES[accessor.component_type]), shape)
        else:
            rows = self._read_strided_array(accessor.buffer_view, accessor.byte_offset, accessor.component_type, shape)
        if sparse := accessor.sparse:
            self._densified_element_count += max(accessor.count, sparse.count)
            check_limit(self._densified_element_count, 3 * MAX_TRIANGLES, "or more elements in sparse accessors")
            indices, values = sparse.indices, sparse.values
            row_indices = self._read_strided_array(
                indices.buffer_view, indices.byte_offset, indices.component_type, (sparse.count, 1)
            )[:, 0]
            if (row_indices >= len(rows)).any():
                raise InputError(f"sparse accessor {index} sets an element that it does not have.")
            rows = self._densified[index] = rows.copy()
            rows[row_indices] = self._read_strided_array(
                values.buffer_view, values.byte_offset, accessor.component_type, (sparse.count, shape[1])
            )
        return rows

    def read_accessor(
        self, index: int, component_counts: tuple[int, ...], row_indices: np.ndarray | None = None
    ) -> np.ndarray:
        """Reads an accessor, converting normalized integers to floats.

        Args:
            index: Accessor index.
            component_counts: Allowed numbers of components per element.
            row_indices: Elements to read, shape (N,), or None for all.

        Returns:
            Array of shape (elements, components).

        Raises:
            InputError: If the accessor has another type, a row index is out of range, or a value is not finite.
        """
        accessor = get_table_entry(self.gltf.accessors, index, "accessor")
        if _COMPONENT_COUNTS.get(accessor.type) not in component_counts:
            raise InputError(f"accessor {index} is a {accessor.type!r}, but must have a size in {component_counts}.")
        values = self._read_raw_accessor(index)
        if row_indices is not None:
            if len(row_indices) and not 0 <= row_indices.min() <= row_indices.max() < len(values):
                raise InputError(
                    f"a mesh uses vertex {row_indices.max()}, but accessor {index} has only {len(values)}."
                )
            values = values[row_indices]
        if not np.isfinite(values).all():
            raise InputError(f"accessor {index} holds a number that is not finite.")
        if accessor.normalized and values.dtype.kind != "f":
            return np.maximum(values / np.iinfo(values.dtype).max, -1)
        return values


def read_gltf(path: Path) -> GltfDocument:
    """Parses a .glb or .gltf file."""
    text, binary_chunk = _split_chunks(read_bytes(path, MAX_BYTES))
    return GltfDocument(path, parse_json(text), binary_chunk)
