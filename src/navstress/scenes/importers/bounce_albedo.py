"""Adapts imported materials to the light bake, in which a submesh reflects light with its mean albedo."""

from dataclasses import replace

import numpy as np

from navstress.scenes.mesh import Mesh
from navstress.scenes.scene import Color, Material, Submesh

MAX_ALBEDO = 0.85
"""About that of white paint. Interreflection multiplies light by 1 / (1 - albedo), which diverges for pure white."""
_MAX_PALETTE_COLORS = 64


def _multiply_color(color: Color, factor: np.ndarray | float) -> Color:
    red, green, blue = np.multiply(color, factor).tolist()
    return red, green, blue


def split_palette(mesh: Mesh, material: Material) -> list[Submesh]:
    """Returns an untextured submesh for each color if every face shows a single texel, or else the input.

    Mesh optimizers merge the plain materials of a whole room into one palette texture, whose mean fits no surface.
    The results share the vertex arrays of `mesh`.
    """
    texture, uv = material.texture, mesh.uv
    if texture is None or not all(np.array_equal(uv[mesh.faces[:, 0]], uv[corner]) for corner in mesh.faces.T[1:]):
        return [Submesh(mesh, material)]
    column, row = (uv[mesh.faces[:, 0]] % 1 * len(texture)).astype(int).T % len(texture)
    texel_indices, face_groups = np.unique(row * len(texture) + column, return_inverse=True)
    if len(texel_indices) > _MAX_PALETTE_COLORS:
        return [Submesh(mesh, material)]
    submeshes = []
    for group, texel in enumerate(texture.reshape(-1, 3)[texel_indices]):
        emission = material.emission and _multiply_color(material.emission, texel)
        plain = replace(material, color=_multiply_color(material.color, texel), texture=None, emission=emission)
        submeshes.append(Submesh(replace(mesh, faces=mesh.faces[face_groups == group]), plain))
    return submeshes


def limit_albedo(submesh: Submesh) -> Submesh:
    """Darkens the material of `submesh` if a channel of its mean albedo exceeds `MAX_ALBEDO`."""
    mesh, material = submesh
    vertex_color = 1 if mesh.colors is None else mesh.colors.mean(axis=0)
    albedo = (np.multiply(material.color, material.mean_texel) * vertex_color).max()
    if albedo <= MAX_ALBEDO:
        return submesh
    return Submesh(mesh, replace(material, color=_multiply_color(material.color, MAX_ALBEDO / albedo)))
