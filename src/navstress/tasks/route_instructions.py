"""Generates `route` episodes, whose instructions name turns, rooms and landmarks as those of Room-to-Room do."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from navstress.core.records import Episode
from navstress.tasks import objectnav, route
from navstress.tasks.objectnav import NavigableScene
from navstress.tasks.route_directions import Advance, Climb, Direction, Pass, RoomChange, Stop, Turn
from navstress.tasks.route_landmarks import LANDMARK_NOUNS, get_side
from navstress.tasks.route_stairs import describe_route

_MAX_CANDIDATES = 12
# Each entry is the largest angle in degrees, and the templates for turns up to it.
_TURN_TEMPLATES = (
    (60, ("bear {side}", "veer {side}", "turn slightly {side}", "make a slight {side}")),
    (120, ("turn {side}", "turn to the {side}", "take a {side}", "make a {side}")),
    (150, ("turn sharply {side}", "make a sharp {side}", "take a hard {side}")),
    (180, ("turn around", "turn all the way around")),
)
_TOWARD_TEMPLATES = ("{turn} toward the {noun}", "{turn} to face the {noun}", "{turn} and head for the {noun}")
_FORWARD_PHRASES = ("walk forward", "go straight", "head straight")
_PASS_TEMPLATES = (
    "walk past the {noun} on your {side}",
    "go past the {noun} on your {side}",
    "pass the {noun} on the {side}",
    "walk by the {noun} to your {side}",
    "head past the {noun} to your {side}",
    "go by the {noun}, keeping it on your {side}",
)
_PASS_BETWEEN_TEMPLATES = (
    "walk between the {noun} on your {side} and the {opposite_noun} on your {opposite_side}",
    "pass between the {noun} on the {side} and the {opposite_noun} on the {opposite_side}",
    "go between the {noun} to your {side} and the {opposite_noun} to your {opposite_side}",
)
_DOORWAY_TEMPLATES = (
    "go through {doorway} into {destination}",
    "walk through {doorway} into {destination}",
    "take {doorway} into {destination}",
    "use {doorway} to enter {destination}",
)
_EXIT_TEMPLATES = (
    "leave the {source} through {doorway} to enter {destination}",
    "exit the {source} by {doorway} into {destination}",
)
_OPEN_ROOM_TEMPLATES = ("walk into {destination}", "enter {destination}", "continue into {destination}")
_CLIMB_TEMPLATES = (
    "go {direction} the {structure}",
    "walk {direction} the {structure}",
    "take the {structure} {direction}",
)
_STOP_TEMPLATES = (
    "stop in front of {target}",
    "walk up to {target} and stop",
    "wait by {target}",
    "stop when you reach {target}",
    "go to {target} and wait there",
)
_SIDE_STOP_TEMPLATES = (
    "stop next to {target} on your {side}",
    "wait beside {target} on your {side}",
    "stop when you reach {target} on the {side}",
)


class _InstructionWriter:
    """Chooses the wording of one instruction. It uses one noun per category, and avoids repeating a template."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        self._used_options: set[str] = set()
        self._nouns = {category: nouns[rng.integers(len(nouns))] for category, nouns in LANDMARK_NOUNS.items()}
        self._door_noun = self._choose_option(("doorway", "door"))

    def _choose_option(self, options: Sequence[str]) -> str:
        unused_options = [option for option in options if option not in self._used_options] or options
        option = unused_options[int(self._rng.integers(len(unused_options)))]
        self._used_options.add(option)
        return option

    def _format_turn(self, turn: Turn) -> str:
        templates = next(templates for limit, templates in _TURN_TEMPLATES if abs(turn.angle) <= math.radians(limit))
        phrase = self._choose_option(templates).format(side=get_side(turn.angle))
        if turn.category is None:
            return phrase
        return self._choose_option(_TOWARD_TEMPLATES).format(turn=phrase, noun=self._nouns[turn.category])

    def _format_pass(self, step: Pass) -> str:
        template = self._choose_option(_PASS_BETWEEN_TEMPLATES if step.opposite_category else _PASS_TEMPLATES)
        return template.format(
            noun=self._nouns[step.category],
            side=step.side,
            opposite_noun=self._nouns.get(step.opposite_category or ""),
            opposite_side="right" if step.side == "left" else "left",
        )

    def _format_room_change(self, step: RoomChange, has_named_source: bool) -> str:
        destination = f"{'another' if step.destination == step.source else 'the'} {step.destination}"
        if not step.has_doorway:
            return self._choose_option(_OPEN_ROOM_TEMPLATES).format(destination=destination)
        if step.side:
            doorway = f"the {self._door_noun} on your {step.side}"
        elif step.choice:
            doorway = f"the {step.choice}-hand {self._door_noun}"
        else:
            doorway = f"the {self._door_noun}{self._choose_option((' ahead', ' in front of you', ''))}"
        template = self._choose_option(_DOORWAY_TEMPLATES + (() if has_named_source else _EXIT_TEMPLATES))
        return template.format(doorway=doorway, source=step.source, destination=destination)

    def _format_stop(self, step: Stop) -> str:
        qualifier = self._choose_option(("nearest ", "first ", "closest ")) if step.is_one_of_several else ""
        template = self._choose_option(_SIDE_STOP_TEMPLATES if step.side else _STOP_TEMPLATES)
        return template.format(target=f"the {qualifier}{self._nouns[step.category]}", side=step.side)

    def _format_clause(self, previous: Direction | None, step: Direction) -> str:
        match step:
            case Advance():
                return self._choose_option(_FORWARD_PHRASES)
            case Turn():
                return self._format_turn(step)
            case Pass():
                return self._format_pass(step)
            case RoomChange():
                return self._format_room_change(step, isinstance(previous, RoomChange))
            case Climb():
                return self._choose_option(_CLIMB_TEMPLATES).format(**step._asdict())
            case Stop():
                return self._format_stop(step)

    def _join_clauses(self, clauses: Sequence[str]) -> str:
        has_conjunction = any(" and " in clause or "," in clause for clause in clauses)
        conjunctions = (", then ",) if has_conjunction else (" and ", " and ", ", then ")
        sentence = conjunctions[self._rng.integers(len(conjunctions))].join(clauses)
        return f"{sentence[0].upper()}{sentence[1:]}."

    def format_instruction(self, steps: Sequence[Direction]) -> str:
        clauses = [self._format_clause(*pair) for pair in zip([None, *steps], steps, strict=False)]
        sentences = []
        while clauses:
            clause_count = 1 if self._rng.random() < 0.2 else 2
            sentences.append(self._join_clauses(clauses[:clause_count]))
            del clauses[:clause_count]
        return " ".join(sentences)


