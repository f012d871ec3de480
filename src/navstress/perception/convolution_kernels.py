"""Single-threaded float32 convolutions for the CPU, with the bias and ReLU fused.

Every output is computed by the same operations in the same order, so it does not depend on the size of the batch or on
the sample's index in it. Images are contiguous N x H x W x channels.

A 3 x 3 convolution of stride 1 can use Winograd's algorithm F(4 x 4, 3 x 3), which needs a quarter of the products. For
a 6 x 6 input tile d and a filter g, the 4 x 4 output tile is

    Y = A^T [(G g G^T) * (B^T d B)] A,

where * is the elementwise product. B^T, G and A^T evaluate and interpolate polynomials at 0, a, -a, b, -b and infinity.
"""

import math

import numba
import numpy as np
import torch
from torch.nn import functional

from navstress.utils import simd
from navstress.utils.kernel_cache import compile_cached
from navstress.utils.simd import Vector, load_scalar, maximum, multiply_add, store

LANE_COUNT = 16
"""A vector fills one register with AVX-512, two with AVX2 and four with NEON."""

_BLOCK_ROWS = 6  # Their accumulators fill 12 of AVX2's 16 registers.
_INPUT_TILE = 6
_OUTPUT_TILE = 4
_TILE_ELEMENTS = _INPUT_TILE**2
_TILES_PER_CHUNK = 4 * _BLOCK_ROWS  # A chunk's transformed inputs and products stay in the L2 cache.
_A, _B = 0.625, 1.5  # They are exact in binary, and give a smaller rounding error than the usual 1 and 2.

_compile_kernel = compile_cached([simd], nogil=True, error_model="numpy")
_compile_inline = numba.njit(forceinline=True, error_model="numpy")
_broadcast = simd.define_broadcast(LANE_COUNT)
_load = simd.define_load(LANE_COUNT)


def pad_channels(tensor: torch.Tensor) -> torch.Tensor:
    """Returns `tensor` with zeros appended to its last dimension, up to a multiple of `LANE_COUNT`."""
    return functional.pad(tensor, (0, -tensor.shape[-1] % LANE_COUNT))


def _pack_matrices(matrices: torch.Tensor) -> np.ndarray:
    """Converts ... x inputs x outputs to ... x panels x inputs x `LANE_COUNT`, the order in which they are read."""
    return pad_channels(matrices).unflatten(-1, (-1, LANE_COUNT)).transpose(-2, -3).float().contiguous().numpy()


def pack_direct_weights(weights: torch.Tensor) -> np.ndarray:
    """Converts outputs x inputs x K x K `weights` for `convolve_direct`."""
    return _pack_matrices(weights.permute(2, 3, 1, 0).flatten(0, 2))


def pack_winograd_weights(weights: torch.Tensor) -> np.ndarray:
    """Converts outputs x inputs x 3 x 3 `weights` to G g G^T for `convolve_winograd`."""
    points = (0.0, _A, -_A, _B, -_B)
    rows = [[p**power / math.prod(p - q for q in points if q != p) for power in range(3)] for p in points]
    transform = torch.tensor([*rows, [0, 0, 1]], dtype=torch.float64)
    return _pack_matrices(torch.einsum("ik,ockl,jl->ijco", transform, weights.double(), transform).flatten(0, 1))


@_compile_kernel
def _multiply_matrices(
    source: np.ndarray,
    row_offsets: np.ndarray,
    segment_count: int,
    segment_stride: int,
    weights: np.ndarray,
    bias: np.ndarray,
    minimum: float,
    output: np.ndarray,
    output_stride: int,
) -> None:
    """Writes max(row @ `weights` + `bias`, `minimum`) to `output`, every `output_stride` elements.

    A row of the left matrix is `segment_count` contiguous segments of `source`. They start at its entry of
    `row_offsets`, and are `segment_stride` elements apart.
    """
    panel_count, input_count, _ = weights.shape
    segment_length = input_count // segment_count
    last_row = len(row_offsets) - 1
    for panel in range(panel_count):
        column = panel * LANE_COUNT
        for row0 in range(0, last_row + 1, _BLOCK_ROWS):
            # An incomplete block repeats the last row.
            row1, row2, row3 = min(row0 + 1, last_row), min(row0 + 2, last_row), min(row0 + 3, last_row)
            row4, row5 = min(row0 + 4, last_row), min(row0 + 5, last_row)
            offset0, offset1, offset2 = row_offsets[row0], row_offsets[row1], row_offsets[row2]
            offset3, offset4, offset5 = row_offsets[row3], row_offsets[row4], row_offsets[row5]
            sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = _load(bias, column)
            weight_index = column * input_count
            for segment in range(segment_count):
                for index in range(segment * segment_stride, segment * segment_stride + segment_length):
                    weight = _load(weights, weight_index)
                    weight_index += LANE_COUNT
                    sum0 = multiply_add(load_scalar(source, offset0 + index), weight, sum0)
                    sum1 = multiply_add(load_scalar(source, offset1 + index), weight, sum1)
                    sum2 = multiply_add(load_scalar(source, offset2 + index), weight, sum2)
                    sum3 = multiply_add(load_scalar(source, offset3 + index), weight, sum3)
                    sum4 = multiply_add(load_scalar(source, offset4 + index), weight, sum4)
                    sum5 = multiply_add(load_scalar(source, offset5 + index), weight, sum5)
            store(output, row0 * output_stride + column, maximum(minimum, sum0))
            store(output, row1 * output_stride + column, maximum(minimum, sum1))
            store(output, row2 * output_stride + column, maximum(minimum, sum2))
            store(output, row3 * output_stride + column, maximum(minimum, sum3))
            store(output, row4 * output_stride + column, maximum(minimum, sum4))
            store(output, row5 * output_stride + column, maximum(minimum, sum5))


