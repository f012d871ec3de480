"""Decodes the textures of a glTF file within the size limits, and reads their coordinates."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image
from trimesh.visual.color import srgb_to_linear

from navstress.core.errors import InputError
from navstress.scenes.importers.file_reader import check_limit
from navstress.scenes.importers.gltf.buffers import GltfDocument
from navstress.scenes.importers.gltf.schema import (
    MIRROR,
    NEAREST,
    Primitive,
    Sampler,
    TextureInfo,
    TextureTransform,
    get_table_entry,
)
from navstress.scenes.importers.images import decode_rgba, open_image
from navstress.scenes.importers.settings import MAX_BYTES, MAX_PIXELS

_MAX_TOTAL_TEXELS, _MAX_TEXTURE_SIZE = 2**25, 2048
_MAX_PALETTE_SIZE, _MIN_NEAREST_SIZE = 128, 256
SRGB_TO_LINEAR = srgb_to_linear(np.arange(256) / 255).astype(np.float32)


class TextureSource(NamedTuple):
    """Image index and sampler, which together determine a texture's texels."""

    image: int
    sampler: Sampler


class UvMapping(NamedTuple):
    """How a texture is laid on a mesh. The texels of textures with equal mappings are aligned."""

    uv_set: int
    transform: TextureTransform
    wraps: tuple[int, int]


def _compute_texture_size(size: tuple[int, int], sampler: Sampler) -> int:
    """Returns a power-of-two side length that preserves the image area.

    A narrow palette image also preserves its length, and is upscaled if it uses nearest-neighbor filtering.
    """
    lengths = [length * (2 if wrap == MIRROR else 1) for length, wrap in zip(size, sampler.wraps, strict=True)]
    min_size = (
        max(*lengths, _MIN_NEAREST_SIZE) if sampler.mag_filter == NEAREST else min(max(lengths), _MAX_PALETTE_SIZE)
    )
    return 2 ** math.ceil(math.log2(max(math.sqrt(math.prod(lengths)), min_size, 2)))


