"""Converts a model's reply to an action, in the formats that navigation models use.

The parser is strict. Every word of the answer must be an action or a known filler word, so that "do not stop" or "the
chair is on the left" is unparsable instead of being executed.

It reads `MOVE_FORWARD`, `move forward 75 cm`, `left left stop`, arrows such as `↑↑←`, and JSON such as `{"action":
"left"}`. The answer may be the first or the last sentence, follow `Action:`, or be inside `<answer>`. It ignores
`<think>`. An echo of the options is unparsable.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

_REASONING = re.compile(r"^.*</think>|<think>.*", re.DOTALL)
_ANSWER_TAG = re.compile(r"<(answer|action)>(.*?)</\1>", re.DOTALL | re.IGNORECASE)
_LABEL = re.compile(
    r"\b(?:(previous|last|past|prior|available|possible|valid|allowed) )?(?:actions?|answer)\W{0,3}:(?:\W*\n)?([^\n]*)",
    re.IGNORECASE,
)
"""A label with the first group introduces a history or a list of options, and not the answer."""
_SENTENCE_END = re.compile(r"[.!](?:\s+|$)|\n")
_JUSTIFICATION = re.compile(
    r"\b(?:because|since|so that|in order to|towards?|to (?:reach|find|get|see|avoid|explore))\b.*"
)
_LIST_MARKER = re.compile(r"^\s*\d+[.)]\s", re.MULTILINE)
_MAX_REPLY_LENGTH = 20_000
"""A longer reply is read from its end."""
_MAX_JSON_ATTEMPTS = 200
"""It bounds the time for malformed text, and the depth of a parsed value."""

_ARROWS = {"↑": " forward ", "←": " left ", "→": " right ", "°": " degrees "}
_SYNONYMS = {
    "forward": r"forwards?|straight(?: ahead)?|ahead",
    "back": r"back(?:wards?)?",
    "stop": r"stop|done",
}
_METERS_PER_UNIT = {"mm|millimet(?:er|re)s?": 0.001, "cm|centimet(?:er|re)s?": 0.01, "m|met(?:er|re)s?": 1.0}
_DEGREE_UNIT = "deg|degrees?"
_FILLER_WORD = re.compile(
    r"the|next|actions?|is|are|i|we|robot|should|will|would|must|need|think|please|now|first|then|and|to|by"
    r"|move|go|walk|drive|continue|proceed|turn|rotate|assistant"
)
_METRIC_KEYS = ("forward_m", "turn_deg", "waypoints", "linear_mps", "angular_dps", "duration_s")
_AMOUNT_KEY = re.compile("dist|angle|degree|amount|steps|value|magnitude|meter|metre|repeat")
_DIRECTIONS = {
    "forward": (("forward_m", "linear_mps", "waypoints"), 1),
    "back": (("forward_m", "linear_mps"), -1),
    "left": (("turn_deg", "angular_dps"), 1),
    "right": (("turn_deg", "angular_dps"), -1),
}
"""The keys that may give the amount of a named action, and its sign."""


def _build_amount_pattern(name: str) -> str:
    units = "|".join([*_METERS_PER_UNIT, _DEGREE_UNIT])
    return rf"(?P<{name}>\d+(?:\.\d+)?|\.\d+) ?(?P<{name}_unit>{units})\b"


def _convert_amount(name: str, amount: float, unit: str) -> dict[str, float] | None:
    """Returns None if `unit` does not suit the action `name`."""
    if name in ("left", "right") and re.fullmatch(_DEGREE_UNIT, unit):
        return {"turn_deg": amount if name == "left" else -amount}
    for pattern, meters in _METERS_PER_UNIT.items():
        if name in ("forward", "back") and re.fullmatch(pattern, unit):
            return {"forward_m": amount * meters * (1 if name == "forward" else -1)}
    return None


class ReplyParser:
    """The default parser.

    Args:
        action_names: The robot's actions.
    """

    def __init__(self, action_names: Sequence[str]) -> None:
        self._action_names = list(action_names)
        names = sorted({*action_names, "back"}, key=len, reverse=True)
        self._patterns = {name: _SYNONYMS.get(name, name.replace("_", " ")) for name in names}
        self._token_pattern = re.compile(
            rf"(?:{_build_amount_pattern('before')} (?:to the )?)?\b(?P<name>{'|'.join(self._patterns.values())})\b"
            rf"(?(before)|(?: (?:by |for )?{_build_amount_pattern('after')})?)"
            r"|(?P<other>\w+|[?/|]|-(?=\.?\d))"
        )

    def __call__(self, reply: str) -> Any:
        """Returns what `act` may return for `reply`, or None if it has no unambiguous action."""
        text = _REASONING.sub("", reply)[-_MAX_REPLY_LENGTH:].strip()
        tagged_answers = _ANSWER_TAG.findall(text)
        if tagged_answers:
            text = tagged_answers[-1][1]
        actions = self._parse_answer(text)
        return None if actions == self._action_names else actions  # An echo of the prompt's options is no answer.

    def _parse_answer(self, text: str) -> list[Any] | None:
        """Of a JSON value and a labelled answer, the later one is the model's decision."""
        labels = [label for label in _LABEL.finditer(text) if not label[1]]
        labelled_actions = self._parse_text(labels[-1][2]) if labels else None
        for value, start, end in reversed(list(_iterate_json_values(text))):
            if labelled_actions and labels[-1].start() >= end:
                break
            is_in_prose = re.search(r"\w", text[end:]) and re.search(r"\w", _LABEL.sub("", text[:start]))
            if isinstance(value, list) and is_in_prose:
                continue
            actions = self._parse_json(value)
            if actions or (isinstance(value, dict) and "action" in value):
                return actions
        return labelled_actions if labels else self._parse_text(text)

    def _parse_text(self, text: str) -> list[Any] | None:
        return self._parse_phrases(text) or self._parse_sentences(text)

    def _parse_sentences(self, text: str) -> list[Any] | None:
        """The answer precedes or follows its explanation. If both ends are actions, they must agree."""
        sentences = [sentence for sentence in _SENTENCE_END.split(text) if re.search(r"\w", sentence)] or [""]
        first, last = self._parse_phrases(sentences[0]), self._parse_phrases(sentences[-1])
        return None if first and last and first != last else first or last

    def _parse_phrases(self, text: str) -> list[Any] | None:
        text = _LIST_MARKER.sub("", text).translate(str.maketrans(_ARROWS)).lower().replace("_", " ")
        text = re.sub(r"\b(move|turn)(?=forward|ahead|back|left|right)", r"\1 ", _JUSTIFICATION.sub("", text))
        text = re.sub(r"[ \t*`:=()]+", " ", text)
        actions: list[Any] = []
        for token in self._token_pattern.finditer(text):
            if token["other"]:
                if _FILLER_WORD.fullmatch(token["other"]):
                    continue
                return None
            name = next(name for name, pattern in self._patterns.items() if re.fullmatch(pattern, token["name"]))
            group = "before" if token["before"] else "after"
            actions.append(_convert_amount(name, float(token[group]), token[f"{group}_unit"]) if token[group] else name)
        return actions if actions and all(actions) else None

    def _parse_json(self, value: object, is_in_list: bool = False) -> list[Any] | None:
        if isinstance(value, str):
            return self._parse_phrases(value)
        if isinstance(value, list) and not is_in_list:
            items = [self._parse_json(item, is_in_list=True) for item in value]
            return [action for item in items for action in item or ()] if all(items) else None
        if not isinstance(value, dict):
            return None
        metric_action = _select_metric_values(value)
        named_actions = self._parse_json(value.get("action", value.get("actions")), is_in_list)
        if value.get("stop") is True or value.get("done") is True:
            return ["stop"] if named_actions in (None, ["stop"]) and not metric_action else None
        if metric_action:
            return [metric_action] if _matches_direction(named_actions, metric_action) else None
        # An amount under another name, as in {"action": "forward", "distance": 2}, has no known unit.
        if any(_AMOUNT_KEY.search(key) and value[key] for key in value):
            return None
        is_standing_still = not value.keys() & {"action", "actions"} and 0 in map(value.get, _METRIC_KEYS)
        return [{"forward_m": 0}] if is_standing_still else named_actions


