"""Televisions and kitchen fixtures."""

from dataclasses import replace

from navstress.scenes.mesh import make_box, make_cylinder, make_panel, make_rounded_box, make_tube
from navstress.scenes.procedural.furniture.bathroom import build_faucet
from navstress.scenes.procedural.furniture.seating import SIDES
from navstress.scenes.procedural.furniture.storage import build_cabinet
from navstress.scenes.procedural.style_sampler import StyleSampler
from navstress.scenes.scene import SceneObject


def build_tv(style: StyleSampler, max_width: float) -> SceneObject:
    """Builds a switched-off flat-screen or CRT television.

    Args:
        style: Source of random sizes and materials.
        max_width: Maximum width of a flat screen, in meters.
    """
    variant = style.choose(["pedestal", "pedestal", "feet", "tube"])
    if variant == "tube":
        width = style.sample_uniform(0.62, 0.74)
        height, bezel, bottom_bezel, stand_height, front_z = width * 0.8, 0.045, 0.09, 0.0, 0.17
        housing = [
            make_rounded_box(width, height, 0.16, 0.02).translate(z=0.09),
            make_rounded_box(width * 0.75, height * 0.8, 0.24, 0.05).translate(z=-0.06),
        ]
    else:
        width = min(style.sample_uniform(0.85, 1.3), max_width)
        bezel = style.sample_uniform(0.02, 0.04)
        height, bottom_bezel, stand_height, front_z = width * 0.6, bezel + 0.015, 0.08, 0.025
        housing = [make_box(width, height, 0.05).translate(y=stand_height)]
    if variant == "pedestal":
        housing += [make_cylinder(0.12, 0.018).scale(x=2), make_box(0.12, stand_height + 0.1, 0.03).translate(z=-0.02)]
    elif variant == "feet":
        housing += [
            make_tube((x * width * 0.36, 0, z * 0.11), (x * width * 0.33, stand_height + 0.01, 0), 0.012)
            for x in SIDES
            for z in SIDES
        ]
    screen = make_panel(width - 2 * bezel, height - bezel - bottom_bezel).translate(
        0, stand_height + bottom_bezel, front_z + 0.003
    )
    logo = make_box(0.05, 0.01, 0.004).translate(0, stand_height + bottom_bezel / 2 - 0.005, front_z + 0.002)
    plastic = style.choose([style.sample_black, style.sample_black, style.sample_black, style.sample_steel])()
    glass = style.sample_textured_material("screen", style.sample_color((0.5, 0.68), (0.03, 0.3), (0.2, 0.4)))
    return SceneObject.from_meshes(
        "tv",
        (plastic, housing),
        (replace(glass, surface="screen"), [screen]),
        (style.sample_steel(), [logo]),
    )


def build_fridge(style: StyleSampler) -> SceneObject:
    """Builds a two-door refrigerator."""
    width, height, lower_door_top = (
        style.sample_uniform(0.6, 0.72),
        style.sample_uniform(1.6, 1.85),
        style.choose([0.62, 1.15]),
    )
    body = [
        make_box(width - 0.01, height, 0.56).translate(z=-0.03),
        make_rounded_box(width, lower_door_top - 0.05, 0.06, 0.02).translate(0, 0.04, 0.285),
        make_rounded_box(width, height - lower_door_top, 0.06, 0.02).translate(0, lower_door_top, 0.285),
    ]
    handles = [
        make_box(0.022, 0.3, 0.04).translate(0.07 - width / 2, y, 0.33)
        for y in (lower_door_top - 0.37, lower_door_top + 0.06)
    ]
    return SceneObject.from_meshes(
        "fridge", (style.choose([style.sample_white, style.sample_steel])(), body), (style.sample_black(), handles)
    )


def build_kitchen_units(style: StyleSampler, length: float) -> list[SceneObject]:
    """Builds base and wall cabinets, a countertop, a sink, and a stove at the +X end.

    Args:
        style: Source of random sizes and materials.
        length: Length of the countertop in meters, without the stove.
    """
    cabinet_material, counter_height, counter_end_x = style.sample_cabinet_material(), 0.9, length / 2
    stone = style.sample_textured_material("stone", style.sample_color((0.05, 0.15), (0, 0.15), (0.25, 0.9)))
    backsplash = style.sample_textured_material(
        "bricks", style.sample_color(saturation=(0, 0.35), value=(0.6, 0.92)), 0.6
    )
    countertop = SceneObject.from_meshes(
        "counter",
        (stone, [make_box(length, 0.035, 0.62).translate(0, counter_height - 0.035, 0.01)]),
        (backsplash, [make_box(length + 0.6, 0.55, 0.012).translate(0.3, counter_height, -0.294)]),
    )
    sink = SceneObject.from_meshes(
        "sink",
        (
            style.sample_steel(),
            [make_box(0.55, 0.012, 0.4).translate(y=counter_height), *build_faucet(counter_height, -0.22)],
        ),
    )
    burners = [
        make_cylinder(0.085, 0.012, 12).translate(x * 0.14, counter_height, z * 0.13) for x in SIDES for z in SIDES
    ]
    knobs = [make_box(0.035, 0.035, 0.025).translate(x, 0.79, 0.3) for x in (-0.2, -0.07, 0.07, 0.2)]
    stove = SceneObject.from_meshes(
        "oven",
        (
            style.choose([style.sample_white, style.sample_steel])(),
            [make_box(0.59, counter_height, 0.58), make_box(0.48, 0.02, 0.04).translate(0, 0.68, 0.31)],
        ),
        (style.sample_black(), [*burners, *knobs, make_panel(0.44, 0.36).translate(0, 0.26, 0.294)]),
    )
    return [
        build_cabinet(style, length, counter_height - 0.035, 0.6, 1, cabinet_material),
        build_cabinet(style, length, 0.7, 0.34, 1, cabinet_material).transform(0, 1.42, -0.13),
        countertop,
        sink.transform(-length / 5),
        stove.transform(counter_end_x + 0.3),
    ]
