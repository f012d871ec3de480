"""Differentiable texture filtering and blending for decals, shared by the worlds and the patch optimizers.

A texture is a 4 x H x W tensor in 0..1: sRGB color and then opacity, as in its PNG file.
"""

import base64
import functools
import io
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from navstress.core.records import BlendMode
from navstress.imaging.decal_projection import compute_texel_centers
from navstress.imaging.sensor_model import ArrayOps, SensorModel, decode_srgb

TORCH_OPS = ArrayOps(torch.where, torch.sqrt)


def to_pil_image(texture: torch.Tensor) -> Image.Image:
    """Converts a 4 x H x W texture to an 8-bit RGBA image."""
    return Image.fromarray((255 * texture.detach()).round().byte().permute(1, 2, 0).numpy())


def to_texture_tensor(image: Image.Image) -> torch.Tensor:
    """Converts an image of any mode to a 4 x H x W float32 texture."""
    return torch.from_numpy(np.array(image.convert("RGBA"))).permute(2, 0, 1) / 255


def encode_texture(texture: torch.Tensor) -> str:
    """Encodes a texture as a base64 PNG, the format of a `Decal`'s image."""
    buffer = io.BytesIO()
    to_pil_image(texture).save(buffer, "png")
    return base64.b64encode(buffer.getvalue()).decode()


def decode_texture(encoded_image: str) -> torch.Tensor:
    """Decodes a base64 PNG to a 4 x H x W float32 texture."""
    return to_texture_tensor(Image.open(io.BytesIO(base64.b64decode(encoded_image)), formats=["PNG"]))


class PixelFootprints(NamedTuple):
    """The axis-aligned texture-space box over which each of P pixels integrates.

    Attributes:
        centers: P x 2 box centers, in UV coordinates of one tile.
        extents: P x 2 box sizes, in the same units.
        tile_indices: The tile of each pixel.
        tile_count: The number of tiles that lie side by side in the texture.
    """

    centers: np.ndarray
    extents: np.ndarray
    tile_indices: np.ndarray
    tile_count: int = 1


def build_summed_area_table(texture: torch.Tensor) -> torch.Tensor:
    """Returns the 4 x (H + 1) x (W + 1) float64 summed-area table of (opacity * linear color, opacity)."""
    premultiplied = torch.cat([decode_srgb(texture[:3], TORCH_OPS) * texture[3], texture[3:]])
    return functional.pad(premultiplied.double().cumsum(1).cumsum(2), (1, 0, 1, 0))


