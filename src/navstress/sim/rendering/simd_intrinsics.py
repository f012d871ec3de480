"""The renderer's vectors of eight lanes: loads, gathers and the other intrinsics that `utils.simd` does not have."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from navstress.utils.simd import INT32, VectorType, define_broadcast, define_load, get_pointer, shuffle_lanes

LANE_COUNT = 8
INLINE_OPTIONS = {"error_model": "numpy", "forceinline": True, "_nrt": False}
"""Numba's options for a function in an inner loop. It allocates nothing, and so needs no atomic reference counting."""

_FLOATS, _INTEGERS = VectorType(types.float32, LANE_COUNT), VectorType(types.uint32, LANE_COUNT)

broadcast = define_broadcast(LANE_COUNT)
load = define_load(LANE_COUNT)


@intrinsic
def find_first_bit(_: Any, bits: Any) -> Any:
    """Returns the index of the lowest set bit of `bits`, which must not be 0."""
    return types.int64(types.int64), lambda _, builder, __, arguments: builder.cttz(arguments[0], cgutils.true_bit)


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Starts to fetch the cache line that `load` would read."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = get_pointer(context, builder, signature, arguments, cgutils.int8_t)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, INT32, INT32, INT32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, INT32(0), INT32(3), INT32(1)])  # read, all cache levels, data

    return types.void(array, types.intp), generate


@intrinsic
def store_halves(_: Any, array: Any, offset: Any, stride: Any, vector: Any) -> Any:
    """Writes the first four lanes of `vector` at the flat index `offset`, and the others at `offset + stride`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data, first, step, values = arguments
        for start, lanes in ((first, range(4)), (builder.add(first, step), range(4, 8))):
            half = shuffle_lanes(builder, values, values, lanes)
            builder.store(half, get_pointer(context, builder, signature, (data, start), half.type), align=4)

    return types.void(array, types.intp, types.intp, vector), generate


def _get_lane_pointers(context: Any, builder: Any, signature: Any, arguments: Any, row_size: int) -> Iterable[Any]:
    for lane in range(LANE_COUNT):
        index = builder.zext(builder.extract_element(arguments[1], INT32(lane)), ir.IntType(64))
        yield get_pointer(context, builder, signature, (arguments[0], builder.mul(index, index.type(row_size))), INT32)


def _generate_gather(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    values = _INTEGERS.llvm_type(ir.Undefined)
    for lane, pointer in enumerate(_get_lane_pointers(context, builder, signature, arguments, 1)):
        values = builder.insert_element(values, builder.load(pointer), INT32(lane))
    return builder.bitcast(values, signature.return_type.llvm_type)


@intrinsic
def gather(_: Any, array: Any, indices: Any) -> Any:
    """Returns the integers of `array` at the flat `indices`."""
    return _INTEGERS(array, _INTEGERS), _generate_gather


@intrinsic
def gather_float(_: Any, array: Any, indices: Any) -> Any:
    """Returns the floats of `array` at the flat `indices`."""
    return _FLOATS(array, _INTEGERS), _generate_gather


@intrinsic
def read_row(_: Any, array: Any, index: Any) -> Any:
    """Reads the row of eight floats at `index`, and returns a tuple with each of them broadcast to a vector."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        offset = builder.mul(arguments[1], arguments[1].type(8))
        row = builder.load(get_pointer(context, builder, signature, (arguments[0], offset), _FLOATS.llvm_type), align=4)
        columns = [shuffle_lanes(builder, row, row, [column] * LANE_COUNT) for column in range(8)]
        return context.make_tuple(builder, signature.return_type, columns)

    return types.UniTuple(_FLOATS, 8)(array, types.intp), generate


@intrinsic
def gather_row(_: Any, array: Any, indices: Any) -> Any:
    """Reads the rows of eight floats at `indices`, and returns a tuple with a vector for each column."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        half_type = ir.VectorType(ir.FloatType(), 4).as_pointer()
        pointers = [
            builder.bitcast(row, half_type) for row in _get_lane_pointers(context, builder, signature, arguments, 8)
        ]
        columns = []
        for half in (0, 1):
            halves = [builder.load(builder.gep(pointer, [INT32(half)]), align=4) for pointer in pointers]
            a, b, c, d = (shuffle_lanes(builder, halves[lane], halves[lane + 4], range(8)) for lane in range(4))
            # Transpose the two 4 x 4 matrices.
            for order in ((0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)):
                upper, lower = shuffle_lanes(builder, a, b, order), shuffle_lanes(builder, c, d, order)
                columns.append(shuffle_lanes(builder, upper, lower, (0, 1, 8, 9, 4, 5, 12, 13)))
                columns.append(shuffle_lanes(builder, upper, lower, (2, 3, 10, 11, 6, 7, 14, 15)))
        return context.make_tuple(builder, signature.return_type, columns)

    return types.UniTuple(_FLOATS, 8)(array, _INTEGERS), generate


def _extract_integer(builder: Any, vector: Any, lane: Any) -> Any:
    return builder.sext(builder.extract_element(builder.fptosi(vector, _INTEGERS.llvm_type), lane), ir.IntType(64))


@intrinsic
def get_integer(_: Any, vector: Any, lane: Any) -> Any:
    """Returns one lane of `vector`, truncated to an integer."""
    return types.int64(_FLOATS, types.intp), lambda _, builder, __, arguments: _extract_integer(builder, *arguments)
