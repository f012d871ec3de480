"""Bathroom fixtures."""

from dataclasses import replace

from navstress.scenes.mesh import (
    Mesh,
    make_box,
    make_cylinder,
    make_panel,
    make_rounded_box,
    make_surface_of_revolution,
    make_tube,
)
from navstress.scenes.procedural.furniture.storage import build_cabinet
from navstress.scenes.procedural.style_sampler import StyleSampler
from navstress.scenes.scene import Material, SceneObject


def build_faucet(y: float, z: float) -> list[Mesh]:
    """Builds the meshes of a faucet with its base at (0, y, z)."""
    return [
        make_tube((0, y, z), (0, y + 0.2, z), 0.014),
        make_tube((0, y + 0.2, z - 0.01), (0, y + 0.17, z + 0.14), 0.012),
    ]


def build_toilet(style: StyleSampler) -> SceneObject:
    """Builds a pedestal or skirted toilet with a tank and an open or closed lid."""
    elongation, rim_height = style.sample_uniform(1.22, 1.38), style.sample_uniform(0.39, 0.42)
    base_radii = style.choose([(0.125, 0.105, 0.105, 0.14), (0.14, 0.14, 0.15, 0.17)])
    outer_profile = [
        *zip(base_radii, (0, 0.06, 0.16, 0.24), strict=True),
        (0.178, rim_height - 0.09),
        (0.185, rim_height - 0.03),
        (0.18, rim_height),
    ]
    inner_profile = [(0.14, rim_height), (0.125, rim_height - 0.08), (0.07, rim_height - 0.17), (0, rim_height - 0.18)]

    def align_to_bowl(mesh: Mesh) -> Mesh:
        return mesh.scale(z=elongation).translate(z=0.12)

    tank_width, tank_height = style.sample_uniform(0.38, 0.46), style.sample_uniform(0.34, 0.42)
    edge_radius = style.sample_uniform(0.025, 0.06)
    body = [
        align_to_bowl(make_surface_of_revolution(outer_profile + inner_profile, 24)),
        make_rounded_box(0.2, rim_height - 0.04, 0.32, 0.05).translate(z=-0.13),
        make_rounded_box(0.3, 0.08, 0.26, 0.03).translate(0, rim_height - 0.08, -0.19),
        make_rounded_box(tank_width, tank_height, 0.19, edge_radius).translate(0, rim_height, -0.25),
        make_rounded_box(tank_width + 0.03, 0.04, 0.215, 0.018).translate(0, rim_height + tank_height - 0.005, -0.25),
    ]
    seat_profile = [(0.18, 0.005), (0.192, 0.015), (0.185, 0.03), (0.15, 0.034), (0.12, 0.028), (0.115, 0.005)]
    lid = make_surface_of_revolution(
        [(0, 0), (0.1, 0), (0.18, 0), (0.19, 0.01), (0.18, 0.022), (0.1, 0.028), (0, 0.03)], 24
    )
    seat = [align_to_bowl(make_surface_of_revolution(seat_profile, 24)).translate(y=rim_height)]
    if style.sample_bool(0.55):
        seat.append(
            lid.scale(z=elongation * 0.92)
            .translate(z=0.18 * elongation)
            .rotate_x(1.55)
            .translate(0, rim_height + 0.02, -0.115)
        )
    else:
        seat.append(align_to_bowl(lid).translate(y=rim_height + 0.04))
    lever = make_box(0.07, 0.018, 0.025).translate(0.07 - tank_width / 2, rim_height + tank_height - 0.08, -0.145)
    porcelain = style.sample_porcelain()
    seat_material = style.choose([porcelain, porcelain, porcelain, style.sample_white(), style.sample_wood()])
    return SceneObject.from_meshes("toilet", (porcelain, body), (seat_material, seat), (style.sample_steel(), [lever]))


def build_washstand(style: StyleSampler) -> list[SceneObject]:
    """Builds a cabinet, a sink and a mirror, and returns them in that order."""
    width = style.sample_uniform(0.6, 0.9)
    bowl = make_surface_of_revolution(
        [(0.1, 0), (0.17, 0.04), (0.19, 0.12), (0.175, 0.12), (0.14, 0.05), (0, 0.03)], 20
    )
    basin = SceneObject.from_meshes(
        "sink",
        (style.sample_white(), [bowl.scale(1.2).translate(0, 0.76, 0.03)]),
        (style.sample_steel(), build_faucet(0.76, -0.19)),
    )
    glass = style.sample_textured_material("screen", style.sample_color((0.5, 0.6), (0.04, 0.1), (0.88, 0.94)))
    mirror = SceneObject.from_meshes(
        "mirror",
        (style.sample_cabinet_material(), [make_box(width - 0.1, 0.75, 0.02)]),
        (replace(glass, surface="mirror"), [make_panel(width - 0.16, 0.69).translate(0, 0.03, 0.013)]),
    )
    return [build_cabinet(style, width, 0.76, 0.46, rows=1), basin, mirror.transform(0, 1.1, -0.22)]


def build_bathtub(style: StyleSampler) -> SceneObject:
    """Builds a bathtub with a shower and a faucet."""
    length, width, height = style.sample_uniform(1.5, 1.7), 0.72, style.sample_uniform(0.5, 0.56)
    shell = [make_box(length - 0.1, 0.12, width - 0.1)]
    for side in (-1, 1):
        shell.append(make_rounded_box(length, height, 0.09, 0.03).translate(z=side * (width - 0.09) / 2))
        shell.append(make_rounded_box(0.12, height - 0.004, width - 0.01, 0.03).translate(side * (length - 0.125) / 2))
    shower = [
        make_tube((0, height, -0.33), (0, 1.95, -0.33), 0.012),
        make_tube((0, 1.95, -0.33), (0, 1.95, -0.1), 0.012),
    ]
    shower += [make_cylinder(0.08, 0.02).translate(0, 1.92, -0.1), *build_faucet(height, -0.31)]
    return SceneObject.from_meshes(
        "bathtub",
        (style.sample_porcelain(), shell),
        (style.sample_steel(), [mesh.translate(length / 2 - 0.3) for mesh in shower]),
    )


def build_towel_rail(style: StyleSampler) -> SceneObject:
    """Builds a wall-mounted rail with a towel, with the wall at z = 0."""
    towel = (
        make_rounded_box(0.38, style.sample_uniform(0.45, 0.65), 0.04, 0.02, 0.005)
        .rotate_x(3.14)
        .translate(0, 1.42, 0.05)
    )
    rail = make_tube((-0.3, 1.4, 0.05), (0.3, 1.4, 0.05), 0.01)
    return SceneObject.from_meshes(
        "towel", (style.sample_printed_fabric(), [towel]), (Material((0.4, 0.4, 0.42)), [rail])
    )
