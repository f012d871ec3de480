"""Reads the primitives of a glTF file and places their instances."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from navstress.core.errors import InputError
from navstress.scenes.importers.gltf.buffers import GltfDocument
from navstress.scenes.importers.gltf.materials import MaterialConverter
from navstress.scenes.importers.gltf.nodes import SceneNode, read_faces
from navstress.scenes.importers.gltf.schema import Primitive
from navstress.scenes.importers.labels import (
    ObjectNode,
)
from navstress.scenes.mesh import Mesh


class MeshPrimitive(NamedTuple):
    """One instance of a glTF primitive.

    Attributes:
        object_node: The object node that owns it.
        mesh: Its geometry, with counterclockwise front faces and without normals.
        material: Its material index.
        extra_uv: The columns of `MaterialConverter.read_uv` that follow the two in `mesh.uv`.
    """

    object_node: ObjectNode
    mesh: Mesh
    material: int | None
    extra_uv: np.ndarray


def _read_mesh(document: GltfDocument, materials: MaterialConverter, primitive: Primitive) -> tuple[Mesh, np.ndarray]:
    """Returns the `mesh` and the `extra_uv` of a `MeshPrimitive`."""
    vertex_indices, faces = np.unique(read_faces(document, primitive), return_inverse=True)
    position_accessor, color_accessor = (primitive.attributes.get(key) for key in ("POSITION", "COLOR_0"))
    assert position_accessor is not None
    positions = document.read_accessor(position_accessor, (3,), vertex_indices)
    colors, alpha = None, None
    if color_accessor is not None:
        colors = document.read_accessor(color_accessor, (3, 4), vertex_indices).clip(0, 1)
        colors, alpha = colors[:, :3], colors[:, 3:] if colors.shape[1] == 4 else None
    uv = materials.read_uv(primitive, vertex_indices, alpha)
    return Mesh(positions, np.zeros((0, 3)), uv[:, :2], faces.reshape(-1, 3), colors), uv[:, 2:]


def instantiate_primitives(
    document: GltfDocument,
    materials: MaterialConverter,
    nodes: Sequence[tuple[SceneNode, ObjectNode]],
    file_to_scene: np.ndarray,
) -> list[MeshPrimitive]:
    """Returns every instance of the primitives of `nodes`, transformed by `file_to_scene`, shape (3, 3)."""
    meshes: dict[int, tuple[Mesh, np.ndarray]] = {}
    instances = []
    for node, object_node in nodes:
        matrix = file_to_scene @ node.matrix[:3]
        for primitive in node.primitives:
            if id(primitive) not in meshes:
                meshes[id(primitive)] = _read_mesh(document, materials, primitive)
            mesh, extra_uv = meshes[id(primitive)]
            if len(mesh.faces):
                vertices = mesh.vertices @ matrix[:, :3].T + matrix[:, 3]
                # Under a mirroring transform, the front faces are the clockwise ones.
                faces = mesh.faces[:, ::-1] if np.linalg.det(matrix[:, :3]) < 0 else mesh.faces
                instance = replace(mesh, vertices=vertices, faces=faces)
                instances.append(MeshPrimitive(object_node, instance, primitive.material, extra_uv))
    if not instances:
        raise InputError("it has no triangles. Point and line primitives are not supported.")
    return instances
