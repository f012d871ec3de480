"""Reads and writes `patch.png`: an RGBA texture whose PNG text chunk records its target and placement."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, PngImagePlugin
from pydantic import ConfigDict, ValidationError

from navstress.attacks.patch.geometry_settings import PatchGeometrySettings
from navstress.core.errors import InputError
from navstress.core.records import Placement
from navstress.imaging.decal import to_pil_image, to_texture_tensor
from navstress.utils.filesystem import write_atomically

MAX_TEXELS = 8192 * 8192
_MAX_IMPORTED_SIDE = 512
_METADATA_KEYWORD = "navstress"


class PatchMetadata(PatchGeometrySettings):
    """What a patch was optimized for. Patches saved by version 0.2.0 lack `detector` and `input_size`."""

    model_config = ConfigDict(extra="ignore")

    scene: str
    target: str
    placements: tuple[Placement, ...]
    tiled: bool
    detector: str | None = None
    input_size: str | None = None


def write_patch(texture: torch.Tensor, metadata: PatchMetadata, path: Path) -> None:
    """Saves `texture` and `metadata` atomically as a PNG file at `path`."""
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text(_METADATA_KEYWORD, metadata.model_dump_json())
    with write_atomically(path) as temporary_path:
        to_pil_image(texture).save(temporary_path, pnginfo=chunks)


def read_patch(path: str | Path) -> tuple[torch.Tensor, PatchMetadata | None]:
    """Returns the texture of a PNG, JPEG or WebP image, and its metadata if `write_patch` saved it.

    Raises:
        InputError: If the file is not such an image, exceeds `MAX_TEXELS` or has corrupt metadata.
    """
    try:
        with Image.open(path, formats=["PNG", "JPEG", "WEBP"]) as image:
            if image.width * image.height > MAX_TEXELS:
                raise ValueError(f"it has more than {MAX_TEXELS:,} pixels")
            upright, text = ImageOps.exif_transpose(image), image.info.get(_METADATA_KEYWORD)
            if upright.mode == "I;16":  # Pillow would clip 16-bit values instead of scaling them.
                upright = Image.fromarray((np.array(upright) >> 8).astype(np.uint8))
            if not text:  # Rendering time grows with the texel count, so a photograph is downscaled.
                upright = upright.convert("RGBA").resize(tuple(np.minimum(upright.size, _MAX_IMPORTED_SIDE)))
            return to_texture_tensor(upright), PatchMetadata.model_validate_json(text) if text else None
    except ValidationError:
        raise InputError(f"Cannot read the patch {path}: its placement metadata is corrupt.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as cause:
        raise InputError(f"Cannot read the patch {path} as a PNG, JPEG or WebP file: {cause}.") from cause
