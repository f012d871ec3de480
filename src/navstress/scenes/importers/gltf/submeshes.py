"""Converts glTF primitives to submeshes that are ready for rendering.

The renderer has one opaque, repeating texture for each face. Whatever else a material specifies is resolved
here: faces are subdivided where its conditions change, and each is then drawn, kept as glass, or cut out.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from navstress.scenes.importers.back_to_back_faces import separate_back_to_back_faces
from navstress.scenes.importers.bounce_albedo import limit_albedo, split_palette
from navstress.scenes.importers.gltf.face_conditions import clamp_uv
from navstress.scenes.importers.gltf.materials import Appearance, ConvertedMaterial, MaterialConverter
from navstress.scenes.importers.gltf.primitives import MeshPrimitive
from navstress.scenes.importers.labels import ObjectNode
from navstress.scenes.importers.remeshing import (
    compute_smooth_normals,
    select_subdivision_spacing,
    sort_by_morton_code,
    subdivide_mesh,
)
from navstress.scenes.mesh import Mesh, merge_meshes
from navstress.scenes.scene import Submesh

LIGHT_SPACING, BORDER_SPACING = 0.16, 0.015
_MAX_ADDED_FACES = 800_000
_CLAMP_TOLERANCE = 0.01
"""Clamping a vertex stretches the texture on its faces. They are subdivided if it moves more than this in UV units."""


def _select_uv(uv: np.ndarray, appearance: Appearance) -> np.ndarray:
    """Returns the clamped texture coordinates of `appearance`. Shapes are (..., K) to (..., 2)."""
    uv, texture = uv[..., appearance.column : appearance.column + 2], appearance.material.texture
    return uv if texture is None else clamp_uv(uv, appearance.clamped, len(texture))


def _find_border_faces(material: ConvertedMaterial, corner_uv: np.ndarray) -> np.ndarray:
    """Returns a mask of the faces on which a condition of `material` may change, or that cross a clamped edge."""
    is_border = np.zeros(len(corner_uv), bool)
    for condition in (material.is_opaque, material.transmits, material.emits):
        if condition.terms:
            is_border |= condition.find_mixed_faces(corner_uv)
    for appearance in material.appearances:
        if appearance.clamped.any():
            clamped_uv = _select_uv(corner_uv, appearance)
            shifts = clamped_uv - corner_uv[..., appearance.column : appearance.column + 2]
            is_stretched = (np.ptp(shifts, axis=1) > _CLAMP_TOLERANCE) & (np.ptp(clamped_uv, axis=1) > 0)
            is_border |= is_stretched.any(axis=1)
    return is_border


def _classify_faces(mesh: Mesh, material: ConvertedMaterial) -> tuple[np.ndarray, np.ndarray]:
    """Returns masks of the faces that are drawn and of those that are glass. The rest are cut out."""
    corner_uv = mesh.uv[mesh.faces]
    is_opaque = material.is_opaque.evaluate(corner_uv)
    is_drawn = is_opaque & ~material.transmits.evaluate(corner_uv)
    return is_drawn, ~is_drawn & (is_opaque | material.is_covered.evaluate(corner_uv))


def _may_be_drawn(mesh: Mesh, material: ConvertedMaterial) -> bool:
    return bool(_classify_faces(mesh, material)[0].any() or _find_border_faces(material, mesh.uv[mesh.faces]).any())


def _split_by_appearance(
    mesh: Mesh, material: ConvertedMaterial, is_drawn: np.ndarray, is_single_sided: bool
) -> Iterator[Submesh]:
    emits = material.emits.evaluate(mesh.uv[mesh.faces])
    for appearance, face_mask in zip(material.appearances, (is_drawn & ~emits, is_drawn & emits), strict=False):
        if face_mask.any():
            colors = mesh.colors
            if colors is not None:
                colors = (colors + appearance.emitted_fraction * (1 - colors)).astype(np.float32)
            part = Mesh(mesh.vertices, mesh.normals, _select_uv(mesh.uv, appearance), mesh.faces[face_mask], colors)
            for piece, piece_material in split_palette(
                part, replace(appearance.material, is_single_sided=is_single_sided)
            ):
                yield Submesh(sort_by_morton_code(piece), piece_material)


def build_submeshes(
    converter: MaterialConverter,
    primitives: Sequence[MeshPrimitive],
    translation: np.ndarray,
    is_baked: bool,
    double_sided: bool,
) -> tuple[dict[ObjectNode, list[Submesh]], Mesh | None]:
    """Returns the visible submeshes of each object node, and the glass of the scene if it has any.

    Args:
        converter: Converter for the materials of `primitives`.
        primitives: The instances of all primitives.
        translation: Added to every vertex, shape (3,).
        is_baked: Whether the colors include lighting.
        double_sided: Whether the backs of single-sided faces are visible too.
    """
    convert_material = cache(partial(converter.convert_material, is_baked=is_baked))
    materials = [convert_material(primitive.material) for primitive in primitives]
    meshes = [
        compute_smooth_normals(replace(mesh.translate(*translation), uv=np.hstack([mesh.uv, extra_uv])))
        for _, mesh, _, extra_uv in primitives
    ]
    drawn_indices = [index for index, mesh in enumerate(meshes) if _may_be_drawn(mesh, materials[index])]
    drawn_meshes = separate_back_to_back_faces(
        [meshes[index] for index in drawn_indices],
        [materials[index].is_double_sided for index in drawn_indices],
        [bool(materials[index].is_opaque.terms or materials[index].transmits.terms) for index in drawn_indices],
    )
    spacing = np.inf if is_baked else select_subdivision_spacing(drawn_meshes, LIGHT_SPACING, _MAX_ADDED_FACES)
    borders = {}
    for index, drawn_mesh in zip(drawn_indices, drawn_meshes, strict=True):
        mesh = meshes[index] = subdivide_mesh(drawn_mesh, spacing)
        is_border = _find_border_faces(materials[index], mesh.uv[mesh.faces])
        if is_border.any():
            borders[index] = replace(mesh, faces=mesh.faces[is_border])
    spacing = select_subdivision_spacing(list(borders.values()), BORDER_SPACING, _MAX_ADDED_FACES)

    submeshes: dict[ObjectNode, list[Submesh]] = defaultdict(list)
    glass = []
    for index, material in enumerate(materials):
        mesh = meshes[index]
        if index in borders:
            mesh = subdivide_mesh(mesh, spacing, partial(_find_border_faces, material))
        is_drawn, is_glass = _classify_faces(mesh, material)
        parts = _split_by_appearance(mesh, material, is_drawn, not (double_sided or material.is_double_sided))
        submeshes[primitives[index].object_node] += parts if is_baked else map(limit_albedo, parts)
        if is_glass.any():
            glass.append(replace(mesh, uv=mesh.uv[:, :2], colors=None).select_faces(is_glass))
    return submeshes, merge_meshes(glass) if glass else None
