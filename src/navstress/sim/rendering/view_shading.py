"""Shades a pixel in linear luminance, with daylight and a specular coat. It runs in both Dr.Jit and Numba.

    L = (1 - specular) albedo (ambient + level lamps + sun / pi) + sun highlight + specular reflection

`reflections` adds the last term from a second view, which is mirrored in the reflector's plane.
"""

import math
from typing import NamedTuple

from navstress.core.records import LUMINANCE_WEIGHTS
from navstress.sim.rendering import daylight_shading, shading
from navstress.sim.rendering import lane_ops as ops
from navstress.sim.rendering.daylight_shading import DaylightBuffers, Outdoors
from navstress.sim.rendering.lane_ops import Float, Table, UInt, multiply_add, shared_function
from navstress.sim.rendering.shading import Row, Triple, add_scaled, dot, multiply, scale, select

FLOOR, SCREEN, MIRROR = 1, 2, 3
"""The kinds of reflector. A face's tag is 0 if it is matte, and otherwise 4 * its plane's index + its kind."""
REFRACTIVE_INDEX = 1.5
"""Of varnish and glass. It is the default of glTF's `KHR_materials_ior`."""
FLOOR_ROUGHNESS = 0.02
"""The RMS slope of a floor's coat. The manual of IES VE's Radiance module gives 0 to 0.02 for nonmetals."""
MIRROR_REFLECTANCE = 0.86
"""The minimum of EN 1036-1 for silvered clear glass."""
SLAT_ALBEDO = 0.6
"""The indoor side of an off-white blind."""

VIEW_SIZE = 24
DIRECTION, ROW_STEP, FOCAL_LENGTH, SUN_DISC_RADIUS, ORIGIN, WALL_TILE, COLUMN_STEP, LEVEL = 0, 3, 6, 7, 8, 11, 12, 15
CLIP_PLANE, COATS = 16, 20
"""The offsets of the fields in a view's row. `read_view` describes them."""

DEPTH, INSTANCE, SUN_LUX, SPECULAR, OPTICAL_DEPTH, TAG = range(6)
"""The indices of a view's layers, which hold the fields of `Sample` after the luminance."""

_LUMINANCE_WEIGHTS = tuple(map(float, LUMINANCE_WEIGHTS))
_FAR = 1e9
_SIDING_SCALE = daylight_shading.SLAT_PITCH / 0.15
_MAX_PANE_GAP = 0.05
"""A surface that is at most this far behind a window, in meters, is its pane."""


class View(NamedTuple):
    """A pinhole view, which may be mirrored and off-center.

    Attributes:
        row: The first 16 values, in which the origin and the wall tile are at the offsets of a camera row.
        direction: The ray through the center, scaled to a depth of 1.
        column_step: Its change for one pixel to the right.
        row_step: Its change for one pixel down.
        origin: In meters.
        focal_length: In pixels.
        sun_disc_radius: In radians, or 0 to omit the sun's disc.
        level: The light level.
        clip_normal: With `clip_offset`, the plane in front of which rays start: normal . point + offset > 0.
        clip_offset: In meters.
        coats: The gloss of floors and of screens, and 1 if mirrors reflect.
    """

    row: Row
    direction: Triple
    column_step: Triple
    row_step: Triple
    origin: Triple
    focal_length: Float
    sun_disc_radius: Float
    level: Float
    clip_normal: Triple
    clip_offset: Float
    coats: Triple


class Sample(NamedTuple):
    """The layers of a `LinearFrame` at one pixel, and the tag of its reflector, which is 0 unless it reflects."""

    luminance: Triple
    depth: Float
    instance: UInt
    sun_lux: Float
    specular: Float
    optical_depth: Float
    tag: Float


@shared_function
def read_view(table: Table) -> View:
    """Reads a view's row of `VIEW_SIZE` floats."""
    first, second, third = ops.read_row(table, 0), ops.read_row(table, 1), ops.read_row(table, 2)
    return View(
        first + second,
        first[:3],
        second[4:7],
        first[3:6],
        second[:3],
        first[6],
        first[7],
        second[7],
        third[:3],
        third[3],
        third[4:7],
    )


