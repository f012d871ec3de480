"""Converts glTF materials to diffuse materials, and to the conditions that select one for each face."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from navstress.core.records import WHITE_LUMINANCE
from navstress.scenes.importers.gltf import schema
from navstress.scenes.importers.gltf.albedo import clip_factor, compute_albedo, has_layers, list_albedo_textures
from navstress.scenes.importers.gltf.buffers import GltfDocument
from navstress.scenes.importers.gltf.face_conditions import FaceCondition, RangePyramid, TextureTerm, VertexTerm
from navstress.scenes.importers.gltf.schema import CLAMP, TextureInfo, get_table_entry
from navstress.scenes.importers.gltf.textures import SRGB_TO_LINEAR, TextureStore, UvMapping
from navstress.scenes.importers.lights import to_vector
from navstress.scenes.scene import Material

_MIN_EMISSION, _MAX_EMISSION = 0.01, 10
_MIN_OPACITY = _MIN_TRANSMISSION = 0.5
_MIN_GLASS_COVERAGE = 0.02
_MIN_GLASS_TINT = 0.1
"""The base color tints transmitted light, so darker glass is opaque."""
_UNORM = np.arange(256) / 255
_RED, _BLUE, _ALPHA, _RGB = (0,), (2,), (3,), (0, 1, 2)
_NEVER, _ALWAYS = FaceCondition(0.0, (), 1), FaceCondition(1.0, (), 0)


class Appearance(NamedTuple):
    """A diffuse material, and how to lay it on a mesh.

    Attributes:
        material: Diffuse material.
        column: The column of its u coordinate in the result of `MaterialConverter.read_uv`.
        clamped: Whether u and v are clamped to the texture's edge, shape (2,).
        emitted_fraction: The fraction of each channel that is emitted, which vertex colors do not multiply.
    """

    material: Material
    column: int
    clamped: np.ndarray
    emitted_fraction: np.ndarray | float = 0.0


class ConvertedMaterial(NamedTuple):
    """The appearances of a glTF material, and the conditions that classify its faces.

    Attributes:
        appearances: One appearance, or the plain one followed by the one where `emits` holds.
        emits: Where the second appearance applies.
        is_opaque: Where alpha is high enough for the surface to be drawn.
        transmits: Where the surface is glass, whatever its alpha.
        is_covered: Where a surface that fails `is_opaque` is glass. Elsewhere, it is cut out.
        is_double_sided: Whether the file shows the back of its faces.
    """

    appearances: tuple[Appearance, ...]
    emits: FaceCondition
    is_opaque: FaceCondition
    transmits: FaceCondition
    is_covered: FaceCondition
    is_double_sided: bool


class _Color(NamedTuple):
    """The linear RGB color `factor` * `texels`, laid on a mesh like `texture`. Both are None for a constant."""

    factor: np.ndarray
    texels: np.ndarray | None = None
    texture: TextureInfo | None = None


def _is_black(material: schema.Material) -> bool:
    return max(material.base.factor[:3]) <= 0 and not has_layers(material)


def _get_emission(material: schema.Material) -> tuple[np.ndarray, TextureInfo | None]:
    """Returns the emissive factor and texture. An unlit material uses them only in place of a black base color."""
    factor = np.clip(clip_factor(material.emissive_factor) * np.float64(material.strength), 0, _MAX_EMISSION)
    if factor.max() < _MIN_EMISSION or (material.unlit is not None and not _is_black(material)):
        return np.zeros(3, np.float32), None
    return factor.astype(np.float32), material.emissive_texture


def _list_transmission_textures(material: schema.Material) -> tuple[TextureInfo | None, TextureInfo | None]:
    """Returns the transmission and metallic textures, where they can decide whether the material is glass."""
    if material.transmission.transmission_factor < _MIN_TRANSMISSION:
        return None, None
    is_metallic = not material.glossy and material.metallic.metallic_factor > 0
    metallic_texture = material.metallic.metallic_roughness_texture if is_metallic else None
    return material.transmission.transmission_texture, metallic_texture


def _list_textures(material: schema.Material) -> list[TextureInfo]:
    alpha_texture = None if material.alpha_mode == "OPAQUE" else material.base.texture
    others = _get_emission(material)[1], alpha_texture, *_list_transmission_textures(material)
    return [*list_albedo_textures(material), *filter(None, others)]


def _list_copied_textures(material: schema.Material) -> list[TextureInfo]:
    """Returns, for each texture that conversion may compute for `material`, the texture that gives its size."""
    albedo_textures, (emission, emissive_texture) = list_albedo_textures(material)[:1], _get_emission(material)
    if has_layers(material):
        copies = albedo_textures
    elif _is_black(material) or albedo_textures == [emissive_texture]:
        return []
    else:
        copies = []
    return copies + ([emissive_texture] if emissive_texture else albedo_textures) * bool(emission.any())


class MaterialConverter:
    """Converter for the materials of a glTF file.

    Args:
        document: Parsed file.
        material_indices: Indices of the materials in use. None denotes the glTF default material.
    """

    def __init__(self, document: GltfDocument, material_indices: Iterable[int | None]) -> None:
        self._materials = {
            index: schema.Material() if index is None else get_table_entry(document.gltf.materials, index, "material")
            for index in material_indices
        }
        self._textures = TextureStore(
            document,
            [texture for material in self._materials.values() for texture in _list_textures(material)],
            [texture for material in self._materials.values() for texture in _list_copied_textures(material)],
        )
        self._pyramids: dict[tuple, RangePyramid] = {}

    def measure_textures(self) -> None:
        """Checks the texture limits and selects each texture's size."""
        self._textures.measure_textures()

    def _list_mappings(self, material: schema.Material) -> list[UvMapping]:
        return list(dict.fromkeys(map(self._textures.get_mapping, _list_textures(material))))

    def read_uv(self, primitive: schema.Primitive, vertex_indices: np.ndarray, alpha: np.ndarray | None) -> np.ndarray:
        """Reads the vertex attributes that the material of `primitive` depends on.

        Args:
            primitive: Primitive to read.
            vertex_indices: Vertices to read, shape (N,).
            alpha: Their alpha in COLOR_0, shape (N, 1), or None.

        Returns:
            Array of shape (N, K): u and v for each mapping of the material's textures, or two zeros without a texture,
            and then the vertex alpha unless the material is opaque.
        """
        material = self._materials[primitive.material]
        columns = [
            self._textures.read_uv(primitive, mapping, vertex_indices) for mapping in self._list_mappings(material)
        ] or [np.zeros((len(vertex_indices), 2))]
        if material.alpha_mode != "OPAQUE":
            columns.append(np.ones((len(vertex_indices), 1)) if alpha is None else alpha)
        return np.hstack(columns)

    def is_unlit(self, index: int | None) -> bool:
        """Returns whether material `index` is KHR_materials_unlit, or is black with an emissive texture."""
        material = self._materials[index]
        is_black = not any(material.base.factor[:3])
        return material.unlit is not None or (is_black and material.emissive_texture is not None)

    def _locate_uv(self, material: schema.Material, texture: TextureInfo | None) -> tuple[int, np.ndarray]:
        """Returns the column of the texture's u coordinate, and whether u and v are clamped."""
        if texture is None:
            return 0, np.zeros(2, bool)
        mapping = self._textures.get_mapping(texture)
        return 2 * self._list_mappings(material).index(mapping), np.equal(mapping.wraps, CLAMP)

    def _make_terms(
        self, material: schema.Material, texture: TextureInfo | None, channels: tuple[int, ...], values: np.ndarray
    ) -> tuple[TextureTerm, ...]:
        """Returns the term that maps the maximum of `channels` through `values`, or none if `texture` is None."""
        if texture is None:
            return ()
        key = self._textures.resolve_source(texture), channels
        if key not in self._pyramids:
            texels = self._textures.get_texels(texture)
            self._pyramids[key] = RangePyramid(np.maximum.reduce([texels[..., channel] for channel in channels]))
        return (TextureTerm(self._pyramids[key], values, *self._locate_uv(material, texture)),)

    def _make_alpha_conditions(self, material: schema.Material) -> tuple[FaceCondition, FaceCondition]:
        """Returns `is_opaque` and `is_covered`. Alpha is the factor times the coverage of texture and vertices."""
        if material.alpha_mode == "OPAQUE":
            return _ALWAYS, _ALWAYS
        opacity = float(np.clip(material.base.factor[3], 0, 1))
        cutoff = material.alpha_cutoff if material.alpha_mode == "MASK" else _MIN_OPACITY
        texture_terms = self._make_terms(material, material.base.texture, _ALPHA, _UNORM)
        coverage: tuple[TextureTerm | VertexTerm, ...] = (*texture_terms, VertexTerm(-1))
        is_cutout = material.alpha_mode == "MASK" and opacity >= cutoff
        is_covered = _NEVER if is_cutout else FaceCondition(1.0, coverage, _MIN_GLASS_COVERAGE)
        return FaceCondition(opacity, coverage, cutoff), is_covered

    def _make_transmission_condition(self, material: schema.Material, albedo: Material) -> FaceCondition:
        """Returns the condition transmission * (1 - metallic) >= 0.5."""
        factor = float(np.clip(material.transmission.transmission_factor, 0, 1))
        if factor < _MIN_TRANSMISSION or np.multiply(albedo.color, albedo.mean_texel).max() < _MIN_GLASS_TINT:
            return _NEVER
        transmission_texture, metallic_texture = _list_transmission_textures(material)
        metallic = 0 if material.glossy else float(np.clip(material.metallic.metallic_factor, 0, 1))
        terms = (
            *self._make_terms(material, transmission_texture, _RED, _UNORM),
            *self._make_terms(material, metallic_texture, _BLUE, 1 - metallic * _UNORM),
        )
        return FaceCondition(factor * (1 if metallic_texture else 1 - metallic), terms, _MIN_TRANSMISSION)

    def _compute_albedo(self, material: schema.Material, reference: TextureInfo | None) -> np.ndarray:
        """Returns the albedo at the texels of `reference`, shape (S, S, 3) or (1, 1, 3)."""
        albedo = compute_albedo(
            material, lambda texture: self._textures.resample_texture(texture, reference or texture)
        )
        return albedo.reshape(1, 1, 3) if albedo.ndim == 1 else albedo

    def _convert_albedo(self, material: schema.Material) -> _Color:
        texture = next(iter(list_albedo_textures(material)), None)
        if not has_layers(material):
            texels = None if texture is None else self._textures.get_colors(texture)
            return _Color(np.clip(material.base.factor[:3], 0, 1), texels, texture)
        albedo = self._compute_albedo(material, texture)
        return _Color(albedo[0, 0]) if texture is None else _Color(np.ones(3), albedo, texture)

    def _make_appearance(
        self, material: schema.Material, color: _Color, emission: np.ndarray | None = None, is_baked: bool = False
    ) -> Appearance:
        """Returns the appearance of luminance `color.texels` * (`color.factor` * light + `emission`)."""
        factor, luminance, lamp = to_vector(color.factor.clip(0, 1)), None, None
        fraction: np.ndarray | float = 0.0
        if is_baked:
            luminance, lamp = to_vector(WHITE_LUMINANCE * color.factor), "baked light"
        elif emission is not None:
            luminance, lamp = to_vector(WHITE_LUMINANCE * emission), "glowing surfaces"
            fraction = emission / np.maximum(emission + color.factor, 1e-9)
        converted = Material(factor, color.texels, emission=luminance, lamp=lamp, casts_light=False)
        return Appearance(converted, *self._locate_uv(material, color.texture), fraction)

    def _has_one_texture(self, material: schema.Material) -> bool:
        """Returns whether the albedo and the emission of `material` are multiples of one texture, or constant."""
        textures = _get_emission(material)[1], next(iter(list_albedo_textures(material)), None)
        keys = {
            texture and (self._textures.resolve_source(texture), self._textures.get_mapping(texture))
            for texture in textures
        }
        return _is_black(material) or keys == {None} or (len(keys) == 1 and not has_layers(material))

    def _convert_emission(self, material: schema.Material, albedo: _Color, is_baked: bool) -> Appearance | None:
        """Returns the appearance where `material` emits, or None if it emits nowhere.

        The renderer has one texture for reflected and emitted light. Where they need two, it holds their sum, and
        each has its mean share. That is exact if either is black or the two are proportional.
        """
        factor, texture = _get_emission(material)
        if not factor.any():
            return None
        if self._has_one_texture(material):
            texels = None if texture is None else self._textures.get_colors(texture)
            color = np.maximum(albedo.factor, factor) if is_baked else albedo.factor
            return self._make_appearance(material, _Color(color, texels, texture), factor, is_baked)
        reference = texture or albedo.texture
        emitted = factor * self._textures.resample_texture(texture, texture)[..., :3] if texture else factor
        emitted, reflected = np.broadcast_arrays(emitted, self._compute_albedo(material, reference))
        is_emitting = emitted.max(axis=-1) >= _MIN_EMISSION * max(factor.max(), 1)
        if not is_emitting.any():
            return None
        if is_baked:
            # An emissive texture that covers most of the surface holds the baked colors.
            total = emitted if texture and is_emitting.mean() > 0.5 else np.maximum(emitted, reflected)
        else:
            total = emitted + reflected
        peak = np.maximum(total.max(axis=(0, 1)), 1e-9)
        fraction = emitted[is_emitting].sum(axis=0) / np.maximum(total[is_emitting].sum(axis=0), 1e-9)
        color = _Color(peak if is_baked else (1 - fraction) * peak, total / peak, reference)
        return self._make_appearance(material, color, fraction * peak, is_baked)

    def convert_material(self, index: int | None, is_baked: bool) -> ConvertedMaterial:
        """Converts a material. Call `measure_textures` first.

        Args:
            index: Material index, or None for the glTF default material.
            is_baked: Whether the colors include lighting. If so, the material emits its own color.
        """
        material = self._materials[index]
        albedo = self._convert_albedo(material)
        plain = self._make_appearance(material, albedo, is_baked=is_baked)
        emissive = self._convert_emission(material, albedo, is_baked)
        appearances: tuple[Appearance, ...] = (emissive or plain,)
        emits, (factor, texture) = _NEVER, _get_emission(material)
        if emissive and texture and not (is_baked or self._has_one_texture(material)):
            terms = self._make_terms(material, texture, _RGB, SRGB_TO_LINEAR)
            appearances, emits = (plain, emissive), FaceCondition(min(float(factor.max()), 1), terms, _MIN_EMISSION)
        is_opaque, is_covered = self._make_alpha_conditions(material)
        transmits = self._make_transmission_condition(material, plain.material)
        return ConvertedMaterial(appearances, emits, is_opaque, transmits, is_covered, material.double_sided)
