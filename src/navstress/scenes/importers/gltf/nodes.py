"""Flattens the glTF node hierarchy and reads triangle indices."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from navstress.core.errors import InputError
from navstress.scenes.importers.file_reader import check_limit
from navstress.scenes.importers.gltf.buffers import GltfDocument
from navstress.scenes.importers.gltf.schema import FAN, STRIP, TRIANGLES, Node, Primitive, get_table_entry
from navstress.scenes.importers.settings import MAX_NODES, MAX_TRIANGLES


class SceneNode(NamedTuple):
    """Node of the flattened hierarchy.

    Attributes:
        names: The node name (`#` and its index if it has none), followed by the mesh name if it has a mesh.
        parent: Index of the parent in the flattened list, where parents precede children. None for a root.
        matrix: Transform from node to file coordinates, shape (4, 4).
        primitives: Triangle primitives of the node's mesh.
        light: Index of the node's light, if any.
    """

    names: tuple[str, ...]
    parent: int | None
    matrix: np.ndarray
    primitives: list[Primitive]
    light: int | None


def _compose_transform(translation: np.ndarray, rotation: np.ndarray, scale: np.ndarray) -> np.ndarray:
    if not 0 < np.linalg.norm(rotation) < np.inf:
        raise InputError("a node's rotation is not a unit quaternion.")
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = Rotation.from_quat(rotation).as_matrix() * scale, translation
    return matrix


def _get_local_transform(node: Node) -> np.ndarray:
    if node.matrix:
        return np.reshape(node.matrix, (4, 4)).T
    return _compose_transform(*map(np.array, (node.translation, node.rotation, node.scale)))


def _read_instance_transforms(document: GltfDocument, node: Node, count: int) -> list[np.ndarray]:
    """Returns the per-instance matrices of EXT_mesh_gpu_instancing."""
    columns = [
        document.read_accessor(node.copies[key], (len(default),), np.arange(count))
        if key in node.copies
        else [default] * count
        for key, default in (("TRANSLATION", (0, 0, 0)), ("ROTATION", (0, 0, 0, 1)), ("SCALE", (1, 1, 1)))
    ]
    return [_compose_transform(*map(np.array, row)) for row in zip(*columns, strict=True)]


def _count_indices(document: GltfDocument, primitive: Primitive) -> int:
    return document.count_elements(primitive.attributes["POSITION"] if primitive.indices is None else primitive.indices)


def read_faces(document: GltfDocument, primitive: Primitive) -> np.ndarray:
    """Returns the int64 vertex indices of a triangle list, strip or fan, shape (F, 3)."""
    count = _count_indices(document, primitive)
    indices = np.arange(count) if primitive.indices is None else document.read_accessor(primitive.indices, (1,))[:, 0]
    if primitive.mode == TRIANGLES:
        return indices[: count - count % 3].astype(np.int64).reshape(-1, 3)
    first = np.arange(count - 2)
    parity = first % 2 if primitive.mode == STRIP else 0
    order = [first if primitive.mode == STRIP else 0 * first, first + 1 + parity, first + 2 - parity]
    return indices[np.stack(order, axis=1)].astype(np.int64)


def flatten_nodes(document: GltfDocument) -> list[SceneNode]:
    """Returns the nodes of the default scene in depth-first order, with one node per mesh instance.

    A node that KHR_node_visibility hides, and its descendants, have neither primitives nor a light.

    Raises:
        InputError: If the hierarchy is not a forest, or exceeds `MAX_TRIANGLES` or `MAX_NODES`.
    """
    gltf = document.gltf
    mesh_primitives = [
        [
            primitive
            for primitive in mesh.primitives
            if primitive.mode in (TRIANGLES, STRIP, FAN) and "POSITION" in primitive.attributes
        ]
        for mesh in gltf.meshes
    ]
    triangle_counts = [
        sum(_count_indices(document, primitive) // (3 if primitive.mode == TRIANGLES else 1) for primitive in mesh)
        for mesh in mesh_primitives
    ]
    children = {child for node in gltf.nodes for child in node.children}
    parentless = [index for index in range(len(gltf.nodes)) if index not in children]
    roots = get_table_entry(gltf.scenes, gltf.scene, "scene").nodes if gltf.scenes else parentless

    nodes: list[SceneNode] = []
    stack: list[tuple[int, int | None, bool]] = [(root, None, True) for root in reversed(roots)]
    visited, triangle_count, primitive_count = set(), 0, 0
    while stack:
        index, parent, is_visible = stack.pop()
        node = get_table_entry(gltf.nodes, index, "node")
        if index in visited:
            raise InputError(f"node {index} has two parents, or is its own ancestor.")
        visited.add(index)
        is_visible = is_visible and node.visible
        stack += [(child, len(nodes), is_visible) for child in reversed(node.children)]
        matrix = _get_local_transform(node) if parent is None else nodes[parent].matrix @ _get_local_transform(node)
        scene_node = SceneNode((node.name or f"#{index}",), parent, matrix, [], node.light if is_visible else None)
        if node.mesh is None:
            nodes.append(scene_node)
            continue
        scene_node = scene_node._replace(
            names=(*scene_node.names, get_table_entry(gltf.meshes, node.mesh, "mesh").name or "")
        )
        if not is_visible:
            nodes.append(scene_node)
            continue
        instance_count = min((document.count_elements(accessor) for accessor in node.copies.values()), default=1)
        triangle_count += instance_count * triangle_counts[node.mesh]
        primitive_count += instance_count * max(1, len(mesh_primitives[node.mesh]))
        check_limit(triangle_count, MAX_TRIANGLES, "or more triangles, with every instance counted")
        check_limit(primitive_count, MAX_NODES, "or more meshes, with every instance counted")
        if node.copies:
            instance_matrices = (matrix @ local for local in _read_instance_transforms(document, node, instance_count))
            nodes += [
                scene_node,
                *(
                    SceneNode(scene_node.names, parent, instance_matrix, mesh_primitives[node.mesh], None)
                    for instance_matrix in instance_matrices
                ),
            ]
        else:
            nodes.append(scene_node._replace(primitives=mesh_primitives[node.mesh]))
    return nodes
