"""Groups the faces of floors, screens and mirrors into planes, each of which shows one mirrored view."""

from typing import NamedTuple

import numpy as np

from navstress.scenes.mesh import normalize
from navstress.scenes.scene import Scene
from navstress.sim.rendering.ray_casting import copy_aligned
from navstress.sim.rendering.view_shading import FLOOR, MIRROR, SCREEN

_KINDS = {"hard floor": FLOOR, "screen": SCREEN, "mirror": MIRROR}
_NORMAL_TOLERANCE, _OFFSET_TOLERANCE = 0.01, 0.002
_MIN_AREA = 0.01
"""In square meters. Smaller planes, such as the facets of a curved screen, stay matte."""
_MAX_PLANES = 64


class Reflectors(NamedTuple):
    """The reflecting planes of a scene.

    Attributes:
        tags: For each face, 0 if it is matte, and otherwise 4 * its plane's index + its kind.
        planes: N x 4 rows of (unit normal, offset), with normal . point + offset = 0.
    """

    tags: np.ndarray
    planes: np.ndarray

    @classmethod
    def from_scene(cls, scene: Scene) -> Reflectors:
        """Finds the largest planes among the faces whose material's `surface` can reflect."""
        face_counts = [len(part.mesh.faces) for part in scene.submeshes]
        kinds = np.repeat([_KINDS.get(part.material.surface, 0) for part in scene.submeshes], face_counts)
        faces = np.flatnonzero(kinds)
        a, b, c = scene.mesh.vertices[scene.mesh.faces[faces]].astype(np.float64).swapaxes(0, 1)
        products = np.cross(b - a, c - a)
        areas, normals = np.linalg.norm(products, axis=1) / 2, normalize(products)
        offsets = -(normals * a).sum(axis=1)
        keys = np.column_stack([kinds[faces], normals / _NORMAL_TOLERANCE, offsets / _OFFSET_TOLERANCE])
        groups = np.unique(np.rint(keys).astype(np.int32), axis=0, return_inverse=True)[1]
        group_areas = np.bincount(groups, areas)
        largest = np.argsort(-group_areas, kind="stable")[:_MAX_PLANES]
        tags, planes = copy_aligned(np.zeros(len(kinds)), np.uint32), []
        for index, group in enumerate(largest[group_areas[largest] >= _MIN_AREA].tolist()):
            members = groups == group
            tags[faces[members]] = 4 * index + kinds[faces[members]]
            normal = normalize(products[members].sum(axis=0))
            planes.append([*normal, -np.average(a[members] @ normal, weights=areas[members])])
        return cls(tags, np.reshape(planes, (-1, 4)))
