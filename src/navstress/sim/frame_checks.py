"""Detects an imported scene whose frames are nearly black under nominal light, or mostly culled."""

import numpy as np

from navstress.core.records import Pose, RenderRequest
from navstress.core.robot import Resolution
from navstress.imaging.sensor_model import SensorModel
from navstress.sim.scene_instance import SceneInstance

_POSE_COUNT = 64
_RESOLUTION = Resolution(32, 24)
_MAX_DARK_MEAN = 25
"""The mean 8-bit value of a frame that counts as dark."""
_MAX_DARK_FRACTION = 0.15
_MAX_CULLED_FRACTION = 0.1


def _describe_culled_faces(stage: SceneInstance, poses: list[Pose]) -> list[str]:
    """Returns a warning if many camera rays at `poses` first hit a face that is culled, as in an inside-out room."""
    geometry, rays = stage.ray_caster, stage.compute_camera_rays(poses, _RESOLUTION)
    fraction = np.mean(geometry.cast_rays(*rays).face != geometry.cast_camera_rays(*rays).face)
    if fraction <= _MAX_CULLED_FRACTION:
        return []
    return [
        f"{fraction:.0%} of the pixels look through the back of a single-sided face, which still stops the robot. "
        "To show both sides of every face, set world.double_sided=true."
    ]


def describe_frame_problems(stage: SceneInstance) -> list[str]:
    """Renders frames at random start poses, and returns a warning if many are culled or dark."""
    rng = np.random.default_rng(0)
    poses = [stage.random_pose(rng) for _ in range(_POSE_COUNT)]
    if stage.scene.single_sided_faces is not None and (warnings := _describe_culled_faces(stage, poses)):
        return warnings
    requests = [RenderRequest(pose, floor=pose.y) for pose in poses]
    means = stage.renderer.render(requests, stage.robot, _RESOLUTION, SensorModel()).rgb.mean(axis=(1, 2, 3))
    dark_fraction = (means < _MAX_DARK_MEAN).mean()
    if dark_fraction <= _MAX_DARK_FRACTION:
        return []
    remedy = (
        "Little light reaches the floor there, or the materials are black. Raise world.lumens or, to get default "
        "lights, label the file's lights `ignore` in world.labels."
        if stage.scene.has_light_sources
        else "The scene's colors are dark or its walls are missing. If it needs lights, set world.baked_light=false."
    )
    position = "({:z.1f}, {:z.1f}, {:z.1f})".format(*poses[means.argmin()].position)
    return [f"{dark_fraction:.0%} of the frames at light level 1 are nearly black, as at {position}. {remedy}"]