@shared_function
def compute_view_ray(view: View, x: Float, y: Float) -> tuple[Triple, Float]:
    """Returns the direction through a point `x` pixels right of and `y` below the center, and its starting depth."""
    direction = add_scaled(add_scaled(view.direction, x, view.column_step), y, view.row_step)
    clearance = dot(view.clip_normal, view.origin) + view.clip_offset
    return direction, ops.maximum(0 - clearance, 0) / ops.maximum(dot(view.clip_normal, direction), 1e-9)


@shared_function
def _compute_pixel_steps(view: View, direction: Triple, depth: Float, normal: Triple) -> tuple[Triple, Triple]:
    """Returns how far a ray's hit moves in the plane with `normal`, for one pixel to the right and for one down."""
    factor = -1 / dot(normal, direction)
    return (
        scale(add_scaled(view.column_step, factor * dot(normal, view.column_step), direction), depth),
        scale(add_scaled(view.row_step, factor * dot(normal, view.row_step), direction), depth),
    )


@shared_function
def _compute_fresnel(cosine: Float) -> Float:
    """Returns the reflectance of a dielectric for unpolarized light, by Fresnel's equations."""
    root = ops.sqrt(multiply_add(cosine, cosine, REFRACTIVE_INDEX**2 - 1))
    perpendicular = (root - cosine) / (root + cosine)
    parallel = (root - REFRACTIVE_INDEX**2 * cosine) / (root + REFRACTIVE_INDEX**2 * cosine)
    return 0.5 * (perpendicular * perpendicular + parallel * parallel)


@shared_function
def _compute_highlight(normal: Triple, to_camera: Triple, sun_direction: Triple) -> Float:
    """Returns D / (4 n.v), with Beckmann's D = exp(-tan² h / a²) / (pi a² cos⁴ h) at the half angle h."""
    half = add_scaled(to_camera, 1, sun_direction)
    projection = dot(half, normal)
    secant_squared = dot(half, half) / ops.maximum(projection * projection, 1e-6)
    falloff = ops.maximum(1 - (secant_squared - 1) * (1 / (32 * FLOOR_ROUGHNESS**2)), 0)
    falloff = ops.where(falloff > 0.5, falloff, 0)  # Avoids subnormal numbers, which are slow.
    for _ in range(5):  # exp(-x) is about (1 - x / 32)^32.
        falloff = falloff * falloff
    cosine = ops.maximum(dot(normal, to_camera), 0.01)
    return falloff * secant_squared * secant_squared / (4 * math.pi * FLOOR_ROUGHNESS**2 * cosine)


@shared_function
def _shade_window(daylight: DaylightBuffers, outdoors: Outdoors, view: View, direction: Triple, near: Float) -> Triple:
    """Returns the luminance beyond a window at the depth `near`."""
    luminance = daylight_shading.shade_backdrop(daylight.backdrop, outdoors, view.origin, direction, view.focal_length)
    disc = daylight_shading.compute_sun_disc(outdoors, direction, view.sun_disc_radius)
    luminance = add_scaled(luminance, ops.where(view.sun_disc_radius > 0, disc, 0), outdoors.sun)
    if daylight.facade_count > 0:
        is_facade, depth, height, wall = daylight_shading.find_first_crossing(
            daylight.facades, daylight.facade_count, view.origin, direction, near, near + _FAR
        )
        # Dark lines mark the boards of its siding.
        boards = daylight_shading.compute_gap_fraction(
            height * _SIDING_SCALE, depth * _SIDING_SCALE / view.focal_length, 0 * near + 0.9
        )
        luminance = select(is_facade, scale(wall, 0.55 + 0.5 * boards), luminance)
    return luminance


