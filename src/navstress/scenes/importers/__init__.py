"""Imports a scene from a glTF, OBJ or PLY file, or from a ProcTHOR house file."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from navstress.core.errors import InputError
from navstress.scenes.importers.gltf.buffers import read_gltf
from navstress.scenes.importers.gltf.importer import GltfImporter
from navstress.scenes.importers.ply import PlyImporter
from navstress.scenes.importers.procthor.importer import ProcthorImporter
from navstress.scenes.importers.settings import SceneSettings
from navstress.scenes.importers.wavefront.importer import ObjImporter
from navstress.scenes.scene import Scene

__all__ = ["SceneSettings", "list_scene_files", "load_scene"]

SceneImporter = GltfImporter | ObjImporter | PlyImporter | ProcthorImporter


def _open_gltf(path: Path, settings: SceneSettings) -> GltfImporter:
    return GltfImporter(read_gltf(path), settings)


_IMPORTERS: dict[str, Callable[[Path, SceneSettings], SceneImporter]] = {
    ".glb": _open_gltf,
    ".gltf": _open_gltf,
    ".obj": ObjImporter,
    ".ply": PlyImporter,
    ".json": ProcthorImporter,
}


@contextlib.contextmanager
def _open_importer(path: Path, settings: SceneSettings) -> Iterator[SceneImporter]:
    """Yields the importer for `path`, and prefixes the message of any input or I/O error with `path`."""
    try:
        if path.suffix.lower() not in _IMPORTERS:
            raise InputError(
                "it is not glTF (.glb, .gltf), OBJ, PLY or a ProcTHOR house (.json). Blender can convert others."
            )
        yield _IMPORTERS[path.suffix.lower()](path, settings)
    except (InputError, OSError) as error:
        raise InputError(f"Cannot use {path}: {error}") from None


def load_scene(path: Path, settings: SceneSettings | None = None) -> Scene:
    """Imports a scene file.

    Args:
        path: A .glb, .gltf, .obj or .ply file, or a ProcTHOR .json file. Its stem becomes the scene name.
        settings: Import settings, or None for the defaults.

    Raises:
        InputError: If the file is unreadable, invalid or over a limit.
    """
    with _open_importer(Path(path), settings or SceneSettings()) as importer:
        return importer.build_scene()


def list_scene_files(path: Path, settings: SceneSettings | None = None) -> list[Path]:
    """Returns every file that `load_scene` reads for the same arguments, including buffers, textures and labels."""
    with _open_importer(Path(path), settings or SceneSettings()) as importer:
        label_files = [Path(settings.labels)] if settings and settings.labels else []
        return importer.files + label_files
