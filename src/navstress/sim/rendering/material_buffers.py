"""The tables of a scene's faces and textures."""

import math
from functools import lru_cache

import numpy as np

from navstress.core.records import WallTexture
from navstress.imaging.sensor_model import decode_srgb
from navstress.scenes.mesh import normalize
from navstress.scenes.scene import Scene
from navstress.sim.rendering.light_baking import get_base_color
from navstress.sim.rendering.ray_casting import allocate_aligned, copy_aligned
from navstress.sim.rendering.shading import WALL_TEXTURE_SIZE

_WHITE = np.ones((1, 1, 3), np.float32)


def _pack_colors(colors: np.ndarray) -> np.ndarray:
    """Packs RGB colors in [0, 1] into uint32 values, at 10 bits per channel."""
    red, green, blue = np.rint(1023 * colors).astype(np.uint32).T
    return red | green << 10 | blue << 20


def build_mip_chain(image: np.ndarray) -> np.ndarray:
    """Returns the packed texels of all mip levels of a square texture whose side is a power of two."""
    levels = [image]
    while len(image) > 1:
        image = (image[::2, ::2] + image[1::2, ::2] + image[::2, 1::2] + image[1::2, 1::2]) / 4
        levels.append(image)
    return _pack_colors(np.concatenate([level.reshape(-1, 3) for level in levels]))


class MaterialBuffers:
    """The geometry and material data of `scene` that the kernels read.

    Attributes:
        faces: The flat face table, with 16 columns that `shading.read_face` reads. Integer columns store bits.
        texels: The mip chains of all textures.
        colors: The packed vertex colors, or None if the scene has none.
        uv: V x 2 texture coordinates, in texture widths.
    """

    def __init__(self, scene: Scene) -> None:
        mesh = scene.mesh
        textures = [_WHITE if part.material.texture is None else part.material.texture for part in scene.submeshes]
        unique_textures = {id(texture): texture for texture in textures}
        chains = {key: build_mip_chain(texture) for key, texture in unique_textures.items()}
        starts = dict(zip(chains, np.cumsum([0, *map(len, chains.values())]), strict=False))
        self.texels = copy_aligned(np.concatenate(list(chains.values())), np.uint32)
        self.uv = np.concatenate([part.mesh.uv / part.material.tile_size for part in scene.submeshes])
        self.colors = None if mesh.colors is None else copy_aligned(_pack_colors(mesh.colors), np.uint32)

        face_counts = [len(part.mesh.faces) for part in scene.submeshes]
        normals = mesh.compute_face_normals()
        uv_edge_1, uv_edge_2 = (self.uv[mesh.faces[:, corner]] - self.uv[mesh.faces[:, 0]] for corner in (1, 2))
        uv_area = np.abs(uv_edge_1[:, 0] * uv_edge_2[:, 1] - uv_edge_1[:, 1] * uv_edge_2[:, 0]) / 2
        self.faces = allocate_aligned(16 * len(mesh.faces), np.float32)
        table = self.faces.reshape(-1, 16)
        integer_table = table.view(np.uint32)
        integer_table[:, 0:3] = mesh.faces
        table[:, 3:6] = np.repeat([get_base_color(part.material) for part in scene.submeshes], face_counts, axis=0)
        table[:, 6:9] = normalize(normals)
        integer_table[:, 9:11] = np.repeat(
            [(starts[id(texture)], len(texture)) for texture in textures], face_counts, axis=0
        )
        table[:, 11] = integer_table[:, 10] * np.sqrt(uv_area / (np.linalg.norm(normals, axis=1) + 1e-12))
        integer_table[:, 12] = scene.face_instances
        integer_table[:, 13] = len(mesh.vertices) * scene.is_imported_mesh
        table[:, 14] = np.isin(scene.face_instances, scene.find_instances("wall"))
        table[:, 15] = 0


@lru_cache(maxsize=64)
def build_wall_texels(wallpaper: WallTexture) -> np.ndarray:
    """Returns the packed mip chain of `wallpaper`, upsampled to a fixed size."""
    colors = decode_srgb(np.frombuffer(bytes.fromhex(wallpaper.colours), np.uint8) / 255)
    side = math.isqrt(len(colors) // 3)
    return build_mip_chain(
        colors.reshape(side, side, 3).repeat(WALL_TEXTURE_SIZE // side, 0).repeat(WALL_TEXTURE_SIZE // side, 1)
    )
