"""Converts the lights of glTF's KHR_lights_punctual extension."""

import math

import numpy as np

from navstress.scenes.importers.gltf import schema
from navstress.scenes.importers.lights import scale_light, to_vector
from navstress.scenes.scene import Light

_SKY_LUX = 100.0
_SUN_DISTANCE = 1000.0


def convert_punctual_light(name: str, light: schema.Light, matrix: np.ndarray, limit_sun_intensity: bool) -> Light:
    """Converts a KHR_lights_punctual light. A directional light becomes a distant point light.

    Args:
        name: Name of the light switch.
        light: Light definition.
        matrix: Transform from node to scene coordinates, shape (3, 4). The light points along the node's -Z.
        limit_sun_intensity: Whether to limit a directional light to the illuminance of the sky at dusk.
    """
    direction = -matrix[:3, 2] / max(np.linalg.norm(matrix[:3, 2]), 1e-30)
    point_light = Light(name, to_vector(matrix[:3, 3]), light.color, to_vector(direction))
    if light.type == "directional":
        lux = min(light.intensity, _SKY_LUX) if limit_sun_intensity else light.intensity
        return scale_light(point_light._replace(position=to_vector(-_SUN_DISTANCE * direction)), lux * _SUN_DISTANCE**2)
    if light.type == "spot":
        outer = math.cos(light.spot.outer_cone_angle)
        point_light = point_light._replace(cone=(max(math.cos(light.spot.inner_cone_angle), outer + 0.001), outer))
    return scale_light(point_light, light.intensity)
