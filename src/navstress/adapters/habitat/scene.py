"""Habitat scenes. One is open at a time, and it is reopened if the simulator process disconnects."""

import contextlib
import functools
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from navstress.adapters.bridge.connection import RemoteProxy, is_disconnected
from navstress.adapters.habitat.simulator_remote import get_sibling_path
from navstress.adapters.rgbd.surfel_fusion import Frame
from navstress.core.contracts import Loader
from navstress.core.errors import InputError, SetupError, WorldError, format_error
from navstress.core.records import Episode, Point, RenderRequest
from navstress.core.robot import Resolution, Robot
from navstress.imaging.sensor_model import decode_srgb, encode_srgb

_REMOTE_MODULE = Path(__file__).with_name("simulator_remote.py")
_FLOOR_TOLERANCE = 0.25
"""In meters. An episode's start is on the navmesh, which is up to 0.2 m above the floor."""
_RESPONSE_LEVELS = (0, 0.125, 0.25, 0.5, 1, 2, 4)


def _describe_up_axis_setting(file: Path) -> str:
    config = {"render_asset": file.name, "up": [0, 1, 0], "front": [0, 0, -1]}
    return (
        "habitat-sim takes Z as the up axis of a GLB. "
        f"For Y, write {json.dumps(config)} to {get_sibling_path(str(file), '.stage_config.json')}."
    )


@dataclass(eq=False)
class HabitatSession:
    """The settings of `HabitatWorld` and its single simulator instance."""

    load: Loader
    robot: Robot
    size: Resolution
    gpu: int
    semantics: bool
    lights: bool
    ambient_fraction: float
    _simulator: Any = None
    _open_files: tuple[Path, Path | None] | None = None
    _cameras: tuple[str, ...] = ("rgb", "depth")

    def enable_semantic_sensor(self) -> None:
        """Enables the semantic sensor. Its mesh is as large as the scene, so it is loaded only for patches."""
        if "instances" not in self._cameras:
            self._open_files = None
            self._cameras += ("instances",)

    def _import_habitat_sim(self) -> Any:
        try:
            return self.load("habitat_sim:")
        except InputError as cause:
            raise InputError(
                f"{cause}\nSet bridge.world to a command that starts a Python with habitat-sim."
            ) from cause

    def _require_renderer(self) -> None:
        """Raises `SetupError` if habitat-sim also crashes on an empty scene, so that no rollout is retried."""
        try:
            self.load(f"{_REMOTE_MODULE}:check_renderer")(self._import_habitat_sim(), self.gpu)
        except WorldError as cause:
            remedy = "Install an EGL driver, such as Mesa's." if self.gpu < 0 else "With no GPU, set world.gpu=-1."
            raise SetupError(f"habitat-sim cannot render with world.gpu={self.gpu}. {remedy} {cause}") from cause

    def _open(self, file: Path, dataset: Path | None) -> None:
        self._open_files = None
        if self._simulator is None:
            self._simulator = self.load(f"{_REMOTE_MODULE}:Simulator")(
                self._import_habitat_sim(), self.gpu, list(self.size), math.degrees(self.robot.horizontal_fov)
            )
        try:
            self._simulator.load_scene(str(file), str(dataset or ""), list(self._cameras))
        except FileNotFoundError:
            alternative = f", and no scene named {file.name} in {dataset}" if dataset else ""
            raise InputError(
                f"There is no scene {file}{alternative}. Set world.scenes to Habitat's scene_datasets directory."
            ) from None
        except WorldError as disconnection:
            self._require_renderer()
            raise WorldError(f"habitat-sim crashed while loading {file.name}. {disconnection}") from disconnection
        robot = self.robot
        if not self._simulator.fit_navmesh(robot.height, robot.radius, robot.max_climb, math.degrees(robot.max_slope)):
            raise InputError(f"Habitat finds no floor in {file}. {_describe_up_axis_setting(file)}")
        self._open_files = file, dataset

    def call(self, files: tuple[Path, Path | None], method: str, *arguments: Any) -> Any:
        """Calls a simulator method, opening the scene first if necessary.

        Args:
            files: The scene file and its scene dataset configuration, if any.
            method: The name of the simulator's method.
            *arguments: Its arguments.

        Raises:
            InputError: If habitat-sim or the scene is missing, or the scene has no navigable floor.
            SetupError: If habitat-sim cannot render on the selected device.
            WorldError: If habitat-sim fails.
        """
        try:
            if isinstance(self._simulator, RemoteProxy) and is_disconnected(self._simulator):
                self.close()
            if files != self._open_files:
                self._open(*files)
            return getattr(self._simulator, method)(*arguments)
        except InputError, SetupError, WorldError:
            raise
        except Exception as error:
            self.close()
            raise WorldError(f"habitat-sim failed in {files[0].name}: {format_error(error)}") from error

    def close(self) -> None:
        """Closes the simulator if it is open."""
        simulator = self._simulator
        self._simulator = self._open_files = None
        if simulator is not None:
            with contextlib.suppress(WorldError):
                simulator.close()


@functools.lru_cache(maxsize=64)
def _build_gain_table(gain: float) -> np.ndarray:
    return (255 * encode_srgb(gain * decode_srgb(np.arange(256) / 255))).round().astype(np.uint8)


