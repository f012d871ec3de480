"""Parses habitat-lab's episode files: ObjectNav v1 and v2, HM3D-OVON, PointNav, and VLN-CE's R2R and RxR.

Habitat and navstress use the same axes. Heights are those of the scene's file, and are stored in `Episode.details`.

- A split's file, such as `val/val.json.gz`, loads `val/content/*.json.gz`. Any of these files may be decompressed.
- An ObjectNav episode's id is its scene and its habitat-lab index, such as `TEEsavR23oF-3`. `tv_monitor` becomes `tv`.
- In HM3D-OVON, the objects of an episode's `children_object_categories` are goals too.
- Results store a hash of the goal view points instead of the points, so a replay needs the file.
- A PointNav file also serves `imagenav`, with each goal image at a seeded random heading.
- All three languages of an RxR file are run.
- VLN-CE's test splits, which have no goals, are rejected. So are InstanceImageNav, SemExp's Gibson ObjectNav,
  GOAT-Bench, LanguageNav, EQA and rearrangement files.
"""

import functools
import glob
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, FailFast, Field, field_validator

from navstress.core.errors import InputError
from navstress.core.records import Episode, Pose, Vector
from navstress.core.seeding import compute_hash, create_rng
from navstress.tasks import pointnav, route
from navstress.tasks.datasets.json_reader import (
    MAX_EPISODES,
    MAX_PATH_POINTS,
    MAX_RECORD_CHARACTERS,
    JsonRecord,
    Meters,
    check_episode_count,
    check_path_length,
    read_json_records,
    validate_record,
)
from navstress.tasks.objectnav import format_with_article

_CATEGORY_NAMES = {"tv_monitor": "tv"}
_SCENES_PREFIX = "data/scene_datasets/"
_VLN_SUCCESS_RADIUS = 3.0
_GOALS_HASH_LENGTH = 12
_UNSUPPORTED_FORMATS = {
    "goal_image_id": "an InstanceImageNav file. The task imagenav reads PointNav files",
    "floor_id": "SemExp's Gibson ObjectNav, whose goals are in a pickled semantic map and not in the file",
    "tasks": "a GOAT-Bench file, whose episodes have several goals in sequence",
    "object_instance_id": "a LanguageNav file, whose goals are descriptions of single objects",
    "question": "an Embodied Question Answering (EQA) file",
    "rigid_objs": "a rearrangement file, whose episodes move objects",
}
"""Formats that resemble ObjectNav or PointNav, by an episode key that only they have."""
_goal_source_files: dict[tuple[str, str], Path] = {}
"""Source file of each goal list, by key and hash. A path stored in the episode would tie a run to one machine."""

_Position = tuple[Meters, Meters, Meters]
_Path = Annotated[list[_Position], Field(max_length=MAX_PATH_POINTS, fail_fast=True)]
# Without FailFast, pydantic would build an error for each of millions of invalid items.
_JsonObjects = Annotated[list[dict[str, Any]], FailFast()]


class _Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, str_max_length=MAX_RECORD_CHARACTERS)


class _BaseEpisode(_Record):
    scene_id: str
    scene_dataset_config: str = "default"
    start_position: _Position
    start_rotation: tuple[float, float, float, float]

    @property
    def scene(self) -> str:
        return PurePosixPath(self.scene_id).name.split(".")[0]

    @property
    def pose(self) -> Pose:
        """The start pose. The quaternion is (x, y, z, w), and the identity faces -Z."""
        x, y, z, w = self.start_rotation
        heading = math.atan2(-2 * (x * z + w * y), x * x + y * y - z * z - w * w)
        return Pose(self.start_position[0], self.start_position[2], heading)

    @property
    def details(self) -> dict[str, Any]:
        scene_file, dataset = (
            PurePosixPath(name).as_posix().removeprefix(_SCENES_PREFIX)
            for name in (self.scene_id, self.scene_dataset_config)
        )
        details = {"scene_file": scene_file, "start_height": self.start_position[1]}
        if dataset != "default":
            details["scene_dataset"] = dataset
        return details


class _Location(_Record):
    position: _Position
    radius: float | None = Field(None, gt=0)


class _Instruction(_Record):
    instruction_text: str


