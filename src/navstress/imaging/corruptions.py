"""Sensor corruptions: RobustNav's seven visual corruptions, with its severities, and two depth corruptions.

RobustNav's sizes are in pixels at a frame width of 400. Here they scale with the frame, to cover the same angle.

At severities 1 to 5:

- `defocus-blur`: A disk kernel of radius 3, 4, 6, 8 or 10 pixels.
- `motion-blur`: A linear blur with sigma 3, 5, 8, 12 or 15 pixels. Each frame has a new angle within 45° of horizontal.
- `low-lighting`: Subtracts 0.1 to 0.5 from the HSV value channel.
- `speckle-noise`: Multiplies each channel by 1 plus Gaussian noise with sigma 0.15, 0.2, 0.35, 0.45 or 0.6.
- `spatter`: Water at 1 to 3, and mud at 4 and 5. It stays fixed on the lens, whereas RobustNav resamples it in every
  frame. The drop shading is not RobustNav's.
- `depth-noise`: Multiplies depth by 1 plus Gaussian noise with sigma 1, 2, 4, 7 or 10%.
- `depth-dropout`: Sets 5, 10, 20, 35 or 50% of each frame to 0, in small random squares.

Without a severity:

- `camera-crack`: Pale lines that radiate from a point of impact. The pattern is not RobustNav's.
- `lower-fov`: Halves the horizontal field of view. Unlike in RobustNav, the frame is cropped and enlarged, so it also
  loses detail. Depth and labels get the same crop, but the success criterion uses the full field of view.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw
lazy from scipy import fft, ndimage

from navstress.core.records import Corruption
from navstress.core.robot import Robot
from navstress.core.seeding import create_rng
from navstress.imaging.noise import sample_normal

_REFERENCE_WIDTH = 400
DEFOCUS_PARAMETERS = ((3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5))
"""For each severity, the disk kernel's radius and the sigma that smooths its edge."""
MOTION_BLUR_PARAMETERS = ((10, 3), (15, 5), (15, 8), (15, 12), (20, 15))
"""For each severity, ImageMagick's radius and sigma: a one-sided Gaussian, truncated at twice the radius."""
DARKENING = (0.1, 0.2, 0.3, 0.4, 0.5)
SPECKLE = (0.15, 0.2, 0.35, 0.45, 0.6)
SPATTER_PARAMETERS = (
    (0.65, 0.3, 4, 0.69),
    (0.65, 0.3, 3, 0.68),
    (0.65, 0.3, 2, 0.68),
    (0.65, 0.3, 1, 0.65),
    (0.67, 0.4, 1, 0.65),
)
"""For each severity, a noise field's mean and standard deviation, its blur sigma, and the threshold for a drop."""
_WATER_STRENGTHS = (0.6, 0.6, 0.5)
_WATER_COLOR = (175, 238, 238)
_MUD_COLOR = (63, 42, 20)
DEPTH_NOISE = (0.01, 0.02, 0.04, 0.07, 0.1)
DEPTH_DROPOUT = (0.05, 0.1, 0.2, 0.35, 0.5)
_PIXEL_ALIGNED_SENSORS = ("depth", "depth_arm", "classes", "semantic")
"""Sensors on a color camera's pixel grid, which must undergo the same geometric transformations."""

_Shape = tuple[int, int]
_KernelFactory = Callable[..., np.ndarray]
"""Returns a kernel's taps as 3 x N: row offsets and column offsets at `_REFERENCE_WIDTH`, and weights."""
_OverlayFactory = Callable[[_Shape, int, int], tuple[np.ndarray, np.ndarray]]
"""Maps (shape, severity_index, lens_seed) to an H x W x 3 transmittance and an H x W x 3 added color."""


class _CorruptionContext(NamedTuple):
    """The parameters of one corruption on one frame.

    Attributes:
        severity_index: The severity minus 1.
        lens_seed: Seeds the effects that are constant during an episode.
        rng: Samples the effects that change in each frame.
        field_of_view: The horizontal field of view, in radians.
    """

    severity_index: int
    lens_seed: int
    rng: np.random.Generator
    field_of_view: float


