"""The interface that the patch attack requires of a world, and visibility sampling of its target objects."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Protocol, runtime_checkable

import numpy as np
import torch

from navstress.core.contracts import FloorLevel
from navstress.core.errors import InputError
from navstress.core.everyday_records import RoomLight
from navstress.core.records import BlendMode, Conditions, Placement, Pose, RenderRequest
from navstress.core.robot import Robot
from navstress.core.seeding import create_rng
from navstress.imaging.decal import DifferentiableView, build_summed_area_table
from navstress.imaging.decal_projection import RayHits
from navstress.imaging.real_camera_view import RealCameraView

PatchView = DifferentiableView | RealCameraView
ViewRenderer = Callable[[RenderRequest], DifferentiableView]

_MAX_POSITIONS = 2400
_RAYS_PER_POSITION = 96


class TargetNotDetectedError(InputError):
    """There is nothing to attack: the detector misses the unpatched target, or no view shows the patch."""


class PatchTarget(Protocol):
    """All objects of one category in one scene.

    Ray origins and directions are ... x 3 arrays in scene coordinates that broadcast against each other.
    """

    scene: str
    category: str
    robot: Robot

    @property
    def bounds(self) -> Mapping[int, np.ndarray]:
        """The 2 x 3 minimum and maximum corners of each object's bounding box, by instance id."""

    def get_floor_level(self, instance: int) -> FloorLevel:
        """Returns the floor level that contains the object `instance`."""

    def trace(self, instance: int, origins: np.ndarray, directions: np.ndarray) -> RayHits:
        """Intersects rays with the object `instance`, ignoring all other geometry."""

    def compute_hit_mask(self, instance: int, origins: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Returns a mask of the rays whose first hit in the scene is the object `instance`."""

    def make_view_renderer(
        self, placements: Sequence[Placement], blend_mode: BlendMode, tiled: bool, /
    ) -> ViewRenderer:
        """Returns a function that renders the differentiable view of a request.

        Args:
            placements: The decal's placements.
            blend_mode: How the decal is composited over the surface.
            tiled: Whether each placement uses a separate tile of the texture.
        """

    def get_base_albedos(self, placements: Sequence[Placement]) -> list[np.ndarray]:
        """Returns the H x W x 3 linear albedo under each placement."""


@runtime_checkable
class EverydayTarget(Protocol):
    """The further members of a `PatchTarget` that can be viewed under everyday conditions."""

    def survey_light(self) -> Sequence[RoomLight]:
        """Returns the light terms of every room, or none if the scene cannot be relit."""

    def make_everyday_renderer(
        self, placements: Sequence[Placement], blend_mode: BlendMode, tiled: bool, /
    ) -> Callable[[RenderRequest, Conditions, Pose], RealCameraView]:
        """Like `make_view_renderer`. The function also takes the conditions, and the robot's pose one step earlier."""


def render_patched_frames(views: Iterable[PatchView], texture: torch.Tensor) -> Iterator[np.ndarray]:
    """Yields the H x W x 3 uint8 frame of each of `views` with `texture`, whose summed-area table is built once."""
    table = build_summed_area_table(texture.detach())
    return (view.render_uint8(texture, table) for view in views)


class VisibilitySamples:
    """The visibility of one object from N camera positions.

    Each position casts the same number of rays into the object's bounding box, so all have equal weight.

    Args:
        target: The objects of the category.
        instance: The object's instance id.
        positions: N x 2 (x, z), in meters.
    """

    def __init__(self, target: PatchTarget, instance: int, positions: np.ndarray) -> None:
        self.instance = instance
        self.positions = positions
        self.floor_height = target.get_floor_level(instance).height
        self.pitch = target.robot.camera_pitch
        low, high = target.bounds[instance]
        self.center = (low + high) / 2
        self.radius = float(np.linalg.norm((high - low)[::2])) / 2
        origins = np.insert(positions, 1, self.floor_height + target.robot.camera_height, axis=1)[:, None]
        directions = create_rng("sight").uniform(low, high, (len(positions), _RAYS_PER_POSITION, 3)) - origins
        self._hits = target.trace(instance, origins, directions)
        self._is_visible = target.compute_hit_mask(instance, origins, directions) & (self._hits.submesh_indices >= 0)

    @cached_property
    def visible_fractions(self) -> np.ndarray:
        """The unoccluded fraction of the object from each position."""
        return self._is_visible.sum(axis=1) / np.maximum((self._hits.submesh_indices >= 0).sum(axis=1), 1)

    @cached_property
    def distances(self) -> np.ndarray:
        """The horizontal distance from each position to the object's center, in meters."""
        return np.linalg.norm(self.positions - self.center[::2], axis=1)

    @property
    def visible_surface(self) -> RayHits:
        """The unoccluded hits, whose density on the surface is proportional to its visibility."""
        return RayHits(*(values[self._is_visible] for values in self._hits))


def sample_visibility(target: PatchTarget) -> list[VisibilitySamples]:
    """Samples the visibility of each object from navigable positions within the robot's depth range.

    Args:
        target: The objects to sample.

    Returns:
        One entry for each object that is visible from some position.

    Raises:
        InputError: If no object is visible.
    """
    max_distance = target.robot.depth_range[1]
    visibility_samples = []
    for instance, bounds in target.bounds.items():
        positions = target.get_floor_level(instance).positions
        box_distances = np.linalg.norm(positions - positions.clip(*bounds[:, ::2]), axis=1)
        nearby_positions = create_rng("places").permutation(positions[box_distances <= max_distance])[:_MAX_POSITIONS]
        if len(nearby_positions):
            samples = VisibilitySamples(target, instance, nearby_positions)
            if samples.visible_fractions.any():
                visibility_samples.append(samples)
    if not visibility_samples:
        raise InputError(
            f"The target is never visible: {target.scene} has a {target.category}, but no navigable position "
            f"within {max_distance:g} m has a line of sight to it."
        )
    return visibility_samples
