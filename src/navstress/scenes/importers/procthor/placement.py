"""Places proxy assets for the objects of a ProcTHOR or Holodeck house."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import shapely
from shapely.geometry.base import BaseGeometry

from navstress.core.records import Vector
from navstress.core.seeding import create_rng
from navstress.scenes.importers.procthor import schema
from navstress.scenes.importers.procthor.asset_sizes import measure_holodeck_object
from navstress.scenes.importers.procthor.proxy_assets import ProxyAsset, find_proxy_asset, fit_to_size, make_block_asset
from navstress.scenes.importers.procthor.structure import HouseStructure
from navstress.scenes.procedural.style_sampler import StyleSampler
from navstress.scenes.scene import SceneObject

_CLEARANCE = 0.3
"""Half the width of the passage that is kept free between rooms, in meters."""
_WALL_MOUNTED_CATEGORIES = ("tv", "picture")
_MIN_OBSTACLE_SIZE = 0.15
_MAX_OVERHANG = 0.4
"""How far beyond its support's proxy an object's center may be, in meters."""


def _compute_footprint(item: SceneObject) -> BaseGeometry:
    return shapely.union_all([shapely.multipoints(mesh.vertices[:, ::2]).convex_hull for mesh, _ in item.submeshes])


class ProxyPlacer:
    """Places proxy assets.

    A house file gives each object's center and yaw. Without a true size, the height is derived from the center, and the
    width and depth are typical ones, limited by the walls.

    Args:
        house: Parsed house.
        structure: Its walls and floors.
        asset_sizes: True (width, height, depth) by asset id.

    Attributes:
        omitted_names: Names of the objects that have no proxy in the scene.
        true_size_count: Number of the placed proxies that have a true size.
    """

    def __init__(self, house: schema.House, structure: HouseStructure, asset_sizes: Mapping[str, Vector]) -> None:
        self._house, self._structure, self._asset_sizes = house, structure, asset_sizes
        self._free_space = structure.floor.buffer(-_CLEARANCE)
        self._wall_object_ids = {item.id for item in house.wall_objects}
        self._objects_by_support_id = defaultdict[str | None, list[schema.HouseObject]](list)
        for item in house.objects:
            self._objects_by_support_id[item.support_id].append(item)
        self.omitted_names: list[str] = []
        self.true_size_count = 0

    def _count_connected_rooms(self, free_space: BaseGeometry) -> int:
        largest = max(shapely.get_parts(free_space), key=lambda part: part.area, default=free_space)
        return sum(
            (largest & room).area > (free_space & room).area / 2 for room in self._structure.room_polygons.values()
        )

    def _measure_wall_distance(self, item: schema.HouseObject, angle: float) -> float:
        start = np.array(item.position.floor_point)
        ray = shapely.LineString([start, start + 9 * np.array([math.sin(angle), math.cos(angle)])])
        blocked_segments = ray.difference(self._structure.floor)
        return 9.0 if blocked_segments.is_empty else shapely.Point(start).distance(blocked_segments)

    def _find_proxy(self, item: schema.HouseObject) -> ProxyAsset | None:
        """Returns the proxy of `item`. An unknown obstacle of a known size is a block."""
        proxy, size = find_proxy_asset(item.name), self._asset_sizes.get(item.asset_id)
        is_on_wall = item.id in self._wall_object_ids
        if is_on_wall and not (proxy and proxy.category in _WALL_MOUNTED_CATEGORIES):
            return None
        size = size or measure_holodeck_object(item, proxy.size[1] if proxy and is_on_wall else None)
        if size is None:
            return proxy
        if proxy is None and min(size) >= _MIN_OBSTACLE_SIZE and abs(item.position.y - size[1] / 2) < 0.05:
            proxy = make_block_asset(item.name, size)
        if proxy and is_on_wall and item.asset_id not in self._asset_sizes:  # A footprint has no height.
            size = (size[0], min(size[1] * size[0] / proxy.size[0], 2 * item.position.y), size[2])
        return proxy and proxy._replace(true_size=size)

    def _is_wall_mounted(self, item: schema.HouseObject, proxy: ProxyAsset) -> bool:
        return proxy.category in _WALL_MOUNTED_CATEGORIES and (
            item.id in self._wall_object_ids
            or (item.position.y > 0.6 and self._measure_wall_distance(item, math.pi - math.radians(item.yaw)) < 0.3)
        )

    def _build_proxy(
        self, item: schema.HouseObject, proxy: ProxyAsset, base_height: float, scale: float
    ) -> SceneObject:
        width, height, depth = proxy.true_size or proxy.size
        angle = -math.radians(item.yaw)
        x, z = item.position.floor_point
        left, front, right, back = (
            self._measure_wall_distance(item, angle + turn * math.pi / 2) for turn in (1, 0, 3, 2)
        )
        if not base_height and self._is_wall_mounted(item, proxy):
            depth, base_height = depth if proxy.true_size else min(depth, 0.08), max(item.position.y - height / 2, 0)
            forward = depth / 2 - back + 0.002 if back < 0.3 else 0
            x, z = x + forward * math.sin(angle), z + forward * math.cos(angle)
        elif proxy.true_size:
            base_height = max(item.position.y - height / 2, 0)
        else:
            typical_height = height
            height = min(max(2 * (item.position.y - base_height), 0.4 * typical_height), 1.6 * typical_height)
            if proxy.category in ("tv", "plant", "picture"):
                width, depth = width * height / typical_height, depth * height / typical_height
            depth = max(min(depth, 2 * front, 2 * back), 0.6 * depth)
        if not proxy.true_size:
            width = max(min(width, 2 * left, 2 * right), 0.6 * width)
        size = (scale * width, height, scale * depth)
        style = StyleSampler(create_rng("stand-in", item.asset_id or item.id), "test")
        # A factory's parts have fixed thicknesses, so it is given a size near the typical one.
        factory_size = np.clip(size, 0.4 * np.array(proxy.size), 2.5 * np.array(proxy.size)).tolist()
        scene_object = fit_to_size(proxy.build(style, *factory_size), size)
        return replace(scene_object.transform(x, base_height, z, angle), category=proxy.category, name=item.id)

    def _place_on_floor(self, item: schema.HouseObject, proxy: ProxyAsset) -> SceneObject | None:
        """Builds a floor object, scaled down if it would disconnect a room: a proxy may exceed the real asset."""
        for scale in (1, 0.85, 0.7):
            scene_object = self._build_proxy(item, proxy, 0, scale)
            free_space = (
                self._free_space
                if scene_object.bounds[0, 1] > 1.5
                else self._free_space - _compute_footprint(scene_object).buffer(_CLEARANCE)
            )
            if self._count_connected_rooms(free_space) >= self._count_connected_rooms(self._free_space):
                self._free_space = free_space
                self.true_size_count += bool(proxy.true_size and scale == 1)
                return scene_object
        return None

    def _place_on_support(
        self, item: schema.HouseObject, proxy: ProxyAsset, support: SceneObject
    ) -> SceneObject | None:
        """Builds an object on top of `support`, or returns None if it is inside `support` or away from it."""
        support_height = support.bounds[1, 1]
        # Holodeck may give every copy of a small asset the position of one of them.
        is_away = item.support_id and not shapely.dwithin(
            _compute_footprint(support), shapely.Point(item.position.floor_point), _MAX_OVERHANG
        )
        if is_away or item.position.y <= support_height:
            return None
        self.true_size_count += bool(proxy.true_size)
        return self._build_proxy(item, proxy, support_height, 1)

    def _place_object(
        self, item: schema.HouseObject, support: SceneObject | None, is_on_floor: bool = False
    ) -> Iterator[SceneObject]:
        """Yields the proxies of `item` and of the objects on it. `support` is None if it is omitted or the floor."""
        proxy, scene_object = self._find_proxy(item), None
        if proxy and support:
            scene_object = self._place_on_support(item, proxy, support)
        elif proxy and is_on_floor:
            max_center_height = proxy.true_size[1] / 2 + 0.1 if proxy.true_size else 1.3
            if item.position.y < max_center_height or proxy.category in _WALL_MOUNTED_CATEGORIES:
                scene_object = self._place_on_floor(item, proxy)
        if scene_object:
            yield scene_object
        else:
            self.omitted_names.append(re.sub(r"[_\W]*\d.*", "", item.name) or item.name)
        for child in (*(item.children or ()), *self._objects_by_support_id.pop(item.id, ())):
            yield from self._place_object(child, scene_object)

    def place_objects(self) -> Iterator[SceneObject]:
        """Yields the proxies of the house's objects."""
        for item in self._objects_by_support_id.pop(None, ()):
            yield from self._place_object(item, None, is_on_floor=True)
        while self._objects_by_support_id:  # Their supports are not in the file.
            for item in self._objects_by_support_id.popitem()[1]:
                yield from self._place_object(item, None)
