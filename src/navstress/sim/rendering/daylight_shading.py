"""Shades what daylight adds to a pixel: direct sun, blinds, and the outdoors in a window.

Like `shading`, it runs in both Dr.Jit and Numba. `daylight_tables` builds the tables that it reads.
"""

import math
from typing import NamedTuple

from navstress.sim.rendering import lane_ops as ops
from navstress.sim.rendering.lane_ops import Float, Mask, Table, multiply_add, shared_function
from navstress.sim.rendering.shading import Triple, add_scaled, dot, multiply, sample_texture, scale, select

SUN_RADIUS = math.radians(0.533 / 2)
"""The sun's mean angular radius."""
SLAT_PITCH = 0.05
"""The spacing of the slats of a 2-inch blind, in meters."""
BACKDROP_SIZE = 512
BACKDROP_HORIZON = 0.9
"""The vertical texture coordinate of ground level in the backdrop."""
WINDOW_ROWS, BEAM_ROWS = 2, 3
"""The rows of eight floats that describe a window and a sunbeam."""

_BACKDROP_TEXEL_COUNT = (4 * BACKDROP_SIZE**2 - 1) // 3
_MAX_FILTER_RADIUS = 2.5
"""In texels."""
_SHADOW_BIAS = 0.015
"""In meters along the beam. It keeps a curved surface from shadowing itself."""


class DaylightBuffers(NamedTuple):
    """The tables of one scene under one `Daylight`.

    Attributes:
        outdoors: The rows that `read_outdoors` reads.
        windows: `WINDOW_ROWS` rows for each window.
        window_count: The number of windows, which is 0 without daylight.
        facades: The same rows for each result of `find_facades`.
        facade_count: The number of those.
        beams: `BEAM_ROWS` rows for each window that the sun shines through.
        beam_count: The number of those windows.
        shadow_maps: For each beam, a grid over its window with the distance that sunlight travels from there.
        backdrop: The result of `build_backdrop_texels`.
    """

    outdoors: Table
    windows: Table
    window_count: int
    facades: Table
    facade_count: int
    beams: Table
    beam_count: int
    shadow_maps: Table
    backdrop: Table


class Outdoors(NamedTuple):
    """The light outside after the glass, as in `OutdoorLight`, and the backdrop's center, half width and offset."""

    sun_direction: Triple
    sun: Triple
    openness: Float
    sky: Triple
    ground: Triple
    center_x: Float
    center_z: Float
    half_width: Float
    texture_offset: Float


@shared_function
def read_outdoors(table: Table) -> Outdoors:
    """Reads `DaylightBuffers.outdoors`."""
    first, second = ops.read_row(table, 0), ops.read_row(table, 1)
    half_width, texture_offset = ops.read_row(table, 2)[:2]
    return Outdoors(
        first[:3], first[3:6], first[6], second[:3], second[3:6], second[6], second[7], half_width, texture_offset
    )


@shared_function
def _clamp(values: Float, low: Float, high: Float) -> Float:
    """Clamps `values`, and maps NaN to `low`."""
    return ops.minimum(ops.maximum(values, low), high)


@shared_function
def _integrate_gaps(position: Float, openness: Float) -> Float:
    whole = ops.floor(position)
    return multiply_add(whole, openness, ops.minimum(position - whole, openness))


@shared_function
def compute_gap_fraction(height: Float, filter_width: Float, openness: Float) -> Float:
    """Returns the fraction of an interval that the slats leave open.

    Args:
        height: The interval's center, in meters above the window's bottom edge.
        filter_width: The interval's length, in meters.
        openness: The open fraction of each `SLAT_PITCH`, which is its lower part.
    """
    center, width = height * (1 / SLAT_PITCH), ops.maximum(filter_width * (1 / SLAT_PITCH), 0.02)
    total = _integrate_gaps(center + 0.5 * width, openness) - _integrate_gaps(center - 0.5 * width, openness)
    return ops.where(openness < 1, _clamp(total / width, 0, 1), 1)


@shared_function
def _test_shadow(shadow_maps: Table, index: Float, distance: Float) -> Float:
    return ops.where(ops.gather_float(shadow_maps, index) > ops.maximum(distance, 0), 1.0, 0.0)


