"""An agent that asks a model behind an OpenAI-compatible chat endpoint for each action."""

import copy
import math
import os
import re
from collections.abc import Callable
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, field_validator

from navstress.agents.endpoint.client import ChatClient, Completion
from navstress.agents.endpoint.prompts import DEFAULT_PROMPT, HISTORY_SELECTORS, Messages, PromptTemplate, encode_frame
from navstress.agents.endpoint.reply_parser import ReplyParser
from navstress.core.actions import parse_action
from navstress.core.contracts import Observation
from navstress.core.errors import InputError, NavstressError, UnknownNameError
from navstress.core.motion import DECIMALS
from navstress.core.records import STEP_LIMIT_ANNOTATION
from navstress.core.redaction import redact_text, register_secrets
from navstress.core.replies import MODEL_CALLS
from navstress.core.robot import HABITAT_2022, get_robot
from navstress.core.seeding import derive_seed
from navstress.utils.importing import import_object, resolve_file_path
from navstress.utils.settings import Settings
from navstress.utils.validation import validate_model

_OBJECT_SPEC = re.compile(r"(?:[^\n{}]+\.py|[\w.]+):\w+")
_MAX_SEED = 2**31
"""Some servers store the seed in a signed 32-bit integer."""


class UnparsableReplyError(NavstressError):
    """Too many replies in a row had no action. It is the agent's exception, and is never retried."""


