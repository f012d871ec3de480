"""Shades a pixel from its surface hit: sensor(albedo * (ambient + level * lamps)).

Dr.Jit traces these functions for ray-cast frames (`kernels`), and Numba compiles them for rasterized frames
(`compiled_kernels`). They may therefore use only operators, tuples, `lane_ops` and each other.
"""

import math
from typing import NamedTuple

from navstress.imaging.sensor_model import SensorModel, encode_srgb
from navstress.sim.rendering import lane_ops as ops
from navstress.sim.rendering.lane_ops import Float, Mask, Table, UInt, multiply_add, shared_function
from navstress.sim.rendering.ray_casting import hash_murmur3

WALL_TEXTURE_SIZE = 32
Triple = tuple[Float, Float, Float]
"""A vector or an RGB color."""
Row = tuple[Float, ...]

_capture = shared_function(SensorModel.capture)
shared_function(encode_srgb)
shared_function(hash_murmur3)


class SceneBuffers(NamedTuple):
    """The tables of `MaterialBuffers` and rows of (ambient RGB, lamp RGB, u, v) for the vertices."""

    faces: Table
    texels: Table
    vertices: Table
    vertex_colors: Table
    has_vertex_colors: bool


class Hit(NamedTuple):
    """The face that a pixel sees, its depth, and the barycentric weights of two corners. A miss has all zeros."""

    face: UInt
    depth: Float
    second_weight: Float
    third_weight: Float


class Sensor(NamedTuple):
    """The fields of a `SensorModel`, in a form that compiled code can read."""

    white_luminance: float
    full_well: float
    read_noise: float
    shutter: Float
    gain: Float


class Face(NamedTuple):
    """A row of the face table. `back_face_offset` leads from a corner's front row in the vertex table to its back."""

    corners: tuple[UInt, UInt, UInt]
    color: Triple
    normal: Triple
    texture_start: UInt
    texture_size: UInt
    texels_per_meter: Float
    instance: UInt
    back_face_offset: UInt
    is_wall: Mask


class Surface(NamedTuple):
    """The shading inputs of a pixel. The albedo of a miss is 0, and its instance has the bits of -1."""

    albedo: Triple
    ambient: Triple
    lamps: Triple
    normal: Triple
    instance: UInt


@shared_function
def multiply(a: Triple, b: Triple) -> Triple:
    """Returns the componentwise product of `a` and `b`."""
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@shared_function
def scale(a: Triple, factor: Float) -> Triple:
    """Returns `a` * `factor`."""
    return a[0] * factor, a[1] * factor, a[2] * factor


@shared_function
def add_scaled(a: Triple, factor: Float, b: Triple) -> Triple:
    """Returns `a` + `factor` * `b`."""
    return multiply_add(factor, b[0], a[0]), multiply_add(factor, b[1], a[1]), multiply_add(factor, b[2], a[2])


@shared_function
def dot(a: Triple, b: Triple) -> Float:
    """Returns the dot product of `a` and `b`."""
    return multiply_add(a[0], b[0], multiply_add(a[1], b[1], a[2] * b[2]))


@shared_function
def select(mask: Mask, a: Triple, b: Triple) -> Triple:
    """Returns `a` where `mask` is set, and `b` elsewhere."""
    return ops.where(mask, a[0], b[0]), ops.where(mask, a[1], b[1]), ops.where(mask, a[2], b[2])


@shared_function
def _interpolate(hit: Hit, first: Triple, second: Triple, third: Triple) -> Triple:
    total = scale(first, 1 - hit.second_weight - hit.third_weight)
    return add_scaled(add_scaled(total, hit.second_weight, second), hit.third_weight, third)


@shared_function
def _gather_color(colors: Table, index: UInt) -> Triple:
    """Returns the channels, in [0, 1023], of the packed colors at `index`."""
    bits = ops.gather(colors, index)
    return ops.to_float(bits & 1023), ops.to_float(bits >> 10 & 1023), ops.to_float(bits >> 20)


