"""Renders what the built-in world's cameras face, in linear light, for the real camera."""

import itertools
from collections.abc import Iterator, Sequence
from typing import cast

import drjit as dr

from navstress.core.contracts import ObservationRequest
from navstress.core.records import Decal
from navstress.core.robot import Resolution, Robot
from navstress.imaging.camera_mounts import CameraMount
from navstress.imaging.real_camera import IncidentLight
from navstress.imaging.stereo_depth import SurfaceLayers
from navstress.sim.bodies.base import SimBody
from navstress.sim.frame_requests import build_frame_request
from navstress.sim.rendering.gbuffer_cache import FrameRequest
from navstress.sim.rendering.linear_frame import LinearFrame
from navstress.sim.rendering.rasterizer import DynamicObject, rasterize_objects_linear
from navstress.sim.scene_instance import SceneInstance

View = tuple[ObservationRequest, CameraMount]
"""A request, and one of the robot's cameras."""


def render_static_frames(requests: Sequence[FrameRequest], robot: Robot, size: Resolution) -> Iterator[LinearFrame]:
    """Yields the frame of each of `requests`. A linear frame is large, so each thread renders one at a time."""
    for (stage, lamps), group in itertools.groupby(requests, lambda request: request[:2]):
        for batch in itertools.batched(group, max(dr.thread_count(), 1), strict=False):
            yield from stage.renderer.render_linear([request.render_request for request in batch], robot, size, lamps)


def composite_incident_light(
    frame: LinearFrame, request: FrameRequest, decal: Decal | None, objects: Sequence[DynamicObject]
) -> IncidentLight:
    """Draws `decal` and `objects` into `frame`, which was rendered for `request`, and returns its light."""
    stage, lamps, render_request = cast(SceneInstance, request.stage), request.lamps, request.render_request
    if decal:
        projection = stage.get_decal_projection(decal.placements, decal.ink, decal.tiled)
        projection.composite_decal_linear(decal, render_request, lamps, frame)
    if objects:
        rasterize_objects_linear(objects, stage.light_lookup, render_request, stage.robot, lamps, frame)
    layers = SurfaceLayers(frame.optical_depth, frame.sun_lux, frame.specular)
    return IncidentLight(frame.luminance, frame.depth, layers)


def render_incident_light(views: Sequence[View], robot: Robot, size: Resolution) -> Iterator[IncidentLight]:
    """Yields the light of each of `views`, in frames of `size` from the cameras of `robot`."""
    requests = [build_frame_request(*view) for view in views]
    for (glance, _), request, frame in zip(views, requests, render_static_frames(requests, robot, size), strict=True):
        body = cast(SimBody, glance.body)
        yield composite_incident_light(frame, request, glance.decal, body.manipulation.get_dynamic_objects(body.pose))
