"""Frames of the real camera at arbitrary poses, outside any episode, such as those of a training set."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from navstress.core.contracts import Body
from navstress.core.records import Conditions, Pose
from navstress.core.robot import Resolution
from navstress.core.rollout_state import make_observation_request
from navstress.imaging.auto_exposure import CameraSettings
from navstress.imaging.camera_controls import CameraHistory
from navstress.imaging.camera_mounts import FORWARD_MOUNT, CameraMount
from navstress.imaging.real_camera import CameraPipeline
from navstress.sim.frame_requests import build_frame_request
from navstress.sim.incident_light import composite_incident_light, render_static_frames
from navstress.sim.rendering.gbuffer_cache import FrameRequest
from navstress.sim.rendering.linear_capture import capture_linear
from navstress.sim.rendering.rasterizer import DynamicObject
from navstress.sim.rendering.renderer import FrameBatch
from navstress.sim.scene_instance import SceneInstance


class _StillBody(NamedTuple):
    """The members of a `SimBody` that a camera reads."""

    stage: SceneInstance
    pose: Pose
    camera_history: CameraHistory


def capture_still(
    stage: SceneInstance,
    pose: Pose,
    conditions: Conditions,
    noise_seed: int,
    size: Resolution,
    *,
    objects: Sequence[DynamicObject] = (),
    previous_pose: Pose | None = None,
    mount: CameraMount = FORWARD_MOUNT,
    settings: CameraSettings | None = None,
) -> tuple[FrameRequest, FrameBatch]:
    """Captures one frame with a real camera whose exposure and white balance have converged.

    Args:
        stage: The scene and the robot.
        pose: The robot's pose.
        conditions: The conditions, with any switched lamps on.
        noise_seed: The seed of the sensor noise.
        size: The resolution of the frame.
        objects: The dynamic objects to draw.
        previous_pose: The robot's pose one step earlier, which gives motion blur, or None at rest.
        mount: The camera.
        settings: The world's camera settings.

    Returns:
        The request, which has the camera's true pose, and a batch of one frame. Its depth and instances are exact, and
        are those of the static scene.
    """
    body = _StillBody(stage, pose, CameraHistory(previous_pose))
    request = make_observation_request(conditions, cast(Body, body), True, noise_seed)
    frame_request = build_frame_request(request, mount)
    (frame,) = render_static_frames([frame_request], stage.robot, size)
    depth, instance = frame.depth[None].copy(), frame.instance[None].copy()
    light = composite_incident_light(frame, frame_request, request.decal, objects)
    pipeline = CameraPipeline(stage.robot, settings=settings, capture=capture_linear)
    rgb = pipeline.read_sensors(request, mount, light, [mount.rgb])[mount.rgb]
    return frame_request, FrameBatch(rgb[None], depth, instance)
