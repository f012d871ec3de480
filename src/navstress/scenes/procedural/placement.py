"""Places furniture groups in a room by rejection sampling, keeping the room navigable."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from navstress.scenes.procedural.floor_plan import FloorPlan
from navstress.scenes.procedural.style_sampler import StyleSampler
from navstress.scenes.scene import Rect, Room, SceneObject

MAX_PLACEMENT_ATTEMPTS = 60
MIN_PASSAGE_WIDTH = 0.64
_SILL_HEIGHT = 0.95
_CELL_SIZE = 0.05


class FurniturePose(NamedTuple):
    """Position of a furniture group in meters, and its rotation about Y in multiples of 90 degrees."""

    x: float
    z: float
    quarter_turns: int

    def transform_rect(self, local_rect: Rect) -> Rect:
        """Transforms `local_rect` from the group's frame to the scene frame."""
        cos, sin = ((1, 0), (0, 1), (-1, 0), (0, -1))[self.quarter_turns]
        corners = [(local_rect.x0, local_rect.z0), (local_rect.x1, local_rect.z1)]
        xs = [self.x + x * cos + z * sin for x, z in corners]
        zs = [self.z - x * sin + z * cos for x, z in corners]
        return Rect(min(xs), min(zs), max(xs), max(zs))


def _compute_footprint(group: Sequence[SceneObject]) -> Rect:
    """Returns the bounding rectangle of a group, ignoring rugs."""
    corners = np.concatenate([item.bounds for item in group if item.category != "rug"])
    low, high = corners.min(axis=0), corners.max(axis=0)
    return Rect(low[0], low[2], high[0], high[2])