@shared_function
def shade_sample(
    buffers: shading.SceneBuffers,
    tags: Table,
    daylight: DaylightBuffers,
    view: View,
    hit: shading.Hit,
    ray: tuple[Triple, Float],
    wall_texels: Table,
    has_wall_texture: bool,
) -> Sample:
    """Shades each pixel, without its mirrored view.

    Args:
        buffers: The scene's tables.
        tags: The reflector tag of each face.
        daylight: The daylight's tables.
        view: The result of `read_view`.
        hit: The nearest hit of each pixel.
        ray: The result of `compute_view_ray`.
        wall_texels: The result of `build_wall_texels`.
        has_wall_texture: Whether to apply the wall texture.
    """
    (direction, near), depth = ray, hit.depth
    surface = shading.shade_surface(
        buffers, hit, view.row, direction, view.focal_length, wall_texels, 0, has_wall_texture
    )
    outdoors = daylight_shading.read_outdoors(daylight.outdoors)
    zero = ops.where(depth > 0, 0.0, 0.0)
    indoor_light = light = add_scaled(surface.ambient, view.level, surface.lamps)

    visibility = sun_lux = zero
    if daylight.beam_count > 0:
        point = add_scaled(view.origin, depth, direction)
        pixel_steps = _compute_pixel_steps(view, direction, depth, surface.normal)
        visibility = daylight_shading.compute_sun_visibility(
            daylight, outdoors, point, surface.normal, pixel_steps, depth / view.focal_length
        )
        visibility = ops.where(depth > 0, visibility, 0)
        exposure = visibility * ops.maximum(dot(surface.normal, outdoors.sun_direction), 0)
        light = add_scaled(light, exposure * (1 / math.pi), outdoors.sun)
        sun_lux = exposure * dot(outdoors.sun, _LUMINANCE_WEIGHTS)
    luminance = multiply(surface.albedo, light)

    tag = ops.gather(tags, hit.face)
    kind, specular = tag & 3, zero
    coat = ops.where(kind > SCREEN, view.coats[2], ops.where(kind > FLOOR, view.coats[1], view.coats[0]))
    is_coated = (kind > 0) & (coat > 0) & (depth > 0)
    if ops.may_be_set(is_coated):
        to_camera = scale(direction, -1 / ops.sqrt(dot(direction, direction)))
        reflectance = coat * _compute_fresnel(ops.absolute(dot(surface.normal, to_camera)))
        specular = ops.where(is_coated & (kind < MIRROR), reflectance, 0)
        luminance = scale(luminance, ops.where(is_coated & (kind > SCREEN), 0, 1 - specular))
        has_highlight = (visibility > 0) & (kind < SCREEN)
        if ops.may_be_set(has_highlight):
            highlight = specular * visibility * _compute_highlight(surface.normal, to_camera, outdoors.sun_direction)
            luminance = add_scaled(luminance, ops.where(has_highlight, highlight, 0), outdoors.sun)

    far = ops.where(depth > 0, depth, _FAR)
    is_window, window_depth, height, slats = daylight_shading.find_first_crossing(
        daylight.windows, daylight.window_count, view.origin, direction, near, far
    )
    tag, optical_depth = ops.where(is_coated, tag, 0), depth
    if daylight.window_count > 0 and ops.may_be_set(is_window):
        gaps = daylight_shading.compute_gap_fraction(height, window_depth / view.focal_length, outdoors.openness)
        slats = add_scaled(slats, ops.where(far - window_depth < _MAX_PANE_GAP, SLAT_ALBEDO, 0), indoor_light)
        outside = _shade_window(daylight, outdoors, view, direction, window_depth)
        luminance = select(is_window, add_scaled(scale(slats, 1 - gaps), gaps, outside), luminance)
        optical_depth = ops.where(is_window, ops.where(gaps > 0.5, 0, window_depth), depth)
        sun_lux, specular, tag = (
            ops.where(is_window, 0, sun_lux),
            ops.where(is_window, 0, specular),
            ops.where(is_window, 0, tag),
        )
    return Sample(luminance, depth, surface.instance, sun_lux, specular, optical_depth, ops.to_float(tag))