class EndpointSettings(Settings):
    """The `agent.*` settings of `openai`.

    Attributes:
        base_url: The URL that precedes `/chat/completions`, and any query. It has no default.
        model: The model's name at that endpoint.
        api_key_env: The environment variable that holds the key, if the server needs one.
        concurrency: The most requests in progress at once. A run resumes with another value.
        timeout: The seconds that a request may take. A run resumes with another value.
        prompt: A Jinja template, a file that holds one, or `FILE.py:function` that maps a dict of its variables to
            messages.
        system: The text of a system message.
        history: The most earlier frames to send with the current one.
        history_selector: `recent`, `uniform`, or `FILE.py:function` that maps `(frame_count, history)` to indices.
        image_format: How frames are encoded. `png` is lossless.
        parser: `FILE.py:function` that maps a reply to an action, or to None if it is unparsable.
        fallback: The action after an unparsable reply.
        max_unparsable: The number of unparsable replies in a row that end a rollout with an exception.
        max_steps: The number of steps after which the agent stops without a request, or None for the task's limit.
        request: Further fields of each request, as `request.NAME`. By default it has `temperature=0`, `max_tokens=256`
            and a `seed`, each of which `false` omits.
    """

    base_url: str
    model: str = Field(min_length=1, coerce_numbers_to_str=True)
    api_key_env: str = "OPENAI_API_KEY"
    concurrency: int = Field(8, ge=1)
    timeout: float = Field(120, gt=0)
    prompt: str = DEFAULT_PROMPT
    system: str | None = None
    history: int = Field(2, ge=0)
    history_selector: str = "recent"
    image_format: Literal["jpeg", "png"] = "jpeg"
    parser: str | None = None
    fallback: str = "left"
    max_unparsable: int = Field(10, ge=1)
    max_steps: int | None = Field(None, ge=1)
    request: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("base_url")
    @classmethod
    def _validate_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("it must be an http:// or https:// URL with a host")
        if parts.path.rstrip("/").endswith("/chat/completions"):
            raise ValueError("it must end before /chat/completions")
        return url

    @field_validator("request")
    @classmethod
    def _validate_request(cls, fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if fields.keys() & {"model", "messages"} or fields.get("stream"):
            raise ValueError("it cannot set model, messages or stream")
        return fields


def _load_prompt(prompt: str) -> Callable[[dict[str, Any]], Messages]:
    if _OBJECT_SPEC.fullmatch(prompt):
        return import_object(prompt)
    path = resolve_file_path(prompt)
    try:
        return PromptTemplate(path.read_text(encoding="utf-8-sig") if path else prompt)
    except UnicodeDecodeError as error:
        raise InputError(f"agent.prompt: {path} must be saved as UTF-8: {error}.") from error


class OpenAIAgent:
    """Sends the instruction and the frames in one request for each action or chunk. The server keeps no state.

    Args:
        robot: The robot's name.
        **settings: The fields of `EndpointSettings`.

    Attributes:
        step_annotations: The last step's `reply`, and why it was unparsable if it was.
        step_usage: The last step's token counts, and whether its reply was unparsable.
    """

    name = "openai"
    sensors = ("rgb",)
    can_retry_act = True

    def __init__(self, robot: str = HABITAT_2022.name, **settings: Any) -> None:
        self._settings = options = validate_model(EndpointSettings, settings, "agent")
        self._robot = get_robot(robot)
        if options.fallback not in self._robot.actions:
            raise UnknownNameError("agent.fallback", options.fallback, self._robot.actions)
        selector = options.history_selector
        if selector not in HISTORY_SELECTORS and ":" not in selector:
            raise UnknownNameError("agent.history_selector", selector, [*HISTORY_SELECTORS, "FILE.py:function"])
        self._select_history = HISTORY_SELECTORS.get(selector) or import_object(selector)
        self._build_messages = _load_prompt(options.prompt)
        self._parse_reply = import_object(options.parser) if options.parser else ReplyParser(self._robot.actions)
        api_key = os.environ.get(options.api_key_env, "").strip()
        register_secrets(api_key, "api_key")
        if not (api_key.isascii() and api_key.isprintable()):
            raise InputError(f"The key in {options.api_key_env} must be one line of ASCII characters.")
        self._client = ChatClient(options.base_url, api_key or "none", options.timeout)
        self.robot = robot
        self.concurrent_rollouts = options.concurrency
        if not options.history:  # The frames within a chunk are then not rendered.
            self.observe = None  # type: ignore[assignment, method-assign]
        self.reset("", 0)

    def reset(self, instruction: str, seed: int) -> None:
        """Starts an episode with `instruction`. `seed` determines the `seed` of each request."""
        self._instruction = instruction
        self._seed = seed
        self._frames: tuple[dict[str, Any], ...] = ()
        self._replies: tuple[str, ...] = ()
        self._actions: tuple[str, ...] = ()
        self._unparsable_count = 0
        self.step_annotations: dict[str, str] = {}
        self.step_usage: dict[str, float] = {}

    def fork(self) -> OpenAIAgent:
        """Returns a copy that shares the client and the immutable history."""
        fork = copy.copy(self)
        fork.step_annotations, fork.step_usage = {}, {}
        return fork

    def observe(self, observation: Observation) -> None:
        """Adds an `observation` from within a chunk to the history."""
        self._frames += (encode_frame(observation["rgb"], self._settings.image_format),)

    def act(self, observation: Observation) -> Any:
        """Returns the model's action for `observation`, or the fallback. A failed request changes no state.

        Raises:
            EndpointError: If the request fails.
            UnparsableReplyError: After `max_unparsable` unparsable replies in a row.
        """
        if len(self._actions) >= (self._settings.max_steps or math.inf):
            self.step_annotations, self.step_usage = {STEP_LIMIT_ANNOTATION: "agent.max_steps"}, {MODEL_CALLS: 0}
            return "stop"
        frame = encode_frame(observation["rgb"], self._settings.image_format)
        self.step_usage = {MODEL_CALLS: 1}
        completion = self._client.request_completion(
            self._settings.model, self._create_messages(frame), self._create_request_fields()
        )
        self.step_annotations = {"reply": completion.text}
        self.step_usage |= completion.usage | {"unparsable_replies": 0}
        try:
            action, steps = self._extract_action(completion)
            self._unparsable_count = 0
        except InputError as error:
            self._record_unparsable_reply(completion.text, str(error))
            action = steps = (self._settings.fallback,)
        self._frames += (frame,) if self._settings.history else ()
        self._replies += (completion.text,)
        self._actions += steps
        return action

    def _create_messages(self, frame: dict[str, Any]) -> Messages:
        options, robot = self._settings, self._robot
        turn_deg = round(math.degrees(robot.turn), DECIMALS)
        context = {
            "instruction": self._instruction,
            "frame": frame,
            "history": [self._frames[index] for index in self._select_history(len(self._frames), options.history)],
            "actions": list(robot.actions),
            "step_m": robot.stride,
            "turn_deg": int(turn_deg) if turn_deg.is_integer() else turn_deg,
            "previous_actions": list(self._actions),
            "previous_replies": list(self._replies),
        }
        system_messages = [{"role": "system", "content": options.system}] if options.system else []
        return [*system_messages, *self._build_messages(context)]

    def _create_request_fields(self) -> dict[str, Any]:
        defaults = {
            "temperature": 0,
            "max_tokens": 256,
            "seed": derive_seed(self._seed, len(self._replies)) % _MAX_SEED,
        }
        fields = defaults | self._settings.request
        return {name: value for name, value in fields.items() if not (value is False and name in defaults)}

    def _extract_action(self, completion: Completion) -> tuple[Any, tuple[str, ...]]:
        """Returns the action and its steps, or raises `InputError` with the reason why there is none."""
        action = self._parse_reply(completion.text)
        if action is None:
            hint = " It ended at agent.request.max_tokens." if completion.is_truncated else ""
            raise InputError(f"The parser found no action.{hint}")
        return action, parse_action(action, self._robot)

    def _record_unparsable_reply(self, text: str, reason: str) -> None:
        self.step_annotations["unparsable"] = reason
        self.step_usage["unparsable_replies"] = 1
        self._unparsable_count += 1
        if self._unparsable_count >= self._settings.max_unparsable:
            raise UnparsableReplyError(
                f"{self._unparsable_count} replies in a row were unparsable (agent.max_unparsable). {reason} "
                f"The last: {redact_text(text)[:200]!r}"
            )