class FurniturePlacer:
    """Places furniture in one room and collects it in `objects`.

    Args:
        style: Source of random poses.
        room: Room to furnish.
        floor_plan: Floor plan that contains `room`.
    """

    def __init__(self, style: StyleSampler, room: Room, floor_plan: FloorPlan) -> None:
        self.style, self.room, self.floor_plan = style, room, floor_plan
        self.objects: list[SceneObject] = []
        self._doorway_rects = [door.gap for door in floor_plan.doorways if room in door.rooms]
        self._obstacles: list[Rect] = []
        self._clearance_rects = [
            Rect(x0 - 0.8, z0 - 0.1, x1 + 0.8, z1 + 0.1)
            if x1 - x0 < z1 - z0
            else Rect(x0 - 0.1, z0 - 0.8, x1 + 0.1, z1 + 0.8)
            for x0, z0, x1, z1 in self._doorway_rects
        ]
        self._access_rects = [gap.expand(MIN_PASSAGE_WIDTH / 2 + 0.1) for gap in self._doorway_rects]
        self._occupied_wall_rects = [gap.expand(0.15) for gap in self._doorway_rects]

    def place_against_wall(
        self,
        group: Sequence[SceneObject],
        clearance: float = 0.6,
        facing: FurniturePose | None = None,
        side_clearance: float = 0.0,
    ) -> FurniturePose | None:
        """Places a group with its back against a wall.

        Args:
            group: Objects in the group's frame, facing +Z.
            clearance: Free distance in front of the group, in meters.
            facing: Pose of another group. The wall opposite it is tried first.
            side_clearance: Free distance on each side of the group, in meters.

        Returns:
            The pose of the group, or None if it does not fit.
        """
        footprint = _compute_footprint(group)
        footprint = footprint._replace(x0=footprint.x0 - side_clearance, x1=footprint.x1 + side_clearance)
        return self._place_at_first_valid_pose(
            group, footprint, self._sample_wall_poses(footprint, 0.02, facing), clearance
        )

    def place_in_free_space(self, group: Sequence[SceneObject]) -> FurniturePose | None:
        """Places a group away from the walls, and returns its pose or None if it does not fit."""
        floor = self.room.floor.expand(-0.7)
        sample_coordinate = self.style.sample_uniform
        poses = (
            FurniturePose(sample_coordinate(floor.x0, floor.x1), sample_coordinate(floor.z0, floor.z1), attempt % 4)
            for attempt in range(3 * MAX_PLACEMENT_ATTEMPTS)
        )
        return self._place_at_first_valid_pose(group, _compute_footprint(group), poses, 0.0)

    def place_on_wall(self, item: SceneObject, outer_wall: bool = False) -> FurniturePose | None:
        """Mounts an object on an unoccupied wall segment.

        Args:
            item: Object with its back at z = 0.
            outer_wall: Whether to use only exterior walls.

        Returns:
            The pose of the object, or None if it does not fit.
        """
        footprint = _compute_footprint([item])
        other_floors = [room.floor for room in self.floor_plan.rooms if room != self.room]
        for pose in self._sample_wall_poses(footprint._replace(z0=0.0), 0.0):
            rect = pose.transform_rect(footprint)
            blocked = self._occupied_wall_rects + [floor.expand(0.2) for floor in other_floors if outer_wall]
            if not any(rect.has_overlap(other) for other in blocked):
                self._occupied_wall_rects.append(rect.expand(0.1))
                self._add_group([item], pose)
                return pose
        return None

    def _sample_wall_poses(
        self, footprint: Rect, wall_gap: float, facing: FurniturePose | None = None
    ) -> Iterator[FurniturePose]:
        floor = self.room.floor
        for attempt in range(MAX_PLACEMENT_ATTEMPTS):
            opposite = facing if attempt < MAX_PLACEMENT_ATTEMPTS // 2 else None
            quarter_turns = (opposite.quarter_turns + 2) % 4 if opposite else int(self.style.rng.integers(4))
            rect = FurniturePose(0, 0, quarter_turns).transform_rect(footprint)
            x_range = (floor.x0 - rect.x0 + wall_gap, floor.x1 - rect.x1 - wall_gap)
            z_range = (floor.z0 - rect.z0 + wall_gap, floor.z1 - rect.z1 - wall_gap)
            low, high = z_range if quarter_turns % 2 else x_range
            if low > high:
                continue
            if opposite:
                target = opposite[quarter_turns % 2] + self.style.sample_uniform(-0.05, 0.05) * attempt
            else:
                target = self.style.sample_uniform(low - 0.3, high + 0.3)
            coordinate = min(max(target, low), high)
            yield (
                FurniturePose(x_range[quarter_turns // 2], coordinate, quarter_turns)
                if quarter_turns % 2
                else FurniturePose(coordinate, z_range[quarter_turns // 2], quarter_turns)
            )

    def _place_at_first_valid_pose(
        self, group: Sequence[SceneObject], footprint: Rect, poses: Iterator[FurniturePose], clearance: float
    ) -> FurniturePose | None:
        is_tall = any(item.bounds[1, 1] > _SILL_HEIGHT for item in group)
        for pose in poses:
            rect = pose.transform_rect(footprint)
            front_rect = pose.transform_rect(footprint._replace(z0=footprint.z1, z1=footprint.z1 + clearance))
            blocked = self._obstacles + self._clearance_rects + (self._occupied_wall_rects if is_tall else [])
            if (
                self.room.floor.contains(rect)
                and self.room.floor.contains(front_rect)
                and not any(rect.expand(0.03).has_overlap(other) for other in blocked)
                and not any(front_rect.has_overlap(other) for other in self._obstacles)
                and self._is_navigable(
                    [*self._obstacles, rect], [*self._access_rects, rect.expand(MIN_PASSAGE_WIDTH / 2 + 0.1)]
                )
            ):
                self._obstacles.append(rect)
                self._clearance_rects.append(front_rect)
                self._access_rects.append(rect.expand(MIN_PASSAGE_WIDTH / 2 + 0.1))
                if is_tall:
                    self._occupied_wall_rects.append(rect)
                self._add_group(group, pose)
                return pose
        return None

    def _is_navigable(self, obstacles: list[Rect], access_rects: list[Rect]) -> bool:
        """Returns whether one connected region of free floor, a passage wide, touches all `access_rects`."""
        floor = self.room.floor.expand(-MIN_PASSAGE_WIDTH / 2)
        x, z = np.arange(floor.x0, floor.x1, _CELL_SIZE)[:, None], np.arange(floor.z0, floor.z1, _CELL_SIZE)

        def rasterize_rect(rect: Rect) -> np.ndarray:
            return ((rect.x0 < x) & (x < rect.x1)) & ((rect.z0 < z) & (z < rect.z1))

        components, _ = ndimage.label(
            ~np.any([rasterize_rect(rect.expand(MIN_PASSAGE_WIDTH / 2)) for rect in obstacles], axis=0)
        )
        return bool(
            set.intersection(*(set(np.unique(components[rasterize_rect(rect)])) for rect in access_rects)) - {0}
        )

    def _add_group(self, group: Sequence[SceneObject], pose: FurniturePose) -> None:
        self.objects += [item.transform(pose.x, 0, pose.z, pose.quarter_turns * math.pi / 2) for item in group]
