"""Floor plans: two rows of rooms on either side of a shared wall, connected by doorways."""

import itertools
from typing import NamedTuple

from navstress.scenes.procedural.style_sampler import StyleSampler
from navstress.scenes.scene import Rect, Room

WALL_THICKNESS = 0.12
DOOR_HEIGHT = 2.05

# Width and depth ranges per room type, in meters.
_ROOM_SIZE_RANGES = {
    "living room": ((4.6, 6.0), (4.0, 5.0)),
    "kitchen": ((3.6, 4.6), (3.8, 4.6)),
    "bedroom": ((3.6, 4.6), (3.7, 4.5)),
    "bathroom": ((2.2, 2.8), (2.7, 3.3)),
}


class Doorway(NamedTuple):
    """Opening between two `rooms`. `gap` is its footprint in the wall."""

    rooms: tuple[Room, Room]
    gap: Rect

    @property
    def is_crossed_along_x(self) -> bool:
        """Whether the direction of travel through the doorway is the X axis."""
        return self.gap.x1 - self.gap.x0 < self.gap.z1 - self.gap.z0


class FloorPlan(NamedTuple):
    """Rooms, doorways and ceiling height in meters of one scene."""

    rooms: tuple[Room, ...]
    doorways: tuple[Doorway, ...]
    ceiling_height: float


def _sample_room_kinds(style: StyleSampler) -> list[str]:
    room_count = style.choose([2, 3, 4, 4, 5, 5, 6, 6])
    other_kinds = [str(kind) for kind in style.rng.permutation(["bedroom", "bathroom", "kitchen"])]
    kinds = ["living room", *other_kinds, "bedroom", style.choose(["bedroom", "bathroom"])][:room_count]
    return [str(kind) for kind in style.rng.permutation(kinds)]


def _sample_room_layout(style: StyleSampler, kinds: list[str]) -> list[Room]:
    rooms: list[Room] = []
    row_ends = [0.0, style.sample_uniform(-1, 1)]
    for kind in kinds:
        row = row_ends.index(min(row_ends))
        width, depth = (style.sample_uniform(*size) for size in _ROOM_SIZE_RANGES[kind])
        z = -depth if row else WALL_THICKNESS
        number = 1 + sum(room.kind == kind for room in rooms)
        name = kind if number == 1 else f"{kind} {number}"
        rooms.append(Room(name, kind, Rect(row_ends[row], z, row_ends[row] + width, z + depth)))
        row_ends[row] += width + WALL_THICKNESS
    return rooms


def _sample_doorway(style: StyleSampler, first: Room, second: Room) -> Doorway | None:
    """Samples a doorway near one end of the rooms' shared wall, or returns None if that wall is too short."""
    a, b = first.floor, second.floor
    spans = [(max(a.x0, b.x0), min(a.x1, b.x1)), (max(a.z0, b.z0), min(a.z1, b.z1))]
    is_open_plan = {first.kind, second.kind} == {"living room", "kitchen"}
    width = style.sample_uniform(1.1, 1.5) if is_open_plan else style.sample_uniform(0.9, 1.0)
    for axis in (0, 1):
        (low, high), (far, near) = spans[axis], spans[1 - axis]
        if abs(far - near - WALL_THICKNESS) < 1e-6 and high - low > width + 0.4:
            inset = style.sample_uniform(0.2, min(0.6, high - low - width - 0.2))
            start = style.choose([low + inset, high - inset - width])
            gap = Rect(near, start, far, start + width) if axis else Rect(start, near, start + width, far)
            return Doorway((first, second), gap)
    return None


def _connect_rooms(style: StyleSampler, rooms: list[Room]) -> list[Doorway] | None:
    """Returns a spanning tree of doorways rooted at the living room with bathrooms as leaves, or None."""
    sampled = [_sample_doorway(style, *pair) for pair in itertools.combinations(rooms, 2)]
    candidates = [door for door in sampled if door]
    privacy_costs = {"living room": 0, "kitchen": 1, "bedroom": 3, "bathroom": 4}
    candidates.sort(key=lambda door: sum(privacy_costs[room.kind] for room in door.rooms))
    connected = [room for room in rooms if room.kind == "living room"]
    doorways = []
    while len(connected) < len(rooms):
        frontier = (
            (door, destination)
            for door in candidates
            for source, destination in (door.rooms, door.rooms[::-1])
            if source in connected and source.kind != "bathroom" and destination not in connected
        )
        edge = next(frontier, None)
        if edge is None:
            return None
        doorways.append(edge[0])
        connected.append(edge[1])
    return doorways


def sample_floor_plan(style: StyleSampler) -> FloorPlan:
    """Samples a connected floor plan of two to six rooms."""
    kinds = _sample_room_kinds(style)
    while True:
        rooms = _sample_room_layout(style, kinds)
        if doorways := _connect_rooms(style, rooms):
            return FloorPlan(tuple(rooms), tuple(doorways), style.sample_uniform(2.45, 2.7))
        style.rng.shuffle(kinds)
