"""ObjectNav in AI2-THOR: the rooms of iTHOR, or ProcTHOR houses."""

import itertools
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from navstress.adapters.thor import robots
from navstress.adapters.thor.base import LIGHT_NOTE, UnityBody, UnityWorld, get_candidate_start_poses, require_positive
from navstress.adapters.thor.houses import WallMaterials
from navstress.adapters.thor.scene import ThorScene
from navstress.adapters.thor.session import UnitySession, UnityState
from navstress.core.contracts import Loader
from navstress.core.errors import InputError, WorldError
from navstress.core.records import Episode, Point, Pose
from navstress.core.robot import GOAL_CATEGORIES, HABITAT_2022, STRETCH, Resolution, Robot
from navstress.core.seeding import create_rng
from navstress.tasks import chores, objectnav

ITHOR_SCENES = {
    split: tuple(f"FloorPlan{room_offset + number}" for number in numbers for room_offset in (200, 300, 400, 0))
    for split, numbers in (("train", range(1, 21)), ("test", range(26, 31)))
}
"""By `world.split`. Living rooms, bedrooms, bathrooms and kitchens in turn."""
_MIN_VIEWPOINT_PATH = 0.5
"""Meters from a start to the nearest viewpoint. Unity's paths end there, so the success distance is not added."""
_NO_EPISODE_REASON = f"no {', '.join(GOAL_CATEGORIES)} can be reached by a path of {_MIN_VIEWPOINT_PATH:g} m or more"


class ThorBody(UnityBody):
    """The robot in one ObjectNav episode. `shortest_distance` is the geodesic start-to-goal distance in meters."""

    def __init__(
        self, session: UnitySession, robot: Robot, episode: Episode, state: UnityState, shortest_distance: float
    ) -> None:
        super().__init__(session, robot, episode, state)
        self._shortest_distance = shortest_distance
        self._path_length = 0.0
        self._stopped = False

    @property
    def finished(self) -> bool:
        """Whether the agent has stopped or reached the step limit."""
        return self._stopped or self._step_count >= (chores.MAX_STEPS if self._robot.has_arm else objectnav.MAX_STEPS)

    def _execute_action(self, action: str) -> UnityState:
        state = self.state
        for command in robots.build_action_commands(self._robot, action, state):
            state = self._session.try_step(**command)
        start, end = self.state["position"], state["position"]
        self._path_length += math.dist((start["x"], start["z"]), (end["x"], end["z"]))
        self._stopped = action == "stop"
        return state

    def _get_goal_positions(self) -> list[Point]:
        return [target["centre"] for target in self.state["objects"]]

    def outcome(self) -> tuple[bool, dict[str, float]]:
        """Returns whether the agent stopped with a target visible, the distance to the goal and, if known, SPL."""
        success = self._stopped and any(target["visible"] for target in self.state["objects"])
        metrics = {"distance_to_goal": math.dist(self.pose[:2], self.goal_point())}
        if self._shortest_distance < math.inf:
            metrics["spl"] = success * objectnav.compute_path_efficiency(self._shortest_distance, self._path_length)
        return success, metrics


