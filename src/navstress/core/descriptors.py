"""Typed descriptors of the optional members of user-supplied objects, with the one default of each."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from navstress.core.agent_forking import can_fork, forks_by_replay
from navstress.core.agent_runtime import seed_global_generators
from navstress.core.contracts import Agent, Body, Observation, ObservationRequest
from navstress.core.errors import InputError
from navstress.core.everyday_records import RoomLight
from navstress.core.records import Conditions, Episode, Point, Pose
from navstress.core.robot import HABITAT_2022, Resolution, Robot, get_robot
from navstress.core.storey_layout import StoreyLayout

DEFAULT_MAPPER_DETECTOR = "segmenter"
DEFAULT_PATCH_DETECTOR = "detr"


def _read_members(descriptor_class: Any, component: object) -> dict[str, Any]:
    """Returns the members of `component` that are fields of `descriptor_class`, unless absent or None."""
    members = {field.name: getattr(component, field.name, None) for field in fields(descriptor_class)}
    return {name: value for name, value in members.items() if value is not None}


def _select_strings(member: object) -> tuple[str, ...]:
    """Only a tuple counts, because a list under a name such as `notes` may be an agent's private memory."""
    return tuple(item for item in member if isinstance(item, str)) if isinstance(member, tuple) else ()


@dataclass(frozen=True)
class AgentDescriptor:
    """An agent's declared members. `AgentRunner` validates those that depend on the world.

    Attributes:
        sensors: The names of the sensors that it reads.
        name: Its name in results, or None for that of its class.
        robot: The name of the robot that it controls, or None for the world's default. A table is converted to it.
        resolution: The (width, height) of its frames in pixels, or None for the robot's.
        tasks: The tasks that a built-in agent supports. Empty means all.
        notes: Sentences to store with the results.
        observations: The observation format, "navstress" or "habitat".
        actions: The action name for each integer that `act` may return, or None if it returns names.
        is_forkable: Whether it can be copied, which lookahead and batching need.
        act_batch: Returns one action for each of several forks, or None if it cannot be batched.
        max_batch: The largest batch that `act_batch` takes.
        forks_by_replay: Whether a fork is made by resetting it and replaying its observations.
        concurrent_rollouts: The most rollouts that may wait for it at once in all workers, or None if it has no I/O.
        can_retry_act: Whether `act` may be called again with the same observation after it has raised.
        max_calls_per_act: The most model calls that one `act` makes.
        has_observe: Whether it has `observe`, which receives the frames within a chunk.
        seed_global_generators: Seeds the random generators of the process that the agent runs in.
    """

    sensors: Sequence[str] | None = None
    name: str | None = None
    robot: str | None = None
    resolution: tuple[int, int] | None = None
    tasks: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    observations: str = "navstress"
    actions: Sequence[str] | None = None
    is_forkable: bool = True
    act_batch: Callable[[Sequence[Agent], Sequence[Observation]], Sequence[Any]] | None = None
    max_batch: int = 16
    forks_by_replay: bool = False
    concurrent_rollouts: int | None = None
    can_retry_act: bool = False
    max_calls_per_act: int = 1
    has_observe: bool = False
    seed_global_generators: Callable[[int], None] = seed_global_generators

    @classmethod
    def from_agent(cls, agent: Any) -> Self:
        """Reads the members of an agent or of its class. One that is absent or None takes its default."""
        members = _read_members(cls, agent)
        members |= {name: _select_strings(members.get(name)) for name in ("tasks", "notes")}
        members["is_forkable"] = can_fork(agent)
        if not isinstance(members.get("name"), str):
            members["name"] = None
        if isinstance(members.get("robot"), Mapping):
            members["robot"] = get_robot(members["robot"]).name
        members["forks_by_replay"] = forks_by_replay(agent)
        if members["forks_by_replay"]:
            members.setdefault("concurrent_rollouts", 1)
        if members["forks_by_replay"] or not members["is_forkable"]:
            members["act_batch"] = None
        if members.get("act_batch"):  # It makes its own concurrent calls.
            members["concurrent_rollouts"] = None
        members["can_retry_act"] = members.get("can_retry_act") is True
        members["has_observe"] = callable(getattr(agent, "observe", None))
        if members.get("max_batch") == 0:
            del members["max_batch"]
        return cls(**members)


