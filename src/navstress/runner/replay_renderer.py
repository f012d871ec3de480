"""Renders a stored rollout again by replaying its actions in the world. Frames are never stored."""

import contextlib
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from navstress.adapters.bridge.errors import wrap_world_errors
from navstress.components.built_in_world import BuiltInWorld
from navstress.components.component_spec import RemoteInterpreterPool
from navstress.components.world_spec import BUILT_IN_WORLD, WorldSpec
from navstress.config.suite_loader import expand_matrix
from navstress.core.contracts import ObservationRequest, World
from navstress.core.descriptors import WorldDescriptor, get_goal_positions
from navstress.core.errors import InputError, NavstressError
from navstress.core.light_schedule import LightScheduleState
from navstress.core.records import Episode, Point, Pose, Rollout, RolloutSpec
from navstress.core.robot import HABITAT_2022, ROBOTS, Resolution, Robot, get_robot
from navstress.core.rollout_state import apply_actuation_noise, derive_step_seed, make_observation_request
from navstress.evaluation.attack_summary import AttackSummary
from navstress.evaluation.stored_records import AgentTaskRecord, find_changed_keys
from navstress.imaging.auto_exposure import CameraSettings
from navstress.imaging.corruptions import apply_corruptions
from navstress.reports.episode_replay import (
    EpisodeReplay,
    ReplaySource,
    RolloutFrames,
    draw_markers,
    make_grid_background,
)
from navstress.reports.formatting import format_outcome
from navstress.scenes.procedural.generator import generate_floor_plan
from navstress.scenes.scene import Room
from navstress.utils.validation import parse_resolution, validate_model

WorldSpecs = Mapping[tuple[str, str], WorldSpec]
"""The worlds that the current command names, by agent and task."""
_MAX_PREVIEW_WIDTH = 640
_DEVICE_SETTINGS = {("habitat", "gpu")}
"""The worlds' settings that only select a rendering device."""


def _get_stored_world_spec(record: AgentTaskRecord) -> WorldSpec:
    """Only the built-in world is rebuilt from a result file, because loading results must not run their code."""
    if record.identity["world"] == BUILT_IN_WORLD:
        return WorldSpec()
    world_spec = WorldSpec(*record.metadata.scene_file or ())
    if world_spec.scene_file and world_spec.scene_file.is_file():
        return world_spec
    raise InputError(
        f"The frames must be rendered again in {record.identity['world']}. "
        "Give this command the run's --world, any --episode-file, and its world and bridge settings."
    )


def _require_same_world(identity: Mapping[str, Any], fingerprint: Mapping[str, Any]) -> None:
    """A changed setting could alter the frames but not the trajectory. Only a directory or a device may differ."""
    if fingerprint["world"] != identity["world"]:
        raise InputError(f"The run was made in {identity['world']}, and this is {fingerprint['world']}.")
    stored, current = identity.get("world arguments", {}), fingerprint.get("world arguments", {})
    for key in find_changed_keys(stored, current):
        if not (os.path.isdir(str(current.get(key))) or (identity["world"], key) in _DEVICE_SETTINGS):
            stored_value = repr(stored[key]) if key in stored else "not set"
            current_value = repr(current[key]) if key in current else "not set"
            raise InputError(f"world.{key} was {stored_value} in the run, and is {current_value} here.")


def get_camera_settings(record: AgentTaskRecord) -> CameraSettings:
    """Returns the camera settings that the rollouts of `record` used."""
    return validate_model(CameraSettings, record.identity.get("camera", {}), "camera")


def resolve_world_specs(
    rows: Iterable[AttackSummary],
    world: str | Path | None,
    settings: Mapping[str, Any] | None,
    episode_file: str | Path | None,
) -> WorldSpecs:
    """Returns the world that the arguments describe for each of `rows`, or nothing if `world` is None."""
    if not world:
        return {}
    options = {"world": str(world)} | ({"episode_file": str(episode_file)} if episode_file else {})
    _, suite = next(expand_matrix(options, settings or {}))
    return {(row.agent_task.agent, row.agent_task.task): suite.world_spec for row in rows}


def get_color_sensors(world: World, episode: Episode) -> list[str]:
    """Returns the names of the color cameras to show for `episode`."""
    return ["rgb", "rgb_arm"] if episode.task in ("fetch", "pickup") and "rgb_arm" in world.sensors else ["rgb"]


def _get_final_lamp_state(trial: RolloutSpec, rollout: Rollout) -> bool:
    """Returns whether the lamps were on at the step that has no action. In a lookahead, it is the switched branch."""
    schedule = LightScheduleState(trial.conditions.switching)
    for pose, lamps_on in zip(rollout.poses, rollout.lamps_on, strict=False):
        schedule.get_candidate_states(pose)
        schedule.record_state(lamps_on)
    return schedule.get_candidate_states(rollout.poses[-1])[-1]