def _select_metric_values(value: dict[str, Any]) -> dict[str, Any]:
    """Omits null and 0, with which structured output fills the keys that an action does not use."""
    values = {key: value[key] for key in _METRIC_KEYS if value.get(key)}
    return {} if values.keys() == {"duration_s"} else values


def _matches_direction(named_actions: list[Any] | None, metric_action: dict[str, Any]) -> bool:
    """Returns False for a contradiction such as {"action": "right", "turn_deg": 30}, where 30 is to the left."""
    if not named_actions:
        return True
    keys, sign = _DIRECTIONS.get(str(named_actions[0]), ((), 0))
    amounts = [metric_action[key] for key in keys if key in metric_action]
    is_consistent = any(not isinstance(amount, int | float) or amount * sign > 0 for amount in amounts)
    return len(named_actions) == 1 and is_consistent


def _iterate_json_values(text: str) -> Iterator[tuple[object, int, int]]:
    """Yields the outermost JSON objects and arrays in `text`, with their start and end indices."""
    decoder, end = json.JSONDecoder(), 0
    for match in list(re.finditer(r"[\[{]", text))[-_MAX_JSON_ATTEMPTS:]:
        if match.start() < end:
            continue
        try:
            value, end = decoder.raw_decode(text, match.start())
        except ValueError:
            if match[0] == "{" and text[match.end() :].lstrip().startswith('"'):
                return  # A value inside a truncated object is not the answer.
        else:
            yield value, match.start(), end
