"""Measures illuminance with Mitsuba's path tracer, a reference for the bake and for the rooms' illuminance.

Each sensor is a tiny white diffuse triangle, whose luminance is its illuminance divided by pi.
"""

import drjit as dr
import mitsuba as mi
import numpy as np

from navstress.core.everyday_records import Daylight
from navstress.scenes.mesh import Mesh, normalize
from navstress.scenes.scene import Scene
from navstress.scenes.window_openings import cut_window_openings
from navstress.sim.rendering import backend
from navstress.sim.rendering.path_traced_daylight import build_daylight_entries, render_panorama
from navstress.sim.rendering.path_tracer import build_mitsuba_shapes
from navstress.sim.rendering.ray_casting import to_mitsuba_mesh, upload_floats

_SENSOR_RADIUS = 0.001
_VIEWING_DISTANCE = 0.0005


def _build_sensors(points: np.ndarray, normals: np.ndarray) -> mi.Mesh:
    tangents = normalize(np.cross(normals, (0.3, 0.5, 0.81)))
    bitangents = np.cross(normals, tangents)
    corners = points[:, None] + _SENSOR_RADIUS * np.stack([tangents, bitangents - tangents, -bitangents - tangents], 1)
    vertex_count = 3 * len(points)
    faces = np.arange(vertex_count).reshape(-1, 3)
    properties = mi.Properties()
    properties["bsdf"] = mi.load_dict({"type": "diffuse", "reflectance": 1.0})
    mesh = Mesh(corners.reshape(-1, 3), normals.repeat(3, axis=0), np.zeros((vertex_count, 2)), faces)
    return to_mitsuba_mesh(mesh, properties)


def path_trace_illuminance(
    scene: Scene, points: np.ndarray, normals: np.ndarray, samples: int, level: float, daylight: Daylight | None
) -> np.ndarray:
    """Path-traces the illuminance at points, with no limit on bounces.

    Args:
        scene: The scene. Under `daylight`, its windows are cut out and it is lit from outdoors.
        points: N x 3 distinct positions, at least 1 mm in front of any surface.
        normals: The N x 3 unit normals of the sensors.
        samples: Paths per point.
        level: The light level, as a multiple of the nominal lamp output.
        daylight: The light outside the windows, or None for the scene's own.

    Returns:
        N x 3 RGB illuminances in lux.
    """
    backend.initialize_backend()
    shapes = build_mitsuba_shapes(cut_window_openings(scene) if daylight else scene, level, points.mean(axis=0))
    if daylight:
        shapes |= build_daylight_entries(scene, daylight, render_panorama(scene, daylight, points.mean(axis=0)))
    mitsuba_scene = mi.load_dict(
        {"type": "scene", "sensors": _build_sensors(points, normals), **shapes}, parallel=False
    )
    origins = upload_floats(np.repeat(points + _VIEWING_DISTANCE * normals, samples, axis=0))
    directions = upload_floats(np.repeat(-normals, samples, axis=0))
    rays = mi.Ray3f(dr.unravel(mi.Point3f, origins), dr.unravel(mi.Vector3f, directions))
    sampler = mi.load_dict({"type": "independent"})
    sampler.seed(0, len(points) * samples)
    luminance, *_ = mi.load_dict({"type": "path"}).sample(mitsuba_scene, sampler, rays)
    return np.pi * luminance.numpy().T.reshape(len(points), samples, 3).mean(axis=1)