class TextureStore:
    """The textures of a glTF file, resampled to squares whose side is a power of two.

    Args:
        document: Parsed file.
        textures: Textures in use.
        copied_textures: A texture for each derived texture of its size, which counts toward the memory budget.
    """

    def __init__(
        self, document: GltfDocument, textures: Iterable[TextureInfo], copied_textures: Iterable[TextureInfo]
    ) -> None:
        self._document = document
        self._sources = set(map(self.resolve_source, textures))
        self._copy_counts = Counter(map(self.resolve_source, copied_textures))
        for index in sorted({image for image, _ in self._sources}):
            document.register_uri(get_table_entry(document.gltf.images, index, "image").uri, "texture")
        document.check_size()
        self._texture_sizes: dict[TextureSource, int] = {}
        self._texels: dict[TextureSource, np.ndarray] = {}
        self._colors: dict[TextureSource, np.ndarray] = {}

    def resolve_source(self, texture_info: TextureInfo) -> TextureSource:
        """Returns the image index and the sampler of a texture."""
        gltf = self._document.gltf
        texture = get_table_entry(gltf.textures, texture_info.index, "texture")
        sampler = Sampler() if texture.sampler is None else get_table_entry(gltf.samplers, texture.sampler, "sampler")
        image_index = texture.webp if texture.source is None else texture.source
        if image_index is None:
            raise InputError(
                f"texture {texture_info.index} has no PNG, JPEG or WebP image. Export it without compression."
            )
        return TextureSource(image_index, sampler)

    def _format_image_name(self, index: int) -> str:
        image = self._document.gltf.images[index]
        return repr(image.uri if image.uri and not image.uri.startswith("data:") else image.name or index)

    def _read_image_bytes(self, index: int) -> memoryview:
        image, document = self._document.gltf.images[index], self._document
        return (
            document.read_uri(image.uri or "")
            if image.buffer_view is None
            else document.read_buffer_view(image.buffer_view)
        )

    def _open_image(self, index: int) -> Image.Image:
        """Opens image `index`, reading only its header."""
        return open_image(self._read_image_bytes(index), self._format_image_name(index))

    def measure_textures(self) -> None:
        """Checks the texture limits and selects each texture's size, halving the largest until all fit in memory.

        An image is decoded once per sampler, and several images may alias the same bytes, so every use is counted.
        """
        check_limit(
            sum(len(self._read_image_bytes(index)) for index, _ in self._sources), MAX_BYTES, "bytes of textures"
        )
        texture_sizes, pixel_count, max_size = {}, 0, _MAX_TEXTURE_SIZE
        for source in self._sources:
            index, sampler = source
            size = self._open_image(index).size
            pixel_count += math.prod(size)
            check_limit(pixel_count, MAX_PIXELS, "or more pixels in its textures")
            texture_sizes[source] = _compute_texture_size(size, sampler)
        sizes = np.array(list(texture_sizes.values()))
        counts = np.array([1 + self._copy_counts[source] for source in texture_sizes])
        while counts @ np.minimum(sizes, max_size) ** 2 > _MAX_TOTAL_TEXELS:
            max_size //= 2
        self._texture_sizes = {source: min(texture_size, max_size) for source, texture_size in texture_sizes.items()}

    def _decode_image(self, source: TextureSource) -> np.ndarray:
        """Decodes an image. Mirrored repeat is converted to plain repeat by appending a mirrored copy."""
        index, sampler = source
        image = decode_rgba(self._open_image(index), self._format_image_name(index))
        texture_size = self._texture_sizes[source]
        width, height = (texture_size // 2 if wrap == MIRROR else texture_size for wrap in sampler.wraps)
        use_nearest = sampler.mag_filter == NEAREST and image.width <= width and image.height <= height
        resampling = Image.Resampling.NEAREST if use_nearest else Image.Resampling.BILINEAR
        texels = np.dstack([np.asarray(band.resize((width, height), resampling)) for band in image.split()])
        return np.pad(texels, ((0, texture_size - height), (0, texture_size - width), (0, 0)), mode="symmetric")

    def get_texels(self, texture_info: TextureInfo) -> np.ndarray:
        """Returns the cached uint8 RGBA texels, shape (S, S, 4). Call `measure_textures` first."""
        source = self.resolve_source(texture_info)
        if source not in self._texels:
            self._texels[source] = self._decode_image(source)
        return self._texels[source]

    def get_colors(self, texture_info: TextureInfo) -> np.ndarray:
        """Returns the cached linear RGB of an sRGB texture, shape (S, S, 3)."""
        source = self.resolve_source(texture_info)
        if source not in self._colors:
            self._colors[source] = SRGB_TO_LINEAR[self.get_texels(texture_info)[..., :3]]
        return self._colors[source]

    def get_mapping(self, texture_info: TextureInfo) -> UvMapping:
        """Returns the mapping of a texture."""
        transform = texture_info.transform
        return UvMapping(
            texture_info.tex_coord if transform.tex_coord is None else transform.tex_coord,
            transform.model_copy(update={"tex_coord": None}),
            self.resolve_source(texture_info).sampler.wraps,
        )

    def resample_texture(self, texture_info: TextureInfo, reference: TextureInfo) -> np.ndarray:
        """Returns a texture at the size of `reference`, as float32 of shape (S, S, 5).

        The channels are linear RGB decoded from sRGB, then blue and alpha as data in [0, 1]. If the two mappings
        differ, no texel corresponds to one of `reference`, and the result is the mean, of shape (1, 1, 5).
        """
        texels = self.get_texels(texture_info)
        is_aligned = self.get_mapping(texture_info) == self.get_mapping(reference)
        size = len(self.get_texels(reference)) if is_aligned else min(len(texels), 64)
        indices = (2 * np.arange(size) + 1) * len(texels) // (2 * size)
        texels = texels[indices][:, indices]
        channels = np.dstack([SRGB_TO_LINEAR[texels[..., :3]], texels[..., 2:] / np.float32(255)])
        return channels if is_aligned else channels.mean(axis=(0, 1), keepdims=True)

    def read_uv(self, primitive: Primitive, mapping: UvMapping, vertex_indices: np.ndarray) -> np.ndarray:
        """Reads texture coordinates and applies KHR_texture_transform: uv' = offset + rotation * (scale * uv).

        Args:
            primitive: Primitive to read.
            mapping: Mapping of the texture.
            vertex_indices: Vertices to read, shape (N,).

        Returns:
            Array of shape (N, 2).
        """
        transform, accessor = mapping.transform, primitive.attributes.get(f"TEXCOORD_{mapping.uv_set}")
        uv = (
            np.zeros((len(vertex_indices), 2))
            if accessor is None
            else self._document.read_accessor(accessor, (2,), vertex_indices)
        )
        cos, sin = math.cos(transform.rotation), math.sin(transform.rotation)
        transformed_uv = uv * transform.scale @ np.array([[cos, -sin], [sin, cos]]) + transform.offset
        if not (np.abs(transformed_uv) <= np.finfo(np.float32).max).all():
            raise InputError("its texture transform gives coordinates that exceed the range of float32.")
        return transformed_uv / np.where(np.equal(mapping.wraps, MIRROR), 2, 1)
