"""One habitat-sim instance. It runs in Habitat's interpreter, so it supports Python 3.6 and imports no navstress.

It stores no robot state: each call passes the position. Lookahead therefore has no side effects, and episodes are
independent.
"""

import json
import math
import os
import tempfile
from typing import Any

import numpy as np

_SENSOR_TYPES = {"rgb": "COLOR", "depth": "DEPTH", "instances": "SEMANTIC"}
_MAX_SCENE_LOADS = 10
"""`reconfigure` frees no asset of an earlier scene, so the simulator is replaced after this many scenes."""


def _to_vector(values: Any) -> np.ndarray:
    return np.array(values, np.float32)


def _create_camera_agent(hsim: Any, name: str, size: "list[int]", hfov_degrees: float) -> Any:
    """Returns an agent with a single sensor. One agent per sensor lets a call render only the requested ones."""
    spec = hsim.CameraSensorSpec()
    spec.uuid, spec.sensor_type = name, getattr(hsim.SensorType, _SENSOR_TYPES[name])
    spec.resolution, spec.hfov, spec.position = [size[1], size[0]], hfov_degrees, [0.0, 0.0, 0.0]
    agent = hsim.AgentConfiguration()
    agent.sensor_specifications = [spec]
    return agent


def _create_settings(hsim: Any, scene: str, dataset: str, gpu: int) -> Any:
    for name in ("MAGNUM_LOG", "HABITAT_SIM_LOG"):
        os.environ.setdefault(name, "quiet")
    settings = hsim.SimulatorConfiguration()
    settings.scene_id, settings.gpu_device_id = scene, gpu
    if os.path.isfile(dataset):
        settings.scene_dataset_config_file = dataset
    return settings


def check_renderer(hsim: Any, gpu: int) -> None:
    """Opens an empty scene. habitat-sim ends the process if it cannot create an OpenGL context on device `gpu`."""
    camera = _create_camera_agent(hsim, "depth", [8, 8], 90)
    hsim.Simulator(hsim.Configuration(_create_settings(hsim, "NONE", "", gpu), [camera])).close()


def get_sibling_path(scene: str, suffix: str) -> str:
    """Returns the path at which habitat-sim looks for a file of `scene`: `suffix` replaces up to two extensions."""
    return os.path.splitext(os.path.splitext(scene)[0])[0] + suffix


def _create_unlit_mediator(hsim: Any) -> Any:
    """Returns a `MetadataMediator` whose default PBR configuration has no environment map.

    habitat-sim prefilters that map even for an unlit scene, which takes 20 seconds without a GPU. It has no binding
    for the configuration, and reads it from the working directory.
    """
    working_directory = os.getcwd()
    with tempfile.TemporaryDirectory() as directory:
        os.mkdir(os.path.join(directory, "data"))
        with open(os.path.join(directory, "data", "default.pbr_config.json"), "w") as file:
            json.dump({"enable_ibl": False, "ibl_envmap_filename": "intentionally-absent-for-unlit-scene.hdr"}, file)
        os.chdir(directory)
        try:
            return hsim.metadata.MetadataMediator()
        finally:
            os.chdir(working_directory)