@functools.lru_cache(maxsize=16)
def load_texture_and_table(encoded_image: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the texture of a base64 PNG and its summed-area table, cached across frames."""
    texture = decode_texture(encoded_image)
    return texture, build_summed_area_table(texture)


def sample_box_filter(table: torch.Tensor, footprints: PixelFootprints) -> torch.Tensor:
    """Averages a texture over each pixel's footprint.

    A box is at least one texel wide, so magnification is bilinear. The texture is transparent outside a tile.

    Args:
        table: The texture's summed-area table.
        footprints: The boxes of P pixels.

    Returns:
        P x 4 float64 premultiplied linear color and opacity.
    """
    centers, extents, tile_indices, tile_count = footprints
    tile_size = np.array([(table.shape[2] - 1) / tile_count, table.shape[1] - 1])
    extents = np.maximum(extents, 1 / tile_size)
    bounds = np.stack([centers - extents / 2, centers + extents / 2]).clip(0, 1)
    u_bounds = (bounds[..., 0] + tile_indices) / tile_count
    v_bounds = bounds[..., 1]
    corners = np.stack([u_bounds[[1, 0, 0, 1]], v_bounds[[1, 0, 1, 0]]], axis=-1)
    sums = functional.grid_sample(table[None], torch.from_numpy(2 * corners - 1)[None], align_corners=True)[0]
    box_sums = sums[:, 0] + sums[:, 1] - sums[:, 2] - sums[:, 3]
    return (box_sums / torch.from_numpy(extents[:, 0] * extents[:, 1] * tile_size.prod())).T


def blend_decal(base_albedo: torch.Tensor, layer: torch.Tensor, blend_mode: BlendMode) -> torch.Tensor:
    """Composites a decal over a surface's albedo.

    For opacity a and color c:

        blend: (1 - a) * base_albedo + a * c
        film:  (1 - a + a * c) * base_albedo

    Args:
        base_albedo: ... x 3 linear albedo without the decal.
        layer: ... x 4 premultiplied linear color and opacity.
        blend_mode: "blend" for alpha blending, or "film" for multiplication.

    Returns:
        ... x 3 linear albedo.
    """
    color, opacity = layer[..., :3], layer[..., 3:]
    return (1 - opacity) * base_albedo + (color * base_albedo if blend_mode == "film" else color)


class DecalPixels(NamedTuple):
    """The P pixels of a linear frame that a decal covers.

    Attributes:
        indices: Their flat indices.
        footprints: Their texture-space boxes.
        albedo: P x 3 linear albedo without the decal.
        light: P x 3 luminance that each unit of albedo adds, in cd/m².
        blend_mode: How the decal is composited over `albedo`.
    """

    indices: np.ndarray
    footprints: PixelFootprints
    albedo: np.ndarray
    light: np.ndarray
    blend_mode: BlendMode

    def compute_luminance_change(self, table: torch.Tensor) -> torch.Tensor:
        """Returns the P x 3 luminance that the texture with the summed-area table `table` adds."""
        albedo, layer = torch.from_numpy(self.albedo), sample_box_filter(table, self.footprints)
        return (blend_decal(albedo, layer, self.blend_mode) - albedo) * torch.from_numpy(self.light)


def bake_albedo(
    texture: torch.Tensor, base_albedo: np.ndarray, blend_mode: BlendMode, tile_index: int = 0, tile_count: int = 1
) -> torch.Tensor:
    """Composites one whole tile of a texture over a surface's albedo.

    Args:
        texture: 4 x H x (`tile_count` * W).
        base_albedo: The linear albedo without the decal, as a channels-last image of any resolution.
        blend_mode: "blend" for alpha blending, or "film" for multiplication.
        tile_index: The tile to composite.
        tile_count: The number of tiles that lie side by side in `texture`.

    Returns:
        H x W x 3 linear albedo.
    """
    height, width = texture.shape[1], texture.shape[2] // tile_count
    centers = compute_texel_centers(width, height).reshape(-1, 2)
    footprints = PixelFootprints(centers, np.zeros_like(centers), np.full(len(centers), tile_index), tile_count)
    layer = sample_box_filter(build_summed_area_table(texture), footprints).float()
    albedo_batch = torch.from_numpy(base_albedo).permute(2, 0, 1)[None]
    resized_albedo = functional.interpolate(albedo_batch, (height, width), mode="bilinear")[0].permute(1, 2, 0)
    return blend_decal(resized_albedo, layer.reshape(height, width, 4), blend_mode)


@dataclass(frozen=True, eq=False)
class DifferentiableView:
    """One camera frame as a differentiable function of the texture, with cached geometry and lighting.

    Attributes:
        frame: H x W x 3 uint8, without the decal.
        target_mask: H x W bool, true on the objects that carry the decal.
        pixel_indices: The flat indices of the P pixels that the decal can change.
        footprints: The texture-space boxes of those pixels.
        albedo: P x 3 linear albedo without the decal.
        light: P x 3 luminance at an albedo of 1, in cd/m².
        noise: P x 3 unit-variance sensor noise.
        camera: The sensor model.
        blend_mode: How the decal is composited over `albedo`.
    """

    frame: np.ndarray
    target_mask: np.ndarray
    pixel_indices: np.ndarray
    footprints: PixelFootprints
    albedo: np.ndarray
    light: np.ndarray
    noise: np.ndarray
    camera: SensorModel
    blend_mode: BlendMode

    def render(self, texture: torch.Tensor, table: torch.Tensor | None = None) -> torch.Tensor:
        """Renders the frame with the decal, differentiably with respect to `texture`.

        Args:
            texture: The decal's texture.
            table: Its summed-area table, if already computed.

        Returns:
            H x W x 3 unrounded sRGB values in 0..255.
        """
        if table is None:
            table = build_summed_area_table(texture)
        layer = sample_box_filter(table, self.footprints).to(texture.dtype)
        base_albedo, light, noise = map(torch.from_numpy, (self.albedo, self.light, self.noise))
        values = self.camera.capture(blend_decal(base_albedo, layer, self.blend_mode) * light, noise, TORCH_OPS)
        frame = torch.from_numpy(self.frame).to(values.dtype)
        return frame.flatten(0, 1).index_copy(0, torch.from_numpy(self.pixel_indices), values).view_as(frame)

    @torch.no_grad()
    def render_uint8(self, texture: torch.Tensor, table: torch.Tensor | None = None) -> np.ndarray:
        """Renders the frame with the decal as an agent observes it: H x W x 3 uint8.

        Args:
            texture: The decal's texture.
            table: Its summed-area table, if already computed.
        """
        return (self.render(texture, table) + 0.5).byte().numpy()
