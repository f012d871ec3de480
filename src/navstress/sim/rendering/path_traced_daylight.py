"""The Mitsuba emitters and blinds of a `Daylight`, for a scene whose windows are cut out."""

import math

import mitsuba as mi
import numpy as np

from navstress.core.everyday_records import Daylight
from navstress.core.illuminance import BLIND_TRANSMITTANCE
from navstress.scenes.mesh import Mesh
from navstress.scenes.scene import Scene, Window
from navstress.sim.rendering.daylight_shading import SLAT_PITCH, SUN_RADIUS, read_outdoors, shade_backdrop
from navstress.sim.rendering.daylight_tables import pack_outdoors
from navstress.sim.rendering.outdoor_backdrop import build_backdrop_texels
from navstress.sim.rendering.outdoor_light import OutdoorLight
from navstress.sim.rendering.ray_casting import to_mitsuba_mesh, upload_floats
from navstress.sim.rendering.view_shading import SLAT_ALBEDO
from navstress.sim.rendering.window_lighting import compute_window_points

_PANORAMA_HEIGHT = 512
_SUN_SAMPLING_WEIGHT = 2.0
_TRANSMISSION_WEIGHT = 0.3


def render_panorama(scene: Scene, daylight: Daylight, position: np.ndarray) -> np.ndarray:
    """Returns the luminance of the outdoors as seen from `position`, in the layout of Mitsuba's environment map."""
    azimuths = (np.arange(2 * _PANORAMA_HEIGHT) + 0.5) * np.pi / _PANORAMA_HEIGHT
    azimuths, zeniths = np.meshgrid(azimuths, np.linspace(0, np.pi, _PANORAMA_HEIGHT))
    directions = np.sin(azimuths) * np.sin(zeniths), np.cos(zeniths), -np.cos(azimuths) * np.sin(zeniths)
    outdoors = read_outdoors(upload_floats(pack_outdoors(scene, OutdoorLight.from_daylight(daylight))))
    origin, focal_length = tuple(upload_floats([value]) for value in position), _PANORAMA_HEIGHT / np.pi
    texels = mi.UInt32(build_backdrop_texels())
    channels = shade_backdrop(texels, outdoors, origin, tuple(map(upload_floats, directions)), focal_length)
    return mi.Vector3f(*channels).numpy().T.reshape(*zeniths.shape, 3).copy()


def _build_slats(window: Window, openness: float) -> mi.Mesh:
    """Returns translucent strips in the plane of `window`."""
    starts = np.arange(0, window.height, SLAT_PITCH)[:, None]
    heights = np.minimum((starts + SLAT_PITCH * np.array([openness, openness, 1, 1])) / window.height, 1)
    uv = np.stack(np.broadcast_arrays([0, 1, 1, 0], heights), axis=-1).reshape(-1, 2)
    faces = (4 * np.arange(len(starts))[:, None] + (0, 1, 2, 0, 2, 3)).reshape(-1, 3)
    properties = mi.Properties()
    reflection = {"type": "diffuse", "reflectance": SLAT_ALBEDO / (1 - _TRANSMISSION_WEIGHT)}
    transmission = {
        "type": "principledthin",
        "base_color": BLIND_TRANSMITTANCE / _TRANSMISSION_WEIGHT,
        "diff_trans": 2.0,
    }
    properties["bsdf"] = mi.load_dict(
        {
            "type": "blendbsdf",
            "weight": _TRANSMISSION_WEIGHT,
            "first": {"type": "twosided", "bsdf": reflection},
            "second": transmission,
        },
        parallel=False,
    )
    normals = np.tile(np.negative(window.normal), (len(uv), 1))
    return to_mitsuba_mesh(Mesh(compute_window_points(window, uv), normals, uv, faces), properties)


def _build_portal(window: Window) -> dict[str, object]:
    """Returns a light portal, which makes Mitsuba sample the sky through `window` more often, and adds no bias."""
    center = np.array(window.center)
    pose = mi.ScalarTransform4f().look_at(center, center - window.normal, (0, 1, 0))
    return {"type": "portal", "to_world": pose.scale([window.width / 2, window.height / 2, 1])}


def build_daylight_entries(scene: Scene, daylight: Daylight, panorama: np.ndarray) -> dict[str, object]:
    """Returns the entries of a Mitsuba scene for the sky, the sun and the blinds.

    Args:
        scene: The scene that has the windows.
        daylight: The light outside them.
        panorama: The result of `render_panorama`.
    """
    light = OutdoorLight.from_daylight(daylight)
    entries: dict[str, object] = {"sky": {"type": "envmap", "bitmap": mi.Bitmap(panorama)}} if panorama.any() else {}
    if entries:
        entries |= {f"portal{index}": _build_portal(window) for index, window in enumerate(scene.windows)}
    if light.sun.any():
        entries["sun"] = {
            "type": "directional",
            "direction": (-light.sun_direction).tolist(),
            "irradiance": {"type": "rgb", "value": light.sun.tolist()},
            "angle": math.degrees(2 * SUN_RADIUS),
            "sampling_weight": _SUN_SAMPLING_WEIGHT,
        }
    if light.openness < 1:
        entries |= {f"blind{index}": _build_slats(window, light.openness) for index, window in enumerate(scene.windows)}
    return entries