_Filter = Callable[[np.ndarray, _CorruptionContext], np.ndarray]


def _round_to_uint8(values: np.ndarray) -> np.ndarray:
    return (values.clip(0, 255) + np.float32(0.5)).astype(np.uint8)


@lru_cache(maxsize=256)
def _compute_kernel_spectrum(
    make_kernel: _KernelFactory, shape: _Shape, *arguments: int
) -> tuple[np.ndarray, list[_Shape]]:
    """Returns a kernel's real FFT, and the (before, after) padding that a frame of `shape` needs on each axis."""
    *reference_offsets, weights = make_kernel(*arguments)
    pixel_offsets = [np.rint(offsets * shape[1] / _REFERENCE_WIDTH).astype(int) for offsets in reference_offsets]
    padded_shape, padding = [], []
    for length, offsets in zip(shape, pixel_offsets, strict=True):
        padded_length = fft.next_fast_len(length + int(np.ptp(offsets)), real=True)
        padded_shape.append(padded_length)
        padding.append((offsets.max(), padded_length - length - offsets.max()))
    kernel = np.zeros(padded_shape, np.float32)
    np.add.at(kernel, tuple(pixel_offsets), weights / weights.sum())
    return fft.rfft2(kernel), padding


def _convolve_image(rgb: np.ndarray, make_kernel: _KernelFactory, *arguments: int) -> np.ndarray:
    height, width, _ = rgb.shape
    spectrum, padding = _compute_kernel_spectrum(make_kernel, (height, width), *arguments)
    (top, _), (left, _) = padding

    def convolve_channel(channel: np.ndarray) -> np.ndarray:
        convolved = fft.irfft2(fft.rfft2(channel.astype(np.float32)) * spectrum, channel.shape, overwrite_x=True)
        return _round_to_uint8(convolved[top : top + height, left : left + width])

    # One channel at a time: with all three at once, allocating memory pages takes as long as the transforms.
    channels = np.pad(rgb.transpose(2, 0, 1), [(0, 0), *padding], "edge")
    return np.stack([convolve_channel(channel) for channel in channels], axis=-1)


def _make_disk_kernel(severity_index: int) -> np.ndarray:
    """Uses four taps per pixel on each axis, so that the disk stays round in a wider frame."""
    radius, sigma = DEFOCUS_PARAMETERS[severity_index]
    offsets = np.arange(-radius - 1, radius + 1, 0.25) + 0.125
    rows, columns = np.meshgrid(offsets, offsets, indexing="ij")
    weights = ndimage.gaussian_filter((np.hypot(rows, columns) <= radius).astype(float), 4 * sigma)
    return np.stack([rows, columns, weights]).reshape(3, -1)


def _make_motion_kernel(severity_index: int, angle_degrees: int) -> np.ndarray:
    radius, sigma = MOTION_BLUR_PARAMETERS[severity_index]
    distances = np.arange(0, 2 * radius, 0.25)
    angle = math.radians(angle_degrees)
    weights = np.exp(-((distances / sigma) ** 2) / 2)
    return np.stack([distances * math.sin(angle), distances * math.cos(angle), weights])


def _apply_defocus_blur(rgb: np.ndarray, context: _CorruptionContext) -> np.ndarray:
    return _convolve_image(rgb, _make_disk_kernel, context.severity_index)


def _apply_motion_blur(rgb: np.ndarray, context: _CorruptionContext) -> np.ndarray:
    angle_degrees = int(context.rng.integers(-45, 46))
    return _convolve_image(rgb, _make_motion_kernel, context.severity_index, angle_degrees)


