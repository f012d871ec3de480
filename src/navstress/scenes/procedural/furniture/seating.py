"""Chairs, sofas and beds. Like all furniture, each has its base at the origin and faces +Z."""

import math

import numpy as np

from navstress.scenes.mesh import (
    Mesh,
    make_box,
    make_cylinder,
    make_grid_coordinates,
    make_grid_surface,
    make_rounded_box,
    make_tube,
)
from navstress.scenes.procedural.style_sampler import StyleSampler
from navstress.scenes.scene import SceneObject

SIDES = (-1, 1)


def build_legs(width: float, depth: float, height: float, thickness: float, splay: float | None = None) -> list[Mesh]:
    """Builds four legs at the corners of a rectangle.

    Args:
        width: Distance between the legs along X, in meters.
        depth: Distance between the legs along Z, in meters.
        height: Leg height in meters.
        thickness: Leg thickness in meters.
        splay: Fraction by which round legs spread at the floor. None gives square, vertical legs.
    """
    corners = [(x * width / 2, z * depth / 2) for x in SIDES for z in SIDES]
    if splay is None:
        leg = make_box(thickness, height, thickness)
        return [leg.translate(x, 0, z) for x, z in corners]
    spread = 1 + splay
    return [
        make_tube((x * spread, 0, z * spread), (x, height, z), thickness * 0.35, thickness * 0.55) for x, z in corners
    ]


def build_chair(style: StyleSampler, on_wheels: bool = False) -> SceneObject:
    """Builds a slatted, ladder-back, spindle-back or upholstered chair, or an office chair if `on_wheels`."""
    width, depth = style.sample_uniform(0.42, 0.48), style.sample_uniform(0.42, 0.46)
    seat_height, back_height = style.sample_uniform(0.42, 0.46), style.sample_uniform(0.44, 0.56)
    variant = "office" if on_wheels else style.choose(["slats", "ladder", "spindles", "upholstered"])
    post_x = width / 2 - 0.02
    frame: list[Mesh] = []
    padding: list[Mesh] = []
    back: list[Mesh] = []

    def align_to_backrest(mesh: Mesh) -> Mesh:
        return mesh.rotate_x(0.13).translate(0, seat_height, 0.02 - depth / 2)

    if variant == "office":
        frame.append(make_tube((0, 0.08, 0), (0, seat_height, 0), 0.028))
        for angle in np.arange(5) * 2 * math.pi / 5:
            frame += [make_box(0.04, 0.03, 0.3).translate(0, 0.07, 0.15).rotate_y(angle)]
            frame += [make_cylinder(0.028, 0.07, 8).translate(z=0.28).rotate_y(angle)]
        for side in SIDES:
            frame += [make_box(0.025, 0.22, 0.04).translate(side * (post_x + 0.04), seat_height)]
            frame += [make_box(0.05, 0.03, 0.28).translate(side * (post_x + 0.04), seat_height + 0.22)]
        back.append(make_box(0.06, 0.3, 0.03).translate(z=-0.04))
        padding.append(
            align_to_backrest(make_rounded_box(width, back_height - 0.04, 0.07, 0.035, 0.015).translate(y=0.12))
        )
    else:
        splay = 0.2 if variant == "spindles" else None
        frame += build_legs(2 * post_x, depth - 0.04, seat_height, 0.04, splay)
        frame.append(make_box(width + 0.005, 0.04, depth + 0.005).translate(y=seat_height - 0.03))
        frame += [
            make_box(0.02, 0.025, depth - 0.04).translate(side * post_x * (1.1 if splay else 1), 0.18) for side in SIDES
        ]
    if variant == "upholstered":
        padding.append(align_to_backrest(make_rounded_box(width, back_height, 0.06, 0.03, 0.01)))
    elif variant != "office":
        back += [make_box(0.036, back_height, 0.034).translate(side * post_x) for side in SIDES]
        back.append(make_box(width, 0.08, 0.026).translate(y=back_height - 0.075))
    if variant == "slats":
        back.append(make_box(width - 0.04, 0.04, 0.022).translate(y=0.1))
        slat = make_box(0.04, back_height - 0.18, 0.014)
        back += [slat.translate(x, 0.12) for x in np.linspace(-post_x, post_x, style.choose([5, 6]))[1:-1]]
    elif variant == "ladder":
        back += [make_box(width - 0.04, 0.055, 0.018).translate(y=back_height * fraction) for fraction in (0.25, 0.55)]
    elif variant == "spindles":
        back += [make_tube((x * 0.85, 0, 0), (x, back_height - 0.05, 0), 0.01) for x in np.linspace(-0.14, 0.14, 5)]
    if variant in ("office", "upholstered") or style.sample_bool(0.4):
        padding.append(make_rounded_box(width, 0.06, depth, 0.03, 0.012).translate(0, seat_height, 0.01))
    frame += [align_to_backrest(mesh) for mesh in back]
    return SceneObject.from_meshes(
        "chair",
        (style.sample_black() if on_wheels else style.sample_cabinet_material(), frame),
        (style.sample_fabric(), padding),
    )


