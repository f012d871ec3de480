"""Labeled frames from both of the Stretch's cameras, for the policy's image encoder."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from navstress.agents.policy.cameras import INPUT_SIZE
from navstress.agents.policy.encoder import (
    CELL_PIXELS,
    CLASSES,
    FREE_DISTANCE_BEARINGS,
    MAP_SHAPE,
    ROOM_KINDS,
)
from navstress.core.records import Point, Pose, RenderRequest
from navstress.core.robot import CLASS_NAMES, GOAL_CATEGORIES, SMALL_OBJECTS, STRETCH
from navstress.core.seeding import create_rng
from navstress.core.stretch_arm import EXTENSION_RANGE, ArmState, compute_arm_camera_pose
from navstress.imaging.pinhole import PinholeCamera
from navstress.imaging.sensor_model import SensorModel
from navstress.sim.bodies.manipulation import ManipulationState
from navstress.sim.navigation.grid_builder import LEVEL_FLOOR_TOLERANCE
from navstress.sim.rendering import rasterizer
from navstress.sim.scene_instance import SceneInstance, compute_grasp_point
from navstress.tasks.fetch import SmallObject, sample_objects
from navstress.training.condition_sampler import NOMINAL_SAMPLER, ConditionSampler
from navstress.training.segmentation_dataset import load_or_render, sample_pose_near

SAMPLE_DTYPE = np.dtype(
    [
        ("rgb", np.uint8, (*INPUT_SIZE[::-1], 3)),
        ("camera", np.uint8),  # 0 for the forward camera, and 1 for the arm's
        ("classes", np.uint16, MAP_SHAPE),  # one bit for each of CLASSES
        ("points", np.float16, (3, *MAP_SHAPE)),  # log depth, and the column and row offsets to a grasp point
        ("runs", np.float16, len(FREE_DISTANCE_BEARINGS)),  # the free distance at each bearing, in meters
        ("room", np.int8),  # an index into ROOM_KINDS, or -1 in a doorway
    ]
)
_MAX_FREE_DISTANCE = 2.0

type RobotConfiguration = tuple[Pose, ArmState, int]
"""The robot's pose, its arm, and the index of the camera."""


def _group_by_cell(pixels: np.ndarray) -> np.ndarray:
    """Reshapes (H, W) pixels to (rows, columns, pixels per cell)."""
    return pixels.reshape(MAP_SHAPE[0], CELL_PIXELS, MAP_SHAPE[1], CELL_PIXELS).swapaxes(1, 2).reshape(*MAP_SHAPE, -1)


