"""Rasterizes dynamic objects (the arm and small objects) over a frame of the static scene.

Each object is lit by the baked lighting of the surface under it, and casts no shadow.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np

from navstress.core.records import LampSetting, RenderRequest, Vector
from navstress.core.robot import Resolution, Robot
from navstress.imaging.pinhole import PinholeCamera
from navstress.imaging.sensor_model import SensorModel
from navstress.scenes.scene import SceneObject
from navstress.sim.rendering.light_lookup import BakedLightLookup
from navstress.sim.rendering.linear_frame import LinearFrame

_NEAR_PLANE = 0.02
_AMBIENT_FRACTION = 0.45
"""The fraction of a surface's light that is omnidirectional. The rest comes from the direction of the lamps."""


class RasterMesh(NamedTuple):
    """An untextured mesh for the rasterizer.

    Attributes:
        vertices: V x 9 rows of (position, normal, albedo).
        faces: F x 3 vertex indices.
        bounds: The 2 x 3 minimum and maximum corners, in meters.
        radius: The radius of the bounding sphere around the origin, in meters.
    """

    vertices: np.ndarray
    faces: np.ndarray
    bounds: np.ndarray
    radius: float

    @classmethod
    def from_scene_object(cls, item: SceneObject) -> RasterMesh:
        """Converts `item`, using the base color of each material as its albedo."""
        mesh = item.mesh
        vertex_counts = [len(part.mesh.vertices) for part in item.submeshes]
        albedo = np.repeat([part.material.color for part in item.submeshes], vertex_counts, axis=0)
        radius = float(np.linalg.norm(mesh.vertices, axis=1).max())
        return cls(np.hstack([mesh.vertices, mesh.normals, albedo]), mesh.faces.copy(), item.bounds, radius)


class DynamicObject(NamedTuple):
    """A mesh rotated by `heading` about the Y axis, then translated to `position`. `kind` is empty for robot parts."""

    mesh: RasterMesh
    position: Vector
    heading: float
    kind: str = ""


@numba.njit(cache=True, fastmath=True)
def _rasterize_mesh(
    vertices: np.ndarray,
    faces: np.ndarray,
    offset: Vector,
    heading: float,
    axes: np.ndarray,
    focal_length: float,
    light: np.ndarray,
    level: float,
    depth: np.ndarray,
    luminance: np.ndarray,
    covered: np.ndarray,
) -> None:
    """Rasterizes a mesh at `offset` from the camera, with a depth test against `depth`.

    With l the direction of the lamps, a normal n receives light * (a + (1 - a) max(n.l, 0) / l_y), which equals
    the baked light where n points up. l_y is clamped to at least 0.6, so that a low lamp does not overexpose.
    """
    height, width = depth.shape
    sin, cos = math.sin(heading), math.cos(heading)
    projected = np.empty((len(vertices), 6))  # column, row, 1 / depth, RGB luminance
    for index in range(len(vertices)):
        x, y, z, nx, ny, nz = vertices[index, :6]
        x, y, z = offset[0] + x * cos + z * sin, offset[1] + y, offset[2] + z * cos - x * sin
        inverse_depth = 1 / max(axes[0, 0] * x + axes[0, 1] * y + axes[0, 2] * z, _NEAR_PLANE)
        projected[index, 0] = width / 2 - 0.5 + focal_length * inverse_depth * (axes[1, 0] * x + axes[1, 2] * z)
        projected[index, 1] = (
            height / 2 - 0.5 - focal_length * inverse_depth * (axes[2, 0] * x + axes[2, 1] * y + axes[2, 2] * z)
        )
        projected[index, 2] = inverse_depth
        facing = (nx * cos + nz * sin) * light[2, 0] + ny * light[2, 1] + (nz * cos - nx * sin) * light[2, 2]
        shade = _AMBIENT_FRACTION + (1 - _AMBIENT_FRACTION) * max(facing, 0) / max(light[2, 1], 0.6)
        for channel in range(3):
            reflected = vertices[index, 6 + channel] * shade
            projected[index, 3 + channel] = reflected * (light[0, channel] + level * light[1, channel])

    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        ax, ay, bx, by, cx, cy = (
            projected[a, 0],
            projected[a, 1],
            projected[b, 0],
            projected[b, 1],
            projected[c, 0],
            projected[c, 1],
        )
        area = (bx - ax) * (cy - ay) - (cx - ax) * (by - ay)
        # Cull back faces, and faces that cross the near plane.
        if area > -1e-12 or max(projected[a, 2], projected[b, 2], projected[c, 2]) > 0.99 / _NEAR_PLANE:
            continue
        for row in range(max(math.ceil(min(ay, by, cy)), 0), min(math.floor(max(ay, by, cy)) + 1, height)):
            for column in range(max(math.ceil(min(ax, bx, cx)), 0), min(math.floor(max(ax, bx, cx)) + 1, width)):
                u = ((column - ax) * (cy - ay) - (cx - ax) * (row - ay)) / area
                v = ((bx - ax) * (row - ay) - (column - ax) * (by - ay)) / area
                if min(u, v, 1 - u - v) < -1e-9:
                    continue
                weight_a, weight_b, weight_c = (1 - u - v) * projected[a, 2], u * projected[b, 2], v * projected[c, 2]
                distance = 1 / (weight_a + weight_b + weight_c)
                if depth[row, column] == 0 or distance < depth[row, column]:
                    depth[row, column], covered[row, column] = distance, True
                    for k in range(3):
                        interpolated = (
                            weight_a * projected[a, 3 + k]
                            + weight_b * projected[b, 3 + k]
                            + weight_c * projected[c, 3 + k]
                        )
                        luminance[row, column, k] = distance * interpolated


