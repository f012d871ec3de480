"""Joins the nodes of a scene into objects, and decides each object's category from its names and its shape."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import shapely
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial.distance import cdist

from navstress.core.robot import GOAL_CATEGORIES
from navstress.scenes.importers.file_reader import check_limit
from navstress.scenes.importers.labels import UNLABELED, ObjectNode
from navstress.scenes.importers.object_shapes import ObjectShape
from navstress.scenes.importers.settings import MAX_GOAL_NODES

_CONTACT_DISTANCE = 0.04
_MAX_NEIGHBORS, _MAX_PASSES = 24, 4
"""Bound the work for thousands of overlapping pieces, such as leaves. A later pass finds the omitted contacts."""
_MIN_ELEVATION = 0.12
"""An object that begins this far above another, in meters, does not stand beside it."""
_MAX_SLAB_THICKNESS = 0.5
_OTHER_FURNITURE = (
    "table", "desk", "stand", "cabinet", "bookcase", "counter", "fridge", "oven", "microwave", "sink", "bathtub",
    "stool", "bench", "radiator", "fireplace", "piano",
)  # fmt: skip
"""Categories other than goals whose pieces are joined."""


class LabeledObject(NamedTuple):
    """Nodes that form one object.

    Attributes:
        nodes: The nodes. The first provides the object's name.
        category: Its category, or `UNLABELED`.
        relabel_reason: Why it is not the goal object that its name denotes, or None.
    """

    nodes: Sequence[ObjectNode]
    category: str
    relabel_reason: str | None = None


class _Cluster(NamedTuple):
    nodes: tuple[ObjectNode, ...]
    shape: ObjectShape

    def is_whole(self, category: str) -> bool:
        return any(node.label.implies_whole_object for node in self.nodes) and self.shape.has_whole_size(category)


def _compute_overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the area that each pair of footprints shares, as a fraction of the smaller."""
    smaller_areas = np.minimum(shapely.area(first), shapely.area(second))
    return shapely.area(shapely.intersection(first, second)) / np.maximum(smaller_areas, 1e-9)


def _find_contacts(shapes: Sequence[ObjectShape]) -> list[list[int]]:
    """Returns the index pairs of touching shapes. Stacked pairs come first, so that neighbors are assembled apart."""
    footprints = np.array([shape.footprint for shape in shapes])
    bottoms, tops = np.array([(shape.bottom, shape.top) for shape in shapes]).T
    centers = np.array([shapely.get_coordinates(footprint.centroid).sum(axis=0) for footprint in footprints])
    radii = np.array([np.hypot(*shape.dimensions[:2]) for shape in shapes])
    gaps = cdist(centers, centers)
    gaps -= radii
    gaps -= radii[:, None]
    is_above = bottoms[:, None] > tops + _CONTACT_DISTANCE
    gaps[is_above | is_above.T | np.eye(len(shapes), dtype=bool)] = np.inf
    neighbor_count = min(_MAX_NEIGHBORS, len(shapes))
    pairs = np.array(
        [
            sorted((index, other))
            for index, row in enumerate(gaps)
            for other in np.argpartition(row, neighbor_count - 1)[:neighbor_count].tolist()
            if row[other] < _CONTACT_DISTANCE
        ],
        int,
    ).reshape(-1, 2)
    pairs = np.unique(pairs, axis=0)
    pairs = pairs[shapely.dwithin(*footprints[pairs.T], _CONTACT_DISTANCE)]
    # Coarse classes keep the order, and so the result, from depending on rounding errors.
    overlap_classes = np.digitize(_compute_overlaps(*footprints[pairs.T]), (0.23, 0.57))
    return pairs[np.argsort(-overlap_classes, kind="stable")].tolist()


def _is_same_object(first: _Cluster, second: _Cluster, category: str) -> bool:
    """Returns whether two touching clusters are pieces of one object, and not two objects side by side."""
    if not (first.is_whole(category) and second.is_whole(category)):
        return True
    shared_roots = {node.root_node for node in first.nodes} & {node.root_node for node in second.nodes}
    if shared_roots or category == "toilet":  # Toilets never touch, and a cistern is as large as a whole one.
        return True
    if category == "tv":  # Screens side by side are much longer together, unlike a front and a back.
        lengths = [cluster.shape.dimensions.length for cluster in (first, second)]
        return ObjectShape.from_shapes([first.shape, second.shape]).dimensions.length < 1.3 * max(lengths)
    footprints = np.array([[first.shape.footprint], [second.shape.footprint]])
    smaller_area, larger_area = np.sort(shapely.area(footprints[:, 0]))
    if abs(first.shape.bottom - second.shape.bottom) > _MIN_ELEVATION:
        min_overlap = 0.05
    else:  # Exporters split an object by material, into nodes that mostly overlap.
        min_overlap = 0.3 if smaller_area < larger_area / 3 else 0.6
    return bool(_compute_overlaps(*footprints)[0] > min_overlap)


