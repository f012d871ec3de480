"""Converts an OBJ file to a scene."""

import os
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

from navstress.scenes.importers.file_reader import check_limit, check_total_size, resolve_relative_path
from navstress.scenes.importers.gltf.builder import DocumentBuilder
from navstress.scenes.importers.gltf.importer import build_double_sided_scene
from navstress.scenes.importers.settings import MAX_BYTES, MAX_NODES, SceneSettings
from navstress.scenes.importers.wavefront.geometry import FaceGroup, ObjMesh, read_meshes
from navstress.scenes.importers.wavefront.materials import (
    MAX_LIBRARY_BYTES,
    add_material,
    list_textures,
    read_libraries,
)
from navstress.scenes.importers.wavefront.statements import read_statements
from navstress.scenes.scene import Scene


def _split_library_names(arguments: str, directory: Path) -> list[str]:
    """`mtllib` separates file names with spaces, but exporters also write one name that contains spaces."""
    names = arguments.split()
    is_list = all(name.lower().endswith(".mtl") for name in names) and not os.path.isfile(directory / arguments)
    return names if is_list else [arguments.strip('"')]


def _replace_surrogates(name: str) -> str:
    """Returns `name` with U+FFFD for the bytes that are not UTF-8, so that it can be printed and stored."""
    return name.encode(errors="surrogateescape").decode(errors="replace")


class ObjImporter:
    """Importer for .obj files. Each `o` statement starts a node, and each `g` statement a child of it.

    The constructor reads only the materials.

    Args:
        path: Scene file.
        settings: Import settings.

    Attributes:
        files: The scene file, its MTL files, and the textures of the materials that it uses.
    """

    def __init__(self, path: Path, settings: SceneSettings) -> None:
        self._path, self._settings = path, settings
        references: dict[tuple[str, str], None] = {}
        for keyword, arguments in read_statements(path, MAX_BYTES, ("mtllib", "usemtl")):
            references[keyword, arguments] = None
            check_limit(len(references), MAX_NODES, "or more materials and material libraries")
        libraries = dict.fromkeys(
            resolve_relative_path(name, path.parent, "material library")
            for keyword, arguments in references
            if keyword == "mtllib"
            for name in _split_library_names(arguments, path.parent)
        )
        check_total_size(libraries, MAX_LIBRARY_BYTES, "of MTL files")
        materials = read_libraries(libraries)
        self._materials = {name: material for name, material in materials.items() if ("usemtl", name) in references}
        textures = [
            texture for material in self._materials.values() for texture in list_textures(material, path.parent)
        ]
        self.files = list(dict.fromkeys([path, *libraries, *textures]))
        check_total_size(self.files, MAX_BYTES, "with its materials and textures")

    def _is_textured_scan(self, meshes: dict[FaceGroup, ObjMesh]) -> bool:
        """Returns whether the file is one object whose faces all lie in texture atlases, which do not repeat."""
        textured_names = {name for name, material in self._materials.items() if "map_kd" in material.statements}
        return len({(group.object_index, group.group_name) for group in meshes}) == 1 and all(
            group.material_name in textured_names and mesh.uv is not None and abs(mesh.uv - 0.5).max() < 0.51
            for group, mesh in meshes.items()
        )

    def _convert_geometry(self, builder: DocumentBuilder) -> list[str]:
        """Adds the nodes and their materials to `builder`, and returns the material names that no MTL file defines."""
        meshes = read_meshes(self._path)
        is_scan = self._is_textured_scan(meshes)

        @cache
        def get_material(name: str, has_colors: bool) -> int:
            if name in self._materials:
                return add_material(builder, self._materials[name], self._path.parent, is_scan)
            return builder.add_untextured_material(has_colors)

        is_8_bit = any(mesh.colors is not None and mesh.colors.max() > 2 for mesh in meshes.values())
        objects: dict[tuple[int, str], dict[str, list[dict]]] = defaultdict(lambda: defaultdict(list))
        for group, mesh in meshes.items():
            colors = mesh.colors / 255 if is_8_bit and mesh.colors is not None else mesh.colors
            material = get_material(group.material_name, colors is not None)
            primitive = builder.add_primitive(mesh.vertices, mesh.faces, material, mesh.uv, colors)
            objects[group.object_index, group.object_name][group.group_name].append(primitive)
        for (_, object_name), groups in objects.items():
            children = [
                builder.add_mesh_node(_replace_surrogates(name or object_name), primitives)
                for name, primitives in groups.items()
            ]
            if object_name and groups.keys() - {"", object_name}:
                builder.add_entry("nodes", name=_replace_surrogates(object_name), children=children)
        return sorted({group.material_name for group in meshes} - self._materials.keys() - {""})

    def build_scene(self) -> Scene:
        """Reads the geometry and textures and returns the scene, as `GltfImporter.build_scene` does."""
        builder = DocumentBuilder(self._path)
        undefined_names = self._convert_geometry(builder)
        scene = build_double_sided_scene(builder.build_document(), self._settings)
        if not undefined_names:
            return scene
        note = f"No MTL file defines {len(undefined_names)} of its materials, such as {undefined_names[0]!r}."
        return replace(scene, notes=(*scene.notes, note))
