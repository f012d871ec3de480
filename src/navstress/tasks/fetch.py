"""The CHORES Fetch task: find a small object, pick it up, and call `stop` while holding it."""

import math
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, TypeAdapter, ValidationError

from navstress.core.errors import InputError, UnknownNameError
from navstress.core.records import Episode
from navstress.core.robot import SMALL_OBJECTS
from navstress.tasks.chores import MIN_PATH_LENGTH
from navstress.tasks.objectnav import NavigableScene, sample_start_poses
from navstress.utils.validation import format_validation_error

MAX_OBJECTS = 100
_MIN_OBJECT_SPACING = 0.45
_MIN_GRASP_POSITIONS = 20
_SECOND_TARGET_PROBABILITY = 0.4
"""Fraction of the original CHORES Fetch episodes that have more than one target."""

_NOUN_PHRASES = {
    "apple": ("an apple",),
    "alarm_clock": ("an alarm clock", "a clock"),
    "spray_bottle": ("a spray bottle", "an atomizer"),
    "basketball": ("a basketball",),
    "laptop": ("a laptop", "a laptop computer"),
}
_NAVIGATION_PHRASES = ("Find", "Go to", "Locate", "Navigate to", "Search for")
_PICKUP_PHRASES = (
    "pick it up",
    "grab it",
    "pick up that {}",
    "grab that {}",
    "take that {}",
    "hold that {}",
    "grasp that {}",
)
_Meters = Annotated[float, Field(ge=-1e4, le=1e4)]


class SmallObject(BaseModel):
    """Entry of an episode's `details["objects"]`.

    Attributes:
        kind: Object category.
        position: (x, y, z) of the object's base, in meters.
        heading: Rotation about Y, in radians.
        variant: Seed of the object's appearance.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    kind: str
    position: tuple[_Meters, _Meters, _Meters]
    heading: FiniteFloat = 0.0
    variant: int = 0


_OBJECTS_ADAPTER = TypeAdapter[list[SmallObject]](Annotated[list[SmallObject], Field(max_length=MAX_OBJECTS)])


def parse_small_objects(episode: Episode) -> list[SmallObject]:
    """Returns the validated `details["objects"]` of `episode`.

    Raises:
        InputError: If an entry is malformed or has an unknown `kind`.
    """
    try:
        objects = _OBJECTS_ADAPTER.validate_python(episode.details.get("objects", ()))
    except ValidationError as validation_error:
        problem = format_validation_error(validation_error.errors()[0], "details.objects")
        raise InputError(f"Episode {episode.id} has a bad {problem}") from None
    for item in objects:
        if item.kind not in SMALL_OBJECTS:
            raise UnknownNameError(f"kind of small object in episode {episode.id}:", item.kind, SMALL_OBJECTS)
    return objects


def _sample_object(
    scene: NavigableScene, kind: str, others: list[SmallObject], rng: np.random.Generator
) -> SmallObject | None:
    """Samples a reachable pose away from `others`, roughly facing the positions from which it can be grasped."""
    surfaces = scene.get_support_surfaces(kind)
    for _ in range(12 if surfaces else 0):
        x, y, z = rng.choice(surfaces[int(rng.integers(len(surfaces)))]).round(3).tolist()
        if all(math.dist((x, y, z), other.position) >= _MIN_OBJECT_SPACING for other in others):
            grasp_positions = scene.get_grasp_positions((x, y, z))
            if len(grasp_positions) >= _MIN_GRASP_POSITIONS:
                heading = math.atan2(*(grasp_positions.mean(axis=0) - (x, z))) + rng.uniform(-0.6, 0.6)
                variant = int(rng.integers(2**31))
                return SmallObject(kind=kind, position=(x, y, z), heading=round(heading, 3), variant=variant)
    return None


def sample_objects(scene: NavigableScene, target_kind: str, rng: np.random.Generator) -> list[SmallObject]:
    """Samples one object of each kind that fits in `scene`, and sometimes a second one of `target_kind`."""
    objects: list[SmallObject] = []
    other_kinds = [kind for kind in SMALL_OBJECTS if kind != target_kind]
    if rng.random() < _SECOND_TARGET_PROBABILITY:
        other_kinds.append(target_kind)
    for kind in [target_kind, *rng.permutation(other_kinds).tolist()]:
        small_object = _sample_object(scene, kind, objects, rng)
        if small_object:
            objects.append(small_object)
    return objects


def sample_episode(
    episode_id: str, scene: NavigableScene, goal: str, hide_goal: bool, rng: np.random.Generator
) -> Episode | None:
    """Samples a Fetch episode, or returns None if sampling fails.

    The start is at least `MIN_PATH_LENGTH` from a grasp position if `hide_goal` is true, and at least 0.5 m otherwise.
    """
    objects = sample_objects(scene, goal, rng)
    targets = tuple(item.position for item in objects if item.kind == goal)
    for start in sample_start_poses(scene, rng) if targets else ():
        if scene.get_distance_to_grasp(targets, start) >= (MIN_PATH_LENGTH if hide_goal else 0.5):
            noun_phrase = str(rng.choice(_NOUN_PHRASES[goal]))
            navigation_phrase = rng.choice(_NAVIGATION_PHRASES)
            _, noun = noun_phrase.split(" ", 1)
            pickup_phrase = str(rng.choice(_PICKUP_PHRASES)).format(noun)
            instruction = f"{navigation_phrase} {noun_phrase} and {pickup_phrase}."
            details = {"objects": [item.model_dump(mode="json") for item in objects]}
            return Episode(episode_id, scene.name, goal, instruction, start, task="fetch", details=details)
    return None
