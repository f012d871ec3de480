"""A furnished room with a texture and vertex colors, and checks that an import of it in any format is right.

The files in tests/data/encoded_scenes are `build_picture_room().write(Path("room.glb"))` after these commands:

    gltf-transform draco room.glb draco.glb                  (glTF Transform 4.5)
    gltf-transform etc1s room.glb ktx2.glb                   (with KTX-Software 4.4)
    gltfpack -i room.glb -o meshopt_ext.glb -cc -kn          (gltfpack 1.3)
    gltfpack -i room.glb -o meshopt_khr.glb -cz -ce khr -kn -vpf
    gltfpack -i room.glb -o meshopt_fallback.gltf -cf -kn    (its fallback buffer is deleted)
"""

import numpy as np
import pytest
import trimesh

from tests.support.gltf_models import build_furnished_room, encode_image

RED, GREEN, BLUE, WHITE = (1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 1)
PICTURE_PNG = encode_image(255 * np.array([[RED, GREEN], [BLUE, WHITE]]).repeat(16, axis=0).repeat(16, axis=1))
PICTURE_COLORS = {(0.25, 1.13, 0): RED, (-0.25, 1.13, 0): GREEN, (0.25, 0.63, 0): BLUE, (-0.25, 0.63, 0): WHITE}
"""The center of each quadrant of the picture, and its color."""


def build_picture_room():
    model = build_furnished_room()
    model.add_panel("Picture", model.add_material(image=PICTURE_PNG))
    model["images"][0]["mimeType"] = "image/png"
    colors = model.add_accessor([(0.8, 0.2, 0.1)] * 4)
    model.add_panel("Poster", model.add_material(), z=1.0, COLOR_0=colors)
    return model


def sample_albedo(scene, point):
    """Returns the linear albedo at `point`, or None if no surface is within 2 mm."""
    for mesh, material in (submesh for item in scene.objects for submesh in item.submeshes):
        triangles = mesh.vertices[mesh.faces].astype(float)
        points = np.tile(np.array(point, float), (len(triangles), 1))
        distances = np.linalg.norm(trimesh.triangles.closest_point(triangles, points) - point, axis=1)
        if distances.min() < 0.002:
            corners = mesh.faces[distances.argmin()]
            weights = trimesh.triangles.points_to_barycentric(triangles[[distances.argmin()]], points[:1])[0]
            albedo = np.array(material.color) * (1 if mesh.colors is None else weights @ mesh.colors[corners])
            if material.texture is None:
                return albedo
            column, row = (weights @ mesh.uv[corners] % 1 * len(material.texture)).astype(int)
            return albedo * material.texture[row, column]
    return None


def assert_picture_is_upright(scene):
    for point, color in PICTURE_COLORS.items():
        assert sample_albedo(scene, point) == pytest.approx(color, abs=0.03)
