"""Opens texture images within the size limits."""

import io
import math
import warnings
from pathlib import Path

from PIL import Image

from navstress.core.errors import InputError
from navstress.scenes.importers.file_reader import check_limit, read_bytes
from navstress.scenes.importers.settings import MAX_BYTES, MAX_TEXTURE_PIXELS

KTX2_REFUSAL = (
    "its textures are compressed as KTX2 (Basis Universal), which navstress cannot read. Install KTX-Software 4.4 or "
    "later, and convert the file with `npx @gltf-transform/cli ktxdecompress INPUT.glb OUTPUT.glb`."
)
_KTX2_SIGNATURE = b"\xabKTX 20\xbb"


def open_image(content: bytes | memoryview, name: str) -> Image.Image:
    """Opens an encoded image, reading only its header.

    Args:
        content: The encoded image.
        name: Its quoted name, for error messages.

    Raises:
        InputError: If the format is not supported, or the image has more than `MAX_TEXTURE_PIXELS` pixels.
    """
    if content[: len(_KTX2_SIGNATURE)] == _KTX2_SIGNATURE:
        raise InputError(KTX2_REFUSAL)
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(content), formats=("PNG", "JPEG", "WEBP", "BMP", "TGA"))
    except Image.DecompressionBombError:
        raise InputError(f"its texture {name} has over {MAX_TEXTURE_PIXELS:,} pixels.") from None
    except OSError, ValueError:
        raise InputError(f"its texture {name} is corrupt, or is not PNG, JPEG or WebP (or BMP or TGA).") from None
    check_limit(image.width * image.height, MAX_TEXTURE_PIXELS, f"pixels in its texture {name}")
    return image


def decode_rgba(image: Image.Image, name: str) -> Image.Image:
    """Decodes an opened image to 8-bit RGBA, or raises `InputError` with its quoted `name`."""
    try:
        return (image.point(lambda value: value / 257) if image.mode == "I;16" else image).convert("RGBA")
    except (OSError, ValueError, SyntaxError) as error:
        raise InputError(f"its texture {name} is truncated or corrupt ({error}).") from None


def _decode_file(path: Path) -> Image.Image:
    name = repr(path.name)
    return decode_rgba(open_image(read_bytes(path, MAX_BYTES), name), name)


def merge_opacity(color_path: Path | None, opacity_path: Path) -> bytes:
    """Returns an uncompressed PNG, so that a limit on its bytes is also a limit on its pixels.

    Args:
        color_path: Image that gives the colors, or None for white.
        opacity_path: Image that gives the alpha channel: its own, or its gray level if it is opaque.
    """
    mask = _decode_file(opacity_path)
    alpha = mask.getchannel("A") if mask.getchannel("A").getextrema()[0] != 255 else mask.convert("L")
    image = _decode_file(color_path) if color_path else Image.new("RGBA", mask.size, "white")
    size = max(image.size, mask.size, key=math.prod)
    image = image.convert("RGB").resize(size)
    image.putalpha(alpha.resize(size))
    content = io.BytesIO()
    image.save(content, "PNG", compress_level=0)
    return content.getvalue()