@dataclass(frozen=True)
class WorldDescriptor:
    """A world's optional members. A method that the world lacks is None.

    Attributes:
        default_robot: The name of the robot for an agent that names none. It is read from the world's class.
        tasks: The tasks that it supports.
        notes: Sentences to store with the results.
        resolution: The (width, height) of its frames in pixels, if it differs from the requested one.
        episodes: Maps a task and episode indices to episodes.
        target: Maps a scene and a category to a `PatchTarget`.
        adapt_to: Updates camera exposure after the requests that were not part of a lookahead.
        classes_in: Maps a request to an (H, W) array of indices into `CLASS_NAMES`.
        render_top_down_view: Maps a scene and a goal to an RGBA image and its (x0, z0, x1, z1) bounds in meters.
        get_storey_layout: Maps a scene to the panels of its top-down view.
        check_frames: Returns warnings about the frames under nominal light.
        survey_light: Maps an episode and a path to the light of each room of the scene.
        measure_room_lux: Maps an episode and conditions to each room's mean illuminance.
        close: Stops the simulator.
    """

    default_robot: str = HABITAT_2022.name
    tasks: Sequence[str] = ("objectnav",)
    notes: tuple[str, ...] = ()
    resolution: tuple[int, int] | None = None
    episodes: Callable[[str, list[int]], Sequence[Episode]] | None = None
    target: Callable[[str, str], Any] | None = None
    adapt_to: Callable[[Sequence[ObservationRequest]], None] | None = None
    classes_in: Callable[[ObservationRequest], np.ndarray] | None = None
    render_top_down_view: Callable[[str, str], tuple[np.ndarray, tuple[float, float, float, float]]] | None = None
    get_storey_layout: Callable[[str], StoreyLayout] | None = None
    check_frames: Callable[[], Sequence[str]] | None = None
    survey_light: Callable[[Episode, Sequence[Pose]], Sequence[RoomLight]] | None = None
    measure_room_lux: Callable[[Episode, Conditions], Mapping[str, float]] | None = None
    close: Callable[[], None] | None = None

    @classmethod
    def from_world(cls, world: object) -> Self:
        """Reads the members of a world or of its class. One that is absent or None takes its default."""
        members = _read_members(cls, world)
        members["notes"] = _select_strings(members.get("notes"))
        return cls(**members)

    def list_frame_warnings(self, sensors: Iterable[str]) -> tuple[str, ...]:
        """Returns the result of `check_frames`, which renders frames, only if `sensors` has a color camera."""
        has_camera = any("rgb" in sensor for sensor in sensors)
        return tuple(self.check_frames()) if self.check_frames and has_camera else ()


def get_goal_positions(body: Body) -> list[Point]:
    """Returns the (x, z) of every target of the episode, or of the nearest if `body` has no `targets` method."""
    return body.targets() if hasattr(body, "targets") else [body.goal_point()]


@dataclass(frozen=True)
class DetectorDescriptor:
    """A detector's optional members, as both `mapper` and `patch` use them.

    Attributes:
        threshold: The score from which an object counts as detected.
        min_score: The score below which `detect` omits detections.
        resolution: The size of the frames rendered for the detector, in pixels.
        input_size_override: The network's input size in pixels, if the user overrode the model's own resize rule.
        max_batch: The most frames in one `detect` call, or None for no limit.
        thread_safe: Whether several threads may call the detector at once.
        viewpoint: The robot whose frames the detector was trained on, or None for any robot.
        candidates: `DifferentiableDetector.candidates`, or None if the detector has no gradients.
        cropped_candidates: A cheaper `candidates(image, category, box)` that reads only the pixels in the tensor
            `box` (left, top, right, bottom), and returns boxes in the coordinates of `image`. It may be None.
        training_loss: The loss that the detector was trained with, or None if it does not expose one.
    """

    threshold: float = 0.7
    min_score: float = 0
    resolution: Resolution = Resolution(320, 240)  # noqa: RUF009 (immutable)
    input_size_override: Resolution | None = None
    max_batch: int | None = None
    thread_safe: bool = False
    viewpoint: Robot | None = None
    candidates: Callable[..., Any] | None = None
    cropped_candidates: Callable[..., Any] | None = None
    training_loss: Callable[..., Any] | None = None

    @classmethod
    def from_detector(cls, detector: object) -> Self:
        """Reads the members of `detector`. One that is absent or None takes its default."""
        return cls(**_read_members(cls, detector))

    def resolve_threshold(self, override: float | None, setting: str) -> float:
        """Returns `override`, or the detector's threshold if it is None.

        Args:
            override: The user's threshold.
            setting: The key of that setting, for the error message.

        Raises:
            InputError: If the threshold is not a number from `min_score` to 1.
        """
        threshold = self.threshold if override is None else override
        if not isinstance(threshold, int | float) or not self.min_score <= threshold <= 1:
            raise InputError(f"{setting} must be a number from {self.min_score} to 1, not {threshold!r}.")
        return threshold
