"""habitat-sim as a world, by default with the settings of the 2022 ObjectNav challenge."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from navstress.adapters.habitat.body import HabitatBody, HabitatObjectNavBody, HabitatVlnBody, get_floor_height
from navstress.adapters.habitat.scene import HabitatScene, HabitatSession, apply_tint
from navstress.adapters.rgbd.surfel_fusion import Frame, ObjectAnnotation
from navstress.core.contracts import Capability, Loader, ObservationRequest
from navstress.core.errors import InputError, UnknownNameError
from navstress.core.records import Episode, RenderRequest
from navstress.core.robot import HABITAT_2022, VLN_CE, VLN_ROBOTS, Resolution, Robot
from navstress.imaging.auto_exposure import get_common_lamp_color
from navstress.imaging.camera_mounts import FORWARD_MOUNT
from navstress.imaging.real_camera import CameraPipeline, IncidentLight
from navstress.tasks import odometry, pointnav
from navstress.tasks.datasets.habitat import load_goals
lazy from navstress.adapters.rgbd import RgbdTarget

DEFAULT_SCENES_DIRECTORY = "data/scene_datasets"
_CAMERAS = ("rgb", "depth")
_CameraRenderer = Callable[[HabitatScene, RenderRequest, tuple[str, ...]], dict[str, np.ndarray]]


def get_scene_files(episode: Episode, scenes: Path) -> tuple[Path, Path | None]:
    """Returns the episode's scene file under `scenes`, and the dataset configuration of its annotations, if any."""
    file, dataset = episode.details.get("scene_file", episode.scene), episode.details.get("scene_dataset")
    return scenes / str(file), scenes / str(dataset) if dataset else None


def _get_goal_id(body: HabitatBody) -> np.ndarray:
    """Returns the episode file's category id, because Matterport3D and HM3D number categories differently."""
    if "objectgoal" not in body.episode.details:
        raise InputError(f"The agent reads objectgoal, and episode {body.episode.id} has none. Leave that sensor out.")
    return np.array([body.episode.details["objectgoal"]], np.int64)


def _get_goal_image(body: HabitatBody) -> np.ndarray:
    pointnav.require_task(body.episode, "imagenav", "image_goal")
    return cast(HabitatVlnBody, body).goal_image.copy()


def _render_cameras(scene: HabitatScene, request: RenderRequest, names: tuple[str, ...]) -> dict[str, np.ndarray]:
    return dict(zip(names, scene.render_sensors(request, *names), strict=True))


def _make_engine_request(glance: ObservationRequest) -> RenderRequest:
    """Returns the request that habitat-sim renders. In an unlit scene it is the same at every light level."""
    body = cast(HabitatBody, glance.body)
    return body.make_render_request(glance.level if body.scene.has_lights else 1.0, glance.camera)


def _describe_robot_mismatches(episodes: Sequence[Episode], robot: Robot) -> Iterator[str]:
    """Yields a note for each benchmark that was designed for another robot, which episode files do not record."""
    has_r2r_episodes = any(episode.task == "route" and "scene_file" in episode.details for episode in episodes)
    if has_r2r_episodes and robot.name not in VLN_ROBOTS:
        yield f"The robot was {robot.name}. R2R's published scores are for world.robot={VLN_CE.name}, which slides."
    if any(str(episode.details.get("scene_file")).startswith("hm3d_v0.2/") for episode in episodes):
        yield f"The robot was {robot.name}. ObjectNav v2 was made for a taller one, in the challenge of 2023."


_BODIES: dict[str, type[HabitatObjectNavBody | HabitatVlnBody]] = {
    "objectnav": HabitatObjectNavBody,
    "route": HabitatVlnBody,
    "pointnav": HabitatVlnBody,
    "imagenav": HabitatVlnBody,
}
_BODY_SENSORS: dict[str, Callable[[HabitatBody], Any]] = {
    **odometry.SENSORS,
    "goal": lambda body: body.episode.goal,
    "objectgoal": _get_goal_id,
    "intrinsics": lambda body: odometry.compute_intrinsics(body.scene.robot, body.scene.size),
    "camera_pose": lambda body: odometry.compute_camera_pose(body.start, body.pose, body.scene.robot.camera_height),
    "point_goal": lambda body: pointnav.compute_point_goal(body.episode, body.pose),
    "image_goal": _get_goal_image,
    "expert_action": lambda body: body.get_expert_action(),
}


