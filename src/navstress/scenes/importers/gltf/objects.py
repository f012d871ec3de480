"""Groups the nodes of a glTF file into labeled objects."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from navstress.core.errors import InputError
from navstress.core.robot import GOAL_CATEGORIES
from navstress.scenes.importers.floor_detection import GoalBounds
from navstress.scenes.importers.gltf.primitives import MeshPrimitive
from navstress.scenes.importers.labels import UNLABELED, ObjectNode
from navstress.scenes.importers.object_grouping import label_objects
from navstress.scenes.scene import SceneObject, Submesh, SurfaceKind

_SURFACE_KINDS: dict[str, SurfaceKind] = {"floor": "hard floor", "tv": "screen", "mirror": "mirror"}


def compute_bounds(point_arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Returns the bounding box of arrays of shape (N, 3), shape (2, 3)."""
    columns = (np.ascontiguousarray(points.T) for points in point_arrays)  # NumPy reduces long rows faster.
    corners = np.array([(values.min(axis=1), values.max(axis=1)) for values in columns])
    return np.stack([corners[:, 0].min(axis=0), corners[:, 1].max(axis=0)])


def _collect_node_vertices(primitives: Sequence[MeshPrimitive]) -> dict[ObjectNode, list[np.ndarray]]:
    node_vertices = defaultdict(list)
    for primitive in primitives:
        node_vertices[primitive.object_node].append(primitive.mesh.vertices)
    return node_vertices


def compute_node_bounds(primitives: Sequence[MeshPrimitive]) -> dict[ObjectNode, np.ndarray]:
    """Returns the bounding box of each object node, shape (2, 3)."""
    return {node: compute_bounds(vertices) for node, vertices in _collect_node_vertices(primitives).items()}


def list_goal_bounds(primitives: Sequence[MeshPrimitive]) -> list[GoalBounds]:
    """Returns the category and bounding box of each whole object that is named as a goal.

    Objects of an implausible size are included, because they reveal wrong units or a wrong up axis.
    """
    node_vertices, goals = _collect_node_vertices(primitives), []
    for nodes, category, relabel_reason in label_objects(node_vertices):
        is_misshapen = (
            relabel_reason and category == UNLABELED and any(node.label.implies_whole_object for node in nodes)
        )
        if is_misshapen or category in GOAL_CATEGORIES:
            bounds = compute_bounds(vertices for node in nodes for vertices in node_vertices[node])
            goals.append((nodes[0].label.goal_categories[0] if is_misshapen else category, bounds))
    return goals


def _assign_surface_kind(item: SceneObject) -> SceneObject:
    """Marks the surfaces of `item` that can reflect: all of a floor or a TV, and the thinnest part of a mirror."""
    kind = _SURFACE_KINDS.get(item.category)
    if kind is None:
        return item
    # The smallest eigenvalue of the vertices' covariance grows with a part's thickness.
    thicknesses = [np.linalg.eigvalsh(np.cov(mesh.vertices.T))[0] for mesh, _ in item.submeshes]
    submeshes = (
        Submesh(
            mesh, replace(material, surface=kind) if kind != "mirror" or thickness == min(thicknesses) else material
        )
        for (mesh, material), thickness in zip(item.submeshes, thicknesses, strict=True)
    )
    return replace(item, submeshes=tuple(submeshes))


def build_objects(
    primitives: Sequence[MeshPrimitive], node_submeshes: Mapping[ObjectNode, Sequence[Submesh]]
) -> tuple[tuple[SceneObject, ...], list[str]]:
    """Returns the scene's objects, and notes on those whose category differs from their name."""
    notes = []
    objects = []
    for nodes, category, relabel_reason in label_objects(_collect_node_vertices(primitives)):
        name = nodes[0].name
        if relabel_reason:
            outcome = "left unlabeled" if category == UNLABELED else f"labeled a {category}"
            notes.append(f"{name!r} is {outcome}, because {relabel_reason}.")
        submeshes = tuple(submesh for node in nodes for submesh in node_submeshes[node])
        if submeshes:
            objects.append(SceneObject(category, submeshes, name))
    if not objects:
        raise InputError("all of its surfaces are transparent.")
    return tuple(map(_assign_surface_kind, objects)), notes
