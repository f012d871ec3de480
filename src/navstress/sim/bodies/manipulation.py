"""Kinematic manipulation of small objects. There is no physics: the arm stops at furniture and pushes nothing.

The limits are those of AI2-THOR's Stretch. The gripper's height ranges from 0.04 to 1.14 m, and it reaches 0.86 m. The
wrist turns from 75° right of straight out to 260° left, and starts at 180°, over the base. The differences are:

- Furniture also blocks the base while the arm is extended, and the arm cannot reach under a table. It passes through
  small objects, and a held object has no collisions.
- The 6 cm grasp distance and the gripper's initial height of 0.2 m are navstress's own.
- The base is circular, and rotates about the forward camera. The arm's camera is at the same height, pitched 33° down.
  Neither is jittered at reset.
- The arm and small objects use the baked lighting of the surface below them, and cast no shadows.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache, partial

import numpy as np

from navstress.core.records import Pose, Vector
from navstress.core.stretch_arm import ARM_REAR_OFFSET, GRASP_RADIUS, HAND_LENGTH, WRIST_HEIGHT_OFFSET, ArmState
from navstress.scenes.mesh import make_box, make_cylinder, make_tube
from navstress.scenes.procedural.furniture.small_objects import build_small_object
from navstress.scenes.scene import Material, SceneObject
from navstress.sim.rendering.rasterizer import DynamicObject, RasterMesh
from navstress.tasks.fetch import SmallObject
lazy from navstress.sim.scene_instance import SceneInstance

_METAL = Material((0.55, 0.56, 0.58))
_PLASTIC = Material((0.03, 0.03, 0.035))
_SUBSTEPS = 5


@lru_cache(maxsize=512)
def _build_object_mesh(kind: str, variant: int) -> RasterMesh:
    return RasterMesh.from_scene_object(build_small_object(kind, variant))


@cache
def _build_boom_mesh(extension: float) -> RasterMesh:
    """Returns the telescoping arm's mesh, from the wrist at the origin along +X to the mast."""
    length = extension + 0.08
    tube = make_box(length, 0.055, 0.055).translate(length / 2, WRIST_HEIGHT_OFFSET + 0.04)
    return RasterMesh.from_scene_object(
        SceneObject.from_meshes(
            "boom", (_METAL, [tube]), (_PLASTIC, [make_cylinder(0.036, 0.08, 10).translate(y=WRIST_HEIGHT_OFFSET)])
        )
    )


@cache
def _build_gripper_mesh(closed: bool) -> RasterMesh:
    """Returns the gripper's mesh, from the wrist at the origin along +Z."""
    fingers, pads = [], []
    for side in (-1, 1):
        knuckle, tip = (side * 0.055, 0.015, 0.13), (side * (0.03 if closed else 0.05), 0, HAND_LENGTH)
        fingers += [make_tube((side * 0.02, 0.04, 0.04), knuckle, 0.008), make_tube(knuckle, tip, 0.008)]
        pads.append(make_box(0.014, 0.036, 0.036).translate(tip[0], -0.018, HAND_LENGTH))
    palm = make_box(0.06, 0.05, 0.09).translate(0, 0.02, 0.015)
    return RasterMesh.from_scene_object(
        SceneObject.from_meshes("gripper", (_METAL, fingers), (_PLASTIC, [palm, *pads]))
    )


def _rotate_y(offset: Sequence[float], angle: float) -> Vector:
    x, y, z = offset
    sin, cos = math.sin(angle), math.cos(angle)
    return x * cos + z * sin, y, z * cos - x * sin


def _translate(position: Sequence[float], offset: Sequence[float], sign: int = 1) -> Vector:
    x, y, z = (start + sign * step for start, step in zip(position, offset, strict=True))
    return x, y, z


def _compute_box_distance(item: DynamicObject, point: Vector) -> float:
    """Returns the distance from `point` to the oriented bounding box of `item`."""
    local = _rotate_y(_translate(point, item.position, -1), -item.heading)
    sides = zip(local, *item.mesh.bounds.tolist(), strict=True)
    return math.hypot(*(max(low - value, value - high, 0) for value, low, high in sides))