class HabitatWorld:
    """habitat-sim as a world. Scenes and goals come from an episode file.

    The arguments from `scenes` on are `world.NAME` settings. The sensors are `rgb`, `depth`, `gps`, `compass`,
    `intrinsics`, `camera_pose`, `goal`, `point_goal`, `image_goal`, `objectgoal` with the file's category ids, and
    `expert_action`, which follows the shortest path even on a route. `vln-ce` renders `rgb` at 256 x 256 like its
    depth, whereas R2R's is 224 x 224.

    As in the 2022 challenge, the navmesh is recomputed for the robot. Static objects are obstacles, and `max_climb_m`
    is rounded to Habitat's 0.2 m voxels. A run does not resume after a scene file is edited, provided that the file is
    visible on navstress's side of the bridge.

    Args:
        robot: The embodiment, which must have no arm.
        resolution: Camera size in pixels.
        load: Imports objects in the world's interpreter.
        episodes: The episodes of the episode file.
        scenes: The directory that an episode's `scene_id` is relative to. An id may also name a scene instance of the
            episode's `scene_dataset_config`, as in HSSD.
        gpu: Index of the rendering device. From habitat-sim 0.3.2, -1 renders without a GPU.
        sliding: Whether the robot slides along obstacles. By default only the R2R robots do.
        semantics: Whether patches locate their object by the scene's annotations, where available.
        unswitched: The fraction of illumination that remains at light level 0, as in the built-in scenes. The gain in
            linear light is unswitched + (1 - unswitched) * level.
        lights: Whether a light level scales Habitat's lights in a scene that has any. Otherwise it scales the frame.
            The lights cast no shadows, and Phong shading scales pixel values instead of linear light.
    """

    default_robot = HABITAT_2022.name
    tasks = tuple(_BODIES)
    sensors: tuple[str, ...] = (*_CAMERAS, *_BODY_SENSORS)
    capabilities: frozenset[Capability] = frozenset(
        {
            "relight",
            "predict a pose",
            "carry a patch",
            "vary motion",
            "move any distance",
            "set color temperature",
            "simulate a real camera",
            "simulate stereo depth",
            "move the camera",
        }
    )
    max_lanes = 1

    def __init__(
        self,
        robot: Robot,
        resolution: Resolution,
        load: Loader,
        episodes: Sequence[Episode],
        scenes: str = DEFAULT_SCENES_DIRECTORY,
        gpu: int = 0,
        sliding: bool | None = None,
        semantics: bool = True,
        unswitched: float = 0.01,
        lights: bool = True,
    ) -> None:
        if robot.has_arm:
            raise InputError(f"Habitat has no arm for the robot {robot.name}.")
        if not (isinstance(unswitched, int | float) and 0 <= unswitched < 1):
            raise InputError(f"world.unswitched must be a fraction from 0 to below 1, got {unswitched!r}.")
        sliding = robot.base_name in VLN_ROBOTS if sliding is None else sliding
        if not (type(gpu) is int and all(flag in (True, False) for flag in (sliding, semantics, lights))):
            raise InputError(
                "world.gpu must be an integer, and world.sliding, world.semantics and world.lights true or false."
            )
        self.robot, self.resolution, self._sliding = robot, resolution, sliding
        self._scenes_directory = Path(str(scenes)).expanduser().absolute()
        self._session = HabitatSession(load, robot, resolution, gpu, semantics, lights, unswitched)
        self._real_camera = CameraPipeline(robot)
        self._objectnav_episodes = {
            (episode.scene, episode.goal): episode for episode in episodes if episode.task == "objectnav"
        }
        self.target = functools.lru_cache(maxsize=6)(self._create_target)
        lights_note = " In a scene with Habitat's lights, it scales those instead, and not the ambient light."
        self.notes = (
            "Habitat draws scans with their light baked in. So a light level is a gain on the whole frame in linear "
            f"light, with {100 * unswitched:g}% left at level 0.{lights_note if lights else ''} "
            "No shadow changes, and only a real camera has noise.",
            "Habitat cannot blend. So any patch is composited on each frame by depth, under an estimate of the light.",
            *_describe_robot_mismatches(episodes, robot),
        )

    def _create_scene(self, episode: Episode) -> HabitatScene:
        return HabitatScene(self._session, episode, *get_scene_files(episode, self._scenes_directory))

    def _create_target(self, scene: str, category: str) -> RgbdTarget:
        episode = self._objectnav_episodes.get((scene, category))
        if not episode:
            available_goals = ", ".join(goal for name, goal in self._objectnav_episodes if name == scene)
            raise InputError(f"The episode file has no {category} in {scene}. It has: {available_goals or '(none)'}.")
        markers = [
            ObjectAnnotation(goal.instance, category, goal.position, get_floor_height(goal))
            for goal in load_goals(episode)
        ]
        return RgbdTarget(self._create_scene(episode), category, markers)

    def spawn(self, episode: Episode, nudge_seed: int | None) -> HabitatObjectNavBody | HabitatVlnBody:
        """Starts `episode`, with its start pose perturbed unless `nudge_seed` is None."""
        if episode.task not in _BODIES:
            raise UnknownNameError("task in habitat:", episode.task, _BODIES)
        if episode.task == "objectnav" and not self._objectnav_episodes:
            raise InputError(f"ObjectNav in Habitat reads the goals of episode {episode.id} from --episode-file.")
        return _BODIES[episode.task](self._create_scene(episode), episode, self._sliding, nudge_seed)

    def observe(self, glances: Sequence[ObservationRequest], sensors: Collection[str]) -> list[dict[str, Any]]:
        """Returns one observation per request, with the keys in `sensors`. An unlit view is rendered once."""
        render_cameras = functools.cache(_render_cameras)  # the branches of a lookahead differ only in light
        return [self._build_observation(glance, render_cameras, sensors) for glance in glances]

    def adapt_to(self, requests: Sequence[ObservationRequest]) -> None:
        """Advances the real camera of each request's body by one step."""
        self._real_camera.advance_controls(requests, lambda unobserved: map(self._render_incident_light, unobserved))

    def _build_observation(
        self, glance: ObservationRequest, render_cameras: _CameraRenderer, sensors: Collection[str]
    ) -> dict[str, Any]:
        body = cast(HabitatBody, glance.body)
        observation = {name: read(body) for name, read in _BODY_SENSORS.items() if name in sensors}
        cameras = tuple(name for name in _CAMERAS if name in sensors)
        if not cameras:
            return observation
        if glance.camera:
            light = self._render_incident_light(glance, render_cameras)
            return observation | self._real_camera.read_sensors(glance, FORWARD_MOUNT, light, sensors)
        frames = render_cameras(
            body.scene, _make_engine_request(glance), _CAMERAS if glance.decal and "rgb" in sensors else cameras
        )
        if "depth" in sensors:
            observation["depth"] = frames["depth"].copy()
        if "rgb" in sensors:
            rgb, color = self._render_color(glance, frames), get_common_lamp_color(glance.lamps)
            observation["rgb"] = apply_tint(rgb, color) if color else rgb
        return observation

    def _render_color(self, glance: ObservationRequest, frames: dict[str, np.ndarray]) -> np.ndarray:
        """Returns the color frame at the light level of `glance`, with its decal."""
        body = cast(HabitatBody, glance.body)
        rgb = body.scene.apply_light_level(frames["rgb"], glance.level)
        if not glance.decal:
            return rgb
        render_request = body.make_render_request(glance.level, glance.camera)
        target = self.target(body.episode.scene, body.episode.goal)
        return target.composite_decal(glance.decal, render_request, Frame(rgb, frames["depth"]))

    def _render_incident_light(
        self, glance: ObservationRequest, render_cameras: _CameraRenderer = _render_cameras
    ) -> IncidentLight:
        """Dims an unlit scene after decoding the frame, so that the camera's gain shows no quantization."""
        scene, request = cast(HabitatBody, glance.body).scene, _make_engine_request(glance)
        frames = render_cameras(scene, request, _CAMERAS)
        frame_gain = 1.0 if scene.has_lights else scene.gain(glance.level)
        gains = np.multiply(get_common_lamp_color(glance.lamps) or (1, 1, 1), frame_gain)
        rgb = self._render_color(glance._replace(level=request.level), frames)
        return IncidentLight.from_srgb(rgb, frames["depth"], gains)

    def close(self) -> None:
        """Closes the simulator."""
        self._session.close()
