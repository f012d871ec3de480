"""The built-in simulated world."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast, get_args

import numpy as np

from navstress.core.contracts import Capability, ObservationRequest
from navstress.core.everyday_records import RoomLight
from navstress.core.records import Conditions, Episode, Pose, RenderRequest
from navstress.core.robot import CLASS_NAMES, HABITAT_2022, Resolution, Robot
from navstress.imaging.auto_exposure import CameraSettings
from navstress.imaging.camera_mounts import FORWARD_MOUNT, select_mounts
from navstress.imaging.real_camera import CameraPipeline, IncidentLight
from navstress.imaging.sensor_model import SensorModel
from navstress.scenes.procedural.generator import generate_scene
from navstress.scenes.scene import Scene
from navstress.sim.bodies.base import ObjectNavBody, SimBody, locate_start_pose, perturb_start_pose
from navstress.sim.bodies.chores import ChoresObjectNavBody, FetchBody, RoomVisitBody
from navstress.sim.bodies.route import PointNavBody, RouteBody
from navstress.sim.frame_requests import build_frame_request
from navstress.sim.incident_light import View, render_incident_light
from navstress.sim.own_task import OwnTask
from navstress.sim.rendering import backend, rasterizer
from navstress.sim.rendering.gbuffer_cache import METERING_RESOLUTION, GBufferCache
from navstress.sim.rendering.linear_capture import capture_linear
from navstress.sim.rendering.renderer import FrameBatch
from navstress.sim.scene_cache import SceneCache
from navstress.sim.scene_instance import SceneInstance
from navstress.tasks import odometry, pointnav
from navstress.tasks.registry import get_task_spec

_BODY_SENSORS: dict[str, Callable[[SimBody], Any]] = {
    **odometry.SENSORS,
    "camera_pose": lambda body: odometry.compute_camera_pose(body.start, body.pose, body.stage.robot.camera_height),
    "goal": lambda body: body.goal,
    "point_goal": lambda body: pointnav.compute_point_goal(body.episode, body.pose),
    "expert_action": lambda body: body.expert_action(),
    "holding": lambda body: body.manipulation.held_object is not None,
}
_ARM_SENSORS = ("rgb_arm", "depth_arm", "holding")
_BODY_CLASSES: dict[str, type[SimBody]] = {
    "objectnav": ChoresObjectNavBody,
    "fetch": FetchBody,
    "roomvisit": RoomVisitBody,
    "route": RouteBody,
    "pointnav": PointNavBody,
    "imagenav": PointNavBody,
}


def _load_scene_instance(
    load_scene: Callable[[str], Scene], robot: Robot, settings: CameraSettings, name: str
) -> SceneInstance:
    return SceneInstance(load_scene(name), robot, settings.tint)


class SimWorld:
    """Simulates one robot in scenes that are loaded by name.

    Args:
        robot: The robot to simulate.
        resolution: The resolution of the frames. Defaults to `robot.resolution`.
        camera: The sensor model.
        load_scene: Loads the scene that an episode's `scene` names.
        max_cached_scenes: The number of scenes that stay loaded unless more are in use, at about 60 MB each.
        own_tasks: Custom tasks by name.
        casts_mb: The capacity, in megabytes, of the G-buffer cache that rollouts share.
        settings: The auto-exposure and tint settings.
    """

    sensors: tuple[str, ...] = (
        *("rgb", "depth", "gps", "compass", "goal", "expert_action"),
        *("intrinsics", "camera_pose", "point_goal", "image_goal"),
    )
    tasks = tuple(_BODY_CLASSES)
    capabilities: frozenset[Capability] = frozenset(get_args(Capability)) - {"fork"}
    max_lanes = 64

    def __init__(
        self,
        robot: Robot = HABITAT_2022,
        resolution: Resolution | None = None,
        camera: SensorModel | None = None,
        load_scene: Callable[[str], Scene] = generate_scene,
        max_cached_scenes: int = 10,
        own_tasks: Mapping[str, type[OwnTask]] | None = None,
        casts_mb: float = 400,
        settings: CameraSettings | None = None,
    ) -> None:
        backend.initialize_backend()
        self.robot, self.resolution, self.camera = robot, resolution or robot.resolution, camera or SensorModel()
        self._gbuffer_cache = GBufferCache(robot, self.resolution, self.camera, casts_mb * 1e6)
        self._settings = settings or CameraSettings()
        self._metering_cache = GBufferCache(robot, METERING_RESOLUTION, self.camera, 10e6)
        self._real_camera = CameraPipeline(robot, self.camera, self._settings, capture_linear)
        if robot.has_arm:
            self.sensors += _ARM_SENSORS
        self._custom_tasks = dict(own_tasks or {})
        self.tasks += tuple(self._custom_tasks)
        load_instance = functools.partial(_load_scene_instance, load_scene, robot, self._settings)
        self.stage = SceneCache(load_instance, max_cached_scenes)

    def spawn(self, episode: Episode, nudge_seed: int | None) -> SimBody:
        """Creates the robot's body at the start of an episode.

        Args:
            episode: The episode to run.
            nudge_seed: The seed of the start-pose perturbation, or None for the exact start pose.

        Raises:
            InputError: If the start position is not navigable, or the episode is invalid for its task.
        """
        custom_task = self._custom_tasks.get(episode.task)
        get_task_spec(episode.task, self.robot, custom_task.by_robot(episode.task) if custom_task else None)
        stage = self.stage(episode.scene)
        start = locate_start_pose(stage, episode)
        if self.robot.camera_pitch or not self.robot.tilt:
            start = start._replace(pitch=self.robot.camera_pitch)
        uses_habitat_rules = episode.task == "objectnav" and not self.robot.has_arm
        body = custom_task or (ObjectNavBody if uses_habitat_rules else _BODY_CLASSES[episode.task])
        return body(stage, episode, start if nudge_seed is None else perturb_start_pose(stage, start, nudge_seed))

    def _meter_exposures(self, glances: Sequence[ObservationRequest]) -> list[float]:
        """Returns the converged exposure of the forward camera, which all cameras use."""
        requests = [build_frame_request(glance) for glance in glances]
        return [
            self._settings.compute_target_exposure(brightness)
            for brightness in self._metering_cache.measure_brightness(requests)
        ]

    def _get_exposure(self, glance: ObservationRequest) -> float:
        if not self._settings.auto_exposure:
            return 1.0
        return cast(SimBody, glance.body).exposure or self._meter_exposures([glance])[0]

    def _render_forward_light(self, glances: Sequence[ObservationRequest]) -> Iterator[IncidentLight]:
        return render_incident_light([(glance, FORWARD_MOUNT) for glance in glances], self.robot, self.resolution)

    def adapt_to(self, glances: Sequence[ObservationRequest]) -> None:
        """Advances the camera's controls by one step for the body of each of `glances`.

        Without a real camera, a frame's exposure depends only on earlier frames, so a light change is fully visible.
        """
        self._real_camera.advance_controls(glances, self._render_forward_light)
        if not self._settings.auto_exposure:
            return
        glances = [glance for glance in glances if not glance.camera]
        for glance, metered in zip(glances, self._meter_exposures(glances), strict=True):
            cast(SimBody, glance.body).exposure = self._settings.update_exposure(self._get_exposure(glance), metered)

    def observe(self, glances: Sequence[ObservationRequest], sensors: Collection[str]) -> list[dict[str, Any]]:
        """Renders a batch of observations.

        Args:
            glances: The body and the visual conditions of each observation.
            sensors: The names of the sensors to read.

        Returns:
            One dictionary per request. Color is H x W x 3 uint8 sRGB, and depth is H x W float32 in meters.
        """
        bodies = [cast(SimBody, glance.body) for glance in glances]
        self.stage.mark_in_use({body.stage for body in bodies})
        readers = _BODY_SENSORS | {"intrinsics": self._compute_intrinsics, "image_goal": self._get_goal_image}
        observations = [{name: read(body) for name, read in readers.items() if name in sensors} for body in bodies]
        mounts = select_mounts(sensors)
        for is_real, read_cameras in ((False, self._read_plain_cameras), (True, self._read_real_cameras)):
            indices = [index for index, glance in enumerate(glances) if bool(glance.camera) == is_real for _ in mounts]
            views = [(glances[index], mount) for index, mount in zip(indices, itertools.cycle(mounts))]
            for index, images in zip(indices, read_cameras(views, sensors), strict=True):
                observations[index] |= images
        return observations

    def _compute_intrinsics(self, body: SimBody) -> np.ndarray:
        return odometry.compute_intrinsics(self.robot, self.resolution)

    def _get_goal_image(self, body: SimBody) -> np.ndarray:
        """Returns the frame at the goal pose under nominal conditions, since it was taken before the episode."""
        pointnav.require_task(body.episode, "imagenav", "image_goal")
        body = cast(PointNavBody, body)
        if body.goal_image is None:
            goal_pose = pointnav.get_goal_pose(body.episode, self.robot)._replace(y=body.goal_height)
            goal_body = PointNavBody(body.stage, body.episode, goal_pose)
            views = [(ObservationRequest(goal_body, 1.0, (), 0), mount) for mount in select_mounts(("rgb",))]
            body.goal_image = next(self._read_plain_cameras(views, ("rgb",)))["rgb"]
        return body.goal_image.copy()

    def _read_real_cameras(self, views: Sequence[View], sensors: Collection[str]) -> Iterator[dict[str, np.ndarray]]:
        for view, light in zip(views, render_incident_light(views, self.robot, self.resolution), strict=True):
            yield self._real_camera.read_sensors(*view, light, sensors)

    def _read_plain_cameras(self, views: Sequence[View], sensors: Collection[str]) -> Iterator[dict[str, np.ndarray]]:
        requests = [build_frame_request(glance, mount, self._get_exposure(glance)) for glance, mount in views]
        for (glance, mount), request, static_frame in zip(
            views, requests, self._gbuffer_cache.render_frames(requests), strict=True
        ):
            images = self._composite_frame(glance, request.render_request, static_frame, mount.rgb in sensors)
            yield {name: image for name, image in zip(mount[:2], images, strict=True) if name in sensors}

    def survey_light(self, episode: Episode, poses: Sequence[Pose]) -> tuple[RoomLight, ...]:
        """Returns the terms of each room's illuminance in the scene of `episode`, for a path through `poses`."""
        rooms = self.stage(episode.scene).survey_light(poses)
        return tuple(replace(room, lamp_kelvin=self._settings.lamp_kelvin) for room in rooms)

    def measure_room_lux(self, episode: Episode, conditions: Conditions) -> dict[str, float]:
        """Returns the mean illuminance under `conditions` of each room in the scene of `episode`, by room name."""
        return self.stage(episode.scene).measure_room_lux(conditions)

    def classes_in(self, glance: ObservationRequest) -> np.ndarray:
        """Returns H x W uint8 indices into `CLASS_NAMES` for the forward camera's frame."""
        body = cast(SimBody, glance.body)
        request = build_frame_request(glance)
        (static_frame,) = self._gbuffer_cache.render_frames([request])
        classes = body.stage.instance_classes[static_frame.instance[0]]
        rgb, depth = static_frame.rgb[0].copy(), static_frame.depth[0].copy()
        for item in body.manipulation.get_dynamic_objects(body.pose):
            previous_depth = depth.copy()
            rasterizer.rasterize_objects(
                [item], body.stage.light_lookup, request.render_request, self.robot, self.camera, (), rgb, depth
            )
            classes[depth != previous_depth] = CLASS_NAMES.index(item.kind or "other")
        return classes

    def _composite_frame(
        self, glance: ObservationRequest, render_request: RenderRequest, static_frame: FrameBatch, needs_rgb: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the color and depth of `static_frame` with the decal and the dynamic objects added."""
        body = cast(SimBody, glance.body)
        decal = glance.decal
        camera = self.camera.apply_exposure(render_request.exposure)
        # Copy, so that an agent that stores its frames does not keep the whole batch in memory.
        rgb, depth = static_frame.rgb[0].copy(), static_frame.depth[0].copy()
        if decal and needs_rgb:
            projection = body.stage.get_decal_projection(decal.placements, decal.ink, decal.tiled)
            rgb = projection.composite_decal(decal, render_request, camera, glance.lamps, static_frame)
        dynamic_objects = body.manipulation.get_dynamic_objects(body.pose)
        if dynamic_objects:
            rasterizer.rasterize_objects(
                dynamic_objects, body.stage.light_lookup, render_request, self.robot, camera, glance.lamps, rgb, depth
            )
        return rgb, depth
