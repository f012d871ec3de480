"""Furniture per room type. Essential objects are placed first, and the others only if they fit."""

import math
from collections.abc import Callable

from navstress.scenes.procedural import lighting
from navstress.scenes.procedural.floor_plan import FloorPlan
from navstress.scenes.procedural.furniture import appliances, bathroom, decorations, plants, seating, storage
from navstress.scenes.procedural.placement import FurniturePlacer, FurniturePose
from navstress.scenes.procedural.style_sampler import StyleSampler
from navstress.scenes.scene import Room, SceneObject


def _add_tabletop_objects(style: StyleSampler, surface: SceneObject) -> list[SceneObject]:
    """Returns `surface` followed by one or two small objects on top of it."""
    (left, _, _), (right, top, _) = surface.bounds
    fractions = [0.5] if right - left < 0.7 else [0.3, 0.72][: style.choose([1, 2])]
    return [
        surface,
        *(
            decorations.build_tabletop_object(style).transform(left + (right - left) * fraction, top)
            for fraction in fractions
        ),
    ]


def _add_tv(placer: FurniturePlacer, facing: FurniturePose | None) -> None:
    style = placer.style
    width, height = style.sample_uniform(1.0, 1.6), style.sample_uniform(0.42, 0.62)
    stand = storage.build_cabinet(style, width, height, 0.42, style.choose([1, 2]))
    placer.place_against_wall([stand, appliances.build_tv(style, width).transform(y=height)], 0.8, facing)


def _add_window(placer: FurniturePlacer) -> None:
    has_curtains = placer.room.kind in ("living room", "bedroom")
    for width in (
        placer.style.sample_uniform(1.1, 1.6) if has_curtains else placer.style.sample_uniform(0.7, 1.2),
        0.6,
    ):
        if placer.place_on_wall(lighting.build_window(placer.style, width, has_curtains), outer_wall=True):
            return


def _add_plant(placer: FurniturePlacer, probability: float) -> None:
    if placer.style.sample_bool(probability):
        placer.place_against_wall([plants.build_plant(placer.style)], 0.3)


def _furnish_living_room(placer: FurniturePlacer) -> None:
    style = placer.style
    coffee_table = storage.build_table(style, *style.choose([(1.0, 0.5), (0.9, 0.55), (0.65, 0.65)]), 0.4)
    sofa_group = [seating.build_sofa(style)]
    if style.sample_bool(0.75):
        sofa_group += [item.transform(z=1.15) for item in _add_tabletop_objects(style, coffee_table)]
    if style.sample_bool(0.7):
        sofa_group.append(decorations.build_rug(style, 1.8, 1.4).transform(z=1.1))
    _add_tv(placer, facing=placer.place_against_wall(sofa_group))
    _add_window(placer)
    _add_plant(placer, 0.85)
    placer.place_against_wall(
        [lighting.build_standing_lamp(style, f"{placer.room.name} floor lamp", 1.35)], 0.2, side_clearance=0.2
    )
    placer.place_against_wall([storage.build_bookcase(style)])
    if style.sample_bool(0.3):
        placer.place_against_wall([seating.build_chair(style).transform(angle=style.sample_uniform(-0.5, 0.5))])
    placer.place_against_wall(
        _add_tabletop_objects(style, storage.build_cabinet(style, style.sample_uniform(0.8, 1.3), 0.8, 0.4, 1))
    )


def _furnish_kitchen(placer: FurniturePlacer) -> None:
    style = placer.style
    placer.place_against_wall(appliances.build_kitchen_units(style, style.sample_uniform(1.5, 2.2)), 0.8)
    _add_window(placer)
    width, depth = style.choose([(1.2, 0.75), (1.35, 0.8), (0.9, 0.9)])
    dining_group = _add_tabletop_objects(style, storage.build_table(style, width, depth, 0.75))
    chair = seating.build_chair(style)
    for side in (-1, 1):
        for x in [-0.3, 0.3] if width > 1.3 else [0.0]:
            angle = math.pi * (side > 0) + style.sample_uniform(-0.35, 0.35)
            dining_group.append(chair.transform(x, 0, side * (depth / 2 + style.sample_uniform(0.1, 0.25)), angle))
    if not placer.place_in_free_space(dining_group):
        placer.place_against_wall([chair])
    placer.place_against_wall([appliances.build_fridge(style)])
    _add_plant(placer, 0.2)


def _furnish_bedroom(placer: FurniturePlacer) -> None:
    style = placer.style
    bed = seating.build_bed(style)
    (_, _, head_z), (edge_x, _, _) = bed.bounds
    nightstand = storage.build_cabinet(style, 0.42, 0.5, 0.38, 2)
    side = style.choose([-1, 1])
    lamp = lighting.build_standing_lamp(style, f"{placer.room.name} bedside lamp", 0.22)
    bedside = [
        item.transform(side * (edge_x + 0.24), 0, head_z + 0.22) for item in (nightstand, lamp.transform(0, 0.5, 0.05))
    ]
    bed_pose = placer.place_against_wall([bed, *bedside]) or placer.place_against_wall([bed], 0.0)
    _add_window(placer)
    if style.sample_bool(0.25):
        _add_tv(placer, facing=bed_pose)
    placer.place_against_wall(
        [storage.build_cabinet(style, style.sample_uniform(0.9, 1.4), style.sample_uniform(1.8, 2.05), 0.55, 1)]
    )
    if style.sample_bool(0.4):
        chair = seating.build_chair(style, on_wheels=style.sample_bool(0.6)).transform(
            0, 0, 0.6, math.pi + style.sample_uniform(-1.2, 1.2)
        )
        placer.place_against_wall(
            [*_add_tabletop_objects(style, storage.build_table(style, 1.1, 0.55, 0.74)), chair], 0.2
        )
    placer.place_against_wall(
        _add_tabletop_objects(style, storage.build_cabinet(style, style.sample_uniform(0.7, 1.1), 0.85, 0.44, 3))
    )
    _add_plant(placer, 0.15)


def _furnish_bathroom(placer: FurniturePlacer) -> None:
    style = placer.style
    placer.place_against_wall([bathroom.build_toilet(style)], 0.8, side_clearance=0.2)
    placer.place_against_wall(bathroom.build_washstand(style))
    _add_window(placer)
    placer.place_against_wall([bathroom.build_bathtub(style)], 0.3)
    placer.place_on_wall(bathroom.build_towel_rail(style))


_FURNISH_FUNCTIONS: dict[str, Callable[[FurniturePlacer], None]] = {
    "living room": _furnish_living_room,
    "kitchen": _furnish_kitchen,
    "bedroom": _furnish_bedroom,
    "bathroom": _furnish_bathroom,
}


def generate_furniture(style: StyleSampler, room: Room, floor_plan: FloorPlan) -> list[SceneObject]:
    """Returns the furniture, window, decorations and lamps of `room`, in scene coordinates."""
    placer = FurniturePlacer(style, room, floor_plan)
    _FURNISH_FUNCTIONS[room.kind](placer)
    for _ in range(style.choose([0, 1, 2])):
        placer.place_against_wall([decorations.build_floor_clutter(style)], 0.1)
    for _ in range(0 if room.kind == "bathroom" else style.choose([1, 2, 3])):
        placer.place_on_wall(decorations.build_picture(style))
    return [*placer.objects, lighting.build_ceiling_lamp(style, room, floor_plan.ceiling_height)]
