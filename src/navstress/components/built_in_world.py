"""The built-in simulator, with the same optional members as any other world."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from navstress.components.task_registry import get_task_specs, load_plugin_task
from navstress.core.contracts import Body, Capability, ObservationRequest
from navstress.core.everyday_records import RoomLight
from navstress.core.records import Conditions, Episode, Pose
from navstress.core.robot import Resolution, Robot
from navstress.core.storey_layout import StoreyLayout
from navstress.imaging.auto_exposure import CameraSettings
from navstress.scenes.scene import Scene
from navstress.tasks.episodes import task_episodes, to_split_index
from navstress.tasks.registry import TASKS
lazy from navstress.sim.frame_checks import describe_frame_problems
lazy from navstress.sim.patch_target import SimPatchTarget
lazy from navstress.sim.top_down_view import compute_storey_layout, render_top_down_view
lazy from navstress.sim.world import SimWorld


class BuiltInWorld:
    """A `World` of procedural scenes, or of one imported scene.

    The simulator starts on first use, because listing the standard episodes does not need it.

    Args:
        robot: The robot to simulate.
        resolution: The frame size in pixels.
        task: The run's task, which may be a plug-in's.
        split: The split of the procedural scenes that episodes are generated in.
        scenes: The scenes that episodes are generated in. Empty means those of `split`.
        goals: The goal categories of the episodes. Empty means all.
        episodes_per_scene: The number of episodes in each scene, unless `scenes` or `goals` is given.
        load_scene: Loads the imported scene, which is then the only one in `scenes`.
        settings: The camera settings.
        **simulator_options: Further arguments of `SimWorld`.
    """

    def __init__(
        self,
        robot: Robot,
        resolution: Resolution,
        *,
        task: str,
        split: str,
        scenes: Sequence[str],
        goals: Sequence[str],
        episodes_per_scene: int,
        load_scene: Callable[[str], Scene] | None,
        settings: CameraSettings | None = None,
        **simulator_options: Any,
    ) -> None:
        self.robot = robot
        self.resolution = resolution
        self._plugin_tasks = load_plugin_task(task)
        self.tasks = (*TASKS, *self._plugin_tasks)
        self._split, self._scenes, self._goals = split, scenes, goals
        self._episodes_per_scene = episodes_per_scene
        self._is_imported = load_scene is not None
        self._camera_settings = settings
        self._simulator_options = simulator_options
        if load_scene:
            self._simulator_options["load_scene"] = load_scene

    @functools.cached_property
    def simulator(self) -> SimWorld:
        """The simulator that runs the episodes."""
        return SimWorld(
            self.robot,
            self.resolution,
            own_tasks=self._plugin_tasks,
            settings=self._camera_settings,
            **self._simulator_options,
        )

    @property
    def _imported_scene(self) -> Scene | None:
        return self.simulator.stage(self._scenes[0]).scene if self._is_imported else None

    @property
    def sensors(self) -> tuple[str, ...]:
        """The names of the robot's sensors."""
        return self.simulator.sensors

    @property
    def max_lanes(self) -> int:
        """The largest number of bodies that may exist at once."""
        return self.simulator.max_lanes

    @property
    def capabilities(self) -> frozenset[Capability]:
        """The simulator's capabilities, except those for which an imported scene lacks a labeled wall or a light."""
        scene, capabilities = self._imported_scene, self.simulator.capabilities
        if scene and not scene.find_instances("wall"):
            capabilities -= {"change walls"}
        if scene and not scene.has_light_sources:
            capabilities -= {"set daylight", "set color temperature"}
        return capabilities

    @property
    def notes(self) -> tuple[str, ...]:
        """The assumptions that were made in importing the scene."""
        scene = self._imported_scene
        return (*scene.notes, *self.simulator.stage(self._scenes[0]).navigation_grid.notes) if scene else ()

    def spawn(self, episode: Episode, nudge_seed: int | None) -> Body:
        """Implements `World.spawn`."""
        return self.simulator.spawn(episode, nudge_seed)

    def observe(self, requests: Sequence[ObservationRequest], sensors: Collection[str]) -> list[dict[str, Any]]:
        """Implements `World.observe`."""
        return self.simulator.observe(requests, sensors)

    def adapt_to(self, requests: Sequence[ObservationRequest]) -> None:
        """Advances the exposure and the white balance of each request's body."""
        self.simulator.adapt_to(requests)

    def survey_light(self, episode: Episode, poses: Sequence[Pose]) -> tuple[RoomLight, ...]:
        """Returns the terms of each room's illuminance, and the fraction of `poses` that lie in it."""
        return self.simulator.survey_light(episode, poses)

    def measure_room_lux(self, episode: Episode, conditions: Conditions) -> dict[str, float]:
        """Returns each room's mean illuminance under `conditions`, by room name."""
        return self.simulator.measure_room_lux(episode, conditions)

    def classes_in(self, request: ObservationRequest) -> np.ndarray:
        """Returns an index into `CLASS_NAMES` for each pixel of the forward camera, with shape (H, W)."""
        return self.simulator.classes_in(request)

    def episodes(self, task: str, indices: Sequence[int]) -> list[Episode]:
        """Returns the episodes of `task` at `indices` of a run."""
        if not (self._scenes or self._goals):
            indices = [to_split_index(index, self._episodes_per_scene) for index in indices]
        return task_episodes(
            task,
            self.robot,
            indices,
            lambda scene: self.simulator.stage(scene),
            split=self._split,
            homes=self._scenes,
            goals=self._goals,
            by_robot=get_task_specs(task),
        )

    def target(self, scene: str, category: str) -> SimPatchTarget:
        """Returns the objects of `category` in `scene`, as the target of a patch."""
        simulator = self.simulator
        return SimPatchTarget(
            simulator.stage(scene), category, self.resolution, simulator.camera, self._camera_settings
        )

    def check_frames(self) -> list[str]:
        """Returns a warning if many frames of an imported scene are nearly black or culled."""
        return describe_frame_problems(self.simulator.stage(self._scenes[0])) if self._is_imported else []

    def get_storey_layout(self, scene: str) -> StoreyLayout:
        """Returns the panels of `render_top_down_view`."""
        return compute_storey_layout(self.simulator.stage(scene))

    def render_top_down_view(self, scene: str, goal: str) -> tuple[np.ndarray, tuple[float, float, float, float]]:
        """Returns an RGBA map of `scene` with the objects of `goal` highlighted, and its (x0, z0, x1, z1) in meters."""
        return render_top_down_view(self.simulator.stage(scene), goal)
