"""The robot's cameras, and where they are mounted."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from navstress.core.everyday_records import RealCamera
from navstress.core.records import Pose
from navstress.core.stretch_arm import compute_arm_camera_pose


class CameraMount(NamedTuple):
    """A camera: its sensor names, its pose relative to the base, and a salt that makes its noise independent."""

    rgb: str
    depth: str
    compute_nominal_pose: Callable[[Pose], Pose]
    salt: int

    def compute_pose(self, base_pose: Pose, camera: RealCamera | None) -> Pose:
        """Returns the camera's true pose, with the pitch offset of `camera`, for a robot at `base_pose`."""
        pose = self.compute_nominal_pose(base_pose)
        return Pose(*pose[:3], pose.pitch + math.radians(camera.pitch_offset_deg), pose.y) if camera else pose


FORWARD_MOUNT = CameraMount("rgb", "depth", lambda pose: pose, 0)
_ARM_MOUNT = CameraMount("rgb_arm", "depth_arm", compute_arm_camera_pose, 0x9E3779B9)


def select_mounts(sensors: Collection[str]) -> list[CameraMount]:
    """Returns the cameras that have one of `sensors`."""
    return [mount for mount in (FORWARD_MOUNT, _ARM_MOUNT) if mount.rgb in sensors or mount.depth in sensors]


def get_height_offset(camera: RealCamera | None) -> float:
    """Returns the height of every camera above its nominal height, in meters."""
    return camera.height_offset_m if camera else 0.0