def replay_rollout(world: World, trial: RolloutSpec, rollout: Rollout, seed: int) -> Iterator[ObservationRequest]:
    """Replays the actions of a stored rollout.

    Args:
        world: The world that the rollout ran in.
        trial: Its episode and conditions, with trial number 0.
        rollout: The stored rollout.
        seed: The run's seed.

    Yields:
        The observation request before each action. Observe it before requesting the next, because the body moves.
        If the agent raised an exception, the last request is the one that it returned no action for.

    Raises:
        InputError: If the actions end at another pose than the stored one.
    """
    update_exposure = WorldDescriptor.from_world(world).adapt_to
    body = world.spawn(trial.episode, None)
    for step, (action, lamps_on) in enumerate(zip(rollout.actions, rollout.lamps_on, strict=True)):
        noise_seed = derive_step_seed(seed, trial, step, "camera")
        request = make_observation_request(trial.conditions, body, lamps_on, noise_seed)
        yield request
        if update_exposure:
            update_exposure([request])
        apply_actuation_noise(body, trial, seed, step)
        body.step(action)
    if rollout.is_agent_error:
        lamps_on = _get_final_lamp_state(trial, rollout)
        noise_seed = derive_step_seed(seed, trial, rollout.steps, "camera")
        yield make_observation_request(trial.conditions, body, lamps_on, noise_seed)
    goal_distance = body.outcome()[1].get("distance_to_goal", 0)
    expected = (*rollout.poses[-1], rollout.metrics.get("distance_to_goal", goal_distance))
    if not np.allclose((*Pose(*body.pose), goal_distance), expected, atol=1e-3, equal_nan=True):
        raise InputError(
            f"The actions of {trial.episode.id} now lead elsewhere in {trial.episode.scene}. "
            "Use the navstress version and the world that made the run."
        )


def _render_frames(
    world: World, trial: RolloutSpec, rollout: Rollout, seed: int, steps: Collection[int]
) -> tuple[dict[int, np.ndarray], list[Point]]:
    """Returns the frames at `steps`, and the episode's goal positions."""
    frames = {}
    cameras = get_color_sensors(world, trial.episode)
    for step, request in enumerate(replay_rollout(world, trial, rollout, seed)):
        if step == 0:
            goal_positions = get_goal_positions(request.body)
        if step in steps:
            (observation,) = world.observe([request], cameras)
            observation = apply_corruptions(observation, trial.conditions.corruptions, request.noise_seed, world.robot)
            frames[step] = np.vstack([observation[camera] for camera in cameras])
    return frames, goal_positions


def _add_exception_step(trial: RolloutSpec, rollout: Rollout) -> Rollout:
    """Returns `rollout` with the step at which the agent raised, if it did, so that it is shown like any other."""
    if not rollout.is_agent_error:
        return rollout
    annotations = {**rollout.annotations.get(rollout.steps, {}), "exception": rollout.error or ""}
    return replace(
        rollout,
        actions=(*rollout.actions, "(exception)"),
        poses=(*rollout.poses, rollout.poses[-1]),
        lamps_on=(*rollout.lamps_on, _get_final_lamp_state(trial, rollout)),
        annotations={**rollout.annotations, rollout.steps: annotations},
    )