@shared_function
def _sample_shadow_map(maps: Table, layout: Triple, x: Float, y: Float, plane: Triple) -> Float:
    """Returns the lit fraction of one texel's area at the column `x` and row `y`, by bilinear filtering of four tests.

    Args:
        maps: `DaylightBuffers.shadow_maps`.
        layout: The map's first index, column count and row count.
        x: In texels.
        y: In texels.
        plane: The surface's distance from the window at (`x`, `y`), and its change per column and per row.
    """
    (start, column_count, row_count), (distance, slope_x, slope_y) = layout, plane
    left, bottom = _clamp(ops.floor(x - 0.5), 0, column_count - 2), _clamp(ops.floor(y - 0.5), 0, row_count - 2)
    dx, dy = x - 0.5 - left, y - 0.5 - bottom
    nearest = distance - _SHADOW_BIAS - dx * slope_x - dy * slope_y
    lower = ops.to_integer(start + bottom * column_count + left)
    upper = lower + ops.to_integer(column_count)
    dx, dy = _clamp(dx, 0, 1), _clamp(dy, 0, 1)
    lower_row = _test_shadow(maps, lower, nearest) * (1 - dx) + _test_shadow(maps, lower + 1, nearest + slope_x) * dx
    nearest = nearest + slope_y
    upper_row = _test_shadow(maps, upper, nearest) * (1 - dx) + _test_shadow(maps, upper + 1, nearest + slope_x) * dx
    margin = ops.minimum(ops.minimum(x, column_count - x), ops.minimum(y, row_count - y))
    return (lower_row * (1 - dy) + upper_row * dy) * _clamp(margin + 0.5, 0, 1)


@shared_function
def _compute_filter_radius(gradient: Triple, distance: Float, pixel_steps: tuple[Triple, Triple]) -> Float:
    """Returns the offset of the shadow samples, in texels, along the axis of a map whose coordinate has `gradient`.

    It is the standard deviation over the sun's disc (radius / 2) and the pixel (side / sqrt(12)).
    """
    across, down, penumbra = dot(gradient, pixel_steps[0]), dot(gradient, pixel_steps[1]), distance * (SUN_RADIUS / 2)
    variance = dot(gradient, gradient) * penumbra * penumbra + (across * across + down * down) * (1 / 12)
    return _clamp(ops.sqrt(variance), 0, _MAX_FILTER_RADIUS)


@shared_function
def compute_sun_visibility(
    daylight: DaylightBuffers,
    outdoors: Outdoors,
    point: Triple,
    normal: Triple,
    pixel_steps: tuple[Triple, Triple],
    footprint: Float,
) -> Float:
    """Returns the fraction of the sun that reaches each surface point, through windows and between slats.

    A beam's rows map a point to the column and row at which its ray to the sun crosses the window, and to the distance
    from there. The shadow map is compared with the distance to the surface's plane at four positions around that, which
    span the pixel and the penumbra of the window's frame.

    Args:
        daylight: The tables.
        outdoors: The result of `read_outdoors`.
        point: In meters.
        normal: The unit normal on the visible side.
        pixel_steps: The change of `point` along the surface for one pixel to the right, and for one pixel down.
        footprint: The width of a pixel at the depth of `point`, in meters.
    """
    cosine = dot(normal, outdoors.sun_direction)
    visibility, reach = ops.where(cosine > 0, 0.0, 0.0), _MAX_FILTER_RADIUS + 0.5
    for beam in range(daylight.beam_count):
        across, along = (
            ops.read_row(daylight.beams, BEAM_ROWS * beam),
            ops.read_row(daylight.beams, BEAM_ROWS * beam + 1),
        )
        x, y = dot(across[:3], point) + across[3], dot(across[4:7], point) + across[7]
        distance, column_count, row_count = dot(along[:3], point) + along[3], along[4], along[5]
        is_in_beam = (x > -reach) & (x < column_count + reach) & (y > -reach) & (y < row_count + reach)
        is_in_beam = is_in_beam & (distance > 0) & (distance < along[6]) & (cosine > 0)
        if ops.may_be_set(is_in_beam):
            step_x, step_z, row_height, start = ops.read_row(daylight.beams, BEAM_ROWS * beam + 2)[:4]
            inverse_cosine = 1 / ops.maximum(cosine, 0.01)
            slope_x = (normal[0] * step_x + normal[2] * step_z) * inverse_cosine
            slope_y = normal[1] * row_height * inverse_cosine
            dx = _compute_filter_radius(across[:3], distance, pixel_steps)
            dy = _compute_filter_radius(across[4:7], distance, pixel_steps)
            layout, total = (start, column_count, row_count), 0 * dx
            for corner in range(4):
                offset_x, offset_y = dx * (1.0 - 2 * (corner & 1)), dy * (1.0 - (corner & 2))
                plane = distance + offset_x * slope_x + offset_y * slope_y, slope_x, slope_y
                total = total + _sample_shadow_map(daylight.shadow_maps, layout, x + offset_x, y + offset_y, plane)
            # The sun's disc blurs the slats' shadows in proportion to their distance.
            filter_width = ops.maximum(2 * SUN_RADIUS * distance, footprint)
            gaps = compute_gap_fraction(y * row_height, filter_width, outdoors.openness)
            visibility = visibility + ops.where(is_in_beam, gaps * total * 0.25, 0)
    return visibility


