"""Reads MTL files and converts their materials to glTF.

trimesh's MTL reader is not used because it silently drops a texture that is missing or has options.
"""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from navstress.core.errors import InputError
from navstress.scenes.importers.file_reader import check_limit, resolve_texture_path
from navstress.scenes.importers.gltf.builder import DEFAULT_COLOR, DocumentBuilder
from navstress.scenes.importers.gltf.schema import CLAMP
from navstress.scenes.importers.settings import MAX_NODES
from navstress.scenes.importers.wavefront.statements import read_statements

MAX_LIBRARY_BYTES = 50_000_000
"""Total size of the MTL files of a scene."""
_TEXTURE_KEYWORDS = ("map_kd", "map_ke", "map_d")
_KEYWORDS = ("newmtl", "kd", "ke", "d", "tr", "illum", *_TEXTURE_KEYWORDS)
_TEXTURE_OPTION = re.compile(
    r"-(o|s|t|mm)((?:\s+[-+]?\.?\d[\d.eE+-]*){1,3})\s+|-(blendu|blendv|bm|boost|cc|clamp|imfchan|texres)\s+(\S+)\s+"
)


class MtlMaterial(NamedTuple):
    """The statements of one material by their lowercase keyword, and the directory of its MTL file."""

    name: str
    statements: dict[str, str]
    directory: Path


class _TextureMap(NamedTuple):
    path: Path
    options: dict[str, str]


def read_libraries(paths: Iterable[Path]) -> dict[str, MtlMaterial]:
    """Returns the materials of MTL files by name. The first definition of a name applies."""
    materials: dict[str, MtlMaterial] = {}
    for path in paths:
        statements: dict[str, str] = {}
        for keyword, arguments in read_statements(path, MAX_LIBRARY_BYTES, _KEYWORDS):
            if keyword == "newmtl":
                statements = {}
                materials.setdefault(arguments, MtlMaterial(arguments, statements, path.parent))
                check_limit(len(materials), MAX_NODES, "or more materials")
            elif arguments:
                statements[keyword] = arguments
    return materials


def _parse_numbers(material: MtlMaterial, keyword: str, text: str) -> list[float]:
    try:
        numbers = [float(word) for word in text.partition("#")[0].split()]
    except ValueError:
        numbers = []
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InputError(f"its material {material.name!r} has {text!r} after {keyword!r}, where numbers are expected.")
    return numbers


def _read_color(material: MtlMaterial, keyword: str, default: float) -> list[float]:
    """Returns three values. A statement with one value applies it to all three."""
    if keyword not in material.statements:
        return [default] * 3
    return (_parse_numbers(material, keyword, material.statements[keyword]) * 3)[:3]


def _find_texture_maps(material: MtlMaterial, scene_directory: Path) -> dict[str, _TextureMap]:
    texture_maps = {}
    for keyword in filter(material.statements.__contains__, _TEXTURE_KEYWORDS):
        text, position, options = material.statements[keyword], 0, {}
        while match := _TEXTURE_OPTION.match(text, position):
            options[match[1] or match[3]], position = match[2] or match[4], match.end()
        path = resolve_texture_path(text[position:].strip('"'), material.directory, scene_directory)
        texture_maps[keyword] = _TextureMap(path, options)
    return texture_maps


def list_textures(material: MtlMaterial, scene_directory: Path) -> list[Path]:
    """Returns the image files of `material`, or raises `InputError` if one is missing or outside `scene_directory`."""
    return [texture_map.path for texture_map in _find_texture_maps(material, scene_directory).values()]


def _add_texture(builder: DocumentBuilder, material: MtlMaterial, image: int, options: dict[str, str]) -> dict:
    """Returns a glTF texture reference. MTL's v' = o + s v points up, so glTF's offset is 1 - s - o."""
    scale_u, scale_v, *_ = *_parse_numbers(material, "-s", options.get("s", "1")), 1
    offset_u, offset_v, *_ = *_parse_numbers(material, "-o", options.get("o", "0")), 0
    sampler = builder.add_entry("samplers", wrapS=CLAMP, wrapT=CLAMP) if options.get("clamp") == "on" else None
    transform = {"scale": (scale_u, scale_v), "offset": (offset_u, 1 - scale_v - offset_v)}
    index = builder.add_entry("textures", source=image, sampler=sampler)
    return {"index": index, "extensions": {"KHR_texture_transform": transform}}


def _read_opacity(material: MtlMaterial) -> float:
    """Exporters disagree on whether `Tr` is transparency or opacity. MeshLab writes `Tr 1` for an opaque material."""
    if "d" in material.statements:
        return _read_color(material, "d", 1)[0]
    return 1 - _read_color(material, "tr", 0)[0] or 1


def add_material(builder: DocumentBuilder, material: MtlMaterial, scene_directory: Path, is_scan: bool) -> int:
    """Adds `material`, unlit if `is_scan`, and returns its index. As in Blender, a texture replaces the color `Kd`."""
    texture_maps = _find_texture_maps(material, scene_directory)
    color_map, emission_map, opacity_map = map(texture_maps.get, _TEXTURE_KEYWORDS)
    opacity = _read_opacity(material)
    color = [1, 1, 1] if color_map else _read_color(material, "kd", DEFAULT_COLOR)
    base: dict[str, Any] = {"baseColorFactor": [*color, opacity]}
    fields: dict[str, Any] = {"alphaMode": "BLEND" if opacity < 1 else "MASK" if opacity_map else "OPAQUE"}
    base_map = color_map or opacity_map
    if base_map:
        color_path = color_map.path if color_map else None
        image = builder.add_image(color_path, opacity_map.path if opacity_map else None)
        base["baseColorTexture"] = _add_texture(builder, material, image, base_map.options)
    emission = _read_color(material, "ke", 1 if emission_map else 0)
    if emission_map:
        image = builder.add_image(emission_map.path)
        fields["emissiveTexture"] = _add_texture(builder, material, image, emission_map.options)
    is_unlit = is_scan or material.statements.get("illum") == "0"
    return builder.add_material(base, is_unlit, emissiveFactor=emission, **fields)