def _apply_low_lighting(rgb: np.ndarray, context: _CorruptionContext) -> np.ndarray:
    """Subtracts a constant from the HSV value, which scales all three channels by the same factor."""
    scales = np.maximum(1 - 255 * DARKENING[context.severity_index] / np.arange(256).clip(1), 0).astype(np.float32)
    hsv_values = np.maximum(np.maximum(rgb[..., 0], rgb[..., 1]), rgb[..., 2])
    return _round_to_uint8(rgb * scales[hsv_values].repeat(3).reshape(rgb.shape))


def _apply_speckle_noise(rgb: np.ndarray, context: _CorruptionContext) -> np.ndarray:
    return _round_to_uint8(rgb * (1 + SPECKLE[context.severity_index] * sample_normal(context.rng, rgb.shape)))


def _resize_layer(layer: np.ndarray, shape: _Shape) -> np.ndarray:
    """Resizes a single-channel layer to `shape`, and repeats it for three channels."""
    image = Image.fromarray(layer.astype(np.float32)).resize(shape[::-1], Image.Resampling.BILINEAR)
    return np.array(image)[..., None].repeat(3, axis=-1)


def _make_spatter_overlay(shape: _Shape, severity_index: int, lens_seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Renders water at low severities, which adds more light toward a drop's center, and otherwise opaque mud."""
    mean, std, sigma, threshold = SPATTER_PARAMETERS[severity_index]
    noise = create_rng(lens_seed).normal(mean, std, (_REFERENCE_WIDTH * shape[0] // shape[1], _REFERENCE_WIDTH))
    drop_mask = ndimage.gaussian_filter(noise, sigma) > threshold
    if severity_index < len(_WATER_STRENGTHS):
        edge_distances = np.minimum(ndimage.distance_transform_edt(drop_mask) / sigma, 1)
        highlight = _resize_layer(edge_distances * _WATER_STRENGTHS[severity_index], shape)
        return np.ones_like(highlight), highlight * np.array(_WATER_COLOR, np.float32)
    opacity = ndimage.gaussian_filter(drop_mask.astype(float), 1.5)
    opacity = _resize_layer(opacity * (opacity >= 0.8), shape)
    return 1 - opacity, opacity * np.array(_MUD_COLOR, np.float32)


def _make_crack_overlay(shape: _Shape, severity_index: int, lens_seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Renders bright, jagged radial lines from an impact point, joined by concentric rings."""
    rng = create_rng(lens_seed)
    size = (_REFERENCE_WIDTH, _REFERENCE_WIDTH * shape[0] // shape[1])
    image = Image.new("L", size)
    canvas = ImageDraw.Draw(image)
    radii = np.append(0, np.geomspace(10, _REFERENCE_WIDTH, 9))[:, None]
    angles = rng.uniform(0, math.tau) + np.linspace(0, math.tau, 12, endpoint=False) + rng.normal(0, 0.08, (10, 12))
    points = rng.uniform(0.2, 0.8, 2) * size + np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=-1)
    for polyline in (*points.swapaxes(0, 1), *points[1:5]):
        canvas.line(polyline.ravel().tolist(), fill=220, width=2)
    opacity = _resize_layer(np.array(image) / 255, shape)
    return 1 - opacity, 235 * opacity


@lru_cache(maxsize=256)  # two overlays on two cameras, at a batch size of 64
def _get_cached_overlay(
    make_overlay: _OverlayFactory, shape: _Shape, severity_index: int, lens_seed: int
) -> tuple[np.ndarray, np.ndarray]:
    return make_overlay(shape, severity_index, lens_seed)


def _make_overlay_filter(make_overlay: _OverlayFactory) -> _Filter:
    def apply_overlay(rgb: np.ndarray, context: _CorruptionContext) -> np.ndarray:
        transmittance, added_color = _get_cached_overlay(
            make_overlay, rgb.shape[:2], context.severity_index, context.lens_seed
        )
        return _round_to_uint8(rgb * transmittance + added_color)

    return apply_overlay


def _compute_crop_fraction(field_of_view: float) -> float:
    """Returns the fraction of a frame's width that spans half of `field_of_view`: tan(fov / 4) / tan(fov / 2)."""
    return math.tan(field_of_view / 4) / math.tan(field_of_view / 2)


def _zoom_nearest(image: np.ndarray, field_of_view: float) -> np.ndarray:
    """Crops depth or labels like `_apply_lower_fov`, without interpolating across object edges."""
    fraction = _compute_crop_fraction(field_of_view)
    rows, columns = ((size / 2 + (np.arange(size) + 0.5 - size / 2) * fraction).astype(int) for size in image.shape[:2])
    return image[np.ix_(rows, columns)]


def _apply_lower_fov(rgb: np.ndarray, context: _CorruptionContext) -> np.ndarray:
    """Crops the frame to the central half of its field of view, and resizes it to the original resolution."""
    fraction = _compute_crop_fraction(context.field_of_view)
    size = rgb.shape[1::-1]
    left, top = (length * (1 - fraction) / 2 for length in size)
    right, bottom = (length * (1 + fraction) / 2 for length in size)
    return np.array(Image.fromarray(rgb).resize(size, Image.Resampling.BILINEAR, (left, top, right, bottom)))


def _apply_depth_noise(depth: np.ndarray, context: _CorruptionContext) -> np.ndarray:
    return depth * np.maximum(1 + DEPTH_NOISE[context.severity_index] * sample_normal(context.rng, depth.shape), 0)


def _apply_depth_dropout(depth: np.ndarray, context: _CorruptionContext) -> np.ndarray:
    """Sets random square blocks, 1/50 of the frame's width, to 0, the value for a missing measurement."""
    rows, columns = (np.arange(length) * 50 // depth.shape[1] for length in depth.shape)
    is_valid = context.rng.random((rows[-1] + 1, columns[-1] + 1)) >= DEPTH_DROPOUT[context.severity_index]
    return np.where(is_valid[rows][:, columns], depth, np.float32(0))


SENSOR_CORRUPTIONS: dict[str, tuple[str, _Filter]] = {
    "lower-fov": ("rgb", _apply_lower_fov),
    "low-lighting": ("rgb", _apply_low_lighting),
    "defocus-blur": ("rgb", _apply_defocus_blur),
    "motion-blur": ("rgb", _apply_motion_blur),
    "spatter": ("rgb", _make_overlay_filter(_make_spatter_overlay)),
    "camera-crack": ("rgb", _make_overlay_filter(_make_crack_overlay)),
    "speckle-noise": ("rgb", _apply_speckle_noise),
    "depth-noise": ("depth", _apply_depth_noise),
    "depth-dropout": ("depth", _apply_depth_dropout),
}
"""Maps each corruption's name to its sensor type and its filter, in the order of application."""


def apply_corruptions(
    observation: Mapping[str, Any], corruptions: Sequence[Corruption], noise_seed: int, robot: Robot
) -> dict[str, Any]:
    """Returns a copy of an observation with sensor corruptions applied.

    Args:
        observation: Maps sensor names to readings. It is not modified.
        corruptions: The corruptions to apply. Each camera derives a separate lens seed from a corruption's seed.
        noise_seed: Seeds the effects that change in each frame.
        robot: Provides the field of view.
    """
    result = dict(observation)
    corruptions_by_name = {corruption.name: corruption for corruption in corruptions}
    if "lower-fov" in corruptions_by_name:
        for sensor in result.keys() & _PIXEL_ALIGNED_SENSORS:
            result[sensor] = _zoom_nearest(result[sensor], robot.horizontal_fov)
    for name, (sensor_type, apply_filter) in SENSOR_CORRUPTIONS.items():
        corruption = corruptions_by_name.get(name)
        if corruption is None:
            continue
        for camera_index, sensor in enumerate((sensor_type, f"{sensor_type}_arm")):
            if sensor in result:
                rng = create_rng(noise_seed, name, sensor)
                lens_seed = corruption.seed + camera_index
                context = _CorruptionContext(corruption.severity - 1, lens_seed, rng, robot.horizontal_fov)
                result[sensor] = apply_filter(result[sensor], context)
    return result
