"""Converts a world's observation requests to the renderer's frame requests."""

from typing import cast

from navstress.core.contracts import ObservationRequest
from navstress.core.records import RenderRequest
from navstress.imaging.camera_mounts import FORWARD_MOUNT, CameraMount, get_height_offset
from navstress.sim.bodies.base import SimBody
from navstress.sim.rendering.gbuffer_cache import FrameRequest


def build_frame_request(
    request: ObservationRequest, mount: CameraMount = FORWARD_MOUNT, exposure: float = 1.0
) -> FrameRequest:
    """Returns the frame that one camera sees.

    Args:
        request: The body and its conditions. The floor's height plus the camera's offset is `RenderRequest.floor`.
        mount: The camera.
        exposure: A multiple of the sensor's default exposure.
    """
    body = cast(SimBody, request.body)
    render_request = RenderRequest(
        mount.compute_pose(body.pose, request.camera),
        request.level,
        request.noise_seed ^ mount.salt,
        body.pose.y + get_height_offset(request.camera),
        request.wallpaper,
        exposure,
        request.daylight,
        request.surfaces,
    )
    return FrameRequest(body.stage, request.lamps, render_request)