@_compile_kernel
def convolve_direct(
    images: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    minimum: float,
    kernel_size: int,
    stride: int,
    output: np.ndarray,
) -> None:
    """Computes a convolution with `kernel_size // 2` zeros of padding.

    Args:
        images: N x H x W x inputs.
        weights: From `pack_direct_weights`.
        bias: From `pad_channels`.
        minimum: The lower bound of the outputs: 0 for ReLU, or minus infinity.
        kernel_size: An odd side length.
        stride: The stride in both directions.
        output: N x ceil(H / `stride`) x ceil(W / `stride`) x `len(bias)`, which is overwritten.
    """
    image_count, height, width, channel_count = images.shape
    _, output_height, output_width, output_stride = output.shape
    padding = kernel_size // 2
    row_stride = (width + 2 * padding) * channel_count
    offsets = np.empty(output_height * output_width, np.intp)
    for row in range(output_height):
        for column in range(output_width):
            offsets[row * output_width + column] = stride * (row * row_stride + column * channel_count)
    padded = np.zeros((height + 2 * padding) * row_stride if padding else 0, np.float32)
    for index in range(image_count):
        source = images[index].reshape(-1)
        if padding:
            for row in range(height):
                source_row = source[row * width * channel_count :]
                padded_row = padded[(row + padding) * row_stride + padding * channel_count :]
                for element in range(width * channel_count):
                    padded_row[element] = source_row[element]
            source = padded
        target = output[index].reshape(-1)
        _multiply_matrices(source, offsets, kernel_size, row_stride, weights, bias, minimum, target, output_stride)


@_compile_inline
def _load_line(array: np.ndarray, start: int, stride: int) -> tuple[Vector, ...]:
    """Returns a row or a column of a 6 x 6 tile."""
    return (
        _load(array, start),
        _load(array, start + stride),
        _load(array, start + 2 * stride),
        _load(array, start + 3 * stride),
        _load(array, start + 4 * stride),
        _load(array, start + 5 * stride),
    )


@_compile_inline
def _transform_input_line(array: np.ndarray, start: int, stride: int) -> None:
    """Multiplies a row or a column by B^T, in place."""
    d0, d1, d2, d3, d4, d5 = _load_line(array, start, stride)
    even_a, odd_a = d4 - _B**2 * d2, _A * (d3 - _B**2 * d1)
    even_b, odd_b = d4 - _A**2 * d2, _B * (d3 - _A**2 * d1)
    store(array, start, (_A * _B) ** 2 * d0 - (_A**2 + _B**2) * d2 + d4)
    store(array, start + stride, even_a + odd_a)
    store(array, start + 2 * stride, even_a - odd_a)
    store(array, start + 3 * stride, even_b + odd_b)
    store(array, start + 4 * stride, even_b - odd_b)
    store(array, start + 5 * stride, (_A * _B) ** 2 * d1 - (_A**2 + _B**2) * d3 + d5)


@_compile_inline
def _transform_output_line(array: np.ndarray, start: int, stride: int) -> None:
    """Multiplies a row or a column by A^T. The result replaces its first four entries."""
    m0, m1, m2, m3, m4, m5 = _load_line(array, start, stride)
    even_a, odd_a, even_b, odd_b = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    store(array, start, m0 + even_a + even_b)
    store(array, start + stride, _A * odd_a + _B * odd_b)
    store(array, start + 2 * stride, _A**2 * even_a + _B**2 * even_b)
    store(array, start + 3 * stride, _A**3 * odd_a + _B**3 * odd_b + m5)