@shared_function
def read_face(faces: Table, index: UInt) -> Face:
    """Gathers the rows at `index` from the face table `faces`."""
    first, second, third, red, green, blue, x, y = ops.gather_row(faces, 2 * index)
    z, start, size, density, instance, back_offset, is_wall, _ = ops.gather_row(faces, 2 * index + 1)
    return Face(
        (ops.get_bits(first), ops.get_bits(second), ops.get_bits(third)),
        (red, green, blue),
        (x, y, z),
        ops.get_bits(start),
        ops.get_bits(size),
        density,
        ops.get_bits(instance),
        ops.get_bits(back_offset),
        is_wall > 0,
    )


@shared_function
def sample_texture(texels: Table, start: UInt, size: UInt, u: Float, v: Float, footprint: Float) -> Triple:
    """Samples linear RGB in [0, 1], with bilinear filtering and wrapping.

    Args:
        texels: The packed mip chains.
        start: The index of the texture's first texel.
        size: The texture's side, a power of two.
        u: The horizontal texture coordinate, in texture widths.
        v: The vertical texture coordinate.
        footprint: The width of a pixel in texels, which selects the mip level.
    """
    minification = ops.minimum(ops.maximum(1.2 * footprint, 1), ops.to_float(size))
    side = size >> (ops.get_bits(minification) >> 23) - 127  # The exponent bits are the base-2 logarithm.
    level_start = start + (size * size - side * side) // 3 * 4
    x, y = u * ops.to_float(side) - 0.5, v * ops.to_float(side) - 0.5
    column, row = ops.to_integer(ops.floor(x)), ops.to_integer(ops.floor(y))
    left, right = column & side - 1, column + 1 & side - 1
    top, bottom = level_start + (row & side - 1) * side, level_start + (row + 1 & side - 1) * side
    right_weight, bottom_weight = x - ops.floor(x), (y - ops.floor(y)) * (1 / 1023)
    top_weight = 1 / 1023 - bottom_weight
    total = scale(_gather_color(texels, top + left), top_weight * (1 - right_weight))
    total = add_scaled(total, top_weight * right_weight, _gather_color(texels, top + right))
    total = add_scaled(total, bottom_weight * (1 - right_weight), _gather_color(texels, bottom + left))
    return add_scaled(total, bottom_weight * right_weight, _gather_color(texels, bottom + right))


@shared_function
def interpolate_surface(
    buffers: SceneBuffers, face: Face, side_offset: UInt, hit: Hit, footprint: Float
) -> tuple[Triple, Triple, Triple]:
    """Interpolates the albedo, ambient light and lamp light at points on faces.

    Args:
        buffers: The scene's tables.
        face: The face of each point.
        side_offset: The offset into the vertex table: 0 for the front of a face, `back_face_offset` for its back.
        hit: Gives the barycentric weights.
        footprint: The width of a pixel on the surface, in meters.
    """
    first, second, third = face.corners
    a = ops.gather_row(buffers.vertices, first + side_offset)
    b = ops.gather_row(buffers.vertices, second + side_offset)
    c = ops.gather_row(buffers.vertices, third + side_offset)
    _, u, v = _interpolate(hit, a[5:], b[5:], c[5:])
    footprint = footprint * face.texels_per_meter
    albedo = multiply(
        face.color, sample_texture(buffers.texels, face.texture_start, face.texture_size, u, v, footprint)
    )
    if buffers.has_vertex_colors:
        colors = buffers.vertex_colors
        color = _interpolate(
            hit, _gather_color(colors, first), _gather_color(colors, second), _gather_color(colors, third)
        )
        albedo = multiply(albedo, scale(color, 1 / 1023))
    return albedo, _interpolate(hit, a[:3], b[:3], c[:3]), _interpolate(hit, a[3:6], b[3:6], c[3:6])


@shared_function
def compute_ray_direction(camera: Row, x: Float, y: Float, focal_length: float) -> Triple:
    """Returns the direction, scaled to a depth of 1, through a point `x` pixels right of and `y` below the center."""
    right, up = x * (1 / focal_length), y * (-1 / focal_length)
    direction_x, direction_y, direction_z = add_scaled(camera[:3], up, camera[3:6])
    return multiply_add(right, camera[6], direction_x), direction_y, multiply_add(right, camera[7], direction_z)


