"""Renders the frames and the data of the HTML report's players."""

import base64
import functools
import inspect
import io
import json
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from pydantic_core import to_json

from navstress.core.errors import NavstressError
from navstress.core.records import Rollout
from navstress.core.seeding import compute_hash
from navstress.core.storey_layout import StoreyLayout
from navstress.reports import episode_replay, formatting
from navstress.reports.episode_replay import EpisodeReplay, ReplaySource, RolloutFrames
from navstress.utils.cache import get_or_compute

_PROCEDURAL_WORLD = "homes"
_MAX_FRAMES = 64
_FOCUS_FRAMES_BEFORE, _FOCUS_FRAMES = 4, 16
_MAX_FRAME_WIDTH = 256
_MAX_STILL_WIDTH = 480
_MAX_TOP_DOWN_WIDTH = 1024
_MAX_WEBP_HEIGHT = 16383
_MAX_ROLLOUT_TEXT_LENGTH = 200_000
_SHORTENED_TEXT_LENGTH = 80

ReplayFunction = Callable[[Sequence[ReplaySource], Callable[[int], Collection[int]]], EpisodeReplay]
"""Renders the rollouts of one episode. The last argument maps a rollout's length to the steps to render."""


def make_data_url(image_subtype: str, data: bytes) -> str:
    """Returns a URL that contains the image file `data`, whose media type is `image/{image_subtype}`."""
    return f"data:image/{image_subtype};base64,{base64.b64encode(data).decode()}"


def _encode_webp_url(pixels: np.ndarray, max_width: int) -> str:
    image = Image.fromarray(pixels)
    image.thumbnail((max_width, _MAX_WEBP_HEIGHT))
    buffer = io.BytesIO()
    image.save(buffer, "webp", quality=80, method=2)
    return make_data_url("webp", buffer.getvalue())


def select_frame_steps(step_count: int, focus_step: int) -> list[int]:
    """Returns up to 64 of `step_count` steps: each of the 16 around `focus_step`, and evenly spaced others."""
    if step_count <= _MAX_FRAMES:
        return list(range(step_count))
    first_step = np.clip(focus_step - _FOCUS_FRAMES_BEFORE, 0, step_count - _FOCUS_FRAMES)
    spaced_steps = np.linspace(0, step_count - 1, _MAX_FRAMES - _FOCUS_FRAMES).round().astype(int)
    return np.union1d(spaced_steps, first_step + np.arange(_FOCUS_FRAMES)).tolist()


def limit_annotations(
    annotations: Mapping[int, Mapping[str, str | float]], focus_step: int
) -> dict[int, list[tuple[str, str | float]]]:
    """Returns each step's (name, value) pairs. Beyond a total length, the texts far from `focus_step` are shortened."""
    limited = {}
    total_length = 0
    for step in sorted(annotations, key=lambda step: abs(step - focus_step)):
        values = dict(annotations[step])
        for name, value in values.items():
            if isinstance(value, str):
                total_length += len(value)
                if total_length > _MAX_ROLLOUT_TEXT_LENGTH and len(value) > _SHORTENED_TEXT_LENGTH:
                    values[name] = f"[shortened] {value[-_SHORTENED_TEXT_LENGTH:]}"
        limited[step] = list(values.items())
    return limited