@shared_function
def shade_backdrop(
    backdrop: Table, outdoors: Outdoors, origin: Triple, direction: Triple, focal_length: Float
) -> Triple:
    """Returns the luminance of the outdoors along each ray, without the sun's disc.

    With the normal n, the direction s of the sun and the sky weight w, which is 0 except in the sky:

        L = albedo ((1 + n_y) / 2 sky + (1 - n_y) / 2 ground + max(n.s, 0) sun / pi) + w sky

    Args:
        backdrop: The result of `build_backdrop_texels`.
        outdoors: The result of `read_outdoors`.
        origin: A point inside the backdrop.
        direction: Of about unit length.
        focal_length: In pixels. It selects the mip level.
    """
    x, z, half_width = origin[0] - outdoors.center_x, origin[2] - outdoors.center_z, outdoors.half_width
    sign_x, sign_z = ops.where(direction[0] < 0, -1.0, 1.0), ops.where(direction[2] < 0, -1.0, 1.0)
    to_x = (half_width - sign_x * x) / ops.maximum(ops.absolute(direction[0]), 1e-4)
    to_z = (half_width - sign_z * z) / ops.maximum(ops.absolute(direction[2]), 1e-4)
    sign_x, sign_z = ops.where(to_x < to_z, sign_x, 0), ops.where(to_x < to_z, 0, sign_z)
    distance = ops.minimum(to_x, to_z)
    x, y, z = add_scaled((x, origin[1], z), distance, direction)
    per_meter = 0.5 / half_width
    u = (x * sign_z - z * sign_x) * per_meter + outdoors.texture_offset
    v = _clamp(BACKDROP_HORIZON - y * per_meter, 0.04, 0.96)
    footprint = ops.minimum(distance * per_meter * BACKDROP_SIZE / focal_length, 24)
    size = (ops.get_bits(u) & 0) + BACKDROP_SIZE
    albedo = sample_texture(backdrop, size & 0, size, u, v, footprint)
    sideways, upward, sky_weight = sample_texture(backdrop, (size & 0) + _BACKDROP_TEXEL_COUNT, size, u, v, footprint)
    normal_u, normal_y = 2 * sideways - 1, 2 * upward - 1
    inward = ops.sqrt(ops.maximum(1 - normal_u * normal_u - normal_y * normal_y, 0))
    normal = normal_u * sign_z - inward * sign_x, normal_y, 0 - normal_u * sign_x - inward * sign_z
    light = add_scaled(scale(outdoors.sky, upward), 1 - upward, outdoors.ground)
    light = add_scaled(light, ops.maximum(dot(normal, outdoors.sun_direction), 0) * (1 / math.pi), outdoors.sun)
    return add_scaled(multiply(albedo, light), 2 * sky_weight, outdoors.sky)


@shared_function
def compute_sun_disc(outdoors: Outdoors, direction: Triple, radius: Float) -> Float:
    """Returns the sun's luminance per lux along each ray: 2 / (pi r²) (1 - angle² / r²), whose integral is 1.

    The `radius` r, in radians, spans more than a pixel, so that the disc's energy does not depend on its position.
    """
    offset = add_scaled(outdoors.sun_direction, -1 / ops.sqrt(dot(direction, direction)), direction)
    inverse_square = 1 / (radius * radius)
    return ops.maximum(1 - dot(offset, offset) * inverse_square, 0) * inverse_square * (2 / math.pi)


@shared_function
def find_first_crossing(
    rectangles: Table, count: int, origin: Triple, direction: Triple, near: Float, far: Float
) -> tuple[Mask, Float, Float, Triple]:
    """Finds the first of `count` windows or facades that each ray crosses along its normal, from `near` to `far`.

    Returns:
        Whether there is one, its depth, the height above its bottom edge, and the luminance of its slats or wall.
    """
    depth, height, luminance = far, far, (far, far, far)
    for index in range(count):
        normal_x, normal_z, center_x, center_z, half_width, bottom, top, _ = ops.read_row(
            rectangles, WINDOW_ROWS * index
        )
        x, z = origin[0] - center_x, origin[2] - center_z
        outward = normal_x * direction[0] + normal_z * direction[2]
        crossing = (0 - normal_x * x - normal_z * z) / outward
        x, y, z = add_scaled((x, origin[1], z), crossing, direction)
        is_inside = (ops.absolute(x * normal_z - z * normal_x) < half_width) & (y > bottom) & (y < top)
        is_first = is_inside & (outward > 0) & (crossing > near) & (crossing < depth)
        if ops.may_be_set(is_first):
            depth, height = ops.where(is_first, crossing, depth), ops.where(is_first, y - bottom, height)
            luminance = select(is_first, ops.read_row(rectangles, WINDOW_ROWS * index + 1)[:3], luminance)
    return depth < far, depth, height, luminance