class _VlnEpisode(_BaseEpisode):
    episode_id: str
    instruction: _Instruction
    goals: Annotated[list[_Location], FailFast()] | None = None
    reference_path: _Path | None = None


class _PointNavEpisode(_BaseEpisode):
    goals: Annotated[list[_Location], Field(min_length=1, fail_fast=True)]


class _GroundTruthPath(_Record):
    locations: _Path


class _ObjectNavEpisode(_BaseEpisode):
    object_category: str | None = None
    children_object_categories: Annotated[list[str], FailFast()] | None = None
    goals: _JsonObjects = []


class _ViewPoint(_Record):
    agent_state: _Location


class _GoalHeader(_Record):
    object_id: int
    position: _Position

    @field_validator("object_id", mode="before")
    @classmethod
    def _strip_category(cls, value: object) -> object:
        """HM3D-OVON prefixes the id with the category, as in `coffee table_301`."""
        return value.rpartition("_")[2] if isinstance(value, str) else value


class _GoalRecord(_GoalHeader):
    view_points: Annotated[list[_ViewPoint], FailFast()]


class _Dataset(_Record):
    episodes: _JsonObjects
    goals_by_category: dict[str, _JsonObjects] = {}
    category_to_task_category_id: dict[str, int] = {}


class ObjectGoal(NamedTuple):
    """A goal object of an ObjectNav episode.

    Attributes:
        instance: Habitat's object id.
        position: Center of the object, as (x, y, z) in meters.
        view_points: (N, 3) floor positions from which the object is visible, in meters.
    """

    instance: int
    position: Vector
    view_points: np.ndarray


def is_habitat_dataset(value: Any) -> bool:
    """Returns whether a JSON value is the top-level object of a Habitat dataset."""
    return isinstance(value, dict) and "episodes" in value


def _read_document(path: Path) -> dict[str, Any]:
    records = read_json_records(path)
    if len(records) != 1 or not isinstance(records[0].value, dict):
        raise InputError(f"{path} is not a Habitat dataset file: it must contain exactly one JSON object.")
    return records[0].value


def _validate_dataset(path: Path, document: dict[str, Any]) -> _Dataset:
    """Checks the collections' lengths first, because validation copies their items."""
    for name in _Dataset.model_fields:
        collection = document.get(name)
        if isinstance(collection, list | dict) and len(collection) > MAX_EPISODES:
            raise InputError(f"{path} has more than {MAX_EPISODES:,} entries in {name}, which is the limit.")
    return validate_record(_Dataset, JsonRecord(str(path), document))


def _read_dataset(path: Path) -> _Dataset:
    return _validate_dataset(path, _read_document(path))


def _find_json_files(directory: Path, stem_pattern: str) -> list[Path]:
    """Returns the matching `.json` and `.json.gz` files. As in Habitat, the gzipped file wins if both exist."""
    paths_by_name = {
        path.name.removesuffix(".gz"): path
        for suffix in (".json", ".json.gz")
        for path in directory.glob(stem_pattern + suffix)
    }
    return sorted(paths_by_name.values())


def _iterate_records(path: Path, dataset: _Dataset) -> Iterator[JsonRecord]:
    return (JsonRecord(f"{path}, episode {index}", episode) for index, episode in enumerate(dataset.episodes))


def _validate_objectnav_records(path: Path, dataset: _Dataset) -> Iterator[tuple[_ObjectNavEpisode, str, str]]:
    """Yields each episode with its category and its key in `dataset.goals_by_category`.

    The oldest files list the goals in each episode, and those goals are added to `goals_by_category`.
    """
    for record in _iterate_records(path, dataset):
        fields = validate_record(_ObjectNavEpisode, record)
        category = fields.object_category
        if not category and fields.goals:
            category = fields.goals[0].get("object_category")
        if not category:
            raise InputError(
                f"{record.source_location} has no object_category or instruction, so it is not ObjectNav or VLN-CE."
            )
        goals_key = f"{PurePosixPath(fields.scene_id).name}_{category}"
        if not dataset.goals_by_category.setdefault(goals_key, fields.goals):
            raise InputError(f"{record.source_location} has no goals: goals_by_category lacks {goals_key}.")
        yield fields, str(category), goals_key


