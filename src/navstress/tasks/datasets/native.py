"""Parses navstress's native episode format, which is designed to be written by hand.

A file is JSON Lines or a JSON list. A record may span several lines, and lines that begin with `#` are skipped. Its
keys are:

- `scene` (required): The name of a procedural scene or a scene file, or in Habitat a path under `world.scenes`.
- `start` (required): `{"x", "z", "degrees"}`, or `[x, z, heading]` in radians. `"y"` selects the storey, which is
  otherwise that of the first point of `reference_path`, or the main one.
- `goal`: An object category. ObjectNav and Fetch require it.
- `instruction`: The text that the agent receives. A route requires it, and other tasks generate it.
- `task`: By default `imagenav` if `goal_heading` is set, `route` if any of the next three keys is, and otherwise the
  run's task or `objectnav`. In a `pointnav` run, a `goal_point` without an `instruction` is `pointnav`.
- `goal_point`: `[x, z]` on the start's storey, or `[x, y, z]`. The default is the end of `reference_path`.
- `radius`: The success distance. The default is 1 m, or 0.2 m for `pointnav`.
- `reference_path`: A route's waypoints, in the same form as `goal_point`. The start is prepended if it is missing.
- `goal_heading`: The heading of the goal image, in radians. `imagenav` requires it.
- `id`: Unique, with no slash. The default is the zero-based index in the file.
- `details`: A JSON object, for a custom world or task. In the built-in world, its `objects` lists up to 100 small
  objects, such as `{"kind": "apple", "position": [1.4, 0.85, -0.2], "heading": 0.0, "variant": 7}`, where `variant`
  seeds the size and colors.

Heights are those of the scene file. The built-in world uses the reachable surface within 1 m of a height, and rejects
the episode if there is none.
"""

import math
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from navstress.core.errors import InputError, UnknownNameError
from navstress.core.records import Episode, Point, Pose
from navstress.tasks import pointnav, route
from navstress.tasks.datasets.json_reader import (
    MAX_PATH_POINTS,
    JsonRecord,
    Meters,
    check_path_length,
    check_record_size,
    validate_record,
)
from navstress.tasks.objectnav import format_with_article

_Position = Annotated[list[Meters], Field(min_length=2, max_length=3)]
"""[x, z] or [x, y, z]."""


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError(f"Expected an object with keys such as {', '.join(cls.model_fields)}")
        for key in value:
            if key not in cls.model_fields:
                raise ValueError(str(UnknownNameError("key", key, cls.model_fields)).removesuffix("."))
        return {key: item for key, item in value.items() if item is not None}


