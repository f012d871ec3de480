"""Parses episodes of the CHORES benchmark, in the format that SPOC and FLaRe read."""

import math
from collections.abc import Iterable, Mapping

from pydantic import BaseModel, Field, FiniteFloat

from navstress.core.errors import InputError, UnknownNameError
from navstress.core.records import Episode, Pose
from navstress.core.robot import STRETCH
from navstress.tasks.datasets.json_reader import JsonRecord, check_record_size, validate_record

_OBJECTNAV_VARIANTS = ("Type", "Room", "RelAttribute", "Affordance", "LocalRef", "Description", "OpenVocab")
TASKS = {
    **{f"ObjectNav{variant}": "objectnav" for variant in _OBJECTNAV_VARIANTS},
    "FetchType": "fetch",
    "PickupType": "pickup",
    "RoomVisit": "roomvisit",
    "SimpleExploreHouse": "roomvisit",
}
_CATEGORY_BY_LEMMA = {
    "straight_chair": "chair",
    "houseplant": "plant",
    "television_receiver": "tv",
    "ashcan": "garbage_can",
    "atomizer": "spray_bottle",
}


class _ChoresRecord(BaseModel):
    task_type: str
    house_index: int = Field(ge=0)
    natural_language_spec: str
    agent_starting_position: tuple[FiniteFloat, FiniteFloat, FiniteFloat]
    agent_y_rotation: FiniteFloat
    expert_length: int | None = None
    synsets: list[str] = []
    broad_synset_to_object_ids: dict[str, list[str]] = {}


def from_unity_pose(x: float, z: float, yaw: float, pitch: float = 0.0) -> Pose:
    """Converts a pose from Unity's left-handed coordinates, by mirroring x and the direction of rotation.

    Args:
        x: Position along Unity's x axis, in meters.
        z: Position along Unity's z axis, in meters.
        yaw: Unity's rotation in degrees, which increases to the right.
        pitch: Camera pitch in radians, which is not converted.
    """
    return Pose(-x, z, math.remainder(-math.radians(yaw), math.tau), pitch)


def format_house_name(index: int) -> str:
    """Returns the scene name of the house at the zero-based line `index` of a house file."""
    return f"house-{index}"


def is_chores_record(value: object) -> bool:
    """Returns whether a JSON value has the keys that identify a CHORES episode."""
    return isinstance(value, Mapping) and "task_type" in value and "house_index" in value


def _get_goal_category(fields: _ChoresRecord, source_location: str) -> str:
    if not (fields.synsets and fields.broad_synset_to_object_ids.get(fields.synsets[0])):
        raise InputError(f"{source_location} lists no target in synsets and broad_synset_to_object_ids.")
    lemma = fields.synsets[0].rsplit(".", 2)[0]
    return _CATEGORY_BY_LEMMA.get(lemma, lemma)


def _parse_episode(index: int, record: JsonRecord) -> Episode:
    check_record_size(record)
    fields = validate_record(_ChoresRecord, record)
    if fields.task_type not in TASKS:
        raise UnknownNameError(f"task_type in {record.source_location}:", fields.task_type, TASKS)
    task = TASKS[fields.task_type]
    goal = "" if task == "roomvisit" else _get_goal_category(fields, record.source_location)
    x, _, z = fields.agent_starting_position
    start = from_unity_pose(x, z, fields.agent_y_rotation, STRETCH.camera_pitch)
    # The benchmark's task sampler receives the record, so every field is preserved.
    details = {"chores": record.value | fields.model_dump(mode="json", exclude_unset=True)}
    scene = format_house_name(fields.house_index)
    return Episode(f"{task}-{index:03}", scene, goal, fields.natural_language_spec, start, index, task, details)


def parse_chores_episodes(records: Iterable[JsonRecord]) -> list[Episode]:
    """Converts CHORES records to episodes.

    Args:
        records: The records in file order. They have no id, so the index is used, as for CHORES's `sub_house_id`.

    Raises:
        InputError: If a record is invalid, has an unknown task type, or lists no target.
    """
    return [_parse_episode(index, record) for index, record in enumerate(records)]
