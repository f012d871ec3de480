"""Reduces the reflecting layers of a glTF material to one diffuse albedo.

The albedo is the fraction of uniform light that the material reflects. A layer of reflectance R over a base of
albedo A gives R + (1 - max(R)) A, as in the specifications of specular-glossiness, specular and sheen. The 4% that
every dielectric reflects is left out, so that the albedo of a plain material is its base color.
"""

from collections.abc import Callable

import numpy as np

from navstress.scenes.importers.gltf.schema import Material, TextureInfo

_DIELECTRIC_F0 = 0.04
_MAX_PLAIN_F0 = 0.1
"""A specular layer up to this reflectance is ignored, which saves a texture for most materials."""
_SHEEN_ALBEDOS = (0.015, 0.022, 0.045, 0.073, 0.105, 0.143, 0.182, 0.222, 0.257, 0.284, 0.3)
"""The white "Charlie" sheen BRDF, integrated over light and view directions, at a roughness of 0, 0.1, ..., 1."""
_RGB, _BLUE, _ALPHA = slice(0, 3), slice(3, 4), slice(4, 5)


def clip_factor(factor: float | tuple[float, ...]) -> np.ndarray:
    """Returns `factor` as float32, clipped to [0, 1]."""
    return np.clip(factor, 0, 1).astype(np.float32)


def _compute_dielectric_f0(material: Material) -> np.ndarray:
    """Returns ((ior - 1) / (ior + 1))² * specularColorFactor, shape (3,), which may exceed 1."""
    f0 = ((material.ior - 1) / (material.ior + 1)) ** 2 * np.array(material.specular.specular_color_factor)
    return f0.clip(0, 1e6).astype(np.float32)


def _has_specular_layer(material: Material) -> bool:
    if material.glossy:
        return max(material.glossy.specular_factor) > _MAX_PLAIN_F0
    return (
        min(_compute_dielectric_f0(material).max(), 1) * clip_factor(material.specular.specular_factor) > _MAX_PLAIN_F0
    )


def has_layers(material: Material) -> bool:
    """Returns whether the albedo of `material` differs from its base color."""
    return material.unlit is None and (_has_specular_layer(material) or max(material.sheen.sheen_color_factor) > 0)


def list_albedo_textures(material: Material) -> list[TextureInfo]:
    """Returns the textures that the albedo depends on, starting with the base color's."""
    textures = [material.base.texture if max(material.base.factor[:3]) > 0 else None]
    if has_layers(material):
        if _has_specular_layer(material) and material.glossy:
            textures.append(material.glossy.specular_glossiness_texture)
        elif _has_specular_layer(material):
            textures += [material.specular.specular_color_texture, material.specular.specular_texture]
            textures.append(material.metallic.metallic_roughness_texture)
        if max(material.sheen.sheen_color_factor) > 0:
            textures.append(material.sheen.sheen_color_texture)
    return list(filter(None, textures))


def _add_layer(albedo: np.ndarray, reflectance: np.ndarray) -> np.ndarray:
    return reflectance + (1 - reflectance.max(axis=-1, keepdims=True)) * albedo


def compute_albedo(material: Material, resample_texture: Callable[[TextureInfo], np.ndarray]) -> np.ndarray:
    """Returns the linear RGB albedo, shape (S, S, 3), or (3,) if it depends on no texture.

    Args:
        material: The material.
        resample_texture: Returns the channels of `TextureStore.resample_texture` on one grid.
    """
    textures = list_albedo_textures(material)

    def apply_texture(factor: np.ndarray, texture: TextureInfo | None, channels: slice) -> np.ndarray:
        return factor * resample_texture(texture)[..., channels] if texture in textures else factor

    albedo = apply_texture(clip_factor(material.base.factor[:3]), material.base.texture, _RGB)
    if not has_layers(material):
        return albedo
    if _has_specular_layer(material):
        metallic: np.ndarray | float = 0
        if material.glossy:
            glossy = material.glossy
            f0 = apply_texture(clip_factor(glossy.specular_factor), glossy.specular_glossiness_texture, _RGB)
        else:
            specular, model = material.specular, material.metallic
            f0 = np.minimum(apply_texture(_compute_dielectric_f0(material), specular.specular_color_texture, _RGB), 1)
            f0 = f0 * apply_texture(clip_factor(specular.specular_factor), specular.specular_texture, _ALPHA)
            metallic = apply_texture(clip_factor(model.metallic_factor), model.metallic_roughness_texture, _BLUE)
        albedo = _add_layer(albedo, (1 - metallic) * np.maximum(f0 - _DIELECTRIC_F0, 0) / (1 - _DIELECTRIC_F0))
    sheen = material.sheen
    sheen_albedo = float(np.interp(sheen.sheen_roughness_factor, np.linspace(0, 1, 11), _SHEEN_ALBEDOS))
    sheen_color = apply_texture(clip_factor(sheen.sheen_color_factor), sheen.sheen_color_texture, _RGB)
    return _add_layer(albedo, sheen_albedo * sheen_color)