def sample_episode(
    episode_id: str, scene: NavigableScene, goal: str, hide_goal: bool, rng: np.random.Generator
) -> Episode | None:
    """Samples a route to the nearest object of a category. Starts are resampled until the directions have no defect.

    Args:
        episode_id: ID of the episode.
        scene: Scene to sample in.
        goal: Goal category.
        hide_goal: Whether the goal must be out of view at the start.
        rng: Generator for the start pose and the wording.

    Returns:
        The candidate with the fewest defects, or None if no candidate can be described.
    """
    candidates = []
    for _ in range(_MAX_CANDIDATES):
        episode = objectnav.sample_episode(episode_id, scene, goal, hide_goal, rng)
        if episode is None:
            break
        described = describe_route(scene, goal, episode.start)
        if described:
            candidates.append((*described, episode))
            if not described.directions.defect_count:
                break
    if not candidates:
        return None
    directions, points, episode = min(candidates, key=lambda candidate: candidate[0].defect_count)
    waypoints = np.round(points, 3)[:, ::2].tolist()
    details = {"goal_point": waypoints[-1], "radius": route.DEFAULT_SUCCESS_RADIUS, "reference_path": waypoints}
    if any(y for _, y, _ in points):
        heights = [round(y + scene.floor_height, 3) for _, y, _ in points]
        details |= {"goal_height": heights[-1], "reference_heights": heights}
    instruction = _InstructionWriter(rng).format_instruction(directions.steps)
    return replace(episode, instruction=instruction, task="route", details=details)
