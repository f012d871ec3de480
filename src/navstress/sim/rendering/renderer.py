"""Renders color, depth and instance frames of one scene."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import drjit as dr
import mitsuba as mi
import numpy as np

from navstress.core.camera_geometry import compute_image_x, compute_image_y
from navstress.core.records import LampSetting, Pose, RenderRequest
from navstress.core.robot import Resolution, Robot
from navstress.imaging.pinhole import compute_camera_axes
from navstress.imaging.sensor_model import SensorModel
from navstress.scenes.scene import Scene
from navstress.sim.rendering import backend, compiled_kernels, kernels, shading
from navstress.sim.rendering.light_mixer import LightMixer
from navstress.sim.rendering.linear_capture import capture_linear
from navstress.sim.rendering.linear_frame import LinearFrame
from navstress.sim.rendering.linear_renderer import pack_view, render_linear_frame
from navstress.sim.rendering.ray_casting import RayCaster, upload_concatenated, upload_floats, upload_indices
from navstress.sim.rendering.scene_tables import SceneTables
from navstress.sim.rendering.view_kernels import ViewRayCaster, rasterize_view

_DEFAULT_SENSOR = SensorModel()
_MAX_FACES_PER_PIXEL = 100
"""Rasterization takes time per visible triangle, so ray casting is faster for a tiny frame or a huge scene."""
_MIN_CUDA_PIXELS = 128 * 128
"""A call to the GPU has a fixed cost, and workers queue for it, so the CPU rasterizes smaller frames."""


class FrameBatch(NamedTuple):
    """A batch of N rendered frames.

    Attributes:
        rgb: N x H x W x 3 uint8 sRGB.
        depth: N x H x W distances along the optical axis in meters, or 0 where no surface is hit.
        instance: N x H x W indices into the scene's objects, or -1 where no surface is hit.
    """

    rgb: np.ndarray
    depth: np.ndarray
    instance: np.ndarray


class GBuffer(NamedTuple):
    """One frame before the light level and the sensor model are applied.

    Attributes:
        luminances: 6 x rays, with ambient RGB and then lamp RGB in cd/m², in tile order.
        depth: H x W, as in `FrameBatch`.
        instance: H x W, as in `FrameBatch`.
    """

    luminances: np.ndarray
    depth: np.ndarray
    instance: np.ndarray


def compute_ray_directions(pose: Pose, size: Resolution, focal_length: float) -> np.ndarray:
    """Returns the H x W x 3 unnormalized ray directions through the pixel centers. `focal_length` is in pixels."""
    width, height = size
    x, y = np.meshgrid(compute_image_x(np.arange(width), width), compute_image_y(np.arange(height), height))
    return np.stack([np.full_like(x, focal_length), x, y], axis=-1) @ compute_camera_axes(pose)


def pack_camera_rows(requests: Sequence[RenderRequest], robot: Robot) -> np.ndarray:
    """Returns N x 16 float32 rows of (forward, up, right x, right z, camera position, wall tile size, zeros)."""
    rows = []
    for request in requests:
        forward, (right_x, _, right_z), up = compute_camera_axes(request.pose).tolist()
        position = (request.pose.x, request.floor + robot.camera_height, request.pose.z)
        tile = request.wallpaper.tile if request.wallpaper else 0
        rows.append((*forward, *up, right_x, right_z, *position, tile, 0, 0, 0, 0))
    return np.array(rows, np.float32)


def needs_linear_frame(request: RenderRequest) -> bool:
    """Returns whether `request` has daylight or specular surfaces, which a `GBuffer` cannot represent."""
    return request.daylight is not None or request.surfaces is not None


def capture_linear_frame(frame: LinearFrame, request: RenderRequest, camera: SensorModel) -> np.ndarray:
    """Returns `frame` as H x W x 3 uint8 sRGB, at the noise of `request`. `camera` has its exposure applied."""
    return capture_linear(frame.luminance, camera, request.noise_seed)


def get_exposure_row(request: RenderRequest) -> tuple[float, ...]:
    """Returns the light level, noise scale, shutter and gain of `request`."""
    camera = _DEFAULT_SENSOR.apply_exposure(request.exposure)
    return float(request.level), float(request.noise_seed is not None), float(camera.shutter), float(camera.gain)


def _upload_exposures(requests: Sequence[RenderRequest]) -> kernels.ExposureBuffers:
    seeds = [request.noise_seed or 0 for request in requests]
    return upload_floats([get_exposure_row(request) for request in requests]), upload_indices(seeds)


def _get_sensor_constants(camera: SensorModel) -> tuple[float, float, float]:
    return float(camera.white_luminance), float(camera.full_well), float(camera.read_noise)


def _capture_frame(gbuffer: GBuffer, request: RenderRequest, size: Resolution, camera: SensorModel) -> np.ndarray:
    seed = int(request.noise_seed or 0) & 0xFFFFFFFF
    return compiled_kernels.capture_frame(
        gbuffer.luminances, get_exposure_row(request), seed, _get_sensor_constants(camera), *size
    )


def _map_frames[Result](function: Callable[[int], Result], frame_count: int) -> list[Result]:
    """Returns `function(index)` for each frame, using as many threads as Dr.Jit does."""
    thread_count = min(dr.thread_count(), frame_count)
    if thread_count <= 1:
        return [function(index) for index in range(frame_count)]
    with ThreadPoolExecutor(thread_count) as executor:
        return list(executor.map(function, range(frame_count)))


class Renderer:
    """Renders batches of frames of one scene. Within a batch, either all requests have a wall texture or none has.

    Args:
        scene: The scene to render.
        geometry: The ray caster for `scene.mesh`.
        mixer: Mixes the scene's baked lighting.
        min_cuda_pixels: The pixel count from which a CUDA backend renders frames.
    """

    def __init__(
        self, scene: Scene, geometry: RayCaster, mixer: LightMixer, min_cuda_pixels: int = _MIN_CUDA_PIXELS
    ) -> None:
        self._min_cuda_pixels = min_cuda_pixels
        self._ray_caster = geometry
        self._tables = SceneTables(scene, geometry, mixer)
        self._render_kernel = kernels.freeze_kernel(kernels.render)
        self._sensor_kernel = kernels.freeze_kernel(kernels.apply_sensor_model)
        self._shading_kernel = kernels.freeze_kernel(kernels.shade_pixels)
        self._view_ray_caster = ViewRayCaster()

    def _should_rasterize(self, size: Resolution) -> bool:
        """Returns whether to rasterize frames of `size`. It ignores the batch, which must not change a frame."""
        pixel_count = size.width * size.height
        if backend.initialize_backend() == "cuda" and pixel_count >= self._min_cuda_pixels:
            return False
        return len(self._ray_caster.mesh.faces) <= _MAX_FACES_PER_PIXEL * pixel_count

    def _build_kernel_inputs(
        self, requests: Sequence[RenderRequest], robot: Robot, size: Resolution, lamps: tuple[LampSetting, ...]
    ) -> kernels.KernelInputs:
        tables = self._tables
        wall_texels = [tables.get_wall_texels(request.wallpaper) for request in requests if request.wallpaper]
        return (
            self._ray_caster.scene,
            self._ray_caster.cull_normals,
            tables.get_device_buffers(tables.get_lighting(lamps, requests[0].daylight)),
            upload_floats(pack_camera_rows(requests, robot)),
            upload_indices(wall_texels) if wall_texels else None,
            (*size, robot.compute_focal_length(size.width)),
        )

    def render(
        self,
        requests: Sequence[RenderRequest],
        robot: Robot,
        size: Resolution,
        camera: SensorModel,
        lamps: tuple[LampSetting, ...] = (),
    ) -> FrameBatch:
        """Renders one frame per request.

        Args:
            requests: The pose, light level, noise seed, wall texture, exposure, daylight and surfaces of each frame.
            robot: Gives the camera's height and field of view.
            size: The resolution of the frames.
            camera: The sensor model.
            lamps: Per-lamp settings for the whole batch.

        Raises:
            InputError: If a wall texture is requested in a scene without walls, or daylight in one without windows.
            UnknownNameError: If `lamps` names a lamp that the scene does not have.
        """
        if any(map(needs_linear_frame, requests)):
            batches = [self._render_one(request, robot, size, camera, lamps) for request in requests]
            return FrameBatch(*map(np.concatenate, zip(*batches, strict=True)))
        if not self._should_rasterize(size):
            inputs = self._build_kernel_inputs(requests, robot, size, lamps)
            return self._cast_rays(inputs, requests, size, camera, keep_luminances=False)[0]
        rasterize = self._prepare_rasterization(requests, robot, size, lamps)
        shape = (len(requests), size.height, size.width)
        frames = FrameBatch(np.empty((*shape, 3), np.uint8), np.empty(shape, np.float32), np.empty(shape, np.int32))

        def render_frame(index: int) -> None:
            gbuffer = rasterize(index)
            frames.rgb[index] = _capture_frame(gbuffer, requests[index], size, camera)
            frames.depth[index], frames.instance[index] = gbuffer.depth, gbuffer.instance

        _map_frames(render_frame, len(requests))
        return frames

    def _render_one(
        self,
        request: RenderRequest,
        robot: Robot,
        size: Resolution,
        camera: SensorModel,
        lamps: tuple[LampSetting, ...],
    ) -> FrameBatch:
        if not needs_linear_frame(request):
            return self.render([request], robot, size, camera, lamps)
        (frame,) = self.render_linear([request], robot, size, lamps)
        rgb = capture_linear_frame(frame, request, camera.apply_exposure(request.exposure))
        return FrameBatch(rgb[None], frame.depth[None], frame.instance[None])

    def render_linear(
        self, requests: Sequence[RenderRequest], robot: Robot, size: Resolution, lamps: tuple[LampSetting, ...] = ()
    ) -> list[LinearFrame]:
        """Renders one frame per request, as for `render`, but without a sensor, and so without exposure or noise."""
        tables, should_rasterize = self._tables, self._should_rasterize(size)
        render_view = partial(rasterize_view, tables.tree) if should_rasterize else self._view_ray_caster.cast_view
        planes = tables.reflectors.planes
        view_renderers = [
            partial(
                render_view,
                tables,
                tables.get_lighting(lamps, request.daylight),
                tables.get_wall_texels(request.wallpaper),
            )
            for request in requests
        ]

        def render_frame(index: int) -> LinearFrame:
            view = pack_view(requests[index], robot, size)
            return render_linear_frame(view_renderers[index], view, size, planes if requests[index].surfaces else None)

        return (
            _map_frames(render_frame, len(requests)) if should_rasterize else [*map(render_frame, range(len(requests)))]
        )

    def render_gbuffers(
        self,
        requests: Sequence[RenderRequest],
        robot: Robot,
        size: Resolution,
        camera: SensorModel,
        lamps: tuple[LampSetting, ...],
    ) -> list[tuple[np.ndarray, GBuffer]]:
        """Returns the color frame and the G-buffer of each request, as for `render`. No two G-buffers share memory.

        No request may have daylight or surfaces.
        """
        if self._should_rasterize(size):
            gbuffers = _map_frames(self._prepare_rasterization(requests, robot, size, lamps), len(requests))
            return list(zip(self.capture_gbuffers(gbuffers, requests, size, camera), gbuffers, strict=True))
        inputs = self._build_kernel_inputs(requests, robot, size, lamps)
        frames, luminances = self._cast_rays(inputs, requests, size, camera, keep_luminances=True)
        rows = [channel.numpy().reshape(len(requests), -1) for channel in luminances]
        return [
            (rgb, GBuffer(np.array(channels), depth.copy(), instance.copy()))
            for rgb, depth, instance, *channels in zip(*frames, *rows, strict=True)
        ]

    def capture_gbuffers(
        self, gbuffers: Sequence[GBuffer], requests: Sequence[RenderRequest], size: Resolution, camera: SensorModel
    ) -> list[np.ndarray]:
        """Returns the color frame of each of `gbuffers`, at the light level, exposure and noise of its request."""
        if self._should_rasterize(size):
            return _map_frames(
                lambda index: _capture_frame(gbuffers[index], requests[index], size, camera), len(requests)
            )
        channels = zip(*(gbuffer.luminances for gbuffer in gbuffers), strict=True)
        pixels = self._sensor_kernel(
            [upload_concatenated(channel) for channel in channels],
            _upload_exposures(requests),
            tuple(size),
            kernels.get_ray_indices(len(requests), size),
            _get_sensor_constants(camera),
        )
        return list(kernels.download_frames(size, pixels)[0])

    def _prepare_rasterization(
        self, requests: Sequence[RenderRequest], robot: Robot, size: Resolution, lamps: tuple[LampSetting, ...]
    ) -> Callable[[int], GBuffer]:
        """Returns a thread-safe function that renders the G-buffer of the request at an index."""
        tree, tables = self._tables.tree, self._tables.get_host_buffers(self._tables.get_lighting(lamps, None))
        wall_texels = [self._tables.get_wall_texels(request.wallpaper) for request in requests]
        camera_rows, focal_length = pack_camera_rows(requests, robot), robot.compute_focal_length(size.width)

        def rasterize(index: int) -> GBuffer:
            luminances, depth, instance = compiled_kernels.shade_frame(
                tree, tables, camera_rows[index], wall_texels[index], *size, focal_length
            )
            return GBuffer(luminances, depth[: size.height, : size.width], instance[: size.height, : size.width])

        return rasterize

    def _cast_rays(
        self,
        inputs: kernels.KernelInputs,
        requests: Sequence[RenderRequest],
        size: Resolution,
        camera: SensorModel,
        keep_luminances: bool,
    ) -> tuple[FrameBatch, list[mi.Float]]:
        rgb, depth, instance, luminances = self._render_kernel(
            inputs,
            _upload_exposures(requests),
            kernels.get_ray_indices(len(requests), size),
            _get_sensor_constants(camera),
            keep_luminances,
        )
        return FrameBatch(*kernels.download_frames(size, rgb, depth, instance)), luminances

    def shade_pixels(
        self,
        request: RenderRequest,
        robot: Robot,
        size: Resolution,
        pixels: np.ndarray,
        lamps: tuple[LampSetting, ...] = (),
    ) -> list[np.ndarray]:
        """Returns the shading inputs of selected pixels of one frame.

        Args:
            request: The frame to shade.
            robot: Gives the camera's height and field of view.
            size: The resolution of the frame.
            pixels: P row-major pixel indices.
            lamps: Per-lamp settings.

        Returns:
            The albedo, light, noise and normal, each P x 3. The light excludes the direct sun.
        """
        # Two padding elements avoid the separate kernels that Dr.Jit compiles for arrays of length 0 or 1.
        pixel_indices = upload_indices(np.append(pixels, (0, 0)))
        outputs = self._shading_kernel(
            self._build_kernel_inputs([request], robot, size, lamps), _upload_exposures([request]), pixel_indices
        )
        return [output.numpy().T[:-2].copy() for output in outputs]

    def sample_albedo(self, points: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """Returns the linear RGB albedo at surface points, in the shape of `points`.

        Args:
            points: Positions of shape (..., 3). The albedo is 0 where there is no surface.
            normals: The surface normals at `points`.
        """
        intersection = self._ray_caster.intersect(points + 0.001 * normals, -normals)
        buffers = shading.SceneBuffers(*self._tables.get_device_buffers(self._tables.get_lighting((), None)))
        hit = kernels.convert_intersection(intersection)
        face = shading.read_face(buffers.faces, hit.face)
        albedo, *_ = shading.interpolate_surface(buffers, face, mi.UInt32(0), hit, mi.Float(0))
        return dr.select(intersection.is_valid(), mi.Vector3f(*albedo), 0).numpy().T.reshape(points.shape).copy()