class ManipulationState:
    """The state of the arm and of the small objects in one rollout.

    Args:
        stage: The scene, whose height map determines collisions.
        objects: The episode's small objects.

    Attributes:
        arm: The arm's joint state.
        free_objects: The small objects that are not held, in world coordinates.
        held_object: The held object in the gripper's coordinate frame, or None.
    """

    def __init__(self, stage: SceneInstance, objects: Sequence[SmallObject]) -> None:
        self._stage = stage
        self.arm = ArmState()
        self.free_objects = [
            DynamicObject(_build_object_mesh(item.kind, item.variant), item.position, item.heading, item.kind)
            for item in objects
        ]
        self.held_object: DynamicObject | None = None

    def clamp_base_motion(self, pose: Pose, target_pose: Pose) -> Pose:
        """Returns the last pose on the line from `pose` to `target_pose` before the arm collides."""
        if self.arm.is_stowed or target_pose == pose:
            return target_pose
        reached = pose
        for x, z, heading, pitch in np.linspace(pose, target_pose, _SUBSTEPS + 1)[1:].tolist():
            intermediate_pose = Pose(x, z, heading, pitch, pose.y)
            if self._has_collision(self.arm, intermediate_pose):
                break
            reached = intermediate_pose
        return self._stage.navigation_grid.project_pose(reached) or pose

    def _has_collision(self, arm: ArmState, pose: Pose) -> bool:
        return arm.has_collision(pose, partial(self._stage.height_map.get_heights, y=pose.y))

    def predict_arm_state(self, pose: Pose, action: str) -> ArmState:
        """Returns the arm's state after `action` at `pose`. It is unchanged if the new state would collide."""
        next_arm = self.arm.apply_action(action)
        blocked = next_arm != self.arm and not next_arm.is_stowed and self._has_collision(next_arm, pose)
        return self.arm if blocked else next_arm

    def find_graspable_object(self, pose: Pose, radius: float = GRASP_RADIUS) -> DynamicObject | None:
        """Returns the nearest object within `radius` meters of the gripper, or None. `pick_up` uses the default."""
        hand = self.arm.compute_hand_position(pose)
        near = [item for item in self.free_objects if math.dist(item.position, hand) <= item.mesh.radius + radius]
        touched = [item for item in near if _compute_box_distance(item, hand) <= radius]
        return min(touched, key=lambda item: _compute_box_distance(item, hand), default=None)

    def step(self, pose: Pose, action: str) -> None:
        """Applies `action` to the arm and the objects, with the base at `pose`."""
        self.arm = self.predict_arm_state(pose, action)
        if action == "pick_up" and not self.held_object and (grasped := self.find_graspable_object(pose)):
            self.free_objects = [item for item in self.free_objects if item is not grasped]
            heading = self._compute_gripper_heading(pose)
            offset = _rotate_y(_translate(grasped.position, self.arm.compute_hand_position(pose), -1), -heading)
            self.held_object = grasped._replace(position=offset, heading=grasped.heading - heading)
        elif action == "release" and self.held_object:
            (dropped,) = self.get_held_objects(pose)
            self.held_object = None
            x, _, z = dropped.position
            hand_x, hand_y, hand_z = self.arm.compute_hand_position(pose)
            height = self._stage.height_map.get_heights(np.array(x), np.array(z), pose.y)
            if height > hand_y:  # The object is inside an obstacle, so drop it under the gripper.
                x, z = hand_x, hand_z
                height = self._stage.height_map.get_heights(np.array(x), np.array(z), pose.y)
            self.free_objects.append(dropped._replace(position=(x, min(float(height), hand_y), z)))

    def get_held_objects(self, pose: Pose) -> list[DynamicObject]:
        """Returns a list of the held object, if any, in world coordinates."""
        if not self.held_object:
            return []
        heading = self._compute_gripper_heading(pose)
        position = _translate(self.arm.compute_hand_position(pose), _rotate_y(self.held_object.position, heading))
        return [self.held_object._replace(position=position, heading=self.held_object.heading + heading)]

    def get_dynamic_objects(self, pose: Pose) -> list[DynamicObject]:
        """Returns the small objects and arm parts to render. The stowed arm is below the cameras' view."""
        objects = self.free_objects + self.get_held_objects(pose)
        if self.arm != ArmState():
            wrist = _translate(
                (pose.x, pose.y + self.arm.lift, pose.z),
                _rotate_y((-self.arm.extension, 0, -ARM_REAR_OFFSET), pose.heading),
            )
            objects.append(DynamicObject(_build_boom_mesh(self.arm.extension), wrist, pose.heading))
            objects.append(
                DynamicObject(
                    _build_gripper_mesh(self.held_object is not None), wrist, self._compute_gripper_heading(pose)
                )
            )
        return objects

    def _compute_gripper_heading(self, pose: Pose) -> float:
        return pose.heading + math.radians(self.arm.wrist - 90)