def _collect_goals(dataset: _Dataset, fields: _ObjectNavEpisode, goals_key: str) -> list[dict[str, Any]]:
    """Returns the goals of an episode. As in HM3D-OVON, those of its subcategories count if the scene has any."""
    scene_file = PurePosixPath(fields.scene_id).name
    keys = dict.fromkeys([goals_key, *(f"{scene_file}_{name}" for name in fields.children_object_categories or ())])
    return [goal for key in keys for goal in dataset.goals_by_category.get(key, ())]


def _hash_goals(goals: list[dict[str, Any]]) -> str:
    return compute_hash(goals)[:_GOALS_HASH_LENGTH]


def _parse_objectnav_episodes(path: Path, dataset: _Dataset) -> Iterator[Episode]:
    """Yields episodes that hold only the key and hash of their goals, because view points take megabytes."""
    absolute_path = path.absolute()
    goal_hashes: dict[str, str] = {}
    for index, (fields, category, goals_key) in enumerate(_validate_objectnav_records(path, dataset)):
        if goals_key not in goal_hashes:
            goal_values = _collect_goals(dataset, fields, goals_key)
            for value in goal_values:
                validate_record(_GoalHeader, JsonRecord(f"{path}, {goals_key}", value))
            goal_hashes[goals_key] = _hash_goals(goal_values)
        _goal_source_files[goals_key, goal_hashes[goals_key]] = absolute_path
        details = fields.details | {"goals": [goals_key, goal_hashes[goals_key]]}
        if category in dataset.category_to_task_category_id:
            details["objectgoal"] = dataset.category_to_task_category_id[category]
        goal = _CATEGORY_NAMES.get(category, category)
        instruction = f"Find {format_with_article('TV' if goal == 'tv' else goal)}."
        # The file's ids are not unique, so the index replaces them, as in habitat-lab.
        yield Episode(f"{fields.scene}-{index}", fields.scene, goal, instruction, fields.pose, details=details)


@functools.lru_cache(maxsize=16)
def _read_goals(goals_key: str, goals_hash: str) -> tuple[ObjectGoal, ...]:
    path = _goal_source_files.get((goals_key, goals_hash))
    if path is None:
        raise InputError(f"The episode file lacks the goals of {goals_key} that this episode was read with.")
    dataset = _read_dataset(path)
    matches = (fields for fields, _, key in _validate_objectnav_records(path, dataset) if key == goals_key)
    goal_values = next((_collect_goals(dataset, fields, goals_key) for fields in matches), [])
    if _hash_goals(goal_values) != goals_hash:
        raise InputError(f"The goals in {path} have changed since its episodes were read.")
    objects = [validate_record(_GoalRecord, JsonRecord(f"{path}, {goals_key}", value)) for value in goal_values]
    return tuple(
        ObjectGoal(item.object_id, item.position, np.array([view.agent_state.position for view in item.view_points]))
        for item in objects
        if item.view_points
    )


def load_goals(episode: Episode) -> tuple[ObjectGoal, ...]:
    """Returns the goal objects that have at least one view point.

    Args:
        episode: An ObjectNav episode whose Habitat dataset file this process has read.

    Raises:
        InputError: If the episode has no view points, or its goals have changed since the file was read.
    """
    if "goals" not in episode.details:
        raise InputError(f"Episode {episode.id} has no view points. ObjectNav in Habitat needs a Habitat dataset file.")
    goals = _read_goals(*episode.details["goals"])
    if not goals:
        raise InputError(f"No {episode.goal} of {episode.scene} has a view point.")
    return goals