class ReplayRenderer:
    """Renders stored rollouts, and keeps its world and scenes loaded between them.

    Args:
        world_specs: The worlds that the current command names. Others are rebuilt from the results, if built in.
        full_size: Whether to render at the run's resolution, and not at most 640 pixels wide.
    """

    def __init__(self, world_specs: WorldSpecs, full_size: bool = False) -> None:
        self._world_specs = world_specs
        self._full_size = full_size
        self._interpreters = RemoteInterpreterPool()
        self._world_key: object = None
        self._world: Any = None
        self._rooms: dict[tuple[str, str], Sequence[Room[Any]]] = {}

    def close(self) -> None:
        """Stops the current world."""
        self._interpreters.close()
        self._interpreters = RemoteInterpreterPool()
        self._world_key = None

    def _get_robot_and_resolution(self, record: AgentTaskRecord, world_spec: WorldSpec) -> tuple[Robot, Resolution]:
        resolution = parse_resolution(record.resolution)
        if not world_spec.is_simulated:  # It may have its own robot, and may not render at another size.
            is_known = record.metadata.robot.partition("(")[0] in ROBOTS
            return get_robot(record.metadata.robot) if is_known else HABITAT_2022, resolution
        scale = 1 if self._full_size else min(1, _MAX_PREVIEW_WIDTH / resolution.width)
        scaled_resolution = Resolution(round(resolution.width * scale), round(resolution.height * scale))
        return get_robot(record.metadata.robot), scaled_resolution

    def get_world(self, record: AgentTaskRecord) -> World:
        """Returns the world that the rollouts of `record` ran in, which is built if it is not the current one.

        Raises:
            InputError: If the world is unavailable, differs from the run's, or has no camera.
        """
        world_spec = self._world_specs.get((record.agent, record.task)) or _get_stored_world_spec(record)
        world_spec = replace(world_spec, task=record.task)
        robot, resolution = self._get_robot_and_resolution(record, world_spec)
        camera = get_camera_settings(record)
        world_key = (world_spec, robot, resolution, camera)
        if world_key != self._world_key:
            self.close()
            fingerprint = world_spec.compute_fingerprint(world_spec.load_factory(), self._interpreters)
            _require_same_world(record.identity, fingerprint)
            self._world = world_spec.build(
                robot, resolution, self._interpreters, max_cached_scenes=1, casts_mb=0, settings=camera
            )
            self._world_key = world_key
        if "rgb" not in self._world.sensors:
            raise InputError(f"{world_spec.display_name} has no camera.")
        return self._world

    def _load_rooms(self, record: AgentTaskRecord, scene: str) -> Sequence[Room[Any]]:
        """A procedural floor plan takes no simulator. An external world has no rooms, so it is not started."""
        if record.identity["world"] == BUILT_IN_WORLD:
            return generate_floor_plan(scene).rooms
        world = self.get_world(record) if record.metadata.scene_file else None
        return world.simulator.stage(scene).scene.rooms if isinstance(world, BuiltInWorld) else ()

    def _find_rooms(self, record: AgentTaskRecord, scene: str, points: Sequence[Point]) -> list[Room[Any]]:
        """Returns the nearest room to each of `points`, or nothing if the rooms of `scene` are unknown."""
        key = (record.identity["world"], scene)
        if key not in self._rooms:
            self._rooms[key] = ()
            with contextlib.suppress(NavstressError), contextlib.redirect_stdout(sys.stderr), wrap_world_errors():
                self._rooms[key] = self._load_rooms(record, scene)
        rooms = self._rooms[key]
        if not rooms:
            return []
        floors = [[shapely.Polygon(room.floor.corners)] for room in rooms]
        return [rooms[index] for index in shapely.distance(floors, shapely.points(points)).argmin(axis=0)]

    def find_room_kind(self, record: AgentTaskRecord, scene: str, point: Point) -> str | None:
        """Returns the kind of room at the (x, z) `point` of `scene` in the world of `record`, or None if unknown."""
        return next((room.kind for room in self._find_rooms(record, scene, [point])), None)

    def render_replay(
        self, sources: Sequence[ReplaySource], select_steps: Callable[[int], Collection[int]] = range
    ) -> EpisodeReplay:
        """Renders stored rollouts of one episode.

        Args:
            sources: The rollouts, which are each a trial 0.
            select_steps: Maps a rollout's step count to the steps to render.

        Raises:
            NavstressError: If the world cannot be built, or a rollout has no steps or does not replay.
        """
        with contextlib.redirect_stdout(sys.stderr), wrap_world_errors():
            rendered_rollouts = []
            for row, trial, description in sources:
                world, episode, rollout = self.get_world(row.agent_task), trial.episode, row.load_rollout(trial)
                if rollout is None or not (rollout.steps or rollout.is_agent_error):
                    reason = rollout.error if rollout else "its rollout is not stored."
                    raise InputError(f"Episode {episode.id} has no steps to show: {reason}")
                steps = set(select_steps(rollout.steps + rollout.is_agent_error))
                frames, goal_positions = _render_frames(world, trial, rollout, row.agent_task.identity["seed"], steps)
                rollout = _add_exception_step(trial, rollout)
                rooms = self._find_rooms(row.agent_task, episode.scene, [pose[:2] for pose in rollout.poses[:-1]])
                room_names = [room.name for room in rooms]
                rendered_rollouts.append(
                    RolloutFrames(trial.conditions, rollout, frames, description, format_outcome(rollout), room_names)
                )
            return _add_map(world, episode, rendered_rollouts, goal_positions)


def _add_map(
    world: World, episode: Episode, rollouts: list[RolloutFrames], goal_positions: list[Point]
) -> EpisodeReplay:
    """Uses the world's top-down view as the background, or a grid if it has none."""
    descriptor = WorldDescriptor.from_world(world)
    render_view = descriptor.render_top_down_view
    if render_view:
        image, bounds = render_view(episode.scene, episode.goal)
    else:
        image, bounds = make_grid_background(rollouts, goal_positions)
    replay = EpisodeReplay(episode, image, bounds, tuple(rollouts))
    if descriptor.get_storey_layout:
        replay = replay._replace(layout=descriptor.get_storey_layout(episode.scene))
    has_highlighted_goals = render_view and episode.task == "objectnav"
    return replay if has_highlighted_goals else draw_markers(replay, goal_positions)