class Simulator:
    """A `habitat_sim.Simulator` with a plain-data interface. Positions are (x, y, z) in meters.

    Args:
        hsim: The `habitat_sim` module.
        gpu: Index of the rendering device.
        size: Frame width and height, in pixels.
        hfov_degrees: Horizontal field of view.
    """

    def __init__(self, hsim: Any, gpu: int, size: "list[int]", hfov_degrees: float) -> None:
        self._hsim, self._gpu, self._size, self._hfov_degrees = hsim, gpu, size, hfov_degrees
        self._sim: Any = None
        self._reuse_key: Any = None
        self._load_count = 0
        self._scene_handles: dict[str, list[str]] = {}
        self._cameras: list[str] = []
        self._lights: list[Any] = []
        self._light_gain = 1.0

    def _resolve_scene(self, scene: str, dataset: str) -> str:
        """Returns `scene` if it is a file, and otherwise the file of the scene instance of that name in `dataset`."""
        if os.path.isfile(scene):
            return scene
        if os.path.isfile(dataset) and dataset not in self._scene_handles:
            mediator = self._hsim.metadata.MetadataMediator(_create_settings(self._hsim, scene, dataset, self._gpu))
            self._scene_handles[dataset] = mediator.get_scene_handles()
        name = os.path.basename(scene)
        for handle in self._scene_handles.get(dataset, ()):
            if os.path.basename(handle) in (name, name + ".scene_instance.json"):
                return handle
        raise FileNotFoundError(scene)  # habitat-sim would end the process.

    def load_scene(self, scene: str, dataset: str, cameras: "list[str]") -> None:
        """Replaces the current scene.

        Args:
            scene: Path of the scene file, or a path whose last component names a scene instance of `dataset`.
            dataset: Path of the scene dataset configuration, ignored if it is not a file.
            cameras: Any of `rgb`, `depth` and `instances`.
        """
        hsim, scene = self._hsim, self._resolve_scene(scene, dataset)
        settings = _create_settings(hsim, scene, dataset, self._gpu)
        settings.load_semantic_mesh = "instances" in cameras
        agents = [_create_camera_agent(hsim, name, self._size, self._hfov_degrees) for name in cameras]
        # Only a scene instance has lights.
        is_unlit = not os.path.isfile(get_sibling_path(scene, ".scene_instance.json"))
        # habitat-sim caches an asset with the shader and the up axis that it was first loaded with.
        reuse_key = dataset, is_unlit
        if reuse_key == self._reuse_key and self._load_count < _MAX_SCENE_LOADS:
            self._sim.reconfigure(hsim.Configuration(settings, agents))
        else:
            self.close()
            mediator = _create_unlit_mediator(hsim) if is_unlit and self._gpu < 0 else None
            self._sim = hsim.Simulator(hsim.Configuration(settings, agents, mediator))
        self._reuse_key, self._load_count, self._cameras = reuse_key, self._load_count + 1, cameras
        self._lights, self._light_gain = [] if is_unlit else self._sim.get_current_light_setup(), 1.0

    def fit_navmesh(self, height: float, radius: float, max_climb: float, max_slope_degrees: float) -> bool:
        """Recomputes the navmesh for a robot, whose dimensions are in meters, and returns whether that succeeded.

        The 2022 release did this automatically. A scene ships with a navmesh for the default agent, or with none.
        Static objects are obstacles, as in habitat-lab's HSSD configuration.
        """
        settings = self._hsim.NavMeshSettings()
        settings.set_defaults()
        # Recast rounds the climb down to whole voxels of 0.2 m, so that 0.197 m would disconnect every staircase.
        max_climb = round(max_climb / settings.cell_height) * settings.cell_height
        limits = height, radius, max_climb, max_slope_degrees
        defaults = settings.agent_height, settings.agent_radius, settings.agent_max_climb, settings.agent_max_slope
        if self._sim.get_rigid_object_manager().get_num_objects():
            settings.include_static_objects = True
        elif self._sim.pathfinder.is_loaded and np.allclose(limits, defaults):
            return True
        settings.agent_height, settings.agent_radius, settings.agent_max_climb, settings.agent_max_slope = limits
        return bool(self._sim.recompute_navmesh(self._sim.pathfinder, settings))

    def has_lights(self) -> bool:
        """Returns whether the scene is shaded by a light setup. A scan is not."""
        return bool(self._lights)

    def _set_light_gain(self, gain: float) -> None:
        if gain != self._light_gain:
            lights = [self._hsim.gfx.LightInfo(light.vector, light.color * gain, light.model) for light in self._lights]
            self._sim.set_light_setup(lights, self._sim.get_stage_initialization_template().get("light_setup_key"))
            self._light_gain = gain

    def render_sensors(
        self, camera_position: "list[float]", heading: float, pitch: float, names: "list[str]", light_gain: float
    ) -> "list[np.ndarray]":
        """Renders the sensors in `names`, with the scene's lights multiplied by `light_gain`. Angles are in radians.

        Returns:
            One array per sensor: (H, W, 3) uint8 color, (H, W) depth in meters or (H, W) instance ids.
        """
        self._set_light_gain(light_gain)
        yaw = heading - math.pi  # an agent with no rotation faces -Z
        (sin_yaw, cos_yaw), (sin_pitch, cos_pitch) = (
            (math.sin(angle / 2), math.cos(angle / 2)) for angle in (yaw, pitch)
        )
        frames = []
        for name in names:
            state, index = self._hsim.AgentState(), self._cameras.index(name)
            state.position, state.rotation = (
                _to_vector(camera_position),
                [cos_yaw * sin_pitch, sin_yaw * cos_pitch, -sin_yaw * sin_pitch, cos_yaw * cos_pitch],
            )  # x, y, z, w
            self._sim.get_agent(index).set_state(state)
            frame = self._sim.get_sensor_observations(index)[name]
            # Copy, because the sensor reuses its buffer for the next frame.
            frames.append(np.array(frame[..., :3] if name == "rgb" else frame, order="C"))
        return frames

    def has_labels(self) -> bool:
        """Returns whether annotations are loaded. Without them the semantic scene is None or has no objects."""
        semantic_scene = self._sim.semantic_scene
        return semantic_scene is not None and len(semantic_scene.objects) > 0

    def try_step(self, start: "list[float]", end: "list[float]", sliding: bool) -> "list[float]":
        """Returns the position reached by moving from `start` toward `end` on the navmesh."""
        pathfinder = self._sim.pathfinder
        step = pathfinder.try_step if sliding else pathfinder.try_step_no_sliding
        return np.array(step(_to_vector(start), _to_vector(end))).tolist()

    def snap_point(self, position: "list[float]") -> "list[float]":
        """Returns the nearest navmesh point to `position`, or NaNs if there is none nearby."""
        return np.array(self._sim.pathfinder.snap_point(_to_vector(position))).tolist()

    def is_navigable(self, position: "list[float]") -> bool:
        """Returns whether `position` is navigable."""
        return bool(self._sim.pathfinder.is_navigable(_to_vector(position)))

    def compute_geodesic_distances(self, starts: "list[list[float]]", ends: np.ndarray) -> "list[float]":
        """Returns the geodesic distance from each of `starts` to the nearest of the (N, 3) `ends`."""
        path_lengths = []
        for start in starts:
            path = self._hsim.MultiGoalShortestPath()
            path.requested_start, path.requested_ends = _to_vector(start), _to_vector(ends)
            self._sim.pathfinder.find_path(path)
            path_lengths.append(float(path.geodesic_distance))
        return path_lengths

    def close(self) -> None:
        """Releases the simulator."""
        if self._sim is not None:
            self._sim.close()
        self._sim, self._reuse_key, self._load_count = None, None, 0
