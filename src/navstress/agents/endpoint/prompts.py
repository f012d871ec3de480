"""Builds the chat messages of one step from a template and the frames so far.

A template's variables are `instruction`, `frame`, `history`, `actions`, `step_m`, `turn_deg`, `previous_actions` and
`previous_replies`. `{{ frame }}` and `{{ history }}` insert images, and `history` is a list.
"""

import base64
import io
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2
import jinja2.meta
import jinja2.sandbox
import numpy as np
from PIL import Image

from navstress.core.errors import InputError, UnknownNameError

type Messages = list[dict[str, Any]]
type HistorySelector = Callable[[int, int], Sequence[int]]
"""Maps the number of earlier frames, and the most to send, to the indices of those to send."""

DEFAULT_PROMPT = """\
You control a wheeled robot in a home, and see through its camera.
{% if history %}Earlier views, oldest first:{{ history }}{% endif %}
The current view:{{ frame }}
Your task: {{ instruction }}
{% if previous_actions %}Your last actions: {{ previous_actions[-8:] | join(", ") }}.{% endif %}
"forward" moves {{ step_m }} m. "left" and "right" turn {{ turn_deg }} degrees. "stop" ends the task, so use it only \
when you have arrived.
What is the next action? Answer with one of: {{ actions | join(", ") }}."""
TEMPLATE_VARIABLES = (
    "instruction",
    "frame",
    "history",
    "actions",
    "step_m",
    "turn_deg",
    "previous_actions",
    "previous_replies",
)
_JPEG_QUALITY = 90
_SEPARATOR = "\0"
"""Encloses the index of an image in a rendered template."""


def select_recent_frames(frame_count: int, max_count: int) -> range:
    """Returns the indices of the last `max_count` of `frame_count` frames."""
    return range(max(0, frame_count - max_count), frame_count)


def select_uniform_frames(frame_count: int, max_count: int) -> list[int]:
    """Returns the indices of up to `max_count` of `frame_count` frames, evenly spaced and starting with the first."""
    count = min(frame_count, max_count)
    return [index * frame_count // count for index in range(count)]


HISTORY_SELECTORS: dict[str, HistorySelector] = {"recent": select_recent_frames, "uniform": select_uniform_frames}


def encode_frame(rgb: np.ndarray, image_format: str) -> dict[str, Any]:
    """Returns a message's content part for `rgb`, in the `image_format` "jpeg" or "png"."""
    buffer = io.BytesIO()
    Image.fromarray(rgb).save(buffer, image_format, quality=_JPEG_QUALITY)
    url = f"data:image/{image_format};base64,{base64.b64encode(buffer.getbuffer()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


class _ImageMarkers(list[str]):
    """The markers of several images. A template may index them, loop over them, or insert them all."""

    def __str__(self) -> str:
        return "".join(self)

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return _ImageMarkers(item) if isinstance(index, slice) else item


class PromptTemplate:
    """A Jinja template for the user's message. `{{ history }}` and `{{ frame }}` insert images.

    Args:
        source: The template. Images that it does not insert precede its text.

    Raises:
        InputError: If it is malformed, or has no variable, an unknown one, or one in single braces.
    """

    def __init__(self, source: str) -> None:
        source = source.replace(_SEPARATOR, "")
        environment = jinja2.sandbox.SandboxedEnvironment(undefined=jinja2.StrictUndefined)
        try:
            self._variables = jinja2.meta.find_undeclared_variables(environment.parse(source))
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"agent.prompt is not a Jinja template: {error} (line {error.lineno}).") from error
        for name in sorted(self._variables - set(TEMPLATE_VARIABLES)):
            raise UnknownNameError("variable in agent.prompt:", name, TEMPLATE_VARIABLES)
        if not self._variables:
            raise InputError(
                f"agent.prompt is neither a file nor a template with a variable such as {{{{ instruction }}}}: "
                f"{source[:200]!r}."
            )
        for name in re.findall(rf"(?<!{{){{({'|'.join(TEMPLATE_VARIABLES)})}}(?!}})", source):
            raise InputError(f"agent.prompt has {{{name}}}, which is sent as text. Write {{{{ {name} }}}}.")

    def __call__(self, context: Mapping[str, Any]) -> Messages:
        """Returns one user message. `context` has the `TEMPLATE_VARIABLES`, with content parts for the images."""
        images = [*context["history"], context["frame"]]
        *history_markers, frame_marker = (f"{_SEPARATOR}{index}{_SEPARATOR}" for index in range(len(images)))
        markers = {"history": _ImageMarkers(history_markers), "frame": frame_marker}
        variables = {name: _remove_separators(value) for name, value in context.items()} | markers
        prefix = "".join(str(marker) for name, marker in markers.items() if name not in self._variables)
        pieces = (prefix + self._template.render(variables)).split(_SEPARATOR)
        content = [
            images[int(piece)] if index % 2 else {"type": "text", "text": piece}
            for index, piece in enumerate(pieces)
            if piece.strip()
        ]
        return [{"role": "user", "content": content}]


def _remove_separators(value: Any) -> Any:
    """A reply or an instruction may contain the separator."""
    if isinstance(value, list):
        return list(map(_remove_separators, value))
    return value.replace(_SEPARATOR, "") if isinstance(value, str) else value
