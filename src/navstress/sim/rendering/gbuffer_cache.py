"""Caches G-buffers, so that rollouts that differ only in light level or noise share the work at equal poses."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from cachetools import LRUCache

from navstress.core.records import LUMINANCE_WEIGHTS, LampSetting, RenderRequest
from navstress.core.robot import Resolution, Robot
from navstress.imaging.auto_exposure import compute_metered_luminance
from navstress.imaging.sensor_model import SensorModel
from navstress.sim.rendering.renderer import FrameBatch, GBuffer, Renderer, needs_linear_frame, pack_camera_rows

METERING_RESOLUTION = Resolution(16, 12)
"""The resolution of the frame that auto-exposure meters."""
_BYTES_PER_PIXEL = 32
_MIN_USEFUL_CAPACITY = 256
"""In a smaller cache, entries would be evicted before another rollout could reuse them."""


class RenderableScene(Protocol):
    """A scene with a renderer, such as a `SceneInstance`. Its `name` identifies it in the cache."""

    name: str

    @property
    def renderer(self) -> Renderer:
        """The scene's renderer."""


class FrameRequest(NamedTuple):
    """A render request together with its scene and per-lamp settings."""

    stage: RenderableScene
    lamps: tuple[LampSetting, ...]
    render_request: RenderRequest


def _group_into_batches(requests: Sequence[FrameRequest]) -> list[list[int]]:
    """Groups the indices of `requests` into batches that one renderer call can process."""
    batches = defaultdict(list)
    for index, (stage, lamps, shot) in enumerate(requests):
        batches[stage, lamps, shot.wallpaper is None].append(index)
    return list(batches.values())


class GBufferCache:
    """Renders frames through a least-recently-used cache of G-buffers. Caching never changes a frame.

    Frames with daylight or specular surfaces are not cached.

    Args:
        robot: Gives the camera's height and field of view.
        size: The resolution of the frames.
        camera: The sensor model.
        capacity_bytes: The maximum total size of the cached G-buffers.
    """

    def __init__(self, robot: Robot, size: Resolution, camera: SensorModel, capacity_bytes: float) -> None:
        self._robot, self._size, self._camera = robot, size, camera
        capacity = int(capacity_bytes / _BYTES_PER_PIXEL / size.width / size.height)
        self._cache: LRUCache[Hashable, GBuffer] = LRUCache(capacity)

    def render_frames(self, requests: Sequence[FrameRequest]) -> list[FrameBatch]:
        """Returns a batch of one frame per request. Do not modify its depth or instance array, which may be cached."""
        if self._cache.maxsize < _MIN_USEFUL_CAPACITY:
            return self._render_uncached(requests)
        is_linear = [needs_linear_frame(request.render_request) for request in requests]
        linear_frames = iter(self._render_uncached(list(itertools.compress(requests, is_linear))))
        cached_frames = iter(self._render_cached(list(itertools.compress(requests, map(operator.not_, is_linear)))))
        return [next(linear_frames if flag else cached_frames) for flag in is_linear]

    def _render_cached(self, requests: Sequence[FrameRequest]) -> list[FrameBatch]:
        if not requests:
            return []
        gbuffers, images = self._get_gbuffers(requests)
        reused = [index for index in range(len(requests)) if index not in images]
        for batch in _group_into_batches([requests[index] for index in reused]):
            indices = [reused[slot] for slot in batch]
            captured = requests[indices[0]].stage.renderer.capture_gbuffers(
                [gbuffers[index] for index in indices],
                [requests[index].render_request for index in indices],
                self._size,
                self._camera,
            )
            images.update(zip(indices, captured, strict=True))
        return [
            FrameBatch(images[index][None], gbuffer.depth[None], gbuffer.instance[None])
            for index, gbuffer in enumerate(gbuffers)
        ]

    def measure_brightness(self, requests: Sequence[FrameRequest]) -> list[float]:
        """Returns `compute_metered_luminance` of each frame, as a fraction of the sensor's white level."""
        gbuffers = iter(
            self._get_gbuffers([item for item in requests if not needs_linear_frame(item.render_request)])[0]
        )
        fractions = []
        for stage, lamps, request in requests:
            if needs_linear_frame(request):
                (frame,) = stage.renderer.render_linear([request], self._robot, self._size, lamps)
                luminances = LUMINANCE_WEIGHTS @ frame.luminance.reshape(3, -1)
            else:
                ambient, lamp_light = LUMINANCE_WEIGHTS @ next(gbuffers).luminances.reshape(2, 3, -1)
                luminances = ambient + request.level * lamp_light
            fractions.append(compute_metered_luminance(luminances) / self._camera.white_luminance)
        return fractions

    def _render_uncached(self, requests: Sequence[FrameRequest]) -> list[FrameBatch]:
        frames_by_index: dict[int, FrameBatch] = {}
        for batch in _group_into_batches(requests):
            stage, lamps, _ = requests[batch[0]]
            render_requests = [requests[index].render_request for index in batch]
            frames = stage.renderer.render(render_requests, self._robot, self._size, self._camera, lamps)
            frames_by_index |= {
                index: FrameBatch(*(layer[slot, None] for layer in frames)) for slot, index in enumerate(batch)
            }
        return [frames_by_index[index] for index in range(len(requests))]

    def _get_gbuffers(self, requests: Sequence[FrameRequest]) -> tuple[list[GBuffer], dict[int, np.ndarray]]:
        """Returns the G-buffer of each request, and the color frames, by request index, that rendering also gave."""
        camera_rows = pack_camera_rows([request.render_request for request in requests], self._robot)
        keys = [
            (stage.name, lamps, shot.wallpaper, camera_row.tobytes())
            for (stage, lamps, shot), camera_row in zip(requests, camera_rows, strict=True)
        ]
        # A batch can exceed the capacity, so its G-buffers are collected outside the cache.
        gbuffers = {key: self._cache[key] for key in keys if key in self._cache}
        missing = list({key: index for index, key in enumerate(keys) if key not in gbuffers}.values())
        images = {}
        for batch in _group_into_batches([requests[index] for index in missing]):
            indices = [missing[slot] for slot in batch]
            stage, lamps, _ = requests[indices[0]]
            render_requests = [requests[index].render_request for index in indices]
            rendered = stage.renderer.render_gbuffers(render_requests, self._robot, self._size, self._camera, lamps)
            for index, (image, gbuffer) in zip(indices, rendered, strict=True):
                images[index], gbuffers[keys[index]] = image, gbuffer
        if self._cache.maxsize:
            self._cache.update((keys[index], gbuffers[keys[index]]) for index in missing)
        return [gbuffers[key] for key in keys], images
