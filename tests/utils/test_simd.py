"""Tests the vector operations against NumPy."""

import numba
import numpy as np
import pytest

from navstress.utils import simd


def sample_operands(lane_count):
    """Returns three vectors of multiples of 1/4, whose products and sums are exact. The first lanes are equal."""
    operands = np.random.default_rng(0).integers(1, 40, (3, lane_count)).astype(np.float32) / 4
    operands[0, 1::2] *= -1
    operands[:, 0] = 2
    return operands


@pytest.mark.parametrize("lane_count", [8, 16])
def test_operations_match_numpy(lane_count):
    load, broadcast = simd.define_load(lane_count), simd.define_broadcast(lane_count)

    @numba.njit
    def compute(operands, floats, integers):
        a, b, c = load(operands, 0), load(operands, lane_count), load(operands, 2 * lane_count)
        i, j = simd.to_integer(a), simd.get_bits(b)
        float_results = (
            *(a + b, 3 - a, a * 0.1, a / b, broadcast(0.1), simd.multiply_add(simd.load_scalar(operands, 1), b, c)),
            *(simd.absolute(a), simd.floor(a), simd.ceil(a), simd.sqrt(b), simd.to_float(i)),
            *(simd.minimum(a, b), simd.maximum(0, a), simd.maximum_number(a, b), simd.where(a < b, c, -1)),
        )
        for row, vector in enumerate(float_results):
            simd.store(floats, row * lane_count, vector)
        for row, bits in enumerate((i + j, i - 1, i * j, i // 3, j << 3, i >> 3, i ^ j, i & j, i | j)):
            simd.store(integers, row * lane_count, bits)
        masks = a < b, a <= b, a > b, a >= b, i > j, (a > 0) & (b < c), (a > 0) | (b < c)
        return [simd.pack_bits(mask) for mask in masks], simd.reduce_minimum(a), simd.reduce_maximum(b)

    a, b, c = operands = sample_operands(lane_count)
    i, j = a.astype(np.int32).view(np.uint32), b.view(np.uint32)
    expected_floats = [
        *(a + b, 3 - a, a * 0.1, a / b, np.full_like(a, 0.1), a[1] * b + c),
        *(np.abs(a), np.floor(a), np.ceil(a), np.sqrt(b), np.trunc(a)),
        *(np.minimum(a, b), np.maximum(0, a), np.maximum(a, b), np.where(a < b, c, -1)),
    ]
    expected_integers = [i + j, i - 1, i * j, i // 3, j << 3, i >> 3, i ^ j, i & j, i | j]
    expected_masks = np.array([a < b, a <= b, a > b, a >= b, i > j, (a > 0) & (b < c), (a > 0) | (b < c)])
    floats, integers = np.zeros_like(expected_floats), np.zeros_like(expected_integers)
    masks, *extremes = compute(operands, floats, integers)
    np.testing.assert_array_equal(floats, expected_floats)
    np.testing.assert_array_equal(integers, expected_integers)
    np.testing.assert_array_equal(masks, expected_masks @ 2 ** np.arange(lane_count))
    assert extremes == [a.min(), b.max()]


def test_minimum_and_maximum_return_second_operand_for_nan():
    broadcast = simd.define_broadcast(4)

    @numba.njit
    def compute(output):
        nan = broadcast(np.nan)
        results = simd.minimum(nan, 1), simd.maximum(nan, 1), simd.minimum(1, nan), simd.maximum(1, nan)
        for row, vector in enumerate(results):
            simd.store(output, 4 * row, vector)
        return output

    np.testing.assert_array_equal(compute(np.zeros(16, np.float32)), np.repeat([1, 1, np.nan, np.nan], 4))


def test_mismatched_lane_counts_are_rejected():
    broadcast_8, broadcast_16 = simd.define_broadcast(8), simd.define_broadcast(16)
    with pytest.raises(numba.TypingError, match="float32x8, float32x16"):
        numba.njit(lambda: simd.reduce_minimum(broadcast_8(1) + broadcast_16(1)))()