def apply_tint(rgb: np.ndarray, gains: Iterable[float]) -> np.ndarray:
    """Returns an (H, W, 3) uint8 frame with each channel multiplied by one of `gains` in linear light."""
    return np.stack([_build_gain_table(gain)[rgb[..., channel]] for channel, gain in enumerate(gains)], axis=-1)


class HabitatScene:
    """One Habitat scene. Implements `navstress.adapters.rgbd.Site`.

    Args:
        engine: The shared simulator session.
        episode: An episode in the scene.
        file: The scene's mesh file, or its name in `dataset`.
        dataset: The scene dataset configuration that locates its objects and annotations, if any.
    """

    def __init__(self, engine: HabitatSession, episode: Episode, file: Path, dataset: Path | None) -> None:
        self.name, self.robot, self.size = episode.scene, engine.robot, engine.size
        self._engine, self._has_annotations = engine, engine.semantics and dataset is not None
        self._file = file
        self._start_view = RenderRequest(episode.start, floor=episode.details.get("start_height", 0.0))
        self.call = functools.partial(engine.call, (file, dataset))

    def check_up_axis(self) -> None:
        """Raises `InputError` if the episode's start has a floor under it only if the file's up axis is Y.

        habitat-sim takes Z to be up, and so maps the file's (x, y, z) to (x, z, -y).
        """
        (x, z), y, height = self._start_view.pose[:2], self._start_view.floor, self.robot.camera_height

        def is_floor_ahead(position: list[float], pitch: float) -> bool:
            (depth,) = self.call("render_sensors", position, 0.0, pitch, ["depth"], 1.0)
            return abs(depth[self.size.height // 2, self.size.width // 2] - height) < _FLOOR_TOLERANCE

        if self.can_stand((x, z), y) or is_floor_ahead([x, y + height, z], -math.pi / 2):
            return
        if is_floor_ahead([x, z, -y - height], 0.0):
            raise InputError(f"The up axis of {self._file} is Y. {_describe_up_axis_setting(self._file)}")

    @functools.cached_property
    def has_lights(self) -> bool:
        """Whether a light level scales Habitat's lights. Otherwise it scales the frame."""
        return self._engine.lights and self.call("has_lights")

    def _get_nominal_gain(self, level: float) -> float:
        return 1 + (1 - self._engine.ambient_fraction) * (level - 1)

    @functools.cached_property
    def _measured_gains(self) -> np.ndarray:
        """The mean luminance around the start at each of `_RESPONSE_LEVELS`, relative to level 1."""
        pose = self._start_view.pose
        views = [self._start_view._replace(pose=pose._replace(heading=index * math.pi / 2)) for index in range(4)]
        frames = [[self.frame(view._replace(level=level)).rgb for view in views] for level in _RESPONSE_LEVELS]
        luminances = np.array([decode_srgb(np.array(level_frames) / 255).mean() for level_frames in frames])
        return luminances / max(luminances[_RESPONSE_LEVELS.index(1)], 1e-6)

    def gain(self, level: float) -> float:
        """Returns the illumination at `level` relative to level 1, including the ambient fraction.

        With Habitat's lights it is measured, because an environment map does not dim, and Phong has no sRGB encoding.
        """
        if self.has_lights:
            return float(np.interp(level, _RESPONSE_LEVELS, self._measured_gains))
        return self._get_nominal_gain(level)

    def apply_light_level(self, rgb: np.ndarray, level: float) -> np.ndarray:
        """Returns an (H, W, 3) uint8 frame that `render_sensors` rendered, at the light level of its request.

        That is srgb(gain * linear(rgb)) for an unlit scene, and `rgb` if Habitat's lights have applied the level.
        """
        return rgb.copy() if self.has_lights else _build_gain_table(self.gain(level))[rgb]

    def render_sensors(self, shot: RenderRequest, *names: str) -> list[np.ndarray]:
        """Returns Habitat's unmodified frame for each sensor in `names`, with any lights at `shot.level`."""
        x, z, heading, pitch = map(float, shot.pose)
        position = [x, shot.floor + self.robot.camera_height, z]
        light_gain = float(self._get_nominal_gain(shot.level)) if self.has_lights else 1.0
        return self.call("render_sensors", position, heading, pitch, list(names), light_gain)

    def can_stand(self, point: Point, floor: float) -> bool:
        """Returns whether the (x, z) `point` is navigable at height `floor`, in meters."""
        return self.call("is_navigable", [point[0], floor, point[1]])

    def depth(self, shot: RenderRequest) -> np.ndarray:
        """Returns the (H, W) depth image in meters."""
        return self.render_sensors(shot, "depth")[0]

    def frame(self, shot: RenderRequest, labelled: bool = False) -> Frame:
        """Returns the relit RGB-D frame, with instance ids if `labelled` and the scene has annotations."""
        labelled = labelled and self._has_annotations
        if labelled:
            self._engine.enable_semantic_sensor()
            labelled = self.call("has_labels")
        sensors = ("rgb", "depth", "instances") if labelled else ("rgb", "depth")
        rgb, depth, *instances = self.render_sensors(shot, *sensors)
        # With a descriptor but no semantic mesh, every pixel is 0, which is also a valid id.
        return Frame(self.apply_light_level(rgb, shot.level), depth, *filter(np.any, instances))
