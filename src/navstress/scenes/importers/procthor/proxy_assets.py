"""Procedural proxies for ProcTHOR assets, whose meshes and sizes are not in the house file."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from navstress.core.records import Vector
from navstress.core.robot import GOAL_CATEGORIES
from navstress.scenes.importers.label_parser import parse_label
from navstress.scenes.mesh import make_box, make_rounded_box, make_surface_of_revolution
from navstress.scenes.procedural import lighting
from navstress.scenes.procedural.furniture import appliances, bathroom, decorations, plants, seating, storage
from navstress.scenes.procedural.style_sampler import StyleSampler
from navstress.scenes.scene import Material, SceneObject, Submesh

METERS_PER_FOOT = 0.3048
AssetFactory = Callable[[StyleSampler, float, float, float], SceneObject]
"""Builds an object of approximately the given width, height and depth, facing +Z."""


class ProxyAsset(NamedTuple):
    """Proxy for an asset.

    Attributes:
        category: Semantic category.
        size: Typical (width, height, depth) of the ProcTHOR assets of its type, in meters.
        build: Factory of its mesh.
        true_size: (width, height, depth) of the asset itself, if known.
    """

    category: str
    size: Vector
    build: AssetFactory
    true_size: Vector | None = None


def fit_to_size(item: SceneObject, size: Vector) -> SceneObject:
    """Returns `item` scaled to `size` (width, height, depth), with its bottom center at the origin."""
    low, high = item.bounds
    bottom_center = (low + high) / 2 * (1, 0, 1) + low * (0, 1, 0)
    scale = size / (high - low)
    return replace(
        item,
        submeshes=tuple(
            Submesh(mesh.translate(*-bottom_center).scale(*scale), material) for mesh, material in item.submeshes
        ),
    )


def _merge_objects(*items: SceneObject) -> SceneObject:
    return SceneObject(items[0].category, tuple(submesh for item in items for submesh in item.submeshes))


def _build_cabinet(style: StyleSampler, width: float, height: float, depth: float) -> SceneObject:
    return storage.build_cabinet(style, width, height, depth, 3 if 0.6 < height < 1.3 else 1)


def _build_table(style: StyleSampler, width: float, height: float, depth: float) -> SceneObject:
    return storage.build_table(style, width, depth, height)


def _build_lamp(style: StyleSampler, width: float, height: float, depth: float) -> SceneObject:
    """Builds a lamp without emission, because a house file lists its lights separately."""
    (shade, _), stand = lighting.build_standing_lamp(style, "", 0.75 * height).submeshes
    return SceneObject("lamp", (Submesh(shade, Material((0.7, 0.66, 0.58))), stand))


def _build_bin(style: StyleSampler, *size: float) -> SceneObject:
    return SceneObject.from_meshes(
        "bin",
        (
            style.sample_paint(),
            [make_surface_of_revolution([(0.16, 0), (0.18, 0.25), (0.2, 0.5), (0.19, 0.5), (0, 0.1)])],
        ),
    )


def _build_block(style: StyleSampler, width: float, height: float, depth: float) -> SceneObject:
    return SceneObject.from_meshes("block", (style.sample_paint(), [make_rounded_box(width, height, depth, 0.03)]))


def _make_counter_factory(shape: str) -> AssetFactory:
    """Returns a factory for a counter along the back. Shape "l" adds an arm on its right, and "c" adds two."""

    def build_counter(style: StyleSampler, width: float, height: float, depth: float) -> SceneObject:
        material, stone = (
            style.sample_cabinet_material(),
            style.sample_textured_material("stone", style.sample_color(saturation=(0, 0.15))),
        )

        def build_segment(length: float, segment_depth: float) -> SceneObject:
            top = SceneObject.from_meshes(
                "counter", (stone, [make_box(length, 0.035, segment_depth).translate(y=height - 0.035)])
            )
            return _merge_objects(top, storage.build_cabinet(style, length, height - 0.035, segment_depth, 1, material))

        arm_sides = {"l": (-1,), "c": (-1, 1)}.get(shape, ()) if depth > 3 * METERS_PER_FOOT else ()
        back = (
            build_segment(width, 2 * METERS_PER_FOOT).transform(z=METERS_PER_FOOT - depth / 2)
            if arm_sides
            else build_segment(width, depth)
        )
        arms = (
            build_segment(depth - 2 * METERS_PER_FOOT, 2 * METERS_PER_FOOT).transform(
                x * (width / 2 - METERS_PER_FOOT), 0, METERS_PER_FOOT, -x * np.pi / 2
            )
            for x in arm_sides
        )
        return _merge_objects(back, *arms)

    return build_counter


# (category, name pattern, typical size, factory). The first match is used.
_PROXY_ASSETS: list[tuple[str, str, Vector, AssetFactory]] = [
    ("chair", "arm", (0.66, 0.88, 0.7), lambda style, *_: seating.build_chair(style)),
    ("chair", "office", (0.6, 0.95, 0.6), lambda style, *_: seating.build_chair(style, on_wheels=True)),
    ("chair", "", (0.48, 0.88, 0.54), lambda style, *_: seating.build_chair(style)),
    ("bed", "day", (1.0, 0.9, 2.0), lambda style, *_: seating.build_bed(style)),
    ("bed", "", (1.4, 0.95, 2.2), lambda style, *_: seating.build_bed(style)),
    ("sofa", "", (2.2, 0.92, 0.93), lambda style, *_: seating.build_sofa(style)),
    ("toilet", "", (0.5, 0.97, 0.86), lambda style, *_: bathroom.build_toilet(style)),
    ("tv", "", (1.05, 0.72, 0.25), lambda style, width, *_: appliances.build_tv(style, width)),
    ("plant", "", (0.5, 0.7, 0.5), lambda style, *_: plants.build_plant(style)),
    ("table", "coffee", (1.1, 0.44, 0.65), _build_table),
    ("table", "side|(^|[_ ])end", (0.6, 0.66, 0.4), _build_table),
    ("table", "", (1.4, 0.76, 0.9), _build_table),
    ("desk", "", (1.4, 0.78, 0.62), _build_table),
    ("stool", "", (0.38, 0.6, 0.38), _build_table),
    ("cabinet", "shelv", (0.9, 1.45, 0.34), lambda style, *_: storage.build_bookcase(style)),
    ("bookcase", "", (0.9, 1.45, 0.34), lambda style, *_: storage.build_bookcase(style)),
    ("cabinet", "wardrobe|closet", (1.2, 1.9, 0.58), _build_cabinet),
    ("cabinet", "night.?stand", (0.5, 0.58, 0.42), _build_cabinet),
    ("cabinet", "", (1.2, 0.95, 0.5), _build_cabinet),
    ("stand", "tv", (1.2, 0.6, 0.5), _build_cabinet),
    ("fridge", "", (0.9, 1.84, 0.72), lambda style, *_: appliances.build_fridge(style)),
    ("sink", "", (0.7, 1.0, 0.5), lambda style, *_: _merge_objects(*bathroom.build_washstand(style)[:2])),
    ("bathtub", "", (1.6, 1.95, 0.75), lambda style, *_: bathroom.build_bathtub(style)),
    ("picture", "", (0.8, 0.6, 0.03), lambda style, *_: decorations.build_picture(style)),
    ("lamp", "floor", (0.4, 1.8, 0.4), _build_lamp),
    ("lamp", "desk", (0.26, 0.46, 0.26), _build_lamp),
    ("bin", "", (0.38, 0.56, 0.38), _build_bin),
    ("bag", "garbage", (0.5, 0.56, 0.5), _build_bin),
    ("hamper", "", (0.5, 0.74, 0.43), _build_bin),
    ("machine", "washing", (0.68, 1.0, 0.68), _build_block),
    ("dryer", "", (0.68, 1.0, 0.68), _build_block),
    ("pet bed", "", (0.9, 0.18, 0.8), _build_block),
    ("box", "^box", (0.4, 0.28, 0.4), _build_block),
    ("microwave", "", (0.6, 0.35, 0.36), _build_block),
]


def make_block_asset(name: str, size: Vector) -> ProxyAsset:
    """Returns a plain block of `size` for the asset `name`, which has no proxy of its own."""
    label = parse_label(name)
    return ProxyAsset(
        label.category if label and label.category not in GOAL_CATEGORIES else "block", size, _build_block
    )


def find_proxy_asset(name: str) -> ProxyAsset | None:
    """Returns the proxy for the asset `name`, or None. A counter's name encodes its shape, width and depth in feet."""
    counter_match = re.match(r"countertop_([a-z]+)_(1?[1-9]|10)x(1?[1-9]|10)$", name.lower())
    if counter_match:
        return ProxyAsset(
            "counter",
            (METERS_PER_FOOT * int(counter_match[2]), 0.94, METERS_PER_FOOT * int(counter_match[3])),
            _make_counter_factory(counter_match[1]),
        )
    label = parse_label(name)
    if label is None or not label.implies_whole_object:
        return None
    for category, pattern, size, factory in _PROXY_ASSETS:
        if label.category == category and re.search(pattern, name.lower()):
            return ProxyAsset(category, size, factory)
    return None