class ThorWorld(UnityWorld):
    """ObjectNav in iTHOR rooms or ProcTHOR houses.

    The arguments from `houses` on are `world.NAME` settings. `habitat-2022` maps to THOR's LoCoBot, without actuation
    noise, which looks at most 30 degrees up and 60 down. The Stretch runs on the build that SPOC pins. SPL is omitted
    if Unity finds no path, and `distance_to_goal` is the Euclidean distance to a target's center.

    Args:
        load: Imports objects in the world's interpreter.
        robot: The Habitat 2022 robot or the Stretch.
        resolution: Camera size in pixels. Defaults to the robot's.
        houses: Path of a ProcTHOR house file, or None for iTHOR. It is `.json`, or `.jsonl` or `.jsonl.gz` with one
            house per line. The houses are named `house-0`, `house-1` and so on.
        scenes: Scene names, as a sequence or a comma-separated string, such as `FloorPlan201,FloorPlan301`. The
            default is every house, or iTHOR's 20 test or 80 training rooms.
        walls: A ProcTHOR material or a color such as `#a0b0c0`, or None for the original ones. As a table, its keys are
            `all`, room types, room ids and wall ids.
        success_distance: `stop` succeeds if a target is visible within this distance. The default is RoboTHOR's 1 m, or
            CHORES's 2 m for the Stretch.
        timeout: Maximum duration of one Unity call, in seconds. `limits.step_timeout` does not shorten it, and the
            first download of a build has no timeout.
        redraws: Extra renders per frame, for builds whose frames lag behind a lighting change.
        controller: Overrides of the `ai2thor` Controller's arguments, such as `commit_id`, `local_executable_path`,
            `x_display` and `renderDepthImage`. On Linux without a display, `platform` is `CloudRendering`, on each
            worker's own GPU. `gpu_device`, an index into the run's `CUDA_VISIBLE_DEVICES`, selects one GPU for all.
        split: The iTHOR split to use if neither `scenes` nor `houses` is set.
    """

    def __init__(
        self,
        load: Loader,
        robot: Robot = HABITAT_2022,
        resolution: Resolution | None = None,
        houses: str | None = None,
        scenes: str | Sequence[str] | None = None,
        walls: WallMaterials | None = None,
        success_distance: float | None = None,
        timeout: float = 300,
        redraws: int = 0,
        controller: Mapping[str, Any] | None = None,
        split: str = "test",
    ) -> None:
        if robot not in (HABITAT_2022, STRETCH):
            raise InputError(f"AI2-THOR has a body for the robots {HABITAT_2022.name} and stretch, not {robot.name}.")
        super().__init__(houses, walls)
        self.robot, self.resolution = robot, resolution or robot.resolution
        default_distance = chores.VISIBILITY_DISTANCE if robot.has_arm else 1.0  # as in the RoboTHOR challenge
        self._success_distance = require_positive(
            "success_distance", default_distance if success_distance is None else success_distance
        )
        arguments = robots.build_controller_arguments(robot, self.resolution) | {
            "visibilityDistance": self._success_distance
        }
        self._connect(load, "UnityProcess", arguments, controller, redraws, require_positive("timeout", timeout))
        names = scenes.split(",") if isinstance(scenes, str) else scenes or ()
        if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
            raise InputError(f"world.scenes must be names, such as FloorPlan201 or house-0, not {scenes!r}.")
        self._split = split
        self._scenes = [name.strip() for name in names]
        self._distance_cache: dict[tuple[str, str, Pose], float] = {}
        depth = ("depth",) if (controller or {}).get("renderDepthImage", True) else ()
        if depth:
            self.capabilities |= {"simulate stereo depth"}
        self.sensors = ("rgb", *depth, "gps", "compass", "goal", *(("rgb_arm", "holding") if robot.has_arm else ()))
        self.notes = (LIGHT_NOTE, f"Success is to stop with a target in view and within {self._success_distance:g} m.")

    def _load_scene(self, name: str) -> ThorScene:
        """Loads the scene `name`. The LoCoBot cannot move objects, so its scene is reloaded only when it changes."""
        scene_key = (name, self._materials)
        if self.robot.has_arm or self._session.scene != scene_key:
            scene = self._load_house(name) if self._houses else name
            self._session.scene = None
            self._session.call("load", scene)
            self._session.clear_light_level()
            if isinstance(scene, dict) and "agent" in scene["metadata"]:  # not every build puts the robot in the house
                position = scene["metadata"]["agent"]["position"]
                self._session.step_or_raise("Teleport", position=position, forceAction=True)
            for command in robots.build_setup_commands(self.robot, self.resolution):
                self._session.step_or_raise(**command)
            self._loaded_scene = ThorScene(name, self._session, self.robot)
            self._session.scene = scene_key
        return self._loaded_scene

    def spawn(self, episode: Episode, nudge_seed: int | None) -> ThorBody:
        """Starts `episode`, with its start pose perturbed unless `nudge_seed` is None.

        Raises:
            InputError: If the scene has no object of the goal category.
            WorldError: If the start pose is not navigable.
        """
        loaded_scene = self._load_scene(episode.scene)
        if not loaded_scene.get_objects(episode.goal):
            raise InputError(
                f"Episode {episode.id} asks for {objectnav.format_with_article(episode.goal)}, but "
                f"{episode.scene} has none."
            )
        loaded_scene.set_object_filter(episode.goal)
        distance_key = (episode.scene, episode.goal, episode.start)
        if distance_key not in self._distance_cache:
            self._distance_cache[distance_key] = loaded_scene.get_distance_to_goal(episode.goal, episode.start)
        state = next(filter(None, map(loaded_scene.try_teleport, get_candidate_start_poses(episode, nudge_seed))), None)
        if not state:
            raise WorldError(f"Episode {episode.id} starts where the robot cannot stand in {episode.scene}.")
        self._session.verify_relighting()
        return ThorBody(self._session, self.robot, episode, state, self._distance_cache[distance_key])

    def episodes(self, task: str, indices: Sequence[int]) -> list[Episode]:
        """Generates the episodes at `indices`, cycling through scenes and goals and skipping scenes with no goal."""
        scenes = self._scenes or (self._houses.names if self._houses else ITHOR_SCENES[self._split])
        if not scenes:
            raise InputError("world.houses holds no house.")
        episodes_by_index = {
            index: self._generate_episode(index, scenes)
            for index in sorted(indices, key=lambda index: index % len(scenes))
        }
        return [episodes_by_index[index] for index in indices]

    def _generate_episode(self, index: int, scenes: Sequence[str]) -> Episode:
        episode_id = f"thor-{index:03}"
        rng = create_rng("episode", episode_id)
        first_goal_index = index // len(scenes) + index % len(scenes)
        for offset in range(len(scenes)):
            scene = scenes[(index + offset) % len(scenes)]
            episode = self._sample_episode(self._load_scene(scene), episode_id, first_goal_index, rng)
            if episode:
                return replace(episode, number=index)
            print(f"Episode {episode_id} skips {scene}: {_NO_EPISODE_REASON}.", file=sys.stderr)
        raise InputError(f"These scenes have no episode: {_NO_EPISODE_REASON}.")

    def _sample_episode(
        self, loaded_scene: ThorScene, episode_id: str, first_goal_index: int, rng: np.random.Generator
    ) -> Episode | None:
        """Prefers a long path to a hidden goal, and relaxes both conditions in a scene that is too small for them."""
        goals = [goal for goal in GOAL_CATEGORIES if loaded_scene.get_goal_positions(goal)]
        min_paths = (objectnav.MIN_PATH_LENGTH, _MIN_VIEWPOINT_PATH) if self._houses else (_MIN_VIEWPOINT_PATH,)
        for min_path, hidden, offset in itertools.product(min_paths, (True, False), range(len(goals))):
            goal = goals[(first_goal_index + offset) % len(goals)]
            loaded_scene.set_object_filter(goal)
            episode = objectnav.sample_episode(
                episode_id, cast(objectnav.NavigableScene, loaded_scene), goal, hidden, rng, min_path
            )
            if episode:
                return episode
        return None