@shared_function
def shade_surface(
    buffers: SceneBuffers,
    hit: Hit,
    camera: Row,
    direction: Triple,
    focal_length: float,
    wall_texels: Table,
    wall_texture_start: UInt,
    has_wall_texture: bool,
) -> Surface:
    """Returns the surface that each pixel sees.

    Args:
        buffers: The scene's tables.
        hit: The nearest hit of each pixel.
        camera: The pixel's row of `pack_camera_rows`.
        direction: The result of `compute_ray_direction`.
        focal_length: In pixels.
        wall_texels: Results of `build_wall_texels`. A wall texture is mapped upright in world space, ignoring UVs.
        wall_texture_start: The index of the frame's first texel in `wall_texels`.
        has_wall_texture: Whether to apply the wall texture.
    """
    face = read_face(buffers.faces, hit.face)
    normal = face.normal
    normal_dot_ray = normal[0] * direction[0] + normal[1] * direction[1] + normal[2] * direction[2]
    side_offset = ops.where(normal_dot_ray > 0, face.back_face_offset, 0)
    footprint = hit.depth * (1 / focal_length) / ops.sqrt(ops.absolute(normal_dot_ray) + 1e-3)
    albedo, ambient, lamps = interpolate_surface(buffers, face, side_offset, hit, footprint)
    if has_wall_texture:
        x, y, z = add_scaled(camera[8:11], hit.depth, direction)
        tile, size = camera[11], (face.texture_size & 0) + WALL_TEXTURE_SIZE
        u, v = (x * normal[2] - z * normal[0]) / tile, (0 - y) / tile
        wall_albedo = sample_texture(wall_texels, wall_texture_start, size, u, v, footprint * WALL_TEXTURE_SIZE / tile)
        albedo = select(face.is_wall, wall_albedo, albedo)
    is_hit = hit.depth > 0
    return Surface(
        scale(albedo, ops.where(is_hit, 1.0, 0.0)),
        ambient,
        lamps,
        select(side_offset > 0, scale(normal, -1), normal),
        ops.where(is_hit, face.instance, 0xFFFFFFFF),
    )


@shared_function
def compute_luminances(surface: Surface) -> Row:
    """Returns six channels in cd/m²: the RGB of the reflected ambient light, then that of the lamps at level 1."""
    return multiply(surface.albedo, surface.ambient) + multiply(surface.albedo, surface.lamps)


@shared_function
def _hash_to_normal(key: UInt) -> Float:
    """Approximates a standard normal sample by the sum of four random bytes."""
    bits = hash_murmur3(key)
    pairs = (bits & 0x00FF00FF) + (bits >> 8 & 0x00FF00FF)
    return (ops.to_float((pairs & 0xFFFF) + (pairs >> 16)) - 510) * (1 / math.sqrt(4 * (256**2 - 1) / 12))


@shared_function
def sample_noise(seed: UInt, pixel_index: UInt, deviation: Float) -> Triple:
    """Returns the sensor noise of the pixel at the row-major `pixel_index`, with the standard `deviation`."""
    key = seed + 3 * pixel_index
    return scale((_hash_to_normal(key), _hash_to_normal(key + 1), _hash_to_normal(key + 2)), deviation)


@shared_function
def capture_pixel(luminances: Row, level: Float, noise: Triple, sensor: Sensor) -> UInt:
    """Applies the light level and the sensor model to the result of `compute_luminances`, and returns 0xBBGGRR."""
    red, green, blue = add_scaled(luminances[:3], level, luminances[3:])
    return (
        ops.to_integer(_capture(sensor, red, noise[0], ops) + 0.5)
        | ops.to_integer(_capture(sensor, green, noise[1], ops) + 0.5) << 8
        | ops.to_integer(_capture(sensor, blue, noise[2], ops) + 0.5) << 16
    )