@numba.njit(cache=True)
def _find_visible_spheres(
    spheres: np.ndarray, camera_position: np.ndarray, axes: np.ndarray, focal_length: float, depth: np.ndarray
) -> np.ndarray:
    """Returns the indices of the (x, y, z, radius) rows that may be in view and in front of `depth`."""
    height, width = depth.shape
    is_visible = np.zeros(len(spheres), np.bool_)
    for index in range(len(spheres)):
        forward = right = up = 0.0
        for axis in range(3):
            offset = spheres[index, axis] - camera_position[axis]
            forward, right, up = (
                forward + offset * axes[0, axis],
                right + offset * axes[1, axis],
                up + offset * axes[2, axis],
            )
        radius = spheres[index, 3]
        near, far = max(forward - radius, _NEAR_PLANE), forward + radius
        if far < near:
            continue
        first_row, end_row = _compute_pixel_range(-up, radius, focal_length / near, focal_length / far, height)
        first_column, end_column = _compute_pixel_range(right, radius, focal_length / near, focal_length / far, width)
        for row in range(first_row, end_row):
            for column in range(first_column, end_column):
                is_visible[index] |= depth[row, column] == 0 or depth[row, column] > near
            if is_visible[index]:
                break
    return is_visible.nonzero()[0]


@numba.njit
def _compute_pixel_range(
    center: float, radius: float, near_scale: float, far_scale: float, size: int
) -> tuple[int, int]:
    """Returns the range of pixels that `center` +- `radius` covers at any scale between the two, in pixels a meter."""
    low = min((center - radius) * near_scale, (center - radius) * far_scale) + (size - 1) / 2
    high = max((center + radius) * near_scale, (center + radius) * far_scale) + (size - 1) / 2
    return max(math.ceil(low), 0), min(math.floor(high) + 1, size)


def rasterize_objects(
    objects: Sequence[DynamicObject],
    lighting: BakedLightLookup,
    request: RenderRequest,
    robot: Robot,
    camera: SensorModel,
    lamps: tuple[LampSetting, ...],
    rgb: np.ndarray,
    depth: np.ndarray,
) -> None:
    """Rasterizes objects into a frame, in place.

    Args:
        objects: The objects to draw. There must be at least one.
        lighting: The scene's baked lighting.
        request: The camera pose, light level and noise seed.
        robot: Gives the camera's height and field of view.
        camera: The sensor model, with the exposure already applied.
        lamps: Per-lamp settings.
        rgb: The H x W x 3 uint8 frame to modify.
        depth: The H x W depth map to modify, in meters.
    """
    pixels, luminance = _rasterize_visible_objects(objects, lighting, request, robot, lamps, depth)
    if len(pixels):
        seed = request.noise_seed
        noise = 0.0 if seed is None else np.random.default_rng(seed).standard_normal((len(pixels), 3), np.float32)
        rgb[np.divmod(pixels, depth.shape[1])] = camera.capture(luminance, noise) + 0.5


def rasterize_objects_linear(
    objects: Sequence[DynamicObject],
    lighting: BakedLightLookup,
    request: RenderRequest,
    robot: Robot,
    lamps: tuple[LampSetting, ...],
    frame: LinearFrame,
) -> None:
    """Rasterizes matte objects into `frame` in place, as for `rasterize_objects`. Its `instance` is unchanged."""
    pixels, luminance = _rasterize_visible_objects(objects, lighting, request, robot, lamps, frame.depth)
    if len(pixels):
        frame.luminance.reshape(3, -1)[:, pixels] = luminance.T
        frame.optical_depth.put(pixels, frame.depth.take(pixels))
        frame.sun_lux.put(pixels, 0)
        frame.specular.put(pixels, 0)


def _rasterize_visible_objects(
    objects: Sequence[DynamicObject],
    lighting: BakedLightLookup,
    request: RenderRequest,
    robot: Robot,
    lamps: tuple[LampSetting, ...],
    depth: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Updates `depth`, and returns the row-major indices of the P covered pixels and their P x 3 luminance."""
    height, width = depth.shape
    camera_position, axes, focal_length, _ = PinholeCamera.from_request(request, robot, Resolution(width, height))
    spheres = np.array([(*item.position, item.mesh.radius) for item in objects])
    visible = _find_visible_spheres(spheres, camera_position, axes, focal_length, depth)
    if not len(visible):
        return visible, np.empty((0, 3), np.float32)
    luminance = np.empty((height, width, 3), np.float32)
    covered = np.zeros((height, width), bool)
    for index in visible.tolist():
        item = objects[index]
        offset = tuple((spheres[index, :3] - camera_position).tolist())
        mesh_and_pose = (item.mesh.vertices, item.mesh.faces, offset, float(item.heading))
        light = lighting.get_light_at(item.position, lamps, request.daylight)
        _rasterize_mesh(*mesh_and_pose, axes, focal_length, light, float(request.level), depth, luminance, covered)
    pixels = covered.ravel().nonzero()[0]
    return pixels, luminance.reshape(-1, 3).take(pixels, axis=0)