def _build_rollout_context(rollout_frames: RolloutFrames, layout: StoreyLayout, focus_step: int) -> dict[str, Any]:
    """Returns the template variables of one rollout in a player. `player.js` reads `script_data`."""
    rollout, frames = rollout_frames.rollout, rollout_frames.frames
    levels, light_labels = zip(*rollout_frames.list_lights(), strict=True)
    height_labels = rollout_frames.list_height_labels()
    polylines = layout.project_path([pose.position for pose in rollout.poses])
    return {
        "polylines": [" ".join(f"{x:.2f},{z:.2f}" for x, z in polyline) for polyline in polylines],
        "conditions": rollout_frames.description,
        "outcome": rollout_frames.outcome,
        "sprite_url": _encode_webp_url(np.vstack(list(frames.values())), _MAX_FRAME_WIDTH),
        "focus_url": _encode_webp_url(frames[min(focus_step, max(frames))], _MAX_STILL_WIDTH),
        "last_url": _encode_webp_url(frames[max(frames)], _MAX_STILL_WIDTH),
        "script_data": {
            "frameSteps": list(frames),
            "poses": np.round(
                [(*layout.project_position(pose.position), pose.heading) for pose in rollout.poses], 2
            ).tolist(),
            "heightLabels": height_labels if any(height_labels) else None,
            "levels": levels,
            "lightLabels": light_labels,
            "actions": rollout.actions,
            "annotations": limit_annotations(rollout.annotations, focus_step),
        },
    }


def _render_player(
    sources: Sequence[ReplaySource], rollouts: Sequence[Rollout], render_replay: ReplayFunction
) -> dict[str, Any]:
    """The player opens at the first action that differs between `rollouts`, or else at the last step."""
    divergence_step = rollouts[0].find_divergence_step(rollouts[-1]) if rollouts else None
    focus_step = divergence_step
    if focus_step is None:
        focus_step = max((rollout.steps + rollout.is_agent_error - 1 for rollout in rollouts), default=0)
    replay = render_replay(sources, functools.partial(select_frame_steps, focus_step=focus_step))
    height, width = next(iter(replay.rollouts[0].frames.values())).shape[:2]
    return {
        "top_down_url": _encode_webp_url(replay.top_down_view, _MAX_TOP_DOWN_WIDTH),
        "bounds": replay.bounds,
        "start": replay.layout.project_position(replay.rollouts[0].rollout.poses[0].position),
        "has_storeys": bool(replay.layout.boundaries),
        "rollouts": [
            _build_rollout_context(rollout_frames, replay.layout, focus_step) for rollout_frames in replay.rollouts
        ],
        "aspect_ratio": width / height,
        "focus_step": focus_step,
        "has_divergence": divergence_step is not None,
    }


@functools.cache
def _hash_source_code() -> str:
    return compute_hash([*map(inspect.getsource, (sys.modules[__name__], episode_replay, formatting))])


def _build_player(sources: Sequence[ReplaySource], render_replay: ReplayFunction) -> dict[str, Any]:
    """Caches the players of procedural scenes on disk, since every command that extends a run writes its report."""
    records = [source.row.agent_task for source in sources]
    rollouts = list(filter(None, (source.row.load_rollout(source.spec) for source in sources)))
    render_player = functools.partial(_render_player, sources, rollouts, render_replay)
    try:
        if any(record.identity["world"] != _PROCEDURAL_WORLD for record in records):
            return {"error": None, **render_player()}
        setups = [(record.identity, record.resolution, record.metadata.robot) for record in records]
        inputs = setups, [(source.spec, source.description) for source in sources], rollouts
        key = compute_hash(to_json(inputs).decode(), _hash_source_code())
        encoded_player = get_or_compute(f"{key}.player", lambda: json.dumps(render_player()).encode())
        return {"error": None, **json.loads(encoded_player)}
    except NavstressError as error:  # The rest of the report is useful even if the frames cannot be rendered.
        return {"error": str(error)}


def build_players(replays: Sequence[Sequence[ReplaySource]], render_replay: ReplayFunction) -> list[dict[str, Any]]:
    """Returns the template variables of one player for each of `replays`.

    Args:
        replays: The one or two rollouts of each player, which are of one episode.
        render_replay: Renders their frames. If it raises `NavstressError`, the player has its message.
    """
    # Rendering in scene order loads each scene once.
    render_order = sorted(range(len(replays)), key=lambda index: replays[index][0].spec.episode.scene)
    players = {index: _build_player(replays[index], render_replay) for index in render_order}
    return [players[index] for index in range(len(replays))]
