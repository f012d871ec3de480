"""Exports scene objects as binary glTF."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import trimesh
from PIL import Image
from trimesh.visual import TextureVisuals
from trimesh.visual.material import PBRMaterial

from navstress.scenes.scene import SceneObject, Submesh


def _convert_to_trimesh(submesh: Submesh) -> trimesh.Trimesh:
    mesh, material = submesh
    albedo = np.multiply(np.ones((1, 1, 3)) if material.texture is None else material.texture, material.color)
    image = Image.fromarray(np.rint(255 * trimesh.visual.color.linear_to_srgb(albedo.clip(0, 1))).astype(np.uint8))
    # The v axis of trimesh points up, and trimesh flips it on glTF export.
    uv = mesh.uv / material.tile_size * (1, -1) + (0, 1)
    is_double_sided = not material.is_single_sided
    visual = TextureVisuals(
        uv, PBRMaterial(baseColorTexture=image, metallicFactor=0, roughnessFactor=1, doubleSided=is_double_sided)
    )
    return trimesh.Trimesh(mesh.vertices, mesh.faces, vertex_normals=mesh.normals, visual=visual, process=False)


def write_glb(objects: Iterable[SceneObject], path: Path) -> None:
    """Writes objects as diffuse, opaque meshes in scene coordinates.

    Args:
        objects: Objects to export. Each node is named after its object's category.
        path: Output .glb file.
    """
    submeshes = ((item.category, submesh) for item in objects for submesh in item.submeshes)
    nodes = {f"{category}-{index}": _convert_to_trimesh(submesh) for index, (category, submesh) in enumerate(submeshes)}
    path.write_bytes(trimesh.exchange.gltf.export_glb(trimesh.Scene(nodes), include_normals=True))