def build_sofa(style: StyleSampler) -> SceneObject:
    """Builds a sofa with two or three seats and square, rolled or slim arms."""
    seat_count = style.choose([2, 3, 3])
    variant = style.choose(["square", "rolled", "slim"])
    seat_width = style.sample_uniform(0.68, 0.8) if seat_count == 2 else style.sample_uniform(0.56, 0.64)
    inner_width, depth = seat_count * seat_width, style.sample_uniform(0.86, 0.95)
    leg_height, arm_width = (0.16, 0.12) if variant == "slim" else (0.06, style.sample_uniform(0.18, 0.24))
    arm_top, back_top = style.sample_uniform(0.58, 0.66), style.sample_uniform(0.78, 0.88)
    edge_radius = 0.08 if variant == "rolled" else 0.04

    body = [
        make_rounded_box(inner_width + 0.04, 0.3 - leg_height, depth - 0.04, 0.03).translate(y=leg_height),
        make_rounded_box(inner_width + arm_width, back_top - leg_height - 0.06, 0.2, edge_radius).translate(
            0, leg_height, 0.1 - depth / 2
        ),
    ]
    for side in SIDES:
        x = side * (inner_width + arm_width) / 2
        body.append(
            make_rounded_box(arm_width, arm_top - leg_height, depth, edge_radius, 0.008).translate(x, leg_height)
        )
        if variant == "rolled":
            body.append(
                make_rounded_box(arm_width + 0.07, 0.2, depth + 0.02, 0.1).translate(x + side * 0.02, arm_top - 0.16)
            )
    seat = make_rounded_box(seat_width - 0.01, 0.15, depth - 0.24, 0.05, 0.025)
    backrest = make_rounded_box(seat_width - 0.01, back_top - 0.4, 0.17, 0.07, 0.035).rotate_x(0.22)
    for x in (np.arange(seat_count) - (seat_count - 1) / 2) * seat_width:
        body += [seat.translate(x, 0.3, 0.13), backrest.translate(x, 0.44, 0.31 - depth / 2)]
    pillow = make_rounded_box(0.38, 0.36, 0.08, 0.04, 0.045).rotate_x(0.4)
    pillows = [pillow.rotate_y(-0.5 * side).translate(side * (inner_width / 2 - 0.22), 0.46, 0.08) for side in SIDES]
    feet = build_legs(
        inner_width + arm_width, depth - 0.16, leg_height + 0.01, 0.055, 0.04 if variant == "slim" else None
    )
    return SceneObject.from_meshes(
        "sofa",
        (style.sample_fabric(), body),
        (style.sample_printed_fabric(), pillows[: style.choose([0, 1, 2, 2])]),
        (style.sample_wood(), feet),
    )


