"""A scene that is loaded in Unity: its navigable positions, goal objects and geodesic distances."""

import itertools
import math
from functools import cached_property

import numpy as np

from navstress.adapters.thor.base import to_unity_pose
from navstress.adapters.thor.session import UnitySession, UnityState
from navstress.core.records import Point, Pose
from navstress.core.robot import Robot
from navstress.tasks.datasets.chores import from_unity_pose

_OBJECT_TYPES = {"chair": ("chair", "armchair"), "plant": ("houseplant",), "tv": ("television",)}


class ThorScene:
    """Implements the part of `tasks.objectnav.Layout` that ObjectNav episode sampling uses.

    Args:
        name: The scene name.
        session: The session in which the scene is loaded. The robot must already be on the floor.
        robot: The embodiment.
    """

    def __init__(self, name: str, session: UnitySession, robot: Robot) -> None:
        self.name, self._session, self._robot = name, session, robot
        state = session.step_or_raise("ResetObjectFilter")
        self._initial_position, self._objects = state["position"], state["objects"]

    def get_objects(self, category: str) -> list[UnityState]:
        """Returns the objects of a navstress category, or of a THOR type such as `AlarmClock` or `alarm_clock`."""
        types = _OBJECT_TYPES.get(category, (category.replace("_", "").lower(),))
        return [entry for entry in self._objects if entry["type"].lower() in types]

    def set_object_filter(self, category: str) -> None:
        """Makes Unity report only the objects of `category`, which is much faster in a large house."""
        self._session.step_or_raise("SetObjectFilter", objectIds=[entry["id"] for entry in self.get_objects(category)])

    def try_teleport(self, pose: Pose) -> UnityState | None:
        """Teleports the robot to `pose` and returns the new state, or None if Unity rejects the pose."""
        x, z, yaw = to_unity_pose(pose)
        # In later builds, any horizon would undo the pitch of the Stretch's camera mount.
        horizon_arguments = {} if self._robot.has_arm else {"horizon": -math.degrees(pose.pitch)}
        state = self._session.try_step(
            "Teleport",
            position={"x": x, "y": self._initial_position["y"], "z": z},
            rotation={"x": 0, "y": yaw, "z": 0},
            **horizon_arguments,
        )
        return None if state["refusal"] else state

    @cached_property
    def reachable_positions(self) -> list[Point]:
        """Navigable positions as Unity's (x, z), sorted for reproducible sampling. Empty in some houses."""
        self._session.step_or_raise(
            "Teleport", position=self._initial_position, forceAction=True
        )  # the grid starts at the robot
        state = self._session.try_step("GetReachablePositions")
        return [] if state["refusal"] else sorted((point["x"], point["z"]) for point in state["returned"])

    def get_goal_positions(self, category: str) -> list[Point]:
        """Returns the navstress (x, z) of each object of `category`, or none if no position is navigable."""
        return [
            (-entry["centre"][0], entry["centre"][1])
            for entry in self.get_objects(category)
            if self.reachable_positions
        ]

    def get_distance_to_goal(self, category: str, pose: Pose) -> float:
        """Returns the geodesic distance in meters from `pose` to the nearest object of `category`, or infinity.

        The path follows Unity's navigation mesh and ends at the first viewpoint within the success distance.
        """
        state = self.try_teleport(pose)
        if not state:
            return math.inf
        lengths = [math.inf]
        for target in self.get_objects(category):
            path = self._session.try_step(
                "GetShortestPath", objectId=target["id"], position=state["position"], allowedError=0.1
            )
            if path["refusal"]:
                continue
            corners = [(corner["x"], corner["z"]) for corner in path["returned"]["corners"]]
            if corners:
                lengths.append(sum(itertools.starmap(math.dist, itertools.pairwise(corners))))
        return min(lengths)

    def is_goal_visible(self, category: str, pose: Pose) -> bool:
        """Returns whether Unity reports an object of `category` as visible from `pose`."""
        state = self.try_teleport(pose)
        object_ids = {entry["id"] for entry in self.get_objects(category)}
        return state is not None and any(entry["visible"] for entry in state["objects"] if entry["id"] in object_ids)

    def random_pose(self, rng: np.random.Generator) -> Pose:
        """Samples a navigable position and a yaw that is a multiple of 30 degrees."""
        x, z = self.reachable_positions[rng.integers(len(self.reachable_positions))]
        return from_unity_pose(x, z, 30 * int(rng.integers(12)), self._robot.camera_pitch)