@_compile_inline
def _locate_tile(tile_index: int, height: int, width: int) -> tuple[int, int, int]:
    """Returns the image index, and the top row and left column of the output tile."""
    row_count, column_count = -(-height // _OUTPUT_TILE), -(-width // _OUTPUT_TILE)
    image_index, index_in_image = divmod(tile_index, row_count * column_count)
    return image_index, index_in_image // column_count * _OUTPUT_TILE, index_in_image % column_count * _OUTPUT_TILE


@_compile_kernel
def _transform_input_tile(images: np.ndarray, tile_index: int, tile: np.ndarray) -> None:
    """Writes B^T d B to the 6 x 6 x channels `tile`."""
    _, height, width, channel_count = images.shape
    image_index, top, left = _locate_tile(tile_index, height, width)
    for i in range(_INPUT_TILE):
        for j in range(_INPUT_TILE):
            row, column = top + i - 1, left + j - 1
            is_inside = 0 <= row < height and 0 <= column < width
            start = ((image_index * height + row) * width + column) * channel_count
            for channel in range(0, channel_count, LANE_COUNT):
                vector = _load(images, start + channel) if is_inside else _broadcast(0.0)
                store(tile, (i * _INPUT_TILE + j) * channel_count + channel, vector)
    row_stride = _INPUT_TILE * channel_count
    for start in range(0, row_stride, LANE_COUNT):
        _transform_input_line(tile, start, row_stride)
    for i in range(_INPUT_TILE):
        for channel in range(0, channel_count, LANE_COUNT):
            _transform_input_line(tile, i * row_stride + channel, channel_count)


@_compile_kernel
def _transform_output_tile(
    tile: np.ndarray, tile_index: int, bias: np.ndarray, minimum: float, output: np.ndarray
) -> None:
    """Writes max(A^T `tile` A + `bias`, `minimum`) to `output`, and overwrites `tile`."""
    _, height, width, channel_count = output.shape
    image_index, top, left = _locate_tile(tile_index, height, width)
    row_stride = _INPUT_TILE * channel_count
    for start in range(0, row_stride, LANE_COUNT):
        _transform_output_line(tile, start, row_stride)
    for i in range(min(_OUTPUT_TILE, height - top)):
        start = ((image_index * height + top + i) * width + left) * channel_count
        for channel in range(0, channel_count, LANE_COUNT):
            _transform_output_line(tile, i * row_stride + channel, channel_count)
            for j in range(min(_OUTPUT_TILE, width - left)):
                vector = _load(tile, i * row_stride + j * channel_count + channel) + _load(bias, channel)
                store(output, start + j * channel_count + channel, maximum(minimum, vector))


@_compile_kernel
def convolve_winograd(
    images: np.ndarray, weights: np.ndarray, bias: np.ndarray, minimum: float, output: np.ndarray
) -> None:
    """Computes a 3 x 3 convolution with a stride of 1 and one zero of padding.

    Args:
        images: N x H x W x inputs, where the number of inputs is a multiple of `LANE_COUNT`.
        weights: From `pack_winograd_weights`.
        bias: From `pad_channels`.
        minimum: The lower bound of the outputs: 0 for ReLU, or minus infinity.
        output: N x H x W x `len(bias)`, which is overwritten.
    """
    image_count, height, width, input_count = images.shape
    output_count = len(bias)
    tile_count = image_count * -(-height // _OUTPUT_TILE) * -(-width // _OUTPUT_TILE)
    input_stride, output_stride = _TILE_ELEMENTS * input_count, _TILE_ELEMENTS * output_count
    inputs = np.empty(_TILES_PER_CHUNK * input_stride, np.float32)
    products = np.empty(_TILES_PER_CHUNK * output_stride, np.float32)
    zero_bias = np.zeros(output_count, np.float32)
    offsets = np.arange(_TILES_PER_CHUNK) * input_stride
    segment_count, segment_stride = np.intp(1), np.intp(0)  # Literals would compile `_multiply_matrices` again.
    for first_tile in range(0, tile_count, _TILES_PER_CHUNK):
        chunk_size = min(_TILES_PER_CHUNK, tile_count - first_tile)
        for index in range(chunk_size):
            _transform_input_tile(images, first_tile + index, inputs[index * input_stride :])
        for element in range(_TILE_ELEMENTS):
            _multiply_matrices(
                inputs[element * input_count :],
                offsets[:chunk_size],
                segment_count,
                segment_stride,
                weights[element],
                zero_bias,
                -np.inf,
                products[element * output_count :],
                output_stride,
            )
        for index in range(chunk_size):
            _transform_output_tile(products[index * output_stride :], first_tile + index, bias, minimum, output)