def _make_blanket(style: StyleSampler, width: float, head_z: float, foot_z: float, top_y: float, drop: float) -> Mesh:
    """Creates a wrinkled blanket from `head_z` to `foot_z` that overhangs the sides and the foot by `drop`."""
    grid_z, grid_x = np.meshgrid(
        make_grid_coordinates(head_z, foot_z + drop, 0.06),
        make_grid_coordinates(-width / 2 - drop, width / 2 + drop, 0.06),
        indexing="ij",
    )
    x, z = np.clip(grid_x, -width / 2, width / 2), np.minimum(grid_z, foot_z)
    overhang = np.hypot(grid_x - x, grid_z - z)
    folds = sum(
        np.sin(
            style.sample_uniform(-11, 11) * grid_x + style.sample_uniform(-11, 11) * grid_z + style.sample_uniform(0, 6)
        )
        for _ in range(5)
    )
    # The blanket curves around the mattress edge, and the pleat amplitude grows with the overhang.
    outward = 0.06 * np.sin(np.minimum(overhang / 0.06, np.pi / 2)) + 0.09 * overhang * (
        1 + np.sin(17 * (x + z) + folds / 2)
    )
    sag = np.hypot(overhang, 0.05) - 0.05
    outward_scale = outward / np.maximum(overhang, 1e-6)
    y = np.maximum(top_y + 0.008 * folds - sag, 0.03)
    return make_grid_surface(np.stack([x + (grid_x - x) * outward_scale, y, z + (grid_z - z) * outward_scale], axis=-1))


def build_bed(style: StyleSampler) -> SceneObject:
    """Builds a single or double bed with a paneled, slatted or padded headboard."""
    width, length = style.choose([1.0, 1.4, 1.5, 1.6, 1.6]), 2.0
    mattress_top, headboard_height = style.sample_uniform(0.48, 0.56), style.sample_uniform(1.0, 1.25)
    variant = style.choose(["panel", "slats", "padded"])
    head_z = -length / 2
    frame = [
        make_box(width + 0.04, 0.16, length + 0.04).translate(y=0.13),
        *build_legs(width - 0.05, length - 0.05, 0.14, 0.07),
    ]
    if variant == "padded":
        pad = make_rounded_box((width + 0.12) / 3, headboard_height - 0.1, 0.1, 0.04, 0.015)
        frame += [pad.translate(index * (width + 0.1) / 3, 0.1, head_z - 0.05) for index in (-1, 0, 1)]
    else:
        frame += [
            make_box(0.07, headboard_height + 0.04, 0.07).translate(side * (width / 2 + 0.02), 0, head_z - 0.04)
            for side in SIDES
        ]
        frame.append(make_box(width, 0.1, 0.05).translate(0, headboard_height - 0.1, head_z - 0.04))
    if variant == "panel":
        frame.append(make_box(width, headboard_height - 0.3, 0.025).translate(0, 0.25, head_z - 0.04))
    elif variant == "slats":
        slat = make_box(0.06, headboard_height - 0.3, 0.02)
        frame += [
            slat.translate(x, 0.25, head_z - 0.04) for x in make_grid_coordinates(-width / 2, width / 2, 0.14)[1:-1]
        ]

    pillow_positions = [0.0] if width < 1.2 else [-width / 4, width / 4]
    pillow = make_rounded_box(min(0.68, width / len(pillow_positions) - 0.07), 0.42, 0.09, 0.045, 0.05)
    linen = [make_rounded_box(width, mattress_top - 0.28, length, 0.06).translate(y=0.28)]
    linen += [
        pillow.rotate_x(style.sample_uniform(0.85, 1.2)).translate(x, mattress_top + 0.05, head_z + 0.44)
        for x in pillow_positions
    ]
    linen.append(
        make_rounded_box(width + 0.06, 0.06, 0.26, 0.03, 0.01).translate(0, mattress_top + 0.01, head_z + 0.72)
    )
    cover = [
        _make_blanket(
            style,
            width - 0.02,
            head_z + 0.66,
            length / 2 - 0.01,
            mattress_top + 0.035,
            style.sample_uniform(0.36, 0.46),
        )
    ]
    if style.sample_bool(0.4):
        cover += [
            pillow.scale(0.7, 0.75).rotate_x(0.9).translate(x, mattress_top + 0.05, head_z + 0.6)
            for x in pillow_positions
        ]
    return SceneObject.from_meshes(
        "bed",
        (style.sample_fabric() if variant == "padded" else style.sample_cabinet_material(), frame),
        (style.sample_white(), linen),
        (style.sample_printed_fabric(), cover),
    )