class EncoderDatasetRenderer:
    """Renders the encoder's training samples in one scene.

    Args:
        scene: The scene, prepared for the Stretch.
        sampler: Samples each frame's conditions.
    """

    def __init__(self, scene: SceneInstance, sampler: ConditionSampler = NOMINAL_SAMPLER) -> None:
        self._scene = scene
        self._sampler = sampler
        self._rng = create_rng("views", scene.name)
        self._positions = scene.navigation_grid.get_cell_positions(scene.navigation_grid.walkable)
        is_in_room = np.any([room.contains(self._positions) for room in scene.scene.rooms], axis=0)
        self._doorway_positions = self._positions[~is_in_room]
        self._goal_positions = list(filter(None, map(scene.get_goal_positions, GOAL_CATEGORIES)))
        class_bits = np.array([0, *(1 << CLASSES.index(name) for name in CLASS_NAMES[1:])], np.uint16)
        self._instance_bits = class_bits[scene.instance_classes]

    def _sample_pose_near(self, target: Point, candidate_count: int) -> Pose:
        pose = sample_pose_near(self._positions, target, candidate_count, 0.75, self._rng)
        return pose._replace(pitch=STRETCH.camera_pitch)

    def _sample_grasp_configuration(self, item: SmallObject) -> RobotConfiguration:
        rng = self._rng
        x, z = rng.choice(self._scene.get_grasp_positions(item.position)).tolist()
        heading = Pose(x, z, 0).bearing_of(item.position[::2]) + math.pi / 2 + rng.normal(0, rng.choice([0.06, 0.4]))
        lift = item.position[1] + rng.uniform(0.02, 0.2)
        wrist = int(rng.choice([0, 0, 0, 20, 60, 180]))
        extension = float(rng.choice([EXTENSION_RANGE[0], rng.uniform(*EXTENSION_RANGE)]))
        return Pose(x, z, heading), ArmState(lift, extension, wrist), 1

    def _sample_configurations(self, objects: list[SmallObject]) -> Iterator[RobotConfiguration]:
        """Yields random views, and views of doorways, goal objects and small objects."""
        rng = self._rng
        for _ in range(4):
            yield self._scene.random_pose(rng), ArmState(), 0
            yield self._sample_pose_near(rng.choice(self._doorway_positions).tolist(), 10), ArmState(), 0
            goal_positions = self._goal_positions[rng.integers(len(self._goal_positions))]
            yield self._sample_pose_near(rng.choice(goal_positions).tolist(), 4), ArmState(), 0
        for camera_index in (0, 0, 0, 1, 1):
            yield self._scene.random_pose(rng), ArmState(), camera_index
        for item in (objects * 5)[:5]:
            yield self._sample_pose_near(item.position[::2], 10), ArmState(), 0
            close_pose = self._sample_pose_near(item.position[::2], 25)
            camera_index = int(rng.integers(2))
            heading = close_pose.heading + camera_index * math.pi / 2
            yield close_pose._replace(heading=heading), ArmState(), camera_index
            yield self._sample_grasp_configuration(item)

    def render_arrangement(self, first_kind: str) -> np.ndarray:
        """Returns samples of `SAMPLE_DTYPE` for one random arrangement of small objects that includes `first_kind`."""
        objects = sample_objects(self._scene, first_kind, self._rng)
        return self.render_labeled_samples(objects, list(self._sample_configurations(objects)))

    def render_labeled_samples(
        self, objects: list[SmallObject], configurations: list[RobotConfiguration]
    ) -> np.ndarray:
        """Returns one sample of `SAMPLE_DTYPE` for each of `configurations`, with `objects` in the scene."""
        camera_poses = [compute_arm_camera_pose(pose) if index else pose for pose, _, index in configurations]
        manipulation = ManipulationState(self._scene, objects)
        frame_objects = []
        for pose, arm, _ in configurations:
            manipulation.arm = arm
            frame_objects.append(manipulation.get_dynamic_objects(pose))
        requests, frames = self._sampler.render_frames(self._scene, camera_poses, INPUT_SIZE, self._rng, frame_objects)
        samples = np.zeros(len(requests), SAMPLE_DTYPE)
        grid = self._scene.navigation_grid
        for sample, (_, _, request), configuration, rgb, depth, instance in zip(
            samples, requests, configurations, *frames, strict=True
        ):
            pose, manipulation.arm, sample["camera"] = configuration
            sample["rgb"] = rgb
            camera = PinholeCamera.from_request(request, STRETCH, INPUT_SIZE)
            self._label_static_scene(sample, camera, pose, depth, instance)
            self._label_dynamic_objects(sample, camera, request, pose, manipulation, depth.copy())
            sample["runs"] = [
                grid.measure_free_distance(pose._replace(heading=heading), _MAX_FREE_DISTANCE)[0]
                for heading in request.pose.heading + np.radians(FREE_DISTANCE_BEARINGS)
            ]
        return samples

    def _label_static_scene(
        self, sample: np.void, camera: PinholeCamera, pose: Pose, depth: np.ndarray, instance: np.ndarray
    ) -> None:
        points = camera.position + depth[..., None] * camera.compute_rays(*np.indices(depth.shape))
        x, y, z = np.moveaxis(points, -1, 0)
        class_bits = self._instance_bits[instance]
        sample["room"] = -1
        for room in self._scene.scene.rooms:
            x0, z0, x1, z1 = room.floor.expand(0.02)
            if x0 < pose.x < x1 and z0 < pose.z < z1:
                sample["room"] = ROOM_KINDS.index(room.kind)
            else:
                class_bits[(x0 < x) & (x < x1) & (z0 < z) & (z < z1)] |= 1 << CLASSES.index("other room")
        class_bits[y < LEVEL_FLOOR_TOLERANCE] |= 1 << CLASSES.index("floor")
        sample["classes"] = np.bitwise_or.reduce(_group_by_cell(class_bits), axis=-1)
        log_depth = np.log(np.where(depth > 0, depth, 10).clip(0.2, 10))
        sample["points"][0] = _group_by_cell(log_depth).mean(axis=-1)

    def _label_dynamic_objects(
        self,
        sample: np.void,
        camera: PinholeCamera,
        request: RenderRequest,
        pose: Pose,
        manipulation: ManipulationState,
        depth: np.ndarray,
    ) -> None:
        request, unused_rgb = request._replace(daylight=None, surfaces=None), np.empty_like(sample["rgb"])
        center_cell = np.divide(MAP_SHAPE, 2) - 0.5
        # The arm is drawn first, so that a cell which it shares with an object points at the object.
        for item in manipulation.get_dynamic_objects(pose)[::-1]:
            previous_depth = depth.copy()
            rasterizer.rasterize_objects(
                [item], self._scene.light_lookup, request, STRETCH, SensorModel(), (), unused_rgb, depth
            )
            rows, columns = np.nonzero(_group_by_cell(depth != previous_depth).any(axis=-1))
            point = compute_grasp_point(item.position) if item.kind else manipulation.arm.compute_hand_position(pose)
            forward, right, up = camera.axes @ (point - camera.position)
            forward = max(forward, 0.2)
            row, column = center_cell + np.array([-up, right]) * camera.focal_length / forward / CELL_PIXELS
            sample["classes"][rows, columns] |= 1 << CLASSES.index(item.kind or "arm")
            sample["points"][:, rows, columns] = np.broadcast_arrays(math.log(forward), column - columns, row - rows)


def render_views(scene_name: str, arrangement_count: int, sampler: ConditionSampler = NOMINAL_SAMPLER) -> np.ndarray:
    """Returns samples of `SAMPLE_DTYPE` for `arrangement_count` arrangements in one scene, under `sampler`."""
    renderer = EncoderDatasetRenderer(sampler.build_scene_instance(scene_name, STRETCH), sampler)
    kinds = (SMALL_OBJECTS[index % len(SMALL_OBJECTS)] for index in range(arrangement_count))
    return np.concatenate([renderer.render_arrangement(kind) for kind in kinds])


def load_views(
    scene_indices: Sequence[int],
    arrangement_count: int,
    cache_directory: Path,
    sampler: ConditionSampler = NOMINAL_SAMPLER,
) -> np.ndarray:
    """Returns `render_views` of the training scenes at `scene_indices`, cached in `cache_directory`."""
    suffix = f"x{arrangement_count}{sampler.cache_suffix}"
    return load_or_render(
        scene_indices, lambda name: render_views(name, arrangement_count, sampler), cache_directory, suffix
    )