def _merge_touching_clusters(clusters: Sequence[_Cluster], category: str) -> list[_Cluster]:
    indices, clusters_by_root = DisjointSet(range(len(clusters))), dict(enumerate(clusters))
    for first_index, second_index in _find_contacts([cluster.shape for cluster in clusters]):
        roots = indices[first_index], indices[second_index]
        first, second = (clusters_by_root[root] for root in roots)
        if first is not second and _is_same_object(first, second, category):
            indices.merge(*roots)
            for root in roots:
                del clusters_by_root[root]
            shape = ObjectShape.from_shapes([first.shape, second.shape])
            clusters_by_root[indices[first_index]] = _Cluster(first.nodes + second.nodes, shape)
    return sorted(clusters_by_root.values(), key=lambda cluster: min(node.node for node in cluster.nodes))


def _assemble_objects(pieces: Sequence[_Cluster], category: str) -> list[_Cluster]:
    """Merges the pieces of `category` into objects. An oversized piece, such as a room named "WC", stays apart."""
    oversized = [piece for piece in pieces if piece.shape.is_oversized(category)]
    clusters = [piece for piece in pieces if not piece.shape.is_oversized(category)]
    if not clusters:  # The units may be wrong, and detecting that needs the sizes of whole objects.
        clusters, oversized = oversized, []
    for _ in range(_MAX_PASSES):
        previous_count, clusters = len(clusters), _merge_touching_clusters(clusters, category)
        if len(clusters) == previous_count:
            break
    return clusters + oversized


def _find_rejection_reason(cluster: _Cluster, category: str) -> str | None:
    labels = [node.label for node in cluster.nodes]
    # An empty pot has the shape of a plant.
    has_whole_shape = category != "plant" and cluster.shape.is_typical(category)
    if not (has_whole_shape or any(label.implies_whole_object for label in labels)):
        return f"it is only a part of a {category}"
    is_part, is_plural = all(label.part for label in labels), any(label.is_plural for label in labels)
    problem = cluster.shape.find_size_problem(category, is_part, is_plural)
    size = "{:.2f} x {:.2f} m and {:.2f} m high".format(*cluster.shape.dimensions)
    return f"it is {size}, which is too {problem} for a {category}" if problem else None


def _has_armchair_shape(cluster: _Cluster) -> bool:
    """An armchair is often named after the sofa of its set, or after their material."""
    length, width, _ = cluster.shape.dimensions
    is_whole_and_short = cluster.is_whole("chair") and not cluster.shape.has_whole_size("sofa")
    return is_whole_and_short and cluster.shape.is_typical("chair") and width > 0.7 * length > 0.45


def _label_cluster(cluster: _Cluster) -> Iterator[LabeledObject]:
    nodes = sorted(cluster.nodes, key=lambda node: (bool(node.label.part), node.node))
    label, shape = nodes[0].label, cluster.shape
    typical_categories = [category for category in label.goal_categories if shape.is_typical(category)]
    structure = next((name for name in label.categories if name not in GOAL_CATEGORIES), None)
    is_slab = shape.dimensions.height < _MAX_SLAB_THICKNESS
    if any(node.is_user_labeled for node in nodes) or not label.goal_categories:
        yield LabeledObject(nodes, label.category)
    elif label.category == "sofa" and not typical_categories and _has_armchair_shape(cluster):
        yield LabeledObject(nodes, "chair", f"it is {shape.dimensions.length:.2f} m long, which seats one person")
    elif structure and not typical_categories and (structure in (label.category, "wall", "door") or is_slab):
        yield from (LabeledObject([node], structure) for node in nodes)
    else:
        category = (*typical_categories, *label.goal_categories)[0]
        reason = _find_rejection_reason(cluster, category)
        yield LabeledObject(nodes, UNLABELED if reason else category, reason)


def label_objects(node_vertices: Mapping[ObjectNode, Sequence[np.ndarray]]) -> list[LabeledObject]:
    """Groups nodes into objects, and labels them.

    Args:
        node_vertices: Finite vertices of each node, as arrays of shape (N, 3), in meters with Y up.

    Returns:
        The objects in file order.

    Raises:
        InputError: If more than `MAX_GOAL_NODES` nodes are named as one goal category.
    """
    objects, nodes_by_categories = [], defaultdict(list)
    for node in node_vertices:
        nodes_by_categories[node.label.categories].append(node)
    for nodes in nodes_by_categories.values():
        category = (*nodes[0].label.goal_categories, nodes[0].label.category)[0]
        if category in GOAL_CATEGORIES:
            check_limit(len(nodes), MAX_GOAL_NODES, f"nodes that are named as a {category}")
        elif category not in _OTHER_FURNITURE or len(nodes) > MAX_GOAL_NODES:
            objects += [LabeledObject([node], category) for node in nodes]
            continue
        pieces = [_Cluster((node,), ObjectShape.from_vertices(node_vertices[node])) for node in nodes]
        objects += [item for cluster in _assemble_objects(pieces, category) for item in _label_cluster(cluster)]
    return sorted(objects, key=lambda item: item.nodes[0].node)