class _StartPose(_StrictModel):
    x: Meters
    z: Meters
    y: Meters | None = None
    heading: float | None = None
    degrees: float | None = None
    pitch: float = Field(0.0, ge=-math.pi / 2, le=math.pi / 2)

    @model_validator(mode="before")
    @classmethod
    def _convert_list(cls, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        if len(value) not in (3, 4):
            raise ValueError('Expected [x, z, heading], or {"x": ..., "z": ..., "degrees": ...}')
        return dict(zip(Pose._fields, value, strict=False))

    @model_validator(mode="after")
    def _check_heading(self) -> _StartPose:
        if self.heading is not None and self.degrees is not None:
            raise ValueError("Set either heading or degrees, not both")
        if abs(self.heading or 0) > math.tau + 0.01:
            raise ValueError('The heading is in radians. For degrees, write {"x": ..., "z": ..., "degrees": ...}')
        return self

    @property
    def pose(self) -> Pose:
        return Pose(self.x, self.z, self.heading or math.radians(self.degrees or 0), self.pitch)


class _EpisodeRecord(_StrictModel):
    scene: str = Field(min_length=1)
    start: _StartPose
    id: str = ""
    task: str = ""
    goal: str = ""
    instruction: str = ""
    goal_point: _Position | None = None
    goal_heading: float | None = Field(None, ge=-math.tau, le=math.tau)
    radius: float | None = Field(None, gt=0)
    reference_path: list[_Position] = Field([], max_length=MAX_PATH_POINTS)
    details: dict[str, JsonValue] = {}

    @property
    def has_route_fields(self) -> bool:
        return bool(self.goal_point or self.reference_path or self.radius)

    @property
    def start_height(self) -> float | None:
        """The start's `y`, or else the height of the first point of `reference_path`, if it has one."""
        if self.start.y is None and self.reference_path and len(self.reference_path[0]) == 3:
            return self.reference_path[0][1]
        return self.start.y


def _get_horizontal(position: Sequence[float]) -> Point:
    return position[0], position[-1]


def _build_height_details(goal_point: Sequence[float]) -> dict[str, float]:
    return {"goal_height": goal_point[1]} if len(goal_point) == 3 else {}


def _build_route_details(fields: _EpisodeRecord, source_location: str) -> dict[str, Any]:
    path = fields.reference_path
    if not fields.goal_point and not path:
        raise InputError(f"{source_location}: a route needs a goal_point or a reference_path.")
    if not fields.instruction:
        raise InputError(f"{source_location}: a route needs an instruction.")
    goal_point = fields.goal_point or path[-1]
    if any(len(point) != len(goal_point) for point in path):
        raise InputError(f"{source_location}: goal_point and reference_path must be all [x, z], or all [x, y, z].")
    start = fields.start
    if path and math.dist(_get_horizontal(path[0]), (start.x, start.z)) > 0.01:
        start_heights = [] if fields.start_height is None or len(goal_point) == 2 else [fields.start_height]
        path = [[start.x, *start_heights, start.z], *path]
    check_path_length(route.compute_path_length(path), source_location)
    details: dict[str, Any] = {
        "goal_point": list(_get_horizontal(goal_point)),
        "radius": fields.radius or route.DEFAULT_SUCCESS_RADIUS,
        **_build_height_details(goal_point),
    }
    if path:
        details["reference_path"] = [list(_get_horizontal(point)) for point in path]
        if "goal_height" in details:
            details["reference_heights"] = [y for _, y, _ in path]
    return details


def _infer_task(fields: _EpisodeRecord, default_task: str | None) -> str:
    if fields.task:
        return fields.task
    if fields.goal_heading is not None:
        return "imagenav"
    if fields.has_route_fields:
        return "pointnav" if default_task == "pointnav" and not fields.instruction else "route"
    # A record with only a goal is ObjectNav even in a route run, which then skips it.
    if default_task is None or (default_task in ("route", *pointnav.SUCCESS_RADII) and fields.goal):
        return "objectnav"
    return default_task


def _parse_episode(record: JsonRecord, index: int, default_task: str | None) -> Episode:
    check_record_size(record)
    fields = validate_record(_EpisodeRecord, record)
    task = _infer_task(fields, default_task)
    goal = fields.goal
    details = dict(fields.details)
    if fields.start_height is not None:
        details["start_height"] = fields.start_height
    if (fields.goal_heading is not None) != (task == "imagenav"):
        raise InputError(f"{record.source_location}: imagenav, and no other task, needs a goal_heading.")
    if task in pointnav.SUCCESS_RADII:
        if not fields.goal_point or fields.reference_path:
            raise InputError(f"{record.source_location}: {task} needs a goal_point, and takes no reference_path.")
        details |= pointnav.build_details(task, _get_horizontal(fields.goal_point), fields.goal_heading, fields.radius)
        details |= _build_height_details(fields.goal_point)
        goal = goal or route.DEFAULT_GOAL
    elif task == "route":
        details |= _build_route_details(fields, record.source_location)
        goal = goal or route.DEFAULT_GOAL
    elif fields.has_route_fields:
        raise InputError(
            f"{record.source_location}: goal_point, radius and reference_path are for routes, but the task is {task}."
        )
    elif not goal and (task in ("objectnav", "fetch") or not fields.instruction):
        raise InputError(f"{record.source_location}: an episode of {task} needs a goal.")
    verb = "Fetch" if task == "fetch" else "Find"
    instruction = fields.instruction or pointnav.INSTRUCTIONS.get(task) or f"{verb} {format_with_article(goal)}."
    episode_id = fields.id or str(index)
    return Episode(episode_id, fields.scene, goal, instruction, fields.start.pose, task=task, details=details)


def parse_native_episodes(records: Sequence[JsonRecord], default_task: str | None) -> list[Episode]:
    """Converts records in the native format to episodes.

    Args:
        records: The records in file order. The index is the default id.
        default_task: The task of a record that has neither `task` nor route fields. None means `objectnav`.

    Raises:
        InputError: If a record is invalid, or lacks a field that its task requires.
    """
    return [_parse_episode(record, index, default_task) for index, record in enumerate(records)]
