"""Builds small glTF scenes directly from the specification, independently of the importer."""

import io
import json
import struct
from pathlib import Path

import numpy as np
import trimesh
from PIL import Image

_COMPONENT_TYPES = {"int8": 5120, "uint8": 5121, "int16": 5122, "uint16": 5123, "uint32": 5125, "float32": 5126}
_CUBE = trimesh.creation.box(bounds=[(-0.5, 0, -0.5), (0.5, 1, 0.5)])


def encode_image(pixels, kind="PNG"):
    content = io.BytesIO()
    Image.fromarray(np.array(pixels, np.uint8)).save(content, kind)
    return content.getvalue()


class GltfBuilder:
    """Builder of a glTF document. Node 0 is the root, and every box is an instance of one cube."""

    def __init__(self):
        self.gltf, self.binary = {"asset": {"version": "2.0"}, "scenes": [{"nodes": [0]}]}, b""
        self.add("nodes", name="Scene", children=[])
        self.root = self["nodes"][0]
        self.cube = self.add_mesh(_CUBE.vertices, _CUBE.faces, self.add_material(color=(0.6, 0.6, 0.6, 1)))

    def __getitem__(self, table):
        return self.gltf[table]

    def add(self, table, **fields):
        self.gltf.setdefault(table, []).append(fields)
        return len(self.gltf[table]) - 1

    def add_buffer_view(self, content, **fields):
        start, self.binary = len(self.binary), self.binary + content + bytes(-len(content) % 4)
        return self.add("bufferViews", buffer=0, byteOffset=start, byteLength=len(content), **fields)

    def add_accessor(self, values, kind="float32", **fields):
        values = np.array(values, kind)
        shape = "SCALAR" if values.ndim == 1 else f"VEC{values.shape[1]}"
        layout = {"componentType": _COMPONENT_TYPES[kind], "count": len(values), "type": shape}
        return self.add("accessors", bufferView=self.add_buffer_view(values.tobytes()), **layout, **fields)

    def add_material(self, color=(1, 1, 1, 1), image=None, use=(), texture=(), **fields):
        pbr = {"baseColorFactor": color}
        if image is not None:
            source = self.add(
                "images", **({"uri": image} if isinstance(image, str) else {"bufferView": self.add_buffer_view(image)})
            )
            pbr["baseColorTexture"] = {"index": self.add("textures", source=source, **dict(texture)), **dict(use)}
        return self.add("materials", pbrMetallicRoughness=pbr, **fields)

    def add_mesh(self, vertices, faces, material, **attributes):
        attributes = {"POSITION": self.add_accessor(vertices), **attributes}
        indices = self.add_accessor(np.ravel(faces), "uint32")
        return self.add("meshes", primitives=[{"attributes": attributes, "indices": indices, "material": material}])

    def add_node(self, name, parent=0, **fields):
        index = self.add("nodes", **({"name": name} if name else {}), **fields)
        self["nodes"][parent].setdefault("children", []).append(index)
        return index

    def add_box(self, name, size, bottom_center, parent=0):
        return self.add_node(name, parent, mesh=self.cube, scale=size, translation=bottom_center)

    def add_panel(self, name, material, z=0.0, bottom=0.38, **attributes):
        """Adds a vertical 1 m square whose texture is unmirrored for a camera that looks along +z."""
        corners = [(0.5, bottom + 1, z), (-0.5, bottom + 1, z), (-0.5, bottom, z), (0.5, bottom, z)]
        attributes = {"TEXCOORD_0": self.add_accessor([(0, 0), (1, 0), (1, 1), (0, 1)])} | attributes
        return self.add_node(name, mesh=self.add_mesh(corners, [(0, 2, 1), (0, 3, 2)], material, **attributes))

    def add_light(self, position, name="Bulb", rotation=(0, 0, 0, 1), **fields):
        lights = self.gltf.setdefault("extensions", {"KHR_lights_punctual": {"lights": []}})["KHR_lights_punctual"]
        lights["lights"].append({"type": "point", "intensity": 100} | fields)
        extensions = {"KHR_lights_punctual": {"light": len(lights["lights"]) - 1}}
        return self.add_node(name, translation=position, rotation=rotation, extensions=extensions)

    def write(self, path: Path):
        self.gltf.setdefault("buffers", [{}])[0]["byteLength"] = len(self.binary)
        if path.suffix == ".gltf":
            self["buffers"][0].setdefault("uri", "the%20data.bin")
            path.with_name("the data.bin").write_bytes(self.binary)
            path.write_text(json.dumps(self.gltf))
        else:
            text = json.dumps(self.gltf).encode()
            text += b" " * (-len(text) % 4)
            chunks = struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(self.binary), b"BIN")
            path.write_bytes(
                struct.pack("<4sII", b"glTF", 2, 12 + len(chunks) + len(self.binary)) + chunks + self.binary
            )
        return path


def build_room(width=4.0, depth=4.0, floor=True, names=True):
    """Builds an empty room 2.5 m high, with the center of its floor at the origin."""
    model = GltfBuilder()
    slabs = [("Floor", (width + 0.2, 0.1, depth + 0.2), (0, -0.1, 0))] if floor else []
    slabs.append(("Ceiling", (width + 0.2, 0.1, depth + 0.2), (0, 2.5, 0)))
    for side in (-1, 1):
        slabs.append(("Wall", (0.1, 2.5, depth), (side * (width / 2 + 0.05), 0, 0)))
        slabs.append(("Wall", (width + 0.2, 2.5, 0.1), (0, 0, side * (depth / 2 + 0.05))))
    for name, size, bottom_center in slabs:
        model.add_box(name if names else None, size, bottom_center)
    return model


def add_glass(model, size, bottom_center, name="Glass"):
    glass = model.add_material(color=(1, 1, 1, 0.1), alphaMode="BLEND")
    mesh = model.add_mesh(_CUBE.vertices, _CUBE.faces, glass)
    return model.add_node(name, mesh=mesh, scale=size, translation=bottom_center)


def build_glazed_room():
    """Builds a 4 x 4 m room whose east wall has glass in a hole 1.6 m wide, from 0.9 to 2.1 m above the floor."""
    model = build_room()
    (east_wall,) = (node for node in model["nodes"] if node.get("translation") == (2.05, 0, 0))
    east_wall["scale"] = (0.1, 0.9, 4)
    model.add_box("Wall", (0.1, 0.4, 4), (2.05, 2.1, 0))
    for side in (-1, 1):
        model.add_box("Wall", (0.1, 1.2, 1.2), (2.05, 0.9, 1.4 * side))
    add_glass(model, (0.01, 1.2, 1.6), (2.05, 0.9, 0))
    return model


def build_furnished_room(floor=True, names=True):
    model = build_room(5, 4, floor, names)
    furniture = {
        "Sofa": ((2, 0.8, 0.9), (1, 0, -1.5)),
        "Chair": ((0.5, 0.9, 0.5), (-1.5, 0, 1)),
        "TV stand": ((1.2, 0.5, 0.4), (1.5, 0, 1.75)),
        "TV": ((1, 0.6, 0.08), (1.5, 0.5, 1.75)),
    }
    for name, (size, bottom_center) in furniture.items():
        model.add_box(name if names else None, size, bottom_center)
    return model