def _parse_vln_episodes(path: Path, dataset: _Dataset) -> Iterator[Episode]:
    """Yields route episodes. As in VLN-CE, the sibling `_gt` file overrides `reference_path` as the nDTW reference."""
    stem = glob.escape(path.name.partition(".json")[0])
    ground_truth_file = next(iter(_find_json_files(path.parent, f"{stem}_gt")), None)
    ground_truth = _read_document(ground_truth_file) if ground_truth_file else {}
    episode_ids = set()
    for record in _iterate_records(path, dataset):
        fields = validate_record(_VlnEpisode, record)
        episode_id = fields.episode_id
        if episode_id in episode_ids:  # Each duplicate would copy the same path from the `_gt` file.
            raise InputError(f"{path} has more than one episode with the id {episode_id!r}.")
        episode_ids.add(episode_id)
        if not fields.goals:
            raise InputError(f"{record.source_location} has no goal. VLN-CE withholds the goals of its test splits.")
        points = fields.reference_path or []
        if ground_truth_file:
            if episode_id not in ground_truth:
                raise InputError(f"{ground_truth_file} lacks episode {episode_id}. Is it from another dataset version?")
            path_record = JsonRecord(f"{ground_truth_file}, episode {episode_id}", ground_truth[episode_id])
            points = validate_record(_GroundTruthPath, path_record).locations
        x, y, z = fields.goals[0].position
        radius = fields.goals[0].radius or _VLN_SUCCESS_RADIUS
        details = fields.details | {"goal_point": [x, z], "goal_height": y, "radius": radius}
        if points:
            rounded_points = np.round(points, 4)
            reference_path = rounded_points[:, ::2].tolist()
            details["reference_path"] = reference_path
            details["reference_heights"] = rounded_points[:, 1].tolist()
            check_path_length(route.compute_path_length(reference_path), record.source_location)
        instruction = fields.instruction.instruction_text.strip()
        yield Episode(
            episode_id, fields.scene, route.DEFAULT_GOAL, instruction, fields.pose, task="route", details=details
        )


def _parse_pointnav_episodes(path: Path, dataset: _Dataset, task: str) -> Iterator[Episode]:
    """As in habitat-lab, ImageNav uses the PointNav files, with a random heading for each goal image."""
    for index, record in enumerate(_iterate_records(path, dataset)):
        fields = validate_record(_PointNavEpisode, record)
        episode_id = f"{fields.scene}-{index}"
        x, y, z = fields.goals[0].position
        heading = create_rng("goal heading", episode_id).uniform(-math.pi, math.pi) if task == "imagenav" else None
        details = fields.details | pointnav.build_details(task, (x, z), heading) | {"goal_height": y}
        instruction = pointnav.INSTRUCTIONS[task]
        yield Episode(
            episode_id, fields.scene, route.DEFAULT_GOAL, instruction, fields.pose, task=task, details=details
        )


def _is_pointnav_record(record: dict[str, Any]) -> bool:
    match record:
        case {"goals": [{"position": _} as goal, *_]}:
            return not any("object_category" in fields for fields in (record, goal))
    return False


def _parse_dataset(path: Path, dataset: _Dataset, task: str | None) -> Iterator[Episode]:
    first_record = dataset.episodes[0] if dataset.episodes else {}
    for key, description in _UNSUPPORTED_FORMATS.items():
        if first_record.get(key) is not None and not dataset.goals_by_category:
            raise InputError(f"{path} is not supported: its episodes have {key}, so it is {description}.")
    if "instruction" in first_record:
        return _parse_vln_episodes(path, dataset)
    if _is_pointnav_record(first_record):
        return _parse_pointnav_episodes(path, dataset, "imagenav" if task == "imagenav" else "pointnav")
    return _parse_objectnav_episodes(path, dataset)


def parse_habitat_episodes(path: Path, document: Any, task: str | None = None) -> list[Episode]:
    """Converts a Habitat dataset to episodes.

    Args:
        path: The dataset file. If it lists no episodes, they are read from the sibling `content` directory.
        document: The parsed content of `path`.
        task: If it is `imagenav`, a PointNav file gives ImageNav episodes.

    Returns:
        The episodes, interleaved by scene so that any prefix covers many scenes.

    Raises:
        InputError: If a file is invalid or exceeds a limit, or there are no episodes.
    """
    episodes = list(_parse_dataset(path, _validate_dataset(path, document), task))
    if not episodes:
        for content_file in _find_json_files(path.parent / "content", "[!.]*"):
            episodes += _parse_dataset(content_file, _read_dataset(content_file), task)
            check_episode_count(len(episodes), path)
    if not episodes:
        raise InputError(f"{path} has no episodes, and there are none in a sibling directory named content.")
    episodes_by_scene = defaultdict(list)
    for episode in episodes:
        episodes_by_scene[episode.scene].append(episode)
    return [episode for group in itertools.zip_longest(*episodes_by_scene.values()) for episode in group if episode]
